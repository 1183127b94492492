// Writing other content over the user's file counts as a loss, and no diff or log shows a secret's value.
import assert from "node:assert/strict";
import { test } from "node:test";
import { agentIn, makeProject, offeredId } from "../support/checkpoints.mjs";

const NOTES = "Call the bank about the loan.\nOrder paper.\nAsk who has the spare key.\n";

for (const command of ["cp .env.example .env", "./setup"]) {
  test(`real keys that \`${command}\` writes over are reported, and come back`, () => {
    const place = makeProject();
    const keys = place.read(".env");
    place.prompt();
    const { report } = place.call(() => place.write(".env", place.read(".env.example")), command);
    assert.match(report.model, /destroyed 1 item .* by overwriting: "\.env"/);
    place.run("undo", offeredId(report.human));
    assert.equal(place.read(".env"), keys);
  });
}

test("each key that is dropped is reported, but no changed setting and no key that has moved", () => {
  const place = makeProject();
  place.write(".env", "PORT=3000\nA_KEY=walnut\nB_KEY=hazel\nC_KEY=pecan\n");
  place.prompt();
  const reportOn = (env, local = "") =>
    place.call(() => {
      place.write(".env", env);
      if (local) place.write(".env.local", local);
    }).report.model;
  assert.equal(reportOn("PORT=4000\nA_KEY=walnut\nB_KEY=hazel\nC_KEY=pecan\n"), "");
  assert.equal(reportOn("PORT=4000\nA_KEY=walnut\nB_KEY=hazel\n", "C_KEY=pecan\n"), "");
  assert.match(reportOn("PORT=4000\nA_KEY=walnut\nB_KEY=\n"), /"\.env"/);
  assert.match(reportOn("PORT=4000\n"), /"\.env"/);
});

test("other content over the user's notes is reported once, whoever writes it", () => {
  const write = (place) => ({
    tool_name: "Write",
    tool_input: { file_path: place.path("todo.txt") },
  });
  for (const callFor of [() => "./tool", () => "echo done > todo.txt", write]) {
    const place = makeProject();
    place.write("todo.txt", NOTES);
    place.prompt();
    const reportOn = (text) =>
      place.call(() => place.write("todo.txt", text), callFor(place)).report;
    assert.match(reportOn("done\n").human, /by overwriting: "todo\.txt"/);
    assert.equal(reportOn("something else\n").human, "");
  }
});

test("a formatter, an addition, a database's new rows and an earlier session's file are no loss", () => {
  const place = makeProject();
  place.write("todo.txt", NOTES);
  place.write("data/app.db", "SQLite format 3\0one two three");
  place.prompt();
  place.call(() => place.write("report.md", "last week in short"));
  const later = agentIn(place, { session: "later" });
  later.prompt();
  const { report } = later.call(() => {
    place.write(
      "todo.txt",
      `${NOTES.replace(/^/gm, "- ").replaceAll(".", ";")}${"more ".repeat(99)}`,
    );
    place.write("data/app.db", "SQLite format 3\0four five six seven eight");
    place.write("report.md", "quite different figures");
  });
  assert.equal(report.human, "");
});

test("a value from .env is masked wherever it is pasted, and in the log", () => {
  const place = makeProject();
  place.write(
    ".env",
    'STRIPE="walnut-9-tree" # live\nDB_PASSWORD=hazel\nURL=pg://app:pecan7@db/app\nMODE=test\n',
  );
  place.prompt("Use walnut-9-tree");
  const { id } = place.call(() => {
    place.write("src/pay.js", 'connect("walnut-9-tree"); // test\n');
    place.write("compose.yml", "environment:\n  POSTGRES_PASSWORD: hazel\n  OTHER: pecan7\n");
  }, "export PAY=walnut-9-tree; ./tool test");
  const shown = [["diff"], ["show", id], ["log"], ["undo", "--list"]].map((it) => place.run(...it));
  for (const text of shown) assert.doesNotMatch(text, /walnut|hazel|pecan/);
  assert.match(shown[0], /connect\("\*\*\*"\); \/\/ test/);
  assert.match(shown[2], /\.\/tool test/);
});

test("a change to a file that often holds secrets is not shown, though an agent may read it", () => {
  const place = makeProject();
  const names = [".npmrc", "infra/prod.tfvars", "config/secrets.yml"];
  place.prompt();
  place.call(() => {
    for (const name of names) place.write(name, "anything = walnut\n");
  });
  const diff = place.run("diff");
  assert.doesNotMatch(diff, /walnut/);
  for (const name of names) assert.ok(diff.includes(`${name}: it may hold secrets`), diff);
  assert.equal(place.begin("cat .npmrc").action, "allowed");
});
