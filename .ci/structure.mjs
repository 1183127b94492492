// Checks what keeps guard.ts auditable: its characters, its imports, its map, its names, and that each
// section uses only those above it. With --table it prints each section's lines and exports.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

const read = (name) => readFileSync(new URL(`../${name}`, import.meta.url), "utf8");
const source = read("guard.ts");

// No character can then hide from a reader.
assert.doesNotMatch(source, /[^\n -~]/, "guard.ts must be plain ASCII");

const modules = [...source.matchAll(/(?:require\(|import\(|\bfrom )"([^"]+)"/g)];
const foreign = modules.map(([, name]) => name).filter((name) => !name.startsWith("node:"));
assert.deepEqual(foreign, [], `guard.ts may import only node: modules, not ${foreign}`);
assert.equal(JSON.parse(read("package.json")).dependencies, undefined);

/** A section ends at the last closing brace that stands alone before the next one. */
function sectionsOf(text) {
  return text
    .split(/^(?=namespace \w+ \{$)/m)
    .slice(1)
    .map((part) => ({
      name: /\w+(?= \{)/.exec(part)[0],
      body: part.slice(0, part.lastIndexOf("\n}\n") + 2),
    }));
}

const sections = sectionsOf(source);
const names = sections.map(({ name }) => name);
const map = /^ \* {3}Ground.*?^ \*$/ms.exec(source)[0];
const mapped = map.replace(/^ \* {3}\w+/gm, "").match(/\w+/g);
assert.deepEqual(mapped, names, "the map at the top must list the sections in their order");

const codeOf = (body) => body.replace(/\/\*\*.*?\*\/|^ *\/\/[^\n]*/gms, "");
const exportsOf = (body) =>
  [...body.matchAll(/^ {2}export (?:async )?\w+\*? (\w+)/gm)].map(([, name]) => name);

for (const [index, { name, body }] of sections.entries()) {
  const isUsed = (later) => new RegExp(`(?<![\\w."])${later}\\.\\w|= ${later};`).test(codeOf(body));
  const below = names.slice(index + 1).filter(isUsed);
  assert.deepEqual(below, [], `${name} uses ${below}, which stands below it`);
}

// A word means one thing. Each adapter has these two, and an alias only shortens another's name.
const SHARED_NAMES = ["Adapter", "Options"];
const declarations = source.matchAll(
  /^ {2}(?:export )?(?:interface|class|type) (\w+)\b(?!.*\.\1;)/gm,
);
const types = [...declarations].map(([, name]) => name).filter((it) => !SHARED_NAMES.includes(it));
const repeated = types.filter((name, index) => types.indexOf(name) !== index);
assert.deepEqual(repeated, [], `two types have the name ${repeated}`);

// With the rule above, the core then uses nothing that follows it.
assert.match(map, /^ \* {3}Ground.*\n \* {3}Core /, "the core must come first, after the ground");

if (process.argv.includes("--table")) {
  for (const { name, body } of sections) {
    console.log(`${name} (${body.split("\n").length}): ${exportsOf(body).join(", ")}`);
  }
}
console.log(`guard.ts: ${sections.length} sections, each using only those above it`);
