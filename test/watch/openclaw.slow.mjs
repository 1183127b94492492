// The openclaw adapter against a small mock gateway. test/e2e/openclaw.test.mjs runs the real one.
import assert from "node:assert/strict";
import { createHash, createPublicKey, verify } from "node:crypto";
import { once } from "node:events";
import { statSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { frame, startRawServer, TEXT, upgrade } from "../support/frames.mjs";
import { eventually, makeHome } from "../support/home.mjs";
import { assertGuarded, assertNotGuarded, quietHome } from "../support/settings.mjs";
import { preloading, startWatch } from "../support/watchdog.mjs";

const MAIN = "agent:main:main";
const CRON = "agent:main:cron:nightly";
const CHALLENGE = { nonce: "a-nonce", ts: 1_700_000_000_000 };
const CONFIG = "../.openclaw/openclaw.json";

/** The history of a run that has just made the same call five times. */
function loopingRun(runId) {
  const startedAt = Date.now();
  const rows = [1, 2, 3, 4, 5].flatMap((round) => [
    {
      role: "assistant",
      stopReason: "toolUse",
      content: [
        { type: "toolCall", id: `${runId}-${round}`, name: "exec", arguments: { command: "ls" } },
      ],
    },
    { role: "toolResult", toolCallId: `${runId}-${round}`, content: [{ type: "text", text: "" }] },
  ]);
  const messages = rows.map((row, seq) => ({
    ...row,
    timestamp: startedAt,
    __openclaw: { runId, id: `${runId}.${seq}` },
  }));
  return { messages, sessionInfo: { hasActiveRun: true, startedAt }, inFlightRun: { runId } };
}

const refusal = (message, details) => Object.assign(new Error(message), { details });

async function startGateway(context) {
  const runs = new Map();
  const requests = [];
  const peers = [];
  const methods = {
    connect: () => ({ auth: { scopes: ["operator.admin"] } }),
    "sessions.list": () => ({
      sessions: [...runs].filter(([, run]) => run.inFlightRun).map(([key]) => ({ key })),
    }),
    "chat.history": ({ sessionKey }) =>
      runs.get(sessionKey) ?? { messages: [], sessionInfo: { hasActiveRun: false } },
    "sessions.abort": ({ key }) => {
      runs.get(key).sessionInfo.hasActiveRun = false;
      runs.get(key).inFlightRun = undefined;
    },
  };
  const send = (peer, message) => peer.socket.write(frame(TEXT, JSON.stringify(message)));
  const server = await startRawServer((peer) => {
    peers.push(peer);
    peer.socket.write(upgrade(peer.key));
    send(peer, { type: "event", event: "connect.challenge", payload: CHALLENGE });
    peer.onFrame = ({ opcode, payload }) => {
      if (opcode !== TEXT) return;
      const { id, method, params } = JSON.parse(payload);
      requests.push({ method, params });
      try {
        send(peer, { type: "res", id, ok: true, payload: methods[method]?.(params) ?? {} });
      } catch ({ message, details }) {
        send(peer, { type: "res", id, ok: false, error: { message, details } });
      }
    };
  });
  context.after(server.close);
  return {
    port: server.port,
    methods,
    peers,
    runs,
    paramsOf: (method) =>
      requests.filter((each) => each.method === method).map(({ params }) => params),
    startLoop(sessionKey, runId = sessionKey) {
      runs.set(sessionKey, loopingRun(runId));
      if (peers.length)
        send(peers.at(-1), { type: "event", event: "sessions.changed", payload: { sessionKey } });
    },
  };
}

/** A mock gateway, a home whose openclaw.json names it, and a way to start guard there. */
async function setUp(context) {
  const [box, gateway] = [makeHome(), await startGateway(context)];
  box.write(CONFIG, {
    gateway: { port: gateway.port, auth: { mode: "token", token: "local-token" } },
  });
  const findings = () =>
    box.log().map(({ session, rule, action }) => `${session} ${rule} ${action}`);
  let said = "";
  function watch(adapter, variables, rule = { type: "loop" }) {
    const config = {
      adapter: { type: "openclaw", intervalSec: 3600, ...adapter },
      rules: [{ ...rule, action: "abort" }],
    };
    const confined = preloading("confine.cjs", { CONFINED_PORT: gateway.port });
    const env = { ...box.env, ...variables, ...confined };
    const child = box.start(["watch", box.write("watch.json", config)], { env });
    context.after(() => child.kill() && once(child, "exit"));
    child.stderr.on("data", (text) => {
      said += text;
    });
  }
  const says = (pattern) =>
    eventually(() => pattern.test(said) && said).catch(() =>
      assert.fail(`guard never said ${pattern}:\n${said}`),
    );
  const login = async () => (await says(/openclaw: connected/)) && gateway.paramsOf("connect")[0];
  return { box, gateway, watch, says, login, findings };
}

describe("finding the local gateway and its secret", { concurrency: 3 }, () => {
  const cases = {
    "a token in openclaw.json": (port) => ({
      config: { gateway: { port, auth: { token: "found" } } },
    }),
    "a password": (port) => ({
      config: { gateway: { port, auth: { mode: "password", token: "old", password: "found" } } },
    }),
    JSON5: (port) => ({
      config: `// it's mine\n{ link: "https://example.com/a", /* port: 1 */ gateway: { port: ${port}, auth: { token: 'found', }, }, }`,
    }),
    "a variable that the config names": (port) => ({
      config: { gateway: { port, auth: { token: "${MINE}" } } },
      env: { MINE: "found" },
    }),
    "the environment": (port) => ({
      config: { gateway: { port: 1 } },
      env: { OPENCLAW_GATEWAY_PORT: port, OPENCLAW_GATEWAY_TOKEN: "found" },
    }),
    ".env": (port) => ({
      config: { gateway: { port } },
      dotEnv: 'A=b\nexport OPENCLAW_GATEWAY_TOKEN="found"\n',
    }),
  };
  for (const [name, make] of Object.entries(cases)) {
    test(`it reads ${name}`, async (context) => {
      const { box, gateway, watch, login } = await setUp(context);
      const { config, env, dotEnv = "" } = make(gateway.port);
      box.write(CONFIG, config);
      box.write("../.openclaw/.env", dotEnv);
      watch({}, env);
      assert.equal((await login()).auth.token, "found");
    });
  }

  for (const [variable, value] of Object.entries({
    OPENCLAW_STATE_DIR: "moved",
    OPENCLAW_CONFIG_PATH: "moved/openclaw.json",
  })) {
    test(`it follows ${variable}`, async (context) => {
      const { box, gateway, watch, login } = await setUp(context);
      box.write("moved/openclaw.json", {
        gateway: { port: gateway.port, auth: { token: "found" } },
      });
      watch({}, { [variable]: join(box.project, value) });
      assert.equal((await login()).auth.token, "found");
    });
  }
});

describe("where the local token goes", { concurrency: 3 }, () => {
  for (const host of ["127.0.0.1", "localhost", "[::1]"]) {
    test(`it is sent to ${host}`, async (context) => {
      const { gateway, watch, login } = await setUp(context);
      watch({ url: `ws://${host}:${gateway.port}` });
      assert.equal((await login()).auth.token, "local-token");
    });
  }

  for (const host of [
    "example.com",
    "192.0.2.1",
    "127.0.0.1.example.com",
    "localhost.example.com",
    "127.0.0.1@example.com",
  ]) {
    test(`it is not sent to ${host}`, async (context) => {
      const { gateway, watch, login } = await setUp(context);
      watch({ url: `ws://${host}:${gateway.port}` }, { OPENCLAW_GATEWAY_TOKEN: "local-token" });
      assert.doesNotMatch(JSON.stringify(await login()) + gateway.peers[0].request, /local-token/);
    });
  }

  test("a remote gateway gets the configured token, and a proof from the same device each time", async (context) => {
    const { box, gateway, watch, login } = await setUp(context);
    watch({ url: `ws://example.com:${gateway.port}`, token: "remote-token" });
    const { auth, device } = await login();
    assert.equal(auth.token, "remote-token");
    assert.equal(
      device.id,
      createHash("sha256").update(Buffer.from(device.publicKey, "base64url")).digest("hex"),
    );
    const signed = `v3|${device.id}|cli|cli|operator|operator.admin|${CHALLENGE.ts}|remote-token|a-nonce|${process.platform}|`;
    const key = createPublicKey({
      format: "jwk",
      key: { kty: "OKP", crv: "Ed25519", x: device.publicKey },
    });
    assert.ok(verify(null, Buffer.from(signed), key, Buffer.from(device.signature, "base64url")));
    assert.equal(statSync(join(box.home, ".guard/device.key")).mode & 0o777, 0o600);
    gateway.peers[0].socket.destroy();
    assert.equal((await eventually(() => gateway.paramsOf("connect")[1])).device.id, device.id);
  });
});

describe("a login that fails", { concurrency: 3 }, () => {
  const refusals = [
    [
      "a wrong token",
      refusal("unauthorized", { code: "AUTH_TOKEN_MISMATCH" }),
      /refused the login: unauthorized, AUTH_TOKEN_MISMATCH/,
    ],
    [
      "another protocol",
      refusal("protocol mismatch", { code: "PROTOCOL_MISMATCH" }),
      /refused the login: protocol mismatch/,
    ],
    [
      "a pairing request",
      refusal("pairing required", { code: "PAIRING_REQUIRED", requestId: "r-17" }),
      /PAIRING_REQUIRED, r-17/,
    ],
  ];
  for (const [name, error, cause] of refusals) {
    test(`${name} is named once, and guard gets in when it is put right`, async (context) => {
      const { gateway, watch, says } = await setUp(context);
      const accept = gateway.methods.connect;
      gateway.methods.connect = () => {
        if (gateway.peers.length > 2) return accept();
        throw error;
      };
      watch();
      const lines = (await says(/openclaw: connected/)).split("\n");
      assert.equal(lines.filter((line) => cause.test(line)).length, 1, lines.join("\n"));
      assert.doesNotMatch(lines.join(), /local-token/);
    });
  }

  test("a missing token is named, since the gateway's own message misleads", async (context) => {
    const { box, gateway, watch, says } = await setUp(context);
    box.write(CONFIG, { gateway: { port: gateway.port } });
    gateway.methods.connect = () => {
      throw refusal("device identity required", { code: "DEVICE_IDENTITY_REQUIRED" });
    };
    watch();
    await says(/No token was found; set "token"/);
  });

  test("a login without the admin scope does not count as connected", async (context) => {
    const { gateway, watch, says } = await setUp(context);
    gateway.methods.connect = () => ({ auth: { scopes: ["operator.read"] } });
    watch();
    assert.doesNotMatch(await says(/did not grant the scope operator\.admin/), /connected/);
    assert.deepEqual(gateway.paramsOf("sessions.list"), []);
  });
});

describe("sessions", { concurrency: 3 }, () => {
  for (const sessionKey of [undefined, "default"]) {
    test(`with ${sessionKey ? `the key "${sessionKey}"` : "no key"}, every active session is watched`, async (context) => {
      const { gateway, watch, findings } = await setUp(context);
      gateway.startLoop(MAIN);
      gateway.startLoop(CRON);
      watch({ sessionKey });
      await eventually(() => findings().length === 2);
      assert.deepEqual(findings().sort(), [`${CRON} loop aborted`, `${MAIN} loop aborted`]);
    });
  }

  test("with another key, only that session is watched", async (context) => {
    const { gateway, watch, findings, login } = await setUp(context);
    gateway.startLoop(MAIN);
    watch({ sessionKey: CRON });
    await login();
    gateway.startLoop(CRON);
    await eventually(() => findings().length);
    assert.deepEqual(findings(), [`${CRON} loop aborted`]);
    assert.deepEqual(
      gateway.paramsOf("sessions.abort").map(({ key }) => key),
      [CRON],
    );
  });

  test("a loop in a run that is over is not aborted", async (context) => {
    const { gateway, watch, findings, login } = await setUp(context);
    gateway.runs.set(MAIN, {
      ...loopingRun("old"),
      sessionInfo: { hasActiveRun: false },
      inFlightRun: undefined,
    });
    watch({ sessionKey: MAIN });
    await login();
    gateway.startLoop(MAIN, "new");
    await eventually(() => findings().length);
    assert.deepEqual(findings(), [`${MAIN} loop aborted`]);
    assert.equal(gateway.runs.get(MAIN).sessionInfo.hasActiveRun, false);
  });

  test("an abort ends that run's background commands, and no others", async (context) => {
    const { gateway, watch, findings } = await setUp(context);
    gateway.startLoop(MAIN);
    const own = {
      id: "own",
      kind: "exec",
      status: "running",
      sessionKey: MAIN,
      startedAt: Date.now(),
    };
    const others = [{ sessionKey: CRON }, { startedAt: Date.now() - 60_000 }];
    const finished = Array(100).fill({ status: "completed" });
    const tasks = [
      ...[...finished, ...others].map((change) => ({ ...own, id: "other", ...change })),
      own,
    ];
    gateway.methods["tasks.list"] = ({ status, limit = 100 }) => ({
      tasks: tasks.filter((task) => !status || status.includes(task.status)).slice(0, limit),
    });
    watch();
    await eventually(() => findings().length);
    assert.deepEqual(gateway.paramsOf("tasks.cancel"), [{ taskId: "own" }]);
  });

  test("an abort that the gateway refuses is reported, and tried again", async (context) => {
    const { gateway, watch, findings, says } = await setUp(context);
    const abort = gateway.methods["sessions.abort"];
    gateway.methods["sessions.abort"] = () => {
      gateway.methods["sessions.abort"] = abort;
      throw refusal("missing scope: operator.admin", { code: "MISSING_SCOPE" });
    };
    gateway.startLoop(MAIN);
    watch();
    await says(/abort failed.*missing scope: operator\.admin/);
    await eventually(() => findings().length === 2);
    assert.deepEqual(findings(), [`${MAIN} loop failed`, `${MAIN} loop aborted`]);
  });
});

describe("on the default config", () => {
  test("a loop is aborted at its fifth call", async (context) => {
    const { box, gateway, findings } = await setUp(context);
    gateway.startLoop(MAIN);
    const env = preloading("confine.cjs", { CONFINED_PORT: gateway.port });
    await startWatch(context, undefined, { home: box, env });
    await eventually(() => findings().length);
    assert.deepEqual(findings(), [`${MAIN} loop aborted`]);
  });
});

describe("what the gateway leaves open", { concurrency: 2 }, () => {
  test("the cost of a model that it has no price for is estimated, and marked so", async (context) => {
    const { box, gateway, watch } = await setUp(context);
    gateway.startLoop(MAIN);
    const usage = { input: 1e6, output: 1000, totalTokens: 1_001_000, cost: { total: 0 } };
    Object.assign(gateway.runs.get(MAIN).messages[0], { model: "of-next-year", usage });
    watch({}, {}, { type: "cost-limit", maxUsd: 1 });
    const { action, command } = await eventually(() => box.log()[0]);
    assert.match(`${action}: ${command}`, /^aborted: .*estimated/);
  });

  test("forbidden leaves a call alone that the hook has judged", async (context) => {
    const { box, gateway, watch, login, findings } = await setUp(context);
    watch({}, {}, { type: "forbidden" });
    await login();
    const call = { tool_name: "exec", tool_input: { command: "rm -rf /" } };
    const input = JSON.stringify(box.payload("", { ...call, tool_use_id: `${MAIN}-1` }));
    assert.equal(box.guard(["hook", "openclaw"], { input }).status, 2);
    for (const key of [MAIN, CRON]) {
      gateway.startLoop(key);
      gateway.runs.get(key).messages[0].content[0].arguments = call.tool_input;
    }
    await eventually(() => findings().length > 1);
    assert.deepEqual(findings().slice(1), [`${CRON} forbidden aborted`]);
  });
});

describe("stuck-tool", { concurrency: 3 }, () => {
  const WAITING = '{"status":"waiting"}';
  const BACKGROUNDED = "Command still running (session a, pid 1)";

  /** An active run of `[minutesAgo, tool, arguments, result]`. */
  function runOf(...calls) {
    const rows = calls.flatMap(([minutesAgo, name, args, text], index) => {
      const [id, timestamp] = [`call-${index}`, Date.now() - minutesAgo * 60_000];
      const content = [{ type: "toolCall", id, name, arguments: args }];
      return [
        { role: "assistant", stopReason: "toolUse", content, timestamp },
        {
          role: "toolResult",
          toolCallId: id,
          toolName: name,
          content: [{ type: "text", text }],
          timestamp,
        },
      ];
    });
    return {
      messages: rows.map((row, id) => ({ ...row, __openclaw: { id } })),
      sessionInfo: { hasActiveRun: true, startedAt: rows[0].timestamp },
      inFlightRun: { runId: "run" },
    };
  }

  test("a Code Mode cell that hung before guard started is found, for all the waits since", async (context) => {
    const { box, gateway, watch } = await setUp(context);
    gateway.runs.set(
      MAIN,
      runOf([11, "exec", { code: "await build()" }, WAITING], [1, "wait", {}, WAITING]),
    );
    watch({}, {}, { type: "stuck-tool" });
    assert.match((await eventually(() => box.log()[0])).command, /^no result after .*await build/);
  });

  test("a run that sleeps in the background between status checks is left alone", async (context) => {
    const { gateway, watch, findings } = await setUp(context);
    const poll = [0.1, "process", { action: "poll" }, "Process still running."];
    const check = [0.2, "exec", { command: "sleep 30; gh pr checks" }, BACKGROUNDED];
    gateway.runs.set(MAIN, runOf([11, "exec", { command: "git push" }, "done"], check, poll));
    gateway.runs.set(CRON, runOf([11, "exec", { command: "make" }, BACKGROUNDED], poll));
    watch({}, {}, { type: "stuck-tool" });
    await eventually(() => findings().length);
    assert.deepEqual(findings(), [`${CRON} stuck-tool aborted`]);
    assert.ok(gateway.runs.get(MAIN).inFlightRun);
  });
});

describe("a connection that breaks", { concurrency: 3 }, () => {
  const breaks = {
    "is dropped": [(socket) => socket.destroy(), /connection was lost|ECONNRESET/],
    "carries a broken frame": [(socket) => socket.write(frame(3)), /reserved bit or opcode/],
  };
  for (const [name, [breakIt, cause]] of Object.entries(breaks)) {
    test(`one that ${name} is reported and made anew, with its subscription`, async (context) => {
      const { gateway, watch, says, login, findings } = await setUp(context);
      watch();
      await login();
      breakIt(gateway.peers[0].socket);
      assert.match(await says(/keeps trying.*openclaw: connected/s), cause);
      assert.equal(gateway.paramsOf("sessions.subscribe").length, 2);
      gateway.startLoop(MAIN);
      assert.equal(await eventually(() => findings()[0]), `${MAIN} loop aborted`);
    });
  }

  test("messages that make no sense are skipped", async (context) => {
    const { gateway, watch, login, findings } = await setUp(context);
    watch();
    await login();
    for (const text of [
      "{",
      "null",
      "[]",
      '{"type":"res","id":"unknown"}',
      '{"type":"event","payload":7}',
    ])
      gateway.peers[0].socket.write(frame(TEXT, text));
    gateway.startLoop(MAIN);
    assert.equal(await eventually(() => findings()[0]), `${MAIN} loop aborted`);
    assert.equal(gateway.peers.length, 1);
  });

  test("a session that has been deleted does not keep an idle gateway from counting as connected", async (context) => {
    const { gateway, watch, says, login } = await setUp(context);
    gateway.methods["chat.history"] = () => {
      throw refusal("unknown agent id");
    };
    watch();
    await login();
    const event = { type: "event", event: "sessions.changed", payload: { sessionKey: CRON } };
    gateway.peers[0].socket.write(frame(TEXT, JSON.stringify(event)));
    await says(/unknown agent id.*openclaw: connected/s);
  });

  test("one session whose history cannot be read does not hide the others", async (context) => {
    const { gateway, watch, findings } = await setUp(context);
    const history = gateway.methods["chat.history"];
    gateway.methods["chat.history"] = (params) => {
      if (params.sessionKey === CRON) throw refusal("unknown agent id");
      return history(params);
    };
    gateway.startLoop(CRON);
    gateway.startLoop(MAIN);
    watch();
    assert.equal(
      await eventually(() => findings()[0], "the loop to be aborted"),
      `${MAIN} loop aborted`,
    );
  });
});

describe("the plugin", () => {
  /** A home in which guard init has run on these plugin settings. */
  function initWith(plugins) {
    const box = quietHome();
    box.write(CONFIG, { gateway: { mode: "local" }, plugins });
    assert.equal(box.guard(["init", "openclaw"]).status, 0);
    const settings = () => JSON.parse(box.read(CONFIG));
    const change = (more) => box.write(CONFIG, { ...settings(), ...more });
    return { box, settings, change };
  }

  test("init enables it by name, and makes no allowlist, which would shut other plugins out", () => {
    const { box, settings } = initWith();
    const paths = [join(box.home, ".guard/bin/openclaw")];
    assert.deepEqual(settings().plugins, {
      load: { paths },
      entries: { guard: { enabled: true } },
    });
  });

  test("init joins an allowlist, and uninstall leaves no trace in a file edited since", () => {
    const plugins = { allow: ["mine"], entries: { mine: { enabled: true } } };
    const { box, settings, change } = initWith(plugins);
    assert.deepEqual(settings().plugins.allow, ["mine", "guard"]);
    change({ gateway: { port: 1 } });
    assert.equal(box.guard(["uninstall"]).status, 0);
    assert.deepEqual(settings(), { gateway: { port: 1 }, plugins });
  });

  test("status reports each setting that keeps it from loading", () => {
    const { box, settings, change } = initWith();
    const { plugins } = settings();
    assertGuarded(box, "openclaw");
    const disarming = [
      { entries: {} },
      { entries: { guard: { enabled: false } } },
      { allow: ["mine"] },
      { deny: ["guard"] },
      { enabled: false },
    ];
    for (const setting of disarming) {
      change({ plugins: { ...plugins, ...setting } });
      assertNotGuarded(box, "openclaw", /openclaw\.json/);
    }
  });
});
