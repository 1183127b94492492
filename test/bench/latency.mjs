// What one tool call costs Claude Code: the whole-process time of every hook that it waits for, before and after the
// call, as `guard init` registers them. Beside it, cc-safety-net, which has only the first hook, and an empty Node.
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
import { setTimeout as sleep } from "node:timers/promises";
import { entry } from "../support/activity.mjs";
import { buildWorld, PEER, PEER_CLI, PEER_HOOK, payload } from "../support/cases.mjs";
import { eventually, GUARD } from "../support/home.mjs";
import { endProcesses, processesOf, serversOf } from "../support/resident.mjs";

const ROUNDS = Number(process.argv[2] ?? 31);
const WARM_UP_ROUNDS = 2;
const FIRST_CALL_ROUNDS = 7;

/** Each call has a name, and the action that guard must log for it if that is not `allowed`. */
const READING = [
  { name: "`git status --short`", command: "git status --short" },
  { name: "A pipeline", command: "cd src && grep -rn 'export' . 2>&1 | sort | head -20" },
  { name: "Read", tool: "Read", input: { file_path: "src/app.js" } },
];
const OTHERS = [
  { name: "`npm test`", command: "npm test -- --watch=false" },
  {
    name: "An 8 KB heredoc",
    command: `cat > docs/new.md <<'END'\n${"Some prose about rm -rf and git reset.\n".repeat(200)}END`,
  },
  {
    name: "Edit",
    tool: "Edit",
    input: { file_path: "src/app.js", old_string: "a", new_string: "b" },
    action: "allowed|saved",
  },
  { name: "`rm -rf dist node_modules`", command: "rm -rf dist node_modules" },
  { name: "`rm draft.txt`, saved", command: "rm draft.txt", action: "saved" },
  { name: "`git reset --hard`, blocked", command: "git reset --hard", action: "blocked" },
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
    (_, index) => `${JSON.stringify(entry(READING[index % 2].command))}\n`,
  );
  const block = Buffer.from(lines.join(""));
  const descriptor = openSync(file, "a", 0o600);
  while (statSync(file).size < bytes) appendFileSync(descriptor, block);
  fsyncSync(descriptor); // or the write-back would compete with the timed runs
  closeSync(descriptor);
}

function timed({ home, env }, [file, ...args], call) {
  const options = { env, cwd: join(home, "project"), input: JSON.stringify(call) };
  const started = performance.now();
  const { status, stderr } = spawnSync(file, args, options);
  const milliseconds = performance.now() - started;
  if (status !== 0 && status !== 2)
    throw new Error(`${args.join(" ")} ended with status ${status}: ${stderr}`);
  return { milliseconds, isBlocked: status === 2 };
}

const callOf = (item, { home }, session) => ({
  ...JSON.parse(payload(item, home, session)),
  tool_use_id: randomUUID(),
});

/** A contender that is one process a call. */
const program = (world, argv) => ({
  time: (item) => timed(world, argv, callOf(item, world, randomUUID())).milliseconds,
});

/** A contender that is guard, in a world of its own. `prepare` gets the path of ~/.guard. */
function installedGuard(prepare) {
  const world = buildWorld();
  const { home, env } = world;
  const cwd = join(home, "project");
  // guard asks an agent for its version, and registers less where it gets no answer.
  writeFileSync(join(world.root, "claude"), "#!/bin/sh\necho 2.1.358\n", { mode: 0o755 });
  execFileSync(process.execPath, [GUARD, "init", "claude"], {
    env: { ...env, PATH: `${world.root}:${env.PATH}` },
    cwd,
  });
  prepare?.(join(home, ".guard"));
  const { hooks } = JSON.parse(readFileSync(join(home, ".claude/settings.json"), "utf8"));

  /** Fires guard's hooks for one event. Only those that the agent waits for count. */
  function fire(event, call) {
    const applies = ({ matcher }) => !matcher || RegExp(`^(?:${matcher})$`).test(call.tool_name);
    const total = { milliseconds: 0, isBlocked: false };
    for (const hook of (hooks[event] ?? []).filter(applies).flatMap((group) => group.hooks)) {
      const argv = hook.args ? [hook.command, ...hook.args] : ["/bin/sh", "-c", hook.command];
      const { milliseconds, isBlocked } = timed(world, argv, { ...call, hook_event_name: event });
      if (hook.async) continue;
      total.milliseconds += milliseconds;
      total.isBlocked ||= isBlocked;
    }
    return total;
  }

  function timeCall(item, session) {
    const call = callOf(item, world, session);
    const before = fire("PreToolUse", call);
    if (before.isBlocked) return before.milliseconds;
    const after = fire("PostToolUse", { ...call, tool_response: { stdout: "ok" } });
    return before.milliseconds + after.milliseconds;
  }

  return {
    world,
    timeCall,
    /** Each round is a new session, so that none is taken for a loop, and follows an edit by the user. */
    time(item) {
      const session = randomUUID();
      fire("UserPromptSubmit", { session_id: session, cwd, prompt: "Go on" });
      appendFileSync(join(cwd, "src/app.js"), `// ${session}\n`);
      return timeCall(item, session);
    },
    check({ name, action: expected = "allowed" }) {
      const last = execFileSync("tail", ["-n", "1", join(home, ".guard/activity.jsonl")]);
      const { action, rule } = JSON.parse(last);
      if (!expected.split("|").includes(action) || rule?.startsWith("guard-"))
        throw new Error(`${name}: expected ${expected}, and the log ends with ${last}`);
    },
  };
}

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

/** The median of each contender on one call. Each round starts with another contender. */
function race(entrants, item) {
  const names = Object.keys(entrants);
  const times = Object.fromEntries(names.map((name) => [name, []]));
  for (let round = 0; round < WARM_UP_ROUNDS + ROUNDS; round++) {
    for (const name of names.map((_, index) => names[(index + round) % names.length])) {
      const milliseconds = entrants[name].time(item);
      if (round >= WARM_UP_ROUNDS) times[name].push(milliseconds);
    }
  }
  for (const name of names) entrants[name].check?.(item);
  return Object.fromEntries(names.map((name) => [name, median(times[name])]));
}

/** A call that finds no resident process, and so starts one. */
async function firstCall(guard, item) {
  const times = [];
  for (let round = 0; round < FIRST_CALL_ROUNDS; round++) {
    endProcesses(guard.world);
    await eventually(() => processesOf(guard.world).length === 0, "guard's processes to end");
    times.push(guard.timeCall(item, randomUUID()));
    await sleep(500);
  }
  return median(times);
}

if (!(Number.isInteger(ROUNDS) && ROUNDS > 0)) {
  console.error("usage: latency.mjs [ROUNDS]");
  process.exit(64);
}
const { version } = JSON.parse(readFileSync(join(PEER, "package.json"), "utf8"));
const bare = buildWorld();
writeFileSync(join(bare.root, "empty.cjs"), "");
const writing = (name, value) => (folder) =>
  writeFileSync(join(folder, name), JSON.stringify(value));
const guards = {
  guard: installedGuard(),
  "1 GB log": installedGuard((folder) => fillLog(join(folder, "activity.jsonl"), 2 ** 30)),
  "1,000 user rules": installedGuard(writing("rules.json", { rules: userRules() })),
  '`"resident": false`': installedGuard(writing("config.json", { resident: false })),
};
process.prependListener("exit", () => {
  for (const { world } of Object.values(guards)) endProcesses(world);
});
const contenders = {
  "Empty Node": program(bare, [process.execPath, join(bare.root, "empty.cjs")]),
  Peer: program(bare, [...PEER_CLI, ...PEER_HOOK]),
  ...guards,
};

for (const guard of Object.values(guards)) guard.time(READING[0]);
await eventually(() => serversOf(guards.guard.world).length, "the resident process");
await sleep(1500);
// Rules that failed to load would cost nothing.
const forbidden = { name: "a user rule", command: "auditctl purge shared", action: "blocked" };
guards["1,000 user rules"].time(forbidden);
guards["1,000 user rules"].check(forbidden);

const printRow = (...cells) => console.log(`| ${cells.join(" | ")} |`);
console.log(
  `Node ${process.version}; the peer is cc-safety-net ${version}; medians of ${ROUNDS} runs, in ms.\n`,
);
printRow("Call", ...Object.keys(contenders), "Peer / guard");
console.log(`|---|${"--:|".repeat(Object.keys(contenders).length + 1)}`);
const [reading, others] = [READING, OTHERS].map((items) =>
  items.map((item) => {
    const row = race(contenders, item);
    const times = Object.values(row).map((time) => time.toFixed(1));
    printRow(item.name, ...times, `${(row.Peer / row.guard).toFixed(1)}x`);
    return row;
  }),
);

console.log(
  "\nSpeed as a multiple of the peer's, on the worst call of each kind. The targets are 5x and 3x.\n",
);
console.log("| Condition | Only reads | Any other |\n|---|--:|--:|");
for (const name of Object.keys(guards)) {
  const worst = (rows) => `${Math.min(...rows.map((row) => row.Peer / row[name])).toFixed(2)}x`;
  printRow(name === "guard" ? "As installed" : name, worst(reading), worst(others));
}

console.log("\n| The first call, which starts the resident process | ms |\n|---|--:|");
for (const item of [READING[0], OTHERS[0]])
  printRow(item.name, (await firstCall(guards.guard, item)).toFixed(1));
