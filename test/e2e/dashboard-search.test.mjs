// The dashboard's search, filters and counts in Chromium, and its place in the browser's history.
import assert from "node:assert/strict";
import { truncateSync } from "node:fs";
import { test } from "node:test";
import { busyHome, echoes, entry, homeWith, logFile } from "../support/activity.mjs";
import { becomes, isLive, lists, rowOf, turnOf, useBrowser } from "../support/browser.mjs";
import { eventually } from "../support/home.mjs";

const open = useBrowser();

const CONTROLS = ["Search", "Project", "Agent", "Action", "Time"];
const control = (page, name) => page.getByLabel(name, { exact: true });
const valuesOf = (page) => Promise.all(CONTROLS.map((name) => control(page, name).inputValue()));
const countsOf = (page) => page.locator("#counts b").allTextContents();

test("search and each filter reach the whole log", async (t) => {
  const { page } = await open(t, busyHome());
  const everything = () => rowOf(page, "echo 2999").waitFor();
  await page.getByLabel("Search").fill("DRAFTS");
  await lists(page, ["rm -rf drafts"]);
  await page.getByLabel("Time").selectOption({ label: "Last day" });
  await page.getByText("Nothing in the log matches").waitFor();
  await page.getByLabel("Time").selectOption("");
  await page.getByLabel("Search").fill("");
  for (const [filter, label] of Object.entries({
    Project: "blog",
    Agent: "codex",
    Action: "Stopped",
  })) {
    await everything();
    await page.getByLabel(filter, { exact: true }).selectOption({ label });
    await lists(page, ["rm -rf drafts"]);
    await page.getByLabel(filter, { exact: true }).selectOption("");
  }
  await page.getByRole("button", { name: /^Saved/ }).click();
  await lists(page, ["rm old.txt"]);
});

test("each action can be chosen alone", async (t) => {
  const labels = ["Allowed", "Logged", "Warned", "Saved", "Asked", "Blocked", "Lost"];
  const home = homeWith(labels.map((label) => entry(label, { action: label.toLowerCase() })));
  const { page } = await open(t, home);
  for (const label of labels) {
    await control(page, "Action").selectOption({ label });
    await lists(page, [label]);
  }
});

test("a reload keeps the search and every filter", async (t) => {
  const { page } = await open(t, busyHome());
  const chosen = ["rm ", "/home/dev/blog", "codex", "blocked", "168"];
  await control(page, "Search").fill(chosen[0]);
  for (let index = 1; index < CONTROLS.length; index++)
    await control(page, CONTROLS[index]).selectOption(chosen[index]);
  await eventually(() => page.url().includes("since=168"), "the address");
  await page.reload();
  await isLive(page);
  await lists(page, ["rm -rf drafts"]);
  assert.deepEqual(await valuesOf(page), chosen);
});

test("Back and Forward go through the views, and a typed search is one step", async (t) => {
  const { page } = await open(t, busyHome());
  await control(page, "Search").pressSequentially("r");
  await eventually(() => page.url().endsWith("text=r"), "the address");
  await control(page, "Search").pressSequentially("m ");
  await eventually(() => page.url().endsWith("text=rm+"), "the address");
  await control(page, "Agent").selectOption("codex");
  await lists(page, ["rm -rf drafts"]);
  await page.getByRole("link", { name: "Open session" }).click();
  await turnOf(page, 1).waitFor();

  await page.goBack();
  await becomes(() => valuesOf(page), ["rm ", "", "codex", "", ""]);
  await lists(page, ["rm -rf drafts"]);
  await page.goBack();
  await lists(page, ["rm old.txt", "rm -rf drafts"]);
  assert.deepEqual(await valuesOf(page), ["rm ", "", "", "", ""]);
  await page.goBack();
  await lists(page, ["rm old.txt", "echo 2999", "echo 2998"]);
  assert.deepEqual(await valuesOf(page), ["", "", "", "", ""]);
  await page.goForward();
  await lists(page, ["rm old.txt", "rm -rf drafts"]);
});

test("a session behind 5,000 newer calls is found by its id, and opens whole", async (t) => {
  const session = "0b6f5c1e-8d4a-4e7b-9c21-5d0c3f6a7e19";
  const calls = echoes(300, { session });
  const { page } = await open(t, homeWith([...calls, ...echoes(5001)]));
  await control(page, "Search").fill(session);
  await rowOf(page, "echo 299").waitFor();
  await page.getByRole("link", { name: "Open session" }).click();
  const commands = calls.map(({ command }) => command);
  await lists(page, commands);
  await page.reload();
  await lists(page, commands);
});

test("with a project chosen, a count is the number of rows that a click on it gives", async (t) => {
  const [shop, blog] = ["/home/dev/shop", "/home/dev/blog"];
  const home = homeWith([
    ...echoes(59, { project: shop, action: "blocked" }),
    ...echoes(25, { project: blog, action: "blocked" }),
    ...echoes(3, { project: blog, action: "asked" }),
    ...echoes(4, { project: blog, action: "saved" }),
    ...echoes(2, { project: blog, action: "lost" }),
    ...echoes(1, { project: blog, action: "aborted", tool: "watchdog" }),
    ...echoes(6, { project: blog }),
  ]);
  const { page } = await open(t, home);
  await becomes(() => countsOf(page), ["100", "87", "4", "2", "1"]);
  await control(page, "Project").selectOption(blog);
  const counts = { Stopped: 28, Saved: 4, Lost: 2, "Runs ended": 1, Calls: 41 };
  for (const [label, count] of Object.entries(counts)) {
    await page.getByRole("button", { name: new RegExp(`^${label} ${count} `) }).click();
    await becomes(() => page.locator("details").count(), count);
  }
});

test("when the log is emptied, the counts go with the rows", async (t) => {
  const home = busyHome();
  const { page } = await open(t, home);
  await becomes(() => countsOf(page), ["3,002", "1", "1", "0", "0"]);
  truncateSync(logFile(home));
  await page.getByText("No activity yet").waitFor();
  await becomes(() => countsOf(page), ["0", "0", "0", "0", "0"]);
  home.hook("ls");
  await lists(page, ["ls"]);
  await becomes(() => countsOf(page), ["1", "0", "0", "0", "0"]);
});
