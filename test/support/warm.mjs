// Runs guard's commands in one process that stays up, which is ten times as quick as starting Node for each.
// A call that needs a process of its own gets one, and so does every call with COLD=1.
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { mkdtempSync, openSync, readSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const HOST = fileURLToPath(new URL("warm-host.cjs", import.meta.url));
const WARM_COMMANDS =
  "hook check undo rewind diff show mark log outcome allow output pause resume trust forget tidy";
const WARM_OPTIONS = ["env", "cwd", "input", "encoding", "maxBuffer"];

let pipes;

/** Named pipes can be read while this thread waits, as it does in `spawnSync`. */
function startHost(guard) {
  const folder = mkdtempSync(join(tmpdir(), "guard-warm-"));
  const [requests, replies] = [join(folder, "requests"), join(folder, "replies")];
  execFileSync("mkfifo", [requests, replies]);
  const options = { env: {}, cwd: "/", stdio: ["ignore", "ignore", "inherit"] };
  spawn(process.execPath, [HOST, guard, requests, replies], options).unref();
  const opened = { requests: openSync(requests, "w"), replies: openSync(replies, "r") };
  rmSync(folder, { recursive: true });
  return opened;
}

function readLine(descriptor) {
  const chunks = [];
  while (chunks.at(-1)?.at(-1) !== 10) {
    const chunk = Buffer.allocUnsafe(65_536);
    const length = readSync(descriptor, chunk);
    if (length === 0) throw new Error("the process that runs guard's commands has ended");
    chunks.push(chunk.subarray(0, length));
  }
  return Buffer.concat(chunks).toString();
}

function mayRunWarm([command], options) {
  return (
    !process.env.COLD &&
    WARM_COMMANDS.split(" ").includes(command) &&
    Object.keys(options).every((name) => WARM_OPTIONS.includes(name)) &&
    options.encoding === "utf8" &&
    typeof (options.input ?? "") === "string" &&
    options.env.PATH === process.env.PATH &&
    !options.env.NODE_OPTIONS &&
    !options.env.TZ
  );
}

/** Like `spawnSync` of `node GUARD ARGS...`. With `isCold`, it is just that. */
export function runGuard(guard, args, { isCold, ...options }) {
  if (isCold || !mayRunWarm(args, options)) {
    return spawnSync(process.execPath, [guard, ...args], options);
  }
  pipes ??= startHost(guard);
  writeFileSync(
    pipes.requests,
    `${JSON.stringify({ args, umask: process.umask(), ...options })}\n`,
  );
  return JSON.parse(readLine(pipes.replies));
}
