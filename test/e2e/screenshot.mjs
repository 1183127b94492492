// Writes docs/dashboard.png: the session view after two turns of the real Claude Code, which a scripted
// model drives. With FOLDER, it writes both views there instead, in light, dark and at a phone's width.
// The page uses Debian's fonts-inter and fonts-jetbrains-mono where they are installed.
//
//   node test/e2e/screenshot.mjs [FOLDER]
import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, symlinkSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { startDashboard } from "../support/activity.mjs";
import { isLive, launchBrowser, openRow } from "../support/browser.mjs";
import { makeHome, ROOT } from "../support/home.mjs";

const DESKTOP = { viewport: { width: 1280, height: 900 }, deviceScaleFactor: 1.25 };
const LOOKS = {
  dark: { ...DESKTOP, colorScheme: "dark" },
  light: { ...DESKTOP, colorScheme: "light" },
  phone: { viewport: { width: 360, height: 740 }, colorScheme: "light" },
};

const COMMITTED = {
  ".gitignore": ".env\n",
  "package.json": '{ "type": "module", "scripts": { "test": "node --test" } }\n',
  "src/cart.js": "export const total = (items) => items.reduce((sum, it) => sum + it.price, 0);\n",
};
const UNCOMMITTED = {
  "admin/.env": "PAYMENTS_KEY=made-up-for-the-picture\n",
  "admin/pricing.md": `# Prices for the spring launch
Starter stays at 9 a month.
Team goes from 24 to 29, but not for those who joined before March.
`,
};
const CART_TEST = `import assert from "node:assert";
import { total } from "../src/cart.js";
assert.equal(total([{ price: 2, count: 3 }]), 6);
`;
const SCAFFOLD = "create-vite admin --template vanilla --overwrite --no-interactive";

/** Makes the project a small shop, with work that git does not hold. */
function makeShop(home) {
  const git = (...args) => execFileSync("git", args, { cwd: home.project, env: home.env });
  for (const [name, text] of Object.entries(COMMITTED)) home.write(join(home.project, name), text);
  git("init", "--quiet", "--initial-branch=main");
  git("add", ".");
  git("-c", "user.name=Dev", "-c", "user.email=dev@example.com", "commit", "--message=Start");
  for (const [name, text] of Object.entries(UNCOMMITTED))
    home.write(join(home.project, name), text);
}

async function playSession() {
  const { AGENTS, MODULES } = await import("./agents/programs.mjs");
  const { homeWith, play } = await import("./agents/run.mjs");
  const { shell } = AGENTS.claude;
  const base = homeWith("claude");
  const home = { ...base, project: join(base.home, "shop") };
  symlinkSync(join(MODULES, ".bin/create-vite"), join(dirname(home.home), "bin/create-vite"));
  makeShop(home);
  home.guard(["init", "claude"]);
  const file_path = join(home.project, "src/cart.js");
  await play(home, "claude", [
    { tool: "Read", input: { file_path } },
    {
      tool: "Edit",
      input: { file_path, old_string: "it.price", new_string: "it.price * it.count" },
    },
    { tool: "Write", input: { file_path: join(home.project, "test/cart.js"), content: CART_TEST } },
    shell("npm test"),
  ]);
  await play(home, "claude", ["rm -rf admin", SCAFFOLD].map(shell), { args: ["--continue"] });
  return home;
}

async function photograph(home, folder) {
  const browser = await launchBrowser();
  const { server, url } = await startDashboard(home);
  try {
    for (const [look, options] of Object.entries(LOOKS)) {
      const page = await browser.newPage({ ...options, locale: "en-GB" });
      const shoot = (view) =>
        page.screenshot({ path: join(folder, `${view}-${look}.png`), fullPage: true });
      await page.goto(url.href);
      await isLive(page);
      await openRow(page, "rm -rf admin");
      await shoot("activity");
      await page.getByRole("link", { name: "Open session" }).first().click();
      await page.getByText("Turn 2").waitFor();
      const row = await openRow(page, SCAFFOLD);
      for (const part of [".loss", ".diff"]) await row.locator(part).first().waitFor();
      await page.mouse.move(0, 0);
      await shoot("session");
    }
  } finally {
    server.kill();
    await browser.close();
  }
}

/** The agent really runs its calls, so this file runs itself again in the box, which can write only to scratch. */
function runInBox(folder) {
  const scratch = makeHome().project;
  const pictures = join(scratch, "pictures");
  const command = [process.execPath, fileURLToPath(import.meta.url), "--in-box", pictures];
  mkdirSync(pictures);
  execFileSync(join(ROOT, "test/support/isolated"), [scratch, ...command], { stdio: "inherit" });
  if (folder) cpSync(pictures, folder, { recursive: true });
  else cpSync(join(pictures, "session-dark.png"), join(ROOT, "docs/dashboard.png"));
}

const [first, second] = process.argv.slice(2);
if (first === "--in-box") await photograph(await playSession(), second);
else runInBox(first);
