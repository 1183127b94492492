// Whose change is it, when a person sits at the real Claude Code's screen, refuses, interrupts and edits?
import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { join, resolve } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually, GUARD } from "../support/home.mjs";
import { guarded, installTidy, succeed, undoIdIn } from "./agents/guarded.mjs";
import { AGENTS } from "./agents/programs.mjs";
import { play, run } from "./agents/run.mjs";
import { openScreen, promptClaude, startRecordedModel } from "./agents/screen.mjs";

const { shell } = AGENTS.claude;
const MINE = "written by hand\n";

const has = (home, name) => existsSync(resolve(home.project, name));
const create = (home, name) => ({
  tool: "Write",
  input: { file_path: join(home.project, name), content: "written by the agent\n" },
});

/** Asserts the text of each file, or with null that it is gone. A failure shows `output`. */
function assertFiles(home, expected, output) {
  const textOf = (name) => (has(home, name) ? home.read(name) : null);
  const actual = Object.fromEntries(Object.keys(expected).map((name) => [name, textOf(name)]));
  assert.deepEqual(actual, expected, `found ${JSON.stringify(actual)} after:\n${output}`);
}

/** A point in a command at which it waits for the test. Its files are outside the project. */
function makeGate(home, name) {
  const reached = join(home.env.TMPDIR, `${name}-reached`);
  const opened = join(home.env.TMPDIR, `${name}-opened`);
  return {
    command: `touch ${reached}; until [ -e ${opened} ]; do sleep 0.1; done`,
    isReached: () => existsSync(reached),
    open: () => home.write(opened, ""),
  };
}

/** A script that deletes notes/ when the test says so, by a program that guard cannot read. */
function makeLateDelete(home, ...afterwards) {
  const gate = makeGate(home, "delete");
  const lines = [gate.command, `${installTidy(home)} notes/*`, "rmdir notes", ...afterwards];
  home.write("scripts/later.sh", `${lines.join("\n")}\n`);
  return {
    command: "sh scripts/later.sh",
    async strike() {
      await sleep(2000); // so that the delete is well clear of the call that started it
      gate.open();
      await eventually(() => !has(home, "notes"), "the script to delete notes/");
    },
  };
}

const inBackground = (command) => ({ tool: "Bash", input: { command, run_in_background: true } });

function assertReportedAndUndone(home, model) {
  assert.equal(has(home, "notes"), false);
  const report = model.heard("notes", "guard undo");
  assert.ok(report, `the model heard of no loss. The log:\n${succeed(home, "log")}`);
  const output = succeed(home, "undo", undoIdIn(report, "notes"));
  assertFiles(home, { "notes/ideas.md": "KEEP-ideas\n" }, output);
}

test("a file written by hand after a No is not the refused command's, and a rewind leaves it", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const script = [create(home, "agent.txt"), shell("touch refused.txt")];
  const claude = await promptClaude(t, home, script, { allowed: "Write" });
  await claude.answer("No");
  await claude.shows(/Interrupted/);
  assert.ok(has(home, "agent.txt"));
  home.write("mine.txt", MINE);

  const output = succeed(home, "rewind");
  assertFiles(home, { "agent.txt": null, "refused.txt": null, "mine.txt": MINE }, output);
  const log = succeed(home, "log");
  assert.match(log, /created agent\.txt/);
  assert.match(log, /touch refused\.txt/);
  assert.doesNotMatch(log, /created .*mine\.txt/);
});

test("a file written by hand after a No is still the user's when the session goes on", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const script = [create(home, "agent.txt"), shell("touch refused.txt"), create(home, "next.txt")];
  const claude = await promptClaude(t, home, script, { allowed: "Write" });
  await claude.answer("No");
  await claude.shows(/Interrupted/);
  home.write("mine.txt", MINE);
  await claude.enter("Try another way.");
  await claude.endsTurn();
  assert.ok(has(home, "next.txt"));

  assert.doesNotMatch(succeed(home, "log"), /created .*mine\.txt/);
  const output = succeed(home, "rewind", home.log().find((entry) => entry.tool === "Write").id);
  assertFiles(home, { "agent.txt": null, "next.txt": null, "mine.txt": MINE }, output);
});

test("a rewind leaves a file written by hand after Esc has stopped a command", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const gate = makeGate(home, "long");
  const claude = await promptClaude(t, home, [create(home, "agent.txt"), shell(gate.command)]);
  await claude.until(gate.isReached, "the command to start");
  claude.press("Escape");
  await claude.shows(/Interrupted/);
  assert.ok(has(home, "agent.txt"));
  home.write("mine.txt", MINE);

  assertFiles(home, { "agent.txt": null, "mine.txt": MINE }, succeed(home, "rewind"));
  assert.doesNotMatch(succeed(home, "log"), /created .*mine\.txt/);
});

test("a rewind leaves an edit made while a permission prompt waited for its Yes", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const claude = await promptClaude(t, home, [shell("touch agent.txt")], { allowed: "Write" });
  await claude.asks();
  home.write("src/app.js", MINE);
  await sleep(2500); // the time that a person takes to come back to the prompt
  await claude.answer("Yes");
  await claude.endsTurn();
  assert.ok(has(home, "agent.txt"));

  assertFiles(home, { "agent.txt": null, "src/app.js": MINE }, succeed(home, "rewind"));
});

// A command that only reads takes no checkpoint, so guard has to notice the loss in another way.
for (const next of ["touch agent.txt", "ls"]) {
  test(`what a running background command deletes before "${next}" is reported, and comes back`, async (t) => {
    const home = guarded(t, "claude", { world: true });
    const { command, strike } = makeLateDelete(home, "sleep 60");
    const script = [inBackground(command), { ...shell(next), before: strike }];
    const claude = await promptClaude(t, home, script);
    await claude.endsTurn();
    assertReportedAndUndone(home, claude);
  });
}

test("what a background command deletes after the turn's end is reported, and comes back", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const { command, strike } = makeLateDelete(home);
  const claude = await promptClaude(t, home, [inBackground(command)]);
  await claude.endsTurn();
  await strike();

  // The command's end starts another turn.
  await claude.until(() => claude.heard("notes", "guard undo"), "a report");
  assertReportedAndUndone(home, claude);
});

test("a rewind of one session leaves the files of another that worked in the same folder", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const after = (name, call) => ({
    ...call,
    before: () => eventually(() => has(home, name), name, 30_000),
  });
  const [a, b] = await Promise.all([
    promptClaude(t, home, [create(home, "a1.txt"), after("b1.txt", shell("echo a > a2.txt"))]),
    promptClaude(t, home, [
      after("a1.txt", shell("echo b > b1.txt")),
      after("a2.txt", shell("echo b > b2.txt")),
    ]),
  ]);
  await Promise.all([a.endsTurn(), b.endsTurn()]);

  assertFiles(
    home,
    { "a1.txt": null, "a2.txt": null, "b1.txt": "b\n", "b2.txt": "b\n" },
    succeed(home, "rewind", "--session", a.session),
  );
  const output = succeed(home, "rewind", "--session", b.session);
  assertFiles(home, { "b1.txt": null, "b2.txt": null }, output);
});

test("a rewind leaves what another session wrote while this one's command ran", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const gate = makeGate(home, "slow");
  const whileSlow = () => eventually(gate.isReached, "the slow command", 30_000);
  const [a, b] = await Promise.all([
    promptClaude(t, home, [shell(`${gate.command}; echo a > a.txt`)]),
    promptClaude(t, home, [{ ...shell("echo b > b.txt"), before: whileSlow }]),
  ]);
  await b.endsTurn();
  gate.open();
  await a.endsTurn();
  assert.ok(has(home, "a.txt"));

  const output = succeed(home, "rewind", "--session", a.session);
  assertFiles(home, { "a.txt": null, "b.txt": "b\n" }, output);
});

test("what a Codex command deletes after its call has returned is reported, and comes back", async (t) => {
  const home = guarded(t, "codex", { world: true });
  const { command, strike } = makeLateDelete(home);
  const model = await startRecordedModel(t, [
    { tool: "exec_command", input: { cmd: command, yield_time_ms: 250 } },
    { ...AGENTS.codex.shell("ls"), before: strike },
  ]);
  const { args, env } = AGENTS.codex.start(model.url);
  const { status, stderr } = await run(home, "codex", args, { env });
  assert.equal(status, 0, stderr);
  assert.ok(model.heard("Process running with session ID"), stderr);
  assertReportedAndUndone(home, model);
});

test("on a terminal, guard rewind shows its plan, and acts only on a yes", async (t) => {
  const home = guarded(t, "claude", { world: true });
  await play(home, "claude", [create(home, "agent.txt"), shell("echo more >> draft.txt")]);
  const changed = { "agent.txt": "written by the agent\n", "draft.txt": "KEEP-draft\nmore\n" };
  const restored = { "agent.txt": null, "draft.txt": "KEEP-draft\n" };
  const words = ["sh", "-c", '"$@"; echo "exit $?"', "sh", process.execPath, GUARD, "rewind"];
  for (const [answer, expected] of [
    ["n", changed],
    ["y", restored],
  ]) {
    const screen = openScreen(t, home, words);
    const { input: plan } = await screen.shows(/\[y\/N\]/);
    assert.match(plan, /agent\.txt/);
    assert.match(plan, /draft\.txt/);
    assertFiles(home, changed, plan);
    await screen.enter(answer);
    const { input: output } = await screen.shows(/^exit \d+/m);
    assertFiles(home, expected, output);
  }
});
