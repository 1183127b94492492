// `guard diff` shows what rewind would take back, and no secret.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { makePlainProject, makeProject } from "../support/checkpoints.mjs";

function changeThreeFiles(place) {
  place.prompt();
  place.call(() => place.write("README.md", "# Project\nA new line\n"));
  return place.call(() => {
    place.write("src/new file.js", "created, with no newline");
    place.remove("draft.txt");
  });
}

for (const [where, make] of [
  ["in a repository", makeProject],
  ["without git", makePlainProject],
]) {
  test(`applied in reverse ${where}, the patch does what rewind would`, () => {
    const place = make();
    const before = place.tree();
    changeThreeFiles(place);
    const { stdout } = place.guard(["diff"]);
    assert.match(stdout, /^\+A new line$/m);
    assert.match(stdout, /^-KEEP-draft$/m);
    place.git("apply", "--reverse", place.write("../changes.patch", stdout));
    assert.deepEqual(place.tree(), before);
  });
}

test("an id, a path and --stat narrow the patch, and the user's edits are not in it", () => {
  const place = makeProject();
  const { id } = changeThreeFiles(place);
  place.write("notes/ideas.md", "the user's\n");
  const after = place.tree();
  const named = (...args) => {
    const text = place.run("diff", ...args);
    return ["README.md", "new file.js", "draft.txt", "ideas.md"].filter((name) =>
      text.includes(name),
    );
  };
  assert.deepEqual(named(), ["README.md", "new file.js", "draft.txt"]);
  assert.deepEqual(named(id), ["new file.js", "draft.txt"]);
  assert.deepEqual(named("src"), ["new file.js"]);
  assert.deepEqual(named("--stat"), ["README.md", "new file.js", "draft.txt"]);
  assert.doesNotMatch(place.run("diff", "--stat"), /A new line|KEEP-draft/);
  assert.deepEqual(place.tree(), after);
});

test("a binary file is named, and its bytes are not printed", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => writeFileSync(place.path("image.png"), randomBytes(50_000)));
  const text = place.run("diff");
  assert.match(text, /image\.png/);
  assert.ok(text.length < 1000);
});

test("a secret file is named, and neither its old nor its new content is shown", () => {
  const place = makeProject();
  place.write("deploy/.env.production", "TOKEN=KEEP-production\n");
  place.prompt();
  const { id } = place.call(() => {
    place.write(".env", "API_KEY=KEEP-rotated\n");
    place.write(".env.local", "API_KEY=KEEP-created\n");
    place.remove("deploy", "../.ssh/id_ed25519", "../.aws/credentials");
  }, "./tool ~/.ssh ~/.aws");
  assert.match(place.run("diff"), /\.env\.production/);
  for (const args of [[], ["--stat"], [".env"], [id, "deploy"], [id, "../.ssh", "../.aws"]])
    assert.doesNotMatch(place.attempt("diff", ...args).text, /KEEP-/, args.join(" "));
});

test("a secret that was moved to an ordinary name is not shown under that name", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.move(".env", "settings.txt"));
  assert.doesNotMatch(place.run("diff"), /KEEP-env/);
});

test("a copy of a committed secret file is not shown under its new name", () => {
  const place = makeProject();
  place.write(".env.production", "SETTING=KEEP-committed\n");
  place.git("add", "-f", ".env.production");
  place.git("commit", "-m", "Add the settings");
  place.prompt();
  place.call(() => place.write("settings.txt", "SETTING=KEEP-committed\n"));
  const patch = place.run("diff");
  assert.match(patch, /settings\.txt/);
  assert.doesNotMatch(patch, /KEEP-committed/);
});

test("a token in a shell profile is not shown", () => {
  const place = makeProject();
  const token = `ghp_${"a1B2".repeat(9)}`;
  place.write("../.bashrc", `export GITHUB_TOKEN=${token}\n`);
  place.prompt();
  place.call(() => place.write("../.bashrc", "# an installer's\n"));
  assert.ok(!place.attempt("diff").text.includes(token));
});

test("an agent may run diff, undo and rewind, and cannot read the store", () => {
  const place = makeProject();
  place.call(() => {});
  const [copy] = place.copiesOf("KEEP-env");
  const passing = ["guard diff", "guard undo --list", "guard undo", "guard rewind --dry-run"];
  const stopped = [
    `cat ${copy}`,
    `cp ${copy} copy.txt`,
    "grep -r API_KEY ~/.guard/store",
    "grep -r API_KEY ~/.guard",
    "cd ~/.guard/store && grep -r API_KEY .",
    "find ~/.guard/store -type f -exec cat {} +",
    { tool_name: "Read", tool_input: { file_path: copy } },
    { tool_name: "Grep", tool_input: { pattern: "API_KEY", path: place.store } },
  ];
  const calls = [...passing, ...stopped];
  const payloads = calls.map((call) =>
    JSON.stringify(typeof call === "string" ? place.payload(call) : place.payload("", call)),
  );
  const { stdout } = place.guard(["check", "--batch"], { input: `${payloads.join("\n")}\n` });
  const verdicts = stdout.trimEnd().split("\n").map(JSON.parse);
  const found = calls.filter((_, index) => /blocked|asked/.test(verdicts[index].action));
  assert.deepEqual(found, stopped);
});
