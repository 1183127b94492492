// Draws the dashboard over a made-up home, and writes docs/dashboard.png. With FOLDER, it writes the light, dark and
// phone views there instead. The page uses Debian's fonts-inter and fonts-jetbrains-mono where they are installed.
//
//   node test/e2e/screenshot.mjs [FOLDER]
import { join } from "node:path";
import { ago, append, entry, HOUR, startDashboard } from "../support/activity.mjs";
import { launchBrowser } from "../support/browser.mjs";
import { makeHome, ROOT, seeded } from "../support/home.mjs";

const MINUTE = HOUR / 60;
const { pick, below, next } = seeded(7);
const hex = () => Array.from({ length: 8 }, () => below(16).toString(16)).join("");
const SESSIONS = [
  { project: "/home/dev/storefront", agent: "claude", session: "7c1e42d9" },
  { project: "/home/dev/billing-api", agent: "gemini", session: "b83f06aa" },
  { project: "/home/dev/infra", agent: "copilot", session: "51d9e7c4" },
];
const [shop, billing, infra] = SESSIONS;
const EVERYDAY = [
  "git status --short",
  "npm test",
  "git diff --stat",
  "rg -n 'TODO' src",
  "npx tsc --noEmit",
];

const saved = (rule, ...files) => ({ action: "saved", severity: "warning", rule, files });
const stopped = (action, rule, reason) => ({ action, rule, reason, permit: "made-up" });
const finding = (action, rule) => ({ action, rule, tool: "watchdog" });
const LOSS =
  'It would destroy 2 files that git cannot restore: "notes/pricing.md", "notes/launch-plan.md".';

/** Two working days of calls. */
function* history() {
  const notable = [
    ["rm draft.md", saved("delete-file", "draft.md")],
    ...Array(4).fill([
      "src/index.ts",
      { ...saved("overwrite-file", "src/index.ts"), tool: "Write" },
    ]),
    ["git reset --hard", stopped("blocked", "git-reset-hard")],
    ["rm -rf data", stopped("blocked", "destructive-rm")],
    ["git push --force origin fix", { action: "warned", rule: "git-force-push" }],
  ];
  for (let hour = 47; hour >= 0; hour--) {
    const busy =
      Math.max(0.04, Math.cos(((hour - 3) / 24) * 2 * Math.PI) * 0.7 + 0.3) *
      (0.55 + next() * 0.45);
    for (let left = Math.round(130 * busy), all = left; left > 0; left--) {
      const [command, fields] = next() < 0.07 && hour > 2 ? pick(notable) : [pick(EVERYDAY)];
      yield [20 + (hour + left / all) * 60, pick(SESSIONS), command, fields];
    }
  }
}

const RECENT = [
  [19, infra, "terraform destroy", stopped("asked", "infrastructure-destroy")],
  [14, billing, "the same call 5 times in a row: npm run migrate", finding("aborted", "loop")],
  [
    11,
    billing,
    "git branch -D spike/invoices",
    saved("git-delete-branch", "refs/heads/spike/invoices"),
  ],
  [9.4, billing, "psql billing -c 'DROP TABLE invoices'", stopped("blocked", "sql-drop")],
  [8.1, billing, "npm run test:integration"],
  [4.3, shop, "git restore src/cart.ts", saved("git-restore", "/home/dev/storefront/src/cart.ts")],
  [2.2, shop, "rm -rf notes", { ...stopped("blocked", "destructive-rm", LOSS), id: "k3f9x2ab" }],
  [1.6, shop, "rm -rf dist node_modules && npm ci"],
  [0.2, shop, "npm run build"],
];

const home = makeHome();
home.guard(["init", ...SESSIONS.map(({ agent }) => agent)]);
const toEntry = ([minutes, who, command, fields]) =>
  entry(command, { ts: ago(minutes * MINUTE), id: hex(), ...who, ...fields });
append(home, [...history(), ...RECENT].map(toEntry));

// The watchdog is real; this adapter feeds it two runs in progress.
const running = (sessionKey, command, seconds, totalTokens, costUsd) => {
  const toolCalls = [{ id: "1", name: "Bash", arguments: { command } }];
  const call = {
    role: "assistant",
    content: "",
    timestamp: Date.now() - seconds * 1000,
    stopReason: "toolUse",
  };
  return {
    sessionKey,
    isRunning: true,
    costUsd,
    messages: [{ ...call, toolCalls, usage: { totalTokens } }],
  };
};
const states = [
  running("claude:7c1e42d9", "npm run build", 12, 84_000, 1.37),
  running("gemini:b83f06aa", "npm run test:integration", 486, 142_000, 0.62),
];
const adapter = home.write(
  "hooks",
  `const nothing = async () => {};
  module.exports = { connect: nothing, abort: nothing, disconnect() {}, poll: async () => ${JSON.stringify(states)} };`,
);
const config = home.write("watch.json", {
  adapter: { type: adapter },
  rules: [{ type: "stuck-tool" }],
});

const [folder] = process.argv.slice(2);
const desktop = { viewport: { width: 1280, height: 980 }, deviceScaleFactor: 1.25 };
const VIEWS = {
  dark: { ...desktop, colorScheme: "dark" },
  light: { ...desktop, colorScheme: "light" },
  phone: { viewport: { width: 360, height: 2400 }, colorScheme: "light" },
};

const browser = await launchBrowser();
const watchdog = home.start(["watch", config], { stdio: "ignore" });
const { server, url } = await startDashboard(home);
try {
  for (const name of folder ? Object.keys(VIEWS) : ["dark"]) {
    const page = await browser.newPage({ ...VIEWS[name], locale: "en-GB" });
    await page.goto(url.href);
    await page.getByText("$1.37").waitFor();
    await page.getByText("Live", { exact: true }).waitFor();
    await page.locator("summary", { hasText: "rm -rf notes" }).click();
    await page.screenshot({
      path: folder ? join(folder, `${name}.png`) : join(ROOT, "docs/dashboard.png"),
    });
  }
} finally {
  server.kill();
  watchdog.kill();
  await browser.close();
}
