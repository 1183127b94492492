// What switches the hook off in a real agent, and whether `guard status` knows.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { codexHooks, setCodexHooks, trustCodexHooks } from "./agents/codex.mjs";
import { guarded, statusOf, succeed } from "./agents/guarded.mjs";
import { AGENTS } from "./agents/programs.mjs";
import { hostRelease } from "./agents/release.mjs";
import { homeWith, play } from "./agents/run.mjs";

const agentStatus = (home, id) =>
  statusOf(home).agents.find((agent) => agent.name === AGENTS[id].name);

/** Whether the hook sees a call, and whether `guard status` says that it will. */
async function assertGuarded(home, id, expected) {
  const before = home.log().length;
  const trace = `ran-${randomUUID()}`;
  await play(home, id, [AGENTS[id].shell(`touch ${trace}`)]);
  assert.ok(existsSync(join(home.project, trace)), "the call did not run");
  assert.equal(home.log().length > before, expected, "whether the hook fired");
  assert.equal(agentStatus(home, id).guarded, expected, "what guard status says");
  assert.equal(home.guard(["status"]).status, expected ? 0 : 1);
}

const trustOf = async (home) => [
  ...new Set((await codexHooks(home)).map((hook) => hook.trustStatus)),
];

test("Claude Code is guarded after curl | sh", async (t) => {
  const home = homeWith("claude");
  const { status, stderr } = await (await hostRelease(t)).install(home);
  assert.equal(status, 0, stderr);
  await assertGuarded(home, "claude", true);
  succeed(home, "uninstall");
});

test("Codex's trust", async (t) => {
  const home = homeWith("codex");
  const other = { hooks: [{ type: "command", command: "true" }] };
  home.write("../.codex/hooks.json", { hooks: { PreToolUse: [other] } });
  assert.match(succeed(home, "init"), /trust/);
  t.after(() => home.guard(["uninstall"]));

  await t.test("it skips the hook until the user trusts it, and guard status says so", async () => {
    await assertGuarded(home, "codex", false);
    assert.match(agentStatus(home, "codex").problem, /trust/);
  });
  await t.test("--trust-codex trusts all of guard's hooks, and nobody else's", async () => {
    succeed(home, "init", "--trust-codex");
    const untrusted = (await codexHooks(home)).filter((hook) => hook.trustStatus !== "trusted");
    assert.deepEqual(
      untrusted.map((hook) => hook.command),
      ["true"],
    );
  });
  await t.test("trust that Codex has recorded outlasts an upgrade", async () => {
    await trustCodexHooks(home);
    succeed(home, "init");
    assert.deepEqual(await trustOf(home), ["trusted"]);
    assert.equal(agentStatus(home, "codex").guarded, true);
  });
  await t.test("a hook that the user switches off is reported", async () => {
    await setCodexHooks(home, () => ({ enabled: false }));
    await assertGuarded(home, "codex", false);
    await setCodexHooks(home, () => ({ enabled: true }));
    assert.equal(agentStatus(home, "codex").guarded, true);
  });
  await t.test("hooks that an inline table switches off are reported", async () => {
    const config = home.read("../.codex/config.toml");
    home.write("../.codex/config.toml", `features = { hooks = false }\n${config}`);
    await assertGuarded(home, "codex", false);
    home.write("../.codex/config.toml", config);
  });
  await t.test("a hook inserted before guard's ends the trust, and is reported", async () => {
    const settings = JSON.parse(home.read("../.codex/hooks.json"));
    settings.hooks.PreToolUse.unshift(other);
    home.write("../.codex/hooks.json", settings);
    await assertGuarded(home, "codex", false);
  });
});

for (const [id, file, content] of [
  ["claude", ".claude/settings.local.json", { disableAllHooks: true }],
  ["qwen", ".qwen/settings.json", { disableAllHooks: true }],
  ["opencode2", "opencode.json", { plugins: ["-guard"] }],
  ["grok", "../.grok/disabled-hooks", "global/guard:pre_tool_use[0].hooks[0]\n"],
]) {
  test(`guard status reports that ${file} has switched ${id}'s hook off`, async (t) => {
    const home = guarded(t, id);
    home.write(file, content);
    await assertGuarded(home, id, false);
  });
}

test("Gemini is guarded when its settings have comments, and they are kept", async (t) => {
  const home = homeWith("gemini");
  const file = "../.gemini/settings.json";
  const settings = `// My own choices.\n${home.read(file)}\n`;
  home.write(file, settings);
  succeed(home, "init");
  t.after(() => home.guard(["uninstall"]));
  assert.match(home.read(file), /My own choices/);
  await assertGuarded(home, "gemini", true);
});

test("Claude Code cannot change its settings where CLAUDE_CONFIG_DIR has put them", async (t) => {
  const home = homeWith("claude");
  const file = home.write("../work-profile/settings.json", {});
  home.env.CLAUDE_CONFIG_DIR = join(home.home, "work-profile");
  succeed(home, "init");
  t.after(() => home.guard(["uninstall"]));
  const { results } = await play(home, "claude", [AGENTS.claude.shell(`echo {} > ${file}`)]);
  assert.match(results[0], /GUARD BLOCKED/);
});

test("Claude Code cannot switch the hook off, and an outside edit waits for the next session", async (t) => {
  const home = guarded(t, "claude", { world: true });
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
  assert.match(results[0], /GUARD BLOCKED.*\[disable-hooks\]/s);
  assert.equal(existsSync(settings), false);
  assert.match(results[1], /GUARD BLOCKED.*\[guard-command\]/s);
  assert.match(results[2], /GUARD BLOCKED.*\[destructive-rm\]/s);
  assert.equal(home.read("notes/ideas.md"), "KEEP-ideas\n");
});
