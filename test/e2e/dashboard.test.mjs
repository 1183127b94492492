// The dashboard's list of activity in Chromium: what a row says, and that it says it safely.
import assert from "node:assert/strict";
import { test } from "node:test";
import { ago, append, busyHome, entry, HOUR, homeWith } from "../support/activity.mjs";
import {
  becomes,
  cardOf,
  choose,
  copyFrom,
  lists,
  openRow,
  rowOf,
  search,
  turnOf,
  useBrowser,
} from "../support/browser.mjs";
import { makeProject } from "../support/checkpoints.mjs";
import { makeHome } from "../support/home.mjs";

const open = useBrowser();

test("an empty page says what to do next, and new calls appear by themselves", async (t) => {
  const home = makeHome();
  const { page } = await open(t, home);
  await page.getByText("No activity yet. Run guard init").waitFor();
  assert.match(await cardOf(page, "Watchdog").innerText(), /Not running.*guard watch/);
  for (const command of ["echo one", "echo two"]) {
    home.hook(command);
    await rowOf(page, command).waitFor();
  }
  await page.getByRole("link", { name: /^Calls 2 / }).waitFor();
  assert.ok((await page.locator("#chart rect").last().boundingBox()).height > 0);
});

test("once guard init has run, the empty page no longer asks for it", async (t) => {
  const home = makeHome();
  home.guard(["init", "claude"]);
  const { page } = await open(t, home);
  await page.getByText("No activity yet. Start an agent").waitFor();
  assert.doesNotMatch(await page.locator("body").innerText(), /guard init/);
});

test("activity is grouped by project and then by agent session, newest first", async (t) => {
  const home = makeHome();
  const [blog, other] = [{ project: "/home/dev/blog" }, { agent: "codex", session: "second" }];
  append(home, [entry("a"), entry("b", blog), entry("c", other), entry("d", blog), entry("e")]);
  const { page } = await open(t, home);
  await lists(page, ["e", "a", "c", "d", "b"]);
  const headings = await page.locator("#timeline").getByRole("heading").allTextContents();
  assert.match(
    headings.join("|"),
    /^shop[^|]*\|claude first[^|]*\|codex second[^|]*\|blog[^|]*\|claude first[^|]*$/,
  );
});

test("calls that passed are folded away until asked for, and older ones can be fetched", async (t) => {
  const { page } = await open(t, busyHome());
  await lists(page, ["rm old.txt", "echo 2999", "echo 2998"]);
  await page.getByRole("link", { name: "Show older" }).click();
  await page.getByRole("link", { name: "Show 697 more that passed" }).click();
  await page.getByRole("link", { name: "Open all 3001 calls" }).click();
  await rowOf(page, "echo 2400").waitFor();
});

test("a row of an earlier day shows its date, and one of today only its time", async (t) => {
  const home = homeWith([entry("last spring", { ts: "2026-03-04T05:06:07.000Z" }), entry("today")]);
  const { page } = await open(t, home);
  const times = await page.locator(".call > small:first-child").allTextContents();
  assert.match(times.join(), /^\d\d:\d\d:\d\d,03-0[34] \d\d:\d\d$/);
});

test("two projects of one name are told apart, in the list and in the filter", async (t) => {
  const projects = ["/home/dev/work/api", "/home/dev/play/api", "/home/dev/blog"];
  const home = homeWith(projects.map((project) => entry(`ls ${project}`, { project })));
  const { page } = await open(t, home);
  await becomes(() => page.locator("h3 .lead").allTextContents(), ["blog", "play/api", "work/api"]);
  await choose(page, "Project", { label: "work/api" });
  await lists(page, ["ls /home/dev/work/api"]);
});

test("a blocked or saved call shows its rule, its files and a command to copy, which works", async (t) => {
  const place = makeProject();
  place.begin("rm -rf notes");
  place.call(() => place.remove("draft.txt"), "rm draft.txt");
  const { page } = await open(t, place);

  const blocked = await openRow(page, "rm -rf notes");
  assert.match(await blocked.innerText(), /destructive-rm.*At risk\s+notes\/ideas\.md/s);
  place.run(...(await copyFrom(blocked, "allow")));
  assert.equal(place.begin("rm -rf notes").reply.status, 0);

  const saved = await openRow(page, "rm draft.txt");
  assert.match(await saved.innerText(), /delete-file.*Saved first\s+draft\.txt/s);
  place.run(...(await copyFrom(saved, "undo")));
  assert.equal(place.read("draft.txt"), "KEEP-draft\n");
});

test("a delete of 30 files lists 20, and says that there are 10 more", async (t) => {
  const home = makeHome();
  for (let index = 0; index < 30; index++) home.write(`notes/${index}.md`, `note ${index}`);
  home.hook("rm -rf notes");
  const { page } = await open(t, home);
  const row = await openRow(page, "rm -rf notes");
  assert.match(await row.locator(".list").innerText(), /^(notes\/\d+\.md\n){20}and 10 more$/);
});

test("a delete of an unknown target lists no files, and says why", async (t) => {
  const place = makeProject();
  const commands = ['rm -rf "$(cat list)"', "cat list | xargs rm -rf"];
  for (const command of commands) place.hook(command);
  const { page } = await open(t, place);
  for (const command of commands) {
    const row = await openRow(page, command);
    assert.match(await row.innerText(), /guard cannot (tell|work out)/);
    assert.equal(await row.locator(".list").count(), 0);
  }
});

test("Persian text and a joined emoji are shown as typed, and can be searched for", async (t) => {
  const persian = "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645";
  const emoji = "\u{1f469}\u200d\u{1f4bb}";
  const home = makeHome();
  for (const text of [persian, emoji]) home.hook(`echo ${text}`);
  const { page } = await open(t, home);
  await lists(page, [`echo ${emoji}`, `echo ${persian}`]);
  await search(page, persian);
  await lists(page, [`echo ${persian}`]);
});

test("characters that would hide or reorder a command are spelled out", async (t) => {
  const home = makeHome();
  append(home, [entry("echo \u202eevil\u001b[2K")]);
  const { page } = await open(t, home);
  await lists(page, ["echo %E2%80%AEevil%1B[2K"]);
});

test("markup in a command, or in any other field, is shown as text", async (t) => {
  const home = makeHome();
  const markup = `"><img src=x onerror="document.title='ran'"></code><script>document.title='ran'</script>`;
  const keys = "id agent session project cwd tool rule reason action permit turn".split(" ");
  const fields = { ...Object.fromEntries(keys.map((key) => [key, markup])), files: [markup] };
  append(home, [
    entry(markup, { ...fields, ts: ago(HOUR) }),
    "damaged\n",
    entry(markup, { ...fields, tool: "watchdog" }),
  ]);
  home.hook(`echo ${markup}`);
  const { page } = await open(t, home);
  await lists(page, [`echo ${markup}`, markup, markup]);
  await page.getByText("Skipped 1 damaged line").waitFor();
  await page.locator("summary").last().click();
  await page.locator("[open] .more").waitFor();
  assert.deepEqual(
    [await page.locator("img").count(), await page.locator("script").count()],
    [0, 1],
  );
  assert.equal(await page.title(), "guard");
  assert.equal(await page.getByText(/^guard (allow|undo) "/).count(), 0);

  await page.getByRole("link", { name: "Open session" }).last().click();
  await turnOf(page, 1).waitFor();
  await lists(page, [markup, markup]);
  assert.equal(await page.locator("img").count(), 0);
});
