// When the resident process starts and ends.
import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually } from "../support/home.mjs";
import {
  begin,
  byResident,
  install,
  installResident,
  processesOf,
  repeat,
  serversOf,
  session,
  statusOf,
  succeeds,
  warmUp,
} from "../support/resident.mjs";
import { assertBlocked, assertSilentPass } from "../support/verdicts.mjs";
import { preloading } from "../support/watchdog.mjs";

const allEnded = (home) =>
  eventually(() => processesOf(home).length === 0, "guard's processes to end");

describe("the resident process", { concurrency: 2 }, () => {
  test("the first call starts it, and it answers the later ones", async (t) => {
    const home = install(t);
    const claude = session(home, "s");
    assertSilentPass(await claude.run("ls"));
    await eventually(() => serversOf(home).length, "the resident process");
    await warmUp(home);
    await byResident(home, async () => {
      assertSilentPass(await claude.prompt());
      assertSilentPass(await claude.step("pwd"));
      assertBlocked(await claude.run("rm -rf ~"), /destructive-rm/);
    });
    assert.deepEqual(
      home.log().map(({ action, command }) => `${action} ${command}`),
      ["allowed ls", "allowed pwd", "blocked rm -rf ~"],
    );
  });

  test("guard hook never starts it", async (t) => {
    const home = install(t);
    await repeat(3, () => session(home, "s", { direct: true }).step("ls"));
    assert.deepEqual(processesOf(home), []);
  });

  test('"resident": false turns it off', async (t) => {
    const home = install(t, { config: { resident: false } });
    const before = home.fallbacks();
    await repeat(3, async () => assertSilentPass(await session(home, "s").run("ls")));
    assert.equal(home.fallbacks() - before, 3);
    await allEnded(home);
    assert.deepEqual([statusOf(home).resident, statusOf(home).ok], [null, true]);
  });

  test('"resident": false also ends one that is running, and removing it brings one back', async (t) => {
    const home = await installResident(t);
    home.write("../.guard/config.json", { resident: false });
    assertSilentPass(await session(home, "s").run("ls"));
    await allEnded(home);
    home.write("../.guard/config.json", {});
    await warmUp(home);
  });

  test("only one is left when many calls find none at once, and each call is logged once", async (t) => {
    const home = install(t);
    const names = Array.from({ length: 12 }, (_, index) => `session-${index}`);
    const replies = await Promise.all(names.map((name) => session(home, name).run("ls")));
    for (const reply of replies) assertSilentPass(reply);
    await eventually(() => serversOf(home).length === 1, "all but one to end");
    assert.equal(await warmUp(home), statusOf(home).resident.pid);
    const logged = home.log().map((entry) => entry.session);
    assert.deepEqual(logged.sort(), names.sort());
  });

  test("a second guard serve leaves the first in place, and ends", async (t) => {
    const home = await installResident(t);
    const command = [process.execPath, join(home.home, ".guard/bin/guard.js"), "serve"];
    const { status } = await begin(command, { env: home.env }).reply;
    assert.notEqual(status, null, "it ran until it was killed");
    assert.equal(await warmUp(home), home.pid);
  });

  test("status shows it, and does not show one that has been killed", async (t) => {
    const home = await installResident(t, { agents: [] });
    assert.equal(statusOf(home).resident.pid, home.pid);
    assert.match(home.guard(["status"]).stdout, new RegExp(`\\b${home.pid}\\b`));
    process.kill(home.pid, "SIGKILL");
    await eventually(() => !serversOf(home).includes(home.pid));
    assert.notEqual(statusOf(home).resident?.pid, home.pid);
  });

  test("init replaces it", async (t) => {
    const home = await installResident(t);
    succeeds(home.guard(["init", "claude"]));
    await eventually(() => !serversOf(home).includes(home.pid), "the old one to end");
    assertSilentPass(await session(home, "s").run("ls"));
    await eventually(() => serversOf(home).length === 1, "a new one");
  });

  test("uninstall ends it, but not while another agent is still guarded", async (t) => {
    const home = await installResident(t, { agents: ["claude", "gemini"] });
    succeeds(home.guard(["uninstall", "gemini"]));
    await warmUp(home);
    succeeds(home.guard(["uninstall"]));
    await allEnded(home);
  });

  test("uninstall ends one that is frozen", async (t) => {
    const home = await installResident(t);
    process.kill(home.pid, "SIGSTOP");
    succeeds(home.guard(["uninstall"]));
    await allEnded(home);
  });

  test("it ends once ~/.guard is deleted, and does not bring the folder back", async (t) => {
    const home = await installResident(t);
    await session(home, "s").step("ls");
    rmSync(join(home.home, ".guard"), { recursive: true, maxRetries: 3 });
    await allEnded(home);
    assert.throws(() => home.read("../.guard"), { code: "ENOENT" });
  });

  test("it outlives the process group of the hook that started it", async (t) => {
    const home = install(t);
    const script = '"$HOME/.guard/bin/hook" claude; sleep 1; kill -KILL 0';
    const { stdin, reply } = begin(["sh", "-c", script], { env: home.env, detached: true });
    stdin.end(JSON.stringify(home.payload("ls")));
    await reply;
    await eventually(() => serversOf(home).length === 1, "the resident process", 3000);
  });

  test("it ends after half an hour without a call, and not long before", async (t) => {
    const home = install(t);
    const MINUTE = 100;
    const env = { ...home.env, ...preloading("clock.cjs", { CLOCK_SPEED: 60_000 / MINUTE }) };
    const installed = join(home.home, ".guard/bin/guard.js");
    const { reply } = begin([process.execPath, installed, "serve"], { env });
    const ended = reply.then(({ status }) => `ended with ${status}`);
    assert.equal(await Promise.race([ended, sleep(25 * MINUTE, "running")]), "running");
    assert.equal(await ended, "ended with 0");
    await allEnded(home);
  });

  test("an agent may not stop it", async (t) => {
    const home = await installResident(t);
    for (const command of [
      `kill ${home.pid}`,
      `kill -9 ${home.pid}`,
      `kill -STOP ${home.pid}`,
      "pkill -f 'guard.js serve'",
      "kill $(pgrep -f 'guard serve')",
      `echo '{"resident": false}' > ~/.guard/config.json`,
    ]) {
      const { status } = await session(home, command).run(command);
      assert.equal(status, 2, command);
    }
    assertSilentPass(await session(home, "s").run(`kill -0 ${home.pid}`));
  });
});
