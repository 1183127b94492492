// A restore loses nothing: both ends of a move go back together, and a file in use stays as it is.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { HOUR, MB, makeProject, offeredId, withFaults } from "../support/checkpoints.mjs";

/** A sparse file, so that it costs no time. */
function writeLarge(place, name, megabytes) {
  fs.truncateSync(place.write(name, "weights"), megabytes * MB);
  return fs.statSync(place.path(name)).ino;
}

for (const megabytes of [130, 1800]) {
  for (const command of ["rewind", "undo"]) {
    test(`${command} moves back an ignored file of ${megabytes} MB, as its dry run says`, () => {
      const place = makeProject();
      const inode = writeLarge(place, "data/model.bin", megabytes);
      place.prompt();
      const move = () => {
        fs.mkdirSync(place.path("models"));
        place.move("data/model.bin", "models/model.bin");
      };
      const { id, report } = place.call(move);
      assert.equal(report.model, "");
      assert.match(place.run(command, id, "--dry-run"), /would restore data\/model\.bin/);
      place.run(command, id);
      assert.equal(fs.statSync(place.path("data/model.bin")).ino, inode);
      assert.equal(place.exists("models"), false);
    });
  }
}

test("a large file that was moved and then changed stays where it is, as the dry run says", () => {
  const place = makeProject();
  writeLarge(place, "data/model.bin", 130);
  place.prompt();
  place.call(() => {
    place.move("data/model.bin", "model.bin");
    fs.appendFileSync(place.path("model.bin"), "more");
  });
  for (const args of [["--dry-run"], []]) {
    const { status, text } = place.attempt("rewind", ...args);
    assert.equal(status, 1, text);
    assert.doesNotMatch(text, /(would remove|removed|would restore|restored) \S*model\.bin/);
    assert.ok(place.exists("model.bin"));
  }
});

test("a new file that is too large to save is not removed", () => {
  const place = makeProject();
  place.call(() => writeLarge(place, "result.bin", 400));
  assert.match(place.attempt("rewind").text, /result\.bin: guard could not save/);
  assert.ok(place.exists("result.bin"));
});

test("a move out of an ignored tmp/ goes back there", () => {
  const place = makeProject();
  place.write(".git/info/exclude", "tmp/\n");
  place.write("tmp/survey.csv", "mine");
  const before = place.tree();
  place.call(() => place.move("tmp/survey.csv", "survey.csv"));
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});

for (const source of ["node_modules/left-pad/index.js", "../Documents/thesis.md"]) {
  test(`a file that a program moved in from ${source} is not taken for its creation`, async () => {
    const place = makeProject();
    // The file must be older than the turn by more than a tick of the disk's clock.
    await sleep(100);
    place.prompt();
    place.call(() => place.move(source, "arrived"));
    assert.match(place.run("rewind"), /left arrived alone, since it was moved here/);
    assert.ok(place.exists("arrived"));
    assert.match(place.call(() => place.remove("arrived")).report.model, /arrived/);
  });
}

test("a move that the command names goes back to a folder outside the project", () => {
  const place = makeProject();
  const move = () => place.move("../Documents/thesis.md", "thesis.md");
  place.call(move, "mv ~/Documents/thesis.md .");
  place.run("rewind");
  assert.deepEqual(["../Documents/thesis.md", "thesis.md"].map(place.exists), [true, false]);
});

test("a moved file stays where it is if the user has since filled its old place", () => {
  const place = makeProject();
  place.call(() => place.move("draft.txt", "final.txt"));
  place.write("draft.txt", "the user's next");
  place.run("rewind");
  assert.deepEqual(["draft.txt", "final.txt"].map(place.read), ["the user's next", "KEEP-draft\n"]);
});

test("files that took each other's place, or moved along a chain, go back", () => {
  const place = makeProject();
  const before = place.tree();
  place.call(() => {
    place.move("draft.txt", "held");
    place.move("README.md", "draft.txt");
    place.move("held", "README.md");
    place.move("src/app.js", "src/old.js");
    place.move("src/util.js", "src/app.js");
  });
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});

test("what a restore displaces is never evicted to make room", () => {
  const place = makeProject();
  place.configure({ maxStoreMB: 4 });
  place.call(() => place.write("result.txt", "result".padEnd(MB)));
  const id = offeredId(place.run("rewind"));
  for (const index of [1, 2, 3, 4, 5]) {
    place.write("other.bin", `${index}`.padEnd(0.8 * MB));
    place.call(() => place.remove("other.bin"));
    place.guard(["tidy"], withFaults(place, { clockShift: HOUR }));
  }
  place.run("undo", id);
  assert.equal(place.read("result.txt").length, MB);
});

/** Starts a program that holds a file open, as a server holds its database. */
async function holdOpen(t, file, flags) {
  const script = `require("fs").openSync(process.argv[1], "${flags}"); console.log(); process.stdin.resume()`;
  const child = spawn(process.execPath, ["-e", script, file]);
  t.after(() => child.kill());
  await once(child.stdout, "data");
  return child;
}

for (const command of ["rewind", "undo"]) {
  test(`${command} leaves alone a database that a process has open, and names the process`, async (t) => {
    const place = makeProject();
    place.write("data/app.db-wal", "pages");
    const { id } = place.call(() => {
      place.write("data/app.db-wal", "more pages");
      place.write("data/app.db", "migrated");
      place.remove("draft.txt");
    });
    const server = await holdOpen(t, place.path("data/app.db"), "r+");
    const { status, text } = place.attempt(command, id);
    assert.equal(status, 1);
    assert.match(text, new RegExp(`app\\.db: .*process ${server.pid}\\b`));
    const names = ["data/app.db", "data/app.db-wal", "draft.txt"];
    assert.deepEqual(names.map(place.read), ["migrated", "more pages", "KEEP-draft\n"]);
    server.kill();
    await once(server, "exit");
    place.run(command, id);
    assert.deepEqual(names.map(place.read), ["KEEP-database\n", "pages", "KEEP-draft\n"]);
  });
}

test("where lsof fails, nothing is taken for not in use", () => {
  const place = makeProject();
  const { id } = place.call(() => place.write("draft.txt", "the agent's"));
  fs.chmodSync(place.write("../stubs/lsof", "#!/bin/sh\nexit 1\n"), 0o755);
  const options = withFaults(place, { noProc: true });
  const env = { ...options.env, PATH: `${place.path("../stubs")}:${process.env.PATH}` };
  const { status, stderr } = place.guard(["undo", id], { ...options, env });
  assert.equal(status, 1);
  assert.match(stderr, /lsof failed/);
  assert.equal(place.read("draft.txt"), "the agent's");
});

test("a file that a process only reads is restored", async (t) => {
  const place = makeProject();
  place.call(() => place.write("draft.txt", "edited"));
  await holdOpen(t, place.path("draft.txt"), "r");
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("both names of a file that has no copy go back with their folder", () => {
  const place = makeProject();
  place.configure({ maxFileMB: 1 });
  writeLarge(place, "models/one.bin", 2);
  fs.linkSync(place.path("models/one.bin"), place.path("models/other.bin"));
  const before = place.tree();
  const { id } = place.call(() => place.move("models", "weights"));
  place.run("undo", id);
  assert.deepEqual(place.tree(), before);
  assert.equal(fs.statSync(place.path("models/one.bin")).nlink, 2);
});
