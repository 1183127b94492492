// guard's WebSocket client, with a promise that says whether it opened.
import { createRequire } from "node:module";
import { GUARD } from "./home.mjs";

const { Client } = createRequire(import.meta.url)(GUARD).WebSockets;

export function openWebSocket(url, listener) {
  let settle;
  const opened = new Promise((resolve) => {
    settle = resolve;
  });
  const closed = (cause) => {
    settle(false);
    listener.closed(cause);
  };
  return Object.assign(new Client(url, { ...listener, opened: () => settle(true), closed }), {
    opened,
  });
}
