// The main stories of the hook and of the checkpoints, with every home on the stand-in for a Mac.
import assert from "node:assert/strict";
import { existsSync, mkdirSync, readlinkSync, rmSync } from "node:fs";
import { join, resolve } from "node:path";
import { test } from "node:test";

const { TMPDIR } = process.env;
process.env.TMPDIR = resolve("Mac");
const { makeHome } = await import("../support/home.mjs");
process.env.TMPDIR = TMPDIR;
const { makeProject } = await import("../support/checkpoints.mjs");
const { byResident, installResident, session } = await import("../support/resident.mjs");

test("there is no /proc, /tmp is a link, and a home's disk ignores case", () => {
  assert.deepEqual([existsSync("/proc"), readlinkSync("/tmp")], [false, "private/tmp"]);
  assert.ok(existsSync(join(makeHome().home, "PROJECT")));
});

test("through the resident process, a project under /tmp is blocked, saved, reported and rewound", async (t) => {
  const home = await installResident(t, { home: makeHome({ world: true }) });
  const agent = session(home, "mac", { cwd: home.project.replace("/private/tmp/", "/tmp/") });
  await byResident(home, async () => {
    await agent.prompt();
    for (const command of ["rm -rf notes", "rm -rf /tmp/test", "rm -rf /private/tmp/test"]) {
      assert.equal((await agent.run(command)).status, 2, command);
    }
    await agent.step("mkdir /tmp/work", { effect: () => mkdirSync("/tmp/work") });
    await agent.step("rm -rf /private/tmp/work");
    const effect = () => rmSync(join(home.project, "notes"), { recursive: true });
    assert.match((await agent.step("./tool", { effect })).stdout, /notes\/ideas\.md/);
  });
  assert.equal(home.guard(["rewind"]).status, 0);
  assert.equal(home.read("notes/ideas.md"), "KEEP-ideas\n");
});

// The disk is slow, so these stand for the rest.
await import("../hook/past-a-block.test.mjs");
await import("../checkpoints/bad-days.test.mjs");

test("undo leaves a new file that has been given a deleted one's inode", () => {
  const place = makeProject();
  place.call(() => {
    place.remove("draft.txt");
    place.write("new.txt", "created");
  });
  place.run("undo");
  assert.deepEqual(["draft.txt", "new.txt"].map(place.read), ["KEEP-draft\n", "created"]);
});
