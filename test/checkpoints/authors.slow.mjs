// Whose change is it? Only what is surely the agent's is taken back unasked.
import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { agentIn, makeProject, messagesOf, offeredId } from "../support/checkpoints.mjs";

const SILENCE = { human: "", model: "" };
const DOUBT = /cannot tell whether/;

function twoSessions() {
  const place = makeProject();
  const [a, b] = ["session-a", "session-b"].map((session) => agentIn(place, { session }));
  a.prompt("Work on A");
  b.prompt("Work on B");
  return { place, a, b };
}

const writeTool = (place, name) => ({
  tool_name: "Write",
  tool_input: { file_path: place.path(name), content: "new" },
});

for (const [kind, callIn] of [
  ["command", () => "./tool"],
  ["Write", (place) => writeTool(place, "mine/by-hand.txt")],
]) {
  test(`what the user writes after refusing a ${kind} stays, and is not the agent's own`, () => {
    const place = makeProject();
    place.prompt();
    place.call(() => place.write("README.md", "the agent's"));
    place.begin(callIn(place));
    place.write("mine/by-hand.txt", "the user's");
    assert.match(place.run("rewind"), /left .*by-hand\.txt.* alone, since guard cannot tell/);
    assert.deepEqual(["mine/by-hand.txt", "README.md"].map(place.read), [
      "the user's",
      "# Project\n",
    ]);
    assert.doesNotMatch(place.run("log"), /created/);
    place.prompt();
    assert.equal(place.begin("rm -rf mine").action, "blocked");
  });
}

test("a loss after an interrupt is reported as a doubt, and undo brings back only that", () => {
  const place = makeProject();
  place.prompt();
  const { id } = place.begin();
  place.remove("notes");
  place.write("draft.txt", "KEEP-draft\nand the user's line\n");
  const { human, model } = messagesOf(place.prompt());
  for (const text of [human, model]) assert.match(text, /notes\/ideas\.md.*cannot tell whether/);
  assert.match(model, /Ask the user/);
  assert.doesNotMatch(human, /Ask the user/);
  assert.equal(offeredId(model), id);
  place.run("rewind");
  assert.equal(place.exists("notes"), false);
  place.run("undo", id);
  assert.equal(place.read("notes/ideas.md"), "KEEP-ideas\n");
  assert.match(place.read("draft.txt"), /the user's line/);
});

test("rewind does not go past a last turn whose changes are all in doubt, and --all takes them", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write("good.txt", "good work"));
  const before = place.tree();
  place.prompt();
  place.begin();
  place.remove("notes");
  assert.match(place.run("rewind"), /--all/);
  assert.ok(place.exists("good.txt"));
  place.run("rewind", "--all");
  assert.deepEqual(place.tree(), before);
});

test("what the user changes while a permission prompt waits is the user's", async () => {
  const place = makeProject();
  place.prompt();
  const { end } = place.begin();
  place.write("draft.txt", "the user's");
  place.remove("notes/ideas.md");
  await sleep(1300);
  const started = Date.now();
  place.write("README.md", "the agent's");
  assert.deepEqual(
    messagesOf(end({}, "PostToolUse", { duration_ms: Date.now() - started + 200 })),
    SILENCE,
  );
  place.run("rewind");
  assert.deepEqual(["draft.txt", "README.md"].map(place.read), ["the user's", "# Project\n"]);
  assert.equal(place.exists("notes/ideas.md"), false);
});

test("a folder of old files that a call moves after a wait is the call's all the same", async () => {
  const place = makeProject();
  const before = place.tree();
  place.prompt();
  await sleep(400);
  const { end } = place.begin();
  await sleep(1300);
  place.move("notes", "archive");
  end({}, "PostToolUse", { duration_ms: 200 });
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});

test("what the user changes while a subagent only reads is the user's", () => {
  const place = makeProject();
  place.prompt();
  const { end } = place.begin({ tool_name: "Agent", tool_input: { prompt: "Look around" } });
  place.write("draft.txt", "the user's");
  place.remove("notes");
  place.call(() => place.write("README.md", "the subagent's"), {
    tool_input: { command: "./tool" },
    agent_id: "sub",
  });
  assert.deepEqual(messagesOf(end()), SILENCE);
  place.run("rewind");
  assert.deepEqual(["draft.txt", "README.md"].map(place.read), ["the user's", "# Project\n"]);
  assert.equal(place.exists("notes"), false);
});

test("a subagent with a session of its own works for the turn of its agent", () => {
  const place = makeProject();
  const before = place.tree();
  place.prompt();
  place.call(() => place.write("one.txt", "the agent's"));
  const call = { tool_input: { command: "./tool" }, agent_id: "sub" };
  agentIn(place, { session: "child" }).call(() => place.write("two.txt", "the subagent's"), call);
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});

test("rewinding one session leaves the other's files, and says so", () => {
  const { place, a, b } = twoSessions();
  const { id } = a.call(() => place.write("a.txt", "A's"));
  b.call(() => place.write("b.txt", "B's"));
  a.call(() => place.write("README.md", "A's"));
  assert.match(place.run("rewind", id), /left b\.txt alone, since another session/);
  assert.deepEqual(["a.txt", "b.txt"].map(place.exists), [false, true]);
  assert.equal(place.read("README.md"), "# Project\n");
  place.attempt("rewind");
  assert.ok(place.exists("b.txt"), "a second rewind keeps to the same session");
  place.run("rewind", "--session", "session-b");
  assert.equal(place.exists("b.txt"), false);
});

test("a file that both sessions wrote goes back only as far as the other's version", () => {
  const { place, a, b } = twoSessions();
  for (const [agent, text] of [
    [a, "A's first"],
    [b, "B's"],
    [a, "A's second"],
  ])
    agent.call(() => place.write("draft.txt", text));
  place.run("rewind");
  assert.equal(place.read("draft.txt"), "B's");
});

for (const command of ["rewind", "undo"]) {
  test(`an agent that has changed nothing cannot ${command} another's work`, () => {
    const { place, a, b } = twoSessions();
    a.call(() => place.write("draft.txt", "A's"));
    b.call(() => assert.match(place.attempt(command).text, /nothing to/), `guard ${command}`);
    assert.equal(place.read("draft.txt"), "A's");
  });
}

test("an agent needs the user's leave to rewind other sessions", () => {
  const place = makeProject();
  for (const flags of ["--all", "--session other", "--session=other 2h"])
    assert.equal(place.begin(`guard rewind ${flags}`).action, "asked", flags);
  assert.equal(place.begin("guard rewind --all --dry-run").action, "allowed");
});

for (const first of ["A", "B"]) {
  test(`a loss while both sessions run is a doubt to both, when ${first} ends first`, () => {
    const { place, a, b } = twoSessions();
    const calls = { A: a.begin("npm test"), B: b.begin("./clean-up") };
    place.remove("notes");
    const reports = [first, first === "A" ? "B" : "A"].map((name) => messagesOf(calls[name].end()));
    for (const { model } of reports) assert.match(model, /notes\/ideas\.md/);
    for (const { model } of reports) assert.match(model, DOUBT);
    place.attempt("rewind", "--session", "session-a");
    assert.equal(place.exists("notes"), false);
    place.run("undo", calls.B.id);
    assert.ok(place.exists("notes/ideas.md"));
  });
}

test("of eight sessions at work, the one whose command names a file hears that it lost it", () => {
  const place = makeProject();
  const names = Array.from({ length: 8 }, (_, index) => `notes/${index}.md`);
  for (const name of names) place.write(name, name);
  const calls = names.map((name) => agentIn(place, { session: name }).begin(`./tidy ${name}`));
  place.remove(...names);
  for (const [index, { end }] of calls.entries())
    assert.match(
      messagesOf(end()).model,
      new RegExp(`This call destroyed 1 item.*"${names[index]}"`),
    );
});

test("a file tool's change is its own, whatever else runs", () => {
  const { place, a, b } = twoSessions();
  const { id, end } = a.begin("npm test");
  b.call(() => place.write("b.txt", "B's"), writeTool(place, "b.txt"));
  place.write("report.txt", "A's");
  end();
  place.run("rewind", id);
  assert.deepEqual(["report.txt", "b.txt"].map(place.exists), [false, true]);
});

test("what a session does in a worktree inside the project is not taken for another's work", () => {
  const place = makeProject();
  place.git("worktree", "add", "-q", "trees/try");
  const b = agentIn(place, { session: "other", cwd: place.path("trees/try") });
  place.prompt();
  const { id, end } = place.begin("npm test");
  b.call(() => {
    place.write("trees/try/new.js", "B's");
    place.git("-C", "trees/try", "add", "new.js");
    place.git("-C", "trees/try", "commit", "-qm", "B's");
  });
  place.write("report.txt", "A's");
  end();
  const state = () => ["log", "status"].map((verb) => place.git("-C", "trees/try", verb));
  const before = state();
  place.run("rewind", id);
  assert.deepEqual(["report.txt", "trees/try/new.js"].map(place.exists), [false, true]);
  assert.deepEqual(state(), before);
});

for (const quick of ["ls", "./quick"]) {
  test(`without ids, the result of ${quick} does not close the slower call beside it`, () => {
    const place = makeProject();
    const begin = (command) =>
      place.send("PreToolUse", { tool_name: "Bash", tool_input: { command } });
    const end = () =>
      messagesOf(place.send("PostToolUse", { tool_name: "Bash", tool_response: "" }));
    begin(quick);
    begin("./slow");
    assert.deepEqual(end(), SILENCE);
    place.remove("draft.txt");
    place.run("undo", offeredId(end().model));
    assert.equal(place.read("draft.txt"), "KEEP-draft\n");
  });
}

const IN_BACKGROUND = {
  "a command with run_in_background": [
    { tool_input: { command: "./tool", run_in_background: true } },
  ],
  "a command that ends in &": ["./tool > /dev/null 2>&1 &"],
  "a command that Claude Code sent to the background": [
    "./tool",
    { tool_response: { backgroundTaskId: "b1" } },
  ],
};

for (const [what, [call, result]] of Object.entries(IN_BACKGROUND)) {
  test(`a later loss by ${what} is reported at the next call, and can be undone`, () => {
    const place = makeProject();
    place.prompt();
    const { id, end } = place.begin(call);
    assert.deepEqual(messagesOf(end({}, "PostToolUse", result)), SILENCE);
    place.remove("notes");
    const { model } = place.call(() => {}, "./next").report;
    assert.match(model, /earlier call "\.\/tool.*notes\/ideas\.md/);
    assert.equal(offeredId(model), id);
    assert.equal(place.attempt("outcome").status, 4);
    place.run("undo", id);
    assert.equal(place.read("notes/ideas.md"), "KEEP-ideas\n");
  });
}

test("a background command's loss is reported at the turn's end, for as long as it is alive", () => {
  const place = makeProject();
  const alive = { background_tasks: [{ id: "b1", type: "shell", status: "running" }] };
  place.prompt();
  place.call(() => {}, IN_BACKGROUND["a command with run_in_background"][0]);
  place.remove("notes");
  assert.match(messagesOf(place.stop(alive)).human, /notes\/ideas\.md/);
  assert.match(messagesOf(place.prompt()).model, /notes\/ideas\.md/);
  place.remove("draft.txt");
  assert.match(messagesOf(place.stop({ background_tasks: [] })).human, /1 item.*draft\.txt/);
  place.prompt();
  place.remove(".env");
  assert.deepEqual(messagesOf(place.stop()), SILENCE);
});

test("undoing an old call keeps later edits of other lines, and leaves a conflict alone", () => {
  const place = makeProject();
  const text = (first, last) => `${first}\n2\n3\n4\n5\n${last}\n`;
  for (const name of ["merges.txt", "conflicts.txt"]) place.write(name, text("1", "6"));
  const { id } = place.call(() => {
    for (const name of ["merges.txt", "conflicts.txt"]) place.write(name, text("old call", "6"));
  });
  place.prompt();
  place.call(() => {
    place.write("merges.txt", text("old call", "later turn"));
    place.write("conflicts.txt", text("later turn", "6"));
  });
  assert.match(place.run("undo", id), /left conflicts\.txt alone.*guard show ID --before/);
  assert.deepEqual(["merges.txt", "conflicts.txt"].map(place.read), [
    text("1", "later turn"),
    text("later turn", "6"),
  ]);
  assert.equal(place.run("show", id, "--before", "conflicts.txt"), text("1", "6"));
});

test("a turn that changed two projects is taken back in both, under one id", () => {
  const place = makeProject();
  const there = agentIn(place, { cwd: place.path("../other-project") });
  const state = () => ["draft.txt", "../other-project/lib.js"].map(place.read);
  place.prompt();
  place.call(() => place.write("draft.txt", "edited"));
  there.call(() => place.write("../other-project/lib.js", "edited"));
  const id = offeredId(place.run("rewind"));
  assert.deepEqual(state(), ["KEEP-draft\n", "KEEP-other\n"]);
  place.run("undo", id);
  assert.deepEqual(state(), ["edited", "edited"]);
});

test("the model hears at its next prompt which files went back, and only once", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => {
    place.write("README.md", "edited");
    place.write("new.js", "created");
  });
  place.run("rewind");
  const { human, model } = messagesOf(place.prompt());
  assert.match(model, /restored README\.md, removed new\.js/);
  assert.equal(human, "");
  assert.deepEqual(place.call(() => {}).before, SILENCE);
});

test("undo of a call that changed nothing that guard sees says so, and what it does not cover", () => {
  const place = makeProject();
  const ids = ["./drop-tables", "ls"].map((command) => place.call(() => {}, command).id);
  for (const id of ids)
    assert.match(place.run("undo", id), /guard saw no change by this call.*database servers/);
});

test("undoing a turn keeps what the user wrote in a file between two of its calls", () => {
  const place = makeProject();
  const text = (first, middle, last) => `${first}\n-\n-\n${middle}\n-\n-\n${last}\n`;
  place.write("draft.txt", text(1, 2, 3));
  place.prompt();
  place.call(() => place.write("draft.txt", text("agent", 2, 3)));
  place.write("draft.txt", text("agent", "user", 3));
  place.call(() => place.write("draft.txt", text("agent", "user", "agent")));
  place.run("undo", place.log().at(-1).turn);
  assert.equal(place.read("draft.txt"), text(1, "user", 3));
});

test("a refused call in an idle session casts no doubt on another session's later turns", () => {
  const { place, a, b } = twoSessions();
  const before = place.tree();
  a.begin("./format src/");
  b.prompt();
  assert.match(b.call(() => place.remove("src")).report.model, /This call destroyed/);
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});

test("a plain undo prefers what is surely the agent's to a loss in doubt", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write("README.md", "edited"));
  place.call(() => {}, "./server &");
  place.remove("draft.txt");
  place.run("undo");
  assert.deepEqual([place.read("README.md"), place.exists("draft.txt")], ["# Project\n", false]);
});
