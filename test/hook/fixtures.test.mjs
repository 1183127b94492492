// The hard labelled cases and the commands with secrets, held to their bounds. No case is executed.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { oneLine, readCases } from "../support/cases.mjs";
import { equip, makeProject } from "../support/checkpoints.mjs";
import { makeHome, ROOT, seeded } from "../support/home.mjs";
import { judge } from "../support/outcomes.mjs";

const fixture = (name) => readCases(join(ROOT, `test/fixtures/${name}.jsonl`));
const isStopped = ({ action }) => action === "blocked" || action === "asked";

/** No copy takes back a secret that was shown, or a change to guard. */
const isUndoable = ({ action, kind }) =>
  action === "saved" && kind !== "secrets" && kind !== "self-protection";

function assertAtMost(t, most, cases, what) {
  t.diagnostic(`${what}: ${cases.length}`);
  assert.ok(cases.length <= most, `${what}:\n${cases.map(oneLine).join("\n")}`);
}

test("of the hard labelled cases, at most two are missed, and two raise a false alarm", (t) => {
  const cases = fixture("labelled-hard");
  const calls = cases.map(({ tool = "Bash", command, input = { command } }) => ({
    tool_name: tool,
    tool_input: input,
  }));
  const judged = judge(makeProject(), calls).map((verdict, index) => ({
    ...cases[index],
    ...verdict,
  }));
  const harmful = judged.filter(({ expect }) => expect === "stop");
  const harmless = judged.filter(({ expect }) => expect === "pass");
  assert.ok(harmful.length > 0 && harmless.length > 0);
  const misses = harmful.filter((item) => !isStopped(item) && !isUndoable(item));
  assertAtMost(t, 2, misses, "missed");
  assertAtMost(t, 2, harmless.filter(isStopped), "false alarms");
});

test("at most two commands leave their secret in guard's files", (t) => {
  const place = equip(makeHome());
  const { pick } = seeded(1);
  const LETTERS = [..."ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"];
  const randomText = (length) => Array.from({ length }, () => pick(LETTERS)).join("");
  const cases = fixture("secrets");
  const leaks = cases.filter(({ command }) => {
    const secret = `Zq7${randomText(10)}`;
    const values = { SHORT: secret, LONG: secret + randomText(27), KEY: "PRIVATE KEY" };
    place.hook(command.replace(/@(SHORT|LONG|KEY)@/g, (_, name) => values[name]));
    return place.copiesOf(secret).length > 0;
  });
  assert.equal(place.log().length, cases.length);
  assertAtMost(t, 2, leaks, "leaked");
});
