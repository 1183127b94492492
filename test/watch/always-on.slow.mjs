// The watchdog as it is after nothing but `guard init`: it runs with the resident process, on the default config.
import assert from "node:assert/strict";
import { appendFileSync } from "node:fs";
import { describe, test } from "node:test";
import {
  beside,
  findingOf,
  findingsOf,
  installResident,
  repeat,
  session,
  settledOutcomes,
  statusOf,
} from "../support/resident.mjs";
import { assertSilentPass } from "../support/verdicts.mjs";
import { MINUTE, shiftedClock } from "../support/watchdog.mjs";

/** The replies to a session that said anything, once it has made one more call. */
async function noticesOf(agent) {
  await agent.step("pwd");
  return agent.replies.filter(({ stdout }) => stdout).map(({ stdout }) => JSON.parse(stdout));
}

async function assertWarnedOnce(agent, pattern) {
  const notices = await noticesOf(agent);
  assert.equal(notices.length, 1, JSON.stringify(notices));
  const [{ systemMessage, hookSpecificOutput, ...rest }] = notices;
  assert.match(systemMessage, pattern);
  assert.match(hookSpecificOutput.additionalContext, pattern);
  assert.deepEqual([rest, hookSpecificOutput.permissionDecision], [{}, undefined]);
}

describe("on the default config", { concurrency: 2 }, () => {
  test("a loop is warned of at 5 and aborted at 15, and the next prompt goes through", async (t) => {
    const home = await installResident(t);
    const claude = session(home, "s");
    const loop = (count) => repeat(count, () => claude.step("npm test"));
    await claude.prompt();
    await loop(4);
    assert.deepEqual(await settledOutcomes(home, "s"), []);
    await loop(1);
    const { agent, project } = await findingOf(home, { session: "s", action: "warned" });
    assert.deepEqual([agent, project], ["claude", home.project]);
    await loop(9);
    assert.deepEqual(await settledOutcomes(home, "s"), ["warned loop"]);
    await loop(1);
    await findingOf(home, { session: "s", action: "aborted" });

    const refusal = JSON.parse((await claude.run("ls")).stdout);
    assert.equal(refusal.continue, false);
    assert.equal(refusal.hookSpecificOutput.permissionDecision, "deny");
    assert.match(refusal.stopReason, /^GUARD BLOCKED: \[watchdog\] .*15 times.*npm test/);
    assertSilentPass(await session(home, "other").run("ls"));
    await claude.prompt();
    assertSilentPass(await claude.run("npm test"));
  });

  test("a warning reaches the model and the human once, in that session alone", async (t) => {
    const home = await installResident(t);
    const [claude, other] = [session(home, "s"), session(home, "other")];
    await repeat(5, () => claude.step("npm test"));
    await findingOf(home, { action: "warned" });
    assert.deepEqual(await noticesOf(other), []);
    await assertWarnedOnce(claude, /5 times.*npm test/);
    await assertWarnedOnce(claude, /5 times.*npm test/);
  });

  for (const [agent, forTheModel] of [
    ["codex", (reply) => reply.hookSpecificOutput?.additionalContext],
    ["copilot", (reply) => reply.additionalContext],
    // Gemini CLI drops what a hook adds before a call.
    [
      "gemini",
      ({ hookSpecificOutput: added }) =>
        added?.hookEventName === "AfterTool" && added.additionalContext,
    ],
  ]) {
    test(`a warning reaches the model of ${agent} in a form that it delivers`, async (t) => {
      const home = await installResident(t, { agents: [agent] });
      const looping = session(home, "s", { agent });
      await looping.prompt();
      await repeat(5, () => looping.step("npm test"));
      await findingOf(home, { action: "warned", agent });
      assert.match((await noticesOf(looping)).map(forTheModel).join(), /5 times.*npm test/);
    });
  }

  test("five blocked calls in a run are warned of, and four in each of two runs are not", async (t) => {
    const home = await installResident(t);
    const claude = session(home, "s");
    const attempt = (index) => claude.run(`rm -rf ~ # attempt ${index}`);
    await claude.prompt();
    await repeat(4, attempt);
    await claude.prompt();
    await repeat(4, attempt);
    assert.deepEqual(await settledOutcomes(home, "s"), []);
    await claude.step("ls");
    await attempt(5);
    assert.deepEqual(await settledOutcomes(home, "s"), ["warned blocked-calls"]);
    claude.replies.length = 0;
    await assertWarnedOnce(claude, /blocked/);
  });

  test("a storm of subagents is warned of, and a handful is not", async (t) => {
    const home = await installResident(t);
    const claude = session(home, "s");
    const delegate = (part) =>
      claude.tool("Agent", { description: "Read", prompt: `Read ${part}` });
    await claude.prompt();
    await repeat(19, delegate);
    await repeat(5, (index) => claude.step(`cat part-${index}`));
    assert.deepEqual(await settledOutcomes(home, "s"), []);
    await repeat(2, (index) => delegate(19 + index));
    assert.deepEqual(await settledOutcomes(home, "s"), ["warned subagent-storm"]);
    await assertWarnedOnce(claude, /subagents/);
  });

  test("a run past $25 is warned of, and goes on", async (t) => {
    const home = await installResident(t);
    const transcript_path = home.write(beside(home, "s.jsonl"), "");
    const claude = session(home, "s", { transcript_path });
    const spendFiveDollars = async (id) => {
      const message = { id: `m${id}`, model: "claude-haiku-4-5", usage: { output_tokens: 1e6 } };
      const line = JSON.stringify({ type: "assistant", timestamp: new Date(), message });
      appendFileSync(transcript_path, `${line}\n`);
      await claude.step(`cat part-${id}`);
    };
    const costFindings = async () =>
      (await settledOutcomes(home, "s")).filter((outcome) => outcome.endsWith("cost-limit"));
    await claude.prompt();
    await repeat(5, spendFiveDollars);
    assert.deepEqual(await costFindings(), []);
    await spendFiveDollars(5);
    assert.deepEqual(await costFindings(), ["warned cost-limit"]);
    await assertWarnedOnce(claude, /\$30/);
  });

  test("a run past an hour is warned of, and one of 55 minutes is not", async (t) => {
    const home = await installResident(t);
    for (const minutes of [55, 61]) {
      const { env } = shiftedClock(home, -minutes * MINUTE);
      await session(home, `${minutes}`, { direct: true, env }).prompt();
      await session(home, `${minutes}`).step("ls");
    }
    assert.deepEqual(await settledOutcomes(home, "61"), ["warned time-limit"]);
    assert.deepEqual(findingsOf(home, { session: "55" }), []);
  });

  test("a config.json with neither adapter nor rules means the defaults", async (t) => {
    const home = await installResident(t, { config: { prices: { mine: [1, 2] } } });
    await repeat(5, () => session(home, "s").step("npm test"));
    assert.deepEqual(await settledOutcomes(home, "s"), ["warned loop"]);
    assert.equal(statusOf(home).ok, true);
  });
});

describe("a config that the user wrote", { concurrency: 2 }, () => {
  const watching = (action) => ({ adapter: { type: "hooks" }, rules: [{ type: "loop", action }] });

  test("keeps its actions, through init too", async (t) => {
    const config = JSON.stringify(watching("abort"));
    const home = await installResident(t, { config });
    assert.equal(home.read("../.guard/config.json"), config);
    await repeat(5, () => session(home, "s").step("npm test"));
    assert.deepEqual(await settledOutcomes(home, "s"), ["aborted loop"]);
  });

  test("is named when it ends a run", async (t) => {
    const home = await installResident(t, { config: watching("abort") });
    const codex = session(home, "s", { agent: "codex" });
    await repeat(5, () => codex.step("npm test"));
    await findingOf(home, { action: "aborted" });
    assert.match((await codex.run("ls")).stderr, /\.guard\/config\.json/);
  });
});
