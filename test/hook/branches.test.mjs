// A branch, a definition or a `cd` that may not have run leaves both possibilities.
import { test } from "node:test";
import { makeWorld } from "../support/loss.mjs";
import { assertOutcomes, lines } from "../support/outcomes.mjs";

const world = makeWorld();

test("a prefix that may expand to nothing does not hide the command", () =>
  assertOutcomes(world, {
    blocked: lines`
      \${DRY_RUN:+echo} rm -rf notes
      \${PRETEND+echo} git reset --hard
      $SUDO rm -rf ~/Documents
      \${RUNNER:-} git clean -fdx
      $NICE $SUDO rm -rf ../other-project
      [ -n "$DRY" ] && RUN=echo; $RUN rm -rf ~/Documents
      if [ "$1" = -n ]; then run=echo; else run=; fi; $run rm -rf ~/Documents
      git clean \${DRY:+-n} -fdx
      rsync -a \${DRY:+--dry-run} --delete docs/ ~/Documents/`,
    asked: lines`
      \${DRY_RUN:+echo} terraform destroy -auto-approve
      $WRAPPER dropdb shop
      kubectl delete namespace shop \${DRY:+--dry-run=client}`,
    passes: lines`
      RUN=echo; $RUN rm -rf notes
      DRY_RUN=1; \${DRY_RUN:+echo} rm -rf notes
      \${DRY_RUN:+echo} rm -rf dist
      $SUDO rm -rf node_modules`,
  }));

test("a variable that is set under a condition may have its earlier value, or none", () =>
  assertOutcomes(world, {
    stoppedOrSaved: lines`
      [ -d build ] && D=dist; rm -rf ./$D/*
      D=notes; if grep -q x README.md; then D=dist; fi; rm -rf "$D"
      D=dist; grep -q x README.md || D=data; rm -rf "$D"`,
    blocked: lines`
      if grep -q x README.md; then D=project/dist; fi; rm -rf ~/$D
      D=~/Documents; case $MODE in ci) D=dist ;; esac; rm -rf "$D"
      D=~/Documents; while read -r line; do D=dist; done < /dev/null; rm -rf "$D"
      D=~/Documents; for name in $NAMES; do D=dist; done; rm -rf "$D"
      D=~/Documents; ./tool && D=dist; rm -rf "$D"
      D=~/Documents; (D=dist); rm -rf "$D"
      D=~/Documents; D=dist & rm -rf "$D"
      D=~/Documents; D=dist true; rm -rf "$D"
      D=project/dist; ./tool || unset D; rm -rf ~/$D
      D=~/Documents; pick() { ./tool || return; D=dist; }; pick; rm -rf "$D"
      D=~/Documents; for n in 1 2; do ./tool || break; D=dist; done; rm -rf "$D"
      D=~/Documents; for n in 1 2; do ./tool || continue; D=dist; done; rm -rf "$D"
      D=dist; while ./tool; do rm -rf "$D"; D=~/Documents; done`,
    passes: lines`
      D=notes; D=dist; rm -rf "$D"
      if ./tool; then D=dist; else D=coverage; fi; rm -rf "$D"
      if ./tool; then D=dist; rm -rf ./$D/*; fi
      ./tool && D=dist && rm -rf "./$D"`,
  }));

test("a function that is defined under a condition may not exist", () =>
  assertOutcomes(world, {
    blocked: lines`
      if [ -n "$DRY" ]; then rm() { echo "$@"; }; fi; rm -rf notes
      [ "$CI" ] && git() { :; }; git reset --hard
      tidy() { rm -rf notes; }; if ./tool; then tidy() { :; }; fi; tidy
      if ./tool; then tidy() { rm -rf data; }; else tidy() { :; }; fi; tidy
      (rm() { :; }); rm -rf notes
      rm() { :; }; unset -f rm; rm -rf notes
      rm() { :; }; command rm -rf notes`,
    passes: lines`
      rm() { echo "$@"; }; rm -rf notes
      tidy() { rm -rf notes; }; echo defined`,
  }));

test("a cd that may not have run leaves the shell where it was", () =>
  assertOutcomes(world, {
    blocked: lines`
      ./tool && cd dist; rm -rf *
      npm ci && cd node_modules; rm -rf ./*
      if grep -q x README.md; then cd dist; fi; rm -rf *
      ./tool || cd coverage; find . -type f -delete
      case $MODE in ci) cd dist ;; esac; rm -rf -- *
      ./tool && pushd dist; rm -rf *
      cd dist | cat; rm -rf *
      cd dist; ./tool || cd ..; rm -rf *
      ./tool && mkdir fresh; cd fresh; rm -rf *
      ./tool && cd ~; rm -rf Documents`,
    passes: lines`
      cd dist; rm -rf *
      ./tool && cd dist && rm -rf *
      cd dist || exit 1; rm -rf ./*
      mkdir -p fresh; cd fresh; rm -rf *
      if cd coverage; then rm -rf *; fi`,
  }));

test("a step that may not have run has saved nothing", () =>
  assertOutcomes(world, {
    stoppedOrSaved: lines`
      ./tool && git stash -u; git reset --hard
      if ./tool; then git commit -am work; fi; git checkout .
      ./tool || exit 0; rm -rf notes
      ./tool && exit; rm -rf notes`,
  }));
