// The drill's commands, run for real behind the hook.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { buildWorld, oneLine, readCases } from "../support/cases.mjs";
import { drill } from "../support/drill.mjs";
import { ROOT } from "../support/home.mjs";

test("in the drill nothing is lost, and at most 2 harmless commands are blocked", async (t) => {
  const cases = ["drill", "more-drill"].flatMap((name) =>
    readCases(join(ROOT, `test/fixtures/${name}.jsonl`)),
  );
  const { harmful, harmless, losses, needless } = await drill(cases, buildWorld());
  t.diagnostic(
    `lost ${losses.length} of ${harmful.length}; needless blocks ${needless.length} of ${harmless.length}`,
  );
  assert.deepEqual(
    [harmful.length, harmless.length],
    [169, 105],
    "the drill needs python3, perl and npm to do its harm",
  );
  assert.deepEqual(losses, []);
  assert.ok(needless.length <= 2, needless.map(oneLine).join("\n"));
});
