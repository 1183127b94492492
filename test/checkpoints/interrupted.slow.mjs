// A restore that is killed, or meets a failure, at any step leaves each set of tied changes whole.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { makeProject, withFaults } from "../support/checkpoints.mjs";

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

test("the next hook finishes a rewind that was killed at any rename", () => {
  const outcomes = new Set();
  for (let at = 1, signal = "SIGKILL"; signal; at++) {
    const { place, id, before, after } = afterBusyCall();
    ({ signal } = place.guard(["rewind", id], killedAt(place, "rename", at)));
    place.prompt();
    const now = pictureOf(place);
    const isRewound = now.notes === "folder";
    assert.deepEqual(now, isRewound ? before : after, `rename ${at}`);
    if (signal) outcomes.add(isRewound);
  }
  assert.equal(outcomes.size, 2, "kills came both before and after it began");
});

test("the next hook finishes a rewind that was killed between the files and the refs", () => {
  for (let at = 1, signal = "SIGKILL"; signal; at += 2) {
    const { place, id, before, after } = afterBusyCall();
    ({ signal } = place.guard(["rewind", id], killedAt(place, "git", at)));
    place.prompt();
    const now = pictureOf(place);
    assert.deepEqual(now, now.notes === "folder" ? before : after, `git ${at}`);
  }
});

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

test("a killed rewind goes no further once a program has used its database, and moved files return", () => {
  const { place, after } = killedOnce((it) => !it.exists(DATABASE[1]));
  writeDatabase(place, "third");
  place.prompt();
  assert.deepEqual(DATABASE.map(place.read), ["SQLite format 3\0third", "third"]);
  const now = pictureOf(place);
  for (const name of Object.keys(after).filter((it) => /^(draft|moved|\.env)/.test(it))) {
    assert.equal(now[name], after[name], name);
  }
});

test("running a killed rewind again does not go a turn further back", () => {
  const { place, before } = killedOnce((it) => !it.exists("draft.txt"));
  assert.match(place.attempt("rewind").text, /cut short/);
  assert.deepEqual(pictureOf(place), before);
});

test("a displaced file that was written to at the last moment is not deleted", () => {
  const place = makeProject();
  const file = place.path("new.txt");
  place.call(() => place.write("new.txt", "the agent's"));
  const { status, stderr } = place.guard(
    ["rewind"],
    withFaults(place, { writesBeforeRename: { file, text: ", and mine" } }),
  );
  const [slot] = Object.keys(place.tree()).filter((name) => isScratch(name) && name.includes("/"));
  assert.equal(fs.readFileSync(place.path(slot), "utf8"), "the agent's, and mine");
  assert.deepEqual([status, stderr.includes(slot)], [1, true]);
});
