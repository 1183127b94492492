// Unknown is not absent: what guard could not see or copy is never removed, and never called saved.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import {
  agentIn,
  filesUnder,
  MB,
  makeProject,
  messagesOf,
  unprivileged,
  withFaults,
} from "../support/checkpoints.mjs";
import { eventually } from "../support/home.mjs";

const TROUBLES = {
  "git fails": { fail: { operation: "git", at: 1, lasts: true } },
  "git takes too long": { stall: { operation: "git", at: 1, lasts: true } },
};

for (const [trouble, faults] of Object.entries(TROUBLES)) {
  test(`an edit of a committed file is taken back exactly while ${trouble}`, () => {
    const place = makeProject();
    const before = place.tree();
    const options = withFaults(place, faults);
    place.prompt("Go on", options);
    place.call(() => place.write("README.md", "edited"), "./tool", options);
    assert.equal(place.guard(["rewind"], options).status, 0);
    assert.deepEqual(place.tree(), before);
  });
}

const BLINDINGS = {
  "runs out of time": { stall: { operation: "readdir", at: 1 } },
  "cannot list its folders": { fail: { operation: "readdir", at: 2, lasts: true } },
};

for (const [trouble, faults] of Object.entries(BLINDINGS)) {
  test(`no file counts as created when the checkpoint before a call ${trouble}`, () => {
    const place = makeProject();
    const { end } = place.begin("./tool", withFaults(place, faults));
    place.write("docs/guide.md", "edited");
    place.write("README.md", "edited");
    end({});
    const names = Object.keys(place.tree());
    place.attempt("rewind", "--all");
    assert.deepEqual(Object.keys(place.tree()), names);
  });
}

for (const gone of ["papers", "papers/draft.md"]) {
  test(`what comes back after ${gone} went unseen does not count as created`, () => {
    const place = makeProject();
    const blind = withFaults(place, { forbidden: place.path("papers") });
    place.write("papers/draft.md", "mine");
    place.prompt("Go on", blind);
    const { end } = place.begin("./tool", blind);
    place.remove(gone);
    end({});
    place.call(() => {
      place.write("papers/draft.md", "mine");
      place.write("new.txt", "the agent's");
    });
    assert.match(place.attempt("rewind").text, /left papers\/draft.md alone/);
    // Once a folder of unknown content has gone, any new file may hold that.
    assert.deepEqual(["papers/draft.md", "new.txt"].map(place.exists), [true, gone === "papers"]);
  });
}

test("a database stays with a log that may be the user's", () => {
  const place = makeProject();
  const blind = withFaults(place, { forbidden: place.path("db") });
  place.write("db/app.db", "SQLite format 3\0first");
  place.prompt("Go on", blind);
  place.begin("./tool", blind).end({});
  place.call(() => {
    place.write("db/app.db", "SQLite format 3\0second");
    place.write("db/app.db-wal", "second");
  });
  const after = place.tree();
  place.attempt("rewind");
  assert.deepEqual(place.tree(), after);
});

test("links and empty folders that were moved out of an excluded folder stay", async () => {
  const place = makeProject();
  place.configure({ exclude: ["vendor"] });
  fs.mkdirSync(place.path("vendor/lib/empty"), { recursive: true });
  fs.symlinkSync("../README.md", place.path("vendor/lib/link"));
  await sleep(100);
  place.call(() => {
    place.move("vendor/lib", "third-party");
    fs.symlinkSync("README.md", place.path("new-link"));
  });
  place.attempt("rewind");
  const names = ["third-party/empty", "third-party/link", "new-link"];
  assert.deepEqual(names.map(place.exists), [true, true, false]);
});

test("a file that changed unseen comes back with the age of its copy", () => {
  const place = makeProject();
  place.prompt();
  place.write("notes/ideas.md", "a later version");
  const blind = withFaults(place, { forbidden: place.path("notes") });
  const { id, end } = place.begin("./tool", blind);
  place.remove("notes/ideas.md");
  end({});
  assert.match(place.run("undo", id), /restored notes\/ideas.md as it was at /);
});

test("a file that is overwritten while its copy is compared keeps the earlier version", () => {
  const place = makeProject();
  const earlier = place.read("draft.txt");
  place.prompt();
  place.begin(
    "rm draft.txt",
    withFaults(place, { busy: { file: place.path("draft.txt"), times: 1 } }),
  );
  assert.notEqual(place.read("draft.txt"), earlier);
  place.run("undo", "draft.txt");
  assert.equal(place.read("draft.txt"), earlier);
});

test("a committed file that did not fit is worth no warning, and a restore names the git command", () => {
  const place = makeProject();
  place.configure({ maxFileMB: 1 });
  place.write("logo.psd", "p".repeat(2 * MB));
  place.commit("logo.psd");
  const { before, report } = place.call(() => place.remove("logo.psd"));
  assert.deepEqual([before.human, report.human], ["", ""]);
  const { status, text } = place.attempt("rewind");
  assert.equal(status, 1);
  const [, source] = /git restore (--source=\w+) \S+logo\.psd/.exec(text);
  place.git("restore", source, "logo.psd");
  assert.equal(place.read("logo.psd").length, 2 * MB);
});

test("committed files do not count against maxFiles", () => {
  const place = makeProject();
  place.configure({ maxFiles: 20 });
  for (let index = 0; index < 40; index++) place.write(`many/${index}.js`, `${index}`);
  place.commit("many");
  const before = place.tree();
  place.call(() => place.remove("many", "draft.txt", "data"));
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});

test("new source is copied before any number of tiny ignored files", () => {
  const place = makeProject();
  place.configure({ maxFiles: 200 });
  for (let index = 0; index < 600; index++) place.write(`data/rows/${index}`, `${index}`);
  place.write("src/feature.js", "a longer file of new source");
  place.call(() => place.remove("src/feature.js"));
  place.run("undo");
  assert.equal(place.read("src/feature.js"), "a longer file of new source");
});

test("source in an ignored folder that is named like build output comes back", () => {
  const place = makeProject();
  place.write(".git/info/exclude", "lib/\n");
  place.write("src/lib/parser.js", "mine");
  place.call(() => place.remove("src/lib"));
  place.run("undo");
  assert.equal(place.read("src/lib/parser.js"), "mine");
});

test("what a checkpoint has no time for is copied in the background", async () => {
  const place = makeProject();
  for (let index = 0; index < 2200; index++) place.write(`many/${index}.txt`, `file ${index}.`);
  const before = place.tree();
  place.prompt("Go on", withFaults(place, { stall: { operation: "rename", at: 9 } }));
  const isOver = () => !fs.readdirSync(place.store).includes("tidy.lock");
  await eventually(() => place.storeStatus().uncovered.length === 0 && isOver(), "the rest");
  assert.ok(fs.existsSync(join(place.store, "tidy.started")), "the hook must have left some over");
  place.remove("many");
  place.run("undo", "many");
  assert.deepEqual(place.tree(), before);
});

function emptyAll(files) {
  assert.ok(files.length > 0);
  for (const file of files) {
    fs.rmSync(file);
    fs.writeFileSync(file, "");
  }
}

test("a copy that a power cut has left empty is not offered, and is made again at a prompt", () => {
  const place = makeProject();
  place.prompt();
  emptyAll(["KEEP-draft", "KEEP-ideas"].flatMap(place.copiesOf));
  const { report } = place.call(() => place.remove("draft.txt"));
  assert.match(report.model, /no whole copy of "draft\.txt"/);
  assert.doesNotMatch(report.model, /guard undo/);
  place.prompt();
  place.call(() => place.remove("notes"));
  place.run("undo");
  assert.equal(place.read("notes/ideas.md"), "KEEP-ideas\n");
});

function projectWithEmptyPack() {
  const place = makeProject();
  place.git("gc", "-q");
  place.prompt();
  const isPack = (file) => fs.readFileSync(file, "latin1").startsWith("PACK");
  emptyAll(filesUnder(place.store).filter(isPack));
  return place;
}

test("a repository whose pack is empty in the store is not called restored", () => {
  const place = projectWithEmptyPack();
  const { report } = place.call(() => place.remove(".git"));
  assert.doesNotMatch(report.model, /brings it all back/);
  const { status, text } = place.attempt("undo");
  assert.equal(status, 1);
  assert.match(text, /only a part of the repository/);
  assert.doesNotMatch(text, /restored the repository/);
});

test("a branch is called saved only once its empty pack has been copied again", () => {
  const place = projectWithEmptyPack();
  const { action } = place.call(() => place.git("branch", "-D", "wip"), "git branch -D wip");
  assert.equal(action, "saved");
  place.git("reflog", "expire", "--expire-unreachable=now", "--all");
  place.git("gc", "-q", "--prune=now");
  place.run("undo");
  assert.equal(place.git("show", "wip:wip.js"), "KEEP-wip");
});

const DAMAGES = {
  "left empty": () => "",
  "cut off in the middle": (text) => text.slice(0, text.length >> 1),
  "full of holes": (text) => text.replace(/"nodes"/g, "\0\0\0\0\0\0\0"),
};

for (const [what, damage] of Object.entries(DAMAGES)) {
  test(`with its tree ${what} during a call, guard takes no old file for new`, () => {
    const place = makeProject();
    const { end } = place.begin();
    const [tree] = filesUnder(place.store).filter((file) => file.endsWith("tree.jsonl"));
    fs.writeFileSync(tree, damage(fs.readFileSync(tree, "utf8")));
    messagesOf(end());
    const before = place.tree();
    place.attempt("rewind", "--all");
    assert.deepEqual(place.tree(), before);
  });
}

test("one damaged line of a tree does not cost the only copy of a file that the others name", () => {
  const place = makeProject();
  const before = place.tree();
  place.call(() => {});
  place.remove("notes/ideas.md");
  const [tree] = filesUnder(place.store).filter((file) => file.endsWith("tree.jsonl"));
  fs.writeFileSync(tree, fs.readFileSync(tree, "utf8").replace('/src","nodes"', "\0\0"));
  place.run("tidy");
  place.run("undo", "notes/ideas.md");
  assert.deepEqual(place.tree(), before);
});

test("a restore removes no folder that is only named like its drafts", () => {
  const place = makeProject();
  for (const name of [".guard-restoring", ".guard-restoring-abcd1234"])
    place.write(`${name}/a`, "mine");
  const before = place.tree();
  place.run("undo", place.call(() => place.remove("draft.txt")).id);
  assert.deepEqual(place.tree(), before);
});

test("a folder that was moved into a new one of its own name leaves nothing behind", async () => {
  const place = makeProject();
  const before = place.tree();
  await sleep(100);
  place.call(() => {
    place.move("src", "spare");
    fs.mkdirSync(place.path("src"));
    place.move("spare", "src/inner");
  });
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});

test("a private folder comes back private, even if only a part of what it held does", () => {
  for (const args of [["undo"], ["undo", "keys/a.txt"]]) {
    const place = makeProject();
    place.write("keys/a.txt", "mine");
    fs.chmodSync(place.path("keys"), 0o700);
    place.prompt();
    const blind = args.length === 1 ? withFaults(place, { forbidden: place.path("keys") }) : {};
    const { id, end } = place.begin("./tool", blind);
    place.remove("keys");
    end({});
    place.attempt(args[0], args[1] ?? id);
    assert.deepEqual([place.read("keys/a.txt"), place.modeOf("keys")], ["mine", 0o700]);
  }
});

for (const [why, settings, destroy] of [
  ["was in an excluded folder", { exclude: ["raw"] }, (place) => place.remove("raw")],
  ["was too large", { maxFileMB: 0.01 }, (place) => place.remove("raw/run.csv")],
  ["was too large, and is emptied", { maxFileMB: 0.01 }, (place) => place.write("raw/run.csv", "")],
]) {
  test(`new files stay where they may be an archive of a lost one that ${why}`, () => {
    const place = makeProject();
    place.configure(settings);
    place.write("raw/run.csv", "the only run\n".repeat(5000));
    place.prompt();
    place.call(() => {
      place.write("backups/run.gz", "all that is left");
      place.write("draft.txt", "the agent's");
      place.move("notes/ideas.md", "ideas.md");
    });
    place.call(() => destroy(place));
    assert.match(place.attempt("rewind").text, /left backups\/run.gz alone, since it may hold/);
    assert.equal(place.read("backups/run.gz"), "all that is left");
    assert.deepEqual([place.read("draft.txt"), place.exists("ideas.md")], ["KEEP-draft\n", false]);
    place.run("rewind", "backups/run.gz");
    assert.equal(place.exists("backups/run.gz"), false);
  });
}

test("a new file goes although one that is too large to copy has grown", () => {
  const place = makeProject();
  place.configure({ maxFileMB: 0.01 });
  place.write("run.log", "line\n".repeat(5000));
  place.call(() => {
    place.write("run.log", "line\n".repeat(6000));
    place.write("new.txt", "the agent's");
  });
  place.attempt("rewind");
  assert.equal(place.exists("new.txt"), false);
});

test("a link comes back with its very target after the project has moved", () => {
  const place = makeProject();
  fs.symlinkSync(place.path("README.md"), place.path("link"));
  const { id } = place.call(() => place.remove("link"));
  place.move(".", "../elsewhere");
  assert.equal(place.guard(["undo", id], { cwd: place.path("../elsewhere") }).status, 0);
  assert.equal(fs.readlinkSync(place.path("../elsewhere/link")), place.path("README.md"));
});

test("what stands at a moved project's old path is not new to its history", () => {
  const place = makeProject();
  place.prompt();
  place.move(".", "../moved");
  place.write("README.md", "of a fresh clone");
  const cwd = place.path("../moved");
  const write = () => place.write("README.md", "the agent's");
  agentIn(place, { cwd }).call(write, `./tool ${place.path("README.md")}`);
  const { stdout } = place.guard(["undo", "--list", place.path("README.md")], { cwd });
  assert.doesNotMatch(stdout, /created/);
  assert.ok(place.copiesOf("of a fresh clone").length > 0);
});

test("a folder that was once too large to take in does not count as empty when it returns", async () => {
  const place = makeProject();
  for (let number = 0; number < 2100; number++)
    place.write(`../disk/photos/${number}.jpg`, "photo");
  fs.symlinkSync("../disk/photos", place.path("photos"));
  await sleep(50);
  place.prompt();
  place.remove("photos");
  place.move("../disk", "../unmounted");
  place.prompt();
  place.move("../unmounted", "../disk");
  const { id } = place.call(() => place.remove("../disk/photos/7.jpg"), "./tool ../disk/photos");
  place.run("undo", id);
  assert.equal(place.read("../disk/photos/7.jpg"), "photo");
});

test("a history outlasts a failure of any one read", () => {
  const place = makeProject();
  const { id } = place.call(() => place.remove("draft.txt"));
  for (const [operation, code, uses] of [
    ["readFile", "EIO", 25],
    ["stat", "EACCES", 40],
  ]) {
    for (let at = 1; at <= uses; at++) {
      place.prompt("Go on", withFaults(place, { fail: { operation, at, code } }));
    }
  }
  place.run("undo", id);
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a folder whose files could be named but not looked at does not come back as if whole", () => {
  const place = makeProject();
  const run = unprivileged(place);
  const agent = agentIn({ ...place, guard: (args, { input, cwd }) => run(args, { input, cwd }) });
  place.write("closed/file.txt", "mine");
  fs.chmodSync(place.path("closed"), 0o644);
  const { id } = agent.call(() => {
    fs.chmodSync(place.path("closed"), 0o755);
    place.remove("closed");
  });
  assert.match(place.attempt("undo", id).text, /did not know all that it held/);
});

test("a file that could be named but not looked at is not new once a call has opened its folder", () => {
  const place = makeProject();
  const run = unprivileged(place);
  const agent = agentIn({ ...place, guard: (args, { input, cwd }) => run(args, { input, cwd }) });
  fs.mkdirSync(place.path("closed"));
  agent.prompt();
  place.write("closed/file.txt", "mine");
  fs.chmodSync(place.path("closed"), 0o644);
  agent.call(() => fs.chmodSync(place.path("closed"), 0o755));
  place.attempt("rewind", "--all");
  assert.equal(place.read("closed/file.txt"), "mine");
});

test("a note beside a pack is copied, not linked, since people edit it", () => {
  const place = makeProject();
  const note = `.git/objects/pack/pack-${"a".repeat(40)}.keep`;
  place.write(note, "why it is kept");
  place.prompt();
  assert.equal(fs.statSync(place.path(note)).nlink, 1);
  assert.equal(place.copiesOf("why it is kept").length, 1);
});

test("a repository comes back though its objects were made unreadable before it went", () => {
  const place = makeProject();
  const run = unprivileged(place);
  const head = place.git("rev-parse", "HEAD");
  const { id } = place.call(() => {
    for (const file of filesUnder(place.path(".git/objects"))) fs.chmodSync(file, 0);
    place.remove(".git");
  });
  const { status, stderr } = run(["undo", id]);
  assert.equal(status, 0, stderr);
  assert.equal(place.git("rev-parse", "HEAD^{commit}"), head);
});

for (const size of [100, 2 * MB]) {
  test(`a file of ${size} bytes comes back though its twin among LFS's objects was overwritten`, () => {
    const place = makeProject();
    const content = "x".repeat(size);
    const object = place.write(`.git/lfs/objects/ab/cd/${"abcd".repeat(16)}`, content);
    place.prompt();
    place.write("model.bin", content);
    const { id } = place.call(() => {
      fs.writeFileSync(object, "y".repeat(size));
      place.remove("model.bin");
    });
    place.run("undo", id, "model.bin");
    assert.equal(place.read("model.bin"), content);
  });
}

test("a file that guard never saw is not new once a call has moved its project", () => {
  const place = makeProject();
  const moved = place.path("../moved");
  place.prompt();
  const unreadable = withFaults(place, { fail: { operation: "readdir", at: 1, lasts: true } });
  place.write("unseen.txt", "mine");
  const { id, end } = place.begin(`./tool --to ${moved}; touch ${moved}`, unreadable);
  place.move(".", moved);
  agentIn(place, { cwd: moved }).call(() => {});
  end({});
  place.guard(["rewind", id, "--all"], { cwd: moved });
  assert.equal(place.read("../moved/unseen.txt"), "mine");
});

/** The agent has made and deleted a file, and the user has put another there while guard could not look. */
function afterFileCameUnseen() {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write("notes/plan.md", "the agent's"));
  place.call(() => place.remove("notes/plan.md"));
  place.write("notes/plan.md", "mine");
  place.call(() => {}, "./tool", withFaults(place, { forbidden: place.path("notes") }));
  return place;
}

test("a rewind does not remove a file that came unseen to where the agent once had one", () => {
  const place = afterFileCameUnseen();
  place.call(() => place.write("notes/plan.md", "mine, and more"));
  place.attempt("rewind");
  assert.equal(place.read("notes/plan.md"), "mine");
});

test("such a file is not the agent's own work", () => {
  const place = afterFileCameUnseen();
  assert.match(place.call(() => place.remove("notes/plan.md")).report.model, /plan\.md/);
});

test("a folder that went while the one above it was not listed does not come back as if whole", () => {
  const place = makeProject();
  place.write("papers/old/one.md", "mine");
  place.prompt();
  place.write("papers/old/two.md", "mine");
  const { id, end } = place.begin("./tool", withFaults(place, { forbidden: place.path("papers") }));
  place.remove("papers/old");
  end({});
  assert.match(place.attempt("undo", id).text, /did not know all that it held/);
  assert.equal(place.read("papers/old/one.md"), "mine");
});
