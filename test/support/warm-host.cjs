// The process behind warm.mjs. For each request it stands in for a new process, and calls guard's `main`.
const fs = require("node:fs");
const { createInterface } = require("node:readline");
const { PassThrough, Readable } = require("node:stream");

const [guard, requestPipe, replyPipe] = process.argv.slice(2);
const requests = fs.createReadStream("", { fd: fs.openSync(requestPipe, "r") });
const replies = fs.openSync(replyPipe, "w");
const { exit } = process;

function loadAfresh() {
  delete require.cache[require.resolve(guard)];
  return require(guard).CommandLine;
}

/** The hooks share what they remember, as they do in the resident process, and with no command. */
const instances = {};

function capture(name, output) {
  const stream = new PassThrough().setEncoding("utf8").on("data", (text) => {
    output[name] += text;
  });
  Object.defineProperty(process, name, { value: stream, configurable: true });
}

function run({ args, env, cwd, umask, input = "" }) {
  const output = { stdout: "", stderr: "" };
  const startedAt = performance.now();
  for (const name of Object.keys(process.env)) delete process.env[name];
  Object.assign(process.env, env);
  process.chdir(cwd);
  process.umask(umask);
  process.uptime = () => (performance.now() - startedAt) / 1000;
  const stdin = Readable.from([Buffer.from(input)]);
  Object.defineProperty(process, "stdin", { value: stdin, configurable: true });
  capture("stdout", output);
  capture("stderr", output);
  const kind = args[0] === "hook" ? "hook" : "command";
  instances[kind] ??= loadAfresh();
  return new Promise((done) => {
    process.exit = (status) => setImmediate(() => done({ status, ...output }));
    instances[kind].main(args);
  });
}

async function serve() {
  for await (const line of createInterface({ input: requests })) {
    const reply = await run(JSON.parse(line));
    process.chdir("/");
    fs.writeFileSync(replies, `${JSON.stringify(reply)}\n`);
  }
  exit(0);
}

serve();
