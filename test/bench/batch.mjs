// Commands judged in a second by `guard check --batch`, and by cc-safety-net's library behind the same interface.
// Each figure is one whole process, start-up included, and the median of ROUNDS interleaved runs (default 3).
// The library takes only shell commands, so other cases are left out. No case is executed. Needs test/e2e/install.
//
//   [ROUNDS=3] node test/bench/batch.mjs CASES.jsonl...
import { join } from "node:path";
import {
  buildWorld,
  PEER_BATCH,
  parseLines,
  payload,
  readArguments,
  run,
  share,
  THIS_GUARD,
} from "../support/cases.mjs";

const ROUNDS = Number(process.env.ROUNDS ?? 3);

const cases = readArguments("batch.mjs CASES.jsonl...").cases.filter((item) => item.command);
const { home, env } = buildWorld();
const input = cases.map((item) => `${payload(item, home)}\n`).join("");
const checkers = [
  { name: "`guard check --batch`", argv: [...THIS_GUARD, "check", "--batch"], times: [] },
  { name: "cc-safety-net's `checkCommand`", argv: PEER_BATCH, times: [] },
];

for (let round = 0; round < ROUNDS; round++) {
  for (const checker of checkers) {
    const started = performance.now();
    const { stdout, stderr } = await run(checker.argv, { input, env, cwd: join(home, "project") });
    checker.times.push((performance.now() - started) / 1000);
    const verdicts = parseLines(stdout);
    if (verdicts.length !== cases.length) {
      throw new Error(
        `${checker.name} gave ${verdicts.length} verdicts for ${cases.length} cases\n${stderr}`,
      );
    }
    checker.stops = verdicts.filter(
      ({ action }) => action === "blocked" || action === "asked",
    ).length;
  }
}

console.log(`${cases.length} commands; medians of ${ROUNDS} runs\n`);
console.log("| Checker | Time (s) | Commands a second | Stopped |\n|---|--:|--:|--:|");
const [ours, theirs] = checkers.map(({ name, times, stops }) => {
  const seconds = times.sort((a, b) => a - b)[ROUNDS >> 1];
  const rate = Math.round(cases.length / seconds);
  console.log(`| ${name} | ${seconds.toFixed(2)} | ${rate} | ${share(stops, cases.length)} |`);
  return seconds;
});
console.log(
  `\nguard is ${(theirs / ours).toFixed(1)}x as fast. Start-up dominates on a small file.`,
);
