// The manual's recipe for many machines, with Debian's rsyslog on loopback: two senders and a collector.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { existsSync, readFileSync, statSync } from "node:fs";
import { userInfo } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { logFile, startDashboard } from "../support/activity.mjs";
import { eventually, makeHome, ROOT } from "../support/home.mjs";

const page = readFileSync(join(ROOT, "docs/start.md"), "utf8");
const [SENDER, COLLECTOR] = page.match(/(?<=^```rsyslog\n)[^`]*/gm);

/** Like Debian's own rsyslog.conf, the main file loads an input before it includes the recipe. */
function startRsyslog(t, machine, recipe) {
  const { home, write } = machine;
  const filled = recipe
    .replace(/\/home\/\w+/, home)
    .replace("logs.example.com", "127.0.0.1")
    .replace('"fleet"', `"${userInfo().username}"`);
  const main = `module(load="imuxsock" SysSock.Use="off")
    $WorkDirectory ${home}
    $IncludeConfig ${write("guard.conf", filled)}
    *.* ${home}/syslog\n`;
  const args = ["-n", "-iNONE", "-f", write("rsyslog.conf", main)];
  const daemon = spawn("/usr/sbin/rsyslogd", args, { stdio: "inherit" });
  t.after(() => daemon.kill("SIGKILL"));
}

const linesOf = (machine) =>
  existsSync(logFile(machine)) ? readFileSync(logFile(machine), "utf8").split(/(?<=\n)/) : [];

test("two machines' logs arrive whole, though the collector starts late, and guard reads them", async (t) => {
  const senders = [makeHome({ world: true }), makeHome({ world: true })];
  const collector = makeHome();
  for (const [index, sender] of senders.entries()) {
    sender.hook(`echo from machine ${index} ${"漢字 ".repeat(1300)}`);
    startRsyslog(t, sender, SENDER);
  }
  senders[1].hook("rm -rf notes");
  collector.guard(["init", "claude"]);
  startRsyslog(t, collector, COLLECTOR);

  const sent = senders.flatMap(linesOf);
  const missing = () => sent.filter((line) => !linesOf(collector).includes(line));
  await eventually(() => missing().length === 0, "every line", 40_000);
  assert.ok(sent.some((line) => Buffer.byteLength(line) > 8192));
  assert.equal(statSync(logFile(collector)).mode & 0o777, 0o600);

  const { stdout } = collector.guard(["log"]);
  const { server, url } = await startDashboard(collector);
  t.after(() => server.kill());
  const searched = async (text) => (await fetch(`${url}&text=${text}`)).text();
  for (const text of ["from machine 0", "from machine 1", "rm -rf notes"]) {
    assert.ok(stdout.includes(text), text);
    assert.match(await searched(text.slice(0, 4)), new RegExp(text));
  }
});
