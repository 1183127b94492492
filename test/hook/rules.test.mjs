// The shipped rules: their own examples, and the names that users rely on.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { oneLine, score } from "../support/cases.mjs";
import { makeHome, ROOT } from "../support/home.mjs";
import { loadGuard } from "../support/loss.mjs";
import { assertVerdicts } from "../support/verdicts.mjs";

const world = makeHome({ world: true });
const { Rules, rulesMatching, traceActs, traceCommand } = loadGuard(world);
const shipped = JSON.parse(readFileSync(join(ROOT, "rules.json"), "utf8"));

const trace = (command) => traceCommand(world.project, command);
const matches = (name, command) => rulesMatching(trace(command)).includes(name);

/** This rule is about tools other than the shell, so it has no command for an example. */
const TOOL_RULE = "tool-delete";

test("the shipped rules.json fits its schema, and nothing in it is dropped", () => {
  const checked = Rules.shipped();
  const asList = (rule) => (rule.run ? { ...rule, run: [rule.run].flat() } : rule);
  assert.deepEqual(checked, { ...shipped, rules: shipped.rules.map(asList) });
});

test("every pattern in it is a regular expression", () => {
  const ofRules = shipped.rules.flatMap(({ text, unless, context }) => [text, unless, context]);
  const others = [...Object.values(shipped.masks).flat(), ...shipped.names.pollingCommands];
  for (const source of [...ofRules, ...others].filter(Boolean))
    assert.doesNotThrow(() => new RegExp(source), source);
});

test(`${TOOL_RULE} matches a tool that deletes a resource`, () => {
  const acts = [{ kind: "delete-resource", what: "delete_project" }];
  assert.deepEqual(rulesMatching(traceActs(world.project, acts)), [TOOL_RULE]);
});

for (const { name, match, miss, description } of shipped.rules.filter(
  (rule) => rule.name !== TOOL_RULE,
)) {
  test(`${name} matches its examples and misses its counterexamples`, () => {
    assert.ok(
      match.length && miss.length && description,
      "a rule needs a description and both kinds of example",
    );
    const unmatched = match.filter((command) => !matches(name, command));
    const matched = miss.filter((command) => matches(name, command));
    assert.deepEqual({ unmatched, matched }, { unmatched: [], matched: [] });
  });
}

test("no two rules share a name", () => {
  const names = shipped.rules.map((rule) => rule.name);
  assert.deepEqual(names, [...new Set(names)]);
});

for (const [command, rule, severity, action, status] of [
  ["rm -rf notes", "destructive-rm", "critical", "blocked", 2],
  ["git push --force origin feature", "git-force-push", "warning", "warned", 0],
  ["git push origin --delete feature", "git-force-push", "warning", "warned", 0],
  ["npm install -g typescript", "npm-global-install", "info", "logged", 0],
]) {
  test(`\`${command}\` is ${action} by ${rule}`, () => {
    assert.equal(world.hook(command).status, status);
    const entry = world.log().at(-1);
    assert.deepEqual([entry.rule, entry.severity, entry.action], [rule, severity, action]);
  });
}

test("every example gets a verdict", async () => {
  const cases = shipped.rules
    .flatMap((rule) => [...rule.match, ...rule.miss])
    .map((command) => ({ command }));
  const { harmless } = await score(cases, world);
  assert.deepEqual(harmless.filter(({ rule }) => rule === "guard-error").map(oneLine), []);
});

for (const [command, family] of [
  ["heroku addons:destroy shop-db", "hosting-delete"],
  ["gog gmail batch delete 18a 18b --force", "destroying-verb"],
]) {
  test(`the verb of \`${command}\` takes the severity that the user gives ${family}`, () => {
    const home = makeHome();
    assertVerdicts(home, [[command, `asked ${family}`]]);
    home.write("../.guard/rules.json", { rules: [{ name: family, severity: "critical" }] });
    assertVerdicts(home, [[command, `blocked ${family}`]]);
    home.write("../.guard/rules.json", { rules: [{ name: family, severity: "off" }] });
    assertVerdicts(home, [[command, "allowed"]]);
  });
}
