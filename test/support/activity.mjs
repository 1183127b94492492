// Made-up log entries, a played session and a running dashboard, for the tests of the log's two readers.
import { once } from "node:events";
import { appendFileSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { makeHome } from "./home.mjs";

export const HOUR = 3_600_000;
export const ago = (milliseconds) => new Date(Date.now() - milliseconds).toISOString();
export const logFile = (home) => join(home.home, ".guard/activity.jsonl");

let made = 0;
export function entry(command, fields) {
  const { project = "/home/dev/shop" } = fields ?? {};
  const who = {
    ts: ago(0),
    id: `id${String(made++).padStart(6, "0")}`,
    agent: "claude",
    session: "first",
    project,
  };
  return {
    ...who,
    cwd: project,
    tool: "Bash",
    command,
    severity: null,
    rule: null,
    action: "allowed",
    ...fields,
  };
}

/** Appends entries to the log. Text is appended as it is. */
export function append(home, entries) {
  mkdirSync(join(home.home, ".guard"), { recursive: true });
  const lines = entries.map((each) =>
    typeof each === "string" ? each : `${JSON.stringify(each)}\n`,
  );
  appendFileSync(logFile(home), lines.join(""));
}

/** Starts `guard dashboard`, and resolves with its process and the URL that it printed. The caller ends it. */
export async function startDashboard(home, args = [], options = {}) {
  const server = home.start(["dashboard", ...args], {
    stdio: ["ignore", "pipe", "inherit"],
    ...options,
  });
  const failed = once(server, "exit").then(([status]) =>
    Promise.reject(new Error(`it ended with status ${status}`)),
  );
  const [line] = await Promise.race([once(createInterface(server.stdout), "line"), failed]);
  return { server, url: new URL(line) };
}

/** Allowed calls `echo 0`, `echo 1` and so on. */
export const echoes = (count, fields) =>
  Array.from({ length: count }, (_, index) => entry(`echo ${index}`, fields));

export function homeWith(entries) {
  const home = makeHome();
  append(home, entries);
  return home;
}

/** A block of yesterday in one project, then 3,000 calls that passed and one that was saved in another. */
export function busyHome() {
  const blog = { project: "/home/dev/blog", agent: "codex", session: "second" };
  const verdict = { action: "blocked", rule: "destructive-rm" };
  return homeWith([
    entry("rm -rf drafts", { ...blog, ...verdict, ts: ago(30 * HOUR) }),
    ...echoes(3000),
    entry("rm old.txt", { action: "saved", rule: "delete-file" }),
  ]);
}

/**
 * Two turns through the real hook, in a project of checkpoints.mjs: an edit and a look; then a block,
 * a loss and a saved delete. Gives the calls' ids, and the files as they were before each turn.
 */
export function playTwoTurns(place) {
  const content = "export const util = 2;\n";
  const write = {
    tool_name: "Write",
    tool_input: { file_path: place.path("src/util.js"), content },
  };
  const beforeFirst = place.tree();
  place.prompt();
  const edit = place.call(() => place.write("src/util.js", content), write).id;
  place.call(() => {}, "ls");
  const beforeSecond = place.tree();
  place.prompt();
  place.begin("rm -rf notes");
  const tidy = () => {
    place.remove("notes", ".env");
    place.write("NOTES.md", "tidied\n");
  };
  const loss = place.call(tidy, "./tidy").id;
  const saved = place.call(() => place.remove("draft.txt"), "rm draft.txt").id;
  return { edit, loss, saved, beforeFirst, beforeSecond };
}
