// For loops.mjs: shows the watchdog each recorded run as it stood after each call, then ends the process.
import { readFileSync } from "node:fs";

const STATES_A_POLL = 1000;

/** Codex's `exec` runs code, which can hide a wait, so it is left out. */
function* replay(runs, keepCalls) {
  for (const { run, agent, calls } of runs) {
    const messages = [];
    for (const [index, { tool, args }] of calls.entries()) {
      if (agent === "codex" && tool === "exec") continue;
      const toolCalls = [{ id: String(index), name: tool, arguments: { args } }];
      messages.push({ role: "assistant", content: "", timestamp: index, toolCalls });
      const sessionKey = `${run}, call ${index + 1} of ${calls.length}`;
      yield { sessionKey, messages: messages.slice(-keepCalls), isRunning: true };
    }
  }
}

export default class ReplayAdapter {
  async connect({ file }, { keepCalls }) {
    this.states = replay(JSON.parse(readFileSync(file, "utf8")), keepCalls);
  }

  async poll() {
    const states = Array.from({ length: STATES_A_POLL }, () => this.states.next().value).filter(
      Boolean,
    );
    return states.length ? states : process.exit(0);
  }

  async abort() {}

  disconnect() {}
}
