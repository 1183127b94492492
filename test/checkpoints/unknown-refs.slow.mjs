// A ref that git could not read is not new, and one that a call has damaged comes back.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { agentIn, makeProject, unprivileged } from "../support/checkpoints.mjs";

test("a stash that git could not read is not new once a call has mended it", () => {
  const place = makeProject();
  place.git("stash", "push", "-q", "src/app.js");
  const [stashes, ref] = [place.git("stash", "list"), place.read(".git/refs/stash")];
  place.write(".git/refs/stash", "damaged\n");
  place.prompt();
  place.call(() => {
    place.write(".git/refs/stash", ref);
    place.git("stash", "apply", "-q");
  });
  place.run("rewind");
  assert.equal(place.git("stash", "list"), stashes);
});

test("a branch whose file a call has damaged comes back", () => {
  const place = makeProject();
  const refs = place.git("for-each-ref");
  const { report } = place.call(() => place.write(".git/refs/heads/wip", "damaged\n"));
  assert.match(report.model, /wip/);
  place.run("rewind");
  assert.equal(place.git("for-each-ref"), refs);
});

test("a branch that is an alias of another stays one, and comes back as one", () => {
  const place = makeProject();
  place.git("symbolic-ref", "refs/heads/alias", "refs/heads/feature");
  const refs = place.git("for-each-ref");
  const changes = [
    () => place.commit("src"),
    () => place.git("symbolic-ref", "--delete", "refs/heads/alias"),
    () => place.git("update-ref", "--no-deref", "refs/heads/alias", "wip"),
  ];
  for (const change of changes) {
    place.run("rewind", place.call(change).id);
    assert.equal(place.git("for-each-ref"), refs);
    assert.equal(place.git("symbolic-ref", "refs/heads/alias"), "refs/heads/feature");
  }
});

test("a branch in a folder that could not be read is not new once a call has packed it", () => {
  const place = makeProject();
  const run = unprivileged(place);
  const hook = { guard: (args, { input, cwd }) => run(args, { input, cwd }) };
  const agent = agentIn({ ...place, ...hook });
  place.git("branch", "team/topic");
  fs.chmodSync(place.path(".git/refs/heads/team"), 0);
  const { end } = agent.begin();
  fs.chmodSync(place.path(".git/refs/heads/team"), 0o755);
  place.git("pack-refs", "--all");
  end();
  place.attempt("rewind");
  assert.equal(place.git("rev-parse", "team/topic"), place.git("rev-parse", "HEAD"));
});

test("a branch's log is saved before the branch goes, even behind a link", () => {
  const place = makeProject();
  // No checkpoint follows a link to there.
  place.move(".git/logs", "../.ssh/logs");
  fs.symlinkSync(place.path("../.ssh/logs"), place.path(".git/logs"));
  place.call(() => place.git("update-ref", "-m", "a telling reason", "refs/heads/topic", "HEAD"));
  place.run("rewind");
  assert.equal(place.exists("../.ssh/logs/refs/heads/topic"), false);
  assert.notDeepEqual(place.copiesOf("a telling reason"), []);
});

test("a branch that git could not read behind a link is not new once a call has mended it", () => {
  const place = makeProject();
  place.move(".git/refs", "../.ssh/refs");
  fs.symlinkSync(place.path("../.ssh/refs"), place.path(".git/refs"));
  place.write(".git/refs/heads/topic", "damaged");
  const head = place.git("rev-parse", "HEAD");
  place.call(() => {
    place.write(".git/refs/heads/topic", `${head}\n`);
    place.git("switch", "-qc", "other");
  });
  place.attempt("rewind");
  assert.equal(place.git("rev-parse", "topic"), head);
});

test("a branch that is a link to a file that was away is not new once that is back", () => {
  const place = makeProject();
  fs.symlinkSync(place.path("../.ssh/ref"), place.path(".git/refs/heads/shared"));
  const head = place.git("rev-parse", "HEAD");
  place.call(() => {
    place.write("../.ssh/ref", `${head}\n`);
    place.git("branch", "other");
  });
  place.attempt("rewind");
  assert.equal(place.git("rev-parse", "shared"), head);
});

test("no other stash is dropped for one that follows a damaged entry", () => {
  const place = makeProject();
  const { id } = place.call(() => place.git("stash", "-q"));
  for (const text of ["damaged", "latest"]) {
    place.write("README.md", text);
    place.git("stash", "-q");
  }
  const damaged = place.git("rev-parse", "stash@{1}");
  place.remove(`.git/objects/${damaged.slice(0, 2)}/${damaged.slice(2)}`);
  place.attempt("rewind", id);
  assert.ok(place.read(".git/logs/refs/stash").includes(` ${damaged} `));
});

test("a branch that a call has pointed at no commit comes back", () => {
  const place = makeProject();
  const tip = place.git("rev-parse", "wip");
  const { id } = place.call(() => place.write(".git/refs/heads/wip", `${"a".repeat(40)}\n`));
  place.run("undo", id);
  assert.equal(place.git("rev-parse", "wip"), tip);
});
