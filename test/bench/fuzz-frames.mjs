// Fuzzes the WebSocket frame reader against a reference reader, and prints how many streams it tried.
//
//   node test/bench/fuzz-frames.mjs [MINUTES] [FIRST_SEED]
//
// Each stream has a seed of its own, so a failure names the one that repeats it.
import { runInNewContext } from "node:vm";
import { fuzzFrameReader } from "../support/frames.mjs";
import { seeded } from "../support/home.mjs";

const BATCH = 1000;
const HANG_MS = 120_000; // for one batch
const [minutes = 10, firstSeed = 1] = process.argv.slice(2).map(Number);
if (!(minutes > 0) || !Number.isInteger(firstSeed)) {
  console.error("usage: node test/bench/fuzz-frames.mjs [MINUTES] [FIRST_SEED]");
  process.exit(64);
}

const counts = {};
let seed = firstSeed;

function batch() {
  for (const last = seed + BATCH; seed < last; seed++) {
    const code = fuzzFrameReader(seeded(seed));
    const outcome = code ? `refused with ${code}` : "accepted";
    counts[outcome] = (counts[outcome] ?? 0) + 1;
  }
}

try {
  const deadline = Date.now() + minutes * 60_000;
  while (Date.now() < deadline) runInNewContext("batch()", { batch }, { timeout: HANG_MS });
} catch (error) {
  console.error(`seed ${seed} failed:`, error);
  process.exit(1);
}
const { user, system } = process.cpuUsage();
console.log(
  `${seed - firstSeed} streams in ${minutes} min (${Math.round((user + system) / 1e6)} s of CPU)`,
);
console.log("no crash, hang or disagreement with the reference");
for (const [outcome, count] of Object.entries(counts).sort()) console.log(`  ${outcome}: ${count}`);
