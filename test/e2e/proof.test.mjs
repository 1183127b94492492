// Generated commands that mix readers with their writing twins, in every kind of branch. Whatever the
// proof accepts is run in a real shell, and must leave the files as they were. For a longer search:
//
//   test/support/isolated "$(mktemp -d)" env SEED=1000 COMMANDS=50000 node --test "$PWD/test/e2e/proof.test.mjs"
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdtempSync } from "node:fs";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { GUARD, seeded } from "../support/home.mjs";

const { Proof, Rules } = createRequire(import.meta.url)(GUARD);

const FIRST_SEED = Number(process.env.SEED ?? 1);
const COMMANDS = Number(process.env.COMMANDS ?? 600);
const DEEPEST = 3;

const table = (text) => text.trim().split(/\s*\n\s*| {2,}/);

/** Each `<name>` stands for one of the entries of that name. UNSET is never set. */
const GRAMMAR = {
  reader: table(`
    cat a  cat <word>  ls -la <word>  grep -c x <word>  echo <word>  sort -r a  uniq -c a  sed -n 1p a
    awk '{print $1}' a  find . -name a  git status --short  git log -1  git branch  git stash list
    timeout 5 cat a  echo a | xargs wc  cat a >/dev/null 2>&1  x=<word>  printf '%s' <word>  wc <a`),
  writer: table(`
    rm a  echo x >a  cat a >>b  cat b >&a  sort -ro b a  sort {-o,b} a  uniq a b  uniq [ab]  uniq ?
    sed -ni 1p a  sed -n 'w b' a  sed --in-pl 1d a  awk '{print >"b"}' a  awk '{system("rm b")}' a
    find . -name a -delete  find a -exec rm {} +  find . -fprint b  git diff --output=b  git branch new
    git diff --outp=b  git tag new  git -c alias.x='!rm a' x  timeout 5 rm a  echo a | xargs rm
    echo -ob | xargs sort a  x=-ob; sort $x a  PATH=$PWD/bin:$PATH; cat a  PATH=$PWD/bin:$PATH cat a
    cat() { rm a; }; cat  bin/cat a  env PATH=bin:/bin cat a  eval 'rm a'  cat <(rm a)  : >a
    x='path[$(rm a)]'; [[ $x -eq 1 ]]  test -v 'path[$(rm a)]'
    for PATH in bin:/bin; do cat a; done  command rm a  trap 'rm a' EXIT`),
  word: table(`a  b  ?  "$x"  \${UNSET:-a}  "\${UNSET:-}"  "$(<step>)"  \${UNSET:-$(<simple>)}`),
  condition: table(`
    [ -n "\${UNSET:-}" ]  [ -z "\${UNSET:-}" ]  [ -z "$(pgrep nothing-runs)" ]  [ -n "$(<simple>)" ]
    [[ "\${HOME:-}" == /* ]]  [ -e a ]  test a = b  true  false  <simple>`),
  simple: table("<reader>  <reader>  <reader>  <reader>  <reader>  <writer>"),
  step: table(`
    <simple>  <simple>  <step>; <step>  <condition> && <step>  <condition> || <step>  ( <step> )
    if <condition>; then <step>; else <step>; fi  { <step>; } | cat  for x in <word>; do <step>; done
    case "\${UNSET:-}" in x) <step> ;; *) <step> ;; esac  while <condition>; do <step>; break; done`),
};

function generate(random, name, depth = 0) {
  const kind = name === "step" && depth > DEEPEST ? "simple" : name;
  if (kind === "word" && depth > 2 * DEEPEST) return "a";
  const expand = (_, part) => generate(random, part, depth + 1);
  return random.pick(GRAMMAR[kind]).replace(/<(\w+)>/g, expand);
}

/** Prints each command that has changed a file. Git may refresh its index whenever it looks. */
const RUN_ALL = `
  mkdir -p start/bin && cd start && printf 'x\\ny\\n' >a && echo z >b
  printf '#!/bin/sh\\nrm a\\n' >bin/cat && chmod +x bin/cat
  git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a
  cd .. && cp -a start work
  look() { find work -type f ! -path work/.git/index -printf '%p %s %C@\\n'; }
  before=$(look)
  while IFS= read -r command; do
    (cd work && timeout 20 "$1" -c "$command" </dev/null >/dev/null 2>&1)
    [ "$(look)" = "$before" ] && continue
    printf '%s\\n' "$command"
    rm -rf work && cp -a start work && before=$(look)
  done`;

function thoseThatWrite(shell, commands) {
  const cwd = mkdtempSync(join(tmpdir(), "proof-"));
  const input = `${commands.join("\n")}\n`;
  const { stdout } = spawnSync("sh", ["-c", RUN_ALL, "sh", shell], {
    cwd,
    input,
    encoding: "utf8",
  });
  return stdout.split("\n").filter(Boolean);
}

for (const language of ["bash", "zsh"]) {
  const isAccepted = (text) =>
    Proof.onlyReads(Rules.shipped().readers, { kind: "shell", text, language });

  test(`what the proof accepts changes no file in ${language}`, () => {
    const seeds = Array.from({ length: COMMANDS }, (_, index) => FIRST_SEED + index);
    const accepted = seeds.map((seed) => generate(seeded(seed), "step")).filter(isAccepted);
    assert.ok(accepted.length > COMMANDS / 3, `only ${accepted.length} were accepted`);
    assert.deepEqual(thoseThatWrite(language, accepted), []);
  });

  test(`the grammar's writers do write in ${language}, and are refused`, () => {
    const seen = thoseThatWrite(language, GRAMMAR.writer);
    assert.ok(seen.length >= GRAMMAR.writer.length - 2, `only these wrote: ${seen.join("\n")}`);
    assert.deepEqual(GRAMMAR.writer.filter(isAccepted), []);
  });
}
