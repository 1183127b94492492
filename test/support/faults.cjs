// Loaded before guard with --require. It causes the faults that FAULTS names, as JSON:
//
//   killAt       SIGKILL at this change to the disk, counted from 1; a write or a copy is left half done
//   clockShift   milliseconds by which the clock is wrong
//   freeBytes    what the disk is said to have free
//   busy         { file, times }: another program rewrites this file while guard reads it, so many times
const fs = require("node:fs");

const { killAt, clockShift, freeBytes, busy } = JSON.parse(process.env.FAULTS);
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
