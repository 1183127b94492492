// Setting guard up in an image or a CI job, where nobody can answer a question.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { appendFileSync, rmSync } from "node:fs";
import { describe, test } from "node:test";
import { succeeds } from "../support/resident.mjs";
import {
  assertGuarded,
  assertNotGuarded,
  at,
  quietHome,
  readJson,
  snapshot,
} from "../support/settings.mjs";

const CONFIG = ".codex/config.toml";
const HOOKS = ".codex/hooks.json";
const USED = {
  [CONFIG]: '# mine\nmodel = "a"\n\n[mcp_servers.demo]\ncommand = "demo"',
  [HOOKS]: JSON.stringify({
    hooks: { PreToolUse: [{ hooks: [{ type: "command", command: "my-linter" }] }] },
  }),
};

function trusted() {
  const home = quietHome(USED);
  succeeds(home.guard(["init", "--trust-codex"], { stdio: ["ignore", "pipe", "pipe"] }));
  return home;
}

describe("Codex's trust", () => {
  test("is not recorded without the flag", () => {
    const home = quietHome(USED);
    assert.match(succeeds(home.guard(["init"])), /--trust-codex/);
    assert.equal(snapshot(home)[CONFIG], USED[CONFIG]);
    assertNotGuarded(home, "codex", /does not trust/);
  });

  test("--trust-codex records it as Codex would, for each of guard's hooks and no other", () => {
    const home = trusted();
    const config = home.read(at(home, CONFIG));
    const entries = Object.entries(readJson(home, HOOKS).hooks);
    for (const [event, groups] of entries) {
      const event_name = event.replace(/\B[A-Z]/g, "_$&").toLowerCase();
      const { async = false, command, timeout, type } = groups.at(-1).hooks[0];
      const entry = JSON.stringify({ event_name, hooks: [{ async, command, timeout, type }] });
      const hash = createHash("sha256").update(entry).digest("hex");
      const table = `[hooks.state."${at(home, HOOKS)}:${event_name}:${groups.length - 1}:0"]`;
      assert.ok(config.includes(`${table}\ntrusted_hash = "sha256:${hash}"`), config);
    }
    assert.equal(config.match(/trusted_hash/g).length, entries.length);
    assert.ok(config.startsWith(`${USED[CONFIG]}\n`), config);
    assertGuarded(home, "codex");
  });

  test("a second run writes no table twice, and replaces a stale hash", () => {
    const home = trusted();
    const config = home.read(at(home, CONFIG));
    home.write(at(home, CONFIG), config.replace(/sha256:\w+/, "sha256:0"));
    succeeds(home.guard(["init", "--trust-codex"]));
    const lines = (text) => text.split("\n").filter(Boolean).sort();
    assert.deepEqual(lines(home.read(at(home, CONFIG))), lines(config));
  });

  test("uninstall takes it out again", () => {
    const home = trusted();
    succeeds(home.guard(["uninstall"]));
    assert.deepEqual(snapshot(home), USED);
  });
});

describe("status finds Codex's hooks switched off", () => {
  const prepend = (home, text) =>
    home.write(at(home, CONFIG), `${text}\n${home.read(at(home, CONFIG))}`);

  for (const setting of [
    "features = { hooks = false }",
    "features = { other = true, hooks=false } # for now",
    "features.hooks = false",
    '[features]\n"hooks" = false\n[other]',
  ]) {
    test(`by ${JSON.stringify(setting)}`, () => {
      const home = trusted();
      prepend(home, setting);
      assertNotGuarded(home, "codex", /switched off.*\.codex\/config\.toml/);
    });
  }

  test("by the project's config", () => {
    const home = trusted();
    home.write(CONFIG, "features = { hooks = false }\n");
    assertNotGuarded(home, "codex", /project\/\.codex\/config\.toml/);
  });

  test("but not by a comment, or by a key of that name in another table", () => {
    const home = trusted();
    prepend(home, "# features = { hooks = false }");
    appendFileSync(at(home, CONFIG), "\n[mcp_servers.other.env]\nhooks = false\n");
    assertGuarded(home, "codex");
  });
});

test("a ~/.claude that is mounted where guard is not installed says what to do, and lets a turn end", () => {
  const home = quietHome();
  succeeds(home.guard(["init", "claude"]));
  rmSync(at(home, ".guard"), { recursive: true });
  const fire = (event) => {
    const [{ command }] = readJson(home, ".claude/settings.json").hooks[event][0].hooks;
    const input = JSON.stringify(home.payload("ls", { hook_event_name: event }));
    return spawnSync("/bin/sh", ["-c", command], { input, env: home.env, encoding: "utf8" });
  };
  const { status, stderr } = fire("PreToolUse");
  assert.match(stderr, /not installed.*(install|guard init)/is);
  assert.notEqual(status, 0);
  for (const event of ["UserPromptSubmit", "Stop"]) assert.notEqual(fire(event).status, 2);
});
