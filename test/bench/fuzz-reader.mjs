// Fuzzes the shell reader and the walk over its tree. Nothing is executed. Exits 1 after a crash or a hang.
//
//   node test/bench/fuzz-reader.mjs [MINUTES] [SEED]
import { runInNewContext } from "node:vm";
import { makeHome, seeded } from "../support/home.mjs";
import { loadGuard } from "../support/loss.mjs";
import { randomText, survive } from "../support/shell-fuzz.mjs";

const HANG_MS = 10_000;
const [minutes = 10, seed = Date.now() % 2 ** 31] = process.argv.slice(2).map(Number);
const world = makeHome({ world: true });
const guard = loadGuard(world);
const random = seeded(seed);
const counts = { read: 0, refused: 0, failed: 0 };
let slowest = { milliseconds: 0, text: "" };
let text;

/** The timer that interrupts a hang is costly to start, so one covers many inputs. */
function round() {
  for (const end = performance.now() + 200; performance.now() < end; ) {
    text = randomText(random);
    const started = performance.now();
    counts[survive(guard, world.project, text)]++;
    const milliseconds = performance.now() - started;
    if (milliseconds > slowest.milliseconds) slowest = { milliseconds, text };
  }
}

for (const end = Date.now() + minutes * 60_000; Date.now() < end; ) {
  try {
    runInNewContext("round()", { round }, { timeout: HANG_MS });
  } catch (error) {
    counts.failed++;
    console.log(`FAILED\t${error.message.slice(0, 200)}\t${JSON.stringify(text)}`);
  }
}
console.log(
  `slowest: ${slowest.milliseconds.toFixed(0)} ms for ${JSON.stringify(slowest.text.slice(0, 200))}`,
);
console.log(
  `seed ${seed}, ${minutes} min: ${counts.read} read, ${counts.refused} refused, ${counts.failed} crashed or hung`,
);
process.exitCode = counts.failed ? 1 : 0;
