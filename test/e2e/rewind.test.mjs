// Random changes by a program that guard cannot read, over several calls and turns, with the user's edits
// between them and guard killed at random points. `rewind` must give the exact earlier tree with the
// user's edits kept, and undoing it the later one. For a longer search:
//
//   SEED=1000 SESSIONS=500 node --test test/e2e/rewind.test.mjs
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { dirname } from "node:path";
import { test } from "node:test";
import { makePlainProject, makeProject, offeredId, withFaults } from "../support/checkpoints.mjs";
import { seeded } from "../support/home.mjs";

const FIRST_SEED = Number(process.env.SEED ?? 1);
const SESSIONS = Number(process.env.SESSIONS ?? 12);

const FOLDERS = ["src", "docs", "notes", "data", "new", "new/deep", "src/with space"];
const NAMES = ["app.js", "util.js", "guide.md", "ideas.md", "draft.txt", ".env", "README.md"];
/** By turns a file, a folder and a link. The user keeps out of it. */
const SHIFTER = "shifter";

/** The ways in which files change. Each returns what it did, for the story of a failure. */
function changesIn(place, random) {
  const anyName = () => random.pick([...FOLDERS, "."]).concat("/", random.pick(NAMES));
  const anyFile = () => {
    const files = Object.entries(place.tree()).filter(([, entry]) => /^\d/.test(entry));
    const names = files.map(([name]) => name).filter((name) => !/^(\.git|shifter)/.test(name));
    return random.pick(names);
  };
  const fresh = () => `content ${random.below(1e9)}`;
  const clear = (name) => fs.rmSync(place.path(name), { recursive: true, force: true });
  function makeRoom(name) {
    clear(name);
    fs.mkdirSync(dirname(place.path(name)), { recursive: true });
    return place.path(name);
  }
  const on = (pick, change) => () => {
    const name = pick();
    if (name) change(name);
    return name;
  };

  const byAnyone = {
    create: on(anyName, (name) => {
      fs.writeFileSync(makeRoom(name), fresh(), { mode: random.pick([0o644, 0o600, 0o755]) });
    }),
    append: on(anyFile, (name) => fs.appendFileSync(place.path(name), fresh())),
    delete: on(anyFile, clear),
  };
  const byProgram = {
    ...byAnyone,
    empty: on(anyFile, (name) => place.write(name, "")),
    chmod: on(anyFile, (name) => fs.chmodSync(place.path(name), place.modeOf(name) ^ 0o111)),
    link: on(anyName, (name) => fs.symlinkSync(random.pick(NAMES), makeRoom(name))),
    "overwrite keeping size and time": on(anyFile, (name) => {
      const { size, atime, mtime } = fs.statSync(place.path(name));
      fs.utimesSync(place.write(name, fresh().padEnd(size).slice(0, size)), atime, mtime);
    }),
    move: on(anyFile, (name) => {
      place.move(name, "../in-transit");
      place.move("../in-transit", makeRoom(anyName()));
    }),
    "delete folder": on(() => random.pick(FOLDERS), clear),
    "make empty folder": on(
      () => random.pick(FOLDERS),
      (name) => fs.mkdirSync(makeRoom(name)),
    ),
    shift: on(
      () => SHIFTER,
      (name) => {
        clear(name);
        const kind = random.pick(["file", "folder", "link"]);
        if (kind === "link") fs.symlinkSync("src", place.path(name));
        else place.write(kind === "file" ? name : `${name}/inside`, fresh());
      },
    ),
  };
  const oneOf = (changes) => () => {
    const kind = random.pick(Object.keys(changes));
    return `${kind} ${changes[kind]()}`;
  };
  return { byUser: oneOf(byAnyone), byProgram: oneOf(byProgram) };
}

/** Carries the user's change from one tree to the next into the tree that a rewind must give. */
function keepUsersChange(expected, before, after) {
  for (const name of Object.keys({ ...before, ...after })) {
    if (before[name] === after[name]) continue;
    if (after[name]) expected[name] = after[name];
    else delete expected[name];
  }
}

function withParentFolders(tree) {
  const whole = { ...tree };
  for (const name of Object.keys(tree)) {
    for (let folder = dirname(name); folder !== "."; folder = dirname(folder))
      whole[folder] = "folder";
  }
  return whole;
}

/** Plays an agent's session. Returns each call that ran, with the tree that rewinding to it must give. */
function playSession(place, random, story) {
  const { byUser, byProgram } = changesIn(place, random);
  const maybeDoomed = () =>
    random.below(4) === 0 ? withFaults(place, { killAt: 1 + random.below(12) }) : {};
  function survives(hook, { signal, status, stderr }) {
    story.push(signal ? `${hook}: killed` : hook);
    assert.ok(signal === "SIGKILL" || status === 0, stderr);
    return !signal;
  }
  const calls = [];
  // Until a checkpoint has followed a call, nobody can tell the user's edits from the call's.
  let isSettled = true;

  function userMayEdit() {
    if (!isSettled || random.below(2) === 0) return;
    const before = place.tree();
    story.push(`user: ${byUser()}`);
    for (const { expected } of calls) keepUsersChange(expected, before, place.tree());
  }

  function programRuns() {
    let call = place.begin("./tool", maybeDoomed());
    // A call whose hook dies is refused, and the agent tries again.
    if (!survives("before", call.reply)) call = place.begin();
    calls.push({ id: call.id, expected: place.tree() });
    for (let count = 1 + random.below(5); count > 0; count--)
      story.push(`${call.id}: ${byProgram()}`);
    isSettled = survives("after", call.end(maybeDoomed()));
  }

  for (let turns = 2 + random.below(2); turns > 0; turns--) {
    if (survives("prompt", place.prompt("Go on", maybeDoomed()))) isSettled = true;
    for (let count = 1 + random.below(3); count > 0; count--) {
      userMayEdit();
      programRuns();
    }
    userMayEdit();
  }
  return calls;
}

function checkRewind(place, random, story) {
  const { id, expected } = random.pick(playSession(place, random, story));
  const earlier = withParentFolders(expected);
  const later = place.tree();
  const rewound = place.attempt("rewind", id).text;
  story.push(`rewind ${id}\n${rewound}`);
  assert.deepEqual(place.tree(), earlier);
  if (/guard undo/.test(rewound)) story.push(place.run("undo", offeredId(rewound)));
  assert.deepEqual(place.tree(), later);

  const killAt = 1 + random.below(20);
  story.push(`rewind ${id}, to be killed at step ${killAt}`);
  place.guard(["rewind", id], withFaults(place, { killAt }));
  story.push(place.attempt("rewind", id).text);
  assert.deepEqual(place.tree(), earlier);
}

for (let seed = FIRST_SEED; seed < FIRST_SEED + SESSIONS; seed++) {
  test(`with seed ${seed}, rewind gives the earlier tree with the user's edits, and undo the later`, (t) => {
    const place = seed % 4 === 0 ? makePlainProject() : makeProject();
    const story = [];
    try {
      checkRewind(place, seeded(seed), story);
    } catch (error) {
      t.diagnostic(story.join("\n"));
      throw error;
    }
  });
}
