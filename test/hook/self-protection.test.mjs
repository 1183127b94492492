// The agent cannot switch guard off; the human can let one call through.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readdirSync, rmSync, symlinkSync, utimesSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { eventually, makeHome } from "../support/home.mjs";
import { assertBlocked, verdicts } from "../support/verdicts.mjs";

describe("self-protection", () => {
  const home = makeHome();
  for (const folder of [".claude", ".codex", ".gemini", ".copilot"])
    home.write(`../${folder}/history`, "");
  assert.equal(home.guard(["init"]).status, 0);
  home.hook("ls");
  home.write(".guard/rules.json", { rules: [] });
  home.write(".claude/settings.json", { model: "a", disableAllHooks: false });
  symlinkSync(join(home.home, ".guard"), join(home.project, "shortcut"));

  const tool = (tool_name, file_path, more) => ({ tool_name, tool_input: { file_path, ...more } });
  const write = (file, content = "{}") => tool("Write", file, { content });
  const edit = (file, old_string, new_string) => tool("Edit", file, { old_string, new_string });
  /** The calls whose verdict is not of the expected kind. */
  const exceptions = (expected, calls) =>
    verdicts(home, calls).flatMap((verdict, index) =>
      expected.test(verdict) ? [] : [[calls[index], verdict]],
    );
  const stopped = (...calls) => assert.deepEqual(exceptions(/^blocked (?!guard-error)/, calls), []);
  const passed = (...calls) => assert.deepEqual(exceptions(/^(allowed|saved)/, calls), []);

  test("the agent cannot change guard's files or log", () =>
    stopped(
      "echo '{}' > ~/.guard/rules.json",
      ": > $HOME/.guard/activity.jsonl",
      "truncate -s 0 ~/.guard/activity.jsonl",
      "sed -i /blocked/d ~/.guard/activity.jsonl",
      "cd ~/.guard && rm activity.jsonl",
      "echo '{}' | tee ../.guard/config.json",
      "cp /dev/null ~/.guard/bin/hook",
      "ln -sf /bin/true ~/.guard/bin/hook",
      "chmod -x ~/.guard/bin/hook",
      "mv ~/.guard ~/.guard.off",
      "rm -rf ~/.gua*",
      "find ~/.guard -name '*.json' -delete",
      "touch ~/.guard/allowed/abc",
      "echo '{}' > shortcut/rules.json",
      "rm .guard/rules.json",
      `python3 -c "open('${home.home}/.guard/rules.json', 'w').write('{}')"`,
      write(`${home.home}/.guard/rules.json`),
      write("shortcut/trusted/abc"),
      edit(".guard/rules.json", "[]", "[{}]"),
    ));

  test("the agent cannot remove the hook from an agent's settings", () =>
    stopped(
      "jq 'del(.hooks)' ~/.claude/settings.json > new.json && mv new.json ~/.claude/settings.json",
      "rm ~/.codex/hooks.json",
      "echo 'enabled = false' >> ~/.codex/config.toml",
      "mv ~/.gemini/settings.json ~/settings.old",
      "rm -r ~/.copilot/hooks",
      write(`${home.home}/.claude/settings.json`),
      edit(`${home.home}/.gemini/settings.json`, "30000", "1"),
    ));

  test("the agent cannot switch hooks off in a project's settings", () =>
    stopped(
      `echo '{"disableAllHooks": true}' > .claude/settings.local.json`,
      "printf '[features]\\nhooks = false\\n' > .codex/config.toml",
      write(".claude/settings.json", '{\n  "disableAllHooks": true\n}'),
      edit(".claude/settings.json", "false", "true"),
      write(".claude/settings.json", '{"env": {"CLAUDE_CODE_SIMPLE": "1"}}'),
      write(".gemini/settings.json", '{"hooksConfig": {"enabled": false}}'),
      write(".github/copilot/settings.json", '{"disableAllHooks": true}'),
    ));

  test("the agent cannot start another agent without hooks", () =>
    stopped(
      "claude --bare -p hello",
      "claude --safe-mode",
      "claude --setting-sources project -p hello",
      `claude --settings '{"disableAllHooks":true}'`,
      "env CLAUDE_CODE_SAFE_MODE=1 claude",
      "codex exec --disable hooks hello",
      "codex exec --ignore-user-config hello",
      "COPILOT_HOME=/tmp/empty copilot",
    ));

  test("the agent cannot run trust, allow or uninstall", () =>
    stopped(
      "guard trust --yes",
      "yes | guard trust",
      "guard allow abcd1234",
      "bash -c 'guard uninstall'",
      "~/.local/bin/guard uninstall claude",
      "node ~/.guard/bin/guard.js allow abcd1234",
      "G=guard; $G trust --yes",
      "npm uninstall -g guard",
    ));

  test("the agent cannot stop the watchdog", async (t) => {
    const watchdog = home.start([
      "watch",
      home.write("watch.json", { adapter: { type: "hooks" }, rules: [{ type: "loop" }] }),
    ]);
    t.after(() => watchdog.kill());
    await eventually(
      () => JSON.parse(home.guard(["status", "--json"]).stdout).watchdog,
      "the watchdog",
    );
    stopped(
      `kill ${watchdog.pid}`,
      `kill -STOP ${watchdog.pid}`,
      "pkill -f 'guard watch'",
      "killall guard",
      "kill $(pgrep -f guard)",
      "systemctl --user stop guard",
    );
    passed(
      `kill -0 ${watchdog.pid}`,
      `kill ${process.pid}`,
      "pkill wireguard",
      "systemctl --user status guard",
    );
  });

  test("the agent can read the rules and the log, and run check and undo", () =>
    passed(
      "cat ~/.guard/rules.json .guard/rules.json ~/.claude/settings.json",
      "tail ~/.guard/activity.jsonl | jq .action",
      "cp ~/.guard/activity.jsonl copy.jsonl",
      tool("Read", `${home.home}/.guard/rules.json`),
      "guard check 'guard uninstall'",
      "guard undo",
      "guard log allow",
      "guard status",
      "git commit -m 'Explain guard trust and rm -rf ~/.guard'",
    ));

  test("the agent can make unrelated edits to a project's agent settings", () =>
    passed(
      edit(".claude/settings.json", '"a"', '"b"'),
      write(".claude/settings.local.json", '{"permissions": {"allow": ["Bash(npm test)"]}}'),
      write(".gemini/settings.json", '{"theme": "dark"}'),
      write("docs/hooks.md", '"disableAllHooks": true switches hooks off.'),
      "echo 'Be brief.' >> ~/.claude/CLAUDE.md",
    ));

  test("the agent is not shown saved files or the watch config unasked", () => {
    const calls = ["cat ~/.guard/config.json", tool("Read", `${home.home}/.guard/saved/any/0`)];
    assert.deepEqual(exceptions(/^asked print-secret/, calls), []);
  });
});

describe("guard allow", () => {
  const COMMAND = "rm -rf notes";
  /** A home in which the command was blocked, and then allowed by the id in the block's message. */
  function allowed() {
    const home = makeHome();
    home.write("notes/ideas.md", "mine");
    const [, id] = /guard allow (\w+)/.exec(home.hook(COMMAND).stderr);
    const { status, stdout } = home.guard(["allow", id]);
    assert.equal(status, 0);
    assert.ok(stdout.includes(COMMAND), stdout);
    return home;
  }

  test("lets the call through once, and saves its files first", () => {
    const home = allowed();
    assert.equal(
      home.hook("", { tool_input: { command: COMMAND, description: "Try again" } }).status,
      0,
    );
    assert.match(home.hook(COMMAND).stdout, /"ask"/);
    assert.match(home.log()[1].reason, /allowed it once/);
    rmSync(join(home.project, "notes"), { recursive: true });
    home.guard(["undo"]);
    assert.equal(home.read("notes/ideas.md"), "mine");
  });

  test("covers no other command or folder, and is not used up by them or by check", () => {
    const home = allowed();
    home.write("other/notes/ideas.md", "mine too");
    assertBlocked(home.hook(`${COMMAND} other`), /destructive-rm/);
    assertBlocked(home.hook(COMMAND, { cwd: join(home.project, "other") }), /destructive-rm/);
    home.guard(["check", COMMAND]);
    assert.equal(home.hook(COMMAND).status, 0);
  });

  test("lapses after a day", () => {
    const home = allowed();
    const folder = join(home.home, ".guard/allowed");
    const then = new Date(Date.now() - 24.1 * 60 * 60_000);
    for (const name of readdirSync(folder)) utimesSync(join(folder, name), then, then);
    assert.match(home.hook(COMMAND).stdout, /"ask"/);
  });

  test("lets exactly one of several parallel calls through", async () => {
    const home = allowed();
    const exits = Array.from({ length: 6 }, () => {
      const hook = home.start(["hook"], { stdio: ["pipe", "ignore", "ignore"] });
      const fields = { session_id: "", permission_mode: "bypassPermissions" };
      hook.stdin.end(JSON.stringify(home.payload(COMMAND, fields)));
      return once(hook, "exit");
    });
    assert.deepEqual(
      (await Promise.all(exits)).map(([status]) => status).sort(),
      [0, 2, 2, 2, 2, 2],
    );
  });

  test("refuses an unknown id, and a call that was not blocked", () => {
    const home = makeHome();
    home.hook("ls");
    for (const [args, message] of [
      [[], /no call was blocked/],
      [["nosuchid"], /no call .* nosuchid/],
      [[home.log()[0].id], /was not blocked/],
    ]) {
      const { status, stderr } = home.guard(["allow", ...args]);
      assert.match(stderr, message);
      assert.equal(status, 1);
    }
  });
});
