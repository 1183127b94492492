// Loaded before guard with --require. It causes the faults that FAULTS names, as JSON:
//
//   killAt       SIGKILL at this change to the disk, counted from 1; a write or a copy is left half done
//   clockShift   milliseconds by which the clock is wrong
//   freeBytes    what the disk is said to have free
//   busy         { file, times }: another program rewrites this file while guard reads it, so many times
//   writesBeforeRename  { file, to, text }: right before guard first renames this file, another program adds to that one
//   fail         { operation, at, code, lasts }: this use of a node:fs function, or of git, fails, and with `lasts` all later ones
//                With `isLate`, git does its work before it fails.
//   kill         { operation, at }: SIGKILL right before that use
//   meanwhile    { operation, at, script }, or a list of such: a shell script runs right before that use, with guard as its parent
//   stall        { operation, at, lasts }: that use takes five seconds by the monotonic clock; git then times out
//   forbidden    a folder that this process may not read, as a Mac forbids ~/Documents to some apps
//   readOnly     a folder on a read-only disk, as ~/.guard is in a sandbox
//   platform     what Node is said to run on
//   noProc       there is no /proc, as on a Mac
const childProcess = require("node:child_process");
const fs = require("node:fs");
const { dirname } = require("node:path");

const faults = JSON.parse(process.env.FAULTS);
const { killAt, clockShift, freeBytes, busy, fail, stall, forbidden, readOnly, platform, noProc } =
  faults;
const real = { ...fs };
const CHANGES = `mkdir copyFile chmod fchmod link symlink rename write writeFile appendFile
  rm rmdir unlink`.split(/\s+/);

/** Puts `wrapper(call, ...args)` in the place of one of node:fs's synchronous functions. */
function wrap(name, wrapper) {
  const original = fs[`${name}Sync`];
  fs[`${name}Sync`] = (...args) => wrapper(() => original(...args), ...args);
}

const firstHalf = (data) => Buffer.from(data).subarray(0, data.length >> 1);

function dieDuring(name, [target, data]) {
  try {
    if (name === "copyFile") real.writeFileSync(data, firstHalf(real.readFileSync(target)));
    if (/^(write|writeFile|appendFile)$/.test(name)) real[`${name}Sync`](target, firstHalf(data));
  } finally {
    process.kill(process.pid, "SIGKILL");
  }
}

if (killAt) {
  let changes = 0;
  for (const name of CHANGES) {
    wrap(name, (call, ...args) => {
      const isOutput = args[0] === 1 || args[0] === 2;
      if (isOutput) return call();
      changes += 1;
      return changes === killAt ? dieDuring(name, args) : call();
    });
  }
}

function refuse(names, code, isRefused) {
  for (const syscall of names) {
    wrap(syscall, (call, ...args) => {
      const path = (syscall === "symlink" ? args[1] : args[0]).toString();
      if (!isRefused(path, syscall, args)) return call();
      throw Object.assign(new Error(`${code}: ${syscall} '${path}'`), { code, syscall, path });
    });
  }
}

if (forbidden) {
  const isStat = (name) => name.endsWith("stat");
  refuse(
    ["readdir", "opendir", "open", "readFile", "copyFile", "lstat", "stat"],
    "EPERM",
    (path, name) => path.startsWith(isStat(name) ? `${forbidden}/` : forbidden),
  );
}

if (readOnly) {
  const isWrite = (name, [, flags = "r"]) => name !== "open" || flags !== "r";
  refuse(
    [...CHANGES, "open"],
    "EROFS",
    (path, name, args) => path.startsWith(readOnly) && isWrite(name, args),
  );
}

if (platform) Object.defineProperty(process, "platform", { value: platform });

if (clockShift) {
  const { now } = Date;
  globalThis.Date = class extends Date {
    constructor(...args) {
      super(...(args.length ? args : [now() + clockShift]));
    }
    static now() {
      return now() + clockShift;
    }
  };
}

if (freeBytes !== undefined) {
  wrap("statfs", (call) => {
    const stats = call();
    const blocks = Math.floor(freeBytes / Number(stats.bsize));
    const free = typeof stats.bsize === "bigint" ? BigInt(blocks) : blocks;
    return Object.assign(stats, { bfree: free, bavail: free });
  });
}

if (busy) {
  const { ino, size } = fs.statSync(busy.file);
  const statOf = (file) =>
    typeof file === "number" ? fs.fstatSync(file) : fs.statSync(file, { throwIfNoEntry: false });
  let rewrites = 0;
  // guard gets a file that is half rewritten, and the rewrite ends as soon as it has read.
  const whileRewritten = (call, source) => {
    if (rewrites >= busy.times || statOf(source)?.ino !== ino) return call();
    rewrites += 1;
    const content = Buffer.alloc(size, `${rewrites % 10}`);
    real.writeFileSync(busy.file, firstHalf(content), { flag: "r+" });
    const result = call();
    real.writeFileSync(busy.file, content, { flag: "r+" });
    return result;
  };
  for (const name of ["read", "readFile", "copyFile"]) wrap(name, whileRewritten);
}

/** Calls `trouble(call)` in the place of the chosen uses of an operation. */
function disturb({ operation, at, lasts }, trouble) {
  let uses = 0;
  const wrapper = (call, target) => {
    const isOwn =
      target === 1 || target === 2 || String(target).startsWith(dirname(process.argv[1]));
    if (isOwn) return call();
    uses += 1;
    return uses === at || (lasts && uses > at) ? trouble(call) : call();
  };
  if (operation !== "git") return wrap(operation, wrapper);
  const { spawnSync } = childProcess;
  childProcess.spawnSync = (...args) => wrapper(() => spawnSync(...args), args[0]);
  return undefined;
}

const failedGit = (status) => ({ status, stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) });

if (fail) {
  const { operation: syscall, code = "EIO" } = fail;
  disturb(fail, (call) => {
    if (fail.isLate) call();
    if (syscall === "git") return failedGit(128);
    throw Object.assign(new Error(`${code}: made to fail, ${syscall}`), { code, syscall });
  });
}

if (faults.kill) disturb(faults.kill, () => process.kill(process.pid, "SIGKILL"));

for (const meanwhile of [faults.meanwhile ?? []].flat()) {
  disturb(meanwhile, (call) => {
    childProcess.execFileSync("sh", ["-c", meanwhile.script]);
    return call();
  });
}

if (faults.writesBeforeRename) {
  const { file, to, text } = faults.writesBeforeRename;
  let renames = 0;
  wrap("rename", (call, from) => {
    if (from === file && ++renames === 1) real.appendFileSync(to, text);
    return call();
  });
}

if (stall) {
  const now = performance.now.bind(performance);
  let lag = 0;
  performance.now = () => now() + lag;
  disturb(stall, (call) => {
    lag += 5000;
    if (stall.operation !== "git") return call();
    const error = Object.assign(new Error("git took too long"), { code: "ETIMEDOUT" });
    return { ...failedGit(null), error };
  });
}

if (noProc) wrap("exists", (call, file) => !String(file).startsWith("/proc") && call());
