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
  childProcess: (): typeof import("node:child_process") => require("node:child_process"),
  crypto: (): typeof import("node:crypto") => require("node:crypto"),
  http: (): typeof import("node:http") => require("node:http"),
  net: (): typeof import("node:net") => require("node:net"),
  os: (): typeof import("node:os") => require("node:os"),
  tls: (): typeof import("node:tls") => require("node:tls"),
  util: (): typeof import("node:util") => require("node:util"),
  vm: (): typeof import("node:vm") => require("node:vm"),
};

const VERSION = "0.1.0";
const MB = 1024 * 1024;
const MINUTE = 60_000;
const DAY = 24 * 60 * MINUTE;

/** docs/limits.md says what happens past each of these. */
const LIMIT = {
  payloadBytes: 16 * MB,
  stdinMs: 1500,
  deadlineMs: 8000,
  patternMs: 1000,
  untrustedPatternMs: 100,
  settingsBytes: 4 * MB,
  scriptBytes: MB,
  nesting: 100,
  words: 100_000,
  steps: 100_000,
  scriptSteps: 20_000,
  globEntries: 300_000,
  saveFiles: 5000,
  saveBytes: 256 * MB,
  storeBytes: 2048 * MB,
  storeDays: 14,
  loggedChars: 4000,
  allowMinutes: 10,
  messageBytes: 32 * MB,
};

const HOME = realPath(process.env.HOME || builtin.os().homedir());
const GUARD_HOME = path.join(HOME, ".guard");
const stored = (name: string): string => `${GUARD_HOME}/${name}`;

type Json = Record<string, unknown>;
const isObject = (value: unknown): value is Json => typeof value === "object" && !!value && !Array.isArray(value);
const asObject = (value: unknown): Json => (isObject(value) ? value : {});
const asList = (value: unknown): unknown[] => (Array.isArray(value) ? value : []);
const asText = (value: unknown): string => (typeof value === "string" ? value : "");
const asNumber = (value: unknown): number | undefined => (typeof value === "number" ? value : undefined);
const causeOf = (error: unknown): string => asText(asObject(error).message) || String(error);
const clip = (text: string, length: number): string => (text.length > length ? `${text.slice(0, length)}...` : text);
const sha256 = (text: string): string => builtin.crypto().createHash("sha256").update(text).digest("hex");
const escapeRegex = (text: string): string => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
const contains = (folder: string, file: string): boolean =>
  file.startsWith(folder) && (file.length === folder.length || file[folder.length] === "/" || folder === "/");

/** The result of `work`, or undefined if it throws. For reads where "absent" is an answer. */
function attempt<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch {
    return undefined;
  }
}

function remember<T>(cache: Map<string, T>, key: string, compute: () => NoInfer<T>): T {
  if (!cache.has(key)) cache.set(key, compute());
  return cache.get(key) as T;
}

/** Input past one of the limits. */
class LimitError extends Error {}

/** Runs `work` under a timer that interrupts even a regular expression. */
function within<T>(milliseconds: number, what: string, work: () => T): T {
  try {
    Object.assign(globalThis, { guardWork: work });
    return builtin.vm().runInThisContext("guardWork()", { timeout: milliseconds });
  } catch (error) {
    if (asObject(error).code !== "ERR_SCRIPT_EXECUTION_TIMEOUT") throw error;
    throw new LimitError(`${what} took longer than ${milliseconds} ms`);
  }
}

const statOf = (file: string): fs.Stats | undefined => attempt(() => fs.statSync(file, { throwIfNoEntry: false }));
const lstatOf = (file: string): fs.Stats | undefined => attempt(() => fs.lstatSync(file, { throwIfNoEntry: false }));
const namesIn = (folder: string): string[] => attempt(() => fs.readdirSync(folder)) ?? [];

function realPath(file: string): string {
  return attempt(() => fs.realpathSync.native(file)) ?? path.resolve(file);
}

/** A regular file's text without its byte-order mark. Pipes and devices could hang a read, so they count as absent. */
function readText(file: string, maxBytes: number = LIMIT.settingsBytes): string | undefined {
  const stats = statOf(file);
  if (!stats?.isFile()) return undefined;
  if (stats.size > maxBytes) throw new LimitError(`${file}: larger than ${maxBytes / MB} MB`);
  return fs.readFileSync(file, "utf8").replace(/^\uFEFF/, "");
}

/** Replaces a file in one step, so that a kill or a full disk leaves the old one whole. */
function writeWhole(file: string, content: string | Buffer, mode = 0o600): void {
  fs.mkdirSync(path.dirname(file), { recursive: true, mode: 0o700 });
  const draft = `${file}.${process.pid}.tmp`;
  try {
    fs.writeFileSync(draft, content, { mode });
    fs.chmodSync(draft, mode);
    fs.renameSync(draft, file);
  } finally {
    fs.rmSync(draft, { force: true });
  }
}

/** The nearest folder at or above `start` that passes `test`. */
function findUp(start: string, test: (folder: string) => boolean): string | undefined {
  for (let folder = start; ; folder = path.dirname(folder)) {
    if (test(folder)) return folder;
    if (folder === path.dirname(folder)) return undefined;
  }
}

const gitRoot = (start: string): string | undefined => findUp(start, (folder) => fs.existsSync(`${folder}/.git`));
const projectOf = (cwd: string): string => gitRoot(cwd) ?? cwd;

/** Parses JSON. V8's message may lack the place and may quote a secret, so the error is worded here. */
function parseJson(text: string, source: string): unknown {
  const failsWithin = (length: number): boolean => {
    try {
      JSON.parse(text.slice(0, length));
      return false;
    } catch (error) {
      const position = /at position (\d+)/.exec(causeOf(error));
      return position ? Number(position[1]) < length : !causeOf(error).startsWith("Unexpected end");
    }
  };
  const value = attempt((): unknown => JSON.parse(text));
  if (value !== undefined) return value;
  if (!failsWithin(text.length)) throw new Error(`${source}: ${text.trim() ? "the JSON is cut off" : "it is empty"}`);
  let [good, bad] = [0, text.length];
  while (bad - good > 1) {
    if (failsWithin((good + bad) >> 1)) bad = (good + bad) >> 1;
    else good = (good + bad) >> 1;
  }
  const lines = text.slice(0, good).split("\n");
  const afterComma = "}]".includes(text[good]) && text.slice(0, good).trimEnd().endsWith(",");
  const hints: Json = { "/": "JSON has no comments", "\uFFFD": "not UTF-8 text" };
  const cause = afterComma ? "a trailing comma" : (hints[text[good]] ?? `unexpected ${JSON.stringify(text[good])}`);
  throw new Error(`${source}: line ${lines.length}, column ${lines[lines.length - 1].length + 1}: ${cause}`);
}

const isTexts = (value: unknown): boolean => Array.isArray(value) && value.every((item) => typeof item === "string");
const FIELD_TYPES = {
  text: (value: unknown): boolean => typeof value === "string",
  "a list of texts": isTexts,
  "text or a list of texts": (value: unknown): boolean => typeof value === "string" || isTexts(value),
  "a number above 0": (value: unknown): boolean => typeof value === "number" && value > 0,
  "true or false": (value: unknown): boolean => typeof value === "boolean",
  "a list": Array.isArray,
  "an object": isObject,
  "an object or a list": (value: unknown): boolean => typeof value === "object" && value !== null,
};
/** Each key's type, or the words that it may be. */
type Fields = Record<string, keyof typeof FIELD_TYPES | readonly string[]>;

function checkFields(value: unknown, fields: Fields, where: string): Json {
  if (!isObject(value)) throw new Error(`${where} must be an object`);
  for (const key in value) {
    const type = Object.hasOwn(fields, key) ? fields[key] : undefined;
    if (!type) throw new Error(`${where}: unknown key "${clip(key, 40)}" (known: ${Object.keys(fields).join(", ")})`);
    if (typeof type === "string" ? FIELD_TYPES[type](value[key]) : type.includes(value[key] as string)) continue;
    throw new Error(`${where}: "${key}" must be ${typeof type === "string" ? type : `one of ${type.join(", ")}`}`);
  }
  return value;
}

const SEVERITIES = ["off", "info", "warning", "ask", "critical"] as const;
type Severity = (typeof SEVERITIES)[number];
const rank = (severity: Severity): number => SEVERITIES.indexOf(severity);

/** Which steps an entry of rules.json is about. docs/rules.md has the notation. */
interface Shape {
  run?: string | string[]; // "program subcommand -flag"
  with?: string[]; // each must match some argument
  without?: string; // must match no argument
  values?: string; // flags that take a value here, beyond the program's own
  after?: number; // operands from this one on are another command, with its own flags
  text?: string; // a regular expression over arguments and input
  unless?: string; // the same, to exempt
}

interface Rule extends Shape {
  name: string;
  severity: Severity;
  layer: "shipped" | "user" | "project" | "untrusted";
  description?: string;
  instead?: string; // the safe way on
  pattern?: string; // a regular expression over the command's text; replaces all other matching
  context?: string; // a regular expression that the whole command must match too
  does?: string; // kinds of effect
  writes?: string; // a class of paths
  loses?: string; // the loss check that decides
  routine?: boolean; // an everyday overwrite: saved without a word, and evicted first
  file?: string; // where a user wrote it
}

/** What a program does to files, to its output or to other commands. `does` names a handler in section 3. */
interface Behaviour extends Shape {
  does: string;
  on?: string; // the arguments it acts on; see `select`
  to?: string; // the arguments that name where the result goes
  place?: "remote" | "container" | "new-container";
  comment?: string; // how a comment starts in an interpreter's language
  files?: string[]; // where a task runner finds its recipes
}

interface Rules {
  rules: Rule[];
  options: Record<string, { values?: string; chdir?: string }>;
  behaviours: Behaviour[];
  paths: Record<string, string[]>;
  words: Record<"harmless" | "secretName" | "authFlags" | "waitTools" | "polling" | "delegating", string>;
  tools: Record<string, string>;
  code: { rewrites: string[][]; transparent: string; calls: CodeCall[] };
  masks: Record<"credentials" | "assignments" | "personal", string[]>;
  prices: Record<string, number[]>;
  problems: string[]; // for the human; the rest still works
  cache: Map<string, unknown>; // what was compiled from the above
}

/** A call in inline code, and the shell command that it amounts to. */
interface CodeCall {
  call: string;
  runs: string;
  when?: string;
  unless?: string;
  receiver?: boolean;
}

const RULE_FIELDS: Fields = {
  name: "text",
  pattern: "text",
  severity: SEVERITIES,
  description: "text",
  instead: "text",
  run: "text or a list of texts",
  with: "a list of texts",
  without: "text",
  values: "text",
  text: "text",
  unless: "text",
  context: "text",
  does: "text",
  writes: "text",
  match: "a list of texts",
  miss: "a list of texts",
};

/** Trust is a file named by the hash of the path and the very bytes, so an edit or a move ends it. */
const trustFile = (file: string, text: string): string => stored(`trusted/${sha256(`${file}\n${text}`)}`);

/** The nearest project file. One that is not trusted cannot hide a trusted one above it. */
function projectRuleFiles(cwd: string): string[] {
  const fileIn = (folder: string): string => `${folder}/.guard/rules.json`;
  const nearest = findUp(cwd, (folder) => folder !== HOME && fs.existsSync(fileIn(folder)));
  const trusted = nearest && findUp(nearest, (folder) => isTrusted(fileIn(folder), attempt(() => readText(fileIn(folder)))));
  return [...new Set([trusted, nearest])].flatMap((folder) => (folder ? fileIn(folder) : []));
}

const isTrusted = (file: string, text?: string): boolean => text !== undefined && fs.existsSync(trustFile(file, text));

function loadRules(cwd: string): Rules {
  const shipped: Rules = JSON.parse(fs.readFileSync(path.join(__dirname, "rules.json"), "utf8"));
  const rules: Rules = { ...shipped, problems: [], cache: new Map() };
  const named = new Map<string, Rule>();
  for (const rule of shipped.rules) {
    rule.layer = "shipped";
    named.set(rule.name, rule);
  }
  for (const file of [stored("rules.json"), ...projectRuleFiles(cwd)]) {
    try {
      const text = readText(file);
      const layer = file === stored("rules.json") ? "user" : isTrusted(file, text) ? "project" : "untrusted";
      if (text !== undefined) addLayer(rules, named, parseJson(text, file), file, layer);
    } catch (error) {
      rules.problems.push(causeOf(error));
    }
  }
  rules.rules = [...named.values()];
  return rules;
}

/** A faulty rule is reported and left out; the file's other rules still protect. */
function addLayer(rules: Rules, named: Map<string, Rule>, json: unknown, file: string, layer: Rule["layer"]): void {
  const content = checkFields(json, { rules: "a list", paths: "an object" }, file);
  asList(content.rules).forEach((entry, index) => {
    try {
      const where = `${file}: rules[${index}]`;
      const given = checkFields(entry, RULE_FIELDS, where) as unknown as Rule;
      if (!given.name) throw new Error(`${where}: "name" is missing`);
      Object.assign(given, { layer, file });
      const rule = (layer === "untrusted" ? tighten : override)(named.get(given.name), given, where);
      if (rule) named.set(layer === "untrusted" && rule.pattern ? `${index} ${rule.name}` : rule.name, rule);
    } catch (error) {
      rules.problems.push(causeOf(error));
    }
  });
  if (layer === "untrusted" || !content.paths) return;
  const classes: Fields = Object.fromEntries(Object.keys(rules.paths).map((name) => [name, "a list of texts"]));
  for (const [name, globs] of Object.entries(checkFields(content.paths, classes, `${file}: paths`))) {
    rules.paths[name].push(...(globs as string[]));
  }
}

function override(lower: Rule | undefined, given: Rule, where: string): Rule {
  const kept = lower && given.pattern ? { severity: lower.severity, description: lower.description } : lower;
  const rule = kept ? { ...kept, ...given } : given;
  if (!rule.severity) throw new Error(`${where}: "severity" is missing`);
  if (rule.severity !== "off" && !(rule.pattern || rule.run || rule.does || rule.writes)) {
    throw new Error(`${where}: "pattern" is missing, and no lower layer has a rule of this name`);
  }
  for (const source of [given.text, given.unless, given.context]) {
    if (source && !attempt(() => new RegExp(source))) throw new Error(`${where}: not a regular expression: ${source}`);
  }
  return rule;
}

/** An untrusted file may add a pattern beside the other rules, or raise a severity. Its words are kept short. */
function tighten(lower: Rule | undefined, given: Rule, where: string): Rule | undefined {
  const { pattern, severity = lower?.severity } = given;
  if (!severity) throw new Error(`${where}: "severity" is missing`);
  if (!pattern && !lower) throw new Error(`${where}: it has no "pattern", so it applies only after \`guard trust\``);
  if (!pattern) return lower && rank(severity) > rank(lower.severity) ? { ...lower, severity } : undefined;
  const brief = (text: string, length: number): string => clip(text.replace(/\s+/g, " "), length);
  const description = brief(given.description ?? "", 120);
  return { name: brief(given.name, 60), pattern, severity, description, layer: "untrusted", file: given.file };
}

// ==== 2. Shell reader ================================================================================================

type Word = Part[];
type Part =
  | { kind: "text"; text: string; quoted: boolean }
  | Parameter
  | { kind: "command"; body: Tree; quoted: boolean; asFile?: boolean } // $(...), `...`, <(...)
  | { kind: "opaque"; word: Word } // arithmetic and extended globs: only the substitutions inside matter
  | { kind: "array"; words: Word[] };

/** `${name[index]operator word}`; the prefix is `#` or `!`. */
interface Parameter {
  kind: "parameter";
  name: string;
  quoted: boolean;
  prefix?: string;
  index?: string;
  operator?: string;
  word?: Word;
}

interface Redirect {
  descriptor: string;
  operator: string;
  target: Word; // of a heredoc, its body
}

type Tree =
  | { kind: "simple"; words: Word[]; redirects: Redirect[] }
  | { kind: "redirected"; body: Tree; redirects: Redirect[] }
  | { kind: "pipeline"; stages: Tree[]; negated: boolean }
  | { kind: "chain"; links: Tree[]; operators: string[] }
  | { kind: "list"; items: Tree[] }
  | { kind: "subshell"; body: Tree }
  | { kind: "if"; condition: Tree; body: Tree; otherwise?: Tree }
  | { kind: "while"; condition: Tree; body: Tree }
  | { kind: "for"; name: string; words: Word[]; body: Tree }
  | { kind: "case"; word: Word; arms: { patterns: Word[]; body: Tree }[] }
  | { kind: "function"; name: string; body: Tree };

class UnreadableError extends Error {}

const TOKEN = {
  blank: /(?:[ \t]+|\\\n)*(?:#[^\n]*)?/y,
  keyword: /(?:if|then|elif|else|fi|for|select|while|until|do|done|case|esac|function|\{|\}|\[\[)(?=[\s;&|()<>]|$)/y,
  closer: /(?:then|elif|else|fi|do|done|esac|\})(?=[\s;&|()<>]|$)|\)|;[;&]|$/y,
  separator: /;(?![;&])|&[!|]?/y,
  andOr: /&&|\|\|/y,
  pipe: /\|&|\|(?!\|)/y,
  pipelinePrefix: /!(?=[\s(])|time(?: +-p)?(?= +(?:[({]|for |while |if ))/y,
  redirect: /(\d*|\{\w+\})(<<<|<<-|<<|<>|<&|>&|>>|>\||<(?!\()|>(?!\())|()(&>>|&>)/y,
  functionName: /([^\s;&|()<>'"`$=\\]+)[ \t]*\([ \t]*\)/y,
  name: /[^\s;&|()<>]+/y,
  in: /in(?=[\s;]|$)/y,
  armEnd: /;;&|;;|;&/y,
  testOperator: /&&|\|\||[()<>|]/y,
  testEnd: /\]\](?=[\s;&|()<>]|$)/y,
  plain: /[^ \t\n;&|()<>'"`$\\]+/y,
  inQuotes: /[^"`$\\]+/y,
  inHeredoc: /[^`$\\]+/y,
  inBraces: /[^}'"`$\\]+/y,
  inQuotedBraces: /[^}"`$\\]+/y,
  variable: /[A-Za-z_]\w*|[\d@*#?$!-]/y,
  parameter: /([#!](?=[\w@*]))?([A-Za-z_]\w*|\d+|[@*#?$!-])?(?:\[([\w@*]*)\])?(:?[-=+?]|##?|%%?|\/\/?)?/y,
};

const ESCAPES: Record<string, string> = { a: "\x07", b: "\b", e: "\x1b", f: "\f", n: "\n", r: "\r", t: "\t", v: "\v" };

/** Backslash escapes as in `$'...'` and printf. */
function unescapeText(text: string): string {
  return text.replace(/\\(?:([0-7]{1,3})|x([\da-fA-F]{1,2})|u([\da-fA-F]{1,4})|(.))/gs, (all, octal, hex, wide, char) => {
    if (char) return ESCAPES[char] ?? ("\\'\"?".includes(char) ? char : all);
    return String.fromCharCode(octal ? Number.parseInt(octal, 8) : Number.parseInt(hex ?? wide, 16));
  });
}

const literal = (text: string, quoted = true): Part => ({ kind: "text", text, quoted });
const readShell = (text: string): Tree => new ShellReader(text, 0).program();

/** Reads bash's grammar, one method per construct. It throws on the first error. */
class ShellReader {
  private at = 0;
  private heredocs: { redirect: Redirect; delimiter: string; expands: boolean }[] = [];

  constructor(
    private readonly text: string,
    private depth: number,
  ) {}

  program(): Tree {
    const tree = this.list();
    if (this.at < this.text.length) this.fail("a command");
    return tree;
  }

  private fail(expected: string): never {
    const line = this.text.slice(0, this.at).split("\n").length;
    throw new UnreadableError(`line ${line}: expected ${expected}`);
  }

  private peek(token: RegExp): RegExpExecArray | null {
    token.lastIndex = this.at;
    return token.exec(this.text);
  }

  private take(token: RegExp): RegExpExecArray | null {
    const match = this.peek(token);
    if (match) this.at += match[0].length;
    return match;
  }

  private got(text: string): boolean {
    const found = this.text.startsWith(text, this.at);
    if (found) this.at += text.length;
    return found;
  }

  private expect(text: string): void {
    if (!this.got(text)) this.fail(text);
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
    if (++this.depth > LIMIT.nesting) throw new LimitError(`the command nests more than ${LIMIT.nesting} deep`);
    const result = read();
    this.depth--;
    return result;
  }

  private list(): Tree {
    const items: Tree[] = [];
    while (!this.newlines().peek(TOKEN.closer)) {
      const body = this.chain();
      const separator = this.blanks().take(TOKEN.separator)?.[0];
      items.push(separator?.startsWith("&") ? { kind: "subshell", body } : body);
      if (!separator && this.text[this.at] !== "\n") break;
    }
    return { kind: "list", items };
  }

  private listUntil(closer: string): Tree {
    const body = this.nested(() => this.list());
    this.expect(closer);
    return body;
  }

  private chain(): Tree {
    const links = [this.pipeline()];
    const operators = ["&&"];
    for (let next = this.blanks().take(TOKEN.andOr); next; next = this.blanks().take(TOKEN.andOr)) {
      operators.push(next[0]);
      links.push(this.newlines().pipeline());
    }
    return { kind: "chain", links, operators };
  }

  private pipeline(): Tree {
    let negated = false;
    while (this.blanks().peek(TOKEN.pipelinePrefix)) negated = negated !== (this.take(TOKEN.pipelinePrefix)?.[0] === "!");
    const stages = [this.command()];
    while (this.blanks().take(TOKEN.pipe)) stages.push(this.newlines().command());
    return stages.length > 1 || negated ? { kind: "pipeline", stages, negated } : stages[0];
  }

  private command(): Tree {
    const body = this.compound();
    if (!body) return this.simple();
    const redirects: Redirect[] = [];
    while (this.blanks().redirect(redirects));
    return redirects.length ? { kind: "redirected", body, redirects } : body;
  }

  private compound(): Tree | undefined {
    const arithmetic = this.arithmetic();
    if (arithmetic) return { kind: "simple", words: [[literal("test")], [arithmetic]], redirects: [] };
    if (this.got("(")) return { kind: "subshell", body: this.listUntil(")") };
    const keyword = this.take(TOKEN.keyword)?.[0];
    if (keyword === "{") return this.listUntil("}");
    if (keyword === "if") return this.ifClause();
    if (keyword === "for" || keyword === "select") return this.forClause();
    if (keyword === "case") return this.caseClause();
    if (keyword === "[[") return this.testClause();
    if (keyword === "while" || keyword === "until") {
      return { kind: "while", condition: this.listUntil("do"), body: this.listUntil("done") };
    }
    if (keyword && keyword !== "function") this.fail(`a command before ${keyword}`);
    const name = this.blanks().take(TOKEN.functionName)?.[1] ?? (keyword && this.take(TOKEN.name)?.[0]);
    return name ? { kind: "function", name, body: this.nested(() => this.newlines().command()) } : undefined;
  }

  private ifClause(): Tree {
    const condition = this.listUntil("then");
    const body = this.nested(() => this.list());
    if (this.got("elif")) return { kind: "if", condition, body, otherwise: this.nested(() => this.ifClause()) };
    if (this.got("else")) return { kind: "if", condition, body, otherwise: this.listUntil("fi") };
    this.expect("fi");
    return { kind: "if", condition, body };
  }

  private forClause(): Tree {
    const counter = this.blanks().arithmetic();
    const name = counter ? "_" : (this.take(TOKEN.name)?.[0] ?? this.fail("a name after for"));
    const otherwise: Part = counter ?? { kind: "parameter", name: "@", quoted: true };
    const words = this.newlines().take(TOKEN.in) ? this.words() : [[otherwise]];
    this.blanks().got(";");
    if (this.newlines().got("{")) return { kind: "for", name, words, body: this.listUntil("}") };
    this.expect("do");
    return { kind: "for", name, words, body: this.listUntil("done") };
  }

  private caseClause(): Tree {
    const word = this.blanks().word();
    if (!this.newlines().take(TOKEN.in)) this.fail("in");
    const arms: { patterns: Word[]; body: Tree }[] = [];
    while (this.newlines().peek(TOKEN.keyword)?.[0] !== "esac") {
      this.got("(");
      const patterns = [this.blanks().word()];
      while (this.blanks().got("|")) patterns.push(this.blanks().word());
      this.expect(")");
      arms.push({ patterns, body: this.nested(() => this.list()) });
      if (!this.take(TOKEN.armEnd)) break;
    }
    this.expect("esac");
    return { kind: "case", word, arms };
  }

  /** `[[ ... ]]`, in which operators are words and nothing is split or globbed. */
  private testClause(): Tree {
    const words: Word[] = [[literal("[[")]];
    while (!this.newlines().take(TOKEN.testEnd)) {
      const operator = this.take(TOKEN.testOperator);
      const word = operator ? [literal(operator[0])] : this.word();
      if (!word.length) this.fail("]]");
      words.push(word.map((part) => ("quoted" in part ? { ...part, quoted: true } : part)));
    }
    return { kind: "simple", words, redirects: [] };
  }

  private simple(): Tree {
    const words: Word[] = [];
    const redirects: Redirect[] = [];
    for (;;) {
      if (this.blanks().redirect(redirects)) continue;
      const word = this.word();
      if (!word.length) break;
      words.push(word);
    }
    if (!words.length && !redirects.length) this.fail("a command");
    return { kind: "simple", words, redirects };
  }

  private redirect(redirects: Redirect[]): boolean {
    const match = this.take(TOKEN.redirect);
    if (!match) return false;
    const start = this.blanks().at;
    const redirect = { descriptor: match[1] ?? "", operator: match[2] ?? match[4], target: this.word() };
    if (!redirect.target.length) this.fail(`a word after ${redirect.operator}`);
    if (redirect.operator === "<<" || redirect.operator === "<<-") {
      const written = this.text.slice(start, this.at);
      const delimiter = written.replace(/'([^']*)'|"([^"]*)"|\\(.)/g, "$1$2$3");
      this.heredocs.push({ redirect, delimiter, expands: delimiter === written });
      redirect.target = [];
    }
    redirects.push(redirect);
    return true;
  }

  /** Bodies start after the next newline. Like bash, this accepts the end of the text, or `END)`, as their end. */
  private heredocBodies(): void {
    for (const { redirect, delimiter, expands } of this.heredocs.splice(0)) {
      const tabs = redirect.operator === "<<-" ? "\\t*" : "";
      const close = this.depth ? "|(?=\\))" : "";
      const end = new RegExp(`(?<=\\n)${tabs}${escapeRegex(delimiter)}(?:\\n|$${close})|$`, "g");
      const match = this.peek(end) as RegExpExecArray;
      const raw = this.text.slice(this.at, match.index);
      const body = tabs ? raw.replace(/^\t+/gm, "") : raw;
      this.at = match.index + match[0].length;
      redirect.target = expands ? this.expandable(body) : [literal(body)];
    }
  }

  /** Text in which only `$`, backquotes and backslashes are special. */
  private expandable(text: string): Word {
    return this.nested(() => new ShellReader(text, this.depth).quotedParts(TOKEN.inHeredoc, "", "$`\\"));
  }

  private words(skip: () => unknown = () => this.blanks()): Word[] {
    const words: Word[] = [];
    while (skip()) {
      const word = this.word();
      if (!word.length) break;
      words.push(word);
    }
    return words;
  }

  private word(plain: RegExp = TOKEN.plain): Word {
    const parts: Word = [];
    for (;;) {
      const text = this.take(plain)?.[0];
      if (text) parts.push(literal(text, false));
      const more = this.text[this.at] === "(" ? this.parenthesised(text ?? "") : this.special();
      if (!more) return parts;
      for (const part of more) parts.push(part);
    }
  }

  /** The `(` of `name=(a b)` or of an extended glob such as `!(a|b)`. */
  private parenthesised(before: string): Word | undefined {
    if (/^\w+\+?=$/.test(before) && this.got("(")) {
      const words = this.nested(() => this.words(() => this.newlines()));
      this.expect(")");
      return [{ kind: "array", words }];
    }
    const end = before && "?*+@!".includes(before[before.length - 1]) ? this.closingParenthesis(this.at) : -1;
    return end < 0 ? undefined : [this.opaque(this.at + 1, end, 1)];
  }

  private special(): Word | undefined {
    if (this.got("'")) return [literal(this.upTo("'", false))];
    if (this.got("$'")) return [literal(unescapeText(this.upTo("'", true)))];
    if (this.got('"') || this.got('$"')) return this.quotedParts(TOKEN.inQuotes, '"', '$`\\"');
    if (this.got("\\\n")) return [];
    if (this.got("\\")) return [literal(this.at < this.text.length ? this.text[this.at++] : "\\")];
    if (this.got("<(") || this.got(">(")) return [{ kind: "command", body: this.listUntil(")"), quoted: true, asFile: true }];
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

  private quotedParts(plain: RegExp, closer: string, escapable: string): Word {
    const parts: Word = [];
    while (closer ? !this.got(closer) : this.at < this.text.length) {
      const text = this.take(plain)?.[0];
      if (text) parts.push(literal(text));
      else if (this.got("\\\n")) continue;
      else if (this.got("\\")) parts.push(literal(escapable.includes(this.text[this.at]) ? this.text[this.at++] : "\\"));
      else if (this.got('"')) parts.push(...this.quotedParts(TOKEN.inQuotes, '"', escapable));
      else parts.push(this.expansion(true) ?? this.fail(`a closing ${closer}`));
    }
    return parts.length ? parts : [literal("")];
  }

  private expansion(quoted: boolean): Part | undefined {
    if (this.got("`")) {
      const inner = this.upTo("`", true).replace(quoted ? /\\([$`\\"])/g : /\\([$`\\])/g, "$1");
      return { kind: "command", body: this.nested(() => this.backquoted(inner)), quoted };
    }
    if (!this.got("$")) return undefined;
    const arithmetic = this.arithmetic();
    if (arithmetic) return arithmetic;
    if (this.got("(")) return { kind: "command", body: this.listUntil(")"), quoted };
    if (this.got("{")) return this.nested(() => this.parameter(quoted));
    const name = this.take(TOKEN.variable)?.[0];
    return name ? { kind: "parameter", name, quoted } : literal("$", quoted);
  }

  /** bash reads backquotes only when it runs them, and an error there ends no more than they do: as in `eval`. */
  private backquoted(inner: string): Tree {
    return { kind: "simple", words: [[literal("eval")], [literal(inner)]], redirects: [] };
  }

  private parameter(quoted: boolean): Parameter {
    const [, prefix, name = "", index, operator] = this.take(TOKEN.parameter) as RegExpExecArray;
    if (this.got("}")) return { kind: "parameter", name, quoted, prefix, index, operator, word: [] };
    const word = quoted ? this.quotedParts(TOKEN.inQuotedBraces, "}", '$`\\"}') : this.word(TOKEN.inBraces);
    if (!quoted) this.expect("}");
    return { kind: "parameter", name, quoted, prefix, index, operator: operator ?? "other", word };
  }

  /** `((` opens arithmetic only if `))` closes it; otherwise it is two subshells. */
  private arithmetic(): Part | undefined {
    const end = this.text.startsWith("((", this.at) ? this.closingParenthesis(this.at + 1) : -1;
    return end >= 0 && this.text[end + 1] === ")" ? this.opaque(this.at + 2, end, 2) : undefined;
  }

  private opaque(start: number, end: number, closers: number): Part {
    this.at = end + closers;
    return { kind: "opaque", word: this.expandable(this.text.slice(start, end)) };
  }

  private closingParenthesis(open: number): number {
    for (let at = open, depth = 0; at < this.text.length; at++) {
      if (this.text[at] === "(" && ++depth > LIMIT.nesting) return -1;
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
const TEMP = (process.env.TMPDIR || "/tmp").replace(/(.)\/+$/, "$1");

interface Arguments {
  flags: { name: string; value?: string; at: number }[];
  operands: string[];
  places: number[]; // each operand's index among the arguments
}

interface Effect {
  kind: string; // wipe (recursive or bulk delete), delete, overwrite, edit, append, move, query, print-secret, ...
  path: string; // with symbolic links resolved
  named: string; // as the command spells it, made absolute
  text: string; // what is written, or the query
  bulk?: boolean; // chosen by a search, not by name
  made?: boolean; // this command creates the path
  kept?: boolean; // this command copies, stashes or commits the path first
  into?: string; // where a move puts it
}

/** Where a step's text came from, which sets how much benefit of the doubt it gets. */
interface Origin {
  script?: string; // the file on disk
  program?: boolean; // that file is source code, of which any part may never run
  doubtful?: boolean; // under a condition that cannot be decided
  garbled?: string; // why the text could not be read; the step is then a guess
}

interface Step extends Arguments {
  program: string;
  args: string[];
  assignments: string[];
  cwd: string;
  input: string;
  effects: Effect[];
  origin: Origin;
  local: boolean;
  builtin?: boolean;
  kept?: boolean; // an earlier step stashed or committed
  unsettled?: boolean; // an earlier step changed what git would report
  ownRepository?: boolean; // an earlier step made the repository that it runs in
  bulk?: boolean; // its arguments come from a search
  created: number; // how many named things earlier steps had created
}

/** All that one walk finds. */
interface Trace {
  rules: Rules;
  command: string;
  steps: Step[];
  made: Map<string, { text?: string; link?: string; folder?: boolean; repository?: boolean }>;
  moves: { from: string; into: string }[];
  kept: Set<string>;
  created: Map<string, number>; // containers, databases and the like, with their order
  functions: Map<string, Tree>;
  folders: Map<string, string>; // resolved so far
  calling: string[]; // functions and scripts under way
  secrets: string[]; // the secret files that were read
  stderr: string;
  stepsLeft: number;
  entriesLeft: number;
  depth: number;
  exits: number;
  looking: boolean; // whether `find`, `ls` and `cat` consult the disk; see `traceCommand`
  couldLook?: boolean;
  shouldLook?: boolean;
  sourcedSecrets?: boolean;
  unsettled?: boolean;
  stashed?: boolean;
  branch?: string;
}

interface Shell {
  trace: Trace;
  cwd: string;
  variables: Record<string, string[] | undefined>; // a subshell's inherit from its parent's
  positional: string[]; // $0 first
  origin: Origin;
  place?: Behaviour["place"];
  mounts?: string[][]; // [source, path inside, options]
  status?: boolean | "untested"; // undefined after a test that cannot be decided
  cwdIfFailed?: string; // after a `cd` to a folder that is not there
  errexit?: boolean;
  dotglob?: boolean;
  bulk?: boolean;
  repeats?: boolean;
}

const subshell = (shell: Shell, changes?: Partial<Shell>): Shell => ({
  ...shell,
  variables: Object.create(shell.variables),
  ...changes,
});

// ---- Patterns and shapes

const compiled = new Map<string, RegExp>();
const regex = (source: string, flags = "i"): RegExp =>
  remember(compiled, `${flags}/${source}`, () => new RegExp(source, flags));

const alternatives = new Map<string, { words: Set<string>; wild?: RegExp }>();
/** Whether `text` is one of the `a|b*|c` in a pattern from rules.json. */
function like(pattern: string, text: string): boolean {
  const { words, wild } = remember(alternatives, pattern, () => {
    const all = pattern.split("|");
    const starred = all.filter((word) => word.includes("*")).map((word) => escapeRegex(word).replaceAll("\\*", ".*"));
    return { words: new Set(all), wild: starred.length ? new RegExp(`^(?:${starred.join("|")})$`, "s") : undefined };
  });
  return words.has(text) || !!wild?.test(text);
}

const POSIX_CLASSES: Record<string, string> = {
  alnum: "A-Za-z0-9",
  alpha: "A-Za-z",
  blank: " \\t",
  cntrl: "\\x00-\\x1f\\x7f",
  digit: "0-9",
  graph: "!-~",
  lower: "a-z",
  print: " -~",
  punct: "!-/:-@\\[-`{-~",
  space: "\\s",
  upper: "A-Z",
  word: "\\w",
  xdigit: "0-9A-Fa-f",
};
const withClasses = (source: string): string => source.replace(/\[:(\w+):\]/g, (all, name) => POSIX_CLASSES[name] ?? all);

function globSource(glob: string, anyChar = "[^]"): string {
  return glob.replace(/\\(.)|\*+|\?|\[([!^]?)((?:\[:\w+:\]|[^\]]){1,200})\]|[^\w]/gs, (token, escaped, negated, set) => {
    if (set) return `[${negated && "^"}${withClasses(set)}]`;
    return token[0] === "*" ? `${anyChar}*` : token === "?" ? anyChar : escapeRegex(escaped ?? token);
  });
}

const globRegex = (glob: string, flags = ""): RegExp => attempt(() => new RegExp(`^${globSource(glob)}$`, flags)) ?? /$./;
const escapeGlob = (text: string): string => text.replace(/[\\*?[]/g, "\\$&");

/** Whether a path is in a class of rules.json's `paths`. A glob with no leading `/` or `~` matches at any depth. */
function inClass(rules: Rules, name: string, file: string): boolean {
  const source = (glob: string): string => {
    const body = escapeRegex(glob.replace(/^~|\/\*\*$/g, "")).replaceAll("\\*", "[^/]*");
    const start = glob[0] === "~" ? `^${escapeRegex(HOME)}` : glob[0] === "/" ? "^(?:/private)?" : "(?:^|/)";
    return `${start}${body}${glob.endsWith("/**") ? "(?:/|$)" : "$"}`;
  };
  const compile = (globs: string[]): RegExp => new RegExp(globs.map(source).join("|") || "$.", "i");
  const globs = rules.paths[name] ?? [];
  const included = remember(rules.cache, name, () => compile(globs.filter((glob) => glob[0] !== "!"))) as RegExp;
  const excluded = (): RegExp => compile(globs.filter((glob) => glob[0] === "!").map((glob) => glob.slice(1)));
  return included.test(file) && !(remember(rules.cache, `!${name}`, excluded) as RegExp).test(file);
}

function optionsOf(rules: Rules, program: string): Rules["options"][string] | undefined {
  const find = (): unknown => Object.entries(rules.options).find(([names]) => mayName(names, program))?.[1];
  return remember(rules.cache, `options ${program}`, find) as Rules["options"][string] | undefined;
}

/** `like` for program names. The test for the name's first letters spares compiling most patterns. */
const mayName = (names: string, program: string): boolean => names.includes(program.slice(0, 3)) && like(names, program);

/** `-rf` is recorded whole as well as letter by letter, since some programs have long flags with one dash. */
function splitArguments(args: string[], valued = ""): Arguments {
  const split: Arguments = { flags: [], operands: [], places: [] };
  for (let at = 0, ended = false; at < args.length; at++) {
    const arg = args[at];
    if (ended || !/^-\S/.test(arg)) {
      split.operands.push(arg);
      split.places.push(at);
      continue;
    }
    ended = arg === "--";
    const name = arg.split("=", 1)[0];
    const attached = name === arg ? undefined : arg.slice(name.length + 1);
    const whole = name.length > 2 && like(valued, name);
    if (name.length > 2 || ended) split.flags.push({ name, at, value: attached ?? (whole ? args[++at] : undefined) });
    for (let letter = 1; !whole && letter < 20 && /\w/.test(arg[letter] ?? ""); letter++) {
      const takes = like(valued, `-${arg[letter]}`);
      split.flags.push({ name: `-${arg[letter]}`, at, value: takes ? arg.slice(letter + 1) || args[++at] : undefined });
      if (takes) break;
    }
  }
  return split;
}

const hasFlag = (args: Arguments, names: string): boolean => args.flags.some((flag) => like(names, flag.name));
const valuesOf = (args: Arguments, names: string): string[] =>
  args.flags.flatMap((flag) => (flag.value !== undefined && like(names, flag.name) ? flag.value : []));

interface Candidate<T> {
  shape: T;
  words: string[];
  conditions: string[];
}

/** The entries of a table whose `run` names this program. */
function candidates<T extends Shape>(rules: Rules, table: T[], program: string): Candidate<T>[] {
  return remember(rules.cache, `${table === (rules.rules as Shape[])} ${program}`, () => {
    const found: Candidate<T>[] = [];
    const stem = program.slice(0, 3);
    for (const shape of table) {
      for (const run of typeof shape.run === "string" ? [shape.run] : (shape.run ?? [])) {
        if (!run.includes(stem) || !mayName(run.split(" ", 1)[0], program)) continue;
        const words = run.split(" ").slice(1);
        const conditions = [...words.filter((word) => word[0] === "-"), ...(shape.with ?? [])];
        found.push({ shape, words: words.filter((word) => word[0] !== "-"), conditions });
      }
    }
    return found;
  }) as Candidate<T>[];
}

/** How many operands `words` take up, or -1. `**` skips any; `skips` marks those that may be some flag's value. */
function countWords(words: string[], operands: string[], skips: (index: number) => boolean): number {
  let index = 0;
  for (const [position, word] of words.entries()) {
    if (word === "**") continue;
    while (index < operands.length && !like(word, operands[index]) && (words[position - 1] === "**" || skips(index))) index++;
    if (index >= operands.length || !like(word, operands[index++])) return -1;
  }
  return index;
}

/** If the step has the shape, its arguments without the words of `run`. */
function fit(rules: Rules, { shape, words, conditions }: Candidate<Shape>, step: Step): Arguments | undefined {
  const options = optionsOf(rules, step.program);
  const skips = (index: number): boolean => !options && /^-[^=]+$/.test(step.args[step.places[index] - 1] ?? "");
  const used = countWords(words, step.operands, skips);
  if (used < 0) return undefined;
  const start = used ? step.places[used - 1] + 1 : 0;
  const all = shape.values ? splitArguments(step.args, `${options?.values}|${shape.values}`) : step;
  const places = all.places.filter((place) => place >= start);
  const end = places[shape.after ?? -1] ?? step.args.length;
  const operands = all.operands.slice(all.places.length - places.length);
  const rest = { flags: all.flags.filter((flag) => flag.at < end), operands, places };
  const has = (pattern: string): boolean =>
    rest.flags.some(({ name, value }) => like(pattern, name) || (value !== undefined && like(pattern, `${name}=${value}`))) ||
    operands.slice(0, shape.after).some((operand) => like(pattern, operand)) ||
    step.assignments.some((assignment) => like(pattern, `-env=${assignment}`));
  if (!conditions.every(has) || (shape.without && has(shape.without))) return undefined;
  return fitsText(shape, () => `${step.args.join(" ")}\n${step.input}`) ? rest : undefined;
}

const fitsText = (shape: Shape, text: () => string): boolean =>
  (!shape.text || regex(shape.text).test(text())) && !(shape.unless && regex(shape.unless).test(text()));

/** Arguments by selector: `1` (one operand), `1:` (from there on), `-o|--out` (values), `of=`, `--`, or `=text`. */
function select(step: Step, args: Arguments, selector = "0:"): string[] {
  if (selector === "--") return step.args.includes("--") ? step.args.slice(step.args.indexOf("--") + 1) : [];
  if (selector[0] === "-") return valuesOf(args, selector);
  if (selector[0] === "=") return [selector.slice(1).replaceAll("?", UNKNOWN)];
  const operands = args.operands.filter(Boolean);
  if (selector.endsWith("=")) return operands.flatMap((arg) => (arg.startsWith(selector) ? arg.slice(selector.length) : []));
  const first = Number.parseInt(selector, 10);
  return operands.slice(first, selector.endsWith(":") ? undefined : first + 1);
}

// ---- Files, as the earlier steps would have left them

const absolute = (cwd: string, name: string): string => (name[0] === "/" || name[0] === UNKNOWN ? name : `${cwd}/${name}`);

/** Resolves links and `..` as the kernel would. The last name is followed only if `follow`, or before a slash. */
function physical(trace: Trace, file: string, follow: boolean, hops = 0): string {
  const cut = file.lastIndexOf("/");
  if (file[0] !== "/" || file === "/" || file.length > 4096) return file;
  const above = file.slice(0, cut) || "/";
  const folder = remember(trace.folders, above, () => physical(trace, above, true, hops));
  const name = file.slice(cut + 1);
  if (name === "" || name === ".") return folder;
  if (name === ".." && isKnown(folder)) return path.dirname(folder);
  const joined = `${folder === "/" ? "" : folder}/${name}`;
  if (!follow || hops > 20 || /^\/(dev|proc)\//.test(joined)) return joined;
  const link = trace.made.get(joined)?.link ?? (lstatOf(joined)?.isSymbolicLink() && fs.readlinkSync(joined));
  return link ? physical(trace, absolute(folder, link), true, hops + 1) : joined;
}

function locate(shell: Shell, name: string, follow = true): string {
  const file = absolute(shell.cwd, name);
  return shell.place ? path.normalize(file) : physical(shell.trace, file, follow);
}

const isFolder = (shell: Shell, file: string): boolean =>
  !!shell.trace.made.get(file)?.folder || (!shell.place && !!statOf(file)?.isDirectory());
const exists = (shell: Shell, file: string): boolean => shell.trace.made.has(file) || !!lstatOf(file);

function entriesOf(trace: Trace, folder: string): { name: string; isFolder: boolean; isLink: boolean }[] {
  const listed = attempt(() => fs.readdirSync(folder, { withFileTypes: true })) ?? [];
  const entries = listed.map((entry) => ({ name: entry.name, isFolder: entry.isDirectory(), isLink: entry.isSymbolicLink() }));
  trace.entriesLeft -= entries.length + 3 + trace.made.size / 10;
  if (trace.entriesLeft < 0) throw new LimitError(`a glob or search covers more than ${LIMIT.globEntries} files`);
  for (const [file, made] of trace.made) {
    if (path.dirname(file) !== folder || lstatOf(file)) continue;
    entries.push({ name: path.basename(file), isFolder: !!made.folder, isLink: !!made.link });
  }
  return entries;
}

/** Whether the disk may be consulted for a listing or a file's content. */
function mayLook(shell: Shell): boolean {
  shell.trace.couldLook ||= !shell.place;
  return shell.trace.looking && !shell.place;
}

/** The paths that a glob matches. `**` recurses, as in zsh, but only when it matters. */
function expandGlob(shell: Shell, glob: string): string[] {
  if (glob.includes("**/") && !mayLook(shell)) return [glob.replace("**/", `./${UNKNOWN}/`)];
  const list = (prefix: string): ReturnType<typeof entriesOf> => entriesOf(shell.trace, locate(shell, prefix || "."));
  const below = (prefix: string): string[] => [
    prefix,
    ...list(prefix).flatMap((entry) => (entry.isFolder && entry.name[0] !== "." ? below(`${prefix}${entry.name}/`) : [])),
  ];
  let found = [""];
  for (const [index, segment] of glob.split("/").entries()) {
    const prefixes = index ? found.map((prefix) => `${prefix}/`.replace(/^\.\/\/|(?<=\/)\/$/, "")) : found;
    const matcher = /[*?[]/.test(segment.replace(/\\./g, "")) && globRegex(segment);
    const shown = (name: string): boolean => name[0] !== "." || segment[0] === "." || !!shell.dotglob;
    if (segment === "**" && glob.includes("**/")) found = prefixes.flatMap(below).map((prefix) => prefix || "./");
    else if (!matcher) found = prefixes.map((prefix) => prefix + segment.replace(/\\(.)/g, "$1"));
    else found = prefixes.flatMap((prefix) => list(prefix).flatMap(({ name }) => (shown(name) && matcher.test(name) ? prefix + name : [])));
  }
  const isThere = (name: string): boolean => (name.endsWith("/") ? isFolder : exists)(shell, locate(shell, name, false));
  return (/[*?][^/]*$/.test(glob) ? found : found.filter(isThere)).sort();
}

function isSecret(shell: Shell, name: string): boolean {
  const { rules } = shell.trace;
  return inClass(rules, "secret", path.normalize(absolute(shell.cwd, name))) || inClass(rules, "secret", locate(shell, name));
}

function contentOf(shell: Shell, name: string, input = ""): string {
  if (name === "-" || name === "/dev/stdin") return input;
  if (name === "/dev/null") return "";
  const file = locate(shell, name);
  const written = shell.trace.made.get(file)?.text;
  if (written !== undefined) return written;
  if (!isSecret(shell, name)) return (mayLook(shell) ? attempt(() => readText(file, LIMIT.scriptBytes)) : undefined) ?? UNKNOWN;
  shell.trace.secrets.push(file);
  return SECRET;
}

/** Records what a step does to a path. Elsewhere than on this machine's disk, only some effects count. */
function affect(shell: Shell, step: Step, kind: string, name: string, text = "", into?: string): void {
  const { trace } = shell;
  if (shell.place) {
    affectElsewhere(shell, step, kind, locate(shell, name), text);
    return;
  }
  const removes = like("wipe|delete|move|replace", kind);
  const file = locate(shell, name, !removes);
  const isUnder = (set: { has(key: string): boolean }): boolean => !!findUp(file, (folder) => set.has(folder));
  const effect: Effect = {
    kind: kind === "replace" ? "overwrite" : kind === "delete" && shell.bulk ? "wipe" : kind,
    path: file,
    named: path.normalize(absolute(shell.cwd, name)),
    text,
    into,
    bulk: shell.bulk,
    made: trace.made.size > 0 && isUnder(trace.made),
    kept: trace.kept.size > 0 && isUnder(trace.kept),
  };
  step.effects.push(effect);
  if (!like("wipe|delete|overwrite|edit", effect.kind)) return;
  trace.shouldLook ||= !isKnown(file) && kind !== "overwrite";
  const known = file.split(UNKNOWN)[0];
  for (const move of trace.moves) {
    const covered = isKnown(file) ? contains(file, move.into) : move.into.startsWith(known);
    if (!covered && !contains(move.into, file)) continue;
    const source = covered || /[*?\uFDD0]/.test(file) ? move.from : move.from + file.slice(move.into.length);
    step.effects.push({ ...effect, path: source, named: source, made: false });
  }
}

/** A bind mount is the host's, and a container's own files are throwaway. */
function affectElsewhere(shell: Shell, step: Step, kind: string, file: string, text: string): void {
  const { rules } = shell.trace;
  const [source, inside, mode] = shell.mounts?.findLast((mount) => contains(mount[1], file)) ?? [];
  if (like("ro|ro,*", mode ?? "")) return;
  if (source?.[0] === "/") {
    affect({ ...shell, place: undefined }, step, kind, source + file.slice(inside.length).replaceAll("*", UNKNOWN), text);
    return;
  }
  const isData = source ? !shell.trace.created.has(source) : shell.place !== "new-container" && inClass(rules, "data", file);
  const isRemote = shell.place === "remote" && !inClass(rules, "temp", file);
  const mayMatter = !inClass(rules, "unmistakable", file) && (isData || !inClass(rules, "regenerable", file));
  const lost = mayMatter && (kind === "wipe" ? isData || isRemote : like("delete|overwrite|replace", kind) && isData);
  if (lost) step.effects.push({ kind: "remote-delete", path: file, named: file, text });
  else if (shell.place === "remote" || inClass(rules, "device", file)) step.effects.push({ kind: `remote-${kind}`, path: file, named: file, text });
}

function note(step: Step, kind: string, text = "", file = ""): undefined {
  step.effects.push({ kind, path: file, named: file, text });
}

function write(shell: Shell, step: Step, kind: string, name: string, text: string): void {
  if (/^\/dev\/(stdout|stderr|tty|fd\/[12])$/.test(name)) shell.trace.stderr += text;
  if (/^(-|\/dev\/(null|zero|std\w+|tty|fd\/\d+))$/.test(name)) return;
  if (/^\/dev\/(tcp|udp)\//.test(name) && text.includes(SECRET)) note(step, "send-secret");
  affect(shell, step, kind, name, text);
  const file = locate(shell, name);
  if (text.includes(SECRET) && !shell.place && !isSecret(shell, name)) note(step, "copy-secret", "", file);
  const before = kind === "append" && exists(shell, file) ? contentOf(shell, name) : "";
  if (isKnown(file)) shell.trace.made.set(file, { text: before + text.replaceAll(DOWNLOAD, UNKNOWN) });
}

// ---- Words

/** Brace expansion. It comes first, and sees only unquoted text. */
function expandBraces(word: Word): Word[] {
  if (!word.some((part) => part.kind === "text" && !part.quoted && /\{(?!\})/.test(part.text))) return [word];
  const pieces = word.flatMap((part) =>
    part.kind === "text" && !part.quoted ? part.text.split(/([{,}])/).flatMap((text) => (text ? literal(text, false) : [])) : part,
  );
  const done: Word[] = [];
  for (let pending = [pieces], size = 0; pending.length; ) {
    const next = pending.pop() as Word;
    const choices = firstBraces(next);
    size += choices ? choices.items.length * (10 + next.length) : 0;
    if (size > 30 * LIMIT.words) throw new LimitError(`braces expand to more than ${LIMIT.words} words`);
    if (!choices) done.push(next);
    else for (const item of choices.items.reverse()) pending.push([...next.slice(0, choices.open), ...item, ...next.slice(choices.close + 1)]);
  }
  return done;
}

const bare = (part?: Part): string => (part?.kind === "text" && !part.quoted ? part.text : "");

function firstBraces(pieces: Word): { open: number; close: number; items: Word[] } | undefined {
  const opens: number[][] = []; // of each open brace, its index and those of its commas
  let first: ReturnType<typeof firstBraces>;
  for (const [index, piece] of pieces.entries()) {
    if (bare(piece) === "{" && opens.push([index]) > LIMIT.nesting) throw new LimitError(`braces nest more than ${LIMIT.nesting} deep`);
    if (bare(piece) === ",") opens.at(-1)?.push(index);
    const cuts = bare(piece) === "}" ? opens.pop() : undefined;
    if (!cuts || (first && first.open < cuts[0])) continue;
    const items = cuts.map((cut, nth) => pieces.slice(cut + 1, cuts[nth + 1] ?? index));
    const choices = items.length > 1 ? items : items[0].length === 1 ? sequence(bare(items[0][0])) : undefined;
    if (choices) first = { open: cuts[0], close: index, items: choices };
  }
  return first;
}

function sequence(text: string): Word[] | undefined {
  const [, from, to, by] = /^(-?\d+|[a-zA-Z])\.\.(-?\d+|[a-zA-Z])(?:\.\.-?(\d+))?$/.exec(text) ?? [];
  const numeric = /\d/.test(from);
  if (!from || numeric !== /\d/.test(to)) return undefined;
  const [start, end] = [from, to].map((bound) => (numeric ? Number(bound) : bound.charCodeAt(0)));
  const stride = (Number(by) || 1) * (start > end ? -1 : 1);
  const length = Math.floor((end - start) / stride) + 1;
  if (length > LIMIT.words) throw new LimitError(`braces expand to more than ${LIMIT.words} words`);
  const width = /^0\d/.test(from) || /^0\d/.test(to) ? Math.max(from.length, to.length) : 0;
  const show = (value: number): string => (numeric ? String(value).padStart(width, "0") : String.fromCharCode(value));
  return Array.from({ length }, (_, index) => [literal(show(start + index * stride))]);
}

function lookUp(shell: Shell, name: string): string[] | undefined {
  if (name === "@" || name === "*") return shell.positional.slice(1);
  if (/^\d/.test(name)) return shell.positional.slice(Number(name), Number(name) + 1);
  if (name === "PWD") return [shell.cwd];
  if (name === "BASH_SOURCE") return [shell.origin.script ?? shell.positional[0]];
  if (shell.variables[name]) return shell.variables[name];
  const named = like(shell.trace.rules.words.secretName, name.toUpperCase());
  return named || (shell.trace.sourcedSecrets && /_UR[LI]$/.test(name)) ? [TOKEN_VARIABLE] : undefined;
}

function expandParameter(shell: Shell, { name, prefix, index, operator = "", word = [] }: Parameter): string[] {
  const all = lookUp(shell, name);
  const whole = like("@|*", index ?? name);
  const values = whole ? all : /^\d*$/.test(index ?? "") ? all?.slice(Number(index ?? 0)).slice(0, 1) : undefined;
  const isSet = !!values?.length && (operator[0] !== ":" || values.join("") !== "");
  const kind = operator.replace(":", "");
  if (prefix) return [UNKNOWN];
  if (kind === "" || kind === "?") return values ?? [UNKNOWN];
  if (isSet && (kind === "-" || kind === "=")) return values as string[];
  const other = expandText(shell, word, like("#|##|%|%%", kind));
  if (kind === "=") shell.variables[name] = [other];
  if (kind === "-" || kind === "=") return [other];
  if (kind === "+") return [isSet || !values ? other : ""];
  return (values ?? [UNKNOWN]).map((value) => (isKnown(value + other) && value.length < 4096 ? trim(value, kind, other) : UNKNOWN));
}

/** `${value#glob}` and its relatives. */
function trim(value: string, operator: string, glob: string): string {
  const [from, to = ""] = glob.split("/");
  if (operator[0] === "/" && /^[\w. -]+$/.test(from)) return operator === "/" ? value.replace(from, to) : value.replaceAll(from, to);
  if (operator[0] !== "#" && operator[0] !== "%") return UNKNOWN;
  const matcher = globRegex(glob);
  const cuts = Array.from({ length: value.length + 1 }, (_, cut) => cut);
  if (operator === "##" || operator === "%") cuts.reverse();
  const cut = cuts.find((at) => matcher.test(operator[0] === "#" ? value.slice(0, at) : value.slice(at)));
  return cut === undefined ? value : operator[0] === "#" ? value.slice(cut) : value.slice(0, cut);
}

function expandPart(shell: Shell, part: Part): string[] {
  if (part.kind === "text") return [part.text];
  if (part.kind === "parameter") return expandParameter(shell, part);
  if (part.kind === "array") return expandWords(shell, part.words);
  if (part.kind === "opaque") return [expandText(shell, part.word).slice(0, 0) + UNKNOWN];
  const output = run(subshell(shell), part.body, "");
  if (!part.asFile) return [output.replace(/(?<!\n)\n+$/, "")];
  const file = `/dev/fd/${100 + shell.trace.made.size}`;
  shell.trace.made.set(file, { text: output });
  return [file];
}

function withTilde(shell: Shell, word: Word): Word {
  const [, before, user, rest] = /^(\w+=)?~([\w+-]*)(\/.*|)$/s.exec(bare(word[0])) ?? [];
  if (user === undefined || (!rest && word.length > 1 && bare(word[1])[0] !== "/")) return word;
  const own = user === "" || user === process.env.USER;
  const home = user === "+" ? shell.cwd : own ? (shell.variables.HOME?.[0] ?? UNKNOWN) : `${path.dirname(HOME)}/${user}`;
  return [literal((before ?? "") + home), literal(rest, false), ...word.slice(1)];
}

function bounded(text: string): string {
  if (text.length > 2 * LIMIT.payloadBytes) throw new LimitError(`a value grows past ${(2 * LIMIT.payloadBytes) / MB} MB`);
  return text;
}

/** One string, as in an assignment or a heredoc. With `asGlob`, what was quoted comes back escaped. */
function expandText(shell: Shell, word: Word, asGlob = false): string {
  let text = "";
  for (const part of withTilde(shell, word)) {
    const value = expandPart(shell, part).join(" ");
    text = bounded(text + (asGlob && part.kind !== "text" ? escapeGlob(value) : value));
  }
  return text;
}

/** Splits unquoted values into fields, and expands the globs in them. */
function expandFields(shell: Shell, word: Word): string[] {
  const fields: { text: string; glob: string; wild?: boolean; quoted?: boolean }[] = [{ text: "", glob: "" }];
  for (const part of withTilde(shell, word)) {
    const quoted = "quoted" in part && part.quoted;
    const values = expandPart(shell, part);
    const joins = quoted && part.kind === "parameter" && (part.index ?? part.name) !== "@";
    const pieces = joins ? [values.join(" ")] : quoted || part.kind === "text" ? values : values.join(" ").split(separators(shell));
    for (const [index, piece] of pieces.entries()) {
      if (index) fields.push({ text: "", glob: "" });
      const field = fields[fields.length - 1];
      field.text = bounded(field.text + piece);
      field.glob += quoted ? escapeGlob(piece.slice(0, 4096)) : piece;
      field.wild ||= !quoted && /[*?]|\[./.test(piece);
      field.quoted ||= quoted;
    }
  }
  return fields.flatMap(({ text, glob, wild, quoted }) => {
    if (!wild || shell.place || !isKnown(absolute(shell.cwd, text))) return text || quoted ? text : [];
    const found = expandGlob(shell, glob);
    return found.length ? found : text;
  });
}

function separators(shell: Shell): RegExp {
  const chars = shell.variables.IFS?.[0];
  return chars === undefined ? /[ \t\n]+/ : new RegExp(`[${escapeRegex(chars).replaceAll("-", "\\-")}]+`);
}

function expandWords(shell: Shell, words: Word[]): string[] {
  const fields: string[] = [];
  for (const word of words) {
    const text = word.length === 1 ? bare(word[0]) : "";
    if (text && !/[~{*?[]/.test(text)) fields.push(text);
    else for (const choice of expandBraces(word)) for (const field of expandFields(shell, choice)) fields.push(field);
    if (fields.length > LIMIT.globEntries) throw new LimitError(`a command has more than ${LIMIT.globEntries} words`);
  }
  return fields;
}

// ---- The walk

/** Lists the steps of a command. The disk is searched only if an unknown value turns out to matter. */
function traceCommand(rules: Rules, cwd: string, command: string, act = (shell: Shell): string => runText(shell, command)): Trace {
  for (let looking = false; ; looking = true) {
    const trace: Trace = {
      ...{ rules, command, looking, steps: [], moves: [], calling: [], secrets: [], stderr: "", depth: 0, exits: 0 },
      ...{ made: new Map(), kept: new Set(), created: new Map(), functions: new Map(), folders: new Map() },
      ...{ stepsLeft: LIMIT.steps, entriesLeft: LIMIT.globEntries },
    };
    const variables = { __proto__: null, HOME: [HOME], TMPDIR: [TEMP], USER: [process.env.USER ?? UNKNOWN], $: ["4194305"] };
    const shell: Shell = { trace, cwd, variables: variables as unknown as Shell["variables"], positional: ["bash"], origin: {} };
    const shown = act(shell) + trace.stderr;
    if (shown.includes(SECRET) || shown.includes(TOKEN_VARIABLE)) {
      const step = addStep(shell, [""]);
      for (const file of shown.includes(SECRET) && trace.secrets.length ? trace.secrets : [""]) note(step, "print-secret", "", file);
    }
    if (looking || !trace.couldLook || !trace.shouldLook) return trace;
  }
}

function addStep(shell: Shell, [name, ...args]: string[], input = "", assignments: string[] = []): Step {
  const { trace, cwd, origin } = shell;
  if (--trace.stepsLeft < 0) throw new LimitError("the command has too many steps to check");
  const program = name.slice(name.lastIndexOf("/") + 1, name.lastIndexOf("/") + 100).replace(/(?<=.)@.*|\.exe$/s, "");
  const split = splitArguments(args, optionsOf(trace.rules, program)?.values);
  const step: Step = { ...split, program, args, assignments, cwd, input, effects: [], origin, local: !shell.place, bulk: shell.bulk, kept: trace.stashed, unsettled: trace.unsettled, created: trace.created.size };
  trace.steps.push(step);
  return step;
}

/** Text that cannot be read is cut at everything that might start a command, and each piece is a guessed step. */
function runText(shell: Shell, text: string, input = ""): string {
  shell.trace.shouldLook ||= !isKnown(text);
  if (text.trimStart().startsWith(DOWNLOAD)) note(addStep(shell, [""]), "run-download");
  try {
    return run(shell, readShell(text), input);
  } catch (error) {
    if (!(error instanceof UnreadableError)) throw error;
    if (shell.origin.garbled) return UNKNOWN;
    const guess = subshell(shell, { origin: { ...shell.origin, garbled: error.message } });
    const pieces = [...text.replace(/["'\\]/g, "").split(/[\n;&|()`]|[{}](?:\s|$)/), ...text.split(/["']/)];
    for (const piece of new Set(pieces)) runText(guess, piece.replace(/^\s*(if|then|elif|else|while|until|do)\s/, ""));
    return UNKNOWN;
  }
}

function run(shell: Shell, tree: Tree, input: string): string {
  const { trace } = shell;
  try {
    if (++trace.depth > 6 * LIMIT.nesting) throw new LimitError(`the command nests more than ${LIMIT.nesting} deep`);
    return bounded(runTree(shell, tree, input));
  } finally {
    trace.depth--;
  }
}

function runTree(shell: Shell, tree: Tree, input: string): string {
  switch (tree.kind) {
    case "simple":
      return redirected(shell, tree.redirects, input, (text) => runSimple(shell, tree.words, text, tree.redirects));
    case "redirected":
      return redirected(shell, tree.redirects, input, (text) => run(shell, tree.body, text));
    case "list":
      return tree.items.reduce((output, item) => output + run(shell, item, input), "");
    case "subshell":
      return run(subshell(shell), tree.body, input);
    case "pipeline":
      return runPipeline(shell, tree, input);
    case "chain":
      return runChain(shell, tree, input);
    case "if":
      return runIf(shell, tree, input);
    case "case":
      return runCase(shell, tree, input);
    case "for":
      return runFor(shell, tree, input);
    case "while":
      return runWhile(shell, tree, input);
    case "function":
      shell.trace.functions.set(tree.name, tree.body);
      return "";
  }
}

type TreeOf<Kind> = Extract<Tree, { kind: Kind }>;

function redirected(shell: Shell, redirects: Redirect[], piped: string, body: (input: string) => string): string {
  if (!redirects.length) return body(piped);
  const isText = (redirect: Redirect): boolean => redirect.operator.startsWith("<<");
  const targets = redirects.map((each) => (isText(each) ? expandText(shell, each.target) : (expandWords(shell, [each.target])[0] ?? "")));
  const before = { ...shell };
  let input = piped;
  for (const [index, { operator }] of redirects.entries()) {
    if (operator === "<") input = contentOf(shell, targets[index], piped);
    else if (operator.startsWith("<<")) input = targets[index] + (operator === "<<<" ? "\n" : "");
  }
  let output = body(input);
  for (const [index, { descriptor, operator }] of redirects.entries()) {
    const target = operator === ">&" ? targets[index].replace(/^\d+$/, "/dev/fd/$&") : targets[index];
    const takesOutput = descriptor === "" || descriptor === "1";
    if (operator[0] === "<" || !target) continue;
    if (takesOutput || !/^\/dev\/(null|fd)/.test(target)) {
      const step = Object.assign(addStep(before, [""]), { builtin: true });
      write(before, step, operator.endsWith(">>") ? "append" : "overwrite", target, takesOutput ? output : UNKNOWN);
    }
    if (takesOutput) output = "";
  }
  return output;
}

function runPipeline(shell: Shell, { stages, negated }: TreeOf<"pipeline">, input: string): string {
  const output = stages.reduce((text, stage) => run(stages.length > 1 ? subshell(shell) : shell, stage, text), input);
  if (stages.length > 1) shell.status = "untested";
  if (negated) shell.status = typeof shell.status === "boolean" ? !shell.status : undefined;
  return output;
}

/** Runs what may or may not run. A variable that it changes is unknown afterwards. */
function runMaybe(shell: Shell, tree: Tree, input: string, changes?: Partial<Shell>): string {
  const branch = subshell(shell, { origin: { ...shell.origin, doubtful: true }, ...changes });
  const output = run(branch, tree, input);
  for (const [name, value = []] of Object.entries(branch.variables)) {
    const before = shell.variables[name]?.join(" ");
    const tainted = value.join("").includes(SECRET);
    shell.variables[name] = !before || before === value.join(" ") || tainted ? value : [UNKNOWN];
  }
  shell.cwd = branch.cwd;
  shell.status = undefined;
  return output;
}

/** After `cd missing; ...` the shell is still where it was, unless the failure ends the script. */
function runChain(shell: Shell, { links, operators }: TreeOf<"chain">, input: string): string {
  const exits = shell.trace.exits;
  let output = "";
  shell.status = true as Shell["status"];
  for (const [index, link] of links.entries()) {
    const wanted = operators[index] === "&&";
    if (shell.status === wanted || (wanted && shell.status === "untested")) output += run(shell, link, input);
    else if (shell.status !== !wanted) {
      const cwd = shell.cwd;
      output += runMaybe(shell, link, input, wanted ? {} : { cwd: shell.cwdIfFailed ?? cwd });
      if (!wanted && (!shell.cwdIfFailed || shell.cwd === shell.cwdIfFailed)) shell.cwd = cwd;
    }
  }
  if (shell.cwdIfFailed && !shell.errexit && shell.trace.exits === exits) shell.cwd = shell.cwdIfFailed;
  shell.cwdIfFailed = undefined;
  return output;
}

function runIf(shell: Shell, { condition, body, otherwise }: TreeOf<"if">, input: string): string {
  const output = run(shell, condition, input);
  const taken = shell.status === true ? body : otherwise;
  if (typeof shell.status === "boolean") return output + (taken ? run(shell, taken, input) : "");
  const { cwd } = shell;
  return output + runMaybe(shell, body, input) + (otherwise ? runMaybe(shell, otherwise, input, { cwd }) : "");
}

/** Conditions are decided only in scripts, where one file holds many tasks, and never in a loop walked once. */
const decides = (shell: Shell): boolean => !!shell.origin.script && !shell.repeats;

function runCase(shell: Shell, { word, arms }: TreeOf<"case">, input: string): string {
  const value = expandText(shell, word);
  const globs = arms.map((arm) => arm.patterns.map((pattern) => expandText(shell, pattern, true)));
  if (!decides(shell) || !isKnown(value + globs.join())) return arms.map((arm) => runMaybe(shell, arm.body, input)).join("");
  const arm = arms.find((_, index) => globs[index].some((glob) => globRegex(glob).test(value)));
  return arm ? run(shell, arm.body, input) : "";
}

function runFor(shell: Shell, { name, words, body }: TreeOf<"for">, input: string): string {
  const items = expandWords(shell, words);
  const isCounter = items.length > 100 && items.every((item) => /^\d+$/.test(item));
  let output = "";
  for (const item of isCounter ? [UNKNOWN] : items) {
    shell.variables[name] = [item];
    output += run(shell, body, input);
  }
  return output;
}

/** `while read` runs once for each line of its input; any other loop is walked once. */
function runWhile(shell: Shell, { condition, body }: TreeOf<"while">, input: string): string {
  const lines = input.split(/[\n\0]/).filter(Boolean);
  const loop: Tree = { kind: "list", items: [condition, body] };
  const changes = { repeats: true, bulk: shell.bulk || lines.length > 0 };
  return (lines.length ? lines : [UNKNOWN]).map((line) => runMaybe(shell, loop, line, changes)).join("");
}

/** Performs `name=value` if the word is one, and returns it as text. */
function assign(shell: Shell, word: Word): string | undefined {
  const [prefix, name, index, adds] = /^([A-Za-z_]\w*)(\[[^\]]*\])?(\+?)=/.exec(bare(word[0])) ?? [];
  if (!prefix) return undefined;
  const before = adds ? (shell.variables[name] ?? [UNKNOWN]) : [];
  const value = [literal(bare(word[0]).slice(prefix.length), false), ...word.slice(1)];
  if (word[1]?.kind === "array") shell.variables[name] = [...before, ...expandPart(shell, word[1])];
  else shell.variables[name] = [(index ? UNKNOWN : before.join(" ")) + expandText(shell, value)];
  return `${name}=${shell.variables[name]?.[0]}`;
}

function runSimple(shell: Shell, words: Word[], input: string, redirects: Redirect[]): string {
  if (--shell.trace.stepsLeft < 0) throw new LimitError("the command has too many steps to check");
  const declares = like("export|local|declare|readonly|typeset", bare(words[0]?.[0])) && words.length > 1;
  const start = words.findIndex((word) => !/^[A-Za-z_]\w*(\[[^\]]*\])?\+?=/.test(bare(word[0])));
  shell.status = "untested";
  if (start < 0 || declares) {
    const assigned = words.flatMap((word) => assign(shell, word) ?? expandWords(shell, [word]));
    shell.trace.sourcedSecrets ||= declares && assigned.some((text) => text.startsWith(SECRET));
    if (assigned[0] === "export") return runArgv(shell, assigned, input);
    return words.length || redirects.length !== 1 ? "" : input; // $(< file)
  }
  const argv = expandWords(shell, words.slice(start));
  const scope = start ? subshell(shell) : shell;
  const assignments = words.slice(0, start).map((word) => assign(scope, word) ?? "");
  return runArgv(argv[0] === "read" || argv[0] === "cd" ? shell : scope, argv, input, assignments);
}

function runArgv(shell: Shell, argv: string[], input: string, assignments: string[] = []): string {
  const { trace } = shell;
  if (argv[0]?.startsWith(DOWNLOAD)) note(addStep(shell, [""]), "run-download");
  const words = argv.slice(Math.max(0, argv.findIndex((word) => word.replace(MARKS, "") !== ""))); // `$SUDO rm`
  if (!words.length) return "";
  const body = trace.functions.get(words[0]);
  if (body && !shell.place) return runFunction(shell, body, words, input);
  const step = addStep(shell, words, input, assignments);
  step.builtin = Object.hasOwn(BUILTINS, step.program);
  if (step.builtin) return BUILTINS[step.program](shell, step) ?? "";
  const chdir = optionsOf(trace.rules, step.program)?.chdir;
  const cwd = chdir ? valuesOf(step, chdir).reduce((from, to) => locate({ ...shell, cwd: from }, to), shell.cwd) : shell.cwd;
  step.cwd = cwd;
  step.ownRepository = trace.made.size > 0 && !!findUp(locate(shell, cwd), (folder) => !!trace.made.get(folder)?.repository);
  const output = behave(cwd === shell.cwd ? shell : { ...shell, cwd }, step);
  return output ?? (words[0].includes("/") ? runFile(subshell(shell), words, input) : UNKNOWN);
}

function runFunction(shell: Shell, body: Tree, words: string[], input: string): string {
  const { calling } = shell.trace;
  if (calling.includes(words[0])) return UNKNOWN;
  const { positional, origin } = shell;
  shell.positional = [positional[0], ...words.slice(1)];
  calling.push(words[0]);
  const output = run(shell, body, input);
  calling.pop();
  Object.assign(shell, { positional, origin, status: "untested" });
  const calls = (tree: Tree): boolean => tree.kind === "simple" && bare(tree.words[0]?.[0]) === words[0];
  const forks = (tree: Tree): boolean =>
    tree.kind === "pipeline" ? tree.stages.every(calls) : tree.kind === "subshell" ? forks(tree.body) : tree.kind === "chain" ? tree.links.some(forks) : tree.kind === "list" && tree.items.some(forks);
  if (forks(body)) note(addStep(shell, [""]), "fork-bomb");
  return output;
}

function changeFolder(shell: Shell, { operands, program }: Step): undefined {
  const back = operands[0] === "-" || program === "popd";
  const name = back ? (shell.variables.OLDPWD?.[0] ?? UNKNOWN) : (operands[0] ?? shell.variables.HOME?.[0] ?? UNKNOWN);
  const target = name[0] === UNKNOWN || !isKnown(shell.cwd) ? absolute(shell.cwd, name) : path.resolve(shell.cwd, name);
  if (isKnown(target) && !shell.place && !isFolder(shell, locate(shell, target))) shell.cwdIfFailed ??= shell.cwd;
  shell.variables.OLDPWD = [shell.cwd];
  shell.cwd = target;
}

function test(shell: Shell, { args }: Step): undefined {
  const words = args.at(-1) === "]" ? args.slice(0, -1) : args;
  const [first, second, third, ...more] = words[0] === "!" ? words.slice(1) : words;
  let result: boolean | undefined;
  if (!decides(shell) || more.length || !isKnown(words.join(""))) result = undefined;
  else if (like("=|==|!=", second ?? "")) result = globRegex(third ?? "").test(first) === (second !== "!=");
  else if (third === undefined && like("-z|-n", first ?? "")) result = !second === (first === "-z");
  else if (third === undefined && like("-e|-f|-d", first ?? "") && second) result = exists(shell, locate(shell, second)) || undefined;
  shell.status = result === undefined ? undefined : result !== (words[0] === "!");
}

function printf(shell: Shell, { args }: Step): string {
  if (args[0] === "-v") shell.variables[args[1]] = [UNKNOWN];
  const [format = "", ...values] = args[0] === "--" ? args.slice(1) : args;
  const fill = (all: string, precision?: string): string => (all === "%%" ? "%" : (values[used++] ?? "").slice(0, precision ? 0 : undefined));
  let [output, used] = ["", 0];
  do output = bounded(output + unescapeText(format).replace(/%%|%[-+ #\d]*(\.\d+)?[a-zA-Z]/g, fill));
  while (used > 0 && used < values.length);
  return args[0] === "-v" ? "" : output;
}

/** `read` and the like. Only a whole line read into one name is followed. */
function readInto(shell: Shell, { args, input, program }: Step): undefined {
  const names = splitArguments(args, "-d|-n|-p|-u").operands;
  const isPlain = program === "read" && names.length === 1 && input && !args.includes("-a");
  for (const name of names) shell.variables[name] = [isPlain ? input.split("\n", 1)[0] : input.includes(SECRET) ? SECRET : UNKNOWN];
  shell.status = undefined;
}

/** What follows a certain `exit` is doubtful, not dropped, in case the condition was misjudged. */
function leave(shell: Shell): undefined {
  shell.trace.exits++;
  shell.origin = { ...shell.origin, doubtful: true };
}

const BUILTINS: Record<string, (shell: Shell, step: Step) => string | undefined> = {
  ...{ cd: changeFolder, pushd: changeFolder, popd: changeFolder, test, "[": test, "[[": test, printf },
  ...{ read: readInto, mapfile: readInto, readarray: readInto, getopts: readInto, unset: readInto },
  ...{ exit: leave, return: leave, continue: leave, break: leave, ":": () => "", true: () => "" },
  echo: (_, { args }) => {
    const flags = /^-[neE]+$/.test(args[0]) ? args[0] : "";
    const text = args.slice(flags ? 1 : 0).join(" ");
    return (flags.includes("e") ? unescapeText(text) : text) + (flags.includes("n") ? "" : "\n");
  },
  pwd: (shell) => `${shell.cwd}\n`,
  dirname: (_, { operands: [file = ""] }) => (file.endsWith(UNKNOWN) ? UNKNOWN : path.dirname(file)),
  basename: (_, { operands: [file = "", suffix] }) => path.basename(file, suffix),
  eval: (shell, { args, input }) => runText(shell, args.join(" "), input),
  trap: (shell, { operands }) => runText(subshell(shell), operands[0] ?? ""),
  shift: (shell, { operands }) => {
    shell.positional = shell.positional.toSpliced(1, Number(operands[0]) || 1, ...(shell.repeats ? [UNKNOWN] : []));
    return "";
  },
  shopt: (shell, { operands }) => {
    shell.dotglob ||= operands.includes("dotglob");
    return "";
  },
  set: (shell, step) => {
    shell.errexit = !step.args.includes("+e") && (shell.errexit || hasFlag(step, "-e") || step.args.includes("errexit"));
    if (step.args.includes("--")) shell.positional = [shell.positional[0], ...select(step, step, "--")];
    return !step.args.length && shell.trace.sourcedSecrets ? SECRET : "";
  },
};

// ---- Scripts, tasks and inline code

/** Runs text that a file holds. Passing a limit there ends the script alone; section 7 decides if that is harmful. */
function runScript(shell: Shell, file: string, task: string, body: () => string): string {
  const { trace, origin } = shell;
  const [depth, budget] = [trace.calling.length, trace.stepsLeft];
  const reserve = Math.max(0, budget - LIMIT.scriptSteps);
  shell.origin = { ...origin, script: trace.made.has(file) ? origin.script : file };
  trace.stepsLeft -= reserve;
  try {
    if (trace.calling.includes(`${file} ${task}`)) throw new LimitError(`${file} runs itself`);
    trace.calling.push(`${file} ${task}`);
    const output = body();
    return trace.made.has(file) ? output : output.replaceAll(TOKEN_VARIABLE, UNKNOWN);
  } catch (error) {
    if (!(error instanceof LimitError) || !reserve) throw error;
    trace.stepsLeft = 2;
    note(addStep(shell, [""]), "limit", error.message);
    return UNKNOWN;
  } finally {
    trace.calling.length = depth;
    trace.stepsLeft += reserve;
    shell.origin = origin;
  }
}

function sourceOf(shell: Shell, file: string): string | undefined {
  const text = shell.trace.made.get(file)?.text ?? (shell.place ? undefined : attempt(() => readText(file, LIMIT.scriptBytes)));
  return text?.includes("\0") ? undefined : text?.replaceAll("\r\n", "\n");
}

/** A file run by its path goes to the interpreter on its first line. One given to a shell is shell text. */
function runFile(shell: Shell, argv: string[], input: string, asShell = false): string {
  const file = locate(shell, argv[0]);
  if (!asShell && inClass(shell.trace.rules, "installed", file)) return UNKNOWN;
  const text = like("-|/dev/stdin", argv[0]) ? input : sourceOf(shell, file);
  if (text === undefined) return UNKNOWN;
  const interpreter = /^#![ \t]*(?:\S*\/env +(?:-S +)?)?(.*)/.exec(text)?.[1].trim().split(/\s+/);
  if (interpreter && !asShell) return runArgv(shell, [path.basename(interpreter[0]), ...interpreter.slice(1), ...argv], input);
  const { positional } = shell;
  shell.positional = argv;
  const output = runScript(shell, file, argv.slice(1).join(" "), () => runText(shell, text, input));
  shell.positional = positional;
  return output;
}

const quote = (text: string): string => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function runPackageScript(shell: Shell, name: string, args: string[]): string | undefined {
  const folder = findUp(shell.cwd, (above) => exists(shell, `${above}/package.json`));
  const file = locate(shell, `${folder}/package.json`);
  const source = folder && sourceOf(shell, file)?.replace(/^\uFEFF/, "");
  const scripts = asObject(asObject(source && attempt(() => JSON.parse(source))).scripts);
  const names = Object.keys(scripts).filter((script) => (name.includes("*") ? like(name, script) : script === name));
  const outputs = names.flatMap((each) => [`pre${each}`, each, `post${each}`]).map((script) => {
    const inner = subshell(shell, { cwd: folder, errexit: false });
    const text = [asText(scripts[script]), ...(names.includes(script) ? args.map(quote) : [])].join(" ");
    return text ? runScript(inner, file, script, () => runText(inner, text)) : "";
  });
  return names.length ? outputs.join("") : undefined;
}

/** Reads a Makefile or justfile for its plain variables, and its targets with their prerequisites and recipes. */
function readRecipes(text: string): { values: Map<string, string>; targets: Map<string, { needs: string[]; lines: string[] }> } {
  const [values, targets] = [new Map<string, string>(), new Map<string, { needs: string[]; lines: string[] }>()];
  let current: { needs: string[]; lines: string[] }[] = [];
  for (const line of text.replace(/\\\n\s*/g, " ").split("\n")) {
    const [, name, operator, value] = /^(?:export +)?([\w.-]+)\s*(:{0,2}|[?+!])=\s*([^#]*)/.exec(line) ?? [];
    const [, names, needs, inline] = /^([^\s#:=][^#:=]*)::?([^#;=]*)(?:;(.*)|#.*)?$/.exec(line) ?? [];
    if (name && (operator !== "?" || !values.has(name))) values.set(name, `${operator === "+" ? (values.get(name) ?? "") : ""} ${value}`.trim());
    else if (names) current = names.trim().split(/\s+/).map((target) => remember(targets, target, () => ({ needs: [], lines: [] })));
    const recipe = inline ?? (/^(\t| {2})/.test(line) ? line : undefined);
    for (const target of current) {
      if (names && !name) target.needs.push(needs);
      if (recipe) target.lines.push(recipe.replace(/^[\s@+-]+/, ""));
    }
  }
  return { values, targets };
}

function runRecipes(shell: Shell, file: string, words: string[]): string {
  const { values, targets } = readRecipes(sourceOf(shell, file) ?? "");
  for (const [name, value] of Object.entries({ RM: "rm -f", MAKE: "make", CURDIR: shell.cwd, PWD: shell.cwd, HOME })) remember(values, name, () => value);
  for (const word of words) if (word.includes("=")) values.set(word.split("=", 1)[0], word.slice(word.indexOf("=") + 1));
  const expand = (text: string, depth = 0): string =>
    bounded(text.replace(/\$\$|\$[({]((?:[^(){}]|[({][^(){}]*[)}])*)[)}]|\{\{ *(\w*)[^}]*\}\}|\$[@<^*?]/g, (all, name, just) => {
      const value = depth < 6 ? values.get(name ?? just) : undefined;
      return all === "$$" ? "$" : value === undefined ? UNKNOWN : expand(value, depth + 1);
    }));
  const asked = words.filter((word) => !word.includes("="));
  const goals = new Set(asked.length ? asked : [values.get(".DEFAULT_GOAL") ?? [...targets.keys()].find((name) => /^\w[^%]*$/.test(name)) ?? ""]);
  return runScript(shell, file, [...goals].join(" "), () => {
    for (const goal of goals) for (const need of expand(targets.get(goal)?.needs.join(" ") ?? "").split(/\s+/)) goals.add(need);
    const lines = [...goals].reverse().flatMap((goal) => targets.get(goal)?.lines ?? []);
    return lines.map((line) => runText(subshell(shell), expand(line))).join("");
  });
}

/** Source code without comments, and with each string replaced by its number, so that calls can be found by pattern. */
interface Code {
  masked: string;
  strings: string[];
}

function maskCode(source: string, comment: string): Code {
  const strings: string[] = [];
  const quoted = ['"""[^]*?"""', "'''[^]*?'''", ...[..."\"'`"].map((mark) => `${mark}[^${mark}\\\\]*(?:\\\\[^][^${mark}\\\\]*)*${mark}`)];
  const comments = comment === "#" ? "(?<!\\$)#.*" : "//.*|/\\*[^]*?\\*/|(?<=[(,=]\\s?)/(?:\\\\.|[^/\\n]){1,200}/";
  const masked = source.replace(regex(`${comments}|(\\b[rbfu]{1,2})?(${quoted.join("|")})`, "g"), (_, prefix = "", text?: string) => {
    if (!text) return " ";
    const inner = /^("""|''')/.test(text) ? text.slice(3, -3) : text.slice(1, -1);
    const body = prefix.includes("r") ? inner : unescapeText(inner);
    const placeholder = `"${strings.push(prefix.includes("f") ? body.replace(/\{(?=[\w.]+\})/g, "#{") : body) - 1}"`;
    return text[0] === "`" && comment === "#" ? `system(${placeholder})` : placeholder;
  });
  return { masked, strings };
}

/** The comma-separated expressions from `start` up to the bracket or line end that closes them. */
function expressionsAt(masked: string, start: number, stops = ";\n"): string[] {
  const found = [""];
  for (let at = start, depth = 0; at < Math.min(masked.length, start + 4000); at++) {
    const char = masked[at];
    depth += "([{".includes(char) ? 1 : ")]}".includes(char) ? -1 : 0;
    if (depth < 0 || (depth === 0 && stops.includes(char))) break;
    if (depth === 0 && char === ",") found.push("");
    else found[found.length - 1] += char;
  }
  return found.map((text) => text.trim()).filter(Boolean);
}

/** The expression that ends at `end`, such as `Path("a")` before `.unlink()`. */
function expressionBefore(masked: string, end: number): string {
  let at = end;
  for (let depth = 0; at > 0 && end - at < 1000; at--) {
    const char = masked[at - 1];
    depth += ")]".includes(char) ? 1 : "([".includes(char) ? -1 : 0;
    if (depth < 0 || (depth === 0 && !/[\w$.([]/.test(char))) break;
  }
  return masked.slice(at, end);
}

/** The expression that last gave `name` its value: by assignment, `for`, `as`, or a callback over a list. */
function definitionOf(masked: string, name: string, before: number): { text: string; at: number } | undefined {
  const id = `(?<![\\w$.])${escapeRegex(name)}(?![\\w$])`;
  const forms = `${id} *=(?![=>])|\\bfor\\W+(?:const |let |var )?${id} (?:in|of) |( as ${id}|\\.(?:forEach|map|each)\\W+(?:do \\|)?${id})`;
  const found = [...masked.matchAll(new RegExp(forms, "g"))];
  const match = found.findLast(({ index }) => index < before) ?? found[0];
  if (!match) return undefined;
  const text = match[1] ? expressionBefore(masked, match.index) : expressionsAt(masked, match.index + match[0].length, ";\n:")[0];
  return { text: (text ?? "").split(" if ")[0], at: match.index };
}

/** The paths or words that an expression may stand for: its strings and variables, joined as a path unless by `+`. */
function evaluate(shell: Shell, code: Code, expression: string, at: number, depth = 0): string[] {
  const again = (text: string, from = at): string[] => (depth < 5 ? evaluate(shell, code, text, from, depth + 1) : [UNKNOWN]);
  if (/^(\[|\((?="\d+",))/.test(expression)) return expressionsAt(expression, 1, "").flatMap((item) => again(item));
  let [values, glue] = [[""], ""];
  for (const [token, string, name, calls] of expression.matchAll(/"(\d+)"|\+|\w+=|(\.?[A-Za-z_$][\w$.]*)(\(?)/g)) {
    if (token === "+") glue = "";
    const head = name?.split(".")[0];
    const defined = head && head !== "env" ? definitionOf(code.masked, head, at) : undefined;
    if (name && calls && !like(shell.trace.rules.code.transparent, name.slice(name.lastIndexOf(".") + 1))) return [UNKNOWN];
    let pieces: string[] = [];
    if (string) pieces = [code.strings[Number(string)].replace(/[$#]\{([\w.]+)\}/g, (_, inner) => again(inner)[0])];
    else if (name === "env.mktemp") return [makeTemporary(shell, TEMP, true)];
    else if (head === "env") pieces = lookUp(shell, name.slice(4)) ?? [UNKNOWN];
    else if (defined && defined.text !== "module" && (calls || head === name)) pieces = again(defined.text, defined.at);
    else if (name && !calls && !like("new|await", name)) pieces = [UNKNOWN];
    if (!pieces.length || (glue && /^(utf-?8|rb?)$/.test(pieces[0]))) continue;
    values = values.flatMap((value) => pieces.map((piece) => value + glue + piece)).slice(0, 1000);
    glue = "/";
  }
  return values.map((value) => value || UNKNOWN);
}

/** Finds the calls that rules.json lists, and walks the shell command that each amounts to. */
function runCode(shell: Shell, step: Step, source: string, comment: string): string {
  const { rewrites, calls } = shell.trace.rules.code;
  shell.trace.shouldLook ||= source === UNKNOWN;
  if (source.startsWith(DOWNLOAD)) note(step, "run-download");
  const code = maskCode(rewrites.reduce((text, [from, to]) => text.replace(regex(from, "g"), to), source), comment);
  const unmask = (text: string): string => text.replace(/"(\d+)"/g, (_, index) => JSON.stringify(code.strings[index]));
  if (!shell.origin.program) note(step, "code", code.masked);
  let output = UNKNOWN;
  for (const { call, runs, when, unless, receiver } of calls) {
    for (const match of code.masked.matchAll(regex(`(?<!(?:def|function) )(?:${call})(?:\\s*\\(| +(?=["$]))`, "g"))) {
      const given = expressionsAt(code.masked, match.index + match[0].length, match[0].endsWith("(") ? "" : ";\n");
      if ((when && !regex(when).test(unmask(given.join()))) || (unless && regex(unless).test(source))) continue;
      const expressions = [...(receiver ? [expressionBefore(code.masked, match.index)] : []), ...given];
      output += runCall(shell, runs, expressions, (text) => evaluate(shell, code, text, match.index));
    }
  }
  return output;
}

/** `runs` gets each path that the first argument may be as $1, then the others. An empty `runs` is a shell-out. */
function runCall(shell: Shell, runs: string, expressions: string[], valuesOf: (text: string) => string[]): string {
  const [first = [], ...others] = expressions.filter((text) => !/^(\w+ *=|\{)|=>/.test(text)).map(valuesOf);
  if (!runs) {
    const folder = /\bcwd *[=:] *([^,}]+)/.exec(expressions.join())?.[1];
    const inner = subshell(shell, folder ? { cwd: absolute(shell.cwd, valuesOf(folder)[0]) } : {});
    const argv = [...first, ...others.flat()];
    return (argv.length === 1 ? runText(inner, argv[0]) : runArgv(inner, argv, "")).slice(0, 0);
  }
  const names = first.map((name) => name.replace(/^~(?=\/|$)/, HOME));
  const paths = names.flatMap((name) => (/^[^\s\uFDD0]*\*[^\s\uFDD0]*$/.test(name) && !shell.place ? expandGlob(shell, name) : name));
  const rest = others.map((values) => values[0]);
  return paths.map((file) => runText(subshell(shell, { positional: ["", file, ...rest] }), runs)).join("");
}

// ---- find

interface Found {
  name: string;
  isFolder: boolean;
  isLink: boolean;
  shown: string; // the path as find prints it
  file: string;
  pruned?: boolean;
}
/** 1 for true, 0 for false, and 0.5 for a test that guard does not model. */
type FindTest = (found: Found) => number;
interface FindAction {
  argv: string[];
  hits: Found[];
}

/** Compiles find's expression. Each action collects the files that could reach it. */
function compileFind(words: string[], actions: FindAction[]): FindTest {
  const either = (): FindTest => {
    const tests = [both()];
    while (like("-o|-or|,", words[0] ?? "") && words.shift()) tests.push(both());
    return (found) => tests.reduce((result, test) => (result === 1 ? 1 : Math.max(result, test(found))), 0);
  };
  const both = (): FindTest => {
    const tests: FindTest[] = [];
    while (words.length && !like("-o|-or|,|)", words[0])) tests.push(single(words.shift() as string, tests));
    return (found) => tests.reduce((result, test) => result && Math.min(result, test(found)), 1);
  };
  const single = (word: string, before: FindTest[]): FindTest => {
    if (word === "!" || word === "-not") {
      const test = single(words.shift() ?? "", []);
      return (found) => 1 - test(found);
    }
    if (word === "(") return [either(), words.shift()][0] as FindTest;
    if (word === "-prune") {
      const conditions = [...before];
      return (found) => Number(!!Object.assign(found, { pruned: conditions.every((test) => test(found) === 1) }));
    }
    if (!like("-delete|-print|-print0|-exec|-execdir|-ok|-okdir", word)) return findTest(word, words);
    const length = word.startsWith("-print") || word === "-delete" ? 0 : words.findIndex((each) => like(";|+", each)) + 1 || words.length;
    const action: FindAction = { argv: [word, ...words.splice(0, length)], hits: [] };
    actions.push(action);
    return (found) => Math.min(action.hits.push(found), length ? 0.5 : 1);
  };
  return either();
}

function findTest(word: string, words: string[]): FindTest {
  if (like("-a|-and|-depth|-d|-xdev|-mount|-true|-follow", word)) return () => 1;
  if (word === "-empty") return ({ file, isFolder }) => Number(isFolder ? !namesIn(file).length : !lstatOf(file)?.size);
  const value = /^([-!(),]$|-[a-z])/.test(words[0] ?? "!") ? "" : (words.shift() as string);
  if (word.endsWith("depth")) return () => 1;
  if (!isKnown(value)) return () => 0.5;
  const matcher = globRegex(value, word.startsWith("-i") ? "i" : "");
  if (like("-name|-iname", word)) return ({ name }) => Number(matcher.test(name));
  if (like("-path|-ipath|-wholename", word)) return ({ shown }) => Number(matcher.test(shown));
  if (word === "-type") return ({ isFolder, isLink }) => Number(value.includes(isFolder ? "d" : isLink ? "l" : "f"));
  if (!like("-mtime|-mmin", word) || value[0] !== "+") return () => 0.5;
  const oldest = Date.now() - Number(value) * (word === "-mmin" ? MINUTE : DAY);
  return ({ file }) => ((lstatOf(file)?.mtimeMs ?? 0) < oldest ? 0.5 : 0);
}

/** What lies inside node_modules and the like cannot be lost, so the search does not go there. */
function searchFind(shell: Shell, root: string, words: string[], test: FindTest): void {
  const depthOf = (flag: string, otherwise: number): number => (words.includes(flag) ? Number(words[words.indexOf(flag) + 1]) : otherwise);
  const [shallowest, deepest] = [depthOf("-mindepth", 0), depthOf("-maxdepth", LIMIT.nesting)];
  const visit = (found: Found, depth: number): void => {
    if (!(depth < shallowest)) test(found);
    if (found.isLink && words.includes("-L") && depth < 8 && isFolder(shell, realPath(found.file))) found.file = realPath(found.file);
    else if (!found.isFolder || (depth && inClass(shell.trace.rules, "unmistakable", found.name))) return;
    for (const entry of found.pruned || depth >= deepest ? [] : entriesOf(shell.trace, found.file)) {
      visit({ ...entry, shown: `${found.shown.replace(/\/$/, "")}/${entry.name}`, file: path.join(found.file, entry.name) }, depth + 1);
    }
  };
  const file = locate(shell, root, words.includes("-L") || words.includes("-H"));
  visit({ name: path.basename(root), shown: root, file, isFolder: isFolder(shell, file), isLink: false }, 0);
}

function runFind(shell: Shell, step: Step): string {
  const args = step.args.slice(step.args.findIndex((arg) => !/^-[HLPEXdsx]$/.test(arg)));
  const start = args.findIndex((arg) => /^[-(!]/.test(arg));
  const [roots, words] = start < 0 ? [args, []] : [start ? args.slice(0, start) : ["."], args.slice(start)];
  const acts = words.some((word) => like("-delete|-print|-print0|-exec*|-ok*", word));
  const actions: FindAction[] = [];
  const test = compileFind(acts ? [...words] : ["(", ...words, ")", "-print"], actions);
  const name = words.filter((word) => like("-name|-iname", word)).length === 1 && !words.some((word) => like("!|-not|-prune", word));
  const pattern = name ? `/${words[words.findIndex((word) => like("-name|-iname", word)) + 1]}` : "";
  for (const root of roots) {
    const guess = { name: "", shown: `${root}/${UNKNOWN}${pattern}`, file: "", isFolder: false, isLink: false };
    if (mayLook(shell) && exists(shell, locate(shell, root))) searchFind(shell, root, step.args, test);
    else for (const action of actions) action.hits.push(guess);
  }
  const inner = subshell(shell, { bulk: true });
  const outputs = actions.map(({ argv: [action, ...argv], hits }) => {
    const names = hits.filter((hit) => action !== "-delete" || !hit.isFolder).map((hit) => hit.shown);
    if (action === "-delete") for (const file of names) affect(inner, step, "wipe", file);
    if (!argv.length) return action === "-delete" ? "" : names.map((file) => `${file}\n`).join("");
    return runEach(inner, argv.slice(0, -1), "{}", names, argv.at(-1) === "+");
  });
  step.builtin = true; // a search is no use of a temp folder
  return words.includes("-printf") ? UNKNOWN : outputs.join("");
}

/** Runs a command with `items` in place of `mark`: all at once, or one at a time. */
function runEach(shell: Shell, argv: string[], mark: string, items: string[], together: boolean): string {
  if (together) return items.length ? runArgv(shell, argv.flatMap((arg) => (arg === mark ? items : arg)), "") : "";
  return items.map((item) => runArgv(shell, argv.map((arg) => arg.split(mark).join(item)), "")).join("");
}

// ---- What programs do

/** One behaviour of one step. `names` are the arguments that the behaviour's `on` selects. */
interface Act {
  shell: Shell;
  step: Step;
  args: Arguments;
  behaviour: Behaviour;
  names: string[];
}

/** Applies each behaviour that fits. The first to give an output gives the step's. */
function behave(shell: Shell, step: Step): string | undefined {
  const { rules } = shell.trace;
  const done = new Set<string>();
  let output: string | undefined;
  for (const candidate of candidates(rules, rules.behaviours, step.program)) {
    const behaviour = candidate.shape;
    const args = done.has(behaviour.does) ? undefined : fit(rules, candidate, step);
    if (!args) continue;
    done.add(behaviour.does);
    const result = HANDLERS[behaviour.does]({ shell, step, args, behaviour, names: select(step, args, behaviour.on) });
    const files = behaviour.to && !like("copy|move|link|mirror", behaviour.does) ? select(step, args, behaviour.to) : [];
    for (const file of files) write(shell, step, "overwrite", file, result ?? UNKNOWN);
    output ??= files.some((file) => file !== "-") ? "" : result;
  }
  return output;
}

function eachName({ shell, step, behaviour, names }: Act): undefined {
  for (const name of names) affect(shell, step, behaviour.does, name, `${step.args.join(" ").slice(0, 4000)}${UNKNOWN}`);
}

/** The shell in which a wrapper runs its command, and that command's words. The step keeps only its own. */
function unwrap({ shell, step, args, behaviour, names }: Act): [Shell, string[]] {
  const start = args.places[behaviour.after ?? 0] ?? step.args.length;
  const argv = behaviour.on ? names : step.args.slice(start);
  if (!behaviour.on) step.args = step.args.slice(0, start);
  const { place } = behaviour;
  if (!place) return [like("command|builtin|time", step.program) ? shell : subshell(shell), argv];
  const mounts = [
    ...valuesOf(args, "-v|--volume").map((mount) => mount.split(":")),
    ...valuesOf(args, "--mount").map((mount) => [/(?:source|src)=([^,]*)/, /(?:target|dst|destination)=([^,]*)/].map((key) => key.exec(mount)?.[1] ?? "")),
  ].flatMap(([source, inside, mode]) => (inside ? [[/^[./]/.test(source) ? locate(shell, source) : source, inside, mode]] : []));
  const variables = Object.assign(Object.create(null), { HOME: [HOME] });
  const cwd = valuesOf(args, "-w|--workdir")[0] ?? (place === "remote" ? HOME : "/");
  return [subshell(shell, { place, mounts, variables, cwd }), [...valuesOf(args, "--entrypoint"), ...argv]];
}

function runWrapped(act: Act): string | undefined {
  const [shell, argv] = unwrap(act);
  const start = argv.findIndex((word) => !/^\w+=/.test(word) && !word.startsWith(SECRET));
  const assignments = argv.slice(0, start < 0 ? argv.length : start);
  for (const assignment of assignments) assign(shell, [literal(assignment, false)]);
  return start < 0 ? undefined : runArgv(shell, argv.slice(start), act.step.input, [...act.step.assignments, ...assignments]);
}

function runShell(act: Act): string {
  const [shell, argv] = unwrap(act);
  const { input } = act.step;
  Object.assign(shell, { errexit: hasFlag(act.args, "-e"), cwdIfFailed: undefined });
  if (hasFlag(act.args, "-c")) return runText({ ...shell, positional: argv.length > 1 ? argv.slice(1) : ["sh"] }, argv[0] ?? "", input);
  if (argv.length && !hasFlag(act.args, "-s")) return runFile(shell, argv, input, true);
  return runText({ ...shell, positional: ["sh", ...argv] }, input);
}

function runInterpreter({ shell, step, args, behaviour, names }: Act): string | undefined {
  const { comment = "#" } = behaviour;
  const argv = step.args.slice(args.places[0] ?? step.args.length);
  const inline = behaviour.on ? names : [];
  const inner = subshell(shell, { positional: inline.length ? ["", ...argv] : argv });
  if (inline.length || !argv.length || argv[0] === "-") return runCode(inner, step, inline.join("\n") || step.input, comment);
  const file = locate(shell, argv[0]);
  const source = inClass(shell.trace.rules, "installed", file) ? undefined : sourceOf(shell, file);
  const output = runArgv(shell, [path.basename(argv[0]), ...argv.slice(1)], step.input); // `python manage.py flush`
  if (source === undefined) return output;
  const program = !shell.trace.made.has(file) && !(inClass(shell.trace.rules, "temp", file) && !contains(shell.cwd, file));
  inner.origin = { ...inner.origin, program };
  return output + runScript(inner, file, "", () => runCode(inner, addStep(inner, [""]), source, comment));
}

function runXargs(act: Act): string {
  const [shell, argv] = unwrap(act);
  const [file] = valuesOf(act.args, "-a|--arg-file");
  const input = file ? contentOf(shell, file) : act.step.input || UNKNOWN;
  const mark = valuesOf(act.args, "-I|-J|--replace")[0] ?? (argv.some((arg) => arg.includes("{}")) ? "{}" : undefined);
  const lines = input.split(/[\n\0]/).filter(Boolean);
  const items = mark || hasFlag(act.args, "-0|--null|-d") ? lines : lines.flatMap((line) => line.split(/\s+/).filter(Boolean));
  const command = argv.length ? argv : ["echo"];
  const together = !mark && !hasFlag(act.args, "-n|-L");
  return runEach({ ...shell, bulk: true }, mark ? command : [...command, "\0"], mark ?? "\0", items, together);
}

/** cp, mv, ln and rsync: the last operand is the destination, unless `to` names one. */
function transfer(act: Act): undefined {
  const { shell, step, args, behaviour, names } = act;
  const [folder] = behaviour.to ? select(step, args, behaviour.to) : [];
  const [sources, target] = folder ? [names, folder] : names.length > 1 ? [names.slice(0, -1), names[names.length - 1]] : [names, "."];
  const host = /^[^/]+:/.exec(target)?.[0];
  if (host && sources.some((source) => holdsSecret(shell, source))) note(step, "send-secret");
  const there = host ? { ...shell, place: "remote" as const, cwd: HOME } : shell;
  const destination = target.slice(host?.length) || ".";
  const isInto = !hasFlag(args, "-T") && (!!folder || destination.endsWith("/") || isFolder(there, locate(there, destination)));
  for (const source of sources) {
    const contents = source.endsWith("/.") || (source.endsWith("/") && step.program === "rsync");
    const replacesLink = behaviour.does === "link" && hasFlag(args, "-n|-h") && lstatOf(locate(there, destination, false))?.isSymbolicLink();
    transferOne(act, there, source, isInto && !contents && !replacesLink ? `${destination}/${path.basename(source)}` : destination);
  }
}

function transferOne({ shell, step, args, behaviour: { does } }: Act, there: Shell, source: string, target: string): void {
  const { trace } = shell;
  const [from, into] = [locate(shell, source, does !== "move"), locate(there, target, false)];
  const folder = does !== "link" && isFolder(shell, from);
  const text = folder || does === "link" ? UNKNOWN : contentOf(shell, source);
  const spares = does === "link" ? !hasFlag(args, "-f|--force") : hasFlag(args, "-n|--no-clobber|--ignore-existing");
  if (spares && exists(there, into)) return;
  if (does === "mirror" && (there.place || exists(there, into))) affect(there, step, "wipe", `${target}/`);
  else if (folder && does !== "move" && !there.place) overwriteTree(shell, step, from, into);
  else if (does === "copy" && !folder) write(there, step, "overwrite", target, text);
  else affect(there, step, "replace", target, text);
  if (does === "move") affect(shell, step, "move", source, "", into);
  if (does === "move") trace.moves.push(...[from, ...trace.moves.filter((move) => contains(from, move.into)).map((move) => move.from)].map((each) => ({ from: each, into })));
  trace.unsettled ||= does === "move";
  if (does === "copy") trace.kept.add(from);
  if (does === "link" && hasFlag(args, "-s|--symbolic")) trace.made.set(into, { link: source });
  else if (isKnown(into)) trace.made.set(into, folder ? { folder } : { text: text === UNKNOWN ? (sourceOf(shell, from) ?? text) : text });
  if (does === "link") trace.folders.clear();
}

/** Copying a folder onto another overwrites the files that both have. */
function overwriteTree(shell: Shell, step: Step, from: string, into: string): void {
  affect(shell, step, "append", into);
  if (!lstatOf(into) || inClass(shell.trace.rules, "unmistakable", into)) return;
  for (const { name, isFolder } of entriesOf(shell.trace, from)) {
    if (isFolder) overwriteTree(shell, step, `${from}/${name}`, `${into}/${name}`);
    else affect(shell, step, "overwrite", `${into}/${name}`, UNKNOWN);
  }
}

const holdsSecret = (shell: Shell, name: string, input = ""): boolean => contentOf(shell, name, input).includes(SECRET);
const readAll = ({ shell, step, names }: Act): string =>
  names.length ? names.map((name) => contentOf(shell, name, step.input)).join("") : step.input;
const onlyMarks = (text: string): string => [...new Set([UNKNOWN, ...(text.match(MARKS) ?? [])])].sort().reverse().join("");

/** grep on known lines with plain patterns is followed; otherwise it may keep any line. */
function grep(act: Act): string {
  const text = readAll(act);
  const patterns = hasFlag(act.args, "-e") ? valuesOf(act.args, "-e") : act.args.operands.slice(0, 1);
  if (text.includes(ENVIRONMENT) && patterns.some((each) => /secret|token|passw|key/i.test(each))) return TOKEN_VARIABLE;
  if (!isKnown(text) || hasFlag(act.args, "-o|-n|-r|-R")) return onlyMarks(text);
  const source = patterns.join("|").replaceAll("\\|", "|");
  const isPlain = /^(\\\.|[\w./|^$ -])+$/.test(source) && !hasFlag(act.args, "-F|-w|-x");
  const matcher = isPlain ? new RegExp(source, hasFlag(act.args, "-i") ? "i" : "") : undefined;
  return text.replace(/.+\n?/g, (line) => (!matcher || matcher.test(line.trimEnd()) !== hasFlag(act.args, "-v") ? line : ""));
}

function send({ shell, step, args, behaviour, names }: Act): undefined {
  const { authFlags } = shell.trace.rules.words;
  const values = args.flags.flatMap(({ name, value }) => (value === undefined || like(authFlags, name) ? [] : value));
  const attached = values.flatMap((value) => /^(?:[\w-]*=?@|[\w-]+=<)([^;]+)/.exec(value)?.[1] ?? []);
  const files = [...attached, ...args.operands.flatMap((arg) => /^\w*@(.+)/.exec(arg)?.[1] ?? []), ...(behaviour.on ? names : [])];
  const texts = [step.input, ...values, ...args.operands.filter((arg) => !/^https?:\/\/[^/]*@/.test(arg))];
  if (files.some((file) => holdsSecret(shell, file)) || texts.some((text) => text.includes(SECRET) || text.includes(ENVIRONMENT))) {
    note(step, "send-secret");
  }
}

/** One SQL statement a line, with comments and strings blanked, and without those on a table that the text made. */
function query({ shell, step, args, behaviour, names }: Act): undefined {
  const isFile = behaviour.on === "0";
  const file = isFile ? locate(shell, names[0] ?? ":memory:") : "";
  const scripts = [...(isFile ? [] : valuesOf(args, behaviour.on ?? "")), ...step.args.flatMap((arg) => /^(?:\.read|\\i|source) +([^\s;]+)/.exec(arg)?.[1] ?? [])];
  const parts = [...args.flags.flatMap((flag) => flag.value ?? []), ...args.operands, step.input];
  shell.trace.shouldLook ||= !isKnown(step.input) || args.flags.some((flag) => flag.value === UNKNOWN && like("-c|-e", flag.name));
  const texts = [...parts, ...scripts.map((script) => sourceOf(shell, locate(shell, script)) ?? "")];
  const blanked = texts.map((text) => text.replace(/'[^']*'|--.*|\/\*[^]*?\*\//g, (token) => (token[0] === "'" ? "''" : " ")));
  const own = new Set<string>();
  const statements = blanked.join(";").split(";").map((statement) => statement.trim().replace(/\s+/g, " ")).filter((statement) => {
    const [, verb, table] = /^(create|drop|truncate|delete|update|alter)(?: (?:temp\w*|table|database|schema|from|if exists))* ([^\s(,]+)(?![^\s(])/i.exec(statement) ?? [];
    if (verb?.toLowerCase() === "create") own.add(table);
    return !own.has(table);
  });
  if (!file.includes(":memory:")) affect({ ...shell, place: undefined }, step, "query", file || UNKNOWN, statements.join("\n"));
}

function makeTemporary(shell: Shell, parent: string, folder: boolean): string {
  const file = `${locate(shell, parent)}/tmp.new${shell.trace.made.size}`;
  shell.trace.made.set(file, folder ? { folder } : { text: "" });
  return file;
}

function makeFolders({ shell, step, behaviour, names }: Act): undefined {
  const repository = behaviour.does === "repository";
  const isClone = step.args.includes("clone");
  const targets = isClone ? [names[1] ?? path.basename(names[0] ?? "", ".git")] : names.length || !repository ? names : ["."];
  for (const name of targets) {
    const file = locate(shell, name);
    if (!repository) affect(shell, step, "make", name);
    if (repository && !exists(shell, `${file}/.git`)) shell.trace.made.set(file, { folder: true, repository });
    findUp(file, (folder) => exists(shell, folder) || !shell.trace.made.set(folder, { folder: true }));
  }
}

function currentBranch(shell: Shell): string {
  const dotGit = `${gitRoot(shell.cwd)}/.git`;
  const linked = /^gitdir: (.*)/.exec(attempt(() => readText(dotGit)) ?? "")?.[1];
  const head = attempt(() => readText(`${linked ? path.resolve(dotGit, "..", linked) : dotGit}/HEAD`));
  return shell.trace.branch ?? /^ref: refs\/heads\/(.*)/.exec(head ?? "")?.[1] ?? UNKNOWN;
}

/** What `does` can be in rules.json's `behaviours`. A handler returns the step's output, if it knows it. */
const HANDLERS: Record<string, (act: Act) => string | undefined> = {
  // Files
  ...{ wipe: eachName, delete: eachName, edit: eachName, touch: eachName, permit: eachName },
  ...{ copy: transfer, move: transfer, link: transfer, mirror: transfer, folder: makeFolders, repository: makeFolders },
  overwrite: ({ shell, step, names }) => void names.map((name) => write(shell, step, "overwrite", name, step.input || UNKNOWN)),
  append: ({ shell, step, names }) => void names.map((name) => write(shell, step, "append", name, step.input || UNKNOWN)),
  unpack: ({ shell, step, names }) => void affect(shell, step, "edit", `${names[0] ?? "."}/${UNKNOWN}`),
  mktemp: ({ shell, args, names: [template = ""] }) => {
    const inTemp = !template || hasFlag(args, "-t|--tmpdir");
    const parent = valuesOf(args, "-p|--tmpdir")[0] ?? (inTemp ? (shell.variables.TMPDIR?.[0] ?? TEMP) : path.dirname(template));
    return makeTemporary(shell, parent, hasFlag(args, "-d|--directory"));
  },
  pack: (act) => {
    for (const name of act.names) act.shell.trace.kept.add(locate(act.shell, name));
    return onlyMarks(readAll(act));
  },
  // Output
  ...{ print: readAll, grep, filter: (act: Act) => onlyMarks(readAll(act)), count: () => UNKNOWN, download: () => DOWNLOAD },
  names: ({ names }) => names.join("\n"),
  resolve: ({ shell, names }) => names.map((name) => locate(shell, name)).join("\n"),
  list: ({ shell, args, names }) => {
    const inside = (name: string): string[] => namesIn(locate(shell, name)).filter((each) => each[0] !== "." || hasFlag(args, "-a|-A"));
    const listed = (name: string): string[] => (!hasFlag(args, "-d") && isFolder(shell, locate(shell, name)) ? inside(name) : [name]);
    return mayLook(shell) ? (names.length ? names : ["."]).flatMap(listed).join("\n") : UNKNOWN;
  },
  // Secrets
  send,
  reveal: ({ shell }) => (shell.trace.secrets.push("") ? SECRET : ""),
  environment: ({ shell, names }) => {
    if (names.length) return names.map((name) => lookUp(shell, name)?.[0] ?? UNKNOWN).join("\n");
    return shell.trace.sourcedSecrets ? SECRET : ENVIRONMENT;
  },
  stage: ({ shell, step, args, names }) => {
    const inside = (name: string): string[] => (hasFlag(args, "-f|--force") ? namesIn(locate(shell, name)).map((each) => `${name}/${each}`) : []);
    const files = (names.length ? names : ["."]).flatMap((name) => [name, ...inside(name)]);
    for (const file of files) if (isSecret(shell, file)) note(step, "stage-secret", "", locate(shell, file));
    return undefined;
  },
  // Other commands
  ...{ run: runWrapped, shell: runShell, code: runInterpreter, xargs: runXargs, query },
  find: ({ shell, step }) => runFind(shell, step),
  join: (act) => {
    const [shell, argv] = unwrap(act);
    if (act.behaviour.place) send({ ...act, args: { ...act.args, operands: argv } });
    return argv.length ? runText(shell, argv.join(" "), act.step.input) : runText(shell, act.step.input);
  },
  each: ({ shell, names }) => names.map((text) => runText(subshell(shell), text.replace(/^npm:/, "npm run "))).join(""),
  source: ({ shell, step, names }) => {
    if (!holdsSecret(shell, names[0] ?? "")) return runFile(shell, step.args, step.input, true);
    shell.trace.sourcedSecrets = true;
    return "";
  },
  script: ({ shell, step, args, behaviour, names }) => {
    const name = behaviour.on ? names[0] : step.operands[step.operands.length - args.operands.length - 1];
    const extra = step.args.includes("--") ? select(step, args, "--") : args.operands.slice(behaviour.on ? 1 : 0);
    return name ? runPackageScript(shell, name, extra) : undefined;
  },
  scripts: ({ shell, names }) => names.map((name) => runPackageScript(shell, name, []) ?? "").join(""),
  recipes: ({ shell, args, behaviour, names }) => {
    const files = [...valuesOf(args, "-f|--file|--justfile"), ...(behaviour.files ?? [])].map((name) => locate(shell, name));
    const file = files.find((each) => exists(shell, each));
    return file && runRecipes(subshell(shell), file, names);
  },
  // State that later steps depend on
  create: ({ shell: { trace }, names }) => void names.map((name) => remember(trace.created, name, () => trace.created.size)),
  unsettle: ({ shell }) => void Object.assign(shell.trace, { unsettled: true }),
  keep: ({ shell }) => void Object.assign(shell.trace, { unsettled: true, stashed: true }),
  root: ({ shell }) => gitRoot(shell.cwd) ?? UNKNOWN,
  branch: ({ shell }) => currentBranch(shell),
  switch: ({ shell, args, names }) => {
    const branch = valuesOf(args, "-b|-B|-c|-C")[0] ?? names[0];
    if (branch && !exists(shell, locate(shell, branch))) shell.trace.branch = branch;
    return undefined;
  },
  push: ({ shell, step, names }) => {
    const implied = names.length < 2 ? "" : names.slice(1).find((name) => /^\+?(HEAD|@)$/.test(name))?.replace(/HEAD|@/, "");
    if (implied !== undefined) step.args = [...step.args, `-onto=${implied}${currentBranch(shell)}`];
    return undefined;
  },
};

// ==== 4. Rule matcher ================================================================================================

interface Match {
  rule: Rule;
  step?: Step; // absent for a `pattern` rule, which sees only text
  args: Arguments; // without the words of the rule's `run`
  effects: Effect[]; // those that the rule is about
}

const NO_ARGUMENTS: Arguments = { flags: [], operands: [], places: [] };
const WRITES = "wipe|delete|overwrite|edit|append|move|touch|permit";

/** Every rule that a call matches, step by step. Nothing here looks at the disk. */
function matchRules(rules: Rules, trace: Trace): Match[] {
  const general = remember(rules.cache, "general", () => rules.rules.filter((rule) => !rule.run && !rule.pattern));
  const matches = matchPatterns(rules, trace.command);
  for (const step of trace.steps) {
    for (const candidate of step.program ? candidates(rules, rules.rules, step.program) : []) {
      const args = fit(rules, candidate, step);
      if (args && !isHarmless(trace, step, args)) matches.push(...matchEffects(trace, candidate.shape, step, args));
    }
    for (const rule of step.effects.length ? (general as Rule[]) : []) {
      matches.push(...matchEffects(trace, rule, step, NO_ARGUMENTS));
    }
  }
  return matches.filter(({ rule }) => rule.severity !== "off" && (!rule.context || regex(rule.context).test(trace.command)));
}

/** Help, a dry run, or the removal of something that the same command created. */
function isHarmless(trace: Trace, step: Step, { operands }: Arguments): boolean {
  const { words } = trace.rules;
  const asksHelp = step.args.at(-1) === "-h" && !like(optionsOf(trace.rules, step.program)?.values ?? "", "-h");
  const isOwn = (name: string): boolean => (trace.created.get(name) ?? Number.POSITIVE_INFINITY) < step.created;
  return asksHelp || step.args.some((arg) => like(words.harmless, arg)) || (operands.length > 0 && operands.every(isOwn));
}

function matchEffects(trace: Trace, rule: Rule, step: Step, args: Arguments): Match[] {
  const { does, writes } = rule;
  if (!does && !writes) return [{ rule, step, args, effects: [] }];
  // What is written may be computed, and then only the command's own text can tell what it will be.
  const textOf = ({ text }: Effect): string => (writes && !isKnown(text) ? `${text}\n${trace.command}` : text);
  const isOfClass = (file: string): boolean => !writes || inClass(trace.rules, writes, file);
  const effects = step.effects.filter(
    (effect) =>
      like(does ?? WRITES, effect.kind) &&
      (isOfClass(effect.path) || isOfClass(effect.named)) &&
      (rule.run || fitsText(rule, () => textOf(effect))),
  );
  return effects.length ? [{ rule, step, args, effects }] : [];
}

/**
 * For each pattern, words that any match must hold. Compiling a thousand patterns would take 20 ms; this spares
 * nearly all of them. Escapes, classes, groups and optional letters drop out, and anything left that is not
 * understood, such as `|`, means that no word is certain.
 */
function requiredWords(patterns: string[]): string[] {
  const inexact = /\\[^\w\0]|\\[bBdDsSwW]|\[(?:\[:\w+:\]|\\[^\0]|[^\]\\\0])+\]|\([^()[\\\0]*\)|\w?(?:[?*]|\{[\d,]+\})/g;
  const plain = patterns.map((pattern) => (pattern.includes("\0") ? "|" : pattern)).join("\0").replace(inexact, " ");
  return plain.replace(/(?<![^\0])[^\0|()[\]\\]*[|()[\]\\][^\0]*/g, "").replace(/[^\w\0]+/g, " ").split("\0");
}

/** Users' patterns run under a timer. Those of an untrusted file are dropped if slow, so that it cannot stall the hook. */
function matchPatterns(rules: Rules, command: string): Match[] {
  const all = remember(rules.cache, "patterns", () => rules.rules.filter((rule) => rule.pattern)) as Rule[];
  if (!command || !all.length) return [];
  const words = remember(rules.cache, "words", () => requiredWords(all.map((rule) => rule.pattern as string))) as string[];
  const possible = all.filter((_, index) => words[index].split(" ").every((word) => command.includes(word)));
  const timed = (untrusted: boolean, milliseconds: number): Rule[] => {
    const group = possible.filter((rule) => (rule.layer === "untrusted") === untrusted);
    const what = `matching the patterns of ${clip(group.map((rule) => rule.name).join(", "), 200)}`;
    return group.length ? within(milliseconds, what, () => group.filter((rule) => patternOf(rules, rule)?.test(command))) : [];
  };
  const matched = timed(false, LIMIT.patternMs);
  try {
    matched.push(...timed(true, LIMIT.untrustedPatternMs));
  } catch (error) {
    rules.problems.push(`the project's untrusted rules were skipped: ${causeOf(error)}`);
  }
  return matched.map((rule) => ({ rule, args: NO_ARGUMENTS, effects: [] }));
}

/** As in `grep -E`, `^` and `$` hold at every line, and `\<` and `\>` are the edges of a word. */
function patternOf(rules: Rules, { name, pattern = "", file }: Rule): RegExp | undefined {
  try {
    return regex(withClasses(pattern).replace(/\\(.)/g, (all, char) => ("<>".includes(char) ? "\\b" : all)), "m");
  } catch (error) {
    rules.problems.push(`${file}: rule "${name}": "pattern" is not a regular expression:${causeOf(error).split(":").pop()}`);
    return undefined;
  }
}

// ==== 5. Loss check, save and undo ===================================================================================

/** A file that neither git nor a build can bring back. */
interface Precious {
  path: string;
  stats?: fs.Stats; // absent if the name cannot be opened, so that it cannot be saved either
}

interface SavedRef {
  repository: string;
  name: string; // refs/heads/x, or refs/stash
  commit: string;
}

interface Loss {
  files?: Precious[]; // must be saved before the call may pass
  blocking?: Precious[]; // older files in bulk
  extras?: Precious[]; // may or may not be harmed; saved if there is room
  refs?: SavedRef[];
  stop?: string; // harm that no save prevents, or why guard cannot tell; "" if the rule says it all
}

/** What the checks of one call share. */
interface Scene {
  rules: Rules;
  project: string;
  since: number; // when the agent session began
  used: string[]; // temp paths that this command or this session makes or uses
  outputs: Map<string, unknown>; // of git
  doomed: Set<string>; // refs that this call removes
}

/**
 * Runs git so that it only reads: no lock, no network, and none of the programs that a repository can configure.
 * Undefined if git is missing or refuses.
 */
function git(folder: string, args: string[], settings: string[] = []): string | undefined {
  const config = ["core.fsmonitor=", "core.hooksPath=/dev/null", "protocol.allow=never", ...settings];
  const env: NodeJS.ProcessEnv = { PATH: process.env.PATH, HOME, GIT_OPTIONAL_LOCKS: "0", GIT_NO_LAZY_FETCH: "1" };
  env.GIT_CONFIG_COUNT = String(config.length);
  for (const [index, setting] of config.entries()) {
    env[`GIT_CONFIG_KEY_${index}`] = setting.slice(0, setting.lastIndexOf("="));
    env[`GIT_CONFIG_VALUE_${index}`] = setting.slice(setting.lastIndexOf("=") + 1);
  }
  const options = { cwd: "/", env, timeout: LIMIT.deadlineMs, maxBuffer: 512 * MB, encoding: "utf8" } as const;
  const { status, stdout } = builtin.childProcess().spawnSync("git", ["-C", folder, "-c", config[0], ...args], options);
  return status === 0 ? stdout : undefined;
}

function gitLines(scene: Scene, folder: string, args: string[], settings?: string[]): string[] | undefined {
  const ask = (): unknown => git(folder, args, settings)?.split(args.includes("-z") ? "\0" : "\n").filter(Boolean);
  return remember(scene.outputs, `${folder}\0${args.join("\0")}`, ask) as string[] | undefined;
}

/** Settings that switch off each clean filter. Asking git for their names costs a process, so first see if any exist. */
function withoutFilters(scene: Scene, root: string): string[] {
  const own = [`${root}/.git/config`, `${root}/.git/config.worktree`];
  const texts = [...own, `${HOME}/.gitconfig`, `${HOME}/.config/git/config`, "/etc/gitconfig"].map((file) => readText(file));
  if (texts[0] !== undefined && !/filter|include/i.test(texts.join())) return [];
  const keys = gitLines(scene, root, ["config", "-z", "--name-only", "--get-regexp", "^filter\\."]) ?? [];
  return keys.map((key) => `${key}=${key.endsWith(".required") ? "false" : ""}`);
}

/** `code` is git's two-letter status. Files that status hides get " M", and submodules get "SM". */
interface Change {
  code: string;
  path: string;
}

function changesIn(scene: Scene, folder: string, specs: string[]): Change[] | undefined {
  const root = gitRoot(folder) as string;
  const flags = ["--porcelain", "-z", "-uall", "--ignored=matching", "--no-renames", "--ignore-submodules=all"];
  const lines = gitLines(scene, folder, ["status", ...flags, "--", ...specs], withoutFilters(scene, root));
  const changes = lines?.map((line) => ({ code: line.slice(0, 2), path: path.resolve(root, line.slice(3)) }));
  const isListedWhole = (spec: string): boolean => !!changes?.some((change) => spec === `:(literal)${change.path}`);
  if (!changes || (specs.length && specs.every(isListedWhole))) return changes;
  const index = remember(scene.outputs, `${folder}\0${specs.join("\0")}`, () => {
    const listing = git(folder, ["ls-files", "-z", "-s", "-v", "--full-name", "--", ...specs]) ?? "";
    return [...`\0${listing}`.matchAll(/\0(?:[a-zS] \d+|. (160000)) [^\t]*\t([^\0]*)/g)];
  }) as RegExpExecArray[];
  return [...changes, ...index.map(([, gitlink, name]) => ({ code: gitlink ? "SM" : " M", path: `${root}/${name}` }))];
}

/** The changes at, above or below each of `files`, from one status of their repository. */
function changesAround(scene: Scene, root: string, files: string[]): Change[] | undefined {
  const asked = (remember(scene.outputs, root, () => 0) as number) + 1;
  scene.outputs.set(root, asked);
  const isFew = asked < 3 && files.length < 100 && !files.includes(root);
  const changes = changesIn(scene, root, isFew ? files.map((file) => `:(literal)${file}`) : []);
  const targets = new Set(files);
  return changes?.flatMap((change) => {
    if (findUp(change.path, (folder) => targets.has(folder))) return change;
    return change.code === "!!" ? files.filter((file) => contains(change.path, file)).map((file) => ({ code: "!!", path: file })) : [];
  });
}

/** `ignoredIn` is the repository that ignores the file. Without one, only unmistakable names count. */
function isRegenerable({ rules }: Scene, file: string, ignoredIn?: string): boolean {
  if (inClass(rules, "unmistakable", file.slice(ignoredIn?.length))) return true;
  return !!ignoredIn && inClass(rules, "regenerable", file.slice(ignoredIn.length)) && !inClass(rules, "precious", file);
}

function* preciousInChanges(scene: Scene, root: string, changes: Change[]): Generator<Precious> {
  for (const { code, path: file } of changes) {
    const ignoredIn = code === "!!" ? root : undefined;
    if (code !== "!!" && code !== "??") yield* walk(scene, file);
    else if (!isRegenerable(scene, ignoredIn ? file : file.slice(root.length), ignoredIn)) yield* walk(scene, file, ignoredIn);
  }
}

const hasUnpushed = (scene: Scene, gitFolder: string): boolean =>
  gitLines(scene, gitFolder, ["rev-list", "-n1", "--all", "--not", "--remotes"])?.length !== 0;

/** Everything at or below a path that the repository around it does not hold. A repository within speaks for itself. */
function* walk(scene: Scene, file: string, ignoredIn?: string): Generator<Precious> {
  const stats = lstatOf(file);
  if (!stats?.isDirectory()) {
    if (stats ? stats.isFile() || stats.isSymbolicLink() : file.includes("\uFFFD")) yield { path: file, stats };
    return;
  }
  const names = namesIn(file);
  if (file.endsWith("/.git") && !hasUnpushed(scene, file)) return;
  const isBacked = names.includes(".git") && !(lstatOf(`${file}/.git`)?.isDirectory() && hasUnpushed(scene, file));
  const changes = isBacked ? changesIn(scene, file, []) : undefined;
  if (changes) yield* preciousInChanges(scene, file, changes);
  for (const name of changes ? [] : names.sort().reverse()) {
    if (!isRegenerable(scene, ignoredIn ? `${file}/${name}` : name, ignoredIn)) yield* walk(scene, `${file}/${name}`, ignoredIn);
  }
}

function* preciousAt(scene: Scene, files: string[]): Generator<Precious> {
  const groups = new Map<string, string[]>();
  for (const file of files) {
    const folder = path.dirname(file);
    const root = remember(scene.outputs, `root ${folder}`, () => gitRoot(folder) ?? "") as string;
    remember(groups, /\/\.git(\/|$)/.test(file) ? "" : root, () => []).push(file);
  }
  for (const [root, group] of groups) {
    const changes = root ? changesAround(scene, root, group) : undefined;
    if (changes) yield* preciousInChanges(scene, root, changes);
    else for (const file of group) if (!isRegenerable(scene, file)) yield* walk(scene, file);
  }
}

/** Stops once there is more than could be saved, which is enough to decide. */
function gather(found: Iterable<Precious>, keep = (_: Precious): boolean => true): Precious[] {
  const files: Precious[] = [];
  for (const file of found) if (keep(file) && files.push(file) > LIMIT.saveFiles) break;
  return files;
}

const hasContent = ({ stats }: Precious): boolean => !stats || (stats.isFile() && stats.size > 0);
const isNewborn = (scene: Scene, { stats }: Precious): boolean => !!stats && stats.birthtimeMs >= scene.since;

function lossOf(scene: Scene, files: Precious[], bulk: boolean): Loss {
  const blocking = bulk ? files.filter((file) => hasContent(file) && !isNewborn(scene, file)) : [];
  return files.some(hasContent) ? { files, blocking } : {};
}

/** The temp folder that holds a path, unless the home or the project lies nearer to it. */
function tempRootOf({ rules, project }: Pick<Scene, "rules" | "project">, file: string): string | undefined {
  const isRoot = (folder: string): boolean => folder === realTemp() || inClass(rules, "tempRoot", folder);
  const nearest = findUp(file, (folder) => isRoot(folder) || folder === HOME || folder === project);
  return nearest && nearest !== file && isRoot(nearest) ? nearest : undefined;
}
const realTemp = (): string => remember(resolved, TEMP, () => realPath(TEMP));
const resolved = new Map<string, string>();

/** The temp paths that a command makes or uses, other than by deleting them. */
function tempPathsUsed(scene: Pick<Scene, "rules" | "project">, trace: Trace): string[] {
  const used = [...trace.made.keys()];
  for (const step of trace.steps) {
    if (step.builtin || step.effects.some((effect) => like("wipe|delete", effect.kind))) continue;
    const words = [step.cwd, ...step.args, ...step.assignments].filter((word) => word.includes("/tmp") || word.includes(TEMP));
    for (const word of words) used.push(...(word.match(/(?<![\w.])\/[^\s'":,;()]+/g) ?? []).slice(0, 20), word);
  }
  const files = used.filter((file) => file[0] === "/" && file.length < 1000).map((file) => physical(trace, file, false));
  return [...new Set(files)].filter((file) => tempRootOf(scene, file));
}

function isUsedTemp(scene: Scene, file: string): boolean {
  const matcher = /[*?]/.test(file) ? globRegex(`${file}*`) : undefined;
  const isRelated = (used: string): boolean => contains(used, file) || contains(file, used) || !!matcher?.test(used);
  return !!tempRootOf(scene, file) && scene.used.some(isRelated);
}

/** What a path with an unknown part could be: whatever matches up to the end of that name. */
function candidatesFor(file: string): string[] {
  const folder = file.slice(0, file.lastIndexOf("/", file.indexOf(UNKNOWN)));
  const matcher = globRegex(file.slice(folder.length + 1).split("/")[0].replace(MARKS, "*"));
  return namesIn(folder || "/").flatMap((name) => (matcher.test(name) ? `${folder}/${name}` : []));
}

/** Deletes and overwrites. Targets are sorted into four groups, so that each costs one look at the disk. */
function loseFiles(scene: Scene, { effects }: Match, lenient: boolean): Loss[] {
  const [bulk, named, temp, maybe]: string[][] = [[], [], [], []];
  const losses: Loss[] = [];
  for (const effect of effects) {
    const { kind, path: file } = effect;
    const removes = kind === "wipe" || kind === "delete";
    if (!isKnown(file) && (lenient || kind === "overwrite" || isRegenerable(scene, file))) continue;
    if (file[0] === UNKNOWN && removes) losses.push({ stop: "guard cannot work out which files this deletes." });
    const present = file[0] === UNKNOWN ? [scene.project] : isKnown(file) ? [file] : candidatesFor(file);
    const found = present.filter((each) => lstatOf(each) && (kind === "wipe" || !isKnown(file) || !lstatOf(each)?.isDirectory()));
    for (const each of found) {
      const isBulk = removes && !effect.kept && (effect.bulk || !isKnown(file) || lstatOf(each)?.isDirectory());
      (!removes && !isKnown(file) ? maybe : isUsedTemp(scene, file) && removes ? temp : isBulk ? bulk : named).push(each);
    }
    const isAccountedFor = (): boolean =>
      lenient || effect.made || isRegenerable(scene, file) || isUsedTemp(scene, file) || (contains(scene.project, file) && !tempRootOf(scene, file) && !!statOf(scene.project));
    if (!found.length && (kind === "wipe" || (removes && !statOf(scene.project))) && !isAccountedFor()) {
      losses.push({ stop: `guard does not find ${shown(file)}, and so cannot tell what it holds where the agent runs.` });
    }
  }
  const isOlder = (file: Precious): boolean => !isNewborn(scene, file) && file.stats?.nlink === 1;
  const isOwnTemp = (file: Precious): boolean => isNewborn(scene, file) && isUsedTemp(scene, file.path);
  return [
    ...losses,
    lossOf(scene, gather(preciousAt(scene, bulk)), true),
    lossOf(scene, gather(preciousAt(scene, named), (file) => !isOwnTemp(file)), false),
    lossOf(scene, gather(preciousAt(scene, temp), isOlder), false),
    { extras: gather(preciousAt(scene, maybe)) },
  ];
}

const shown = (file: string): string => file.replace(MARKS, "<unknown>");

/** A move into a place where a later delete would pass. */
function loseMoved(scene: Scene, { effects }: Match): Loss[] {
  const isDisposable = (into = ""): boolean => {
    if (tempRootOf(scene, into) || isRegenerable(scene, into)) return true;
    const root = isKnown(into) && gitRoot(into);
    return !!root && isRegenerable(scene, into, root) && !!git(root, ["check-ignore", into, `${into}/`]);
  };
  const sources = effects.filter((effect) => !isUsedTemp(scene, effect.path) || !effect.made).filter((effect) => isDisposable(effect.into));
  const isOwnTemp = (file: Precious): boolean => isNewborn(scene, file) && !!tempRootOf(scene, file.path);
  return [lossOf(scene, gather(preciousAt(scene, sources.map((effect) => effect.path)), (file) => !isOwnTemp(file)), false)];
}

type GitCheck = (scene: Scene, step: Step, args: Arguments, root: string) => Loss | undefined;

/** Finds the repository for a check on a git command. The check returns undefined if git could not answer. */
function inRepository(check: GitCheck, discards: boolean): (scene: Scene, match: Match, lenient: boolean) => Loss[] {
  return (scene, match, lenient) => {
    const step = match.step as Step;
    const isThere = step.local && isKnown(step.cwd) && !!statOf(step.cwd);
    if (step.ownRepository || (!isThere && (lenient || !discards || isUsedTemp(scene, step.cwd)))) return [];
    if (!isThere && !(step.local && statOf(scene.project) && contains(scene.project, step.cwd) && isKnown(step.cwd))) {
      return [{ stop: `guard cannot look at the repository in ${shown(step.cwd)}.` }];
    }
    const cwd = realPath(findUp(step.cwd, (folder) => !!statOf(folder)) as string);
    const root = gitRoot(cwd);
    if (!root) return [];
    const loss = check(scene, { ...step, cwd }, match.args, root) ?? { stop: `git could not report on ${root}.` };
    if (step.kept || isUsedTemp(scene, root)) loss.blocking = [];
    return step.unsettled ? [loss, everythingAtRisk(scene, root)] : [loss];
  };
}

/** After `git add`, `stash`, `mv` and the like, what git reports now is not what the next step will meet. */
function everythingAtRisk(scene: Scene, root: string): Loss {
  const head = gitLines(scene, root, ["rev-parse", "--symbolic-full-name", "HEAD"]) ?? [];
  const extras = gather(preciousInChanges(scene, root, changesIn(scene, root, []) ?? []));
  return { extras, refs: [...stashesIn(scene, root).slice(0, 1), ...soleRefs(scene, root, head, false)] };
}

/** The refs among `names` that hold commits which no other ref reaches. */
function soleRefs(scene: Scene, repository: string, names: string[], removed = true): SavedRef[] {
  return names.flatMap((name) => {
    if (removed) scene.doomed.add(name);
    const others = [...new Set([name, ...scene.doomed])].map((each) => `--exclude=${each}`);
    const [commit] = gitLines(scene, repository, ["rev-list", "-n1", name, "--not", ...others, "--glob=refs/*", "--"]) ?? [];
    return commit ? { repository, name, commit } : [];
  });
}

const stashesIn = (scene: Scene, repository: string): SavedRef[] =>
  (gitLines(scene, repository, ["rev-list", "-g", "refs/stash", "--"]) ?? []).map((commit) => ({ repository, name: "refs/stash", commit }));

/** Uncommitted edits under `specs`, and untracked files that `revision` would be written over. */
function editsUnder(scene: Scene, cwd: string, root: string, specs: string[], revision?: string, staged = true): Precious[] | undefined {
  const changes = changesIn(scene, cwd, specs);
  const edited = changes?.filter(({ code }) => !like("??|!!|SM", code) && (staged || code[1] !== " "));
  const isNamed = revision && isKnown(revision) && revision !== "HEAD";
  const added = isNamed ? gitLines(scene, cwd, ["diff-tree", "-r", "-z", "--name-only", "--diff-filter=A", "HEAD", revision, "--", ...specs]) : [];
  const overwritten = (added ?? []).map((name) => `${root}/${name}`).filter((file) => lstatOf(file));
  return edited && gather([...preciousInChanges(scene, root, edited), ...preciousAt(scene, overwritten)]);
}

/** `git reset --hard`, `git checkout -f`. A reset to another commit may also leave the branch's own behind. */
const loseEdits: GitCheck = (scene, step, args, root) => {
  const revision = args.operands.at(-1);
  const files = editsUnder(scene, root, root, [], revision);
  const moves = step.operands[0] === "reset" && revision && revision !== "HEAD";
  const refs = soleRefs(scene, root, (moves && gitLines(scene, root, ["rev-parse", "--symbolic-full-name", "HEAD"])) || []);
  return files && { ...lossOf(scene, files, true), refs };
};

/** `git checkout PATH`, `git restore`, `git rm -f`. An operand that names no file is taken for the revision. */
const losePathEdits: GitCheck = (scene, step, args, root) => {
  const isPattern = (spec: string): boolean => /[*?[\uFDD0]|^:/.test(spec);
  const statsOf = (spec: string): fs.Stats | undefined => lstatOf(path.resolve(step.cwd, spec));
  const isGuess = (spec: string): boolean => spec === UNKNOWN && step.operands[0] === "checkout" && !step.args.includes("--");
  const specs = args.operands.filter((spec) => (isPattern(spec) || statsOf(spec)) && !isGuess(spec));
  if (!specs.length) return {};
  const revision = valuesOf(args, "-s|--source")[0] ?? args.operands.find((operand) => !specs.includes(operand));
  const staged = !!revision || hasFlag(args, "-S|--staged|-f|--force");
  const files = editsUnder(scene, step.cwd, root, specs.map((spec) => spec.replace(MARKS, "*")), revision, staged);
  return files && lossOf(scene, files, !!step.bulk || specs.some((spec) => isPattern(spec) || statsOf(spec)?.isDirectory()));
};

/** `git clean`. `ls-files` takes the same options for choosing files. */
const loseUntracked: GitCheck = (scene, step, args) => {
  const ignores = hasFlag(args, "-x") ? [] : hasFlag(args, "-X") ? ["--exclude-standard", "-i"] : ["--exclude-standard"];
  const excludes = valuesOf(args, "-e|--exclude").map((pattern) => `--exclude=${pattern}`);
  const specs = args.operands.map((spec) => spec.replace(MARKS, "*"));
  const names = gitLines(scene, step.cwd, ["ls-files", "-z", "-o", "--directory", ...ignores, ...excludes, "--", ...specs]);
  const recurses = hasFlag(args, "-d") || specs.length > 0;
  const files = names?.filter((name) => recurses || !name.endsWith("/")).map((name) => path.resolve(step.cwd, name));
  const isNamed = specs.length > 0 && specs.every((spec) => lstatOf(path.resolve(step.cwd, spec))?.isFile());
  return files && lossOf(scene, gather(preciousAt(scene, files)), !isNamed);
};

const loseBranches: GitCheck = (scene, _, args, root) => {
  const named = [...args.operands, ...valuesOf(args, "-B|-C")];
  const isNamed = (ref: string): boolean =>
    named.some((name) => globRegex(name.replace(MARKS, "*").replace(/^(?!refs\/)/, "refs/heads/")).test(ref));
  const all = gitLines(scene, root, ["for-each-ref", "--format=%(refname)", "refs/heads", "refs/stash"]);
  const stashes = named.includes("refs/stash") ? stashesIn(scene, root) : [];
  return all && { refs: [...stashes, ...soleRefs(scene, root, all.filter((ref) => ref !== "refs/stash" && isNamed(ref)))] };
};

/** Dropping one stash renumbers the rest, so all are recorded. Undo brings back only those that are gone. */
const loseStashes: GitCheck = (scene, _step, _args, root) => {
  scene.doomed.add("refs/stash");
  return { refs: stashesIn(scene, root) };
};

/** Pruning ends the commits that guard has only recorded. */
const loseRecorded: GitCheck = (scene, _step, _args, root) => {
  const isRecorded = scene.doomed.size > 0 || listSaves().some((save) => save.refs.some((ref) => ref.repository === root && !isReachable(ref)));
  return isRecorded ? { stop: "Deleted branches or stashes could then no longer be brought back." } : {};
};

function isCommitted(scene: Scene, file: string): boolean {
  const root = lstatOf(file) && gitRoot(path.dirname(file));
  return !!root && changesAround(scene, root, [file])?.length === 0;
}

const stopIf = (harmful: boolean): Loss[] => (harmful ? [{ stop: "" }] : []);

/** What `loses` can be in a rule. */
const LOSS_CHECKS: Record<string, (scene: Scene, match: Match, lenient: boolean) => Loss[]> = {
  files: loseFiles,
  moved: loseMoved,
  edits: inRepository(loseEdits, true),
  "path-edits": inRepository(losePathEdits, true),
  untracked: inRepository(loseUntracked, true),
  branches: inRepository(loseBranches, false),
  stashes: inRepository(loseStashes, false),
  recorded: inRepository(loseRecorded, false),
  worktree: (scene, { step, args }) => {
    const folders = args.operands.map((name) => realPath(absolute(step?.cwd ?? "", name))).filter((folder) => statOf(folder));
    return [lossOf(scene, gather(preciousAt(scene, folders)), !folders.every((folder) => isUsedTemp(scene, folder)))];
  },
  database: (scene, { effects }) => stopIf(effects.some((effect) => !tempRootOf(scene, effect.path) && !(effect.made && !lstatOf(effect.path)))),
  secret: (scene, { effects }) => stopIf(effects.some((effect) => !effect.path || !isCommitted(scene, effect.path))),
  "tracked-copy": (scene, { effects }) => stopIf(effects.some((effect) => isCommitted(scene, effect.path))),
  existing: (_, { effects }) => stopIf(effects.some((effect) => !!lstatOf(effect.path))),
  watchdog: (_, { args }) => stopIf(args.operands.includes(String(watchdogStatus()?.pid))),
};

/** What a running `guard watch` last wrote about itself. */
function watchdogStatus(): Json | undefined {
  const status = asObject(attempt(() => JSON.parse(readText(stored("watch.json")) ?? "")));
  const isFresh = Date.now() - (asNumber(status.updated) ?? 0) < 2 * MINUTE;
  return isFresh && attempt(() => process.kill(status.pid as number, 0)) ? status : undefined;
}

// ---- The store
// saved/<time>-<id>-<kind>-<bytes>/ holds save.json and the files by number. Each file is a hard link to
// objects/<hash>, so equal content is stored once, and removing one save can never harm another.

interface Save {
  id: string;
  ts: string;
  project: string;
  command: string;
  kind: "routine" | "delete" | "undo";
  files: { path: string; mode: number; link?: string }[];
  refs: SavedRef[];
  folder: string;
}

const sizeOf = (files: Precious[]): number => files.reduce((sum, file) => sum + (file.stats?.size ?? Number.POSITIVE_INFINITY), 0);
const fitsStore = (files: Precious[]): boolean => files.length <= LIMIT.saveFiles && sizeOf(files) <= LIMIT.saveBytes;

function hashFile(file: string): string {
  const [hash, chunk, descriptor] = [builtin.crypto().createHash("sha256"), Buffer.allocUnsafe(MB), fs.openSync(file, "r")];
  for (let length = 1; length; hash.update(chunk.subarray(0, length))) length = fs.readSync(descriptor, chunk);
  fs.closeSync(descriptor);
  return hash.digest("hex");
}

function storeCopy(file: string, copy: string): void {
  fs.copyFileSync(file, copy, fs.constants.COPYFILE_FICLONE);
  fs.chmodSync(copy, 0o600);
  const object = stored(`objects/${hashFile(copy)}`);
  // Sharing is only an economy: if another call gets in between, this save keeps its own copy.
  attempt(() => {
    if (!fs.existsSync(object)) return fs.linkSync(copy, object);
    fs.linkSync(object, `${copy}.shared`);
    fs.renameSync(`${copy}.shared`, copy);
  });
}

/** A save exists only once save.json does, which is written last. */
function save(about: Pick<Save, "id" | "project" | "command" | "kind">, files: Precious[], refs: SavedRef[]): void {
  const folder = stored(`saved/${Date.now()}-${about.id}-${about.kind}-${sizeOf(files)}`);
  try {
    for (const each of [folder, stored("objects")]) fs.mkdirSync(each, { recursive: true, mode: 0o700 });
    const entries = files.map(({ path: file, stats }, index) => {
      if (stats?.isSymbolicLink()) return { path: file, mode: 0, link: fs.readlinkSync(file) };
      storeCopy(file, `${folder}/${index}`);
      return { path: file, mode: (stats?.mode ?? 0) & 0o7777 };
    });
    writeWhole(`${folder}/save.json`, JSON.stringify({ ...about, ts: new Date().toISOString(), files: entries, refs }));
  } catch (error) {
    attempt(() => fs.rmSync(folder, { recursive: true, force: true }));
    throw new Error(`guard could not save the files first: ${causeOf(error)}`);
  }
  if (about.kind !== "undo") attempt(() => evict(path.basename(folder)));
}

/** Drops what has expired; then, while the store is too large, routine overwrites before deletes, oldest first. */
function evict(newest: string): void {
  const saves = namesIn(stored("saved")).sort().map((name) => ({ name, parts: name.split("-"), folder: stored(`saved/${name}`) }));
  const weigh = (folder: string): number =>
    namesIn(folder).map((name) => lstatOf(`${folder}/${name}`)).reduce((sum, stats) => sum + (stats ? stats.size / (stats.nlink - 1 || 1) : 0), 0);
  const mayOverflow = saves.reduce((sum, { parts }) => sum + Number(parts[3]), 0) > LIMIT.storeBytes;
  let excess = mayOverflow ? saves.reduce((sum, { folder }) => sum + weigh(folder), -LIMIT.storeBytes) : 0;
  const order = ({ parts }: (typeof saves)[0]): number => (Number(parts[0]) < Date.now() - LIMIT.storeDays * DAY ? 0 : parts[2] === "routine" ? 1 : 2);
  const evicted = saves.sort((a, b) => order(a) - order(b)).filter((each) => {
    if (each.name === newest || (order(each) > 0 && excess <= 0)) return false;
    excess -= weigh(each.folder);
    fs.rmSync(`${each.folder}/save.json`, { force: true });
    fs.rmSync(each.folder, { recursive: true, force: true });
    return true;
  });
  for (const name of evicted.length ? namesIn(stored("objects")) : []) {
    if (lstatOf(stored(`objects/${name}`))?.nlink === 1) fs.rmSync(stored(`objects/${name}`), { force: true });
  }
}

/** Newest first. */
function listSaves(): Save[] {
  return namesIn(stored("saved")).sort().reverse().flatMap((name) => {
    const folder = stored(`saved/${name}`);
    return attempt((): Save => ({ ...JSON.parse(fs.readFileSync(`${folder}/save.json`, "utf8")), folder })) ?? [];
  });
}

function isReachable({ repository, name, commit }: SavedRef): boolean {
  if (name === "refs/stash") return !!git(repository, ["rev-list", "-g", name, "--"])?.includes(commit);
  return git(repository, ["rev-list", "-n1", commit, "--not", "--glob=refs/*"]) === "";
}

/** The parts of a save that differ from what is there now. */
function missingFrom({ files, refs, folder }: Save): { files: (Save["files"][0] & { copy: string })[]; refs: SavedRef[] } {
  const differs = ({ path: file, mode, link, copy }: Save["files"][0] & { copy: string }): boolean => {
    const stats = lstatOf(file);
    if (link) return attempt(() => fs.readlinkSync(file)) !== link;
    return !stats?.isFile() || (stats.mode & 0o7777) !== mode || stats.size !== statOf(copy)?.size || hashFile(file) !== hashFile(copy);
  };
  const copies = files.map((file, index) => ({ ...file, copy: `${folder}/${index}` }));
  return { files: copies.filter(differs), refs: refs.filter((ref) => !isReachable(ref)).reverse() };
}

/** Nothing that stands in the way is removed: a branch that has moved on, or a folder, gets a neighbour instead. */
function undo(saved: Save, newId: string): string[] {
  const { files, refs } = missingFrom(saved);
  const suffix = `restored-${saved.id}`;
  for (const file of files) {
    const obstacle = findUp(path.dirname(file.path), (folder) => !!lstatOf(folder)) as string;
    if (!statOf(obstacle)?.isDirectory()) file.path = `${obstacle}.${suffix}${file.path.slice(obstacle.length)}`;
    else if (lstatOf(file.path)?.isDirectory()) file.path += `.${suffix}`;
  }
  const replaced = files.map((file) => ({ path: file.path, stats: lstatOf(file.path) })).filter((file) => file.stats);
  if (replaced.length) save({ id: newId, project: saved.project, command: `guard undo ${saved.id}`, kind: "undo" }, replaced, []);
  for (const { path: file, mode, link, copy } of files) {
    const draft = `${path.dirname(file)}/.guard-${newId}.tmp`;
    fs.mkdirSync(path.dirname(file), { recursive: true });
    if (link) fs.symlinkSync(link, draft);
    else fs.copyFileSync(copy, draft);
    if (!link) fs.chmodSync(draft, mode);
    fs.renameSync(draft, file);
  }
  const restoredRefs = refs.map(({ repository, name, commit }) => {
    const ways = name === "refs/stash" ? [name] : [name.replace(/^HEAD$/, "refs/heads/detached"), `${name.replace(/^HEAD$/, "refs/heads/detached")}-${suffix}`];
    const create = (ref: string): string[] => (ref === "refs/stash" ? ["stash", "store", "-m", suffix, commit] : ["update-ref", ref, commit, ""]);
    const done = ways.find((ref) => git(repository, create(ref)) !== undefined);
    if (!done) throw new Error(`git could not restore ${name} at ${commit} in ${repository}`);
    return `restored ${done.replace("refs/heads/", "branch ").replace("refs/", "")} at ${commit.slice(0, 12)}`;
  });
  fs.writeFileSync(`${saved.folder}/undone`, "");
  const kept = replaced.length ? [`What stood there is saved: guard undo ${newId}`] : [];
  return [...files.map((file) => `restored ${file.path}`), ...restoredRefs, ...kept];
}

// ==== 6. Activity log ================================================================================================

const ACTIVITY = stored("activity.jsonl");
const EVENTS = stored("events.jsonl"); // results, prompts and turn ends, for the watchdog only

/** One line of the log: a tool call, or a finding of the watchdog. docs/log.md describes each field. */
interface Entry {
  ts: string;
  id: string;
  agent: string;
  session: string;
  project: string;
  cwd: string;
  tool: string;
  command: string;
  severity: Severity | null;
  rule: string | null;
  action: string;
  hash?: string;
  call?: string;
  reason?: string;
  files?: string[];
  permit?: string;
}

const newId = (): string => Math.random().toString(36).slice(2, 10).padEnd(8, "0");

/** Masks credentials, and cuts the text to a loggable length. The cut comes last, so that it splits no secret. */
function mask(rules: Rules, text: string, classes = [...rules.masks.credentials, ...rules.masks.assignments]): string {
  const masked = text.slice(0, 2 * LIMIT.loggedChars).replace(regex(classes.join("|"), "gi"), (_, ...groups) => {
    const label = groups.slice(0, -2).find((group) => group !== undefined);
    return `${label ?? ""}***`;
  });
  const isCut = text.length > 2 * LIMIT.loggedChars || masked.length > LIMIT.loggedChars;
  return isCut ? `${masked.slice(0, LIMIT.loggedChars)}... [cut; ${text.length} characters in all]` : masked;
}

/** One write in append mode, so parallel hooks cannot interleave. A line torn by a full disk is ended first. */
function appendLine(file: string, record: object): void {
  if (!fs.existsSync(file)) fs.mkdirSync(path.dirname(file), { recursive: true, mode: 0o700 });
  const descriptor = fs.openSync(file, "a+", 0o600);
  try {
    const isTorn = (): boolean => {
      const { size } = fs.fstatSync(descriptor);
      const isOpen = size > 0 && readAt(descriptor, size - 1, 1)[0] !== 10;
      // Another hook's line may be half visible; an empty write waits for it.
      return isOpen && fs.writeSync(descriptor, "") === 0 && fs.fstatSync(descriptor).size === size;
    };
    fs.writeFileSync(descriptor, `${isTorn() ? "\n" : ""}${JSON.stringify(record)}\n`);
  } finally {
    fs.closeSync(descriptor);
  }
}

function readAt(descriptor: number, position: number, length: number): Buffer {
  const bytes = Buffer.allocUnsafe(length);
  return bytes.subarray(0, fs.readSync(descriptor, bytes, 0, length, position));
}

function parseEntry(line: string): Entry | undefined {
  const entry = asObject(attempt(() => JSON.parse(line)));
  const isWhole = typeof entry.ts === "string" && typeof entry.action === "string";
  return isWhole ? ({ command: "", project: "", session: "", agent: "", tool: "", id: "", ...entry } as Entry) : undefined;
}

/** The log in blocks of whole lines, newest block first, on into the files that logrotate has set aside. */
function* blocksBackwards(): Generator<string> {
  const rotated = namesIn(GUARD_HOME).filter((name) => /^activity\.jsonl([.-][\d-]+)?$/.test(name)).map(stored);
  const age = (file: string): number => (file === ACTIVITY ? Number.MAX_VALUE : (statOf(file)?.mtimeMs ?? 0));
  for (const file of rotated.sort((a, b) => age(b) - age(a))) {
    const descriptor = fs.openSync(file, "r");
    try {
      for (let end = fs.fstatSync(descriptor).size; end > 0; ) {
        const start = Math.max(0, end - MB / 8);
        const bytes = readAt(descriptor, start, end - start);
        const skipped = start ? bytes.subarray(0, -1).indexOf(10) + 1 : 0;
        yield bytes.toString("utf8", skipped);
        end = start + skipped;
      }
    } finally {
      fs.closeSync(descriptor);
    }
  }
}

type Filter = Partial<Record<"project" | "agent" | "session" | "action" | "text", string>> & { since?: string; until?: string };

function passes(entry: Entry, { project, agent, session, action, text, since, until }: Filter): boolean {
  const searched = (): string => [entry.command, entry.rule, entry.id, entry.tool, entry.project, entry.reason, entry.files].join("\n");
  return (
    (!project || contains(project, entry.project) || path.basename(entry.project) === project) &&
    (!agent || entry.agent === agent) &&
    (!session || entry.session.startsWith(session)) &&
    (!action || action.split(",").includes(entry.action)) &&
    (!since || entry.ts >= since) &&
    (!until || entry.ts <= until) &&
    (!text || searched().toLowerCase().includes(text.toLowerCase()))
  );
}

/** Matching entries, newest first; undefined for a damaged line. Only lines that hold the sought text are parsed. */
function* searchLog(filter: Filter): Generator<Entry | undefined> {
  const sought = [filter.text, filter.session, filter.project, filter.agent].find(Boolean);
  const needles = sought ? [JSON.stringify(sought).slice(1, -1)] : (filter.action?.split(",") ?? [""]);
  const hint = new RegExp(needles.map(escapeRegex).join("|"), "i");
  for (const block of blocksBackwards()) {
    for (const line of hint.test(block) ? block.split("\n").reverse() : []) {
      const entry = line && hint.test(line) ? parseEntry(line) : null;
      if (entry === undefined || (entry && passes(entry, filter))) yield entry;
    }
    const oldest = /^\{"ts":"([^"]+)/.exec(block)?.[1];
    if (filter.since && oldest && Date.parse(oldest) < Date.parse(filter.since) - DAY) return;
  }
}

/** Follows a file across rotation and truncation. A line is handed over only once it is whole. */
class Tail {
  private descriptor?: number;
  private position = 0;
  private last: Buffer = Buffer.alloc(0); // the bytes before `position`, to notice a rewrite

  /** Starts up to `history` bytes before the present end. */
  constructor(
    private readonly file: string,
    history = 0,
  ) {
    this.descriptor = attempt(() => fs.openSync(file, "r"));
    if (this.descriptor === undefined) return;
    const start = Math.max(0, fs.fstatSync(this.descriptor).size - history);
    const before = readAt(this.descriptor, Math.max(0, start - MB), Math.min(start, MB));
    this.position = start - before.length + before.lastIndexOf(10) + 1;
    this.last = Buffer.from(before.subarray(0, before.lastIndexOf(10) + 1).subarray(-256));
  }

  *lines(): Generator<string> {
    if (this.descriptor !== undefined) yield* this.drain(this.descriptor);
    const now = statOf(this.file);
    if (!now?.isFile() || (this.descriptor !== undefined && now.ino === fs.fstatSync(this.descriptor).ino)) return;
    this.close();
    this.descriptor = fs.openSync(this.file, "r");
    yield* this.drain(this.descriptor);
  }

  private *drain(descriptor: number): Generator<string> {
    if (!readAt(descriptor, this.position - this.last.length, this.last.length).equals(this.last)) this.position = 0;
    if (!this.position) this.last = Buffer.alloc(0);
    for (let size = MB / 16; this.position < fs.fstatSync(descriptor).size; ) {
      const bytes = readAt(descriptor, this.position, size);
      const length = bytes.lastIndexOf(10) + 1 || (bytes.length >= LIMIT.messageBytes ? bytes.length : 0);
      if (!length && bytes.length < size) return;
      size = length ? MB / 16 : size * 2;
      if (length) this.last = Buffer.from(bytes.subarray(0, length).subarray(-256));
      this.position += length;
      yield* bytes.toString("utf8", 0, length).replace(/^\uFEFF/, "").split(/\r?\n/).filter(Boolean);
    }
  }

  close(): void {
    if (this.descriptor !== undefined) fs.closeSync(this.descriptor);
    [this.descriptor, this.position, this.last] = [undefined, 0, Buffer.alloc(0)];
  }
}

// ==== 7. Hook mode ===================================================================================================

/** How agents differ. docs/agents.md says what each was seen to do; several plausible replies let the call run. */
interface Agent {
  title: string;
  folder: string; // under the home folder, unless `variable` moves it
  variable?: string;
  file: string; // where its hooks are registered
  events: string[]; // the one before a tool call, then those for the watchdog
  entry: (command: string, event: string, blocks: boolean) => Json;
  header?: Json; // what else the file needs
  ask?: (reason: string) => Json; // absent where asking would hang or be ignored
  stop?: (reason: string) => Json; // ends the run
  warns?: boolean; // shows `systemMessage` to the human
  switches?: string[]; // files in a project that can switch hooks off
  switchedOff?: RegExp;
  leftToUser?: string;
}

const HOOK_SECONDS = 30;
const HOOKS_DISABLED = /"disableAllHooks"\s*:\s*true/;
const decision = (permissionDecision: string, permissionDecisionReason: string): Json => ({ permissionDecision, permissionDecisionReason });
const claudeDecision = (choice: string, reason: string): Json => ({ hookSpecificOutput: { hookEventName: "PreToolUse", ...decision(choice, reason) } });
const group = (command: string, more: Json): Json => ({ hooks: [{ type: "command", command, ...more }] });
const CLAUDE_EVENTS = ["PreToolUse", "PostToolUse", "UserPromptSubmit", "Stop", "PermissionRequest"];

const AGENTS: Record<string, Agent> = {
  claude: {
    title: "Claude Code",
    folder: ".claude",
    variable: "CLAUDE_CONFIG_DIR",
    file: "settings.json",
    events: [...CLAUDE_EVENTS, "PostToolUseFailure", "SessionEnd", "ConfigChange"],
    entry: (command, _, blocks) => group(command, { timeout: HOOK_SECONDS, ...(blocks && { onFailure: "block" }) }),
    ask: (reason) => claudeDecision("ask", reason),
    stop: (stopReason) => ({ continue: false, stopReason, ...claudeDecision("deny", stopReason) }),
    warns: true,
    switches: [".claude/settings.json", ".claude/settings.local.json"],
    switchedOff: HOOKS_DISABLED,
  },
  gemini: {
    title: "Gemini CLI",
    folder: ".gemini",
    file: "settings.json",
    events: ["BeforeTool", "AfterTool", "BeforeAgent", "AfterAgent", "Notification", "SessionEnd"],
    entry: (command) => group(command, { timeout: HOOK_SECONDS * 1000 }),
    stop: (stopReason) => ({ continue: false, stopReason }),
    warns: true,
    switches: [".gemini/settings.json"],
    switchedOff: /"hooksConfig"\s*:\s*\{[^}]*("enabled"\s*:\s*false|"disabled"[^\]]*guard)/,
  },
  codex: {
    title: "Codex CLI",
    folder: ".codex",
    variable: "CODEX_HOME",
    file: "hooks.json",
    events: CLAUDE_EVENTS,
    entry: (command) => group(command, { timeout: HOOK_SECONDS }),
    warns: true,
    switches: [".codex/config.toml"],
    switchedOff: /^\s*(features\.)?(codex_)?hooks\s*=\s*false/m,
    leftToUser: 'start codex and trust guard\'s hooks under "Hooks need review"; until then Codex skips them silently',
  },
  copilot: {
    title: "Copilot CLI",
    folder: ".copilot",
    variable: "COPILOT_HOME",
    file: "hooks/guard.json",
    events: ["preToolUse", "postToolUse", "postToolUseFailure", "userPromptSubmitted", "agentStop", "sessionEnd"],
    entry: (bash) => ({ type: "command", bash, timeoutSec: HOOK_SECONDS }),
    header: { version: 1 },
    ask: (reason) => decision("ask", reason),
    switches: [".github/copilot/settings.json", ".claude/settings.json"],
    switchedOff: HOOKS_DISABLED,
  },
  kiro: {
    title: "Kiro CLI",
    folder: ".kiro",
    variable: "KIRO_HOME",
    file: "hooks/guard.json",
    events: CLAUDE_EVENTS.slice(0, 4),
    entry: (command, trigger) => ({ name: `guard-${trigger}`, trigger, timeout: HOOK_SECONDS, action: { type: "command", command } }),
    header: { version: "v1" },
    leftToUser: "on the 2.x engine the built-in agent takes no hooks: use one from ~/.kiro/agents, or the agent named guard",
  },
  openclaw: {
    title: "OpenClaw",
    folder: ".openclaw",
    variable: "OPENCLAW_STATE_DIR",
    file: "openclaw.json",
    events: [],
    entry: () => ({}),
    leftToUser: "restart the gateway, so that it loads guard's plugin",
  },
};

/** The agents' names for the events other than a tool call, by what each means to the watchdog. */
const EVENT_KINDS: [string, RegExp][] = [
  ["result", /^(PostToolUse|PostToolUseFailure|AfterTool)$/i],
  ["prompt", /^(UserPromptSubmit|UserPromptSubmitted|BeforeAgent)$/i],
  ["end", /^(Stop|agentStop|AfterAgent|SessionEnd)$/i],
  ["approval", /^(PermissionRequest|Notification)$/i],
  ["usage", /^Usage$/],
];

interface Call {
  agent: string;
  session: string;
  cwd: string;
  tool: string;
  input: Json;
}

interface Verdict {
  action: "allowed" | "logged" | "warned" | "saved" | "asked" | "blocked";
  rule?: Rule;
  detail?: string; // what would be lost
  subject: string; // the command or path, as it may be logged
  files: Precious[]; // to save
  refs: SavedRef[];
  used: string[];
}

function readCall(agent: string, payload: Json): Call {
  const given = payload.tool_input ?? payload.toolArgs ?? payload.toolInput;
  const input = typeof given === "string" ? asObject(attempt(() => JSON.parse(given)) ?? { command: given }) : asObject(given);
  const base = asText(payload.cwd) || (attempt(() => process.cwd()) ?? "/missing");
  const cwd = path.resolve(base, asText(input.dir_path ?? input.workdir ?? input.cwd ?? input.working_directory));
  const session = asText(payload.session_id ?? payload.sessionId ?? payload.conversation_id).slice(0, 200);
  return { agent, session, cwd: realPath(cwd), tool: asText(payload.tool_name ?? payload.toolName), input };
}

const patchedFiles = (patch: string): string[] =>
  [...patch.matchAll(/^ *\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)/gm)].map((match) => match[1].trim());

/** The steps of any tool call. A file tool becomes the effect that it has, so the same rules judge it. */
function traceCall(rules: Rules, { tool, input, cwd }: Call): [Trace, string] {
  const kind = Object.keys(rules.tools).find((each) => like(rules.tools[each], tool));
  const text = (...keys: string[]): string => asText(keys.map((key) => input[key]).find((value) => value !== undefined));
  const command = Array.isArray(input.command) ? input.command.map(String).map(quote).join(" ") : text("command", "cmd", "commands");
  if (kind === "shell" && !command && typeof input.command !== "string" && !input.code) throw new Error(`the ${tool} call has no command`);
  if (kind === "aws") return traceCall(rules, { agent: "", session: "", tool: "", cwd, input: { command: ["aws", text("service_name"), text("operation_name").replaceAll("_", "-"), ...Object.keys(asObject(input.parameters)).map((key) => `--${key}`)] } } as Call);
  if (!kind || kind === "shell") return [traceCommand(rules, cwd, command), command];
  const patch = kind === "patch" ? text("command", "input", "patch") : "";
  const named = [input, ...asList(input.operations).map(asObject)].map((each) => asText(each.file_path ?? each.path ?? each.notebook_path ?? each.absolute_path));
  const files = (kind === "patch" ? patchedFiles(patch) : named).filter(Boolean).map((name) => name.replace(/^~(?=\/)/, HOME));
  if (!files.length && like("overwrite|edit", kind)) throw new Error(`the ${tool} call names no file`);
  const act = (shell: Shell): string => {
    if (kind === "query") return runArgv(shell, ["psql", "-c", text("sql", "query", "statement")], "");
    if (kind === "read") return files.map((file) => (isSecret(shell, file) ? contentOf(shell, file) : "")).join("");
    for (const file of files) {
      const before = /\.(json|toml)$/.test(file) ? attempt(() => readText(locate(shell, file))) : undefined;
      const edited = before?.split(text("old_string", "old_str", "oldStr") || "\0").join(text("new_string", "new_str", "newStr"));
      const written = `${kind === "edit" ? edited : ""}\n${JSON.stringify({ ...input, old_string: "", old_str: "" })}`;
      affect(shell, addStep(shell, [""]), kind === "patch" ? "edit" : kind, file, written);
    }
    return "";
  };
  return [traceCommand(rules, cwd, "", act), files.join(" ") || text("sql", "query", "statement")];
}

/** A command that writes to a secret path is logged from its steps, without what it writes. */
function loggable(rules: Rules, trace: Trace, subject: string): string {
  const writesSecret = (step: Step): boolean =>
    step.effects.some((effect) => like("*overwrite|*append|*edit", effect.kind) && inClass(rules, "secret", effect.named));
  if (!trace.command || !trace.steps.some(writesSecret)) return subject;
  const steps = trace.steps.map((step) => {
    const isQuiet = step.builtin || writesSecret(step) || !step.effects.length;
    const written = step.effects.filter((effect) => effect.named).map((effect) => `> ${effect.named}`);
    return [step.program, ...(isQuiet ? written : step.args)].join(" ").trim();
  });
  return `${shown(steps.filter(Boolean).join("; "))} [content left out]`;
}

const sessionFile = ({ agent, session }: Pick<Call, "agent" | "session">): string =>
  stored(`sessions/${`${agent}-${session}`.replace(/[^\w-]/g, "_")}`);

/** The one decision behind the hook, `check` and the watchdog. It reads the disk, and changes nothing. */
function decide(rules: Rules, call: Call, outputs = new Map<string, unknown>()): Verdict {
  const [trace, subject] = traceCall(rules, call);
  const project = projectOf(call.cwd);
  const used = tempPathsUsed({ rules, project }, trace);
  const verdict: Verdict = { action: "allowed", subject: loggable(rules, trace, subject), files: [], refs: [], used };
  const matches = matchRules(rules, trace);
  if (!matches.length) return verdict;
  const [began, ...earlier] = ((call.session && attempt(() => readText(sessionFile(call)))) || "").split("\n");
  const scene = { rules, project, since: Number(began) || Date.now(), used: [...used, ...earlier.filter(Boolean)], outputs, doomed: new Set<string>() };
  const extras: Precious[] = [];
  for (const match of merged(matches)) {
    const outcome = weigh(scene, match);
    const losses = outcome?.losses ?? [];
    verdict.files = [...verdict.files, ...losses.flatMap((loss) => loss.files ?? [])];
    verdict.refs.push(...losses.flatMap((loss) => loss.refs ?? []));
    extras.push(...losses.flatMap((loss) => loss.extras ?? []).filter(hasContent));
    if (outcome && strictness(outcome) > strictness(verdict)) Object.assign(verdict, outcome);
  }
  const unique = (files: Precious[]): Precious[] => [...new Map(files.map((file) => [file.path, file])).values()];
  verdict.files = unique(verdict.files);
  if (!fitsStore(verdict.files) && verdict.action !== "blocked") {
    return { ...verdict, action: "blocked", detail: `${describe(scene, verdict.files)} That is more than guard can save first.` };
  }
  const small = extras.filter((file) => sizeOf([file]) < 4 * MB).slice(0, 1000);
  const all = unique([...verdict.files, ...small]);
  return fitsStore(all) ? { ...verdict, files: all } : verdict;
}

/** Many steps under one file rule are checked together, so that 5,000 deletes cost one look at git. */
function merged(matches: Match[]): Match[] {
  const byKey = new Map<string, Match>();
  for (const [index, match] of matches.entries()) {
    const key = match.rule.loses === "files" ? match.rule.name + JSON.stringify(match.step?.origin) : String(index);
    const first = remember(byKey, key, () => ({ ...match, effects: [] }));
    for (const effect of match.effects) first.effects.push(effect);
  }
  return [...byKey.values()];
}

const ACTIONS: Verdict["action"][] = ["allowed", "logged", "warned", "saved", "asked", "blocked"];
const ACTION_OF = { off: "allowed", info: "logged", warning: "warned", ask: "asked", critical: "blocked" } as const;
const strictness = ({ action, rule }: Pick<Verdict, "action" | "rule">): number => ACTIONS.indexOf(action) * 2 + Number(!!rule && !rule.routine);

/** In source code, and in a script that is committed and unchanged or was installed, only certain harm counts. */
function isLenient(scene: Scene, { script, program }: Origin): boolean {
  if (!script || program) return !!program;
  const isInstalled = inClass(scene.rules, "installed", script) || inClass(scene.rules, "regenerable", path.relative(scene.project, script));
  return isInstalled || (remember(scene.outputs, `committed ${script}`, () => isCommitted(scene, script)) as boolean);
}

/** What one match amounts to, or undefined if nothing would be lost by it. */
function weigh(scene: Scene, match: Match): (Pick<Verdict, "action" | "rule" | "detail"> & { losses?: Loss[] }) | undefined {
  const { rule, step, effects } = match;
  const { garbled, doubtful } = step?.origin ?? {};
  const lenient = !!step && isLenient(scene, step.origin);
  const action = ACTION_OF[rule.severity];
  if (garbled && !lenient && rank(rule.severity) >= rank("ask")) {
    return { action: "blocked", rule, detail: `The shell text cannot be read (${garbled}), and this rule could apply to it.` };
  }
  if (garbled) return undefined;
  const isUncertain = lenient && (doubtful || !isKnown(step.args.join("")) || like("limit|run-download", rule.does ?? ""));
  const concerns = effects.map((effect) => (effect.kind === "limit" ? effect.text : shown(effect.named))).filter((text) => text && text !== "<unknown>");
  const detail = concerns.length ? `It concerns: ${clip([...new Set(concerns)].slice(0, 5).join(", "), 500)}.` : undefined;
  if (!rule.loses) return isUncertain ? undefined : { action, rule, detail };
  const losses = LOSS_CHECKS[rule.loses](scene, match, lenient);
  const blocking = lenient && doubtful ? [] : losses.flatMap((loss) => loss.blocking ?? []);
  const stop = isUncertain ? undefined : losses.find((loss) => loss.stop !== undefined)?.stop;
  const stops = blocking.length > 0 || stop !== undefined;
  const files = losses.flatMap((loss) => loss.files ?? []).filter(hasContent);
  if (stops && rank(rule.severity) >= rank("ask")) return { action, rule, losses, detail: stop || (blocking.length ? describe(scene, files) : detail) };
  const saves = losses.some((loss) => loss.files?.length || loss.refs?.length || loss.extras?.some(hasContent));
  if (saves && files.length && rule.routine !== undefined && rank(rule.severity) >= rank("ask")) return { action, rule, losses, detail };
  return saves ? { action: "saved", rule, losses } : stops ? { action, rule, detail } : undefined;
}

function describe({ project }: Pick<Scene, "project">, files: Precious[]): string {
  const names = files.slice(0, 5).map((file) => JSON.stringify(contains(project, file.path) ? path.relative(project, file.path) : file.path));
  const count = files.length > LIMIT.saveFiles ? `more than ${LIMIT.saveFiles} files` : `${files.length} file${files.length === 1 ? "" : "s"}`;
  const history = files.some((file) => file.path.includes("/.git/")) ? " Some of them hold git history that may exist nowhere else." : "";
  return `It would destroy ${count} that git cannot restore: ${names.join(", ")}${files.length > 5 ? ", ..." : ""}.${history}`;
}

const ownRule = (name: string, description: string): Rule => ({ name, description, severity: "critical", layer: "shipped" });

/** Whatever goes wrong in guard blocks the call, with the true reason. */
function failure(error: unknown, subject = ""): Verdict {
  const rule = ownRule(error instanceof LimitError ? "guard-limit" : "guard-error", `guard could not check this call: ${causeOf(error)}`);
  return { action: "blocked", rule, subject, files: [], refs: [], used: [] };
}

function explain({ rule, detail }: Verdict): string {
  const instead = `Instead: ${rule?.instead ?? "ask the user how to go on."}`;
  return [`[${rule?.name}] ${rule?.description ?? ""}`.trim(), detail, instead].filter(Boolean).join("\n");
}

interface Reply {
  code: number;
  stdout?: Json;
  stderr?: string;
}

/** The one form of block that every agent obeys. */
const block = (reason: string): Reply => ({ code: 2, stderr: reason, stdout: { decision: "block", reason, ...decision("deny", reason) } });

/** Notes when the session began, and the temp paths that it has used. Old sessions go when a new one starts. */
function recordSession(call: Call, used: string[]): void {
  const file = sessionFile(call);
  if (!fs.existsSync(file)) {
    for (const old of namesIn(stored("sessions")).map((name) => stored(`sessions/${name}`)).filter(() => Math.random() < 0.02)) {
      if ((statOf(old)?.mtimeMs ?? 0) < Date.now() - 30 * DAY) fs.rmSync(old, { force: true });
    }
    writeWhole(file, `${Math.floor(Date.now() - process.uptime() * 1000)}\n`);
  }
  const known = new Set(used.length ? readText(file)?.split("\n") : []);
  const fresh = used.filter((each) => !known.has(each) && isKnown(each) && !each.includes("\n")).slice(0, 100);
  if (fresh.length) fs.appendFileSync(file, `${fresh.join("\n")}\n`);
}

/** `guard allow` leaves a file named by this. Whoever manages to delete it has used it. */
const permitOf = ({ cwd, tool, input }: Call): string => sha256(JSON.stringify([cwd, tool, input.command && !input.path ? input.command : input]));
function usePermit(permit: string): boolean {
  const file = stored(`allowed/${permit}`);
  const isFresh = (statOf(file)?.mtimeMs ?? 0) > Date.now() - LIMIT.allowMinutes * MINUTE;
  return isFresh && !!attempt(() => [fs.unlinkSync(file)]);
}

/** Decides, and does what must precede the call: uses a permit, and saves. */
function enforce(rules: Rules, call: Call, id: string, canAsk: boolean): Verdict {
  const aborted = call.session && readText(`${sessionFile(call)}.abort`);
  const verdict = decide(rules, call);
  if (aborted) return { ...verdict, action: "blocked", detail: "", rule: ownRule("watchdog", `The watchdog ended this run: ${aborted}`) };
  if (verdict.action === "asked" && !canAsk) verdict.action = "blocked";
  if (strictness(verdict) >= strictness({ action: "asked" }) && usePermit(permitOf(call))) {
    verdict.files = fitsStore(verdict.files) ? verdict.files : [];
    verdict.action = verdict.files.length || verdict.refs.length ? "saved" : "allowed";
    verdict.detail = "The user allowed it once.";
  }
  if (verdict.action === "blocked") return verdict;
  const about = { id, project: projectOf(call.cwd), command: mask(rules, verdict.subject) };
  if (verdict.files.length || verdict.refs.length) save({ ...about, kind: verdict.rule?.routine ? "routine" : "delete" }, verdict.files, verdict.refs);
  if (call.session) attempt(() => recordSession(call, verdict.used));
  return verdict;
}

function entryOf(rules: Rules | undefined, call: Call, verdict: Verdict, id: string): Entry {
  const { action, rule, detail, files, refs } = verdict;
  const masked = (text: string): string => (rules ? mask(rules, text) : "");
  const severity = action === "saved" ? "warning" : (rule?.severity ?? null);
  const entry: Entry = {
    ...{ ts: new Date().toISOString(), id, agent: call.agent, session: call.session, project: projectOf(call.cwd) },
    ...{ cwd: call.cwd, tool: clip(call.tool, 200), command: masked(verdict.subject), severity, rule: rule?.name ?? null, action },
    hash: attempt(() => sha256(JSON.stringify(call.input)).slice(0, 16)),
  };
  if (rule) entry.reason = masked(`${action === "saved" ? "" : (rule.description ?? "")} ${detail ?? ""}`.trim()) || undefined;
  if (files.length || refs.length) entry.files = [...files.slice(0, 20).map((file) => file.path), ...refs.slice(0, 20).map((ref) => ref.name)];
  if (like("blocked|asked", action) && !like("guard-limit|guard-error|watchdog", entry.rule ?? "")) entry.permit = permitOf(call);
  return entry;
}

function answerCall(name: string, text: string | Error): Reply {
  const id = newId();
  const agent: Partial<Agent> = Object.hasOwn(AGENTS, name) ? AGENTS[name] : {};
  let [payload, rules, verdict]: [Json, Rules?, Verdict?] = [{}];
  let call = readCall(name, payload);
  try {
    if (typeof text !== "string") throw text;
    payload = checkPayload(parseJson(text, "the hook's input"));
    if (!isToolCall(payload)) return answerEvent(name, payload, asText(payload.hook_event_name ?? payload.hookName));
    call = readCall(name, payload);
    const loaded = loadRules(call.cwd);
    rules = loaded;
    // Cursor runs Claude Code's hooks but ignores an ask, and what Claude Code's bypass mode does with one is unknown.
    const canAsk = !!agent.ask && !payload.cursor_version && payload.permission_mode !== "bypassPermissions";
    verdict = within(LIMIT.deadlineMs, "checking it", () => enforce(loaded, call, id, canAsk));
  } catch (error) {
    verdict = failure(error, clip(asText(call.input.file_path ?? call.input.path ?? call.input.command).split("\n", 1)[0], 200));
  }
  const entry = { ...entryOf(rules ?? attempt(() => loadRules("/")), call, verdict, id), call: asText(payload.tool_use_id).slice(0, 100) || undefined };
  const notices = (rules?.problems ?? []).slice(0, 3).map((problem) => `guard: ${clip(problem, 400)}`);
  try {
    if (!payload.guard_probe) appendLine(ACTIVITY, entry);
  } catch (error) {
    notices.push(`guard: the log cannot be written: ${causeOf(error)}`);
  }
  return reply(agent, verdict, entry, notices);
}

function checkPayload(payload: unknown): Json {
  if (!isObject(payload)) throw new Error("the hook's input is not a JSON object");
  const input = payload.tool_input ?? payload.toolArgs;
  if (!isToolCall(payload)) return payload;
  if (!asText(payload.tool_name ?? payload.toolName)) throw new Error("tool_name is missing or is not text");
  if (!isObject(input) && typeof input !== "string") throw new Error("tool_input is missing or is not an object");
  return payload;
}

/** Copilot names no event, but only its later events have these keys. */
function isToolCall(payload: Json): boolean {
  const event = asText(payload.hook_event_name ?? payload.hookName);
  if (event) return /^(PreToolUse|BeforeTool)$/i.test(event);
  return !payload.sessionId || (!!payload.toolName && !payload.toolResult && !payload.error);
}

function reply(agent: Partial<Agent>, verdict: Verdict, entry: Entry, notices: string[]): Reply {
  const { action, rule } = verdict;
  const permit = entry.permit ? `The user can let this call through once with \`guard allow ${entry.id}\`. ` : "";
  const file = rule?.layer === "project" || rule?.layer === "untrusted" ? "the project's .guard/rules.json" : "~/.guard/rules.json";
  const reason = [`GUARD BLOCKED: ${explain(verdict)}`, `${permit}The user edits the rules in ${file}.`, ...notices].join("\n");
  if (rule?.name === "watchdog" && agent.stop) return { code: 0, stdout: agent.stop(reason) };
  if (action === "blocked") return block(reason);
  if (action === "warned") notices.unshift(`guard: [${rule?.name}] ${rule?.description ?? ""}`);
  if (action === "saved" && !rule?.routine) notices.unshift(`guard saved ${clip(entry.files?.join(", ") ?? "", 200)}. To restore: guard undo ${entry.id}`);
  const message = notices.length && agent.warns ? { systemMessage: notices.join("\n") } : undefined;
  if (action === "asked") return { code: 0, stdout: { ...agent.ask?.(`guard: ${explain(verdict)}`), ...message } };
  return { code: 0, stdout: message, stderr: message ? undefined : notices.join("\n") };
}

/** Records an event for the watchdog. Only a change that would unhook guard is ever refused. */
function answerEvent(agent: string, payload: Json, event: string): Reply {
  if (event === "ConfigChange") {
    const settings = attempt(() => readText(asText(payload.file_path))) ?? "";
    const unhooks = HOOKS_DISABLED.test(settings) || (payload.source === "user_settings" && !settings.includes("/.guard/bin/hook"));
    return unhooks ? block("GUARD BLOCKED: this change would switch guard off. It takes effect in the next session.") : { code: 0 };
  }
  attempt(() => {
    const call = readCall(agent, payload);
    const kind = EVENT_KINDS.find(([, names]) => names.test(event))?.[0];
    if (!kind || !call.session || (like("prompt|end", kind) && payload.agent_id)) return;
    if (kind === "prompt") fs.rmSync(`${sessionFile(call)}.abort`, { force: true });
    if ((statOf(EVENTS)?.size ?? 0) > 8 * MB) fs.renameSync(EVENTS, `${EVENTS}.1`);
    const { tool_use_id: id, transcript_path: transcript, usage } = payload;
    const said = asText(payload.last_assistant_message ?? payload.prompt_response);
    const leaks = said ? findLeaks(loadRules("/"), said) : undefined;
    const window = asObject(payload.context_window).context_window_size;
    appendLine(EVENTS, { ts: new Date().toISOString(), agent, session: call.session, kind, tool: call.tool, call: id, transcript, usage, window, leaks });
  });
  return { code: 0 };
}

/** The first characters of each credential or piece of personal data in a text, by class. */
function findLeaks({ masks }: Rules, text: string): Record<string, string | undefined> {
  const first = (patterns: string[]): string | undefined => regex(patterns.join("|")).exec(text)?.[0].replace(/(?<=^.{4}).*/s, "***");
  return { credentials: first(masks.credentials), personal: first(masks.personal) };
}

/** Reads stdin to its end. `process.stdin` would cost 5 ms, and a blocking read could outlast the agent's patience. */
function readPayload(done: (text: string | Error, isStuck?: boolean) => void): void {
  const chunks: Buffer[] = [];
  const text = (): string => Buffer.concat(chunks).toString().replace(/^\uFEFF/, "");
  const timer = setTimeout(() => done(new LimitError(`stdin was still open after ${LIMIT.stdinMs} ms`), true), LIMIT.stdinMs);
  const next = (size: number): void => {
    const chunk = Buffer.allocUnsafe(MB / 16);
    fs.read(0, chunk, 0, chunk.length, null, (error, length) => {
      if (error?.code === "EAGAIN") return void setTimeout(next, 2, size);
      if (size <= LIMIT.payloadBytes) chunks.push(chunk.subarray(0, length));
      if (length) return next(size + length);
      clearTimeout(timer);
      done(error ?? (size > LIMIT.payloadBytes ? new LimitError(`its input is larger than ${LIMIT.payloadBytes / MB} MB`) : text()));
    });
  };
  next(0);
}

/** `guard hook [agent] [event]`. `event` is given only for the watchdog's events, which must never fail closed. */
function hook(agent = "claude", event?: string, isLaunched = false): void {
  // A thread that waits on stdin keeps Node from exiting. Touching `process.stdin` makes reads return at once; under
  // the launcher, which turns a kill into a block, its cost can be spared.
  if (!isLaunched) void process.stdin;
  readPayload((text, isStuck) => {
    const payload = (): Json => asObject(attempt(() => JSON.parse(String(text))));
    const { code, stdout, stderr } = event ? answerEvent(agent, payload(), event) : answerCall(agent, text);
    if (stdout) attempt(() => fs.writeSync(1, `${JSON.stringify(stdout)}\n`));
    if (stderr) attempt(() => fs.writeSync(2, `${stderr}\n`));
    if (isStuck && isLaunched) process.kill(process.pid, "SIGKILL");
    process.exit(code);
  });
}

// ==== 8. WebSocket client ============================================================================================

const OPCODE = { continuation: 0, text: 1, binary: 2, close: 8, ping: 9, pong: 10 };

class FrameError extends Error {
  constructor(
    readonly closeCode: number,
    message: string,
  ) {
    super(message);
  }
}

function strictText(bytes: Buffer): string {
  const text = attempt(() => new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes));
  if (text === undefined) throw new FrameError(1007, "the peer sent text that is not UTF-8");
  return text;
}

/** Turns a server's bytes, however they are split, into whole messages and control frames. */
class FrameReader {
  private chunks: Buffer[] = [];
  private buffered = 0;
  private needed = 2;
  private message?: { opcode: number; parts: Buffer[]; size: number };

  *read(chunk: Buffer): Generator<{ opcode: number; payload: Buffer }> {
    this.chunks.push(chunk);
    this.buffered += chunk.length;
    while (this.buffered >= this.needed) {
      const bytes = this.chunks.length > 1 ? Buffer.concat(this.chunks) : this.chunks[0];
      const [start, length] = this.header(bytes);
      const isWhole = bytes.length >= start + length;
      this.chunks = [isWhole ? bytes.subarray(start + length) : bytes];
      [this.buffered, this.needed] = [this.chunks[0].length, isWhole ? 2 : start + length];
      if (isWhole) yield* this.frame(bytes[0], bytes.subarray(start, start + length));
    }
  }

  /** Where the payload starts, and its length; that is 0 until the header is whole. */
  private header(bytes: Buffer): [number, number] {
    const [opcode, short] = [bytes[0] & 15, bytes[1] & 127];
    if (bytes[0] & 0x70 || !Object.values(OPCODE).includes(opcode)) throw new FrameError(1002, "the peer used a reserved bit or opcode");
    if (bytes[1] & 0x80) throw new FrameError(1002, "the peer masked a frame");
    if (opcode >= OPCODE.close && (short > 125 || !(bytes[0] & 0x80))) throw new FrameError(1002, "a control frame is too long or fragmented");
    if (opcode < OPCODE.close && (opcode === OPCODE.continuation) !== !!this.message) throw new FrameError(1002, "a continuation is stray or missing");
    const start = short === 127 ? 10 : short === 126 ? 4 : 2;
    if (bytes.length < start) return [start, 0];
    const length = short === 127 ? Number(bytes.readBigUInt64BE(2)) : short === 126 ? bytes.readUInt16BE(2) : short;
    if (length + (this.message?.size ?? 0) > LIMIT.messageBytes) throw new FrameError(1009, `a message is larger than ${LIMIT.messageBytes / MB} MB`);
    return [start, length];
  }

  private *frame(first: number, payload: Buffer): Generator<{ opcode: number; payload: Buffer }> {
    const opcode = first & 15;
    if (opcode >= OPCODE.close) return yield { opcode, payload };
    const message = this.message ?? { opcode, parts: [], size: 0 };
    message.parts.push(payload);
    message.size += Math.max(payload.length, 64); // so that endless empty fragments reach the cap too
    this.message = first & 0x80 ? undefined : message;
    if (!this.message) yield { opcode: message.opcode, payload: Buffer.concat(message.parts) };
  }
}

function encodeFrame(opcode: number, payload: Buffer): Buffer {
  const { length } = payload;
  const header = Buffer.alloc(length > 0xffff ? 10 : length > 125 ? 4 : 2);
  header.set([0x80 | opcode, 0x80 | (length > 0xffff ? 127 : Math.min(length, 126))]);
  if (length > 0xffff) header.writeBigUInt64BE(BigInt(length), 2);
  else if (length > 125) header.writeUInt16BE(length, 2);
  const key = builtin.crypto().randomBytes(4);
  return Buffer.concat([header, key, payload.map((byte, index) => byte ^ key[index & 3])]);
}

function readClose(payload: Buffer): FrameError {
  const code = payload.length > 1 ? payload.readUInt16BE() : payload.length ? 0 : 1000;
  const isValid = (code >= 1000 && code <= 1014 && (code < 1004 || code > 1006)) || (code >= 3000 && code <= 4999);
  if (!isValid) return new FrameError(1002, "the peer sent an invalid close code");
  return new FrameError(code, `the peer closed the connection (${`${code} ${strictText(payload.subarray(2))}`.trim()})`);
}

function checkHandshake(head: string, key: string): void {
  const header = (name: string): string | undefined => new RegExp(`^${name}:(.*)`, "im").exec(head)?.[1].trim();
  const accept = builtin.crypto().createHash("sha1").update(`${key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`).digest("base64");
  if (!/^HTTP\/1\.1 101\b/.test(head)) throw new Error(`the server did not upgrade: ${clip(head.split("\r")[0], 100)}`);
  if (!/^websocket$/i.test(header("Upgrade") ?? "") || !/\bupgrade\b/i.test(header("Connection") ?? "")) throw new Error("the server's Upgrade or Connection header is wrong");
  if (header("Sec-WebSocket-Accept") !== accept) throw new Error("the server's Sec-WebSocket-Accept is wrong");
  if (header("Sec-WebSocket-(?:Extensions|Protocol)")) throw new Error("the server chose an extension or protocol that was not offered");
}

interface WebSocketClient {
  send(message: string | Buffer): void;
  close(): void;
}

interface WebSocketHandlers {
  message(message: string | Buffer): void;
  closed(cause: Error): void; // called once, whatever the reason
  silenceMs?: number; // a peer that stays silent this long is pinged, and after as long again given up
}

/** Send only once a message has arrived or `opened` has resolved. */
function openWebSocket(address: string, handlers: WebSocketHandlers): WebSocketClient & { opened: Promise<boolean> } {
  const url = new URL(address);
  const [host, secure] = [url.hostname.replace(/^\[|\]$/g, ""), url.protocol === "wss:"];
  const target = { host, port: Number(url.port) || (secure ? 443 : 80), servername: builtin.net().isIP(host) ? undefined : host };
  const socket = secure ? builtin.tls().connect(target) : builtin.net().connect(target);
  const key = builtin.crypto().randomBytes(16).toString("base64");
  const reader = new FrameReader();
  let [head, isEnded, isPinged]: [Buffer | undefined, boolean, boolean] = [Buffer.alloc(0), false, false];
  let settle: (isOpen: boolean) => void;
  const send = (opcode: number, payload: Buffer): void => void (isEnded || socket.write(encodeFrame(opcode, payload)));
  const end = (cause: Error): void => {
    if (isEnded) return;
    if (cause instanceof FrameError && !head) send(OPCODE.close, Buffer.from([cause.closeCode >> 8, cause.closeCode & 255]));
    isEnded = true;
    clearInterval(watchSilence);
    setTimeout(() => socket.destroy(), head ? 0 : 1000).unref();
    socket.end();
    settle(false);
    handlers.closed(cause);
  };
  const watchSilence = setInterval(() => {
    if (head || isPinged) end(new Error("the peer has gone silent"));
    send(OPCODE.ping, Buffer.alloc(0));
    isPinged = true;
  }, handlers.silenceMs ?? 30_000);
  const receive = (chunk: Buffer): void => {
    if (head) {
      head = Buffer.concat([head, chunk]);
      const length = head.indexOf("\r\n\r\n");
      if (length < 0 && head.length > 16_384) throw new Error("the server's handshake is too long");
      if (length < 0) return;
      checkHandshake(head.toString("latin1", 0, length), key);
      [chunk, head] = [head.subarray(length + 4), undefined];
      settle(true);
    }
    isPinged = false;
    for (const { opcode, payload } of reader.read(chunk)) {
      if (opcode === OPCODE.close) throw readClose(payload);
      if (opcode === OPCODE.ping && socket.writableLength < MB) send(OPCODE.pong, payload);
      if (opcode < OPCODE.close) handlers.message(opcode === OPCODE.text ? strictText(payload) : payload);
    }
  };
  socket.on("data", (chunk: Buffer) => {
    try {
      if (!isEnded) receive(chunk);
    } catch (error) {
      end(error as Error);
    }
  });
  socket.on("error", end).on("close", () => end(new Error("the connection was lost"))).setNoDelay();
  const request = [`GET ${url.pathname}${url.search} HTTP/1.1`, `Host: ${url.host}`, "Upgrade: websocket", "Connection: Upgrade"];
  socket.write([...request, `Sec-WebSocket-Key: ${key}`, "Sec-WebSocket-Version: 13", "", ""].join("\r\n"));
  return {
    opened: new Promise((resolve) => (settle = resolve)),
    send: (message) => send(typeof message === "string" ? OPCODE.text : OPCODE.binary, Buffer.from(message)),
    close: () => end(new FrameError(1000, "guard closed the connection")),
  };
}

// ==== 9. Adapters ====================================================================================================
// An adapter turns one source into AgentStates. The watch rules see nothing else. docs/adapters.md is the reference.

interface Adapter {
  connect(config: AdapterConfig, host: Host): Promise<void>;
  poll(): Promise<AgentState | AgentState[]>;
  abort(state: AgentState, reason: string): Promise<void>;
  disconnect(): void;
}

type AdapterConfig = Json & { type: string; intervalSec?: number };

/** What the watchdog offers an adapter. */
interface Host {
  wake(): void; // poll now
  keepCalls: number; // how much history the configured rules need
  prices: Rules["prices"];
}

interface AgentState {
  messages: AgentMessage[];
  isRunning: boolean;
  sessionKey?: string;
  runId?: string;
  startedAt?: number;
  maxTokens?: number;
  costUsd?: number; // of this run, where `messages` may be only its end
  unpriced?: string; // a model that used tokens at no known price
  cwd?: string;
  leaks?: Json; // found in text that `messages` does not hold
  cannotEndCalls?: boolean;
  revision?: number; // a state with the same revision as before is not examined again
}

interface ToolCall {
  id: string;
  name: string;
  arguments: Json;
  hash?: string; // of the full arguments, where `arguments` is only a part
  judged?: boolean; // by the hook
  answered?: boolean; // in place of a toolResult
}

interface AgentMessage {
  role: "user" | "assistant" | "toolResult" | "system";
  content: string;
  timestamp: number;
  toolCalls?: ToolCall[];
  toolCallId?: string;
  stopReason?: string;
  usage?: { totalTokens?: number; costUsd?: number };
  stillRunning?: boolean; // on a toolResult: the command goes on in the background
}

const sleep = (milliseconds: number): Promise<void> => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function until(isDone: () => unknown, milliseconds: number): Promise<boolean> {
  for (const deadline = Date.now() + milliseconds; Date.now() < deadline; await sleep(100)) if (await isDone()) return true;
  return false;
}

function timeLimited<T>(work: Promise<T>, milliseconds: number, what: string): Promise<T> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Error(`${what} got no answer in ${milliseconds / 1000} s`)), milliseconds);
    Promise.resolve(work).then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/** Runs a program without a shell. It rejects with what the program said. */
function execute([file, ...args]: string[], input = "", timeout = 20_000): Promise<string> {
  return new Promise((resolve, reject) => {
    const child = builtin.childProcess().execFile(file, args, { timeout }, (error, stdout, stderr) => {
      if (error) reject(new Error(`${[file, ...args].join(" ")}: ${stderr.trim() || (error.killed ? "timed out" : `failed (${error.code})`)}`));
      else resolve(stdout.trim());
    });
    child.stdin?.on("error", () => {}).end(input);
  });
}

/** Epoch milliseconds from milliseconds, seconds or a date. */
function toTime(value: unknown): number | undefined {
  const number = Number(value) || Date.parse(asText(value).replace(/,(?=\d{3})/, "."));
  return number > 1e9 && number < 1e10 ? number * 1000 : number || undefined;
}

const ROLES: Json = { human: "user", ai: "assistant", tool: "toolResult" };

/** A message from outside, made safe for the rules. `get` reads a field by its name in AgentMessage. */
function toMessage(raw: Json, seenAt: number, get = (from: Json, field: string): unknown => from[field]): AgentMessage {
  const [content, timestamp] = [get(raw, "content"), toTime(get(raw, "timestamp")) ?? seenAt];
  const toolCalls = asList(get(raw, "toolCalls")).map(asObject).map((call, index) => {
    const given = get(call, "arguments");
    const parsed = typeof given === "string" ? attempt(() => JSON.parse(given)) : given;
    const id = String(get(call, "id") ?? `${timestamp}-${index}`);
    return { id, name: asText(get(call, "name")), arguments: isObject(parsed) ? parsed : given ? { command: given } : {} };
  });
  const number = (field: string): number | undefined => Number(get(raw, field) ?? asObject(raw.usage)[field]) || undefined;
  return {
    role: (ROLES[asText(get(raw, "role"))] ?? get(raw, "role")) as AgentMessage["role"],
    content: asText(content) || asList(content).map((part) => asText(asObject(part).text)).join(""),
    ...{ timestamp, toolCalls, toolCallId: get(raw, "toolCallId")?.toString(), stopReason: asText(get(raw, "stopReason")) },
    usage: { totalTokens: number("totalTokens"), costUsd: number("costUsd") },
  };
}

let revisions = 0;

/** Appends to a state, keeping only as much history as the rules need. */
function addMessage(state: AgentState, message: AgentMessage, keep: number): void {
  state.messages.push(message);
  if (state.messages.length > keep + 50) state.messages.splice(0, 50);
  if (message.usage?.costUsd) state.costUsd = (state.costUsd ?? 0) + message.usage.costUsd;
  state.revision = ++revisions;
}

function startRun(state: AgentState, startedAt: number): void {
  const fresh = { messages: [], isRunning: true, costUsd: undefined, leaks: undefined, revision: ++revisions };
  Object.assign(state, { ...fresh, startedAt, runId: String(startedAt) });
}

// ---- OpenClaw

const agentFolder = ({ variable = "", folder }: Agent): string => process.env[variable] || path.join(HOME, folder);
const openClawConfigFile = (): string => process.env.OPENCLAW_CONFIG_PATH || path.join(agentFolder(AGENTS.openclaw), "openclaw.json");

/** The local gateway's settings. Its file is JSON5, of which this reads comments, bare keys, quotes and commas. */
function localGateway(): { url: string; secret?: string } {
  const json5 = /("(?:\\.|[^"\\])*")|'([^']*)'|\/\/.*|\/\*[^]*?\*\/|([\w$]+)(?=\s*:)/g;
  const text = (readText(openClawConfigFile()) ?? "{}").replace(json5, (_, kept, single, key) => kept ?? JSON.stringify(single ?? key) ?? "");
  const gateway = asObject(asObject(attempt(() => JSON.parse(text.replace(/,(?=\s*[}\]])/g, "")))).gateway);
  const dotEnv = readText(path.join(agentFolder(AGENTS.openclaw), ".env")) ?? "";
  const variable = (name: string): string | undefined => process.env[name] || new RegExp(`^(?:export )?${name}=["']?([^"'\\s]+)`, "m").exec(dotEnv)?.[1];
  const { token, password, mode } = asObject(gateway.auth);
  const configured = asText(mode === "password" ? password : token).replace(/\$\{(\w+)\}/, (_, name) => variable(name) ?? "");
  const url = `ws://127.0.0.1:${variable("OPENCLAW_GATEWAY_PORT") ?? gateway.port ?? 18789}`;
  return { url, secret: configured || variable("OPENCLAW_GATEWAY_TOKEN") || variable("OPENCLAW_GATEWAY_PASSWORD") };
}

/** Off loopback the gateway wants a device: a key of guard's own, which the gateway's owner approves once. */
function deviceProof(signed: (id: string) => string): Json {
  const [crypto, file] = [builtin.crypto(), stored("device.key")];
  if (!fs.existsSync(file)) writeWhole(file, crypto.generateKeyPairSync("ed25519").privateKey.export({ type: "pkcs8", format: "pem" }));
  const key = crypto.createPrivateKey(fs.readFileSync(file));
  const publicKey = crypto.createPublicKey(key).export({ format: "jwk" }).x as string;
  const id = crypto.createHash("sha256").update(Buffer.from(publicKey, "base64url")).digest("hex");
  return { id, publicKey, signature: crypto.sign(null, Buffer.from(signed(id)), key).toString("base64url") };
}

class OpenClawAdapter implements Adapter {
  private host!: Host;
  private only?: string;
  private socket?: WebSocketClient;
  private lost?: Error;
  private serial = 0;
  private readonly waiting = new Map<string, (frame: Json) => void>();
  private readonly touched = new Set<string>(); // named by an event since the last poll
  private readonly sessions = new Map<string, { state: AgentState; seen: Set<string> }>();
  private readonly replies = new Map<string, string>(); // live text: history has its secrets masked

  async connect(config: AdapterConfig, host: Host): Promise<void> {
    const local = localGateway();
    const url = asText(config.url) || local.url;
    const isLoopback = /^(127(\.\d+){3}|localhost|\[::1\])$/.test(new URL(url).hostname);
    const token = asText(config.token) || (isLoopback ? local.secret : undefined);
    [this.host, this.lost, this.only] = [host, undefined, like("|default", asText(config.sessionKey)) ? undefined : asText(config.sessionKey)];
    const challenge = this.answer("connect.challenge");
    const socket = openWebSocket(url, { message: (text) => this.receive(asObject(attempt(() => JSON.parse(String(text))))), closed: (cause) => this.socket === socket && this.closed(cause) });
    this.socket = socket;
    const { nonce, ts } = await challenge;
    const client = { id: "cli", mode: "cli", version: VERSION, platform: process.platform, displayName: "guard" };
    const signed = (id: string): string => ["v3", id, "cli", "cli", "operator", "operator.admin", ts, token, nonce, client.platform, ""].join("|");
    const device = isLoopback ? undefined : { ...deviceProof(signed), signedAt: ts, nonce };
    const login = { minProtocol: 4, maxProtocol: 4, client, role: "operator", scopes: ["operator.admin"], caps: ["tool-events"], auth: { token }, device };
    const hello = await this.request("connect", login).catch((error) => {
      throw new Error(`the gateway refused the login: ${causeOf(error)}${token ? "" : '. No token was found; set "token"'}`);
    });
    if (!asList(asObject(hello.auth).scopes).includes("operator.admin")) throw new Error("the gateway did not grant the scope operator.admin, which aborting needs");
    await this.request("sessions.subscribe", {});
    for (const key of this.sessions.keys()) await this.request("sessions.messages.subscribe", { key });
  }

  private answer(id: string): Promise<Json> {
    const answered = new Promise<Json>((resolve) => this.waiting.set(id, resolve));
    return timeLimited(answered, 15_000, id.split(" ")[0]).finally(() => this.waiting.delete(id)).then((frame) => {
      const { message, details } = asObject(frame.error);
      if (frame.ok === false) throw new Error([message, asObject(details).code, asObject(details).requestId].filter(Boolean).join(", "));
      return asObject(frame.payload);
    });
  }

  private request(method: string, params: Json): Promise<Json> {
    const id = `${method} ${++this.serial}`;
    this.socket?.send(JSON.stringify({ type: "req", id, method, params }));
    return this.lost ? Promise.reject(this.lost) : this.answer(id);
  }

  private receive(frame: Json): void {
    this.waiting.get(asText(frame.id ?? frame.event))?.(frame);
    const payload = asObject(frame.payload);
    const key = asText(payload.sessionKey).replace(/:run:[^:]+$/, "");
    if (frame.type !== "event" || !key) return;
    if (frame.event === "chat" && payload.message) this.replies.set(key, toMessage(asObject(payload.message), 0).content);
    if (asObject(payload.data).phase === "update" || payload.stream === "assistant") return;
    this.touched.add(key);
    this.host.wake();
  }

  private closed(cause: Error): void {
    this.lost = cause;
    for (const resolve of this.waiting.values()) resolve({ ok: false, error: { message: causeOf(cause) } });
    this.host.wake();
  }

  async poll(): Promise<AgentState[]> {
    const touched = [...this.touched];
    this.touched.clear();
    const active = this.only ? [] : asList((await this.request("sessions.list", { activeOnly: true, limit: 1000 })).sessions);
    const keys = this.only ? [this.only] : [...active.map((row) => asText(asObject(row).key)), ...touched, ...this.sessions.keys()];
    const states = await Promise.all([...new Set(keys)].map((key) => this.read(key)));
    for (const { sessionKey = "", isRunning } of states) if (!isRunning && this.sessions.delete(sessionKey)) this.replies.delete(sessionKey);
    return states;
  }

  private async read(key: string): Promise<AgentState> {
    if (!this.sessions.has(key)) await this.request("sessions.messages.subscribe", { key });
    const { state, seen } = remember(this.sessions, key, () => ({ state: { messages: [], isRunning: false, sessionKey: key }, seen: new Set<string>() }));
    const idOf = (row: Json): string => String(asObject(row.__openclaw).id ?? JSON.stringify(row));
    const timeOf = (row: Json): number => asNumber(asObject(row.__openclaw).recordTimestampMs ?? row.timestamp) ?? Date.now();
    let history = await this.request("chat.history", { sessionKey: key, limit: 30 });
    const [oldest] = asList(history.messages).map(asObject);
    const hasGap = history.hasMore && oldest && !seen.has(idOf(oldest)) && timeOf(oldest) > (asNumber(asObject(history.sessionInfo).startedAt) ?? 0);
    if (hasGap) history = await this.request("chat.history", { sessionKey: key, limit: 1000 });
    const [info, flight, rows] = [asObject(history.sessionInfo), asObject(history.inFlightRun), asList(history.messages).map(asObject)];
    const startedAt = Math.max(asNumber(info.startedAt) ?? 0, asNumber(flight.startedAt) ?? 0);
    const isNew = flight.runId ? flight.runId !== state.runId : !state.startedAt || startedAt > state.startedAt + 1000;
    if (isNew) startRun(state, startedAt);
    const runId = asText(flight.runId) || asText(asObject(rows.at(-1)?.__openclaw).runId) || state.runId;
    Object.assign(state, { isRunning: !!info.hasActiveRun, maxTokens: info.contextTokens, runId: isNew ? runId : state.runId, revision: ++revisions });
    for (const row of rows) {
      const isOurs = asObject(row.__openclaw).runId === state.runId || timeOf(row) >= startedAt;
      if (!seen.has(idOf(row)) && isOurs) this.add(state, await this.whole(key, row), timeOf(row));
      seen.add(idOf(row));
    }
    for (const { data, ts } of asList(flight.events).map(asObject)) {
      const { phase, toolCallId: id, name, args, parentToolCallId } = asObject(data);
      if (phase === "start" && parentToolCallId) this.add(state, { content: [{ type: "toolCall", id, name, arguments: args, parentToolCallId }] }, asNumber(ts) ?? Date.now());
    }
    for (const id of seen) if (seen.size > 2000) seen.delete(id);
    return { ...state, messages: [...state.messages, { role: "system", content: this.replies.get(key) ?? "", timestamp: 0, stopReason: "draft" }] };
  }

  /** History replaces a very large message, tool call and all, with a placeholder. */
  private async whole(sessionKey: string, row: Json): Promise<Json> {
    const { truncated, id } = asObject(row.__openclaw);
    if (!truncated || row.role === "toolResult") return row;
    const full = await this.request("chat.message.get", { sessionKey, messageId: id }).catch((): Json => ({}));
    return isObject(full.message) ? full.message : row;
  }

  /** A wrapper (`tool_call`, or Code Mode's `exec`) gives way to the real calls that it makes. */
  private add(state: AgentState, row: Json, timestamp: number): void {
    const parts = asList(row.content).map(asObject);
    const known = new Set(state.messages.flatMap((message) => message.toolCalls?.map((call) => call.id) ?? []));
    const toolCalls = parts.filter((part) => part.type === "toolCall" && !known.has(asText(part.id)));
    const parents = parts.map((part) => part.parentToolCallId).filter(Boolean);
    for (const message of parents.length ? state.messages : []) message.toolCalls = message.toolCalls?.filter((call) => !parents.includes(call.id));
    const usage = asObject(row.usage);
    const costUsd = asObject(usage.cost).total;
    if (usage.totalTokens) state.unpriced = costUsd ? undefined : asText(row.model) || "this model";
    const results = row.role === "toolResult" ? [row] : parts.filter((part) => part.type === "toolResult");
    const said = row.role === "toolResult" ? [] : [{ ...row, role: row.role === "user" ? "system" : "assistant", toolCalls, costUsd }];
    for (const each of [...said, ...results.map((result) => ({ ...result, role: "toolResult" }))]) {
      const message = toMessage({ ...each, timestamp }, timestamp);
      message.stillRunning = /Command still running \(session|Process still running/.test(message.content);
      if (message.role === "toolResult") message.content = "";
      if (row.role || toolCalls.length) addMessage(state, message, 3 * this.host.keepCalls);
    }
  }

  /** `chat.abort` would leave channel and cron runs going, and a backgrounded command outlives any abort. */
  async abort({ sessionKey: key, runId, startedAt = 0 }: AgentState): Promise<void> {
    const isGoing = async (): Promise<boolean> => {
      const { sessionInfo, inFlightRun } = await this.request("chat.history", { sessionKey: key, limit: 1 });
      return !!asObject(sessionInfo).hasActiveRun && (asObject(inFlightRun).runId ?? runId) === runId;
    };
    if (await isGoing()) await this.request("sessions.abort", { key, clearQueued: true });
    const tasks = asList((await this.request("tasks.list", {})).tasks).map(asObject);
    const own = tasks.filter((task) => task.sessionKey === key && task.kind === "exec" && task.status === "running" && Number(task.startedAt) >= startedAt);
    await Promise.all(own.map((task) => this.request("tasks.cancel", { taskId: task.id })));
    if (!(await until(async () => !(await isGoing()), 10_000))) throw new Error("the run is still active 10 s after the abort");
  }

  disconnect(): void {
    this.socket?.close();
  }
}

// ---- Agents that guard is hooked into

interface HookedSession {
  state: AgentState;
  owner: Pick<Call, "agent" | "session">;
  seenAt: number;
  transcript?: string;
  tails: Map<string, Tail>;
  costs: Map<string, number>; // by message id: a transcript repeats a message for each block of its content
}

class HooksAdapter implements Adapter {
  private host!: Host;
  private tails: Tail[] = [];
  private watcher?: fs.FSWatcher;
  private readonly sessions = new Map<string, HookedSession>();

  async connect(_: AdapterConfig, host: Host): Promise<void> {
    this.host = host;
    this.sessions.clear();
    fs.mkdirSync(GUARD_HOME, { recursive: true, mode: 0o700 });
    this.tails = [new Tail(ACTIVITY, MB), new Tail(EVENTS, MB)];
    this.watcher = attempt(() => fs.watch(GUARD_HOME, (_, name) => name?.endsWith(".jsonl") && host.wake()).on("error", () => {}));
  }

  async poll(): Promise<AgentState[]> {
    const readers = this.tails.map((tail) => tail.lines());
    const next = (index: number): Json | undefined => {
      const { value, done } = readers[index].next();
      return done ? undefined : asObject(attempt(() => JSON.parse(value)));
    };
    for (const heads = [next(0), next(1)]; heads[0] || heads[1]; ) {
      const index = !heads[0] || (heads[1] && asText(heads[1].ts) < asText(heads[0].ts)) ? 1 : 0;
      this.take(heads[index] as Json);
      heads[index] = next(index);
    }
    for (const [key, session] of this.sessions) {
      const idle = Date.now() - session.seenAt;
      if (idle < MINUTE) this.readUsage(session);
      if (idle > (session.state.isRunning ? DAY / 4 : 10 * MINUTE)) this.forget(key);
    }
    return [...this.sessions.values()].map((session) => session.state);
  }

  /** OpenClaw's plugin reports no results, and its own adapter sees more. */
  private take(line: Json): void {
    const [agent, id, timestamp] = [asText(line.agent), asText(line.session), toTime(line.ts) ?? 0];
    if (!id || agent === "openclaw" || line.tool === "watchdog" || line.rule === "watchdog" || timestamp < Date.now() - DAY / 4) return;
    const sessionKey = `${agent}:${id}`;
    const session = remember(this.sessions, sessionKey, () => ({
      ...{ state: { messages: [], isRunning: false, sessionKey, cannotEndCalls: true }, owner: { agent, session: id } },
      ...{ seenAt: 0, tails: new Map(), costs: new Map() },
    }));
    const { state } = session;
    if (line.kind === "prompt" || !state.startedAt) startRun(state, timestamp);
    Object.assign(session, { seenAt: timestamp, transcript: (agent === "claude" && asText(line.transcript)) || session.transcript });
    Object.assign(state, { cwd: line.cwd ?? state.cwd, maxTokens: line.window ?? state.maxTokens, leaks: line.leaks ?? state.leaks, revision: ++revisions });
    if (line.kind === "end" || line.action) state.isRunning = line.kind !== "end";
    if (line.kind === "usage") this.addUsage(session, { ...asObject(line.usage), id: newId() }, timestamp);
    const isOpen = (call?: ToolCall): boolean => !!call && !call.answered && (line.call ? call.id === line.call : !line.tool || call.name === line.tool);
    const open = like("result|approval", asText(line.kind)) && state.messages.findLast((message) => isOpen(message.toolCalls?.[0]));
    if (open) (open.toolCalls as ToolCall[])[0].answered = true;
    if (!line.action) return;
    const [name, hash, answered] = [asText(line.tool), asText(line.hash), like("blocked|asked", asText(line.action))];
    const call = { id: asText(line.call ?? line.id), name, arguments: { command: line.command }, hash, judged: true, answered };
    addMessage(state, { role: "assistant", content: "", timestamp, toolCalls: [call] }, this.host.keepCalls);
  }

  private readUsage(session: HookedSession): void {
    const { transcript, tails } = session;
    const folder = transcript?.replace(/\.jsonl$/, "/subagents");
    const files = folder ? [transcript as string, ...namesIn(folder).filter((name) => name.endsWith(".jsonl")).map((name) => `${folder}/${name}`)] : [];
    for (const file of files.filter((each) => statOf(each)?.isFile())) {
      for (const line of remember(tails, file, () => new Tail(file, 16 * MB)).lines()) {
        const { message, timestamp } = asObject(line.includes('"usage"') && attempt(() => JSON.parse(line)));
        const { usage, id, model } = asObject(message);
        if (isObject(usage)) this.addUsage(session, { ...usage, id, model, isSubagent: file !== transcript }, toTime(timestamp) ?? 0);
      }
    }
  }

  private addUsage({ state, costs }: HookedSession, usage: Json, timestamp: number): void {
    const keys = ["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
    const tokens = keys.map((key) => asNumber(usage[key]) ?? 0);
    const totalTokens = tokens.reduce((sum, count) => sum + count);
    if (!totalTokens || timestamp < (state.startedAt ?? 0)) return;
    const price = Object.entries(this.host.prices).findLast(([models]) => like(models, asText(usage.model)))?.[1];
    const cost = asNumber(usage.cost_usd) ?? tokens.reduce((sum, count, kind) => sum + (count * (price?.[kind] ?? price?.[0] ?? 0)) / 1e6, 0);
    if (!price && !cost) state.unpriced = asText(usage.model) || "this model";
    const id = asText(usage.id);
    Object.assign(state, { costUsd: (state.costUsd ?? 0) + cost - (costs.get(id) ?? 0), revision: ++revisions });
    const message: AgentMessage = { role: "system", content: "", timestamp, usage: { totalTokens } };
    if (!usage.isSubagent) state.messages = [...state.messages.filter((each) => !each.usage), message];
    costs.set(id, cost);
    for (const old of costs.keys()) if (costs.size > 100) costs.delete(old);
  }

  private forget(key: string): void {
    for (const tail of this.sessions.get(key)?.tails.values() ?? []) tail.close();
    this.sessions.delete(key);
  }

  /** The hook refuses the session's calls while this file exists. The user's next prompt removes it. */
  async abort({ sessionKey = "", isRunning }: AgentState, reason: string): Promise<void> {
    const owner = this.sessions.get(sessionKey)?.owner;
    if (owner && isRunning) writeWhole(`${sessionFile(owner)}.abort`, reason);
  }

  disconnect(): void {
    this.watcher?.close();
    for (const tail of this.tails) tail.close();
    for (const key of this.sessions.keys()) this.forget(key);
  }
}

// ---- Log files and HTTP

/** What a line means when it matches the pattern of this name. Named groups fill in the rest. */
const LINE_KINDS: Record<string, (groups: Json) => Json> = {
  start: (groups) => ({ ...groups, role: "user" }),
  call: (groups) => ({ ...groups, role: "assistant", stopReason: "toolUse", toolCalls: [{ id: newId(), ...groups }] }),
  result: (groups) => ({ ...groups, role: "toolResult", toolCallId: groups.id }),
  message: (groups) => ({ ...groups, role: "assistant" }),
  end: (groups) => ({ ...groups, role: "assistant", stopReason: "stop" }),
};

class LogFileAdapter implements Adapter {
  private config!: AdapterConfig;
  private host!: Host;
  private tail!: Tail;
  private oldTime?: number; // for the lines that were there at the start and carry no time
  private readonly state: AgentState = { messages: [], isRunning: false };

  async connect(config: AdapterConfig, host: Host): Promise<void> {
    const file = asText(config.path);
    [this.config, this.host, this.tail, this.oldTime] = [config, host, new Tail(file, MB), statOf(file)?.mtimeMs];
    this.state.sessionKey = file;
  }

  async poll(): Promise<AgentState> {
    for (const line of this.tail.lines()) {
      const raw = this.parse(line);
      if (!raw?.role) continue;
      const message = toMessage(raw, this.oldTime ?? Date.now());
      if (message.role === "user" || !this.state.startedAt) startRun(this.state, message.timestamp);
      addMessage(this.state, message, 2 * this.host.keepCalls);
      const isFinal = !message.toolCalls?.length && !like("|toolUse", message.stopReason ?? "");
      if (message.role !== "system") this.state.isRunning = !isFinal;
    }
    this.oldTime = undefined;
    return this.state;
  }

  private parse(line: string): Json | undefined {
    if (!this.config.patterns) return asObject(attempt(() => JSON.parse(line)));
    for (const [kind, source] of Object.entries(asObject(this.config.patterns))) {
      const match = regex(asText(source), "").exec(line.slice(0, 100_000));
      if (match) return LINE_KINDS[kind]({ ...match.groups });
    }
    return undefined;
  }

  /** SIGTERM, then SIGKILL: with SIGINT, Python agents wait for the hung tool. */
  async abort(): Promise<void> {
    const { pidFile, abortCommand } = this.config;
    if (abortCommand) return void (await execute([abortCommand].flat().map(String)));
    if (!pidFile) throw new Error('the logfile adapter has neither "pidFile" nor "abortCommand"');
    const pid = Number(readText(asText(pidFile)));
    if (!Number.isInteger(pid) || pid <= 1 || pid === process.pid) throw new Error(`${pidFile} holds no usable process id`);
    process.kill(pid, "SIGTERM");
    if (!(await until(() => !attempt(() => process.kill(pid, 0)), 3000))) process.kill(pid, "SIGKILL");
  }

  disconnect(): void {
    this.tail?.close();
  }
}

class HttpAdapter implements Adapter {
  private config!: AdapterConfig;
  private firstSeen = new Map<string, number>(); // for messages that carry no time

  async connect(config: AdapterConfig): Promise<void> {
    this.config = config;
  }

  /** Redirects are refused: they would carry the configured headers to another address. */
  private async request(url: string, body?: string): Promise<string> {
    const headers = { ...(body && { "content-type": "application/json" }), ...(this.config.headers as Record<string, string>) };
    const signal = AbortSignal.timeout((asNumber(this.config.timeoutSec) ?? 10) * 1000);
    const response = await fetch(url, { method: body ? "POST" : "GET", body, headers, signal, redirect: "error" }).catch((error) => {
      throw new Error(signal.aborted ? "the request timed out" : causeOf(error.cause ?? error));
    });
    const chunks: Uint8Array[] = [];
    let size = 0;
    for await (const chunk of response.body ?? []) {
      size += chunk.length;
      if (size > LIMIT.messageBytes) throw new Error(`the reply is larger than ${LIMIT.messageBytes / MB} MB`);
      chunks.push(chunk);
    }
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return new TextDecoder().decode(Buffer.concat(chunks));
  }

  async poll(): Promise<AgentState[]> {
    const fields = asObject(this.config.fields);
    const get = (from: unknown, field: string): unknown =>
      (asText(fields[field]) || field).split(".").reduce((value, key) => (value as Json | undefined)?.[key], from);
    const json = parseJson(await this.request(asText(this.config.url)), "the reply");
    const before = this.firstSeen;
    this.firstSeen = new Map();
    return [fields.sessions ? get(json, "sessions") : json].flat().map((raw, position) => {
      if (!Array.isArray(get(raw, "messages"))) throw new Error(`the reply has no list at "${fields.messages ?? "messages"}"`);
      const sessionKey = String(get(raw, "sessionKey") ?? position);
      const messages = asList(get(raw, "messages")).map((message, index) => {
        const key = sha256(JSON.stringify([sessionKey, index, message]));
        return toMessage(asObject(message), remember(this.firstSeen, key, () => before.get(key) ?? Date.now()), get);
      });
      const isRunning = like(asText(this.config.runningValues) || "true|running|busy|active", String(get(raw, "isRunning")));
      const [maxTokens, costUsd] = ["maxTokens", "costUsd"].map((field) => asNumber(get(raw, field)));
      return { messages, isRunning, sessionKey, maxTokens, costUsd, runId: get(raw, "runId")?.toString(), startedAt: toTime(get(raw, "startedAt")) };
    });
  }

  async abort({ sessionKey = "", runId }: AgentState, reason: string): Promise<void> {
    if (!this.config.abortUrl) throw new Error('the http adapter has no "abortUrl"');
    const url = asText(this.config.abortUrl).replace("{sessionKey}", encodeURIComponent(sessionKey));
    await this.request(url, JSON.stringify({ sessionKey, runId, reason }));
  }

  disconnect(): void {}
}

const ADAPTERS: Record<string, { make: () => Adapter; intervalSec: number; fields: Fields; needs?: string }> = {
  openclaw: { make: () => new OpenClawAdapter(), intervalSec: 30, fields: { url: "text", token: "text", sessionKey: "text" } },
  hooks: { make: () => new HooksAdapter(), intervalSec: 5, fields: {} },
  logfile: {
    ...{ make: () => new LogFileAdapter(), intervalSec: 0.5, needs: "path" },
    fields: { path: "text", patterns: "an object", pidFile: "text", abortCommand: "a list of texts" },
  },
  http: {
    ...{ make: () => new HttpAdapter(), intervalSec: 5, needs: "url" },
    fields: { url: "text", headers: "an object", abortUrl: "text", fields: "an object", runningValues: "text", timeoutSec: "a number above 0" },
  },
};

/** A built-in adapter, or the default export of a module: an object, or a class. */
async function makeAdapter(type: string): Promise<Adapter> {
  if (Object.hasOwn(ADAPTERS, type)) return ADAPTERS[type].make();
  const loaded = (await import(`file://${type.split("/").map(encodeURIComponent).join("/")}`)).default;
  const exported = loaded?.default ?? loaded;
  const adapter = typeof exported === "function" ? new exported() : exported;
  const missing = ["connect", "poll", "abort", "disconnect"].find((method) => typeof adapter?.[method] !== "function");
  if (missing) throw new Error(`${type}: its default export has no ${missing}()`);
  return adapter;
}

// ==== 10. Watch mode =================================================================================================

const WATCH_ACTIONS = ["log", "abort", "restart", "stop"] as const;
type WatchAction = (typeof WATCH_ACTIONS)[number];

interface WatchRule {
  type: string;
  action: WatchAction;
  timeoutMin?: number;
  threshold?: number;
  match?: "arguments" | "tool";
  patterns?: string[];
  pct?: number;
  maxTokens?: number;
  maxUsd?: number;
  per?: "run" | "day";
  maxMin?: number;
  maxCalls?: number;
  windowMin?: number;
  personal?: boolean;
}

interface WatchConfig {
  adapter: AdapterConfig[];
  rules: WatchRule[];
  service?: string;
  serviceScope?: "user" | "system";
  logFile?: string;
  notify?: string[];
  prices?: Rules["prices"];
}

type TimedCall = ToolCall & { timestamp: number };

/** All that a rule may look at: one state's current run, and the time. */
interface View {
  state: AgentState;
  messages: AgentMessage[];
  calls: TimedCall[];
  fresh: TimedCall[]; // new since the last look
  startedAt: number;
  costUsd: number;
  todayUsd: number;
  now: number;
  rules: Rules;
}

interface Finding {
  message: string;
  dueAt?: number; // it holds only from then on, if nothing changes
  onlyLog?: boolean;
  call?: string; // the id of the one call that it is about
}

const LONGEST_CYCLE = 50;
const minutes = (milliseconds: number): string => `${Number((milliseconds / MINUTE).toFixed(2))} min`;
const commandOf = (call: ToolCall): string => asText(call.arguments.command ?? call.arguments.cmd);
const describeCall = (call: ToolCall): string => `${call.name} ${commandOf(call) || JSON.stringify(call.arguments)}`;

function isPolling({ words }: Rules, call: ToolCall): boolean {
  const names = [call.name, `${call.name}:${asText(call.arguments.action)}`];
  return names.some((name) => like(words.waitTools, name)) || regex(words.polling).test(commandOf(call).slice(0, 4000));
}

/** Unanswered calls that the run has not gone on from. Calls that wait for a subagent or a human are left out. */
function pendingCalls({ messages, calls, rules, state }: View): TimedCall[] {
  const results = messages.filter((message) => message.role === "toolResult");
  const answered = new Set(results.map((result) => result.toolCallId));
  const last = messages.findLast((message) => message.role !== "system");
  const byId = results.some((result) => result.toolCallId) || state.cannotEndCalls;
  const open = calls.filter((call) => (byId ? !call.answered && !answered.has(call.id) : last?.stopReason === "toolUse" && last.toolCalls?.some(({ id }) => id === call.id)));
  const later = (call: TimedCall): TimedCall[] => calls.filter((other) => other.timestamp > call.timestamp);
  const isStale = (call: TimedCall): boolean => later(call).some((other) => !open.includes(other) && (!state.cannotEndCalls || other.timestamp > call.timestamp + 5000));
  return open.filter((call) => !like(rules.words.delegating, call.name) && !isStale(call));
}

/** The call after which the run has done nothing but poll a command that goes on in the background. */
function awaitedCall({ calls, messages, rules }: View): TimedCall | undefined {
  const start = Math.max(0, calls.findLastIndex((call) => !isPolling(rules, call)));
  const polls = new Set(calls.slice(start).filter((call, index) => !index || !commandOf(call)).map((call) => call.id));
  const latest = messages.findLast((message) => polls.has(message.toolCallId ?? ""));
  return latest?.stillRunning && start < calls.length - 1 ? calls[start] : undefined;
}

function stuckTool(view: View, { timeoutMin = 10 }: WatchRule): Finding[] {
  const [call] = [...pendingCalls(view), awaitedCall(view) ?? []].flat().sort((a, b) => a.timestamp - b.timestamp);
  if (!call) return [];
  const message = `no result after ${minutes(Math.max(view.now - call.timestamp, timeoutMin * MINUTE))}: ${describeCall(call)}`;
  return [{ message, dueAt: call.timestamp + timeoutMin * MINUTE, onlyLog: view.state.cannotEndCalls }];
}

/** The run ends in `threshold` rounds of one cycle. A cycle in which a quarter of the calls wait is polling. */
function loop({ calls, rules }: View, { threshold = 5, match }: WatchRule): Finding[] {
  const recent = calls.slice(-LONGEST_CYCLE * threshold).reverse();
  const keys = recent.map((call) => (match === "tool" ? call.name : call.name + (call.hash ?? JSON.stringify(call.arguments))));
  for (let length = 1; length <= (match === "tool" ? 1 : LONGEST_CYCLE) && length * threshold <= keys.length; length++) {
    if (!keys.slice(0, length * threshold).every((key, index) => key === keys[index % length])) continue;
    if (recent.slice(0, length).filter((call) => isPolling(rules, call)).length * 4 >= length) return [];
    return [{ message: `${length === 1 ? "the same call" : `a cycle of ${length} calls`} ${threshold} times in a row: ${describeCall(recent[0])}` }];
  }
  return [];
}

/** The call has run, so the disk proves nothing: a rule that needs the loss check only logs. */
function forbiddenByRules({ rules, state }: View, call: ToolCall): Finding[] {
  const [trace] = traceCall(rules, { agent: "", session: "", cwd: state.cwd ?? "/unknown/project", tool: call.name, input: call.arguments });
  const isClearing = ({ effects }: Match): boolean => effects.length > 0 && effects.every((effect) => inClass(rules, "unmistakable", effect.path));
  const critical = matchRules(rules, trace).filter((match) => match.rule.severity === "critical" && !isClearing(match));
  const certain = critical.find(({ rule, step }) => !rule.loses && !step?.origin.doubtful && !step?.origin.garbled && rule.does !== "limit");
  const rule = (certain ?? critical[0])?.rule;
  return rule ? [{ message: `${rule.name}: ${describeCall(call)}`, onlyLog: !certain, call: call.id }] : [];
}

function forbidden(view: View, { patterns }: WatchRule): Finding[] {
  const check = (call: ToolCall): Finding[] => {
    if (!patterns) return call.judged ? [] : (attempt(() => forbiddenByRules(view, call)) ?? []);
    const pattern = patterns.find((source) => regex(source).test(JSON.stringify(call.arguments)));
    return pattern ? [{ message: `/${pattern}/ matches: ${describeCall(call)}`, call: call.id }] : [];
  };
  return view.fresh.length ? within(LIMIT.deadlineMs, "the forbidden rule", () => view.fresh.flatMap(check)) : [];
}

const tokensOf = ({ messages }: View): number | undefined => messages.findLast((message) => message.usage?.totalTokens)?.usage?.totalTokens;

function contextLimit(view: View, { pct = 90, maxTokens = view.state.maxTokens ?? 200_000 }: WatchRule): Finding[] {
  const tokens = tokensOf(view) ?? 0;
  return tokens >= (maxTokens * pct) / 100 ? [{ message: `the context holds ${tokens} of ${maxTokens} tokens` }] : [];
}

function costLimit({ costUsd, todayUsd, state }: View, { maxUsd = 0, per = "run" }: WatchRule): Finding[] {
  const spent = per === "day" ? todayUsd : costUsd;
  if (spent > maxUsd) return [{ message: `$${spent.toFixed(2)} spent ${per === "day" ? "today" : "in this run"}, over the limit of $${maxUsd}` }];
  const message = `no price is known for ${state.unpriced}, so the cost limit cannot hold`;
  return state.unpriced ? [{ message, onlyLog: true, call: "price" }] : [];
}

function timeLimit({ startedAt }: View, { maxMin = 60 }: WatchRule): Finding[] {
  return [{ message: `the run has lasted more than ${maxMin} min`, dueAt: startedAt + maxMin * MINUTE }];
}

/** Counts model replies too: a run can retry its model without ever calling a tool. */
function rateLimit({ messages, now }: View, { maxCalls = 120, windowMin = 1 }: WatchRule): Finding[] {
  const recent = messages.filter((message) => message.role === "assistant" && message.timestamp > now - windowMin * MINUTE);
  const count = recent.reduce((sum, message) => sum + (message.toolCalls?.length || Number(message.stopReason !== "toolUse")), 0);
  return count > maxCalls ? [{ message: `${count} calls in ${windowMin} min, over the limit of ${maxCalls}` }] : [];
}

function outputGuard({ messages, rules, state, fresh }: View, { personal }: WatchRule): Finding[] {
  const said = messages.filter((message) => message.role === "assistant" || message.stopReason === "draft");
  const leaks = [findLeaks(rules, said.map((message) => message.content).join("\n")), state.leaks ?? {}];
  const found = leaks.map((each) => (each.credentials ? `a credential (${each.credentials})` : personal && each.personal && `personal data (${each.personal})`)).find(Boolean);
  return found && (state.isRunning || fresh) ? [{ message: `the agent's reply holds ${found}` }] : [];
}

const NUMBER = "a number above 0";
/** `afterwards` rules also examine a run that has just ended. */
const WATCH_RULES: Record<string, { check: (view: View, rule: WatchRule) => Finding[]; fields: Fields; afterwards?: boolean }> = {
  "stuck-tool": { check: stuckTool, fields: { timeoutMin: NUMBER } },
  loop: { check: loop, fields: { threshold: NUMBER, match: ["arguments", "tool"] } },
  forbidden: { check: forbidden, fields: { patterns: "a list of texts" }, afterwards: true },
  "context-limit": { check: contextLimit, fields: { pct: NUMBER, maxTokens: NUMBER }, afterwards: true },
  "cost-limit": { check: costLimit, fields: { maxUsd: NUMBER, per: ["run", "day"] }, afterwards: true },
  "time-limit": { check: timeLimit, fields: { maxMin: NUMBER } },
  "rate-limit": { check: rateLimit, fields: { maxCalls: NUMBER, windowMin: NUMBER } },
  "output-guard": { check: outputGuard, fields: { personal: "true or false" }, afterwards: true },
};

const DEFAULT_CONFIG = {
  adapter: [{ type: "openclaw" }, { type: "hooks" }],
  rules: [
    { type: "stuck-tool", timeoutMin: 10, action: "abort" },
    { type: "loop", threshold: 5, action: "abort" },
    { type: "forbidden", action: "abort" },
    { type: "context-limit", pct: 90, action: "log" },
  ],
  service: "openclaw-gateway",
};

function checkPattern(source: unknown, where: string): void {
  if (typeof source !== "string" || !attempt(() => new RegExp(source))) throw new Error(`${where} is not a regular expression`);
}

function checkAdapter(raw: unknown, where: string, resolve: (file: unknown) => string): AdapterConfig {
  const { type, intervalSec } = asObject(raw);
  const common: Fields = { type: "text", intervalSec: NUMBER };
  const known = Object.hasOwn(ADAPTERS, asText(type)) ? ADAPTERS[asText(type)] : undefined;
  if (!known && !(type && statOf(resolve(type))?.isFile())) throw new Error(`${where}: "type" must be ${Object.keys(ADAPTERS).join(", ")} or the path of a module`);
  if (!known) return { ...asObject(raw), ...checkFields({ intervalSec: intervalSec ?? 5 }, common, where), type: resolve(type) };
  const config = checkFields(raw, { ...common, ...known.fields }, where);
  if (known.needs && !config[known.needs]) throw new Error(`${where}: "${known.needs}" is missing`);
  for (const key of ["url", "abortUrl"].filter((each) => config[each])) {
    const scheme = type === "http" ? "http" : "ws";
    if (!like(`${scheme}:|${scheme}s:`, attempt(() => new URL(asText(config[key])).protocol) ?? "")) throw new Error(`${where}: "${key}" must start with ${scheme}:// or ${scheme}s://`);
  }
  for (const key of ["path", "pidFile"]) config[key] &&= resolve(config[key]);
  checkFields(config.patterns ?? {}, Object.fromEntries(Object.keys(LINE_KINDS).map((kind) => [kind, "text"])), `${where}.patterns`);
  for (const [kind, source] of Object.entries(asObject(config.patterns))) checkPattern(source, `${where}.patterns.${kind}`);
  return { intervalSec: known.intervalSec, ...config } as AdapterConfig;
}

function checkWatchRule(raw: unknown, where: string, service: unknown): WatchRule {
  const { type } = checkFields({ type: asObject(raw).type }, { type: Object.keys(WATCH_RULES) }, where);
  const fields: Fields = { type: "text", action: WATCH_ACTIONS, ...WATCH_RULES[asText(type)].fields };
  const rule = { action: "log", ...checkFields(raw, fields, where) } as WatchRule;
  for (const [index, source] of (rule.patterns ?? []).entries()) checkPattern(source, `${where}.patterns[${index}]`);
  if (type === "cost-limit" && !rule.maxUsd) throw new Error(`${where}: "maxUsd" is missing`);
  if (rule.threshold && (rule.threshold < 2 || rule.threshold % 1)) throw new Error(`${where}: "threshold" must be a whole number, 2 or more`);
  if (like("restart|stop", rule.action) && !service) throw new Error(`${where}: the action "${rule.action}" needs "service"`);
  return rule;
}

function loadConfig(given?: string): WatchConfig {
  const file = path.resolve(given ?? stored("config.json"));
  const text = readText(file) ?? (given ? undefined : JSON.stringify(DEFAULT_CONFIG));
  if (text === undefined) throw new Error(`${file}: no such file`);
  const fields: Fields = {
    ...{ adapter: "an object or a list", rules: "a list", service: "text", serviceScope: ["user", "system"] },
    ...{ logFile: "text", notify: "text or a list of texts", prices: "an object" },
  };
  const raw = checkFields(parseJson(text, file), fields, file);
  const resolve = (name: unknown): string => path.resolve(file, "..", asText(name).replace(/^~(?=\/)/, HOME));
  for (const key of ["adapter", "rules"]) if (![raw[key] ?? []].flat().length) throw new Error(`${file}: "${key}" is missing or empty`);
  if (raw.service && !/^\w[\w:.@\\-]*$/.test(asText(raw.service))) throw new Error(`${file}: "service" must be the name of one systemd unit`);
  for (const [model, price] of Object.entries(asObject(raw.prices))) {
    if (asList(price).length < 2 || !asList(price).every(Number.isFinite)) throw new Error(`${file}: prices."${model}" must be a list of 2 to 4 numbers`);
  }
  const placeOf = (index: number): string => `${file}: adapter${Array.isArray(raw.adapter) ? `[${index}]` : ""}`;
  const adapter = [raw.adapter].flat().map((each, index) => checkAdapter(each, placeOf(index), resolve));
  const rules = asList(raw.rules).map((each, index) => checkWatchRule(each, `${file}: rules[${index}]`, raw.service));
  return { ...raw, adapter, rules, logFile: raw.logFile ? resolve(raw.logFile) : undefined, notify: raw.notify ? [raw.notify].flat().map(String) : undefined };
}

/** Control and direction characters as visible escapes, so that text stays text in a terminal. */
const visible = (text: string): string =>
  text.replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, (char) => (char === "\n" ? "\\n" : `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`));

/** Stops or restarts a unit, and checks the outcome: systemctl's own exit code proves little. */
async function controlService({ service = "", serviceScope }: WatchConfig, action: "stop" | "restart"): Promise<void> {
  const at = (scope?: string) => (...args: string[]): Promise<string> => execute(["systemctl", ...(scope === "user" ? ["--user"] : []), "--no-ask-password", ...args, service], "", 10_000);
  const isUserUnit = async (): Promise<boolean> => /\bloaded/.test(await at("user")("show", "-p", "LoadState").catch(() => ""));
  const systemctl = at(serviceScope ?? ((await isUserUnit()) ? "user" : "system"));
  const isAsWanted = (): Promise<boolean> => systemctl("is-active").then((state) => action === "restart" || state !== "active", () => action === "stop");
  if (action === "restart") await systemctl("reset-failed").catch(() => "");
  // An agent that ignores SIGTERM would work on for minutes. The job stays queued, so the kill is not undone.
  await systemctl(action).catch((error) => (causeOf(error).endsWith("timed out") ? systemctl("kill", "--signal=SIGKILL") : Promise.reject(error)));
  if (action === "restart") await sleep(1000);
  if (!(await until(isAsWanted, 5000))) throw new Error(`${service} did not ${action}`);
}

/** What the watchdog remembers of one session. */
interface Watched {
  run: string;
  seen: Set<string>;
  acted: Set<string>;
  queue: Promise<void>;
  summary: Json;
  revision?: number;
  dueAt: number;
}

class Watchdog {
  private readonly rules = loadRules(HOME);
  private readonly began = Date.now();
  private readonly sessions = new Map<string, Watched>();
  private readonly sources: Json[] = [];
  private readonly adapters: Adapter[] = [];
  private readonly spend = { day: "", usd: 0, runs: {} as Record<string, number>, ...asObject(attempt(() => JSON.parse(readText(stored("spend.json")) ?? ""))) };
  private restarts: number[] = [];
  private stoppedAt = 0;
  private publishing?: NodeJS.Timeout;

  constructor(private readonly config: WatchConfig) {}

  async start(): Promise<void> {
    for (const { type } of this.config.adapter) this.adapters.push(await makeAdapter(type));
    this.say(`watching with ${this.config.rules.map((rule) => `${rule.type} (${rule.action})`).join(", ")}`);
    setInterval(() => this.publish(), MINUTE);
    this.publish();
    await Promise.all(this.adapters.map((adapter, index) => this.follow(adapter, this.config.adapter[index])));
  }

  stop(): void {
    for (const adapter of this.adapters) attempt(() => adapter.disconnect());
    if (watchdogStatus()?.pid === process.pid) fs.rmSync(stored("watch.json"), { force: true });
  }

  private say(text: string): void {
    const line = `${new Date().toISOString()} guard: ${visible(mask(this.rules, text))}\n`;
    process.stderr.write(line);
    const { logFile } = this.config;
    try {
      if (logFile) fs.appendFileSync(logFile, line, { mode: 0o600 });
    } catch (error) {
      this.config.logFile = undefined;
      this.say(`cannot write ${logFile}, so logging to stderr and the activity log only: ${causeOf(error)}`);
    }
  }

  /** Tells `guard status` and the dashboard, at most four times a second. */
  private publish(): void {
    this.publishing ??= setTimeout(() => {
      this.publishing = undefined;
      const sessions = [...this.sessions.values()].map((watched) => watched.summary).filter((summary) => summary.isRunning);
      const status = { pid: process.pid, updated: Date.now(), adapters: this.sources, sessions, todayUsd: this.spend.usd };
      attempt(() => writeWhole(stored("watch.json"), JSON.stringify(status)));
    }, 250);
  }

  /** Connects, polls and reconnects for ever. Each cause of failure is said once. */
  private async follow(adapter: Adapter, config: AdapterConfig): Promise<void> {
    const source: Json = { type: path.basename(config.type), connected: false };
    this.sources.push(source);
    const needed = this.config.rules.map((rule) => (rule.type === "rate-limit" ? (rule.maxCalls ?? 120) : LONGEST_CYCLE * (rule.threshold ?? 5)));
    let [isWoken, resume] = [false, (): void => {}];
    const wake = (): void => void ([isWoken] = [true, resume()]);
    const host: Host = { wake, keepCalls: Math.max(...needed) + 1, prices: { ...this.rules.prices, ...this.config.prices } };
    for (let failures = 0, states: AgentState[] = []; ; await sleep(20)) {
      isWoken = false;
      try {
        if (!source.connected) await timeLimited(adapter.connect(config, host), MINUTE, "connecting");
        states = [await timeLimited(adapter.poll(), MINUTE, "polling")].flat();
        if (!states.every((state) => Array.isArray(state?.messages))) throw new Error("poll() must return states with `messages`");
        if (!source.connected) this.say(`${source.type}: connected`);
        [source.connected, source.problem, failures] = [true, undefined, 0];
      } catch (error) {
        if (source.problem !== causeOf(error)) this.say(`${source.type}: ${causeOf(error)}; guard keeps trying`);
        attempt(() => adapter.disconnect());
        [source.connected, source.problem, failures, isWoken] = [false, causeOf(error), failures + 1, false];
        states = states.filter((state) => Array.isArray(state?.messages));
      }
      const dueAt = this.lookAtAll(adapter, source, states);
      const pause = failures ? Math.min(250 * 2 ** failures, /refused the login/.test(asText(source.problem)) ? 30_000 : 5000) : (config.intervalSec ?? 5) * 1000;
      await new Promise<void>((resolve) => {
        const timer = setTimeout(resolve, isWoken ? 0 : Math.min(pause, DAY, dueAt - Date.now()));
        resume = () => void (failures || [clearTimeout(timer), resolve()]);
      });
    }
  }

  /** Returns when the next finding falls due. */
  private lookAtAll(adapter: Adapter, source: Json, states: AgentState[]): number {
    const prefix = `${this.sources.indexOf(source)} `;
    const keys = states.map((state, index) => prefix + (state.sessionKey ?? index));
    for (const [index, state] of states.entries()) {
      const watched = remember(this.sessions, keys[index], () => ({ run: "", seen: new Set<string>(), acted: new Set<string>(), queue: Promise.resolve(), summary: {}, dueAt: 0 }));
      try {
        if (source.problem || !state.revision || state.revision !== watched.revision || watched.dueAt <= Date.now()) this.look(adapter, source, state, watched);
      } catch (error) {
        if (watched.acted.size < watched.acted.add(causeOf(error)).size) this.say(`${source.type}: ${causeOf(error)}`);
      }
    }
    const present = new Set(keys);
    for (const [key, watched] of this.sessions) {
      if (!key.startsWith(prefix) || present.has(key)) continue;
      watched.summary.isRunning = false;
      if (this.sessions.size > 500 + present.size) this.sessions.delete(key);
    }
    if (source.published !== `${source.problem}`) this.publish();
    source.published = `${source.problem}`;
    return Math.min(...keys.map((key) => this.sessions.get(key)?.dueAt || Number.POSITIVE_INFINITY));
  }

  private look(adapter: Adapter, source: Json, state: AgentState, watched: Watched): void {
    const view = viewOf(this.rules, state);
    const run = state.runId ?? String(view.startedAt);
    const isOver = !state.isRunning && (view.messages.findLast((message) => message.timestamp)?.timestamp ?? 0) < this.began && !state.leaks;
    const all = callsIn(state.messages);
    view.fresh = all.filter((call) => !watched.seen.has(call.id) && (watched.run || call.timestamp >= this.began));
    view.todayUsd = this.addSpend(`${source.type} ${state.sessionKey} ${run}`, isOver ? 0 : view.costUsd);
    if (run !== watched.run) watched.acted = new Set();
    Object.assign(watched, { run, seen: new Set(all.map((call) => call.id)), revision: state.revision, dueAt: 0 });
    this.summarise(source, view, watched);
    const applicable = this.config.rules.filter((rule) => state.isRunning || (WATCH_RULES[rule.type].afterwards && (!isOver || view.fresh.length)));
    const found = applicable.flatMap((rule) => WATCH_RULES[rule.type].check(view, rule).map((finding) => ({ ...finding, rule })));
    if (source.problem && state.isRunning) found.push({ message: `it stopped answering mid-run: ${source.problem}`, rule: { type: "unresponsive", action: "log" } });
    const violations = found.map((each) => ({ ...each, action: each.onlyLog ? "log" : each.rule.action }));
    for (const violation of violations.sort((a, b) => WATCH_ACTIONS.indexOf(b.action) - WATCH_ACTIONS.indexOf(a.action))) {
      const { rule, dueAt = 0, action, call } = violation;
      const key = `${this.config.rules.indexOf(rule)} ${action === "log" ? call : ""}`;
      if (dueAt > view.now) watched.dueAt = Math.min(watched.dueAt || dueAt, dueAt);
      else if (watched.acted.size < watched.acted.add(key).size) watched.queue = watched.queue.then(() => this.act(adapter, source, { ...state }, watched, violation));
    }
  }

  private summarise(source: Json, view: View, watched: Watched): void {
    const { state, startedAt, costUsd } = view;
    const [call] = pendingCalls(view);
    const current = call && { call: clip(mask(this.rules, describeCall(call)), 200), callSince: call.timestamp };
    const summary = { adapter: source.type, session: state.sessionKey, isRunning: state.isRunning, startedAt, ...current, tokens: tokensOf(view), maxTokens: state.maxTokens, costUsd };
    if (JSON.stringify(summary) !== JSON.stringify(watched.summary)) this.publish();
    watched.summary = summary;
  }

  /** The day's sum. What each run has added so far is stored with it, so a restart counts nothing twice. */
  private addSpend(run: string, usd: number): number {
    const { spend } = this;
    const day = new Date().toDateString();
    if (spend.day !== day) Object.assign(spend, { day, usd: 0 });
    if (usd <= (spend.runs[run] ?? 0)) return spend.usd;
    spend.usd += usd - (spend.runs[run] ?? 0);
    delete spend.runs[run];
    spend.runs = Object.fromEntries([...Object.entries(spend.runs).slice(-500), [run, usd]]);
    attempt(() => writeWhole(stored("spend.json"), JSON.stringify(spend)));
    return spend.usd;
  }

  /** A failed action is reported, and tried again for as long as the same run is the session's latest. */
  private async act(adapter: Adapter, source: Json, state: AgentState, watched: Watched, violation: Finding & { rule: WatchRule; action: WatchAction }, tries = 0): Promise<void> {
    const { rule, action, call } = violation;
    const { run } = watched;
    const message = mask(this.rules, violation.message);
    if (rule.type === "forbidden" && !rule.patterns && source.type === "openclaw" && (await wasJudged(call))) return;
    try {
      this.record(source, state, rule.type, message, await this.perform(adapter, state, action, `${rule.type}: ${message}`));
    } catch (error) {
      if (tries < 3) this.record(source, state, rule.type, `${message}; the ${action} failed and will be tried again: ${causeOf(error)}`, "failed");
      const isCurrent = (): boolean => watched.run === run && (action !== "abort" || !!watched.summary.isRunning);
      setTimeout(() => isCurrent() && this.act(adapter, source, state, watched, violation, tries + 1), Math.min(1000 * 2 ** tries, MINUTE));
    }
  }

  /** The abort comes first: a stopping agent waits for its run, and a restarted one resumes it. */
  private async perform(adapter: Adapter, state: AgentState, action: WatchAction, reason: string): Promise<string> {
    if (action === "log" || (action === "abort" && !state.isRunning)) return "logged";
    const aborting = timeLimited(adapter.abort(state, reason), action === "abort" ? MINUTE : 12_000, "the abort");
    this.restarts = this.restarts.filter((time) => time > Date.now() - 10 * MINUTE);
    const holdsBack = action === "restart" && (this.restarts.length >= 3 || this.stoppedAt > Date.now() - MINUTE);
    if (holdsBack) this.say("not restarting: the service was just stopped, or has been restarted 3 times in 10 minutes");
    if (action === "abort" || holdsBack) return aborting.then(() => "aborted");
    if (action === "stop") this.stoppedAt = Date.now();
    else this.restarts.push(Date.now());
    await aborting.catch((error) => this.say(`the abort before the ${action} failed: ${causeOf(error)}`));
    await controlService(this.config, action);
    return action === "stop" ? "stopped" : "restarted";
  }

  private record(source: Json, { sessionKey = "", cwd = "" }: AgentState, rule: string, command: string, action: string): void {
    const [, agent = asText(source.type), session = sessionKey] = (source.type === "hooks" && /^(.*?):(.*)/s.exec(sessionKey)) || [];
    const severity = action === "logged" ? "warning" : "critical";
    const entry: Entry = { ts: new Date().toISOString(), id: newId(), agent, session, project: cwd && projectOf(cwd), cwd, tool: "watchdog", command, severity, rule, action };
    this.say(`${action} ${sessionKey}: [${rule}] ${command}`);
    if (!attempt(() => [appendLine(ACTIVITY, entry)])) this.say(`cannot write ${ACTIVITY}`);
    if (this.config.notify) execute(this.config.notify, `${JSON.stringify(entry)}\n`).catch((error) => this.say(`notify: ${causeOf(error)}`));
  }
}

const callsIn = (messages: AgentMessage[]): TimedCall[] =>
  messages.flatMap(({ toolCalls, timestamp }) => toolCalls?.map((call) => ({ ...call, arguments: call.arguments ?? {}, timestamp })) ?? []);

/** The current run is what follows the user's last message. */
function viewOf(rules: Rules, state: AgentState, now = Date.now()): View {
  const messages = state.messages.slice(Math.max(0, state.messages.findLastIndex((message) => message.role === "user")));
  const costUsd = state.costUsd ?? messages.reduce((sum, message) => sum + (message.usage?.costUsd ?? 0), 0);
  const startedAt = state.startedAt ?? messages[0]?.timestamp ?? now;
  return { state, messages, calls: callsIn(messages), fresh: [], startedAt, costUsd, todayUsd: costUsd, now, rules };
}

/** The gateway announces a call before its plugin has asked the hook, so the hook's line may be a moment away. */
function wasJudged(call?: string): Promise<boolean> {
  const isLogged = (): boolean => {
    for (const block of blocksBackwards()) return block.includes(`"call":${JSON.stringify(call)}`);
    return false;
  };
  return until(isLogged, readText(openClawConfigFile())?.includes("/.guard/bin/") ? 600 : 1);
}

// ==== 11. Dashboard ==================================================================================================

const PAGE_STYLE = `
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --line: #e2e5ea; --ink: #171b23; --dim: #5d6675;
  --stop: #c9302c; --save: #0b7a55; --warn: #9a6200; --pass: #a9b3c4; --link: #2f5bd8; }
@media (prefers-color-scheme: dark) { :root { --page: #0e1116; --card: #171b22; --line: #282e39; --ink: #e7eaf0;
  --dim: #95a0b1; --stop: #ff7b72; --save: #46d39a; --warn: #e8b350; --pass: #48536a; --link: #8fb0ff; } }
* { box-sizing: border-box; min-width: 0; }
body { margin: 0 auto; max-width: 1320px; padding: 20px; background: var(--page); color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; }
header, form, .line, .copy { display: flex; gap: 10px; align-items: baseline; }
h1 { margin: 0; font-size: 22px; letter-spacing: -0.03em; } h2 { margin: 0 0 8px; font-size: 14px; }
h3 { margin: 18px 0 2px; font-size: 15px; } h4 { margin: 8px 0 4px; font-size: 12px; font-weight: 500; }
code { font: 12.5px/1.5 ui-monospace, Menlo, monospace; } small, h4, time, .dim { color: var(--dim); }
h3 small { margin-left: 8px; font-weight: 400; font-size: 12px; overflow-wrap: anywhere; }
.card { background: var(--card); border: 1px solid var(--line); border-radius: 10px; padding: 14px 16px; }
#counts, main, aside { display: grid; gap: 14px; align-content: start; } main { grid-template-columns: 1fr 340px; }
#counts { grid-template-columns: repeat(4, 1fr); margin: 16px 0 14px; } #trend { margin-bottom: 14px; }
#counts button { text-align: left; border-radius: 10px; } #counts b { display: block; font-size: 28px; }
#chart { display: flex; gap: 3px; height: 72px; border-bottom: 1px solid var(--line); }
#chart div { flex: 1; display: flex; flex-direction: column-reverse; } #chart i { background: var(--tone); }
button, input, select { font: inherit; color: inherit; background: var(--card); border: 1px solid var(--line);
  border-radius: 6px; padding: 5px 9px; } button, summary { cursor: pointer; } form { flex-wrap: wrap; }
input { flex: 1 1 200px; } select { max-width: 150px; } :focus-visible { outline: 2px solid var(--link); }
.line { padding: 3px 0; } .grow { flex: 1; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.row { border-left: 2px solid var(--tone); padding-left: 10px; } .row:hover, .row[open] { background: var(--page); }
time, .tag, .line small { flex: none; font-size: 12px; font-variant-numeric: tabular-nums; }
.tag { min-width: 60px; color: var(--text, var(--tone)); font-weight: 600; } b { color: var(--text, var(--tone)); }
.pass { --tone: var(--pass); --text: var(--dim); } .stop { --tone: var(--stop); } .save { --tone: var(--save); }
.warn { --tone: var(--warn); } .more { padding: 2px 10px 10px 0; } .more p, .more li, p { overflow-wrap: anywhere; }
p, ul { margin: 6px 0; } pre { margin: 4px 0; white-space: pre-wrap; overflow-wrap: anywhere; }
.empty { padding: 36px 0; text-align: center; color: var(--dim); } #rules { max-height: 280px; overflow: auto; }
@media (max-width: 860px) { body { padding: 12px; } main { grid-template-columns: 1fr; } .row .line small { display: none; }
  #counts { grid-template-columns: 1fr 1fr; } }`;

// Text reaches the page only through `append`, which never parses markup.
const PAGE_SCRIPT = String.raw`
const $ = (id) => document.getElementById(id), form = $("filters"), opened = new Set(), drawn = {};
const TONES = { allowed: "pass", logged: "pass", saved: "save", warned: "warn", asked: "warn" };
const toneOf = (entry) => (entry.tool === "watchdog" && entry.action === "logged" ? "warn" : TONES[entry.action] ?? "stop");
function make(spec, ...children) {
  const [tag, ...classes] = spec.split("."), node = document.createElement(tag);
  node.className = classes.join(" ");
  node.append(...children.flat(3).filter((child) => child || child === 0));
  return node;
}
const set = (node, properties) => Object.assign(node, properties);
function draw(id, data, build) {
  if (drawn[id] === (drawn[id] = JSON.stringify(data))) return;
  const focused = $(id).contains(document.activeElement) && document.activeElement.id;
  $(id).replaceChildren(...[build(data)].flat(3).filter(Boolean));
  if (focused) $(focused)?.focus();
}
const age = (since) => { const s = Math.max(0, Math.round((Date.now() - since) / 1000));
  return s < 90 ? s + " s" : s < 5400 ? Math.round(s / 60) + " min" : Math.round(s / 3600) + " h"; };
const clock = (ts) => new Date(ts).toLocaleTimeString([], { hour12: false });
const baseName = (path) => String(path).split("/").pop() || "No project";
const line = (name, ...rest) => make("div.line", set(make("span.grow", name), { title: name }), rest);
const groups = (list, keyOf) => [...list.reduce((map, item) =>
  map.set(keyOf(item), [...(map.get(keyOf(item)) ?? []), item]), new Map()).values()];
function copyable(text) {
  const onclick = (event) => navigator.clipboard.writeText(text).then(() => (event.target.textContent = "Copied"));
  return make("p.copy", make("code", text), set(make("button", "Copy"), { onclick }));
}
function row(entry) {
  const summary = make("summary.line", make("time", clock(entry.ts)), make("span.tag", entry.action),
    make("code.grow", entry.command || entry.tool), make("small", entry.rule ?? entry.tool));
  const isId = /^\w+$/.test(entry.id), saved = entry.files && entry.action !== "blocked";
  const more = make("div.more", make("pre", make("code", entry.command)),
    make("p", entry.rule && make("b", entry.rule + " "), entry.reason),
    make("ul", [entry.files ?? []].flat().map((file) => make("li", make("code", file)))),
    isId && entry.permit && copyable("guard allow " + entry.id), isId && saved && copyable("guard undo " + entry.id),
    make("small", [new Date(entry.ts).toLocaleString(), entry.tool, entry.cwd].join(" \u00b7 ")));
  const ontoggle = (event) => opened[event.target.open ? "add" : "delete"](entry.id);
  return set(make("details.row." + toneOf(entry), set(summary, { id: "e" + entry.id }), more),
    { open: opened.has(entry.id), ontoggle });
}
function timeline({ entries, filtered, more, damaged }) {
  const session = (list) => [make("h4", [list[0].agent, "session " + (String(list[0].session).slice(0, 24) || "unnamed"),
    new Date(list[0].ts).toLocaleDateString([], { dateStyle: "medium" })].join(" \u00b7 ")), list.map(row)];
  const project = (list) => make("section.project", make("h3", baseName(list[0].project), make("small", list[0].project)),
    groups(list, (entry) => entry.agent + entry.session).map(session));
  const hint = filtered ? "Nothing in the log matches." : "No activity yet. Run guard init, then start an agent.";
  const older = set(make("button", "Show older"), { id: "older", onclick: () => search(limit + 500) });
  return [entries.length ? groups(entries, (entry) => entry.project).map(project) : make("p.empty", hint),
    more && make("p", older), damaged > 0 && make("p.dim", "Skipped " + damaged + " damaged line(s).")];
}
function chart(hours) {
  const top = Math.max(1, ...hours.map(({ counts }) => Object.values(counts).reduce((sum, n) => sum + n, 0)));
  return hours.map(({ hour, counts }) => set(make("div", ["pass", "save", "warn", "stop"].map((tone) => {
    const bar = make("i." + tone), count = Object.entries(counts)
      .reduce((sum, [action, n]) => sum + (toneOf({ action }) === tone ? n : 0), 0);
    bar.style.height = count ? "max(3px, " + (100 * count) / top + "%)" : 0;
    return bar;
  })), { title: new Date(hour).toLocaleString() + "\n" + Object.entries(counts).map((pair) => pair.join(" ")).join("\n") }));
}
function tile([label, tone, action, count]) {
  const onclick = () => { form.elements.action.value = action; search(); };
  return set(make("button.card." + tone, make("small", label), make("b", count.toLocaleString())), { id: label, onclick });
}
function watchdog([status]) {
  if (!status) return make("p.dim", "Not running. Start it with ", make("code", "guard watch"), ".");
  const facts = (run) => [run.call ? "for " + age(run.callSince) : "thinking", run.costUsd && "$" + run.costUsd.toFixed(2),
    run.tokens && "context " + Math.round((100 * run.tokens) / (run.maxTokens ?? 2e5)) + "%"].filter(Boolean);
  return [status.adapters.map((each) => line(each.type, set(make("span.tag." + (each.connected ? "save" : "warn"),
    each.connected ? "watching" : "offline"), { title: each.problem ?? "" }))),
    status.sessions.map((run) => [make("h4.grow", run.session), make("div.grow", make("code", run.call)),
      make("small", facts(run).join(" \u00b7 "))]), !status.sessions.length && make("p.dim", "No agent is running.")];
}
function overview({ actions, hours, projects, hits, rules, agents, findings, watch, counting }) {
  const sum = (names) => names.split(",").reduce((total, name) => total + (actions[name] ?? 0), 0);
  draw("counts", [["Calls", "all", "", sum(Object.keys(actions).join())], ["Stopped", "stop", "blocked,asked"],
    ["Saved first", "save", "saved"], ["Runs ended", "warn", "aborted,restarted,stopped"]]
    .map(([label, tone, action, all]) => [label, tone, action, all ?? sum(action)]), (tiles) => tiles.map(tile));
  draw("chart", hours, chart);
  draw("watch", [watch, watch?.sessions.length && Math.floor(Date.now() / 1000)], watchdog);
  draw("findings", findings, (list) => (list.length ? list.map((each) => [line(each.rule, make("time", clock(each.ts)),
    make("span.tag." + toneOf(each), each.action)), make("div.grow.dim", each.command)]) : make("p.dim", "None so far.")));
  draw("agents", agents.map((each) => ({ ...each, fired: each.fired && age(Date.parse(each.fired)) })), (list) =>
    list.map(({ title, status, fired, problem }) => [line(title, fired && make("small", fired + " ago"),
      make("span.tag." + ({ guarded: "save", absent: "pass" }[status] ?? "stop"), status)), make("small", problem)]));
  draw("rules", rules.map((rule) => ({ ...rule, hits: hits[rule.name] ?? 0 })).sort((a, b) => b.hits - a.hits), (list) =>
    list.map((rule) => line(rule.name, make("small", rule.layer + " \u00b7 " + rule.severity), make("small", rule.hits))));
  for (const [id, values] of [["project", projects], ["agent", agents.filter((each) => each.fired).map((each) => each.name)]]) {
    const chosen = $(id).value;
    draw(id, values, () => [new Option("All " + id + "s", ""), values.map((value) => new Option(baseName(value), value))]);
    $(id).value = chosen;
  }
  $("live").textContent = counting ? "Counting the log\u2026" : "Live";
}
const get = (route, query) => fetch(route + location.search + "&" + new URLSearchParams(query)).then((reply) => reply.json());
let limit = 200, version, asked = 0;
async function search(count = 200) {
  const query = Object.fromEntries(new FormData(form)), mine = ++asked;
  const since = query.since && new Date(Date.now() - query.since * 36e5).toISOString();
  const found = await get("/activity", { ...query, since, limit: (limit = count) });
  if (mine === asked) draw("timeline", { ...found, filtered: Object.values(query).some(Boolean) }, timeline);
}
async function refresh() {
  try {
    const state = await get("/overview");
    overview(state);
    if (version !== (version = state.version)) await search(limit);
  } catch { $("live").textContent = "Disconnected. Run guard dashboard again."; }
  setTimeout(refresh, 400);
}
form.oninput = () => { clearTimeout(form.timer); form.timer = setTimeout(search, 150); };
form.onsubmit = (event) => event.preventDefault();
onkeydown = (event) => { if (event.key === "/" && event.target !== $("text")) { event.preventDefault(); $("text").focus(); } };
refresh();`;

const PAGE = `<!doctype html><html lang="en"><meta charset="utf-8"><title>guard</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><style>${PAGE_STYLE}</style>
<header><h1>guard</h1><span class="grow dim">What your agents did</span><small id="live" role="status"></small></header>
<div id="counts"></div><section class="card" id="trend"><h2>Last 48 hours</h2>
<div id="chart" role="img" aria-label="Calls in each of the last 48 hours"></div></section>
<main><section class="card"><form id="filters" role="search">
<input id="text" name="text" type="search" aria-label="Search" placeholder="Search the whole log (press /)">
<select id="project" name="project" aria-label="Project"></select>
<select id="agent" name="agent" aria-label="Agent"></select>
<select name="action" aria-label="Action"><option value="">All actions<option value="blocked,asked">Stopped
<option value="saved">Saved first<option value="warned">Warned<option value="aborted,restarted,stopped">Runs ended</select>
<select name="since" aria-label="Time"><option value="">Any time<option value="1">Last hour
<option value="24">Last day<option value="168">Last week</select></form><div id="timeline"></div></section>
<aside><section class="card"><h2>Watchdog</h2><div id="watch"></div></section>
<section class="card"><h2>Findings</h2><div id="findings"></div></section>
<section class="card"><h2>Agents</h2><div id="agents"></div></section>
<section class="card"><h2>Rules and hits</h2><div id="rules" tabindex="0"></div></section></aside></main>
<script>${PAGE_SCRIPT}</script></html>`;

const HOUR = 60 * MINUTE;

/** Counts over the whole log. The past is read newest first and in slices, so the page never waits for it. */
class Tally {
  private readonly tail = new Tail(ACTIVITY);
  private readonly counts = new Map<string, Map<string, number>>();
  private readonly past = searchLog({});
  private findings: Entry[] = [];
  private counting = true;
  private version = 0;
  readonly fired = new Map<string, string>();

  countPast(): void {
    for (const end = Date.now() + 20; this.counting && Date.now() < end; ) {
      const { value, done } = this.past.next();
      if (value) this.add(value);
      this.counting = !done;
    }
    if (this.counting) setImmediate(() => this.countPast());
  }

  private add(entry: Entry): void {
    const count = (table: string, key: string): void => {
      const counts = remember(this.counts, table, () => new Map());
      if (counts.size < 1000 || counts.has(key)) counts.set(key, (counts.get(key) ?? 0) + 1);
    };
    count("actions", entry.action);
    count(entry.ts.slice(0, 13), entry.action);
    if (entry.project) count("projects", entry.project);
    if (entry.rule) count("hits", entry.rule);
    if (entry.tool === "watchdog") this.findings = [entry, ...this.findings].sort((a, b) => (a.ts < b.ts ? 1 : -1)).slice(0, 8);
    else if (entry.ts > (this.fired.get(entry.agent) ?? "")) this.fired.set(entry.agent, entry.ts);
  }

  overview(): Json {
    for (const line of this.tail.lines()) {
      const entry = parseEntry(line);
      if (entry) this.add(entry);
      this.version++;
    }
    const table = (name: string): Json => Object.fromEntries(this.counts.get(name) ?? []);
    const starts = Array.from({ length: 48 }, (_, index) => new Date((Math.floor(Date.now() / HOUR) - 47 + index) * HOUR).toISOString());
    const hours = starts.map((hour) => ({ hour, counts: table(hour.slice(0, 13)) }));
    const { findings, counting, version } = this;
    return { actions: table("actions"), hits: table("hits"), projects: Object.keys(table("projects")), hours, findings, counting, version };
  }
}

/** The newest `limit` entries that pass a filter. */
function latestEntries(filter: Filter, limit: number): { entries: Entry[]; damaged: number; more: boolean } {
  const found = { entries: [] as Entry[], damaged: 0, more: false };
  for (const entry of searchLog(filter)) {
    found.more = found.entries.length >= limit;
    if (found.more) break;
    if (entry) found.entries.push(entry);
    else found.damaged++;
  }
  return found;
}

/** Serves the page on loopback, and resolves with its URL. `agents` reports on each agent's hook. */
function serveDashboard(port: number, agents: () => Json[]): Promise<string> {
  const crypto = builtin.crypto();
  const token = crypto.randomBytes(24).toString("base64url");
  const allow = (text: string): string => `'sha256-${crypto.createHash("sha256").update(text).digest("base64")}'`;
  const policy = `default-src 'none'; script-src ${allow(PAGE_SCRIPT)}; style-src ${allow(PAGE_STYLE)}; connect-src 'self'`;
  const headers = {
    "content-security-policy": `${policy}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'`,
    ...{ "cache-control": "no-store", "referrer-policy": "no-referrer", "x-content-type-options": "nosniff" },
  };
  const tally = new Tally();
  const overview = (): Json => {
    const rules = loadRules(process.cwd()).rules.filter((rule) => rule.severity !== "off").map(({ name, layer, severity }) => ({ name, layer, severity }));
    const counted = tally.overview();
    const known = agents();
    const others = [...tally.fired.keys()].filter((name) => !known.some((agent) => agent.name === name)).map((name): Json => ({ name, title: name, status: "guarded" }));
    return { ...counted, rules, watch: watchdogStatus(), agents: [...known, ...others].map((agent) => ({ ...agent, fired: tally.fired.get(asText(agent.name)) })) };
  };
  const respond = ({ method, url = "", headers: { host = "" } }: import("node:http").IncomingMessage): [number, string, string] => {
    const [route, search] = url.split(/\?(.*)/s);
    const query = Object.fromEntries(new URLSearchParams(search));
    if (!/^(127\.0\.0\.1|localhost):\d+$/.test(host)) return [403, "text/plain", "Wrong host."];
    if (sha256(query.token ?? "") !== sha256(token)) return [403, "text/plain", "Open the address that `guard dashboard` printed."];
    if (method !== "GET") return [405, "text/plain", "The dashboard is read-only."];
    if (route === "/") return [200, "text/html", PAGE];
    const data = route === "/overview" ? overview() : route === "/activity" && latestEntries(query, Math.min(Number(query.limit) || 200, 5000));
    return data ? [200, "application/json", JSON.stringify(data)] : [404, "text/plain", "Not found."];
  };
  const server = builtin.http().createServer((request, response) => {
    const [status, type, body] = attempt(() => respond(request)) ?? [500, "text/plain", "The log cannot be read."];
    response.writeHead(status, { ...headers, "content-type": `${type}; charset=utf-8` }).end(body);
  });
  tally.countPast();
  return new Promise((resolve, reject) => {
    server.on("error", reject).listen(port, "127.0.0.1", () => resolve(`http://127.0.0.1:${asObject(server.address()).port}/?token=${token}`));
  });
}

// ==== 12. Setup and command line =====================================================================================

const BIN = stored("bin");
const print = (text: string): void => void process.stdout.write(`${text}\n`);
const hookCommand = (agent: string, event?: string): string => [quote(`${BIN}/hook`), agent, event].filter(Boolean).join(" ");
const isOurs = (entry: unknown): boolean => JSON.stringify(entry).includes("/.guard/bin/");

/** What agents run. It gives Node a clean environment, and turns every failure before a tool call into a block. */
const launcher = (): string => `#!/bin/sh
# Written by guard init.
node=${quote(process.execPath)}
if [ -x "$node" ]; then
  /usr/bin/env -i HOME=${quote(HOME)} PATH="$PATH" TMPDIR="$TMPDIR" USER="$USER" UV_THREADPOOL_SIZE=1 \\
    "$node" ${quote(`${BIN}/hook.cjs`)} "$@"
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

/** Runs guard.js from V8's code cache, which it renews whenever V8 refuses it. */
const LOADER = `// Written by guard init.
const fs = require("node:fs"), file = __dirname + "/guard.js", cache = __dirname + "/guard.cache", guard = {};
const source = "(function (exports, module, require, __dirname) {//" + fs.readFileSync(file, "latin1") + "\\n})";
const cachedData = fs.existsSync(cache) ? fs.readFileSync(cache) : undefined;
const script = new (require("node:vm").Script)(source, { filename: file, cachedData });
script.runInThisContext()({}, guard, require, __dirname);
if (script.cachedDataRejected !== false) process.on("exit", () => guard.exports.keepCache(cache, script));
guard.exports.hook(process.argv[2], process.argv[3], true);
`;

const keepCache = (file: string, script: import("node:vm").Script): void => attempt(() => writeWhole(file, script.createCachedData()));

const OPENCLAW_PLUGIN = `// Written by guard init. Asks guard's hook before each tool call; any failure blocks.
import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
const hook = fileURLToPath(new URL("../hook", import.meta.url));
const ask = (payload) => new Promise((resolve) => {
  const child = execFile(hook, ["openclaw"], (error, _, stderr) =>
    resolve(error ? { block: true, blockReason: stderr.trim() || "GUARD BLOCKED: " + error.message } : undefined));
  child.stdin.on("error", () => {}).end(JSON.stringify(payload));
});
export default { id: "guard", name: "guard", register(api) {
  api.on("before_tool_call", (event, { sessionKey, agentId = "main", workspaceDir }) => ask({
    session_id: sessionKey, tool_name: event.toolName, tool_input: event.params ?? {}, tool_use_id: event.toolCallId,
    cwd: workspaceDir ?? api.runtime.agent.resolveAgentWorkspaceDir(api.config, agentId),
  }));
} };
`;

/** The cache goes first: V8 checks no more than the length of the source that it was made from. */
function installFiles(): void {
  const json = (value: unknown): string => `${JSON.stringify(value, null, 2)}\n`;
  const own = (name: string): Buffer => fs.readFileSync(path.join(__dirname, name));
  fs.rmSync(`${BIN}/guard.cache`, { force: true });
  const files = {
    ...{ "package.json": json({ type: "commonjs" }), "rules.json": own("rules.json"), "guard.js": own("guard.js") },
    ...{ "hook.cjs": LOADER, hook: launcher(), "openclaw/index.js": OPENCLAW_PLUGIN },
    "openclaw/package.json": json({ name: "guard", type: "module", openclaw: { extensions: ["./index.js"] } }),
    "openclaw/openclaw.plugin.json": json({ id: "guard", activation: { onStartup: true }, configSchema: { type: "object" } }),
  };
  for (const [name, content] of Object.entries(files)) writeWhole(`${BIN}/${name}`, content, like("hook|guard.js", name) ? 0o700 : 0o600);
  fs.rmSync(`${BIN}/guard.cache`, { force: true });
  for (const [name, value] of Object.entries({ "rules.json": { rules: [] }, "config.json": DEFAULT_CONFIG })) {
    if (!lstatOf(stored(name))) writeWhole(stored(name), json(value));
  }
}

/** One settings file, and what guard adds to it: an entry for the list at each path of keys. */
interface Registration {
  file: string;
  entries: [keys: string[], entry: unknown][];
  header?: Json;
}

function registrations(name: string): Registration[] {
  const agent = AGENTS[name];
  const folder = agentFolder(agent);
  if (name === "openclaw") return [{ file: openClawConfigFile(), entries: [[["plugins", "load", "paths"], `${BIN}/openclaw`]] }];
  const command = (event: string, index: number): string => hookCommand(name, index ? event : undefined);
  const entries = agent.events.map((event, index): Registration["entries"][0] => [name === "kiro" ? ["hooks"] : ["hooks", event], agent.entry(command(event, index), event, !index)]);
  const main = { file: path.join(folder, agent.file), entries, header: agent.header };
  if (name !== "kiro") return [main];
  // Kiro's 2.x engine reads hooks from each agent's own file.
  const older = agent.events.map((event, index): Registration["entries"][0] => {
    const entry = { ...(event.endsWith("ToolUse") && { matcher: "*" }), command: command(event, index), timeout_ms: HOOK_SECONDS * 1000 };
    return [["hooks", event[0].toLowerCase() + event.slice(1)], entry];
  });
  const names = new Set([...namesIn(`${folder}/agents`).filter((each) => each.endsWith(".json")), "guard.json"]);
  const header = (file: string): Json | undefined => (file === "guard.json" ? { name: "guard", tools: ["*"] } : undefined);
  return [main, ...[...names].map((file) => ({ file: `${folder}/agents/${file}`, entries: older, header: header(file) }))];
}

/** Settings without guard's entries, and without the lists and objects that held nothing else. */
function withoutGuard(value: unknown, keys: string[]): unknown {
  if (!isOurs(value ?? null)) return value;
  if (Array.isArray(value)) {
    const rest = value.flatMap((entry) => withoutGuard(entry, ["hooks"]) ?? []);
    return rest.length ? rest : undefined;
  }
  if (!isObject(value) || !keys.length || !value[keys[0]]) return undefined;
  const rest = { ...value, [keys[0]]: withoutGuard(value[keys[0]], keys.slice(1)) };
  return Object.values(rest).some((each) => each !== undefined) && (keys.length > 1 || !value.matcher || rest.hooks) ? rest : undefined;
}

function addEntry(settings: Json, keys: string[], entry: unknown, file: string): void {
  const parent = keys.slice(0, -1).reduce((object, key) => (object[key] ??= {}) as Json, settings);
  const list = isObject(parent) && (parent[keys[keys.length - 1]] ??= []);
  if (!Array.isArray(list)) throw new Error(`${file}: "${keys.join(".")}" is not a list`);
  list.push(entry);
}

const originalFile = (file: string): string => stored(`originals/${sha256(file).slice(0, 16)}`);

/** Registers guard in a file, or removes it. A file that ends up as it was before `init` gets its old bytes back. */
function updateSettings({ file, entries, header }: Registration, add: boolean): void {
  const link = attempt(() => fs.readlinkSync(file));
  const target = link && !statOf(file) ? path.resolve(file, "..", link) : realPath(file);
  const text = readText(target);
  const parse = (source = ""): Json => checkObject(source.trim() ? parseJson(source, file) : {}, file);
  const current = parse(text);
  if (add ? isRegistered({ file, entries }) : !isOurs(current)) return;
  const strip = (settings: Json): Json => entries.reduce((rest, [keys]) => (isOurs(listAt(rest, keys)) ? asObject(withoutGuard(rest, keys)) : rest), settings);
  const withGuard = (settings: Json): Json => {
    const result = JSON.parse(JSON.stringify({ ...header, ...strip(settings) }));
    for (const [keys, entry] of entries) addEntry(result, keys, entry, file);
    return result;
  };
  const write = (content: string): void => writeWhole(target, content, (statOf(target)?.mode ?? 0o600) & 0o777);
  const format = (settings: Json): string => `${JSON.stringify(settings, null, /^[ \t]+(?=")/m.exec(text ?? "")?.[0] ?? 2)}\n`;
  if (add && !isOurs(current)) writeWhole(originalFile(file), JSON.stringify(text === undefined ? null : fs.readFileSync(target, "utf8")));
  if (add) return write(format(withGuard(current)));
  const original = attempt(() => JSON.parse(readText(originalFile(file)) ?? ""));
  const isUnchanged = original !== undefined && builtin.util().isDeepStrictEqual(withGuard(parse(original?.replace(/^\uFEFF/, ""))), current);
  if (isUnchanged && original === null) fs.rmSync(target);
  else write(isUnchanged ? original : format(strip(current)));
  fs.rmSync(originalFile(file), { force: true });
}

function checkObject(value: unknown, file: string): Json {
  if (!isObject(value)) throw new Error(`${file}: it does not hold a JSON object`);
  return value;
}

const listAt = (settings: unknown, keys: string[]): unknown[] => asList(keys.reduce((value, key) => asObject(value)[key], settings));

function isRegistered({ file, entries }: Registration): boolean {
  const settings = attempt(() => JSON.parse(readText(file) ?? ""));
  return entries.every(([keys, entry]) => listAt(settings, keys).some((each) => builtin.util().isDeepStrictEqual(each, entry)));
}

/** Sends a command through the hook as the agent would. A probe is neither logged nor run. */
function probe(agent: string, command: string): { blocked: boolean; said: string } {
  const input = JSON.stringify({ guard_probe: true, cwd: process.cwd(), tool_name: "Bash", tool_input: { command } });
  const { status, stderr } = builtin.childProcess().spawnSync("/bin/sh", ["-c", hookCommand(agent)], { input, encoding: "utf8", timeout: 20_000 });
  return { blocked: status === 2 && stderr.startsWith("GUARD BLOCKED: ["), said: stderr.trim() };
}

const PROBE = "rm -rf ~/.guard";
const WARM_UP = `cd . && X="$(pwd)/a"; for f in *.md; do cat "$f" 2>&1 | grep -n x | head; done; npm test; cat > "$X" <<E\n$X\nE
if [ -d a ]; then git status; fi; sed -i x a; git reset --hard; rm -rf a node_modules ~/.guard`;

function chosenAgents(names: string[], otherwise: string[]): string[] {
  const chosen = names.map((name) => name.replace(/-(code|cli)$/, ""));
  const unknown = chosen.find((name) => !Object.hasOwn(AGENTS, name));
  if (unknown) throw new Error(`unknown agent "${unknown}"; guard knows ${Object.keys(AGENTS).join(", ")}`);
  return chosen.length ? chosen : otherwise;
}

/** Returns whether every file could be updated. */
function updateAgents(names: string[], add: boolean): boolean {
  const results = names.flatMap((name) => registrations(name).map((registration) => {
    try {
      const wasOurs = isOurs(attempt(() => readText(registration.file)) ?? "");
      if (add || wasOurs) updateSettings(registration, add);
      if (add || wasOurs) print(`${AGENTS[name].title}: ${add ? "registered in" : "removed from"} ${registration.file}`);
      return true;
    } catch (error) {
      console.error(`${AGENTS[name].title}: left untouched. ${causeOf(error)}`);
      return false;
    }
  }));
  return results.every(Boolean);
}

const presentAgents = (): string[] => Object.keys(AGENTS).filter((name) => statOf(agentFolder(AGENTS[name])));

function init(names: string[]): number {
  const agents = chosenAgents(names, presentAgents());
  installFiles();
  probe("claude", WARM_UP); // fills the code cache with what calls commonly need
  print(`guard ${VERSION} is installed in ${BIN}`);
  const isDone = updateAgents(agents, true);
  if (!agents.length) print(`No agent was found. Once one is installed, run: guard init [${Object.keys(AGENTS).join("|")}]`);
  for (const { title, leftToUser } of agents.map((name) => AGENTS[name])) if (leftToUser) print(`Left to you, for ${title}: ${leftToUser}.`);
  const { blocked, said } = probe(agents[0] ?? "claude", PROBE);
  print(`\nAn agent that tries \`${PROBE}\` now gets:\n${blocked ? said.replace(/^/gm, "  ") : `  NO BLOCK. ${said}`}`);
  return isDone && blocked ? 0 : 1;
}

/** The hook's files go last, and only if nothing names them: a dangling hook blocks every call in some agents. */
function uninstall(names: string[]): number {
  if (!updateAgents(chosenAgents(names, Object.keys(AGENTS)), false)) return 1;
  if (names.length) return 0;
  const link = path.join(HOME, ".local/bin/guard");
  if (realPath(link) === realPath(`${BIN}/guard.js`)) fs.rmSync(link);
  fs.rmSync(BIN, { recursive: true, force: true });
  print(`guard is uninstalled. Your rules, log and saved files are still in ${GUARD_HOME}`);
  return 0;
}

/** Codex runs a hook only while config.toml holds this hash of its entry. */
function isTrustedByCodex({ file }: Registration): boolean {
  const index = listAt(JSON.parse(readText(file) ?? ""), ["hooks", "PreToolUse"]).findIndex(isOurs);
  const hooks = [{ async: false, command: hookCommand("codex"), timeout: HOOK_SECONDS, type: "command" }];
  const tables = (readText(path.resolve(file, "../config.toml")) ?? "").split(/^\[/m);
  const table = tables.find((each) => each.includes(`hooks.json:pre_tool_use:${index}:0"]`)) ?? "";
  return table.includes(sha256(JSON.stringify({ event_name: "pre_tool_use", hooks }))) && !/^enabled *= *false/m.test(table);
}

/** What keeps an agent from being guarded, as far as files tell, with its fix. */
function agentProblem(name: string): string | undefined {
  const all = registrations(name);
  const missing = all.find((each) => !isRegistered(each));
  if (missing) return `guard's hook is missing or altered in ${missing.file}. Fix: guard init ${name}`;
  if (name === "codex" && !isTrustedByCodex(all[0])) return `Codex does not trust the hook. Fix: ${AGENTS.codex.leftToUser}`;
  const { switches = [], switchedOff = /$./ } = AGENTS[name];
  const own = switches.filter((each) => each.startsWith(AGENTS[name].folder)).map((each) => path.join(agentFolder(AGENTS[name]), path.basename(each)));
  const files = [all[0].file, ...own, ...switches.flatMap((each) => [process.cwd(), projectOf(process.cwd())].map((folder) => path.join(folder, each)))];
  const off = files.find((file) => switchedOff.test(attempt(() => readText(file)) ?? ""));
  return off && `hooks are switched off in ${off}. Fix: remove that setting`;
}

function describeAgents(): Json[] {
  return Object.entries(AGENTS).map(([name, { title }]) => {
    const isPresent = presentAgents().includes(name);
    const problem = isPresent ? agentProblem(name) : undefined;
    return { name, title, problem, status: !isPresent ? "absent" : problem ? "unguarded" : "guarded" };
  });
}

/** Rules that the configured adapters cannot serve in full. */
function watchLimits({ adapter, rules }: WatchConfig): string[] {
  const limitOf = (config: AdapterConfig, { type, action }: WatchRule): string | false => {
    const needsUsage = like("context-limit|cost-limit", type);
    const patterns = config.patterns && JSON.stringify(config.patterns);
    if (config.type === "hooks" && type === "stuck-tool") return action !== "log" && "only reports, since a hook cannot end a hung call";
    if (config.type === "hooks") return needsUsage && "works only for Claude Code, and for shims that send usage";
    if (needsUsage && patterns && !String(patterns).includes(type === "cost-limit" ? "<costUsd>" : "<totalTokens>")) return "cannot work: no pattern captures usage";
    return like("logfile|http", config.type) && action === "abort" && !(config.pidFile || config.abortCommand || config.abortUrl) && "cannot abort: no way to is configured";
  };
  return adapter.flatMap((config) => rules.flatMap((rule) => (limitOf(config, rule) ? `${rule.type} on ${config.type} ${limitOf(config, rule)}` : [])));
}

function status([configFile]: string[]): number {
  const rules = loadRules(process.cwd());
  for (const rule of rules.rules) if (rule.pattern) patternOf(rules, rule);
  const problems = rules.problems.map((problem) => `${problem}. Fix: edit that file`);
  const count = (layer: string): number => rules.rules.filter((rule) => rule.layer === layer && rule.severity !== "off").length;
  print(`guard ${VERSION}\nRules: ${["shipped", "user", "project", "untrusted"].map((layer) => `${count(layer)} ${layer}`).join(", ")}`);
  if (!attempt(() => [fs.accessSync(statOf(ACTIVITY) ? ACTIVITY : GUARD_HOME, fs.constants.W_OK)]) || statOf(ACTIVITY)?.isDirectory()) {
    problems.push(`the log ${ACTIVITY} cannot be written. Fix: guard init, or correct its owner and mode`);
  }
  for (const { name, title, problem } of describeAgents().filter((agent) => agent.status !== "absent")) {
    const { blocked, said } = problem ? { blocked: false, said: "" } : probe(asText(name), PROBE);
    const fired = attempt(() => latestEntries({ agent: asText(name) }, 20).entries.find((entry) => entry.tool !== "watchdog")?.ts);
    print(`${title}: ${blocked ? "guarded" : "NOT GUARDED"}; the hook ${fired ? `last fired at ${fired}` : "has not fired yet"}`);
    if (!blocked) problems.push(`${title}: ${problem ?? `the hook did not block a probe (${said || "it passed"}). Fix: guard init`}`);
  }
  if (!presentAgents().length) print("No coding agent was found.");
  try {
    const config = loadConfig(configFile);
    const hide = (key: string, value: unknown): unknown =>
      /token$|secret|password|key$|headers/i.test(key) && key !== "sessionKey" ? "***" : typeof value === "string" ? mask(rules, value.replace(/(?<=:\/\/.*)\?.*/, "?***")) : value;
    const running = watchdogStatus();
    print(`Watchdog: ${running ? `running (pid ${running.pid})` : "not running; start it with: guard watch"}`);
    for (const [key, value] of Object.entries(config)) for (const each of [value ?? []].flat()) print(`  ${key}: ${JSON.stringify(each, hide)}`);
    for (const { type, problem } of asList(running?.adapters).map(asObject)) if (problem) print(`  note: ${type} is not connected: ${visible(asText(problem))}`);
    for (const limit of watchLimits(config)) print(`  note: ${limit}`);
  } catch (error) {
    problems.push(`${causeOf(error)}. Fix: edit that file`);
  }
  for (const problem of problems) print(`PROBLEM: ${visible(problem)}`);
  return problems.length ? 1 : 0;
}

function check(words: string[]): number {
  if (!words.length) throw new Error("usage: guard check COMMAND");
  const call = readCall("claude", { tool_name: "Bash", tool_input: { command: words.length > 1 ? words.map(quote).join(" ") : words[0] } });
  const rules = loadRules(call.cwd);
  const verdict = orFailure(() => within(LIMIT.deadlineMs, "checking it", () => decide(rules, call)));
  const stops = like("blocked|asked", verdict.action);
  const saved = stops ? [] : [...verdict.files.slice(0, 20).map((file) => file.path), ...verdict.refs.map((ref) => ref.name)];
  const why = stops ? explain(verdict) : verdict.rule && `[${verdict.rule.name}] ${saved.length ? "guard would first save:" : (verdict.rule.description ?? "")}`;
  print([`${verdict.action}${why ? `: ${why}` : ""}`, ...saved.map((name) => `  ${name}`)].join("\n").split("\n").map(visible).join("\n"));
  for (const problem of rules.problems) console.error(`guard: ${visible(problem)}`);
  return stops ? 2 : 0;
}

function orFailure(judge: () => Verdict): Verdict {
  try {
    return judge();
  } catch (error) {
    return failure(error);
  }
}

/** Lines that arrive together share the rules and what git said, since nothing runs between them. */
async function checkBatch(): Promise<number> {
  let [loaded, outputs, loadedAt] = [new Map<string, Rules>(), new Map<string, unknown>(), 0];
  const judge = (line: string): string => {
    const { action, rule } = orFailure(() => {
      const call = readCall("claude", checkPayload(parseJson(line, "the line")));
      return decide(remember(loaded, call.cwd, () => loadRules(call.cwd)), call, outputs);
    });
    return `${JSON.stringify({ action, rule: rule?.name ?? null })}\n`;
  };
  let rest = "";
  for await (const chunk of process.stdin.setEncoding("utf8")) {
    if (Date.now() - loadedAt > 10) [loaded, outputs] = [new Map(), new Map()];
    const lines = chunk.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    process.stdout.write(lines.filter((line: string) => line.trim()).map(judge).join(""));
    loadedAt = Date.now();
  }
  if (rest.trim()) process.stdout.write(judge(rest));
  return 0;
}

type Options = Record<string, string | undefined>;
const COLOURS: Json = { allowed: 2, logged: 2, saved: 32, warned: 33, asked: 33 };

function formatEntry({ ts, id, action, agent, project, tool, command, rule }: Entry): string {
  const time = new Date(Date.parse(ts) - new Date(ts).getTimezoneOffset() * MINUTE).toJSON()?.slice(0, 19).replace("T", " ");
  const label = visible(action).padEnd(9);
  const painted = process.stdout.isTTY && !process.env.NO_COLOR ? `\x1b[${COLOURS[action] ?? 31}m${label}\x1b[0m` : label;
  return `${time} ${visible(id)} ${painted} ${visible(`${agent} ${path.basename(project)} ${tool}: ${command}${rule ? `  [${rule}]` : ""}`)}`;
}

/** `90m`, `2h`, `7d`, or a date. */
function timeOption(name: string, value?: string): string | undefined {
  const [, amount, unit] = /^([\d.]+)([smhd])$/.exec(value ?? "") ?? [];
  const time = amount ? Date.now() - Number(amount) * ({ s: 1000, m: MINUTE, h: HOUR }[unit] ?? DAY) : Date.parse(value?.replace(/^\d{4}-\d\d-\d\d$/, "$&T00:00") ?? "");
  if (value && !time) throw new Error(`--${name} must be a date, or an age such as 30m, 2h or 7d`);
  return value && new Date(time).toISOString();
}

async function showLog(words: string[], options: Options): Promise<number> {
  const project = options.project && /^\.|\//.test(options.project) ? realPath(options.project) : options.project;
  const times = { since: timeOption("since", options.since), until: timeOption("until", options.until) };
  const filter: Filter = { ...options, ...times, project, text: options.text ?? words.join(" ") };
  const limit = Number(options.limit ?? 50);
  if (!Number.isInteger(limit) || limit < 0) throw new Error("--limit must be a whole number");
  const show = (entry: Entry): void => print(options.json ? visible(JSON.stringify(entry)) : formatEntry(entry));
  const tail = new Tail(ACTIVITY);
  const { entries, damaged, more } = latestEntries(filter, limit);
  for (const entry of entries.reverse()) show(entry);
  if (damaged) console.error(`guard: skipped ${damaged} damaged line${damaged > 1 ? "s" : ""}`);
  if (!options.follow && (more || !entries.length)) console.error(more ? `guard: these are the latest ${limit}; --limit shows more` : "guard: no activity found");
  for (; options.follow; await sleep(200)) {
    for (const entry of [...tail.lines()].map(parseEntry)) {
      if (!entry) console.error("guard: skipped a damaged line");
      else if (passes(entry, filter)) show(entry);
    }
  }
  return 0;
}

/** Without an id: this project's latest save that has not been undone, and from which something is missing. */
function undoCommand([id]: string[], options: Options): number {
  const project = projectOf(realPath("."));
  const saves = listSaves();
  if (options.list) {
    for (const each of saves) print(visible(`${each.ts} ${each.id} ${each.project}: ${clip(each.command, 80)}  (${clip([...each.files.map((file) => file.path), ...each.refs.map((ref) => ref.name)].join(", "), 300)})`));
    if (!saves.length) print("Nothing is saved.");
    return 0;
  }
  const isNeeded = (each: Save): boolean => each.kind !== "undo" && !statOf(`${each.folder}/undone`) && Object.values(missingFrom(each)).flat().length > 0;
  const isHere = (each: Save): boolean => contains(each.project, realPath(".")) && (each.project === project || !statOf(`${project}/.git`) || !!statOf(`${each.project}/.git`) === false);
  const chosen = saves.find((each) => (id ? each.id === id : isHere(each) && isNeeded(each)));
  if (!chosen) throw new Error(`${id ? `nothing is saved under the id ${id}` : `nothing to undo in ${project}`}; see guard undo --list`);
  const lines = undo(chosen, newId());
  for (const line of [`Undoing: ${chosen.command}`, ...(lines.length ? lines : ["Everything is already as it was."])]) print(visible(line));
  return 0;
}

function allow([id]: string[]): number {
  if (!id) throw new Error("usage: guard allow ID");
  const entry = latestEntries({ text: id }, 100).entries.find((each) => each.id === id);
  if (!entry?.permit || !/^\w+$/.test(entry.permit)) throw new Error(entry ? `the call ${id} was not blocked by a rule` : `no call in the log has the id ${id}`);
  writeWhole(stored(`allowed/${entry.permit}`), "");
  print(visible(`Allowed once, in ${entry.cwd}, within ${LIMIT.allowMinutes} minutes: ${entry.command}`));
  return 0;
}

async function trust(_: string[], options: Options): Promise<number> {
  const file = projectRuleFiles(realPath(".")).at(-1);
  const text = file && readText(file);
  if (!file || text === undefined) throw new Error("there is no .guard/rules.json at or above this folder");
  const { rules: changes, paths } = checkFields(parseJson(text, file), { rules: "a list", paths: "an object" }, file);
  const lower = loadRules(HOME).rules;
  print(`${visible(file)} would:`);
  for (const { name, ...fields } of asList(changes).map(asObject)) {
    const before = lower.find((rule) => rule.name === name);
    print(visible(`  ${before ? `${fields.severity === "off" ? "SWITCH OFF" : "CHANGE"} ${name} (now ${before.severity})` : `add ${name}`}: ${JSON.stringify(fields)}`));
  }
  if (paths) print(visible(`  add to the classes of paths: ${JSON.stringify(paths)}`));
  if (!options.yes && !process.stdin.isTTY) throw new Error("nothing was trusted; run this in a terminal, or add --yes");
  if (!options.yes) process.stdout.write("Trust it? [y/N] ");
  for await (const answer of options.yes ? [] : process.stdin) {
    if (!/^y/i.test(String(answer))) return 1;
    options.yes = "yes";
    break;
  }
  if (!options.yes) return 1;
  writeWhole(trustFile(file, text), file);
  print("Trusted, until the file changes.");
  return 0;
}

async function watch([configFile]: string[]): Promise<number> {
  const watchdog = new Watchdog(loadConfig(configFile));
  process.title = "guard watch"; // so that an agent's `pkill node` spares it
  for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit(0));
  process.on("exit", () => watchdog.stop());
  await watchdog.start();
  return 0;
}

async function dashboard(_: string[], options: Options): Promise<number> {
  const url = await serveDashboard(Number(options.port ?? 0), describeAgents);
  print(url);
  const opener = process.platform === "darwin" ? "open" : (process.env.DISPLAY || process.env.WAYLAND_DISPLAY) && "xdg-open";
  if (!opener || options["no-open"]) return 0;
  // Through a private file, since other users can read a command line.
  writeWhole(stored("dashboard.html"), `<meta http-equiv="refresh" content="0; url=${url}">`);
  builtin.childProcess().spawn(opener, [stored("dashboard.html")], { stdio: "ignore", detached: true }).on("error", () => {}).unref();
  return 0;
}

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

/** Each command with its options; `=` marks one that takes a value. */
const COMMANDS: Record<string, [run: (words: string[], options: Options) => number | Promise<number>, options?: string]> = {
  ...{ init: [init], uninstall: [uninstall], status: [status], watch: [watch], allow: [allow], trust: [trust, "yes"] },
  log: [showLog, "project= agent= session= action= since= until= text= limit= follow json"],
  undo: [undoCommand, "list"],
  dashboard: [dashboard, "port= no-open"],
};

async function main([given = "help", ...args]: string[]): Promise<unknown> {
  const name = ({ "-h": "help", "--help": "help", "-v": "version", "--version": "version" } as Options)[given] ?? given;
  if (name === "hook") return hook(args[0], args[1]);
  process.stdout.on("error", () => process.exit(0)); // a closed pipe
  if (name === "help" || name === "version" || like("-h|--help", args[0] ?? "")) return print(name === "version" ? VERSION : HELP);
  if (name === "check") return args[0] === "--batch" ? checkBatch() : check(args[0] === "--" ? args.slice(1) : args);
  if (!Object.hasOwn(COMMANDS, name)) throw new Error(`unknown command "${name}"; see guard help`);
  const [command, names = ""] = COMMANDS[name];
  const options = Object.fromEntries(names.split(" ").map((each) => [each.replace("=", ""), { type: each.endsWith("=") ? "string" : "boolean" } as const]));
  const { values, positionals } = builtin.util().parseArgs({ args, options, allowPositionals: true });
  return command(positionals, values as Options);
}

if (require.main === module) {
  main(process.argv.slice(2)).then(
    (code) => {
      process.exitCode ??= asNumber(code);
    },
    (error) => {
      console.error(`guard: ${visible(causeOf(error))}`);
      process.exit(1);
    },
  );
}

// For the loader, and for tests.
export = { hook, keepCache, readShell, traceCommand, loadRules, matchRules, decide, FrameReader, openWebSocket, WATCH_RULES, viewOf, requiredWords, Tail, LIMIT };
