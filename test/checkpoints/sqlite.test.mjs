// A SQLite database is one thing with its -wal and -journal: a mix of two moments would corrupt it.
import assert from "node:assert/strict";
import { test } from "node:test";
import { MB, makeProject } from "../support/checkpoints.mjs";

const database = (content) => `SQLite format 3\0${content}`;

function projectWithDatabase(sidecar) {
  const place = makeProject();
  place.write("data/app.db", database("first"));
  if (sidecar) place.write(`data/app.db${sidecar}`, "pages of the first");
  return place;
}

for (const sidecar of ["-wal", "-journal"]) {
  test(`restoring a database by name also restores its ${sidecar}`, () => {
    const place = projectWithDatabase(sidecar);
    const before = place.tree();
    place.call(() => place.remove("data"));
    place.run("undo", "data/app.db");
    assert.deepEqual(place.tree(), before);
  });

  test(`a database that comes back beside a folder takes its ${sidecar} along`, () => {
    const place = projectWithDatabase(sidecar);
    const { id } = place.call(() => {
      place.remove("data/app.db", `data/app.db${sidecar}`);
      place.write("data/app.db/new.txt", "the agent's");
    });
    place.write("data/app.db/mine.txt", "the user's");
    place.run("undo", id);
    const beside = Object.keys(place.tree()).find((name) => /app\.db\.restored-\w+$/.test(name));
    assert.equal(place.read(beside + sidecar), "pages of the first");
  });

  test(`a newer ${sidecar} is not left beside a restored database, and is not lost`, () => {
    const place = projectWithDatabase();
    const before = place.tree();
    place.call(() => {
      place.write("data/app.db", database("second"));
      place.write(`data/app.db${sidecar}`, "pages of the second");
    });
    place.run("undo");
    assert.deepEqual(place.tree(), before);
    assert.notDeepEqual(place.copiesOf("pages of the second"), []);
  });
}

test("a call that only added a -wal to a database is undone", () => {
  const place = projectWithDatabase();
  const before = place.tree();
  const { id } = place.call(() => place.write("data/app.db-wal", "every row deleted"));
  place.run("undo", id);
  assert.deepEqual(place.tree(), before);
});

test("a database is left alone as a whole if the user has since written to its -wal", () => {
  const place = projectWithDatabase("-wal");
  const { id } = place.call(() => {
    place.write("data/app.db", database("second"));
    place.write("data/app.db-wal", "pages of the second");
  });
  place.write("data/app.db-wal", "pages of the second, and the user's");
  const before = place.tree();
  assert.match(place.attempt("undo", id).text, /app\.db/);
  assert.deepEqual(place.tree(), before);
});

test("a database whose -wal is too large to copy is uncovered with it", () => {
  const place = projectWithDatabase();
  place.configure({ maxFileMB: 1 });
  place.write("data/app.db-wal", "w".repeat(2 * MB));
  place.call(() => {});
  assert.match(place.storeStatus().uncovered.join("\n"), /app\.db$/m);
});

test("a -wal that is deleted without being folded into its database is reported, and comes back", () => {
  const place = projectWithDatabase("-wal");
  const before = place.tree();
  assert.match(place.call(() => place.remove("data/app.db-wal")).report.model, /app\.db-wal/);
  place.run("undo");
  assert.deepEqual(place.tree(), before);
});
