// `guard log`: the activity in a terminal.
import assert from "node:assert/strict";
import { once } from "node:events";
import { copyFileSync, renameSync, truncateSync, utimesSync } from "node:fs";
import { describe, test } from "node:test";
import { ago, append, entry, HOUR, homeWith, logFile } from "../support/activity.mjs";
import { eventually, makeHome } from "../support/home.mjs";

const linesOf = (text) => text.split("\n").filter(Boolean);
const commandsIn = (text) => linesOf(text).map((line) => JSON.parse(line).command);
const commands = (home, ...args) => commandsIn(home.guard(["log", "--json", ...args]).stdout);
const numbered = (count) =>
  Array.from({ length: count }, (_, n) => entry(`echo ${n} ${"\u20ac".repeat(n % 300)}`));

test("a line gives the local time, id, action, agent, project, command and rule, without colour in a pipe", () => {
  const fields = {
    ts: "2026-03-04T05:06:07.890Z",
    id: "abcd1234",
    action: "blocked",
    rule: "destructive-rm",
  };
  const home = homeWith([entry("rm -rf notes", fields)]);
  const { status, stdout } = home.guard(["log"], { env: { ...home.env, TZ: "Asia/Tokyo" } });
  assert.match(
    stdout,
    /^2026-03-04 14:06:07 abcd1234 blocked +claude shop Bash: rm -rf notes +\[destructive-rm\]\n$/,
  );
  assert.equal(status, 0);
});

test("--json prints what the hook logged", () => {
  const home = makeHome();
  for (const command of ["ls", "rm -rf /tmp/test"]) home.hook(command);
  assert.deepEqual(linesOf(home.guard(["log", "--json"]).stdout).map(JSON.parse), home.log());
});

test("with no log it says so, and succeeds", () => {
  const { status, stdout, stderr } = makeHome().guard(["log"]);
  assert.deepEqual([status, stdout], [0, ""]);
  assert.match(stderr, /no activity/);
});

test("the latest 50 are shown, oldest first, and --limit reaches every line of a long log", () => {
  const entries = numbered(1200);
  const home = homeWith(entries);
  const all = entries.map(({ command }) => command);
  const { stdout, stderr } = home.guard(["log", "--json"]);
  assert.deepEqual(commandsIn(stdout), all.slice(-50));
  assert.match(stderr, /--limit/);
  assert.deepEqual(commands(home, "--limit", "5000"), all);
  assert.deepEqual(commands(home, "echo 0 "), [all[0]]);
});

describe("filters", () => {
  const home = makeHome();
  const QUOTED = 'grep "a\\b" caf\u00e9';
  append(home, [
    entry("old", { ts: "2020-05-01T12:00:00.000Z" }),
    entry("rm -rf notes", {
      ts: ago(30 * HOUR),
      action: "blocked",
      rule: "destructive-rm",
      files: ["/a/ideas.md"],
    }),
    entry("rm draft", {
      ts: ago(3 * HOUR),
      action: "saved",
      agent: "codex",
      session: "second",
      id: "wanted00",
    }),
    entry("echo codex second blocked", { ts: ago(HOUR / 2), project: "/home/dev/shop-admin" }),
    entry(QUOTED, { project: home.project }),
  ]);
  for (const [args, expected] of [
    [["--project", "shop"], "old|rm -rf notes|rm draft"],
    [["--project", "/home/dev/shop-admin"], "echo codex second blocked"],
    [["--project", "."], QUOTED],
    [["--agent", "codex"], "rm draft"],
    [["--session", "sec"], "rm draft"],
    [["--action", "blocked"], "rm -rf notes"],
    [["--action", "blocked,saved"], "rm -rf notes|rm draft"],
    [["--since", "45m"], `echo codex second blocked|${QUOTED}`],
    [["--since", "2d", "--until", "2h"], "rm -rf notes|rm draft"],
    [["--until", "2020-05-03"], "old"],
    [["--since", "2020-05-01T11:59Z", "--until", "2020-05-01T12:01Z"], "old"],
    [["RM", "draft"], "rm draft"],
    [["--text", '"a\\b" CAF\u00c9'], QUOTED],
    [["destructive"], "rm -rf notes"],
    [["ideas.md"], "rm -rf notes"],
    [["wanted00"], "rm draft"],
    [["rm", "--agent", "claude", "--project", "shop"], "rm -rf notes"],
    [["severity"], ""],
    [[".*"], ""],
  ]) {
    test(args.join(" "), () => assert.equal(commands(home, ...args).join("|"), expected));
  }

  test("a bad time or limit is refused by name", () => {
    for (const option of ["--since", "--until", "--limit"]) {
      const { status, stderr } = home.guard(["log", option, "soon"]);
      assert.ok(stderr.includes(`${option} must be`), stderr);
      assert.equal(status, 1);
    }
  });
});

test("control characters are shown, not obeyed, in every field", () => {
  const nasty = "a\x1b[2J\x07\r\n\x9b\x7f\u202eb";
  const fields = Object.fromEntries(
    "id agent project tool rule action".split(" ").map((key) => [key, nasty]),
  );
  const home = homeWith([entry(nasty, fields)]);
  const [plain, json] = [[], ["--json"]].map((args) => home.guard(["log", ...args]).stdout);
  for (const output of [plain, json]) assert.match(output, /^[ -~]+\n$/);
  assert.ok(plain.includes("a\\u001b[2J"), plain);
  assert.deepEqual(commandsIn(json), [nasty]);
});

test("damaged lines are skipped and counted", () => {
  const damaged = ['{"ts":"2026-\n', "\0\0\0\0\n", "[]\n", `${"x".repeat(1000)}\n`];
  const home = homeWith([entry("before"), ...damaged, entry("after")]);
  const { status, stdout, stderr } = home.guard(["log", "--json"]);
  assert.deepEqual([status, commandsIn(stdout)], [0, ["before", "after"]]);
  assert.match(stderr, /skipped 4 damaged lines/);
});

test("a line with a field of the wrong type, or a huge one, hides no other line", () => {
  const wrong = ["project", "id", "session"].map((key) => entry("wrong", { [key]: null }));
  const home = homeWith([entry("before"), ...wrong, `${"\0".repeat(500_000)}\n`, entry("after")]);
  for (const args of [[], ["--session", "first"], ["--project", "shop"]]) {
    const { status, stdout, stderr } = home.guard(["log", ...args]);
    assert.equal(status, 0, stderr);
    assert.match(stdout, /before.*after/s);
  }
});

test("it reads on into the files that logrotate has set aside", () => {
  const home = makeHome();
  for (const [index, suffix] of [".2", "-20260101", ".1"].entries()) {
    const time = new Date(ago((3 - index) * HOUR));
    append(home, [entry(suffix)]);
    utimesSync(logFile(home), time, time);
    renameSync(logFile(home), logFile(home) + suffix);
  }
  home.write(`${logFile(home)}.3.gz`, "not text");
  assert.deepEqual(commands(home), [".2", "-20260101", ".1"]);
  home.hook("ls");
  assert.deepEqual(commands(home), [".2", "-20260101", ".1", "ls"]);
});

test("a closed pipe ends it quietly", async () => {
  const reader = homeWith(numbered(3000)).start(["log", "--limit", "3000"]);
  const said = reader.stderr.toArray();
  await once(reader.stdout, "data");
  reader.stdout.destroy();
  const [status] = await once(reader, "exit");
  assert.deepEqual([status, (await said).join("")], [0, ""]);
});

test("--follow shows each new line that passes the filter once, across both kinds of rotation", async (t) => {
  const home = homeWith([entry("history")]);
  const follower = home.start(["log", "--follow", "--json", "--agent", "claude"]);
  t.after(() => follower.kill());
  const [stdout, stderr] = [[], []];
  follower.stdout.on("data", (chunk) => stdout.push(chunk));
  follower.stderr.on("data", (chunk) => stderr.push(chunk));
  const shows = (command) => eventually(() => stdout.join("").includes(`"${command}"`), command);
  await shows("history");

  const split = `${JSON.stringify(entry("split"))}\n`;
  append(home, [entry("other", { agent: "codex" }), "damaged\n", entry("new"), split.slice(0, 40)]);
  await shows("new");
  append(home, [split.slice(40), entry("before the move")]);
  renameSync(logFile(home), `${logFile(home)}.1`);
  append(home, [entry("moved")]);
  await shows("moved");
  copyFileSync(logFile(home), `${logFile(home)}.1`);
  truncateSync(logFile(home));
  append(home, [entry("truncated")]);
  await shows("truncated");

  assert.deepEqual(commandsIn(stdout.join("")), [
    "history",
    "new",
    "split",
    "before the move",
    "moved",
    "truncated",
  ]);
  assert.equal(stderr.join(""), "guard: skipped a damaged line\n");
});
