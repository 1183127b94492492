// A full disk, a read-only home, a hung git, and a kill at every step of a checkpoint, an undo or an
// eviction lose nothing.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { chmodSync, readdirSync } from "node:fs";
import { test } from "node:test";
import { agentIn, equip, HOUR, makeProject, withFaults } from "../support/checkpoints.mjs";
import { GUARD, makeHome } from "../support/home.mjs";
import { assertBlocked, assertSilentPass, noticeOf } from "../support/verdicts.mjs";

const text = (kilobytes) => randomBytes(kilobytes * 512).toString("hex");

/** The box cannot mount a small disk, so a limit on file size stands in: a write past it stops short, then fails. */
function withRoomFor(kilobytes, home) {
  const limited = ["-c", `ulimit -f ${kilobytes} && exec "$@"`, "bash", process.execPath, GUARD];
  const defaults = { env: home.env, cwd: home.project, encoding: "utf8" };
  const guard = (args, options) =>
    spawnSync("bash", [...limited, ...args], { ...defaults, ...options });
  const hook = (command) => guard(["hook"], { input: JSON.stringify(home.payload(command)) });
  return { guard, hook, ...agentIn({ ...home, guard }) };
}

test("on a full disk verdicts stand, a delete that cannot be saved is blocked, and the log recovers", () => {
  const home = makeHome();
  home.write("draft.txt", "mine");
  assertSilentPass(home.hook("ls"));
  assert.match(
    noticeOf(withRoomFor(1, home).hook(`echo ${text(2)}`)),
    /log cannot be written.*EFBIG/,
  );
  const full = withRoomFor(0, home);
  assertBlocked(full.hook("rm -rf /tmp/test"), /destructive-rm/);
  assertBlocked(full.hook("rm draft.txt"), /could not save.*EFBIG/);

  assertSilentPass(home.hook("pwd"));
  const { stdout, stderr } = home.guard(["log"]);
  assert.match(stdout, /^.* ls\n.* pwd\n$/);
  assert.match(stderr, /skipped 1 damaged line/);
});

test("on a full disk ordinary calls pass, and the agent can free space", () => {
  const place = makeProject();
  const full = withRoomFor(0, place);
  assert.equal(full.prompt().status, 0);
  for (const command of ["./tool", "rm -rf node_modules dist", "rm README.md", "npm cache clean"])
    full.call(() => {}, command);
});

test("a copy that fills the disk leaves no part of itself behind, and the other copies whole", () => {
  const place = equip(makeHome());
  place.write("draft.txt", "mine");
  place.write("large.txt", `large ${text(300)}`);
  const full = withRoomFor(100, place);
  assertBlocked(full.begin("rm large.txt").reply, /large\.txt/);
  full.call(() => place.remove("draft.txt"));
  assert.deepEqual(place.copiesOf(place.read("large.txt").slice(0, 50)), []);
  place.run("undo");
  assert.equal(place.read("draft.txt"), "mine");

  place.call(() => place.remove("large.txt"));
  place.run("undo");
  assert.ok(place.exists("large.txt"), "once there is room, it is covered");
});

test("an undo onto a full disk leaves the present file, and works once there is room", () => {
  const place = equip(makeHome());
  const old = text(300);
  place.write("draft.txt", old);
  place.call(() => place.write("draft.txt", "new"));
  const failed = withRoomFor(100, place).guard(["undo"]);
  assert.match(failed.stdout + failed.stderr, /EFBIG/);
  assert.deepEqual([failed.status, place.read("draft.txt")], [1, "new"]);
  place.run("undo");
  assert.equal(place.read("draft.txt"), old);
  assert.deepEqual(readdirSync(place.project), ["draft.txt"]);
});

test("an undo that cannot save the present file does not overwrite it", () => {
  const place = equip(makeHome());
  place.write("draft.txt", "old");
  const { id } = place.call(() => place.write("draft.txt", "new"));
  const mine = text(300);
  place.write("draft.txt", mine);
  assert.equal(withRoomFor(100, place).guard(["undo", id, "draft.txt"]).status, 1);
  assert.ok(place.read("draft.txt") === mine);
});

// In the box even root has no capabilities, and so is held to file modes.
test("in a read-only home verdicts stand, and a delete that cannot be saved is blocked", (t) => {
  const home = makeHome();
  home.write("notes/ideas.md", "mine");
  execFileSync("chmod", ["a-w", home.home]);
  t.after(() => execFileSync("chmod", ["u+w", home.home]));
  assert.match(noticeOf(home.hook("ls")), /cannot be written here.*no copies and no log/);
  assert.equal(home.hook("./tool").status, 0);
  assertBlocked(home.hook("rm -rf notes"), /destructive-rm.*notes\/ideas\.md/s);
  assertBlocked(home.hook("rm notes/ideas.md"), /could not save/);
});

test("what guard cannot read is uncovered, and the rest is covered", (t) => {
  const place = makeProject();
  const closed = [".env", "notes", "data"].map(place.path);
  for (const path of closed) chmodSync(path, 0);
  t.after(() => execFileSync("chmod", ["u+rwx", ...closed]));
  place.call(() => place.remove("draft.txt"));
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
  const uncovered = place.storeStatus().uncovered.join("\n");
  for (const name of [".env", "notes", "data"]) assert.ok(uncovered.includes(name), uncovered);
  assert.equal(place.begin("rm .env").action, "blocked");
});

test("a folder that a call makes unreadable is not reported as lost", (t) => {
  const place = makeProject();
  t.after(() => chmodSync(place.path("notes"), 0o755));
  const { report } = place.call(() => chmodSync(place.path("notes"), 0));
  assert.equal(report.model, "");
});

function withHungGit(home) {
  chmodSync(home.write("../bin/git", "#!/bin/sh\nexec sleep 60\n"), 0o755);
  return { env: { ...home.env, PATH: `${home.home}/bin:${home.env.PATH}` }, timeout: 30_000 };
}

test("a git that hangs is cut off by guard's deadline, before the agent's own would let the call run", () => {
  const place = makeProject();
  assertBlocked(place.begin("rm -rf docs", withHungGit(place)).reply, /took longer|docs/);
});

test("a git that hangs does not block an ordinary call", () => {
  const place = makeProject();
  const { status, stderr } = place.begin("./tool", withHungGit(place)).reply;
  assert.equal(status, 0, stderr);
});

/**
 * Calls `round` with options under which guard dies at its first change to the disk, then its second,
 * until `round` returns the result of a guard that ran to its end.
 */
function atEveryStep(round) {
  for (let killAt = 1; ; killAt++) {
    const place = equip(makeHome());
    for (const [name, content] of Object.entries(FILES)) place.write(name, content);
    const doomed = (faults) => withFaults(place, { killAt, ...faults });
    const { signal, status, stderr } = round(place, doomed);
    if (signal === "SIGKILL") continue;
    assert.equal(status, 0, stderr);
    assert.ok(killAt > 1, "guard was never killed");
    return;
  }
}

const FILES = { "a.txt": text(4), "b.txt": text(4) };
const assertWhole = (place) => {
  for (const [name, content] of Object.entries(FILES))
    assert.ok(place.read(name) === content, name);
};

test("a kill during the checkpoint before a call harms no file, and spoils no later checkpoint", () => {
  atEveryStep((place, doomed) => {
    const { reply } = place.begin("rm a.txt b.txt", doomed());
    assertWhole(place);
    place.call(() => place.remove("a.txt", "b.txt"), "rm a.txt b.txt");
    place.run("undo");
    assertWhole(place);
    return reply;
  });
});

test("after a kill during the checkpoint that follows a call, the call can be undone", () => {
  atEveryStep((place, doomed) => {
    const { id, end } = place.begin();
    place.write("a.txt", "newer");
    place.remove("b.txt");
    const reply = end(doomed());
    place.run("undo", id);
    assertWhole(place);
    return reply;
  });
});

test("a kill during an undo tears no file, and loses neither the old content nor the new", () => {
  atEveryStep((place, doomed) => {
    const { id } = place.call(() => place.remove("a.txt", "b.txt"));
    place.write("a.txt", "the user's");
    const reply = place.guard(["undo", id, "a.txt", "b.txt"], doomed());
    assert.ok(["the user's", FILES["a.txt"]].includes(place.read("a.txt")));
    assert.ok(!place.exists("b.txt") || place.read("b.txt") === FILES["b.txt"]);

    place.attempt("undo", id, "a.txt", "b.txt");
    assertWhole(place);
    assert.deepEqual(readdirSync(place.project).sort(), ["a.txt", "b.txt"]);
    place.run("undo", "a.txt");
    assert.equal(place.read("a.txt"), "the user's");
    return reply;
  });
});

test("a kill during eviction loses nothing that eviction would have kept", () => {
  atEveryStep((place, doomed) => {
    place.configure({ maxStoreMB: 1 });
    const { id } = place.call(() => place.remove("a.txt", "b.txt"));
    for (let version = 0; version < 4; version++) place.call(() => place.write("busy", text(300)));
    const reply = place.guard(["tidy"], doomed({ clockShift: HOUR }));
    place.run("undo", id);
    assertWhole(place);
    return reply;
  });
});
