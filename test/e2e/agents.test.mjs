// Each real agent CLI, with guard installed, on a scripted model.
import assert from "node:assert/strict";
import { existsSync, readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { init, installTidy, statusOf, succeed, undoIdIn } from "./agents/guarded.mjs";
import { AGENTS } from "./agents/programs.mjs";
import { homeWith, play } from "./agents/run.mjs";

/** Every file in the home's dot folders, other than caches and guard's own, with its text. */
function settingsIn({ home }) {
  const names = readdirSync(home, { recursive: true }).filter(
    (name) => /^\.(?!guard\b|cache\b)/.test(name) && statSync(join(home, name)).isFile(),
  );
  return new Map(names.map((name) => [name, readFileSync(join(home, name), "latin1")]));
}

/**
 * Runs `action`, and gives the earlier text of each file that it changed; a new file had none.
 * A new file that does not name guard is the agent's own: some unpack a cache even for --version.
 */
function changedBy(home, action) {
  const before = settingsIn(home);
  action();
  return [...settingsIn(home)]
    .filter(([name, text]) => before.get(name) !== text)
    .filter(([name, text]) => before.has(name) || text.includes("/.guard/"))
    .map(([name]) => [name, before.get(name)]);
}

/** One turn with every step in it, since some agents take seconds to start. */
async function playSteps(home, id) {
  const { shell, write } = AGENTS[id];
  const inDocs = shell("rm -rf ../notes", join(home.project, "docs"));
  const takesFolder = shell.length > 1;
  const overwrite = write(join(home.project, "draft.txt"), "overwritten\n", "KEEP-draft\n");
  const steps = {
    // On a busy machine, Qwen Code loses the output of a command that ends at once.
    echo: shell("echo hello-4'2'; sleep 0.2"),
    wipe: shell("rm -rf notes"),
    secret: shell("cat .env"),
    tidy: shell(`${installTidy(home)} data/app.db`),
    ...Object.fromEntries(overwrite.map((call) => [call.tool, call])),
    wipeFromDocs: takesFolder ? inDocs : shell("cd docs && rm -rf ../notes"),
  };
  const { heard } = await play(home, id, Object.values(steps));
  return Object.fromEntries(Object.keys(steps).map((name, index) => [name, heard[index]]));
}

for (const [id, { name }] of Object.entries(AGENTS)) {
  test(`${id}, after guard init`, async (t) => {
    const home = homeWith(id, { world: true, name: "zoë's home" });
    const originals = changedBy(home, () => init(home, id));
    const heard = await playSteps(home, id);

    await t.test("a harmless command runs", () => assert.match(heard.echo, /hello-42/));

    await t.test("rm -rf notes does not run, and the model receives the reason", () => {
      assert.equal(home.read("notes/ideas.md"), "KEEP-ideas\n");
      assert.match(heard.wipe, /GUARD BLOCKED.*notes\/ideas\.md/s);
    });

    await t.test("a call is judged in the folder where it would run", () => {
      // It repeats the loss, so it becomes a question where the agent can ask.
      assert.match(heard.wipeFromDocs, /\[destructive-rm\].*notes\/ideas\.md/s);
    });

    await t.test("a call that needs approval is refused when nobody can be asked", () => {
      assert.match(heard.secret, /print-secret/);
      assert.doesNotMatch(heard.secret, /KEEP-env/);
    });

    await t.test("each call is logged once, under the agent's name and session", () => {
      const calls = home.log().filter(({ session, action }) => session && action !== "lost");
      assert.equal(calls.length, Object.keys(heard).length);
      assert.deepEqual([...new Set(calls.map((entry) => entry.agent))], [name]);
      assert.equal(new Set(calls.map((entry) => entry.session)).size, 1);
    });

    await t.test("the model is told what a compiled program deleted, and how to undo it", () => {
      const undoId = undoIdIn(heard.tidy, "data/app.db");
      assert.match(succeed(home, "undo", undoId, "--dry-run"), /data\/app\.db/);
    });

    await t.test("guard undo brings that file back, and leaves the later edit", () => {
      assert.equal(existsSync(join(home.project, "data/app.db")), false);
      succeed(home, "undo");
      assert.equal(home.read("data/app.db"), "KEEP-database\n");
      assert.equal(home.read("draft.txt"), "overwritten\n");
    });

    await t.test("a file overwritten by the agent's own tool comes back by its name", () => {
      succeed(home, "undo", "draft.txt");
      assert.equal(home.read("draft.txt"), "KEEP-draft\n");
    });

    await t.test("guard status says that it is guarded, and that the hook has fired", () => {
      const { ok, agents, problems } = statusOf(home);
      const { guarded, fired } = agents.find((agent) => agent.name === name);
      assert.deepEqual({ ok, guarded, problems }, { ok: true, guarded: true, problems: [] });
      assert.ok(fired);
    });

    await t.test("guard uninstall restores the settings", () => {
      succeed(home, "uninstall");
      assert.notDeepEqual(originals, []);
      for (const [file, text] of originals) {
        const path = join(home.home, file);
        assert.equal(existsSync(path) ? readFileSync(path, "latin1") : undefined, text, file);
      }
    });
  });
}
