// Replays recorded runs, call by call, through `guard watch` with the loop rule at its defaults.
//
//   node test/bench/loops.mjs RUNS.jsonl
//
// A line is {"run", "agent", "calls": [{"tool", "args"}]}, where `args` is a hash of the arguments. The hash hides
// commands that sleep or check a status, so those count here although the rule exempts them in live use.
import { join } from "node:path";
import { readArguments } from "../support/cases.mjs";
import { makeHome, ROOT } from "../support/home.mjs";

const MOST_FIRED = 2;
const { cases: runs } = readArguments("loops.mjs RUNS.jsonl");

/** The first finding of `guard watch` in each run that has one. */
function firings(replayed, rule) {
  const home = makeHome();
  const type = join(ROOT, "test/bench/replay-adapter.mjs");
  const adapter = { type, file: home.write("runs.json", replayed), intervalSec: 0.001 };
  const config = home.write("watch.json", { adapter, rules: [{ type: "loop", ...rule }] });
  const { status, stderr } = home.guard(["watch", config], {
    maxBuffer: Number.POSITIVE_INFINITY,
    timeout: 600_000,
  });
  if (status !== 0) throw new Error(`guard watch failed:\n${stderr.slice(-2000)}`);
  const latestFirst = home.log().reverse();
  return [
    ...new Map(latestFirst.map((entry) => [entry.session.split(", call ")[0], entry])).values(),
  ];
}

const fired = firings(runs);
const byName = firings(runs, { match: "tool" });
console.log(`loop fires on ${fired.length} of ${runs.length} runs (target: at most ${MOST_FIRED})`);
for (const { session, command } of fired) console.log(`  ${session}: ${command}`);
console.log(
  `with "match": "tool", on ${byName.length} (${Math.round((100 * byName.length) / runs.length)}%)`,
);

const missed = [1, 2, 30].filter((length) => {
  const calls = Array.from({ length: 5 * length }, (_, index) => ({
    tool: "Bash",
    args: index % length,
  }));
  return !firings([{ run: "made-up", calls }]).length;
});
console.log(
  `made-up cycles of 1, 2 and 30 calls: ${missed.length ? `missed ${missed.join(", ")}` : "all found"}`,
);
process.exitCode = fired.length > MOST_FIRED || missed.length ? 1 : 0;
