// Changes that belong together go back together or not at all, whatever fails between them.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { filesUnder, makeProject, withFaults } from "../support/checkpoints.mjs";

const branchesOf = (place) => place.git("for-each-ref", "refs/heads");
const withoutGit = (place) => withFaults(place, { fail: { operation: "git", at: 1, lasts: true } });

for (const [from, to] of [
  ["feature", "feature/next"],
  ["topic/old", "topic"],
]) {
  test(`a rewind renames the branch ${to} back to ${from}`, () => {
    const place = makeProject();
    place.git("branch", "topic/old");
    const before = [branchesOf(place), place.git("symbolic-ref", "HEAD")];
    place.call(() => place.git("branch", "-m", from, to));
    place.run("rewind");
    assert.deepEqual([branchesOf(place), place.git("symbolic-ref", "HEAD")], before);
  });
}

test("a renamed branch stays if git refuses its old name", () => {
  const place = makeProject();
  place.git("branch", "old");
  place.call(() => place.git("branch", "-m", "old", "new"));
  const renamed = branchesOf(place);
  place.write(".git/refs/heads/old.lock", "");
  assert.equal(place.attempt("rewind").status, 1);
  assert.equal(branchesOf(place), renamed);
});

test("a renamed branch stays if the user has taken its old name", () => {
  const place = makeProject();
  place.git("branch", "old");
  place.call(() => place.git("branch", "-m", "old", "new"));
  place.git("branch", "old", place.git("commit-tree", "-m", "Mine", "HEAD^{tree}"));
  const later = branchesOf(place);
  place.attempt("rewind");
  assert.equal(branchesOf(place), later);
});

test("removing a symbolic branch leaves the branch that it names", () => {
  const place = makeProject();
  const before = branchesOf(place);
  place.call(() => place.git("symbolic-ref", "refs/heads/trunk", "refs/heads/feature"));
  place.run("rewind");
  assert.equal(branchesOf(place), before);
});

test("a stash that git could not tell of stays while the file that went into it does", () => {
  const place = makeProject();
  place.prompt();
  const { end } = place.begin();
  place.git("stash");
  end(withoutGit(place));
  place.write("src/app.js", "mine\n");
  const stashes = place.git("stash", "list");
  place.attempt("rewind");
  const isBack = place.read("src/app.js") !== "mine\n";
  assert.deepEqual([isBack, place.git("stash", "list")], [false, stashes]);
});

test("a database never stands beside the log of another moment, whichever rename fails", () => {
  for (let at = 1, isExact = false; !isExact; at++) {
    const place = makeProject();
    const write = (content) => {
      place.write("data/app.db", `SQLite format 3\0${content}`);
      place.write("data/app.db-wal", content);
    };
    write("first");
    place.call(() => write("second"));
    const { status } = place.guard(
      ["rewind"],
      withFaults(place, { fail: { operation: "rename", at } }),
    );
    const moment = place.read("data/app.db").split("\0")[1];
    const log = place.exists("data/app.db-wal") ? place.read("data/app.db-wal") : "first";
    assert.equal(log, moment, `rename ${at}`);
    isExact = status === 0 && moment === "first";
  }
});

test("a file that was moved over another, from where guard does not look, stays", async () => {
  const place = makeProject();
  place.write("../elsewhere/results.csv", "the only results\n");
  await sleep(100);
  place.prompt();
  place.call(() => place.move("../elsewhere/results.csv", "draft.txt"));
  assert.match(place.attempt("rewind").text, /moved here/);
  assert.equal(place.read("draft.txt"), "the only results\n");
});

test("the files of a moved folder that guard had not listed stay, though they have no sure age", async () => {
  const place = makeProject();
  place.configure({ exclude: ["raw"] });
  fs.linkSync(place.write("raw/run.csv", "the only run\n"), place.path("../second-name"));
  await sleep(100);
  place.prompt();
  place.call(() => place.move("raw", "moved"));
  place.attempt("rewind");
  assert.equal(place.read("moved/run.csv"), "the only run\n");
});

test("objects that a program has rewritten under their own names come back", () => {
  const place = makeProject();
  const { id } = place.call(() => {
    for (const file of filesUnder(place.path(".git/objects"))) {
      const { size } = fs.statSync(file);
      fs.writeFileSync(`${file}.new`, Buffer.alloc(size, "x"));
      fs.renameSync(`${file}.new`, file);
    }
  });
  place.run("undo", id);
  place.git("fsck", "--full");
});

/** The agent has moved draft.txt to final.txt, and the user has then made another draft.txt. */
function afterMoveAndNewDraft(more) {
  const place = makeProject();
  place.prompt();
  place.call(() => place.move("draft.txt", "final.txt"));
  place.write("draft.txt", "mine\n");
  place.call(() => more(place));
  place.attempt("rewind");
  return place;
}

test("a file that was moved and then rewritten stays while its old name is taken", () => {
  const place = afterMoveAndNewDraft((it) => rewrite(it, "final.txt"));
  assert.equal(place.read("final.txt"), "rewritten\n");
});

test("a moved file stays while its old name goes back only to the user's version", () => {
  const place = afterMoveAndNewDraft(({ write }) => write("draft.txt", "the agent's\n"));
  assert.deepEqual([place.read("draft.txt"), place.read("final.txt")], ["mine\n", "KEEP-draft\n"]);
});

test("a stash stays while a file that was moved over the stashed one does", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.git("stash"));
  place.call(() => place.move("draft.txt", "src/app.js"));
  place.write("draft.txt", "mine\n");
  const stashes = place.git("stash", "list");
  place.attempt("rewind");
  assert.equal(place.git("stash", "list"), stashes);
});

test("a branch that git could not read before a call does not count as created", () => {
  const place = makeProject();
  const commit = place.git("rev-parse", "HEAD");
  place.write(".git/refs/heads/mine", "unreadable\n");
  place.prompt();
  place.call(() => {
    place.write(".git/refs/heads/mine", `${commit}\n`);
    place.write("README.md", "edited");
  });
  place.run("rewind");
  assert.equal(place.git("rev-parse", "mine"), commit);
});

test("a file that was moved over another and edited is at one end, whichever rename fails", () => {
  for (let at = 1, status = 1; status !== 0; at++) {
    const place = makeProject();
    place.call(() => {
      place.move("draft.txt", "README.md");
      fs.appendFileSync(place.path("README.md"), "more\n");
    });
    ({ status } = place.guard(
      ["rewind"],
      withFaults(place, { fail: { operation: "rename", at } }),
    ));
    const ends = ["draft.txt", "README.md"].filter(place.exists).map(place.read);
    assert.match(ends.join(), /KEEP-draft/, `rename ${at}`);
  }
});

function rewrite({ write, move }, name) {
  write(`${name}.tmp`, "rewritten\n");
  move(`${name}.tmp`, name);
}

test("a file that was rewritten and then moved stays while its old name is taken", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => rewrite(place, "draft.txt"));
  place.call(() => place.move("draft.txt", "final.txt"));
  place.write("draft.txt", "mine\n");
  place.attempt("rewind");
  assert.equal(place.read("final.txt"), "rewritten\n");
});

async function projectBeside(name, content) {
  const place = makeProject();
  place.write("data/app.db-wal", "the log of the old one");
  place.write(`../elsewhere/${name}`, content);
  await sleep(100);
  place.prompt();
  return place;
}

test("a file that was moved in and then rewritten stays", async () => {
  const place = await projectBeside("ideas.txt", "the only ideas\n");
  place.call(() => place.move("../elsewhere/ideas.txt", "ideas.txt"));
  place.call(() => rewrite(place, "ideas.txt"));
  place.attempt("rewind");
  assert.equal(place.read("ideas.txt"), "rewritten\n");
});

test("a database that was moved in does not get the log of the one that it replaced", async () => {
  const place = await projectBeside("other.db", "SQLite format 3\0other");
  place.call(() => {
    place.move("../elsewhere/other.db", "data/app.db");
    place.remove("data/app.db-wal");
  });
  place.attempt("rewind");
  assert.deepEqual(fs.readdirSync(place.path("data")), ["app.db"]);
});

test("a branch that git could not tell of stays once the user is on it", () => {
  const place = makeProject();
  place.prompt();
  const { end } = place.begin();
  place.git("branch", "topic");
  place.write("new.txt", "new");
  end(withoutGit(place));
  place.git("switch", "-q", "topic");
  place.attempt("rewind");
  assert.match(branchesOf(place), /topic/);
});

test("a new repository stays whole while one of its files cannot go", (t) => {
  const place = makeProject();
  place.call(() => place.git("clone", "-q", ".", "copy"));
  const files = filesUnder(place.path("copy/.git"));
  const descriptor = fs.openSync(place.path("copy/.git/config"), "a");
  t.after(() => fs.closeSync(descriptor));
  assert.equal(place.attempt("rewind").status, 1);
  assert.deepEqual(filesUnder(place.path("copy/.git")), files);
});

/** Runs `work` while guard may not list a folder. */
function whileUnlisted(place, folder, work) {
  return work(withFaults(place, { forbidden: place.path(folder) }));
}

test("a database does not go back beside a log that came while guard could not look", () => {
  const place = makeProject();
  place.prompt();
  const { id, end } = whileUnlisted(place, "data", (faults) => place.begin("./tool", faults));
  place.write("data/app.db", "SQLite format 3\0second");
  place.write("data/app.db-wal", "second");
  end({});
  assert.match(place.attempt("undo", id, "data/app.db").text, /left data\/app\.db alone/);
  assert.equal(place.read("data/app.db"), "SQLite format 3\0second");
});

test("a tag that was made while guard could not look stays, though the agent packs the refs", () => {
  const place = makeProject();
  whileUnlisted(place, ".git/refs/tags", (faults) => place.prompt("First", faults));
  place.git("tag", "mine");
  place.prompt();
  place.call(() => {
    place.git("pack-refs", "--all");
    place.write("README.md", "edited");
  });
  place.run("rewind");
  assert.equal(place.git("tag"), "mine");
});

test("a branch does not go back without its index", () => {
  const place = makeProject();
  const index = fs.readFileSync(place.path(".git/index"));
  place.call(() => place.commit("src"));
  const head = place.git("rev-parse", "HEAD");
  for (const copy of place.copiesOf(index)) fs.rmSync(copy);
  place.attempt("rewind");
  assert.equal(place.git("rev-parse", "HEAD"), head);
});

test("a file that a process has open under another name stays", (t) => {
  for (const faults of [{}, { noProc: true }]) {
    const place = makeProject();
    place.call(() => place.write("new.txt", "new"));
    fs.linkSync(place.path("new.txt"), place.path("../other-name"));
    const descriptor = fs.openSync(place.path("../other-name"), "a");
    t.after(() => fs.closeSync(descriptor));
    const { stderr } = place.guard(["rewind"], withFaults(place, faults));
    assert.match(stderr, /new\.txt: .* has it open for writing/);
  }
});

test("a ledger that cannot be read does not set the count of days back", () => {
  const place = makeProject();
  place.prompt();
  const ledger = `${place.store}/ledger.json`;
  place.write(ledger, { ...JSON.parse(place.read(ledger)), day: 40, tidiedDay: 40 });
  const [journal] = filesUnder(place.store).filter((file) => file.endsWith("/journal.jsonl"));
  const earlier = place.read(journal);
  place.prompt("Go on", withFaults(place, { forbidden: ledger }));
  assert.doesNotMatch(place.read(journal).slice(earlier.length), /"day":0/);
});

test("a stash stays if it holds work in a folder that checkpoints leave out", () => {
  const place = makeProject();
  place.configure({ exclude: ["docs"] });
  place.write("docs/guide.md", "a day's work");
  place.call(() => place.git("stash"));
  const stashes = place.git("stash", "list");
  assert.match(place.attempt("rewind").text, /left stash alone/);
  assert.equal(place.git("stash", "list"), stashes);
});

test("a stash stays if it holds an edit that no checkpoint has seen", () => {
  const place = makeProject();
  place.call(() => {
    place.write("docs/guide.md", "saved while the call waited");
    place.git("stash");
  });
  const stashes = place.git("stash", "list");
  place.attempt("rewind");
  assert.equal(place.git("stash", "list"), stashes);
});

test("a branch that is named like git's drafts comes back with its repository", () => {
  const place = makeProject();
  place.git("branch", "tmp_backup");
  const before = branchesOf(place);
  place.run("undo", place.call(() => place.remove(".git")).id);
  assert.equal(branchesOf(place), before);
});

test("a stash that git could not tell of stays if checkpoints leave a folder out", () => {
  const place = makeProject();
  place.configure({ exclude: ["docs"] });
  place.write("docs/guide.md", "a day's work");
  place.prompt();
  const { end } = place.begin();
  place.git("stash");
  end(withoutGit(place));
  const stashes = place.git("stash", "list");
  place.attempt("rewind");
  assert.equal(place.git("stash", "list"), stashes);
});

test("a branch stays if it has the only commit of work in a folder that checkpoints leave out", () => {
  const place = makeProject();
  place.configure({ exclude: ["docs"] });
  place.git("branch", "other");
  place.write("docs/guide.md", "a day's work");
  place.call(() => {
    place.commit("docs");
    place.git("switch", "-q", "other");
  });
  place.attempt("rewind");
  assert.equal(place.git("show", "feature:docs/guide.md"), "a day's work");
});

test("a database does not go back beside a log that came back while guard could not look", () => {
  const place = makeProject();
  place.write("data/app.db-wal", "first");
  place.call(() => {
    place.write("data/app.db", "SQLite format 3\0second");
    place.remove("data/app.db-wal");
  });
  place.write("data/other", "so that the folder is listed again");
  whileUnlisted(place, "data", (faults) => place.prompt("Next", faults));
  place.write("data/app.db-wal", "third");
  place.attempt("rewind");
  assert.equal(place.read("data/app.db"), "SQLite format 3\0second");
});

test("a file that can no longer be read keeps its copy", async () => {
  const place = makeProject();
  await sleep(100);
  place.prompt();
  const { id, end } = place.begin(
    "rm draft.txt",
    withFaults(place, { forbidden: place.path("draft.txt") }),
  );
  place.remove("draft.txt");
  end({});
  place.run("undo", id);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a branch that git could not read does not count as created once it is packed", () => {
  const place = makeProject();
  const commit = place.git("rev-parse", "HEAD");
  place.write(".git/refs/heads/mine", "unreadable\n");
  place.call(() => {
    place.write(".git/refs/heads/mine", `${commit}\n`);
    place.git("pack-refs", "--all");
    place.write("README.md", "edited");
  });
  place.run("rewind");
  assert.equal(place.git("rev-parse", "mine"), commit);
});
