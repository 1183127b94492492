// What `guard watch` costs on the default config, with no gateway: idle, over 100,000 events, and with 200 sessions.
// Reads /proc, so it needs Linux.
//
//   node test/bench/watch.mjs
import { once } from "node:events";
import { appendFileSync, readdirSync, readFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually, makeHome } from "../support/home.mjs";

const IDLE_SECONDS = 20;
const EVENTS = 100_000;
const BATCH = 200; // events written at once, every 20 ms

const megabytes = (pid, field = "VmRSS") =>
  (
    Number(new RegExp(`${field}:\\s+(\\d+)`).exec(readFileSync(`/proc/${pid}/status`, "utf8"))[1]) /
    1024
  ).toFixed(1);

/** Nanoseconds on a core, over all threads. /proc/PID/stat counts in steps of 10 ms, too coarse for an idle process. */
const cpuTime = (pid) =>
  readdirSync(`/proc/${pid}/task`)
    .map((task) => Number.parseInt(readFileSync(`/proc/${pid}/task/${task}/schedstat`, "utf8"), 10))
    .reduce((sum, time) => sum + time);

async function start() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const OPENCLAW_GATEWAY_PORT = String(server.address().port);
  await once(server.close(), "close");
  const home = makeHome();
  const child = home.start(["watch"], { env: { ...home.env, OPENCLAW_GATEWAY_PORT } });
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
  return `${title}: ${share.toFixed(3)}% of a core, ${megabytes(pid)} MB`;
}

/** Feeds calls and their results to `sessions` sessions that never end, as lines copied from the real hook's. */
async function load(sessions) {
  const watch = await start();
  const { home, pid } = watch;
  const [log, events] = ["activity.jsonl", "events.jsonl"].map((name) =>
    join(home.home, ".guard", name),
  );
  home.hook("ls");
  home.guard(["hook", "claude", "PostToolUse"], { input: JSON.stringify(home.payload("ls")) });
  const [call, result] = [log, events].map((file) => JSON.parse(readFileSync(file, "utf8")));
  const append = (file, template, rows) => {
    const ts = new Date().toISOString();
    appendFileSync(
      file,
      rows.map((row) => `${JSON.stringify({ ...template, ts, ...row })}\n`).join(""),
    );
  };
  const [samples, before] = [[], cpuTime(pid)];
  for (let sent = 0; sent < EVENTS; await sleep(20)) {
    const ids = Array.from({ length: BATCH / 2 }, (_, index) => sent / 2 + index);
    const keys = (id) => ({
      session: `session-${id % sessions}`,
      call: `toolu_${String(id).padStart(24, "0")}`,
    });
    const command = (id) =>
      `grep -rn "pattern ${id}" src/ test/ --include="*.ts" | grep -v node_modules | head -20`;
    append(
      log,
      call,
      ids.map((id) => ({ ...keys(id), hash: String(id).padStart(16, "0"), command: command(id) })),
    );
    append(events, result, ids.map(keys));
    sent += BATCH;
    if (sent % (EVENTS / 5)) continue;
    // A loop as the last lines: its finding proves that guard has read everything before it.
    append(
      log,
      call,
      [1, 2, 3, 4, 5].map((id) => ({ session: `marker-${sent}`, call: `marker-${id}` })),
    );
    await watch.says(`aborted claude:marker-${sent}:`);
    samples.push(megabytes(pid));
  }
  const each = `${((cpuTime(pid) - before) / EVENTS / 1000).toFixed(0)} µs of CPU an event`;
  const title = `${EVENTS.toLocaleString("en")} events in ${sessions} session${sessions > 1 ? "s" : ""}`;
  console.log(
    `${title}: ${samples.join(", ")} MB after each fifth; peak ${megabytes(pid, "VmHWM")} MB; ${each}`,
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
