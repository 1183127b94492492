// What a failed or killed restore has done to refs, objects and the index is taken back.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import {
  agentIn,
  filesUnder,
  makeProject,
  messagesOf,
  unprivileged,
  withFaults,
} from "../support/checkpoints.mjs";
import {
  afterBusyCall,
  killedAt,
  killedAtTheEnd,
  LATIN_1,
  pictureOf,
  shell,
  undoKilledOnce,
} from "../support/interruptions.mjs";

test("the index stays while git refuses to move HEAD", () => {
  const { place, id, after } = afterBusyCall();
  place.write(".git/HEAD.lock", "");
  assert.equal(place.attempt("rewind", id).status, 1);
  assert.deepEqual(pictureOf(place).git, after.git);
});

test("a rollback leaves the very branch that it was to bring back, if the user has done so first", () => {
  const place = makeProject();
  const ref = place.path(".git/refs/heads/topic");
  place.git("branch", "topic");
  const text = place.read(ref);
  place.call(() => {
    place.git("branch", "-D", "topic");
    place.write("new.txt", "the agent's");
  });
  const writesBeforeRename = { file: place.path("new.txt"), to: ref, text };
  place.guard(["rewind"], withFaults(place, { writesBeforeRename }));
  assert.equal(place.git("rev-parse", "topic"), text.trim());
});

test("a killed rewind waits to be taken back until git works, and hooks go on meanwhile", () => {
  for (let at = 1; ; at++) {
    const { place, id, after } = afterBusyCall();
    assert.ok(place.guard(["rewind", id], killedAt(place, "git", at)).signal);
    if (pictureOf(place).git[0] === after.git[0]) continue;
    const failing = withFaults(place, { fail: { operation: "git", at: 1, lasts: true } });
    assert.equal(place.prompt("Go on", failing).status, 0);
    place.prompt();
    assert.deepEqual(pictureOf(place), after);
    return;
  }
});

test("a repository that a killed undo brought back stays whole once the user has committed in it", () => {
  const { place } = undoKilledOnce(
    (it) => it.remove(".git"),
    (it) => it.exists(".git/HEAD"),
  );
  place.commit("draft.txt");
  place.prompt();
  place.git("fsck", "--no-dangling");
  assert.equal(place.git("show", "HEAD:draft.txt"), "KEEP-draft");
});

const BRANCH_USES = {
  "checked out": [["switch", "-q", "topic"]],
  "checked out in another worktree": [["worktree", "add", "-q", "../other", "topic"]],
  moved: [["branch", "-f", "topic", "HEAD"]],
  "moved and moved back": [
    ["branch", "-f", "topic", "HEAD"],
    ["branch", "-f", "topic", "topic@{1}"],
  ],
};

function afterBranchCameBack() {
  const makeBranch = (place) => {
    place.git("branch", "topic");
    place.commit("src");
  };
  return killedAtTheEnd(makeBranch, (it) => it.git("branch", "-D", "topic"));
}

for (const [use, commands] of Object.entries(BRANCH_USES)) {
  test(`a recovery leaves a branch that came back, and that the user has ${use}`, () => {
    const { place } = afterBranchCameBack();
    for (const command of commands) place.git(...command);
    const log = place.git("reflog", "topic");
    assert.match(messagesOf(place.prompt()).human, /but for branch topic,/);
    assert.equal(place.git("reflog", "topic"), log);
  });
}

test("a recovery takes out a branch that came back, and that nobody has used", () => {
  const { place, after } = afterBranchCameBack();
  place.prompt();
  assert.deepEqual(pictureOf(place), after);
});

/** Each is what the user did first, and what the agent does. */
const ODD_REFS = {
  "a branch that became an alias": [
    ":",
    "git branch -m feature next && git symbolic-ref refs/heads/feature refs/heads/next",
  ],
  "an alias that went with its branch": [
    "git symbolic-ref refs/heads/alias refs/heads/wip",
    "git symbolic-ref -d refs/heads/alias && git branch -qD wip",
  ],
  "a stash whose log has expired": [":", "git reflog expire --expire=now refs/stash"],
  "a stash whose message is not UTF-8": [":", `git stash -q -m ${LATIN_1}`],
};

for (const [what, scripts] of Object.entries(ODD_REFS)) {
  test(`a killed rewind of ${what} is taken back whole`, () => {
    const [prepare, change] = scripts.map(shell);
    const { place, after } = killedAtTheEnd(prepare, (it) => {
      change(it);
      it.write("draft.txt", "the agent's");
    });
    place.prompt();
    assert.deepEqual(pictureOf(place), after);
    // Git would not list it if it dangled.
    assert.equal(place.exists(".git/refs/heads/alias"), false);
  });
}

test("HEAD leaves no branch to which a rollback could not return it", () => {
  const place = makeProject();
  place.call(() => shell(`git switch -qc ${LATIN_1}`)(place));
  const head = fs.readFileSync(place.path(".git/HEAD"));
  assert.match(place.attempt("rewind").text, /not UTF-8/);
  assert.deepEqual(fs.readFileSync(place.path(".git/HEAD")), head);
});

test("a branch and its index stay together, though git fails after it has done its work", () => {
  let failures = 0;
  for (let at = 1; at < 40; at++) {
    const place = makeProject();
    const before = pictureOf(place);
    place.call(() => place.commit("src"));
    const after = pictureOf(place);
    const fail = { operation: "git", at, isLate: true };
    failures += Number(
      /git refused/.test(place.guard(["rewind"], withFaults(place, { fail })).stderr),
    );
    const now = pictureOf(place).git;
    assert.deepEqual(now, now[1] === before.git[1] ? before.git : after.git, `git ${at}`);
  }
  assert.ok(failures > 0);
});

test("a moved repository goes back, though git has freshened one of its objects since", () => {
  const place = makeProject();
  place.git("clone", "-q", "--no-hardlinks", ".", "inner");
  const before = place.tree();
  place.prompt();
  place.call(() => place.move("inner", "renamed"));
  place.call(() => {
    const objects = filesUnder(place.path("renamed/.git/objects"));
    for (const file of objects.filter((it) => /\w{38}/.test(it))) fs.utimesSync(file, 1e9, 1e9);
  });
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
  place.git("-C", "inner", "fsck", "--no-dangling");
});

test("a killed rewind across two branches is taken back, whichever of them it had moved", () => {
  const place = makeProject();
  const start = place.git("symbolic-ref", "--short", "HEAD");
  place.git("branch", "topic");
  place.prompt();
  const { id } = place.call(() => {
    const commit = place.git("commit-tree", "-p", "HEAD", "-m", "Empty", "HEAD^{tree}");
    place.git("branch", "-f", "topic", commit);
  });
  place.call(() => place.git("switch", "-q", "topic"));
  const after = pictureOf(place);
  for (let at = 1; place.git("symbolic-ref", "--short", "HEAD") !== start; at++) {
    assert.deepEqual(pictureOf(place), after, `git ${at}`);
    assert.ok(at < 60, "the rewind was never done");
    place.guard(["rewind", id], killedAt(place, "git", at));
    place.prompt();
  }
});

/** One call has deleted a branch, and the next has pruned its commit. All of that has just come back. */
function afterPrunedBranchCameBack() {
  for (let at = 1; ; at++) {
    const place = makeProject();
    const commit = place.git("commit-tree", "-p", "HEAD", "-m", "Only here", "HEAD^{tree}");
    place.git("branch", "topic", commit);
    place.call(() => place.git("branch", "-D", "topic"));
    place.call(() => place.git("prune", "--expire=now"));
    assert.ok(place.guard(["rewind"], killedAt(place, "rm", at)).signal, "it was never reached");
    if (place.exists(".git/refs/heads/topic")) return place;
  }
}

test("a branch that git will not yet take back keeps its objects until it does", () => {
  const place = afterPrunedBranchCameBack();
  place.write(".git/refs/heads/topic.lock", "");
  assert.match(messagesOf(place.prompt()).human, /half done/);
  place.git("fsck", "--no-dangling");
  place.remove(".git/refs/heads/topic.lock");
  assert.match(messagesOf(place.prompt()).human, /has taken it back\./);
});

test("a branch that came back and that the user has built on keeps its objects", () => {
  const place = afterPrunedBranchCameBack();
  const commit = place.git("commit-tree", "-p", "topic", "-m", "Mine", "HEAD^{tree}");
  place.git("branch", "-f", "topic", commit);
  place.prompt();
  place.git("fsck", "--no-dangling");
});

test("a ref that git cannot tell of does not keep the files from going back", () => {
  const place = makeProject();
  place.call(() => {
    place.git("branch", "-D", "wip");
    place.remove("draft.txt");
  });
  const meanwhile = { operation: "fsync", at: 1, script: "echo '[broken' >> .git/config" };
  const { stderr } = place.guard(["rewind"], withFaults(place, { meanwhile }));
  assert.doesNotMatch(stderr, /half done/);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("the log that a rollback deletes with a branch that came back is saved first", () => {
  const { place } = killedAtTheEnd(
    (it) => {
      it.configure({ maxFileMB: 0.0001 });
      it.git("update-ref", "-m", "a telling reason", "refs/heads/topic", "HEAD");
    },
    (it) => it.remove(".git/refs/heads/topic"),
  );
  place.prompt();
  assert.equal(place.exists(".git/logs/refs/heads/topic"), false);
  assert.notDeepEqual(place.copiesOf("a telling reason"), []);
});

test("a branch that came back with its worktree is taken back with it", () => {
  const { place, after } = killedAtTheEnd(
    (it) => it.git("worktree", "add", "-q", "-b", "topic", "inner"),
    (it) => {
      it.git("worktree", "remove", "inner");
      it.git("branch", "-D", "topic");
    },
  );
  assert.doesNotMatch(messagesOf(place.prompt()).human, /but for/);
  assert.deepEqual(pictureOf(place), after);
});

test("a lock that git has left on HEAD does not leave a rewind half done", () => {
  const place = makeProject();
  place.call(() => {
    place.commit("src");
    place.remove("draft.txt");
  });
  place.write(".git/HEAD.lock", "");
  assert.doesNotMatch(place.attempt("rewind").text, /half done/);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a repository gets a mode that shuts git out only once its refs are back", () => {
  const place = makeProject();
  const run = unprivileged(place);
  const agent = agentIn({ ...place, guard: (args, { input, cwd }) => run(args, { input, cwd }) });
  const head = place.git("rev-parse", "HEAD");
  fs.chmodSync(place.path(".git"), 0o555);
  agent.prompt();
  agent.call(() => {
    fs.chmodSync(place.path(".git"), 0o755);
    place.commit("src");
  });
  const { status, stderr } = run(["rewind"]);
  assert.equal(status, 0, stderr);
  assert.equal(place.git("rev-parse", "HEAD"), head);
});

/** Each is what the user does first, what the user does after a call that commits, and what the next call does. */
const UNMOVABLE = {
  "is on a branch whose name is not UTF-8": [`git switch -qc ${LATIN_1}`, ":", ":"],
  "gets settings back that git rejects": [
    ":",
    "cp .git/config ../config && echo '[broken' >> .git/config",
    "cp ../config .git/config",
  ],
};

for (const [what, scripts] of Object.entries(UNMOVABLE)) {
  test(`a killed rewind is taken back in a repository that ${what}`, () => {
    const [prepare, byUser, byCall] = scripts.map(shell);
    for (let at = 1; ; at++) {
      const place = makeProject();
      prepare(place);
      place.prompt();
      place.call(() => place.commit("src"));
      byUser(place);
      place.call(() => byCall(place));
      if (!place.guard(["rewind"], killedAt(place, "fsync", at)).signal) break;
      assert.doesNotMatch(messagesOf(place.prompt()).human, /half done/);
    }
  });
}

test("a recovery that brings back settings that git rejects can be tried twice", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.git("branch", "-qD", "wip"));
  place.call(() => place.write(".git/config", "[broken"));
  assert.ok(place.guard(["rewind"], killedAt(place, "rm", 1)).signal);
  assert.ok(place.exists(".git/refs/heads/wip"));
  for (let at = 1; place.read(".git/config") !== "[broken"; at++) {
    assert.ok(place.guard(["mark", "later"], killedAt(place, "rm", at)).signal);
  }
  assert.match(messagesOf(place.prompt()).human, /taken it back/);
});

test("a recovery ends though a branch that came back, and is in use, is in another's way", () => {
  const { place } = killedAtTheEnd(
    (it) => it.git("branch", "topic"),
    (it) => {
      it.git("branch", "-m", "topic", "topic/new");
      it.write("draft.txt", "the agent's");
    },
  );
  place.git("branch", "-f", "topic", "wip");
  assert.match(messagesOf(place.prompt()).human, /taken it back, but for branch topic/);
  assert.equal(place.read("draft.txt"), "the agent's");
});

test("a recovery ends though a branch cannot return to a commit that is not there", () => {
  const place = makeProject();
  place.call(() => {
    place.write(".git/refs/heads/wip", `${"a".repeat(40)}\n`);
    place.write("draft.txt", "the agent's");
  });
  assert.ok(place.guard(["rewind"], killedAt(place, "rm", 1)).signal);
  assert.doesNotMatch(place.read(".git/refs/heads/wip"), /a{40}/);
  assert.match(messagesOf(place.prompt()).human, /taken it back/);
  assert.equal(place.read("draft.txt"), "the agent's");
});

test("a recovery that waits for a writer loses no branch that another is in the way of", () => {
  const { place, after } = killedAtTheEnd(
    () => {},
    (it) => {
      it.git("branch", "-m", "feature", "feature/new");
      it.git("add", "draft.txt");
    },
  );
  const descriptor = fs.openSync(place.path(".git/index"), "a");
  assert.match(messagesOf(place.prompt()).human, /half done/);
  fs.closeSync(descriptor);
  place.prompt();
  assert.deepEqual(pictureOf(place), after);
});

test("a branch that git fails to take back is tried again, though another differs only in case", () => {
  const { place, after } = killedAtTheEnd(
    () => {},
    (it) => it.git("branch", "Wip"),
  );
  const lock = place.write(".git/refs/heads/Wip.lock", "");
  assert.match(messagesOf(place.prompt()).human, /half done/);
  fs.rmSync(lock);
  place.prompt();
  assert.deepEqual(pictureOf(place), after);
});

test("a recovery waits while git passes over a branch that it has to take back", () => {
  const { place, after } = killedAtTheEnd(
    () => {},
    (it) => it.git("branch", "-f", "wip"),
  );
  const tip = place.read(".git/refs/heads/wip");
  place.write(".git/refs/heads/wip", "unreadable");
  assert.match(messagesOf(place.prompt()).human, /half done/);
  place.write(".git/refs/heads/wip", tip);
  place.prompt();
  assert.deepEqual(pictureOf(place), after);
});
