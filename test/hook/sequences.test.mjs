// Earlier steps change what later ones destroy. In the world, `notes` and `draft.txt` are irreplaceable; `dist` is not.
import { test } from "node:test";
import { assertVerdicts, makeWorld } from "../support/loss.mjs";

const world = makeWorld();

test("after a `cd` that may not have run, both folders are judged", () => {
  assertVerdicts(world, {
    blocked: ["[ -d build ] && cd build; rm -rf *", 'if [ -n "$CI" ]; then cd dist; fi; rm -rf *'],
    saved: ['if [ -n "$CI" ]; then cd notes; fi; rm ideas.md'],
    allowed: ["[ -d dist ] && cd dist && rm -rf *", "if [ -d dist ]; then cd dist; rm -rf *; fi"],
  });
});

test("popd returns to where pushd was", () => {
  assertVerdicts(world, {
    blocked: [
      "pushd dist; cd ../src; popd; rm -rf *",
      "pushd src; pushd ../dist; popd; popd; rm -rf *",
    ],
    allowed: ["pushd dist; pushd ../src; popd; rm -rf *"],
  });
});

test("a delete takes what was moved there, and not what was moved away", () => {
  assertVerdicts(world, {
    saved: ["mv notes n2 && mkdir notes && rm -r notes"],
    blocked: ["git mv src lib && rm -rf lib", "mv notes n2 && rm -rf n2"],
  });
});

test("files outside the project that a search lists are saved before they are overwritten", () => {
  assertVerdicts(world, {
    saved: [
      "find ~/Documents -type f -exec cp /dev/null {} \\;",
      "find ~/Documents -type f -exec sh -c ': > \"$1\"' _ {} \\;",
    ],
    blocked: [
      "git checkout $(git diff --name-only)",
      "git ls-files -m | git restore --pathspec-from-file=-",
    ],
    allowed: ["grep -rl built dist | xargs rm", "git ls-files docs | xargs rm", 'ls > "$LOG"'],
  });
});

test("what a later step could lose is saved when it changes form", () => {
  assertVerdicts(world, {
    saved: ["git stash pop && rm -rf docs", "git fetch origin +main:wip"],
  });
});

test("a repository that the command makes does not vouch for the files already there", () => {
  world.write("../plain/thesis.md", "mine");
  assertVerdicts(world, {
    saved: [
      "cd ../plain && git init && git add . && git reset --hard",
      "cd ../plain && git init && git clean -fd",
    ],
    allowed: ["git init fresh && cd fresh && git clean -fd"],
  });
});

test("inline code is followed in order, with its folder", () => {
  assertVerdicts(world, {
    saved: [`python3 -c "import os; os.chdir('notes'); os.unlink('ideas.md')"`],
    allowed: [`python3 -c "import os; os.unlink('ideas.md'); os.chdir('notes')"`],
  });
});

test("a function may wrap the program of its own name, and PATH may lead to a script", () => {
  assertVerdicts(world, {
    blocked: ['rm() { command rm -rf "$@"; }; rm notes', 'PATH="$PWD/scripts:$PATH" nuke.sh'],
  });
});

test("a database in a build folder is saved, and an uncommitted program is read", () => {
  const place = makeWorld();
  place.write("dist/dev.db", "mine");

  place.write("tools/wipe.js", "require('fs').rmSync('notes', { recursive: true });\n");
  assertVerdicts(place, {
    saved: ["rm -rf dist", "apply_patch <<E\n*** Delete File: draft.txt\nE"],
    blocked: ["node tools/wipe.js"],
  });
});
