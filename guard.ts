#!/usr/bin/env node
/**
 * guard keeps AI agents from destroying their user's work.
 *
 * As a hook it sees each tool call before it runs, and judges what would be lost. As a watchdog it ends runs that
 * hang, loop or overspend. This file is all of its code; what it knows about particular programs is in rules.json.
 * Each section uses only those above it.
 *
 *    1  Files and settings          paths, limits, checked JSON, the rule layers, trust
 *    2  Shell reader                text to a syntax tree
 *    3  Steps                       the tree to the simple commands that would run, and their effects
 *    4  Rule matcher                steps and rules to matches
 *    5  Loss check, save and undo   what a match would destroy; the store of saved files
 *    6  Activity log                masking, appending, reading backwards, following
 *    7  Hook mode                   the table of agents, and `decide`
 *    8  WebSocket client            RFC 6455
 *    9  Adapters                    OpenClaw, hooks, log files, HTTP
 *   10  Watch mode                  rules over an agent's state, and actions
 *   11  Dashboard                   one page and its read-only server
 *   12  Setup and command line
 *
 * To audit what guard runs, search for `builtin.childProcess`. For the network, `builtin.net`, `.tls`, `.http` and
 * `fetch(`. It never runs the command under judgement.
 */

// ==== 1. Files and settings ==========================================================================================

import fs = require("node:fs");
import path = require("node:path");

/** Loaded on first use: together these would cost more than the hook's whole time budget. */
const builtin = {
  buffer: (): typeof import("node:buffer") => require("node:buffer"),
  childProcess: (): typeof import("node:child_process") => require("node:child_process"),
  crypto: (): typeof import("node:crypto") => require("node:crypto"),
  http: (): typeof import("node:http") => require("node:http"),
  net: (): typeof import("node:net") => require("node:net"),
  os: (): typeof import("node:os") => require("node:os"),
  readline: (): typeof import("node:readline") => require("node:readline"),
  tls: (): typeof import("node:tls") => require("node:tls"),
  util: (): typeof import("node:util") => require("node:util"),
  v8: (): typeof import("node:v8") => require("node:v8"),
  vm: (): typeof import("node:vm") => require("node:vm"),
};

const VERSION = "0.1.0";
const MB = 1024 * 1024;
const [MINUTE, HOUR, DAY] = [60_000, 3_600_000, 86_400_000];

/** docs/limits.md says what happens past each of these. */
const LIMIT = {
  payloadBytes: 16 * MB,
  stdinMs: 1500,
  deadlineMs: 8000,
  patternMs: 1000,
  untrustedPatternMs: 100,
  settingsBytes: 4 * MB,
  rules: 5000,
  scriptBytes: MB,
  nesting: 100,
  words: 100_000,
  steps: 50_000,
  scriptSteps: 20_000,
  globEntries: 300_000,
  saveFiles: 5000,
  saveBytes: 256 * MB,
  storeBytes: 2048 * MB,
  storeDays: 14,
  loggedChars: 4000,
  allowMs: 10 * MINUTE,
  messageBytes: 32 * MB,
};

type Json = Record<string, unknown>;
type Texts<Keys extends string> = Partial<Record<Keys, string>>;
const isObject = (value: unknown): value is Json => typeof value === "object" && !!value && !Array.isArray(value);
const isTexts = (value: unknown): boolean => Array.isArray(value) && value.every((item) => typeof item === "string");
const asObject = (value: unknown): Json => (isObject(value) ? value : {});
const asList = (value: unknown): unknown[] => (Array.isArray(value) ? value : []);
const asObjects = (value: unknown): Json[] => asList(value).map(asObject);
const asText = (value: unknown): string => (typeof value === "string" ? value : "");
const asNumber = (value: unknown): number | undefined => (typeof value === "number" ? value : undefined);
const bareObject = <T>(entries: Record<string, T>): Record<string, T> => Object.setPrototypeOf(entries, null);
const objectIn = (text = ""): Json => asObject(attempt(() => JSON.parse(text)));
const dig = (from: unknown, keys: string): unknown => keys.split(".").reduce((at, key) => Object(at)[key], from);
const causeOf = (error: unknown): string => asText(asObject(error).message) || String(error);
const clip = (text: string, length: number): string => (text.length > length ? `${text.slice(0, length)}...` : text);
const sum = (numbers: number[]): number => numbers.reduce((total, number) => total + number, 0);
const sha256 = (data: string | Buffer): string => builtin.crypto().createHash("sha256").update(data).digest("hex");
const escapeRegex = (text: string): string => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

function orElse<T, U>(work: () => T, otherwise: (error: unknown) => U): T | U {
  try {
    return work();
  } catch (error) {
    return otherwise(error);
  }
}

/** The result of `work`, or undefined if it throws. For reads where "absent" is an answer. */
const attempt = <T>(work: () => T): T | undefined => orElse(work, () => undefined);
const succeeds = (work: () => unknown): boolean => !!attempt(() => [work()]);

function demand(condition: unknown, complaint: string): asserts condition {
  if (!condition) throw new Error(complaint);
}

/** Throws an error again, with the file that it is about. */
const blame = (file: string) => (error: unknown) => demand(false, `${file}: ${causeOf(error)}`) as never;

class LimitError extends Error {}

/** Refuses input past a limit. `#` in the complaint stands for the limit. */
function atMost(amount: number, limit: number, complaint: string): void {
  if (amount > limit) throw new LimitError(complaint.replace("#", limit % MB ? `${limit}` : `${limit / MB} MB`));
}

/** Runs `work` under a timer that interrupts even a regular expression. */
function within<T>(timeout: number, what: string, work: () => T): T {
  try {
    Object.assign(globalThis, { guardWork: work });
    return builtin.vm().runInThisContext("guardWork()", { timeout });
  } catch (error) {
    if (asObject(error).code !== "ERR_SCRIPT_EXECUTION_TIMEOUT") throw error;
    throw new LimitError(`${what} took longer than ${timeout} ms`);
  }
}

function remember<T>(cache: Map<string, T>, key: string, compute: () => NoInfer<T>): T {
  if (!cache.has(key)) cache.set(key, compute());
  return cache.get(key) as T;
}

function memoized<T>(compute: (key: string) => T): (key: string) => T {
  const cache = new Map<string, T>();
  return (key) => cache.get(key) ?? remember(cache, key, () => compute(key));
}

const compiled = memoized((flags) => memoized((source) => new RegExp(source, flags)));
const regex = (source: string, flags = "i"): RegExp => compiled(flags)(source);
const wordsOf = memoized((text) => text.split(" "));
const wildcard = memoized((word) => new RegExp(`^${escapeRegex(word).replaceAll("\\*", ".*")}$`, "s"));
const alternatives = memoized((pattern): ((text: string) => boolean) => {
  const words = new Set(pattern.split("|"));
  const starred = pattern.includes("*") ? [...words].filter((word) => word.includes("*")) : [];
  const cores = starred.map((word) => word.split("*").find(Boolean) ?? ""); // spares compiling most of them
  return (text) => words.has(text) || starred.some((word, at) => text.includes(cores[at]) && wildcard(word).test(text));
});
/** Whether `text` is one of the `a|b*|c` in a pattern. */
const like = (pattern: string, text = ""): boolean => alternatives(pattern)(text);

// ---- Files

const realPath = (file: string): string => attempt(() => fs.realpathSync.native(file)) ?? path.resolve(file);
const statOf = (file: string): fs.Stats | undefined => attempt(() => fs.statSync(file, { throwIfNoEntry: false }));
const lstatOf = (file: string): fs.Stats | undefined => attempt(() => fs.lstatSync(file, { throwIfNoEntry: false }));
const linkOf = (file: string): string | undefined => attempt(() => fs.readlinkSync(file));
const namesIn = (folder: string): string[] => (fs.existsSync(folder) && attempt(() => fs.readdirSync(folder))) || [];
const pathsIn = (folder: string): string[] => namesIn(folder).map((name) => `${folder}/${name}`);
const remove = (file: string): void => fs.rmSync(file, { recursive: true, force: true });
const contains = (folder: string, file: string): boolean =>
  file.startsWith(folder) && (file.length === folder.length || file[folder.length] === "/" || folder === "/");

const HOME = realPath(process.env.HOME || builtin.os().homedir());
const GUARD_HOME = path.join(HOME, ".guard");
const stored = (name: string): string => `${GUARD_HOME}/${name}`;
const USER_RULES = stored("rules.json");
const withHome = (name: string): string => name.replace(/^~(?=\/|$)/, () => HOME);

/** A regular file's text without its byte-order mark. Pipes and devices could hang a read, so they count as absent. */
function readText(file: string, maxBytes: number = LIMIT.settingsBytes): string | undefined {
  const stats = statOf(file);
  if (!stats?.isFile()) return undefined;
  atMost(stats.size, maxBytes, `${file}: larger than #`);
  return fs.readFileSync(file, "utf8").replace(/^\uFEFF/, "");
}
const textIn = (file: string): string => attempt(() => readText(file)) ?? "";

/** Replaces a file in one step, so that a kill or a full disk leaves the old one whole. */
function writeWhole(file: string, content: string | Buffer, mode = 0o600): void {
  fs.mkdirSync(path.dirname(file), { recursive: true, mode: 0o700 });
  const draft = `${file}.${process.pid}.tmp`;
  try {
    fs.writeFileSync(draft, content, { mode });
    fs.chmodSync(draft, mode);
    fs.renameSync(draft, file);
  } finally {
    if (fs.existsSync(draft)) remove(draft);
  }
}

/** The nearest folder at or above `start` that passes `test`. */
function findUp(start: string, test: (folder: string) => unknown): string | undefined {
  for (let folder = start; ; folder = path.dirname(folder)) {
    if (test(folder)) return folder;
    if (folder === path.dirname(folder)) return undefined;
  }
}

const gitRoot = (start: string): string | undefined => findUp(start, (folder) => fs.existsSync(`${folder}/.git`));
const projectOf = (cwd: string): string => gitRoot(cwd) ?? cwd;

/** V8's message may lack the place and may quote a secret, so the place is found by halving, and worded here. */
function parseJson(text: string, source: string): unknown {
  const value = attempt((): unknown => JSON.parse(text));
  if (value !== undefined) return value;
  const failsWithin = (length: number): boolean => {
    const cause = orElse(() => void JSON.parse(text.slice(0, length)), causeOf) ?? "Unexpected end";
    return !cause.startsWith("Unexpected end") && Number(/at position (\d+)/.exec(cause)?.[1] ?? 0) < length;
  };
  demand(failsWithin(text.length), `${source}: ${text.trim() ? "the JSON is cut off" : "it is empty"}`);
  let good = 0;
  for (let stride = 2 ** 25; stride >= 1; stride /= 2) {
    if (good + stride < text.length && !failsWithin(good + stride)) good += stride;
  }
  const lines = text.slice(0, good).split("\n");
  const afterComma = "}]".includes(text[good]) && text.slice(0, good).trimEnd().endsWith(",");
  const hints: Json = { "/": "JSON has no comments", "\uFFFD": "not UTF-8 text" };
  const cause = afterComma ? "a trailing comma" : (hints[text[good]] ?? `unexpected ${JSON.stringify(text[good])}`);
  throw new Error(`${source}: line ${lines.length}, column ${lines[lines.length - 1].length + 1}: ${cause}`);
}

type FieldType = [name: string, test: (value: unknown) => boolean];
const FIELD_TYPES: Record<string, FieldType> = {
  text: ["text", (value) => typeof value === "string"],
  texts: ["a list of texts", isTexts],
  words: ["text or a list of texts", (value) => isTexts([value].flat())],
  number: ["a number above 0", (value) => typeof value === "number" && value > 0],
  flag: ["true or false", (value) => typeof value === "boolean"],
  list: ["a list", Array.isArray],
  object: ["an object", isObject],
  objects: ["an object or a list", (value) => isObject(value) || Array.isArray(value)],
};
const fieldsOf = memoized((fields) => {
  const typeOf = (type = "text"): FieldType =>
    FIELD_TYPES[type] ?? [`one of ${type.replaceAll("|", ", ")}`, (value) => like(type, asText(value))];
  return new Map(fields.split(" ").map((field) => [field.split(":")[0], typeOf(field.split(":")[1])]));
});

/** `fields` gives each key with its type, or the words that it may be: "name size:number mode:a|b". */
function checkFields(value: unknown, fields: string, where: string): Json {
  if (!isObject(value)) throw new Error(`${where} must be an object`);
  const types = fieldsOf(fields);
  for (const key in value) {
    const type = types.get(key);
    if (!type) throw new Error(`${where}: unknown key "${clip(key, 40)}" (known: ${[...types.keys()].join(", ")})`);
    if (!type[1](value[key])) throw new Error(`${where}: "${key}" must be ${type[0]}`);
  }
  return value;
}

// ---- Rules

const SEVERITIES = ["off", "info", "warning", "ask", "critical"] as const;
type Severity = (typeof SEVERITIES)[number];
const rank = (severity: Severity): number => SEVERITIES.indexOf(severity);

/** Which steps an entry of rules.json is about. docs/rules.md explains each field of these three. */
type Shape = { run?: string | string[]; after?: number } & Texts<"without" | "values" | "text" | "unless">;
type Behaviour = Shape & { does: string } & Texts<"on" | "to" | "place" | "comment">;
interface Rule extends Shape, Texts<"description" | "instead" | "context" | "does" | "writes"> {
  name: string;
  severity: Severity;
  layer?: "user" | "project" | "untrusted" | "guard"; // absent if shipped; "guard" for a refusal of guard's own
  pattern?: string; // a regular expression over the command's text; replaces all other matching
  loses?: string; // the loss check that decides
  routine?: boolean; // an everyday overwrite: saved without a word, and evicted first
}

/** The rules in force in one folder. `problems` are for the human; the rest still works. */
type Rules = { rules: Rule[]; problems: string[]; cache: Map<string, unknown> };
type CodeCall = { call: string; runs: string; when?: string; unless?: string; receiver?: boolean };

/** The shipped rules.json: all that guard knows about particular programs and agents. */
interface Known extends Record<"words" | "tools" | "keys" | "events" | "classes", Record<string, string>> {
  rules: Rule[];
  behaviours: Behaviour[];
  options: Record<string, { values?: string; chdir?: string; leading?: boolean }>;
  paths: Record<string, string[]>;
  masks: Record<"credentials" | "assignments" | "personal", string[]>;
  code: { rewrites: string[][]; calls: CodeCall[] } & Record<"transparent" | "definition" | "calling", string>;
  prices: Record<string, number[]>;
  agents: Json;
  config: Json;
}

const KNOWN: Known = orElse(() => JSON.parse(fs.readFileSync(`${__dirname}/rules.json`, "utf8")), refuseToStart);

function refuseToStart(error: unknown): never {
  console.error(`GUARD BLOCKED: ${__dirname}/rules.json is damaged (${causeOf(error)}). Install guard again.`);
  process.exit(require.main === module ? 2 : 1); // the launcher decides what a failure means
}

const withClasses = (text: string): string => text.replace(/\[:(\w+):\]/g, (all, name) => KNOWN.classes[name] ?? all);

/** As in `grep -E`, `^` and `$` hold at every line, and `\<` and `\>` are the edges of a word. */
function compilePattern(pattern: string, where: string): RegExp {
  const source = withClasses(pattern).replace(/\\(.)/g, (all, char) => ("<>".includes(char) ? "\\b" : all));
  const result = orElse(() => regex(source, "m"), causeOf);
  demand(result instanceof RegExp, `${where} is not a regular expression:${String(result).split(":").pop()}`);
  return result;
}

/** Trust is a file named by the hash of the path and the very bytes, so an edit or a move ends it. */
const trustFile = (file: string, text: string): string => stored(`trusted/${sha256(`${file}\n${text}`)}`);
const isTrusted = (file: string, text = textIn(file)): boolean => !!text && fs.existsSync(trustFile(file, text));

/** The nearest project file, last. One that is not trusted cannot hide a trusted one above it. */
function projectRuleFiles(cwd: string): string[] {
  const fileIn = (folder: string): string => path.join(folder, ".guard/rules.json");
  const nearest = findUp(cwd, (folder) => folder !== HOME && fs.existsSync(fileIn(folder)));
  const trusted = nearest && findUp(nearest, (folder) => isTrusted(fileIn(folder)));
  return [...new Set([trusted, nearest])].flatMap((folder) => (folder ? fileIn(folder) : []));
}

const rulesIn = (text: string, at: string): unknown => checkFields(parseJson(text, at), "rules:list", at).rules;
const SHAPE_FIELDS = "run:words without values text unless context";
const RULE_FIELDS = `name pattern severity:${SEVERITIES.join("|")} description instead ${SHAPE_FIELDS}`;

/** A faulty file or rule is reported and left out; the others still protect. */
function loadRules(cwd: string, userText?: string): Rules {
  const [named, problems] = [new Map(KNOWN.rules.map((rule) => [rule.name, rule])), [] as string[]];
  const addLayer = (file: string, text?: string): void => {
    const layer = file === USER_RULES ? "user" : isTrusted(file, text) ? "project" : "untrusted";
    const entries = text === undefined ? [] : asList(rulesIn(text, file));
    atMost(entries.length, LIMIT.rules, `${file}: it has more than # rules`);
    for (let index = 0; index < entries.length; index++) {
      try {
        addRule(named, checkFields(entries[index], RULE_FIELDS, "") as Json & Rule, layer);
      } catch (error) {
        problems.push(`${file}: rules[${index}]${causeOf(error)}`);
      }
    }
  };
  for (const file of [USER_RULES, ...projectRuleFiles(cwd)]) {
    const problem = orElse(() => addLayer(file, (file === USER_RULES && userText) || readText(file)), causeOf);
    if (problem) problems.push(problem);
  }
  return { rules: [...named.values()], problems, cache: new Map() };
}

/** This runs for each user rule on each call, so a new pattern is not compiled until a command could match it. */
function addRule(named: Map<string, Rule>, given: Rule, layer: Rule["layer"]): unknown {
  const { name, pattern, severity, run } = given;
  const lower = named.get(name);
  demand(name, ': "name" is missing');
  demand(severity || lower, ': "severity" is missing');
  given.layer = layer;
  if (layer === "untrusted") return tighten(named, given, lower);
  if (pattern && !lower && !given.context) return named.set(name, given);
  const canMatch = lower || pattern || run || severity === "off";
  demand(canMatch, ': "pattern" is missing, and no lower layer has a rule of this name');
  for (const key of ["pattern", "text", "unless", "context"] as const) compilePattern(given[key] ?? "", `: "${key}"`);
  const kept = lower && pattern ? { severity: lower.severity, description: lower.description } : lower;
  return named.set(name, { ...kept, ...given });
}

/** An untrusted file may raise a severity, or add a pattern beside the other rules. Its words are kept short. */
function tighten(named: Map<string, Rule>, given: Rule, lower?: Rule): void {
  const { name, pattern, layer, description = "", severity = lower?.severity ?? "off" } = given;
  demand(pattern || lower, ': it has no "pattern", so it applies only after `guard trust`');
  atMost(pattern?.length ?? 0, 1000, ": until `guard trust`, a pattern may have at most # characters");
  const brief = (text: string, length: number): string => clip(text.slice(0, 200).replace(/\s+/g, " "), length);
  const words = { name: brief(name, 60), description: brief(description, 120) };
  if (pattern) named.set(`\0${named.size}`, { ...words, pattern, severity, layer });
  else if (lower && rank(severity) > rank(lower.severity)) named.set(name, { ...lower, severity });
}

// ==== 2. Shell reader ================================================================================================

type Word = Part[];
type Part =
  | { kind: "text"; text: string; quoted: boolean }
  | ({ kind: "parameter"; name: string; quoted: boolean } & Expansion)
  | { kind: "command"; body: Tree; quoted: boolean; asFile?: boolean } // $(...), `...`, <(...)
  | { kind: "opaque"; word: Word } // arithmetic and extended globs: only the substitutions inside matter
  | { kind: "array"; words: Word[] };

/** `${prefix name[index] operator word}` */
type Expansion = { prefix?: string; index?: string; operator?: string; word?: Word };
/** A heredoc's target is its body. */
type Redirect = { descriptor: string; operator: string; target: Word };
type Arm = { patterns: Word[]; body: Tree };

type Tree =
  | { kind: "simple"; words: Word[] }
  | { kind: "redirected"; body: Tree; redirects: Redirect[] }
  | { kind: "pipeline"; items: Tree[]; negated: boolean }
  | { kind: "chain"; items: Tree[]; operators: string[] }
  | { kind: "list"; items: Tree[] }
  | { kind: "subshell"; body: Tree }
  | { kind: "if"; condition: Tree; body: Tree; otherwise?: Tree }
  | { kind: "while"; test: Tree; body: Tree }
  | { kind: "for"; name: string; words: Word[]; body: Tree }
  | { kind: "case"; word: Word; arms: Arm[] }
  | { kind: "function"; name: string; body: Tree };

class UnreadableError extends Error {}

const TOKEN = {
  blank: /(?:[ \t]|\\\n)*(?:#[^\n]*)?/y,
  keyword: /(?:if|then|elif|else|fi|for|select|while|until|do|done|case|esac|function|\{|\}|\[\[)(?=[\s;&|()<>]|$)/y,
  closer: /(?:then|elif|else|fi|do|done|esac|\})(?=[\s;&|()<>]|$)|\)|;[;&]|$/y,
  pipelinePrefix: /(?:![ \t]+|!(?=\()|time(?: +-p)? +(?=[({]|for |while |if ))*/y,
  redirect: /(\d*|\{\w+\})(<<<|<<-|<<|<>|<&|>&|>>|>\||<(?!\()|>(?!\())|(&>>|&>)/y,
  functionName: /([^\s;&|()<>'"`$=\\]+)[ \t]*\([ \t]*\)/y,
  name: /[^\s;&|()<>]+/y,
  in: /in(?=[\s;]|$)/y,
  plain: /[^ \t\n;&|()<>'"`$\\]+/y,
  inQuotes: /[^"`$\\]+/y,
  parameter: /([#!](?=[\w@*]))?([A-Za-z_]\w*|\d+|[@*#?$!-])?(?:\[([\w@*]*)\])?(:?[-=+?]|##?|%%?|\/\/?)?/y,
};

const ESCAPES: Record<string, string> = { a: "\x07", b: "\b", e: "\x1b", f: "\f", n: "\n", r: "\r", t: "\t", v: "\v" };

/** Backslash escapes as in `$'...'` and printf. */
const unescapeText = (text: string): string =>
  text.replace(/\\(?:([0-7]{1,3})|x([\da-fA-F]{1,2})|u([\da-fA-F]{1,4})|(.))/gs, (all, octal, hex, wide, char) => {
    if (char) return ESCAPES[char] ?? ("\\'\"?".includes(char) ? char : all);
    return String.fromCharCode(octal ? Number.parseInt(octal, 8) : Number.parseInt(hex ?? wide, 16));
  });

const literal = (text: string, quoted = true): Part => ({ kind: "text", text, quoted });
const readShell = (text: string): Tree => new ShellReader(text).program();

/** Reads bash's grammar, one method per construct. It throws on the first error. */
class ShellReader {
  private at = 0;
  depth = 0;
  private heredocs: { redirect: Redirect; delimiter: string; expands: boolean }[] = [];

  constructor(private readonly text: string) {}

  program(): Tree {
    const tree = this.list();
    return this.at < this.text.length ? this.fail("a command") : tree;
  }

  private fail(expected: string): never {
    throw new UnreadableError(`line ${this.text.slice(0, this.at).split("\n").length}: expected ${expected}`);
  }

  private peek(token: RegExp): RegExpExecArray | null {
    token.lastIndex = this.at;
    return token.exec(this.text);
  }

  private take(token: RegExp): RegExpExecArray | null {
    const match = this.peek(token);
    this.at += match?.[0].length ?? 0;
    return match;
  }

  private got(text: string): boolean {
    const found = this.text.startsWith(text, this.at);
    if (found) this.at += text.length;
    return found;
  }

  /** Returns `result` once the text that must follow it is read. */
  private closed<T>(result: T, closer: string): T {
    return this.got(closer) ? result : this.fail(closer);
  }

  private blanks(): this {
    this.take(TOKEN.blank);
    return this;
  }

  private newlines(): this {
    while (this.blanks().got("\n")) this.heredocBodies();
    return this;
  }

  private nested<T>(read: () => T): T {
    atMost(++this.depth, LIMIT.nesting, "the command nests more than # deep");
    const result = read();
    this.depth--;
    return result;
  }

  private list(): Tree {
    const items: Tree[] = [];
    while (!this.newlines().peek(TOKEN.closer)) {
      const body = this.chain();
      const separator = this.blanks().take(/;(?![;&])|&[!|]?/y)?.[0];
      items.push(separator?.startsWith("&") ? { kind: "subshell", body } : body);
      if (!separator && this.text[this.at] !== "\n") break;
    }
    return { kind: "list", items };
  }

  private listUntil(closer: string): Tree {
    const body = this.nested(() => this.list());
    return this.closed(body, closer);
  }

  private chain(): Tree {
    const [items, operators] = [[this.pipeline()], ["&&"]];
    while (this.blanks().take(/&&|\|\|/y)) {
      operators.push(this.text.slice(this.at - 2, this.at));
      items.push(this.newlines().pipeline());
    }
    return { kind: "chain", items, operators };
  }

  private pipeline(): Tree {
    const negated = this.take(TOKEN.pipelinePrefix)?.[0].includes("!") ?? false;
    const items = [this.command()];
    while (this.blanks().take(/\|&|\|(?!\|)/y)) items.push(this.newlines().command());
    return items.length > 1 || negated ? { kind: "pipeline", items, negated } : items[0];
  }

  private command(): Tree {
    const redirects: Redirect[] = [];
    const skipRedirects = (): void => {
      while (this.blanks().redirect(redirects));
    };
    const body = this.compound() ?? { kind: "simple", words: this.words(skipRedirects) };
    skipRedirects();
    if (body.kind === "simple" && !body.words.length && !redirects.length) this.fail("a command");
    return redirects.length ? { kind: "redirected", body, redirects } : body;
  }

  private compound(): Tree | undefined {
    const arithmetic = this.arithmetic();
    if (arithmetic) return { kind: "simple", words: [[literal("test")], [arithmetic]] };
    if (this.got("(")) return { kind: "subshell", body: this.listUntil(")") };
    const word = this.take(TOKEN.keyword)?.[0];
    if (word === "{") return this.listUntil("}");
    if (word === "if") return this.ifClause();
    if (word === "case") return this.caseClause();
    if (word === "[[") return this.testClause();
    if (like("for|select", word)) return this.forClause();
    if (like("while|until", word)) return { kind: "while", test: this.listUntil("do"), body: this.listUntil("done") };
    if (word && word !== "function") this.fail(`a command before ${word}`);
    const name = this.blanks().take(TOKEN.functionName)?.[1] ?? (word && this.take(TOKEN.name)?.[0]);
    return name ? { kind: "function", name, body: this.nested(() => this.newlines().command()) } : undefined;
  }

  private ifClause(): Tree {
    const [condition, body] = [this.listUntil("then"), this.listUntil("")];
    if (this.got("elif")) return { kind: "if", condition, body, otherwise: this.nested(() => this.ifClause()) };
    if (this.got("else")) return { kind: "if", condition, body, otherwise: this.listUntil("fi") };
    return this.closed({ kind: "if", condition, body }, "fi");
  }

  private forClause(): Tree {
    const counter = this.blanks().arithmetic();
    const name = counter ? "_" : (this.take(TOKEN.name)?.[0] ?? this.fail("a name after for"));
    const otherwise: Part = counter ?? { kind: "parameter", name: "@", quoted: true };
    const words = this.newlines().take(TOKEN.in) ? this.words(() => this.blanks()) : [[otherwise]];
    this.blanks().got(";");
    const closer = this.newlines().got("{") ? "}" : this.closed("done", "do");
    return { kind: "for", name, words, body: this.listUntil(closer) };
  }

  private caseClause(): Tree {
    const [word, arms] = [this.blanks().word(), [] as Arm[]];
    if (!this.newlines().take(TOKEN.in)) this.fail("in");
    while (this.newlines().peek(TOKEN.keyword)?.[0] !== "esac") {
      this.got("(");
      const patterns = this.words(() => this.blanks().got("|") && this.blanks());
      arms.push({ patterns: this.closed(patterns, ")"), body: this.listUntil("") });
      if (!this.take(/;;&|;;|;&/y)) break;
    }
    return this.closed({ kind: "case", word, arms }, "esac");
  }

  /** `[[ ... ]]`, in which operators are words and nothing is split or globbed. */
  private testClause(): Tree {
    const words: Word[] = [[literal("[[")]];
    while (!this.newlines().take(/\]\](?=[\s;&|()<>]|$)/y)) {
      const operator = this.take(/&&|\|\||[()<>|]/y);
      const word = operator ? [literal(operator[0])] : this.word();
      words.push(word.length ? word.map((part) => ({ ...part, quoted: true })) : this.fail("]]"));
    }
    return { kind: "simple", words };
  }

  private redirect(redirects: Redirect[]): boolean {
    const match = this.take(TOKEN.redirect);
    if (!match) return false;
    const start = this.blanks().at;
    const redirect = { descriptor: match[1] ?? "", operator: match[2] ?? match[3], target: this.word() };
    if (!redirect.target.length) this.fail(`a word after ${redirect.operator}`);
    const written = this.text.slice(start, this.at);
    const delimiter = written.replace(/'([^']*)'|"([^"]*)"|\\(.)/g, "$1$2$3");
    if (like("<<|<<-", redirect.operator)) this.heredocs.push({ redirect, delimiter, expands: delimiter === written });
    return redirects.push(redirect) > 0;
  }

  /** Bodies start after the next newline. Like bash, this accepts the end of the text, or `END)`, as their end. */
  private heredocBodies(): void {
    for (const { redirect, delimiter, expands } of this.heredocs.splice(0)) {
      const tabs = redirect.operator === "<<-" ? "\\t*" : "";
      const end = `(?<=\\n)${tabs}${escapeRegex(delimiter)}(?:\\n|$${this.depth ? "|(?=\\))" : ""})|$`;
      const match = this.peek(new RegExp(end, "g")) as RegExpExecArray;
      const raw = this.text.slice(this.at, match.index);
      const body = tabs ? raw.replace(/^\t+/gm, "") : raw;
      this.at = match.index + match[0].length;
      redirect.target = expands ? this.expandable(body) : [literal(body)];
    }
  }

  /** Text in which only `$`, backquotes and backslashes are special. */
  private expandable(text: string): Word {
    const reader = Object.assign(new ShellReader(text), { depth: this.depth });
    return reader.nested(() => reader.quotedParts(/[^`$\\]+/y, "", "$`\\"));
  }

  private words(skip: () => unknown): Word[] {
    for (const words: Word[] = []; ; ) {
      skip();
      const word = this.word();
      if (!word.length) return words;
      words.push(word);
    }
  }

  private word(plain: RegExp = TOKEN.plain): Word {
    for (const parts: Word = []; ; ) {
      const text = this.take(plain)?.[0];
      const opens = this.text[this.at] === "(";
      if (text) parts.push(literal(opens ? text.replace(/[?*+@!]$/, "") : text, false));
      const more = opens ? this.parenthesised(text ?? "") : this.special();
      if (!more) return parts;
      for (const part of more) parts.push(part);
    }
  }

  /** The `(` of `name=(a b)` or of an extended glob such as `!(a|b)`. */
  private parenthesised(before: string): Word | undefined {
    const all = (): Word[] => this.words(() => this.newlines());
    if (/\w\+?=$/.test(before) && this.got("(")) return this.closed([{ kind: "array", words: this.nested(all) }], ")");
    const end = /[?*+@!]$/.test(before) ? this.closingParenthesis(this.at) : -1;
    return end < 0 ? undefined : [this.opaque(end, 1)];
  }

  private special(): Word | undefined {
    if (this.got("'")) return [literal(this.upTo("'", false))];
    if (this.got("$'")) return [literal(unescapeText(this.upTo("'", true)))];
    if (this.got('"') || this.got('$"')) return this.quotedParts(TOKEN.inQuotes, '"', '$`\\"');
    if (this.got("\\\n")) return [];
    if (this.got("\\")) return [literal(this.at < this.text.length ? this.text[this.at++] : "\\")];
    if (this.take(/[<>]\(/y)) return [{ kind: "command", body: this.listUntil(")"), quoted: true, asFile: true }];
    const expansion = this.expansion(false);
    return expansion && [expansion];
  }

  private upTo(quote: string, escapes: boolean): string {
    const start = this.at;
    while (this.text[this.at] !== quote) {
      if (this.at >= this.text.length) this.fail(`a closing ${quote}`);
      this.at += escapes && this.text[this.at] === "\\" ? 2 : 1;
    }
    return this.text.slice(start, this.at++);
  }

  private quotedParts(plain: RegExp, closer: string, special: string): Word {
    const parts: Word = [];
    while (closer ? !this.got(closer) : this.at < this.text.length) {
      const text = this.take(plain)?.[0];
      if (text) parts.push(literal(text));
      else if (this.got("\\\n")) continue;
      else if (this.got("\\")) parts.push(literal(special.includes(this.text[this.at]) ? this.text[this.at++] : "\\"));
      else if (this.got('"')) parts.push(...this.quotedParts(TOKEN.inQuotes, '"', special));
      else parts.push(this.expansion(true) ?? this.fail(`a closing ${closer}`));
    }
    return parts.length ? parts : [literal("")];
  }

  private expansion(quoted: boolean): Part | undefined {
    if (this.got("`")) {
      // bash reads backquotes only when it runs them, and an error there ends no more than they do: as in `eval`.
      const inner = this.upTo("`", true).replace(quoted ? /\\([$`\\"])/g : /\\([$`\\])/g, "$1");
      return { kind: "command", body: { kind: "simple", words: [[literal("eval")], [literal(inner)]] }, quoted };
    }
    if (!this.got("$")) return undefined;
    const arithmetic = this.arithmetic();
    if (arithmetic) return arithmetic;
    if (this.got("(")) return { kind: "command", body: this.listUntil(")"), quoted };
    if (this.got("{")) return this.nested(() => this.parameter(quoted));
    const name = this.take(/[A-Za-z_]\w*|[\d@*#?$!-]/y)?.[0];
    return name ? { kind: "parameter", name, quoted } : literal("$", quoted);
  }

  private parameter(quoted: boolean): Part {
    const [, prefix, name = "", index, operator] = this.take(TOKEN.parameter) as RegExpExecArray;
    if (this.got("}")) return { kind: "parameter", name, quoted, prefix, index, operator };
    const word = quoted ? this.quotedParts(/[^}"`$\\]+/y, "}", '$`\\"}') : this.closed(this.word(/[^}'"`$\\]+/y), "}");
    return { kind: "parameter", name, quoted, prefix, index, operator: operator ?? "other", word };
  }

  /** `((` opens arithmetic only if `))` closes it; otherwise it is two subshells. */
  private arithmetic(): Part | undefined {
    const end = this.text.startsWith("((", this.at) ? this.closingParenthesis(this.at + 1) : -1;
    return end >= 0 && this.text[end + 1] === ")" ? this.opaque(end, 2) : undefined;
  }

  private opaque(end: number, parentheses: number): Part {
    const word = this.expandable(this.text.slice(this.at + parentheses, end));
    this.at = end + parentheses;
    return { kind: "opaque", word };
  }

  private closingParenthesis(open: number): number {
    for (let at = open, depth = 0; at < this.text.length && depth <= LIMIT.nesting; at++) {
      if (this.text[at] === "(") depth++;
      if (this.text[at] === ")" && --depth === 0) return at;
    }
    return -1;
  }
}

// ==== 3. Steps =======================================================================================================
// The tree is walked as a shell would run it, but nothing runs. Values are strings, in which marks stand for what
// cannot be known. Each command returns its output, so the marks flow through pipes, variables and files.

const UNKNOWN = "\uFDD0"; // Unicode noncharacters: no real text holds them
const SECRET = `${UNKNOWN}\uFDD1`; // from a secret file or a tool's token: may be neither printed nor sent
const TOKEN_VARIABLE = `${UNKNOWN}\uFDD2`; // a variable named like a secret: may be sent, since that is its use
const ENVIRONMENT = `${UNKNOWN}\uFDD3`; // all the variables: may be printed, but not sent
const DOWNLOAD = `${UNKNOWN}\uFDD4`;
const MARKS = /\uFDD0[\uFDD1-\uFDD4]?/g;
const isKnown = (text: string): boolean => !text.includes(UNKNOWN);
const TEMP = realPath(process.env.TMPDIR || "/tmp");
const REMOTE_HOME = "/home/remote";

/** `at` and `places` are indexes among the arguments. */
type Arguments = { flags: { name: string; value?: string; at: number }[]; operands: string[]; places: number[] };

interface Effect {
  kind: string; // wipe (recursive or bulk delete), delete, overwrite, edit, append, move, query, print-secret, ...
  path: string; // with symbolic links resolved
  named: string; // as the command spells it, made absolute
  text: string; // what is written, the query, or where a move leads
  bulk?: boolean; // chosen by a search, not by name
  made?: boolean; // this command creates the path
  kept?: boolean; // this command copies or moves the path first
}

/** Where a step's text came from, which sets how much benefit of the doubt it gets. */
interface Origin {
  script?: string; // the file on disk
  program?: boolean; // that file is source code, of which any part may never run
  doubtful?: boolean; // under a condition that cannot be decided
  garbled?: string; // why the text could not be read; the step is then a guess
}

/** What earlier steps did: stashed or committed; changed what git would report; created containers and the like. */
type Past = { stashed?: boolean; unsettled?: boolean; created: string[]; branch?: string };

interface Step extends Arguments, Pick<Shell, "cwd" | "origin" | "place" | "bulk"> {
  program: string;
  args: string[];
  input: string;
  effects: Effect[];
  past: Past;
  assignments?: string[];
  builtin?: boolean;
  ownRepository?: boolean; // an earlier step made the repository that it runs in
}

/** All that one walk finds. */
class Trace {
  steps: Step[] = [];
  past: Past = { created: [] };
  made = new Map<string, { text?: string; link?: string; folder?: boolean; repository?: boolean }>();
  moved = new Map<string, Set<string>>(); // to each path, from where
  kept = new Set<string>();
  functions = new Map<string, Tree>();
  folders = new Map<string, string>(); // resolved so far
  calling: string[] = []; // functions and scripts under way
  secrets: string[] = []; // the secret files that were read
  sourcedSecrets = false;
  stderr = "";
  count = { steps: 0, entries: 0, depth: 0, exits: 0 };
  look = { does: false, could: false, should: false }; // at the disk, for `find`, `ls` and `cat`; see `traceCommand`
  command = "";
}

interface Shell extends Partial<Record<"errexit" | "dotglob" | "bulk" | "repeats", boolean>> {
  trace: Trace;
  cwd: string;
  variables: Record<string, string[] | undefined>; // a subshell's inherit from its parent's
  positional: string[]; // $0 first
  origin: Origin;
  place?: string; // remote, container or new-container
  mounts?: string[][]; // [source, path inside, options]
  status?: boolean | "untested"; // undefined after a test that cannot be decided
  cwdIfFailed?: string; // after a `cd` to a folder that is not there
  otherCwd?: string; // after a `cd` that may not have run: what follows is walked in both folders
}

const subshell = (shell: Shell, changes?: Partial<Shell>): Shell =>
  Object.assign({ ...shell, variables: Object.create(shell.variables) }, changes);

// ---- Globs, arguments and shapes

/** Each star but the last takes its shortest match and keeps it, so that no glob can backtrack for ever. */
function globRegex(glob: string, flags = ""): RegExp {
  const source = glob.replace(/\\(.)|\*+|\[([!^]?)((?:\[:\w+:\]|[^\]]){1,200})\]|\W/gs, (token, escaped, not, set) => {
    if (set) return `[${not && "^"}${withClasses(set)}]`;
    return token[0] === "*" ? "\0" : token === "?" ? "." : escapeRegex(escaped ?? token);
  });
  const [first, ...rest] = source.split("\0");
  const starred = rest.map((text, at) => (at < rest.length - 1 ? `(?=(.*?${text}))(?:\\${at + 1})` : `.*${text}`));
  return attempt(() => new RegExp(`^${first}${starred.join("")}$`, `s${flags}`)) ?? /$./;
}

const escapeGlob = (text: string): string => text.replace(/[\\*?[]/g, "\\$&");

/** A glob with no leading `/` or `~` matches at any depth. */
const pathRegex = memoized((glob) => {
  const body = escapeRegex(glob.replace(/^~|\/\*\*$/g, "")).replaceAll("\\*", "[^/]*");
  const start = glob[0] === "~" ? `^${escapeRegex(HOME)}` : glob[0] === "/" ? "^(?:/private)?" : "(?:^|/)";
  return new RegExp(`${start}${body}${glob.endsWith("/**") ? "(?:/|$)" : "$"}`, "i");
});
/** Of each glob in a class, a piece of plain text. Looking for it first spares compiling nearly all of them. */
const coresOf = memoized((name) => KNOWN.paths[name]?.map((glob) => /[\w.-]+|$/.exec(glob.toLowerCase())?.[0] ?? ""));

/** Whether a path is in a class of rules.json's `paths`, and not among that class's exceptions. */
function inClass(name: string, file: string): boolean {
  const lower = file.toLowerCase();
  const isIn = coresOf(name)?.some((core, at) => lower.includes(core) && pathRegex(KNOWN.paths[name][at]).test(file));
  return !!isIn && !inClass(`!${name}`, file);
}

/** `like` for program names. The test for the name's first letters spares splitting most patterns. */
const mayName = (names: string, name: string): boolean => names.includes(name.slice(0, 3)) && like(names, name);
const optionsOf = memoized((program) => Object.entries(KNOWN.options).find(([names]) => mayName(names, program))?.[1]);

/** `-rf` is recorded whole as well as letter by letter, since some programs have long flags with one dash. */
function splitArguments(args: string[], valued = ""): Arguments {
  const { flags, places }: Omit<Arguments, "operands"> = { flags: [], places: [] };
  for (let at = 0, ended = false; at < args.length; at++) {
    const arg = args[at];
    const name = !ended && /^-\S/.test(arg) ? arg.split("=", 1)[0] : "";
    if (!name) places.push(at);
    ended ||= arg === "--";
    let takes = name.length > 2 && like(valued, name);
    const attached = name === arg ? undefined : arg.slice(name.length + 1);
    if (name.length > 2) flags.push({ name, at, value: attached ?? (takes ? args[++at] : undefined) });
    for (let letter = 1; name && !takes && letter < 20 && /\w/.test(arg[letter] ?? ""); letter++) {
      takes = like(valued, `-${arg[letter]}`);
      flags.push({ name: `-${arg[letter]}`, at, value: takes ? arg.slice(letter + 1) || args[++at] : undefined });
    }
  }
  return { flags, places, operands: places.map((place) => args[place]) };
}

const hasFlag = (args: Arguments, names: string): boolean => args.flags.some((flag) => like(names, flag.name));
const valuesOf = (args: Arguments, names = ""): string[] =>
  args.flags.flatMap((flag) => (flag.value !== undefined && like(names, flag.name) ? flag.value : []));

/** The entries of a table whose `run` names this program, each with the words that follow the name. */
function candidates<T extends Shape>(table: T[], program: string): [T, string[]][] {
  const stem = program.slice(0, 3);
  const likely = program ? table.filter((it) => it.run && ("layer" in it || `${it.run}`.includes(stem))) : [];
  return likely.flatMap((shape) => {
    const fits = "layer" in shape ? like : mayName; // a user's name may start with a star
    const runs = ([] as string[]).concat(shape.run ?? []).filter((run) => fits(run.split(" ", 1)[0], program));
    return runs.map((run): [T, string[]] => [shape, run.split(" ").slice(1)]);
  });
}

/** Where the arguments go on after `words`, or -1. `**` skips operands; so may a flag that might take a value. */
function afterWords(words: string[], { operands, places, args, program }: Step): number {
  let at = 0;
  const skips = (): boolean => !optionsOf(program) && /^-[^=]+$/.test(args[places[at] - 1] ?? "");
  for (let index = 0, word = words[0]; word; word = words[++index]) {
    if (word === "**" || word[0] === "-") continue;
    while (at < operands.length && !like(word, operands[at]) && (words[index - 1] === "**" || skips())) at++;
    if (at >= operands.length || !like(word, operands[at++])) return -1;
  }
  return at && places[at - 1] + 1;
}

/** If the step has the shape, its arguments without the words of `run`. */
function fit(shape: Shape, words: string[], step: Step): Arguments | undefined {
  const start = afterWords(words, step);
  if (start < 0) return undefined;
  const all = shape.values ? splitArguments(step.args, `${optionsOf(step.program)?.values}|${shape.values}`) : step;
  const places = all.places.filter((place) => place >= start);
  const operands = all.operands.slice(all.places.length - places.length);
  const flags = all.flags.filter((flag) => flag.at < (places[shape.after ?? -1] ?? step.args.length));
  const has = (pattern: string): boolean | undefined =>
    flags.some(({ name, value }) => like(pattern, name) || (value && like(pattern, `${name}=${value}`))) ||
    operands.slice(0, shape.after).some((operand) => operand[0] !== "-" && like(pattern, operand)) ||
    step.assignments?.some((assignment) => like(pattern, `-env=${assignment}`));
  if (words.some((word) => word[0] === "-" && !has(word)) || (shape.without && has(shape.without))) return undefined;
  return fitsText(shape, () => `${step.args.join(" ")}\n${step.input}`) ? { flags, operands, places } : undefined;
}

const fitsText = (shape: Shape, text: () => string): boolean =>
  (!shape.text || regex(shape.text).test(text())) && !(shape.unless && regex(shape.unless).test(text()));

/** Arguments by selector: `1` (one operand), `1:` (from there on), `-o|--out` (values), `of=`, `--`, or `=text`. */
function select(step: Step, args: Arguments, selector = "0:"): string[] {
  if (selector === "--") return step.args.includes("--") ? step.args.slice(step.args.indexOf("--") + 1) : [];
  if (selector[0] === "-") return valuesOf(args, selector);
  if (selector[0] === "=") return [selector.slice(1).replaceAll("?", UNKNOWN)];
  const [{ operands }, first] = [args, Number.parseInt(selector, 10)];
  if (first >= 0) return operands.slice(first, selector.endsWith(":") ? undefined : first + 1).filter(Boolean);
  return operands.flatMap((arg) => regex(`^${selector.slice(0, -1)}[=:](.+)`, "s").exec(arg)?.[1] ?? []);
}

// ---- Files, as the earlier steps would have left them

const absolute = (cwd: string, name: string): string => (/^[/\uFDD0]/.test(name) ? name : `${cwd}/${name}`);

/** Resolves links and `..` as the kernel would. The last name is followed only if `follow`, or before a slash. */
function physical(trace: Trace, file: string, follow: boolean, hops = 0): string {
  if (file[0] !== "/" || file === "/" || file.length > 4096) return file;
  const [above, name] = [file.slice(0, file.lastIndexOf("/")) || "/", file.slice(file.lastIndexOf("/") + 1)];
  const folder = remember(trace.folders, above, () => physical(trace, above, true, hops));
  if (name === "" || name === ".") return folder;
  if (name === ".." && isKnown(folder)) return path.dirname(folder);
  const joined = `${folder === "/" ? "" : folder}/${name}`;
  if (!follow || hops > 20 || /^\/(dev|proc)\//.test(joined)) return joined;
  const link = trace.made.get(joined)?.link ?? (lstatOf(joined)?.isSymbolicLink() && fs.readlinkSync(joined));
  return link ? physical(trace, absolute(folder, link), true, hops + 1) : joined;
}

const spelt = (shell: Shell, name: string): string => path.normalize(absolute(shell.cwd, name));
const locate = (shell: Shell, name: string, follow = true): string =>
  shell.place ? spelt(shell, name) : physical(shell.trace, absolute(shell.cwd, name), follow);
const isFolder = (shell: Shell, file: string): boolean =>
  !!shell.trace.made.get(file)?.folder || (!shell.place && !!statOf(file)?.isDirectory());
const exists = (shell: Shell, file: string): boolean => shell.trace.made.has(file) || !!lstatOf(file);
const isSecret = (shell: Shell, name: string): boolean =>
  inClass("secret", spelt(shell, name)) || inClass("secret", locate(shell, name));

/** `type` is as for `find -type`. */
function entriesOf({ count, made, moved }: Trace, folder: string): { name: string; type: string }[] {
  const typeOf = (entry: fs.Dirent): string => (entry.isDirectory() ? "d" : entry.isSymbolicLink() ? "l" : "f");
  const [into = "", sources = []] = (!lstatOf(folder) && [...moved].find(([to]) => contains(to, folder))) || [];
  const onDisk = [...sources].map((source) => source + folder.slice(into.length)).find(lstatOf) ?? folder;
  const listed = attempt(() => fs.readdirSync(onDisk, { withFileTypes: true })) ?? [];
  count.entries += listed.length + 3 + made.size / 10;
  atMost(count.entries, LIMIT.globEntries, "a glob or search covers more than # files");
  const unborn = [...made].filter(([file]) => path.dirname(file) === folder && !lstatOf(file));
  const added = unborn.map(([file, each]) => ({ name: path.basename(file), type: each.folder ? "d" : "f" }));
  return listed.map((entry) => ({ name: entry.name, type: typeOf(entry) })).concat(added);
}

/** Whether the disk may be consulted for a listing or a file's content. */
function mayLook({ trace: { look }, place }: Shell): boolean {
  look.could ||= !place;
  return look.does && !place;
}

/** The paths that a glob matches. Shells differ on `**`, so it stands for anything. */
function expandGlob(shell: Shell, glob: string): string[] {
  if (/(?<!\\)\*\*\//.test(glob)) return [glob.replace("**/", `./${UNKNOWN}/`)];
  let found = [""];
  for (const segment of glob.split(/(\/+)/)) {
    const matcher = /[*?[]/.test(segment.replace(/\\./g, "")) && globRegex(segment);
    const shows = (name: string): unknown => name[0] !== "." || segment[0] === "." || shell.dotglob;
    found = found.flatMap((prefix) => {
      if (!matcher) return prefix + segment.replace(/\\(.)/g, "$1");
      const entries = entriesOf(shell.trace, locate(shell, prefix || "."));
      return entries.flatMap(({ name }) => (shows(name) && matcher.test(name) ? prefix + name : []));
    });
  }
  const isThere = (it: string): boolean => (it.endsWith("/") ? isFolder : exists)(shell, locate(shell, it, false));
  return (/(?<!\\)[*?][^/]*$/.test(glob) ? found : found.filter(isThere)).sort();
}

function sourceOf(shell: Shell, file: string): string | undefined {
  shell.trace.look.should ||= !isKnown(file);
  const text = shell.trace.made.get(file)?.text ?? (shell.place || attempt(() => readText(file, LIMIT.scriptBytes)));
  return text === shell.place || text?.includes("\0") ? undefined : text?.replaceAll("\r\n", "\n");
}

function contentOf(shell: Shell, name: string, input = ""): string {
  if (like("-|/dev/stdin|/dev/null", name)) return name === "/dev/null" ? "" : input;
  const file = locate(shell, name);
  const written = shell.trace.made.get(file)?.text;
  const holds = written === undefined && isSecret(shell, name.replaceAll("*", "")) && shell.trace.secrets.push(file);
  shell.trace.look.should ||= !!holds && !isKnown(name);
  if (holds) return SECRET;
  return written ?? (mayLook(shell) ? attempt(() => readText(file, LIMIT.scriptBytes)) : undefined) ?? UNKNOWN;
}

function note(step: Step, kind: string, file = "", text = ""): undefined {
  step.effects.push({ kind, path: file, named: file, text });
}

/** Records what a step does to a path. A destroyed path takes with it whatever earlier steps moved there. */
function affect(shell: Shell, step: Step, how: string, name: string, text = ""): undefined {
  const { trace, bulk } = shell;
  const file = locate(shell, name, !like("wipe|delete|move|replace", how));
  if (shell.place) return affectElsewhere(shell, step, how, file, text);
  const isUnder = (set: Set<string> | Trace["made"]): boolean => set.size > 0 && !!findUp(file, (it) => set.has(it));
  const kind = how === "replace" ? "overwrite" : how === "delete" && bulk ? "wipe" : how;
  const effect = { kind, text, bulk, kept: isUnder(trace.kept) };
  step.effects.push({ ...effect, path: file, named: spelt(shell, name), made: isUnder(trace.made) });
  trace.look.should ||= !isKnown(file) && like("wipe|delete|edit|replace|overwrite", how);
  if (!trace.moved.size || !like("wipe|delete|overwrite|edit", kind)) return;
  const isWide = kind === "wipe" || !isKnown(file);
  for (const into of isWide ? trace.moved.keys() : [findUp(file, (each) => trace.moved.has(each)) ?? file]) {
    const covered = isKnown(file) ? contains(file, into) : into.startsWith(file.split(UNKNOWN)[0]);
    if (!covered && !contains(into, file)) continue;
    const below = covered || /[*?\uFDD0]/.test(file) ? "" : file.slice(into.length);
    for (const it of trace.moved.get(into) ?? []) step.effects.push({ ...effect, path: it + below, named: it + below });
  }
}

/** A bind mount is the host's, and a container's own files are throwaway. */
function affectElsewhere(shell: Shell, step: Step, kind: string, file: string, text: string): undefined {
  const { place, mounts, trace } = shell;
  const [source, inside, mode] = mounts?.findLast((mount) => contains(mount[1], file)) ?? [];
  if (like("ro|ro,*", mode)) return;
  const onHost = source?.[0] === "/" && source + file.slice(inside.length).replaceAll("*", UNKNOWN);
  if (onHost) return affect({ ...shell, place: undefined }, step, kind, onHost, text);
  const isData = source ? !trace.past.created.includes(source) : place !== "new-container" && inClass("data", file);
  const isWork = place === "remote" && !inClass("temp", file) && !inClass("regenerable", file);
  const isLost = isData ? like("wipe|delete|overwrite|replace", kind) : isWork && kind === "wipe";
  if (isLost && !inClass("unmistakable", file)) note(step, "remote-delete", file, text);
  else if (place === "remote" || inClass("device", file)) note(step, `remote-${kind}`, file, text);
}

function write(shell: Shell, step: Step, kind: string, name: string, text: string): undefined {
  if (/^\/dev\/(stdout|stderr|tty|fd\/[12])$/.test(name)) shell.trace.stderr += text;
  if (/^(-|\/dev\/(null|zero|std\w+|tty|fd\/\d+))$/.test(name)) return;
  if (/^\/dev\/(tcp|udp)\//.test(name) && text.includes(SECRET)) note(step, "send-secret");
  affect(shell, step, kind, name, text);
  const file = locate(shell, name);
  if (text.includes(SECRET) && !shell.place && !isSecret(shell, name)) note(step, "copy-secret", file);
  const before = kind === "append" && exists(shell, file) ? contentOf(shell, name) : "";
  if (isKnown(file)) shell.trace.made.set(file, { text: bounded(before + text.replaceAll(DOWNLOAD, UNKNOWN)) });
}

// ---- Words

const bare = (part?: Part): string => (part?.kind === "text" && !part.quoted ? part.text : "");

/** Brace expansion sees only unquoted text, so every other part is set aside under its number. */
function expandBraces(word: Word): Word[] {
  if (!word.some((part) => /\{(?!\})/.test(bare(part)))) return [word];
  const done: string[] = [];
  const pending = [word.map((part, index) => bare(part) || `\0${index}\0`).join("")];
  for (let size = 0; pending.length; ) {
    const text = pending.pop() as string;
    const [open, close, items] = firstBraces(text) ?? [0, 0, []];
    size += items.length * (10 + text.length / 4);
    if (size > 30 * LIMIT.words) throw new LimitError(`braces expand to more than ${LIMIT.words} words`);
    if (!items.length) done.push(text);
    for (const item of items.reverse()) pending.push(text.slice(0, open) + item + text.slice(close + 1));
  }
  const partOf = (piece: string, at: number): Part => (at % 2 && word[Number(piece)]) || literal(piece, false);
  return done.map((text) => text.split("\0").map(partOf));
}

function firstBraces(text: string): [open: number, close: number, items: string[]] | undefined {
  const opens: number[][] = []; // of each open brace, its index and those of its commas
  let first: ReturnType<typeof firstBraces>;
  for (const { 0: char, index } of text.matchAll(/[{,}]/g)) {
    if (char === "{") atMost(opens.push([index]), LIMIT.nesting, "braces nest more than # deep");
    if (char === ",") opens.at(-1)?.push(index);
    const cuts = char === "}" && opens.pop();
    if (!cuts || (first && first[0] < cuts[0])) continue;
    const items = cuts.map((cut, nth) => text.slice(cut + 1, cuts[nth + 1] ?? index));
    const choices = items.length > 1 ? items : sequence(items[0]);
    if (choices.length) first = [cuts[0], index, choices];
  }
  return first;
}

function sequence(text: string): string[] {
  const [, from, to, by] = /^(-?\d+|[a-zA-Z])\.\.(-?\d+|[a-zA-Z])(?:\.\.-?(\d+))?$/.exec(text) ?? [];
  const numeric = /\d/.test(from);
  if (!from || numeric !== /\d/.test(to)) return [];
  const [start, end] = [from, to].map((bound) => (numeric ? Number(bound) : bound.charCodeAt(0)));
  const stride = (Number(by) || 1) * (start > end ? -1 : 1);
  atMost((end - start) / stride, LIMIT.words, "braces expand to more than # words");
  const width = /^0\d|\.0\d/.test(text) ? Math.max(from.length, to.length) : 0;
  const values = Array.from({ length: (end - start) / stride + 1 }, (_, index) => start + index * stride);
  return values.map((value) => (numeric ? String(value).padStart(width, "0") : String.fromCharCode(value)));
}

function lookUp(shell: Shell, name: string): string[] | undefined {
  if (name === "@" || name === "*") return shell.positional.slice(1);
  if (/^\d/.test(name)) return shell.positional.slice(Number(name), Number(name) + 1);
  if (name === "PWD") return [shell.cwd];
  if (name === "BASH_SOURCE") return [shell.origin.script ?? shell.positional[0]];
  const isAddress = shell.trace.sourcedSecrets && /_UR[LI]$/.test(name);
  if (shell.variables[name]) return shell.variables[name];
  return isAddress || like(KNOWN.words.secretName, name.toUpperCase()) ? [TOKEN_VARIABLE] : undefined;
}

function expandParameter(shell: Shell, name: string, { prefix, index, operator = "", word = [] }: Expansion): string[] {
  const [all, at] = [lookUp(shell, name), Number(index ?? 0)];
  const values = /[@*]/.test(index ?? name) ? all : at >= 0 ? all?.slice(at, at + 1) : undefined;
  const isSet = !!values?.length && (operator[0] !== ":" || values.join("") !== "");
  const kind = operator.replace(":", "");
  if (prefix || like("|?", kind) || (isSet && like("-|=", kind))) return (!prefix && values) || [UNKNOWN];
  const other = expandText(shell, word, like("#|##|%|%%", kind));
  if (kind === "=") shell.variables[name] = [other];
  if (like("-|=|+", kind)) return [kind !== "+" || isSet || !values ? other : ""];
  return (values ?? [UNKNOWN]).map((value) => trim(value, kind, other));
}

/** `${value#glob}` and its relatives. */
function trim(value: string, operator: string, glob: string): string {
  const [, from, to = ""] = (operator[0] === "/" && /^([\w. -]+)(?:\/([^$]*))?$/.exec(glob)) || [];
  if (from && isKnown(value)) return bounded(value[operator === "/" ? "replace" : "replaceAll"](from, to));
  if (!like("#|##|%|%%", operator) || !isKnown(value + glob) || value.length > 4096) return UNKNOWN;
  const halves = Array.from({ length: value.length + 1 }, (_, cut) => [value.slice(0, cut), value.slice(cut)]);
  const [matcher, side] = [globRegex(glob), operator[0] === "#" ? 0 : 1];
  return halves[like("##|%", operator) ? "findLast" : "find"]((half) => matcher.test(half[side]))?.[1 - side] ?? value;
}

function expandPart(shell: Shell, part: Part): string[] {
  if (part.kind === "text") return [part.text];
  if (part.kind === "parameter") return expandParameter(shell, part.name, part);
  if (part.kind === "array") return expandWords(shell, part.words);
  if (part.kind === "opaque") return [onlyMarks(expandText(shell, part.word))];
  const text = run(subshell(shell), part.body, "");
  const file = `/dev/fd/${100 + shell.trace.made.size}`;
  if (part.asFile) shell.trace.made.set(file, { text });
  return [part.asFile ? file : text.replace(/(?<!\n)\n+$/, "")];
}

/** What is left of a text that went through an unknown program. */
const onlyMarks = (text: string): string => [...new Set(text.match(MARKS)).add(UNKNOWN)].sort().reverse().join("");

function withTilde(shell: Shell, word: Word): Word {
  const [, before = "", user, rest] = /^(\w+=)?~([\w+-]*)(\/.*|)$/s.exec(bare(word[0])) ?? [];
  if (user === undefined || (!rest && word.length > 1 && bare(word[1])[0] !== "/")) return word;
  const variable = user === "+" ? "PWD" : (user === "" || user === process.env.USER) && "HOME";
  const home = variable ? (lookUp(shell, variable)?.[0] ?? UNKNOWN) : `${path.dirname(HOME)}/${user}`;
  return [literal(before + home), literal(rest, false), ...word.slice(1)];
}

function bounded(text: string): string {
  atMost(text.length, 2 * LIMIT.payloadBytes, "a value grows past #");
  return text;
}

/** One string, as in an assignment or a heredoc. With `asGlob`, the values of variables come back escaped. */
function expandText(shell: Shell, word: Word, asGlob = false): string {
  return withTilde(shell, word).reduce((text, part) => {
    const value = expandPart(shell, part).join(" ");
    return bounded(text + (asGlob && part.kind !== "text" ? escapeGlob(value) : value));
  }, "");
}

/** Splits unquoted values into fields, and expands the globs in them. */
function expandFields(shell: Shell, word: Word): string[] {
  const fields: { text: string; glob: string; wild?: boolean; quoted?: boolean }[] = [{ text: "", glob: "" }];
  const separators = `[${escapeRegex(shell.variables.IFS?.[0] ?? " \t\n").replaceAll("-", "\\-")}]+`;
  for (const part of withTilde(shell, word)) {
    const [quoted, values] = ["quoted" in part && part.quoted, expandPart(shell, part)];
    const isApart = part.kind === "text" || (quoted && part.kind === "parameter" && (part.index ?? part.name) === "@");
    const pieces = isApart ? values : quoted ? [values.join(" ")] : values.join(" ").split(regex(separators, ""));
    for (const [index, piece] of pieces.entries()) {
      const field = fields[index ? fields.push({ text: "", glob: "" }) - 1 : fields.length - 1];
      field.text = bounded(field.text + piece);
      field.glob += quoted ? escapeGlob(piece.slice(0, 4096)) : piece;
      field.wild ||= !quoted && /[*?]|\[./.test(piece);
      field.quoted ||= quoted;
    }
  }
  return fields.flatMap(({ text, glob, wild, quoted }) => {
    const found = wild && !shell.place && isKnown(absolute(shell.cwd, text)) ? expandGlob(shell, glob) : [];
    return found.length || !(text || quoted) ? found : text;
  });
}

function expandWords(shell: Shell, words: Word[]): string[] {
  const fields: string[] = [];
  for (const word of words) {
    if (word.length === 1 && /^[^~{*?[]+$/.test(bare(word[0]))) fields.push(bare(word[0]));
    else for (const choice of expandBraces(word)) for (const field of expandFields(shell, choice)) fields.push(field);
    atMost(fields.length, LIMIT.globEntries, "a command has more than # words");
  }
  return fields;
}

// ---- The walk

/** Lists the steps of a command. The disk is searched, in a second walk, only if an unknown value matters. */
function traceCommand(cwd: string, command: string, act = (shell: Shell): string => runText(shell, command)): Trace {
  for (let looks = false; ; looks = true) {
    const trace = Object.assign(new Trace(), { command, folders: new Map([[cwd, cwd]]) });
    trace.look.does = looks;
    const given = { HOME: [HOME], TMPDIR: [TEMP], USER: [process.env.USER ?? UNKNOWN], $: ["4194305"] };
    const shell: Shell = { trace, cwd, variables: bareObject(given), positional: ["bash"], origin: {} };
    const shown = act(shell) + trace.stderr;
    const printed = shown.includes(SECRET) ? trace.secrets : shown.includes(TOKEN_VARIABLE) ? [""] : [];
    for (const file of new Set(printed)) note(addStep(shell), "print-secret", file);
    if (looks || !trace.look.could || !trace.look.should) return trace;
  }
}

function addStep({ trace, cwd, origin, place, bulk }: Shell, [name, ...args]: string[] = [""], input = ""): Step {
  const base = path.basename(name.replace(/^@([\w-]+)\/cli\b/, "$1")); // an npm package counts as its program
  const program = base.slice(0, 100).replace(/(?<=.)[@:].*|\.exe$/s, "");
  const split = splitArguments(args, optionsOf(program)?.values);
  const step: Step = { program, args, input, cwd, origin, place, bulk, past: trace.past, effects: [], ...split };
  trace.steps.push(step);
  return step;
}

/** Text that cannot be read is cut at everything that might start a command, and each piece is a guessed step. */
function runText(shell: Shell, text: string, input = ""): string {
  shell.trace.look.should ||= !isKnown(text);
  if (text.trimStart().startsWith(DOWNLOAD)) note(addStep(shell), "run-download");
  try {
    return run(shell, readShell(text), input);
  } catch (error) {
    if (!(error instanceof UnreadableError)) throw error;
    const guess = subshell(shell, { origin: { ...shell.origin, garbled: error.message } });
    const pieces = [...text.replace(/["'\\]/g, "").split(/[\n;&|()`]|[{}](?:\s|$)/), ...text.split(/["']/)];
    const commands = pieces.map((piece) => piece.replace(/^\s*(if|then|elif|else|while|until|do)\s/, ""));
    for (const command of new Set(shell.origin.garbled ? [] : commands)) runText(guess, command);
    return UNKNOWN;
  }
}

/** Every construct and every command passes through here, so that neither nesting nor repetition goes unbounded. */
function counted({ trace: { count } }: Shell, weight: number, walk: () => string): string {
  count.depth += weight;
  try {
    atMost(count.depth / 6, LIMIT.nesting, "the command nests more than # deep");
    atMost(++count.steps / 4, LIMIT.steps, "the command has too many steps to check");
    return bounded(walk());
  } finally {
    count.depth -= weight;
  }
}

type Walker<Kind> = (shell: Shell, tree: Extract<Tree, { kind: Kind }>, input: string) => string;

const run = (shell: Shell, tree: Tree, input: string): string =>
  counted(shell, 1, () => (WALKERS[tree.kind] as Walker<Tree["kind"]>)(shell, tree, input));

/** Runs what may or may not run. A variable that it changes is unknown afterwards. */
function runMaybe(shell: Shell, tree: Tree, input: string, changes?: Partial<Shell>): string {
  const branch = subshell(shell, { origin: { ...shell.origin, doubtful: true }, ...changes });
  const output = run(branch, tree, input);
  for (const [name, value = []] of Object.entries(branch.variables)) {
    const [before, after] = [shell.variables[name]?.join(" "), value.join(" ")];
    shell.variables[name] = !before || before === after || after.includes(SECRET) ? value : [UNKNOWN];
  }
  if (branch.cwd !== shell.cwd) shell.otherCwd = shell.cwd;
  [shell.cwd, shell.status] = [branch.cwd, undefined];
  return output;
}

/** Conditions are decided only in scripts, where one file holds many tasks, and never in a loop walked once. */
const decides = (shell: Shell): boolean => !!shell.origin.script && !shell.repeats;
const linesOf = (input: string): string[] => (input || UNKNOWN).split(/[\n\0]/).filter(Boolean);
const outputs = <T>(items: T[], outputOf: (item: T) => string | undefined): string => items.map(outputOf).join("");

const WALKERS: { [Kind in Tree["kind"]]: Walker<Kind> } = {
  list: (shell, { items }, input) =>
    outputs(items, (item) => {
      const { otherCwd: cwd = shell.cwd } = shell;
      const other = cwd === shell.cwd ? undefined : subshell(shell, { cwd, otherCwd: undefined });
      if (other) run(other, item, input);
      shell.otherCwd = other?.cwd;
      return run(shell, item, input);
    }),
  subshell: (shell, { body }, input) => run(subshell(shell), body, input),
  function: (shell, { name, body }) => shell.trace.functions.set(name, body) && "",
  simple(shell, { words }, input) {
    const declares = like("export|local|declare|readonly|typeset", bare(words[0]?.[0])) && words.length > 1;
    const start = words.findIndex((word) => !ASSIGNMENT.test(bare(word[0])));
    shell.status = "untested";
    if (start < 0 || declares) {
      const assigned = words.flatMap((word) => assign(shell, word) ?? expandWords(shell, [word]));
      shell.trace.sourcedSecrets ||= declares && assigned.some((text) => text.startsWith(SECRET));
      return assigned[0] === "export" ? runArgv(shell, assigned, input) : words.length ? "" : input; // $(< file)
    }
    const [argv, scope] = [expandWords(shell, words.slice(start)), start ? subshell(shell) : shell];
    const assignments = words.slice(0, start).map((word) => assign(scope, word) ?? "");
    return runArgv(like("read|cd", argv[0]) ? shell : scope, argv, input, assignments);
  },
  redirected(shell, { body, redirects }, piped) {
    const [before, writes] = [{ ...shell }, [] as [kind: string, target: string, takesOutput: boolean][]];
    let input = piped;
    for (const { descriptor, operator, target } of redirects) {
      const text = operator.startsWith("<<") ? expandText(shell, target) : (expandWords(shell, [target])[0] ?? "");
      const file = operator === ">&" ? text.replace(/^\d+$/, "/dev/fd/$&") : text;
      if (operator === "<") input = contentOf(shell, file, piped);
      else if (operator.startsWith("<<")) input = operator === "<<<" ? `${text}\n` : text;
      else if (operator[0] === "<" || !file) continue;
      else writes.push([operator.endsWith(">>") ? "append" : "overwrite", file, like("|1", descriptor)]);
    }
    const output = run(shell, body, input);
    const taker = writes.findLast(([, , takesOutput]) => takesOutput);
    for (const each of writes) write(before, addStep(before), each[0], each[1], each === taker ? output : UNKNOWN);
    return taker ? "" : output;
  },
  /** An empty pipe is handed on as a blank line, to tell it from input that nobody gave. */
  pipeline(shell, { items, negated }, input) {
    const stage = (): Shell => (items.length > 1 ? subshell(shell) : shell);
    const output = items.reduce((text, item, index) => run(stage(), item, index && !text ? "\n" : text), input);
    if (items.length > 1) shell.status = "untested";
    if (negated) shell.status = typeof shell.status === "boolean" ? !shell.status : undefined;
    return output;
  },
  /** After `cd missing; ...` the shell is still where it was, unless the failure ends the script. */
  chain(shell, { items, operators }, input) {
    const { exits } = shell.trace.count;
    const links = items.map((item, index) => {
      const [wanted, { cwd, status, cwdIfFailed }] = [operators[index] === "&&", shell];
      if (!index || status === wanted || (wanted && status === "untested")) return run(shell, item, input);
      const output = status === !wanted ? "" : runMaybe(shell, item, input, wanted ? {} : { cwd: cwdIfFailed ?? cwd });
      if (!wanted && (!cwdIfFailed || shell.cwd === cwdIfFailed)) shell.cwd = cwd;
      return output;
    });
    if (shell.cwdIfFailed && !shell.errexit && shell.trace.count.exits === exits) shell.cwd = shell.cwdIfFailed;
    shell.cwdIfFailed = undefined;
    return links.join("");
  },
  if(shell, { condition, body, otherwise }, input) {
    const output = run(shell, condition, input);
    const [{ cwd, status }, taken] = [shell, shell.status ? body : otherwise];
    if (typeof status === "boolean") return output + (taken ? run(shell, taken, input) : "");
    return output + runMaybe(shell, body, input) + (otherwise ? runMaybe(shell, otherwise, input, { cwd }) : "");
  },
  case(shell, { word, arms }, input) {
    const value = expandText(shell, word);
    const globs = arms.map((arm) => arm.patterns.map((pattern) => expandText(shell, pattern, true)));
    if (!decides(shell) || !isKnown(value + globs)) return outputs(arms, (it) => runMaybe(shell, it.body, input));
    const arm = arms.find((_, index) => globs[index].some((glob) => globRegex(glob).test(value)));
    return arm ? run(shell, arm.body, input) : "";
  },
  for(shell, { name, words, body }, input) {
    const items = expandWords(shell, words);
    const isCounter = items.length > 100 && items.every((item) => /^\d+$/.test(item));
    return outputs(isCounter ? [UNKNOWN] : items, (item) => setVariable(shell, name, item) ?? run(shell, body, input));
  },
  /** `while read` runs once for each line of its input; any other loop is walked once. */
  while(shell, { test, body }, input) {
    const changes = { repeats: true, bulk: shell.bulk || !!input };
    const round: Tree = { kind: "list", items: [test, body] };
    return outputs(linesOf(input), (line) => runMaybe(shell, round, line, changes));
  },
};

function setVariable(shell: Shell, name: string, value: string): undefined {
  shell.variables[name] = [value];
}

const ASSIGNMENT = /^([A-Za-z_]\w*)(\[[^\]]*\])?(\+?)=/;

/** Performs `name=value` if the word is one, and returns it as text. */
function assign(shell: Shell, word: Word): string | undefined {
  const [prefix, name, index, adds] = ASSIGNMENT.exec(bare(word[0])) ?? [];
  if (!prefix) return undefined;
  const before = adds ? (shell.variables[name] ?? [UNKNOWN]) : [];
  const value = [literal(bare(word[0]).slice(prefix.length), false), ...word.slice(1)];
  if (word[1]?.kind === "array") shell.variables[name] = [...before, ...expandPart(shell, word[1])];
  else setVariable(shell, name, (index ? UNKNOWN : before.join(" ")) + expandText(shell, value));
  return `${name}=${shell.variables[name]?.[0]}`;
}

function runArgv(shell: Shell, argv: string[], input = "", assignments?: string[]): string {
  const { made, functions, calling } = shell.trace;
  if (argv[0]?.startsWith(DOWNLOAD)) note(addStep(shell), "run-download");
  const words = argv.slice(argv.findIndex((word) => word.replace(MARKS, "")) >>> 0); // `$SUDO rm`
  if (!words.length) return argv.length ? UNKNOWN : "";
  if (functions.has(words[0]) && !calling.includes(words[0]) && !shell.place) return runFunction(shell, words, input);
  const step = Object.assign(addStep(shell, words, input), { assignments });
  step.builtin = Object.hasOwn(BUILTINS, step.program);
  if (step.builtin) return counted(shell, 4, () => BUILTINS[step.program](shell, step) ?? "");
  const { chdir, leading } = optionsOf(step.program) ?? {};
  const flags = step.flags.filter((flag) => chdir && like(chdir, flag.name) && (!leading || flag.at < step.places[0]));
  step.cwd = flags.reduce((cwd, { value = "." }) => locate({ ...shell, cwd }, value), shell.cwd);
  step.ownRepository = made.size > 0 && !!findUp(locate(shell, step.cwd), (folder) => made.get(folder)?.repository);
  const onPath = shell.variables.PATH?.[0]?.split(":").map((folder) => `${folder}/${words[0]}`);
  const file = words[0].includes("/") ? words[0] : onPath?.find((each) => exists(shell, locate(shell, each)));
  const asFile = (): string => (file ? runFile(subshell(shell), words.with(0, file), input) : UNKNOWN);
  const there = step.cwd === shell.cwd ? shell : { ...shell, cwd: step.cwd };
  return counted(shell, 3, () => behave(there, step) ?? asFile());
}

function runFunction(shell: Shell, [name, ...args]: string[], input: string): string {
  const { positional, origin, trace } = shell;
  const body = trace.functions.get(name) as Tree;
  shell.positional = [positional[0], ...args];
  trace.calling.push(name);
  const output = run(shell, body, input);
  trace.calling.pop();
  Object.assign(shell, { positional, origin, status: "untested" });
  const calls = (tree: Tree): boolean => tree.kind === "simple" && bare(tree.words[0]?.[0]) === name;
  const inside = (tree: Tree): Tree[] => ("items" in tree ? tree.items : "body" in tree ? [tree.body] : []);
  const forks = (it: Tree): boolean => (it.kind === "pipeline" ? it.items.every(calls) : inside(it).some(forks));
  if (forks(body)) note(addStep(shell), "fork-bomb");
  return output;
}

type Builtin = (shell: Shell, step: Step) => string | undefined;

const cd: Builtin = (shell, { operands: [given], program }) => {
  const [before, { OLDPWD, HOME: home, DIRSTACK = [] }] = [shell.cwd, shell.variables];
  const [name = UNKNOWN] = (program === "popd" ? DIRSTACK : given === "-" ? OLDPWD : given ? [given] : home) ?? [];
  const target = absolute(before, name);
  if (program !== "cd") shell.variables.DIRSTACK = program === "popd" ? DIRSTACK.slice(1) : [before, ...DIRSTACK];
  shell.cwd = isKnown(target) ? path.resolve(target) : target;
  if (isKnown(target) && !shell.place && !isFolder(shell, locate(shell, "."))) shell.cwdIfFailed ??= before;
  return setVariable(shell, "OLDPWD", before);
};

function test(shell: Shell, { args }: Step): undefined {
  const words = args.slice(args[0] === "!" ? 1 : 0, args.at(-1) === "]" ? -1 : undefined);
  const [first, second, third] = words;
  let result: boolean | undefined;
  if (!decides(shell) || words.length > 3 || !isKnown(words.join(""))) result = undefined;
  else if (like("=|==|!=", second)) result = globRegex(third ?? "").test(first) === (second !== "!=");
  else if (words.length < 3 && like("-z|-n", first)) result = !second === (first === "-z");
  else if (words.length === 2 && like("-e|-f|-d", first)) result = exists(shell, locate(shell, second)) || undefined;
  shell.status = result === undefined ? undefined : result !== (args[0] === "!");
}

/** `read` and the like. Only a whole line read into one name is followed. */
function read(shell: Shell, { args, input, program }: Step): undefined {
  const names = splitArguments(args, "-d|-n|-p|-u").operands;
  const isPlain = program === "read" && names.length === 1 && input && !args.includes("-a");
  for (const name of names) setVariable(shell, name, isPlain ? input.split("\n", 1)[0] : onlyMarks(input));
  shell.status = undefined;
}

/** What follows a certain `exit` is doubtful, not dropped, in case the condition was misjudged. */
function exit(shell: Shell): undefined {
  shell.trace.count.exits++;
  shell.origin = { ...shell.origin, doubtful: true };
}

const BUILTINS: Record<string, Builtin> = {
  ...{ cd, pushd: cd, popd: cd, test, "[": test, "[[": test, exit, return: exit, continue: exit, break: exit },
  ...{ read, mapfile: read, readarray: read, getopts: read, unset: read, ":": () => "", true: () => "" },
  pwd: (shell) => `${shell.cwd}\n`,
  dirname: (_, { operands: [file = ""] }) => (file.endsWith(UNKNOWN) ? UNKNOWN : path.dirname(file)),
  basename: (_, { operands: [file = "", suffix] }) => path.basename(file, suffix),
  eval: (shell, { args, input }) => runText(shell, args.join(" "), input),
  trap: (shell, { operands }) => runText(subshell(shell), operands[0] ?? ""),
  shopt: (shell, { operands }) => void Object.assign(shell, operands.includes("dotglob") && { dotglob: true }),
  shift({ positional, repeats }, { operands }): undefined {
    positional.splice(1, Number(operands[0]) || 1, ...(repeats ? [UNKNOWN] : []));
  },
  echo(_, { args }) {
    const flags = /^-[neE]+$/.test(args[0]) ? args[0] : "";
    const text = args.slice(flags ? 1 : 0).join(" ");
    return (flags.includes("e") ? unescapeText(text) : text) + (flags.includes("n") ? "" : "\n");
  },
  printf(shell, { args }) {
    if (args[0] === "-v") return setVariable(shell, args[1], UNKNOWN);
    const [format = "", ...values] = args[0] === "--" ? args.slice(1) : args;
    const fill = (all: string, cut?: string): string =>
      all === "%%" ? "%" : (values[used++] ?? "").slice(0, cut ? 0 : undefined);
    let [output, used] = ["", 0];
    do output = bounded(output + unescapeText(format).replace(/%%|%[-+ #\d]*(\.\d+)?[a-zA-Z]/g, fill));
    while (used > 0 && used < values.length);
    return output;
  },
  set(shell, step) {
    shell.errexit =
      !step.args.includes("+e") && (shell.errexit || hasFlag(step, "-e") || step.args.includes("errexit"));
    if (step.args.includes("--")) shell.positional = [shell.positional[0], ...select(step, step, "--")];
    return !step.args.length && shell.trace.sourcedSecrets ? SECRET : "";
  },
};

// ---- Scripts, tasks and inline code

/** Runs text that a file holds. Passing a limit there ends the script alone; section 7 decides if that is harmful. */
function runScript(shell: Shell, file: string, task: string, body: () => string): string {
  const { trace, origin } = shell;
  const depth = trace.calling.length;
  const reserve = Math.max(0, 4 * (LIMIT.steps - LIMIT.scriptSteps) - trace.count.steps);
  shell.origin = { ...origin, script: trace.made.has(file) ? origin.script : file };
  trace.count.steps += reserve;
  try {
    if (trace.calling.includes(`${file} ${task}`)) throw new LimitError(`${file} runs itself`);
    trace.calling.push(`${file} ${task}`);
    return trace.made.has(file) ? body() : body().replaceAll(TOKEN_VARIABLE, UNKNOWN);
  } catch (error) {
    if (!(error instanceof LimitError) || !reserve) throw error;
    return note(addStep(shell), "limit", "", error.message) ?? UNKNOWN;
  } finally {
    [trace.calling.length, trace.count.steps, shell.origin] = [depth, trace.count.steps - reserve, origin];
  }
}

/** A file run by its path goes to the interpreter on its first line. One given to a shell is shell text. */
function runFile(shell: Shell, argv: string[], input: string, asShell = false): string {
  const [file, { positional }] = [locate(shell, argv[0]), shell];
  if (!asShell && isInstalled(projectOf(shell.cwd), file)) return UNKNOWN;
  const text = like("-|/dev/stdin", argv[0]) ? input : sourceOf(shell, file);
  if (text === undefined) return UNKNOWN;
  const interpreter = /^#![ \t]*(?:\S*\/env +(?:-S +)?|\S*\/)?(.*\S)/.exec(text)?.[1];
  if (interpreter && !asShell) return runArgv(shell, [...interpreter.split(/\s+/), ...argv], input);
  shell.positional = [...argv];
  const output = runScript(shell, file, argv.slice(1).join(" "), () => runText(shell, text, input));
  shell.positional = positional;
  return output;
}

const isInstalled = (project: string, file: string): boolean => inClass("installed", file.replace(`${project}/`, ""));
const quote = (text: string): string => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function runPackageScript(shell: Shell, pattern: string, args: string[]): string | undefined {
  const cwd = findUp(shell.cwd, (above) => exists(shell, `${above}/package.json`));
  const file = locate(shell, `${cwd}/package.json`);
  const scripts = asObject(objectIn(cwd && sourceOf(shell, file)).scripts);
  const names = Object.keys(scripts).filter((name) => (pattern.includes("*") ? like(pattern, name) : name === pattern));
  const runOne = (name: string, extra: string[] = []): string => {
    const [inner, text] = [subshell(shell, { cwd, errexit: false }), [asText(scripts[name]), ...extra.map(quote)]];
    return text[0] && runScript(inner, file, name, () => runText(inner, text.join(" ")));
  };
  return names[0] && outputs(names, (name) => runOne(`pre${name}`) + runOne(name, args) + runOne(`post${name}`));
}

/** A Makefile's plain variables, and each target's prerequisites and recipe. */
function readRecipes(text: string, values: Map<string, string>): Map<string, { needs: string; lines: string[] }> {
  const targets: ReturnType<typeof readRecipes> = new Map();
  let current: string[] = [];
  for (const line of text.replace(/\\\n\s*/g, " ").split("\n")) {
    const [, name, operator, value] = /^(?:export +)?([\w.-]+)\s*(:{0,2}|[?+!])=\s*([^#]*)/.exec(line) ?? [];
    const [, names, needs = "", inline] = (!name && /^([^\s#:=][^#:=]*)::?([^#;=]*)(?:;(.*)|#.*)?$/.exec(line)) || [];
    const before = operator === "+" ? (values.get(name) ?? "") : "";
    if (name && (operator !== "?" || !values.has(name))) values.set(name, `${before} ${value}`.trim());
    if (names) current = names.trim().split(/\s+/);
    for (const target of current.map((each) => remember(targets, each, () => ({ needs: "", lines: [] })))) {
      target.needs += ` ${needs}`;
      if (inline || /^(\t| {2})/.test(line)) target.lines.push((inline || line).replace(/^[\s@+-]+/, ""));
    }
  }
  return targets;
}

function runRecipes(shell: Shell, file: string, words: string[]): string {
  const values = new Map(Object.entries({ RM: "rm -f", MAKE: "make", CURDIR: shell.cwd, PWD: shell.cwd, HOME }));
  const targets = readRecipes(sourceOf(shell, file) ?? "", values);
  for (const [name, value] of words.map((word) => word.split(/=(.*)/s))) if (value) values.set(name, value);
  const reference = /\$\$|\$[({]((?:[^(){}]|[({][^(){}]*[)}])*)[)}]|\{\{ *(\w*)[^}]*\}\}|\$[@<^*?]/g;
  const expand = (text = UNKNOWN, depth = 0): string => {
    const fill = (all: string, name: string, just: string): string =>
      all === "$$" ? "$" : expand(depth < 6 ? values.get(name ?? just) : UNKNOWN, depth + 1);
    return bounded(text.replace(reference, fill));
  };
  const first = values.get(".DEFAULT_GOAL") ?? [...targets.keys()].find((name) => /^\w[^%]*$/.test(name));
  const goals = new Set(words.filter((word) => !word.includes("=")));
  if (!goals.size) goals.add(first ?? "");
  return runScript(shell, file, [...goals].join(" "), () => {
    for (const goal of goals) for (const need of expand(targets.get(goal)?.needs ?? "").split(/\s+/)) goals.add(need);
    const lines = [...goals].reverse().flatMap((goal) => targets.get(goal)?.lines ?? []);
    return outputs(lines, (line) => runText(subshell(shell), expand(line)));
  });
}

/** Source code without comments, and with each string replaced by its number, so that calls can be found by pattern. */
type Code = { masked: string; strings: string[]; lookups: number };
const STRING = /""".*?"""|'''.*?'''|"[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'|`[^`\\]*(?:\\.[^`\\]*)*`/;

function maskCode(source: string, comment: string): Code {
  const strings: string[] = [];
  const comments = comment === "#" ? /(?<!\$)#[^\n]*/ : /\/\/[^\n]*|\/\*.*?\*\/|(?<=[(,=]\s?)\/(?:\\.|[^/\n]){1,200}\//;
  const tokens = regex(`${comments.source}|(\\b[rbfu]{1,2})?(${STRING.source})`, "gs");
  const masked = source.replace(tokens, (_, kind = "", text) => {
    if (!text) return " ";
    const inner = /^("""|''')/.test(text) ? text.slice(3, -3) : text.slice(1, -1);
    const body = kind.includes("r") ? inner : unescapeText(inner);
    const number = `"${strings.push(kind.includes("f") ? body.replace(/\{(?=[\w.]+\})/g, "#{") : body) - 1}"`;
    return text[0] === "`" && comment === "#" ? `system(${number})` : number;
  });
  return { masked, strings, lookups: 0 };
}

/** The comma-separated expressions from `start` up to the bracket, or one of `stops`, that ends them. */
function expressionsAt(masked: string, start: number, stops: string): string[] {
  let [found, depth] = ["", 0];
  for (const char of masked.slice(start, start + 4000)) {
    depth += "([{".includes(char) ? 1 : ")]}".includes(char) ? -1 : 0;
    if (depth < 0 || (depth === 0 && stops.includes(char))) break;
    found += depth === 0 && char === "," ? "\0" : char;
  }
  return found.split("\0").flatMap((text) => text.trim() || []);
}

/** The expression that ends at `end`, such as `Path("a")` before `.unlink()`. */
function expressionBefore(masked: string, end: number): string {
  for (let at = end - 1, depth = 0; ; at--) {
    depth += ")]".includes(masked[at]) ? 1 : "([".includes(masked[at]) ? -1 : 0;
    const isOutside = depth < 0 || (depth === 0 && !/[\w$.([]/.test(masked[at]));
    if (isOutside || at < Math.max(0, end - 1000)) return masked.slice(at + 1, end);
  }
}

/** The expression that last gave `name` its value: by assignment, `for`, `as`, or a callback over a list. */
function definitionOf(masked: string, name: string, before: number): [text: string, at: number] | [] {
  const id = `(?<![\\w$.])${escapeRegex(name)}(?![\\w$])`;
  const found = [...masked.matchAll(new RegExp(KNOWN.code.definition.split("@").join(id), "g"))];
  const { 0: all, 1: follows, index } = found.findLast((match) => match.index < before) ?? found[0] ?? {};
  if (!all) return [];
  const text = follows ? expressionBefore(masked, index) : expressionsAt(masked, index + all.length, ";\n:")[0];
  return [(text ?? "").split(" if ")[0], index];
}

/** The paths or words that an expression may stand for: its strings and variables, joined as a path unless by `+`. */
function evaluate(shell: Shell, code: Code, expression: string, at: number, depth = 0): string[] {
  const again = (text: string, from = at): string[] => evaluate(shell, code, text, from, depth + 1);
  if (depth > 5) return [UNKNOWN];
  if (/^(\[|\((?="\d+",))/.test(expression)) return expressionsAt(expression, 1, "").flatMap((item) => again(item));
  let [values, glue] = [[""], ""];
  for (const [token, string, name = "", calls] of expression.matchAll(/"(\d+)"|\+|\w+=|(\.?[A-Za-z_$][\w$.]*)(\(?)/g)) {
    const [head, last] = [name.split(".")[0], name.split(".").pop()];
    const [defined, definedAt] = like("|env", head) ? [] : definitionOf(code.masked, head, at);
    if ((calls && !like(KNOWN.code.transparent, last)) || (head && ++code.lookups > 200)) return [UNKNOWN];
    let pieces: string[] = [];
    if (token === "+") glue = "";
    else if (string) pieces = [code.strings[Number(string)].replace(/[$#]\{([\w.]+)\}/g, (_, text) => again(text)[0])];
    else if (name === "env.mktemp") return [makeTemporary(shell, TEMP, true)];
    else if (head === "env") pieces = lookUp(shell, name.slice(4)) ?? [UNKNOWN];
    else if (defined && defined !== "module" && (calls || head === name)) pieces = again(defined, definedAt);
    else if (!calls && !like("|new|await|glob", name)) pieces = [UNKNOWN];
    if (!pieces.length || (glue && /^(utf-?8|rb?)$/.test(pieces[0]))) continue;
    [values, glue] = [values.flatMap((value) => pieces.map((piece) => value + glue + piece)).slice(0, 1000), "/"];
  }
  return values.map((value) => value || UNKNOWN);
}

/** Finds the calls that rules.json lists, and walks the shell command that each amounts to. */
function runCode(shell: Shell, step: Step, source: string, comment: string): string {
  shell.trace.look.should ||= source === UNKNOWN;
  if (source.startsWith(DOWNLOAD)) note(step, "run-download");
  const rewritten = KNOWN.code.rewrites.reduce((text, [from, to]) => text.replace(regex(from, "g"), to), source);
  const code = maskCode(rewritten, comment);
  if (!shell.origin.program) note(step, "code", "", code.masked);
  const callsOf = (kind: CodeCall): (CodeCall & { opening: string; at: number })[] => {
    const matches = code.masked.matchAll(regex(KNOWN.code.calling.split("@").join(kind.call), "g"));
    return [...matches].map((match) => ({ ...kind, opening: match[0], at: match.index }));
  };
  const calls = KNOWN.code.calls.flatMap(callsOf).sort((a, b) => a.at - b.at);
  const output = outputs(calls, ({ runs, when, unless, receiver, opening, at }) => {
    const given = expressionsAt(code.masked, at + opening.length, opening.endsWith("(") ? "" : ";\n");
    const unmasked = given.join().replace(/"(\d+)"/g, (_, index) => JSON.stringify(code.strings[index]));
    if ((when && !regex(when).test(unmasked)) || (unless && regex(unless).test(source))) return "";
    if (receiver) given.unshift(expressionBefore(code.masked, at));
    return runCall(shell, runs, given, (text) => evaluate(shell, { ...code, lookups: 0 }, text, at));
  });
  return UNKNOWN + output;
}

const globbed = (shell: Shell, name: string): string[] =>
  /^[^\s\uFDD0]*\*[^\s\uFDD0]*$/.test(name) && !shell.place ? expandGlob(shell, name) : [name];

/** `runs` gets each path that the first argument may be as $1, then the others. An empty `runs` is a shell-out. */
function runCall(shell: Shell, runs: string, expressions: string[], valuesOf: (text: string) => string[]): string {
  const [first = [], ...others] = expressions.filter((text) => !/^(\w+ *=|\{)|=>/.test(text)).map(valuesOf);
  const folder = /\bcwd *[=:] *([^,}]+)/.exec(expressions.join())?.[1];
  const inner = subshell(shell, { cwd: folder ? absolute(shell.cwd, valuesOf(folder)[0]) : shell.cwd });
  if (runs === "cd") return runArgv(shell, [runs, withHome(first[0] ?? UNKNOWN)]);
  const [argv, rest] = [[...first, ...others.flat()], others.map((values) => values[0])];
  if (!runs) return (argv.length === 1 ? runText(inner, argv[0]) : runArgv(inner, argv)) && "";
  const paths = first.flatMap((name) => globbed(shell, withHome(name)));
  return outputs(paths, (file) => runText({ ...inner, positional: ["", file, ...rest] }, runs));
}

// ---- find

/** `shown` is the path as find prints it. */
type Found = { name: string; type: string; shown: string; file: string; pruned?: boolean };
/** 1 for true, 0 for false, and 0.5 for a test that guard does not model. */
type FindTest = (found: Found) => number;
type FindAction = { argv: string[]; hits: string[] };

/** Compiles find's expression up to a closing parenthesis. Each action collects the files that could reach it. */
function compileFind(words: string[], actions: FindAction[]): FindTest {
  const choices: FindTest[][] = [[]];
  const all = (tests: FindTest[], file: Found): number => tests.reduce((so, test) => so && Math.min(so, test(file)), 1);
  const single = (word = ""): FindTest => {
    const [before, inner] = [[...choices[choices.length - 1]], like("!|-not", word) && single(words.shift())];
    if (inner) return (found) => 1 - inner(found);
    if (word === "(") return compileFind(words, actions);
    if (word === "-prune") return (found) => Object.assign(found, { pruned: all(before, found) === 1 }) && 1;
    if (!like(FIND_ACTIONS, word)) return findTest(word, words);
    const length = like("-delete|-print*", word) ? 0 : words.findIndex((each) => like(";|+", each)) + 1 || words.length;
    const { hits } = actions[actions.push({ argv: [word, ...words.splice(0, length)], hits: [] }) - 1];
    if (word === "-delete") return ({ type, shown }) => (type === "d" || hits.push(shown)) && 1;
    return ({ shown }) => hits.push(shown) && (length ? 0.5 : 1);
  };
  for (let word = words.shift(); word !== undefined && word !== ")"; word = words.shift()) {
    if (like("-o|-or|,", word)) choices.push([]);
    else choices[choices.length - 1].push(single(word));
  }
  return (found) => choices.reduce((so, tests) => (so === 1 ? 1 : Math.max(so, all(tests, found))), 0);
}
const FIND_ACTIONS = "-delete|-print|-print0|-exec|-execdir|-ok|-okdir";

function findTest(word: string, words: string[]): FindTest {
  const value = /^([-!(),]$|-[a-z])/.test(words[0] ?? "!") ? "" : (words.shift() as string);
  const isEmpty: FindTest = ({ file, type }) => Number(type === "d" ? !namesIn(file).length : !lstatOf(file)?.size);
  if (like("-empty|-size0|-size0c", word + value)) return isEmpty;
  if (like("-a|-and|-d|-*depth|-xdev|-mount|-true|-follow", word)) return () => 1;
  const matcher = globRegex(value.replace(MARKS, "*"), word.startsWith("-i") ? "i" : "");
  const certainty = isKnown(value) ? 1 : 0.5;
  if (like("-name|-iname", word)) return ({ name }) => (matcher.test(name) ? certainty : 0);
  if (like("-path|-ipath|-wholename", word)) return ({ shown }) => (matcher.test(shown) ? certainty : 0);
  if (word === "-type") return ({ type }) => Number(value.includes(type));
  const age = like("-mtime|-mmin", word) && value[0] === "+" && Number(value) * (word === "-mmin" ? MINUTE : DAY);
  return ({ file }) => (age && (lstatOf(file)?.mtimeMs ?? 0) > Date.now() - age ? 0 : 0.5);
}

/** What lies inside node_modules and the like cannot be lost, so the search does not go there. */
function searchFind(shell: Shell, root: string, words: string[], test: FindTest): void {
  const numberAfter = (flag: string): number => Number(words[words.indexOf(flag) + 1 || -1]);
  const [least, most, follows] = [numberAfter("-mindepth"), numberAfter("-maxdepth"), words.includes("-L")];
  const visit = (found: Found, depth: number): void => {
    if (found.type === "l" && follows && depth < 8) found.type = statOf(found.file)?.isDirectory() ? "d" : "f";
    if (!(depth < least)) test(found);
    if (found.type !== "d" || found.pruned || depth >= most || (depth && inClass("unmistakable", found.name))) return;
    for (const { name, type } of entriesOf(shell.trace, found.file)) {
      const shown = `${found.shown.replace(/\/$/, "")}/${name}`;
      visit({ name, type, shown, file: `${found.file}/${name}` }, depth + 1);
    }
  };
  const file = locate(shell, root, follows || words.includes("-H"));
  const type = lstatOf(file)?.isSymbolicLink() ? "l" : isFolder(shell, file) ? "d" : "f";
  visit({ name: path.basename(root), shown: root, file, type }, 0);
}

function find({ shell, step }: Act): string {
  const args = step.args.slice(step.args.findIndex((arg) => !/^-[HLPEXdsx]$/.test(arg)) >>> 0);
  const words = args.splice(args.findIndex((arg) => /^[-(!]/.test(arg)) >>> 0);
  const [actions, acts] = [[] as FindAction[], words.some((word) => like(FIND_ACTIONS, word))];
  const test = compileFind(acts ? [...words] : ["(", ...words, ")", "-print"], actions);
  const names = words.flatMap((word, at) => (like("-name|-iname|!|-not|-prune", word) ? `/${words[at + 1]}` : []));
  for (const root of args.length ? args : ["."]) {
    if (mayLook(shell) && exists(shell, locate(shell, root))) searchFind(shell, root, step.args, test);
    else for (const { hits } of actions) hits.push(`${root}/${UNKNOWN}${names.length === 1 ? names[0] : ""}`);
  }
  step.builtin = true; // a search is no use of a temp folder
  const inner = subshell(shell, { bulk: true });
  const output = outputs(actions, ({ argv: [action, ...argv], hits }) => {
    if (argv.length) return runEach(inner, argv.slice(0, -1), "{}", hits, argv.at(-1) === "+");
    return outputs(hits, (file) => (action === "-delete" ? affect(inner, step, "wipe", file) : `${file}\n`));
  });
  return words.includes("-printf") ? UNKNOWN : output;
}

/** Runs a command with `items` in place of `mark`: all at once, or one at a time. */
function runEach(shell: Shell, argv: string[], mark: string, items: string[], together: boolean): string {
  const filled = (item: string): string[] => argv.map((arg) => arg.split(mark).join(item));
  const commands = together && items.length ? [argv.flatMap((arg) => (arg === mark ? items : arg))] : items.map(filled);
  return outputs(commands, (command) => runArgv(shell, command));
}

// ---- What programs do

/** One behaviour of one step. `names` are the arguments that its `on` selects, and `targets` those of its `to`. */
type Act = { shell: Shell; step: Step; args: Arguments; behaviour: Behaviour; names: string[]; targets: string[] };
const behavioursOf = memoized((program) => candidates(KNOWN.behaviours, program));

/** Whatever a program is, `-o FILE` and the like may replace that file. */
const outputFiles = ({ args }: Step): string[] =>
  args.flatMap((arg) => arg.split("=")).filter((_, at, all) => like(KNOWN.words.outputFlags, all[at - 1]));

/** Applies each behaviour that fits. The first to give an output gives the step's. */
function behave(shell: Shell, step: Step): string | undefined {
  const done = new Set<string>();
  let output: string | undefined;
  for (const [behaviour, words] of behavioursOf(step.program)) {
    const { does, on, to } = behaviour;
    const args = !done.has(does) && fit(behaviour, words, step);
    if (!args) continue;
    done.add(does);
    const targets = to ? select(step, args, to) : [];
    const result = HANDLERS[does]({ shell, step, args, behaviour, names: select(step, args, on), targets });
    const files = like("copy|move|link|mirror|run", does) ? [] : targets.filter((file) => file !== "-");
    for (const file of files) write(shell, step, "overwrite", file, result ?? UNKNOWN);
    output ??= files.length ? "" : result;
  }
  for (const file of done.size ? [] : outputFiles(step)) affect(shell, step, "overwrite", file, UNKNOWN);
  return output;
}

/** The shell in which a wrapper runs its command, and that command's words. The step keeps only its own. */
function unwrap({ shell, step, args, behaviour: { after = 0, on, place }, names, targets }: Act): [Shell, string[]] {
  const argv = on ? names : step.args.splice(args.places[after] ?? step.args.length);
  const inner = subshell(shell, { cwd: targets.length ? locate(shell, targets[0]) : shell.cwd });
  if (!place) return [like("command|builtin|time", step.program) ? shell : inner, argv];
  const keys = [/(?:source|src)=([^,]*)/, /(?:target|dst|destination)=([^,]*)/];
  const specs = valuesOf(args, "--mount").map((mount) => keys.map((key) => key.exec(mount)?.[1]).join(":"));
  const mounts = [...specs, ...valuesOf(args, "-v|--volume")].flatMap((it) => (/:./.test(it) ? [it.split(":")] : []));
  for (const mount of mounts) if (/^[./]/.test(mount[0])) mount[0] = locate(shell, mount[0]);
  const variables = bareObject({ HOME: [REMOTE_HOME] });
  const cwd = targets[0] ?? (place === "remote" ? REMOTE_HOME : "/");
  return [{ ...shell, place, mounts, variables, cwd }, [...valuesOf(args, "--entrypoint"), ...argv]];
}

function interpret({ shell, step, args, behaviour: { comment = "#" }, names }: Act): string {
  const argv = step.args.slice(args.places[0] ?? step.args.length);
  const inner = subshell(shell, { positional: names.length || comment === "//" ? ["", ...argv] : argv });
  if (names.length || like("|-", argv[0])) return runCode(inner, step, names.join("\n") || step.input, comment);
  const file = locate(shell, argv[0]);
  const source = !isInstalled(projectOf(shell.cwd), file) && sourceOf(shell, file);
  const output = runArgv(shell, [path.basename(argv[0]), ...argv.slice(1)], step.input); // `python manage.py flush`
  const isScratch = shell.trace.made.has(file) || (inClass("temp", file) && !contains(shell.cwd, file));
  inner.origin = { ...inner.origin, program: !isScratch };
  return source ? output + runScript(inner, file, "", () => runCode(inner, addStep(inner), source, comment)) : output;
}

function xargs(act: Act): string {
  const [[shell, argv], { args, step }] = [unwrap(act), act];
  const listed = argv.splice(argv.indexOf(":::") >>> 0).slice(1); // GNU parallel
  const input = listed.join("\n") || outputs(valuesOf(args, "-a|--arg-file"), (file) => contentOf(shell, file));
  const mark = valuesOf(args, "-I|-J|--replace")[0] ?? (argv.some((arg) => arg.includes("{}")) ? "{}" : "\0");
  const lines = linesOf(input || step.input);
  const items = mark !== "\0" || hasFlag(args, "-0|--null|-d") ? lines : (lines.join(" ").match(/\S+/g) ?? []);
  const command = (argv.length ? argv : ["echo"]).concat(mark === "\0" ? mark : []);
  return runEach({ ...shell, bulk: true }, command, mark, items, mark === "\0" && !hasFlag(args, "-n|-L"));
}

/** cp, mv, ln and rsync: the last operand is the destination, unless `to` names one. */
function transfer(act: Act): undefined {
  const { shell, step, args, behaviour, names, targets } = act;
  const target = targets[0]?.concat("/") ?? (names.length > 1 ? names.pop() : ".");
  const host = /^[^/]+:/.exec(target)?.[0];
  if (host && names.some((source) => holdsSecret(shell, source))) note(step, "send-secret");
  const there = host ? { ...shell, place: "remote", cwd: REMOTE_HOME } : shell;
  const to = target.slice(host?.length) || ".";
  const isLink = behaviour.does === "link" && lstatOf(locate(there, to, false))?.isSymbolicLink();
  const isInto = !hasFlag(args, isLink ? "-T|-n|-h" : "-T") && (to.endsWith("/") || isFolder(there, locate(there, to)));
  for (const source of names) {
    const isContents = source.endsWith("/.") || (source.endsWith("/") && step.program === "rsync");
    transferOne(act, there, source, isInto && !isContents ? `${to}/${path.basename(source)}` : to);
  }
}

function transferOne(act: Act, there: Shell, source: string, target: string): void {
  const { shell, step, args, behaviour } = act;
  const [{ trace }, { does }] = [shell, behaviour];
  const [from, into] = [locate(shell, source, does !== "move"), locate(there, target, false)];
  const folder = does !== "link" && isFolder(shell, from);
  const text = folder || does === "link" ? UNKNOWN : contentOf(shell, source);
  const spares = does === "link" ? !hasFlag(args, "-f|--force") : hasFlag(args, "-n|--no-clobber|--ignore-existing");
  if (spares && exists(there, into)) return;
  if (does === "mirror" && (there.place || exists(there, into))) affect(there, step, "wipe", `${target}/`);
  else if (folder && does !== "move") affect(there, step, "edit", `${target}/${UNKNOWN}`);
  else (does === "copy" ? write : affect)(there, step, does === "copy" ? "overwrite" : "replace", target, text);
  if (like("copy|move", does)) trace.kept.add(from);
  if (does === "link") trace.folders.clear();
  if (does === "link" && hasFlag(args, "-s|--symbolic")) trace.made.set(into, { link: source });
  else if (isKnown(into))
    trace.made.set(into, folder ? { folder } : { text: text === UNKNOWN ? sourceOf(shell, from) : text });
  if (does !== "move") return;
  affect(shell, step, "move", source, into);
  const places = folder ? [...trace.moved.keys()].filter((to) => contains(from, to)) : [from];
  const earlier = [into, ...places].flatMap((place) => [...(trace.moved.get(place) ?? [])]);
  trace.moved.set(into, new Set([from, ...earlier]));
  recall(shell, { unsettled: true });
}

function recall({ trace }: Shell, change: Partial<Past>): undefined {
  trace.past = { ...trace.past, ...change };
}

const patched = (patch: string): string[] => patch.match(/(?<=^ *\*\*\* (?:\w+ File|Move to): ).*\S/gm) ?? [];
const holdsSecret = (shell: Shell, name: string): boolean => contentOf(shell, name).includes(SECRET);
const readAll = ({ shell, step, names }: Act): string =>
  names.length ? outputs(names, (name) => contentOf(shell, name, step.input)) : step.input;

/** grep on known lines with plain patterns is followed; otherwise it may keep any line. */
function grep(act: Act): string {
  const [text, { args }] = [readAll(act), act];
  const source = (valuesOf(args, "-e").join("|") || (args.operands[0] ?? "")).replaceAll("\\|", "|");
  if (text.includes(ENVIRONMENT) && /secret|token|passw|key/i.test(source)) return TOKEN_VARIABLE;
  if (!isKnown(text) || hasFlag(args, "-o|-n|-r|-R")) return onlyMarks(text);
  if (!/^(\\\.|[\w./|^$ -])+$/.test(source) || hasFlag(args, "-F|-w|-x")) return text;
  const matcher = new RegExp(source, hasFlag(args, "-i") ? "i" : "");
  return text.replace(/.+\n?/g, (line) => (matcher.test(line.trimEnd()) !== hasFlag(args, "-v") ? line : ""));
}

function send({ shell, step, args: { flags, operands }, behaviour, names }: Act): undefined {
  const values = flags.flatMap(({ name, value }) => (like(KNOWN.words.authFlags, name) ? [] : (value ?? [])));
  const texts = [...values, ...operands.filter((arg) => !/^https?:\/\/[^/]*@/.test(arg))];
  const files = texts.flatMap((text) => /^(?:[\w-]*=?@|[\w-]+=<)([^;]+)/.exec(text)?.[1] ?? []);
  const sent = [step.input, ...texts, ...files.concat(behaviour.on ? names : []).map((file) => contentOf(shell, file))];
  if (sent.some((text) => text.includes(SECRET) || text.includes(ENVIRONMENT))) note(step, "send-secret");
}

/** One SQL statement a line, with comments and strings blanked, and without those on a table that the text made. */
function query({ shell, step, args, behaviour, names }: Act): undefined {
  const file = behaviour.on === "0" ? locate(shell, names[0] ?? ":memory:") : UNKNOWN;
  const included = step.args.flatMap((arg) => /^(?:\.read|\\i|source) +([^\s;]+)/.exec(arg)?.[1] ?? []);
  const scripts = included.concat(valuesOf(args, behaviour.on)).map((it) => sourceOf(shell, locate(shell, it)) ?? "");
  shell.trace.look.should ||= !isKnown(step.input) || valuesOf(args, "-c|-e").includes(UNKNOWN);
  const blank = (sql: string): string => sql.replace(/(')[^']*'|--[^\n]*|\/\*.*?\*\//gs, "$1$1 ");
  const texts = [...valuesOf(args, "-*"), ...args.operands, step.input, ...scripts].map(blank);
  const own = new Set<string>();
  const foreign = (statement: string): string => {
    const [, verb, table] = regex(KNOWN.words.statement).exec(statement.trim()) ?? [];
    if (/create/i.test(verb)) own.add(table);
    return own.has(table) ? "" : `${statement.trim()}\n`;
  };
  const statements = outputs(texts.join(";").replace(/\s+/g, " ").split(";"), foreign);
  if (!file.includes(":memory:")) affect({ ...shell, place: undefined }, step, "query", file, statements);
}

function makeTemporary(shell: Shell, parent: string, folder: boolean): string {
  const file = `${locate(shell, parent)}/tmp.new${shell.trace.made.size}`;
  shell.trace.made.set(file, folder ? { folder } : { text: "" });
  return file;
}

function makeFolders({ shell, step, behaviour, names }: Act): undefined {
  const repository = behaviour.does === "repository";
  const clone = step.args.includes("clone") && [names[1] ?? path.basename(names[0] ?? "", ".git")];
  for (const name of clone || (repository && !names.length ? ["."] : names)) {
    const file = locate(shell, name);
    if (repository && !exists(shell, `${file}/.git`)) shell.trace.made.set(file, { folder: true, repository });
    findUp(file, (folder) => exists(shell, folder) || !shell.trace.made.set(folder, { folder: true }));
  }
}

function currentBranch({ cwd, trace }: Shell): string {
  const dotGit = `${gitRoot(cwd)}/.git`;
  const folder = path.resolve(dotGit, "..", /^gitdir: (.*)/.exec(textIn(dotGit))?.[1] ?? ".git");
  return trace.past.branch ?? /^ref: refs\/heads\/(.*)/.exec(textIn(`${folder}/HEAD`))?.[1] ?? UNKNOWN;
}

function touch({ shell, step, behaviour: { does }, names }: Act): undefined {
  const text = like("overwrite|append", does) ? step.input || UNKNOWN : step.args.slice(0, 20).join(" ") + UNKNOWN;
  const files = step.program.startsWith("rimraf") ? names.flatMap((name) => globbed(shell, name)) : names;
  for (const file of files) (like("overwrite|append", does) ? write : affect)(shell, step, does, file, text);
}

/** What `does` can be in rules.json's `behaviours`. A handler returns the step's output, if it knows it. */
const HANDLERS: Record<string, (act: Act) => string | undefined> = {
  // Files
  ...{ wipe: touch, delete: touch, edit: touch, overwrite: touch, append: touch, touch, permit: touch },
  ...{ copy: transfer, move: transfer, link: transfer, mirror: transfer, folder: makeFolders, repository: makeFolders },
  unpack: ({ shell, step, names }) => affect(shell, step, "edit", `${names[0] ?? "."}/${UNKNOWN}`),
  patch: ({ shell, step }) => outputs(patched(step.args[0] ?? step.input), (file) => affect(shell, step, "edit", file)),
  mktemp({ shell, args, names: [template] }) {
    const usual = !template || hasFlag(args, "-t|--tmpdir") ? shell.variables.TMPDIR?.[0] : path.dirname(template);
    return makeTemporary(shell, valuesOf(args, "-p|--tmpdir")[0] ?? usual ?? TEMP, hasFlag(args, "-d|--directory"));
  },
  pack(act) {
    for (const name of act.names) act.shell.trace.kept.add(locate(act.shell, name));
    return onlyMarks(readAll(act));
  },
  // Output
  ...{ print: readAll, grep, count: () => UNKNOWN, download: () => DOWNLOAD },
  filter: (act) => onlyMarks(readAll(act)),
  decode: (act) => (isKnown(readAll(act)) ? Buffer.from(readAll(act), "base64").toString() : undefined),
  names: ({ names }) => names.join("\n"),
  within({ shell, names }) {
    const inside = (name: string): string => (isFolder(shell, locate(shell, name)) ? `${name}/${UNKNOWN}` : name);
    return outputs(names, (name) => `${exists(shell, locate(shell, name)) ? inside(name) : UNKNOWN}\n`) || inside(".");
  },
  resolve: ({ shell, names }) => outputs(names, (name) => `${locate(shell, name)}\n`),
  root: ({ shell }) => gitRoot(shell.cwd) ?? UNKNOWN,
  branch: ({ shell }) => currentBranch(shell),
  list({ shell, args, names }) {
    const inside = (file: string): string[] => namesIn(file).filter((it) => it[0] !== "." || hasFlag(args, "-a|-A"));
    const opens = (name: string): boolean => !hasFlag(args, "-d") && isFolder(shell, locate(shell, name));
    const listed = (name: string): string[] => (opens(name) ? inside(locate(shell, name)) : [name]);
    return mayLook(shell) ? (names.length ? names : ["."]).flatMap(listed).join("\n") : UNKNOWN;
  },
  // Secrets
  send,
  reveal: ({ shell }) => (shell.trace.secrets.push("") ? SECRET : ""),
  environment: ({ shell, names }) =>
    outputs(names, (name) => lookUp(shell, name)?.[0] ?? UNKNOWN) ||
    (shell.trace.sourcedSecrets ? SECRET : ENVIRONMENT),
  stage({ shell, step, args, names }): undefined {
    const named = (names.length ? names : ["."]).map((name) => locate(shell, name));
    const files = named.concat(hasFlag(args, "-f|--force") ? named.flatMap(pathsIn) : []);
    for (const file of files) if (inClass("secret", file)) note(step, "stage-secret", file);
  },
  // Other commands
  ...{ code: interpret, xargs, find, query },
  run(act) {
    const [shell, argv] = unwrap(act);
    const set = argv.splice(0, argv.findIndex((word) => !/^\w+=/.test(word) && !word.startsWith(SECRET)) >>> 0);
    for (const assignment of set) assign(shell, [literal(assignment, false)]);
    return argv[0] && runArgv(shell, argv, act.step.input, set.concat(act.step.assignments ?? []));
  },
  shell(act) {
    const [[shell, argv], { step, args }] = [unwrap(act), act];
    Object.assign(shell, { errexit: hasFlag(args, "-e"), cwdIfFailed: undefined });
    if (hasFlag(args, "-c")) return runText({ ...shell, positional: argv.slice(1) }, argv[0] ?? "", step.input);
    if (argv.length && !hasFlag(args, "-s")) return runFile(shell, argv, step.input, true);
    return runText({ ...shell, positional: ["sh", ...argv] }, step.input);
  },
  join(act) {
    const [[shell, argv], { input }] = [unwrap(act), act.step];
    if (act.behaviour.place) send({ ...act, args: { ...act.args, operands: argv }, names: [] });
    return argv.length ? runText(shell, argv.join(" "), input) : runText(shell, input);
  },
  each: ({ shell, names }) => outputs(names, (text) => runText(subshell(shell), text.replace(/^npm:/, "npm run "))),
  submodules(act) {
    const [[shell, argv], root] = [unwrap(act), gitRoot(act.shell.cwd)];
    const folders = textIn(`${root}/.gitmodules`).match(/(?<=path = ).*/g) ?? [];
    return outputs(folders, (folder) => runText({ ...shell, cwd: `${root}/${folder}` }, argv.join(" ")));
  },
  source({ shell, step, names: [file = "/dev/null"] }) {
    shell.trace.sourcedSecrets ||= holdsSecret(shell, file);
    return holdsSecret(shell, file) ? "" : runFile(shell, [file, ...step.args.slice(1)], step.input, true);
  },
  script({ shell, step, args, names: [name] }) {
    const extra = step.args.includes("--") ? select(step, args, "--") : args.operands.slice(1);
    return name && runPackageScript(shell, name, extra);
  },
  scripts: ({ shell, names }) => outputs(names, (name) => runPackageScript(shell, name, [])),
  recipes({ shell, step, args, names }) {
    const usual = KNOWN.words[step.program === "just" ? "justfiles" : "makefiles"].split("|");
    const file = [...valuesOf(args, "-f|--file|--justfile"), ...usual].find((it) => exists(shell, locate(shell, it)));
    return file && runRecipes(subshell(shell), locate(shell, file), names);
  },
  // What later steps depend on
  create: ({ shell, names }) => recall(shell, { created: [...shell.trace.past.created.slice(-100), ...names] }),
  unsettle: ({ shell }) => recall(shell, { unsettled: true }),
  keep: ({ shell }) => recall(shell, { unsettled: true, stashed: true }),
  switch({ shell, args, names }) {
    const branch = valuesOf(args, "-b|-B|-c|-C")[0] ?? names[0];
    return recall(shell, branch && !exists(shell, locate(shell, branch)) ? { branch } : {});
  },
  /** Spells out, as a flag for the rules, the branch that a push implies or that a wildcard covers. */
  push({ shell, step, names }): undefined {
    const spec = names.length < 2 ? "HEAD" : names.slice(1).find((name) => /^\+?(HEAD|@)$|\*/.test(name));
    const branch = spec?.includes("*") ? "main" : currentBranch(shell);
    if (spec) step.args.push(`-onto=${spec[0] === "+" ? "+" : ""}${branch}`);
  },
};

// ==== 4. Rule matcher ================================================================================================

/** `args` lack the words of the rule's `run`. A `pattern` rule sees only text, so its match has no step. */
type Match = { rule: Rule; step?: Step; args: Arguments; effects: Effect[] };

const NO_ARGUMENTS: Arguments = { flags: [], operands: [], places: [] };
const cached = <T>(rules: Rules, key: string, compute: () => T): T => remember(rules.cache, key, compute) as T;

/** Every rule that a call matches, step by step. Nothing here looks at the disk. */
function matchRules(rules: Rules, trace: Trace): Match[] {
  const general = cached(rules, "general", () => rules.rules.filter((rule) => !rule.run && (rule.does || rule.writes)));
  const matches = matchPatterns(rules, trace.command);
  for (const step of trace.steps) {
    const particular = cached(rules, ` ${step.program}`, () => candidates(rules.rules, step.program));
    for (const [rule, words] of particular) {
      const args = fit(rule, words, step);
      if (args && !isHarmless(step, args)) matches.push(...matchEffects(trace, rule, step, args));
    }
    for (const rule of step.effects.length ? general : []) matches.push(...matchEffects(trace, rule, step));
  }
  return matches.filter(({ rule }) => rule.severity !== "off" && regex(rule.context ?? "").test(trace.command));
}

/** Help, a dry run, or the removal of something that the same command created. */
function isHarmless({ args, program, past }: Step, { operands }: Arguments): boolean {
  const asksHelp = args.at(-1) === "-h" && !like(optionsOf(program)?.values ?? "", "-h");
  const isOwn = operands.length > 0 && !args.includes("--all") && operands.every((name) => past.created.includes(name));
  return asksHelp || isOwn || args.some((arg) => like(KNOWN.words.harmless, arg));
}

function matchEffects({ command }: Trace, rule: Rule, step: Step, args = NO_ARGUMENTS): Match[] {
  const { does = KNOWN.words.writing, writes } = rule;
  const isAbout = ({ kind, path: file, named, text }: Effect): unknown =>
    like(does, kind) &&
    (!writes || inClass(writes, file) || inClass(writes, named)) &&
    // What is written may be computed, and then only the command's own text can tell what it will be.
    (rule.run || fitsText(rule, () => (writes && !isKnown(text) ? `${text}\n${command}` : text)));
  const effects = step.effects.filter(isAbout);
  return effects.length || !(rule.does || writes) ? [{ rule, step, args, effects }] : [];
}

/**
 * For each pattern, the words that a match must hold, with `|` between choices. Compiling a thousand patterns would
 * take 20 ms; this spares nearly all. Escapes, classes, groups and optional letters drop out, and so does the whole
 * of a pattern with anything else.
 */
function requiredWords(rules: Rule[]): string[] {
  const all = rules.map(({ pattern = "", layer }) => (layer === "untrusted" || pattern.includes("\0") ? "" : pattern));
  const unescaped = all.join("\0").replace(/\\[^\w\0]|\\[bBdDsSwW]|\[(?:\[:\w+:\]|\\[^\0]|[^\]\\\0])+\]/g, " ");
  const certain = unescaped.replace(/\((?:[^()\0]|\([^()\0]*\))*\)|\w?(?:[?*]|\{[\d,]+\})/g, " ");
  return certain.replace(/(?<![^\0])[^\0()[\]\\]*[()[\]\\][^\0]*|[^\w|\0]+/g, " ").split("\0");
}

const holdsWords = (command: string, words: string, holds = memoized((word) => command.includes(word))): boolean =>
  words.split("|").some((choice) => choice.split(" ").every(holds));

/** Patterns run under a timer. Those of an untrusted file are dropped if slow, so that it cannot stall the hook. */
function matchPatterns(rules: Rules, command: string): Match[] {
  const all = cached(rules, "patterns", () => rules.rules.filter((rule) => rule.pattern));
  if (!command || !all.length) return [];
  const words = cached(rules, "words", () => requiredWords(all));
  const possible = all.filter((_, index) => holdsWords(command, words[index]));
  const timed = (untrusted: boolean, timeout: number): Rule[] => {
    const group = possible.filter((rule) => (rule.layer === "untrusted") === untrusted);
    const what = `matching the patterns of ${clip(group.map((rule) => rule.name).join(", "), 200)}`;
    return group[0] ? within(timeout, what, () => group.filter((rule) => patternOf(rules, rule).test(command))) : [];
  };
  const skip = (error: unknown): Rule[] => report(rules, `untrusted rules were skipped: ${causeOf(error)}`, []);
  const matched = timed(false, LIMIT.patternMs).concat(orElse(() => timed(true, LIMIT.untrustedPatternMs), skip));
  return matched.map((rule) => ({ rule, args: NO_ARGUMENTS, effects: [] }));
}

const report = <T>(rules: Rules, problem: string, otherwise: T): T => (rules.problems.push(problem) && otherwise) as T;

function patternOf(rules: Rules, { name, pattern = "", layer }: Rule): RegExp {
  const file = layer === "user" ? USER_RULES : "the project's .guard/rules.json";
  const compile = (): RegExp => compilePattern(pattern, `${file}: rule "${name}": "pattern"`);
  return orElse(compile, (error) => report(rules, causeOf(error), /(?!)/));
}

// ==== 5. Loss check, save and undo ===================================================================================

/** A file that neither git nor a build can bring back. Without `stats` its name cannot be opened, nor it saved. */
type Precious = { path: string; stats?: fs.Stats; isStray?: boolean }; // a stray, in a build folder, blocks nothing
/** `name` is refs/heads/x, or refs/stash. */
type SavedRef = { repository: string; name: string; commit: string };

interface Loss {
  files?: Precious[]; // must be saved before the call may pass
  blocks?: boolean; // they include older files in bulk
  extras?: Precious[]; // may or may not be harmed; saved if there is room
  refs?: SavedRef[];
  stop?: string; // harm that no save prevents, or why guard cannot tell; "" if the rule says it all
}

/** What the checks of one call share. */
interface Scene {
  project: string;
  since: number; // when the agent session began
  used: string[]; // temp paths that this command or this session makes or uses
  answers: Map<string, unknown>; // of git
  doomed: Set<string>; // refs that this call removes
}

const ask = <T>(scene: Scene, key: string, compute: () => T): T => remember(scene.answers, key, compute) as T;
const shown = (file: string): string => file.replace(MARKS, "<unknown>");

/** Runs git with no lock, no network, and none of the programs that a repository can configure. */
function git(folder: string, args: string[], emptied: string[] = []): string | undefined {
  const env: NodeJS.ProcessEnv = { PATH: process.env.PATH, HOME, GIT_OPTIONAL_LOCKS: "0", GIT_NO_LAZY_FETCH: "1" };
  const settings = ["-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null", "-c", "protocol.allow=never"];
  const emptying = emptied.map((key) => `--config-env=${key}=GUARD_EMPTY`); // unlike -c, safe for any key
  const options = { cwd: "/", env: { ...env, GUARD_EMPTY: "" }, timeout: LIMIT.deadlineMs, maxBuffer: 512 * MB };
  const result = builtin.childProcess().spawnSync("git", ["-C", folder, ...settings, ...emptying, ...args], options);
  return result.status === 0 ? result.stdout.toString() : undefined;
}

/** Undefined if git is missing or refuses. */
type Lines = string[] | undefined;

/** `words` are fixed; anything from the command goes in `more`. */
function gitLines(scene: Scene, cwd: string, words: string, more: string[] = [], emptied?: string[]): Lines {
  const lines = (): Lines => git(cwd, [...words.split(" "), ...more], emptied)?.split(/ -z/.test(words) ? "\0" : "\n");
  return ask(scene, [cwd, words, ...more].join("\0"), () => lines()?.filter(Boolean));
}

/** The settings of each clean filter. Asking git for them costs a process, so first see if any exist. */
function filtersIn(scene: Scene, root: string): string[] {
  const own = [`${root}/.git/config`, `${root}/.git/config.worktree`];
  const texts = [...own, `${HOME}/.gitconfig`, `${HOME}/.config/git/config`, "/etc/gitconfig"].map(textIn);
  if (texts[0] && !/filter|include/i.test(texts.join())) return [];
  return gitLines(scene, root, "config -z --name-only --get-regexp ^filter\\.") ?? [];
}

/** `code` is git's two-letter status. Files that status hides get " M", and submodules get "SM". */
type Change = { code: string; path: string };

function changesIn(scene: Scene, folder: string, specs: string[] = [], isTracked = false): Change[] | undefined {
  const root = gitRoot(folder) as string;
  const others = isTracked ? "-uno" : "-uall --ignored=matching";
  const status = `status --porcelain -z ${others} --no-renames --ignore-submodules=all --`;
  const lines = gitLines(scene, folder, status, specs, filtersIn(scene, root));
  const changes = lines?.map((line) => ({ code: line.slice(0, 2), path: path.resolve(root, line.slice(3)) }));
  const isListedWhole = (spec: string): unknown => changes?.some((change) => spec === `:(literal)${change.path}`);
  if (!changes || (specs.length && specs.every(isListedWhole))) return changes;
  const hidden = ask(scene, [folder, ...specs].join("\0"), () => {
    const index = git(folder, ["ls-files", "-z", "-s", "-v", "--full-name", "--", ...specs]);
    return [...`\0${index}`.matchAll(/\0(?:[a-zS] \d+|. (160000)) [^\t]*\t([^\0]*)/g)];
  });
  return changes.concat(hidden.map(([, gitlink, name]) => ({ code: gitlink ? "SM" : " M", path: `${root}/${name}` })));
}

/** The changes at, above or below each of `files`. Asked often or about many, one status of everything is cheaper. */
function changesAround(scene: Scene, root: string, files: string[]): Change[] | undefined {
  const isFew = ask(scene, `asked ${root}`, (): 1[] => []).push(1) < 3 && files.length < 100 && !files.includes(root);
  const targets = new Set(files);
  return changesIn(scene, root, isFew ? files.map((file) => `:(literal)${file}`) : [])?.flatMap((change) => {
    if (findUp(change.path, (folder) => targets.has(folder))) return change;
    const ignored = change.code === "!!" ? files.filter((file) => contains(change.path, file)) : [];
    return ignored.map((file) => ({ code: "!!", path: file }));
  });
}

/** `ignoredIn` is the repository that ignores the file. Without one, only unmistakable names count. */
function isRegenerable(file: string, ignoredIn?: string): boolean {
  const name = file.slice(ignoredIn?.length);
  return inClass("unmistakable", name) || (!!ignoredIn && inClass("regenerable", name) && !inClass("precious", file));
}

function* preciousInChanges(scene: Scene, root: string, changes: Change[] = []): Generator<Precious> {
  for (const { code, path: file } of changes) {
    const isSpare = code === "!!" ? isRegenerable(file, root) : code === "??" && isRegenerable(file.slice(root.length));
    if (!isSpare) yield* walk(scene, file, code === "!!" ? root : undefined);
    const strays = isSpare && !isRegenerable(file) ? pathsIn(file).filter((each) => inClass("precious", each)) : [];
    for (const stray of strays) yield { path: stray, stats: lstatOf(stray), isStray: true };
  }
}

/** Everything at or below a path that the repository around it does not hold. A repository within speaks for itself. */
function* walk(scene: Scene, file: string, ignoredIn?: string): Generator<Precious> {
  const stats = lstatOf(file);
  if (stats ? stats.isFile() || stats.isSymbolicLink() : file.includes("\uFFFD")) yield { path: file, stats };
  const isPushed = (): boolean => gitLines(scene, file, "rev-list -n1 --all --not --remotes")?.length === 0;
  if (!stats?.isDirectory() || (file.endsWith("/.git") && isPushed())) return;
  const names = namesIn(file);
  const changes =
    names.includes(".git") && (!lstatOf(`${file}/.git`)?.isDirectory() || isPushed()) && changesIn(scene, file);
  if (changes) return yield* preciousInChanges(scene, file, changes);
  for (const child of names.map((name) => `${file}/${name}`).reverse()) {
    if (!isRegenerable(ignoredIn ? child : path.basename(child), ignoredIn)) yield* walk(scene, child, ignoredIn);
  }
}

function* preciousAt(scene: Scene, files: string[]): Generator<Precious> {
  const groups = new Map<string, string[]>();
  const rootOf = memoized((folder) => (!`${folder}/`.includes("/.git/") && gitRoot(folder)) || "");
  for (const it of files) remember(groups, it.endsWith("/.git") ? "" : rootOf(path.dirname(it)), () => []).push(it);
  for (const [root, group] of groups) {
    const changes = root && changesAround(scene, root, group);
    if (changes) yield* preciousInChanges(scene, root, changes);
    else for (const file of group) if (!isRegenerable(file)) yield* walk(scene, file);
  }
}

/** Stops once there is more than could be saved, which is enough to decide. */
function gather(found: Iterable<Precious>, skip?: (file: Precious) => unknown): Precious[] {
  const files: Precious[] = [];
  for (const file of found) if (!skip?.(file) && files.push(file) > LIMIT.saveFiles) break;
  return files;
}

const hasContent = ({ stats }: Precious): boolean => !stats || (stats.isFile() && stats.size > 0);
const isNewborn = (scene: Scene, { stats }: Precious): boolean => !!stats && stats.birthtimeMs >= scene.since;

function lossOf(scene: Scene, found: Iterable<Precious>, bulk?: boolean, skip?: (file: Precious) => unknown): Loss {
  const files = gather(found, skip);
  const blocks = bulk && files.some((file) => hasContent(file) && !file.isStray && !isNewborn(scene, file));
  return files.some(hasContent) ? { files, blocks } : {};
}

/** Whether a path lies in a temp folder, with neither the home nor the project nearer to it. */
function isTemp(project: string, file: string): boolean {
  const isRoot = (folder: string): boolean => folder === TEMP || inClass("tempRoot", folder);
  const nearest = findUp(file, (folder) => isRoot(folder) || folder === HOME || folder === project);
  return !!nearest && nearest !== file && isRoot(nearest);
}

const isDeletion = ({ kind }: Effect): boolean => like("wipe|delete", kind);

/** The temp paths that a command makes or uses, other than by deleting them. */
function tempPathsUsed(project: string, trace: Trace): string[] {
  const users = trace.steps.filter((step) => step.program && !step.builtin && !step.effects.some(isDeletion));
  const words = users.flatMap((step) => [step.cwd, ...step.args, ...(step.assignments ?? [])]);
  const named = words.filter((word) => /\/(tmp|shm|folders)/.test(word) || word.includes(TEMP));
  const inside = named.flatMap((word) => word.match(/(?<![\w.])\/[^\s'":,;()]+/g)?.slice(0, 20) ?? []);
  const files = [...trace.made.keys(), ...named, ...inside].filter((file) => file[0] === "/" && file.length < 1000);
  return [...new Set(files.map((file) => physical(trace, file, false)))].filter((file) => isTemp(project, file));
}

function isUsedTemp({ project, used }: Scene, file: string): boolean {
  const matcher = /[*?]/.test(file) ? globRegex(`${file}*`) : undefined;
  return isTemp(project, file) && used.some((it) => contains(it, file) || contains(file, it) || matcher?.test(it));
}

/** What a path with an unknown part could be: whatever matches up to the end of that name. */
function candidatesFor(file: string): string[] {
  const folder = file.slice(0, file.lastIndexOf("/", file.indexOf(UNKNOWN)) + 1);
  const matcher = globRegex(file.slice(folder.length).split("/")[0].replace(MARKS, "*"));
  return namesIn(folder).flatMap((name) => (matcher.test(name) ? folder + name : []));
}

/** Whether a script is committed and unchanged, or was built or installed. */
const isSettled = (scene: Scene, { script: file = "" }: Origin): boolean =>
  !!file &&
  ask(scene, `script ${file}`, () => isInstalled(scene.project, file) || !!preciousAt(scene, [file]).next().done);

type LossCheck = (scene: Scene, match: Match, lenient: boolean) => Loss[];

/** Deletes and overwrites. Targets are sorted into four groups, so that each costs one look at git. */
const loseFiles: LossCheck = (scene, { effects, step }, lenient) => {
  const [bulk, named, temp, maybe, stops]: string[][] = [[], [], [], [], []];
  const { project } = scene;
  for (const { kind, path: file, ...effect } of effects) {
    const [removes, known] = [like("wipe|delete", kind), isKnown(file)];
    const isAnywhere = kind === "overwrite" && file[0] === UNKNOWN;
    const isLetOff = lenient ? !removes || isSettled(scene, step?.origin ?? {}) : isAnywhere;
    if (!known && (isLetOff || isRegenerable(file))) continue;
    if (file[0] === UNKNOWN && removes && !lenient) stops.push("guard cannot work out which files this deletes.");
    const possible = known ? [file] : file[0] === UNKNOWN ? [project] : candidatesFor(file);
    const found = possible.filter((it) => lstatOf(it) && (kind === "wipe" || !known || !lstatOf(it)?.isDirectory()));
    for (const each of found) {
      const isBulk = !effect.kept && (effect.bulk || !known || lstatOf(each)?.isDirectory());
      const group = !removes ? named : isUsedTemp(scene, file) ? temp : isBulk ? bulk : named;
      (known || (removes && !lenient) ? group : maybe).push(each);
    }
    if (found.length || !removes || lenient || effect.made || isRegenerable(file) || isUsedTemp(scene, file)) continue;
    if (statOf(project) && (kind === "delete" || (contains(project, file) && !isTemp(project, file)))) continue;
    stops.push(`guard does not find ${shown(file)}, and so cannot tell what it holds where the agent runs.`);
  }
  return [
    { stop: stops[0], extras: gather(preciousAt(scene, maybe)) },
    lossOf(scene, preciousAt(scene, bulk), true),
    lossOf(scene, preciousAt(scene, named), false, (file) => isNewborn(scene, file) && isUsedTemp(scene, file.path)),
    lossOf(scene, preciousAt(scene, temp), false, (file) => isNewborn(scene, file) || file.stats?.nlink !== 1),
  ];
};

/** A move into a place where a later delete would pass. */
const loseMoved: LossCheck = (scene, { effects }) => {
  const isDisposable = (into: string, root = gitRoot(into)): unknown =>
    isTemp(scene.project, into) ||
    (isRegenerable(into, root) && (isRegenerable(into) || git(root ?? "", ["check-ignore", into, `${into}/`])));
  const sources = effects.flatMap(({ path: file, text }) => (isDisposable(text) ? file : []));
  const isOwnTemp = (file: Precious): boolean => isNewborn(scene, file) && isTemp(scene.project, file.path);
  return [lossOf(scene, preciousAt(scene, sources), false, isOwnTemp)];
};

/** A check on a git command returns undefined if git could not answer. */
type GitCheck = (scene: Scene, root: string, args: Arguments, step: Step) => Loss | undefined;

/** Finds the repository for a check. If it `discards` work, a repository that guard cannot see stops it. */
function inRepository(check: GitCheck, discards: (step: Step) => boolean = () => true): LossCheck {
  return (scene, match, lenient) => {
    const step = match.step as Step;
    const isVisible = !step.place && isKnown(step.cwd);
    const isThere = isVisible && statOf(step.cwd);
    if (!isThere && (step.ownRepository || lenient || !discards(step) || isUsedTemp(scene, step.cwd))) return [];
    if (step.ownRepository) return discards(step) ? [lossOf(scene, preciousAt(scene, [step.cwd]))] : [];
    const isInProject = isVisible && statOf(scene.project) && contains(scene.project, step.cwd);
    if (!isThere && !isInProject) return [{ stop: `guard cannot look at the repository in ${shown(step.cwd)}.` }];
    const cwd = realPath(findUp(step.cwd, statOf) as string);
    const root = gitRoot(cwd);
    if (!root) return [];
    const loss = check(scene, root, match.args, { ...step, cwd }) ?? { stop: `git could not report on ${root}.` };
    if (step.past.stashed || isUsedTemp(scene, root)) loss.blocks = false;
    if (!step.past.unsettled) return [loss];
    // After `git add`, `stash`, `mv` and the like, what git reports now is not what this step will meet.
    const refs = [...stashesIn(scene, root).slice(0, 1), ...soleRefs(scene, root, headOf(scene, root))];
    return [loss, { extras: gather(preciousInChanges(scene, root, changesIn(scene, root))), refs }];
  };
}

const headOf = (scene: Scene, root: string): Lines => gitLines(scene, root, "rev-parse --symbolic-full-name HEAD");
const stashesIn = (scene: Scene, repository: string, name = "refs/stash"): SavedRef[] =>
  gitLines(scene, repository, `rev-list -g ${name} --`)?.map((commit) => ({ repository, name, commit })) ?? [];

/** The refs among `names` that hold commits which no other ref reaches. */
function soleRefs(scene: Scene, repository: string, names: string[] = []): SavedRef[] {
  return names.flatMap((name) => {
    const others = [...scene.doomed.add(name)].map((each) => `--exclude=${each}`);
    const tips = gitLines(scene, repository, "rev-list -n1", [name, "--not", ...others, "--glob=refs/*", "--"]) ?? [];
    return tips.map((commit) => ({ repository, name, commit }));
  });
}

/** Uncommitted edits under `specs`, and untracked files that `revision` would be written over. */
function loseEdits(scene: Scene, root: string, step: Step, specs: string[], revision?: string): Loss | undefined {
  const staged = revision || hasFlag(step, "-S|--staged|-f|--force");
  const recurses = hasFlag(step, "--recurse-submodules") || step.operands[0] === "rm";
  const isDiscarded = ({ code }: Change): unknown => (recurses || code !== "SM") && (staged || code[1] !== " ");
  const cwd = specs.length ? step.cwd : root;
  const edited = changesIn(scene, cwd, specs, true)?.filter(isDiscarded);
  const isOther = revision && isKnown(revision) && revision !== "HEAD";
  const added =
    isOther && gitLines(scene, cwd, "diff-tree -r -z --name-only --diff-filter=A --end-of-options HEAD", [revision, "--", ...specs]);
  const overwritten = (added || []).map((name) => `${root}/${name}`).filter(lstatOf);
  const isBulk = step.bulk || !specs.length || specs.some((spec) => !lstatOf(path.resolve(cwd, spec))?.isFile());
  const files = [...gather(preciousInChanges(scene, root, edited)), ...preciousAt(scene, overwritten)];
  return edited && lossOf(scene, files, isBulk);
}

/** `git reset --hard`, `git checkout -f`. A reset to another commit may also leave the branch's own behind. */
const loseAllEdits: GitCheck = (scene, root, { operands }, step) => {
  const revision = operands.at(-1) ?? "HEAD";
  const loss = loseEdits(scene, root, step, [], revision);
  const moves = step.operands[0] === "reset" && revision !== "HEAD";
  return loss && { ...loss, refs: soleRefs(scene, root, moves ? headOf(scene, root) : []) };
};

/** `git checkout PATH`, `git restore`, `git rm -f`. An operand that names no file is taken for the revision. */
const losePathEdits: GitCheck = (scene, root, args, step) => {
  const isPath = (spec: string): unknown => /[*?[\uFDD0]|^:/.test(spec) || lstatOf(path.resolve(step.cwd, spec));
  const specs = args.operands.filter((spec) => isPath(spec) && (spec !== UNKNOWN || namesPaths(step)));
  const revision = valuesOf(args, "-s|--source")[0] ?? args.operands.find((operand) => !specs.includes(operand));
  const patterns = specs.map((spec) => spec.replace(MARKS, "*"));
  return specs.length ? loseEdits(scene, root, step, patterns, revision) : {};
};
const namesPaths = ({ args }: Step): boolean => !args.includes("checkout") || args.some((arg) => like("--|.", arg));

/** `git clean`. `ls-files` takes the same options for choosing files. */
const loseUntracked: GitCheck = (scene, _, args, { cwd }) => {
  const ignores = hasFlag(args, "-x") ? "" : ` --exclude-standard${hasFlag(args, "-X") ? " -i" : ""}`;
  const excludes = valuesOf(args, "-e|--exclude").map((pattern) => `--exclude=${pattern}`);
  const specs = args.operands.map((spec) => spec.replace(MARKS, "*"));
  const names = gitLines(scene, cwd, `ls-files -z -o --directory${ignores}`, [...excludes, "--", ...specs]);
  const recurses = hasFlag(args, "-d") || specs.length > 0;
  const files = names?.flatMap((name) => (recurses || !name.endsWith("/") ? path.resolve(cwd, name) : []));
  const isNamed = specs.length > 0 && specs.every((spec) => lstatOf(path.resolve(cwd, spec))?.isFile());
  return files && lossOf(scene, preciousAt(scene, files), !isNamed);
};

/** An earlier step may have renamed any branch to a name that is not there yet. */
const loseBranches: GitCheck = (scene, root, args, { past, input }) => {
  const given = [...args.operands, ...valuesOf(args, "-B|-C"), ...(input.replace(MARKS, "*").match(/\S+/g) ?? [])];
  const named = given.map((name) => name.replace(/^.*:/, "").replace(/^(?!refs\/)/, "refs/heads/"));
  const all = gitLines(scene, root, "for-each-ref --format=%(refname) refs/heads");
  const chosen = all?.filter((ref) => named.some((name) => globRegex(name.replace(MARKS, "*")).test(ref))) ?? [];
  const refs = soleRefs(scene, root, past.unsettled && !chosen.length ? all : chosen);
  return all && { refs: refs.concat(named.includes("refs/stash") ? stashesIn(scene, root) : []) };
};

/** `git worktree remove` takes a path, or its last part. `git submodule deinit` takes paths, or none for all. */
const loseCheckouts: GitCheck = (scene, root, { operands, flags }, { cwd, operands: [command] }) => {
  const listed = gitLines(scene, root, "worktree list --porcelain")?.map((line) => line.replace("worktree ", "")) ?? [];
  const named = (it: string): string[] =>
    listed.filter((tree) => tree === realPath(absolute(cwd, it)) || tree.endsWith(`/${it}`));
  const submodules = command === "submodule" && changesIn(scene, cwd, operands)?.filter((each) => each.code === "SM");
  const folders = submodules ? submodules.map((each) => each.path) : operands.flatMap(named);
  return lossOf(scene, preciousAt(scene, folders), flags.length > 0 && !folders.every((it) => isUsedTemp(scene, it)));
};

function isCommitted(scene: Scene, file: string): boolean {
  const root = lstatOf(file) && gitRoot(path.dirname(file));
  return !!root && ask(scene, `committed ${file}`, () => changesAround(scene, root, [file])?.length === 0);
}

const never = (): boolean => false;
function stopIf(isHarmed: (scene: Scene, file: string, effect: Effect) => unknown): LossCheck {
  return (scene, { effects }) => (effects.some((effect) => isHarmed(scene, effect.path, effect)) ? [{ stop: "" }] : []);
}

/** What `loses` can be in a rule. */
const LOSS_CHECKS: Record<string, LossCheck> = {
  files: loseFiles,
  moved: loseMoved,
  edits: inRepository(loseAllEdits),
  "path-edits": inRepository(losePathEdits, namesPaths),
  untracked: inRepository(loseUntracked),
  branches: inRepository(loseBranches, never),
  checkouts: inRepository(loseCheckouts, never),
  // Dropping one stash renumbers the rest, so all are recorded. Undo brings back only those that are gone.
  stashes: inRepository((scene, root) => scene.doomed.add("refs/stash") && { refs: stashesIn(scene, root) }, never),
  // Pruning ends the commits that guard has only recorded.
  recorded: inRepository(({ doomed }, root) => (doomed.size || holdsGoneRefs(root) ? { stop: "" } : {}), never),
  database: stopIf(({ project }, file, { made }) => !isTemp(project, file) && !(made && !lstatOf(file))),
  secret: stopIf((scene, file) => !file || !isCommitted(scene, file)),
  "tracked-copy": stopIf(isCommitted),
  existing: stopIf((_, file) => lstatOf(file)),
  watchdog: (_, { args }) => (args.operands.includes(String(watchdogStatus()?.pid)) ? [{ stop: "" }] : []),
};

/** What a running `guard watch` last wrote about itself. */
function watchdogStatus(): Json | undefined {
  const status = objectIn(textIn(stored("watch.json")));
  return Number(status.updated) > Date.now() - 2 * MINUTE && isAlive(Number(status.pid)) ? status : undefined;
}
const isAlive = (pid: number): boolean => succeeds(() => process.kill(pid, 0));

// ---- The store
// saved/<time>-<id>-<kind>-<bytes>/ holds save.json and the files by number. Each file is a hard link to
// objects/<hash>, so equal content is stored once, and removing one save can never harm another.

type SavedFile = { path: string; mode: number; link?: string; copy?: string };
type About = { id: string; project: string; command: string; kind: "routine" | "delete" | "undo" };
type Save = About & { ts: string; files: SavedFile[]; refs: SavedRef[]; folder: string };

const sizeOf = (files: Precious[]): number => sum(files.map((file) => file.stats?.size ?? Number.POSITIVE_INFINITY));
const fitsStore = (files: Precious[]): boolean => files.length <= LIMIT.saveFiles && sizeOf(files) <= LIMIT.saveBytes;

function hashFile(file: string): string {
  const [hash, descriptor] = [builtin.crypto().createHash("sha256"), fs.openSync(file, "r")];
  const chunk = Buffer.allocUnsafe(MB);
  for (let length = 1; length; hash.update(chunk.subarray(0, length))) length = fs.readSync(descriptor, chunk);
  fs.closeSync(descriptor);
  return hash.digest("hex");
}

function storeCopy({ path: file, stats }: Precious, copy: string): SavedFile {
  if (stats?.isSymbolicLink()) return { path: file, mode: 0, link: fs.readlinkSync(file) };
  fs.copyFileSync(file, copy, fs.constants.COPYFILE_FICLONE);
  fs.chmodSync(copy, 0o600);
  const [object, shared] = [stored(`objects/${hashFile(copy)}`), `${copy}.shared`];
  // Sharing is only an economy: if another call gets in between, this save keeps its own copy.
  const isKnownContent = !succeeds(() => fs.linkSync(copy, object));
  if (isKnownContent && succeeds(() => fs.linkSync(object, shared))) fs.renameSync(shared, copy);
  return { path: file, mode: (stats?.mode ?? 0) & 0o7777 };
}

/** A save exists only once save.json does, which is written last. */
function save(about: About, precious: Precious[], refs: SavedRef[]): void {
  const folder = stored(`saved/${Date.now()}-${about.id}-${about.kind}-${sizeOf(precious)}`);
  try {
    for (const each of [folder, stored("objects")]) fs.mkdirSync(each, { recursive: true, mode: 0o700 });
    const files = precious.map((file, index) => storeCopy(file, `${folder}/${index}`));
    writeWhole(`${folder}/save.json`, JSON.stringify({ ...about, ts: new Date().toISOString(), files, refs }));
  } catch (error) {
    attempt(() => remove(folder));
    throw new Error(`guard could not save the files first: ${causeOf(error)}`);
  }
  if (about.kind !== "undo") attempt(() => evict(path.basename(folder)));
}

/** Drops what has expired; then, while the store is too large, routine overwrites before deletes, oldest first. */
function evict(newest: string): void {
  const names = namesIn(stored("saved")).sort();
  const share = (stats?: fs.Stats): number => (stats ? stats.size / (stats.nlink - 1 || 1) : 0);
  const weigh = (name: string): number => sum(pathsIn(stored(`saved/${name}`)).map((file) => share(lstatOf(file))));
  const mayOverflow = sum(names.map((name) => Number(name.split("-")[3]))) > LIMIT.storeBytes;
  let [excess, evicted] = [mayOverflow ? sum(names.map(weigh)) - LIMIT.storeBytes : 0, false];
  const isExpired = (name: string): boolean => Number(name.split("-")[0]) < Date.now() - LIMIT.storeDays * DAY;
  const order = (name: string): number => (isExpired(name) ? 0 : name.includes("-routine-") ? 1 : 2);
  for (const name of names.sort((a, b) => order(a) - order(b))) {
    if (name === newest || (order(name) > 0 && excess <= 0)) continue;
    [excess, evicted] = [excess - weigh(name), true];
    for (const each of [`${name}/save.json`, name]) remove(stored(`saved/${each}`));
  }
  for (const object of evicted ? pathsIn(stored("objects")) : []) if (lstatOf(object)?.nlink === 1) remove(object);
}

/** Newest first. */
function listSaves(): Save[] {
  const read = (folder: string): Save => ({ ...JSON.parse(fs.readFileSync(`${folder}/save.json`, "utf8")), folder });
  const folders = pathsIn(stored("saved")).sort().reverse();
  return folders.flatMap((folder) => attempt(() => read(folder)) ?? []);
}

const holdsGoneRefs = (root: string): boolean =>
  listSaves().some(({ refs }) => refs.some((ref) => ref.repository === root && isGone(ref)));

function isGone({ repository, name, commit }: SavedRef): boolean {
  if (name === "refs/stash") return !git(repository, ["rev-list", "-g", name, "--"])?.includes(commit);
  return git(repository, ["rev-list", "-n1", commit, "--not", "--glob=refs/*"]) !== "";
}

/** The files of a save that differ from what is there now. */
function changedFiles({ files, folder }: Save): SavedFile[] {
  return files.flatMap((file, index) => {
    const [stats, copy] = [lstatOf(file.path), `${folder}/${index}`];
    const isAlike = stats?.isFile() && (stats.mode & 0o7777) === file.mode && stats.size === statOf(copy)?.size;
    const same = (): unknown => (file.link ? linkOf(file.path) === file.link : hashFile(file.path) === hashFile(copy));
    return (file.link || isAlike) && same() ? [] : { ...file, copy };
  });
}

/** Nothing that stands in the way is removed: a branch that has moved on, or a folder, gets a neighbour instead. */
function undo(saved: Save, id: string): string[] {
  const [files, suffix] = [changedFiles(saved), `restored-${saved.id}`];
  for (const file of files) {
    const obstacle = findUp(path.dirname(file.path), lstatOf) as string;
    if (!statOf(obstacle)?.isDirectory()) file.path = `${obstacle}.${suffix}${file.path.slice(obstacle.length)}`;
    else if (lstatOf(file.path)?.isDirectory()) file.path += `.${suffix}`;
  }
  const replaced = files.map((file) => ({ path: file.path, stats: lstatOf(file.path) })).filter((file) => file.stats);
  if (replaced[0]) save({ id, project: saved.project, command: `guard undo ${saved.id}`, kind: "undo" }, replaced, []);
  for (const { path: file, mode, link, copy = "" } of files) {
    const draft = `${path.dirname(file)}/.guard-${id}.tmp`;
    fs.mkdirSync(path.dirname(file), { recursive: true });
    (link ? fs.symlinkSync : fs.copyFileSync)(link ?? copy, draft);
    if (!link) fs.chmodSync(draft, mode);
    fs.renameSync(draft, file);
  }
  const refs = saved.refs.filter(isGone).reverse();
  const restored = [...files.map((file) => file.path), ...refs.map((ref) => restoreRef(ref, suffix))];
  fs.writeFileSync(`${saved.folder}/undone`, "");
  const kept = replaced[0] ? [`What stood there is saved: guard undo ${id}`] : [];
  return [...restored.map((name) => `restored ${name}`), ...kept];
}

function restoreRef({ repository, name, commit }: SavedRef, suffix: string): string {
  const ref = name === "HEAD" ? "refs/heads/detached" : name;
  const creating = (each: string): string[] =>
    ref === "refs/stash" ? ["stash", "store", "-m", suffix, commit] : ["update-ref", each, commit, ""];
  const done = [ref, `${ref}-${suffix}`].find((each) => git(repository, creating(each)) !== undefined);
  demand(done, `git could not restore ${name} at ${commit} in ${repository}`);
  return `${done.replace("refs/heads/", "branch ").replace("refs/", "")} at ${commit.slice(0, 12)}`;
}

// ==== 6. Activity log ================================================================================================

const ACTIVITY = stored("activity.jsonl");
const EVENTS = stored("events.jsonl"); // results, prompts and turn ends, for the watchdog only

/** One line of the log: a tool call, or a finding of the watchdog. docs/log.md describes each field. */
const ENTRY_TEXTS = ["ts", "id", "agent", "session", "project", "cwd", "tool", "command", "action"] as const;
type Entry = Record<(typeof ENTRY_TEXTS)[number], string> & Details & Texts<"hash" | "call" | "reason" | "permit">;
type Details = { severity: Severity | null; rule: string | null; files?: string[] };

const newId = (): string => Math.random().toString(36).slice(2, 10).padEnd(8, "0");
const stamp = (id = newId()): Pick<Entry, "ts" | "id"> => ({ ts: new Date().toISOString(), id });

/** Masks credentials, and cuts the text to a loggable length. The cut comes last, so that it splits no secret. */
function mask(text: string): string {
  const secrets = (): RegExp => regex([...KNOWN.masks.credentials, ...KNOWN.masks.assignments].join("|"), "gi");
  const hide = (_: string, ...groups: string[]): string => `${groups.slice(0, -2).find(Boolean) ?? ""}***`;
  const start = text.slice(0, 2 * LIMIT.loggedChars);
  const masked = regex(KNOWN.words.secretHint).test(start) ? start.replace(secrets(), hide) : start; // spares compiling
  const isCut = text.length > 2 * LIMIT.loggedChars || masked.length > LIMIT.loggedChars;
  return isCut ? `${masked.slice(0, LIMIT.loggedChars)}... [cut; ${text.length} characters in all]` : masked;
}

/** Text that looks like a write to a secret path is cut down to that path. */
function withoutSecretWrites(text: string): string {
  const file = text.match(regex(KNOWN.words.writtenPath, "g"))?.find((name) => inClass("secret", withHome(name)));
  return file ? `${text.split(/\s/, 1)[0]} ... ${file} [content left out]` : text;
}

/** The first characters of a credential, and of a piece of personal data, in a text. */
function findLeaks(text: string): Json {
  const first = (all: string[]): unknown => text.match(regex(all.join("|")))?.[0].replace(/(?<=^.{4}).*/s, "***");
  return { credentials: first(KNOWN.masks.credentials), personal: first(KNOWN.masks.personal) };
}

/** Control and direction characters as visible escapes, so that text stays text in a terminal. */
function visible(text: string): string {
  const escaped = (char: string): string => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replaceAll("\n", "\\n").replace(regex("[\\p{Cc}\\p{Bidi_Control}\\u2028\\u2029]", "gu"), escaped);
}

function readAt(descriptor: number, position: number, length: number): Buffer {
  const bytes = Buffer.allocUnsafe(length);
  return bytes.subarray(0, fs.readSync(descriptor, bytes, 0, length, position));
}

/** One write in append mode, so parallel hooks cannot interleave. A line torn by a full disk is ended first. */
function appendLine(file: string, record: object): void {
  if (!fs.existsSync(file)) fs.mkdirSync(path.dirname(file), { recursive: true, mode: 0o700 });
  const descriptor = fs.openSync(file, "a+", 0o600);
  try {
    const { size } = fs.fstatSync(descriptor);
    const isOpen = size > 0 && readAt(descriptor, size - 1, 1)[0] !== 10;
    // Another hook's line may be half visible; an empty write waits for it.
    const isTorn = isOpen && fs.writeSync(descriptor, "") === 0 && fs.fstatSync(descriptor).size === size;
    fs.writeFileSync(descriptor, `${isTorn ? "\n" : ""}${JSON.stringify(record)}\n`);
  } finally {
    fs.closeSync(descriptor);
  }
}

function parseEntry(line: string): Entry | undefined {
  const entry = objectIn(line);
  for (const key of ENTRY_TEXTS) entry[key] = asText(entry[key]);
  return entry.ts && entry.action ? (entry as Entry) : undefined;
}

/** The log in blocks of whole lines, newest block first, on into the files that logrotate has set aside. */
function* blocksBackwards(): Generator<string> {
  const files = pathsIn(GUARD_HOME).filter((file) => /\/activity\.jsonl([.-][\d-]+)?$/.test(file));
  const age = (file: string): number => (file === ACTIVITY ? Number.MAX_VALUE : (statOf(file)?.mtimeMs ?? 0));
  for (const file of files.sort((a, b) => age(b) - age(a))) {
    const descriptor = fs.openSync(file, "r");
    try {
      for (let end = fs.fstatSync(descriptor).size; end > 0; ) {
        const bytes = readAt(descriptor, Math.max(0, end - MB / 8), Math.min(end, MB / 8));
        const whole = bytes.subarray(bytes.length < end ? bytes.subarray(0, -1).indexOf(10) + 1 : 0);
        yield whole.toString();
        end -= whole.length || end;
      }
    } finally {
      fs.closeSync(descriptor);
    }
  }
}

type Filter = Texts<"project" | "agent" | "session" | "action" | "text" | "since" | "until">;

function passes(entry: Entry, { project, agent, session = "", action, text, since = "", until }: Filter): boolean {
  if (project && !contains(project, entry.project) && path.basename(entry.project) !== project) return false;
  if ((agent && entry.agent !== agent) || (action && !action.split(",").includes(entry.action))) return false;
  if (!entry.session.startsWith(session) || entry.ts < since || (until && entry.ts > until)) return false;
  const searched = [entry.command, entry.rule, entry.id, entry.tool, entry.project, entry.reason, entry.files];
  return !text || searched.join("\n").toLowerCase().includes(text.toLowerCase());
}

/** Matching entries, newest first; undefined for a damaged line. Only lines that hold the sought text are parsed. */
function* searchLog(filter: Filter): Generator<Entry | undefined> {
  const sought = filter.text || filter.session || filter.project || filter.agent;
  const needles = sought ? [JSON.stringify(sought).slice(1, -1)] : (filter.action?.split(",") ?? [""]);
  const hint = new RegExp(`(?:${needles.map(escapeRegex).join("|")})(?!\\w*":)`, "i"); // but not in a key
  for (const block of blocksBackwards()) {
    for (const line of hint.test(block) ? block.split("\n").reverse() : []) {
      const entry = line && hint.test(line) ? parseEntry(line) : null;
      if (entry === undefined || (entry && passes(entry, filter))) yield entry;
    }
    if (Date.parse(/^\{"ts":"([^"]+)/.exec(block)?.[1] ?? "") < Date.parse(filter.since ?? "") - DAY) return;
  }
}

/** The newest `limit` entries that pass a filter. */
function latestEntries(filter: Filter, limit: number): { entries: Entry[]; damaged: number; more: boolean } {
  const found = { entries: [] as Entry[], damaged: 0, more: false };
  for (const entry of searchLog(filter)) {
    if (found.entries.length >= limit) return { ...found, more: true };
    if (entry) found.entries.push(entry);
    else found.damaged++;
  }
  return found;
}

/** Follows a file across rotation and truncation. A line is handed over only once it is whole. */
class Tail {
  private descriptor?: number;
  private position = 0;
  private last: Buffer = Buffer.alloc(0); // the bytes before `position`, to notice a rewrite
  private readonly file: string;

  /** Starts up to `history` bytes before the present end. */
  constructor(file: string, history = 0) {
    [this.file, this.descriptor] = [file, statOf(file)?.isFile() ? fs.openSync(file, "r") : undefined];
    if (this.descriptor === undefined) return;
    const start = Math.max(0, fs.fstatSync(this.descriptor).size - history);
    this.position = Math.max(0, start - MB);
    this.advance(readAt(this.descriptor, this.position, start - this.position));
  }

  *lines(): Generator<string> {
    if (this.descriptor !== undefined) yield* this.drain(this.descriptor);
    const now = statOf(this.file);
    if (!now?.isFile() || (this.descriptor !== undefined && now.ino === fs.fstatSync(this.descriptor).ino)) return;
    this.close();
    this.descriptor = fs.openSync(this.file, "r");
    yield* this.drain(this.descriptor);
  }

  /** Moves past the whole lines among `bytes`, or past a line that is too long, and returns them. */
  private advance(bytes: Buffer): string {
    const length = bytes.lastIndexOf(10) + 1 || (bytes.length >= LIMIT.messageBytes ? bytes.length : 0);
    if (length) this.last = Buffer.from(bytes.subarray(Math.max(0, length - 256), length));
    this.position += length;
    return bytes.toString("utf8", 0, length);
  }

  private *drain(descriptor: number): Generator<string> {
    const isRewritten = !readAt(descriptor, this.position - this.last.length, this.last.length).equals(this.last);
    if (isRewritten) [this.position, this.last] = [0, Buffer.alloc(0)];
    for (let size = MB / 16; this.position < fs.fstatSync(descriptor).size; ) {
      const bytes = readAt(descriptor, this.position, size);
      const text = this.advance(bytes);
      if (!text && bytes.length < size) return;
      size = text ? MB / 16 : size * 2;
      yield* text.match(/[^\uFEFF\r\n][^\r\n]*/g) ?? [];
    }
  }

  close(): void {
    if (this.descriptor !== undefined) fs.closeSync(this.descriptor);
    [this.descriptor, this.position, this.last] = [undefined, 0, Buffer.alloc(0)];
  }
}

// ==== 7. Hook mode ===================================================================================================

/** How agents differ: `agents` in rules.json. Several plausible replies let a call run; see docs/agents.md. */
interface Agent {
  title: string;
  folder: string; // under the home folder, unless the environment's `variable` moves it
  variable?: string;
  hooks: { file: string; list: string; events: string[]; entry: unknown; entries?: Json; header?: Json }[];
  ask?: Json; // absent where asking would hang or be ignored
  stop?: Json; // ends the run
  warns?: boolean; // shows `systemMessage` to the human
  switches?: { files: string[]; off: string }; // settings that switch hooks off
  leftToUser?: string;
}

const AGENTS: Record<string, Agent> = bareObject(KNOWN.agents as Record<string, Agent>);
const agentFolder = ({ variable = "", folder }: Agent): string => process.env[variable] || path.join(HOME, folder);
const isOurs = (entry: unknown): boolean => /\/\.guard\/bin\/(hook|openclaw)\b/.test(JSON.stringify(entry ?? ""));

/** A JSON template with each `$NAME` in its texts replaced. */
const fill = <T>(template: T, values: Record<string, string>): T =>
  JSON.parse(JSON.stringify(template).replace(/\$([A-Z]+)/g, (_, name) => JSON.stringify(values[name]).slice(1, -1)));

type Call = { agent: string; session: string; subagent: string; cwd: string; tool: string; input: Json };

const ACTIONS = ["allowed", "logged", "warned", "saved", "asked", "blocked"] as const;
const ACTION_OF = { off: "allowed", info: "logged", warning: "warned", ask: "asked", critical: "blocked" } as const;
/** `detail` says what would be lost. */
type Outcome = { action: (typeof ACTIONS)[number]; rule?: Rule; detail?: string };
/** `subject` is the command or path as it may be logged; `files` and `refs` are to be saved. */
type Verdict = Outcome & { subject: string; files: Precious[]; refs: SavedRef[]; used: string[] };

const strictness = ({ action, rule }: Outcome): number => ACTIONS.indexOf(action) * 2 + Number(!!rule && !rule.routine);
const stopsCall = ({ action }: Outcome): boolean => like("asked|blocked", action);
const firstOf = (json: Json, keys: string): unknown => json[wordsOf(keys).find((key) => json[key] != null) ?? ""];
const textOf = (json: Json, keys: string): string => asText(firstOf(json, keys));

function readCall(agent: string, payload: Json): Call {
  const given = firstOf(payload, KNOWN.keys.input);
  const input = asObject(typeof given === "string" ? (attempt(() => JSON.parse(given)) ?? { command: given }) : given);
  const base = asText(payload.cwd) || (attempt(() => process.cwd()) ?? "/missing");
  const cwd = realPath(path.resolve(base, textOf(input, KNOWN.keys.folder)));
  const session = textOf(payload, KNOWN.keys.session).slice(0, 200);
  return { agent, session, subagent: asText(payload.agent_id), cwd, tool: textOf(payload, KNOWN.keys.tool), input };
}

const keyIn = (table: Json, name: string): string => Object.keys(table).find((it) => like(`${table[it]}`, name)) ?? "";

/** The command that a call amounts to. A list under `command` is one command's words; under `commands`, several. */
function commandOf({ tool, input }: Pick<Call, "tool" | "input">): string {
  const kind = keyIn(KNOWN.tools, tool);
  const flags = Object.keys(asObject(input.parameters)).map((key) => `--${key}`);
  const operation = asText(input.operation_name).replaceAll("_", "-");
  const aws = kind === "aws" && ["aws", input.service_name, operation, ...flags];
  const words = aws || (kind === "query" ? ["psql", "-c", textOf(input, "sql query statement")] : input.command);
  if (Array.isArray(words)) return words.map((word) => quote(String(word))).join(" ");
  return textOf(input, "command cmd commands") || asList(input.commands).join("\n");
}

/** The steps of any tool call, and its subject. A file tool becomes its effect, so that the same rules judge it. */
function traceCall({ tool, input, cwd }: Pick<Call, "tool" | "input" | "cwd">): [Trace, string] {
  const [kind, command] = [keyIn(KNOWN.tools, tool), commandOf({ tool, input })];
  demand(kind !== "shell" || command || input.command === "" || input.code, `the ${tool} call has no command`);
  if (!kind || like("shell|aws|query", kind)) return [traceCommand(cwd, command), command];
  const named = [input, ...asObjects(input.operations)].map((each) => textOf(each, KNOWN.keys.file));
  const files = (kind === "patch" ? patched(textOf(input, KNOWN.keys.patch)) : named).filter(Boolean).map(withHome);
  demand(files.length || !like("overwrite|edit", kind), `the ${tool} call names no file`);
  const act = (shell: Shell, file: string): string | undefined => {
    if (kind === "read") return isSecret(shell, file) ? contentOf(shell, file) : "";
    const pieces = kind === "edit" && /\.(json|toml)$/.test(file) ? textIn(locate(shell, file)) : "";
    const edited = pieces.split(textOf(input, KNOWN.keys.oldText) || "\0").join(textOf(input, KNOWN.keys.newText));
    const written = `${edited}\n${JSON.stringify({ ...input, old_string: "", old_str: "" })}`;
    return affect(shell, addStep(shell), kind === "patch" ? "edit" : kind, file, written);
  };
  return [traceCommand(cwd, "", (shell) => outputs(files, (file) => act(shell, file))), files.join(" ")];
}

/** A command that writes to a secret path is logged by its programs and those paths, without what it writes. */
function loggable({ steps, command }: Trace, subject: string): string {
  const isSecretWrite = (it: Effect): boolean => /overwrite|append|edit/.test(it.kind) && inClass("secret", it.named);
  if (!command || !steps.some((step) => step.effects.some(isSecretWrite))) return withoutSecretWrites(subject);
  const written = (step: Step): string => outputs(step.effects.filter(isSecretWrite), ({ named }) => ` > ${named}`);
  return `${shown(steps.flatMap((step) => (step.program + written(step)).trim() || []).join("; "))} [content left out]`;
}

const sessionFile = (...names: string[]): string => stored(`sessions/${names.join("-").replace(/[^\w-]/g, "_")}`);

/** The one decision behind the hook and `check`. It reads the disk, and changes nothing. */
function decide(rules: Rules, call: Call, answers = new Map<string, unknown>()): Verdict {
  const [trace, subject] = traceCall(call);
  const project = remember(answers, `project ${call.cwd}`, () => projectOf(call.cwd)) as string;
  const [matches, used] = [matchRules(rules, trace), tempPathsUsed(project, trace)];
  if (!matches.length) return { action: "allowed", subject: loggable(trace, subject), files: [], refs: [], used };
  const session = call.session ? textIn(sessionFile(call.agent, call.session)) : "";
  const [began, ...earlier] = session.match(/.+/g) ?? [];
  const since = Number(began ?? Date.now());
  const scene: Scene = { project, since, used: used.concat(earlier), answers, doomed: new Set() };
  const losses: Loss[] = [];
  const outcomes = merged(matches).flatMap((match) => weigh(scene, match, losses) ?? []);
  const [outcome = { action: "allowed" }] = outcomes.sort((a, b) => strictness(b) - strictness(a));
  const unique = (files: Precious[]): Precious[] => [...new Map(files.map((file) => [file.path, file])).values()];
  const needed = unique(losses.flatMap((loss) => loss.files ?? []));
  const small = losses.flatMap((loss) => loss.extras ?? []).filter((it) => hasContent(it) && sizeOf([it]) < 4 * MB);
  const files = [unique(needed.concat(small.slice(0, 1000)))].find(fitsStore) ?? needed;
  const refs = losses.flatMap((loss) => loss.refs ?? []);
  const verdict = { ...outcome, subject: loggable(trace, subject), files, refs, used };
  if (fitsStore(files) || verdict.action === "blocked") return verdict;
  const detail = `${describe(project, files)} That is more than guard can save first.`;
  return { ...verdict, action: "blocked", detail };
}

/** Many steps under one file rule are checked together, so that 5,000 deletes cost one look at git. */
function merged(matches: Match[]): Match[] {
  const byKey = new Map<string, Match>();
  for (const [at, match] of matches.entries()) {
    const key = like("files|moved", match.rule.loses) ? match.rule.name + JSON.stringify(match.step?.origin) : `${at}`;
    const first = remember(byKey, key, () => ({ ...match, effects: [] }));
    for (const effect of match.effects) first.effects.push(effect);
  }
  return [...byKey.values()];
}

/** What one match amounts to, or undefined if nothing would be lost by it. Adds its losses to `all`. */
function weigh(scene: Scene, match: Match, all: Loss[]): Outcome | undefined {
  const { rule, step: { origin = {}, args = [] } = {}, effects } = match;
  const lenient = !!origin.program || isSettled(scene, origin); // then only certain harm counts
  const [action, isStrict] = [ACTION_OF[rule.severity], rank(rule.severity) >= rank("ask")];
  const unreadable = `The shell text cannot be read (${origin.garbled}), and this rule could apply to it.`;
  if (origin.garbled) return isStrict && !lenient ? { action: "blocked", rule, detail: unreadable } : undefined;
  const isUncertain = lenient && (origin.doubtful || !isKnown(args.join("")) || like("limit|run-download", rule.does));
  const concerns = effects.flatMap(({ kind, text, named }) => (kind === "limit" ? text : named[1] ? shown(named) : []));
  const detail = concerns[0] && `It concerns: ${clip([...new Set(concerns)].slice(0, 5).join(", "), 500)}.`;
  if (!rule.loses) return isUncertain ? undefined : { action, rule, detail };
  const losses = LOSS_CHECKS[rule.loses](scene, match, lenient);
  all.push(...losses);
  const blocks = !(lenient && origin.doubtful) && losses.some((loss) => loss.blocks);
  const stop = isUncertain ? undefined : losses.find((loss) => loss.stop !== undefined)?.stop;
  const files = losses.flatMap((loss) => loss.files ?? []).filter(hasContent);
  const stops = blocks || stop !== undefined || (rule.routine && isStrict && files.length > 0);
  if (stops && isStrict) return { action, rule, detail: stop || (files[0] ? describe(scene.project, files) : detail) };
  const saves = losses.some((loss) => loss.files?.length || loss.refs?.length || loss.extras?.some(hasContent));
  return saves ? { action: "saved", rule } : stops ? { action, rule, detail } : undefined;
}

function describe(project: string, files: Precious[]): string {
  const names = files.slice(0, 5).map((file) => JSON.stringify(file.path.replace(`${project}/`, "")));
  const count = files.length > LIMIT.saveFiles ? `more than ${LIMIT.saveFiles}` : files.length;
  const listed = `${names.join(", ")}${files[5] ? ", ..." : ""}`;
  const text = `It would destroy ${count} file${count === 1 ? "" : "s"} that git cannot restore: ${listed}.`;
  const holdsHistory = files.some((file) => file.path.includes("/.git/"));
  return holdsHistory ? `${text} Some of them hold git history that may exist nowhere else.` : text;
}

function refusal(name: string, description: string, subject: string): Verdict {
  const rule: Rule = { name, description, severity: "critical", layer: "guard" };
  return { action: "blocked", rule, subject, files: [], refs: [], used: [] };
}

/** Whatever goes wrong in guard blocks the call, with the true reason. */
function failure(error: unknown, subject = ""): Verdict {
  const name = error instanceof LimitError ? "guard-limit" : "guard-error";
  return refusal(name, `guard could not check this call: ${causeOf(error)}`, subject);
}

function explain({ rule, detail }: Verdict): string {
  const instead = `Instead: ${rule?.instead ?? "ask the user how to go on."}`;
  return [`[${rule?.name}] ${rule?.description ?? ""}`.trim(), detail, instead].filter(Boolean).join("\n");
}

const savedNames = ({ files, refs }: Pick<Verdict, "files" | "refs">): string[] =>
  [files.slice(0, 20).map((file) => file.path), refs.slice(0, 20).map((ref) => ref.name)].flat();

/** Notes when the session began, and the temp paths that it has used. Now and then, old sessions go. */
function recordSession(file: string, used: string[]): void {
  if (!fs.existsSync(file)) {
    const others = Math.random() < 0.02 ? pathsIn(stored("sessions")) : [];
    for (const other of others) if (!isYounger(other, 30 * DAY)) remove(other);
    writeWhole(file, `${Math.floor(Date.now() - process.uptime() * 1000)}\n`);
  }
  const known = new Set(used.length ? textIn(file).split("\n") : []);
  const fresh = used.filter((each) => !known.has(each) && !/[\n\uFDD0]/.test(each)).slice(0, 100);
  if (fresh.length) fs.appendFileSync(file, `${fresh.join("\n")}\n`);
}

const isYounger = (file: string, age: number): boolean => (statOf(file)?.mtimeMs ?? 0) > Date.now() - age;

/** `guard allow` leaves a file named by this. Whoever manages to delete it has used it. */
const permitOf = ({ cwd, tool, input }: Call): string =>
  sha256(JSON.stringify([cwd, tool, (!input.path && input.command) || input]));
const usePermit = (file: string): boolean => isYounger(file, LIMIT.allowMs) && succeeds(() => fs.unlinkSync(file));

/** Decides, and does what must precede the call: uses a permit, and saves. */
function enforce(rules: Rules, call: Call, id: string, canAsk: boolean): Verdict {
  const [verdict, session] = [decide(rules, call), call.session && sessionFile(call.agent, call.session)];
  const aborted = session && textIn(`${session}.abort`);
  if (aborted) return refusal("watchdog", `The watchdog ended this run: ${aborted}`, verdict.subject);
  if (verdict.action === "asked" && !canAsk) verdict.action = "blocked";
  if (stopsCall(verdict) && usePermit(stored(`allowed/${permitOf(call)}`))) {
    if (!fitsStore(verdict.files)) verdict.files = [];
    [verdict.action, verdict.detail] = [savedNames(verdict).length ? "saved" : "allowed", "The user allowed it once."];
  }
  if (verdict.action === "blocked") return verdict;
  const { files, refs, subject, rule } = verdict;
  const kind = rule?.routine ? "routine" : "delete";
  if (files[0] || refs[0]) save({ id, project: projectOf(call.cwd), command: mask(subject), kind }, files, refs);
  if (session) attempt(() => recordSession(session, verdict.used));
  return verdict;
}

/** Tells calls apart, for finding loops. Loading node:crypto would double the time that guard adds to a call. */
const fingerprint = (text: string): bigint => BigInt(`0x${Buffer.from(text).toString("hex")}`) % 0xfffffffbn;

function entryOf(call: Call, verdict: Verdict, id: string): Entry {
  const [{ agent, session, cwd, tool, input }, { action, rule, detail = "", subject }] = [call, verdict];
  const place = { ...stamp(id), agent, session, project: projectOf(cwd), cwd, tool: clip(tool, 200) };
  const severity = action === "saved" ? "warning" : (rule?.severity ?? null);
  const entry: Entry = { ...place, command: mask(subject), severity, rule: rule?.name ?? null, action };
  entry.hash = attempt(() => fingerprint(JSON.stringify(input) + call.subagent).toString(16));
  if (rule) entry.reason = mask(`${action === "saved" ? "" : (rule.description ?? "")} ${detail}`.trim()) || undefined;
  if (savedNames(verdict).length) entry.files = savedNames(verdict);
  if (stopsCall(verdict) && rule?.layer !== "guard") entry.permit = permitOf(call);
  return entry;
}

const eventOf = (payload: Json): string => textOf(payload, "hook_event_name hookName");

/** Copilot names no event, but only its later events lack a tool or have a result. */
function isToolCall(payload: Json): boolean {
  const [event, tool] = [eventOf(payload).toLowerCase(), firstOf(payload, KNOWN.keys.tool)];
  if (event) return like("pretooluse|beforetool", event) || (!!tool && !keyIn(KNOWN.events, event));
  return !payload.sessionId || (!!tool && !payload.toolResult && !payload.error);
}

function parsePayload(text: string | Error, source: string): Json {
  if (typeof text !== "string") throw text;
  const payload = parseJson(text, source);
  demand(isObject(payload), "the hook's input is not a JSON object");
  const input = payload.tool_input ?? payload.toolArgs;
  if (!isToolCall(payload)) return payload;
  demand(textOf(payload, KNOWN.keys.tool), "tool_name is missing or is not text");
  demand(isObject(input) || typeof input === "string", "tool_input is missing or is not an object");
  return payload;
}

type Reply = { code: number; stdout?: Json; stderr?: string };

/** The one form of block that every agent obeys. */
function block(reason: string): Reply {
  const stdout = { decision: "block", reason, permissionDecision: "deny", permissionDecisionReason: reason };
  return { code: 2, stderr: reason, stdout };
}

/**
 * A large user file is slow to check on each call. Its index holds the words that its own patterns need, and its other
 * rules. While the file is unchanged and the command lacks those words, the index stands in for it.
 */
function rulesForCall(call: Call): Rules {
  const { size = 0, ctimeMs, ino } = statOf(USER_RULES) ?? {};
  if (size < 10_000) return loadRules(call.cwd);
  const [file, now] = [stored("bin/rules.index"), `${size} ${ctimeMs} ${ino}`];
  const [then, words, others] = textIn(file).split("\n");
  const few = then === now && !holdsWords(commandOf(call), words) && loadRules(call.cwd, others);
  const rules = few && !few.problems.length ? few : loadRules(call.cwd);
  if (then === now || rules.problems.length) return rules;
  const own = rules.rules.slice(KNOWN.rules.length).filter((rule) => rule.pattern && rule.layer === "user");
  const names = new Set<unknown>(own.map((rule) => rule.name));
  const rest = asObjects(objectIn(textIn(USER_RULES)).rules).filter((rule) => !names.has(rule.name));
  attempt(() => writeWhole(file, [now, requiredWords(own).join("|"), JSON.stringify({ rules: rest })].join("\n")));
  return rules;
}

function answerCall(name: string, text: string | Error): Reply {
  const [id, agent]: [string, Partial<Agent>] = [newId(), AGENTS[name] ?? {}];
  let [payload, call, verdict, problems]: [Json, Call?, Verdict?, string[]?] = [{}];
  try {
    payload = parsePayload(text, "the hook's input");
    if (!isToolCall(payload)) return answerEvent(name, payload, eventOf(payload));
    call = readCall(name, payload);
    const rules = rulesForCall(call);
    problems = rules.problems;
    // Cursor runs Claude Code's hooks but ignores an ask, and what Claude Code's bypass mode does with one is unknown.
    const canAsk = !!agent.ask && !payload.cursor_version && payload.permission_mode !== "bypassPermissions";
    verdict = within(LIMIT.deadlineMs, "checking it", () => enforce(rules, call as Call, id, canAsk));
  } catch (error) {
    // Unchecked text may hold what it writes to a secret path, so only its first word is logged.
    verdict = failure(error, /\S{0,200}/.exec(textOf(call?.input ?? {}, "file_path path command"))?.[0]);
  }
  const entry = entryOf(call ?? readCall(name, {}), verdict, id);
  entry.call = asText(payload.tool_use_id).slice(0, 100) || undefined;
  const notices = problems?.slice(0, 3).map((problem) => `guard: ${clip(problem, 400)}`) ?? [];
  const unwritten = (error: unknown): number => notices.push(`guard: the log cannot be written: ${causeOf(error)}`);
  if (!payload.guard_probe) orElse(() => appendLine(ACTIVITY, entry), unwritten);
  return reply(agent, verdict, payload.guard_probe ? { ...entry, permit: "" } : entry, notices);
}

function reply(agent: Partial<Agent>, verdict: Verdict, { id, permit, files }: Entry, notices: string[]): Reply {
  const { action, rule: { name, layer, description = "", routine } = {} } = verdict;
  const once = permit ? `The user can let this call through once with \`guard allow ${id}\`. ` : "";
  const file = like("project|untrusted", layer) ? "the project's .guard/rules.json" : "~/.guard/rules.json";
  const footer = [`${once}The user edits the rules in ${file}.`, ...notices].join("\n");
  const REASON = `GUARD BLOCKED: ${explain(verdict)}\n${footer}`;
  if (name === "watchdog" && layer === "guard" && agent.stop) return { code: 0, stdout: fill(agent.stop, { REASON }) };
  if (action === "blocked") return block(REASON);
  if (action === "warned") notices.unshift(`guard: [${name}] ${description}`);
  const saved = clip(files?.join(", ") ?? "", 200);
  if (action === "saved" && !routine) notices.unshift(`guard saved ${saved}. To restore: guard undo ${id}`);
  const message = notices.length && agent.warns ? { systemMessage: notices.join("\n") } : undefined;
  if (action !== "asked") return { code: 0, stdout: message, stderr: message ? undefined : notices.join("\n") };
  return { code: 0, stdout: { ...fill(agent.ask, { REASON: `guard: ${explain(verdict)}` }), ...message } };
}

/** Records an event for the watchdog. Only a change of settings that would unhook guard is ever refused. */
function answerEvent(agent: string, payload: Json, event: string): Reply {
  const settings = event === "ConfigChange" ? textIn(asText(payload.file_path)) : "";
  const isUnhooked = payload.source === "user_settings" && !isOurs(dig(objectIn(settings), "hooks.PreToolUse"));
  if (event === "ConfigChange" && (isUnhooked || regex(AGENTS.claude.switches?.off ?? "").test(settings))) {
    return block("GUARD BLOCKED: this change would switch guard off. It takes effect in the next session.");
  }
  attempt(() => recordEvent(readCall(agent, payload), payload, event));
  return { code: 0 };
}

function recordEvent({ agent, session, subagent, tool }: Call, payload: Json, event: string): void {
  const kind = keyIn(KNOWN.events, event.toLowerCase());
  if (!kind || !session || (like("prompt|end", kind) && subagent)) return;
  if (kind === "prompt") remove(`${sessionFile(agent, session)}.abort`);
  if ((statOf(EVENTS)?.size ?? 0) > 8 * MB) fs.renameSync(EVENTS, `${EVENTS}.1`);
  const { tool_use_id: call, transcript_path: transcript, usage } = payload;
  const said = textOf(payload, "last_assistant_message prompt_response");
  const more = { window: dig(payload, "context_window.context_window_size"), leaks: said && findLeaks(said) };
  appendLine(EVENTS, { ts: new Date().toISOString(), agent, session, kind, tool, call, transcript, usage, ...more });
}

/**
 * Reads stdin to its end. `process.stdin` would cost 5 ms, and a blocking read could outlast the agent's patience.
 * The wait is counted in ticks, so that time in which a busy machine does not run guard is not held against stdin.
 */
function readPayload(done: (text: string | Error, isStuck?: boolean) => void): void {
  let [chunks, size, ticks] = [[] as Buffer[], 0, 0];
  const stuck = (): void => done(new LimitError(`stdin was still open after ${LIMIT.stdinMs} ms`), true);
  setInterval(() => ++ticks === 15 && stuck(), LIMIT.stdinMs / 15);
  const next = (chunk = Buffer.allocUnsafe(MB / 16)): unknown =>
    fs.read(0, chunk, 0, chunk.length, null, (error, length) => {
      if (error?.code === "EAGAIN") return setTimeout(next, 2);
      size += length;
      if (size <= LIMIT.payloadBytes) chunks.push(chunk.subarray(0, length));
      if (length) return next();
      const huge = size > LIMIT.payloadBytes && new LimitError(`input larger than ${LIMIT.payloadBytes / MB} MB`);
      return done(error || huge || String(Buffer.concat(chunks)).replace(/^\uFEFF/, ""));
    });
  next();
}

/** `guard hook [agent] [event]`. `event` is given only for the watchdog's events, which must never fail closed. */
function hook(agent = "claude", event?: string, isLaunched = false): void {
  // A thread that waits on stdin keeps Node from exiting. Touching `process.stdin` makes reads return at once; under
  // the launcher, which turns a kill into a block, its cost can be spared.
  if (!isLaunched) void process.stdin;
  readPayload((text, isStuck) => {
    const answer = event ? answerEvent(agent, objectIn(String(text)), event) : answerCall(agent, text);
    if (answer.stdout) attempt(() => fs.writeSync(1, `${JSON.stringify(answer.stdout)}\n`));
    if (answer.stderr) attempt(() => fs.writeSync(2, `${answer.stderr}\n`));
    if (isStuck && isLaunched) process.kill(process.pid, "SIGKILL");
    process.exit(answer.code);
  });
}

// ==== 8. WebSocket client ============================================================================================

const OPCODE = { continuation: 0, text: 1, binary: 2, close: 8, ping: 9, pong: 10 };
type Frame = { opcode: number; payload: Buffer };

/** An end of the connection that the peer is told about, by `closeCode`. */
const closing = (closeCode: number, message: string): Error => Object.assign(new Error(message), { closeCode });

function refuseIf(isBroken: unknown, rule: string, closeCode = 1002): void {
  if (isBroken) throw closing(closeCode, rule);
}

function strictText(bytes: Buffer): string {
  refuseIf(!builtin.buffer().isUtf8(bytes), "the peer sent text that is not UTF-8", 1007);
  return bytes.toString();
}

/** Turns a server's bytes, however they are split, into whole messages and control frames. */
class FrameReader {
  private chunks: Buffer[] = [];
  private missing = 2; // bytes, before it is worth looking again
  private message?: { opcode: number; parts: Buffer[]; size: number };

  *read(chunk: Buffer): Generator<Frame> {
    this.chunks.push(chunk);
    for (this.missing -= chunk.length; this.missing <= 0; ) {
      const bytes = this.chunks.length > 1 ? Buffer.concat(this.chunks) : this.chunks[0];
      const [start, end] = this.header(bytes);
      this.chunks = [bytes.length < end ? bytes : bytes.subarray(end)];
      this.missing = (bytes.length < end ? end : 2) - this.chunks[0].length;
      if (bytes.length >= end) yield* this.frame(bytes[0], bytes.subarray(start, end));
    }
  }

  /** Where the payload starts and ends. Until the header is whole, both are its end. */
  private header(bytes: Buffer): [number, number] {
    const [opcode, short, isControl] = [bytes[0] & 15, bytes[1] & 127, bytes[0] & 8];
    refuseIf(bytes[0] & 0x70 || !Object.values(OPCODE).includes(opcode), "the peer used a reserved bit or opcode");
    refuseIf(bytes[1] & 0x80, "the peer masked a frame");
    refuseIf(isControl && (short > 125 || !(bytes[0] & 0x80)), "a control frame is too long or fragmented");
    refuseIf(!isControl && (opcode === OPCODE.continuation) !== !!this.message, "a continuation is stray or missing");
    const start = short === 127 ? 10 : short === 126 ? 4 : 2;
    if (bytes.length < start) return [start, start];
    const length = short === 127 ? Number(bytes.readBigUInt64BE(2)) : short === 126 ? bytes.readUInt16BE(2) : short;
    const size = length + (this.message?.size ?? 0);
    refuseIf(size > LIMIT.messageBytes, `a message is larger than ${LIMIT.messageBytes / MB} MB`, 1009);
    return [start, start + length];
  }

  private frame(first: number, payload: Buffer): Frame[] {
    if (first & 8) return [{ opcode: first & 15, payload }];
    const message = this.message ?? { opcode: first & 15, parts: [], size: 0 };
    message.parts.push(payload);
    message.size += Math.max(payload.length, 64); // so that endless empty fragments reach the cap too
    this.message = first & 0x80 ? undefined : message;
    return this.message ? [] : [{ opcode: message.opcode, payload: Buffer.concat(message.parts) }];
  }
}

function encodeFrame(opcode: number, payload: Buffer): Buffer {
  const [{ length }, key] = [payload, builtin.crypto().randomBytes(4)];
  const header = Buffer.alloc(length > 0xffff ? 10 : length > 125 ? 4 : 2);
  header.set([0x80 | opcode, 0x80 | (length > 0xffff ? 127 : Math.min(length, 126))]);
  if (length > 0xffff) header.writeBigUInt64BE(BigInt(length), 2);
  else if (length > 125) header.writeUInt16BE(length, 2);
  return Buffer.concat([header, key, payload.map((byte, index) => byte ^ key[index & 3])]);
}

function readClose(payload: Buffer): Error {
  const code = payload.length > 1 ? payload.readUInt16BE() : payload.length ? 0 : 1000;
  refuseIf(!/^(100[0-37-9]|101[0-4]|[34]\d\d\d)$/.test(String(code)), "the peer sent an invalid close code");
  return closing(code, `the peer closed the connection (${`${code} ${strictText(payload.subarray(2))}`.trim()})`);
}

function checkHandshake(head: string, key: string): void {
  const header = (name: string): string => regex(`^${name}:(.*)`, "im").exec(head)?.[1].trim() ?? "";
  const accept = builtin.crypto().createHash("sha1").update(`${key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`);
  const isUpgrade = /^websocket$/i.test(header("Upgrade")) && /\bupgrade\b/i.test(header("Connection"));
  demand(/^HTTP\/1\.1 101\b/.test(head), `the server did not upgrade: ${clip(head.split("\r")[0], 100)}`);
  demand(isUpgrade, "the server's Upgrade or Connection header is wrong");
  demand(header("Sec-WebSocket-Accept") === accept.digest("base64"), "the server's Sec-WebSocket-Accept is wrong");
  const chosen = header("Sec-WebSocket-(?:Extensions|Protocol)");
  demand(!chosen, "the server chose an extension or protocol that was not offered");
}

/** `closed` is called once. A peer that is silent for `silenceMs` is pinged, and after as long again given up. */
type Listener = { opened?(): void; message(data: Data): void; closed(cause: Error): void; silenceMs?: number };
type Data = string | Buffer;

/** Send only once it has opened. */
class WebSocketClient {
  private readonly key = builtin.crypto().randomBytes(16).toString("base64");
  private readonly reader = new FrameReader();
  private readonly socket: import("node:net").Socket;
  private readonly timer: NodeJS.Timeout;
  private listener?: Listener; // until the end
  private head?: Buffer = Buffer.alloc(0); // until the handshake is whole
  private isPinged = false;

  constructor(address: string, listener: Listener) {
    const url = new URL(address);
    const [host, secure] = [url.hostname.replace(/^\[|\]$/g, ""), url.protocol === "wss:"];
    const target = { host, port: Number(url.port) || (secure ? 443 : 80) };
    const servername = builtin.net().isIP(host) ? undefined : host;
    this.socket = secure ? builtin.tls().connect({ ...target, servername }) : builtin.net().connect(target);
    [this.listener, this.timer] = [listener, setInterval(() => this.checkSilence(), listener.silenceMs ?? 30_000)];
    const end = this.close.bind(this);
    this.socket.on("data", (chunk) => this.listener && orElse(() => this.receive(chunk), end)).on("error", end);
    this.socket.on("close", () => end(new Error("the connection was lost"))).setNoDelay();
    const request = `GET ${url.pathname}${url.search} HTTP/1.1\r\nHost: ${url.host}\r\nSec-WebSocket-Key: ${this.key}`;
    this.socket.write(`${request}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n\r\n`);
  }

  send(data: Data, opcode = typeof data === "string" ? OPCODE.text : OPCODE.binary): void {
    if (this.listener) this.socket.write(encodeFrame(opcode, Buffer.from(data)));
  }

  close(cause: unknown = closing(1000, "guard closed the connection")): void {
    const [{ listener }, code] = [this as WebSocketClient, Number(asObject(cause).closeCode)];
    if (code && !this.head) this.send(Buffer.from([code >> 8, code & 255]), OPCODE.close);
    this.listener = undefined;
    clearInterval(this.timer);
    setTimeout(() => this.socket.destroy(), this.head ? 0 : 1000).unref();
    this.socket.end();
    listener?.closed(cause as Error);
  }

  private checkSilence(): void {
    if (this.head || this.isPinged) this.close(new Error("the peer has gone silent"));
    this.send("", OPCODE.ping);
    this.isPinged = true;
  }

  private receive(chunk: Buffer): void {
    this.isPinged = false;
    for (const { opcode, payload } of this.reader.read(this.head ? this.afterHandshake(this.head, chunk) : chunk)) {
      if (opcode === OPCODE.close) throw readClose(payload);
      if (opcode === OPCODE.ping && this.socket.writableLength < MB) this.send(payload, OPCODE.pong);
      if (opcode < OPCODE.close) this.listener?.message(opcode === OPCODE.text ? strictText(payload) : payload);
    }
  }

  private afterHandshake(before: Buffer, chunk: Buffer): Buffer {
    const head = Buffer.concat([before, chunk]);
    const length = head.indexOf("\r\n\r\n");
    demand(length >= 0 || head.length <= 16_384, "the server's handshake is too long");
    if (length >= 0) checkHandshake(head.toString("latin1", 0, length), this.key);
    this.head = length < 0 ? head : undefined;
    if (length >= 0) this.listener?.opened?.();
    return head.subarray(length < 0 ? head.length : length + 4);
  }
}

// ==== 9. Adapters ====================================================================================================
// An adapter turns one source into AgentStates. The watch rules see nothing else. docs/adapters.md explains each field.

interface Adapter {
  connect(config: AdapterConfig, host: Host): Promise<void>;
  poll(): Promise<AgentState | AgentState[]>;
  abort(state: AgentState, reason: string): Promise<void>;
  disconnect(): void;
}

type AdapterConfig = Json & { type: string; intervalSec: number };
/** A way to be polled now, and how much history the rules need: always, and if the last call repeats no recent one. */
type Host = { wake(): void; keepCalls: number; keepIfNovel: number; prices: Known["prices"] };

interface AgentState extends Texts<"sessionKey" | "runId" | "cwd"> {
  messages: AgentMessage[];
  isRunning: boolean;
  startedAt?: number;
  maxTokens?: number;
  costUsd?: number; // of this run, where `messages` may be only its end
  unpriced?: string; // a model that used tokens at no known price
  leaks?: Json; // found in text that `messages` does not hold
  cannotEndCalls?: boolean;
  revision?: number; // a state with the same revision as before is not examined again
}

/** The hook has `judged` it. `hash` covers arguments that are left out, and `answered` stands in for a toolResult. */
type ToolCall = { id: string; name: string; arguments: Json; hash?: string; judged?: boolean; answered?: boolean };

interface AgentMessage extends Texts<"toolCallId" | "stopReason"> {
  role: "user" | "assistant" | "toolResult" | "system";
  content: string;
  timestamp: number;
  toolCalls?: ToolCall[];
  usage?: { totalTokens?: number; costUsd?: number };
  stillRunning?: boolean; // on a toolResult: the command goes on in the background
}

const sleep = (milliseconds: number): Promise<void> => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function until(isDone: () => unknown, milliseconds: number): Promise<boolean> {
  for (const end = Date.now() + milliseconds; Date.now() < end; await sleep(100)) if (await isDone()) return true;
  return false;
}

async function timeLimited<T>(work: Promise<T>, milliseconds: number, what: string): Promise<T> {
  let timer: NodeJS.Timeout;
  const late = new Promise<never>((_, reject) => {
    timer = setTimeout(reject, milliseconds, new Error(`${what} got no answer in ${milliseconds / 1000} s`));
  });
  return Promise.race([work, late]).finally(() => clearTimeout(timer));
}

/** Runs a program without a shell. It rejects with what the program said. */
async function execute(argv: string[], input = "", timeout = 20_000): Promise<string> {
  const running = builtin.util().promisify(builtin.childProcess().execFile)(argv[0], argv.slice(1), { timeout });
  running.child.stdin?.on("error", () => {}).end(input);
  const { stdout } = await running.catch(({ stderr, killed, code }) => {
    throw new Error(`${argv.join(" ")}: ${stderr?.trim() || (killed ? "timed out" : `failed (${code})`)}`);
  });
  return stdout.trim();
}

/** Epoch milliseconds from milliseconds, seconds or a date. */
function toTime(value: unknown): number | undefined {
  const number = Number(value) || Date.parse(asText(value).replace(/,(?=\d{3})/, "."));
  return number > 1e9 && number < 1e10 ? number * 1000 : number || undefined;
}

/** A message from outside, made safe for the rules. `get` reads a field by its name in AgentMessage. */
function toMessage(raw: Json, seenAt: number, get = dig): AgentMessage {
  const [said, timestamp, given] = [get(raw, "content"), toTime(get(raw, "timestamp")) ?? seenAt, get(raw, "role")];
  const toolCalls = asObjects(get(raw, "toolCalls")).map((call, index) => {
    const [id, name, text] = ["id", "name", "arguments"].map((field) => get(call, field));
    const parsed = typeof text === "string" ? attempt(() => JSON.parse(text)) : text;
    const input = isObject(parsed) || !text ? asObject(parsed) : { command: text };
    return { id: String(id ?? `${timestamp}-${index}`), name: asText(name), arguments: input };
  });
  const number = (field: string): number | undefined => Number(get(raw, field) ?? dig(raw.usage, field)) || undefined;
  const role = ({ human: "user", ai: "assistant", tool: "toolResult" }[asText(given)] ?? given) as AgentMessage["role"];
  const content = asText(said) || outputs(asObjects(said), (part) => asText(part.text));
  const [toolCallId, stopReason] = ["toolCallId", "stopReason"].map((field) => get(raw, field)?.toString());
  const usage = { totalTokens: number("totalTokens"), costUsd: number("costUsd") };
  return { role, content, timestamp, toolCalls, toolCallId, stopReason, usage };
}

let revisions = 0;
const revise = (state: AgentState, more?: Json): AgentState => Object.assign(state, more, { revision: ++revisions });
const newRun = (sessionKey: string, startedAt: number): AgentState =>
  revise({ messages: [], isRunning: true, sessionKey, startedAt, runId: `${startedAt} ${revisions}` });

/** Appends to a state, keeping only as much history as the rules need. */
function addMessage(state: AgentState, message: AgentMessage, keep: number): void {
  if (state.messages.push(message) > keep + 10) state.messages.splice(0, state.messages.length - keep);
  revise(state, message.usage?.costUsd ? { costUsd: (state.costUsd ?? 0) + message.usage.costUsd } : {});
}

// ---- OpenClaw

const openClawFile = (): string => process.env.OPENCLAW_CONFIG_PATH || `${agentFolder(AGENTS.openclaw)}/openclaw.json`;

/** The local gateway's settings. Its file is JSON5, of which this reads comments, bare keys, quotes and commas. */
function localGateway(): { url: string; secret?: string } {
  const json5 = /("(?:\\.|[^"\\])*")|'([^']*)'|\/\/[^\n]*|\/\*.*?\*\/|([\w$]+)(?=\s*:)/gs;
  const text = textIn(openClawFile()).replace(json5, (_, kept, one, key) => kept ?? JSON.stringify(one ?? key) ?? "");
  const { auth, port = 18789 } = asObject(objectIn(text.replace(/,(?=\s*[}\]])/g, "")).gateway);
  const dotEnv = textIn(`${agentFolder(AGENTS.openclaw)}/.env`);
  const env = (name: string): string =>
    process.env[name] || regex(`^(?:export )?${name}=["']?([^"'\\s]+)`, "m").exec(dotEnv)?.[1] || "";
  const given = asText(dig(auth, dig(auth, "mode") === "password" ? "password" : "token"));
  const secret = given.replace(/\$\{(\w+)\}/, (_, name) => env(name)) || env("OPENCLAW_GATEWAY_TOKEN");
  const url = `ws://127.0.0.1:${env("OPENCLAW_GATEWAY_PORT") || port}`;
  return { url, secret: secret || env("OPENCLAW_GATEWAY_PASSWORD") };
}

/** Off loopback the gateway wants a device: a key of guard's own, which the gateway's owner approves once. */
function deviceProof({ nonce, ts }: Json, token?: string): Json {
  const [crypto, file] = [builtin.crypto(), stored("device.key")];
  const fresh = !fs.existsSync(file) && crypto.generateKeyPairSync("ed25519").privateKey;
  if (fresh) writeWhole(file, fresh.export({ type: "pkcs8", format: "pem" }));
  const publicKey = crypto.createPublicKey(textIn(file)).export({ format: "jwk" }).x as string;
  const id = sha256(Buffer.from(publicKey, "base64url"));
  const signed = `v3|${id}|cli|cli|operator|operator.admin|${ts}|${token ?? ""}|${nonce}|${process.platform}|`;
  const signature = crypto.sign(null, Buffer.from(signed), textIn(file)).toString("base64url");
  return { id, publicKey, nonce, signedAt: ts, signature };
}

/** One connection to a gateway: its requests, and its events. */
class Gateway {
  readonly socket: WebSocketClient;
  private readonly waiting = new Map<string, (frame: Json) => void>();
  lost?: Error;

  constructor(url: string, heard: (frame: Json) => void) {
    const message = (text: string | Buffer): void => {
      const frame = objectIn(String(text));
      (this.waiting.get(asText(frame.id ?? frame.event)) ?? heard)(frame);
    };
    const closed = (cause: Error): void => {
      this.lost = cause;
      for (const settle of [...this.waiting.values(), heard]) settle({ ok: false, error: { message: causeOf(cause) } });
    };
    this.socket = new WebSocketClient(url, { message, closed });
  }

  async answer(id: string): Promise<Json> {
    const answered = new Promise<Json>((resolve) => this.waiting.set(id, resolve));
    const frame = await timeLimited(answered, 15_000, id.split(" ")[0]).finally(() => this.waiting.delete(id));
    const causes = ["message", "details.code", "details.requestId"].flatMap((it) => asText(dig(frame.error, it)) || []);
    demand(frame.ok !== false, causes.join(", "));
    return asObject(frame.payload);
  }

  request(method: string, params: Json, id = `${method} ${newId()}`): Promise<Json> {
    this.socket.send(JSON.stringify({ type: "req", id, method, params }));
    return this.lost ? Promise.reject(this.lost) : this.answer(id);
  }
}

/** From live events: the calls `started` in a wrapper, which history shows late, and the `reply`, which it masks. */
type GatewaySession = { state: AgentState; seen: Set<string>; started: Json[]; reply?: string; subscribed?: Gateway };

class OpenClawAdapter implements Adapter {
  private host!: Host;
  private gateway!: Gateway;
  private only = "";
  private readonly sessions = new Map<string, GatewaySession>();

  async connect(config: AdapterConfig, host: Host): Promise<void> {
    const local = localGateway();
    const url = asText(config.url) || local.url;
    const isLoopback = /^(127(\.\d+){3}|localhost|\[::1\])$/.test(new URL(url).hostname);
    const token = asText(config.token) || (isLoopback && local.secret) || undefined;
    [this.host, this.only] = [host, asText(config.sessionKey).replace(/^default$/, "")];
    this.gateway = new Gateway(url, (frame) => this.hear(frame));
    const challenge = await this.gateway.answer("connect.challenge");
    const client = { id: "cli", mode: "cli", version: VERSION, platform: process.platform, displayName: "guard" };
    const wishes = { role: "operator", scopes: ["operator.admin"], caps: ["tool-events"] };
    const device = isLoopback ? undefined : deviceProof(challenge, token);
    const login = { minProtocol: 4, maxProtocol: 4, ...wishes, client, auth: { token }, device };
    const hello = await this.gateway.request("connect", login).catch((error) => {
      const hint = token ? "" : '. No token was found; set "token"';
      throw new Error(`the gateway refused the login: ${causeOf(error)}${hint}`);
    });
    const mayAbort = asList(dig(hello, "auth.scopes")).includes("operator.admin");
    demand(mayAbort, "the gateway did not grant the scope operator.admin, which aborting needs");
    await this.gateway.request("sessions.subscribe", {});
  }

  private session(key: string): GatewaySession {
    return remember(this.sessions, key, () => ({ state: newRun(key, 0), seen: new Set(), started: [] }));
  }

  private hear({ event, payload, error }: Json): void {
    const { sessionKey, message, stream, data } = asObject(payload);
    const key = asText(sessionKey).replace(/:run:[^:]+$/, "");
    const session = key && (!this.only || this.sessions.has(key)) && this.session(key);
    if (session && event === "chat" && message) session.reply = toMessage(asObject(message), 0).content;
    const isInner = stream === "tool" && dig(data, "phase") === "start" && dig(data, "parentToolCallId");
    if (session && isInner) session.started.push(asObject(payload));
    if (error || (key && stream !== "assistant" && dig(data, "phase") !== "update")) this.host.wake();
  }

  /** A session that cannot be read fails the poll only if no other can, and is tried again while it is active. */
  async poll(): Promise<AgentState[]> {
    const listed = this.only ? {} : await this.gateway.request("sessions.list", { activeOnly: true, limit: 1000 });
    for (const { key } of this.only ? [{ key: this.only }] : asObjects(listed.sessions)) this.session(asText(key));
    const [keys, errors] = [[...this.sessions.keys()], [] as unknown[]];
    const states = await Promise.all(keys.map((key) => this.read(key).catch((error) => void errors.push(error))));
    if (errors[0] && this.gateway.lost) throw errors[0];
    for (const [index, key] of keys.entries()) if (!states[index]?.isRunning && !this.only) this.sessions.delete(key);
    if (errors[0] && errors.length === keys.length) throw errors[0];
    return states.flatMap((state) => state ?? []);
  }

  private async read(key: string): Promise<AgentState> {
    const [session, { gateway }] = [this.session(key), this as OpenClawAdapter];
    if (session.subscribed !== gateway) await gateway.request("sessions.messages.subscribe", { key });
    session.subscribed = gateway;
    const inner = session.started.splice(0); // before history, so that history holds their wrappers
    const idOf = (row: Json): string => String(dig(row, "__openclaw.id") ?? JSON.stringify(row));
    const timeOf = (row: Json): number => Number(dig(row, "__openclaw.recordTimestampMs") ?? row.timestamp ?? 0);
    let history = await gateway.request("chat.history", { sessionKey: key, limit: 30 });
    const [info, flight, oldest] = ["sessionInfo", "inFlightRun", "messages.0"].map((it) => asObject(dig(history, it)));
    const startedAt = Math.max(asNumber(info.startedAt) ?? 0, asNumber(flight.startedAt) ?? 0);
    const hasGap = history.hasMore && !session.seen.has(idOf(oldest)) && timeOf(oldest) > startedAt;
    if (hasGap) history = await gateway.request("chat.history", { sessionKey: key, limit: 1000 });
    const rows = asObjects(history.messages);
    const runId = asText(flight.runId ?? dig(rows.at(-1), "__openclaw.runId")) || String(startedAt);
    const isNew = flight.runId ? runId !== session.state.runId : startedAt > (session.state.startedAt ?? 0) + 1000;
    if (isNew) session.state = { ...newRun(key, startedAt), runId };
    const state = revise(session.state, { isRunning: !!info.hasActiveRun, maxTokens: info.contextTokens });
    for (const row of rows.filter((each) => !session.seen.has(idOf(each)))) {
      const isOfRun = dig(row, "__openclaw.runId") === state.runId || timeOf(row) >= startedAt;
      if (isOfRun) this.add(state, await this.whole(key, row), timeOf(row));
    }
    for (const { data, ts } of inner) {
      const { toolCallId: id, name, args, parentToolCallId } = asObject(data);
      const content = [{ type: "toolCall", id, name, arguments: args, parentToolCallId }];
      if (Number(ts) >= startedAt) this.add(state, { content, stopReason: "toolUse" }, Number(ts));
    }
    session.seen = new Set(rows.map(idOf));
    return { ...state, leaks: findLeaks(session.reply ?? "") };
  }

  /** History replaces a very large message, tool call and all, with a placeholder. */
  private async whole(sessionKey: string, row: Json): Promise<Json> {
    const { truncated, id: messageId } = asObject(row.__openclaw);
    if (!truncated || row.role === "toolResult") return row;
    const full = await this.gateway.request("chat.message.get", { sessionKey, messageId }).catch((): Json => ({}));
    return isObject(full.message) ? full.message : row;
  }

  /** A wrapper (`tool_call`, or Code Mode's `exec`) gives way to the real calls that it makes. */
  private add(state: AgentState, row: Json, timestamp: number): void {
    const [parts, keep] = [asObjects(row.content), 3 * this.host.keepCalls];
    const isOld = (id: unknown): boolean => state.messages.some((it) => it.toolCalls?.some((call) => call.id === id));
    const toolCalls = parts.filter((part) => part.type === "toolCall" && !isOld(part.id));
    for (const call of toolCalls) delete asObject(call.arguments).yieldMs; // Code Mode fills it in from the clock
    const isReal = (call: ToolCall): boolean => !parts.some((part) => part.parentToolCallId === call.id);
    for (const message of state.messages) message.toolCalls = message.toolCalls?.filter(isReal);
    const [costUsd, role] = [dig(row, "usage.cost.total"), row.role === "user" ? "system" : "assistant"];
    if (dig(row, "usage.totalTokens")) state.unpriced = costUsd ? undefined : asText(row.model) || "this model";
    const isSaid = row.role ? row.role !== "toolResult" : toolCalls.length;
    if (isSaid) addMessage(state, toMessage({ ...row, role, toolCalls, costUsd, timestamp }, timestamp), keep);
    for (const result of [row, ...parts].filter((each) => (each.role ?? each.type) === "toolResult")) {
      const message = toMessage({ ...result, role: "toolResult", timestamp }, timestamp);
      const stillRunning = /Command still running \(session|Process still running/.test(message.content);
      // Code Mode hands a slow cell back to the model. That result answers nothing.
      if (row.toolName === "exec" && message.content.startsWith('{"status":"waiting"')) message.toolCallId = "none";
      addMessage(state, { ...message, content: "", stillRunning }, keep);
    }
  }

  /** `chat.abort` would leave channel and cron runs going, and a backgrounded command outlives any abort. */
  async abort({ sessionKey: key, runId, startedAt = 0 }: AgentState): Promise<void> {
    const hasEnded = async (): Promise<boolean> => {
      const history = await this.gateway.request("chat.history", { sessionKey: key, limit: 1 });
      return !dig(history, "sessionInfo.hasActiveRun") || (dig(history, "inFlightRun.runId") ?? runId) !== runId;
    };
    if (!(await hasEnded())) await this.gateway.request("sessions.abort", { key, clearQueued: true });
    const running = { status: "running", limit: 500 };
    for (const task of asObjects((await this.gateway.request("tasks.list", running)).tasks)) {
      const isOwn = task.sessionKey === key && task.kind === "exec" && Number(task.startedAt) >= startedAt;
      if (isOwn) await this.gateway.request("tasks.cancel", { taskId: task.id });
    }
    demand(await until(hasEnded, 10_000), "the run is still active 10 s after the abort");
  }

  disconnect(): void {
    this.gateway?.socket.close();
  }
}

// ---- Agents that guard is hooked into

/** `costs` is by message id: a transcript repeats a message for each block of its content. */
type Hooked = { state: AgentState; seenAt: number; transcript?: string; tails: Map<string, Tail>; costs: Costs };
type Costs = Map<string, number>;

class HooksAdapter implements Adapter {
  private host!: Host;
  private open: { close(): void }[] = [];
  private tails: Tail[] = [];
  private readonly began = Date.now();
  private readonly sessions = new Map<string, Hooked>();

  /** The files are made now, so that a rotation before the first poll loses nothing. */
  async connect(_: AdapterConfig, host: Host): Promise<void> {
    fs.mkdirSync(GUARD_HOME, { recursive: true, mode: 0o700 });
    for (const file of [ACTIVITY, EVENTS]) attempt(() => fs.appendFileSync(file, "", { mode: 0o600 }));
    [this.host, this.tails] = [host, [new Tail(ACTIVITY, MB), new Tail(EVENTS, MB)]];
    const watcher = attempt(() => fs.watch(GUARD_HOME, (_, name) => name?.endsWith(".jsonl") && host.wake()));
    this.open = [...this.tails, watcher?.on("error", () => {}) ?? []].flat();
  }

  async poll(): Promise<AgentState[]> {
    const readers = this.tails.map((tail) => tail.lines());
    const next = (index: number): Json | undefined => [readers[index].next().value].filter(Boolean).map(objectIn)[0];
    for (const heads = [next(0), next(1)]; heads[0] || heads[1]; ) {
      const index = !heads[0] || (heads[1] && asText(heads[1].ts) < asText(heads[0].ts)) ? 1 : 0;
      this.take(heads[index] as Json);
      heads[index] = next(index);
    }
    for (const [key, session] of this.sessions) {
      if (session.seenAt > Date.now() - MINUTE) this.readUsage(session);
      if (session.seenAt < Date.now() - (session.state.isRunning ? 6 * HOUR : 10 * MINUTE)) this.forget(key);
    }
    return [...this.sessions.values()].map((session) => session.state);
  }

  /** OpenClaw's plugin reports no results, and its own adapter sees more. */
  private take({ kind, action, tool, call, ...line }: Json): void {
    const [key, timestamp] = [`${line.agent}:${line.session}`, toTime(line.ts) ?? 0];
    if (!line.session || line.agent === "openclaw" || tool === "watchdog" || timestamp < Date.now() - 6 * HOUR) return;
    const fresh = (): AgentState => ({ ...newRun(key, timestamp), runId: `${timestamp}`, cannotEndCalls: true });
    const opened = (): Hooked => ({ state: fresh(), seenAt: 0, tails: new Map(), costs: new Map() });
    const session = remember(this.sessions, key, opened);
    const { cwd, maxTokens } = session.state;
    if (kind === "prompt") session.state = fresh();
    const state = revise(session.state, { cwd: line.cwd ?? cwd, maxTokens: line.window ?? maxTokens });
    session.seenAt = timestamp;
    if (line.agent === "claude" && line.transcript) session.transcript = asText(line.transcript);
    if (line.leaks && timestamp >= this.began) state.leaks = asObject(line.leaks);
    if (kind === "end" || action) state.isRunning = kind !== "end";
    if (kind === "usage") this.addUsage(session, { ...asObject(line.usage), id: newId() }, timestamp);
    const isOpen = (it: ToolCall): boolean => !it.answered && (call ? it.id === call : !tool || it.name === tool);
    const open = like("result|approval", asText(kind)) && state.messages.findLast((it) => it.toolCalls?.some(isOpen));
    if (open) Object.assign(open.toolCalls?.[0] ?? {}, { answered: true });
    if (!action || (line.rule === "watchdog" && line.severity === "critical")) return;
    const facts = { hash: asText(line.hash), judged: true, answered: like("blocked|asked", asText(action)) };
    const [id, name] = [asText(call ?? line.id), asText(tool)];
    const toolCalls = [{ id, name, arguments: { command: line.command }, ...facts }];
    const { keepCalls, keepIfNovel } = this.host;
    const repeats = state.messages.slice(-keepIfNovel).some((each) => each.toolCalls?.[0].hash === line.hash);
    addMessage(state, { role: "assistant", content: "", timestamp, toolCalls }, repeats ? keepCalls : keepIfNovel);
  }

  private readUsage(session: Hooked): void {
    const { transcript = "", tails } = session;
    const files = [transcript, ...pathsIn(transcript.replace(/\.jsonl$/, "/subagents"))];
    for (const file of files.filter((each) => each.endsWith(".jsonl"))) {
      for (const line of remember(tails, file, () => new Tail(file, 16 * MB)).lines()) {
        const { message, timestamp } = line.includes('"usage"') ? objectIn(line) : ({} as Json);
        const { usage, id, model } = asObject(message);
        this.addUsage(session, { ...asObject(usage), id, model, isAside: file !== transcript }, toTime(timestamp) ?? 0);
      }
    }
  }

  /** A price lists input, output, cache reads and cache writes. A write kept for an hour costs twice the input. */
  private addUsage({ state, costs }: Hooked, usage: Json, timestamp: number): void {
    const count = (key: string): number => asNumber(dig(usage, `${key}_tokens`)) ?? 0;
    const tokens = ["input", "output", "cache_read_input", "cache_creation_input"].map(count);
    if (!sum(tokens) || timestamp < (state.startedAt ?? 0)) return;
    const price = Object.entries(this.host.prices).findLast(([models]) => like(models, asText(usage.model)))?.[1];
    const [input = 0, output = 0, read = input, written = input] = price ?? [];
    const surcharge = count("cache_creation.ephemeral_1h_input") * (2 * input - written);
    const listed = sum([input, output, read, written].map((each, kind) => each * tokens[kind])) + surcharge;
    const [id, cost] = [asText(usage.id), asNumber(usage.cost_usd) ?? listed / 1e6];
    if (!usage.isAside && like(KNOWN.words.millionTokenModels, asText(usage.model))) state.maxTokens ??= 1e6;
    if (!price && !cost) state.unpriced = asText(usage.model) || "this model";
    revise(state, { costUsd: (state.costUsd ?? 0) + cost - (costs.get(id) ?? 0) });
    const message: AgentMessage = { role: "system", content: "", timestamp, usage: { totalTokens: sum(tokens) } };
    if (!usage.isAside) state.messages = [...state.messages.filter((each) => !each.usage), message];
    for (const old of costs.set(id, cost).keys()) if (costs.size > 100) costs.delete(old);
  }

  private forget(key: string): void {
    for (const tail of this.sessions.get(key)?.tails.values() ?? []) tail.close();
    this.sessions.delete(key);
  }

  /** The hook refuses the session's calls while this file exists. The user's next prompt removes it. */
  async abort({ sessionKey = "", isRunning }: AgentState, reason: string): Promise<void> {
    const [agent, session] = sessionKey.split(/:(.*)/s);
    if (isRunning) writeWhole(`${sessionFile(agent, session)}.abort`, reason);
  }

  disconnect(): void {
    for (const each of this.open) each.close();
    for (const key of this.sessions.keys()) this.forget(key);
  }
}

// ---- Log files and HTTP

/** What a line means when it matches the pattern of this name. Named groups fill in the rest. */
const LINE_KINDS: Record<string, (groups: Json) => Json> = {
  start: () => ({ role: "user" }),
  call: (groups) => ({ role: "assistant", stopReason: "toolUse", toolCalls: [{ id: newId(), ...groups }] }),
  result: (groups) => ({ role: "toolResult", toolCallId: groups.id }),
  message: () => ({ role: "assistant" }),
  end: () => ({ role: "assistant", stopReason: "stop" }),
};

class LogFileAdapter implements Adapter {
  private config!: AdapterConfig;
  private keep = 0;
  private tail?: Tail;
  private oldTime?: number; // for the lines that were there at the start and carry no time
  private state: AgentState = { messages: [], isRunning: false };

  async connect(config: AdapterConfig, host: Host): Promise<void> {
    const file = asText(config.path);
    [this.config, this.keep, this.state.sessionKey] = [config, 2 * host.keepCalls, file];
    [this.tail, this.oldTime] = [new Tail(file, MB), statOf(file)?.mtimeMs];
  }

  /** Runs that ended since the last poll come first, so that each is examined. */
  async poll(): Promise<AgentState[]> {
    const ended: AgentState[] = [];
    for (const line of this.tail?.lines() ?? []) {
      const message = toMessage(this.parse(line), this.oldTime ?? Date.now());
      if (!message.role) continue;
      if (message.role === "user" || !this.state.startedAt || (!this.state.isRunning && message.toolCalls?.length)) {
        if (!this.oldTime && ended.length < 1000) ended.push(revise(this.state, { isRunning: false }));
        this.state = newRun(asText(this.config.path), message.timestamp);
      }
      addMessage(this.state, message, this.keep);
      if (!message.toolCalls?.length && !like("|toolUse", message.stopReason)) this.state.isRunning = false;
    }
    this.oldTime = undefined;
    return [...ended, this.state];
  }

  private parse(line: string): Json {
    for (const [kind, source] of Object.entries(asObject(this.config.patterns))) {
      const match = regex(asText(source), "").exec(line.slice(0, 100_000));
      if (match) return { ...match.groups, ...LINE_KINDS[kind]({ ...match.groups }) };
    }
    return this.config.patterns ? {} : objectIn(line);
  }

  /** SIGTERM, then SIGKILL: with SIGINT, Python agents wait for the hung tool. The next process is another run. */
  async abort(): Promise<void> {
    const [{ pidFile, abortCommand }, { state }] = [this.config, this as LogFileAdapter];
    demand(pidFile || abortCommand, 'the logfile adapter has neither "pidFile" nor "abortCommand"');
    const pid = abortCommand ? 0 : Number(textIn(asText(pidFile)));
    demand(abortCommand || (pid > 1 && pid % 1 === 0 && pid !== process.pid), `${pidFile} holds no usable process id`);
    if (abortCommand) await execute(abortCommand as string[]);
    const problem = pid ? orElse(() => process.kill(pid, "SIGTERM") && "", causeOf) : "";
    demand(like("|*ESRCH", problem), problem); // one that has died already counts as aborted
    if (pid && !(await until(() => !isAlive(pid), 3000))) process.kill(pid, "SIGKILL");
    revise(state, { isRunning: false });
  }

  disconnect(): void {
    this.tail?.close();
  }
}

class HttpAdapter implements Adapter {
  private config!: AdapterConfig;
  private firstSeen?: Map<string, number>; // for messages that carry no time; those of the first poll are history
  private readonly beforeStart = Date.now() - process.uptime() * 1000;

  async connect(config: AdapterConfig): Promise<void> {
    this.config = config;
  }

  /** Redirects are refused: they would carry the configured headers to another address. */
  private async request(url: string, body?: string): Promise<string> {
    const headers = { ...(body && { "content-type": "application/json" }), ...(this.config.headers as object) };
    const signal = AbortSignal.timeout((asNumber(this.config.timeoutSec) ?? 10) * 1000);
    const options = { method: body && "POST", body, headers, signal, redirect: "error" } as const;
    const response = await fetch(url, options).catch((error) => {
      throw new Error(signal.aborted ? "the request timed out" : causeOf(error.cause ?? error));
    });
    let [text, decoder] = ["", new TextDecoder()];
    for await (const chunk of response.body ?? []) {
      text += decoder.decode(chunk, { stream: true });
      atMost(text.length, LIMIT.messageBytes, "the reply is larger than #");
    }
    demand(response.ok, `the server answered ${response.status}`);
    return text;
  }

  async poll(): Promise<AgentState[]> {
    const { url, fields, runningValues = "true|running|busy|active" } = this.config;
    const get = (from: unknown, field: string): unknown => dig(from, asText(dig(fields, field)) || field);
    const json = parseJson(await this.request(asText(url)), "the reply");
    const [before, seen] = [this.firstSeen, new Map<string, number>()];
    this.firstSeen = seen;
    return [dig(fields, "sessions") ? get(json, "sessions") : json].flat().map((raw, position) => {
      const where = dig(fields, "messages") ?? "messages";
      demand(Array.isArray(get(raw, "messages")), `the reply has no list at "${where}"`);
      const [sessionKey = `${position}`, runId] = ["sessionKey", "runId"].map((field) => get(raw, field)?.toString());
      const messages = asObjects(get(raw, "messages")).map((given, index) => {
        const key = sha256(JSON.stringify([sessionKey, index, given]));
        const seenAt = remember(seen, key, () => (before ? (before.get(key) ?? Date.now()) : this.beforeStart));
        const message = toMessage(given, seenAt, get);
        return fields && message.toolCalls?.length ? { ...message, stopReason: "toolUse" } : message;
      });
      const isRunning = like(asText(runningValues), String(get(raw, "isRunning")));
      const [maxTokens, costUsd] = ["maxTokens", "costUsd"].map((field) => asNumber(get(raw, field)));
      return { messages, isRunning, sessionKey, runId, maxTokens, costUsd, startedAt: toTime(get(raw, "startedAt")) };
    });
  }

  async abort({ sessionKey = "", runId }: AgentState, reason: string): Promise<void> {
    const url = asText(this.config.abortUrl).replace("{sessionKey}", encodeURIComponent(sessionKey));
    demand(url, 'the http adapter has no "abortUrl"');
    await this.request(url, JSON.stringify({ sessionKey, runId, reason }));
  }

  disconnect(): void {}
}

const ADAPTERS: Record<string, [kind: new () => Adapter, intervalSec: number, fields: string, needs?: string]> = {
  openclaw: [OpenClawAdapter, 30, " url token sessionKey"],
  hooks: [HooksAdapter, 5, ""],
  logfile: [LogFileAdapter, 0.5, " path patterns:object pidFile abortCommand:texts", "path"],
  http: [HttpAdapter, 5, " url headers:object abortUrl fields:object runningValues timeoutSec:number", "url"],
};

/** A built-in adapter, or the default export of a module: an object, or a class. */
async function makeAdapter(type: string): Promise<Adapter> {
  if (Object.hasOwn(ADAPTERS, type)) return new ADAPTERS[type][0]();
  const loaded = await import(`file://${type.replace(/[^/]+/g, encodeURIComponent)}`).catch(blame(type));
  const exported = loaded.default?.default ?? loaded.default;
  const adapter = typeof exported === "function" ? new exported() : exported;
  const missing = ["connect", "poll", "abort", "disconnect"].find((method) => typeof adapter?.[method] !== "function");
  demand(!missing, `${type}: its default export has no ${missing}()`);
  return adapter;
}

// ==== 10. Watch mode =================================================================================================

const WATCH_ACTIONS = ["log", "abort", "restart", "stop"];
type WatchNumber = "timeoutMin" | "threshold" | "pct" | "maxTokens" | "maxUsd" | "maxMin" | "maxCalls" | "windowMin";
type WatchOptions = { patterns?: string[]; match?: string; per?: string; personal?: boolean };
type WatchRule = { type: string; action: string } & WatchOptions & Partial<Record<WatchNumber, number>>;
type Outlets = { service?: string; serviceScope?: string; logFile?: string; notify?: string[] };
type WatchConfig = { adapter: AdapterConfig[]; rules: WatchRule[]; prices?: Known["prices"] } & Outlets;
type TimedCall = ToolCall & { timestamp: number };

/** All that a rule may look at: one state's current run, the calls that are `fresh` since the last look, the time. */
type View = Record<"startedAt" | "costUsd" | "todayUsd" | "now", number> & Record<"calls" | "fresh", TimedCall[]> & Run;
type Run = { state: AgentState; messages: AgentMessage[] };
/** It holds only from `dueAt` on, if nothing changes. `call` is the id of the one call that it is about. */
type Finding = { message: string; dueAt?: number; onlyLog?: boolean; call?: string };
type WatchCheck = (view: View, rule: WatchRule) => Finding[];

const callsIn = (messages: AgentMessage[]): TimedCall[] =>
  messages.flatMap(({ toolCalls, timestamp }) => (toolCalls ?? []).map((call) => ({ ...call, timestamp })));

/** The current run is what follows the user's last message. */
function viewOf(state: AgentState, now: number): View {
  const start = state.messages.findLastIndex((message) => message.role === "user");
  const messages = state.messages.slice(Math.max(0, start));
  const costUsd = state.costUsd ?? sum(messages.map((message) => message.usage?.costUsd ?? 0));
  const startedAt = state.startedAt ?? messages[0]?.timestamp ?? now;
  return { state, messages, calls: callsIn(messages), fresh: [], startedAt, costUsd, todayUsd: costUsd, now };
}

const LONGEST_CYCLE = 50;
const textOfCall = (call: ToolCall): string => textOf(asObject(call.arguments), "command cmd");
const describeCall = ({ name, arguments: given = {} }: ToolCall): string =>
  `${name} ${withoutSecretWrites(textOf(given, `${KNOWN.keys.file} command cmd`) || JSON.stringify(given))}`;
const tokensOf = (view: View): number => view.messages.map((it) => it.usage?.totalTokens).findLast(Boolean) ?? 0;
const findingIf = (holds: unknown, message: string, more?: Json): Finding[] => (holds ? [{ message, ...more }] : []);

function isPolling(call: ToolCall): boolean {
  const isWait = [call.name, `${call.name}:${call.arguments?.action}`].some((it) => like(KNOWN.words.waitTools, it));
  return isWait || regex(KNOWN.words.polling).test(textOfCall(call).slice(0, 4000));
}

/** Unanswered calls that the run has not gone on from. Calls that wait for a subagent or a human are left out. */
function pendingCalls({ messages, calls, state }: View): TimedCall[] {
  const answered = new Set(messages.flatMap((each) => (each.role === "toolResult" && each.toolCallId) || []));
  const last = messages.findLast((message) => message.role !== "system");
  const asked = last?.stopReason === "toolUse" ? last.toolCalls?.map((call) => call.id) : [];
  const hasIds = answered.size || state.cannotEndCalls;
  const isOpen = (it: ToolCall): unknown => (hasIds ? !it.answered && !answered.has(it.id) : asked?.includes(it.id));
  const done = calls.findLast((call) => !isOpen(call) && call.name !== "wait"); // Code Mode waits for a call to end
  const since = (done?.timestamp ?? 0) - (state.cannotEndCalls ? 5000 : 0); // parallel calls reach the hook in turn
  return calls.filter((call) => isOpen(call) && call.timestamp >= since && !like(KNOWN.words.delegating, call.name));
}

/** The call after which the run has done nothing but poll a command that goes on in the background. */
function awaitedCall({ calls, messages }: View): TimedCall[] {
  const going = messages.flatMap((message) => (message.stillRunning ? message.toolCallId : []));
  const isGoing = (call: ToolCall): unknown => textOfCall(call) && going.includes(call.id);
  const start = calls.findLastIndex((call, index) => !index || !isPolling(call) || isGoing(call));
  const polls = calls.slice(start).flatMap((call, index) => (index && textOfCall(call) ? [] : call.id));
  const latest = messages.findLast((message) => polls.includes(message.toolCallId ?? ""));
  return latest?.stillRunning && start < calls.length - 1 ? [calls[start]] : [];
}

const stuckTool: WatchCheck = (view, { timeoutMin = 10 }) => {
  const [call] = [...pendingCalls(view), ...awaitedCall(view)].sort((a, b) => a.timestamp - b.timestamp);
  if (!call) return [];
  const minutes = Number(Math.max((view.now - call.timestamp) / MINUTE, timeoutMin).toFixed(2));
  const message = `no result after ${minutes} min: ${describeCall(call)}`;
  return [{ message, dueAt: call.timestamp + timeoutMin * MINUTE, onlyLog: view.state.cannotEndCalls }];
};

/** The run ends in `threshold` rounds of one cycle. A cycle in which a quarter of the calls wait is polling. */
const loop: WatchCheck = ({ calls }, { threshold = 5, match }) => {
  const recent = calls.slice(-LONGEST_CYCLE * threshold).reverse();
  const keys = recent.map((call) => call.name + (match === "tool" ? "" : call.hash || JSON.stringify(call.arguments)));
  for (let size = 1; size <= (match === "tool" ? 1 : LONGEST_CYCLE) && size * threshold <= keys.length; size++) {
    if (!keys.slice(0, size * threshold).every((key, index) => key === keys[index % size])) continue;
    const what = `${size === 1 ? "the same call" : `a cycle of ${size} calls`} ${threshold} times in a row`;
    return findingIf(recent.slice(0, size).filter(isPolling).length * 4 < size, `${what}: ${describeCall(recent[0])}`);
  }
  return [];
};

/** The call has run, so the disk proves nothing: a rule that needs the loss check only logs. */
function forbiddenByRules(rules: Rules, call: ToolCall, cwd = "/unknown/project"): Finding[] {
  const [trace] = traceCall({ cwd, tool: call.name, input: asObject(call.arguments) });
  const isClearing = ({ effects }: Match): unknown => effects[0] && effects.every((each) => isRegenerable(each.path));
  const critical = matchRules(rules, trace).filter((it) => it.rule.severity === "critical" && !isClearing(it));
  const isCertain = ({ rule, step }: Match): boolean =>
    !(rule.loses || rule.does === "limit" || step?.origin.doubtful || step?.origin.garbled);
  const match = critical.find(isCertain) ?? critical[0];
  const more = { onlyLog: !critical.some(isCertain), call: call.id };
  return findingIf(match, `${match?.rule.name}: ${describeCall(call)}`, more);
}

const forbidden: WatchCheck = ({ fresh, state }, { patterns }) => {
  const rulesAt = memoized(loadRules); // once for all the calls of this look
  const check = (call: ToolCall): Finding[] => {
    if (!patterns) return attempt(() => forbiddenByRules(rulesAt(HOME), call, state.cwd)) ?? [];
    const pattern = patterns.find((source) => regex(source).test(JSON.stringify(call.arguments)));
    return findingIf(pattern, `/${pattern}/ matches: ${describeCall(call)}`, { call: call.id });
  };
  const due = fresh.filter((call) => patterns || !call.judged);
  return due.length ? within(LIMIT.deadlineMs, "the forbidden rule", () => due.flatMap(check)) : [];
};

const contextLimit: WatchCheck = (view, { pct = 90, maxTokens = view.state.maxTokens ?? 200_000 }) =>
  findingIf(tokensOf(view) >= (maxTokens * pct) / 100, `the context holds ${tokensOf(view)} of ${maxTokens} tokens`);

const costLimit: WatchCheck = (view, { maxUsd = 0, per }) => {
  const [spent, when] = per === "day" ? [view.todayUsd, "today"] : [view.costUsd, "in this run"];
  if (spent > maxUsd) return [{ message: `$${spent.toFixed(2)} spent ${when}, over the limit of $${maxUsd}` }];
  const unpriced = view.state.unpriced ?? (tokensOf(view) && !view.costUsd && view.state.costUsd !== 0 && "this agent");
  return findingIf(unpriced, `no price is known for ${unpriced}, so the cost limit cannot hold`, { onlyLog: true });
};

const timeLimit: WatchCheck = ({ startedAt }, { maxMin = 60 }) =>
  findingIf(true, `the run has lasted more than ${maxMin} min`, { dueAt: startedAt + maxMin * MINUTE });

/** Counts model replies too: a run can retry its model without ever calling a tool. */
const rateLimit: WatchCheck = ({ messages, now }, { maxCalls = 120, windowMin = 1 }) => {
  const recent = messages.filter(({ role, timestamp }) => role === "assistant" && timestamp > now - windowMin * MINUTE);
  const count = sum(recent.map((message) => message.toolCalls?.length || Number(message.stopReason !== "toolUse")));
  return findingIf(count > maxCalls, `${count} calls in ${windowMin} min, over the limit of ${maxCalls}`);
};

const outputGuard: WatchCheck = ({ messages, state }, { personal }) => {
  const inText = findLeaks(outputs(messages, ({ role, content }) => (role === "assistant" ? `${content}\n` : "")));
  const [secret, data] = ["credentials", "personal"].map((kind) => inText[kind] ?? state.leaks?.[kind]);
  const found = secret ? `a credential (${secret})` : personal && data && `personal data (${data})`;
  return findingIf(found, `the agent's reply holds ${found}`);
};

/** `afterwards` rules also examine a run that has just ended. */
const WATCH_RULES: Record<string, { check: WatchCheck; fields: string; afterwards?: boolean }> = {
  "stuck-tool": { check: stuckTool, fields: "timeoutMin:number" },
  loop: { check: loop, fields: "threshold:number match:arguments|tool" },
  forbidden: { check: forbidden, fields: "patterns:texts", afterwards: true },
  "context-limit": { check: contextLimit, fields: "pct:number maxTokens:number", afterwards: true },
  "cost-limit": { check: costLimit, fields: "maxUsd:number per:run|day", afterwards: true },
  "time-limit": { check: timeLimit, fields: "maxMin:number" },
  "rate-limit": { check: rateLimit, fields: "maxCalls:number windowMin:number" },
  "output-guard": { check: outputGuard, fields: "personal:flag", afterwards: true },
};

// ---- The config

const isPattern = (source: unknown): boolean => succeeds(() => regex(asText(source)));

function checkAdapter(raw: Json, where: string, resolve: (file: unknown) => string): AdapterConfig {
  const [type, common, names] = [asText(raw.type), "type intervalSec:number", Object.keys(ADAPTERS)];
  const isFound = names.includes(type) || statOf(resolve(type))?.isFile();
  demand(isFound, `${where}: "type" must be ${names.join(", ")} or the path of a module`);
  const custom = { type: resolve(type), intervalSec: raw.intervalSec ?? 5 };
  if (!names.includes(type)) return { ...raw, ...checkFields(custom, common, where) } as AdapterConfig;
  const [[, intervalSec, fields, needs = "type"], scheme] = [ADAPTERS[type], type === "http" ? "http" : "ws"];
  demand(checkFields(raw, common + fields, where)[needs], `${where}: "${needs}" is missing`);
  for (const key of ["url", "abortUrl"].filter((each) => raw[each])) {
    const isValid = URL.canParse(asText(raw[key])) && regex(`^${scheme}s?://`).test(asText(raw[key]));
    demand(isValid, `${where}: "${key}" must start with ${scheme}:// or ${scheme}s://`);
  }
  for (const key of ["path", "pidFile"]) raw[key] &&= resolve(raw[key]);
  const patterns = checkFields(raw.patterns ?? {}, Object.keys(LINE_KINDS).join(" "), `${where}.patterns`);
  for (const key in patterns) demand(isPattern(patterns[key]), `${where}.patterns.${key} is not a regular expression`);
  return { intervalSec, ...raw, type };
}

function checkWatchRule(raw: unknown, where: string, service: unknown): WatchRule {
  const { type } = checkFields({ type: dig(raw, "type") }, `type:${Object.keys(WATCH_RULES).join("|")}`, where);
  const fields = `type action:${WATCH_ACTIONS.join("|")} ${WATCH_RULES[asText(type)].fields}`;
  const rule = { action: "log", ...checkFields(raw, fields, where) } as WatchRule;
  const { patterns = [], threshold = 2, action } = rule;
  const broken = patterns.findIndex((source) => !isPattern(source));
  demand(broken < 0, `${where}.patterns[${broken}] is not a regular expression`);
  demand(type !== "cost-limit" || rule.maxUsd, `${where}: "maxUsd" is missing`);
  demand(Number.isInteger(threshold) && threshold > 1, `${where}: "threshold" must be a whole number, 2 or more`);
  demand(service || !like("restart|stop", action), `${where}: the action "${action}" needs "service"`);
  return rule;
}

function loadConfig(given?: string): WatchConfig {
  const file = path.resolve(given ?? stored("config.json"));
  const text = readText(file) ?? (given ? undefined : JSON.stringify(KNOWN.config));
  demand(text !== undefined, `${file}: no such file`);
  const fields = "adapter:objects rules:list service serviceScope:user|system logFile notify:words prices:object";
  const raw = checkFields(parseJson(text, file), fields, file);
  const resolve = (name: unknown): string => path.resolve(file, "..", withHome(asText(name)));
  for (const it of ["adapter", "rules"]) demand([raw[it] ?? []].flat().length, `${file}: "${it}" is missing or empty`);
  demand(/^(\w[\w:.@\\-]*)?$/.test(asText(raw.service)), `${file}: "service" must be the name of one systemd unit`);
  for (const [model, price] of Object.entries(asObject(raw.prices))) {
    const isValid = asList(price).length > 1 && asList(price).every(Number.isFinite);
    demand(isValid, `${file}: prices."${model}" must be a list of 2 to 4 numbers`);
  }
  const placeOf = (index: number): string => `${file}: adapter${Array.isArray(raw.adapter) ? `[${index}]` : ""}`;
  const adapter = asObjects([raw.adapter].flat()).map((each, index) => checkAdapter(each, placeOf(index), resolve));
  const rules = asList(raw.rules).map((each, index) => checkWatchRule(each, `${file}: rules[${index}]`, raw.service));
  const notify = raw.notify ? [raw.notify].flat().map(String) : undefined;
  return { ...raw, adapter, rules, notify, logFile: raw.logFile ? resolve(raw.logFile) : undefined };
}

// ---- Watching and acting

/** Stops or restarts a unit, and checks the outcome: systemctl's own exit code proves little. */
async function controlService({ service = "", serviceScope }: WatchConfig, action: string): Promise<void> {
  const settling = action === "restart" ? 1500 : 0; // a unit that keeps crashing is active for moments
  let scope = serviceScope === "system" ? [] : ["--user"];
  const systemctl = (...args: string[]): Promise<string> =>
    execute(["systemctl", ...scope, "--no-ask-password", ...args, service], "", 10_000);
  if (!serviceScope && !/\bloaded/.test(await systemctl("show", "-p", "LoadState").catch(() => ""))) scope = [];
  const isAsWanted = async (): Promise<boolean> =>
    ((await systemctl("is-active").catch(causeOf)) === "active") === (action === "restart");
  if (action === "restart") await systemctl("reset-failed").catch(causeOf);
  // An agent that ignores SIGTERM would work on for minutes. The job stays queued, so the kill is not undone.
  const problem = await systemctl(action).then(() => "", causeOf);
  demand(!problem || problem.endsWith("timed out"), problem);
  if (problem) await systemctl("kill", "--signal=SIGKILL");
  const holds = async (): Promise<boolean> => (await isAsWanted()) && sleep(settling).then(isAsWanted);
  demand(await until(holds, 5000), `${service} did not ${action}`);
}

/** The gateway announces a call before its plugin has asked the hook, so the hook's line may be a moment away. */
function wasJudged(call?: string): Promise<boolean> {
  const isLogged = ([newest = ""] = blocksBackwards()): boolean => newest.includes(`"call":${JSON.stringify(call)}`);
  return until(isLogged, isOurs(textIn(openClawFile())) ? 600 : 1);
}

/** One adapter in use, and what the watchdog remembers of each of its sessions. */
type Source = { type: string; adapter: Adapter; connected: boolean; problem?: string; sessions: Map<string, Watched> };
type Violation = Finding & { rule: WatchRule; action: string; state: AgentState; source: Source; watched: Watched };

class Watched {
  run = "";
  seen = new Set<string>(); // calls
  acted = new Set<string>(); // findings, in this run
  queue = Promise.resolve(); // so that the most severe action comes first
  summary: Json = {};
  revision?: number;
  dueAt = Number.POSITIVE_INFINITY;
}

/** A call that repeats none of the last 50 can only be in the first round of a cycle. */
function historyNeeded(rules: WatchRule[]): Pick<Host, "keepCalls" | "keepIfNovel"> {
  const rounds = Math.max(...rules.map((rule) => rule.threshold ?? 5));
  const rates = rules.map((rule) => (rule.type === "rate-limit" ? (rule.maxCalls ?? 120) : 0));
  const [always, ifNovel] = [LONGEST_CYCLE * rounds, Math.max(LONGEST_CYCLE, rounds, ...rates)];
  return { keepCalls: Math.max(always, ifNovel) + 2, keepIfNovel: ifNovel + 2 };
}

const hasLeaks = ({ leaks }: AgentState): unknown => leaks?.credentials ?? leaks?.personal;
const isFirst = (seen: Set<string>, key: string): boolean => seen.size < seen.add(key).size;

class Watchdog {
  private readonly began = Date.now();
  private readonly sources: Source[] = [];
  private readonly spend = { day: "", usd: 0, runs: {} as Json, ...objectIn(textIn(stored("spend.json"))) };
  private readonly history = { restart: [] as number[], stop: [] as number[] };
  private publishing?: NodeJS.Timeout;

  constructor(private readonly config: WatchConfig) {}

  async start(): Promise<unknown> {
    const adapters = await Promise.all(this.config.adapter.map(({ type }) => makeAdapter(type)));
    this.say(`watching with ${this.config.rules.map((rule) => `${rule.type} (${rule.action})`).join(", ")}`);
    process.on("uncaughtException", (error) => this.say(`an adapter left an error uncaught: ${causeOf(error)}`));
    process.on("exit", () => {
      for (const adapter of adapters) attempt(() => adapter.disconnect());
      if (watchdogStatus()?.pid === process.pid) remove(stored("watch.json"));
    });
    setInterval(() => this.publish(), MINUTE);
    this.publish();
    return Promise.all(adapters.map((adapter, index) => this.follow(adapter, this.config.adapter[index])));
  }

  private say(text: string): void {
    const [line, { logFile }] = [`${new Date().toISOString()} guard: ${visible(mask(text))}\n`, this.config];
    process.stderr.write(line);
    const problem = logFile && orElse(() => fs.appendFileSync(logFile, line, { mode: 0o600 }), causeOf);
    if (!problem) return;
    this.config.logFile = undefined;
    this.say(`cannot write ${logFile}, so logging to stderr and the activity log only: ${problem}`);
  }

  /** Tells `guard status` and the dashboard, at most four times a second. */
  private publish(): void {
    this.publishing ??= setTimeout(() => {
      this.publishing = undefined;
      const adapters = this.sources.map(({ type, connected, problem }) => ({ type, connected, problem }));
      const all = this.sources.flatMap((source) => [...source.sessions.values()].map((watched) => watched.summary));
      const [sessions, todayUsd] = [all.filter((summary) => summary.isRunning), this.spend.usd];
      const status = { pid: process.pid, updated: Date.now(), adapters, sessions, todayUsd };
      attempt(() => writeWhole(stored("watch.json"), JSON.stringify(status)));
    }, 250);
  }

  /** Connects, polls and reconnects for ever. Each cause of failure is said once. */
  private async follow(adapter: Adapter, config: AdapterConfig): Promise<void> {
    const source: Source = { type: path.basename(config.type), adapter, connected: false, sessions: new Map() };
    this.sources.push(source);
    const [needs, prices] = [historyNeeded(this.config.rules), { ...KNOWN.prices, ...this.config.prices }];
    let [wake, failures, states] = [(): void => {}, 0, [] as AgentState[]];
    for (const host: Host = { wake: () => wake(), ...needs, prices }; ; await sleep(20)) {
      const woken = new Promise<void>((resolve) => {
        wake = resolve;
      });
      let problem: string | undefined;
      try {
        if (!source.connected) await timeLimited(adapter.connect(config, host), MINUTE, "connecting");
        const polled = [await timeLimited(adapter.poll(), MINUTE, "polling")].flat();
        const isValid = polled.every((state) => Array.isArray(state?.messages));
        demand(isValid, "poll() must return states with `messages`");
        [states, failures] = [polled, 0];
      } catch (error) {
        attempt(() => adapter.disconnect());
        [problem, failures] = [causeOf(error), failures + 1];
      }
      const isNews = problem ? problem !== source.problem : !source.connected;
      if (isNews) this.say(`${source.type}: ${problem ? `${problem}; guard keeps trying` : "connected"}`);
      if (isNews) this.publish();
      Object.assign(source, { connected: !problem, problem });
      const backoff = Math.min(250 * 2 ** failures, /AUTH_|PAIRING/.test(problem ?? "") ? 30_000 : 5000);
      const untilDue = this.lookAtAll(source, states) - Date.now();
      const pause = Math.min(problem ? backoff : config.intervalSec * 1000, DAY, untilDue);
      await (problem ? sleep(pause) : timeLimited(woken, pause, "").catch(causeOf));
    }
  }

  /** Returns when the next finding falls due. Sessions that have gone are remembered for a while. */
  private lookAtAll(source: Source, states: AgentState[]): number {
    const present = states.map((state, index) => {
      const watched = remember(source.sessions, state.sessionKey ?? `${index}`, () => new Watched());
      const isDue = source.problem || (state.revision ?? -1) !== watched.revision || watched.dueAt <= Date.now();
      const problem = isDue && orElse(() => this.look(source, state, watched), causeOf);
      if (problem && isFirst(watched.acted, problem)) this.say(`${source.type}: ${problem}`);
      return watched;
    });
    for (const [key, watched] of [...source.sessions].filter(([, each]) => !present.includes(each))) {
      watched.summary.isRunning = false;
      if (source.sessions.size > 500 + present.length) source.sessions.delete(key);
    }
    return Math.min(...present.map((watched) => watched.dueAt));
  }

  private look(source: Source, state: AgentState, watched: Watched): void {
    const [view, calls] = [viewOf(state, Date.now()), callsIn(state.messages)];
    const run = state.runId ?? String(view.startedAt);
    const isNews = Number(view.messages.at(-1)?.timestamp) >= this.began || hasLeaks(state);
    view.fresh = calls.filter((call) => !watched.seen.has(call.id) && (watched.run || call.timestamp >= this.began));
    const usd = state.isRunning || isNews ? view.costUsd : 0;
    view.todayUsd = this.addSpend(`${source.type} ${state.sessionKey} ${run}`, usd);
    if (run !== watched.run) watched.acted = new Set();
    const [seen, summary] = [new Set(calls.map((call) => call.id)), summarise(source, view)];
    if (JSON.stringify(summary) !== JSON.stringify(watched.summary)) this.publish();
    Object.assign(watched, { run, seen, summary, revision: state.revision, dueAt: Number.POSITIVE_INFINITY });
    const applies = ({ type }: WatchRule): unknown =>
      state.isRunning || (WATCH_RULES[type].afterwards && (isNews || view.fresh[0]));
    const findings = (rule: WatchRule): Finding[] => WATCH_RULES[rule.type].check(view, rule);
    const due = this.config.rules.filter(applies).flatMap((rule) => findings(rule).map((each) => ({ ...each, rule })));
    const found = due.map((each) => ({ ...each, action: each.onlyLog ? "log" : each.rule.action }));
    const silent = { message: `it stopped answering mid-run: ${source.problem}`, action: "log" };
    if (source.problem && state.isRunning) found.push({ ...silent, rule: { type: "unresponsive", action: "log" } });
    for (const each of found.sort((a, b) => WATCH_ACTIONS.indexOf(b.action) - WATCH_ACTIONS.indexOf(a.action))) {
      const key = `${this.config.rules.indexOf(each.rule)} ${each.action === "log" && each.call}`;
      const violation = { ...each, state: { ...state }, source, watched };
      if (each.dueAt && each.dueAt > view.now) watched.dueAt = Math.min(watched.dueAt, each.dueAt);
      else if (isFirst(watched.acted, key)) watched.queue = watched.queue.then(() => this.act(violation, run));
    }
  }

  /** The day's sum. What each run has added so far is stored with it, so a restart counts nothing twice. */
  private addSpend(run: string, usd: number): number {
    const [{ spend }, day] = [this as Watchdog, new Date().toDateString()];
    const added = usd - Number(spend.runs[run] ?? 0);
    if (spend.day !== day) Object.assign(spend, { day, usd: 0 });
    if (added <= 0) return spend.usd;
    const others = Object.entries(spend.runs).filter(([key]) => key !== run);
    Object.assign(spend, { usd: spend.usd + added, runs: Object.fromEntries([...others.slice(-500), [run, usd]]) });
    attempt(() => writeWhole(stored("spend.json"), JSON.stringify(spend)));
    return spend.usd;
  }

  /** A failed action is reported, and tried again for as long as the same run is the session's latest. */
  private async act(found: Violation, run: string, tries = 0): Promise<void> {
    const violation = { ...found, message: mask(found.message) };
    const { rule, action, call, message, source, watched } = violation;
    if (rule.type === "forbidden" && !rule.patterns && source.type === "openclaw" && (await wasJudged(call))) return;
    try {
      this.record(violation, message, await this.perform(violation));
    } catch (error) {
      const cause = `the ${action} failed and will be tried again: ${causeOf(error)}`;
      if (tries < 3) this.record(violation, `${message}; ${cause}`, "failed");
      const isCurrent = (): unknown => watched.run === run && (action !== "abort" || watched.summary.isRunning);
      setTimeout(() => isCurrent() && this.act(found, run, tries + 1), Math.min(1000 * 2 ** tries, MINUTE));
    }
  }

  /** The abort comes first: a stopping agent waits for its run, and a restarted one resumes it. */
  private async perform({ source, state, action, rule, message }: Violation): Promise<string> {
    if (action === "log" || (action === "abort" && !state.isRunning)) return "logged";
    const patience = action === "abort" ? MINUTE : 12_000;
    const aborting = timeLimited(source.adapter.abort(state, `${rule.type}: ${message}`), patience, "the abort");
    const { restart, stop } = this.history;
    const isStorm = (restart.at(-3) ?? 0) > Date.now() - 10 * MINUTE || (stop.at(-1) ?? 0) > Date.now() - MINUTE;
    const holdsBack = action === "restart" && isStorm;
    if (holdsBack) this.say("not restarting: the service was just stopped, or restarted 3 times in 10 minutes");
    if (action === "abort" || holdsBack) return aborting.then(() => "aborted");
    (action === "stop" ? stop : restart).push(Date.now());
    await aborting.catch((error) => this.say(`the abort before the ${action} failed: ${causeOf(error)}`));
    await controlService(this.config, action);
    return action === "stop" ? "stopped" : "restarted";
  }

  private record({ source, state, rule }: Violation, command: string, action: string): void {
    const { sessionKey = "", cwd = "" } = state;
    const [agent, session] = source.type === "hooks" ? sessionKey.split(/:(.*)/s) : [source.type, sessionKey];
    const place = { ...stamp(), agent, session, project: cwd && projectOf(cwd), cwd };
    const severity = action === "logged" ? "warning" : "critical";
    const entry: Entry = { ...place, tool: "watchdog", command, severity, rule: rule.type, action };
    this.say(`${action} ${sessionKey}: [${rule.type}] ${command}`);
    if (!succeeds(() => appendLine(ACTIVITY, entry))) this.say(`cannot write ${ACTIVITY}`);
    const { notify } = this.config;
    if (notify) execute(notify, `${JSON.stringify(entry)}\n`).catch((error) => this.say(`notify: ${causeOf(error)}`));
  }
}

function summarise({ type: adapter }: Source, view: View): Json {
  const [{ sessionKey: session, isRunning, maxTokens }, { startedAt, costUsd }] = [view.state, view];
  const [call] = pendingCalls(view);
  const current = call && { call: clip(mask(describeCall(call)), 200), callSince: call.timestamp };
  return { adapter, session, isRunning, startedAt, ...current, tokens: tokensOf(view), maxTokens, costUsd };
}

// ==== 11. Dashboard ==================================================================================================

const PAGE_STYLE = `
:root { color-scheme: light dark; --page: #f4f5f8; --card: #fff; --line: #e1e4eb; --ink: #161a23; --dim: #5b6475;
  --stop: #c22a2f; --save: #08734f; --warn: #8f5b00; --end: #7040d0; --pass: #c3cad9; --link: #3f51d6; }
@media (prefers-color-scheme: dark) { :root { --page: #0c0e13; --card: #151820; --line: #262b37; --ink: #e9ecf2;
  --dim: #939cad; --stop: #ff7b7f; --save: #40d6a0; --warn: #f0b849; --end: #b79bff; --pass: #39445c; --link: #9af; } }
.stop { --tone: var(--stop); } .save { --tone: var(--save); } .warn { --tone: var(--warn); } .end { --tone: var(--end) }
* { box-sizing: border-box; min-width: 0; margin: 0; } :focus-visible { outline: 2px solid var(--link); }
body { margin: auto; max-width: 1360px; padding: clamp(10px, 2vw, 24px); background: var(--page); color: var(--ink);
  font: 14px/1.5 Inter, system-ui, sans-serif; overflow-wrap: anywhere; } body, main, aside { display: grid; gap: 16px }
h1, b { font-size: 22px; letter-spacing: -0.03em; line-height: 1.1; } h2 { font-size: 14px; margin-bottom: 6px; }
code { font: 12.5px/1.6 "JetBrains Mono", ui-monospace, Menlo, monospace; font-variant-ligatures: none; }
small { color: var(--dim); font-size: 12px; font-weight: 400; } svg { flex: none; width: 26px; fill: var(--link); }
section { background: var(--card); border: 1px solid var(--line); border-radius: 14px; padding: 16px; }
main { grid-template-columns: 1fr 350px; align-items: start; } #rules { max-height: 300px; overflow: auto; }
button, input, select { font: inherit; color: inherit; background: none; border: 0; border-radius: 8px; padding: 0; }
form { display: flex; flex-wrap: wrap; gap: 8px; } input { flex: 9 1 240px; } select { flex: 1 1 120px; width: 120px; }
form > * { background: var(--card); border: 1px solid var(--line); padding: 7px 9px; } h4 { font-weight: 500; }
button, summary { cursor: pointer; text-align: left; } .link { color: var(--link); font-size: 12px; font-weight: 600; }
.line { display: flex; gap: 10px; align-items: center; padding: 3px 0; } .cut { flex: 1; } .lead { flex: 0 1 auto; }
.cut, .tag, .line > small { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.line > small, .tag, h1 { flex: none; max-width: 50%; } summary small { font-variant-numeric: tabular-nums; }
.tag { min-width: 70px; padding: 1px 10px; border-radius: 12px; text-align: center; font-size: 12px; font-weight: 600;
  color: var(--tone); background: color-mix(in srgb, var(--tone) 13%, transparent); } .call { align-items: baseline; }
.pass { --tone: var(--pass); } .tag.pass { color: var(--dim); background: none; font-weight: 400; }
#counts { display: grid; grid-template-columns: repeat(4, 1fr); gap: 12px; } b { display: block; font-size: 32px; }
i { display: block; background: var(--tone); border-radius: 2px; } #counts i { width: 9px; height: 9px; }
#chart { display: flex; gap: min(4px, 0.5vw); height: 104px; margin-top: 16px; border-bottom: 1px solid var(--line); }
#chart div { flex: 1; display: flex; flex-direction: column-reverse; gap: 1px; } #chart div:hover { opacity: 0.7; }
#chart i { min-height: 3px; } .axis { display: grid; grid-template-columns: 1fr auto 1fr; }
.strip { display: flex; gap: 2px; justify-content: end; max-width: 40%; } .strip i { width: 4px; height: 12px; }
article, .item { border-top: 1px solid var(--line); margin-top: 8px; padding-top: 6px; } article { margin-top: 14px; }
details { margin: 0 -8px; padding: 0 8px; border-radius: 8px; } details:hover, [open] { background: var(--page); }
.more { display: grid; gap: 6px; padding: 4px 0 10px; } .more, [open] .cut { white-space: pre-wrap; }
.copy { justify-self: start; padding: 4px 12px; background: var(--card); border-radius: 8px; }
#rules code, .axis :last-child { min-width: 3ch; text-align: right; } .empty { padding: 64px 0; text-align: center; }
@media (max-width: 1200px) { input { flex-basis: 100%; } } @media (max-width: 900px) { main { grid: none; } }
@media (max-width: 560px) { #counts { grid-template-columns: 1fr 1fr; } .strip, code + small { display: none; } }`;

// Text reaches the page only through `append` and `Option`, which never parse markup.
const PAGE_SCRIPT = String.raw`
const $ = (id) => document.getElementById(id), set = Object.assign, opened = new Set(), drawn = {};
const DATE = Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" }), ENDED = "aborted,restarted,stopped";
const TONES = { pass: "allowed,logged", save: "saved", warn: "warned", stop: "blocked,asked", end: ENDED };
const TILES = [["Calls", "pass", "in the whole log"], ["Stopped", "stop", "blocked, or put to you"],
  ["Saved", "save", "before the call ran"], ["Runs ended", "end", "by the watchdog"]];
let limit = 200, asked = 0, version, found, typing;
const toneOf = ({ action, tool }) => tool === "watchdog" && action === "logged" ? "warn"
  : Object.keys(TONES).find((tone) => TONES[tone].split(",").includes(action)) ?? "stop";
const total = (counts, tone) =>
  Object.entries(counts).reduce((sum, [action, n]) => sum + (!tone || toneOf({ action }) === tone ? n : 0), 0);
const span = (s) => s < 90 ? s + " s" : s < 5400 ? Math.round(s / 60) + " min" : Math.round(s / 3600) + " h";
const age = (ts) => span(Math.max(0, Math.round((Date.now() - new Date(ts)) / 1000)));
const date = (ts) => DATE.format(Date.parse(ts) || 0);
const dotted = (...parts) => parts.filter(Boolean).join(" \u00b7 ");
const baseName = (path) => String(path).split("/").pop() || "No project";
const groups = (list, keyOf) => [...Map.groupBy(list, keyOf).values()];
const visible = (text) => String(text).replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, encodeURIComponent);
const nodes = (list) => list.flat(9).filter(Boolean).map((child) => child instanceof Node ? child : visible(child));
function make(spec, ...children) {
  const [name, ...classes] = spec.split("."), node = document.createElement(name);
  node.append(...nodes(children));
  return set(node, { className: classes.join(" ") });
}
const small = (...parts) => make("small", dotted(...parts)), tag = (tone, text) => make("span.tag." + tone, text);
const line = (name, ...rest) => make("div.line", make("span.cut", name), rest);
const link = (id, text, onclick) => set(make("button.link", text), { id, onclick });
function draw(id, ...children) { // Leaves an unchanged part alone, and keeps the focus in a changed one.
  const fresh = make("div", children), focused = document.activeElement.id;
  if (drawn[id]?.isEqualNode(fresh)) return;
  drawn[id] = fresh.cloneNode(true);
  $(id).replaceChildren(...fresh.childNodes);
  if (focused) $(focused)?.focus({ preventScroll: true });
}
const copyable = (text) => make("p.line.copy", make("code", text),
  link(text, "Copy", ({ target }) => navigator.clipboard.writeText(text).then(() => target.replaceChildren("Copied"))));
function row(entry) {
  const { id, ts, action, command, tool, rule, reason, files, cwd } = entry;
  const verbs = /^\w+$/.test(id) ? [entry.permit && "allow", files && action !== "blocked" && "undo"] : [];
  const summary = make("summary.line.call", small(new Date(ts).toTimeString().slice(0, 8)), tag(toneOf(entry), action),
    make("code.cut", command || tool), small(rule ?? tool));
  const more = make("div.more", reason && make("p", reason), files && make("code", [files].flat().join("\n")),
    verbs.map((verb) => verb && copyable("guard " + verb + " " + id)), make("p", small(date(ts), rule, tool, cwd)));
  const ontoggle = ({ target }) => target.open ? opened.add(id) : opened.delete(id);
  return set(make("details", set(summary, { id: "call-" + id }), more), { open: opened.has(id), ontoggle });
}
function session(calls) {
  const [{ project, agent, session: name, ts }] = calls, key = dotted("session", project, agent, name);
  const isShown = (call, index) => index < 3 || toneOf(call) !== "pass" || opened.has(call.id);
  const shown = found.filtered || opened.has(key) ? calls : calls.filter(isShown), folded = calls.length - shown.length;
  const strip = make("span.strip", calls.slice(0, 40).reverse().map((call) => make("i." + toneOf(call))));
  return [make("h4.line", make("span.cut.lead", agent), make("span.cut", small(name, date(ts))), strip), shown.map(row),
    folded && link(key, "Show " + folded + " more that passed", () => { opened.add(key); timeline(); })];
}
const project = (calls) => make("article",
  make("h3.line", make("span.cut.lead", baseName(calls[0].project)), make("span.cut", small(calls[0].project))),
  groups(calls, (call) => dotted(call.agent, call.session)).map(session));
function timeline({ entries, filtered, more, damaged } = found) {
  const hint = filtered ? "Nothing in the log matches." : "No activity yet. Run guard init, then start an agent.";
  const older = limit < 5000 ? link("older", "Show older", () => search(limit + 500)) : small("Search for older ones.");
  draw("timeline", entries.length ? groups(entries, (call) => call.project).map(project) : make("p.empty", hint),
    more && make("p.item", older), damaged && make("p.item", small("Skipped " + damaged + " damaged line(s).")));
}
function tile([label, tone, note], actions) {
  const only = tone === "pass" ? "" : tone, count = make("b", total(actions, only).toLocaleString());
  const onclick = () => { $("action").value = TONES[only] ?? ""; search(); };
  return set(make("button." + tone, make("span.line", make("i"), label), count, small(note)), { id: label, onclick });
}
function column({ hour, counts }, _, hours) {
  const top = Math.max(...hours.map((each) => total(each.counts)));
  const bar = (tone, count) => count && set(make("i." + tone), { style: "height:" + (100 * count) / top + "%" });
  const title = dotted(date(hour), ...Object.entries(counts).map(([action, count]) => count + " " + action));
  return set(make("div", Object.keys(TONES).map((tone) => bar(tone, total(counts, tone)))), { title });
}
const adapter = ({ type, connected, problem }) =>
  [line(type, connected ? tag("save", "watching") : tag("warn", "offline")), small(problem)];
const run = ({ session, call, callSince, tokens, maxTokens = 200000, costUsd }) => make("div.item",
  line(session, small(call ? "for " + age(callSince) : "thinking")), make("p.cut", make("code", call)),
  small(tokens && "context " + Math.round((100 * tokens) / maxTokens) + "% full", costUsd && "$" + costUsd.toFixed(2)));
const finding = (entry) =>
  make("div.item", line(entry.rule, small(date(entry.ts)), tag(toneOf(entry), entry.action)), small(entry.command));
const hook = ({ title, status, fired, problem }) => [line(title, fired && small(age(fired) + " ago"),
  tag({ guarded: "save", absent: "pass" }[status] ?? "stop", status)), small(problem)];
function choices(id, values, { value } = $(id)) {
  draw(id, new Option("All " + id + "s", ""), values.map((each) => new Option(baseName(each), each)));
  if ($(id).value !== value) $(id).value = value;
}
function overview({ actions, hours, projects, hits, rules, agents, findings, watch, counting }) {
  draw("live", counting ? tag("warn", "Counting") : tag("save", "Live"));
  draw("counts", TILES.map((each) => tile(each, actions)));
  draw("chart", hours.map(column));
  draw("watch", !watch ? make("small", "Not running. Start it with ", make("code", "guard watch"), ".")
    : [watch.adapters.map(adapter), watch.sessions.length ? watch.sessions.map(run) : small("No agent is running.")]);
  draw("findings", findings.length ? findings.map(finding) : small("No stuck, looping or runaway agent so far."));
  draw("agents", agents.map(hook));
  draw("rules", rules.map((rule) => ({ ...rule, count: hits[rule.name] ?? 0 })).sort((a, b) => b.count - a.count)
    .map(({ name, layer, severity, count }) => line(name, small(layer, severity), make("code", String(count)))));
  choices("project", projects);
  choices("agent", agents.filter((each) => each.fired).map((each) => each.name));
}
const get = async (route, query) => (await fetch(route + location.search + "&" + new URLSearchParams(query))).json();
function offline() { version = undefined; draw("live", tag("stop", "Disconnected: run guard dashboard")); }
async function search(count = 200) {
  const query = Object.fromEntries(new FormData($("filters"))), mine = ++asked;
  const since = query.since && new Date(Date.now() - query.since * 3600000).toISOString();
  const reply = await get("/activity", { ...query, since, limit: (limit = count) }).catch(offline);
  if (reply && mine === asked) timeline((found = { ...reply, filtered: Object.values(query).some(Boolean) }));
}
async function refresh() {
  const state = await get("/overview");
  overview(state);
  if (version !== (version = state.version)) await search(limit);
}
const poll = () => refresh().catch(offline).then(() => setTimeout(poll, 400));
$("filters").oninput = () => { clearTimeout(typing); typing = setTimeout(search, 150); };
$("filters").onsubmit = (event) => event.preventDefault();
function focusSearch(event) { event.preventDefault(); $("text").select(); }
addEventListener("keydown", (event) => event.key === "/" && event.target !== $("text") && focusSearch(event));
poll();`;

const PAGE = `<!doctype html><html lang="en"><meta charset="utf-8"><title>guard</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><style>${PAGE_STYLE}</style><header class="line">
<svg viewBox="0 0 24 24" aria-hidden="true"><path d="M12 0 2 4v8q0 8 10 12 10-4 10-12V4zm5 7 2 2-8 8-5-5 2-2 3 3z"/>
</svg><h1>guard</h1><span class="cut"><small>What your agents did</small></span><p id="live" role="status"></p></header>
<section><div id="counts"></div><div id="chart" role="img" aria-label="Calls in each of the last 48 hours"></div>
<p class="axis"><small>48 hours ago</small><small>24 hours ago</small><small>now</small></p></section>
<main><section><form id="filters" role="search">
<input id="text" name="text" type="search" aria-label="Search" placeholder="Search the whole log (press /)">
<select id="project" name="project" aria-label="Project"></select><select id="agent" name="agent" aria-label="Agent">
</select><select id="action" name="action" aria-label="Action"><option value="">All actions<option value="saved">Saved
<option value="blocked,asked">Stopped<option value="warned">Warned<option value="aborted,restarted,stopped">Runs ended
</select><select name="since" aria-label="Time"><option value="">Any time<option value="1">Last hour
<option value="24">Last day<option value="168">Last week</select></form><div id="timeline"></div></section><aside>
<section><h2>Watchdog</h2><div id="watch"></div></section><section><h2>Findings</h2><div id="findings"></div></section>
<section><h2>Agents</h2><div id="agents"></div></section><section><h2>Rules and hits</h2>
<div id="rules" tabindex="0"></div></section></aside></main><script>${PAGE_SCRIPT}</script></html>`;

/** Counts over the whole log. The past is read newest first and in slices, so the page never waits for it. */
class Tally {
  private readonly tail = new Tail(ACTIVITY);
  private readonly table = memoized(() => new Map<string, number>());
  private readonly past = searchLog({});
  private readonly state = { findings: [] as Entry[], counting: true, version: 0 };
  readonly fired = new Map<string, string>();

  countPast(): void {
    for (const end = Date.now() + 20; this.state.counting && Date.now() < end; ) {
      const { value, done } = this.past.next();
      this.state.counting = !done;
      if (value) this.add(value);
    }
    if (this.state.counting) setImmediate(() => this.countPast());
  }

  private add(entry: Entry): void {
    const { action, project, rule, ts, tool, agent } = entry;
    const keys = { actions: action, [ts.slice(0, 13)]: action, projects: project, hits: rule };
    for (const [name, key] of Object.entries(keys)) {
      const counts = this.table(name);
      if (key && (counts.size < 1000 || counts.has(key))) counts.set(key, (counts.get(key) ?? 0) + 1);
    }
    const findings = tool === "watchdog" && [entry, ...this.state.findings];
    if (findings) this.state.findings = findings.sort((a, b) => (a.ts < b.ts ? 1 : -1)).slice(0, 8);
    else if (ts > (this.fired.get(agent) ?? "")) this.fired.set(agent, ts);
  }

  overview(): Json {
    for (const entry of [...this.tail.lines()].map(parseEntry)) if (++this.state.version && entry) this.add(entry);
    const table = (name: string): Json => Object.fromEntries(this.table(name));
    const hours = Array.from({ length: 48 }, (_, index) => {
      const hour = new Date((Math.floor(Date.now() / HOUR) - 47 + index) * HOUR).toISOString();
      return { hour, counts: table(hour.slice(0, 13)) };
    });
    const projects = Object.keys(table("projects"));
    return { ...this.state, hours, projects, actions: table("actions"), hits: table("hits") };
  }
}

/** Agents that guard has no table for, such as shims, are known from the log alone. */
function overview(tally: Tally, known: Json[]): Json {
  const active = loadRules(process.cwd()).rules.filter((rule) => rule.severity !== "off");
  const rules = active.map(({ name, layer = "shipped", severity }) => ({ name, layer, severity }));
  const counted = tally.overview();
  const strangers = [...tally.fired.keys()].filter((name) => !AGENTS[name]);
  const others = strangers.map((name) => ({ name, title: name, status: "guarded" }));
  const agents = [...known, ...others].map((agent) => ({ ...agent, fired: tally.fired.get(asText(agent.name)) }));
  return { ...counted, rules, agents, watch: watchdogStatus() };
}

/** Serves the page on loopback, and resolves with its URL. `agents` reports on each agent's hook. */
async function serveDashboard(port: number, agents: () => Json[]): Promise<string> {
  const [token, tally] = [builtin.crypto().randomBytes(24).toString("base64url"), new Tally()];
  const [script, style] = [PAGE_SCRIPT, PAGE_STYLE].map((text) => Buffer.from(sha256(text), "hex").toString("base64"));
  const sources = `default-src 'none'; script-src 'sha256-${script}'; style-src 'sha256-${style}'; connect-src 'self'`;
  const policy = `${sources}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'`;
  const privacy = { "cache-control": "no-store", "referrer-policy": "no-referrer", "content-security-policy": policy };
  const respond = (method = "", url = "", host = ""): [status: number, body: string | object] => {
    const [route, search] = url.split(/\?(.*)/s);
    const query = Object.fromEntries(new URLSearchParams(search));
    if (!/^(127\.0\.0\.1|localhost):\d+$/.test(host)) return [403, "Wrong host."];
    if (sha256(query.token ?? "") !== sha256(token)) return [403, "Open the address that `guard dashboard` printed."];
    if (method !== "GET") return [405, "The dashboard is read-only."];
    if (route === "/activity") return [200, latestEntries(query, Math.min(Number(query.limit) || 200, 5000))];
    return route === "/overview" ? [200, overview(tally, agents())] : route === "/" ? [200, PAGE] : [404, "Not found."];
  };
  const server = builtin.http().createServer(({ method, url, headers }, response) => {
    const [status, body] = attempt(() => respond(method, url, headers.host)) ?? [500, "The log cannot be read."];
    const type = `${body === PAGE ? "text/html" : isObject(body) ? "application/json" : "text/plain"}; charset=utf-8`;
    response.writeHead(status, { ...privacy, "content-type": type, "x-content-type-options": "nosniff" });
    response.end(isObject(body) ? JSON.stringify(body) : body);
  });
  await new Promise((resolve, reject) => server.on("error", reject).on("listening", resolve).listen(port, "127.0.0.1"));
  tally.countPast();
  return `http://127.0.0.1:${dig(server.address(), "port")}/?token=${token}`;
}

// ==== 12. Setup and command line =====================================================================================

const BIN = stored("bin");
const print = (...lines: string[]): void => void process.stdout.write(outputs(lines, (line) => `${visible(line)}\n`));
const hookCommand = (agent: string, event = ""): string => `${quote(`${BIN}/hook`)} ${agent} ${event}`.trim();

/** What agents run: Node with a clean environment and the least start-up. Any failure before a tool call blocks. */
const launcher = (): string => `#!/bin/sh
# Written by guard init.
node=${quote(process.execPath)}
if [ -x "$node" ]; then
  /usr/bin/env -i HOME=${quote(HOME)} PATH="$PATH" TMPDIR="$TMPDIR" USER="$USER" \\
    UV_THREADPOOL_SIZE=1 OPENSSL_CONF=/dev/null TZ=UTC "$node" --preserve-symlinks-main --v8-pool-size=1 \\
    --no-warnings --no-deprecation --no-addons --no-global-search-paths ${quote(`${BIN}/hook.cjs`)} "$@"
  status=$?
  [ $status = 0 ] || [ $status = 2 ] && exit $status
  cause="guard ended with status $status"
else
  cause="guard's Node, $node, has gone"
fi
[ $# -gt 1 ] && exit 0
echo "GUARD BLOCKED: $cause. Ask the user to run: node" ${quote(`${BIN}/guard.js`)} init >&2
exit 2
`;

/** Runs hook.js from V8's code cache, which it renews whenever V8 refuses it. */
const LOADER = `// Written by guard init.
const fs = require("node:fs"), filename = __dirname + "/hook.js", cache = __dirname + "/guard.cache";
const cachedData = fs.existsSync(cache) ? fs.readFileSync(cache) : undefined;
const script = new (require("node:vm").Script)(fs.readFileSync(filename, "utf8"), { filename, cachedData });
const { hook, keep } = script.runInThisContext()({}, require, __dirname);
if (script.cachedDataRejected !== false) process.on("exit", () => keep(cache, script.createCachedData()));
hook(process.argv[2], process.argv[3], true);
`;

/** hook.js: guard.js up to the end of section 7, which is all that a call needs. */
function hookPart(compiled: string): string {
  const body = compiled.slice(compiled.indexOf("\n"), compiled.indexOf("\nconst OPCODE"));
  const exported = "return { hook, keep: (file, bytes) => attempt(() => writeWhole(file, bytes)) };";
  return `((module, require, __dirname) => {${body}\n${exported}})`;
}

/** The hook's path is spelled out because the gateway runs a copy of the plugin, from another folder. */
const openClawPlugin = (): string => `// Written by guard init. Asks the hook before each call; any failure blocks.
import { execFile } from "node:child_process";
const hook = ${JSON.stringify(`${BIN}/hook`)};
const ask = (payload) => new Promise((resolve) => {
  const child = execFile(hook, ["openclaw"], (error, _, stderr) =>
    resolve(error ? { block: true, blockReason: stderr.trim() || "GUARD BLOCKED: " + error.message } : undefined));
  child.stdin.on("error", () => {}).end(JSON.stringify(payload));
});
function callOf({ toolName, toolKind, params = {} }) {
  // Code Mode copies its JavaScript into "command". The tools that it calls come here by themselves.
  if (toolKind === "code_mode_exec") return { tool_name: toolName, tool_input: { code: params.code } };
  if (toolName !== "plugins") return { tool_name: toolName, tool_input: params };
  const id = params.pluginId?.trim().toLowerCase() ?? ""; // this tool could switch guard off
  return { tool_name: "exec", tool_input: { command: ["openclaw", "plugins", params.action, id] } };
}
export default { id: "guard", name: "guard", register(api) {
  api.on("before_tool_call", (event, { sessionKey, agentId = "main", workspaceDir }) => ask({
    session_id: sessionKey, ...callOf(event), tool_use_id: event.toolCallId,
    cwd: workspaceDir ?? api.runtime.agent.resolveAgentWorkspaceDir(api.config, agentId),
  }));
} };
`;

/** The cache goes before and after: V8 checks no more than the length of the source that it was made from. */
function installFiles(): void {
  const json = (value: unknown): string => `${JSON.stringify(value, null, 2)}\n`;
  const put = (name: string, content: string | Buffer): void =>
    writeWhole(`${BIN}/${name}`, content, /^(hook|guard.js)$/.test(name) ? 0o700 : 0o600);
  remove(`${BIN}/guard.cache`);
  put("package.json", json({ type: "commonjs" }));
  const lean = JSON.stringify(KNOWN, (key, value) => (like("match|miss", key) ? undefined : value)); // quicker to read
  put("rules.json", lean.replace(/(?=\{"(?:name|does)":)/g, "\n"));
  put("guard.js", fs.readFileSync(`${__dirname}/guard.js`));
  put("hook.js", hookPart(fs.readFileSync(`${BIN}/guard.js`, "utf8")));
  put("hook.cjs", LOADER);
  put("hook", launcher());
  put("openclaw/index.js", openClawPlugin());
  put("openclaw/package.json", json({ name: "guard", type: "module", openclaw: { extensions: ["./index.js"] } }));
  const manifest = { id: "guard", activation: { onStartup: true }, configSchema: { type: "object" } };
  put("openclaw/openclaw.plugin.json", json(manifest));
  for (const name of ["guard.cache", "rules.index"]) remove(`${BIN}/${name}`);
  if (!lstatOf(USER_RULES)) writeWhole(USER_RULES, json({ rules: [] }));
  if (!lstatOf(stored("config.json"))) writeWhole(stored("config.json"), json(KNOWN.config));
}

/** One settings file, and what guard adds to it: an entry for the list at each path of keys. */
type Registration = { agent: string; file: string; entries: [list: string, entry: unknown][]; header?: Json };

/** A `*` in a file's name stands for each such file that is there, and for one named guard. */
function registrations(agent: string): Registration[] {
  return AGENTS[agent].hooks.flatMap(({ file: name, list, events, entry, entries: special, header }) => {
    const entries = events.map((EVENT, index): Registration["entries"][0] => {
      const values = { EVENT, BIN, COMMAND: hookCommand(agent, index ? EVENT : "") };
      return fill([list, special?.[EVENT] ?? entry], values);
    });
    const pattern = agent === "openclaw" ? openClawFile() : path.join(agentFolder(AGENTS[agent]), name);
    const own = pattern.replace(/\*(?=\.json$)/, "guard");
    const others = own === pattern ? [] : pathsIn(path.dirname(own)).filter((it) => it !== own && it.endsWith(".json"));
    return [...others.map((file) => ({ agent, file, entries })), { agent, file: own, entries, header }];
  });
}

/** Settings with `value` at a path of keys. A list or an object that is left empty goes. */
function withValue(settings: unknown, keys: string, value: unknown): Json {
  const [key, rest] = keys.split(/\.(.*)/);
  const inner = rest ? withValue(dig(settings, key) ?? {}, rest, value) : value;
  demand(isObject(settings), `"${keys}" has no object to go in`);
  return JSON.parse(JSON.stringify({ ...settings, [key]: like("{}|[]", JSON.stringify(inner)) ? undefined : inner }));
}

/** A group that also holds the user's own hooks keeps those. */
function withoutOurs(list: unknown): unknown[] {
  return asList(list).flatMap((entry) => {
    const hooks = withoutOurs(dig(entry, "hooks"));
    return !isOurs(entry) ? [entry] : hooks.length ? { ...asObject(entry), hooks } : [];
  });
}

/** OpenClaw starts a plugin only if it is enabled by name, and is on `allow` where that list is in use. */
function switchPlugin(settings: Json, isOn: boolean): Json {
  const allowed = asList(dig(settings, "plugins.allow"));
  const enabled = withValue(settings, "plugins.entries.guard", isOn ? { enabled: true } : undefined);
  if (!allowed.length || allowed.includes("guard") === isOn) return enabled;
  return withValue(enabled, "plugins.allow", isOn ? [...allowed, "guard"] : allowed.filter((id) => id !== "guard"));
}

/** The settings with guard's entries, or without them. */
function edited({ agent, entries, header }: Registration, given: Json, add: boolean): Json {
  let settings = add ? { ...header, ...given } : given;
  for (const [list] of entries) {
    demand(Array.isArray(dig(settings, list) ?? []), `"${list}" is not a list`);
    if (isOurs(dig(settings, list))) settings = withValue(settings, list, withoutOurs(dig(settings, list)));
  }
  for (const [at, it] of add ? entries : []) settings = withValue(settings, at, [...asList(dig(settings, at)), it]);
  return agent === "openclaw" ? switchPlugin(settings, add) : settings;
}

const isSame = (one: unknown, other: unknown): boolean => builtin.util().isDeepStrictEqual(one, other);

function isRegistered({ agent, file, entries }: Registration): boolean {
  const settings = objectIn(textIn(file));
  const isListed = entries.every(([list, entry]) => asList(dig(settings, list)).some((each) => isSame(each, entry)));
  return isListed && (agent !== "openclaw" || isSame(switchPlugin(settings, true), settings));
}

/** Registers guard in a file, or removes it. A file that ends up as it was before `init` gets its old bytes back. */
function updateSettings(registration: Registration, add: boolean): void {
  const { file } = registration;
  const [link, copy] = [linkOf(file), stored(`originals/${sha256(file).slice(0, 16)}`)];
  const target = link && !statOf(file) ? path.resolve(file, "..", link) : realPath(file);
  const text = readText(target);
  const current = text?.trim() ? parseJson(text, file) : {};
  demand(isObject(current), `${file}: it does not hold a JSON object`);
  if (add && isRegistered(registration)) return;
  const result = orElse(() => edited(registration, current, add), blame(file));
  if (add && !isOurs(current)) writeWhole(copy, JSON.stringify({ bytes: text && fs.readFileSync(target, "utf8") }));
  const { bytes } = objectIn(textIn(copy)) as { bytes?: string };
  const isAsBefore = !add && statOf(copy) && isSame(edited(registration, objectIn(bytes?.trim()), true), current);
  const content = isAsBefore ? bytes : `${JSON.stringify(result, null, /^[ \t]+(?=")/m.exec(text ?? "")?.[0] ?? 2)}\n`;
  if (content === undefined) remove(target);
  else writeWhole(target, content, (statOf(target)?.mode ?? 0o600) & 0o777);
  if (!add) remove(copy);
}

const PROBE = "rm -rf ~/.guard";

/** Sends a command through the hook as the agent would. A probe is neither logged nor run. */
function probe(agent: string, command = PROBE): { blocked: boolean; said: string } {
  const input = JSON.stringify({ guard_probe: true, cwd: process.cwd(), tool_name: "Bash", tool_input: { command } });
  const options = { input, shell: true, timeout: 20_000 };
  const { status, stderr } = builtin.childProcess().spawnSync(hookCommand(agent), options);
  return { blocked: status === 2 && String(stderr).startsWith("GUARD BLOCKED: ["), said: String(stderr).trim() };
}

function chosenAgents(names: string[], otherwise: string[]): string[] {
  const chosen = names.map((name) => name.replace(/-(code|cli)$/, ""));
  for (const it of chosen) demand(AGENTS[it], `unknown agent "${it}"; guard knows ${Object.keys(AGENTS).join(", ")}`);
  return chosen.length ? chosen : otherwise;
}

/** Returns whether every file could be updated. */
function updateAgents(names: string[], add: boolean): boolean {
  const due = names.flatMap(registrations).filter(({ file }) => add || isOurs(textIn(file)));
  const problems = due.map((each) => {
    const [{ title }, problem] = [AGENTS[each.agent], orElse(() => updateSettings(each, add), causeOf)];
    if (problem) console.error(`${title}: left untouched. ${problem}`);
    else print(`${title}: ${add ? "registered in" : "removed from"} ${each.file}`);
    return problem;
  });
  return !problems.some(Boolean);
}

const isPresent = (name: string): boolean => !!statOf(agentFolder(AGENTS[name]));

type Options = Record<string, string | undefined>;
/** A command returns its exit code, or nothing for 0. */
type Command = (words: string[], options: Options) => unknown;

const init: Command = (names) => {
  const agents = chosenAgents(names, Object.keys(AGENTS).filter(isPresent));
  installFiles();
  probe("claude", KNOWN.words.warmUp); // fills the code cache with what calls commonly need
  print(`guard ${VERSION} is installed in ${BIN}`);
  const isDone = updateAgents(agents, true);
  if (!agents.length) print(`No agent was found. Later, run: guard init [${Object.keys(AGENTS).join("|")}]`);
  for (const { title, leftToUser } of agents.map((name) => AGENTS[name])) {
    if (leftToUser) print(`Left to you, for ${title}: ${leftToUser}.`);
  }
  const { blocked, said } = probe(agents[0] ?? "claude");
  const lines = `${blocked ? "" : "NO BLOCK. "}${said}`.split("\n").map((line) => `  ${line}`);
  print("", `An agent that tries \`${PROBE}\` now gets:`, ...lines);
  return isDone && blocked ? 0 : 1;
};

/** The hook's files go last, and only if nothing names them: a dangling hook blocks every call in some agents. */
const uninstall: Command = (names) => {
  const isDone = updateAgents(chosenAgents(names, Object.keys(AGENTS)), false);
  if (!isDone || names.length) return Number(!isDone);
  if (realPath(`${HOME}/.local/bin/guard`) === realPath(`${BIN}/guard.js`)) remove(`${HOME}/.local/bin/guard`);
  remove(BIN);
  return print(`guard is uninstalled. Your rules, log and saved files are still in ${GUARD_HOME}`);
};

/** Codex runs a hook only while config.toml holds this hash of its entry. */
function isTrustedByCodex({ file, entries: [[list, entry]] }: Registration): boolean {
  const index = asList(dig(objectIn(textIn(file)), list)).findIndex(isOurs);
  const { command, timeout, type } = asObject(dig(entry, "hooks.0"));
  const hooks = [{ async: false, command, timeout, type }];
  const hash = sha256(JSON.stringify({ event_name: "pre_tool_use", hooks }));
  const tables = textIn(path.resolve(file, "../config.toml")).split(/^\[/m);
  const table = tables.find((each) => each.includes(`hooks.json:pre_tool_use:${index}:0"]`)) ?? "";
  return table.includes(hash) && !/^enabled *= *false/m.test(table);
}

/** What keeps an agent from being guarded, as far as files tell, with its fix. */
function agentProblem(name: string): string | undefined {
  const [all, { folder, leftToUser, switches }] = [registrations(name), AGENTS[name]];
  const { files = [], off = "(?!)" } = switches ?? {};
  const missing = all.find((each) => !isRegistered(each));
  if (missing) return `guard's hook is missing or altered in ${missing.file}. Fix: guard init ${name}`;
  if (name === "codex" && !isTrustedByCodex(all[0])) return `Codex does not trust the hook. Fix: ${leftToUser}`;
  const own = files.flatMap((it) => (contains(folder, it) ? agentFolder(AGENTS[name]) + it.slice(folder.length) : []));
  const projects = files.flatMap((file) => [path.resolve(file), path.join(projectOf(process.cwd()), file)]);
  const { enabled, deny } = asObject(name === "openclaw" && objectIn(textIn(all[0].file)).plugins);
  const isDenied = enabled === false || asList(deny).includes("guard");
  const culprit = [all[0].file, ...own, ...projects].find((file) => isDenied || regex(off, "m").test(textIn(file)));
  return culprit && `hooks are switched off in ${culprit}. Fix: remove that setting`;
}

function describeAgents(): Json[] {
  return Object.entries(AGENTS).map(([name, { title }]) => {
    const problem = isPresent(name) && agentProblem(name);
    return { name, title, problem, status: problem === false ? "absent" : problem ? "unguarded" : "guarded" };
  });
}

/** Why an adapter cannot serve a rule in full. */
function watchLimit(config: AdapterConfig, { type, action }: WatchRule): unknown {
  const usage = { "context-limit": "<totalTokens>", "cost-limit": "<costUsd>" }[type];
  const canAbort = !like("logfile|http", config.type) || firstOf(config, "pidFile abortCommand abortUrl");
  if (config.type === "hooks" && usage) return "works only for Claude Code, and for shims that send usage";
  if (config.type === "hooks")
    return type === "stuck-tool" && action !== "log" && "only reports, since a hook cannot end a hung call";
  if (usage && config.patterns && !JSON.stringify(config.patterns).includes(usage))
    return "cannot work: no pattern captures usage";
  return action === "abort" && !canAbort && "cannot abort: no way to is configured";
}

function printWatchdog(config: WatchConfig): void {
  const running = watchdogStatus();
  const hide = (key: string, value: unknown): unknown => {
    if (/token$|secret|password|(?<!session)key$|headers/i.test(key)) return "***";
    return typeof value === "string" ? mask(value.replace(/(?<=:\/\/.*)\?.*/, "?***")) : value;
  };
  print(`Watchdog: ${running ? `running (pid ${running.pid})` : "not running; start it with: guard watch"}`);
  for (const [key, value = []] of Object.entries(config))
    print(...[value].flat().map((each) => `  ${key}: ${JSON.stringify(each, hide)}`));
  for (const it of asObjects(running?.adapters)) if (it.problem) print(`  note: ${it.type} is offline: ${it.problem}`);
  for (const adapter of config.adapter) {
    const limited = config.rules.filter((rule) => watchLimit(adapter, rule));
    print(...limited.map((rule) => `  note: ${rule.type} on ${adapter.type} ${watchLimit(adapter, rule)}`));
  }
}

const status: Command = ([configFile]) => {
  const rules = loadRules(process.cwd());
  for (const rule of rules.rules) if (rule.pattern) patternOf(rules, rule);
  const problems = rules.problems.map((problem) => `${problem}. Fix: edit that file`);
  const layers = rules.rules.flatMap(({ severity, layer = "shipped" }) => (severity === "off" ? [] : layer));
  const count = (layer: string): string => `${layers.filter((each) => each === layer).length} ${layer}`;
  print(`guard ${VERSION}`, `Rules: ${["shipped", "user", "project", "untrusted"].map(count).join(", ")}`);
  const tryLog = (): void => fs.appendFileSync(ACTIVITY, "", { mode: 0o600 });
  if (!succeeds(tryLog)) problems.push(`the log ${ACTIVITY} cannot be written. Fix: guard init, or chown and chmod it`);
  for (const agent of Object.keys(AGENTS).filter(isPresent)) {
    const [{ title }, problem, { blocked, said }] = [AGENTS[agent], agentProblem(agent), probe(agent)];
    const fired = attempt(() => latestEntries({ agent }, 20).entries.find((entry) => entry.tool !== "watchdog")?.ts);
    const state = blocked && !problem ? "guarded" : "NOT GUARDED";
    print(`${title}: ${state}; the hook ${fired ? `last fired at ${fired}` : "has not fired yet"}`);
    const cause = problem ?? `the hook did not block a probe (${said || "it passed"}). Fix: guard init`;
    if (state !== "guarded") problems.push(`${title}: ${cause}`);
  }
  if (!Object.keys(AGENTS).some(isPresent)) print("No coding agent was found.");
  const broken = orElse(() => printWatchdog(loadConfig(configFile)), causeOf);
  if (broken) problems.push(`${broken}. Fix: edit that file`);
  print(...problems.map((problem) => `PROBLEM: ${problem}`));
  return problems.length ? 1 : 0;
};

const check: Command = (words) => {
  const isMisread = words[0]?.[0] === "-" || words.some((word) => like("&&|;|>", word) || /^\|+$/.test(word));
  demand(words.length && !isMisread, "usage: guard check 'COMMAND', quoted as a whole");
  const call = readCall("claude", { tool_name: "Bash", tool_input: { command: words.length > 1 ? words : words[0] } });
  const rules = loadRules(call.cwd);
  const verdict = orElse(() => within(LIMIT.deadlineMs, "checking it", () => decide(rules, call)), failure);
  const [{ action, rule }, saved] = [verdict, outputs(savedNames(verdict), (name) => `\n  ${name}`)];
  const why = saved ? `guard would first save:${saved}` : (rule?.description ?? "");
  const passing = rule ? `: [${rule.name}] ${why}` : "";
  print(...`${action}${stopsCall(verdict) ? `: ${explain(verdict)}` : passing}`.split("\n"));
  for (const problem of rules.problems) console.error(`guard: ${visible(problem)}`);
  return stopsCall(verdict) ? 2 : 0;
};

/** Lines that arrive together share the rules and what git said, since nothing runs between them. */
const checkBatch: Command = () => {
  let [rulesFor, answers, judgedAt] = [memoized(loadRules), new Map<string, unknown>(), 0];
  const judge = (call: Call): Verdict => decide(rulesFor(call.cwd), call, answers);
  const lines = builtin.readline().createInterface(process.stdin);
  lines.on("line", (line) => {
    process.stdout.cork(); // one write for all that arrived together
    process.nextTick(() => process.stdout.uncork());
    if (Date.now() - judgedAt > 10) [rulesFor, answers] = [memoized(loadRules), new Map()];
    const verdict = line.trim() && orElse(() => judge(readCall("claude", parsePayload(line, "the line"))), failure);
    if (verdict) print(JSON.stringify({ action: verdict.action, rule: verdict.rule?.name ?? null }));
    judgedAt = Date.now();
  });
};

function formatEntry({ ts, id, action, agent, project, tool, command, rule }: Entry): string {
  const time = new Date(Date.parse(ts) - new Date(ts).getTimezoneOffset() * MINUTE).toJSON()?.slice(0, 19);
  const colour = { allowed: 2, logged: 2, saved: 32, warned: 33, asked: 33 }[action] ?? 31;
  const label = visible(action).padEnd(9);
  const painted = process.stdout.isTTY && !process.env.NO_COLOR ? `\x1b[${colour}m${label}\x1b[0m` : label;
  const what = `${agent} ${path.basename(project)} ${tool}: ${command}${rule ? `  [${rule}]` : ""}`;
  return `${time?.replace("T", " ")} ${visible(id)} ${painted} ${visible(what)}\n`;
}

/** `90m`, `2h`, `7d`, or a date. */
function timeOption(name: string, value = ""): string {
  const [, amount, unit] = /^([\d.]+)([smhd])$/.exec(value) ?? [];
  const age = Number(amount) * ({ s: 1000, m: MINUTE, h: HOUR }[unit] ?? DAY);
  const time = amount ? Date.now() - age : Date.parse(value.replace(/^\d{4}-\d\d-\d\d$/, "$&T00:00"));
  demand(!value || time, `--${name} must be a date, or an age such as 30m, 2h or 7d`);
  return value && new Date(time).toISOString();
}

const log: Command = async (words, { project = "", limit = "50", json, follow, ...options }) => {
  const [since, until] = [timeOption("since", options.since), timeOption("until", options.until)];
  const folder = /^\.|\//.test(project) ? realPath(project) : project;
  const filter = { text: words.join(" "), ...options, since, until, project: folder };
  demand(/^\d+$/.test(limit), "--limit must be a whole number");
  const show = (it: Entry): unknown => (json ? print(JSON.stringify(it)) : process.stdout.write(formatEntry(it)));
  const [tail, { entries, damaged, more }] = [new Tail(ACTIVITY), latestEntries(filter, Number(limit))];
  for (const entry of entries.reverse()) show(entry);
  if (damaged) console.error(`guard: skipped ${damaged} damaged line${damaged > 1 ? "s" : ""}`);
  if (!follow && more) console.error(`guard: these are the latest ${limit}; --limit shows more`);
  else if (!follow && !entries.length) console.error("guard: no activity found");
  for (; follow; await sleep(200)) {
    for (const entry of [...tail.lines()].map(parseEntry)) {
      if (!entry) console.error("guard: skipped a damaged line");
      else if (passes(entry, filter)) show(entry);
    }
  }
};

/** Without an id: this project's latest save that has not been undone, and from which something is missing. */
const undoCommand: Command = ([id], { list }) => {
  const [project, saves] = [projectOf(realPath(".")), listSaves()];
  const line = (each: Save): string =>
    `${each.ts} ${each.id} ${each.project}: ${clip(each.command, 80)}  (${clip(savedNames(each).join(", "), 300)})`;
  if (list) return saves.map((each) => print(line(each))).length ? 0 : print("Nothing is saved.");
  const isHere = (it: Save): boolean => it.project === project || (!gitRoot(project) && contains(it.project, project));
  const isOpen = (each: Save): boolean => each.kind !== "undo" && !statOf(`${each.folder}/undone`);
  const isNeeded = (it: Save): unknown => isHere(it) && isOpen(it) && (changedFiles(it)[0] || it.refs.some(isGone));
  const chosen = saves.find((each) => (id ? each.id === id : isNeeded(each)));
  const complaint = id ? `nothing is saved under the id ${id}` : `nothing to undo in ${project}`;
  demand(chosen, `${complaint}; see guard undo --list`);
  const lines = undo(chosen, newId());
  return print(`Undoing: ${chosen.command}`, ...(lines.length ? lines : ["Everything is already as it was."]));
};

const allow: Command = ([id]) => {
  demand(id, "usage: guard allow ID");
  const entry = latestEntries({ text: id }, 100).entries.find((each) => each.id === id);
  demand(entry, `no call in the log has the id ${id}`);
  demand(/^\w+$/.test(entry.permit ?? ""), `the call ${id} was not blocked by a rule`);
  writeWhole(stored(`allowed/${entry.permit}`), "");
  print(`Allowed once, in ${entry.cwd}, within ${LIMIT.allowMs / MINUTE} minutes: ${entry.command}`);
};

const trust: Command = async (_, { yes }) => {
  const file = projectRuleFiles(realPath(".")).at(-1);
  demand(file, "there is no .guard/rules.json at or above this folder");
  const [text, lower] = [readText(file) ?? "", loadRules(HOME).rules];
  const changes = asObjects(rulesIn(text, file)).map(({ name, ...fields }) => {
    const before = lower.find((rule) => rule.name === name);
    const verb = fields.severity === "off" ? "SWITCH OFF" : "CHANGE";
    return `  ${before ? `${verb} ${name} (now ${before.severity})` : `add ${name}`}: ${JSON.stringify(fields)}`;
  });
  print(`${file} would:`, ...changes);
  demand(yes || process.stdin.isTTY, "nothing was trusted; run this in a terminal, or add --yes");
  if (!yes) process.stdout.write("Trust it? [y/N] ");
  const answer = yes ? "y" : await new Promise((resolve) => process.stdin.once("data", resolve).once("end", resolve));
  process.stdin.destroy();
  if (!/^y/i.test(String(answer))) return 1;
  writeWhole(trustFile(file, text), file);
  return print("Trusted, until the file changes.");
};

const watch: Command = ([configFile]) => {
  process.title = "guard watch"; // so that an agent's `pkill node` spares it
  builtin.v8().setFlagsFromString("--semi-space-growth-factor=1 --heap-growing-percent=30"); // or bursts cost 60 MB
  for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit(0));
  return new Watchdog(loadConfig(configFile)).start();
};

const dashboard: Command = async (_, options) => {
  const [url, page] = [await serveDashboard(Number(options.port ?? 0), describeAgents), stored("dashboard.html")];
  print(url);
  const opener = process.platform === "darwin" ? "open" : textOf(process.env, "DISPLAY WAYLAND_DISPLAY") && "xdg-open";
  if (!opener || options["no-open"]) return;
  // Through a private file, since other users can read a command line.
  writeWhole(page, `<meta http-equiv="refresh" content="0; url=${url}">`);
  builtin.childProcess().spawn(opener, [page], { stdio: "ignore", detached: true }).on("error", causeOf);
};

const HELP = `guard ${VERSION}: keeps AI agents from destroying your work

  guard init [agent...]      install, and register with each agent found (${Object.keys(AGENTS).join(", ")})
  guard uninstall [agent...] the reverse; your rules, log and saved files stay
  guard status [config]      the settings in force, and whether each agent is really guarded
  guard check COMMAND        the verdict on a command, and why; --batch judges hook payloads, one a line
  guard log [text]           the activity; --project, --agent, --session, --action, --since, --until, --limit,
                             --follow, --json
  guard undo [id]            restore what a call destroyed, by default this project's latest; --list
  guard allow ID             let one blocked call through, once
  guard trust [--yes]        show what the project's rules change, then let them apply in full
  guard dashboard            the activity as a web page; --port, --no-open
  guard watch [config]       the watchdog
  guard hook [agent]         what agents run before each tool call
  guard version, guard help`;

const COMMANDS = bareObject({ init, uninstall, status, log, undo: undoCommand, allow, trust, dashboard, watch });
/** `=` marks an option that takes a value. */
const FILTERS = "project= agent= session= action= since= until= text= limit=";
const OPTIONS: Options = { log: `${FILTERS} follow json`, undo: "list", trust: "yes", dashboard: "port= no-open" };

async function main([name = "help", ...args]: string[]): Promise<unknown> {
  const asksHelp = like("help|-h|--help", name) || like("-h|--help", args.at(name === "check" ? 0 : -1));
  if (name === "hook" && !asksHelp) return hook(args[0], args[1]);
  process.stdout.on("error", () => process.exit(0)); // a closed pipe
  process.stderr.on("error", () => {});
  if (like("version|-v|--version", name)) return print(VERSION);
  if (asksHelp) return print(...HELP.split("\n"));
  if (name === "check") return (args[0] === "--batch" ? checkBatch : check)(args.slice(args[0] === "--" ? 1 : 0), {});
  demand(COMMANDS[name], `unknown command "${name}"; see guard help`);
  const typeOf = (each: string): object => ({ type: each.endsWith("=") ? "string" : "boolean" });
  const types = OPTIONS[name]?.split(" ").map((each) => [each.replace("=", ""), typeOf(each)]);
  const parsed = builtin.util().parseArgs({ args, options: Object.fromEntries(types ?? []), allowPositionals: true });
  return COMMANDS[name](parsed.positionals, parsed.values as Options);
}

const finish = (code: unknown): unknown => Object.assign(process, { exitCode: asNumber(code) });
const quit = (cause: string): unknown => process.stderr.write(`guard: ${visible(cause)}\n`, () => process.exit(1));
if (require.main === module) main(process.argv.slice(2)).then(finish, (error) => quit(causeOf(error)));

// For tests and benchmarks.
const internals = { KNOWN, LIMIT, FrameReader, WebSocketClient, readShell, traceCommand, matchRules };
export = { hook, loadRules, ...internals };
