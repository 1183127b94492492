// The session view and `guard log` on the log of a real Claude Code run.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { copyFrom, lists, openRow, turnOf, useBrowser } from "../support/browser.mjs";
import { treeOf } from "../support/checkpoints.mjs";
import { guarded, installTidy, succeed } from "./agents/guarded.mjs";
import { AGENTS } from "./agents/programs.mjs";
import { play } from "./agents/run.mjs";

const open = useBrowser();
const { shell, write } = AGENTS.claude;

test("two turns of Claude Code are shown as they ran, and the copied commands take them back", async (t) => {
  const home = guarded(t, "claude", { world: true });
  installTidy(home);
  const original = treeOf(home.project);
  await play(home, "claude", [
    ...write(join(home.project, "src/util.js"), "export const util = 2;\n"),
    shell("git status --short"),
  ]);
  const second = ["rm -rf notes", "tidy draft.txt", "echo done > report.txt"];
  await play(home, "claude", second.map(shell), { args: ["--continue"] });

  const { page } = await open(t, home);
  await page.getByRole("link", { name: "Open session" }).click();
  await lists(turnOf(page, 1), ["Read src/util.js", "Write src/util.js", "git status --short"]);
  await lists(turnOf(page, 2), second);
  assert.deepEqual(await page.locator(".file").allTextContents(), [
    "changed src/util.js",
    "lost draft.txt",
    "created report.txt",
  ]);
  await (await openRow(page, "Write src/util.js")).getByText("+export const util = 2;").waitFor();
  const loss = await openRow(page, "tidy draft.txt");
  await loss.getByText("-KEEP-draft").waitFor();

  const undo = await copyFrom(loss, "undo");
  const rewind = await copyFrom(turnOf(page, 1).locator(".back"), "rewind");
  const [firstTurn, secondTurn, ...others] = succeed(home, "log").split(/^-- /m).slice(1);
  assert.deepEqual(others, []);
  assert.match(firstTurn, RegExp(`turn ${rewind[1]}.*Read: .*Write: .*changed src/util.js`, "s"));
  assert.match(
    secondTurn,
    RegExp(`blocked .*deleted draft.txt.* lost .*${undo.join(" ")}.*created report.txt`, "s"),
  );

  succeed(home, ...undo);
  assert.equal(home.read("draft.txt"), "KEEP-draft\n");
  succeed(home, ...rewind);
  assert.deepEqual(treeOf(home.project), original);
});
