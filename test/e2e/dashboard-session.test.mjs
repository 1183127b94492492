// The view of one session in Chromium, over calls that the real hook has logged and real changes on disk.
import assert from "node:assert/strict";
import { test } from "node:test";
import { entry, homeWith, playTwoTurns } from "../support/activity.mjs";
import {
  becomes,
  commandsIn,
  copyFrom,
  lists,
  openRow,
  rowOf,
  turnOf,
  useBrowser,
} from "../support/browser.mjs";
import { agentIn, makeProject, offeredId } from "../support/checkpoints.mjs";

const open = useBrowser();

const filesOf = (row) => row.locator(".file").allTextContents();

async function openSession(t, place) {
  const { page } = await open(t, place);
  await page.getByRole("link", { name: "Open session" }).last().click();
  await turnOf(page, 1).waitFor();
  return page;
}

async function diffOf(page, command) {
  const row = await openRow(page, command);
  await row.locator(".diff").first().waitFor();
  const texts = await row.locator(".diff .name, .diff pre span").allTextContents();
  return texts.map((text) => text.replace(/ \+\d+ -\d+$/, ""));
}

test("it shows the turns, all their calls in order, and the files that each changed", async (t) => {
  const place = makeProject();
  playTwoTurns(place);
  agentIn(place, { session: "test-2" }).call(() => {}, "echo another session");
  const page = await openSession(t, place);
  assert.equal(await page.locator(".title").innerText(), "Claude Code in project");
  await lists(turnOf(page, 1), ["Write src/util.js", "ls"]);
  await lists(turnOf(page, 2), ["rm -rf notes", "./tidy", "rm draft.txt"]);
  assert.deepEqual(await page.locator(".call .tag").allTextContents(), [
    "allowed",
    "allowed",
    "blocked",
    "lost",
    "saved",
  ]);
  assert.deepEqual(await Promise.all((await page.locator("details").all()).map(filesOf)), [
    ["changed src/util.js"],
    [],
    [],
    ["lost .env", "lost notes/ideas.md", "created NOTES.md"],
    ["deleted draft.txt"],
  ]);
  assert.match(
    await turnOf(page, 2).getByRole("heading").textContent(),
    /3 calls . 4 files changed . 1 with a loss/,
  );
});

test("a diff is that call's alone, with what it deleted first", async (t) => {
  const place = makeProject();
  playTwoTurns(place);
  place.write("src/util.js", "the user's later edit\n");
  const page = await openSession(t, place);
  assert.deepEqual(await diffOf(page, "Write src/util.js"), [
    "src/util.js",
    "@@ -1 +1 @@",
    "-export const util = 1;",
    "+export const util = 2;",
  ]);
  assert.deepEqual(await diffOf(page, "./tidy"), [
    "notes/ideas.md",
    "@@ -1 +0,0 @@",
    "-KEEP-ideas",
    "NOTES.md",
    "@@ -0,0 +1 @@",
    "+tidied",
  ]);
});

test("the content of a secret file never reaches the browser, even under another name", async (t) => {
  const place = makeProject();
  const calls = {
    "./copy": () => place.write("backup.txt", place.read(".env")),
    "./rotate": () => place.write(".env", "API_KEY=KEEP-env-rotated\n"),
    "./profile": () => place.write("../.bashrc", "export TOKEN=KEEP-env-profile\n"),
    "./remove": () => place.remove(".env"),
  };
  place.prompt();
  for (const [command, change] of Object.entries(calls)) place.call(change, command);
  const page = await openSession(t, place);
  for (const command of Object.keys(calls)) {
    const [response] = await Promise.all([
      page.waitForResponse(/inline=1/),
      openRow(page, command),
    ]);
    assert.doesNotMatch(await response.text(), /KEEP-env|KEEP-bashrc|db\.example/, command);
    await rowOf(page, command)
      .getByText(/\+\*\*\*|its content is not shown/)
      .first()
      .waitFor();
  }
  assert.doesNotMatch(await page.content(), /KEEP-env/);
});

test("the undo that a loss offers brings its files back, and the page then says so", async (t) => {
  const place = makeProject();
  const { loss, beforeSecond } = playTwoTurns(place);
  const page = await openSession(t, place);
  const row = await openRow(page, "./tidy");
  assert.match(await row.locator(".loss").innerText(), /"\.env", "notes\/ideas\.md"/);
  const copied = await copyFrom(row, "undo");
  assert.deepEqual(copied, ["undo", loss]);
  assert.equal(place.guard(copied, { cwd: place.home }).status, 0);
  for (const name of [".env", "notes/ideas.md"])
    assert.equal(place.tree()[name], beforeSecond[name]);
  assert.equal(place.exists("draft.txt"), false);
  await row.getByText("undone", { exact: true }).waitFor();
  assert.deepEqual(await filesOf(row), [
    "restored .env",
    "restored notes/ideas.md",
    "created NOTES.md",
  ]);
});

test("the rewind that a turn offers gives the project as it was before that turn", async (t) => {
  const place = makeProject();
  const { beforeFirst, beforeSecond } = playTwoTurns(place);
  const page = await openSession(t, place);
  const preview = place.run(...(await copyFrom(turnOf(page, 2).locator(".back"), "diff")));
  assert.match(preview, /-KEEP-draft.*-KEEP-ideas/s);
  assert.doesNotMatch(preview, /util/);
  place.run(...(await copyFrom(turnOf(page, 2).locator(".back"), "rewind")));
  assert.deepEqual(place.tree(), beforeSecond);
  place.run(...(await copyFrom(turnOf(page, 1).locator(".back"), "rewind")));
  assert.deepEqual(place.tree(), beforeFirst);
});

test("a turn that changed nothing offers no way back, and the user's edits are not the agent's", async (t) => {
  const place = makeProject();
  place.prompt();
  place.call(() => {}, "./check");
  place.write("draft.txt", "the user's edit\n");
  place.call(() => {}, "./check again");
  const page = await openSession(t, place);
  await openRow(page, "./check again");
  assert.match(await turnOf(page, 1).innerText(), /0 files changed/);
  assert.equal(await page.locator(".file, .copy, .diff").count(), 0);
});

for (const [what, change, shown] of [
  ["an edit", (place) => place.write("draft.txt", "KEEP-draft, edited\n"), "changed draft.txt"],
  ["a loss", (place) => place.remove("draft.txt"), "lost draft.txt"],
]) {
  test(`a row that is opened while its call runs stays open, and then shows ${what}`, async (t) => {
    const place = makeProject();
    place.prompt();
    const call = place.begin("./slow");
    const page = await openSession(t, place);
    const row = await openRow(page, "./slow");
    change(place);
    call.end();
    await becomes(() => filesOf(row), [shown]);
    await row.getByText("-KEEP-draft").waitFor();
  });
}

test("every one of 30 lost files is marked, and comes before 250 new ones", async (t) => {
  const place = makeProject();
  const numbered = (count, name) => Array.from({ length: count }, (_, index) => `${name}${index}`);
  for (const name of numbered(30, "work/")) place.write(name, `mine: ${name}\n`);
  place.prompt();
  place.call(() => {
    place.remove("work");
    for (const name of numbered(250, "app/")) place.write(name, `${name}\n`.repeat(20));
  });
  const page = await openSession(t, place);
  await page.getByText("and 274 more").waitFor();
  assert.match(await turnOf(page, 1).getByRole("heading").textContent(), /280 files changed/);
  assert.equal((await diffOf(page, "./tool"))[2], "-mine: work/0");
  assert.equal(await page.locator(".file.lost").count(), 30);
});

test("once the copies are forgotten, the calls and the loss are still shown, with no way back", async (t) => {
  const place = makeProject();
  playTwoTurns(place);
  place.run("forget", "--all");
  const page = await openSession(t, place);
  const row = await openRow(page, "./tidy");
  assert.match(await row.innerText(), /lost.*notes\/ideas\.md/s);
  assert.equal(await page.locator(".copy:visible, .diff").count(), 0);
});

test("a call of which one file is back is only partly undone, and none once that is taken back", async (t) => {
  const place = makeProject();
  const { loss } = playTwoTurns(place);
  const back = offeredId(place.run("undo", loss, ".env"));
  const row = rowOf(await openSession(t, place), "./tidy");
  await row.getByText("partly undone").waitFor();
  assert.deepEqual((await filesOf(row)).slice(0, 2), ["restored .env", "lost notes/ideas.md"]);
  place.run("undo", back);
  await row.getByText("undone").waitFor({ state: "detached" });
});

test("a rename is shown as one, and a change in doubt as such", async (t) => {
  const place = makeProject();
  place.prompt();
  place.call(() => place.move("draft.txt", "final.txt"), "./rename");
  place.begin("./refused");
  place.remove("notes");
  place.prompt();
  const page = await openSession(t, place);
  assert.deepEqual(await filesOf(rowOf(page, "./rename")), ["renamed draft.txt \u2192 final.txt"]);
  assert.deepEqual(await filesOf(rowOf(page, "./refused")), ["in doubt notes/ideas.md"]);
  assert.equal(await rowOf(page, "./refused").locator(".call .tag").innerText(), "in doubt");
});

test("a turn has its prompt, and rows say what a tool was given, who ran it and whether it failed", async (t) => {
  const place = makeProject();
  place.prompt("Find the <b>bug</b>\nand fix it");
  const use = (tool_name, tool_input, more) => place.begin({ tool_name, tool_input, ...more });
  use("Glob", { pattern: "**/*.js" }, { agent_id: "helper" });
  use("Grep", { pattern: "TODO", path: place.path("src") });
  use("WebFetch", { url: "https://example.com/a", prompt: "long words" });
  use("mcp__tracker__get_issue", { number: 7, api_token: "walnut" });
  place.begin("npm test").end({}, "PostToolUseFailure", { error: "Exit code 1" });
  const page = await openSession(t, place);
  assert.equal(await turnOf(page, 1).locator("blockquote").innerText(), "Find the <b>bug</b>");
  await lists(page, [
    "Glob pattern=**/*.js",
    "Grep pattern=TODO path=src",
    "WebFetch url=https://example.com/a",
    "mcp__tracker__get_issue number=7",
    "npm test",
  ]);
  const marked = (word) =>
    commandsIn(page.locator("details", { has: page.getByText(word, { exact: true }) }));
  assert.deepEqual(
    [await marked("subagent"), await marked("failed")],
    [["Glob pattern=**/*.js"], ["npm test"]],
  );
});

test("a long session folds its early turns, each of which opens", async (t) => {
  const numbers = [1, 2, 3, 4, 5, 6, 7];
  const page = await openSession(
    t,
    homeWith(numbers.map((it) => entry(`step ${it}`, { turn: `t${it}` }))),
  );
  await lists(
    page,
    numbers.slice(2).map((it) => `step ${it}`),
  );
  await turnOf(page, 1).getByRole("link").click();
  await lists(page, ["step 1"]);
});

test("a turn's page has every file behind a long lock file, and says what a rewind would take and leave", async (t) => {
  const place = makeProject();
  place.prompt();
  const lock = Array.from({ length: 3000 }, (_, index) => `line ${index}\n`).join("");
  place.call(() => place.write("a.lock", lock), "./install");
  place.call(() => place.write("z.js", "the last file\n"), "./write");
  place.call(() => place.write("mine.js", "the agent's\n"), "./write again");
  place.write("mine.js", "the user's now\n");
  const page = await openSession(t, place);
  await page.getByRole("link", { name: "Open turn" }).click();
  await page.locator("#diff").getByText("+the last file").waitFor();
  assert.match(await page.locator("#plan").innerText(), /would remove z\.js.*left mine\.js alone/s);
  assert.ok(place.exists("z.js"));
  await page.locator("#diff summary", { hasText: "a.lock" }).click();
  await page.getByRole("link", { name: /Show all \d+ lines/ }).click();
  await page.getByText("+line 2999").waitFor();
});

test("a finding that knows no turn is shown in its place among the calls", async (t) => {
  const home = homeWith([
    entry("one", { turn: "a" }),
    entry("stuck", { tool: "watchdog", action: "warned" }),
    entry("two", { turn: "a" }),
    entry("three", { turn: "b" }),
  ]);
  const page = await openSession(t, home);
  await lists(turnOf(page, 1), ["one", "stuck", "two"]);
  await lists(turnOf(page, 2), ["three"]);
});

test("an address of a session that the log lacks says so, and leads back", async (t) => {
  const { page, url } = await open(t, homeWith([entry("ls")]));
  await page.goto(`${url.origin}/session${url.search}&agent=claude&session=gone`);
  await page.getByText("The log has nothing of this session.").waitFor();
  await page.getByRole("link", { name: "All activity" }).click();
  await lists(page, ["ls"]);
});
