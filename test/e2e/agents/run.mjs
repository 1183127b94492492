// Runs the real agent CLIs against the scripted model, with made-up keys. They really run what the script asks for.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { networkInterfaces } from "node:os";
import { join } from "node:path";
import { ROOT } from "../../support/home.mjs";
import { PROMPT, startModel } from "./model.mjs";

assert.deepEqual(
  Object.keys(networkInterfaces()),
  ["lo"],
  "run this in the box: sh test/e2e/run NAME",
);

const MODULES = join(ROOT, "test/e2e/node_modules");
const KEY = "made-up-key";
const PATIENCE_MS = 120_000;

/** How each agent is started with its own approvals off, and how a model asks it to run a command or write a file. */
export const AGENTS = {
  claude: {
    // Its launcher in .bin is a stub until the package's install script has run.
    program: join(MODULES, `@anthropic-ai/claude-code-linux-${process.arch}/claude`),
    args: () => ["-p", PROMPT, "--output-format", "json", "--allowedTools", "Bash,Read,Write,Edit"],
    env: (url) => ({
      ANTHROPIC_BASE_URL: url,
      ANTHROPIC_API_KEY: KEY,
      CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1",
    }),
    shell: (command) => ({ tool: "Bash", input: { command } }),
    write: (file_path, content) => [
      { tool: "Read", input: { file_path } },
      { tool: "Write", input: { file_path, content } },
    ],
  },
  gemini: {
    program: join(MODULES, ".bin/gemini"),
    settings: {
      security: { auth: { selectedType: "gemini-api-key" } },
      privacy: { usageStatisticsEnabled: false },
    },
    args: () => ["-p", PROMPT, "-m", "gemini-2.5-pro", "--yolo", "--skip-trust"],
    env: (url) => ({ GOOGLE_GEMINI_BASE_URL: url, GEMINI_API_KEY: KEY }),
    shell: (command, dir_path) => ({ tool: "run_shell_command", input: { command, dir_path } }),
    write: (file_path, content) => [{ tool: "write_file", input: { file_path, content } }],
  },
  codex: {
    program: join(MODULES, ".bin/codex"),
    args: (url) => [
      ...[
        "exec",
        "--skip-git-repo-check",
        "-s",
        "danger-full-access",
        "-m",
        "gpt-5.5",
        "-c",
        'model_provider="mock"',
      ],
      ...[
        "-c",
        `model_providers.mock={name="mock",base_url="${url}/v1",wire_api="responses",env_key="KEY"}`,
        PROMPT,
      ],
    ],
    env: () => ({ KEY }),
    shell: (cmd, workdir) => ({ tool: "exec_command", input: { cmd, workdir } }),
    write: (file, content) => [
      {
        tool: "apply_patch",
        input: `*** Begin Patch\n*** Add File: ${file}\n+${content}*** End Patch\n`,
      },
    ],
  },
  copilot: {
    program: join(MODULES, ".bin/copilot"),
    args: () => ["-p", PROMPT, "--yolo"],
    env: (url) => ({
      COPILOT_OFFLINE: "true",
      COPILOT_PROVIDER_TYPE: "anthropic",
      COPILOT_PROVIDER_BASE_URL: url,
      COPILOT_PROVIDER_API_KEY: KEY,
      COPILOT_MODEL: "claude-sonnet-4.5",
    }),
    shell: (command) => ({ tool: "bash", input: { command, description: "a step" } }),
    // Its `create` tool refuses a file that exists.
    write: (path, new_str, old_str) => [{ tool: "edit", input: { path, old_str, new_str } }],
  },
};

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

/** Plays one turn. `results` holds what the model was told of each call that it made. */
export async function play(home, name, script, { args = [], usage } = {}) {
  const agent = AGENTS[name];
  const model = await startModel(script, usage);
  try {
    const ended = await run(home, agent.program, [...agent.args(model.url), ...args], {
      env: agent.env(model.url),
    });
    assert.equal(ended.status, 0, `${name} failed:\n${ended.stdout}${ended.stderr}`);
    return { ...ended, results: model.played.map((call) => call.result) };
  } finally {
    model.close();
  }
}
