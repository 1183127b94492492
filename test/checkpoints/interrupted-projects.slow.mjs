// A restore that was cut short follows its project, and a guard that has lost its lock does no more.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { test } from "node:test";
import { agentIn, equip, makeProject, messagesOf, withFaults } from "../support/checkpoints.mjs";
import { makeHome } from "../support/home.mjs";
import {
  DATABASE,
  killedAt,
  killedAtTheEnd,
  killedOnce,
  pictureOf,
  rewindsMeeting,
} from "../support/interruptions.mjs";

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

test("a lock that the disk did not let go of does not hold up its own guard", () => {
  const place = makeProject();
  place.prompt();
  for (let at = 1; at < 5; at++) {
    fs.symlinkSync("0 1 dead", `${place.store}/locks/other-${at}`);
    const failing = withFaults(place, { fail: { operation: "unlink", at } });
    assert.equal(place.guard(["tidy"], { ...failing, timeout: 20_000 }).signal, null);
  }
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
