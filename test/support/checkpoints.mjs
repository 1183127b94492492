// For tests of checkpoints: a project with an agent at work in it. The hooks are fired as Claude Code
// fires them, and between the two the test itself makes the change. No command of a call is executed.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { createHash, randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { join, resolve } from "node:path";
import { GUARD, ROOT } from "./home.mjs";
import { makeWorld } from "./loss.mjs";

export const MB = 1024 * 1024;
export const HOUR = 60 * 60 * 1000;
export const DAY = 24 * HOUR;

/** A command of which guard can tell nothing. */
const OPAQUE = "./tool";

// Git keeps only the executable bit, so the modes of committed files depend on this.
process.umask(0o022);

/** Modes do not bind root, unless it gives up the capabilities that override them. */
const UNPRIVILEGED =
  process.getuid() === 0 ? ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] : [];

/** Runs guard so that modes bind it. */
export function unprivileged({ project, env }) {
  const [program, ...start] = [...UNPRIVILEGED, process.execPath, GUARD];
  return (args, options) =>
    spawnSync(program, [...start, ...args], { cwd: project, env, encoding: "utf8", ...options });
}

/** The options under which guard meets the faults that faults.cjs describes. */
export function withFaults({ env }, faults) {
  const preload = JSON.stringify(join(ROOT, "test/support/faults.cjs"));
  return { env: { ...env, NODE_OPTIONS: `--require ${preload}`, FAULTS: JSON.stringify(faults) } };
}

function describeEntry(path) {
  const stats = fs.lstatSync(path);
  if (stats.isSymbolicLink()) return `link to ${fs.readlinkSync(path, "latin1")}`;
  if (stats.isDirectory()) return "folder";
  if (!stats.isFile()) return "special file";
  const bytes = fs.readFileSync(path);
  const content = bytes.length > 200 ? createHash("sha256").update(bytes).digest("hex") : bytes;
  return `${(stats.mode & 0o7777).toString(8)} ${content.toString("latin1")}`;
}

const BUILD_OUTPUT = ["node_modules", "dist", "coverage", "__pycache__"];

/** Each path below a folder, less `.git` and build output, with its mode and content. Names are bytes. */
export function treeOf(folder, leftOut = BUILD_OUTPUT) {
  const tree = {};
  const bytesOf = (name) => Buffer.concat([Buffer.from(`${folder}/`), Buffer.from(name, "latin1")]);
  function visit(prefix) {
    for (const name of fs.readdirSync(bytesOf(prefix), "latin1")) {
      if (name === ".git" || leftOut.includes(name)) continue;
      tree[prefix + name] = describeEntry(bytesOf(prefix + name));
      if (tree[prefix + name] === "folder") visit(`${prefix}${name}/`);
    }
  }
  visit("");
  return tree;
}

/** The last `guard undo ID` that a text offers. */
export function offeredId(text) {
  const offers = [...text.matchAll(/guard undo ([a-z0-9]{8})\b/g)];
  assert.ok(offers.length > 0, `no "guard undo ID" in: ${text}`);
  return offers.at(-1)[1];
}

/** What a hook that passes tells the human and the model. */
export function messagesOf({ status, stdout, stderr }) {
  assert.equal(status, 0, stderr);
  const reply = stdout ? JSON.parse(stdout) : {};
  return {
    human: reply.systemMessage ?? "",
    model: reply.hookSpecificOutput?.additionalContext ?? "",
  };
}

/**
 * One session of an agent. A call is a command or the fields of a payload, and `options` are those of
 * the hook's process.
 */
export function agentIn(place, { session = "test", name = "claude", cwd = place.project } = {}) {
  function send(event, fields, options) {
    const input = JSON.stringify({ session_id: session, cwd, hook_event_name: event, ...fields });
    return place.guard(["hook", name, event], { input, cwd: place.home, ...options });
  }

  /** Fires the first hook. `end` fires the second. */
  function begin(call = OPAQUE, options = {}) {
    const fields = {
      tool_name: "Bash",
      tool_use_id: randomUUID(),
      ...(typeof call === "string" ? { tool_input: { command: call } } : call),
    };
    const reply = send("PreToolUse", fields, options);
    const entry = place.logged().find((each) => each.call === fields.tool_use_id);
    const end = (endOptions = options, event = "PostToolUse", more = {}) =>
      send(event, { ...fields, tool_response: { stdout: "", stderr: "" }, ...more }, endOptions);
    return { id: entry?.id, action: entry?.action, reply, end };
  }

  return {
    send,
    begin,
    prompt: (text = "Go on", options = {}) => send("UserPromptSubmit", { prompt: text }, options),
    stop: (fields = {}) => send("Stop", fields),
    /** A whole call, which must pass. `change` does what it would do. */
    call(change, call = OPAQUE, options = {}) {
      const { id, action, reply, end } = begin(call, options);
      const before = messagesOf(reply);
      change();
      return { id, action, before, report: messagesOf(end()) };
    },
  };
}

/** Adds what tests of checkpoints need to a scratch home. */
export function equip(home) {
  const path = (name) => resolve(home.project, name);
  const store = join(home.home, ".guard/store");
  const logFile = join(home.home, ".guard/activity.jsonl");
  const place = {
    ...home,
    path,
    store,
    exists: (name) => fs.lstatSync(path(name), { throwIfNoEntry: false }) !== undefined,
    modeOf: (name) => fs.statSync(path(name)).mode & 0o7777,
    tree: () => treeOf(home.project),
    remove(...names) {
      for (const name of names) fs.rmSync(path(name), { recursive: true });
    },
    move: (from, to) => fs.renameSync(path(from), path(to)),
    configure: (checkpoints) => home.write("../.guard/config.json", { checkpoints }),
    /** The log, less any line that a kill has torn. */
    logged() {
      const lines = fs.existsSync(logFile) ? fs.readFileSync(logFile, "utf8").split("\n") : [];
      return lines.flatMap((line) => {
        try {
          return [JSON.parse(line)];
        } catch {
          return [];
        }
      });
    },
    /** Runs guard, whatever comes of it. `text` is all that it printed. */
    attempt(...args) {
      const { status, stdout, stderr } = home.guard(args, { input: "y\n" });
      return { status, text: stdout + stderr };
    },
    /** Runs guard, which must succeed, and returns all that it printed. */
    run(...args) {
      const { status, text } = place.attempt(...args);
      assert.equal(status, 0, `guard ${args.join(" ")}: ${text}`);
      return text;
    },
    /** Commits what is at these paths, and only that. */
    commit(...names) {
      home.git("add", "-f", "--", ...names);
      home.git("commit", "-qm", `Change ${names}`, "--", ...names);
    },
    storeStatus: (options) => JSON.parse(home.guard(["status", "--json"], options).stdout).store,
    /** The files under ~/.guard that hold this text. */
    copiesOf: (text) =>
      filesUnder(join(home.home, ".guard")).filter((file) => fs.readFileSync(file).includes(text)),
  };
  return { ...place, ...agentIn(place) };
}

export function filesUnder(folder) {
  const names = fs.existsSync(folder) ? fs.readdirSync(folder, { recursive: true }) : [];
  return names
    .map((name) => join(folder, name))
    .filter((file) => fs.lstatSync(file, { throwIfNoEntry: false })?.isFile());
}

/** The project of test/support/world: a repository with edited, untracked and ignored files. */
export const makeProject = (options) => equip(makeWorld(options));

/** The same files without git. */
export function makePlainProject() {
  const place = makeProject();
  place.remove(".git", ".gitignore", "dist", "coverage");
  return place;
}
