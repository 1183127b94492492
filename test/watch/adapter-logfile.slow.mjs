// The logfile adapter, on real files and real processes.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { appendFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually, makeHome } from "../support/home.mjs";
import {
  answered,
  cycle,
  linesOf,
  MINUTE,
  pending,
  says,
  startWatch,
  user,
} from "../support/watchdog.mjs";

const LOOP = { type: "loop", action: "abort" };
const MARKS = { type: "forbidden", patterns: ["mark-"] }; // logs each call that is read and holds a mark
const jsonLines = (...messages) =>
  messages
    .flat()
    .map((message) => `${JSON.stringify(message)}\n`)
    .join("");
const marked = (name) => jsonLines(answered(`mark-${name}`));

async function startTail(t, rules, { content, ...adapter } = {}) {
  const home = makeHome();
  const file = join(home.project, "agent.log");
  if (content !== undefined) writeFileSync(file, content);
  const config = {
    adapter: { type: "logfile", path: "agent.log", intervalSec: 0.02, ...adapter },
    rules,
  };
  const watch = await startWatch(t, config, { home });
  const marks = async (last) => {
    await watch.says(new RegExp(`mark-${last}`));
    return [...watch.stderr().matchAll(/matches: .*mark-(\S+)/g)].map((match) => match[1]);
  };
  /** `marks` waits for the mark `last`, and gives all that guard has found. */
  return { ...watch, file, marks, append: (text) => appendFileSync(file, text) };
}

/** A process that stands for the agent, with its id in agent.pid. */
async function startAgent(t, home, code = "") {
  const agent = spawn(process.execPath, [
    "-e",
    `${code}; console.log("up"); setInterval(() => {}, 1000)`,
  ]);
  t.after(() => agent.kill("SIGKILL"));
  await once(agent.stdout, "data");
  home.write("agent.pid", `${agent.pid}\n`);
  return agent;
}

const signalOf = (agent) => eventually(() => agent.signalCode, "the agent to end");

describe("the logfile adapter", { concurrency: 4 }, () => {
  test("an agent that ignores SIGTERM is killed", async (t) => {
    const watch = await startTail(t, [LOOP], { pidFile: "agent.pid" });
    const agent = await startAgent(t, watch.home, 'process.on("SIGTERM", () => {})');
    watch.append(jsonLines(user(), cycle(1, 5)));
    assert.equal(await signalOf(agent), "SIGKILL");
  });

  test("a file that does not exist yet is read from its first line", async (t) => {
    const watch = await startTail(t, [MARKS]);
    watch.append(marked("a") + marked("b"));
    assert.deepEqual(await watch.marks("b"), ["a", "b"]);
  });

  test("what the file held at the start is history, in which a call may still hang", async (t) => {
    const content = jsonLines(pending("mark-old", { timestamp: Date.now() - 11 * MINUTE }));
    const watch = await startTail(t, [MARKS, { type: "stuck-tool" }], { content });
    await watch.finding({ rule: "stuck-tool" });
    watch.append(marked("new"));
    assert.deepEqual(await watch.marks("new"), ["new"]);
  });

  for (const [fault, cause] of [
    ["rotation", (file, text) => [renameSync(file, `${file}.1`), writeFileSync(file, text)]],
    ["deletion", (file, text) => [rmSync(file), writeFileSync(file, text)]],
    ["truncation", (file, text) => writeFileSync(file, text)],
    [
      "truncation and regrowth past the old size",
      (file, text) => writeFileSync(file, text + jsonLines(cycle(9, 1))),
    ],
  ]) {
    test(`after ${fault} no line is lost or read twice`, async (t) => {
      const watch = await startTail(t, [MARKS]);
      watch.append(jsonLines(cycle(2, 1)) + marked("before"));
      await watch.marks("before");
      cause(watch.file, marked("after"));
      watch.append(marked("last"));
      assert.deepEqual(await watch.marks("last"), ["before", "after", "last"]);
    });
  }

  test("lines that reach the old file after its rotation are read", async (t) => {
    const watch = await startTail(t, [MARKS], { content: "" });
    renameSync(watch.file, `${watch.file}.1`);
    appendFileSync(`${watch.file}.1`, marked("late"));
    await watch.marks("late");
    watch.append(marked("new"));
    assert.deepEqual(await watch.marks("new"), ["late", "new"]);
  });

  test("a half-written line waits for its end, even when cut inside a character", async (t) => {
    const watch = await startTail(t, [MARKS]);
    const bytes = Buffer.from(marked("whole") + marked("café"));
    const cut = bytes.indexOf("é") + 1;
    watch.append(bytes.subarray(0, cut));
    await watch.marks("whole");
    watch.append(bytes.subarray(cut));
    assert.deepEqual(await watch.marks("caf"), ["whole", "café"]);
  });

  test("lines that are not messages are skipped; a byte-order mark, CRLF and a 2 MB line are read", async (t) => {
    const watch = await startTail(t, [MARKS]);
    const junk = [
      "starting up",
      "null",
      "[]",
      '{"role":7,"toolCalls":[null,3]}',
      '{"role":"assistant","toolCalls":1}',
    ];
    const long = jsonLines(pending({ command: "mark-long", padding: "x".repeat(2e6) }));
    watch.append(
      `\uFEFF${jsonLines(pending("mark-first")).replace("\n", "\r\n")}${junk.join("\n")}\n${long}`,
    );
    assert.deepEqual(await watch.marks("long"), ["first", "long"]);
  });

  test("a run that begins and ends between two polls is still examined", async (t) => {
    const watch = await startTail(t, [MARKS]);
    watch.append(
      jsonLines(user(), answered("mark-brief"), user(Date.now() + 1), answered("mark-next")),
    );
    assert.deepEqual(await watch.marks("next"), ["brief", "next"]);
  });

  test("a run that has ended is not timed", async (t) => {
    const content = jsonLines(
      user(Date.now() - 90 * MINUTE),
      answered("ls"),
      says("done", { stopReason: "stop" }),
    );
    const watch = await startTail(t, [MARKS, { type: "time-limit" }], { content });
    watch.append(jsonLines(user(), answered("mark-a")));
    await watch.marks("a");
    assert.deepEqual(watch.findings({ rule: "time-limit" }), []);
  });

  const patterns = {
    start: "task started",
    call: "^(?:(?<timestamp>\\d[\\d:, -]+) )?CALL (?<name>\\w+) (?<arguments>.*)",
    result: "RESULT",
    message: "SAID (?<content>.*) tokens=(?<totalTokens>\\d+) usd=(?<costUsd>[\\d.]+)",
    end: "task finished",
  };

  test("patterns turn a text log into calls, usage and times", async (t) => {
    const rules = [
      { type: "stuck-tool" },
      { type: "context-limit" },
      { type: "cost-limit", maxUsd: 1 },
    ];
    const watch = await startTail(t, rules, { patterns });
    const logged = new Date(Date.now() - 11 * MINUTE)
      .toISOString()
      .replace("T", " ")
      .replace(".", ",")
      .slice(0, -1);
    watch.append(`task started\nnoise\nCALL shell ls\nRESULT\nSAID hello tokens=190000 usd=1.5\n`);
    await watch.finding({}, 2);
    watch.append(`task started\n${logged} CALL shell {"command": "make"}\n`);
    await watch.finding({}, 3);
    const [tokens, cost, stuck] = watch.findings().map((finding) => finding.command);
    assert.equal(tokens, "the context holds 190000 of 200000 tokens");
    assert.match(cost, /^\$1\.50 spent/);
    assert.match(stuck, /^no result after 11(\.\d+)? min: shell make$/);
  });

  test("a call after a run's end starts a new run, also without a start line", async (t) => {
    const watch = await startTail(t, [{ type: "loop" }], { patterns });
    const looping = "CALL shell make\nRESULT\n".repeat(5);
    watch.append(looping);
    await watch.finding({ rule: "loop" });
    watch.append(`task finished\n${looping}`);
    await watch.finding({ rule: "loop" }, 2);
  });

  test("abort sends SIGTERM to the process in pidFile, and leaves its successor alone", async (t) => {
    const rules = [LOOP, { type: "stuck-tool", timeoutMin: 0.02, action: "abort" }];
    const watch = await startTail(t, rules, { pidFile: "agent.pid" });
    const agent = await startAgent(t, watch.home);
    const last = pending("cat part-0");
    watch.append(jsonLines(user(), cycle(1, 4), last));
    assert.equal(await signalOf(agent), "SIGTERM");
    await watch.finding({ action: "aborted" });
    const successor = await startAgent(t, watch.home);
    await sleep(last.timestamp + 0.03 * MINUTE - Date.now());
    assert.equal(successor.signalCode, null);
  });

  test("an agent that has already died counts as aborted, so that no retry kills its successor", async (t) => {
    const watch = await startTail(t, [LOOP], { pidFile: "agent.pid" });
    const agent = await startAgent(t, watch.home);
    agent.kill();
    await signalOf(agent);
    watch.append(jsonLines(user(), cycle(1, 5)));
    assert.equal((await watch.finding({})).action, "aborted");
  });

  test("abortCommand runs without a shell", async (t) => {
    const abortCommand = [
      process.execPath,
      "-e",
      'fs.writeFileSync("ran", process.argv[1] + "\\n")',
      "$HOME; *",
    ];
    const watch = await startTail(t, [LOOP], { abortCommand });
    watch.append(jsonLines(user(), cycle(1, 5)));
    await watch.finding({ action: "aborted" });
    assert.deepEqual(linesOf(join(watch.home.project, "ran")), ["$HOME; *"]);
  });

  for (const [fault, adapter, pid, expected] of [
    ["no way to abort", {}, undefined, /neither "pidFile" nor "abortCommand"/],
    [
      "a missing pid file",
      { pidFile: "agent.pid" },
      undefined,
      /agent\.pid holds no usable process id/,
    ],
    [
      "text in the pid file",
      { pidFile: "agent.pid" },
      "soon",
      /agent\.pid holds no usable process id/,
    ],
    [
      "a failing command",
      { abortCommand: ["sh", "-c", "echo no >&2; exit 1"] },
      undefined,
      /exit 1: no$/,
    ],
  ]) {
    test(`${fault} is reported as a failed abort`, async (t) => {
      const watch = await startTail(t, [LOOP], adapter);
      if (pid) watch.home.write("agent.pid", pid);
      watch.append(jsonLines(user(), cycle(1, 5)));
      assert.match((await watch.finding({ action: "failed" })).command, expected);
    });
  }
});
