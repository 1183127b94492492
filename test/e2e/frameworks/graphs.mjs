// LangChain JS agents on a scripted model. The user's message is the script: a JSON list of turns, each a list of
// [tool, arguments]. No tool runs a command; `shell` notes it in the file `../ran`, and acts out a few.
import { randomUUID } from "node:crypto";
import { appendFileSync, rmSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { interrupt, MessagesAnnotation, StateGraph } from "@langchain/langgraph";
import { AIMessage, createAgent, tool } from "langchain";
import { z } from "zod";

class ScriptedModel extends BaseChatModel {
  _llmType() {
    return "scripted";
  }

  bindTools() {
    return this;
  }

  async _generate(messages) {
    await sleep(50); // a model that never waited would starve the server's event loop
    const start = messages.findLastIndex(({ type }) => type === "human");
    const turn = messages.slice(start).filter(({ type }) => type === "ai").length;
    const calls = JSON.parse(messages[start].text)[turn] ?? [];
    const message = new AIMessage({
      content: calls.length
        ? ""
        : `read: ${messages.slice(start).flatMap((m) => (m.type === "tool" ? m.text : []))}`,
      tool_calls: calls.map(([name, args], index) => ({
        id: `call_${messages.length}_${index}`,
        name,
        args,
      })),
      usage_metadata: { input_tokens: 1000, output_tokens: 100, total_tokens: 1100 },
      response_metadata: { model_name: "gpt-4o" },
    });
    return { generations: [{ text: message.text, message }] };
  }
}

const define = (name, run) =>
  tool(run, { name, description: name, schema: z.object({ command: z.string() }) });

const tools = [
  define("shell", ({ command }) => {
    appendFileSync("../ran", `${command}\n`);
    if (command.startsWith("lose")) rmSync("draft.txt", { force: true });
    if (command.endsWith("fail")) throw new Error("the tool broke");
    if (command.endsWith("pause")) interrupt("go on?");
    return command === "page" ? `${randomUUID()} and more` : "ok";
  }),
  define("hang", (_, { signal }) => sleep(600_000, "ok", { signal })),
];

export const makeAgent = (middleware, checkpointer) =>
  createAgent({ model: new ScriptedModel({}), tools, middleware, checkpointer });

export const agent = makeAgent([]).graph;
export const parent = new StateGraph(MessagesAnnotation)
  .addNode("worker", agent)
  .addEdge("__start__", "worker")
  .compile();
