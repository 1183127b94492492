// guard registers only what the installed version of an agent accepts. Scripts stand in for the programs.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { describe, test } from "node:test";
import { standIn, statusOf, succeeds } from "../support/resident.mjs";
import {
  assertGuarded,
  assertNotGuarded,
  quietHome,
  readJson,
  snapshot,
} from "../support/settings.mjs";

const claudeAt = (home, version) => standIn(home, "claude", `echo '${version} (Claude Code)'`);
const codexAt = (home, version) => standIn(home, "codex", `echo 'codex-cli ${version}'`);
const eventsOf = (home) => Object.keys(readJson(home, ".claude/settings.json").hooks);

describe("Claude Code", () => {
  test("a version that accepts ConfigChange gets it", () => {
    const home = quietHome();
    claudeAt(home, "2.1.358");
    succeeds(home.guard(["init", "claude"]));
    assert.ok(eventsOf(home).includes("ConfigChange"));
    assertGuarded(home, "claude");
  });

  for (const [which, script] of [
    ["2.1.30, which would discard the whole file,", "echo '2.1.30 (Claude Code)'"],
    ["one that does not tell its version", "exit 1"],
  ]) {
    test(`${which} is guarded without it`, () => {
      const home = quietHome();
      standIn(home, "claude", script);
      succeeds(home.guard(["init", "claude"]));
      assert.ok(eventsOf(home).includes("PreToolUse"));
      assert.ok(!eventsOf(home).includes("ConfigChange"));
      assertGuarded(home, "claude");
    });
  }

  test("after a downgrade status says so, and init takes the key out again", () => {
    const home = quietHome();
    claudeAt(home, "2.1.358");
    succeeds(home.guard(["init", "claude"]));
    claudeAt(home, "2.1.30");
    assertNotGuarded(home, "claude", /Fix: guard init/);
    succeeds(home.guard(["init", "claude"]));
    assert.ok(!eventsOf(home).includes("ConfigChange"));
    assertGuarded(home, "claude");
  });

  test("it is still guarded where status cannot ask its version", () => {
    const home = quietHome();
    claudeAt(home, "2.1.358");
    succeeds(home.guard(["init", "claude"]));
    standIn(home, "claude", "exit 127");
    assertGuarded(home, "claude");
  });

  test("after an upgrade it is still guarded", () => {
    const home = quietHome();
    claudeAt(home, "2.1.30");
    succeeds(home.guard(["init", "claude"]));
    claudeAt(home, "2.1.358");
    assertGuarded(home, "claude");
  });
});

describe("Codex", () => {
  test("0.153.3, which hides a call's folder, is refused with the reason, and the others go on", () => {
    const home = quietHome({ ".codex/config.toml": "", ".claude/settings.json": "{}" });
    codexAt(home, "0.153.3");
    const { status, stdout, stderr } = home.guard(["init"]);
    assert.match(stdout + stderr, /Codex.*0\.153\.3/);
    assert.deepEqual([status, ".codex/hooks.json" in snapshot(home)], [1, false]);
    assertGuarded(home, "claude");
    assertNotGuarded(home, "codex", /0\.153\.3/);
  });

  test("a downgrade to it is noticed, and versions are compared as numbers", () => {
    const home = quietHome();
    codexAt(home, "0.1000.0");
    succeeds(home.guard(["init", "codex", "--trust-codex"]));
    assertGuarded(home, "codex");
    codexAt(home, "0.99.0");
    assertNotGuarded(home, "codex", /0\.99\.0/);
  });
});

describe("git", () => {
  test("one that is too old is a problem, named with its version", () => {
    const home = quietHome();
    succeeds(home.guard(["init", "claude"]));
    const git = execFileSync("sh", ["-c", "command -v git"], { encoding: "utf8" }).trim();
    const script = `case "$*" in *version) echo git version 1.8.3.1 ;; *) exec '${git}' "$@" ;; esac`;
    standIn(home, "git", script);
    assert.equal(statusOf(home).ok, false);
    assert.match(home.guard(["status"]).stdout, /^PROBLEM: .*git.* 1\.8\.3.* Fix: /m);
  });
});
