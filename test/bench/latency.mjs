// Whole-process time of the hook that `guard init` registers for Claude Code, beside an empty Node and cc-safety-net.
// Runs are interleaved, the environment is clean, and each figure is a median. Only guard's time includes the shell
// through which an agent starts a hook. No command is executed. Exits 1 if a verdict is wrong.
// Needs test/e2e/install, and 1 GB of disk.
//
//   node test/bench/latency.mjs [ROUNDS]
import { execFileSync, spawnSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import {
  appendFileSync,
  closeSync,
  fsyncSync,
  openSync,
  readFileSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { rootCertificates } from "node:tls";
import { entry } from "../support/activity.mjs";
import { GUARD } from "../support/home.mjs";
import { buildWorld, PEER, PEER_CLI, PEER_HOOK, payload } from "../support/cases.mjs";

const ROUNDS = Number(process.argv[2] ?? 41);
const WARM_UP_ROUNDS = 2;

/** Each call's name, its command, and the action that guard must log for it. */
const EVERYDAY = [
  ["plain", "git status --short", "allowed"],
  [
    "pipeline",
    "cd src && grep -rn 'export' . 2>&1 | sort | head -20; npm test -- --watch=false",
    "allowed",
  ],
  [
    "heredoc",
    `cat > docs/new.md <<'END'\n${"Some prose about rm -rf and git reset.\n".repeat(200)}END`,
    "allowed",
  ],
];
const LOSS_CHECKED = [
  ["cleanup", "rm -rf dist node_modules", "allowed"],
  ["git discard", "git reset --hard", "blocked"],
  ["recursive delete", "rm -rf notes", "blocked"],
  ["saved delete", "rm draft.txt", "saved"],
];

/** 1,000 rules in the shapes that people write. Some name programs that the timed commands use; none matches those. */
function userRules() {
  const teams = [
    "billing",
    "search",
    "auth",
    "mail",
    "ledger",
    "media",
    "orders",
    "maps",
    "chat",
    "audit",
  ];
  const stages = [
    "prod",
    "staging",
    "canary",
    "eu",
    "us",
    "asia",
    "backup",
    "legacy",
    "edge",
    "shared",
  ];
  const patterns = teams.flatMap((team) =>
    stages.flatMap((stage) => [
      String.raw`kubectl\s+.*--context[= ]${team}-${stage}\b`,
      String.raw`git\s+push\s+\S+\s+release/${team}-${stage}`,
      `rm[[:space:]]+-[a-z]*r[a-z]*[[:space:]]+/srv/${team}/${stage}`,
      String.raw`(psql|mysql|mongosh)\b.*${team}-db\.${stage}\.internal`,
      String.raw`npm\s+(run\s+)?deploy:${team}:${stage}`,
      `aws s3 (rm|rb|sync) .*s3://${team}-${stage}`,
      String.raw`^\s*ssh\s+(\w+@)?${team}[0-9]+\.${stage}`,
      String.raw`curl .*-X ?(DELETE|PUT) .*${stage}\.example\.com/${team}`,
      String.raw`terraform .*${team}/${stage}\.tfvars`,
      `${team}ctl purge ${stage}|${team}-admin wipe ${stage}`,
    ]),
  );
  return patterns.map((pattern, index) => ({
    name: `team-rule-${index}`,
    pattern,
    severity: ["critical", "ask", "warning"][index % 3],
    description: "Ask the team that owns this system first.",
  }));
}

function fillLog(file, bytes) {
  const lines = Array.from(
    { length: 50_000 },
    (_, index) => `${JSON.stringify(entry(EVERYDAY[index % 2][1]))}\n`,
  );
  const block = Buffer.from(lines.join(""));
  const descriptor = openSync(file, "a", 0o600);
  while (statSync(file).size < bytes) appendFileSync(descriptor, block);
  fsyncSync(descriptor); // or the write-back would compete with the timed runs
  closeSync(descriptor);
}

/** A world of its own with guard installed. `prepare` may change it, and may return more environment. */
function installedGuard(prepare) {
  const { root, home, env } = buildWorld();
  execFileSync(process.execPath, [GUARD, "init", "claude"], {
    env,
    cwd: join(home, "project"),
    stdio: "ignore",
  });
  const settings = JSON.parse(readFileSync(join(home, ".claude/settings.json"), "utf8"));
  const argv = ["/bin/sh", "-c", settings.hooks.PreToolUse[0].hooks[0].command];
  const log = join(home, ".guard/activity.jsonl");
  return { argv, home, log, env: { ...env, ...prepare?.({ root, home, log }) } };
}

function nodeVariables({ root }) {
  const [certificates, preload] = [join(root, "extra.pem"), join(root, "preload.cjs")];
  writeFileSync(certificates, rootCertificates.join("\n"));
  writeFileSync(preload, "process.exit(70);"); // fails the benchmark if it is ever loaded
  return { NODE_EXTRA_CA_CERTS: certificates, NODE_OPTIONS: `--require "${preload}"` };
}

const session = randomUUID();
function timeOnce({ argv: [file, ...args], home, env }, command) {
  const transcript_path = join(home, ".claude/projects/project", `${session}.jsonl`);
  const more = {
    transcript_path,
    permission_mode: "default",
    tool_use_id: `toolu_${randomUUID()}`,
  };
  const input = JSON.stringify({ ...JSON.parse(payload({ command }, home, session)), ...more });
  const started = performance.now();
  const { status, stderr } = spawnSync(file, args, { env, cwd: join(home, "project"), input });
  const milliseconds = performance.now() - started;
  if (status !== 0 && status !== 2)
    throw new Error(`${args.join(" ")} ended with status ${status}: ${stderr}`);
  return milliseconds;
}

/** The median of each contender on one call. Each round starts with another contender. */
function race(contenders, [call, command, expected]) {
  const names = Object.keys(contenders);
  const times = Object.fromEntries(names.map((name) => [name, []]));
  for (let round = 0; round < WARM_UP_ROUNDS + ROUNDS; round++) {
    for (const name of names.map((_, index) => names[(index + round) % names.length])) {
      const milliseconds = timeOnce(contenders[name], command);
      if (round >= WARM_UP_ROUNDS) times[name].push(milliseconds);
    }
  }
  for (const name of names.filter((each) => contenders[each].log)) {
    const last = execFileSync("tail", ["-n", "1", contenders[name].log]);
    const { action, rule, command: logged } = JSON.parse(last);
    if (
      action === expected &&
      !rule?.startsWith("guard-") &&
      logged.startsWith(command.slice(0, 10))
    )
      continue;
    throw new Error(`${name}, on ${call}: expected ${expected}, and the log ends with ${last}`);
  }
  const median = (name) => times[name].sort((a, b) => a - b)[ROUNDS >> 1];
  return { call, ...Object.fromEntries(names.map((name) => [name, median(name)])) };
}

if (!(Number.isInteger(ROUNDS) && ROUNDS > 0)) {
  console.error("usage: latency.mjs [ROUNDS]");
  process.exit(64);
}
const { version } = JSON.parse(readFileSync(join(PEER, "package.json"), "utf8"));
const bare = buildWorld();
writeFileSync(join(bare.root, "empty.cjs"), "");
const variants = {
  "1 GB log": installedGuard(({ log }) => fillLog(log, 2 ** 30)),
  "1,000 user rules": installedGuard(({ home }) =>
    writeFileSync(join(home, ".guard/rules.json"), JSON.stringify({ rules: userRules() }, null, 2)),
  ),
  "NODE_* set": installedGuard(nodeVariables),
};
const contenders = {
  node: { ...bare, argv: [process.execPath, join(bare.root, "empty.cjs")] },
  peer: { ...bare, argv: [...PEER_CLI, ...PEER_HOOK] },
  guard: installedGuard(),
  ...variants,
};
// Rules that failed to load would cost nothing.
race({ "1,000 user rules": variants["1,000 user rules"] }, [
  "a user rule",
  "auditctl purge shared",
  "blocked",
]);

const printRow = (...cells) => console.log(`| ${cells.join(" | ")} |`);
const difference = (milliseconds) => `${milliseconds < 0 ? "" : "+"}${milliseconds.toFixed(1)}`;
console.log(
  `Node ${process.version}; the peer is cc-safety-net ${version}; medians of ${ROUNDS} runs, in ms.`,
);
console.log("The last three columns are what each condition adds to guard's time.\n");
printRow(
  "Call",
  "Empty Node",
  "Peer",
  "guard",
  "Peer / guard",
  "guard / Node",
  ...Object.keys(variants),
);
console.log(`|---|${"--:|".repeat(8)}`);
const [everyday, lossChecked] = [EVERYDAY, LOSS_CHECKED].map((calls) =>
  calls.map((call) => {
    const row = race(contenders, call);
    const times = [row.node, row.peer, row.guard].map((time) => time.toFixed(1));
    const ratios = [row.peer / row.guard, row.guard / row.node].map(
      (ratio) => `${ratio.toFixed(2)}x`,
    );
    printRow(
      row.call,
      ...times,
      ...ratios,
      ...Object.keys(variants).map((name) => difference(row[name] - row.guard)),
    );
    return row;
  }),
);

console.log(
  "\nSpeed as a multiple of the peer's, on the worst call of each kind. The targets are 2.0x and 1.3x.\n",
);
console.log("| Condition | Everyday | With a loss check |\n|---|--:|--:|");
for (const name of ["guard", ...Object.keys(variants)]) {
  const worst = (rows) => `${Math.min(...rows.map((row) => row.peer / row[name])).toFixed(2)}x`;
  printRow(name === "guard" ? "As installed" : name, worst(everyday), worst(lossChecked));
}
