// What the dashboard says in Chromium of guard's health, of the watchdog and of its own server.
import assert from "node:assert/strict";
import { once } from "node:events";
import { renameSync } from "node:fs";
import { test } from "node:test";
import { entry, homeWith, startDashboard } from "../support/activity.mjs";
import { becomes, cardOf, isLive, lists, turnOf, useBrowser } from "../support/browser.mjs";
import { makeHome } from "../support/home.mjs";

const open = useBrowser();

const RULE = { name: "no-deploy", pattern: "deploy", severity: "critical" };
const statusOf = (home) => JSON.parse(home.guard(["status", "--json"]).stdout);

function guardedHome() {
  const home = makeHome();
  home.guard(["init", "claude"]);
  home.write("../.guard/rules.json", { rules: [RULE] });
  return home;
}

/** Waits until the page names the problems and the rules that `guard status` does, and gives that status. */
async function agreesWithStatus(page, home) {
  const status = statusOf(home);
  await becomes(() => page.locator("#problems .stop").allTextContents(), status.problems);
  await becomes(
    async () => (await page.locator("#rules .cut").allTextContents()).sort(),
    status.rules.map(({ name }) => name).sort(),
  );
  return status;
}

test("it shows the rules with their layers and hits, and each agent's hook", async (t) => {
  const home = guardedHome();
  home.write("../.gemini/settings.json", {});
  for (const command of ["deploy", "deploy again"]) home.hook(command);
  const { page } = await open(t, home);
  assert.match(
    await cardOf(page, "Rules").innerText(),
    /no-deploy\s+user\W+critical\D+2\s.*destructive-rm\s+shipped/s,
  );
  const agents = await cardOf(page, "Agents").innerText();
  assert.match(agents, /Claude Code\s+\d+ s ago\s+guarded/);
  assert.match(agents, /Gemini CLI\s+NOT GUARDED/);
  assert.match(await page.locator("#problems").innerText(), /Gemini CLI.*guard init gemini/);
});

test("when the hook is renamed, the page says what guard status says, and not guarded", async (t) => {
  const home = guardedHome();
  const hook = `${home.home}/.guard/bin/hook`;
  const { page } = await open(t, home);
  const agents = cardOf(page, "Agents");
  await agents.getByText("guarded", { exact: true }).waitFor();

  renameSync(hook, `${hook}.old`);
  const { problems } = await agreesWithStatus(page, home);
  assert.match(problems.join("\n"), /bin\/hook.*Fix: guard init/);
  assert.match(await agents.innerText(), /Claude Code\s+NOT GUARDED/);

  renameSync(`${hook}.old`, hook);
  assert.equal((await agreesWithStatus(page, home)).ok, true);
  await agents.getByText("guarded", { exact: true }).waitFor();
});

for (const [what, content] of [
  ["a user's rule", { rules: [{ ...RULE, pattern: "deploy(" }] }],
  ["the user's rules.json", '{"rules": ['],
]) {
  test(`when ${what} is broken, the page says so as guard status does, and does not list the rule`, async (t) => {
    const home = guardedHome();
    const { page } = await open(t, home);
    await cardOf(page, "Rules").getByText(RULE.name).waitFor();
    home.write("../.guard/rules.json", content);
    const { problems } = await agreesWithStatus(page, home);
    assert.match(problems.join("\n"), /\.guard\/rules\.json.*Fix: /);
    assert.equal(await cardOf(page, "Rules").getByText(RULE.name).count(), 0);
  });
}

test("when the installed rules.json is broken, the page says what guard status says", async (t) => {
  const home = guardedHome();
  const { page } = await open(t, home);
  home.write("../.guard/bin/rules.json", "{");
  const { problems } = await agreesWithStatus(page, home);
  assert.match(problems.join("\n"), /Fix: guard init/);
  assert.match(await cardOf(page, "Agents").innerText(), /NOT GUARDED/);
});

test("it is true for each project that it lists, not only for the one that it began in", async (t) => {
  const home = guardedHome();
  const cwd = `${home.home}/blog`;
  home.write("../blog/.claude/settings.json", { disableAllHooks: true });
  home.write("../blog/.guard/rules.json", {
    rules: [{ ...RULE, name: "no-ship", pattern: "ship" }],
  });
  home.write("../.guard/config.json", { checkpoints: { exclude: [cwd] } });
  home.hook("ship", { cwd, session_id: "blog" });
  home.hook("ship");
  const { page } = await open(t, home);
  const problems = await page.locator("#problems").innerText();
  assert.match(problems, /In blog: Claude Code: hooks are switched off/);
  assert.match(problems, /In blog: "checkpoints.exclude" names/);
  assert.match(await cardOf(page, "Agents").innerText(), /NOT GUARDED\s+in blog/);
  assert.match(
    await cardOf(page, "Rules").innerText(),
    /no-ship\s+blog\W+untrusted\W+critical\s+1\b/,
  );
});

test("it says that the watchdog will start only where it will", async (t) => {
  const home = guardedHome();
  const { page } = await open(t, home);
  await cardOf(page, "Watchdog").getByText("It starts with an agent's next call").waitFor();
  home.write("../.guard/config.json", { resident: false });
  await cardOf(page, "Watchdog").getByText("Start it with guard watch").waitFor();
});

test("a pause is shown while it lasts", async (t) => {
  const home = guardedHome();
  const { page } = await open(t, home);
  const notice = page.getByText(/guard is paused until .* guard resume/);
  assert.equal(home.guard(["pause", "10m"]).status, 0);
  await notice.waitFor();
  home.guard(["resume"]);
  await notice.waitFor({ state: "detached" });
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
  const state = JSON.stringify({
    sessionKey: "nightly",
    isRunning: true,
    costUsd: 1.5,
    maxTokens: 200_000,
    messages,
  });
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
  await page.getByRole("link", { name: /^Runs ended 1 / }).waitFor();
  watchdog.kill();
  await page.getByText("Not running").waitFor();
});

test("a finding names its agent and project, and opens its session", async (t) => {
  const finding = { tool: "watchdog", rule: "loop", action: "aborted" };
  const home = homeWith([
    entry("npm run migrate", { turn: "one" }),
    entry("the same call 5 times", { ...finding, turn: "one" }),
    entry("elsewhere", { session: "second" }),
  ]);
  const { page } = await open(t, home);
  const findings = cardOf(page, "Findings");
  assert.match(await findings.innerText(), /loop\s+aborted.*5 times.*claude \u00b7 shop/s);
  await findings.getByRole("link", { name: "Open session" }).click();
  await lists(turnOf(page, 1), ["npm run migrate", "the same call 5 times"]);
});

test("a suspended server is not Live, and is again once it goes on", async (t) => {
  const home = makeHome();
  const { page, server } = await open(t, home);
  server.kill("SIGSTOP");
  await page.getByText("Disconnected").waitFor();
  assert.doesNotMatch(await page.getByRole("status").innerText(), /Live/);
  home.hook("echo meanwhile");
  server.kill("SIGCONT");
  await isLive(page);
  await lists(page, ["echo meanwhile"]);
});

test("a tab whose server was restarted is told to open the new address", async (t) => {
  const home = makeHome();
  const { page, server, url } = await open(t, home);
  server.kill();
  await once(server, "exit");
  await page.getByText("Disconnected").waitFor();
  const second = await startDashboard(home, ["--port", url.port]);
  t.after(() => second.server.kill());
  await page.getByText("Open the new address").waitFor();

  assert.equal((await page.reload()).status(), 403);
  assert.match(await page.locator("body").innerText(), /^Open the address that .* printed\.$/);
  await page.goto(second.url.href);
  await isLive(page);
});
