// Loaded with --require, it gives a process another clock.
//   CLOCK_SHIFT  a file that holds the milliseconds by which the date is ahead. Raising it is what a sleep looks like.
//   CLOCK_SPEED  how many times faster the date, the monotonic clocks and the timers run
const { readFileSync } = require("node:fs");

const speed = Number(process.env.CLOCK_SPEED ?? 1);
const shift = () =>
  process.env.CLOCK_SHIFT ? Number(readFileSync(process.env.CLOCK_SHIFT, "utf8")) : 0;

const RealDate = Date;
const began = RealDate.now();
const now = () => began + (RealDate.now() - began) * speed + shift();
globalThis.Date = class extends RealDate {
  constructor(...args) {
    super(...(args.length ? args : [now()]));
  }

  static now = now;
};

if (speed !== 1) {
  const monotonic = performance.now.bind(performance);
  performance.now = () => monotonic() * speed;
  for (const name of ["setTimeout", "setInterval"]) {
    const schedule = globalThis[name];
    globalThis[name] = (work, delay = 0, ...args) => schedule(work, delay / speed, ...args);
  }
}
