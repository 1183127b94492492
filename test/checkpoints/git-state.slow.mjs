// undo and rewind put back what calls did to HEAD, branches, stashes, the index and a merge in progress.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { agentIn, makePlainProject, makeProject, offeredId } from "../support/checkpoints.mjs";

/** On `feature`, two commits ahead of its remote, with `upstream` beside it and an edit that is staged. */
function projectWithHistory() {
  const place = makeProject();
  place.commit("src");
  place.git("checkout", "-qb", "upstream");
  place.write("README.md", "upstream's\n");
  place.write("docs/new.md", "upstream's\n");
  place.commit("README.md", "docs");
  place.git("checkout", "-q", "feature");
  place.remove("docs/guide.md");
  place.write("src/added.js", "added\n");
  place.commit("src", "docs");
  place.write("src/util.js", "second commit\n");
  place.commit("src");
  return place;
}

const stateOf = (place) => ({
  files: place.tree(),
  status: place.git("status", "--branch", "--porcelain=v2").replace(/^# branch\.ab.*\n/m, ""),
  progress: place.git("status").match(/merg(?:ing|e\))|rebas(?:ing|e in progress)/g),
  index: place.git("ls-files", "--stage"),
  refs: place
    .git("for-each-ref")
    .replace(/^.*\trefs\/remotes\/.*\n?/gm, "")
    .trim(),
  stashes: place.git("stash", "list", "--format=%H %gs"),
});

function mayFail(work) {
  try {
    work();
  } catch (error) {
    assert.equal(error.status, 1, error.message);
  }
}

function stageAnEdit(place) {
  place.write("scripts/build.sh", "staged\n");
  place.git("add", "scripts");
}

function mergeWithConflict(place) {
  place.write("README.md", "ours\n");
  place.commit("README.md");
  mayFail(() => place.git("merge", "upstream"));
  place.write("README.md", "half resolved\n");
}

function bisect(place) {
  place.git("stash", "-qu");
  place.git("bisect", "start", "HEAD", "HEAD~2");
}

function pushAsAnother(place) {
  place.git("push", "-q", "origin", "upstream:main");
}

/** Each is what the agent does, and what the user did first. */
const OPERATIONS = {
  "reset --hard HEAD~2": [(place) => place.git("reset", "-q", "--hard", "HEAD~2"), stageAnEdit],
  "a commit": [(place) => place.commit("draft.txt")],
  "an amend": [(place) => place.git("commit", "-q", "--amend", "-m", "other"), stageAnEdit],
  "a rebase": [(place) => place.git("rebase", "-q", "upstream")],
  "a rebase that stops": [
    (place) => mayFail(() => place.git("rebase", "upstream")),
    (place) => {
      place.write("README.md", "ours\n");
      place.commit("README.md");
    },
  ],
  "a switch": [(place) => place.git("switch", "-q", "upstream")],
  "a switch to a new branch": [(place) => place.git("switch", "-qc", "trial", "upstream")],
  "a detached HEAD": [(place) => place.git("checkout", "-q", "HEAD~2")],
  "git mv": [(place) => place.git("mv", "src", "source"), stageAnEdit],
  "a pull": [
    (place) => place.git("pull", "-q", "--no-rebase", "--no-edit", "origin", "main"),
    pushAsAnother,
  ],
  "merge --abort": [(place) => place.git("merge", "--abort"), mergeWithConflict],
  "a deleted branch and tag": [
    (place) => {
      place.git("branch", "-qD", "wip");
      place.git("tag", "-d", "v1");
    },
    (place) => {
      place.git("tag", "v1");
      place.git("pack-refs", "--all");
    },
  ],
  "deleted notes, and a tool's own ref": [
    (place) => {
      place.git("update-ref", "-d", "refs/notes/commits");
      place.git("update-ref", "-d", "refs/stashed/1");
    },
    (place) => {
      place.git("notes", "add", "-m", "reviewed");
      place.git("update-ref", "refs/stashed/1", "upstream");
    },
  ],
  "an overwritten note": [
    (place) => place.git("notes", "add", "-fm", "other"),
    (place) => place.git("notes", "add", "-m", "reviewed"),
  ],
  "the end of a bisection": [(place) => place.git("bisect", "reset"), bisect],
  "stash -u": [(place) => place.git("stash", "-qu"), stageAnEdit],
  "stash pop": [
    (place) => place.git("stash", "pop", "-q"),
    (place) => {
      stageAnEdit(place);
      place.git("stash", "-q");
    },
  ],
};

for (const [what, [operate, prepare]] of Object.entries(OPERATIONS)) {
  test(`rewind takes back ${what}, and undoing that does it again`, () => {
    const place = projectWithHistory();
    prepare?.(place);
    const before = stateOf(place);
    place.prompt();
    place.call(() => operate(place));
    const after = stateOf(place);
    assert.notDeepEqual(after, before);
    const text = place.run("rewind");
    assert.deepEqual(stateOf(place), before, text);
    place.run("undo", offeredId(text));
    assert.deepEqual(stateOf(place), after);
  });
}

test("a plain undo takes back reset --hard HEAD~2, even after git gc", () => {
  const place = projectWithHistory();
  stageAnEdit(place);
  const before = stateOf(place);
  place.call(() => place.git("reset", "-q", "--hard", "HEAD~2"));
  place.git("reflog", "expire", "--expire-unreachable=now", "--all");
  place.git("gc", "-q", "--prune=now");
  place.run("undo");
  assert.deepEqual(stateOf(place), before);
  place.git("fsck", "--full");
});

test("what the user has staged since stays staged", () => {
  const place = makeProject();
  place.call(() => place.git("add", "draft.txt"));
  place.git("add", "notes");
  place.call(() => place.write("README.md", "edited"));
  place.run("rewind");
  assert.equal(place.git("diff", "--cached", "--name-only"), "notes/ideas.md");
});

test("work that the user has reviewed and committed stays", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => {
    place.write("README.md", "the agent's");
    place.write("new.js", "the agent's");
    place.remove("docs");
    place.write("draft.txt", "not committed");
  });
  place.commit("README.md", "new.js", "docs");
  const head = place.git("rev-parse", "HEAD");
  assert.match(place.run("rewind"), /left .*README\.md.* alone, since it has been committed/);
  assert.equal(place.git("status", "--short", "README.md", "new.js", "docs"), "");
  assert.deepEqual(
    [place.git("rev-parse", "HEAD"), place.read("draft.txt")],
    [head, "KEEP-draft\n"],
  );
});

for (const who of ["the user", "another session"]) {
  test(`a branch that ${who} has moved since stays, and lost commits come back beside it`, () => {
    const place = projectWithHistory();
    const lost = place.git("rev-parse", "HEAD");
    place.prompt();
    const { id } = place.call(() => place.git("reset", "-q", "--hard", "HEAD~2"));
    const commit = () => place.commit("draft.txt");
    if (who === "the user") commit();
    else agentIn(place, { session: "other" }).call(commit);
    const head = place.git("rev-parse", "HEAD");
    assert.match(place.run("rewind", id), /left .*branch feature.* alone/);
    assert.equal(place.git("rev-parse", "HEAD"), head);
    assert.match(place.git("branch", "--points-at", lost), /feature-restored-/);
  });
}

test("a rewind of pushed commits says so, and leaves the remote", () => {
  const place = makeProject();
  place.call(() => {
    place.commit("draft.txt");
    place.git("push", "-q");
  });
  const remote = () => [place.git("ls-remote", "origin"), place.git("rev-parse", "origin/feature")];
  const before = remote();
  assert.match(place.run("rewind"), /branch feature were pushed/);
  assert.deepEqual(remote(), before);
});

test("a commit in a linked worktree is taken back there", () => {
  const place = makeProject();
  place.git("worktree", "add", "-q", "../second");
  const there = { cwd: place.path("../second") };
  const state = () => ["log", "status"].map((verb) => place.git("-C", "../second", verb));
  const before = state();
  agentIn(place, there).call(() => {
    place.write("../second/README.md", "edited");
    place.git("-C", "../second", "commit", "-qam", "by the agent");
  });
  assert.equal(place.guard(["rewind"], there).status, 0);
  assert.deepEqual(state(), before);
});

test("a repository that the agent cloned goes whole, unless the user has committed in it", () => {
  const place = makeProject();
  const before = place.tree();
  const clone = () => place.git("clone", "-q", "../other-project", "vendored");
  place.call(clone);
  place.git("-C", "vendored", "status");
  place.run("rewind");
  assert.deepEqual(place.tree(), before);

  place.prompt();
  place.call(clone);
  place.git("-C", "vendored", "commit", "-q", "--allow-empty", "-m", "the user's");
  place.run("rewind");
  assert.match(place.git("-C", "vendored", "log", "-1"), /the user's/);
  place.git("-C", "vendored", "fsck", "--full");
});

test("a deleted .git comes back with its index, a merge in progress, worktrees, submodules and other files", () => {
  const place = projectWithHistory();
  place.git("worktree", "add", "-q", "../second", "merged");
  place.git(
    "-c",
    "protocol.file.allow=always",
    "submodule",
    "add",
    "-q",
    place.path("../other-project"),
    "sub",
  );
  place.git("commit", "-qm", "a submodule");
  mergeWithConflict(place);
  const others = [".git/git-crypt/keys/default", `.git/lfs/objects/ab/cd/${"abcd".repeat(16)}`];
  for (const name of others) place.write(name, name);
  const state = () => [
    stateOf(place),
    others.map(place.read),
    place.git("reflog"),
    ...["../second", "sub"].map((folder) =>
      place.git("-C", folder, "status", "--short", "--branch"),
    ),
  ];
  const before = state();
  place.call(() => place.remove(".git"));
  assert.match(place.run("undo"), /restored the repository \.git/);
  assert.deepEqual(state(), before);
  place.git("fsck", "--full");
});

test("a removed worktree is no loss while all in it was committed", () => {
  const place = makeProject();
  place.git("worktree", "add", "-q", "trees/try", "wip");
  const { report } = place.call(() => place.git("worktree", "remove", "trees/try"));
  assert.equal(report.model, "");
  place.run("rewind");
  assert.equal(place.git("-C", "trees/try", "status", "--short", "--branch"), "## wip");
});

test("an edit that git fetch and git reset --hard discard is reported, though upstream changed the file too", () => {
  const place = makeProject();
  place.git("clone", "-q", "../.remotes/project.git", "../elsewhere");
  place.write("../elsewhere/src/app.js", "upstream's\n");
  place.git("-C", "../elsewhere", "commit", "-qam", "upstream");
  place.git("-C", "../elsewhere", "push", "-q");
  const { report } = place.call(() => {
    place.git("fetch", "-q");
    place.git("reset", "-q", "--hard", "origin/main");
  });
  assert.match(report.model, /1 item.*src\/app\.js/);
});

test("an edit that is formatted, committed and pushed in one call is no loss", () => {
  const place = makeProject();
  const { report } = place.call(() => {
    place.write("src/app.js", "KEEP-modified;\n");
    place.commit("src");
    place.git("push", "-q");
  });
  assert.equal(report.model, "");
});

const IN_MAIN_CHECKOUT = {
  commits: (place) => place.commit("draft.txt"),
  "switches branches": (place) => place.git("switch", "-q", "wip"),
  stashes: (place) => place.git("stash", "-q"),
};

for (const [what, operate] of Object.entries(IN_MAIN_CHECKOUT)) {
  test(`a rewind in a worktree leaves the main checkout, where the user ${what} during a call`, () => {
    const place = makeProject();
    place.git("worktree", "add", "-q", "../second");
    const there = { cwd: place.path("../second") };
    agentIn(place, there).call(() => {
      place.write("../second/report.txt", "the agent's");
      operate(place);
    });
    const before = stateOf(place);
    assert.equal(place.guard(["rewind"], there).status, 0);
    assert.deepEqual(stateOf(place), before);
    assert.equal(place.exists("../second/report.txt"), false);
  });
}

test("a repository that a program moved in is not taken for its creation", async () => {
  const place = makeProject();
  await sleep(100);
  place.prompt();
  place.call(() => place.move("../other-project", "vendored"));
  assert.match(place.run("rewind"), /left .*vendored\/\.git.* alone, since it was moved here/);
  place.git("-C", "vendored", "fsck", "--full");
  assert.equal(place.git("-C", "vendored", "status", "--short"), "M lib.js");
});

test("a repository that was moved within the project goes back whole", () => {
  const place = makeProject();
  place.move("../other-project", "nested");
  const before = place.tree();
  assert.equal(place.call(() => place.move("nested", "vendored")).report.model, "");
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
  place.git("-C", "nested", "fsck", "--full");
});

test("an undo leaves a new repository with its files", () => {
  const place = makeProject();
  const { id } = place.call(() => {
    place.git("worktree", "add", "-q", "trees/try");
    place.remove("draft.txt");
  });
  place.run("undo", id);
  assert.equal(place.git("-C", "trees/try", "status", "--short"), "");
});

test("a stash stays while the file whose edits it holds is left alone", () => {
  const place = makeProject();
  place.call(() => place.git("stash", "-q"));
  place.write("src/app.js", "the user's next");
  place.run("rewind");
  assert.equal(place.git("show", "stash:src/app.js"), "KEEP-modified");
});

test("the files of a merge stay once the user has committed on top of it", () => {
  const place = projectWithHistory();
  place.call(() => place.git("merge", "-q", "--no-edit", "upstream"));
  place.commit("draft.txt");
  const before = stateOf(place);
  place.run("rewind");
  assert.deepEqual(stateOf(place), before);
});

test("a project inside a bare repository's folder is covered like any other", () => {
  const place = makeProject();
  place.git("clone", "-q", "--bare", ".", "../app.git");
  place.git("-C", "../app.git", "worktree", "add", "-q", "main", "main");
  const there = { cwd: place.path("../app.git/main") };
  const names = ["Cargo.lock", "logs/notes.txt"].map((name) => `../app.git/main/${name}`);
  for (const name of names) place.write(name, name);
  const { report } = agentIn(place, there).call(() => place.remove(...names));
  assert.match(report.model, /2 items/);
  assert.equal(place.guard(["undo"], there).status, 0);
  assert.deepEqual(names.map(place.read), names);
});

for (const [work, command] of [
  ["committed", ["commit", "-qm", "Mine", "--allow-empty"]],
  ["staged", ["add", "draft.txt"]],
]) {
  test(`an index that a call moved aside stays there once the user has ${work}`, () => {
    const place = makeProject();
    place.git("add", "src");
    place.call(() => {
      place.move(".git/index", ".git/index.bak");
      place.git("reset", "-q");
    });
    place.git(...command);
    const staged = place.git("ls-files", "-s");
    place.attempt("rewind");
    assert.deepEqual([place.exists(".git/index.bak"), place.git("ls-files", "-s")], [true, staged]);
  });
}

test("a repository that the user made in the agent's folder keeps the objects that it needs", () => {
  const place = makePlainProject();
  const { id } = place.call(() => place.write(".git/hooks/note", "the agent's"));
  place.git("init", "-q");
  place.commit("README.md");
  place.call(() => place.commit("src"));
  place.commit("draft.txt");
  place.attempt("rewind", id);
  place.git("fsck", "--no-dangling");
});

test("an undo moves no branch under a new worktree that stays", () => {
  const place = makeProject();
  const { id } = place.call(() => {
    place.git("worktree", "add", "-q", "inner", "wip");
    place.git("-C", "inner", "commit", "-qm", "By the agent", "--allow-empty");
  });
  const tip = place.git("rev-parse", "wip");
  place.attempt("undo", id);
  assert.equal(place.git("-C", "inner", "rev-parse", "HEAD"), tip);
});

test("HEAD is not put on another name in the place of a branch whose name is not UTF-8", () => {
  const place = makeProject();
  execFileSync("sh", ["-c", `git switch -qc "$(printf 'caf\\351')"`], { cwd: place.project });
  const { id } = place.call(() => place.git("switch", "-q", "main"));
  place.attempt("undo", id);
  place.git("rev-parse", "--verify", "HEAD");
});

test("a dropped stash that the user has dealt with since comes back as a branch, not as a stash", () => {
  const place = makeProject();
  place.git("stash", "-q");
  const stash = place.git("rev-parse", "stash");
  const { id } = place.call(() => place.git("stash", "drop", "-q"));
  place.git("stash", "store", stash);
  place.prompt();
  place.git("stash", "drop", "-q");
  const stashes = place.git("stash", "list");
  place.run("rewind", id);
  assert.equal(place.git("stash", "list"), stashes);
  assert.match(place.git("branch", "--points-at", stash), /stash-\w+-restored-/);
});

test("the only stash comes back after its log has expired", () => {
  const place = makeProject();
  place.git("stash", "clear");
  stageAnEdit(place);
  place.git("stash", "-q");
  const before = stateOf(place);
  const { id } = place.call(() => place.git("reflog", "expire", "--expire=now", "refs/stash"));
  assert.equal(place.git("stash", "list"), "");
  place.run("undo", id);
  assert.deepEqual(stateOf(place), before);
});

test("a dropped stash comes back as a branch where it would take the ref of one whose log has expired", () => {
  const place = makeProject();
  const dropped = place.git("rev-parse", "refs/stash");
  stageAnEdit(place);
  place.git("stash", "-q");
  const { id } = place.call(() => place.git("stash", "drop", "-q", "stash@{1}"));
  const kept = place.git("rev-parse", "refs/stash");
  place.git("reflog", "expire", "--expire=now", "refs/stash");
  place.attempt("undo", id);
  assert.equal(place.git("rev-parse", "refs/stash"), kept);
  assert.match(place.git("branch", "--points-at", dropped), /stash-\w+-restored-/);
});

test("HEAD is not put on a branch that has since become an alias", () => {
  const place = makeProject();
  const { id } = place.call(() => {
    place.git("switch", "-qc", "topic");
    place.commit("src");
  });
  place.git("branch", "-m", "feature", "next");
  place.git("symbolic-ref", "refs/heads/feature", "refs/heads/next");
  const { index } = stateOf(place);
  place.attempt("rewind", id);
  assert.equal(place.git("symbolic-ref", "HEAD"), "refs/heads/topic");
  assert.equal(stateOf(place).index, index);
});

test("HEAD stays with its files and index, if the branch to return to has moved since", () => {
  const place = projectWithHistory();
  const { id } = place.call(() => {
    place.git("switch", "-qc", "topic");
    place.write("src/util.js", "the agent's\n");
    place.commit("src");
  });
  place.git("branch", "-f", "feature", "upstream");
  const before = stateOf(place);
  assert.match(place.attempt("rewind", id).text, /moved HEAD, or the branch/);
  assert.deepEqual(stateOf(place), before);
});

test("a branch comes back in a repository whose folder is named worktrees", () => {
  const place = makeProject();
  place.git("clone", "-q", ".", "worktrees");
  place.git("-C", "worktrees", "branch", "topic");
  const { id } = place.call(() => place.git("-C", "worktrees", "branch", "-qD", "topic"));
  place.run("undo", id);
  assert.match(place.git("-C", "worktrees", "branch"), /topic/);
});

test("a stash that a call gave another message is not doubled", () => {
  const place = makeProject();
  place.git("commit", "-qam", "All");
  place.git("stash", "clear");
  const stash = (text) => {
    place.write("README.md", text);
    place.git("stash", "-q");
    return place.git("rev-parse", "refs/stash");
  };
  const older = stash("older");
  const newer = stash("newer");
  const { id } = place.call(() => {
    place.git("stash", "clear");
    place.git("stash", "store", "-m", "renamed", older);
    place.git("stash", "store", "-m", "renamed", newer);
    place.write("README.md", "the agent's");
  });
  place.attempt("undo", id);
  assert.equal(place.git("stash", "list").split("\n").length, 2);
});
