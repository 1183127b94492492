// The resident process on every case in the fixtures. test/hook/resident-same-result.slow.mjs compares a sample closely.
import assert from "node:assert/strict";
import { test } from "node:test";
import { ask, CASES, payloadOf } from "../support/both-ways.mjs";
import { inParallel, parseLines } from "../support/cases.mjs";
import { makeHome } from "../support/home.mjs";
import { byResident, installResident, succeeds } from "../support/resident.mjs";

test("every case in the fixtures gets the verdict that a process of its own gives", async (t) => {
  const home = await installResident(t, { home: makeHome({ world: true }) });
  const inputs = CASES.map((item, index) => payloadOf(item, home, `case-${index}`));
  const batch = home.guard(["check", "--batch"], { input: `${inputs.join("\n")}\n` });
  const expected = parseLines(succeeds(batch));
  await byResident(home, () => inParallel(inputs, (input) => ask(home, ["claude"], input)));
  const logged = new Map(home.log().map((entry) => [entry.session, entry]));
  assert.equal(home.log().length, CASES.length);
  const differences = inputs.flatMap((input, index) => {
    const [ours, theirs] = [logged.get(`case-${index}`), expected[index]];
    const isSame = ours.action === theirs.action && ours.rule === (theirs.rule ?? null);
    return isSame ? [] : `${ours.action} ${ours.rule}, not ${JSON.stringify(theirs)}: ${input}`;
  });
  assert.deepEqual(differences, []);
});
