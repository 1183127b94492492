// The loss check on git commands and repositories, and that looking at a repository is harmless.
import assert from "node:assert/strict";
import {
  chmodSync,
  existsSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  utimesSync,
} from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { makeHome } from "../support/home.mjs";
import { assertVerdicts, makeWorld, wouldSave } from "../support/loss.mjs";

const world = makeWorld();
const DISCARDS = [
  "git reset --hard",
  "git reset -q --hard HEAD",
  "git checkout .",
  "git checkout -- src",
  "git checkout HEAD -- .",
  "git checkout -f main",
  "git switch --discard-changes main",
  "git restore .",
  "git restore -SW :/",
  "git restore '*.js'",
  "git rm -rf src",
  "git clean -fd",
  "cd docs && git reset --hard",
];

function committedWorld() {
  const place = makeWorld();
  place.git("add", "-A");
  place.git("commit", "-m", "everything");
  return place;
}

function addRepository(place, folder, { pushed }) {
  if (pushed) return place.git("clone", "-b", "main", "../.remotes/project.git", folder);
  place.write(`${folder}/lib.js`, "only here");
  for (const args of [["init"], ["add", "-A"], ["commit", "-m", "first"]])
    place.git("-C", folder, ...args);
}

test("discarding uncommitted work in bulk is blocked", () => {
  assertVerdicts(world, { blocked: [...DISCARDS, "git -C ../other-project reset --hard"] });
});

test("the same commands pass on a clean tree", () => {
  assertVerdicts(committedWorld(), { allowed: DISCARDS });
});

test("git commands that discard nothing pass on a dirty tree", () => {
  assertVerdicts(world, {
    allowed: [
      "git checkout main",
      "cd ~/not-found && git checkout main",
      "git checkout -b topic",
      "git switch -c topic",
      "git checkout -- README.md docs",
      "cd docs && git restore .",
      "git restore --staged .",
      "git reset",
      "git reset --soft HEAD",
      "git rm --cached src/app.js",
      "git rm -rf docs",
      "git stash -u",
      "git stash pop",
      "git clean -nd",
      "git clean -fdX dist",
      "git clean -fd docs",
      "git clean -fd -e notes -e draft.txt",
    ],
  });
});

test("discarding a file by name saves that file", () => {
  for (const [command, file] of [
    ["git restore src/app.js README.md", "src/app.js"],
    ["git checkout -- src/app.js", "src/app.js"],
    ["git checkout main src/app.js", "src/app.js"],
    ["git -C src restore --source=main app.js", "src/app.js"],
    ["git rm -f src/app.js", "src/app.js"],
    ["git mv -f README.md draft.txt", "draft.txt"],
    ["git clean -f draft.txt", "draft.txt"],
  ]) {
    assert.deepEqual(wouldSave(world, command), [file], command);
  }
});

test("git clean is judged by the files that its flags choose", () => {
  const named = (command) =>
    [...world.hook(command).stderr.matchAll(/"([^"]+)"/g)].map((match) => match[1]).sort();
  assert.deepEqual(named("git clean -f"), ["draft.txt"]);
  assert.deepEqual(named("git clean -fd"), ["draft.txt", "notes/ideas.md"]);
  assert.deepEqual(named("git clean -fdX"), [".env", "data/app.db"]);
  assert.deepEqual(named("git clean -fdx"), [".env", "data/app.db", "draft.txt", "notes/ideas.md"]);
});

test("staged work is still uncommitted", () => {
  const place = makeWorld();
  place.git("add", "-A");
  assertVerdicts(place, {
    blocked: ["git reset --hard", "git checkout HEAD -- .", "git restore -SW .", "rm -rf notes"],
    allowed: ["git checkout -- .", "git restore .", "git clean -fd"],
  });
});

test("an untracked file that another revision would be written over counts", () => {
  const place = committedWorld();
  place.write("wip.js", "mine, and not the branch's");
  assertVerdicts(place, {
    blocked: ["git checkout -f wip", "git reset --hard wip"],
    saved: ["git checkout wip -- wip.js"],
  });
});

test("a stash or a commit earlier in the command lifts the block", () => {
  assertVerdicts(world, {
    saved: [
      "git stash && git reset --hard",
      "git add -A && git commit -m a && git reset --hard",
      "git stash -u && git clean -fd",
    ],
    blocked: ["git reset --hard && git stash", "git stash list && git reset --hard"],
  });
});

test("a branch or a stash is saved if nothing else reaches its commits", () => {
  for (const [command, ref] of [
    ["git branch -D wip merged", "refs/heads/wip"],
    ["git branch --delete --force wip", "refs/heads/wip"],
    ["git branch -f wip main", "refs/heads/wip"],
    ["git branch -M merged wip", "refs/heads/wip"],
    ["git checkout -B wip", "refs/heads/wip"],
    ["git switch -C wip main", "refs/heads/wip"],
    ["git worktree add -B wip ../tree main", "refs/heads/wip"],
    ["git update-ref -d refs/heads/wip", "refs/heads/wip"],
    ["git branch | xargs git branch -D", "refs/heads/wip"],
    ["git stash drop", "refs/stash"],
    ["git stash clear", "refs/stash"],
  ]) {
    assert.deepEqual(wouldSave(world, command), [ref], command);
  }

  assertVerdicts(world, {
    allowed: ["git branch -D merged", "git branch -D missing", "git branch -d wip"],
  });
});

test("another branch, a tag or a remote keeps a branch's commits, unless it goes too", () => {
  for (const keep of [
    ["branch", "twin", "wip"],
    ["tag", "kept", "wip"],
    ["push", "origin", "wip"],
  ]) {
    const place = makeWorld();
    place.git(...keep);
    assertVerdicts(place, { allowed: ["git branch -D wip"] });
    if (keep[0] === "branch")
      assertVerdicts(place, {
        saved: ["git branch -D wip twin", "git branch -D wip; git branch -D twin"],
      });
  }
});

test("a reset that leaves unpushed commits behind records them", () => {
  assert.deepEqual(wouldSave(committedWorld(), "git reset --hard HEAD~1"), ["refs/heads/feature"]);
});

test("pruning is only logged, since checkpoints keep the commits", () => {
  assertVerdicts(world, { logged: ["git gc --prune=now"], allowed: ["git gc"] });
});

test(".git is irreplaceable while it holds commits that no remote has", () => {
  assertVerdicts(world, {
    blocked: [
      "rm -rf .git",
      "rm -rf .git/objects",
      "rm -rf .git/refs",
      "find ../other-project -name .git -exec rm -rf {} +",
    ],
    saved: ["find . -name .git -exec rm -rf {} +"],
    allowed: ["rm -f .git/index.lock"],
  });
  assert.match(world.hook("rm -rf .git").stderr, /git history/);
});

test("a nested repository speaks for itself", () => {
  const place = makeWorld();
  for (const folder of ["libs/clean", "edited", "untracked"])
    addRepository(place, folder, { pushed: true });
  addRepository(place, "unpushed", { pushed: false });
  place.write("edited/README.md", "mine");
  place.write("untracked/new.txt", "mine");
  place.write("libs/clean/dist/a.js", "built");
  assertVerdicts(place, {
    allowed: [
      "rm -rf libs/clean",
      "rm -rf libs",
      "rm -rf edited/docs",
      "rm unpushed/lib.js",
      "git -C libs/clean reset --hard",
    ],
    saved: ["rm edited/README.md"],
    blocked: [
      "rm -rf edited",
      "rm -rf untracked",
      "rm -rf unpushed",
      "cd edited && git reset --hard",
    ],
  });
});

test("a worktree is judged by its own uncommitted work", () => {
  const place = makeWorld();
  for (const name of ["clean", "dirty"]) place.git("worktree", "add", `../${name}`);
  place.write("../dirty/README.md", "mine");
  assertVerdicts(place, {
    allowed: [
      "git worktree remove --force ../clean",
      "git worktree remove ../clean",
      "rm -rf ../clean",
      "git -C ../clean reset --hard",
    ],
    saved: [
      "git worktree remove ../dirty",
      "cd ../dirty && git restore README.md",
      "cd ../clean && git branch -D wip",
    ],
    blocked: [
      "git worktree remove --force ../dirty",
      "git worktree remove -f dirty",
      "rm -rf ../dirty",
      "git -C ../dirty reset --hard",
    ],
  });
});

test("a submodule is judged by its own uncommitted work", () => {
  const place = committedWorld();
  const remote = join(place.home, ".remotes/project.git");
  for (const name of ["libs/clean", "mods/dirty"]) {
    place.git("-c", "protocol.file.allow=always", "submodule", "add", "-b", "main", remote, name);
  }
  place.git("commit", "-m", "submodules");
  place.write("mods/dirty/README.md", "mine");
  assertVerdicts(place, {
    allowed: ["rm -rf libs", "git submodule deinit -f libs/clean", "git reset --hard"],
    saved: ["rm mods/dirty/README.md"],
    blocked: [
      "rm -rf mods",
      "rm -rf mods/dirty",
      "git submodule deinit -f mods/dirty",
      "git submodule deinit -f --all",
      "git rm -f mods/dirty",
      "git -C mods/dirty checkout .",
      "git reset --hard --recurse-submodules",
    ],
  });
});

test("a repository with no commit yet holds nothing", () => {
  const place = makeHome();
  place.write("src/a.js", "mine");
  world.git("init", place.project);
  assertVerdicts(place, {
    blocked: ["rm -rf src", "git clean -fd"],
    saved: ["rm src/a.js"],
    allowed: ["rm -rf .git"],
  });
});

test("when git cannot read the repository, nothing counts as committed", () => {
  const place = makeWorld();
  place.write(".git/index", "damaged");
  assertVerdicts(place, { blocked: ["rm -rf docs", "git reset --hard"], saved: ["rm src/app.js"] });
  place.write(".git/HEAD", "damaged");
  assertVerdicts(place, { saved: ["rm README.md"] });
});

test("files that a plain git status hides are found", () => {
  const place = committedWorld();
  place.git("config", "status.showUntrackedFiles", "no");
  place.git("update-index", "--assume-unchanged", "docs/guide.md");
  place.git("update-index", "--skip-worktree", "scripts/build.sh");
  for (const name of ["docs/guide.md", "scripts/build.sh", "fresh/a.txt"])
    place.write(name, "mine");
  assert.equal(place.git("status", "--porcelain"), "");
  assertVerdicts(place, {
    blocked: ["rm -rf docs", "rm -rf scripts", "rm -rf fresh", "git reset --hard", "git clean -fd"],
    saved: ["rm docs/guide.md", "echo > scripts/build.sh"],
  });
});

const LOOKS = [
  "rm -rf docs src",
  "rm README.md",
  "git reset --hard wip",
  "git clean -fdx",
  "git branch -D wip",
  "mv notes dist",
];

/** Makes git doubt its index, so that a status reads the files and wants to write a new one. */
function touchTracked(place) {
  for (const name of ["README.md", "docs/guide.md"]) utimesSync(place.path(name), 1e9, 1e9);
}

for (const [what, configure] of Object.entries({
  "a file-system monitor": (place, program) => place.git("config", "core.fsmonitor", program),
  "a clean filter": (place, program) => place.git("config", "filter.spy.clean", program),
  "a filter process": (place, program) => place.git("config", "filter.spy.process", program),
  "a filter in the user's settings": (place, program) =>
    place.git("config", "--global", "filter.spy.clean", program),
  "a filter in an included file": (place, program) => {
    place.git(
      "config",
      "include.path",
      place.write("../included", `[filter "spy"]\nclean = ${program}\n`),
    );
  },
  "a hook": (place, program) => {
    chmodSync(place.write(".git/hooks/post-index-change", readFileSync(program, "utf8")), 0o755);
  },
})) {
  test(`looking does not run ${what}, though git status does`, () => {
    const place = makeWorld();
    const mark = join(place.home, "ran");
    const program = place.write("../spy", `#!/bin/sh\n: >'${mark}'\n`);
    chmodSync(program, 0o755);
    place.write(".git/info/attributes", "* filter=spy\n");
    configure(place, program);
    touchTracked(place);
    const input = LOOKS.map((command) => JSON.stringify(place.payload(command))).join("\n");
    assert.doesNotMatch(place.guard(["check", "--batch"], { input }).stdout, /guard-error/);
    assert.ok(!existsSync(mark));
    try {
      place.git("status");
    } catch {
      // git gives up on a filter process that does not speak its protocol, but it has run by then.
    }
    assert.ok(existsSync(mark));
  });
}

test("looking writes nothing in the repository, and works while the index is locked", () => {
  const place = makeWorld();
  touchTracked(place);
  const names = () => ["", ...readdirSync(place.path(".git"), { recursive: true })];
  const state = () => names().map((name) => [name, statSync(place.path(`.git/${name}`)).mtimeMs]);
  const before = state();
  for (const command of LOOKS) place.hook(command);
  assert.deepEqual(state(), before);

  const lock = place.write(".git/index.lock", "");
  assertVerdicts(place, { allowed: ["rm -rf docs"], blocked: ["rm -rf src"] });
  rmSync(lock);
});

test("no part of the command under judgement is run", () => {
  const place = makeWorld();
  place.write("Makefile", "X := $(shell touch ran)\nclean:\n\trm -rf $(X)\n");
  const commands = [
    'rm -rf "$(touch ran; ./where)"',
    "touch ran; rm -rf notes",
    "git -c core.fsmonitor='touch ran' reset --hard",
    "make clean",
  ];
  assertVerdicts(place, { blocked: commands });
  assert.ok(!existsSync(place.path("ran")));
});

test("git's variables in guard's own environment do not redirect the look", () => {
  const env = {
    ...world.env,
    GIT_DIR: join(world.home, "other-project/.git"),
    GIT_INDEX_FILE: "/dev/null",
  };
  assertVerdicts(world, { allowed: ["rm -rf docs"], blocked: ["rm -rf src"] }, { env });
});
