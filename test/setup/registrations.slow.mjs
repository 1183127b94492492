// init, status and uninstall for each kind of registration: plugins, TOML and shared hook files. test/e2e runs the real programs.
import assert from "node:assert/strict";
import { appendFileSync, mkdirSync, rmSync } from "node:fs";
import { basename } from "node:path";
import { describe, test } from "node:test";
import { statusOf, succeeds } from "../support/resident.mjs";
import {
  assertGuarded,
  assertNotGuarded,
  at,
  quietHome,
  readJson,
  snapshot,
} from "../support/settings.mjs";

const LINTER = { PreToolUse: [{ hooks: [{ type: "command", command: "my-linter" }] }] };
const PLUGIN = "export default {};\n";
const KIMI_CONFIG = `# mine
default_model = "kimi"

[[hooks]]
event = "PreToolUse"
command = "my-linter"

[providers.kimi]
type = "kimi"`;

/** For each agent: the files of someone who uses it, where guard must register, and what moves that folder. */
const AGENTS = {
  opencode: {
    used: { ".config/opencode/plugins/mine.js": PLUGIN, ".config/opencode/opencode.json": "{}" },
    place: /^\.config\/opencode\/plugins\/[^/]+\.js$/,
    moved: ["XDG_CONFIG_HOME", /^elsewhere\/opencode\/plugins\//],
  },
  kilo: {
    used: { ".config/kilo/kilo.json": "{}" },
    place: /^\.config\/kilo\/plugins\/[^/]+\.js$/,
  },
  pi: {
    used: { ".pi/agent/settings.json": '{"theme":"dark"}' },
    place: /^\.pi\/agent\/extensions\/[^/]+\.js$/,
    moved: ["PI_CODING_AGENT_DIR", /^elsewhere\/extensions\//],
  },
  cline: {
    used: { ".cline/data/settings/global-settings.json": "{}" },
    place: /^\.cline\/plugins\/[^/]+\.js$/,
    moved: ["CLINE_DIR", /^elsewhere\/plugins\//],
  },
  qwen: {
    used: { ".qwen/settings.json": JSON.stringify({ theme: "dark", hooks: LINTER }, null, 4) },
    place: /^\.qwen\/settings\.json$/,
    moved: ["QWEN_HOME", /^elsewhere\/settings\.json$/],
  },
  kimi: {
    used: { ".kimi-code/config.toml": KIMI_CONFIG },
    place: /^\.kimi-code\/config\.toml$/,
    moved: ["KIMI_CODE_HOME", /^elsewhere\/config\.toml$/],
  },
  grok: {
    used: { ".grok/hooks/mine.json": JSON.stringify({ hooks: LINTER }) },
    place: /^\.grok\/hooks\/[^/]+\.json$/,
    moved: ["GROK_HOME", /^elsewhere\/hooks\//],
  },
  cursor: {
    used: {
      ".cursor/hooks.json": '{"version":1,"hooks":{"preToolUse":[{"command":"my-linter"}]}}',
    },
    place: /^\.cursor\/hooks\.json$/,
  },
  vscode: {
    used: { ".vscode/argv.json": "{}", ".config/Code/User/settings.json": "{}" },
    place: /^\.copilot\/hooks\/[^/]+\.json$/,
  },
};

/** Runs init, and returns the name of the file that registers the hook. */
function register(home, agent, args = [agent]) {
  const before = snapshot(home);
  succeeds(home.guard(["init", ...args]));
  const changed = Object.entries(snapshot(home)).filter(([name, text]) => text !== before[name]);
  const names = changed.filter(([, text]) => text.includes(".guard/bin")).map(([name]) => name);
  assert.equal(names.length, 1, `${agent}: init changed ${changed.map(([name]) => name)}`);
  return names[0];
}

for (const [agent, { used, place, moved }] of Object.entries(AGENTS)) {
  describe(agent, () => {
    test("plain init finds it, a second changes nothing, and uninstall gives every byte back", () => {
      const home = quietHome(used);
      const file = register(home, agent, []);
      assert.match(file, place);
      const { ok, agents } = statusOf(home);
      assert.deepEqual(
        [ok, agents.map(({ name, guarded }) => [name, guarded])],
        [true, [[agent, true]]],
      );
      const registered = snapshot(home);
      assert.equal(registered[file].includes("my-linter"), file in used);
      succeeds(home.guard(["init"]));
      assert.deepEqual(snapshot(home), registered);
      succeeds(home.guard(["uninstall"]));
      assert.deepEqual(snapshot(home), used);
    });

    test("status notices a registration that is altered or gone, and init repairs it", () => {
      const home = quietHome(used);
      const file = at(home, register(home, agent));
      const registered = home.read(file);
      home.write(file, registered.replaceAll(".guard/bin", ".guard/old"));
      assertNotGuarded(home, agent, /Fix: guard init/);
      rmSync(file);
      assert.equal(statusOf(home).ok, false);
      succeeds(home.guard(["init", agent]));
      assertGuarded(home, agent);
    });

    if (!moved) return;
    const [variable, movedPlace] = moved;
    test(`init and uninstall follow ${variable}`, () => {
      const home = quietHome();
      home.env[variable] = at(home, "elsewhere");
      assert.match(register(home, agent), movedPlace);
      succeeds(home.guard(["uninstall"]));
      assert.deepEqual(snapshot(home), {});
    });
  });
}

describe("status reports what switches the hook off", () => {
  const SWITCHES = [
    ["qwen", "project/.qwen/settings.json", () => ({ disableAllHooks: true })],
    ["opencode", "project/opencode.json", () => ({ plugins: ["-guard"] })],
    ["pi", ".pi/agent/settings.json", (file) => ({ extensions: [`-${file}`] })],
    ["cline", ".cline/data/settings/global-settings.json", (file) => ({ disabledPlugins: [file] })],
    [
      "grok",
      ".grok/disabled-hooks",
      (file) => `global/${basename(file, ".json")}:pre_tool_use[0].hooks[0]\n`,
    ],
    ["vscode", "project/.vscode/settings.json", () => '{\n  // off\n  "chat.useHooks": false\n}'],
  ];
  for (const [agent, name, contentFor] of SWITCHES) {
    test(`for ${agent}, a setting in ${name}`, () => {
      const home = quietHome(AGENTS[agent].used);
      home.write(at(home, name), contentFor(at(home, register(home, agent))));
      assertNotGuarded(home, agent, new RegExp(name));
    });
  }

  test("for kimi, an unknown key in another hook, which makes it drop them all", () => {
    const home = quietHome(AGENTS.kimi.used);
    const file = at(home, register(home, "kimi"));
    appendFileSync(file, '\n[[hooks]]\nevent = "Stop"\ncommand = "mine"\nname = "mine"\n');
    assertNotGuarded(home, "kimi", /config\.toml/);
  });
});

describe("uninstall, from settings that the user has changed since", () => {
  test("keeps the rest of Kimi's config", () => {
    const home = quietHome(AGENTS.kimi.used);
    const file = at(home, register(home, "kimi"));
    const added = '[[hooks]]\nevent = "Stop"\ncommand = "my-bell"';
    appendFileSync(file, `\n${added}\n`);
    succeeds(home.guard(["uninstall"]));
    const lines = (text) => text.split("\n").filter(Boolean);
    assert.deepEqual(lines(home.read(file)), lines(`${KIMI_CONFIG}\n${added}`));
  });

  for (const agent of ["qwen", "cursor"]) {
    test(`keeps the rest of ${agent}'s`, () => {
      const home = quietHome(AGENTS[agent].used);
      const file = register(home, agent);
      home.write(at(home, file), { ...readJson(home, file), added: true });
      succeeds(home.guard(["uninstall"]));
      const original = JSON.parse(AGENTS[agent].used[file]);
      assert.deepEqual(readJson(home, file), { ...original, added: true });
    });
  }
});

describe("agents that share a folder", () => {
  test("VS Code and Copilot CLI stay guarded when the other is uninstalled", () => {
    for (const [gone, kept] of [
      ["vscode", "copilot"],
      ["copilot", "vscode"],
    ]) {
      const home = quietHome(AGENTS.vscode.used);
      mkdirSync(at(home, ".copilot"));
      succeeds(home.guard(["init", gone, kept]));
      succeeds(home.guard(["uninstall", gone]));
      assertGuarded(home, kept);
    }
  });
});
