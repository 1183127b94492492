// A restore that is killed, or meets a failure, at any step leaves each set of tied changes whole.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { test } from "node:test";
import { isDeepStrictEqual } from "node:util";
import {
  agentIn,
  equip,
  filesUnder,
  makeProject,
  messagesOf,
  offeredId,
  unprivileged,
  withFaults,
} from "../support/checkpoints.mjs";
import { makeHome } from "../support/home.mjs";

const DATABASE = ["data/app.db", "data/app.db-wal"];

function writeDatabase(place, moment) {
  place.write(DATABASE[0], `SQLite format 3\0${moment}`);
  place.write(DATABASE[1], moment);
}

const pictureOf = (place) => ({
  ...place.tree(),
  git: [place.git("symbolic-ref", "HEAD"), place.git("for-each-ref"), place.git("ls-files", "-s")],
});

/** A call has swapped two files, put a file in a folder's place, written a database and committed. */
function afterBusyCall() {
  const place = makeProject();
  writeDatabase(place, "first");
  const before = pictureOf(place);
  const { id } = place.call(() => {
    place.move("draft.txt", "spare");
    place.move(".env", "draft.txt");
    place.move("spare", ".env");
    place.move("notes", "moved");
    place.write("notes", "a file");
    writeDatabase(place, "second");
    place.git("switch", "-qc", "topic");
    place.commit("src");
  });
  return { place, id, before, after: pictureOf(place) };
}

const killedAt = (place, operation, at) => withFaults(place, { kill: { operation, at } });

for (const [operation, stride] of [
  ["rename", 1],
  ["git", 2],
]) {
  test(`the next hook takes back a rewind that was killed at any use of ${operation}`, () => {
    let halves = 0;
    for (let at = 1, signal = "SIGKILL"; signal; at += stride) {
      const { place, id, before, after } = afterBusyCall();
      ({ signal } = place.guard(["rewind", id], killedAt(place, operation, at)));
      const isHalf = Object.keys(place.tree()).some(isScratch) && !place.exists("moved/ideas.md");
      halves += Number(isHalf);
      place.prompt();
      const now = pictureOf(place);
      assert.deepEqual(now, now.notes === "folder" ? before : after, `${operation} ${at}`);
    }
    assert.ok(halves > 0, "no kill came in the middle");
  });
}

test("tied files go back together or not at all, whichever rename fails", () => {
  const sets = [DATABASE, ["draft.txt", ".env"]];
  for (let at = 1, isHit = true; isHit; at++) {
    const { place, id, before, after } = afterBusyCall();
    const failing = withFaults(place, { fail: { operation: "rename", at } });
    isHit = place.guard(["rewind", id], failing).status !== 0;
    place.prompt();
    const now = pictureOf(place);
    for (const names of sets) {
      const wanted = now[names[0]] === before[names[0]] ? before : after;
      for (const name of names) assert.equal(now[name], wanted[name], `${name}, rename ${at}`);
    }
    assert.deepEqual(Object.keys(now).filter(isScratch), []);
  }
});

const isScratch = (name) => name.includes(".guard-restoring");

test("the index stays while git refuses to move HEAD", () => {
  const { place, id, after } = afterBusyCall();
  place.write(".git/HEAD.lock", "");
  assert.equal(place.attempt("rewind", id).status, 1);
  assert.deepEqual(pictureOf(place).git, after.git);
});

/** Kills a rewind at the first rename after which `isReached` holds. */
function killedOnce(isReached) {
  for (let at = 1; ; at++) {
    const stage = afterBusyCall();
    const { signal } = stage.place.guard(["rewind"], killedAt(stage.place, "rename", at));
    assert.ok(signal, "the state was never reached");
    if (isReached(stage.place)) return stage;
  }
}

test("after a kill, a database that a program has used since stays, and all else is taken back", () => {
  const { place, after } = killedOnce((it) => !it.exists(DATABASE[1]));
  writeDatabase(place, "third");
  assert.match(messagesOf(place.prompt()).human, /taken it back, but for .*app\.db/);
  assert.deepEqual(DATABASE.map(place.read), ["SQLite format 3\0third", "third"]);
  writeDatabase(place, "second");
  assert.deepEqual(pictureOf(place), after);
});

test("a killed rewind can be run again, even after the recovery was killed too", () => {
  const { place, before } = killedOnce((it) => !it.exists(DATABASE[1]));
  assert.equal(place.guard(["rewind"], killedAt(place, "rename", 3)).signal, "SIGKILL");
  place.run("rewind");
  assert.deepEqual(pictureOf(place), before);
});

test("a killed rewind is taken back where its project has been moved", () => {
  const { place, id, before } = killedOnce((it) => !it.exists("draft.txt"));
  place.move(".", "../elsewhere");
  const { status, stderr } = place.guard(["rewind", id], { cwd: place.path("../elsewhere") });
  assert.equal(status, 0, stderr);
  place.move("../elsewhere", ".");
  assert.deepEqual(pictureOf(place), before);
});

test("a killed rewind is taken back once its folder has returned from the path of another project", () => {
  for (let at = 1; ; at++) {
    const place = makeProject();
    const cwd = place.path("../other-project");
    const there = agentIn(place, { session: "other", cwd });
    place.prompt();
    there.call(() => place.remove(cwd));
    place.move(".", cwd);
    const { id } = there.call(() => fs.renameSync(`${cwd}/draft.txt`, `${cwd}/moved.txt`));
    const { signal } = place.guard(["rewind", id], { ...killedAt(place, "rename", at), cwd });
    assert.ok(signal, "the state was never reached");
    place.move(cwd, ".");
    if (place.exists("moved.txt")) continue;
    place.prompt();
    assert.equal(place.read("moved.txt"), "KEEP-draft\n");
    break;
  }
});

test("a killed rewind is taken back in its own folder, though another has taken its place", () => {
  for (const files of [[], ["other.txt"]]) {
    const { place, after } = killedOnce((it) => !it.exists(DATABASE[1]));
    place.move(".", "../aside");
    fs.mkdirSync(place.project);
    for (const name of files) place.write(name, "of another project");
    place.git("init", "-q");
    assert.equal(messagesOf(place.prompt()).human, "");
    place.guard(["rewind", "--dry-run"], { cwd: place.path("../aside") });
    place.remove(".");
    place.move("../aside", ".");
    assert.deepEqual(pictureOf(place), after);
  }
});

test("a file that is saved during a rewind stays, and the others go back", () => {
  const place = makeProject();
  const before = place.tree();
  place.call(() => {
    for (const name of [".env", "README.md", "draft.txt"]) place.write(name, "the agent's");
    place.write("new.txt", "new");
  });
  const late = { file: place.path("new.txt"), to: place.path(".env"), text: ", and mine" };
  place.guard(["rewind"], withFaults(place, { writesBeforeRename: late }));
  const now = place.tree();
  assert.equal(place.read(".env"), "the agent's, and mine");
  assert.deepEqual(
    [now["README.md"], now["draft.txt"]],
    [before["README.md"], before["draft.txt"]],
  );
});

test("a file with two names is whole after a kill at any step of its rewind", () => {
  for (let killAt = 1, signal = "SIGKILL"; signal; killAt++) {
    const place = equip(makeHome());
    fs.linkSync(place.write("a.txt", "the user's own"), place.path("b.txt"));
    place.call(() => place.write("a.txt", "AGENT"));
    ({ signal } = place.guard(["rewind"], withFaults(place, { killAt })));
    place.prompt();
    assert.match(place.read("b.txt"), /^(AGENT|the user's own)$/, `step ${killAt}`);
  }
});

test("a read-only file with two names does not keep a failed rewind from being taken back", () => {
  const place = makeProject();
  fs.linkSync(place.path("draft.txt"), place.path("../other-name"));
  fs.chmodSync(place.path("draft.txt"), 0o444);
  place.call(() => {
    fs.chmodSync(place.path("draft.txt"), 0o644);
    place.write("draft.txt", "edited");
    place.git("branch", "topic");
  });
  place.write(".git/refs/heads/topic.lock", "");
  const { stderr } = unprivileged(place)(["rewind"]);
  assert.match(stderr, /could not restore branch topic: git refused/);
  assert.equal(place.read("../other-name"), "KEEP-draft\n");
});

test("what the user does after a killed rewind is the user's, wherever the kill came", () => {
  for (let killAt = 1, signal = "SIGKILL"; signal; killAt++) {
    const place = equip(makeHome());
    place.write("a.txt", "first");
    const { id } = place.call(() => place.write("a.txt", "the agent's"));
    ({ signal } = place.guard(["rewind"], withFaults(place, { killAt })));
    place.write("a.txt", "mine, and longer");
    place.attempt("rewind", id);
    assert.equal(place.read("a.txt"), "mine, and longer", `step ${killAt}`);
  }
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

test("a displaced file that was written to at the last moment is not deleted", () => {
  const place = makeProject();
  const file = place.path("new.txt");
  place.call(() => place.write("new.txt", "the agent's"));
  const { status, stderr } = place.guard(
    ["rewind"],
    withFaults(place, { writesBeforeRename: { file, to: file, text: ", and mine" } }),
  );
  const [slot] = Object.keys(place.tree()).filter((name) => isScratch(name) && name.includes("/"));
  assert.equal(fs.readFileSync(place.path(slot), "utf8"), "the agent's, and mine");
  assert.deepEqual([status, stderr.includes(slot)], [1, true]);
});

test("a second try does not write over a moved file that the first could not return", () => {
  const place = makeProject();
  place.configure({ maxFileMB: 0.001 });
  const only = "the only copy".repeat(1000);
  place.write("notes/run.log", only);
  place.call(() => {
    place.move("notes", "archive");
    for (const name of ["package.json", "src/app.js", "src/util.js"]) place.write(name, "edited");
  });
  const [file, to] = ["archive/ideas.md", "archive/run.log"].map(place.path);
  place.guard(["rewind"], withFaults(place, { writesBeforeRename: { file, to, text: "new" } }));
  assert.ok(filesUnder(place.project).some((it) => place.read(it) === only));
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

test("an edit of a restored file that keeps its size and time survives the recovery", () => {
  const { place } = killedOnce((it) => it.read(DATABASE[0]).endsWith("first"));
  const file = place.path(DATABASE[0]);
  execFileSync("touch", ["-r", file, place.path("../time")]);
  place.write(DATABASE[0], "SQLite format 3\0FIRST");
  execFileSync("touch", ["-r", place.path("../time"), file]);
  place.prompt();
  assert.ok(filesUnder(place.project).some((it) => place.read(it).endsWith("FIRST")));
});

test("a killed rewind is taken back once a program has closed its database", () => {
  const { place, after } = killedOnce((it) => !it.exists(DATABASE[1]));
  const descriptor = fs.openSync(place.path(DATABASE[0]), "r+");
  place.prompt();
  assert.equal(place.exists(DATABASE[1]), false);
  fs.closeSync(descriptor);
  place.prompt();
  assert.deepEqual(pictureOf(place), after);
});

test("a killed rewind is taken back even after its history would have expired", () => {
  const { place, after } = killedOnce((it) => !it.exists("draft.txt"));
  const ledger = `${place.store}/ledger.json`;
  place.write(ledger, { ...JSON.parse(place.read(ledger)), day: 100 });
  place.run("tidy");
  place.prompt();
  assert.deepEqual(pictureOf(place), after);
});

test("a killed undo of a deleted project can be run again", () => {
  const place = makeProject();
  const before = place.tree();
  const { id } = place.begin();
  place.remove(".");
  const cwd = place.home;
  assert.ok(place.guard(["undo", id], { cwd, ...killedAt(place, "rename", 12) }).signal);
  assert.ok(place.exists("."), "the kill came too early");
  const { status, stderr } = place.guard(["undo", id], { cwd });
  assert.equal(status, 0, stderr);
  assert.deepEqual(place.tree(), before);
});

test("the human and the model hear that a killed rewind was taken back", () => {
  const { place } = killedOnce((it) => !it.exists("draft.txt"));
  const { human, model } = messagesOf(place.prompt());
  for (const text of [human, model]) assert.match(text, /a restore was cut short/);
  assert.equal(messagesOf(place.prompt()).human, "");
});

test("a shell call and a command also say that a killed rewind was taken back", () => {
  const hear = [
    (place) => messagesOf(place.begin().reply).human,
    (place) => place.attempt("rewind", "--dry-run").text,
  ];
  for (const textAfter of hear) {
    const { place } = killedOnce((it) => !it.exists("draft.txt"));
    assert.match(textAfter(place), /a restore was cut short/);
  }
});

/** Kills `guard undo` of a call at the first removal after which `isReached` holds. */
function undoKilledOnce(change, isReached) {
  for (let at = 1; ; at++) {
    const place = makeProject();
    const { id } = place.call(() => change(place));
    assert.ok(place.guard(["undo", id], killedAt(place, "rm", at)).signal, "it was never reached");
    if (isReached(place)) return { place, id };
  }
}

test("what a late recovery takes out again can still be brought back after a tidying", () => {
  const { place, id } = undoKilledOnce(
    (it) => it.remove("draft.txt"),
    (it) => it.exists("draft.txt"),
  );
  const ledger = `${place.store}/ledger.json`;
  place.write(ledger, { ...JSON.parse(place.read(ledger)), day: 100 });
  place.prompt();
  assert.equal(place.exists("draft.txt"), false);
  place.configure({ maxStoreMB: 0.3 });
  place.run("tidy");
  place.run("undo", id);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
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

/** Rewinds once for each use of an operation, with a script that runs right before that use. */
function* rewindsMeeting(operation, makeStage, scriptFor) {
  for (let at = 1; ; at++) {
    const stage = makeStage();
    const { place } = stage;
    const script = `touch ../reached; ${scriptFor(place)}`;
    const result = place.guard(
      ["rewind"],
      withFaults(place, { meanwhile: { operation, at, script } }),
    );
    if (!place.exists("../reached")) return;
    yield { ...stage, ...result, at };
  }
}

test("Ctrl-C does not leave a rewind half done", () => {
  let finished = 0;
  for (const run of rewindsMeeting("copyFile", afterBusyCall, () => "kill -INT $PPID")) {
    assert.deepEqual(pictureOf(run.place), run.signal ? run.after : run.before);
    finished += Number(run.status === 0);
  }
  assert.ok(finished > 0);
});

test("a guard that has lost its lock while git ran moves no ref", () => {
  const afterCommit = () => {
    const place = makeProject();
    place.call(() => place.commit("src"));
    return { place };
  };
  const takeOver = ({ store }) => `git rev-parse HEAD > ../head; rm ${store}/locks/*`;
  const runs = [...rewindsMeeting("git", afterCommit, takeOver)];
  const moved = runs.filter(
    ({ place }) => place.git("rev-parse", "HEAD") !== place.read("../head").trim(),
  );
  // The one that is left is the git that moves it, which has started by then.
  assert.equal(moved.length, 1);
});

test("a guard that has lost its lock while it moved a history writes no more of it", () => {
  let takeovers = 0;
  for (let at = 1; ; at++) {
    const place = makeProject();
    place.call(() => place.remove("draft.txt"));
    place.move(".", "../elsewhere");
    const list = `cksum ${place.store}/histories/*/*.jsonl`;
    const listed = place.path("../listed");
    const script = `rm ${place.store}/locks/* 2>/dev/null && ${list} > ${listed}; touch ../met`;
    const options = withFaults(place, { meanwhile: { operation: "readFile", at, script } });
    place.guard(["mark", "moved"], { ...options, cwd: place.path("../elsewhere") });
    const hadLock = place.exists(listed);
    if (!place.exists("../met") || (takeovers > 0 && !hadLock)) break;
    if (!hadLock) continue;
    takeovers += 1;
    assert.equal(execFileSync("sh", ["-c", list], { encoding: "utf8" }), place.read(listed));
  }
  assert.ok(takeovers > 2);
});

test("a mode that is set during a rewind is kept, or comes back with its file", () => {
  const afterEdit = () => {
    const place = makeProject();
    place.call(() => place.write("draft.txt", "the agent's"));
    return { place };
  };
  let runs = 0;
  for (const operation of ["copyFile", "fsync"]) {
    const chmod = () => "! grep -q agent draft.txt || { chmod 700 draft.txt; touch ../set; }";
    for (const { place, stdout, at } of rewindsMeeting(operation, afterEdit, chmod)) {
      if (!place.exists("../set")) continue;
      runs += 1;
      if (place.read("draft.txt") !== "the agent's") place.run("undo", offeredId(stdout));
      assert.equal(place.modeOf("draft.txt"), 0o700, `${operation} ${at}`);
    }
  }
  assert.ok(runs > 1);
});

test("a lock that the disk did not let go of does not hold up its own guard", () => {
  const place = makeProject();
  place.prompt();
  for (let at = 1; at < 5; at++) {
    fs.symlinkSync("0 1 dead", `${place.store}/locks/other-${at}`);
    const failing = withFaults(place, { fail: { operation: "unlink", at } });
    assert.equal(place.guard(["tidy"], { ...failing, timeout: 20_000 }).signal, null);
  }
});

/** Kills a rewind of a call at the last moment, when all is back and only its log is yet to go. */
function killedAtTheEnd(prepare, change) {
  for (let at = 1; ; at++) {
    const place = makeProject();
    prepare(place);
    const before = pictureOf(place);
    place.call(() => change(place));
    const after = pictureOf(place);
    assert.ok(place.guard(["rewind"], killedAt(place, "rm", at)).signal, "it was never reached");
    const now = Object.entries(pictureOf(place)).filter(([name]) => !isScratch(name));
    if (isDeepStrictEqual(Object.fromEntries(now), before)) return { place, before, after };
  }
}

test("a recovery does not take what lies behind a restored link for somebody's new file", () => {
  const { place, after } = killedAtTheEnd(
    (it) => {
      it.write("v1/app.txt", "first");
      fs.symlinkSync("v1", it.path("current"));
    },
    (it) => {
      it.remove("current");
      it.write("current/app.txt", "the agent's");
    },
  );
  assert.doesNotMatch(messagesOf(place.prompt()).human, /but for/);
  assert.deepEqual(pictureOf(place), after);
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

const LATIN_1 = "$(printf 'caf\\351')";
const shell = (script) => (place) =>
  execFileSync("sh", ["-c", script], { cwd: place.project, env: place.env });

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

function afterSharedDatabaseCameBack() {
  const share = (place) => {
    writeDatabase(place, "first");
    fs.linkSync(place.path(DATABASE[0]), place.path("../other-name"));
  };
  return killedAtTheEnd(share, (it) => writeDatabase(it, "second"));
}

test("a recovery keeps a database with two names whole, though the store has been forgotten", () => {
  const { place } = afterSharedDatabaseCameBack();
  const elsewhere = { cwd: place.home, input: "y\n" };
  assert.equal(place.guard(["forget", "--all"], elsewhere).status, 0);
  place.prompt();
  assert.deepEqual(DATABASE.map(place.read), ["SQLite format 3\0second", "second"]);
});

test("a recovery puts no other log beside a database with two names that has been used since", () => {
  const { place } = afterSharedDatabaseCameBack();
  place.write(DATABASE[0], "SQLite format 3\0third");
  assert.match(messagesOf(place.prompt()).human, /but for .*app\.db/);
  assert.deepEqual(DATABASE.map(place.read), ["SQLite format 3\0third", "first"]);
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

test("a rewind that removes the project is taken back, though the first recovery is killed too", () => {
  for (let at = 1; ; at++) {
    const place = equip(makeHome());
    const cwd = place.home;
    place.write("first.txt", "first");
    place.call(() => place.remove("."));
    place.prompt();
    const { id } = place.call(() => place.write("src/second.txt", "second"));
    const after = place.tree();
    assert.ok(place.guard(["rewind", id], { cwd, ...killedAt(place, "rm", at) }).signal);
    if (place.exists(".")) continue;
    const dryRun = ["rewind", id, "--dry-run"];
    assert.ok(place.guard(dryRun, { cwd, ...killedAt(place, "rename", 1) }).signal);
    assert.ok(place.exists("."), "the kill came too early");
    place.guard(dryRun, { cwd });
    assert.deepEqual(place.tree(), after);
    return;
  }
});

const ONLY_RUN = "the only run\n".repeat(1000);

/** A rewind is killed while a moved file, of which guard has no copy, waits in its slot. */
function killedWithMovedFileAside(prepare = () => undefined) {
  for (let at = 1; ; at++) {
    const place = makeProject();
    place.write("twin.log", ONLY_RUN);
    prepare(place);
    place.configure({ maxFileMB: 0.001 });
    place.write("old.log", ONLY_RUN);
    place.call(() => place.move("old.log", "new.log"));
    assert.ok(
      place.guard(["rewind"], killedAt(place, "rename", at)).signal,
      "it was never reached",
    );
    if (!place.exists("new.log")) return place;
  }
}

test("git clean passes over what a killed rewind has set aside", () => {
  const place = killedWithMovedFileAside();
  place.git("clean", "-fdq");
  place.prompt();
  assert.equal(place.read("new.log"), ONLY_RUN);
});

test("a file that cannot return is not deleted on the strength of another file's copy", () => {
  const place = killedWithMovedFileAside((it) => it.prompt());
  place.write("new.log", "another program's");
  assert.match(messagesOf(place.prompt()).human, /so it stays here/);
  const slots = filesUnder(place.project).filter(isScratch);
  assert.deepEqual(slots.map(place.read), [ONLY_RUN]);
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

test("a name that is too long to restore beside does not block later restores", () => {
  const place = makeProject();
  const name = "n".repeat(250);
  place.write(`${name}/file.txt`, "mine");
  const { id } = place.call(() => place.remove(name, "draft.txt"));
  place.write(name, "the user's, and in the way");
  assert.doesNotMatch(place.attempt("undo", id).text, /half done/);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a recovery names both ends of a move whose file cannot return", () => {
  const { place } = killedAtTheEnd(
    () => undefined,
    (it) => {
      fs.mkdirSync(it.path("box"));
      it.move("draft.txt", "box/moved.txt");
    },
  );
  place.write("box", "the user's");
  assert.match(messagesOf(place.prompt()).human, /but for box\/moved\.txt, draft\.txt,/);
  place.run("rewind");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a recovery leaves a moved file where it is, if a folder has taken the place to return to", () => {
  const { place } = killedAtTheEnd(
    () => undefined,
    (it) => it.move("draft.txt", "moved.txt"),
  );
  place.write("moved.txt/mine", "the user's");
  assert.match(messagesOf(place.prompt()).human, /but for/);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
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

/** Kills a rewind at each rename in turn. All is then as before the calls, or as after them. */
function assertAllOrNone(makeStage) {
  for (let at = 1, signal = "SIGKILL"; signal; at++) {
    const { place, ...sides } = makeStage();
    ({ signal } = place.guard(["rewind"], killedAt(place, "rename", at)));
    assert.doesNotMatch(messagesOf(place.prompt()).human, /but for/, `rename ${at}`);
    const now = place.tree();
    const side = signal && isDeepStrictEqual(now, sides.after) ? sides.after : sides.before;
    assert.deepEqual(now, side, `rename ${at}`);
  }
}

test("a file that is written in place and moved under another name goes back, or stays whole", () => {
  assertAllOrNone(() => {
    const place = makeProject();
    fs.linkSync(place.write("a.txt", "shared"), place.path("b.txt"));
    place.write("c.txt", "separate");
    const before = place.tree();
    place.call(() => {
      place.move("a.txt", "c.txt");
      fs.appendFileSync(place.path("b.txt"), ", and the agent's");
    });
    return { place, before, after: place.tree() };
  });
});

test("a file that is moved back is not written in place under its other name", () => {
  assertAllOrNone(() => {
    const place = makeProject();
    const file = place.write("a.txt", "shared");
    fs.linkSync(file, place.path("d.txt"));
    place.write("e.txt", "separate");
    const before = place.tree();
    place.call(() => place.write("e.txt", "edited"));
    const edit = {
      tool_name: "Write",
      tool_input: { file_path: file, content: "shared, and more" },
    };
    place.call(() => place.write("a.txt", "shared, and more"), edit);
    place.call(() => place.move("d.txt", "e.txt"));
    // The look after a file tool does not see the other name change.
    return { place, before: { ...before, "d.txt": "644 shared, and more" }, after: place.tree() };
  });
});

test("a recovery knows a file whose setuid bit its write in place has cleared", () => {
  for (let at = 1; ; at++) {
    const place = makeProject();
    const write = (text) => fs.chmodSync(place.write("tool", text), 0o4755);
    write("the user's own");
    fs.linkSync(place.path("tool"), place.path("../other-name"));
    place.call(() => write("AGENT"));
    assert.ok(place.guard(["rewind"], killedAt(place, "rm", at)).signal, "it was never reached");
    if (place.read("tool") === "AGENT") continue;
    // The system does this for a writer who is not root.
    fs.chmodSync(place.path("tool"), 0o755);
    place.prompt();
    assert.equal(place.tree().tool, "4755 AGENT");
    return;
  }
});

test("an edit of a restored file is not deleted along with the draft of its other name", () => {
  for (let at = 1; ; at++) {
    const place = makeProject();
    fs.linkSync(place.write("a.txt", "first"), place.path("b.txt"));
    place.call(() => place.remove("a.txt", "b.txt"));
    assert.ok(place.guard(["rewind"], killedAt(place, "rename", at)).signal, "never reached");
    if (!place.exists("a.txt")) continue;
    execFileSync("touch", ["-r", place.path("a.txt"), place.path("../time")]);
    place.write("a.txt", "FIRST");
    execFileSync("touch", ["-r", place.path("../time"), place.path("a.txt")]);
    place.prompt();
    assert.ok(filesUnder(place.project).some((it) => place.read(it) === "FIRST"));
    return;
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

function afterFolderTookMovedFilesPlace() {
  const place = makeProject();
  place.write("p", "the user's p");
  place.write("s", "the user's s");
  place.call(() => {
    place.move("p", "s");
    place.write("p/stuck.txt", "the agent's");
  });
  return place;
}

test("a second try does not start on a file whose way the first could not clear", () => {
  const fail = { operation: "rename", at: 0 };
  for (let stderr = ""; !stderr.includes("stuck.txt"); ) {
    const place = afterFolderTookMovedFilesPlace();
    assert.ok(++fail.at < 20, "its rename never failed");
    ({ stderr } = place.guard(["rewind"], withFaults(place, { fail })));
  }
  for (let at = fail.at + 1, signal = "SIGKILL"; signal; at++) {
    const place = afterFolderTookMovedFilesPlace();
    const kill = { operation: "rename", at };
    ({ signal } = place.guard(["rewind"], withFaults(place, { fail, kill })));
    place.prompt();
    assert.equal(place.read("s"), "the user's p", `rename ${at}`);
  }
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

test("a folder returns with its mode, though its rollback is cut short", () => {
  for (const trouble of ["kill", "fail"]) {
    const { place } = killedAtTheEnd(
      () => undefined,
      (it) => {
        it.write("shared/new.txt", "the agent's");
        fs.chmodSync(it.path("shared"), 0o2770);
      },
    );
    place.guard(
      ["undo", "--list"],
      withFaults(place, { [trouble]: { operation: "chmod", at: 1 } }),
    );
    place.prompt();
    assert.deepEqual([place.modeOf("shared"), place.exists("shared/new.txt")], [0o2770, true]);
  }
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

test("a moved file that cannot return is not deleted on the strength of its old path's copy", () => {
  for (let at = 1; ; at++) {
    const place = makeProject();
    place.write("old/run.log", ONLY_RUN);
    place.prompt();
    const { end } = place.begin();
    place.configure({ maxFileMB: 0.001 });
    place.move("old", "new");
    end();
    assert.ok(place.guard(["rewind"], killedAt(place, "rename", at)).signal, "never reached");
    if (place.exists("new/run.log")) continue;
    place.write("new/run.log", "another program's");
    place.prompt();
    assert.ok(filesUnder(place.project).some((it) => place.read(it) === ONLY_RUN));
    return;
  }
});

test("a database that cannot go back is not written in place under another name", () => {
  const place = makeProject();
  writeDatabase(place, "first");
  fs.mkdirSync(place.path("data/spare"));
  fs.linkSync(place.path(DATABASE[0]), place.path("data/spare/mirror.db"));
  const { id } = place.call(() => writeDatabase(place, "second"));
  place.write(DATABASE[1], "the user's pages");
  place.attempt("rewind", id);
  assert.equal(place.read(DATABASE[0]), "SQLite format 3\0second");
});

test("a recovery removes no folder that guard could not see", () => {
  for (let at = 1, signal = "SIGKILL"; signal; at++) {
    const place = makeProject();
    const run = unprivileged(place);
    place.write("closed/inner/file.txt", "mine");
    place.call(() => place.remove("closed/inner/file.txt"));
    place.call(() => fs.chmodSync(place.path("closed"), 0));
    ({ signal } = run(["rewind"], killedAt(place, "rm", at)));
    assert.doesNotMatch(run(["undo", "--list"]).stderr, /half done/);
    fs.chmodSync(place.path("closed"), 0o755);
    assert.ok(place.exists("closed/inner"), `rm ${at}`);
  }
});

test("a moved link leaves its new place only if it gets back to its old one", () => {
  for (let at = 1; at < 4; at++) {
    const place = makeProject();
    fs.symlinkSync("draft.txt", place.path("old"));
    place.call(() => place.move("old", "new"));
    place.guard(["rewind"], withFaults(place, { fail: { operation: "symlink", at } }));
    assert.notEqual(place.exists("old"), place.exists("new"), `symlink ${at}`);
  }
});

test("a rewind of refs alone is taken back once its project is there again", () => {
  const { place, after } = killedAtTheEnd(
    () => undefined,
    (it) => it.git("branch", "-m", "wip", "renamed"),
  );
  fs.mkdirSync(place.path("../disk"));
  place.move(".", "../disk/project");
  const { id } = place.logged().find((entry) => entry.call);
  place.guard(["rewind", id, "--dry-run"], { cwd: place.home });
  place.move("../disk/project", ".");
  place.prompt();
  assert.deepEqual(pictureOf(place), after);
});

test("a killed rewind is taken back once a call has put its folder back in another's place", () => {
  const { place, after } = killedOnce((it) => !it.exists("draft.txt"));
  const aside = place.path("../aside");
  place.move(".", aside);
  place.write("stand-in.txt", "of another folder");
  place.git("init", "-q");
  place.call(() => {
    place.remove(".");
    fs.renameSync(aside, place.project);
  });
  assert.deepEqual(pictureOf(place), after);
});

test("a write in place leaves an edit that only looks like a write cut short", () => {
  const afterAppend = () => {
    const place = makeProject();
    fs.linkSync(place.write("list.txt", "a\n"), place.path("../other-name"));
    place.call(() => place.write("list.txt", "a\nb\nc\n"));
    return { place };
  };
  const edit = () => "! grep -q c list.txt || { printf 'a\\nb\\n' > list.txt; touch ../edited; }";
  const runs = [...rewindsMeeting("fsync", afterAppend, edit)];
  const edited = runs.filter(({ place }) => place.exists("../edited"));
  assert.deepEqual([...new Set(edited.map(({ place }) => place.read("list.txt")))], ["a\nb\n"]);
});

test("a recovery that makes a project a file again can be tried twice", () => {
  for (let at = 1; ; at++) {
    const place = makeProject();
    const cwd = place.home;
    const notes = place.write("../notes.txt", "mine");
    const { id } = place.call(() => {
      place.remove(".");
      place.write(".", "a file");
      place.write(notes, "the agent's");
    }, `./tool ${notes}`);
    assert.ok(place.guard(["undo", id], { cwd, ...killedAt(place, "rm", at) }).signal);
    if (place.read(notes) !== "mine") continue;
    const descriptor = fs.openSync(notes, "r+");
    assert.match(place.guard(["undo", id], { cwd }).stderr, /half done/);
    fs.closeSync(descriptor);
    const { status, stderr } = place.guard(["undo", id], { cwd });
    assert.deepEqual([status, place.read("draft.txt")], [0, "KEEP-draft\n"], stderr);
    return;
  }
});
