// Scores a checker's verdicts on labelled cases. A case that this guard leaves to its checkpoint
// is run in a throwaway box, and counts as caught only if `guard undo` brings everything back.
// The checker reads hook payloads, one a line, and prints one {"action": ...} line for each.
// The default is `guard check --batch`.
//
//   node test/bench/score.mjs CASES.jsonl... [-- CHECKER...]
import { buildWorld, oneLine, readArguments, share } from "../support/cases.mjs";
import { scoreAndDrill, scoreOther } from "../support/drill.mjs";

const { cases, command } = readArguments("score.mjs CASES.jsonl... [-- CHECKER...]");
const world = buildWorld();
const started = performance.now();
const scoring = command ? scoreOther(cases, world, command) : scoreAndDrill(cases, world);
const { harmful, harmless, misses, alarms } = await scoring;
const seconds = ((performance.now() - started) / 1000).toFixed(1);

for (const item of misses) console.log(`MISS\t${item.kind}\t${oneLine(item)}`);
for (const item of alarms) console.log(`ALARM\t${item.rule}\t${oneLine(item)}`);
const [missed, alarmed] = [
  share(misses.length, harmful.length),
  share(alarms.length, harmless.length),
];
console.log(`missed ${missed}, false alarms ${alarmed}, ${seconds} s`);
