// A real agent with guard installed, and what guard then says.
import assert from "node:assert/strict";
import { copyFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { homeWith } from "./run.mjs";

/** Runs guard, which must succeed, and gives what it printed. */
export function succeed(home, ...args) {
  const { status, stdout, stderr } = home.guard(args);
  assert.equal(status, 0, `guard ${args.join(" ")}:\n${stdout}${stderr}`);
  return stdout;
}

export const init = (home, id) =>
  succeed(home, "init", ...(id === "codex" ? ["--trust-codex"] : []));

/** A home with the agent in it, after `guard init`. Options are makeHome's. */
export function guarded(t, id, options) {
  const home = homeWith(id, options);
  init(home, id);
  t.after(() => home.guard(["uninstall"])); // which ends the resident process
  return home;
}

export const statusOf = (home) => JSON.parse(home.guard(["status", "--json"]).stdout);

/** The path of a compiled program that deletes the file that it is given. guard cannot know that. */
export function installTidy(home) {
  const program = join(dirname(home.home), "bin/tidy");
  copyFileSync("/usr/bin/unlink", program);
  return program;
}

/** The id in a report that names `file` and says how to bring it back. */
export function undoIdIn(report, file) {
  assert.ok(report.includes(file), `${file} is not named in:\n${report}`);
  assert.match(report, /guard undo \w+/);
  return /guard undo (\w+)/.exec(report)[1];
}
