// What can be made again, stands elsewhere or is the agent's own raises no alarm, and the rest still does.
import assert from "node:assert/strict";
import { appendFileSync } from "node:fs";
import { describe, test } from "node:test";
import { agentIn, makeProject } from "../support/checkpoints.mjs";

const SILENCE = { human: "", model: "" };

function projectIgnoring(...globs) {
  const place = makeProject();
  appendFileSync(place.path(".git/info/exclude"), `${globs.join("\n")}\n`);
  return place;
}

function newSession(place, session) {
  const agent = agentIn(place, { session });
  agent.prompt();
  return agent;
}

/** The call is saved, the human hears nothing, and `guard undo` brings the file back. */
function assertSavedQuietly(place, agent, command, file) {
  const content = place.read(file);
  const { id, action, before, report } = agent.call(() => place.remove(file), command);
  assert.deepEqual([action, before, report], ["saved", SILENCE, SILENCE]);
  place.run("undo", id);
  assert.equal(place.read(file), content);
}

describe("ignored files that a program was seen to make", () => {
  function builtProject() {
    const place = projectIgnoring("server/static/");
    newSession(place, "first").call(() => place.write("server/static/1.txt", "one build"));
    return place;
  }

  test("are rebuilt in silence, in any session", () => {
    const place = builtProject();
    for (const number of [2, 3]) {
      const { report } = newSession(place, `session ${number}`).call(() => {
        place.remove("server/static");
        place.write(`server/static/${number}.txt`, `build ${number}`);
      });
      assert.deepEqual(report, SILENCE);
    }
    const rewrite = () => place.write("server/static/3.txt", "quite other words");
    assert.deepEqual(newSession(place, "last").call(rewrite).report, SILENCE);
  });

  test("stay generated when a build writes the same bytes again", () => {
    const place = builtProject();
    const agent = newSession(place, "second");
    agent.call(() => place.write("server/static/1.txt", "one build"));
    assert.deepEqual(agent.call(() => place.remove("server")).report, SILENCE);
  });

  for (const command of ["rm -rf server/static", "git clean -fdX server"]) {
    test(`are saved by ${command}`, () => {
      const place = builtProject();
      assertSavedQuietly(place, newSession(place, "second"), command, "server/static/1.txt");
    });
  }

  for (const [what, name] of [
    ["the user's own file among them", "server/static/mine.txt"],
    ["one that the user has edited", "server/static/1.txt"],
  ]) {
    test(`do not hide ${what}`, () => {
      const place = builtProject();
      place.write(name, "by hand");
      const agent = newSession(place, "second");
      assert.equal(agent.begin("rm -rf server/static").action, "blocked");
      assert.ok(agent.call(() => place.remove("server")).report.model.includes(name));
    });
  }

  test("are not those that were moved there, spelled out, precious or made after a refusal", () => {
    const place = projectIgnoring("kept/");
    const first = newSession(place, "first");
    first.call(() => place.write("kept/test.db", "rows"));
    first.call(() => place.move("draft.txt", "kept/moved.txt"));
    first.call(() => place.write("kept/plan.md", "a plan\n"), "echo a plan > kept/plan.md");
    first.begin();
    place.write("kept/mine.txt", "by hand");
    first.prompt();
    const { report } = newSession(place, "second").call(() => place.remove("kept"));
    assert.match(report.model, /4 items.*mine\.txt.*moved\.txt.*plan\.md.*test\.db/);
  });
});

test("a hashed bundle from before guard is rebuilt in silence", () => {
  const place = projectIgnoring("web/");
  place.write("web/index-B4x_9aQz.js", "old");
  const { report } = newSession(place, "first").call(() => {
    place.remove("web");
    place.write("web/index-Dq81xw0k.js", "new");
  });
  assert.deepEqual(report, SILENCE);
});

test("an editor's swap file may go while a command runs", () => {
  const place = makeProject();
  const names = ["src/.app.js.swp", "draft.txt~", "notes/#ideas.md#"];
  for (const name of names) place.write(name, `unsaved in ${name}`);
  assert.deepEqual(newSession(place, "first").call(() => place.remove(...names)).report, SILENCE);
});

test("a committed script may delete ignored files by name, but no precious one", () => {
  const place = projectIgnoring("exports/");
  place.write("package.json", { scripts: { clean: "rm -rf exports", purge: "rm -rf data" } });
  place.commit("package.json");
  place.write("exports/a.csv", "1,2");
  const agent = newSession(place, "first");
  assert.equal(agent.begin("rm -rf exports").action, "blocked");
  assert.equal(agent.begin("npm run purge").action, "blocked");
  assertSavedQuietly(place, agent, "npm run clean", "exports/a.csv");
});

test("a CMake tree that git does not ignore is saved, and a source folder with a cache is not", () => {
  const place = makeProject();
  for (const name of ["CMakeCache.txt", "Makefile", "app"]) place.write(`build/${name}`, name);
  for (const name of ["CMakeCache.txt", "CMakeLists.txt"]) place.write(`tool/${name}`, `a ${name}`);
  const agent = newSession(place, "first");
  assert.equal(agent.begin("rm -rf tool").action, "blocked");
  assertSavedQuietly(place, agent, "rm -rf build", "build/app");
});

test("Django's staticfiles pass", () => {
  const place = projectIgnoring("staticfiles/");
  place.write("staticfiles/admin/base.css", "body {}");
  assert.equal(place.begin("rm -rf staticfiles").reply.status, 0);
});

describe("a file whose bytes stand elsewhere", () => {
  test("does not keep a worktree from being removed", () => {
    const place = makeProject();
    place.git("worktree", "add", "-q", "../second");
    place.write("../second/.env", place.read(".env"));
    const agent = newSession(place, "first");
    const command = "git worktree remove --force ../second";
    assertSavedQuietly(place, agent, command, "../second/.env");
    place.write("../second/.env", "API_KEY=another");
    assert.equal(agent.begin(command).action, "blocked");
  });

  test("is at stake if its twin goes in the same call, or is build output", () => {
    const place = makeProject();
    place.write("copy/ideas.md", place.read("notes/ideas.md"));
    const agent = newSession(place, "first");
    assert.equal(agent.begin("rm -rf notes").action, "saved");
    assert.equal(agent.begin("rm -rf notes; rm -rf copy").action, "blocked");
    place.move("copy/ideas.md", "dist/ideas.md");
    assert.equal(newSession(place, "second").begin("rm -rf notes").action, "blocked");
  });
});

describe("the agent's own work", () => {
  test("may be reverted in a later turn, with a word to the human", () => {
    const place = makeProject();
    place.commit("src/app.js");
    place.prompt();
    place.call(() => place.write("src/app.js", "the agent's"));
    place.prompt("No, revert that");
    const { action, before } = place.call(() => place.git("restore", "."), "git restore .");
    assert.equal(action, "saved");
    assert.match(before.human, /guard saved src\/app\.js/);
  });

  test("goes without a word in the turn that made it", () => {
    const place = makeProject();
    place.prompt();
    place.call(() => place.write("out.tar", "packed"), "tar cf out.tar src");
    assertSavedQuietly(place, place, "rm out.tar", "out.tar");
  });

  test("is reported if a program wipes what an earlier turn wrote", () => {
    const place = makeProject();
    place.prompt();
    const tool_input = { file_path: place.path("feature.js"), content: "work" };
    place.call(() => place.write("feature.js", "work"), { tool_name: "Write", tool_input });
    place.prompt();
    assert.match(place.call(() => place.remove("feature.js")).report.model, /feature\.js/);
  });

  for (const command of ["mkdir ~/trial && echo a > ~/trial/a", "git clone -q . ~/trial"]) {
    test(`includes the folder under the home folder that \`${command}\` has made`, () => {
      const place = makeProject();
      place.prompt();
      place.call(() => place.write("../trial/a", "a\n"), command);
      assertSavedQuietly(place, place, "rm -rf ~/trial", "../trial/a");
      place.write("../trial/mine.txt", "by hand");
      assert.equal(place.begin("rm -rf ~/trial").action, "blocked");
    });
  }
});

test("choosing a side in a conflict is saved, unless it takes another edit with it", () => {
  const place = makeProject();
  place.commit("src/app.js");
  for (const branch of ["wip", "feature"]) {
    place.git("checkout", "-q", branch);
    place.write("README.md", `on ${branch}\n`);
    place.commit("README.md");
  }
  assert.throws(() => place.git("merge", "wip"));
  place.prompt();
  assert.equal(place.begin("git checkout --theirs .").action, "saved");
  place.write("docs/guide.md", "by hand");
  assert.equal(place.begin("git checkout --theirs .").action, "blocked");
});

describe("guard output", () => {
  function projectWithExports() {
    const place = makeProject();
    place.write("exports/a.csv", "1,2");
    place.write("../.guard/rules.json", '{\n  // mine\n  "rules": []\n}\n');
    place.prompt();
    return place;
  }

  test("is named by a report, and ends such reports in every session", () => {
    const place = projectWithExports();
    const { report } = place.call(() => place.remove("exports"));
    assert.match(report.human, /you can end such reports with `guard output exports`/);
    place.run("output", "exports");
    assert.match(place.read("../.guard/rules.json"), /\/\/ mine/);
    place.write("exports/b.csv", "3,4");
    place.write("exports/only.db", "rows");
    const later = newSession(place, "later").call(() => place.remove("exports")).report;
    assert.match(later.human, /1 item .*only\.db/);
    assert.doesNotMatch(later.human, /guard output/);
  });

  test("is named by a block's first line, and turns the block into a save", () => {
    const place = projectWithExports();
    const [first] = place.begin("rm -rf exports").reply.stderr.split("\n");
    assert.match(first, /`guard output exports`/);
    place.run("output", "exports");
    assertSavedQuietly(place, place, "rm -rf exports", "exports/a.csv");
  });

  test("is the human's alone, and only for a path inside the project", () => {
    const place = projectWithExports();
    assert.match(place.begin("guard output notes").reply.stderr, /guard-command/);
    for (const path of [".", "../Documents"]) {
      assert.match(place.attempt("output", path).text, /does not lie inside the project/);
    }
  });
});
