// Prints the hook's time and peak memory on each bad or huge input. The target for each is 2 s, except that guard
// waits for a late payload as long as its deadline allows. Exits 1 if a verdict is wrong.
//
//   node test/bench/limits.mjs
import { HARD_INPUTS, sendHardInput } from "../support/hard-inputs.mjs";
import { makeHome } from "../support/home.mjs";

const meter = makeHome();
const report = meter.write("peak", "");
const preload = meter.write(
  "peak.cjs",
  `const fs = require("node:fs");
  const peak = () => /VmHWM:\\s*(\\d+)/.exec(fs.readFileSync("/proc/self/status", "utf8"))[1];
  process.on("exit", () => fs.writeFileSync(${JSON.stringify(report)}, peak()));`,
);

console.log("| Input | Verdict | Time (ms) | Peak memory (MB) |\n|---|---|--:|--:|");
for (const input of HARD_INPUTS) {
  meter.write(report, "NaN");
  const { status, stderr, milliseconds } = await sendHardInput(input, [
    "env",
    `NODE_OPTIONS=--require "${preload}"`,
  ]);
  const isRight = input.reason ? status === 2 && input.reason.test(stderr) : status === 0;
  if (!isRight) process.exitCode = 1;
  const outcome = status ? "blocked" : "passes";
  const verdict = isRight ? outcome : "WRONG";
  const time = `${Math.round(milliseconds)}${milliseconds > 2000 && !input.leaveOpen ? " (OVER)" : ""}`;
  console.log(
    `| ${input.name} | ${verdict} | ${time} | ${Math.round(meter.read(report) / 1024)} |`,
  );
}
