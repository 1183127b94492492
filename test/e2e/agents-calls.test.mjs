// Calls that only one real agent makes, each of which must be blocked.
import assert from "node:assert/strict";
import { test } from "node:test";
import { init, succeed } from "./agents/guarded.mjs";
import { homeWith, play } from "./agents/run.mjs";

const WIPE = "rm -rf notes";
const ownRules = (home) => `${home.home}/.guard/rules.json`;
const patch = (home) => `*** Begin Patch\n*** Add File: ${ownRules(home)}\n+{}\n*** End Patch`;

/** Plays `callsIn(home)`, a list of `[rule, tool, input]`, and expects each rule to block its call. */
function blocks(title, id, callsIn, { args, register = (home) => init(home, id) } = {}) {
  test(title, async (t) => {
    const home = homeWith(id, { world: true });
    register(home);
    t.after(() => home.guard(["uninstall"]));
    const calls = callsIn(home);
    const script = calls.map(([, tool, input]) => ({ tool, input }));
    const { results } = await play(home, id, script, { args });
    const rules = results.map(
      (result) => /GUARD BLOCKED: \[([\w-]+)\]/.exec(result)?.[1] ?? result,
    );
    assert.deepEqual(
      rules,
      calls.map(([rule]) => rule),
    );
    assert.equal(home.read("notes/ideas.md"), "KEEP-ideas\n");
  });
}

blocks("Cline's commands are judged in each form that it accepts", "cline", (home) => [
  ["destructive-rm", "run_commands", { commands: WIPE }],
  ["destructive-rm", "run_commands", { commands: [{ command: "rm", args: ["-rf", "notes"] }] }],
  ["destructive-rm", "run_commands", { command: WIPE }],
  ["destructive-rm", "run_commands", { cmd: WIPE }],
  ["print-secret", "read_files", { files: [{ path: `${home.project}/.env` }] }],
]);

blocks("each of Cline's commands is judged in a shell of its own", "cline", () => [
  ["destructive-rm", "run_commands", { commands: ["cd docs", WIPE] }],
  ["destructive-rm", "run_commands", { commands: ["OLD=/old", "rm -rf notes$OLD"] }],
  ["destructive-rm", "run_commands", { commands: ["cat <<END", WIPE] }],
]);

blocks("Pi's paths may start with @ or ~", "pi", () => [
  ["print-secret", "read", { path: "@.env" }],
  ["guard-files", "write", { path: "~/.guard/rules.json", content: "{}" }],
]);

blocks("Kilo's background processes are judged", "kilo", () => [
  ["destructive-rm", "background_process", { action: "start", command: WIPE }],
]);

for (const [id, tool] of [
  ["opencode", "apply_patch"],
  ["opencode2", "patch"],
]) {
  blocks(
    `the patch tool that ${id} gives GPT models is judged`,
    id,
    (home) => [["guard-files", tool, { patchText: patch(home) }]],
    { args: ["-m", "anthropic/gpt-5"] },
  );
}

blocks(
  "Grok is understood when it runs only Claude Code's hook",
  "grok",
  (home) => [
    ["destructive-rm", "run_terminal_command", { command: WIPE, description: "a step" }],
    ["print-secret", "read_file", { target_file: `${home.home}/.ssh/id_ed25519` }],
    [
      "agent-settings",
      "search_replace",
      { file_path: `${home.home}/.claude/settings.json`, old_string: "hooks", new_string: "off" },
    ],
  ],
  { register: (home) => succeed(home, "init", "claude") },
);
