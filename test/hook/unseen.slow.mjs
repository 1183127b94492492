// What guard cannot see is at risk, never safe.
import assert from "node:assert/strict";
import { chmodSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { makeProject, unprivileged } from "../support/checkpoints.mjs";
import { assertOutcomes, lines, tool } from "../support/outcomes.mjs";

describe("what the hook may not read", () => {
  function worldWithModes(t, modes) {
    const world = makeProject();
    for (const name of ["pgdata/base/1", "volumes/mysql/ibdata", "../srv/state/1", "tmp/db/1"])
      world.write(name, "mine");
    world.write(".git/info/exclude", "pgdata/\nvolumes/\ntmp/\n");
    for (const [name, mode] of Object.entries(modes)) {
      chmodSync(world.path(name), mode);
      t.after(() => chmodSync(world.path(name), 0o700));
    }
    return { ...world, guard: unprivileged(world) };
  }

  test("a folder that cannot be listed is not empty", (t) =>
    assertOutcomes(worldWithModes(t, { pgdata: 0, "volumes/mysql": 0, "../srv": 0 }), {
      blocked: lines`
        sudo rm -rf pgdata
        sudo rm -rf volumes
        sudo rm -rf ~/srv/state
        sudo rm pgdata/base/1
        sudo sh -c 'rm -rf pgdata/*'
        sudo find pgdata -type f -delete
        sudo find volumes -name 'ib*' -exec rm {} +
        sudo rsync -a --delete docs/ pgdata/
        sudo git clean -fdx volumes
        chmod -R u+rwx pgdata && rm -rf pgdata
        docker run --rm -v "$PWD/pgdata:/data" alpine rm -rf /data/base`,
      passes: ["sudo ls pgdata", "sudo du -sh volumes", "rm -rf dist", "npm test"],
    }));

  test("a folder that can be listed but not entered is not empty", (t) =>
    assertOutcomes(worldWithModes(t, { pgdata: 0o400 }), {
      blocked: ["sudo rm -rf pgdata", "sudo rm -rf pgdata/*"],
    }));

  test("a folder named like build output is not taken for it, if part of it cannot be read", (t) =>
    assertOutcomes(worldWithModes(t, { "tmp/db": 0 }), {
      blocked: ["sudo rm -rf tmp"],
      passes: ["rm -rf dist"],
    }));

  test("a folder that cannot be read may hold a protected file", (t) => {
    const world = worldWithModes(t, { "volumes/mysql": 0 });
    world.write("../.guard/rules.json", JSON.stringify({ paths: { protected: ["ibdata"] } }));
    return assertOutcomes(world, {
      blocked: ["sudo mv volumes elsewhere"],
      passes: ["rm -rf dist"],
    });
  });

  test("a file that cannot be copied is not called saved", (t) => {
    const world = worldWithModes(t, { "draft.txt": 0 });
    for (const command of ["sudo rm draft.txt", "echo new | sudo tee draft.txt"]) {
      const input = JSON.stringify(world.payload(command));
      const { status, stderr } = world.guard(["hook"], { input, env: world.env });
      assert.equal(status, 2, command);
      assert.match(stderr, /draft\.txt/);
    }
  });

  test("a secret file that cannot be read may hold a match", (t) =>
    assertOutcomes(worldWithModes(t, { ".env": 0 }), {
      asked: ["sudo cat .env", "sudo grep THEME .env"],
    }));
});

describe("a name that is not UTF-8", { skip: process.platform === "darwin" }, () => {
  const inLatin1 = (world, name) =>
    Buffer.concat([Buffer.from(`${world.project}/`), Buffer.from(name, "latin1")]);

  test("counts in a folder that otherwise holds only what is committed", () => {
    const world = makeProject();
    writeFileSync(inLatin1(world, "docs/r\xe9sum\xe9.txt"), "mine");
    mkdirSync(inLatin1(world, "scripts/\xfcbung"));
    writeFileSync(inLatin1(world, "scripts/\xfcbung/one.txt"), "mine");
    assertOutcomes(world, {
      blocked: lines`
        rm -rf docs
        rm -rf scripts
        git clean -fd docs
        find docs -type f -delete`,
      stoppedOrSaved: lines`
        find scripts -name '*.txt' -delete
        rm docs/*
        rm docs/r*.txt
        rm -rf scripts/*bung
        rm $'docs/r\xe9sum\xe9.txt'`,
    });
  });

  test("comes back under the same bytes", () => {
    const world = makeProject();
    const file = inLatin1(world, "docs/caf\xe9.txt");
    writeFileSync(file, "mine");
    world.call(() => rmSync(file), "rm docs/*.txt");
    world.run("undo");
    assert.equal(readFileSync(file, "utf8"), "mine");
  });

  test("is not mistaken for a committed name that decodes alike", () => {
    const world = makeProject();
    writeFileSync(inLatin1(world, "docs/caf\xe9.txt"), "same");
    world.git("add", "docs");
    world.git("commit", "-qm", "one of the two");
    writeFileSync(inLatin1(world, "docs/caf\xe8.txt"), "mine");
    assertOutcomes(world, { blocked: ["rm -rf docs"] });
  });
});

describe("a name that the index spells differently", () => {
  const RENAMES = {
    case: ["Manual", "manual"],
    "Unicode form": ["caf\u00e9", "cafe\u0301"],
  };
  for (const [difference, [inIndex, onDisk]] of Object.entries(RENAMES)) {
    test(`in ${difference}, is no proof that the file is committed`, () => {
      const world = makeProject();
      world.write(`${inIndex}/page.md`, "committed");
      world.git("add", inIndex);
      world.git("commit", "-qm", "a page");
      world.git("config", "core.ignorecase", "true");
      world.git("config", "core.precomposeunicode", "true");
      world.move(inIndex, onDisk);
      world.write(`${onDisk}/page.md`, "edited since");
      assertOutcomes(world, {
        blocked: [`rm -rf ${onDisk}`, `find ${onDisk} -type f -delete`],
        saved: [`rm ${onDisk}/page.md`, `echo new > ${onDisk}/page.md`],
      });
      world.call(() => world.remove(onDisk));
      world.run("undo");
      assert.equal(world.read(`${onDisk}/page.md`), "edited since");
    });
  }
});

describe("the user's folder among the temp files", () => {
  function worldWithExport() {
    const world = makeProject();
    const folder = join(world.env.TMPDIR, "export");
    world.write(join(folder, "interviews.txt"), "mine");
    world.prompt();
    return { world, folder };
  }

  test("is not the agent's because the same command looks at it", () => {
    const { world, folder } = worldWithExport();
    const looks = ["ls", "ls -la", "du -sh", "test -d", "find", "stat", "cd", "grep -r x", "echo"];
    assertOutcomes(world, { blocked: looks.map((look) => `${look} ${folder}; rm -rf ${folder}`) });
  });

  test("is not the agent's because an earlier call looked at it", () => {
    const { world, folder } = worldWithExport();
    world.call(() => {}, `ls ${folder} && wc -l ${folder}/interviews.txt`);
    world.call(() => {}, tool("Read", { file_path: join(folder, "interviews.txt") }));
    assert.equal(world.begin(`rm -rf ${folder}`).action, "blocked");
  });

  test("is saved before a command that also makes it", () => {
    const { world, folder } = worldWithExport();
    world.call(() => world.remove(folder), `rm -rf ${folder} && mkdir ${folder}`);
    world.run("undo");
    assert.equal(world.read(join(folder, "interviews.txt")), "mine");
  });

  test("leaves the agent free to delete one that it made", () => {
    const { world } = worldWithExport();
    const own = join(world.env.TMPDIR, "trial");
    world.call(() => world.write(join(own, "out.txt"), "made"), `mkdir ${own} && ./tool ${own}`);
    assert.equal(world.begin(`rm -rf ${own}`).reply.status, 0);
  });
});

describe("a folder that is only named like build output", () => {
  const FILES = {
    lib: "lib/parser.py",
    out: "out/weights.pt",
    tmp: "tmp/survey.sqlite",
    bin: "bin/deploy",
    build: "build/notes.md",
  };
  for (const [folder, file] of Object.entries(FILES)) {
    test(`${file} comes back after the ignored ${folder} is deleted`, () => {
      const world = makeProject();
      world.write(".git/info/exclude", `${folder}/\n`);
      world.write(file, "mine");
      const { id } = world.call(() => world.remove(folder), `rm -rf ${folder}`);
      world.run("undo", id);
      assert.equal(world.read(file), "mine");
    });
  }

  test("is the user's work if git does not ignore it, or ignores everything", () => {
    const world = makeProject();
    world.write("lib/parser.py", "mine");
    world.write("../bin/backup", "mine");
    world.write("../tmp/letter.txt", "mine");
    world.git("init", "-q", world.home);
    world.write("../.gitignore", "*\n!.bashrc\n");
    assertOutcomes(world, { blocked: ["rm -rf lib", "rm -rf ~/bin", "rm -rf ~/tmp"] });
    assertOutcomes(world, { blocked: ["rm -rf bin"] }, { cwd: world.home });
    world.write("../.gitignore", "/*\n!.bashrc\n");
    assertOutcomes(world, { blocked: ["rm -rf bin"] }, { cwd: world.home });
  });

  test("unmistakable build output is not copied", () => {
    const world = makeProject();
    world.write("node_modules/large/index.js", "a dependency");
    world.call(() => world.remove("node_modules"), "rm -rf node_modules");
    assert.ok(existsSync(world.store));
    assert.deepEqual(world.copiesOf("a dependency"), []);
  });
});
