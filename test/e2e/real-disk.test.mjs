// Checkpoints against the real thing: a full disk, git-crypt, git-lfs, an open SQLite database, a resident
// process that stalls or dies, and trees past guard's limits.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { createInterface } from "node:readline";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import {
  equip,
  MB,
  makeProject,
  messagesOf,
  offeredId,
  treeOf,
  withFaults,
} from "../support/checkpoints.mjs";
import { eventually, makeHome } from "../support/home.mjs";
import { beside, install, session, warmUp } from "../support/resident.mjs";

const KB = 1024;
const text = (kilobytes) => randomBytes((kilobytes * KB) / 2).toString("hex");

// ---- A full disk

/** The box mounts this disk of 8 MB. */
const SMALL = join(dirname(process.env.HOME), "small");
const FILLER = join(SMALL, "filler");

function onSmallDisk() {
  const { blocks, bsize } = fs.statfsSync(SMALL);
  assert.equal(blocks * bsize, 8 * MB, "this test fills a disk, and so runs only in the box");
  // An earlier case's tidying may still be writing there.
  while (/guard\.js tidy/.test(execFileSync("ps", ["-A", "-ww", "-o", "args="])))
    execFileSync("sleep", ["0.05"]);
  for (const name of fs.readdirSync(SMALL)) fs.rmSync(join(SMALL, name), { recursive: true });
  return makeHome({ within: SMALL });
}

function fillDisk(kilobytesLeft = 0) {
  assert.throws(() => fs.writeFileSync(FILLER, Buffer.alloc(9 * MB)), { code: "ENOSPC" });
  fs.truncateSync(FILLER, fs.statSync(FILLER).size - kilobytesLeft * KB);
}

const makeRoom = () => fs.rmSync(FILLER);

/** The project of one scratch home, with the store of another. */
function across({ project, write, read }, home) {
  const guard = (args, options) => home.guard(args, { cwd: project, ...options });
  return equip({ ...home, project, write, read, guard });
}

describe("a full disk", () => {
  for (const kilobytes of [0, 100]) {
    test(`an undo with ${kilobytes} KB left on the project's disk says so, loses nothing, and works later`, () => {
      const place = across(onSmallDisk(), makeHome());
      place.write("report.txt", text(600));
      place.write("notes/large.txt", text(600));
      place.write("notes/small.txt", "mine");
      const before = place.tree();
      const { id } = place.call(() => {
        place.write("report.txt", "the agent's");
        place.remove("notes");
      });
      fillDisk(kilobytes);

      const failed = place.attempt("undo", id);
      assert.notEqual(failed.status, 0, failed.text);
      assert.match(failed.text, /disk is full/);
      assert.equal(place.read("report.txt"), "the agent's");
      const { "report.txt": _, ...others } = place.tree();
      for (const name in others) assert.equal(others[name], before[name], `${name} is a stray`);

      makeRoom();
      place.run("undo", id);
      assert.deepEqual(place.tree(), before);
    });
  }

  test("an undo that finds the store's disk full overwrites nothing that it cannot keep", () => {
    const place = across(makeHome(), onSmallDisk());
    place.write("draft.txt", "old");
    const { id } = place.call(() => place.write("draft.txt", "new"), "echo new > draft.txt");
    place.write("draft.txt", text(300));
    const before = place.tree();
    fillDisk();
    const failed = place.attempt("undo", id, "draft.txt");
    assert.notEqual(failed.status, 0, failed.text);
    assert.match(failed.text, /disk is full/);
    assert.deepEqual(place.tree(), before);

    makeRoom();
    const done = place.run("undo", id, "draft.txt");
    assert.equal(place.read("draft.txt"), "old");
    place.run("undo", offeredId(done));
    assert.deepEqual(place.tree(), before);
  });

  /** From no room at all to enough, through each write that a checkpoint of one file makes. */
  const KILOBYTES_LEFT = [0, 4, 8, 12, 16, 24, 40, 2000];

  function withFullStore(kilobytes) {
    const place = across(makeHome(), onSmallDisk());
    place.prompt();
    place.write("draft.txt", text(8));
    fillDisk(kilobytes);
    return { place, before: place.tree() };
  }

  test("however little room the store has, a delete by name is blocked or can be undone", () => {
    const statuses = KILOBYTES_LEFT.map((kilobytes) => {
      const { place, before } = withFullStore(kilobytes);
      const { reply, end } = place.begin("rm draft.txt");
      if (reply.status === 2) {
        assert.match(reply.stderr, /could not save/);
        return reply.status;
      }
      messagesOf(reply);
      place.remove("draft.txt");
      messagesOf(end());
      makeRoom();
      const undone = place.attempt("undo", "draft.txt");
      assert.deepEqual(place.tree(), before, `with ${kilobytes} KB left: ${undone.text}`);
      return reply.status;
    });
    assert.deepEqual([statuses[0], statuses.at(-1)], [2, 0]);
  });

  test("however little room the store has, hooks answer, and an undo that they offer works", () => {
    const offers = KILOBYTES_LEFT.filter((kilobytes) => {
      const { place, before } = withFullStore(kilobytes);
      // guard is told of ample room, as when another program fills the disk just after it has asked.
      const options = withFaults(place, { freeBytes: 100_000 * MB });
      const { report } = place.call(() => place.remove("draft.txt"), "./tool", options);
      messagesOf(place.stop());
      if (!report.model.includes("guard undo")) return false;
      makeRoom();
      const undone = place.attempt("undo", offeredId(report.model));
      assert.deepEqual(place.tree(), before, `${kilobytes} KB: ${report.model}\n${undone.text}`);
      return true;
    });
    assert.ok(offers.includes(2000) && !offers.includes(0), `offered with ${offers} KB left`);
  });
});

// ---- git-crypt and git-lfs

const SECRET = "the plain text\n";

function projectWithGitCrypt() {
  const place = makeProject();
  place.git("crypt", "init");
  place.write(".gitattributes", "vault/* filter=git-crypt diff=git-crypt\n");
  for (const name of ["vault/one.txt", "vault/two.txt"]) place.write(name, SECRET);
  place.commit(".gitattributes", "vault");
  assert.match(place.git("cat-file", "blob", "HEAD:vault/one.txt"), /^\0GITCRYPT/);
  return place;
}

describe("git's filters", () => {
  test("files under git-crypt that were overwritten or deleted come back as plain text", () => {
    const place = projectWithGitCrypt();
    const state = () => [place.tree(), place.git("status", "--porcelain")];
    const before = state();
    place.prompt();
    place.call(() => place.write("vault/one.txt", "overwritten\n"));
    place.call(() => place.remove("vault/two.txt"));
    place.run("rewind");
    assert.deepEqual(["vault/one.txt", "vault/two.txt"].map(place.read), [SECRET, SECRET]);
    assert.deepEqual(state(), before);
  });

  test("a deleted .git comes back with its git-crypt key, and decrypts again", () => {
    const place = projectWithGitCrypt();
    const state = () => [treeOf(place.path(".git/git-crypt")), place.git("status", "--porcelain")];
    const before = state();
    const { report } = place.call(() => place.remove(".git"));
    place.run("undo", offeredId(report.model));
    assert.deepEqual(state(), before);
    assert.doesNotMatch(place.git("fsck", "--full"), /missing|broken/);
    place.remove("vault");
    place.git("checkout", "--", "vault");
    assert.equal(place.read("vault/one.txt"), SECRET);
  });

  test("a deleted .git comes back with its LFS objects, those of earlier commits too", () => {
    const place = makeProject();
    place.git("lfs", "install", "--local");
    place.git("lfs", "track", "*.psd");
    const versions = [text(2048), text(2048)];
    for (const version of versions) {
      place.write("logo.psd", version);
      place.commit(".gitattributes", "logo.psd");
    }
    assert.match(place.git("cat-file", "blob", "HEAD:logo.psd"), /^oid sha256:/m);
    const objects = treeOf(place.path(".git/lfs/objects"));
    const { report } = place.call(() => place.remove(".git"));
    place.run("undo", offeredId(report.model));
    assert.deepEqual(treeOf(place.path(".git/lfs/objects")), objects);
    assert.match(place.git("lfs", "fsck"), /OK/);
    place.git("checkout", "HEAD~1", "--", "logo.psd");
    assert.ok(place.read("logo.psd") === versions[0]);
  });
});

// ---- An open database

/** Runs each line of its input as SQL, and prints the first column of the result. */
const SQL_SERVER = `
import json, sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
for line in sys.stdin:
    print(json.dumps([row[0] for row in database.execute(line)]), flush=True)
database.close()
`;

function runSql(file, ...statements) {
  const output = execFileSync("python3", ["-c", SQL_SERVER, file], {
    input: statements.join("\n"),
  });
  return JSON.parse(output.toString().trim().split("\n").at(-1));
}

function startServer(t, file) {
  const child = spawn("python3", ["-c", SQL_SERVER, file], { stdio: ["pipe", "pipe", "inherit"] });
  t.after(() => child.kill());
  const lines = createInterface(child.stdout);
  return {
    pid: child.pid,
    run(statement) {
      child.stdin.write(`${statement}\n`);
      return once(lines, "line");
    },
    stop() {
      child.stdin.end();
      return once(child, "exit");
    },
  };
}

describe("a database that a server has open", () => {
  for (const [command, journal, noProc] of [
    ["undo", "wal", false],
    ["rewind", "delete", false],
    ["undo", "delete", true],
    ["rewind", "wal", true],
  ]) {
    const finder = noProc ? "lsof" : "/proc";
    test(`${command} finds the server by ${finder}, and works once it has stopped (journal mode ${journal})`, async (t) => {
      const place = makeProject();
      const file = place.path("data/shop.db");
      const rows = () => runSql(file, "select name from items order by rowid");
      runSql(
        file,
        `pragma journal_mode = ${journal}`,
        "create table items (name)",
        "insert into items values ('first')",
      );
      const server = startServer(t, file);
      await server.run("select name from items");
      place.prompt();
      const { id } = place.call(() => runSql(file, "update items set name = 'spoilt'"));

      for (const paths of [[], ["data/shop.db"]]) {
        const refused = place.guard([command, id, ...paths], withFaults(place, { noProc }));
        const said = refused.stdout + refused.stderr;
        assert.equal(refused.status, 1, said);
        assert.match(said, new RegExp(`shop\\.db.*process ${server.pid}\\b`));
      }
      await server.run("insert into items values ('later')");
      await server.stop();
      assert.deepEqual(rows(), ["spoilt", "later"]);

      // The server's row is a later change by someone else, so only naming the file replaces it.
      const unnamed = place.attempt(command, id);
      assert.deepEqual(rows(), ["spoilt", "later"], unnamed.text);
      const done = place.guard([command, id, "data/shop.db"], withFaults(place, { noProc }));
      assert.equal(done.status, 0, done.stdout + done.stderr);
      assert.deepEqual(rows(), ["first"]);
      const redone = place.run("undo", offeredId(done.stdout), "data/shop.db");
      assert.deepEqual(rows(), ["spoilt", "later"], done.stdout + redone);
    });
  }
});

// ---- A resident process that stalls or dies

/** Once the file `armed` exists, the resident process sends itself a signal just after one of its writes. */
const tripwire = ({ armed, tripped, signal, step }) => `
const fs = require("node:fs");
let writes = 0;
for (const name of ["writeSync", "writeFileSync", "appendFileSync", "renameSync"]) {
  const original = fs[name];
  fs[name] = (...args) => {
    const result = original(...args);
    if (fs.existsSync(${JSON.stringify(armed)}) && ++writes === ${step}) {
      fs.renameSync(${JSON.stringify(armed)}, ${JSON.stringify(tripped)});
      process.kill(process.pid, "${signal}");
    }
    return result;
  };
}
`;

/** Loses a file, and disturbs the hook after that call. Returns false if that hook has fewer writes than `step`. */
async function assertReportSurvives(t, signal, step) {
  const place = install(t, { home: makeProject() });
  const [armed, tripped] = ["armed", "tripped"].map((name) => beside(place, name));
  const preload = place.write(
    beside(place, "tripwire.cjs"),
    tripwire({ armed, tripped, signal, step }),
  );
  const serve = ["--require", preload, place.path("../.guard/bin/guard.js"), "serve"];
  const resident = spawn(process.execPath, serve, { env: place.env, stdio: "ignore" });
  await eventually(() => place.exists("../.guard/run/address"), "the resident process to start");
  assert.equal(await warmUp(place), resident.pid);
  const agent = session(place, "agent");
  await agent.prompt();
  await agent.run("./tool");
  place.remove("draft.txt");

  place.write(armed, "");
  const result = agent.result();
  await eventually(() => place.exists(tripped) || agent.replies.length === 3, "the hook");
  fs.rmSync(armed, { force: true });
  if (!place.exists(tripped)) return false;
  if (signal === "SIGSTOP") {
    await sleep(1500);
    resident.kill("SIGCONT");
  }
  const replies = [await result, await agent.run("./next")];
  const told = replies.map((reply) => messagesOf(reply).model).join("\n");
  await t.test(`at write ${step}`, () => {
    assert.match(told, /draft\.txt/);
    place.run("undo", offeredId(told));
    assert.equal(place.read("draft.txt"), "KEEP-draft\n");
  });
  return true;
}

describe("the hook after a loss", { concurrency: 2 }, () => {
  for (const [fault, signal] of [
    ["is killed", "SIGKILL"],
    ["stalls for 1.5 s", "SIGSTOP"],
  ]) {
    test(`the model is told, though the resident process ${fault} early or late in it`, async (t) => {
      let step = 1;
      while (await assertReportSurvives(t, signal, step)) step += 3;
      assert.ok(step > 4, "the resident process was hardly disturbed");
    });
  }
});

// ---- Trees past guard's limits

/** Ends the copying that guard goes on with in the background, and frees the memory. */
function discard({ home }) {
  for (const pid of fs.readdirSync("/proc").filter(Number)) {
    try {
      const variables = fs.readFileSync(`/proc/${pid}/environ`, "utf8").split("\0");
      if (variables.includes(`HOME=${home}`)) process.kill(Number(pid), "SIGKILL");
    } catch {
      // It has ended since it was listed.
    }
  }
  fs.rmSync(dirname(home), { recursive: true, maxRetries: 10 });
}

/** It lies in the box's own /tmp, which is in memory, since so many files take minutes on a busy disk. */
function projectWithTinyFiles(t, folder, count) {
  const place = makeProject({ within: "/tmp" });
  t.after(() => discard(place));
  for (let index = 0; index < count; index++) {
    const parent = place.path(`${folder}/${Math.floor(index / 1000)}`);
    if (index % 1000 === 0) fs.mkdirSync(parent, { recursive: true });
    fs.writeFileSync(`${parent}/${index}.txt`, `${index}`);
  }
  return place;
}

describe("a very large tree", () => {
  test("model weights behind 60,000 tiny files are kept from rm -rf, or come back", (t) => {
    const place = projectWithTinyFiles(t, "out", 61_000);
    place.write(".git/info/exclude", "out/\n");
    const weights = text(2048);
    place.write("out/zz/model.safetensors", weights);
    const { id, action, end } = place.begin("rm -rf out");
    t.diagnostic(`the call was ${action}`);
    if (action !== "blocked" && action !== "asked") {
      place.remove("out");
      messagesOf(end());
      place.attempt("undo", id);
    }
    assert.ok(place.read("out/zz/model.safetensors") === weights);
  });

  test("among 24,000 untracked files, rewind takes back the edit of a committed file", (t) => {
    const place = projectWithTinyFiles(t, "cases", 24_000);
    place.prompt();
    place.call(() => place.write("docs/guide.md", "edited"));
    const rewound = place.attempt("rewind");
    assert.equal(place.read("docs/guide.md"), "# Guide\n", rewound.text);
    assert.equal(rewound.status, 0, rewound.text);
    assert.equal(place.git("ls-files", "--others", "cases").split("\n").length, 24_000);
  });

  test("beside 50,000 tiny ignored files, new source that a program deletes comes back", (t) => {
    const place = projectWithTinyFiles(t, "data", 50_000);
    place.write("src/feature.js", "a longer file of new source");
    const { report } = place.call(() => place.remove("src/feature.js"));
    assert.match(report.model, /src\/feature\.js/);
    place.run("undo", offeredId(report.model));
    assert.equal(place.read("src/feature.js"), "a longer file of new source");
  });
});
