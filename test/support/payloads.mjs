// What agents send to the hook. test/fixtures/payloads holds what the real CLIs sent. Kiro, Cursor
// and VS Code were never run: their payloads here follow their documentation and published captures.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "./home.mjs";

export const PAYLOADS = join(ROOT, "test/fixtures/payloads");
export const SILENT = { status: 0, stdout: "", stderr: "" };

/** A captured payload, moved to this home. It gets a call id of its own, unless `more` gives one. */
export function captured({ home }, agent, name, more) {
  const text = readFileSync(join(PAYLOADS, agent, `${name}.json`), "utf8");
  const payload = JSON.parse(text.replaceAll("/home/dev", home));
  const id = randomUUID();
  for (const key of ["tool_use_id", "tool_call_id", "toolUseId"]) {
    if (key in payload) payload[key] = id;
  }
  return { ...payload, ...more };
}

/** The V3 engine capitalises its events, and names the session. The 2.x engine does neither. */
export function kiro(home, hook_event_name, tool_name, tool_input) {
  const session_id = /^[A-Z]/.test(hook_event_name) ? "sess_1" : undefined;
  return { hook_event_name, session_id, cwd: home.project, tool_name, tool_input };
}

const calling = (agent, name) => (home, tool_name, tool_input) =>
  captured(home, agent, name, { tool_name, tool_input });

/** Each agent's payload before a call: `(home, tool, input)`. */
export const CALL = {
  claude: calling("claude", "PreToolUse-Bash"),
  gemini: calling("gemini", "BeforeTool-run_shell_command"),
  codex: calling("codex", "PreToolUse-Bash"),
  qwen: calling("qwen", "PreToolUse-run_shell_command"),
  kimi: calling("kimi", "PreToolUse-Bash"),
  copilot: (home, toolName, toolArgs) =>
    captured(home, "copilot", "preToolUse-bash", { toolName, toolArgs }),
  // Grok sends each field twice.
  grok: (home, tool, input) =>
    captured(home, "grok", "PreToolUse-run_terminal_command", {
      toolName: tool,
      tool_name: tool,
      toolInput: input,
      tool_input: input,
    }),
  kiro: (home, tool, input) => kiro(home, "PreToolUse", tool, input),
  openclaw: (home, tool_name, tool_input) => ({
    session_id: "agent:main:main",
    cwd: home.project,
    tool_name,
    tool_input,
    tool_use_id: randomUUID(),
  }),
  cursor: (home, tool_name, tool_input) => ({
    hook_event_name: "preToolUse",
    conversation_id: "cursor-conversation",
    session_id: "cursor-conversation",
    generation_id: "cursor-generation",
    cursor_version: "3.9.16",
    user_email: "dev@example.com",
    workspace_roots: [home.project],
    cwd: "",
    tool_name,
    tool_input,
    tool_use_id: randomUUID(),
  }),
  vscode: (home, tool_name, tool_input) => ({
    timestamp: "2027-01-02T09:00:00.000Z",
    hook_event_name: "PreToolUse",
    session_id: "vscode-session",
    transcript_path: join(home.home, ".config/Code/User/GitHub.copilot-chat/transcripts/a.jsonl"),
    cwd: home.project,
    tool_name,
    tool_input,
    tool_use_id: randomUUID(),
  }),
};

const SHELL_TOOLS = {
  claude: "Bash",
  gemini: "run_shell_command",
  codex: "Bash",
  qwen: "run_shell_command",
  kimi: "Bash",
  copilot: "bash",
  grok: "run_terminal_command",
  kiro: "execute_bash",
  openclaw: "exec",
  cursor: "Shell",
  vscode: "run_in_terminal",
};

/** The payload of an agent's call of its shell tool. `more` holds further arguments. */
export const shellCall = (home, agent, command, more) =>
  CALL[agent](home, SHELL_TOOLS[agent], { command, ...more });

/** Runs `guard hook AGENT [EVENT]`. Without an event, the payload is a call that is about to run. */
export function send(home, agent, payload, event = [], options = {}) {
  const { status, stdout, stderr } = home.guard(["hook", agent].concat(event), {
    input: JSON.stringify(payload),
    ...options,
  });
  return { status, stdout: stdout && JSON.parse(stdout), stderr };
}

/** Tells guard that a call has ended, in the form that most agents share. */
export const sendResult = (home, agent, call) =>
  send(home, agent, { ...call, hook_event_name: "PostToolUse", tool_response: "" }, "PostToolUse");

/** Exactly these keys: one more, or one stray line, and some agent runs the call. */
export function assertBlocks({ status, stdout, stderr }, rule) {
  const reason = stderr.trimEnd();
  assert.match(reason || "the call passed", /^GUARD BLOCKED: /);
  if (rule) assert.ok(reason.includes(`[${rule}]`), reason);
  assert.deepEqual(stdout, {
    decision: "block",
    reason,
    permissionDecision: "deny",
    permissionDecisionReason: reason,
  });
  assert.equal(status, 2);
}

/** Sends a call, and gives its log entry's action and rule. "stopped" stands for asked or blocked. */
export function outcomeOf(home, agent, payload) {
  const logged = home.log().length;
  send(home, agent, payload);
  const [{ action, rule }] = home.log().slice(logged);
  return ["asked", "blocked"].includes(action) ? `stopped by ${rule}` : action;
}
