// Bad and huge input, many hooks at once, and odd paths. test/bench/limits.mjs measures what each input costs.
import assert from "node:assert/strict";
import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { rmSync, truncateSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { HARD_INPUTS, sendHardInput } from "../support/hard-inputs.mjs";
import { GUARD, makeHome } from "../support/home.mjs";
import { assertBlocked, assertSilentPass } from "../support/verdicts.mjs";

const registeredCommand = (home) =>
  JSON.parse(home.read("../.claude/settings.json")).hooks.PreToolUse[0].hooks[0].command;

describe("with a heap of 256 MB", { concurrency: 2 }, () => {
  for (const input of HARD_INPUTS) {
    test(`${input.name} ${input.reason ? "is blocked with the true reason" : "passes"}, and is logged`, async () => {
      const reply = await sendHardInput(input);
      if (input.reason) assertBlocked(reply, input.reason);
      else assertSilentPass(reply);
      assert.ok(reply.stderr.length < 2000);
      assert.deepEqual(
        reply.log.map(({ action }) => action),
        [input.reason ? "blocked" : (input.action ?? "allowed")],
      );
    });
  }
});

test("200 parallel hooks lose and tear no log line", async () => {
  const home = makeHome();
  const commands = Array.from(
    { length: 200 },
    (_, index) => `echo ${index} ${"\u20ac".repeat(index * 19)}`,
  );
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
    home.write("../.guard/config.json", { resident: false });
    assert.equal(home.guard(["init", "claude"]).status, 0);
    const command = registeredCommand(home);
    const hook = (call) =>
      spawnSync("sh", ["-c", command], {
        input: JSON.stringify(home.payload(call)),
        env: home.env,
        encoding: "utf8",
      });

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

test("a file too large to save is not let go", () => {
  const home = makeHome();
  truncateSync(home.write("video.mp4", "mine"), 257 * 2 ** 20);
  for (const command of ["rm video.mp4", "echo > video.mp4"])
    assertBlocked(home.hook(command), /more than guard can save/);
});

test("the watch config may have a byte-order mark and CRLF, and a fault in it is named by file, place and cause", () => {
  const home = makeHome();
  const statusWith = (rule) => {
    const text = `\uFEFF{\r\n"adapter": {"type": "hooks"},\r\n"rules": [${rule}]\r\n}\r\n`;
    return home.guard(["status", home.write("mine.json", text)]).stdout;
  };
  assert.match(statusWith('{"type": "loop", "threshold": 77}'), /threshold\D+77/);
  assert.match(statusWith('{"type": "loop", "threshold": 78},'), /threshold\D+78/);
  assert.match(statusWith('{"type" "loop"}'), /mine\.json: line 3/);
  assert.match(
    statusWith('{"type": "loop", "treshold": 7}'),
    /mine\.json: rules\[0\]: unknown key "treshold"/,
  );
  assert.match(
    statusWith('{"type": "loop", "threshold": "7"}'),
    /mine\.json: rules\[0\]: "threshold" must be a number/,
  );
});
