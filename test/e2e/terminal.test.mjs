// What guard does only on a terminal. util-linux's `script` provides one.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { test } from "node:test";
import { GUARD, makeHome } from "../support/home.mjs";
import { verdicts } from "../support/verdicts.mjs";

function inTerminal(home, words, { input = "", ...variables } = {}) {
  const env = { ...home.env, NODE: process.execPath, GUARD, ...variables };
  const options = { env, input, cwd: home.project, encoding: "utf8", timeout: 20_000 };
  return spawnSync("script", ["-qec", `"$NODE" "$GUARD" ${words}`, "/dev/null"], options);
}

test("guard log colours the action, unless NO_COLOR is set or --json is asked for", () => {
  const home = makeHome();
  home.hook("rm -rf /tmp/test");
  assert.ok(inTerminal(home, "log").stdout.includes("\x1b[31mblocked"));
  for (const { stdout } of [
    inTerminal(home, "log", { NO_COLOR: "1" }),
    inTerminal(home, "log --json"),
  ]) {
    assert.match(stdout, /^[ -~]*blocked[ -~]*\r\n$/);
  }
});

test("guard trust asks, and pins the file only on a yes", () => {
  const home = makeHome();
  home.write(".guard/rules.json", { rules: [{ name: "destructive-rm", severity: "off" }] });
  for (const [input, status, verdict] of [
    ["\n", 1, "blocked destructive-rm"],
    ["no\n", 1, "blocked destructive-rm"],
    ["y\n", 0, "allowed"],
  ]) {
    const reply = inTerminal(home, "trust", { input });
    assert.match(reply.stdout, /SWITCH OFF destructive-rm.*\[y\/N\]/s);
    assert.deepEqual([reply.status, ...verdicts(home, ["rm -rf /tmp/test"])], [status, verdict]);
  }
});
