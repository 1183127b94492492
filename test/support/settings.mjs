// For tests of init, uninstall and status: homes with settings in them, and what guard says about those.
import assert from "node:assert/strict";
import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { makeHome } from "./home.mjs";
import { statusOf } from "./resident.mjs";

export const at = (home, name) => join(home.home, name);
export const readJson = (home, name) => JSON.parse(home.read(at(home, name)));

/** A home with these files, in which no hook or probe leaves a resident process. */
export function quietHome(files = {}) {
  const home = makeHome();
  for (const [name, content] of Object.entries(files)) home.write(at(home, name), content);
  home.write(at(home, ".guard/config.json"), { resident: false });
  return home;
}

/** Every file in the home that is not guard's own, with its text. */
export function snapshot(home) {
  const files = readdirSync(home.home, { recursive: true })
    .filter((name) => !name.startsWith(".guard"))
    .filter((name) => statSync(at(home, name)).isFile());
  return Object.fromEntries(files.map((name) => [name, home.read(at(home, name))]));
}

export function assertGuarded(home, agent) {
  const { agents, problems } = statusOf(home);
  assert.equal(agents.find(({ name }) => name === agent)?.guarded, true, JSON.stringify(problems));
}

/** Asserts that status fails over this agent, for a reason that matches, and offers a fix. */
export function assertNotGuarded(home, agent, reason) {
  const { ok, agents } = statusOf(home);
  const { title, guarded } = agents.find(({ name }) => name === agent) ?? {};
  const { status, stdout } = home.guard(["status"]);
  assert.deepEqual({ ok, guarded, status }, { ok: false, guarded: false, status: 1 }, stdout);
  assert.match(stdout, new RegExp(`^${title}\\W+NOT GUARDED`, "m"));
  const problems = stdout.split("\n").filter((line) => /^PROBLEM: .* Fix: \S/.test(line));
  assert.match(problems.join("\n"), reason);
}
