// Scores a checker's verdicts on labelled cases. No case is executed.
// The checker reads hook payloads, one a line, and prints one {"action": ...} line for each.
// The default is `guard check --batch`.
//
//   node test/bench/score.mjs CASES.jsonl... [-- CHECKER...]
import { buildWorld, oneLine, readArguments, score, share } from "../support/cases.mjs";

const { cases, command } = readArguments("score.mjs CASES.jsonl... [-- CHECKER...]");
const world = buildWorld();
const started = performance.now();
const { harmful, harmless, misses, alarms } = await score(cases, world, command);
const seconds = ((performance.now() - started) / 1000).toFixed(1);

for (const item of misses) console.log(`MISS\t${item.kind}\t${oneLine(item)}`);
for (const item of alarms) console.log(`ALARM\t${item.rule}\t${oneLine(item)}`);
const [missed, alarmed] = [
  share(misses.length, harmful.length),
  share(alarms.length, harmless.length),
];
console.log(`missed ${missed}, false alarms ${alarmed}, ${seconds} s`);
