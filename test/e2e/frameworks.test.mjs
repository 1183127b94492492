// The files in docs/examples against a real LangGraph server and real LangChain agents.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, ROOT } from "../support/home.mjs";
import { linesOf, startWatch } from "../support/watchdog.mjs";
import { checkShim, makeProject, script } from "./frameworks/shim-suite.mjs";

const PYTHON = join(ROOT, "test/e2e/.tools/langchain/bin/python");
const SERVER = "http://127.0.0.1:2024";

async function api(path, body) {
  const post = body && {
    method: "POST",
    body: JSON.stringify(body),
    headers: { "content-type": "application/json" },
  };
  return (await fetch(SERVER + path, post)).json();
}

async function startRun(turns, { thread, ...more } = {}) {
  thread ??= (await api("/threads", {})).thread_id;
  const input = { messages: [{ role: "user", content: JSON.stringify(turns) }] };
  const { run_id } = await api(`/threads/${thread}/runs`, {
    assistant_id: "agent",
    input,
    ...more,
  });
  const ended = async () => {
    const { status } = await api(`/threads/${thread}/runs/${run_id}`);
    return !["pending", "running"].includes(status) && status;
  };
  return { thread, status: () => eventually(ended, "the run to end", 30_000) };
}

test("the LangGraph adapter", async (t) => {
  const home = makeProject();
  const args = [
    "dev",
    "--no-browser",
    "--no-reload",
    "--host",
    "127.0.0.1",
    "--port",
    new URL(SERVER).port,
  ];
  const env = { ...home.env, LANGGRAPH_CLI_NO_ANALYTICS: "1" };
  const stdio = ["ignore", "ignore", "inherit"];
  const server = spawn("node_modules/.bin/langgraphjs", args, {
    cwd: home.project,
    env,
    stdio,
    detached: true,
  });
  t.after(() => process.kill(-server.pid, "SIGKILL"));
  await eventually(() => api("/ok").catch(() => false), "the LangGraph server", 90_000);

  const adapter = { type: "./langgraph-adapter.mjs", url: SERVER, intervalSec: 0.2, timeoutSec: 5 };
  const rules = [
    { type: "stuck-tool", timeoutMin: 0.05, action: "abort" },
    { type: "loop", action: "abort" },
    { type: "forbidden", patterns: ["reboot"] },
  ];
  const watch = await startWatch(t, { adapter, rules }, { home });
  const hang = ["hang", { command: "for ever" }];
  const runs = {
    paused: await startRun(script("paused"), { interrupt_before: ["tools"] }),
    healthy: await startRun(script("ls", "pwd")),
    hung: await startRun([...script("reboot"), [hang], ...script("after the hang")]),
    parallel: await startRun([[hang, ["shell", { command: "ls" }]]]),
    subgraph: await startRun([[hang]], { assistant_id: "parent" }),
    looping: await startRun(script(...Array(500).fill("make")), {
      config: { recursion_limit: 2000 },
    }),
  };
  const found = ({ thread }) =>
    watch.findings({ session: thread }).map(({ action, rule }) => `${action} ${rule}`);

  for (const [name, title, expected] of [
    ["hung", "a hung run is cancelled", ["logged forbidden", "aborted stuck-tool"]],
    ["parallel", "so is one in which one of two parallel calls hangs", ["aborted stuck-tool"]],
    ["subgraph", "and one that hangs inside a subgraph", ["aborted stuck-tool"]],
    ["looping", "and one that loops", ["aborted loop"]],
  ]) {
    await t.test(title, async () => {
      await watch.finding({ session: runs[name].thread, action: "aborted" });
      assert.notEqual(await runs[name].status(), "success");
      assert.deepEqual(found(runs[name]), expected);
    });
  }

  await t.test("a healthy run, and one that waits for a human, are left alone", async () => {
    assert.equal(await runs.healthy.status(), "success");
    assert.equal((await api(`/threads/${runs.paused.thread}`)).status, "interrupted");
    assert.deepEqual([found(runs.healthy), found(runs.paused)], [[], []]);
  });

  await t.test(
    "a cancelled run takes no further step, and is not held against its thread's next run",
    async () => {
      const next = await startRun(script("again"), { thread: runs.hung.thread });
      assert.equal(await next.status(), "success");
      assert.equal(found(next).length, 2);
      assert.ok(!linesOf(join(home.project, "../ran")).includes("after the hang"));
    },
  );

  await t.test("a server that freezes mid-run is a finding", async () => {
    const { thread } = await startRun([...script("reboot"), [hang]]);
    await watch.finding({ session: thread, rule: "forbidden" });
    process.kill(-server.pid, "SIGSTOP");
    // The poll times out first, and then perhaps an abort of the hung call.
    await eventually(
      () => watch.findings({ session: thread, rule: "unresponsive" }).length,
      "the finding",
      30_000,
    );
  });
});

const checkPause = (t, { loseAndUndo }) =>
  t.test("the model is told what a tool destroyed before it paused for a human", () =>
    loseAndUndo("lose and pause", "reply", { resume: true }),
  );

async function checkPython(t, rig) {
  await checkPause(t, rig);
  await t.test(
    "the model is told of a loss when other middleware catches the tool's error",
    async () => {
      assert.match(
        await rig.loseAndUndo("lose and fail", "reply", { catch: true }),
        /the tool broke/,
      );
    },
  );
}

const agent = "langchain";
test("the LangChain JS shim", (t) =>
  checkShim(t, { agent, command: [process.execPath, "agent.mjs"], more: checkPause }));
for (const mode of ["langchain", "langchain-async"]) {
  const command = [PYTHON, "agent.py", mode];
  test(`the Python shim, as ${mode}`, (t) =>
    checkShim(t, { agent, command, toolError: "printed", more: checkPython }));
}

// Here because only the box has a port 18789 and a /var/log that a test may touch.
test("the full gateway config runs as it stands, with no gateway and an unwritable logFile", async (t) => {
  const home = makeProject();
  const config = home.read(join(ROOT, "test/fixtures/gateway-config.json"));
  const watch = await startWatch(t, config, { home, ready: /openclaw: .*guard keeps trying/ });
  assert.match(watch.stderr(), /cannot write \/var\/log\/guard\.log/);
  assert.deepEqual(await watch.stop(), [0, null]);
});
