// The shims for frameworks that CI does not install. Run by ./other-shims.
import { test } from "node:test";
import { checkShim } from "./shim-suite.mjs";

const [python, ...frameworks] = process.argv.slice(2);
const ENDINGS = { crewai: /blocked by before_llm_call hook/ };

for (const agent of frameworks) {
  test(agent, (t) =>
    checkShim(t, { agent, command: [python, "agent.py", agent], ending: ENDINGS[agent] }),
  );
}
