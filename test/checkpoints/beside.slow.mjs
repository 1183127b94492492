// What a checkpoint takes beside the project, what it never does, and whose history is whose.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, symlinkSync } from "node:fs";
import { test } from "node:test";
import { agentIn, makePlainProject, makeProject } from "../support/checkpoints.mjs";

function assertComesBack(place, name, remove = () => place.remove(name)) {
  const text = place.read(name);
  const { report } = place.call(remove);
  assert.match(report.model, /brings it all back/);
  place.run("undo");
  assert.equal(place.read(name), text);
}

test("what a program deletes through a link out of the project is reported, and comes back", () => {
  const place = makeProject();
  symlinkSync("../Documents", place.path("papers"));
  assertComesBack(place, "../Documents/thesis.md", () =>
    place.remove("papers/thesis.md", "papers"),
  );
});

const DATA_FOLDERS = [".config/", ".local/share/", ".", "Library/Application Support/"];

for (const above of DATA_FOLDERS) {
  test(`the project's own data in ~/${above}NAME comes back`, () => {
    const place = makeProject();
    place.write("package.json", { name: "@acme/todo-cli" });
    const folder = `../${above}todo-cli`;
    place.write(`${folder}/tasks.json`, "my tasks");
    assertComesBack(place, `${folder}/tasks.json`, () => place.remove(folder));
  });
}

test("a project is also known by its folder's name, and by that in other manifests", () => {
  const place = makeProject();
  place.write("pyproject.toml", '[project]\nname = "ledger"\n');
  place.write("go.mod", "module example.com/dev/tracker/v2\n");
  for (const name of ["project", "ledger", "tracker", "stranger"])
    place.write(`../.config/${name}/state`, `state of ${name}`);
  place.prompt();
  const isCopied = (name) => place.copiesOf(`state of ${name}`).length > 0;
  assert.deepEqual(["project", "ledger", "tracker", "stranger"].map(isCopied), [
    true,
    true,
    true,
    false,
  ]);
});

test("no link or name brings in a folder of secrets, an agent's, or guard's own", () => {
  const place = makeProject();
  place.write("../.claude/history.jsonl", "KEEP-chat");
  place.write("../.guard/device.key", "KEEP-key");
  place.write("../.config/gh/hosts.yml", "KEEP-token");
  const targets = [".ssh", ".aws/credentials", ".claude", ".guard", ".config", ".config/gh", "."];
  for (const [index, target] of targets.entries())
    symlinkSync(`../${target}`, place.path(`link${index}`));
  for (const name of ["ssh", "aws", "claude", "guard", "config", "gh", "../.ssh"]) {
    place.write("package.json", { name });
    place.prompt();
  }
  const inStore = (text) => place.copiesOf(text).filter((file) => file.startsWith(place.store));
  const markers = ["ssh", "aws", "chat", "key", "token", "thesis"].map((it) => `KEEP-${it}`);
  assert.deepEqual(markers.flatMap(inStore), []);
});

test("naming a folder above other programs' data does not copy that", () => {
  const place = makeProject();
  place.write("../Library/Application Support/Browser/Cookies", "KEEP-cookies");
  place.write("../.config/browser/logins.json", "KEEP-logins");
  place.call(() => {}, "open ~/Library ~/.config ~/Library/Application\\ Support");
  assert.deepEqual(["KEEP-cookies", "KEEP-logins"].flatMap(place.copiesOf), []);
});

const WAYS_TO_WORK = {
  "has written a file": (place) => ({
    tool_name: "Write",
    tool_input: { file_path: place.path("../other-project/new.js"), content: "" },
  }),
  "has run a command": () => "cd ../other-project && ./build",
};

for (const [way, callIn] of Object.entries(WAYS_TO_WORK)) {
  test(`a folder in which the session ${way} is covered from then on`, () => {
    const place = makeProject();
    place.call(() => {}, callIn(place));
    assertComesBack(place, "../other-project/lib.js");
  });
}

test("an excluded shell profile is not copied", () => {
  const place = makeProject();
  place.configure({ exclude: ["~/.bashrc"] });
  place.call(() => {});
  assert.deepEqual(place.copiesOf("KEEP-bashrc"), []);
});

test("forget removes the copies of a repository's config", () => {
  const place = makeProject();
  place.git("remote", "set-url", "origin", "https://KEEP-token@example.com/app.git");
  place.call(() => place.git("remote", "set-url", "origin", "https://example.com/app.git"));
  assert.notDeepEqual(place.copiesOf("KEEP-token"), []);
  place.run("forget", ".git/config");
  assert.deepEqual(place.copiesOf("KEEP-token"), []);
});

const inFolder = (place, name) => ({ cwd: place.path(name) });

for (const [where, make] of [
  ["A repository", makeProject],
  ["A project without git", makePlainProject],
]) {
  for (const first of ["../project", "../moved"]) {
    test(`${where} keeps its history when it is moved, though guard next runs in ${first}`, () => {
      const place = make();
      const { id } = place.call(() => place.remove(".env"));
      place.move(".", "../moved");
      mkdirSync(place.project);
      place.git("clone", "-q", "../other-project", ".");
      agentIn(place, { session: "next", ...inFolder(place, first) }).call(() => {});
      assert.equal(place.attempt("undo").status, 1);
      place.attempt("undo", id);
      assert.equal(place.exists(".env"), false);
      place.guard(["undo", id], inFolder(place, "../moved"));
      assert.match(place.read("../moved/.env"), /KEEP-env/);
    });
  }
}

test("another repository does not inherit the history when one call moves the project and clones it", () => {
  const place = makeProject();
  place.call(() => place.remove(".env"));
  place.call(() => {
    place.move(".", "../moved");
    mkdirSync(place.project);
    place.git("clone", "-q", "../other-project", ".");
  });
  const clone = place.tree();
  place.attempt("undo");
  assert.deepEqual(place.tree(), clone);
  place.guard(["undo"], inFolder(place, "../moved"));
  assert.match(place.read("../moved/.env"), /KEEP-env/);
});

test("a project that a call deleted and cloned again gets its files back", () => {
  const place = makeProject();
  const { id } = place.call(() => {
    place.remove(".");
    mkdirSync(place.project);
    place.git("clone", "-q", "../.remotes/project.git", ".");
  });
  place.run("undo", id, ".env");
  assert.match(place.read(".env"), /KEEP-env/);
});

test("a project that is put back from a backup keeps its history", () => {
  const place = makeProject();
  const { id } = place.call(() => place.remove("draft.txt"));
  place.move(".", "../old");
  execFileSync("cp", ["-a", place.path("../old"), place.project]);
  place.run("undo", id);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});
