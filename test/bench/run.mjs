// Runs the benchmarks that need no outside data, one after another, or the one that is named. Exits 1 if one fails.
// The head of each file says what it measures. Most need test/e2e/install.
//
//   npm run bench [-- NAME [ARGUMENT...]]
import { spawnSync } from "node:child_process";
import { fileURLToPath } from "node:url";

const path = (name) => fileURLToPath(new URL(name, import.meta.url));
const LABELLED = path("../fixtures/verdicts.jsonl");

/** Each benchmark with the arguments that it gets by default. */
const BENCHMARKS = {
  latency: [],
  batch: [LABELLED],
  accuracy: [],
  scripts: [],
  reader: [LABELLED],
  "large-repo": [],
  checkpoints: [],
  limits: [],
  log: [],
  watch: [],
  resident: ["5000"], // calls
  "fuzz-reader": ["1"], // minutes
  "fuzz-frames": ["1"],
};
/** Run only by name: `accuracy` sums up the first two, and `loops` needs data that is not committed. */
const EXTRAS = { score: [LABELLED], drill: [path("../fixtures/losses.jsonl")], loops: [] };
const ALL = { ...BENCHMARKS, ...EXTRAS };

const [chosen, ...given] = process.argv.slice(2);
if (chosen && !Object.hasOwn(ALL, chosen)) {
  console.error(
    `usage: npm run bench [-- NAME [ARGUMENT...]]\nNAME is one of ${Object.keys(ALL).join(", ")}`,
  );
  process.exit(64);
}

const failed = [];
for (const name of chosen ? [chosen] : Object.keys(BENCHMARKS)) {
  console.log(`\n## ${name}\n`);
  const args = given.length ? given : ALL[name];
  if (
    spawnSync(process.execPath, [path(`${name}.mjs`), ...args], { stdio: "inherit" }).status !== 0
  )
    failed.push(name);
}
if (failed.length) {
  console.error(`\nFailed: ${failed.join(", ")}`);
  process.exitCode = 1;
}
