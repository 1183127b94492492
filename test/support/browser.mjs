// Debian's Chromium, driven by the playwright-core that test/e2e/install fetches, and the parts of the dashboard's page.
import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { join } from "node:path";
import { after } from "node:test";
import { startDashboard } from "./activity.mjs";
import { eventually, ROOT } from "./home.mjs";

export function launchBrowser() {
  const { chromium } = createRequire(join(ROOT, "test/e2e/package.json"))("playwright-core");
  return chromium.launch({ executablePath: "/usr/bin/chromium" });
}

/**
 * Gives a test file its browser, and the function that opens a home's dashboard in it. A test fails
 * if its page throws, breaks its own policy or asks anyone else for anything.
 */
export function useBrowser() {
  const launched = launchBrowser();
  after(async () => (await launched).close());
  return async function open(t, home, options) {
    const { server, url } = await startDashboard(home);
    const faults = [];
    const opening = (await launched).newPage({
      permissions: ["clipboard-read", "clipboard-write"],
      locale: "en-GB",
      ...options,
    });
    t.after(async () => {
      server.kill("SIGKILL");
      await (await opening).close();
      assert.deepEqual(faults, []);
    });
    const page = await opening;
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (message) => {
      if (message.text().includes("Content Security Policy")) faults.push(message.text());
    });
    page.on("request", (request) => {
      if (!request.url().startsWith(url.origin)) faults.push(request.url());
    });
    await page.goto(url.href);
    await isLive(page);
    return { page, server, url };
  };
}

export const isLive = (page) => page.getByRole("status").getByText("Live").waitFor();

export const rowOf = (page, text) =>
  page.locator("details[id]", { has: page.locator("summary code", { hasText: text }) });

export const cardOf = (page, name) =>
  page.locator("section", { has: page.getByRole("heading", { name }) });

export const turnOf = (page, number) =>
  page.locator("article", { has: page.getByText(`Turn ${number}`, { exact: true }) });

export const commandsIn = (scope) => scope.locator("summary code").allTextContents();

/** Waits until `get` gives what is expected, and else fails with the difference. */
export async function becomes(get, expected) {
  // A look fails while the browser is between two pages.
  const look = () => Promise.resolve(get()).catch(() => undefined);
  const isExpected = async () => JSON.stringify(await look()) === JSON.stringify(expected);
  await eventually(isExpected).catch(async () => assert.deepEqual(await get(), expected));
}

/** Waits until the rows are those of these commands, in this order. */
export const lists = (scope, expected) => becomes(() => commandsIn(scope), expected);

export async function search(page, text) {
  await page.getByLabel("Search").fill(text);
  await Promise.all([page.waitForEvent("load"), page.getByLabel("Search").press("Enter")]);
}

/** Chooses a filter, which loads the page anew. */
export async function choose(page, label, option) {
  const select = page.getByLabel(label, { exact: true });
  await Promise.all([page.waitForEvent("load"), select.selectOption(option)]);
}

export async function openRow(page, text) {
  const row = rowOf(page, text);
  await row.locator("summary").first().click();
  await row.locator(".more").waitFor();
  return row;
}

/** Clicks Copy beside `guard VERB`, and gives the arguments that the clipboard then holds. */
export async function copyFrom(scope, verb) {
  const offer = scope.locator(".copy", { hasText: `guard ${verb} ` });
  await offer.getByRole("button").click();
  await offer.getByRole("button", { name: "Copied" }).waitFor();
  const copied = await scope.page().evaluate(() => navigator.clipboard.readText());
  assert.equal(copied, await offer.locator("code").textContent());
  return copied.split(" ").slice(1);
}
