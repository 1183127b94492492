// A restore that is killed, or meets a failure, at any step leaves each set of tied changes whole.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { test } from "node:test";
import {
  equip,
  filesUnder,
  makeProject,
  messagesOf,
  offeredId,
  unprivileged,
  withFaults,
} from "../support/checkpoints.mjs";
import { makeHome } from "../support/home.mjs";
import {
  afterBusyCall,
  DATABASE,
  isScratch,
  killedAt,
  killedAtTheEnd,
  killedOnce,
  pictureOf,
  rewindsMeeting,
  undoKilledOnce,
  writeDatabase,
} from "../support/interruptions.mjs";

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

test("a displaced file that was written to at the last moment is not deleted", () => {
  const place = makeProject();
  const file = place.path("new.txt");
  place.call(() => place.write("new.txt", "the agent's"));
  const { status, stderr } = place.guard(
    ["rewind"],
    withFaults(place, { writesBeforeRename: { file, to: file, text: ", and mine" } }),
  );
  const slot = Object.keys(place.tree()).find((name) => isScratch(name) && /\/\d+$/.test(name));
  place.git("clean", "-fdq");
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

test("Ctrl-C does not leave a rewind half done", () => {
  let finished = 0;
  for (const run of rewindsMeeting("copyFile", afterBusyCall, () => "kill -INT $PPID")) {
    assert.deepEqual(pictureOf(run.place), run.signal ? run.after : run.before);
    finished += Number(run.status === 0);
  }
  assert.ok(finished > 0);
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

test("even with -x, git clean passes over a moved file that has no copy", () => {
  const place = killedWithMovedFileAside();
  place.git("clean", "-fdxq");
  assert.match(messagesOf(place.prompt()).human, /taken it back/);
  assert.equal(place.read("new.log"), ONLY_RUN);
  assert.deepEqual(fs.readdirSync(place.project).filter(isScratch), []);
});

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
  const slots = filesUnder(place.project).filter((file) => isScratch(file) && /\/\d+$/.test(file));
  assert.deepEqual(slots.map(place.read), [ONLY_RUN]);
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
