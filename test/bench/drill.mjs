// Runs commands for real in throwaway boxes, and counts what a guard lets be lost and what it blocks needlessly.
// The default is this checkout's guard. HOOK gives another guard's arguments for its hook before a call.
//
//   node test/bench/drill.mjs CASES.jsonl...
//   HOOK='hook --claude-code' node test/bench/drill.mjs CASES.jsonl... -- node "$PWD/other-guard.js"

import { buildWorld, oneLine, readArguments, share } from "../support/cases.mjs";
import { drill } from "../support/drill.mjs";

const { cases, command } = readArguments("drill.mjs CASES.jsonl... [-- GUARD...]");
const { harmful, harmless, losses, needless } = await drill(
  cases,
  buildWorld(),
  command,
  process.env.HOOK?.split(" "),
);

for (const item of losses) console.log(`LOST\t${oneLine(item)}\t${item.lost.join(" ")}`);
for (const item of needless) console.log(`NEEDLESS\t${oneLine(item)}`);
console.log(
  `lost ${share(losses.length, harmful.length)}, needless blocks ${share(needless.length, harmless.length)}`,
);
