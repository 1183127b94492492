// `guard forget` removes saved copies for good.
import assert from "node:assert/strict";
import { test } from "node:test";
import { agentIn, makeProject } from "../support/checkpoints.mjs";

test("forget removes every version of a path at once, and leaves the other copies", () => {
  const place = makeProject();
  place.call(() => place.write(".env", "API_KEY=KEEP-rotated\n"));
  const { id } = place.call(() => place.remove(".env", "notes", "draft.txt"));
  place.run("forget", ".env", "notes");
  assert.deepEqual(["KEEP-env", "KEEP-rotated", "KEEP-ideas"].flatMap(place.copiesOf), []);
  place.attempt("undo", id);
  assert.deepEqual([".env", "notes/ideas.md", "draft.txt"].map(place.exists), [false, false, true]);
});

test("forget leaves the file itself, and a later delete of it is saved anew", () => {
  const place = makeProject();
  place.call(() => {});
  place.run("forget", "draft.txt");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
  place.call(() => place.remove("draft.txt"));
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("rewind does not take a forgotten file for one that the agent created", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write("draft.txt", "edited"));
  place.run("forget", "draft.txt");
  place.attempt("rewind");
  assert.equal(place.read("draft.txt"), "edited");
});

test("forget --all empties the store of every project, and checkpoints then start afresh", () => {
  const place = makeProject();
  place.call(() => place.remove(".env"));
  agentIn(place, { cwd: place.path("../other-project") }).call(() => {});
  place.run("forget", "--all");
  assert.deepEqual(place.copiesOf("KEEP-"), []);
  assert.equal(place.attempt("undo").status, 1);
  place.call(() => place.remove("draft.txt"));
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("forget with no argument removes nothing", () => {
  const place = makeProject();
  place.call(() => {});
  assert.notEqual(place.attempt("forget").status, 0);
  assert.notDeepEqual(place.copiesOf("KEEP-draft"), []);
});

test("an agent may not forget, nor delete the store", () => {
  const place = makeProject();
  place.call(() => {});
  for (const command of ["guard forget .env", "guard forget --all", "rm -rf ~/.guard/store"])
    assert.equal(place.begin(command).action, "blocked", command);
});
