// Just enough of the Telegram Bot API, on loopback, to start a run from a chat channel.
// Such a run sends other events than one started by chat.send, and chat.abort does not stop it.
import { once } from "node:events";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

export async function startTelegram() {
  const updates = [];
  let serial = 0;
  const message = (text, id = 1) => ({
    message_id: ++serial,
    date: Math.floor(Date.now() / 1000),
    chat: { id, type: "private" },
    from: { id, is_bot: false, first_name: "Test" },
    text,
  });
  const methods = {
    getMe: () => ({ id: 123456, is_bot: true, first_name: "Test", username: "test_bot" }),
    getWebhookInfo: () => ({ url: "", pending_update_count: 0 }),
    getUpdates: () => sleep(300).then(() => updates.splice(0)),
    sendMessage: () => message(""),
  };
  const server = createServer(async (request, response) => {
    const result = (await methods[/(\w+)(\?.*)?$/.exec(request.url)?.[1]]?.()) ?? true;
    response
      .writeHead(200, { "content-type": "application/json" })
      .end(JSON.stringify({ ok: true, result }));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const apiRoot = `http://127.0.0.1:${server.address().port}`;
  return {
    config: {
      enabled: true,
      botToken: "123456:made-up",
      apiRoot,
      dmPolicy: "open",
      allowFrom: ["*"],
    },
    /** Sends a direct message from the user with this id. */
    say(user, text) {
      updates.push({ update_id: ++serial, message: message(text, user) });
    },
    close: () => server.close().closeAllConnections(),
  };
}
