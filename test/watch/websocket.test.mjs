// The WebSocket client against raw bytes. The numbered groups follow those of the Autobahn test suite.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createRequire } from "node:module";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { openWebSocket } from "../support/client.mjs";
import {
  BINARY,
  CLOSE,
  CONTINUATION,
  closeBody,
  frame,
  fuzzFrameReader,
  PING,
  PONG,
  startRawServer,
  TEXT,
  upgrade,
} from "../support/frames.mjs";
import { eventually, GUARD, seeded } from "../support/home.mjs";

const { WebSockets, Basics } = createRequire(import.meta.url)(GUARD);
const { FrameReader } = WebSockets;
const { LIMIT } = Basics;

const MORE = { fin: false };
const hex = (text) => Buffer.from(text.replaceAll(" ", ""), "hex");
const pieces = (bytes, size) =>
  Array.from({ length: Math.ceil(bytes.length / size) }, (_, index) =>
    bytes.subarray(index * size, (index + 1) * size),
  );

/** A client, and the server's end of its connection, before the server has said anything. */
async function connect(context, { silenceMs, path = "" } = {}) {
  let onPeer;
  const arrived = new Promise((resolve) => {
    onPeer = resolve;
  });
  const server = await startRawServer(onPeer);
  const [messages, causes] = [[], []];
  const handlers = {
    message: (message) => messages.push(message),
    closed: (cause) => causes.push(cause.message),
    silenceMs,
  };
  const client = openWebSocket(`ws://127.0.0.1:${server.port}${path}`, handlers);
  context.after(() => {
    client.close();
    server.close();
  });
  const peer = await arrived;
  const ended = new Promise((resolve) => peer.socket.on("close", resolve));
  return { client, peer, messages, causes, ended, port: server.port };
}

async function open(context, options) {
  const connection = await connect(context, options);
  connection.peer.socket.write(upgrade(connection.peer.key));
  assert.equal(await connection.client.opened, true);
  return connection;
}

/** Sends the chunks and then a normal close. Returns all that the client made of them. */
async function exchange(context, chunks) {
  const { peer, messages, causes, ended } = await open(context);
  for (const chunk of chunks) {
    peer.socket.write(chunk);
    await sleep(1);
  }
  peer.socket.write(frame(CLOSE, closeBody(1000)));
  await ended;
  assert.equal(causes.length, 1);
  assert.equal(peer.frames.at(-1).opcode, CLOSE);
  const pongs = peer.frames.filter(({ opcode }) => opcode === PONG).map(({ payload }) => payload);
  return { messages, pongs, code: peer.frames.at(-1).payload.readUInt16BE(), cause: causes[0] };
}

function accepts(name, chunks, messages, pongs = []) {
  test(name, async (context) => {
    const { cause, ...result } = await exchange(context, chunks);
    assert.deepEqual(
      result,
      { messages, pongs: pongs.map((each) => Buffer.from(each)), code: 1000 },
      cause,
    );
  });
}

/** What comes before the mistake is delivered, and nothing after it. */
function refuses(name, frames, code, cause) {
  test(`${name} is refused with ${code}`, async (context) => {
    const result = await exchange(context, [
      Buffer.concat([frame(TEXT, "before"), ...frames, frame(PING), frame(TEXT, "after")]),
    ]);
    assert.deepEqual([result.messages, result.pongs, result.code], [["before"], [], code]);
    assert.match(result.cause, cause);
  });
}

describe("1. framing", () => {
  for (const size of [0, 125, 126, 127, 65_535, 65_536]) {
    const [text, bytes] = ["*".repeat(size), Buffer.alloc(size, 0xfe)];
    accepts(`text of ${size} bytes arrives`, [frame(TEXT, text)], [text]);
    accepts(`binary of ${size} bytes arrives`, [frame(BINARY, bytes)], [bytes]);
    const whole = frame(TEXT, text);
    accepts(
      `text of ${size} bytes arrives with its header byte by byte`,
      [...pieces(whole.subarray(0, 11), 1), ...pieces(whole.subarray(11), 9973)],
      [text],
    );
  }
  accepts(
    "frames that share a packet arrive in order",
    [Buffer.concat([..."abc"].map((each) => frame(TEXT, each)))],
    [..."abc"],
  );
});

describe("2. pings", () => {
  for (const payload of ["", "hello", hex("00 ff fe fd"), Buffer.alloc(125, 0xfe)]) {
    accepts(
      `a ping of ${payload.length} bytes is answered with the same bytes`,
      [frame(PING, payload)],
      [],
      [payload],
    );
  }
  accepts(
    "a ping that comes byte by byte is answered",
    pieces(frame(PING, "slow"), 1),
    [],
    ["slow"],
  );
  const ten = [..."0123456789"];
  accepts(
    "ten pings are answered in order",
    [Buffer.concat(ten.map((each) => frame(PING, each)))],
    [],
    ten,
  );
  accepts(
    "stray pongs are ignored",
    [frame(PONG), frame(PONG, "stray"), frame(PING, "real")],
    [],
    ["real"],
  );
  for (const [name, opcode] of Object.entries({ ping: PING, pong: PONG, close: CLOSE })) {
    refuses(`a ${name} of 126 bytes`, [frame(opcode, Buffer.alloc(126))], 1002, /control frame/);
  }
});

describe("3. reserved bits", () => {
  for (const [index, opcode] of [TEXT, TEXT, TEXT, TEXT, BINARY, PING, CLOSE].entries()) {
    refuses(
      `opcode ${opcode} with reserved bits ${index + 1}`,
      [frame(opcode, "", { reserved: index + 1 })],
      1002,
      /reserved/,
    );
  }
});

describe("4. opcodes", () => {
  for (const opcode of [3, 4, 5, 6, 7, 11, 12, 13, 14, 15])
    refuses(`opcode ${opcode}`, [frame(opcode, "x")], 1002, /opcode/);
});

describe("5. fragments", () => {
  const parts = [
    frame(TEXT, "one ", MORE),
    frame(CONTINUATION, "two ", MORE),
    frame(CONTINUATION, "three"),
  ];
  accepts("fragments are joined", parts, ["one two three"]);
  accepts("fragments are joined byte by byte", pieces(Buffer.concat(parts), 1), ["one two three"]);
  accepts(
    "binary fragments stay binary",
    [frame(BINARY, hex("ff"), MORE), frame(CONTINUATION, hex("fe"))],
    [hex("ff fe")],
  );
  accepts(
    "empty fragments add nothing",
    [frame(TEXT, "", MORE), frame(CONTINUATION, "x", MORE), frame(CONTINUATION)],
    ["x"],
  );
  accepts(
    "control frames may come between fragments",
    [parts[0], frame(PING, "a"), parts[1], frame(PONG), parts[2]],
    ["one two three"],
    ["a"],
  );
  accepts("a message cut off by a close is dropped", [parts[0]], []);
  refuses(
    "a fragmented ping",
    [frame(PING, "a", MORE), frame(CONTINUATION, "b")],
    1002,
    /control frame/,
  );
  refuses(
    "a fragmented pong",
    [frame(PONG, "a", MORE), frame(CONTINUATION, "b")],
    1002,
    /control frame/,
  );
  refuses("a stray last continuation", [parts[2]], 1002, /continuation/);
  refuses("a stray middle continuation", [parts[1]], 1002, /continuation/);
  refuses("a new message among fragments", [parts[0], frame(TEXT, "new")], 1002, /continuation/);
});

describe("6. UTF-8", () => {
  const valid = {
    "mixed scripts": "κόσμε-µ@ß-世界-🙂",
    "the first character of each length": "\0\u0080\u0800\u{10000}",
    "the last character of each length": "\u007f\u07ff\uffff\u{10ffff}",
    "the neighbours of the surrogates": "\ud7ff\ue000",
    "noncharacters and the replacement character": "\ufffe\ufffd\u{1fffe}",
    "a leading byte-order mark": "\ufeffx",
  };
  for (const [name, text] of Object.entries(valid)) {
    const fragments = pieces(Buffer.from(text), 1).map((byte, index) =>
      frame(index ? CONTINUATION : TEXT, byte, MORE),
    );
    accepts(
      `text with ${name} arrives, whole and at one byte a frame`,
      [frame(TEXT, text), Buffer.concat(fragments), frame(CONTINUATION)],
      [text, text],
    );
  }
  const invalid = {
    "a lone continuation byte": "80",
    "a lone start byte": "c2 20",
    "a cut-off character": "61 e2 82",
    "an overlong slash of 2 bytes": "c0 af",
    "an overlong slash of 3 bytes": "e0 80 af",
    "an overlong slash of 4 bytes": "f0 80 80 af",
    "an overlong zero": "c0 80",
    "a lone surrogate": "ed a0 80",
    "a surrogate pair": "ed a0 bd ed b8 80",
    "a character past U+10FFFF": "f4 90 80 80",
    "a sequence of 5 bytes": "f8 88 80 80 80",
    "an impossible byte": "fe ff",
  };
  for (const [name, bytes] of Object.entries(invalid))
    refuses(name, [frame(TEXT, hex(bytes))], 1007, /UTF-8/);
  refuses(
    "invalid text across fragments",
    [frame(TEXT, hex("f4"), MORE), frame(CONTINUATION, hex("90 80 80"))],
    1007,
    /UTF-8/,
  );
});

describe("7. closing", () => {
  for (const code of [
    1000, 1001, 1002, 1003, 1007, 1008, 1009, 1010, 1011, 1012, 1013, 3000, 3999, 4000, 4999,
  ]) {
    test(`a close with ${code} is answered, and its reason reported`, async (context) => {
      const result = await exchange(context, [frame(CLOSE, closeBody(code, "adiós"))]);
      assert.equal(result.code, code);
      assert.match(result.cause, new RegExp(`peer closed .*${code} adiós`));
    });
  }
  accepts("a close with no body is answered", [frame(CLOSE)], []);
  accepts(
    "a close with the longest reason is answered",
    [frame(CLOSE, closeBody(1000, "*".repeat(123)))],
    [],
  );
  accepts(
    "what follows a close is ignored",
    [Buffer.concat([frame(CLOSE), frame(PING), frame(TEXT, "late"), frame(3)])],
    [],
  );
  for (const code of [0, 999, 1004, 1005, 1006, 1015, 1016, 1100, 2000, 2999, 5000, 65_535]) {
    refuses(`the close code ${code}`, [frame(CLOSE, closeBody(code))], 1002, /close code/);
  }
  refuses("a close body of one byte", [frame(CLOSE, "a")], 1002, /close code/);
  refuses(
    "a close reason that is not UTF-8",
    [frame(CLOSE, closeBody(1000, hex("ed a0 80")))],
    1007,
    /UTF-8/,
  );

  test("the client closes once, with 1000, and sends nothing after it", async (context) => {
    const { client, peer, causes, ended } = await open(context);
    client.close();
    client.close();
    client.send("late");
    await ended;
    assert.deepEqual(
      peer.frames.map(({ opcode, payload }) => [opcode, payload]),
      [[CLOSE, closeBody(1000)]],
    );
    assert.equal(causes.length, 1);
  });

  test("a connection lost mid-frame is reported, and the half frame dropped", async (context) => {
    const { peer, messages, causes } = await open(context);
    peer.socket.end(frame(TEXT, "half", { length: 8 }));
    assert.match(await eventually(() => causes[0]), /lost/);
    assert.deepEqual(messages, []);
  });
});

describe("9. size", () => {
  const read = (reader, chunk) => [...reader.read(chunk)];
  const large = Buffer.alloc(2_000_000, "large");
  accepts("a message of 2 MB arrives", [frame(BINARY, large)], [large]);
  for (const length of [LIMIT.messageBytes + 1, 2n ** 32n, 2n ** 53n + 1n, 2n ** 64n - 1n]) {
    refuses(`a declared length of ${length}`, [frame(BINARY, "", { length })], 1009, /larger than/);
  }
  refuses(
    "a message whose fragments add up to too much",
    [
      frame(BINARY, large, MORE),
      frame(CONTINUATION, "", { length: LIMIT.messageBytes - large.length + 1 }),
    ],
    1009,
    /larger than/,
  );

  test("a message of exactly the cap is read", () => {
    const reader = new FrameReader();
    const frames = pieces(frame(BINARY, Buffer.alloc(LIMIT.messageBytes)), 65_536).flatMap(
      (chunk) => read(reader, chunk),
    );
    assert.deepEqual(
      frames.map(({ payload }) => payload.length),
      [LIMIT.messageBytes],
    );
  });

  test("endless empty fragments are refused", () => {
    const reader = new FrameReader();
    const thousand = Buffer.concat(Array(1000).fill(frame(CONTINUATION, "", MORE)));
    read(reader, frame(TEXT, "", MORE));
    const flood = () => {
      for (let round = 0; round < 2000; round++) read(reader, thousand);
    };
    assert.throws(flood, { closeCode: 1009 });
  });
});

describe("10. sending", () => {
  test("a message that came in many fragments is echoed whole", async (context) => {
    const { client, peer, messages } = await open(context);
    const text = "*".repeat(65_536);
    for (const [index, part] of pieces(Buffer.from(text), 1300).entries())
      peer.socket.write(frame(index ? CONTINUATION : TEXT, part, MORE));
    peer.socket.write(frame(CONTINUATION));
    client.send(await eventually(() => messages[0]));
    assert.equal(String((await eventually(() => peer.frames[0])).payload), text);
  });

  test("each frame is masked with a new key, and has the shortest length field", async (context) => {
    const { client, peer } = await open(context);
    const sent = [0, 125, 126, 65_535, 65_536].map((size) => Buffer.alloc(size, "é"));
    for (const message of [...sent, "é"]) client.send(message);
    await eventually(() => peer.frames.length === 6);
    assert.deepEqual(
      peer.frames.map(({ payload }) => payload),
      [...sent, Buffer.from("é")],
    );
    assert.deepEqual(
      peer.frames.map(({ opcode }) => opcode),
      [...sent.map(() => BINARY), TEXT],
    );
    assert.deepEqual(
      peer.frames.map(({ short }) => short),
      [0, 125, 126, 126, 127, 2],
    );
    assert.ok(peer.frames.every(({ masked, fin, reserved }) => masked && fin && !reserved));
    assert.equal(new Set(peer.frames.map(({ mask }) => mask.toString("hex"))).size, 6);
  });
});

describe("the handshake", () => {
  test("the request has the path, a fresh key, and no extension or origin", async (context) => {
    const [{ peer, port }, other] = [
      await connect(context, { path: "/a b?c=d" }),
      await connect(context),
    ];
    const [first, ...headers] = peer.request.trim().split("\r\n");
    assert.equal(first, "GET /a%20b?c=d HTTP/1.1");
    assert.deepEqual(headers.sort(), [
      "Connection: Upgrade",
      `Host: 127.0.0.1:${port}`,
      `Sec-WebSocket-Key: ${peer.key}`,
      "Sec-WebSocket-Version: 13",
      "Upgrade: websocket",
    ]);
    assert.equal(Buffer.from(peer.key, "base64").length, 16);
    assert.notEqual(peer.key, other.peer.key);
  });

  const first = frame(TEXT, "first");
  const good = {
    "a frame in the same packet as the reply": (key) => [Buffer.concat([upgrade(key), first])],
    "a reply that comes in pieces": (key) => pieces(Buffer.concat([upgrade(key), first]), 3),
    "a reply in other capitals": (key) => [
      upgrade(key, {
        Upgrade: "WebSocket",
        Connection: undefined,
        connection: "keep-alive, upgrade",
      }),
      first,
    ],
  };
  for (const [name, chunksFor] of Object.entries(good)) {
    test(`${name} is read`, async (context) => {
      const { peer, messages, causes } = await connect(context);
      for (const chunk of chunksFor(peer.key)) await sleep(1, peer.socket.write(chunk));
      assert.equal(await eventually(() => messages[0] ?? causes[0]), "first");
    });
  }

  const bad = [
    ["a wrong Sec-WebSocket-Accept", () => upgrade("another key"), /Sec-WebSocket-Accept/],
    [
      "no Sec-WebSocket-Accept",
      (key) => upgrade(key, { "Sec-WebSocket-Accept": undefined }),
      /Sec-WebSocket-Accept/,
    ],
    ["an upgrade to something else", (key) => upgrade(key, { Upgrade: "h2c" }), /Upgrade/],
    ["no Connection header", (key) => upgrade(key, { Connection: undefined }), /Connection/],
    [
      "an extension",
      (key) => upgrade(key, { "Sec-WebSocket-Extensions": "permessage-deflate" }),
      /not offered/,
    ],
    ["a subprotocol", (key) => upgrade(key, { "Sec-WebSocket-Protocol": "chat" }), /not offered/],
    [
      "status 200",
      (key) => String(upgrade(key)).replace("101 Switching Protocols", "200 OK"),
      /200 OK/,
    ],
    ["status 401", () => "HTTP/1.1 401 Unauthorized\r\n\r\n", /401 Unauthorized/],
    ["a redirect", () => "HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\n\r\n", /302 Found/],
    ["endless headers", () => `HTTP/1.1 101 OK\r\n${"Name: value\r\n".repeat(5000)}`, /too long/],
  ];
  for (const [name, replyFor, cause] of bad) {
    test(`a reply with ${name} is refused`, async (context) => {
      const { client, peer, messages, causes, ended } = await connect(context);
      peer.socket.write(Buffer.concat([Buffer.from(replyFor(peer.key)), first]));
      assert.equal(await client.opened, false);
      await ended;
      assert.match(causes.join(), cause);
      assert.deepEqual([causes.length, messages, peer.frames], [1, [], []]);
    });
  }
});

describe("a peer that misbehaves", () => {
  refuses("a masked frame", [frame(TEXT, "masked", { masked: true })], 1002, /masked/);

  test("one that never answers the handshake is given up", async (context) => {
    const { client, causes } = await connect(context, { silenceMs: 400 });
    assert.equal(await client.opened, false);
    assert.match(causes[0], /silent/);
  });

  test("one that goes silent is pinged, then given up", async (context) => {
    const { peer, causes, ended } = await open(context, { silenceMs: 400 });
    await ended;
    assert.deepEqual(
      peer.frames.map(({ opcode }) => opcode),
      [PING],
    );
    assert.match(causes[0], /silent/);
  });

  test("one that only answers pings is kept", async (context) => {
    const { peer, causes } = await open(context, { silenceMs: 400 });
    peer.onFrame = ({ payload }) => peer.socket.write(frame(PONG, payload));
    await eventually(() => peer.frames.length >= 3 || causes.length);
    assert.deepEqual(causes, []);
  });

  test("one that hangs up during the handshake is reported", async (context) => {
    const { client, peer, causes } = await connect(context);
    await once(peer.socket.end("HTTP/1.1 101"), "close");
    assert.equal(await client.opened, false);
    assert.match(causes[0], /lost|hang up/);
  });
});

test("the frame reader agrees with a reference on 3,000 random streams, however they are split", () => {
  const codes = new Set(Array.from({ length: 3000 }, (_, seed) => fuzzFrameReader(seeded(seed))));
  assert.deepEqual([...codes].sort(), [1002, 1009, undefined]);
});
