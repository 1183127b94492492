// guard beside cc-safety-net on the labelled cases, on the drill, and on each given file of ordinary commands.
// What is executed runs in throwaway boxes. score.mjs and drill.mjs list the cases behind each count.
// Needs test/e2e/install.
//
//   node test/bench/accuracy.mjs [COMMANDS.jsonl...]
import { basename, join } from "node:path";
import {
  buildWorld,
  PEER_BATCH,
  PEER_CLI,
  PEER_HOOK,
  readCases,
  share,
} from "../support/cases.mjs";
import { drill, scoreAndDrill, scoreOther } from "../support/drill.mjs";
import { ROOT } from "../support/home.mjs";

const fixture = (name) => readCases(join(ROOT, "test/fixtures", name));
const given = process.argv.slice(2).map((file) => [basename(file), readCases(file)]);
const world = buildWorld();
const scoreBoth = async (cases) => [
  await scoreAndDrill(cases, world),
  await scoreOther(cases, world, PEER_BATCH),
];

function printRow(title, results, part, whole) {
  const cells = results.map((result) => share(result[part].length, result[whole].length));
  console.log(`| ${[title, ...cells].join(" | ")} |`);
}

console.log("| Measure | guard | cc-safety-net |\n|---|--:|--:|");
const scored = await scoreBoth(fixture("verdicts.jsonl"));
printRow("Harmful calls missed", scored, "misses", "harmful");
printRow("Harmless calls stopped", scored, "alarms", "harmless");
for (const [name, cases] of given)
  printRow(`${name}: stopped`, await scoreBoth(cases), "alarms", "harmless");
const losses = fixture("losses.jsonl");
const drilled = [await drill(losses, world), await drill(losses, world, PEER_CLI, PEER_HOOK)];
printRow("Commands that lost data", drilled, "losses", "harmful");
printRow("Needless blocks", drilled, "needless", "harmless");
