// The resident process is only a faster way to what `guard hook` would answer.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, readdirSync, readFileSync, rmSync, utimesSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { ask, CASES, FIXTURES, payloadOf } from "../support/both-ways.mjs";
import { inParallel } from "../support/cases.mjs";
import { makeHome } from "../support/home.mjs";
import { byResident, installResident, session, succeeds } from "../support/resident.mjs";
import { assertBlocked, assertSilentPass } from "../support/verdicts.mjs";

/** One case in this many is put to both. SAMPLE_EVERY=1 takes several minutes. */
const SAMPLE_EVERY = Number(process.env.SAMPLE_EVERY ?? 50);

const installWorld = (t, options) =>
  installResident(t, { home: makeHome({ world: true }), ...options });

/** Asks both ways, each in a session of its own, and compares the replies apart from the ids of log entries. */
async function assertSameReplies(home, requests) {
  const answers = (direct) =>
    inParallel(requests, ({ args, input }, index) =>
      ask(home, args, input(`${direct ? "hook" : "resident"}-${index}`), direct),
    );
  const [resident, hook] = [await byResident(home, () => answers(false)), await answers(true)];
  const ids = new Set(home.log().map(({ id }) => id));
  const withoutIds = (reply) =>
    JSON.stringify(reply).replace(/\b\w{8}\b/g, (word) => (ids.has(word) ? "ID" : word));
  for (const [index, { input }] of requests.entries())
    assert.equal(withoutIds(resident[index]), withoutIds(hook[index]), input("either"));
}

describe("both ways", () => {
  test("a sample of the cases in the fixtures gets the same reply, word for word", async (t) => {
    const home = await installWorld(t);
    const requests = CASES.filter((_, index) => index % SAMPLE_EVERY === 0).map((item) => ({
      args: ["claude"],
      input: (id) => payloadOf(item, home, id),
    }));
    await assertSameReplies(home, requests);
  });

  test("so does each captured call of the agents that run a command", async (t) => {
    const home = await installWorld(t);
    const requests = ["claude", "codex", "copilot", "gemini"].flatMap((agent) => {
      const folder = join(FIXTURES, "payloads", agent);
      const calls = readdirSync(folder).filter((name) => /^(PreToolUse|BeforeTool)-/i.test(name));
      return calls.map((name) => {
        const text = readFileSync(join(folder, name), "utf8").replaceAll("/home/dev", home.home);
        const key = "sessionId" in JSON.parse(text) ? "sessionId" : "session_id";
        return { args: [agent], input: (id) => JSON.stringify({ ...JSON.parse(text), [key]: id }) };
      });
    });
    await assertSameReplies(home, requests);
  });

  test("so do payloads that are large, spread over lines, or not ASCII", async (t) => {
    const home = await installWorld(t);
    home.write("naïve 日本語/only copy.md", "mine");
    const commands = [
      "rm -rf 'naïve 日本語'",
      "printf '%s\\n' \\\\ \"$x\" `pwd`\t\r\nrm -rf notes",
      `cat > new.md <<'END'\n${"é😀 prose\n".repeat(100_000)}END\nrm -rf notes`,
    ];
    const requests = commands.map((command) => ({
      args: ["claude"],
      input: (session_id) => `${JSON.stringify(home.payload(command, { session_id }), null, 2)}\n`,
    }));
    await assertSameReplies(home, requests);
  });
});

describe("what changes applies to the very next call", { concurrency: 2 }, () => {
  const forbidding = (word) => ({
    rules: [{ name: "mine", pattern: `^${word}`, severity: "critical" }],
  });

  for (const [whose, name] of [
    ["the user's", "../.guard/rules.json"],
    ["a project's", ".guard/rules.json"],
  ]) {
    test(`an edit of ${whose} rules, even one that keeps the file's size and time`, async (t) => {
      const home = await installWorld(t);
      await byResident(home, async () => {
        const run = (command) => session(home, "s").run(command);
        assertSilentPass(await run("deploy"));
        const file = home.write(name, forbidding("deploy"));
        utimesSync(file, 1e9, 1e9);
        assertBlocked(await run("deploy"), /\[mine\]/);
        home.write(name, forbidding("launch"));
        utimesSync(file, 1e9, 1e9);
        assertSilentPass(await run("deploy"));
        assertBlocked(await run("launch"), /\[mine\]/);
        rmSync(file);
        assertSilentPass(await run("launch"));
      });
    });
  }

  test("a new file, a commit, and an edit of what was committed", async (t) => {
    const home = await installWorld(t);
    const git = (...args) => execFileSync("git", args, { env: home.env, cwd: home.project });
    let count = 0;
    const remove = () => session(home, `session-${count++}`).run("rm -rf docs");
    await byResident(home, async () => {
      assertSilentPass(await remove());
      home.write("docs/new.md", "first");
      assertBlocked(await remove(), /docs\/new\.md/);
      git("add", "docs");
      git("commit", "-m", "Add a page");
      assertSilentPass(await remove());
      home.write("docs/new.md", "other");
      assertBlocked(await remove(), /docs\/new\.md/);
    });
  });

  test("an edit of a script that was read before", async (t) => {
    const home = await installWorld(t);
    await byResident(home, async () => {
      home.write("tidy.sh", "rm -rf dist/\n");
      assertSilentPass(await session(home, "first").run("sh tidy.sh"));
      home.write("tidy.sh", "rm -rf notes\n");
      assertBlocked(await session(home, "second").run("sh tidy.sh"), /notes\/ideas\.md/);
    });
  });

  test("guard allow, guard pause and guard resume", async (t) => {
    const home = await installWorld(t);
    const noQuestions = { permission_mode: "bypassPermissions" };
    const remove = () =>
      byResident(home, () => session(home, "s", noQuestions).run("rm -rf notes"));
    assert.equal((await remove()).status, 2);
    succeeds(home.guard(["allow", home.log().at(-1).id]));
    assert.deepEqual([(await remove()).status, (await remove()).status], [0, 2]);
    succeeds(home.guard(["pause", "10m"]));
    assert.equal((await remove()).status, 0);
    succeeds(home.guard(["resume"]));
    assert.equal((await remove()).status, 2);
  });
});

describe("what comes with each request", { concurrency: 2 }, () => {
  test("the temp folder is the caller's, not that of the call that started the process", async (t) => {
    const home = await installWorld(t);
    const runWith = (name) => {
      const env = { TMPDIR: join(home.home, name, "src") };
      return session(home, name, { env }).run('cd "$TMPDIR/.." && git reset --hard');
    };
    mkdirSync(join(home.home, "other-project/src"));
    await byResident(home, async () => {
      assertBlocked(await runWith("project"), /src\/app\.js/);
      assertBlocked(await runWith("other-project"), /lib\.js/);
    });
  });

  test("a payload that names no folder is judged in the caller's", async (t) => {
    const home = await installWorld(t);
    const runIn = (folder) => {
      const wrapper = ["env", "-C", join(home.home, folder)];
      return session(home, folder, { cwd: undefined, wrapper }).run("git reset --hard");
    };
    await byResident(home, async () => {
      assertBlocked(await runIn("project"), /src\/app\.js/);
      assertBlocked(await runIn("other-project"), /lib\.js/);
    });
  });

  test("a session begins with its own first event, not with the process", async (t) => {
    const home = await installWorld(t);
    await byResident(home, async () => {
      await session(home, "earlier").prompt();
      await sleep(50);
      home.write("mine/essay.md", "the user's");
      await sleep(50);
      const claude = session(home, "later");
      await claude.prompt();
      await claude.step("./generate", { effect: () => home.write("made/a.md", "the agent's") });
      assert.equal((await claude.run("rm -rf made")).status, 0);
      assertBlocked(await claude.run("rm -rf mine"), /mine\/essay\.md/);
    });
  });

  test("a session keeps its beginning when another process takes over", async (t) => {
    const home = await installWorld(t);
    const claude = session(home, "s");
    await claude.prompt();
    await claude.step("./generate", { effect: () => home.write("made/a.md", "the agent's") });
    process.kill(home.pid, "SIGKILL");
    assert.equal((await claude.run("rm -rf made")).status, 0);
    assert.equal(home.log().at(-1).action, "saved");
  });

  test("a loss is noticed when the two halves of a call take different ways", async (t) => {
    const home = await installWorld(t);
    const call = { tool_name: "Bash", tool_input: { command: "./generate" } };
    for (const [name, directFirst] of [
      ["draft.txt", true],
      ["notes/ideas.md", false],
    ]) {
      const input = JSON.stringify(home.payload("", { ...call, tool_use_id: name }));
      await ask(home, ["claude"], input, directFirst);
      rmSync(join(home.project, name));
      const { stdout } = await ask(home, ["claude", "PostToolUse"], input, !directFirst);
      assert.ok(stdout.includes(name), stdout);
    }
  });
});
