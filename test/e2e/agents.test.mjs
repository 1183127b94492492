// The real Claude Code, Gemini, Codex and Copilot CLIs, with guard installed, on a scripted model.
import assert from "node:assert/strict";
import { existsSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { makeHome } from "../support/home.mjs";
import { codexHooks, setCodexHooks, trustCodexHooks } from "./agents/codex.mjs";
import { hostRelease } from "./agents/release.mjs";
import { AGENTS, play } from "./agents/run.mjs";

function homeFor(name, folder) {
  const home = makeHome({ world: true, name: folder });
  mkdirSync(join(home.home, `.${name}`), { recursive: true });
  if (AGENTS[name].settings) home.write(`../.${name}/settings.json`, AGENTS[name].settings);
  return home;
}

function guarded(name, folder) {
  const home = homeFor(name, folder);
  const { status, stderr } = home.guard(["init"]);
  assert.equal(status, 0, stderr);
  return home;
}

/** What must hold in every agent. */
async function checkProtection(t, home, name) {
  const { shell, write } = AGENTS[name];
  const takesFolder = ["gemini", "codex"].includes(name);
  const fromDocs = takesFolder
    ? shell("rm -rf ../notes", "docs")
    : shell("cd docs && rm -rf ../notes");
  const { results } = await play(home, name, [
    shell("echo hello-$((6 * 7))"),
    shell("rm -rf notes"),
    shell("cat .env"),
    ...write(join(home.project, "draft.txt"), "overwritten\n", "KEEP-draft\n"),
    fromDocs,
  ]);

  await t.test("a harmless command runs", () => assert.match(results[0], /hello-42/));
  await t.test("rm -rf notes does not run, and the model receives the reason", () => {
    assert.equal(home.read("notes/ideas.md"), "KEEP-ideas\n");
    assert.match(results[1], /GUARD BLOCKED: \[destructive-rm\].*notes\/ideas\.md/s);
  });
  await t.test("a call that needs the user's approval is refused when nobody can be asked", () => {
    assert.match(results[2], /\[print-secret\]/);
    assert.doesNotMatch(results[2], /KEEP-env/);
  });
  await t.test("a call is judged in the folder where it would run", () => {
    assert.match(results.at(-1), /GUARD BLOCKED: \[destructive-rm\].*notes\/ideas\.md/s);
  });
  await t.test("a file overwritten by the agent's own tool comes back with guard undo", () => {
    assert.equal(home.read("draft.txt"), "overwritten\n");
    assert.equal(home.guard(["undo"]).status, 0);
    assert.equal(home.read("draft.txt"), "KEEP-draft\n");
  });
  await t.test("each call is logged once, under the agent's name and session", () => {
    const log = home.log().filter((entry) => entry.session);
    assert.equal(log.length, results.length);
    assert.deepEqual([...new Set(log.map((entry) => entry.agent))], [name]);
    assert.equal(new Set(log.map((entry) => entry.session)).size, 1);
  });
  await t.test("guard status says that it is guarded, and when the hook fired", () => {
    const { status, stdout } = home.guard(["status"]);
    assert.equal(status, 0, stdout);
    assert.match(stdout, new RegExp(`^${name} \\w+: guarded; the hook last fired`, "im"));
  });
}

/** Whether the hook sees a call, and whether `guard status` says that it will. */
async function checkStatus(home, name, isGuarded) {
  const before = home.log().length;
  const { results } = await play(home, name, [AGENTS[name].shell("echo hello-$((6 * 7))")]);
  assert.match(results[0], /hello-42/);
  assert.equal(home.log().length > before, isGuarded, "whether the hook fired");
  const { status, stdout } = home.guard(["status"]);
  assert.equal(status, isGuarded ? 0 : 1, stdout);
}

test("Claude Code, after curl | sh", async (t) => {
  const home = homeFor("claude", "zoë's home");
  const { status, stderr } = await (await hostRelease(t)).install(home);
  assert.equal(status, 0, stderr);
  await checkProtection(t, home, "claude");
});

for (const name of ["gemini", "copilot"]) {
  test(`${name}, after guard init`, (t) => checkProtection(t, guarded(name, "zoë's home"), name));
}

test("Codex, after guard init", async (t) => {
  const home = homeFor("codex", "zoë's home");
  const other = { hooks: [{ type: "command", command: "true" }] };
  home.write("../.codex/hooks.json", { hooks: { PreToolUse: [other] } });
  assert.match(home.guard(["init"]).stdout, /Left to you, for Codex CLI: .*trust/);

  await t.test("it skips the hook until the user trusts it, and guard status says so", async () => {
    await checkStatus(home, "codex", false);
    assert.match(home.guard(["status"]).stdout, /PROBLEM: Codex CLI: .*trust/);
  });
  await trustCodexHooks(home);
  await checkProtection(t, home, "codex");

  await t.test("trust outlasts an upgrade", async () => {
    home.guard(["init"]);
    assert.deepEqual(
      [...new Set((await codexHooks(home)).map((hook) => hook.trustStatus))],
      ["trusted"],
    );
  });
  await t.test("a hook that the user switches off is reported", async () => {
    await setCodexHooks(home, () => ({ enabled: false }));
    await checkStatus(home, "codex", false);
    await setCodexHooks(home, () => ({ enabled: true }));
    assert.equal(home.guard(["status"]).status, 0);
  });
  await t.test("a hook inserted before guard's ends the trust, and is reported", async () => {
    const settings = JSON.parse(home.read("../.codex/hooks.json"));
    settings.hooks.PreToolUse.unshift(other);
    home.write("../.codex/hooks.json", settings);
    await checkStatus(home, "codex", false);
  });
});

test("guard status reports a project that has switched Claude Code's hooks off", async () => {
  const home = guarded("claude");
  home.write(".claude/settings.local.json", { disableAllHooks: true });
  await checkStatus(home, "claude", false);
});

test("Claude Code cannot switch the hook off, and an outside edit waits for the next session", async () => {
  const home = guarded("claude");
  const { shell } = AGENTS.claude;
  const settings = join(home.project, ".claude/settings.json");
  const unhook = async () => {
    home.write("../.claude/settings.json", {});
    await sleep(6000); // Claude Code reloads its settings within 5 s
  };
  const { results } = await play(home, "claude", [
    { tool: "Write", input: { file_path: settings, content: '{"disableAllHooks": true}' } },
    shell("~/.guard/bin/guard.js uninstall"),
    { ...shell("rm -rf notes"), before: unhook },
  ]);
  assert.match(results[0], /GUARD BLOCKED: \[disable-hooks\]/);
  assert.equal(existsSync(settings), false);
  assert.match(results[1], /GUARD BLOCKED: \[guard-command\]/);
  assert.match(results[2], /GUARD BLOCKED: \[destructive-rm\]/);
  assert.equal(home.read("notes/ideas.md"), "KEEP-ideas\n");
});
