// The store of saved files, and `guard undo`. The hook is asked, and node:fs then does what the command would.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { GUARD, makeHome } from "../support/home.mjs";
import { makeWorld } from "../support/loss.mjs";

const DAY = 24 * 60 * 60 * 1000;
const pathIn = (place, name) => join(place.project, name);
const storeOf = (place) => join(place.home, ".guard");
const modeOf = (file) => fs.statSync(file).mode & 0o7777;

/** Asks the hook, which must save and pass. Returns the call's id. */
function saved(place, command, options) {
  const { status, stderr } = place.guard(["hook"], {
    input: JSON.stringify(place.payload(command)),
    ...options,
  });
  assert.equal(status, 0, stderr);
  const { action, id } = place.log().at(-1);
  assert.equal(action, "saved", command);
  return id;
}

function remove(place, ...names) {
  const id = saved(place, `rm -- ${names.map((name) => `'${name}'`).join(" ")}`);
  for (const name of names) fs.rmSync(pathIn(place, name));
  return id;
}

function undo(place, ...args) {
  const { status, stdout, stderr } = place.guard(["undo", ...args]);
  assert.equal(status, 0, stderr);
  return stdout;
}

function startHook(place, command) {
  const child = place.start(["hook"], { stdio: ["pipe", "ignore", "ignore"] });
  child.stdin.end(JSON.stringify(place.payload(command)));
  return child;
}

/** The files in the store that hold this content, counting hard links to one file once. */
function copiesOf(place, content) {
  const files = fs
    .readdirSync(storeOf(place), { recursive: true })
    .map((name) => join(storeOf(place), name));
  const copies = files.filter(
    (file) => fs.statSync(file).isFile() && fs.readFileSync(file, "utf8") === content,
  );
  return new Set(copies.map((file) => fs.statSync(file).ino)).size;
}

/** Options under which guard first loads `code`: the way to move its clock, shrink a limit, or kill it on cue. */
const preloading = (place, code) => ({
  env: { ...place.env, NODE_OPTIONS: `--require ${place.write("../preload.js", code)}` },
});

test("undo restores bytes, modes, links and folders", () => {
  const place = makeHome();
  const files = { "deep/er/data.bin": 0o640, "run me.sh": 0o755, "é\nb": 0o400 };
  const bytes = randomBytes(3 * 1024 * 1024);
  for (const [name, mode] of Object.entries(files)) {
    fs.writeFileSync(place.write(name, ""), bytes);
    fs.chmodSync(pathIn(place, name), mode);
  }
  fs.symlinkSync("run me.sh", pathIn(place, "link"));
  remove(place, ...Object.keys(files), "link");
  fs.rmSync(pathIn(place, "deep"), { recursive: true });

  assert.match(undo(place), /restored .*deep\/er\/data\.bin/);
  for (const [name, mode] of Object.entries(files)) {
    assert.ok(fs.readFileSync(pathIn(place, name)).equals(bytes), name);
    assert.equal(modeOf(pathIn(place, name)), mode, name);
  }
  assert.equal(fs.readlinkSync(pathIn(place, "link")), "run me.sh");
  assert.deepEqual(fs.readdirSync(place.project).sort(), ["deep", "link", "run me.sh", "é\nb"]);
});

test("a delete tells the human how to undo it, and a routine overwrite says nothing", () => {
  const place = makeHome();
  place.write("a.txt", "mine");
  const { systemMessage } = JSON.parse(place.hook("rm a.txt").stdout);
  assert.ok(systemMessage.includes(`guard undo ${place.log().at(-1).id}`), systemMessage);
  assert.equal(place.hook("echo > a.txt").stdout, "");
  assert.equal(place.log().at(-1).action, "saved");
});

test("undo first saves what it overwrites, so it can itself be undone", () => {
  const place = makeHome();
  place.write("a.txt", "first");
  saved(place, "echo second > a.txt");
  place.write("a.txt", "second");
  const [, id] = /is saved: guard undo (\w+)/.exec(undo(place));
  assert.equal(place.read("a.txt"), "first");
  undo(place, id);
  assert.equal(place.read("a.txt"), "second");
});

test("undo removes nothing that stands in its way, and writes through no link", () => {
  const place = makeHome();
  for (const name of ["now-folder", "now-file/a", "now-link"]) place.write(name, `old ${name}`);
  const id = remove(place, "now-folder", "now-file/a", "now-link");
  fs.rmdirSync(pathIn(place, "now-file"));
  const newer = ["now-folder/b", "now-file", "target"];
  for (const name of newer) place.write(name, "newer");
  fs.symlinkSync("target", pathIn(place, "now-link"));

  undo(place);
  for (const name of newer) assert.equal(place.read(name), "newer");
  assert.equal(place.read(`now-folder.restored-${id}`), "old now-folder");
  assert.equal(place.read(`now-file.restored-${id}/a`), "old now-file/a");
  assert.equal(place.read("now-link"), "old now-link");
});

test("each undo goes one call further back, and skips a call that never ran", () => {
  const place = makeHome();
  for (const name of ["a", "b", "c"]) place.write(name, name);
  remove(place, "a");
  remove(place, "b");
  saved(place, "rm c");
  undo(place);
  assert.deepEqual(fs.readdirSync(place.project).sort(), ["b", "c"]);
  undo(place);
  assert.deepEqual(fs.readdirSync(place.project).sort(), ["a", "b", "c"]);
  const { status, stderr } = place.guard(["undo"]);
  assert.equal(status, 1);
  assert.match(stderr, /nothing to undo/);
});

test("undo keeps to the project that it is run in, unless it is given an id", () => {
  const place = makeWorld();
  const id = remove(place, "draft.txt");
  const elsewhere = { cwd: join(place.home, "other-project") };
  assert.equal(place.guard(["undo"], elsewhere).status, 1);
  assert.match(
    place.guard(["undo", "unknown"], elsewhere).stderr,
    /nothing is saved under the id unknown/,
  );
  assert.equal(place.guard(["undo", id], elsewhere).status, 0);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");

  remove(place, "draft.txt");
  assert.equal(place.guard(["undo"], { cwd: place.path("src") }).status, 0);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("undo --list shows each save, newest first, and neither check nor a block adds one", () => {
  const place = makeWorld();
  assert.equal(place.guard(["check", "rm draft.txt"]).status, 0);
  assert.equal(place.hook("rm draft.txt; rm -rf notes").status, 2);
  assert.match(undo(place, "--list"), /Nothing is saved/);
  const ids = [saved(place, "rm draft.txt"), saved(place, "git branch -D wip")];
  const lines = undo(place, "--list").trimEnd().split("\n");
  assert.equal(lines.length, 2);
  assert.match(lines[0], new RegExp(`${ids[1]}.*git branch -D wip.*refs/heads/wip`));
  assert.match(lines[1], new RegExp(`${ids[0]}.*rm draft.txt.*project/draft.txt`));
});

test("undo brings back a branch, beside any that has taken its name", () => {
  const place = makeWorld();
  const commit = place.git("rev-parse", "wip");
  saved(place, "git branch -D wip");
  place.git("branch", "-D", "wip");
  undo(place);
  assert.equal(place.git("rev-parse", "wip"), commit);

  const id = saved(place, "git branch -f wip main");
  place.git("branch", "-f", "wip", "main");
  undo(place);
  assert.equal(place.git("rev-parse", "wip"), place.git("rev-parse", "main"));
  assert.equal(place.git("rev-parse", `wip-restored-${id}`), commit);
});

test("undo brings back the stashes that are gone, in their order", () => {
  const place = makeWorld();
  place.git("stash");
  const stashes = () => place.git("stash", "list", "--format=%H").split("\n");
  const before = stashes();
  for (const verb of ["clear", "drop"]) {
    saved(place, `git stash ${verb}`);
    place.git("stash", verb);
    undo(place);
    assert.deepEqual(stashes(), before, verb);
  }
});

test("the store is private, and holds equal content once", () => {
  const place = makeHome();
  for (const name of ["a", "b", "c"]) fs.chmodSync(place.write(name, "the same"), 0o666);
  remove(place, "a", "b");
  remove(place, "c");
  assert.equal(copiesOf(place, "the same"), 1);
  for (const name of ["", ...fs.readdirSync(storeOf(place), { recursive: true })]) {
    assert.equal(modeOf(join(storeOf(place), name)) & 0o077, 0, name);
  }
  undo(place);
  place.write("c", "a later edit must not reach the store");
  undo(place);
  assert.deepEqual(["a", "b"].map(place.read), ["the same", "the same"]);
});

test("a save lasts 14 days, and its end does not harm a later save of the same content", () => {
  const place = makeHome();
  const later = (days) =>
    preloading(place, `const { now } = Date; Date.now = () => now() + ${days * DAY};`);
  place.write("own", "only in the first save");
  for (const name of ["a", "b"]) place.write(name, "shared");
  const first = remove(place, "own", "a");
  const second = saved(place, "rm b", later(13));
  assert.ok(undo(place, "--list").includes(first));
  saved(place, "rm b", later(15));
  assert.ok(!undo(place, "--list").includes(first));
  assert.equal(copiesOf(place, "only in the first save"), 0);
  fs.rmSync(pathIn(place, "b"));
  undo(place, second);
  assert.equal(place.read("b"), "shared");
});

test("a full store drops routine overwrites before deletes, the oldest first", () => {
  const place = makeHome();
  const small = `const guard = require(${JSON.stringify(GUARD)}); guard.LIMIT.storeBytes = 350_000; guard.hook();`;
  const hook = place.write("../small-store.js", small);
  const names = [
    "deleted-1",
    "overwritten-1",
    "overwritten-2",
    "deleted-2",
    "deleted-3",
    "deleted-4",
  ];
  const kept = names.map((name) => {
    place.write(name, name.padEnd(100_000));
    const input = JSON.stringify(place.payload(`${name[0] === "d" ? "rm" : "echo >"} ${name}`));
    assert.equal(spawnSync(process.execPath, [hook], { env: place.env, input }).status, 0);
    const list = undo(place, "--list");
    return names.filter((each) => list.includes(each));
  });
  assert.deepEqual(kept.slice(2), [
    ["deleted-1", "overwritten-1", "overwritten-2"],
    ["deleted-1", "overwritten-2", "deleted-2"],
    ["deleted-1", "deleted-2", "deleted-3"],
    ["deleted-2", "deleted-3", "deleted-4"],
  ]);
});

test("when saving fails the call is blocked", () => {
  const place = makeHome();
  place.write("a.txt", "mine");
  place.write("../.guard/saved", "a file where the store should be");
  const { status, stderr } = place.hook("rm a.txt");
  assert.equal(status, 2);
  assert.match(stderr, /^GUARD BLOCKED: .*could not save/s);
});

test("parallel calls each get a whole save", async () => {
  const place = makeHome();
  const names = Array.from({ length: 8 }, (_, index) => `file${index}`);
  for (const name of names) place.write(`${name}.own`, name);
  for (const name of names) place.write(`${name}.shared`, "shared");
  const exits = await Promise.all(
    names.map((name) => once(startHook(place, `rm ${name}.*`), "exit")),
  );
  assert.deepEqual(new Set(exits.map(([status]) => status)), new Set([0]));
  for (const name of fs.readdirSync(place.project)) fs.rmSync(pathIn(place, name));
  for (const { id } of place.log()) undo(place, id);
  for (const name of names)
    assert.deepEqual([`${name}.own`, `${name}.shared`].map(place.read), [name, "shared"]);
});

/** guard is killed just after it has copied its second file. */
const killedHalfway = (place) =>
  preloading(
    place,
    `const fs = require("node:fs"), copy = fs.copyFileSync;
    let copies = 0;
    fs.copyFileSync = (...args) => { copy(...args); if (++copies === 2) process.kill(process.pid, "SIGKILL"); };`,
  );

test("a kill halfway through a save leaves no half save, and spoils no other", () => {
  const place = makeHome();
  for (const name of ["a", "b", "c", "earlier"]) place.write(name, name);
  const earlier = remove(place, "earlier");
  const input = JSON.stringify(place.payload("rm a b c"));
  assert.equal(place.guard(["hook"], { input, ...killedHalfway(place) }).signal, "SIGKILL");
  assert.match(undo(place, "--list"), new RegExp(`^.*${earlier}.*\\n$`));
  remove(place, "a", "b", "c");
  undo(place);
  undo(place);
  assert.deepEqual(["a", "b", "c", "earlier"].map(place.read), ["a", "b", "c", "earlier"]);
});

test("a kill halfway through an undo leaves no half file, and a second undo finishes it", () => {
  const place = makeHome();
  const names = ["a", "b", "c"];
  for (const name of names) place.write(name, name);
  remove(place, ...names);
  assert.equal(place.guard(["undo"], killedHalfway(place)).signal, "SIGKILL");
  assert.equal(names.filter((name) => fs.existsSync(pathIn(place, name))).length, 1);
  undo(place);
  assert.deepEqual(names.map(place.read), names);
});
