// Programs on a real terminal, which tmux provides, and Claude Code's interactive screen on one.
import { execFileSync, spawnSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync } from "node:fs";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { text as readAll } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually } from "../../support/home.mjs";
import { PROMPT, startModel } from "./model.mjs";
import { AGENTS } from "./programs.mjs";

const PATIENCE_MS = 30_000;
/** Claude Code takes no answer in the first moments of a permission prompt. */
const NEW_PROMPT_MS = 1000;

/** Starts `words` in the project, on a tmux server of its own, which ends with the test. */
export function openScreen(t, home, words, variables) {
  const folder = mkdtempSync(join(home.env.TMPDIR, "tmux-"));
  const config = home.write(join(folder, "config"), "set -g remain-on-exit on\n");
  // A socket's path may be only about 100 bytes long, so it is given relative to the folder.
  const server = ["-u", "-f", config, "-S", "socket"];
  const options = { cwd: folder, env: { ...home.env, ...variables }, encoding: "utf8" };
  const tmux = (...args) => execFileSync("tmux", [...server, ...args], options);
  // On a wider screen, Claude Code opens a panel beside the conversation.
  tmux("new-session", "-d", "-x", "100", "-y", "60", "-c", home.project, ...words);
  t.after(() => {
    // After a mere hang-up, Claude Code would still write to the home while that is being removed.
    spawnSync("tmux", [...server, "run-shell", "kill -KILL -#{pane_pid}"], options);
    spawnSync("tmux", [...server, "kill-server"], options);
  });

  const text = () => tmux("capture-pane", "-p", "-J");
  /** Waits until `get` returns something truthy. A failure shows the screen. */
  const until = (get, what) =>
    eventually(get, what, PATIENCE_MS).catch((error) => {
      throw new Error(`${error.message}, with this on the screen:\n${text().trimEnd()}`);
    });
  const shows = (pattern) => until(() => pattern.exec(text()), pattern);
  return {
    text,
    until,
    shows,
    /** Presses a key, by tmux's name for it. */
    press: (key) => tmux("send-keys", key),
    async enter(line) {
      tmux("send-keys", "-l", line);
      await until(() => text().includes(line), `"${line}"`);
      tmux("send-keys", "Enter");
    },
  };
}

/** Answers the questions of a first start: the theme, the key, and whether to trust the folder. */
function skipOnboarding(home, key) {
  const file = join(home.home, ".claude.json");
  if (existsSync(file)) return;
  home.write(file, {
    hasCompletedOnboarding: true,
    customApiKeyResponses: { approved: [key], rejected: [] },
    projects: { [home.project]: { hasTrustDialogAccepted: true } },
  });
}

const stringsIn = (value) =>
  value && typeof value === "object" ? Object.values(value).flatMap(stringsIn) : [String(value)];

/** The scripted model behind a relay that keeps every request, since a report can come outside a call. */
export async function startRecordedModel(t, script) {
  const model = await startModel(script);
  t.after(model.close);
  const texts = [];
  const server = createServer(async (incoming, response) => {
    const { method, url, headers } = incoming;
    const body = await readAll(incoming);
    const { messages, input } = JSON.parse(body || "{}");
    texts.push(...stringsIn(messages ?? input));
    const relay = (reply) => reply.pipe(response.writeHead(reply.statusCode, reply.headers));
    request(model.url + url, { method, headers }, relay)
      .on("error", () => response.destroy())
      .end(body);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return {
    url: `http://127.0.0.1:${server.address().port}`,
    /** The first text sent to the model that holds each of `words`, if there is one. */
    heard: (...words) => texts.find((text) => words.every((word) => text.includes(word))),
  };
}

/** Opens Claude Code and prompts it to play `script`. It asks before any tool that is not `allowed`. */
export async function promptClaude(t, home, script, { allowed = "Bash,Write" } = {}) {
  const { url, heard } = await startRecordedModel(t, script);
  const { env } = AGENTS.claude.start(url);
  skipOnboarding(home, env.ANTHROPIC_API_KEY);
  const session = crypto.randomUUID();
  const args = ["--session-id", session, "--permission-mode", "default", "--allowedTools", allowed];
  const screen = openScreen(t, home, ["claude", ...args], env);
  await screen.shows(/for shortcuts/);
  await screen.enter(PROMPT);

  const asks = () => screen.shows(/Do you want to proceed\?.*esc to cancel/is);
  return {
    ...screen,
    session,
    heard,
    /** Waits for a permission prompt. */
    asks,
    /** Chooses "Yes" or "No" at a permission prompt. */
    async answer(choice) {
      await asks();
      const [, number] = await screen.shows(new RegExp(`(\\d)\\. ${choice} *$`, "m"));
      await sleep(NEW_PROMPT_MS);
      screen.press(number);
    },
    /** Waits for the line, such as "Brewed for 1s", that follows a turn and its Stop hooks. */
    endsTurn: () => screen.shows(/● done\n.* for \d+s/s),
  };
}
