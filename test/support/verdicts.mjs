// Assertions on the hook's replies, and a way to judge many calls with one process.
import assert from "node:assert/strict";
import { lstatSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";

export function assertBlocked({ status, stderr }, reason) {
  assert.equal(status, 2, `expected a block, got status ${status}: ${stderr}`);
  assert.match(stderr, /^GUARD BLOCKED: /);
  assert.match(stderr, reason);
}

export function assertSilentPass({ status, stdout, stderr }) {
  assert.deepEqual({ status, stdout, stderr }, { status: 0, stdout: "", stderr: "" });
}

/** The line that Claude Code would show the human beside a call that passes. */
export function noticeOf({ status, stdout, stderr }) {
  assert.equal(status, 0, stderr);
  return stdout ? JSON.parse(stdout).systemMessage : "";
}

/** "action rule" for each call, from `guard check --batch`. A call is a command, or the fields of a payload. */
export function verdicts(home, calls) {
  const payloads = calls.map((call) =>
    typeof call === "string" ? home.payload(call) : home.payload("", call),
  );
  const input = payloads.map((payload) => `${JSON.stringify(payload)}\n`).join("");
  const { status, stdout, stderr } = home.guard(["check", "--batch"], { input });
  assert.equal(status, 0, stderr);
  const lines = stdout.trimEnd().split("\n").map(JSON.parse);
  return lines.map(({ action, rule }) => (rule ? `${action} ${rule}` : action));
}

/** Checks a table of [call, "action rule"], and shows every row that differs. */
export function assertVerdicts(home, table) {
  const calls = table.map(([call]) => call);
  const found = verdicts(home, calls).map((verdict, index) => [calls[index], verdict]);
  assert.deepEqual(found, table);
}

/** Every path below a folder, with its time of change and its content. */
export function snapshot(folder) {
  return readdirSync(folder, { recursive: true })
    .sort()
    .map((name) => {
      const stats = lstatSync(join(folder, name));
      return [
        name,
        stats.mtimeMs,
        stats.isFile() ? readFileSync(join(folder, name), "latin1") : "",
      ];
    });
}
