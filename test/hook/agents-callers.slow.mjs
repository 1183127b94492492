// Agents that run another agent's hook, and prompts that no user wrote.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { describe, test } from "node:test";
import { GUARD, makeHome } from "../support/home.mjs";
import {
  CALL,
  captured,
  outcomeOf,
  SILENT,
  send,
  sendResult,
  shellCall,
} from "../support/payloads.mjs";

/** The caller, and the agent whose hook it also runs. */
const BORROWERS = [
  ["grok", "claude"],
  ["cursor", "claude"],
  ["vscode", "copilot"],
  ["vscode", "claude"],
];

const isRefusal = ({ status, stdout }) => status === 2 || stdout.permission === "deny";

for (const [caller, owner] of BORROWERS) {
  describe(`${caller}, through ${owner}'s hook`, () => {
    const home = makeHome({ world: true });
    function entriesOf(action) {
      const logged = home.log().length;
      action();
      return home.log().slice(logged);
    }

    test("is recognised, and judged in its project", () => {
      const [entry] = entriesOf(() => {
        const payload = shellCall(home, caller, "rm -rf notes");
        assert.ok(isRefusal(send(home, owner, payload, [], { cwd: home.home })));
      });
      assert.deepEqual(
        [entry.agent, entry.project, entry.rule],
        [caller, home.project, "destructive-rm"],
      );
    });

    test("cannot read a key with its own file tool", () => {
      const key = join(home.home, ".ssh/id_ed25519");
      const [tool, input] = {
        grok: ["read_file", { target_file: key }],
        cursor: ["Read", { file_path: key }],
        vscode: ["read_file", { filePath: key }],
      }[caller];
      const payload = CALL[caller](home, tool, input);
      assert.equal(outcomeOf(home, owner, payload), "stopped by print-secret");
    });

    test("has a call logged once when its own hook fires too, and both hooks block", () => {
      const payload = shellCall(home, caller, "rm -rf data");
      const entries = entriesOf(() => {
        assert.ok(isRefusal(send(home, owner, payload)));
        assert.ok(isRefusal(send(home, caller, payload)));
      });
      assert.equal(entries.length, 1);
    });

    test("has a call logged once when both hooks fire at the same moment", async () => {
      const input = JSON.stringify(shellCall(home, caller, "echo together"));
      const ended = [owner, caller].map((agent) => {
        const hook = spawn(process.execPath, [GUARD, "hook", agent], { env: home.env });
        hook.stdin.end(input);
        return once(hook, "close");
      });
      await Promise.all(ended);
      assert.equal(home.log().filter((entry) => entry.command === "echo together").length, 1);
    });

    test("has two calls with the same command logged twice", () => {
      const repeat = () => send(home, owner, shellCall(home, caller, "echo again"));
      assert.equal(entriesOf(() => [repeat(), repeat()]).length, 2);
    });
  });
}

describe("Cursor", () => {
  const home = makeHome({ world: true });

  test("gets a block's reason in both of its messages", () => {
    const { stdout } = send(home, "cursor", shellCall(home, "cursor", "rm -rf notes"));
    assert.equal(stdout.permission, "deny");
    assert.match(stdout.user_message, /notes\/ideas\.md/);
    assert.match(stdout.agent_message, /notes\/ideas\.md/);
  });

  test("is blocked where another agent would be asked, since it does not enforce an ask", () => {
    for (const hook of ["cursor", "claude"]) {
      assert.ok(isRefusal(send(home, hook, shellCall(home, "cursor", "terraform destroy"))));
      assert.equal(home.log().at(-1).action, "blocked");
    }
  });

  test("gets no decision on a harmless call", () => {
    assert.deepEqual(send(home, "cursor", shellCall(home, "cursor", "ls")), SILENT);
  });

  test("leaves no email address in the log", () => {
    assert.doesNotMatch(JSON.stringify(home.log()), /dev@example\.com/);
  });
});

describe("VS Code", () => {
  const home = makeHome({ world: true });

  test("is judged in the hook's folder when its payload names none", () => {
    const payload = { ...shellCall(home, "vscode", "rm -rf notes"), cwd: undefined };
    assert.equal(outcomeOf(home, "copilot", payload), "stopped by destructive-rm");
  });

  test("is asked in the nested form, even through Copilot's hook", () => {
    const { stdout } = send(home, "copilot", shellCall(home, "vscode", "terraform destroy"));
    assert.equal(stdout.hookSpecificOutput.permissionDecision, "ask");
  });
});

describe("only a prompt that the user wrote starts a turn", () => {
  /** Edits one file before the prompt and one after it, and gives both after `guard rewind`. */
  function rewindAcross(agent, name, more) {
    const home = makeHome({ world: true });
    const first = captured(home, agent, "UserPromptSubmit");
    const { session_id } = first;
    function edit(file) {
      const call = { ...shellCall(home, agent, `./edit ${file}`), session_id };
      send(home, agent, call);
      home.write(file, "edited");
      sendResult(home, agent, call);
    }
    send(home, agent, first, "UserPromptSubmit");
    edit("draft.txt");
    send(home, agent, captured(home, agent, name, more), "UserPromptSubmit");
    edit("notes/ideas.md");
    assert.equal(home.guard(["rewind"]).status, 0);
    return [home.read("draft.txt"), home.read("notes/ideas.md")];
  }
  const ONE_TURN = ["KEEP-draft\n", "KEEP-ideas\n"];
  const TWO_TURNS = ["edited", "KEEP-ideas\n"];

  test("Qwen's empty prompt after each tool does not", () => {
    assert.deepEqual(rewindAcross("qwen", "UserPromptSubmit-after-a-tool"), ONE_TURN);
  });

  test("Grok's prompt at the end of a background task does not", () => {
    const more = { promptId: "task-completed-01a2d5c8", prompt: "A background task has ended." };
    assert.deepEqual(rewindAcross("grok", "UserPromptSubmit", more), ONE_TURN);
  });

  for (const agent of ["qwen", "grok", "kimi"]) {
    test(`the user's next prompt in ${agent} does`, () => {
      const more = { promptId: "second", prompt_id: "second" };
      assert.deepEqual(rewindAcross(agent, "UserPromptSubmit", more), TWO_TURNS);
    });
  }
});
