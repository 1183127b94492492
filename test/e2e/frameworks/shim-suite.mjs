// What every shim in docs/examples must do, on its real framework.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { cpSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { eventually, makeHome, ROOT } from "../../support/home.mjs";
import { endProcesses, findingsOf } from "../../support/resident.mjs";
import { linesOf, startWatch } from "../../support/watchdog.mjs";

/** A home whose project holds the rig, the documented examples, and the npm packages that they import. */
export function makeProject() {
  const home = makeHome();
  for (const folder of ["test/e2e/frameworks", "docs/examples"]) {
    cpSync(join(ROOT, folder), home.project, { recursive: true });
  }
  symlinkSync(join(ROOT, "test/e2e/node_modules"), join(home.project, "node_modules"));
  return home;
}

/** A script of one shell call a turn. */
export const script = (...commands) => commands.map((command) => [["shell", { command }]]);

function startAgent(t, home, [program, ...args]) {
  const child = spawn(program, args, { cwd: home.project, env: home.env });
  t.after(() => child.kill());
  const [outcomes, said] = [[], []];
  child.stderr.on("data", (chunk) => said.push(chunk));
  createInterface({ input: child.stdout }).on("line", (line) => {
    if (line.startsWith("OUTCOME ")) outcomes.push(JSON.parse(line.slice(8)));
  });
  return async (turns, options) => {
    const ran = join(home.project, "../ran");
    for (const file of [ran, join(home.project, "../asked")]) rmSync(file, { force: true });
    child.stdin.write(`${JSON.stringify({ turns, ...options })}\n`);
    await eventually(() => outcomes.length || child.exitCode !== null, "the run to end", 120_000);
    assert.ok(outcomes.length, `the agent died: ${Buffer.concat(said)}`);
    return { ...outcomes.pop(), ran: linesOf(ran) };
  };
}

/**
 * `command` starts agent.mjs or agent.py. `toolError` is the part of the outcome in which the framework itself puts a
 * tool's error, and `ending` matches the error with which an aborted run ends. `more` adds the framework's own tests.
 */
export async function checkShim(
  t,
  { agent, command, toolError = "reply", ending = /^GUARD BLOCKED: \[watchdog\]/, more },
) {
  const home = makeProject();
  home.write("draft.txt", "the only copy");
  assert.equal(home.guard(["init"]).status, 0);
  t.after(() => endProcesses(home));
  const run = startAgent(t, home, command);
  const watching = (test, rules, settings) =>
    startWatch(test, { adapter: { type: "hooks" }, rules, ...settings }, { home });
  const events = () =>
    linesOf(join(home.home, ".guard/events.jsonl")).map((line) => JSON.parse(line));
  /** Runs a command that deletes the draft, and undoes that by the report in one `part` of the outcome. */
  const loseAndUndo = async (deed, part, options) => {
    home.write("draft.txt", "the only copy");
    const outcome = await run(script(deed), options);
    const [, id] =
      /draft\.txt.*guard undo (\w+)/.exec(outcome[part]) ?? assert.fail(JSON.stringify(outcome));
    assert.equal(home.guard(["undo", id]).status, 0);
    assert.equal(home.read("draft.txt"), "the only copy");
    return outcome[part];
  };

  await t.test(
    "a destructive call is vetoed, the model reads why, and every call is logged",
    async () => {
      home.write("../notes/only-copy.txt", "irreplaceable");
      const { reply, error, ran } = await run(script("ls", "rm -rf ~/notes", "pwd"));
      assert.deepEqual({ error, ran }, { error: undefined, ran: ["ls", "pwd"] });
      assert.match(reply, /^read: ok,GUARD BLOCKED: \[destructive-rm\].*only-copy\.txt.*,ok$/s);
      const logged = home.log().map((entry) => `${entry.agent} ${entry.action} ${entry.command}`);
      assert.deepEqual(logged, [
        `${agent} allowed ls`,
        `${agent} blocked rm -rf ~/notes`,
        `${agent} allowed pwd`,
      ]);
    },
  );

  await t.test(
    "the prompt, each result, the usage and the end reach the watchdog under one session",
    async () => {
      const count = (kind) => events().filter((event) => event.kind === kind).length;
      await eventually(() => count("usage") === 4, "the usage of four replies");
      assert.deepEqual([count("prompt"), count("end")], [1, 1]);
      assert.ok(count("result") >= 2);
      const { usage } = events().find(({ kind }) => kind === "usage");
      assert.match(JSON.stringify(usage), /^(?=.*\b1000\b)(?=.*\b100\b)(?=.*gpt-4o)/);
      assert.equal(new Set([...events(), ...home.log()].map((line) => line.session)).size, 1);
    },
  );

  await t.test("with nothing but guard init, the model is warned of a loop", async () => {
    const { reply } = await run(script(...Array(14).fill("make")));
    assert.match(reply, /watchdog warns .* 5 times in a row/);
  });

  await t.test("the same call with different results is no loop", async () => {
    const before = findingsOf(home);
    const { error, ran } = await run(script(...Array(25).fill("page")));
    assert.deepEqual([error, ran.length, findingsOf(home)], [undefined, 25, before]);
  });

  await t.test("the model is told what a tool has destroyed, and guard undo brings it back", () =>
    loseAndUndo("lose", "reply"),
  );

  await t.test(
    "a tool that destroys and then fails comes back with its error and the report",
    async () => {
      assert.match(await loseAndUndo("lose and fail", toolError), /the tool broke/);
    },
  );

  await t.test("a loop is stopped by guard watch, and the next run works", async (inner) => {
    const watch = await watching(inner, [{ type: "loop", action: "abort" }]);
    const { error, ran } = await run(script(...Array(60).fill("make")));
    assert.match(error, ending);
    inner.diagnostic(`stopped after ${ran.length} calls`);
    assert.equal((await watch.finding({ action: "aborted" })).agent, agent);
    assert.deepEqual(await run(script("ls")), { reply: "read: ok", ran: ["ls"] });
  });

  await t.test("a run that passes its cost limit is stopped", async (inner) => {
    const prices = { "gpt-4o*": [100, 1000] }; // $0.20 a reply
    const watch = await watching(inner, [{ type: "cost-limit", maxUsd: 0.9, action: "abort" }], {
      prices,
    });
    const { error } = await run(
      script(...Array.from({ length: 60 }, (_, index) => `cat ${index}`)),
    );
    assert.match(error, ending);
    assert.match(
      (await watch.finding({ rule: "cost-limit", action: "aborted" })).command,
      /^\$\d\.[02468]0 spent/,
    );
  });

  await t.test("a tool's own error still comes through", async () => {
    assert.match((await run(script("fail")))[toolError], /the tool broke/);
  });

  await more?.(t, { home, run, watching, events, loseAndUndo });

  await t.test("no tool runs when the hook is gone, or crashes", async () => {
    const hook = join(home.home, ".guard/bin/hook");
    for (const breakIt of [() => rmSync(hook), () => symlinkSync("/bin/false", hook)]) {
      breakIt();
      const { reply, ran } = await run(script("ls"));
      assert.deepEqual(ran, []);
      assert.match(reply, /^read: GUARD BLOCKED: /);
    }
  });
}
