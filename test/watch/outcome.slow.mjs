// How someone who is not looking learns what happened: `notify`, and the exit code of `guard outcome`.
import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { eventually, makeHome } from "../support/home.mjs";
import {
  beside,
  findingOf,
  installResident,
  repeat,
  session,
  settledOutcomes,
} from "../support/resident.mjs";
import { linesOf } from "../support/watchdog.mjs";

const lose = (home, agent, name) =>
  agent.step("./generate", { effect: () => rmSync(join(home.project, name)) });

describe("notify", { concurrency: 2 }, () => {
  async function notifying(t, more) {
    const world = makeHome({ world: true });
    const file = beside(world, "notified");
    const config = { notify: ["sh", "-c", 'cat >> "$0"', file], ...more };
    const home = await installResident(t, { home: world, config });
    await settledOutcomes(home, "nobody");
    const notices = () =>
      linesOf(file)
        .map((line) => JSON.parse(line))
        .filter((notice) => notice.session === "s");
    /** All notices so far, once there is one and the watchdog has read everything. */
    const heard = async () => {
      await eventually(() => notices().length, "a notice");
      await settledOutcomes(home, "s");
      return notices();
    };
    return { home, heard };
  }

  test("hears of a loss, once, as the log has it", async (t) => {
    const { home, heard } = await notifying(t);
    const claude = session(home, "s");
    await claude.prompt();
    await lose(home, claude, "draft.txt");
    const notices = await heard();
    assert.deepEqual(notices, [home.log().find(({ action }) => action === "lost")]);
    assert.match(JSON.stringify(notices), /draft\.txt/);
  });

  test("hears of an agent that waits at guard's question, and not of calls that pass or are blocked", async (t) => {
    const { home, heard } = await notifying(t);
    const rules = [{ name: "mine", pattern: "^deploy", severity: "ask" }];
    home.write("../.guard/rules.json", { rules });
    const claude = session(home, "s");
    await claude.step("ls");
    await claude.run("rm -rf notes");
    await claude.run("deploy");
    assert.deepEqual(
      (await heard()).map(({ action, command }) => `${action} ${command}`),
      ["asked deploy"],
    );
  });

  test("hears of a warning", async (t) => {
    const { home, heard } = await notifying(t);
    await repeat(5, () => session(home, "s").step("npm test"));
    assert.deepEqual(
      (await heard()).map(({ action, rule }) => `${action} ${rule}`),
      ["warned loop"],
    );
  });
});

test("guard outcome", async (t) => {
  const config = { adapter: { type: "hooks" }, rules: [{ type: "loop", action: "abort" }] };
  const home = await installResident(t, { home: makeHome({ world: true }), config });
  const outcome = (args = [], options = {}) => home.guard(["outcome", ...args], options);
  const started = async (id, fields) => {
    const agent = session(home, id, fields);
    await agent.prompt();
    return agent;
  };

  await t.test("is 0 where no agent has worked", () => assert.equal(outcome().status, 0));

  await t.test("is 5 after a block, 4 after a loss too, and 3 after an abort too", async () => {
    const claude = await started("troubled");
    await claude.run("rm -rf notes");
    await claude.step("ls");
    assert.equal(outcome().status, 5);
    assert.match(outcome().stdout, /blocked/);
    await lose(home, claude, "draft.txt");
    assert.equal(outcome().status, 4);
    await repeat(5, () => claude.step("npm test"));
    await findingOf(home, { action: "aborted" });
    await claude.run("ls");
    assert.equal(outcome().status, 3);
    assert.match(outcome().stdout, /aborted/);
  });

  await t.test("is about the project's latest session, from any of its folders", async () => {
    const claude = await started("calm");
    await claude.step("ls");
    await claude.step("rm notes/ideas.md");
    const cwd = join(home.home, "other-project");
    await (await started("elsewhere", { cwd })).run("git reset --hard");
    assert.equal(outcome().status, 0);
    assert.equal(outcome([], { cwd: join(home.project, "src") }).status, 0);
    assert.equal(outcome([], { cwd }).status, 5);
  });

  await t.test("is about another session when that is named", () => {
    assert.equal(outcome(["--session", "troubled"]).status, 3);
    assert.equal(outcome(["--session", "calm"]).status, 0);
  });

  await t.test("is 0 after a session that made no call, whatever the one before did", async () => {
    await (await started("blocked")).run("rm -rf ~");
    await (await started("only talked")).stop();
    assert.equal(outcome().status, 0);
  });
});
