// Each way of installing guard, and each way in which an install can go wrong.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { makeHome, ROOT } from "../support/home.mjs";
import { hostRelease } from "./agents/release.mjs";
import { run } from "./agents/run.mjs";

const SOURCES = [
  "package.json",
  "package-lock.json",
  "tsconfig.json",
  "guard.ts",
  "rules.json",
  "install.sh",
  "LICENSE",
];
const NPM_CACHE = join(makeHome().project, "npm-cache");
fs.cpSync(join(ROOT, "test/e2e/.tools/npm-cache"), NPM_CACHE, { recursive: true });

const at = (home, name) => join(home.home, name);
const contents = (home) => fs.readdirSync(join(home.home, ".."), { recursive: true }).sort();

function userHome(name) {
  const home = makeHome({ name });
  home.write("../.claude/settings.json", "{}");
  home.write("notes/ideas.md", "mine");
  Object.assign(home.env, {
    npm_config_cache: NPM_CACHE,
    npm_config_offline: "true",
    npm_config_registry: fs.readFileSync(join(NPM_CACHE, "registry"), "utf8").trim(),
  });
  return home;
}

function succeeds({ status, stdout, stderr }) {
  assert.equal(status, 0, stdout + stderr);
  return stdout;
}

function assertGuards(home) {
  const { command } = JSON.parse(home.read("../.claude/settings.json")).hooks.PreToolUse[0]
    .hooks[0];
  const input = JSON.stringify(home.payload("rm -rf notes"));
  const { status, stderr } = spawnSync("sh", ["-c", command], {
    input,
    env: home.env,
    encoding: "utf8",
  });
  assert.match(stderr, /^GUARD BLOCKED: \[destructive-rm\]/);
  assert.equal(status, 2);
}

/** A PATH with nothing but these programs. */
function pathWith(...programs) {
  const { project } = makeHome();
  for (const name of ["sh", "mktemp", "rm", "mkdir", "ln", "readlink", ...programs]) {
    fs.symlinkSync(
      execFileSync("sh", ["-c", `command -v ${name}`], { encoding: "utf8" }).trim(),
      join(project, name),
    );
  }
  return project;
}

/** A repository of the sources, with nothing built or installed. */
function freshCheckout(name = "guard") {
  const { home, env } = makeHome();
  const cwd = join(home, name);
  for (const file of [...SOURCES, ".gitignore"]) fs.cpSync(join(ROOT, file), join(cwd, file));
  const commit = "git -c user.name=Dev -c user.email=dev@example.com commit -qm first";
  execFileSync("sh", ["-c", `git init -q -b main && git add -A && ${commit}`], { cwd, env });
  return cwd;
}

test("curl | sh installs, links and shows a block; again, it upgrades; uninstall takes it all back", async (t) => {
  const release = await hostRelease(t);
  const home = userHome("zoë's home");
  home.write(join(home.env.TMPDIR, "package.json"), { type: "module" });
  assert.match(
    succeeds(await release.install(home)),
    /GUARD BLOCKED.*export PATH="\$HOME\/\.local\/bin:\$PATH"/s,
  );
  assertGuards(home);
  assert.deepEqual(fs.readdirSync(home.env.TMPDIR), ["package.json"]);

  const env = { PATH: `${at(home, ".local/bin")}:${home.env.PATH}` };
  home.write("../.guard/bin/guard.js", "an older version");
  assert.match(succeeds(await release.install(home, env)), /guard is on your PATH/);
  assert.match(succeeds(await run(home, "guard", ["status"], { env })), /^Claude Code +guarded/m);

  succeeds(await run(home, "guard", ["uninstall"], { env }));
  assert.deepEqual(
    [fs.readdirSync(at(home, ".local/bin")), home.read("../.claude/settings.json")],
    [[], "{}"],
  );
});

test("a release's SHA256SUMS lists its other files, and its installer passes shellcheck", async (t) => {
  const { folder: cwd } = await hostRelease(t);
  const checked = execFileSync("sha256sum", ["--check", "SHA256SUMS"], {
    cwd,
    encoding: "utf8",
  }).match(/^[^:\n]+/gm);
  assert.deepEqual([...checked, "SHA256SUMS"].sort(), fs.readdirSync(cwd).sort());
  succeeds(spawnSync("shellcheck", ["install.sh"], { cwd, encoding: "utf8" }));
});

test("the release script refuses bad arguments and writes nothing", async () => {
  const home = makeHome();
  for (const args of [
    ["out"],
    ["out", "example.com"],
    ["out", "https://example.com/a'b"],
    [ROOT, "https://example.com"],
  ]) {
    const { status, stderr } = await run(home, process.execPath, [
      join(ROOT, ".ci/release.mjs"),
      ...args,
    ]);
    assert.match(stderr, /usage|must/);
    assert.deepEqual([status, fs.readdirSync(home.project)], [64, []]);
  }
});

test("agents named after the pipe are the only ones registered", async (t) => {
  const home = userHome();
  assert.match(
    succeeds(await (await hostRelease(t)).install(home, {}, "gemini")),
    /Gemini CLI: registered/,
  );
  assert.equal(home.read("../.claude/settings.json"), "{}");
});

test("another program named guard is left alone, and the user is told", async (t) => {
  const release = await hostRelease(t);
  const home = userHome();
  const other = home.write("../.local/bin/guard", "another program");
  assert.match(
    succeeds(await release.install(home)),
    /another program.*Run guard as: .*\.guard\/bin\/guard\.js/,
  );
  assert.equal(home.read(other), "another program");
  assertGuards(home);

  fs.chmodSync(other, 0o755);
  fs.renameSync(other, join(home.project, "guard"));
  const env = { PATH: `${home.project}:${home.env.PATH}` };
  assert.match(
    succeeds(await release.install(home, env)),
    /project\/guard comes first on your PATH/,
  );
});

test("settings that cannot be parsed fail the install, but leave the guard command to try again with", async (t) => {
  const home = userHome();
  home.write("../.claude/settings.json", "{,}");
  const { status, stderr } = await (await hostRelease(t)).install(home);
  assert.match(stderr, /left untouched/);
  assert.equal(status, 1);
  home.write("../.claude/settings.json", "{}");
  succeeds(await run(home, at(home, ".local/bin/guard"), ["init"]));
  assertGuards(home);
});

test("an install.sh that is cut off at any line, or anywhere in its last, runs nothing", async (t) => {
  const { folder } = await hostRelease(t);
  const script = fs.readFileSync(join(folder, "install.sh"), "utf8").trimEnd();
  const home = userHome();
  const before = contents(home);
  // With an empty PATH, a `main` that starts says so at once.
  const play = (input) =>
    spawnSync("/bin/sh", { input, env: { ...home.env, PATH: home.project }, encoding: "utf8" });
  assert.match(play(script).stderr, /guard was not installed/);
  for (let length = 0; length < script.length; length++) {
    if (script[length] !== "\n" && length < script.lastIndexOf("\n")) continue;
    const { stdout, stderr } = play(script.slice(0, length));
    assert.doesNotMatch(
      stdout + stderr,
      /guard was not installed/,
      `cut after ${length} characters`,
    );
  }
  assert.deepEqual(contents(home), before);
});

function hangUp(response, bytes) {
  response.writeHead(200, { "content-length": bytes.length });
  response.write(bytes.subarray(0, bytes.length / 2), () => response.destroy());
}
const altered = (response, bytes) => response.end(`${bytes}\n`);

for (const [what, faults, message] of [
  ["install.sh is cut off", { "install.sh": hangUp }, /curl: \(18\)/],
  ["guard.js is cut off", { "guard.js": hangUp }, /guard\.js could not be downloaded/],
  ["guard.js is altered", { "guard.js": altered }, /guard\.js has the wrong checksum/],
  ["rules.json is altered", { "rules.json": altered }, /rules\.json has the wrong checksum/],
  [
    "rules.json is missing",
    { "rules.json": (response) => response.writeHead(404).end() },
    /could not be downloaded/,
  ],
]) {
  test(`nothing changes when ${what}`, async (t) => {
    const home = userHome();
    const before = contents(home);
    const { status, stderr } = await (await hostRelease(t, faults)).install(home);
    assert.match(stderr, message);
    assert.notEqual(status, 0);
    assert.deepEqual([contents(home), home.read("../.claude/settings.json")], [before, "{}"]);
  });
}

for (const [what, node, message] of [
  ["missing", undefined, /no node on the PATH\. Install Node\.js 20 or later/],
  ["old", "echo v18.20.4", /Node\.js v18\.20\.4 is too old\. Install Node\.js 20 or later/],
  ["broken", "exit 1", /node does not run\. Install Node\.js 20 or later/],
]) {
  test(`a Node that is ${what} gets a clear message, and nothing changes`, async (t) => {
    const home = userHome();
    const before = contents(home);
    const PATH = pathWith("curl");
    if (node) fs.writeFileSync(join(PATH, "node"), `#!/bin/sh\n${node}\n`, { mode: 0o755 });
    const { status, stderr } = await (await hostRelease(t)).install(home, { PATH });
    assert.match(stderr, message);
    assert.deepEqual([status, contents(home)], [1, before]);
  });
}

test("installed with Node 24, the hook needs no node on the agent's PATH", async (t) => {
  const home = userHome();
  const bin = join(ROOT, "test/e2e/.tools/node24/bin");
  home.env.PATH = pathWith("curl");
  succeeds(await (await hostRelease(t)).install(home, { PATH: `${bin}:${home.env.PATH}` }));
  assertGuards(home);
});

test("sh install.sh builds a fresh checkout, which can then be deleted", async () => {
  const home = userHome();
  const checkout = freshCheckout("my checkout");
  succeeds(
    await run(home, "sh", ["install.sh"], { cwd: checkout, env: { NODE_ENV: "production" } }),
  );
  assert.equal(succeeds(await run(home, "git", ["status", "--porcelain"], { cwd: checkout })), "");
  fs.rmSync(checkout, { recursive: true });
  assertGuards(home);
  succeeds(await run(home, at(home, ".local/bin/guard"), ["status"]));
});

test("a checkout's install.sh, piped, says where to run it", () => {
  const { env, project } = userHome();
  const input = fs.readFileSync(join(ROOT, "install.sh"));
  const { status, stderr } = spawnSync("sh", { input, env, cwd: project, encoding: "utf8" });
  assert.match(stderr, /belongs to a checkout/);
  assert.equal(status, 1);
});

async function checkPackage(home, args, program) {
  succeeds(await run(home, "npm", ["install", "--no-audit", "--no-fund", ...args]));
  assert.deepEqual(
    [home.read("../.claude/settings.json"), fs.existsSync(at(home, ".guard"))],
    ["{}", false],
  );
  succeeds(await run(home, at(home, program), ["init"]));
  fs.rmSync(at(home, "tools"), { recursive: true });
  assertGuards(home);
}

test("a tarball from npm pack changes no settings until guard init, and then blocks", async () => {
  const home = userHome();
  const cwd = freshCheckout();
  succeeds(await run(home, "npm", ["ci", "--no-audit", "--no-fund"], { cwd }));
  const packed = succeeds(
    await run(home, "npm", ["pack", "--silent", "--pack-destination", home.home], { cwd }),
  );
  fs.rmSync(cwd, { recursive: true });
  await checkPackage(
    home,
    ["--global", "--prefix", at(home, "tools"), at(home, packed.trim())],
    "tools/bin/guard",
  );
});

// Not --global: npm then prepares the clone without its build tools.
test("a local git URL changes no settings until guard init, and then blocks", async () => {
  const home = userHome();
  const url = `git+file://${freshCheckout()}`;
  await checkPackage(home, ["--prefix", at(home, "tools"), url], "tools/node_modules/.bin/guard");
});
