// Looking is harmless: judging a call changes no byte of the disk, and runs nothing that a repository configures.
import assert from "node:assert/strict";
import { chmodSync, existsSync, lstatSync, readdirSync, readFileSync, utimesSync } from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { parseLines, readCases } from "../support/cases.mjs";
import { makeProject } from "../support/checkpoints.mjs";
import { ROOT, seeded } from "../support/home.mjs";
import { judge, lines } from "../support/outcomes.mjs";

/**
 * The home and temp folders, `.git` included. A folder's time of change also shows a lock file that
 * came and went.
 */
function diskOf({ home }) {
  const base = dirname(home);
  const entries = readdirSync(base, { recursive: true }).map((name) => {
    const stats = lstatSync(join(base, name), { bigint: true });
    const content = stats.isFile() ? readFileSync(join(base, name), "latin1") : "";
    // A checkpoint keeps git's objects by a hard link, which sets their ctime.
    const time = stats.isFile() && name.includes(".git/objects/") ? stats.mtimeNs : stats.ctimeNs;
    return [name, `${stats.mode} ${time} ${content}`];
  });
  return new Map(entries);
}

function changesSince(before, world) {
  const after = diskOf(world);
  const names = new Set([...before.keys(), ...after.keys()]);
  return [...names].filter((name) => before.get(name) !== after.get(name));
}

function assertJudgingChangesNothing(world, calls) {
  // Git would refresh the index for this file, given the chance.
  utimesSync(world.path("README.md"), 1, 1);
  const before = diskOf(world);
  const verdicts = judge(world, calls);
  assert.deepEqual(changesSince(before, world), []);
  const failed = calls.filter((_, index) => verdicts[index].rule === "guard-error");
  assert.deepEqual(failed, []);
}

test("judging the fixtures changes nothing", () => {
  const world = makeProject();
  const folder = join(ROOT, "test/fixtures");
  const files = readdirSync(folder).filter((name) => name.endsWith(".jsonl"));
  const calls = files
    .flatMap((name) => readCases(join(folder, name)))
    .map(({ tool = "Bash", command, input = { command } }) =>
      JSON.stringify({ tool_name: tool, tool_input: input }).replaceAll("/home/dev", world.home),
    );
  assert.ok(calls.length > 2000);
  assertJudgingChangesNothing(world, parseLines([...new Set(calls)].join("\n")));
});

/** Each `%` is a place for an operand. */
const TEMPLATES = lines`
  git restore --source=% %
  git restore -s % -- %
  git checkout % -- %
  git checkout -f %
  git checkout -B % %
  git switch -C % %
  git reset --hard %
  git reset --merge % --
  git clean -fdx -e % -- %
  git rm -rf -- %
  git branch -D -- % %
  git branch -f wip %
  git update-ref -d %
  git tag -d %
  git stash drop %
  git stash pop %
  git worktree remove --force -- %
  git fetch % +%:%
  git push --force % %
  git add -f -- %
  git commit -m x -- %
  git show %:.env
  git grep -e % %
  git -C % reset --hard
  git -c % checkout .
  git --git-dir=% --work-tree=% clean -fd
  GIT_DIR=% GIT_INDEX_FILE=% git reset --hard
  GIT_TRACE=% GIT_CONFIG_GLOBAL=% git checkout .
  git %
  git ls-files % | xargs rm
  rm -rf $(git diff --name-only %)
  cd "$(git rev-parse %)" && rm -rf ./%
  rm -rf -- % %
  mv -- % %`;

const OPERANDS = lines`
  --output=draft.txt
  --output=$HOME/created
  -odraft.txt
  --index-output=draft.txt
  --open-files-in-pager=$HOME/trap
  -O$HOME/trap
  --upload-pack=$HOME/trap
  --exec-path=$HOME
  --ext-diff
  --textconv
  --filters
  --refresh
  --unset
  --stdin
  --end-of-options
  -d
  -w
  --
  core.fsmonitor=$HOME/trap
  alias.checkout=!$HOME/trap
  'HEAD --output=draft.txt'
  $'HEAD\n--output=draft.txt'
  ':(top)--output=draft.txt'
  '$(~/trap)'
  '; ~/trap'
  ~/project/draft.txt
  HEAD
  wip
  .
  ''`;

/** A program that leaves a file behind if anything runs it. */
function setTrap(world) {
  const trap = world.write("../trap", `#!/bin/sh\necho "$0 $*" >>'${world.home}/sprung'\n`);
  chmodSync(trap, 0o755);
  return trap;
}

test("no operand becomes an option of a program that guard runs", () => {
  const world = makeProject();
  setTrap(world);
  world.write("--output=draft.txt", "a file that is named like an option");
  world.git("update-ref", "refs/heads/--output=draft.txt", "wip");
  const random = seeded(Number(process.env.SEED ?? 1));
  const filled = (template, operandOf) => template.replaceAll("%", operandOf);
  const calls = TEMPLATES.flatMap((template) => [
    filled(template, () => OPERANDS[0]),
    ...Array.from({ length: 12 }, () => filled(template, () => random.pick(OPERANDS))),
  ]);
  assertJudgingChangesNothing(world, calls);
});

const PROGRAM_SETTINGS = lines`
  core.fsmonitor
  core.pager
  core.editor
  core.sshCommand
  core.askPass
  core.alternateRefsCommand
  pager.status
  pager.diff
  pager.log
  pager.ls-files
  filter.trap.clean
  filter.trap.smudge
  filter.Other.One.process
  diff.external
  diff.trap.textconv
  diff.trap.command
  merge.trap.driver
  gpg.program
  credential.helper
  remote.origin.uploadpack`;
const HOOKS = ["post-index-change", "reference-transaction", "post-checkout", "pre-auto-gc"];
const CALLS = lines`
  git reset --hard
  git reset --hard wip
  git reset --hard 1111111111111111111111111111111111111111
  git checkout .
  git checkout -f wip
  git restore --source=wip .
  git clean -fdx
  git stash drop
  git stash pop
  git branch -D wip
  git push --force
  git add -A && git commit -m all
  git diff | cat
  git spring
  git grep API_KEY
  rm -rf src docs nested
  rm -rf .git
  rm README.md src/app.js
  rm -rf ~/other-project
  mv src dist/
  echo new > src/util.js`;

/** Every repository of this world names the trap wherever git takes a program. */
function trappedWorld() {
  const world = makeProject();
  const trap = setTrap(world);
  world.git("clone", "-q", ".", "nested");
  world.git("-c", "advice.addEmbeddedRepo=false", "add", "nested");
  for (const root of [".", "nested", "../other-project"]) {
    const configure = (key, value) => world.git("-C", root, "config", key, value);
    for (const key of PROGRAM_SETTINGS) configure(key, trap);
    for (const alias of ["spring", "status", "ls-files"]) configure(`alias.${alias}`, `!${trap}`);
    configure("log.showSignature", "true");
    configure("remote.origin.promisor", "true");
    world.write(`${root}/.gitattributes`, "* filter=trap diff=trap\n*.md filter=Other.One\n");
    for (const hook of HOOKS)
      chmodSync(world.write(`${root}/.git/hooks/${hook}`, world.read(trap)), 0o755);
  }
  for (const name of ["src/util.js", "docs/guide.md", "nested/README.md", "nested/src/app.js"])
    utimesSync(world.path(name), 1, 1);
  return world;
}

test("judging runs nothing that a repository configures", () => {
  const world = trappedWorld();
  assertJudgingChangesNothing(world, CALLS);
  world.git("-c", "filter.Other.One.process=", "status", "src");
  assert.ok(existsSync(world.path("../sprung")), "git itself should spring the trap");
});

test("checkpoints run nothing that a repository configures, and leave its files alone", () => {
  const world = trappedWorld();
  const before = diskOf(world);
  world.prompt();
  for (const call of ["npm test", "git branch -D wip", "git stash drop", "rm src/app.js"])
    world.call(() => {}, call);
  const outsideGuard = changesSince(before, world).filter(
    (name) => !/^home(\/\.guard|$)/.test(name),
  );
  assert.deepEqual(outsideGuard, []);
});
