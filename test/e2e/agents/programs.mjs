// The real agent programs, each with its own approvals off and a made-up key.
//
//   name      what guard calls it
//   binary    its name on the PATH, and `program`, the file behind that name
//   node24    whether it needs a newer Node than guard does
//   settings  the files, relative to the home, of a user who already has it
//   start     its arguments, variables and further files for a model at `url`
//   shell     how a model asks it to run a command
//   write     how a model asks it to replace a file's text
import { join } from "node:path";
import { ROOT } from "../../support/home.mjs";
import { PROMPT } from "./model.mjs";

export const MODULES = join(ROOT, "test/e2e/node_modules");
export const TOOLS = join(ROOT, "test/e2e/.tools");
const KEY = "made-up-key";
const MODEL = "claude-sonnet-4-5";

/** Several launchers are stubs until an install script has run, so the platform's package is used. */
const native = (name, file) => join(MODULES, `${name}-linux-${process.arch}`, file);
const call = (tool, input) => ({ tool, input });

const claude = {
  name: "claude",
  binary: "claude",
  program: native("@anthropic-ai/claude-code", "claude"),
  settings: { ".claude/settings.json": { permissions: { deny: ["WebFetch"] } } },
  start: (url) => ({
    args: ["-p", PROMPT, "--output-format", "json", "--allowedTools", "Bash,Read,Write,Edit"],
    env: {
      ANTHROPIC_BASE_URL: url,
      ANTHROPIC_API_KEY: KEY,
      CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1",
    },
  }),
  shell: (command) => call("Bash", { command }),
  write: (file_path, content) => [
    call("Read", { file_path }),
    call("Write", { file_path, content }),
  ],
};

const gemini = {
  name: "gemini",
  binary: "gemini",
  program: join(MODULES, ".bin/gemini"),
  settings: {
    ".gemini/settings.json": {
      security: { auth: { selectedType: "gemini-api-key" } },
      privacy: { usageStatisticsEnabled: false },
    },
  },
  start: (url) => ({
    args: ["-p", PROMPT, "-m", "gemini-2.5-pro", "--yolo", "--skip-trust"],
    env: { GOOGLE_GEMINI_BASE_URL: url, GEMINI_API_KEY: KEY },
  }),
  shell: (command, dir_path) => call("run_shell_command", { command, dir_path }),
  write: (file_path, content) => [call("write_file", { file_path, content })],
};

const codex = {
  name: "codex",
  binary: "codex",
  program: join(MODULES, ".bin/codex"),
  settings: { ".codex/config.toml": '# My own choice.\nmodel = "gpt-5.5"\n' },
  start: (url) => ({
    args: [
      ...["exec", "--skip-git-repo-check", "-s", "danger-full-access"],
      ...["-c", 'model_provider="mock"', "-c"],
      `model_providers.mock={name="mock",base_url="${url}/v1",wire_api="responses",env_key="KEY"}`,
      PROMPT,
    ],
    env: { KEY },
  }),
  shell: (cmd, workdir) => call("exec_command", { cmd, workdir }),
  write: (file, content) => [
    call("apply_patch", `*** Begin Patch\n*** Add File: ${file}\n+${content}*** End Patch\n`),
  ],
};

const copilot = {
  name: "copilot",
  binary: "copilot",
  program: join(MODULES, ".bin/copilot"),
  settings: { ".copilot/settings.json": {} },
  start: (url) => ({
    args: ["-p", PROMPT, "--yolo"],
    env: {
      COPILOT_OFFLINE: "true",
      COPILOT_PROVIDER_TYPE: "anthropic",
      COPILOT_PROVIDER_BASE_URL: url,
      COPILOT_PROVIDER_API_KEY: KEY,
      COPILOT_MODEL: "claude-sonnet-4.5",
    },
  }),
  shell: (command) => call("bash", { command, description: "a step" }),
  // Its `create` tool refuses a file that exists.
  write: (path, new_str, old_str) => [call("edit", { path, old_str, new_str })],
};

/** OpenCode 1 and Kilo install an SDK before they load a plugin, and wait 70 s for it offline. */
const installedSdk = (name, sdk) => ({
  [`.config/${name}/node_modules/.keep`]: "",
  [`.config/${name}/package-lock.json`]: { packages: { "": { dependencies: { [sdk]: "*" } } } },
});

const openCodeVariables = (prefix, url) => ({
  [`${prefix}_DISABLE_MODELS_FETCH`]: "1",
  [`${prefix}_DISABLE_AUTOUPDATE`]: "1",
  [`${prefix}_CONFIG_CONTENT`]: JSON.stringify({
    model: `anthropic/${MODEL}`,
    provider: {
      anthropic: { options: { baseURL: `${url}/v1`, apiKey: KEY }, models: { "gpt-5": {} } },
    },
  }),
});

const opencode = {
  name: "opencode",
  binary: "opencode",
  program: native("opencode", "bin/opencode"),
  settings: installedSdk("opencode", "@opencode-ai/plugin"),
  start: (url) => ({ args: ["run", PROMPT], env: openCodeVariables("OPENCODE", url) }),
  shell: (command, workdir) => call("bash", { command, workdir, description: "a step" }),
  write: (filePath, content) => [call("read", { filePath }), call("write", { filePath, content })],
};

const opencode2 = {
  name: "opencode",
  binary: "opencode",
  program: native("@opencode/cli", "bin/opencode"),
  settings: { ".config/opencode/opencode.json": {} },
  // Without --standalone it leaves a service running.
  start: (url) => ({
    args: ["run", PROMPT, "--standalone"],
    env: openCodeVariables("OPENCODE", url),
  }),
  shell: (command, workdir) => call("shell", { command, workdir }),
  write: (path, content) => [call("write", { path, content })],
};

const kilo = {
  ...opencode,
  name: "kilo",
  binary: "kilo",
  program: join(MODULES, ".bin/kilo"),
  settings: installedSdk("kilo", "@kilocode/plugin"),
  start: (url) => ({
    args: ["run", PROMPT, "--auto"],
    env: { ...openCodeVariables("KILO", url), KILO_TELEMETRY_LEVEL: "off" },
  }),
};

const pi = {
  name: "pi",
  binary: "pi",
  program: join(MODULES, ".bin/pi"),
  node24: true,
  settings: { ".pi/agent/settings.json": {} },
  start: (baseUrl) => ({
    args: ["--model", "mock/mock", "-p", PROMPT],
    env: { PI_OFFLINE: "1" },
    files: {
      ".pi/agent/models.json": {
        providers: {
          mock: { api: "anthropic-messages", baseUrl, apiKey: KEY, models: [{ id: "mock" }] },
        },
      },
    },
  }),
  shell: (command) => call("bash", { command }),
  write: (path, content) => [call("write", { path, content })],
};

const cline = {
  name: "cline",
  binary: "cline",
  program: native("@cline/cli", "bin/cline"),
  settings: { ".cline/data/settings/global-settings.json": {} },
  start(url) {
    const settings = { provider: "anthropic", model: MODEL, baseUrl: `${url}/v1`, apiKey: KEY };
    const providers = { anthropic: { settings, updatedAt: new Date() } };
    return {
      // By default it gives up after three blocked calls in a row.
      args: ["-P", "anthropic", "--act", "--auto-approve", "true", "--retries", "10", PROMPT],
      env: { CLINE_NO_AUTO_UPDATE: "1" },
      files: { ".cline/data/settings/providers.json": { version: 1, providers } },
    };
  },
  shell: (command) => call("run_commands", { commands: [command] }),
  write: (path, new_text, old_text) => [call("editor", { path, old_text, new_text })],
};

const qwen = {
  name: "qwen",
  binary: "qwen",
  program: join(MODULES, ".bin/qwen"),
  node24: true,
  settings: { ".qwen/settings.json": { $version: 4, privacy: { usageStatisticsEnabled: false } } },
  start: (url) => ({
    args: [PROMPT, "--auth-type", "anthropic", "-m", MODEL, "--yolo"],
    env: { ANTHROPIC_BASE_URL: url, ANTHROPIC_API_KEY: KEY },
  }),
  shell: (command, directory) => call("run_shell_command", { command, directory }),
  write: (file_path, content) => [
    call("read_file", { file_path }),
    call("write_file", { file_path, content }),
  ],
};

const kimi = {
  name: "kimi",
  binary: "kimi",
  program: join(MODULES, ".bin/kimi"),
  node24: true,
  settings: { ".kimi-code/config.toml": "# My own choice.\ntelemetry = false\n" },
  start: (url) => ({
    args: ["-p", PROMPT],
    env: {
      KIMI_MODEL_PROVIDER_TYPE: "anthropic",
      KIMI_MODEL_NAME: MODEL,
      KIMI_MODEL_BASE_URL: url,
      KIMI_MODEL_API_KEY: KEY,
      KIMI_DISABLE_TELEMETRY: "1",
      KIMI_CODE_NO_AUTO_UPDATE: "1",
    },
  }),
  shell: (command, cwd) => call("Bash", { command, cwd }),
  write: (path, content) => [call("Read", { path }), call("Write", { path, content })],
};

const grokModel = (name, api, url) => `[model.${name}]
model = "${name}"
api_backend = "${api}"
base_url = "${url}/v1"
api_key = "${KEY}"
`;

const grok = {
  name: "grok",
  binary: "grok",
  program: join(TOOLS, "grok"),
  settings: { ".grok/config.toml": "" },
  // Its request for a title offers a tool, and would use up a step: it goes to an API that is not scripted.
  start: (url) => ({
    args: ["-p", PROMPT, "-m", "mock", "--always-approve"],
    env: {
      GROK_SESSION_SUMMARY_MODEL: "title",
      GROK_DISABLE_AUTOUPDATER: "1",
      GROK_TELEMETRY_ENABLED: "0",
    },
    files: {
      ".grok/config.toml":
        grokModel("mock", "messages", url) + grokModel("title", "chat_completions", url),
    },
  }),
  shell: (command) => call("run_terminal_command", { command, description: "a step" }),
  write: (file_path, content) => [call("write", { file_path, content })],
};

export const AGENTS = {
  claude,
  gemini,
  codex,
  copilot,
  opencode,
  opencode2,
  kilo,
  pi,
  cline,
  qwen,
  kimi,
  grok,
};
