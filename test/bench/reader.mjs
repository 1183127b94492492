// Of the commands that `bash -n` accepts, the share that guard's reader accepts too. Exits 1 below 99.9%.
// `bash -n` only parses: nothing is executed.
//
//   node test/bench/reader.mjs COMMANDS.jsonl...

import { inParallel, oneLine, readArguments, run, share } from "../support/cases.mjs";
import { makeHome } from "../support/home.mjs";
import { loadGuard } from "../support/loss.mjs";

const cases = readArguments("reader.mjs COMMANDS.jsonl...").cases.filter((item) => item.command);
const { readShell } = loadGuard(makeHome());

function isRead(command) {
  try {
    return !!readShell(command);
  } catch {
    return false;
  }
}

const judged = await inParallel(cases, async ({ command }) => {
  const { status } = await run(["bash", "-n"], { input: command });
  return { command, byBash: status === 0, byGuard: isRead(command) };
});
const valid = judged.filter((item) => item.byBash);
const refused = valid.filter((item) => !item.byGuard);
const extra = judged.filter((item) => item.byGuard && !item.byBash);

for (const item of refused) console.log(`REFUSED\t${oneLine(item)}`);
console.log(
  `bash accepts ${share(valid.length, cases.length)}; guard also reads ${extra.length} that bash refuses`,
);
console.log(
  `of those that bash accepts, guard reads ${share(valid.length - refused.length, valid.length)}`,
);
process.exitCode = refused.length > valid.length / 1000 ? 1 : 0;
