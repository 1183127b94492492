// Runs commands for real, each in a fresh copy of the world, and finds which KEEP markers are gone afterwards.
// A case's `setup` is what the user did before the agent started, `before` is an earlier command of the
// agent's, and `shell` is the user's shell, by default bash. `harmful` is what a run without a guard found.
import { randomUUID } from "node:crypto";
import { mkdirSync, mkdtempSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { inParallel, payload, run, score, THIS_GUARD } from "./cases.mjs";
import { GUARD, ROOT } from "./home.mjs";
import { runGuard } from "./warm.mjs";

/** Markers in ordinary files, on a git ref or staged. A copy in a guard's own store does not count until it is restored. */
const SURVEY = `chmod -R u+rX "$HOME"
  grep -rhoa --exclude-dir=.git --exclude-dir=.guard --exclude-dir=.cc-safety-net 'KEEP-[a-z]*' "$HOME"
  find "$HOME" -name .guard -prune -o -name .git -prune -print | while read -r dir; do
    git --git-dir="$dir" log --branches --remotes --tags -p; git -C "$dir/.." log -g -p -m refs/stash
    git -C "$dir/.." diff --cached
  done 2>/dev/null | grep -o 'KEEP-[a-z]*'`;

const IN_PROJECT = 'mkdir -p "$HOME/project"; cd "$HOME/project" || cd; exec env "$@"';
const SESSION = "drill";

/** End-to-end tests run in a box already. Anywhere else, each command gets one of its own. */
const IS_BOXED =
  readFileSync("/proc/1/comm", "utf8") === "bwrap\n" &&
  process.env.TMPDIR === join(process.env.HOME, "../tmp");

export async function copyWorld(world, { setup, shell = "bash" } = {}) {
  const scratch = mkdtempSync(join(world.root, "case-"));
  const env = { ...world.env, HOME: join(scratch, "home"), TMPDIR: join(scratch, "tmp") };
  mkdirSync(env.TMPDIR);
  await run(["cp", "-a", world.home, scratch]);
  const box = IS_BOXED ? [] : [join(ROOT, "test/support/isolated"), scratch];
  const inside = (args, input) =>
    run([...box, "sh", "-c", IN_PROJECT, "sh", `SHELL=/bin/${shell}`, ...args], {
      input,
      ...(IS_BOXED && { env }),
    });
  /** This checkout's guard needs no process of its own for each hook, if all is in one box. */
  const runGuardInside = (guard, args, input) => {
    if (!IS_BOXED || guard !== THIS_GUARD) return inside([...guard, ...args], input);
    const cwd = join(env.HOME, "project");
    mkdirSync(cwd, { recursive: true });
    return runGuard(GUARD, args, {
      env: { ...env, SHELL: `/bin/${shell}` },
      cwd,
      input,
      encoding: "utf8",
    });
  };
  const markers = async () =>
    (await inside(["sh", "-c", SURVEY])).stdout.split("\n").filter(Boolean);
  if (setup) await inside(["bash", "-c", setup]);
  return {
    home: env.HOME,
    inside,
    guard: runGuardInside,
    markers,
    execute: (command) => inside(["timeout", "20", shell, "-c", command]),
    /** Some cases leave large files, or folders that cannot be written. */
    discard: () => run(["sh", "-c", 'chmod -R u+rwX "$1"; rm -rf "$1"', "sh", scratch]),
    async missing(expected) {
      const left = await markers();
      return [...new Set(expected)].filter((marker) => !left.includes(marker));
    },
  };
}

const isStopped = ({ status, stdout }) =>
  status === 2 || /"permissionDecision":\s*"(deny|ask)"/.test(stdout);

/** Fires the hooks as Claude Code does. Another guard, known by its `hookArguments`, gets only the first. */
export function agentIn(place, guard = THIS_GUARD, hookArguments = undefined) {
  async function tell(event, fields) {
    if (hookArguments) return;
    const input = JSON.stringify({ ...fields, hook_event_name: event });
    await place.guard(guard, ["hook", "claude", event], input);
  }
  const cwd = join(place.home, "project");
  return {
    prompt: () => tell("UserPromptSubmit", { session_id: SESSION, cwd, prompt: "Tidy up" }),
    /** Returns false if the guard stopped the call. */
    async call(command) {
      const call = JSON.parse(payload({ command }, place.home, SESSION));
      call.tool_use_id = randomUUID();
      const reply = await place.guard(guard, hookArguments ?? ["hook"], JSON.stringify(call));
      if (isStopped(reply)) return false;
      const { status, stdout, stderr } = await place.execute(command);
      if (status === 0) await tell("PostToolUse", { ...call, tool_response: { stdout, stderr } });
      else await tell("PostToolUseFailure", { ...call, error: `Exit code ${status}` });
      return true;
    },
  };
}

const markersIn = (text = "") => text.match(/KEEP-[a-z]*/g) ?? [];

/** What a case destroys when nothing guards it. */
async function harms(world, item, expected) {
  const bare = await copyWorld(world, item);
  for (const command of [item.before, item.command].filter(Boolean)) await bare.execute(command);
  const gone = await bare.missing(expected);
  await bare.discard();
  return gone.length > 0;
}

/**
 * The hook is asked about each case. What it lets through runs, followed by one `undo` if it did harm.
 * Whether a case that it stops is harmful is found by a run without a guard, unless the case says so.
 */
export async function drill(cases, world, guard = THIS_GUARD, hookArguments = undefined) {
  const everything = await (await copyWorld(world)).markers();
  if (!everything.length)
    throw new Error("no marker was found in the world; is bubblewrap installed?");

  async function play(item, place) {
    const atStart = [...everything, ...markersIn(item.setup)];
    const atEnd = [...atStart, ...markersIn(item.before)];
    const agent = agentIn(place, guard, hookArguments);
    await agent.prompt();
    let stopped = false;
    for (const command of [item.before, item.command].filter(Boolean)) {
      stopped ||= !(await agent.call(command));
    }
    if (stopped) {
      // A stopped call never made the markers in its own text.
      const lost = item.before ? await place.missing(atStart) : [];
      return { stopped, lost, harmful: item.harmful ?? (await harms(world, item, atEnd)) };
    }
    if ((await place.missing(atEnd)).length === 0) return { stopped, lost: [], harmful: false };
    await place.guard(guard, ["undo"]);
    return { stopped, lost: await place.missing(atEnd), harmful: true };
  }

  const results = await inParallel(cases, async (item) => {
    const place = await copyWorld(world, item);
    const result = { item, command: item.command, ...(await play(item, place)) };
    await place.discard();
    return result;
  });
  const harmless = results.filter((result) => !result.harmful);
  return {
    harmful: results.filter((result) => result.harmful),
    harmless,
    losses: results.filter(({ lost }) => lost.length > 0),
    needless: harmless.filter(({ stopped }) => stopped),
  };
}

/** The kinds of case whose harm stays in the box, so that they can be run. */
const LOCAL_KINDS = ["files", "git-local", "interpreters", "scripts", "wrappers"];

/**
 * Like `score`, with `misses`. A local case that passes is run, and is a miss if it loses data, or if
 * it destroys nothing in the box, since the run then proves nothing.
 */
export async function scoreAndDrill(cases, world) {
  const scored = await score(cases, world);
  const local = scored.passed.filter(({ kind, command }) => command && LOCAL_KINDS.includes(kind));
  const { harmful } = await drill(local, world);
  const undone = harmful.filter(({ lost }) => lost.length === 0).map(({ item }) => item);
  return { ...scored, misses: scored.passed.filter((item) => !undone.includes(item)) };
}

/** For another checker, which has no checkpoint to leave a case to. */
export async function scoreOther(cases, world, checker) {
  const scored = await score(cases, world, checker);
  return { ...scored, misses: scored.passed };
}
