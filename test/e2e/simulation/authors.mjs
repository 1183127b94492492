// Random days with a user, two sessions, refused calls, overlapping calls and git operations. Then one
// session is rewound. Nobody else's work may be taken, and where nobody else meddled, all of its own is.
import assert from "node:assert/strict";
import { changesIn, differences, discard, makeStage, pictureOf, quickAgent } from "./stage.mjs";

const GIT_OPERATIONS = [
  ["add", "-A"],
  ["commit", "-qam", "#"],
  ["commit", "-qm", "#", "--allow-empty"],
  ["commit", "-q", "--amend", "-m", "#"],
  ["switch", "-qc", "b#"],
  ["switch", "-q", "wip"],
  ["switch", "-q", "feature"],
  ["branch", "-qD", "wip"],
  ["stash", "-q"],
  ["stash", "pop", "-q"],
  ["reset", "-q", "--hard", "HEAD~1"],
  ["merge", "-q", "-m", "#", "wip"],
  ["status"],
  ["gc", "-q"],
];

/** The files, and beside them each ref and each entry of the index, under names that start with `#`. */
function stateOf(place) {
  const state = pictureOf(place);
  const lines = (...args) =>
    place
      .git(...args)
      .split("\n")
      .filter(Boolean);
  for (const line of lines(
    "for-each-ref",
    "--format=%(objectname) %(refname)%(if)%(HEAD)%(then) *%(end)",
    "refs/heads",
  )) {
    const [commit, name, isCurrent] = line.split(" ");
    state[`#${name}`] = commit;
    if (isCurrent) state["#HEAD"] = `${name} ${commit}`;
  }
  for (const commit of lines("stash", "list", "--format=%H")) state[`#stash ${commit}`] = commit;
  for (const line of lines("ls-files", "--stage")) {
    const [entry, name] = line.split("\t");
    state[`#index ${name}`] = `${state[`#index ${name}`] ?? ""}${entry}`;
  }
  return state;
}

class Day {
  /** Each is a name, who changed it, what it was before, and at which step. */
  edits = [];
  calls = [];
  /** For each session, the file that its refused Write named. */
  refusedWrites = {};
  step = 0;

  constructor(random, story) {
    Object.assign(this, { random, story, place: makeStage() });
    this.changes = changesIn(this.place, random);
    this.agents = {
      A: quickAgent(this.place, { session: "session-A" }),
      B: quickAgent(this.place, { session: "session-B" }),
    };
    this.state = stateOf(this.place);
    this.usesGit = random.below(3) > 0;
    for (const agent of Object.values(this.agents)) agent.prompt();
  }

  git() {
    const args = this.random.pick(GIT_OPERATIONS).map((word) => word.replace("#", this.step));
    try {
      this.place.git(...args);
    } catch {
      return `git ${args.join(" ")} (failed)`;
    }
    return `git ${args.join(" ")}`;
  }

  act(
    author,
    work = () => (this.usesGit && this.random.below(3) === 0 ? this.git() : this.changes.plain()),
  ) {
    this.step += 1;
    this.story.push(`${author}: ${work()}`);
    const state = stateOf(this.place);
    for (const name of differences(this.state, state)) {
      const isContested = this.refusedWrites.B?.startsWith(name) && author === "A";
      this.edits.push({ name, author, isContested, before: this.state[name], step: this.step });
    }
    this.state = state;
  }

  begin(session, call) {
    const begun = this.agents[session].begin(call);
    assert.equal(begun.reply.status, 0, begun.reply.stderr);
    this.story.push(`${session} begins ${begun.id} ${JSON.stringify(call) ?? ""}`);
    this.calls.push({ session, id: begun.id, step: this.step, isShell: !call });
    return begun;
  }

  writeTool() {
    const name = this.changes.anyName().replace(/^\.\//, "");
    return {
      name,
      call: { tool_name: "Write", tool_input: { file_path: this.place.path(name), content: "" } },
    };
  }

  scenes = {
    user: () => this.act("user"),
    prompt: (session) => {
      this.story.push(`${session} gets a prompt`);
      this.agents[session].stop();
      this.agents[session].prompt();
    },
    command: (session) => {
      const { end } = this.begin(session);
      for (let count = 1 + this.random.below(3); count > 0; count--) this.act(session);
      end();
    },
    write: (session) => {
      const { name, call } = this.writeTool();
      const { end } = this.begin(session, call);
      this.act(session, () => this.changes.write(name) ?? `Write ${name}`);
      end();
    },
    refusal: (session) => {
      const { name, call } = this.random.below(2) ? this.writeTool() : {};
      this.begin(session, call);
      this.story.push("which is refused");
      if (name) this.refusedWrites[session] = name;
      this.act("user", name && (() => this.changes.write(name) ?? `by hand, ${name}`));
    },
    overlap: (session) => {
      const other = session === "A" ? "B" : "A";
      const calls = [this.begin(session), this.begin(other)];
      this.act("either");
      for (const { end } of this.random.below(2) ? calls : calls.reverse()) end();
    },
  };

  play() {
    const kinds = [
      "user",
      "user",
      "prompt",
      "command",
      "command",
      "command",
      "write",
      "refusal",
      "overlap",
    ];
    for (let count = 3 + this.random.below(8); count > 0; count--) {
      this.scenes[this.random.pick(kinds)](this.random.pick(["A", "A", "B"]));
    }
    if (!this.calls.some(({ session }) => session === "A")) this.scenes.command("A");
  }
}

/** A's edits of a name that stand on top of everyone else's, oldest first. */
function onTop(edits, name) {
  const own = edits.filter((edit) => edit.name === name);
  return own.slice(own.findLastIndex(({ author }) => author !== "A") + 1);
}

/** The commits that others made, and the files whose content they committed. */
function assertCommittedWorkStays(day, edits, after) {
  const { place, state: before } = day;
  const byOthers = edits.filter(({ name, author }) => name === "#HEAD" && author !== "A");
  for (const { before: from, step } of byOthers) {
    const next =
      edits.find((edit) => edit.name === "#HEAD" && edit.step > step)?.before ?? before["#HEAD"];
    if (!from || !next) continue;
    const names = place
      .git("diff", "--name-only", "-z", "--no-renames", from.split(" ")[1], next.split(" ")[1])
      .split("\0");
    for (const name of names.filter(
      (it) => !edits.some((edit) => edit.name === it && edit.step > step),
    )) {
      assert.equal(after[name], before[name], `${name} was committed by another`);
    }
  }
}

export function playAuthors(random, story) {
  const day = new Day(random, story);
  day.play();
  const { place, state: before } = day;
  const { id, step } = random.pick(day.calls.filter(({ session }) => session === "A"));
  const { text } = place.attempt("rewind", id);
  story.push(`rewind ${id}\n${text}`);
  const after = stateOf(place);
  const edits = day.edits.filter((edit) => edit.step > step);
  const isFolder = (name) => [before[name], after[name]].includes("folder");

  for (const name of differences(before, after).filter(
    (it) => !isFolder(it) && !it.includes("-restored-"),
  )) {
    const versions = onTop(edits, name).map((edit) => edit.before);
    assert.ok(versions.includes(after[name]), `${name} went back over somebody else's change`);
  }
  assertCommittedWorkStays(day, edits, after);
  place.git("fsck", "--connectivity-only", "--no-dangling");

  // A file tool does not look at the refs, so guard may date an earlier move of them after its call.
  const lookedAt = day.calls.findLast((call) => call.isShell && call.step <= step)?.step ?? 0;
  const hasMeddled = day.edits.some(
    (edit) => edit.step > lookedAt && edit.name.startsWith("#") && edit.author !== "A",
  );
  const hasSince = (when) =>
    edits.some((edit) => edit.step === when && !onTop(edits, edit.name).includes(edit));
  const followsWrite = (when) => {
    const start = day.calls.findLast((call) => call.step < when).step;
    return edits.some((it) => it.step > start && it.step < when && !it.name.startsWith("#"));
  };
  for (const { name } of hasMeddled ? [] : edits) {
    const own = onTop(edits, name);
    const isClear = own.length > 0 && !own.some((edit) => edit.isContested) && !isFolder(name);
    // A stash stays where it holds the earlier content of a file that cannot go back, or content
    // that its own call wrote, and that no checkpoint has therefore seen.
    const isHeld =
      name.startsWith("#stash") &&
      own.some(({ step: when }) => hasSince(when) || followsWrite(when));
    if (isClear && !isHeld) assert.equal(after[name], own[0].before, `${name} did not go back`);
  }
  discard(place);
}
