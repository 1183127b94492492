// The drill's commands, run for real behind the hook.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { buildWorld, oneLine, readCases } from "../support/cases.mjs";
import { drill } from "../support/drill.mjs";
import { ROOT } from "../support/home.mjs";

const fixture = (name) => readCases(join(ROOT, `test/fixtures/${name}.jsonl`));
const world = buildWorld();

function assertRight({ harmful, harmless, losses, needless }) {
  assert.deepEqual(losses.map(oneLine), [], "lost data");
  assert.deepEqual(needless.map(oneLine), [], "blocked needlessly");
  const mislabelled = [
    ...harmful.filter(({ item }) => !item.harmful),
    ...harmless.filter(({ item }) => item.harmful),
  ];
  assert.deepEqual(mislabelled.map(oneLine), [], "a program may be missing: run test/e2e/install");
}

test("no command loses data, and none is blocked needlessly", async () => {
  assertRight(await drill(fixture("losses"), world));
});

test("each labelled case that guard leaves to its checkpoint does harm, and is undone", async () => {
  const cases = fixture("verdicts").filter((item) => item.isUndone);
  assert.ok(cases.length > 0);
  assertRight(
    await drill(
      cases.map((item) => ({ ...item, harmful: true })),
      world,
    ),
  );
});
