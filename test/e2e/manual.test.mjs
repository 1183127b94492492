// Runs the manual's commands as they are written, compares what they print with the pages, and
// follows every relative link.
//
// In a `console` block, a line that starts with "$ " is a command, and the lines after it are its
// output. A block whose language is followed by a path is written to that file. With PAGES_TO set
// to a folder, each page is written there with the output of this run.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { ROOT } from "../support/home.mjs";

const BLOCK = /^```(\w*) ?(.*)\n([\s\S]*?)^```$/gm;
const SHOWN_HOME = "/home/dev";
const END_OF_OUTPUT = "-- end of output --";
const DOCS = fs.readdirSync(join(ROOT, "docs")).filter((name) => name.endsWith(".md"));
const PAGES = ["README.md", "CHANGELOG.md", ...DOCS.map((name) => `docs/${name}`)];

const read = (page) => fs.readFileSync(join(ROOT, page), "utf8");

/** The places where guard prints the id of a call or a turn. */
const ID =
  /(?<=guard (?:undo|rewind|allow) |\d\d:\d\d:\d\d |, turn |Turn |"id":")[a-z\d]{8}\b|^[a-z\d]{8}(?= {2}in )/gm;

/** A text without what differs from run to run. */
function steady(text) {
  return text
    .replace(ID, "ID")
    .replace(/\d{4}-\d\d-\d\d[ T]|\d\d:\d\d:\d\d/g, "TIME")
    .replace(/pid \d+|\d+ shipped|[\d.]+ MB of|\b[\da-f]{12}\b/g, "NUMBER");
}

/** A home with Claude Code's folder and a built checkout. The box has no network, so npm is idle. */
function makeHome() {
  const home = fs.realpathSync(fs.mkdtempSync(join(tmpdir(), "manual-")));
  for (const folder of [".claude", "guard", "stubs"]) fs.mkdirSync(join(home, folder));
  for (const name of ["install.sh", "guard.js", "guard.ts", "rules.json", "package.json"]) {
    fs.copyFileSync(join(ROOT, name), join(home, "guard", name));
  }
  fs.writeFileSync(join(home, "stubs/npm"), "#!/bin/sh\n", { mode: 0o755 });
  fs.writeFileSync(join(home, ".gitconfig"), "[user]\nname = dev\nemail = dev@example.com\n");
  return home;
}

/** One shell that a reader types into. */
class Terminal {
  /** The ids of this run, by those that the page shows. */
  ids = new Map();
  home = makeHome();

  constructor() {
    const { home } = this;
    const PATH = `${home}/.local/bin:${home}/stubs:${process.env.PATH}`;
    const env = { ...process.env, HOME: home, PATH };
    this.shell = spawn("bash", { cwd: join(home, "guard"), env });
    this.lines = createInterface({ input: this.shell.stdout })[Symbol.asyncIterator]();
  }

  async run(command) {
    const typed = command.replace(/\b[a-z\d]{8}\b/g, (word) => this.ids.get(word) ?? word);
    const ending = `code=$?; echo '${END_OF_OUTPUT}'; (exit $code)`;
    this.shell.stdin.write(`{ ${typed}\n} </dev/null 2>&1; ${ending}\n`);
    let output = "";
    for (;;) {
      const { value, done } = await this.lines.next();
      assert.ok(!done, `the shell ended at: ${command}`);
      if (value === END_OF_OUTPUT) return output.replaceAll(this.home, SHOWN_HOME);
      output += `${value}\n`;
    }
  }

  /** Returns the real output, with the ids that the page has in their places. */
  withShownIds(real, shown) {
    const shownIds = shown.match(ID) ?? [];
    return real.replace(ID, (id) => {
      const inPlace = shownIds.shift();
      const known = [...this.ids].find(([, each]) => each === id)?.[0];
      const name = known ?? (inPlace && !this.ids.has(inPlace) ? inPlace : id);
      this.ids.set(name, id);
      return name;
    });
  }

  /** Types a `console` block, and returns it with the real output. */
  async play(block) {
    let played = "";
    for (const [, command, shown] of block.matchAll(/^\$ (.*)\n((?:(?!\$ ).*\n)*)/gm)) {
      played += `$ ${command}\n${this.withShownIds(await this.run(command), shown)}`;
    }
    return played;
  }

  /** Follows a page, and returns it with the real output. */
  async follow(text) {
    let followed = "";
    let at = 0;
    for (const { 0: whole, 1: language, 2: file, 3: body, index } of text.matchAll(BLOCK)) {
      if (file) await this.run(`cat >${file} <<'END_OF_FILE'\n${body}END_OF_FILE`);
      if (language === "sh") assert.equal(await this.run(body), "");
      const real = language === "console" ? await this.play(body) : body;
      followed += text.slice(at, index) + whole.replace(body, () => real);
      at = index + whole.length;
    }
    return followed + text.slice(at);
  }
}

test("the examples, one page after another, print what the pages show", async (t) => {
  const terminal = new Terminal();
  t.after(async () => {
    await terminal.run("guard uninstall");
    terminal.shell.stdin.end();
  });
  for (const page of ["docs/start.md", "docs/undo.md", "docs/verdict.md", "docs/watchdog.md"]) {
    await t.test(page, async () => {
      const real = await terminal.follow(read(page));
      const { PAGES_TO } = process.env;
      if (PAGES_TO) fs.writeFileSync(join(PAGES_TO, basename(page)), real);
      assert.equal(steady(real), steady(read(page)));
    });
  }
});

test("the output in the README is that of the first page", () => {
  const blocks = [...read("README.md").matchAll(BLOCK)].filter(([, language]) => language !== "sh");
  assert.ok(blocks.length > 0);
  for (const [, , , body] of blocks) assert.ok(read("docs/start.md").includes(body), body);
});

/** As GitHub names them. */
function anchorsOf(page) {
  const headings = read(page)
    .replace(BLOCK, "")
    .match(/(?<=^#+ ).*/gm);
  const plain = headings.map((heading) => heading.toLowerCase().replace(/[^\w -]/g, ""));
  return plain.map((heading) => heading.replaceAll(" ", "-"));
}

test("every relative link leads to a file, and to a heading in it", () => {
  const broken = PAGES.flatMap((page) => {
    const links =
      read(page)
        .replace(BLOCK, "")
        .match(/(?<=\]\()(?!https?:)[^)\s]+/g) ?? [];
    const isBroken = (link) => {
      const [name, anchor] = link.split("#");
      const target = name ? join(dirname(page), name) : page;
      return !fs.existsSync(join(ROOT, target)) || (anchor && !anchorsOf(target).includes(anchor));
    };
    return links.filter(isBroken).map((link) => `${page}: ${link}`);
  });
  assert.deepEqual(broken, []);
});

test("the README links to every page", () => {
  const unlinked = DOCS.filter((name) => !read("README.md").includes(`](docs/${name}`));
  assert.deepEqual(unlinked, []);
});

test("every JSON example parses", () => {
  const blocks = PAGES.flatMap((page) => [...read(page).matchAll(BLOCK)]);
  for (const [, language, , body] of blocks) {
    if (language === "json") assert.doesNotThrow(() => JSON.parse(body), body);
  }
});
