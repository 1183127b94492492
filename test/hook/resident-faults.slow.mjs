// Whatever happens to the resident process or its Node, a call gets its verdict and is logged once.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { copyFileSync, existsSync, mkdirSync, readdirSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually, GUARD, makeHome } from "../support/home.mjs";
import {
  asOlder,
  begin,
  beside,
  byResident,
  copyOfGuard,
  hookCommand,
  install,
  installResident,
  repeat,
  serversOf,
  session,
  standIn,
  succeeds,
  warmUp,
} from "../support/resident.mjs";
import { assertBlocked, assertSilentPass } from "../support/verdicts.mjs";

const callsOf = (home, id) =>
  home
    .log()
    .filter((entry) => entry.session === id)
    .map(({ action, command }) => `${action} ${command}`);

async function assertGuards(home, options) {
  const claude = session(home, "probe", options);
  assertBlocked(await claude.run("rm -rf ~"), /destructive-rm/);
  assertSilentPass(await claude.run("ls"));
}

/** A world in whose `project` git hangs from `hold` until `release`. `entered` waits for one that hangs. */
async function withSlowGit(t) {
  const world = makeHome({ world: true });
  const [held, inside] = [beside(world, "held"), beside(world, "inside")];
  const git = execFileSync("sh", ["-c", "command -v git"], { encoding: "utf8" }).trim();
  standIn(
    world,
    "git",
    `case "$PWD $* $GIT_DIR" in *'${world.project}'*)
      while [ -e '${held}' ]; do touch '${inside}'; sleep 0.05; done
    esac
    exec '${git}' "$@"`,
  );
  const release = () => rmSync(held, { force: true });
  t.after(release);
  return {
    home: await installResident(t, { home: world }),
    hold: () => world.write(held, ""),
    entered: () => eventually(() => existsSync(inside), "guard to run git"),
    release,
  };
}

describe("a resident process that does not answer", { concurrency: 3 }, () => {
  test("one that was killed is done without, and replaced", async (t) => {
    const home = await installResident(t);
    process.kill(home.pid, "SIGKILL");
    await assertGuards(home);
    assert.deepEqual(callsOf(home, "probe"), ["blocked rm -rf ~", "allowed ls"]);
    assert.notEqual(await warmUp(home), home.pid);
  });

  test("one that is frozen is done without, and logs nothing more when it thaws", async (t) => {
    const home = await installResident(t);
    process.kill(home.pid, "SIGSTOP");
    const started = performance.now();
    assertBlocked(await session(home, "s").run("rm -rf ~"), /destructive-rm/);
    t.diagnostic(`the verdict took ${Math.round(performance.now() - started)} ms`);
    if (serversOf(home).includes(home.pid)) process.kill(home.pid, "SIGCONT");
    await warmUp(home);
    await sleep(300);
    assert.deepEqual(callsOf(home, "s"), ["blocked rm -rf ~"]);
    await eventually(() => serversOf(home).length === 1, "only one to be left");
  });

  test("a payload too large for any buffer does not hang on one that is frozen", async (t) => {
    const home = await installResident(t);
    process.kill(home.pid, "SIGSTOP");
    const input = { file_path: join(home.project, "large.txt"), content: "hay ".repeat(3e6) };
    assertSilentPass(await session(home, "s").tool("Write", input));
    assert.equal(callsOf(home, "s").length, 1);
  });

  for (const [fault, signal] of [
    ["killed", "SIGKILL"],
    ["frozen", "SIGSTOP"],
  ]) {
    test(`a call in the middle of which it is ${fault} gets its verdict, and is logged once`, async (t) => {
      const { home, hold, entered, release } = await withSlowGit(t);
      hold();
      const reply = session(home, "s").run("git reset --hard");
      await entered();
      process.kill(home.pid, signal);
      release();
      assertBlocked(await reply, /src\/app\.js/);
      if (signal === "SIGSTOP" && serversOf(home).includes(home.pid))
        process.kill(home.pid, "SIGCONT");
      await warmUp(home);
      await sleep(500);
      assert.deepEqual(callsOf(home, "s"), ["blocked git reset --hard"]);
    });
  }

  test("a call that is merely slow gets its verdict, and is logged once", async (t) => {
    const { home, hold, entered, release } = await withSlowGit(t);
    hold();
    const reply = session(home, "s").run("git reset --hard");
    await entered();
    await sleep(2500);
    release();
    assertBlocked(await reply, /src\/app\.js/);
    await sleep(500);
    assert.deepEqual(callsOf(home, "s"), ["blocked git reset --hard"]);
  });
});

describe("a resident process of another version", { concurrency: 3 }, () => {
  test("one that was started from another copy of guard does not answer", async (t) => {
    const home = install(t);
    begin([process.execPath, copyOfGuard(home, asOlder).file, "serve"], { env: home.env });
    await sleep(1000);
    await repeat(2, () => assertGuards(home));
  });

  test("one whose guard.js has since been replaced does not answer", async (t) => {
    const home = install(t);
    copyOfGuard(home, asOlder).guard(["init", "claude"]);
    const isUp = async () => {
      assert.match((await session(home, "old").run("rm -rf ~")).stderr, /^OLDER BLOCKED/);
      return JSON.parse(home.guard(["status", "--json"]).stdout).resident;
    };
    await eventually(isUp, "the older resident process");
    copyFileSync(GUARD, join(home.home, ".guard/bin/guard.js"));
    await assertGuards(home);
    assert.deepEqual(callsOf(home, "probe"), ["blocked rm -rf ~", "allowed ls"]);
  });
});

describe("what cannot hold the resident process up", { concurrency: 2 }, () => {
  test("a slow project delays no other", async (t) => {
    const { home, hold, entered, release } = await withSlowGit(t);
    const cwd = join(home.home, "other-project");
    hold();
    let isAnswered = false;
    const slow = session(home, "slow").run("git reset --hard");
    slow.then(() => {
      isAnswered = true;
    });
    await entered();
    const other = session(home, "other", { cwd, wrapper: ["env", "-C", cwd] });
    assertBlocked(await byResident(home, () => other.run("git reset --hard")), /lib\.js/);
    assert.equal(isAnswered, false);
    release();
    assertBlocked(await slow, /src\/app\.js/);
  });

  test("a pattern that never ends blocks its own call, and the same process answers the next", async (t) => {
    const home = await installResident(t);
    const rules = [{ name: "slow", pattern: "(a+)+$", severity: "info" }];
    home.write("../.guard/rules.json", { rules });
    assertBlocked(await session(home, "s").run(`echo ${"a".repeat(60)}!`), /slow/);
    await byResident(home, () => assertGuards(home));
    assert.deepEqual([serversOf(home), callsOf(home, "s").length], [[home.pid], 1]);
  });

  test("nor does a watch rule's pattern that never ends", async (t) => {
    const rules = [{ type: "forbidden", patterns: ["(a+)+$"] }];
    const home = await installResident(t, { config: { adapter: { type: "hooks" }, rules } });
    await session(home, "s").step(`echo ${"a".repeat(60)}!`);
    await sleep(500);
    await byResident(home, () => assertGuards(home));
    assert.deepEqual(serversOf(home), [home.pid]);
  });

  for (const [fault, code] of [
    ["never returns", "Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)"],
    ["exits", "process.exit(1)"],
    ["throws from a timer", 'setTimeout(() => { throw new Error("stray"); })'],
  ]) {
    test(`a user's adapter that ${fault} does not take it down`, async (t) => {
      const scratch = makeHome();
      const polled = beside(scratch, "polled");
      const type = scratch.write(
        beside(scratch, "adapter.mjs"),
        `import { writeFileSync } from "node:fs";
        export default {
          async connect() {},
          async poll() { writeFileSync(${JSON.stringify(polled)}, ""); ${code}; return []; },
          async abort() {},
          disconnect() {},
        };`,
      );
      const config = { adapter: { type }, rules: [{ type: "loop" }] };
      const home = await installResident(t, { home: scratch, config });
      await eventually(() => existsSync(polled), "the adapter to be polled");
      await sleep(300);
      await byResident(home, () => assertGuards(home));
      assert.deepEqual(serversOf(home), [home.pid]);
    });
  }

  test("nor does a broken config.json", async (t) => {
    const home = install(t, { config: '{"rules": [,]}' });
    await repeat(3, async () => {
      assertBlocked(await session(home, "s").run("rm -rf ~"), /destructive-rm/);
      assert.equal((await session(home, "s").run("ls")).status, 0);
    });
  });

  test("a payload that is empty, cut off or not an object is blocked, and the next is answered", async (t) => {
    const home = await installResident(t);
    for (const input of ["", '{"tool_name": "Bash", "tool_in', "null", "\0\n\0"]) {
      const { stdin, reply } = begin([...hookCommand(home), "claude"], { env: home.env });
      stdin.end(input);
      assertBlocked(await reply, /guard-error/);
    }
    await byResident(home, () => assertGuards(home));
    assert.equal(home.log().length, 6);
  });
});

describe("a late payload", { concurrency: 3 }, () => {
  for (const [way, direct] of [
    ["the resident process", false],
    ["guard hook", true],
  ]) {
    test(`${way} waits for one that comes in two slow halves`, async (t) => {
      const home = await installResident(t);
      const command = [...hookCommand(home, { direct }), "claude"];
      const { stdin, reply } = begin(command, { env: home.env });
      const payload = JSON.stringify(home.payload("ls"));
      await sleep(2200);
      stdin.write(payload.slice(0, 20));
      await sleep(1000);
      stdin.end(payload.slice(20));
      assertSilentPass(await reply);
      assert.deepEqual(callsOf(home, "test"), ["allowed ls"]);
    });
  }

  test("none of 200 parallel calls is refused, and each is logged once", async (t) => {
    const home = await installResident(t);
    const names = Array.from({ length: 200 }, (_, index) => `session-${index}`);
    const replies = await Promise.all(names.map((name) => session(home, name).run("ls")));
    for (const reply of replies) assertSilentPass(reply);
    const logged = home.log().map((entry) => entry.session);
    assert.deepEqual(logged.sort(), names.sort());
  });
});

describe("when guard's Node has gone", { concurrency: 2 }, () => {
  /** A PATH with every program of the present one but Node. */
  function pathWithoutNode(home) {
    const folder = beside(home, "without-node");
    mkdirSync(folder);
    const folders = home.env.PATH.split(":").filter((each) => existsSync(each));
    const programs = folders.reverse().flatMap((each) => {
      return readdirSync(each).map((name) => [name, join(each, name)]);
    });
    for (const [name, file] of new Map(programs))
      if (!name.startsWith("node")) symlinkSync(file, join(folder, name));
    return folder;
  }

  test("the launcher takes one from the PATH, and starts the resident process with it", async (t) => {
    const home = install(t);
    rmSync(home.node);
    await assertGuards(home);
    await eventually(() => serversOf(home).length === 1, "the resident process");
    succeeds(home.guard(["status"]));
  });

  test("it passes over one that is too old", async (t) => {
    const home = install(t);
    rmSync(home.node);
    standIn(home, "node", "case $1 in -v | --version) echo v16.20.2 ;; *) exit 1 ;; esac");
    await assertGuards(home);
  });

  test("with none at all it blocks, lets a turn end, and names a command that repairs it", async (t) => {
    const home = install(t);
    rmSync(home.node);
    const claude = session(home, "s", { env: { PATH: pathWithoutNode(home) } });
    const refusal = await claude.run("ls");
    assertBlocked(refusal, /Node/);
    assert.equal((await claude.stop()).status, 0, "a refused Stop would keep the agent going");
    const [, repair] = /run:? (node .* init)/.exec(refusal.stderr);
    succeeds(await begin(["sh", "-c", repair], { env: home.env }).reply);
    assertSilentPass(await claude.run("ls"));
  });
});
