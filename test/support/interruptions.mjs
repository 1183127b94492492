// Stages on which a restore is killed or disturbed at a chosen step.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { isDeepStrictEqual } from "node:util";
import { makeProject, withFaults } from "./checkpoints.mjs";

export const DATABASE = ["data/app.db", "data/app.db-wal"];

export function writeDatabase(place, moment) {
  place.write(DATABASE[0], `SQLite format 3\0${moment}`);
  place.write(DATABASE[1], moment);
}

export const pictureOf = (place) => ({
  ...place.tree(),
  git: [place.git("symbolic-ref", "HEAD"), place.git("for-each-ref"), place.git("ls-files", "-s")],
});

/** A call has swapped two files, put a file in a folder's place, written a database and committed. */
export function afterBusyCall() {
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

export const killedAt = (place, operation, at) => withFaults(place, { kill: { operation, at } });

export const isScratch = (name) => name.includes(".guard-restoring");

/** Kills a rewind at the first rename after which `isReached` holds. */
export function killedOnce(isReached) {
  for (let at = 1; ; at++) {
    const stage = afterBusyCall();
    const { signal } = stage.place.guard(["rewind"], killedAt(stage.place, "rename", at));
    assert.ok(signal, "the state was never reached");
    if (isReached(stage.place)) return stage;
  }
}

/** Kills `guard undo` of a call at the first removal after which `isReached` holds. */
export function undoKilledOnce(change, isReached) {
  for (let at = 1; ; at++) {
    const place = makeProject();
    const { id } = place.call(() => change(place));
    assert.ok(place.guard(["undo", id], killedAt(place, "rm", at)).signal, "it was never reached");
    if (isReached(place)) return { place, id };
  }
}

/** Rewinds once for each use of an operation, with a script that runs right before that use. */
export function* rewindsMeeting(operation, makeStage, scriptFor) {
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

/** Kills a rewind of a call at the last moment, when all is back and only its log is yet to go. */
export function killedAtTheEnd(prepare, change) {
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

export const LATIN_1 = "$(printf 'caf\\351')";
export const shell = (script) => (place) =>
  execFileSync("sh", ["-c", script], { cwd: place.project, env: place.env });
