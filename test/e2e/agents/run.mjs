// Runs the real agent CLIs against the scripted model, with made-up keys. They really run what the script asks for.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, symlinkSync } from "node:fs";
import { networkInterfaces } from "node:os";
import { dirname, join } from "node:path";
import { makeHome } from "../../support/home.mjs";
import { startModel } from "./model.mjs";
import { AGENTS, TOOLS } from "./programs.mjs";

assert.deepEqual(
  Object.keys(networkInterfaces()),
  ["lo"],
  "run this in the box: sh test/e2e/run NAME",
);

const PATIENCE_MS = 120_000;

function writeFiles(home, files = {}) {
  for (const [name, content] of Object.entries(files)) home.write(join(home.home, name), content);
}

/** A scratch home in which the agent is installed and has been used. Options are makeHome's. */
export function homeWith(id, options) {
  const { binary, program, node24, settings } = AGENTS[id];
  const home = makeHome(options);
  const bin = join(dirname(home.home), "bin");
  mkdirSync(bin);
  symlinkSync(program, join(bin, binary));
  if (node24) symlinkSync(join(TOOLS, "node24/bin/node"), join(bin, "node"));
  home.env.PATH = `${bin}:${home.env.PATH}`;
  writeFiles(home, settings);
  return home;
}

/** Runs a program in a scratch home without blocking, so that a server in this process can answer it. */
export async function run(home, program, args, { env, cwd = home.project } = {}) {
  const options = {
    cwd,
    env: { ...home.env, ...env },
    stdio: ["ignore", "pipe", "pipe"],
    detached: true,
  };
  const child = spawn(program, args, options);
  const output = { stdout: "", stderr: "" };
  for (const name of ["stdout", "stderr"])
    child[name].setEncoding("utf8").on("data", (text) => (output[name] += text));
  await once(child, "spawn");
  const timer = setTimeout(() => process.kill(-child.pid, "SIGKILL"), PATIENCE_MS);
  const [status] = await once(child, "close");
  clearTimeout(timer);
  return { status, ...output };
}

/**
 * Plays one turn. For each call that the model made, `results` holds the tool's result, and `heard`
 * all that was new in the next request, since some agents pass a hook's words on beside the result.
 * The agent must exit 0, unless it `mayFail`.
 */
export async function play(home, id, script, { args = [], env, usage, mayFail } = {}) {
  const model = await startModel(script, usage);
  try {
    const start = AGENTS[id].start(model.url);
    writeFiles(home, start.files);
    const ended = await run(home, AGENTS[id].binary, [...start.args, ...args], {
      env: { ...start.env, ...env },
    });
    assert.ok(mayFail || ended.status === 0, `${id} failed:\n${ended.stdout}${ended.stderr}`);
    return {
      ...ended,
      results: model.played.map((call) => call.result),
      heard: model.played.map((call) => call.heard),
    };
  } finally {
    model.close();
  }
}
