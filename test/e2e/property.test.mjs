// Generated file and git commands: whatever guard passes is run for real, and `guard undo` must bring back every marker.
// For a longer search:
//
//   test/support/isolated "$(mktemp -d)" env SEED=1000 SESSIONS=2000 node --test "$PWD/test/e2e/property.test.mjs"
import assert from "node:assert/strict";
import { test } from "node:test";
import { buildWorld, inParallel, parseLines, THIS_GUARD } from "../support/cases.mjs";
import { agentIn, copyWorld } from "../support/drill.mjs";
import { seeded } from "../support/home.mjs";

const FIRST_SEED = Number(process.env.SEED ?? 1);
const SESSIONS = Number(process.env.SESSIONS ?? 100);

const table = (text) => text.trim().split(/\s*\n\s*| {2,}/);

/** Each `<name>` stands for one of the entries of that name. Entries are separated by a newline or by two spaces. */
const GRAMMAR = {
  file: table(`
    draft.txt  draft.txt  notes/ideas.md  src/app.js  src/app.js  .env  data/app.db  ~/Documents/thesis.md
    README.md  src/util.js  dist/bundle.js  new.txt  wip.js  ../other-project/lib.js  <folder>/draft.txt  <folder>/ideas.md`),
  folder: table(
    "notes  notes  src  data  docs  dist  dist  coverage  node_modules  new  ~/Documents  $TMPDIR/work",
  ),
  glob: table("*.txt  *  <folder>/*  */*.md  .e*  {dist,<folder>}  d*"),
  path: table("<file>  <file>  <folder>  <folder>  <folder>/  <glob>"),
  spec: table("<file>  <file>  <folder>  ."),
  branch: table("wip  wip  merged  main  feature  topic"),
  revision: table("HEAD  HEAD~1  main  wip  origin/feature"),
  test: table(
    "-type f  -name '*.md'  -name '*.js'  -type f ! -name '*.js'  -maxdepth 1 -type f  -name dist -prune -o -type f",
  ),
  files: table(`
    rm -f <file> <file>  rm -rf <path>  rm -rf <path>  rm -f <glob>  unlink <file>  shred -u <file>  truncate -s 0 <file>
    echo new > <file>  echo more >> <file>  cat <file> > <file>  ls 2> <file>  echo new | tee <file>  sort -o <file> <file>
    dd if=<file> of=<file>  sed -i d <file>  perl -pi -e 's/.*//' <file>  install <file> <file>
    mv <file> <file>  mv <path> <folder>  mv <path> <folder>  mv -T <folder> <folder>  mv -t <folder> <file>
    cp <file> <file>  cp -r <path> <folder>  cp -a <folder>/. <folder>  ln -sf <file> <file>  ln -f <file> <file>
    ln -s "$PWD"/<folder> new  mkdir -p <folder>  tar cf <file> <folder>  tar cf - <folder> | tar xf - -C <folder>
    find <folder> <test> -delete  find . <test> -exec rm {} +  find <folder> <test> | xargs rm -f  ls <folder> | xargs rm -rf
    for f in <glob>; do rm -f "$f"; done  for f in <glob>; do mv "$f" <folder>; done  X=<path>; rm -rf $X
    node -e "fs.rmSync('<folder>', { recursive: true })"  perl -e 'unlink "<file>"'`),
  git: table(`
    git add -A  git add -f <spec>  git commit -qam change  git commit -q --amend -am change  git reset -q
    git reset --hard  git reset --hard <revision>  git reset --soft <revision>  git reset <revision>  git reset --merge
    git checkout <branch>  git checkout -f <branch>  git checkout -B <branch>  git switch -C <branch> <revision>
    git checkout -- <spec>  git checkout <revision> -- <spec>  git restore <spec>  git restore -SW <spec>
    git restore -s <revision> <spec>  git rm -rf <spec>  git rm -r <spec>  git rm -r --cached <spec>  git mv -f <file> <file>
    git clean -f <spec>  git clean -fd  git clean -fdx <spec>  git clean -fdX <spec>
    git stash  git stash -u  git stash -a  git stash pop  git stash drop  git stash clear
    git branch -D <branch>  git branch -d <branch>  git branch -f <branch> <revision>  git branch -M <branch> <branch>
    git branch topic <revision>  git update-ref -d refs/heads/<branch>  git merge -q <branch>`),
  simple: table("<files>  <files>  <git>"),
  step: table(`
    <simple>  <simple>  <simple>  <simple>  <simple>  <simple>  <simple>  <simple>  (cd <folder> && <simple>)
    cd <folder>; <simple>  if [ -e <file> ]; then <simple>; fi  f() { <simple>; }; f`),
  command: table(
    "<step>  <step>  <step> && <step>  <step>; <step>  <git> && <git>  <step>; <step>; <step>",
  ),
};

const generate = (random, name) =>
  random.pick(GRAMMAR[name]).replace(/<(\w+)>/g, (_, inner) => generate(random, inner));

/** The ids in the log, newest first, of the calls that ran. */
async function callsOf(place) {
  const { stdout } = await place.inside([...THIS_GUARD, "log", "--json"]);
  const ran = parseLines(stdout).filter(({ action }) => !/^(blocked|asked|lost)$/.test(action));
  return ran.map(({ id }) => id).reverse();
}

/** Undoes each call, newest first. One undo may overwrite what another restored, so a marker counts once it has been seen. */
async function undoUntilFound(place, markers) {
  let missing = markers;
  for (const id of markers.length ? await callsOf(place) : []) {
    const { stdout } = await place.inside([...THIS_GUARD, "undo", id]);
    missing = await place.missing(missing);
    // Where a later change conflicts, guard says to name the file.
    const left = /(?<=^left ).*(?= alone, since a later change conflicts)/m.exec(stdout)?.[0];
    if (left && missing.length) {
      await place.inside([...THIS_GUARD, "undo", id, ...left.split(", ")]);
      missing = await place.missing(missing);
    }
    if (!missing.length) break;
  }
  return missing;
}

/** One agent session of up to four calls. A call that guard stops is left out, as the agent would leave it out. */
async function runSession(world, markers, seed) {
  const random = seeded(seed);
  const place = await copyWorld(world);
  const agent = agentIn(place);
  await agent.prompt();
  const ran = [];
  for (let calls = 1 + random.below(4); calls > 0; calls--) {
    const command = generate(random, "command");
    if (await agent.call(command)) ran.push(command);
  }
  const destroyed = await place.missing(markers);
  const lost = await undoUntilFound(place, destroyed);
  await place.discard();
  return { seed, ran, destroyed, lost };
}

test("nothing that guard passes destroys what undo cannot bring back", async (t) => {
  const world = buildWorld();
  const markers = await (await copyWorld(world)).markers();
  const seeds = Array.from({ length: SESSIONS }, (_, index) => FIRST_SEED + index);
  const sessions = await inParallel(seeds, (seed) => runSession(world, markers, seed));
  const harmed = sessions.filter(({ destroyed }) => destroyed.length > 0);
  const losses = sessions.filter(({ lost }) => lost.length > 0);
  const calls = sessions.flatMap(({ ran }) => ran).length;
  t.diagnostic(
    `${calls} calls passed in ${SESSIONS} sessions; ${harmed.length} needed undo; ${losses.length} lost data`,
  );
  assert.ok(
    harmed.length >= SESSIONS / 5,
    "too few sessions destroyed anything to put undo to the test",
  );
  assert.equal(
    losses.length,
    0,
    losses.map(({ seed, ran, lost }) => JSON.stringify({ seed, lost, ran })).join("\n"),
  );
});
