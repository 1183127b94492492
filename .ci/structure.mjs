// Checks what keeps guard.ts auditable: its size, its imports, and that each section uses only those above it.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const [MAX_LINES, MAX_COLUMNS, SECTIONS] = [5000, 120, 12];
const root = fileURLToPath(new URL("..", import.meta.url));
const source = readFileSync(join(root, "guard.ts"), "utf8");
const lines = source.trimEnd().split("\n");

assert.ok(
  lines.length <= MAX_LINES,
  `guard.ts has ${lines.length} lines; the ceiling is ${MAX_LINES}`,
);
const wide = lines.flatMap((line, index) => (line.length > MAX_COLUMNS ? index + 1 : []));
assert.deepEqual(wide, [], `these lines are wider than ${MAX_COLUMNS} columns: ${wide}`);
// No character can then hide from a reader, and V8 keeps the source at one byte each.
assert.doesNotMatch(source, /[^\n -~]/, "guard.ts must be plain ASCII");

const modules = [...source.matchAll(/(?:require\(|import\(|\bfrom )"([^"]+)"/g)].map(
  (match) => match[1],
);
const foreign = modules.filter((name) => !name.startsWith("node:"));
assert.deepEqual(foreign, [], `guard.ts may import only node: modules, not ${foreign}`);
assert.equal(JSON.parse(readFileSync(join(root, "package.json"), "utf8")).dependencies, undefined);

const banners = [...source.matchAll(/^\/\/ ==== (\d+)\. /gm)];
const inOrder = Array.from({ length: SECTIONS }, (_, index) => index + 1);
assert.deepEqual(
  banners.map((banner) => Number(banner[1])),
  inOrder,
);

// If the file, cut off after any section, still compiles, then no section uses a later one.
const scratch = mkdtempSync(join(tmpdir(), "guard-structure-"));
const files = banners.slice(1).map((banner, index) => {
  writeFileSync(join(scratch, `up-to-section-${index + 1}.ts`), source.slice(0, banner.index));
  return `up-to-section-${index + 1}.ts`;
});
const compilerOptions = {
  noEmit: true,
  noUnusedLocals: false,
  typeRoots: [join(root, "node_modules/@types")],
};
const project = { extends: join(root, "tsconfig.json"), compilerOptions, files };
writeFileSync(join(scratch, "tsconfig.json"), JSON.stringify(project));
const { status, stdout } = spawnSync(join(root, "node_modules/.bin/tsc"), ["-p", scratch], {
  encoding: "utf8",
});
rmSync(scratch, { recursive: true });
assert.equal(status, 0, `a section uses one below it:\n${stdout}`);

console.log(
  `guard.ts: ${lines.length} lines in ${SECTIONS} sections, each using only those above it`,
);
