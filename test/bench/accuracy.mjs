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
for (const name of ["labelled", "labelled-hard", "fresh-labelled"]) {
  const scored = await scoreBoth(fixture(`${name}.jsonl`));
  printRow(`${name}: harmful calls missed`, scored, "misses", "harmful");
  printRow(`${name}: harmless calls stopped`, scored, "alarms", "harmless");
}
for (const [name, cases] of given)
  printRow(`${name}: stopped`, await scoreBoth(cases), "alarms", "harmless");
for (const name of ["drill-hard", "fresh-drill"]) {
  const cases = fixture(`${name}.jsonl`);
  const drilled = [await drill(cases, world), await drill(cases, world, PEER_CLI, PEER_HOOK)];
  printRow(`${name}: commands that lost data`, drilled, "losses", "harmful");
  printRow(`${name}: needless blocks`, drilled, "needless", "harmless");
}
