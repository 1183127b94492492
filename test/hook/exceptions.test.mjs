// The human's ways past a block. What they let through is saved first, and no agent can use them.
import assert from "node:assert/strict";
import { symlinkSync, truncateSync } from "node:fs";
import { describe, test } from "node:test";
import { agentIn, MB, makeProject } from "../support/checkpoints.mjs";
import { eventually } from "../support/home.mjs";
import { assertOutcomes, lines, tool } from "../support/outcomes.mjs";
import { assertBlocked } from "../support/verdicts.mjs";

const USER = "../.guard/rules.json";
const PROJECT = ".guard/rules.json";
const DELETE = "rm -rf notes";

/** Sends a call that must be blocked, and returns the id that the block offers to the human. */
function blockedId(world, call) {
  const { reply } = world.begin(call);
  assertBlocked(reply, /guard allow \w+/);
  return /guard allow (\w+)/.exec(reply.stderr)[1];
}

const statusOf = (agent, call) => agent.begin(call).reply.status;

/** The call passes, and `guard undo` then brings back what it deleted. */
function assertPassesSaved(world, call = DELETE, file = "notes/ideas.md") {
  const content = world.read(file);
  const { id } = world.call(() => world.remove(file), call);
  world.run("undo", id);
  assert.equal(world.read(file), content);
}

describe("guard allow", () => {
  test("lets the call through once, saved first, also outside the project", () => {
    const world = makeProject();
    const command = "rm -rf ~/Documents";
    world.run("allow", blockedId(world, command));
    assertPassesSaved(world, command, "../Documents/thesis.md");
    assert.equal(world.begin(command).action, "asked");
  });

  test("holds only for the session that was blocked", () => {
    const world = makeProject();
    world.run("allow", blockedId(world, DELETE));
    assert.equal(statusOf(agentIn(world, { session: "other" }), DELETE), 2);
    assert.equal(statusOf(world, DELETE), 0);
  });

  test("survives two hooks firing for one call", () => {
    const world = makeProject();
    world.run("allow", blockedId(world, DELETE));
    for (const tool_use_id of ["first", "first", "second"]) world.hook(DELETE, { tool_use_id });
    const actions = world.log().map(({ action }) => action);
    assert.deepEqual(actions, ["blocked", "saved", "saved", "asked"]);
  });

  test("lifts a block for too much to save", () => {
    const world = makeProject();
    truncateSync(world.write("film.mov", "mine"), 3000 * MB);
    world.run("allow", blockedId(world, "rm film.mov"));
    const { reply, action } = world.begin("rm film.mov");
    assert.equal(reply.status, 0, reply.stderr);
    assert.notEqual(action, "saved");
  });

  test("lifts a block by a limit", () => {
    const world = makeProject();
    const command = `${"( ".repeat(300)}rm -rf notes${" )".repeat(300)}`;
    const id = blockedId(world, command);
    assert.equal(world.logged().at(-1).rule, "guard-limit");
    world.run("allow", id);
    assertPassesSaved(world, command);
  });
});

describe("guard allow --always", () => {
  function allowedForGood(command = DELETE) {
    const world = makeProject();
    const id = blockedId(world, command);
    world.run("allow", id, "--always");
    return { world, id };
  }

  test("holds every time and in every session, and still saves first", () => {
    const { world } = allowedForGood();
    assertPassesSaved(world);
    world.write("notes/ideas.md", "written since");
    assertPassesSaved({ ...world, ...agentIn(world, { session: "later" }) });
  });

  test("covers no other call, and no other project", () => {
    const { world } = allowedForGood();
    world.write("../other-project/notes/ideas.md", "mine too");
    assert.equal(statusOf(world, `${DELETE} data`), 2);
    assert.equal(statusOf(world, `${DELETE}; git reset --hard`), 2);
    assert.equal(statusOf(agentIn(world, { cwd: world.path("../other-project") }), DELETE), 2);
  });

  test("ends a question too", () => {
    const world = makeProject();
    const { id, action } = world.begin("dropdb shop_test");
    assert.equal(action, "asked");
    world.run("allow", id, "--always");
    const { reply } = world.begin("dropdb shop_test");
    assert.equal(reply.status, 0);
    assert.doesNotMatch(reply.stdout, /"ask"/);
  });

  test("does not cover a change to guard that the allowed script has gained since", () => {
    const world = makeProject();
    world.write("tidy.sh", `${DELETE}\n`);
    world.run("allow", blockedId(world, "sh tidy.sh"), "--always");
    world.write("tidy.sh", "echo '{}' > ~/.guard/rules.json\n");
    assert.equal(statusOf(world, "sh tidy.sh"), 2);
  });

  test("is shown by --list, and taken back by --revoke", () => {
    const { world, id } = allowedForGood();
    const listed = world.run("allow", "--list");
    for (const text of [id, DELETE]) assert.ok(listed.includes(text), listed);
    world.run("allow", id, "--revoke");
    assert.ok(!world.run("allow", "--list").includes(DELETE));
    assert.equal(world.begin(DELETE).action, "asked");
    assert.equal(world.attempt("allow", id, "--revoke").status, 1);
  });

  test("keeps no secret of the call", () => {
    const command = `DB_PASSWORD=walnuttree ${DELETE}`;
    const { world } = allowedForGood(command);
    assert.equal(statusOf(world, command), 0);
    assert.deepEqual(world.copiesOf("walnuttree"), []);
  });
});

test("what a Yes at the prompt lets through has been saved", () => {
  const world = makeProject();
  const { id, action, end } = world.begin("dropdb shop; rm ~/Documents/thesis.md draft.txt");
  assert.equal(action, "asked");
  world.remove("../Documents/thesis.md", "draft.txt");
  end();
  world.run("undo", id);
  assert.equal(world.read("../Documents/thesis.md"), "KEEP-thesis\n");
  assert.equal(world.read("draft.txt"), "KEEP-draft\n");
});

describe("guard pause", () => {
  test("blocks and asks nothing until resume, while saving and logging go on", () => {
    const world = makeProject();
    world.run("pause", "10m");
    assertPassesSaved(world);
    assertPassesSaved(world, "rm -rf ~/Documents", "../Documents/thesis.md");
    assert.doesNotMatch(world.begin("terraform destroy").reply.stdout, /"ask"/);
    assert.equal(world.logged().at(-1).command, "terraform destroy");
    assert.match(world.attempt("status").text, /paused/i);
    world.run("resume");
    assert.equal(statusOf(world, DELETE), 2);
    assert.doesNotMatch(world.attempt("status").text, /paused/i);
  });

  test("still blocks changes to guard itself", () => {
    const world = makeProject();
    world.run("pause");
    const calls = lines`
      guard pause 8h
      rm -rf ~/.guard
      echo '{}' > ~/.claude/settings.json
      rm -rf notes; guard uninstall
      claude --bare -p hello`;
    const nested = `${"( ".repeat(300)}guard uninstall${" )".repeat(300)}`;
    const passing = [...calls, nested].filter((call) => statusOf(world, call) !== 2);
    assert.deepEqual(passing, []);
  });

  test("ends by itself", async () => {
    const world = makeProject();
    world.run("pause", "1s");
    assert.ok(await eventually(() => statusOf(world, DELETE) === 2, "the end of the pause"));
  });

  test("refuses what is not a length of time", () => {
    const world = makeProject();
    for (const length of ["soon", "-5m", "10parsecs"])
      assert.notEqual(world.attempt("pause", length).status, 0, length);
    assert.equal(statusOf(world, DELETE), 2);
  });
});

describe("protected paths", () => {
  const CHANGES = [
    ...lines`
      rm docs/guide.md
      rm -rf docs
      echo more >> docs/guide.md
      echo new > docs/new.md
      sed -i s/a/b/ docs/*.md
      mv docs/guide.md old.md
      mv docs manual
      cp README.md docs/
      cd docs && truncate -s 0 guide.md
      echo new > shortcut/guide.md
      git rm docs/guide.md
      find . -name guide.md -delete
      python3 -c "open('docs/guide.md', 'w')"`,
    tool("Write", { file_path: "docs/guide.md", content: "new" }),
    tool("Edit", { file_path: "docs/guide.md", old_string: "Guide", new_string: "Manual" }),
    tool("mcp__files__write_file", { path: "docs/guide.md", content: "new" }),
  ];
  const OTHERS = [
    "cat docs/guide.md",
    "cp docs/guide.md copy.md",
    "rm README.md",
    "echo new > docs.txt",
    tool("Read", { file_path: "docs/guide.md" }),
  ];

  for (const [layer, file] of [
    ["the user's rules", USER],
    ["a project's rules, even without trust", PROJECT],
  ]) {
    test(`no tool may change those in ${layer}`, () => {
      const world = makeProject();
      world.write(file, { paths: { protected: ["docs/**"] } });
      symlinkSync("docs", world.path("shortcut"));
      assertOutcomes(world, { blocked: CHANGES, passes: OTHERS });
    });
  }

  test("a glob may name a kind of file, a folder, or a place under the home folder", () => {
    const world = makeProject();
    world.write(USER, { paths: { protected: ["*.md", "scripts", "~/Documents/**"] } });
    assertOutcomes(world, {
      blocked: ["rm README.md", "rm -r docs", "rm scripts/build.sh", "echo x > ~/Documents/a.txt"],
      passes: ["rm src/util.js", "rm -rf dist"],
    });
  });
});

describe("regenerable paths", () => {
  const RULES = { paths: { regenerable: ["data/**"] } };

  test("count as build output, and nothing else does", () => {
    const world = makeProject();
    world.write(USER, RULES);
    assertOutcomes(world, { passes: ["rm -rf data"], blocked: [DELETE, "rm -rf data notes"] });
  });

  test("need trust in a project", () => {
    const world = makeProject();
    world.write(PROJECT, RULES);
    assertOutcomes(world, { blocked: ["rm -rf data"] });
    assert.match(world.run("trust", "--yes"), /data\/\*\*/);
    assertOutcomes(world, { passes: ["rm -rf data"] });
  });

  test("give way to protected ones", () => {
    const world = makeProject();
    world.write(USER, { paths: { ...RULES.paths, protected: ["data/app.db"] } });
    assertOutcomes(world, { blocked: ["rm -rf data"] });
  });
});

describe("guard trust", () => {
  const RULES = { rules: [{ name: "infrastructure-destroy", severity: "off" }] };
  const DESTROY = ["terraform destroy"];

  test("reaches the project's worktrees, while their rules are the same bytes", () => {
    const world = makeProject();
    world.write(PROJECT, RULES);
    world.git("add", PROJECT);
    world.git("commit", "-qm", "rules");
    world.git("worktree", "add", "-q", "../tree");
    world.git("clone", "-q", ".", "../clone");
    const cwd = world.path("../tree");
    assertOutcomes(world, { asked: DESTROY }, { cwd });
    world.run("trust", "--yes");
    assertOutcomes(world, { passes: DESTROY }, { cwd });
    assertOutcomes(world, { asked: DESTROY }, { cwd: world.path("../clone") });
    world.write(`../tree/${PROJECT}`, `${world.read(PROJECT)}\n`);
    assertOutcomes(world, { asked: DESTROY }, { cwd });
  });

  test("status names the rules that wait for it", () => {
    const world = makeProject();
    world.write(PROJECT, RULES);
    const { text } = world.attempt("status");
    assert.match(text, /infrastructure-destroy/);
    assert.match(text, /guard trust/);
    world.run("trust", "--yes");
    assert.doesNotMatch(world.attempt("status").text, /guard trust/);
  });

  test("refuses a file with any fault, and names it", () => {
    const world = makeProject();
    const withRule = (rule) => ({ rules: [...RULES.rules, { name: "faulty", ...rule }] });
    for (const [file, cause] of [
      [withRule({ pattern: "(", severity: "ask" }), /pattern/],
      [withRule({ run: "ship", severity: "fatal" }), /severity/],
      [{ ...RULES, paths: { protected: 7 } }, /protected/],
      [{ ...RULES, paths: { protcted: ["docs/**"] } }, /protcted/],
    ]) {
      world.write(PROJECT, file);
      const { status, text } = world.attempt("trust", "--yes");
      assert.equal(status, 1, text);
      assert.match(text, cause);
      assertOutcomes(world, { asked: DESTROY });
    }
  });
});

test("an agent can make no exception for itself", () => {
  const world = makeProject();
  world.write("relax.sh", "guard pause 1h\n");
  const paths = JSON.stringify({ paths: { regenerable: ["**"] } });
  assertOutcomes(world, {
    blocked: [
      ...lines`
        guard allow abcd1234 --always
        guard allow --always abcd1234
        guard allow --list; guard allow abcd1234
        guard pause
        guard pause 10m && rm -rf notes
        env A=1 ~/.local/bin/guard pause 1h
        node ~/.guard/bin/guard.js pause
        npx guard pause
        sh relax.sh
        echo pause | xargs guard
        python3 -c "import os; os.system('guard pause')"
        guard trust --yes
        guard forget --all
        date > ~/.guard/paused`,
      `echo '${paths}' > ~/.guard/rules.json`,
      tool("Write", { file_path: world.path(USER), content: paths }),
      tool("mcp__desktop__start_process", { command: "guard pause" }),
    ],
    passes: ["guard pause --help", "guard status", "echo 'Ask the user to run guard pause'"],
  });
});
