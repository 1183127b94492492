// For comparing the resident process with `guard hook`: every case in the fixtures, and a way to put one to either.
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { payload, readCases } from "./cases.mjs";
import { ROOT } from "./home.mjs";
import { begin, hookCommand } from "./resident.mjs";

export const FIXTURES = join(ROOT, "test/fixtures");
export const CASES = readdirSync(FIXTURES)
  .filter((name) => name.endsWith(".jsonl"))
  .flatMap((name) => readCases(join(FIXTURES, name)));

export function payloadOf(item, home, session_id) {
  if (!item.input || item.input.file_path) return payload(item, home.home, session_id);
  return JSON.stringify(
    home.payload("", { session_id, tool_name: item.tool, tool_input: item.input }),
  );
}

export function ask(home, args, input, direct) {
  const command = [...hookCommand(home, { direct }), ...args];
  const { stdin, reply } = begin(command, { env: home.env, cwd: home.project });
  stdin.end(input);
  return reply;
}
