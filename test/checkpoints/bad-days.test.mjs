// Nothing is lost or leaked on a bad day: a secret in a prompt, a command that outlives its call, a crowd
// of sessions, one loss on top of another.
import assert from "node:assert/strict";
import { test } from "node:test";
import { agentIn, makeProject, messagesOf, offeredId } from "../support/checkpoints.mjs";

test("a prompt's first line is kept with its secret masked", () => {
  const place = makeProject();
  const token = `ghp_${"a1B2c3".repeat(6)}`;
  place.prompt(`Publish with ${token} today`);
  place.call(() => place.remove("draft.txt"));
  for (const flags of [[], ["--json"]]) {
    const list = place.run("undo", "--list", ...flags);
    assert.match(list, /Publish with .* today/);
    assert.ok(!list.includes(token), list);
  }
  assert.deepEqual(place.copiesOf(token), []);
});

test("what a Codex command deletes before its late result is reported, whatever calls came between", () => {
  const place = makeProject();
  const codex = agentIn(place, { name: "codex" });
  const before = place.tree();
  codex.prompt();
  const slow = codex.begin("./slow");
  codex.call(() => {}, "./quick");
  place.remove("notes");
  const { model } = messagesOf(slow.end());
  assert.match(model, /notes\/ideas\.md/);
  place.run("undo", offeredId(model));
  assert.deepEqual(place.tree(), before);
});

test("what a Codex command with no result deletes after the next call is reported at the turn's end", () => {
  const place = makeProject();
  const codex = agentIn(place, { name: "codex" });
  const before = place.tree();
  codex.prompt();
  codex.begin("./slow");
  codex.call(() => {}, "./quick");
  place.remove("notes");
  const { human } = messagesOf(codex.stop());
  assert.match(human, /notes\/ideas\.md/);
  assert.notEqual(place.attempt("outcome").status, 0);
  place.run("undo", offeredId(human));
  assert.deepEqual(place.tree(), before);
});

test("of eight sessions whose programs each delete a file, every one hears of its loss", () => {
  const place = makeProject();
  const names = Array.from({ length: 8 }, (_, index) => `notes/${index}.md`);
  for (const name of names) place.write(name, `the only copy of ${name}`);
  const before = place.tree();
  const calls = names.map((_, index) => agentIn(place, { session: `s${index}` }).begin());
  const ids = calls.map(({ end }, index) => {
    place.remove(names[index]);
    const { model } = messagesOf(end());
    assert.ok(model.includes(names[index]), `session ${index} heard: ${model}`);
    return offeredId(model);
  });
  for (const id of ids) place.run("undo", id);
  assert.deepEqual(place.tree(), before);
});

test("a staged version comes back after .git was deleted and brought back", () => {
  const place = makeProject();
  place.write("docs/guide.md", "only staged\n");
  place.git("add", "docs");
  place.write("docs/guide.md", "edited since\n");
  const unstaging = place.call(() => place.git("reset", "-q", "--", "docs"));
  place.call(() => place.git("gc", "-q", "--prune=now"));
  const deletion = place.call(() => place.remove(".git"));
  place.run("undo", deletion.id);
  place.run("undo", unstaging.id);
  assert.equal(place.git("show", ":docs/guide.md"), "only staged");
  assert.equal(place.read("docs/guide.md"), "edited since\n");
});
