// What only git holds is not given up: a ref or a repository stays, or its files stay in the store.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { filesUnder, MB, makePlainProject, makeProject } from "../support/checkpoints.mjs";

const UNCOVERED = {
  "in an excluded folder": { exclude: ["raw"] },
  "too large to copy": { maxFileMB: 0.001 },
};
const ONLY_RUN = "the only run\n".repeat(1000);

for (const [why, settings] of Object.entries(UNCOVERED)) {
  for (const [holder, make, first] of [
    ["new repository", makePlainProject, "init"],
    ["new commit", makeProject, "status"],
  ]) {
    test(`a ${holder} stays if it has the only copy of a file ${why}`, () => {
      const place = make();
      place.configure(settings);
      place.write("raw/run.csv", ONLY_RUN);
      place.call(() => {
        place.git(first);
        place.commit("raw");
      });
      place.call(() => place.remove("raw/run.csv"));
      place.attempt("rewind");
      assert.equal(place.git("show", "HEAD:raw/run.csv"), ONLY_RUN.trim());
    });
  }
}

test("a new repository goes although the user has edited a file outside it", () => {
  const place = makeProject();
  place.call(() => {
    place.git("clone", "-q", ".", "vendored");
    place.write("README.md", "the agent's");
  });
  place.write("README.md", "mine");
  place.run("rewind");
  assert.equal(place.exists("vendored"), false);
});

test("a branch's log and packed commits outlast a full store once a rewind has removed it", () => {
  const place = makeProject();
  const content = randomBytes(MB).toString("base64");
  const { id } = place.call(() => {
    place.git("switch", "-qc", "topic");
    place.write("bulk.txt", content);
    place.commit("bulk.txt");
    place.git("update-ref", "-m", "a note in the log", "refs/heads/topic", "HEAD^");
    place.git("update-ref", "refs/heads/topic", "topic@{1}");
    place.git("switch", "-q", "-");
  });
  place.git("gc", "-q");
  const [, restore] = /guard undo (\w+)/.exec(place.run("rewind", id));
  place.git("reflog", "expire", "--expire=now", "--all");
  place.git("gc", "-q", "--prune=now");
  place.prompt();
  place.configure({ maxStoreMB: 0.9 });
  place.run("tidy");
  assert.ok(place.copiesOf("a note in the log").length > 0);
  place.run("undo", restore);
  assert.equal(place.git("rev-parse", "topic:bulk.txt").length, 40);
});

test("a new branch stays while guard cannot save the objects that only it leads to", () => {
  const place = makeProject();
  place.configure({ exclude: [".git/objects"] });
  place.call(() =>
    place.git("branch", "topic", place.git("commit-tree", "-m", "New", "HEAD^{tree}")),
  );
  assert.match(place.attempt("rewind").text, /could not save \S+objects, which git would delete/);
  assert.equal(place.git("log", "-1", "--format=%s", "topic"), "New");
});

test("an edit in the folder of a submodule that is named like git's objects is seen", async () => {
  const place = makeProject();
  const hook = ".git/modules/src/objects/hooks/pre-commit";
  place.write(hook, "first");
  await sleep(100);
  place.prompt();
  place.write(hook, "the later one");
  const { id } = place.call(() => place.remove(hook));
  place.run("undo", id);
  assert.equal(place.read(hook), "the later one");
});

for (const [holder, make, start] of [
  ["branch", makeProject, ["switch", "-qc", "topic"]],
  ["commit", makeProject, ["status"]],
  ["repository", makePlainProject, ["init"]],
]) {
  test(`a new ${holder} stays if it has the files of an excluded folder that has gone`, () => {
    const place = make();
    place.configure({ exclude: ["raw"] });
    place.write("raw/run.csv", ONLY_RUN);
    place.call(() => {
      place.git(...start);
      place.commit("raw");
      if (holder === "branch") place.git("switch", "-q", "-");
      else place.remove("raw");
    });
    place.attempt("rewind");
    const tip = holder === "branch" ? "topic" : "HEAD";
    assert.equal(place.git("show", `${tip}:raw/run.csv`), ONLY_RUN.trim());
  });
}

test("a new repository goes, though a later call has changed the modes of its objects", () => {
  const place = makePlainProject();
  place.prompt();
  place.call(() => {
    place.git("init", "-q");
    place.commit("src");
  });
  place.call(() => {
    for (const file of filesUnder(place.path(".git/objects"))) fs.chmodSync(file, 0o644);
  });
  place.run("rewind");
  assert.equal(place.exists(".git"), false);
});
