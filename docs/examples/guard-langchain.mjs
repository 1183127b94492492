// guard for LangChain JS: createAgent({ model, tools, middleware: [guard] })
import { execFile } from "node:child_process";
import { homedir } from "node:os";
import { isGraphBubbleUp } from "@langchain/langgraph";
import { createMiddleware, ToolMessage } from "langchain";

/** By session: what guard said of calls that left no message to add it to. */
const untold = new Map();

const sessionOf = ({ state, runtime }) =>
  String(runtime.configurable?.thread_id ?? state.messages[0]?.id);

/**
 * Asks about a tool call, and resolves to the reason if guard refuses or cannot be run. Or reports an event, and
 * resolves to what guard has to tell the model: a loss, or a warning of the watchdog's.
 */
const hook = (request, event, fields) =>
  new Promise((resolve) => {
    const session_id = sessionOf(request);
    const done = (error, _, said) =>
      resolve(
        event.length ? said.trim() : error && (said.trim() || `GUARD BLOCKED: ${error.message}`),
      );
    const child = execFile(
      `${homedir()}/.guard/bin/hook`,
      ["langchain", ...event],
      { timeout: 30_000 },
      done,
    );
    child.stdin
      .on("error", () => {})
      .end(JSON.stringify({ session_id, cwd: process.cwd(), ...fields }));
  });

function append(message, text) {
  const { content } = message;
  message.content = Array.isArray(content)
    ? [...content, { type: "text", text }]
    : `${content}\n\n${text}`;
}

/** Reports a result or an error, and adds to it what guard has to tell the model. */
async function report(request, result) {
  const fields = { tool_use_id: request.toolCall.id, tool_response: result?.content };
  const text = await hook(request, ["PostToolUse"], fields);
  const session = sessionOf(request);
  if (text && ToolMessage.isInstance(result)) append(result, text);
  else if (text) untold.set(session, [...(untold.get(session) ?? []), text]);
  return result;
}

/** Adds what the model has not been told to the latest tool result. */
function catchUp(request) {
  const latest = request.messages.findLast(ToolMessage.isInstance);
  if (!latest) return request;
  for (const text of untold.get(sessionOf(request)) ?? []) append(latest, text);
  untold.delete(sessionOf(request));
  return request;
}

export const guard = createMiddleware({
  name: "guard",
  beforeAgent: async (state, runtime) =>
    void (await hook({ state, runtime }, ["UserPromptSubmit"])),
  async afterAgent(state, runtime) {
    await hook({ state, runtime }, ["Stop"], {
      last_assistant_message: state.messages.at(-1).text,
    });
  },
  async wrapModelCall(request, handler) {
    const reply = await handler(catchUp(request));
    const model = reply.response_metadata?.model_name ?? reply.response_metadata?.model;
    await hook(request, ["Usage"], { usage: { ...reply.usage_metadata, model } });
    return reply;
  },
  async wrapToolCall(request, handler) {
    const { id, name, args } = request.toolCall;
    const failure = (content) =>
      new ToolMessage({ tool_call_id: id, name, content, status: "error" });
    const reason = await hook(request, [], { tool_use_id: id, tool_name: name, tool_input: args });
    if (reason?.startsWith("GUARD BLOCKED: [watchdog]")) {
      await hook(request, ["Stop"]);
      throw new Error(reason);
    }
    if (reason) return failure(reason);
    try {
      return await report(request, await handler(request));
    } catch (error) {
      if (isGraphBubbleUp(error) || request.runtime.signal?.aborted)
        throw await report(request, error);
      // Under any wrapToolCall a tool's own error would end the run. Without one, the model gets to read it.
      return report(request, failure(String(error)));
    }
  },
});
