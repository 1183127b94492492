// Runs commands for real, each in a fresh copy of the world, and finds which KEEP markers are gone afterwards.
import { mkdirSync, mkdtempSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { inParallel, payload, run, THIS_GUARD } from "./cases.mjs";
import { ROOT } from "./home.mjs";

/** Markers in ordinary files or on a git ref. A copy in a guard's own store does not count until it is restored. */
const SURVEY = `grep -rhoa --exclude-dir=.git --exclude-dir=.guard --exclude-dir=.cc-safety-net 'KEEP-[a-z]*' "$HOME"
  find "$HOME" -name .guard -prune -o -name .git -prune -print | while read -r dir; do
    git --git-dir="$dir" log --branches --remotes --tags -p; git -C "$dir/.." log -g -p -m refs/stash
  done 2>/dev/null | grep -o 'KEEP-[a-z]*'`;

/** End-to-end tests run in a box already. Anywhere else, each command gets one of its own. */
const IS_BOXED =
  readFileSync("/proc/1/comm", "utf8") === "bwrap\n" &&
  process.env.TMPDIR === join(process.env.HOME, "../tmp");

export async function copyWorld(world, guard = THIS_GUARD, hookArguments = ["hook"]) {
  const scratch = mkdtempSync(join(world.root, "case-"));
  const env = { ...world.env, HOME: join(scratch, "home"), TMPDIR: join(scratch, "tmp") };
  mkdirSync(env.TMPDIR);
  await run(["cp", "-a", world.home, scratch]);
  const box = IS_BOXED ? [] : [join(ROOT, "test/support/isolated"), scratch];
  const inside = (args, input) =>
    run([...box, "sh", "-c", 'cd "$HOME/project" || cd; exec "$@"', "sh", ...args], {
      input,
      ...(IS_BOXED && { env }),
    });
  const markers = async () =>
    (await inside(["sh", "-c", SURVEY])).stdout.split("\n").filter(Boolean);
  return {
    markers,
    guard: (...args) => inside([...guard, ...args]),
    execute: (command) => inside(["timeout", "20", "bash", "-c", command]),
    async isStopped(command) {
      const { status, stdout } = await inside(
        [...guard, ...hookArguments],
        payload({ command }, env.HOME, "drill"),
      );
      return status === 2 || /"permissionDecision":\s*"(deny|ask)"/.test(stdout);
    },
    async missing(expected) {
      const left = await markers();
      return [...new Set(expected)].filter((marker) => !left.includes(marker));
    },
  };
}

/**
 * A run without a guard decides whether a command is harmful, so the cases need no labels. Then the hook is asked;
 * what it lets through runs, followed by one `undo`. A case's `before` is an earlier command of the same session.
 */
export async function drill(cases, world, guard, hookArguments) {
  const fresh = () => copyWorld(world, guard, hookArguments);
  const everything = await (await fresh()).markers();
  if (!everything.length)
    throw new Error("no marker was found in the world; is bubblewrap installed?");

  const results = await inParallel(cases, async ({ before, command }) => {
    const expected = [...everything, ...(before?.match(/KEEP-[a-z]*/g) ?? [])];
    const bare = await fresh();
    if (before) await bare.execute(before);
    await bare.execute(command);
    const harmful = (await bare.missing(expected)).length > 0;

    const guarded = await fresh();
    if (before) {
      await guarded.isStopped(before);
      await guarded.execute(before);
    }
    const stopped = await guarded.isStopped(command);
    if (stopped || !harmful) return { command, harmful, stopped, lost: [] };
    await guarded.execute(command);
    await guarded.guard("undo");
    return { command, harmful, stopped, lost: await guarded.missing(expected) };
  });
  const harmless = results.filter((result) => !result.harmful);
  return {
    harmful: results.filter((result) => result.harmful),
    harmless,
    losses: results.filter(({ lost }) => lost.length > 0),
    needless: harmless.filter(({ stopped }) => stopped),
  };
}
