// guard init, uninstall and status.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { afterEach, describe, test } from "node:test";
import { makeHome, ROOT } from "../support/home.mjs";
import { asOlder, copyOfGuard, endProcesses, initAfter, succeeds } from "../support/resident.mjs";
import { assertGuarded, at, snapshot } from "../support/settings.mjs";

const CLAUDE = "../.claude/settings.json";
const OTHER_HOOK = { matcher: "Bash", hooks: [{ type: "command", command: "my-linter" }] };
const USED = {
  ".claude/settings.json": `{\n\t"model": "opus",\n\t"hooks": {"PreToolUse": [${JSON.stringify(OTHER_HOOK)}], "Stop": []}\n}`,
  ".gemini/settings.json": JSON.stringify({ theme: "dark", hooks: { BeforeTool: [OTHER_HOOK] } }),
  ".codex/hooks.json": JSON.stringify({ hooks: { PreToolUse: [OTHER_HOOK] } }, null, 4),
  ".codex/config.toml": 'model = "a"\n',
  ".copilot/hooks/mine.json": '{"version": 1, "hooks": {}}',
  ".kiro/agents/mine.json":
    '{"name": "mine", "hooks": {"preToolUse": [{"matcher": "fs_write", "command": "my-linter"}]}}',
};

const readJson = (home, name) => JSON.parse(home.read(name));

function homeWith(files, options) {
  const home = makeHome(options);
  for (const [name, content] of Object.entries(files)) home.write(at(home, name), content);
  return home;
}

function installed(agents = ["claude"], options = {}) {
  const home = makeHome(options);
  succeeds(home.guard(["init", ...agents]));
  return home;
}

/** The homes in which a hook has fired, and so may have started the resident process. */
const fired = new Set();

/** Runs what is registered for an event, as Claude Code would. */
function fire(home, command, { env, event = "PreToolUse" } = {}) {
  fired.add(home);
  const registered = readJson(home, CLAUDE).hooks[event].at(-1).hooks[0].command;
  const input = JSON.stringify(home.payload(command, { hook_event_name: event }));
  return spawnSync("/bin/sh", ["-c", registered], {
    input,
    env: env ?? home.env,
    cwd: home.project,
    encoding: "utf8",
  });
}

function assertGuards(home, options) {
  const blocked = fire(home, "rm -rf ~/.guard", options);
  assert.match(blocked.stderr, /^GUARD BLOCKED: \[(destructive-rm|guard-files)\]/);
  assert.equal(blocked.status, 2);
  const { status, stdout, stderr } = fire(home, "ls", options);
  assert.deepEqual([status, stdout, stderr], [0, "", ""]);
}

afterEach(() => {
  for (const home of fired) endProcesses(home);
  fired.clear();
});

describe("init", () => {
  test("registers with each agent whose folder exists, and ends by showing a block", () => {
    const home = homeWith({ ".claude/CLAUDE.md": "", ".codex/config.toml": "" });
    const said = succeeds(home.guard(["init"]));
    assert.match(
      said,
      /Claude Code: registered.*Codex CLI: registered.*Left to you, for Codex CLI.*GUARD BLOCKED/s,
    );
    assert.deepEqual(fs.readdirSync(home.home).sort(), [".claude", ".codex", ".guard", "project"]);
    assert.equal(fs.statSync(at(home, ".guard")).mode & 0o777, 0o700);
    assert.deepEqual(home.log(), []);
    assertGuards(home);
  });

  test("installs what was reviewed, with its source beside it, and nothing derived", () => {
    const home = installed();
    assertGuards(home);
    const names = fs.readdirSync(at(home, ".guard/bin")).filter((name) => name !== "package.json");
    assert.deepEqual(names.sort(), ["guard.js", "guard.ts", "hook", "rules.json"]);
    for (const name of ["guard.js", "guard.ts", "rules.json"])
      assert.ok(home.read(at(home, `.guard/bin/${name}`)) === home.read(join(ROOT, name)), name);
  });

  test("registers for every tool, with a timeout in each agent's own unit", () => {
    const home = installed(["claude", "gemini", "codex", "copilot"]);
    const command = (agent) => `${home.home}/.guard/bin/hook ${agent}`;
    const group = (agent, more) => [
      { hooks: [{ type: "command", command: command(agent), ...more }] },
    ];
    const [
      {
        hooks: [claude],
        ...matcher
      },
    ] = readJson(home, CLAUDE).hooks.PreToolUse;
    assert.ok(claude.command.includes(command("claude")), claude.command);
    assert.deepEqual([matcher, claude.timeout, claude.onFailure], [{}, 30, "block"]);
    assert.deepEqual(
      readJson(home, "../.gemini/settings.json").hooks.BeforeTool,
      group("gemini", { timeout: 30_000 }),
    );
    assert.deepEqual(
      readJson(home, "../.codex/hooks.json").hooks.PreToolUse,
      group("codex", { timeout: 30 }),
    );
    const { version, hooks } = readJson(home, "../.copilot/hooks/guard.json");
    assert.deepEqual(
      [version, hooks.preToolUse],
      [1, [{ type: "command", bash: command("copilot"), timeoutSec: 30 }]],
    );
  });

  test("has each result reported once, and awaited unless the tool only reads", () => {
    const groups = readJson(installed(), CLAUDE).hooks.PostToolUse;
    const awaited = (tool) =>
      groups
        .filter(({ matcher }) => RegExp(`^(?:${matcher})$`).test(tool))
        .map(({ hooks }) => !hooks[0].async);
    for (const tool of ["Read", "Grep", "Glob"]) assert.deepEqual(awaited(tool), [false], tool);
    for (const tool of ["Bash", "Edit", "ReadAndDelete", "mcp__files__Read"])
      assert.deepEqual(awaited(tool), [true], tool);
  });

  test("says so when there is no agent, and refuses an unknown one before it changes anything", () => {
    const home = makeHome();
    const { status, stderr } = home.guard(["init", "claude", "emacs"]);
    assert.match(stderr, /unknown agent "emacs"/);
    assert.deepEqual([status, fs.readdirSync(home.home)], [1, ["project"]]);
    assert.match(succeeds(home.guard(["init"])), /No agent was found/);
  });

  test("follows the variable that moves an agent's folder", () => {
    const home = homeWith({ "elsewhere/settings.json": "{}" });
    home.env.CLAUDE_CONFIG_DIR = at(home, "elsewhere");
    succeeds(home.guard(["init"]));
    assert.deepEqual(Object.keys(snapshot(home)), ["elsewhere/settings.json"]);
    assertGuarded(home, "claude");
  });

  test("keeps other settings and hooks, and the file's indentation and mode", () => {
    const home = homeWith(USED);
    fs.chmodSync(at(home, ".claude/settings.json"), 0o640);
    succeeds(home.guard(["init"]));
    const { model, hooks } = readJson(home, CLAUDE);
    assert.deepEqual(
      [model, hooks.PreToolUse[0], hooks.PreToolUse.length],
      ["opus", OTHER_HOOK, 2],
    );
    assert.match(home.read(CLAUDE), /^\t"model"/m);
    assert.equal(fs.statSync(at(home, ".claude/settings.json")).mode & 0o777, 0o640);
  });

  test("run again, it upgrades guard, keeps the user's rules and changes no settings", () => {
    const home = homeWith(USED);
    copyOfGuard(home, asOlder).guard(["init"]);
    assert.match(fire(home, "rm -rf ~/.guard").stderr, /^OLDER BLOCKED/);
    home.write("../.guard/rules.json", {
      rules: [{ name: "mine", pattern: "^deploy", severity: "critical" }],
    });
    const config = home.write("../.guard/config.json", "mine");
    const before = snapshot(home);
    succeeds(home.guard(["init"]));
    assert.deepEqual([snapshot(home), home.read(config)], [before, "mine"]);
    assert.match(fire(home, "deploy").stderr, /^GUARD BLOCKED: \[mine\]/);
  });

  test("run again, it repairs an altered entry without doubling it", () => {
    const home = installed();
    const before = readJson(home, CLAUDE);
    home.write(CLAUDE, home.read(CLAUDE).replace('"timeout": 30', '"timeout": 0.001'));
    succeeds(home.guard(["init"]));
    assert.deepEqual(readJson(home, CLAUDE), before);
  });

  for (const [what, content, cause] of [
    ["a trailing comma", '{\n  "model": "opus",\n}', /a trailing comma/],
    ["a comment", '{\n  // mine\n  "model": "opus"\n}', /it has a comment/],
    ["a list at the top", "[]", /object/],
    ["hooks of the wrong type", '{"hooks": {"PreToolUse": "mine"}}', /hooks\.PreToolUse.* list/],
  ]) {
    test(`leaves settings with ${what} untouched, says why, and goes on to the other agents`, () => {
      const home = homeWith({ ".claude/settings.json": content, ".gemini/settings.json": "" });
      const { status, stdout, stderr } = home.guard(["init"]);
      assert.deepEqual([status, home.read(CLAUDE)], [1, content]);
      assert.match(stderr, /Claude Code: left untouched.*settings\.json/);
      assert.match(stderr, cause);
      assert.match(stdout, /Gemini CLI: registered/);
    });
  }

  test("killed at any write, it leaves whole settings and no dangling hook, and can be run again", () => {
    const home = homeWith({ ".claude/settings.json": USED[".claude/settings.json"] });
    const dieAt = (count) => `
      const fs = require("node:fs"), write = fs.writeFileSync;
      let left = ${count};
      fs.writeFileSync = (file, content, options) => {
        if (left--) return write(file, content, options);
        write(file, content.slice(0, content.length / 2), options);
        process.kill(process.pid, "SIGKILL");
      };`;
    let kills = 0;
    for (; initAfter(home, dieAt(kills)).signal; kills++) {
      if (home.read(CLAUDE) !== USED[".claude/settings.json"]) assertGuards(home);
    }
    assert.ok(kills > 3, `only ${kills} writes were interrupted`);
    for (const count of [1, 2, 3, 4]) {
      assert.equal(initAfter(home, dieAt(count)).signal, "SIGKILL");
      assertGuards(home);
    }
    succeeds(home.guard(["uninstall"]));
    assert.equal(home.read(CLAUDE), USED[".claude/settings.json"]);
  });
});

describe("the registered hook", () => {
  test("works in a home with spaces, accents, quotes and a newline", () => {
    const home = homeWith(USED, { name: 'zoë\'s "$big" \\ home\nfolder' });
    succeeds(home.guard(["init"]));
    assertGuards(home);
    assert.equal(home.log().length, 2);
    assertGuarded(home, "claude");
    succeeds(home.guard(["uninstall"]));
    assert.deepEqual(snapshot(home), USED);
  });

  test("outlives the checkout, in a home whose package.json says that scripts are ES modules", () => {
    const home = homeWith({ "package.json": { type: "module" } });
    const { folder, guard } = copyOfGuard(home);
    succeeds(guard(["init", "claude"]));
    fs.rmSync(folder, { recursive: true });
    assertGuards(home);
    succeeds(
      spawnSync(at(home, ".guard/bin/guard.js"), ["init"], { env: home.env, encoding: "utf8" }),
    );
    assertGuards(home);
  });

  test("ignores the NODE_OPTIONS, HOME and PATH that a project gives it", () => {
    const home = installed();
    const NODE_OPTIONS = `--require ${home.write("off.cjs", "process.exit(0);")}`;
    assertGuards(home, { env: { NODE_OPTIONS, HOME: home.project, PATH: home.project } });
    assert.equal(home.log().length, 2);
  });

  for (const name of ["guard.js", "rules.json"]) {
    test(`blocks when its ${name} has gone`, () => {
      const home = installed();
      fs.rmSync(at(home, `.guard/bin/${name}`));
      const { status, stderr } = fire(home, "ls");
      assert.equal(status, 2);
      assert.match(stderr, /^GUARD BLOCKED: /m);
    });
  }
});

describe("uninstall", () => {
  test("leaves every agent's settings byte for byte as they were, and keeps the user's rules, log and saves", () => {
    const home = homeWith(USED);
    succeeds(home.guard(["init"]));
    const draft = home.write("draft.txt", "mine");
    succeeds(fire(home, "rm draft.txt"));
    fs.rmSync(draft);
    succeeds(home.guard(["uninstall"]));
    assert.deepEqual(snapshot(home), USED);
    assert.deepEqual(
      [fs.existsSync(at(home, ".guard/bin")), fs.existsSync(at(home, ".guard/rules.json"))],
      [false, true],
    );
    assert.equal(home.log().length, 1);
    succeeds(home.guard(["undo"]));
    assert.equal(home.read(draft), "mine");
  });

  test("removes the files that init made, and can be run twice", () => {
    const home = installed(["claude", "gemini", "codex", "copilot", "kiro"]);
    for (const _ of [1, 2]) succeeds(home.guard(["uninstall"]));
    assert.deepEqual(snapshot(home), {});
  });

  test("keeps what the user changed since init, even a hook inside guard's own group", () => {
    const home = homeWith(USED);
    succeeds(home.guard(["init"]));
    const settings = { ...readJson(home, CLAUDE), model: "haiku" };
    settings.hooks.PostToolUse[0].hooks.push(...OTHER_HOOK.hooks);
    settings.hooks.Stop.push(OTHER_HOOK);
    home.write(CLAUDE, settings);
    succeeds(home.guard(["uninstall"]));
    const hooks = {
      PreToolUse: [OTHER_HOOK],
      Stop: [OTHER_HOOK],
      PostToolUse: [{ ...settings.hooks.PostToolUse[0], hooks: OTHER_HOOK.hooks }],
    };
    assert.deepEqual(readJson(home, CLAUDE), { model: "haiku", hooks });
  });

  test("keeps the user's own settings and hooks that mention guard", () => {
    const mine = { hooks: [{ type: "command", command: "~/.guard/bin/guard.js status" }] };
    const settings = {
      permissions: { allow: ["Bash(~/.guard/bin/guard.js undo)"] },
      hooks: { Stop: [mine] },
    };
    const home = homeWith({ ".claude/settings.json": settings });
    succeeds(home.guard(["init"]));
    assert.deepEqual(readJson(home, CLAUDE).hooks.Stop[0], mine);
    succeeds(home.guard(["uninstall"]));
    assert.deepEqual(readJson(home, CLAUDE), settings);
  });

  test("gives back a byte-order mark and CRLF line ends", () => {
    const text = '\uFEFF{\r\n  "model": "opus"\r\n}\r\n';
    const home = homeWith({ ".claude/settings.json": text });
    succeeds(home.guard(["init"]));
    assert.equal(readJson(home, CLAUDE).model, "opus");
    assertGuards(home);
    succeeds(home.guard(["uninstall"]));
    assert.equal(home.read(CLAUDE), text);
  });

  for (const [what, files] of [
    ["a symlink", { "dotfiles/claude.json": '{"model":"opus"}' }],
    ["a symlink to a missing file", {}],
  ]) {
    test(`settings that are ${what} stay a symlink through init and uninstall`, () => {
      const home = homeWith(files);
      const link = at(home, ".claude/settings.json");
      fs.mkdirSync(dirname(link));
      fs.symlinkSync("../dotfiles/claude.json", link);
      succeeds(home.guard(["init"]));
      assert.ok(readJson(home, "../dotfiles/claude.json").hooks.PreToolUse);
      succeeds(home.guard(["uninstall"]));
      assert.equal(fs.readlinkSync(link), "../dotfiles/claude.json");
      assert.equal(
        fs.existsSync(link) ? home.read(link) : undefined,
        files["dotfiles/claude.json"],
      );
    });
  }

  test("of one agent leaves the others guarded", () => {
    const home = installed(["claude", "gemini"]);
    succeeds(home.guard(["uninstall", "gemini"]));
    assert.deepEqual(Object.keys(snapshot(home)), [".claude/settings.json"]);
    assertGuards(home);
  });

  test("keeps the hook's files while settings that it cannot parse still name them", () => {
    const home = installed();
    const broken = `${home.read(CLAUDE)},`;
    home.write(CLAUDE, broken);
    const { status, stderr } = home.guard(["uninstall"]);
    assert.match(stderr, /left untouched/);
    assert.deepEqual(
      [status, home.read(CLAUDE), fs.existsSync(at(home, ".guard/bin/hook"))],
      [1, broken, true],
    );
  });

  test("leaves another program named guard alone", () => {
    const home = homeWith({ ".local/bin/guard": "another program" });
    for (const command of ["init", "uninstall"]) succeeds(home.guard([command]));
    assert.deepEqual(snapshot(home), { ".local/bin/guard": "another program" });
  });
});

describe("status", () => {
  test("probes each agent without logging, and shows when its hook last fired", () => {
    const home = installed(["claude", "gemini", "copilot", "kiro"]);
    fire(home, "ls");
    const said = succeeds(home.guard(["status"]));
    const [entry, ...more] = home.log();
    assert.deepEqual(more, []);
    assert.match(said, RegExp(`^Claude Code +guarded .*${entry.ts.slice(11, 16)}`, "m"));
    for (const name of ["Gemini", "Copilot", "Kiro"])
      assert.match(said, RegExp(`^${name} CLI +guarded .*(never|not)`, "m"));
  });

  const writes = (name, content) => (home) => home.write(name, content);
  const sets = (name, more) => (home) => home.write(name, { ...readJson(home, name), ...more });
  const replaces = (name, old, text) => (home) =>
    home.write(name, home.read(name).replace(old, text));
  const removes = (name) => (home) => fs.rmSync(at(home, name));
  /** Records Codex's trust in guard's entry with `changes` made to it, then `more` lines. */
  function trusts(changes, more = "") {
    return (home) => {
      const { command, timeout, type } = {
        ...readJson(home, CODEX).hooks.PreToolUse[0].hooks[0],
        ...changes,
      };
      const entry = JSON.stringify({
        event_name: "pre_tool_use",
        hooks: [{ async: false, command, timeout, type }],
      });
      const hash = createHash("sha256").update(entry).digest("hex");
      const table = `[hooks.state."${at(home, ".codex/hooks.json")}:pre_tool_use:0:0"]`;
      home.write("../.codex/config.toml", `${table}\ntrusted_hash = "sha256:${hash}"\n${more}\n`);
    };
  }
  const CODEX = "../.codex/hooks.json";
  const OFF = { disableAllHooks: true };
  const GEMINI = "../.gemini/settings.json";
  const BAD_PATTERN = { rules: [{ name: "mine", pattern: "(", severity: "critical" }] };
  const PROBLEMS = {
    claude: [
      ["a hook that was removed", writes(CLAUDE, {}), /missing.*Fix: guard init claude/],
      [
        "a tiny timeout",
        replaces(CLAUDE, '"timeout": 30', '"timeout": 0.001'),
        /altered.*Fix: guard init claude/,
      ],
      ["settings that no longer parse", replaces(CLAUDE, /$/, ","), /settings\.json/],
      [
        "hooks disabled by the user",
        sets(CLAUDE, OFF),
        /switched off in .*home\/\.claude\/settings\.json/,
      ],
      [
        "hooks disabled by the project",
        writes(".claude/settings.json", OFF),
        /project\/\.claude\/settings\.json/,
      ],
      [
        "hooks disabled in local settings",
        writes(".claude/settings.local.json", OFF),
        /settings\.local\.json/,
      ],
      [
        "safe mode in the user's settings",
        sets(CLAUDE, { env: { CLAUDE_CODE_SAFE_MODE: "1" } }),
        /switched off/,
      ],
      ["a launcher that has gone", removes(".guard/bin/hook"), /Fix: guard init/],
      [
        "a launcher that passes everything",
        writes("../.guard/bin/hook", "#!/bin/sh\n"),
        /Fix: guard init/,
      ],
      ["a guard.js that has gone", removes(".guard/bin/guard.js"), /Fix: guard init/],
      [
        "a broken user rule file",
        writes("../.guard/rules.json", '{"rules": [,]}'),
        /rules\.json: line 1, column 12/,
      ],
      [
        "a broken project rule file",
        writes(".guard/rules.json", "{"),
        /project\/\.guard\/rules\.json/,
      ],
      [
        "a rule with a broken pattern",
        writes("../.guard/rules.json", BAD_PATTERN),
        /rules\.json.*(mine|rules\[0\])/,
      ],
      [
        "a broken watch config",
        writes("../.guard/config.json", { adapter: [] }),
        /config\.json.*adapter/,
      ],
      [
        "an unwritable log",
        (home) => fs.mkdirSync(at(home, ".guard/activity.jsonl")),
        /log .* cannot be written/,
      ],
      ["an agent installed since init", writes(GEMINI, {}), /Fix: guard init gemini/],
    ],
    gemini: [
      [
        "hooks disabled by the project",
        writes(".gemini/settings.json", { hooksConfig: { enabled: false } }),
        /project/,
      ],
      [
        "guard's hook disabled by name",
        (home) =>
          sets(GEMINI, { hooksConfig: { disabled: [at(home, ".guard/bin/hook gemini")] } })(home),
        /switched off/,
      ],
    ],
    codex: [
      ["a hook that is not yet trusted", () => {}, /does not trust.*Hooks need review/],
      ["a hook that was trusted in another form", trusts({ timeout: 5 }), /does not trust/],
      ["a trusted hook that is disabled", trusts({}, "enabled = false"), /does not trust/],
      ["hooks disabled by the user", trusts({}, "[features]\nhooks = false"), /switched off/],
    ],
    copilot: [
      [
        "hooks disabled in guard's own file",
        sets("../.copilot/hooks/guard.json", OFF),
        /switched off.*guard\.json/,
      ],
      [
        "hooks disabled by the project",
        writes(".github/copilot/settings.json", OFF),
        /\.github\/copilot/,
      ],
      [
        "hooks disabled by the project's Claude Code settings",
        writes(".claude/settings.json", OFF),
        /\.claude/,
      ],
    ],
    kiro: [
      [
        "a 2.x agent made since init",
        writes("../.kiro/agents/new.json", {}),
        /new\.json.*Fix: guard init kiro/,
      ],
      [
        "a V3 hook that is disabled",
        replaces("../.kiro/hooks/guard.json", '"trigger"', '"enabled": false, "trigger"'),
        /altered/,
      ],
    ],
  };
  for (const [agent, problems] of Object.entries(PROBLEMS)) {
    // One install, copied back before each case.
    const home = installed([agent]);
    const pristine = `${home.home}-pristine`;
    fs.cpSync(home.home, pristine, { recursive: true });
    for (const [what, cause, expected] of problems) {
      test(`reports, for ${agent}, ${what}`, () => {
        fs.rmSync(home.home, { recursive: true });
        fs.cpSync(pristine, home.home, { recursive: true });
        cause(home);
        const { status, stdout } = home.guard(["status"]);
        const reported = stdout.split("\n").filter((line) => line.startsWith("PROBLEM: "));
        assert.deepEqual([status, reported.length], [1, 1], stdout);
        assert.match(reported[0], expected);
        assert.match(reported[0], /Fix: \w/);
      });
    }
  }
});
