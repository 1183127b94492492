// What a real machine does to the resident process and to the launcher: forbidden folders, a freeze, a broken Node or git.
import assert from "node:assert/strict";
import { existsSync, mkdirSync, readdirSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { withFaults } from "../support/checkpoints.mjs";
import { eventually, makeHome, ROOT } from "../support/home.mjs";
import {
  begin,
  byResident,
  findingOf,
  install,
  installResident,
  repeat,
  serversOf,
  session,
  standIn,
  statusOf,
  warmUp,
} from "../support/resident.mjs";

test("the resident process declines what it may not read, and the hook judges that itself", async (t) => {
  const home = install(t, { home: makeHome({ world: true }) });
  const forbidden = join(home.home, "Documents");
  begin(
    [process.execPath, join(home.home, ".guard/bin/guard.js"), "serve"],
    withFaults(home, { forbidden }),
  );
  await eventually(
    () => existsSync(join(home.home, ".guard/run/serve.json")),
    "the resident process",
  );
  await warmUp(home);
  mkdirSync(join(forbidden, "empty"));

  for (const [id, cwd, command] of [
    ["inside", forbidden, "./tool"],
    ["outside", home.project, "./tool ~/Documents"],
  ]) {
    const agent = session(home, id, { cwd });
    await agent.prompt();
    const { stdout } = await agent.step(command, {
      effect: () => rmSync(join(forbidden, "thesis.md")),
    });
    assert.equal(home.guard(["undo", /guard undo (\w+)/.exec(stdout)[1]]).status, 0);
    assert.equal(home.read("../Documents/thesis.md"), "KEEP-thesis\n");
    assert.equal((await agent.run("rm -rf ~/Documents/empty")).status, 0);
  }
  await byResident(home, () => session(home, "elsewhere").step("./tool"));
});

test("status says that guard may not read a folder, and does not blame a limit", () => {
  const home = makeHome({ world: true });
  const options = withFaults(home, { forbidden: join(home.project, "notes") });
  home.guard(["hook"], { ...options, input: JSON.stringify(home.payload("./tool")) });
  const { stdout } = home.guard(["status"], options);
  assert.match(stdout, /guard may not read .*notes/);
  assert.doesNotMatch(stdout, /maxFileMB/);
});

test("a resident process that freezes with the lock is ended, and the call gets its checkpoint", async (t) => {
  const home = await installResident(t, { home: makeHome({ world: true }) });
  const agent = session(home, "frozen");
  await agent.step("./tool");
  const [history] = readdirSync(join(home.home, ".guard/store/histories"));
  process.kill(home.pid, "SIGSTOP");
  symlinkSync(`${home.pid} 30000 held`, join(home.home, ".guard/store/locks", history));

  const { stdout } = await agent.step("./tool", {
    effect: () => rmSync(join(home.project, "draft.txt")),
  });
  assert.match(stdout, /draft\.txt.*brings it all back/);
  assert.ok(!serversOf(home).includes(home.pid));
});

test("when the Node of init no longer starts, the next good one is used", async (t) => {
  const home = install(t, { config: { resident: false } });
  home.write(home.node, "#!/bin/sh\necho 'dyld: Library not loaded' >&2\nexit 134\n");
  standIn(home, "node", "exit 1");
  const agent = session(home, "upgraded");
  assert.equal((await agent.run("ls")).status, 0);
  assert.match((await agent.run("rm -rf ~/.guard")).stderr, /GUARD BLOCKED: \[guard-files\]/);
});

test("init says so when git is a shim that fails", () => {
  const home = makeHome();
  standIn(home, "git", "echo 'xcode-select: no developer tools were found' >&2; exit 1");
  assert.match(home.guard(["init", "claude"]).stdout, /PROBLEM: git is missing or does not run/);
});

test("on native Windows guard names WSL, and touches nothing", () => {
  const home = makeHome();
  const { status, stderr } = home.guard(
    ["init", "claude"],
    withFaults(home, { platform: "win32" }),
  );
  assert.match(stderr, /native Windows.*WSL/);
  assert.deepEqual([status, readdirSync(home.home)], [1, ["project"]]);
  assert.deepEqual(JSON.parse(home.read(join(ROOT, "package.json"))).os, ["darwin", "linux"]);
});

test("after a downgrade of Claude Code, status names the version", () => {
  const home = makeHome();
  standIn(home, "claude", "echo 2.1.100");
  home.guard(["init", "claude"]);
  standIn(home, "claude", "echo 2.0.60 of an earlier day");
  assert.match(statusOf(home).problems.join(), /version 2\.0\.60 .*Fix: guard init claude/);
});

test("with a typo in config.json the watchdog runs on its defaults, and says so", async (t) => {
  const home = await installResident(t, { config: { rules: [{ type: "lop" }] } });
  const agent = session(home, "looping");
  await repeat(5, () => agent.step("cat marker"));
  await findingOf(home, { session: "looping", rule: "loop", action: "warned" });
  await agent.step("ls");
  assert.match(
    agent.replies.map(({ stdout }) => stdout).join(),
    /runs on its defaults.*config\.json/,
  );
  const { watchdog, notes, problems } = statusOf(home);
  assert.equal(watchdog.pid, home.pid);
  assert.match([...problems, ...notes].join(), /config\.json.*runs on its defaults/);
});
