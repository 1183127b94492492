// What all of guard's processes together cost after plain `guard init`: idle, and over many calls in 200 agent sessions.
// Each call is both of Claude Code's hooks, through the launcher. No command is executed. Needs Linux.
// Exits 1 if a call is refused or not logged once, or if the resident process does not last.
//
//   node test/bench/resident.mjs [CALLS]      100,000 take about half an hour
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { inParallel } from "../support/cases.mjs";
import { makeHome } from "../support/home.mjs";
import {
  endProcesses,
  installResident,
  processesOf,
  serversOf,
  session,
} from "../support/resident.mjs";
import { cpuTime, family, megabytes } from "./proc.mjs";

const CALLS = Number(process.argv[2] ?? 100_000);
const SESSIONS = 200;
const CALLS_A_RUN = 100;
const CALLS_AN_EDIT = 50;
const IDLE_SECONDS = 20;
if (!(Number.isInteger(CALLS) && CALLS >= 5)) {
  console.error("usage: resident.mjs [CALLS]");
  process.exit(64);
}

const world = makeHome({ world: true });
const home = await installResident({ after() {} }, { home: world });
process.prependListener("exit", () => endProcesses(home));

const sum = (values) => values.reduce((total, value) => total + value, 0);
const everyProcess = () => [...new Set(processesOf(home).flatMap(({ pid }) => family(pid)))];
const memory = (field) => sum(everyProcess().map((pid) => megabytes(pid, field))).toFixed(1);
const diskMegabytes = () =>
  Number.parseInt(execFileSync("du", ["-sm", join(home.home, ".guard")]), 10);

async function idle(title) {
  await sleep(15_000); // V8 tidies up some seconds after the last work
  const pids = everyProcess();
  const [before, began] = [sum(pids.map(cpuTime)), performance.now()];
  await sleep(IDLE_SECONDS * 1000);
  const share = (sum(pids.map(cpuTime)) - before) / ((performance.now() - began) * 1e4);
  console.log(`${title}: ${share.toFixed(3)}% of a core, ${memory()} MB, ${pids.length} processes`);
}

/** No two calls are the same, so that whatever guard remembers of a call would grow. One in five may write. */
async function call(number) {
  const turn = Math.floor(number / SESSIONS);
  const claude = session(home, `session-${number % SESSIONS}`);
  if (turn % CALLS_A_RUN === 0) await claude.prompt();
  const output = `${number.toString(36)} `.repeat(100);
  if ((number + turn) % 5) {
    await claude.step(`grep -rn "pattern ${number}" src docs | head -20`, { output });
    return;
  }
  const edit = () => home.write(`src/part-${number % 7}.js`, `export default ${number};\n`);
  const effect = number % CALLS_AN_EDIT === 0 ? edit : undefined;
  await claude.step(`npm test -- --seed=${number}`, { output, effect });
}

await call(0);
await idle("Idle after one call");
const fallbacks = home.fallbacks();
console.log("\n| Calls | Memory (MB) | ~/.guard (MB) | Calls a second |\n|--:|--:|--:|--:|");
for (let done = 0; done < CALLS; ) {
  const count = Math.min(Math.ceil(CALLS / 10), CALLS - done);
  const began = performance.now();
  await inParallel(
    Array.from({ length: count }, (_, index) => done + index + 1),
    call,
  );
  const rate = Math.round((1000 * count) / (performance.now() - began));
  done += count;
  await sleep(200); // for the last git to end
  console.log(`| ${done.toLocaleString("en")} | ${memory()} | ${diskMegabytes()} | ${rate} |`);
}
console.log(`\nPeak: ${memory("VmHWM")} MB`);
await idle(`Idle with the ${SESSIONS} sessions`);
console.log("The targets are under 0.2% of a core and 120 MB when idle, and flat.");

const logged = home.log().filter(({ tool }) => tool === "Bash").length - 1;
console.log(`${logged} calls were logged; ${home.fallbacks() - fallbacks} events ran guard hook.`);
if (logged !== CALLS || !serversOf(home).includes(home.pid)) process.exitCode = 1;
