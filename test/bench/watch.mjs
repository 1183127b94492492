// What `guard watch` alone costs on the default config, with no OpenClaw: idle, over 100,000 events, and with 200 sessions.
// Reads /proc, so it needs Linux.
//
//   node test/bench/watch.mjs
import { appendFileSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { parseLines } from "../support/cases.mjs";
import { eventually, makeHome } from "../support/home.mjs";
import { cpuTime, megabytes } from "./proc.mjs";

const IDLE_SECONDS = 20;
const EVENTS = 100_000;
const BATCH = 200; // events written at once, every 20 ms

const memory = (pid, field) => megabytes(pid, field).toFixed(1);

async function start() {
  const home = makeHome();
  const child = home.start(["watch"]);
  process.on("exit", () => child.kill());
  let said = "";
  child.stderr.on("data", (text) => {
    said += text;
  });
  const says = (text) => eventually(() => said.includes(text), text, 60_000);
  await says("hooks: connected");
  return { home, child, pid: child.pid, says };
}

async function idle(title, { pid }) {
  await sleep(10_000); // V8 tidies up once, about 8 s after the last work
  const [before, began] = [cpuTime(pid), performance.now()];
  await sleep(IDLE_SECONDS * 1000);
  const share = (cpuTime(pid) - before) / ((performance.now() - began) * 1e4);
  return `${title}: ${share.toFixed(3)}% of a core, ${memory(pid)} MB`;
}

/** Feeds calls and their results to `sessions` sessions that never end, as lines copied from the real hook's. */
async function load(sessions) {
  const watch = await start();
  const { home, pid } = watch;
  const events = join(home.home, ".guard/events.jsonl");
  home.hook("ls");
  const answered = home.payload("ls", { tool_response: "ok" });
  home.guard(["hook", "claude", "PostToolUse"], { input: JSON.stringify(answered) });
  const [call, result] = parseLines(readFileSync(events, "utf8"));
  /** Appends a call and its result for each row. */
  const append = (rows) => {
    const ts = new Date().toISOString();
    const lines = rows.flatMap(({ session, id, ...fields }) => [
      { ...call, ts, session, entry: { ...call.entry, ts, session, call: id, ...fields } },
      { ...result, ts, session, call: id },
    ]);
    appendFileSync(events, lines.map((line) => `${JSON.stringify(line)}\n`).join(""));
  };
  const rowOf = (number) => ({
    session: `session-${number % sessions}`,
    id: `toolu_${String(number).padStart(24, "0")}`,
    hash: String(number).padStart(8, "0"),
    command: `grep -rn "pattern ${number}" src/ test/ --include="*.ts" | grep -v node_modules | head -20`,
  });
  const [samples, before] = [[], cpuTime(pid)];
  for (let sent = 0; sent < EVENTS; await sleep(20)) {
    append(Array.from({ length: BATCH / 2 }, (_, index) => rowOf(sent / 2 + index)));
    sent += BATCH;
    if (sent % (EVENTS / 5)) continue;
    // A loop as the last lines: its finding proves that guard has read everything before it.
    append([1, 2, 3, 4, 5].map((number) => ({ session: `marker-${sent}`, id: `call-${number}` })));
    await watch.says(`warned claude:marker-${sent}:`);
    samples.push(memory(pid));
  }
  const each = `${((cpuTime(pid) - before) / EVENTS / 1000).toFixed(0)} µs of CPU an event`;
  const title = `${EVENTS.toLocaleString("en")} events in ${sessions} session${sessions > 1 ? "s" : ""}`;
  console.log(
    `${title}: ${samples.join(", ")} MB after each fifth; peak ${memory(pid, "VmHWM")} MB; ${each}`,
  );
  return watch;
}

const [fresh, one, many] = [await start(), await load(1), await load(200)];
const lines = [
  idle("idle", fresh),
  idle("idle after those in 1 session", one),
  idle("idle with the 200 sessions", many),
];
console.log(
  `${(await Promise.all(lines)).join("\n")}\ntargets: idle under 0.2% of a core and 70 MB, and flat`,
);
for (const { child } of [fresh, one, many]) child.kill();
