// Every kind of call is under a checkpoint, and what changes between calls is the user's.
import assert from "node:assert/strict";
import { test } from "node:test";
import { agentIn, makePlainProject, makeProject } from "../support/checkpoints.mjs";

const KINDS = {
  "a program that guard cannot read": "./tool",
  "a test run": "npm test",
  "a reader with a flag that guard does not know": "sort --frobnicate README.md",
  "an MCP tool": { tool_name: "mcp__demo__tidy", tool_input: { level: 3 } },
  "a tool that guard has never heard of": { tool_name: "Refactor", tool_input: {} },
  "a subagent's command": { tool_input: { command: "./tool" }, agent_id: "sub" },
};

for (const [kind, call] of Object.entries(KINDS)) {
  test(`undo brings back what went during ${kind}`, () => {
    const place = makeProject();
    const before = place.tree();
    place.call(() => {
      place.remove("notes", ".env");
      place.write("src/app.js", "generated");
    }, call);
    place.run("undo");
    assert.deepEqual(place.tree(), before);
  });
}

test("a Write over an untracked file can be undone", () => {
  const place = makeProject();
  const tool_input = { file_path: place.path("draft.txt"), content: "new" };
  place.call(() => place.write("draft.txt", "new"), { tool_name: "Write", tool_input });
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("an Edit of a committed file can be undone", () => {
  const place = makeProject();
  const tool_input = { file_path: place.path("README.md"), old_string: "P", new_string: "p" };
  place.call(() => place.write("README.md", "# project\n"), { tool_name: "Edit", tool_input });
  place.run("undo");
  assert.equal(place.read("README.md"), "# Project\n");
});

test("a Write into a new folder is rewound with that folder", () => {
  const place = makeProject();
  const before = place.tree();
  place.prompt();
  const tool_input = { file_path: place.path("new/deep/file.js"), content: "new" };
  place.call(() => place.write("new/deep/file.js", "new"), { tool_name: "Write", tool_input });
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});

test("a call that only reads takes no checkpoint", () => {
  const place = makeProject();
  place.call(() => {}, "git status --short && grep -rn export src | head");
  place.call(() => {}, { tool_name: "Read", tool_input: { file_path: place.path("draft.txt") } });
  assert.deepEqual(place.copiesOf("KEEP-draft"), []);
});

const BEHIND_A_GUESS = [
  '[ -z "$(pgrep myserver)" ] && rm -rf notes',
  'if [ -n "${CI:-}" ]; then rm -rf notes; fi',
  'case "${MODE:-}" in clean) rm -rf notes ;; esac',
  "[ a = b ] && rm -rf notes",
];
for (const command of BEHIND_A_GUESS) {
  test(`no branch is dropped from: ${command}`, () => {
    assert.match(makeProject().attempt("check", command).text, /destructive-rm/);
  });
}

test("a branch that the reader takes for dead still runs under a checkpoint", () => {
  const place = makeProject();
  const { report } = place.call(() => place.remove("draft.txt"), "true || ./cleanup");
  assert.match(report.model, /draft\.txt/);
});

test("guard check takes no checkpoint", () => {
  const place = makeProject();
  place.run("check", "rm draft.txt; ./tool");
  assert.deepEqual(place.copiesOf("KEEP-draft"), []);
});

test("a prompt takes a checkpoint, and prints nothing into the model's context", () => {
  const place = makeProject();
  const { status, stdout } = place.prompt();
  assert.deepEqual([status, stdout], [0, ""]);
  place.remove("draft.txt");
  place.run("undo", "draft.txt");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a project without git is covered", () => {
  const place = makePlainProject();
  const before = place.tree();
  place.prompt();
  place.call(() => {
    place.remove("notes", "src", ".env");
    place.write("README.md", "generated");
  });
  place.run("undo");
  assert.deepEqual(place.tree(), before);
});

test("a call in a subfolder covers the whole project, and undo works from any folder in it", () => {
  const place = makeProject();
  agentIn(place, { cwd: place.path("src") }).call(() => place.remove("draft.txt"));
  assert.equal(place.guard(["undo"], { cwd: place.path("docs") }).status, 0);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("where no event follows a call, the present stands in for it", () => {
  const place = makeProject();
  place.begin();
  place.remove("draft.txt");
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("where no event follows a call, the next checkpoint stands in for it", () => {
  const place = makeProject();
  const { id } = place.begin();
  place.remove("draft.txt");
  place.prompt();
  place.write("notes/ideas.md", "the user's");
  place.call(() => place.remove(".env"));
  place.run("undo", id);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
  assert.equal(place.read("notes/ideas.md"), "the user's");
  assert.equal(place.exists(".env"), false);
});

test("what the user changes after a blocked call, or during a read, is the user's", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.remove(".env"));
  assert.equal(place.begin("git reset --hard").reply.status, 2);
  place.write("draft.txt", "the user's");
  place.call(() => place.write("notes/ideas.md", "the user's"), "ls");
  place.run("rewind");
  assert.ok(place.exists(".env"));
  assert.deepEqual(["draft.txt", "notes/ideas.md"].map(place.read), ["the user's", "the user's"]);
});

test("a call that the user refused does not claim the user's edits after later calls", () => {
  const place = makeProject();
  place.prompt();
  place.begin();
  place.call(() => place.remove(".env"));
  place.write("draft.txt", "the user's");
  place.call(() => place.remove("notes"));
  place.run("rewind");
  assert.ok(place.exists(".env") && place.exists("notes/ideas.md"));
  assert.equal(place.read("draft.txt"), "the user's");
});

test("with checkpoints switched off, an ordinary call copies nothing", () => {
  const place = makeProject();
  place.configure({ enabled: false });
  place.prompt();
  place.call(() => {});
  assert.deepEqual(place.copiesOf("KEEP-env"), []);
});

test("with checkpoints switched off, a delete by name is still saved or else blocked", () => {
  const place = makeProject();
  place.configure({ enabled: false });
  const { reply, end } = place.begin("rm draft.txt");
  if (reply.status === 2) return;
  place.remove("draft.txt");
  end();
  place.run("undo");
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});
