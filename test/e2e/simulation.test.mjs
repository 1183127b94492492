// The seeded simulations. For a longer search, with SEED as the first seed:
//
//   test/support/isolated "$(mktemp -d)" env SEED=1000 RUNS=500 node --test "$PWD/test/e2e/simulation.test.mjs"
import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { HOUR, makeProject, withFaults } from "../support/checkpoints.mjs";
import { playAuthors } from "./simulation/authors.mjs";
import { playRestores } from "./simulation/restores.mjs";
import { playRollbacks } from "./simulation/rollbacks.mjs";
import { forEachSeed, quickAgent } from "./simulation/stage.mjs";

forEachSeed("a restore loses nothing, and tells the truth", 15, playRestores);
forEachSeed("a rewind takes nobody else's work", 15, playAuthors);
forEachSeed("a killed rewind is taken back whole", 8, playRollbacks);

test("tidy, run beside 300 calls that each delete a file, removes none of their copies", async () => {
  const place = makeProject();
  const agent = quickAgent(place);
  const names = Array.from({ length: 300 }, (_, index) => `papers/${index}.txt`);
  for (const name of names) place.write(name, name);
  const before = place.tree();
  agent.prompt();
  let isOver = false;
  const tidying = (async () => {
    // A later clock spares no copy for being fresh.
    while (!isOver)
      await once(place.start(["tidy"], withFaults(place, { clockShift: HOUR })), "exit");
  })();
  for (const name of names) {
    agent.call(() => place.remove(name));
    await new Promise(setImmediate);
  }
  isOver = true;
  await tidying;
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});
