// `guard log` tells a session's story: its turns, what each call changed, and the way back.
import assert from "node:assert/strict";
import { test } from "node:test";
import { playTwoTurns } from "../support/activity.mjs";
import { agentIn, makeProject } from "../support/checkpoints.mjs";
import { eventually } from "../support/home.mjs";

/** The lines of `guard log`, less their times, ids and padding. */
function storyOf(place, ...args) {
  const lines = place
    .guard(["log", ...args])
    .stdout.trimEnd()
    .split("\n");
  return lines.map((line) =>
    line
      .replace(/^\d\S+ \S+ \w+ |, turn \w+$/, "")
      .replaceAll(place.project, "PROJECT")
      .replace(/ +/g, " "),
  );
}

test("each turn has a heading, and each call what it changed", () => {
  const place = makeProject();
  const { edit, loss } = playTwoTurns(place);
  const story = storyOf(place);
  const [report] = story.splice(11, 1);
  assert.match(report, RegExp(`"\\.env", "notes/ideas\\.md".*guard undo ${loss}`));
  assert.deepEqual(story, [
    "-- claude in PROJECT, session test",
    "allowed claude project Write: PROJECT/src/util.js",
    " changed src/util.js",
    ` to go back to before this call: guard rewind ${edit}`,
    "allowed claude project Bash: ls",
    "-- claude in PROJECT, session test",
    "blocked claude project Bash: rm -rf notes [destructive-rm]",
    "allowed claude project Bash: ./tidy",
    " deleted .env, notes/ideas.md; created NOTES.md",
    ` to go back to before this call: guard rewind ${loss}`,
    "lost claude project Bash: ./tidy",
    "saved claude project Bash: rm draft.txt [delete-file]",
    " deleted draft.txt",
  ]);
});

test("the rewinds that it offers give the project as it was before each turn", () => {
  const place = makeProject();
  const { beforeFirst, beforeSecond } = playTwoTurns(place);
  const [first, second] = place.run("log").match(/(?<=guard rewind )\w+/g);
  place.run("rewind", second);
  assert.deepEqual(place.tree(), beforeSecond);
  place.run("rewind", first);
  assert.deepEqual(place.tree(), beforeFirst);
});

test("a call that was undone says so, and a filter keeps what a call changed", () => {
  const place = makeProject();
  const { saved } = playTwoTurns(place);
  assert.equal(storyOf(place, "--action", "saved")[2], " deleted draft.txt");
  place.run("undo", saved);
  assert.equal(storyOf(place, "--action", "saved")[2], " deleted draft.txt (undone)");
});

test("sessions that take turns each get their heading and their own changes", () => {
  const place = makeProject();
  for (const session of ["one", "two"]) {
    const agent = agentIn(place, { session });
    agent.prompt();
    agent.call(() => place.write(`${session}.txt`, session));
  }
  assert.match(
    place.run("log"),
    /session one.*created one\.txt\n.*session two.*created two\.txt\n/s,
  );
  assert.doesNotMatch(place.run("log", "--session", "two"), /one\.txt|session one/);
});

test("a long list of files is cut, and a file's name cannot drive the terminal", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => {
    place.write("a\x1b[2J.txt", "new");
    for (let index = 0; index < 29; index++) place.write(`many/${index}`, "new");
  });
  assert.match(storyOf(place)[2], /^ created a\\u001b\[2J\.txt, .* and 25 more$/);
});

test("--follow tells what a call changed once it has ended", async (t) => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write("first.txt", "new"), "./first");
  const follower = place.start(["log", "--follow"]);
  t.after(() => follower.kill());
  let output = "";
  follower.stdout.on("data", (chunk) => (output += chunk));
  const shows = (text) => eventually(() => output.includes(text), text);
  await shows("created first.txt");
  const call = place.begin("./second");
  await shows("./second");
  place.write("second.txt", "new");
  call.end();
  await shows("created second.txt");
  assert.equal(output.match(/created/g).length, 2);
});
