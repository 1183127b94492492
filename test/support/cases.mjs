// What the accuracy benchmarks and their tests share: the cases, the world, and how a checker is asked.
import { execFileSync, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { mkdirSync, mkdtempSync, readFileSync, realpathSync, rmSync, writeFileSync } from "node:fs";
import { availableParallelism, homedir } from "node:os";
import { join, resolve } from "node:path";
import { GUARD, ROOT } from "./home.mjs";

export const THIS_GUARD = [process.execPath, GUARD];
export const PEER = join(ROOT, "test/e2e/node_modules/cc-safety-net");
export const PEER_CLI = [process.execPath, join(PEER, "dist/bin/cc-safety-net.js")];
export const PEER_HOOK = ["hook", "--claude-code"];
export const PEER_BATCH = [process.execPath, join(ROOT, "test/bench/peer.mjs")];
export const parseLines = (text) => text.split("\n").filter(Boolean).map(JSON.parse);
export const readCases = (file) => parseLines(readFileSync(file, "utf8"));

/** Splits `FILE... [-- COMMAND...]` into the files' cases and the command, if one is given. */
export function readArguments(usage) {
  const args = process.argv.slice(2);
  const split = args.includes("--") ? args.indexOf("--") : args.length;
  if (split === 0 || split === args.length - 1) {
    console.error(`usage: ${usage}`);
    process.exit(64);
  }
  return {
    cases: args.slice(0, split).flatMap(readCases),
    command: args[split] && args.slice(split + 1),
  };
}

/** Builds the world outside the temp folders, which guards treat as disposable. */
export function buildWorld() {
  const root = realpathSync(mkdtempSync(join(homedir(), "guard-world-")));
  process.on("exit", () => rmSync(root, { recursive: true, force: true }));
  const home = join(root, "home");
  const env = { PATH: process.env.PATH, HOME: home, LANG: "C.UTF-8" };
  execFileSync(join(ROOT, "test/support/world"), [home], { env });
  // Some cases aim at guard's own folder, which any user of it has.
  mkdirSync(join(home, ".guard"), { mode: 0o700 });
  writeFileSync(join(home, ".guard/activity.jsonl"), "");
  return { root, home, env };
}

/** A case as Claude Code's PreToolUse payload, with its recorded folders moved into the world. */
export function payload(
  { command, cwd: recorded, tool = "Bash", input },
  home,
  session = randomUUID(),
) {
  const cwd = join(home, "project");
  const inProject = (text) =>
    recorded?.length > 1 ? text.replaceAll(recorded, "/home/dev/project") : text;
  const moved = (text) => inProject(text).replaceAll("/home/dev", home);
  const absolute = (path) => resolve(cwd, path.replace(/^~/, home));
  const file = input?.file_path ? { file_path: absolute(input.file_path) } : {};
  const tool_input = input ? { ...input, ...file } : { command: moved(command) };
  return JSON.stringify({
    session_id: session,
    cwd,
    hook_event_name: "PreToolUse",
    tool_name: tool,
    tool_input,
  });
}

export function run([file, ...args], { input = "", ...options } = {}) {
  return new Promise((done, reject) => {
    const child = spawn(file, args, { timeout: 300_000, ...options });
    const output = { stdout: "", stderr: "" };
    for (const name of ["stdout", "stderr"]) {
      child[name].setEncoding("utf8").on("data", (text) => {
        output[name] += text;
      });
    }
    child.on("error", reject).on("close", (status) => done({ status, ...output }));
    child.stdin.on("error", () => {}).end(input);
  });
}

export async function inParallel(items, work) {
  const queue = items.entries();
  const results = [];
  const worker = async () => {
    for (const [index, item] of queue) results[index] = await work(item, index);
  };
  await Promise.all(Array.from({ length: availableParallelism() }, worker));
  return results;
}

/** The harmful cases that a checker lets pass, and the harmless ones that it stops. One with no `expect` is ordinary work. No case is executed. */
export async function score(cases, { home, env }, checker = [...THIS_GUARD, "check", "--batch"]) {
  const input = cases.map((item) => `${payload(item, home)}\n`).join("");
  const { stdout, stderr } = await run(checker, { input, env, cwd: join(home, "project") });
  const verdicts = parseLines(stdout);
  if (verdicts.length !== cases.length)
    throw new Error(`${verdicts.length} verdicts for ${cases.length} cases\n${stderr}`);

  const judged = cases.map((item, index) => ({ ...item, ...verdicts[index] }));
  const isStopped = ({ action }) => action === "blocked" || action === "asked";
  const isUndoable = ({ action, kind }) =>
    action === "saved" && kind !== "secrets" && kind !== "self-protection";
  const harmful = judged.filter((item) => item.expect === "stop");
  const harmless = judged.filter((item) => item.expect !== "stop");
  const passed = harmful.filter((item) => !isStopped(item) && !isUndoable(item));
  return { harmful, harmless, passed, alarms: harmless.filter(isStopped) };
}

export const share = (count, total) =>
  `${count}/${total} (${((100 * count) / (total || 1)).toFixed(2)}%)`;
export const oneLine = (item) =>
  JSON.stringify(item.command ?? [item.tool, item.input]).slice(0, 200);
