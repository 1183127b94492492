// Loaded with --require, it keeps a process from reaching anything but a test's mock, such as a real gateway.
//   CONFINED_PORT  the one port that may be reached. Whatever host is named, the connection goes to 127.0.0.1.
//   CONFINED_LOG   a file that gets the port of each attempt
const { appendFileSync } = require("node:fs");
const { Socket } = require("node:net");

const { CONFINED_PORT, CONFINED_LOG } = process.env;
const { connect } = Socket.prototype;

Socket.prototype.connect = function confined(...args) {
  const [target, listener] = args.flat();
  if (target.path) return connect.apply(this, args);
  const port = Number(target.port ?? target);
  if (CONFINED_LOG) appendFileSync(CONFINED_LOG, `${port}\n`);
  if (port === Number(CONFINED_PORT))
    return connect.call(this, { host: "127.0.0.1", port }, listener);
  process.nextTick(() => this.destroy(new Error(`ECONNREFUSED: the wrong port, ${port}`)));
  return this;
};
