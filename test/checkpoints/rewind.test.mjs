// `guard rewind` takes back all that agents did to the working files, and keeps what the user did.
import assert from "node:assert/strict";
import { test } from "node:test";
import { makePlainProject, makeProject, offeredId } from "../support/checkpoints.mjs";

function refactor(place) {
  place.call(() => place.move("src", "source"));
  place.call(() => place.write("source/app.js", "refactored"));
  place.call(() => place.write("source/deep/new.js", "created"));
  place.call(() => place.remove("notes", "README.md", ".env"));
}

for (const [where, make] of [
  ["in a repository", makeProject],
  ["without git", makePlainProject],
]) {
  test(`rewind gives the tree at the prompt ${where}, and undoing it gives the later one`, () => {
    const place = make();
    const before = place.tree();
    place.prompt();
    refactor(place);
    const after = place.tree();
    const text = place.run("rewind");
    assert.deepEqual(place.tree(), before);
    for (const name of ["notes/ideas.md", "source/deep/new.js"])
      assert.ok(text.includes(name), text);
    place.run("undo", offeredId(text));
    assert.deepEqual(place.tree(), after);
  });
}

test("plain rewind goes to the last prompt that changed a file, and an id goes further", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write("draft.txt", "first call"));
  const afterFirstCall = place.tree();
  const { id } = place.call(() => place.write("draft.txt", "second call"));
  const afterFirstTurn = place.tree();
  place.prompt();
  place.call(() => place.remove("draft.txt", "notes"));
  place.prompt("What have you done?");
  place.call(() => {});
  place.run("rewind");
  assert.deepEqual(place.tree(), afterFirstTurn);
  place.run("rewind", id);
  assert.deepEqual(place.tree(), afterFirstCall);
});

test("rewind keeps what the user edited, created and deleted between calls", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write("feature/agent.js", "created"));
  place.write("draft.txt", "the user's");
  place.write("feature/user.js", "the user's");
  place.remove("notes");
  place.call(() => place.write("README.md", "edited"));
  place.run("rewind");
  assert.deepEqual(["draft.txt", "feature/user.js"].map(place.read), ["the user's", "the user's"]);
  assert.deepEqual(["feature/agent.js", "notes"].map(place.exists), [false, false]);
  assert.equal(place.read("README.md"), "# Project\n");
});

test("a file that the user edited between two of the agent's changes goes back to the user's version", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write("draft.txt", "the agent's first"));
  place.write("draft.txt", "the user's");
  place.call(() => place.write("draft.txt", "the agent's second"));
  place.run("rewind");
  assert.equal(place.read("draft.txt"), "the user's");
});

test("a file that the user has changed since is left alone, with a word, unless it is named", () => {
  const place = makeProject();
  place.prompt();
  const { id } = place.call(() => {
    for (const name of ["draft.txt", "new.txt", "README.md"]) place.write(name, "the agent's");
  });
  for (const name of ["draft.txt", "new.txt"]) place.write(name, "the user's");
  const { text } = place.attempt("rewind");
  for (const name of ["draft.txt", "new.txt"]) {
    assert.equal(place.read(name), "the user's");
    assert.ok(text.includes(name), text);
  }
  place.run("rewind", id, "draft.txt");
  assert.deepEqual(["draft.txt", "new.txt"].map(place.read), ["KEEP-draft\n", "the user's"]);
});

test("rewind with a path takes back only what lies under it", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => {
    for (const name of ["src/app.js", "src/new.js", "src.txt"]) place.write(name, "the agent's");
  });
  place.run("rewind", "src");
  assert.equal(place.read("src/app.js"), "KEEP-modified\n");
  assert.deepEqual(["src/new.js", "src.txt"].map(place.exists), [false, true]);
});

test("rewind --files takes back work that the agent committed, and moves no branch", () => {
  const place = makeProject();
  const before = place.tree();
  place.prompt();
  place.call(() => {
    place.write("README.md", "edited");
    place.write("new.js", "created");
    place.git("add", "-A");
    place.git("commit", "-qm", "by the agent");
  });
  const head = place.git("rev-parse", "HEAD");
  place.run("rewind", "--files");
  assert.deepEqual(place.tree(), before);
  assert.equal(place.git("rev-parse", "HEAD"), head);
});

test("rewind keeps a commit that the user made between calls", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write("draft.txt", "the agent's"));
  place.write("README.md", "the user's");
  place.git("commit", "-qam", "by the user");
  place.call(() => place.remove("src/app.js"));
  place.run("rewind");
  const contents = ["draft.txt", "README.md", "src/app.js"].map(place.read);
  assert.deepEqual(contents, ["KEEP-draft\n", "the user's", "KEEP-modified\n"]);
});

test("a file that the agent only stopped ignoring, or began to track, is not removed as its creation", () => {
  const place = makeProject();
  const before = place.tree();
  place.prompt();
  place.call(() => {
    place.write(".gitignore", "");
    place.git("add", "draft.txt");
  });
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
  assert.equal(place.read("dist/bundle.js"), "built\n");
});

test("--dry-run names what rewind would do, and does none of it", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.move("draft.txt", "final.txt"));
  const after = place.tree();
  const text = place.run("rewind", "--dry-run");
  assert.match(text, /draft\.txt/);
  assert.match(text, /final\.txt/);
  assert.deepEqual(place.tree(), after);
});

test("where agents have changed nothing, rewind says so and leaves the user's work", () => {
  const place = makeProject();
  place.prompt();
  place.call(() => {});
  place.write("draft.txt", "the user's");
  assert.match(place.attempt("rewind").text, /nothing/i);
  assert.equal(place.read("draft.txt"), "the user's");
});

const CHANGES_TO_GIT = {
  "deleted .git": (place) => place.remove(".git"),
  "started the history afresh": (place) => {
    place.remove(".git");
    place.git("init", "-q");
  },
  "stopped tracking everything": (place) => {
    place.git("rm", "-rq", "--cached", ".");
    place.git("commit", "-qm", "nothing");
  },
};

for (const [what, change] of Object.entries(CHANGES_TO_GIT)) {
  test(`after a call that ${what}, rewind does not take committed files for its creations`, () => {
    const place = makeProject();
    const before = place.tree();
    place.prompt();
    place.call(() => {
      change(place);
      place.write("README.md", "edited");
    });
    place.run("rewind");
    assert.deepEqual(place.tree(), before);
  });
}

test("rewind works across the agent's git init and first commit", () => {
  const place = makePlainProject();
  const before = place.tree();
  place.prompt();
  place.call(() => {
    place.git("init", "-q");
    place.git("add", "-A");
    place.git("commit", "-qm", "first");
  });
  place.call(() => place.remove("notes"));
  place.run("rewind");
  assert.deepEqual(place.tree(), before);
});

test("plain undo after a rewind does not bring back a version from the middle of the turn", () => {
  const place = makeProject();
  place.prompt();
  for (const version of ["middle", "last"]) place.call(() => place.write("draft.txt", version));
  place.run("rewind");
  place.attempt("undo");
  assert.notEqual(place.read("draft.txt"), "middle");
});
