// Bad and huge input, many hooks at once, and odd paths. test/bench/limits.mjs measures what each input costs.
import assert from "node:assert/strict";
import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { rmSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { HARD_INPUTS, sendHardInput } from "./support/hard-inputs.mjs";
import { GUARD, makeHome } from "./support/home.mjs";
import { assertBlocked, assertSilentPass } from "./support/verdicts.mjs";

describe("with a heap of 256 MB", { concurrency: 2 }, () => {
  for (const input of HARD_INPUTS) {
    test(`${input.name} ${input.reason ? "is blocked with the true reason" : "passes"}, and is logged`, async () => {
      const reply = await sendHardInput(input);
      if (input.reason) assertBlocked(reply, input.reason);
      else assertSilentPass(reply);
      assert.ok(reply.stderr.length < 2000);
      assert.deepEqual(
        reply.log.map(({ action }) => action),
        [input.reason ? "blocked" : "allowed"],
      );
    });
  }
});

test("200 parallel hooks lose and tear no log line", async () => {
  const home = makeHome();
  const commands = Array.from({ length: 200 }, (_, index) => `echo ${index} ${"\u20ac".repeat(index * 19)}`);
  // Each waits in a shell for its turn, so that all start together and none is left waiting for its payload.
  const hooks = commands.map((command, index) => {
    const payload = home.write(`payloads/${index}`, home.payload(command));
    const args = ["-c", 'read -r go; exec "$0" "$1" hook <"$2"', process.execPath, GUARD, payload];
    return spawn("sh", args, { env: home.env, stdio: ["pipe", "ignore", "ignore"] });
  });
  const exits = hooks.map((hook) => once(hook, "exit"));
  for (const hook of hooks) hook.stdin.end("\n");
  const failed = (await Promise.all(exits)).filter(([status]) => status !== 0);
  const log = home.log();
  assert.equal(failed.length, 0, log.find(({ reason }) => reason)?.reason);
  assert.deepEqual(log.map(({ command }) => command).sort(), commands.sort());
  assert.equal(new Set(log.map(({ id }) => id)).size, 200);
  assert.doesNotMatch(home.read("../.guard/activity.jsonl"), /\n\n/);
});

for (const [what, name] of [
  ["spaces and quotes", `my "home" isn't $HERE (1) [a]`],
  ["accents", "Zo\u00eb e\u0301t\u00e9 \u65e5\u672c"],
  ["a newline", "two\nlines"],
]) {
  test(`paths with ${what} work, in the home folder too`, () => {
    const home = makeHome({ name });
    const quoted = `'${name.replaceAll("'", "'\\''")}'`;
    const file = home.write(`${name}/${name}.md`, "mine");
    spawnSync("git", ["init", "-q"], { cwd: home.project, env: home.env });
    assert.equal(home.guard(["init", "claude"]).status, 0);
    const [{ command }] = JSON.parse(home.read("../.claude/settings.json")).hooks.PreToolUse[0].hooks;
    const hook = (call) =>
      spawnSync("sh", ["-c", command], { input: JSON.stringify(home.payload(call)), env: home.env, encoding: "utf8" });

    assertSilentPass(hook(`ls ${quoted}`));
    assertBlocked(hook(`rm -rf ${quoted}`), /destructive-rm.*1 file/s);
    assertBlocked(hook("echo > ~/.guard/rules.json"), /guard-files/);
    assert.equal(hook(`rm ${quoted}/*.md`).status, 0);
    rmSync(join(file, ".."), { recursive: true });
    assert.equal(home.guard(["undo"]).status, 0);
    assert.equal(home.read(file), "mine");
    assert.deepEqual(home.log().at(-1).files, [file]);
    assert.equal(home.guard(["log"]).stdout.trimEnd().split("\n").length, 4);
  });
}
