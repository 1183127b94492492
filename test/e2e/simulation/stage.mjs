// What the simulations share: a project with odd files, a plain picture of its tree, random changes
// to it, and agents whose hooks run in this process, as they do in the resident one.
import { createHash, randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { agentIn, makeProject } from "../../support/checkpoints.mjs";
import { GUARD, seeded } from "../../support/home.mjs";

const { Hook, Launcher } = createRequire(import.meta.url)(GUARD);

/** One test for each seed. SEED and RUNS choose others, and a failure tells its story. */
export function forEachSeed(title, runs, play) {
  const first = Number(process.env.SEED ?? 1);
  for (let seed = first; seed < first + Number(process.env.RUNS ?? runs); seed++) {
    test(`with seed ${seed}, ${title}`, async (t) => {
      const story = [];
      try {
        await play(seeded(seed), story);
      } catch (error) {
        t.diagnostic(story.join("\n"));
        throw error;
      }
    });
  }
}

/** The world's project, with committed files that git would not give back as they are. */
export function makeStage(options) {
  const place = makeProject(options);
  place.git("config", "filter.strip.clean", "sed /^out:/d");
  place.git("config", "gc.auto", "0");
  place.write(".git/info/attributes", "*.ipynb filter=strip\n*.bat text\n");
  place.write("docs/run.ipynb", "code: train()\nout: a day of computing\n");
  place.write("docs/run.bat", "one\r\ntwo\r\n");
  fs.chmodSync(place.write("docs/private.md", "private\n"), 0o600);
  place.commit("docs");
  return place;
}

export const discard = (place) => fs.rmSync(dirname(place.home), { recursive: true, force: true });

const UNSEEN = [".git", "node_modules", "__pycache__"];
export const hashOf = (file) => createHash("sha256").update(fs.readFileSync(file)).digest("hex");

/** Each path of the project, as "folder", "link TARGET" or "MODE HASH". */
export function pictureOf({ project }) {
  const picture = {};
  function visit(prefix) {
    for (const name of fs.readdirSync(join(project, prefix))) {
      if (UNSEEN.includes(name) || name.startsWith(".guard-restoring-")) continue;
      const file = join(project, prefix + name);
      const stats = fs.lstatSync(file);
      if (stats.isSymbolicLink()) picture[prefix + name] = `link ${fs.readlinkSync(file)}`;
      else if (stats.isFile())
        picture[prefix + name] = `${(stats.mode & 0o777).toString(8)} ${hashOf(file)}`;
      else {
        picture[prefix + name] = "folder";
        visit(`${prefix}${name}/`);
      }
    }
  }
  visit("");
  return picture;
}

export const isFile = (entry) => /^\d/.test(entry ?? "");
export const contentsOf = (picture) =>
  new Set(
    Object.values(picture)
      .filter(isFile)
      .map((it) => it.split(" ")[1]),
  );
export const differences = (one, other) =>
  Object.keys({ ...one, ...other }).filter((name) => one[name] !== other[name]);

const FOLDERS = ["src", "docs", "notes", "data", "dist", "new", "new/deep", "src/with space"];
const NAMES = [
  "app.js",
  "guide.md",
  "draft.txt",
  ".env",
  "run.ipynb",
  "caf\u00e9",
  "-r\nf",
  "__proto__x",
];
/** By turns a file, a folder and a link. */
const SHIFTER = "shifter";

/** The ways in which files change. `plain` ones move nothing. Each returns what it did. */
export function changesIn(place, random) {
  const anyName = () => random.pick([...FOLDERS, "."]).concat("/", random.pick(NAMES));
  const anyOf = (fits) => () => {
    const names = Object.entries(pictureOf(place)).filter(
      ([name, entry]) => fits(entry) && !/^(\.git|shifter)/.test(name),
    );
    return random.pick(names.map(([name]) => name).sort());
  };
  const anyFile = anyOf(isFile);
  const anyFolder = anyOf((entry) => entry === "folder");
  const fresh = () => `content ${random.below(1e9)}\n`;
  const clear = (name) => fs.rmSync(place.path(name), { recursive: true, force: true });
  function makeRoom(name) {
    clear(name);
    fs.mkdirSync(dirname(place.path(name)), { recursive: true });
    return place.path(name);
  }
  function move(from, to) {
    place.move(from, "../in-transit");
    place.move("../in-transit", makeRoom(to));
    return `to ${to}`;
  }
  const on = (pick, change) => () => {
    const name = pick();
    return `${name} ${(name && change(name)) || ""}`;
  };
  const otherCase = (name) =>
    name.replace(/[a-z](?=[^/]*$)/i, (it) => (it < "a" ? it.toLowerCase() : it.toUpperCase()));

  const plain = {
    create: on(anyName, (name) =>
      fs.writeFileSync(makeRoom(name), fresh(), { mode: random.pick([0o644, 0o600, 0o755]) }),
    ),
    append: on(anyFile, (name) => fs.appendFileSync(place.path(name), fresh())),
    delete: on(anyFile, clear),
  };
  const all = {
    ...plain,
    "create large": on(anyName, (name) => fs.writeFileSync(makeRoom(name), fresh().padEnd(60_000))),
    empty: on(anyFile, (name) => fs.truncateSync(place.path(name))),
    chmod: on(anyFile, (name) => fs.chmodSync(place.path(name), place.modeOf(name) ^ 0o111)),
    link: on(anyName, (name) => fs.symlinkSync(random.pick(NAMES), makeRoom(name))),
    "overwrite keeping size and time": on(anyFile, (name) => {
      const { size, atime, mtime } = fs.statSync(place.path(name));
      fs.utimesSync(
        place.write(name, `${random.below(1e9)}`.padEnd(size).slice(0, size)),
        atime,
        mtime,
      );
    }),
    move: on(anyFile, (name) => move(name, anyName())),
    "move folder": on(anyFolder, (name) => move(name, random.pick(FOLDERS))),
    "change case": on(random.below(2) ? anyFile : anyFolder, (name) => move(name, otherCase(name))),
    "delete folder": on(anyFolder, clear),
    "make empty folder": on(
      () => random.pick(FOLDERS),
      (name) => fs.mkdirSync(makeRoom(name)),
    ),
    shift: on(
      () => SHIFTER,
      (name) => {
        clear(name);
        const kind = random.pick(["file", "folder", "link"]);
        if (kind === "link") fs.symlinkSync("src", place.path(name));
        else place.write(kind === "file" ? name : `${name}/inside`, fresh());
      },
    ),
  };
  const oneOf = (changes) => () => {
    const kind = random.pick(Object.keys(changes));
    return `${kind} ${changes[kind]()}`;
  };
  return {
    plain: oneOf(plain),
    any: oneOf(all),
    anyName,
    write: (name) => fs.writeFileSync(makeRoom(name), fresh()),
  };
}

/** Like `agentIn`. A hook that is given no faults runs in this process, which is much quicker. */
export function quickAgent(place, options) {
  function guard(args, { input, env }) {
    if (env) return place.guard(args, { input, env, cwd: place.home });
    const [, agent, event] = args;
    const environment = Launcher.environmentOf(place.home, place.home, place.env);
    const request = {
      env: environment,
      agent,
      event,
      input,
      startedAt: Date.now(),
      id: randomUUID(),
    };
    const { code, stdout, stderr } = Hook.handle(request);
    return { status: code, stdout, stderr };
  }
  return agentIn({ ...place, guard }, options);
}
