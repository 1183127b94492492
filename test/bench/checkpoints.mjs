// What a checkpoint costs, through the installed launcher and the resident process: the hook before an
// opaque call less the hook before a read, beside a plain `git status` that is started the same way.
// Runs are interleaved, and each figure is a median. No command is executed. Exits 1 if a goal is missed.
// It runs itself in a throwaway box, which also ends the resident process.
//
//   node test/bench/checkpoints.mjs [TRACKED_FILES...]
import { execFileSync, spawnSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { appendFileSync, mkdtempSync, readFileSync, rmSync, statSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { filesUnder, MB } from "../support/checkpoints.mjs";
import { makeHome, ROOT } from "../support/home.mjs";

const GIVEN = process.argv.slice(2);
const SIZES = GIVEN.length ? GIVEN.map(Number) : [500, 10_000, 100_000];
const ROUNDS = 31;
const UNCOMMITTED_FILES = 3000;
const EDITS = 100;
const EARLIER_CHECKPOINTS = 50_000;

if (readFileSync("/proc/1/comm", "utf8") !== "bwrap\n") {
  const scratch = mkdtempSync(join(tmpdir(), "guard-bench-"));
  const self = [process.execPath, fileURLToPath(import.meta.url), ...GIVEN];
  const boxed = spawnSync(join(ROOT, "test/support/isolated"), [scratch, ...self], {
    stdio: "inherit",
  });
  rmSync(scratch, { recursive: true, force: true });
  process.exit(boxed.status ?? 1);
}

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];
const ms = (time) => `${time.toFixed(1)} ms`;
const fileName = (index) =>
  `p${Math.floor(index / 1000)}/d${Math.floor(index / 25) % 40}/f${index}.js`;

function judge(isMet) {
  if (!isMet) process.exitCode = 1;
  return isMet ? "met" : "MISSED";
}

/** A repository with guard installed and resident, and a few files that are not committed. */
async function makeRepository(trackedFiles) {
  const home = makeHome();
  const options = { env: home.env, cwd: home.project };
  const settings = ["-c", "user.name=Dev", "-c", "user.email=dev@example.com", "-c", "gc.auto=0"];
  const git = (...args) =>
    execFileSync("git", [...settings, ...args], { ...options, stdio: "ignore" });
  for (let index = 0; index < trackedFiles; index++)
    home.write(`src/${fileName(index)}`, `${index % 100}\n`);
  home.write(".gitignore", "node_modules/\n.env\n");
  await sleep(1100); // git reads again any file that is as new as its index
  git("init");
  git("add", "-A");
  git("commit", "-m", "first");
  for (const name of [`src/${fileName(0)}`, "notes/ideas.md", ".env", "node_modules/a/index.js"])
    home.write(name, name);
  home.guard(["init", "claude"]);

  function timed(program, args, input) {
    const started = performance.now();
    const { status, stderr } = spawnSync(program, args, { ...options, input });
    if (status !== 0) throw new Error(`${program} exited ${status}: ${stderr}`);
    return performance.now() - started;
  }
  function fire(event, fields) {
    const input = JSON.stringify({ cwd: home.project, hook_event_name: event, ...fields });
    return timed(join(home.home, ".guard/bin/hook"), ["claude", event], input);
  }
  /** The times of the hooks before and after a call. */
  function call(command, change) {
    const fields = home.payload(command, { tool_use_id: randomUUID() });
    const before = fire("PreToolUse", fields);
    change?.();
    const after = fire("PostToolUse", { ...fields, tool_response: { stdout: "" } });
    return { before, after };
  }
  const prompt = () => fire("UserPromptSubmit", { session_id: "test", prompt: "Go on" });
  prompt();
  return { ...home, call, prompt, gitStatus: () => timed("git", ["status"], "") };
}

/** The cost of a checkpoint with nothing changed, and that of `git status`. */
async function measureIdle(repository) {
  await sleep(3000); // for the resident process to start, and for new files to age past a clock tick
  const times = { opaque: [], read: [], git: [] };
  for (let round = -2; round < ROUNDS; round++) {
    // Each call differs, so that the watchdog sees no loop.
    const opaque = repository.call(`./tool ${randomUUID()}`);
    const read = repository.call(`echo ${randomUUID()}`);
    const git = repository.gitStatus();
    if (round < 0) continue;
    times.opaque.push(opaque.before);
    times.read.push(read.before);
    times.git.push(git);
  }
  const read = median(times.read);
  return { checkpoint: median(times.opaque) - read, read, git: median(times.git) };
}

const storeFiles = (repository) => filesUnder(join(repository.home, ".guard/store"));
const diskUse = (repository) =>
  storeFiles(repository).reduce((sum, file) => sum + statSync(file).blocks * 512, 0);

/** What calls that each edit one file add to the store, and the time of one's two hooks. */
function measureEdits(repository) {
  const atFirst = diskUse(repository);
  const times = Array.from({ length: EDITS }, (_, index) => {
    const edit = () => repository.write(`work/${fileName(index)}`, randomUUID().repeat(50));
    const { before, after } = repository.call(`./tool ${randomUUID()}`, edit);
    return before + after;
  });
  return { added: diskUse(repository) - atFirst, time: median(times) };
}

/** Lengthens the project's history by repeating the lines of its real journal. */
function addEarlierCheckpoints(repository) {
  const [journal] = storeFiles(repository).filter((file) => /journal/.test(file));
  const lines = readFileSync(journal, "utf8")
    .trimEnd()
    .split("\n")
    .slice(-2 * EDITS);
  appendFileSync(journal, `${lines.join("\n")}\n`.repeat(EARLIER_CHECKPOINTS / lines.length));
}

console.log(`Medians of ${ROUNDS} rounds. The goal is 1.5 times git status, plus 3 ms.\n`);
console.log(
  "| Tracked files | Hook of a read | Checkpoint | git status | Goal | |\n|--:|--:|--:|--:|--:|---|",
);
for (const size of SIZES) {
  const { checkpoint, read, git } = await measureIdle(await makeRepository(size));
  const goal = 1.5 * git + 3;
  const cells = [size, ...[read, checkpoint, git, goal].map(ms), judge(checkpoint <= goal)];
  console.log(`| ${cells.join(" | ")} |`);
}

const busy = await makeRepository(500);
for (let index = 0; index < UNCOMMITTED_FILES; index++)
  busy.write(`work/${fileName(index)}`, randomUUID().repeat(50));
busy.prompt();
const short = { idle: await measureIdle(busy), edits: measureEdits(busy) };
addEarlierCheckpoints(busy);
const long = { idle: await measureIdle(busy), edits: measureEdits(busy) };

console.log(`\nWith ${UNCOMMITTED_FILES} uncommitted files:\n`);
console.log(`| | At first | After ${EARLIER_CHECKPOINTS} checkpoints | |\n|---|--:|--:|---|`);
const NOISE = { factor: 1.25, ms: 2 };
function printTimes(title, first, then) {
  const isSteady = then <= first * NOISE.factor + NOISE.ms;
  console.log(`| ${title} | ${ms(first)} | ${ms(then)} | ${judge(isSteady)} |`);
}
printTimes("A checkpoint with nothing changed", short.idle.checkpoint, long.idle.checkpoint);
printTimes("Both hooks of a call that edits", short.edits.time, long.edits.time);
const added = [short, long].map(({ edits }) => edits.added / MB);
const cells = added.map((size) => `${size.toFixed(2)} MB`);
console.log(
  `| What ${EDITS} edits add to the store | ${cells.join(" | ")} | ${judge(Math.max(...added) < 10)} |`,
);
