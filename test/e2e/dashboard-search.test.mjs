// The dashboard's search, filters and counts in Chromium, and its place in the browser's history.
import assert from "node:assert/strict";
import { truncateSync } from "node:fs";
import { test } from "node:test";
import {
  ago,
  append,
  busyHome,
  echoes,
  entry,
  HOUR,
  homeWith,
  logFile,
} from "../support/activity.mjs";
import {
  becomes,
  choose,
  copyFrom,
  isLive,
  lists,
  openRow,
  rowOf,
  search,
  turnOf,
  useBrowser,
} from "../support/browser.mjs";
import { makeProject } from "../support/checkpoints.mjs";
import { eventually } from "../support/home.mjs";

const open = useBrowser();

const CONTROLS = ["Search", "Project", "Agent", "Action", "Time"];
const control = (page, name) => page.getByLabel(name, { exact: true });
const valuesOf = (page) => Promise.all(CONTROLS.map((name) => control(page, name).inputValue()));
const countsOf = (page) => page.locator("#counts b").allTextContents();

test("search and each filter reach the whole log", async (t) => {
  const { page } = await open(t, busyHome());
  const everything = () => rowOf(page, "echo 2999").waitFor();
  await search(page, "DRAFTS");
  await lists(page, ["rm -rf drafts"]);
  await choose(page, "Time", { label: "Last day" });
  await page.getByText("Nothing in the log matches").waitFor();
  await choose(page, "Time", "");
  await search(page, "");
  for (const [filter, label] of Object.entries({
    Project: "blog",
    Agent: "codex",
    Action: "Stopped",
  })) {
    await everything();
    await choose(page, filter, { label });
    await lists(page, ["rm -rf drafts"]);
    await choose(page, filter, "");
  }
  await page.getByRole("link", { name: /^Saved/ }).click();
  await lists(page, ["rm old.txt"]);
});

test("each action can be chosen alone", async (t) => {
  const labels = ["Allowed", "Logged", "Warned", "Saved", "Asked", "Blocked", "Lost"];
  const home = homeWith(labels.map((label) => entry(label, { action: label.toLowerCase() })));
  const { page } = await open(t, home);
  for (const label of labels) {
    await choose(page, "Action", { label });
    await lists(page, [label]);
  }
});

test("a reload keeps the search and every filter", async (t) => {
  const { page } = await open(t, busyHome());
  const chosen = ["rm ", "/home/dev/blog", "codex", "blocked", "168"];
  await control(page, "Search").fill(chosen[0]);
  for (let index = 1; index < CONTROLS.length; index++)
    await choose(page, CONTROLS[index], chosen[index]);
  await eventually(() => page.url().includes("since=168"), "the address");
  await page.reload();
  await isLive(page);
  await lists(page, ["rm -rf drafts"]);
  assert.deepEqual(await valuesOf(page), chosen);
});

test("Back and Forward go through the views", async (t) => {
  const { page } = await open(t, busyHome());
  await search(page, "rm ");
  await choose(page, "Agent", "codex");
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
  await search(page, session);
  await rowOf(page, "echo 299").waitFor();
  await page.getByRole("link", { name: "Open session" }).click();
  await page.getByRole("link", { name: "Open all 300 calls" }).click();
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
  await choose(page, "Project", blog);
  const counts = { Stopped: 28, Saved: 4, Lost: 2, "Runs ended": 1, Calls: 41 };
  for (const [label, count] of Object.entries(counts)) {
    await page.getByRole("link", { name: new RegExp(`^${label} ${count} `) }).click();
    await becomes(() => page.locator("details").count(), count);
  }
});

test("Last hour moves on, in its rows and in its counts", async (t) => {
  const home = homeWith([entry("fresh")]);
  const { page } = await open(t, home);
  await choose(page, "Time", { label: "Last hour" });
  append(home, [entry("ageing", { ts: ago(HOUR - 4000) })]);
  await lists(page, ["ageing", "fresh"]);
  await lists(page, ["fresh"]);
  await becomes(() => countsOf(page), ["1", "0", "0", "0", "0"]);
});

test("a call is found by any file that it changed, by its prompt and by the words of its row", async (t) => {
  const place = makeProject();
  place.prompt("Scaffold the shop");
  place.call(() => {
    for (let index = 10; index < 60; index++) place.write(`app/page-${index}.js`, `${index}`);
  }, "./scaffold");
  place.prompt();
  const edit = { tool_name: "Edit", tool_input: { file_path: place.path("README.md") } };
  place.call(() => place.write("README.md", "# Shop"), edit);
  const { page } = await open(t, place);
  for (const [text, row] of Object.entries({
    "page-59.js ": "./scaffold",
    "created app/page-58.js": "./scaffold",
    "the SHOP": "./scaffold",
    "Edit README.md": "Edit README.md",
    "allowed  ./scaffold": "./scaffold",
  })) {
    await search(page, text);
    await lists(page, [row]);
    assert.equal(place.run("log", "--json", text).trim().split("\n").length, 1, text);
  }
  await search(page, "page-59");
  const undo = await copyFrom(await openRow(page, "./scaffold"), "undo");
  assert.match(place.run(...undo), /Undoing: \.\/scaffold/);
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
