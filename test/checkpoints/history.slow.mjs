// Finding the way in a project's history: `undo --list`, `show`, `mark`, and the forms of WHEN.
import assert from "node:assert/strict";
import { test } from "node:test";
import { parseLines } from "../support/cases.mjs";
import { HOUR, makeProject, offeredId, withFaults } from "../support/checkpoints.mjs";

/** Three turns, each of which writes its name into draft.txt and into a file of its own. */
function threeTurns(hoursAgo = [0, 0, 0]) {
  const place = makeProject();
  const calls = ["first", "second", "third"].map((name, index) => {
    const options = withFaults(place, { clockShift: -hoursAgo[index] * HOUR });
    place.prompt(`Write the ${name} version\nand some more words`, options);
    const write = () => {
      for (const file of ["draft.txt", `${name}.txt`]) place.write(file, `${name}\n`);
    };
    return place.call(write, "./tool", options).id;
  });
  const turns = parseLines(place.run("undo", "--list", "--json")).reverse();
  return { place, calls, turns: turns.map(({ id }) => id) };
}

test("the list gives each turn with its prompt's first line, which the log does not keep", () => {
  const { place, calls, turns } = threeTurns();
  const text = place.run("undo", "--list");
  assert.match(
    text,
    new RegExp(`Turn ${turns[1]} .*"Write the second version"\n.*${calls[1]}.*second\\.txt`),
  );
  assert.deepEqual(place.copiesOf("some more words"), []);
  assert.ok(place.copiesOf("Write the second").every((file) => file.startsWith(place.store)));
  const [
    {
      text: prompt,
      calls: [{ changes }],
    },
  ] = parseLines(place.run("undo", "--list", "--json"));
  assert.equal(prompt, "Write the third version");
  assert.deepEqual(changes, [
    { name: "draft.txt", kind: "changed" },
    { name: "third.txt", kind: "created" },
  ]);
});

test("the list of a path gives its versions, and each id there gives one back", () => {
  const { place, calls } = threeTurns();
  place.write("draft.txt", "the user's\n");
  const versions = parseLines(place.run("undo", "--list", "--json", "draft.txt"));
  assert.deepEqual(
    versions.map(({ by }) => by),
    ["you", "./tool", "./tool", "./tool"],
  );
  assert.deepEqual(
    versions.slice(1).map(({ id }) => id),
    calls.toReversed(),
  );
  assert.doesNotMatch(place.run("undo", "--list", "draft.txt"), /first\.txt/);
  const texts = versions.map(({ id }) => {
    place.run("undo", id, "draft.txt");
    return place.read("draft.txt");
  });
  assert.deepEqual(texts, ["third\n", "second\n", "first\n", "KEEP-draft\n"]);
});

test("undo of a path goes one version further back each time", () => {
  const { place } = threeTurns();
  for (const expected of ["second\n", "first\n", "KEEP-draft\n"]) {
    place.run("undo", "draft.txt");
    assert.equal(place.read("draft.txt"), expected);
  }
  assert.match(place.attempt("undo", "draft.txt").text, /no earlier version/);
});

test("show gives what one call or turn changed, whatever came later", () => {
  const { place, calls, turns } = threeTurns();
  for (const id of [calls[1], turns[1]]) {
    const patch = place.run("show", id);
    assert.match(patch, /^-first\n\+second$/m);
    assert.doesNotMatch(patch, /third/);
    assert.doesNotMatch(place.run("show", id, "draft.txt"), /second\.txt/);
    assert.equal(place.run("show", id, "--before", "draft.txt"), "first\n");
    assert.equal(place.run("show", id, "--before", "README.md"), "# Project\n");
    assert.equal(parseLines(place.run("show", id, "--json")).length, 2);
  }
});

test("show gives no secret, not even under another name", () => {
  const place = makeProject();
  place.call(() => place.write("settings.txt", place.read(".env")));
  const { id } = place.call(() => place.remove(".env", "settings.txt"));
  for (const args of [
    [],
    ["--before", ".env"],
    ["--before", "settings.txt"],
    ["--before", ".git/config"],
  ])
    assert.doesNotMatch(place.attempt("show", id, ...args).text, /KEEP-env|\[core\]/);
});

test("rewind takes a turn, a mark, an age and a time", () => {
  const inTwoHoursAgo = new Date(Date.now() - 2 * HOUR).toISOString();
  for (const whenOf of [(turns) => turns[1], () => "2h", () => inTwoHoursAgo]) {
    const { place, turns } = threeTurns([3, 1, 0]);
    place.run("rewind", whenOf(turns));
    assert.equal(place.read("draft.txt"), "first\n");
    assert.deepEqual(["first.txt", "second.txt", "third.txt"].map(place.exists), [
      true,
      false,
      false,
    ]);
  }
  const { place } = threeTurns();
  place.run("mark", "good");
  const marked = place.tree();
  place.call(() => place.remove("notes"));
  place.prompt();
  place.call(() => place.write("draft.txt", "later"));
  assert.match(place.run("undo", "--list"), /Mark \w+ of .* good/);
  place.run("rewind", "good");
  assert.deepEqual(place.tree(), marked);
});

test("every id that guard prints works in every command that takes one", () => {
  const { place, calls, turns } = threeTurns();
  place.run("mark", "here");
  const blocked = place.begin("rm -rf notes").id;
  const restore = offeredId(place.run("undo", calls[2]));
  const mark = /Mark (\w+)/.exec(place.run("undo", "--list"))[1];
  for (const id of [calls[0], turns[0], blocked, restore, mark]) {
    for (const args of [["undo", "--dry-run"], ["rewind", "--dry-run"], ["diff"], ["show"]])
      place.run(...args, id);
  }
  assert.match(place.run("log", turns[0]), new RegExp(calls[0]));
});

test("a bad name for a mark, an unknown session and a time for undo are refused with their cause", () => {
  const { place } = threeTurns();
  const before = place.tree();
  const refusals = [
    [["mark", "2h"], /taken for a time/],
    [["mark", "a b"], /usage/],
    [["rewind", "--session", "nobody"], /no session nobody/],
    [["undo", "2h"], /guard rewind 2h/],
  ];
  for (const [args, cause] of refusals) {
    const { status, text } = place.attempt(...args);
    assert.deepEqual([status, cause.test(text)], [1, true], text);
  }
  assert.deepEqual(place.tree(), before);
});
