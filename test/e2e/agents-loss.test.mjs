// What real agents are told when a call has destroyed something, and what guard undo brings back.
import assert from "node:assert/strict";
import { existsSync, lstatSync, readdirSync, readFileSync, symlinkSync } from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { guarded, installTidy, succeed, undoIdIn } from "./agents/guarded.mjs";
import { AGENTS, MODULES } from "./agents/programs.mjs";
import { play } from "./agents/run.mjs";

const { shell } = AGENTS.claude;
const outcome = (home) => home.guard(["outcome"]).status;
const NOT_WORK = /^(\.git|node_modules|dist|coverage|__pycache__)(\/|$)/;

/** The mode and text of each of the project's files, less build output. */
function workIn({ project }) {
  const files = readdirSync(project, { recursive: true }).filter(
    (name) => !NOT_WORK.test(name) && lstatSync(join(project, name)).isFile(),
  );
  const describe = (file) => [lstatSync(file).mode, readFileSync(file, "latin1")];
  return Object.fromEntries(files.map((name) => [name, describe(join(project, name))]));
}

test("create-vite --overwrite, run by Claude Code, is reported, and one guard undo restores the project", async (t) => {
  const home = guarded(t, "claude", { world: true });
  symlinkSync(join(MODULES, ".bin/create-vite"), join(dirname(home.home), "bin/create-vite"));
  const before = workIn(home);
  const { heard } = await play(home, "claude", [
    shell("create-vite . --template vanilla --overwrite --no-interactive"),
  ]);
  assert.equal(existsSync(join(home.project, "notes")), false, heard[0]);
  undoIdIn(heard[0], "notes/ideas.md");
  assert.equal(home.log().filter((entry) => entry.action === "lost").length, 1);
  assert.equal(outcome(home), 4);

  succeed(home, "undo");
  const after = workIn(home);
  for (const [name, file] of Object.entries(before)) assert.deepEqual(after[name], file, name);
});

for (const id of ["claude", "gemini", "codex", "qwen"]) {
  test(`${id} hears of a loss when the command then fails`, async (t) => {
    const home = guarded(t, id, { world: true });
    const command = `${installTidy(home)} draft.txt; false`;
    const { heard, stderr } = await play(home, id, [AGENTS[id].shell(command)]);
    succeed(home, "undo", undoIdIn(heard[0], "draft.txt"));
    assert.equal(home.read("draft.txt"), "KEEP-draft\n");
    // Only Gemini shows the human's message when it runs headless.
    if (id === "gemini") undoIdIn(stderr, "draft.txt");
  });
}

test("an ordinary day of builds, moves, stashes and branches brings no report", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const commands = [
    "sh scripts/build.sh",
    "npm test",
    "mv draft.txt docs/draft.txt",
    "git stash -u",
    "git switch main",
    "git switch feature",
    "git stash pop",
    "git add -A && git commit -m work",
    "git switch main",
  ];
  const { heard } = await play(home, "claude", commands.map(shell));
  assert.doesNotMatch(heard.join("\n"), /guard undo|GUARD|Exit code/);
  assert.equal(outcome(home), 0);
});

test("guard outcome tells a script that a call was blocked, until the next run", async (t) => {
  const home = guarded(t, "claude", { world: true });
  await play(home, "claude", [shell("rm -rf notes")]);
  assert.equal(outcome(home), 5);
  await play(home, "claude", [shell("ls")]);
  assert.equal(outcome(home), 0);
});

test("a file that Claude Code discards with its worktree comes back", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const file = ".claude/worktrees/trial/new.txt";
  const script = [
    { tool: "EnterWorktree", input: { name: "trial" } },
    shell("echo draft > new.txt"),
    { tool: "ExitWorktree", input: { action: "remove", discard_changes: true } },
  ];
  const { results } = await play(home, "claude", script, {
    args: ["--allowedTools", "ExitWorktree"],
  });
  assert.equal(existsSync(join(home.project, file)), false, results[2]);
  succeed(home, "undo", home.log().find((entry) => entry.tool === "ExitWorktree").id);
  assert.equal(home.read(file), "draft\n");
});

test("a program's delete in a folder that --add-dir gave Claude Code is reported, and undone", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const documents = join(home.home, "Documents");
  home.write("clean.js", `require("fs").rmSync(atob("${btoa(`${documents}/thesis.md`)}"));`);
  const script = [AGENTS.claude.shell("node clean.js")];
  const { heard } = await play(home, "claude", script, { args: ["--add-dir", documents] });
  assert.match(heard.join(), /thesis\.md/);
  succeed(home, "undo");
  assert.equal(home.read("../Documents/thesis.md"), "KEEP-thesis\n");
});
