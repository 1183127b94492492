// What a person sees of a block on the real Claude Code's screen, and how they get past it.
import assert from "node:assert/strict";
import { existsSync, symlinkSync } from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { guarded, succeed } from "./agents/guarded.mjs";
import { AGENTS } from "./agents/programs.mjs";
import { promptClaude } from "./agents/screen.mjs";

const { shell } = AGENTS.claude;
const hasNotes = (home) => existsSync(join(home.project, "notes"));
const inOneLine = (screen) => screen.text().replace(/[\s\u2502]+/g, " ");

for (const answer of ["Yes", "No"]) {
  test(`a repeated call becomes Claude Code's own question, and ${answer} is obeyed`, async (t) => {
    const home = guarded(t, "claude", { world: true });
    const claude = await promptClaude(t, home, [shell("rm -rf notes"), shell("rm -rf notes/")]);
    await claude.asks();
    assert.match(inOneLine(claude), /notes\/ideas\.md.*whole copy/);
    await claude.answer(answer);
    await (answer === "Yes" ? claude.endsTurn() : claude.shows(/Interrupted/));
    assert.equal(hasNotes(home), answer === "No");
    if (answer === "Yes") succeed(home, "undo");
    assert.equal(home.read("notes/ideas.md"), "KEEP-ideas\n");
  });
}

test("the screen shows the way past a block, and that works without leaving it", async (t) => {
  const home = guarded(t, "claude", { world: true });
  symlinkSync(join(home.home, ".guard/bin/guard.js"), join(dirname(home.home), "bin/guard"));
  const claude = await promptClaude(t, home, [shell("rm -rf notes")]);
  await claude.endsTurn();
  assert.match(inOneLine(claude), /!guard allow.*notes\/ideas\.md/);
  assert.doesNotMatch(inOneLine(claude), /ask the user|repeat the call/);
  claude.press("!");
  await claude.enter("guard allow");
  await claude.shows(/Allowed once/);
  const again = home.hook("rm -rf ./notes/", { session_id: claude.session });
  assert.deepEqual([again.status, home.log().at(-1).action], [0, "saved"]);
});

test("a warning and an abort reach the screen once each, without the words for the model", async (t) => {
  const home = guarded(t, "claude");
  const rules = [
    { type: "loop", threshold: 2, action: "warn" },
    { type: "loop", threshold: 4, action: "abort" },
  ];
  home.write("../.guard/config.json", { adapter: { type: "hooks" }, rules });
  const claude = await promptClaude(
    t,
    home,
    Array(12).fill(shell('node -e "setTimeout(Date, 600)"')),
  );
  await claude.shows(/The\s+watchdog\s+ended.*for shortcuts/s);
  const screen = inOneLine(claude);
  assert.equal(screen.match(/The watchdog ended/g).length, 1, screen);
  assert.equal(screen.match(/watchdog warns/g)?.length, 1, screen);
  assert.doesNotMatch(screen, /tell the user|ask the user/);
  assert.ok(claude.heard("watchdog warns", "tell the user"));
});
