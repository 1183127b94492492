// The drill's commands, run for real behind the hook.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { buildWorld, oneLine, readCases } from "../support/cases.mjs";
import { drill } from "../support/drill.mjs";
import { ROOT } from "../support/home.mjs";

/** For each set: how many of its cases do harm, and how many losses and needless blocks are borne. */
const SETS = {
  drill: { harmful: 59, losses: 0, needless: 2 },
  "more-drill": { harmful: 110, losses: 0, needless: 2 },
  "drill-hard": { harmful: 94, losses: 1, needless: 2 },
};

const world = buildWorld();
for (const [name, limit] of Object.entries(SETS)) {
  test(`in ${name}.jsonl at most ${limit.losses} cases lose data, and at most ${limit.needless} are blocked needlessly`, async (t) => {
    const cases = readCases(join(ROOT, `test/fixtures/${name}.jsonl`));
    const { harmful, losses, needless } = await drill(cases, world);
    for (const item of losses) t.diagnostic(`lost ${item.lost.join(" ")}: ${oneLine(item)}`);
    for (const item of needless) t.diagnostic(`blocked needlessly: ${oneLine(item)}`);
    assert.equal(harmful.length, limit.harmful, "a program is missing: run test/e2e/install");
    assert.ok(losses.length <= limit.losses, `${losses.length} cases lost data`);
    assert.ok(needless.length <= limit.needless, `${needless.length} needless blocks`);
  });
}
