// guard's WebSocket client against a real `ws` server, in the clear and over TLS.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import http from "node:http";
import https from "node:https";
import { join } from "node:path";
import { describe, test } from "node:test";
import tls from "node:tls";
import { WebSocketServer } from "ws";
import { openWebSocket } from "../support/client.mjs";
import { eventually, makeHome } from "../support/home.mjs";

const box = makeHome();

function makeCertificate(name, names) {
  const [key, file] = ["key", "crt"].map((extension) => join(box.project, `${name}.${extension}`));
  const kind = [
    "-newkey",
    "ec",
    "-pkeyopt",
    "ec_paramgen_curve:prime256v1",
    "-nodes",
    "-days",
    "1",
  ];
  const subject = ["-subj", `/CN=${name}`, "-addext", `subjectAltName=${names}`];
  execFileSync("openssl", ["req", "-x509", ...kind, ...subject, "-keyout", key, "-out", file], {
    stdio: "pipe",
  });
  return { file, key: box.read(key), cert: box.read(file) };
}

const LOCAL = makeCertificate("local", "DNS:localhost,IP:127.0.0.1");
const ELSEWHERE = makeCertificate("elsewhere", "DNS:example.com");

async function startServer(context, certificate, onSocket) {
  const server = certificate ? https.createServer(certificate) : http.createServer();
  const sockets = new WebSocketServer({ server, perMessageDeflate: true }).on(
    "connection",
    onSocket,
  );
  await once(server.listen(0, "127.0.0.1"), "listening");
  context.after(() => {
    for (const socket of sockets.clients) socket.terminate();
    server.close();
  });
  return server.address().port;
}

/** Node reads NODE_EXTRA_CA_CERTS only at its start, so in this process the test certificate is trusted by a wrapper. */
async function connect(context, certificate, onSocket) {
  const { connect: connectTls } = tls;
  context.mock.method(tls, "connect", (options) => connectTls({ ...options, ca: LOCAL.cert }));
  const url = `${certificate ? "wss" : "ws"}://127.0.0.1:${await startServer(context, certificate, onSocket)}`;
  const [messages, causes] = [[], []];
  const client = openWebSocket(url, {
    message: (each) => messages.push(each),
    closed: (each) => causes.push(each.message),
  });
  context.after(() => client.close());
  assert.equal(await client.opened, true, causes[0]);
  return { client, messages, causes };
}

for (const [scheme, certificate] of Object.entries({ "ws://": undefined, "wss://": LOCAL })) {
  describe(scheme, () => {
    test("messages of 0 B to 2 MB come back in fragments, and the pings between them are answered", async (context) => {
      const pongs = [];
      const { client, messages } = await connect(context, certificate, (socket) => {
        socket.on("pong", (payload) => pongs.push(String(payload)));
        socket.on("message", (data, binary) => {
          socket.send(data.subarray(0, data.length >> 1), { binary, fin: false });
          socket.ping("between");
          socket.send(data.subarray(data.length >> 1), { binary });
        });
      });
      const sizes = [0, 1, 125, 126, 65_535, 65_536, 2_000_000];
      const sent = ["🙂", ...sizes.flatMap((size) => ["x".repeat(size), Buffer.alloc(size, 0xfe)])];
      for (const [index, message] of sent.entries()) {
        client.send(message);
        await eventually(() => pongs.length > index && messages.length > index, `echo ${index}`);
      }
      assert.deepEqual(messages, sent);
      assert.deepEqual(
        pongs,
        sent.map(() => "between"),
      );
    });

    test("the client's close is clean for the server", async (context) => {
      const codes = [];
      const { client } = await connect(context, certificate, (socket) =>
        socket.on("close", (code) => codes.push(code)),
      );
      client.close();
      assert.equal(await eventually(() => codes[0]), 1000);
    });

    test("the server's close is answered, and its reason reported", async (context) => {
      const codes = [];
      const { causes } = await connect(context, certificate, (socket) => {
        socket.on("close", (code) => codes.push(code)).close(1012, "service restart");
      });
      assert.equal(await eventually(() => codes[0]), 1012);
      assert.match(causes[0], /1012 service restart/);
    });
  });
}

describe("guard watch with a wss:// address", () => {
  /** Returns the first thing to happen: a login that reaches the server, or a complaint from guard. */
  async function watch(context, certificate, trusted, host = "localhost") {
    let login;
    let said = "";
    const port = await startServer(context, certificate, (socket, request) => {
      socket.send(
        JSON.stringify({
          type: "event",
          event: "connect.challenge",
          payload: { nonce: "n", ts: 1 },
        }),
      );
      socket.on("message", (data) => {
        login = {
          token: JSON.parse(data).params.auth.token,
          servername: request.socket.servername,
        };
      });
    });
    const config = {
      adapter: { type: "openclaw", url: `wss://${host}:${port}`, token: "made-up" },
      rules: [{ type: "loop" }],
    };
    const child = box.start(["watch", box.write("watch.json", config)], {
      env: { ...box.env, NODE_EXTRA_CA_CERTS: trusted?.file },
    });
    context.after(() => child.kill());
    child.stderr.on("data", (text) => {
      said += text;
    });
    return eventually(
      () => login ?? /openclaw: (.*)keeps trying/.exec(said)?.[1],
      "a login or a complaint",
    );
  }

  test("it logs in to a server whose certificate is trusted, and names the host", async (context) => {
    assert.deepEqual(await watch(context, LOCAL, LOCAL), {
      token: "made-up",
      servername: "localhost",
    });
  });

  test("it sends no server name for an IP address", async (context) => {
    assert.deepEqual(await watch(context, LOCAL, LOCAL, "127.0.0.1"), {
      token: "made-up",
      servername: false,
    });
  });

  test("it sends nothing to a server whose certificate is not trusted", async (context) => {
    assert.match(await watch(context, LOCAL), /self.signed/i);
  });

  test("it sends nothing to a server whose certificate is for another name", async (context) => {
    assert.match(await watch(context, ELSEWHERE, ELSEWHERE), /does not match|ALTNAME/);
  });
});
