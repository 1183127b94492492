// What comes back is exactly what went.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { test } from "node:test";
import { MB, makePlainProject, makeProject, withFaults } from "../support/checkpoints.mjs";

const ODD_NAMES = ["run me.sh", "é\nb", "-rf", "a\tb", 'q"uo\\te', "*", ":(top)x", "__proto__"];

function addOddities(place) {
  for (const name of ODD_NAMES) place.write(`odd/${name}`, name);
  fs.writeFileSync(place.path("odd/data.bin"), randomBytes(3 * MB), { mode: 0o640 });
  fs.writeFileSync(place.path("odd/empty"), "", { mode: 0o400 });
  fs.chmodSync(place.path("odd/run me.sh"), 0o755);
  fs.symlinkSync("run me.sh", place.path("odd/link"));
  fs.symlinkSync("nowhere", place.path("odd/dangling"));
  fs.symlinkSync("../docs", place.path("odd/to-folder"));
}

for (const [where, make] of [
  ["in a repository", makeProject],
  ["without git", makePlainProject],
]) {
  test(`bytes, modes, links and odd names come back ${where}`, () => {
    const place = make();
    addOddities(place);
    const before = place.tree();
    place.call(() => place.remove("odd"));
    place.run("undo");
    assert.deepEqual(place.tree(), before);
    for (const name of ODD_NAMES) assert.equal(place.read(`odd/${name}`), name);
  });

  test(`empty folders come back ${where}`, () => {
    const place = make();
    const folders = ["uploads", "a/b/c", "src/later", "notes/later", "data/later"];
    for (const name of folders) fs.mkdirSync(place.path(name), { recursive: true });
    const before = place.tree();
    place.call(() => place.remove("uploads", "a", "src", "notes", "data"));
    place.run("undo");
    assert.deepEqual(place.tree(), before);
  });

  test(`names that are not UTF-8 come back ${where}`, {
    skip: process.platform !== "linux",
  }, () => {
    const place = make();
    const latin1 = (name) => Buffer.from(`${place.project}/${name}`, "latin1");
    fs.mkdirSync(latin1("notes/dossier-\xe9"));
    for (const name of ["notes/caf\xe9", "notes/caf\xe8", "notes/dossier-\xe9/a", "data/\xff\xfe"])
      fs.writeFileSync(latin1(name), name);
    fs.symlinkSync(Buffer.from("caf\xe9", "latin1"), place.path("notes/link"));
    const before = place.tree();
    place.call(() => place.remove("notes", "data"));
    place.run("undo");
    assert.deepEqual(place.tree(), before);
  });
}

test("committed files come back with their executable bit, and committed links as links", () => {
  const place = makeProject();
  addOddities(place);
  place.remove("odd/data.bin", "odd/empty");
  place.git("add", "odd");
  place.git("commit", "-qm", "oddities");
  const before = place.tree();
  const { id } = place.call(() => place.remove("odd", "scripts"));
  place.run("undo", id);
  assert.deepEqual(place.tree(), before);
});

test("a committed file comes back with the line endings that it had on disk", () => {
  const place = makeProject();
  place.write(".gitattributes", "*.bat text eol=crlf\n");
  place.write("run.bat", "one\r\ntwo\r\n");
  place.git("add", ".gitattributes", "run.bat");
  place.git("commit", "-qm", "a batch file");
  const { id } = place.call(() => place.remove("run.bat"));
  place.run("undo", id);
  assert.equal(place.read("run.bat"), "one\r\ntwo\r\n");
});

test("a private folder comes back private", () => {
  const place = makeProject();
  fs.chmodSync(place.path("notes"), 0o700);
  place.call(() => place.remove("notes"));
  place.run("undo");
  assert.equal(place.modeOf("notes"), 0o700);
});

test("a change of mode alone is undone", () => {
  const place = makeProject();
  fs.chmodSync(place.path(".env"), 0o600);
  const before = place.tree();
  place.call(() => {
    fs.chmodSync(place.path(".env"), 0o666);
    fs.chmodSync(place.path("scripts/build.sh"), 0o644);
  });
  place.run("undo");
  assert.deepEqual(place.tree(), before);
});

test("an edit that keeps a file's size and its time of change is seen", () => {
  const place = makeProject();
  function writeBackdated(content) {
    fs.utimesSync(place.write("draft.txt", content), 1e9, 1e9);
  }
  writeBackdated("first");
  place.call(() => {});
  writeBackdated("other");
  place.call(() => writeBackdated("third"));
  place.run("undo");
  assert.equal(place.read("draft.txt"), "other");
});

test("a later edit of a file, or of a restored one, does not reach its copy", () => {
  const place = makeProject();
  place.write("twin.txt", "KEEP-draft\n");
  const { id } = place.call(() => {
    fs.appendFileSync(place.path("draft.txt"), "more");
    place.remove("twin.txt");
  });
  place.run("undo", id, "twin.txt");
  fs.appendFileSync(place.path("twin.txt"), "later");
  place.run("undo", id, "draft.txt");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a damaged copy is not restored, and the others are", () => {
  const place = makeProject();
  place.call(() => {
    place.write("draft.txt", "newer");
    place.remove("notes");
  });
  const [copy] = place.copiesOf("KEEP-draft");
  fs.chmodSync(copy, 0o600);
  fs.writeFileSync(copy, fs.readFileSync(copy, "latin1").replace("-draft", "-dreft"), "latin1");
  const { status, text } = place.attempt("undo");
  assert.equal(status, 1, text);
  assert.match(text, /draft\.txt/);
  assert.deepEqual(["draft.txt", "notes/ideas.md"].map(place.read), ["newer", "KEEP-ideas\n"]);
});

test("a file whose copy has vanished from the store is not called saved on trust", () => {
  const place = makeProject();
  place.call(() => {});
  for (const copy of place.copiesOf("KEEP-draft")) fs.rmSync(copy);
  place.call(() => place.remove("draft.txt"), "rm draft.txt");
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a file whose copy is damaged is not called saved on trust", () => {
  const place = makeProject();
  place.call(() => {});
  const [copy] = place.copiesOf("KEEP-draft");
  fs.chmodSync(copy, 0o600);
  fs.writeFileSync(copy, "KEEP-dreft\n");
  place.call(() => place.remove("draft.txt"), "rm draft.txt");
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a file that changes while it is copied is copied again", () => {
  const place = makeProject();
  const file = place.write("busy.txt", "0".repeat(100));
  const { end } = place.begin("./tool", withFaults(place, { busy: { file, times: 1 } }));
  assert.equal(place.read(file), "1".repeat(100), "guard must have read the file");
  place.remove(file);
  end({});
  place.run("undo");
  assert.equal(place.read(file), "1".repeat(100));
});

test("a file that never holds still is uncovered, and no torn copy of it is restored", () => {
  const place = makeProject();
  const file = place.write("busy.txt", "0".repeat(100));
  const restless = withFaults(place, { busy: { file, times: 1e6 } });
  assert.equal(place.begin("rm busy.txt", restless).action, "blocked");
  const { reply, end } = place.begin("./tool", restless);
  assert.equal(reply.status, 0);
  place.remove(file, "draft.txt");
  end({});
  place.attempt("undo");
  assert.deepEqual([file, "draft.txt"].map(place.exists), [false, true]);
});
