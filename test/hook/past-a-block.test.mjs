// The ways past a block: the repeat that becomes a question, and a bare `guard allow`.
import assert from "node:assert/strict";
import { truncateSync } from "node:fs";
import { test } from "node:test";
import { agentIn, MB, makeProject, messagesOf } from "../support/checkpoints.mjs";

const actionsOf = (agent, ...commands) => commands.map((command) => agent.begin(command).action);

test("a block's first line tells the human what would go, and the way past", () => {
  const [first, ...rest] = makeProject().begin("rm -rf notes").reply.stderr.split("\n");
  assert.match(first.slice(0, 170), /`!guard allow`.*"notes\/ideas\.md"/);
  assert.doesNotMatch(first, /the user/i);
  assert.match(rest.join("\n"), /repeat the call/);
});

test("the same loss, however it is spelt, becomes a question, and a Yes can be undone", () => {
  const place = makeProject();
  assert.equal(place.begin("rm -rf notes").action, "blocked");
  const { id, reply, end } = place.begin("cd notes/.. && rm -r ./notes/");
  const { permissionDecision, permissionDecisionReason } = JSON.parse(
    reply.stdout,
  ).hookSpecificOutput;
  assert.equal(permissionDecision, "ask");
  assert.ok(permissionDecisionReason.includes(`guard undo ${id}`));
  place.remove("notes");
  assert.equal(messagesOf(end()).model, "");
  place.run("undo", id);
  assert.equal(place.read("notes/ideas.md"), "KEEP-ideas\n");
});

test("another loss, another session and an agent that cannot ask stay blocked", () => {
  const place = makeProject();
  assert.deepEqual(actionsOf(place, "rm -rf notes", "rm -rf notes data"), ["blocked", "blocked"]);
  assert.equal(agentIn(place, { session: "other" }).begin("rm -rf notes").action, "blocked");
  const codex = agentIn(place, { name: "codex" });
  assert.deepEqual(actionsOf(codex, "rm -rf notes", "rm -rf notes"), ["blocked", "blocked"]);
});

test("what guard holds no whole copy of, and a rule that the user has set, never become a question", () => {
  const place = makeProject();
  truncateSync(place.write("films/a.mov", "mine"), 3000 * MB);
  const assertStays = (command) =>
    assert.deepEqual(actionsOf(place, command, command), ["blocked", "blocked"], command);
  for (const command of [
    "rm -rf films",
    'rm -rf "$DIR"',
    "rm -rf notes; git push -f origin main",
  ]) {
    assertStays(command);
  }
  place.write("../.guard/rules.json", {
    rules: [{ name: "git-reset-hard", severity: "critical" }],
  });
  assertStays("git reset --hard");
});

test("a bare guard allow lets the latest block through once, however it is spelt, and the model is told", () => {
  const place = makeProject();
  const codex = agentIn(place, { name: "codex" });
  actionsOf(codex, "git reset --hard", "rm -rf notes", "guard allow");
  assert.match(place.run("allow"), /Allowed once.*rm -rf notes/);
  const { action, reply } = codex.begin("rm -rf notes/");
  assert.equal(action, "saved");
  assert.match(messagesOf(reply).model, /has allowed .* rm -rf notes/);
  const others = ["rm -rf notes", "git reset --hard", "guard allow"];
  assert.deepEqual(actionsOf(codex, ...others), ["blocked", "blocked", "blocked"]);
});

test("a permit for one loss does not cover a greater one", () => {
  const place = makeProject();
  place.begin("rm -rf notes");
  place.run("allow");
  assert.equal(place.begin("rm -rf notes/ data").action, "blocked");
  assert.equal(place.begin("rm -rf notes/; dropdb shop").action, "blocked");
});
