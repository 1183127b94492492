// guard holds its own bytes: what comes back is what was on the disk, not what git would check out.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { MB, makeProject } from "../support/checkpoints.mjs";

/** Each commits a file that git would not give back as it is. */
const COMMITTED = {
  "under a filter that strips lines": (place) => {
    place.git("config", "filter.strip.clean", "grep -v ^out:");
    place.write(".git/info/attributes", "odd/* filter=strip\n");
    place.write("odd/file", "code: train()\nout: a day of computing\n");
  },
  "under a filter that encrypts": (place) => {
    for (const way of ["clean", "smudge"]) place.git("config", `filter.x.${way}`, "tr a-z n-za-m");
    place.write(".git/info/attributes", "odd/* filter=x\n");
    place.write("odd/file", "a plain password\n");
  },
  "with CRLF": (place) => {
    place.git("config", "core.autocrlf", "input");
    place.write("odd/file", "one\r\ntwo\r\n");
  },
  "with mode 0600": (place) => fs.chmodSync(place.write("odd/file", "private\n"), 0o600),
};

const HARMS = {
  overwritten: (place) => {
    place.remove("odd/file");
    place.write("odd/file", "other\n");
  },
  deleted: (place) => place.remove("odd"),
};

function projectWith(prepare) {
  const place = makeProject();
  prepare(place);
  // Git reads again a file that is as new as its index.
  fs.utimesSync(place.path("odd/file"), 1e9, 1e9);
  place.commit("odd");
  return place;
}

for (const [how, prepare] of Object.entries(COMMITTED)) {
  for (const [harm, change] of Object.entries(HARMS)) {
    test(`a file that is committed ${how} comes back exactly once ${harm}`, () => {
      const place = projectWith(prepare);
      const before = place.tree();
      place.call(() => change(place));
      place.run("rewind");
      assert.deepEqual(place.tree(), before);
    });
  }

  test(`the verdict does not take a file that is committed ${how} for held by git`, () => {
    const place = projectWith(prepare);
    for (const command of ["rm odd/file", "rm -r odd"])
      assert.match(place.run("check", command), /^saved.*odd\/file/s, command);
  });
}

test("the loss of lines that a filter strips is reported, and that of line ends is not", () => {
  const reportOn = (how) => {
    const place = projectWith(COMMITTED[how]);
    return place.call(() => place.remove("odd")).report.model;
  };
  assert.match(reportOn("under a filter that strips lines"), /odd\/file/);
  assert.equal(reportOn("with CRLF"), "");
});

test("no filter runs, even where git fails to name the filters", () => {
  const place = makeProject();
  place.git("config", "filter.marking.clean", `touch ${place.path("../ran")}; cat`);
  place.write(".git/info/attributes", "* filter=marking\n");
  fs.utimesSync(place.path("README.md"), 0, 0);
  const stub = '#!/bin/sh\ncase "$*" in *" config "*) exit 128;; esac\nPATH=$REST exec git "$@"\n';
  fs.chmodSync(place.write("../stubs/git", stub.replace("$REST", place.env.PATH)), 0o755);
  const env = { ...place.env, PATH: `${place.path("../stubs")}:${place.env.PATH}` };
  assert.equal(place.begin("git reset --hard", { env }).action, "blocked");
  assert.equal(place.exists("../ran"), false);
});

test("a profile that a script replaced by a link into the project comes back, and the target stays", () => {
  const place = makeProject();
  place.write("dot/bashrc", "# the project's\n");
  place.commit("dot");
  const before = place.tree();
  place.prompt();
  place.call(() => {
    place.remove("../.bashrc");
    fs.symlinkSync(place.path("dot/bashrc"), place.path("../.bashrc"));
  });
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
  assert.ok(fs.lstatSync(place.path("../.bashrc")).isFile());
  assert.equal(place.read("../.bashrc"), "# KEEP-bashrc\n");
});

const inodeOf = (place, name) => fs.statSync(place.path(name)).ino;

const HARD_LINK_HARMS = {
  "written to": (place) => place.write("draft.txt", "edited"),
  "deleted under one name": (place) => place.remove("draft.txt"),
  "deleted under both": (place) => place.remove("draft.txt", "notes/linked.txt"),
  "replaced under one name": (place) => {
    place.remove("draft.txt");
    place.write("draft.txt", "another file");
  },
};

for (const [harm, change] of Object.entries(HARD_LINK_HARMS)) {
  test(`a hard link is whole again after its file was ${harm}`, () => {
    const place = makeProject();
    fs.linkSync(place.path("draft.txt"), place.path("notes/linked.txt"));
    const before = place.tree();
    place.call(() => change(place));
    place.run("rewind");
    assert.deepEqual(place.tree(), before);
    assert.equal(inodeOf(place, "draft.txt"), inodeOf(place, "notes/linked.txt"));
  });
}

test("what root restores belongs to its owner again", { skip: process.getuid() !== 0 }, () => {
  const place = makeProject();
  const names = ["draft.txt", "notes", "notes/ideas.md"];
  for (const name of names) fs.chownSync(place.path(name), 1234, 5678);
  place.call(() => {
    place.write("draft.txt", "edited");
    place.remove("notes");
  });
  place.run("rewind");
  const ownerOf = ({ uid, gid }) => `${uid}:${gid}`;
  for (const name of names) assert.equal(ownerOf(fs.statSync(place.path(name))), "1234:5678");
});

test("a restore does not write through a hard link that the call made", () => {
  const place = makeProject();
  place.call(() => {
    place.remove("draft.txt");
    fs.linkSync(place.path("../Documents/thesis.md"), place.path("draft.txt"));
  });
  place.run("rewind");
  const texts = ["draft.txt", "../Documents/thesis.md"].map(place.read);
  assert.deepEqual(texts, ["KEEP-draft\n", "KEEP-thesis\n"]);
});

test("a rewind writes nothing outside a sparse checkout", () => {
  const place = makeProject();
  place.git("stash", "-q");
  place.git("checkout", "-qb", "more");
  place.write("docs/guide.md", "changed there");
  place.write("src/util.js", "changed there");
  place.commit("docs", "src");
  place.git("checkout", "-q", "feature");
  place.git("sparse-checkout", "set", "src");
  const before = [place.tree(), place.git("status", "--short")];
  place.call(() => place.git("merge", "-q", "more"));
  place.run("rewind");
  assert.deepEqual([place.tree(), place.git("status", "--short")], before);
  assert.equal(place.exists("docs"), false);
});

test("a large file that changes all the time is copied now and then, and a restore says how old its copy is", () => {
  const place = makeProject();
  const write = (version) => place.write("data/big.db", `version ${version}:`.padEnd(8 * MB));
  const versions = [1, 2, 3, 4, 5, 6];
  const copied = () => versions.filter((it) => place.copiesOf(`version ${it}:`).length > 0);
  write(0);
  place.prompt();
  for (const version of versions.slice(0, 4)) place.call(() => write(version));
  assert.deepEqual(copied(), [1, 2]);
  place.call(() => write(5), "./migrate data/big.db");
  place.prompt();
  assert.deepEqual(copied(), [1, 2, 4, 5], "before a call that names it, and at a prompt");

  place.call(() => write(6));
  const { report } = place.call(() => place.remove("data/big.db"));
  assert.match(report.model, /only an older copy of "data\/big\.db"/);
  assert.match(place.run("undo"), /big\.db as it was at \d{4}-/);
  assert.match(place.read("data/big.db"), /^version 5:/);
});

test("a second worktree adds next to nothing to the store", () => {
  const place = makeProject();
  place.write("assets/video.mov", "v".repeat(3 * MB));
  place.commit("assets");
  place.prompt();
  const before = place.storeStatus().bytes;
  place.git("worktree", "add", "-q", "../second");
  place.send("UserPromptSubmit", { cwd: place.path("../second"), session_id: "second" });
  assert.ok(place.storeStatus().bytes - before < MB / 4);
});

test("a write into git's objects is blocked, since it would spoil their linked copies", () => {
  const place = makeProject();
  const verdictOn = (command) => place.attempt("check", command).text;
  for (const command of [
    "shred -f .git/objects/*/*",
    "find . -type f -exec shred -fu {} +",
    "find .git -type f | xargs truncate -s0",
    "for f in .git/objects/*/*; do : > $f; done",
  ])
    assert.match(verdictOn(command), /^blocked.*overwrite-git-objects/, command);
  for (const command of [
    "shred -u .env",
    "find . -name '*.log' -exec truncate -s0 {} +",
    "find . -type f -exec sed -i s/a/b/ {} +",
    "rm -f .git/objects/*/*",
  ])
    assert.doesNotMatch(verdictOn(command), /overwrite-git-objects/, command);
});

test("a database's log that was moved stays there, if only an older database could come back", () => {
  const place = makeProject();
  const write = (version) => {
    place.write("data/big.db", `version ${version}:`.padEnd(8 * MB));
    if (version === 4) place.write("data/big.db-wal", "the latest pages");
  };
  write(0);
  place.prompt();
  for (const version of [1, 2, 3, 4]) place.call(() => write(version));
  const { id } = place.call(() => {
    place.move("data/big.db-wal", "wal.bak");
    place.remove("data/big.db");
  });
  assert.match(place.attempt("undo", id).text, /newer than guard's copy of its database/);
  assert.equal(place.read("wal.bak"), "the latest pages");
});
