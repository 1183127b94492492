// The watchdog across restarts, second copies of itself, rotated files and a laptop's sleep.
import assert from "node:assert/strict";
import { renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { eventually, makeHome } from "../support/home.mjs";
import {
  endProcesses,
  findingOf,
  findingsOf,
  installResident,
  repeat,
  session,
  settledOutcomes,
  warmUp,
} from "../support/resident.mjs";
import {
  cycle,
  MINUTE,
  pending,
  running,
  shiftedClock,
  startScripted,
  startWatch,
} from "../support/watchdog.mjs";

const hooksWith = (...rules) => ({ adapter: { type: "hooks" }, rules });
const ANYTHING = /\n/;

async function loopIn(home, id) {
  const claude = session(home, id);
  await claude.prompt();
  await repeat(5, () => claude.step("npm test"));
  return claude;
}

describe("a finding is acted on once", { concurrency: 2 }, () => {
  test("though the resident process is killed and comes back", async (t) => {
    const home = await installResident(t);
    const claude = await loopIn(home, "s");
    await findingOf(home, { session: "s" });
    await claude.step("npm test");
    endProcesses(home);
    await warmUp(home);
    await claude.step("npm test");
    assert.deepEqual(await settledOutcomes(home, "s"), ["warned loop"]);
    assert.equal(claude.replies.filter(({ stdout }) => stdout).length, 1);
  });

  test("though guard watch runs beside the resident process, and it takes over from that", async (t) => {
    const home = await installResident(t);
    await settledOutcomes(home, "nobody");
    await startWatch(t, undefined, { home, ready: ANYTHING });
    await loopIn(home, "before");
    assert.deepEqual(await settledOutcomes(home, "before"), ["warned loop"]);
    process.kill(home.pid, "SIGKILL");
    await repeat(5, () => session(home, "after", { direct: true }).step("ls"));
    await findingOf(home, { session: "after" });
    assert.equal(findingsOf(home, { session: "before" }).length, 1);
  });

  for (const signal of ["SIGTERM", "SIGKILL"]) {
    test(`though a second watchdog waits, and takes over after a ${signal}`, async (t) => {
      const config = { adapter: { type: "logfile", path: "agent.log" }, rules: [{ type: "loop" }] };
      const lines = (messages) => messages.map((each) => `${JSON.stringify(each)}\n`).join("");
      const first = await startWatch(t, config);
      const second = await startWatch(t, config, { home: first.home, ready: ANYTHING });
      const run = lines([{ role: "user", content: "go", timestamp: Date.now() }, ...cycle(1, 5)]);
      first.home.write("agent.log", run);
      await first.finding({ rule: "loop" });
      assert.doesNotMatch(second.stderr(), /connected|\[loop\]/);
      first.child.kill(signal);
      await second.says(/connected/);
      const next = [{ role: "user", content: "on", timestamp: Date.now() }, ...cycle(2, 5)];
      first.home.write("agent.log", run + lines(next));
      assert.match((await second.finding({}, 2)).command, /a cycle of 2/);
    });
  }

  test("though two watchdogs with different configs follow the same session", async (t) => {
    const rule = { type: "loop", action: "abort" };
    const home = await installResident(t, { config: hooksWith({ ...rule, adapter: "hooks" }) });
    await startWatch(t, hooksWith(rule), { home });
    await loopIn(home, "s");
    await settledOutcomes(home, "s");
    assert.deepEqual(await settledOutcomes(home, "s"), ["aborted loop"]);
  });

  test("though the watchdog of another adapter is restarted in the middle of the run", async (t) => {
    const config = { rules: [{ type: "loop", action: "abort" }] };
    const states = [running("a", cycle(1, 5))];
    const first = await startScripted(t, config, { states });
    await first.finding({ action: "aborted" });
    await first.stop();
    const second = await startScripted(t, config, { home: first.home, states });
    await second.show(...states, running("b", cycle(1, 5)));
    await second.finding({ session: "b" });
    assert.deepEqual(second.effects(), ["abort a", "abort b"]);
  });
});

describe("separate prompts are not one loop", { concurrency: 2 }, () => {
  for (const [fate, cause] of [
    ["rotated", (file) => renameSync(file, `${file}.1`)],
    ["rotated away", (file) => rmSync(file)],
  ]) {
    test(`to a watchdog that starts after events.jsonl was ${fate}`, async (t) => {
      const home = makeHome();
      const claude = session(home, "s");
      await repeat(5, async () => {
        await claude.prompt();
        await claude.run("make");
      });
      cause(join(home.home, ".guard/events.jsonl"));
      await startWatch(t, hooksWith({ type: "loop", action: "abort" }), { home });
      assert.deepEqual(await settledOutcomes(home, "s"), []);
    });
  }
});

describe("what is not still going on", { concurrency: 2 }, () => {
  test("an aborted run is no longer running, though its agent never said that it ended", async (t) => {
    const rules = [
      { type: "loop", threshold: 2, action: "abort" },
      { type: "time-limit", maxMin: 0.05 },
    ];
    const home = await installResident(t, { config: hooksWith(...rules) });
    const claude = session(home, "aborted");
    await claude.prompt();
    await repeat(2, () => claude.step("make"));
    await findingOf(home, { action: "aborted" });
    await claude.run("ls");
    await session(home, "going on").prompt();
    await session(home, "going on").step("ls");
    await findingOf(home, { session: "going on", rule: "time-limit" });
    assert.deepEqual(findingsOf(home, { session: "aborted", rule: "time-limit" }), []);
  });

  test("an hour's sleep is not held against a call, and one that hangs on is still found", async (t) => {
    const home = makeHome();
    const clock = shiftedClock(home);
    const config = { rules: [{ type: "stuck-tool", action: "abort" }] };
    const watch = await startScripted(t, config, { home, env: clock.env });
    const nearlyDue = Date.now() - 10 * MINUTE + 3000;
    await watch.show(
      running("just begun", [pending("make")]),
      running("hung", [pending("make", { timestamp: nearlyDue })]),
    );
    clock.set(60 * MINUTE);
    await eventually(() => watch.effects().includes("abort hung"), "the hung call to be found");
    assert.deepEqual(watch.effects(), ["abort hung"]);
  });
});
