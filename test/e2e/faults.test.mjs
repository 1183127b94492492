// A full disk, a read-only home, a hung git, and a kill at every step of a save or an undo lose nothing.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { chmodSync, existsSync, readdirSync, rmSync } from "node:fs";
import { test } from "node:test";
import { GUARD, makeHome } from "../support/home.mjs";
import { assertBlocked, assertSilentPass, noticeOf, snapshot } from "../support/verdicts.mjs";

const text = (kilobytes) => randomBytes(kilobytes * 512).toString("hex");

/** The box cannot mount a small disk, so a limit on file size stands in: a write past it stops short, then fails. */
function withRoomFor(kilobytes, home) {
  const guard = (args, input) => {
    const argv = [
      "-c",
      `ulimit -f ${kilobytes} && exec "$@"`,
      "bash",
      process.execPath,
      GUARD,
      ...args,
    ];
    return spawnSync("bash", argv, { env: home.env, cwd: home.project, input, encoding: "utf8" });
  };
  return { guard, hook: (command) => guard(["hook"], JSON.stringify(home.payload(command))) };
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

  assert.match(home.guard(["undo", "--list"]).stdout, /Nothing is saved/);
  assertSilentPass(home.hook("pwd"));
  const { stdout, stderr } = home.guard(["log"]);
  assert.match(stdout, /^.* ls\n.* pwd\n$/);
  assert.match(stderr, /skipped 1 damaged line/);
});

test("a save that fills the disk leaves no part of a file behind, and earlier saves whole", () => {
  const home = makeHome();
  const draft = home.write("draft.txt", "mine");
  home.write("small.txt", "mine");
  home.write("large.txt", "large ".repeat(100_000));
  home.hook("rm draft.txt");
  rmSync(draft);
  assertBlocked(withRoomFor(100, home).hook("rm small.txt large.txt"), /could not save.*EFBIG/);
  assert.ok(!JSON.stringify(snapshot(`${home.home}/.guard`)).includes("large large"));
  assert.equal(home.guard(["undo"]).status, 0);
  assert.equal(home.read(draft), "mine");
});

test("an undo onto a full disk leaves the present file, and works once there is room", () => {
  const home = makeHome();
  const old = text(300);
  home.write("draft.txt", old);
  home.hook("echo new > draft.txt");
  home.write("draft.txt", "new");
  const failed = withRoomFor(100, home).guard(["undo"]);
  assert.match(failed.stderr, /EFBIG/);
  assert.deepEqual([failed.status, home.read("draft.txt")], [1, "new"]);
  assert.equal(home.guard(["undo"]).status, 0);
  assert.equal(home.read("draft.txt"), old);
  assert.deepEqual(readdirSync(home.project), ["draft.txt"]);
});

// In the box even root has no capabilities, and so is held to file modes.
test("in a read-only home verdicts stand, and a delete that cannot be saved is blocked", (t) => {
  const home = makeHome();
  home.write("notes/ideas.md", "mine");
  execFileSync("chmod", ["a-w", home.home]);
  t.after(() => execFileSync("chmod", ["u+w", home.home]));
  assert.match(noticeOf(home.hook("ls")), /log cannot be written.*EACCES/);
  assertBlocked(home.hook("rm -rf notes"), /destructive-rm.*notes\/ideas\.md/s);
  assertBlocked(home.hook("rm notes/ideas.md"), /could not save/);
});

test("a git that hangs is cut off by guard's deadline, before the agent's own would let the call run", () => {
  const home = makeHome({ world: true });
  chmodSync(home.write("../bin/git", "#!/bin/sh\nexec sleep 60\n"), 0o755);
  const env = { ...home.env, PATH: `${home.home}/bin:${home.env.PATH}` };
  const input = JSON.stringify(home.payload("rm -rf docs"));
  assertBlocked(home.guard(["hook"], { env, input, timeout: 30_000 }), /took longer than/);
  assert.equal(home.log()[0].rule, "guard-limit");
});

// Loaded before guard. It sends SIGKILL at the given change to the disk; a write or a copy is left half done.
const KILLER = `const fs = require("node:fs");
let left = Number(process.env.KILL_AT);
for (const name of "mkdir copyFile chmod link symlink rename writeFile appendFile rm unlink".split(" ")) {
  const real = fs[name + "Sync"];
  fs[name + "Sync"] = (...args) => {
    if (--left) return real(...args);
    if (name === "copyFile") fs.writeFileSync(args[1], fs.readFileSync(args[0]).subarray(0, 100));
    if (name === "writeFile") real(args[0], args[1].slice(0, args[1].length / 2));
    process.kill(process.pid, "SIGKILL");
  };
}`;

/** Calls `round` with a guard that dies at its first change to the disk, then its second, until one runs to its end. */
function atEveryStep(round) {
  let step = 0;
  for (let killed = true; killed; ) {
    const home = makeHome();
    const env = {
      ...home.env,
      KILL_AT: ++step,
      NODE_OPTIONS: `--require ${home.write("../killer.cjs", KILLER)}`,
    };
    round(home, (args, input) => {
      const { signal, status, stderr } = home.guard(args, { env, input });
      killed = signal === "SIGKILL";
      assert.ok(killed || status === 0, stderr);
    });
  }
  assert.ok(step > 8, `guard was killed only ${step - 1} times`);
}

const FILES = { "a.txt": text(4), "b.txt": text(4) };
const contents = (home) =>
  Object.fromEntries(Object.keys(FILES).map((name) => [name, home.read(name)]));
const writeAll = (home) =>
  Object.entries(FILES).map(([name, content]) => home.write(name, content));

test("a kill during a save harms no file, and the next save can be undone", () => {
  atEveryStep((home, doomed) => {
    const files = writeAll(home);
    doomed(["hook"], JSON.stringify(home.payload("rm a.txt b.txt")));
    home.guard(["undo"]);
    assert.deepEqual(contents(home), FILES);
    assert.equal(home.hook("rm a.txt b.txt").status, 0);
    for (const file of files) rmSync(file);
    assert.equal(home.guard(["undo"]).status, 0);
    assert.deepEqual(contents(home), FILES);
  });
});

test("a kill during an undo tears no file, and loses neither the old content nor the new", () => {
  atEveryStep((home, doomed) => {
    const [, deleted] = writeAll(home);
    home.hook("echo newer > a.txt; rm b.txt");
    const [{ id }] = home.log();
    home.write("a.txt", "newer");
    rmSync(deleted);
    doomed(["undo"]);
    assert.ok(["newer", FILES["a.txt"]].includes(home.read("a.txt")));
    assert.ok(!existsSync(deleted) || home.read(deleted) === FILES["b.txt"]);

    assert.equal(home.guard(["undo", id]).status, 0);
    assert.deepEqual(contents(home), FILES);
    const [, replaced] = /^\S+ (\w+) .*guard undo/m.exec(home.guard(["undo", "--list"]).stdout);
    home.guard(["undo", replaced]);
    assert.equal(home.read("a.txt"), "newer");
  });
});
