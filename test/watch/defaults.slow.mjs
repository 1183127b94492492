// The default config: where it looks for OpenClaw, how init brings it up to date, and rules for one adapter.
import assert from "node:assert/strict";
import { join } from "node:path";
import { describe, test } from "node:test";
import { eventually, makeHome } from "../support/home.mjs";
import { repeat, session, settledOutcomes, succeeds } from "../support/resident.mjs";
import {
  cycle,
  linesOf,
  preloading,
  running,
  startScripted,
  startWatch,
} from "../support/watchdog.mjs";

const CONFIG = "../.guard/config.json";
const OLD_DEFAULT = {
  adapter: [{ type: "openclaw" }, { type: "hooks" }],
  rules: [
    { type: "stuck-tool", timeoutMin: 10, action: "abort" },
    { type: "loop", threshold: 5, action: "abort" },
    { type: "forbidden", action: "abort" },
    { type: "context-limit", pct: 90, action: "log" },
  ],
  service: "openclaw-gateway",
};

/** Starts a watchdog that can connect to nothing. `attempts` gives the ports that it has tried. */
async function startConfined(t, home, config) {
  const CONFINED_LOG = join(home.env.TMPDIR, "attempts");
  const env = preloading("confine.cjs", { CONFINED_LOG });
  const watch = await startWatch(t, config, { home, env, ready: /hooks: connected/ });
  return { ...watch, attempts: () => linesOf(CONFINED_LOG) };
}

describe("looking for OpenClaw", { concurrency: 3 }, () => {
  test("where it is not installed, guard neither tries to connect nor mentions it", async (t) => {
    const home = makeHome();
    succeeds(home.guard(["init"]));
    const watch = await startConfined(t, home);
    await repeat(5, () => session(home, "s", { direct: true }).step("ls"));
    await watch.finding({ rule: "loop" });
    assert.deepEqual(watch.attempts(), []);
    assert.doesNotMatch(watch.stderr(), /openclaw/i);
  });

  test("where it is installed, guard tries its port", async (t) => {
    const home = makeHome();
    home.write("../.openclaw/openclaw.json", { gateway: { port: 4321 } });
    const watch = await startConfined(t, home);
    await eventually(() => watch.attempts().includes("4321"), "an attempt");
  });

  test("where the config gives its address, guard tries that", async (t) => {
    const adapter = [{ type: "openclaw", url: "ws://127.0.0.1:4321" }, { type: "hooks" }];
    const watch = await startConfined(t, makeHome(), { adapter, rules: [{ type: "loop" }] });
    await eventually(() => watch.attempts().includes("4321"), "an attempt");
  });
});

describe("init", () => {
  function afterInit(config) {
    const home = makeHome();
    if (config) home.write(CONFIG, config);
    succeeds(home.guard(["init"]));
    return home.read(CONFIG);
  }

  test("upgrades a config.json that is still the old default, however it is laid out", () => {
    const fresh = afterInit();
    assert.notDeepEqual(JSON.parse(fresh), OLD_DEFAULT);
    assert.equal(afterInit(`${JSON.stringify(OLD_DEFAULT, null, 2)}\n`), fresh);
    assert.equal(afterInit(JSON.stringify(OLD_DEFAULT)), fresh);
  });

  test("leaves one alone in which the user has changed anything", () => {
    for (const change of [{ notify: "logger" }, { rules: OLD_DEFAULT.rules.slice(1) }]) {
      const config = JSON.stringify({ ...OLD_DEFAULT, ...change }, null, 2);
      assert.equal(afterInit(config), config);
    }
  });
});

describe("a rule for one adapter", { concurrency: 2 }, () => {
  const rules = [
    { type: "loop", action: "log" },
    { type: "loop", action: "abort", adapter: "openclaw" },
    { type: "loop", action: "warn", adapter: "hooks" },
  ];

  test("applies there", async (t) => {
    const { home } = await startWatch(t, { adapter: { type: "hooks" }, rules });
    await repeat(5, () => session(home, "s").step("ls"));
    assert.deepEqual(await settledOutcomes(home, "s"), ["warned loop", "logged loop"]);
  });

  test("applies nowhere else", async (t) => {
    const watch = await startScripted(t, { rules });
    await watch.show(running("a", cycle(1, 5)));
    assert.deepEqual(
      watch.findings().map(({ action }) => action),
      ["logged"],
    );
  });
});
