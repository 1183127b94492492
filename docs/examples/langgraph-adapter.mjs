// A watch adapter for a LangGraph server: it watches the busy threads, and aborts by cancelling the run.
//   { "type": "./langgraph-adapter.mjs", "url": "http://127.0.0.1:2024", "headers": { "x-api-key": "..." } }
const ROLES = { human: "user", ai: "assistant", tool: "toolResult" };

/** An agent inside a subgraph keeps its messages in the state of its task. */
function innermost(state) {
  const task = state.tasks?.find((each) => each.state?.values?.messages);
  return task ? innermost(task.state) : state;
}

function toMessage(
  { type, content, tool_calls: calls = [], tool_call_id: toolCallId, usage_metadata },
  timestamp,
) {
  return {
    role: ROLES[type] ?? "system",
    content:
      typeof content === "string" ? content : content.map((part) => part.text ?? "").join(""),
    timestamp,
    toolCalls: calls.map(({ id, name, args }) => ({ id, name, arguments: args })),
    toolCallId,
    stopReason: calls.length ? "toolUse" : undefined,
    usage: { totalTokens: usage_metadata?.total_tokens },
  };
}

export default class LangGraphAdapter {
  times = new Map(); // by run: when each message was first seen

  async connect({ url = "http://127.0.0.1:2024", headers, timeoutSec = 10 }) {
    this.config = { url, headers, timeoutSec };
  }

  /** A tool that blocks the server's event loop freezes its whole API, so every request has a timeout. */
  async request(method, path, body) {
    const response = await fetch(this.config.url + path, {
      method,
      body: body && JSON.stringify(body),
      headers: { ...(body && { "content-type": "application/json" }), ...this.config.headers },
      signal: AbortSignal.timeout(this.config.timeoutSec * 1000),
      redirect: "error",
    });
    const text = await response.text();
    if (response.status === 404 && path !== "/threads/search") return undefined; // deleted since the search
    if (!response.ok) throw new Error(`${method} ${path}: the server answered ${response.status}`);
    return method === "GET" || body ? JSON.parse(text) : undefined;
  }

  /** Busy threads only: one that was cancelled, or that waits for a human, also has an unanswered call. */
  async poll() {
    const threads = await this.request("POST", "/threads/search", { status: "busy", limit: 1000 });
    const states = (await Promise.all(threads.map((thread) => this.read(thread.thread_id)))).filter(
      Boolean,
    );
    this.times = new Map(states.map(({ runId }) => [runId, this.times.get(runId)]));
    return states;
  }

  async read(thread) {
    const [run] = (await this.request("GET", `/threads/${thread}/runs?status=running`)) ?? [];
    const outer = run && (await this.request("GET", `/threads/${thread}/state?subgraphs=true`));
    if (!outer) return undefined;
    const state = innermost(outer);
    // Until a run has written a checkpoint, the thread still shows the run before it.
    const all = (state.metadata?.run_id === run.run_id && state.values?.messages) || [];
    const start = all.findLastIndex((message) => message.type === "human");
    // Messages carry no time, so each gets that of the checkpoint in which it was first seen.
    const times = this.times.get(run.run_id) ?? {};
    this.times.set(run.run_id, times);
    const messages = all.slice(Math.max(0, start)).map((message, index) => {
      times[message.id ?? index] ??= Date.parse(state.created_at);
      return toMessage(message, times[message.id ?? index]);
    });
    return {
      messages,
      isRunning: true,
      sessionKey: thread,
      runId: run.run_id,
      startedAt: Date.parse(run.created_at),
    };
  }

  /** `interrupt` keeps the run's checkpoints; `rollback` would delete the evidence. */
  async abort({ sessionKey, runId }) {
    await this.request(
      "POST",
      `/threads/${sessionKey}/runs/${runId}/cancel?wait=1&action=interrupt`,
    );
  }

  disconnect() {}
}
