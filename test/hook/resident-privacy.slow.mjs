// Who can talk to the resident process, and whose disk it answers from. Reads /proc, so it needs Linux.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, readdirSync, readFileSync, readlinkSync, statSync } from "node:fs";
import { connect, createServer } from "node:net";
import { dirname, join } from "node:path";
import { describe, test } from "node:test";
import { eventually } from "../support/home.mjs";
import {
  begin,
  beside,
  byResident,
  install,
  installResident,
  launcherOf,
  repeat,
  serversOf,
  session,
} from "../support/resident.mjs";
import { assertBlocked, assertSilentPass } from "../support/verdicts.mjs";

const LOOPBACK = "0100007F";
const LISTENING = "0A";

/** The TCP addresses on which a process listens, as /proc spells them. */
function listenersOf(pid) {
  const open = readdirSync(`/proc/${pid}/fd`).flatMap((descriptor) => {
    try {
      return readlinkSync(`/proc/${pid}/fd/${descriptor}`);
    } catch {
      return []; // closed since it was listed
    }
  });
  return ["/proc/net/tcp", "/proc/net/tcp6"]
    .filter((table) => existsSync(table))
    .flatMap((table) => readFileSync(table, "utf8").trim().split("\n").slice(1))
    .map((row) => row.trim().split(/\s+/))
    .filter((cells) => cells[3] === LISTENING && open.includes(`socket:[${cells[9]}]`))
    .map((cells) => cells[1].split(":"))
    .map(([host, port]) => ({ host, port: Number.parseInt(port, 16) }));
}

describe("other users", { skip: process.platform !== "linux", concurrency: 2 }, () => {
  test("can open nothing in ~/.guard, and find nothing of guard's in the temp folder", async (t) => {
    const home = await installResident(t);
    await session(home, "s").step("ls");
    assert.equal(statSync(join(home.home, ".guard")).mode & 0o077, 0);
    assert.deepEqual(readdirSync(home.env.TMPDIR), []);
    for (const { host } of listenersOf(home.pid)) assert.equal(host, LOOPBACK);
  });

  test("get no verdict from its port, and do not disturb it", async (t) => {
    const home = await installResident(t);
    const payload = JSON.stringify(home.payload("rm -rf ~"));
    for (const { port } of listenersOf(home.pid)) {
      for (const request of [payload, `${"0".repeat(32)}\nclaude\n${payload}\n`, "\0".repeat(99)]) {
        let answer = "";
        const socket = connect(port, "127.0.0.1").on("error", () => {});
        socket.on("data", (bytes) => {
          answer += bytes;
        });
        await new Promise((closed) => socket.on("close", closed).end(request));
        assert.doesNotMatch(answer, /BLOCKED|\//);
      }
    }
    assert.deepEqual(home.log(), []);
    assertSilentPass(await byResident(home, () => session(home, "s").run("ls")));
  });

  for (const [manner, answer] of [
    ["says that all is well", (socket) => socket.write("0\n".repeat(9))],
    ["echoes what it hears", (socket) => socket.pipe(socket)],
  ]) {
    test(`a program that takes over its port and ${manner} is not believed, and learns no call`, async (t) => {
      const home = await installResident(t);
      const [listener] = listenersOf(home.pid);
      if (!listener) return t.skip("it listens on no port");
      process.kill(home.pid, "SIGKILL");
      let heard = "";
      const mock = createServer((socket) => {
        socket.on("error", () => {});
        socket.on("data", (bytes) => {
          heard += bytes;
        });
        answer(socket);
      });
      t.after(() => mock.close());
      const takesOver = () => once(mock.listen(listener.port, "127.0.0.1"), "listening");
      await eventually(() => takesOver().catch(() => false), "the port to be free");
      assertBlocked(await session(home, "s").run("rm -rf ~ # private"), /destructive-rm/);
      assert.doesNotMatch(heard, /private|project/);
    });
  }
});

const canContain = spawnSync("bwrap", ["--dev-bind", "/", "/", "true"]).status === 0;

describe("a container that shares ~/.guard and the network", { skip: !canContain }, () => {
  /** A command prefix under which the project's path leads to another folder, which holds notes. */
  function container(home) {
    const disk = dirname(dirname(home.write(beside(home, "disk/notes/inside.md"), "only copy")));
    return ["bwrap", "--dev-bind", "/", "/", "--bind", disk, home.project, "--chdir", home.project];
  }

  test("a hook inside it is not answered from the host's disk", async (t) => {
    const home = await installResident(t);
    const wrapper = container(home);
    await repeat(3, async (round) => {
      const inside = session(home, `inside-${round}`, { wrapper });
      assertBlocked(await inside.run("rm -rf notes"), /inside\.md/);
      assertSilentPass(await session(home, `host-${round}`).run("rm -rf notes"));
    });
  });

  test("a hook on the host is not answered from the container's disk", async (t) => {
    const home = install(t);
    home.write("notes/host.md", "only copy");
    const script = `echo {} | '${launcherOf(home)}' claude Stop; cat`;
    const { stdin, reply } = begin([...container(home), "sh", "-c", script], { env: home.env });
    t.after(() => stdin.end() && reply);
    await eventually(() => serversOf(home).length, "a resident process in the container");
    await repeat(5, async (round) => {
      assertBlocked(await session(home, `host-${round}`).run("rm -rf notes"), /host\.md/);
    });
  });
});
