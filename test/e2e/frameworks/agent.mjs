// Runs a LangChain JS agent with the documented shim: one run for each line of stdin, and one line out for each.
import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";
import { Command, MemorySaver } from "@langchain/langgraph";
import { makeAgent } from "./graphs.mjs";
import { guard } from "./guard-langchain.mjs";

async function run({ turns, resume }) {
  const agent = makeAgent([guard], resume && new MemorySaver());
  const config = { recursionLimit: 500, configurable: resume && { thread_id: randomUUID() } };
  const state = await agent.invoke({ messages: JSON.stringify(turns) }, config);
  return resume ? agent.invoke(new Command({ resume }), config) : state;
}

for await (const line of createInterface({ input: process.stdin })) {
  const outcome = await run(JSON.parse(line)).then(
    ({ messages }) => ({ reply: messages.at(-1).text }),
    (error) => ({ error: error.message }),
  );
  console.log(`OUTCOME ${JSON.stringify(outcome)}`);
}
