// Replays recorded runs, call by call, through the loop rule at its defaults.
//
//   node test/bench/loops.mjs RUNS.jsonl
//
// A line is {"run", "agent", "calls": [{"tool", "args"}]}, where `args` is a hash of the arguments. The hash hides
// commands that sleep or check a status, so those count here although the rule exempts them in live use.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { GUARD } from "../support/home.mjs";

const { WATCH_RULES, viewOf } = createRequire(import.meta.url)(GUARD);
const MOST_FIRED = 2;
const WINDOW = 250; // five rounds of the longest cycle

if (!process.argv[2]) {
  console.error("usage: node test/bench/loops.mjs RUNS.jsonl");
  process.exit(64);
}
const runs = readFileSync(process.argv[2], "utf8")
  .trim()
  .split("\n")
  .map((line) => JSON.parse(line));

/** The first finding in a run. Codex's `exec` runs code, which can hide a wait, so it is left out. */
function replay({ agent, calls }, rule) {
  const messages = [];
  for (const [index, { tool, args }] of calls.entries()) {
    if (agent === "codex" && tool === "exec") continue;
    const toolCalls = [{ id: String(index), name: tool, arguments: { args } }];
    messages.push({ role: "assistant", content: "", timestamp: index, toolCalls });
    const view = viewOf({ messages: messages.slice(-WINDOW), isRunning: true }, index);
    const [finding] = WATCH_RULES.loop.check(view, rule);
    if (finding) return `call ${index + 1} of ${calls.length}: ${finding.message}`;
  }
  return undefined;
}

const firings = (rule) => runs.map((run) => [run.run, replay(run, rule)]).filter(([, finding]) => finding);
const fired = firings({ type: "loop" });
const byName = firings({ type: "loop", match: "tool" });
console.log(`loop fires on ${fired.length} of ${runs.length} runs (target: at most ${MOST_FIRED})`);
for (const [run, finding] of fired) console.log(`  ${run}, ${finding}`);
console.log(`with "match": "tool", on ${byName.length} (${Math.round((100 * byName.length) / runs.length)}%)`);

const missed = [1, 2, 30].filter((length) => {
  const calls = Array.from({ length: 5 * length }, (_, index) => ({ tool: "Bash", args: index % length }));
  return !replay({ calls }, { type: "loop" });
});
console.log(`made-up cycles of 1, 2 and 30 calls: ${missed.length ? `missed ${missed.join(", ")}` : "all found"}`);
process.exitCode = fired.length > MOST_FIRED || missed.length ? 1 : 0;
