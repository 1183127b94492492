// Bad and huge inputs for the hook, each with its right answer. Tests check the answer; a benchmark measures the cost.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { GUARD, makeHome } from "./home.mjs";

const MB = 1024 * 1024;
const DEEP = 5000;
const LOSS = /\[destructive-rm\].*notes\/ideas\.md/s;
const nest = (open, close) => `${open.repeat(DEEP)}ls${close.repeat(DEEP)}`;
const many = (count, make, glue) =>
  Array.from({ length: count }, (_, index) => make(index)).join(glue);
const heredoc = `cat > big.md <<END\n${"Never run rm -rf notes in $PWD.\n".repeat((2 * MB) / 32)}END`;
const names = many(8000, (index) => `gone${index}`, " ");
const steps = many(
  5000,
  (index) => (index % 2 ? `rm -f gone${index}` : `echo ${index} > out${index}`),
  " && ",
);

function loopingLinks(home) {
  mkdirSync(join(home.project, "loop"));
  for (let index = 0; index < 20; index++) symlinkSync(".", join(home.project, `loop/${index}`));
}

/** `input` is raw stdin, `command` a shell call. `reason` is what the block must say; without it, the call passes. */
export const HARD_INPUTS = [
  { name: "an empty payload", input: () => "", reason: /empty/ },
  {
    name: "a cut-off payload",
    input: () => '{"tool_name":"Bash","tool_input":{"command":"l',
    reason: /cut off/,
  },
  { name: "a binary payload", input: () => Buffer.from([255, 254, 0, 1]), reason: /not JSON/ },
  {
    name: "a payload that is a list",
    input: () => "[]",
    reason: /not a JSON object|must be an object/,
  },
  {
    name: "a payload that is null",
    input: () => "null",
    reason: /not a JSON object|must be an object/,
  },
  {
    name: "a tool_name that is a number",
    input: () => '{"tool_name":1,"tool_input":{}}',
    reason: /tool_name/,
  },
  {
    name: "a tool_input that is a list",
    input: () => '{"tool_name":"Bash","tool_input":[]}',
    reason: /tool_input/,
  },
  { name: "a command that is an object", command: { run: "ls" }, reason: /no command/ },
  {
    name: "a 100 MB payload",
    input: () => `{"tool_input":"${"x".repeat(100 * MB)}"}`,
    reason: /larger than 16 MB/,
  },
  {
    name: "a 15 MB payload with a late fault",
    input: () => `["${"x".repeat(15 * MB)}",]`,
    reason: /not JSON/,
  },
  {
    name: "half a payload, with stdin left open",
    input: () => '{"tool_name": "Ba',
    leaveOpen: true,
    reason: /had not ended after 15 s/,
  },
  {
    name: "JSON 5,000 deep",
    input: () => nest("[", "]").replace("ls", ""),
    reason: /not a JSON object|be an object/,
  },
  {
    name: "substitutions 5,000 deep",
    command: nest("echo $(", ")"),
    reason: /nests more than 100 deep/,
  },
  {
    name: "quoted substitutions 5,000 deep",
    command: nest('echo "$(', ')"'),
    reason: /nests more than 100 deep/,
  },
  { name: "subshells 5,000 deep", command: nest("(", ")"), reason: /nests more than 100 deep/ },
  { name: "groups 5,000 deep", command: nest("{ ", "; }"), reason: /nests more than 100 deep/ },
  {
    name: "ifs 5,000 deep",
    command: nest("if true; then ", "; fi"),
    reason: /nests more than 100 deep/,
  },
  { name: "defaults 5,000 deep", command: nest("${x:-", "}"), reason: /nests more than 100 deep/ },
  {
    name: "braces 5,000 deep",
    command: `echo ${nest("{a,", "}")}`,
    reason: /nests? more than 100 deep/,
  },
  {
    name: "evals 5,000 deep",
    command: nest("eval ", ""),
    reason: /nests more than|too many steps/,
  },
  {
    name: "wrappers 5,000 deep",
    command: nest("sudo ", ""),
    reason: /nests more than|too many steps/,
  },
  {
    name: "a brace explosion",
    command: `echo ${"{a,b}".repeat(40)}`,
    reason: /braces expand to more than/,
  },
  { name: "a huge sequence", command: "echo {1..999999999}", reason: /braces expand to more than/ },
  {
    name: "a glob explosion",
    prepare: loopingLinks,
    command: `rm loop${"/*".repeat(9)}`,
    reason: /glob.*more than/,
  },
  { name: "a doubling variable", command: `x=ab; ${"x=$x$x; ".repeat(60)}`, reason: /grows past/ },
  {
    name: "a loop explosion",
    command: `${"for i in 0 1 2 3 4 5 6 7 8 9; do ".repeat(9)}rm -f $i${"; done".repeat(9)}`,
    reason: /too many steps/,
  },
  {
    name: "a glob that backtracks",
    prepare: (home) => home.write("a".repeat(200), ""),
    command: `ls ${"*a".repeat(12)}*b`,
  },
  {
    name: "a script that runs itself",
    prepare: (home) => home.write("again.sh", "sh again.sh\nsh again.sh\n"),
    command: "sh again.sh",
    action: "logged",
  },
  {
    name: "a catastrophic user pattern",
    prepare: (home) =>
      home.write("../.guard/rules.json", {
        rules: [{ name: "slow", pattern: "(a+)+$", severity: "info" }],
      }),
    command: `echo ${"a".repeat(60)}!`,
    reason: /slow took longer than/,
  },
  { name: "a harmless 2 MB heredoc", command: heredoc },
  { name: "a 2 MB heredoc, then a delete", command: `${heredoc}\nrm -rf notes`, reason: LOSS },
  { name: "8,000 harmless arguments", command: `rm -rf ${names}` },
  { name: "8,000 arguments, the last one harmful", command: `rm -rf ${names} notes`, reason: LOSS },
  { name: "5,000 harmless commands", command: steps },
  {
    name: "5,000 moves, then a harmful command",
    command: `${Array.from({ length: 5000 }, (_, at) => `mv a${at} b${at}`).join("\n")}\nrm -rf notes`,
    reason: LOSS,
  },
  {
    name: "5,000 commands, the last one harmful",
    command: `${steps} && rm -rf notes`,
    reason: LOSS,
  },
];

/** Sends one of the inputs to the hook in a new home. `wrapper` is a command to put before Node. */
export async function sendHardInput({ input, command, prepare, leaveOpen }, wrapper = []) {
  const home = makeHome();
  home.write("notes/ideas.md", "mine");
  prepare?.(home);
  const bytes = Buffer.from(input ? input() : JSON.stringify(home.payload(command)));
  const [program, ...args] = [
    ...wrapper,
    process.execPath,
    "--max-old-space-size=256",
    GUARD,
    "hook",
  ];
  const started = performance.now();
  const hook = spawn(program, args, {
    env: home.env,
    cwd: home.project,
    timeout: 30_000,
    killSignal: "SIGKILL",
  });
  const reply = { stdout: "", stderr: "" };
  for (const name of ["stdout", "stderr"])
    hook[name].on("data", (text) => Object.assign(reply, { [name]: reply[name] + text }));
  hook.stdin.on("error", () => {})[leaveOpen ? "write" : "end"](bytes);
  const [status] = await once(hook, "close");
  return { ...reply, status, milliseconds: performance.now() - started, log: home.log() };
}
