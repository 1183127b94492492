// What a block or a question says to the one who reads it.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { makeHome } from "../support/home.mjs";
import { session, succeeds } from "../support/resident.mjs";

const home = makeHome({ world: true });
const run = (command, options) => session(home, "s", options).run(command);
const rule = (name, severity) => ({ rules: [{ name, pattern: `^${name}`, severity }] });

describe("a block", () => {
  for (const [command, lost] of [
    ["rm -rf notes", "notes/ideas.md"],
    ["git reset --hard", "src/app.js"],
    ["git clean -fd", "draft.txt"],
    ["sh scripts/nuke.sh", "data/app.db"],
  ]) {
    test(`of ${command} says in its first line what would be lost`, async () => {
      const [first] = (await run(command)).stderr.split("\n");
      assert.ok(first.startsWith("GUARD BLOCKED: ") && first.includes(lost), first);
    });
  }

  test("names the id that guard allow takes", async () => {
    const [, id] = /guard allow (\w+)/.exec((await run("rm -rf data")).stderr);
    assert.equal(id, home.log().at(-1).id);
    succeeds(home.guard(["allow", id]));
    await run("rm -rf data");
    assert.equal(home.log().at(-1).action, "saved");
  });

  test("by a rule of the user's or the project's names the file that holds it", async () => {
    home.write("../.guard/rules.json", rule("deploy", "critical"));
    home.write(".guard/rules.json", rule("launch", "critical"));
    assert.match((await run("deploy")).stderr, /(~|home)\/\.guard\/rules\.json/);
    const { stderr } = await run("launch");
    assert.match(stderr, /project\/\.guard\/rules\.json/);
    assert.doesNotMatch(stderr, /(~|home)\/\.guard\/rules\.json/);
  });
});

describe("a rule that asks", () => {
  for (const command of ["cat ~/.ssh/id_ed25519", "terraform destroy", "publish"]) {
    test(`does not tell the human to ask the user about ${command}`, async () => {
      home.write("../.guard/rules.json", rule("publish", "ask"));
      const { hookSpecificOutput: question } = JSON.parse((await run(command)).stdout);
      assert.equal(question.permissionDecision, "ask");
      assert.doesNotMatch(question.permissionDecisionReason, /\bthe user\b/i);
    });
  }

  test("tells the model to ask, and gives the id, where the agent cannot ask", async () => {
    const { status, stderr } = await run("cat ~/.ssh/id_ed25519", { agent: "codex" });
    assert.equal(status, 2);
    assert.match(stderr, new RegExp(`user.*guard allow ${home.log().at(-1).id}`, "s"));
  });
});
