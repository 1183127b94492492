// Calls that overlap, and agents that share a project, lose nothing by it.
import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { agentIn, makeProject } from "../support/checkpoints.mjs";

test("undoing both of two overlapping calls brings back what each destroyed", () => {
  const place = makeProject();
  const before = place.tree();
  place.prompt();
  const first = place.begin();
  place.remove("draft.txt");
  const second = place.begin("./other-tool");
  place.remove("notes");
  first.end();
  place.remove(".env");
  second.end();
  place.run("undo", second.id);
  place.run("undo", first.id);
  assert.deepEqual(place.tree(), before);
});

test("a long call answers for what goes after a short one inside it has ended", () => {
  const place = makeProject();
  place.prompt();
  const long = place.begin();
  place.call(() => place.write("new.txt", "new"), "./other-tool");
  place.remove("draft.txt");
  assert.match(long.end().stdout, /draft\.txt/);
  place.run("undo", long.id);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a version that existed only between the starts of two overlapping calls is kept", () => {
  const place = makeProject();
  const first = place.begin();
  place.write("draft.txt", "in between");
  const second = place.begin("./other-tool");
  place.remove("draft.txt");
  second.end();
  first.end();
  place.run("undo", second.id);
  assert.equal(place.read("draft.txt"), "in between");
});

test("rewind --all takes back overlapping calls of two agents", () => {
  const place = makeProject();
  const codex = agentIn(place, { name: "codex", session: "other" });
  const before = place.tree();
  place.prompt();
  const first = place.begin();
  place.write("draft.txt", "by one");
  codex.prompt();
  const second = codex.begin();
  place.write("draft.txt", "by the other");
  place.remove("notes");
  second.end();
  place.remove(".env");
  first.end();
  place.run("rewind", "--all", first.id);
  assert.deepEqual(place.tree(), before);
});

test("undoing one agent's call leaves the other agent's work", () => {
  const place = makeProject();
  const codex = agentIn(place, { name: "codex", session: "other" });
  const { id } = place.call(() => place.remove("draft.txt"));
  codex.call(() => place.write("src/app.js", "by the other"));
  place.run("undo", id);
  assert.deepEqual(["draft.txt", "src/app.js"].map(place.read), ["KEEP-draft\n", "by the other"]);
});

test("one agent's session does not own the files that another created", () => {
  const place = makeProject();
  const codex = agentIn(place, { name: "codex", session: "other" });
  place.prompt();
  codex.prompt();
  codex.call(() => place.write("feature/a.js", "by the other"));
  assert.equal(place.begin("rm -rf feature").action, "blocked");
  assert.equal(codex.begin("rm -rf feature").action, "saved");
});

test("hooks that run at the same moment each get a whole checkpoint", async () => {
  const place = makeProject();
  const names = Array.from({ length: 6 }, (_, index) => `file${index}`);
  for (const name of names) place.write(name, name);
  const before = place.tree();
  async function fire(event, name) {
    const child = place.start(["hook", "claude", event], { stdio: ["pipe", "ignore", "inherit"] });
    const fields = { hook_event_name: event, session_id: name, tool_use_id: name };
    child.stdin.end(JSON.stringify(place.payload(`rm ${name}`, fields)));
    assert.deepEqual(await once(child, "exit"), [0, null]);
  }
  await Promise.all(
    names.map(async (name) => {
      await fire("PreToolUse", name);
      place.remove(name);
      await fire("PostToolUse", name);
    }),
  );
  for (const name of names) {
    const { id, action } = place.log().find((entry) => entry.call === name);
    assert.equal(action, "saved");
    place.attempt("undo", id);
    assert.equal(place.read(name), name);
  }
  assert.deepEqual(place.tree(), before);
});
