// The store is never a burden: it keeps its cap, evicts what matters least, and distrusts the clock.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { cpSync, readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { DAY, filesUnder, HOUR, MB, makeProject, withFaults } from "../support/checkpoints.mjs";
import { GUARD } from "../support/home.mjs";

/** Content that starts with a name and cannot be compressed much. */
const bulk = (name, megabytes) =>
  `${name}:${randomBytes(megabytes * MB * 0.75).toString("base64")}`;
const sizeOf = (folder) => filesUnder(folder).reduce((sum, file) => sum + statSync(file).size, 0);
const later = (place, clockShift) => withFaults(place, { clockShift });

/** Evicts now. Fresh copies are spared, so by default it is an hour later. */
function tidy(place, clockShift = HOUR) {
  const { status, stderr } = place.guard(["tidy"], later(place, clockShift));
  assert.equal(status, 0, stderr);
}

function useOnDay(place, day) {
  place.call(() => place.write("diary.txt", `day ${day}`), "./tool", later(place, day * DAY));
  tidy(place, day * DAY + HOUR);
}

test("the store is private, and holds equal content once", () => {
  const place = makeProject();
  for (const name of ["a", "b"]) place.write(name, "equal content");
  place.call(() => place.write("c", "equal content"));
  assert.equal(place.copiesOf("equal content").length, 1);
  for (const name of ["", ...readdirSync(place.store, { recursive: true })]) {
    const stats = statSync(join(place.store, name));
    // A link to one of git's objects has that object's mode, behind folders that are private.
    if (stats.isDirectory() || stats.nlink === 1) assert.equal(stats.mode & 0o077, 0, name);
  }
});

test("a checkpoint adds what has changed, not the whole project again", () => {
  const place = makeProject();
  for (let index = 0; index < 1000; index++) place.write(`many/${index}.txt`, `file ${index}`);
  place.call(() => {});
  const before = sizeOf(place.store);
  for (let index = 0; index < 3; index++) place.call(() => place.write("many/0.txt", `${index}`));
  assert.ok(sizeOf(place.store) - before < 100_000);
});

test("status shows the store's size, its cap, and that it can be written", () => {
  const place = makeProject();
  place.configure({ maxStoreMB: 50 });
  place.write("large.bin", bulk("large", 2));
  place.call(() => {});
  const { bytes, capBytes, writable } = place.storeStatus();
  assert.ok(bytes > MB && bytes < 4 * MB, `${bytes} bytes`);
  assert.ok(capBytes >= 50e6 && capBytes <= 50 * MB, `a cap of ${capBytes}`);
  assert.equal(writable, true);
  assert.match(place.attempt("status").text, /\b2(\.\d)? MB.*\b50(\.0)? MB/);
});

test("a store that cannot be written blocks no ordinary call, only what it cannot save", () => {
  const place = makeProject();
  place.write(place.store, "a file where the store should be");
  assert.equal(place.prompt().status, 0);
  const { before, report } = place.call(() => {});
  assert.match(before.human + report.human, /store|checkpoint|cover/i);
  assert.equal(place.begin("rm draft.txt").action, "blocked");
  assert.equal(place.storeStatus().writable, false);
});

test("a full store drops the in-between versions of a busy file, and keeps what was deleted", () => {
  const place = makeProject();
  place.configure({ maxStoreMB: 4 });
  place.write("deleted.bin", bulk("deleted", 1));
  place.write("busy.bin", bulk("original", 0.5));
  place.prompt();
  const deletion = place.call(() => place.remove("deleted.bin", "draft.txt"));
  const edits = [1, 2, 3, 4, 5, 6, 7].map((version) =>
    place.call(() => place.write("busy.bin", bulk(`version ${version}`, 0.5))),
  );
  tidy(place);
  assert.ok(sizeOf(place.store) <= 4 * MB, `${sizeOf(place.store)} bytes`);
  place.run("undo", deletion.id);
  assert.ok(["deleted.bin", "draft.txt"].every(place.exists));
  place.run("rewind", edits[0].id, "busy.bin");
  assert.equal(place.read("busy.bin").slice(0, 8), "original");
});

test("nine large deletes do not evict a small one, and an evicted copy is owned up to", () => {
  const place = makeProject();
  place.configure({ maxStoreMB: 4 });
  const small = place.call(() => place.remove("draft.txt"), "rm draft.txt");
  const large = [1, 2, 3, 4, 5, 6, 7, 8, 9].map((index) => {
    place.write(`${index}.bin`, bulk(index, 0.75));
    const call = place.call(() => place.remove(`${index}.bin`));
    if (index % 2 === 1) tidy(place);
    return call;
  });
  assert.ok(sizeOf(place.store) <= 4 * MB, `${sizeOf(place.store)} bytes`);
  place.run("undo", small.id);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
  place.run("undo", large.at(-1).id);
  assert.ok(place.exists("9.bin"));
  assert.equal(place.attempt("undo", large[0].id).status, 1);
  assert.equal(place.exists("1.bin"), false);
});

test("copies expire after their days of use, except those of files that are still there", () => {
  const place = makeProject();
  place.configure({ days: 3 });
  place.call(() => place.remove("draft.txt"));
  useOnDay(place, 1);
  assert.notDeepEqual(place.copiesOf("KEEP-draft"), []);
  for (const day of [2, 3, 4, 5]) useOnDay(place, day);
  assert.deepEqual(place.copiesOf("KEEP-draft"), []);
  const { id } = place.call(() => place.remove("notes"), "./tool", later(place, 5 * DAY + HOUR));
  place.run("undo", id);
  assert.equal(place.read("notes/ideas.md"), "KEEP-ideas\n");
});

test("a clock that jumps years ahead or back, or a long holiday, evicts nothing", () => {
  const place = makeProject();
  const { id } = place.call(() => place.remove("draft.txt"));
  for (const day of [3650, -3650, 60]) useOnDay(place, day);
  place.run("undo", id);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("two clocks that disagree about the date do not age the store with each call", () => {
  const place = makeProject();
  place.configure({ days: 3 });
  const { id } = place.call(() => place.remove("draft.txt"));
  for (const day of [1, 0, 1, 0, 1]) tidy(place, day * DAY);
  place.run("undo", id);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("the latest call is the one that came last, whatever the clock said", () => {
  const place = makeProject();
  place.call(() => place.remove(".env"), "./tool", later(place, 365 * DAY));
  place.call(() => place.remove("draft.txt"));
  place.run("undo");
  assert.deepEqual([".env", "draft.txt"].map(place.exists), [false, true]);
});

test("eviction in the middle of a call takes nothing that the call needs", () => {
  const place = makeProject();
  const before = place.tree();
  const { end } = place.begin();
  place.remove("notes", "draft.txt");
  tidy(place);
  end();
  place.run("undo");
  assert.deepEqual(place.tree(), before);
});

test("the store leaves 1 GB of the disk free, and the agent can still free space", () => {
  const place = makeProject();
  const nearlyFull = withFaults(place, { freeBytes: 900 * MB });
  place.write("large.bin", bulk("large", 5));
  place.call(() => {}, "./tool", nearlyFull);
  assert.ok(sizeOf(place.store) < MB, `${sizeOf(place.store)} bytes`);
  assert.match(place.storeStatus(nearlyFull).uncovered.join("\n"), /large\.bin/);
  assert.equal(place.begin("rm -rf node_modules dist", nearlyFull).reply.status, 0);
  assert.equal(place.begin("rm large.bin", nearlyFull).action, "blocked");
});

test("a disk that others have filled costs no version that would not cure it", () => {
  const place = makeProject();
  const nearlyFull = withFaults(place, { freeBytes: 500 * MB });
  const edits = [1, 2, 3].map((version) =>
    place.call(() => place.write("draft.txt", `version ${version}`), "./tool", nearlyFull),
  );
  assert.equal(place.guard(["tidy"], nearlyFull).status, 0);
  place.run("undo", edits[2].id);
  assert.equal(place.read("draft.txt"), "version 2");
});

test("a large database that changes at each call costs no small version, and stays covered", () => {
  const place = makeProject();
  place.configure({ maxStoreMB: 12 });
  const calls = [1, 2, 3, 4, 5, 6, 7, 8].map((version) => {
    const call = place.call(() => {
      place.write("data/app.db", bulk(`version ${version}`, 1.5));
      place.write("draft.txt", `version ${version}`);
    });
    tidy(place);
    return call;
  });
  assert.deepEqual(place.storeStatus().uncovered, []);
  for (const [index, { id }] of calls.slice(1).entries())
    assert.equal(place.run("show", id, "--before", "draft.txt"), `version ${index + 1}`);
  place.call(() => place.remove("data"));
  place.run("undo");
  assert.match(place.read("data/app.db"), /^version 8:/);
});

test("the store's size is what it takes of the disk", () => {
  const place = makeProject();
  for (let index = 0; index < 300; index++) place.write(`tiny/${index}`, `${index}`);
  place.call(() => {});
  const own = ["", ...readdirSync(place.store, { recursive: true })]
    .map((name) => statSync(join(place.store, name)))
    .filter((stats) => stats.isDirectory() || stats.nlink === 1);
  const taken = own.reduce((sum, { blocks }) => sum + 512 * blocks, 0);
  assert.ok(Math.abs(place.storeStatus().bytes / taken - 1) < 0.05, `${taken} bytes`);
});

test("a faulty setting is named by status, and checkpoints go on", () => {
  const place = makeProject();
  place.configure({ maxFileMB: "large", exclude: 7 });
  place.call(() => place.remove("draft.txt"));
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
  assert.match(place.attempt("status").text, /maxFileMB|exclude/);
});

test("expiry keeps the copies below a folder that one look could not list", () => {
  const place = makeProject();
  place.configure({ days: 3 });
  place.call(() => undefined);
  for (const day of [1, 2, 3]) useOnDay(place, day);
  const forbidden = place.path("notes");
  place.prompt("Go on", withFaults(place, { clockShift: 4 * DAY, forbidden }));
  tidy(place, 4 * DAY + HOUR);
  assert.notDeepEqual(place.copiesOf("KEEP-ideas"), []);
});

test("one tidying expires the histories of 150 projects", () => {
  const place = makeProject();
  place.prompt();
  const histories = join(place.store, "histories");
  const [first] = readdirSync(histories);
  for (let number = 1; number < 150; number++)
    cpSync(join(histories, first), join(histories, `${first}-${number}`), { recursive: true });
  const ledger = join(place.store, "ledger.json");
  place.write(ledger, { ...JSON.parse(place.read(ledger)), day: 100 });
  tidy(place);
  assert.deepEqual(filesUnder(join(place.store, "objects")), []);
});

test("a project that moves away and back during a tidying keeps its copies", () => {
  const look = `env -u NODE_OPTIONS "${process.execPath}" "${GUARD}" undo --list`;
  const move = (from, to) => `mv "${from}" "${to}" && cd "${to}" && ${look}`;
  let moves = 0;
  for (let at = 1; at < 30; at += 2) {
    const place = makeProject();
    const { id } = place.call(() => place.remove("draft.txt"));
    const away = place.path("../away");
    const isSweeping = `[ -L "${place.store}/sweep.lock" ]`;
    const meanwhile = [
      { operation: "stat", at, script: `${isSweeping} || { ${move(place.project, away)}; }` },
      {
        operation: "statfs",
        at: 1,
        script: `[ ! -e "${away}" ] || { touch ../back; ${move(away, place.project)}; }`,
      },
    ];
    place.guard(["tidy"], withFaults(place, { meanwhile }));
    if (!place.exists("../back")) continue;
    moves += 1;
    place.run("undo", id);
  }
  assert.ok(moves > 0);
});
