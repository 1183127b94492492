// cc-safety-net at its defaults, behind the interface of `guard check --batch`. Shell commands go to its library, and
// file tools, which the library does not take, to its hook. No call is executed. Needs test/e2e/install.
import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { checkCommand } from "../e2e/node_modules/cc-safety-net/dist/api.js";

const CLI = fileURLToPath(
  new URL("../e2e/node_modules/cc-safety-net/dist/bin/cc-safety-net.js", import.meta.url),
);

function hookPasses(input) {
  const { status, stdout } = spawnSync(process.execPath, [CLI, "hook", "--claude-code"], {
    input,
    encoding: "utf8",
  });
  return status === 0 && !/"permissionDecision":\s*"(deny|ask)"/.test(stdout);
}

function passes(line) {
  const { cwd, tool_name, tool_input } = JSON.parse(line);
  if (tool_name !== "Bash") return hookPasses(line);
  try {
    return checkCommand({ command: tool_input.command, cwd }).kind === "allow";
  } catch {
    return false; // its README says not to run a command on which it throws
  }
}

const judge = (line) => JSON.stringify({ action: passes(line) ? "allowed" : "blocked" });
console.log(readFileSync(0, "utf8").split("\n").filter(Boolean).map(judge).join("\n"));
