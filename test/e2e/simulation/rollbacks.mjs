// Calls tangle a few paths with hard links, moves, modes and git. Their rewind is killed again and
// again, and so are its recoveries. Each time, all must return to just what the calls left.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { dirname } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { filesUnder, withFaults } from "../../support/checkpoints.mjs";
import { discard, makeStage, pictureOf, quickAgent } from "./stage.mjs";

const NAMES = ["a", "b", "c", "c-wal", "d", "d/a", "d/b", "d/e", "d/e/a"].map((it) => `knot/${it}`);
const BRANCHES = ["wip", "topic", "topic/new", "feature"];
const KILLS = 6;

function fileChanges(place, random) {
  const any = () => place.path(random.pick(NAMES));
  const text = () => `content ${random.below(1e9)}\n`.padEnd(random.pick([0, 0, 60_000]));
  function cleared(file = any()) {
    fs.rmSync(file, { recursive: true, force: true });
    fs.mkdirSync(dirname(file), { recursive: true });
    return file;
  }
  function move() {
    fs.renameSync(any(), place.path("../in-transit"));
    fs.renameSync(place.path("../in-transit"), cleared());
  }
  return {
    move,
    create: () => fs.writeFileSync(cleared(), text()),
    write: () => fs.writeFileSync(any(), text()),
    link: () => fs.linkSync(any(), cleared()),
    symlink: () => fs.symlinkSync(random.pick(["a", "b", "none"]), cleared()),
    chmod: () => fs.chmodSync(any(), random.pick([0o755, 0o700, 0o555])),
    mkdir: () => fs.mkdirSync(cleared()),
    remove: () => cleared(),
  };
}

function gitCommand(random) {
  const branch = () => random.pick(BRANCHES);
  return random.pick([
    "add knot",
    "commit -qam more",
    "reset -q HEAD~",
    "stash -q",
    "stash drop -q",
    "notes add -fm note",
    "pack-refs --all",
    "gc -q --prune=now",
    `switch -q ${branch()}`,
    `switch -qc ${branch()}`,
    `branch -qD ${branch()}`,
    `branch -M ${branch()} ${branch()}`,
    `symbolic-ref refs/heads/alias refs/heads/${branch()}`,
  ]);
}

/** The tree with the modes of its folders and the names of each file, and all that git tells. */
function stateOf(place) {
  const picture = pictureOf(place);
  const statsOf = (name) => fs.lstatSync(place.path(name));
  const names = Object.keys(picture).filter((name) => name.startsWith("knot"));
  const twinsOf = (name) => names.filter((other) => statsOf(other).ino === statsOf(name).ino);
  const ask = (...args) => spawnSync("git", args, { cwd: place.project, env: place.env }).stdout;
  return {
    picture,
    knot: names.map((name) => `${statsOf(name).mode.toString(8)} ${twinsOf(name)}`),
    head: `${ask("symbolic-ref", "HEAD")}`,
    refs: `${ask("for-each-ref")}`.replace(/.*refs\/stash\n/, ""),
    stashes: `${ask("stash", "list", "--format=%H")}`.split("\n").sort(),
    index: `${ask("ls-files", "--stage")}`,
  };
}

function tangle(place, random, story) {
  const changes = fileChanges(place, random);
  const hasGit = random.below(2) === 0;
  function changeOne() {
    const command = hasGit && random.below(3) === 0 ? gitCommand(random) : undefined;
    const kind = random.pick(Object.keys(changes));
    // Most changes do not fit what stands at their paths.
    try {
      if (command) place.git(...command.split(" "));
      else changes[kind]();
      story.push(command ?? kind);
    } catch (error) {
      assert.ok(error.syscall || error.status, error);
    }
  }
  const changeSome = (count) => Array.from({ length: count }, changeOne);
  const agent = quickAgent(place);
  place.configure({ maxFileMB: 0.02 });
  for (const name of NAMES.slice(0, 4)) place.write(name, name);
  changeSome(15);
  agent.prompt();
  for (let calls = 1 + random.below(3); calls > 0; calls--) {
    story.push("call");
    agent.call(() => changeSome(2 + random.below(8)));
  }
}

export function playRollbacks(random, story, options) {
  const place = makeStage(options);
  const isPending = () => filesUnder(place.store).some((file) => file.endsWith("/restoring.jsonl"));
  const killed = (args, killAt) => place.guard(args, withFaults(place, { killAt })).signal;
  tangle(place, random, story);
  const left = stateOf(place);
  const stride = random.pick([2, 4, 9]);
  for (let at = 8, kills = 0; kills < KILLS; at += 1 + random.below(stride)) {
    if (!killed(["rewind"], at)) break;
    // It was killed before it began, or after it was done.
    if (!isPending() && !isDeepStrictEqual(stateOf(place), left)) break;
    if (!isPending()) continue;
    kills += 1;
    for (let again = 3; isPending() && again < 40; again += 1 + random.below(8))
      killed(["diff"], again);
    story.push(`killed at ${at}`);
    assert.doesNotMatch(place.attempt("diff").text, /half done|but for|stays here/);
    assert.deepEqual(stateOf(place), left);
  }
  spawnSync("chmod", ["-R", "u+w", place.project]);
  discard(place);
}
