// The http adapter, against real servers.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { pipeline, Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { describe, test } from "node:test";
import { eventually } from "../support/home.mjs";
import {
  answered,
  cycle,
  MINUTE,
  pending,
  running,
  startWatch,
  times,
} from "../support/watchdog.mjs";

const LOOP = { type: "loop", action: "abort" };
const json = (value) => (response) => response.end(JSON.stringify(value));
const status = (code, headers) => (response) => response.writeHead(code, headers).end();

/** An agent's server and a watchdog on it. `agent.get` and `agent.post` answer, and a test may replace them. */
async function startAgent(t, rules, get, adapter) {
  const agent = { get, post: status(204), requests: [] };
  const server = createServer(async (request, response) => {
    const { method, url, headers } = request;
    agent.requests.push({ method, url, headers, body: await text(request) });
    agent[method.toLowerCase()](response);
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  agent.close = () => server.close().closeAllConnections();
  t.after(agent.close);
  agent.posts = () => agent.requests.filter((request) => request.method === "POST");
  /** Resolves once the rules have seen this reply. */
  agent.show = (value) => {
    const count = agent.requests.length + 2;
    agent.get = json(value);
    return eventually(() => agent.requests.length >= count, "two more polls");
  };
  const base = `http://127.0.0.1:${server.address().port}`;
  const urls = { url: `${base}/state`, abortUrl: `${base}/abort/{sessionKey}` };
  const config = { adapter: { type: "http", ...urls, intervalSec: 0.05, ...adapter }, rules };
  return [agent, await startWatch(t, config, { ready: /guard: http: / })];
}

describe("the http adapter", { concurrency: 4 }, () => {
  test("it polls a list of states with its headers, and aborts the offending one by POST", async (t) => {
    const states = [running("healthy", cycle(5, 1)), running("a/b c", cycle(1, 5))];
    const [agent, watch] = await startAgent(t, [LOOP], json(states), {
      headers: { authorization: "Bearer abc" },
    });
    await watch.finding({ action: "aborted" });
    const reason = "loop: the same call 5 times in a row: exec cat part-0";
    const posts = agent
      .posts()
      .map(({ url, headers, body }) => [url, headers["content-type"], JSON.parse(body)]);
    assert.deepEqual(posts, [
      ["/abort/a%2Fb%20c", "application/json", { sessionKey: "a/b c", runId: "first", reason }],
    ]);
    assert.ok(agent.requests.every(({ headers }) => headers.authorization === "Bearer abc"));
  });

  test("a field map reads JSON of another shape", async (t) => {
    const fields = {
      sessions: "data.jobs",
      sessionKey: "job",
      isRunning: "state",
      messages: "history",
      timestamp: "at",
      toolCalls: "tool_calls",
      toolCallId: "tool_call_id",
      name: "function.name",
      arguments: "function.arguments",
      totalTokens: "usage.total_tokens",
    };
    const call = { id: "c1", function: { name: "shell", arguments: '{"command":"make"}' } };
    const at = Math.floor(Date.now() / 1000) - 11 * 60;
    const asked = { role: "assistant", at, tool_calls: [call], usage: { total_tokens: 190_000 } };
    const jobs = [
      { job: 1, state: "working", history: [asked] },
      { job: 2, state: "working", history: [asked, { role: "tool", at, tool_call_id: "c1" }] },
      { job: 3, state: "done", history: [asked] },
    ];
    const rules = [{ type: "stuck-tool" }, { type: "context-limit" }];
    const [agent, watch] = await startAgent(t, rules, json({ data: { jobs } }), {
      fields,
      runningValues: "working",
    });
    await agent.show({ data: { jobs } });
    const found = watch.findings().map(({ session, rule }) => `${session} ${rule}`);
    assert.deepEqual(found.sort(), ["1 context-limit", "1 stuck-tool", "2 context-limit"]);
    assert.match(watch.findings({ rule: "stuck-tool" })[0].command, /shell make$/);
  });

  const untimed = (...messages) => ({
    isRunning: true,
    messages: messages.flat().map(({ timestamp, ...rest }) => rest),
  });

  test("a call that carries no time is timed from when it was first seen", async (t) => {
    const [, watch] = await startAgent(
      t,
      [{ type: "stuck-tool", timeoutMin: 0.005 }],
      json(untimed(pending("make"))),
    );
    await watch.finding({ rule: "stuck-tool" });
  });

  test("messages that carry no time and were there at the start are history", async (t) => {
    const history = answered("reboot old");
    const [agent, watch] = await startAgent(
      t,
      [{ type: "forbidden", patterns: ["reboot"] }],
      json(untimed(history)),
    );
    await agent.show(untimed(history, answered("reboot new")));
    assert.deepEqual(
      watch.findings().map((finding) => finding.command),
      ["/reboot/ matches: exec reboot new"],
    );
  });

  const flood = (response) =>
    pipeline(Readable.from(times(40, () => Buffer.alloc(1 << 20, " "))), response, () => {});
  for (const [fault, answer, expected, adapter] of [
    ["no answer", () => {}, /the request timed out/, { timeoutSec: 1 }],
    [
      "a body that never ends",
      (response) => response.write("{"),
      /timed out|timeout/,
      { timeoutSec: 1 },
    ],
    ["a reply of 40 MB", flood, /the reply is larger than 32 MB/],
    ["an error status", status(503), /the server answered 503/],
    ["a redirect", status(302, { location: "/elsewhere" }), /redirect/],
    ["a page that is not JSON", (response) => response.end("<html>"), /the reply: it is not JSON/],
    ["JSON of the wrong shape", json({ history: [] }), /the reply has no list at "messages"/],
  ]) {
    test(`${fault} is named, and guard recovers`, async (t) => {
      const [agent, watch] = await startAgent(t, [{ type: "loop" }], answer, adapter);
      await watch.says(expected);
      agent.get = json(running("a", cycle(1, 5)));
      await watch.finding({ rule: "loop" });
      assert.ok(agent.requests.every(({ url }) => url === "/state"));
    });
  }

  test("an agent that stops answering mid-run is a finding, and an idle one is not", async (t) => {
    const states = [
      running("idle", cycle(2, 1), { isRunning: false }),
      running("busy", cycle(2, 1)),
    ];
    const [agent, watch] = await startAgent(t, [LOOP], json(states));
    agent.close();
    assert.match(
      (await watch.finding({ rule: "unresponsive" })).command,
      /it stopped answering mid-run/,
    );
    assert.deepEqual(
      watch.findings().map((finding) => finding.session),
      ["busy"],
    );
  });

  test("a call that froze the server is still aborted at its deadline", async (t) => {
    const state = running("a", [pending("make", { timestamp: Date.now() - 10 * MINUTE + 2000 })]);
    let polls = 0;
    const answerOnce = (response) => (polls++ ? status(503) : json(state))(response);
    const [, watch] = await startAgent(t, [{ type: "stuck-tool", action: "abort" }], answerOnce);
    await watch.finding({ rule: "stuck-tool", action: "aborted" });
  });

  for (const [fault, post, expected] of [
    ["is refused", status(403), /the server answered 403/],
    ["gets no answer", () => {}, /the request timed out/],
  ]) {
    test(`an abort that ${fault} is reported and sent again`, async (t) => {
      const [agent, watch] = await startAgent(t, [LOOP], json([]), { timeoutSec: 1 });
      Object.assign(agent, { post, get: json(running("a", cycle(1, 5))) });
      assert.match((await watch.finding({ action: "failed" })).command, expected);
      agent.post = status(204);
      await watch.finding({ action: "aborted" });
    });
  }

  test("without abortUrl the abort fails, and says why", async (t) => {
    const [, watch] = await startAgent(t, [LOOP], json(running("a", cycle(1, 5))), {
      abortUrl: undefined,
    });
    assert.match((await watch.finding({ action: "failed" })).command, /has no "abortUrl"/);
  });
});
