// WebSocket frames as a server writes them, and a fuzzer that compares guard's FrameReader with a plain reference.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { createRequire } from "node:module";
import { createServer } from "node:net";
import { GUARD } from "./home.mjs";

const { WebSockets, Basics } = createRequire(import.meta.url)(GUARD);
const { FrameReader } = WebSockets;
const { LIMIT } = Basics;

export const [CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG] = [0, 1, 2, 8, 9, 10];

function headerSize(length) {
  if (length > 0xffff) return 10;
  return length > 125 ? 4 : 2;
}

/** `length` is what the header declares, which need not be the truth. */
export function frame(
  opcode,
  content = "",
  { fin = true, reserved = 0, masked = false, length } = {},
) {
  const payload = Buffer.from(content);
  const declared = BigInt(length ?? payload.length);
  const header = Buffer.alloc(headerSize(declared));
  header[0] = (fin ? 0x80 : 0) | (reserved << 4) | opcode;
  header[1] = (masked ? 0x80 : 0) | ({ 10: 127, 4: 126 }[header.length] ?? Number(declared));
  if (header.length === 10) header.writeBigUInt64BE(declared, 2);
  if (header.length === 4) header.writeUInt16BE(Number(declared), 2);
  return Buffer.concat([header, Buffer.alloc(masked ? 4 : 0), payload]);
}

export const closeBody = (code, reason = "") =>
  Buffer.concat([Buffer.from([code >> 8, code & 255]), Buffer.from(reason)]);

/** The first frame's header. `start` and `end` bound its payload; they are missing while the header is cut off. */
function headerOf(bytes) {
  const short = bytes[1] & 127;
  const header = {
    fin: bytes[0] > 127,
    reserved: (bytes[0] >> 4) & 7,
    opcode: bytes[0] & 15,
    masked: bytes[1] > 127,
    short,
  };
  const start = ({ 126: 4, 127: 10 }[short] ?? 2) + (header.masked ? 4 : 0);
  if (bytes.length < start) return header;
  let length = short;
  if (short === 126) length = bytes.readUInt16BE(2);
  if (short === 127) length = Number(bytes.readBigUInt64BE(2));
  return { ...header, start, end: start + length };
}

/** The handshake reply for a key. `changes` replaces headers, or drops those given as undefined. */
export function upgrade(key, changes = {}) {
  const accept = createHash("sha1")
    .update(`${key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`)
    .digest("base64");
  const headers = {
    Upgrade: "websocket",
    Connection: "Upgrade",
    "Sec-WebSocket-Accept": accept,
    ...changes,
  };
  const lines = Object.entries(headers).flatMap(([name, value]) =>
    value ? `${name}: ${value}\r\n` : [],
  );
  return Buffer.from(`HTTP/1.1 101 Switching Protocols\r\n${lines.join("")}\r\n`);
}

/**
 * A TCP server that leaves the answering to the test. `onPeer` gets `{ socket, request, key, frames, onFrame }` once a
 * client has sent its handshake. What that client sends next is unmasked into `frames`, and passed to `onFrame`.
 */
export async function startRawServer(onPeer, host = "127.0.0.1") {
  const sockets = new Set();
  const server = createServer((socket) => {
    sockets.add(socket.setNoDelay().on("error", () => {}));
    socket.once("data", (head) => {
      const request = String(head);
      const peer = {
        socket,
        request,
        key: /^Sec-WebSocket-Key: (.*)/im.exec(request)?.[1],
        frames: [],
      };
      let bytes = Buffer.alloc(0);
      socket.on("data", (chunk) => {
        bytes = Buffer.concat([bytes, chunk]);
        for (let header = headerOf(bytes); header.end <= bytes.length; header = headerOf(bytes)) {
          const mask = bytes.subarray(header.start - 4, header.start);
          const payload = bytes
            .subarray(header.start, header.end)
            .map((byte, index) => byte ^ mask[index % 4]);
          bytes = bytes.subarray(header.end);
          peer.frames.push({ ...header, mask, payload });
          peer.onFrame?.(peer.frames.at(-1));
        }
      });
      onPeer(peer);
    });
  });
  await once(server.listen(0, host), "listening");
  return {
    port: server.address().port,
    close() {
      server.close();
      for (const socket of sockets) socket.destroy();
    },
  };
}

const isControl = (opcode) => [CLOSE, PING, PONG].includes(opcode);

/** The close code that a header calls for, after these fragments of an unfinished message. */
function mistakeIn({ fin, reserved, opcode, masked, short, start, end }, fragments) {
  const isExpected = fragments ? opcode === CONTINUATION : opcode === TEXT || opcode === BINARY;
  const isAllowed = isControl(opcode) ? fin && short <= 125 : isExpected;
  if (reserved || masked || !isAllowed) return 1002;
  const sofar = fragments?.reduce((sum, { payload }) => sum + payload.length, 0) ?? 0;
  return end - start + sofar > LIMIT.messageBytes ? 1009 : undefined;
}

/** What a whole stream holds by RFC 6455, and the close code that its first mistake calls for. */
function reference(stream) {
  const frames = [];
  let fragments;
  for (let bytes = stream; bytes.length >= 2; ) {
    const header = headerOf(bytes);
    const code = mistakeIn(header, fragments);
    if (code) return { frames, code };
    const { fin, opcode, start, end } = header;
    if (!(end <= bytes.length)) break;
    const one = { opcode, payload: bytes.subarray(start, end) };
    bytes = bytes.subarray(end);
    if (isControl(opcode)) frames.push(one);
    else fragments = [...(fragments ?? []), one];
    if (isControl(opcode) || !fin) continue;
    frames.push({
      opcode: fragments[0].opcode,
      payload: Buffer.concat(fragments.map(({ payload }) => payload)),
    });
    fragments = undefined;
  }
  return { frames, code: undefined };
}

function validStream({ below, pick }) {
  const content = (sizes) =>
    Buffer.alloc(pick(sizes), Buffer.from([below(256), below(256), below(256)]));
  const frames = [];
  for (let messages = below(5); messages >= 0; messages--) {
    for (let index = 0, last = below(4); index <= last; index++) {
      if (!below(4)) frames.push(frame(pick([PING, PONG, CLOSE]), content([0, 2, 125])));
      const sizes = below(60) ? [0, 1, below(20), 125, 126, 127, below(400)] : [65_535, 65_536];
      frames.push(
        frame(index ? CONTINUATION : pick([TEXT, BINARY]), content(sizes), { fin: index === last }),
      );
    }
  }
  return frames;
}

/** Damage aims at headers, since a changed payload is still valid. */
function damage(frames, { below, pick }) {
  const index = below(frames.length);
  const target = frames[index];
  pick([
    () => target.fill(target[0] ^ (1 << below(8)), 0, Math.min(1, target.length)),
    () => target.length && target.writeUInt8(below(256), below(Math.min(target.length, 10))),
    () => frames.splice(index, 1, target.subarray(0, below(target.length))),
    () => frames.splice(index, 0, Buffer.from(pick(frames))),
    () => frames.splice(index, 1, Buffer.from(Array.from({ length: below(30) }, () => below(256)))),
    () =>
      frames.splice(
        index,
        0,
        frame(pick([CONTINUATION, TEXT]), "", { length: 2n ** BigInt(26 + below(38)) }),
      ),
  ])();
}

/** Feeds one random stream to a FrameReader in random pieces. Returns the close code that it called for, if any. */
export function fuzzFrameReader(random) {
  const frames = validStream(random);
  for (let count = random.below(3); count > 0; count--) damage(frames, random);
  const stream = Buffer.concat(frames);
  const largest = random.pick(
    stream.length > 10_000 ? [3000, stream.length] : [1, 7, 200, stream.length],
  );
  const reader = new FrameReader();
  const actual = { frames: [], code: undefined };
  try {
    for (let at = 0, size = 0; at < stream.length; at += size) {
      size = 1 + random.below(largest);
      for (const each of reader.read(stream.subarray(at, at + size))) actual.frames.push(each);
    }
  } catch (error) {
    if (!error.closeCode) throw error;
    actual.code = error.closeCode;
  }
  assert.deepEqual(actual, reference(stream));
  return actual.code;
}
