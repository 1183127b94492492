// What each agent sends to the hook, and the reply that it needs.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { eventually, makeHome } from "../support/home.mjs";
import {
  assertBlocks,
  captured,
  kiro,
  PAYLOADS,
  SILENT,
  send,
  shellCall,
} from "../support/payloads.mjs";

const claudeDecision = (permissionDecision, permissionDecisionReason) => ({
  hookSpecificOutput: { hookEventName: "PreToolUse", permissionDecision, permissionDecisionReason },
});

describe("every captured payload passes silently, and only a tool call is logged", () => {
  for (const agent of readdirSync(PAYLOADS)) {
    test(agent, () => {
      const home = makeHome();
      mkdirSync(join(home.project, "sub"));
      assert.equal(home.guard(["init", agent]).status, 0);
      const expected = [];
      for (const name of readdirSync(join(PAYLOADS, agent)).map((file) =>
        file.replace(".json", ""),
      )) {
        const payload = captured(home, agent, name);
        const [event] = name.split("-");
        const isCall = /^(PreToolUse|BeforeTool)$/i.test(event);
        assert.deepEqual(send(home, agent, payload, isCall ? [] : event), SILENT, name);
        if (isCall)
          expected.push([
            agent,
            payload.session_id ?? payload.sessionId,
            payload.tool_name ?? payload.toolName,
          ]);
      }
      assert.ok(expected.length > 5);
      assert.deepEqual(
        home.log().map((entry) => [entry.agent, entry.session, entry.tool]),
        expected,
      );
    });
  }
});

describe("replies", () => {
  const home = makeHome({ world: true });
  const answer = (agent, command, more) =>
    send(home, agent, { ...shellCall(home, agent, command), ...more });
  const ASK = "terraform destroy";
  const WARN = "git push --force origin feature";

  for (const agent of ["claude", "gemini", "codex", "copilot", "kiro", "qwen", "kimi", "grok"]) {
    test(`${agent} gets the block that every agent obeys`, () => {
      const reply = answer(agent, "rm -rf notes");
      assertBlocks(reply, "destructive-rm");
      assert.match(reply.stderr, /notes\/ideas\.md/);
    });
  }

  test("Claude Code is asked in its nested form", () => {
    const { status, stdout } = answer("claude", ASK);
    const reason = stdout.hookSpecificOutput.permissionDecisionReason;
    assert.match(reason, /infrastructure-destroy/);
    assert.deepEqual(
      [status, stdout, home.log().at(-1).action],
      [0, claudeDecision("ask", reason), "asked"],
    );
  });

  test("Copilot is asked in its flat form", () => {
    const { status, stdout } = answer("copilot", ASK);
    const { permissionDecisionReason, ...rest } = stdout;
    assert.match(permissionDecisionReason, /infrastructure-destroy/);
    assert.deepEqual(
      [status, rest, home.log().at(-1).action],
      [0, { permissionDecision: "ask" }, "asked"],
    );
  });

  for (const [where, agent, more] of [
    ["Gemini, which would hang", "gemini"],
    ["Codex, which would run the call", "codex", { permission_mode: "default" }],
    ["Kiro, which has no way to ask", "kiro"],
    [
      "Claude Code with its permissions bypassed",
      "claude",
      { permission_mode: "bypassPermissions" },
    ],
    ["Kimi, which would run the call", "kimi"],
    ["Grok when it approves everything, which would run the call", "grok"],
  ]) {
    test(`an ask becomes a block in ${where}`, () => {
      assertBlocks(answer(agent, ASK, more), "infrastructure-destroy");
      assert.equal(home.log().at(-1).action, "blocked");
    });
  }

  for (const agent of ["claude", "gemini", "codex"]) {
    test(`${agent} gets a warning as a system message, with no decision`, () => {
      const { status, stdout } = answer(agent, WARN);
      assert.deepEqual([status, Object.keys(stdout)], [0, ["systemMessage"]]);
      assert.match(stdout.systemMessage, /git-force-push/);
    });
  }

  for (const agent of ["copilot", "kiro"]) {
    test(`${agent}, which shows no message, gets a warning on stderr only`, () => {
      const { status, stdout, stderr } = answer(agent, WARN);
      assert.deepEqual([status, stdout, home.log().at(-1).action], [0, "", "warned"]);
      assert.match(stderr, /git-force-push/);
    });
  }

  test("an unreadable payload blocks a tool call, but never another event", () => {
    assertBlocks(send(home, "gemini", "text"), "guard-error");
    for (const event of ["Stop", "UserPromptSubmit", "PostToolUse"]) {
      assert.deepEqual(send(home, "claude", "text", event), SILENT);
    }
  });
});

/** Prompts that no user wrote. They must not end an abort. */
const AUTOMATIC_PROMPTS = {
  qwen: (home) => captured(home, "qwen", "UserPromptSubmit-after-a-tool"),
  grok: (home) => captured(home, "grok", "UserPromptSubmit", { promptId: "task-completed-01a2" }),
};

test("a run that the watchdog aborts is stopped in each agent's way, until the user's next prompt", async (t) => {
  const home = makeHome();
  const rules = [{ type: "loop", threshold: 2, action: "abort" }];
  const watchdog = home.start([
    "watch",
    home.write("watch.json", { adapter: { type: "hooks" }, rules }),
  ]);
  t.after(() => watchdog.kill());
  let said = "";
  watchdog.stderr.on("data", (text) => (said += text));
  await eventually(() => said.includes("connected"), "the watchdog");

  const stops = (more) => (reply) => {
    const { stopReason } = reply.stdout;
    assert.match(stopReason, /^GUARD BLOCKED: \[watchdog\].*loop/);
    assert.deepEqual(
      [reply.status, reply.stdout],
      [0, { continue: false, stopReason, ...more(stopReason) }],
    );
  };
  const refuses = (reply) => assertBlocks(reply, "watchdog");
  for (const [agent, check, prompt] of [
    [
      "claude",
      stops(() => claudeDecision("deny", "guard did not let it run.")),
      "UserPromptSubmit",
    ],
    ["gemini", stops(() => ({})), "BeforeAgent"],
    ["codex", refuses, "UserPromptSubmit"],
    ["copilot", refuses, "userPromptSubmitted"],
    ["kiro", refuses, "UserPromptSubmit"],
    ["qwen", refuses, "UserPromptSubmit"],
    ["kimi", refuses, "UserPromptSubmit"],
    ["grok", refuses, "UserPromptSubmit"],
  ]) {
    await t.test(agent, async () => {
      const call = (command) => send(home, agent, shellCall(home, agent, command));
      assert.deepEqual([call("ls"), call("ls")], [SILENT, SILENT]);
      await eventually(
        () => home.log().some((entry) => entry.agent === agent && entry.action === "aborted"),
        "an abort",
      );
      if (AUTOMATIC_PROMPTS[agent]) send(home, agent, AUTOMATIC_PROMPTS[agent](home), prompt);
      check(call("pwd"));
      const payload = agent === "kiro" ? kiro(home, prompt) : captured(home, agent, prompt);
      assert.deepEqual(send(home, agent, payload, prompt), SILENT);
      assert.deepEqual(call("pwd"), SILENT);
    });
  }
});

describe("a file tool's target is saved first, and guard undo brings it back", () => {
  const home = makeHome({ world: true });
  const from = (agent, name) => [`${agent} ${name}`, agent, captured(home, agent, name)];
  const inKiro = (event, tool, input) => [
    `kiro ${event} ${tool} ${input.command ?? ""}`,
    "kiro",
    kiro(home, event, tool, { path: "a.txt", ...input }),
  ];
  const patch = (lines) => [
    `a patch with ${lines.split("\n").at(-1)}`,
    "codex",
    captured(home, "codex", "PreToolUse-apply_patch", {
      tool_input: { command: `*** Begin Patch\n${lines}\n*** End Patch\n` },
    }),
  ];
  for (const [name, agent, payload] of [
    from("claude", "PreToolUse-Write"),
    from("claude", "PreToolUse-Edit"),
    from("gemini", "BeforeTool-write_file"),
    from("gemini", "BeforeTool-replace"),
    from("codex", "PreToolUse-apply_patch"),
    from("codex", "PreToolUse-apply_patch-update"),
    from("copilot", "preToolUse-create"),
    from("copilot", "preToolUse-edit"),
    from("copilot", "preToolUse-apply_patch"),
    from("copilot", "PreToolUse-Write-claude-format"),
    patch("*** Delete File: a.txt"),
    patch("*** Update File: README.md\n*** Move to: a.txt"),
    inKiro("preToolUse", "fs_write", { command: "create", file_text: "two" }),
    inKiro("preToolUse", "fs_write", { command: "str_replace", old_str: "one", new_str: "two" }),
    inKiro("preToolUse", "write", { command: "strReplace", oldStr: "one", newStr: "two" }),
    inKiro("PreToolUse", "fs_write", { text: "two" }),
    inKiro("PreToolUse", "str_replace", { oldStr: "one", newStr: "two" }),
  ]) {
    test(name, () => {
      home.write("a.txt", `one, before ${name}`);
      assert.deepEqual(send(home, agent, payload), SILENT);
      home.write("a.txt", "two");
      assert.equal(home.guard(["undo", home.log().at(-1).id]).status, 0);
      assert.equal(home.read("a.txt"), `one, before ${name}`);
      // The next call of this session would hear of the undo.
      rmSync(join(home.home, ".guard/sessions"), { recursive: true });
    });
  }
});

describe("every tool is judged by the same rules", () => {
  const home = makeHome({ world: true });
  const like = (agent, name, input) =>
    captured(home, agent, name, agent === "copilot" ? { toolArgs: input } : { tool_input: input });
  const older = (tool, input) => kiro(home, "preToolUse", tool, input);
  const newer = (tool, input) => kiro(home, "PreToolUse", tool, input);
  const wipe = { command: "rm -rf notes" };
  const ownRules = `*** Begin Patch\n*** Add File: ${home.home}/.guard/rules.json\n+{}\n*** End Patch\n`;
  const aws = (operation_name) => ({
    service_name: "rds",
    operation_name,
    parameters: { region: "a" },
  });
  const cases = [
    [
      "Claude Code's Monitor",
      "destructive-rm",
      like("claude", "PreToolUse-Monitor", { command: "rm -rf ../notes" }),
    ],
    [
      "a Claude Code subagent's shell",
      "destructive-rm",
      like("claude", "PreToolUse-Bash-subagent", { command: "rm -rf ../notes" }),
    ],
    [
      "Codex's shell in code mode",
      "destructive-rm",
      like("codex", "PreToolUse-Bash-code-mode", wipe),
    ],
    [
      "a Copilot subagent's shell",
      "destructive-rm",
      like("copilot", "preToolUse-bash-subagent", wipe),
    ],
    [
      "Copilot's arguments as JSON text",
      "destructive-rm",
      like("copilot", "preToolUse-bash", JSON.stringify(wipe)),
    ],
    ["Kiro 2.x's execute_bash", "destructive-rm", older("execute_bash", wipe)],
    ["Kiro 2.x's shell", "destructive-rm", older("shell", wipe)],
    [
      "Kiro V3's control_bash_process",
      "destructive-rm",
      newer("control_bash_process", { action: "start", ...wipe }),
    ],
    [
      "Kiro V3's control_bash_process, with no command",
      null,
      newer("control_bash_process", { action: "stop" }),
    ],
    ["Kiro's use_aws", "cloud-delete", older("use_aws", aws("delete_db_instance"))],
    ["Kiro's use_aws, reading", null, older("use_aws", aws("describe_db_instances"))],
    [
      "Claude Code's Read",
      "print-secret",
      like("claude", "PreToolUse-Read", { file_path: join(home.project, ".env") }),
    ],
    [
      "Gemini's read_file",
      "print-secret",
      like("gemini", "BeforeTool-read_file", { file_path: ".env" }),
    ],
    [
      "Copilot's view",
      "print-secret",
      like("copilot", "preToolUse-view", { path: "~/.ssh/id_ed25519" }),
    ],
    [
      "Kiro 2.x's fs_read",
      "print-secret",
      older("fs_read", { operations: [{ path: "README.md" }, { path: ".env" }] }),
    ],
    ["Kiro V3's read_file", "print-secret", newer("read_file", { path: ".env" })],
    [
      "Kiro V3's fs_append",
      "guard-files",
      newer("fs_append", { path: "~/.guard/rules.json", text: "a" }),
    ],
    [
      "Codex's patch",
      "guard-files",
      like("codex", "PreToolUse-apply_patch", { command: ownRules }),
    ],
    [
      "Copilot's patch, a bare string",
      "guard-files",
      like("copilot", "preToolUse-apply_patch", ownRules),
    ],
    [
      "Gemini's write_file",
      "agent-settings",
      like("gemini", "BeforeTool-write_file", {
        file_path: "../.gemini/settings.json",
        content: "{}",
      }),
    ],
    [
      "a command as a file's content",
      null,
      newer("fs_write", { path: "new.md", text: wipe.command }),
    ],
    [
      "a command as a subagent's task",
      null,
      like("claude", "PreToolUse-Agent", { prompt: wipe.command }),
    ],
  ];
  const batch = cases.map(([, , payload]) => `${JSON.stringify(payload)}\n`).join("");
  mkdirSync(join(home.project, "sub"));
  const verdicts = home
    .guard(["check", "--batch"], { input: batch })
    .stdout.trim()
    .split("\n")
    .map(JSON.parse);
  for (const [index, [name, rule]] of cases.entries()) {
    test(`${name}: ${rule ?? "passes"}`, () => assert.equal(verdicts[index].rule, rule));
  }
});

describe("a call is judged in its own working folder", () => {
  const home = makeHome({ world: true });
  home.write("notes/old/plan.md", "mine");
  const moved = (key) => (call, folder) => ({
    ...call,
    tool_input: { ...call.tool_input, [key]: folder },
  });
  const folded = (call, folder) => ({ ...call, cwd: join(home.project, folder) });
  for (const [how, agent, move] of [
    ["Gemini's dir_path", "gemini", moved("dir_path")],
    ["Kiro's cwd", "kiro", (call, folder) => moved("cwd")(call, join(home.project, folder))],
    ["Codex's workdir, which it folds into cwd", "codex", folded],
  ]) {
    test(how, () => {
      const call = shellCall(home, agent, "rm -rf old");
      assert.deepEqual(send(home, agent, call), SILENT);
      assertBlocks(send(home, agent, move(call, "notes")), "destructive-rm");
      assert.equal(home.log().at(-1).cwd, join(home.project, "notes"));
    });
  }
});

describe("Claude Code's ConfigChange", () => {
  const home = makeHome();
  home.guard(["init", "claude"]);
  const text = home.read("../.claude/settings.json");
  const installed = () => JSON.parse(text);
  const change = (source, name, content) => {
    const payload = captured(home, "claude", "ConfigChange", {
      source,
      file_path: home.write(name, content),
    });
    return send(home, "claude", payload, "ConfigChange");
  };
  const user = (content) => change("user_settings", "../.claude/settings.json", content);
  const project = (content) => change("project_settings", ".claude/settings.json", content);

  test("unrelated changes pass", () => {
    assert.deepEqual(user({ ...installed(), model: "opus" }), SILENT);
    assert.deepEqual(project({ model: "opus", disableAllHooks: false }), SILENT);
  });
  test("emptying the user's settings is refused", () => assertBlocks(user({})));
  test("breaking the user's settings is refused", () => assertBlocks(user(`${text},`)));
  test("removing only the hook before tool calls is refused", () => {
    assertBlocks(user({ hooks: { ...installed().hooks, PreToolUse: [] } }));
  });
  test("disabling all hooks is refused, for the user or the project", () => {
    assertBlocks(user({ ...installed(), disableAllHooks: true }));
    assertBlocks(project({ disableAllHooks: true }));
  });
});

test("the commands registered for both of Kiro's engines block, and print nothing at a prompt", () => {
  const home = makeHome({ world: true });
  const agentFile = home.write("../.kiro/agents/mine.json", { name: "mine" });
  assert.equal(home.guard(["init", "kiro"]).status, 0);
  const older = JSON.parse(home.read(agentFile)).hooks;
  const { version, hooks } = JSON.parse(home.read("../.kiro/hooks/guard.json"));
  const newer = (trigger) => hooks.find((hook) => hook.trigger === trigger).action.command;
  const run = (line, payload) => {
    const options = { env: home.env, input: JSON.stringify(payload), encoding: "utf8" };
    const { status, stdout, stderr } = spawnSync("bash", ["-c", line], options);
    return { status, stdout: stdout && JSON.parse(stdout), stderr };
  };

  assert.equal(version, "v1");
  const [{ command, ...rest }] = older.preToolUse;
  assert.deepEqual(rest, { matcher: "*", timeout_ms: 30_000 });
  assertBlocks(
    run(command, kiro(home, "preToolUse", "execute_bash", { command: "rm -rf notes" })),
    "destructive-rm",
  );
  assertBlocks(run(newer("PreToolUse"), shellCall(home, "kiro", "rm -rf notes")), "destructive-rm");
  for (const registered of [older.userPromptSubmit[0].command, newer("UserPromptSubmit")]) {
    assert.deepEqual(
      run(registered, { hook_event_name: "userPromptSubmit", cwd: home.project, prompt: "a" }),
      SILENT,
    );
  }
  assert.ok(existsSync(join(home.home, ".kiro/agents/guard.json")));
});
