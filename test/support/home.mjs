// Scratch homes for tests, and the ways in which tests call guard.
import { execFileSync, spawn } from "node:child_process";
import {
  existsSync,
  mkdirSync,
  mkdtempSync,
  readFileSync,
  realpathSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { runGuard } from "./warm.mjs";

export const ROOT = resolve(dirname(fileURLToPath(import.meta.url)), "../..");
/** With GUARD_JS, the tests run against another build. */
export const GUARD = process.env.GUARD_JS ?? join(ROOT, "guard.js");

const scratch = realpathSync(mkdtempSync(join(tmpdir(), "guard-test-")));
process.on("exit", () => removeScratch());

/** A `guard tidy` that a hook has started may still be writing there. */
function removeScratch(triesLeft = 10) {
  try {
    rmSync(scratch, { recursive: true, force: true, maxRetries: 2 });
  } catch (error) {
    if (error.code !== "ENOTEMPTY" || triesLeft === 0) throw error;
    removeScratch(triesLeft - 1);
  }
}

/** A new home with a `project` folder. With `world`, it holds what test/support/world builds. `within` chooses its disk. */
export function makeHome({ world = false, name = "home", within = scratch } = {}) {
  const base = mkdtempSync(join(within, "case-"));
  const home = join(base, name);
  const project = join(home, "project");
  const env = { PATH: process.env.PATH, HOME: home, TMPDIR: join(base, "tmp"), LANG: "C.UTF-8" };
  mkdirSync(env.TMPDIR);
  if (world) execFileSync(join(ROOT, "test/support/world"), [home], { env });
  mkdirSync(project, { recursive: true });

  const guard = (args, options) =>
    runGuard(GUARD, args, { env, cwd: project, encoding: "utf8", ...options });
  const payload = (command, more) => ({
    session_id: "test",
    cwd: project,
    tool_name: "Bash",
    tool_input: { command },
    ...more,
  });
  return {
    home,
    project,
    env,
    guard,
    payload,
    /** Starts a long-running command, such as `watch`. The caller ends it. */
    start: (args, options) =>
      spawn(process.execPath, [GUARD, ...args], { env, cwd: project, ...options }),
    hook: (command, more) => guard(["hook"], { input: JSON.stringify(payload(command, more)) }),
    /** Writes a file, named relative to the project. Anything but text is written as JSON. */
    write(relative, content) {
      const file = resolve(project, relative);
      mkdirSync(dirname(file), { recursive: true });
      writeFileSync(file, typeof content === "string" ? content : JSON.stringify(content));
      return file;
    },
    read: (relative) => readFileSync(resolve(project, relative), "utf8"),
    log() {
      const file = join(home, ".guard/activity.jsonl");
      return existsSync(file)
        ? readFileSync(file, "utf8").split("\n").filter(Boolean).map(JSON.parse)
        : [];
    },
  };
}

/** Of one try, no more time counts than this, since another test may have blocked the process. */
const LONGEST_TRY_MS = 5000;

/** Waits until `get` returns something truthy, and returns that. */
export async function eventually(get, what = "the condition", milliseconds = 15_000) {
  for (let left = milliseconds; left > 0; ) {
    const started = Date.now();
    const value = await get();
    if (value) return value;
    await new Promise((done) => setTimeout(done, 20));
    left -= Math.min(Date.now() - started, LONGEST_TRY_MS);
  }
  throw new Error(`gave up waiting for ${what}`);
}

/** A seeded generator (mulberry32), so that a failing property test can be run again. */
export function seeded(seed) {
  let state = seed;
  const next = () => {
    state = (state + 0x6d2b79f5) | 0;
    let mixed = Math.imul(state ^ (state >>> 15), 1 | state);
    mixed = (mixed + Math.imul(mixed ^ (mixed >>> 7), 61 | mixed)) ^ mixed;
    return ((mixed ^ (mixed >>> 14)) >>> 0) / 2 ** 32;
  };
  const below = (limit) => Math.floor(next() * limit);
  return { next, below, pick: (list) => list[below(list.length)] };
}
