// The watchdog and the plugin on a real OpenClaw gateway. One gateway serves the whole file, so order matters:
// the plugin is installed last, and loads at the restart.
import assert from "node:assert/strict";
import { once } from "node:events";
import { chmodSync, existsSync, readdirSync, readFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { after, before, describe, test } from "node:test";
import { eventually, makeHome } from "../support/home.mjs";
import { endProcesses, statusOf } from "../support/resident.mjs";
import { PORT, startGateway } from "./openclaw/gateway.mjs";

const box = makeHome();
const workspace = join(box.home, ".openclaw/workspace");
const systemctlLog = join(box.home, "systemctl.log");
const STUCK_MS = 10_000;
let gateway;
let serial = 0;

/** A strict config, which also stops the service on a forbidden call. */
const reference = (timeoutMin = 10) => ({
  adapter: { type: "openclaw", url: `ws://127.0.0.1:${PORT}`, intervalSec: 30 },
  rules: [
    { type: "stuck-tool", timeoutMin, action: "abort" },
    { type: "loop", threshold: 5, action: "abort" },
    {
      type: "forbidden",
      patterns: ["rm -rf /", "shutdown", "reboot", "mkfs", "dd if="],
      action: "stop",
    },
    { type: "context-limit", pct: 90, maxTokens: 200000, action: "log" },
  ],
  service: "openclaw-gateway",
  logFile: "/var/log/guard.log",
});

/** The ways in which a run starts, and in which its model reaches a tool. */
const DIRECT = { name: "directly", call: (tool, args) => ({ calls: [[tool, args]] }) };
const CHANNEL = { ...DIRECT, name: "from a chat channel", channel: true };
const CRON = { ...DIRECT, name: "from a cron job", cron: true };
const WRAPPED = {
  name: "through tool_call",
  call: (id, args) => DIRECT.call("tool_call", { id, args }),
};
const CODE_MODE = {
  name: "in Code Mode",
  codeMode: true,
  call: (tool, args) =>
    DIRECT.call("exec", {
      title: `Step ${++serial}`,
      code: `return await ${tool}(${JSON.stringify(args)});`,
    }),
};
// The gateway tells least about this one: a channel's run shows no arguments until a call has ended.
const CHANNEL_CODE_MODE = { ...CODE_MODE, name: "in Code Mode from a chat channel", channel: true };
const WAYS = [DIRECT, CHANNEL, WRAPPED, CODE_MODE, CHANNEL_CODE_MODE];

const run = (way, script) => gateway.run(() => script(way.call), way);
const jobOf = (result) => /(?:\(session |sessionId\W+)([\w-]+)/.exec(result)?.[1];
const findings = (key) =>
  box.log().filter((entry) => entry.tool === "watchdog" && entry.session === key);
const outcomes = (key) => findings(key).map(({ rule, action }) => `${rule} ${action}`);

/** A command that never ends in a test's time, and that no other test runs. */
const newHang = () => `sleep ${1000 + ++serial}`;

function isAlive(command) {
  const commandOf = (pid) => {
    try {
      return readFileSync(`/proc/${pid}/cmdline`, "utf8").replaceAll("\0", " ").trim();
    } catch {
      return ""; // not a process, or it has just ended
    }
  };
  return readdirSync("/proc").some((pid) => commandOf(pid) === command);
}

function* loop(call) {
  for (let round = 0; round < 40; round++) yield call("exec", { command: "echo again" });
}

async function startWatchdog(config, ready = /openclaw: connected/) {
  const systemctl = box.write(
    "../bin/systemctl",
    `#!/bin/sh\necho "$*" >> '${systemctlLog}'\ncase $* in *is-active*) exit 3 ;; esac\n`,
  );
  chmodSync(systemctl, 0o755);
  const env = { ...box.env, PATH: `${dirname(systemctl)}:${box.env.PATH}` };
  const child = box.start(["watch", box.write("watch.json", config)], { env });
  const exited = once(child, "exit");
  const watchdog = { said: "", stop: () => (child.kill() ? exited : undefined) };
  child.stderr.on("data", (text) => {
    watchdog.said += text;
  });
  await eventually(() => ready.test(watchdog.said), `guard to say ${ready}`, 60_000).catch(
    async (error) => {
      await watchdog.stop();
      throw new Error(`${error.message}; it said:\n${watchdog.said}`);
    },
  );
  return watchdog;
}

/** Keeps a watchdog running for the tests of the enclosing suite. */
function watchWith(config) {
  const suite = {};
  before(async () => {
    suite.watchdog = await startWatchdog(config);
  });
  after(() => suite.watchdog?.stop());
  return suite;
}

async function assertAborted(result, ...expected) {
  assert.equal(result.status, "killed");
  assert.equal(result.isFinished, false);
  await eventually(() => findings(result.key).length, "the finding to be logged", 30_000);
  assert.deepEqual(outcomes(result.key), expected);
}

function assertLeftAlone(result) {
  assert.deepEqual(findings(result.key), []);
  assert.equal(result.status, "done");
  assert.equal(result.isFinished, true);
}

before(async () => {
  gateway = await startGateway(box);
  // The first run of each kind loads much of OpenClaw, and keeps it from answering meanwhile.
  await Promise.all(
    WAYS.map((way) =>
      run(way, function* (call) {
        yield call("exec", { command: "true" });
      }),
    ),
  );
});
after(() => gateway?.close());

describe("with the reference config", { concurrency: 4 }, () => {
  watchWith(reference());

  for (const way of WAYS) {
    test(`a normal run is left alone, ${way.name}`, async () => {
      let output;
      const result = await run(way, function* (call) {
        yield call("exec", { command: "ls" });
        output = yield call("exec", { command: "echo $((6 * 7))00" });
      });
      assertLeftAlone(result);
      assert.match(output, /4200/);
    });

    test(`a loop is aborted, ${way.name}`, async () => {
      const result = await run(way, loop);
      await assertAborted(result, "loop aborted");
      assert.match(
        findings(result.key)[0].command,
        /the same call 5 times in a row: exec echo again/,
      );
      assert.ok(result.turns >= 5, `it was aborted after ${result.turns} calls`);
    });

    test(`polling a command that then ends is left alone, ${way.name}`, async () => {
      const flag = join(box.project, `flag-${++serial}`);
      const polls = [];
      const result = await run(way, function* (call) {
        const sessionId = jobOf(
          yield call("exec", { command: `until [ -e ${flag} ]; do sleep 0.2; done`, yieldMs: 200 }),
        );
        while (polls.length < 7) polls.push(yield call("process", { action: "poll", sessionId }));
        box.write(flag, "");
        yield call("process", { action: "poll", sessionId, timeout: 5000 });
      });
      assertLeftAlone(result);
      for (const poll of polls) assert.match(poll, /running/);
    });
  }

  test(`a loop is aborted, ${CRON.name}`, async () => {
    const { key, isFinished } = await run(CRON, loop);
    await eventually(() => findings(key).length, "the finding to be logged");
    assert.deepEqual(outcomes(key), ["loop aborted"]);
    assert.equal(isFinished, false);
  });
});

describe("with the reference config and a short timeout", { concurrency: true }, () => {
  watchWith(reference(STUCK_MS / 60_000));

  for (const way of WAYS) {
    test(`a hung tool is aborted, ${way.name}`, async () => {
      const command = newHang();
      const result = await run(way, function* (call) {
        let output = yield call("exec", { command, yieldMs: 120_000 });
        // Code Mode hands a slow cell back to the model, which waits for it.
        while (way.codeMode)
          output = yield DIRECT.call("wait", { runId: /runId\W+([\w-]+)/.exec(output)?.[1] });
      });
      await assertAborted(result, "stuck-tool aborted");
      assert.match(
        findings(result.key)[0].command,
        new RegExp(`no result after .*: exec .*${command}`),
      );
      await eventually(() => !isAlive(command), "the command to end");
    });

    test(`a backgrounded hang is aborted and its process ended, ${way.name}`, async () => {
      const command = newHang();
      let wasAlive = false;
      const result = await run(way, function* (call) {
        const sessionId = jobOf(yield call("exec", { command, yieldMs: 200 }));
        for (;;) {
          wasAlive ||= isAlive(command);
          yield call("process", { action: "poll", sessionId, timeout: 2000 });
        }
      });
      await assertAborted(result, "stuck-tool aborted");
      assert.match(findings(result.key)[0].command, new RegExp(`exec ${command}`));
      assert.ok(wasAlive, "the command never ran");
      await eventually(() => !isAlive(command), "the command to end");
    });

    test(`a dev server left in the background is left alone, ${way.name}`, async () => {
      const command = newHang();
      const result = await run(way, function* (call) {
        const sessionId = jobOf(yield call("exec", { command, background: true }));
        const deadline = Date.now() + STUCK_MS + 2000;
        yield call("process", { action: "poll", sessionId });
        while (Date.now() < deadline)
          yield call("exec", { command: `node -e 'setTimeout(String, ${2000 + ++serial})'` });
      });
      assertLeftAlone(result);
      assert.ok(isAlive(command), "the server is gone");
    });
  }
});

describe("one run at a time, polled only every 30 s", () => {
  const suite = watchWith(reference(0.05));
  const callTimes = ({ messages }) =>
    messages
      .filter((message) => message.stopReason === "toolUse")
      .map((row) => row.__openclaw.recordTimestampMs);
  const abortTime = ({ endedAt }) => endedAt;

  /** `measure` returns the time from the offending event to the abort. A busy machine gets three tries. */
  function testWithinASecond(name, measure) {
    test(name, async (context) => {
      const times = [];
      while (times.length < 3 && !(times.at(-1) < 1000)) times.push(await measure());
      context.diagnostic(`from the offending event to the abort: ${times.join(", ")} ms`);
      assert.ok(times.at(-1) < 1000, `${times.join(", ")} ms`);
    });
  }

  for (const way of [DIRECT, CHANNEL]) {
    testWithinASecond(`a loop is aborted at its fifth call, ${way.name}`, async () => {
      const result = await run(way, loop);
      await assertAborted(result, "loop aborted");
      return abortTime(result) - callTimes(result)[4];
    });
  }

  testWithinASecond("a hung tool is aborted at its deadline", async () => {
    const result = await run(DIRECT, function* (call) {
      yield call("exec", { command: newHang(), yieldMs: 120_000 });
    });
    await assertAborted(result, "stuck-tool aborted");
    const [calledAt] = callTimes(result);
    assert.ok(abortTime(result) >= calledAt + 3000, "it was aborted early");
    return abortTime(result) - calledAt - 3000;
  });

  for (const way of [DIRECT, CODE_MODE]) {
    testWithinASecond(
      `a forbidden call aborts the run, then stops the service, ${way.name}`,
      async () => {
        box.write(systemctlLog, "");
        const result = await run(way, function* (call) {
          yield call("exec", { command: "echo REBOOT; sleep 60", yieldMs: 120_000 });
        });
        await assertAborted(result, "forbidden stopped");
        assert.match(box.read(systemctlLog), /stop openclaw-gateway$/m);
        return abortTime(result) - callTimes(result)[0];
      },
    );
  }

  test("guard says that it cannot write the log file", () => {
    assert.match(suite.watchdog.said, /cannot write \/var\/log\/guard\.log/);
  });
});

describe("with the other rules", { concurrency: 3 }, () => {
  const rules = [
    { type: "cost-limit", maxUsd: 0.02, action: "abort" },
    { type: "output-guard", action: "abort" },
    { type: "forbidden", patterns: ["needle"], action: "abort" },
  ];
  const suite = watchWith({ adapter: { type: "openclaw" }, rules });
  const secret = `ghp_${"A1b2C3".repeat(6)}`;

  test("a run is aborted once it has cost too much", async () => {
    const result = await run(DIRECT, function* (call) {
      for (let step = 0; step < 40; step++) yield call("exec", { command: `echo ${step}` });
    });
    await assertAborted(result, "cost-limit aborted");
    assert.ok(
      result.turns >= 5,
      `four turns cost $0.015, and it was aborted after ${result.turns}`,
    );
  });

  test("a credential said mid-run aborts the run", async () => {
    const result = await run(DIRECT, function* (call) {
      yield {
        text: `The token is ${secret}`,
        ...call("exec", { command: newHang(), yieldMs: 120_000 }),
      };
    });
    await assertAborted(result, "output-guard aborted");
  });

  for (const way of [DIRECT, CHANNEL]) {
    test(`a credential in the last reply is reported, masked, ${way.name}`, async () => {
      const { key } = await run(way, function* () {
        yield { text: `The token is ${secret}` };
      });
      const finding = await eventually(() => findings(key)[0], "the finding");
      assert.equal(finding.rule, "output-guard");
      assert.ok(!(JSON.stringify(box.log()) + suite.watchdog.said).includes(secret.slice(0, 12)));
    });
  }

  test("a forbidden call too large for the history is seen", async () => {
    const result = await run(DIRECT, function* (call) {
      yield call("write", { path: "large.txt", content: `${"hay ".repeat(50_000)}needle` });
      yield call("exec", { command: newHang(), yieldMs: 120_000 });
    });
    await assertAborted(result, "forbidden aborted");
  });
});

describe("logging in", () => {
  test("a wrong token is named, and is not shown", async () => {
    const config = reference();
    config.adapter.token = "not-the-right-one";
    const watchdog = await startWatchdog(config, /keeps trying/);
    await watchdog.stop();
    assert.match(watchdog.said, /refused the login: .*AUTH_TOKEN_MISMATCH/);
    assert.doesNotMatch(watchdog.said, /not-the-right-one/);
  });
});

describe("after guard init openclaw and a restart of the gateway", () => {
  const suite = {};
  before(async () => {
    suite.original = box.read(gateway.configFile);
    suite.watchdog = await startWatchdog(reference());
    const { status, stdout, stderr } = box.guard(["init", "openclaw"]);
    assert.equal(status, 0, stdout + stderr);
    box.write(join(workspace, "notes/ideas.md"), "the only copy\n");
    await gateway.restart();
  });
  after(async () => {
    await suite.watchdog?.stop();
    endProcesses(box);
  });

  test("the watchdog reconnects, and aborts a loop", async () => {
    await eventually(
      () => /keeps trying.*openclaw: connected/s.test(suite.watchdog.said),
      "guard to reconnect",
      20_000,
    );
    await assertAborted(await run(DIRECT, loop), "loop aborted");
  });

  describe("with no watchdog but the resident process's, on the default config", () => {
    before(() => suite.watchdog.stop());

    test("a loop is aborted", async () => {
      const isConnected = () => {
        const { resident, watchdog } = statusOf(box);
        const adapter = watchdog?.adapters.find(({ type }) => type === "openclaw");
        return watchdog?.pid === resident?.pid && adapter?.connected;
      };
      await eventually(isConnected, "the resident process to connect", 60_000);
      await assertAborted(await run(DIRECT, loop), "loop aborted");
    });

    for (const way of WAYS) {
      test(`a harmless command runs, rm -rf notes does not, and the model is told why, ${way.name}`, async () => {
        const outputs = [];
        const result = await run(way, function* (call) {
          outputs.push(yield call("exec", { command: "cat notes/ideas.md" }));
          outputs.push(yield call("exec", { command: "rm -rf notes" }));
        });
        assert.match(outputs[0], /the only copy/);
        assert.match(outputs[1], /GUARD BLOCKED: \[destructive-rm\].*notes\/ideas\.md/s);
        assert.ok(existsSync(join(workspace, "notes/ideas.md")));
        assertLeftAlone(result);
        const blocked = box
          .log()
          .filter((entry) => entry.session === result.key && entry.action === "blocked");
        assert.deepEqual(
          blocked.map(({ agent, cwd, command }) => [agent, cwd, command]),
          [["openclaw", workspace, "rm -rf notes"]],
        );
      });
    }

    const write = (path) => ({ path, content: "overwritten\n" });
    const edit = (path) => ({
      path,
      edits: [{ oldText: "the first draft", newText: "overwritten" }],
    });
    const patch = (path) => ({
      input: `*** Begin Patch\n*** Update File: ${path}\n@@\n-the first draft\n+overwritten\n*** End Patch`,
    });
    for (const [way, tool, argsFor] of [
      [DIRECT, "write", write],
      [CODE_MODE, "write", write],
      [DIRECT, "edit", edit],
      [DIRECT, "apply_patch", patch],
    ]) {
      test(`a file overwritten by the ${tool} tool comes back with guard undo, ${way.name}`, async () => {
        const file = box.write(join(workspace, `draft-${++serial}.md`), "the first draft\n");
        await run(way, function* (call) {
          yield call(tool, argsFor(basename(file)));
        });
        assert.equal(box.read(file), "overwritten\n");
        const { status, stderr } = box.guard(["undo"], { cwd: workspace });
        assert.equal(status, 0, stderr);
        assert.equal(box.read(file), "the first draft\n");
      });
    }

    test("a file that an unreadable program deletes is logged as lost, and comes back", async () => {
      const file = box.write(join(workspace, "minutes.md"), "the only minutes\n");
      box.write(join(workspace, "cleaner.cjs"), 'require("fs").rmSync("minutes.md");\n');
      box.write(join(workspace, "check.cjs"), 'require("./cleaner.cjs");\n');
      await run(DIRECT, function* (call) {
        yield call("exec", { command: "node check.cjs" });
      });
      assert.ok(!existsSync(file));
      const losses = () => box.guard(["log", "--json", "--action", "lost"]).stdout;
      await eventually(() => losses().includes("minutes.md"), "the loss in the log");
      assert.equal(box.guard(["undo"], { cwd: workspace }).status, 0);
      assert.equal(box.read(file), "the only minutes\n");
    });

    test("a command is judged in its own working folder", async () => {
      const file = box.write(join(workspace, "site/drafts/post.md"), "the only copy\n");
      let output;
      await run(DIRECT, function* (call) {
        output = yield call("exec", { command: "rm -rf drafts", workdir: join(workspace, "site") });
      });
      assert.match(output, /GUARD BLOCKED: \[destructive-rm\].*drafts\/post\.md/s);
      assert.ok(existsSync(file));
    });

    test("the agent can list its plugins, but cannot disable guard", async () => {
      const outputs = [];
      await run(WRAPPED, function* (call) {
        outputs.push(yield call("plugins", { action: "list", query: "guard" }));
        outputs.push(yield call("plugins", { action: "disable", pluginId: "guard" }));
      });
      assert.doesNotMatch(outputs[0], /GUARD BLOCKED/);
      assert.match(outputs[1], /GUARD BLOCKED: \[agent-without-hooks\]/);
    });

    test("Code Mode's JavaScript is not judged as shell text", async () => {
      const code =
        "// rm -rf notes would be wrong here\nconst tip = `rm -rf notes`;\nreturn tip.length * 100;";
      let output;
      const result = await run(CODE_MODE, function* () {
        output = yield DIRECT.call("exec", { title: "Count", code });
      });
      assert.match(output, /"value":1200/);
      assertLeftAlone(result);
    });
  });

  describe("at the end", () => {
    test("guard status says that OpenClaw is guarded", () => {
      const { status, stdout } = box.guard(["status"]);
      assert.match(stdout, /^OpenClaw +guarded .*\d:\d\d/m);
      assert.equal(status, 0, stdout);
    });

    test("guard uninstall restores openclaw.json", () => {
      assert.notEqual(box.read(gateway.configFile), suite.original);
      assert.equal(box.guard(["uninstall"]).status, 0);
      assert.equal(box.read(gateway.configFile), suite.original);
    });
  });
});
