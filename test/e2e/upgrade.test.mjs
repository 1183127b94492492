// What earlier versions wrote opens whole: stores of format 1 and 2, the log, rules and trust.
// Those versions are built from the history.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { chmodSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { agentIn, filesUnder, HOUR, makeProject, withFaults } from "../support/checkpoints.mjs";
import { makeHome, ROOT } from "../support/home.mjs";
import { assertBlocked } from "../support/verdicts.mjs";

function build(commit) {
  const { project, write } = makeHome();
  const git = ["-c", `safe.directory=${ROOT}`, "-C", ROOT];
  for (const name of ["guard.ts", "rules.json", "package.json", "tsconfig.json"])
    write(name, execFileSync("git", [...git, "show", `${commit}:${name}`], { encoding: "utf8" }));
  const types = join(ROOT, "node_modules/@types");
  execFileSync(join(ROOT, "node_modules/.bin/tsc"), ["-p", project, "--typeRoots", types]);
  return join(project, "guard.js");
}

const FORMAT_1 = build("6cc4086");
const FORMAT_2 = build("7863ecf");

/** A project in which the old guard is installed. `upgrade` installs the new one over it. */
function oldInstall(oldGuard = FORMAT_1) {
  const place = makeProject();
  function old(args, input) {
    const options = { env: place.env, cwd: place.project, input, encoding: "utf8" };
    return spawnSync(process.execPath, [oldGuard, ...args], options);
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

/** The guard of format 2, with an agent whose hooks go to it. */
function format2Install() {
  const place = oldInstall(FORMAT_2);
  const guard = (args, { input }) => place.old(args, input);
  return { place, agent: agentIn({ ...place, guard }) };
}

function collectGarbage(place) {
  place.git("reflog", "expire", "--expire=now", "--expire-unreachable=now", "--all");
  place.git("gc", "-q", "--prune=now");
}

/** Loses one thing in each call, under the guard of format 2. The ids are those of its log. */
function lossesInFormat2() {
  const { place, agent } = format2Install();
  place.write("docs/guide.md", "KEEP-staged\n");
  place.git("add", "docs");
  place.write("docs/guide.md", "KEEP-unstaged\n");
  const before = { tree: place.tree(), commits: place.git("rev-parse", "HEAD", "wip") };
  const lose = (change) => agent.call(change).id;
  agent.prompt();
  const ids = {
    untracked: lose(() => place.remove("draft.txt")),
    committed: lose(() => place.write("README.md", "overwritten\n")),
    staged: lose(() => place.git("reset", "-q", "--", "docs")),
    branch: lose(() => {
      place.git("branch", "-D", "wip");
      collectGarbage(place);
    }),
    repository: lose(() => place.remove(".git")),
    ignored: lose(() => place.remove(".env")),
    unfinished: agent.begin().id,
  };
  place.remove("notes/ideas.md");
  return { place, before, ids };
}

/** Each gets the project ready, and returns the way to run guard in it. */
const READERS = {
  "the guard that wrote it": (place) => place.old,
  "this guard, at once": (place) => {
    place.upgrade();
    return place.guard;
  },
  "this guard, after another turn and a tidy": (place) => {
    place.upgrade();
    place.prompt();
    place.call(() => {});
    assert.equal(place.guard(["tidy"], withFaults(place, { clockShift: HOUR })).status, 0);
    return place.guard;
  },
  "this guard, after git has failed at each step of the conversion": (place) => {
    for (let at = 1; place.exists("../.guard/store/projects"); at++) {
      assert.ok(at < 60, "it is never converted");
      const fail = { operation: "git", at, lasts: true };
      const { stderr } = place.guard(["tidy"], withFaults(place, { fail, clockShift: HOUR }));
      assert.equal(/for now: git/.test(stderr), place.exists("../.guard/store/projects"), stderr);
    }
    place.upgrade();
    return place.guard;
  },
};

for (const [reader, prepare] of Object.entries(READERS)) {
  test(`each loss in a store of format 2 is undone by ${reader}`, async (t) => {
    const { place, before, ids } = lossesInFormat2();
    const guard = prepare(place);
    const undoes = (what, id, get, expected) =>
      t.test(what, () => {
        const { status, stdout, stderr } = guard(["undo", id]);
        assert.equal(status, 0, stdout + stderr);
        assert.equal(get(), expected, stdout + stderr);
      });
    const undoesFile = (what, id, name) =>
      undoes(what, id, () => place.tree()[name], before.tree[name]);
    const head = () => place.git("log", "--format=%H", "-1");
    const commits = () => place.git("rev-parse", "HEAD", "wip");
    const staged = () => place.git("show", ":docs/guide.md");

    await undoesFile("a file that went after the last look", ids.unfinished, "notes/ideas.md");
    await undoesFile("an ignored file", ids.ignored, ".env");
    await undoes("the repository", ids.repository, head, before.commits.split("\n")[0]);
    await undoes("an unpushed branch", ids.branch, commits, before.commits);
    await undoes("a version that was only staged", ids.staged, staged, "KEEP-staged");
    await undoesFile("a committed file", ids.committed, "README.md");
    await undoesFile("an untracked file", ids.untracked, "draft.txt");
    assert.deepEqual(place.tree(), before.tree);
    assert.equal(place.git("show", "wip:wip.js"), "KEEP-wip");
    assert.doesNotMatch(place.git("fsck", "--full"), /missing|broken/);
  });

  test(`a file that the user deleted after the last look in format 2 is found by ${reader}`, () => {
    const { place, agent } = format2Install();
    const before = place.tree();
    agent.prompt();
    agent.call(() => {});
    place.remove("draft.txt");
    const { status, stdout, stderr } = prepare(place)(["undo", "draft.txt"]);
    assert.equal(status, 0, stdout + stderr);
    assert.deepEqual(place.tree(), before);
  });
}

test("a store of format 2 whose state.json is damaged keeps what its journal names", () => {
  const { place, before, ids } = lossesInFormat2();
  for (const file of filesUnder(place.store).filter((it) => /state\.\w+$/.test(it)))
    writeFileSync(file, "{");
  place.upgrade();
  place.run("undo", ids.untracked);
  assert.equal(place.tree()["draft.txt"], before.tree["draft.txt"]);
});

test("an old save that cannot be read stays, and is named", () => {
  const place = oldInstall();
  place.oldHook("rm .env");
  const [save] = filesUnder(place.path("../.guard/saved")).filter((it) => it.endsWith("save.json"));
  writeFileSync(save, "{");
  assert.match(place.upgrade(), /stays in .*saved.* for now: its save.json cannot be read/);
  assert.notDeepEqual(place.copiesOf("KEEP-env"), []);
});
