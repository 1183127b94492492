// An agent that is in a loop for as long as ~/.guard/looping exists. An abort removes that file.
import { existsSync, rmSync } from "node:fs";

const flag = `${process.env.HOME}/.guard/looping`;
const timestamp = Date.now();
const call = (id) => ({
  role: "assistant",
  content: "",
  timestamp,
  toolCalls: [{ id, name: "exec", arguments: {} }],
});

export default {
  async connect() {},
  poll: async () => (existsSync(flag) ? { isRunning: true, messages: [..."12345"].map(call) } : []),
  abort: async () => rmSync(flag, { force: true }),
  disconnect() {},
};
