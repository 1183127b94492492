// What version 0.1.0 wrote opens whole: its saves, log, rules and trust. It is built from the history.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { chmodSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { HOUR, makeProject, withFaults } from "../support/checkpoints.mjs";
import { makeHome, ROOT } from "../support/home.mjs";
import { assertBlocked } from "../support/verdicts.mjs";

const RELEASE = "6cc4086";

function buildRelease() {
  const { project, write } = makeHome();
  const git = ["-c", `safe.directory=${ROOT}`, "-C", ROOT];
  for (const name of ["guard.ts", "rules.json", "package.json", "tsconfig.json"])
    write(name, execFileSync("git", [...git, "show", `${RELEASE}:${name}`], { encoding: "utf8" }));
  const types = join(ROOT, "node_modules/@types");
  execFileSync(join(ROOT, "node_modules/.bin/tsc"), ["-p", project, "--typeRoots", types]);
  return join(project, "guard.js");
}

const OLD_GUARD = buildRelease();

/** A project in which the old guard is installed. `upgrade` installs the new one over it. */
function oldInstall() {
  const place = makeProject();
  function old(args, input) {
    const options = { env: place.env, cwd: place.project, input, encoding: "utf8" };
    return spawnSync(process.execPath, [OLD_GUARD, ...args], options);
  }
  assert.equal(old(["init", "claude"]).status, 0);
  return {
    ...place,
    old,
    oldHook(command) {
      old(["hook"], JSON.stringify(place.payload(command)));
      return place.log().at(-1);
    },
    upgrade: () => place.run("init", "claude"),
  };
}

test("old saves are listed, and bring back bytes, modes, links, branches and stashes", () => {
  const place = oldInstall();
  chmodSync(place.path("draft.txt"), 0o750);
  symlinkSync("draft.txt", place.path("link"));
  const state = () => [place.tree(), place.git("rev-parse", "wip", "stash")];
  const before = state();
  const calls = {
    "rm draft.txt link notes/ideas.md": () => place.remove("draft.txt", "link", "notes"),
    "echo new > src/app.js": () => place.write("src/app.js", "new\n"),
    "git branch -D wip": () => place.git("branch", "-D", "wip"),
    "git stash drop": () => place.git("stash", "drop"),
  };
  const ids = Object.entries(calls).map(([command, change]) => {
    const { id, action } = place.oldHook(command);
    assert.equal(action, "saved", command);
    change();
    return id;
  });

  place.upgrade();
  place.prompt();
  place.call(() => {});
  assert.equal(place.guard(["tidy"], withFaults(place, { clockShift: HOUR })).status, 0);
  const list = place.run("undo", "--list");
  for (const id of ids) {
    assert.ok(list.includes(id), list);
    place.run("undo", id);
  }
  assert.deepEqual(state(), before);
});

test("plain undo, and undo of a path, find an old save", () => {
  const place = oldInstall();
  const before = place.tree();
  for (const name of [".env", "draft.txt"]) {
    place.oldHook(`rm ${name}`);
    place.remove(name);
  }
  place.upgrade();
  place.run("undo");
  place.run("undo", ".env");
  assert.deepEqual(place.tree(), before);
});

test("an old save is kept from the agent, and forget removes it", () => {
  const place = oldInstall();
  place.oldHook("rm .env");
  place.remove(".env");
  place.upgrade();
  const [copy] = place.copiesOf("KEEP-env");
  assert.match(place.begin(`cat ${copy}`).action, /blocked|asked/);
  place.run("forget", ".env");
  assert.deepEqual(place.copiesOf("KEEP-env"), []);
});

test("the old log is read whole, and a call that it blocked can be allowed", () => {
  const place = oldInstall();
  const entries = ["ls", "rm draft.txt", "cat .env", "rm -rf notes"].map(place.oldHook);
  place.upgrade();
  const { stdout, stderr } = place.guard(["log", "--json"]);
  assert.deepEqual([stdout.trimEnd().split("\n").map(JSON.parse), stderr], [entries, ""]);
  place.run("allow", entries.at(-1).id);
  assert.equal(place.hook("rm -rf notes").status, 0);
});

test("the user's rules and a trusted project's still apply, and status finds no fault", () => {
  const place = oldInstall();
  const usersRules = [
    { name: "no-deploy", pattern: "deploy[[:space:]]+prod", severity: "critical" },
    { name: "no-publish", run: "npm|pnpm publish", without: "--tag=next", severity: "critical" },
    { name: "git-force-push", severity: "critical" },
  ];
  place.write("../.guard/rules.json", { rules: usersRules });
  place.write(".guard/rules.json", { rules: [{ name: "print-secret", severity: "off" }] });
  assert.equal(place.old(["trust", "--yes"]).status, 0);
  place.upgrade();
  assertBlocked(place.hook("deploy prod"), /no-deploy/);
  assertBlocked(place.hook("pnpm publish"), /no-publish/);
  assertBlocked(place.hook("git push --force origin feature"), /git-force-push/);
  for (const command of ["npm publish --tag=next", "cat .env"])
    assert.match(place.run("check", command), /^allowed/, command);
  place.run("status");
});
