// Runs a LangChain JS agent with the documented shim: one script for each line of stdin, and one line out for each.
import { createInterface } from "node:readline";
import { makeAgent } from "./graphs.mjs";
import { guard } from "./guard-langchain.mjs";

const agent = makeAgent([guard]);
for await (const script of createInterface({ input: process.stdin })) {
  const outcome = await agent.invoke({ messages: script }, { recursionLimit: 500 }).then(
    ({ messages }) => ({ reply: messages.at(-1).text }),
    (error) => ({ error: error.message }),
  );
  console.log(`OUTCOME ${JSON.stringify(outcome)}`);
}
