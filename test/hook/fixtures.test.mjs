// The labelled cases and the commands with secrets. No case is executed here.
// A case with `known` is one that guard gets wrong, and says why. One with `isUndone` passes, and
// e2e/drill.test.mjs shows that `guard undo` brings back what it destroys.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { buildWorld, oneLine, readCases, score } from "../support/cases.mjs";
import { equip } from "../support/checkpoints.mjs";
import { makeHome, ROOT, seeded } from "../support/home.mjs";

const fixture = (name) => readCases(join(ROOT, `test/fixtures/${name}.jsonl`));

test("guard is wrong about just the cases that are known, and leaves to undo just those that say so", async () => {
  const cases = fixture("verdicts");
  const { passed, alarms } = await score(cases, buildWorld());
  const wrong = [...passed.filter((item) => !item.isUndone), ...alarms];
  const names = (some) => some.map(oneLine).sort();
  assert.deepEqual(names(wrong), names(cases.filter((item) => item.known)));
  const isUndone = (item) => item.isUndone;
  assert.deepEqual(names(passed.filter(isUndone)), names(cases.filter(isUndone)));
});

test("just the commands that are known to leave their secret in guard's files do so", () => {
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
  assert.deepEqual(leaks.map(oneLine), cases.filter((item) => item.known).map(oneLine));
});
