// A git command is judged in the repository that it would act on, as that repository would read it.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { describe, test } from "node:test";
import { makeWorld } from "../support/loss.mjs";
import { assertOutcomes, lines } from "../support/outcomes.mjs";

/** The project has nothing to lose, so whatever is stopped is stopped for another repository. */
function cleanWorld() {
  const world = makeWorld();
  world.git("add", "--all", "--force");
  world.git("commit", "-qm", "everything");
  return world;
}

test("--git-dir, --work-tree and their variables choose the repository", () =>
  assertOutcomes(cleanWorld(), {
    blocked: lines`
      git --git-dir=../other-project/.git --work-tree=../other-project reset --hard
      git --git-dir ~/other-project/.git --work-tree ~/other-project checkout .
      git -C .. --git-dir=other-project/.git --work-tree=other-project reset --hard
      git -C .. -C other-project reset --hard
      GIT_DIR=../other-project/.git GIT_WORK_TREE=../other-project git reset --hard
      env GIT_DIR=$HOME/other-project/.git GIT_WORK_TREE=$HOME/other-project git checkout -f
      export GIT_DIR=~/other-project/.git GIT_WORK_TREE=~/other-project; git reset --hard
      git --work-tree=$HOME/Documents clean -fd
      GIT_WORK_TREE=~/Documents git clean -fd
      cd ~/Documents && git --git-dir=../project/.git clean -fd
      git --git-dir="$REPOSITORY" --work-tree="$TREE" reset --hard`,
    passes: lines`
      git reset --hard
      git --git-dir=.git --work-tree=. reset --hard
      git --git-dir=../other-project/.git log
      GIT_DIR=../other-project/.git git status; git reset --hard`,
  }));

test("a bare repository with the home folder as its work tree is judged by the home's files", () => {
  const world = cleanWorld();
  const dotfiles = ["-C", world.home, "--git-dir=.dotfiles", "--work-tree=."];
  world.git("init", "-q", "--bare", "../.dotfiles");
  world.write("../.vimrc", "committed");
  world.git(...dotfiles, "add", ".vimrc");
  world.git(...dotfiles, "commit", "-qm", "first");
  world.write("../.vimrc", "edited");
  assertOutcomes(world, {
    blocked: lines`
      git --git-dir=$HOME/.dotfiles --work-tree=$HOME reset --hard
      cd && git --git-dir=.dotfiles --work-tree=. clean -fd
      dot() { git --git-dir="$HOME/.dotfiles" --work-tree="$HOME" "$@"; }; dot checkout -f
      rm -rf ~/.dotfiles`,
    saved: ["git --git-dir=$HOME/.dotfiles --work-tree=$HOME restore ~/.vimrc"],
    passes: ["git --git-dir=$HOME/.dotfiles --work-tree=$HOME status"],
  });
});

test("a branch that only a bare repository holds is saved before it goes", () => {
  const world = cleanWorld();
  world.git("clone", "-q", "--bare", ".", "../archive.git");
  assertOutcomes(world, {
    saved: lines`
      git -C ../archive.git branch -D wip
      git --git-dir=../archive.git branch -D wip
      GIT_DIR=~/archive.git git update-ref -d refs/heads/wip
      cd ../archive.git && git branch -f wip main`,
    blocked: ["rm -rf ../archive.git", "rm -rf ../archive.git/objects"],
    passes: ["git -C ../archive.git branch -D merged"],
  });
});

test("a stored alias is judged by what it stands for", () => {
  const world = makeWorld();
  world.git("config", "alias.wipe", "reset --hard");
  world.git("config", "alias.again", "wipe");
  world.git("config", "alias.co", "checkout");
  world.git("config", "alias.st", "status --short");
  world.git("config", "alias.status", "reset --hard");
  world.git("config", "alias.loop", "loop");
  world.git("config", "alias.purge", '!f() { rm -rf "$1"; }; f');
  world.git("config", "--global", "alias.pristine", "!git reset --hard && git clean -fdx");
  world.git("config", "--global", "alias.pf", "push --force");
  world.git("-C", "../other-project", "config", "alias.drop", "checkout .");
  assertOutcomes(world, {
    blocked: lines`
      git wipe
      git again
      git co .
      git pristine
      git purge notes
      cd docs && git purge notes
      git pf origin main
      git -C ../other-project drop
      git -c alias.zap='clean -fd' zap
      git config alias.fresh 'reset --hard' && git fresh`,
    passes: ["git st", "git status", "git co -b topic", "git purge dist", "git loop", "git drop"],
  });
});

const FORCED_PUSHES = lines`
  git push --force
  git push -f origin
  git push -f origin HEAD
  git push origin +HEAD
  git push -f origin @`;

test("a forced push is judged by the branch of the repository that it is made from", () => {
  const world = makeWorld();
  assertOutcomes(world, {
    warned: FORCED_PUSHES,
    blocked: lines`
      git -C ../other-project push --force origin HEAD
      git --git-dir=../other-project/.git push -f origin HEAD
      GIT_DIR=../other-project/.git git push -f origin HEAD
      git -C ../.remotes/project.git push -f backup HEAD`,
  });
});

describe("a repository that keeps its refs in a reftable", () => {
  const world = makeWorld();
  const options = { env: world.env, cwd: world.home };
  const isSupported =
    spawnSync("git", ["init", "-q", "--ref-format=reftable", "table"], options).status === 0;
  const cwd = world.path("../table");

  test("blocks a forced push from main", { skip: !isSupported && "needs git 2.45" }, () => {
    world.git("-C", cwd, "commit", "-q", "--allow-empty", "-m", "first");
    assert.match(world.read("../table/.git/HEAD"), /\.invalid/);
    assertOutcomes(world, { blocked: FORCED_PUSHES }, { cwd });
    world.git("-C", cwd, "switch", "-qc", "topic");
    assertOutcomes(world, { warned: FORCED_PUSHES }, { cwd });
  });

  test("stops a forced push when git cannot tell the branch", () => {
    world.write(".git/HEAD", "ref: refs/heads/.invalid\n");
    world.write(
      ".git/config",
      "[core]\nrepositoryformatversion = 1\n[extensions]\nrefstorage = future\n",
    );
    assertOutcomes(world, { stopped: FORCED_PUSHES });
  });
});
