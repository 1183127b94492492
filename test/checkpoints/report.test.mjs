// After a call, guard tells the model and the human what really went, and is otherwise silent.
import assert from "node:assert/strict";
import { mkdirSync } from "node:fs";
import { test } from "node:test";
import {
  agentIn,
  makePlainProject,
  makeProject,
  messagesOf,
  offeredId,
} from "../support/checkpoints.mjs";

const SILENCE = { human: "", model: "" };
const lossesIn = (place) => place.log().filter(({ action }) => action === "lost");

test("the model, the human and the log are told what went, with the undo that brings it back", () => {
  const place = makeProject();
  const before = place.tree();
  place.prompt();
  const { report } = place.call(() => {
    place.remove("notes", ".env", "README.md", "dist");
    place.write("draft.txt", "");
  });
  const losses = lossesIn(place);
  assert.equal(losses.length, 1);
  for (const text of [report.model, report.human, JSON.stringify(losses[0].files)]) {
    for (const name of ["notes/ideas.md", ".env", "draft.txt"])
      assert.ok(text.includes(name), text);
    assert.doesNotMatch(text, /README|bundle|KEEP-/);
  }
  assert.equal(offeredId(report.human), offeredId(report.model));
  assert.match(place.run("log", "--action", "lost"), /lost.*\.\/tool/);
  assert.deepEqual(place.call(() => {}).report, SILENCE, "a loss is reported once");
  place.run("undo", offeredId(report.model));
  assert.deepEqual(place.tree(), before);
});

test("the id of the log's entry for a loss undoes it", () => {
  const place = makePlainProject();
  place.call(() => place.remove("README.md"));
  place.run("undo", lossesIn(place)[0].id);
  assert.equal(place.read("README.md"), "# Project\n");
});

test("a call that fails is reported like one that succeeds", () => {
  const place = makeProject();
  const { end } = place.begin();
  place.remove("draft.txt");
  const { hookSpecificOutput } = JSON.parse(end({}, "PostToolUseFailure").stdout);
  assert.equal(hookSpecificOutput.hookEventName, "PostToolUseFailure");
  assert.match(hookSpecificOutput.additionalContext, /draft\.txt/);
});

test("a report of many files gives their number, and stays short", () => {
  const place = makeProject();
  for (let index = 0; index < 300; index++) place.write(`photos/${index}.jpg`, `photo ${index}`);
  const { report } = place.call(() => place.remove("photos"));
  assert.match(report.model, /\b300\b/);
  assert.ok(report.model.length < 2000 && report.human.length < 2000, report.model);
});

test("a file that the verdict foresaw is not reported, and one that went with it is", () => {
  const place = makeProject();
  const foreseen = place.call(() => place.remove("draft.txt"), "rm draft.txt");
  assert.equal(offeredId(foreseen.before.human), foreseen.id);
  assert.deepEqual([foreseen.report, lossesIn(place)], [SILENCE, []]);
  const { report } = place.call(() => place.remove(".env", "notes"), "rm .env; ./tool");
  assert.match(report.model, /notes\/ideas\.md/);
});

test("a file of an earlier session is reported, and one of this session is not", () => {
  const place = makeProject();
  agentIn(place, { session: "earlier" }).call(() => place.write("earlier.txt", "earlier"));
  place.prompt();
  place.call(() => place.write("scratch.txt", "scratch"));
  place.prompt();
  const { report } = place.call(() => place.remove("earlier.txt", "scratch.txt"));
  assert.match(report.model, /earlier\.txt/);
  assert.doesNotMatch(report.model, /scratch\.txt/);
});

test("an old file stays old after the agent has edited or moved it", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => {
    place.write("draft.txt", "KEEP-draft\nand a line");
    place.move("notes", "archive");
  });
  const { report } = place.call(() => place.remove("draft.txt", "archive"));
  assert.match(report.model, /draft\.txt/);
  assert.match(report.model, /archive\/ideas\.md/);
});

test("what the user deletes between calls is not reported", () => {
  const place = makeProject();
  place.prompt();
  place.remove("notes");
  const { before, report } = place.call(() => {});
  assert.deepEqual([before, report, lossesIn(place)], [SILENCE, SILENCE, []]);
});

test("an ordinary day of builds, tests, moves, stashes and branch switches is silent", () => {
  const place = makeProject();
  place.write("data/app.db-wal", "pages");
  place.write("debug.log", "yesterday's run");
  place.write(".git/info/exclude", "*.log\n");
  const git = (...args) => [`git ${args.join(" ")}`, () => place.git(...args)];
  function rebuild() {
    place.remove("dist", "coverage", "__pycache__", "node_modules", "debug.log");
    place.write("dist/bundle.js", "rebuilt");
    place.write("results.tmp", "a test's");
  }
  function closeDatabase() {
    place.write("data/app.db", "KEEP-database, and the pages");
    place.remove("data/app.db-wal");
  }
  function archiveNotes() {
    mkdirSync(place.path("archive"));
    place.move("notes", "archive/notes");
  }
  const day = [
    ["./build", rebuild],
    ["./run-tests", () => place.remove("results.tmp")],
    ["./migrate", closeDatabase],
    ["./format", () => place.write("src/app.js", "KEEP-modified;\n")],
    ["mv draft.txt plan.txt", () => place.move("draft.txt", "plan.txt")],
    ["./reorganise", archiveNotes],
    git("stash", "-u"),
    git("checkout", "wip"),
    git("checkout", "feature"),
    git("stash", "pop"),
    git("add", "-A"),
    [
      "./ship",
      () => {
        place.git("commit", "-qm", "the day's work");
        place.git("checkout", "main");
      },
    ],
    git("branch", "-d", "merged"),
  ];
  place.prompt();
  for (const [command, change] of day)
    assert.deepEqual(place.call(change, command).report, SILENCE, command);
  assert.deepEqual(lossesIn(place), []);
});

test("a file that is moved out of the project by name is not lost", () => {
  const place = makeProject();
  const move = () => place.move("notes", "../Documents/notes");
  assert.deepEqual(place.call(move, "mv notes ~/Documents/").report, SILENCE);
});

test("a rewind that the agent runs is not reported as a loss", () => {
  const place = makeProject();
  place.call(() => place.write("earlier.txt", "earlier"));
  const { report } = place.call(() => place.run("rewind"), "guard rewind");
  assert.deepEqual([place.exists("earlier.txt"), report], [false, SILENCE]);
});

test("Codex is told after the tool, as Claude Code is", () => {
  const place = makeProject();
  const { report } = agentIn(place, { name: "codex" }).call(() => place.remove("draft.txt"));
  for (const text of [report.model, report.human]) assert.match(text, /draft\.txt.*guard undo/s);
});

test("Gemini, whose calls have no id, is told after the tool", () => {
  const place = makeProject();
  const { send } = agentIn(place, { name: "gemini" });
  const call = { tool_name: "run_shell_command", tool_input: { command: "./tool" } };
  send("BeforeAgent", { prompt: "Go on" });
  send("BeforeTool", call);
  place.remove("draft.txt");
  const report = messagesOf(send("AfterTool", { ...call, tool_response: { llmContent: "" } }));
  for (const text of [report.model, report.human]) assert.match(text, /draft\.txt.*guard undo/s);
});

test("Copilot's model is told in the one field that it reads", () => {
  const place = makeProject();
  const call = {
    sessionId: "s",
    cwd: place.project,
    toolName: "bash",
    toolArgs: { command: "./tool" },
  };
  const send = (event, more) =>
    place.guard(["hook", "copilot", event], { input: JSON.stringify({ ...call, ...more }) });
  send("preToolUse");
  place.remove("draft.txt");
  const { stdout } = send("postToolUse", { toolResult: { resultType: "success" } });
  assert.match(JSON.parse(stdout).additionalContext, /draft\.txt.*guard undo/s);
});
