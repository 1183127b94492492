// What `guard status` and `--help` print, for a person and for a script.
import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { describe, test } from "node:test";
import { makeHome } from "../support/home.mjs";
import { session, statusOf, succeeds } from "../support/resident.mjs";
import { at, quietHome } from "../support/settings.mjs";
import { cycle, running, startScripted, startWatch } from "../support/watchdog.mjs";

function installed(...agents) {
  const home = quietHome();
  succeeds(home.guard(["init", ...agents]));
  return home;
}

describe("status", () => {
  test("is a short table, with nothing about agents that are not there", () => {
    const said = succeeds(installed("claude", "gemini").guard(["status"]));
    assert.match(said, /^Claude Code +guarded/m);
    assert.match(said, /^Gemini CLI +guarded/m);
    assert.doesNotMatch(said, /codex|copilot|kiro|openclaw|opencode|cursor|PROBLEM|[{}]/i);
    const lines = said.trimEnd().split("\n");
    assert.ok(lines.length <= 12, said);
    for (const line of lines) assert.ok(line.length <= 120, line);
  });

  test("--json gives the same to a script, and the same exit code", async () => {
    const home = installed("claude", "codex");
    await session(home, "s").run("ls");
    const { status, stdout, stderr } = home.guard(["status", "--json"]);
    const { ok, agents, resident, problems, ...rest } = JSON.parse(stdout);
    assert.deepEqual([status, stderr, ok, resident, problems.length], [1, "", false, null, 1]);
    assert.ok("watchdog" in rest && "store" in rest);
    const [claude, codex] = ["claude", "codex"].map((name) =>
      agents.find((agent) => agent.name === name),
    );
    assert.deepEqual(
      [agents.length, claude.title, claude.guarded, codex.title, codex.guarded],
      [2, "Claude Code", true, "Codex CLI", false],
    );
    assert.deepEqual([claude.problem, codex.fired], [null, null]);
    assert.equal(new Date(claude.fired).toISOString(), home.log()[0].ts);
    assert.match(JSON.stringify(codex.problem), /does not trust/);
  });

  test("fails when nothing is guarded and nothing is watched, before init and after", () => {
    for (const home of [makeHome(), installed()]) {
      const { status, stdout } = home.guard(["status"]);
      assert.match(stdout, /^PROBLEM: .* Fix: .*guard init/m);
      assert.deepEqual([status, statusOf(home).ok], [1, false]);
    }
  });

  test("succeeds with no agent while a watchdog runs, and no longer once that is killed", async (t) => {
    const home = installed();
    const adapter = { type: "logfile", path: "agent.log" };
    home.write(at(home, ".guard/config.json"), { adapter, rules: [{ type: "loop" }] });
    const watch = await startWatch(t, undefined, { home });
    succeeds(home.guard(["status"]));
    watch.child.kill("SIGKILL");
    await watch.stop();
    assert.equal(home.guard(["status"]).status, 1);
  });

  test("names the settings file where it really is", () => {
    const home = quietHome();
    home.env.CLAUDE_CONFIG_DIR = at(home, "elsewhere");
    succeeds(home.guard(["init", "claude"]));
    home.write(at(home, "elsewhere/settings.json"), {});
    const { stdout } = home.guard(["status"]);
    assert.match(stdout, /^PROBLEM: .*elsewhere\/settings\.json/m);
    assert.doesNotMatch(stdout, /\.claude/);
  });
});

describe("times are local", () => {
  const TZ = "Asia/Kathmandu";
  const clockOf = (time) =>
    new Date(time).toLocaleTimeString("en-GB", { timeZone: TZ, timeStyle: "short" });

  test("in status, the log and the list of what can be undone", async () => {
    const home = installed("claude");
    home.write("draft.txt", "mine");
    await session(home, "s").run("rm draft.txt");
    for (const args of [["status"], ["log"], ["undo", "--list"]]) {
      const said = succeeds(home.guard(args, { env: { ...home.env, TZ } }));
      assert.ok(said.includes(clockOf(home.log()[0].ts)), said);
      assert.doesNotMatch(said, /\dZ\b/);
    }
  });

  test("in what the watchdog prints", async (t) => {
    const watch = await startScripted(t, { rules: [{ type: "loop" }] }, { env: { TZ } });
    await watch.show(running("a", cycle(1, 5)));
    await watch.says(new RegExp(`${clockOf((await watch.finding()).ts)}.*\\[loop\\]`));
    assert.doesNotMatch(watch.stderr(), /\dZ\b/);
  });
});

describe("guard COMMAND --help", () => {
  const home = makeHome();
  const OPTIONS = {
    init: ["--trust-codex"],
    uninstall: [],
    status: ["--json"],
    check: ["--batch"],
    log: ["--since", "--follow"],
    undo: ["--dry-run"],
    rewind: ["--dry-run"],
    diff: ["--stat"],
    forget: ["--all"],
    allow: ["--always"],
    pause: [],
    resume: [],
    trust: ["--yes"],
    outcome: ["--session", "3", "4", "5"],
    dashboard: ["--port"],
    watch: [],
    serve: [],
    hook: [],
  };

  for (const [command, words] of Object.entries(OPTIONS)) {
    test(`explains ${command}, and does nothing else`, () => {
      const said = succeeds(home.guard([command, "--help"], { timeout: 10_000 }));
      for (const word of [`guard ${command}`, ...words]) assert.ok(said.includes(word), said);
      const named = Object.keys(OPTIONS).filter((name) => said.includes(`guard ${name}`));
      assert.ok(named.length < 6, `this is the general help:\n${said}`);
      assert.deepEqual(readdirSync(home.home), ["project"]);
    });
  }
});
