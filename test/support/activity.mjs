// Made-up log entries, and a running dashboard, for the tests of the log's two readers.
import { once } from "node:events";
import { appendFileSync, mkdirSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";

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
