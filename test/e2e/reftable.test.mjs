// The stories of git's state again, with a recent git and repositories that keep their refs in a reftable.
import assert from "node:assert/strict";
import { mkdtempSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";

const git = fileURLToPath(new URL(".tools/git/bin/git", import.meta.url));
const bin = mkdtempSync(join(tmpdir(), "reftable-"));
const wrapper = `#!/bin/sh\nGIT_DEFAULT_REF_FORMAT=reftable exec '${git}' "$@"\n`;
writeFileSync(join(bin, "git"), wrapper, { mode: 0o755 });
process.env.PATH = `${bin}:${process.env.PATH}`;

const { makeProject } = await import("../support/checkpoints.mjs");

test("the project of these tests has a reftable", () => {
  assert.ok(makeProject().exists(".git/reftable/tables.list"));
});

await import("../checkpoints/git-state.slow.mjs");
await import("../hook/repositories.test.mjs");
