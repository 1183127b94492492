// The shims for frameworks that CI does not install. Run by ./other-shims.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { linesOf } from "../../support/watchdog.mjs";
import { checkShim, script } from "./shim-suite.mjs";

async function checkCrewAI(t, { run, watching, events }) {
  const eventsOf = async (...args) => {
    const before = events().length;
    assert.equal((await run(...args)).error, undefined);
    const added = events().slice(before);
    return (wanted) => added.filter(({ kind }) => kind === wanted);
  };

  await t.test("two calls at once have an id each, which their results carry", async () => {
    const all = await eventsOf([script("meet one", "meet two").flat()]);
    const ids = new Set(all("call").map(({ entry }) => entry.call));
    assert.equal(ids.size, 2);
    assert.deepEqual(new Set(all("result").map(({ call }) => call)), ids);
  });

  await t.test("an agent that is kicked off inside a crew begins no run of its own", async () => {
    const all = await eventsOf(script("ls"), { alone: false, guardrail: true });
    assert.deepEqual([all("prompt").length, all("end").length], [1, 1]);
  });

  await t.test("the final reply reaches output-guard", async (inner) => {
    const watch = await watching(inner, [{ type: "output-guard", personal: true, action: "log" }]);
    await run(script("whois"));
    await watch.finding({ rule: "output-guard" });
  });
}

async function checkAutoGen(t, { home, run, watching }) {
  const loop = script(...Array(60).fill("make"));
  for (const [team, turns, repliesPerCall] of [
    ["of one", loop, 1],
    ["with a critic", loop, 2],
    ["side by side", [[["hang", {}]], ...loop], 1],
  ]) {
    await t.test(`after an abort, a team ${team} asks the model no more`, async (inner) => {
      await watching(inner, [{ type: "loop", action: "abort" }]);
      const { error, ran } = await run(turns, { team });
      assert.match(error, /^GUARD BLOCKED: \[watchdog\]/);
      // The last reply is the one whose call was refused.
      assert.equal(linesOf(join(home.project, "../asked")).length, ran.length * repliesPerCall + 1);
    });
  }
}

const crewai = { agent: "crewai", ending: /blocked by before_llm_call hook/, more: checkCrewAI };
const MODES = {
  crewai,
  "crewai-agent": crewai,
  autogen: { agent: "autogen" },
  "autogen-team": { agent: "autogen", more: checkAutoGen },
  "autogen-stream": { agent: "autogen" },
};

const [python, ...frameworks] = process.argv.slice(2);
for (const framework of frameworks) {
  const modes = Object.entries(MODES).filter(([, { agent }]) => agent === framework);
  assert.ok(modes.length, `no shim is named ${framework}`);
  for (const [mode, options] of modes) {
    test(mode, (t) => checkShim(t, { ...options, command: [python, "agent.py", mode] }));
  }
}
