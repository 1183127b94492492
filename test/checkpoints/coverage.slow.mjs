// What a checkpoint holds, what it leaves out, and how guard owns up to that.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { symlinkSync } from "node:fs";
import { test } from "node:test";
import { agentIn, MB, makeProject, messagesOf, treeOf } from "../support/checkpoints.mjs";

const uncoveredIn = (place) => place.storeStatus().uncovered.join("\n");

test("all files are copied, committed ones too, less unmistakable build output", () => {
  const place = makeProject();
  place.write("dist/bundle.js", "what the build made");
  place.write("node_modules/left-pad/index.js", "what npm fetched");
  place.call(() => {});
  const work = ["KEEP-modified", "KEEP-draft", "KEEP-database", "KEEP-env"];
  for (const text of [...work, "# Guide", "what the build made"])
    assert.notDeepEqual(place.copiesOf(text), [], text);
  assert.deepEqual(place.copiesOf("what npm fetched"), []);
  assert.deepEqual(place.storeStatus().uncovered, []);
});

test("edits that git has been told not to show are covered", () => {
  const place = makeProject();
  place.git("config", "status.showUntrackedFiles", "no");
  place.git("update-index", "--assume-unchanged", "README.md");
  place.git("update-index", "--skip-worktree", "docs/guide.md");
  for (const name of ["README.md", "docs/guide.md"]) place.write(name, "a hidden edit");
  const before = place.tree();
  place.call(() => place.remove("README.md", "docs", "draft.txt"));
  place.run("undo");
  assert.deepEqual(place.tree(), before);
});

test("a nested repository, a worktree and a submodule are covered like the project", () => {
  const place = makeProject();
  place.git("clone", "-q", "../other-project", "nested");
  place.git("worktree", "add", "-q", "trees/try", "merged");
  place.git("-c", "protocol.file.allow=always", "submodule", "add", place.path("nested"), "sub");
  const edited = ["nested/lib.js", "trees/try/README.md", "sub/lib.js"];
  const untracked = ["nested/new.txt", "trees/try/.env", "sub/new.txt"];
  for (const name of [...edited, ...untracked]) place.write(name, `mine: ${name}`);
  const before = place.tree();
  place.call(() => place.remove(...edited, ...untracked, "trees/try/docs"));
  place.run("undo");
  assert.deepEqual(place.tree(), before);
});

test("the user's shell profiles and .gitconfig are covered", () => {
  const place = makeProject();
  for (const name of ["../.zshrc", "../.profile"]) place.write(name, `# mine: ${name}`);
  const profiles = ["../.bashrc", "../.zshrc", "../.profile", "../.gitconfig"];
  const before = profiles.map(place.read);
  place.call(() => {
    for (const name of profiles) place.write(name, "# an installer's\n");
  });
  place.run("undo");
  assert.deepEqual(profiles.map(place.read), before);
});

const NAMINGS = {
  "an argument": "./tool ~/other-project",
  "a flag's value": "./tool --out=../other-project",
  "a cd": "cd ../other-project && ./tool",
  "a -C": "make -C ../other-project",
};

for (const [naming, command] of Object.entries(NAMINGS)) {
  test(`a path in the home folder is covered for the call that names it in ${naming}`, () => {
    const place = makeProject();
    place.call(() => place.remove("../other-project/lib.js"), command);
    place.run("undo");
    assert.equal(place.read("../other-project/lib.js"), "KEEP-other\n");
  });
}

test("a named path is covered for that one call, and is not taken for deleted afterwards", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => {}, "./tool ~/Documents");
  place.write("../Documents/thesis.md", "a later version");
  const { report } = place.call(() => place.write("README.md", "changed"));
  assert.deepEqual(report, { human: "", model: "" });
  assert.deepEqual(place.copiesOf("a later version"), []);
  place.run("rewind");
  assert.deepEqual(treeOf(place.path("../Documents")), { "thesis.md": "644 a later version" });
});

test("the home folder and / are never taken whole", () => {
  const place = makeProject();
  place.call(() => {}, "./tool ~ /");
  agentIn(place, { cwd: place.home }).call(() => {});
  agentIn(place, { cwd: "/" }).call(() => {});
  assert.deepEqual(["KEEP-thesis", "KEEP-ssh"].flatMap(place.copiesOf), []);
});

test("a file that is deleted by name is saved even when the agent works in the home folder", () => {
  const place = makeProject();
  const agent = agentIn(place, { cwd: place.home });
  const { id } = agent.call(() => place.remove("../Documents/thesis.md"), "rm Documents/thesis.md");
  place.run("undo", id);
  assert.equal(place.read("../Documents/thesis.md"), "KEEP-thesis\n");
});

test("a checkpoint does not hang on a loop of links or a named pipe", () => {
  const place = makeProject();
  symlinkSync(".", place.path("notes/loop"));
  execFileSync("mkfifo", [place.path("notes/pipe"), place.path("data/pipe")]);
  place.call(() => {}, "./tool", { timeout: 20_000 });
  assert.notDeepEqual(place.copiesOf("KEEP-ideas"), []);
});

test("a file over the size limit is uncovered: status names it, and the human is told once a session", () => {
  const place = makeProject();
  place.configure({ maxFileMB: 1 });
  place.write("video.mov", "v".repeat(2 * MB));
  function timesTold(agent) {
    const atPrompt = messagesOf(agent.prompt());
    const calls = [agent.call(() => {}), agent.call(() => {})];
    const messages = [atPrompt, ...calls.flatMap(({ before, report }) => [before, report])];
    return messages.filter(({ human }) => human.includes("video.mov")).length;
  }
  assert.equal(timesTold(place), 1);
  assert.equal(timesTold(agentIn(place, { session: "next" })), 1);
  assert.match(uncoveredIn(place), /^.*video\.mov$/);
  assert.match(place.attempt("status").text, /video\.mov/);
});

test("the verdict protects what is uncovered", () => {
  const place = makeProject();
  place.configure({ maxFileMB: 1 });
  place.prompt();
  const unknownDelete = './list-stale | while read -r f; do rm "./$f"; done';
  for (const [letter, command] of Object.entries({ u: unknownDelete, n: "rm video.mov" })) {
    place.write("video.mov", letter.repeat(2 * MB));
    const { action, id } = place.call(() => place.remove("video.mov"), command);
    assert.equal(action, "saved");
    place.run("undo", id);
    assert.ok(place.read("video.mov") === letter.repeat(2 * MB));
  }
});

test("a project over its size limit is covered smallest first", () => {
  const place = makeProject();
  place.configure({ maxProjectMB: 1 });
  const sizes = { "a-large": 0.8, "b-small": 0.2, "c-medium": 0.5 };
  for (const [name, size] of Object.entries(sizes)) place.write(name, name.padEnd(size * MB));
  place.call(() => place.remove("b-small", "c-medium", "draft.txt"));
  place.run("undo");
  assert.ok(["b-small", "c-medium", "draft.txt"].every(place.exists));
  assert.match(uncoveredIn(place), /^.*a-large$/);
});

test("a project over its limit of files is covered smallest first", () => {
  const place = makeProject();
  place.configure({ maxFiles: 20 });
  for (let index = 0; index < 40; index++) place.write(`bulk/${index}`, `${index}`.padEnd(1000));
  place.call(() => place.remove("draft.txt", ".env"));
  place.run("undo");
  assert.ok(["draft.txt", ".env"].every(place.exists));
  assert.match(uncoveredIn(place), /bulk/);
});

test("a file that grows past the limit is not taken for deleted, and rewind loses none of it", () => {
  const place = makeProject();
  place.configure({ maxFileMB: 1 });
  const large = "v".repeat(2 * MB);
  place.prompt();
  place.call(() => {
    place.write("draft.txt", large);
    place.remove(".env");
  });
  assert.doesNotMatch(JSON.stringify(place.log().map(({ files }) => files)), /draft\.txt/);
  const { text } = place.attempt("rewind");
  if (place.read("draft.txt") !== large) place.run("undo", /guard undo (\w{8})/.exec(text)[1]);
  assert.ok(place.read("draft.txt") === large, text);
});

test("excluded files are never copied", () => {
  const place = makeProject();
  place.configure({ exclude: [".env", "data/**"] });
  place.prompt();
  place.call(() => {});
  assert.deepEqual(["KEEP-env", "KEEP-database"].flatMap(place.copiesOf), []);
  assert.notDeepEqual(place.copiesOf("KEEP-draft"), []);
});
