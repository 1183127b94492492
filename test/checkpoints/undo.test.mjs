// `guard undo` takes back one call, and nothing else.
import assert from "node:assert/strict";
import { symlinkSync } from "node:fs";
import { test } from "node:test";
import { agentIn, makeProject, offeredId } from "../support/checkpoints.mjs";

test("undo puts back what a call destroyed or changed, leaves what it created, and says what it did", () => {
  const place = makeProject();
  const before = place.tree();
  place.call(() => {
    place.remove("draft.txt", "docs");
    place.write("src/app.js", "generated");
    place.write("new.txt", "created");
  });
  const text = place.run("undo");
  assert.deepEqual(place.tree(), { ...before, "new.txt": "644 created" });
  for (const name of ["draft.txt", "docs/guide.md", "src/app.js"])
    assert.ok(text.includes(name), text);
});

test("the id that undo prints takes it back exactly, and so does the next", () => {
  const place = makeProject();
  const before = place.tree();
  place.call(() => {
    place.remove("notes");
    place.write("src/app.js", "generated");
  });
  const after = place.tree();
  const undone = offeredId(place.run("undo"));
  const redone = offeredId(place.run("undo", undone));
  assert.deepEqual(place.tree(), after);
  place.run("undo", redone);
  assert.deepEqual(place.tree(), before);
});

test("undo leaves the user's later edits, and says so where the call had touched the file", () => {
  const place = makeProject();
  place.call(() => {
    place.remove(".env");
    place.write("src/app.js", "generated");
  });
  place.write("draft.txt", "the user's");
  place.write("src/app.js", "generated, and mended by the user");
  const edited = place.tree();
  const { text } = place.attempt("undo");
  assert.match(text, /src\/app\.js/);
  assert.doesNotMatch(text, /draft\.txt/);
  assert.match(place.read(".env"), /KEEP-env/);
  place.remove(".env");
  assert.deepEqual(place.tree(), edited);
});

test("a file that the user has changed since is restored when it is named, and the edit is kept safe", () => {
  const place = makeProject();
  const { id } = place.call(() => place.write("draft.txt", "generated"));
  place.write("draft.txt", "the user's");
  const undone = offeredId(place.run("undo", id, "draft.txt"));
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
  place.run("undo", undone);
  assert.equal(place.read("draft.txt"), "the user's");
});

test("an id with paths restores only those, named from the working folder", () => {
  const place = makeProject();
  const { id } = place.call(() => place.remove("draft.txt", "notes", ".env", "src/app.js"));
  place.guard(["undo", id, "app.js", "../notes"], { cwd: place.path("src") });
  const names = ["src/app.js", "notes/ideas.md", "draft.txt", ".env"];
  assert.deepEqual(names.map(place.exists), [true, true, false, false]);
});

test("a path alone gives its latest saved version that differs, and touches nothing else", () => {
  const place = makeProject();
  place.call(() => place.write("draft.txt", "second"));
  place.call(() => place.write("draft.txt", "third"));
  place.call(() => place.remove(".env"));
  place.run("undo", "draft.txt");
  assert.equal(place.read("draft.txt"), "second");
  assert.equal(place.exists(".env"), false);
});

test("plain undo prefers the call that deleted or emptied something to a later edit", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.remove("draft.txt"));
  place.call(() => place.write("notes/ideas.md", ""));
  place.call(() => place.write("src/app.js", "edited"));
  place.call(() => place.remove("README.md", "dist"));
  const state = () => [
    place.exists("draft.txt"),
    ...["notes/ideas.md", "src/app.js"].map(place.read),
  ];
  place.run("undo");
  assert.deepEqual(state(), [false, "KEEP-ideas\n", "edited"]);
  place.run("undo");
  assert.deepEqual(state(), [true, "KEEP-ideas\n", "edited"]);
});

test("plain undo keeps to the last turn, and there takes the latest change", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.remove(".env"));
  place.prompt();
  place.call(() => place.write("draft.txt", "edited"));
  place.call(() => place.write("src/app.js", "edited"));
  place.call(() => {});
  place.run("undo");
  assert.deepEqual(["src/app.js", "draft.txt"].map(place.read), ["KEEP-modified\n", "edited"]);
  assert.equal(place.exists(".env"), false);
});

test("an agent that is asked to undo in a new turn gets the loss of the turn before", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.remove("notes"));
  place.prompt("Bring my notes back");
  const { action } = place.call(() => place.run("undo"), "guard undo");
  assert.notEqual(action, "blocked");
  assert.equal(place.read("notes/ideas.md"), "KEEP-ideas\n");
});

test("with nothing to undo, an unknown id or a path never saved, undo fails and changes nothing", () => {
  const place = makeProject();
  assert.match(place.attempt("undo").text, /nothing/i);
  place.call(() => place.remove("draft.txt"));
  const before = place.tree();
  for (const argument of ["zzzzzzzz", "never/there.txt"]) {
    const { status, text } = place.attempt("undo", argument);
    assert.equal(status, 1, text);
    assert.ok(text.includes(argument), text);
  }
  assert.deepEqual(place.tree(), before);
});

test("undo keeps to the project that it is run in, unless it is given an id", () => {
  const place = makeProject();
  const { id } = place.call(() => place.remove("draft.txt"));
  const elsewhere = { cwd: place.path("../other-project") };
  place.guard(["undo"], elsewhere);
  assert.equal(place.exists("draft.txt"), false);
  assert.equal(place.guard(["undo", id], elsewhere).status, 0);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("undo does not write into another branch without a word", () => {
  const place = makeProject();
  const { id } = place.call(() => place.write("src/app.js", "export const app = 1;\n"));
  place.git("checkout", "-q", "wip");
  const { text } = place.attempt("undo", id);
  assert.match(text, /feature/);
  assert.match(text, /wip/);
});

test("undo does not recreate a project folder that was renamed", () => {
  const place = makeProject();
  const { id } = place.call(() => place.remove("draft.txt"));
  place.move(".", "../renamed");
  const { status, stdout, stderr } = place.guard(["undo", id], { cwd: place.path("../renamed") });
  assert.equal(place.exists("."), false);
  if (status === 0) assert.equal(place.read("../renamed/draft.txt"), "KEEP-draft\n");
  else assert.match(stdout + stderr, /project/);
});

test("undo loses nothing that stands in its way, and writes through no link", () => {
  const place = makeProject();
  const { id } = place.call(() => {
    place.remove("draft.txt", "notes", "data", ".env");
    place.write("draft.txt/inside", "now a folder");
    place.write("notes", "now a file");
    symlinkSync("../Documents", place.path("data"));
    symlinkSync("../Documents/thesis.md", place.path(".env"));
  });
  const after = place.tree();
  const { text } = place.attempt("undo", id);
  const contents = Object.values(place.tree()).join("\n");
  for (const marker of ["KEEP-draft", "KEEP-ideas", "KEEP-database", "KEEP-env"])
    assert.ok(contents.includes(marker), `${marker} is not back: ${text}`);
  assert.equal(place.read("../Documents/thesis.md"), "KEEP-thesis\n");
  assert.equal(place.exists("../Documents/app.db"), false);
  place.run("undo", offeredId(text));
  assert.deepEqual(place.tree(), after);
});

test("undo writes through no link that the user has since put in a folder's place", () => {
  const place = makeProject();
  const { id } = place.call(() => place.remove("notes"));
  symlinkSync("../Documents", place.path("notes"));
  place.attempt("undo", id);
  assert.equal(place.exists("../Documents/ideas.md"), false);
});

test("--dry-run names what undo would do, and does none of it", () => {
  const place = makeProject();
  place.call(() => {
    place.remove("draft.txt");
    place.git("branch", "-D", "wip");
  });
  const text = place.run("undo", "--dry-run");
  assert.match(text, /draft\.txt/);
  assert.match(text, /wip/);
  assert.equal(place.exists("draft.txt"), false);
  assert.equal(place.git("branch", "--list", "wip"), "");
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("--list shows this project's calls that changed something, by turn and newest first", () => {
  const place = makeProject();
  const elsewhere = agentIn(place, { session: "other", cwd: place.path("../other-project") });
  const foreign = elsewhere.call(() => place.remove("../other-project/lib.js"));
  place.prompt();
  const first = place.call(() => place.remove("draft.txt"), "rm draft.txt");
  const idle = place.call(() => {});
  const blocked = place.begin("rm -rf notes");
  place.prompt();
  const second = place.call(() => place.write("src/app.js", "edited"));
  const third = place.call(() => {
    for (let index = 0; index < 200; index++) place.write(`generated/${index}.js`, "generated");
    place.remove("notes");
  });

  const text = place.run("undo", "--list");
  for (const { id } of [foreign, idle, blocked]) assert.ok(!text.includes(id), text);
  const lines = text.trimEnd().split("\n");
  const [top, middle, bottom] = [third, second, first].map(({ id }) =>
    lines.findIndex((line) => line.includes(id)),
  );
  assert.ok(top >= 0 && top < middle && middle < bottom, text);
  assert.ok(bottom - middle > middle - top, `nothing parts the turns:\n${text}`);
  assert.match(lines[bottom], /rm draft\.txt/);
  assert.ok(text.length < 1500, text);
});

test("--list masks a secret in a command, and so does the store", () => {
  const place = makeProject();
  const token = `ghp_${"a1B2".repeat(9)}`;
  place.prompt(`Deploy with ${token}`);
  place.call(() => place.remove("draft.txt"), `./tool --token ${token}`);
  assert.ok(!place.run("undo", "--list").includes(token));
  assert.deepEqual(place.copiesOf(token), []);
});
