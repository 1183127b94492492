// Counts the ordinary scripts of real projects that guard stops. Each folder is copied into a scratch repository and
// committed. Then `check --batch` judges its build, test and clean scripts from package.json, its like-named make
// targets, and its configure and gradlew. Nothing is executed.
//
//   node test/bench/scripts.mjs [FOLDER...]
//
// The default is each package in test/e2e/node_modules that has a Makefile or a script that deletes something.
import { execFileSync } from "node:child_process";
import { cpSync, existsSync, readdirSync, readFileSync, realpathSync, rmSync } from "node:fs";
import { basename, join, relative } from "node:path";
import { buildWorld, parseLines, run, share, THIS_GUARD } from "../support/cases.mjs";
import { ROOT } from "../support/home.mjs";

const ORDINARY =
  /^(all|build|check|clean|compile|dist|distclean|lint|prepare|test)([:_-][\w:-]+)?$/;
const LAUNCHERS = {
  configure: ["sh ./configure"],
  gradlew: ["sh ./gradlew build", "sh ./gradlew clean"],
};

const textOf = (folder, name) =>
  existsSync(join(folder, name)) ? readFileSync(join(folder, name), "utf8") : "";
const scriptsOf = (folder) => JSON.parse(textOf(folder, "package.json") || "{}").scripts ?? {};

function commandsOf(folder) {
  const targets = new Set(textOf(folder, "Makefile").match(/^[\w-]+(?= *:(?!=))/gm));
  const ordinary = (names) => [...names].filter((name) => ORDINARY.test(name));
  return [
    ...ordinary(Object.keys(scriptsOf(folder))).map((name) => `npm run ${name}`),
    ...ordinary(targets).map((name) => `make ${name}`),
    ...Object.entries(LAUNCHERS).flatMap(([name, commands]) =>
      textOf(folder, name) ? commands : [],
    ),
  ];
}

function installedPackages() {
  const inside = (folder) =>
    readdirSync(folder).flatMap((name) => (name[0] === "." ? [] : join(folder, name)));
  const deletes = (folder) =>
    /\b(rm|rimraf|git clean) /.test(Object.values(scriptsOf(folder)).join("\n"));
  return inside(join(ROOT, "test/e2e/node_modules"))
    .flatMap((folder) => (basename(folder)[0] === "@" ? inside(folder) : folder))
    .filter((folder) => textOf(folder, "Makefile") || deletes(folder));
}

const { home, env } = buildWorld();

async function judge(folder, commands) {
  const cwd = join(home, "checkout");
  const filter = (file) => !/(^|\/)(node_modules|\.git)$/.test(relative(folder, file));
  cpSync(folder, cwd, { recursive: true, verbatimSymlinks: true, filter });
  const git = (...args) =>
    execFileSync("git", ["-c", "gc.auto=0", ...args], { env, cwd, stdio: "pipe" });
  git("init", "-q");
  git("add", "-A");
  git("commit", "-qm", "first");
  const payload = (command) =>
    JSON.stringify({ session_id: "bench", cwd, tool_name: "Bash", tool_input: { command } });
  const input = commands.map(payload).join("\n");
  const { stdout, stderr } = await run([...THIS_GUARD, "check", "--batch"], { input, env, cwd });
  rmSync(cwd, { recursive: true });
  const verdicts = parseLines(stdout);
  if (verdicts.length !== commands.length)
    throw new Error(`${folder}: verdicts are missing\n${stderr}`);
  return verdicts;
}

const given = process.argv.slice(2).map((folder) => realpathSync(folder));
const folders = (given.length ? given : installedPackages()).filter(
  (folder) => commandsOf(folder).length,
);
if (!folders.length) throw new Error("none of the folders has a script to judge");
let [total, stops] = [0, 0];
for (const folder of folders) {
  const commands = commandsOf(folder);
  total += commands.length;
  for (const [index, { action, rule }] of (await judge(folder, commands)).entries()) {
    if (action !== "blocked" && action !== "asked") continue;
    stops++;
    console.log(`STOP\t${rule}\t${folder.split("node_modules/").at(-1)}\t${commands[index]}`);
  }
}
console.log(`stopped ${share(stops, total)} of the scripts of ${folders.length} projects`);
