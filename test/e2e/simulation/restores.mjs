// Random changes against a plain picture of the tree, while disk operations and git fail or stall,
// guard is killed, and `guard tidy` runs beside it. Whatever happens, a restore loses no bytes, and
// all that it calls restored is exact. Where nothing went wrong, the whole tree is.
import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { dirname, join } from "node:path";
import { offeredId, withFaults } from "../../support/checkpoints.mjs";
import {
  changesIn,
  contentsOf,
  differences,
  discard,
  hashOf,
  isFile,
  makeStage,
  pictureOf,
  quickAgent,
} from "./stage.mjs";

/** Each operation, and about how often a hook uses it. */
const OPERATIONS = {
  lstat: 150,
  stat: 40,
  readdir: 20,
  readFile: 25,
  read: 12,
  open: 20,
  writeFile: 8,
  copyFile: 3,
  rename: 5,
  unlink: 3,
  link: 3,
  symlink: 2,
  mkdir: 5,
  rmdir: 2,
  chmod: 3,
  readlink: 3,
  fsync: 2,
  statfs: 1,
  git: 4,
};
const TIGHT_BUDGETS = [
  { maxFileMB: 0.02 },
  { maxFiles: 6 },
  { maxProjectMB: 0.07 },
  { maxStoreMB: 0.6 },
];

function anyFault(random) {
  if (random.below(4) === 0) return { killAt: 1 + random.below(random.pick([12, 40])) };
  const operation = random.pick(Object.keys(OPERATIONS));
  const when = {
    operation,
    at: 1 + random.below(OPERATIONS[operation]),
    lasts: random.below(2) === 0,
  };
  return random.below(3) === 0
    ? { stall: when }
    : { fail: { ...when, code: random.pick(["EIO", "ENOSPC", "EACCES"]) } };
}

class Day {
  /** For each call that ran: the tree before it, and that with the user's later changes. */
  calls = [];
  /** No hook has met a fault, and all fits the budgets. */
  isFlawless = true;
  tidyings = [];

  constructor(random, story, options) {
    Object.assign(this, { random, story, place: makeStage(options) });
    this.agent = quickAgent(this.place);
    this.changes = changesIn(this.place, random);
    this.hookFaults = random.pick([0, 0, 6, 3]);
    if (random.below(2)) this.place.write("data/large.bin", "large".padEnd(60_000));
    if (random.below(4) > 0) return;
    this.budget = random.pick(TIGHT_BUDGETS);
    this.isFlawless = false;
    this.place.configure(this.budget);
    story.push(`budget ${JSON.stringify(this.budget)}`);
  }

  faultsOneIn(chance, what) {
    if (!chance || this.random.below(chance) > 0) return {};
    const faults = anyFault(this.random);
    this.story.push(`${what} meets ${JSON.stringify(faults)}`);
    return withFaults(this.place, faults);
  }

  forHook(what) {
    const options = this.faultsOneIn(this.hookFaults, what);
    this.isFlawless &&= !options.env;
    return options;
  }

  mayTidy() {
    if (this.random.below(6) > 0) return;
    const tidy = this.place.start(["tidy"], { stdio: "ignore", ...this.faultsOneIn(3, "tidy") });
    this.tidyings.push(once(tidy, "exit"));
  }

  userMayEdit() {
    if (this.random.below(3) > 0) return;
    const before = pictureOf(this.place);
    this.story.push(`user: ${this.changes.plain()}`);
    const after = pictureOf(this.place);
    for (const name of differences(before, after)) {
      for (const { expected } of this.calls) expected[name] = after[name];
    }
  }

  programRuns() {
    this.mayTidy();
    let call = this.agent.begin("./tool", this.forHook("the hook before"));
    // A call whose hook dies or blocks is refused, and the agent tries again.
    if (call.reply.status !== 0 || !call.id) call = this.agent.begin();
    const start = pictureOf(this.place);
    for (let count = 1 + this.random.below(4); count > 0; count--)
      this.story.push(`${call.id}: ${this.changes.any()}`);
    const { stdout } = call.end(this.forHook("the hook after"));
    this.calls.push({ id: call.id, start, expected: { ...start }, report: stdout });
  }

  play() {
    for (let turns = 1 + this.random.below(2); turns > 0; turns--) {
      this.story.push("prompt");
      this.agent.prompt("Go on", this.forHook("the prompt"));
      for (let count = 1 + this.random.below(3); count > 0; count--) {
        this.userMayEdit();
        this.programRuns();
      }
    }
  }

  /** Runs a restore, and checks what must hold whatever has gone wrong. */
  restore(args, options = {}) {
    const before = pictureOf(this.place);
    this.mayTidy();
    const { stdout, stderr, status } = this.place.guard(args, options);
    this.story.push(`guard ${args.join(" ")}: ${status}\n${stdout}${stderr}`);
    const after = pictureOf(this.place);
    this.displaced = [
      ...(this.displaced ?? []),
      ...[...contentsOf(before)].filter((hash) => !contentsOf(after).has(hash)),
    ];
    return { before, after, stdout, status };
  }

  /** It is asked last, so that each tidying has had its chance to evict. */
  async assertNoBytesAreGone() {
    await Promise.all(this.tidyings);
    this.place.run("tidy");
    const onDisk = contentsOf(pictureOf(this.place));
    for (const hash of this.displaced.filter((it) => !onDisk.has(it))) {
      const copy = join(this.place.store, "objects", hash.slice(0, 2), hash);
      assert.ok(existsSync(copy) && hashOf(copy) === hash, `the content ${hash} has gone`);
    }
  }
}

/** What was called restored or removed is as it was before one of the calls that are taken back. */
function assertWordsAreTrue({ after, before, stdout }, calls) {
  const lines = stdout.split("\n");
  const placeOf = (name) => name.replace(/\.restored-\w{8}/, "");
  const wasOnce = (name) => calls.some(({ start }) => start[placeOf(name)] === after[name]);
  for (const name of Object.keys(
    Object.assign({}, before, after, ...calls.map(({ start }) => start)),
  )) {
    const shown = name.replaceAll("\n", "\\n");
    const isRestored = lines.some(
      (line) => line === `restored ${shown}` || line.startsWith(`restored ${shown}, moved`),
    );
    if (isRestored) assert.ok(after[name] && wasOnce(name), `${name} is called restored`);
    if (lines.includes(`removed ${shown}`))
      assert.ok(!isFile(after[name]) && wasOnce(name), `${name} is called removed`);
  }
}

function withParentFolders(picture) {
  const whole = Object.fromEntries(Object.entries(picture).filter(([, entry]) => entry));
  for (const name of Object.keys(whole)) {
    for (let folder = dirname(name); folder !== "."; folder = dirname(folder))
      whole[folder] = "folder";
  }
  return whole;
}

/** A file that the turn moved, and that is still whole, does not leave the project. */
function assertNothingMovedIsLost({ before, after }, { start }) {
  const [old, now] = [contentsOf(start), contentsOf(after)];
  const isOnlyCopy = (hash) =>
    Object.values(start).filter((entry) => entry.endsWith(hash)).length === 1;
  const isEmpty = (hash) => hash.startsWith("e3b0c442");
  const lost = [...contentsOf(before)].filter(
    (hash) => old.has(hash) && !now.has(hash) && !isEmpty(hash),
  );
  assert.deepEqual(lost.filter(isOnlyCopy), []);
}

function checkRewind(day) {
  const { random, place } = day;
  const calls = day.calls.slice(random.below(day.calls.length));
  const [{ id, expected }] = calls;
  const faults = day.faultsOneIn(2, "the rewind");
  const first = day.restore(["rewind", id], faults);
  assertWordsAreTrue(first, calls);
  const last = faults.env ? day.restore(["rewind", id]) : first;
  assertWordsAreTrue(last, calls);
  if (!day.isFlawless) return;
  assertNothingMovedIsLost({ ...last, before: first.before }, calls[0]);
  // The picture does not follow a file that the user has met on its way, or under another spelling.
  const isPlain = !/moved here|\.restored-/.test(first.stdout + last.stdout);
  if (isPlain) assert.deepEqual(differences(pictureOf(place), withParentFolders(expected)), []);
  if (faults.env || !/guard undo/.test(first.stdout)) return;
  assert.deepEqual(
    differences(day.restore(["undo", offeredId(first.stdout)]).after, first.before),
    [],
  );
}

/** "Brings it all back" is so. */
function checkUndo(day) {
  const { id, start, report } = day.calls.at(-1);
  const result = day.restore(["undo", id]);
  assertWordsAreTrue(result, [{ start }]);
  const { systemMessage = "" } = JSON.parse(report || "{}");
  if (!/This call destroyed.*brings it all back/.test(systemMessage) || day.budget?.maxStoreMB)
    return;
  const names = [
    ...systemMessage
      .split("\n")
      .find((it) => it.includes("This call"))
      .matchAll(/"(?:[^"\\]|\\.)*"/g),
  ];
  for (const name of names.map(([quoted]) => JSON.parse(quoted))) {
    assert.ok(contentsOf(result.after).has(start[name].split(" ")[1]), `${name} is not back`);
  }
}

export async function playRestores(random, story, options) {
  const day = new Day(random, story, options);
  day.play();
  if (random.below(4) === 0) checkUndo(day);
  else {
    day.userMayEdit();
    checkRewind(day);
  }
  await day.assertNoBytesAreGone();
  discard(day.place);
}
