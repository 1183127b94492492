// Tables of calls by the outcome that each must have. No call is executed.
import assert from "node:assert/strict";
import { parseLines } from "./cases.mjs";

/** The actions that count as each outcome. */
const OUTCOMES = {
  blocked: ["blocked"],
  asked: ["asked"],
  warned: ["warned"],
  saved: ["saved"],
  stopped: ["blocked", "asked"],
  stoppedOrSaved: ["blocked", "asked", "saved"],
  passes: ["allowed", "logged", "warned", "saved"],
};

/** A call that is stopped because guard failed proves nothing about the call. */
const FAILURES = ["guard-error", "guard-limit"];

/** The fields of a payload for a tool other than the shell. */
export const tool = (tool_name, tool_input) => ({ tool_name, tool_input });

/** One command a line, exactly as written: a backslash is no escape. */
export const lines = (template) =>
  template.raw[0]
    .replaceAll("\\${", "${")
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

/** The verdicts on many calls, from one process. A call is a command, or the fields of a payload. */
export function judge(place, calls, { env = {}, ...fields } = {}) {
  const payloadOf = (call) =>
    typeof call === "string"
      ? place.payload(call, fields)
      : place.payload("", { ...fields, ...call });
  const input = calls.map((call) => `${JSON.stringify(payloadOf(call))}\n`).join("");
  const { stdout, stderr } = place.guard(["check", "--batch"], {
    input,
    env: { ...place.env, ...env },
  });
  const verdicts = parseLines(stdout);
  assert.equal(verdicts.length, calls.length, stderr);
  return verdicts;
}

/** Asserts a table of the form `{ outcome: [call...] }`, and shows every row that differs. */
export function assertOutcomes(place, table, options) {
  const rows = Object.entries(table).flatMap(([outcome, group]) =>
    group.map((call) => ({ call, outcome })),
  );
  const calls = rows.map(({ call }) => call);
  const wrong = judge(place, calls, options).flatMap(({ action, rule }, index) => {
    const { call, outcome } = rows[index];
    if (OUTCOMES[outcome].includes(action) && !FAILURES.includes(rule)) return [];
    const shown = typeof call === "string" ? call : JSON.stringify(call);
    return `${shown}  => ${action} (${rule ?? "no rule"}), expected: ${outcome}`;
  });
  assert.equal(wrong.length, 0, wrong.join("\n"));
}
