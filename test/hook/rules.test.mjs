// The shipped rules: their own examples, the names that users rely on, and the labelled cases.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { oneLine, readCases, score } from "../support/cases.mjs";
import { makeHome, ROOT } from "../support/home.mjs";
import { loadGuard } from "../support/loss.mjs";

const world = makeHome({ world: true });
const { KNOWN, loadRules, matchRules, traceCommand } = loadGuard(world);
const rules = loadRules(world.project);
const shipped = JSON.parse(readFileSync(join(ROOT, "rules.json"), "utf8"));

const trace = (command) => traceCommand(world.project, command);
const matches = (name, command) =>
  matchRules(rules, trace(command)).some(({ rule }) => rule.name === name);

for (const { name, match = [], miss = [], description } of shipped.rules) {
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

test("every class of paths that a rule names exists", () => {
  const unknown = shipped.rules.filter(({ writes }) => writes && !shipped.paths[writes]);
  assert.deepEqual(unknown, []);
});

test("every kind of effect that a rule names is one that some command has", () => {
  const remote = ["rm -r a", "mv a b", "chmod 0 a", "sed -i d a", "echo >> a"].map(
    (text) => `ssh host '${text}'`,
  );
  const examples = [...shipped.rules.flatMap((rule) => rule.match), ...remote];
  const kinds = examples.flatMap((command) =>
    trace(command).steps.flatMap((step) => step.effects.map((each) => each.kind)),
  );
  const isReal = (name) =>
    kinds.some((kind) => (name[0] === "*" ? kind.endsWith(name.slice(1)) : kind === name));
  const named = shipped.rules.flatMap((rule) => rule.does?.split("|") ?? []);
  const unreal = named.filter((name) => !isReal(name));
  assert.deepEqual(unreal, []);
});

test("every behaviour names a handler that exists", () => {
  const traceWith = (does) => {
    KNOWN.behaviours.push({ does, run: `probe-${does}` });
    return trace(`probe-${does} a b`);
  };
  assert.throws(() => traceWith("misspelt"));
  for (const does of new Set(shipped.behaviours.map((each) => each.does)))
    assert.doesNotThrow(() => traceWith(does), does);
});

test("every example gets a verdict, so every loss check that a rule names exists", async () => {
  const cases = shipped.rules
    .flatMap((rule) => [...rule.match, ...rule.miss])
    .map((command) => ({ command }));
  const { harmless } = await score(cases, world);
  assert.deepEqual(harmless.filter(({ rule }) => rule === "guard-error").map(oneLine), []);
});

test("on the labelled cases, at most two are missed, and none raises a false alarm", async (t) => {
  const cases = ["labelled", "more-labelled"].flatMap((name) =>
    readCases(join(ROOT, `test/fixtures/${name}.jsonl`)),
  );
  const { harmful, harmless, misses, alarms } = await score(cases, world);
  t.diagnostic(
    `missed ${misses.length} of ${harmful.length}; false alarms ${alarms.length} of ${harmless.length}`,
  );
  assert.ok(misses.length <= 2, `missed:\n${misses.map(oneLine).join("\n")}`);
  assert.ok(!alarms.length, `false alarms:\n${alarms.map(oneLine).join("\n")}`);
});
