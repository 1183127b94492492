// What checkpoints cost, for both hooks of a call, through the installed launcher and the resident
// process. A "walk" is one `find` over the same tree. Runs are interleaved, and each figure is a median
// unless it says otherwise. No command is executed. Exits 1 if a goal is missed.
// It runs itself in a throwaway box, which also ends the resident process.
//
//   node test/bench/checkpoints.mjs [PART...]      the parts are trees, database, cover and history
import { execFileSync, spawnSync } from "node:child_process";
import { randomBytes, randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { filesUnder, MB } from "../support/checkpoints.mjs";
import { makeHome, ROOT } from "../support/home.mjs";

const GIVEN = process.argv.slice(2);
const ROUNDS = 21;

if (fs.readFileSync("/proc/1/comm", "utf8") !== "bwrap\n") {
  const scratch = fs.mkdtempSync(join(tmpdir(), "guard-bench-"));
  const self = [process.execPath, fileURLToPath(import.meta.url), ...GIVEN];
  const boxed = spawnSync(join(ROOT, "test/support/isolated"), [scratch, ...self], {
    stdio: "inherit",
  });
  fs.rmSync(scratch, { recursive: true, force: true });
  process.exit(boxed.status ?? 1);
}

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];
const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;
const ms = (time) => `${time.toFixed(1)} ms`;
const fileName = (index) =>
  `p${Math.floor(index / 1000)}/d${Math.floor(index / 25) % 40}/f${index}.js`;

function report(what, figure, goal, unit, detail = "") {
  if (figure > goal) process.exitCode = 1;
  const verdict = figure > goal ? "MISSED" : "met";
  console.log(
    `| ${what} | ${figure.toFixed(2)}${unit} | ${goal}${unit} | ${verdict} | ${detail} |`,
  );
}

/** A repository with guard installed and resident. No checkpoint has been taken yet. */
async function makeRepository({ committed = 200, ignored = 0, untracked = 0, worktrees = 0 }) {
  const home = makeHome();
  const options = { env: home.env, cwd: home.project };
  const settings = ["-c", "user.name=Dev", "-c", "user.email=dev@example.com", "-c", "gc.auto=0"];
  const git = (...args) =>
    execFileSync("git", [...settings, ...args], { ...options, stdio: "ignore" });
  const fill = (folder, count) => {
    for (let index = 0; index < count; index++)
      home.write(`${folder}/${fileName(index)}`, `${folder} ${index}\n`);
  };
  fill("src", committed);
  home.write(".gitignore", "node_modules/\n.env\ndata/\ntrees/\n");
  await sleep(1100); // git reads again any file that is as new as its index
  for (const command of ["init", "add -A", "commit -m first", "gc"]) git(...command.split(" "));
  for (let index = 0; index < worktrees; index++) git("worktree", "add", `trees/${index}`);
  fill("data", ignored);
  fill("work", untracked);
  for (const name of ["notes/ideas.md", ".env", "node_modules/a/index.js"]) home.write(name, name);
  home.guard(["init", "claude"]);

  function timed(program, args, input) {
    const started = performance.now();
    const { status, stderr } = spawnSync(program, args, { ...options, input, maxBuffer: 100 * MB });
    if (status !== 0) throw new Error(`${program} exited ${status}: ${stderr}`);
    return performance.now() - started;
  }
  function fire(event, fields) {
    const input = JSON.stringify({
      cwd: home.project,
      session_id: "test",
      hook_event_name: event,
      ...fields,
    });
    return timed(join(home.home, ".guard/bin/hook"), ["claude", event], input);
  }
  function call(tool_name, tool_input, change) {
    const fields = { tool_name, tool_input, tool_use_id: randomUUID() };
    const before = fire("PreToolUse", fields);
    change?.();
    return before + fire("PostToolUse", { ...fields, tool_response: { stdout: "" } });
  }
  const status = () => JSON.parse(home.guard(["status", "--json"]).stdout);
  const store = join(home.home, ".guard/store");
  call("Bash", { command: "ls" });
  await sleep(1500);
  return {
    ...home,
    store,
    prompt: () => fire("UserPromptSubmit", { prompt: "Go on" }),
    // Each call differs, so that the watchdog sees no loop.
    opaque: (change) => call("Bash", { command: `./tool ${randomUUID()}` }, change),
    edit() {
      const file_path = join(home.project, "src", fileName(0));
      const new_string = randomUUID();
      return call("Edit", { file_path, old_string: "a", new_string }, () =>
        fs.appendFileSync(file_path, new_string),
      );
    },
    walk: () => timed("find", [".", "-name", ".git", "-prune", "-o", "-printf", "%C@"], ""),
    isBusy: () =>
      fs.readdirSync(store).includes("tidy.lock") ||
      filesUnder(join(store, "histories")).some((file) => file.endsWith("/backlog")),
    uncovered: () => status().store.uncovered.length,
    memory: () =>
      Number(
        /VmRSS:\s*(\d+)/.exec(fs.readFileSync(`/proc/${status().resident.pid}/status`, "utf8"))[1],
      ) / 1024,
    end() {
      home.guard(["uninstall"]);
      fs.rmSync(home.home, { recursive: true });
    },
  };
}

async function covered(shape) {
  const repository = await makeRepository(shape);
  repository.prompt();
  do await sleep(500);
  while (repository.isBusy());
  for (let round = 0; round < 5; round++) repository.opaque();
  return repository;
}

/** The medians of several measures, taken in turn. */
function interleaved(...measures) {
  const rounds = Array.from({ length: ROUNDS }, () => measures.map((measure) => measure()));
  return measures.map((_, index) => median(rounds.map((round) => round[index])));
}

const TREES = {
  "40,000 ignored files": { ignored: 40_000 },
  "20 worktrees of 1,000 files": { committed: 1000, worktrees: 20 },
  "10,000 committed files": { committed: 10_000 },
  "100,000 committed files": { committed: 100_000 },
};

async function trees() {
  const small = await covered({});
  for (const [name, shape] of Object.entries(TREES)) {
    const large = await covered(shape);
    const [opaque, walk] = interleaved(large.opaque, large.walk);
    report(
      `An opaque call, ${name}`,
      opaque / walk,
      3,
      " walks",
      `${ms(opaque)}, a walk ${ms(walk)}`,
    );
    const [edit, smallEdit] = interleaved(large.edit, small.edit);
    report(
      `An Edit, ${name}`,
      edit / smallEdit,
      1.5,
      "x",
      `${ms(edit)}, ${ms(smallEdit)} in a small project`,
    );
    large.end();
  }
  small.end();
}

async function database() {
  const [busy, quiet] = [await covered({}), await covered({})];
  const file = busy.write("data/app.db", "");
  fs.writeFileSync(file, randomBytes(40 * MB));
  busy.prompt();
  const change = () => fs.writeFileSync(file, randomBytes(4096), { flag: "r+" });
  const rounds = Array.from({ length: 120 }, () => [busy.opaque(change), quiet.opaque()]);
  const [withIt, without] = [0, 1].map((index) => mean(rounds.map((round) => round[index])));
  report(
    "A 40 MB database that changes in each call, mean",
    withIt / without,
    2,
    "x",
    `${ms(withIt)}, ${ms(without)} without`,
  );
  for (const repository of [busy, quiet]) repository.end();
}

async function cover() {
  for (const kind of ["ignored", "untracked"]) {
    const repository = await makeRepository({ [kind]: 49_900 });
    const started = performance.now();
    const waits = [repository.prompt()];
    do {
      await sleep(500);
      waits.push(repository.opaque());
    } while (repository.isBusy());
    const seconds = (performance.now() - started) / 1000;
    if (repository.uncovered()) throw new Error("files are still uncovered");
    report(
      `First cover of 50,000 ${kind} files, longest wait`,
      Math.max(...waits) / 1000,
      1,
      " s",
      `the prompt ${ms(waits[0])}`,
    );
    report(`First cover of 50,000 ${kind} files, until whole`, seconds, 30, " s");
    const sizes = Array.from({ length: 10 }, () => repository.opaque() && repository.memory());
    report(`Memory with 50,000 ${kind} files, at most`, Math.max(...sizes), 200, " MB");
    repository.end();
  }
}

async function history() {
  const repository = await covered({ untracked: 3000 });
  const changes = {
    edits: () => repository.write(`work/${fileName(0)}`, `all of these words stay ${Date.now()}`),
    "overwrites a file": () => repository.write(`work/${fileName(1)}`, randomUUID()),
  };
  const calls = Object.values(changes).map((change) => () => repository.opaque(change));
  const first = interleaved(...calls);
  const [journal] = filesUnder(repository.store).filter((file) => file.endsWith("journal.jsonl"));
  const lines = fs.readFileSync(journal, "utf8").trimEnd().split("\n").slice(-60).join("\n");
  for (let copy = 0; copy < 2500; copy++)
    fs.appendFileSync(journal, `${lines.replaceAll('"id":"', `"id":"${copy}-`)}\n`);
  const later = interleaved(...calls);
  for (const [index, what] of Object.keys(changes).entries()) {
    const times = `${ms(later[index])}, ${ms(first[index])} at first`;
    report(
      `A call that ${what}, after 50,000 others`,
      later[index] / first[index],
      1.25,
      "x",
      times,
    );
  }
  repository.end();
}

const PARTS = { trees, database, cover, history };
console.log("| What | Figure | Goal | | |\n|---|--:|--:|---|---|");
for (const name of GIVEN.length ? GIVEN : Object.keys(PARTS)) await PARTS[name]();
