// guard watch against the real Claude Code, on a scripted model.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually, makeHome, ROOT } from "../support/home.mjs";
import { AGENTS, play } from "./agents/run.mjs";

const { prices } = JSON.parse(readFileSync(join(ROOT, "rules.json"), "utf8"));
// Each count differs, so that a price in the wrong column shows.
const USAGE = {
  input_tokens: 9000,
  output_tokens: 4000,
  cache_read_input_tokens: 50_000,
  cache_creation_input_tokens: 7000,
};

/** A real model takes a moment to answer. */
const slowly = (command) => ({ ...AGENTS.claude.shell(command), before: () => sleep(400) });
const steps = (count, command) =>
  Array.from({ length: count }, (_, index) => slowly(command(index)));
const findings = (home) => home.log().filter((entry) => entry.tool === "watchdog");

/** A home with guard installed and watching. Without `rules`, on the config that init wrote. */
async function watched(t, rules) {
  const home = makeHome();
  assert.equal(home.guard(["init", "claude"]).status, 0);
  const config =
    rules && home.write("../watch.json", { adapter: { type: "hooks", intervalSec: 0.2 }, rules });
  const watchdog = home.start(["watch"].concat(config ?? []));
  t.after(() => watchdog.kill());
  let said = "";
  watchdog.stderr.on("data", (text) => (said += text));
  await eventually(() => said.includes("hooks: connected"), "the watchdog");
  return { ...home, said: () => said };
}

async function turn(home, script, options) {
  const { stdout, results } = await play(home, "claude", script, options);
  return { ...JSON.parse(stdout), results };
}

/** Waits until the watchdog's sum for the day is `usd`. */
async function assertSpent(home, usd) {
  const spent = () => JSON.parse(home.read("../.guard/watch.json")).todayUsd.toFixed(6);
  await eventually(() => spent() === usd.toFixed(6), "the sum", 5000).catch(() => {});
  assert.equal(spent(), usd.toFixed(6));
}

test("on the default config a loop is stopped, and the user's next prompt goes through", async (t) => {
  const home = await watched(t);
  const { terminal_reason, session_id } = await turn(
    home,
    steps(30, () => "echo again >> count.txt"),
  );
  const rounds = home.read("count.txt").trim().split("\n").length;
  t.diagnostic(`the command ran ${rounds} times; the threshold is 5`);
  assert.equal(terminal_reason, "hook_stopped");
  assert.ok(rounds >= 5 && rounds < 15, `it ran ${rounds} times`);
  assert.deepEqual(
    findings(home).map(({ agent, session, rule, action }) => [agent, session, rule, action]),
    [["claude", session_id, "loop", "aborted"]],
  );
  assert.equal(home.said().match(/guard: openclaw/g).length, 1, "an absent gateway costs one line");

  const next = await turn(home, [slowly("echo hello-$((6 * 7))")], {
    args: ["--resume", session_id],
  });
  assert.deepEqual([next.session_id, next.terminal_reason], [session_id, "completed"]);
  assert.match(next.results[0], /hello-42/);
});

test("on the default config, different edits of one file are left alone", async (t) => {
  const home = await watched(t);
  const file_path = home.write("a.txt", "0");
  const edit = (from) => ({
    tool: "Edit",
    input: { file_path, old_string: `${from}`, new_string: `${from + 1}` },
  });
  const script = [
    { tool: "Read", input: { file_path } },
    ...[0, 1, 2, 3, 4, 5, 6].map(edit),
    slowly("true"),
  ];
  const { terminal_reason } = await turn(home, script);
  assert.deepEqual([terminal_reason, home.read("a.txt"), findings(home)], ["completed", "7", []]);
});

test("a run that passes a cost limit is stopped, and guard's sum is Claude Code's own", async (t) => {
  const home = await watched(t, [{ type: "cost-limit", maxUsd: 0.5, action: "abort" }]);
  const script = steps(30, (index) => `echo ${index}`);
  const { terminal_reason, total_cost_usd, results } = await turn(home, script, { usage: USAGE });
  t.diagnostic(
    `stopped at $${total_cost_usd.toFixed(3)}, after ${results.length} replies; the limit is $0.50`,
  );
  assert.equal(terminal_reason, "hook_stopped");
  assert.ok(
    total_cost_usd > 0.5 && results.length < 15,
    `$${total_cost_usd} in ${results.length} replies`,
  );
  assert.deepEqual(
    findings(home).map(({ rule, action }) => [rule, action]),
    [["cost-limit", "aborted"]],
  );
  await assertSpent(home, total_cost_usd);
});

test("guard's cost agrees with Claude Code's", async (t) => {
  const home = await watched(t, [{ type: "cost-limit", maxUsd: 1000, action: "log" }]);
  const agrees = (name, script, options) =>
    t.test(name, async () => {
      const before = JSON.parse(home.read("../.guard/watch.json")).todayUsd;
      await assertSpent(
        home,
        before + (await turn(home, script, { usage: USAGE, ...options })).total_cost_usd,
      );
    });
  await eventually(
    () => home.guard(["status"]).stdout.includes("Watchdog: running"),
    "the watchdog's status",
  );

  const named = Object.keys(prices).map((models) => models.split("|").at(-1).replaceAll("*", ""));
  for (const model of ["opus", "sonnet", "haiku", "fable", ...named])
    await agrees(model, [], { args: ["--model", model] });

  const task = {
    description: "a task",
    prompt: "Say done.",
    subagent_type: "general-purpose",
    run_in_background: false,
  };
  await agrees("with a subagent", [{ tool: "Agent", input: task }]);
  const cache_creation = { ephemeral_5m_input_tokens: 1000, ephemeral_1h_input_tokens: 6000 };
  await agrees("with the one-hour cache", [], { usage: { ...USAGE, cache_creation } });
});
