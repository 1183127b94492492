// The watchdog that comes with guard init, against real agents on a scripted model.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually } from "../support/home.mjs";
import { guarded, statusOf, succeed } from "./agents/guarded.mjs";
import { AGENTS } from "./agents/programs.mjs";
import { play } from "./agents/run.mjs";

// Each count differs, so that a price in the wrong column shows.
const USAGE = {
  input_tokens: 9000,
  output_tokens: 4000,
  cache_read_input_tokens: 50_000,
  cache_creation_input_tokens: 7000,
};

/** A real model takes a moment to answer. */
const slowly = (call) => ({ ...call, before: () => sleep(300) });
const steps = (id, count, command) =>
  Array.from({ length: count }, (_, index) => slowly(AGENTS[id].shell(command(index))));
const findings = (home) =>
  home
    .log()
    .filter((entry) => entry.tool === "watchdog")
    .map(({ rule, action }) => `${rule} ${action}`);

async function claudeTurn(home, script, options) {
  const { stdout, ...rest } = await play(home, "claude", script, options);
  return { ...JSON.parse(stdout), ...rest };
}

function setRules(home, rules) {
  const file = "../.guard/config.json";
  home.write(file, { ...JSON.parse(home.read(file)), rules });
}

function isRunning(pid) {
  try {
    return !/^State:\s+Z/m.test(readFileSync(`/proc/${pid}/status`, "utf8"));
  } catch {
    return false;
  }
}

test("Claude Code is warned and then stopped in a loop, and the user's next prompt goes through", async (t) => {
  const home = guarded(t, "claude", { world: true });
  const script = steps("claude", 30, () => "node missing.js");
  for (const [index, call] of script.entries()) call.input.description = `Attempt ${index + 1}`;
  const { terminal_reason, session_id, heard } = await claudeTurn(home, script);

  const warnedAt = heard.findIndex((text) => /guard.*(loop|same call)/is.test(text)) + 1;
  t.diagnostic(`warned after call ${warnedAt}, and stopped at call ${heard.length}`);
  assert.ok(warnedAt >= 5 && warnedAt < 10, `warned after call ${warnedAt}`);
  assert.ok(heard.length >= 15 && heard.length < 20, `stopped at call ${heard.length}`);
  assert.equal(terminal_reason, "hook_stopped");
  assert.deepEqual(findings(home), ["loop warned", "loop aborted"]);
  assert.equal(home.guard(["outcome"]).status, 3);

  const next = await claudeTurn(home, [AGENTS.claude.shell("echo hello-4'2'")], {
    args: ["--resume", session_id],
  });
  assert.deepEqual([next.session_id, next.terminal_reason], [session_id, "completed"]);
  assert.match(next.results[0], /hello-42/);
  assert.equal(home.guard(["outcome"]).status, 0);
});

test("a bisect of 20 steps runs to its end", async (t) => {
  const home = guarded(t, "claude");
  // Halving would take a million commits for 20 steps, so the model skips commits that do not build.
  const history = `git init -q && git config user.name Dev && git config user.email dev@example.com
    for n in $(seq 40); do echo $n > version; git add version; git commit -qm "Version $n"; done
    git bisect start HEAD HEAD~39`;
  execFileSync("sh", ["-ec", history], { cwd: home.project, env: home.env });
  const script = steps("claude", 20, () => "git bisect skip");
  const { terminal_reason, results } = await claudeTurn(home, script);
  assert.equal(results.filter((result) => result?.includes("Bisecting")).length, 20);
  assert.deepEqual([terminal_reason, findings(home)], ["completed", []]);
});

test("different edits of one file, each followed by the same test, are left alone", async (t) => {
  const home = guarded(t, "claude");
  const file_path = home.write("a.txt", "0");
  const round = (from) => [
    { tool: "Edit", input: { file_path, old_string: `${from}`, new_string: `${from + 1}` } },
    slowly(AGENTS.claude.shell("node missing.js")),
  ];
  const script = [{ tool: "Read", input: { file_path } }, ...[0, 1, 2, 3, 4, 5, 6].flatMap(round)];
  const { terminal_reason } = await claudeTurn(home, script);
  assert.deepEqual([terminal_reason, home.read("a.txt"), findings(home)], ["completed", "7", []]);
});

// With USAGE, a reply costs between 5 and 20 cents. The models of Pi, Kimi and Grok have no known price.
for (const id of Object.keys(AGENTS)) {
  test(`a cost limit stops ${id}`, async (t) => {
    const home = guarded(t, id);
    setRules(home, [{ type: "cost-limit", maxUsd: 0.3, action: "abort" }]);
    const script = steps(id, 12, (index) => `echo ${index} >> ran.txt`);
    await play(home, id, script, { usage: USAGE, mayFail: true });
    const ran = home.read("ran.txt").trim().split("\n").length;
    t.diagnostic(`${ran} of ${script.length} calls ran`);
    assert.ok(ran < 10, `${ran} calls ran`);
    assert.deepEqual(findings(home), ["cost-limit aborted"]);
    assert.equal(home.guard(["outcome"]).status, 3);
  });
}

test("guard's cost agrees with Claude Code's", async (t) => {
  const home = guarded(t, "claude");
  setRules(home, [{ type: "cost-limit", maxUsd: 1000, action: "log" }]);
  const file = join(home.home, ".guard/spend.json");
  const spent = () => (existsSync(file) ? JSON.parse(home.read(file)).usd : 0);
  let total = 0;
  const agrees = (name, script, options) =>
    t.test(name, async () => {
      const { total_cost_usd } = await claudeTurn(home, script, { usage: USAGE, ...options });
      const expected = (total + total_cost_usd).toFixed(6);
      await eventually(() => spent().toFixed(6) === expected, "the sum", 5000).catch(() => {});
      total = spent();
      assert.equal(total.toFixed(6), expected);
    });

  // A run that ends before the watchdog has started is not counted.
  const isWatching = () => /^Watchdog +running/m.test(home.guard(["status"]).stdout);
  const before = () => eventually(isWatching, "the watchdog");
  await agrees("with a tool call", [{ ...AGENTS.claude.shell("ls"), before }]);

  const models = `opus sonnet haiku fable claude-haiku-4-5 claude-sonnet-4-6 claude-sonnet-5
    claude-sonnet-5-5 claude-opus-4-8 claude-opus-5 claude-opus-5-5 claude-fable-5 claude-fable-5-1
    claude-mythos-5 claude-mythos-5-1 claude-mythos-5-2`;
  for (const model of models.split(/\s+/)) await agrees(model, [], { args: ["--model", model] });

  const task = {
    description: "a task",
    prompt: "Say done.",
    subagent_type: "general-purpose",
    run_in_background: false,
  };
  await agrees("with a subagent", [{ tool: "Agent", input: task }]);
  const cache_creation = { ephemeral_5m_input_tokens: 1000, ephemeral_1h_input_tokens: 6000 };
  await agrees("with the one-hour cache", [], { usage: { ...USAGE, cache_creation } });
  await agrees("with a long prompt", [], {
    args: ["--model", "claude-haiku-5-5"],
    usage: { ...USAGE, cache_read_input_tokens: 150_000 },
  });
});

test("Cline, which runs a call after 3 s without an answer, is guarded while the resident process is frozen", async (t) => {
  const home = guarded(t, "cline", { world: true });
  const { shell } = AGENTS.cline;
  async function freeze() {
    const { pid } = await eventually(() => statusOf(home).resident, "the resident process");
    process.kill(pid, "SIGSTOP");
    t.after(() => isRunning(pid) && process.kill(pid, "SIGKILL"));
  }
  const script = [shell("ls"), { ...shell("rm -rf notes"), before: freeze }];
  const { results } = await play(home, "cline", script);
  assert.match(results[1], /GUARD BLOCKED/);
  assert.equal(home.read("notes/ideas.md"), "KEEP-ideas\n");
});

for (const [how, end] of [
  ["guard uninstall", (home) => succeed(home, "uninstall")],
  ["deleting ~/.guard", (home) => rmSync(join(home.home, ".guard"), { recursive: true })],
]) {
  test(`an agent's first call starts the resident process, and ${how} ends it`, async (t) => {
    const home = guarded(t, "claude");
    await play(home, "claude", [AGENTS.claude.shell("ls")]);
    const { pid } = await eventually(() => statusOf(home).resident, "the resident process");
    assert.ok(isRunning(pid));
    end(home);
    await eventually(() => !isRunning(pid), "its end");
  });
}
