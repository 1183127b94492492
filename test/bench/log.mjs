// Prints how `guard log` and the dashboard fare on a long log. Needs test/e2e/install, for Chromium.
//
//   node test/bench/log.mjs [LINES]
import { readFileSync, statSync } from "node:fs";
import { ago, append, entry, logFile, startDashboard } from "../support/activity.mjs";
import { launchBrowser } from "../support/browser.mjs";
import { eventually, makeHome, seeded } from "../support/home.mjs";

// Each command is timed as a process of its own.
process.env.COLD = "1";

const LINES = Number(process.argv[2] ?? 1_000_000);
const NEEDLE = "only-in-the-oldest-line";
const COMMANDS = [
  "git status --short",
  "npm test -- --watch=false",
  "cd src && grep -rn 'export' . | sort | head -20",
];
const { pick, below } = seeded(1);
const home = makeHome();

append(home, [entry(`echo ${NEEDLE}`, { ts: ago(LINES * 5000) })]);
for (let left = LINES - 1; left > 0; left -= 10_000) {
  const make = (_, index) => {
    const session = `0b6f5c1e-8d4a-4e7b-9c21-${String(Math.floor((left - index) / 300)).padStart(12, "0")}`;
    const where = {
      ts: ago((left - index) * 5000),
      session,
      project: `/home/dev/project-${below(12)}`,
    };
    const turn = String(Math.floor((left - index) / 20)).padStart(8, "0");
    const verdict = below(100)
      ? {}
      : { severity: "critical", rule: "destructive-rm", action: "blocked" };
    return entry(pick(COMMANDS), { ...where, ...verdict, hash: "0123456789abcdef", turn });
  };
  append(home, Array.from({ length: Math.min(left, 10_000) }, make));
}

async function timed(work) {
  const started = performance.now();
  await work();
  return performance.now() - started;
}

async function medianOfLog(args, expected, rounds) {
  const run = () => {
    if (!home.guard(["log", ...args]).stdout.includes(expected))
      throw new Error(`guard log did not print ${expected}`);
  };
  const times = [];
  while (times.length < rounds) times.push(await timed(run));
  return times.sort((a, b) => a - b)[rounds >> 1];
}

const report = (what, value, unit, target) =>
  console.log(
    `| ${what} | ${Math.round(value)} ${unit}${value < target ? "" : " (OVER)"} | ${target} ${unit} |`,
  );

console.log(`${LINES} lines, ${Math.round(statSync(logFile(home)).size / 2 ** 20)} MB\n`);
console.log("| What | Measured | Target |\n|---|--:|--:|");
report("`guard log` prints the latest", await medianOfLog([], "npm test", 9), "ms", 150);
report("`guard log` searches the whole log", await medianOfLog([NEEDLE], NEEDLE, 3), "ms", 3000);

const browser = await launchBrowser();
const page = await browser.newPage();
await page.setContent("<p>The browser starts and loads its fonts before the clock does.");
await page.screenshot();
const launched = performance.now();
const { server, url } = await startDashboard(home);
try {
  const shows = (text) => eventually(() => page.getByText(text).count(), text, 120_000);
  const search = async (text, expected) => {
    await page.getByLabel("Search").fill(text);
    await Promise.all([page.waitForEvent("load"), page.getByLabel("Search").press("Enter")]);
    await shows(expected);
  };
  await page.goto(url.href);
  await shows("npm test");
  report("From `guard dashboard` to data on the page", performance.now() - launched, "ms", 1000);
  report(
    "The page searches the whole log",
    await timed(() => search(NEEDLE, `echo ${NEEDLE}`)),
    "ms",
    3000,
  );
  // Every line holds this word, but only as a key.
  report(
    "The same for a word in every line",
    await timed(() => search("severity", "Nothing in")),
    "ms",
    3000,
  );
  await shows("Live");
  report(
    "From `guard dashboard` to every line counted",
    performance.now() - launched,
    "ms",
    15_000,
  );
  await search("", "npm test");
  append(home, [entry("echo just-now")]);
  report("A new call is on the page", await timed(() => shows("echo just-now")), "ms", 1000);
  await search(NEEDLE, `echo ${NEEDLE}`);
  const openSession = page.getByRole("link", { name: "Open session" });
  // Releases without a session view can be measured too.
  if (await openSession.count()) {
    const open = () => openSession.click().then(() => shows("Turn 1"));
    report("The oldest session opens", await timed(open), "ms", 3000);
    await shows("Live");
  }
  const [, peak] = /VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${server.pid}/status`, "utf8"));
  report("The dashboard's peak memory, with every line counted", peak / 1024, "MB", 200);
} finally {
  server.kill();
  await browser.close();
}
