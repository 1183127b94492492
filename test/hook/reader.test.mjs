// The shell reader against bash itself. bash only parses these texts, except for generated words, which it prints.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { test } from "node:test";
import { runInNewContext } from "node:vm";
import { makeHome, seeded } from "../support/home.mjs";
import { assertVerdicts, loadGuard } from "../support/loss.mjs";
import { randomText, survive } from "../support/shell-fuzz.mjs";

const home = makeHome();
for (const name of [
  "a",
  "ab",
  "b.txt",
  "c.txt",
  "a b",
  ".hidden",
  "é",
  "x*",
  "dir/a",
  "dir/b.txt",
  "dir/.dot",
  "sub/dir/c",
]) {
  home.write(name, "content");
}
const guard = loadGuard(home);

const bashAccepts = (text) =>
  spawnSync("bash", ["-O", "extglob", "-n"], { input: text, env: home.env }).status === 0;
const probesIn = (text) =>
  guard.traceCommand(home.project, text).steps.filter((step) => step.program === "probe");
const argumentsIn = (text) =>
  probesIn(text).map((step) => step.args.args.map((arg) => guard.Values.show(arg)));

/** In each of these, `probe` would or might run. */
const RUNS = {
  lists: [
    "a; probe",
    "a & probe",
    "a && probe",
    "a || probe",
    "a\n\nprobe\n",
    "a &&\n probe",
    "probe;",
    "a # c\nprobe",
  ],
  pipelines: [
    "a | probe",
    "a |& probe",
    "a |\n probe",
    "! probe",
    "! a | probe",
    "time probe",
    "time { probe; }",
  ],
  quoting: [
    "'probe'",
    '"probe"',
    "pr''obe",
    "\\probe",
    "pro\\\nbe",
    "$'pro\\x62e'",
    '$"probe"',
    "a#b; probe",
    "{probe,a}",
  ],
  assignments: [
    "A=1 probe",
    "A=(1 2); probe",
    "A=(\n1 # c\n$(probe)\n)",
    "A[1]=2; probe",
    "A+=1 probe",
    "P=probe; $P",
  ],
  redirects: [
    "probe >a",
    ">a probe",
    "probe 2>&1 <a",
    "probe &>>a",
    "probe >|a",
    "probe 3<>a",
    "probe {fd}>a",
    "probe >&-",
  ],
  heredocs: [
    "a <<E\nb\nE\nprobe",
    "a <<E; probe\nb\nE",
    "a <<E\n$(probe)\nE",
    "a <<E\n'`probe`'\nE",
    "a <<-E\n\tb\n\tE\nprobe",
    "a <<E <<F\nb\nE\nc\nF\nprobe",
    "a <<'E F'\n$(\nE F\nprobe",
    "a <<E | probe\nb\nE",
    "a \"$(b <<'E'\nit's ) \"\nE\n)\"; probe",
    "a <<<$(probe)",
    "probe <<E\nnever closed",
  ],
  substitutions: [
    "a $(probe)",
    'a "b $(probe)"',
    "a `probe`",
    "a `b \\`probe\\``",
    'a "$(b "$(probe)")"',
    "a <(probe)",
    "a > >(probe)",
    "a ${B:-$(probe)}",
    'a "${B:-"$(probe)"}"',
    "a $((1 + $(probe)))",
    "a $(case b in b) probe;; esac)",
    "a $(# )\nprobe\n)",
    "a $((probe) )",
    "a ${B[$(probe)]}",
  ],
  groups: [
    "(probe)",
    "{ probe; }",
    "{ a\nprobe\n} >b",
    "( (probe) )",
    "((probe) )",
    "{ (probe) }",
    "((1 < 2)) && probe",
  ],
  conditions: [
    "if probe; then a; fi",
    "if a; then probe; fi",
    "if a; then b; elif c; then probe; fi",
    "if a\nthen b\nelse probe\nfi >c",
    "[[ a < b && ( c || ! d ) ]] && probe",
    "[[ a =~ ^(b|c)+$ ]] || probe",
    "[[ -n $(probe) ]]",
    "case a in a|b) probe;; esac",
    "case $A in (b) ;; c) d;& *) probe\nesac",
    "case $(probe) in esac",
    "case $A in @(b|c)) probe;; esac",
  ],
  loops: [
    "for a in b c; do probe; done",
    "for a in $(probe)\ndo b\ndone",
    "for ((a = 0; a < 2; a++)); do probe; done",
    "for a in b; { probe; }",
    "while a; do probe; done <b",
    "until probe; do a; done",
    "select a in b; do probe; done",
  ],
  functions: [
    "f() { probe; }; f",
    "f () (probe); f",
    "function f { probe; }; f",
    "function f() {\nprobe\n}\nf",
    "a-b.c()\n{ probe; }\na-b.c",
    "f() { for a; do probe; done; }; f b",
  ],
  "keywords used as words": [
    "a if then fi; probe",
    "a }; probe",
    "a done; probe",
    "iffy; probe",
    "a [[; probe",
  ],
};

for (const [construct, texts] of Object.entries(RUNS)) {
  test(`the reader accepts what bash accepts, and finds the commands in ${construct}`, () => {
    for (const text of texts) {
      assert.ok(bashAccepts(text), `bash refuses ${text}`);
      assert.doesNotThrow(() => guard.readShell(text), text);
      assert.ok(probesIn(text).length > 0, `no probe found in ${text}`);
    }
  });
}

test("words in quotes, comments, arguments and quoted heredocs are data", () => {
  for (const text of [
    "a probe",
    "a '$(probe)'",
    'a "; probe"',
    'a "\\$(probe)"',
    'a "\\`probe\\`"',
    "a \\; probe",
    "a \\\nprobe",
    "# probe",
    "a # ; probe",
    "a $'\\'; probe'",
    "a <<E\nprobe\nE",
    "a <<'E'\n$(probe)\nE",
    "a <<\\E\n`probe`\nE",
    "a <<E\n E\nprobe\nE",
    "a <<<probe",
    "A=probe",
    "f() { probe; }",
    "case a in probe) b;; esac",
    "git commit -m \"$(cat <<'E'\nprobe\nE\n)\"",
  ]) {
    assert.ok(bashAccepts(text), `bash refuses ${text}`);
    assert.deepEqual(argumentsIn(text), [], text);
  }
});

test("the reader refuses what bash refuses, and says where and what it expected", () => {
  for (const [text, message] of [
    ["a 'b", "line 1: expected a closing '"],
    ['a\nb "c', 'line 2: expected a closing "'],
    ["a `b", "line 1: expected a closing `"],
    ["a $(b", "line 1: expected )"],
    ["a ${b", "line 1: expected }"],
    ["(a", "line 1: expected )"],
    ["{ a }", "line 1: expected }"],
    ["A=(b", "line 1: expected )"],
    ["a )", "line 1: expected a command"],
    ["a &&", "line 1: expected a command"],
    ["| a", "line 1: expected a command"],
    ["a ;; b", "line 1: expected a command"],
    ["a (b)", "line 1: expected a command"],
    ["fi", "line 1: expected a command"],
    ["a >", "line 1: expected a word after >"],
    ["if a; fi", "line 1: expected then"],
    ["if a; then\nb", "line 2: expected fi"],
    ["while a; do b", "line 1: expected done"],
    ["for a in b; c; done", "line 1: expected do"],
    ["case a in b) c", "line 1: expected esac"],
  ]) {
    assert.ok(!bashAccepts(text), `bash accepts ${text}`);
    assert.throws(() => guard.readShell(text), { message }, text);
  }
});

test("text that cannot be read passes only if no rule could apply to it", () => {
  assertVerdicts(home, {
    allowed: ["echo 'never closed", "ls (", "if true; then ls"],
    blocked: [
      "rm -rf dir 'never closed",
      "echo ok\nrm -rf dir\nfi",
      "(git reset --hard",
      "terraform destroy ${",
    ],
  });
});

const VARIABLES = `A=a; E=; S='b  c'; P=' d '; G='*.txt'; Q='"e"'; F=dir/b.tar.gz; L=(f 'g h'); set -- i 'j k'`;
const PARAMETERS = [
  ..."$A. ${A} ${E} ${S} ${P} ${G} ${Q} ${F} ${1} ${2} $@ $* ${L[@]} ${L[*]} ${L[1]} ${HOME} ${PWD}".split(
    " ",
  ),
  ..."${E:-z} ${E-z} ${A:-z} ${A:+z} ${E:+z} ${E:-$A} ${F#*/} ${F##*.} ${F%.*} ${F%%.*} ${F/b/z} ${F//r/_}".split(
    " ",
  ),
];

function randomWord({ below, pick }) {
  const some = (pieces, most) =>
    Array.from({ length: below(most + 1) }, () => pick(pieces)).join("");
  const plain = () => pick(["a", "b", "dir/", ".txt", "é", "-", "=", ":", "%", "+", "1", "x#"]);
  const single = () =>
    `'${some(["a", " ", "$A", '"', "\\", "*", "{a,b}", "~", "\n", ";", "#"], 3)}'`;
  const double = () =>
    `"${some(["a", " ", "'", '\\"', "\\\\", "\\$A", "\\a", "*", "~", "{a,b}", "\\\n", pick(PARAMETERS)], 3)}"`;
  const escaped = () => `\\${pick([..." a$*?\"'\\~{},;#&(["])}`;
  const ansi = () =>
    `$'${some(["a", "\\n", "\\t", "\\'", "\\\\", "\\x41", "\\101", "\\u00e9", " ", "*"], 3)}'`;
  const glob = () =>
    pick(["*", "?", "*.txt", "[ab]", "[!a]", "[a-c]*", "*/", "dir/*", ".h*", "?[[:punct:]]txt"]);
  const item = () => pick([plain, plain, single, escaped, glob, () => "", () => "{c,d}"])();
  const braces = () =>
    pick([
      `{${item()},${item()}}`,
      `{${item()},${item()},b}`,
      "{1..3}",
      "{c..a}",
      "{08..10}",
      "{a}",
    ]);
  const output = () =>
    pick(["$(echo a b)", '"$(echo a  b)"', "`echo a`", "$(printf '%s\\n' a b)", '"$(pwd)"']);
  const piece = () =>
    pick([
      plain,
      single,
      double,
      double,
      escaped,
      ansi,
      glob,
      braces,
      output,
      () => pick(PARAMETERS),
    ])();
  const start = pick(["", "", "", "", "", "", "~/", "~", "./"]);
  const word = start + Array.from({ length: 1 + below(3) }, piece).join("");
  // guard guesses at `~user`, and lets `**` recurse as zsh does.
  return /^~[^/'"\\]|\*\*/.test(word) || (start === "~" && word.includes("{"))
    ? pick(["~", "~+", "a~"])
    : word;
}

test("guard's words equal bash's on generated quoting, escapes, variables, braces, globs and tildes", () => {
  const random = seeded(Number(process.env.SEED ?? 1));
  const lines = Array.from(
    { length: 2000 },
    () => `probe ${randomWord(random)} ${randomWord(random)}`,
  );
  const input = [`probe() { printf '%s\\0' "$@" END; }`, VARIABLES, ...lines].join("\n");
  const printed = execFileSync("bash", {
    input,
    env: home.env,
    cwd: home.project,
    encoding: "utf8",
  });
  const expected = printed.split("END\0").map((words) => words.split("\0").slice(0, -1));
  assert.equal(expected.length, lines.length + 1);
  const different = lines
    .map((line, index) => ({
      line,
      bash: expected[index],
      guard: argumentsIn(`${VARIABLES}\n${line}`)[0],
    }))
    .filter((each) => JSON.stringify(each.bash) !== JSON.stringify(each.guard));
  assert.equal(different.length, 0, different.map((each) => JSON.stringify(each)).join("\n"));
});

test("random and damaged text neither crashes nor hangs the reader", () => {
  const random = seeded(1);
  guard.Basics.LIMIT.globEntries = 2000; // some inputs search from the root
  const counts = { read: 0, refused: 0 };
  let text;
  const fuzz = () => {
    for (let round = 0; round < 4000; round++) {
      text = randomText(random);
      counts[survive(guard, home.project, text)]++;
    }
  };
  try {
    runInNewContext("fuzz()", { fuzz }, { timeout: 120_000 });
  } catch (cause) {
    throw new Error(`failed on ${JSON.stringify(text)}`, { cause });
  }
  assert.ok(
    counts.read > 500 && counts.refused > 500,
    `the inputs are too one-sided: ${JSON.stringify(counts)}`,
  );
});
