// The dashboard's server: who it answers, and what. test/e2e/dashboard*.test.mjs drive the page in a browser.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { chmodSync, existsSync, readdirSync, renameSync, statSync } from "node:fs";
import { request } from "node:http";
import { connect } from "node:net";
import { dirname } from "node:path";
import { after, before, test } from "node:test";
import {
  ago,
  append,
  entry,
  HOUR,
  logFile,
  playTwoTurns,
  startDashboard,
} from "../support/activity.mjs";
import { makeProject } from "../support/checkpoints.mjs";
import { eventually, makeHome } from "../support/home.mjs";
import { snapshot } from "../support/verdicts.mjs";

const ROUTES = ["/", "/session", "/changes"];
const home = makeHome();
let server;
let url;

before(async () => {
  home.write("../.guard/rules.json", {
    rules: [{ name: "mine", pattern: "mine", severity: "ask" }],
  });
  home.write("../.claude/settings.json", {});
  append(home, [
    entry("the oldest", {
      ts: ago(100 * HOUR),
      action: "asked",
      rule: "mine",
      project: "/home/dev/blog",
    }),
    "damaged\n",
    ...Array.from({ length: 2000 }, (_, index) => entry(`echo ${index}`)),
  ]);
  ({ server, url } = await startDashboard(home));
});
after(() => server.kill());

async function send(path, options) {
  const [reply] = await once(request(url, { path, agent: false, ...options }).end(), "response");
  return {
    status: reply.statusCode,
    headers: reply.headers,
    body: Buffer.concat(await reply.toArray()).toString(),
  };
}
const page = async (query = "") => (await send(`/${url.search}&${query}`)).body;
const commandsIn = (html) =>
  [...html.matchAll(/<code class="cut">(.*?)</g)].map(([, text]) => text);

/** The number of calls, once the whole log is counted. */
async function counted() {
  const html = await eventually(() => page().then((text) => text.includes(">Live<") && text));
  return Number(/<b>([\d,]+)</.exec(html)[1].replace(",", ""));
}

test("it listens on 127.0.0.1 alone", async () => {
  assert.equal(url.hostname, "127.0.0.1");
  await assert.rejects(
    once(
      connect({ port: url.port, host: "127.0.0.2", signal: AbortSignal.timeout(2000) }),
      "connect",
    ),
  );
});

test("each start has a long token of its own", async (t) => {
  const second = await startDashboard(home);
  t.after(() => second.server.kill());
  assert.match(url.searchParams.get("token"), /^[\w-]{32,}$/);
  assert.notEqual(second.url.search, url.search);
});

test("every route is refused without the token, and gives nothing away", async () => {
  for (const route of [...ROUTES, "/favicon.ico"]) {
    for (const query of ["", "?token=", url.search.slice(0, -1), `${url.search}x`, "?token=%zz"]) {
      const { status, body } = await send(route + query);
      assert.equal(status, 403, route + query);
      assert.match(body, /^[^\n]*guard dashboard[^\n]{0,40}$/);
    }
  }
});

test("every route checks the Host header, even with the token", async () => {
  const hosts = {
    "127.0.0.1": 200,
    localhost: 200,
    "example.com": 403,
    "localhost.example.com": 403,
  };
  for (const route of ROUTES) {
    for (const [name, expected] of Object.entries(hosts)) {
      const { status } = await send(route + url.search, {
        headers: { host: `${name}:${url.port}` },
      });
      assert.equal(status, expected, `${name}${route}`);
    }
  }
});

test("it is read-only, and serves no files", async () => {
  const earlier = snapshot(home.home);
  for (const route of ROUTES) {
    assert.equal((await send(route + url.search)).status, 200);
    for (const method of ["POST", "PUT", "DELETE", "OPTIONS"]) {
      assert.equal((await send(route + url.search, { method })).status, 405);
    }
  }
  for (const path of ["/rules.json", "/../.guard/activity.jsonl", "//", "/constructor"]) {
    assert.equal((await send(path + url.search)).status, 404, path);
  }
  assert.deepEqual(snapshot(home.home), earlier);
});

test("its policy allows the page's own script and style, requests to itself, and nothing else", async () => {
  const { headers, body } = await send(`/${url.search}`);
  const hashOf = (tag) => {
    const [, content] = new RegExp(`<${tag}>(.*?)</${tag}>`, "s").exec(body);
    return `'sha256-${createHash("sha256").update(content).digest("base64")}'`;
  };
  assert.deepEqual(headers["content-security-policy"].split("; ").sort(), [
    "base-uri 'none'",
    "connect-src 'self'",
    "default-src 'none'",
    "form-action 'self'",
    "frame-ancestors 'none'",
    `script-src ${hashOf("script")}`,
    `style-src ${hashOf("style")}`,
  ]);
  assert.doesNotMatch(body, /https?:\/\//);
  for (const route of ROUTES) {
    const reply = await send(route + url.search);
    const sent = [
      "cache-control",
      "referrer-policy",
      "x-content-type-options",
      "access-control-allow-origin",
    ];
    assert.deepEqual(
      sent.map((name) => reply.headers[name]),
      ["no-store", "no-referrer", "nosniff", undefined],
    );
  }
});

test("searches, filters and counts reach the whole log", async () => {
  for (const query of ["text=OLDEST", "project=/home/dev/blog", "action=asked"]) {
    assert.deepEqual(commandsIn(await page(query)), ["the oldest"], query);
  }
  assert.deepEqual(commandsIn(await page("limit=2")), ["echo 1999", "echo 1998"]);
  assert.match(await page("limit=3000"), /Skipped 1 damaged line/);
  assert.equal(await counted(), 2001);
  assert.match(await page(), />mine<.{0,60}user.{0,30}<code>1</);
});

test("reading a session and its diffs changes nothing, and leaves nothing behind", async (t) => {
  const place = makeProject();
  const { loss } = playTwoTurns(place);
  const started = await startDashboard(place);
  t.after(() => started.server.kill());
  const ask = async (route, query) =>
    (await fetch(`${started.url.origin}${route}${started.url.search}&${query}`)).text();
  const earlier = snapshot(place.home);
  assert.match(await ask("/session", "agent=claude&session=test"), /Turn 2/);
  assert.match(await ask("/changes", `id=${loss}&inline=1`), />-KEEP-ideas</);
  for (const id of ["", "unknown0", "../../.env"]) {
    assert.match(await ask("/changes", `id=${id}`), /no call or turn with this id/);
  }
  assert.deepEqual(snapshot(place.home), earlier);
  assert.deepEqual(readdirSync(place.env.TMPDIR), []);
});

test("its counts go on across a rotation of the log", async () => {
  const count = await counted();
  renameSync(logFile(home), `${logFile(home)}.1`);
  home.hook("ls");
  assert.equal(await counted(), count + 1);
});

test("a port that is taken is reported in one line", () => {
  const { status, stderr } = home.guard(["dashboard", "--port", url.port], { timeout: 15_000 });
  assert.match(stderr, /^guard: .*in use.*\n$/);
  assert.equal(status, 1);
});

test("it opens the browser through a private file, so that the token is on no command line", async (t) => {
  const desktop = makeHome();
  const script =
    '#!/bin/sh\nprintf %s "$*" >"$HOME/opening" && mv "$HOME/opening" "$HOME/opened"\n';
  const openers = ["xdg-open", "open"].map((name) => desktop.write(`bin/${name}`, script));
  for (const opener of openers) chmodSync(opener, 0o755);
  const env = {
    ...desktop.env,
    DISPLAY: ":99",
    PATH: `${dirname(openers[0])}:${desktop.env.PATH}`,
  };
  const started = await startDashboard(desktop, [], { env });
  t.after(() => started.server.kill());
  await eventually(() => existsSync(`${desktop.home}/opened`), "the browser");
  const file = desktop.read("../opened");
  assert.ok(desktop.read(file).includes(started.url.href));
  assert.equal(statSync(file).mode & 0o777, 0o600);
});
