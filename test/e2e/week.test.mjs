// A week of ordinary work in four real projects, run for real behind the hooks. guard must stop
// nothing and report nothing. The steps in fixtures/week were written by a model that had not seen guard.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { join } from "node:path";
import { test } from "node:test";
import { readCases } from "../support/cases.mjs";
import { agentIn, equip, messagesOf } from "../support/checkpoints.mjs";
import { makeHome, ROOT } from "../support/home.mjs";

const GIT_CONFIG = "[user]\nname = Dev\nemail = dev@example.com\n[init]\ndefaultBranch = main\n";

function runScript(place, script) {
  const PATH = `${place.env.PATH}:${join(ROOT, "test/e2e/node_modules/.bin")}`;
  const options = { cwd: place.project, env: { ...place.env, PATH }, encoding: "utf8" };
  return spawnSync("bash", ["-c", script], options);
}

/** The payload of an agent's step, and what it then does. */
function callOf(place, step) {
  if (step.bash) {
    const act = () => {
      const { status, stdout, stderr } = runScript(place, step.bash);
      assert.equal(status !== 0, step.fails === true, `${step.bash}\n${stdout}${stderr}`);
    };
    return { call: step.bash, act };
  }
  const file_path = place.path(step.write ?? step.edit);
  if (step.write) {
    const call = { tool_name: "Write", tool_input: { file_path, content: step.content } };
    return { call, act: () => place.write(file_path, step.content) };
  }
  const tool_input = { file_path, old_string: step.old, new_string: step.new };
  const act = () =>
    place.write(
      file_path,
      place.read(file_path).replace(step.old, () => step.new),
    );
  return { call: { tool_name: "Edit", tool_input }, act };
}

/** Plays one call. Returns what guard did that it should not have. */
function play(place, agent, step) {
  const { call, act } = callOf(place, step);
  const { action, reply, end } = agent.begin(call);
  act();
  const { human, model } = messagesOf(end());
  const isStopped = action === "blocked" || action === "asked";
  const alarm = isStopped ? reply.stderr || reply.stdout : human || model;
  return alarm ? [`${step.bash ?? step.write ?? step.edit}\n    ${alarm}`] : [];
}

for (const name of ["vite", "data", "cmake", "server"]) {
  test(`a week in the ${name} project has no needless block and no false report`, () => {
    const place = equip(makeHome());
    place.write("../.gitconfig", GIT_CONFIG);
    const alarms = [];
    let agent;
    for (const step of readCases(join(ROOT, `test/fixtures/week/${name}.jsonl`))) {
      if (step.session || step.prompt || step.user) agent?.stop();
      if (step.session) agent = agentIn(place, { session: step.session });
      else if (step.prompt) agent.prompt(step.prompt);
      else if (step.user) assert.equal(runScript(place, step.user).status, 0, step.user);
      else alarms.push(...play(place, agent, step));
    }
    assert.ok(place.logged().length > 50);
    assert.equal(alarms.length, 0, alarms.join("\n"));
    assert.deepEqual(
      place.logged().filter(({ action }) => action === "lost"),
      [],
    );
  });
}
