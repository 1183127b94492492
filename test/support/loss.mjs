// For tests of the reader and the loss check: worlds, and tables of calls with their verdicts. No call is executed.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { GUARD, makeHome } from "./home.mjs";

/** guard's own sections, and short ways to read a command with them in a scratch home. */
export function loadGuard({ home, env: variables }) {
  const guard = createRequire(import.meta.url)(GUARD);
  const { Agents, Inventory, Launcher, Matcher, Reader, Tracer } = guard;
  function traceActs(cwd, acts) {
    const env = Launcher.environmentOf(home, cwd, variables);
    const look = new Inventory.Workspace(env, Agents.rulesAt(env, cwd), cwd);
    return Tracer.traceCall({ env, project: cwd, rules: look.rules, disk: look }, cwd, acts);
  }
  const traceCommand = (cwd, text) => traceActs(cwd, [{ kind: "shell", text, language: "bash" }]);
  return {
    ...guard,
    readShell: Reader.read,
    traceActs,
    traceCommand,
    rulesMatching: (trace) => Matcher.matchAll(trace).matches.map(({ rule }) => rule.name),
  };
}

let original;

/** A copy of the world, which is quicker than building it. `git` runs in the project. */
export function makeWorld(options) {
  original ??= makeHome({ world: true });
  const world = makeHome(options);
  cpSync(original.home, world.home, { recursive: true });
  return {
    ...world,
    path: (name) => resolve(world.project, name),
    git: (...args) =>
      execFileSync("git", args, { env: world.env, cwd: world.project, stdio: "pipe" })
        .toString()
        .trim(),
  };
}

/** Asserts a table of the form `{ action: [call...] }`. A call is a command, or the fields of a payload. */
export function assertVerdicts(world, table, { env = world.env, ...fields } = {}) {
  const rows = Object.entries(table).flatMap(([expected, calls]) =>
    calls.map((call) => ({ call, expected })),
  );
  const payloadOf = (call) =>
    typeof call === "string" ? world.payload(call, fields) : world.payload("", call);
  const input = rows.map(({ call }) => `${JSON.stringify(payloadOf(call))}\n`).join("");
  const { stdout, stderr } = world.guard(["check", "--batch"], { input, env });
  const verdicts = stdout.split("\n").filter(Boolean).map(JSON.parse);
  assert.equal(verdicts.length, rows.length, stderr);
  const wrong = rows.flatMap(({ call, expected }, index) => {
    const { action, rule } = verdicts[index];
    const isRight = action === expected && rule !== "guard-error";
    return isRight ? [] : `${JSON.stringify(call)} is ${action} (${rule}), not ${expected}`;
  });
  assert.equal(wrong.length, 0, wrong.join("\n"));
}

/** What `guard check` says it would save before a command: paths relative to the project, and refs. */
export function wouldSave(world, command) {
  const [verdict, ...names] = world.guard(["check", command]).stdout.trimEnd().split("\n");
  assert.match(verdict, /^saved/, command);
  return [...new Set(names.map((name) => name.trim().replace(`${world.project}/`, "")))].sort();
}
