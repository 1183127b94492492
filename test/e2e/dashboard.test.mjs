// The dashboard's page in Chromium, over calls that the real hook has logged.
import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { ago, append, entry, HOUR, startDashboard } from "../support/activity.mjs";
import { launchBrowser } from "../support/browser.mjs";
import { eventually, makeHome } from "../support/home.mjs";

let browser;
before(async () => {
  browser = await launchBrowser();
});
after(() => browser.close());

/** Opens the page. The test fails if the page throws, breaks its own policy or asks anyone else for anything. */
async function open(t, home, options) {
  const { server, url } = await startDashboard(home);
  const page = await browser.newPage({
    permissions: ["clipboard-read", "clipboard-write"],
    ...options,
  });
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on(
    "console",
    (message) => message.text().includes("Content Security Policy") && faults.push(message.text()),
  );
  page.on(
    "request",
    (request) => request.url().startsWith(url.origin) || faults.push(request.url()),
  );
  t.after(async () => {
    await page.close();
    server.kill();
    assert.deepEqual(faults, []);
  });
  await page.goto(url.href);
  await page.getByRole("status").getByText("Live").waitFor();
  return { page, server, url };
}

const rowOf = (page, text) =>
  page.locator("details", { has: page.locator("summary", { hasText: text }) });
const commandsIn = (scope) => scope.locator("summary code").allTextContents();
const lists = (page, expected) =>
  eventually(
    async () => String(await commandsIn(page)) === String(expected),
    `the rows to be ${expected}`,
  );
const cardOf = (page, name) =>
  page.locator("section", { has: page.getByRole("heading", { name }) });

function busyHome() {
  const home = makeHome();
  const blog = { project: "/home/dev/blog", agent: "codex" };
  append(home, [
    entry("rm -rf drafts", {
      ...blog,
      ts: ago(30 * HOUR),
      action: "blocked",
      rule: "destructive-rm",
    }),
    ...Array.from({ length: 3000 }, (_, index) => entry(`echo ${index}`)),
    entry("rm old.txt", { action: "saved", rule: "delete-file" }),
  ]);
  return home;
}

test("an empty page says what to do, and a new call appears within a second", async (t) => {
  const home = makeHome();
  const { page } = await open(t, home);
  await page.getByText("No activity yet. Run guard init").waitFor();
  assert.match(await cardOf(page, "Watchdog").innerText(), /Not running.*guard watch/);
  const delays = [];
  for (let index = 0; index < 5; index++) {
    home.hook(`echo new-${index}`);
    const logged = Date.now();
    await eventually(() => rowOf(page, `new-${index}`).count(), "the new row");
    delays.push(Date.now() - logged);
  }
  t.diagnostic(`from the hook's exit to the row: ${delays.join(", ")} ms`);
  assert.ok(Math.min(...delays) < 1000);
  await page.getByRole("button", { name: /^Calls 5 / }).waitFor();
  assert.equal(await page.locator("#chart > *").count(), 48);
  assert.ok((await page.locator("#chart i").last().boundingBox()).height > 0);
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
    /^shop[^|]*\|claudefirst[^|]*\|codexsecond[^|]*\|blog[^|]*\|claudefirst[^|]*$/,
  );
});

test("calls that passed are folded away until asked for, and older ones can be fetched", async (t) => {
  const { page } = await open(t, busyHome());
  await lists(page, ["rm old.txt", "echo 2999", "echo 2998"]);
  await page.getByRole("button", { name: "Show 197 more that passed" }).click();
  await rowOf(page, "echo 2801").waitFor();
  await page.getByRole("button", { name: "Show older" }).click();
  await rowOf(page, "echo 2400").waitFor();
});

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

test("a blocked or saved call shows its rule, its files and a command to copy, which works", async (t) => {
  const home = makeHome();
  home.write("notes/ideas.md", "mine");
  home.write("draft.txt", "mine");
  for (const command of ["rm -rf notes", "rm draft.txt"]) home.hook(command);
  const { page } = await open(t, home);
  for (const [command, shown, verb] of [
    ["rm -rf notes", /destructive-rm.*notes\/ideas\.md/s, "allow"],
    ["rm draft.txt", /delete-file.*project\/draft\.txt/s, "undo"],
  ]) {
    const row = rowOf(page, command);
    await row.locator("summary").click();
    assert.match(await row.innerText(), shown);
    await row.getByRole("button", { name: "Copy" }).click();
    await row.getByRole("button", { name: "Copied" }).waitFor();
    const copied = await page.evaluate(() => navigator.clipboard.readText());
    assert.equal(copied, `guard ${verb} ${home.log().find((each) => each.command === command).id}`);
    assert.equal(home.guard(copied.split(" ").slice(1)).status, 0);
  }
});

test("it shows the rules with their layers and hits, and each agent's hook", async (t) => {
  const home = makeHome();
  home.guard(["init", "claude"]);
  home.write("../.gemini/settings.json", {});
  home.write("../.guard/rules.json", {
    rules: [{ name: "no-deploy", pattern: "deploy", severity: "critical" }],
  });
  for (const command of ["deploy", "deploy again"]) home.hook(command);
  const { page } = await open(t, home);
  assert.match(
    await cardOf(page, "Rules").innerText(),
    /no-deploy\s+user\W+critical\D+2\s.*destructive-rm\s+shipped/s,
  );
  const agents = await cardOf(page, "Agents").innerText();
  assert.match(agents, /Claude Code\s+\d+ s ago\s+guarded/);
  assert.match(agents, /Gemini CLI\s+unguarded.*guard init gemini/s);
});

test("it shows the running watchdog, an agent's live state, and a finding", async (t) => {
  const home = makeHome();
  const call = {
    role: "assistant",
    content: "",
    timestamp: Date.now() - 300_000,
    stopReason: "toolUse",
  };
  const toolCalls = [{ id: "1", name: "exec", arguments: { command: "sleep 9999" } }];
  const messages = [{ ...call, toolCalls, usage: { totalTokens: 50_000 } }];
  const state = JSON.stringify({ sessionKey: "nightly", isRunning: true, costUsd: 1.5, messages });
  const source = `export default { async connect() {}, async abort() {}, disconnect() {}, poll: async () => (${state}) };`;
  const rules = [{ type: "stuck-tool", timeoutMin: 1, action: "abort" }];
  const config = home.write("watch.json", {
    adapter: { type: home.write("mine.mjs", source) },
    rules,
  });
  const { page } = await open(t, home);
  const watchdog = home.start(["watch", config], { stdio: "ignore" });
  t.after(() => watchdog.kill());

  await cardOf(page, "Watchdog").getByText("nightly").waitFor();
  assert.match(
    await cardOf(page, "Watchdog").innerText(),
    /watching.*5 min.*sleep 9999.*context 25%.*\$1\.50/s,
  );
  await cardOf(page, "Findings").getByText("aborted").waitFor();
  assert.match(await cardOf(page, "Findings").innerText(), /stuck-tool.*sleep 9999/s);
  await page.getByRole("button", { name: /^Runs ended 1 / }).waitFor();
  watchdog.kill();
  await page.getByText("Not running").waitFor();
});

test("markup in a command, or in any other field, is shown as text", async (t) => {
  const home = makeHome();
  const markup = `"><img src=x onerror="document.title='ran'"></code><script>document.title='ran'</script>`;
  const keys = "id agent session project cwd tool rule reason action permit".split(" ");
  const fields = { ...Object.fromEntries(keys.map((key) => [key, markup])), files: [markup] };
  append(home, [
    entry(markup, fields),
    "damaged\n",
    entry(markup, { ...fields, tool: "watchdog" }),
  ]);
  home.hook(`echo ${markup}`);
  const { page } = await open(t, home);
  await lists(page, [`echo ${markup}`, markup, markup]);
  await page.getByText("Skipped 1 damaged line").waitFor();
  assert.deepEqual(
    [await page.locator("img").count(), await page.locator("script").count()],
    [0, 1],
  );
  assert.equal(await page.title(), "guard");
  assert.equal(await page.getByText(/^guard (allow|undo) "/).count(), 0);
});

test("characters that would hide or reorder a command are spelled out", async (t) => {
  const home = makeHome();
  append(home, [entry("echo \u202eevil\u001b[2K")]);
  const { page } = await open(t, home);
  await lists(page, ["echo %E2%80%AEevil%1B[2K"]);
});

test("it works by keyboard alone, and a new call moves neither the focus nor an open row", async (t) => {
  const home = busyHome();
  const { page } = await open(t, home);
  const focused = () => page.evaluate(() => document.activeElement.textContent);
  await page.keyboard.press("/");
  await page.keyboard.type("rm ");
  await page.keyboard.press("Enter");
  await lists(page, ["rm old.txt", "rm -rf drafts"]);
  for (let control = 0; control < 5; control++) await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await page.locator("details[open]").waitFor();
  append(home, [entry("rm new.txt")]);
  await rowOf(page, "rm new.txt").waitFor();
  assert.match(await focused(), /rm old\.txt/);
  assert.deepEqual(await commandsIn(page.locator("details[open]")), ["rm old.txt"]);
});

test("it fits a phone's width, and follows the dark setting", async (t) => {
  const home = makeHome();
  const long = "long".repeat(200);
  append(home, [
    entry(long, { project: `/${long}`, session: long, agent: long, rule: long, files: [long] }),
  ]);
  const { page } = await open(t, home, { viewport: { width: 360, height: 740 } });
  await page.locator("summary").click();
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
  const red = () =>
    page.evaluate(() => Number(/\d+/.exec(getComputedStyle(document.body).backgroundColor)));
  assert.ok((await red()) > 200);
  await page.emulateMedia({ colorScheme: "dark" });
  assert.ok((await red()) < 50);
});

test("without the token the page is refused, and it says when its server has gone", async (t) => {
  const { page, server, url } = await open(t, busyHome());
  const stranger = await browser.newPage();
  assert.equal((await stranger.goto(url.origin)).status(), 403);
  assert.match(await stranger.locator("body").innerText(), /^Open the address that .* printed\.$/);
  await stranger.close();
  server.kill();
  await page.getByText("Disconnected").waitFor();
});
