// Generated conditions, variables, functions and `cd`s: whatever a real shell runs must be among the
// steps that guard lists. The only program that they start is `mark`, which records how it was called.
// For a longer search:
//
//   test/support/isolated "$(mktemp -d)" env SEED=1000 COMMANDS=20000 node --test "$PWD/test/e2e/walker.test.mjs"
import assert from "node:assert/strict";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { test } from "node:test";
import { buildWorld } from "../support/cases.mjs";
import { copyWorld } from "../support/drill.mjs";
import { GUARD, seeded } from "../support/home.mjs";

const { Agents, Inventory, Launcher, Tracer, Values } = createRequire(import.meta.url)(GUARD);

const FIRST_SEED = Number(process.env.SEED ?? 1);
const COMMANDS = Number(process.env.COMMANDS ?? 600);
const SEEDS = Array.from({ length: COMMANDS }, (_, index) => FIRST_SEED + index);
const DEEPEST = 3;

const table = (text) => text.trim().split(/\s*\n\s*| {2,}/);

/**
 * Each `<name>` stands for one of the entries of that name. Entries are separated by a newline or by
 * two spaces. UNSET is never set. `succeed` and `fail` are programs whose outcome guard cannot know.
 * Every loop ends, and no function calls another, so every command ends too.
 */
const GRAMMAR = {
  name: table("A  A  B"),
  text: table("src  docs  missing  ''  'two words'  $<name>  $UNSET  x$<name>"),
  word: table(`
    $<name>  $<name>  "$<name>"  ./$<name>/x  $UNSET  "$UNSET"  \${<name>:-other}  \${<name>:+set}
    \${<name>-other}  \${UNSET:+set}  $1  "$@"  "\${LIST[@]}"  $LIST`),
  folder: table('src  docs  missing  ..  ../docs  "$<name>"  $<name>  ~/project  -'),
  condition: table(`
    succeed  fail  succeed  fail  true  false  ! <condition>  [ -d src ]  [ -d missing ]  [ -n "$<name>" ]
    [ -z "$UNSET" ]  [[ $<name> == src ]]  [ "$<name>" = docs ]  cd <folder>  <name>=<text>`),
  mark: table(`
    mark # <word>  mark # <word>  mark # <word> <word>  \${UNSET:+echo} mark # <word>  $UNSET mark #
    \${<name>:+echo} mark #`),
  simple: table(`
    <mark>  <mark>  <mark>  <name>=<text>  <name>=<text>  export <name>=<text>  unset <name>
    : \${<name>:=given}  <name>+=more  LIST=(<text> <text>)  set -- <text> <text>  shift
    <name>=<text> succeed  cd <folder>  cd <folder>  pushd <folder>  popd  <condition>  <call>  <call>
    <condition> || exit  echo docs | read <name>`),
  call: table("f  f <text>  g <word>"),
  definition: table(`
    f() { <body>; }  g() { <body>; }  f() { local <name>=<text>; <body>; }
    g() { <condition> || return; <body>; }  unset -f f`),
  body: table("<step>; <mark>  <step>"),
  step: table(`
    <simple>  <simple>  <simple>  <simple>  <definition>  <definition>
    <condition> && <step>  <condition> || <step>  <condition> && <step> || <step>
    if <condition>; then <step>; fi  if <condition>; then <step>; <step>; else <step>; fi
    if <condition>; then <step>; elif <condition>; then <step>; fi
    case $<name> in src) <step> ;; "") <step> ;; esac  ( <step>; <mark> )  { <step>; <step>; }
    true | { <step>; }  for <name> in <text> <text>; do <step>; done  for each in $UNSET; do <step>; done
    for each in 1 2; do <mark>; <condition> && break; <step>; done
    for each in 1 2; do <condition> || continue; <step>; done
    while <condition>; do <step>; break; done  until succeed; do <step>; done`),
  command: table("<step>; <step>; <mark>  <step>; <step>; <step>; <mark>; <call>"),
};

function generate(random, name, { depth = 0, inFunction = false } = {}) {
  if (inFunction && (name === "call" || name === "definition")) return ":";
  const kind = name === "step" && depth > DEEPEST ? "simple" : name;
  const inner = { depth: depth + 1, inFunction: inFunction || name === "body" };
  return random.pick(GRAMMAR[kind]).replace(/<(\w+)>/g, (_, part) => generate(random, part, inner));
}

/** Each `mark` gets a number as its first argument, so that no step can stand in for another. */
function commandOf(seed) {
  let marks = 0;
  return generate(seeded(seed), "command").replaceAll("#", () => String(++marks));
}

/** Goes before each argument in a record. */
const SEPARATOR = "|";
const PROGRAMS = {
  mark: `line=$PWD; for word; do line="$line${SEPARATOR}$word"; done; echo "$SEED $line" >>"$RECORD"`,
  succeed: "exit 0",
  fail: "exit 1",
};
const RUN_ALL = `export RECORD="$HOME/record" PATH="$HOME/programs:$PATH"
  while read -r SEED command; do
    SEED=$SEED timeout 20 "$1" -c "$command" </dev/null >/dev/null 2>&1
  done`;

/** Runs the commands, and returns for each seed the folder and arguments of every `mark`. */
async function runForReal(place, shell) {
  mkdirSync(join(place.home, "programs"));
  for (const [name, text] of Object.entries(PROGRAMS))
    writeFileSync(join(place.home, "programs", name), `#!/bin/sh\n${text}\n`, { mode: 0o755 });
  const input = SEEDS.map((seed) => `${seed} ${commandOf(seed)}\n`).join("");
  await place.inside(["sh", "-c", RUN_ALL, "sh", shell], input);
  const records = new Map(SEEDS.map((seed) => [seed, []]));
  for (const line of readFileSync(join(place.home, "record"), "utf8").split("\n")) {
    const [, seed, record] = /^(\d+) (.*)/.exec(line) ?? [];
    if (seed) records.get(Number(seed)).push(record);
  }
  return records;
}

/** An unknown stretch may be any text, and a word that is wholly unknown may be no word at all. */
function patternOf({ folder, args }) {
  const literal = (text) => text.replace(/[^\w/ ]/g, "\\$&");
  const source = (value) => Values.show(value, ".*", literal);
  const words = args.args.map((value) => {
    const word = literal(SEPARATOR) + source(value);
    return source(value) === ".*" ? `(?:${word})?` : word;
  });
  return new RegExp(`^${source(folder)}${words.join("")}$`);
}

function listedMarks(home, language, text) {
  const cwd = join(home, "project");
  const env = Launcher.environmentOf(home, cwd, { PATH: process.env.PATH });
  const scan = new Inventory.Workspace(env, Agents.rulesAt(env, cwd), cwd);
  const setting = { env, project: cwd, rules: scan.rules, disk: scan };
  const { steps } = Tracer.traceCall(setting, cwd, [{ kind: "shell", text, language }]);
  return steps.filter(({ program }) => program === "mark").map(patternOf);
}

const world = buildWorld();

for (const shell of ["bash", "zsh"]) {
  test(`what ${shell} runs is among what guard lists`, async (t) => {
    const place = await copyWorld(world, { shell });
    const missed = [];
    let ran = 0;
    let exact = 0;
    for (const [seed, records] of await runForReal(place, shell)) {
      const command = commandOf(seed);
      const listed = listedMarks(place.home, shell, command);
      const matchesOf = (record) => listed.filter((pattern) => pattern.test(record));
      const isExact = (record) => matchesOf(record).some(({ source }) => !source.includes(".*"));
      ran += records.length;
      exact += records.filter(isExact).length;
      const unlisted = records.find((record) => matchesOf(record).length === 0);
      if (unlisted) missed.push(`seed ${seed}: ${command}\n  ran ${unlisted}`);
    }
    t.diagnostic(`${ran} marks ran, and ${exact} were listed with nothing unknown`);
    const shortest = missed.sort((one, other) => one.length - other.length).slice(0, 25);
    assert.equal(missed.length, 0, shortest.join("\n").replaceAll(place.home, "~"));
    assert.ok(ran > COMMANDS, "too few marks ran to prove anything");
    assert.ok(exact > ran / 10, "a list of unknowns would pass, and prove nothing");
  });
}
