// `guard hook`, `guard check` and the line that each call leaves in the log.
import assert from "node:assert/strict";
import { existsSync, mkdirSync, readFileSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { makeHome, ROOT } from "../support/home.mjs";
import { assertBlocked, assertSilentPass, noticeOf, snapshot } from "../support/verdicts.mjs";

const outcome = ({ rule, severity, action }) => ({ rule, severity, action });

describe("the hook", () => {
  test("blocks a recursive delete of a path that it cannot see, and logs it", () => {
    const home = makeHome();
    const reply = home.hook("rm -rf /tmp/test", {
      session_id: "abc-123",
      cwd: "/Users/you/project",
    });
    assertBlocked(reply, /destructive-rm/);
    assert.deepEqual(home.log().map(outcome), [
      { rule: "destructive-rm", severity: "critical", action: "blocked" },
    ]);
  });

  test("passes ls silently, and logs it", () => {
    const home = makeHome();
    assertSilentPass(home.hook("ls", { session_id: "abc-123", cwd: "/Users/you/project" }));
    assert.deepEqual(home.log().map(outcome), [{ rule: null, severity: null, action: "allowed" }]);
  });

  test("needs only tool_name and tool_input", () => {
    const home = makeHome();
    home.write("notes/ideas.md", "mine");
    const send = (command) =>
      home.guard(["hook"], {
        input: JSON.stringify({ tool_name: "Bash", tool_input: { command } }),
      });
    assertSilentPass(send("ls"));
    assertBlocked(send("rm -rf notes"), /notes\/ideas\.md/);
  });

  test("passes and logs a tool that it does not know", () => {
    const home = makeHome();
    assertSilentPass(home.hook("", { tool_name: "WebSearch", tool_input: { query: "rm -rf /" } }));
    assert.equal(home.log()[0].tool, "WebSearch");
  });

  test("a block gives the rule, what would be lost, a safe way on, and where the rules are edited", () => {
    const home = makeHome();
    home.write("notes/ideas.md", "mine");
    const reason = /destructive-rm.*"notes\/ideas\.md".*Instead: \S.*~\/\.guard\/rules\.json/s;
    assertBlocked(home.hook("rm -rf notes"), reason);
  });
});

describe("severities", () => {
  const home = makeHome();
  const rule = (severity) => ({
    name: severity,
    pattern: `^say-${severity}`,
    severity,
    description: "Because.",
  });
  home.write("../.guard/rules.json", { rules: ["critical", "ask", "warning", "info"].map(rule) });
  const assertLogged = (severity, action) =>
    assert.deepEqual(outcome(home.log().at(-1)), { rule: severity, severity, action });

  test("critical blocks", () => {
    assertBlocked(home.hook("say-critical"), /\[critical\] Because\./);
    assertLogged("critical", "blocked");
  });

  test("ask asks the human", () => {
    const { status, stdout } = home.hook("say-ask");
    const { permissionDecision, permissionDecisionReason } = JSON.parse(stdout).hookSpecificOutput;
    assert.deepEqual([status, permissionDecision], [0, "ask"]);
    assert.match(permissionDecisionReason, /Because\./);
    assertLogged("ask", "asked");
  });

  test("ask blocks where the agent cannot ask", () => {
    assertBlocked(
      home.guard(["hook", "codex"], { input: JSON.stringify(home.payload("say-ask")) }),
      /Because\./,
    );
    assertLogged("ask", "blocked");
  });

  test("warning shows the human a line, and never answers with an explicit allow", () => {
    const reply = home.hook("say-warning");
    assert.match(noticeOf(reply), /\[warning\] Because\./);
    assert.deepEqual(Object.keys(JSON.parse(reply.stdout)), ["systemMessage"]);
    assertLogged("warning", "warned");
  });

  test("info passes silently", () => {
    assertSilentPass(home.hook("say-info"));
    assertLogged("info", "logged");
  });

  test("the strictest match wins", () => {
    assertBlocked(home.hook("say-info\nsay-critical\nsay-warning"), /\[critical\]/);
  });

  test("a save names its undo command, unless it is a routine overwrite", () => {
    home.write("draft.txt", "mine");
    const notice = noticeOf(home.hook("rm draft.txt"));
    assert.ok(notice.includes(`guard undo ${home.log().at(-1).id}`), notice);
    assertSilentPass(home.hook("echo new > draft.txt"));
    for (const { severity, action } of home.log().slice(-2))
      assert.deepEqual([severity, action], ["warning", "saved"]);
  });

  test("the shipped rules with fixed names have their fixed severities", () => {
    home.hook("git push --force origin feature");
    home.hook("npm install -g typescript");
    assert.deepEqual(home.log().slice(-2).map(outcome), [
      { rule: "git-force-push", severity: "warning", action: "warned" },
      { rule: "npm-global-install", severity: "info", action: "logged" },
    ]);
  });
});

describe("when something goes wrong", () => {
  test("an unreadable payload is blocked and logged with the reason", () => {
    const home = makeHome();
    assertBlocked(home.guard(["hook"], { input: "{nope" }), /not JSON/);
    const [{ action, rule, reason }] = home.log();
    assert.deepEqual([action, rule], ["blocked", "guard-error"]);
    assert.match(reason, /not JSON/);
  });

  test("shell text that cannot be read passes only if no rule could apply", () => {
    const home = makeHome();
    assertSilentPass(home.hook("echo 'never closed"));
    assertBlocked(home.hook("rm -rf notes; echo 'never closed"), /cannot be read.*closing '/);
  });

  test("a broken rule file leaves the other layers in force, and the human is told", () => {
    const home = makeHome();
    const file = home.write("../.guard/rules.json", '{"rules": [];}');
    home.write(".guard/rules.json", {
      rules: [{ name: "no-deploy", pattern: "deploy", severity: "critical" }],
    });
    assert.ok(noticeOf(home.hook("ls")).includes(`${file}: line 1, column 13: unexpected ";"`));
    assertBlocked(home.hook("deploy"), /no-deploy/);
    assertBlocked(home.hook("rm -rf /tmp/test"), /destructive-rm/);
  });

  test("a log that cannot be written changes no verdict, and the human is told", () => {
    const home = makeHome();
    mkdirSync(join(home.home, ".guard/activity.jsonl"), { recursive: true });
    assert.match(noticeOf(home.hook("ls")), /the log cannot be written/);
    assertBlocked(home.hook("rm -rf /tmp/test"), /destructive-rm.*the log cannot be written/s);
  });

  test("a failed save blocks", () => {
    const home = makeHome();
    home.write("draft.txt", "mine");
    home.write("../.guard/store", "a file where the store should be");
    assertBlocked(home.hook("rm draft.txt"), /could not save/);
    assert.equal(home.log()[0].action, "blocked");
  });

  test("with the working folder gone, ls and cd pass and deletes are blocked", () => {
    const home = makeHome();
    rmSync(home.project, { recursive: true });
    const send = (command) =>
      home.guard(["hook"], { input: JSON.stringify(home.payload(command)), cwd: home.home });
    for (const command of ["ls", "cd .."]) assertSilentPass(send(command));
    for (const command of ["rm -rf notes", "rm draft.txt"])
      assertBlocked(send(command), /cannot tell/);
  });
});

describe("the log", () => {
  test("has one line for each call, with its fields, in a file that only the user can read", () => {
    const home = makeHome();
    mkdirSync(join(home.project, ".git"));
    const cwd = join(home.write("src/app.js", ""), "..");
    const before = Date.now();
    for (const command of ["ls -l", "ls -l", "ls -a"]) home.hook(command, { cwd });
    const [{ ts, id, hash, ...rest }, same, other] = home.log();
    const where = { agent: "claude", session: "test", project: home.project, cwd };
    assert.deepEqual(rest, {
      ...where,
      tool: "Bash",
      command: "ls -l",
      severity: null,
      rule: null,
      action: "allowed",
    });
    assert.equal(new Date(ts).toISOString(), ts);
    assert.ok(Date.parse(ts) >= before);
    assert.equal(new Set([id, same.id, other.id]).size, 3);
    assert.equal(hash, same.hash);
    assert.notEqual(hash, other.hash);
    assert.equal(statSync(join(home.home, ".guard/activity.jsonl")).mode & 0o777, 0o600);
    assert.equal(statSync(join(home.home, ".guard")).mode & 0o777, 0o700);
  });

  // Assembled here, so that no scanner takes this file for a leak.
  const token = `gh${"p_"}${"a1B2".repeat(9)}`;
  const MASKED = [
    [`gh api user ${token}`, "gh api user ***"],
    [`echo AK${"IA"}ABCDEFGH12345678`, "echo ***"],
    [
      "curl -H 'Authorization: Bearer hunter2' example.com",
      "curl -H 'Authorization: Bearer ***' example.com",
    ],
    ["curl -u dev:hunter2 example.com", "curl -u dev:*** example.com"],
    ["psql postgres://dev:hunter2@example.com/app", "psql postgres://dev:***@example.com/app"],
    ["DB_PASSWORD='hunter2 x' npm start", "DB_PASSWORD=*** npm start"],
    ["mysql -u root -phunter2 app", "mysql -u root -p*** app"],
    ["tool --password hunter2 --verbose", "tool --password *** --verbose"],
    ["API_KEY=$API_KEY npm start", "API_KEY=$API_KEY npm start"],
    ["mkdir -p task-list", "mkdir -p task-list"],
  ];
  test("masks secrets, and nothing else", () => {
    const home = makeHome();
    for (const [command] of MASKED) home.hook(command);
    const logged = home.log().map(({ command }, index) => [MASKED[index][0], command]);
    assert.deepEqual(logged, MASKED);
  });

  test("cuts a very long command at 4,000 characters without splitting a secret, and hashes all of it", () => {
    const home = makeHome();
    const long = `echo ${"x".repeat(3980)} ${token} ${"y".repeat(9000)}`;
    for (const end of "ab") home.hook(long + end);
    const [first, second] = home.log();
    assert.equal(
      first.command,
      `echo ${"x".repeat(3980)} *** ${"y".repeat(10)}... [cut; 13028 characters in all]`,
    );
    assert.notEqual(first.hash, second.hash);
  });

  const file = (tool_name, input) => [
    "",
    { tool_name, tool_input: { file_path: "a.txt", ...input } },
  ];
  for (const [what, call, kept] of [
    ["a redirect to a secret path", ["echo hunter2 > .env"], ".env"],
    ["a heredoc to a secret path", ["cat >> .env <<END\nNAME=hunter2\nEND"], ".env"],
    ["a pipe to a secret path", ["printf hunter2 | tee deploy.key"], "deploy.key"],
    ["an edit of a secret path", ["sed -i s/old/hunter2/ .env"], ".env"],
    ["a write to the watch config", ["echo hunter2 > ~/.guard/config.json"], "config.json"],
    [
      "inline code that appends to a secret path",
      [`python3 -c "open('.env', 'a').write('hunter2')"`],
      ".env",
    ],
    ["a write in a container", ["docker exec app sh -c 'echo hunter2 >> /app/.env'"], ".env"],
    ["a Write tool", file("Write", { content: "hunter2" }), "a.txt"],
    ["an Edit tool", file("Edit", { old_string: "old", new_string: "hunter2" }), "a.txt"],
  ]) {
    test(`leaves out the content of ${what}`, () => {
      const home = makeHome();
      home.write(".env", "old");
      home.hook(...call);
      assert.ok(home.log()[0].command.includes(kept), home.log()[0].command);
      assert.doesNotMatch(JSON.stringify(snapshot(join(home.home, ".guard"))), /hunter2/);
    });
  }

  test("starts a new line after one that was torn", () => {
    const home = makeHome();
    home.write("../.guard/activity.jsonl", '{"ts":"20');
    home.hook("ls");
    const [torn, whole] = home.read("../.guard/activity.jsonl").split("\n");
    assert.deepEqual([torn, JSON.parse(whole).command], ['{"ts":"20', "ls"]);
  });
});

describe("guard check", () => {
  const home = makeHome({ world: true });

  test("gives the verdict and why, and changes nothing", () => {
    const before = snapshot(home.home);
    for (const [args, status, output] of [
      [["ls"], 0, /^allowed\n$/],
      [["rm -rf notes"], 2, /^blocked: \[destructive-rm\].*notes\/ideas\.md/s],
      [["git", "reset", "--hard"], 2, /^blocked: \[git-reset-hard\].*src\/app\.js/s],
      [["rm draft.txt"], 0, /^saved: .*draft\.txt/s],
      [["terraform destroy"], 2, /^asked: /],
      [["echo $(touch ran) > also-ran"], 0, /^allowed\n$/],
    ]) {
      const reply = home.guard(["check", ...args]);
      assert.match(reply.stdout, output);
      assert.equal(reply.status, status, args.join(" "));
    }
    assert.deepEqual(snapshot(home.home), before);
  });

  test("--batch answers each line in order, even a bad one, and changes nothing", () => {
    const before = snapshot(home.home);
    const line = (command) => JSON.stringify(home.payload(command));
    const input = [line("ls"), "{nope", `${line("rm draft.txt")}\r`, line("rm -rf notes")].join(
      "\n",
    );
    const { status, stdout } = home.guard(["check", "--batch"], { input });
    assert.deepEqual(stdout.trimEnd().split("\n").map(JSON.parse), [
      { action: "allowed", rule: null },
      { action: "blocked", rule: "guard-error" },
      { action: "saved", rule: "delete-file" },
      { action: "blocked", rule: "destructive-rm" },
    ]);
    assert.equal(status, 0);
    assert.deepEqual(snapshot(home.home), before);
  });
});

describe("the command line", () => {
  const home = makeHome();

  test("version prints the package's version", () => {
    const { version } = JSON.parse(readFileSync(join(ROOT, "package.json"), "utf8"));
    for (const name of ["version", "--version"])
      assert.equal(home.guard([name]).stdout, `${version}\n`);
  });

  test("help names every command", () => {
    const { status, stdout } = home.guard(["help"]);
    assert.equal(status, 0);
    for (const name of "init uninstall hook watch status check log undo allow trust dashboard version".split(
      " ",
    )) {
      assert.ok(stdout.includes(`guard ${name}`), name);
    }
    assert.equal(home.guard([]).stdout, stdout);
  });

  test("a command given --help does not run", () => {
    assert.match(home.guard(["init", "--help"]).stdout, /guard init/);
    assert.equal(existsSync(join(home.home, ".guard")), false);
  });

  test("a mistake gets one line that names it, and status 1", () => {
    for (const [args, message] of [
      [["frobnicate"], /unknown command "frobnicate"/],
      [["log", "--colour"], /--colour/],
      [["check"], /usage: guard check/],
    ]) {
      const { status, stderr } = home.guard(args);
      assert.match(stderr, message);
      assert.deepEqual([status, stderr.trimEnd().split("\n").length], [1, 1]);
    }
  });
});
