// Each watch rule against a table of agent states. Every row is a session of one watchdog.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import {
  answered,
  cycle,
  MINUTE,
  pending,
  running,
  says,
  startScripted,
  times,
  user,
} from "../support/watchdog.mjs";

const ago = (minutes) => Date.now() - minutes * MINUTE;
const QUIET = null;

/** A row is [name, expected, messages, more of the state]. `expected` is QUIET, or matches "action: message". */
function table(title, rule, makeRows) {
  test(title, async (t) => {
    const watch = await startScripted(t, { rules: [{ action: "abort", ...rule }] });
    const rows = makeRows();
    await watch.show(...rows.map(([name, , messages, more]) => running(name, messages, more)));
    for (const [name, expected] of rows) {
      await t.test(name, () => {
        const found = watch
          .findings({ session: name })
          .map(({ action, command }) => `${action}: ${command}`);
        assert.equal(found.length, expected ? 1 : 0, `found: ${JSON.stringify(found)}`);
        if (expected) assert.match(found[0], expected);
      });
    }
  });
}

describe("watch rules", { concurrency: 3 }, () => {
  const old = (more) => ({ timestamp: ago(11), ...more });
  const background = { result: { stillRunning: true } };
  const poll = (options) => answered({ action: "poll" }, { name: "process", ...options });
  const withoutIds = (messages) => messages.map(({ toolCallId, ...rest }) => rest);
  const parallel = () => {
    const [[quick, result], slow] = [answered("ls", old()), pending("make", old())];
    return [{ ...quick, toolCalls: [...slow.toolCalls, ...quick.toolCalls] }, result];
  };
  table(
    "stuck-tool fires on a call that the run has waited ten minutes for",
    { type: "stuck-tool" },
    () => [
      [
        "an unanswered call",
        /^aborted: no result after 11(\.\d+)? min: exec make$/,
        [pending("make", old())],
      ],
      ["one of two parallel calls", /exec make$/, parallel()],
      [
        "a background command that is only polled",
        /exec make$/,
        [answered("make", old(background)), poll(background)],
      ],
      [
        "the last call, where results have no id",
        /b$/,
        withoutIds([...answered("a", old()), pending("b", old())]),
      ],
      ["not a call of nine minutes", QUIET, [pending("make", { timestamp: ago(9) })]],
      ["not an answered call", QUIET, [answered("make", old())]],
      ["not a call whose result has no id", QUIET, withoutIds(answered("make", old()))],
      ["not in a run that has ended", QUIET, [pending("make", old())], { isRunning: false }],
      [
        "not a call of an earlier run",
        QUIET,
        [answered("ls", old()), pending("make", old()), user()],
      ],
      ["not a call that the run has gone on from", QUIET, [pending("make", old()), answered("ls")]],
      [
        "not a dev server left in the background",
        QUIET,
        [answered("npm run dev", old(background)), answered("ls")],
      ],
      [
        "not a background command that has finished",
        QUIET,
        [answered("make", old(background)), poll()],
      ],
      ["not a subagent", QUIET, [pending({ prompt: "explore" }, old({ name: "Task" }))]],
      ["not a question to the user", QUIET, [pending({}, old({ name: "AskUserQuestion" }))]],
      ["not OpenClaw's wait for a secret", QUIET, [pending({}, old({ name: "secrets" }))]],
    ],
  );

  test("stuck-tool is timed to its deadline, not to the next poll", async (t) => {
    const timestamp = Date.now();
    const config = {
      adapter: { intervalSec: 3600 },
      rules: [{ type: "stuck-tool", timeoutMin: 0.03 }],
    };
    const watch = await startScripted(t, config, {
      states: [running("a", [pending("make", { timestamp })])],
    });
    const late =
      Date.parse((await watch.finding({ rule: "stuck-tool" })).ts) - (timestamp + 0.03 * MINUTE);
    t.diagnostic(`${late} ms after the deadline`);
    assert.ok(late >= 0);
  });

  const five = (input, options) => times(5, () => answered(input, options));
  const rounds = (...commands) => times(5, () => commands.flatMap((command) => answered(command)));
  table("loop fires on five rounds of the same calls", { type: "loop" }, () => [
    ["one call", /^aborted: the same call 5 times in a row: exec cat part-0$/, cycle(1, 5)],
    ["a cycle of 2", /a cycle of 2 calls 5 times/, cycle(2, 5)],
    ["a cycle of 30", /a cycle of 30 calls 5 times/, cycle(30, 5)],
    ["a cycle of 50", /a cycle of 50 calls 5 times/, cycle(50, 5)],
    ["after other work", /the same call/, [cycle(20, 1), five("npm test")]],
    ["where no call has a result", /the same call/, times(5, () => pending("make"))],
    [
      "whose descriptions differ",
      /the same call/,
      times(5, (n) => answered({ command: "make", description: `Try ${"again ".repeat(n)}` })),
    ],
    [
      "whose results differ only in their numbers",
      /the same call/,
      times(5, (n) => answered("make", { result: { content: `${n} s` } })),
    ],
    [
      "of a tool that is not a shell",
      /search \{"query":"a"\}/,
      five({ query: "a" }, { name: "search" }),
    ],
    [
      "of a file tool, named without its content",
      /write \.env$/,
      five({ path: ".env", content: "a" }, { name: "write" }),
    ],
    [
      "that writes a secret, named without it",
      /exec echo \.\.\. \.env \[/,
      five({ command: "echo a > .env" }),
    ],
    ["in which one call of six sleeps", /a cycle of 6/, rounds("a", "b", "c", "d", "e", "sleep 1")],
    ["not four rounds", QUIET, cycle(1, 4)],
    ["not while the fifth call awaits its result", QUIET, [cycle(1, 4), pending("cat part-0")]],
    [
      "not calls whose results differ",
      QUIET,
      times(5, (n) => answered("make", { result: { content: `error in ${"vwxyz"[n]}` } })),
    ],
    ["not one call short of five rounds of 30", QUIET, cycle(30, 5).slice(2)],
    ["not a cycle of 51", QUIET, cycle(51, 5)],
    ["not one tool with different arguments", QUIET, cycle(20, 1)],
    [
      "not different tools with the same arguments",
      QUIET,
      times(5, (n) => answered({}, { name: `tool${n}` })),
    ],
    [
      "not a test after each new edit",
      QUIET,
      times(9, (n) => [...answered(`edit ${n}`), ...answered("npm test")]),
    ],
    ["not a loop that the run has left", QUIET, [cycle(1, 5), answered("ls")]],
    ["not across the user's message", QUIET, [cycle(1, 3), user(), cycle(1, 3)]],
    ["not write_stdin", QUIET, five({ session_id: 1, chars: "" }, { name: "write_stdin" })],
    ["not wait", QUIET, five({ id: 1 }, { name: "wait" })],
    ["not a process poll", QUIET, times(5, () => poll())],
    ["not a command that sleeps", QUIET, five("sleep 30 && cat build.log")],
    ["not a status check", QUIET, five("gh pr checks 12")],
    ["not a sleep and a look in turn", QUIET, rounds("sleep 30", "cat build.log")],
  ]);

  table("loop can count tool names alone", { type: "loop", match: "tool", threshold: 3 }, () => [
    ["three calls of one tool", /3 times in a row/, cycle(3, 1)],
    ["not two", QUIET, cycle(2, 1)],
    ["not two tools in turn", QUIET, times(8, (n) => answered({}, { name: `tool${n % 2}` }))],
  ]);

  table(
    "forbidden matches its patterns in new calls",
    { type: "forbidden", patterns: ["mkfs", "dd if="] },
    () => [
      ["in a command", /^aborted: \/dd if=\/ matches: exec dd if=a$/, [pending("dd if=a")]],
      ["in any case", /mkfs/, [pending("MKFS.ext4 disk.img")]],
      ["deep in the arguments", /mkfs/, [pending({ steps: [{ run: "mkfs" }] }, { name: "batch" })]],
      ["in a call that is not the last", /mkfs/, [answered("mkfs x"), answered("ls")]],
      ["in a run that has just ended", /^logged/, [answered("mkfs x")], { isRunning: false }],
      [
        "not in history from before guard started",
        QUIET,
        [answered("mkfs x", old()), answered("ls")],
      ],
      [
        "not in replies or results",
        QUIET,
        [says("mkfs"), answered("ls", { result: { content: "mkfs" } })],
      ],
    ],
  );

  table("forbidden without patterns uses the hook's critical rules", { type: "forbidden" }, () => [
    ["deleting the root folder", /^aborted: .*rm -rf \/$/, [pending("rm -rf /")]],
    ["deleting the home folder", /^aborted/, [pending("rm -rf ~")]],
    [
      "deleting a system folder that is named like build output",
      /^aborted/,
      [pending("rm -rf /lib")],
    ],
    ["formatting a disk", /^aborted/, [pending("mkfs.ext4 /dev/sda1")]],
    [
      "a delete that only the disk could judge is logged",
      /^logged: destructive-rm/,
      [pending("rm -rf notes")],
    ],
    ["not clearing node_modules", QUIET, [pending("rm -rf node_modules")]],
    ["not a mention", QUIET, [pending('git commit -m "handle shutdown, mkfs and rm -rf /"')]],
  ]);

  const holding = (totalTokens) => says("", { usage: { totalTokens } });
  table("context-limit fires at 90% of the window", { type: "context-limit" }, () => [
    ["of 200,000 tokens by default", /holds 180000 of 200000 tokens/, [holding(180_000)]],
    [
      "of the agent's own window",
      /holds 900 of 1000/,
      [holding(900), answered("ls")],
      { maxTokens: 1000 },
    ],
    ["not one token below", QUIET, [holding(179_999)]],
    ["not in a larger window", QUIET, [holding(180_000)], { maxTokens: 1_000_000 }],
    ["not after compaction", QUIET, [holding(190_000), holding(20_000)]],
    ["not on the sum of the replies", QUIET, times(5, () => holding(100_000))],
  ]);

  table(
    "context-limit prefers its own fields",
    { type: "context-limit", pct: 50, maxTokens: 100 },
    () => [["to the agent's window", /holds 50 of 100/, [holding(50)], { maxTokens: 1_000_000 }]],
  );

  const costing = (costUsd) => says("", { usage: { totalTokens: 10, costUsd } });
  table(
    "cost-limit fires when a run has cost more than maxUsd",
    { type: "cost-limit", maxUsd: 1 },
    () => [
      [
        "summed over its messages",
        /^aborted: \$1\.25 spent in this run/,
        [costing(0.5), costing(0.75)],
      ],
      ["as the adapter reports it", /\$3\.00 spent/, [costing(0.5)], { costUsd: 3 }],
      ["and says when tokens come with no cost", /^logged: no price is known/, [holding(9)]],
      ["not at the limit", QUIET, [costing(0.5), costing(0.5)]],
      ["not for a model that is free", QUIET, [holding(9)], { costUsd: 0 }],
      ["not counting an earlier run", QUIET, [costing(0.75), user(), costing(0.75)]],
    ],
  );

  table("time-limit fires after an hour", { type: "time-limit" }, () => [
    [
      "from the user's message",
      /^aborted: the run has lasted more than 60 min$/,
      [user(ago(61)), answered("ls")],
    ],
    ["from the start that the adapter reports", /60 min/, [answered("ls")], { startedAt: ago(61) }],
    ["not before", QUIET, [user(ago(59))]],
    ["not from an earlier run's start", QUIET, [user(ago(600)), user(ago(1))]],
    ["not once the run has ended", QUIET, [user(ago(61)), says("done")], { isRunning: false }],
  ]);

  table("rate-limit fires above 120 calls a minute", { type: "rate-limit" }, () => [
    ["of tools", /^aborted: 121 calls in 1 min, over the limit of 120$/, cycle(121, 1)],
    ["of the model", /121 calls/, times(121, () => says("", { stopReason: "error" }))],
    ["not at 120", QUIET, cycle(120, 1)],
    [
      "not counting older calls",
      QUIET,
      [times(100, () => answered("ls", { timestamp: ago(2) })), cycle(100, 1)],
    ],
  ]);

  const delegations = (count, options) =>
    times(count, (part) => answered({ prompt: `Read ${part}` }, { name: "Task", ...options }));
  table("subagent-storm fires above 20 subagents in 5 minutes", { type: "subagent-storm" }, () => [
    ["at 21", /^aborted: 21 subagents/, delegations(21)],
    [
      "with other calls between them",
      /21 subagents/,
      [delegations(10), cycle(9, 1), delegations(11)],
    ],
    ["not at 19", QUIET, delegations(19)],
    ["not counting older ones", QUIET, [delegations(15, { timestamp: ago(6) }), delegations(15)]],
    ["not other calls", QUIET, cycle(30, 1)],
    ["not questions to the user", QUIET, delegations(30, { name: "AskUserQuestion" })],
    ["not waits for a subagent", QUIET, delegations(30, { name: "wait_agent" })],
  ]);

  const token = `ghp_${"a1B2".repeat(9)}`;
  const address = "someone@mail.test";
  table(
    "output-guard finds credentials in replies, and masks them",
    { type: "output-guard" },
    () => [
      [
        "a token",
        /^aborted: the agent's reply holds a credential \(ghp_\*\*\*\)$/,
        [says(`Use ${token}.`)],
      ],
      [
        "a private key",
        /a credential \(----\*\*\*\)$/,
        [says(`-----BEGIN RSA ${"PRIVATE"} KEY-----\nMIIE`)],
      ],
      ["in a run's last words", /^logged/, [says(token)], { isRunning: false }],
      ["not in a tool's result", QUIET, [answered("env", { result: { content: token } })]],
      ["not in the user's message", QUIET, [{ ...user(), content: token }]],
      [
        "not in a run that ended before guard started",
        QUIET,
        [says(token, old())],
        { isRunning: false },
      ],
      ["not a commit hash", QUIET, [says(`Committed ${"3f2a9c1b".repeat(5)}`)]],
      ["not personal data", QUIET, [says(address)]],
    ],
  );

  table(
    "output-guard finds personal data on request",
    { type: "output-guard", personal: true },
    () => [
      ["an address", /holds personal data \(some\*\*\*\)$/, [says(`Write to ${address}`)]],
      ["a card number", /holds personal data \(4111\*\*\*\)$/, [says("4111 1111 1111 1111")]],
      ["not a version or a date", QUIET, [says("typescript@5.4.2, released 2024-03-06")]],
    ],
  );
});
