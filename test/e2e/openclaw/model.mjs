// An OpenAI-style chat endpoint on loopback that plays scripts.
//
// A script is a generator function. It yields one model turn at a time, `{ text?, calls?: [[tool, args]] }`, and
// each yield returns the text of the last tool result. When it ends, the model says "Done."
import { once } from "node:events";
import { createServer } from "node:http";

const DONE = { text: "Done." };
const textOf = ({ content } = {}) =>
  typeof content === "string" ? content : (content ?? []).map((part) => part.text ?? "").join("");

// OpenClaw appends a context message that can quote earlier prompts; that one is not the user's.
const isPrompt = (message) =>
  message.role === "user" &&
  /\[script \d+\]/.test(textOf(message)) &&
  !textOf(message).startsWith("<<<BEGIN_OPENCLAW");

function stream(response, id, { text, calls }, turn) {
  const send = (chunk) =>
    response.write(
      `data: ${JSON.stringify({ id, object: "chat.completion.chunk", ...chunk })}\n\n`,
    );
  const toolCalls = calls?.map(([name, args], index) => ({
    index,
    id: `${id}_${index}`,
    type: "function",
    function: { name, arguments: JSON.stringify(args) },
  }));
  const tokens = 1000 + 100 * turn;
  response.writeHead(200, { "content-type": "text/event-stream" });
  send({
    choices: [{ index: 0, delta: { role: "assistant", content: text, tool_calls: toolCalls } }],
  });
  send({ choices: [{ index: 0, delta: {}, finish_reason: calls ? "tool_calls" : "stop" }] });
  send({
    choices: [],
    usage: { prompt_tokens: tokens, completion_tokens: 20, total_tokens: tokens + 20 },
  });
  response.end("data: [DONE]\n\n");
}

export async function startModel() {
  const plays = [];
  let serial = 0;

  function answer({ messages = [], tools = [] }) {
    const start = messages.findLastIndex(isPrompt);
    // A request without tools is one of OpenClaw's own (a title, a summary), not the agent's.
    if (start < 0 || !tools.length) return [DONE, 0];
    const play = plays[/\[script (\d+)\]/.exec(textOf(messages[start]))[1]];
    const turn = messages.slice(start).filter((message) => message.role === "assistant").length;
    if (turn >= play.turns.length) {
      const { value = DONE, done } = play.script.next(
        textOf(messages.findLast((message) => message.role === "tool")),
      );
      play.turns.push(value);
      play.isFinished = done;
    }
    return [play.turns[turn] ?? play.turns.at(-1), turn];
  }

  const server = createServer(async (request, response) => {
    if (request.method !== "POST") return void response.writeHead(404).end();
    stream(
      response,
      `call_${++serial}`,
      ...answer(JSON.parse(Buffer.concat(await request.toArray()))),
    );
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return {
    port: server.address().port,
    /** The returned `prompt` starts the script; `turns` grows as it is played. */
    add(script) {
      plays.push({
        prompt: `[script ${plays.length}]`,
        script: script(),
        turns: [],
        isFinished: false,
      });
      return plays.at(-1);
    },
    close: () => server.close().closeAllConnections(),
  };
}
