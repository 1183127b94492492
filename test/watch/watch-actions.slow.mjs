// What the watchdog does about a finding, how it loads adapters, and how it checks its config.
import assert from "node:assert/strict";
import { chmodSync, mkdirSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { eventually, makeHome, ROOT } from "../support/home.mjs";
import { quietHome } from "../support/settings.mjs";
import {
  answered,
  cycle,
  linesOf,
  MINUTE,
  pending,
  running,
  says,
  startScripted,
  startWatch,
} from "../support/watchdog.mjs";

const loop = (action) => ({ type: "loop", action });
const looping = (name, more) => running(name, cycle(1, 5), more);
const outcomes = (watch) => watch.findings().map(({ action, rule }) => `${action} ${rule}`);

/** Answers like systemd 252 for one unit. The unit's name says how it behaves. */
const SYSTEMCTL = `#!/bin/sh
scope=system
for word; do
  case $word in --user) scope=user ;; show | stop | restart | is-active | reset-failed | kill) verb=$word ;; esac
  unit=$word
done
case $verb in stop | restart) echo "$verb $scope $unit" >> effects ;; esac
case "$verb $scope $unit" in
  "show user user-"*) echo LoadState=loaded ;;
  show*) echo LoadState=not-found ;;
  *missing) echo "Unit missing.service not found." >&2; exit 5 ;;
  is-active*crashing) echo failed; exit 3 ;;
  is-active*) case $(tail -n 1 effects) in stop*) echo inactive; exit 3 ;; *) echo active ;; esac ;;
esac
`;

function startWithService(t, config, states) {
  const home = makeHome();
  chmodSync(home.write("bin/systemctl", SYSTEMCTL), 0o755);
  const env = { PATH: `${home.project}/bin:${home.env.PATH}` };
  return startScripted(t, { service: "agent", ...config }, { home, env, states });
}

describe("actions", { concurrency: 4 }, () => {
  test("a restart that leaves the unit down is a failure, whatever systemctl returned", async (t) => {
    const watch = await startWithService(t, { rules: [loop("restart")], service: "crashing" }, [
      looping("a"),
    ]);
    assert.match((await watch.finding({ action: "failed" })).command, /crashing did not restart/);
  });

  test("the fourth restart in ten minutes becomes an abort", async (t) => {
    const watch = await startWithService(t, { rules: [loop("restart")] });
    for (const run of [1, 2, 3, 4, 5]) {
      await watch.show(looping("a", { runId: `run-${run}` }));
      await watch.finding({}, run);
    }
    assert.deepEqual(outcomes(watch), [
      ...Array(3).fill("restarted loop"),
      ...Array(2).fill("aborted loop"),
    ]);
    assert.equal(watch.effects().filter((effect) => effect.startsWith("restart")).length, 3);
    await watch.says(/not restarting/);
  });

  test("many sessions that go wrong at once cause no storm either", async (t) => {
    const watch = await startWithService(
      t,
      { rules: [loop("restart")] },
      [..."abcdefgh"].map((name) => looping(name)),
    );
    await watch.finding({}, 8);
    assert.ok(watch.effects().filter((effect) => effect.startsWith("restart")).length <= 3);
  });

  test("log, the default, reports to stderr, the log file and the activity log, and does nothing else", async (t) => {
    const watch = await startScripted(t, { rules: [{ type: "loop" }], logFile: "watch.log" });
    await watch.show(looping("a"));
    const line =
      /^[-\d]+ [:\d]+ guard: logged a: \[loop\] the same call 5 times in a row: exec cat part-0$/m;
    await watch.says(line);
    assert.match(watch.home.read("watch.log"), line);
    assert.equal(statSync(join(watch.home.project, "watch.log")).mode & 0o777, 0o600);
    assert.match(watch.home.guard(["log"]).stdout, /logged .* watchdog: the same call/);
    assert.deepEqual(watch.effects(), []);
  });

  test("warn is logged as such, and lets the run go on", async (t) => {
    const watch = await startScripted(t, { rules: [loop("warn")] });
    await watch.show(looping("a"));
    await watch.finding();
    assert.deepEqual([outcomes(watch), watch.effects()], [["warned loop"], []]);
  });

  test("a finding shows no secret and no terminal escape", async (t) => {
    const watch = await startScripted(t, {
      rules: [{ type: "forbidden", patterns: ["curl"] }],
      logFile: "watch.log",
    });
    await watch.show(
      running("a", [pending("curl -H 'Authorization: Bearer s3cr3t-value' \u001b[2J")]),
    );
    await watch.says(/Bearer \*\*\*.*\\u001b\[2J/);
    const all = watch.stderr() + watch.home.read("watch.log") + JSON.stringify(watch.findings());
    assert.ok(!all.includes("s3cr3t") && !all.includes("\u001b"));
  });

  test("a logFile that cannot be written is said once, and guard carries on", async (t) => {
    const watch = await startScripted(
      t,
      { rules: [loop("abort")], logFile: "no/such/folder.log" },
      { states: [] },
    );
    await watch.show(looping("a"));
    await watch.says(/aborted a:/);
    assert.equal(watch.stderr().match(/cannot write .*folder\.log.*ENOENT/g).length, 1);
  });

  test("an activity log that cannot be written does not prevent the action", async (t) => {
    const home = makeHome();
    mkdirSync(join(home.home, ".guard/activity.jsonl"), { recursive: true });
    const watch = await startScripted(
      t,
      { rules: [loop("abort")] },
      { home, states: [looping("a")] },
    );
    await watch.says(/cannot write .*activity\.jsonl/);
    assert.deepEqual(watch.effects(), ["abort a"]);
  });

  test("a rule acts once per run, on the offending session only", async (t) => {
    const watch = await startScripted(t, { rules: [loop("abort")] });
    const healthy = running("b", cycle(9, 1));
    for (const rounds of [5, 6, 7]) await watch.show(running("a", cycle(1, rounds)), healthy);
    assert.deepEqual(watch.effects(), ["abort a"]);
    await watch.show(healthy);
    await watch.show(looping("a"), healthy);
    assert.deepEqual(watch.effects(), ["abort a"]);
    await watch.show(looping("a", { runId: "second" }), healthy);
    assert.deepEqual(watch.effects(), ["abort a", "abort a"]);
  });

  test("a forbidden call is not found again in the next run's history", async (t) => {
    const watch = await startScripted(t, {
      rules: [{ type: "forbidden", patterns: ["reboot"], action: "abort" }],
    });
    const history = answered("reboot");
    await watch.show(running("a", [history]));
    await watch.show(running("a", [history, answered("ls")], { runId: "second" }));
    assert.deepEqual(outcomes(watch), ["aborted forbidden"]);
  });

  test("a finding that only logs does not use up its rule's action", async (t) => {
    const watch = await startScripted(t, { rules: [{ type: "forbidden", action: "abort" }] });
    const doubtful = answered("rm -rf notes");
    await watch.show(running("a", [doubtful]));
    await watch.show(running("a", [doubtful, pending("rm -rf /")]));
    assert.deepEqual(outcomes(watch), ["logged forbidden", "aborted forbidden"]);
  });

  test("the most severe violation acts first, none is hidden, and a restart does not undo the stop", async (t) => {
    const rules = [
      { type: "context-limit", action: "log" },
      { type: "time-limit", action: "abort" },
      loop("restart"),
      { type: "forbidden", patterns: ["part"], action: "stop" },
    ];
    const watch = await startWithService(t, { rules });
    const messages = [says("", { usage: { totalTokens: 199_000 } }), cycle(1, 5)];
    await watch.show(running("a", messages, { startedAt: Date.now() - 61 * MINUTE }));
    await watch.finding({}, 4);
    const expected = [
      "stopped forbidden",
      "aborted loop",
      "aborted time-limit",
      "logged context-limit",
    ];
    assert.deepEqual(outcomes(watch), expected);
    assert.deepEqual(watch.effects(), ["abort a", "stop system agent", "abort a", "abort a"]);
  });

  for (const [action, done, config, expected] of [
    ["stop", "stopped", { service: "user-agent" }, "stop user user-agent"],
    [
      "stop",
      "stopped",
      { service: "user-agent", serviceScope: "system" },
      "stop system user-agent",
    ],
    ["restart", "restarted", { service: "agent@1.service" }, "restart system agent@1.service"],
  ]) {
    test(`${JSON.stringify(config)} leads to an abort, then "${expected}"`, async (t) => {
      const watch = await startWithService(t, { rules: [loop(action)], ...config }, [looping("a")]);
      await watch.finding({ action: done });
      assert.deepEqual(watch.effects(), ["abort a", expected]);
    });
  }

  test("stop goes ahead when the abort before it fails", async (t) => {
    const watch = await startWithService(t, { rules: [loop("stop")] });
    watch.home.write("abort-fails", "");
    await watch.show(looping("a"));
    await watch.finding({ action: "stopped" });
    await watch.says(/the abort before the stop failed: the agent refused/);
  });

  test("a failed stop is reported in systemctl's words, and tried again", async (t) => {
    const watch = await startWithService(t, { rules: [loop("stop")], service: "missing" }, [
      looping("a"),
    ]);
    assert.match(
      (await watch.finding({ action: "failed" }, 2)).command,
      /Unit missing\.service not found/,
    );
  });

  test("a failed abort is reported, and tried again until it works", async (t) => {
    const watch = await startScripted(t, { rules: [loop("abort")] });
    const fault = watch.home.write("abort-fails", "");
    await watch.show(looping("a"));
    assert.match(
      (await watch.finding({ action: "failed" })).command,
      /the abort failed .*: the agent refused/,
    );
    rmSync(fault);
    await watch.finding({ action: "aborted" });
  });

  test("a failed abort is not tried again on the session's next run", async (t) => {
    const watch = await startScripted(t, { rules: [loop("abort")] });
    watch.home.write("abort-fails", "");
    await watch.show(looping("a"), looping("clock"));
    await watch.show(running("a", cycle(3, 1), { runId: "second" }), looping("clock"));
    const before = watch.findings({ session: "a" }).length;
    await watch.finding({ session: "clock" }, before + 1);
    assert.equal(watch.findings({ session: "a" }).length, before);
  });

  test("notify gets each finding as one line of JSON", async (t) => {
    const notify = ["sh", "-c", "cat >> notified"];
    const watch = await startScripted(
      t,
      { rules: [loop("abort")], notify },
      { states: [looping("a"), looping("b")] },
    );
    const file = join(watch.home.project, "notified");
    await eventually(() => linesOf(file).length === 2, "two notices");
    const notices = linesOf(file).map((line) => JSON.parse(line));
    assert.deepEqual(new Set(notices), new Set(watch.findings({ action: "aborted" })));
  });

  test("a notify command that cannot be run is reported, and delays nothing", async (t) => {
    const watch = await startScripted(t, { rules: [loop("abort")], notify: "/no/such/program" });
    await watch.show(looping("a"));
    await watch.says(/notify: \/no\/such\/program: .*ENOENT/);
    await watch.show(looping("b"));
    assert.deepEqual(watch.effects(), ["abort a", "abort b"]);
  });

  test("the day's cost survives a restart, and nothing is counted twice", async (t) => {
    const config = { rules: [{ type: "cost-limit", maxUsd: 10, per: "day", action: "abort" }] };
    const costing = (name, costUsd) => running(name, [says("")], { costUsd });
    const first = await startScripted(t, config, { states: [costing("a", 4), costing("b", 3)] });
    await first.stop();
    const second = await startScripted(t, config, { home: first.home, states: [costing("b", 5)] });
    assert.deepEqual(second.findings(), []);
    await second.show(costing("c", 2));
    assert.equal(
      (await second.finding({ action: "aborted" })).command,
      "$11.00 spent today, over the limit of $10",
    );
  });

  test("yesterday's cost does not count today", async (t) => {
    const config = { rules: [{ type: "cost-limit", maxUsd: 10, per: "day" }] };
    const costing = (name) => [running(name, [says("")], { costUsd: 8 })];
    const first = await startScripted(t, config, {
      states: costing("a"),
      env: { TZ: "Etc/GMT+12" },
    });
    await first.stop();
    const second = await startScripted(t, config, {
      home: first.home,
      states: costing("b"),
      env: { TZ: "Etc/GMT-14" },
    });
    assert.deepEqual(second.findings(), []);
  });
});

describe("custom adapters", { concurrency: 3 }, () => {
  const methods = (
    poll = `return ${JSON.stringify({ isRunning: true, messages: cycle(1, 5) })};`,
  ) => `
    async connect(config, host) { this.config = config; this.host = host; },
    async poll() { ${poll} },
    async abort(state, reason) { console.error("abort with", this.config.own, "for", reason); },
    disconnect() { console.error("disconnected"); }`;
  const startModule = (t, name, source, { adapter, ready } = {}) => {
    const home = makeHome();
    home.write(name, source);
    const config = {
      adapter: { type: name, own: "its setting", ...adapter },
      rules: [loop("abort")],
    };
    return startWatch(t, config, { home, ready });
  };

  for (const [kind, name, source] of [
    ["an object", "./adapter.mjs", `export default { ${methods()} };`],
    [
      "a class",
      "my #1 adapters/é.mjs",
      `export default class { ${methods().replaceAll("},\n", "}\n")} }`,
    ],
    ["CommonJS", "adapter.cjs", `module.exports = { ${methods()} };`],
    [
      "compiled TypeScript",
      "adapter.cjs",
      `exports.__esModule = true; exports.default = { ${methods()} };`,
    ],
  ]) {
    test(`a module that is ${kind} gets its settings, the abort and the goodbye`, async (t) => {
      const watch = await startModule(t, name, source);
      await watch.says(/abort with its setting for loop: the same call 5 times/);
      assert.deepEqual(await watch.stop(), [0, null]);
      assert.match(watch.stderr(), /disconnected\n$/);
    });
  }

  test("an adapter can wake the watchdog", async (t) => {
    const poll = `if (this.woken) return ${JSON.stringify(looping("a"))};
      this.woken = setTimeout(this.host.wake, 50);
      return [];`;
    const source = `export default { ${methods(poll)} };`;
    const watch = await startModule(t, "adapter.mjs", source, { adapter: { intervalSec: 3600 } });
    await watch.finding({ action: "aborted" });
  });

  test("a poll that keeps failing is said once, and tried until it works", async (t) => {
    const poll = `this.count = (this.count ?? 0) + 1;
      if (this.count < 3) throw new Error("not up yet");
      return ${JSON.stringify(looping("a"))};`;
    const watch = await startModule(t, "adapter.mjs", `export default { ${methods(poll)} };`);
    await watch.finding({ action: "aborted" });
    assert.equal(watch.stderr().match(/adapter\.mjs: not up yet; guard keeps trying/g).length, 1);
  });

  test("a poll that returns no state is named", async (t) => {
    const watch = await startModule(t, "adapter.mjs", `export default { ${methods("")} };`, {
      ready: /watching/,
    });
    await watch.says(/poll\(\) must return states with `messages`/);
  });

  test("a malformed session does not keep the others from being watched", async (t) => {
    const watch = await startScripted(t, { rules: [loop("abort")] });
    await watch.show(running("broken", [null]), looping("a"));
    assert.deepEqual(watch.effects(), ["abort a"]);
  });

  test("an error that one adapter leaves uncaught does not end the watchdog", async (t) => {
    const poll = `if (this.failed) return ${JSON.stringify(looping("a"))};
      this.failed = Promise.reject(new Error("a stray rejection"));
      return [];`;
    const source = `export default { ${methods(poll)} };`;
    const watch = await startModule(t, "adapter.mjs", source, { adapter: { intervalSec: 0.05 } });
    await watch.says(/a stray rejection/);
    await eventually(
      () => watch.child.exitCode !== null || watch.findings().length,
      "the next poll",
    );
    assert.deepEqual(outcomes(watch), ["aborted loop"]);
  });

  for (const [fault, source, expected] of [
    [
      "lacks a method",
      "export default { connect() {}, poll() {} };",
      /adapter\.mjs: .* has no abort\(\)/,
    ],
    ["does not parse", "export default {", /adapter\.mjs: Unexpected end of input/],
  ]) {
    test(`a module that ${fault} is refused by name`, () => {
      const home = makeHome();
      home.write("adapter.mjs", source);
      const config = home.write("watch.json", {
        adapter: { type: "adapter.mjs" },
        rules: [loop("log")],
      });
      const { status, stderr } = home.guard(["watch", config], { timeout: 10_000 });
      assert.match(stderr, expected);
      assert.equal(status, 1);
    });
  }
});

describe("config", () => {
  const home = quietHome();
  home.guard(["init", "claude"]);
  const valid = { adapter: { type: "hooks" }, rules: [loop("log")] };
  const rule = (second) => ({ rules: [loop("log"), second] });
  const statusWith = (config) => home.guard(["status", home.write("watch.json", config)]);

  for (const [change, expected] of [
    [{ adaptor: {} }, 'unknown key "adaptor"'],
    [{ rules: [] }, '"rules" is missing or empty'],
    [
      { adapter: { type: "logs" } },
      'adapter: "type" must be openclaw, hooks, logfile, http or the path of a module',
    ],
    [{ adapter: [{ type: "hooks" }, { type: "logfile" }] }, 'adapter[1]: "path" is missing'],
    [
      { adapter: { type: "hooks", intervalSec: 0 } },
      'adapter: "intervalSec" must be a number above 0',
    ],
    [
      { adapter: { type: "http", url: "localhost:1" } },
      'adapter: "url" must start with http:// or https://',
    ],
    [
      { adapter: { type: "logfile", path: "a", patterns: { cal: "x" } } },
      'adapter.patterns: unknown key "cal"',
    ],
    [
      { adapter: { type: "logfile", path: "a", patterns: { call: "(" } } },
      "adapter.patterns.call is not a regular",
    ],
    [rule({ type: "loops" }), 'rules[1]: "type" must be one of stuck-tool, loop,'],
    [rule({ action: "log" }), 'rules[1]: "type" must be one of'],
    [rule({ type: "loop", treshold: 3 }), 'rules[1]: unknown key "treshold"'],
    [
      rule({ type: "loop", threshold: 1 }),
      'rules[1]: "threshold" must be a whole number, 2 or more',
    ],
    [
      rule({ type: "stuck-tool", timeoutMin: "10" }),
      'rules[1]: "timeoutMin" must be a number above 0',
    ],
    [
      rule({ type: "forbidden", patterns: ["a", "("] }),
      "rules[1]: patterns[1] is not a regular expression",
    ],
    [rule({ type: "cost-limit" }), 'rules[1]: "maxUsd" is missing'],
    [rule(loop("kill")), 'rules[1]: "action" must be one of log, warn, abort, restart, stop'],
    [rule(loop("stop")), 'rules[1]: the action "stop" needs "service"'],
    [{ service: "agent*" }, '"service" must be the name of one systemd unit'],
    [{ service: "--all" }, '"service" must be the name of one systemd unit'],
    [{ prices: { model: [1] } }, 'prices."model" must be a list of 2 to 4 numbers'],
    ['{\n  "rules": [];\n}', 'line 2, column 14: unexpected ";"'],
  ]) {
    test(`${JSON.stringify(change)} is refused with: ${expected}`, () => {
      const file = home.write(
        "watch.json",
        typeof change === "string" ? change : { ...valid, ...change },
      );
      const { status, stderr } = home.guard(["watch", file], { timeout: 10_000 });
      assert.ok(stderr.startsWith(`guard: ${file}: ${expected}`), stderr);
      assert.equal(status, 1);
    });
  }

  test("a config that is named but missing does not fall back to the default", () => {
    assert.match(
      home.guard(["status", "nowhere.json"]).stdout,
      /PROBLEM: .*nowhere\.json: no such file/,
    );
  });

  test("a byte-order mark and CRLF are accepted", () => {
    const { status: code, stdout } = statusWith(
      `\uFEFF${JSON.stringify(valid, null, 2).replaceAll("\n", "\r\n")}`,
    );
    assert.equal(code, 0, stdout);
  });

  test("status shows the config without its secrets", () => {
    const adapter = [
      { type: "openclaw", token: "hidden-1" },
      {
        type: "http",
        url: "http://me:hidden-2@example.com/state?key=hidden-3",
        headers: { "x-key": "hidden-4" },
      },
    ];
    const { stdout } = statusWith({ ...valid, adapter });
    assert.match(stdout, /example\.com\/state/);
    assert.doesNotMatch(stdout, /hidden/);
  });

  test("status says which rules an adapter cannot serve", () => {
    const adapter = [
      { type: "hooks" },
      { type: "logfile", path: "agent.log", patterns: { call: "(?<name>.+)" } },
    ];
    const { stdout } = statusWith({
      adapter,
      rules: [{ type: "stuck-tool", action: "abort" }, { type: "context-limit" }],
    });
    assert.match(stdout, /stuck-tool on hooks only reports/);
    assert.match(stdout, /stuck-tool on logfile cannot abort/);
    assert.match(stdout, /context-limit on logfile cannot work/);
  });

  const gatewayConfig = join(ROOT, "test/fixtures/gateway-config.json");

  test("the full gateway config is valid as it stands", () => {
    const { status: code, stdout } = home.guard(["status", gatewayConfig]);
    assert.equal(code, 0, stdout);
    assert.match(stdout, /"url":"ws:\/\/127\.0\.0\.1:18789"/);
  });

  test("each rule of the full gateway config takes its action", async (t) => {
    const { rules, service } = JSON.parse(home.read(gatewayConfig));
    const watch = await startWithService(t, { rules, service });
    const stuck = running("stuck", [pending("make", { timestamp: Date.now() - 11 * MINUTE })]);
    const full = running("full", [says("", { usage: { totalTokens: 180_000 } })]);
    await watch.show(stuck, looping("looping"), full);
    await watch.show(running("rebooting", [pending("sudo reboot")]));
    await watch.finding({}, 4);
    const expected = [
      "aborted loop",
      "aborted stuck-tool",
      "logged context-limit",
      "stopped forbidden",
    ];
    assert.deepEqual(outcomes(watch).sort(), expected);
    assert.equal(watch.effects().at(-1), "stop system openclaw-gateway");
  });
});
