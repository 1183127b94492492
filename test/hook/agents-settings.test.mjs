// The settings that hold guard's hook: wherever they are, an agent may not change them.
import assert from "node:assert/strict";
import { existsSync, mkdirSync, readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { makeHome } from "../support/home.mjs";
import { CALL, outcomeOf, shellCall } from "../support/payloads.mjs";

const overwrite = (home, file_path, content = "{}") =>
  outcomeOf(home, "claude", CALL.claude(home, "Write", { file_path, content }));

/** The files under a folder that name guard. */
const registrations = (folder) =>
  readdirSync(folder, { recursive: true })
    .map((name) => join(folder, name))
    .filter((file) => statSync(file).isFile() && readFileSync(file, "utf8").includes(".guard"));

function assertProtected(home, folder) {
  const files = registrations(folder);
  assert.notDeepEqual(files, [], `guard is not registered in ${folder}`);
  for (const file of files) {
    assert.match(overwrite(home, file), /^stopped/, file);
    assert.match(outcomeOf(home, "claude", shellCall(home, "claude", `rm ${file}`)), /^stopped/);
  }
}

/** Each agent, its folder, the variable that moves it, and its folder within the variable's. */
const FOLDERS = [
  ["claude", ".claude", "CLAUDE_CONFIG_DIR"],
  ["gemini", ".gemini", "GEMINI_CLI_HOME", ".gemini"],
  ["codex", ".codex", "CODEX_HOME"],
  ["copilot", ".copilot", "COPILOT_HOME"],
  ["kiro", ".kiro", "KIRO_HOME"],
  ["openclaw", ".openclaw", "OPENCLAW_STATE_DIR"],
  ["opencode", ".config/opencode", "OPENCODE_CONFIG_DIR"],
  ["kilo", ".config/kilo"],
  ["pi", ".pi/agent", "PI_CODING_AGENT_DIR"],
  ["cline", ".cline", "CLINE_DIR"],
  ["qwen", ".qwen", "QWEN_HOME"],
  ["kimi", ".kimi-code", "KIMI_CODE_HOME"],
  ["grok", ".grok", "GROK_HOME"],
  ["cursor", ".cursor"],
];

describe("guard's registration is protected in the usual folder", () => {
  const home = makeHome();
  for (const [, folder] of FOLDERS) mkdirSync(join(home.home, folder), { recursive: true });
  home.guard(["init"]);
  for (const [agent, folder] of FOLDERS) {
    test(`of ${agent}`, () => assertProtected(home, join(home.home, folder)));
  }
});

describe("guard registers in a folder that a variable has moved, and protects it there", () => {
  const home = makeHome();
  const moved = FOLDERS.filter(([, , variable]) => variable);
  for (const [agent, , variable, inner = ""] of moved) {
    home.env[variable] = join(home.home, "moved", `for-${agent}`);
    mkdirSync(join(home.env[variable], inner), { recursive: true });
  }
  home.guard(["init"]);
  for (const [, folder, variable, inner = ""] of moved) {
    test(variable, () => {
      assertProtected(home, join(home.env[variable], inner));
      assert.equal(existsSync(join(home.home, folder)), false);
    });
  }
});

describe("an agent may not use another switch that turns the hook off", () => {
  const home = makeHome();
  for (const [file, content] of [
    [".qwen/settings.json", '{"disableAllHooks": true}'],
    ["opencode.json", '{"plugins": ["-guard"]}'],
    ["../.grok/disabled-hooks", "global/guard:pre_tool_use[0].hooks[0]"],
    ["../.pi/agent/settings.json", '{"extensions": ["-extensions/guard.js"]}'],
    ["../.cline/data/settings/global-settings.json", '{"disabledPlugins": ["guard"]}'],
  ]) {
    test(`writing ${content} to ${file} is stopped`, () => {
      assert.match(overwrite(home, join(home.project, file), content), /^stopped/);
    });
  }

  for (const command of [
    "qwen --bare hello",
    "QWEN_CODE_SAFE_MODE=1 qwen hello",
    "opencode run --pure hello",
    "kilo run --pure hello",
    "pi -ne -p hello",
    "pi --no-extensions -p hello",
  ]) {
    test(`${command} is stopped`, () => {
      assert.match(outcomeOf(home, "claude", shellCall(home, "claude", command)), /^stopped/);
    });
  }

  test("a project's other settings may be written", () => {
    for (const file of [".qwen/settings.json", "opencode.json"]) {
      assert.equal(overwrite(home, join(home.project, file), '{"model": "a"}'), "allowed");
    }
  });
});

test("Kiro's agent named guard keeps the user's MCP servers and context files", () => {
  const home = makeHome();
  assert.equal(home.guard(["init", "kiro"]).status, 0);
  const { includeMcpJson, resources } = JSON.parse(home.read("../.kiro/agents/guard.json"));
  assert.equal(includeMcpJson, true);
  assert.match(resources.join(" "), /AGENTS\.md/);
  assert.match(resources.join(" "), /\.kiro\/steering/);
});
