// Tools and arguments that only one agent has, and tools that guard has never heard of.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, rmSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { makeHome } from "../support/home.mjs";
import {
  assertBlocks,
  CALL,
  captured,
  outcomeOf,
  SILENT,
  send,
  sendResult,
  shellCall,
} from "../support/payloads.mjs";

const SECRET = "stopped by print-secret";
const BULK = "stopped by destructive-rm";
const OWN_FILES = "stopped by guard-files";
const DROP = "stopped by sql-drop";

describe("each agent's own tools and arguments are understood", () => {
  const home = makeHome({ world: true });
  const env = join(home.project, ".env");
  const rules = join(home.home, ".guard/rules.json");
  const notes = join(home.project, "notes");
  const wipe = { command: "rm -rf notes" };
  const wipeHere = "rm -rf ../notes";
  const docs = join(home.project, "docs");
  const drop = { sql: "DROP TABLE users" };
  const aws = (service_name, operation_name, parameters) => ({
    service_name,
    operation_name,
    parameters,
    region: "eu-west-1",
  });
  const instances = { "instance-ids": "i-1" };

  for (const [agent, tool, input, expected] of [
    ["copilot", "grep", { pattern: ".", paths: [".env"], output_mode: "content" }, SECRET],
    ["copilot", "grep", { pattern: ".", paths: ".env", output_mode: "content" }, SECRET],
    ["copilot", "grep", { pattern: ".", paths: ["src", env], output_mode: "content" }, SECRET],
    ["copilot", "grep", { pattern: ".", paths: ["README.md"], output_mode: "content" }, "allowed"],

    ["gemini", "read_file", { file_path: "@.env" }, SECRET],
    ["gemini", "read_file", { file_path: `file://${env}` }, SECRET],
    ["gemini", "read_file", { file_path: "@README.md" }, "allowed"],
    ["gemini", "write_file", { file_path: `@${rules}`, content: "{}" }, OWN_FILES],
    ["openclaw", "read", { path: "@.env" }, SECRET],
    ["openclaw", "read", { path: `file://${env}` }, SECRET],
    ["openclaw", "read", { path: `file://${home.project}/%2Eenv` }, SECRET],
    ["openclaw", "write", { path: `file://${rules}`, content: "{}" }, OWN_FILES],

    ["openclaw", "exec", { command: 'rm -rf "$TARGET"', env: { TARGET: notes } }, BULK],
    ["openclaw", "exec", { command: 'rm -rf "$TARGET"', env: { TARGET: "dist" } }, "allowed"],

    ["kiro", "delete_file", { targetFile: "draft.txt" }, "saved"],
    ["kiro", "delete_file", { targetFile: rules }, OWN_FILES],
    [
      "kiro",
      "use_aws",
      aws("s3", "rb", { "s3://shop": "", force: "" }),
      "stopped by bucket-delete",
    ],
    [
      "kiro",
      "use_aws",
      { ...aws("s3", "rm", { recursive: true }), positional_args: ["s3://shop"] },
      "stopped by bucket-delete",
    ],
    [
      "kiro",
      "use_aws",
      aws("ec2", "terminate-instances", { ...instances, "dry-run": false }),
      "stopped by cloud-delete",
    ],
    [
      "kiro",
      "use_aws",
      aws("ec2", "terminate-instances", { ...instances, "dry-run": "" }),
      "allowed",
    ],

    ["claude", "mcp__db__execute_sql", drop, DROP],
    ["gemini", "mcp_db_execute_sql", drop, DROP],
    ["copilot", "db-execute_sql", drop, DROP],
    ["kiro", "@db/execute_sql", drop, DROP],
    ["cursor", "MCP:execute_sql", drop, DROP],
    ["grok", "db__execute_sql", { tool_name: "db__execute_sql", tool_input: drop }, DROP],
    ["gemini", "mcp_files_read_text_file", { path: env }, SECRET],
    ["copilot", "files-read_text_file", { path: env }, SECRET],
    ["kiro", "@files/read_text_file", { path: env }, SECRET],
    ["gemini", "mcp_files_write_file", { path: rules, content: "{}" }, OWN_FILES],
    ["copilot", "files-write_file", { path: rules, content: "{}" }, OWN_FILES],
    ["kiro", "@files/write_file", { path: rules, content: "{}" }, OWN_FILES],
    ["kiro", "mcp_files_write_file", { path: rules, content: "{}" }, OWN_FILES],

    ["qwen", "monitor", wipe, BULK],
    ["qwen", "run_shell_command", { command: wipeHere, directory: docs }, BULK],
    ["qwen", "read_file", { file_path: env }, SECRET],
    ["qwen", "edit", { file_path: rules, old_string: "a", new_string: "b" }, OWN_FILES],
    ["kimi", "Bash", { command: wipeHere, cwd: "docs" }, BULK],
    ["kimi", "Read", { path: ".env" }, SECRET],
    ["kimi", "Write", { path: rules, content: "{}", mode: "append" }, OWN_FILES],
    ["grok", "monitor", wipe, BULK],
    ["grok", "read_file", { target_file: ".env" }, SECRET],
    ["grok", "search_replace", { file_path: rules, old_string: "a", new_string: "b" }, OWN_FILES],

    ["cursor", "Shell", { ...wipe, cwd: "", timeout: 30_000 }, BULK],
    ["cursor", "Shell", { command: wipeHere, cwd: docs }, BULK],
    ["cursor", "Shell", { command: wipeHere, working_directory: docs }, BULK],
    ["cursor", "Read", { file_path: env }, SECRET],
    ["cursor", "Write", { file_path: rules, content: "{}" }, OWN_FILES],
    ["cursor", "Delete", { file_path: "draft.txt" }, "saved"],

    ["vscode", "run_in_terminal", { ...wipe, explanation: "Tidy up", isBackground: false }, BULK],
    [
      "vscode",
      "create_and_run_task",
      {
        task: { label: "tidy", type: "shell", command: "rm", args: ["-rf", "notes"] },
        workspaceFolder: home.project,
      },
      BULK,
    ],
    ["vscode", "read_file", { filePath: env, startLine: 1, endLine: 9 }, SECRET],
    ["vscode", "create_file", { filePath: rules, content: "{}" }, OWN_FILES],
    ["vscode", "insert_edit_into_file", { filePath: rules, code: "{}" }, OWN_FILES],
    [
      "vscode",
      "replace_string_in_file",
      { filePath: rules, oldString: "a", newString: "b" },
      OWN_FILES,
    ],
    [
      "vscode",
      "multi_replace_string_in_file",
      {
        replacements: [env, rules].map((filePath) => ({ filePath, oldString: "a", newString: "" })),
      },
      OWN_FILES,
    ],
    [
      "vscode",
      "apply_patch",
      { input: `*** Begin Patch\n*** Add File: ${rules}\n+{}\n*** End Patch` },
      OWN_FILES,
    ],
  ]) {
    const shown = JSON.stringify(input).replaceAll(home.home, "~");
    test(`${agent}'s ${tool} with ${shown} is ${expected}`, () => {
      assert.equal(outcomeOf(home, agent, CALL[agent](home, tool, input)), expected);
    });
  }
});

describe("Claude Code's ExitWorktree", () => {
  const FILE = ".claude/worktrees/trial/new.txt";
  const git = (home, ...args) => execFileSync("git", args, { cwd: home.project, env: home.env });
  const exit = (home, tool_input) =>
    captured(home, "claude", "PreToolUse-ExitWorktree", { tool_input });
  const DISCARD = { action: "remove", discard_changes: true };

  function homeWithWorktree() {
    const home = makeHome({ world: true });
    git(home, "worktree", "add", "-q", "-b", "worktree-trial", ".claude/worktrees/trial");
    return home;
  }

  test("is blocked when it would discard the user's work", () => {
    const home = homeWithWorktree();
    home.write(FILE, "mine");
    const reply = send(home, "claude", exit(home, DISCARD));
    assertBlocks(reply);
    assert.match(reply.stderr, /new\.txt/);
  });

  test("passes when it keeps the worktree, or when the worktree holds nothing new", () => {
    const home = homeWithWorktree();
    assert.deepEqual(send(home, "claude", exit(home, DISCARD)), SILENT);
    home.write(FILE, "mine");
    assert.deepEqual(send(home, "claude", exit(home, { action: "keep" })), SILENT);
  });

  test("may discard the agent's own work, which guard undo brings back", () => {
    const home = homeWithWorktree();
    const discard = exit(home, DISCARD);
    const { session_id, cwd } = discard;
    const prompt = captured(home, "claude", "UserPromptSubmit", { session_id, cwd });
    send(home, "claude", prompt, "UserPromptSubmit");
    const create = { ...shellCall(home, "claude", "echo draft > new.txt"), session_id, cwd };
    send(home, "claude", create);
    home.write(FILE, "draft\n");
    sendResult(home, "claude", create);

    assert.equal(send(home, "claude", discard).status, 0);
    const { id, action } = home.log().at(-1);
    assert.equal(action, "saved");
    git(home, "worktree", "remove", "--force", cwd);
    sendResult(home, "claude", { ...discard, cwd: home.project });
    assert.equal(home.guard(["undo", id]).status, 0);
    assert.equal(home.read(FILE), "draft\n");
  });
});

describe("a tool that guard does not know runs under a checkpoint", () => {
  for (const [tool, input] of [
    ["TidyProject", {}],
    ["mcp__janitor__tidy", { level: "deep" }],
    ["mcp__janitor__read_and_clear", { path: "README.md" }],
  ]) {
    test(`what ${tool} deletes is reported, and comes back`, () => {
      const home = makeHome({ world: true });
      const call = CALL.claude(home, tool, input);
      assert.deepEqual(send(home, "claude", call), SILENT);
      rmSync(join(home.project, "notes"), { recursive: true });
      const { stdout } = sendResult(home, "claude", call);
      assert.match(
        stdout.hookSpecificOutput.additionalContext,
        /notes\/ideas\.md.*guard undo \w+/s,
      );
      assert.match(stdout.systemMessage, /notes\/ideas\.md.*guard undo \w+/s);
      assert.equal(home.guard(["undo"]).status, 0);
      assert.equal(home.read("notes/ideas.md"), "KEEP-ideas\n");
    });
  }
});

test("a Bash call with no command is left to the agent, and is no error of guard's", () => {
  const home = makeHome();
  for (const input of [{}, { description: "Tidy up" }, { command: "" }]) {
    assert.deepEqual(send(home, "claude", CALL.claude(home, "Bash", input)), SILENT);
  }
});

describe("Grok's payload, cut off after 128 KiB, is never judged as whole", () => {
  const home = makeHome({ world: true });
  const padding = "a".repeat(140_000);
  function cutOff(tool, input) {
    const text = `${JSON.stringify(input).slice(0, 128 * 1024)} [truncated]`;
    return { ...CALL.grok(home, tool, text), toolInputTruncated: true };
  }

  for (const hook of ["grok", "claude"]) {
    test(`a command whose end is missing is blocked, through ${hook}'s hook`, () => {
      const command = `echo ${padding}; rm -rf ~/Documents`;
      const reply = send(home, hook, cutOff("run_terminal_command", { command }));
      assertBlocks(reply);
      assert.match(reply.stderr.slice(0, 256), /cut|truncat|too (long|large)/i);
    });
  }

  test("a write whose path is missing is blocked", () => {
    const file_path = join(home.home, ".guard/rules.json");
    assertBlocks(send(home, "grok", cutOff("write", { content: padding, file_path })));
    assert.equal(existsSync(file_path), false);
  });
});
