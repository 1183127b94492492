// A file with several names is written in place, and is whole after a failure or a kill at any step.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { test } from "node:test";
import { isDeepStrictEqual } from "node:util";
import {
  agentIn,
  equip,
  filesUnder,
  MB,
  makeProject,
  messagesOf,
  unprivileged,
  withFaults,
} from "../support/checkpoints.mjs";
import { makeHome } from "../support/home.mjs";
import {
  DATABASE,
  killedAt,
  killedAtTheEnd,
  rewindsMeeting,
  writeDatabase,
} from "../support/interruptions.mjs";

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

test("a file with two names goes back to a mode under which guard cannot read it", () => {
  const place = makeProject();
  const run = unprivileged(place);
  const agent = agentIn({ ...place, guard: (args, { input, cwd }) => run(args, { input, cwd }) });
  fs.linkSync(place.path("draft.txt"), place.path("twin.txt"));
  agent.prompt();
  fs.chmodSync(place.path("draft.txt"), 0);
  const { id } = agent.call(() => {
    fs.chmodSync(place.path("draft.txt"), 0o644);
    fs.appendFileSync(place.path("draft.txt"), "more");
  });
  const { status, stderr } = run(["undo", id]);
  assert.equal(status, 0, stderr);
  assert.deepEqual(["draft.txt", "twin.txt"].map(place.modeOf), [0, 0]);
});

test("a file that got a second name keeps its first, though its recovery is tried twice", () => {
  for (let at = 1, signal = "SIGKILL"; signal; at++) {
    const place = makeProject();
    place.write("large.bin", "x".repeat(5 * MB));
    place.commit("large.bin");
    place.configure({ maxProjectMB: 8 });
    place.prompt();
    place.call(() => fs.linkSync(place.path("large.bin"), place.path("twin.bin")));
    ({ signal } = place.guard(["rewind"], killedAt(place, "rm", at)));
    for (const again of [1, 2, 3])
      place.guard(["mark", `try-${again}`], killedAt(place, "rm", again));
    assert.ok(place.exists("large.bin"), `rm ${at}`);
  }
});

test("two names of a file that has no copy are not given different modes", () => {
  const place = makeProject();
  place.configure({ maxFileMB: 1 });
  fs.linkSync(place.write("one.bin", "x".repeat(2 * MB)), place.path("../two.bin"));
  place.prompt();
  place.call(() => {
    place.move("one.bin", "moved.bin");
    fs.chmodSync(place.path("moved.bin"), 0o600);
  });
  assert.equal(place.attempt("rewind").status, 1);
  assert.deepEqual(["moved.bin", "../two.bin"].map(place.modeOf), [0o600, 0o600]);
});
