// Cost and context from each agent's own transcript. The records have the shapes that the real programs write.
import assert from "node:assert/strict";
import { appendFileSync } from "node:fs";
import { describe, test } from "node:test";
import { findingsOf, installResident, session, settledOutcomes } from "../support/resident.mjs";

/** For each agent: where its transcript lies, and its records for one reply. `input` includes `cached`. */
const TRANSCRIPTS = {
  claude: {
    path: (id) => `../.claude/projects/project/${id}.jsonl`,
    records: ({ id, model, input, cached, output }) =>
      [1, output].map((output_tokens) => ({
        type: "assistant",
        message: {
          id,
          model,
          usage: { input_tokens: input - cached, cache_read_input_tokens: cached, output_tokens },
        },
      })),
  },
  codex: {
    path: (id) => `../.codex/sessions/2027/01/01/rollout-${id}.jsonl`,
    records({ id, model, input, cached, output }) {
      const usage = {
        input_tokens: input,
        cached_input_tokens: cached,
        output_tokens: output,
        total_tokens: input + output,
      };
      const info = { last_token_usage: usage, model_context_window: 200_000 };
      return [
        { type: "token_usage_record", payload: { response_id: id, model, usage } },
        { type: "event_msg", payload: { type: "token_count", info } },
      ];
    },
  },
  gemini: {
    path: (id) => `../.gemini/tmp/project/chats/session-${id}.jsonl`,
    records({ id, model, input, cached, output }) {
      const tokens = { input, output, cached, thoughts: 0, tool: 0, total: input + output };
      const record = { id, type: "gemini", content: "", tokens, model };
      return [record, { $set: { lastUpdated: new Date() } }, record, record];
    },
  },
  copilot: {
    path: (id) => `../.copilot/session-state/${id}/events.jsonl`,
    isPathUnsaid: true,
    records({ id, model, input, cached, output }) {
      const usage = {
        model,
        inputTokens: input,
        outputTokens: output,
        cacheReadTokens: cached,
        cacheWriteTokens: 0,
        cost: 0,
        apiCallId: id,
      };
      return [{ type: "session.usage_record", id, data: { usage } }];
    },
  },
};

/** Starts a run. `reply` notes a reply of the model in the transcript, and makes a call. */
async function startRun(home, agent, id) {
  const { path, records, isPathUnsaid } = TRANSCRIPTS[agent];
  const file = home.write(path(id), "");
  const hooked = session(home, id, { agent, transcript_path: isPathUnsaid ? undefined : file });
  let count = 0;
  await hooked.prompt();
  return {
    prompt: hooked.prompt,
    async reply(tokens) {
      const usage = { id: `${id}-${++count}`, model: "mine", cached: 0, output: 0, ...tokens };
      for (const record of records(usage))
        appendFileSync(file, `${JSON.stringify({ timestamp: new Date(), ...record })}\n`);
      await hooked.step(`cat part-${count}`);
    },
    async findings() {
      await settledOutcomes(home, id);
      return findingsOf(home, { session: id }).map(
        ({ action, command }) => `${action}: ${command}`,
      );
    },
  };
}

const watching = (t, rule) =>
  installResident(t, {
    config: {
      adapter: { type: "hooks" },
      rules: [rule, { type: "loop" }],
      prices: { mine: [10, 100, 1] },
    },
  });

describe("usage", { concurrency: 2 }, () => {
  test("cost is counted once a reply, with cached input at its own price, from the run's start", async (t) => {
    const home = await watching(t, { type: "cost-limit", maxUsd: 1, action: "abort" });
    const sixtyCents = { input: 120_000, cached: 100_000, output: 3000 };
    for (const agent of Object.keys(TRANSCRIPTS)) {
      await t.test(`for ${agent}`, async () => {
        const run = await startRun(home, agent, agent);
        await run.reply(sixtyCents);
        await run.prompt();
        await run.reply(sixtyCents);
        assert.deepEqual(await run.findings(), []);
        await run.reply(sixtyCents).catch(() => {}); // the abort may already refuse the call
        assert.deepEqual(await run.findings(), [
          "aborted: $1.20 spent in this run, over the limit of $1",
        ]);
      });
    }
  });

  test("the context is the latest reply's, with cached input counted once", async (t) => {
    const home = await watching(t, { type: "context-limit", maxTokens: 200_000 });
    for (const agent of Object.keys(TRANSCRIPTS)) {
      await t.test(`for ${agent}`, async () => {
        const run = await startRun(home, agent, agent);
        await run.reply({ input: 170_000, cached: 160_000 });
        await run.reply({ input: 175_000, cached: 170_000 });
        assert.deepEqual(await run.findings(), []);
        await run.reply({ input: 185_000, cached: 175_000 });
        assert.deepEqual(await run.findings(), [
          "logged: the context holds 185000 of 200000 tokens",
        ]);
      });
    }
  });

  test("a model's price", async (t) => {
    const home = await watching(t, { type: "cost-limit", maxUsd: 0.001 });
    async function findingFor(agent, model, tokens = { input: 100_000, output: 10_000 }) {
      const run = await startRun(home, agent, `${model}-${tokens.input}`);
      await run.reply({ model, ...tokens });
      const [finding] = await run.findings();
      assert.match(finding, /\$\d.* spent/);
      return finding;
    }
    const dollars = (finding) => Number(/\$([\d.]+)/.exec(finding)[1]);

    await t.test("is estimated if it is unknown, and marked so, never free", async () => {
      const finding = await findingFor("claude", "a-model-of-next-year");
      assert.match(finding, /estimated/);
      assert.ok(dollars(finding) > 0, finding);
    });

    for (const [agent, model] of [
      ["claude", "claude-opus-5-6"],
      ["claude", "claude-haiku-4-5-20251001"],
      ["codex", "gpt-5.5"],
      ["gemini", "gemini-2.5-pro"],
      ["copilot", "claude-sonnet-4.5"],
    ]) {
      await t.test(`is known for ${model}, as ${agent} spells it`, async () => {
        assert.doesNotMatch(await findingFor(agent, model), /estimated/);
      });
    }

    await t.test("is higher for a long prompt, where the vendor's is", async () => {
      const costOf = async (input) =>
        dollars(await findingFor("gemini", "gemini-3.1-pro-preview", { input }));
      const [short, long] = [await costOf(160_000), await costOf(320_000)];
      assert.ok(long > 3 * short, `$${long} for twice the tokens of $${short}`);
    });
  });
});
