// What is a loop for a hooked agent: the same calls, with the same results, and no change in the project.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { lstatSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { makeHome } from "../support/home.mjs";
import { installResident, repeat, session, settledOutcomes } from "../support/resident.mjs";

const LOOP = ["logged loop"];
const NO_LOOP = [];
const config = { adapter: { type: "hooks" }, rules: [{ type: "loop" }] };

/** Text that differs from one index to the next by more than its numbers. */
const word = (index) => `${String.fromCharCode(103 + index)}-thing`;

test("for a hooked agent", async (t) => {
  const home = await installResident(t, { home: makeHome({ world: true }), config });
  const git = (...args) =>
    execFileSync("git", args, { env: home.env, cwd: home.project, encoding: "utf8" });

  /** Plays `rounds` rounds in a session of their own. */
  const story = (name, expected, round, { rounds = 5, ...options } = {}) =>
    t.test(name, async () => {
      const agent = session(home, name, options);
      await agent.prompt();
      await repeat(rounds, (index) => round(agent, index));
      assert.deepEqual(await settledOutcomes(home, name), expected);
    });

  for (const agent of ["claude", "codex", "gemini", "copilot"]) {
    const same = (hooked) => hooked.step("npm test", { output: "it failed" });
    const differing = (hooked, index) => hooked.step("npm test", { output: word(index) });
    await story(`the same call with the same result is a loop, in ${agent}`, LOOP, same, { agent });
    await story(`with other results it is none, in ${agent}`, NO_LOOP, differing, { agent });
  }

  await story("calls that differ only in their description are a loop", LOOP, (claude, index) =>
    claude.step("npm test", { description: `Try the ${word(index)}` }),
  );
  await story("results that differ only in their numbers are a loop", LOOP, (claude, index) =>
    claude.step("npm test", { output: `failed in ${7 ** index}.${index} ms (pid ${98 + index})` }),
  );
  await story("a cycle of two calls is a loop", LOOP, async (claude) => {
    await claude.step("npm test", { output: "it failed" });
    await claude.step("cat src/app.js", { output: "the code" });
  });
  await story(
    "going back and forth between two versions of a file is a loop, however each edit is spelt",
    LOOP,
    async (claude, index) => {
      const effect = () => home.write("src/util.js", `export const util = ${index % 2};\n`);
      await claude.step(`./edit ${word(index)}`, { effect });
      await claude.step("npm test", { output: "it failed" });
    },
    { rounds: 12 },
  );
  await story("the same failure is a loop", LOOP, async (claude) => {
    await claude.run("npm test");
    await claude.failure("Exit code 1\nit failed");
  });
  await story("different failures are none", NO_LOOP, async (claude, index) => {
    await claude.run("npm test");
    await claude.failure(`Exit code 1\n${word(index)} failed`);
  });
  await story("where no result is ever reported, the calls alone decide", LOOP, (claude) =>
    claude.run("npm test"),
  );
  await story("the same blocked call is a loop, though it has no result", LOOP, (claude, index) =>
    (index ? Promise.resolve() : claude.step("ls")).then(() => claude.run("rm -rf notes")),
  );
  await story("a fifth call that still awaits its result is none yet", NO_LOOP, (claude, index) =>
    index < 4 ? claude.step("npm test") : claude.run("npm test"),
  );
  await story("five subagents that make the same call are none", NO_LOOP, (_, index) =>
    session(home, "five subagents that make the same call are none", {
      agent_id: `agent-${index}`,
    }).step("npm test"),
  );
  await story(
    "paging is none",
    NO_LOOP,
    async (claude, index) => {
      await claude.tool("mcp__tracker__next_page", { cursor: "next" });
      await claude.result(`a page about the ${word(index)}`);
    },
    { rounds: 16 },
  );
  await story("a call that changes a file each time is none", NO_LOOP, (claude, index) =>
    claude.step("./migrate-one", {
      effect: () => home.write(`migrated/${word(index)}.js`, "done"),
    }),
  );
  await story("test runs between which a file changes are none", NO_LOOP, (claude, index) => {
    home.write("src/app.js", word(index));
    return claude.step("npm test", { output: "it failed" });
  });
  await story("a call that changes only build output is a loop", LOOP, (claude, index) =>
    claude.step("npm test", { effect: () => home.write("node_modules/.cache/a", word(index)) }),
  );
  await story(
    "a rebase is none, though its output differs only in numbers",
    NO_LOOP,
    (claude, index) =>
      claude.step("git rebase --continue", {
        output: `Rebasing (${index}/16)`,
        effect: () => git("commit", "--allow-empty", "-qm", "A step"),
      }),
    { rounds: 16 },
  );
  await story(
    "a bisect of 20 steps is none, though its output differs only in numbers",
    NO_LOOP,
    async (claude, index) => {
      await claude.step("npm test", { output: "it passed" });
      await claude.step("git bisect good", {
        output: `Bisecting: ${2 ** (20 - index)} revisions left to test after this`,
        effect: () => git("checkout", "-q", "--detach", `feature~${index % 16}`),
      });
    },
    { rounds: 20 },
  );

  await t.test("no tool output is kept", async () => {
    const output = "something that only the tool printed";
    await repeat(5, () => session(home, "private").step("npm test", { output }));
    assert.deepEqual(await settledOutcomes(home, "private"), LOOP);
    const folder = join(home.home, ".guard");
    const holders = readdirSync(folder, { recursive: true })
      .map((name) => join(folder, name))
      .filter((file) => lstatSync(file, { throwIfNoEntry: false })?.isFile())
      .filter((file) => home.read(file).includes(output));
    assert.deepEqual(holders, []);
  });
});
