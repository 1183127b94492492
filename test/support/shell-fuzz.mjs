// Random shell text for the reader's fuzzers. It is only ever read, never run.
import { join } from "node:path";
import { readCases } from "./cases.mjs";
import { ROOT } from "./home.mjs";

const TOKENS = [
  ..."' \" ` \\ $ $( $(( ${ $' ( ) (( )) { } [ ] [[ ]] < > >> <( >( << <<- <<< >& &> | || & && ; ;; ;& ! # = += =(".split(
    " ",
  ),
  ..."if then elif else fi for in do done while until case esac function time select EOF 'EOF' a x 1 2 -".split(
    " ",
  ),
  ..."* ** ? ~ , .. / : :- := ## %% // @ $@ $1 $x ${x} ${x[@]} {1..3} {a,b} [a-z] [[:alpha:]] [z-a] @( !(".split(
    " ",
  ),
  ..."echo printf eval cd set shift read test source sh -c xargs find -exec {} env rm -rf python3 make git".split(
    " ",
  ),
  ...[
    " ",
    " ",
    " ",
    "\n",
    "\t",
    "\r",
    "\\\n",
    "\0",
    "\u00e9",
    "\u{1f600}",
    "\ud800",
    "\ufdd0",
    "IFS=",
    "f()",
  ],
  ...["__proto__", "constructor", "toString"],
];
const CORPUS = ["verdicts", "losses"]
  .flatMap((name) => readCases(join(ROOT, `test/fixtures/${name}.jsonl`)))
  .flatMap((item) => item.command ?? []);

function mutate({ below, pick }, text) {
  const [at, length] = [below(text.length + 1), below(12)];
  return pick([
    () => text.slice(0, at),
    () => text.slice(0, at) + text.slice(at + length),
    () => text.slice(0, at) + pick(TOKENS) + text.slice(at),
    () => `${text.slice(0, at)} ${pick(TOKENS)} ${text.slice(at)}`,
    () => text.slice(0, at) + pick(CORPUS).slice(below(40)),
    () =>
      text.slice(0, at) +
      text.slice(at, at + length).repeat(pick([2, 3, 30, 150])) +
      text.slice(at),
  ])();
}

/** A soup of tokens, one short run of tokens many times over, or a damaged real command. */
export function randomText(random) {
  const { below, pick } = random;
  const soup = (length) => Array.from({ length }, () => pick(TOKENS) + pick(["", " "])).join("");
  const kind = below(20);
  if (kind < 7) return soup(1 + below(25));
  if (kind < 8)
    return soup(below(3)) + soup(1 + below(4)).repeat(pick([30, 99, 500])) + soup(below(3));
  let text = pick(CORPUS);
  for (let count = 1 + below(4); count > 0; count--) text = mutate(random, text);
  return text;
}

/** Reads and walks the text. Returns "read" or "refused"; any error but guard's two deliberate ones is thrown. */
export function survive({ readShell, traceCommand }, cwd, text) {
  const isDone = (work) => {
    try {
      return !!work();
    } catch (error) {
      if (["UnreadableError", "LimitError"].includes(error.constructor.name)) return false;
      throw error;
    }
  };
  const results = [isDone(() => readShell(text)), isDone(() => traceCommand(cwd, text))];
  return results.every(Boolean) ? "read" : "refused";
}
