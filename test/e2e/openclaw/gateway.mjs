// A real OpenClaw gateway in a scratch home, with a scripted model and a mock chat channel.
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { closeSync, openSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import WebSocket from "ws";
import { eventually, ROOT } from "../../support/home.mjs";
import { startModel } from "./model.mjs";
import { startTelegram } from "./telegram.mjs";

export const PORT = 28789;
const TOKEN = "made-up-gateway-token";
const NODE = join(ROOT, "test/e2e/.tools/node24/bin/node");
const OPENCLAW = join(ROOT, "test/e2e/node_modules/openclaw/openclaw.mjs");

function settings(home, model, telegram) {
  const models = ["plain", "coder"].map((id) => ({
    id,
    name: id,
    input: ["text"],
    contextWindow: 128_000,
    maxTokens: 4096,
    cost: { input: 3, output: 15, cacheRead: 0.3, cacheWrite: 3.75 }, // USD per million tokens
    compat: { supportsUsageInStreaming: true },
  }));
  const mock = {
    baseUrl: `http://127.0.0.1:${model.port}/v1`,
    apiKey: "made-up",
    api: "openai-completions",
    models,
  };
  return {
    gateway: { mode: "local", bind: "loopback", port: PORT, auth: { mode: "token", token: TOKEN } },
    update: { checkOnStart: false },
    discovery: { mdns: { mode: "off" } },
    logging: { file: join(home, "openclaw.log") },
    models: { mode: "replace", catalogRefresh: { enabled: false }, providers: { mock } },
    agents: {
      defaults: {
        model: { primary: "mock/plain" },
        models: { "mock/plain": {}, "mock/coder": { codeMode: true } },
        skipBootstrap: true,
        maxConcurrent: 20,
      },
    },
    tools: { codeMode: { timeoutMs: 3000 } }, // a slow cell goes back to the model sooner
    plugins: { allow: ["telegram"] }, // a quicker start, and a list that guard init must extend
    session: { dmScope: "per-channel-peer" },
    channels: { telegram: telegram.config },
  };
}

/** Logs in as the gateway's owner, and returns a function that calls its methods. */
async function logIn() {
  const socket = new WebSocket(`ws://127.0.0.1:${PORT}`);
  const waiting = new Map();
  await once(socket, "message");
  socket.on("message", (data) => {
    const frame = JSON.parse(data);
    waiting.get(frame.id)?.(frame);
  });
  socket.on("close", () => {
    for (const resolve of waiting.values())
      resolve({ error: { message: "the connection was closed" } });
  });
  const call = async (method, params = {}) => {
    const id = randomUUID();
    socket.send(JSON.stringify({ type: "req", id, method, params }));
    const { ok, payload, error } = await new Promise((resolve) => waiting.set(id, resolve));
    if (!ok) throw new Error(`${method}: ${error.message}`);
    return payload;
  };
  const client = { id: "cli", mode: "cli", version: "0.0.0", platform: process.platform };
  const login = {
    minProtocol: 4,
    maxProtocol: 4,
    client,
    role: "operator",
    scopes: ["operator.admin"],
  };
  await call("connect", { ...login, auth: { token: TOKEN } });
  return call;
}

/** `box` is a scratch home from makeHome. */
export async function startGateway(box) {
  const [model, telegram] = [await startModel(), await startTelegram()];
  const configFile = box.write(
    "../.openclaw/openclaw.json",
    JSON.stringify(settings(box.home, model, telegram), null, 2),
  );
  const log = join(box.home, "gateway.log");
  const env = {
    ...box.env,
    PATH: `${dirname(NODE)}:/usr/bin:/bin`,
    OPENCLAW_NO_RESPAWN: "1",
    OPENCLAW_NO_AUTO_UPDATE: "1",
    OPENCLAW_DISABLE_BONJOUR: "1",
  };
  let child;
  let call;
  let serial = 100;

  async function start() {
    const output = openSync(log, "a");
    child = spawn(NODE, [OPENCLAW, "gateway"], {
      cwd: box.home,
      env,
      stdio: ["ignore", output, output],
    });
    closeSync(output);
    const tryToLogIn = () => {
      if (child.exitCode !== null)
        throw new Error(`the gateway ended:\n${readFileSync(log, "utf8").slice(-3000)}`);
      return logIn().catch(() => sleep(500));
    };
    call = await eventually(tryToLogIn, "the gateway to start", 240_000);
  }

  /** SIGTERM waits for active runs, hence the deadline. */
  async function stop() {
    if (child.exitCode !== null || child.signalCode) return;
    const deadline = setTimeout(() => child.kill("SIGKILL"), 5000);
    child.kill("SIGTERM");
    await once(child, "exit");
    clearTimeout(deadline);
  }

  async function send(message, channel, codeMode) {
    const user = ++serial;
    const key = channel ? `agent:main:telegram:direct:${user}` : `agent:main:test-${user}`;
    if (codeMode) await call("sessions.patch", { key, model: "mock/coder" });
    if (channel) telegram.say(user, message);
    else await call("chat.send", { sessionKey: key, message, idempotencyKey: randomUUID() });
    return key;
  }

  async function schedule(message) {
    const { id } = await call("cron.add", {
      name: `job-${++serial}`,
      schedule: { kind: "every", everyMs: 86_400_000 },
      sessionTarget: "isolated",
      wakeMode: "now",
      payload: { kind: "agentTurn", message },
      delivery: { mode: "none" },
    });
    await call("cron.run", { id, mode: "force" });
    return `agent:main:cron:${id}`;
  }

  /** Plays a script in a session of its own, until the run is over. `status` is `done`, or `killed` by an abort. */
  async function run(script, { channel = false, cron = false, codeMode = false } = {}) {
    const play = model.add(script);
    const key = await (cron ? schedule(play.prompt) : send(play.prompt, channel, codeMode));
    const history = (limit) => call("chat.history", { sessionKey: key, limit });
    // The gateway ends a run a moment before it records the status.
    const isOver = async () => {
      await sleep(500);
      const { hasActiveRun, status } = (await history(1)).sessionInfo;
      return !hasActiveRun && status !== "running";
    };
    try {
      await eventually(() => play.turns.length, "the run to start", 120_000);
      await eventually(isOver, "the run to end", 60_000);
    } catch (error) {
      await call("sessions.abort", { key, clearQueued: true });
      throw error;
    }
    const { sessionInfo, messages } = await history(1000);
    return {
      key,
      status: sessionInfo.status,
      endedAt: sessionInfo.endedAt,
      isFinished: play.isFinished,
      turns: play.turns.length,
      messages,
    };
  }

  await start();
  return {
    configFile,
    run,
    restart: () => stop().then(start),
    async close() {
      await stop();
      model.close();
      telegram.close();
    },
  };
}
