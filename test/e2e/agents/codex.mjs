// Codex's own view of its hooks, through `codex app-server`.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";

async function ask(home, method, params) {
  const options = { cwd: home.project, env: home.env, stdio: ["pipe", "pipe", "ignore"] };
  const server = spawn("codex", ["app-server"], options);
  const closed = once(server, "close");
  const send = (message) => server.stdin.write(`${JSON.stringify(message)}\n`);
  send({
    id: 1,
    method: "initialize",
    params: { clientInfo: { name: "guard-test", version: "0" } },
  });
  try {
    for await (const line of createInterface(server.stdout)) {
      const { id, result, error } = JSON.parse(line);
      if (error) throw new Error(`${method}: ${error.message}`);
      if (id === 2) return result;
      if (id === 1)
        for (const message of [{ method: "initialized" }, { id: 2, method, params }]) send(message);
    }
    throw new Error(`codex app-server ended before it answered ${method}`);
  } finally {
    server.kill();
    await closed;
  }
}

/** Each hook's `key`, `currentHash`, `enabled` and `trustStatus`. */
export const codexHooks = async (home) =>
  (await ask(home, "hooks/list", { cwds: [home.project] })).data[0].hooks;

/** Has Codex record, in config.toml, the state that `stateOf` gives for each hook. */
export async function setCodexHooks(home, stateOf) {
  const value = Object.fromEntries(
    (await codexHooks(home)).map((hook) => [hook.key, stateOf(hook)]),
  );
  await ask(home, "config/batchWrite", {
    edits: [{ keyPath: "hooks.state", value, mergeStrategy: "upsert" }],
  });
}

/** Stands in for the user who accepts "Hooks need review". */
export const trustCodexHooks = (home) =>
  setCodexHooks(home, (hook) => ({ trusted_hash: hook.currentHash }));
