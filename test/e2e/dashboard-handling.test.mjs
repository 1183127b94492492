// The dashboard in the hand, in Chromium: while calls arrive, by keyboard, and on a small screen.
import assert from "node:assert/strict";
import { test } from "node:test";
import { append, busyHome, echoes, entry, homeWith } from "../support/activity.mjs";
import {
  becomes,
  commandsIn,
  lists,
  openRow,
  rowOf,
  turnOf,
  useBrowser,
} from "../support/browser.mjs";
import { makeProject } from "../support/checkpoints.mjs";
import { eventually, makeHome } from "../support/home.mjs";

const open = useBrowser();

const PHONE = { viewport: { width: 360, height: 740 } };
const focused = (page) =>
  page.evaluate(() => document.activeElement.closest("summary, button")?.textContent);
const pageWidth = (page) => page.evaluate(() => document.documentElement.scrollWidth);

let arrived = 0;

/** Logs calls that are never folded away: in the reader's session, in a new one and in a new project. */
function logMore(home, count = 1) {
  const places = [{}, { session: `session-${arrived}` }, { project: `/home/dev/new-${arrived}` }];
  const calls = places.flatMap((place) =>
    Array.from({ length: count }, () => entry(`new ${arrived++};`, { ...place, action: "warned" })),
  );
  append(home, calls);
  return calls.at(-1).command;
}

test("an open row stays put and keeps its selection, even once newer calls fill the page", async (t) => {
  const home = busyHome();
  append(home, [entry("rm -rf old", { action: "blocked", permit: "a" })]);
  const { page } = await open(t, home);
  const row = await openRow(page, "rm -rf old");
  await row.locator(".copy code").selectText();
  const selection = () => page.evaluate(() => String(getSelection()));
  const selected = await selection();
  assert.match(selected, /^guard allow \w+$/);
  const { y } = await row.boundingBox();
  for (const count of [1, 10, 100]) {
    await rowOf(page, logMore(home, count)).waitFor();
    const moved = (await row.boundingBox()).y - y;
    assert.ok(Math.abs(moved) <= 2, `after ${count} calls it has moved by ${moved} px`);
    assert.equal(await selection(), selected);
  }
});

test("none of 5 clicks on Copy is lost, though calls arrive between press and release", async (t) => {
  const home = busyHome();
  append(home, [entry("rm -rf old", { action: "blocked", permit: "a" })]);
  const { page } = await open(t, home);
  const row = await openRow(page, "rm -rf old");
  const command = await row.locator(".copy code").textContent();
  await row.getByRole("button").hover();
  for (let click = 0; click < 5; click++) {
    await page.evaluate(() => navigator.clipboard.writeText("nothing"));
    await page.mouse.down();
    await rowOf(page, logMore(home)).waitFor();
    await page.mouse.up();
    await becomes(() => page.evaluate(() => navigator.clipboard.readText()), command);
  }
});

test("it works by keyboard alone, and a new call moves neither the focus nor an open row", async (t) => {
  const home = busyHome();
  const { page } = await open(t, home);
  await page.keyboard.press("/");
  await page.keyboard.type("rm ");
  await page.keyboard.press("Enter");
  await lists(page, ["rm old.txt", "rm -rf drafts"]);
  await page.waitForLoadState();
  await page.keyboard.press("/");
  for (let control = 0; control < 7; control++) await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await page.locator("details[open]").waitFor();
  append(home, [entry("rm new.txt")]);
  await rowOf(page, "rm new.txt").waitFor();
  assert.match(await focused(page), /rm old\.txt/);
  assert.deepEqual(await commandsIn(page.locator("details[open]")), ["rm old.txt"]);
});

test("after Show older, the reader is where the new rows begin", async (t) => {
  const { page } = await open(t, homeWith(echoes(800, { action: "warned" })));
  await page.getByRole("link", { name: "Show older" }).press("Enter");
  await becomes(() => page.locator("details").count(), 700);
  const { y } = await rowOf(page, "echo 599").boundingBox();
  assert.ok(y > 0 && y < 720, `it is at ${y}`);
});

test("after a reload, and after Back, the open row is open and where it was", async (t) => {
  const { page } = await open(t, homeWith(echoes(150, { action: "warned" })));
  const row = await openRow(page, "echo 40");
  const { y } = await row.boundingBox();
  const isAsBefore = async () =>
    (await row.locator(".more").isVisible()) && Math.abs((await row.boundingBox()).y - y) <= 2;
  await page.reload();
  await eventually(isAsBefore, "the row after a reload");
  await page.getByRole("link", { name: "Open session" }).dispatchEvent("click");
  await turnOf(page, 1).waitFor();
  await page.goBack();
  await eventually(isAsBefore, "the row after Back");
});

test("Disconnected stays in sight far down the page", async (t) => {
  const { page, server } = await open(t, homeWith(echoes(150, { action: "warned" })));
  await openRow(page, "echo 20");
  server.kill();
  await page.getByText("Disconnected").waitFor();
  const { y } = await page.getByRole("status").boundingBox();
  assert.ok(y >= 0 && y < 100, `it is at ${y}`);
});

test("it fits a phone's width, and follows the dark setting", async (t) => {
  const home = makeHome();
  const long = "long".repeat(200);
  append(home, [
    entry(long, { project: `/${long}`, session: long, agent: long, rule: long, files: [long] }),
  ]);
  const { page } = await open(t, home, PHONE);
  await page.locator("summary").click();
  assert.equal(await pageWidth(page), 360);
  const red = () =>
    page.evaluate(() => Number(/\d+/.exec(getComputedStyle(document.body).backgroundColor)));
  assert.ok((await red()) > 200);
  await page.emulateMedia({ colorScheme: "dark" });
  assert.ok((await red()) < 50);
});

test("at 360 px the header holds its longest message, whole", async (t) => {
  const { page, server } = await open(t, busyHome(), PHONE);
  server.kill();
  await page.getByText("Disconnected").waitFor();
  assert.equal(await pageWidth(page), 360);
  for (const part of [page.getByRole("heading", { name: "guard" }), page.getByRole("status")]) {
    const { x, width } = await part.boundingBox();
    assert.ok(x >= 0 && x + width <= 360);
    assert.ok(await part.evaluate((it) => it.scrollWidth <= it.clientWidth + 1));
  }
});

test("at 360 px a session fits, with a diff open, and a command has the width of the page", async (t) => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.write(`${"long".repeat(40)}.txt`, "wide".repeat(200)), "./generate");
  const { page } = await open(t, place, PHONE);
  await page.getByRole("link", { name: "Open session" }).click();
  await turnOf(page, 1).waitFor();
  const row = await openRow(page, "./generate");
  await row.locator(".diff").waitFor();
  assert.equal(await pageWidth(page), 360);
  assert.ok((await row.locator("summary code").boundingBox()).width > 280);
});
