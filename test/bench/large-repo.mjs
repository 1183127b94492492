// Times the hook's loss checks in a repository of 100,000 files with a node_modules as large. No command is executed.
// Each figure is a whole call of the registered hook with no resident process, so start-up and the
// checkpoint are included. Exits 1 if a verdict is wrong.
//
//   node test/bench/large-repo.mjs [FILES]
import { execFileSync, spawnSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { makeHome } from "../support/home.mjs";

const FILES = Number(process.argv[2] ?? 100_000);
const RUNS = 7;
const CHECKS = [
  ["ls", "allowed"],
  ["./tool", "allowed"],
  ["rm -rf node_modules", "allowed"],
  ["rm -rf packages/p1", "allowed"],
  ["rm packages/p0/d0/f0.js", "saved"],
  ["echo > packages/p1/d0/f1000.js", "allowed"],
  ["rm -rf notes", "blocked"],
  ["rm -rf packages", "blocked"],
  ["rm -rf *", "blocked"],
  ["git reset --hard", "blocked"],
  ["git clean -fdx", "blocked"],
  ["find . -name '*.md' -delete", "blocked"],
  ["find . -name '*.pyc' -delete", "allowed"],
];

const home = makeHome();
const identity = ["-c", "user.name=Dev", "-c", "user.email=dev@example.com", "-c", "gc.auto=0"];
const git = (...args) =>
  execFileSync("git", [...identity, ...args], {
    env: home.env,
    cwd: home.project,
    stdio: "ignore",
  });
for (let index = 0; index < FILES; index++) {
  const name = `p${Math.floor(index / 1000)}/d${Math.floor((index % 1000) / 25)}/f${index}.js`;
  for (const top of ["packages", "node_modules"]) home.write(`${top}/${name}`, `${index % 100}\n`);
}
home.write(".gitignore", "node_modules/\n");
await sleep(1100); // git reads again any file that is as new as its index
git("init");
git("add", "-A");
git("commit", "-m", "first");
home.write("packages/p0/d0/f0.js", "edited");
home.write("notes/ideas.md", "untracked");

home.write("../.guard/config.json", { resident: false });
home.guard(["init", "claude"]);

function median(work) {
  const times = Array.from({ length: RUNS }, () => {
    const started = performance.now();
    work();
    return performance.now() - started;
  });
  return `${times
    .sort((a, b) => a - b)
    [RUNS >> 1].toFixed(0)
    .padStart(5)} ms`;
}

console.log(`${FILES} tracked files and as many in node_modules; medians of ${RUNS} runs`);
console.log(`${median(() => git("status"))}  (git status itself, for comparison)`);
for (const [command, expected] of CHECKS) {
  const input = JSON.stringify(home.payload(command));
  const time = median(() =>
    spawnSync(`${home.home}/.guard/bin/hook`, ["claude"], { env: home.env, input }),
  );
  const { action, rule } = home.log().at(-1);
  const isRight = action === expected && !rule?.startsWith("guard-");
  console.log(
    `${time}  ${action.padEnd(8)} ${command}${isRight ? "" : `  WRONG (${rule}): expected ${expected}`}`,
  );
  if (!isRight) process.exitCode = 1;
}
