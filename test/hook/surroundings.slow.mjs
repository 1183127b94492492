// Where an agent starts and where it goes: the home folder, a folder of repositories, a second folder, an editor's terminal.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import {
  agentIn,
  makeProject,
  messagesOf,
  offeredId,
  withFaults,
} from "../support/checkpoints.mjs";

describe("a session that starts in no project", () => {
  function withRepositories() {
    const place = makeProject();
    for (const name of ["a", "b", "c"]) {
      place.git("clone", "-q", ".", `../code/${name}`);
      place.write(`../code/${name}/mine.txt`, `only in ${name}`);
    }
    return place;
  }

  for (const [folder, path] of [
    ["..", "code/b"],
    ["../code", "b"],
  ]) {
    test(`in ${folder} is told so once, and the repository that a call works in is its project`, () => {
      const place = withRepositories();
      const cwd = place.path(folder);
      const agent = agentIn(place, { cwd });
      agent.prompt();
      const told = [1, 2].map(() => agent.call(() => {}).before.human);
      assert.match(told[0], /is no project, so checkpoints do not cover it/);
      assert.equal(told[1], "");

      const { report } = agent.call(
        () => place.remove("../code/b/mine.txt"),
        `cd ${path} && ./tool`,
      );
      assert.match(report.model, /"mine\.txt"/);
      assert.deepEqual(place.copiesOf("only in a"), []);
      assert.equal(place.guard(["undo"], { cwd }).status, 0);
      assert.equal(place.read("../code/b/mine.txt"), "only in b");
    });
  }

  test("a Windows profile counts as a home, and so does what lies above it", () => {
    const place = makeProject();
    const verdictOn = (path) => place.guard(["check", `rm -rf ${path}`]).stdout;
    for (const path of ["/mnt/c", "/mnt/c/Users", "/mnt/c/Users/dev"]) {
      assert.equal(verdictOn(path).split("]")[0], verdictOn("/Users/dev").split("]")[0]);
    }
    const told = agentIn(place, { cwd: "/mnt/c/Users/dev" }).call(() => {}).before.human;
    assert.match(told, /\/mnt\/c\/Users\/dev is no project/);
  });
});

test("another application's data is not copied because a call names a folder above it", () => {
  const place = makeProject();
  const support = "Library/Application Support";
  const logins = [
    `${support}/Google/Chrome/Default/Cookies`,
    `${support}/Chat/Cookies`,
    ".mozilla/a/key4.db",
  ];
  for (const name of logins) place.write(`../${name}`, "a login");
  place.prompt();
  for (const folder of ["Library", support, `${support}/Google`, `${support}/Chat`, ".mozilla"]) {
    place.call(() => {}, `open "$HOME/${folder}"`);
  }
  assert.deepEqual(place.copiesOf("a login"), []);
});

test("a folder that Claude Code's transcript names as added is covered", () => {
  const place = makeProject();
  const line = { snapshot: { additionalWorkingDirectories: [place.path("../Documents")] } };
  const transcript_path = place.write("../.claude/session.jsonl", `${JSON.stringify(line)}\n`);
  const call = { tool_input: { command: "./tool" }, transcript_path };
  place.prompt();
  place.call(() => {}, call);
  const { report } = place.call(() => place.remove("../Documents/thesis.md"), call);
  place.run("undo", offeredId(report.model));
  assert.equal(place.read("../Documents/thesis.md"), "KEEP-thesis\n");
});

for (const command of ["undo", "rewind"]) {
  test(`a bare guard ${command} finds what was lost in a worktree that the session has left`, () => {
    const place = makeProject();
    place.git("worktree", "add", "-q", "../second");
    place.write("../second/mine.txt", "by hand");
    place.prompt();
    const inside = agentIn(place, { cwd: place.path("../second") });
    inside.call(() => place.remove("../second/mine.txt"));
    place.call(() => place.write("README.md", "# Edited"));
    assert.match(place.run("undo", "--list"), /deleted .*second\/mine\.txt/);
    place.run(command);
    assert.equal(place.read("../second/mine.txt"), "by hand");
  });
}

test("VS Code's terminal stays in the folder that a command has left it in", () => {
  const place = makeProject();
  place.commit("src/app.js");
  const vscode = agentIn(place, { name: "copilot" });
  const run = (command) => vscode.begin({ tool_name: "run_in_terminal", tool_input: { command } });
  assert.equal(run("git reset --hard").action, "allowed");
  run("cd ~/other-project");
  run("ls");
  assert.match(run("git reset --hard").reply.stderr, /lib\.js/);
  run("cd ~/project");
  assert.equal(run("git reset --hard").action, "allowed");
});

test("Cursor's ApplyPatch is read as a patch, in either form", () => {
  const place = makeProject();
  const hooks = place.write("../.cursor/hooks.json", "{}");
  const cursor = agentIn(place, { name: "cursor" });
  for (const form of [(patch) => ({ patch }), String]) {
    const actionOn = (body) =>
      cursor.begin({
        tool_name: "ApplyPatch",
        tool_input: form(`*** Begin Patch\n${body}\n*** End Patch`),
      }).action;
    assert.equal(actionOn(`*** Delete File: ${hooks}`), "blocked");
    assert.equal(
      actionOn("*** Update File: README.md\n@@\n git reset --hard\n+Never run that."),
      "allowed",
    );
  }
});

describe("where a sandbox makes ~/.guard read-only", () => {
  const place = makeProject();
  const options = withFaults(place, { readOnly: place.path("../.guard") });
  const gemini = agentIn(place, { name: "gemini" });
  const replyTo = (tool_name, tool_input) => gemini.begin({ tool_name, tool_input }, options).reply;
  const write = (name) => replyTo("write_file", { file_path: place.path(name), content: "new" });
  const run = (command) => replyTo("run_shell_command", { command });

  test("the human hears the cause and the step once, and ordinary edits go on", () => {
    assert.match(messagesOf(write("src/app.js")).human, /^guard: .*sandbox.*SANDBOX_MOUNTS[^\n]*$/);
    for (const reply of [write("draft.txt"), run("sed -i s/a/b/ draft.txt"), run("npm test")]) {
      assert.deepEqual(messagesOf(reply), { human: "", model: "" });
    }
  });

  test("what needs a copy is blocked, with the true cause", () => {
    for (const { stderr } of [run("rm draft.txt"), write(".env")]) {
      assert.match(stderr, /^GUARD BLOCKED.*sandbox.*\nInstead: .*--include-directories/);
      assert.doesNotMatch(stderr, /EROFS|disk is full|lock/);
    }
  });

  test("guard undo says where to run it", () => {
    place.call(() => place.remove("notes"));
    const { status, stderr } = place.guard(["undo"], options);
    assert.match(stderr, /sandbox\. Run this command outside it/);
    assert.equal(status, 1);
  });
});
