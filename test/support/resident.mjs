// Homes in which guard is installed, the processes that its launcher leaves there, and agents that call it.
import assert from "node:assert/strict";
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { chmodSync, copyFileSync, existsSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { text } from "node:stream/consumers";
import { eventually, GUARD, makeHome, ROOT } from "./home.mjs";
import { linesOf } from "./watchdog.mjs";

export const launcherOf = (home) => join(home.home, ".guard/bin/hook");

/** A path beside the home, where no checkpoint looks. */
export const beside = (home, name) => join(dirname(home.home), name);

export function succeeds({ status, stdout, stderr }) {
  assert.equal(status, 0, stdout + stderr);
  return stdout;
}

export const statusOf = (home, options) =>
  JSON.parse(home.guard(["status", "--json"], options).stdout);

/** The running processes whose command line names this scratch home's copy of guard. */
export function processesOf(home) {
  const scratch = `${dirname(home.home)}/`;
  const table = execFileSync("ps", ["-A", "-ww", "-o", "pid=,stat=,args="], { encoding: "utf8" });
  return [...table.matchAll(/^ *(\d+) +(\S+) +(.*)$/gm)]
    .map(([, pid, state, command]) => ({ pid: Number(pid), state, command }))
    .filter(({ state, command }) => !state.startsWith("Z") && command.includes(scratch))
    .filter(({ command }) => command.includes("/guard.js "));
}

export const serversOf = (home) =>
  processesOf(home)
    .filter(({ command }) => / serve$/.test(command))
    .map(({ pid }) => pid);

export function endProcesses(home) {
  for (const { pid } of processesOf(home)) {
    try {
      process.kill(pid, "SIGKILL");
    } catch {
      // It has ended since it was listed.
    }
  }
}

/** Puts a script of this name first on the home's PATH. */
export function standIn(home, name, script) {
  const file = home.write(beside(home, `programs/${name}`), `#!/bin/sh\n${script}\n`);
  chmodSync(file, 0o755);
  if (!home.env.PATH.startsWith(dirname(file))) home.env.PATH = `${dirname(file)}:${home.env.PATH}`;
  return file;
}

/** Runs `guard init` with a script loaded first. */
export function initAfter(home, script, args = []) {
  const options = { env: home.env, cwd: home.project, encoding: "utf8" };
  const preload = home.write(beside(home, "preload.cjs"), script);
  return spawnSync(process.execPath, ["--require", preload, GUARD, "init", ...args], options);
}

/** Makes guard.js into another version of the same length, whose blocks start with OLDER. */
export const asOlder = (source) => source.replaceAll("GUARD BLOCKED: ${", "OLDER BLOCKED: ${");

/** A copy of the build, with `edit` applied to guard.js. Returns where it is, and a way to run it. */
export function copyOfGuard(home, edit = String) {
  const source = edit(readFileSync(GUARD, "utf8"));
  const file = home.write(beside(home, "checkout/guard.js"), source);
  for (const name of ["rules.json", "guard.ts"])
    copyFileSync(join(ROOT, name), join(dirname(file), name));
  const guard = (args) =>
    spawnSync(process.execPath, [file, ...args], { env: home.env, encoding: "utf8" });
  return { folder: dirname(file), file, guard };
}

/**
 * Installs guard, and ends whatever it has left running once the test `t` is over. Its Node is a script that notes each
 * start, so `fallbacks()` counts the events that the launcher handed to `guard hook`.
 */
export function install(t, { home = makeHome(), agents = ["claude"], config } = {}) {
  t.after(() => endProcesses(home));
  const starts = beside(home, "starts");
  const script = `#!/bin/sh\necho "$*" >>'${starts}'\nexec '${process.execPath}' "$@"\n`;
  const node = home.write(beside(home, "runtime/node"), script);
  chmodSync(node, 0o755);
  if (config) home.write("../.guard/config.json", config);
  succeeds(initAfter(home, `process.execPath = ${JSON.stringify(node)};`, agents));
  const fallbacks = () => linesOf(starts).filter((line) => /guard\.js hook\b/.test(line)).length;
  return { ...home, node, fallbacks };
}

/** Sends events until the resident process answers one, and returns its id. */
export function warmUp(home) {
  const answers = async () => {
    const before = home.fallbacks();
    await session(home, "warm-up").stop();
    return home.fallbacks() === before && serversOf(home)[0];
  };
  return eventually(answers, "the resident process to answer");
}

/** `install`, with the resident process up. */
export async function installResident(t, options) {
  const home = install(t, options);
  return { ...home, pid: await warmUp(home) };
}

/** Runs `work`, and fails if the launcher had to do without the resident process meanwhile. */
export async function byResident(home, work) {
  const before = home.fallbacks();
  const result = await work();
  assert.equal(home.fallbacks(), before, "the launcher ran guard hook");
  return result;
}

/** Starts a program. The caller writes to `stdin`, and ends it. */
export function begin([program, ...args], options) {
  const child = spawn(program, args, { timeout: 30_000, killSignal: "SIGKILL", ...options });
  const reply = Promise.all([text(child.stdout), text(child.stderr), once(child, "close")]).then(
    ([stdout, stderr, [status]]) => ({ status, stdout, stderr }),
  );
  return { stdin: child.stdin.on("error", () => {}), reply };
}

/** The command that takes an event: the launcher where guard is installed, unless `direct`. */
export function hookCommand(home, { direct = !existsSync(launcherOf(home)) } = {}) {
  return direct ? [process.execPath, GUARD, "hook"] : [launcherOf(home)];
}

const CLAUDE = {
  prompt: "UserPromptSubmit",
  result: "PostToolUse",
  stop: "Stop",
  shell: "Bash",
  common: (id) => ({ session_id: id }),
  call: (tool_name, tool_input) => ({ tool_name, tool_input, tool_use_id: randomUUID() }),
  output: (stdout) => ({ tool_response: { stdout, stderr: "", interrupted: false } }),
};

/** How each agent names its events and fields; see test/fixtures/payloads. Any other speaks as Claude Code does. */
const DIALECTS = {
  codex: { ...CLAUDE, output: (tool_response) => ({ tool_response }) },
  gemini: {
    ...CLAUDE,
    prompt: "BeforeAgent",
    result: "AfterTool",
    stop: "AfterAgent",
    shell: "run_shell_command",
    call: (tool_name, tool_input) => ({ tool_name, tool_input }),
    output: (llmContent) => ({ tool_response: { llmContent, returnDisplay: llmContent } }),
  },
  copilot: {
    prompt: "userPromptSubmitted",
    result: "postToolUse",
    stop: "agentStop",
    shell: "bash",
    common: (id) => ({ sessionId: id }),
    call: (toolName, toolArgs) => ({ toolName, toolArgs }),
    output: (textResultForLlm) => ({ toolResult: { resultType: "success", textResultForLlm } }),
  },
};

/** One session of a hooked agent. No call is executed. `fields` go into each payload; `replies` keeps each answer. */
export function session(home, id, { agent = "claude", direct, wrapper = [], env, ...fields } = {}) {
  const dialect = DIALECTS[agent] ?? CLAUDE;
  const replies = [];
  let latest;

  async function send(args, payload) {
    const command = [...wrapper, ...hookCommand(home, { direct }), agent, ...args];
    const { stdin, reply } = begin(command, { env: { ...home.env, ...env }, cwd: home.project });
    stdin.end(JSON.stringify({ ...dialect.common(id), cwd: home.project, ...fields, ...payload }));
    const answer = await reply;
    replies.push(answer);
    return answer;
  }
  function tool(name, input) {
    latest = dialect.call(name, input);
    return send([], latest);
  }
  const event = (name, payload) => send([name], { hook_event_name: name, ...payload });
  const run = (command, more) => tool(dialect.shell, { command, ...more });
  const result = (output = "ok") => event(dialect.result, { ...latest, ...dialect.output(output) });

  return {
    replies,
    tool,
    run,
    event,
    result,
    failure: (error) => event("PostToolUseFailure", { ...latest, error }),
    prompt: () => event(dialect.prompt, { prompt: "Go on" }),
    stop: (payload) => event(dialect.stop, payload),
    /** A call and its result. `effect` stands in for what the command does. */
    async step(command, { output, effect, ...more } = {}) {
      const verdict = await run(command, more);
      assert.equal(verdict.status, 0, verdict.stderr);
      effect?.();
      return result(output);
    },
  };
}

export async function repeat(count, step) {
  for (let index = 0; index < count; index++) await step(index);
}

/** The watchdog's findings whose fields equal those of `wanted`. */
export function findingsOf(home, wanted = {}) {
  return linesOf(join(home.home, ".guard/activity.jsonl"))
    .filter((line) => line.includes('"tool":"watchdog"'))
    .map((line) => JSON.parse(line))
    .filter((entry) => Object.keys(wanted).every((key) => entry[key] === wanted[key]));
}

export const findingOf = (home, wanted) =>
  eventually(() => findingsOf(home, wanted)[0], `a finding of ${JSON.stringify(wanted)}`);

/** "action rule" of a session's findings, once the watchdog has read all that was sent. It needs a loop rule. */
export async function settledOutcomes(home, id) {
  const marker = `marker-${randomUUID()}`;
  const looping = session(home, marker);
  await repeat(5, () => looping.step("cat marker"));
  await findingOf(home, { session: marker, rule: "loop" });
  return findingsOf(home, { session: id }).map(({ action, rule }) => `${action} ${rule}`);
}
