// Runs `guard watch` in a scratch home, and builds the states that tests show it.
import { once } from "node:events";
import { existsSync, readFileSync, renameSync } from "node:fs";
import { join } from "node:path";
import { eventually, makeHome, ROOT } from "./home.mjs";

export const MINUTE = 60_000;

/** The lines of a file that may not exist yet. */
export const linesOf = (file) =>
  existsSync(file) ? readFileSync(file, "utf8").split("\n").slice(0, -1) : [];

/** Starts the watchdog and waits until it is up. It ends with the test `t`. No `config` means the default one. */
export async function startWatch(
  t,
  config,
  { home = makeHome(), env, ready = /: connected$/m } = {},
) {
  const args = config ? [home.write("watch.json", config)] : [];
  const child = home.start(["watch", ...args], { env: { ...home.env, TZ: "UTC", ...env } });
  const closed = once(child, "close");
  let stderr = "";
  child.stderr.setEncoding("utf8").on("data", (text) => {
    stderr += text;
  });
  const waitFor = (get, what) =>
    eventually(get, what).catch((error) =>
      Promise.reject(new Error(`${error.message}; guard said:\n${stderr}`)),
    );
  const findings = (wanted = {}) =>
    linesOf(join(home.home, ".guard/activity.jsonl"))
      .filter((line) => line.includes('"tool":"watchdog"'))
      .map((line) => JSON.parse(line))
      .filter((entry) => Object.keys(wanted).every((key) => entry[key] === wanted[key]));
  const watch = {
    home,
    child,
    stderr: () => stderr,
    says: (pattern) => waitFor(() => pattern.test(stderr), `${pattern} on stderr`),
    /** The findings so far whose fields equal those of `wanted`. */
    findings,
    /** Waits for the `count`th such finding. */
    finding: (wanted, count = 1) =>
      waitFor(() => findings(wanted)[count - 1], `${count} of ${JSON.stringify(wanted)}`),
    stop: () => {
      child.kill();
      return closed;
    },
  };
  t.after(watch.stop);
  await watch.says(ready);
  return watch;
}

/** The same on scripted-adapter.mjs, which starts by showing `states`. */
export async function startScripted(
  t,
  { adapter, ...config },
  { home = makeHome(), states = [], env } = {},
) {
  const file = (name) => join(home.project, name);
  const put = (next) => {
    const version = String(process.hrtime.bigint());
    renameSync(home.write("states.new", { version, states: next }), file("states.json"));
    return version;
  };
  const looked = (version) =>
    eventually(() => linesOf(file("looked")).includes(version), "guard to look");
  const first = put(states);
  const type = join(ROOT, "test/support/scripted-adapter.mjs");
  const scripted = { type, folder: home.project, intervalSec: 0.02, ...adapter };
  const watch = await startWatch(t, { adapter: scripted, ...config }, { home, env });
  if (scripted.intervalSec < 1) await looked(first);
  return {
    ...watch,
    /** Resolves once the rules have seen these states. */
    show: (...next) => looked(put(next)),
    /** What the adapter, and any stand-in for systemctl, was asked to do. */
    effects: () => linesOf(file("effects")),
  };
}

let serial = 0;

export const user = (timestamp = Date.now()) => ({ role: "user", content: "go", timestamp });

export const says = (content, more) => ({
  role: "assistant",
  content,
  timestamp: Date.now(),
  ...more,
});

/** A call that has no result yet. Text stands for a shell command. */
export function pending(
  input,
  { name = "exec", timestamp = Date.now(), id = `call-${++serial}` } = {},
) {
  const toolCalls = [
    { id, name, arguments: typeof input === "string" ? { command: input } : input },
  ];
  return { role: "assistant", content: "", timestamp, stopReason: "toolUse", toolCalls };
}

/** A call and its result. */
export function answered(input, { result, ...options } = {}) {
  const call = pending(input, options);
  const { timestamp, toolCalls } = call;
  return [
    call,
    { role: "toolResult", content: "ok", timestamp, toolCallId: toolCalls[0].id, ...result },
  ];
}

export const times = (count, make) =>
  Array.from({ length: count }, (_, index) => make(index)).flat();

/** `rounds` rounds of a cycle of `length` different calls. */
export const cycle = (length, rounds) =>
  times(length * rounds, (index) => answered(`cat part-${index % length}`));

export const running = (sessionKey, messages, more) => ({
  sessionKey,
  runId: "first",
  isRunning: true,
  messages: messages.flat(),
  ...more,
});

/** The variables that load one of the scripts in this folder into a process, before guard. */
export const preloading = (name, variables) => ({
  NODE_OPTIONS: `--require ${JSON.stringify(join(ROOT, "test/support", name))}`,
  ...variables,
});

/** A clock that is `ahead` milliseconds ahead of the real one, for a process that is started with `env`. */
export function shiftedClock(home, ahead = 0) {
  const file = join(home.env.TMPDIR, `clock-${++serial}`);
  const set = (milliseconds) => renameSync(home.write(`${file}.new`, `${milliseconds}`), file);
  set(ahead);
  return { set, env: preloading("clock.cjs", { CLOCK_SHIFT: file }) };
}
