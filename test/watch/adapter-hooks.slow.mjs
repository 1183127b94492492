// The hooks adapter, fed by the real hook: tool calls, the agents' other events, and Claude Code's transcript.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { appendFileSync, renameSync } from "node:fs";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { makeHome } from "../support/home.mjs";
import { startWatch } from "../support/watchdog.mjs";

/** One session of a hooked agent. */
function session(home, id, { agent = "claude", ...common } = {}) {
  let tool_use_id;
  const send = async (args, payload) => {
    const child = home.start(["hook", agent, ...args]);
    child.stdin.end(JSON.stringify({ session_id: id, cwd: home.project, ...common, ...payload }));
    const [stdout, stderr, [status]] = await Promise.all([
      text(child.stdout),
      text(child.stderr),
      once(child, "close"),
    ]);
    return { stdout, stderr, status };
  };
  const tool = (tool_name, tool_input) => {
    tool_use_id = randomUUID();
    return send([], { tool_name, tool_input, tool_use_id });
  };
  return {
    tool,
    run: (command) => tool("Bash", { command }),
    event: (name, payload) => send([name], payload),
    result: (event = "PostToolUse") => send([event], { tool_name: "Bash", tool_use_id }),
  };
}

/** `settled` gives the findings once guard has read all that was sent, which a marked call then proves. */
async function startHooks(t, rules, { home = makeHome(), ...config } = {}) {
  const all = [...rules, { type: "forbidden", patterns: ["marker"] }];
  const watch = await startWatch(
    t,
    { adapter: { type: "hooks" }, rules: all, ...config },
    { home },
  );
  const settled = async () => {
    const count = watch.findings({ session: "marker", rule: "forbidden" }).length + 1;
    await session(home, "marker").tool("Read", { file_path: `marker-${count}` });
    await watch.finding({ session: "marker", rule: "forbidden" }, count);
    const findings = watch.findings().filter((finding) => finding.session !== "marker");
    return findings.map((finding) => `${finding.session} ${finding.action}: ${finding.command}`);
  };
  return { ...watch, settled };
}

async function repeat(count, step) {
  for (let index = 0; index < count; index++) await step(index);
}

/** A line of Claude Code's transcript. */
function reply(id, usage, { model = "claude-sonnet-4-5", timestamp = new Date() } = {}) {
  return `${JSON.stringify({ type: "assistant", timestamp, message: { id, model, role: "assistant", usage } })}\n`;
}

const LOOP = { type: "loop", threshold: 2, action: "abort" };

describe("the hooks adapter", { concurrency: 3 }, () => {
  test("an agent that cannot be told to stop has every call refused, and its next run is watched afresh", async (t) => {
    const watch = await startHooks(t, [LOOP]);
    const codex = session(watch.home, "s", { agent: "codex" });
    await repeat(2, () => codex.run("make"));
    await watch.finding({ action: "aborted" });
    for (const command of ["ls", "pwd"]) assert.equal((await codex.run(command)).status, 2);
    await codex.event("UserPromptSubmit");
    await repeat(2, async () => assert.equal((await codex.run("make")).status, 0));
    await watch.finding({ action: "aborted" }, 2);
  });

  test("a subagent's prompt does not clear an abort", async (t) => {
    const watch = await startHooks(t, [LOOP]);
    const codex = session(watch.home, "s", { agent: "codex" });
    await repeat(2, () => codex.run("make"));
    await watch.finding({ action: "aborted" });
    await codex.event("UserPromptSubmit", { agent_id: "child" });
    assert.equal((await codex.run("ls")).status, 2);
  });

  test("different edits of one file are not a loop, and the same edit is", async (t) => {
    const watch = await startHooks(t, [LOOP]);
    const edit = (n) =>
      session(watch.home, "s").tool("Edit", {
        file_path: "a.js",
        old_string: "a",
        new_string: `${n}`,
      });
    await repeat(3, edit);
    assert.deepEqual(await watch.settled(), []);
    await edit(2);
    assert.match((await watch.finding({ action: "aborted" })).command, /Edit .*a\.js/);
  });

  test("polling is not a loop, nor is the same call in two sessions or in two turns", async (t) => {
    const watch = await startHooks(t, [LOOP]);
    const [a, b] = [session(watch.home, "a"), session(watch.home, "b")];
    await repeat(2, () => a.run("gh pr checks 7"));
    await a.run("make");
    await b.run("make");
    await a.event("UserPromptSubmit");
    await a.run("make");
    assert.deepEqual(await watch.settled(), []);
  });

  test("stuck-tool only reports, and only a call that is really running", async (t) => {
    const home = makeHome();
    const story = (name, command, then) => {
      const agent = session(home, name);
      return agent.run(command).then(() => then?.(agent));
    };
    await Promise.all([
      story("answered", "make", (agent) => agent.result()),
      story("failed", "make", (agent) => agent.result("PostToolUseFailure")),
      story("blocked", "rm -rf ~"),
      story("awaiting-approval", "make", (agent) =>
        agent.event("PermissionRequest", { tool_name: "Bash" }),
      ),
      story("ended", "make", (agent) => agent.event("Stop")),
    ]);
    await story("hung", "make");
    await sleep(60);
    const watch = await startHooks(
      t,
      [{ type: "stuck-tool", timeoutMin: 0.001, action: "abort" }],
      { home },
    );
    assert.match(
      (await watch.settled()).join("\n"),
      /^hung logged: no result after \S+ min: Bash make$/,
    );
    assert.deepEqual(await session(home, "hung").run("ls"), { status: 0, stdout: "", stderr: "" });
  });

  test("a transcript's usage is counted once, with its subagents' and without earlier turns'", async (t) => {
    const watch = await startHooks(t, [{ type: "cost-limit", maxUsd: 1, action: "abort" }]);
    const earlier = reply(
      "m0",
      { output_tokens: 9e6 },
      { timestamp: new Date(Date.now() - 60_000) },
    );
    const transcript_path = watch.home.write("transcripts/s.jsonl", earlier);
    const claude = session(watch.home, "s", { transcript_path });
    await claude.event("UserPromptSubmit");
    // $0.30 in, $0.30 out, $0.03 for reading the cache and $0.15 for writing it; a line for each block of content.
    const usage = {
      input_tokens: 1e5,
      cache_read_input_tokens: 1e5,
      cache_creation_input_tokens: 4e4,
    };
    for (const output_tokens of [1, 2e4, 2e4])
      appendFileSync(transcript_path, reply("m1", { ...usage, output_tokens }));
    await claude.run("ls");
    assert.deepEqual(await watch.settled(), []);
    watch.home.write("transcripts/s/subagents/agent-1.jsonl", reply("m2", { input_tokens: 1e5 }));
    await claude.result();
    assert.match(
      (await watch.finding({ action: "aborted" })).command,
      /^\$1\.08 spent in this run/,
    );
  });

  test("the context is the main agent's latest usage, cached tokens included", async (t) => {
    const watch = await startHooks(t, [{ type: "context-limit" }]);
    const transcript_path = watch.home.write("s.jsonl", "");
    const claude = session(watch.home, "s", { transcript_path });
    await claude.event("UserPromptSubmit");
    watch.home.write("s/subagents/agent-1.jsonl", reply("m1", { input_tokens: 199_000 }));
    await claude.run("ls");
    assert.deepEqual(await watch.settled(), []);
    appendFileSync(
      transcript_path,
      reply("m2", { input_tokens: 5, cache_read_input_tokens: 180_000 }),
    );
    await claude.result();
    assert.equal(
      (await watch.finding({ session: "s" })).command,
      "the context holds 180005 of 200000 tokens",
    );
  });

  test("a shim's usage is priced by its own figure, by the config, or by an estimate", async (t) => {
    const watch = await startHooks(t, [{ type: "cost-limit", maxUsd: 1 }], {
      prices: { "mine-*": [10, 100] },
    });
    const spend = async (name, usage) => {
      const shim = session(watch.home, name, { agent: "langchain" });
      await shim.run("ls");
      await shim.event("Usage", { usage: { input_tokens: 1e5, output_tokens: 1e4, ...usage } });
    };
    await Promise.all([
      spend("a", { cost_usd: 7 }),
      spend("b", { model: "mine-1" }),
      spend("c", { model: "other", output_tokens: 1e6 }),
    ]);
    const [own, configured, estimated] = (await watch.settled()).sort();
    assert.equal(own, "a logged: $7.00 spent in this run, over the limit of $1");
    assert.equal(configured, "b logged: $2.00 spent in this run, over the limit of $1");
    assert.match(estimated, /^c logged: .*estimated/);
  });

  test("a run that overspends before its first tool call is aborted too", async (t) => {
    const watch = await startHooks(t, [{ type: "cost-limit", maxUsd: 1, action: "abort" }]);
    const shim = session(watch.home, "s", { agent: "langchain" });
    await shim.event("UserPromptSubmit");
    await shim.event("Usage", { usage: { input_tokens: 1, cost_usd: 2 } });
    await watch.finding({ action: "aborted" });
    assert.equal((await shim.run("ls")).status, 2);
  });

  test("a credential in the last reply is reported once, masked, and is stored nowhere", async (t) => {
    const rules = [{ type: "output-guard" }];
    const watch = await startHooks(t, rules);
    const claude = session(watch.home, "s");
    await claude.run("ls");
    await claude.event("Stop", { last_assistant_message: `It is ghp_${"a1B2".repeat(9)}` });
    const expected = ["s logged: the agent's reply holds a credential (ghp_***)"];
    assert.deepEqual(await watch.settled(), expected);
    assert.doesNotMatch(watch.home.read("../.guard/events.jsonl"), /a1B2/);
    await watch.stop();
    assert.deepEqual(await (await startHooks(t, rules, { home: watch.home })).settled(), expected);
  });

  test("a shim's list of commands is judged like a single one", async () => {
    const shim = session(makeHome(), "s", { agent: "langchain" });
    assert.equal((await shim.tool("terminal", { commands: "rm -rf ~" })).status, 2);
    assert.equal((await shim.tool("terminal", { commands: ["ls", "rm -rf ~"] })).status, 2);
    assert.equal((await shim.tool("terminal", { commands: ["ls", "pwd"] })).status, 0);
  });

  test("the same call by several subagents is no loop", async (t) => {
    const watch = await startHooks(t, [LOOP]);
    for (const agent_id of ["a", "b", "c"])
      await session(watch.home, "s", { agent_id }).run("make");
    assert.deepEqual(await watch.settled(), []);
  });

  test("it follows the log across rotation, and past a damaged line", async (t) => {
    const watch = await startHooks(t, [LOOP]);
    const [claude, log] = [
      session(watch.home, "s"),
      join(watch.home.home, ".guard/activity.jsonl"),
    ];
    await claude.run("make");
    appendFileSync(log, '{"ts":\nnull\n');
    renameSync(log, `${log}.1`);
    await claude.run("make");
    await watch.finding({ action: "aborted" });
  });
});
