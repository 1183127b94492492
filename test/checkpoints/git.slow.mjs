// What a checkpoint holds of git itself: the index, refs, stashes and commits that no remote has.
import assert from "node:assert/strict";
import { chmodSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { MB, makeProject } from "../support/checkpoints.mjs";
import { snapshot } from "../support/verdicts.mjs";

const refsOf = (place) => place.git("for-each-ref", "refs/heads", "refs/tags", "refs/stash");
const stashesOf = (place) => place.git("stash", "list", "--format=%H %gs");

function pruneEverything(place) {
  place.git("reflog", "expire", "--expire-unreachable=now", "--all");
  place.git("gc", "-q", "--prune=now");
}

test("a staged version that differs from the working one comes back, even after git gc", () => {
  const place = makeProject();
  place.write("README.md", "staged");
  place.write("added.txt", "staged and new");
  place.git("add", "README.md", "added.txt");
  place.write("README.md", "working");
  const status = place.git("status", "--short");
  place.call(() => {
    place.git("reset", "--hard");
    pruneEverything(place);
  });
  place.run("undo");
  assert.deepEqual(
    [place.git("show", ":README.md"), place.read("README.md")],
    ["staged", "working"],
  );
  assert.equal(place.read("added.txt"), "staged and new");
  assert.equal(place.git("status", "--short"), status);
});

test("a deleted branch, tag and stash come back after git gc", () => {
  const place = makeProject();
  place.git("tag", "-a", "-m", "a release", "v1", "wip");
  const refs = refsOf(place);
  const { id } = place.call(() => {
    place.git("branch", "-D", "wip");
    place.git("tag", "-d", "v1");
    place.git("stash", "drop");
  });
  pruneEverything(place);
  place.run("undo", id);
  assert.equal(refsOf(place), refs);
  assert.equal(place.git("show", "wip:wip.js"), "KEEP-wip");
  assert.equal(place.git("show", "stash:src/util.js"), "KEEP-stash");
  place.git("fsck", "--full");
});

test("a branch that a call is seen to delete is saved, and plain undo brings it back", () => {
  const place = makeProject();
  const refs = refsOf(place);
  const { action } = place.call(() => place.git("branch", "-D", "wip"), "git branch -D wip");
  assert.equal(action, "saved");
  pruneEverything(place);
  place.run("undo");
  assert.equal(refsOf(place), refs);
});

test("cleared stashes come back in their order, with their messages and untracked files", () => {
  const place = makeProject();
  place.git("stash", "push", "-u", "-m", "half a feature");
  const stashes = stashesOf(place);
  place.call(() => place.git("stash", "clear"), "git stash clear");
  pruneEverything(place);
  place.run("undo");
  assert.equal(stashesOf(place), stashes);
  assert.equal(place.git("show", "stash^3:draft.txt"), "KEEP-draft");
});

test("a stash that was dropped from under a newer one comes back", () => {
  const place = makeProject();
  place.git("stash");
  const stashes = stashesOf(place).split("\n").sort();
  place.call(() => place.git("stash", "drop", "stash@{1}"));
  pruneEverything(place);
  place.run("undo");
  assert.deepEqual(stashesOf(place).split("\n").sort(), stashes);
});

test("a branch comes back beside one that the user has since given its name", () => {
  const place = makeProject();
  const commit = place.git("rev-parse", "wip");
  const { id } = place.call(() => place.git("branch", "-D", "wip"));
  place.git("branch", "wip", "main");
  place.run("undo", id);
  assert.equal(place.git("rev-parse", "wip"), place.git("rev-parse", "main"));
  assert.match(place.git("branch", "--points-at", commit), /wip.*restored/);
});

test("a deleted .git comes back with HEAD, the branches, the stash and the unpushed commits", () => {
  const place = makeProject();
  place.git("commit", "-qam", "not pushed");
  const state = () => [
    refsOf(place),
    stashesOf(place),
    place.git("status", "--short"),
    place.tree(),
  ];
  const before = state();
  place.prompt();
  const { report } = place.call(() => place.remove(".git"));
  assert.match(report.model, /\.git/);
  place.run("undo");
  assert.deepEqual(state(), before);
  assert.equal(place.git("symbolic-ref", "HEAD"), "refs/heads/feature");
  assert.equal(place.git("show", "wip:wip.js"), "KEEP-wip");
  assert.match(place.git("remote", "get-url", "origin"), /project\.git/);
});

test("a project that has no remote comes back whole after its folder is deleted", () => {
  const place = makeProject();
  place.git("remote", "remove", "origin");
  const before = [refsOf(place), place.tree()];
  const { id } = place.call(() => place.remove("."));
  const { status, stderr } = place.guard(["undo", id], { cwd: place.home });
  assert.equal(status, 0, stderr);
  assert.deepEqual([refsOf(place), place.tree()], before);
  place.git("fsck", "--full");
});

test("a nested repository that was deleted whole comes back with its commits", () => {
  const place = makeProject();
  place.move("../other-project", "nested");
  const before = [place.git("-C", "nested", "log", "-p"), place.tree()];
  place.call(() => place.remove("nested"));
  place.run("undo");
  assert.deepEqual([place.git("-C", "nested", "log", "-p"), place.tree()], before);
});

test("a repository with no commit yet is covered", () => {
  const place = makeProject();
  place.remove(".git");
  place.git("init", "-q");
  place.git("add", "src");
  const before = place.tree();
  place.call(() => place.remove("src", "notes"));
  place.run("undo");
  assert.deepEqual(place.tree(), before);
});

test("undo after a mass edit and two commits leaves the history alone", () => {
  const place = makeProject();
  const edit = () => place.write("src/app.js", "renamed");
  place.call(edit, "git ls-files | xargs sed -i s/old/renamed/");
  place.git("commit", "-qam", "rename");
  place.git("commit", "-q", "--allow-empty", "-m", "more");
  const refs = refsOf(place);
  place.attempt("undo");
  assert.equal(refsOf(place), refs);
  place.git("fsck", "--full");
});

test("among 1,200 committed files, the only edited one is saved", () => {
  const place = makeProject();
  const names = Array.from({ length: 1200 }, (_, index) => `many/${index}.js`);
  for (const name of names) place.write(name, "old");
  place.git("add", "many");
  place.git("commit", "-qm", "many");
  place.write("many/999.js", "old, and edited");
  const before = place.tree();
  place.call(() => {
    for (const name of names) place.write(name, "new");
  }, "git ls-files many | xargs sed -i s/old.*/new/");
  place.run("undo");
  assert.deepEqual(place.tree(), before);
});

test("a checkpoint changes nothing in the repository, and works while git is locked", () => {
  const place = makeProject();
  place.write(".git/index.lock", "");
  const before = snapshot(place.path(".git"));
  place.prompt();
  place.call(() => place.remove("draft.txt"));
  assert.deepEqual(snapshot(place.path(".git")), before);
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("no checkpoint, diff or undo runs a program that the repository configures", () => {
  const place = makeProject();
  const tripwire = `#!/bin/sh\necho "$0 $*" >> '${place.path("../ran")}'\n`;
  const hooks = ["reference-transaction", "post-index-change", "post-checkout", "pre-auto-gc"];
  const program = place.write("../tripwire", tripwire);
  place.call(() => {
    place.git("branch", "-D", "wip");
    place.remove("docs", "src");
  });
  const settings = ["core.fsmonitor", "diff.external", "diff.x.textconv", "filter.x.clean"];
  for (const key of [...settings, "filter.x.smudge"]) place.git("config", key, `${program} ${key}`);
  place.write(".git/info/attributes", "* filter=x diff=x\n");
  for (const file of [program, ...hooks.map((name) => place.write(`.git/hooks/${name}`, tripwire))])
    chmodSync(file, 0o755);
  place.call(() => place.write("README.md", "# Pr0ject\n"));
  place.run("diff");
  for (const { id } of place.log().filter(({ action }) => action !== "lost"))
    place.attempt("undo", id);
  assert.equal(place.exists("../ran") && place.read("../ran"), false);
  assert.equal(place.read("src/app.js"), "KEEP-modified\n");
});

/** A project with a history of over 64 MB. */
function makeLargeProject() {
  const place = makeProject();
  place.git("config", "core.compression", "0");
  writeFileSync(place.path("video.mov"), Buffer.alloc(70 * MB));
  place.commit("video.mov");
  return place;
}

test("a large history comes back whole, and costs the store nothing while it is there", () => {
  const place = makeLargeProject();
  place.configure({ maxFileMB: 1 });
  const before = place.tree();
  place.prompt();
  assert.ok(place.storeStatus().bytes < 2 * MB);
  place.call(() => place.remove(".git"));
  assert.ok(place.storeStatus().bytes > 70 * MB);
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
  place.git("fsck", "--full");
});

test("in a large history, a branch comes back after its remote branch was pruned and git gc has run", () => {
  const place = makeLargeProject();
  place.git("update-ref", "refs/remotes/origin/wip", "wip");
  place.prompt();
  place.git("update-ref", "-d", "refs/remotes/origin/wip");
  const { action } = place.call(() => place.git("branch", "-D", "wip"), "git branch -D wip");
  assert.equal(action, "saved");
  pruneEverything(place);
  place.run("tidy");
  place.run("undo");
  assert.equal(place.git("show", "wip:wip.js"), "KEEP-wip");
});
