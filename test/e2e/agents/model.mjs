// A scripted model on loopback. It speaks Anthropic Messages, Gemini generateContent and OpenAI Responses.
//
// A script is a list of calls, `{ tool, input }`, played one for each request; then the model says "done".
// An input that is a string is an OpenAI free-form call. `before`, if given, is awaited before its call is sent.
import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

/** The prompt of the scripted conversation. Requests without it, for a title say, get "done". */
export const PROMPT = "Play the script.";
const USAGE = {
  input_tokens: 1000,
  output_tokens: 50,
  cache_read_input_tokens: 200,
  cache_creation_input_tokens: 30,
};

const list = (value) => [value ?? []].flat();
const textOf = (parts) =>
  list(parts)
    .map((part) => (typeof part === "string" ? part : (part.text ?? JSON.stringify(part))))
    .join("\n");

/** Gemini and OpenAI count cached tokens as part of the prompt. */
const promptTokens = (usage) => usage.input_tokens + usage.cache_read_input_tokens;

const stringsIn = (value) =>
  value && typeof value === "object" ? Object.values(value).flatMap(stringsIn) : [String(value)];

/** The text of all that follows the model's last message. */
function textAfter(messages, isFromModel) {
  return stringsIn(messages.slice(messages.findLastIndex(isFromModel) + 1)).join("\n");
}

// For each API: `results` reads the tool results in a request, and `news` what the agent has just added.
// `answer` gives the reply, `whole` and as `events`.
const anthropic = {
  path: /\/messages\b/,
  news: ({ messages }) => textAfter(messages, ({ role }) => role === "assistant"),
  results: ({ messages }) =>
    messages
      .flatMap((message) => list(message.content))
      .filter((block) => block.type === "tool_result")
      .map((block) => [block.tool_use_id, textOf(block.content)]),
  answer(call, { id, model, usage }) {
    const block = call
      ? { type: "tool_use", id: call.id, name: call.tool, input: {} }
      : { type: "text", text: "" };
    const delta = call
      ? { type: "input_json_delta", partial_json: JSON.stringify(call.input) }
      : { type: "text_delta", text: "done" };
    const stop = { stop_reason: call ? "tool_use" : "end_turn", stop_sequence: null };
    const message = { id, type: "message", role: "assistant", model, content: [], usage };
    // Text comes first, so that the transcript repeats the message and its usage, as it does with a real model.
    const blocks = [
      [
        { type: "text", text: "" },
        { type: "text_delta", text: "Working." },
      ],
      [block, delta],
    ];
    return {
      whole: {
        ...message,
        ...stop,
        content: [{ ...block, ...(call ? { input: call.input } : { text: "done" }) }],
      },
      events: [
        { type: "message_start", message: { ...message, usage: { ...usage, output_tokens: 1 } } },
        ...blocks.flatMap(([content_block, change], index) => [
          { type: "content_block_start", index, content_block },
          { type: "content_block_delta", index, delta: change },
          { type: "content_block_stop", index },
        ]),
        { type: "message_delta", delta: stop, usage: { output_tokens: usage.output_tokens } },
        { type: "message_stop" },
      ],
    };
  },
};

const gemini = {
  path: /generateContent/i,
  news: ({ contents }) => textAfter(contents, ({ role }) => role === "model"),
  results: ({ contents }) =>
    contents
      .flatMap((message) => message.parts.flatMap((part) => list(part.functionResponse)))
      .map(({ id, response }) => [id, textOf(response.error ?? response.output ?? response)]),
  answer(call, { usage }) {
    const part = call
      ? { functionCall: { id: call.id, name: call.tool, args: call.input } }
      : { text: "done" };
    const whole = {
      candidates: [{ content: { role: "model", parts: [part] }, finishReason: "STOP", index: 0 }],
      usageMetadata: {
        promptTokenCount: promptTokens(usage),
        cachedContentTokenCount: usage.cache_read_input_tokens,
        candidatesTokenCount: usage.output_tokens,
        totalTokenCount: promptTokens(usage) + usage.output_tokens,
      },
    };
    return { whole, events: [whole] };
  },
};

function openAiItem(call, id) {
  if (!call)
    return {
      id,
      type: "message",
      role: "assistant",
      content: [{ type: "output_text", text: "done" }],
    };
  const item = { id, call_id: call.id, name: call.tool };
  return typeof call.input === "string"
    ? { ...item, type: "custom_tool_call", input: call.input }
    : { ...item, type: "function_call", arguments: JSON.stringify(call.input) };
}

const openAi = {
  path: /\/responses\b/,
  news: ({ input }) => textAfter(list(input), ({ type }) => type?.endsWith("_call")),
  results: ({ input }) =>
    list(input)
      .filter((item) => item.type?.endsWith("call_output"))
      .map((item) => [item.call_id, textOf(item.output)]),
  answer(call, { id, model, usage }) {
    const item = openAiItem(call, id);
    const whole = {
      id: `response_${id}`,
      object: "response",
      model,
      status: "completed",
      output: [item],
      usage: {
        input_tokens: promptTokens(usage),
        input_tokens_details: { cached_tokens: usage.cache_read_input_tokens },
        output_tokens: usage.output_tokens,
        total_tokens: promptTokens(usage) + usage.output_tokens,
      },
    };
    const events = [
      {
        type: "response.created",
        response: { ...whole, status: "in_progress", output: [], usage: null },
      },
      { type: "response.output_item.added", output_index: 0, item },
      { type: "response.output_item.done", output_index: 0, item },
      { type: "response.completed", response: whole },
    ];
    return { whole, events };
  },
};

function send(response, status, body) {
  response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(body));
}

function stream(response, events) {
  const frame = (event) =>
    `${event.type ? `event: ${event.type}\n` : ""}data: ${JSON.stringify(event)}\n\n`;
  response.writeHead(200, { "content-type": "text/event-stream" }).end(events.map(frame).join(""));
}

let replies = 0; // across servers, since a resumed conversation must not meet an id twice

/** Gives each call that this request answers for the first time its `result` and what was `heard`. */
function noteResults(played, api, body) {
  for (const [id, result] of api.results(body)) {
    const call = played.find((each) => id?.endsWith(each.id));
    if (call && call.result === undefined) Object.assign(call, { result, heard: api.news(body) });
  }
}

function isScripted(body) {
  const offersTools = body.tools?.length || list(body.input).some((item) => item.tools?.length);
  return offersTools && !body.text?.format && JSON.stringify(body).includes(PROMPT);
}

/** `played` holds each call that was sent. `usage`, in Anthropic's terms, is that of every reply. */
export async function startModel(script, usage = USAGE) {
  const played = [];
  const server = createServer(async (request, response) => {
    if (/count_?tokens/i.test(request.url))
      return send(response, 200, { input_tokens: 1000, totalTokens: 1000 });
    const api =
      request.method === "POST" &&
      [anthropic, gemini, openAi].find(({ path }) => path.test(request.url));
    if (!api) return send(response, 404, { error: { message: "not scripted" } });
    const body = await json(request);
    noteResults(played, api, body);
    const step = isScripted(body) && script[played.length];
    const number = ++replies;
    const call = step && { ...step, id: `call_${number}` };
    if (call) played.push(call);
    await call?.before?.();
    const { whole, events } = api.answer(call, { id: `msg_${number}`, model: body.model, usage });
    return body.stream || request.url.includes("stream")
      ? stream(response, events)
      : send(response, 200, whole);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return {
    url: `http://127.0.0.1:${server.address().port}`,
    played,
    close: () => server.close().closeAllConnections(),
  };
}
