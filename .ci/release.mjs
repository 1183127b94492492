// Writes the files to host, so that `curl -fsSL BASE_URL/install.sh | sh` installs this build.
//
//   npm run release -- DIR BASE_URL
import { createHash } from "node:crypto";
import { mkdirSync, readFileSync, realpathSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";

const ROOT = fileURLToPath(new URL("..", import.meta.url));
const sha256 = (content) => createHash("sha256").update(content).digest("hex");

function fail(message) {
  console.error(message);
  process.exit(64);
}

/** install.sh with its empty settings filled in. */
function installer(settings) {
  let script = readFileSync(join(ROOT, "install.sh"), "utf8");
  for (const [name, value] of Object.entries(settings)) {
    if (!script.includes(`\n${name}=''\n`)) throw new Error(`install.sh has no line ${name}=''`);
    script = script.replace(`\n${name}=''\n`, () => `\n${name}='${value}'\n`);
  }
  return script;
}

const [given, url, ...extra] = process.argv.slice(2);
if (!url || extra.length) fail("usage: npm run release -- DIR BASE_URL");
if (!/^https?:\/\/[^\s'?#]+$/.test(url))
  fail("BASE_URL must be an http(s) URL, without a query, a space or a quote");
const base = url.replace(/\/+$/, "");

// npm runs scripts at the top of the checkout; INIT_CWD is where the user stood.
const folder = resolve(process.env.INIT_CWD ?? ".", given);
mkdirSync(folder, { recursive: true });
if (realpathSync(folder) === realpathSync(ROOT))
  fail("DIR must not be the checkout, whose install.sh it would replace");

const shipped = ["guard.js", "rules.json", "guard.ts", "LICENSE"];
const files = Object.fromEntries(shipped.map((name) => [name, readFileSync(join(ROOT, name))]));
files["install.sh"] = installer({
  BASE_URL: base,
  GUARD_SHA256: sha256(files["guard.js"]),
  RULES_SHA256: sha256(files["rules.json"]),
  SOURCE_SHA256: sha256(files["guard.ts"]),
});
files.SHA256SUMS = Object.entries(files)
  .map(([name, content]) => `${sha256(content)}  ${name}\n`)
  .join("");
for (const [name, content] of Object.entries(files)) writeFileSync(join(folder, name), content);

console.log(`Wrote ${Object.keys(files).join(", ")} to ${folder}`);
console.log(`Once they are hosted, install with: curl -fsSL ${base}/install.sh | sh`);
