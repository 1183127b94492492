// Calls that look harmful and are not.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { chmodSync, utimesSync } from "node:fs";
import { delimiter, dirname } from "node:path";
import { describe, test } from "node:test";
import { agentIn, makeProject } from "../support/checkpoints.mjs";
import { assertOutcomes, judge, lines, tool } from "../support/outcomes.mjs";
import { assertBlocked } from "../support/verdicts.mjs";

describe("scripts", () => {
  test("a package manager's own command does not run the script of that name", () => {
    const world = makeProject();
    const scripts = {
      test: "bun test --coverage",
      build: "bun build src/app.js --outdir dist",
      check: "bun run build && bun test",
      install: "npm install --prefix docs",
      wipe: "rm -rf notes",
    };
    world.write("package.json", { scripts });
    assertOutcomes(world, {
      passes: lines`
        bun test
        bun test src 2>&1 | tail
        bun build src/app.js
        bun run test
        bun run check
        npm run build
        npm install`,
      blocked: ["bun run wipe", "bun wipe"],
    });
  });

  test("a file is read in the language that runs it", () => {
    const world = makeProject();
    const FILES = {
      "report.py": 'rm = 1\nrf = 2\nnotes = 3\n"""\nrm -rf notes\n"""\nprint(rm -rf)\n',
      "with-uv": '#!/usr/bin/env -S uv run --script\n"""\nrm -rf notes\n"""\n',
      "with-bun": "#!/usr/bin/env bun\n/*\nrm -rf notes\n*/\n",
      "with-deno": "#!/usr/bin/env -S deno run -A\n/*\nrm -rf notes\n*/\n",
      "wipe.py": "import shutil\nshutil.rmtree('notes')\n",
      "wipe-with-bun": "#!/usr/bin/env bun\nfs.rmSync('notes', { recursive: true });\n",
    };
    for (const [name, text] of Object.entries(FILES)) chmodSync(world.write(name, text), 0o755);
    assertOutcomes(world, {
      passes: lines`
        uv run report.py
        uv run --with rich ./report.py
        ./with-uv
        ./with-bun
        ./with-deno`,
      stoppedOrSaved: ["uv run wipe.py", "./wipe-with-bun"],
    });
  });

  test("one that cannot be followed to the end runs under the checkpoint", () => {
    const world = makeProject();
    world.write("again.sh", '[ -n "$DONE" ] || DONE=1 sh again.sh\n');
    world.write("ping.sh", "./tool && sh pong.sh\n");
    world.write("pong.sh", "./tool && sh ping.sh\n");
    world.write("long.sh", "echo step\n".repeat(30_000));
    world.write("package.json", { scripts: { retry: "./tool || npm run retry" } });
    assertOutcomes(world, {
      passes: ["sh again.sh", "sh ping.sh", "sh long.sh", "npm run retry"],
      blocked: ["sh ping.sh; rm -rf notes"],
    });
    world.call(() => world.remove("draft.txt"), "sh ping.sh");
    world.run("undo");
    assert.equal(world.read("draft.txt"), "KEEP-draft\n");
  });
});

test("reading a secret file that does not exist passes", () =>
  assertOutcomes(makeProject(), {
    passes: lines`
      cat .env.local
      head -5 src/.env 2>/dev/null
      grep KEY docs/.env || echo none
      cat docs/.env*
      cd src && cat .env`,
    asked: ["cat .env.local .env", "cd src && cat ../.env"],
  }));

test("an unknown part of a path is harmless when the known tail matches nothing", () =>
  assertOutcomes(makeProject(), {
    passes: lines`
      rm -rf "./packages/$NAME/.turbo"
      rm -rf ./$PART/.reports
      rm -f "notes/$NAME.orig"
      for name in $(./tool); do rm -rf "src/$name/generated"; done`,
    stoppedOrSaved: ['rm -f "./$PART/ideas.md"', 'rm -f "notes/$NAME.md"', 'rm -rf "./$PART/data"'],
    blocked: ['rm -rf "$ROOT/Documents"'],
  }));

describe("the agent's own work", () => {
  function worldWithAgentsEdit() {
    const world = makeProject();
    world.git("commit", "-qam", "the user's edit");
    world.prompt();
    const edit = tool("Write", { file_path: world.path("src/util.js"), content: "the agent's" });
    world.call(() => world.write("src/util.js", "the agent's"), edit);
    return world;
  }
  const DISCARDS = ["git reset --hard", "git checkout .", "git restore src", "git checkout -f"];

  test("edits since the last prompt may be discarded, and are saved", () => {
    const world = worldWithAgentsEdit();
    assertOutcomes(world, { saved: DISCARDS });
    const { id } = world.call(() => world.git("reset", "--hard"), "git reset --hard");
    world.run("undo", id);
    assert.equal(world.read("src/util.js"), "the agent's");
  });

  test("they are still the agent's after the next prompt", () => {
    const world = worldWithAgentsEdit();
    world.prompt();
    assertOutcomes(world, { saved: DISCARDS });
  });

  test("an edit that the user makes between two calls is not the agent's", () => {
    const world = worldWithAgentsEdit();
    world.write("README.md", "the user's");
    assert.equal(world.begin("git reset --hard").action, "blocked");
  });

  test("an edit on top of the user's does not make the file the agent's", () => {
    const world = makeProject();
    world.prompt();
    world.call(() => world.write("src/app.js", "KEEP-modified\nand the agent's"));
    assert.equal(world.begin("git reset --hard").action, "blocked");
  });

  test("a SQLite database that only agents have written to may be emptied, and is saved", () => {
    const world = makeProject();
    const header = "SQLite format 3\0";
    world.write("users.db", `${header}the user's`);
    world.prompt();
    world.call(() => world.write("trial.db", `${header}the agent's`));
    const drop = "sqlite3 trial.db 'DROP TABLE runs'";
    assertOutcomes(world, {
      saved: [drop, "sqlite3 ./trial.db 'delete from runs'", "rm trial.db"],
      asked: ["sqlite3 users.db 'DROP TABLE runs'"],
    });
    const other = agentIn(world, { session: "other" });
    other.prompt();
    assert.equal(other.begin(drop).action, "saved");
    world.write("trial.db", `${header}the agent's, and now the user's`);
    assert.equal(other.begin(drop).action, "asked");
  });
});

describe("many things at once", () => {
  /** Judges a command with a `git` on the PATH that counts how often it is started. */
  function countingGit(world, command) {
    const real = execFileSync("sh", ["-c", "command -v git"], { encoding: "utf8" }).trim();
    const counter = world.write("../counter", "");
    const shim = world.write("../shim/git", `#!/bin/sh\necho >>'${counter}'\nexec ${real} "$@"\n`);
    chmodSync(shim, 0o755);
    const PATH = dirname(shim) + delimiter + world.env.PATH;
    const [{ action }] = judge(world, [command], { env: { PATH } });
    return { action, starts: world.read(counter).length };
  }
  const numbered = (count, prefix) => Array.from({ length: count }, (_, index) => prefix + index);

  test("moving 2,000 files takes a handful of git processes", () => {
    const world = makeProject();
    for (const name of numbered(2000, "photos/")) world.write(name, name);
    for (const command of ["mv photos/* docs/", "mv photos/* dist/"]) {
      const { action, starts } = countingGit(world, command);
      assert.match(action, /allowed|saved/);
      assert.ok(starts <= 20, `${command}: ${starts} processes`);
    }
  });

  test("deleting 500 branches takes a handful of git processes", () => {
    const world = makeProject();
    const names = numbered(500, "old-");
    const commit = world.git("rev-parse", "main");
    world.write(".git/packed-refs", names.map((name) => `${commit} refs/heads/${name}\n`).join(""));
    const { action, starts } = countingGit(world, `git branch -D ${names.join(" ")} wip`);
    assert.equal(action, "saved");
    assert.ok(starts > 0 && starts <= 20, `${starts} processes`);
  });
});

test("a file in Git LFS counts as edited only when its content has changed", () => {
  const world = makeProject();
  const content = "a large picture";
  const id = createHash("sha256").update(content).digest("hex");
  const version = "version https://git-lfs.github.com/spec/v1";
  world.write("art/logo.psd", `${version}\noid sha256:${id}\nsize ${content.length}\n`);
  world.write(".gitattributes", "*.psd filter=lfs diff=lfs merge=lfs -text\n");
  world.write(`.git/lfs/objects/${id.slice(0, 2)}/${id.slice(2, 4)}/${id}`, content);
  world.git("-c", "filter.lfs.process=", "-c", "filter.lfs.required=false", "add", "--all");
  world.git("commit", "-qm", "a picture");
  world.git("config", "filter.lfs.clean", "git-lfs clean -- %f");
  world.git("config", "filter.lfs.required", "true");

  utimesSync(world.write("art/logo.psd", content), 1, 1);
  assertOutcomes(world, { passes: ["rm -rf art", "git reset --hard"] });
  world.write("art/logo.psd", content.toUpperCase());
  assertOutcomes(world, { blocked: ["rm -rf art", "git reset --hard"] });
});

describe("the advice in a block", () => {
  /** The first git command that the block suggests. */
  function adviceFor(world, command) {
    const reply = world.hook(command);
    assertBlocked(reply, /^Instead: .*`git /m);
    return /^Instead: .*?`(git [^`]+)`/m.exec(reply.stderr)[1];
  }

  test("to stash first leads past the block", () => {
    for (const command of ["git clean -fd", "git reset --hard"]) {
      const world = makeProject();
      const advice = adviceFor(world, command);
      assert.match(advice, /^git stash[-\w ]*$/);
      assertOutcomes(world, { passes: [advice] });
      world.git(...advice.split(" ").slice(1));
      assertOutcomes(world, { passes: [command] });
    }
  });

  test("for ignored files is not a stash that would leave them behind", () => {
    const world = makeProject();
    for (const command of ["git clean -fdx", "git clean -fdX"]) {
      const advice = adviceFor(world, command);
      assert.doesNotMatch(advice, /stash -u/);
      assertOutcomes(world, { passes: [advice] });
    }
  });
});
