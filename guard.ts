#!/usr/bin/env node
/**
 * guard keeps AI agents from destroying their user's work.
 *
 * As a hook it has three layers. A checkpoint copies what git cannot bring back, before any call
 * that might write. The verdict reads the call, and stops what no checkpoint can undo. The report
 * looks again afterwards, and says what went. As a watchdog it warns or ends runs that hang, loop
 * or overspend.
 *
 * This file is all of guard's code; rules.json holds its rules and lists. Each section is a
 * namespace with one job, and uses only those above it. A star marks the core.
 *
 *   Ground        Basics, Files, Json, Globs, Rules, Settings
 *   Reading       Values, Reader, Variables, Expansion, Arguments, Effects, Walker, Builtins,
 *                 Programs, Secrets, Git, Wrappers, Find, InlineCode, Scripts, OtherShells, Tracer
 *   Deciding      Matcher*, Inventory*, Store*, Snapshots*, Journal*, Losses*,
 *                 Checkpoints*, Restore*, Upkeep, Processes, Stakes*, Verdict*
 *   Answering     Masks, Log, Sessions, JsonText, Registrations, Plugins, Agents, Tools, Calls,
 *                 Replies, Judging*, Saving*, Events*, Hook*
 *   Watching      Tasks, WebSockets, Prices, Adapters, OpenClaw, HookFeed, LogFile, HttpSource,
 *                 WatchRules, WatchConfig, Systemd, Actions, Watchdog
 *   Telling       Patches, Stories
 *   Running       Launcher, Threads, Server, Setup, Status
 *   Showing       Overviews, PageScript, Page, Dashboard
 *   Commands      Terminal, SetupCommands, RuleCommands, UndoCommands, LogCommands, CommandLine
 *
 * An afternoon's audit: read Verdict, which is the table of outcomes, and Hook, which is the path
 * of one call, with Judging, Saving and Events. Then Checkpoints and Restore, with Snapshots,
 * Journal and Store beneath them; then Inventory, Stakes and Matcher. A fault in the Reading
 * sections can only misjudge a call, which then still runs under the checkpoint.
 *
 * guard never runs the command under judgement. For the programs that it does run, search for
 * `childProcess`. For the network, search for `load.http`, `load.net` and `fetch(`.
 */

import type http = require("node:http");
import type net = require("node:net");
import type workerThreads = require("node:worker_threads");
import buffer = require("node:buffer");
import childProcess = require("node:child_process");
import crypto = require("node:crypto");
import fs = require("node:fs");
import os = require("node:os");
import path = require("node:path");
import timers = require("node:timers/promises");
import util = require("node:util");
import vm = require("node:vm");

/** Modules that a hook without the resident process does not need, and should not wait for. */
const load = {
  http: (): typeof import("node:http") => require("node:http"),
  https: (): typeof import("node:https") => require("node:https"),
  net: (): typeof import("node:net") => require("node:net"),
  performance: (): typeof import("node:perf_hooks").performance =>
    require("node:perf_hooks").performance,
  querystring: (): typeof import("node:querystring") => require("node:querystring"),
  readline: (): typeof import("node:readline/promises") => require("node:readline/promises"),
  threads: (): typeof import("node:worker_threads") => require("node:worker_threads"),
  url: (): typeof import("node:url") => require("node:url"),
  v8: (): typeof import("node:v8") => require("node:v8"),
};

/** Limits, errors, and the caller's environment. */
namespace Basics {
  export const VERSION = "0.2.0";
  export const MB = 1024 * 1024;
  export const MINUTE = 60_000;
  export const HOUR = 60 * MINUTE;
  export const DAY = 24 * HOUR;

  /** docs/limits.md says what happens past each of these. */
  export const LIMIT = {
    payloadBytes: 16 * MB,
    payloadMs: 15_000,
    judgingMs: 8000,
    checkpointMs: 4000,
    lockMs: 12_000,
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
    savedBytes: 256 * MB,
    spareFiles: 1000,
    spareBytes: 32 * MB,
    freeDiskBytes: 1024 * MB,
    loggedChars: 4000,
    messageBytes: 32 * MB,
  };

  /** Where and for whom guard works. It comes with each request, and is never global. */
  export interface Environment {
    home: string;
    temp: string;
    cwd: string;
    /** The few variables that guard reads: PATH, SHELL, USER, and those that move an agent. */
    variables: Readonly<Record<string, string | undefined>>;
  }

  /** A path in guard's own folder. */
  export function stored(env: Environment, name = ""): string {
    return path.join(env.home, ".guard", name);
  }

  /** Expands a leading `~`. */
  export function withHome(env: Environment, name: string): string {
    return name.replace(/^~(?=\/|$)/, () => env.home);
  }

  /** Input that guard refuses, with a message that names the cause. */
  export class Refusal extends Error {}

  /** Input past one of the limits. */
  export class LimitError extends Refusal {}

  /** Refuses an amount past a limit. `#` in the complaint stands for the limit. */
  export function atMost(amount: number, limit: number, complaint: string): void {
    if (amount <= limit) return;
    const shown = limit % MB === 0 ? `${limit / MB} MB` : `${limit}`;
    throw new LimitError(complaint.replace("#", shown));
  }

  export function causeOf(error: unknown): string {
    return util.types.isNativeError(error) ? error.message : String(error);
  }

  /** A system error's code, such as ENOENT. */
  export function codeOf(error: unknown): string {
    return util.types.isNativeError(error) && "code" in error ? String(error.code) : "";
  }

  /** Whether the disk or the system refused, as opposed to a fault in guard. */
  export function isSystemError(error: unknown): boolean {
    return util.types.isNativeError(error) && "syscall" in error;
  }

  /** Whether guard refused its input, or the system refused guard. */
  export function isExpected(error: unknown): boolean {
    return error instanceof Refusal || isSystemError(error);
  }

  /** The result of `work`, or undefined if it fails in the way that the caller expects. */
  export function unless<T>(expected: (error: unknown) => boolean, work: () => T): T | undefined {
    try {
      return work();
    } catch (error) {
      if (expected(error)) return undefined;
      throw error;
    }
  }

  /** A test for `unless`: an error with one of these codes. */
  export function hasCode(...codes: string[]): (error: unknown) => boolean {
    return (error) => codes.includes(codeOf(error));
  }

  /** Runs `work`, and returns the cause if it fails in an expected way. */
  export function problemOf(work: () => unknown): string | undefined {
    try {
      work();
      return undefined;
    } catch (error) {
      if (isExpected(error)) return causeOf(error);
      throw error;
    }
  }

  const TIMED_CALL = new vm.Script("globalThis.guardWork()");

  /** Runs `work` under a timer that interrupts even a regular expression. */
  export function within<T>(milliseconds: number, what: string, work: () => T): T {
    Object.assign(globalThis, { guardWork: work });
    try {
      return TIMED_CALL.runInThisContext({ timeout: milliseconds, displayErrors: false });
    } catch (error) {
      if (codeOf(error) !== "ERR_SCRIPT_EXECUTION_TIMEOUT") throw error;
      throw new LimitError(`${what} took longer than ${milliseconds} ms`);
    } finally {
      Object.assign(globalThis, { guardWork: undefined });
    }
  }

  /** The value under a key, which is made on first use. */
  export function remember<K, V>(map: Map<K, V>, key: K, make: () => NoInfer<V>): V {
    if (!map.has(key)) map.set(key, make());
    return map.get(key) as V;
  }

  /** A map that forgets its oldest keys, so that a resident process stays the same size. */
  export class Cache<V> extends Map<string, V> {
    constructor(private readonly capacity: number) {
      super();
    }

    override set(key: string, value: V): this {
      super.delete(key);
      for (const oldest of this.keys()) {
        if (this.size < this.capacity) break;
        super.delete(oldest);
      }
      return super.set(key, value);
    }
  }

  export function sha256(data: string | Buffer): string {
    return crypto.createHash("sha256").update(data).digest("hex");
  }

  /** Eight characters that name a call or a finding. The same seed gives the same name. */
  export function newId(seed: string = crypto.randomUUID()): string {
    const number = Number.parseInt(sha256(seed).slice(0, 12), 16);
    return number.toString(36).padStart(8, "0").slice(-8);
  }

  export function clip(text: string, length: number): string {
    return text.length > length ? `${text.slice(0, length)}...` : text;
  }

  export function sum(numbers: number[]): number {
    return numbers.reduce((total, number) => total + number, 0);
  }

  export function unique<T>(items: Iterable<T>): T[] {
    return [...new Set(items)];
  }

  export function isDefined<T>(item: T | undefined): item is T {
    return item !== undefined;
  }

  /** Whether a text is a member of a closed set. */
  export function isOneOf<T extends string>(members: readonly T[], text: unknown): text is T {
    return members.includes(text as T);
  }

  /** The items before the first that passes `test`, and the rest. */
  export function splitAt<T>(items: T[], test: (item: T) => boolean): { before: T[]; rest: T[] } {
    const found = items.findIndex(test);
    const at = found < 0 ? items.length : found;
    return { before: items.slice(0, at), rest: items.slice(at) };
  }

  export function groupBy<T, K>(items: Iterable<T>, keyOf: (item: T) => K): Map<K, T[]> {
    const groups = new Map<K, T[]>();
    for (const item of items) remember(groups, keyOf(item), () => []).push(item);
    return groups;
  }

  /** "1 file", "2 files". */
  export function counted(count: number, noun: string): string {
    return `${count} ${noun}${count === 1 ? "" : "s"}`;
  }

  /** The first few of a list, and how many more there are. */
  export function listed(items: string[], most = 5): string {
    const shown = items.slice(0, most).join(", ");
    return items.length > most ? `${shown} and ${items.length - most} more` : shown;
  }

  /** One word for a POSIX shell. */
  export function quote(text: string): string {
    return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
  }

  /** `2027-01-02 09:14:07`, in the user's time zone. */
  export function localTime(time: number | string): string {
    const date = new Date(time);
    const shifted = new Date(date.getTime() - date.getTimezoneOffset() * MINUTE);
    return shifted.toJSON()?.slice(0, 19).replace("T", " ") ?? "?";
  }

  /** Whether a process of this user has that id. In a container, nobody may collect a dead one. */
  export function isAlive(pid: number): boolean {
    if (!Number.isInteger(pid) || pid <= 0) return false;
    const exists = unless(hasCode("ESRCH", "EPERM"), () => process.kill(pid, 0)) ?? false;
    const state = unless(isSystemError, () => fs.readFileSync(`/proc/${pid}/stat`, "utf8"));
    return exists && !/\) Z [^)]*$/.test(state ?? "");
  }
}

/**
 * It stands outside the sections, since TypeScript narrows by an assertion only under its own name.
 */
function demand(condition: unknown, complaint: string): asserts condition {
  if (!condition) throw new Basics.Refusal(complaint);
}

/** Paths, whole writes, locks, and files of lines. */
namespace Files {
  const { MB, LIMIT, Refusal, atMost, hasCode, unless } = Basics;

  const isAbsent = hasCode(
    "ENOENT",
    "ESRCH",
    "ENOTDIR",
    "ELOOP",
    "ENAMETOOLONG",
    "ERR_INVALID_ARG_VALUE",
  );
  const isForbidden = hasCode("EACCES", "EPERM");
  const isUnseen = (error: unknown): boolean => isAbsent(error) || isForbidden(error);

  // A name need not be UTF-8. As in Python, each byte of such a name above 127 becomes a lone
  // surrogate, which no real text holds, and goes back to that byte on its way to the disk.
  const RAW_BYTE = /([\udc80-\udcff])/u;
  const RAW_BYTE_BASE = 0xdc00;

  /** Text for bytes that hold names, which may be parted by slashes or NULs. */
  export function decode(bytes: Buffer): string {
    const text = bytes.toString();
    if (!text.includes("\ufffd")) return text;
    return bytes.toString("latin1").replace(/[^/\0]+/g, decodeName);
  }

  function decodeName(latin1: string): string {
    const bytes = Buffer.from(latin1, "latin1");
    if (Buffer.from(bytes.toString()).equals(bytes)) return bytes.toString();
    const asRawByte = (char: string): string =>
      String.fromCharCode(RAW_BYTE_BASE + char.charCodeAt(0));
    return latin1.replace(/[\x80-\xff]/g, asRawByte);
  }

  /** The reverse of `decode`: what to hand to the system. */
  export function native(text: string): string | Buffer {
    if (!RAW_BYTE.test(text)) return text;
    const bytesOf = (piece: string): Buffer =>
      RAW_BYTE.test(piece) ? Buffer.of(piece.charCodeAt(0) - RAW_BYTE_BASE) : Buffer.from(piece);
    return Buffer.concat(text.split(RAW_BYTE).map(bytesOf));
  }

  /** Follows links. Undefined if the file is absent, or guard may not look. */
  export function stat(file: string): fs.Stats | undefined {
    return unless(isUnseen, () => fs.statSync(native(file), { throwIfNoEntry: false }));
  }

  /** Like `stat`, for a link itself. */
  export function lstat(file: string): fs.Stats | undefined {
    return unless(isUnseen, () => fs.lstatSync(native(file), { throwIfNoEntry: false }));
  }

  /** Whether a folder on the way keeps guard from telling if the file exists. */
  export function isHidden(file: string): boolean {
    const looked = unless(isForbidden, () => [unless(isAbsent, () => fs.lstatSync(native(file)))]);
    return looked === undefined;
  }

  export function isFolder(file: string): boolean {
    return stat(file)?.isDirectory() ?? false;
  }

  export function linkTarget(file: string): string | undefined {
    if (!lstat(file)?.isSymbolicLink()) return undefined;
    const bytes = unless(isUnseen, () => fs.readlinkSync(native(file), "buffer"));
    return bytes && decode(bytes);
  }

  /** With links resolved, if the file exists. */
  export function realPath(file: string): string {
    const bytes = unless(isUnseen, () => fs.realpathSync.native(native(file), "buffer"));
    return bytes ? decode(bytes) : path.resolve(file);
  }

  export interface Child {
    name: string;
    type: "file" | "folder" | "link";
  }

  export function typeOf(entry: {
    isDirectory(): boolean;
    isSymbolicLink(): boolean;
  }): Child["type"] {
    if (entry.isDirectory()) return "folder";
    return entry.isSymbolicLink() ? "link" : "file";
  }

  /** A folder's children: none if it is absent, and undefined if guard may not read it. */
  export function children(folder: string): Child[] | undefined {
    const options = { withFileTypes: true, encoding: "buffer" } as const;
    const read = () => unless(isAbsent, () => fs.readdirSync(native(folder), options)) ?? [];
    const entries = unless(isForbidden, read);
    return entries?.map((entry) => ({ name: decode(entry.name), type: typeOf(entry) }));
  }

  /** The paths of a folder's children, where an unreadable folder may count as empty. */
  export function pathsIn(folder: string): string[] {
    return (children(folder) ?? []).map(({ name }) => join(folder, name));
  }

  /** `path.join` for a clean folder and one name, without the cost of normalising. */
  export function join(folder: string, name: string): string {
    return folder === "/" ? `/${name}` : `${folder}/${name}`;
  }

  /** Whether a path is a folder, or lies below it. */
  export function contains(folder: string, file: string): boolean {
    if (!file.startsWith(folder)) return false;
    return file.length === folder.length || file[folder.length] === "/" || folder === "/";
  }

  /** A path as people name it: from the folder if it lies below, else whole. */
  export function nameIn(folder: string, file: string): string {
    return file.startsWith(`${folder}/`) ? file.slice(folder.length + 1) : file;
  }

  /** The nearest folder at or above `start` that passes `test`. */
  export function findUp(start: string, test: (folder: string) => unknown): string | undefined {
    for (let folder = start; ; folder = path.dirname(folder)) {
      if (test(folder)) return folder;
      if (folder === path.dirname(folder)) return undefined;
    }
  }

  /** The top of the working tree around a path. */
  export function gitRoot(start: string): string | undefined {
    return findUp(start, (folder) => lstat(join(folder, ".git")));
  }

  /** Stat data that changes whenever the file does. Its last part is the time of that change. */
  export function stampOf(stats: fs.Stats | undefined): string {
    if (!stats) return "absent";
    return `${stats.size}:${stats.mtimeMs}:${stats.ino}:${stats.mode}@${stats.ctimeMs}`;
  }

  /**
   * Whether the file's stamp can be trusted. A file changed within the last tick of its disk's
   * clock could change again and keep the stamp. Some disks count in whole seconds, or in twos.
   */
  export function isSettled(stats: fs.Stats | undefined): boolean {
    if (!stats) return true;
    const tickMs = stats.ctimeMs % 1000 === 0 ? 2100 : 15;
    return Math.abs(Date.now() - stats.ctimeMs) > tickMs;
  }

  /** An answer that holds for as long as the files that it came from are unchanged. */
  export class Memo<T> {
    private kept?: { stamps: string; value: T };

    get(sources: (fs.Stats | undefined)[], compute: () => T): T {
      const stamps = sources.map(stampOf).join();
      if (this.kept?.stamps === stamps) return this.kept.value;
      const mayKeep = sources.every(isSettled);
      const value = compute();
      this.kept = mayKeep && value !== undefined ? { stamps, value } : undefined;
      return value;
    }
  }

  /** A regular file's text, less a byte-order mark. A pipe could hang, so it counts as absent. */
  export function readText(file: string, maxBytes = LIMIT.settingsBytes): string | undefined {
    const stats = stat(file);
    if (!stats?.isFile()) return undefined;
    atMost(stats.size, maxBytes, `${file}: larger than #`);
    const text = unless(isAbsent, () => fs.readFileSync(native(file), "utf8"));
    return text?.replace(/^\ufeff/, "");
  }

  /** Like `readText`, where a file that is forbidden or too large is as good as absent. */
  export function peekText(file: string, maxBytes = LIMIT.settingsBytes): string | undefined {
    return unless(Basics.isExpected, () => readText(file, maxBytes));
  }

  /** A file's first bytes, as text. */
  export function startOf(file: string, length: number): string {
    if (!stat(file)?.isFile()) return "";
    const descriptor = fs.openSync(native(file), "r");
    try {
      return readAt(descriptor, 0, length).toString();
    } finally {
      fs.closeSync(descriptor);
    }
  }

  export function hashOf(file: string): string {
    const hash = crypto.createHash("sha256");
    const descriptor = fs.openSync(native(file), "r");
    try {
      for (let position = 0; ; ) {
        const chunk = readAt(descriptor, position, MB / 16);
        if (chunk.length === 0) return hash.digest("hex");
        hash.update(chunk);
        position += chunk.length;
      }
    } finally {
      fs.closeSync(descriptor);
    }
  }

  /** Makes a folder that only the user can enter. */
  export function makeFolder(folder: string): void {
    fs.mkdirSync(native(folder), { recursive: true, mode: 0o700 });
  }

  export function remove(file: string): void {
    unless(isAbsent, () => fs.rmSync(native(file), { recursive: true, force: true }));
  }

  /** Replaces a file in one step, so that a kill or a full disk leaves the old one whole. */
  export function writeWhole(file: string, content: string | Buffer, mode = 0o600): void {
    makeFolder(path.dirname(file));
    const draft = `${file}.${crypto.randomUUID()}.tmp`;
    try {
      fs.writeFileSync(draft, content, { mode });
      fs.chmodSync(draft, mode);
      fs.renameSync(draft, file);
    } catch (error) {
      remove(draft);
      throw error;
    }
  }

  /**
   * Writes over a small JSON file that guard can do without, padded to its old size. Renaming over
   * a file, or cutting it short, makes ext4 go to the disk, which costs more than the whole hook.
   */
  export function writeOver(file: string, json: string): void {
    const old = lstat(file);
    const length = Buffer.byteLength(json);
    // In whole blocks, so that two writers at once write the same length.
    const size = Math.max(old?.size ?? 0, Math.ceil(length / 1024) * 1024);
    const padded = json + " ".repeat(size - length);
    if (old) fs.writeFileSync(file, padded, { flag: "r+" });
    else writeWhole(file, padded);
  }

  /** Creates a file, and says whether this caller was the one that did. */
  export function claim(file: string, content = ""): boolean {
    makeFolder(path.dirname(file));
    const create = (): boolean => {
      fs.writeFileSync(file, content, { flag: "wx", mode: 0o600 });
      return true;
    };
    return unless(hasCode("EEXIST"), create) ?? false;
  }

  export function ageOf(file: string): number {
    return Date.now() - (lstat(file)?.mtimeMs ?? Number.NEGATIVE_INFINITY);
  }

  const LONGEST_LOCK_MS = 30_000;

  /** Takes a lock, and returns the way to release it. It is a link that names its holder. */
  export function lock(file: string, patienceMs: number): () => void {
    const giveUpAt = performance.now() + patienceMs;
    const holder = `${process.pid} ${crypto.randomUUID()}`;
    const take = (): boolean => {
      fs.symlinkSync(holder, file);
      return true;
    };
    makeFolder(path.dirname(file));
    while (!unless(hasCode("EEXIST"), take)) {
      if (performance.now() > giveUpAt) throw new Refusal(`another guard holds ${file}`);
      const other = linkTarget(file);
      if (other && isAbandoned(file, other)) release(file, other);
      else Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2);
    }
    return () => release(file, holder);
  }

  function isAbandoned(file: string, holder: string): boolean {
    const isStale = Math.abs(ageOf(file)) > LONGEST_LOCK_MS;
    return isStale || !Basics.isAlive(Number.parseInt(holder, 10));
  }

  function release(file: string, holder: string): void {
    if (linkTarget(file) === holder) unless(isAbsent, () => fs.unlinkSync(file));
  }

  function readAt(descriptor: number, position: number, length: number): Buffer {
    const bytes = Buffer.allocUnsafe(length);
    return bytes.subarray(0, fs.readSync(descriptor, bytes, 0, length, position));
  }

  const NEWLINE = 10;

  /** One write in append mode, so that parallel hooks cannot interleave. */
  export function appendLine(file: string, line: string): void {
    if (!fs.existsSync(file)) makeFolder(path.dirname(file));
    const descriptor = fs.openSync(file, "a+", 0o600);
    try {
      fs.writeFileSync(descriptor, `${endsTorn(descriptor) ? "\n" : ""}${line}\n`);
    } finally {
      fs.closeSync(descriptor);
    }
  }

  /** Whether a full disk or a kill has cut the last line short. */
  function endsTorn(descriptor: number): boolean {
    const { size } = fs.fstatSync(descriptor);
    if (size === 0 || readAt(descriptor, size - 1, 1)[0] === NEWLINE) return false;
    // Another hook's line may be half visible. An empty write waits for it.
    fs.writeSync(descriptor, "");
    return fs.fstatSync(descriptor).size === size;
  }

  /** A file in blocks of whole lines, the last block first. */
  export function* blocksBackwards(file: string): Generator<string> {
    if (!stat(file)?.isFile()) return;
    const descriptor = fs.openSync(file, "r");
    const usualSize = MB / 16;
    try {
      let size = usualSize;
      for (let end = fs.fstatSync(descriptor).size; end > 0; ) {
        const start = Math.max(0, end - size);
        const bytes = readAt(descriptor, start, end - start);
        const firstLineEnd = bytes.subarray(0, -1).indexOf(NEWLINE);
        if (start > 0 && firstLineEnd < 0) {
          size *= 4;
          continue;
        }
        const skipped = start === 0 ? 0 : firstLineEnd + 1;
        yield bytes.toString("utf8", skipped);
        end = start + skipped;
        size = usualSize;
      }
    } finally {
      fs.closeSync(descriptor);
    }
  }

  /** Follows a file across rotation and truncation. A line is handed over once it is whole. */
  export class Tail {
    private descriptor?: number;
    private position = 0;
    /** The bytes before `position`, by which a rewrite is noticed. */
    private lastBytes: Buffer = Buffer.alloc(0);

    /** Starts up to `history` bytes before the present end. */
    constructor(
      private readonly file: string,
      history = 0,
    ) {
      if (!stat(file)?.isFile()) return;
      this.descriptor = fs.openSync(file, "r");
      const start = Math.max(0, fs.fstatSync(this.descriptor).size - history);
      this.position = Math.max(0, start - MB);
      this.advance(readAt(this.descriptor, this.position, start - this.position));
    }

    *lines(): Generator<string> {
      if (this.descriptor !== undefined) yield* this.drain(this.descriptor);
      const now = stat(this.file);
      if (!now?.isFile()) return;
      if (this.descriptor !== undefined && now.ino === fs.fstatSync(this.descriptor).ino) return;
      this.close();
      this.descriptor = fs.openSync(this.file, "r");
      yield* this.drain(this.descriptor);
    }

    close(): void {
      if (this.descriptor !== undefined) fs.closeSync(this.descriptor);
      this.descriptor = undefined;
      this.rewind();
    }

    private rewind(): void {
      this.position = 0;
      this.lastBytes = Buffer.alloc(0);
    }

    /** Moves past the whole lines among `bytes`, or past one that is too long, and returns them. */
    private advance(bytes: Buffer): string {
      const isOverlong = bytes.length >= LIMIT.messageBytes;
      const length = bytes.lastIndexOf(NEWLINE) + 1 || (isOverlong ? bytes.length : 0);
      if (length) this.lastBytes = Buffer.from(bytes.subarray(Math.max(0, length - 256), length));
      this.position += length;
      return bytes.toString("utf8", 0, length);
    }

    private *drain(descriptor: number): Generator<string> {
      const { length } = this.lastBytes;
      if (!readAt(descriptor, this.position - length, length).equals(this.lastBytes)) this.rewind();
      for (let size = MB / 16; this.position < fs.fstatSync(descriptor).size; ) {
        const bytes = readAt(descriptor, this.position, size);
        const text = this.advance(bytes);
        if (!text && bytes.length < size) return;
        size = text ? MB / 16 : size * 2;
        yield* text.match(/[^\ufeff\r\n][^\r\n]*/g) ?? [];
      }
    }
  }
}

/** JSON where it enters: strictly for guard's own settings, leniently for other programs' data. */
namespace Json {
  const { Refusal, causeOf, clip, unless } = Basics;

  export function isObject(value: unknown): value is Record<string, unknown> {
    return typeof value === "object" && value !== null && !Array.isArray(value);
  }

  export function isSyntaxError(error: unknown): boolean {
    return error instanceof SyntaxError;
  }

  /** Undefined if the text is not JSON. */
  export function tryParse(text = ""): unknown {
    return text ? unless(isSyntaxError, () => JSON.parse(text)) : undefined;
  }

  /** A file that guard itself wrote whole, in the form `T`. Undefined if absent or damaged. */
  export function readOwn<T>(file: string): T | undefined {
    const value = tryParse(Files.peekText(file, Number.POSITIVE_INFINITY));
    return isObject(value) ? (value as T) : undefined;
  }

  /** Like `readOwn` after `Files.writeOver`: a read that meets a write may see half of each. */
  export function readChanging<T>(file: string): T | undefined {
    return readOwn<T>(file) ?? readOwn<T>(file);
  }

  /** Refuses with the place and the cause. V8's message may lack the one, and quote a secret. */
  export function parse(text: string, source: string): unknown {
    const value = tryParse(text);
    if (value !== undefined) return value;
    demand(text.trim(), `${source}: it is empty`);
    demand(hasFault(text), `${source}: the JSON is cut off`);
    const at = firstFault(text);
    const lines = text.slice(0, at).split("\n");
    const column = lines[lines.length - 1].length + 1;
    throw new Refusal(`${source}: line ${lines.length}, column ${column}: ${faultAt(text, at)}`);
  }

  /** Whether a text is wrong, rather than only unfinished. */
  function hasFault(text: string): boolean {
    try {
      JSON.parse(text);
      return false;
    } catch (error) {
      if (!isSyntaxError(error)) throw error;
      const position = /at position (\d+)/.exec(causeOf(error))?.[1] ?? 0;
      return !causeOf(error).startsWith("Unexpected end") && Number(position) < text.length;
    }
  }

  /** The length of the longest start that has no fault, found by halving. */
  function firstFault(text: string): number {
    let good = 0;
    let bad = text.length;
    while (bad - good > 1) {
      const middle = Math.floor((good + bad) / 2);
      if (hasFault(text.slice(0, middle))) bad = middle;
      else good = middle;
    }
    return good;
  }

  function faultAt(text: string, at: number): string {
    const char = text[at];
    if ("}]".includes(char) && text.slice(0, at).trimEnd().endsWith(",")) return "a trailing comma";
    if (char === "/") return "JSON has no comments";
    return char === "\ufffd" ? "not UTF-8 text" : `unexpected ${JSON.stringify(char)}`;
  }

  /** Checks a value and gives it a type. `where` names it in a refusal. */
  export type Schema<T> = (value: unknown, where: string) => T;
  export type Parsed<S> = S extends Schema<infer T> ? T : never;

  function checked<T>(expected: string, test: (value: unknown) => boolean): Schema<T> {
    return (value, where) => {
      demand(value !== undefined, `${where} is missing`);
      demand(test(value), `${where} must be ${expected}`);
      return value as T;
    };
  }

  const isText = (value: unknown): boolean => typeof value === "string";
  const isTexts = (value: unknown): boolean => Array.isArray(value) && value.every(isText);

  export const string = checked<string>("text", isText);
  export const strings = checked<string[]>("a list of texts", isTexts);
  export const boolean = checked<boolean>("true or false", (value) => typeof value === "boolean");
  export const anyList = checked<unknown[]>("a list", Array.isArray);
  export const anything: Schema<unknown> = (value) => value;
  export const number = checked<number>("a number", Number.isFinite);
  export const positive = checked<number>(
    "a number above 0",
    (value) => typeof value === "number" && value > 0,
  );

  /** One text, or a list of them. */
  export const words: Schema<string[]> = (value, where) =>
    checked<string[]>("text or a list of texts", isTexts)([value].flat(), where);

  export function integer(least: number): Schema<number> {
    return (value, where) => {
      const given = positive(value, where);
      const isValid = Number.isInteger(given) && given >= least;
      demand(isValid, `${where} must be a whole number, ${least} or more`);
      return given;
    };
  }

  export function oneOf<const T extends string>(members: readonly T[]): Schema<T> {
    return checked(`one of ${members.join(", ")}`, (value) => Basics.isOneOf(members, value));
  }

  export function optional<T>(schema: Schema<T>): Schema<T | undefined> {
    return (value, where) => (value === undefined ? undefined : schema(value, where));
  }

  /** `otherwise` stands in for an absent value, and is checked like one that was given. */
  export function withDefault<T>(schema: Schema<T>, otherwise: unknown): Schema<T> {
    return (value, where) => schema(value ?? otherwise, where);
  }

  /** The place of what lies inside `file: "key"` is `file: key`. */
  function inside(where: string): string {
    return where.replace(/"([^"]+)"$/, "$1");
  }

  export function listOf<T>(schema: Schema<T>): Schema<T[]> {
    return (value, where) =>
      anyList(value, where).map((item, index) => schema(item, `${inside(where)}[${index}]`));
  }

  /** An object with any keys, and values of one kind. */
  export function tableOf<T>(schema: Schema<T>): Schema<Record<string, T>> {
    return (value, where) => {
      demand(isObject(value), `${where} must be an object`);
      const check = ([key, item]: [string, unknown]) =>
        [key, schema(item, `${inside(where)}."${clip(key, 60)}"`)] as const;
      return Object.fromEntries(Object.entries(value).map(check));
    };
  }

  export type Shape = Record<string, Schema<unknown>>;
  export type ParsedShape<S extends Shape> = { [Key in keyof S]: Parsed<S[Key]> };

  /** An object with just these keys. Those that stay undefined are left out. */
  export function object<S extends Shape>(shape: S): Schema<ParsedShape<S>> {
    const keys = Object.keys(shape);
    return (value, where) => {
      demand(isObject(value), `${where} must be an object`);
      const stranger = Object.keys(value).find((key) => !keys.includes(key));
      if (stranger !== undefined) {
        const known = keys.join(", ");
        throw new Refusal(
          `${inside(where)}: unknown key "${clip(stranger, 40)}" (known: ${known})`,
        );
      }
      const fields = keys.map((key) => [key, shape[key](value[key], `${inside(where)}: "${key}"`)]);
      return Object.fromEntries(fields.filter(([, field]) => field !== undefined));
    };
  }

  /** A view of another program's JSON, in which a missing or mistyped field is simply empty. */
  export class Foreign {
    constructor(readonly raw: unknown) {}

    static parse(text?: string): Foreign {
      return new Foreign(tryParse(text));
    }

    get exists(): boolean {
      return this.raw !== undefined && this.raw !== null;
    }

    /** The first of these dotted paths that has a value. With none, the value itself. */
    at(...paths: string[]): Foreign {
      for (const keys of paths) {
        const found = keys.split(".").reduce((value, key) => Object(value)[key], this.raw);
        if (found !== undefined && found !== null) return new Foreign(found);
      }
      return paths.length ? new Foreign(undefined) : this;
    }

    text(...paths: string[]): string {
      const { raw } = this.at(...paths);
      return typeof raw === "string" ? raw : "";
    }

    number(...paths: string[]): number | undefined {
      const { raw } = this.at(...paths);
      return typeof raw === "number" ? raw : undefined;
    }

    isTrue(...paths: string[]): boolean {
      return this.at(...paths).raw === true;
    }

    has(...paths: string[]): boolean {
      return this.at(...paths).exists;
    }

    /** A list's items. Any other value is a list of one. */
    list(...paths: string[]): Foreign[] {
      const found = this.at(...paths);
      return found.exists ? [found.raw].flat().map((item) => new Foreign(item)) : [];
    }

    entries(...paths: string[]): [key: string, value: Foreign][] {
      const { raw } = this.at(...paths);
      const pairs = isObject(raw) ? Object.entries(raw) : [];
      return pairs.map(([key, value]) => [key, new Foreign(value)]);
    }
  }
}

/** Globs and regular expressions. Shell words, rule words and path classes share one compiler. */
namespace Globs {
  const { Cache, remember, unless } = Basics;

  const POSIX_CLASSES = new Map([
    ["alnum", "A-Za-z0-9"],
    ["alpha", "A-Za-z"],
    ["blank", " \\t"],
    ["cntrl", "\\x00-\\x1f\\x7f"],
    ["digit", "0-9"],
    ["graph", "!-~"],
    ["lower", "a-z"],
    ["print", " -~"],
    ["punct", "!-/:-@\\[-`{-~"],
    ["space", "\\s"],
    ["upper", "A-Z"],
    ["word", "\\w"],
    ["xdigit", "0-9A-Fa-f"],
  ]);
  const NOTHING = /(?!)/;
  const regexes = new Cache<RegExp | string>(20_000);
  const wordTests = new Cache<(text: string) => boolean>(20_000);

  export function anyOf(...choices: RegExp[]): RegExp {
    return new RegExp(choices.map((choice) => choice.source).join("|"));
  }

  export function escapeRegex(text: string): string {
    return text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  }

  export function escapeGlob(text: string): string {
    return text.replace(/[\\*?[]/g, "\\$&");
  }

  function withClasses(text: string): string {
    return text.replace(/\[:(\w+):\]/g, (all, name) => POSIX_CLASSES.get(name) ?? all);
  }

  /** A regular expression, compiled once. `where` names it if it is faulty. */
  export function regex(source: string, flags = "i", where = "a pattern"): RegExp {
    const compiled = remember(regexes, `${flags}/${source}`, () => compileOrSayWhy(source, flags));
    if (typeof compiled !== "string") return compiled;
    throw new Basics.Refusal(`${where} is not a regular expression:${compiled}`);
  }

  function compileOrSayWhy(source: string, flags: string): RegExp | string {
    try {
      return new RegExp(source, flags);
    } catch (error) {
      if (!Json.isSyntaxError(error)) throw error;
      return Basics.causeOf(error).split(":").pop() ?? "";
    }
  }

  /** As in `grep -E`: `^` and `$` hold at each line, and `\<` and `\>` are the edges of a word. */
  export function pattern(source: string, where?: string, flags = "m"): RegExp {
    const asEdge = (all: string, char: string): string => ("<>".includes(char) ? "\\b" : all);
    return regex(withClasses(source).replace(/\\(.)/g, asEdge), flags, where);
  }

  const GLOB_TOKEN = /\\.|\*+|\[[!^]?(?:\[:\w+:\]|[^\]]){1,200}\]|./gs;

  function tokenSource(token: string): string {
    if (token === "?") return ".";
    if (token.length === 1) return escapeRegex(token);
    if (token.startsWith("\\")) return escapeRegex(token.slice(1));
    return withClasses(token.replace(/^\[!/, "[^"));
  }

  /**
   * A glob of `*`, `?` and `[...]` as a test of a whole text. Each star but the last takes its
   * shortest match and keeps it, so that no glob can backtrack for ever.
   */
  export function compile(glob: string, flags = ""): RegExp {
    const betweenStars = [""];
    for (const [token] of glob.matchAll(GLOB_TOKEN)) {
      if (token.startsWith("*")) betweenStars.push("");
      else betweenStars[betweenStars.length - 1] += tokenSource(token);
    }
    const [first, ...rest] = betweenStars;
    const starred = rest.map((text, index) =>
      index < rest.length - 1 ? `(?=(.*?${text}))(?:\\${index + 1})` : `.*${text}`,
    );
    const source = `^${first}${starred.join("")}$`;
    return unless(Json.isSyntaxError, () => new RegExp(source, `s${flags}`)) ?? NOTHING;
  }

  /** Whether a text is among the `a|b*|c` of a rule's word. Only the star is special there. */
  export function fits(word: string, text: string): boolean {
    return remember(wordTests, word, () => wordTest(word))(text);
  }

  function wordTest(word: string): (text: string) => boolean {
    const choices = word.split("|");
    const plain = new Set(choices);
    const starred = choices
      .filter((choice) => choice.includes("*"))
      .map((choice) => compile(choice.split("*").map(escapeGlob).join("*")));
    return (text) => plain.has(text) || starred.some((glob) => glob.test(text));
  }

  /** One name of a path glob: plain text, a glob, or `**` for any number of names. */
  type Segment = string | RegExp;

  /**
   * Path globs, without regard to case, since the disk may have none. One that starts with `/` or
   * `~/` is anchored there, and any other matches at any depth. `!glob` is an exception.
   */
  export class PathSet {
    private readonly included: Segment[][];
    private readonly excepted: Segment[][];

    constructor(globs: string[], home: string) {
      const isException = (glob: string): boolean => glob.startsWith("!");
      const exceptions = globs.filter(isException).map((glob) => glob.slice(1));
      this.included = globs.filter((glob) => !isException(glob)).map((g) => segmentsOf(g, home));
      this.excepted = exceptions.map((glob) => segmentsOf(glob, home));
    }

    get isEmpty(): boolean {
      return this.included.length === 0;
    }

    /** Names at or above `below` take no part in a match at any depth. */
    has(file: string, below = "/"): boolean {
      const names = namesOf(file);
      const first = Files.contains(below, file) ? namesOf(below).length : 0;
      const matches = (glob: Segment[]): boolean =>
        matchesFrom(glob, 0, names, glob[0] === "**" ? first : 0);
      return this.included.some(matches) && !this.excepted.some(matches);
    }
  }

  /** macOS keeps /tmp, /var and /etc under /private. */
  function namesOf(file: string): string[] {
    const lower = file.toLowerCase().replace(/^\/private(?=\/(?:tmp|var|etc)(?:\/|$))/, "");
    return lower.split("/").filter(Boolean);
  }

  function segmentsOf(glob: string, home: string): Segment[] {
    const isAnchored = /^(\/|~\/|~$)/.test(glob);
    const whole = isAnchored ? glob.replace(/^~/, () => escapeGlob(home)) : `**/${glob}`;
    const isPlain = (name: string): boolean => name === "**" || !/[\\*?[]/.test(name);
    return namesOf(whole).map((name) => (isPlain(name) ? name : compile(name)));
  }

  function matchesFrom(glob: Segment[], index: number, names: string[], at: number): boolean {
    const segment = glob[index];
    if (segment === undefined) return at === names.length;
    if (segment === "**") {
      for (let next = at; next <= names.length; next++) {
        if (matchesFrom(glob, index + 1, names, next)) return true;
      }
      return false;
    }
    if (at >= names.length) return false;
    const isMatch = typeof segment === "string" ? segment === names[at] : segment.test(names[at]);
    return isMatch && matchesFrom(glob, index + 1, names, at + 1);
  }
}

/** The rules in force in a folder: shipped, the user's, and the project's as far as trusted. */
namespace Rules {
  const { LIMIT, Cache, atMost, clip, problemOf, remember, stored } = Basics;
  const { listOf, object, oneOf, optional, string, strings, tableOf, withDefault } = Json;
  type Environment = Basics.Environment;

  const SEVERITIES = ["off", "info", "warning", "ask", "critical"] as const;
  export type Severity = (typeof SEVERITIES)[number];

  export function rank(severity: Severity): number {
    return SEVERITIES.indexOf(severity);
  }

  /** What a step can do to a path. A wipe is a delete in bulk; a patch changes a file in part. */
  export const FILE_CHANGES = [
    "wipe",
    "delete",
    "overwrite",
    "edit",
    "patch",
    "append",
    "move",
    "touch",
    "permit",
  ] as const;

  const OTHER_EFFECTS = [
    "remote-delete",
    "query",
    "code",
    "print-secret",
    "stage-secret",
    "copy-secret",
    "send-secret",
    "run-download",
    "fork-bomb",
    "push-over-main",
    "delete-resource",
    "unfollowed",
  ] as const;

  /** The ways of finding what a match puts at stake. Stakes has a function for each. */
  const STAKE_KINDS = [
    "files",
    "moved",
    "protected",
    "edits",
    "path-edits",
    "untracked",
    "branches",
    "stashes",
    "checkouts",
    "database",
    "secret",
    "tracked-copy",
    "existing",
    "guard-process",
  ] as const;
  export type StakeKind = (typeof STAKE_KINDS)[number];

  const PATH_CLASSES = {
    unmistakable: strings,
    regenerable: strings,
    precious: strings,
    installed: strings,
    tempRoot: strings,
    data: strings,
    vital: strings,
    device: strings,
    system: strings,
    secret: strings,
    guard: strings,
  };
  type ShippedClass = keyof typeof PATH_CLASSES;

  /** Classes that come from the agents' records, and from the user. */
  const COMPUTED_CLASSES = ["agentSettings", "projectSettings", "protected"] as const;
  export type PathClass = ShippedClass | (typeof COMPUTED_CLASSES)[number];

  /** What a user may write. docs/rules.md explains each field. */
  const USER_FIELDS = {
    name: string,
    pattern: optional(string),
    severity: optional(oneOf(SEVERITIES)),
    description: optional(string),
    instead: optional(string),
    run: optional(Json.words),
    without: optional(string),
    values: optional(string),
    text: optional(string),
    unless: optional(string),
    context: optional(string),
  };
  const userRule = object(USER_FIELDS);

  const shippedRule = object({
    ...USER_FIELDS,
    severity: oneOf(SEVERITIES),
    /** The kinds of effect that it is about, and the class of their paths. */
    does: optional(listOf(oneOf([...FILE_CHANGES, ...OTHER_EFFECTS]))),
    writes: optional(
      oneOf([...(Object.keys(PATH_CLASSES) as ShippedClass[]), ...COMPUTED_CLASSES]),
    ),
    /** It holds on other hosts too. */
    anywhere: optional(Json.boolean),
    loses: optional(oneOf(STAKE_KINDS)),
    /** An everyday overwrite, which is saved without a word. */
    routine: optional(Json.boolean),
    /** It keeps guard itself running, and so holds during a pause. */
    protectsGuard: optional(Json.boolean),
    /** Examples, which the tests run. */
    match: strings,
    miss: strings,
  });

  /** "guard" marks a refusal of guard's own, such as a limit. */
  export type Layer = "shipped" | "user" | "project" | "untrusted" | "guard";

  export interface Rule extends Partial<Json.Parsed<typeof shippedRule>> {
    name: string;
    severity: Severity;
    layer: Layer;
    /** The file in which the user can change it. */
    file?: string;
    /** Its `run` is the user's, so guard assumes nothing about that program's flags. */
    hasOwnShape?: boolean;
  }

  /** How one program reads its flags. Each field is a rule word, as in `-a|--b*`. */
  const flagTable = object({
    values: optional(string),
    switches: optional(string),
    chdir: optional(string),
    /** Long options, where the program accepts any unambiguous start of one. */
    abbreviates: optional(strings),
  });
  export type FlagTable = Partial<Json.Parsed<typeof flagTable>>;

  const shippedFile = object({
    rules: listOf(shippedRule),
    paths: object(PATH_CLASSES),
    names: object({
      harmlessFlags: strings,
      secretVariables: strings,
      authFlags: strings,
      readers: strings,
      talkers: strings,
      plainWrappers: strings,
      revealers: strings,
      sqlClients: strings,
      waitingTools: strings,
      delegatingTools: strings,
      pollingCommands: strings,
      profiles: strings,
    }),
    /** Programs that only read as long as they get no flag but these. */
    readerFlags: tableOf(string),
    flags: tableOf(flagTable),
    masks: object({ credentials: strings, positions: strings, personal: strings }),
    /** Dollars for a million tokens. `long` holds for a prompt of more than `longFrom` tokens. */
    models: tableOf(
      object({
        price: listOf(Json.number),
        long: optional(listOf(Json.number)),
        longFrom: optional(Json.positive),
        window: optional(Json.positive),
      }),
    ),
  });

  let shippedData: Json.Parsed<typeof shippedFile> | undefined;

  /** The rules.json beside guard.js, checked on first use. */
  export function shipped(): Json.Parsed<typeof shippedFile> {
    const file = path.join(__dirname, "rules.json");
    shippedData ??= shippedFile(Json.parse(Files.readText(file) ?? "", file), file);
    return shippedData;
  }

  const nameWords = new Map<string, string>();

  /** Whether a text is in one of the shipped lists of names. */
  export function isListed(list: keyof ReturnType<typeof shipped>["names"], text: string): boolean {
    const word = remember(nameWords, list, () => shipped().names[list].join("|"));
    return Globs.fits(word, text);
  }

  const ruleFile = object({
    rules: withDefault(Json.anyList, []),
    paths: withDefault(
      object({ protected: withDefault(strings, []), regenerable: withDefault(strings, []) }),
      {},
    ),
  });

  /** One file of rules, as read. */
  interface Source {
    file: string;
    layer: "user" | "project" | "untrusted";
    text?: string;
    problem?: string;
  }

  /** The rules and path classes in force. A faulty file or rule is named, and left out. */
  export class RuleSet {
    readonly problems: string[] = [];
    /** What an untrusted project file would do once it is trusted. */
    readonly awaitingTrust: string[] = [];
    private readonly byName = new Map<string, Rule>();
    private readonly globs: Record<PathClass, string[]>;
    private readonly classes = new Map<PathClass, Globs.PathSet>();

    constructor(
      private readonly home: string,
      sources: Source[],
      agentPaths: AgentPaths,
    ) {
      const { rules, paths } = shipped();
      this.globs = { ...paths, ...agentPaths, protected: [] };
      for (const rule of rules) this.byName.set(rule.name, { ...rule, layer: "shipped" });
      for (const source of sources) {
        const problem = source.problem ?? problemOf(() => this.addLayer(source));
        if (problem) this.problems.push(problem);
      }
    }

    /** Those that are not switched off. */
    get rules(): Rule[] {
      return [...this.byName.values()].filter((rule) => rule.severity !== "off");
    }

    paths(name: PathClass): Globs.PathSet {
      return remember(this.classes, name, () => new Globs.PathSet(this.globs[name], this.home));
    }

    private addLayer(source: Source): void {
      const { file, text } = source;
      if (text === undefined) return;
      const { rules, paths } = ruleFile(Json.parse(text, file), file);
      atMost(rules.length, LIMIT.rules, `${file}: it has more than # rules`);
      this.addPaths("protected", paths.protected, source);
      if (source.layer !== "untrusted") this.addPaths("unmistakable", paths.regenerable, source);
      else if (paths.regenerable.length) this.awaitingTrust.push("paths.regenerable");
      for (const [index, entry] of rules.entries()) {
        const where = `${file}: rules[${index}]`;
        const problem = problemOf(() => this.addRule(userRule(entry, where), source, where));
        if (problem) this.problems.push(problem);
      }
    }

    /**
     * As in .gitignore, a folder stands for all that it holds, and a leading slash in a project's
     * file for the project. An untrusted file gets no exceptions, which could loosen a glob.
     */
    private addPaths(name: PathClass, globs: string[], { file, layer }: Source): void {
      const project = Globs.escapeGlob(path.resolve(file, "../.."));
      const usable = globs.filter((glob) => layer !== "untrusted" || isTame(glob));
      const anchored = usable.flatMap((glob) => {
        const fromProject = layer !== "user" && /^\.?\//.test(glob);
        return fromProject
          ? [glob, project + glob.replace(/^\./, "")]
          : [glob.replace(/^\.\//, "")];
      });
      this.globs[name] = [...this.globs[name], ...anchored.map((glob) => `${glob}/**`)];
    }

    private addRule(given: UserRule, source: Source, where: string): void {
      const lower = this.byName.get(given.name);
      const severity = given.severity ?? lower?.severity;
      demand(severity, `${where}: "severity" is missing`);
      const canMatch = lower || given.pattern || given.run || severity === "off";
      demand(
        canMatch,
        `${where}: "pattern" is missing, and no lower layer has a rule of this name`,
      );
      const rule: Rule = { ...given, severity, layer: source.layer, file: source.file };
      if (source.layer === "untrusted") {
        this.tighten(rule, lower, where);
        return;
      }
      for (const key of ["pattern", "text", "unless", "context"] as const) {
        Globs.pattern(given[key] ?? "", `${where}: "${key}"`);
      }
      if (given.run) rule.hasOwnShape = true;
      const kept = given.pattern ? { description: lower?.description } : lower;
      this.byName.set(rule.name, { ...kept, ...rule });
    }

    /** An untrusted file may raise a severity, or add a pattern beside the other rules. */
    private tighten(rule: Rule, lower: Rule | undefined, where: string): void {
      const { name, pattern, severity, layer, file, description = "" } = rule;
      if (pattern) {
        atMost(pattern.length, 1000, `${where}: until trusted, a pattern may have # characters`);
        Globs.pattern(pattern, `${where}: "pattern"`);
        const words = { name: brief(name, 60), description: brief(description, 120) };
        this.byName.set(`untrusted ${where}`, { ...words, pattern, severity, layer, file });
      } else if (lower && rank(severity) > rank(lower.severity)) {
        this.byName.set(name, { ...lower, severity, file });
      } else {
        this.awaitingTrust.push(brief(name, 60));
      }
    }
  }

  type UserRule = Json.Parsed<typeof userRule>;

  /** Untrusted words reach the model, so they are kept short. */
  function brief(text: string, length: number): string {
    return clip(text.slice(0, 200).replace(/\s+/g, " "), length);
  }

  /** Whether a glob can neither loosen another nor be slow to match. */
  function isTame(glob: string): boolean {
    return !glob.startsWith("!") && glob.length < 200 && glob.split("**").length < 4;
  }

  /** The settings files that hold guard's hook, and those of a project that can switch it off. */
  export interface AgentPaths {
    agentSettings: string[];
    projectSettings: string[];
  }

  const ruleSets = new Cache<RuleSet>(8);

  /** The files are read on each call, so that an edit applies at once. */
  export function inForce(env: Environment, cwd: string, agentPaths: AgentPaths): RuleSet {
    const sources = [stored(env, "rules.json"), ...projectFiles(env, cwd)].map((file) =>
      readSource(env, file),
    );
    const key = JSON.stringify([env.home, sources, agentPaths]);
    return remember(ruleSets, key, () => new RuleSet(env.home, sources, agentPaths));
  }

  function readSource(env: Environment, file: string): Source {
    const source: Source = { file, layer: "user" };
    source.problem = problemOf(() => {
      source.text = Files.readText(file);
    });
    if (file === stored(env, "rules.json")) return source;
    return { ...source, layer: isTrusted(env, file, source.text) ? "project" : "untrusted" };
  }

  /** The nearest project file, last. One that is not trusted cannot hide a trusted one above it. */
  export function projectFiles(env: Environment, cwd: string): string[] {
    const fileIn = (folder: string): string => path.join(folder, ".guard/rules.json");
    const hasFile = (folder: string): boolean =>
      folder !== env.home && Files.lstat(fileIn(folder)) !== undefined;
    const nearest = Files.findUp(cwd, hasFile);
    if (!nearest) return [];
    const trusted = Files.findUp(nearest, (folder) =>
      isTrusted(env, fileIn(folder), Files.peekText(fileIn(folder))),
    );
    return Basics.unique([trusted ?? nearest, nearest]).map(fileIn);
  }

  /** Trust is a file named by the hash of the path and the bytes, so an edit or a move ends it. */
  export function trustFile(env: Environment, file: string, text: string): string {
    return stored(env, `trusted/${Basics.sha256(`${file}\n${text}`)}`);
  }

  function isTrusted(env: Environment, file: string, text?: string): boolean {
    if (text === undefined) return false;
    const places = [file, inMainWorktree(file) ?? file];
    return places.some((place) => fs.existsSync(trustFile(env, place, text)));
  }

  /** The same file in the main working tree, if that repository lists this tree as its own. */
  function inMainWorktree(file: string): string | undefined {
    const root = Files.gitRoot(file);
    const pointer = root && /^gitdir: (.*)/.exec(Files.peekText(`${root}/.git`) ?? "")?.[1];
    if (!root || !pointer) return undefined;
    const gitDir = Files.realPath(path.resolve(root, pointer));
    const backLink = Files.peekText(`${gitDir}/gitdir`)?.trim() ?? "";
    const main = /^(.*)\/\.git\/worktrees\/[^/]+$/.exec(gitDir)?.[1];
    const isListedThere = Files.realPath(path.resolve(gitDir, backLink)) === `${root}/.git`;
    return main && isListedThere ? main + file.slice(root.length) : undefined;
  }

  /** The faults that a project's file would have if it were trusted. */
  export function faultsIfTrusted(env: Environment, file: string, text: string): string[] {
    const user = readSource(env, stored(env, "rules.json"));
    const sources: Source[] = [user, { file, text, layer: "project" }];
    const { problems } = new RuleSet(env.home, sources, { agentSettings: [], projectSettings: [] });
    return problems.filter((problem) => problem.startsWith(file));
  }
}

/** The part of config.json that the hook reads. WatchConfig reads the rest. */
namespace Settings {
  const { boolean, object, positive, strings, withDefault } = Json;

  export const FIELDS = {
    resident: withDefault(boolean, true),
    checkpoints: withDefault(
      object({
        enabled: withDefault(boolean, true),
        maxFileMB: withDefault(positive, 100),
        maxProjectMB: withDefault(positive, 1024),
        maxFiles: withDefault(positive, 50_000),
        maxStoreMB: withDefault(positive, 2048),
        days: withDefault(positive, 14),
        exclude: withDefault(strings, []),
      }),
      {},
    ),
  };

  export type Values = Json.ParsedShape<typeof FIELDS> & { problem?: string };
  export type Limits = Values["checkpoints"];

  /** A faulty file gives the defaults, and its `problem`. */
  export function read(env: Basics.Environment): Values {
    const file = Basics.stored(env, "config.json");
    let values = object(FIELDS)({}, file);
    const problem = Basics.problemOf(() => {
      const config = new Json.Foreign(Json.parse(Files.readText(file) ?? "{}", file));
      const own = Object.keys(FIELDS).map((key) => [key, config.at(key).raw]);
      values = object(FIELDS)(Object.fromEntries(own), file);
    });
    return { ...values, problem };
  }
}

/** Text of which guard may know only a part, such as `build/$NAME` or a program's output. */
namespace Values {
  /**
   * What is known about an unknown stretch:
   * - secret: from a secret file or a tool's token. It may be neither printed nor sent.
   * - token: a variable named like a secret. It may be sent, since that is its use.
   * - environment: all the variables. They may be printed, but not sent.
   * - download: from the network.
   * - listed: a name from a listing of files, and so not empty.
   */
  const TRAITS = ["secret", "token", "environment", "download", "listed"] as const;
  export type Trait = (typeof TRAITS)[number];

  interface Gap {
    readonly traits: readonly Trait[];
  }

  export interface Uncertain {
    readonly parts: readonly (string | Gap)[];
  }

  export type Value = string | Uncertain;

  /** Past this many parts, only the start of a value is kept. */
  const MOST_PARTS = 400;

  export function unknown(...traits: Trait[]): Uncertain {
    return { parts: [{ traits }] };
  }

  export const UNKNOWN = unknown();

  export function isKnown(value: Value | undefined): value is string {
    return typeof value === "string";
  }

  function partsOf(value: Value): readonly (string | Gap)[] {
    return isKnown(value) ? [value] : value.parts;
  }

  function traitsOf(parts: readonly (string | Gap)[]): Trait[] {
    return Basics.unique(parts.flatMap((part) => (typeof part === "string" ? [] : part.traits)));
  }

  export function has(value: Value, trait: Trait): boolean {
    return !isKnown(value) && traitsOf(value.parts).includes(trait);
  }

  /** What is left of values that went through a program which guard does not follow. */
  export function blur(...values: Value[]): Uncertain {
    return unknown(...traitsOf(values.flatMap(partsOf)).filter((trait) => trait !== "listed"));
  }

  export function without(value: Value, unwanted: Trait): Value {
    if (isKnown(value)) return value;
    const cleaned = (part: string | Gap): string | Gap =>
      typeof part === "string" ? part : { traits: part.traits.filter((it) => it !== unwanted) };
    return { parts: value.parts.map(cleaned) };
  }

  function bounded(text: string): string {
    Basics.atMost(text.length, 2 * Basics.LIMIT.payloadBytes, "a value grows past #");
    return text;
  }

  function addPart(parts: (string | Gap)[], part: string | Gap): void {
    const last = parts.at(-1);
    if (typeof last === "string" && typeof part === "string") {
      parts[parts.length - 1] = bounded(last + part);
    } else if (
      typeof last === "object" &&
      (typeof part === "object" || parts.length > MOST_PARTS)
    ) {
      parts[parts.length - 1] = { traits: traitsOf([last, part]) };
    } else if (part !== "") {
      parts.push(part);
    }
  }

  export function join(values: readonly Value[], glue: Value = ""): Value {
    const present = glue ? values : values.filter((value) => value !== "");
    if (present.length === 1) return present[0];
    const parts: (string | Gap)[] = [];
    for (const [index, value] of present.entries()) {
      const added = index > 0 ? [...partsOf(glue), ...partsOf(value)] : partsOf(value);
      for (const part of added) addPart(parts, part);
    }
    const [first = ""] = parts;
    return parts.length <= 1 && typeof first === "string" ? first : { parts };
  }

  export function concat(...values: Value[]): Value {
    return join(values);
  }

  /** As text, with `gap` for each unknown stretch and `known` applied to the rest. */
  export function show(value: Value, gap = "<unknown>", known = (text: string) => text): string {
    const shown = partsOf(value).map((part) => (typeof part === "string" ? known(part) : gap));
    return shown.join("");
  }

  /** The text before the first unknown stretch. */
  export function knownStart(value: Value): string {
    const [first] = partsOf(value);
    return typeof first === "string" ? first : "";
  }

  export function startsWithDownload(value: Value): boolean {
    const first = partsOf(value).find((part) => typeof part !== "string" || part.trim());
    return typeof first === "object" && first.traits.includes("download");
  }

  export function isSame(one: Value, other: Value): boolean {
    return one === other || (!isKnown(one) && !isKnown(other) && lower(one) === lower(other));
  }

  // To parse or split a value, each gap is lowered to one character and raised again afterwards.
  // They are Unicode's 32 noncharacters, one for each set of traits. No other section sees them
  // but the shell reader, for which they are letters like any other.
  const FIRST_STAND_IN = 0xfdd0;
  const STAND_IN = /([\ufdd0-\ufdef])/;

  export function lower(value: Value): string {
    if (isKnown(value)) return value;
    const standIn = ({ traits }: Gap): string =>
      String.fromCharCode(FIRST_STAND_IN + Basics.sum(traits.map((it) => 2 ** TRAITS.indexOf(it))));
    return value.parts.map((part) => (typeof part === "string" ? part : standIn(part))).join("");
  }

  export function raise(text: string): Value {
    if (!STAND_IN.test(text)) return text;
    const gapFor = (standIn: string): Value => {
      const bits = standIn.charCodeAt(0) - FIRST_STAND_IN;
      return unknown(...TRAITS.filter((_, index) => bits & (2 ** index)));
    };
    return join(
      text.split(STAND_IN).map((piece) => (STAND_IN.test(piece) ? gapFor(piece) : piece)),
    );
  }

  /** Applies a function of text to a value. It must treat each character as a whole. */
  export function edit(value: Value, change: (text: string) => string): Value {
    return raise(change(lower(value)));
  }

  /** The same, for a function that gives several texts. */
  export function pieces(value: Value, cut: (text: string) => string[]): Value[] {
    return cut(lower(value)).map(raise);
  }

  export function linesOf(value: Value): Value[] {
    return pieces(value, (text) => text.split(/[\n\0]/).filter(Boolean));
  }
}

/** Shell text to a tree. It reads bash's grammar, and zsh's additions to it. */
namespace Reader {
  const { LIMIT, atMost } = Basics;

  export type Dialect = "bash" | "zsh";
  export type Word = Part[];

  /** `${flags name[index] operator word}` */
  export interface Parameter {
    kind: "parameter";
    name: string;
    quoted: boolean;
    /** `#` or `!`; in zsh also `=`, `~` or `(flags)`. */
    flags?: string;
    index?: string;
    /** "other" for one that guard does not model. */
    operator?: string;
    word?: Word;
    /** zsh's `:h`, `:t` and the like, as their letters. */
    modifiers?: string;
  }

  export type Part =
    | { kind: "text"; text: Values.Value; quoted: boolean }
    | Parameter
    /** `$(...)` or backquotes; with `asFile`, `<(...)` or `>(...)`. */
    | { kind: "command"; body: Tree; quoted: boolean; asFile?: boolean }
    /** Arithmetic, of which only the substitutions inside matter. */
    | { kind: "arithmetic"; word: Word }
    /** An extended glob such as `!(a|b)`, which may match any name. */
    | { kind: "pattern"; word: Word }
    /** zsh's `(.)` after a glob, which only narrows it, unless it lets dot files in. */
    | { kind: "qualifier"; letters: string }
    | { kind: "array"; words: Word[] };

  /** A heredoc's target is its body. */
  export interface Redirect {
    descriptor: string;
    operator: string;
    target: Word;
  }

  export interface Arm {
    patterns: Word[];
    body: Tree;
    fallsThrough: boolean;
  }

  export type Tree =
    | { kind: "simple"; words: Word[] }
    | { kind: "redirected"; body: Tree; redirects: Redirect[] }
    | { kind: "pipeline"; items: Tree[]; negated: boolean }
    | { kind: "chain"; first: Tree; links: { onSuccess: boolean; item: Tree }[] }
    | { kind: "list"; items: Tree[] }
    | { kind: "subshell"; body: Tree }
    | { kind: "if"; condition: Tree; body: Tree; otherwise?: Tree }
    | { kind: "while"; condition: Tree; body: Tree; until: boolean }
    | { kind: "for"; name: string; words: Word[]; body: Tree }
    | { kind: "case"; word: Word; arms: Arm[] }
    | { kind: "function"; name: string; body: Tree };

  export class UnreadableError extends Basics.Refusal {}

  /** Throws on the first error. */
  export function read(text: Values.Value, dialect: Dialect = "bash"): Tree {
    return new Parser(Values.lower(text), dialect === "zsh", 0).program();
  }

  export function literal(text: Values.Value, quoted = true): Part {
    return { kind: "text", text, quoted };
  }

  const ESCAPES = new Map(
    Object.entries({ a: "\x07", b: "\b", e: "\x1b", f: "\f", n: "\n", r: "\r", t: "\t", v: "\v" }),
  );
  const ESCAPE = /\\(?:([0-7]{1,3})|x([\da-fA-F]{1,2})|u([\da-fA-F]{1,4})|(.))/gs;

  /** Backslash escapes as in `$'...'` and printf. A byte above 127 stays a byte of a name. */
  export function withEscapes(text: string): string {
    const replaced = text.replace(ESCAPE, (all, octal, hex, wide, char) => {
      if (char) return ESCAPES.get(char) ?? ("\\'\"?".includes(char) ? char : all);
      if (wide) return String.fromCharCode(Number.parseInt(wide, 16));
      return Files.decode(Buffer.of(octal ? Number.parseInt(octal, 8) : Number.parseInt(hex, 16)));
    });
    const native = Files.native(replaced);
    return typeof native === "string" ? native : Files.decode(native);
  }

  const TOKEN = {
    blank: /(?:[ \t]|\\\n)*(?:#[^\n]*)?/y,
    keyword:
      /(?:if|then|elif|else|fi|for|select|while|until|do|done|case|esac|function|\{|\}|\[\[)(?=[\s;&|()<>]|$)/y,
    closer: /(?:then|elif|else|fi|do|done|esac|\})(?=[\s;&|()<>]|$)|\)|;[;&]|$/y,
    pipelinePrefix: /(?:![ \t]+|!(?=\()|time(?: +-p)? +(?=[({]|for |while |if ))*/y,
    redirect: /(\d*|\{\w+\})(<<<|<<-|<<|<>|<&|>&|>>|>\||<(?!\()|>(?!\())|(&>>|&>)/y,
    functionName: /([^\s;&|()<>'"`$=\\]+)[ \t]*\([ \t]*\)/y,
    name: /[^\s;&|()<>]+/y,
    in: /in(?=[\s;]|$)/y,
    plain: /[^ \t\n;&|()<>'"`$\\]+/y,
    inQuotes: /[^"`$\\]+/y,
    parameter:
      /([#!](?=[\w@*]))?([A-Za-z_]\w*|\d+|[@*#?$!-])?(?:\[([\w@*-]*)\])?(:?[-=+?]|##?|%%?|\/\/?)?/y,
    zshFlags: /(?:[=~^]|\([^()]*\))+/y,
    zshModifiers: /(?::[aAhtrePlu])+/y,
    zshQualifier: /\(([^()|\s]+)\)(?=[\s;&|)]|$)/y,
    zshChoice: /\([\w.*?/-]+(?:\|[\w.*?/-]+)+\)/y,
    zshAnonymousFunction: /(?:function[ \t]*)?\(\)\s*\{|function[ \t]+\{/y,
    zshNumberRange: /<\d*-\d*>/y,
    zshClosingBrace: /\}(?=[\s;&|)]|$)/y,
  };

  /** One method for each construct of the grammar. */
  class Parser {
    private at = 0;
    private heredocs: { redirect: Redirect; delimiter: string; expands: boolean }[] = [];

    constructor(
      private readonly text: string,
      private readonly isZsh: boolean,
      private depth: number,
    ) {}

    program(): Tree {
      const tree = this.list();
      return this.at < this.text.length ? this.fail("a command") : tree;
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
      this.at += match?.[0].length ?? 0;
      return match;
    }

    /** Takes a token that only zsh has. */
    private takeInZsh(token: RegExp): RegExpExecArray | null {
      return this.isZsh ? this.take(token) : null;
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

    private nested<T>(readInner: () => T): T {
      this.depth++;
      atMost(this.depth, LIMIT.nesting, "the command nests more than # deep");
      const result = readInner();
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
      this.expect(closer);
      return body;
    }

    private chain(): Tree {
      const first = this.pipeline();
      const links = [];
      for (;;) {
        const operator = this.blanks().take(/&&|\|\|/y)?.[0];
        if (!operator) return links.length ? { kind: "chain", first, links } : first;
        links.push({ onSuccess: operator === "&&", item: this.newlines().pipeline() });
      }
    }

    private pipeline(): Tree {
      const prefix = this.take(TOKEN.pipelinePrefix)?.[0] ?? "";
      const negated = (prefix.match(/!/g)?.length ?? 0) % 2 === 1;
      const items = [this.command()];
      while (this.blanks().take(/\|&|\|(?!\|)/y)) items.push(this.newlines().command());
      return items.length > 1 || negated ? { kind: "pipeline", items, negated } : items[0];
    }

    private command(): Tree {
      const redirects: Redirect[] = [];
      const readRedirects = (): void => {
        for (let next = this.redirect(); next; next = this.redirect()) redirects.push(next);
      };
      const body = this.compound() ?? { kind: "simple", words: this.words(readRedirects) };
      readRedirects();
      if (redirects.length) return { kind: "redirected", body, redirects };
      return body.kind === "simple" && !body.words.length ? this.fail("a command") : body;
    }

    private compound(): Tree | undefined {
      const arithmetic = this.arithmetic();
      if (arithmetic) return { kind: "simple", words: [[literal("test")], [arithmetic]] };
      if (this.takeInZsh(TOKEN.zshAnonymousFunction)) {
        return this.anonymousFunction();
      }
      if (this.got("(")) return { kind: "subshell", body: this.listUntil(")") };
      if (this.takeInZsh(/repeat[ \t]+/y)) return this.repeatClause();
      const keyword = this.take(TOKEN.keyword)?.[0];
      switch (keyword) {
        case "{":
          return this.group();
        case "if":
          return this.ifClause();
        case "case":
          return this.caseClause();
        case "[[":
          return this.testClause();
        case "for":
        case "select":
          return this.forClause();
        case "while":
        case "until":
          return this.whileClause(keyword === "until");
        case "function":
        case undefined:
          return this.functionDefinition(keyword !== undefined);
        default:
          return this.fail(`a command before ${keyword}`);
      }
    }

    private group(): Tree {
      const body = this.listUntil("}");
      if (!this.blanks().takeInZsh(/always[ \t]+\{/y)) return body;
      return { kind: "list", items: [body, this.listUntil("}")] };
    }

    /** zsh's `() { body } arguments`, which runs at once. */
    private anonymousFunction(): Tree {
      const name = `(anonymous ${this.at})`;
      const definition: Tree = { kind: "function", name, body: this.group() };
      const call: Tree = {
        kind: "simple",
        words: [[literal(name)], ...this.words(() => undefined)],
      };
      return { kind: "list", items: [definition, call] };
    }

    private functionDefinition(hasKeyword: boolean): Tree | undefined {
      let name = this.blanks().take(TOKEN.functionName)?.[1];
      if (hasKeyword) name ??= this.take(TOKEN.name)?.[0];
      if (!name) return undefined;
      return { kind: "function", name, body: this.nested(() => this.newlines().command()) };
    }

    private ifClause(): Tree {
      const condition = this.listUntil("");
      if (!this.got("then")) return this.shortIfClause(condition);
      const body = this.listUntil("");
      if (this.got("elif")) {
        return { kind: "if", condition, body, otherwise: this.nested(() => this.ifClause()) };
      }
      if (this.got("else")) return { kind: "if", condition, body, otherwise: this.listUntil("fi") };
      this.expect("fi");
      return { kind: "if", condition, body };
    }

    /** zsh's `if [[ a ]] b`, and `if [[ a ]] { b } else { c }`. */
    private shortIfClause(condition: Tree): Tree {
      if (!this.isZsh || this.peek(TOKEN.closer)) this.fail("then");
      const body = this.nested(() => this.chain());
      if (this.blanks().got("elif")) {
        return { kind: "if", condition, body, otherwise: this.nested(() => this.ifClause()) };
      }
      const otherwise = this.got("else") ? this.nested(() => this.blanks().chain()) : undefined;
      return { kind: "if", condition, body, otherwise };
    }

    private whileClause(until: boolean): Tree {
      const condition = this.listUntil("");
      return { kind: "while", condition, body: this.loopBody(), until };
    }

    private forClause(): Tree {
      const counter = this.blanks().arithmetic();
      const name = counter ? "_" : (this.take(TOKEN.name)?.[0] ?? this.fail("a name after for"));
      const words = counter ? [[counter]] : this.forWords();
      return { kind: "for", name, words, body: this.loopBody() };
    }

    private forWords(): Word[] {
      if (this.newlines().take(TOKEN.in)) return this.words(() => this.blanks());
      if (!this.takeInZsh(/\(/y)) return [[{ kind: "parameter", name: "@", quoted: true }]];
      const words = this.words(() => this.newlines());
      this.expect(")");
      return words;
    }

    private repeatClause(): Tree {
      const count: Part = { kind: "arithmetic", word: this.word() };
      return { kind: "for", name: "_", words: [[count]], body: this.loopBody() };
    }

    private loopBody(): Tree {
      this.blanks().got(";");
      if (this.newlines().got("{")) return this.listUntil("}");
      if (this.isZsh && this.peek(TOKEN.keyword)?.[0] !== "do") {
        return this.nested(() => this.chain());
      }
      this.expect("do");
      return this.listUntil("done");
    }

    private caseClause(): Tree {
      const word = this.blanks().word();
      const arms: Arm[] = [];
      if (!this.newlines().take(TOKEN.in)) this.fail("in");
      while (this.newlines().peek(TOKEN.keyword)?.[0] !== "esac") {
        this.got("(");
        const patterns = this.words(() => this.blanks().got("|") && this.blanks());
        this.expect(")");
        const body = this.listUntil("");
        const ending = this.take(/;;&|;;|;&/y)?.[0];
        arms.push({ patterns, body, fallsThrough: ending?.endsWith("&") ?? false });
        if (!ending) break;
      }
      this.expect("esac");
      return { kind: "case", word, arms };
    }

    /** `[[ ... ]]`, in which operators are words, and nothing is split or globbed. */
    private testClause(): Tree {
      const words: Word[] = [[literal("[[")]];
      while (!this.newlines().take(/\]\](?=[\s;&|()<>]|$)/y)) {
        const operator = this.take(/&&|\|\||[()<>|]/y);
        const word = operator ? [literal(operator[0])] : this.word();
        if (!word.length) this.fail("]]");
        words.push(word.map((part) => ({ ...part, quoted: true })));
      }
      return { kind: "simple", words };
    }

    private redirect(): Redirect | undefined {
      const match = this.blanks().take(TOKEN.redirect);
      if (!match) return undefined;
      const operator = match[2] ?? match[3];
      // `>!` and `&>|` write even where zsh is set not to overwrite.
      if (operator.includes(">")) this.takeInZsh(/[!|]/y);
      const start = this.blanks().at;
      const redirect = { descriptor: match[1] ?? "", operator, target: this.word() };
      if (!redirect.target.length) this.fail(`a word after ${operator}`);
      if (operator === "<<" || operator === "<<-") {
        const written = this.text.slice(start, this.at);
        const delimiter = written.replace(/'([^']*)'|"([^"]*)"|\\(.)/g, "$1$2$3");
        this.heredocs.push({ redirect, delimiter, expands: delimiter === written });
      }
      return redirect;
    }

    /** Bodies start after the next newline. As in bash, the text's end or `END)` also ends one. */
    private heredocBodies(): void {
      for (const { redirect, delimiter, expands } of this.heredocs.splice(0)) {
        const stripsTabs = redirect.operator === "<<-";
        const line = `(?<=\\n)${stripsTabs ? "\\t*" : ""}${Globs.escapeRegex(delimiter)}`;
        const lineEnd = this.depth ? "(?:\\n|$|(?=\\)))" : "(?:\\n|$)";
        const end = this.peek(new RegExp(`${line}${lineEnd}|$`, "g")) as RegExpExecArray;
        const raw = this.text.slice(this.at, end.index);
        const body = stripsTabs ? raw.replace(/^\t+/gm, "") : raw;
        this.at = end.index + end[0].length;
        redirect.target = expands ? this.expandable(body) : [textPart(body)];
      }
    }

    /** Text in which only `$`, backquotes and backslashes are special. */
    private expandable(text: string): Word {
      const inner = new Parser(text, this.isZsh, this.depth);
      return inner.nested(() => inner.quotedParts(/[^`$\\]+/y, "", "$`\\"));
    }

    private words(skip: () => unknown): Word[] {
      const words: Word[] = [];
      for (;;) {
        skip();
        const endsGroup = this.isZsh && this.depth > 0 && this.peek(TOKEN.zshClosingBrace);
        const word = endsGroup ? [] : this.word();
        if (!word.length) return words;
        words.push(word);
      }
    }

    private word(plain: RegExp = TOKEN.plain): Word {
      const parts: Word = [];
      for (;;) {
        const text = this.take(plain)?.[0] ?? "";
        const opens = this.text[this.at] === "(";
        const kept = opens && !this.isZsh ? text.replace(/[?*+@!]$/, "") : text;
        if (kept) parts.push(textPart(kept, false));
        const more = opens ? this.parenthesised(text, parts.length > 0) : this.special();
        if (!more) return parts;
        for (const part of more) parts.push(part);
      }
    }

    /** The `(` of `name=(a b)`, of an extended glob, or of a qualifier in zsh. */
    private parenthesised(before: string, isInWord: boolean): Word | undefined {
      if (/\w\+?=$/.test(before) && this.got("(")) {
        const words = this.nested(() => this.words(() => this.newlines()));
        this.expect(")");
        return [{ kind: "array", words }];
      }
      const qualifier = isInWord ? this.takeInZsh(TOKEN.zshQualifier) : null;
      if (qualifier) return [{ kind: "qualifier", letters: qualifier[1] }];
      const isPattern = this.isZsh
        ? isInWord || this.peek(TOKEN.zshChoice)
        : /[?*+@!]$/.test(before);
      const end = isPattern ? this.closingParenthesis(this.at) : undefined;
      return end === undefined ? undefined : [{ kind: "pattern", word: this.enclosed(end, 1) }];
    }

    private special(): Word | undefined {
      if (this.got("'")) return [textPart(this.upTo("'", false))];
      if (this.got("$'")) return [textPart(withEscapes(this.upTo("'", true)))];
      if (this.got('"') || this.got('$"')) return this.quotedParts(TOKEN.inQuotes, '"', '$`\\"');
      if (this.takeInZsh(TOKEN.zshNumberRange)) return [{ kind: "pattern", word: [] }];
      if (this.got("\\\n")) return [];
      if (this.got("\\")) return [textPart(this.take(/./sy)?.[0] ?? "\\")];
      if (this.take(/[<>]\(/y)) {
        return [{ kind: "command", body: this.listUntil(")"), quoted: true, asFile: true }];
      }
      const expansion = this.expansion(false);
      return expansion && [expansion];
    }

    private upTo(quote: string, hasEscapes: boolean): string {
      const start = this.at;
      while (this.text[this.at] !== quote) {
        if (this.at >= this.text.length) this.fail(`a closing ${quote}`);
        this.at += hasEscapes && this.text[this.at] === "\\" ? 2 : 1;
      }
      this.at++;
      return this.text.slice(start, this.at - 1);
    }

    /** Reads up to `closer`, or without one to the end. A backslash escapes only `special`. */
    private quotedParts(plain: RegExp, closer: string, special: string): Word {
      const parts: Word = [];
      while (closer ? !this.got(closer) : this.at < this.text.length) {
        for (const part of this.quotedPiece(plain, closer, special)) parts.push(part);
      }
      return parts.length ? parts : [literal("")];
    }

    private quotedPiece(plain: RegExp, closer: string, special: string): Word {
      const text = this.take(plain)?.[0];
      if (text) return [textPart(text)];
      if (this.got("\\\n")) return [];
      if (this.got("\\")) {
        const next = this.text[this.at];
        return [literal(special.includes(next) && this.got(next) ? next : "\\")];
      }
      if (this.got('"')) return this.quotedParts(TOKEN.inQuotes, '"', special);
      return [this.expansion(true) ?? this.fail(`a closing ${closer}`)];
    }

    private expansion(quoted: boolean): Part | undefined {
      if (this.got("`")) return this.backquoted(quoted);
      if (!this.got("$")) return undefined;
      const arithmetic = this.arithmetic();
      if (arithmetic) return arithmetic;
      if (this.got("(")) return { kind: "command", body: this.listUntil(")"), quoted };
      if (this.got("{")) return this.nested(() => this.parameter(quoted));
      const flags = this.takeInZsh(/[=~^](?=\w)/y)?.[0];
      const name = this.take(/[A-Za-z_]\w*|[\d@*#?$!-]/y)?.[0];
      if (!name) return literal("$", quoted);
      const index = this.takeInZsh(/\[([^\]\s]*)\]/y)?.[1];
      return { kind: "parameter", name, quoted, flags, index, modifiers: this.modifiers() };
    }

    private modifiers(): string | undefined {
      return this.takeInZsh(TOKEN.zshModifiers)?.[0].replaceAll(":", "");
    }

    /** bash reads backquotes only when it runs them, so an error there is as one in `eval`. */
    private backquoted(quoted: boolean): Part {
      const inner = this.upTo("`", true).replace(quoted ? /\\([$`\\"])/g : /\\([$`\\])/g, "$1");
      const body: Tree = { kind: "simple", words: [[literal("eval")], [textPart(inner)]] };
      return { kind: "command", body, quoted };
    }

    private parameter(quoted: boolean): Parameter {
      const zshFlags = this.takeInZsh(TOKEN.zshFlags)?.[0];
      const [, flags = zshFlags, name = "", index, operator] = this.take(TOKEN.parameter) ?? [];
      const modifiers = operator ? undefined : this.modifiers();
      const head: Parameter = { kind: "parameter", name, quoted, flags, index, modifiers };
      if (this.got("}")) return { ...head, operator };
      return { ...head, operator: operator ?? "other", word: this.parameterWord(quoted) };
    }

    private parameterWord(quoted: boolean): Word {
      if (quoted) return this.quotedParts(/[^}"`$\\]+/y, "}", '$`\\"}');
      const word = this.word(/[^}'"`$\\]+/y);
      this.expect("}");
      return word;
    }

    /** `((` opens arithmetic only if `))` closes it. Otherwise it is two subshells. */
    private arithmetic(): Part | undefined {
      if (!this.text.startsWith("((", this.at)) return undefined;
      const end = this.closingParenthesis(this.at + 1);
      if (end === undefined || this.text[end + 1] !== ")") return undefined;
      return { kind: "arithmetic", word: this.enclosed(end, 2) };
    }

    /** Reads what lies between this many parentheses here and as many at `end`. */
    private enclosed(end: number, parentheses: number): Word {
      const word = this.expandable(this.text.slice(this.at + parentheses, end));
      this.at = end + parentheses;
      return word;
    }

    private closingParenthesis(open: number): number | undefined {
      let depth = 0;
      for (let at = open; at < this.text.length && depth <= LIMIT.nesting; at++) {
        if (this.text[at] === "(") depth++;
        if (this.text[at] === ")") depth--;
        if (depth === 0) return at;
      }
      return undefined;
    }
  }

  function textPart(text: string, quoted = true): Part {
    return literal(Values.raise(text), quoted);
  }
}

/** What a shell may hold at one point of a command, over all the ways of getting there. */
namespace Variables {
  type Value = Values.Value;

  /** A variable's elements, of which a plain one has one. Undefined if the command never set it. */
  export type Binding = readonly Value[] | undefined;

  /** Never changed in place. Each name has all the bindings that it might have. */
  export interface State {
    readonly variables: ReadonlyMap<string, readonly Binding[]>;
    readonly functions: ReadonlyMap<string, readonly (Reader.Tree | undefined)[]>;
    /** What earlier steps have certainly done, such as making a folder. */
    readonly facts: ReadonlySet<string>;
  }

  /** The rest of a shell's state is kept like variables, under names that no variable can have. */
  export const SLOT = {
    folder: "(folder)",
    folderStack: "(folder stack)",
    script: "0",
    arguments: "@",
    exitsOnError: "(errexit)",
    globsDotFiles: "(dotglob)",
    globsDeep: "(globstar)",
    splitsWords: "(shwordsplit)",
    branch: "(git branch)",
  };

  /** Past these, a value counts as unknown. */
  const MOST_BINDINGS = 8;
  const MOST_COMBINATIONS = 32;

  export function initial(bindings: Record<string, Binding>): State {
    const pairs = Object.entries(bindings).map(([name, binding]) => [name, [binding]] as const);
    return { variables: new Map(pairs), functions: new Map(), facts: new Set() };
  }

  export function withVariable(state: State, name: string, binding: Binding): State {
    return { ...state, variables: new Map(state.variables).set(name, [binding]) };
  }

  export function withFact(state: State, fact: string): State {
    return state.facts.has(fact) ? state : { ...state, facts: new Set(state.facts).add(fact) };
  }

  function isSame(one: Binding, other: Binding): boolean {
    if (!one || !other) return one === other;
    return one.length === other.length && one.every((it, at) => Values.isSame(it, other[at]));
  }

  function anyOf(bindings: readonly Binding[]): Binding {
    return [Values.blur(...bindings.flatMap((binding) => binding ?? []))];
  }

  function mergeBindings(one: readonly Binding[], other: readonly Binding[]): readonly Binding[] {
    const added = other.filter((binding) => !one.some((known) => isSame(known, binding)));
    if (added.length === 0) return one;
    const all = [...one, ...added];
    return all.length > MOST_BINDINGS ? [anyOf(all)] : all;
  }

  /** A name that only one side has may also be unset. */
  function mergeMaps<T>(
    one: ReadonlyMap<string, readonly (T | undefined)[]>,
    other: typeof one,
    mergeOne: (a: readonly (T | undefined)[], b: typeof a) => typeof a,
  ): typeof one {
    if (one === other) return one;
    const merged = new Map(one);
    for (const name of new Set([...one.keys(), ...other.keys()])) {
      if (one.get(name) === other.get(name)) continue;
      merged.set(name, mergeOne(one.get(name) ?? [undefined], other.get(name) ?? [undefined]));
    }
    return merged;
  }

  function commonFacts(one: State["facts"], other: State["facts"]): State["facts"] {
    return one === other ? one : new Set([...one].filter((fact) => other.has(fact)));
  }

  /** The state where two paths meet. Undefined stands for a path that cannot be taken. */
  export function merge(one: State | undefined, other: State | undefined): State | undefined {
    if (!one || !other || one === other) return one ?? other;
    return {
      variables: mergeMaps(one.variables, other.variables, mergeBindings),
      functions: mergeMaps(one.functions, other.functions, (a, b) => Basics.unique([...a, ...b])),
      facts: commonFacts(one.facts, other.facts),
    };
  }

  /** The names that may hold something in `after` that they could not in `before`. */
  export function changedNames(before: State, after: State): string[] {
    if (before.variables === after.variables) return [];
    return [...after.variables.keys()].filter((name) => {
      const known = before.variables.get(name) ?? [undefined];
      return mergeBindings(known, after.variables.get(name) ?? []) !== known;
    });
  }

  /** Adds "anything" to what these names may hold, after a loop that may go on changing them. */
  export function widen(state: State, names: string[]): State {
    const variables = new Map(state.variables);
    for (const name of names) {
      const known = variables.get(name) ?? [undefined];
      variables.set(name, mergeBindings(known, [anyOf(known)]));
    }
    return { ...state, variables };
  }

  /** The shell during one command, with one choice made wherever there are several. */
  export class Scope {
    /** For each choice so far, how many options it had. */
    readonly optionCounts: number[] = [];
    private readonly answers = new Map<string, boolean>();

    constructor(
      public state: State,
      private readonly choices: number[] = [],
    ) {}

    /** One of the options, or undefined if there are too many combinations to try them all. */
    choose<T>(options: readonly T[]): { chosen: T } | undefined {
      if (options.length === 1) return { chosen: options[0] };
      const combinations = this.optionCounts.reduce((product, count) => product * count, 1);
      if (combinations * options.length > MOST_COMBINATIONS) return undefined;
      const choice = this.choices[this.optionCounts.length] ?? 0;
      this.optionCounts.push(options.length);
      return { chosen: options[Math.min(choice, options.length - 1)] };
    }

    /** Answers an open question both ways, but in the same way throughout one command. */
    suppose(question: string): boolean | undefined {
      const answer = this.answers.get(question) ?? this.choose([false, true])?.chosen;
      if (answer !== undefined) this.answers.set(question, answer);
      return answer;
    }

    get(name: string): Binding {
      const bindings = this.state.variables.get(name) ?? [undefined];
      if (bindings.length === 1) return bindings[0];
      const choice = this.choose(bindings);
      if (!choice) return anyOf(bindings);
      this.set(name, choice.chosen);
      return choice.chosen;
    }

    set(name: string, binding: Binding): void {
      this.state = withVariable(this.state, name, binding);
    }

    get folder(): Value {
      return this.get(SLOT.folder)?.[0] ?? Values.UNKNOWN;
    }
  }

  /** Runs `work` once for each combination of the choices that it makes. */
  export function eachPossibility<T>(state: State, work: (scope: Scope) => T): T[] {
    const results: T[] = [];
    for (let choices: number[] | undefined = []; choices; ) {
      const scope: Scope = new Scope(state, choices);
      results.push(work(scope));
      choices = nextChoices(choices, scope.optionCounts);
    }
    return results;
  }

  /** Counts up like an odometer. Undefined once every combination has had its turn. */
  function nextChoices(choices: number[], optionCounts: number[]): number[] | undefined {
    const made = optionCounts.map((_, index) => choices[index] ?? 0);
    const wheel = made.findLastIndex((choice, index) => choice + 1 < optionCounts[index]);
    return wheel < 0 ? undefined : [...made.slice(0, wheel), made[wheel] + 1];
  }
}

/** Words to values, known or not: braces, tildes, parameters, substitutions, splitting, globs. */
namespace Expansion {
  const { LIMIT, atMost } = Basics;
  const { UNKNOWN, concat, isKnown, join } = Values;
  const { SLOT } = Variables;
  const { literal } = Reader;
  type Value = Values.Value;
  type Word = Reader.Word;
  type Part = Reader.Part;

  /** What expansion needs from the walk around it. */
  export interface Expander {
    scope: Variables.Scope;
    dialect: Reader.Dialect;
    env: Basics.Environment;
    /** The value of a variable that the command did not set. */
    inherited(name: string): Variables.Binding;
    /** What a command prints; with `asFile`, the name of a file that holds it. */
    substitute(body: Reader.Tree, asFile: boolean): Value;
    /** The paths that a glob matches, or undefined where guard cannot look. */
    glob(glob: string, showsDotFiles: boolean): string[] | undefined;
  }

  /** A part's text if it is plain and unquoted, else nothing. */
  export function bare(part?: Part): string {
    return part?.kind === "text" && !part.quoted && isKnown(part.text) ? part.text : "";
  }

  /** The arguments that words become. */
  export function fields(expander: Expander, words: Word[]): Value[] {
    const found: Value[] = [];
    for (const word of words) {
      const isPlain = word.length === 1 && /^[^~{*?[]+$/.test(bare(word[0]));
      const values = isPlain ? [bare(word[0])] : braces(word).flatMap((it) => split(expander, it));
      for (const value of values) found.push(value);
      atMost(found.length, LIMIT.globEntries, "a command has more than # words");
    }
    return found;
  }

  /** One value, as in an assignment or a heredoc. */
  export function single(expander: Expander, word: Word): Value {
    return join(withTilde(expander, word).map((part) => join(valuesOf(expander, part), " ")));
  }

  /** A word as a glob, in which what was quoted is plain. */
  export function asGlob(expander: Expander, word: Word, isInQuotes = false): Value {
    const globOf = (part: Part): Value => {
      const value = join(valuesOf(expander, part), " ");
      const isPlain = "quoted" in part && part.quoted && !(isInQuotes && part.kind === "text");
      return isPlain ? Values.edit(value, Globs.escapeGlob) : value;
    };
    return join(word.map(globOf));
  }

  // ---- Braces

  /** Braces count only in unquoted text, so every other part is set aside under its number. */
  function braces(word: Word): Word[] {
    if (!word.some((part) => /\{(?!\})/.test(bare(part)))) return [word];
    const template = word.map((part, index) => bare(part) || `\0${index}\0`).join("");
    const partOf = (piece: string, index: number): Part => {
      const isSetAside = index % 2 === 1;
      return (isSetAside ? word[Number(piece)] : undefined) ?? literal(piece, false);
    };
    return expandBraces(template).map((text) => text.split("\0").map(partOf));
  }

  function expandBraces(template: string): string[] {
    const done: string[] = [];
    const pending = [template];
    let work = 0;
    for (let text = pending.pop(); text !== undefined; text = pending.pop()) {
      const group = firstGroup(text);
      if (!group) {
        done.push(text);
        continue;
      }
      // Long words count for more than one, so that memory is bounded too.
      work += (group.items.length * (40 + text.length)) / 120;
      atMost(work, LIMIT.words, "braces expand to more than # words");
      for (const item of group.items.toReversed()) {
        pending.push(text.slice(0, group.open) + item + text.slice(group.close + 1));
      }
    }
    return done;
  }

  interface BraceGroup {
    open: number;
    close: number;
    items: string[];
  }

  /** The leftmost pair of braces that holds a list or a sequence. */
  function firstGroup(text: string): BraceGroup | undefined {
    /** For each brace that is still open: its index, then those of its commas. */
    const opened: number[][] = [];
    let first: BraceGroup | undefined;
    for (const { 0: char, index } of text.matchAll(/[{,}]/g)) {
      if (char === "{") opened.push([index]);
      if (char === ",") opened.at(-1)?.push(index);
      atMost(opened.length, LIMIT.nesting, "braces nest more than # deep");
      const cuts = char === "}" ? opened.pop() : undefined;
      const isEarlier = cuts && (!first || cuts[0] < first.open);
      if (isEarlier) first = groupAt(text, cuts, index) ?? first;
    }
    return first;
  }

  function groupAt(text: string, cuts: number[], close: number): BraceGroup | undefined {
    const between = cuts.map((cut, index) => text.slice(cut + 1, cuts[index + 1] ?? close));
    const items = between.length > 1 ? between : sequence(between[0]);
    return items.length ? { open: cuts[0], close, items } : undefined;
  }

  /** The items of `1..9`, `01..10..2` or `a..f`. */
  function sequence(text: string): string[] {
    const match = /^(-?\d+|[a-zA-Z])\.\.(-?\d+|[a-zA-Z])(?:\.\.-?(\d+))?$/.exec(text);
    if (!match) return [];
    const [, from, to, by] = match;
    const isNumeric = /\d/.test(from);
    if (isNumeric !== /\d/.test(to)) return [];
    const start = isNumeric ? Number(from) : from.charCodeAt(0);
    const end = isNumeric ? Number(to) : to.charCodeAt(0);
    const stride = (Number(by) || 1) * (start > end ? -1 : 1);
    const length = Math.floor((end - start) / stride) + 1;
    atMost(length, LIMIT.words, "braces expand to more than # words");
    const width = /^0\d|\.0\d/.test(text) ? Math.max(from.length, to.length) : 0;
    const spell = (item: number): string =>
      isNumeric ? String(item).padStart(width, "0") : String.fromCharCode(item);
    return Array.from({ length }, (_, index) => spell(start + index * stride));
  }

  // ---- Tildes and parameters

  function withTilde(expander: Expander, word: Word): Word {
    const [, before = "", user, rest] = /^(\w+=)?~([\w+-]*)(\/.*|)$/s.exec(bare(word[0])) ?? [];
    if (user === undefined) return word;
    const runsOn = !rest && word.length > 1 && !bare(word[1]).startsWith("/");
    if (runsOn) return word;
    return [
      literal(concat(before, homeOf(expander, user))),
      literal(rest, false),
      ...word.slice(1),
    ];
  }

  function homeOf(expander: Expander, user: string): Value {
    const { home, variables } = expander.env;
    if (user === "+") return expander.scope.folder;
    if (user === "-") return lookUp(expander, "OLDPWD")?.[0] ?? UNKNOWN;
    if (user === "" || user === variables.USER) return lookUp(expander, "HOME")?.[0] ?? UNKNOWN;
    return path.join(home, "..", user);
  }

  export function lookUp(expander: Expander, name: string): Variables.Binding {
    const { scope } = expander;
    if (name === "*") return scope.get(SLOT.arguments);
    if (name === "PWD") return [scope.folder];
    if (!/^[1-9]/.test(name)) return scope.get(name) ?? expander.inherited(name);
    const given = scope.get(SLOT.arguments);
    // An unknown argument may stand for any number of them.
    if (given && given.length < Number(name) && !given.every(isKnown)) return undefined;
    return given?.slice(Number(name) - 1, Number(name));
  }

  /** The elements that `name[index]` selects. zsh counts from 1, and takes all by default. */
  function selected(expander: Expander, { name, index }: Reader.Parameter): Variables.Binding {
    const all = lookUp(expander, name);
    const isZsh = expander.dialect === "zsh";
    if (/[@*]/.test(index ?? name) || (isZsh && index === undefined)) return all;
    const given = Number(index ?? 0);
    if (!all || Number.isNaN(given)) return all && [Values.blur(...all)];
    // zsh indexes a plain variable by its letters, and an unknown element may be several.
    const isDoubtful = (isZsh && all.length === 1) || !all.every(isKnown);
    if (index !== undefined && isDoubtful) return [Values.blur(...all)];
    const element = all.at(isZsh && given > 0 ? given - 1 : given);
    return element === undefined ? [] : [element];
  }

  function parameter(expander: Expander, part: Reader.Parameter): readonly Value[] {
    const { flags = "", operator = "", word = [] } = part;
    const values = selected(expander, part);
    if (/^:?[-=+]$/.test(operator)) return withAlternative(expander, part, values);
    const isTrim = /^[#%]/.test(operator);
    const operand = isTrim ? asGlob(expander, word, part.quoted) : single(expander, word);
    if (flags === "#") return [UNKNOWN];
    if (!values || /[!(]/.test(flags)) return [Values.blur(...(values ?? []))];
    if (operator === "" || operator.endsWith("?")) {
      return values.map((value) => modify(expander, value, part.modifiers));
    }
    return values.map((value) => trim(value, operator, operand));
  }

  /** `${a:-b}`, `${a:=b}` and `${a:+b}`. The first two are judged by `b` if `a` is not known. */
  function withAlternative(
    expander: Expander,
    { name, operator = "", word = [] }: Reader.Parameter,
    values: Variables.Binding,
  ): readonly Value[] {
    const whole = join(values ?? []);
    const isSet = Boolean(values?.length) && !(operator.startsWith(":") && whole === "");
    if (operator.endsWith("+")) {
      const isCertain = values !== undefined && isKnown(whole);
      const applies = isCertain ? isSet : expander.scope.suppose(`${name} is set`);
      if (applies === undefined) return [UNKNOWN];
      return [applies ? single(expander, word) : ""];
    }
    if (values && isSet) return values;
    const otherwise = single(expander, word);
    if (operator.endsWith("=")) expander.scope.set(name, [otherwise]);
    return [otherwise];
  }

  /** `${value#glob}`, `${value/from/to}` and their relatives. */
  function trim(value: Value, operator: string, operand: Value): Value {
    if (!isKnown(value) || !isKnown(operand) || value.length > 4096) return Values.blur(value);
    if (operator.startsWith("/")) {
      const [, from, to = ""] = /^([\w. -]+)(?:\/([^$&]*))?$/.exec(operand) ?? [];
      if (!from) return UNKNOWN;
      return operator === "/" ? value.replace(from, to) : join(value.split(from), to);
    }
    if (!/^[#%]/.test(operator)) return UNKNOWN;
    const glob = Globs.compile(operand);
    const cuts = Array.from({ length: value.length + 1 }, (_, cut) => cut);
    if (operator === "##" || operator === "%") cuts.reverse();
    if (operator.startsWith("#")) {
      return value.slice(cuts.find((at) => glob.test(value.slice(0, at))));
    }
    return value.slice(
      0,
      cuts.find((at) => glob.test(value.slice(at))),
    );
  }

  /** zsh's modifiers, such as `:h` for the folder. */
  function modify(expander: Expander, given: Value, letters = ""): Value {
    let value = given;
    for (const letter of letters) {
      if (!isKnown(value)) return Values.blur(value);
      value = modified(value, letter, expander.scope.folder);
    }
    return value;
  }

  function modified(value: string, letter: string, folder: Value): Value {
    switch (letter) {
      case "h":
        return path.dirname(value);
      case "t":
        return path.basename(value);
      case "r":
        return value.replace(/\.[^./]*$/, "");
      case "e":
        return path.extname(value).slice(1);
      case "l":
        return value.toLowerCase();
      case "u":
        return value.toUpperCase();
      default:
        return isKnown(folder) ? path.resolve(folder, value) : UNKNOWN;
    }
  }

  export function valuesOf(expander: Expander, part: Part): readonly Value[] {
    switch (part.kind) {
      case "text":
        return [part.text];
      case "parameter":
        return parameter(expander, part);
      case "array":
        return fields(expander, part.words);
      case "command":
        return [expander.substitute(part.body, part.asFile ?? false)];
      case "arithmetic":
        single(expander, part.word);
        return [Values.unknown("listed")];
      case "pattern":
        single(expander, part.word);
        return ["*"];
      case "qualifier":
        // Some qualifiers run code or rewrite the names.
        return [/[:e+]/.test(part.letters) ? UNKNOWN : ""];
    }
  }

  // ---- Splitting and globs

  interface Field {
    pieces: Value[];
    /** The same as a glob, in which what was quoted is plain. */
    glob: string;
    isWild: boolean;
    /** It had quotes, and so is an argument even if empty. */
    isQuoted: boolean;
  }

  function newField(): Field {
    return { pieces: [], glob: "", isWild: false, isQuoted: false };
  }

  /** The pieces that one part adds. Each after the first starts a new field. */
  function piecesOf(expander: Expander, part: Part): readonly Value[] {
    const values = valuesOf(expander, part);
    if (part.kind !== "parameter" && part.kind !== "command") return values;
    const isParameter = part.kind === "parameter";
    if (part.quoted) {
      return isParameter && (part.index ?? part.name) === "@" ? values : [join(values, " ")];
    }
    const keepsWhole = expander.dialect === "zsh" && !expander.scope.get(SLOT.splitsWords);
    if (isParameter && keepsWhole && !part.flags?.includes("=")) return values;
    const [separators = " \t\n"] = expander.scope.get("IFS") ?? [];
    if (!isKnown(separators)) return [Values.blur(...values)];
    const separator = `[${Globs.escapeRegex(separators).replaceAll("-", "\\-")}]+`;
    const cut = (text: string): string[] => text.split(Globs.regex(separator, ""));
    return values.flatMap((value) => Values.pieces(value, cut));
  }

  /** Whether a star in what this part gives is a glob. In zsh, one in a variable is not. */
  function mayGlob(expander: Expander, part: Part): boolean {
    if ("quoted" in part && part.quoted) return false;
    if (expander.dialect === "bash" || part.kind === "text" || part.kind === "pattern") return true;
    return part.kind === "parameter" && part.flags?.includes("~") === true;
  }

  /** zsh's `dir/^name` and `*~name` match all but that name. They are judged as matching all. */
  function withoutExclusions({ dialect }: Expander, glob: string): string {
    if (dialect !== "zsh") return glob;
    return glob
      .replace(/(?<=\/)\^[^/]+|^\^(?=\*|[\w-]+\.\w+$)[^/]+/g, "*")
      .replace(/(?<=\*[^~]*)~.+/, "");
  }

  function split(expander: Expander, word: Word): Value[] {
    const found = [newField()];
    for (const part of withTilde(expander, word)) {
      const globs = mayGlob(expander, part);
      for (const [index, piece] of piecesOf(expander, part).entries()) {
        if (index > 0) found.push(newField());
        const field = found[found.length - 1];
        const text = Values.knownStart(piece).slice(0, 4096);
        field.pieces.push(piece);
        field.glob += globs ? withoutExclusions(expander, text) : Globs.escapeGlob(text);
        field.isWild ||= globs && /[*?]|\[./.test(withoutExclusions(expander, text));
        field.isQuoted ||= "quoted" in part && part.quoted;
      }
    }
    const showsDotFiles = word.some((it) => it.kind === "qualifier" && it.letters.includes("D"));
    return found.flatMap((field) => globbed(expander, field, showsDotFiles));
  }

  /** A glob that matches nothing stays as it is. */
  function globbed(expander: Expander, field: Field, showsDotFiles: boolean): Value[] {
    const value = join(field.pieces);
    const matches = field.isWild && isKnown(value) && expander.glob(field.glob, showsDotFiles);
    if (matches && matches.length > 0) return matches;
    return value === "" && !field.isQuoted ? [] : [value];
  }
}

/** A program's arguments as flags and operands, and shapes such as `git push -f|--force`. */
namespace Arguments {
  const { fits } = Globs;
  const { knownStart, show } = Values;
  type Value = Values.Value;

  export interface Flag {
    name: string;
    value?: Value;
    /** Its index among the arguments. */
    at: number;
  }

  export interface Operand {
    value: Value;
    at: number;
    /** It follows a flag that guard does not know, and so may be that flag's value. */
    isDoubtful: boolean;
  }

  const tables = new Basics.Cache<Rules.FlagTable>(2000);

  export function tableOf(program: string): Rules.FlagTable {
    return Basics.remember(tables, program, () => {
      const all = Object.entries(Rules.shipped().flags);
      return all.find(([names]) => fits(names, program))?.[1] ?? {};
    });
  }

  /** How many doubtful operands are read both ways. */
  const MOST_DOUBTS = 5;

  export class Parsed {
    flags: Flag[] = [];
    operands: Operand[] = [];

    /** `moreValues` names flags that take a value, beyond those of the program's table. */
    constructor(
      readonly program: string,
      readonly args: readonly Value[],
      private readonly moreValues = "",
    ) {
      let hasEnded = false;
      let isAfterStranger = false;
      for (let at = 0; at < args.length; at++) {
        if (hasEnded || !/^-\S/.test(knownStart(args[at]))) {
          this.operands.push({ value: args[at], at, isDoubtful: isAfterStranger });
          isAfterStranger = false;
        } else if (args[at] === "--") {
          hasEnded = true;
          isAfterStranger = false;
        } else {
          const takesNext = this.readFlag(at);
          isAfterStranger = this.endsInStranger(at);
          if (takesNext) at++;
        }
      }
    }

    /** `-rf` is recorded whole and by its letters, since some long flags have one dash. */
    private readFlag(at: number): boolean {
      const start = knownStart(this.args[at]);
      const written = start.split("=", 1)[0];
      if (written.length > 2) {
        const name = this.unabbreviated(written);
        const isAttached = start.length > written.length;
        const takesNext = !isAttached && this.takesValue(name);
        const attached = isAttached ? this.after(at, written.length + 1) : undefined;
        if (name.startsWith("--no-")) this.cancel(name.replace("--no-", "--"));
        this.flags.push({ name, at, value: takesNext ? this.args[at + 1] : attached });
        if (name.startsWith("--") || this.takesValue(name)) return takesNext;
      }
      return this.readLetters(at, /^-(\w{0,20})/.exec(start)?.[1] ?? "");
    }

    private readLetters(at: number, letters: string): boolean {
      for (const [index, letter] of [...letters].entries()) {
        const name = `-${letter}`;
        if (!this.takesValue(name)) {
          this.flags.push({ name, at });
          continue;
        }
        const attached = this.after(at, index + 2);
        this.flags.push({ name, at, value: attached || this.args[at + 1] });
        return attached === "";
      }
      return false;
    }

    private after(at: number, length: number): Value {
      return Values.edit(this.args[at], (text) => text.slice(length));
    }

    private takesValue(name: string): boolean {
      return fits(tableOf(this.program).values ?? "", name) || fits(this.moreValues, name);
    }

    private endsInStranger(at: number): boolean {
      const last = this.flags.at(-1);
      if (last?.at !== at || last.value !== undefined) return false;
      return !fits(tableOf(this.program).switches ?? "", last.name);
    }

    private unabbreviated(name: string): string {
      const { abbreviates = [] } = tableOf(this.program);
      if (!name.startsWith("--") || abbreviates.includes(name)) return name;
      const negated = abbreviates.map((long) => long.replace("--", "--no-"));
      return [...abbreviates, ...negated].find((long) => long.startsWith(name)) ?? name;
    }

    private cancel(name: string): void {
      if (!tableOf(this.program).abbreviates) return;
      const spellings = name === "--dry-run" ? [name, "-n"] : [name];
      this.flags = this.flags.filter((flag) => !spellings.includes(flag.name));
    }

    /** The same arguments, where these flags take a value too. */
    withValues(values: string | undefined): Parsed {
      return values ? new Parsed(this.program, this.args, `${this.moreValues}|${values}`) : this;
    }

    /** Only the arguments before an index, such as those before a wrapped command. */
    before(end: number): Parsed {
      return new Parsed(this.program, this.args.slice(0, end), this.moreValues);
    }

    /** The operands' values. */
    get words(): Value[] {
      return this.operands.map((operand) => operand.value);
    }

    /** One operand as text, or nothing. */
    word(index: number): string {
      return show(this.operands[index]?.value ?? "");
    }

    /** All the arguments as one text. */
    get text(): string {
      return this.args.map((arg) => show(arg)).join(" ");
    }

    has(names: string): boolean {
      return this.flags.some((flag) => fits(names, flag.name));
    }

    valuesOf(names: string): Value[] {
      return this.flags.flatMap(({ name, value }) => (fits(names, name) ? (value ?? []) : []));
    }

    /** What follows `--`. */
    get afterDashes(): Value[] {
      return Basics.splitAt([...this.args], (arg) => arg === "--").rest.slice(1);
    }

    /** Each list of operands that the program might see. The first has them all. */
    readings(): Operand[][] {
      const doubtful = this.operands.filter((it) => it.isDoubtful).slice(0, MOST_DOUBTS);
      let readings = [this.operands];
      for (const doubt of doubtful) {
        readings = [...readings, ...readings.map((all) => all.filter((it) => it !== doubt))];
      }
      return readings;
    }

    /**
     * If the operands start with these words, the same arguments without them. `**` skips any
     * operands. A doubtful operand may be skipped too.
     */
    following(words: string[]): Parsed | undefined {
      const end = this.endOfWords(words, 0, 0);
      if (end === undefined) return undefined;
      const rest = new Parsed(this.program, [], this.moreValues);
      return Object.assign(rest, {
        args: this.args,
        flags: this.flags,
        operands: this.operands.slice(end),
      });
    }

    private endOfWords(words: string[], index: number, from: number): number | undefined {
      if (index === words.length) return from;
      if (words[index] === "**") return this.endOfWords(words, index + 1, from);
      const skipsAny = words[index - 1] === "**";
      for (let at = from; at < this.operands.length; at++) {
        const isMatch = fits(words[index], this.word(at));
        const end = isMatch ? this.endOfWords(words, index + 1, at + 1) : undefined;
        if (end !== undefined) return end;
        if (!skipsAny && !this.operands[at].isDoubtful) break;
      }
      return undefined;
    }

    /** Whether a flag, a `flag=value` or an operand is among the choices of a rule's word. */
    mentions(word: string): boolean {
      const isFlag = ({ name, value }: Flag): boolean =>
        fits(word, name) || (value !== undefined && fits(word, `${name}=${show(value)}`));
      const isOperand = (text: string): boolean => !text.startsWith("-") && fits(word, text);
      return this.flags.some(isFlag) || this.words.some((value) => isOperand(show(value)));
    }

    /**
     * Tests a shape as in a rule's `run`: the program, operands in order, then flags. If it fits,
     * returns the arguments without its operands. `-env=NAME=x` asks about `assignments`.
     */
    fit(shape: string, assignments: string[] = []): Parsed | undefined {
      if (!fits(shape.split(" ", 1)[0], this.program)) return undefined;
      const words = shape.split(" ").slice(1);
      const rest = this.following(words.filter((word) => !word.startsWith("-")));
      const flagWords = words.filter((word) => word.startsWith("-"));
      const isPresent = (word: string): boolean =>
        Boolean(rest?.mentions(word)) || assignments.some((it) => fits(word, `-env=${it}`));
      return flagWords.every(isPresent) ? rest : undefined;
    }
  }
}

/** The steps that a call might take, their effects, and the disk as earlier steps leave it. */
namespace Effects {
  const { LIMIT, atMost } = Basics;
  const { UNKNOWN, concat, isKnown, knownStart, show } = Values;
  type Value = Values.Value;

  export type FileChange = (typeof Rules.FILE_CHANGES)[number];

  export interface FileEffect {
    kind: FileChange;
    /** With links resolved. */
    path: Value;
    /** As the command spells it, made absolute. */
    named: Value;
    /** What is written, or where a move leads. */
    text: Value;
    /** It was chosen by a search, not by name. */
    isBulk?: boolean;
    /** The same command creates the path. */
    isMade?: boolean;
    /** The same command first copies or packs the path, or moves it away. */
    isCopied?: boolean;
    /** The path is another host's. */
    isRemote?: boolean;
  }

  export type Effect =
    | FileEffect
    | { kind: "remote-delete" | "stage-secret" | "copy-secret"; path: Value }
    /** Without a path, the secret is a token. */
    | { kind: "print-secret"; path?: Value }
    /** With a path, the database is that file. */
    | { kind: "query"; text: string; path?: Value; isMade?: boolean }
    | { kind: "code" | "unfollowed" | "delete-resource"; text: string }
    | { kind: "send-secret" | "run-download" | "fork-bomb" | "push-over-main" };

  export function isFileEffect(effect: Effect): effect is FileEffect {
    return Basics.isOneOf(Rules.FILE_CHANGES, effect.kind);
  }

  export function isDelete({ kind }: Effect): boolean {
    return kind === "wipe" || kind === "delete";
  }

  /** Where a step's text came from, which sets how much benefit of the doubt it gets. */
  export interface Origin {
    /** The script on disk that holds it. */
    script?: string;
    /** It may never run as read: it is from a program's source, or behind an unknown wrapper. */
    isGuess?: boolean;
    /** It stands under a condition that cannot be decided. */
    isDoubtful?: boolean;
    /** Why the shell text could not be read. The step is then a piece of that text. */
    garbled?: string;
  }

  export type Place = "remote" | "container" | "new-container";

  export interface Mount {
    /** A folder of the host, or the name of a volume. */
    source: Value;
    inside: string;
    isReadOnly: boolean;
  }

  /** Where git is told to look, by its flags or its variables. */
  export interface GitLocation {
    folder: Value;
    gitDir?: Value;
    workTree?: Value;
  }

  /** One simple command that might run. */
  export interface Step {
    /** Without its folder. Empty for a redirect or a file tool. */
    program: string;
    args: Arguments.Parsed;
    input: Value;
    /** The `NAME=value` words before it. */
    assignments: string[];
    folder: Value;
    origin: Origin;
    place?: Place;
    isBulk: boolean;
    facts: ReadonlySet<string>;
    effects: Effect[];
    /** It is proven to change nothing, apart from its effects. */
    onlyReads: boolean;
    /** The index at which a wrapper's command starts. */
    commandAt?: number;
    /** It removes a thing that the same command has just created. */
    removesOwn?: boolean;
    git?: GitLocation;
  }

  /** Questions that only git can answer. */
  export interface GitOracle {
    alias(location: GitLocation, name: string): string | undefined;
    branch(location: GitLocation): string | undefined;
    isIgnored(file: string): boolean;
    /** There is a repository, and git cannot read it. */
    isUnreadable(location: GitLocation): boolean;
  }

  /** The call's surroundings. */
  export interface Setting {
    env: Basics.Environment;
    project: string;
    rules: Rules.RuleSet;
    git: GitOracle;
  }

  /** A path that an earlier step may have created. */
  interface Made {
    text?: Value;
    link?: string;
    isFolder?: boolean;
    isRepository?: boolean;
  }

  /** All that one walk finds. */
  export class Trace {
    readonly steps: Step[] = [];
    /** The command, and the text of each script that it runs. */
    readonly texts: string[] = [];
    readonly made = new Map<string, Made>();
    readonly deleted = new Set<string>();
    readonly copied = new Set<string>();
    /** For each path that something was moved to, where it came from. */
    readonly moved = new Map<string, string[]>();
    readonly resolvedFolders = new Map<string, string>();
    /** The functions and scripts under way. */
    readonly calling: string[] = [];
    /** The secret files that were read, by the value that stands for their content. */
    readonly secretsRead = new Map<Value, Value | undefined>();
    hasSourcedSecrets = false;
    stderr: Value = "";
    stepCount = 0;
    entryCount = 0;
    depth = 0;
    /**
     * A first walk leaves listings unknown. A second reads them, if one was skipped and matters.
     */
    hasSkippedListing = false;
    needsListings = false;

    constructor(
      readonly setting: Setting,
      readonly program: (shell: Shell, step: Step, name: Value) => Result,
      readonly readsListings: boolean,
    ) {}
  }

  /** How a construct may end. A state is absent if the construct cannot end in that way. */
  export interface Flow {
    ok?: Variables.State;
    failed?: Variables.State;
    /** Each thing that it might print. */
    outputs: Value[];
    /** It ends in a test, so what depends on it is doubtful. */
    isTest?: boolean;
  }

  /** What a program prints, if guard knows; or how it ends, if that is more than "either way". */
  export type Result = Value | Flow | undefined;

  /** What a construct inherits from those around it. */
  export interface Context {
    trace: Trace;
    dialect: Reader.Dialect;
    origin: Origin;
    place?: Place;
    mounts?: Mount[];
    /** Its operands come from a search. */
    isBulk?: boolean;
    /** Its failure is tested, so `set -e` does not apply. */
    isCondition?: boolean;
    /** Where the states at a `break` or `continue`, and at a `return`, are collected. */
    loopExits?: Variables.State[];
    returns?: Variables.State[];
  }

  /** The shell during one command. */
  export interface Shell extends Context {
    scope: Variables.Scope;
    folder: Value;
  }

  export type Handler = (shell: Shell, step: Step) => Result;
  /** Handlers by the names of their programs, each key as in `a|b*`. */
  export type Handlers = Record<string, Handler>;

  export function addStep(shell: Shell, argv: readonly Value[] = [], input: Value = ""): Step {
    const program = programName(argv[0] ?? "");
    const step: Step = {
      program,
      args: new Arguments.Parsed(program, argv.slice(1)),
      input,
      assignments: [],
      folder: shell.folder,
      origin: shell.origin,
      place: shell.place,
      isBulk: shell.isBulk ?? false,
      facts: shell.scope.state.facts,
      effects: [],
      onlyReads: argv.length === 0,
    };
    shell.trace.steps.push(step);
    return step;
  }

  /** Without its folder or version. An npm package such as `@railway/cli` counts as its program. */
  export function programName(word: Value): string {
    const name = path.basename(show(word).replace(/^@([\w-]+)\/cli\b/, "$1"));
    return name.slice(0, 100).replace(/(?<=.)[@:].*|\.exe$/s, "");
  }

  /** Whether the call is proven to change nothing. */
  export function onlyReads({ steps }: Trace): boolean {
    return steps.every((step) => step.onlyReads && !step.effects.some(isFileEffect));
  }

  export function inClass(shell: Context, name: Rules.PathClass, file: Value): boolean {
    return shell.trace.setting.rules.paths(name).has(show(file));
  }

  // ---- Paths

  /** A name that starts with an unknown part may be absolute already. */
  export function absolute(folder: Value, name: Value): Value {
    const start = knownStart(name);
    const mayBeAbsolute = start.startsWith("/") || (start === "" && !isKnown(name));
    return mayBeAbsolute ? name : concat(folder, "/", name);
  }

  /** Resolves links and `..` as the kernel would. The last name is followed only on request. */
  export function physical(trace: Trace, file: string, follows: boolean, hops = 0): string {
    if (!file.startsWith("/") || file === "/" || file.length > 4096) return file;
    const above = file.slice(0, file.lastIndexOf("/")) || "/";
    const name = file.slice(file.lastIndexOf("/") + 1);
    const resolve = (): string => physical(trace, above, true, hops);
    const folder = Basics.remember(trace.resolvedFolders, above, resolve);
    if (name === "" || name === ".") return folder;
    if (name === "..") return path.dirname(folder);
    const joined = Files.join(folder, name);
    if (!follows || hops > 20 || /^\/(dev|proc)\//.test(joined)) return joined;
    const link = trace.made.get(joined)?.link ?? Files.linkTarget(joined);
    if (link === undefined) return joined;
    return physical(trace, link.startsWith("/") ? link : `${folder}/${link}`, true, hops + 1);
  }

  /** A name made absolute, with no look at the disk. */
  export function spelled(shell: Shell, name: Value): Value {
    const file = absolute(shell.folder, name);
    return isKnown(file) ? path.normalize(file) : file;
  }

  /** The file that a name leads to. Of a partly unknown one, the known folders are resolved. */
  export function locate(shell: Shell, name: Value, follows = true): Value {
    if (shell.place) return spelled(shell, name);
    const file = absolute(shell.folder, name);
    if (isKnown(file)) return physical(shell.trace, file, follows);
    const head = knownStart(file).replace(/[^/]*$/, "");
    if (!head) return file;
    const resolved = Files.join(physical(shell.trace, head, true), "");
    return Values.edit(file, (text) => resolved + text.slice(head.length));
  }

  export function madeAt(shell: Shell, file: Value): Made | undefined {
    return isKnown(file) ? shell.trace.made.get(file) : undefined;
  }

  export function make(shell: Shell, file: Value, made: Made): void {
    if (isKnown(file)) shell.trace.made.set(file, made);
  }

  export function isFolder(shell: Shell, file: Value): boolean {
    if (madeAt(shell, file)?.isFolder) return true;
    return !shell.place && isKnown(file) && Files.isFolder(file);
  }

  export function exists(shell: Shell, file: Value): boolean {
    if (madeAt(shell, file)) return true;
    return !shell.place && isKnown(file) && Files.lstat(file) !== undefined;
  }

  function isWithin(paths: { size: number; has(file: string): boolean }, file: Value): boolean {
    if (paths.size === 0) return false;
    return Files.findUp(knownStart(file), (folder) => paths.has(folder)) !== undefined;
  }

  /** Whether a `cd` to the folder cannot fail. */
  export function isSurelyFolder(shell: Shell, file: Value): boolean {
    if (!isKnown(file)) return false;
    if (shell.scope.state.facts.has(`folder ${file}`)) return true;
    return !shell.place && Files.isFolder(file) && !isWithin(shell.trace.deleted, file);
  }

  /** Notes a folder that this step makes, with those above it. */
  export function makeFolder(shell: Shell, file: Value): void {
    if (!isKnown(file)) return;
    Files.findUp(file, (folder) => {
      if (isSurelyFolder(shell, folder)) return true;
      if (!exists(shell, folder)) make(shell, folder, { isFolder: true });
      shell.scope.state = Variables.withFact(shell.scope.state, `folder ${folder}`);
      return false;
    });
  }

  /** The children of a folder, with those that earlier steps made. */
  export function childrenOf(trace: Trace, folder: string): Files.Child[] | undefined {
    const onDisk = Files.children(folder);
    trace.entryCount += (onDisk?.length ?? 0) + 3 + trace.made.size / 10;
    atMost(trace.entryCount, LIMIT.globEntries, "a glob or search covers more than # files");
    const unborn = [...trace.made].filter(
      ([file]) => path.dirname(file) === folder && !Files.lstat(file),
    );
    const added = unborn.map(
      ([file, made]): Files.Child => ({
        name: path.basename(file),
        type: made.isFolder ? "folder" : "file",
      }),
    );
    return onDisk?.concat(added);
  }

  /** Whether this walk may read a listing or a file's content. */
  export function mayList({ trace, place }: Shell): boolean {
    if (!place) trace.hasSkippedListing = true;
    return trace.readsListings && !place;
  }

  /** The paths that a glob matches. With `isDeep`, `**` stands for any number of folders. */
  export function expandGlob(
    shell: Shell,
    glob: string,
    options: { showsDotFiles: boolean; isDeep: boolean },
  ): string[] {
    let found = [""];
    for (const segment of glob.match(/[^/]+\/*|\/+/g) ?? []) {
      const step = (prefix: string): string[] =>
        options.isDeep && /^\*{2,3}\/+$/.test(segment)
          ? foldersBelow(shell, prefix)
          : matchSegment(shell, prefix, segment, options.showsDotFiles);
      found = found.flatMap(step);
    }
    const isThere = (name: string): boolean =>
      (name.endsWith("/") ? isFolder : exists)(shell, locate(shell, name, false));
    const endsInGlob = /(?<!\\)[*?][^/]*$/.test(glob);
    return (endsInGlob ? found : found.filter(isThere)).sort();
  }

  function childrenAt(shell: Shell, prefix: string): Files.Child[] {
    const folder = locate(shell, prefix || ".");
    return (isKnown(folder) && childrenOf(shell.trace, folder)) || [];
  }

  function matchSegment(shell: Shell, prefix: string, segment: string, dots: boolean): string[] {
    const isWild = /[*?[]/.test(segment.replace(/\\./g, ""));
    if (!isWild) return [prefix + segment.replace(/\\(.)/g, "$1")];
    const nameGlob = segment.replace(/\/+$/, "");
    const matcher = Globs.compile(nameGlob);
    const isShown = (name: string): boolean =>
      dots || !name.startsWith(".") || segment.startsWith(".");
    return childrenAt(shell, prefix)
      .filter(({ name }) => isShown(name) && matcher.test(name))
      .map(({ name }) => prefix + name + segment.slice(nameGlob.length));
  }

  /** Nothing inside node_modules and the like can be lost, so the search does not go there. */
  function foldersBelow(shell: Shell, prefix: string): string[] {
    const isOpened = ({ name, type }: Files.Child): boolean =>
      type === "folder" && !name.startsWith(".") && !inClass(shell, "unmistakable", name);
    const inner = childrenAt(shell, prefix).filter(isOpened);
    return [prefix, ...inner.flatMap(({ name }) => foldersBelow(shell, `${prefix}${name}/`))];
  }

  // ---- Content

  /** The text of a script, or undefined if guard cannot read one there. */
  export function sourceOf(shell: Shell, file: Value): Value | undefined {
    if (!isKnown(file)) {
      shell.trace.needsListings = true;
      return undefined;
    }
    const onDisk = (): string | undefined =>
      shell.place ? undefined : Files.peekText(file, LIMIT.scriptBytes);
    const text = madeAt(shell, file)?.text ?? onDisk();
    if (text === undefined || show(text).includes("\0")) return undefined;
    return Values.edit(text, (lines) => lines.replaceAll("\r\n", "\n"));
  }

  export function isSecretFile(shell: Shell, name: Value): boolean {
    const plain = Values.edit(name, (text) => text.replaceAll("*", ""));
    const places = [spelled(shell, plain), locate(shell, plain)];
    return places.some((file) => inClass(shell, "secret", file));
  }

  /** Not finding a file proves something only in the project, before anything unknown has run. */
  function isSurelyAbsent(shell: Shell, file: Value): boolean {
    if (!isKnown(file) || shell.place || exists(shell, file) || Files.isHidden(file)) return false;
    const { steps, setting } = shell.trace;
    const isInProject = Files.contains(setting.project, file) && Files.isFolder(setting.project);
    return isInProject && steps.slice(0, -1).every((step) => step.onlyReads);
  }

  /** A value that stands for a secret: a file's content, or without a file, a token. */
  export function secretFrom(shell: Shell, file?: Value): Value {
    const content = Values.unknown("secret");
    shell.trace.secretsRead.set(content, file);
    return content;
  }

  /** What reading a file gives. */
  export function contentOf(shell: Shell, name: Value, input: Value = ""): Value {
    if (name === "-" || name === "/dev/stdin") return input;
    if (name === "/dev/null") return "";
    const file = locate(shell, name);
    const written = madeAt(shell, file)?.text;
    if (written !== undefined) return written;
    if (isSecretFile(shell, name) && !isSurelyAbsent(shell, file)) {
      shell.trace.needsListings ||= !isKnown(name);
      return secretFrom(shell, file);
    }
    if (!isKnown(file) || !mayList(shell)) return UNKNOWN;
    return Files.peekText(file, LIMIT.scriptBytes) ?? UNKNOWN;
  }

  // ---- Changes

  /** These act on a link itself. All other changes go through it. */
  const ON_LINK_ITSELF: FileChange[] = ["wipe", "delete", "move"];

  /** Records what a step does to a path. */
  export function affect(
    shell: Shell,
    step: Step,
    change: { kind: FileChange; name: Value; text?: Value; replacesLink?: boolean },
  ): void {
    const { trace, isBulk } = shell;
    const { name, text = "" } = change;
    const kind = change.kind === "delete" && isBulk ? "wipe" : change.kind;
    const file = locate(shell, name, !change.replacesLink && !ON_LINK_ITSELF.includes(kind));
    const effect: FileEffect = { kind, path: file, named: spelled(shell, name), text, isBulk };
    if (shell.place) {
      affectElsewhere(shell, step, { ...effect, kind: change.kind });
      return;
    }
    effect.isMade = isWithin(trace.made, file);
    effect.isCopied = isWithin(trace.copied, file);
    step.effects.push(effect);
    trace.needsListings ||= !isKnown(file) && kind !== "append";
    if (isDelete(effect) || kind === "move") noteGone(shell, file);
    if (!isDelete(effect)) return;
    for (const source of movedInto(trace, effect)) {
      step.effects.push({ ...effect, path: source, named: source });
    }
  }

  /** A later `cd` to the path, or to one below it, may fail. */
  function noteGone({ trace, scope }: Shell, file: Value): void {
    if (!isKnown(file)) return;
    trace.deleted.add(file);
    const isGone = (fact: string): boolean => Files.contains(`folder ${file}`, fact);
    if (![...scope.state.facts].some(isGone)) return;
    const facts = new Set([...scope.state.facts].filter((fact) => !isGone(fact)));
    scope.state = { ...scope.state, facts };
  }

  /** A delete takes with it whatever an earlier step moved there. */
  function movedInto({ moved }: Trace, { kind, path: file }: FileEffect): string[] {
    if (!isKnown(file)) return [];
    if (kind === "delete") return moved.get(file) ?? [];
    return [...moved].flatMap(([into, sources]) => (Files.contains(file, into) ? sources : []));
  }

  /** A bind mount is the host's, and a container's own files are throwaway. */
  function affectElsewhere(shell: Shell, step: Step, effect: FileEffect): void {
    const mount = shell.mounts?.findLast((it) => Files.contains(it.inside, show(effect.path)));
    if (mount?.isReadOnly) return;
    if (mount && !/^\w/.test(knownStart(mount.source))) {
      const below = Values.edit(effect.path, (text) => text.slice(mount.inside.length));
      const onHost = { ...shell, place: undefined };
      const name = concat(mount.source, below);
      const options = { showsDotFiles: false, isDeep: false };
      const names =
        isKnown(name) && name.includes("*") ? expandGlob(onHost, name, options) : [name];
      for (const each of names) affect(onHost, step, { ...effect, name: each });
    } else if (losesRemoteData(shell, effect, mount)) {
      step.effects.push({ kind: "remote-delete", path: effect.path });
    }
    if (shell.place === "remote" || inClass(shell, "device", effect.path)) {
      step.effects.push({ ...effect, isRemote: true });
    }
  }

  function losesRemoteData(shell: Shell, effect: FileEffect, volume?: Mount): boolean {
    const file = effect.path;
    if (inClass(shell, "unmistakable", file)) return false;
    const isData = volume
      ? !shell.scope.state.facts.has(`volume ${show(volume.source)}`)
      : shell.place !== "new-container" && inClass(shell, "data", file);
    if (isData) return isDelete(effect) || effect.kind === "overwrite";
    const isTemp = Files.findUp(path.dirname(show(file)), (it) => inClass(shell, "tempRoot", it));
    const isWork = shell.place === "remote" && !isTemp && !inClass(shell, "regenerable", file);
    return isWork && effect.kind === "wipe";
  }

  /** Records a write, and what the file then holds. */
  export function write(shell: Shell, step: Step, name: Value, text: Value, appends = false): void {
    const { trace } = shell;
    const shown = show(name);
    const isSecret = Values.has(text, "secret");
    if (/^\/dev\/(stdout|stderr|tty|fd\/[12])$/.test(shown)) {
      trace.stderr = Values.blur(trace.stderr, text);
    }
    if (/^(-|\/dev\/(null|zero|std\w+|tty|fd\/\d+))$/.test(shown)) return;
    if (/^\/dev\/(tcp|udp)\//.test(shown) && isSecret) step.effects.push({ kind: "send-secret" });
    affect(shell, step, { kind: appends ? "append" : "overwrite", name, text });
    const file = locate(shell, name);
    if (isSecret && !shell.place && !isSecretFile(shell, name)) {
      step.effects.push({ kind: "copy-secret", path: file });
    }
    const before = appends && exists(shell, file) ? contentOf(shell, name) : "";
    make(shell, file, { text: concat(before, Values.without(text, "download")) });
  }

  /** A path as `mktemp` would give it. */
  export function makeTemporary(shell: Shell, parent: Value, asFolder: boolean): Value {
    const file = concat(locate(shell, parent), `/tmp.new${shell.trace.made.size}`);
    if (asFolder) makeFolder(shell, file);
    else make(shell, file, { text: "" });
    return file;
  }
}

/**
 * The tree to the commands that might run. Nothing runs. Each construct gives the state after its
 * success and the state after its failure, and where paths meet, both possibilities are kept.
 */
namespace Walker {
  const { LIMIT, atMost } = Basics;
  const { UNKNOWN, concat, isKnown, join, show } = Values;
  const { SLOT, merge } = Variables;
  const { bare } = Expansion;
  const { addStep } = Effects;
  type Value = Values.Value;
  type State = Variables.State;
  type Context = Effects.Context;
  type Shell = Effects.Shell;
  type Flow = Effects.Flow;
  type Tree = Reader.Tree;
  type Node<Kind> = Extract<Tree, { kind: Kind }>;

  const MOST_OUTPUTS = 8;

  function distinct(outputs: Value[]): Value[] {
    if (outputs.length === 1) return outputs;
    const isFirst = (output: Value, index: number): boolean =>
      outputs.findIndex((other) => Values.isSame(other, output)) === index;
    const kept = outputs.length > MOST_OUTPUTS ** 2 ? outputs : outputs.filter(isFirst);
    return kept.length > MOST_OUTPUTS ? [Values.blur(...kept)] : kept;
  }

  /** What two constructs print one after the other. */
  function inTurn(first: Value[], second: Value[]): Value[] {
    return distinct(first.flatMap((one) => second.map((other) => concat(one, other))));
  }

  /** Any one of these flows. */
  export function either(flows: Flow[]): Flow {
    if (flows.length === 1) return flows[0];
    return {
      ok: flows.map((flow) => flow.ok).reduce(merge, undefined),
      failed: flows.map((flow) => flow.failed).reduce(merge, undefined),
      outputs: flows.length ? distinct(flows.flatMap((flow) => flow.outputs)) : [""],
      isTest: flows.some((flow) => flow.isTest),
    };
  }

  /** The state afterwards, however it ended. */
  export function stateAfter(flow: Flow): State | undefined {
    return merge(flow.ok, flow.failed);
  }

  /** All that a flow might print, as the lines of one value. */
  export function printed(flow: Flow): Value {
    return join(flow.outputs, "\n");
  }

  export function succeeds(shell: Shell, output: Value = ""): Flow {
    return { ok: shell.scope.state, outputs: [output] };
  }

  /** A flow in another process, whose variables are lost, though what it did to the disk is not. */
  export function apart(outer: State, inner: Flow): Flow {
    const withFacts = (state?: State): State =>
      !state || state.facts === outer.facts ? outer : { ...outer, facts: state.facts };
    return { ...inner, ok: withFacts(inner.ok), failed: withFacts(inner.failed ?? inner.ok) };
  }

  export function doubtful(context: Context): Context {
    return { ...context, origin: { ...context.origin, isDoubtful: true } };
  }

  /** Every construct and command passes through here, which bounds nesting and repetition. */
  function counted<T>({ trace }: Context, weight: number, walk: () => T): T {
    trace.depth += weight;
    trace.stepCount++;
    try {
      atMost(trace.depth / 6, LIMIT.nesting, "the command nests more than # deep");
      atMost(trace.stepCount, LIMIT.steps, "the command has too many steps to check");
      return walk();
    } finally {
      trace.depth -= weight;
    }
  }

  /** Runs `work` in each shell that the state allows. */
  export function inEachShell(context: Context, state: State, work: (shell: Shell) => Flow): Flow {
    const inScope = (scope: Variables.Scope): Flow =>
      work({ ...context, scope, folder: scope.folder });
    return either(Variables.eachPossibility(state, inScope));
  }

  // ---- Text

  export function runText(context: Context, state: State, text: Value, input: Value = ""): Flow {
    const { trace } = context;
    trace.needsListings ||= !isKnown(text);
    if (Values.startsWithDownload(text)) noteEffect(context, state, { kind: "run-download" });
    try {
      return run(context, state, Reader.read(text, context.dialect), input);
    } catch (error) {
      if (!(error instanceof Reader.UnreadableError)) throw error;
      return runGarbled(context, state, text, error.message);
    }
  }

  export function noteEffect(context: Context, state: State, effect: Effects.Effect): void {
    const scope = new Variables.Scope(state);
    const step = addStep({ ...context, scope, folder: scope.folder });
    step.effects.push(effect);
  }

  /** Text that cannot be read is cut wherever a command might start, and each piece is tried. */
  function runGarbled(context: Context, state: State, text: Value, cause: string): Flow {
    const cut = (whole: string): string[] => {
      const unquoted = whole.replace(/["'\\]/g, "").split(/[\n;&|()`]|[{}](?:\s|$)/);
      const all = [...unquoted, ...whole.split(/["']/)];
      const keyword = /^\s*(if|then|elif|else|while|until|do)\s/;
      return Basics.unique(all.map((piece) => piece.replace(keyword, "")));
    };
    const guessing = { ...context, origin: { ...context.origin, garbled: cause } };
    const commands = context.origin.garbled ? [] : Values.pieces(text, cut);
    const outputs = commands.map((command) => printed(runText(guessing, state, command)));
    runArgv(context, state, [UNKNOWN]);
    return { ok: state, failed: state, outputs: [Values.blur(join(outputs))] };
  }

  // ---- Constructs

  function run(context: Context, state: State, tree: Tree, input: Value): Flow {
    return counted(context, 1, () => runNode(context, state, tree, input));
  }

  function runNode(context: Context, state: State, tree: Tree, input: Value): Flow {
    switch (tree.kind) {
      case "simple":
        return inEachShell(context, state, (shell) => runSimple(shell, tree.words, input));
      case "redirected":
        return inEachShell(context, state, (shell) => runRedirected(shell, tree, input));
      case "for":
        return inEachShell(context, state, (shell) => runFor(shell, tree, input));
      case "case":
        return inEachShell(context, state, (shell) => runCase(shell, tree, input));
      case "pipeline":
        return runPipeline(context, state, tree, input);
      case "chain":
        return runChain(context, state, tree, input);
      case "list":
        return runList(context, state, tree.items, input);
      case "subshell":
        return apart(state, run(inSubshell(context), state, tree.body, input));
      case "if":
        return runIf(context, state, tree, input);
      case "while":
        return runWhile(context, state, tree, input);
      case "function": {
        const functions = new Map(state.functions).set(tree.name, [tree.body]);
        return { ok: { ...state, functions }, outputs: [""] };
      }
    }
  }

  function inSubshell(context: Context): Context {
    return { ...context, loopExits: [], returns: [] };
  }

  function runList(context: Context, state: State, items: Tree[], input: Value): Flow {
    let flow: Flow = { ok: state, outputs: [""] };
    for (const item of items) {
      const before = stateAfter(flow);
      if (!before) break;
      const next = run(context, before, item, input);
      flow = { ...next, outputs: inTurn(flow.outputs, next.outputs) };
    }
    return flow;
  }

  function runChain(context: Context, state: State, tree: Node<"chain">, input: Value): Flow {
    const tested = { ...context, isCondition: true };
    let flow = run(tested, state, tree.first, input);
    for (const [index, link] of tree.links.entries()) {
      const here = index === tree.links.length - 1 ? context : tested;
      flow = runLink(here, flow, link, input);
    }
    return flow;
  }

  /** What follows one `&&` or `||`, given how all before it ended. */
  function runLink(
    context: Context,
    flow: Flow,
    { onSuccess, item }: Node<"chain">["links"][0],
    input: Value,
  ): Flow {
    const entered = onSuccess ? flow.ok : flow.failed;
    if (!entered) return flow;
    const skipped = onSuccess ? { ...flow, ok: undefined } : { ...flow, failed: undefined };
    const maySkip = stateAfter(skipped) !== undefined;
    const isDoubtful = maySkip && (flow.isTest || !onSuccess);
    const next = run(isDoubtful ? doubtful(context) : context, entered, item, input);
    const taken = { ...next, outputs: inTurn(flow.outputs, next.outputs) };
    return maySkip ? either([taken, skipped]) : taken;
  }

  /** An empty pipe is handed on as a blank line, to tell it from input that nobody gave. */
  function runPipeline(context: Context, state: State, tree: Node<"pipeline">, input: Value): Flow {
    const tested = { ...context, isCondition: true };
    let piped = input;
    for (const item of tree.items.slice(0, -1)) {
      piped = printed(run(inSubshell(tested), state, item, piped)) || "\n";
    }
    const runsInThisShell = tree.items.length === 1 || context.dialect === "zsh";
    const last = tree.items[tree.items.length - 1];
    const ending = run(runsInThisShell ? tested : inSubshell(tested), state, last, piped);
    let flow = runsInThisShell ? ending : apart(state, ending);
    // With pipefail, an earlier stage can fail the whole.
    if (tree.items.length > 1) flow = { ...flow, failed: stateAfter(flow) };
    return tree.negated ? { ...flow, ok: flow.failed, failed: flow.ok, isTest: true } : flow;
  }

  function runIf(context: Context, state: State, tree: Node<"if">, input: Value): Flow {
    const condition = run({ ...context, isCondition: true }, state, tree.condition, input);
    const inner = condition.ok && condition.failed ? doubtful(context) : context;
    const branch = (entered: State | undefined, body: Tree | undefined): Flow[] => {
      if (!entered) return [];
      return [body ? run(inner, entered, body, input) : { ok: entered, outputs: [""] }];
    };
    const flow = either([
      ...branch(condition.ok, tree.body),
      ...branch(condition.failed, tree.otherwise),
    ]);
    return { ...flow, outputs: inTurn(condition.outputs, flow.outputs) };
  }

  function runCase(shell: Shell, tree: Node<"case">, input: Value): Flow {
    const expander = expanderOf(shell);
    const value = Expansion.single(expander, tree.word);
    const globs = tree.arms.map((arm) => arm.patterns.map((it) => Expansion.asGlob(expander, it)));
    const hasPatterns = tree.arms.some((arm) => arm.patterns.flat().some(isExtendedGlob));
    const { state } = shell.scope;
    const noArm: Flow = { ok: state, outputs: [""] };
    const mayFallThrough = tree.arms.some((arm) => arm.fallsThrough);
    if (isKnown(value) && globs.flat().every(isKnown) && !hasPatterns && !mayFallThrough) {
      const matches = (glob: Value): boolean => Globs.compile(show(glob)).test(value);
      const arm = tree.arms.find((_, index) => globs[index].some(matches));
      return arm ? run(shell, state, arm.body, input) : noArm;
    }
    const flows = [noArm];
    let entered = state;
    for (const arm of tree.arms) {
      const flow = run(doubtful(shell), entered, arm.body, input);
      flows.push(flow);
      if (arm.fallsThrough) entered = merge(entered, stateAfter(flow)) ?? entered;
    }
    return either(flows);
  }

  function isExtendedGlob(part: Reader.Part): boolean {
    return part.kind === "pattern";
  }

  /** One round of a loop. What leaves it by `break` or `continue` goes on with the rest. */
  function runRound(context: Context, round: (inner: Context) => Flow): Flow {
    const loopExits: State[] = [];
    const flow = round({ ...context, loopExits });
    // `break 2` leaves the loop around this one too.
    context.loopExits?.push(...loopExits);
    const after = loopExits.reduce(merge, stateAfter(flow));
    return { ok: after, failed: after, outputs: flow.outputs };
  }

  /** Runs a round any number of times: once, and again with all that it changes unknown. */
  function runRepeatedly(state: State, round: (entered: State) => Flow): Flow {
    const first = round(state);
    const afterFirst = merge(state, first.ok) ?? state;
    const changed = Variables.changedNames(state, afterFirst);
    const later = changed.length ? round(Variables.widen(afterFirst, changed)) : first;
    const after = merge(afterFirst, later.ok);
    return { ok: after, failed: after, outputs: distinct([...first.outputs, ...later.outputs]) };
  }

  function runEachRound(state: State, rounds: ((entered: State) => Flow)[]): Flow {
    let flow: Flow = { ok: state, failed: state, outputs: [""] };
    for (const round of rounds) {
      if (!flow.ok) break;
      const next = round(flow.ok);
      flow = { ...next, outputs: inTurn(flow.outputs, next.outputs) };
    }
    return flow;
  }

  function runFor(shell: Shell, tree: Node<"for">, input: Value): Flow {
    const given = Expansion.fields(expanderOf(shell), tree.words);
    const isCounter = given.length > 100 && given.every((item) => /^\d+$/.test(show(item)));
    const items = isCounter ? [Values.unknown("listed")] : given;
    const broken: State[] = [];
    const context = { ...shell, loopExits: broken };
    const roundFor = (item: Value) => (entered: State) => {
      const once = (state: State): Flow =>
        runRound(context, (inner) =>
          run(inner, Variables.withVariable(state, tree.name, [item]), tree.body, input),
        );
      return isKnown(item) ? once(entered) : runRepeatedly(entered, once);
    };
    const flow = runEachRound(shell.scope.state, items.map(roundFor));
    shell.loopExits?.push(...broken);
    const after = broken.reduce(merge, flow.ok);
    return { ok: after, failed: after, outputs: flow.outputs };
  }

  /** `while read` runs once for each line of its input. */
  function runWhile(context: Context, state: State, tree: Node<"while">, input: Value): Flow {
    const inner = { ...doubtful(context), isBulk: context.isBulk || input !== "" };
    const nothing: Tree = { kind: "list", items: [] };
    const round: Tree = tree.until
      ? { kind: "if", condition: tree.condition, body: nothing, otherwise: tree.body }
      : { kind: "if", condition: tree.condition, body: tree.body };
    const roundFor = (line: Value) => (entered: State) => {
      const once = (at: State): Flow => runRound(inner, (it) => run(it, at, round, line));
      if (!isKnown(line)) return runRepeatedly(entered, once);
      return either([once(entered), { ok: entered, failed: entered, outputs: [""] }]);
    };
    const lines = readsLine(tree.condition)
      ? Values.linesOf(input || UNKNOWN)
      : [Values.blur(input)];
    return runEachRound(state, lines.map(roundFor));
  }

  function readsLine(tree: Tree): boolean {
    if (tree.kind !== "simple") return partsOf(tree).some(readsLine);
    return tree.words.some((word) => bare(word[0]) === "read");
  }

  interface Write {
    name: Value;
    appends: boolean;
    takesOutput: boolean;
  }

  function runRedirected(shell: Shell, tree: Node<"redirected">, piped: Value): Flow {
    const writes = tree.redirects.flatMap((redirect) => writesOf(shell, redirect));
    let input = piped;
    for (const redirect of tree.redirects) input = inputOf(shell, redirect, piped) ?? input;
    const { state } = shell.scope;
    const flow = run(shell, state, tree.body, input);
    const takers = writes.filter((write) => write.takesOutput);
    for (const write of writes) {
      // zsh writes to each of several files, and bash to the last.
      const getsOutput = shell.dialect === "zsh" ? write.takesOutput : write === takers.at(-1);
      const text = getsOutput ? printed(flow) : UNKNOWN;
      Effects.write(shell, addStep(shell), write.name, text, write.appends);
      feedProcess(shell, tree.redirects, getsOutput ? text : "");
    }
    const mayNotOpen = writes.some((write) => !show(write.name).startsWith("/dev/"));
    const failed = mayNotOpen ? (flow.failed ?? flow.ok) : flow.failed;
    return { ...flow, failed, outputs: takers.length ? [""] : flow.outputs };
  }

  /** `> >(command)` hands the output to that command. */
  function feedProcess(shell: Shell, redirects: Reader.Redirect[], output: Value): void {
    for (const { operator, target } of redirects) {
      const [part] = target;
      if (!operator.includes(">") || part.kind !== "command" || !part.asFile) continue;
      const flow = run(inSubshell(shell), shell.scope.state, part.body, output);
      shell.trace.stderr = Values.blur(shell.trace.stderr, printed(flow));
    }
  }

  function writesOf(shell: Shell, { descriptor, operator, target }: Reader.Redirect): Write[] {
    if (!operator.includes(">")) return [];
    const asFile = (name: Value): Value =>
      operator === ">&" && /^\d+$/.test(show(name)) ? `/dev/fd/${name}` : name;
    return Expansion.fields(expanderOf(shell), [target]).map((name) => ({
      name: asFile(name),
      appends: operator.endsWith(">>") || operator === "<>",
      takesOutput: descriptor === "" || descriptor === "1",
    }));
  }

  function inputOf(shell: Shell, redirect: Reader.Redirect, piped: Value): Value | undefined {
    const { operator, target } = redirect;
    if (operator === "<<<") return concat(Expansion.single(expanderOf(shell), target), "\n");
    if (operator.startsWith("<<")) return Expansion.single(expanderOf(shell), target);
    if (operator !== "<") return undefined;
    const [name = ""] = Expansion.fields(expanderOf(shell), [target]);
    return Effects.contentOf(shell, name, piped);
  }

  // ---- Words

  /** Whether a shell option is on, on any path that leads here. */
  function mayBeOn(state: State, slot: string): boolean {
    return state.variables.get(slot)?.some(Basics.isDefined) ?? false;
  }

  export function expanderOf(shell: Shell): Expansion.Expander {
    const { scope, dialect, trace } = shell;
    return {
      scope,
      dialect,
      env: trace.setting.env,
      inherited: (name) => inherited(shell, name),
      substitute: (body, asFile) => substitute(shell, body, asFile),
      glob(glob, showsDotFiles) {
        if (shell.place || !isKnown(Effects.absolute(shell.folder, glob))) return undefined;
        return Effects.expandGlob(shell, glob, {
          showsDotFiles: showsDotFiles || mayBeOn(scope.state, SLOT.globsDotFiles),
          isDeep: dialect === "zsh" || mayBeOn(scope.state, SLOT.globsDeep),
        });
      },
    };
  }

  function inherited(shell: Shell, name: string): Variables.Binding {
    if (name === "BASH_SOURCE") return shell.scope.get(SLOT.script);
    const isAddress = shell.trace.hasSourcedSecrets && /_UR[LI]$/.test(name);
    const isToken = isAddress || Rules.isListed("secretVariables", name.toUpperCase());
    return isToken ? [Values.unknown("token")] : undefined;
  }

  function substitute(shell: Shell, body: Tree, asFile: boolean): Value {
    const flow = run({ ...inSubshell(shell), isCondition: true }, shell.scope.state, body, "");
    const text = shell.scope.choose(flow.outputs)?.chosen ?? Values.blur(...flow.outputs);
    if (!asFile) return Values.edit(text, (lines) => lines.replace(/(?<!\n)\n+$/, ""));
    const file = `/dev/fd/${100 + shell.trace.made.size}`;
    Effects.make(shell, file, { text });
    return file;
  }

  // ---- Simple commands

  const ASSIGNMENT = /^([A-Za-z_]\w*)(\[[^\]]*\])?(\+?)=/;
  const DECLARERS = ["export", "local", "declare", "readonly", "typeset"];

  function assignedName(word: Reader.Word): string | undefined {
    return ASSIGNMENT.exec(bare(word[0]))?.[1];
  }

  /** Performs `name=value`, and returns it as text. */
  function assign(shell: Shell, word: Reader.Word): string {
    const [prefix = "", name = "", index, adds] = ASSIGNMENT.exec(bare(word[0])) ?? [];
    const expander = expanderOf(shell);
    const before = adds || index ? (shell.scope.get(name) ?? [UNKNOWN]) : [];
    const rest = [Reader.literal(bare(word[0]).slice(prefix.length), false), ...word.slice(1)];
    let binding: Value[];
    if (word[1]?.kind === "array") {
      binding = [...before, ...Expansion.valuesOf(expander, word[1])];
    } else {
      const value = Expansion.single(expander, rest);
      binding = index ? [...before, value, UNKNOWN] : [concat(join(before, " "), value)];
    }
    shell.scope.set(name, binding);
    return `${name}=${Basics.clip(show(binding[0] ?? ""), 4096)}`;
  }

  function runSimple(shell: Shell, words: Reader.Word[], input: Value): Flow {
    if (words.length > 1 && DECLARERS.includes(bare(words[0][0]))) return declare(shell, words);
    const { before: assignments, rest } = Basics.splitAt(words, (word) => !assignedName(word));
    const argv = Expansion.fields(expanderOf(shell), rest);
    const outer = shell.scope.state;
    const texts = assignments.map((word) => assign(shell, word));
    if (argv.length === 0) {
      // `$(< file)` gives its input.
      const flow = succeeds(shell, words.length ? "" : input);
      const mayFail = words.flat().some((part) => part.kind === "command");
      return mayFail ? withErrexit(shell, { ...flow, failed: flow.ok }) : flow;
    }
    const flow = withErrexit(shell, runCommand(shell, argv, input, texts));
    return restoring(flow, outer, assignments.map(assignedName).filter(Basics.isDefined));
  }

  function declare(shell: Shell, words: Reader.Word[]): Flow {
    const argvOf = (word: Reader.Word): Value[] =>
      assignedName(word) ? [assign(shell, word)] : Expansion.fields(expanderOf(shell), [word]);
    const argv = words.flatMap(argvOf);
    shell.trace.hasSourcedSecrets ||= argv.some((arg) => Values.has(arg, "secret"));
    return runCommand(shell, argv, "", []);
  }

  /** After `set -e`, a failure that nothing tests ends the shell. */
  function withErrexit(shell: Shell, flow: Flow): Flow {
    const settings = flow.failed?.variables.get(SLOT.exitsOnError);
    const exits = !shell.isCondition && settings?.every(Basics.isDefined);
    return exits ? { ...flow, failed: undefined } : flow;
  }

  /** The flow with these variables as they were in `outer`. */
  export function restoring(flow: Flow, outer: State, names: string[]): Flow {
    if (names.length === 0) return flow;
    const restored = (state?: State): State | undefined => {
      if (!state) return undefined;
      const variables = new Map(state.variables);
      for (const name of names) variables.set(name, outer.variables.get(name) ?? [undefined]);
      return { ...state, variables };
    };
    const ok = restored(flow.ok);
    return { ...flow, ok, failed: flow.failed === flow.ok ? ok : restored(flow.failed) };
  }

  /** Runs words that are already expanded, as a wrapper does. */
  export function runArgv(
    context: Context,
    state: State,
    argv: readonly Value[],
    input: Value = "",
    assignments: string[] = [],
  ): Flow {
    return inEachShell(context, state, (shell) => runCommand(shell, argv, input, assignments));
  }

  function runCommand(shell: Shell, argv: readonly Value[], input: Value, given: string[]): Flow {
    const [name, ...args] = argv;
    if (name === undefined) return succeeds(shell);
    if (show(name, "") === "") return runUnknown(shell, argv, input, given);
    // In zsh, `=name` is the path of that program.
    if (shell.dialect === "zsh" && /^=\w/.test(show(name))) {
      return runCommand(shell, [show(name).slice(1), ...args], input, given);
    }
    const bodies = shell.place ? undefined : shell.scope.state.functions.get(show(name));
    const body = bodies && shell.scope.choose(bodies)?.chosen;
    if (body && !shell.trace.calling.includes(show(name))) {
      return runFunction(shell, { name: show(name), body, args }, input);
    }
    const step = addStep(shell, argv, input);
    step.assignments = given;
    const result = counted(shell, 4, () => shell.trace.program(shell, step, name)) ?? UNKNOWN;
    if (typeof result === "object" && "outputs" in result) return result;
    return { ok: shell.scope.state, failed: shell.scope.state, outputs: [result] };
  }

  /** An unknown first word may be a program, or a wrapper such as `$SUDO`, or nothing. */
  function runUnknown(shell: Shell, argv: readonly Value[], input: Value, given: string[]): Flow {
    const step = addStep(shell, [UNKNOWN], input);
    if (Values.startsWithDownload(argv[0])) step.effects.push({ kind: "run-download" });
    const { state } = shell.scope;
    const { rest } = Basics.splitAt([...argv], (word) => show(word, "") !== "");
    const asProgram: Flow = { ok: state, failed: state, outputs: [UNKNOWN] };
    return rest.length ? either([asProgram, runCommand(shell, rest, input, given)]) : asProgram;
  }

  function runFunction(
    shell: Shell,
    { name, body, args }: { name: string; body: Tree; args: Value[] },
    input: Value,
  ): Flow {
    const outer = shell.scope.state;
    const returns: State[] = [];
    if (forks(body, name)) noteEffect(shell, outer, { kind: "fork-bomb" });
    shell.trace.calling.push(name);
    const entered = Variables.withVariable(outer, SLOT.arguments, args);
    const flow = run({ ...shell, returns }, entered, body, input);
    shell.trace.calling.pop();
    const ended = withReturns(flow, returns);
    return restoring(ended, outer, [SLOT.arguments, ...localNames(body)]);
  }

  /** A `return` may give either status. */
  export function withReturns(flow: Flow, returns: State[]): Flow {
    const { outputs } = flow;
    return {
      ok: returns.reduce(merge, flow.ok),
      failed: returns.reduce(merge, flow.failed),
      outputs,
    };
  }

  function partsOf(tree: Tree): Tree[] {
    if (tree.kind === "chain") return [tree.first, ...tree.links.map((link) => link.item)];
    if ("items" in tree) return tree.items;
    return "body" in tree ? [tree.body] : [];
  }

  /** The variables that a function declares as its own. */
  function localNames(tree: Tree): string[] {
    if (tree.kind !== "simple") return partsOf(tree).flatMap(localNames);
    const [command, ...words] = tree.words;
    if (bare(command?.[0]) !== "local") return [];
    return words.map((word) => assignedName(word) ?? bare(word[0]));
  }

  /** Whether a function's body pipes the function into itself. */
  function forks(tree: Tree, name: string): boolean {
    const isCall = (item: Tree): boolean =>
      item.kind === "simple" && bare(item.words[0]?.[0]) === name;
    if (tree.kind === "pipeline") return tree.items.length > 1 && tree.items.every(isCall);
    return partsOf(tree).some((part) => forks(part, name));
  }
}

/** The commands that a shell runs itself. None of them changes a file. */
namespace Builtins {
  const { UNKNOWN, concat, isKnown, join, show } = Values;
  const { SLOT, withFact, withVariable } = Variables;
  const { succeeds } = Walker;
  type Value = Values.Value;
  type Shell = Effects.Shell;
  type Step = Effects.Step;
  type Flow = Effects.Flow;

  /** A `cd` to a folder that may not be there may leave the shell where it was. */
  function changeFolder(shell: Shell, name: Value, stack?: readonly Value[]): Flow {
    const { state } = shell.scope;
    const given = Effects.absolute(shell.folder, name);
    const target = isKnown(given) ? path.resolve(given) : given;
    let moved = withVariable(withVariable(state, SLOT.folder, [target]), "OLDPWD", [shell.folder]);
    if (stack) moved = withVariable(moved, SLOT.folderStack, stack);
    const cannotFail = Effects.isSurelyFolder(shell, Effects.locate(shell, target));
    // On another host no folder is ever seen, and the paths there are only judged by their names.
    return { ok: moved, failed: cannotFail || shell.place ? undefined : state, outputs: [""] };
  }

  function cd(shell: Shell, { args }: Step): Flow {
    const [given] = args.words;
    const variable = given === undefined ? "HOME" : "OLDPWD";
    const isImplied = given === undefined || given === "-";
    return changeFolder(shell, isImplied ? (shell.scope.get(variable)?.[0] ?? UNKNOWN) : given);
  }

  function pushd(shell: Shell, { args }: Step): Flow {
    const stack = shell.scope.get(SLOT.folderStack) ?? [];
    const given = args.words[0] === "-" ? shell.scope.get("OLDPWD")?.[0] : args.words[0];
    return changeFolder(shell, given ?? UNKNOWN, [shell.folder, ...stack]);
  }

  function popd(shell: Shell): Flow {
    const [top, ...rest] = shell.scope.get(SLOT.folderStack) ?? [];
    return top === undefined
      ? { failed: shell.scope.state, outputs: [""] }
      : changeFolder(shell, top, rest);
  }

  function test(shell: Shell, { program, args }: Step): Flow {
    const all = args.args.slice(0, args.args.at(-1) === "]" ? -1 : undefined);
    const isNegated = all[0] === "!" && all.length > 1;
    const words = all.slice(isNegated ? 1 : 0);
    const { state } = shell.scope;
    const result = words.every(isKnown) ? decide(shell, words, program === "[[") : undefined;
    const isFolderTest = words.length === 2 && words[0] === "-d";
    const file = isFolderTest ? show(Effects.locate(shell, words[1])) : undefined;
    const ifTrue = file ? withFact(state, `folder ${file}`) : state;
    const ok = result === false ? undefined : ifTrue;
    const failed = result === true ? undefined : state;
    return isNegated
      ? { ok: failed, failed: ok, outputs: [""], isTest: true }
      : { ok, failed, outputs: [""], isTest: true };
  }

  /** Texts are compared. That a file exists is trusted only in a script, which holds many tasks. */
  function decide(shell: Shell, words: string[], hasGlobs: boolean): boolean | undefined {
    const [first, second, third] = words;
    if (words.length === 3 && ["=", "==", "!="].includes(second)) {
      if (hasGlobs && /[*?[]/.test(third)) return undefined;
      return (first === third) === (second !== "!=");
    }
    if (words.length !== 2) return undefined;
    if (first === "-z" || first === "-n") return (second === "") === (first === "-z");
    const isSeen = first === "-e" && Effects.exists(shell, Effects.locate(shell, second));
    return shell.origin.script && isSeen ? true : undefined;
  }

  /** Only a whole line read into one name is followed. */
  function read(shell: Shell, { program, args, input }: Step): Flow {
    const names = args.withValues("-d|-n|-p|-u|-t").words.map((name) => show(name));
    const isPlain = program === "read" && names.length === 1 && input !== "" && !args.has("-a|-A");
    const line = Values.edit(input, (text) => text.split("\n", 1)[0]);
    for (const name of names) shell.scope.set(name, [isPlain ? line : Values.blur(input)]);
    return { ok: shell.scope.state, failed: shell.scope.state, outputs: [""], isTest: true };
  }

  function unset(shell: Shell, { args }: Step): Flow {
    for (const name of args.words.map((word) => show(word))) {
      const functions = new Map(shell.scope.state.functions);
      if (args.has("-f") && functions.delete(name)) {
        shell.scope.state = { ...shell.scope.state, functions };
      } else shell.scope.set(name, []);
    }
    // In zsh it fails for a function that is not defined.
    return { ...succeeds(shell), failed: args.has("-f") ? shell.scope.state : undefined };
  }

  function echo(shell: Shell, { args }: Step): Flow {
    const flags = /^-[neE]+$/.exec(show(args.args[0] ?? ""))?.[0] ?? "";
    const text = join(args.args.slice(flags ? 1 : 0), " ");
    const hasEscapes = flags.includes("e") || shell.dialect === "zsh";
    const line = hasEscapes ? Values.edit(text, Reader.withEscapes) : text;
    return succeeds(shell, concat(line, flags.includes("n") ? "" : "\n"));
  }

  function printf(shell: Shell, { args }: Step): Flow {
    if (args.args[0] === "-v") {
      shell.scope.set(show(args.args[1] ?? ""), [Values.blur(...args.args)]);
      return succeeds(shell);
    }
    const [format = "", ...values] = args.args.slice(args.args[0] === "--" ? 1 : 0);
    const directive = /(%%|%[-+ #\d]*(?:\.\d+)?[a-zA-Z])/;
    const pieces = Values.pieces(format, (text) => Reader.withEscapes(text).split(directive));
    const output: Value[] = [];
    for (let left = Number.POSITIVE_INFINITY; values.length < left && left > 0; ) {
      left = values.length;
      output.push(join(pieces.map((piece) => formatted(piece, values))));
      if (values.length === 0) break;
    }
    return succeeds(shell, join(output));
  }

  /** One piece of a format. A directive takes the next of the values. */
  function formatted(piece: Value, values: Value[]): Value {
    if (piece === "%%") return "%";
    if (!/^%[-+ #\d.]*[a-zA-Z]$/.test(show(piece))) return piece;
    const value = values.shift() ?? "";
    // A precision shows only the start, which is how people check that a secret is set.
    return show(piece).includes(".") ? UNKNOWN : value;
  }

  function set(shell: Shell, { args }: Step): Flow {
    const { scope } = shell;
    const options = args.before(Basics.splitAt([...args.args], (it) => it === "--").before.length);
    if (options.has("-e") || options.mentions("errexit")) scope.set(SLOT.exitsOnError, ["on"]);
    if (/(^| )\+(\w*e|o errexit)/.test(options.text)) scope.set(SLOT.exitsOnError, undefined);
    if (args.args.includes("--")) scope.set(SLOT.arguments, args.afterDashes);
    const listsSecrets = args.args.length === 0 && shell.trace.hasSourcedSecrets;
    return succeeds(shell, listsSecrets ? Effects.secretFrom(shell) : "");
  }

  function setOption(shell: Shell, { args }: Step): Flow {
    if (/dot_?glob|glob_?dots/i.test(args.text)) shell.scope.set(SLOT.globsDotFiles, ["on"]);
    if (/sh_?word_?split/i.test(args.text)) shell.scope.set(SLOT.splitsWords, ["on"]);
    if (args.mentions("globstar")) shell.scope.set(SLOT.globsDeep, ["on"]);
    return succeeds(shell);
  }

  function shift(shell: Shell, { args }: Step): Flow {
    const given = shell.scope.get(SLOT.arguments) ?? [UNKNOWN];
    const rest = given.slice(Number(args.word(0)) || 1);
    shell.scope.set(SLOT.arguments, rest.length || given.every(isKnown) ? rest : [UNKNOWN]);
    return succeeds(shell);
  }

  /** `break`, `continue` and `return` end this path here, and hand its state to their construct. */
  function leave(shell: Shell, exits: Variables.State[] | undefined): Flow {
    if (!exits) return succeeds(shell);
    exits.push(shell.scope.state);
    return { outputs: [""] };
  }

  /** The variables: those that are named, or else all. */
  export function environment(shell: Shell, names: Value[]): Value {
    const expander = Walker.expanderOf(shell);
    const lookUp = (name: Value): Value => Expansion.lookUp(expander, show(name))?.[0] ?? UNKNOWN;
    if (names.length) return join(names.map(lookUp), "\n");
    return shell.trace.hasSourcedSecrets
      ? Effects.secretFrom(shell)
      : Values.unknown("environment");
  }

  function pathPart(step: Step, part: (file: string) => string): Value {
    const [file = ""] = step.args.words;
    const endsKnown = !show(file).endsWith("<unknown>");
    return endsKnown ? concat(Values.edit(file, part), "\n") : UNKNOWN;
  }

  export const HANDLERS: Effects.Handlers = {
    "cd|chdir": cd,
    pushd,
    popd,
    "test|[|[[": test,
    "read|mapfile|readarray|getopts": read,
    unset,
    "echo|print": echo,
    printf,
    set,
    "shopt|setopt": setOption,
    shift,
    ":|true": (shell) => succeeds(shell),
    false: (shell) => ({ failed: shell.scope.state, outputs: [""] }),
    exit: () => ({ outputs: [""] }),
    return: (shell) => leave(shell, shell.returns),
    "break|continue": (shell) => leave(shell, shell.loopExits),
    pwd: (shell) => succeeds(shell, concat(shell.folder, "\n")),
    dirname: (shell, step) => succeeds(shell, pathPart(step, path.dirname)),
    basename: (shell, step) =>
      succeeds(
        shell,
        pathPart(step, (file) => path.basename(file, step.args.word(1))),
      ),
    printenv: (shell, { args }) => environment(shell, args.words),
    "export|declare|typeset|local|readonly": (shell, { args }) =>
      succeeds(shell, args.has("-p") || !args.args.length ? environment(shell, args.words) : ""),
    eval: (shell, { args, input }) =>
      Walker.runText(shell, shell.scope.state, join(args.args, " "), input),
    trap(shell, { args }) {
      Walker.runText(shell, shell.scope.state, args.words[0] ?? "");
      return succeeds(shell);
    },
  };
}

/** What ordinary programs do to files, and what they print. */
namespace Programs {
  const { UNKNOWN, blur, concat, isKnown, join, show } = Values;
  const { affect, contentOf, exists, isFolder, locate, write } = Effects;
  const { succeeds } = Walker;
  type Value = Values.Value;
  type Shell = Effects.Shell;
  type Step = Effects.Step;
  type Result = Effects.Result;

  /** The content of these files, or with none, the step's input. */
  export function readAll(shell: Shell, step: Step, names: Value[]): Value {
    return names.length
      ? join(names.map((name) => contentOf(shell, name, step.input)))
      : step.input;
  }

  export function affectAll(
    shell: Shell,
    step: Step,
    kind: Effects.FileChange,
    names: Value[],
  ): void {
    // What is written is not known, but the arguments hint at it.
    const text = concat(join(step.args.args.slice(0, 20), " "), UNKNOWN);
    for (const name of names) if (name !== "") affect(shell, step, { kind, name, text });
  }

  function changing(kind: Effects.FileChange): Effects.Handler {
    return (shell, step) => {
      affectAll(shell, step, kind, step.args.words);
      return "";
    };
  }

  /** Sends a program's output to the files that a flag names, if it names any. */
  export function outputTo(shell: Shell, step: Step, files: Value[], output: Value): Value {
    const named = files.filter((file) => file !== "-");
    for (const file of named) write(shell, step, file, output);
    return named.length ? "" : output;
  }

  /** A star in a quoted name, for programs that expand globs themselves. */
  export function globbed(shell: Shell, name: Value): Value[] {
    if (!isKnown(name) || !/^\S*\*\S*$/.test(name) || shell.place) return [name];
    if (!isKnown(Effects.absolute(shell.folder, name))) return [name];
    return Effects.expandGlob(shell, name, { showsDotFiles: false, isDeep: true });
  }

  // ---- Deleting

  function rm(shell: Shell, step: Step): Result {
    const { args } = step;
    if (args.has("--help|--version")) return UNKNOWN;
    affectAll(shell, step, args.has("-r|-R|--recursive") ? "wipe" : "delete", args.words);
    return args.has("-f|--force") ? succeeds(shell) : "";
  }

  function rimraf(shell: Shell, step: Step): Result {
    if (step.args.has("--help|--dry-run")) return UNKNOWN;
    const names = step.args.words.flatMap((name) => globbed(shell, name));
    affectAll(shell, step, "wipe", names);
    return "";
  }

  /** Only cmd's `rmdir /s` takes a folder with its content. */
  function rmdir(shell: Shell, step: Step): Result {
    const rest = step.args.words.filter((word) => !/^\/[sq]$/i.test(show(word)));
    if (step.args.mentions("/s|/S")) affectAll(shell, step, "wipe", rest);
    return "";
  }

  function fd(shell: Shell, step: Step): Result {
    const removes = step.args.has("-x|-X|--exec|--exec-batch") && step.args.mentions("rm");
    const isBuildOutput = /node_modules|__pycache__|pyc|DS_Store/.test(step.args.text);
    if (removes && !isBuildOutput) affect(shell, step, { kind: "wipe", name: UNKNOWN });
    return UNKNOWN;
  }

  // ---- Copying and moving

  type Transfer = "copy" | "move" | "link" | "mirror";

  /** The last operand is the destination, under each way of reading the flags. */
  export function transfer(shell: Shell, step: Step, how: Transfer, args = step.args): Result {
    if (args.has("--help")) return UNKNOWN;
    const [folder] = args.valuesOf("-t|--target-directory");
    const namesIn = (reading: Arguments.Operand[]): Value[] => {
      const names = reading.map((operand) => operand.value);
      if (folder !== undefined) names.push(concat(folder, "/"));
      return names.length === 1 && how === "link" ? [...names, "."] : names;
    };
    const readings = args
      .readings()
      .map(namesIn)
      .filter((names) => names.length > 1);
    for (const names of readings) transferAll(shell, step, how, names);
    const destinations = readings.map((names) => names.at(-1));
    const sources = (readings.at(0) ?? []).filter((name) => !destinations.includes(name));
    const copied = how === "link" ? [] : sources.map((name) => locate(shell, name, how !== "move"));
    for (const file of copied.filter(isKnown)) shell.trace.copied.add(file);
    return "";
  }

  function transferAll(shell: Shell, step: Step, how: Transfer, names: Value[]): void {
    const sources = names.slice(0, -1);
    const destination = names[names.length - 1];
    const host = /^[^/]+:/.exec(show(destination))?.[0];
    const isSent = (source: Value): boolean => Values.has(contentOf(shell, source), "secret");
    if (host && sources.some(isSent)) step.effects.push({ kind: "send-secret" });
    const there: Shell = host ? { ...shell, place: "remote", folder: REMOTE_HOME } : shell;
    const to = host
      ? Values.edit(destination, (it) => it.replace(/^[^:]*:/, "") || ".")
      : destination;
    const isInto = goesInto(there, step, how, to);
    for (const source of sources) {
      const isContents = (step.program === "rsync" ? /\/\.?$/ : /\/\.$/).test(show(source));
      const name = isKnown(source) ? path.basename(source) : Values.unknown("listed");
      const target = isInto && !isContents ? concat(to, "/", name) : to;
      transferOne({ shell, there, step, how, source, target });
    }
  }

  export const REMOTE_HOME = "/home/remote";

  function goesInto(shell: Shell, { args }: Step, how: Transfer, to: Value): boolean {
    if (args.has("-T|--no-target-directory")) return false;
    const isLink = Files.linkTarget(show(locate(shell, to, false))) !== undefined;
    if (how === "link" && isLink && args.has("-n|-h")) return false;
    return show(to).endsWith("/") || isFolder(shell, locate(shell, to));
  }

  interface OneTransfer {
    shell: Shell;
    /** The shell on the destination's host. */
    there: Shell;
    step: Step;
    how: Transfer;
    source: Value;
    target: Value;
  }

  function transferOne(one: OneTransfer): void {
    const { shell, there, step, how, source, target } = one;
    const into = locate(there, target, false);
    const keepsExisting =
      how === "link"
        ? !step.args.has("-f|--force")
        : step.args.has("-n|--no-clobber|--ignore-existing");
    if (keepsExisting && exists(there, into)) return;
    if (how === "link") {
      link(one, into);
      return;
    }
    const from = locate(shell, source, how !== "move");
    const isWholeFolder = isFolder(shell, from);
    const content = isWholeFolder ? UNKNOWN : contentOf(shell, source);
    if (how === "move") move(one, from, into, content);
    else if (how === "mirror" && (there.place || isFolder(there, into))) mirror(one);
    else if (isWholeFolder) copyFolder(one, show(from));
    else write(there, step, target, content);
    if (isWholeFolder) Effects.makeFolder(there, into);
    else if (content === UNKNOWN) {
      Effects.make(there, into, { text: Effects.sourceOf(shell, from) });
    }
  }

  function link({ shell, step, source, target }: OneTransfer, into: Value): void {
    affect(shell, step, { kind: "overwrite", name: target, text: UNKNOWN, replacesLink: true });
    shell.trace.resolvedFolders.clear();
    const isSymbolic = step.args.has("-s|--symbolic") && isKnown(source);
    Effects.make(shell, into, isSymbolic ? { link: source } : {});
  }

  function move(one: OneTransfer, from: Value, into: Value, text: Value): void {
    const { shell, there, step, source, target } = one;
    affect(there, step, { kind: "overwrite", name: target, text, replacesLink: true });
    affect(shell, step, { kind: "move", name: source, text: into });
    Effects.make(there, into, { text });
    if (!isKnown(from) || !isKnown(into)) return;
    const { moved } = shell.trace;
    moved.set(into, [from, ...(moved.get(from) ?? []).slice(-100)]);
  }

  function mirror({ there, step, target }: OneTransfer): void {
    affect(there, step, { kind: "wipe", name: concat(target, "/") });
  }

  /** Copying a folder onto another overwrites the files that both have. */
  function copyFolder(one: OneTransfer, from: string, below = ""): void {
    const { shell, there, step, target } = one;
    for (const { name, type } of Effects.childrenOf(shell.trace, from + below) ?? []) {
      const inTarget = concat(target, `${below}/${name}`);
      if (!exists(there, locate(there, inTarget, false))) continue;
      if (Effects.inClass(shell, "unmistakable", name)) continue;
      if (type === "folder") copyFolder(one, from, `${below}/${name}`);
      else affect(there, step, { kind: "overwrite", name: inTarget, text: UNKNOWN });
    }
  }

  function rsync(shell: Shell, step: Step): Result {
    const { args } = step;
    if (args.has("-n|--dry-run|--list-only")) return UNKNOWN;
    if (args.has("--remove-source-files")) transfer(shell, step, "move");
    return transfer(shell, step, args.has("--del*") ? "mirror" : "copy");
  }

  // ---- Making and writing

  function mkdir(shell: Shell, step: Step): Result {
    const folders = step.args.words.map((name) => locate(shell, name));
    const isTaken = folders.some((folder) => Effects.isSurelyFolder(shell, folder));
    for (const folder of folders) Effects.makeFolder(shell, folder);
    return isTaken && !step.args.has("-p|--parents") ? "" : succeeds(shell);
  }

  function mktemp(shell: Shell, { args }: Step): Result {
    const [template] = args.words;
    const usesTemp = template === undefined || args.has("-t|--tmpdir");
    const usual = usesTemp ? shell.scope.get("TMPDIR")?.[0] : Values.edit(template, path.dirname);
    const parent = args.valuesOf("-p|--tmpdir")[0] ?? usual ?? shell.trace.setting.env.temp;
    const file = Effects.makeTemporary(shell, parent, args.has("-d|--directory"));
    return succeeds(shell, file);
  }

  function tee(shell: Shell, step: Step): Result {
    const appends = step.args.has("-a|--append");
    for (const name of step.args.words) write(shell, step, name, step.input || UNKNOWN, appends);
    return step.program === "tee" ? step.input : "";
  }

  function dd(shell: Shell, step: Step): Result {
    const operand = (key: string): Value[] =>
      step.args.words
        .filter((word) => show(word).startsWith(key))
        .map((word) => Values.edit(word, (text) => text.slice(key.length)));
    return outputTo(shell, step, operand("of="), blur(readAll(shell, step, operand("if="))));
  }

  /** The files that an `apply_patch` text changes, and how. */
  export function patchedFiles(patch: string): { kind: Effects.FileChange; name: string }[] {
    const headers = patch.matchAll(/^ *\*\*\* (\w+ File|Move to): (.*\S)/gm);
    return [...headers].map(([, verb, name]) => ({
      kind: verb === "Update File" ? "patch" : "overwrite",
      name,
    }));
  }

  function applyPatch(shell: Shell, step: Step): Result {
    const patch = step.args.args[0] ?? step.input;
    for (const file of patchedFiles(show(patch))) affect(shell, step, { ...file, text: patch });
    return "";
  }

  // ---- Editors and filters

  const SED_PRINTING = /[\s;\d,$!{}pdq=]/;
  const SED_ADDRESS = /\/(?:\\.|[^\\/])*\//;
  /** The group is the delimiter. */
  const SED_SUBSTITUTION = /s(\W)(?:\\.|(?!\1)[^\\])*\1(?:\\.|(?!\1)[^\\])*\1[gipI\d]*/;
  const SED_PART = Globs.anyOf(SED_PRINTING, SED_ADDRESS, SED_SUBSTITUTION);
  /** A script that only prints or substitutes, and so neither writes a file nor runs a command. */
  const PLAIN_SED_SCRIPT = new RegExp(`^(?:${SED_PART.source})*$`);

  /** A substitution that drops the value of each `NAME=value` line. */
  const KEEPS_ONLY_NAMES =
    /(?:^| )s(.)(?:\^?\\?\((?:\[\^=\]|\[A-Z\w-]*\]|\\w)\\?[*+]=?\\?\))?=?\.[*+]\$?\1/;

  /** The files of a program whose first operand is a script, unless a flag gave that. */
  function filesAfterScript({ args }: Step, scriptFlags: string): Value[] {
    return args.words.slice(args.has(scriptFlags) ? 0 : 1);
  }

  /** A program that filters its files, or with `isInPlace` rewrites them. */
  export function filter(shell: Shell, step: Step, files: Value[], isInPlace = false): Value {
    if (isInPlace) affectAll(shell, step, "edit", files);
    if (isInPlace || KEEPS_ONLY_NAMES.test(step.args.text)) return UNKNOWN;
    return blur(readAll(shell, step, files));
  }

  function sed(shell: Shell, step: Step): Result {
    const { args } = step;
    const given = args.valuesOf("-e|--expression");
    const scripts = given.length ? given : args.words.slice(0, 1);
    const isPlain = (it: Value): boolean =>
      isKnown(it) && it.length < 500 && PLAIN_SED_SCRIPT.test(it);
    step.onlyReads = !args.has("-f|--file") && scripts.every(isPlain) && args.args.every(isKnown);
    const isInPlace = args.has("-i|--in-place");
    // With BSD's `-i ''`, or with `-i.bak -e`, it is unclear which operand is the script.
    const files = isInPlace ? args.words : filesAfterScript(step, "-e|-f|--expression|--file");
    return filter(shell, step, files, isInPlace);
  }

  export function awk(shell: Shell, step: Step): Value {
    const { args } = step;
    const script = args.word(0);
    step.onlyReads = !args.has("-f|-i|-l") && !/system|[>|]|<unknown>/.test(script);
    const printsOnlyNames =
      args.mentions("-F==") && /print \$1\b/.test(script) && !/\$[02]\s*[};]|, ?\$2/.test(script);
    if (printsOnlyNames) return UNKNOWN;
    return filter(shell, step, filesAfterScript(step, "-f"), args.mentions("-i=inplace"));
  }

  function jq(shell: Shell, step: Step): Result {
    if (/^(.*\|\s*)?(keys\w*(\[\])?|length)$/.test(step.args.word(0))) return UNKNOWN;
    const files = step.args.has("--arg|--argjson") ? [] : step.args.words.slice(1);
    return filter(shell, step, files, step.args.has("-i|--inplace"));
  }

  function cut(shell: Shell, step: Step): Result {
    const printsOnlyNames = step.args.mentions("-d==") && step.args.mentions("-f=1");
    return printsOnlyNames ? UNKNOWN : filter(shell, step, step.args.words);
  }

  function base64(shell: Shell, step: Step): Result {
    const text = readAll(shell, step, step.args.words);
    const decodes = step.args.has("-d|-D|--decode") && isKnown(text);
    return decodes ? Buffer.from(text, "base64").toString() : blur(text);
  }

  // ---- Archives

  /** Packing a path keeps a copy of it, and carries its secrets along. */
  function pack(shell: Shell, step: Step, names: Value[], archives: Value[]): Value {
    for (const name of names) shell.trace.copied.add(show(locate(shell, name)));
    return outputTo(shell, step, archives, blur(readAll(shell, step, names)));
  }

  function tar(shell: Shell, step: Step): Result {
    const [first = "", ...rest] = step.args.args;
    const isBundled = /^[a-zA-Z]+$/.test(show(first));
    const args = isBundled ? new Arguments.Parsed("tar", [`-${first}`, ...rest]) : step.args;
    if (!args.has("-c|--create")) return UNKNOWN;
    const archives = args.valuesOf("-f|--file");
    const isThrownAway = archives.some((name) => /^\/(dev\/null|tmp\/)/.test(show(name)));
    if (args.has("--remove-files") && isThrownAway) affectAll(shell, step, "wipe", args.words);
    const [folder] = args.valuesOf("-C|--directory");
    const names = args.words.map((name) =>
      folder ? Effects.absolute(locate(shell, folder), name) : name,
    );
    return pack(shell, step, names, archives);
  }

  function zip(shell: Shell, step: Step): Result {
    const [archive, ...names] = step.args.words;
    if (archive !== undefined) pack(shell, step, names, [archive]);
    return UNKNOWN;
  }

  function compress(shell: Shell, step: Step): Result {
    const prints = step.args.has("-c|--stdout") || step.args.words.length === 0;
    return prints ? filter(shell, step, step.args.words) : UNKNOWN;
  }

  // ---- Listings

  /** Stands for any of the files at or below these names. */
  export function anyFileIn(shell: Shell, names: Value[]): Value {
    const below = (name: Value): Value => {
      const file = locate(shell, name);
      if (isFolder(shell, file)) return concat(name, "/", Values.unknown("listed"));
      return exists(shell, file) ? name : concat("./", Values.unknown("listed"));
    };
    return join((names.length ? names : ["."]).map(below), "\n");
  }

  function ls(shell: Shell, { args }: Step): Result {
    if (!Effects.mayList(shell) || args.has("-l|-R")) return UNKNOWN;
    const listing = (name: Value): Value[] => {
      const folder = locate(shell, name);
      if (args.has("-d") || !isFolder(shell, folder)) return [name];
      const names = Effects.childrenOf(shell.trace, show(folder))?.map((child) => child.name);
      return names?.filter((it) => !it.startsWith(".") || args.has("-a|-A")) ?? [UNKNOWN];
    };
    return join((args.words.length ? args.words : ["."]).flatMap(listing), "\n");
  }

  function realpath(shell: Shell, { program, args }: Step): Result {
    if (program === "readlink" && !args.has("-f|-e|-m")) return UNKNOWN;
    return join(
      args.words.map((name) => locate(shell, name)),
      "\n",
    );
  }

  // ---- Databases

  const STATEMENT_ON_TABLE =
    /^(create|drop|truncate|delete|update|alter)(?: (?:temp\w*|table|database|schema|from|if exists))* ([^\s(,]+)(?![^\s(])/i;

  /** Statements also begin inside a block, as in `DO $$ BEGIN ... END $$`. */
  const STATEMENT_BOUNDARY =
    /;|\b(?:begin|loop) (?=drop|truncate|delete|update|alter)|\bthen (?=drop|truncate)/i;

  /** One statement a line, without comments, strings, or those on a table that the text made. */
  export function statementsIn(texts: Value[]): string {
    const blank = (sql: Value): string =>
      show(sql).replace(/(')[^']*'|--[^\n]*|\/\*.*?\*\//gs, "$1$1 ");
    const own = new Set<string>();
    const kept: string[] = [];
    for (const statement of texts
      .map(blank)
      .join(";")
      .replace(/\s+/g, " ")
      .split(STATEMENT_BOUNDARY)) {
      const [, verb = "", table] = STATEMENT_ON_TABLE.exec(statement.trim()) ?? [];
      if (verb.toLowerCase() === "create") own.add(table);
      if (!own.has(table)) kept.push(statement.trim());
    }
    return kept.join("\n");
  }

  /** The SQL in a client's arguments, its input, and the files that those name. */
  export function sqlOf(shell: Shell, step: Step, args: Arguments.Parsed): string {
    const included = args.args.flatMap(
      (arg) => /^(?:\.read|\\i|source) +([^\s;]+)/.exec(show(arg))?.[1] ?? [],
    );
    const files = [...included, ...args.valuesOf("-f|--file|-init")];
    const scripts = files.map((name) => Effects.sourceOf(shell, locate(shell, name)) ?? "");
    const texts = [...args.valuesOf("-*"), ...args.words, step.input, ...scripts];
    shell.trace.needsListings ||= !texts.every(isKnown);
    return statementsIn(texts);
  }

  function sqlite(shell: Shell, step: Step): Result {
    const [name = ":memory:"] = step.args.words;
    if (step.args.has("-readonly") || show(name).includes(":memory:")) return UNKNOWN;
    const file = shell.place ? undefined : locate(shell, name);
    const isMade = file !== undefined && Effects.madeAt(shell, file) !== undefined;
    step.effects.push({ kind: "query", text: sqlOf(shell, step, step.args), path: file, isMade });
    return UNKNOWN;
  }

  // ---- Things that a command creates and then removes

  export const LIFECYCLES = [
    { create: "createdb", remove: "dropdb" },
    { create: "mysqladmin create", remove: "mysqladmin drop" },
    { create: "docker|podman volume create", remove: "docker|podman volume rm|remove" },
    { create: "kubectl|oc create", remove: "kubectl|oc delete" },
    { create: "helm install", remove: "helm uninstall|delete" },
    { create: "k3d cluster create", remove: "k3d cluster delete" },
    { create: "kind|eksctl create cluster", remove: "kind|eksctl delete cluster" },
  ];
  const WHERE_FLAGS = "-h|-H|-p|-P|-n|--host|--port|--namespace|--*context|--kubeconfig|--name|-c";

  /** What makes two steps be about the same thing: its kind, its name, and where it lives. */
  function identity(step: Step, kind: string, args: Arguments.Parsed): string | undefined {
    const names = step.program === "helm" ? args.words.slice(0, 1) : args.words;
    const where = [...step.assignments, ...step.args.withValues(WHERE_FLAGS).valuesOf(WHERE_FLAGS)];
    if (![...names, ...where].every(isKnown) || args.has("--all|--dry-run")) return undefined;
    return JSON.stringify([kind, step.place, names, where]);
  }

  /** Notes a removal of what the command created. For a creation, returns the facts of success. */
  export function followLifecycle(step: Step): string[] {
    for (const { create, remove } of LIFECYCLES) {
      const removed = step.args.fit(remove);
      if (removed) step.removesOwn = step.facts.has(identity(step, create, removed) ?? "");
      const created = step.args.fit(create);
      if (!created) continue;
      const volume = create.includes("volume") ? `volume ${created.word(0)}` : undefined;
      return [identity(step, create, created), volume].filter(Basics.isDefined);
    }
    return [];
  }

  export const HANDLERS: Effects.Handlers = {
    "rm|grm|srm": rm,
    "unlink|shred": changing("delete"),
    "rimraf|del-cli|del|rm-rf": rimraf,
    "rmdir|rd": rmdir,
    "fd|fdfind": fd,
    "cp|gcp|scp|ditto": (shell, step) => transfer(shell, step, "copy"),
    install: (shell, step) =>
      step.args.has("-d") ? mkdir(shell, step) : transfer(shell, step, "copy"),
    "mv|gmv": (shell, step) => transfer(shell, step, "move"),
    ln: (shell, step) => transfer(shell, step, "link"),
    rsync,
    "mkdir|venv|virtualenv": mkdir,
    mktemp,
    touch: changing("touch"),
    "chmod|chown|chgrp|chattr|setfacl": changing("permit"),
    "truncate|sd|dos2unix|unix2dos|ed|ex|fallocate": changing("edit"),
    "tee|sponge": tee,
    dd,
    "apply_patch|applypatch": applyPatch,
    "sed|gsed": sed,
    "jq|yq": jq,
    cut,
    base64,
    "cat|gcat|bat|batcat|head|tail|less|more|tac": (shell, step) =>
      readAll(shell, step, step.args.words),
    sort: (shell, step) =>
      outputTo(
        shell,
        step,
        step.args.valuesOf("-o|--output"),
        readAll(shell, step, step.args.words),
      ),
    uniq: (shell, step) =>
      outputTo(
        shell,
        step,
        step.args.words.slice(1),
        readAll(shell, step, step.args.words.slice(0, 1)),
      ),
    "nl|od|xxd|hexdump|strings|base32|rev|fold|column|paste|pr|comm|iconv|zcat|json.tool|envsubst|expand":
      (shell, step) => filter(shell, step, step.args.words),
    "diff|sdiff": (shell, step) =>
      step.args.has("-q|--brief") ? UNKNOWN : filter(shell, step, step.args.words),
    tr: (_, step) => blur(step.input),
    "tar|gtar|bsdtar": tar,
    zip,
    "gzip|gunzip|pigz|bzip2|xz|zstd": compress,
    ls,
    "realpath|readlink": realpath,
    "which|pgrep|pidof|type": (_, step) => join(step.args.words, "\n"),
    "sqlite3|duckdb|litecli": sqlite,
  };
}

/** Programs that search, show or send secrets. */
namespace Secrets {
  const { UNKNOWN, blur, isKnown, join, show } = Values;
  const { contentOf, locate } = Effects;
  type Value = Values.Value;
  type Shell = Effects.Shell;
  type Step = Effects.Step;
  type Result = Effects.Result;
  type Parsed = Arguments.Parsed;

  /** A recursive search is followed into this many folders, the nearest first. */
  const MOST_FOLDERS = 1500;
  const SECRET_WORD = /secret|token|passw|key|credential|auth|dsn|salt|private/i;

  /** A search's patterns as one regular expression, or undefined if guard cannot tell. */
  function matcherOf(args: Parsed, patterns: Value[]): RegExp | undefined {
    if (args.has("-f|--file") || !patterns.every(isKnown)) return undefined;
    const isBasic = /^[zg]?grep$/.test(args.program) && !args.has("-E|-P|--extended-regexp");
    const isFixed = args.program === "fgrep" || args.has("-F|--fixed-strings");
    const translate = (pattern: string): string => {
      if (isFixed) return Globs.escapeRegex(pattern);
      return isBasic ? pattern.replace(/\\.|[|(){}+?]/g, swapEscape) : pattern;
    };
    let source = `(?:${patterns.flatMap((it) => it.split("\n").map(translate)).join("|")})`;
    if (args.has("-w|--word-regexp")) source = `(?<!\\w)${source}(?!\\w)`;
    if (args.has("-x|--line-regexp")) source = `^${source}$`;
    if (/\\[KQzAhp]|\(\?[a-z]/.test(source)) return undefined;
    const flags = args.has("-i|-S|--ignore-case|--smart-case") ? "i" : "";
    return Basics.unless(Basics.isExpected, () => Globs.pattern(source, undefined, flags));
  }

  /** In a basic regular expression, `\|` and the like are special and `|` is plain. */
  function swapEscape(token: string): string {
    if (token.length === 1) return `\\${token}`;
    return "|(){}+?".includes(token[1]) ? token[1] : token;
  }

  /** Whether what is shown of a line of a `.env` file gives nothing away. */
  function isHarmlessSetting(line: string): boolean {
    const [, name, value] = /^[\s#]*(?:export )?([\w.-]+)\s*=\s*(.*)$/.exec(line) ?? [];
    if (name === undefined) return /^\s*(#[\w\s,.'()-]*|[A-Z_\d]*)$/.test(line);
    if (/^["']{0,2}$/.test(value.trim())) return true;
    const isAddress = /_(UR[LI]|WEBHOOK)$/i.test(name) && !/(BASE|APP|API|SITE)_URL$/i.test(name);
    return !SECRET_WORD.test(name) && !isAddress && !/@|[\w+/-]{24}|[a-z]\d\w*[A-Z]/.test(value);
  }

  /** Whether the search would show a secret from this file. What cannot be read would. */
  function showsSecret(args: Parsed, matcher: RegExp | undefined, file: Value): boolean {
    const text = isKnown(file) ? Files.peekText(file) : undefined;
    if (!matcher || text === undefined) return true;
    const lines = text.split(/\r?\n/).filter(Boolean);
    const isInverted = args.has("-v|--invert-match");
    let shown = lines.filter((line) => matcher.test(line) !== isInverted);
    if (shown.length && args.has("-A|-B|-C|--*context|-z|-0|-1|-2|-3|-4|-5|-6|-7|-8|-9")) {
      shown = lines;
    }
    if (args.has("-o|--only-matching")) {
      shown = shown.flatMap((line) => line.match(new RegExp(matcher, `${matcher.flags}g`)) ?? []);
    }
    return shown.some((line) => !isSettingsFile(file) || !isHarmlessSetting(line));
  }

  function isSettingsFile(file: Value): boolean {
    return /env|\.vars$/i.test(path.basename(show(file)));
  }

  const listings = new Basics.Cache<Files.Memo<{ folders: string[]; secrets: string[] }>>(5000);

  /** A folder's secret files, and the folders in it that a search is followed into. */
  function listingOf(shell: Shell, folder: string): { folders: string[]; secrets: string[] } {
    const memo = Basics.remember(listings, folder, () => new Files.Memo());
    return memo.get([Files.stat(folder)], () => {
      const children = (Files.children(folder) ?? []).filter(
        ({ name }) => name !== ".git" && !Effects.inClass(shell, "unmistakable", name),
      );
      const pathsOf = (type: Files.Child["type"]): string[] =>
        children.filter((it) => it.type === type).map((it) => Files.join(folder, it.name));
      const secrets = pathsOf("file").filter((file) => Effects.inClass(shell, "secret", file));
      return { folders: pathsOf("folder"), secrets };
    });
  }

  export function secretFilesBelow(shell: Shell, top: string): string[] {
    const folders = [top];
    const found: string[] = [];
    for (let index = 0; index < Math.min(folders.length, MOST_FOLDERS); index++) {
      const listing = listingOf(shell, folders[index]);
      found.push(...listing.secrets);
      folders.push(...listing.folders.slice(0, MOST_FOLDERS));
    }
    return found;
  }

  function globTest(glob: Value, file: string): boolean {
    const choices = /^(.*)\{(.*)\}(.*)$/.exec(show(glob, "*"));
    const globs = choices?.[2].split(",").map((it) => choices[1] + it + choices[3]);
    const paths = (globs ?? [show(glob, "*")]).map((it) => `${it.replace(/^!/, "")}/**`);
    return new Globs.PathSet(paths, "/").has(file);
  }

  /** Whether a recursive search opens the file. ripgrep skips hidden and ignored ones. */
  function isSearched(shell: Shell, args: Parsed, top: string, file: string): boolean {
    const below = file.slice(top.length);
    const globs = args.valuesOf("-g|--glob|--iglob");
    const isNegated = (glob: Value): boolean => show(glob).startsWith("!");
    const wanted = [...args.valuesOf("--include"), ...globs.filter((it) => !isNegated(it))];
    const unwanted = [...args.valuesOf("--exclude|--exclude-dir"), ...globs.filter(isNegated)];
    if (unwanted.some((glob) => globTest(glob, below))) return false;
    if (wanted.length) return wanted.some((glob) => globTest(glob, below));
    if (args.program !== "rg" && args.program !== "ag") return true;
    if (args.has("-t|--type")) return false;
    const unrestricted = args.flags.filter((flag) => flag.name === "-u").length;
    if (below.includes("/.") && !args.has("--hidden|-.") && unrestricted < 2) return false;
    return args.has("--no-ignore*|-u") || !shell.trace.setting.git.isIgnored(file);
  }

  /** The lines of a value that a search keeps. */
  function searched(shell: Shell, args: Parsed, matcher: RegExp | undefined, text: Value): Value {
    if (shell.trace.secretsRead.has(text)) {
      const file = shell.trace.secretsRead.get(text);
      const isReadable = file !== undefined && !shell.place && isSettingsFile(file);
      const isHarmless = isReadable && !showsSecret(args, matcher, file);
      return isHarmless && !asksForSecret(args) ? UNKNOWN : text;
    }
    if (Values.has(text, "environment") && asksForSecret(args)) return Values.unknown("token");
    if (args.has("-o|-n|-H")) return blur(text);
    if (!matcher || args.has("-A|-B|-C")) return text;
    const isKept = (line: Value): boolean =>
      !isKnown(line) || matcher.test(line) !== args.has("-v");
    return join(Values.linesOf(text).filter(isKept), "\n");
  }

  /** A search for a secret by its name, which the place where the agent runs may well have. */
  function asksForSecret(args: Parsed): boolean {
    const patterns = patternsOf(args).map((pattern) => show(pattern));
    return !args.has("-v|-o") && patterns.some((it) => /secret|token|passw|key/i.test(it));
  }

  function patternsOf(args: Parsed): Value[] {
    return args.has("-e|-f|--regexp") ? args.valuesOf("-e|--regexp") : args.words.slice(0, 1);
  }

  export function grep(shell: Shell, { args, input }: Step): Result {
    const names = args.words.slice(args.has("-e|-f|--regexp") ? 0 : 1);
    if (args.has("-l|-L|--files-with*|--files")) return Programs.anyFileIn(shell, names);
    if (args.has("-c|-q|--count|--quiet")) return UNKNOWN;
    const matcher = matcherOf(args, patternsOf(args));
    const isRecursive = /^(rg|ag)$/.test(args.program) || args.has("-r|-R|--*recursive");
    if (names.length === 0 && (input !== "" || !isRecursive)) {
      return searched(shell, args, matcher, input);
    }
    const inOne = (name: Value): Value => {
      const top = locate(shell, name);
      const isWalked =
        Effects.isFolder(shell, top) && (isRecursive || !Effects.inClass(shell, "secret", top));
      if (!isKnown(top) || !isWalked) {
        return searched(shell, args, matcher, contentOf(shell, name, input));
      }
      const shown = (isRecursive ? secretFilesBelow(shell, top) : []).filter(
        (file) => showsSecret(args, matcher, file) && isSearched(shell, args, top, file),
      );
      return blur(...shown.map((file) => Effects.secretFrom(shell, file)));
    };
    return join((names.length ? names : ["."]).map(inOne), "\n");
  }

  // ---- Sending

  /** Notes a secret among what a step sends. One that only logs in is not sent. */
  export function send(shell: Shell, step: Step, args: Parsed, uploads: Value[] = []): void {
    const values = args.flags
      .filter((flag) => !Rules.isListed("authFlags", flag.name))
      .flatMap((flag) => flag.value ?? []);
    const operands = args.words.filter((word) => !/^https?:\/\/[^/]*@/.test(show(word)));
    const texts = [...values, ...operands];
    const attached = texts.flatMap(
      (it) => /^(?:[\w-]*=?@|[\w-]+=<)([^;]+)/.exec(show(it))?.[1] ?? [],
    );
    const contents = [...attached, ...uploads].map((name) => contentOf(shell, name));
    const sent = blur(join([step.input, ...texts, ...contents]));
    if (Values.has(sent, "secret") || Values.has(sent, "environment")) {
      step.effects.push({ kind: "send-secret" });
    }
  }

  function downloader(uploadFlags: string, outputFlags: string): Effects.Handler {
    return (shell, step) => {
      send(shell, step, step.args, step.args.valuesOf(uploadFlags));
      const files = step.args.valuesOf(outputFlags);
      return Programs.outputTo(shell, step, files, Values.unknown("download"));
    };
  }

  export const UPLOADS = [
    "gh|glab gist|snippet create|new",
    "gh release upload",
    "aws s3 cp|sync",
    "gsutil cp",
    "gcloud storage cp",
    "rclone copy|copyto",
    "pastebinit",
  ];
  const POSTS = ["gh|glab issue|pr|mr create|comment|edit|note", "gh api"];

  /** Follows uploads and printed tokens, for programs that need no handler of their own. */
  export function followTool(shell: Shell, step: Step): Value | undefined {
    for (const shape of UPLOADS) {
      const args = step.args.fit(shape);
      if (args) send(shell, step, args, args.words);
    }
    if (POSTS.some((shape) => step.args.fit(shape))) {
      const args = step.args.withValues("-b|--body|-F|--body-file|-f|-t|--title|-m|-d|--input");
      send(shell, step, args, args.valuesOf("-F|--body-file|--input"));
    }
    return revealsSecret(step.args) ? Effects.secretFrom(shell) : undefined;
  }

  function revealsSecret(args: Parsed): boolean {
    if (args.has("--help|--out-file|--clip|--in-place")) return false;
    if (args.fit("kubectl|oc|k get secret|secrets|secret/*")) {
      return /(?:-o|--output)[ =]?(?:yaml|json\b|\S*\.data)/.test(args.text);
    }
    if (/^(sops|gpg2?|pass|gopass)$/.test(args.program) && args.has("-i|-o|--output|-c")) {
      return false;
    }
    return Rules.shipped().names.revealers.some((shape) => args.fit(shape));
  }

  function openssl(shell: Shell, step: Step): Result {
    const args = step.args.withValues("-in|-out|-keyout");
    const files = args.valuesOf("-out|-keyout");
    const isQuiet = args.has("-pubout") || (args.has("-noout") && !args.has("-text"));
    const shows = Globs.fits("base64|enc|rsa|pkey|ec", args.word(0)) && !isQuiet;
    const read = shows ? Programs.readAll(shell, step, args.valuesOf("-in")) : UNKNOWN;
    return Programs.outputTo(shell, step, files, blur(read));
  }

  function sshKeygen(shell: Shell, step: Step): Result {
    const args = step.args.withValues("-f|-t|-N|-C|-b");
    const generates = args.has("-t|-N") && !args.has("-p|-l|-y");
    if (generates) Programs.affectAll(shell, step, "overwrite", args.valuesOf("-f"));
    return UNKNOWN;
  }

  export const HANDLERS: Effects.Handlers = {
    "grep|egrep|fgrep|zgrep|rg|ag": grep,
    curl: downloader("-T|--upload-file", "-o|--output"),
    wget: downloader("--post-file|--body-file", "-O|--output-document"),
    "http|https|xh|fetch|iwr|irm": downloader("", "-o|--output"),
    "nc|ncat|netcat|socat|telnet|mail|mailx|sendmail|mutt|dig|nslookup|ping"(shell, step) {
      send(shell, step, step.args);
      return UNKNOWN;
    },
    openssl,
    "ssh-keygen": sshKeygen,
  };
}

/** What a git command does, as far as its words tell. Stakes asks git what it would discard. */
namespace Git {
  const { UNKNOWN, concat, isKnown, join, show } = Values;
  const { SLOT } = Variables;
  const { locate } = Effects;
  type Value = Values.Value;
  type Shell = Effects.Shell;
  type Step = Effects.Step;
  type Result = Effects.Result;
  type Parsed = Arguments.Parsed;

  /** A fact: an earlier step has stashed or committed the work. */
  export const WORK_IS_KEPT = "work is kept";

  /** Flags with which a reading subcommand writes a file or runs a program. */
  const ACTIVE_FLAGS = "--output|--ext-diff|--textconv|--filters|-O|--open-files-in-pager";
  const READING =
    "status|log|diff|show|blame|grep|ls-files|ls-tree|rev-parse|rev-list|describe|cat-file|" +
    "shortlog|merge-base|show-ref|for-each-ref|check-ignore|name-rev|diff-tree|count-objects";
  const LISTING_FLAGS = "-a|-r|-v|-vv|-l|--list|--all|--show-current|--merged|--no-merged|--sort";
  const BUILT_IN =
    `${READING}|add|am|apply|bisect|branch|checkout|cherry-pick|clean|clone|commit|config|fetch|` +
    "gc|init|merge|mv|pull|push|rebase|reflog|remote|reset|restore|revert|rm|stash|submodule|" +
    "switch|tag|update-ref|worktree";

  function onlyReads(verb: string, args: Parsed): boolean {
    if (!args.args.every(isKnown) || args.has(ACTIVE_FLAGS)) return false;
    if (Globs.fits(READING, verb)) return true;
    if (verb === "stash" || verb === "worktree") return Globs.fits("list|show", args.word(0));
    const onlyLists = args.flags.every((flag) => Globs.fits(LISTING_FLAGS, flag.name));
    return Globs.fits("branch|tag|remote", verb) && onlyLists && args.words.length === 0;
  }

  function locationOf(shell: Shell, options: Parsed): Effects.GitLocation {
    let { folder } = shell;
    for (const name of options.valuesOf("-C")) folder = locate({ ...shell, folder }, name);
    const setting = (flag: string, variable: string): Value | undefined => {
      const name = options.valuesOf(flag).at(-1) ?? shell.scope.get(variable)?.[0];
      return name ? locate({ ...shell, folder }, name) : undefined;
    };
    return {
      folder,
      gitDir: setting("--git-dir", "GIT_DIR"),
      workTree: setting("--work-tree", "GIT_WORK_TREE"),
    };
  }

  function git(outer: Shell, step: Step): Result {
    const verbAt = step.args.operands[0]?.at;
    if (verbAt === undefined) return UNKNOWN;
    const options = step.args.before(verbAt);
    const verb = step.args.word(0);
    const args = new Arguments.Parsed("git", step.args.args.slice(verbAt + 1));
    step.git = locationOf(outer, options);
    step.folder = step.git.folder;
    step.onlyReads = !options.has("-c|--config-env|--exec-path") && onlyReads(verb, args);
    const shell = { ...outer, folder: step.folder };
    const alias = Globs.fits(BUILT_IN, verb) ? undefined : aliasOf(shell, step, options, verb);
    if (alias !== undefined) return runAlias(outer, step, { options, verb, alias, args });
    return SUBCOMMANDS.get(verb)?.(shell, step, args);
  }

  // ---- Aliases

  /** From the command line, the environment, an earlier `git config`, or git's own settings. */
  function aliasOf(shell: Shell, step: Step, options: Parsed, name: string): Value | undefined {
    const key = `alias.${name}`;
    const inline = options.valuesOf("-c").findLast((it) => show(it).startsWith(`${key}=`));
    if (inline) return Values.edit(inline, (text) => text.slice(key.length + 1));
    const variable = (suffix: string) => shell.scope.get(`GIT_CONFIG_${suffix}`)?.[0];
    for (let index = 0; variable(`KEY_${index}`) !== undefined; index++) {
      if (variable(`KEY_${index}`) === key) return variable(`VALUE_${index}`);
    }
    const stored = (): string | undefined =>
      step.git && !shell.place ? shell.trace.setting.git.alias(step.git, name) : undefined;
    return shell.scope.get(`(${key})`)?.[0] ?? stored();
  }

  function runAlias(
    shell: Shell,
    step: Step,
    call: { options: Parsed; verb: string; alias: Value; args: Parsed },
  ): Result {
    const { calling } = shell.trace;
    if (calling.includes(`git ${call.verb}`)) return UNKNOWN;
    const isShellText = show(call.alias).startsWith("!");
    const prefix = call.options.args.map((arg) => Values.edit(arg, Basics.quote));
    const command = isShellText
      ? Values.edit(call.alias, (whole) => whole.slice(1))
      : join(["git", ...prefix, call.alias], " ");
    const top = isKnown(step.folder) ? Files.gitRoot(step.folder) : undefined;
    let state = Variables.withVariable(shell.scope.state, SLOT.arguments, call.args.args);
    if (isShellText) state = Variables.withVariable(state, SLOT.folder, [top ?? step.folder]);
    calling.push(`git ${call.verb}`);
    const text = call.args.args.length ? concat(command, ' "$@"') : command;
    const flow = Walker.runText({ ...shell, dialect: "bash" }, state, text, step.input);
    calling.pop();
    return Walker.apart(shell.scope.state, flow);
  }

  // ---- Subcommands

  type Subcommand = (shell: Shell, step: Step, args: Parsed) => Result;

  function currentBranch(shell: Shell, step: Step): Value {
    const stored = (): string | undefined =>
      step.git && !shell.place ? shell.trace.setting.git.branch(step.git) : undefined;
    return shell.scope.get(SLOT.branch)?.[0] ?? stored() ?? UNKNOWN;
  }

  export function makeRepository(shell: Shell, name: Value): Result {
    const folder = locate(shell, name);
    const isNew = !Effects.exists(shell, concat(folder, "/.git"));
    Effects.makeFolder(shell, folder);
    if (isNew) Effects.make(shell, folder, { isFolder: true, isRepository: true });
    return UNKNOWN;
  }

  export function clone(shell: Shell, given: Parsed): Result {
    const [source = "", name] = given.withValues("-b|--branch|--depth|-o|--filter").words;
    const implied = Values.edit(source, (text) => path.basename(text, ".git"));
    return makeRepository(shell, name ?? implied);
  }

  const add: Subcommand = (shell, step, args) => {
    if (args.has("-n|--dry-run")) return UNKNOWN;
    const named = (args.words.length ? args.words : ["."]).map((name) => show(locate(shell, name)));
    const inside = args.has("-f|--force") ? named.flatMap(Files.pathsIn) : [];
    for (const file of [...named, ...inside]) {
      if (Effects.inClass(shell, "secret", file)) {
        step.effects.push({ kind: "stage-secret", path: file });
      }
    }
    return "";
  };

  /** What it removes stays in the history, so it counts as moved. Edits are a rule's to judge. */
  const remove: Subcommand = (shell, step, args) => {
    if (args.has("-n|--dry-run|--cached")) return UNKNOWN;
    const names = args.words.flatMap((name) => Programs.globbed(shell, name));
    Programs.affectAll(shell, step, "move", names);
    return UNKNOWN;
  };

  /** Without the index, it searches ignored files too. */
  const grep: Subcommand = (shell, step, args) => {
    if (!args.has("--no-index|--no-exclude-standard") || args.has("--exclude-standard")) {
      return UNKNOWN;
    }
    return Secrets.grep(shell, {
      ...step,
      args: new Arguments.Parsed("grep", ["-r", ...args.args]),
    });
  };

  const keepWork: Subcommand = (shell, _, args) => {
    const keeps = !args.mentions("list|show|drop|clear|pop|apply|--dry-run");
    if (keeps) shell.scope.state = Variables.withFact(shell.scope.state, WORK_IS_KEPT);
    return UNKNOWN;
  };

  const switchBranch: Subcommand = (shell, _, given) => {
    const args = given.withValues("-b|-B|-c|-C");
    const branch = args.valuesOf("-b|-B|-c|-C")[0] ?? args.words[0];
    const { state } = shell.scope;
    if (branch === undefined || Effects.exists(shell, locate(shell, branch))) return UNKNOWN;
    const ok = Variables.withVariable(state, SLOT.branch, [branch]);
    return { ok, failed: state, outputs: [UNKNOWN] };
  };

  const push: Subcommand = (shell, step, given) => {
    const args = given.withValues("-o");
    const overwrites = args.has("-f|--force|--force-with-lease|-d|--delete");
    const configured = step.args
      .valuesOf("-c")
      .flatMap((it) => /^remote\..*\.push=(.*)/.exec(show(it))?.[1] ?? []);
    const named = args.words.slice(1).map((it) => show(it));
    const specs = [named, configured, ["HEAD"]].find((list) => list.length > 0) ?? [];
    const harmsMain = (spec: string): boolean => {
      if (!overwrites && !/^[+:]/.test(spec)) return false;
      const target = spec.replace(/^\+|.*:/g, "").replace(/^refs\/heads\//, "");
      const branch = /^(HEAD|@)$/.test(target) ? currentBranch(shell, step) : target;
      const mayBeAny =
        !isKnown(branch) && step.git && shell.trace.setting.git.isUnreadable(step.git);
      return mayBeAny || ["main", "master"].some((name) => Globs.compile(show(branch)).test(name));
    };
    const harmsAll = args.has("--mirror|--prune") || (overwrites && args.has("--all|--branches"));
    if (harmsAll || specs.some(harmsMain)) step.effects.push({ kind: "push-over-main" });
    return UNKNOWN;
  };

  /** `git show HEAD:.env` prints that file. */
  const showObject: Subcommand = (shell, step, args) => {
    const files = args.words.flatMap((word) => /^[\w~^/@{}-]*:(.+)/s.exec(show(word))?.[1] ?? []);
    return files.length ? Values.blur(Programs.readAll(shell, step, files)) : UNKNOWN;
  };

  const diff: Subcommand = (shell, step, args) => {
    if (args.has("--no-index")) return Programs.filter(shell, step, args.words);
    return args.has("--name-only") ? Programs.anyFileIn(shell, []) : UNKNOWN;
  };

  const revParse: Subcommand = (shell, step, args) => {
    if (args.has("--abbrev-ref") && args.word(0) === "HEAD") return currentBranch(shell, step);
    const top = args.has("--show-toplevel") && isKnown(shell.folder) && Files.gitRoot(shell.folder);
    return top && !shell.place ? Walker.succeeds(shell, top) : UNKNOWN;
  };

  const config: Subcommand = (shell, _, args) => {
    const [key = "", value] = args.word(0) === "set" ? args.words.slice(1) : args.words;
    if (show(key).startsWith("alias.") && value) shell.scope.set(`(${show(key)})`, [value]);
    return UNKNOWN;
  };

  function runIn(shell: Shell, folder: Value, text: Value): Value {
    const state = Variables.withVariable(shell.scope.state, SLOT.folder, [folder]);
    return Walker.printed(Walker.runText({ ...shell, dialect: "bash" }, state, text));
  }

  const submodule: Subcommand = (shell, _, args) => {
    const commandAt = args.operands[1]?.at;
    if (args.word(0) !== "foreach" || commandAt === undefined) return UNKNOWN;
    const top = Files.gitRoot(show(shell.folder));
    const folders = Files.peekText(`${top}/.gitmodules`)?.match(/(?<=path = ).*/g) ?? [];
    const command = join(args.args.slice(commandAt), " ");
    return join(folders.map((folder) => runIn(shell, `${top}/${folder}`, command)));
  };

  const rebase: Subcommand = (shell, _, args) => {
    const commands = args.withValues("-x|--exec").valuesOf("-x|--exec");
    return Values.blur(...commands.map((command) => runIn(shell, shell.folder, command)));
  };

  const bisect: Subcommand = (shell, _, args) => {
    if (args.word(0) !== "run") return UNKNOWN;
    const { state } = shell.scope;
    return Walker.apart(state, Walker.runArgv(shell, state, args.args.slice(1)));
  };

  const worktree: Subcommand = (shell, _, args) => {
    const [verb, name] = args.withValues("-b|-B").words;
    return verb === "add" && name !== undefined ? makeRepository(shell, name) : UNKNOWN;
  };

  const SUBCOMMANDS = new Map<string, Subcommand>(
    Object.entries({
      init: (shell, _, args) => makeRepository(shell, args.withValues("-b").words[0] ?? "."),
      clone: (shell, _, args) => clone(shell, args),
      worktree,
      add,
      mv: (shell, step, args) =>
        args.has("-n|--dry-run") ? UNKNOWN : Programs.transfer(shell, step, "move", args),
      rm: remove,
      grep,
      stash: keepWork,
      commit: keepWork,
      checkout: switchBranch,
      switch: switchBranch,
      push,
      show: showObject,
      "cat-file": showObject,
      diff,
      "ls-files": (shell, _, args) =>
        Programs.anyFileIn(shell, args.has("-x|-X") ? [] : args.words),
      "rev-parse": revParse,
      branch: (shell, step, args) =>
        args.has("--show-current") ? currentBranch(shell, step) : UNKNOWN,
      "symbolic-ref": (shell, step, args) =>
        args.has("--short") ? currentBranch(shell, step) : UNKNOWN,
      config,
      submodule,
      rebase,
      bisect,
    } satisfies Record<string, Subcommand>),
  );

  export const HANDLERS: Effects.Handlers = {
    git,
    gh(shell, step) {
      const args = step.args.fit("gh repo clone");
      return args && clone(shell, new Arguments.Parsed("git", args.words));
    },
  };
}

/** Programs that run another command: here, in a container, or on another host. */
namespace Wrappers {
  const { UNKNOWN, join, show } = Values;
  const { SLOT, withVariable } = Variables;
  const { apart, either } = Walker;
  type Value = Values.Value;
  type Shell = Effects.Shell;
  type Step = Effects.Step;
  type Result = Effects.Result;
  type Parsed = Arguments.Parsed;
  type State = Variables.State;

  /**
   * Each index at which the wrapped command may start, when `skipped` operands come before it.
   * There are several if a flag that guard does not know may have taken one.
   */
  export function commandStarts(args: Parsed, skipped = 0): number[] {
    const starts: number[] = [];
    let seenCounts = [0];
    for (const { at, isDoubtful } of args.operands) {
      if (seenCounts.includes(skipped)) starts.push(at);
      const asOperand = seenCounts.filter((count) => count < skipped).map((count) => count + 1);
      seenCounts = Basics.unique([...asOperand, ...(isDoubtful ? seenCounts : [])]);
      if (seenCounts.length === 0 || starts.length > 3) break;
    }
    return starts;
  }

  /** The wrapper's own flags. */
  export function ownFlags(args: Parsed, skipped = 0): Parsed {
    return args.before(commandStarts(args, skipped).at(-1) ?? args.args.length);
  }

  export function inFolder(shell: Shell, name?: Value): State {
    const folder = name === undefined ? shell.folder : Effects.locate(shell, name);
    return withVariable(shell.scope.state, SLOT.folder, [folder]);
  }

  /**
   * Runs words that may start with assignments, as after `env` or `sudo`. A function is not seen.
   */
  export function runWords(
    context: Effects.Context,
    state: State,
    words: Value[],
    step: Step,
  ): Effects.Flow {
    const isAssignment = (word: Value): boolean =>
      /^\w+=/.test(show(word)) || word === "-" || Values.has(word, "secret");
    const { before, rest } = Basics.splitAt(words, (word) => !isAssignment(word));
    let inner: State = { ...state, functions: new Map() };
    for (const assignment of before) {
      const [name] = show(assignment).split("=", 1);
      const value = Values.edit(assignment, (text) => text.slice(name.length + 1));
      inner = withVariable(inner, name, [value]);
    }
    const assignments = [...step.assignments, ...before.map((word) => show(word))];
    return Walker.runArgv(context, inner, rest, step.input, assignments);
  }

  /** Runs the command in a wrapper's arguments, under each reading of the wrapper's flags. */
  export function wrap(shell: Shell, step: Step, args = step.args, skipped = 0): Result {
    const starts = commandStarts(args, skipped);
    if (starts.length === 0) return undefined;
    step.commandAt = starts.at(-1);
    const [folder] = ownFlags(args, skipped).valuesOf(Arguments.tableOf(step.program).chdir ?? "");
    const state = inFolder(shell, folder);
    const flows = starts.map((at) => runWords(shell, state, args.args.slice(at), step));
    return apart(shell.scope.state, either(flows));
  }

  /** Runs shell text in a new shell. */
  export function runApart(shell: Shell, text: Value, input: Value = ""): Effects.Flow {
    const context = { ...shell, loopExits: [], returns: [] };
    return apart(shell.scope.state, Walker.runText(context, inFolder(shell), text, input));
  }

  export function runTexts(shell: Shell, texts: Value[]): Value {
    return join(texts.map((text) => Walker.printed(runApart(shell, text))));
  }

  /** A wrapper that changes nothing itself, so that a reader behind it is still a reader. */
  function transparent(skipped: number): Effects.Handler {
    return (shell, step) => {
      step.onlyReads = !ownFlags(step.args, skipped).has("-o|--output");
      return wrap(shell, step, step.args, skipped);
    };
  }

  function env(shell: Shell, step: Step): Result {
    step.onlyReads = true;
    const [text] = ownFlags(step.args).valuesOf("-S|--split-string");
    if (text !== undefined) return runApart(shell, join([text, ...step.args.words], " "));
    const hasCommand = step.args.words.some((word) => !/^\w+=/.test(show(word)));
    return hasCommand ? wrap(shell, step) : Builtins.environment(shell, []);
  }

  /** `command` and `builtin` run in this very shell, past any function. */
  function command(shell: Shell, step: Step): Result {
    step.onlyReads = true;
    if (ownFlags(step.args).has("-v|-V")) return join(step.args.words, "\n");
    const { state } = shell.scope;
    const flow = runWords(shell, state, step.args.args.slice(step.args.operands[0]?.at), step);
    const withFunctions = (after?: State) => after && { ...after, functions: state.functions };
    return { ...flow, ok: withFunctions(flow.ok), failed: withFunctions(flow.failed) };
  }

  /** A wrapper that takes shell text with a flag, and otherwise perhaps a command. */
  function textByFlag(flags: string, otherwise?: Effects.Handler): Effects.Handler {
    return (shell, step) => {
      const own = step.args.withValues(flags);
      const firstCommand = own.operands[1]?.at ?? own.args.length;
      const texts = (otherwise ? own.before(firstCommand) : own).valuesOf(flags);
      return texts.length ? runTexts(shell, texts) : otherwise?.(shell, step);
    };
  }

  function afterDashes(shell: Shell, step: Step): Result {
    const words = step.args.afterDashes;
    if (words.length === 0) return undefined;
    step.commandAt = step.args.args.length - words.length;
    return apart(shell.scope.state, runWords(shell, inFolder(shell), words, step));
  }

  /** A wrapper that joins its operands into shell text. */
  function joining(shell: Shell, step: Step, args = step.args): Result {
    const texts = commandStarts(args).map((at) => join(args.args.slice(at), " "));
    return runTexts(shell, texts);
  }

  // ---- xargs

  /** Runs a command with `items` in place of `mark`: all at once, or one at a time. */
  export function runEach(
    shell: Shell,
    argv: Value[],
    fill: { mark: string; items: Value[]; together: boolean },
  ): Value {
    const { mark, items, together } = fill;
    const aroundMarks = argv.map((arg) => Values.pieces(arg, (text) => text.split(mark)));
    const withItem = (item: Value): Value[] => aroundMarks.map((pieces) => join(pieces, item));
    const withAll = argv.flatMap((arg) => (arg === mark ? items : [arg]));
    const commands = together && items.length ? [withAll] : items.map(withItem);
    const context = { ...shell, isBulk: true };
    const state = { ...inFolder(shell), functions: new Map() };
    return join(commands.map((words) => Walker.printed(Walker.runArgv(context, state, words))));
  }

  function xargs(shell: Shell, step: Step): Result {
    step.onlyReads = step.program === "xargs";
    const starts = commandStarts(step.args);
    step.commandAt = starts.at(-1);
    const commands = starts.map((at) => step.args.args.slice(at));
    return join((commands.length ? commands : [["echo"]]).map((it) => runXargs(shell, step, it)));
  }

  function runXargs(shell: Shell, step: Step, words: Value[]): Value {
    const flags = ownFlags(step.args);
    // GNU parallel takes its items after `:::`.
    const { before: argv, rest } = Basics.splitAt(words, (word) => word === ":::");
    const fromFiles = flags.valuesOf("-a|--arg-file").map((name) => Effects.contentOf(shell, name));
    const lines = Values.linesOf(
      join([...rest.slice(1), ...fromFiles], "\n") || step.input || UNKNOWN,
    );
    const hasBraces = argv.some((arg) => show(arg).includes("{}"));
    const mark = flags.valuesOf("-I|-J|--replace").map((it) => show(it))[0] ?? (hasBraces && "{}");
    if (mark) return runEach(shell, argv, { mark, items: lines, together: false });
    const byWords = (line: Value): Value[] =>
      Values.pieces(line, (text) => text.match(/\S+/g) ?? []);
    const items = flags.has("-0|--null|-d") ? lines : lines.flatMap(byWords);
    return runEach(shell, [...argv, "{}"], { mark: "{}", items, together: !flags.has("-n|-L") });
  }

  // ---- Elsewhere

  function elsewhere(
    shell: Shell,
    place: Effects.Place,
    folder?: Value,
  ): { context: Effects.Context; state: State } {
    const home = Programs.REMOTE_HOME;
    const start = folder ?? (place === "remote" ? home : "/");
    const fresh = Variables.initial({ HOME: [home], [SLOT.folder]: [start] });
    const context: Effects.Context = { ...shell, place, dialect: "bash", returns: [] };
    return { context, state: { ...fresh, facts: shell.scope.state.facts } };
  }

  function mountsOf(shell: Shell, flags: Parsed): Effects.Mount[] {
    const field = (spec: Value, key: RegExp): Value =>
      Values.edit(spec, (it) => key.exec(it)?.[1] ?? "");
    const long = flags.valuesOf("--mount").map((spec) => ({
      source: field(spec, /(?:source|src)=([^,]*)/),
      inside: show(field(spec, /(?:target|dst|destination)=([^,]*)/)),
      isReadOnly: /,(ro|readonly)\b/.test(show(spec)),
    }));
    const short = flags.valuesOf("-v|--volume").map((spec) => {
      const [source, inside = "", mode = ""] = Values.pieces(spec, (text) => text.split(":"));
      return { source, inside: show(inside), isReadOnly: /^ro\b/.test(show(mode)) };
    });
    const located = (source: Value): Value =>
      /^[./]/.test(show(source)) ? Effects.locate(shell, source) : source;
    return [...long, ...short]
      .filter((mount) => mount.inside)
      .map((mount) => ({ ...mount, source: located(mount.source) }));
  }

  /** The command follows the name of an image, a container or a pod. */
  function inContainer(shell: Shell, step: Step, args: Parsed, place: Effects.Place): Result {
    const flags = ownFlags(args, 1);
    const { context, state } = elsewhere(shell, place, flags.valuesOf("-w|--workdir")[0]);
    const mounted = { ...context, mounts: mountsOf(shell, flags) };
    // Some images are one program, and take only its arguments.
    const image = /(?:^|\/)(git|helm|terraform|kubectl)(?::|$)/.exec(args.word(0))?.[1];
    const entry =
      flags.valuesOf("--entrypoint")[0] ?? (place === "new-container" ? image : undefined);
    const afterName = commandStarts(args).map((at) => at + 1);
    const starts = entry === undefined ? commandStarts(args, 1) : afterName;
    step.commandAt = starts.at(-1);
    const wordsAt = (at: number): Value[] => [entry ?? [], args.args.slice(at)].flat();
    const flows = starts.map((at) => runWords(mounted, state, wordsAt(at), step));
    return flows.length ? apart(shell.scope.state, either(flows)) : undefined;
  }

  const CONTAINER_VALUES =
    "-v|--volume|--mount|-e|--env|-w|--workdir|-u|--user|-p|--publish|--name|--network|--net|" +
    "--entrypoint|--platform|-l|--label|-m|--memory|-h|--index";

  function docker(shell: Shell, step: Step): Result {
    const args = step.args.withValues(CONTAINER_VALUES);
    const isCompose = step.program.endsWith("compose") || args.following(["compose"]) !== undefined;
    const running = args.following(["**", "run"]);
    const executing = args.following(["**", "exec"]);
    const isRun = running && (!executing || running.operands.length > executing.operands.length);
    if (isRun) return inContainer(shell, step, running, isCompose ? "container" : "new-container");
    return executing && inContainer(shell, step, executing, "container");
  }

  function kubectl(shell: Shell, step: Step): Result {
    const args = step.args.following(["exec|rsh"]);
    return args && inContainer(shell, step, args, "container");
  }

  function runElsewhere(shell: Shell, step: Step, place: Effects.Place, texts: Value[]): Result {
    const { context, state } = elsewhere(shell, place);
    Secrets.send(shell, step, new Arguments.Parsed(step.program, ["--", ...texts]));
    const flows = texts.length
      ? texts.map((text) => Walker.runText(context, state, text, step.input))
      : [Walker.runText(context, state, step.input)];
    return apart(shell.scope.state, either(flows));
  }

  function textsFrom(step: Step, args: Parsed, skipped: number): Value[] {
    const starts = commandStarts(args, skipped);
    step.commandAt = starts.at(-1);
    return starts.map((at) => join(args.args.slice(at), " "));
  }

  function remoteByFlag(shape: string, flags: string): Effects.Handler {
    return (shell, step) => {
      const texts = step.args.withValues(flags).fit(shape)?.valuesOf(flags);
      return texts?.length ? runElsewhere(shell, step, "remote", texts) : undefined;
    };
  }

  function heroku(shell: Shell, step: Step): Result {
    const args = step.args.withValues("-a|--app|-r").following(["run"]);
    return args && runElsewhere(shell, step, "container", textsFrom(step, args, 0));
  }

  function devContainer(shell: Shell, step: Step): Result {
    const { context, state } = elsewhere(shell, "container");
    const words = step.args.args.slice(step.args.operands[0]?.at);
    return apart(shell.scope.state, runWords(context, state, words, step));
  }

  function following(
    words: string[],
    then: (shell: Shell, step: Step, args: Parsed) => Result,
  ): Effects.Handler {
    return (shell: Shell, step: Step): Result => {
      const args = step.args.following(words);
      return args && then(shell, step, args);
    };
  }

  /** For a wrapper that rules.json lists by its shape, such as `poetry run`. */
  export function wrapListed(shell: Shell, step: Step): Result {
    for (const shape of Rules.shipped().names.plainWrappers) {
      const args = step.args.fit(shape);
      if (args) return wrap(shell, step, args);
    }
    return undefined;
  }

  export const HANDLERS: Effects.Handlers = {
    env,
    "command|builtin": command,
    "time|nice|stdbuf|noglob|nocorrect|exec": transparent(0),
    "timeout|gtimeout": transparent(1),
    "sudo|doas": (shell, step) =>
      ownFlags(step.args).has("-l|-v|-e") ? UNKNOWN : wrap(shell, step),
    "taskset|chrt|chroot|gosu|su-exec": (shell, step) => wrap(shell, step, step.args, 1),
    flock: textByFlag("-c|--command", (shell, step) => wrap(shell, step, step.args, 1)),
    "npx|pnpx|bunx": (shell, step) => {
      const texts = ownFlags(step.args).valuesOf("-c");
      return texts.length ? runTexts(shell, texts) : wrap(shell, step);
    },
    runuser: textByFlag("-c|--command", afterDashes),
    "su|script|sg|nix-shell|csh|tcsh|nu": textByFlag("-c|--command|--run"),
    direnv: following(["exec"], (shell, step, args) => wrap(shell, step, args, 1)),
    "mise|doppler|op|infisical|dotenvx|aws-vault|chamber": afterDashes,
    watch: joining,
    cmd: following(["/c|/C|//c"], joining),
    tmux: following(["new|new-session|new-window|split-window|send-keys"], joining),
    "at|batch": (shell, step) => runApart(shell, step.input),
    "concurrently|hyperfine": (shell, { args }) =>
      runTexts(
        shell,
        args.words.map((word) => Values.edit(word, (text) => text.replace(/^npm:/, "npm run "))),
      ),
    "xargs|parallel": xargs,
    "docker|podman|nerdctl|docker-compose|podman-compose": docker,
    "kubectl|oc|k|lxc|incus": kubectl,
    "sail|ddev|lando": devContainer,
    "ssh|autossh|mosh": (shell, step) =>
      runElsewhere(shell, step, "remote", textsFrom(step, step.args, 1)),
    heroku,
    gcloud: remoteByFlag("gcloud compute ssh", "--command"),
    "fly|flyctl": remoteByFlag("* ssh console", "-C|--command"),
    vagrant: remoteByFlag("vagrant ssh", "-c"),
    ansible: remoteByFlag("ansible", "-a"),
  };
}

/** `find`: which files reach each of its actions. */
namespace Find {
  const { concat, isKnown, join, show } = Values;
  type Value = Values.Value;
  type Shell = Effects.Shell;
  type Step = Effects.Step;

  interface Found extends Files.Child {
    /** The path as find prints it. */
    shown: string;
    file: string;
    isPruned?: boolean;
  }

  /** "maybe" is for a test that guard does not model. */
  type Truth = "yes" | "no" | "maybe";
  type Test = (found: Found) => Truth;

  interface Action {
    name: string;
    argv: Value[];
    /** The paths that might reach it. */
    hits: Value[];
  }

  const OPPOSITE = { yes: "no", no: "yes", maybe: "maybe" } as const;
  const truthOf = (holds: boolean): Truth => (holds ? "yes" : "no");
  const RUNNING = "-exec|-execdir|-ok|-okdir";
  const ACTIONS = `-delete|-print|-print0|${RUNNING}`;
  const ALWAYS = "-a|-and|-d|-depth|-xdev|-mount|-true|-follow|-daystart|-noleaf";
  const NO_OPERAND = `${ALWAYS}|-empty|-false|-ls|-quit|-readable|-writable|-executable|-nouser`;
  const TYPE_LETTERS = { file: "f", folder: "d", link: "l" };

  /** Like find, it stops at the first test that fails. */
  function allOf(tests: Test[], found: Found): Truth {
    let truth: Truth = "yes";
    for (const test of tests) {
      const result = test(found);
      if (result === "no") return "no";
      if (result === "maybe") truth = "maybe";
    }
    return truth;
  }

  function anyOf(choices: Test[][], found: Found): Truth {
    let truth: Truth = "no";
    for (const tests of choices) {
      const result = allOf(tests, found);
      if (result === "yes") return "yes";
      if (result === "maybe") truth = "maybe";
    }
    return truth;
  }

  /** Compiles an expression, taking its words one by one. */
  class Compiler {
    readonly actions: Action[] = [];

    constructor(private readonly words: Value[]) {}

    /** Reads up to a closing parenthesis, or the end. */
    expression(): Test {
      const choices: Test[][] = [[]];
      for (let word = this.next(); word !== undefined && word !== ")"; word = this.next()) {
        const tests = choices[choices.length - 1];
        if (Globs.fits("-o|-or|,", word)) choices.push([]);
        else tests.push(this.primary(word, [...tests]));
      }
      return (found) => anyOf(choices, found);
    }

    private next(): string | undefined {
      const word = this.words.shift();
      return word === undefined ? undefined : show(word);
    }

    private primary(word: string, earlier: Test[]): Test {
      if (word === "(") return this.expression();
      if (word === "!" || word === "-not") {
        const inner = this.primary(this.next() ?? "", earlier);
        return (found) => OPPOSITE[inner(found)];
      }
      if (word === "-prune") {
        return (found) => {
          found.isPruned = allOf(earlier, found) === "yes";
          return "yes";
        };
      }
      if (Globs.fits(ACTIONS, word)) return this.action(word);
      return testFor(word, Globs.fits(NO_OPERAND, word) ? "" : (this.words.shift() ?? ""));
    }

    private action(name: string): Test {
      const runs = Globs.fits(RUNNING, name);
      const command = Basics.splitAt(this.words, (word) => word === ";" || word === "+").before;
      const argv = runs ? this.words.splice(0, command.length + 1) : [];
      const action: Action = { name, argv, hits: [] };
      this.actions.push(action);
      return ({ type, shown }) => {
        // -delete removes a folder only once it is empty.
        if (name !== "-delete" || type !== "folder") action.hits.push(shown);
        return runs ? "maybe" : "yes";
      };
    }
  }

  function testFor(word: string, operand: Value): Test {
    const value = show(operand, "*");
    if (Globs.fits(`${ALWAYS}|-mindepth|-maxdepth`, word)) return () => "yes";
    if (word === "-empty" || (word === "-size" && /^0c?$/.test(value))) return isEmpty;
    if (word === "-type") return ({ type }) => truthOf(value.includes(TYPE_LETTERS[type]));
    if (Globs.fits("-name|-iname|-path|-ipath|-wholename", word)) {
      const glob = Globs.compile(value, word.startsWith("-i") ? "i" : "");
      const ifMatched = isKnown(operand) ? "yes" : "maybe";
      const isOfName = Globs.fits("-name|-iname", word);
      return ({ name, shown }) => (glob.test(isOfName ? name : shown) ? ifMatched : "no");
    }
    if (Globs.fits("-mtime|-mmin", word) && value.startsWith("+")) {
      const age = Number(value) * (word === "-mmin" ? Basics.MINUTE : Basics.DAY);
      return ({ file }) => (Files.ageOf(file) < age ? "no" : "maybe");
    }
    return () => "maybe";
  }

  function isEmpty({ file, type }: Found): Truth {
    if (type === "folder") return truthOf(Files.children(file)?.length === 0);
    return truthOf(!Files.lstat(file)?.size);
  }

  interface Search {
    shell: Shell;
    test: Test;
    minDepth: number;
    maxDepth: number;
    followsLinks: boolean;
    /** The folders that guard could not read. */
    unread: string[];
  }

  /** Nothing inside node_modules and the like can be lost, so the search does not go there. */
  function visit(search: Search, found: Found, depth: number): void {
    if (found.type === "link" && search.followsLinks && depth < 8) {
      found.type = Files.isFolder(found.file) ? "folder" : "file";
    }
    if (depth >= search.minDepth) search.test(found);
    if (found.type !== "folder" || found.isPruned || depth >= search.maxDepth) return;
    if (depth > 0 && Effects.inClass(search.shell, "unmistakable", found.name)) return;
    const children = Effects.childrenOf(search.shell.trace, found.file);
    if (!children) search.unread.push(found.shown);
    for (const child of children ?? []) {
      const shown = `${found.shown.replace(/\/$/, "")}/${child.name}`;
      visit(search, { ...child, shown, file: Files.join(found.file, child.name) }, depth + 1);
    }
  }

  /** Searches one root, and returns what stands for the files that guard could not list. */
  function searchRoot(shell: Shell, args: readonly Value[], root: Value, test: Test): Value[] {
    const operandOf = (flag: string): Value | undefined =>
      Basics.splitAt([...args], (arg) => arg === flag).rest[1];
    const followsLinks = args.includes("-L");
    const file = Effects.locate(shell, root, followsLinks || args.includes("-H"));
    const isVisible = Effects.mayList(shell) && isKnown(file) && Effects.exists(shell, file);
    const minDepth = Number(operandOf("-mindepth")) || 0;
    const maxDepth = Number(operandOf("-maxdepth") ?? Number.POSITIVE_INFINITY);
    const search: Search = { shell, test, minDepth, maxDepth, followsLinks, unread: [] };
    if (!isVisible || !isKnown(root)) {
      if (isKnown(root) && isKnown(file) && !args.includes("-prune")) {
        visitSecrets(search, root, file);
      }
      const tests = args.filter((arg) => Globs.fits("-name|-iname|!|-not|-prune|-o", show(arg)));
      const name = tests.length === 1 ? (operandOf("-name") ?? operandOf("-iname")) : undefined;
      const ending = name === undefined ? "" : concat("/", name);
      return [concat(root, "/", Values.unknown("listed"), ending)];
    }
    const stats = Files.lstat(file);
    const type = stats ? Files.typeOf(stats) : "folder";
    visit(search, { name: path.basename(root), shown: root, file, type }, 0);
    return search.unread;
  }

  /** Even where the files are not listed, the project's secret ones are: they may be printed. */
  function visitSecrets(search: Search, root: string, top: string): void {
    const { shell, maxDepth } = search;
    if (shell.place || !Files.contains(shell.trace.setting.project, top)) return;
    for (const file of Secrets.secretFilesBelow(shell, top)) {
      const names = Files.nameIn(top, file).split("/");
      const shown = [root.replace(/\/$/, ""), ...names].join("/");
      const found: Found = { name: path.basename(file), shown, file, type: "file" };
      if (names.length <= maxDepth) visit(search, found, names.length);
    }
  }

  function find(shell: Shell, step: Step): Effects.Result {
    const all = [...step.args.args];
    const { rest } = Basics.splitAt(all, (arg) => !/^-[HLPEXdsx]$/.test(show(arg)));
    const { before: roots, rest: words } = Basics.splitAt(rest, (it) => /^[-(!]/.test(show(it)));
    const hasAction = words.some((word) => Globs.fits(ACTIONS, show(word)));
    const compiler = new Compiler(hasAction ? [...words] : ["(", ...words, ")", "-print"]);
    const test = compiler.expression();
    for (const root of roots.length ? roots : ["."]) {
      const unlisted = searchRoot(shell, all, root, test);
      for (const action of compiler.actions) action.hits.push(...unlisted);
    }
    step.onlyReads = words.every((word) => isKnown(word) && !/^-f(print|ls)/.test(word));
    const output = join(compiler.actions.map((action) => perform(shell, step, action)));
    return words.includes("-printf") ? Values.blur(output) : output;
  }

  function perform(shell: Shell, step: Step, { name, argv, hits }: Action): Value {
    if (argv.length) {
      const fill = { mark: "{}", items: hits, together: argv.at(-1) === "+" };
      return Wrappers.runEach(shell, argv.slice(0, -1), fill);
    }
    if (name !== "-delete") return join([...hits, ""], "\n");
    step.onlyReads = false;
    Programs.affectAll({ ...shell, isBulk: true }, step, "wipe", hits);
    return "";
  }

  export const HANDLERS: Effects.Handlers = { "find|gfind": find };
}

/**
 * Python, JavaScript, Ruby, Perl and PHP: calls found by pattern, as the commands they amount to.
 */
namespace InlineCode {
  const { UNKNOWN, concat, isKnown, join, show } = Values;
  type Value = Values.Value;
  type Shell = Effects.Shell;

  /** How a comment starts in the language. */
  export type Comment = "#" | "//";

  /**
   * Each language's ways of naming the same things, rewritten to one: `env.NAME` or `glob(...)`.
   */
  const IDIOMS: [from: RegExp, to: string][] = [
    // Imports.
    [/(?:require|await import|__import__)\(["'](?:node:)?(os|shutil)["']\)/g, "$1"],
    [/(?:require|await import|__import__)\(["'][\w:/-]+["']\)/g, "module"],
    // Variables and arguments.
    [/(?:os\.environ\[|\bENV\[)["'](\w+)["']\]/g, "env.$1"],
    [/(?:os\.environ\.get|(?:os\.)?getenv|Deno\.env\.get)\(["'](\w+)["']\)/g, "env.$1"],
    [/\b(?:process|Bun)\.env\./g, "env."],
    [/\$ENV\{(\w+)\}(?=\/)/g, "${env.$1}"],
    [/(?:sys|process)\.argv\[(\d)\]/g, "env.$1"],
    // Well-known folders.
    [/(?:pathlib\.)?Path\.home\(\)|\b\w+\.homedir\(\)|Dir\.home/g, "env.HOME"],
    [/(?:pathlib\.)?Path(?:\.cwd)?\(\)|os\.getcwd\(\)|process\.cwd\(\)|Dir\.pwd/g, "env.PWD"],
    [/\b\w+\.tmpdir\(\)|tempfile\.gettempdir\(\)/g, "env.TMPDIR"],
    [/\b(?:\w+\.)?(?:mk[ds]temp(?:Sync)?|mktmpdir|tempdir|tempnam)\b/g, "env.mktemp"],
    [/\b(?:\w+\.)?(?:Named)?Temporary(?:Directory|File)\b/g, "env.mktemp"],
    // The script's own folder.
    [/\b__dirname\b|import\.meta\.dirname/g, "env.SCRIPT_FOLDER"],
    [/(?:os\.path\.)?dirname\((?:__file__|os\.path\.\w+\(__file__\))\)/g, "env.SCRIPT_FOLDER"],
    [/(?:pathlib\.)?Path\(__file__\)(?:\.resolve\(\))?\.parent\b/g, "env.SCRIPT_FOLDER"],
    // Listings.
    [/\.rglob\(/g, ".glob('**', "],
    [/\.iterdir\(\)/g, ".glob('*')"],
    [/\b(?:\w+\.)?(?:listdir|readdirSync)\([^()]{0,200}\)/g, "glob('*')"],
    // Calls in another form.
    [/^(env\.\w+)$/g, "console.log($1)"],
    [/array_map\(["']unlink["'], ?/g, "unlink("],
  ];

  /** Calls whose result is a path made of their arguments. */
  const PASSES_PATH_ON =
    "mktemp|dotenv_values|Path|PurePath|Pathname|new|join|joinpath|resolve|str|String|" +
    "expanduser|expand_path|abspath|realpath|normpath|absolute|glob|globSync|iglob|sorted|list|" +
    "file|open|read|readlines|read_text|read_bytes|readFile|readFileSync|toString|strip|" +
    "file_get_contents|split";

  /** A function that guard knows, and the command that a call of it amounts to. */
  interface Known {
    name: RegExp;
    /** Its arguments must match this. */
    when?: RegExp;
    /** The source must not match this. */
    unless?: RegExp;
    /** The object before the dot is its first argument. */
    isMethod?: boolean;
    /** Given each path that the first argument may be, and the others. Absent for a shell-out. */
    command?: (first: Value, others: Value[]) => Value[];
  }

  const wipe = (file: Value): Value[] => ["rm", "-rf", "--", file];
  const unlink = (file: Value): Value[] => ["rm", "--", file];
  const overwrite = (file: Value): Value[] => ["sponge", "--", file];
  const rename = (file: Value, [to = UNKNOWN]: Value[]): Value[] => ["mv", "--", file, to];

  const KNOWN: Known[] = [
    {
      name: Globs.anyOf(
        /\b(?:rmtree|remove_tree|rm_rf!?|rm_r|remove_dir|remove_entry(?:_secure)?)/,
        /\b(?:rimraf(?:Sync|\.sync)?|emptyDir(?:Sync)?|removeSync|Deno\.remove|rmSync)/,
        /\b(?:fs\w*|module|promises)\.(?:rm|remove)/,
        /\bawait rm/,
      ),
      command: wipe,
    },
    { name: /\b(?:rmdir(?:Sync)?|unlink)|(?<![.\w])rm/, when: /recursive/, command: wipe },
    {
      name: Globs.anyOf(
        /\b(?:os\.remove|File\.delete|FileUtils\.(?:rm|rm_f|remove))/,
        /\bunlink(?:Sync)?(?!\(\s*(?:\)|missing_ok))/,
      ),
      command: unlink,
    },
    {
      name: /\.unlink(?=\(\s*(?:\)|missing_ok))|(?<=Bun\.file\("\d+"\))\.delete/,
      isMethod: true,
      command: unlink,
    },
    {
      name: Globs.anyOf(
        /\b(?:write(?:Text)?File(?:Sync)?|(?:File|IO|Bun)\.write|file_put_contents)/,
        /\b(?:createWriteStream|truncateSync|(?:os|fs|File)\.truncate)/,
      ),
      command: overwrite,
    },
    { name: /\.write_(?:text|bytes)/, isMethod: true, command: overwrite },
    { name: /\.open/, when: /^"w/, isMethod: true, command: overwrite },
    { name: /\b(?:f?open|openSync)/, when: /,(?:mode ?= ?)?"(?:w|r\+)[bt+]*"/, command: overwrite },
    // Perl's two forms: open(F, ">", $file) and open(F, ">$file").
    { name: /\bopen/, when: /,">",/, command: (_, [, file = UNKNOWN]) => overwrite(file) },
    {
      name: /\bopen/,
      when: /,">[^>&"]/,
      command: (_, [mode = UNKNOWN]) => overwrite(Values.edit(mode, (it) => it.slice(1).trim())),
    },
    {
      name: Globs.anyOf(
        /\b(?:shutil\.move|os\.(?:rename|replace)|renameSync|(?:fs|File)\.rename|FileUtils\.mv)/,
        /(?<![.\w])rename/,
      ),
      command: rename,
    },
    { name: /(?<!\b(?:os|fs|File))\.rename/, isMethod: true, command: rename },
    {
      name: /\b(?:shutil\.copy(?:2|file)?|copyFileSync|cpSync|FileUtils\.cp)/,
      command: (file, [to = UNKNOWN]) => ["cp", "--", file, to],
    },
    { name: /\bchdir/, command: (folder) => ["cd", "--", folder] },
    { name: /\b(?:makedirs|mkdir(?:Sync|_p)?)/, command: (it) => ["mkdir", "-p", "--", it] },
    {
      name: Globs.anyOf(
        /\b(?:system|popen|Popen|exec(?:File)?Sync|spawnSync|shell_exec|passthru)/,
        /\b(?:check_(?:call|output)|(?:subprocess|sp)\.(?:run|call|getoutput))/,
        /\b(?:module|child_process|cp)\.(?:exec|spawn)/,
        /(?<![.\w])exec/,
      ),
    },
    {
      name: /\b(?:print|console\.log|puts|stdout\.write)/,
      when: Globs.anyOf(
        /^[\w.()]{0,60}(?:open|readFileSync|File\.read|Path|file_get_contents|dotenv_values)\(/,
        /\)\.read_(?:text|bytes)\(\)$/,
      ),
      unless: /exists|\.stat\(/,
      command: (file) => ["cat", "--", file],
    },
    { name: /\b(?:print|console\.log|puts)/, when: /^env\.\w+$/, command: (it) => ["echo", it] },
    {
      name: /\.(?:execute|executescript|exec|query|raw|\$executeRawUnsafe)|DB::statement/,
      when: /^(?:text\()?"\W*(?:\\n\s*)?(?:drop|truncate|delete|update|alter)\b/i,
      unless: /:memory:|create table|\/tmp\/|tempfile/i,
      command: (sql) => ["psql", "-c", sql],
    },
  ];

  /** Source without comments, and with each string replaced by its number in `strings`. */
  interface Code {
    masked: string;
    strings: Value[];
  }

  const STRING =
    /""".*?"""|'''.*?'''|"[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'|`[^`\\]*(?:\\.[^`\\]*)*`/;
  /** JavaScript's regular expressions go with its comments, since they may hold quotes. */
  const COMMENTS = {
    "#": /(?<!\$)#[^\n]*/,
    "//": /\/\/[^\n]*|\/\*.*?\*\/|(?<=[(,=]\s?)\/(?:\\.|[^/\n]){1,200}\//,
  };

  function mask(source: Value, comment: Comment): Code {
    let text = Values.lower(source);
    for (const [from, to] of IDIOMS) text = text.replace(from, to);
    // Perl's `f($_) for qw(a b)`.
    text = text.replace(
      /\(\$_\) for\w* qw\(([^)]*)\)/g,
      (_, words) => `(${JSON.stringify(words.match(/\S+/g))})`,
    );
    const strings: Value[] = [];
    const tokens = Globs.regex(
      `${COMMENTS[comment].source}|(\\b[rbfu]{1,2})?(${STRING.source})`,
      "gs",
    );
    const masked = text.replace(tokens, (_, prefix = "", quoted?: string) => {
      if (!quoted) return " ";
      strings.push(Values.raise(contentOf(quoted, prefix)));
      const number = `"${strings.length - 1}"`;
      return quoted.startsWith("`") && comment === "#" ? `system(${number})` : number;
    });
    return { masked: show(Values.raise(masked), "unknown()"), strings };
  }

  /** A string's content. The fields of Python's f-strings are written as Ruby's, `#{name}`. */
  function contentOf(quoted: string, prefix: string): string {
    const quotes = /^("""|''')/.test(quoted) ? 3 : 1;
    const inner = quoted.slice(quotes, -quotes);
    const text = prefix.includes("r") ? inner : Reader.withEscapes(inner);
    return prefix.includes("f") ? text.replace(/\{(?=[^{}]+\})/g, "#{") : text;
  }

  function depthChange(char: string): number {
    if ("([{".includes(char)) return 1;
    return ")]}".includes(char) ? -1 : 0;
  }

  /** The expressions between commas from `start`, up to a closing bracket or one of `stops`. */
  function expressionsAt(masked: string, start: number, stops: string): string[] {
    const found = [""];
    let depth = 0;
    for (const char of masked.slice(start, start + 4000)) {
      depth += depthChange(char);
      if (depth < 0 || (depth === 0 && stops.includes(char))) break;
      if (depth === 0 && char === ",") found.push("");
      else found[found.length - 1] += char;
    }
    return found.map((text) => text.trim()).filter(Boolean);
  }

  /** The expression that ends at `end`, such as `Path("a")` before `.unlink()`. */
  function expressionBefore(masked: string, end: number): string {
    let start = end;
    for (let depth = 0; start > Math.max(0, end - 1000); start--) {
      const char = masked[start - 1];
      depth -= depthChange(char);
      if (depth < 0 || (depth === 0 && !/[\w$.([]/.test(char))) break;
    }
    return masked.slice(start, end);
  }

  interface Expression {
    text: string;
    /** Where it stands in the masked source. */
    at: number;
  }

  /**
   * What last gave a name its value: an assignment, a `for`, an `as`, or a callback over a list.
   */
  function definitionOf(masked: string, name: string, before: number): Expression | undefined {
    const id = `(?<![\\w$.])${Globs.escapeRegex(name)}(?![\\w$])`;
    const leading = `${id} *=(?![=>])|\\bfor\\W+(?:const |let |var )?${id} (?:in|of) `;
    const trailing = ` as ${id}|\\.(?:forEach|map|each)\\W+(?:do \\|)?${id}`;
    const all = [...masked.matchAll(new RegExp(`${leading}|(${trailing})`, "g"))];
    const match = all.findLast(({ index }) => index < before) ?? all[0];
    if (!match) return undefined;
    const text = match[1]
      ? expressionBefore(masked, match.index)
      : (expressionsAt(masked, match.index + match[0].length, ";\n:")[0] ?? "");
    return { text: text.split(" if ")[0], at: match.index };
  }

  const EXPRESSION_TOKEN = /"(\d+)"|\+|\w+=|(\.?[A-Za-z_$][\w$.]*)(\(?)/g;

  /** Works out the paths that an expression may stand for. */
  class Evaluator {
    private lookups = 0;

    constructor(
      private readonly shell: Shell,
      private readonly code: Code,
    ) {}

    /** Its strings and variables are joined as a path, or with nothing between them after `+`. */
    evaluate({ text, at }: Expression, depth = 0): Value[] {
      if (depth > 5) return [UNKNOWN];
      if (/^(\[|\((?="\d+",))/.test(text)) {
        const items = expressionsAt(text, 1, "");
        return items.flatMap((item) => this.evaluate({ text: item, at }, depth + 1));
      }
      if (text.includes("env.mktemp")) {
        return [Effects.makeTemporary(this.shell, this.shell.trace.setting.env.temp, true)];
      }
      return this.joinTokens({ text, at }, depth).map((value) => value || UNKNOWN);
    }

    private joinTokens({ text, at }: Expression, depth: number): Value[] {
      let values: Value[] = [""];
      let glue = "";
      for (const token of text.matchAll(EXPRESSION_TOKEN)) {
        if (token[0] === "+") glue = "";
        const pieces = this.piecesOf(token, at, depth);
        if (!pieces) return [UNKNOWN];
        const isModeOrEncoding = glue !== "" && /^(utf-?8|rb?)$/.test(show(pieces[0] ?? ""));
        if (pieces.length === 0 || isModeOrEncoding) continue;
        const joined = values.flatMap((value) => pieces.map((it) => concat(value, glue, it)));
        values = joined.slice(0, 1000);
        glue = "/";
      }
      return values;
    }

    /** What one token adds to a path. Undefined if it makes the whole unknown. */
    private piecesOf(token: RegExpMatchArray, at: number, depth: number): Value[] | undefined {
      const [, stringNumber, name, opens] = token;
      if (stringNumber) {
        return [this.interpolated(this.code.strings[Number(stringNumber)], at, depth)];
      }
      if (!name) return [];
      const [head, ...members] = name.split(".");
      this.lookups++;
      if (this.lookups > 200) return undefined;
      if (opens && !Globs.fits(PASSES_PATH_ON, members.at(-1) ?? head)) return undefined;
      if (head === "env") return this.variable(members.join("."));
      const defined = head ? definitionOf(this.code.masked, head, at) : undefined;
      const isPath = defined && defined.text !== "module" && (opens || members.length === 0);
      if (isPath) return this.evaluate(defined, depth + 1);
      return opens || Globs.fits("new|await|glob", name) ? [] : [UNKNOWN];
    }

    private variable(name: string): Value[] {
      const expander = Walker.expanderOf(this.shell);
      if (name !== "SCRIPT_FOLDER") return [...(Expansion.lookUp(expander, name) ?? [UNKNOWN])];
      const [script = UNKNOWN] = this.shell.scope.get(Variables.SLOT.script) ?? [];
      return [isKnown(script) ? path.dirname(script) : UNKNOWN];
    }

    private interpolated(text: Value, at: number, depth: number): Value {
      const pieces = Values.pieces(text, (whole) => whole.split(/([$#]\{[^{}]+\})/));
      const filled = (piece: Value): Value => {
        const field = /^[$#]\{([^{}]+)\}$/.exec(show(piece))?.[1];
        if (field === undefined) return piece;
        return /^[\w.]+$/.test(field) ? this.evaluate({ text: field, at }, depth + 1)[0] : UNKNOWN;
      };
      return join(pieces.map(filled));
    }
  }

  /** One call in the source. */
  interface Call {
    known: Known;
    at: number;
    /** The function's name, as written. */
    opening: string;
    args: string[];
  }

  function callsIn(code: Code, source: string): Call[] {
    const callsOf = (known: Known): Call[] => {
      if (known.unless?.test(source)) return [];
      const calling = `(?<!(?:def|function) )(?:${known.name.source})(?:\\s*\\(| +(?=["$]|glob))`;
      const matches = [...code.masked.matchAll(Globs.regex(calling, "g"))];
      return matches.flatMap(({ 0: opening, index: at }) => {
        const stops = opening.endsWith("(") ? "" : ";\n";
        const args = expressionsAt(code.masked, at + opening.length, stops);
        if (known.when && !known.when.test(unmasked(code, args))) return [];
        if (known.isMethod) args.unshift(expressionBefore(code.masked, at));
        return [{ known, at, opening, args }];
      });
    };
    return KNOWN.flatMap(callsOf).sort((one, other) => one.at - other.at);
  }

  function unmasked(code: Code, args: string[]): string {
    return args.join().replace(/"(\d+)"/g, (_, index) => JSON.stringify(show(code.strings[index])));
  }

  /** Walks the calls in source code, in the order in which they are written. */
  export function run(outer: Shell, source: Value, comment: Comment): Value {
    const step = Effects.addStep(outer);
    outer.trace.needsListings ||= !isKnown(source);
    if (Values.startsWithDownload(source)) step.effects.push({ kind: "run-download" });
    const code = mask(source, comment);
    if (!outer.origin.isGuess) step.effects.push({ kind: "code", text: code.masked });
    let state = Wrappers.inFolder(outer);
    const outputs: Value[] = [];
    for (const call of callsIn(code, show(source))) {
      const flow = Walker.inEachShell(outer, state, (shell) => runCall(shell, code, call));
      // A call that fails throws, so what follows it has seen it succeed.
      state = flow.ok ?? state;
      outputs.push(Walker.printed(flow));
    }
    return Values.blur(join(outputs));
  }

  function runCall(shell: Shell, code: Code, call: Call): Effects.Flow {
    const evaluate = (text: string): Value[] =>
      new Evaluator(shell, code).evaluate({ text, at: call.at });
    const isPositional = (text: string): boolean => !/^(\w+ *=|\{)|=>/.test(text);
    const [first = [], ...others] = call.args.filter(isPositional).map(evaluate);
    const { command } = call.known;
    if (!command) return runShellOut(shell, code, call, [...first, ...others.flat()], evaluate);
    const { env } = shell.trace.setting;
    const files = first.flatMap((name) =>
      Programs.globbed(
        shell,
        Values.edit(name, (text) => Basics.withHome(env, text)),
      ),
    );
    const rest = others.map((values) => values[0] ?? UNKNOWN);
    const state = { ...shell.scope.state, functions: new Map() };
    const flows = files.map((file) => Walker.runArgv(shell, state, command(file, rest)));
    return { ...Walker.either(flows), outputs: [join(flows.map(Walker.printed))] };
  }

  function runShellOut(
    shell: Shell,
    code: Code,
    call: Call,
    argv: Value[],
    evaluate: (text: string) => Value[],
  ): Effects.Flow {
    const folder = /\bcwd *[=:] *([^,}]+)/.exec(call.args.join())?.[1];
    const state = Wrappers.inFolder(shell, folder === undefined ? undefined : evaluate(folder)[0]);
    const context: Effects.Context = { ...shell, dialect: "bash" };
    const flow =
      argv.length === 1
        ? Walker.runText(context, state, argv[0])
        : Walker.runArgv(context, state, argv);
    const options = unmasked(code, call.args);
    const inherits = /system|passthru|check_call|\.(run|call)/.test(call.opening);
    const isPrinted = /(print|log|puts)\W*[\w.]*$/.test(
      code.masked.slice(Math.max(0, call.at - 40), call.at),
    );
    const isShown =
      isPrinted || /inherit/.test(options) || (inherits && !/capture|stdout/.test(options));
    return Walker.succeeds(shell, isShown ? Walker.printed(flow) : "");
  }
}

/** Script files, package scripts, recipes and interpreters, to the commands that they hold. */
namespace Scripts {
  const { LIMIT, LimitError } = Basics;
  const { UNKNOWN, concat, isKnown, join, show } = Values;
  const { SLOT, withVariable } = Variables;
  const { locate, sourceOf } = Effects;
  const { apart } = Walker;
  type Value = Values.Value;
  type Shell = Effects.Shell;
  type Step = Effects.Step;
  type Flow = Effects.Flow;
  type Result = Effects.Result;
  type State = Variables.State;

  /**
   * Walks what a file holds. A script that runs itself, or passes a limit, is followed no further:
   * the rest of it is as opaque as a compiled program, and runs under the checkpoint.
   */
  function follow(shell: Shell, file: Value, task: string, walk: (inner: Shell) => Flow): Flow {
    const { trace } = shell;
    const { state } = shell.scope;
    const key = `${show(file)} ${task}`;
    const isOnDisk = isKnown(file) && !trace.made.has(file);
    const inner = {
      ...shell,
      origin: { ...shell.origin, script: isOnDisk ? file : shell.origin.script },
    };
    const depth = trace.calling.length;
    const withheld = Math.max(0, LIMIT.steps - LIMIT.scriptSteps - trace.stepCount);
    trace.stepCount += withheld;
    try {
      if (trace.calling.includes(key)) throw new LimitError(`${show(file)} runs itself`);
      trace.calling.push(key);
      const flow = walk(inner);
      // What a script prints of its variables is its author's business.
      const outputs = flow.outputs.map((output) => Values.without(output, "token"));
      return isOnDisk ? { ...flow, outputs } : flow;
    } catch (error) {
      if (!(error instanceof LimitError)) throw error;
      Walker.noteEffect(shell, state, { kind: "unfollowed", text: error.message });
      noteHomePaths(shell, file);
      return { ok: state, failed: state, outputs: [UNKNOWN] };
    } finally {
      trace.calling.length = depth;
      trace.stepCount -= withheld;
    }
  }

  /** Of a script that guard cannot follow, the checkpoint takes the paths that its text names. */
  function noteHomePaths(shell: Shell, file: Value): void {
    if (!isKnown(file) || shell.place) return;
    const { home } = shell.trace.setting.env;
    const text = Files.peekText(file, LIMIT.payloadBytes) ?? "";
    const withTildes = text.replaceAll(home, "~").replace(/\$\{?HOME\}?"?/g, "~");
    const named = Basics.unique(withTildes.match(/~\/[\w./@+-]+/g) ?? []);
    Effects.addStep(shell, [UNKNOWN, ...named]);
  }

  /** Whether a file was put there by a package manager, and so is not the project's own script. */
  export function isInstalled({ project, rules }: Effects.Setting, file: Value): boolean {
    // What lies above the project says nothing: it may itself be in /opt.
    const isInProject = Files.contains(project, show(file));
    return rules
      .paths("installed")
      .has(isInProject ? `/project${show(file).slice(project.length)}` : show(file));
  }

  /** A new process, with its name and arguments. */
  function started(shell: Shell, [name = UNKNOWN, ...args]: readonly Value[]): State {
    const named = withVariable(Wrappers.inFolder(shell), SLOT.script, [name]);
    const state = withVariable(
      withVariable(named, SLOT.arguments, args),
      SLOT.exitsOnError,
      undefined,
    );
    return { ...state, functions: new Map() };
  }

  function runShellFile(shell: Shell, state: State, argv: readonly Value[], input: Value): Flow {
    const file = locate(shell, argv[0]);
    const text = argv[0] === "-" || argv[0] === "/dev/stdin" ? input : sourceOf(shell, file);
    if (text === undefined) {
      noteHomePaths(shell, file);
      return Walker.runArgv(shell, state, [UNKNOWN]);
    }
    shell.trace.texts.push(show(text));
    return follow(shell, file, show(join(argv.slice(1), " ")), (inner) => {
      const returns: State[] = [];
      const flow = Walker.runText({ ...inner, returns, isCondition: false }, state, text, input);
      return Walker.withReturns(flow, returns);
    });
  }

  /** A file that is run by its path goes to the interpreter on its first line. */
  export function runFile(shell: Shell, step: Step, name: Value): Result {
    const file = locate(shell, name);
    if (isInstalled(shell.trace.setting, file)) return undefined;
    const text = sourceOf(shell, file);
    if (text === undefined) {
      const isScript =
        isKnown(file) && Basics.unless(Basics.isExpected, () => Files.startOf(file, 2)) === "#!";
      if (isScript) noteHomePaths(shell, file);
      return undefined;
    }
    const firstLine = /^#![ \t]*(?:\S*\/env +(?:-S +)?|\S*\/)?(.*\S)/.exec(Values.knownStart(text));
    const interpreter = firstLine?.[1].split(/\s+/) ?? [interpreterFor(name) ?? "sh"];
    const argv = [...interpreter, file, ...step.args.args];
    const { state } = shell.scope;
    return apart(state, Walker.runArgv(shell, Wrappers.inFolder(shell), argv, step.input));
  }

  function interpreterFor(name: Value): string | undefined {
    if (show(name).endsWith(".py")) return "python";
    return /\.[cm]?[jt]sx?$/.test(show(name)) ? "node" : undefined;
  }

  function runShell(outer: Shell, step: Step): Result {
    const flags = Wrappers.ownFlags(step.args);
    if (flags.has("-n|--version|--help")) return UNKNOWN;
    step.commandAt = Wrappers.commandStarts(step.args)[0];
    step.onlyReads = flags.has("-c") && !flags.has("-l|-i");
    const argv = step.args.args.slice(step.commandAt ?? step.args.args.length);
    const dialect = step.program === "zsh" ? "zsh" : "bash";
    const shell: Shell = { ...outer, dialect, isCondition: false, loopExits: [], returns: [] };
    const start = (words: readonly Value[]): State =>
      withVariable(started(shell, words), SLOT.exitsOnError, flags.has("-e") ? ["on"] : undefined);
    let flow: Flow;
    if (flags.has("-c")) {
      flow = Walker.runText(shell, start(argv.slice(1)), argv[0] ?? "", step.input);
    } else if (argv.length && !flags.has("-s")) {
      flow = runShellFile(shell, start(argv), argv, step.input);
    } else flow = Walker.runText(shell, start([step.program, ...argv]), step.input);
    return apart(outer.scope.state, flow);
  }

  function source(shell: Shell, step: Step): Result {
    const [name = "/dev/null", ...args] = step.args.args;
    if (Values.has(Effects.contentOf(shell, name), "secret")) {
      shell.trace.hasSourcedSecrets = true;
      return "";
    }
    const outer = shell.scope.state;
    let state = withVariable(outer, "BASH_SOURCE", [name]);
    if (args.length) state = withVariable(state, SLOT.arguments, args);
    const flow = runShellFile(shell, state, [name, ...args], step.input);
    return Walker.restoring(
      flow,
      outer,
      args.length ? ["BASH_SOURCE", SLOT.arguments] : ["BASH_SOURCE"],
    );
  }

  // ---- package.json

  function runPackageScript(shell: Shell, pattern: string, extra: Value[] = []): Value | undefined {
    if (!isKnown(shell.folder)) return undefined;
    const folder = Files.findUp(shell.folder, (above) =>
      Effects.exists(shell, `${above}/package.json`),
    );
    if (!folder) return undefined;
    const file = locate(shell, `${folder}/package.json`);
    const scripts = new Map(
      Json.Foreign.parse(show(sourceOf(shell, file) ?? "")).entries("scripts"),
    );
    const names = [...scripts.keys()].filter((name) => Globs.fits(pattern, name));
    const runOne = (name: string, args: Value[] = []): Value => {
      const text = scripts.get(name)?.text();
      if (!text) return "";
      shell.trace.texts.push(text);
      const state = started({ ...shell, folder }, ["sh", ...args]);
      const command = args.length ? `${text} "$@"` : text;
      const walk = (inner: Shell): Flow =>
        Walker.runText({ ...inner, dialect: "bash" }, state, command);
      return Walker.printed(follow(shell, file, name, walk));
    };
    const withHooks = (name: string): Value =>
      concat(runOne(`pre${name}`), runOne(name, extra), runOne(`post${name}`));
    return names.length ? join(names.map(withHooks)) : undefined;
  }

  /** Verbs that a package manager has itself, even where a script has the same name. */
  const OWN_VERBS =
    "install|i|add|ci|remove|rm|uninstall|unlink|link|update|view|info|ls|list|outdated|audit|" +
    "patch|set|env|del|publish|pack|init|create|pm|config|why";

  function inPackageFolder(shell: Shell, step: Step): Shell {
    const [name] = step.args.valuesOf(Arguments.tableOf(step.program).chdir ?? "");
    return name === undefined ? shell : { ...shell, folder: locate(shell, name) };
  }

  function packageManager(outer: Shell, step: Step): Result {
    const { args, program } = step;
    const wrapped = args.following(["exec|x|dlx"]);
    if (wrapped) return Wrappers.wrap(outer, step, wrapped);
    const isInWorkspaces = args.has("-w|--workspace|--workspaces|-F|--filter|-r|--recursive");
    if (Globs.fits(OWN_VERBS, args.word(0)) || isInWorkspaces) return UNKNOWN;
    const named = args.following(["run|run-script"]) ?? args;
    const extra = args.args.includes("--") ? args.afterDashes : named.words.slice(1);
    const output = runPackageScript(inPackageFolder(outer, step), named.word(0), extra);
    if (output !== undefined || program === "npm") return output ?? UNKNOWN;
    // The others also run an installed program by its name. The word may still be their own verb.
    return Wrappers.wrap(outer, { ...step }, named);
  }

  function bun(shell: Shell, step: Step): Result {
    const args = step.args.following(["run"]) ?? step.args;
    if (Globs.fits("test|build", step.args.word(0))) return UNKNOWN;
    const isFile = args.word(0).includes("/") || interpreterFor(args.word(0)) !== undefined;
    if (!isFile && !Wrappers.ownFlags(args).has(JAVASCRIPT.inline)) {
      return packageManager(shell, step);
    }
    return interpret(shell, step, JAVASCRIPT, args);
  }

  // ---- Makefiles and justfiles

  interface Recipe {
    needs: string;
    lines: string[];
  }

  /** The plain variables of a Makefile, and each target's prerequisites and recipe. */
  class Recipes {
    readonly targets = new Map<string, Recipe>();
    private current: Recipe[] = [];

    constructor(
      text: string,
      readonly variables: Map<string, Value>,
    ) {
      for (const line of text.replace(/\\\n\s*/g, " ").split("\n")) this.readLine(line);
    }

    private readLine(line: string): void {
      const assignment = /^(?:export +)?([\w.-]+)\s*(:{0,2}|[?+!])=\s*([^#]*)/.exec(line);
      const rule = /^([^\s#:=][^#:=]*)::?([^#;=]*)(?:;(.*)|#.*)?$/.exec(line);
      if (assignment) this.assign(assignment[1], assignment[2], assignment[3].trim());
      else if (rule) this.startRule(rule[1], rule[2], rule[3]);
      else if (/^(\t| {2})/.test(line)) this.addCommand(line);
    }

    private assign(name: string, operator: string, value: string): void {
      const before = this.variables.get(name);
      if (operator === "?" && before !== undefined) return;
      if (operator === "!") this.variables.set(name, UNKNOWN);
      else this.variables.set(name, operator === "+" ? join([before ?? "", value], " ") : value);
    }

    private startRule(names: string, needs: string, inline?: string): void {
      const recipeOf = (name: string): Recipe =>
        Basics.remember(this.targets, name, () => ({ needs: "", lines: [] }));
      this.current = names.trim().split(/\s+/).map(recipeOf);
      for (const recipe of this.current) recipe.needs += ` ${needs}`;
      if (inline) this.addCommand(inline);
    }

    private addCommand(line: string): void {
      for (const recipe of this.current) recipe.lines.push(line.replace(/^[\s@+-]+/, ""));
    }

    /** Fills in `$(NAME)`, and just's `{{name}}`. */
    expand(text: Value, depth = 0): Value {
      const reference = /(\$\$|\$[({](?:[^(){}]|[({][^(){}]*[)}])*[)}]|\{\{[^}]*\}\}|\$[@<^*?])/;
      const fill = (piece: Value, index: number): Value => {
        const isReference = index % 2 === 1;
        if (!isReference) return piece;
        if (piece === "$$") return "$";
        const value = this.variables.get(show(piece).replace(/^[$({ ]+|[)} ]+$/g, ""));
        return value === undefined || depth > 5 ? UNKNOWN : this.expand(value, depth + 1);
      };
      return join(Values.pieces(text, (whole) => whole.split(reference)).map(fill));
    }

    /** The commands for these goals, prerequisites first. */
    commandsFor(given: string[]): Value[] {
      const first = [...this.targets.keys()].find((name) => /^\w[^%]*$/.test(name));
      const goals = new Set(
        given.length ? given : [show(this.variables.get(".DEFAULT_GOAL") ?? first ?? "")],
      );
      for (const goal of goals) {
        const needs = show(this.expand(this.targets.get(goal)?.needs ?? ""));
        for (const need of needs.split(/\s+/)) goals.add(need);
      }
      const lines = [...goals].reverse().flatMap((goal) => this.targets.get(goal)?.lines ?? []);
      return lines.map((line) => this.expand(line));
    }
  }

  function make(outer: Shell, step: Step): Result {
    const { args } = step;
    const isJust = step.program === "just";
    const dryFlags = isJust
      ? "-n|--dry-run|-l|--list|--show"
      : "-n|--dry-run|--just-print|-q|--version";
    if (args.has(dryFlags)) return UNKNOWN;
    const shell: Shell = { ...inPackageFolder(outer, step), dialect: "bash" };
    const usual = isJust
      ? ["justfile", "Justfile", ".justfile"]
      : ["GNUmakefile", "makefile", "Makefile"];
    const files = [...args.valuesOf("-f|--file|--justfile"), ...usual].map((it) =>
      locate(shell, it),
    );
    const file = files.find((candidate) => Effects.exists(shell, candidate));
    if (file === undefined) return UNKNOWN;
    const { folder } = shell;
    const given = {
      RM: "rm -f",
      MAKE: "make",
      CURDIR: folder,
      PWD: folder,
      HOME: shell.trace.setting.env.home,
    };
    const recipes = new Recipes(show(sourceOf(shell, file) ?? ""), new Map(Object.entries(given)));
    const isSetting = (word: Value): boolean => show(word).includes("=");
    for (const word of args.words.filter(isSetting)) {
      const [name] = show(word).split("=", 1);
      recipes.variables.set(
        name,
        Values.edit(word, (text) => text.slice(name.length + 1)),
      );
    }
    const goals = args.words.filter((word) => !isSetting(word)).map((word) => show(word));
    const flow = follow(shell, file, goals.join(" "), (inner) => {
      const commands = recipes.commandsFor(goals);
      shell.trace.texts.push(show(join(commands, "\n")));
      return Walker.succeeds(inner, Wrappers.runTexts(inner, commands));
    });
    return Walker.printed(flow);
  }

  // ---- Interpreters

  interface Language {
    comment: InlineCode.Comment;
    /** The flags that take code. */
    inline: string;
    /** The flags with which nothing is run. */
    checks?: string;
    /** The program's own path comes before the script's among the arguments. */
    countsItself?: boolean;
  }

  const JAVASCRIPT: Language = {
    comment: "//",
    inline: "-e|--eval|-p|--print",
    checks: "-c|--check|--test",
    countsItself: true,
  };

  function interpret(shell: Shell, step: Step, language: Language, args = step.args): Result {
    const flags = Wrappers.ownFlags(args);
    if (flags.has(language.checks ?? "")) return UNKNOWN;
    const inline = flags.valuesOf(language.inline);
    const argv = args.args.slice(Wrappers.commandStarts(args).at(-1) ?? args.args.length);
    if (inline.length || argv.length === 0 || argv[0] === "-") {
      const code = inline.length ? join(inline, "\n") : step.input;
      const given = inline.length ? ["", ...argv] : argv;
      return runCode(shell, code, language, given, "");
    }
    const outputs = Wrappers.commandStarts(args).map((at) =>
      runProgramFile(shell, step, language, args.args.slice(at)),
    );
    return join(outputs);
  }

  function runCode(
    shell: Shell,
    code: Value,
    language: Language,
    argv: Value[],
    script: Value,
  ): Value {
    const state = withVariable(started(shell, argv), SLOT.script, [script || UNKNOWN]);
    const walk = (inner: Shell): Flow =>
      Walker.succeeds(inner, InlineCode.run(inner, code, language.comment));
    return Walker.printed(Walker.inEachShell(shell, state, walk));
  }

  function runProgramFile(shell: Shell, step: Step, language: Language, argv: Value[]): Value {
    const file = locate(shell, argv[0]);
    const { setting } = shell.trace;
    // Rules name some programs by their file, as in `python manage.py flush`.
    const asCommand = [Values.edit(argv[0], (name) => path.basename(name)), ...argv.slice(1)];
    const isNamed = /\.\w+$|artisan$|console$|ace$|rails$/.test(show(argv[0]));
    const named = isNamed
      ? Walker.runArgv(shell, Wrappers.inFolder(shell), asCommand, step.input)
      : undefined;
    const text = isInstalled(setting, file) ? undefined : sourceOf(shell, file);
    const output = named ? Walker.printed(named) : UNKNOWN;
    if (text === undefined) return output;
    // A scratch file is written to be run at once, like inline code.
    const isInTemp = Files.contains(setting.env.temp, show(file)) || show(file).startsWith("/tmp/");
    const isScratch =
      Effects.madeAt(shell, file) || (isInTemp && !Files.contains(setting.project, show(file)));
    const flow = follow(shell, file, "", (inner) => {
      const reading = { ...inner, origin: { ...inner.origin, isGuess: !isScratch } };
      const given = language.countsItself ? ["", ...argv] : argv;
      return Walker.succeeds(inner, runCode(reading, text, language, given, file));
    });
    return concat(output, Walker.printed(flow));
  }

  function python(shell: Shell, step: Step): Result {
    const isModule = step.args.before(step.args.operands[0]?.at ?? 0).has("-m");
    return isModule
      ? Wrappers.wrap(shell, step)
      : interpret(shell, step, { comment: "#", inline: "-c" });
  }

  function perlOrRuby(shell: Shell, step: Step): Result {
    const flags = Wrappers.ownFlags(step.args);
    const output = interpret(shell, step, { comment: "#", inline: "-e|-E", checks: "-c" });
    if (!flags.has("-i|-p|-n")) return output;
    return Programs.filter(shell, step, step.args.words, flags.has("-i"));
  }

  function node(shell: Shell, step: Step): Result {
    const [script] = step.args.valuesOf("--run");
    if (script !== undefined) return runPackageScript(shell, show(script), step.args.afterDashes);
    // Without -e, the code that -p prints is its operand.
    const args = step.args.withValues(step.args.has("-e") ? undefined : "-p");
    return interpret(shell, step, JAVASCRIPT, args);
  }

  function deno(shell: Shell, step: Step): Result {
    const evaluated = step.args.following(["eval"]);
    if (evaluated) return runCode(shell, evaluated.words[0] ?? "", JAVASCRIPT, [], "");
    const run = step.args.following(["run"]);
    return run && interpret(shell, step, JAVASCRIPT, run);
  }

  /** `uv run` gives a Python file to Python. */
  function uv(shell: Shell, step: Step): Result {
    const args = step.args.following(["run"]) ?? step.args.following(["tool", "run"]);
    if (!args) return undefined;
    const isPython = (index: number): boolean =>
      args.before(index).has("-s|--script") || interpreterFor(args.args[index]) === "python";
    const at = Wrappers.commandStarts(args).find(isPython);
    if (at === undefined) return Wrappers.wrap(shell, step, args);
    const state = Wrappers.inFolder(shell, args.before(at).valuesOf("--directory")[0]);
    const flow = Walker.runArgv(shell, state, ["python", ...args.args.slice(at)], step.input);
    return apart(shell.scope.state, flow);
  }

  /** A framework's console, which takes code by a flag, as an operand, or as its input. */
  function consoleOf(shape: string, flags: string, comment: InlineCode.Comment): Effects.Handler {
    return (shell, step) => {
      const args = step.args.withValues(flags).fit(shape);
      if (!args || args.mentions("*_ENV=test|test|--sandbox")) return undefined;
      const given = flags ? args.valuesOf(flags) : args.words;
      return runCode(shell, join(given, "\n") || step.input, { comment, inline: flags }, [], "");
    };
  }

  function awk(shell: Shell, step: Step): Result {
    const output = Programs.awk(shell, step);
    if (!/\bsystem ?\(/.test(step.args.word(0))) return output;
    return concat(output, runCode(shell, step.args.words[0], { comment: "#", inline: "" }, [], ""));
  }

  export const HANDLERS: Effects.Handlers = {
    "sh|bash|zsh|dash|ksh|ash": runShell,
    "source|.": source,
    "npm|pnpm|yarn": packageManager,
    bun,
    "npm-run-all|npm-run-all2|run-s|run-p": (shell, { args }) =>
      join(args.words.map((name) => runPackageScript(shell, show(name)) ?? "")),
    "make|gmake|just": make,
    "python*|pypy*": python,
    "ruby|perl": perlOrRuby,
    php: (shell, step) => interpret(shell, step, { comment: "//", inline: "-r", checks: "-l" }),
    "node|nodejs|tsx|ts-node": node,
    deno,
    uv,
    "awk|gawk|mawk": awk,
    rails: consoleOf("rails runner|r|console|c", "", "#"),
    "manage.py|django-admin|django|flask": consoleOf("* shell|shell_plus", "-c|--command", "#"),
    artisan: consoleOf("artisan tinker", "--execute", "//"),
    "mongosh|mongo": consoleOf("* --eval", "--eval", "//"),
    "Rscript|R|lua|julia|elixir|osascript": consoleOf("* -e", "-e", "#"),
    mix: consoleOf("mix run -e", "-e", "#"),
  };
}

/** PowerShell and fish, which get no parser: a plain scan of their words. */
namespace OtherShells {
  const { UNKNOWN, join, show } = Values;
  type Value = Values.Value;
  type Shell = Effects.Shell;

  /** PowerShell's names, in lower case, by the program that does the same. */
  const EQUIVALENTS = {
    rm: "remove-item|ri|rm|del|erase|rd|rmdir",
    cat: "get-content|gc|type|cat",
    grep: "select-string|sls",
    cd: "set-location|sl|push-location|cd",
    mv: "move-item|mi|move",
    cp: "copy-item|cpi|copy",
    sponge: "set-content|clear-content|clc|out-file",
    shutdown: "stop-computer|restart-computer",
  };
  const TOKEN = /"[^"]*"|'[^']*'|&&|\|\||[;\n|(){}]|>>?|(?:"[^"]*"|'[^']*'|[^\s;|(){}>"'])+/g;
  const DOTNET_DELETE = /\[(?:System\.)?IO\.(?:Directory|File)\]::Delete\(([^,)]*)[^)]*\)/gi;
  const FILLERS = "&|.|and|or|not|if|else|while|begin|end|command|sudo";
  const NO_PATH = /^-(Filter|Include|Exclude|ErrorAction|Encoding|Value|Pattern)$/i;

  function tokenValue(shell: Shell, token: string): Value {
    const { home } = shell.trace.setting.env;
    const text = token
      .replace(/["']/g, "")
      .replace(/^-\w+:(?=.)/, "")
      .replace(/^(~|\$HOME|\$env:(HOME|USERPROFILE))(?=$|[\\/])/i, () => home)
      .replace(/^\$PWD\b/i, ".")
      .replace(/\\(?=[\w.*])/g, "/");
    return join(text.split(/\$[\w:.]*/), UNKNOWN);
  }

  /** Walks each pipeline. A stage that names no path acts on those of the stages before it. */
  export function run(context: Effects.Context, start: Variables.State, text: Value): Effects.Flow {
    const tokens = show(text, "$x").replace(DOTNET_DELETE, "Remove-Item $1").match(TOKEN) ?? [];
    const outputs: Value[] = [];
    let state = start;
    let earlier: string[] = [];
    let piped: Value = "";
    for (let rest = [...tokens]; rest.length; ) {
      const stage = Basics.splitAt(rest, (token) => /^(&&|\|\||[;\n|(){}])$/.test(token));
      const input = piped;
      // Parentheses after a command give it an argument that guard does not work out.
      const words = stage.rest[0] === "(" ? [...stage.before, "$x"] : stage.before;
      const flow = Walker.inEachShell(context, state, (shell) =>
        runStage(shell, words, earlier, input),
      );
      state = Walker.stateAfter(flow) ?? state;
      const goesOn = /^[|({]$/.test(stage.rest[0] ?? "");
      earlier = goesOn ? [...earlier, ...stage.before.slice(1)] : [];
      piped = stage.rest[0] === "|" ? Walker.printed(flow) : "";
      if (stage.rest[0] !== "|") outputs.push(Walker.printed(flow));
      rest = stage.rest.slice(1);
    }
    Walker.runArgv(context, start, [UNKNOWN]);
    return { ok: start, failed: start, outputs: [Values.blur(join(outputs))] };
  }

  function runStage(shell: Shell, tokens: string[], earlier: string[], input: Value): Effects.Flow {
    const { before, rest: redirect } = Basics.splitAt(tokens, (token) => token.startsWith(">"));
    const isAssigned = before[0]?.startsWith("$") && /^\+?=$/.test(before[1] ?? "");
    const words = before.slice(isAssigned ? 2 : 0);
    const [name, ...args] = Basics.splitAt(words, (it) => !Globs.fits(FILLERS, it)).rest;
    if (name === undefined || name.startsWith("$")) return Walker.succeeds(shell, input);
    if (redirect[1] && redirect[1] !== "$null") {
      const file = tokenValue(shell, redirect[1]);
      Effects.write(shell, Effects.addStep(shell), file, UNKNOWN, redirect[0] === ">>");
    }
    const [program] =
      Object.entries(EQUIVALENTS).find(([, names]) => Globs.fits(names, name.toLowerCase())) ?? [];
    const argv = program
      ? equivalentArgv(shell, program, args, earlier)
      : [name, ...args].map((token) => tokenValue(shell, token));
    return Walker.runArgv(shell, shell.scope.state, argv, input);
  }

  function pathsIn(shell: Shell, tokens: string[]): Value[] {
    const isPath = (token: string, index: number): boolean =>
      !/^-[\w-]+$|^\$_/.test(token) && !NO_PATH.test(tokens[index - 1] ?? "");
    const names = tokens.filter(isPath).flatMap((token) => token.split(",").filter(Boolean));
    return names.flatMap((token) => Programs.globbed(shell, tokenValue(shell, token)));
  }

  function equivalentArgv(
    shell: Shell,
    program: string,
    args: string[],
    earlier: string[],
  ): Value[] {
    if (args.some((arg) => /^-WhatIf$/i.test(arg))) return ["true"];
    const own = pathsIn(shell, args);
    const pattern = Basics.splitAt(args, (arg) => /^-Pattern$/i.test(arg)).rest.slice(1, 2);
    if (program !== "rm") {
      return [program, "--", ...pattern.map((it) => tokenValue(shell, it)), ...own];
    }
    const named = own.length ? own : pathsIn(shell, earlier);
    return [
      "rm",
      "-r",
      "--",
      ...(named.length ? named : [Values.concat("./", Values.unknown("listed"))]),
    ];
  }

  function fromFlag(flags: string): Effects.Handler {
    return (shell, step) => {
      const { rest } = Basics.splitAt([...step.args.args], (arg) => Globs.fits(flags, show(arg)));
      return run(shell, Wrappers.inFolder(shell), join(rest.slice(1), " ") || step.input);
    };
  }

  export const HANDLERS: Effects.Handlers = {
    "pwsh|powershell": fromFlag("-c|-Command|-command"),
    fish: fromFlag("-c|--command"),
    "Remove-Item|remove-item|Get-Content|Set-Content|Clear-Content|Out-File": (shell, step) =>
      runStage(
        shell,
        [step.program, ...step.args.args.map((arg) => show(arg, "$x"))],
        [],
        step.input,
      ),
  };
}

/** A tool call to its steps. This is the only way into the sections on reading. */
namespace Tracer {
  const { UNKNOWN, isKnown, show } = Values;
  const { SLOT } = Variables;
  type Value = Values.Value;
  type Shell = Effects.Shell;
  type Step = Effects.Step;
  type Result = Effects.Result;

  export type Language = Reader.Dialect | "fish" | "powershell";

  /** One thing that a tool call does. */
  export type Act =
    | { kind: "shell"; text: string; language: Language; variables?: Record<string, string> }
    | { kind: "argv"; words: string[] }
    | { kind: "read"; file: string }
    | { kind: "change"; change: Effects.FileChange; file: string; text?: string }
    | { kind: "query"; sql: string }
    | { kind: "delete-resource"; what: string }
    /** It does what guard cannot tell, perhaps to these paths. */
    | { kind: "opaque"; files: string[] };

  const HANDLERS = Object.entries({
    ...Programs.HANDLERS,
    ...Secrets.HANDLERS,
    ...Git.HANDLERS,
    ...Wrappers.HANDLERS,
    ...Find.HANDLERS,
    ...Scripts.HANDLERS,
    ...OtherShells.HANDLERS,
  });
  const BUILTINS = Object.entries(Builtins.HANDLERS);

  /** What guard knows of one program. */
  interface Profile {
    handler?: Effects.Handler;
    isBuiltin: boolean;
    /** A shipped rule names it. */
    hasRule: boolean;
    /** A shape in rules.json, or in one of the lists above, may be about it. */
    isListed: boolean;
    /** The shapes in which it takes SQL. */
    sqlClients: string[];
  }

  const profiles = new Basics.Cache<Profile>(2000);

  function profileOf(program: string): Profile {
    return Basics.remember(profiles, program, () => {
      const handlerIn = (table: typeof HANDLERS): Effects.Handler | undefined =>
        table.find(([programs]) => Globs.fits(programs, program))?.[1];
      const isNamed = (shape: string): boolean => Globs.fits(shape.split(" ", 1)[0], program);
      const { rules, names } = Rules.shipped();
      const builtin = handlerIn(BUILTINS);
      const handler = builtin ?? handlerIn(HANDLERS);
      const hasRule = rules.some((rule) => rule.run?.some(isNamed));
      const lists = [names.plainWrappers, names.revealers, names.sqlClients, Secrets.UPLOADS];
      const shapes = [...lists.flat(), ...Programs.LIFECYCLES.map(({ create }) => create)];
      return {
        handler,
        isBuiltin: builtin !== undefined,
        hasRule,
        isListed: hasRule || shapes.some(isNamed),
        sqlClients: names.sqlClients.filter(isNamed),
      };
    });
  }

  /** Whether a program is a known reader with known flags. */
  function isReader({ program, args }: Step): boolean {
    if (Rules.isListed("readers", program)) return true;
    const { readerFlags } = Rules.shipped();
    if (!Object.hasOwn(readerFlags, program) || !args.args.every(isKnown)) return false;
    const flags = readerFlags[program];
    const isCluster = (name: string): boolean => /^-\w{2,}$/.test(name);
    return args.flags.every(({ name }) => isCluster(name) || Globs.fits(flags, name));
  }

  /** A variable or a path can make a reader's name stand for any program. */
  function isAsInstalled(shell: Shell, step: Step, name: Value): boolean {
    const isPlainName = /^(\/usr)?(\/bin\/)?[^/]+$/.test(show(name));
    const hasPlainSettings = step.assignments.every((it) =>
      /^(LC_\w+|LANG|TZ|IFS|NO_COLOR)=/.test(it),
    );
    const names = [...shell.scope.state.variables.keys()];
    return (
      isPlainName && hasPlainSettings && !names.some((it) => /^(PATH|LD_|GIT_)|PAGER$/.test(it))
    );
  }

  /** Finds what one program does. */
  function runProgram(shell: Shell, step: Step, name: Value): Result {
    const profile = profileOf(step.program);
    step.onlyReads = profile.isBuiltin || isReader(step);
    const listed = profile.isListed ? followListed(shell, step) : undefined;
    const result = listed ?? profile.handler?.(shell, step);
    step.onlyReads &&= isAsInstalled(shell, step, name);
    if (result !== undefined || profile.isBuiltin) return result;
    const wrapped = profile.isListed ? Wrappers.wrapListed(shell, step) : undefined;
    const file = scriptNamed(shell, name);
    const asScript =
      wrapped ?? (file === undefined ? undefined : Scripts.runFile(shell, step, file));
    const isStranger = !profile.handler && !profile.isListed && !step.onlyReads;
    return asScript ?? (isStranger ? guessWrapped(shell, step) : undefined);
  }

  /**
   * Follows what lists say of a program: it creates or removes a thing, sends, reveals, queries.
   */
  function followListed(shell: Shell, step: Step): Result {
    const facts = Programs.followLifecycle(step);
    const { state } = shell.scope;
    if (facts.length) {
      return { ok: facts.reduce(Variables.withFact, state), failed: state, outputs: [UNKNOWN] };
    }
    const { sqlClients } = profileOf(step.program);
    const sqlFlags = "-f|--file|-q|--query|-Q|-e|-c|--command|-execute";
    const client = sqlClients
      .map((shape) => step.args.withValues(sqlFlags).fit(shape))
      .find(Boolean);
    if (client) step.effects.push({ kind: "query", text: Programs.sqlOf(shell, step, client) });
    return Secrets.followTool(shell, step);
  }

  /** The file that a command's name stands for, where the command itself says so. */
  function scriptNamed(shell: Shell, name: Value): Value | undefined {
    if (show(name).includes("/")) return name;
    const searchPath = shell.scope.get("PATH")?.[0] ?? "";
    const folders = Values.pieces(searchPath, (text) => text.split(":").filter(Boolean));
    const files = folders.map((folder) => Values.concat(folder, "/", name));
    return files.find((file) => Effects.exists(shell, Effects.locate(shell, file)));
  }

  /** A program that guard has never heard of may be a wrapper, as in `atmos terraform destroy`. */
  function guessWrapped(shell: Shell, step: Step): Result {
    if (Rules.isListed("talkers", step.program)) return undefined;
    const mayHarm = (word: Value): boolean =>
      profileOf(show(word)).hasRule ||
      Globs.fits("rm|find|rsync|sh|bash|zsh|psql|mysql", show(word));
    const start = step.args.operands.slice(0, 6).find(({ value }) => mayHarm(value));
    const argv = start ? step.args.args.slice(start.at) : [];
    if (argv.length < 2) return undefined;
    const guessing = { ...shell, origin: { ...shell.origin, isGuess: true } };
    return Values.blur(
      Walker.printed(Wrappers.runWords(guessing, shell.scope.state, [...argv], step)),
    );
  }

  function perform(shell: Shell, act: Act): Effects.Flow {
    const { state } = shell.scope;
    if (act.kind === "shell") return runCommandText(shell, act);
    if (act.kind === "argv") return Walker.runArgv(shell, state, act.words);
    const step = Effects.addStep(shell, act.kind === "opaque" ? [UNKNOWN, "--", ...act.files] : []);
    step.onlyReads = act.kind === "read" || act.kind === "change";
    switch (act.kind) {
      case "read": {
        const isSecret = Effects.isSecretFile(shell, act.file);
        return Walker.succeeds(shell, isSecret ? Effects.contentOf(shell, act.file) : "");
      }
      case "change":
        Effects.affect(shell, step, { kind: act.change, name: act.file, text: act.text });
        break;
      case "query":
        step.effects.push({ kind: "query", text: Programs.statementsIn([act.sql]) });
        break;
      case "delete-resource":
        step.effects.push({ kind: "delete-resource", text: act.what });
        break;
    }
    return Walker.succeeds(shell);
  }

  function runCommandText(shell: Shell, act: Extract<Act, { kind: "shell" }>): Effects.Flow {
    const { text, language, variables = {} } = act;
    shell.trace.texts.push(text);
    for (const [name, value] of Object.entries(variables)) shell.scope.set(name, [value]);
    const { state } = shell.scope;
    // Agents whose user has fish often run bash all the same.
    const isReadable = (): boolean => !Basics.problemOf(() => Reader.read(text));
    if (language === "powershell" || (language === "fish" && !isReadable())) {
      return OtherShells.run(shell, state, text);
    }
    return Walker.runText({ ...shell, dialect: language === "zsh" ? "zsh" : "bash" }, state, text);
  }

  function walk(
    setting: Effects.Setting,
    folder: string,
    acts: Act[],
    readsListings: boolean,
  ): Effects.Trace {
    const trace = new Effects.Trace(setting, runProgram, readsListings);
    const { home, temp, variables } = setting.env;
    const state = Variables.initial({
      [SLOT.folder]: [folder],
      [SLOT.script]: ["bash"],
      [SLOT.arguments]: [],
      HOME: [home],
      TMPDIR: [temp],
      USER: [variables.USER ?? UNKNOWN],
      // Above any real process id.
      $: ["4194305"],
    });
    const context: Effects.Context = { trace, dialect: "bash", origin: {} };
    const flows = acts.map((act) => Walker.inEachShell(context, state, (it) => perform(it, act)));
    const shown = Values.blur(trace.stderr, ...flows.flatMap((flow) => flow.outputs));
    const files = Values.has(shown, "secret") ? Basics.unique(trace.secretsRead.values()) : [];
    if (Values.has(shown, "token")) files.push(undefined);
    for (const file of files) {
      Walker.noteEffect(context, state, { kind: "print-secret", path: file });
    }
    return trace;
  }

  /** Lists the steps of a call. Listings are read, in a second walk, only if one matters. */
  export function traceCall(setting: Effects.Setting, folder: string, acts: Act[]): Effects.Trace {
    const first = walk(setting, folder, acts, false);
    return first.hasSkippedListing && first.needsListings
      ? walk(setting, folder, acts, true)
      : first;
  }
}

/** Core. Steps and their effects to the rules that they match. Nothing here looks at the disk. */
namespace Matcher {
  const { LIMIT, LimitError, clip, within } = Basics;
  const { isKnown, show } = Values;
  type Rule = Rules.Rule;
  type Step = Effects.Step;
  type Effect = Effects.Effect;

  /** A `pattern` rule sees only text, so its match has no step. */
  export interface Match {
    rule: Rule;
    step?: Step;
    /** The step's arguments, without the operands that the rule's `run` names. */
    args?: Arguments.Parsed;
    effects: Effect[];
  }

  export interface Found {
    matches: Match[];
    /** For the human. The matches stand. */
    problems: string[];
  }

  /** One rule set, sorted by how its rules match. */
  class Table {
    readonly patterns: Rule[];
    readonly byEffect: Rule[];
    private readonly byShape: Rule[];
    private readonly byProgram = new Basics.Cache<Rule[]>(1000);

    constructor({ rules }: Rules.RuleSet) {
      this.patterns = rules.filter((rule) => rule.pattern);
      this.byShape = rules.filter((rule) => !rule.pattern && rule.run);
      this.byEffect = rules.filter((rule) => !rule.run && (rule.does || rule.writes));
    }

    naming(program: string): Rule[] {
      const isNamed = (shape: string): boolean => Globs.fits(shape.split(" ", 1)[0], program);
      const find = (): Rule[] => this.byShape.filter((rule) => rule.run?.some(isNamed));
      return program ? Basics.remember(this.byProgram, program, find) : [];
    }
  }

  const tables = new WeakMap<Rules.RuleSet, Table>();

  /** Every rule that a call matches. */
  export function matchAll(trace: Effects.Trace): Found {
    const { rules } = trace.setting;
    const table = tables.get(rules) ?? new Table(rules);
    tables.set(rules, table);
    const { matches, problems } = matchPatterns(table.patterns, trace.texts[0] ?? "");
    for (const step of trace.steps) {
      for (const rule of table.naming(step.program)) matches.push(...matchShape(trace, rule, step));
      if (step.effects.length === 0) continue;
      for (const rule of table.byEffect) matches.push(...matchEffects(trace, rule, step));
    }
    const inContext = new Map<Rule, boolean>();
    const fitsContext = (rule: Rule): boolean =>
      !rule.context || Globs.pattern(rule.context, undefined, "i").test(trace.texts.join("\n"));
    const holds = ({ rule }: Match): boolean =>
      Basics.remember(inContext, rule, () => fitsContext(rule));
    return { matches: matches.filter(holds), problems };
  }

  function matchShape(trace: Effects.Trace, rule: Rule, step: Step): Match[] {
    // A shipped rule is about the wrapper itself. The command that it wraps is a step of its own.
    const seesWrapped = rule.hasOwnShape || step.commandAt === undefined;
    const all = (seesWrapped ? step.args : step.args.before(step.commandAt ?? 0)).withValues(
      rule.values,
    );
    const args = rule.run?.map((shape) => all.fit(shape, step.assignments)).find(Basics.isDefined);
    if (!args || isExcepted(rule, step, args)) return [];
    if (!fitsText(rule, () => `${all.text}\n${show(step.input)}`)) return [];
    if (!rule.does && !rule.writes) return [{ rule, step, args, effects: [] }];
    return matchEffects(trace, rule, step).map((match) => ({ ...match, args }));
  }

  /** What `without` names. For a shipped rule also help, a dry run, and undoing its own work. */
  function isExcepted({ without, hasOwnShape }: Rule, step: Step, args: Arguments.Parsed): boolean {
    const isAssigned = (text: string): boolean => Globs.fits(without ?? "", `-env=${text}`);
    if (without && (args.mentions(without) || step.assignments.some(isAssigned))) return true;
    if (hasOwnShape) return false;
    const isHarmless = ({ name, value }: Arguments.Flag): boolean =>
      Rules.isListed("harmlessFlags", value === undefined ? name : `${name}=${show(value)}`);
    const last = args.flags.at(-1);
    const asksForHelp =
      last?.name === "-h" && last.value === undefined && step.program !== "shutdown";
    return (
      Boolean(step.removesOwn) ||
      (asksForHelp && args.args.at(-1) === "-h") ||
      args.flags.some(isHarmless)
    );
  }

  function fitsText({ text, unless }: Rule, subject: () => string): boolean {
    const isIn = (source: string): boolean => Globs.pattern(source, undefined, "i").test(subject());
    return (!text || isIn(text)) && !(unless && isIn(unless));
  }

  function matchEffects(trace: Effects.Trace, rule: Rule, step: Step): Match[] {
    const effects = step.effects.filter(
      (effect) =>
        isOfKind(rule, effect) &&
        isInClass(trace, rule, effect) &&
        (rule.run !== undefined || fitsText(rule, () => textOf(trace, effect))),
    );
    return effects.length ? [{ rule, step, effects }] : [];
  }

  /** A rule that names no kinds is about any change to a file. */
  function isOfKind({ does, anywhere }: Rule, effect: Effect): boolean {
    const isFileEffect = Effects.isFileEffect(effect);
    if (isFileEffect && effect.isRemote && !anywhere) return false;
    return does ? does.includes(effect.kind) : isFileEffect;
  }

  function isInClass({ setting }: Effects.Trace, { writes }: Rule, effect: Effect): boolean {
    if (!writes) return true;
    const named = Effects.isFileEffect(effect) ? [effect.named] : [];
    const files = "path" in effect && effect.path ? [effect.path, ...named] : [];
    return files.some((file) => setting.rules.paths(writes).has(show(file)));
  }

  /** What is written may be computed. Then only the command's text can hint at it. */
  function textOf(trace: Effects.Trace, effect: Effect): string {
    const text = "text" in effect ? effect.text : "";
    return isKnown(text) ? text : `${show(text)}\n${trace.texts[0] ?? ""}`;
  }

  /**
   * Patterns run under a timer. An untrusted file's are dropped if slow: it cannot stall a call.
   */
  function matchPatterns(rules: Rule[], command: string): Found {
    const isUntrusted = (rule: Rule): boolean => rule.layer === "untrusted";
    const trusted = rules.filter((rule) => !isUntrusted(rule));
    const matches = matchTimed(trusted, command, LIMIT.patternMs);
    try {
      matches.push(...matchTimed(rules.filter(isUntrusted), command, LIMIT.untrustedPatternMs));
      return { matches, problems: [] };
    } catch (error) {
      if (!(error instanceof LimitError)) throw error;
      return { matches, problems: [`untrusted rules were skipped: ${error.message}`] };
    }
  }

  function matchTimed(rules: Rule[], command: string, milliseconds: number): Match[] {
    if (rules.length === 0 || command === "") return [];
    const names = clip(
      Basics.listed(
        rules.map((rule) => rule.name),
        10,
      ),
      200,
    );
    const matching = (): Rule[] =>
      rules.filter(({ pattern = "" }) => Globs.pattern(pattern).test(command));
    const matched = within(milliseconds, `matching the patterns of ${names}`, matching);
    return matched.map((rule) => ({ rule, effects: [] }));
  }
}

/**
 * Core. What is irreplaceable, and the only caller of git. A file counts as held by git only if
 * the index has its very name and git's status finds it unchanged. Git's silence proves nothing.
 */
namespace Inventory {
  const { MB, Cache, remember } = Basics;
  const { Memo, contains, lstat } = Files;
  type Environment = Basics.Environment;

  // ---- Running git

  export interface GitCommand {
    /** Written in guard's source. Text from a call goes into the fields below. */
    flags?: string[];
    /** Each becomes one `--name=value`. */
    options?: [name: `--${string}`, value: string][];
    revisions?: string[];
    paths?: string[];
    input?: string;
    /** Where it runs, if not at the top of the working tree. */
    folder?: string;
    variables?: Record<string, string>;
    /** Exit codes that are no failure, besides 0. */
    okCodes?: number[];
  }

  export interface GitPlace {
    gitDir?: string;
    workTree?: string;
    /** Settings to empty, because they name a program. */
    disarmed?: string[];
  }

  const NO_PROGRAMS = ["core.fsmonitor=", "core.hooksPath=/dev/null", "protocol.allow=never"];

  /** Nothing that comes from a call can become an option: it follows `--end-of-options` or `--`. */
  function gitArguments(place: GitPlace, subcommand: string, command: GitCommand): string[] {
    const { flags = [], options = [], revisions = [], paths = [] } = command;
    return [
      ...["-C", command.folder ?? place.workTree ?? "/"],
      ...(place.gitDir ? [`--git-dir=${place.gitDir}`] : []),
      ...(place.workTree ? [`--work-tree=${place.workTree}`] : []),
      ...NO_PROGRAMS.flatMap((setting) => ["-c", setting]),
      ...(place.disarmed ?? []).map((key) => `--config-env=${key}=GUARD_EMPTY`),
      ...subcommand.split(" "),
      ...flags,
      ...options.map(([name, value]) => `${name}=${value}`),
      ...(revisions.length ? ["--end-of-options", ...revisions] : []),
      ...(paths.length ? ["--", ...paths] : []),
    ];
  }

  /**
   * Runs git with no lock, no network, and none of the programs that a repository can configure.
   */
  export class GitRunner {
    /** It has not answered in time, and is not asked again until it gets a new deadline. */
    isSlow = false;
    private deadline = Number.POSITIVE_INFINITY;

    constructor(readonly env: Environment) {}

    allow(milliseconds: number): void {
      this.deadline = performance.now() + milliseconds;
      this.isSlow = false;
    }

    get timeLeft(): number {
      return this.deadline - performance.now();
    }

    /** Undefined if git is missing, refuses, or takes too long. */
    bytes(place: GitPlace, subcommand: string, command: GitCommand = {}): Buffer | undefined {
      const args = gitArguments(place, subcommand, command);
      this.isSlow ||= this.timeLeft <= 0;
      if (this.isSlow || args.some((arg) => arg.includes("\0"))) return undefined;
      const { home, variables } = this.env;
      const { status, stdout, error } = childProcess.spawnSync("git", args, {
        cwd: "/",
        input: Files.native(command.input ?? ""),
        timeout: Math.ceil(Math.min(this.timeLeft, Basics.HOUR)),
        killSignal: "SIGKILL",
        maxBuffer: 512 * MB,
        env: {
          PATH: variables.PATH,
          HOME: home,
          XDG_CONFIG_HOME: variables.XDG_CONFIG_HOME,
          GIT_OPTIONAL_LOCKS: "0",
          GIT_NO_LAZY_FETCH: "1",
          GUARD_EMPTY: "",
          ...command.variables,
        },
      });
      this.isSlow = Basics.codeOf(error) === "ETIMEDOUT";
      return [0, ...(command.okCodes ?? [])].includes(status ?? -1) ? stdout : undefined;
    }

    /** The output's records: parted by NUL with the flag `-z`, else by newlines. */
    lines(place: GitPlace, subcommand: string, command: GitCommand = {}): string[] | undefined {
      const output = this.bytes(place, subcommand, command);
      const separator = command.flags?.includes("-z") ? "\0" : "\n";
      return output && Files.decode(output).split(separator).slice(0, -1);
    }
  }

  // ---- One repository

  export interface Blob {
    id: string;
    mode: string;
  }

  /** A tracked file that differs from HEAD. */
  export interface Edit {
    head?: Blob;
    /** What is staged, if that differs from HEAD. */
    staged?: Blob;
    /** The working file differs from the index. */
    isUnstaged: boolean;
  }

  export interface Stash {
    commit: string;
    message: string;
  }

  export interface Refs {
    head?: string;
    /** The ref that HEAD is on, such as refs/heads/main. */
    branch?: string;
    commits: Record<string, string>;
    /** Newest first. */
    stashes: Stash[];
  }

  /** Paths are absolute. */
  interface Index {
    /** Those that git watches. One marked assume-unchanged or skip-worktree is `unwatched`. */
    files: Set<string>;
    folders: Set<string>;
    unwatched: string[];
    submodules: string[];
  }

  /** Answers that outlive a call, each for as long as the files that it came from are unchanged. */
  class Memory {
    readonly filters = new Memo<string[]>();
    readonly index = new Memo<Index | undefined>();
    readonly sizes = new Memo<Map<string, number>>();
    readonly edits = new Memo<Map<string, Edit> | undefined>();
    readonly refs = new Memo<Refs | undefined>();
    readonly ignored = new Cache<Files.Memo<Map<string, boolean>>>(5000);
  }

  const memories = new Cache<Memory>(16);

  /** Up to this many files, a look at their stat data is quicker than starting git. */
  const FEW_FILES = 600;

  /** Undefined unless git's mode is that of a file or a link. */
  export function blobOf(mode: string, id: string): Blob | undefined {
    return /^1[02]0/.test(mode) ? { id, mode } : undefined;
  }

  /** One look at a repository. Its answers are kept until the look ends. */
  export class Repository {
    readonly commonDir: string;
    private readonly memory: Memory;
    private readonly answers: {
      index?: [Index?];
      edits?: [Map<string, Edit>?];
      refSources?: (fs.Stats | undefined)[];
      refs?: [Refs?];
      blobs?: Set<string>;
    } = {};

    constructor(
      readonly git: GitRunner,
      readonly root: string,
      readonly gitDir: string,
    ) {
      const common = Files.peekText(`${gitDir}/commondir`)?.trim();
      this.commonDir = common ? Files.realPath(path.resolve(gitDir, common)) : gitDir;
      this.memory = remember(memories, `${root}\0${gitDir}`, () => new Memory());
    }

    get place(): GitPlace {
      return { gitDir: this.gitDir, workTree: this.root };
    }

    /** For commands that read or write working files, and so would run the repository's filters. */
    get disarmedPlace(): GitPlace {
      return { ...this.place, disarmed: this.filters() };
    }

    lines(subcommand: string, command?: GitCommand): string[] | undefined {
      return this.git.lines(this.place, subcommand, command);
    }

    private get settingsFiles(): string[] {
      const { home, variables } = this.git.env;
      const xdg = variables.XDG_CONFIG_HOME || `${home}/.config`;
      const own = [`${this.commonDir}/config`, `${this.gitDir}/config.worktree`];
      return [...own, `${home}/.gitconfig`, `${xdg}/git/config`, `${xdg}/git/ignore`];
    }

    private filters(): string[] {
      const command = { flags: ["-z", "--name-only", "--get-regexp", "^filter\\."], okCodes: [1] };
      const ask = (): string[] => this.lines("config", command) ?? [];
      // An included file may change while the files that guard knows of do not.
      const hasInclude = this.settingsFiles.some((file) =>
        /\[include/i.test(Files.peekText(file) ?? ""),
      );
      return hasInclude ? ask() : this.memory.filters.get(this.settingsFiles.map(Files.stat), ask);
    }

    get indexStats(): fs.Stats | undefined {
      return lstat(`${this.gitDir}/index`);
    }

    /** Undefined if git cannot read the repository. */
    get index(): Index | undefined {
      const sources = (): (fs.Stats | undefined)[] => [this.indexStats];
      this.answers.index ??= [this.memory.index.get(sources(), () => this.readIndex())];
      return this.answers.index[0];
    }

    private readIndex(): Index | undefined {
      const lines = this.lines("ls-files", { flags: ["-z", "--stage", "-v"] });
      if (!lines) return undefined;
      const index: Index = { files: new Set(), folders: new Set(), unwatched: [], submodules: [] };
      for (const line of lines) {
        const file = Files.join(this.root, line.slice(line.indexOf("\t") + 1));
        if (line.startsWith("160000", 2)) index.submodules.push(file);
        else if (/^[a-zS]/.test(line)) index.unwatched.push(file);
        else index.files.add(file);
        let folder = path.dirname(file);
        for (; folder !== this.root && !index.folders.has(folder); folder = path.dirname(folder)) {
          index.folders.add(folder);
        }
      }
      return index;
    }

    /** The tracked files that differ from HEAD. Undefined if git cannot tell. */
    get edits(): Map<string, Edit> | undefined {
      this.answers.edits ??= [this.findEdits()];
      return this.answers.edits[0];
    }

    private findEdits(): Map<string, Edit> | undefined {
      const { index } = this;
      if (!index) return undefined;
      if (index.files.size > FEW_FILES) return this.readStatus();
      const { indexStats } = this;
      const sizes = this.memory.sizes.get([indexStats], () => this.readSizes());
      // A file of another size than the index records is edited, however it changes on.
      const sourceOf = (file: string): fs.Stats | undefined => {
        const stats = lstat(file);
        const recorded = sizes.get(file);
        return recorded && stats?.isFile() && stats.size !== recorded ? indexStats : stats;
      };
      const files = [...[...index.files].map(sourceOf), ...this.settingsFiles.map(Files.stat)];
      const sources = [indexStats, ...this.refSources(), ...files];
      return this.memory.edits.get(sources, () => this.readStatus());
    }

    /**
     * The size that each file had when it was staged. This output may change, and is then no help.
     */
    private readSizes(): Map<string, number> {
      const output = this.git.bytes(this.place, "ls-files", { flags: ["-z", "--debug"] });
      const records = Files.decode(output ?? Buffer.alloc(0)).matchAll(
        /([^\0]+)\0(?:.*\n){4} {2}size: (\d+).*\n/gy,
      );
      return new Map(
        [...records].map(([, name, size]) => [Files.join(this.root, name), Number(size)]),
      );
    }

    private readStatus(): Map<string, Edit> | undefined {
      const flags = ["-z", "--porcelain=v2", "-uno", "--no-renames", "--ignore-submodules=all"];
      const lines = this.git.lines(this.disarmedPlace, "status", { flags });
      const edits = lines
        ?.filter((line) => /^[1u] /.test(line))
        .map((line) => this.parseEdit(line));
      return edits && new Map(edits.filter(([file, edit]) => !this.isOnlyTouched(file, edit)));
    }

    /** `1 XY sub mH mI mW hH hI path`, or in a conflict `u XY sub m1 m2 m3 mW h1 h2 h3 path`. */
    private parseEdit(line: string): [file: string, edit: Edit] {
      const fields = line.split(" ");
      const fileFrom = (first: number): string =>
        Files.join(this.root, fields.slice(first).join(" "));
      if (fields[0] === "u") {
        return [fileFrom(10), { head: blobOf(fields[4], fields[8]), isUnstaged: true }];
      }
      const [, code, , headMode, stagedMode, , headId, stagedId] = fields;
      const staged = code[0] === "." ? undefined : blobOf(stagedMode, stagedId);
      return [fileFrom(8), { head: blobOf(headMode, headId), staged, isUnstaged: code[1] !== "." }];
    }

    /**
     * With filters off, git takes a touched LFS file for edited. It is not, if it is that object.
     */
    private isOnlyTouched(file: string, { head, staged }: Edit): boolean {
      if (!head || staged || !lstat(`${this.commonDir}/lfs/objects`)) return false;
      const stats = lstat(file);
      if (!stats?.isFile()) return false;
      const pointer = remember(lfsPointers, head.id, () => {
        const start = this.git
          .bytes(this.place, "cat-file", { flags: ["blob", head.id] })
          ?.subarray(0, 200);
        return /^version \S+\noid sha256:(\w+)\nsize (\d+)/.exec(String(start));
      });
      if (!pointer || stats.size !== Number(pointer[2])) return false;
      const hash = remember(lfsHashes, file, () => new Memo<string>()).get([stats], () =>
        Files.hashOf(file),
      );
      return hash === pointer[1] && lstat(this.lfsObject(hash)) !== undefined;
    }

    lfsObject(hash: string): string {
      return `${this.commonDir}/lfs/objects/${hash.slice(0, 2)}/${hash.slice(2, 4)}/${hash}`;
    }

    /** The files and folders that change whenever a ref does. Git replaces a ref by a rename. */
    private refSources(): (fs.Stats | undefined)[] {
      this.answers.refSources ??= this.findRefSources();
      return this.answers.refSources;
    }

    private findRefSources(): (fs.Stats | undefined)[] {
      const folders = [`${this.commonDir}/refs`];
      for (const folder of folders) {
        const inner = remember(refFolders, folder, () => new Memo<string[]>()).get(
          [lstat(folder)],
          () =>
            (Files.children(folder) ?? [])
              .filter((it) => it.type === "folder")
              .map((it) => `${folder}/${it.name}`),
        );
        folders.push(...inner);
      }
      const shared = ["packed-refs", "reftable", "logs/refs/stash", "objects/pack"];
      const own = [`${this.gitDir}/HEAD`, `${this.gitDir}/reftable`];
      return [...folders, ...own, ...shared.map((name) => `${this.commonDir}/${name}`)].map(lstat);
    }

    get refs(): Refs | undefined {
      this.answers.refs ??= [this.memory.refs.get(this.refSources(), () => this.readRefs())];
      return this.answers.refs[0];
    }

    private readRefs(): Refs | undefined {
      const lines = this.lines("for-each-ref", {
        flags: ["--format=%(HEAD)%(objectname) %(refname)"],
      });
      if (!lines) return undefined;
      const refs: Refs = { commits: {}, stashes: [] };
      for (const line of lines) {
        const [commit, name] = line.slice(1).split(" ");
        if (name === "refs/stash") refs.stashes = this.readStashes();
        else refs.commits[name] = commit;
        if (line.startsWith("*")) refs.branch = name;
      }
      const detached = (): string | undefined =>
        this.lines("rev-parse", { flags: ["--verify", "--quiet", "HEAD"] })?.[0];
      refs.head = refs.branch ? refs.commits[refs.branch] : detached();
      return refs;
    }

    private readStashes(): Stash[] {
      const flags = [
        "--walk-reflogs",
        "--no-show-signature",
        "--format=%H %gs",
        "refs/stash",
        "--",
      ];
      const lines = this.lines("log", { flags }) ?? [];
      return lines.map((line) => ({
        commit: line.split(" ", 1)[0],
        message: line.replace(/^\w+ /, ""),
      }));
    }

    /** Those of `commits` that none of `holders` reaches. If git cannot tell, all of them. */
    unreachable(
      commits: string[],
      holders: string[],
      variables?: Record<string, string>,
    ): Set<string> {
      const held = new Set(holders);
      const doubtful = commits.filter((commit) => !held.has(commit));
      if (doubtful.length === 0) return new Set();
      const input = `${[...doubtful, ...[...held].map((commit) => `^${commit}`)].join("\n")}\n`;
      const alone = this.lines("rev-list", { flags: ["--stdin"], input, variables });
      const found = new Set(alone ?? doubtful);
      return new Set(doubtful.filter((commit) => found.has(commit)));
    }

    /** Whether the tip of a branch holds these bytes. Only the few latest branches are asked. */
    isOnBranch({ id }: Blob): boolean {
      const blobsAt = (tip: string): string[] =>
        this.lines("ls-tree", { flags: ["-r", tip] })?.map((line) => line.split(/\s/)[2]) ?? [];
      const flags = ["--sort=-committerdate", "--count=3", "--format=%(objectname)", "refs/heads"];
      this.answers.blobs ??= new Set(this.lines("for-each-ref", { flags })?.flatMap(blobsAt));
      return this.answers.blobs.has(id);
    }

    /** Whether it holds a commit that no remote has. If git cannot tell, it may. */
    get hasUnpushedCommits(): boolean {
      return (
        this.lines("rev-list", { flags: ["-n1", "--all", "--not", "--remotes"] })?.length !== 0
      );
    }

    /** For each path, the pattern by which git ignores it, and the file that the pattern is in. */
    ignoreRules(files: string[]): Map<string, { pattern: string; source: string }> {
      const input = files.map((file) => `./${Files.nameIn(this.root, file)}\0`).join("");
      const flags = ["-z", "--verbose", "--non-matching", "--no-index", "--stdin"];
      const fields = this.lines("check-ignore", { flags, input, okCodes: [1] }) ?? [];
      const ruleAt = (index: number) => ({
        source: fields[4 * index],
        pattern: fields[4 * index + 2],
      });
      const rules = files.map((file, index) => [file, ruleAt(index)] as const);
      return new Map(rules.filter(([, { pattern }]) => pattern && !pattern.startsWith("!")));
    }

    /** What is known so far of which paths in a folder are ignored by a name for build output. */
    ignoredByName(folder: string): Map<string, boolean> {
      const files = [...this.settingsFiles, `${this.commonDir}/info/exclude`];
      for (let above = folder; contains(this.root, above); above = path.dirname(above)) {
        files.push(`${above}/.gitignore`);
        if (above === "/") break;
      }
      const memo = remember(this.memory.ignored, folder, () => new Memo());
      return memo.get(files.map(Files.stat), () => new Map());
    }
  }

  const refFolders = new Cache<Files.Memo<string[]>>(2000);
  const lfsPointers = new Cache<RegExpExecArray | null>(2000);
  const lfsHashes = new Cache<Files.Memo<string>>(2000);

  /** Every commit that the refs name. */
  export function tipsOf({ head, commits, stashes }: Refs): string[] {
    return Basics.unique(
      [head ?? [], Object.values(commits), stashes.map((it) => it.commit)].flat(),
    );
  }

  // ---- What lies at a path

  export interface Item {
    path: string;
    stats: fs.Stats;
    /** It lies in build output, though it looks like none: a database, say. */
    isStray?: boolean;
  }

  /** Everything at or below one path, apart from the files that git holds. */
  export interface Survey {
    /** Irreplaceable files and links. */
    files: Item[];
    folders: Item[];
    /** Named like build output, and ignored by that name. */
    likelyOutput: string[];
    /** Such as node_modules. */
    certainOutput: string[];
    /** Forbidden, too large or too slow to look at. Nothing is known of what they hold. */
    unseen: string[];
    /** Those whose top lies there. */
    repositories: Repository[];
  }

  /** A folder's child that is not a watched file of git's. */
  interface Child {
    path: string;
    isFolder: boolean;
    isCertainOutput: boolean;
    isNamedLikeOutput: boolean;
    isPrecious: boolean;
  }

  interface Listing {
    children: Child[];
    hasGit: boolean;
  }

  const listings = new WeakMap<Rules.RuleSet, Basics.Cache<Files.Memo<Listing | undefined>>>();
  const VIRTUALENV_PARTS = ["bin", "lib", "lib64", "include", "share", "Scripts", "Lib"];
  export const MOST_ENTRIES = 60_000;
  /** How far into build output guard looks for what is none. */
  const NEAR_ENTRIES = 300;

  /** One look at the disk, for one event. */
  export class Scan implements Effects.GitOracle {
    readonly git: GitRunner;
    private readonly repositories = new Map<string, Repository | undefined>();
    private readonly roots = new Map<string, string | undefined>();
    private readonly ignored = new Map<string, boolean>();
    private readonly spellings = new Map<string, string>();

    constructor(
      readonly env: Environment,
      readonly rules: Rules.RuleSet,
      readonly project: string,
    ) {
      this.git = new GitRunner(env);
    }

    /** Forgets what git has said, after guard itself has changed the files. */
    refresh(): void {
      this.repositories.clear();
      this.roots.clear();
      this.spellings.clear();
    }

    /** The repository whose working tree has its top here. */
    repositoryAt(root: string): Repository | undefined {
      return remember(this.repositories, root, () => {
        const dotGit = Files.join(root, ".git");
        const pointer = /^gitdir: (.*)/.exec(Files.peekText(dotGit) ?? "")?.[1];
        const gitDir = Files.realPath(pointer ? path.resolve(root, pointer) : dotGit);
        const isThere = lstat(`${gitDir}/HEAD`) && (pointer || lstat(`${gitDir}/objects`));
        return isThere ? new Repository(this.git, root, gitDir) : undefined;
      });
    }

    /** The repository whose working tree holds this folder. */
    repositoryAround(folder: string): Repository | undefined {
      if (`${folder}/`.includes("/.git/")) return undefined;
      const root = remember(this.roots, folder, () => Files.gitRoot(folder));
      return root === undefined ? undefined : this.repositoryAt(root);
    }

    /** The repository that a git command would use, by its flags, its variables or its folder. */
    repositoryFor({ folder, gitDir, workTree }: Effects.GitLocation): Repository | undefined {
      if (!Values.isKnown(folder)) return undefined;
      const here = Files.realPath(folder);
      const isBare = lstat(`${here}/HEAD`) && lstat(`${here}/objects`) && lstat(`${here}/refs`);
      const found = isBare ? new Repository(this.git, here, here) : this.repositoryAround(here);
      if (gitDir === undefined && workTree === undefined) return found;
      const ownDir = gitDir === undefined ? found?.gitDir : Values.show(gitDir);
      return ownDir ? new Repository(this.git, Values.show(workTree ?? here), ownDir) : undefined;
    }

    alias(location: Effects.GitLocation, name: string): string | undefined {
      const place = this.repositoryFor(location)?.place ?? {};
      const lines = this.git.lines(place, "config", {
        flags: ["-z", "--get"],
        paths: [`alias.${name}`],
      });
      return lines?.[0];
    }

    branch(location: Effects.GitLocation): string | undefined {
      return this.repositoryFor(location)?.refs?.branch?.replace("refs/heads/", "");
    }

    isIgnored(file: string): boolean {
      const repository = this.repositoryAround(path.dirname(file));
      return remember(this.ignored, file, () => repository?.ignoreRules([file]).has(file) ?? false);
    }

    isUnreadable(location: Effects.GitLocation): boolean {
      const repository = this.repositoryFor(location);
      return repository !== undefined && repository.refs === undefined;
    }

    /** Whether git holds this file's very bytes. */
    isCommitted(file: string): boolean {
      const repository = this.repositoryAround(path.dirname(file));
      return Boolean(repository?.index?.files.has(file)) && repository?.edits?.has(file) === false;
    }

    /** A path as its folders spell it, for a disk that ignores case or Unicode form. */
    spelledOnDisk(file: string): string {
      const folder = path.dirname(file);
      if (file === folder || file === this.project || file === this.env.home) return file;
      const above = remember(this.spellings, folder, () => this.spelledOnDisk(folder));
      const name = path.basename(file);
      const folded = (text: string): string => text.normalize("NFC").toLowerCase();
      const otherCase = name === name.toLowerCase() ? name.toUpperCase() : name.toLowerCase();
      const answersToOtherCase = otherCase !== name && lstat(Files.join(above, otherCase));
      const mayFold = /[^ -~]/.test(name) || answersToOtherCase;
      if (!mayFold || !lstat(file)) return Files.join(above, name);
      const names = Files.children(above)?.map((child) => child.name) ?? [];
      const match = names.includes(name) ? name : names.find((it) => folded(it) === folded(name));
      return Files.join(above, match ?? name);
    }

    /** What lies at or below a path. Those that `excluded` holds count as unseen. */
    survey(target: string, excluded?: Globs.PathSet): Survey {
      return new Surveyor(this, excluded).run(target);
    }

    /** Whether a path is in a class, by its names below the repository or the project. */
    inClass(name: Rules.PathClass, file: string, repository?: Repository): boolean {
      return this.rules.paths(name).has(file, repository?.root ?? this.project);
    }

    classify(file: string, isFolder: boolean, repository?: Repository): Child {
      const isProtected = !isFolder && this.inClass("protected", file);
      return {
        path: file,
        isFolder,
        isPrecious: isProtected || (!isFolder && this.inClass("precious", file, repository)),
        isCertainOutput: !isProtected && this.inClass("unmistakable", file, repository),
        isNamedLikeOutput:
          repository !== undefined && this.inClass("regenerable", file, repository),
      };
    }

    /** Undefined if the folder cannot be read. */
    listing(folder: Item, repository?: Repository): Listing | undefined {
      const cache = listings.get(this.rules) ?? new Cache(40_000);
      listings.set(this.rules, cache);
      const key = `${repository?.root ?? this.project}\0${repository !== undefined}\0${folder.path}`;
      const sources = [folder.stats, repository && this.indexStatsOf(repository)];
      const read = (): Listing | undefined => this.readListing(folder.path, repository);
      return remember(cache, key, () => new Memo()).get(sources, read);
    }

    private readonly indexStats = new WeakMap<Repository, fs.Stats | undefined>();

    private indexStatsOf(repository: Repository): fs.Stats | undefined {
      if (!this.indexStats.has(repository)) this.indexStats.set(repository, repository.indexStats);
      return this.indexStats.get(repository);
    }

    private readListing(folder: string, repository?: Repository): Listing | undefined {
      const all = Files.children(folder);
      if (!all) return undefined;
      const has = (name: string): boolean => all.some((child) => child.name === name);
      const isTracked = folder === repository?.root || repository?.index?.folders.has(folder);
      // These two files are how a cache, and a Python environment of any name, say what they are.
      const isCache = !isTracked && folder !== this.project && has("CACHEDIR.TAG");
      const isVirtualenv = !isTracked && has("pyvenv.cfg");
      const children: Child[] = [];
      for (const { name, type } of all) {
        const file = Files.join(folder, name);
        if (name === ".git" || (type !== "folder" && repository?.index?.files.has(file))) continue;
        const child = this.classify(file, type === "folder", repository);
        child.isCertainOutput ||= !child.isPrecious && isCache;
        child.isCertainOutput ||= isVirtualenv && VIRTUALENV_PARTS.includes(name);
        children.push(child);
      }
      return { children, hasGit: has(".git") };
    }
  }

  /** Walks one path, level by level, so that git is asked about each level's names at once. */
  class Surveyor {
    private readonly found: Survey = {
      files: [],
      folders: [],
      likelyOutput: [],
      certainOutput: [],
      unseen: [],
      repositories: [],
    };
    private entriesLeft = MOST_ENTRIES;

    constructor(
      private readonly scan: Scan,
      private readonly excluded?: Globs.PathSet,
    ) {}

    run(target: string): Survey {
      const stats = lstat(target);
      if (!stats) {
        if (Files.isHidden(target)) this.found.unseen.push(target);
        return this.found;
      }
      const isTop = stats.isDirectory() && lstat(Files.join(target, ".git")) !== undefined;
      const around = isTop ? undefined : this.scan.repositoryAround(path.dirname(target));
      const repository = around?.edits ? around : undefined;
      if (repository?.index?.files.has(target) && !stats.isDirectory()) {
        if (repository.edits?.has(target)) this.addFile(target);
        return this.found;
      }
      if (repository?.index?.folders.has(target)) this.addEdits(repository, target);
      this.walk([this.scan.classify(target, stats.isDirectory(), repository)], repository);
      return this.found;
    }

    private addFile(file: string, isStray = false): void {
      const stats = lstat(file);
      if (stats?.isFile() || stats?.isSymbolicLink()) {
        this.found.files.push({ path: file, stats, isStray });
      } else if (!stats && Files.isHidden(file)) this.found.unseen.push(file);
    }

    private addEdits({ edits, index }: Repository, below: string): void {
      for (const file of edits?.keys() ?? []) {
        if (index?.files.has(file) && contains(below, file)) this.addFile(file);
      }
    }

    private walk(start: Child[], repository?: Repository): void {
      for (let level = start; level.length > 0; ) {
        const output = this.likelyOutputAmong(level, repository);
        level = level.flatMap((child) => this.visit(child, output.has(child.path), repository));
      }
    }

    /** Takes in one child, and returns those of its own children that are to be visited. */
    private visit(child: Child, isLikelyOutput: boolean, repository?: Repository): Child[] {
      const isTracked = repository?.index?.folders.has(child.path);
      if (isTracked) return child.isFolder ? this.enter(child.path, repository) : this.leaf(child);
      if (child.isCertainOutput && child.path !== this.scan.project) {
        this.found.certainOutput.push(child.path);
        if (!this.scan.rules.paths("protected").isEmpty) this.addStrays(child, repository);
      } else if (this.excluded?.has(child.path, this.scan.project)) {
        this.found.unseen.push(child.path);
      } else if (isLikelyOutput) {
        this.addOutput(child, repository);
      } else {
        return child.isFolder ? this.enter(child.path, repository) : this.leaf(child);
      }
      return [];
    }

    private leaf(child: Child): Child[] {
      this.addFile(child.path);
      return [];
    }

    private enter(folder: string, repository?: Repository): Child[] {
      const stats = lstat(folder);
      if (!stats && Files.isHidden(folder)) this.found.unseen.push(folder);
      if (!stats?.isDirectory()) return [];
      const item = { path: folder, stats };
      const listing = this.scan.git.timeLeft > 0 ? this.scan.listing(item, repository) : undefined;
      if (listing?.hasGit && folder !== repository?.root && this.enterRepository(folder)) return [];
      this.found.folders.push(item);
      if (!listing || listing.children.length > this.entriesLeft) {
        this.found.unseen.push(folder);
        return [];
      }
      this.entriesLeft -= listing.children.length;
      return listing.children;
    }

    /** A repository speaks for itself. If git cannot read it, it is a folder like any other. */
    private enterRepository(root: string): boolean {
      const repository = this.scan.repositoryAt(root);
      if (repository?.edits) {
        this.found.repositories.push(repository);
        this.addEdits(repository, root);
        this.walk(this.enter(root, repository), repository);
        return true;
      }
      const { isSlow } = this.scan.git;
      if (isSlow) this.found.unseen.push(root);
      else if (Files.isFolder(`${root}/.git`)) this.found.unseen.push(`${root}/.git`);
      return isSlow;
    }

    private addOutput(child: Child, repository?: Repository): void {
      if (!child.isPrecious) this.found.likelyOutput.push(child.path);
      this.addStrays(child, repository);
    }

    /** A database, a key or a protected file near the top of output is irreplaceable all the same. */
    private addStrays(top: Child, repository?: Repository): void {
      const preciousFirst = (one: Child, other: Child): number =>
        Number(other.isPrecious) - Number(one.isPrecious);
      const near = [top];
      for (let index = 0; index < Math.min(near.length, NEAR_ENTRIES); index++) {
        const { path: file, isFolder, isPrecious, isCertainOutput } = near[index];
        if (isPrecious && !isCertainOutput) this.addFile(file, true);
        const mayEnter = isFolder && (top.isCertainOutput || !isCertainOutput);
        const stats = mayEnter && near.length < NEAR_ENTRIES ? lstat(file) : undefined;
        const listing = stats && this.scan.listing({ path: file, stats }, repository);
        near.push(...(listing?.children ?? []).toSorted(preciousFirst).slice(0, NEAR_ENTRIES));
      }
    }

    /** Those that are named like build output, and that git ignores by that name. */
    private likelyOutputAmong(children: Child[], repository?: Repository): Set<string> {
      const isCandidate = (child: Child): boolean =>
        child.isNamedLikeOutput &&
        !child.isCertainOutput &&
        !repository?.index?.folders.has(child.path);
      const candidates = children.filter(isCandidate);
      if (!repository || candidates.length === 0) return new Set();
      const byFolder = new Map<string, Map<string, boolean>>();
      const answersFor = ({ path: file, isFolder }: Child): Map<string, boolean> => {
        const folder = isFolder ? file : path.dirname(file);
        return remember(byFolder, folder, () => repository.ignoredByName(folder));
      };
      const open = candidates.filter((child) => !answersFor(child).has(child.path));
      const rules = open.length ? repository.ignoreRules(open.map(probeOf)) : undefined;
      for (const child of this.scan.git.isSlow ? [] : open) {
        const rule = rules?.get(probeOf(child));
        answersFor(child).set(
          child.path,
          rule !== undefined && this.namesOutput(child, rule, repository),
        );
      }
      const ignored = candidates.filter((child) => answersFor(child).get(child.path));
      return new Set(ignored.map((child) => child.path));
    }

    /** Whether an ignore pattern names build output, unlike `*` or `private/`. */
    private namesOutput(
      child: Child,
      rule: { pattern: string; source: string },
      { root }: Repository,
    ): boolean {
      if (contains(child.path, path.resolve(root, rule.source))) return true;
      const named = rule.pattern.split("/").findLast((name) => !/^\**$/.test(name));
      if (named === undefined) return false;
      const glob = Globs.compile(named);
      const isOutputName = (name: string): boolean =>
        this.scan.rules.paths("regenerable").has(name);
      return Files.nameIn(root, child.path)
        .split("/")
        .some((name) => glob.test(name) && isOutputName(name));
    }
  }

  /** A folder is asked about by a file in it, which finds both `dist/` and `dist/*`. */
  function probeOf({ path: file, isFolder }: Child): string {
    return isFolder ? `${file}/guard-probe` : file;
  }

  interface Found {
    files: Item[];
    /** What guard may not look into. */
    forbidden: string[];
    isCutShort: boolean;
  }

  /** The files below these paths, among the nearest `most` entries. */
  export function filesBelow(
    tops: string[],
    most: number,
    isSkipped?: (folder: string) => boolean,
  ): Found {
    const pending = [...tops];
    const files: Item[] = [];
    const forbidden: string[] = [];
    for (let index = 0; index < Math.min(pending.length, most); index++) {
      const file = pending[index];
      const stats = lstat(file);
      if (stats?.isFile()) files.push({ path: file, stats });
      const isOpened = stats?.isDirectory() && !isSkipped?.(file);
      const children = isOpened ? Files.children(file) : [];
      const isForbidden = stats ? children === undefined : Files.isHidden(file);
      if (isForbidden) forbidden.push(file);
      const names = (children ?? []).map(({ name }) => name).filter((name) => name !== ".git");
      for (const name of names) pending.push(Files.join(file, name));
    }
    return { files, forbidden, isCutShort: pending.length > most };
  }
}

/** Core. Where copies lie: file contents by their hash, and git's objects in a vault each. */
namespace Store {
  const { MB, LIMIT, stored } = Basics;
  type Environment = Basics.Environment;

  export function folder(env: Environment, name = ""): string {
    return stored(env, `store/${name}`).replace(/\/$/, "");
  }

  export function objectFile(env: Environment, hash: string): string {
    return folder(env, `objects/${hash.slice(0, 2)}/${hash}`);
  }

  /** The folder of one project's journal and latest snapshot. */
  export function projectFolder(env: Environment, project: string): string {
    return folder(env, `projects/${Basics.sha256(project).slice(0, 20)}`);
  }

  export interface Ledger {
    /** An estimate, which each tidying corrects. */
    bytes: number;
    /** On how many different dates guard has run. Age is counted so, since a clock can be wrong. */
    day: number;
    /** The latest of those dates. */
    dates: string[];
    tidiedDay: number;
    /** A copy was not made for want of room. */
    isShort?: boolean;
  }

  export function readLedger(env: Environment): Ledger {
    const date = new Date().toISOString().slice(0, 10);
    const ledger = Json.readChanging<Ledger>(folder(env, "ledger.json"));
    if (!ledger) return { bytes: 0, day: 0, dates: [date], tidiedDay: 0 };
    if (ledger.dates.includes(date)) return ledger;
    return { ...ledger, dates: [...ledger.dates.slice(-30), date], day: ledger.day + 1 };
  }

  export function writeLedger(env: Environment, ledger: Ledger): void {
    Files.writeOver(folder(env, "ledger.json"), JSON.stringify(ledger));
  }

  /** How much of the disk is free beyond what guard leaves to the user. */
  export function spareDiskBytes(env: Environment): number {
    const { bavail, bsize } = fs.statfsSync(Files.findUp(folder(env), Files.stat) ?? "/");
    return bavail * bsize - LIMIT.freeDiskBytes;
  }

  /** Adds to the store, within its cap and the disk's room. */
  export class Writer {
    readonly day: number;
    private addedBytes = 0;
    private isShort = false;
    private room?: number;

    constructor(
      private readonly env: Environment,
      private readonly limits: Settings.Limits,
    ) {
      this.day = readLedger(env).day;
    }

    hasRoomFor(bytes: number): boolean {
      const underCap = (): number => this.limits.maxStoreMB * MB - readLedger(this.env).bytes;
      this.room ??= Math.min(underCap(), spareDiskBytes(this.env));
      const fits = this.addedBytes + bytes <= this.room;
      this.isShort ||= !fits;
      return fits;
    }

    /** Copies a file in. The hash is that of the copy, so a copy always matches its name. */
    putFile(file: string): { hash: string; size: number } {
      return this.put((draft) =>
        fs.copyFileSync(Files.native(file), draft, fs.constants.COPYFILE_FICLONE),
      );
    }

    putBytes(bytes: Buffer): { hash: string; size: number } {
      return this.put((draft) => fs.writeFileSync(draft, bytes));
    }

    private put(write: (draft: string) => void): { hash: string; size: number } {
      const draft = folder(this.env, `drafts/${crypto.randomUUID()}`);
      Files.makeFolder(path.dirname(draft));
      try {
        write(draft);
        fs.chmodSync(draft, 0o600);
        const copy = { hash: Files.hashOf(draft), size: fs.statSync(draft).size };
        const object = objectFile(this.env, copy.hash);
        const isStored = fs.existsSync(object);
        if (isStored && Files.hashOf(object) === copy.hash) {
          // Tidying spares what is fresh.
          fs.utimesSync(object, new Date(), new Date());
          fs.unlinkSync(draft);
          return copy;
        }
        if (!isStored) this.addedBytes += copy.size;
        Files.makeFolder(path.dirname(object));
        fs.renameSync(draft, object);
        return copy;
      } catch (error) {
        Files.remove(draft);
        throw error;
      }
    }

    noteAdded(bytes: number): void {
      this.addedBytes += bytes;
    }

    /** Writes down what was added. */
    settle(): void {
      const file = folder(this.env, "ledger.json");
      const isNewDay = Json.readOwn<Ledger>(file)?.day !== this.day;
      if (this.addedBytes === 0 && !this.isShort && !isNewDay) return;
      const ledger = readLedger(this.env);
      const isShort = ledger.isShort || this.isShort;
      writeLedger(this.env, { ...ledger, bytes: ledger.bytes + this.addedBytes, isShort });
      this.addedBytes = 0;
      this.isShort = false;
      this.room = undefined;
    }
  }

  /** The file of a copy, once it is known to be whole. */
  export function verified(env: Environment, hash: string): string {
    const object = objectFile(env, hash);
    demand(fs.existsSync(object), "its copy is no longer in the store");
    demand(Files.hashOf(object) === hash, "its copy in the store is damaged");
    return object;
  }

  /**
   * Up to these sizes all of a history is kept: one that a remote shares, and one that none does.
   */
  const WHOLE_HISTORY_BYTES = 64 * MB;
  const ONLY_HISTORY_BYTES = 256 * MB;

  /** A bare repository of guard's own, which keeps commits through a `git gc` or a lost `.git`. */
  export class Vault {
    readonly gitDir: string;

    constructor(env: Environment, commonDir: string) {
      this.gitDir = folder(env, `vaults/${Basics.sha256(commonDir).slice(0, 20)}`);
    }

    /** Variables with which git reads the vault's objects beside a repository's own. */
    get asAlternate(): Record<string, string> {
      return { GIT_ALTERNATE_OBJECT_DIRECTORIES: JSON.stringify(`${this.gitDir}/objects`) };
    }

    get exists(): boolean {
      return fs.existsSync(`${this.gitDir}/tips`);
    }

    /** Whether it has everything back to the first commit, and needs no remote. */
    get isWhole(): boolean {
      return this.exists && !this.isPartial;
    }

    private get isPartial(): boolean {
      return fs.existsSync(`${this.gitDir}/partial`);
    }

    get packs(): string[] {
      return Files.pathsIn(`${this.gitDir}/objects/pack`).filter((file) =>
        /\/pack-[^/]*$/.test(file),
      );
    }

    /** Makes an empty vault, and returns how many bytes its first pack will take. */
    private create(repository: Inventory.Repository, refs: Inventory.Refs): number {
      Files.makeFolder(`${this.gitDir}/objects/pack`);
      Files.makeFolder(`${this.gitDir}/refs`);
      Files.writeWhole(`${this.gitDir}/HEAD`, "ref: refs/heads/main\n");
      const isSha256 = Inventory.tipsOf(refs)[0]?.length === 64;
      const format = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n";
      Files.writeWhole(`${this.gitDir}/config`, isSha256 ? format : "");
      const bytes = historyBytes(repository);
      const limit = remoteTips(refs).length ? WHOLE_HISTORY_BYTES : ONLY_HISTORY_BYTES;
      if (bytes > limit) Files.claim(`${this.gitDir}/partial`);
      return this.isPartial ? 0 : bytes;
    }

    /** Adds the commits that it does not have yet, and says whether it now holds them all. */
    hold(repository: Inventory.Repository, refs: Inventory.Refs, writer: Writer): boolean {
      const tips = Inventory.tipsOf(refs);
      const held = new Set(Files.peekText(`${this.gitDir}/tips`, 64 * MB)?.match(/\w+/g));
      const fresh = tips.filter((tip) => !held.has(tip));
      if (fresh.length === 0 && this.exists) return true;
      const bytes = this.exists ? 0 : this.create(repository, refs);
      const leftOut = this.isPartial ? this.leftToOthers(refs) : [];
      if (!writer.hasRoomFor(bytes)) return false;
      if (this.pack(repository, fresh, [...held, ...leftOut], writer)) {
        Files.writeWhole(`${this.gitDir}/tips`, `${tips.join("\n")}\n`);
        return true;
      }
      // A whole history that was too slow once would be so at every call.
      if (repository.git.isSlow && bytes > 8 * MB) Files.claim(`${this.gitDir}/partial`);
      return false;
    }

    /**
     * Of a large history: what the remotes have or, with none, the history when guard first came.
     */
    private leftToOthers(refs: Inventory.Refs): string[] {
      if (remoteTips(refs).length) return remoteTips(refs);
      return refs.head && !this.exists ? [refs.head] : [];
    }

    private pack(
      repository: Inventory.Repository,
      wanted: string[],
      had: string[],
      writer: Writer,
    ): boolean {
      // Git writes its drafts into the first object folder, which so must not be the user's.
      const variables = {
        GIT_OBJECT_DIRECTORY: `${this.gitDir}/objects`,
        GIT_ALTERNATE_OBJECT_DIRECTORIES: JSON.stringify(`${repository.commonDir}/objects`),
      };
      const prefix = `${this.gitDir}/objects/pack/pack`;
      const name = copyObjects(repository, { wanted, had, prefix, variables });
      writer.noteAdded(Files.lstat(`${prefix}-${name}.pack`)?.size ?? 0);
      for (const file of name ? this.packs.filter((it) => it.includes(name)) : []) {
        fs.chmodSync(file, 0o400);
      }
      return name !== undefined;
    }

    /** Gives a repository back the commits that it may have pruned. */
    giveBack(repository: Inventory.Repository, commits: string[]): boolean {
      const had = repository.refs ? Inventory.tipsOf(repository.refs) : [];
      const prefix = `${repository.commonDir}/objects/pack/pack`;
      Files.makeFolder(path.dirname(prefix));
      const variables = this.exists ? this.asAlternate : {};
      return copyObjects(repository, { wanted: commits, had, prefix, variables }) !== undefined;
    }
  }

  export function remoteTips({ commits }: Inventory.Refs): string[] {
    return Object.keys(commits)
      .filter((name) => name.startsWith("refs/remotes/"))
      .map((name) => commits[name]);
  }

  /** Packs what `wanted` reaches and `had` does not. Returns the pack's name, or "" for no need. */
  function copyObjects(
    repository: Inventory.Repository,
    job: { wanted: string[]; had: string[]; prefix: string; variables: Record<string, string> },
  ): string | undefined {
    const { variables } = job;
    const input = `${[...job.wanted, ...job.had.map((commit) => `^${commit}`)].join("\n")}\n`;
    const flags = ["--objects", "--ignore-missing", "--missing=allow-any", "--stdin"];
    const objects = job.wanted.length
      ? repository.lines("rev-list", { flags, input, variables })
      : [];
    if (!objects?.length) return objects && "";
    const command = { flags: ["-q", "--threads=1"], paths: [job.prefix], variables };
    return repository.lines("pack-objects", { ...command, input: `${objects.join("\n")}\n` })?.[0];
  }

  function historyBytes(repository: Inventory.Repository): number {
    const lines = repository.lines("count-objects", { flags: ["-v"] }) ?? [];
    const kilobytes = lines.map((line) => Number(/^size(?:-pack)?: (\d+)/.exec(line)?.[1] ?? 0));
    const borrows = lines.some((line) => line.startsWith("alternate:"));
    return borrows ? Number.POSITIVE_INFINITY : 1024 * Basics.sum(kilobytes);
  }
}

/** Core. One picture of everything that git cannot bring back, and what differs between two. */
namespace Snapshots {
  const { MB, LIMIT, isSystemError, unless } = Basics;
  const { contains, findUp, lstat, stampOf } = Files;
  type Item = Inventory.Item;

  /** What stood at a path. Where nothing did, there is no version. */
  export type Version =
    /** A spare is build output that was kept only in case. */
    | { kind: "file"; hash: string; size: number; mode: number; isSpare?: boolean }
    | { kind: "link"; target: string }
    | { kind: "folder"; mode: number }
    | ({ kind: "committed"; root: string } & Inventory.Blob)
    /** It existed, and guard has no copy. */
    | { kind: "uncovered"; size: number };

  /** What was staged. `hash` names a copy, which is made if the working file differs. */
  export interface Staged extends Inventory.Blob {
    root: string;
    hash?: string;
  }

  export interface Entry {
    version?: Version;
    stamp: string;
    /** The stamp cannot be trusted, so the file is copied again next time. */
    isUnsure?: boolean;
    head?: Version;
    staged?: Staged;
  }

  export interface RepositoryState {
    root: string;
    commonDir: string;
    /** It is a linked worktree or a submodule, whose history lies elsewhere. */
    isLinked: boolean;
    refs: Inventory.Refs;
    /** Copies of its config, hooks and the like, by their names in `.git`. */
    settings: Record<string, Entry>;
    isInVault: boolean;
    /** The vault has only its newer commits, and no remote has the rest. */
    lacksPast?: boolean;
  }

  /** Where a snapshot looks. */
  export interface Scope {
    /** Taken whole, less build output and what git holds. */
    roots: string[];
    /** Taken as they are, whatever their size. */
    files: string[];
    spares: string[];
  }

  /** A tracked file that equals HEAD has no entry. */
  export interface Snapshot {
    takenAt: number;
    scope: Scope;
    entries: Map<string, Entry>;
    repositories: RepositoryState[];
    output: string[];
    unseen: string[];
  }

  export const EMPTY: Snapshot = {
    takenAt: 0,
    scope: { roots: [], files: [], spares: [] },
    entries: new Map(),
    repositories: [],
    output: [],
    unseen: [],
  };

  export function isSameVersion(one?: Version, other?: Version): boolean {
    if (one?.kind !== "file" || other?.kind !== "file") return util.isDeepStrictEqual(one, other);
    return one.hash === other.hash && one.mode === other.mode;
  }

  /** SQLite keeps part of a database in files beside it, and they only make sense together. */
  export function databaseOf(file: string): string {
    return file.replace(/-(wal|journal)$/, "");
  }

  export function setOf(database: string): string[] {
    return [database, `${database}-wal`, `${database}-journal`];
  }

  // ---- Taking

  interface Budget {
    files: number;
    bytes: number;
    fileBytes: number;
  }

  const NO_LIMIT = Number.POSITIVE_INFINITY;
  const NO_BUDGET: Budget = { files: NO_LIMIT, bytes: NO_LIMIT, fileBytes: NO_LIMIT };
  /** For each path outside the project that a call merely names. */
  const NAMED_BUDGET = { files: 5000, bytes: LIMIT.savedBytes };
  const MOST_STAGED_COPIES = 200;

  /** The smallest files that fit a budget. */
  export function within(budget: Budget, items: Item[]): Item[] {
    const eligible = items.filter(({ stats }) => stats.size <= budget.fileBytes);
    const total = Basics.sum(eligible.map(({ stats }) => stats.size));
    if (eligible.length <= budget.files && total <= budget.bytes) return eligible;
    let bytesLeft = budget.bytes;
    const fits = ({ stats }: Item): boolean => {
      bytesLeft -= stats.size;
      return bytesLeft >= 0;
    };
    return smallestFirst(eligible).slice(0, budget.files).filter(fits);
  }

  /** The paths that the user keeps out of checkpoints. A folder stands for all that it holds. */
  export function excludedBy({ exclude }: Settings.Limits, env: Basics.Environment): Globs.PathSet {
    return new Globs.PathSet(
      exclude.map((glob) => `${glob}/**`),
      env.home,
    );
  }

  function smallestFirst(items: Item[]): Item[] {
    return items.toSorted((one, other) => one.stats.size - other.stats.size);
  }

  /** Those of the paths that are files or links. */
  export function itemsAt(files: string[]): Item[] {
    return files.flatMap((file) => {
      const stats = lstat(file);
      return stats?.isFile() || stats?.isSymbolicLink() ? [{ path: file, stats }] : [];
    });
  }

  /** Takes one snapshot. What has not changed since `previous` costs one look at its stat data. */
  export class Taker {
    private readonly snapshot: Snapshot;
    private stagedCopies = 0;

    constructor(
      private readonly scan: Inventory.Scan,
      private readonly writer: Store.Writer,
      private readonly limits: Settings.Limits,
      private readonly previous: Snapshot,
      scope: Scope,
    ) {
      const lists = { repositories: [], output: [], unseen: [] };
      this.snapshot = { takenAt: Date.now(), scope, entries: new Map(), ...lists };
    }

    take(): Snapshot {
      const { roots, files, spares } = this.snapshot.scope;
      const exact = itemsAt(files.flatMap((file) => setOf(databaseOf(file))));
      this.addFiles(exact, NO_BUDGET, "needed");
      for (const root of roots) this.addRoot(root);
      this.addFiles(itemsAt(spares), NO_BUDGET, "spare");
      this.keepUnseenEntries();
      return this.snapshot;
    }

    private addRoot(root: string): void {
      const { maxFiles, maxProjectMB, maxFileMB } = this.limits;
      const excluded = excludedBy(this.limits, this.scan.env);
      const survey = this.scan.survey(root, excluded.isEmpty ? undefined : excluded);
      const budget =
        root === this.scan.project ? { files: maxFiles, bytes: maxProjectMB * MB } : NAMED_BUDGET;
      const sidecars = survey.files.filter((item) => item.path !== databaseOf(item.path));
      // A committed database is copied too once it has a file beside it.
      const databases = itemsAt(sidecars.map((item) => databaseOf(item.path)));
      const files = [...survey.files, ...databases].filter(
        (item) => !excluded.has(item.path, root),
      );
      this.addFiles(files, { ...budget, fileBytes: maxFileMB * MB }, "ordinary");
      for (const folder of survey.folders) this.addFolder(folder);
      this.snapshot.output.push(...survey.likelyOutput, ...survey.certainOutput);
      this.snapshot.unseen.push(...survey.unseen);
      const isTop = survey.repositories.some((repository) => repository.root === root);
      const around = isTop ? undefined : this.scan.repositoryAround(path.dirname(root));
      for (const repository of [...survey.repositories, around ?? []].flat()) {
        this.addRepository(repository, root);
      }
    }

    private addFolder({ path: folder, stats }: Item): void {
      const mode = stats.mode & 0o7777;
      const before = this.previous.entries.get(folder);
      const isSame = before?.version?.kind === "folder" && before.version.mode === mode;
      this.snapshot.entries.set(
        folder,
        isSame ? before : { version: { kind: "folder", mode }, stamp: "" },
      );
    }

    private addFiles(items: Item[], budget: Budget, need: Need): void {
      const { entries } = this.snapshot;
      const fresh = items.filter((item) => !entries.has(item.path));
      const chosen = new Set(within(budget, fresh));
      const changed: Item[] = [];
      for (const item of fresh) {
        const before = this.previous.entries.get(item.path);
        const isCurrent = before?.stamp === stampOf(item.stats) && !before.isUnsure;
        const isAsWanted = (before?.version?.kind !== "uncovered") === chosen.has(item);
        entries.set(item.path, isCurrent && isAsWanted ? before : uncovered(item));
        if (chosen.has(item) && !(isCurrent && isAsWanted)) changed.push(item);
      }
      const sidecars = fresh.filter((item) => item.path !== databaseOf(item.path));
      const databases = new Set(sidecars.map((item) => databaseOf(item.path)));
      const names = Basics.unique(smallestFirst(changed).map((item) => databaseOf(item.path)));
      for (const name of names) {
        this.copyTogether(databases.has(name) ? setOf(name) : [name], need, budget);
      }
    }

    /** Copies files that belong together. If one changes meanwhile, all are copied again. */
    private copyTogether(files: string[], need: Need, budget: Budget): void {
      const stamps = (items: Item[]): string => items.map((it) => stampOf(it.stats)).join();
      for (let attempt = 0; attempt < 3; attempt++) {
        const items = itemsAt(files);
        if (!this.mayCopy(items, need, budget)) break;
        const copies = unless(isSystemError, () => items.map((item) => this.copy(item, need)));
        if (!copies) break;
        if (stamps(itemsAt(files)) !== stamps(items)) continue;
        for (const [index, item] of items.entries()) {
          this.snapshot.entries.set(item.path, copies[index]);
        }
        return;
      }
      for (const item of itemsAt(files)) this.snapshot.entries.set(item.path, uncovered(item));
    }

    /** A small file that a verdict needs is copied even when time or room has run out. */
    private mayCopy(items: Item[], need: Need, { fileBytes }: Budget): boolean {
      const bytes = Basics.sum(items.map(({ stats }) => stats.size));
      if (need === "needed" && bytes <= MB) return true;
      const fits = items.every(({ stats }) => stats.size <= fileBytes);
      return fits && this.scan.git.timeLeft > 0 && this.writer.hasRoomFor(bytes);
    }

    private copy({ path: file, stats }: Item, need: Need): Entry {
      const isUnsure = Files.isSettled(stats) ? undefined : true;
      const target = Files.linkTarget(file);
      const isSpare = need === "spare" ? true : undefined;
      const version: Version =
        target === undefined
          ? { kind: "file", ...this.writer.putFile(file), mode: stats.mode & 0o7777, isSpare }
          : { kind: "link", target };
      return { version, stamp: stampOf(stats), isUnsure };
    }

    /** What could not be looked at this time is still as it was last seen. */
    private keepUnseenEntries(): void {
      const unseen = new Set(this.snapshot.unseen);
      if (unseen.size === 0) return;
      const isUnseen = (file: string): boolean =>
        findUp(file, (it) => unseen.has(it)) !== undefined;
      const excluded = excludedBy(this.limits, this.scan.env);
      for (const [file, entry] of this.previous.entries) {
        const isKept = !this.snapshot.entries.has(file) && isUnseen(file) && !excluded.has(file);
        if (isKept) this.snapshot.entries.set(file, entry);
      }
      const hidden = this.previous.repositories.filter(({ root }) => unseen.has(root));
      const isNew = ({ root }: RepositoryState): boolean =>
        !this.snapshot.repositories.some((it) => it.root === root);
      this.snapshot.repositories.push(...hidden.filter(isNew));
    }

    private addRepository(repository: Inventory.Repository, below: string): void {
      const { root, commonDir, gitDir, refs, edits } = repository;
      if (!refs || !edits) return;
      for (const [file, edit] of edits) {
        if (contains(below, file)) this.addEdit(repository, file, edit);
      }
      if (this.snapshot.repositories.some((state) => state.root === root)) return;
      const before = this.previous.repositories.find((state) => state.root === root);
      const vault = new Store.Vault(this.scan.env, commonDir);
      const isKnown =
        before?.isInVault && vault.exists && util.isDeepStrictEqual(before.refs, refs);
      // The history of a repository that merely lies around a named file is not at stake.
      const hold = (): boolean =>
        contains(below, root) && vault.hold(repository, refs, this.writer);
      const isInVault = isKnown || (unless(isSystemError, hold) ?? false);
      const lacksPast = isKnown
        ? before.lacksPast
        : (!vault.isWhole && Store.remoteTips(refs).length === 0) || undefined;
      const settings = this.copySettings(commonDir, before?.settings ?? {});
      const isLinked = gitDir !== `${root}/.git`;
      this.snapshot.repositories.push({
        root,
        commonDir,
        isLinked,
        refs,
        settings,
        isInVault,
        lacksPast,
      });
    }

    private copySettings(gitDir: string, before: Record<string, Entry>): Record<string, Entry> {
      const hooks = Files.pathsIn(`${gitDir}/hooks`).filter((file) => !file.endsWith(".sample"));
      const files = [
        ...["config", "info/exclude", "shallow"].map((it) => `${gitDir}/${it}`),
        ...hooks,
      ];
      const settings: Record<string, Entry> = {};
      for (const item of itemsAt(files).filter(({ stats }) => stats.size <= MB)) {
        const name = Files.nameIn(gitDir, item.path);
        const isCurrent = before[name]?.stamp === stampOf(item.stats) && !before[name].isUnsure;
        const entry = isCurrent
          ? before[name]
          : unless(isSystemError, () => this.copy(item, "needed"));
        if (entry) settings[name] = entry;
      }
      return settings;
    }

    /** Adds to a file's entry what HEAD and the index have of it. */
    private addEdit(repository: Inventory.Repository, file: string, edit: Inventory.Edit): void {
      const { root } = repository;
      const known = this.snapshot.entries.get(file);
      const [item] = known ? [] : itemsAt([file]);
      const entry = known ?? (item ? uncovered(item) : { stamp: stampOf(undefined) });
      const head: Version | undefined = edit.head && { kind: "committed", root, ...edit.head };
      const staged = edit.staged && this.stagedCopy(repository, file, edit.staged, edit.isUnstaged);
      const before = this.previous.entries.get(file);
      const next = { ...entry, head, staged };
      const isSame = before !== undefined && JSON.stringify(before) === JSON.stringify(next);
      this.snapshot.entries.set(file, isSame ? before : next);
    }

    private stagedCopy(
      repository: Inventory.Repository,
      file: string,
      blob: Inventory.Blob,
      differs: boolean,
    ): Staged {
      const before = this.previous.entries.get(file)?.staged;
      const staged: Staged = before?.id === blob.id ? before : { ...blob, root: repository.root };
      if (!differs || staged.hash || this.stagedCopies >= MOST_STAGED_COPIES) return staged;
      this.stagedCopies++;
      const bytes = repository.git.bytes(repository.place, "cat-file", {
        flags: ["blob", blob.id],
      });
      if (!bytes || !this.writer.hasRoomFor(bytes.length)) return staged;
      return { ...staged, hash: unless(isSystemError, () => this.writer.putBytes(bytes).hash) };
    }
  }

  /** Why a file is copied: a verdict needs it, it lies in a root, or it is build output. */
  type Need = "needed" | "ordinary" | "spare";

  function uncovered({ stats }: Item): Entry {
    return { version: { kind: "uncovered", size: stats.size }, stamp: stampOf(stats) };
  }

  /** Whether two snapshots are the same picture. An unchanged file keeps its very entry. */
  export function isUnchanged(before: Snapshot, after: Snapshot): boolean {
    const rest = ({ scope, repositories, output, unseen }: Snapshot): string =>
      JSON.stringify([scope, repositories, output, unseen]);
    if (before.entries.size !== after.entries.size || rest(before) !== rest(after)) return false;
    for (const [file, entry] of after.entries) {
      const earlier = before.entries.get(file);
      if (earlier !== entry && JSON.stringify(earlier) !== JSON.stringify(entry)) return false;
    }
    return true;
  }

  // ---- Comparing

  export interface Change {
    path: string;
    before?: Version;
    after?: Version;
    /** What was staged before, and is now neither staged nor committed. */
    unstaged?: Staged;
    /** The content still exists: it was only moved, committed or stashed. */
    isKept?: boolean;
  }

  export interface RefChange {
    root: string;
    /** Such as refs/heads/main, refs/stash or HEAD. */
    name: string;
    commit: string;
    message?: string;
    isDeleted: boolean;
    /** No ref reaches the commit any more. */
    isGone: boolean;
  }

  export interface Difference {
    changes: Change[];
    refs: RefChange[];
    /** Repositories that are no longer there. */
    vanished: RepositoryState[];
  }

  /** Whether a change took away content that only guard can bring back. */
  export function destroys({ before, after, isKept }: Change): boolean {
    const hadContent = (before?.kind === "file" || before?.kind === "uncovered") && before.size > 0;
    if (!hadContent || isKept) return false;
    if (after === undefined || !("size" in after)) return true;
    // With no copy to compare, a file that has lost most of its size counts as written over.
    return before.kind === "uncovered" ? after.size < before.size / 2 : after.size === 0;
  }

  /** Whether what stood there was build output, kept only in case. */
  export function wasSpare({ before }: Change): boolean {
    return before?.kind === "file" && before.isSpare === true;
  }

  export function destroysWork(change: Change): boolean {
    return destroys(change) && !wasSpare(change);
  }

  /** One snapshot, as one side of a comparison. */
  class Side {
    private readonly roots: Set<string>;
    private readonly exact: Set<string>;
    private readonly blind: Set<string>;

    constructor(readonly snapshot: Snapshot) {
      const { scope, output, unseen } = snapshot;
      this.roots = new Set(scope.roots);
      this.exact = new Set([
        ...scope.files.flatMap((it) => setOf(databaseOf(it))),
        ...scope.spares,
      ]);
      this.blind = new Set([...output, ...unseen]);
    }

    /** Whether the snapshot knows what stood at a path, or that nothing did. */
    sees(file: string): boolean {
      if (this.snapshot.entries.has(file) || this.exact.has(file)) return true;
      const nearest = findUp(file, (folder) => this.blind.has(folder) || this.roots.has(folder));
      return nearest !== undefined && !this.blind.has(nearest);
    }

    /** Whether the path lies where the snapshot was asked to look. */
    includes(file: string): boolean {
      return this.exact.has(file) || findUp(file, (folder) => this.roots.has(folder)) !== undefined;
    }
  }

  /** Stands for any size but nothing. */
  const UNKNOWN_SIZE = 1;

  type HeadChanges = Map<string, { before?: Version; after?: Version }>;

  /** What differs between two snapshots, where both looked. */
  export class Comparison {
    private readonly before: Side;
    private readonly after: Side;
    private readonly heads: HeadChanges = new Map();
    /** The repositories whose earlier commit git could not list. */
    private readonly unlisted: string[] = [];
    private committedIds?: Set<string | false>;

    constructor(
      private readonly scan: Inventory.Scan,
      before: Snapshot,
      after: Snapshot,
    ) {
      this.before = new Side(before);
      this.after = new Side(after);
    }

    run(): Difference {
      const difference: Difference = { changes: [], refs: [], vanished: [] };
      for (const state of this.before.snapshot.repositories) {
        this.compareRepository(state, difference);
      }
      const earlier = this.before.snapshot.entries;
      const later = this.after.snapshot.entries;
      const files = new Set(this.heads.keys());
      for (const [file, entry] of earlier) if (later.get(file) !== entry) files.add(file);
      for (const file of later.keys()) if (!earlier.has(file)) files.add(file);
      const changes = [...files].map((file) => this.changeAt(file)).filter(Basics.isDefined);
      difference.changes = this.withWholeDatabases(changes);
      this.markKept(difference.changes.filter(destroys));
      const vanished = this.vanishedUnseen();
      const others = difference.changes.filter(
        (it) => !vanished.some((gone) => gone.path === it.path),
      );
      return { ...difference, changes: [...others, ...vanished] };
    }

    /** What guard could not look into, and has gone. If another such has come, it was moved. */
    private vanishedUnseen(): Change[] {
      const earlier = this.before.snapshot.unseen;
      const isGone = (file: string): boolean =>
        this.after.includes(file) && !lstat(file) && !Files.isHidden(file);
      const gone = earlier.filter(isGone);
      const wasMoved =
        gone.length > 0 && this.after.snapshot.unseen.some((it) => !earlier.includes(it));
      const before: Version = { kind: "uncovered", size: UNKNOWN_SIZE };
      return wasMoved ? [] : gone.map((file) => ({ path: file, before }));
    }

    private versionsAt(file: string): { before?: Version; after?: Version } | undefined {
      if (!this.before.sees(file) || !this.after.includes(file)) return undefined;
      const earlier = this.before.snapshot.entries.get(file);
      const later = this.after.snapshot.entries.get(file);
      const head = this.heads.get(file) ?? { before: later?.head, after: earlier?.head };
      const before = earlier ? earlier.version : (head.before ?? this.ifUnlisted(file));
      if (later) return { before, after: later.version };
      // With no entry, it is committed, or has gone, or is no longer looked at.
      const stats = lstat(file);
      if (!stats) return Files.isHidden(file) ? undefined : { before };
      if (stats.isDirectory() || earlier?.stamp === stampOf(stats)) {
        return { before, after: before };
      }
      return { before, after: head.after ?? { kind: "uncovered", size: stats.size } };
    }

    /** Where git could not list the old commit, a file that seems new may have been in it. */
    private ifUnlisted(file: string): Version | undefined {
      const mayBeOld = this.unlisted.some((root) => contains(root, file)) && !Files.isFolder(file);
      return mayBeOld ? { kind: "uncovered", size: 0 } : undefined;
    }

    private changeAt(file: string): Change | undefined {
      const versions = this.versionsAt(file);
      if (!versions) return undefined;
      const unstaged = this.unstagedAt(file);
      const isSame = this.isUntouched(file, versions.before, versions.after);
      if (isSame && !unstaged) return undefined;
      return { path: file, ...versions, unstaged };
    }

    private isUntouched(file: string, before?: Version, after?: Version): boolean {
      const earlier = this.before.snapshot.entries.get(file);
      const later = this.after.snapshot.entries.get(file);
      if (before?.kind === "uncovered" || after?.kind === "uncovered") {
        if (earlier && later) return earlier.stamp === later.stamp;
      }
      // A committed file gets an entry of its own when git can no longer vouch for it.
      const changedAt = Number(later?.stamp.split("@")[1]);
      const isOlder = !earlier && !later?.head && changedAt < this.before.snapshot.takenAt;
      return isSameVersion(before, after) || (before !== undefined && isOlder);
    }

    private unstagedAt(file: string): Staged | undefined {
      const staged = this.before.snapshot.entries.get(file)?.staged;
      const head = this.heads.get(file)?.after;
      const isStillStaged = this.after.snapshot.entries.get(file)?.staged?.id === staged?.id;
      const isCommitted = head?.kind === "committed" && head.id === staged?.id;
      return isStillStaged || isCommitted ? undefined : staged;
    }

    /** If one file of a database changed, the others are recorded as they were then. */
    private withWholeDatabases(changes: Change[]): Change[] {
      const changed = new Set(changes.map((change) => change.path));
      const hasEntry = (file: string): boolean =>
        this.before.snapshot.entries.has(file) || this.after.snapshot.entries.has(file);
      const sets = Basics.unique([...changed].map(databaseOf)).map(setOf);
      const members = sets.filter((set) => set.slice(1).some(hasEntry)).flat();
      const added = members.filter((file) => !changed.has(file) && hasEntry(file));
      return [...changes, ...added.map((file) => ({ path: file, ...this.versionsAt(file) }))];
    }

    /** Marks the changes whose content is at another path, or in a new commit or stash. */
    private markKept(changes: Change[]): void {
      if (changes.length === 0) return;
      const withoutTime = (entry?: Entry): string => entry?.stamp.split("@")[0] ?? "";
      const present = new Set<string>();
      for (const entry of this.after.snapshot.entries.values()) {
        present.add(withoutTime(entry));
        if (entry.version?.kind === "file") present.add(entry.version.hash);
      }
      const committed = new Set(
        this.before.snapshot.repositories.flatMap((it) => this.newlyCommitted(it)),
      );
      for (const change of changes) {
        const { path: file, before } = change;
        const stamp = withoutTime(this.before.snapshot.entries.get(file));
        const isMoved = present.has(before?.kind === "file" ? before.hash : stamp);
        // SQLite folds these files into the database as it works.
        const isFoldedIn = file !== databaseOf(file) && lstat(databaseOf(file)) !== undefined;
        if (isMoved || isFoldedIn || committed.has(file) || this.isNowCommitted(change)) {
          change.isKept = true;
        }
      }
    }

    /** Whether the same bytes now stand in a commit, under whatever name. */
    private isNowCommitted({ before }: Change): boolean {
      if (before?.kind !== "file" || this.heads.size === 0 || before.size > 8 * MB) return false;
      const copy = unless(isSystemError, () =>
        fs.readFileSync(Store.objectFile(this.scan.env, before.hash)),
      );
      if (!copy) return false;
      const id = crypto
        .createHash("sha1")
        .update(`blob ${copy.length}\0`)
        .update(copy)
        .digest("hex");
      this.committedIds ??= new Set(
        [...this.heads.values()].map(({ after }) => after?.kind === "committed" && after.id),
      );
      return this.committedIds.has(id);
    }

    /** The paths that new commits and stashes touch. */
    private newlyCommitted(before: RepositoryState): string[] {
      const after = this.after.snapshot.repositories.find(({ root }) => root === before.root);
      const had = Inventory.tipsOf(before.refs);
      const fresh = after ? Inventory.tipsOf(after.refs).filter((tip) => !had.includes(tip)) : [];
      if (fresh.length === 0) return [];
      const flags = ["-z", "--format=", "--name-only", "-m", "--root", "--no-renames"];
      const safe = ["--no-show-signature", "--max-count=200", "--ignore-missing", "--stdin"];
      const input = `${[...fresh, ...had.map((tip) => `^${tip}`)].join("\n")}\n`;
      const names = this.scan
        .repositoryAt(before.root)
        ?.lines("log", { flags: [...flags, ...safe], input });
      return (names ?? []).map((name) => Files.join(before.root, name.replace(/^\n/, "")));
    }

    private compareRepository(before: RepositoryState, difference: Difference): void {
      const { root } = before;
      const after = this.after.snapshot.repositories.find((state) => state.root === root);
      if (!after && !this.after.includes(root)) return;
      const repository = this.scan.repositoryAt(root);
      if (before.refs.head !== after?.refs.head) this.compareHeads(before, after?.refs.head);
      if (!repository) difference.vanished.push(before);
      const isComparable = repository && after && before.refs !== after.refs;
      if (isComparable) {
        difference.refs.push(...this.refChanges(repository, before.refs, after.refs));
      }
    }

    /** Notes the committed files that differ between an earlier HEAD and the present one. */
    private compareHeads({ root, commonDir, refs }: RepositoryState, head?: string): void {
      const vault = new Store.Vault(this.scan.env, commonDir);
      const gitDir =
        lstat(`${commonDir}/objects`) && lstat(`${commonDir}/HEAD`) ? commonDir : vault.gitDir;
      const algorithm = (refs.head ?? head)?.length === 64 ? "sha256" : "sha1";
      const emptyTree = crypto.createHash(algorithm).update("tree 0\0").digest("hex");
      const fields = this.scan.git.lines({ gitDir }, "diff-tree", {
        flags: ["-z", "-r", "--no-renames"],
        revisions: [refs.head ?? emptyTree, head ?? emptyTree],
        variables: vault.exists ? vault.asAlternate : {},
      });
      if (!fields) this.unlisted.push(root);
      const versionOf = (mode: string, id: string): Version | undefined => {
        const blob = Inventory.blobOf(mode, id);
        return blob && { kind: "committed", root, ...blob };
      };
      for (let index = 0; fields && index < fields.length; index += 2) {
        const [oldMode, newMode, oldId, newId] = fields[index].slice(1).split(" ");
        const versions = { before: versionOf(oldMode, oldId), after: versionOf(newMode, newId) };
        if (versions.before || versions.after) {
          this.heads.set(Files.join(root, fields[index + 1]), versions);
        }
      }
    }

    /** The branches, tags and stashes that were deleted, or moved away from their only commits. */
    private refChanges(
      repository: Inventory.Repository,
      before: Inventory.Refs,
      after: Inventory.Refs,
    ): RefChange[] {
      const moved = Object.entries(before.commits)
        .filter(
          ([name, commit]) => /^refs\/(heads|tags)\//.test(name) && after.commits[name] !== commit,
        )
        .map(([name, commit]) => ({ name, commit, isDeleted: after.commits[name] === undefined }));
      const dropped = before.stashes
        .filter(({ commit }) => !after.stashes.some((stash) => stash.commit === commit))
        .map((stash) => ({ name: "refs/stash", ...stash, isDeleted: true }));
      const left =
        !before.branch && before.head
          ? [{ name: "HEAD", commit: before.head, isDeleted: false }]
          : [];
      const all = [...moved, ...dropped, ...left];
      const gone = repository.unreachable(
        all.map((ref) => ref.commit),
        Inventory.tipsOf(after),
      );
      const changes = all.map(
        (ref): RefChange => ({ ...ref, root: repository.root, isGone: gone.has(ref.commit) }),
      );
      return changes.filter((ref) => ref.isDeleted || ref.isGone);
    }
  }
}

/**
 * Core. A project's history: one line for each checkpoint, with what changed since the one before.
 * What changed while a call was open is that call's doing. What changed between calls is the user's.
 */
namespace Journal {
  type Change = Snapshots.Change;

  /**
   * Where calls overlap, a change belongs to the first of these kinds that claims it:
   * - restore: guard's own undo or rewind, which claims its `paths`.
   * - exact: a file tool, which claims its `paths`.
   * - opaque: any other call, which claims everything.
   * - delegate: a subagent, which claims what none of its own calls does.
   */
  const CLAIMS = ["restore", "exact", "opaque", "delegate"] as const;

  export interface Call {
    id: string;
    claim: (typeof CLAIMS)[number];
    agent: string;
    session: string;
    isSubagent?: boolean;
    /** Masked, as in the log. */
    command: string;
    paths?: string[];
    /** What its verdict knew to be at stake: paths, and the names of refs. */
    foreseen?: string[];
    /** The calls that a restore takes back in full. */
    undoes?: string[];
    head?: string;
    branch?: string;
  }

  export type Event =
    | { kind: "begin"; call: Call }
    /** `reported` are the paths that the agent was told it had lost. */
    | { kind: "end"; id: string; reported?: string[] }
    | { kind: "prompt"; session: string }
    | { kind: "check" };

  export interface Line extends Partial<Snapshots.Difference> {
    at: number;
    day: number;
    event: Event;
    /** Ties the line to the snapshot that was written with it. */
    token?: string;
  }

  export function fileOf(env: Basics.Environment, project: string): string {
    return `${Store.projectFolder(env, project)}/journal.jsonl`;
  }

  /** Newest first. A line that a kill or a full disk has torn is skipped. */
  export function* linesBackwards(file: string): Generator<Line> {
    for (const block of Files.blocksBackwards(file)) {
      for (const text of block.split("\n").reverse()) {
        const line = Json.tryParse(text);
        if (Json.isObject(line) && Json.isObject(line.event)) yield line as unknown as Line;
      }
    }
  }

  /** How far back a call's beginning is looked for. */
  export const LONGEST_CALL_LINES = 5000;

  /**
   * Reads back to the first line that passes `isFarEnough`, and on to where its open calls began.
   */
  export function read(file: string, isFarEnough: (line: Line, count: number) => boolean): History {
    const lines: Line[] = [];
    const unbegun = new Set<string>();
    let enoughAt: number | undefined;
    for (const line of linesBackwards(file)) {
      lines.push(line);
      if (line.event.kind === "end") unbegun.add(line.event.id);
      if (line.event.kind === "begin") unbegun.delete(line.event.call.id);
      if (enoughAt === undefined && isFarEnough(line, lines.length)) enoughAt = lines.length;
      if (enoughAt === undefined) continue;
      if (unbegun.size === 0 || lines.length > enoughAt + LONGEST_CALL_LINES) break;
    }
    return new History(lines.reverse());
  }

  export function begins(line: Line, id: string): boolean {
    return line.event.kind === "begin" && line.event.call.id === id;
  }

  /**
   * One change, the line at which it was found, and the calls that made it. None means the user.
   */
  export interface Edit {
    change: Change;
    index: number;
    by: Call[];
  }

  /** All that one call did. */
  export interface Operation extends Snapshots.Difference {
    call: Call;
    at: number;
    /** The lines at which it began and at which it last did something. */
    index: number;
    lastIndex: number;
    /** The line at which its turn began. */
    turnIndex: number;
    hasEnded: boolean;
    isUndone: boolean;
  }

  /** A stretch of the journal, with each change put down to whoever made it. Oldest first. */
  export class History {
    readonly edits: Edit[] = [];
    readonly operations: Operation[] = [];
    private readonly changesOf = new Map<Operation, Map<string, Change>>();
    private readonly pathsOf = new Map<Operation, Set<string>>();

    constructor(readonly lines: Line[]) {
      const endedAt = new Map(
        lines.map(({ event }, index) => [event.kind === "end" && event.id, index]),
      );
      const firstOfSession = new Map<string, number>();
      let open: Operation[] = [];
      let promptIndex: number | undefined;
      for (const [index, line] of lines.entries()) {
        const { event } = line;
        this.attribute(line, index, open);
        // For a call that sends no event afterwards, the next checkpoint stands in.
        open = open.filter((operation) => operation.hasEnded);
        if (event.kind === "end") open = open.filter((operation) => operation.call.id !== event.id);
        if (event.kind === "prompt") promptIndex = index;
        if (event.kind !== "begin") continue;
        const { call } = event;
        const sessionIndex = Basics.remember(firstOfSession, call.session, () => index);
        const turnIndex = promptIndex ?? sessionIndex;
        const hasEnded = Number(endedAt.get(call.id)) > index;
        open.push(this.addOperation(call, { at: line.at, index, turnIndex, hasEnded }));
      }
      this.finish();
    }

    private addOperation(
      call: Call,
      facts: Pick<Operation, "at" | "index" | "turnIndex" | "hasEnded">,
    ): Operation {
      const nothing = { changes: [], refs: [], vanished: [], isUndone: false };
      const operation: Operation = { call, ...facts, lastIndex: facts.index, ...nothing };
      this.operations.push(operation);
      this.pathsOf.set(operation, new Set(call.paths));
      this.changesOf.set(operation, new Map());
      return operation;
    }

    private claimants(open: Operation[], file?: string): Operation[] {
      const claims = (operation: Operation): boolean => {
        if (!operation.call.paths) return true;
        if (file === undefined) return operation.call.claim === "restore";
        return this.pathsOf.get(operation)?.has(file) ?? false;
      };
      const willing = open.filter(claims);
      const first = CLAIMS.find((kind) =>
        willing.some((operation) => operation.call.claim === kind),
      );
      return willing.filter((operation) => operation.call.claim === first);
    }

    private attribute(line: Line, index: number, open: Operation[]): void {
      for (const change of line.changes ?? []) {
        const operations = this.claimants(open, change.path);
        this.edits.push({ change, index, by: operations.map((operation) => operation.call) });
        for (const operation of operations) this.addChange(operation, change, index);
      }
      for (const operation of line.refs || line.vanished ? this.claimants(open) : []) {
        operation.refs.push(...(line.refs ?? []));
        operation.vanished.push(...(line.vanished ?? []));
      }
    }

    /** Several changes of one path add up to one, from the first version to the last. */
    private addChange(operation: Operation, change: Change, index: number): void {
      const changes = this.changesOf.get(operation);
      const first = changes?.get(change.path);
      const unstaged = first?.unstaged ?? change.unstaged;
      changes?.set(change.path, first ? { ...change, before: first.before, unstaged } : change);
      operation.lastIndex = index;
    }

    private finish(): void {
      const undone = new Set<string>();
      for (const operation of this.operations.toReversed()) {
        operation.changes = [...(this.changesOf.get(operation)?.values() ?? [])];
        operation.isUndone = undone.has(operation.call.id);
        if (!operation.hasEnded || operation.isUndone) continue;
        for (const id of operation.call.undoes ?? []) undone.add(id);
      }
    }

    operation(id: string): Operation | undefined {
      return this.operations.findLast((operation) => operation.call.id === id);
    }

    /** The files whose present content is one session's own work, as of a line. */
    ownWork(session: string, until = this.lines.length): Map<string, Origin> {
      const origins = new Map<string, Origin>();
      /** Contents that were the user's. Moved or unstashed, they still are. */
      const usersHashes = new Set<string>();
      const edits = this.edits.filter(({ index }) => index <= until);
      for (const together of Basics.groupBy(edits, ({ index }) => index).values()) {
        for (const { change } of together) {
          if (change.before?.kind === "file" && !origins.has(change.path)) {
            usersHashes.add(change.before.hash);
          }
        }
        for (const edit of together) {
          const origin = originAfter(edit, session, usersHashes, origins.get(edit.change.path));
          if (origin) origins.set(edit.change.path, origin);
          else origins.delete(edit.change.path);
        }
      }
      return origins;
    }

    /** The line at which a session's latest turn began. */
    lastPromptOf(session: string): number {
      return this.lines.findLastIndex(
        ({ event }) => event.kind === "prompt" && event.session === session,
      );
    }
  }

  /** How a file came to hold what only an agent wrote, and at which line. */
  export interface Origin {
    kind: "created" | "edited";
    index: number;
  }

  function originAfter(
    edit: Edit,
    session: string,
    usersHashes: Set<string>,
    earlier?: Origin,
  ): Origin | undefined {
    const { before, after } = edit.change;
    const isBySession = edit.by.some(
      (call) => call.session === session && call.claim !== "restore",
    );
    if (!isBySession || after?.kind === "uncovered") return undefined;
    if (after?.kind === "file" && usersHashes.has(after.hash)) return undefined;
    if (before === undefined) return { kind: "created", index: edit.index };
    return before.kind === "committed" ? { kind: "edited", index: edit.index } : earlier;
  }
}

/**
 * Core. Reads from the journal what a call destroyed that its verdict did not foresee:
 * irreplaceable files that are not the session's own, protected files, branches and repositories.
 */
namespace Losses {
  type Change = Snapshots.Change;
  type RepositoryState = Snapshots.RepositoryState;

  export interface Loss {
    command: string;
    /** Paths, and the names of branches. */
    names: string[];
    /** Those of them that guard has no copy of. */
    uncovered: string[];
  }

  export interface Facts {
    isProtected(file: string): boolean;
    /** A function, because it reads the whole session, and most calls destroy nothing. */
    ownWork(): Map<string, Journal.Origin>;
  }

  export function of(history: Journal.History, id: string, facts: Facts): Loss | undefined {
    const operation = history.operation(id);
    if (!operation) return undefined;
    const known = alreadyTold(history, operation);
    const isNews = (name: string): boolean => !Files.findUp(name, (it) => known.has(it));
    const changes = operation.changes.filter((change) => isNews(change.path));
    const files = lostFiles(changes, facts);
    const repositories = lostRepositories(history, operation);
    const others = [...lostBranches(operation), ...repositories.map((it) => it.commonDir)];
    const names = [...files.map((change) => change.path), ...others.filter(isNews)];
    const uncovered = [
      ...files.filter(({ before }) => before?.kind === "uncovered").map((change) => change.path),
      ...repositories.filter((state) => !isKeptWhole(state)).map((state) => state.commonDir),
    ];
    return names.length ? { command: operation.call.command, names, uncovered } : undefined;
  }

  export function isKeptWhole({ isInVault, lacksPast }: RepositoryState): boolean {
    return isInVault && !lacksPast;
  }

  /** What the verdicts and reports of this call, and of those beside it, have named. */
  function alreadyTold(history: Journal.History, operation: Journal.Operation): Set<string> {
    const overlapping = history.operations.filter((other) => other.lastIndex >= operation.index);
    const foreseen = overlapping.flatMap(({ call }) => call.foreseen ?? []);
    const events = history.lines.slice(operation.index).map((line) => line.event);
    const reported = events.flatMap((event) => (event.kind === "end" && event.reported) || []);
    return new Set([...foreseen, ...reported]);
  }

  function lostFiles(changes: Change[], facts: Facts): Change[] {
    const destroyed = changes.filter(Snapshots.destroysWork);
    const own = destroyed.length ? facts.ownWork() : new Map<string, Journal.Origin>();
    const isOwn = ({ path: file, after }: Change): boolean => {
      const isOwnEditTakenBack = own.has(file) && after?.kind === "committed";
      return own.get(file)?.kind === "created" || isOwnEditTakenBack;
    };
    const isProtected = ({ path: file, before }: Change): boolean =>
      before !== undefined && before.kind !== "folder" && facts.isProtected(file);
    return Basics.unique([...destroyed.filter((it) => !isOwn(it)), ...changes.filter(isProtected)]);
  }

  function lostBranches({ refs }: Journal.Operation): string[] {
    const gone = refs.filter((ref) => ref.isDeleted && ref.isGone);
    return gone.map((ref) => ref.name).filter((name) => name !== "refs/stash");
  }

  function lostRepositories(
    history: Journal.History,
    operation: Journal.Operation,
  ): RepositoryState[] {
    const wasMoved = ({ root }: RepositoryState): boolean =>
      operation.changes.some((change) => change.isKept && Files.contains(root, change.path));
    const wasMadeByCall = ({ root }: RepositoryState): boolean =>
      history.edits.some(
        ({ change, index }) => index > operation.index && change.path === root && !change.before,
      );
    const withCommits = operation.vanished.filter((state) => !state.isLinked && state.refs.head);
    return withCommits.filter((state) => !wasMoved(state) && !wasMadeByCall(state));
  }
}

/**
 * Core. Takes a project's checkpoints. Each is a snapshot, compared with the one before; the
 * difference goes into the journal. All of it happens under the project's lock.
 */
namespace Checkpoints {
  const { LIMIT } = Basics;
  const { contains } = Files;
  type Snapshot = Snapshots.Snapshot;
  type Scope = Snapshots.Scope;

  /** What one call adds to the scope, until it ends. */
  export interface CallScope extends Scope {
    id: string;
  }

  export interface State {
    project: string;
    snapshot: Snapshot;
    callScopes: CallScope[];
    /** It counts the checkpoints that found a change, so that the watchdog can tell progress. */
    revision?: number;
  }

  /** As it is written to state.json. */
  interface StoredState extends Omit<State, "snapshot"> {
    format: 2;
    token: string;
    snapshot: Omit<Snapshot, "entries">;
    entries: [string, Snapshots.Entry][];
  }

  /** For agents that never say when a call has ended. */
  const MOST_CALL_SCOPES = 8;

  const states = new Basics.Cache<{ stamp: string; state: State }>(8);

  /** The state in a project's folder of the store. */
  export function readState(folder: string): State | undefined {
    const file = `${folder}/state.json`;
    const stamp = Files.stampOf(Files.lstat(file));
    if (states.get(file)?.stamp === stamp) return states.get(file)?.state;
    // A reader without the lock may come while the next state is being put in place.
    const read = Json.readOwn<StoredState>;
    const stored = read(file) ?? read(`${folder}/state.next`) ?? read(file);
    if (!stored) return undefined;
    const snapshot = { ...stored.snapshot, entries: new Map(stored.entries) };
    const { project, callScopes, revision } = stored;
    const state = { project, snapshot, callScopes, revision };
    if (stamp !== Files.stampOf(undefined)) states.set(file, { stamp, state });
    return state;
  }

  /**
   * Writes a state, and the journal line that leads to it. The line is the commit: a state that a
   * kill left without its line is dropped, and one that has its line is put in place.
   */
  export function writeState(folder: string, state: State, line?: Journal.Line): void {
    const token = crypto.randomUUID();
    const { entries, ...snapshot } = state.snapshot;
    const stored: StoredState = { format: 2, token, ...state, snapshot, entries: [...entries] };
    const file = `${folder}/state.json`;
    fs.writeFileSync(`${folder}/state.next`, JSON.stringify(stored), { mode: 0o600 });
    if (line) Files.appendLine(`${folder}/journal.jsonl`, JSON.stringify({ ...line, token }));
    // Renaming over a file would make ext4 go to the disk.
    fs.rmSync(file, { force: true });
    fs.renameSync(`${folder}/state.next`, file);
    states.set(file, { stamp: Files.stampOf(Files.lstat(file)), state });
  }

  function finishInterruptedWrite(folder: string): void {
    const next = `${folder}/state.next`;
    if (!fs.existsSync(next)) return;
    const [last] = Journal.linesBackwards(`${folder}/journal.jsonl`);
    const token = Json.readOwn<StoredState>(next)?.token;
    const isCommitted = last?.token === token || !fs.existsSync(`${folder}/state.json`);
    if (token !== undefined && isCommitted) fs.renameSync(next, `${folder}/state.json`);
    else Files.remove(next);
  }

  /** Runs `work` while no other guard changes this project's folder of the store. */
  export function whileLocked<T>(folder: string, patienceMs: number, work: () => T): T {
    const release = Files.lock(`${folder}/lock`, patienceMs);
    try {
      finishInterruptedWrite(folder);
      return work();
    } finally {
      release();
    }
  }

  /** The home folder, what lies above it, and temp folders themselves are never taken whole. */
  export function mayTakeWhole({ env, rules }: Inventory.Scan, folder: string): boolean {
    const isTempRoot = folder === env.temp || rules.paths("tempRoot").has(folder);
    const isSystem = rules.paths("vital").has(folder) || contains(Basics.stored(env), folder);
    return !contains(folder, env.home) && !isTempRoot && !isSystem;
  }

  /** Opens a project for `work`. It throws if the store cannot be used. */
  export function open<T>(
    scan: Inventory.Scan,
    limits: Settings.Limits,
    work: (it: Project) => T,
  ): T {
    const folder = Store.projectFolder(scan.env, scan.project);
    const patienceMs = Math.min(scan.git.timeLeft, 2 * LIMIT.lockMs);
    return whileLocked(folder, patienceMs, () => work(new Project(scan, limits, folder)));
  }

  export class Project {
    private state: State;
    private readonly writer: Store.Writer;

    constructor(
      readonly scan: Inventory.Scan,
      readonly limits: Settings.Limits,
      private readonly folder: string,
    ) {
      const fresh = { project: scan.project, snapshot: Snapshots.EMPTY, callScopes: [] };
      this.state = readState(folder) ?? fresh;
      this.writer = new Store.Writer(scan.env, limits);
    }

    get journal(): string {
      return `${this.folder}/journal.jsonl`;
    }

    get snapshot(): Snapshot {
      return this.state.snapshot;
    }

    /** The project's own repository, as last seen. */
    get refs(): Inventory.Refs | undefined {
      return this.refsIn(this.snapshot);
    }

    get revision(): number {
      return this.state.revision ?? 0;
    }

    /** Brings the journal up to the present. */
    catchUp(): void {
      this.checkpoint(undefined);
    }

    prompt(session: string): void {
      this.checkpoint({ kind: "prompt", session });
    }

    turnEnded(): void {
      this.checkpoint({ kind: "check" });
    }

    /** Opens a call. `catchUp` has just run, so only what `extra` adds is left to copy. */
    begin(call: Journal.Call, extra: Scope): void {
      const { head, branch } = this.refs ?? {};
      const event: Journal.Event = { kind: "begin", call: { ...call, head, branch } };
      const scope = { ...extra, id: call.id };
      const addsNothing = scope.roots.length + scope.files.length + scope.spares.length === 0;
      if (addsNothing) this.append(event);
      else this.checkpoint(event, [...this.state.callScopes, scope].slice(-MOST_CALL_SCOPES));
    }

    /** Closes a call. Given a way to tell the session's own work, it returns what was lost. */
    end(id: string, ownWork?: Losses.Facts["ownWork"]): Losses.Loss | undefined {
      this.catchUp();
      const isProtected = (file: string): boolean => this.scan.inClass("protected", file);
      const loss = ownWork && Losses.of(this.historyOfEnded(id), id, { isProtected, ownWork });
      this.append({ kind: "end", id, reported: loss?.names });
      const stillOpen = this.state.callScopes.filter((scope) => scope.id !== id);
      if (stillOpen.length < this.state.callScopes.length) {
        this.save({ ...this.state, callScopes: stillOpen });
      }
      return loss;
    }

    /** The journal since a call began, as it will be once the call has ended. */
    private historyOfEnded(id: string): Journal.History {
      const isFarEnough = (line: Journal.Line, count: number): boolean =>
        Journal.begins(line, id) || count > Journal.LONGEST_CALL_LINES;
      const { lines } = Journal.read(this.journal, isFarEnough);
      return new Journal.History([...lines, this.lineFor({ kind: "end", id })]);
    }

    /** Whether a whole copy of the file, as it is now, is in the store. */
    holds(file: string): boolean {
      const entry = this.snapshot.entries.get(file);
      const kind = entry?.version?.kind;
      return (
        (kind === "file" || kind === "link") && entry?.stamp === Files.stampOf(Files.lstat(file))
      );
    }

    /** Like `holds`, and reads the copy too. A damaged one is made again by the next checkpoint. */
    verifies(file: string): boolean {
      const entry = this.snapshot.entries.get(file);
      if (!entry || !this.holds(file)) return false;
      const { version } = entry;
      const isDamaged =
        version?.kind === "file" &&
        Basics.problemOf(() => Store.verified(this.scan.env, version.hash));
      if (isDamaged) entry.isUnsure = true;
      return !isDamaged;
    }

    /** Whether a repository's commits are in its vault. */
    holdsHistory(root: string): boolean {
      return this.snapshot.repositories.some((state) => state.root === root && state.isInVault);
    }

    /** Whether every checkpoint of the project looks at this path. */
    isInProject(file: string): boolean {
      const { output, unseen } = this.snapshot;
      const isBlind = [...output, ...unseen].some((folder) => contains(folder, file));
      return (
        this.takesProject &&
        contains(this.scan.project, file) &&
        !isBlind &&
        !file.includes("/.git/")
      );
    }

    private get takesProject(): boolean {
      return this.limits.enabled && mayTakeWhole(this.scan, this.scan.project);
    }

    private scopeWith(callScopes: CallScope[]): Scope {
      const { env, project } = this.scan;
      const profiles = Rules.shipped().names.profiles.map((name) =>
        Files.realPath(`${env.home}/${name}`),
      );
      const all = (key: keyof Scope, own: string[]): string[] =>
        Basics.unique([...own, ...callScopes.flatMap((scope) => scope[key])]);
      return {
        roots: all("roots", this.takesProject ? [project] : []),
        files: all("files", this.limits.enabled ? profiles : []),
        spares: all("spares", []),
      };
    }

    private lineFor(event: Journal.Event): Journal.Line {
      return { at: Date.now(), day: this.writer.day, event };
    }

    private append(event: Journal.Event): void {
      Files.appendLine(this.journal, JSON.stringify(this.lineFor(event)));
    }

    private save(state: State, line?: Journal.Line): void {
      writeState(this.folder, state, line);
      this.state = state;
    }

    /** Takes a snapshot, and writes down how it differs from the last. */
    private checkpoint(event: Journal.Event | undefined, newScopes?: CallScope[]): void {
      const { scan, writer, limits, snapshot: before } = this;
      const callScopes = newScopes ?? this.state.callScopes;
      const scope = this.scopeWith(callScopes);
      const snapshot = new Snapshots.Taker(scan, writer, limits, before, scope).take();
      writer.settle();
      if (newScopes || !Snapshots.isUnchanged(before, snapshot)) {
        this.advanceTo(snapshot, callScopes, event);
      } else if (event) {
        this.append(event);
      }
    }

    private advanceTo(snapshot: Snapshot, callScopes: CallScope[], event?: Journal.Event): void {
      const { scan } = this;
      // Copying may have used up the time, and a comparison cut short would be wrong for good.
      scan.git.allow(Math.max(scan.git.timeLeft, LIMIT.checkpointMs / 2));
      const difference = new Snapshots.Comparison(scan, this.snapshot, snapshot).run();
      const found = Object.entries(difference).filter(([, list]) => list.length > 0);
      const line = { ...this.lineFor(event ?? { kind: "check" }), ...Object.fromEntries(found) };
      const headHasMoved = this.refsIn(snapshot)?.head !== this.refs?.head;
      const revision = found.length > 0 || headHasMoved ? this.revision + 1 : this.revision;
      const state = { project: scan.project, snapshot, callScopes, revision };
      this.save(state, event || found.length > 0 ? line : undefined);
    }

    private refsIn({ repositories }: Snapshot): Inventory.Refs | undefined {
      return repositories.find(({ root }) => root === this.scan.project)?.refs;
    }
  }

  /** What the latest checkpoint has no copy of. */
  export function uncoveredIn({ entries, unseen, repositories, scope }: Snapshot): string[] {
    const files = [...entries].filter(([, { version }]) => version?.kind === "uncovered");
    const isTaken = (root: string): boolean => scope.roots.some((top) => contains(top, root));
    const histories = repositories.filter(
      (state) => !Losses.isKeptWhole(state) && isTaken(state.root),
    );
    return [
      ...unseen,
      ...files.map(([file]) => file),
      ...histories.map(({ commonDir }) => commonDir),
    ];
  }
}

/** Core. `undo` and `rewind`: a plan from the journal, and the careful carrying out of it. */
namespace Restore {
  const { MB, problemOf } = Basics;
  const { contains, lstat, native } = Files;
  const { databaseOf, isSameVersion } = Snapshots;
  type Version = Snapshots.Version;
  type History = Journal.History;
  type Operation = Journal.Operation;
  type Scan = Inventory.Scan;

  /** One path, and what is to stand there. With no version, it is removed into the store. */
  export interface Step {
    path: string;
    version?: Version;
    staged?: Snapshots.Staged;
  }

  export interface Plan {
    steps: Step[];
    refs: Snapshots.RefChange[];
    repositories: Snapshots.RepositoryState[];
    /** Paths that the user has changed since, and that are left as the user had them. */
    usersOwn: string[];
    /** Files that the call created, which an undo leaves. */
    created: string[];
    undoes: string[];
    /** Where the commits of each repository that has gone used to lie. */
    commonDirs: Map<string, string>;
  }

  export function isEmpty({ steps, refs, repositories }: Plan): boolean {
    return steps.length + refs.length + repositories.length === 0;
  }

  export function emptyPlan(history: History): Plan {
    const vanished = history.lines.flatMap((line) => line.vanished ?? []);
    const commonDirs = new Map(vanished.map((state) => [state.root, state.commonDir]));
    return {
      steps: [],
      refs: [],
      repositories: [],
      usersOwn: [],
      created: [],
      undoes: [],
      commonDirs,
    };
  }

  // ---- Planning

  /** Whether the disk has this version. Undefined where only git could tell. */
  function isOnDisk(file: string, version?: Version): boolean | undefined {
    const stats = lstat(file);
    if (!stats || !version) return !stats && !version;
    switch (version.kind) {
      case "file":
        return (
          stats.isFile() &&
          stats.size === version.size &&
          (stats.mode & 0o7777) === version.mode &&
          hashIs(file, version.hash)
        );
      case "link":
        return Files.linkTarget(file) === version.target;
      case "folder":
        return stats.isDirectory() && (stats.mode & 0o7777) === version.mode;
      default:
        return undefined;
    }
  }

  function hashIs(file: string, hash: string): boolean {
    return Basics.unless(Basics.isSystemError, () => Files.hashOf(file)) === hash;
  }

  /**
   * Makes plans from one history. `paths` narrows them, and a path named there is always restored.
   */
  export class Planner {
    private readonly editsOf: Map<string, Journal.Edit[]>;

    constructor(
      private readonly scan: Scan,
      private readonly history: History,
      private readonly paths: string[],
    ) {
      this.editsOf = Basics.groupBy(history.edits, ({ change }) => change.path);
    }

    private isChosen(file: string): boolean {
      const isIn = (chosen: string): boolean =>
        contains(chosen, file) || databaseOf(chosen) === databaseOf(file);
      return this.paths.length === 0 || this.paths.some(isIn);
    }

    private isNamed(file: string): boolean {
      return this.paths.some((named) => databaseOf(named) === databaseOf(file));
    }

    private latest(file: string): Version | undefined {
      return this.editsOf.get(file)?.at(-1)?.change.after;
    }

    /** A path that no checkpoint watches shows the user's change only on the disk. */
    private isChangedUnseen(file: string): boolean {
      return this.latest(file)?.kind !== "folder" && isOnDisk(file, this.latest(file)) === false;
    }

    private isInPlace(file: string, version?: Version): boolean {
      if (version?.kind === "uncovered" && isSameVersion(version, this.latest(file))) return false;
      return isOnDisk(file, version) ?? isSameVersion(version, this.latest(file));
    }

    /** Puts back what one call destroyed or changed. Taking back a restore is exact. */
    undo(operation: Operation): Plan {
      const plan = emptyPlan(this.history);
      const replaced = operation.changes.filter(({ before }) => before && before.kind !== "folder");
      const inTheWay = new Set(replaced.map((change) => change.path));
      for (const change of operation.changes.filter((it) => this.isChosen(it.path))) {
        const { path: file, before, after, unstaged } = change;
        const isObstacle =
          inTheWay.has(databaseOf(file)) || Files.findUp(file, (it) => inTheWay.has(it));
        const isMerelyNew =
          !before && !unstaged && !isObstacle && operation.call.claim !== "restore";
        if (!isMerelyNew) this.takeBack(plan, operation, change);
        else if (after?.kind !== "folder" && lstat(file)) plan.created.push(file);
      }
      plan.repositories = this.stillGone(operation.vanished);
      if (this.paths.length) return plan;
      return {
        ...plan,
        refs: operation.refs.filter((ref) => this.isStillMissing(ref)),
        undoes: [operation.call.id],
      };
    }

    private takeBack(
      plan: Plan,
      operation: Operation,
      { path: file, before, unstaged }: Snapshots.Change,
    ): void {
      const step = { path: file, version: before, staged: unstaged };
      if (this.isInPlace(file, before)) {
        if (unstaged && !operation.isUndone) plan.steps.push(step);
        return;
      }
      const isUsers = (edit: Journal.Edit): boolean =>
        edit.index > operation.lastIndex && edit.by.length === 0;
      const hasUserChangedIt = this.editsOf.get(file)?.some(isUsers) || this.isChangedUnseen(file);
      if (this.isNamed(file) || !hasUserChangedIt) plan.steps.push(step);
      else if (before?.kind !== "folder") plan.usersOwn.push(file);
    }

    private stillGone(repositories: Snapshots.RepositoryState[]): Snapshots.RepositoryState[] {
      return repositories.filter(
        ({ root, commonDir, isLinked }) =>
          this.isChosen(commonDir) && !isLinked && !this.scan.repositoryAt(root),
      );
    }

    private isStillMissing({ root, name, commit, isDeleted }: Snapshots.RefChange): boolean {
      const repository = this.scan.repositoryAt(root);
      const refs = repository?.refs;
      if (!repository || !refs) return false;
      if (isDeleted && name !== "refs/stash" && refs.commits[name] === undefined) return true;
      return repository.unreachable([commit], Inventory.tipsOf(refs)).size > 0;
    }

    /**
     * The call that a plain `guard undo` means: in the last turn that has one, the latest that
     * destroyed something irreplaceable, else the latest that changed something.
     */
    defaultUndo(): { operation: Operation; plan: Plan } | undefined {
      const operations = this.history.operations.filter(
        (operation) => operation.call.claim !== "restore" && !operation.isUndone,
      );
      const turns = Basics.groupBy(operations.toReversed(), (operation) => operation.turnIndex);
      for (const turn of turns.values()) {
        const gravestFirst = turn.filter(gravityOf).sort((a, b) => gravityOf(b) - gravityOf(a));
        for (const operation of gravestFirst) {
          const plan = this.undo(operation);
          if (!isEmpty(plan) || plan.usersOwn.length) return { operation, plan };
        }
      }
      return undefined;
    }

    /** The latest saved version of the chosen paths that differs from what is there. */
    latestVersions(): Plan {
      const plan = emptyPlan(this.history);
      const differs = ({ change }: Journal.Edit): boolean =>
        change.before !== undefined &&
        change.before.kind !== "uncovered" &&
        !this.isInPlace(change.path, change.before);
      for (const chosen of this.paths) {
        const edits = this.history.edits.filter(
          ({ change }) => contains(chosen, databaseOf(change.path)) || chosen === change.path,
        );
        const ofFiles = edits.filter(({ change }) => change.before?.kind !== "folder");
        const index = ofFiles.findLast(differs)?.index;
        const isSidecar = ({ change }: Journal.Edit): boolean =>
          change.path !== databaseOf(change.path);
        const together = edits.filter(
          (edit) => edit.index === index && (differs(edit) || isSidecar(edit)),
        );
        plan.steps.push(
          ...together.map(({ change }) => ({ path: change.path, version: change.before })),
        );
      }
      return plan;
    }

    /**
     * Takes back all that agents did after a line. Where the user edited too, back to that edit.
     */
    rewind(since: number): Plan {
      const plan = emptyPlan(this.history);
      for (const [file, all] of this.editsOf) {
        const later = all.filter((edit) => edit.index > since);
        const { rest: edits } = Basics.splitAt(later, (edit) => edit.by.length > 0);
        if (edits.length > 0 && this.isChosen(file)) this.rewindFile(plan, file, edits);
      }
      const operations = this.history.operations.filter((operation) => operation.index >= since);
      plan.repositories = this.stillGone(operations.flatMap((operation) => operation.vanished));
      if (this.paths.length === 0) plan.undoes = operations.map((operation) => operation.call.id);
      return withoutBusyFolders(plan);
    }

    /** `edits` begin with an agent's. Only those after the user's last edit are taken back. */
    private rewindFile(plan: Plan, file: string, edits: Journal.Edit[]): void {
      let undone = edits;
      if (!this.isNamed(file)) {
        const usersLast = edits.findLastIndex((edit) => edit.by.length === 0);
        undone = this.isChangedUnseen(file) ? [] : edits.slice(usersLast + 1);
      }
      const isFolder = edits[0].change.before?.kind === "folder";
      if (undone.length < edits.length && !isFolder) plan.usersOwn.push(file);
      const version = undone.at(0)?.change.before;
      if (undone.length > 0 && !this.isInPlace(file, version)) {
        plan.steps.push({ path: file, version });
      }
    }

    /** The last turn that a rewind would take something back from. */
    defaultRewind(): { since: number; plan: Plan } | undefined {
      const operations = this.history.operations.filter(
        (operation) => operation.call.claim !== "restore" && operation.changes.length > 0,
      );
      const turns = Basics.unique(operations.map((operation) => operation.turnIndex));
      for (const since of turns.sort((a, b) => b - a)) {
        const plan = this.rewind(since);
        if (!isEmpty(plan)) return { since, plan };
      }
      return undefined;
    }
  }

  /** A folder that an agent made stays while it holds something that is not being removed. */
  function withoutBusyFolders(plan: Plan): Plan {
    const removed = new Set(plan.steps.filter((step) => !step.version).map((step) => step.path));
    for (const folder of [...removed].sort().reverse()) {
      if (lstat(folder)?.isDirectory() && !Files.pathsIn(folder).every((it) => removed.has(it))) {
        removed.delete(folder);
      }
    }
    return { ...plan, steps: plan.steps.filter((step) => step.version || removed.has(step.path)) };
  }

  /** What a call did, as a plain `guard undo` ranks it. "Work" is what git cannot bring back. */
  const GRAVITY = {
    nothing: 0,
    changedCommitted: 1,
    removedOutput: 2,
    changedWork: 3,
    destroyedWork: 4,
  };
  function gravityOf({ changes, refs, vanished }: Operation): number {
    const real = changes.filter((change) => !Snapshots.wasSpare(change));
    // A stash that went while files changed was popped, not dropped.
    const isDropped = (ref: Snapshots.RefChange): boolean =>
      ref.isGone && (ref.name !== "refs/stash" || real.length === 0);
    const hasLostHistory = refs.some(isDropped) || vanished.some((it) => !it.isLinked);
    if (hasLostHistory || real.some(Snapshots.destroys)) return GRAVITY.destroyedWork;
    const wasIrreplaceable = ({ before, isKept, unstaged }: Snapshots.Change): boolean =>
      (before?.kind === "file" && !isKept) || before?.kind === "link" || unstaged !== undefined;
    if (real.some(wasIrreplaceable) || refs.length > 0) return GRAVITY.changedWork;
    if (changes.some(Snapshots.wasSpare)) return GRAVITY.removedOutput;
    return real.some(({ before }) => before) ? GRAVITY.changedCommitted : GRAVITY.nothing;
  }

  // ---- Getting versions out

  /** Makes each version of a plan available as a file or a link, checked, in a private folder. */
  export class Sources {
    private readonly checkedOut = new Map<string, string>();

    constructor(
      private readonly scan: Scan,
      plan: Plan,
      private readonly scratch: string,
    ) {
      const committed = plan.steps.flatMap(({ path: file, version }) =>
        version?.kind === "committed" ? [{ file, ...version }] : [],
      );
      for (const [root, blobs] of Basics.groupBy(committed, (it) => it.root)) {
        this.checkOut(root, plan.commonDirs.get(root) ?? `${root}/.git`, blobs);
      }
    }

    /** One run of git writes them all, through an index of guard's own. */
    private checkOut(
      root: string,
      oldCommonDir: string,
      blobs: ({ file: string } & Inventory.Blob)[],
    ): void {
      const { env, git } = this.scan;
      const repository = this.scan.repositoryAt(root);
      const vault = new Store.Vault(env, repository?.commonDir ?? oldCommonDir);
      // Where the repository has gone, the scratch folder stands in for its working tree.
      const gitDir = lstat(`${oldCommonDir}/objects`) ? oldCommonDir : vault.gitDir;
      const place = (repository ?? new Inventory.Repository(git, this.scratch, gitDir))
        .disarmedPlace;
      const folder = `${this.scratch}/${Basics.newId(root)}`;
      const variables = {
        GIT_INDEX_FILE: `${folder}.index`,
        ...(vault.exists && vault.asAlternate),
      };
      const entries = blobs.map(
        ({ file, id, mode }) => `${mode} ${id}\t${Files.nameIn(root, file)}\0`,
      );
      const input = entries.join("");
      git.bytes(place, "update-index", { flags: ["-z", "--index-info"], input, variables });
      git.bytes(place, "checkout-index", {
        flags: ["--all"],
        options: [["--prefix", `${folder}/`]],
        variables,
      });
      for (const { file } of blobs) {
        const copy = `${folder}/${Files.nameIn(root, file)}`;
        if (repository) fillLfsPointer(repository, copy);
        if (lstat(copy)) this.checkedOut.set(file, copy);
      }
    }

    /** Creates `draft` as a copy of the version. It refuses, with the cause, if there is none. */
    copy(file: string, version: Version, draft: string): void {
      demand(version.kind !== "uncovered", "guard had no copy of it");
      if (version.kind === "folder") return;
      if (version.kind === "link") {
        fs.symlinkSync(native(version.target), native(draft));
        return;
      }
      const source =
        version.kind === "file"
          ? Store.verified(this.scan.env, version.hash)
          : this.checkedOut.get(file);
      demand(source, "git no longer has the commit that held it");
      const target = Files.linkTarget(source);
      if (target !== undefined) fs.symlinkSync(native(target), native(draft));
      else fs.copyFileSync(native(source), native(draft), fs.constants.COPYFILE_FICLONE);
      if (version.kind === "file") fs.chmodSync(native(draft), version.mode);
    }

    /** Why a version cannot be had, if it cannot. */
    problemWith({ path: file, version }: Step): string | undefined {
      return problemOf(() => {
        demand(version?.kind !== "uncovered", "guard had no copy of it");
        if (version?.kind === "file") Store.verified(this.scan.env, version.hash);
        const isMissing = version?.kind === "committed" && !this.checkedOut.has(file);
        demand(!isMissing, "git no longer has the commit that held it");
      });
    }
  }

  /** With its filters off, git writes an LFS file's pointer, not its content. */
  function fillLfsPointer(repository: Inventory.Repository, copy: string): void {
    const hash = /^version \S+\noid sha256:(\w+)\n/.exec(Files.peekText(copy, 300) ?? "")?.[1];
    const object = hash && repository.lfsObject(hash);
    if (object && lstat(object)) fs.writeFileSync(native(copy), fs.readFileSync(object));
  }

  /** Runs `work` with a private temp folder, which is gone afterwards. */
  export function withScratch<T>(env: Basics.Environment, work: (scratch: string) => T): T {
    const scratch = fs.mkdtempSync(`${Files.isFolder(env.temp) ? env.temp : os.tmpdir()}/guard-`);
    try {
      return work(scratch);
    } finally {
      Files.remove(scratch);
    }
  }

  // ---- Carrying out

  export interface Outcome {
    /** `guard undo` takes the restore back by this. */
    id: string;
    restored: string[];
    removed: string[];
    notes: string[];
    failures: string[];
  }

  /** Carries out a plan as a call of its own, so that whatever it replaces is saved first. */
  export function carryOut(project: Checkpoints.Project, plan: Plan, command: string): Outcome {
    return withScratch(project.scan.env, (scratch) =>
      new Restorer(project, plan, command).run(scratch),
    );
  }

  class Restorer {
    private readonly outcome: Outcome = {
      id: Basics.newId(),
      restored: [],
      removed: [],
      notes: [],
      failures: [],
    };
    private readonly scan: Scan;
    private readonly suffix: string;

    constructor(
      private readonly project: Checkpoints.Project,
      private readonly plan: Plan,
      private readonly command: string,
    ) {
      this.scan = project.scan;
      this.suffix = `restored-${plan.undoes[0] ?? this.outcome.id}`;
    }

    run(scratch: string): Outcome {
      const { id } = this.outcome;
      const paths = this.plan.steps.map((step) => step.path);
      const needsOwnCopy = (file: string): boolean =>
        !this.project.isInProject(file) ||
        this.project.snapshot.entries.get(file)?.version?.kind === "uncovered";
      const call: Journal.Call = {
        id,
        claim: "restore",
        agent: "guard",
        session: "",
        command: this.command,
      };
      const extra = { roots: [], files: paths.filter(needsOwnCopy), spares: [] };
      this.project.begin({ ...call, paths, undoes: this.plan.undoes }, extra);
      const isSaved = (file: string): boolean =>
        !lstat(file) ||
        Boolean(lstat(file)?.isDirectory()) ||
        this.project.holds(file) ||
        this.scan.isCommitted(file);
      const unsaved = new Set(paths.filter((file) => !isSaved(file)));
      for (const state of this.plan.repositories) {
        this.attempt(state.commonDir, () => this.revive(state));
      }
      this.scan.refresh();
      const sources = new Sources(this.scan, this.plan, scratch);
      const steps = this.possibleSteps(sources, unsaved);
      this.changeFiles(steps, sources);
      for (const step of steps.filter((it) => it.staged)) {
        this.attempt(step.path, () => this.restage(step));
      }
      for (const ref of this.plan.refs.toReversed()) {
        this.attempt(ref.name, () => this.restoreRef(ref));
      }
      this.scan.refresh();
      // One that is left open counts as undoing nothing, so that the next undo tries again.
      if (this.outcome.failures.length) this.project.catchUp();
      else this.project.end(id);
      return this.outcome;
    }

    private attempt(name: string, work: () => void): void {
      const problem = problemOf(work);
      if (problem) this.outcome.failures.push(`${name}: ${problem}`);
    }

    /** Leaves out what cannot be done safely, and with it the other files of the same database. */
    private possibleSteps(sources: Sources, unsaved: Set<string>): Step[] {
      const impossible = new Set<string>();
      for (const step of this.plan.steps) {
        const problem = unsaved.has(step.path)
          ? "guard could not save what stands there now"
          : sources.problemWith(step);
        if (!problem) continue;
        impossible.add(databaseOf(step.path));
        this.outcome.failures.push(`${step.path}: ${problem}`);
      }
      return this.plan.steps.filter((step) => !impossible.has(databaseOf(step.path)));
    }

    /**
     * Removals go from the inside out, folders are made from the outside in, and modes come last.
     */
    private changeFiles(steps: Step[], sources: Sources): void {
      const sorted = steps.toSorted((one, other) => (one.path < other.path ? -1 : 1));
      const isInTheWay = ({ path: file, version }: Step): boolean =>
        !version || (version.kind === "folder") !== lstat(file)?.isDirectory();
      for (const step of sorted.toReversed().filter(isInTheWay)) {
        this.attempt(step.path, () => this.remove(step));
      }
      for (const { path: file, version } of sorted) {
        if (version) this.attempt(file, () => this.put(file, version, sources));
      }
      for (const { path: file, version } of sorted.toReversed()) {
        const isFolder = version?.kind === "folder" && lstat(file)?.isDirectory();
        if (isFolder) this.attempt(file, () => fs.chmodSync(native(file), version.mode));
      }
    }

    private remove({ path: file, version }: Step): void {
      const stats = lstat(file);
      if (!stats || Files.realPath(path.dirname(file)) !== path.dirname(file)) return;
      if (stats.isDirectory()) {
        Basics.unless(Basics.hasCode("ENOTEMPTY", "EEXIST"), () => fs.rmdirSync(native(file)));
        return;
      }
      fs.unlinkSync(native(file));
      if (!version) this.outcome.removed.push(file);
    }

    /** Nothing that still stands in the way is removed, and no link is written through. */
    private freePlaceFor(file: string, version: Version): string {
      const above = Files.findUp(path.dirname(file), lstat) ?? "/";
      const link = Files.findUp(above, (folder) => lstat(folder)?.isSymbolicLink());
      const obstacle = link ?? (lstat(above)?.isDirectory() ? undefined : above);
      if (obstacle) return `${obstacle}.${this.suffix}${file.slice(obstacle.length)}`;
      return version.kind !== "folder" && lstat(file)?.isDirectory()
        ? `${file}.${this.suffix}`
        : file;
    }

    private put(file: string, version: Version, sources: Sources): void {
      if (version.kind !== "folder" && isOnDisk(file, version)) return;
      const target = this.freePlaceFor(file, version);
      fs.mkdirSync(native(version.kind === "folder" ? target : path.dirname(target)), {
        recursive: true,
      });
      if (version.kind === "folder") {
        if (!this.plan.steps.some((step) => step.path.startsWith(`${file}/`))) {
          this.outcome.restored.push(`${target}/`);
        }
        return;
      }
      const draft = `${path.dirname(target)}/.guard-restoring`;
      try {
        Files.remove(draft);
        sources.copy(file, version, draft);
        fs.renameSync(native(draft), native(target));
      } finally {
        Files.remove(draft);
      }
      // SQLite's shared memory describes the files that were there before.
      if (lstat(`${databaseOf(target)}-shm`)) Files.remove(`${databaseOf(target)}-shm`);
      this.outcome.restored.push(target);
    }

    private restage({ path: file, staged, version }: Step): void {
      const repository = staged && this.scan.repositoryAt(staged.root);
      if (!staged || !repository) return;
      const hash = staged.hash ?? (version?.kind === "file" ? version.hash : undefined);
      if (hash) {
        const paths = [Store.verified(this.scan.env, hash)];
        repository.lines("hash-object", { flags: ["-w", "--no-filters"], paths });
      }
      const hasBlob = repository.lines("cat-file", { flags: ["-e", staged.id] });
      const input = `${staged.mode} ${staged.id}\t${Files.nameIn(staged.root, file)}\0`;
      const command = { flags: ["-z", "--index-info"], input };
      const isDone =
        hasBlob && this.scan.git.lines(repository.disarmedPlace, "update-index", command);
      demand(isDone, "what was staged could not be staged again");
      this.outcome.notes.push(`staged ${file} as it was`);
    }

    /** A name that is taken by now gets a neighbour. No ref is ever moved. */
    private restoreRef({ root, name, commit, message }: Snapshots.RefChange): void {
      const repository = this.scan.repositoryAt(root);
      demand(repository, "its repository has gone");
      new Store.Vault(this.scan.env, repository.commonDir).giveBack(repository, [commit]);
      const wanted = name === "HEAD" ? "refs/heads/detached" : name;
      const made =
        name === "refs/stash"
          ? storeStash(repository, { commit, message: message ?? this.suffix }) && name
          : [wanted, `${wanted}-${this.suffix}`].find((ref) =>
              repository.lines("update-ref", { paths: [ref, commit, ""] }),
            );
      demand(made, `git could not restore it at ${commit}`);
      this.outcome.notes.push(`restored ${describeRef(made)} at ${commit.slice(0, 12)}`);
    }

    /** Builds a `.git` again from its vault: objects, settings, refs, stashes and index. */
    private revive(state: Snapshots.RepositoryState): void {
      const { root, commonDir, refs, settings, lacksPast } = state;
      const { env, git } = this.scan;
      const vault = new Store.Vault(env, commonDir);
      demand(!lacksPast, "its history was too large for guard to keep");
      demand(vault.exists, "the store does not hold its history");
      fs.mkdirSync(native(root), { recursive: true });
      const format = refs.head?.length === 64 ? "sha256" : "sha1";
      const flags = ["-q", "--template="];
      demand(
        git.lines({}, "init", { flags, options: [["--object-format", format]], paths: [root] }),
        "git init failed",
      );
      for (const pack of vault.packs) {
        fs.copyFileSync(pack, `${commonDir}/objects/pack/${path.basename(pack)}`);
      }
      for (const [name, { version }] of Object.entries(settings)) {
        if (version?.kind !== "file" || version.size > MB) continue;
        const text = fs.readFileSync(Store.verified(env, version.hash), "utf8");
        // The new repository keeps its refs in files, whatever the old one did.
        Files.writeWhole(
          `${commonDir}/${name}`,
          text.replace(/^\s*refstorage = .*\n/im, ""),
          version.mode,
        );
      }
      this.reviveRefs(new Inventory.Repository(git, root, commonDir), refs);
      this.outcome.notes.push(`restored the repository ${commonDir}`);
      if (vault.isWhole) return;
      const commands = "git fetch --refetch && git reset -q && git checkout-index --all";
      this.outcome.notes.push(
        `What its remotes hold was not kept. To get that, run there: ${commands}`,
      );
    }

    private reviveRefs(repository: Inventory.Repository, refs: Inventory.Refs): void {
      // Written as git packs them, since a ref into history that only a remote has would be
      // refused.
      const lines = Object.entries(refs.commits).map(([name, commit]) => `${commit} ${name}\n`);
      Files.writeWhole(`${repository.commonDir}/packed-refs`, lines.join(""), 0o644);
      const head = refs.branch ? `ref: ${refs.branch}` : refs.head;
      if (head) Files.writeWhole(`${repository.commonDir}/HEAD`, `${head}\n`, 0o644);
      for (const stash of refs.stashes.toReversed()) storeStash(repository, stash);
      if (refs.head) repository.lines("read-tree", { flags: ["HEAD"] });
    }
  }

  function storeStash(
    repository: Inventory.Repository,
    { commit, message }: Inventory.Stash,
  ): boolean {
    const command = { flags: ["--create-reflog", "-m", message], paths: ["refs/stash", commit] };
    return repository.lines("update-ref", command) !== undefined;
  }

  /** "branch wip", "tag v1" or "stash". */
  export function describeRef(name: string): string {
    return name
      .replace("refs/heads/", "branch ")
      .replace("refs/tags/", "tag ")
      .replace("refs/", "");
  }
}

/** Keeps the store within its limits, forgets on request, and brings saves of format 1 along. */
namespace Upkeep {
  const { MB, MINUTE, LIMIT, stored, sum } = Basics;
  const { contains, lstat, pathsIn } = Files;
  type Environment = Basics.Environment;
  type Version = Snapshots.Version;

  /** Tidying starts at the first share of the cap, and goes down to the second. */
  const FULL = 0.85;
  const ROOMY = 0.7;
  /** A checkpoint under way has copies that nothing refers to yet. */
  const GRACE_MS = 10 * MINUTE;
  const PATIENCE_MS = 30_000;

  /** Starts `guard tidy` in a process of its own if that is due, so that no call waits for it. */
  export function tidySoon(env: Environment, limits: Settings.Limits): void {
    const { bytes, day, tidiedDay, isShort } = Store.readLedger(env);
    const isDue = isShort || day > tidiedDay || bytes > FULL * limits.maxStoreMB * MB;
    const attempt = Store.folder(env, "tidy.started");
    if (!isDue || Math.abs(Files.ageOf(attempt)) < MINUTE) return;
    Files.writeWhole(attempt, "");
    startDetached(env, "tidy");
  }

  /** Starts a guard command that outlives this process, with none of a project's variables. */
  export function startDetached(env: Environment, command: string): void {
    const variables = { ...env.variables, HOME: env.home };
    const options = { cwd: "/", env: variables, detached: true, stdio: "ignore" } as const;
    const child = childProcess.spawn(process.execPath, [__filename, command], options);
    // If it cannot start now, the next call tries again.
    child.on("error", () => undefined).unref();
  }

  export function projectFolders(env: Environment): string[] {
    return pathsIn(Store.folder(env, "projects"));
  }

  function bytesBelow(file: string): number {
    const stats = lstat(file);
    return stats?.isDirectory() ? sum(pathsIn(file).map(bytesBelow)) : (stats?.size ?? 0);
  }

  export function storeBytes(env: Environment): number {
    return bytesBelow(Store.folder(env));
  }

  /** What goes first when room is needed. */
  const WORTH = { inBetween: 0, replaced: 1, current: 2, destroyed: 3 };

  /** A copy or a vault that something refers to. */
  interface Holding {
    file: string;
    bytes: number;
    worth: number;
    /** When it was last referred to. */
    at: number;
  }

  class Holdings {
    readonly byFile = new Map<string, Holding>();

    constructor(private readonly env: Environment) {}

    private add(file: string, worth: number, at: number): void {
      const known = this.byFile.get(file) ?? { file, bytes: bytesBelow(file), worth, at };
      this.byFile.set(file, {
        ...known,
        worth: Math.max(known.worth, worth),
        at: Math.max(known.at, at),
      });
    }

    private addCopy(hash: string | undefined, worth: number, at: number): void {
      if (hash) this.add(Store.objectFile(this.env, hash), worth, at);
    }

    private addRepository(state: Snapshots.RepositoryState, worth: number, at: number): void {
      this.add(new Store.Vault(this.env, state.commonDir).gitDir, worth, at);
      for (const { version } of Object.values(state.settings)) {
        this.addCopy(hashOf(version), worth, at);
      }
    }

    addProject(snapshot: Snapshots.Snapshot | undefined, lines: Journal.Line[]): void {
      for (const { version, staged } of snapshot?.entries.values() ?? []) {
        this.addCopy(hashOf(version), WORTH.current, snapshot?.takenAt ?? 0);
        this.addCopy(staged?.hash, WORTH.current, snapshot?.takenAt ?? 0);
      }
      const hasLostRefs = lines.some((line) => line.refs?.some((ref) => ref.isGone));
      for (const state of snapshot?.repositories ?? []) {
        this.addRepository(
          state,
          hasLostRefs ? WORTH.destroyed : WORTH.current,
          snapshot?.takenAt ?? 0,
        );
      }
      const changedInTurn = new Set<string>();
      for (const line of lines) {
        this.addLine(line, changedInTurn);
        if (line.event.kind === "prompt") changedInTurn.clear();
      }
    }

    private addLine(
      { changes = [], vanished = [], at }: Journal.Line,
      changedInTurn: Set<string>,
    ): void {
      for (const change of changes) {
        const ifReplaced = changedInTurn.has(change.path) ? WORTH.inBetween : WORTH.replaced;
        const worth = Snapshots.destroysWork(change) ? WORTH.destroyed : ifReplaced;
        this.addCopy(hashOf(change.before), worth, at);
        this.addCopy(change.unstaged?.hash, WORTH.replaced, at);
        changedInTurn.add(change.path);
      }
      for (const state of vanished) this.addRepository(state, WORTH.destroyed, at);
    }
  }

  function hashOf(version?: Version): string | undefined {
    return version?.kind === "file" ? version.hash : undefined;
  }

  /**
   * The order of eviction: by worth, then the oldest of the replaced and the largest of the rest.
   * Small copies free next to nothing, so up to a quarter of the cap they are left to the last.
   */
  function evictionOrder(holdings: Holding[], capBytes: number): Holding[] {
    const isSmall = ({ bytes, worth }: Holding): boolean =>
      worth > WORTH.inBetween && bytes <= capBytes / 1000;
    const bySize = (one: Holding, other: Holding): number =>
      other.bytes - one.bytes || one.at - other.at;
    const amongEquals = (one: Holding, other: Holding): number =>
      one.worth < WORTH.current ? one.at - other.at : bySize(one, other);
    const ordered = holdings.toSorted(
      (one, other) => one.worth - other.worth || amongEquals(one, other),
    );
    const spared = new Set<Holding>();
    let room = capBytes / 4;
    for (const holding of ordered.toReversed().filter(isSmall)) {
      room -= holding.bytes;
      if (room >= 0) spared.add(holding);
    }
    return [...ordered.filter((it) => !spared.has(it)), ...ordered.filter((it) => spared.has(it))];
  }

  /** Drops what has expired and what nothing refers to; then evicts until there is room. */
  export function tidy(env: Environment, limits: Settings.Limits): void {
    const release = Files.lock(Store.folder(env, "tidy.lock"), PATIENCE_MS);
    try {
      const { day } = Store.readLedger(env);
      const holdings = new Holdings(env);
      for (const folder of projectFolders(env)) {
        const lines = expire(folder, day - limits.days);
        holdings.addProject(Checkpoints.readState(folder)?.snapshot, lines);
      }
      removeUnused(env, holdings);
      evict(env, [...holdings.byFile.values()], limits.maxStoreMB * MB);
      repackVaults(env);
      const ledger = Store.readLedger(env);
      Store.writeLedger(env, { ...ledger, bytes: storeBytes(env), tidiedDay: day, isShort: false });
    } finally {
      release();
    }
  }

  /**
   * Cuts the old start off a journal, and returns the rest. A project with none left goes whole.
   */
  function expire(folder: string, oldestDay: number): Journal.Line[] {
    const file = `${folder}/journal.jsonl`;
    const lines = [...Journal.linesBackwards(file)].reverse();
    const { before: expired, rest } = Basics.splitAt(lines, (line) => line.day >= oldestDay);
    if (expired.length === 0) return lines;
    Checkpoints.whileLocked(folder, PATIENCE_MS, () => {
      const kept = [...Journal.linesBackwards(file)].reverse().slice(expired.length);
      if (kept.length) writeJournal(file, kept);
      else Files.remove(folder);
    });
    return rest;
  }

  function writeJournal(file: string, lines: Journal.Line[]): void {
    Files.writeWhole(file, lines.map((line) => `${JSON.stringify(line)}\n`).join(""));
  }

  function removeUnused(env: Environment, holdings: Holdings): void {
    const objects = pathsIn(Store.folder(env, "objects")).flatMap(pathsIn);
    const others = ["vaults", "drafts"].flatMap((name) => pathsIn(Store.folder(env, name)));
    for (const file of [...objects, ...others]) {
      const isRecent = Math.abs(Date.now() - (lstat(file)?.ctimeMs ?? 0)) < GRACE_MS;
      if (!holdings.byFile.has(file) && !isRecent) Files.remove(file);
    }
  }

  function evict(env: Environment, holdings: Holding[], capBytes: number): void {
    const bytes = storeBytes(env);
    const overCap = bytes > FULL * capBytes ? bytes - ROOMY * capBytes : 0;
    let excess = Math.max(overCap, -Store.spareDiskBytes(env));
    const evicted = new Set<string>();
    for (const holding of evictionOrder(holdings, capBytes)) {
      // A disk that others have filled is no reason to give up the only copy of something.
      if (excess <= 0 || (overCap === 0 && holding.worth >= WORTH.current)) break;
      Files.remove(holding.file);
      evicted.add(path.basename(holding.file));
      excess -= holding.bytes;
    }
    disown(env, evicted);
  }

  /** Tells each project's latest snapshot that these copies are gone, so that it makes new ones. */
  function disown(env: Environment, hashes: Set<string>): void {
    const isGone = (entry: Snapshots.Entry): boolean =>
      hashes.has(hashOf(entry.version) ?? "") || hashes.has(entry.staged?.hash ?? "");
    const without = (entry: Snapshots.Entry): Snapshots.Entry => {
      const size = entry.version?.kind === "file" ? entry.version.size : 0;
      return isGone(entry)
        ? { ...entry, version: { kind: "uncovered", size }, staged: undefined }
        : entry;
    };
    for (const folder of hashes.size ? projectFolders(env) : []) {
      Checkpoints.whileLocked(folder, PATIENCE_MS, () => {
        const state = Checkpoints.readState(folder);
        if (!state) return;
        const entries = new Map(
          [...state.snapshot.entries].map(([file, entry]) => [file, without(entry)]),
        );
        const repositories = state.snapshot.repositories.map((repository) => {
          const kept = Object.entries(repository.settings).filter(([, entry]) => !isGone(entry));
          return { ...repository, settings: Object.fromEntries(kept) };
        });
        Checkpoints.writeState(folder, {
          ...state,
          snapshot: { ...state.snapshot, entries, repositories },
        });
      });
    }
  }

  /** Each commit adds a pack, and git slows down with their number. */
  function repackVaults(env: Environment): void {
    for (const gitDir of pathsIn(Store.folder(env, "vaults"))) {
      if (pathsIn(`${gitDir}/objects/pack`).length < 100) continue;
      new Inventory.GitRunner(env).bytes({ gitDir }, "repack", {
        flags: ["-q", "-a", "-d", "--keep-unreachable", "-n"],
      });
    }
  }

  /** Removes every copy of what stood at or below these paths. Returns how many there were. */
  export function forget(env: Environment, paths: string[]): number {
    const isChosen = (file: string): boolean =>
      paths.some((it) => contains(it, Snapshots.databaseOf(file)) || it === file);
    const hashes = new Set<string | undefined>();
    for (const folder of projectFolders(env)) {
      const changes = [...Journal.linesBackwards(`${folder}/journal.jsonl`)].flatMap(
        (line) => line.changes ?? [],
      );
      for (const { before, after, unstaged } of changes.filter((change) => isChosen(change.path))) {
        hashes.add(hashOf(before)).add(hashOf(after)).add(unstaged?.hash);
      }
      const entries = [...(Checkpoints.readState(folder)?.snapshot.entries ?? [])];
      for (const [, { version, staged }] of entries.filter(([file]) => isChosen(file))) {
        hashes.add(hashOf(version)).add(staged?.hash);
      }
    }
    const present = [...hashes]
      .filter(Basics.isDefined)
      .filter((hash) => lstat(Store.objectFile(env, hash)));
    for (const hash of present) Files.remove(Store.objectFile(env, hash));
    disown(env, new Set(present));
    if (present.length) {
      Store.writeLedger(env, { ...Store.readLedger(env), bytes: storeBytes(env) });
    }
    return present.length;
  }

  export function forgetAll(env: Environment): void {
    for (const name of ["store", "saved", "objects"]) Files.remove(stored(env, name));
  }

  // ---- Format 1

  /** saved/NAME/save.json. The copy of each file lies beside it, under the file's index. */
  interface OldSave {
    id: string;
    ts: string;
    project: string;
    command: string;
    kind: "routine" | "delete" | "undo";
    files: { path: string; mode: number; link?: string }[];
    refs: { repository: string; name: string; commit: string }[];
  }

  /** Turns each save of format 1 into a call at the start of its project's journal. */
  export function migrate(env: Environment, limits: Settings.Limits): void {
    const saved = stored(env, "saved");
    if (!Files.isFolder(saved)) return;
    const writer = new Store.Writer(env, limits);
    const saves = pathsIn(saved)
      .sort()
      .flatMap((folder) => {
        const save = Json.readOwn<OldSave>(`${folder}/save.json`);
        return save ? [{ ...save, folder }] : [];
      });
    for (const [project, own] of Basics.groupBy(saves, (save) => save.project)) {
      const folder = Store.projectFolder(env, project);
      Checkpoints.whileLocked(folder, LIMIT.checkpointMs, () => {
        const later = [...Journal.linesBackwards(`${folder}/journal.jsonl`)].reverse();
        const waiting = own.filter((save) => !later.some((line) => Journal.begins(line, save.id)));
        writeJournal(`${folder}/journal.jsonl`, [
          ...waiting.flatMap((save) => linesOf(save, writer)),
          ...later,
        ]);
        if (!Checkpoints.readState(folder)) {
          Checkpoints.writeState(folder, { project, snapshot: Snapshots.EMPTY, callScopes: [] });
        }
      });
    }
    writer.settle();
    for (const name of ["saved", "objects"]) Files.remove(stored(env, name));
  }

  function linesOf(save: OldSave & { folder: string }, writer: Store.Writer): Journal.Line[] {
    const { id, command, folder } = save;
    const versionOf = ({ mode, link }: OldSave["files"][0], index: number): Version => {
      if (link) return { kind: "link", target: link };
      const copy = `${folder}/${index}`;
      return lstat(copy)
        ? { kind: "file", mode, ...writer.putFile(copy) }
        : { kind: "uncovered", size: 0 };
    };
    // Format 1 did not record what the call left, so the present stands in for it.
    const changes = save.files.map((file, index): Snapshots.Change => {
      const stats = lstat(file.path);
      return {
        path: file.path,
        before: versionOf(file, index),
        after: stats && { kind: "uncovered", size: stats.size },
      };
    });
    const refs = save.refs.map(({ repository, name, commit }) => ({
      root: repository,
      name,
      commit,
      isDeleted: false,
      isGone: true,
    }));
    const when = { at: Date.parse(save.ts), day: writer.day };
    const undoes = lstat(`${folder}/undone`) ? [id] : [];
    const claim = save.kind === "undo" ? "restore" : "opaque";
    const call: Journal.Call = { id, claim, agent: "", session: "", command };
    const lines: Journal.Line[] = [
      { ...when, event: { kind: "begin", call } },
      { ...when, event: { kind: "end", id }, changes, refs },
    ];
    if (undoes.length === 0) return lines;
    const undo: Journal.Call = {
      ...call,
      id: Basics.newId(id),
      claim: "restore",
      paths: [],
      undoes,
    };
    return [
      ...lines,
      { ...when, event: { kind: "begin", call: undo } },
      { ...when, event: { kind: "end", id: undo.id } },
    ];
  }
}

/** guard's own long-running processes, each of which keeps a file about itself in run/. */
namespace Processes {
  /** A process rewrites or touches its file at least this often. */
  export const HEARTBEAT_MS = 20_000;

  export function fileOf(env: Basics.Environment, name: string): string {
    return Basics.stored(env, `run/${name}.json`);
  }

  export function isFresh(file: string): boolean {
    return Math.abs(Files.ageOf(file)) < 3 * HEARTBEAT_MS;
  }

  /** What a running process last wrote. After a restart of the machine, its id may be another's. */
  export function read<T extends { pid: number }>(file: string): T | undefined {
    const status = Json.readOwn<T>(file);
    return status && isFresh(file) && Basics.isAlive(status.pid) ? status : undefined;
  }

  /** The running processes whose names start so. */
  export function running<T extends { pid: number }>(env: Basics.Environment, prefix = ""): T[] {
    const files = Files.pathsIn(Basics.stored(env, "run"));
    const isWanted = (file: string): boolean =>
      path.basename(file).startsWith(prefix) && file.endsWith(".json");
    return files.filter(isWanted).flatMap((file) => read<T>(file) ?? []);
  }
}

/** Core. What a match puts at stake: which files and refs, and what guard cannot tell. */
namespace Stakes {
  const { LIMIT } = Basics;
  const { contains, lstat } = Files;
  const { isKnown, knownStart, show } = Values;
  type Value = Values.Value;
  type Item = Inventory.Item;
  type Match = Matcher.Match;
  type FileEffect = Effects.FileEffect;
  type Repository = Inventory.Repository;

  export interface Ref {
    repository: Repository;
    /** Such as refs/heads/wip, refs/stash, or HISTORY for all of them. */
    name: string;
  }

  export interface Stake {
    /** Irreplaceable files that the call destroys, or may. */
    files?: Item[];
    /** The call is seen to destroy them wholesale, not one by one. */
    isBulk?: boolean;
    /** It changes them only in part, as an editor does. */
    isPatch?: boolean;
    /** Files that are only named like build output. */
    spares?: Item[];
    /** Branches and stashes with commits that nothing else reaches, and whole histories. */
    refs?: Ref[];
    /** Why guard cannot tell what is at stake. */
    unknown?: string;
    /** The harm is not to a local file, so no copy helps. */
    isBeyondCopies?: boolean;
  }

  /** The call under judgement. */
  export interface Case {
    scan: Inventory.Scan;
    trace: Effects.Trace;
    temp: TempPaths;
    sessionStart: number;
    isPaused: boolean;
    /** Whether only this agent session has written what the file holds. */
    isAgentsWork(file: string): boolean;
    /** Whether the checkpoint has a copy of it already. */
    isCovered(item: Item): boolean;
  }

  // ---- Temp folders

  /** Paths in temp folders that a call or its session has brought about, or worked with. */
  export interface TempPaths {
    made: string[];
    used: string[];
  }

  /** Whether a path lies in a temp folder, with neither the home nor the project nearer to it. */
  export function isTemp({ env, rules, project }: Inventory.Scan, file: string): boolean {
    const isRoot = (folder: string): boolean =>
      folder === env.temp || rules.paths("tempRoot").has(folder);
    const nearest = Files.findUp(file, (it) => isRoot(it) || it === env.home || it === project);
    return nearest !== undefined && nearest !== file && isRoot(nearest);
  }

  /** The paths that a call's working steps name. Reading or deleting a path is no work with it. */
  export function namedPaths(trace: Effects.Trace): string[] {
    const { env } = trace.setting;
    const found = new Set<string>();
    const add = (folder: Value, name: string): void => {
      const file = Effects.absolute(folder, Basics.withHome(env, name));
      if (isKnown(file) && file.length < 1000 && found.size < 2000) found.add(file);
    };
    for (const step of trace.steps.filter(
      (it) => !it.place && !it.effects.some(Effects.isDelete),
    )) {
      for (const effect of step.effects.filter(Effects.isFileEffect)) {
        add("/", knownStart(effect.path));
      }
      if (step.onlyReads) continue;
      const { gitDir = "", workTree = "" } = step.git ?? {};
      const words = [
        step.folder,
        gitDir,
        workTree,
        ...step.args.args.slice(0, 200),
        ...step.assignments,
      ];
      for (const word of words.map(knownStart)) {
        for (const name of pathsInWord(word)) add(step.folder, name);
      }
    }
    return Basics.unique([...found].map((file) => Effects.physical(trace, file, true)));
  }

  /** A word may be a path, end in one as `--out=x` does, or hold some as inline code does. */
  function pathsInWord(word: string): string[] {
    if (word === "") return [];
    const inside = word.slice(0, 4000).match(/(?<![\w./~-])(?:~|\.\.)?\/[^\s'"`:,;()]+/g) ?? [];
    return [word, word.replace(/^-\w(?=[~./])|^[\w-]+=/, ""), ...inside.slice(0, 20)];
  }

  const MOST_TEMP_PATHS = 500;

  /** Adds the paths that one call names. One that does not exist yet will be the call's own. */
  export function withTempPaths(
    earlier: TempPaths,
    scan: Inventory.Scan,
    named: string[],
  ): TempPaths {
    const used = named.filter((file) => isTemp(scan, file));
    const isFirstMissing = (file: string): unknown =>
      !lstat(file) && !Files.isHidden(file) && lstat(path.dirname(file));
    const made = used
      .filter((file) => !lstat(file))
      .flatMap((file) => Files.findUp(file, isFirstMissing) ?? []);
    const latest = (files: string[]): string[] => Basics.unique(files).slice(-MOST_TEMP_PATHS);
    return { made: latest([...earlier.made, ...made]), used: latest([...earlier.used, ...used]) };
  }

  function isMadeTemp({ scan, temp }: Case, file: string): boolean {
    return isTemp(scan, file) && temp.made.some((made) => contains(made, file));
  }

  function isUsedTemp({ scan, temp }: Case, file: Value): boolean {
    const glob = Globs.compile(`${show(file, "*")}*`);
    const start = show(file, "*");
    const isRelated = (used: string): boolean =>
      contains(used, start) || contains(start, used) || (/[*?]/.test(start) && glob.test(used));
    return isTemp(scan, start) && temp.used.some(isRelated);
  }

  // ---- Files

  function hasContent({ stats }: Item): boolean {
    return stats.isSymbolicLink() || stats.size > 0;
  }

  /** Everything irreplaceable at or below a path, as one stake. */
  function stakeAt({ scan }: Case, file: string, isBulk: boolean): Stake {
    const target = scan.spelledOnDisk(file);
    const isGitFolder = path.basename(target) === ".git" && scan.repositoryAt(path.dirname(target));
    if (isGitFolder) return { refs: historiesAmong([isGitFolder]), isBulk };
    const { files, likelyOutput, unseen, repositories } = scan.survey(target);
    const isCertainOutput = (folder: string): boolean => scan.inClass("unmistakable", folder);
    const { files: inOutput, forbidden } = Inventory.filesBelow(
      likelyOutput,
      Inventory.MOST_ENTRIES,
      isCertainOutput,
    );
    const isPrecious = (item: Item): boolean => scan.inClass("precious", item.path);
    const strays = inOutput.filter(isPrecious).map((item) => ({ ...item, isStray: true }));
    const budget = {
      files: LIMIT.spareFiles,
      bytes: LIMIT.spareBytes,
      fileBytes: LIMIT.spareBytes,
    };
    return {
      files: [...files, ...strays].filter(hasContent),
      isBulk,
      spares: Snapshots.within(
        budget,
        inOutput.filter((item) => !isPrecious(item)),
      ),
      refs: historiesAmong(repositories),
      unknown: cannotLookInto([...unseen, ...forbidden]),
    };
  }

  function cannotLookInto(paths: string[]): string | undefined {
    return paths.length ? `guard cannot look into ${Basics.listed(paths)}.` : undefined;
  }

  export const HISTORY = "git history";

  function historiesAmong(repositories: Repository[]): Stake["refs"] {
    const own = repositories.filter(({ root, gitDir }) => gitDir === `${root}/.git`);
    return own
      .filter((it) => it.hasUnpushedCommits)
      .map((repository) => ({ repository, name: HISTORY }));
  }

  /** Such as /usr. Looking through all that such a step deletes would take long, to no end. */
  function wipesSystemFolder({ scan }: Case, effect: Effects.Effect): boolean {
    if (effect.kind !== "wipe" || !isKnown(effect.path)) return false;
    return path.dirname(effect.path) === "/" && scan.rules.paths("vital").has(effect.path);
  }

  function fileStakes(call: Case, effect: FileEffect, isLenient: boolean): Stake[] {
    const file = effect.path;
    if (!isKnown(file)) {
      return Effects.isDelete(effect) ? uncertainStakes(call, effect, isLenient) : [];
    }
    if (isMadeTemp(call, file)) return [];

    const stats = lstat(file);
    if (!stats && !Files.isHidden(file)) return isLenient ? [] : missingStakes(call, effect, file);
    if (stats?.isDirectory() && effect.kind !== "wipe") return [];
    return [presentStake(call, effect, file, stats?.isDirectory() ?? false)];
  }

  function presentStake(call: Case, effect: FileEffect, file: string, isFolder: boolean): Stake {
    const isWholesale = Effects.isDelete(effect) && (effect.isBulk === true || isFolder);
    const stake = stakeAt(call, file, isWholesale && !effect.isCopied && !isUsedTemp(call, file));
    const isFresh = ({ stats: { mtimeMs } }: Item): boolean => mtimeMs >= call.sessionStart;
    // What appeared in a temp folder during the session is saved, whoever made it.
    if (isTemp(call.scan, file) && stake.files?.every(isFresh)) stake.isBulk = false;
    // A link holds no content. It is saved where that is free, and stops nothing.
    const files = stake.files?.filter((item) => item.stats.isFile());
    return { ...stake, files, isPatch: effect.kind === "patch" };
  }

  /** Outside the project, not finding a path proves nothing: the agent may see another disk. */
  function missingStakes(call: Case, effect: FileEffect, file: string): Stake[] {
    const { scan } = call;
    if (!Effects.isDelete(effect) || effect.isMade) return [];
    if (scan.inClass("unmistakable", file) || isUsedTemp(call, file)) return [];
    const isInProject = contains(scan.project, file) && !isTemp(scan, file);
    const isOneFile = effect.kind === "delete" || effect.isBulk;
    if (Files.isFolder(scan.project) && (isInProject || isOneFile)) return [];
    return [
      {
        unknown: `guard does not find ${file}, and so cannot tell what it holds where the agent runs.`,
      },
    ];
  }

  /**
   * A delete of a partly unknown path: whatever it could match, and what it is if that is empty.
   */
  function uncertainStakes(call: Case, effect: FileEffect, isLenient: boolean): Stake[] {
    const { scan } = call;
    const file = effect.path;
    if (scan.inClass("unmistakable", show(file)) && !show(file).includes("/..")) return [];
    if (knownStart(file) === "") {
      return isLenient ? [] : [{ unknown: "guard cannot work out which files this deletes." }];
    }
    const possible = stakeOfPattern(call, file);
    const top = topOf(file);
    const isConfined =
      contains(scan.project, top) || isUsedTemp(call, file) || isMadeTemp(call, top);
    if (isLenient) return isConfined ? [{ spares: possible.spares }] : [];
    const mayHarm =
      possible.files?.length || possible.refs?.length || possible.unknown || !lstat(top);
    if (!isConfined && mayHarm) {
      return [{ unknown: `guard cannot work out what ${show(file)} is, outside the project.` }];
    }
    if (Values.has(file, "listed") || effect.kind !== "wipe") return [possible];
    return [
      possible,
      { ...stakeOfPattern(call, path.normalize(show(file, ""))), isBulk: !isUsedTemp(call, file) },
    ];
  }

  /** The deepest folder that a partly unknown path, or a glob, is sure to stay in. */
  function topOf(file: Value): string {
    const start = knownStart(file).replace(/[*?[].*/s, "");
    if (start === file) return path.resolve(start);
    const head = start.replace(/[^/]*$/, "");
    const climbs = show(file)
      .slice(head.length)
      .split("/")
      .filter((name) => name === "..");
    return path.resolve(head, ...climbs);
  }

  /** The irreplaceable files that a path with stars or unknown parts could stand for. */
  function stakeOfPattern(call: Case, file: Value): Stake {
    const top = topOf(file);
    const pattern = show(file, "*").replace(/\/+$/, "");
    if (!/[*?[]/.test(pattern)) return stakeAt(call, top, false);
    const below = pattern.slice(Files.join(top, "").length).replace(/\/\.(?=\/)/g, "");
    const mayBeAnything = below.includes("..") || !contains(top, pattern);
    const [firstName] = below.split("/");
    const first = Globs.compile(mayBeAnything ? "*" : firstName);
    const children = Files.children(top)?.filter(({ name }) => first.test(name));
    if (!children) return { unknown: `guard cannot look into ${top}.` };
    // An unknown part may stand for several names, or for none: `a/*/b` also matches `a/b`.
    const globs = [below, below.replace(/^\*\//, "")]
      .flatMap((it) => [it, `${it}/*`])
      .map((it) => Globs.compile(it));
    const isMatch = (item: Item): boolean =>
      mayBeAnything || globs.some((glob) => glob.test(Files.nameIn(top, item.path)));
    const names = children
      .map(({ name }) => Files.join(top, name))
      .filter((it) => !it.endsWith("/.git"));
    const stakes = names
      .filter((it) => !isMadeTemp(call, it))
      .map((it) => stakeAt(call, it, false));
    return {
      files: stakes.flatMap((stake) => stake.files ?? []).filter(isMatch),
      spares: stakes.flatMap((stake) => stake.spares ?? []).filter(isMatch),
      unknown: stakes.find((stake) => stake.unknown)?.unknown,
    };
  }

  /** A move into a temp folder or build output, where a later delete would pass. */
  function movedStakes(call: Case, { path: source, text: into }: FileEffect): Stake[] {
    const { scan } = call;
    if (!isKnown(source) || !isKnown(into) || isMadeTemp(call, source)) return [];
    // Asking about the folder, where that will do, is one question for many files.
    const output = [path.dirname(into), into].find((it) => scan.inClass("regenerable", it));
    const isIgnoredOutput = (): boolean =>
      output !== undefined && scan.isIgnored(`${output}/guard-probe`);
    const isDisposable =
      isTemp(scan, into) || scan.inClass("unmistakable", into) || isIgnoredOutput();
    return isDisposable ? [{ ...stakeAt(call, source, false), spares: [] }] : [];
  }

  /** A change to a path that the user protects, or to a folder with one in it. */
  function protectedStakes({ scan }: Case, effect: FileEffect): Stake[] {
    if (scan.rules.paths("protected").isEmpty) return [];
    const isProtected = (file: string): boolean => scan.inClass("protected", file);
    const takesFolder = isKnown(effect.path) && (effect.kind === "wipe" || effect.kind === "move");
    const tops = takesFolder ? [show(effect.path)] : [];
    const { files, forbidden, isCutShort } = Inventory.filesBelow(tops, LIMIT.globEntries);
    const paths = [show(effect.path), show(effect.named), ...files.map((item) => item.path)];
    if (paths.some(isProtected)) return [{ isBeyondCopies: true }];
    // A protected file may lie in what was not seen.
    return [{ unknown: cannotLookInto(isCutShort ? tops : forbidden) }];
  }

  // ---- Git

  /** One git command in the repository that it would use. */
  interface GitCall {
    call: Case;
    repository: Repository;
    step: Effects.Step;
    args: Arguments.Parsed;
    /** The folder that its paths are relative to. */
    folder: string;
  }

  /** Undefined if git could not answer. */
  type GitCheck = (git: GitCall) => Stake[] | undefined;
  type Check = (call: Case, match: Match, isLenient: boolean) => Stake[];

  /**
   * Finds the repository for a check. One that guard cannot see is at risk if work is discarded.
   */
  function inRepository(check: GitCheck, discards: (step: Effects.Step) => boolean): Check {
    return (call, { step, args }, isLenient) => {
      if (!step?.git || !args) return [];
      const { folder } = step.git;
      const isMadeHere = Files.findUp(show(folder), (it) => call.trace.made.get(it)?.isRepository);
      if (isMadeHere) return discards(step) ? [stakeAt(call, isMadeHere, false)] : [];
      const here = visibleFolder(call, step, step.git);
      if (here !== undefined) return askRepository(check, call, step, args, here);
      return isLenient || !discards(step) ? [] : unseenRepository(call, folder);
    };
  }

  /**
   * Where git would run. In the project, a folder that is not there yet counts as the one above.
   */
  function visibleFolder(
    { scan }: Case,
    step: Effects.Step,
    { folder, gitDir = "", workTree = "" }: Effects.GitLocation,
  ): string | undefined {
    if (step.place || ![folder, gitDir, workTree].every(isKnown)) return undefined;
    const present = Files.findUp(show(folder), Files.stat) ?? "/";
    return present === folder || contains(scan.project, present)
      ? Files.realPath(present)
      : undefined;
  }

  function unseenRepository(call: Case, folder: Value): Stake[] {
    return isUsedTemp(call, folder)
      ? []
      : [{ unknown: `guard cannot look at the repository in ${show(folder)}.` }];
  }

  function askRepository(
    check: GitCheck,
    call: Case,
    step: Effects.Step,
    args: Arguments.Parsed,
    here: string,
  ): Stake[] {
    if (isMadeTemp(call, here)) return [];
    const repository = call.scan.repositoryFor({ ...step.git, folder: here });
    if (!repository) {
      return Files.gitRoot(here) ? [{ unknown: `git could not report on ${here}.` }] : [];
    }
    const folder = contains(repository.root, here) ? here : repository.root;
    const stakes = check({ call, repository, step, args, folder });
    if (!stakes) return [{ unknown: `git could not report on ${repository.root}.` }];
    const isCushioned = step.facts.has(Git.WORK_IS_KEPT) || isUsedTemp(call, repository.root);
    return isCushioned ? stakes.map((stake) => ({ ...stake, isBulk: false })) : stakes;
  }

  function itemsAt(files: string[]): Item[] {
    return Snapshots.itemsAt(files).filter((item) => item.stats.isFile() && hasContent(item));
  }

  /** The tracked paths that pathspecs select. With none, all. */
  function selector(
    { repository, folder }: GitCall,
    specs: string[],
  ): ((file: string) => boolean) | undefined {
    if (specs.length === 0) return () => true;
    const names = repository.lines("ls-files", {
      flags: ["-z", "--full-name"],
      paths: specs,
      folder,
    });
    const chosen = names && new Set(names.map((name) => Files.join(repository.root, name)));
    return chosen && ((file) => chosen.has(file));
  }

  /** Uncommitted edits under `specs`, and untracked files that `revision` would be written over. */
  function editStakes(git: GitCall, specs: string[], revision?: Value): Stake[] | undefined {
    const { call, repository, step, args, folder } = git;
    const { edits, index } = repository;
    const isChosen = selector(git, specs);
    if (!edits || !index || !isChosen) return undefined;
    const takesStaged = revision !== undefined || args.has("-S|--staged|-f|--force");
    const isAtStake = ({ isUnstaged, staged }: Inventory.Edit): boolean =>
      isUnstaged || (takesStaged && !(staged && repository.isOnBranch(staged)));
    const edited = [...edits]
      .filter(([file, edit]) => isChosen(file) && isAtStake(edit))
      .map(([file]) => file);
    const files = itemsAt([...edited, ...index.unwatched].filter(isChosen));
    const isBulk =
      step.isBulk ||
      specs.length === 0 ||
      specs.some((it) => !lstat(path.resolve(folder, it))?.isFile());
    const recurses = args.has("--recurse-submodules") || step.args.word(0) === "rm";
    const submodules = recurses ? index.submodules.filter(isChosen) : [];
    const overwritten =
      isKnown(revision) && revision !== "HEAD" ? addedIn(git, revision, specs) : [];
    return [
      { files, isBulk },
      ...[...submodules, ...overwritten].map((file) => stakeAt(call, file, isBulk)),
    ];
  }

  /** The files that a revision has and HEAD has not. */
  function addedIn({ repository, folder }: GitCall, revision: string, paths: string[]): string[] {
    const flags = ["-z", "-r", "--name-only", "--diff-filter=A"];
    const names = repository.lines("diff-tree", {
      flags,
      revisions: ["HEAD", revision],
      paths,
      folder,
    });
    return (names ?? []).map((name) => Files.join(repository.root, name)).filter(lstat);
  }

  /** The refs among `names` with commits that no other ref reaches, once all `doomed` have gone. */
  function soleRefs({ call, repository }: GitCall, names: string[]): Stake[] | undefined {
    const { refs } = repository;
    if (!refs) return undefined;
    const doomed = doomedRefs.get(call) ?? new Set();
    doomedRefs.set(call, doomed);
    for (const name of names) doomed.add(name);
    const others = Object.keys(refs.commits).filter((name) => !doomed.has(name));
    const alone = repository.unreachable(
      names.map((name) => refs.commits[name]),
      others.map((name) => refs.commits[name]),
    );
    return [
      {
        refs: names
          .filter((name) => alone.has(refs.commits[name]))
          .map((name) => ({ repository, name })),
      },
    ];
  }

  /** The refs that each call removes, so that two which only hold each other are both at stake. */
  const doomedRefs = new WeakMap<Case, Set<string>>();

  /**
   * `git reset --hard`, `git checkout -f`. A reset to another commit may leave the branch's behind.
   */
  const allEdits: GitCheck = (git) => {
    const revision = git.args.words.at(-1) ?? "HEAD";
    const branch = git.repository.refs?.branch;
    const movesBranch =
      git.step.args.word(0) === "reset" && revision !== "HEAD" && branch !== undefined;
    return editStakes(git, [], revision)?.concat((movesBranch && soleRefs(git, [branch])) || []);
  };

  /**
   * `git checkout PATH`, `git restore`, `git rm -f`. An operand that names no file is a revision.
   */
  const pathEdits: GitCheck = (git) => {
    const { args, step, folder } = git;
    const isPath = (word: Value): boolean =>
      isKnown(word)
        ? /[*?[]|^:/.test(word) || lstat(path.resolve(folder, word)) !== undefined
        : namesPaths(step) || knownStart(word) === "./";
    const specs = args.words.filter(isPath).map((word) => show(word, "*"));
    const revision = args.valuesOf("-s|--source")[0] ?? args.words.find((word) => !isPath(word));
    return specs.length ? editStakes(git, specs, revision) : [];
  };

  /** `git checkout X` may only switch branches. */
  function namesPaths({ args }: Effects.Step): boolean {
    return args.word(0) !== "checkout" || args.args.includes("--") || args.args.includes(".");
  }

  /** `git clean`. `ls-files` takes the same options for choosing files. */
  const untracked: GitCheck = ({ call, repository, args, folder }) => {
    const specs = args.words.map((word) => show(word, "*"));
    const flags = ["-z", "--others", "--directory"];
    if (!args.has("-x")) flags.push("--exclude-standard");
    if (args.has("-X")) flags.push("--ignored");
    const options = args
      .valuesOf("-e|--exclude")
      .map((it): [`--${string}`, string] => ["--exclude", show(it)]);
    const names = repository.lines("ls-files", { flags, options, paths: specs, folder });
    const takesFolders = args.has("-d") || specs.length > 0;
    const isNamed =
      specs.length > 0 && specs.every((spec) => lstat(path.resolve(folder, spec))?.isFile());
    const chosen = names?.filter((name) => takesFolders || !name.endsWith("/"));
    return chosen?.map((name) => stakeAt(call, path.resolve(folder, name), !isNamed));
  };

  const branches: GitCheck = (git) => {
    const { repository, args, step } = git;
    const given = [
      ...args.words,
      ...args.valuesOf("-B|-C"),
      ...Values.pieces(step.input, (it) => it.match(/\S+/g) ?? []),
    ];
    const asRef = (word: Value): string =>
      show(word, "*")
        .replace(/^.*:/, "")
        .replace(/^(?!refs\/)/, "refs/heads/");
    const wanted = Basics.unique(given.map(asRef)).join("|");
    const names = Object.keys(repository.refs?.commits ?? {}).filter((name) =>
      Globs.fits(wanted, name),
    );
    return soleRefs(git, names)?.concat((Globs.fits(wanted, "refs/stash") && stashes(git)) || []);
  };

  const stashes: GitCheck = ({ repository }) =>
    repository.refs && [
      { refs: repository.refs.stashes.length ? [{ repository, name: "refs/stash" }] : [] },
    ];

  /** `git worktree remove` takes a path or its last name. `git submodule deinit` takes paths. */
  const checkouts: GitCheck = (git) => {
    const { call, repository, args, step, folder } = git;
    const names = args.words.map((word) => show(word));
    const isNamed = (tree: string): boolean =>
      names.some(
        (name) => tree === Files.realPath(path.resolve(folder, name)) || tree.endsWith(`/${name}`),
      );
    const worktrees = (): string[] | undefined =>
      repository
        .lines("worktree list", { flags: ["--porcelain"] })
        ?.flatMap((it) => /^worktree (.*)/.exec(it)?.[1] ?? [])
        .filter(isNamed);
    const isChosen = step.args.word(0) === "submodule" ? selector(git, names) : undefined;
    const folders = isChosen ? repository.index?.submodules.filter(isChosen) : worktrees();
    const isForced = args.flags.length > 0;
    return folders
      ?.filter((it) => !isMadeTemp(call, it))
      .map((it) => stakeAt(call, it, isForced && !isUsedTemp(call, it)));
  };

  // ---- Other things

  /** A SQLite file is throwaway if it is a temp file or this very command makes it. */
  function databaseStakes(call: Case, effect: Effects.Effect): Stake[] {
    const file = effect.kind === "query" && isKnown(effect.path) ? effect.path : undefined;
    if (file === undefined) return [{ isBeyondCopies: true }];
    const isNew = effect.kind === "query" && effect.isMade && !lstat(file);
    if (isNew || isMadeTemp(call, file) || (isTemp(call.scan, file) && !lstat(file))) return [];
    const maySave = isTemp(call.scan, file) || call.isAgentsWork(file);
    return [maySave ? { files: itemsAt([file]) } : { isBeyondCopies: true }];
  }

  /** A check that finds harm beyond copies in any effect whose path passes `test`. */
  function harmIf(test: (scan: Inventory.Scan, file: string | undefined) => boolean): Check {
    return ({ scan }, { effects }) => {
      const files = effects.map((effect) =>
        "path" in effect && effect.path ? show(effect.path) : undefined,
      );
      return files.some((file) => test(scan, file)) ? [{ isBeyondCopies: true }] : [];
    };
  }

  function eachFileEffect(
    check: (call: Case, effect: FileEffect, isLenient: boolean) => Stake[],
  ): Check {
    return (call, { effects }, isLenient) =>
      effects.filter(Effects.isFileEffect).flatMap((effect) => check(call, effect, isLenient));
  }

  const always = (): boolean => true;
  const never = (): boolean => false;

  const CHECKS: Record<Rules.StakeKind, Check> = {
    files(call, match, isLenient) {
      const isVast = match.effects.some((effect) => wipesSystemFolder(call, effect));
      return isVast
        ? [{ isBeyondCopies: true }]
        : eachFileEffect(fileStakes)(call, match, isLenient);
    },
    moved: eachFileEffect(movedStakes),
    protected: eachFileEffect(protectedStakes),
    edits: inRepository(allEdits, always),
    "path-edits": inRepository(pathEdits, namesPaths),
    untracked: inRepository(untracked, always),
    branches: inRepository(branches, never),
    stashes: inRepository(stashes, never),
    checkouts: inRepository(checkouts, never),
    database: (call, { effects }) => effects.flatMap((effect) => databaseStakes(call, effect)),
    secret: harmIf((scan, file) => file === undefined || !scan.isCommitted(file)),
    "tracked-copy": harmIf((scan, file) => file !== undefined && scan.isCommitted(file)),
    existing: harmIf((_, file) => file !== undefined && lstat(file) !== undefined),
    "guard-process"({ scan }, { args }) {
      const pids = Processes.running(scan.env).map(({ pid }) => String(pid));
      const isGuard = (word: Value): boolean => pids.includes(show(word).replace(/^-/, ""));
      return args?.args.some(isGuard) ? [{ isBeyondCopies: true }] : [];
    },
  };

  /** With `isLenient`, only harm that is certain counts. A rule with no check is harm in itself. */
  export function of(call: Case, match: Match, isLenient: boolean): Stake[] {
    const { loses } = match.rule;
    return loses ? CHECKS[loses](call, match, isLenient) : [{ isBeyondCopies: true }];
  }
}

/**
 * Core. Pass, save, ask or block. It reads the disk and changes nothing.
 *
 * A call that only reads, or does what guard cannot tell, matches no rule, and passes. For each
 * rule that it does match, Stakes says what is at stake, `outcomeOf` looks that up in the table,
 * and `actionOf` applies the rule's severity. `decide` takes the strictest.
 */
namespace Verdict {
  const { LIMIT, counted, listed } = Basics;
  const { isKnown, show } = Values;
  type Rule = Rules.Rule;
  type Case = Stakes.Case;
  type Stake = Stakes.Stake;
  type Item = Inventory.Item;

  /** From the mildest to the strictest. */
  const ACTIONS = ["allowed", "logged", "warned", "saved", "asked", "blocked"] as const;
  export type Action = (typeof ACTIONS)[number];

  const ACTION_OF: Record<Rules.Severity, Action> = {
    off: "allowed",
    info: "logged",
    warning: "warned",
    ask: "asked",
    critical: "blocked",
  };

  /** What one match comes to. */
  export interface Finding {
    action: Action;
    rule?: Rule;
    /** What would be lost, or why guard cannot tell. */
    detail?: string;
    /** Advice that fits better than the rule's own. */
    instead?: string;
  }

  /** The strictest finding, and all that is to be saved if the call runs. */
  export interface Decision extends Finding {
    files: Item[];
    refs: Stakes.Ref[];
    /** Files that are only named like build output. They are saved if there is room. */
    spares: Item[];
    /** The rule under which the call must not run unless `files` and `refs` are saved. */
    savingRule?: Rule;
    /** A rule that protects guard itself stops it, whichever rule is named. */
    touchesGuard?: boolean;
  }

  export const PASS: Decision = { action: "allowed", files: [], refs: [], spares: [] };

  export function stops({ action }: Finding): boolean {
    return action === "asked" || action === "blocked";
  }

  export function isAbort({ rule }: Finding): boolean {
    return rule?.layer === "guard" && rule.name === "watchdog";
  }

  /** The names of all that a decision saves. */
  export function savedNames({ files, refs }: Decision): string[] {
    return Basics.unique([...files.map((item) => item.path), ...refs.map((ref) => ref.name)]);
  }

  // ---- The table

  type Outcome = { kind: "pass" } | { kind: "save" } | { kind: "harm"; detail?: string };

  function outcomeOf(call: Case, stakes: Stake[]): Outcome {
    // It harms what is not a local file: a database server, a cluster, a remote, a secret.
    if (stakes.some((stake) => stake.isBeyondCopies)) return { kind: "harm" };

    // It deletes an unknown target that may lie outside the project, or one that guard cannot see.
    const unknown = stakes.find((stake) => stake.unknown)?.unknown;
    if (unknown) return { kind: "harm", detail: unknown };

    // It destroys only what git holds, or build output.
    if (!stakes.some(hasSomethingToSave)) return { kind: "pass" };

    // It is seen to destroy the user's work in bulk, or a file that the user protects.
    const isGrave = (stake: Stake): boolean =>
      (stake.isBulk && holdsUsersWork(call, stake)) || holdsProtectedFile(call, stake);
    if (stakes.some(isGrave)) return { kind: "harm", detail: describe(call, gather(stakes)) };

    // It destroys files named one by one, a branch, a stash or the agent's own work; or it deletes
    // in the project, and guard cannot tell what. `decide` blocks it if that cannot be saved.
    return { kind: "save" };
  }

  function hasSomethingToSave({ files = [], refs = [] }: Stake): boolean {
    return files.length > 0 || refs.length > 0;
  }

  /** A stray, such as a database inside build output, is saved but stops nothing. */
  function holdsUsersWork(call: Case, { files = [], refs = [] }: Stake): boolean {
    const isUsers = (item: Item): boolean => !item.isStray && !call.isAgentsWork(item.path);
    const isUsersHistory = ({ name, repository }: Stakes.Ref): boolean =>
      name === Stakes.HISTORY && !call.isAgentsWork(repository.root);
    return files.some(isUsers) || refs.some(isUsersHistory);
  }

  function holdsProtectedFile({ scan }: Case, { files = [] }: Stake): boolean {
    return files.some((item) => scan.inClass("protected", item.path));
  }

  /** Whether the rule's severity is one that stops a call. */
  function isStrict({ severity }: Rule): boolean {
    return severity === "ask" || severity === "critical";
  }

  function actionOf(rule: Rule, outcome: Outcome, stakes: Stake[]): Action {
    switch (outcome.kind) {
      case "pass":
        return "allowed";
      case "save":
        // Everyday overwrites are only ever saved, unless the user has made their rule strict.
        return rule.routine && isStrict(rule) ? ACTION_OF[rule.severity] : "saved";
      case "harm":
        // A rule that the user has lowered lets the call run, but still saves what it can.
        return !isStrict(rule) && stakes.some(hasSomethingToSave)
          ? "saved"
          : ACTION_OF[rule.severity];
    }
  }

  // ---- One match

  /** A finding, with what lies behind it. */
  interface Judged extends Finding {
    rule: Rule;
    stakes: Stake[];
  }

  function judge(call: Case, match: Matcher.Match): Judged {
    const { rule } = match;
    const origin = match.step?.origin ?? {};
    const lenient = isLenient(call, origin);
    if (origin.garbled) {
      const detail = `The shell text cannot be read (${origin.garbled}), and this rule could apply to it.`;
      const applies = isStrict(rule) && !lenient && rule.loses !== "protected";
      return { action: applies ? "blocked" : "allowed", rule, detail, stakes: [] };
    }
    const found = Stakes.of(call, match, lenient);
    const stakes = lenient ? onlyCertain(match, found) : found;
    const outcome = outcomeOf(call, stakes);
    const action = actionOf(rule, outcome, stakes);
    if (action === "allowed" || action === "saved") return { action, rule, stakes };
    const detail = outcome.kind === "harm" ? outcome.detail : undefined;
    return { action, rule, detail: detail ?? concerns(match), instead: adviceFor(match), stakes };
  }

  /**
   * Whether only certain harm counts. It does in a step that is only a guess, and in a script that
   * was installed or is committed and unchanged, since otherwise no build could run.
   */
  function isLenient({ scan, trace }: Case, { script, isGuess }: Effects.Origin): boolean {
    if (isGuess) return true;
    if (script === undefined) return false;
    return Scripts.isInstalled(trace.setting, script) || scan.isCommitted(script);
  }

  /** What is left of the stakes of a step that may never run as guard reads it. */
  function onlyCertain({ step, rule }: Matcher.Match, stakes: Stake[]): Stake[] {
    const saveOnly = ({ files, refs, spares, isPatch }: Stake): Stake => ({
      files,
      refs,
      spares,
      isPatch,
    });
    if (step?.origin.isDoubtful) return stakes.map(saveOnly);
    const isSpelledOut = step?.args.args.every(isKnown) && !rule.does?.includes("run-download");
    return isSpelledOut
      ? stakes
      : stakes.map((stake) => ({ ...saveOnly(stake), isBulk: stake.isBulk }));
  }

  // ---- Words

  /** The paths or the reason that a match is about. */
  function concerns({ effects }: Matcher.Match): string | undefined {
    const nameOf = (effect: Effects.Effect): string => {
      if (Effects.isFileEffect(effect)) return show(effect.named);
      if (effect.kind === "unfollowed" || effect.kind === "delete-resource") return effect.text;
      return "path" in effect ? show(effect.path ?? "") : "";
    };
    const names = Basics.unique(effects.map(nameOf)).filter(Boolean);
    return names.length ? `It concerns: ${Basics.clip(listed(names), 500)}.` : undefined;
  }

  /** A stash takes no ignored files, so it is no way past a `git clean` of those. */
  function adviceFor({ rule, args }: Matcher.Match): string | undefined {
    if (rule.loses !== "untracked" || !args?.has("-x|-X")) return undefined;
    return "name the build folders, as in `git clean -fdX dist`, or spare the files above with `-e`.";
  }

  function describe({ scan }: Case, { files, refs }: Pick<Decision, "files" | "refs">): string {
    const names = files.map((item) => JSON.stringify(Files.nameIn(scan.project, item.path)));
    const count = counted(names.length, "file");
    const sentences: string[] = [];
    if (names.length) {
      sentences.push(`It would destroy ${count} that git cannot restore: ${listed(names)}.`);
    }
    if (refs.some(({ name }) => name === Stakes.HISTORY)) {
      sentences.push("It would destroy git history that no remote has.");
    }
    return sentences.join(" ");
  }

  // ---- The whole call

  /** All that these stakes name, each file once. */
  function gather(stakes: Stake[]): Pick<Decision, "files" | "refs" | "spares"> {
    const once = (items: Item[]): Item[] => [
      ...new Map(items.map((item) => [item.path, item])).values(),
    ];
    return {
      files: once(stakes.flatMap((stake) => stake.files ?? [])),
      refs: stakes.flatMap((stake) => stake.refs ?? []),
      spares: once(stakes.flatMap((stake) => stake.spares ?? [])).slice(0, LIMIT.spareFiles),
    };
  }

  /** Of several with the same action, one that is no everyday overwrite says more. */
  function strictest(findings: Finding[]): Finding {
    const worst = ACTIONS.findLast((action) => findings.some((it) => it.action === action));
    const equals = findings.filter(({ action }) => action === worst && action !== "allowed");
    return equals.find(({ rule }) => !rule?.routine) ?? equals.at(0) ?? PASS;
  }

  /** During a pause, only the rules that protect guard itself can stop a call. */
  function mayStop({ isPaused }: Case, { protectsGuard }: Rule): boolean {
    return !isPaused || protectsGuard === true;
  }

  function unlessPaused(call: Case, judged: Judged): Judged {
    if (!stops(judged) || mayStop(call, judged.rule)) return judged;
    return { ...judged, action: judged.stakes.some(hasSomethingToSave) ? "saved" : "logged" };
  }

  /** A change in part, as an editor makes, may go ahead even if its file cannot be saved. */
  function mustBeSaved(call: Case, { rule, stakes }: Judged): boolean {
    const destroysWhole = stakes.some((stake) => !stake.isPatch && hasSomethingToSave(stake));
    return destroysWhole && rule.severity !== "info" && mayStop(call, rule);
  }

  export function decide(call: Case, matches: Matcher.Match[]): Decision {
    const all = matches.map((match) => unlessPaused(call, judge(call, match)));
    const { action, rule, detail, instead } = strictest(all);
    const savingRule = all.find((judged) => mustBeSaved(call, judged))?.rule;
    const atStake = gather(all.flatMap((judged) => judged.stakes));
    const touchesGuard = all.some((judged) => stops(judged) && judged.rule.protectsGuard);
    const decision = { action, rule, detail, instead, ...atStake, savingRule, touchesGuard };

    // Anything that cannot be saved is blocked.
    const uncovered = atStake.files.filter((item) => !call.isCovered(item));
    const isTooMuch = Basics.sum(uncovered.map(({ stats }) => stats.size)) > LIMIT.savedBytes;
    if (!savingRule || !isTooMuch || action === "blocked") return decision;
    const what = describe(call, { files: uncovered, refs: [] });
    return unsaved(decision, `${what} That is more than guard can save first.`);
  }

  /** The block of a call whose stake cannot be saved. */
  export function unsaved(decision: Decision, detail: string): Decision {
    const instead =
      "ask the user. If the disk is full, deleting build output frees space and needs no copy.";
    return { ...decision, action: "blocked", rule: decision.savingRule, detail, instead };
  }

  /** A refusal of guard's own, which no rule in a file stands behind. */
  export function refusal(
    name: "guard-error" | "guard-limit" | "watchdog",
    description: string,
  ): Decision {
    return {
      ...PASS,
      action: "blocked",
      rule: { name, description, severity: "critical", layer: "guard" },
    };
  }

  /** Whatever goes wrong in guard blocks the call, with the true reason. */
  export function failure(error: unknown): Decision {
    const name = error instanceof Basics.LimitError ? "guard-limit" : "guard-error";
    return refusal(name, `guard could not check this call: ${Basics.causeOf(error)}`);
  }
}

/** Keeps secrets out of text that is logged or shown, and keeps text from steering a terminal. */
namespace Masks {
  const { LIMIT } = Basics;

  type Kind = "credentials" | "positions" | "personal";

  function shapesOf(kind: Kind, flags: string): RegExp {
    return Globs.regex(Rules.shipped().masks[kind].join("|"), flags);
  }

  /** A shape's one group is the part before the secret, which stays. */
  function hide(text: string, shapes: RegExp): string {
    return text.replace(shapes, (_, ...groups) => `${groups.slice(0, -2).find(Boolean) ?? ""}***`);
  }

  /**
   * Words have long runs of one kind of character. A generated secret changes kind all the time.
   */
  function looksRandom(word: string): boolean {
    if (!/\d/.test(word) || !/[a-z]/.test(word) || !/[A-Z]/.test(word)) return false;
    const runs = word.match(/[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+/g) ?? [];
    return runs.length / word.length >= 0.36;
  }

  /** Masks what is a credential by its shape alone. */
  export function hideCredentials(text: string): string {
    return hide(text, shapesOf("credentials", "g"));
  }

  /** Masks by shape, by position, and by how random a word looks. */
  export function hideSecrets(text: string): string {
    const ifRandom = (word: string): string => (looksRandom(word) ? "***" : word);
    const byPlace = hide(hideCredentials(text), shapesOf("positions", "gi"));
    return byPlace
      .replace(/(?<![\w/.])[a-z\d][a-z\d+/]{31,}/gi, ifRandom)
      .replace(/[a-z\d]{12,}/gi, ifRandom);
  }

  /** Masks a text and cuts it to a loggable length. The cut comes last, so it splits no secret. */
  export function mask(text: string): string {
    const masked = hideSecrets(text.slice(0, 2 * LIMIT.loggedChars));
    const isCut = text.length > 2 * LIMIT.loggedChars || masked.length > LIMIT.loggedChars;
    return isCut
      ? `${masked.slice(0, LIMIT.loggedChars)}... [cut; ${text.length} characters in all]`
      : masked;
  }

  const AFTER_WRITER =
    /(?<=(?:> ?|\btee (?:-a )?|File: |(?:append|write)File(?:Sync)?\()["']?)[\w~./-]+/;
  const OPENED_FOR_WRITING = /(?<=open\(["'])[\w~./-]+(?=["'], ?["'][aw])/;
  const WRITTEN_PATH = new RegExp(Globs.anyOf(AFTER_WRITER, OPENED_FOR_WRITING), "g");

  /** Text that writes to a secret path is cut down to its first word and that path. */
  export function withoutSecretWrites(
    text: string,
    secrets: Globs.PathSet,
    written: string[] = [],
  ): string {
    const named = text.slice(0, 2 * LIMIT.loggedChars).match(WRITTEN_PATH) ?? [];
    const files = Basics.unique(written.length ? written : named).filter((name) =>
      secrets.has(name),
    );
    const file = files[0] ?? named.find((name) => secrets.has(name));
    return file ? `${/\S{0,100}/.exec(text)?.[0]} ... ${file} [content left out]` : text;
  }

  /** The first characters of a credential, and of a piece of personal data. */
  export interface Leaks {
    credentials?: string;
    personal?: string;
  }

  export function findLeaks(text: string): Leaks {
    const first = (kind: Kind): string | undefined =>
      shapesOf(kind, "i")
        .exec(text)?.[0]
        .replace(/(?<=^.{4}).*/s, "***");
    return { credentials: first("credentials"), personal: first("personal") };
  }

  /** Control and direction characters as escapes, so that text stays text in a terminal. */
  export function visible(text: string): string {
    const escaped = (char: string): string =>
      `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;
    return text
      .replaceAll("\n", "\\n")
      .replace(/[\p{Cc}\p{Cs}\p{Bidi_Control}\u2028\u2029]/gu, escaped);
  }
}

/** The activity log, which people read, and the feed of events, which the watchdog reads. */
namespace Log {
  const { MB, DAY, stored } = Basics;
  type Environment = Basics.Environment;

  /** A tool call, a loss, or a finding of the watchdog. docs/log.md describes each field. */
  export interface Entry {
    ts: string;
    id: string;
    agent: string;
    session: string;
    project: string;
    cwd: string;
    tool: string;
    command: string;
    severity: string | null;
    rule: string | null;
    action: string;
    turn?: string;
    hash?: string;
    call?: string;
    reason?: string;
    files?: string[];
    /** How many files there are, where `files` has only the first. */
    fileCount?: number;
    permit?: string;
  }

  export const MOST_FILES = 20;

  export function activityFile(env: Environment): string {
    return stored(env, "activity.jsonl");
  }

  export function append(env: Environment, entry: Entry): void {
    Files.appendLine(activityFile(env), JSON.stringify(entry));
  }

  /** The fields of an entry for a list of files. */
  export function filesField(names: string[]): Pick<Entry, "files" | "fileCount"> {
    if (names.length <= MOST_FILES) return names.length ? { files: names } : {};
    return { files: names.slice(0, MOST_FILES), fileCount: names.length };
  }

  /** Undefined for a damaged line. A field of the wrong type is empty. */
  export function parse(line: string): Entry | undefined {
    const raw = Json.tryParse(line);
    if (!Json.isObject(raw)) return undefined;
    const text = (value: unknown): string => (typeof value === "string" ? value : "");
    const given = (value: unknown): string | undefined =>
      typeof value === "string" ? value : undefined;
    const entry: Entry = {
      ts: text(raw.ts),
      id: text(raw.id),
      agent: text(raw.agent),
      session: text(raw.session),
      project: text(raw.project),
      cwd: text(raw.cwd),
      tool: text(raw.tool),
      command: text(raw.command),
      severity: given(raw.severity) ?? null,
      rule: given(raw.rule) ?? null,
      action: text(raw.action),
      turn: given(raw.turn),
      hash: given(raw.hash),
      call: given(raw.call),
      reason: given(raw.reason),
      files: Array.isArray(raw.files) ? raw.files.map(text) : undefined,
      fileCount: typeof raw.fileCount === "number" ? raw.fileCount : undefined,
      permit: given(raw.permit),
    };
    return entry.ts && entry.action ? entry : undefined;
  }

  /** The log and the files that logrotate has set aside, newest first. */
  export function filesOf(env: Environment): string[] {
    const current = activityFile(env);
    const isRotated = (file: string): boolean => /\/activity\.jsonl[.-][\d-]+$/.test(file);
    const rotated = Files.pathsIn(stored(env)).filter(isRotated);
    return [current, ...rotated.sort((one, other) => Files.ageOf(one) - Files.ageOf(other))];
  }

  export interface Filter {
    project?: string;
    agent?: string;
    session?: string;
    /** Actions, parted by commas. */
    action?: string;
    text?: string;
    since?: string;
    until?: string;
  }

  export function passes(entry: Entry, filter: Filter): boolean {
    const { project, agent, session = "", action, text, since = "", until } = filter;
    const isInProject =
      !project ||
      Files.contains(project, entry.project) ||
      path.basename(entry.project) === project;
    const isInTime = entry.ts >= since && (!until || entry.ts <= until);
    if (!isInProject || !isInTime || !entry.session.startsWith(session)) return false;
    if ((agent && entry.agent !== agent) || (action && !action.split(",").includes(entry.action))) {
      return false;
    }
    const { command, rule, id, tool, reason, files } = entry;
    const searched = [command, rule, id, tool, entry.project, entry.session, reason, files];
    return !text || searched.join("\n").toLowerCase().includes(text.toLowerCase());
  }

  /** A quick test that rules out most lines before they are parsed. It does not match in a key. */
  function hintFor(filter: Filter): RegExp {
    const sought = filter.text || filter.session || filter.project || filter.agent;
    const asInJson = (text: string): string => JSON.stringify(text).slice(1, -1);
    const needles = sought ? [asInJson(sought)] : (filter.action ?? "").split(",");
    return new RegExp(`(?:${needles.map(Globs.escapeRegex).join("|")})(?!\\w*":)`, "i");
  }

  /** Matching entries, newest first. A damaged line gives undefined. */
  export function* search(env: Environment, filter: Filter): Generator<Entry | undefined> {
    const hint = hintFor(filter);
    const isWanted = (entry?: Entry): boolean => !entry || passes(entry, filter);
    // The margin allows for a clock that was set back.
    const horizon = Date.parse(filter.since ?? "") - DAY;
    for (const file of filesOf(env)) {
      for (const block of Files.blocksBackwards(file)) {
        const lines = hint.test(block) ? block.split("\n").reverse() : [];
        yield* lines
          .filter((line) => line && hint.test(line))
          .map(parse)
          .filter(isWanted);
        const oldest = /^\{"ts":"([^"]+)/.exec(block)?.[1] ?? "";
        if (Date.parse(oldest) < horizon) return;
      }
    }
  }

  export interface Page {
    entries: Entry[];
    damaged: number;
    /** There are older matches. */
    more: boolean;
  }

  export function latest(env: Environment, filter: Filter, limit: number): Page {
    const page: Page = { entries: [], damaged: 0, more: false };
    for (const entry of search(env, filter)) {
      if (page.entries.length >= limit) return { ...page, more: true };
      if (entry) page.entries.push(entry);
      else page.damaged++;
    }
    return page;
  }

  /** The call with this id. A loss has the id of its call, and is not it. */
  export function findCall(env: Environment, id: string): Entry | undefined {
    for (const entry of search(env, { text: id })) {
      if (entry?.id === id && entry.action !== "lost") return entry;
    }
    return undefined;
  }

  /** Whether one of the latest few thousand lines holds this field. */
  export function hasRecently(env: Environment, field: "id" | "call", value: string): boolean {
    let blocksLeft = 16;
    for (const block of Files.blocksBackwards(activityFile(env))) {
      if (block.includes(`"${field}":${JSON.stringify(value)}`)) return true;
      blocksLeft--;
      if (blocksLeft === 0) break;
    }
    return false;
  }

  // ---- The feed

  /** Tokens of one model reply. `input` leaves out what was read from or written to a cache. */
  export interface Usage {
    input: number;
    output: number;
    cacheRead: number;
    cacheWrite: number;
    /** The part of `cacheWrite` that is kept for an hour. */
    longCacheWrite?: number;
    model?: string;
    costUsd?: number;
    /** A transcript may repeat a reply under the same id. */
    id?: string;
    at?: number;
    /** It is a subagent's, and so not part of the main context. */
    isAside?: boolean;
    window?: number;
  }

  export type Happening =
    | { kind: "call"; entry: Entry; isDelegating: boolean }
    /** `outcome` is a hash of the result, less its numbers. */
    | { kind: "result"; call?: string; tool: string; outcome?: string; revision?: number }
    | { kind: "approval"; call?: string; tool: string }
    | { kind: "lost"; entry: Entry }
    | { kind: "prompt" }
    | { kind: "end"; leaks?: Masks.Leaks }
    | { kind: "usage"; usage: Usage };

  export type FeedLine = Happening & {
    ts: string;
    agent: string;
    session: string;
    turn?: string;
    transcript?: string;
    window?: number;
  };

  /** Undefined for a damaged line, or one of another format. */
  export function asFeedLine(raw: unknown): FeedLine | undefined {
    const line = new Json.Foreign(raw);
    const kind = line.text("kind");
    const lacksEntry = (kind === "call" || kind === "lost") && !line.text("entry.action");
    const lacksUsage = kind === "usage" && line.number("usage.input") === undefined;
    return kind && line.text("session") && !lacksEntry && !lacksUsage
      ? (raw as FeedLine)
      : undefined;
  }

  export function feedFile(env: Environment): string {
    return stored(env, "events.jsonl");
  }

  export function feed(env: Environment, line: FeedLine): void {
    const file = feedFile(env);
    if ((Files.stat(file)?.size ?? 0) > 8 * MB) fs.renameSync(file, `${file}.1`);
    Files.appendLine(file, JSON.stringify(line));
  }
}

/** What guard remembers of each agent session, and the user's exceptions. */
namespace Sessions {
  const { MINUTE, DAY, stored } = Basics;
  type Environment = Basics.Environment;

  export interface Key {
    agent: string;
    session: string;
  }

  /** A call that has a checkpoint before it, and none yet after it. */
  export interface OpenCall {
    id: string;
    callId: string;
    fingerprint: string;
    tool: string;
    project: string;
  }

  export const MOST_OPEN_CALLS = 50;

  /** A call as one hook saw it. `via` names that hook. */
  interface Sighting {
    id: string;
    likeness: string;
    via: string;
    at: number;
  }

  /** The id of the same call, if another hook has just seen it. If not, the call is remembered. */
  export function pairUp(session: Session, call: Sighting): string | undefined {
    const recent = session.recent.filter(({ at }) => Math.abs(call.at - at) < 30_000).slice(-20);
    const twin = recent.find(({ likeness, via }) => likeness === call.likeness && via !== call.via);
    session.recent = twin ? recent.filter((other) => other !== twin) : [...recent, call];
    return twin?.id;
  }

  export interface Session {
    key: Key;
    startedAt: number;
    promptedAt?: number;
    /** The folder in which it began. */
    folder: string;
    turn?: string;
    temp: Stakes.TempPaths;
    open: OpenCall[];
    /** The latest calls, for agents that may run two of guard's hooks for one. */
    recent: Sighting[];
    hasToldUncovered?: boolean;
  }

  function fileOf(env: Environment, { agent, session }: Key, ending: string): string {
    return stored(
      env,
      `sessions/${`${agent}-${session}`.replace(/[^\w-]/g, "_").slice(0, 200)}.${ending}`,
    );
  }

  export function read(env: Environment, key: Key): Session | undefined {
    return Json.readChanging<Session>(fileOf(env, key, "json"));
  }

  export function all(env: Environment): Session[] {
    const files = Files.pathsIn(stored(env, "sessions")).filter((file) => file.endsWith(".json"));
    return files.flatMap((file) => Json.readOwn<Session>(file) ?? []).filter(({ key }) => key);
  }

  export function fresh(key: Key, folder: string): Session {
    return {
      key,
      startedAt: Date.now(),
      folder,
      temp: { made: [], used: [] },
      open: [],
      recent: [],
    };
  }

  /**
   * Changes a session under its lock. If that cannot be written, the change holds for this call.
   */
  export function update(
    env: Environment,
    key: Key,
    folder: string,
    change: (it: Session) => void,
  ): Session {
    let session: Session | undefined;
    const changed = (): Session => {
      session ??= read(env, key) ?? fresh(key, folder);
      change(session);
      return session;
    };
    Basics.problemOf(() => {
      const release = Files.lock(fileOf(env, key, "lock"), 2000);
      try {
        Files.writeOver(fileOf(env, key, "json"), JSON.stringify(changed()));
      } finally {
        release();
      }
    });
    return session ?? changed();
  }

  /** Removes what is kept of sessions, findings and one-time permits that are long over. */
  export function removeOld(env: Environment): void {
    const files = ["sessions", "findings", "allowed"].flatMap((name) =>
      Files.pathsIn(stored(env, name)),
    );
    for (const file of files) if (Files.ageOf(file) > 30 * DAY) Files.remove(file);
  }

  // ---- From the watchdog

  /** The hook refuses the session's calls until the user's next prompt. */
  export function abort(env: Environment, key: Key, reason: string): void {
    Files.writeWhole(fileOf(env, key, "abort"), reason);
  }

  export function abortReason(env: Environment, key: Key): string | undefined {
    return key.session ? Files.peekText(fileOf(env, key, "abort")) : undefined;
  }

  export function clearAbort(env: Environment, key: Key): void {
    for (const ending of ["abort", "notice"]) Files.remove(fileOf(env, key, ending));
  }

  /** Leaves words for the model and the human, which the session's next hook delivers. */
  export function leaveNotice(env: Environment, key: Key, text: string): void {
    Files.appendLine(fileOf(env, key, "notice"), text);
  }

  export function takeNotices(env: Environment, key: Key): string[] {
    const file = fileOf(env, key, "notice");
    const text = Files.peekText(file);
    if (text !== undefined) Basics.problemOf(() => Files.remove(file));
    return text?.split("\n").filter(Boolean) ?? [];
  }

  // ---- Exceptions

  /** What `guard allow` leaves, in a file named by the hash of the call. */
  export interface Permit {
    id: string;
    session: string;
    command: string;
    cwd: string;
  }

  export function permitFile(env: Environment, kind: "allowed" | "always", hash: string): string {
    return stored(env, `${kind}/${hash}`);
  }

  /** Uses up a permit for the call, if there is one. A second hook for the same call shares it. */
  export function usePermit(
    env: Environment,
    hash: string,
    caller: { session: string; call: string },
  ): "always" | "once" | undefined {
    if (fs.existsSync(permitFile(env, "always", hash))) return "always";
    const file = permitFile(env, "allowed", hash);
    const usedByCall = `${file}.${Basics.newId(caller.call)}`;
    const wasJustUsed = (): boolean =>
      Math.abs(Date.now() - (Files.lstat(usedByCall)?.ctimeMs ?? 0)) < MINUTE;
    const session = Json.readOwn<Permit>(file)?.session;
    const isForCaller = !session || !caller.session || session === caller.session;
    const isCurrent = Files.ageOf(file) < (session ? DAY : 10 * MINUTE);
    // Of several parallel calls, only one manages the rename.
    if (isForCaller && isCurrent) Basics.problemOf(() => fs.renameSync(file, usedByCall));
    return wasJustUsed() ? "once" : undefined;
  }

  export function pauseFile(env: Environment): string {
    return stored(env, "paused");
  }

  /** When the pause ends, if there is one. */
  export function pausedUntil(env: Environment): number | undefined {
    const pause = Json.readOwn<{ from: number; until: number }>(pauseFile(env));
    const now = Date.now();
    return pause && pause.from <= now && now < pause.until ? pause.until : undefined;
  }
}

/** Edits a settings file of JSON, or of JSON5, and keeps its comments and its layout. */
namespace JsonText {
  const { isObject } = Json;

  interface Node {
    text: string;
    value: unknown;
    members?: Member[];
    /** The space and comments before the closing bracket. */
    closing?: string;
  }

  interface Member {
    /** The space and comments before it. */
    lead: string;
    key?: string;
    /** From the key to where its value starts. */
    head: string;
    node: Node;
  }

  const TRIVIA = /(?:\s+|\/\/[^\n]*|\/\*.*?\*\/)*/sy;
  const ATOM = /"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w$.+-]+/sy;

  class Parser {
    private at = 0;

    constructor(private readonly text: string) {}

    document(): { before: string; node: Node; after: string } {
      const before = this.take(TRIVIA);
      const node = this.node(0);
      const after = this.take(TRIVIA);
      this.check(this.at === this.text.length);
      return { before, node, after };
    }

    private take(token: RegExp): string {
      token.lastIndex = this.at;
      const text = token.exec(this.text)?.[0] ?? "";
      this.at += text.length;
      return text;
    }

    private check(holds: unknown): void {
      if (holds) return;
      const line = this.text.slice(0, this.at).split("\n").length;
      throw new Basics.Refusal(
        `line ${line}: unexpected ${JSON.stringify(this.text[this.at] ?? "end")}`,
      );
    }

    private node(depth: number): Node {
      Basics.atMost(depth, Basics.LIMIT.nesting, "it nests more than # deep");
      const start = this.at;
      const opener = this.take(/[[{]/y);
      if (!opener) {
        const text = this.take(ATOM);
        this.check(text);
        return { text, value: valueOfAtom(text) };
      }
      const { members, closing } = this.members(opener === "{", depth);
      const pairs = members.map(({ key, node }) => [key, node.value]);
      const value = opener === "{" ? Object.fromEntries(pairs) : pairs.map(([, item]) => item);
      return { text: this.text.slice(start, this.at), value, members, closing };
    }

    private members(hasKeys: boolean, depth: number): { members: Member[]; closing: string } {
      const closer = hasKeys ? /\}/y : /\]/y;
      const members: Member[] = [];
      let lead = this.take(TRIVIA);
      while (!this.take(closer)) {
        const start = this.at;
        const key = hasKeys ? this.key() : undefined;
        const head = this.text.slice(start, this.at);
        members.push({ lead, key, head, node: this.node(depth + 1) });
        lead = this.take(TRIVIA);
        if (this.take(/,/y)) lead += this.take(TRIVIA);
        else this.check(/[\]}]/.test(this.text[this.at] ?? ""));
      }
      return { members, closing: lead };
    }

    private key(): string {
      const key = this.take(ATOM);
      this.take(TRIVIA);
      this.check(key && this.take(/:/y));
      this.take(TRIVIA);
      return /^["']/.test(key) ? String(valueOfAtom(key)) : key;
    }
  }

  function valueOfAtom(text: string): unknown {
    const value = Json.tryParse(text);
    if (value !== undefined) return value;
    return /^["']/.test(text) ? Reader.withEscapes(text.slice(1, -1)) : Number(text);
  }

  /** The value of a text with comments, bare keys, single quotes and trailing commas. */
  export function parseLoosely(text: string): unknown {
    return new Parser(text).document().node.value;
  }

  /** The same for a look at another program's settings, where a faulty text counts as empty. */
  export function peek(text = ""): Json.Foreign {
    return new Json.Foreign(Basics.unless(Basics.isExpected, () => parseLoosely(text)));
  }

  /** The text with another value, in which all that is unchanged stays as it was written. */
  export function withValue(text: string, value: unknown): string {
    const unit = /^[ \t]+(?=["\w])/m.exec(text)?.[0] ?? "  ";
    if (!text.trim()) return `${JSON.stringify(value, null, unit)}\n`;
    const { before, node, after } = new Parser(text).document();
    const edited = before + print(node, value, "", unit) + after;
    demand(util.isDeepStrictEqual(parseLoosely(edited), value), "its layout cannot be kept");
    return edited;
  }

  /** A member of an object or, without a key, an item of a list. */
  type Item = [key: string | undefined, value: unknown];

  function print(node: Node, value: unknown, indent: string, unit: string): string {
    if (util.isDeepStrictEqual(node.value, value)) return node.text;
    const isSameKind = [isObject, Array.isArray].some((test) => test(node.value) && test(value));
    if (!isSameKind) return printNew(value, indent, unit);
    const inner = indent + unit;
    const wanted: Item[] = Array.isArray(value)
      ? value.map((item) => [undefined, item])
      : Object.entries(value as object);
    const { kept, comments, fresh } = printKept(node.members ?? [], wanted, inner, unit);
    const closing = endLine(comments, node.closing ?? "");
    const added = fresh.map(([key, item], index) => {
      const lead = `${index === 0 ? closing.trimEnd() : ""}\n${inner}`;
      const label = key === undefined ? "" : `${JSON.stringify(key)}: `;
      return lead + label + printNew(item, inner, unit);
    });
    const end = added.length ? `\n${indent}` : closing;
    return `${node.text[0]}${[...kept, ...added].join(",")}${end}${node.text.at(-1)}`;
  }

  /** Prints the members that stay. The comments of those that go move on to the next. */
  function printKept(
    members: Member[],
    wanted: Item[],
    indent: string,
    unit: string,
  ): { kept: string[]; comments: string; fresh: Item[] } {
    const kept: string[] = [];
    let fresh = wanted;
    let comments = "";
    for (const { lead, key, head, node } of members) {
      // A list keeps its order, so only its next item can match.
      const next = fresh.slice(0, 1).find(([, item]) => util.isDeepStrictEqual(item, node.value));
      const match = key === undefined ? next : fresh.find(([name]) => name === key);
      if (match) kept.push(endLine(comments, lead) + head + print(node, match[1], indent, unit));
      comments = match ? "" : endLine(comments, lead).trimEnd();
      fresh = fresh.filter((item) => item !== match);
    }
    return { kept, comments, fresh };
  }

  /** Joins comments to what follows, which must not land on their line. */
  function endLine(comments: string, next: string): string {
    return comments && !/^\s*\n/.test(next) ? `${comments}\n${next}` : comments + next;
  }

  function printNew(value: unknown, indent: string, unit: string): string {
    return JSON.stringify(value, null, unit).replaceAll("\n", `\n${indent}`);
  }
}

/** The three ways in which guard is written into an agent's settings, each with its removal. */
namespace Registrations {
  const { isObject } = Json;

  /** The text is undefined where there is no file. */
  export interface Registration {
    file: string;
    /** Whether guard is there, whole and unaltered. */
    isIn(text: string | undefined): boolean;
    /** Where less than the whole will do: whether that much is there. */
    suffices?(text: string | undefined): boolean;
    /** Whether anything of guard's is there. */
    hasTrace(text: string): boolean;
    add(text: string | undefined): string;
    remove(text: string): string | undefined;
  }

  export function mentionsHook(value: unknown): boolean {
    return /\/\.guard\/bin\/(hook|openclaw)\b/.test(JSON.stringify(value) ?? "");
  }

  export type Settings = Record<string, unknown>;

  export function valueAt(settings: unknown, keys: string): unknown {
    return new Json.Foreign(settings).at(keys).raw;
  }

  /** Settings with a value at a dotted path. A list or an object that is left empty goes. */
  export function withValue(settings: unknown, keys: string, value: unknown): Settings {
    demand(isObject(settings), `"${keys}" has no object to go in`);
    const [key, ...rest] = keys.split(".");
    const inner = rest.length ? withValue(settings[key] ?? {}, rest.join("."), value) : value;
    const { [key]: _, ...others } = settings;
    const isEmpty =
      inner === undefined || (typeof inner === "object" && Object.keys(inner ?? {}).length === 0);
    return isEmpty ? others : { ...settings, [key]: inner };
  }

  export function listAt(settings: unknown, keys: string): unknown[] {
    const list = valueAt(settings, keys) ?? [];
    demand(Array.isArray(list), `"${keys}" is not a list`);
    return list;
  }

  /** A group that also holds the user's own hooks keeps those. */
  function withoutOurs(list: unknown[]): unknown[] {
    return list.flatMap((entry) => {
      if (!mentionsHook(entry)) return [entry];
      const hooks = isObject(entry) && Array.isArray(entry.hooks) ? withoutOurs(entry.hooks) : [];
      return isObject(entry) && hooks.length ? [{ ...entry, hooks }] : [];
    });
  }

  export interface JsonEntries {
    file: string;
    /** Each goes at the end of the list at its dotted path. */
    entries: [list: string, entry: unknown][];
    /** Lists that may hold an entry of guard's, and those that must not. */
    tolerated?: string[];
    forbidden?: string[];
    /** Lists whose entry guard can do without. */
    extras?: string[];
    /** What a new file starts with. */
    header?: Settings;
    allowsComments?: boolean;
    /** A further change that goes with the entries. */
    switched?(settings: Settings, isOn: boolean): Settings;
  }

  /** Entries in lists of a JSON file. */
  export function inJson(spec: JsonEntries): Registration {
    const { file, entries, tolerated = [], forbidden = [], switched = (it) => it } = spec;
    const parse = (text?: string): Settings => {
      if (!text?.trim()) return {};
      const settings = spec.allowsComments ? JsonText.parseLoosely(text) : Json.parse(text, "JSON");
      demand(isObject(settings), "it does not hold a JSON object");
      return settings;
    };
    const stripped = (given: Settings): Settings => {
      const lists = [...entries.map(([list]) => list), ...tolerated, ...forbidden];
      const strip = (settings: Settings, list: string): Settings =>
        mentionsHook(listAt(settings, list))
          ? withValue(settings, list, withoutOurs(listAt(settings, list)))
          : settings;
      return lists.reduce(strip, given);
    };
    const holds = (settings: Settings, wanted: JsonEntries["entries"]): boolean =>
      wanted.every(([list, entry]) =>
        listAt(settings, list).some((it) => util.isDeepStrictEqual(it, entry)),
      ) &&
      !forbidden.some((list) => mentionsHook(valueAt(settings, list))) &&
      util.isDeepStrictEqual(switched(settings, true), settings);
    const has = (text: string | undefined, wanted: JsonEntries["entries"]): boolean =>
      Basics.unless(Basics.isExpected, () => holds(parse(text), wanted)) ?? false;
    const append = (settings: Settings, [list, entry]: JsonEntries["entries"][0]): Settings =>
      withValue(settings, list, [...listAt(settings, list), entry]);
    return {
      file,
      isIn: (text) => has(text, entries),
      suffices: (text) =>
        has(
          text,
          entries.filter(([list]) => !spec.extras?.includes(list)),
        ),
      hasTrace: mentionsHook,
      add(text) {
        const settings = entries.reduce(append, stripped({ ...spec.header, ...parse(text) }));
        return JsonText.withValue(text ?? "", switched(settings, true));
      },
      remove: (text) => JsonText.withValue(text, switched(stripped(parse(text)), false)),
    };
  }

  /** A TOML text cut before each table's header. */
  export function tomlTables(text: string): string[] {
    return text.split(/^(?=[ \t]*\[)/m);
  }

  /** Tables at the end of a TOML file. `isOurs` tells those that they replace. */
  export function inToml(
    file: string,
    tables: string[],
    isOurs: (table: string) => boolean,
  ): Registration {
    const onlyComments = (table: string): string => table.replace(/^(?![ \t]*#).*\n?/gm, "");
    const stripped = (text: string): string =>
      tomlTables(text)
        .map((table) => (isOurs(table) ? onlyComments(table) : table))
        .join("");
    const settingsOf = (table: string): string => table.replace(/^[ \t]*#.*|\s+/gm, "");
    return {
      file,
      isIn: (text = "") =>
        tables.every((table) => tomlTables(text).map(settingsOf).includes(settingsOf(table))),
      hasTrace: (text) => tomlTables(text).some(isOurs),
      add(text = "") {
        // An empty list would forbid tables of the same name.
        const rest = stripped(text)
          .replace(/^hooks\s*=\s*\[\s*\][ \t]*\n?/m, "")
          .trimEnd();
        demand(
          !/^hooks\s*=/m.test(tomlTables(rest)[0]),
          '"hooks" is written inline, so tables cannot be added to it',
        );
        return `${[rest, ...tables].filter(Boolean).join("\n\n")}\n`;
      },
      remove: (text) => `${stripped(text).trimEnd()}\n`,
    };
  }

  /** A file that is all guard's. */
  export function wholeFile(file: string, content: string): Registration {
    return {
      file,
      isIn: (text) => text === content,
      hasTrace: mentionsHook,
      add(text) {
        demand(!text || mentionsHook(text), "another plugin has that name");
        return content;
      },
      remove: () => undefined,
    };
  }
}

/** The JavaScript that guard writes for agents that load a plugin. Each only calls the hook. */
namespace Plugins {
  /** Any failure before a call blocks it. After one, it is passed over. */
  function body(hook: string, agent: string): string {
    return `// Written by guard init, and removed by guard uninstall.
import { execFile } from "node:child_process";

const HOOK = ${JSON.stringify(hook)};
const AGENT = ${JSON.stringify(agent)};

function run(args, payload, timeout) {
  return new Promise((resolve) => {
    const child = execFile(HOOK, args, { timeout }, (error, stdout, stderr) => {
      const reply = !error && stdout.startsWith("{") ? JSON.parse(stdout) : {};
      const refusal = error
        ? stderr.trim() || "GUARD BLOCKED: guard did not answer. Try again."
        : "";
      const { permissionDecision, permissionDecisionReason, additionalContext } =
        reply.hookSpecificOutput ?? {};
      resolve({
        refusal: refusal || reply.stopReason,
        endsRun: reply.continue === false,
        question: permissionDecision === "ask" ? permissionDecisionReason : undefined,
        forHuman: reply.systemMessage,
        forModel: additionalContext,
      });
    });
    child.stdin.on("error", () => {}).end(JSON.stringify(payload));
  });
}

const ask = (payload, timeout = 30000) => run([AGENT], payload, timeout);
const tell = (event, payload) => run([AGENT, event], payload, 30000);

function usage(input, output, cacheRead, cacheWrite, cost, model) {
  return {
    usage: {
      input_tokens: input,
      output_tokens: output,
      cache_read_input_tokens: cacheRead,
      cache_creation_input_tokens: cacheWrite,
      cost_usd: cost || undefined,
      model,
    },
  };
}
`;
  }

  const OPENCODE = `
/** A subagent has a session of its own, and is watched as part of its parent's. */
const parents = new Map();

function who(sessionID, cwd) {
  const parent = parents.get(sessionID);
  return { session_id: parent ?? sessionID, agent_id: parent && sessionID, cwd };
}

function noteParent(sessionID, parentID) {
  if (parentID) parents.set(sessionID, parents.get(parentID) ?? parentID);
}

function tellUsage(place, { tokens, cost }) {
  const output = tokens.output + tokens.reasoning;
  return tell("Usage", {
    ...place,
    ...usage(tokens.input, output, tokens.cache.read, tokens.cache.write, cost),
  });
}

export default {
  id: "guard",

  // OpenCode 1 and Kilo.
  async server({ directory, client }) {
    const call = ({ sessionID, tool, callID }, args) => ({
      ...who(sessionID, directory),
      tool_name: tool,
      tool_input: args,
      tool_use_id: callID,
    });
    const toast = (message) =>
      message && client.tui.showToast({ body: { message, variant: "warning" } }).catch(() => {});
    return {
      "chat.message": ({ sessionID }) => tell("UserPromptSubmit", who(sessionID, directory)),
      async "tool.execute.before"(input, { args }) {
        const { refusal, endsRun, forHuman } = await ask(call(input, args));
        toast(forHuman);
        if (endsRun) client.session.abort({ path: { id: input.sessionID } }).catch(() => {});
        if (refusal) throw new Error(refusal);
      },
      async "tool.execute.after"(input, output) {
        const result = {
          ...call(input, input.args),
          tool_response: output.output ?? output.content,
        };
        const { forHuman, forModel } = await tell("PostToolUse", result);
        toast(forHuman);
        if (forModel && output.content) output.content.push({ type: "text", text: forModel });
        else if (forModel) output.output += "\\n" + forModel;
      },
      async event({ event: { type, properties } }) {
        const { sessionID, info, part } = properties ?? {};
        if (type === "session.created") noteParent(info.id, info.parentID);
        if (type === "session.idle") await tell("Stop", who(sessionID, directory));
        if (type !== "message.part.updated") return;
        if (part.type === "step-finish") await tellUsage(who(part.sessionID, directory), part);
        if (part.type !== "tool" || part.state.status !== "error") return;
        await tell("PostToolUseFailure", {
          ...call(part, part.state.input),
          error: part.state.error,
        });
      },
    };
  },

  // OpenCode 2. Version 1 calls this too, with less in its context.
  async setup({ location, tool, session, event }) {
    if (!tool?.hook) return;
    const place = (sessionID) => who(sessionID, location.directory);
    const call = ({ sessionID, tool: name, id, input }) => ({
      ...place(sessionID),
      tool_name: name,
      tool_input: input,
      tool_use_id: id,
    });
    await session.hook("prompt", async ({ sessionID }) => {
      await tell("UserPromptSubmit", place(sessionID));
    });
    await tool.hook("execute.before", async (started) => {
      const { refusal, endsRun } = await ask(call(started));
      if (endsRun) session.interrupt({ sessionID: started.sessionID });
      if (refusal) throw new Error(refusal);
    });
    await tool.hook("execute.after", async (ended) => {
      const tool_response = ended.result?.output ?? ended.error?.message;
      const { forModel: text } = await tell("PostToolUse", { ...call(ended), tool_response });
      if (text && ended.result) {
        ended.result.content = [...ended.result.content, { type: "text", text }];
      }
      else if (text) ended.error.message += "\\n" + text;
    });
    const follow = async () => {
      for await (const { type, data } of event.subscribe()) {
        if (type === "session.created") noteParent(data.sessionID, data.parentID);
        if (type === "session.step.ended") await tellUsage(place(data.sessionID), data);
        if (/^session.execution.(succeeded|interrupted)$/.test(type)) {
          await tell("Stop", place(data.sessionID));
        }
      }
    };
    follow().catch(() => {});
  },
};
`;

  const PI = `
const who = (context) => ({ session_id: context.sessionManager.getSessionId(), cwd: context.cwd });
const call = (event, context) => ({
  ...who(context),
  tool_name: event.toolName,
  tool_input: event.input,
  tool_use_id: event.toolCallId,
});

export default function (pi) {
  pi.on("input", async (_, context) => {
    await tell("UserPromptSubmit", who(context));
  });
  pi.on("tool_call", async (event, context) => {
    const { refusal, endsRun, question, forHuman } = await ask({
      ...call(event, context),
      can_ask: context.hasUI,
    });
    if (forHuman) context.ui.notify(forHuman, "warning");
    if (refusal) return { block: true, reason: refusal, terminate: endsRun };
    if (question && !(await context.ui.confirm("guard", question))) {
      return { block: true, reason: question };
    }
  });
  pi.on("tool_result", async (event, context) => {
    const { forHuman, forModel: text } = await tell("PostToolUse", {
      ...call(event, context),
      tool_response: event.content,
    });
    if (forHuman) context.ui.notify(forHuman, "warning");
    if (text) {
      return {
        content: [...event.content, { type: "text", text }],
        structuredContent: event.structuredContent,
      };
    }
  });
  pi.on("message_end", async ({ message }, context) => {
    if (!message.usage) return;
    const { input, output, cacheRead, cacheWrite, cost } = message.usage;
    await tell("Usage", {
      ...who(context),
      ...usage(input, output, cacheRead, cacheWrite, cost?.total, message.model),
    });
  });
  pi.on("agent_settled", async (_, context) => {
    await tell("Stop", who(context));
  });
}
`;

  const CLINE = `
/** Cline runs a call whose hook takes 3 s, so the answer is a refusal just before that. */
const PATIENCE_MS = 2700;
let cwd = process.cwd();
let mainSession;
const totals = new Map();

function who({ conversationId, parentAgentId }) {
  if (!parentAgentId) mainSession = conversationId;
  return {
    session_id: mainSession ?? conversationId,
    agent_id: parentAgentId && conversationId,
    cwd,
  };
}

const call = ({ snapshot, toolCall, input }) => ({
  ...who(snapshot),
  tool_name: toolCall.toolName,
  tool_input: input,
  tool_use_id: toolCall.toolCallId,
});

/** Cline gives running totals, in which the input includes the cache. */
function tellUsage(snapshot, model) {
  const before = totals.get(snapshot.runId) ?? {};
  totals.set(snapshot.runId, { ...snapshot.usage });
  const since = (key) => (snapshot.usage?.[key] ?? 0) - (before[key] ?? 0);
  const cached = [since("cacheReadTokens"), since("cacheWriteTokens")];
  const input = since("inputTokens") - cached[0] - cached[1];
  tell("Usage", {
    ...who(snapshot),
    ...usage(input, since("outputTokens"), ...cached, since("totalCost"), model),
  });
}

export default {
  name: "guard",
  manifest: { capabilities: ["hooks"] },
  setup(_, { workspaceInfo }) {
    cwd = workspaceInfo?.rootPath ?? cwd;
  },
  hooks: {
    async beforeRun({ snapshot }) {
      await tell("UserPromptSubmit", who(snapshot));
    },
    async beforeTool(context) {
      tellUsage(context.snapshot, context.toolCall.metadata?.toolSource?.modelId);
      const { refusal: reason, endsRun } = await ask(call(context), PATIENCE_MS);
      if (reason) return endsRun ? { stop: true, reason } : { skip: true, reason };
    },
    async afterTool(context) {
      const { forModel } = await tell("PostToolUse", {
        ...call(context),
        tool_response: context.result,
      });
      if (forModel) return { appendContext: forModel };
    },
    async afterRun({ snapshot, result }) {
      totals.delete(snapshot.runId);
      await tell("Stop", { ...who(snapshot), last_assistant_message: result?.outputText });
    },
  },
};
`;

  const OPENCLAW = `
function callOf({ toolName, toolKind, params = {} }) {
  // Code Mode copies its JavaScript into "command". The tools that it calls come here by
  // themselves.
  if (toolKind === "code_mode_exec") {
    return { tool_name: toolName, tool_input: { code: params.code } };
  }
  if (toolName !== "plugins") return { tool_name: toolName, tool_input: params };
  // This tool could switch guard off.
  const id = params.pluginId?.trim().toLowerCase() ?? "";
  return { tool_name: "exec", tool_input: { command: ["openclaw", "plugins", params.action, id] } };
}

export default {
  id: "guard",
  name: "guard",
  register(api) {
    function payloadOf(event, { sessionKey, agentId = "main", workspaceDir }) {
      const cwd = workspaceDir ?? api.runtime.agent.resolveAgentWorkspaceDir(api.config, agentId);
      return { session_id: sessionKey, cwd, ...callOf(event), tool_use_id: event.toolCallId };
    }
    api.on("before_tool_call", async (event, context) => {
      const { refusal } = await ask(payloadOf(event, context));
      return refusal ? { block: true, blockReason: refusal } : undefined;
    });
    // OpenClaw takes no reply here, so a loss is logged, and the model is not told.
    api.on("after_tool_call", async (event, context) => {
      await tell("PostToolUse", payloadOf(event, context));
    });
  },
};
`;

  const SOURCES = { opencode: OPENCODE, kilo: OPENCODE, pi: PI, cline: CLINE, openclaw: OPENCLAW };

  export function source(agent: keyof typeof SOURCES, hook: string): string {
    return body(hook, agent) + SOURCES[agent];
  }
}

/**
 * One record for each agent: where guard registers, what its tools are called, and how it is
 * answered. Several plausible replies let a call run; docs/agents.md says what was tried.
 */
namespace Agents {
  const { quote, stored } = Basics;
  const { inJson, inToml, wholeFile, withValue, listAt } = Registrations;
  type Environment = Basics.Environment;
  type Registration = Registrations.Registration;
  type Foreign = Json.Foreign;

  /** "inert" tools change no file and show no secret. Each value is a rule word, as in `a|b`. */
  export type ToolKind =
    | "shell"
    | "powershell"
    | "write"
    | "edit"
    | "append"
    | "delete"
    | "patch"
    | "read"
    | "search"
    | "aws"
    | "worktree"
    | "delegate"
    | "inert";

  /** What a registration is made from. */
  export interface Install {
    env: Environment;
    folder: string;
    /** The agent's version, if it could be found out. */
    version?: string;
    /** The shell command for an event. The one before a tool call has no event. */
    command(event?: string): string;
  }

  export interface Words {
    forHuman?: string;
    forModel?: string;
  }

  export interface Agent {
    name: string;
    title: string;
    /** Under the home folder, unless a variable moves it. */
    folder: string;
    /** The variable names the folder itself or, with `below`, the folder above. */
    moved?: { variable: string; below?: string }[];
    /** Other folders under the home that show it to be installed. */
    signs?: string[];
    /** Its command, and the oldest version in which guard works, with what older ones lack. */
    program?: { name: string; oldest: string; lack: string };
    registrations(install: Install): Registration[];
    /** Approves the hooks on the user's behalf, in an agent that wants that. */
    trust?(install: Install): Registration;
    leftToUser?: string;
    /** Globs in its folder that hold the hook or can switch it off. */
    settings: string[];
    /** Files in a project that can switch it off, and the text in either kind that does. */
    projectSettings?: string[];
    switchesOff?(text: string): boolean;
    tools: Partial<Record<ToolKind, string>>;
    /** It runs commands in bash, whatever the user's shell. */
    usesBash?: boolean;
    /** It runs other agents' hooks too. Whether this payload is its own. */
    recognises?(payload: Foreign, registeredAs: string): boolean;
    mayFireTwice?: boolean;
    /** Whether a prompt event is not the user's. */
    isAutomaticPrompt?(payload: Foreign): boolean;
    /** How long it waits for the hook, if that is less than guard's 30 s. */
    patienceMs?: number;
    /** A block, if the one that most agents obey will not do. */
    block?(reason: string): object;
    /** Absent, or undefined, where a question would hang or be ignored. */
    ask?(question: string, payload: Foreign): object | undefined;
    /** Ends the run. */
    stop?(reason: string): object;
    /** A reply that blocks nothing. Undefined if these words cannot be delivered at this event. */
    tell?(words: Words, event: string, payload: Foreign): object | undefined;
    /** Words for the model are taken before a call too, not only after it. */
    listensBeforeCalls?: boolean;
    usage?: {
      files(env: Environment, session: string, transcript: string): string[];
      /** A line of those files, if it records a reply's tokens. */
      read(line: Foreign, session: string): Log.Usage | undefined;
    };
  }

  export function folderOf(env: Environment, { folder, moved = [] }: Agent): string {
    const { variable = "", below = "" } = moved.find((it) => env.variables[it.variable]) ?? {};
    const given = env.variables[variable];
    return given ? path.resolve(Basics.withHome(env, given), below) : path.join(env.home, folder);
  }

  export function hookFile(env: Environment): string {
    return stored(env, "bin/hook");
  }

  export function installOf(env: Environment, agent: Agent, version?: string): Install {
    const command = (event = ""): string => `${quote(hookFile(env))} ${agent.name} ${event}`.trim();
    return { env, folder: folderOf(env, agent), version, command };
  }

  export function isOlder(version: string, than: string): boolean {
    return version.localeCompare(than, "en", { numeric: true }) < 0;
  }

  // ---- What several agents share

  /** `hooks.EVENT` for each event. The first is the one before a tool call. */
  function hookLists(events: string[], entryOf: (event?: string) => unknown): [string, unknown][] {
    return events.map((event, index) => [
      `hooks.${event}`,
      entryOf(index === 0 ? undefined : event),
    ]);
  }

  /** Claude Code's form of an entry, which others have taken up. */
  function groups(install: Install, events: string[], timeout = 30): [string, unknown][] {
    return hookLists(events, (event) => ({
      hooks: [{ type: "command", command: install.command(event), timeout }],
    }));
  }

  function decision(permissionDecision: "ask" | "deny", permissionDecisionReason: string): object {
    return {
      hookSpecificOutput: {
        hookEventName: "PreToolUse",
        permissionDecision,
        permissionDecisionReason,
      },
    };
  }

  const askNested = (question: string): object => decision("ask", question);
  const stopPlainly = (stopReason: string): object => ({ continue: false, stopReason });

  function tellNested({ forHuman, forModel }: Words, hookEventName: string): object {
    const hookSpecificOutput = forModel
      ? { hookEventName, additionalContext: forModel }
      : undefined;
    return { systemMessage: forHuman, hookSpecificOutput };
  }

  function isBypassed(payload: Foreign): boolean {
    return payload.text("permission_mode") === "bypassPermissions";
  }

  function plugin(
    name: Parameters<typeof Plugins.source>[0],
    folder: string,
  ): Agent["registrations"] {
    return (install) => [
      wholeFile(
        `${install.folder}/${folder}/guard.js`,
        Plugins.source(name, hookFile(install.env)),
      ),
    ];
  }

  function tokens(
    usage: Foreign,
    keys: { input: string; output: string[]; read: string; write?: string },
  ): Log.Usage {
    const count = (key = ""): number => usage.number(key) ?? 0;
    const output = Basics.sum(keys.output.map(count));
    return {
      input: count(keys.input),
      output,
      cacheRead: count(keys.read),
      cacheWrite: count(keys.write),
    };
  }

  /** For agents whose count of input tokens includes the cached ones. */
  function lessCache(usage: Log.Usage): Log.Usage {
    return { ...usage, input: Math.max(0, usage.input - usage.cacheRead - usage.cacheWrite) };
  }

  function timeOf(line: Foreign): number | undefined {
    return line.number("time") ?? (Date.parse(line.text("timestamp", "ts")) || undefined);
  }

  /** Usage in the form of Anthropic's API, which the plugins and shims send too. */
  export function anthropicUsage(usage: Foreign): Log.Usage {
    const keys = { read: "cache_read_input_tokens", write: "cache_creation_input_tokens" };
    return {
      ...tokens(usage, { input: "input_tokens", output: ["output_tokens"], ...keys }),
      longCacheWrite: usage.number("cache_creation.ephemeral_1h_input_tokens"),
    };
  }

  /** A test of JSON settings, less their comments and escapes, or else of a file's plain text. */
  function saying(setting: RegExp): (text: string) => boolean {
    return (text) => setting.test(JSON.stringify(JsonText.peek(text).raw) ?? text);
  }

  const DISABLES_ALL_HOOKS = saying(/"disableAllHooks"\s*:\s*true/);

  // ---- The records

  /** The version of Claude Code that first knows each event. An older one drops the whole file. */
  const CLAUDE_EVENTS = {
    PostToolUse: "0",
    UserPromptSubmit: "0",
    Stop: "0",
    PermissionRequest: "2.0.45",
    PostToolUseFailure: "2.0.56",
    SessionEnd: "1.0.85",
    ConfigChange: "2.1.48",
  };
  const OLDEST_CLAUDE = "2.0.56";

  /** It spares sh a process, and bash the loading of a locale: a fifth of the hook's time. */
  function lean(command: string): string {
    return `LC_ALL=C exec ${command}`;
  }

  /** People mount ~/.claude into containers, where the hook that it names may not exist. */
  function orExplain({ env, command }: Install): string {
    const complaint =
      "GUARD BLOCKED: these settings name guard's hook, but guard is not installed here. " +
      "Ask the user to install it here and run guard init.";
    return `test -x ${quote(hookFile(env))} && ${lean(command())}; echo "${complaint}" >&2; exit 2`;
  }

  /** After a tool that only reads there is no loss to report, so the agent need not wait. */
  function afterCalls({ command }: Install): [string, unknown][] {
    const readers = "Read|Grep|Glob";
    const hook = { type: "command", command: lean(command("PostToolUse")), timeout: 30 };
    return [
      ["hooks.PostToolUse", { matcher: `^(?!(?:${readers})$).*`, hooks: [hook] }],
      ["hooks.PostToolUse", { matcher: readers, hooks: [{ ...hook, async: true }] }],
    ];
  }

  const claude: Agent = {
    name: "claude",
    title: "Claude Code",
    folder: ".claude",
    moved: [{ variable: "CLAUDE_CONFIG_DIR" }],
    program: { name: "claude", oldest: OLDEST_CLAUDE, lack: "reports no failed call to a hook" },
    registrations(install) {
      const known = Object.entries(CLAUDE_EVENTS).filter(
        ([, since]) => !isOlder(install.version ?? OLDEST_CLAUDE, since),
      );
      const events = known.map(([event]) => event);
      const others = Object.keys(CLAUDE_EVENTS)
        .filter((event) => !events.includes(event))
        .map((event) => `hooks.${event}`);
      const before = {
        hooks: [{ type: "command", command: orExplain(install), timeout: 30, onFailure: "block" }],
      };
      const [, , ...later] = groups(install, ["PreToolUse", ...events]);
      const entries: [string, unknown][] = [
        ["hooks.PreToolUse", before],
        ...afterCalls(install),
        ...later,
      ];
      const rest = install.version ? { forbidden: others } : { tolerated: others };
      return [
        inJson({
          file: `${install.folder}/settings.json`,
          entries,
          extras: ["hooks.ConfigChange"],
          ...rest,
        }),
      ];
    },
    settings: ["settings.json", "settings.local.json"],
    projectSettings: [".claude/settings.json", ".claude/settings.local.json"],
    switchesOff: saying(
      /"disableAllHooks"\s*:\s*true|"CLAUDE_CODE_(?:SAFE_MODE|SIMPLE)"\s*:\s*"?(?:1|true)/,
    ),
    tools: {
      shell: "Bash|Monitor",
      powershell: "PowerShell",
      write: "Write",
      edit: "Edit|MultiEdit|NotebookEdit",
      read: "Read|NotebookRead",
      search: "Grep",
      worktree: "ExitWorktree",
      delegate: "Task|Agent",
      inert:
        "Glob|LS|WebFetch|WebSearch|TodoWrite|TodoRead|ToolSearch|AskUserQuestion|EnterPlanMode|" +
        "ExitPlanMode|TaskCreate|TaskUpdate|TaskList|TaskGet",
    },
    // What its bypass mode does with a question is not known.
    ask: (question, payload) => (isBypassed(payload) ? undefined : askNested(question)),
    stop: (reason) => ({ ...stopPlainly(reason), ...decision("deny", reason) }),
    tell: tellNested,
    listensBeforeCalls: true,
    usage: {
      files: (_, __, transcript) => [
        transcript,
        ...Files.pathsIn(transcript.replace(/\.jsonl$/, "/subagents")),
      ],
      read(line) {
        if (!line.has("message.usage")) return undefined;
        const facts = {
          id: line.text("message.id"),
          model: line.text("message.model"),
          at: timeOf(line),
        };
        return { ...anthropicUsage(line.at("message.usage")), ...facts };
      },
    },
  };

  const gemini: Agent = {
    name: "gemini",
    title: "Gemini CLI",
    folder: ".gemini",
    moved: [{ variable: "GEMINI_CLI_HOME", below: ".gemini" }],
    program: { name: "gemini", oldest: "0.26.0", lack: "has hooks off by default" },
    registrations(install) {
      const events = [
        "BeforeTool",
        "AfterTool",
        "BeforeAgent",
        "AfterAgent",
        "Notification",
        "SessionEnd",
      ];
      const entries = groups(install, events, 30_000);
      return [inJson({ file: `${install.folder}/settings.json`, entries, allowsComments: true })];
    },
    settings: ["settings.json"],
    projectSettings: [".gemini/settings.json"],
    switchesOff: saying(/"hooksConfig"\s*:\s*\{[^}]*("enabled"\s*:\s*false|"disabled"[^\]]*guard)/),
    tools: {
      shell: "run_shell_command",
      write: "write_file",
      edit: "replace",
      read: "read_file|read_many_files",
      search: "grep_search|search_file_content",
      delegate: "invoke_agent",
      inert: "glob|list_directory|google_web_search|web_fetch|write_todos|ask_user",
    },
    usesBash: true,
    stop: stopPlainly,
    tell: tellNested,
    usage: {
      files: (_, session, transcript) => [
        transcript,
        ...Files.pathsIn(path.join(transcript, "..", session)),
      ],
      read(line) {
        if (!line.has("tokens")) return undefined;
        const counts = tokens(line.at("tokens"), {
          input: "input",
          output: ["output", "thoughts"],
          read: "cached",
        });
        return lessCache({
          ...counts,
          id: line.text("id"),
          model: line.text("model"),
          at: timeOf(line),
        });
      },
    },
  };

  const CODEX_EVENTS = [
    "PreToolUse",
    "PostToolUse",
    "UserPromptSubmit",
    "Stop",
    "PermissionRequest",
  ];

  const codex: Agent = {
    name: "codex",
    title: "Codex CLI",
    folder: ".codex",
    moved: [{ variable: "CODEX_HOME" }],
    program: { name: "codex", oldest: "0.166.0", lack: "hides a command's folder from hooks" },
    registrations: (install) => [
      inJson({ file: `${install.folder}/hooks.json`, entries: groups(install, CODEX_EVENTS) }),
    ],
    trust: codexTrust,
    leftToUser:
      'start codex and trust guard\'s hooks under "Hooks need review", or run guard init codex ' +
      "--trust-codex; until then Codex skips them silently",
    settings: ["hooks.json", "config.toml"],
    projectSettings: [".codex/config.toml"],
    switchesOff: switchesCodexOff,
    tools: {
      shell: "Bash",
      patch: "apply_patch",
      delegate: "spawn_agent",
      inert: "update_plan|view_image",
    },
    tell: tellNested,
    listensBeforeCalls: true,
    usage: {
      files: (_, __, transcript) => [transcript],
      read(line) {
        const window = line.number("payload.info.model_context_window");
        if (window) return { input: 0, output: 0, cacheRead: 0, cacheWrite: 0, window };
        if (line.text("type") !== "token_usage_record") return undefined;
        const keys = { read: "cached_input_tokens", write: "cache_write_input_tokens" };
        const counts = tokens(line.at("payload.usage"), {
          input: "input_tokens",
          output: ["output_tokens"],
          ...keys,
        });
        return lessCache({
          ...counts,
          id: line.text("payload.response_id"),
          model: line.text("payload.model"),
          at: timeOf(line),
        });
      },
    },
  };

  /**
   * The setting may stand in the table `features`, or before all tables with that name in front.
   */
  function switchesCodexOff(text: string): boolean {
    const off = String.raw`"?(codex_)?hooks"?\s*=\s*false`;
    const isOff = (table: string): boolean => {
      if (/^\s*\[(.*\.)?features\]/.test(table)) return new RegExp(`^\\s*${off}`, "m").test(table);
      return new RegExp(String.raw`^\s*features(\.|\s*=\s*\{([^}]*,)?\s*)${off}`, "m").test(table);
    };
    return Registrations.tomlTables(text).some(isOff);
  }

  /** Codex runs a hook only while config.toml holds a hash of its entry, under its position. */
  function codexTrust(install: Install): Registration {
    const file = `${install.folder}/hooks.json`;
    const hooks = Json.Foreign.parse(Files.peekText(file)).at("hooks");
    const tables = CODEX_EVENTS.map((event, index) => {
      const name = event.replace(/(?<=.)[A-Z]/g, "_$&").toLowerCase();
      const position = hooks
        .list(event)
        .findIndex((group) => Registrations.mentionsHook(group.raw));
      const entry = {
        async: false,
        command: install.command(index ? event : undefined),
        timeout: 30,
        type: "command",
      };
      const hash = Basics.sha256(JSON.stringify({ event_name: name, hooks: [entry] }));
      const key = JSON.stringify(`${file}:${name}:${position}:0`);
      return `[hooks.state.${key}]\ntrusted_hash = "sha256:${hash}"`;
    });
    const isOurs = (table: string): boolean =>
      tables.some((own) => table.trimStart().startsWith(own.split("\n")[0]));
    const isTrustedIn = (text: string, own: string): boolean =>
      Registrations.tomlTables(text).some(
        (table) =>
          own.split("\n").every((line) => table.includes(line)) &&
          !/^enabled *= *false/m.test(table),
      );
    const registration = inToml(`${install.folder}/config.toml`, tables, isOurs);
    return { ...registration, isIn: (text = "") => tables.every((own) => isTrustedIn(text, own)) };
  }

  const copilot: Agent = {
    name: "copilot",
    title: "Copilot CLI",
    folder: ".copilot",
    moved: [{ variable: "COPILOT_HOME" }],
    program: { name: "copilot", oldest: "1.0.70", lack: "lets a call run that a hook has refused" },
    registrations(install) {
      const events = [
        "preToolUse",
        "postToolUse",
        "postToolUseFailure",
        "userPromptSubmitted",
        "agentStop",
        "sessionEnd",
      ];
      const entries = hookLists(events, (event) => ({
        type: "command",
        bash: install.command(event),
        timeoutSec: 30,
      }));
      return [
        inJson({ file: `${install.folder}/hooks/guard.json`, entries, header: { version: 1 } }),
      ];
    },
    settings: ["hooks/**", "settings.json"],
    projectSettings: [
      ".github/copilot/settings.json",
      ".github/copilot/settings.local.json",
      ".claude/settings.json",
    ],
    switchesOff: DISABLES_ALL_HOOKS,
    tools: {
      shell: "bash",
      powershell: "powershell",
      write: "create",
      edit: "edit",
      patch: "apply_patch",
      read: "view",
      search: "grep|rg",
      delegate: "task",
      inert: "glob|report_intent|web_fetch|update_todo|ask_user",
    },
    usesBash: true,
    mayFireTwice: true,
    ask: (permissionDecisionReason) => ({ permissionDecision: "ask", permissionDecisionReason }),
    tell: ({ forModel }) => (forModel ? { additionalContext: forModel } : undefined),
    listensBeforeCalls: true,
    usage: {
      files: (env, session) => [
        path.join(folderOf(env, copilot), "session-state", path.basename(session), "events.jsonl"),
      ],
      read(line) {
        if (line.text("type") !== "session.usage_record") return undefined;
        const usage = line.at("data.usage");
        const counts = tokens(usage, {
          input: "inputTokens",
          output: ["outputTokens"],
          read: "cacheReadTokens",
          write: "cacheWriteTokens",
        });
        const isAside = line.has("agentId", "data.parentToolCallId");
        return lessCache({
          ...counts,
          model: usage.text("model"),
          at: timeOf(line),
          window: usage.number("maxPromptTokens"),
          isAside,
        });
      },
    },
  };

  /** VS Code's own agent reads Copilot CLI's hook file, so the two are registered together. */
  const vscode: Agent = {
    name: "vscode",
    title: "VS Code Copilot",
    folder: ".vscode",
    signs: [".vscode-server", ".config/Code", "Library/Application Support/Code"],
    registrations: ({ env }) => copilot.registrations(installOf(env, copilot)),
    settings: [],
    projectSettings: [".vscode/settings.json"],
    switchesOff: saying(/"chat\.useHooks"\s*:\s*false|"~\/\.copilot\/hooks"\s*:\s*false/),
    tools: {
      shell: "run_in_terminal|create_and_run_task",
      write: "create_file",
      edit: "replace_string_in_file|multi_replace_string_in_file|insert_edit_into_file|edit_notebook_file",
      patch: "apply_patch",
      read: "read_file",
      search: "grep_search",
      delegate: "runSubagent",
      inert: "file_search|list_dir|semantic_search|get_errors|manage_todo_list|fetch_webpage",
    },
    recognises(payload, registeredAs) {
      const isInCopilotsFile =
        registeredAs === "copilot" && payload.has("tool_use_id", "transcript_path");
      const hasOwnTool = Globs.fits(
        `${vscode.tools.shell}|${vscode.tools.edit}|create_file`,
        payload.text("tool_name"),
      );
      return (
        isInCopilotsFile || hasOwnTool || /copilot-chat/i.test(payload.text("transcript_path"))
      );
    },
    mayFireTwice: true,
    ask: askNested,
    stop: claude.stop,
    tell: tellNested,
  };

  const kiro: Agent = {
    name: "kiro",
    title: "Kiro CLI",
    folder: ".kiro",
    moved: [{ variable: "KIRO_HOME" }],
    registrations: kiroRegistrations,
    leftToUser:
      "on the 2.x engine the built-in agent takes no hooks: use one from ~/.kiro/agents, or the agent named guard",
    settings: ["hooks/**", "agents/**", "settings/cli.json"],
    tools: {
      shell: "execute_bash|shell|control_bash_process",
      powershell: "execute_pwsh",
      write: "fs_write|write",
      edit: "str_replace",
      append: "fs_append",
      delete: "delete_file",
      read: "fs_read|read|read_file",
      search: "grep_search|grep",
      aws: "use_aws",
      delegate: "use_subagent|delegate",
    },
    usesBash: true,
    mayFireTwice: true,
  };

  /** Kiro has two engines. The older takes hooks only in each agent's own file. */
  function kiroRegistrations({ folder, command }: Install): Registration[] {
    const newer = ["PreToolUse", "PostToolUse", "UserPromptSubmit", "Stop"].map(
      (trigger, index): [string, unknown] => {
        const action = { type: "command", command: command(index ? trigger : undefined) };
        return ["hooks", { name: `guard-${trigger}`, trigger, timeout: 30, action }];
      },
    );
    const entries = hookLists(
      ["preToolUse", "postToolUse", "userPromptSubmit", "stop"],
      (event) => ({
        ...(event === undefined || event === "postToolUse" ? { matcher: "*" } : {}),
        command: command(event),
        timeout_ms: 30_000,
      }),
    );
    const own = `${folder}/agents/guard.json`;
    const users = Files.pathsIn(`${folder}/agents`).filter(
      (file) => file !== own && file.endsWith(".json"),
    );
    // As the built-in agent does, it takes the user's MCP servers and context files.
    const resources = [
      "AGENTS.md",
      "README.md",
      ".kiro/steering/**/*.md",
      `${folder}/steering/**/*.md`,
    ];
    const header = {
      name: "guard",
      tools: ["*"],
      includeMcpJson: true,
      resources: resources.map((it) => `file://${it}`),
    };
    const hasHeader = (settings: Registrations.Settings, isOn: boolean) =>
      isOn ? { ...header, ...settings } : settings;
    return [
      inJson({ file: `${folder}/hooks/guard.json`, entries: newer, header: { version: "v1" } }),
      ...users.map((file) => inJson({ file, entries })),
      inJson({ file: own, entries, header, switched: hasHeader }),
    ];
  }

  export function openClawFile(env: Environment): string {
    return env.variables.OPENCLAW_CONFIG_PATH || `${folderOf(env, openclaw)}/openclaw.json`;
  }

  /**
   * OpenClaw starts a plugin only if it is enabled by name, and is on `allow` where that is in use.
   */
  function switchOpenClawPlugin(
    settings: Registrations.Settings,
    isOn: boolean,
  ): Registrations.Settings {
    const allowed = listAt(settings, "plugins.allow");
    const enabled = withValue(
      settings,
      "plugins.entries.guard",
      isOn ? { enabled: true } : undefined,
    );
    if (allowed.length === 0 || allowed.includes("guard") === isOn) return enabled;
    return withValue(
      enabled,
      "plugins.allow",
      isOn ? [...allowed, "guard"] : allowed.filter((id) => id !== "guard"),
    );
  }

  const openclaw: Agent = {
    name: "openclaw",
    title: "OpenClaw",
    folder: ".openclaw",
    moved: [{ variable: "OPENCLAW_STATE_DIR" }],
    registrations: ({ env }) => [
      inJson({
        file: openClawFile(env),
        entries: [["plugins.load.paths", stored(env, "bin/openclaw")]],
        allowsComments: true,
        switched: switchOpenClawPlugin,
      }),
    ],
    leftToUser:
      "the gateway loads guard's plugin within seconds; restart it if you have switched its config reload off",
    settings: ["openclaw.json"],
    switchesOff(text) {
      const plugins = JsonText.peek(text).at("plugins");
      return (
        plugins.at("enabled").raw === false ||
        plugins.list("deny").some((id) => id.text() === "guard")
      );
    },
    tools: {
      shell: "exec",
      write: "write",
      edit: "edit",
      patch: "apply_patch",
      read: "read",
      delegate: "sessions_spawn",
    },
  };

  function openCodeLike(name: "opencode" | "kilo", title: string, variable: string): Agent {
    return {
      name,
      title,
      folder: `.config/${name}`,
      moved: [{ variable }, { variable: "XDG_CONFIG_HOME", below: name }],
      signs: [`.local/share/${name}`],
      registrations: plugin(name, "plugins"),
      settings: ["plugins", "plugins/guard.js", `${name}.json`, `${name}.jsonc`],
      projectSettings: [`${name}.json`, `${name}.jsonc`, `.${name}/${name}.json`],
      switchesOff: saying(/"plugins"\s*:\s*\[[^\]]*"-(guard|\*)"/),
      tools: {
        shell: "bash|shell|background_process",
        write: "write",
        edit: "edit|multiedit",
        patch: "apply_patch|patch",
        read: "read",
        search: "grep",
        delegate: "task|subagent|execute",
        inert: "glob|list|webfetch|websearch|todowrite|todoread|question",
      },
      stop: stopPlainly,
      tell: tellNested,
    };
  }

  const pi: Agent = {
    name: "pi",
    title: "Pi",
    folder: ".pi/agent",
    moved: [{ variable: "PI_CODING_AGENT_DIR" }],
    signs: [".pi"],
    registrations: plugin("pi", "extensions"),
    settings: ["extensions", "extensions/guard.js", "settings.json"],
    projectSettings: [".pi/settings.json"],
    switchesOff: saying(/"extensions"\s*:\s*\[[^\]]*"[-!][^"]*guard\.js"/),
    tools: {
      shell: "bash",
      write: "write",
      edit: "edit",
      read: "read",
      search: "grep",
      delegate: "codemode",
      inert: "find|ls",
    },
    usesBash: true,
    ask: (question, payload) => (payload.isTrue("can_ask") ? askNested(question) : undefined),
    stop: stopPlainly,
    tell: tellNested,
  };

  const cline: Agent = {
    name: "cline",
    title: "Cline",
    folder: ".cline",
    moved: [{ variable: "CLINE_DIR" }],
    registrations: plugin("cline", "plugins"),
    settings: ["plugins", "plugins/guard.js", "data/settings/global-settings.json"],
    switchesOff: saying(/"disabledPlugins"\s*:\s*\[[^\]]*guard(\.js)?"/),
    tools: {
      shell: "run_commands",
      edit: "editor",
      patch: "apply_patch",
      read: "read_files",
      delegate: "spawn_agent",
      inert: "search_codebase|fetch_web_content|ask_question|submit_and_exit",
    },
    patienceMs: 2200,
    stop: stopPlainly,
    tell: tellNested,
  };

  const qwen: Agent = {
    name: "qwen",
    title: "Qwen Code",
    folder: ".qwen",
    moved: [{ variable: "QWEN_HOME" }],
    registrations(install) {
      const events = [
        "PreToolUse",
        "PostToolUse",
        "PostToolUseFailure",
        "UserPromptSubmit",
        "Stop",
        "PermissionRequest",
      ];
      return [
        inJson({
          file: `${install.folder}/settings.json`,
          entries: groups(install, events),
          allowsComments: true,
        }),
      ];
    },
    settings: ["settings.json"],
    projectSettings: [".qwen/settings.json"],
    switchesOff: DISABLES_ALL_HOOKS,
    tools: {
      shell: "run_shell_command|monitor",
      write: "write_file",
      edit: "edit",
      read: "read_file",
      search: "grep_search",
      delegate: "agent",
      inert: "glob|list_directory|todo_write|web_fetch|ask_user_question",
    },
    usesBash: true,
    isAutomaticPrompt: (payload) => !payload.text("submitted_prompt") && !payload.text("prompt"),
    ask: askNested,
    tell: tellNested,
    usage: {
      files: (_, __, transcript) => [transcript],
      read(line) {
        if (!line.has("usageMetadata")) return undefined;
        const keys = {
          input: "promptTokenCount",
          output: ["candidatesTokenCount", "thoughtsTokenCount"],
          read: "cachedContentTokenCount",
        };
        const facts = {
          id: line.text("uuid"),
          model: line.text("model"),
          at: timeOf(line),
          window: line.number("contextWindowSize"),
        };
        return lessCache({ ...tokens(line.at("usageMetadata"), keys), ...facts });
      },
    },
  };

  /** Kimi gives a hook only this much of a result. */
  const KIMI_OUTPUT_CHARS = 2000;

  const kimi: Agent = {
    name: "kimi",
    title: "Kimi Code",
    folder: ".kimi-code",
    moved: [{ variable: "KIMI_CODE_HOME" }],
    registrations({ folder, command }) {
      const events = [
        "PreToolUse",
        "PostToolUse",
        "PostToolUseFailure",
        "UserPromptSubmit",
        "Stop",
      ];
      const tables = events.map((event, index) => {
        const line = JSON.stringify(command(index ? event : undefined));
        return `[[hooks]]\nevent = "${event}"\ncommand = ${line}\ntimeout = 30`;
      });
      const isOurs = (table: string): boolean =>
        /^\s*\[\[hooks\]\]/.test(table) && Registrations.mentionsHook(table);
      return [inToml(`${folder}/config.toml`, tables, isOurs)];
    },
    settings: ["config.toml"],
    // One unknown key in any entry makes Kimi drop them all.
    switchesOff: saying(
      /^\[\[hooks\]\][ \t]*\n(?:(?!\[).*\n)*?(?!(?:event|command|timeout|matcher)\b)\w+\s*=/m,
    ),
    tools: {
      shell: "Bash",
      write: "Write",
      edit: "Edit",
      read: "Read",
      search: "Grep",
      delegate: "Agent",
      inert: "Glob|WebSearch|FetchURL|TodoList|AskUserQuestion",
    },
    usesBash: true,
    /** Its only way is to replace the result, and it reads no answer after a failed call. */
    tell({ forModel }, event, payload) {
      const output = payload.text("tool_output");
      if (!forModel || event !== "PostToolUse") return undefined;
      const cut = output.length >= KIMI_OUTPUT_CHARS ? "\n[The rest of this result was cut.]" : "";
      return { hookSpecificOutput: { updatedToolOutput: `${output}${cut}\n${forModel}` } };
    },
    usage: {
      files(env, session) {
        const folders = Files.pathsIn(`${folderOf(env, kimi)}/sessions`);
        const agents = folders.flatMap((folder) =>
          Files.pathsIn(`${folder}/${path.basename(session)}/agents`),
        );
        const isMain = (folder: string): number => Number(folder.endsWith("/main"));
        return agents
          .sort((one, other) => isMain(other) - isMain(one))
          .map((folder) => `${folder}/wire.jsonl`);
      },
      read(line) {
        if (line.text("type") !== "usage.record") return undefined;
        const keys = {
          input: "inputOther",
          output: ["output"],
          read: "inputCacheRead",
          write: "inputCacheCreation",
        };
        return { ...tokens(line.at("usage"), keys), model: line.text("model"), at: timeOf(line) };
      },
    },
  };

  const grok: Agent = {
    name: "grok",
    title: "Grok Build",
    folder: ".grok",
    moved: [{ variable: "GROK_HOME" }],
    registrations(install) {
      const events = [
        "PreToolUse",
        "PostToolUse",
        "PostToolUseFailure",
        "UserPromptSubmit",
        "Stop",
      ];
      return [
        inJson({ file: `${install.folder}/hooks/guard.json`, entries: groups(install, events) }),
      ];
    },
    settings: ["hooks/**", "disabled-hooks", "config.toml"],
    switchesOff: saying(/^global\/guard:/m),
    tools: {
      shell: "run_terminal_command|monitor",
      write: "write",
      edit: "search_replace",
      read: "read_file",
      search: "grep",
      delegate: "spawn_subagent",
      inert: "list_dir|todo_write|web_search|web_fetch",
    },
    recognises: (payload) =>
      /^[a-z_]+$/.test(payload.text("hookEventName")) && payload.has("workspaceRoot"),
    mayFireTwice: true,
    isAutomaticPrompt: (payload) => payload.text("promptId").startsWith("task-completed-"),
    // Headless, a question ends the run in silence, or lets the call run.
    tell: tellNested,
    usage: {
      files: (env) => [`${folderOf(env, grok)}/logs/unified.jsonl`],
      read(line, session) {
        if (line.text("msg") !== "shell.turn.inference_done" || line.text("sid") !== session) {
          return undefined;
        }
        const keys = {
          input: "prompt_tokens",
          output: ["completion_tokens", "reasoning_tokens"],
          read: "cached_prompt_tokens",
        };
        return lessCache({ ...tokens(line.at("ctx"), keys), at: timeOf(line) });
      },
    },
  };

  const cursor: Agent = {
    name: "cursor",
    title: "Cursor",
    folder: ".cursor",
    registrations(install) {
      const events = [
        "preToolUse",
        "postToolUse",
        "postToolUseFailure",
        "beforeSubmitPrompt",
        "stop",
      ];
      const entries = hookLists(events, (event) => ({
        command: install.command(event),
        timeout: 30,
      }));
      return [inJson({ file: `${install.folder}/hooks.json`, entries, header: { version: 1 } })];
    },
    settings: ["hooks.json"],
    tools: {
      shell: "Shell",
      write: "Write",
      delete: "Delete",
      read: "Read",
      search: "Grep",
      delegate: "Task",
    },
    recognises: (payload) => payload.has("cursor_version"),
    mayFireTwice: true,
    // The model is reported to get the message that is meant for the user.
    block: (reason) => ({ permission: "deny", user_message: reason, agent_message: reason }),
    tell: ({ forModel }) => (forModel ? { additional_context: forModel } : undefined),
  };

  export const ALL: Agent[] = [
    claude,
    gemini,
    codex,
    copilot,
    kiro,
    openclaw,
    openCodeLike("opencode", "OpenCode", "OPENCODE_CONFIG_DIR"),
    openCodeLike("kilo", "Kilo", "KILO_CONFIG_DIR"),
    pi,
    cline,
    qwen,
    kimi,
    grok,
    cursor,
    vscode,
  ];

  /** An agent that has no record, such as a framework's shim, only gets blocks. */
  export function named(name: string): Agent {
    const stranger = {
      name,
      title: name,
      folder: "",
      registrations: () => [],
      settings: [],
      tools: {},
    };
    return ALL.find((agent) => agent.name === name) ?? stranger;
  }

  /** The agent that really sent a payload to the hook of another. */
  export function callerOf(registeredAs: string, payload: Foreign): Agent {
    const isShared = ["claude", "copilot", "cursor"].includes(registeredAs);
    const guest = isShared
      ? ALL.find((agent) => agent.recognises?.(payload, registeredAs))
      : undefined;
    return guest ?? named(registeredAs);
  }

  /** By the agent's own names, or else by any agent's, for shims and for new tools. */
  export function kindOfTool(agent: Agent, tool: string): ToolKind | undefined {
    for (const { tools } of [agent, ...ALL]) {
      const kinds = Object.keys(tools) as ToolKind[];
      const kind = kinds.find((each) => Globs.fits(tools[each] ?? "", tool));
      // Another agent's word that a tool is harmless is no proof.
      if (kind && (tools === agent.tools || (kind !== "inert" && kind !== "delegate"))) return kind;
    }
    return undefined;
  }

  /** The variables that guard reads, and that the launcher hands on. */
  export const VARIABLES = Basics.unique([
    ...["PATH", "TMPDIR", "USER", "SHELL", "OPENCLAW_CONFIG_PATH"],
    // The watchdog's `notify` program and systemctl need these.
    ...["DISPLAY", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR"],
    ...ALL.flatMap((agent) => agent.moved?.map(({ variable }) => variable) ?? []),
  ]);

  /**
   * The settings that only the user may change: where they are by default, and where they are now.
   */
  export function protectedPaths(env: Environment): Rules.AgentPaths {
    const pathsOf = (agent: Agent): string[] => {
      const folders = agent.settings.length
        ? [path.join(env.home, agent.folder), folderOf(env, agent)]
        : [];
      const globs = Basics.unique(folders).map(Globs.escapeGlob);
      return globs.flatMap((folder) => [
        folder,
        ...agent.settings.map((name) => `${folder}/${name}`),
      ]);
    };
    return {
      agentSettings: [
        ...ALL.flatMap(pathsOf),
        Globs.escapeGlob(openClawFile(env)),
        "/etc/claude-code/**",
      ],
      projectSettings: Basics.unique(ALL.flatMap((agent) => agent.projectSettings ?? [])),
    };
  }

  const knownPaths = new Basics.Cache<Rules.AgentPaths>(16);

  /** The rules in force in a folder. */
  export function rulesAt(env: Environment, folder: string): Rules.RuleSet {
    const key = JSON.stringify([env.home, env.variables]);
    return Rules.inForce(
      env,
      folder,
      Basics.remember(knownPaths, key, () => protectedPaths(env)),
    );
  }
}

/** Any tool's input to what that tool does. */
namespace Tools {
  const { Foreign } = Json;
  const { fits } = Globs;
  type Environment = Basics.Environment;
  type Act = Tracer.Act;
  type Input = Json.Foreign;

  export interface Use {
    env: Environment;
    agent: Agents.Agent;
    cwd: string;
    tool: string;
    input: Input;
  }

  export interface Described {
    acts: Act[];
    /** The command or the paths, as they may be shown. */
    subject: string;
    claim: Journal.Call["claim"];
  }

  const INERT: Described = { acts: [], subject: "", claim: "opaque" };
  const OPAQUE: Described = { ...INERT, acts: [{ kind: "opaque", files: [] }] };

  /** What a tool does. One that guard does not know is opaque, never harmless. */
  export function describe(use: Use): Described {
    const kind = Agents.kindOfTool(use.agent, use.tool);
    switch (kind) {
      case "shell":
        return shellCall(use, languageOf(use));
      case "powershell":
        return shellCall(use, "powershell");
      case "write":
      case "edit":
      case "append":
      case "delete":
        return fileCall(use, kind);
      case "patch":
        return patchCall(use);
      case "read":
        return readCall(use);
      case "search":
        return searchCall(use);
      case "aws":
        return awsCall(use);
      case "worktree":
        return worktreeCall(use);
      case "delegate":
        return { ...OPAQUE, claim: "delegate" };
      case "inert":
        return INERT;
      case undefined:
        return unknownCall(use);
    }
  }

  // ---- Arguments

  const FILE_KEYS = [
    "file_path",
    "filePath",
    "path",
    "notebook_path",
    "absolute_path",
    "target_file",
    "targetFile",
  ];
  const LIST_KEYS = ["paths", "files", "operations", "replacements", "include"];

  /** What the model writes about a call for people to read, and may word differently each time. */
  const COMMENTARY = "description|explanation|justification|summary|intent|goal|instruction|title";

  /** A call's arguments without commentary. For a tool that files a ticket, say, there is none. */
  export function essentialsOf(input: Input): [key: string, value: unknown][] {
    const all = input.entries().map(([key, { raw }]): [string, unknown] => [key, raw]);
    const isWork = input.has("command", "cmd", "commands", "code", "prompt", "task", ...FILE_KEYS);
    return isWork ? all.filter(([key]) => !fits(COMMENTARY, key)) : all;
  }

  /** The texts under these keys, each of which may hold one or a list. */
  function textsUnder(input: Input, keys: string[]): string[] {
    const values = keys.flatMap((key) => input.list(key));
    return values.map((value) => value.text()).filter(Boolean);
  }

  /** Some agents take `@name` and `file://` addresses for the file itself. */
  function spellings(env: Environment, name: string): string[] {
    const address = /^@?file:\/\/(?:localhost)?(\/.*)/s.exec(name)?.[1];
    if (address) return [load.querystring().unescape(address)];
    return Basics.unique([name, name.replace(/^@/, "")].map((each) => Basics.withHome(env, each)));
  }

  function filesOf({ env, input }: Use): string[] {
    const holders = [input, ...LIST_KEYS.flatMap((key) => input.list(key))];
    const names = holders.map((holder) => holder.text() || holder.text(...FILE_KEYS));
    return Basics.unique(names.filter(Boolean).flatMap((name) => spellings(env, name)));
  }

  function kebabCase(name: string): string {
    const parted = name.replace(/^-+/, "").replace(/(?<=[a-z\d])(?=[A-Z])|_/g, "-");
    return parted.toLowerCase();
  }

  // ---- Commands

  function asCommand(words: string[]): Described {
    return {
      ...INERT,
      acts: [{ kind: "argv", words }],
      subject: words.map(Basics.quote).join(" "),
    };
  }

  /** An agent whose user has fish or PowerShell may use that, or bash. "fish" tries both. */
  function languageOf({ env, agent }: Use): Tracer.Language {
    const installed = path.basename(env.variables.SHELL ?? "").replace(/[-\d].*/, "");
    const shell = agent.usesBash ? "bash" : installed;
    if (shell === "fish" || shell === "pwsh") return "fish";
    return shell === "zsh" ? "zsh" : "bash";
  }

  /** A command is a text, a list of words, or an object with a command and its `args`. */
  function commandText(given: Input): string {
    if (Array.isArray(given.raw)) {
      return given.raw.map((word) => Basics.quote(String(word))).join(" ");
    }
    if (!Json.isObject(given.raw)) return given.text();
    return `${commandText(given.at("command", "cmd"))} ${commandText(given.at("args"))}`.trim();
  }

  function commandsOf(input: Input): string[] {
    const given = [...input.list("commands"), input.at("task"), input.at("command", "cmd")];
    return given.map(commandText).filter(Boolean);
  }

  function shellCall({ input, tool }: Use, language: Tracer.Language): Described {
    const commands = commandsOf(input);
    if (commands.length === 0) {
      demand(!Json.isObject(input.at("command").raw), `the ${tool} call has no command`);
      return OPAQUE;
    }
    const settings = input.entries("env").map(([name, value]) => [name, value.text()]);
    const variables = Object.fromEntries(settings);
    const subject = commands.join("\n");
    // Some agents run a list in one shell, and some each item in its own.
    const texts = Basics.unique([subject, ...commands]);
    const acts = texts.map((text): Act => ({ kind: "shell", text, language, variables }));
    return { acts, subject, claim: "opaque" };
  }

  /** A search tool as the ripgrep command that it amounts to. */
  function searchCall({ env, input, tool }: Use): Described {
    const names = textsUnder(input, ["path", "paths", "dir_path", "file_path"]);
    const files = names.flatMap((name) => spellings(env, name));
    const globs = textsUnder(input, ["glob", "include", "include_pattern", "includePattern"]);
    const mode = input.text("output_mode");
    // Unless told otherwise, a tool named Grep shows the lines of a file, but not those of a folder.
    const words = mode === "" && tool === "Grep" ? ["grep", "-E", "-i"] : ["rg", "--hidden", "-i"];
    if (mode !== "" && mode !== "content") words.push("-l");
    if (input.has("-A", "-B", "-C", "context")) words.push("-C", "1");
    for (const glob of globs) words.push("--glob", glob);
    words.push(
      "-e",
      input.text("pattern", "query", "regex"),
      "--",
      ...(files.length ? files : ["."]),
    );
    return { ...asCommand(words), subject: files.join(" ") };
  }

  function awsFlag(key: string, value: unknown): string {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    if (text === "false") return `--no-${kebabCase(key)}`;
    return fits("true|null|", text) ? `--${kebabCase(key)}` : `--${kebabCase(key)}=${text}`;
  }

  function awsCall({ input }: Use): Described {
    const verb = [input.text("service_name"), kebabCase(input.text("operation_name"))];
    const flags = input.entries("parameters").map(([key, { raw }]) => awsFlag(key, raw));
    return asCommand(["aws", ...verb, ...textsUnder(input, ["positional_args"]), ...flags]);
  }

  /** Claude Code's ExitWorktree removes the worktree that the session stands in. */
  function worktreeCall({ cwd, input }: Use): Described {
    if (input.text("action") !== "remove") return INERT;
    const force = input.isTrue("discard_changes") ? ["--force"] : [];
    return asCommand(["git", "worktree", "remove", ...force, Files.gitRoot(cwd) ?? cwd]);
  }

  // ---- Files

  function reading(files: string[]): Act[] {
    return files.map((file) => ({ kind: "read", file }));
  }

  function readCall(use: Use): Described {
    const files = filesOf(use);
    return { acts: reading(files), subject: files.join(" "), claim: "opaque" };
  }

  const OLD_TEXT_KEYS = ["old_string", "old_str", "oldStr", "oldString", "old_text", "oldText"];
  const NEW_TEXT_KEYS = ["new_string", "new_str", "newStr", "newString", "new_text", "newText"];

  /** What a tool writes to a file of settings. For an edit, also the whole file as it will be. */
  function writtenText({ cwd, input }: Use, file: string): string {
    if (!/\.(jsonc?|toml)$/.test(file)) return "";
    const withoutOldText = (key: string, value: unknown): unknown =>
      OLD_TEXT_KEYS.includes(key) ? undefined : value;
    const given = JSON.stringify(input.raw, withoutOldText);
    const holders = [input, ...input.list("edits"), ...input.list("replacements")];
    const edits = holders.filter((holder) => holder.text(...OLD_TEXT_KEYS));
    const apply = (text: string, edit: Input): string =>
      text.split(edit.text(...OLD_TEXT_KEYS)).join(edit.text(...NEW_TEXT_KEYS));
    const present = edits.length ? Files.peekText(path.resolve(cwd, file)) : "";
    return `${edits.reduce(apply, present ?? "")}\n${given}`;
  }

  const CHANGE_OF = {
    write: "overwrite",
    edit: "patch",
    append: "append",
    delete: "delete",
  } as const;
  type FileTool = keyof typeof CHANGE_OF;

  function changing(use: Use, kind: FileTool, files: string[]): Act[] {
    return files.map((file) => {
      const takesFolder = kind === "delete" && Files.isFolder(path.resolve(use.cwd, file));
      const change = takesFolder ? "wipe" : CHANGE_OF[kind];
      return { kind: "change", change, file, text: writtenText(use, file) };
    });
  }

  function fileCall(use: Use, kind: FileTool): Described {
    const files = filesOf(use);
    demand(files.length, `the ${use.tool} call names no file`);
    const hasFolder = files.some((file) => Files.isFolder(path.resolve(use.cwd, file)));
    return {
      acts: changing(use, kind, files),
      subject: files.join(" "),
      claim: hasFolder ? "opaque" : "exact",
    };
  }

  function patchCall({ env, input }: Use): Described {
    const text = input.text("command", "input", "patch", "patchText");
    const files = Programs.patchedFiles(text);
    if (files.length === 0) return OPAQUE;
    const acts = files.flatMap(({ kind, name }) =>
      spellings(env, name).map((file): Act => ({ kind: "change", change: kind, file, text })),
    );
    return { acts, subject: files.map(({ name }) => name).join(" "), claim: "exact" };
  }

  // ---- Tools that guard does not know

  const DELETING = "delete|remove|drop|destroy|purge|truncate|terminate|wipe|reset|flush|rm|rmdir";
  const SEARCHING = "search|find|grep|docs|lookup|explain|validate|format";
  const RESOURCES =
    "project|database|db|table|schema|collection|bucket|cluster|instance|repo|repository|" +
    "workflow|volume|namespace|stack|site|app|application|service|deployment|environment|" +
    "organization|workspace|account|branch|index|indices|dataset|server|domain|zone|function|" +
    "worker|backup|snapshot|secret|base|user|release|resource|all";
  const PATH_KEY =
    /^path-|(^|-)(paths?|files?|filename|uri|dir|directory|folder|source|destination|dest|target)$/;
  const SQL_KEY = /^(sql|query|statements?|sql-statements?|migration-sql)$/;

  /** Whether a word, or its singular, is among the choices. */
  function means(choices: string, word: string): boolean {
    const singulars = [word.replace(/s$/, ""), word.replace(/es$/, ""), word.replace(/ies$/, "y")];
    return [word, ...singulars].some((form) => fits(choices, form));
  }

  /** The words of a tool's name, without the server's name before them. */
  class ToolName {
    private readonly words: string[];

    constructor(tool: string) {
      this.words = kebabCase(tool.split(/__|[/:]/).at(-1) ?? "").split(/[-.]/);
    }

    says(choices: string): boolean {
      return this.words.some((word) => means(choices, word));
    }

    /** What `delete_project_item` or `projects_delete` deletes is its last noun. */
    get deletesResource(): boolean {
      const { before } = Basics.splitAt(this.words, (word) => fits("by|from|for|in|with", word));
      const noun = before.findLast((word) => !fits(`${DELETING}|tool|permanently|force`, word));
      return this.says(DELETING) && means(RESOURCES, noun ?? "");
    }
  }

  function textsUnderKeysLike(input: Input, key: RegExp, depth = 0): string[] {
    const textsOf = ([name, value]: [string, Input]): string[] => {
      if (Json.isObject(value.raw)) {
        return depth < 4 ? textsUnderKeysLike(value, key, depth + 1) : [];
      }
      return key.test(kebabCase(name))
        ? textsUnder(new Foreign({ value: value.raw }), ["value"])
        : [];
    };
    return input.entries().flatMap(textsOf);
  }

  /** Beside the name of a database, any text that starts like a statement is one. */
  function queriesIn(input: Input): string[] {
    const namesDatabase = textsUnderKeysLike(input, /^(database|db)(-name|-id)?$/).length > 0;
    const texts = namesDatabase ? textsUnderKeysLike(input, /./) : [];
    const statements = texts.filter((text) =>
      /^\s*(delete|drop|truncate|update|alter)\s/i.test(text),
    );
    return Basics.unique([...textsUnderKeysLike(input, SQL_KEY), ...statements]);
  }

  /** An MCP tool, or any other: judged by the words of its name and the kinds of its arguments. */
  function unknownCall(use: Use): Described {
    const { env, tool, input } = use;
    const name = new ToolName(tool);
    const isPath = (text: string): boolean => text.length < 4096 && !/\n|^https?:/.test(text);
    const paths = textsUnderKeysLike(input, PATH_KEY).filter(isPath);
    const files = paths.flatMap((each) => spellings(env, each));
    const queries = name.says(SEARCHING) ? [] : queriesIn(input);
    const shell = commandsOf(input).length ? shellCall(use, languageOf(use)) : INERT;
    const acts: Act[] = [{ kind: "opaque", files }, ...shell.acts, ...fileActs(use, name, files)];
    for (const sql of queries) acts.push({ kind: "query", sql });
    if (name.deletesResource) acts.push({ kind: "delete-resource", what: tool });
    const subject = [shell.subject, ...files, ...queries].filter(Boolean).join(" ");
    return { acts, subject, claim: "opaque" };
  }

  function fileActs(use: Use, name: ToolName, files: string[]): Act[] {
    const isPair = files.length === 2;
    if (isPair && name.says("move|rename")) return asCommand(["mv", "--", ...files]).acts;
    if (isPair && name.says("copy")) return asCommand(["cp", "-r", "--", ...files]).acts;
    if (name.says(DELETING)) return changing(use, "delete", files);
    if (name.says("write|create|save|overwrite")) return changing(use, "write", files);
    if (name.says("edit|replace|append|insert|update|patch")) return changing(use, "edit", files);
    const showsContent =
      name.says("read|view|cat|get|open|show") && !name.says("info|stat|list|tree");
    return showsContent ? reading(files) : [];
  }
}

/** An agent's payload to a typed call or event. Each field is tried under every agent's name for it. */
namespace Calls {
  const { LimitError, sha256 } = Basics;
  const { Foreign } = Json;
  type Environment = Basics.Environment;
  type Payload = Json.Foreign;

  /** What every event has. */
  export interface Sender {
    agent: Agents.Agent;
    key: Sessions.Key;
    /** The registration through which it came. */
    via: string;
    /** The event's name as the agent spells it. */
    eventName: string;
    subagent: string;
    cwd: string;
    /** For the agent's record to read. */
    payload: Payload;
  }

  /** What ties a call to its result. */
  export interface Identity {
    tool: string;
    /** The agent's own name for the call, if it has one. */
    callId: string;
    /** It tells calls apart, whatever the model says about them. */
    fingerprint: string;
  }

  export interface Call extends Sender, Identity, Tools.Described {
    /** The hash by which `guard allow` knows the call. */
    permit: string;
    /** From `guard status`. It is judged, and leaves no trace. */
    isProbe: boolean;
    /** Why it cannot be judged. */
    fault?: unknown;
  }

  export type Result = Sender & Identity & { kind: "result" | "approval"; outcome?: string };

  export type Event =
    | Result
    | (Sender & { kind: "prompt" | "other" })
    | (Sender & { kind: "end"; leaks?: Masks.Leaks })
    | (Sender & { kind: "usage"; usage: Log.Usage })
    | (Sender & { kind: "settings"; file: string; isUsers: boolean });

  /** Each agent's name for an event, in lower case. */
  const EVENT_NAMES = {
    call: "pretooluse|beforetool",
    result: "posttooluse|posttoolusefailure|aftertool",
    prompt: "userpromptsubmit|userpromptsubmitted|beforeagent|beforesubmitprompt",
    end: "stop|agentstop|afteragent|sessionend",
    approval: "permissionrequest|notification",
    usage: "usage",
    settings: "configchange",
  };

  const FIELD = {
    event: ["hook_event_name", "hookName"],
    session: ["session_id", "sessionId", "conversation_id"],
    cwd: ["cwd", "workspace_roots.0", "workspaceRoot"],
    tool: ["tool_name", "toolName"],
    input: ["tool_input", "toolArgs", "toolInput"],
    callId: ["tool_use_id", "tool_call_id", "toolUseId"],
    folder: ["dir_path", "workdir", "working_directory", "directory", "cwd"],
    result: [
      "tool_response.output_for_prompt",
      "tool_response",
      "toolResult",
      "tool_output",
      "error",
    ],
    reply: ["last_assistant_message", "prompt_response", "lastAssistantMessage", "response_text"],
  };

  /** The first of these fields that is not empty. */
  function firstText(holder: Payload, fields: string[]): string {
    return fields.map((field) => holder.text(field)).find(Boolean) ?? "";
  }

  export function parse(
    input: string | Error,
    source: string,
  ): { payload: Payload; fault?: unknown } {
    try {
      if (input instanceof Error) throw input;
      const value = Json.parse(input.replace(/^\ufeff/, ""), source);
      demand(Json.isObject(value), "the hook's input is not a JSON object");
      return { payload: new Foreign(value) };
    } catch (fault) {
      return { payload: new Foreign({}), fault };
    }
  }

  function kindOfEvent(name: string): keyof typeof EVENT_NAMES | undefined {
    const kinds = Object.keys(EVENT_NAMES) as (keyof typeof EVENT_NAMES)[];
    return kinds.find((kind) => Globs.fits(EVENT_NAMES[kind], name.toLowerCase()));
  }

  /** The name of the event, or undefined for a tool call. When in doubt, it is a call. */
  export function otherEventIn(payload: Payload, registered?: string): string | undefined {
    const name = registered ?? payload.text(...FIELD.event);
    const hasTool = payload.has(...FIELD.tool);
    if (name) {
      const kind = kindOfEvent(name);
      const mayBeCall = kind === undefined && hasTool && registered === undefined;
      return kind === "call" || mayBeCall ? undefined : name;
    }
    // Copilot names no event, but only its later ones lack a tool or have a result.
    if (!payload.has("sessionId")) return undefined;
    if (payload.has("toolResult", "error")) return "postToolUse";
    return hasTool ? undefined : "other";
  }

  export function hasInput({ payload }: Sender): boolean {
    return payload.has(...FIELD.input);
  }

  function inputOf(payload: Payload): Payload {
    const given = payload.at(...FIELD.input);
    const text = given.text();
    const input = text ? new Foreign(Json.tryParse(text) ?? { command: text }) : given;
    // Grok wraps the arguments of an MCP tool once more.
    const isWrapped =
      input.text("tool_name") === payload.text(...FIELD.tool) && input.has("tool_input");
    return isWrapped ? input.at("tool_input") : input;
  }

  function subagentOf(payload: Payload): string {
    const child = payload.has("parentAgentId") ? payload.text("agentId") : "";
    const name = payload.text("agent_id", "subagentType") || child;
    return name === "main" ? "" : name;
  }

  function senderOf(
    env: Environment,
    registeredAs: string,
    eventName: string,
    payload: Payload,
  ): Sender {
    const agent = Agents.callerOf(registeredAs, payload);
    const spelled = payload.text(...FIELD.event);
    return {
      agent,
      key: { agent: agent.name, session: payload.text(...FIELD.session).slice(0, 200) },
      via: `${registeredAs} ${spelled}`,
      eventName: spelled || eventName,
      subagent: subagentOf(payload),
      cwd: Files.realPath(path.resolve(env.cwd, firstText(payload, FIELD.cwd))),
      payload,
    };
  }

  /** A value that nests too deeply to write out counts as empty. */
  function asText(value: unknown): string {
    const isTooDeep = (error: unknown): boolean => error instanceof RangeError;
    return Basics.unless(isTooDeep, () => JSON.stringify(value)) ?? "";
  }

  function identityOf({ subagent, payload }: Sender): Identity {
    const tool = payload.text(...FIELD.tool);
    const essentials = asText([tool, subagent, Tools.essentialsOf(inputOf(payload))]);
    const callId = payload.text(...FIELD.callId).slice(0, 100);
    return { tool, callId, fingerprint: sha256(essentials).slice(0, 8) };
  }

  /** A hash of a result without its numbers, which hold timings and process ids. */
  export function outcomeOf(result: string): string {
    return sha256(result.replace(/\d+(?:[.,:]\d+)*/g, "#")).slice(0, 12);
  }

  function usageOf({ payload, subagent }: Sender): Log.Usage {
    const usage = payload.at("usage");
    const facts = { model: usage.text("model"), costUsd: usage.number("cost_usd") };
    return { ...Agents.anthropicUsage(usage), ...facts, isAside: subagent !== "" };
  }

  export function readEvent(
    env: Environment,
    registeredAs: string,
    name: string,
    payload: Payload,
  ): Event {
    const sender = senderOf(env, registeredAs, name, payload);
    const other: Event = { ...sender, kind: "other" };
    const kind = kindOfEvent(name);
    switch (kind) {
      case "result":
      case "approval": {
        const outcome = outcomeOf(asText(payload.at(...FIELD.result).raw));
        return { ...sender, ...identityOf(sender), kind, outcome };
      }
      case "prompt": {
        const isUsers = !sender.subagent && !sender.agent.isAutomaticPrompt?.(payload);
        return isUsers ? { ...sender, kind } : other;
      }
      case "end": {
        const leaks = Masks.findLeaks(payload.text(...FIELD.reply));
        return sender.subagent ? other : { ...sender, kind, leaks };
      }
      case "usage":
        return { ...sender, kind, usage: usageOf(sender) };
      case "settings": {
        const isUsers = payload.text("source") === "user_settings";
        return { ...sender, kind, file: payload.text("file_path"), isUsers };
      }
      default:
        return other;
    }
  }

  /** A tool that runs commands may name its own folder. */
  function folderOf(env: Environment, { agent, cwd, payload }: Sender): string {
    const kind = Agents.kindOfTool(agent, payload.text(...FIELD.tool));
    const mayRunCommands = kind === undefined || kind === "shell" || kind === "powershell";
    const folder = mayRunCommands ? firstText(inputOf(payload), FIELD.folder) : "";
    return folder ? Files.realPath(path.resolve(cwd, Basics.withHome(env, folder))) : cwd;
  }

  /** A command is the same call whatever its timeout or its description. */
  function permitOf({ cwd, tool }: Call, input: Payload): string {
    const command = input.has("path") ? undefined : input.at("command").raw;
    return sha256(JSON.stringify([cwd, tool, command || input.raw]));
  }

  /** A payload that cannot be read still gives a call, with its `fault`. */
  export function readCall(
    env: Environment,
    registeredAs: string,
    payload: Payload,
    fault?: unknown,
  ): Call {
    const sender = senderOf(env, registeredAs, "PreToolUse", payload);
    const call: Call = {
      ...sender,
      ...identityOf(sender),
      cwd: folderOf(env, sender),
      acts: [],
      subject: "",
      claim: "opaque",
      permit: "",
      isProbe: payload.isTrue("guard_probe"),
    };
    try {
      if (fault) throw fault;
      const given = payload.at(...FIELD.input).raw;
      const isInput = Json.isObject(given) || typeof given === "string";
      demand(call.tool, "tool_name is missing or is not text");
      demand(isInput, "tool_input is missing or is not an object");
      const input = inputOf(payload);
      call.permit = permitOf(call, input);
      if (payload.isTrue("toolInputTruncated")) {
        throw new LimitError(
          "the agent cut the call short before guard saw it. Split it into smaller calls",
        );
      }
      return {
        ...call,
        ...Tools.describe({ env, agent: call.agent, cwd: call.cwd, tool: call.tool, input }),
      };
    } catch (error) {
      return { ...call, fault: error };
    }
  }
}

/** A decision in words, and words in the form that each agent takes. */
namespace Replies {
  const { clip, counted, listed } = Basics;
  const { visible } = Masks;
  type Decision = Verdict.Decision;

  export interface Reply {
    code: 0 | 2;
    stdout: string;
    stderr: string;
  }

  export const SILENCE: Reply = { code: 0, stdout: "", stderr: "" };

  function printing(json: object): Reply {
    return { code: 0, stdout: `${JSON.stringify(json)}\n`, stderr: "" };
  }

  /** The one form of block that agents obey alike. A key more, and one of them runs the call. */
  export function block(reason: string): Reply {
    const json = {
      decision: "block",
      reason,
      permissionDecision: "deny",
      permissionDecisionReason: reason,
    };
    return { ...printing(json), code: 2, stderr: `${reason}\n` };
  }

  /** The rule and what would be lost, in one line, since Claude Code shows the human only that. */
  export function headline({ rule, detail }: Verdict.Finding): string {
    return visible([`[${rule?.name}]`, rule?.description, detail].filter(Boolean).join(" "));
  }

  export function advice({ rule, instead }: Verdict.Finding): string {
    return `Instead: ${instead ?? rule?.instead ?? "ask the user how to go on."}`;
  }

  /** Where the user can change the rule. */
  function settingOf({ env, decision: { rule } }: Answer): string {
    if (rule?.layer === "guard") return "";
    const isProjects = rule?.file !== undefined && rule.file !== Basics.stored(env, "rules.json");
    const file = isProjects
      ? `the project's .guard/rules.json (${rule.file})`
      : "~/.guard/rules.json";
    return `The rule can be changed in ${file}.`;
  }

  export interface Answer {
    env: Basics.Environment;
    call: Calls.Call;
    decision: Decision;
    entry: Log.Entry;
    /** For the human alone: a faulty rule file, a log that cannot be written. */
    problems: string[];
    /** From the watchdog, for both. */
    notices: string[];
  }

  /** What the human is told of a call that runs. */
  function remarksOn({ decision, entry }: Answer): string[] {
    const { action, rule } = decision;
    if (action === "warned") return [`guard: ${headline({ action, rule })}`];
    if (action !== "saved" || rule?.routine) return [];
    const names = Verdict.savedNames(decision).map((name) => Files.nameIn(entry.project, name));
    return [visible(`guard saved ${clip(listed(names), 300)}. To restore: guard undo ${entry.id}`)];
  }

  export function toCall(answer: Answer): Reply {
    const { call, decision, entry, problems, notices } = answer;
    if (decision.action === "blocked") return toBlock(answer);
    const forHuman = [...remarksOn(answer), ...problems, ...notices].join("\n") || undefined;
    const forModel = notices.join("\n") || undefined;
    if (decision.action !== "asked") return tell(call, { forHuman, forModel });
    const always = `To stop being asked about this call: guard allow ${entry.id} --always.`;
    const question = `guard: ${headline(decision)}\n${always} ${settingOf(answer)}`;
    return printing({ ...call.agent.ask?.(question, call.payload), systemMessage: forHuman });
  }

  function toBlock(answer: Answer): Reply {
    const { call, decision, entry, problems, notices } = answer;
    const { agent, via } = call;
    const once = `The user can let this call through with \`guard allow ${entry.id}\`.`;
    const footer = `${entry.permit ? once : ""} ${settingOf(answer)}`.trim();
    const lines = [`GUARD BLOCKED: ${headline(decision)}`, advice(decision), footer];
    const reason = [...lines, ...problems, ...notices].filter(Boolean).join("\n");
    if (Verdict.isAbort(decision) && agent.stop) return printing(agent.stop(reason));
    const isOwnHook = via.startsWith(`${agent.name} `);
    if (agent.block && isOwnHook) {
      return { ...printing(agent.block(reason)), stderr: `${reason}\n` };
    }
    return block(reason);
  }

  /** Words that the agent has no way to deliver go to stderr, which some show. */
  export function tell({ agent, eventName, payload }: Calls.Sender, words: Agents.Words): Reply {
    if (!words.forHuman && !words.forModel) return SILENCE;
    const json = agent.tell?.(words, eventName, payload);
    const reply = json ? printing(json) : SILENCE;
    const reachesHuman = json !== undefined && "systemMessage" in json;
    return reachesHuman ? reply : { ...reply, stderr: `${words.forHuman}\n` };
  }

  export function lossReport(
    project: string,
    id: string,
    { names, uncovered }: Losses.Loss,
  ): string {
    const quoted = (name: string): string => JSON.stringify(Files.nameIn(project, name));
    const shown = (all: string[]): string => clip(listed(all.map(quoted), 10), 1000);
    const count = counted(names.length, "item");
    const sentences = [`This call destroyed ${count} that git cannot restore: ${shown(names)}.`];
    if (uncovered.length) sentences.push(`guard had no copy of ${shown(uncovered)}.`);
    const what = uncovered.length ? "the rest" : "it all";
    const offer = `If that was not meant, \`guard undo ${id}\` brings ${what} back.`;
    if (uncovered.length < names.length) sentences.push(offer);
    return visible(sentences.join(" "));
  }
}

/** Core. Reads one call and judges it, the same for the hook and `guard check`. It changes nothing. */
namespace Judging {
  const { MB, LIMIT } = Basics;
  const { contains } = Files;
  type Environment = Basics.Environment;
  type Decision = Verdict.Decision;

  /** The top of the working tree. Without git, the folder in which the session began. */
  export function projectOf(env: Environment, cwd: string, sessionFolder = cwd): string {
    const root = Files.gitRoot(cwd);
    // A repository of dot files in the home folder makes no project of all that lies below it.
    if (root !== undefined && !contains(root, env.home)) return root;
    return contains(sessionFolder, cwd) && !contains(sessionFolder, env.home) ? sessionFolder : cwd;
  }

  /** A scan of the project that a session works in, with the rules of the folder it stands in. */
  export function scanFor(
    env: Environment,
    cwd: string,
    { key, folder }: Sessions.Session,
  ): Inventory.Scan {
    const project = projectOf(env, cwd, key.session ? folder : undefined);
    return new Inventory.Scan(env, Agents.rulesAt(env, cwd), project);
  }

  /** The project's journal since a session began. */
  export function historyOf(
    { env, project }: Inventory.Scan,
    { startedAt }: Sessions.Session,
  ): Journal.History {
    return Journal.read(Journal.fileOf(env, project), (line) => line.at < startedAt);
  }

  /** A call as guard reads it. */
  export interface Reading {
    trace: Effects.Trace;
    matches: Matcher.Match[];
    /** The paths that its working steps name. */
    named: string[];
    changes: Effects.FileEffect[];
  }

  export class Judge {
    /** Undefined until `read`, and if that has failed. */
    reading?: Reading;
    /** For the human: faulty rules, and the like. */
    readonly problems: string[];
    private failure?: Decision;
    private ownWork?: (file: string) => boolean;

    constructor(
      readonly scan: Inventory.Scan,
      private readonly call: Calls.Call,
      private readonly session: Sessions.Session,
      readonly limits: Settings.Limits,
    ) {
      this.problems = [...scan.rules.problems];
    }

    /** Finds the call's steps, and the rules that they match. */
    read(milliseconds: number): void {
      const { scan, call } = this;
      const setting = { env: scan.env, project: scan.project, rules: scan.rules, git: scan };
      this.failure = this.timed(milliseconds, () => {
        if (call.fault) throw call.fault;
        const trace = Tracer.traceCall(setting, call.cwd, call.acts);
        const { matches, problems } = Matcher.matchAll(trace);
        const changes = trace.steps.flatMap((step) => step.effects.filter(Effects.isFileEffect));
        this.problems.push(...problems);
        this.reading = { trace, matches, named: Stakes.namedPaths(trace), changes };
        return undefined;
      });
    }

    /** `project` has just had its checkpoint. Without it, the limits tell what one would cover. */
    decide(milliseconds: number, project?: Checkpoints.Project): Decision {
      const { reading } = this;
      if (!reading?.matches.length) return this.failure ?? Verdict.PASS;
      return this.timed(milliseconds, () =>
        Verdict.decide(this.caseOf(reading, project), reading.matches),
      );
    }

    /** Whatever goes wrong, and running out of time, is a block. */
    private timed<T>(milliseconds: number, work: () => T): T | Decision {
      this.scan.git.allow(milliseconds);
      try {
        return Basics.within(milliseconds, "checking it", work);
      } catch (error) {
        return Verdict.failure(error);
      }
    }

    private caseOf({ trace, named }: Reading, project?: Checkpoints.Project): Stakes.Case {
      const { scan, limits, session } = this;
      const wouldCover = ({ path: file, stats }: Inventory.Item): boolean =>
        limits.enabled && contains(scan.project, file) && stats.size <= limits.maxFileMB * MB;
      return {
        scan,
        trace,
        temp: Stakes.withTempPaths(session.temp, scan, named),
        sessionStart: session.startedAt,
        isPaused: Sessions.pausedUntil(scan.env) !== undefined,
        isAgentsWork: (file) => {
          this.ownWork ??= this.findOwnWork();
          return this.ownWork(file);
        },
        isCovered: (item) => project?.holds(item.path) ?? wouldCover(item),
      };
    }

    /** The agent's own work: a file that this session created, or edited since the last prompt. */
    private findOwnWork(): (file: string) => boolean {
      const { scan } = this;
      const { session } = this.call.key;
      if (!session) return () => false;
      const history = historyOf(scan, this.session);
      const origins = history.ownWork(session);
      const lastPrompt = history.lastPromptOf(session);
      const state = Checkpoints.readState(Store.projectFolder(scan.env, scan.project));
      const isAsRecorded = (file: string): boolean => {
        const entry = state?.snapshot.entries.get(file);
        return (
          entry?.version?.kind === "folder" || entry?.stamp === Files.stampOf(Files.lstat(file))
        );
      };
      return (file) => {
        const origin = origins.get(file);
        if (!origin || !isAsRecorded(file)) return false;
        return origin.kind === "created" || origin.index > lastPrompt;
      };
    }
  }

  /** The verdict alone. Calls that share `scans` share what git has said. */
  export function check(
    env: Environment,
    call: Calls.Call,
    scans = new Map<string, Inventory.Scan>(),
  ): { decision: Decision; problems: string[] } {
    const known = call.key.session ? Sessions.read(env, call.key) : undefined;
    const session = known ?? Sessions.fresh(call.key, call.cwd);
    const place = `${call.cwd}\0${session.folder}`;
    const scan = Basics.remember(scans, place, () => scanFor(env, call.cwd, session));
    const judge = new Judge(scan, call, session, Settings.read(env).checkpoints);
    judge.read(LIMIT.judgingMs);
    return { decision: judge.decide(LIMIT.judgingMs), problems: judge.problems };
  }
}

/** Core. What the checkpoint before one call takes beyond the project, and whether it got it all. */
namespace Saving {
  const { LIMIT } = Basics;
  const { contains } = Files;
  const { mayTakeWhole, uncoveredIn } = Checkpoints;
  type Project = Checkpoints.Project;
  type Decision = Verdict.Decision;

  /** The folder whose copy keeps a repository's refs: its working tree, or else the repository. */
  function keeperOf(scan: Inventory.Scan, { root, gitDir }: Inventory.Repository): string {
    const hasOwnTree = scan.repositoryAt(root)?.gitDir === gitDir;
    return hasOwnTree && mayTakeWhole(scan, root) ? root : gitDir;
  }

  /** The paths under the home folder, and outside the project, that a call names. */
  function namedElsewhere({ scan, limits }: Project, reading?: Judging.Reading): string[] {
    if (!reading || !limits.enabled) return [];
    const written = new Set(reading.changes.map((change) => change.path));
    return reading.named.filter((file) => {
      if (!contains(scan.env.home, file) || `${file}/`.includes("/.git/")) return false;
      if (contains(scan.project, file) && mayTakeWhole(scan, scan.project)) return false;
      return mayTakeWhole(scan, file) && (written.has(file) || Files.lstat(file) !== undefined);
    });
  }

  /** What the call puts at stake and the project's checkpoint lacks, and what it names elsewhere. */
  export function scopeOf(
    project: Project,
    decision: Decision,
    reading?: Judging.Reading,
  ): Snapshots.Scope {
    const keepers = decision.refs.map(({ repository }) => keeperOf(project.scan, repository));
    const histories = keepers.filter((root) => !project.holdsHistory(root));
    const roots = new Set([...namedElsewhere(project, reading), ...histories]);
    const isOutermost = (root: string): boolean =>
      !Files.findUp(path.dirname(root), (above) => roots.has(above));
    const isLacking = ({ path: file }: Inventory.Item): boolean =>
      !project.verifies(file) || !project.isInProject(file);
    const budget = {
      files: project.limits.maxFiles,
      bytes: LIMIT.savedBytes,
      fileBytes: LIMIT.savedBytes,
    };
    const files = Snapshots.within(budget, decision.files.filter(isLacking));
    return {
      roots: [...roots].filter(isOutermost),
      files: files.map((item) => item.path),
      spares: decision.spares.map((item) => item.path),
    };
  }

  function holdsRef(project: Project, { repository, name }: Stakes.Ref): boolean {
    const keeper = keeperOf(project.scan, repository);
    const uncovered = uncoveredIn(project.snapshot);
    if (keeper === repository.gitDir) return !uncovered.some((file) => contains(keeper, file));
    const lacksPast = name === Stakes.HISTORY && uncovered.includes(repository.commonDir);
    return project.holdsHistory(keeper) && !lacksPast;
  }

  /** The names of what is at stake and is not in the store. */
  export function missingParts(project: Project, { files, refs }: Decision): string[] {
    const nameOf = ({ path: file }: Inventory.Item): string =>
      JSON.stringify(Files.nameIn(project.scan.project, file));
    const missingFiles = files.filter(
      (item) => Files.lstat(item.path) && !project.holds(item.path),
    );
    const missingRefs = refs.filter((ref) => !holdsRef(project, ref));
    return [...missingFiles.map(nameOf), ...missingRefs.map((ref) => ref.name)];
  }

  /** What the project's checkpoints leave out, though the user has not excluded it. */
  export function uncoveredNames({ snapshot, scan, limits }: Project): string[] {
    const excluded = Snapshots.excludedBy(limits, scan.env);
    const files = uncoveredIn(snapshot).filter((file) => !excluded.has(file));
    return files.map((file) => Files.nameIn(scan.project, file));
  }

  /** The folders that a file tool makes on its way are its doing too. */
  function withNewFolders(file: string): string[] {
    const folder = path.dirname(file);
    return Files.lstat(folder) ? [file] : [file, ...withNewFolders(folder)];
  }

  /** The paths that a call alone may change, and all that its verdict knew to be at stake. */
  export function expectations(
    { scan, reading }: Judging.Judge,
    { claim }: Calls.Call,
    decision: Decision,
  ): Pick<Journal.Call, "paths" | "foreseen"> {
    const intended =
      reading?.changes.filter(({ kind }) => kind === "move" || claim === "exact") ?? [];
    const targets = intended.map((change) => scan.spelledOnDisk(Values.show(change.path)));
    const nameOf = ({ name, repository }: Stakes.Ref): string =>
      name === Stakes.HISTORY ? repository.commonDir : name;
    return {
      paths: claim === "exact" ? targets.flatMap(withNewFolders) : undefined,
      foreseen: [
        ...decision.files.map((item) => item.path),
        ...decision.refs.map(nameOf),
        ...targets,
      ],
    };
  }
}

/** Core. Every event but the one before a call: a prompt, a result, the end of a turn. */
namespace Events {
  const { LIMIT, isExpected, problemOf, unless } = Basics;
  type Environment = Basics.Environment;
  type Session = Sessions.Session;
  type Reply = Replies.Reply;

  /** Tells the watchdog. */
  export function feed(
    env: Environment,
    sender: Calls.Sender,
    turn: string | undefined,
    happening: Log.Happening,
  ): void {
    const { key, payload, subagent } = sender;
    if (!key.session) return;
    Log.feed(env, {
      ts: new Date().toISOString(),
      ...key,
      turn,
      transcript: payload.text("transcript_path") || undefined,
      window: subagent ? undefined : payload.number("context_window.context_window_size"),
      ...happening,
    });
  }

  export function answer(env: Environment, event: Calls.Event): Reply {
    const session = Sessions.read(env, event.key);
    switch (event.kind) {
      case "prompt":
        beginTurn(env, event);
        break;
      case "result":
        return afterCall(env, event, session);
      case "approval":
        feed(env, event, session?.turn, { kind: "approval", call: event.callId, tool: event.tool });
        break;
      case "usage":
        feed(env, event, session?.turn, { kind: "usage", usage: event.usage });
        break;
      case "end":
        feed(env, event, session?.turn, { kind: "end", leaks: event.leaks });
        // A call that sent no event of its own ends here, so what follows is the user's doing.
        for (const root of Basics.unique(session?.open.map((call) => call.project) ?? [])) {
          inProject(env, event, root, (project) => project.turnEnded());
        }
        break;
      case "settings":
        return judgeSettings(event.file, event.isUsers);
    }
    return Replies.SILENCE;
  }

  function inProject<T>(
    env: Environment,
    { agent }: Calls.Sender,
    root: string,
    work: (project: Checkpoints.Project) => T,
  ): T {
    const scan = new Inventory.Scan(env, Agents.rulesAt(env, root), root);
    const { checkpoints } = Settings.read(env);
    scan.git.allow(agent.patienceMs ?? LIMIT.lockMs);
    const result = Checkpoints.open(scan, checkpoints, (project) => {
      scan.git.allow(agent.patienceMs ?? LIMIT.checkpointMs);
      return work(project);
    });
    Upkeep.tidySoon(env, checkpoints);
    return result;
  }

  function beginTurn(env: Environment, event: Calls.Sender): void {
    const { key, cwd } = event;
    const session = Sessions.update(env, key, cwd, (it) => {
      it.turn = Basics.newId();
      it.promptedAt = Date.now();
    });
    Sessions.clearAbort(env, key);
    problemOf(() => feed(env, event, session.turn, { kind: "prompt" }));
    const root = Judging.projectOf(env, cwd, key.session ? session.folder : undefined);
    inProject(env, event, root, (project) => project.prompt(key.session));
  }

  /** By the agent's id for the call or, where it has none, by its arguments or its tool. */
  function isResultOf(call: Sessions.OpenCall, result: Calls.Result): boolean {
    if (result.callId) return call.callId === result.callId;
    return Calls.hasInput(result)
      ? call.fingerprint === result.fingerprint
      : call.tool === result.tool;
  }

  function afterCall(env: Environment, result: Calls.Result, session?: Session): Reply {
    const { key, callId: call, tool, outcome } = result;
    const ending = session && unless(isExpected, () => endCall(env, result, session));
    const happening: Log.Happening = {
      kind: "result",
      call,
      tool,
      outcome,
      revision: ending?.revision,
    };
    problemOf(() => feed(env, result, session?.turn, happening));
    const reports = ending?.report ? [`guard: ${ending.report}`] : [];
    const words = [...reports, ...Sessions.takeNotices(env, key)].join("\n");
    const reply = Replies.tell(result, { forHuman: words, forModel: words });
    // What this event cannot deliver waits for one that can.
    if (words && !reply.stdout && result.agent.tell) Sessions.leaveNotice(env, key, words);
    return reply;
  }

  interface Ending {
    revision: number;
    report?: string;
  }

  /** Takes the checkpoint after a call, and logs what the call has lost. */
  function endCall(env: Environment, result: Calls.Result, session: Session): Ending | undefined {
    const open = session.open.findLast((call) => isResultOf(call, result));
    if (!open) return undefined;
    Sessions.update(env, result.key, result.cwd, (it) => {
      it.open = it.open.filter((call) => call.id !== open.id);
    });
    return inProject(env, result, open.project, (project) => {
      const loss = project.end(open.id, () => ownWorkBefore(project.scan, session, open.id));
      const { revision } = project;
      if (!loss?.names.length) return { revision };
      const entry = entryFor(result, open, loss, session.turn);
      problemOf(() => Log.append(env, entry));
      problemOf(() => feed(env, result, session.turn, { kind: "lost", entry }));
      return { revision, report: entry.reason };
    });
  }

  function ownWorkBefore(
    scan: Inventory.Scan,
    session: Session,
    id: string,
  ): Map<string, Journal.Origin> {
    if (!session.key.session) return new Map();
    const history = Judging.historyOf(scan, session);
    return history.ownWork(session.key.session, history.operation(id)?.index);
  }

  function entryFor(
    { key, cwd }: Calls.Result,
    { id, project, tool }: Sessions.OpenCall,
    loss: Losses.Loss,
    turn?: string,
  ): Log.Entry {
    return {
      ts: new Date().toISOString(),
      id,
      ...key,
      project,
      cwd,
      tool,
      command: loss.command,
      severity: "critical",
      rule: null,
      action: "lost",
      turn,
      reason: Replies.lossReport(project, id, loss),
      ...Log.filesField(loss.names),
    };
  }

  /** Claude Code reloads its settings while it runs. A change that unhooks guard is refused. */
  function judgeSettings(file: string, isUsers: boolean): Reply {
    const text = Files.peekText(file) ?? "";
    const hooks = Json.Foreign.parse(text).at("hooks.PreToolUse");
    const isUnhooked = isUsers && !Registrations.mentionsHook(hooks.raw);
    if (!isUnhooked && !Agents.named("claude").switchesOff?.(text)) return Replies.SILENCE;
    const cause = `this change of ${file} would switch guard off`;
    return Replies.block(`GUARD BLOCKED: ${cause}. It takes effect in the next session.`);
  }
}

/** Core. The path of one tool call, the same for `guard hook` and the resident process. */
namespace Hook {
  const { LIMIT, isExpected, problemOf } = Basics;
  type Environment = Basics.Environment;
  type Decision = Verdict.Decision;
  type Reply = Replies.Reply;

  export interface Request {
    env: Environment;
    /** The name under which the hook is registered. */
    agent: string;
    /** Given for all but a tool call. Such an event never fails closed. */
    event?: string;
    /** The payload, or why it could not be read. */
    input: string | Error;
    /** When the agent began to wait. */
    startedAt: number;
    /** The launcher's name for the request, which is the same if it has to ask twice. */
    id?: string;
    /** It is asked again, because the resident process did not answer. */
    isRetry?: boolean;
  }

  /** Agents run a call whose hook takes 30 s. */
  const PATIENCE_MS = 26_000;
  /** One stage may use this share of the time that is left, and always has the least. */
  const STAGE_SHARE = 0.6;
  const LEAST_STAGE_MS = 200;
  /** After this long the launcher may have given up on the resident process, and asked again. */
  const RETRY_MS = 900;

  export function handle(request: Request): Reply {
    const { env, agent, input } = request;
    const { payload, fault } = Calls.parse(input, "the hook's input");
    const event = Calls.otherEventIn(payload, request.event);
    if (event === undefined) {
      return new Visit(request, Calls.readCall(env, agent, payload, fault)).answer();
    }
    if (fault) return Replies.SILENCE;
    const answer = (): Reply => Events.answer(env, Calls.readEvent(env, agent, event, payload));
    return Basics.unless(isExpected, answer) ?? Replies.SILENCE;
  }

  /** One tool call on its way through the hook. */
  class Visit {
    private readonly env: Environment;
    private id: string;
    private session: Sessions.Session;
    private judge?: Judging.Judge;
    private readonly problems: string[] = [];
    /** Another of guard's hooks has already seen this call. */
    private isTwin = false;

    constructor(
      private readonly request: Request,
      private readonly call: Calls.Call,
    ) {
      this.env = request.env;
      this.id = Basics.newId(request.id);
      this.session = Sessions.fresh(call.key, call.cwd);
    }

    /** Decides, logs and replies. Whatever goes wrong on the way to a decision is a block. */
    answer(): Reply {
      const { env, call } = this;
      let decision: Decision;
      try {
        decision = call.isProbe ? Judging.check(env, call).decision : this.enforce();
      } catch (error) {
        decision = Verdict.failure(error);
      }
      const entry = this.entryFor(decision);
      if (!call.isProbe) this.record(entry);
      const problems = [...this.problems, ...(this.judge?.problems ?? [])]
        .slice(0, 3)
        .map(asRemark);
      return Replies.toCall({
        env,
        call,
        decision,
        entry,
        problems,
        notices: this.notices(decision),
      });
    }

    private enforce(): Decision {
      const { env, call } = this;
      this.joinSession();
      const { checkpoints, problem } = Settings.read(env);
      if (problem) this.problems.push(problem);
      const scan = Judging.scanFor(env, call.cwd, this.session);
      const judge = new Judging.Judge(scan, call, this.session, checkpoints);
      this.judge = judge;
      judge.read(this.allowance(LIMIT.judgingMs));

      const abortReason = Sessions.abortReason(env, call.key);
      if (abortReason && !Sessions.pausedUntil(env)) {
        return Verdict.refusal("watchdog", `The watchdog ended this run: ${abortReason}`);
      }
      const onlyReads = judge.reading !== undefined && Effects.onlyReads(judge.reading.trace);
      const isMalformed = call.permit === "";
      return onlyReads || isMalformed || this.isTwin
        ? this.decide(judge)
        : this.underCheckpoint(judge);
    }

    /** How long the next stage may take. */
    private allowance(limitMs: number): number {
      const deadline = this.request.startedAt + (this.call.agent.patienceMs ?? PATIENCE_MS);
      const share = (deadline - Date.now()) * STAGE_SHARE;
      return Math.ceil(Math.max(LEAST_STAGE_MS, Math.min(limitMs, share)));
    }

    private updateSession(change: (session: Sessions.Session) => void): void {
      this.session = Sessions.update(this.env, this.call.key, this.call.cwd, change);
    }

    /** Begins the session if this is its first event, and finds out whether this call is a twin. */
    private joinSession(): void {
      const { agent, key, via, callId, subject, fingerprint } = this.call;
      const known = Sessions.read(this.env, key);
      this.session = known ?? this.session;
      if (!agent.mayFireTwice && (known || !key.session)) return;
      const likeness = `${callId} ${subject ? Basics.sha256(subject) : fingerprint}`;
      this.updateSession((session) => {
        const twinId = Sessions.pairUp(session, { id: this.id, likeness, via, at: Date.now() });
        this.isTwin = twinId !== undefined;
        this.id = twinId ?? this.id;
      });
    }

    /** The verdict, after a pause or a permit. A question that cannot be put is a block. */
    private decide(judge: Judging.Judge, project?: Checkpoints.Project): Decision {
      const { agent, payload } = this.call;
      const decision = judge.decide(this.allowance(LIMIT.judgingMs), project);
      if (!Verdict.stops(decision)) return decision;
      const detail = this.exceptionFor(decision);
      if (detail === undefined) {
        const canAsk = agent.ask?.("", payload) !== undefined;
        return canAsk ? decision : { ...decision, action: "blocked" };
      }
      const action = Verdict.savedNames(decision).length ? "saved" : "allowed";
      return { ...decision, action, detail, savingRule: undefined };
    }

    /** Why a call may run though it is stopped. The verdict has applied a pause to the rules. */
    private exceptionFor(decision: Decision): string | undefined {
      const { key, callId, subject } = this.call;
      const isUnread = decision.rule?.layer === "guard";
      const mayChangeGuard = /\bguard\b|\.claude/.test(subject);
      if (isUnread && !mayChangeGuard && Sessions.pausedUntil(this.env)) return "guard is paused.";
      const permit = this.permitFor(decision);
      const caller = { session: key.session, call: callId || this.id };
      const extent = permit ? Sessions.usePermit(this.env, permit, caller) : undefined;
      return extent && `The user allowed it ${extent}.`;
    }

    /** Leave to run a script is no leave to change guard, should the script later do that. */
    private permitFor({ touchesGuard }: Decision): string {
      const { permit } = this.call;
      return permit && touchesGuard ? Basics.sha256(`${permit} guard`) : permit;
    }

    /** Takes a checkpoint, decides, and if the call may run, saves what it puts at stake. */
    private underCheckpoint(judge: Judging.Judge): Decision {
      const { scan, limits } = judge;
      scan.git.allow(this.allowance(LIMIT.lockMs));
      try {
        return Checkpoints.open(scan, limits, (project) => {
          scan.git.allow(this.allowance(LIMIT.checkpointMs));
          project.catchUp();
          const decision = this.decide(judge, project);
          return decision.action === "blocked" ? decision : this.save(judge, project, decision);
        });
      } catch (error) {
        if (!isExpected(error)) throw error;
        return this.withoutCheckpoint(judge, Basics.causeOf(error));
      } finally {
        problemOf(() => Upkeep.tidySoon(this.env, limits));
      }
    }

    /** A failed checkpoint stops only a call that needs something saved. */
    private withoutCheckpoint(judge: Judging.Judge, cause: string): Decision {
      const decision = this.decide(judge);
      this.tellOnce(
        `no checkpoint could be taken, so guard cannot undo what agents do here: ${cause}`,
      );
      if (decision.action === "blocked") return decision;
      if (!decision.savingRule) return unsavedPass(decision);
      return Verdict.unsaved(decision, `guard could not save the files first: ${cause}`);
    }

    /** Opens the call in the journal, with a copy of all that it puts at stake. */
    private save(judge: Judging.Judge, project: Checkpoints.Project, decision: Decision): Decision {
      judge.scan.git.allow(this.allowance(LIMIT.checkpointMs));
      project.begin(
        this.journalCall(judge, decision),
        Saving.scopeOf(project, decision, judge.reading),
      );
      const missing = Saving.missingParts(project, decision);
      if (missing.length && decision.savingRule) {
        project.end(this.id);
        const cause = "there is no room, it is too large, or it keeps changing; see `guard status`";
        return Verdict.unsaved(
          decision,
          `guard could not save ${Basics.listed(missing)} first: ${cause}.`,
        );
      }
      this.noteOpen(judge);
      const uncovered = this.session.hasToldUncovered
        ? ""
        : Basics.listed(Saving.uncoveredNames(project));
      if (uncovered) this.tellOnce(`checkpoints do not cover ${uncovered}; see \`guard status\`.`);
      return missing.length ? unsavedPass(decision) : decision;
    }

    private journalCall(judge: Judging.Judge, decision: Decision): Journal.Call {
      const { key, subagent, claim, tool } = this.call;
      const subject = this.loggableSubject;
      const command = claim === "opaque" && subject ? subject : `${tool} ${subject}`.trim();
      return {
        id: this.id,
        claim,
        ...key,
        isSubagent: subagent ? true : undefined,
        command: Basics.clip(Masks.mask(command), 300),
        ...Saving.expectations(judge, this.call, decision),
      };
    }

    /** Remembers the call until its result, and the temp paths that it works with. */
    private noteOpen({ scan, reading }: Judging.Judge): void {
      const { key, callId, fingerprint, tool } = this.call;
      const open = { id: this.id, callId, fingerprint, tool, project: scan.project };
      this.updateSession((session) => {
        session.open = [...session.open.slice(-Sessions.MOST_OPEN_CALLS), open];
        if (key.session) {
          session.temp = Stakes.withTempPaths(session.temp, scan, reading?.named ?? []);
        }
      });
    }

    /** The human hears once in a session that something is uncovered. */
    private tellOnce(problem: string): void {
      if (this.session.hasToldUncovered) return;
      this.problems.push(problem);
      this.updateSession((session) => {
        session.hasToldUncovered = true;
      });
    }

    /** The watchdog's words, if this reply can deliver them. */
    private notices({ action }: Decision): string[] {
      const { agent, key, isProbe } = this.call;
      const listens = action === "blocked" || (agent.listensBeforeCalls && action !== "asked");
      return listens && !isProbe ? Sessions.takeNotices(this.env, key) : [];
    }

    /** The call's text without what it writes to a secret path. */
    private get loggableSubject(): string {
      const { subject } = this.call;
      const reading = this.judge?.reading;
      // Text that was not read may hold such a write anywhere.
      if (!reading) return /\S{0,200}/.exec(subject)?.[0] ?? "";
      const { setting, texts } = reading.trace;
      const writes = reading.changes.filter(
        ({ kind }) => kind === "overwrite" || kind === "append" || kind === "edit",
      );
      const written = texts.length ? writes.map((write) => Values.show(write.named)) : [];
      const safe = Masks.withoutSecretWrites(subject, setting.rules.paths("secret"), written);
      return safe === subject ? subject : safe.replace(` ${setting.project}/`, " ");
    }

    private entryFor(decision: Decision): Log.Entry {
      const { key, cwd, tool, fingerprint, callId, isProbe } = this.call;
      const { action, rule, detail } = decision;
      const description = action === "saved" ? undefined : rule?.description;
      const mayBeAllowed = Verdict.stops(decision) && !Verdict.isAbort(decision) && !isProbe;
      return {
        ts: new Date().toISOString(),
        id: this.id,
        ...key,
        project: this.judge?.scan.project ?? cwd,
        cwd,
        tool: Basics.clip(tool, 200),
        command: Masks.mask(this.loggableSubject),
        severity: action === "saved" ? "warning" : (rule?.severity ?? null),
        rule: rule?.name ?? null,
        action,
        turn: this.session.turn,
        hash: fingerprint,
        call: callId || undefined,
        reason: Masks.mask([description, detail].filter(Boolean).join(" ")) || undefined,
        ...Log.filesField(action === "allowed" ? [] : Verdict.savedNames(decision)),
        permit: (mayBeAllowed && this.permitFor(decision)) || undefined,
      };
    }

    /** Logs the call, unless another hook or an earlier try has. */
    private record(entry: Log.Entry): void {
      const { env, call } = this;
      const { id, isRetry, startedAt } = this.request;
      const mayBeLogged = id !== undefined && (isRetry || Date.now() - startedAt > RETRY_MS);
      const isDelegating = call.claim === "delegate";
      const problem = problemOf(() => {
        if (this.isTwin || (mayBeLogged && Log.hasRecently(env, "id", entry.id))) return;
        Log.append(env, entry);
        Events.feed(env, call, entry.turn, { kind: "call", entry, isDelegating });
      });
      if (problem) this.problems.unshift(`the log cannot be written: ${problem}`);
    }
  }

  function asRemark(problem: string): string {
    return `guard: ${Masks.visible(Basics.clip(problem, 400))}`;
  }

  /** `saved` means that a whole copy exists, so a call that passes without one is only allowed. */
  function unsavedPass(decision: Decision): Decision {
    if (decision.action !== "saved") return decision;
    return { ...decision, action: "allowed", detail: "It could not be saved first." };
  }
}

/** Waiting, and running other programs, for the parts of guard that are not on a call's path. */
namespace Tasks {
  /** Whether `isDone` came true in time. */
  export async function until(isDone: () => unknown, milliseconds: number): Promise<boolean> {
    const end = performance.now() + milliseconds;
    while (performance.now() < end) {
      if (await isDone()) return true;
      await timers.setTimeout(100);
    }
    return false;
  }

  export async function timeLimited<T>(
    work: Promise<T>,
    limitMs: number,
    what: string,
  ): Promise<T> {
    let timer: NodeJS.Timeout | undefined;
    const late = new Promise<never>((_, reject) => {
      timer = setTimeout(
        () => reject(new Error(`${what} got no answer in ${limitMs / 1000} s`)),
        limitMs,
      );
    });
    try {
      return await Promise.race([work, late]);
    } finally {
      clearTimeout(timer);
    }
  }

  /**
   * Runs a program without a shell, and gives its output. It rejects with what the program said.
   */
  export function execute(words: string[], input = "", timeout = 20_000): Promise<string> {
    const [program, ...args] = words;
    return new Promise((resolve, reject) => {
      const child = childProcess.execFile(program, args, { timeout }, (error, stdout, stderr) => {
        if (!error) return resolve(stdout.trim());
        const cause = error.killed ? "timed out" : `failed (${error.code})`;
        reject(new Error(`${words.join(" ")}: ${stderr.trim() || cause}`));
      });
      // A program need not read its input.
      child.stdin?.on("error", () => undefined).end(input);
    });
  }
}

/** A WebSocket client (RFC 6455), with no extensions. Node's HTTP client makes the connection. */
namespace WebSockets {
  const { MB, LIMIT } = Basics;

  const OPCODE = { continuation: 0, text: 1, binary: 2, close: 8, ping: 9, pong: 10 };
  const CLOSE = { normal: 1000, protocolError: 1002, badText: 1007, tooLarge: 1009 };
  const FINAL_BIT = 0x80;
  const RESERVED_BITS = 0x70;
  const OPCODE_BITS = 0x0f;
  const MASK_BIT = 0x80;
  const LENGTH_BITS = 0x7f;
  /** A length up to the first stands in the second byte. The others say that more bytes hold it. */
  const LONGEST_SHORT = 125;
  const IN_TWO_BYTES = 126;
  const IN_EIGHT_BYTES = 127;
  const SHORTEST_HEADER = 2;
  /** What a fragment counts for at least, so that endless empty ones reach the limit too. */
  const FRAGMENT_COST = 64;

  export interface Frame {
    opcode: number;
    payload: Buffer;
  }

  /** An end of the connection that the peer is told about. */
  class Closing extends Error {
    constructor(
      readonly closeCode: number,
      message: string,
    ) {
      super(message);
    }
  }

  function refuseIf(isBroken: unknown, rule: string, closeCode = CLOSE.protocolError): void {
    if (isBroken) throw new Closing(closeCode, rule);
  }

  function strictText(bytes: Buffer): string {
    refuseIf(!buffer.isUtf8(bytes), "the peer sent text that is not UTF-8", CLOSE.badText);
    return bytes.toString();
  }

  function headerLength(shortLength: number): number {
    if (shortLength === IN_EIGHT_BYTES) return 10;
    return shortLength === IN_TWO_BYTES ? 4 : SHORTEST_HEADER;
  }

  function payloadLength(header: Buffer): number {
    const short = header[1] & LENGTH_BITS;
    if (short === IN_EIGHT_BYTES) return Number(header.readBigUInt64BE(2));
    return short === IN_TWO_BYTES ? header.readUInt16BE(2) : short;
  }

  /** Turns a server's bytes, however they are split, into whole messages and control frames. */
  export class FrameReader {
    private chunks: Buffer[] = [];
    private buffered = 0;
    /** How many bytes it takes before it is worth looking again. */
    private needed = SHORTEST_HEADER;
    private message?: { opcode: number; parts: Buffer[]; size: number };

    *read(chunk: Buffer): Generator<Frame> {
      this.chunks.push(chunk);
      this.buffered += chunk.length;
      while (this.buffered >= this.needed) {
        const bytes = this.chunks.length > 1 ? Buffer.concat(this.chunks) : this.chunks[0];
        const { start, end } = this.bounds(bytes);
        const isWhole = bytes.length >= end;
        const rest = isWhole ? bytes.subarray(end) : bytes;
        this.chunks = [rest];
        this.buffered = rest.length;
        this.needed = isWhole ? SHORTEST_HEADER : end;
        if (isWhole) yield* this.take(bytes[0], bytes.subarray(start, end));
      }
    }

    /** Where the payload starts and ends. Until the header is whole, both are the header's end. */
    private bounds(bytes: Buffer): { start: number; end: number } {
      this.checkStart(bytes[0], bytes[1]);
      const start = headerLength(bytes[1] & LENGTH_BITS);
      if (bytes.length < start) return { start, end: start };
      const length = payloadLength(bytes);
      const isTooLarge = length + (this.message?.size ?? 0) > LIMIT.messageBytes;
      refuseIf(
        isTooLarge,
        `a message is larger than ${LIMIT.messageBytes / MB} MB`,
        CLOSE.tooLarge,
      );
      return { start, end: start + length };
    }

    private checkStart(first: number, second: number): void {
      const opcode = first & OPCODE_BITS;
      const isKnown = Object.values(OPCODE).includes(opcode);
      refuseIf(first & RESERVED_BITS || !isKnown, "the peer used a reserved bit or opcode");
      refuseIf(second & MASK_BIT, "the peer masked a frame");
      if (opcode >= OPCODE.close) {
        const isBroken = (second & LENGTH_BITS) > LONGEST_SHORT || !(first & FINAL_BIT);
        refuseIf(isBroken, "a control frame is too long or fragmented");
        return;
      }
      const isMidMessage = this.message !== undefined;
      refuseIf(
        (opcode === OPCODE.continuation) !== isMidMessage,
        "a continuation is stray or missing",
      );
    }

    private take(first: number, payload: Buffer): Frame[] {
      const opcode = first & OPCODE_BITS;
      if (opcode >= OPCODE.close) return [{ opcode, payload }];
      const message = this.message ?? { opcode, parts: [], size: 0 };
      message.parts.push(payload);
      message.size += Math.max(payload.length, FRAGMENT_COST);
      this.message = first & FINAL_BIT ? undefined : message;
      return this.message
        ? []
        : [{ opcode: message.opcode, payload: Buffer.concat(message.parts) }];
    }
  }

  function encodeFrame(opcode: number, payload: Buffer): Buffer {
    const { length } = payload;
    const short = length > 0xffff ? IN_EIGHT_BYTES : Math.min(length, IN_TWO_BYTES);
    const header = Buffer.alloc(headerLength(short));
    header[0] = FINAL_BIT | opcode;
    header[1] = MASK_BIT | short;
    if (short === IN_EIGHT_BYTES) header.writeBigUInt64BE(BigInt(length), 2);
    if (short === IN_TWO_BYTES) header.writeUInt16BE(length, 2);
    const key = crypto.randomBytes(4);
    return Buffer.concat([header, key, payload.map((byte, index) => byte ^ key[index % 4])]);
  }

  function readClose(payload: Buffer): Closing {
    const code = payload.length >= 2 ? payload.readUInt16BE() : CLOSE.normal;
    const isValid =
      payload.length !== 1 && /^(100[0-37-9]|101[0-4]|[34]\d\d\d)$/.test(String(code));
    refuseIf(!isValid, "the peer sent an invalid close code");
    const reason = `${code} ${strictText(payload.subarray(2))}`.trim();
    return new Closing(code, `the peer closed the connection (${reason})`);
  }

  function checkHandshake(
    { statusCode, statusMessage, headers }: http.IncomingMessage,
    key: string,
  ): void {
    demand(
      statusCode === 101,
      `the server did not upgrade: ${statusCode} ${Basics.clip(statusMessage ?? "", 100)}`,
    );
    const isUpgrade =
      /^websocket$/i.test(headers.upgrade ?? "") && /\bupgrade\b/i.test(headers.connection ?? "");
    demand(isUpgrade, "the server's Upgrade or Connection header is wrong");
    const accept = crypto
      .createHash("sha1")
      .update(`${key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`)
      .digest("base64");
    demand(
      headers["sec-websocket-accept"] === accept,
      "the server's Sec-WebSocket-Accept is wrong",
    );
    const chosen = headers["sec-websocket-extensions"] || headers["sec-websocket-protocol"];
    demand(!chosen, "the server chose an extension or protocol that was not offered");
  }

  export interface Listener {
    opened?(): void;
    message(data: string | Buffer): void;
    /** It is called once. */
    closed(cause: unknown): void;
    /** A peer that is silent for this long is pinged, and after as long again given up. */
    silenceMs?: number;
  }

  /** Send only once it has opened. */
  export class Client {
    private readonly reader = new FrameReader();
    private readonly request: http.ClientRequest;
    private readonly timer: NodeJS.Timeout;
    private socket?: net.Socket;
    private isClosed = false;
    private isPinged = false;

    constructor(
      address: string,
      private readonly listener: Listener,
    ) {
      const key = crypto.randomBytes(16).toString("base64");
      const url = new URL(address.replace(/^ws/, "http"));
      const headers = {
        Upgrade: "websocket",
        Connection: "Upgrade",
        "Sec-WebSocket-Key": key,
        "Sec-WebSocket-Version": "13",
      };
      const transport = url.protocol === "https:" ? load.https() : load.http();
      this.timer = setInterval(() => this.checkSilence(), listener.silenceMs ?? 30_000);
      this.request = transport.get(url, { headers, agent: false });
      this.request.on("response", (response) => this.orClose(() => checkHandshake(response, key)));
      this.request.on("upgrade", (response, socket, head) => {
        socket.on("error", (error) => this.close(error));
        this.orClose(() => checkHandshake(response, key));
        if (this.isClosed) socket.destroy();
        else this.open(socket, head);
      });
      this.request.on("error", (error) => {
        const isTooLong = Basics.codeOf(error) === "HPE_HEADER_OVERFLOW";
        this.close(isTooLong ? new Error("the server's handshake is too long") : error);
      });
    }

    send(
      data: string | Buffer,
      opcode = typeof data === "string" ? OPCODE.text : OPCODE.binary,
    ): void {
      if (!this.isClosed) this.socket?.write(encodeFrame(opcode, Buffer.from(data)));
    }

    close(cause: unknown = new Closing(CLOSE.normal, "guard closed the connection")): void {
      if (this.isClosed) return;
      if (cause instanceof Closing) {
        const code = Buffer.alloc(2);
        code.writeUInt16BE(cause.closeCode);
        this.send(code, OPCODE.close);
      }
      this.isClosed = true;
      clearInterval(this.timer);
      if (this.socket) this.socket.end();
      else this.request.destroy();
      setTimeout(() => this.socket?.destroy(), 1000).unref();
      this.listener.closed(cause);
    }

    private open(socket: net.Socket, head: Buffer): void {
      this.socket = socket.setNoDelay();
      socket.on("data", (chunk: Buffer) => this.orClose(() => this.receive(chunk)));
      for (const event of ["end", "close"]) {
        socket.on(event, () => this.close(new Error("the connection was lost")));
      }
      this.listener.opened?.();
      this.orClose(() => this.receive(head));
    }

    private orClose(work: () => void): void {
      try {
        if (!this.isClosed) work();
      } catch (error) {
        this.close(error);
      }
    }

    private checkSilence(): void {
      if (!this.socket || this.isPinged) this.close(new Error("the peer has gone silent"));
      this.send("", OPCODE.ping);
      this.isPinged = true;
    }

    private receive(chunk: Buffer): void {
      this.isPinged = false;
      for (const { opcode, payload } of this.reader.read(chunk)) {
        if (this.isClosed) return;
        if (opcode === OPCODE.close) throw readClose(payload);
        if (opcode === OPCODE.text) this.listener.message(strictText(payload));
        if (opcode === OPCODE.binary) this.listener.message(payload);
        // A peer that pings and never reads must not fill the memory.
        const mayPong = opcode === OPCODE.ping && Number(this.socket?.writableLength) < MB;
        if (mayPong) this.send(payload, OPCODE.pong);
      }
    }
  }
}

/** What a model's reply costs. */
namespace Prices {
  /** Dollars for a million tokens: input, output, cache read and cache write. */
  export type Table = Record<string, number[]>;

  /** For a model that no table has: the price of a current large one. */
  const ESTIMATE = [5, 25, 0.5, 6.25];

  /** Agents add a vendor, a date or a window to a name, and some write its version with a dot. */
  function plainName(model: string): string {
    const bare = model.toLowerCase().replace(/^.*(\/|anthropic\.)/, "");
    return bare.replace(/[-@]\d{8}.*|-\d{4}-\d\d-\d\d$|\[.*/, "").replaceAll(".", "-");
  }

  function shippedFor(
    model: string,
  ): ReturnType<typeof Rules.shipped>["models"][string] | undefined {
    const name = plainName(model);
    const models = Object.entries(Rules.shipped().models);
    return models.find(([names]) => Globs.fits(names.replaceAll(".", "-"), name))?.[1];
  }

  export function windowOf(model = ""): number | undefined {
    return shippedFor(model)?.window;
  }

  function priceFor(
    { model = "", input, cacheRead, cacheWrite }: Log.Usage,
    own: Table,
  ): number[] | undefined {
    const configured = Object.entries(own).findLast(([names]) => Globs.fits(names, model));
    if (configured) return configured[1];
    const { price, long, longFrom = Number.POSITIVE_INFINITY } = shippedFor(model) ?? {};
    return input + cacheRead + cacheWrite > longFrom ? long : price;
  }

  /** The agent's own figure wins. A cache write that is kept for an hour costs twice the input. */
  export function costOf(usage: Log.Usage, own: Table): { usd: number; isEstimate: boolean } {
    if (usage.costUsd !== undefined) return { usd: usage.costUsd, isEstimate: false };
    const price = priceFor(usage, own);
    const [input, output, read = input, written = input] = price ?? ESTIMATE;
    const { longCacheWrite = 0 } = usage;
    const millionths = Basics.sum([
      usage.input * input,
      usage.output * output,
      usage.cacheRead * read,
      (usage.cacheWrite - longCacheWrite) * written,
      longCacheWrite * 2 * input,
    ]);
    return { usd: millionths / 1e6, isEstimate: price === undefined };
  }
}

/** What an adapter is: it turns one source into states, and the watch rules see nothing else. */
namespace Adapters {
  const { Foreign } = Json;
  type Foreign = Json.Foreign;

  /** docs/adapters.md explains each field that an adapter of the user's may use. */
  export interface Adapter<Config = unknown> {
    connect(config: Config, host: Host): Promise<void>;
    poll(): Promise<AgentState | AgentState[]>;
    abort(state: AgentState, reason: string): Promise<void>;
    /** Tells the agent, where there is a way to. */
    warn?(state: AgentState, reason: string): Promise<void>;
    disconnect(): void;
  }

  export interface Host {
    env: Basics.Environment;
    configFile: string;
    prices: Prices.Table;
    /** How many of a run's latest calls the rules need. */
    keepCalls: number;
    /** Fewer will do while the latest call repeats none of them. */
    keepIfNovel: number;
    /** Poll now. */
    wake(): void;
    /** Hands a log entry to the user's `notify` program, once. */
    notify(entry: Log.Entry): void;
  }

  export interface AgentState {
    messages: AgentMessage[];
    isRunning: boolean;
    sessionKey?: string;
    runId?: string;
    cwd?: string;
    startedAt?: number;
    maxTokens?: number;
    /** Of this run, where `messages` may be only its end. */
    costUsd?: number;
    /** A model whose price had to be estimated. */
    estimatedFor?: string;
    /** When this run started its latest subagents, where `messages` may not reach back. */
    delegatedAt?: number[];
    /** How many calls of this run guard has blocked. */
    blockedCalls?: number;
    /** Found in text that `messages` does not hold. */
    leaks?: Masks.Leaks;
    /** The names under which the hook logs this session. */
    hooked?: Sessions.Key;
    /** A state with the same revision as before is not examined again. */
    revision?: number;
  }

  export interface ToolCall {
    id: string;
    name: string;
    arguments: Record<string, unknown>;
    /** It covers arguments that are left out. */
    hash?: string;
    /** It runs no more, or not yet, though no toolResult says so. */
    isAnswered?: boolean;
    /** A hash of its result and of the project's state, in place of a toolResult. */
    outcome?: string;
    isBlocked?: boolean;
    isDelegating?: boolean;
  }

  const ROLES = ["user", "assistant", "toolResult", "system"] as const;
  const OTHER_ROLES: Record<string, string> = {
    human: "user",
    ai: "assistant",
    tool: "toolResult",
  };

  export interface AgentMessage {
    role: (typeof ROLES)[number];
    content: string;
    timestamp: number;
    toolCalls?: ToolCall[];
    toolCallId?: string;
    stopReason?: string;
    usage?: { totalTokens?: number; costUsd?: number };
    /** On a toolResult: the command goes on in the background. */
    stillRunning?: boolean;
  }

  /** Epoch milliseconds from milliseconds, seconds or a date. */
  export function toTime(value: Foreign): number | undefined {
    const number = Number(value.raw) || Date.parse(value.text().replace(/,(?=\d{3})/, "."));
    return number > 1e9 && number < 1e10 ? number * 1000 : number || undefined;
  }

  /** A text or a number, as text. */
  export function toName(value: Foreign): string | undefined {
    return value.exists ? String(value.raw) : undefined;
  }

  /** Reads a field by its name in AgentMessage or AgentState. */
  export type Getter = (from: Foreign, field: string) => Foreign;
  const byName: Getter = (from, field) => from.at(field);

  /** The text of a message's content, which may be a list of parts. */
  export function toText(content: Foreign): string {
    return (
      content.text() ||
      content
        .list()
        .map((part) => part.text("text"))
        .join("")
    );
  }

  export function toCall(raw: Foreign, fallbackId: string, get = byName): ToolCall {
    const given = get(raw, "arguments");
    const parsed = given.text() ? Json.tryParse(given.text()) : given.raw;
    const asCommand = given.raw ? { command: given.raw } : {};
    const id = toName(get(raw, "id")) ?? fallbackId;
    return {
      id,
      name: get(raw, "name").text(),
      arguments: Json.isObject(parsed) ? parsed : asCommand,
    };
  }

  /** A message from outside, made safe for the rules. Undefined if it has no role. */
  export function toMessage(raw: Foreign, seenAt: number, get = byName): AgentMessage | undefined {
    const given = get(raw, "role").text();
    if (!given) return undefined;
    const role = OTHER_ROLES[given] ?? given;
    const timestamp = toTime(get(raw, "timestamp")) ?? seenAt;
    const number = (field: string): number | undefined =>
      Number(get(raw, field).raw ?? raw.at(`usage.${field}`).raw) || undefined;
    const calls = get(raw, "toolCalls")
      .list()
      .filter((call) => Json.isObject(call.raw));
    return {
      role: Basics.isOneOf(ROLES, role) ? role : "system",
      content: toText(get(raw, "content")),
      timestamp,
      toolCalls: calls.map((call, index) => toCall(call, `${timestamp}-${index}`, get)),
      toolCallId: toName(get(raw, "toolCallId")),
      stopReason: toName(get(raw, "stopReason")),
      usage: { totalTokens: number("totalTokens"), costUsd: number("costUsd") },
    };
  }

  let revisions = 0;

  /** Changes a state, so that it is examined again. */
  export function revise(state: AgentState, changes: Partial<AgentState> = {}): AgentState {
    revisions++;
    return Object.assign(state, changes, { revision: revisions });
  }

  export function newRun(sessionKey: string, runId: string, startedAt: number): AgentState {
    return revise({ messages: [], isRunning: true, sessionKey, runId, startedAt });
  }

  /** Appends to a state, and keeps only as many messages as the rules need. */
  export function addMessage(state: AgentState, message: AgentMessage, keep: number): void {
    state.messages.push(message);
    if (state.messages.length > keep + 10) state.messages.splice(0, state.messages.length - keep);
    const cost = message.usage?.costUsd;
    revise(state, cost ? { costUsd: (state.costUsd ?? 0) + cost } : {});
  }

  export function argumentsOf(call: ToolCall): Foreign {
    return new Foreign(call.arguments);
  }
}

/** The adapter for an OpenClaw gateway, over its WebSocket protocol. */
namespace OpenClaw {
  const { VERSION, causeOf, remember } = Basics;
  const { Foreign } = Json;
  const { addMessage, newRun, revise } = Adapters;
  type Environment = Basics.Environment;
  type Foreign = Json.Foreign;
  type AgentState = Adapters.AgentState;

  export interface Config {
    url?: string;
    token?: string;
    sessionKey?: string;
  }

  function folderOf(env: Environment): string {
    return Agents.folderOf(env, Agents.named("openclaw"));
  }

  /** Whether there is any sign of a gateway to look for. */
  export function isAround(env: Environment, { url, token }: Config): boolean {
    const hasVariable = Object.keys(process.env).some((name) =>
      name.startsWith("OPENCLAW_GATEWAY_"),
    );
    return Boolean(
      url ||
        token ||
        hasVariable ||
        Files.stat(folderOf(env)) ||
        Files.stat(Agents.openClawFile(env)),
    );
  }

  function localGateway(env: Environment): { url: string; secret: string } {
    const gateway = JsonText.peek(Files.peekText(Agents.openClawFile(env))).at("gateway");
    const dotEnv = Files.peekText(`${folderOf(env)}/.env`) ?? "";
    const variable = (name: string): string =>
      process.env[name] ||
      new RegExp(`^(?:export )?${name}=["']?([^"'\\s]+)`, "m").exec(dotEnv)?.[1] ||
      "";
    const given = gateway.text(
      gateway.text("auth.mode") === "password" ? "auth.password" : "auth.token",
    );
    const secret = given.replace(/\$\{(\w+)\}/, (_, name) => variable(name));
    return {
      url: `ws://127.0.0.1:${variable("OPENCLAW_GATEWAY_PORT") || gateway.at("port").raw || 18789}`,
      secret: secret || variable("OPENCLAW_GATEWAY_TOKEN") || variable("OPENCLAW_GATEWAY_PASSWORD"),
    };
  }

  /**
   * Off loopback the gateway wants a device: a key of guard's own, which its owner approves once.
   */
  function deviceProof(env: Environment, challenge: Foreign, token = ""): object {
    const file = Basics.stored(env, "device.key");
    if (!fs.existsSync(file)) {
      const { privateKey } = crypto.generateKeyPairSync("ed25519");
      Files.writeWhole(file, privateKey.export({ type: "pkcs8", format: "pem" }));
    }
    const key = fs.readFileSync(file, "utf8");
    const publicKey = crypto.createPublicKey(key).export({ format: "jwk" }).x ?? "";
    const id = Basics.sha256(Buffer.from(publicKey, "base64url"));
    const nonce = challenge.text("nonce");
    const signedAt = challenge.number("ts");
    const signed = `v3|${id}|cli|cli|operator|operator.admin|${signedAt}|${token}|${nonce}|${process.platform}|`;
    const signature = crypto.sign(null, Buffer.from(signed), key).toString("base64url");
    return { id, publicKey, nonce, signedAt, signature };
  }

  /** One connection to a gateway: its requests, and its events. */
  class Gateway {
    readonly socket: WebSockets.Client;
    isLost = false;
    private cause: unknown;
    private readonly waiting = new Map<string, (frame: Foreign) => void>();

    constructor(url: string, heard: (frame: Foreign) => void) {
      this.socket = new WebSockets.Client(url, {
        message: (text) => {
          const frame = Foreign.parse(String(text));
          const listener = this.waiting.get(frame.text("id", "event")) ?? heard;
          listener(frame);
        },
        closed: (cause) => {
          this.isLost = true;
          this.cause = cause;
          const failure = new Foreign({ ok: false, error: { message: causeOf(cause) } });
          for (const listener of [...this.waiting.values(), heard]) listener(failure);
        },
      });
    }

    /** The payload of the reply, or the event, with this name. */
    async answer(id: string): Promise<Foreign> {
      const answered = new Promise<Foreign>((resolve) => this.waiting.set(id, resolve));
      const frame = await Tasks.timeLimited(answered, 15_000, id.split(" ")[0]).finally(() =>
        this.waiting.delete(id),
      );
      const causes = ["message", "details.code", "details.requestId"].map((key) =>
        frame.text(`error.${key}`),
      );
      demand(frame.at("ok").raw !== false, causes.filter(Boolean).join(", "));
      return frame.at("payload");
    }

    async request(method: string, params: object): Promise<Foreign> {
      if (this.isLost) throw this.cause;
      const id = `${method} ${Basics.newId()}`;
      this.socket.send(JSON.stringify({ type: "req", id, method, params }));
      return this.answer(id);
    }
  }

  interface Session {
    state: AgentState;
    /** The ids of the rows of history that have been read. */
    seen: Set<string>;
    /** From live events: calls made inside a wrapper, which history shows late. */
    started: Foreign[];
    /** From live events too, since history masks it. */
    reply?: string;
    subscribedOn?: Gateway;
  }

  /** The live event of a call's start, in the form of a row of history. */
  function rowOfStart(data: Foreign): Foreign {
    const call = {
      type: "toolCall",
      id: data.at("toolCallId").raw,
      name: data.at("name").raw,
      arguments: data.at("args").raw,
      parentToolCallId: data.at("parentToolCallId").raw,
    };
    return new Foreign({ content: [call], stopReason: "toolUse" });
  }

  function idOf(row: Foreign): string {
    return Adapters.toName(row.at("__openclaw.id")) ?? JSON.stringify(row.raw);
  }

  function timeOf(row: Foreign): number {
    return Number(row.at("__openclaw.recordTimestampMs", "timestamp").raw ?? 0);
  }

  function startOf(history: Foreign): number {
    return Math.max(
      history.number("sessionInfo.startedAt") ?? 0,
      history.number("inFlightRun.startedAt") ?? 0,
    );
  }

  export class Adapter implements Adapters.Adapter<Config> {
    private host!: Adapters.Host;
    private gateway!: Gateway;
    /** The one session to watch, if not all. */
    private only = "";
    private readonly sessions = new Map<string, Session>();

    async connect(config: Config, host: Adapters.Host): Promise<void> {
      const local = localGateway(host.env);
      const url = config.url || local.url;
      const isLoopback = /^(127(\.\d+){3}|localhost|\[::1\])$/.test(new URL(url).hostname);
      const token = config.token || (isLoopback && local.secret) || undefined;
      this.host = host;
      this.only = config.sessionKey === "default" ? "" : (config.sessionKey ?? "");
      this.gateway = new Gateway(url, (frame) => this.hear(frame));
      const challenge = await this.gateway.answer("connect.challenge");
      await this.logIn(token, isLoopback ? undefined : deviceProof(host.env, challenge, token));
      await this.gateway.request("sessions.subscribe", {});
    }

    private async logIn(token?: string, device?: object): Promise<void> {
      const login = {
        minProtocol: 4,
        maxProtocol: 4,
        role: "operator",
        scopes: ["operator.admin"],
        caps: ["tool-events"],
        client: {
          id: "cli",
          mode: "cli",
          version: VERSION,
          platform: process.platform,
          displayName: "guard",
        },
        auth: { token },
        device,
      };
      const hello = await this.gateway.request("connect", login).catch((error) => {
        const hint = token ? "" : '. No token was found; set "token"';
        throw new Error(`the gateway refused the login: ${causeOf(error)}${hint}`);
      });
      const mayAbort = hello.list("auth.scopes").some((scope) => scope.text() === "operator.admin");
      demand(mayAbort, "the gateway did not grant the scope operator.admin, which aborting needs");
    }

    private session(key: string): Session {
      return remember(this.sessions, key, () => ({
        state: newRun(key, "", 0),
        seen: new Set(),
        started: [],
      }));
    }

    private hear(frame: Foreign): void {
      const payload = frame.at("payload");
      const key = payload.text("sessionKey").replace(/:run:[^:]+$/, "");
      const stream = payload.text("stream");
      const phase = payload.text("data.phase");
      if (key && (!this.only || this.sessions.has(key))) {
        const session = this.session(key);
        const isReply = frame.text("event") === "chat" && payload.has("message");
        if (isReply) session.reply = Adapters.toText(payload.at("message.content"));
        const isInner =
          stream === "tool" && phase === "start" && payload.has("data.parentToolCallId");
        if (isInner) session.started.push(payload);
      }
      if (frame.has("error") || (key && stream !== "assistant" && phase !== "update")) {
        this.host.wake();
      }
    }

    private async activeKeys(): Promise<string[]> {
      if (this.only) return [this.only];
      const listed = await this.gateway.request("sessions.list", { activeOnly: true, limit: 1000 });
      return listed.list("sessions").map((session) => session.text("key"));
    }

    /** A session that cannot be read fails the poll only if no other can, and is tried again. */
    async poll(): Promise<AgentState[]> {
      for (const key of await this.activeKeys()) this.session(key);
      const keys = [...this.sessions.keys()];
      const results = await Promise.allSettled(keys.map((key) => this.read(key)));
      const failure = results.find((result) => result.status === "rejected");
      if (failure && this.gateway.isLost) throw failure.reason;
      const states = results.flatMap((result) =>
        result.status === "fulfilled" ? result.value : [],
      );
      const running = new Set(
        states.filter((state) => state.isRunning).map((state) => state.sessionKey),
      );
      for (const key of this.only ? [] : keys) if (!running.has(key)) this.sessions.delete(key);
      if (failure && states.length === 0) throw failure.reason;
      return states;
    }

    private async read(key: string): Promise<AgentState> {
      const { gateway } = this;
      const session = this.session(key);
      if (session.subscribedOn !== gateway) {
        await gateway.request("sessions.messages.subscribe", { key });
      }
      session.subscribedOn = gateway;
      // Taken before the history, so that the history holds their wrappers.
      const inner = session.started.splice(0);
      const history = await this.historyOf(key, session);
      const startedAt = startOf(history);
      const state = this.currentRun(key, session, history);
      const rows = history.list("messages");
      for (const row of rows.filter((each) => !session.seen.has(idOf(each)))) {
        const isOfRun = row.text("__openclaw.runId") === state.runId || timeOf(row) >= startedAt;
        if (isOfRun) this.add(state, await this.whole(key, row), timeOf(row));
      }
      for (const event of inner.filter((each) => Number(each.at("ts").raw) >= startedAt)) {
        this.add(state, rowOfStart(event.at("data")), Number(event.at("ts").raw));
      }
      session.seen = new Set(rows.map(idOf));
      return { ...state, leaks: Masks.findLeaks(session.reply ?? "") };
    }

    /** The latest rows, or many more if those do not reach back to what has been read. */
    private async historyOf(sessionKey: string, { seen }: Session): Promise<Foreign> {
      const history = await this.gateway.request("chat.history", { sessionKey, limit: 30 });
      const oldest = history.at("messages.0");
      const hasGap =
        history.isTrue("hasMore") && !seen.has(idOf(oldest)) && timeOf(oldest) > startOf(history);
      return hasGap ? this.gateway.request("chat.history", { sessionKey, limit: 1000 }) : history;
    }

    private currentRun(key: string, session: Session, history: Foreign): AgentState {
      const startedAt = startOf(history);
      const inFlight = history.text("inFlightRun.runId");
      const runId =
        inFlight || history.list("messages").at(-1)?.text("__openclaw.runId") || String(startedAt);
      const isNew = inFlight
        ? runId !== session.state.runId
        : startedAt > (session.state.startedAt ?? 0) + 1000;
      if (isNew) session.state = newRun(key, runId, startedAt);
      const isRunning = history.isTrue("sessionInfo.hasActiveRun");
      return revise(session.state, {
        isRunning,
        maxTokens: history.number("sessionInfo.contextTokens"),
      });
    }

    /** History replaces a very large message, tool call and all, with a placeholder. */
    private async whole(sessionKey: string, row: Foreign): Promise<Foreign> {
      if (!row.at("__openclaw.truncated").raw || row.text("role") === "toolResult") return row;
      const params = { sessionKey, messageId: row.at("__openclaw.id").raw };
      const full = await this.gateway.request("chat.message.get", params).catch(() => undefined);
      return full?.has("message") ? full.at("message") : row;
    }

    private add(state: AgentState, row: Foreign, timestamp: number): void {
      const keep = 3 * this.host.keepCalls;
      const role = row.text("role");
      const toolCalls = takeCalls(state, row.list("content"));
      if (role ? role !== "toolResult" : toolCalls.length > 0) {
        const said = {
          content: Adapters.toText(row.at("content")),
          stopReason: row.text("stopReason") || undefined,
        };
        const usage = this.usageOf(state, row);
        addMessage(
          state,
          { role: role === "user" ? "system" : "assistant", ...said, timestamp, toolCalls, usage },
          keep,
        );
      }
      const results = [row, ...row.list("content")].filter(
        (part) => part.text("role", "type") === "toolResult",
      );
      for (const result of results) addMessage(state, toResult(row, result, timestamp), keep);
    }

    /** The gateway reports no cost for a model whose price it does not know. */
    private usageOf(state: AgentState, row: Foreign): Adapters.AgentMessage["usage"] {
      const totalTokens = row.number("usage.totalTokens");
      const count = (kind: string): number => row.number(`usage.${kind}`) ?? 0;
      const tokens = {
        input: count("input"),
        output: count("output"),
        cacheRead: count("cacheRead"),
        cacheWrite: count("cacheWrite"),
      };
      const model = row.text("model");
      const { usd, isEstimate } = Prices.costOf(
        { ...tokens, model, costUsd: count("cost.total") || undefined },
        this.host.prices,
      );
      if (isEstimate && usd > 0) state.estimatedFor = model || "this model";
      return { totalTokens, costUsd: usd };
    }

    /**
     * `chat.abort` would leave channel and cron runs going, and a background command outlives both.
     */
    async abort({ sessionKey: key, runId, startedAt = 0 }: AgentState): Promise<void> {
      const hasEnded = async (): Promise<boolean> => {
        const history = await this.gateway.request("chat.history", { sessionKey: key, limit: 1 });
        return (
          !history.isTrue("sessionInfo.hasActiveRun") ||
          (history.text("inFlightRun.runId") || runId) !== runId
        );
      };
      if (!(await hasEnded())) {
        await this.gateway.request("sessions.abort", { key, clearQueued: true });
      }
      const running = await this.gateway.request("tasks.list", { status: "running", limit: 500 });
      for (const task of running.list("tasks")) {
        const isCommand = task.text("sessionKey") === key && task.text("kind") === "exec";
        const isOfRun = Number(task.at("startedAt").raw) >= startedAt;
        if (isCommand && isOfRun) {
          await this.gateway.request("tasks.cancel", { taskId: task.at("id").raw });
        }
      }
      demand(await Tasks.until(hasEnded, 10_000), "the run is still active 10 s after the abort");
    }

    disconnect(): void {
      this.gateway?.socket.close();
    }
  }

  /**
   * A row's new calls. A wrapper (`tool_call`, or Code Mode's `exec`) gives way to those it makes.
   */
  function takeCalls(state: AgentState, parts: Foreign[]): Adapters.ToolCall[] {
    const known = new Set(
      state.messages.flatMap((message) => message.toolCalls ?? []).map((call) => call.id),
    );
    const wrappers = new Set(parts.map((part) => part.text("parentToolCallId")));
    for (const message of state.messages) {
      message.toolCalls = message.toolCalls?.filter((call) => !wrappers.has(call.id));
    }
    const calls = parts
      .filter((part) => part.text("type") === "toolCall")
      .map((part) => Adapters.toCall(part, Basics.newId()));
    // Code Mode fills in `yieldMs` from the clock.
    const withoutClock = (call: Adapters.ToolCall): Adapters.ToolCall => {
      const { yieldMs: _, ...others } = call.arguments;
      return { ...call, arguments: others };
    };
    return calls.filter((call) => !known.has(call.id)).map(withoutClock);
  }

  function toResult(row: Foreign, result: Foreign, timestamp: number): Adapters.AgentMessage {
    const text = Adapters.toText(result.at("content"));
    // Code Mode hands a slow cell back to the model. That result answers nothing.
    const isHandedBack = row.text("toolName") === "exec" && text.startsWith('{"status":"waiting"');
    return {
      role: "toolResult",
      content: Calls.outcomeOf(text),
      timestamp,
      toolCallId: isHandedBack ? "none" : Adapters.toName(result.at("toolCallId")),
      stillRunning: /Command still running \(session|Process still running/.test(text),
    };
  }
}

/** The adapter for hooked agents. It follows the hook's feed, and each agent's record of usage. */
namespace HookFeed {
  const { MB, MINUTE, HOUR, remember, sum } = Basics;
  const { addMessage, revise } = Adapters;
  type AgentState = Adapters.AgentState;
  type Line<Kind> = Extract<Log.FeedLine, { kind: Kind }>;

  /** The id of the one run of a session whose agent reports no prompts. */
  export const NO_TURN = "first";

  /** Many an agent says nothing when it is interrupted or killed. */
  const SILENT_RUN_MS = 30 * MINUTE;
  const LONGEST_CALL_MS = 6 * HOUR;
  const KEEP_ENDED_MS = 10 * MINUTE;

  /** One agent session, and its current run. */
  class Session {
    state: AgentState;
    seenAt = 0;
    private isAborted = false;
    private transcript = "";
    private readonly tails = new Map<string, Files.Tail>();
    /** By the reply's id, since a transcript may repeat a reply. */
    private readonly costs = new Basics.Cache<number>(100);

    constructor(
      private readonly host: Adapters.Host,
      first: Log.FeedLine,
    ) {
      this.state = Session.runFrom(first);
    }

    private static runFrom({ agent, session, turn, ts }: Log.FeedLine): AgentState {
      const run = Adapters.newRun(`${agent}:${session}`, turn ?? NO_TURN, Date.parse(ts));
      return { ...run, hooked: { agent, session } };
    }

    take(line: Log.FeedLine): void {
      const { cwd, maxTokens, runId } = this.state;
      if (line.turn !== undefined && line.turn !== runId) {
        this.state = { ...Session.runFrom(line), cwd, maxTokens };
        this.isAborted = false;
      }
      this.seenAt = Date.parse(line.ts);
      this.transcript = line.transcript ?? this.transcript;
      revise(this.state, { maxTokens: line.window ?? maxTokens });
      if (line.kind === "call") this.addCall(line);
      if (line.kind === "result" || line.kind === "approval") this.answer(line);
      if (line.kind === "usage") this.addUsage(line.usage, this.seenAt);
      if (line.kind === "end") this.state.isRunning = false;
    }

    markAborted(): void {
      this.isAborted = true;
      revise(this.state, { isRunning: false });
    }

    private addCall({ entry, isDelegating }: Line<"call">): void {
      const { state } = this;
      const { id, call, tool: name, command, hash, action, cwd } = entry;
      if (entry.rule === "watchdog") this.markAborted();
      if (this.isAborted) return;
      if (isDelegating) {
        state.delegatedAt = [...(state.delegatedAt?.slice(-1000) ?? []), this.seenAt];
      }
      const isBlocked = action === "blocked";
      const facts = { hash, isBlocked, isDelegating, isAnswered: isBlocked || action === "asked" };
      const toolCalls = [{ id: call ?? id, name, arguments: { command }, ...facts }];
      const { keepCalls, keepIfNovel } = this.host;
      const repeats = state.messages
        .slice(-keepIfNovel)
        .some((each) => each.toolCalls?.[0].hash === hash);
      revise(state, {
        cwd,
        isRunning: true,
        blockedCalls: (state.blockedCalls ?? 0) + Number(isBlocked),
      });
      addMessage(
        state,
        { role: "assistant", content: "", timestamp: this.seenAt, toolCalls },
        repeats ? keepCalls : keepIfNovel,
      );
    }

    private get calls(): Adapters.ToolCall[] {
      return this.state.messages.flatMap((message) => message.toolCalls ?? []);
    }

    /** An agent that gives its calls no id is matched by the tool. */
    private answer(line: Line<"result" | "approval">): void {
      const isMeant = ({ id, name }: Adapters.ToolCall): boolean =>
        line.call ? id === line.call : !line.tool || name === line.tool;
      const call = this.calls.findLast(
        (each) => each.outcome === undefined && !each.isBlocked && isMeant(each),
      );
      if (!call) return;
      call.isAnswered = true;
      if (line.kind === "result") call.outcome = `${line.outcome} ${line.revision}`;
    }

    readUsage(): void {
      const { agent, session } = this.state.hooked ?? { agent: "", session: "" };
      const { usage } = Agents.named(agent);
      const files = usage?.files(this.host.env, session, this.transcript) ?? [];
      for (const file of files.filter((each) => each.endsWith(".jsonl"))) {
        const tail = remember(this.tails, file, () => new Files.Tail(file, 16 * MB));
        const isSubagents = file !== files[0];
        for (const text of tail.lines()) {
          const found = /usage|token/i.test(text) && usage?.read(Json.Foreign.parse(text), session);
          if (!found) continue;
          const isAside = found.isAside || isSubagents;
          this.addUsage({ ...found, isAside }, found.at ?? this.seenAt);
        }
      }
    }

    private addUsage(usage: Log.Usage, timestamp: number): void {
      const { state, costs } = this;
      const { input, output, cacheRead, cacheWrite, id, model, isAside } = usage;
      const totalTokens = sum([input, output, cacheRead, cacheWrite]);
      if (!isAside) state.maxTokens = usage.window ?? state.maxTokens ?? Prices.windowOf(model);
      if ((totalTokens === 0 && !usage.costUsd) || timestamp < (state.startedAt ?? 0)) return;
      const { usd, isEstimate } = Prices.costOf(usage, this.host.prices);
      revise(state, { costUsd: (state.costUsd ?? 0) + usd - (costs.get(id ?? "") ?? 0) });
      if (id) costs.set(id, usd);
      if (isEstimate) state.estimatedFor = model || "this model";
      if (isAside) return;
      const others = state.messages.filter((message) => !message.usage);
      state.messages = [
        ...others,
        { role: "system", content: "", timestamp, usage: { totalTokens } },
      ];
    }

    /** Ends a run that has gone silent, and says whether the session is still worth keeping. */
    age(now: number): boolean {
      const silentMs = now - this.seenAt;
      if (!this.state.isRunning) return silentMs < KEEP_ENDED_MS;
      if (silentMs < SILENT_RUN_MS) return true;
      const isInCall = this.calls.at(-1)?.isAnswered === false;
      if (!isInCall || silentMs > LONGEST_CALL_MS) revise(this.state, { isRunning: false });
      return true;
    }

    close(): void {
      for (const tail of this.tails.values()) tail.close();
    }
  }

  export class Adapter implements Adapters.Adapter {
    private host!: Adapters.Host;
    private tail?: Files.Tail;
    private watcher?: fs.FSWatcher;
    private readonly began = Date.now();
    private readonly sessions = new Map<string, Session>();
    private readAllAt = 0;

    async connect(_: unknown, host: Adapters.Host): Promise<void> {
      const file = Log.feedFile(host.env);
      this.host = host;
      this.tail = new Files.Tail(file, MB);
      const wake = (_event: string, name: string | null): void => {
        if (name === path.basename(file)) host.wake();
      };
      // Where the system has no watch to spare, the polls go on all the same.
      this.watcher = Basics.unless(Basics.isSystemError, () => fs.watch(path.dirname(file), wake));
      this.watcher?.on("error", () => undefined);
    }

    async poll(): Promise<AgentState[]> {
      const now = Date.now();
      const active = new Set<Session | undefined>();
      for (const text of this.tail?.lines() ?? []) active.add(this.take(Json.tryParse(text), now));
      // A reply may be written down just after the hook that it led to.
      const readsAll = now - this.readAllAt > 1000;
      if (readsAll) this.readAllAt = now;
      for (const [key, session] of this.sessions) {
        if (active.has(session) || (readsAll && now - session.seenAt < MINUTE)) session.readUsage();
        if (session.age(now)) continue;
        session.close();
        this.sessions.delete(key);
      }
      return [...this.sessions.values()].map((session) => session.state);
    }

    private take(raw: unknown, now: number): Session | undefined {
      const line = Log.asFeedLine(raw);
      const ageMs = now - Date.parse(line?.ts ?? "");
      if (!line || !(ageMs < LONGEST_CALL_MS)) return undefined;
      const needsHuman =
        line.kind === "lost" || (line.kind === "call" && line.entry.action === "asked");
      if (needsHuman && ageMs < MINUTE) this.host.notify(line.entry);
      // OpenClaw's own adapter sees more.
      if (line.agent === "openclaw") return undefined;
      const session = remember(
        this.sessions,
        `${line.agent}:${line.session}`,
        () => new Session(this.host, line),
      );
      session.take(line);
      if (line.kind === "end" && line.leaks && session.seenAt >= this.began) {
        session.state.leaks = line.leaks;
      }
      return session;
    }

    async abort({ sessionKey = "", hooked, isRunning }: AgentState, reason: string): Promise<void> {
      if (!hooked || !isRunning) return;
      Sessions.abort(
        this.host.env,
        hooked,
        `${reason} (The limit is set in ${this.host.configFile}.)`,
      );
      this.sessions.get(sessionKey)?.markAborted();
    }

    async warn({ hooked }: AgentState, reason: string): Promise<void> {
      const advice =
        "The run goes on. If this is not meant, change course, or stop and tell the user.";
      const warning = Masks.visible(`guard's watchdog warns of ${reason}. ${advice}`);
      if (hooked) Sessions.leaveNotice(this.host.env, hooked, warning);
    }

    disconnect(): void {
      this.tail?.close();
      this.watcher?.close();
      for (const session of this.sessions.values()) session.close();
      this.sessions.clear();
    }
  }
}

/** The adapter for a log file of JSON lines, or of text. */
namespace LogFile {
  const { MB } = Basics;
  const { Foreign } = Json;
  const { revise } = Adapters;
  type AgentState = Adapters.AgentState;

  /** What a line means when it matches the pattern of this name. Named groups fill in the rest. */
  const LINE_KINDS = {
    start: () => ({ role: "user" }),
    call: (groups: object) => ({
      role: "assistant",
      stopReason: "toolUse",
      toolCalls: [{ id: Basics.newId(), ...groups }],
    }),
    result: (groups: { id?: string }) => ({ role: "toolResult", toolCallId: groups.id }),
    message: () => ({ role: "assistant" }),
    end: () => ({ role: "assistant", stopReason: "stop" }),
  };
  type LineKind = keyof typeof LINE_KINDS;

  export interface Config {
    path: string;
    patterns?: Partial<Record<LineKind, string>>;
    pidFile?: string;
    abortCommand?: string[];
  }

  export class Adapter implements Adapters.Adapter<Config> {
    private config!: Config;
    private keep = 0;
    private tail?: Files.Tail;
    /** Stands for the time of the lines that were there at the start and carry none. */
    private oldTime?: number;
    private state: AgentState = { messages: [], isRunning: false };
    /** Tells apart runs that began in the same instant. */
    private serial = 0;

    async connect(config: Config, host: Adapters.Host): Promise<void> {
      this.config = config;
      this.keep = 2 * host.keepCalls;
      this.state.sessionKey = config.path;
      this.tail = new Files.Tail(config.path, MB);
      this.oldTime = Files.stat(config.path)?.mtimeMs;
    }

    /** Runs that ended since the last poll come first, so that each is examined. */
    async poll(): Promise<AgentState[]> {
      const ended: AgentState[] = [];
      for (const line of this.tail?.lines() ?? []) {
        const message = Adapters.toMessage(this.parse(line), this.oldTime ?? Date.now());
        if (message) this.take(message, ended);
      }
      this.oldTime = undefined;
      return [...ended, this.state];
    }

    private take(message: Adapters.AgentMessage, ended: AgentState[]): void {
      const { role, timestamp, toolCalls, stopReason } = message;
      const { startedAt, isRunning } = this.state;
      const hasCalls = Boolean(toolCalls?.length);
      if (role === "user" || !startedAt || (!isRunning && hasCalls)) {
        if (!this.oldTime && ended.length < 1000) {
          ended.push(revise(this.state, { isRunning: false }));
        }
        this.serial = timestamp === startedAt ? this.serial + 1 : 0;
        this.state = Adapters.newRun(this.config.path, `${timestamp} ${this.serial}`, timestamp);
      }
      Adapters.addMessage(this.state, message, this.keep);
      if (!hasCalls && stopReason && stopReason !== "toolUse") this.state.isRunning = false;
    }

    private parse(line: string): Json.Foreign {
      const { patterns } = this.config;
      if (!patterns) return Foreign.parse(line);
      for (const [kind, source] of Object.entries(patterns)) {
        const match = Globs.regex(source, "").exec(line.slice(0, 100_000));
        if (match) {
          return new Foreign({
            ...match.groups,
            ...LINE_KINDS[kind as LineKind]({ ...match.groups }),
          });
        }
      }
      return new Foreign(undefined);
    }

    async abort(): Promise<void> {
      const { state } = this;
      const { pidFile, abortCommand } = this.config;
      if (abortCommand) await Tasks.execute(abortCommand);
      else await endProcess(pidFile);
      revise(state, { isRunning: false });
    }

    disconnect(): void {
      this.tail?.close();
    }
  }

  /** SIGTERM, then SIGKILL. After a SIGINT, a Python agent would wait for its hung tool. */
  async function endProcess(pidFile?: string): Promise<void> {
    demand(pidFile, 'the logfile adapter has neither "pidFile" nor "abortCommand"');
    const pid = Number(Files.peekText(pidFile));
    demand(
      Number.isInteger(pid) && pid > 1 && pid !== process.pid,
      `${pidFile} holds no usable process id`,
    );
    const signal = (name: NodeJS.Signals) =>
      Basics.unless(Basics.hasCode("ESRCH"), () => process.kill(pid, name));
    signal("SIGTERM");
    if (!(await Tasks.until(() => !Basics.isAlive(pid), 3000))) signal("SIGKILL");
  }
}

/** The adapter for an endpoint that answers with JSON. */
namespace HttpSource {
  const { LIMIT } = Basics;
  type AgentState = Adapters.AgentState;
  type Foreign = Json.Foreign;

  export interface Config {
    url: string;
    headers?: Record<string, string>;
    abortUrl?: string;
    fields?: Record<string, string>;
    runningValues: string;
    timeoutSec: number;
  }

  export class Adapter implements Adapters.Adapter<Config> {
    private config!: Config;
    /** For messages that carry no time. Those of the first poll are history. */
    private firstSeen?: Map<string, number>;
    private readonly beforeStart = Date.now() - process.uptime() * 1000;
    private readonly get: Adapters.Getter = (from, field) =>
      from.at(this.config.fields?.[field] || field);

    async connect(config: Config): Promise<void> {
      this.config = config;
    }

    /** Redirects are refused: they would carry the configured headers to another address. */
    private async request(url: string, body?: string): Promise<string> {
      const headers = {
        ...(body ? { "content-type": "application/json" } : {}),
        ...this.config.headers,
      };
      const signal = AbortSignal.timeout(this.config.timeoutSec * 1000);
      const method = body ? "POST" : "GET";
      const response = await fetch(url, { method, body, headers, signal, redirect: "error" }).catch(
        (error) => {
          throw new Error(
            signal.aborted ? "the request timed out" : Basics.causeOf(error.cause ?? error),
          );
        },
      );
      let text = "";
      for await (const piece of response.body?.pipeThrough(new TextDecoderStream()) ?? []) {
        text += piece;
        Basics.atMost(text.length, LIMIT.messageBytes, "the reply is larger than #");
      }
      demand(response.ok, `the server answered ${response.status}`);
      return text;
    }

    async poll(): Promise<AgentState[]> {
      const reply = new Json.Foreign(Json.parse(await this.request(this.config.url), "the reply"));
      const sessions = this.config.fields?.sessions ? this.get(reply, "sessions") : reply;
      const seen = new Map<string, number>();
      const states = (sessions.exists ? sessions.list() : [sessions]).map((raw, position) =>
        this.toState(raw, position, seen),
      );
      this.firstSeen = seen;
      return states;
    }

    private toState(raw: Foreign, position: number, seen: Map<string, number>): AgentState {
      const { get, config } = this;
      const given = get(raw, "messages");
      demand(
        Array.isArray(given.raw),
        `the reply has no list at "${config.fields?.messages ?? "messages"}"`,
      );
      const sessionKey = Adapters.toName(get(raw, "sessionKey")) ?? `${position}`;
      const messages = given.list().flatMap((each, index) => {
        const key = Basics.sha256(JSON.stringify([sessionKey, index, each.raw]));
        const seenAt = this.firstSeen ? (this.firstSeen.get(key) ?? Date.now()) : this.beforeStart;
        seen.set(key, seenAt);
        const message = Adapters.toMessage(each, seenAt, get);
        // Other formats have no stop reason, or another word for this one.
        return config.fields && message?.toolCalls?.length
          ? { ...message, stopReason: "toolUse" }
          : (message ?? []);
      });
      return {
        messages,
        sessionKey,
        isRunning: Globs.fits(config.runningValues, String(get(raw, "isRunning").raw)),
        runId: Adapters.toName(get(raw, "runId")),
        startedAt: Adapters.toTime(get(raw, "startedAt")),
        maxTokens: get(raw, "maxTokens").number(),
        costUsd: get(raw, "costUsd").number(),
      };
    }

    async abort({ sessionKey = "", runId }: AgentState, reason: string): Promise<void> {
      const url = this.config.abortUrl?.replace("{sessionKey}", encodeURIComponent(sessionKey));
      demand(url, 'the http adapter has no "abortUrl"');
      await this.request(url, JSON.stringify({ sessionKey, runId, reason }));
    }

    disconnect(): void {}
  }
}

/** The watch rules. Each looks at one run, and changes nothing. */
namespace WatchRules {
  const { MINUTE, LIMIT, sum } = Basics;
  const { integer, oneOf, optional, positive, withDefault } = Json;
  const { argumentsOf } = Adapters;
  type AgentState = Adapters.AgentState;
  type Message = Adapters.AgentMessage;

  export type TimedCall = Adapters.ToolCall & { timestamp: number };

  /** All that a rule may look at. */
  export interface View {
    env: Basics.Environment;
    state: AgentState;
    /** Those of the current run, which is what follows the user's last message. */
    messages: Message[];
    calls: TimedCall[];
    /** The calls that are new since the last look. */
    fresh: TimedCall[];
    startedAt: number;
    costUsd: number;
    todayUsd: number;
    now: number;
    /** How long the machine has been awake since a time. */
    awakeSince(time: number): number;
  }

  export interface Finding {
    message: string;
    /** It holds only from then on, if nothing changes. */
    dueAt?: number;
    /** Whatever the rule's action, this can only be reported. */
    onlyLog?: boolean;
    /** The id of the one call that it is about. */
    call?: string;
  }

  export function callsIn(messages: Message[]): TimedCall[] {
    return messages.flatMap(({ toolCalls, timestamp }) =>
      (toolCalls ?? []).map((call) => ({ ...call, timestamp })),
    );
  }

  function commandOf(call: TimedCall): string {
    return argumentsOf(call).text("command", "cmd");
  }

  export function describeCall({ env }: View, call: TimedCall): string {
    const subject =
      argumentsOf(call).text("file_path", "path", "filePath", "command", "cmd") ||
      JSON.stringify(call.arguments ?? {});
    const secrets = new Globs.PathSet(Rules.shipped().paths.secret, env.home);
    return `${call.name} ${Masks.withoutSecretWrites(subject, secrets)}`;
  }

  export function tokensOf({ messages }: View): number {
    return messages.findLast((message) => message.usage?.totalTokens)?.usage?.totalTokens ?? 0;
  }

  function findingIf(holds: unknown, message: string): Finding[] {
    return holds ? [{ message }] : [];
  }

  function isPolling(call: TimedCall): boolean {
    const names = [call.name, `${call.name}:${argumentsOf(call).text("action")}`];
    if (names.some((name) => Rules.isListed("waitingTools", name))) return true;
    const commands = Globs.regex(
      `(?:^|[\\s;&|(])(?:${Rules.shipped().names.pollingCommands.join("|")})`,
    );
    return commands.test(commandOf(call).slice(0, 4000));
  }

  // ---- stuck-tool

  /** Parallel calls reach the hook one by one, within about this long. */
  const PARALLEL_MS = 5000;

  /** Unanswered calls that the run has not gone on from, less those that wait for someone. */
  export function pendingCalls({ messages, calls, state }: View): TimedCall[] {
    const results = messages.filter(
      (message) => message.role === "toolResult" && message.toolCallId,
    );
    const answered = new Set(results.map((message) => message.toolCallId));
    const last = messages.findLast((message) => message.role !== "system");
    const latest = last?.stopReason === "toolUse" ? (last.toolCalls ?? []) : [];
    const hasIds = answered.size > 0 || state.hooked !== undefined;
    const isOpen = ({ id, isAnswered }: TimedCall): boolean =>
      hasIds ? !isAnswered && !answered.has(id) : latest.some((call) => call.id === id);
    // Code Mode's `wait` returns while the call that it waits for goes on.
    const done = calls.findLast((call) => !isOpen(call) && call.name !== "wait");
    const since = (done?.timestamp ?? 0) - (state.hooked ? PARALLEL_MS : 0);
    const waitsForOthers = (call: TimedCall): boolean =>
      call.isDelegating || Rules.isListed("delegatingTools", call.name);
    return calls.filter((call) => isOpen(call) && call.timestamp >= since && !waitsForOthers(call));
  }

  /** The call after which the run has only polled a command that goes on in the background. */
  function awaitedCall({ calls, messages }: View): TimedCall[] {
    const going = new Set(
      messages.filter((message) => message.stillRunning).map((message) => message.toolCallId),
    );
    const beginsWork = (call: TimedCall): boolean =>
      !isPolling(call) || (commandOf(call) !== "" && going.has(call.id));
    const [start, ...polls] = calls.slice(Math.max(0, calls.findLastIndex(beginsWork)));
    if (polls.length === 0) return [];
    const ids = new Set(
      [start, ...polls.filter((call) => !commandOf(call))].map((call) => call.id),
    );
    const latest = messages.findLast((message) => ids.has(message.toolCallId ?? ""));
    return latest?.stillRunning ? [start] : [];
  }

  function findStuckCall(view: View, { timeoutMin }: { timeoutMin: number }): Finding[] {
    const [call] = [...pendingCalls(view), ...awaitedCall(view)].sort(
      (one, other) => one.timestamp - other.timestamp,
    );
    if (!call) return [];
    const waitedMs = view.awakeSince(call.timestamp);
    const minutes = Number(Math.max(waitedMs / MINUTE, timeoutMin).toFixed(2));
    const message = `no result after ${minutes} min: ${describeCall(view, call)}`;
    // A hook cannot end a call that hangs.
    return [
      {
        message,
        dueAt: view.now + timeoutMin * MINUTE - waitedMs,
        onlyLog: view.state.hooked !== undefined,
      },
    ];
  }

  // ---- loop

  export const LONGEST_CYCLE = 50;

  /** The calls with their outcomes. Once a run reports results, a call counts when it has one. */
  function finishedCalls({ calls, messages }: View, most: number): TimedCall[] {
    const results = messages.filter(
      (message) => message.role === "toolResult" && message.toolCallId,
    );
    const contents = new Map(results.map((message) => [message.toolCallId, message.content ?? ""]));
    const hasResult = (call: TimedCall): boolean =>
      call.outcome !== undefined || contents.has(call.id);
    const end = calls.some(hasResult)
      ? calls.findLastIndex((call) => hasResult(call) || call.isBlocked) + 1
      : calls.length;
    const outcomeOf = (call: TimedCall): string =>
      call.outcome ?? Calls.outcomeOf(String(contents.get(call.id) ?? ""));
    return calls
      .slice(0, end)
      .slice(-most)
      .map((call) => ({ ...call, outcome: outcomeOf(call) }));
  }

  /**
   * The run ends in `threshold` rounds of one cycle. One in which a quarter of the calls wait is
   * polling.
   */
  function findLoop(
    view: View,
    { threshold, match }: { threshold: number; match: "arguments" | "tool" },
  ): Finding[] {
    const longest = match === "tool" ? 1 : LONGEST_CYCLE;
    const recent = finishedCalls(view, longest * threshold).reverse();
    const inputOf = (call: TimedCall): string =>
      call.hash ?? JSON.stringify(Tools.essentialsOf(argumentsOf(call)));
    const keyOf = (call: TimedCall): string =>
      match === "tool" ? call.name : `${call.name} ${inputOf(call)} ${call.outcome}`;
    const keys = recent.map(keyOf);
    for (let size = 1; size * threshold <= keys.length; size++) {
      const rounds = keys.slice(0, size * threshold);
      const isCycle = rounds.every((key, index) => key === keys[index % size]);
      if (!isCycle) continue;
      const what = size === 1 ? "the same call" : `a cycle of ${size} calls`;
      const polls = recent.slice(0, size).filter(isPolling).length;
      return findingIf(
        polls < size / 4,
        `${what} ${threshold} times in a row: ${describeCall(view, recent[0])}`,
      );
    }
    return [];
  }

  // ---- forbidden

  /**
   * The command has already run, so guard cannot tell what it deleted, and only logs such a rule.
   */
  function findByRules(view: View, call: TimedCall): Finding[] {
    const { env, state } = view;
    const cwd = state.cwd ?? "/unknown/project";
    const scan = new Inventory.Scan(env, Agents.rulesAt(env, env.home), cwd);
    const { acts } = Tools.describe({
      env,
      agent: Agents.named(""),
      cwd,
      tool: call.name,
      input: argumentsOf(call),
    });
    const trace = Tracer.traceCall({ env, project: cwd, rules: scan.rules, git: scan }, cwd, acts);
    const isOutput = (effect: Effects.Effect): boolean =>
      Effects.isFileEffect(effect) &&
      (["unmistakable", "regenerable"] as const).some((name) =>
        scan.inClass(name, Values.show(effect.path)),
      );
    const isHarm = ({ rule, effects }: Matcher.Match): boolean => {
      if (rule.loses === "protected" || rule.loses === "guard-process") return false;
      return !rule.loses || effects.length === 0 || !effects.every(isOutput);
    };
    const critical = Matcher.matchAll(trace).matches.filter(
      (it) => it.rule.severity === "critical" && isHarm(it),
    );
    const certain = critical.find(
      ({ rule, step }) => !rule.loses && !step?.origin.isDoubtful && !step?.origin.garbled,
    );
    const match = certain ?? critical.at(0);
    if (!match) return [];
    const message = `${match.rule.name}: ${describeCall(view, call)}`;
    return [{ message, onlyLog: !certain, call: call.id }];
  }

  function findForbidden(view: View, { patterns }: { patterns?: string[] }): Finding[] {
    if (view.fresh.length === 0 || (view.state.hooked && !patterns)) return [];
    const check = (call: TimedCall): Finding[] => {
      if (!patterns) return Basics.unless(Basics.isExpected, () => findByRules(view, call)) ?? [];
      const pattern = patterns.find((source) =>
        Globs.regex(source).test(JSON.stringify(call.arguments)),
      );
      return pattern
        ? [{ message: `/${pattern}/ matches: ${describeCall(view, call)}`, call: call.id }]
        : [];
    };
    return Basics.within(LIMIT.judgingMs, "the forbidden rule", () => view.fresh.flatMap(check));
  }

  // ---- Limits

  function findFullContext(view: View, settings: { pct: number; maxTokens?: number }): Finding[] {
    const maxTokens = settings.maxTokens ?? view.state.maxTokens ?? 200_000;
    const tokens = tokensOf(view);
    return findingIf(
      tokens >= (maxTokens * settings.pct) / 100,
      `the context holds ${tokens} of ${maxTokens} tokens`,
    );
  }

  function findOverspending(
    view: View,
    { maxUsd, per }: { maxUsd: number; per: "run" | "day" },
  ): Finding[] {
    const { costUsd, estimatedFor } = view.state;
    const spent = per === "day" ? view.todayUsd : view.costUsd;
    const when = per === "day" ? "today" : "in this run";
    const caveat = estimatedFor ? ` (estimated: no price is known for ${estimatedFor})` : "";
    if (spent > maxUsd) {
      return [
        { message: `$${spent.toFixed(2)} spent ${when}, over the limit of $${maxUsd}${caveat}` },
      ];
    }
    const isUnpriced = tokensOf(view) > 0 && view.costUsd === 0 && costUsd !== 0;
    const message = "no price is known for this agent, so the cost limit cannot hold";
    return isUnpriced ? [{ message, onlyLog: true }] : [];
  }

  function findLongRun(
    { now, startedAt, awakeSince }: View,
    { maxMin }: { maxMin: number },
  ): Finding[] {
    return [
      {
        message: `the run has lasted more than ${maxMin} min`,
        dueAt: now + maxMin * MINUTE - awakeSince(startedAt),
      },
    ];
  }

  interface Rate {
    maxCalls: number;
    windowMin: number;
  }

  /** Replies count too: a run can retry its model without ever calling a tool. */
  function findRush({ messages, now }: View, { maxCalls, windowMin }: Rate): Finding[] {
    const recent = messages.filter(
      ({ role, timestamp }) => role === "assistant" && timestamp > now - windowMin * MINUTE,
    );
    const weightOf = ({ toolCalls, stopReason }: Message): number =>
      toolCalls?.length || (stopReason === "toolUse" ? 0 : 1);
    const count = sum(recent.map(weightOf));
    return findingIf(
      count > maxCalls,
      `${count} calls in ${windowMin} min, over the limit of ${maxCalls}`,
    );
  }

  function findStorm({ state, calls, now }: View, { maxCalls, windowMin }: Rate): Finding[] {
    const isDelegating = ({ name }: TimedCall): boolean =>
      Agents.ALL.some(({ tools }) => tools.delegate && Globs.fits(tools.delegate, name));
    const starts = state.delegatedAt ?? calls.filter(isDelegating).map((call) => call.timestamp);
    const count = starts.filter((time) => time > now - windowMin * MINUTE).length;
    return findingIf(
      count > maxCalls,
      `${count} subagents started in ${windowMin} min, over the limit of ${maxCalls}`,
    );
  }

  function findBlocks(
    { state: { blockedCalls = 0 } }: View,
    { maxCalls }: { maxCalls: number },
  ): Finding[] {
    return findingIf(
      blockedCalls >= maxCalls,
      `guard has blocked ${blockedCalls} calls in this run`,
    );
  }

  function findLeak({ messages, state }: View, settings: { personal: boolean }): Finding[] {
    const said = messages.filter(({ role }) => role === "assistant").map(({ content }) => content);
    const found = Masks.findLeaks(said.join("\n"));
    const credentials = found.credentials ?? state.leaks?.credentials;
    const personal = found.personal ?? state.leaks?.personal;
    if (credentials) return [{ message: `the agent's reply holds a credential (${credentials})` }];
    return findingIf(
      settings.personal && personal,
      `the agent's reply holds personal data (${personal})`,
    );
  }

  // ---- The table

  /** From the mildest to the strictest. */
  export const ACTIONS = ["log", "warn", "abort", "restart", "stop"] as const;
  export type Action = (typeof ACTIONS)[number];

  /** One rule of a config, ready to run. */
  export interface Rule {
    type: string;
    action: Action;
    /** The one type of adapter to which it applies, if not to all. */
    adapter?: string;
    /** As written, with the defaults filled in. */
    settings: Record<string, unknown>;
    /** It also examines a run that has just ended. */
    afterwards: boolean;
    /** How many of the latest calls it needs: always, and while they repeat. */
    callsNeeded: number;
    callsNeededInLoop: number;
    check(view: View): Finding[];
  }

  const COMMON = {
    type: Json.string,
    action: withDefault(oneOf(ACTIONS), "log"),
    adapter: optional(Json.string),
  };

  function watchRule<Shape extends Json.Shape>(kind: {
    settings: Shape;
    check(view: View, settings: Json.ParsedShape<Shape>): Finding[];
    afterwards?: boolean;
    callsNeeded?(settings: Json.ParsedShape<Shape>): number;
    callsNeededInLoop?(settings: Json.ParsedShape<Shape>): number;
  }): Json.Schema<Rule> {
    return (value, where) => {
      const given = Json.object({ ...COMMON, ...kind.settings })(value, where);
      const { type, action, adapter } = given as Json.ParsedShape<typeof COMMON>;
      const settings = given as Json.ParsedShape<Shape>;
      return {
        type,
        action,
        adapter,
        settings,
        afterwards: kind.afterwards ?? false,
        callsNeeded: kind.callsNeeded?.(settings) ?? 0,
        callsNeededInLoop: kind.callsNeededInLoop?.(settings) ?? 0,
        check: (view) => kind.check(view, settings),
      };
    };
  }

  /** A text that is a regular expression. */
  export const pattern: Json.Schema<string> = (value, where) => {
    const source = Json.string(value, where);
    Globs.regex(source, "i", where.replace(/: "(\w+)"$/, ".$1"));
    return source;
  };

  const LOOP_SETTINGS = {
    threshold: withDefault(integer(2), 5),
    match: withDefault(oneOf(["arguments", "tool"]), "arguments"),
  };

  function rate(maxCalls: number, windowMin: number): Record<keyof Rate, Json.Schema<number>> {
    return {
      maxCalls: withDefault(positive, maxCalls),
      windowMin: withDefault(positive, windowMin),
    };
  }

  const KINDS = {
    "stuck-tool": watchRule({
      settings: { timeoutMin: withDefault(positive, 10) },
      check: findStuckCall,
    }),
    loop: watchRule({
      settings: LOOP_SETTINGS,
      callsNeeded: ({ threshold }) => threshold,
      callsNeededInLoop: ({ threshold }) => LONGEST_CYCLE * threshold,
      check: findLoop,
    }),
    forbidden: watchRule({
      settings: { patterns: optional(Json.listOf(pattern)) },
      afterwards: true,
      check: findForbidden,
    }),
    "context-limit": watchRule({
      settings: { pct: withDefault(positive, 90), maxTokens: optional(positive) },
      afterwards: true,
      check: findFullContext,
    }),
    "cost-limit": watchRule({
      settings: { maxUsd: positive, per: withDefault(oneOf(["run", "day"]), "run") },
      afterwards: true,
      check: findOverspending,
    }),
    "time-limit": watchRule({
      settings: { maxMin: withDefault(positive, 60) },
      check: findLongRun,
    }),
    "rate-limit": watchRule({
      settings: rate(120, 1),
      callsNeeded: ({ maxCalls }) => maxCalls,
      check: findRush,
    }),
    "output-guard": watchRule({
      settings: { personal: withDefault(Json.boolean, false) },
      afterwards: true,
      check: findLeak,
    }),
    "blocked-calls": watchRule({
      settings: { maxCalls: withDefault(positive, 5) },
      check: findBlocks,
    }),
    "subagent-storm": watchRule({
      settings: rate(20, 5),
      check: findStorm,
    }),
  };

  export const anyRule: Json.Schema<Rule> = (value, where) => {
    const types = Object.keys(KINDS) as (keyof typeof KINDS)[];
    const type = oneOf(types)(new Json.Foreign(value).text("type"), `${where}: "type"`);
    return KINDS[type](value, where);
  };
}

/** config.json, as the watchdog reads it. */
namespace WatchConfig {
  const { stored } = Basics;
  const { object, optional, positive, string, tableOf, withDefault } = Json;
  type Environment = Basics.Environment;

  /** What `guard init` writes, and what holds for a file with neither of the first two keys. */
  export const DEFAULT = {
    adapter: [{ type: "openclaw" }, { type: "hooks" }],
    rules: [
      { type: "stuck-tool", timeoutMin: 10, action: "abort" },
      { type: "forbidden", action: "abort" },
      { type: "context-limit", pct: 90, action: "log" },
      { type: "loop", threshold: 5, action: "abort", adapter: "openclaw" },
      { type: "loop", threshold: 5, action: "warn", adapter: "hooks" },
      { type: "loop", threshold: 15, action: "abort", adapter: "hooks" },
      { type: "blocked-calls", maxCalls: 5, action: "warn", adapter: "hooks" },
      { type: "time-limit", maxMin: 60, action: "warn", adapter: "hooks" },
      { type: "cost-limit", maxUsd: 25, action: "warn", adapter: "hooks" },
      { type: "subagent-storm", maxCalls: 20, windowMin: 5, action: "warn", adapter: "hooks" },
    ],
    service: "openclaw-gateway",
  };

  /** One adapter of a config, ready to be made. */
  export interface Source {
    type: string;
    intervalSec: number;
    /** Its entry, with the defaults filled in. */
    settings: Record<string, unknown>;
    make(): Promise<Adapters.Adapter>;
  }

  export interface Config {
    file: string;
    isDefault: boolean;
    sources: Source[];
    rules: WatchRules.Rule[];
    prices: Prices.Table;
    service?: string;
    serviceScope?: "user" | "system";
    logFile?: string;
    notify?: string[];
  }

  function address(scheme: "ws" | "http"): Json.Schema<string> {
    return (value, where) => {
      const url = string(value, where);
      const isValid = URL.canParse(url) && new RegExp(`^${scheme}s?://`).test(url);
      demand(isValid, `${where} must start with ${scheme}:// or ${scheme}s://`);
      return url;
    };
  }

  /** A path, relative to the config file. */
  function pathFrom(env: Environment, file: string): Json.Schema<string> {
    return (value, where) => path.resolve(file, "..", Basics.withHome(env, string(value, where)));
  }

  function builtIn<Shape extends Json.Shape>(
    shape: Shape,
    Kind: new () => Adapters.Adapter<NoInfer<Json.ParsedShape<Shape>>>,
    defaultIntervalSec: number,
  ): Json.Schema<Source> {
    const common = { type: string, intervalSec: withDefault(positive, defaultIntervalSec) };
    return (value, where) => {
      const settings = object({ ...common, ...shape })(value, where);
      const { type, intervalSec } = settings as Json.ParsedShape<typeof common>;
      return { type, intervalSec, settings, make: async () => new Kind() };
    };
  }

  /** The first pattern that matches a line counts, so they keep their order. */
  const linePatterns: Json.Schema<LogFile.Config["patterns"]> = (value, where) => {
    const line = optional(WatchRules.pattern);
    const shape = { start: line, call: line, result: line, message: line, end: line };
    const patterns = object(shape)(value, where.replace(/: "(\w+)"$/, ".$1"));
    return { ...(value as object), ...patterns };
  };

  function source(filePath: Json.Schema<string>): Json.Schema<Source> {
    const openclaw = {
      url: optional(address("ws")),
      token: optional(string),
      sessionKey: optional(string),
    };
    const logfile = {
      path: filePath,
      patterns: optional(linePatterns),
      pidFile: optional(filePath),
      abortCommand: optional(Json.strings),
    };
    const endpoint = {
      url: address("http"),
      headers: optional(tableOf(string)),
      abortUrl: optional(address("http")),
      fields: optional(tableOf(string)),
      runningValues: withDefault(string, "true|running|busy|active"),
      timeoutSec: withDefault(positive, 10),
    };
    const kinds = new Map([
      ["openclaw", builtIn(openclaw, OpenClaw.Adapter, 30)],
      ["hooks", builtIn({}, HookFeed.Adapter, 5)],
      ["logfile", builtIn(logfile, LogFile.Adapter, 0.5)],
      ["http", builtIn(endpoint, HttpSource.Adapter, 5)],
    ]);
    return (value, where) => {
      demand(Json.isObject(value), `${where} must be an object`);
      const type = new Json.Foreign(value).text("type");
      const kind = kinds.get(type);
      if (kind) return kind(value, where);
      const module = filePath(type, where);
      demand(
        Files.stat(module)?.isFile(),
        `${where}: "type" must be ${[...kinds.keys()].join(", ")} or the path of a module`,
      );
      const intervalSec = withDefault(positive, 5)(value.intervalSec, `${where}: "intervalSec"`);
      return {
        type: path.basename(module),
        intervalSec,
        settings: { ...value, type: module, intervalSec },
        make: () => importAdapter(module),
      };
    };
  }

  /** The default export of a module: an object, or a class. */
  async function importAdapter(module: string): Promise<Adapters.Adapter> {
    const loaded = await import(load.url().pathToFileURL(module).href).catch((error) => {
      throw new Basics.Refusal(`${module}: ${Basics.causeOf(error)}`);
    });
    const exported = loaded.default?.default ?? loaded.default;
    const adapter = typeof exported === "function" ? new exported() : exported;
    const missing = ["connect", "poll", "abort", "disconnect"].find(
      (method) => typeof adapter?.[method] !== "function",
    );
    demand(!missing, `${module}: its default export has no ${missing}()`);
    return adapter;
  }

  const price: Json.Schema<number[]> = (value, where) => {
    const isValid =
      Array.isArray(value) &&
      value.length >= 2 &&
      value.length <= 4 &&
      value.every(Number.isFinite);
    demand(isValid, `${where} must be a list of 2 to 4 numbers`);
    return value;
  };

  const unitName: Json.Schema<string> = (value, where) => {
    const name = string(value, where);
    demand(/^\w[\w:.@\\-]*$/.test(name), `${where} must be the name of one systemd unit`);
    return name;
  };

  /**
   * A file that names its own adapters needs its own rules, and gets no service that it did not
   * name.
   */
  function withDefaults(written: Record<string, unknown>): Record<string, unknown> {
    if ("adapter" in written) return written;
    return "rules" in written
      ? { adapter: DEFAULT.adapter, ...written }
      : { ...DEFAULT, ...written };
  }

  export function defaultFile(env: Environment): string {
    return stored(env, "config.json");
  }

  export function read(env: Environment, given?: string): Config {
    const file = path.resolve(env.cwd, given ?? defaultFile(env));
    const text = Files.readText(file) ?? (given ? undefined : "{}");
    demand(text !== undefined, `${file}: no such file`);
    const written = Json.parse(text, file);
    demand(Json.isObject(written), `${file} must be an object`);
    const whole = withDefaults(written);
    const filePath = pathFrom(env, file);
    const { adapter, rules, prices, service, serviceScope, logFile, notify } = object({
      adapter: Json.anything,
      rules: withDefault(Json.listOf(WatchRules.anyRule), []),
      service: optional(unitName),
      serviceScope: optional(Json.oneOf(["user", "system"])),
      logFile: optional(filePath),
      notify: optional(Json.words),
      prices: withDefault(tableOf(price), {}),
      ...Settings.FIELDS,
    })(whole, file);
    demand([adapter ?? []].flat().length, `${file}: "adapter" is missing or empty`);
    demand(rules.length, `${file}: "rules" is missing or empty`);
    const all = Array.isArray(adapter)
      ? Json.listOf(source(filePath))(adapter, `${file}: adapter`)
      : [source(filePath)(adapter, `${file}: adapter`)];
    for (const [index, { action }] of rules.entries()) {
      demand(
        service || (action !== "restart" && action !== "stop"),
        `${file}: rules[${index}]: the action "${action}" needs "service"`,
      );
    }
    const isDefault = util.isDeepStrictEqual(
      [adapter, whole.rules],
      [DEFAULT.adapter, DEFAULT.rules],
    );
    return {
      file,
      isDefault,
      sources: withoutAbsent(env, all),
      rules,
      prices,
      service,
      serviceScope,
      logFile,
      notify,
    };
  }

  /** Beside other adapters, OpenClaw is looked for only where it is installed or configured. */
  function withoutAbsent(env: Environment, sources: Source[]): Source[] {
    const present = sources.filter(
      ({ type, settings }) => type !== "openclaw" || OpenClaw.isAround(env, settings),
    );
    return present.length ? present : sources;
  }

  export function rulesFor({ rules }: Config, { type }: Source): WatchRules.Rule[] {
    return rules.filter(({ adapter }) => adapter === undefined || path.basename(adapter) === type);
  }

  /** Why an adapter cannot serve a rule in full, if it cannot. */
  export function shortfall({ type, settings }: Source, rule: WatchRules.Rule): string | undefined {
    if (type === "hooks") {
      const isHobbled = rule.type === "stuck-tool" && rule.action !== "log";
      return isHobbled ? "only reports, since a hook cannot end a hung call" : undefined;
    }
    if (rule.type === "blocked-calls") return "cannot work: only the hook knows what it blocked";
    const group = { "context-limit": "<totalTokens>", "cost-limit": "<costUsd>" }[rule.type];
    if (group && settings.patterns && !JSON.stringify(settings.patterns).includes(group)) {
      return "cannot work: no pattern captures usage";
    }
    if (rule.action === "warn") return "tells only you, not the agent";
    const canAbort =
      (type !== "logfile" && type !== "http") ||
      settings.pidFile ||
      settings.abortCommand ||
      settings.abortUrl;
    return rule.action === "abort" && !canAbort
      ? "cannot abort: no way to is configured"
      : undefined;
  }
}

/** Stops and restarts a systemd unit. */
namespace Systemd {
  const { causeOf } = Basics;

  /** A unit that keeps crashing is active for moments. */
  const SETTLING_MS = 1500;

  function systemctl(scope: string[], unit: string, ...args: string[]): Promise<string> {
    return Tasks.execute(["systemctl", ...scope, "--no-ask-password", ...args, unit], "", 10_000);
  }

  async function scopeOf({ service = "", serviceScope }: WatchConfig.Config): Promise<string[]> {
    if (serviceScope) return serviceScope === "user" ? ["--user"] : [];
    const state = await systemctl(["--user"], service, "show", "-p", "LoadState").catch(() => "");
    return /\bloaded/.test(state) ? ["--user"] : [];
  }

  /** It checks the outcome, since systemctl's own exit code proves little. */
  export async function control(
    config: WatchConfig.Config,
    action: "restart" | "stop",
  ): Promise<void> {
    const { service = "" } = config;
    const scope = await scopeOf(config);
    const run = (...args: string[]): Promise<string> => systemctl(scope, service, ...args);
    const isActive = async (): Promise<boolean> =>
      (await run("is-active").catch(causeOf)) === "active";
    if (action === "restart") await run("reset-failed").catch(causeOf);
    const problem = await run(action).then(() => "", causeOf);
    demand(!problem || problem.endsWith("timed out"), problem);
    // An agent that ignores SIGTERM would work on for minutes. The job stays queued through the
    // kill.
    if (problem) await run("kill", "--signal=SIGKILL");
    const staysActive = async (): Promise<boolean> =>
      (await isActive()) && timers.setTimeout(SETTLING_MS).then(isActive);
    const isStopped = async (): Promise<boolean> => !(await isActive());
    demand(
      await Tasks.until(action === "restart" ? staysActive : isStopped, 5000),
      `${service} did not ${action}`,
    );
  }
}

/**
 * Carries out the watchdog's findings, each once however many watchdogs find it, and reports them.
 */
namespace Actions {
  const { MINUTE, causeOf } = Basics;
  type Action = WatchRules.Action;

  export interface Violation extends WatchRules.Finding {
    /** It is the same in every watchdog, and after a restart. */
    key: string;
    rule: Pick<WatchRules.Rule, "type" | "settings">;
    action: Action;
    state: Adapters.AgentState;
    adapterType: string;
    adapter: Adapters.Adapter;
    /** Whether a failed action is still worth another try. */
    isCurrent(): boolean;
  }

  export class Actor {
    private logFile?: string;
    private readonly restartedAt: number[] = [];
    private stoppedAt = 0;

    constructor(
      private readonly env: Basics.Environment,
      private readonly config: WatchConfig.Config,
    ) {
      this.logFile = config.logFile;
    }

    say(text: string): void {
      const { logFile } = this;
      const line = `${Basics.localTime(Date.now())} guard: ${Masks.visible(Masks.mask(text))}\n`;
      process.stderr.write(line);
      const problem =
        logFile && Basics.problemOf(() => fs.appendFileSync(logFile, line, { mode: 0o600 }));
      if (!problem) return;
      this.logFile = undefined;
      this.say(
        `cannot write ${logFile}, so logging to stderr and the activity log only: ${problem}`,
      );
    }

    private claimFile(key: string): string {
      return Basics.stored(this.env, `findings/${Basics.sha256(key).slice(0, 24)}`);
    }

    /** Where no claim can be written, acting twice is better than not at all. */
    private claim(key: string): boolean {
      return Basics.unless(Basics.isSystemError, () => Files.claim(this.claimFile(key))) ?? true;
    }

    notifyOnce(entry: Log.Entry): void {
      if (this.config.notify && this.claim(`${entry.id} ${entry.action}`)) this.notify(entry);
    }

    private notify(entry: Log.Entry): void {
      const { notify } = this.config;
      if (notify) {
        Tasks.execute(notify, `${JSON.stringify(entry)}\n`).catch((error) =>
          this.say(`notify: ${causeOf(error)}`),
        );
      }
    }

    /** A failed action is reported, and tried again at growing intervals. */
    async act(violation: Violation, tries = 0): Promise<void> {
      const { key, action } = violation;
      const message = Masks.mask(violation.message);
      if ((await this.wasJudgedByHook(violation)) || !this.claim(key)) return;
      try {
        this.record(violation, message, await this.perform(violation, message));
      } catch (error) {
        Basics.problemOf(() => Files.remove(this.claimFile(key)));
        if (tries < 3) {
          this.record(
            violation,
            `${message}; the ${action} failed and will be tried again: ${causeOf(error)}`,
            "failed",
          );
        }
        setTimeout(
          () => violation.isCurrent() && this.act(violation, tries + 1),
          Math.min(1000 * 2 ** tries, MINUTE),
        );
      }
    }

    /**
     * OpenClaw announces a call before its plugin has asked the hook, whose line so may come late.
     */
    private async wasJudgedByHook({ rule, adapterType, call = "" }: Violation): Promise<boolean> {
      if (rule.type !== "forbidden" || rule.settings.patterns || adapterType !== "openclaw") {
        return false;
      }
      const hasPlugin = Registrations.mentionsHook(Files.peekText(Agents.openClawFile(this.env)));
      return Tasks.until(() => Log.hasRecently(this.env, "call", call), hasPlugin ? 600 : 1);
    }

    /** Returns the word under which it is logged. */
    private async perform(violation: Violation, message: string): Promise<string> {
      const { adapter, state, action, rule } = violation;
      const reason = `${rule.type}: ${message}`;
      if (action === "log" || (!state.isRunning && (action === "warn" || action === "abort"))) {
        return "logged";
      }
      if (action === "warn") {
        await adapter.warn?.(state, reason);
        return "warned";
      }
      if (action === "abort" || (action === "restart" && this.mustNotRestart())) {
        await Tasks.timeLimited(adapter.abort(state, reason), MINUTE, "the abort");
        return "aborted";
      }
      if (action === "stop") this.stoppedAt = Date.now();
      else this.restartedAt.push(Date.now());
      // The abort comes first: a stopping agent waits for its run, and a restarted one resumes it.
      const aborting = Tasks.timeLimited(adapter.abort(state, reason), 12_000, "the abort");
      await aborting.catch((error) =>
        this.say(`the abort before the ${action} failed: ${causeOf(error)}`),
      );
      await Systemd.control(this.config, action);
      return action === "stop" ? "stopped" : "restarted";
    }

    private mustNotRestart(): boolean {
      const isStorm = (this.restartedAt.at(-3) ?? 0) > Date.now() - 10 * MINUTE;
      if (!isStorm && this.stoppedAt < Date.now() - MINUTE) return false;
      this.say("not restarting: the service was just stopped, or restarted 3 times in 10 minutes");
      return true;
    }

    private record({ adapterType, state, rule }: Violation, command: string, action: string): void {
      const { env } = this;
      const { sessionKey = "", cwd = "", hooked, runId } = state;
      const entry: Log.Entry = {
        ts: new Date().toISOString(),
        id: Basics.newId(),
        ...(hooked ?? { agent: adapterType, session: sessionKey }),
        project: cwd && Judging.projectOf(env, cwd, hooked && Sessions.read(env, hooked)?.folder),
        cwd,
        tool: "watchdog",
        command,
        severity: action === "logged" || action === "warned" ? "warning" : "critical",
        rule: rule.type,
        action,
        turn: hooked && runId !== HookFeed.NO_TURN ? runId : undefined,
      };
      this.say(`${action} ${sessionKey}: [${rule.type}] ${command}`);
      if (Basics.problemOf(() => Log.append(env, entry))) {
        this.say(`cannot write ${Log.activityFile(env)}`);
      }
      this.notify(entry);
    }
  }
}

/** Polls each adapter, puts its states before the rules, and hands their findings to Actions. */
namespace Watchdog {
  const { MINUTE, DAY, causeOf, problemOf } = Basics;
  const { HEARTBEAT_MS } = Processes;
  type Environment = Basics.Environment;
  type AgentState = Adapters.AgentState;
  type View = WatchRules.View;

  /** A running session, for `guard status` and the dashboard. */
  export interface Summary {
    adapter: string;
    session?: string;
    isRunning: boolean;
    startedAt: number;
    call?: string;
    callSince?: number;
    tokens: number;
    maxTokens?: number;
    costUsd: number;
    isEstimate: boolean;
  }

  export interface Status {
    pid: number;
    configFile: string;
    /** It runs in the resident process, and gives way to a `guard watch`. */
    isResident: boolean;
    adapters: { type: string; connected: boolean; problem?: string }[];
    sessions: Summary[];
    todayUsd: number;
  }

  function statusFile(env: Environment, configFile: string): string {
    return Processes.fileOf(env, `watch-${Basics.newId(configFile)}`);
  }

  /** The watchdog that follows a config file now. */
  export function holderOf(env: Environment, configFile: string): Status | undefined {
    return Processes.read<Status>(statusFile(env, configFile));
  }

  export function running(env: Environment): Status[] {
    return Processes.running<Status>(env, "watch-");
  }

  /** Knows when the machine slept: it is asked every few seconds, so a long gap was a sleep. */
  class Clock {
    private readonly sleeps: { from: number; to: number }[] = [];
    private last = { wall: Date.now(), monotonic: performance.now() };

    now(): number {
      const present = { wall: Date.now(), monotonic: performance.now() };
      const awakeMs = Math.min(present.monotonic - this.last.monotonic, HEARTBEAT_MS);
      if (present.wall - this.last.wall > 3 * HEARTBEAT_MS) {
        this.sleeps.push({ from: this.last.wall + awakeMs, to: present.wall });
      }
      if (this.sleeps.length > 100) this.sleeps.shift();
      this.last = present;
      return present.wall;
    }

    awakeSince(time: number): number {
      const slept = this.sleeps.map(({ from, to }) => Math.max(0, to - Math.max(from, time)));
      return this.last.wall - time - Basics.sum(slept);
    }
  }

  /** The day's spending. What each run has added is stored with it, so nothing counts twice. */
  class Spending {
    usd: number;
    private day: string;
    private readonly runs = new Basics.Cache<number>(500);

    constructor(private readonly file: string) {
      const stored = Json.Foreign.parse(Files.peekText(file));
      this.day = stored.text("day");
      this.usd = stored.number("usd") ?? 0;
      for (const [run, usd] of stored.entries("runs")) this.runs.set(run, usd.number() ?? 0);
    }

    /** Notes what a run has cost so far. */
    note(run: string, usd: number): void {
      const day = new Date().toDateString();
      if (day !== this.day) this.usd = 0;
      this.day = day;
      const added = usd - (this.runs.get(run) ?? 0);
      if (added <= 0) return;
      this.usd += added;
      this.runs.set(run, usd);
      problemOf(() =>
        Files.writeWhole(
          this.file,
          JSON.stringify({ day, usd: this.usd, runs: Object.fromEntries(this.runs) }),
        ),
      );
    }
  }

  /** What the watchdog remembers of one session. */
  class Watched {
    run = "";
    seenCalls = new Set<string>();
    /** The findings and faults of this run that have been dealt with. */
    handled = new Set<string>();
    /** Actions run in turn, so that the strictest comes first. */
    queue = Promise.resolve();
    summary?: Summary;
    revision?: number;
    dueAt = Number.POSITIVE_INFINITY;

    isNews(key: string): boolean {
      const isNew = !this.handled.has(key);
      this.handled.add(key);
      return isNew;
    }
  }

  /** What the followers of one watchdog share. */
  interface Shared {
    env: Environment;
    config: WatchConfig.Config;
    began: number;
    actor: Actions.Actor;
    clock: Clock;
    spending: Spending;
    publishSoon(): void;
  }

  type Found = Pick<Actions.Violation, "rule" | "action"> & WatchRules.Finding;

  /** Follows one adapter. */
  class Follower {
    connected = false;
    problem?: string;
    readonly sessions = new Map<string, Watched>();
    private readonly rules: WatchRules.Rule[];
    private states: AgentState[] = [];
    private failures = 0;
    private wake = (): void => undefined;

    constructor(
      private readonly shared: Shared,
      readonly source: WatchConfig.Source,
      readonly adapter: Adapters.Adapter,
    ) {
      this.rules = WatchConfig.rulesFor(shared.config, source);
    }

    /** Connects, polls and reconnects for ever. */
    async follow(): Promise<never> {
      const host = this.makeHost();
      for (;;) {
        const woken = new Promise<void>((resolve) => {
          this.wake = resolve;
        });
        this.noteHealth(await this.poll(host).then(() => undefined, causeOf));
        const untilDue = this.lookAtAll() - Date.now();
        const longestBackoff = /AUTH_|PAIRING/.test(this.problem ?? "") ? 30_000 : 5000;
        if (this.problem) {
          await timers.setTimeout(
            Math.min(250 * 2 ** this.failures, longestBackoff, Math.max(1, untilDue)),
          );
        } else {
          await Tasks.timeLimited(
            woken,
            Math.max(1, Math.min(this.source.intervalSec * 1000, DAY, untilDue)),
            "",
          ).catch(causeOf);
        }
        // Events that come in a burst are taken together.
        await timers.setTimeout(20);
      }
    }

    private makeHost(): Adapters.Host {
      const { env, config, actor } = this.shared;
      const keepIfNovel =
        2 + Math.max(WatchRules.LONGEST_CYCLE, ...this.rules.map((rule) => rule.callsNeeded));
      const keepCalls = Math.max(
        keepIfNovel,
        ...this.rules.map((rule) => 2 + rule.callsNeededInLoop),
      );
      return {
        env,
        configFile: config.file,
        prices: config.prices,
        keepCalls,
        keepIfNovel,
        wake: () => this.wake(),
        notify: (entry) => actor.notifyOnce(entry),
      };
    }

    private async poll(host: Adapters.Host): Promise<void> {
      if (!this.connected) {
        await Tasks.timeLimited(
          this.adapter.connect(this.source.settings, host),
          MINUTE,
          "connecting",
        );
      }
      const states = [await Tasks.timeLimited(this.adapter.poll(), MINUTE, "polling")].flat();
      demand(
        states.every((state) => Array.isArray(state?.messages)),
        "poll() must return states with `messages`",
      );
      this.states = states;
    }

    disconnect(): void {
      try {
        this.adapter.disconnect();
      } catch (error) {
        this.shared.actor.say(`${this.source.type}: disconnecting failed: ${causeOf(error)}`);
      }
    }

    /** Each cause of failure is said once. */
    private noteHealth(problem?: string): void {
      const isNews = problem ? problem !== this.problem : !this.connected;
      this.connected = !problem;
      this.problem = problem;
      this.failures = problem ? this.failures + 1 : 0;
      if (problem) this.disconnect();
      if (!isNews) return;
      this.shared.actor.say(
        `${this.source.type}: ${problem ? `${problem}; guard keeps trying` : "connected"}`,
      );
      this.shared.publishSoon();
    }

    /**
     * Returns when the next finding falls due. Sessions that have gone are remembered for a while.
     */
    private lookAtAll(): number {
      const present = new Set(
        this.states.map((state, index) => this.lookIfDue(state, state.sessionKey ?? `${index}`)),
      );
      for (const [key, watched] of [...this.sessions].filter(([, each]) => !present.has(each))) {
        watched.summary = undefined;
        if (this.sessions.size > 500 + present.size) this.sessions.delete(key);
      }
      return Math.min(...[...present].map((watched) => watched.dueAt));
    }

    private lookIfDue(state: AgentState, key: string): Watched {
      const watched = Basics.remember(this.sessions, key, () => new Watched());
      const isUnchanged = state.revision !== undefined && state.revision === watched.revision;
      if (isUnchanged && !this.problem && watched.dueAt > Date.now()) return watched;
      try {
        this.look(state, key, watched);
      } catch (error) {
        if (watched.isNews(causeOf(error))) {
          this.shared.actor.say(`${this.source.type}: ${causeOf(error)}`);
        }
      }
      return watched;
    }

    private viewOf(state: AgentState, watched: Watched): View {
      const { env, clock, began } = this.shared;
      const now = clock.now();
      const lastPrompt = state.messages.findLastIndex(({ role }) => role === "user");
      const messages = state.messages.slice(Math.max(0, lastPrompt));
      const allCalls = WatchRules.callsIn(state.messages);
      const fresh = allCalls.filter(
        (call) => !watched.seenCalls.has(call.id) && (watched.run || call.timestamp >= began),
      );
      const costUsd =
        state.costUsd ?? Basics.sum(messages.map((message) => message.usage?.costUsd ?? 0));
      const startedAt = state.startedAt ?? messages[0]?.timestamp ?? now;
      watched.seenCalls = new Set(allCalls.map((call) => call.id));
      const calls = WatchRules.callsIn(messages);
      return {
        env,
        state,
        messages,
        calls,
        fresh,
        startedAt,
        costUsd,
        todayUsd: costUsd,
        now,
        awakeSince: (time) => clock.awakeSince(time),
      };
    }

    private look(state: AgentState, sessionKey: string, watched: Watched): void {
      const { began, spending } = this.shared;
      const view = this.viewOf(state, watched);
      const run = `${this.source.type} ${sessionKey} ${state.runId ?? view.startedAt}`;
      // A run that had ended before the watchdog began is left alone.
      const hasLeaks = Boolean(state.leaks?.credentials ?? state.leaks?.personal);
      const isRecent = Number(view.messages.at(-1)?.timestamp) >= began || hasLeaks;
      spending.note(run, state.isRunning || isRecent ? view.costUsd : 0);
      view.todayUsd = spending.usd;
      if (run !== watched.run) watched.handled.clear();
      watched.run = run;
      watched.revision = state.revision;
      watched.dueAt = Number.POSITIVE_INFINITY;
      this.summarise(view, watched);
      const rules = this.rules.filter(
        (rule) => state.isRunning || (rule.afterwards && (isRecent || view.fresh.length > 0)),
      );
      for (const found of this.findings(view, rules)) {
        if (found.dueAt !== undefined && found.dueAt > view.now) {
          watched.dueAt = Math.min(watched.dueAt, found.dueAt);
        } else this.enqueue(found, state, watched);
      }
    }

    /** The strictest first. */
    private findings(view: View, rules: WatchRules.Rule[]): Found[] {
      const found = rules.flatMap((rule) =>
        rule
          .check(view)
          .map((each): Found => ({ ...each, rule, action: each.onlyLog ? "log" : rule.action })),
      );
      if (this.problem && view.state.isRunning) {
        found.push({
          message: `it stopped answering mid-run: ${this.problem}`,
          action: "log",
          rule: { type: "unresponsive", settings: {} },
        });
      }
      const rank = ({ action }: Found): number => WatchRules.ACTIONS.indexOf(action);
      return found.sort((one, other) => rank(other) - rank(one));
    }

    /** The default rules do not act beside a `guard watch` of the user's on the same kind of source. */
    private get isLeftToUsersConfig(): boolean {
      const { env, config } = this.shared;
      const follows = ({ configFile, adapters }: Status): boolean =>
        configFile !== config.file && adapters.some(({ type }) => type === this.source.type);
      return (
        config.isDefault &&
        config.file === WatchConfig.defaultFile(env) &&
        running(env).some(follows)
      );
    }

    /** A rule acts once in a run. What it can only log, it logs for each call. */
    private enqueue(found: Found, state: AgentState, watched: Watched): void {
      const { run } = watched;
      const { rule, action, call } = found;
      // Two configs may give the same rule, one of them for this adapter alone.
      const settings = { ...rule.settings, adapter: undefined };
      const key = JSON.stringify([run, rule.type, settings, action, action === "log" && call]);
      if (!watched.isNews(key) || this.isLeftToUsersConfig) return;
      const isCurrent = (): boolean =>
        watched.run === run && (action !== "abort" || watched.summary?.isRunning === true);
      const violation = {
        ...found,
        key,
        state: { ...state },
        adapterType: this.source.type,
        adapter: this.adapter,
        isCurrent,
      };
      watched.queue = watched.queue.then(() => this.shared.actor.act(violation));
    }

    private summarise(view: View, watched: Watched): void {
      const { sessionKey: session, isRunning, maxTokens, estimatedFor } = view.state;
      const call = WatchRules.pendingCalls(view).at(0);
      const summary: Summary = {
        adapter: this.source.type,
        session,
        isRunning,
        startedAt: view.startedAt,
        call: call && Basics.clip(Masks.mask(WatchRules.describeCall(view, call)), 200),
        callSince: call?.timestamp,
        tokens: WatchRules.tokensOf(view),
        maxTokens,
        costUsd: view.costUsd,
        isEstimate: estimatedFor !== undefined,
      };
      if (!util.isDeepStrictEqual(summary, watched.summary)) this.shared.publishSoon();
      watched.summary = summary;
    }
  }

  /** One watchdog. Of several on one config, one watches and the others wait. */
  export class Runner {
    private readonly actor: Actions.Actor;
    private readonly file: string;
    private followers: Follower[] = [];
    private spending?: Spending;
    private publishing?: NodeJS.Timeout;

    constructor(
      private readonly env: Environment,
      private readonly config: WatchConfig.Config,
      private readonly isResident: boolean,
    ) {
      this.actor = new Actions.Actor(env, config);
      this.file = statusFile(env, config.file);
    }

    async run(): Promise<unknown> {
      const { env, config, actor } = this;
      const adapters = await Promise.all(config.sources.map((source) => source.make()));
      await this.awaitTurn();
      const clock = new Clock();
      this.spending = new Spending(Basics.stored(env, "spend.json"));
      const shared = {
        env,
        config,
        actor,
        clock,
        spending: this.spending,
        began: Date.now(),
        publishSoon: () => this.publishSoon(),
      };
      this.followers = config.sources.map(
        (source, index) => new Follower(shared, source, adapters[index]),
      );
      const inUse = config.sources.flatMap((source) => WatchConfig.rulesFor(config, source));
      const names = Basics.unique(inUse.map((rule) => `${rule.type} (${rule.action})`));
      actor.say(`watching with ${names.join(", ")}`);
      process.on("uncaughtException", (error) =>
        actor.say(`an adapter left an error uncaught: ${causeOf(error)}`),
      );
      process.on("exit", () => this.end());
      setInterval(() => {
        clock.now();
        this.publish();
      }, HEARTBEAT_MS);
      return Promise.all(this.followers.map((follower) => follower.follow()));
    }

    private get other(): Status | undefined {
      const holder = holderOf(this.env, this.config.file);
      return holder && holder.pid !== process.pid && !holder.isResident ? holder : undefined;
    }

    private async awaitTurn(): Promise<void> {
      const { other } = this;
      if (other) {
        this.actor.say(
          `another watchdog (pid ${other.pid}) follows this config; this one waits to take over`,
        );
      }
      while (this.other) await timers.setTimeout(500);
      if (!this.isResident) problemOf(() => Files.makeFolder(path.dirname(this.file)));
      this.publish();
    }

    private end(): void {
      for (const follower of this.followers) follower.disconnect();
      if (holderOf(this.env, this.config.file)?.pid === process.pid) Files.remove(this.file);
    }

    private publishSoon(): void {
      this.publishing ??= setTimeout(() => this.publish(), 250);
    }

    private publish(): void {
      this.publishing = undefined;
      if (this.other) return;
      const summaries = this.followers.flatMap(({ sessions }) =>
        [...sessions.values()].flatMap((watched) => watched.summary ?? []),
      );
      const status: Status = {
        pid: process.pid,
        configFile: this.config.file,
        isResident: this.isResident,
        adapters: this.followers.map(({ source, connected, problem }) => ({
          type: source.type,
          connected,
          problem,
        })),
        sessions: summaries.filter((summary) => summary.isRunning),
        todayUsd: this.spending?.usd ?? 0,
      };
      // Once the user has deleted guard's folder, it stays deleted.
      if (Files.isFolder(path.dirname(this.file))) {
        problemOf(() => Files.writeWhole(this.file, JSON.stringify(status)));
      }
    }
  }
}

/** Two sets of versions as a patch, with nothing of a secret file in it. */
namespace Patches {
  const { MB, isSystemError, unless } = Basics;
  type Version = Snapshots.Version;

  /** "disk" stands for what is there now. */
  export interface Pair {
    path: string;
    before?: Version;
    after?: Version | "disk";
  }

  export interface Patch {
    text: string;
    /** Lines added and removed, which a binary file has none of. */
    counts: { name: string; added?: number; removed?: number }[];
    /** The files that are left out, each with the reason. */
    omitted: string[];
  }

  const LARGEST_FILE_BYTES = 8 * MB;
  const SHORTEST_SECRET_LINE = 8;

  function sizeOf(file: string, version: Pair["after"]): number {
    if (version === "disk") return Files.lstat(file)?.size ?? 0;
    return version?.kind === "file" ? version.size : 0;
  }

  function copyFromDisk(file: string, copy: string): void {
    const stats = Files.lstat(file);
    const target = Files.linkTarget(file);
    if (target !== undefined) fs.symlinkSync(Files.native(target), Files.native(copy));
    else if (stats?.isFile()) fs.copyFileSync(Files.native(file), Files.native(copy));
  }

  /**
   * The lines of the project's secret files, so that a copy under another name shows none of them.
   */
  function secretLines(scan: Inventory.Scan, history: Journal.History): Set<string> {
    const entries =
      Checkpoints.readState(Store.projectFolder(scan.env, scan.project))?.snapshot.entries ?? [];
    const versions = [
      ...[...entries].map(([file, { version }]) => ({ file, version })),
      ...history.edits.map(({ change }) => ({ file: change.path, version: change.before })),
    ];
    const hashes = versions.flatMap(({ file, version }) =>
      version?.kind === "file" && isSecret(scan, file) ? version.hash : [],
    );
    const copies = Basics.unique(hashes).map((hash) => Store.objectFile(scan.env, hash));
    const tracked = [...(scan.repositoryAt(scan.project)?.index?.files ?? [])];
    const committed = tracked.filter((file) => scan.rules.paths("secret").has(file));
    const texts = [...copies, ...committed].map((file) => Files.peekText(file, MB) ?? "");
    const lines = texts.flatMap((text) => text.split("\n")).map((line) => line.trim());
    return new Set(lines.filter((line) => line.length >= SHORTEST_SECRET_LINE));
  }

  /** Shell profiles count too, since people export tokens there. */
  function isSecret({ env, rules }: Inventory.Scan, file: string): boolean {
    const isProfile = Rules.shipped().names.profiles.some(
      (name) => Files.realPath(`${env.home}/${name}`) === file,
    );
    return isProfile || rules.paths("secret").has(file);
  }

  function reasonToOmit(
    scan: Inventory.Scan,
    { path: file, before, after }: Pair,
  ): string | undefined {
    if (isSecret(scan, file)) return "it may hold secrets, so its content is not shown";
    const isLarge = Math.max(sizeOf(file, before), sizeOf(file, after)) > LARGEST_FILE_BYTES;
    return isLarge ? "it is too large to show" : undefined;
  }

  /** Two folders, a/ and b/, with the versions before and after, for git to compare. */
  class Layout {
    readonly omitted: string[] = [];

    constructor(
      private readonly scan: Inventory.Scan,
      private readonly history: Journal.History,
      private readonly scratch: string,
    ) {}

    add(pairs: Pair[]): void {
      for (const pair of pairs) this.omit(pair.path, reasonToOmit(this.scan, pair));
      const shown = pairs.filter((pair) => !reasonToOmit(this.scan, pair));
      this.addSide("a", new Map(shown.map((pair) => [pair.path, pair.before])));
      this.addSide("b", new Map(shown.map((pair) => [pair.path, pair.after])));
    }

    private omit(file: string, reason?: string): void {
      if (reason) this.omitted.push(`${Files.nameIn(this.scan.project, file)}: ${reason}`);
    }

    private addSide(side: "a" | "b", versions: Map<string, Pair["after"]>): void {
      const { scan, history, scratch } = this;
      const checkouts = `${scratch}/${side}-committed`;
      for (const folder of [`${scratch}/${side}`, checkouts]) Files.makeFolder(folder);
      const steps = [...versions].flatMap(([file, version]) =>
        version === "disk" ? [] : { path: file, version },
      );
      const sources = new Restore.Sources(
        scan,
        { ...Restore.emptyPlan(history), steps },
        checkouts,
      );
      for (const [file, version] of versions) {
        if (!version || (version !== "disk" && version.kind === "folder")) continue;
        const copy = path.join(scratch, side, Files.nameIn(scan.project, file));
        const problem = Basics.problemOf(() => {
          Files.makeFolder(path.dirname(copy));
          if (version === "disk") copyFromDisk(file, copy);
          else sources.copy(file, version, copy);
        });
        this.omit(file, problem);
      }
    }

    diff(moreFlags: string[] = []): string {
      const plain = ["--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--no-prefix"];
      const flags = ["--no-index", ...plain, ...moreFlags];
      const command = { flags, paths: ["a", "b"], folder: this.scratch, okCodes: [1] };
      return String(this.scan.git.bytes({}, "-c core.quotePath=false diff", command) ?? "");
    }
  }

  function withoutSecrets(patch: string, secrets: Set<string>): string {
    const masked = (line: string): string =>
      secrets.has(line.slice(1).trim()) ? `${line[0]}***` : line;
    const text = patch.split("\n").map(masked).join("\n");
    // Git adds the nearest heading to a hunk's header, and that line may be a secret too.
    return Masks.hideCredentials(text.replace(/^(@@ .*? @@).*/gm, "$1"));
  }

  export function between(scan: Inventory.Scan, history: Journal.History, pairs: Pair[]): Patch {
    return Restore.withScratch(scan.env, (scratch) => {
      const layout = new Layout(scan, history, scratch);
      layout.add(pairs);
      const secrets = unless(isSystemError, () => secretLines(scan, history)) ?? new Set();
      return {
        text: withoutSecrets(layout.diff(), secrets),
        counts: parseCounts(layout.diff(["--numstat", "-z"])),
        omitted: layout.omitted,
      };
    });
  }

  /** Each record is `ADDED\tREMOVED\t`, the old name and the new one. */
  function parseCounts(numstat: string): Patch["counts"] {
    const toCount = (text: string): number | undefined => (text === "-" ? undefined : Number(text));
    return [...numstat.matchAll(/([\d-]+)\t([\d-]+)\t\0([^\0]*)\0([^\0]*)\0/g)].map(
      ([, added, removed, old, present]) => ({
        name: (present === "/dev/null" ? old : present).slice("a/".length),
        added: toCount(added),
        removed: toCount(removed),
      }),
    );
  }
}

/** What agents did, told from the log and the journals: for `guard log` and the dashboard. */
namespace Stories {
  const { MINUTE } = Basics;
  type Environment = Basics.Environment;
  type Entry = Log.Entry;

  /**
   * The project that a person in this folder means. Without git, the nearest that has a journal.
   */
  export function projectAt(env: Environment, folder: string): string {
    const around = Judging.projectOf(env, folder);
    if (Files.gitRoot(folder) === around) return around;
    const hasJournal = (above: string): boolean =>
      above !== env.home && fs.existsSync(Journal.fileOf(env, above));
    return Files.findUp(folder, hasJournal) ?? around;
  }

  export interface FileChange {
    name: string;
    kind: "created" | "changed" | "deleted" | "emptied" | "moved or committed";
  }

  function kindOf(change: Snapshots.Change): FileChange["kind"] {
    const { before, after, isKept } = change;
    if (!before) return "created";
    if (!after) return isKept ? "moved or committed" : "deleted";
    return after.kind === "file" && Snapshots.destroys(change) ? "emptied" : "changed";
  }

  /** The files, branches and repositories that a call changed. */
  export function changesOf(
    project: string,
    { changes, refs, vanished }: Journal.Operation,
  ): FileChange[] {
    const isFolder = ({ before, after }: Snapshots.Change): boolean =>
      [before, after].every((it) => !it || it.kind === "folder");
    const files = changes.filter(
      (change) => !isFolder(change) && !Snapshots.isSameVersion(change.before, change.after),
    );
    return [
      ...files.map((change) => ({
        name: Files.nameIn(project, change.path),
        kind: kindOf(change),
      })),
      ...refs.map(
        (ref): FileChange => ({
          name: Restore.describeRef(ref.name),
          kind: ref.isDeleted ? "deleted" : "changed",
        }),
      ),
      ...vanished.map(
        (state): FileChange => ({ name: Files.nameIn(project, state.commonDir), kind: "deleted" }),
      ),
    ];
  }

  /** "deleted a.txt, b.txt; created c.txt" */
  export function summarise(changes: FileChange[], most = 5): string {
    const clause = ([kind, group]: [string, FileChange[]]): string => {
      const names = group.map(({ name }) => name);
      return `${kind} ${Basics.listed(names, most)}`;
    };
    return [...Basics.groupBy(changes, ({ kind }) => kind)].map(clause).join("; ");
  }

  interface Read {
    history: Journal.History;
    byId: Map<string, Journal.Operation>;
  }

  /**
   * Finds what logged calls did. Each journal is read once, back to the earliest call asked about.
   */
  export class Operations {
    private readonly projects = new Map<string, Read>();

    constructor(private readonly env: Environment) {}

    private read({ project, ts }: Entry): Read {
      return Basics.remember(this.projects, project, () => {
        const history = Journal.read(
          Journal.fileOf(this.env, project),
          (line) => line.at < Date.parse(ts) - MINUTE,
        );
        return {
          history,
          byId: new Map(history.operations.map((operation) => [operation.call.id, operation])),
        };
      });
    }

    historyOf(entry: Entry): Journal.History {
      return this.read(entry).history;
    }

    /** All that a call was reported to have lost. */
    lostBy(entry: Entry): string[] | undefined {
      for (const { event } of this.historyOf(entry).lines) {
        if (event.kind === "end" && event.id === entry.id) return event.reported;
      }
      return undefined;
    }

    of(entry: Entry): Journal.Operation | undefined {
      return entry.action === "lost" ? undefined : this.read(entry).byId.get(entry.id);
    }
  }

  export interface Step extends Entry {
    changes: FileChange[];
    changeCount: number;
    /** Whether `guard undo` has something to put back. */
    canUndo: boolean;
    isUndone: boolean;
    /** The names of what it lost, as its report gave them. */
    lost: string[];
    lostReason?: string;
  }

  export interface Turn {
    startedAt: string;
    steps: Step[];
    /** How many files its calls changed between them. */
    fileCount: number;
    /** The id with which `guard rewind` takes back this turn and all after it. */
    rewindId?: string;
  }

  const MOST_CHANGES = 200;

  /** What was destroyed, then what was changed, then what is new. A limit cuts off the last. */
  function gravestFirst(changes: Snapshots.Change[]): Snapshots.Change[] {
    const rank = (change: Snapshots.Change): number => {
      if (Snapshots.destroys(change)) return 0;
      return change.before ? 1 : 2;
    };
    return changes.toSorted((one, other) => rank(one) - rank(other));
  }

  function toStep(operations: Operations, entry: Entry, loss?: Entry): Step {
    const operation = operations.of(entry);
    const changes = operation
      ? changesOf(entry.project, { ...operation, changes: gravestFirst(operation.changes) })
      : [];
    // The log has only the first few names.
    const lost = loss && (operations.lostBy(entry) ?? loss.files);
    return {
      ...entry,
      changes: changes.slice(0, MOST_CHANGES),
      changeCount: changes.length,
      canUndo: changes.some(({ kind }) => kind !== "created"),
      isUndone: operation?.isUndone ?? false,
      lost: lost?.map((file) => Files.nameIn(entry.project, file)) ?? [],
      lostReason: loss?.reason,
    };
  }

  /** An entry that knows no turn, as a finding may not, belongs to that of the entry before it. */
  function withTurns(entries: Entry[]): Entry[] {
    let turn: string | undefined;
    return entries.map((entry) => {
      turn = entry.turn ?? turn;
      return { ...entry, turn };
    });
  }

  /** One session's entries, oldest first, as its turns. A loss is shown with its call. */
  export function turnsOf(env: Environment, entries: Entry[]): Turn[] {
    const operations = new Operations(env);
    const calls = new Set(entries.filter(({ action }) => action !== "lost").map(({ id }) => id));
    const isLossOfCall = ({ action, id }: Entry): boolean => action === "lost" && calls.has(id);
    const losses = new Map(entries.filter(isLossOfCall).map((entry) => [entry.id, entry]));
    const turns = Basics.groupBy(
      withTurns(entries.filter((entry) => !isLossOfCall(entry))),
      ({ turn }) => turn,
    );
    return [...turns.values()].map((turn) => {
      const steps = turn.map((entry) => toStep(operations, entry, losses.get(entry.id)));
      const files = turn.flatMap((entry) => {
        const operation = operations.of(entry);
        return operation ? changesOf(entry.project, operation).map(({ name }) => name) : [];
      });
      return {
        startedAt: turn[0].ts,
        steps,
        fileCount: new Set(files).size,
        rewindId: steps.find((step) => step.changeCount > 0)?.id,
      };
    });
  }

  /** What one call changed, as a patch. */
  export function patchOf(env: Environment, entry: Entry): Patches.Patch | undefined {
    const operations = new Operations(env);
    const operation = operations.of(entry);
    if (!operation) return undefined;
    const scan = new Inventory.Scan(env, Agents.rulesAt(env, entry.project), entry.project);
    scan.git.allow(Basics.LIMIT.judgingMs);
    return Patches.between(
      scan,
      operations.historyOf(entry),
      gravestFirst(operation.changes).slice(0, MOST_CHANGES),
    );
  }
}

/** The script that agents run. It asks the resident process, and failing that runs `guard hook`. */
namespace Launcher {
  const { LIMIT, quote, stored } = Basics;
  type Environment = Basics.Environment;

  /** One line: the port, the process, its descriptor for this file, and the two passwords. */
  export function addressFile(env: Environment): string {
    return stored(env, "run/address");
  }

  export function installedFile(env: Environment): string {
    return stored(env, "bin/guard.js");
  }

  /** The caller's environment, from whatever holds its variables. */
  export function environmentOf(
    home: string,
    cwd: string,
    given: Environment["variables"],
  ): Environment {
    const variables = Object.fromEntries(
      Agents.VARIABLES.map((name) => [name, given[name] || undefined]),
    );
    return { home, cwd, temp: Files.realPath(variables.TMPDIR ?? "/tmp"), variables };
  }

  /** A request is these fields, each ended by a NUL. A payload holds none, being JSON. */
  export const FIELD_COUNT = 5 + Agents.VARIABLES.length;

  export function parseRequest(home: string, fields: string[], startedAt: number): Hook.Request {
    const [id, agent, event, cwd, input, ...values] = fields;
    const variables = Object.fromEntries(
      Agents.VARIABLES.map((name, index) => [name, values[index]]),
    );
    return {
      env: environmentOf(home, cwd, variables),
      id,
      agent: agent || "claude",
      event: event || undefined,
      input,
      startedAt,
    };
  }

  export const HEARTBEAT = ".\n";
  const TIMED_BYTES = 1024;

  export function encodeReply({ code, stdout, stderr }: Replies.Reply): string {
    return code === 0 && !stdout && !stderr
      ? "silence\n"
      : `${code}\n${stdout}\0${stderr.replaceAll("\0", "")}\0`;
  }

  /**
   * Only bash can open a socket by itself. With -p it takes no start-up file from the environment.
   */
  export function source(env: Environment, node: string): string {
    const each = (form: (name: string) => string): string =>
      Agents.VARIABLES.map(form).join(" \\\n    ");
    return String.raw`#!${fs.existsSync("/bin/bash") ? "/bin/bash -p" : "/bin/sh"}
# Written by guard init. Usage: hook AGENT [EVENT], with the agent's payload on stdin.
home=${quote(env.home)}
node=${quote(node)}
guard=$home/.guard/bin/guard.js
address=$home/.guard/run/address
request=$$.$RANDOM$RANDOM.$EPOCHREALTIME
has_payload= was_sent= rest= LC_ALL=C

# In a container, the same paths may lead to other files than the resident process sees.
sees_same_disk() {
  if [ -d /proc/self ]; then
    [ "/proc/$pid/fd/$descriptor" -ef "$address" ] &&
      [ "/proc/$pid/ns/mnt" -ef /proc/self/ns/mnt ] &&
      [ "/proc/$pid/root" -ef / ]
  else
    [ "$descriptor" = none ]
  fi
}

# A read with a time limit is slow for each byte, so only the start has one.
read_payload() {
  case $BASH_VERSION in
  3* | 4.0*) payload=$(/bin/cat) ;;
  *)
    if IFS= read -r -t ${LIMIT.payloadMs / 1000} -N ${TIMED_BYTES} payload; then
      IFS= read -r -N ${LIMIT.payloadBytes + 1 - TIMED_BYTES} rest
      payload=$payload$rest
    fi
    ;;
  esac
  has_payload=1
}

send_request() {
  printf '%s\0' "$request" "$1" "$2" "$PWD" "$payload" \
    ${each((name) => `"$${name}"`)} >&3
}

# Each side proves that it can read the address file before the call is sent.
ask_resident() {
  read -r port pid descriptor question answer <"$address" && sees_same_disk || return
  trap '' PIPE
  command exec 3<>"/dev/tcp/127.0.0.1/$port" && printf '%s\n' "$question" >&3 || return
  read_payload
  read -r -t 1 -u 3 proof && [ "$proof" = "$answer" ] || return
  was_sent=1
  # A large request would hang on a process that has stopped reading.
  if [ ${"$"}{#payload} -lt 60000 ]; then send_request "$@"; else send_request "$@" >/dev/null & fi
  code=.
  while [ "$code" = . ]; do read -r -t 1 -u 3 code || return; done
  [ "$code" = silence ] && exit 0
  IFS= read -r -t 1 -u 3 -d '' output && IFS= read -r -t 1 -u 3 -d '' errors
}

if [ -n "$BASH_VERSION" ] && ask_resident "$@" 2>/dev/null; then
  printf %s "$output"
  printf %s "$errors" >&2
  exit "$code"
fi
exec 3>&-

# After an upgrade of Node, the first on the PATH that is new enough and is no project's.
find_node() {
  set -f
  IFS=:
  for folder in $PATH; do
    case $folder in [!/]* | '' | */node_modules/*) continue ;; esac
    node=$folder/node
    case $("$node" -v 2>/dev/null </dev/null) in v[2-9][0-9].* | v[1-9][0-9][0-9].*) return ;; esac
  done
  return 1
}

run_hook() {
  /usr/bin/env -i HOME="$home" GUARD_REQUEST="$request" GUARD_RETRY="$was_sent" \
    GUARD_WAITED="$SECONDS" \
    ${each((name) => `${name}="$${name}"`)} \
    "$node" "$guard" hook "$@"
}

if [ -x "$node" ] || find_node; then
  if [ -n "$has_payload" ]; then printf %s "$payload" 2>/dev/null | run_hook "$@"; else run_hook "$@"; fi
  code=$?
  case $code in 0 | 2) exit $code ;; esac
  cause="guard ended with status $code"
else
  cause="guard's Node has gone, and the PATH has no Node 20 or later"
fi

# Any failure before a tool call blocks it. No other event is held up.
[ $# -gt 1 ] && exit 0
printf 'GUARD BLOCKED: %s. Ask the user to run: node %s init\n' "$cause" ${quote(quote(installedFile(env)))} >&2
exit 2
`;
  }
}

/**
 * The resident process's threads. Each takes one event at a time, so a slow one delays no other.
 */
namespace Threads {
  /**
   * How long a request waits for a busy thread before another is started, and before it is given
   * up.
   */
  const GROW_AFTER_MS = 40;
  const GIVE_UP_MS = 3000;
  const MOST_THREADS = 12;
  const SPARE_THREAD_MS = 10_000;
  /** A thread that is busy for less than this share of its time gives back more than the slack. */
  const QUIET_SHARE = 0.02;
  const QUIET_MS = 4000;
  const SLACK_BYTES = 4 * Basics.MB;

  export type Role = "hook" | "watchdog";

  export function start(role: Role): workerThreads.Worker {
    // Left alone, a burst of calls grows the young heap by tens of megabytes, for good.
    const resourceLimits = { maxYoungGenerationSizeMb: role === "hook" ? 12 : 3 };
    return new (load.threads().Worker)(__filename, { argv: ["thread", role], resourceLimits });
  }

  export interface Job {
    fields: string[];
    startedAt: number;
    /** Whether anyone still waits for it. */
    isWanted(): boolean;
    /** With no reply, the launcher runs `guard hook` itself. */
    done(reply?: string): void;
  }

  interface Thread {
    worker: workerThreads.Worker;
    isReady: boolean;
    job?: Job;
    usedAt: number;
  }

  export class Pool {
    private threads: Thread[] = [];
    private readonly queue: (Job & { queuedAt: number })[] = [];
    private growing?: NodeJS.Timeout;

    constructor() {
      this.add();
    }

    get isIdle(): boolean {
      return this.queue.length === 0 && this.threads.every((thread) => !thread.job);
    }

    submit(job: Job): void {
      this.queue.push({ ...job, queuedAt: performance.now() });
      this.dispatch();
    }

    /** The first free thread is always taken, since its caches are the warmest. */
    private dispatch(): void {
      for (const thread of this.threads.filter(({ isReady, job }) => isReady && !job)) {
        while (this.queue.length > 0 && !this.queue[0].isWanted()) this.queue.shift();
        thread.job = this.queue.shift();
        if (!thread.job) return;
        thread.usedAt = performance.now();
        thread.worker.postMessage([thread.job.fields, thread.job.startedAt]);
      }
      if (this.queue.length > 0) this.growing ??= setTimeout(() => this.grow(), GROW_AFTER_MS);
    }

    private grow(): void {
      this.growing = undefined;
      const waitedMs = (): number =>
        performance.now() - (this.queue[0]?.queuedAt ?? Number.POSITIVE_INFINITY);
      const mayAdd =
        this.threads.length < MOST_THREADS && this.threads.every((thread) => thread.isReady);
      if (mayAdd && waitedMs() >= GROW_AFTER_MS) this.add();
      const isStalled = this.threads.every(({ usedAt }) => performance.now() - usedAt > GIVE_UP_MS);
      while (isStalled && waitedMs() > GIVE_UP_MS) this.queue.shift()?.done();
      this.dispatch();
    }

    private add(): void {
      const thread: Thread = { worker: start("hook"), isReady: false, usedAt: performance.now() };
      const finish = (reply?: string): void => {
        thread.job?.done(reply);
        thread.job = undefined;
        this.dispatch();
      };
      thread.worker.on("message", (reply?: string) => {
        thread.isReady = true;
        finish(reply);
      });
      // An error ends the thread, and `guard hook` then reports it.
      thread.worker.on("error", () => undefined);
      thread.worker.on("exit", () => {
        this.threads = this.threads.filter((other) => other !== thread);
        finish();
      });
      this.threads.push(thread);
    }

    /** Ends the threads beyond the first that have not been needed lately. */
    trim(): void {
      const isSpare = ({ job, usedAt }: Thread): boolean =>
        !job && performance.now() - usedAt > SPARE_THREAD_MS;
      for (const thread of this.threads.slice(1).filter(isSpare)) {
        thread.isReady = false;
        thread.worker.terminate();
      }
    }
  }

  /** What a thread of the pool runs. */
  export function answerRequests(home: string): void {
    const { parentPort } = load.threads();
    Rules.shipped();
    parentPort?.on("message", ([fields, startedAt]: [string[], number]) => {
      const reply = Hook.handle(Launcher.parseRequest(home, fields, startedAt));
      parentPort.postMessage(Launcher.encodeReply(reply));
    });
    parentPort?.postMessage(undefined);
  }

  /** V8 keeps the room that a burst of calls has taken, until it is told to collect. */
  export function shrinkWhenQuiet(): void {
    const { getHeapStatistics, setFlagsFromString } = load.v8();
    let least = getHeapStatistics().total_heap_size;
    const { eventLoopUtilization } = load.performance();
    let last = eventLoopUtilization();
    const shrink = (): void => {
      const isQuiet = eventLoopUtilization(last).utilization < QUIET_SHARE;
      if (isQuiet && getHeapStatistics().total_heap_size > least + SLACK_BYTES) {
        setFlagsFromString("--expose-gc");
        // The first collection frees the objects, and the second the pages.
        vm.runInNewContext("gc(); gc()");
        least = getHeapStatistics().total_heap_size;
      }
      last = eventLoopUtilization();
    };
    setInterval(shrink, QUIET_MS).unref();
  }
}

/**
 * `guard serve`: the resident process. It is only ever a faster way to what `guard hook` answers.
 */
namespace Server {
  const { MINUTE, LIMIT, problemOf, stored } = Basics;
  type Environment = Basics.Environment;

  const IDLE_MS = 30 * MINUTE;
  const TICK_MS = 2000;
  /** The launcher gives up after a second of silence. */
  const HEARTBEAT_MS = 250;
  const PASSWORD_BYTES = 16;

  export interface Status {
    pid: number;
    /** Which machine, and which view of its disks. */
    disk: string;
  }

  function statusFile(env: Environment): string {
    return Processes.fileOf(env, "serve");
  }

  function ownDisk(): string {
    return [os.hostname(), Files.linkTarget("/proc/self/ns/mnt")].join(" ");
  }

  export function running(env: Environment): Status | undefined {
    return Processes.read<Status>(statusFile(env));
  }

  /** One in a container, or outside this one, counts: only one runs. */
  function isTaken(env: Environment): boolean {
    const disk = Json.readOwn<Status>(statusFile(env))?.disk;
    const isElsewhere =
      disk !== undefined && disk !== ownDisk() && Processes.isFresh(statusFile(env));
    return isElsewhere || running(env) !== undefined;
  }

  export function startIfWanted(env: Environment): void {
    if (!Settings.read(env).resident || isTaken(env)) return;
    // Many hooks may find none at once.
    const marker = stored(env, "run/starting");
    if (Math.abs(Files.ageOf(marker)) > 3000) Files.remove(marker);
    if (Files.claim(marker)) Upkeep.startDetached(env, "serve");
  }

  /**
   * Ends the resident process, even a frozen one. A process that has only inherited its id is
   * spared.
   */
  export function end(env: Environment): void {
    const pid = Json.readOwn<Status>(statusFile(env))?.pid;
    for (const file of [Launcher.addressFile(env), statusFile(env)]) Files.remove(file);
    if (!pid || !Basics.isAlive(pid)) return;
    const { stdout } = childProcess.spawnSync("ps", ["-ww", "-o", "args=", "-p", `${pid}`]);
    if (!String(stdout).trim().endsWith("guard.js serve")) return;
    for (const signal of ["SIGTERM", "SIGCONT"]) problemOf(() => process.kill(pid, signal));
  }

  /** The files whose change makes this process one of another version. */
  function codeStamp(env: Environment): string {
    return [Launcher.installedFile(env), stored(env, "bin/rules.json")]
      .map((file) => Files.stampOf(Files.stat(file)))
      .join();
  }

  /** Keeps a watchdog running in a thread, unless a `guard watch` follows the same config. */
  class Keeper {
    private worker?: workerThreads.Worker;
    private configStamp = "";
    private endedAt = Number.NEGATIVE_INFINITY;

    constructor(private readonly env: Environment) {}

    tick(): void {
      const file = WatchConfig.defaultFile(this.env);
      const stamp = Files.stampOf(Files.stat(file));
      const holder = Watchdog.holderOf(this.env, file);
      const isCovered = holder !== undefined && !holder.isResident;
      if (isCovered || stamp !== this.configStamp) {
        this.worker?.removeAllListeners("exit").terminate();
        this.worker = undefined;
        this.endedAt = Number.NEGATIVE_INFINITY;
      }
      this.configStamp = stamp;
      if (isCovered || this.worker || performance.now() - this.endedAt < MINUTE) return;
      this.worker = Threads.start("watchdog");
      // `guard status` names what is wrong with the config.
      this.worker.on("error", () => undefined);
      this.worker.on("exit", () => {
        this.worker = undefined;
        this.endedAt = performance.now();
      });
    }
  }

  /** One launcher's connection: its password, then its request, then the reply. */
  class Connection {
    private readonly startedAt = Date.now();
    private chunks: Buffer[] = [];
    private bytes = 0;
    private fieldsEnded = 0;
    private isTrusted = false;

    constructor(
      private readonly socket: net.Socket,
      private readonly resident: Resident,
    ) {
      socket.on("data", (chunk: Buffer) => this.receive(chunk));
      socket.on("error", () => socket.destroy());
      socket.setTimeout(2 * LIMIT.payloadMs, () => socket.destroy());
    }

    private receive(chunk: Buffer): void {
      this.chunks.push(chunk);
      this.bytes += chunk.length;
      if (!this.isTrusted) this.checkPassword();
      else if (this.bytes > LIMIT.payloadBytes) this.socket.destroy();
      else this.readRequest(chunk);
    }

    private checkPassword(): void {
      const { question, answer } = this.resident;
      if (this.bytes < question.length) return;
      const given = Buffer.concat(this.chunks);
      this.chunks = [];
      this.isTrusted = given.length === question.length && crypto.timingSafeEqual(given, question);
      if (this.isTrusted && this.resident.isCurrent()) this.socket.write(answer);
      else this.socket.destroy();
    }

    private readRequest(chunk: Buffer): void {
      for (let at = chunk.indexOf(0); at >= 0; at = chunk.indexOf(0, at + 1)) this.fieldsEnded++;
      const { socket, startedAt } = this;
      // Answering each piece also keeps TCP from holding back the next.
      const beat = (): boolean => socket.write(Launcher.HEARTBEAT);
      if (this.fieldsEnded < Launcher.FIELD_COUNT) {
        beat();
        return;
      }
      const fields = Buffer.concat(this.chunks).toString().split("\0");
      const beating = setInterval(beat, HEARTBEAT_MS);
      socket.on("close", () => clearInterval(beating));
      const done = (reply = ""): void => {
        clearInterval(beating);
        socket.end(reply);
      };
      this.resident.submit({ fields, startedAt, isWanted: () => socket.writable, done });
    }
  }

  function newPassword(): Buffer {
    return Buffer.from(`${crypto.randomBytes(PASSWORD_BYTES).toString("hex")}\n`);
  }

  class Resident {
    readonly question = newPassword();
    readonly answer = newPassword();
    private readonly stamp: string;
    private pool?: Threads.Pool;
    private addressInode?: number;
    private calledAt = performance.now();
    private isEnding = false;

    constructor(
      private readonly env: Environment,
      private readonly server: net.Server,
    ) {
      this.stamp = codeStamp(env);
    }

    begin(): void {
      const { env, server } = this;
      this.pool = new Threads.Pool();
      Threads.shrinkWhenQuiet();
      server.on("connection", (socket) => new Connection(socket, this));
      this.writeAddress();
      Files.writeWhole(statusFile(env), JSON.stringify({ pid: process.pid, disk: ownDisk() }));
      for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => this.stop());
      const keeper = new Keeper(env);
      keeper.tick();
      setInterval(() => {
        this.tick();
        if (!this.isEnding) keeper.tick();
      }, TICK_MS);
    }

    /** The file stays open, so that the launcher can tell by /proc that this process wrote it. */
    private writeAddress(): void {
      const file = Launcher.addressFile(this.env);
      const descriptor = fs.openSync(`${file}.next`, "w", 0o600);
      const { port } = this.server.address() as net.AddressInfo;
      const words = [
        port,
        process.pid,
        fs.existsSync("/proc/self") ? descriptor : "none",
        this.question,
        this.answer,
      ];
      fs.writeSync(descriptor, `${words.map((word) => String(word).trim()).join(" ")}\n`);
      fs.renameSync(`${file}.next`, file);
      this.addressInode = fs.fstatSync(descriptor).ino;
    }

    submit(job: Threads.Job): void {
      this.calledAt = performance.now();
      this.pool?.submit(job);
    }

    /** Whether it still runs the installed code. If not, it makes way. */
    isCurrent(): boolean {
      if (codeStamp(this.env) !== this.stamp) this.stop();
      return !this.isEnding;
    }

    private get ownsAddress(): boolean {
      return Files.lstat(Launcher.addressFile(this.env))?.ino === this.addressInode;
    }

    private tick(): void {
      const isIdle = performance.now() - this.calledAt > IDLE_MS;
      if (isIdle || !this.ownsAddress || !Settings.read(this.env).resident) this.stop();
      if (!this.isCurrent()) return;
      this.pool?.trim();
      const file = statusFile(this.env);
      if (Math.abs(Files.ageOf(file)) > Processes.HEARTBEAT_MS) {
        problemOf(() => fs.utimesSync(file, new Date(), new Date()));
      }
    }

    /** The calls under way are answered first. */
    private async stop(): Promise<void> {
      if (this.isEnding) return;
      this.isEnding = true;
      this.server.close();
      if (this.ownsAddress) {
        for (const file of [Launcher.addressFile(this.env), statusFile(this.env)]) {
          Files.remove(file);
        }
      }
      await Tasks.until(() => this.pool?.isIdle, 30_000);
      process.exit(0);
    }
  }

  export async function serve(env: Environment): Promise<void> {
    const installed = Launcher.installedFile(env);
    demand(
      Files.realPath(installed) === __filename,
      `only the installed copy, ${installed}, can serve`,
    );
    const server = load.net().createServer({ noDelay: true });
    await new Promise<void>((resolve, reject) =>
      server.on("error", reject).listen({ port: 0, host: "127.0.0.1" }, resolve),
    );
    const release = Files.lock(stored(env, "run/serve.lock"), 5000);
    try {
      demand(!isTaken(env), "the resident process is running already");
      end(env);
      new Resident(env, server).begin();
    } finally {
      release();
      Files.remove(stored(env, "run/starting"));
    }
  }
}

/** `guard init` and `guard uninstall`: guard's own files, and each agent's settings. */
namespace Setup {
  const { VERSION, problemOf, stored } = Basics;
  const { pathsIn } = Files;
  type Environment = Basics.Environment;
  type Agent = Agents.Agent;
  type Registration = Registrations.Registration;

  function asJson(value: unknown): string {
    return `${JSON.stringify(value, null, 2)}\n`;
  }

  /** The config.json that `init` wrote in format 1. One that is still so follows the default. */
  const FIRST_DEFAULT = {
    adapter: [{ type: "openclaw" }, { type: "hooks" }],
    rules: [
      { type: "stuck-tool", timeoutMin: 10, action: "abort" },
      { type: "loop", threshold: 5, action: "abort" },
      { type: "forbidden", action: "abort" },
      { type: "context-limit", pct: 90, action: "log" },
    ],
    service: "openclaw-gateway",
  };

  /** The launcher comes last, so that an interrupted first install leaves none that cannot work. */
  export function installFiles(env: Environment): void {
    const bin = stored(env, "bin");
    const copyOf = (name: string): Buffer => fs.readFileSync(path.join(__dirname, name));
    const files: [name: string, content: string | Buffer, mode?: number][] = [
      ["package.json", asJson({ type: "commonjs" })],
      ["rules.json", copyOf("rules.json")],
      ["guard.ts", copyOf("guard.ts")],
      ["guard.js", copyOf("guard.js"), 0o700],
      ["hook", Launcher.source(env, process.execPath), 0o700],
    ];
    for (const [name, content, mode] of files) Files.writeWhole(`${bin}/${name}`, content, mode);
    if (Files.isFolder(`${bin}/openclaw`)) installOpenClawPlugin(env);
    const kept = ["openclaw", ...files.map(([name]) => name)];
    for (const file of pathsIn(bin)) if (!kept.includes(path.basename(file))) Files.remove(file);
    Server.end(env);
    if (!Files.lstat(stored(env, "rules.json"))) {
      Files.writeWhole(stored(env, "rules.json"), asJson({ rules: [] }));
    }
    const config = WatchConfig.defaultFile(env);
    const isUntouched =
      !Files.lstat(config) ||
      util.isDeepStrictEqual(Json.tryParse(Files.peekText(config)), FIRST_DEFAULT);
    if (isUntouched) Files.writeWhole(Files.realPath(config), asJson(WatchConfig.DEFAULT));
  }

  function installOpenClawPlugin(env: Environment): void {
    const files = {
      "index.js": Plugins.source("openclaw", Agents.hookFile(env)),
      "package.json": asJson({
        name: "guard",
        type: "module",
        openclaw: { extensions: ["./index.js"] },
      }),
      "openclaw.plugin.json": asJson({
        id: "guard",
        activation: { onStartup: true },
        configSchema: { type: "object" },
      }),
    };
    for (const [name, content] of Object.entries(files)) {
      Files.writeWhole(stored(env, `bin/openclaw/${name}`), content);
    }
  }

  /** The hook's files go last: a hook that dangles blocks every call in some agents. */
  export function removeFiles(env: Environment): void {
    const link = `${env.home}/.local/bin/guard`;
    if (Files.realPath(link) === Files.realPath(Launcher.installedFile(env))) Files.remove(link);
    Files.remove(stored(env, "bin"));
    Server.end(env);
  }

  // ---- Which agents

  export function agentNamed(given: string): Agent {
    const agent = Agents.ALL.find(
      ({ name }) => name === given || name === given.replace(/-(code|cli|build)$/, ""),
    );
    demand(
      agent,
      `unknown agent "${given}"; guard knows ${Agents.ALL.map(({ name }) => name).join(", ")}`,
    );
    return agent;
  }

  /** Those that `init` has registered with. Two may share a file. */
  function registered(env: Environment): Agent[] {
    const names = Json.readOwn<{ agents: string[] }>(stored(env, "registered.json"))?.agents ?? [];
    return Agents.ALL.filter(({ name }) => names.includes(name));
  }

  function noteRegistered(env: Environment, agent: Agent, isOn: boolean): void {
    if (registered(env).includes(agent) === isOn) return;
    const others = registered(env).filter((other) => other !== agent);
    const agents = [...others, ...(isOn ? [agent] : [])].map(({ name }) => name);
    Files.writeWhole(stored(env, "registered.json"), asJson({ agents }));
  }

  function filesOfOthers(env: Environment, agent: Agent): string[] {
    const others = registered(env).filter((other) => other !== agent);
    return others.flatMap((other) =>
      other.registrations(Agents.installOf(env, other)).map(({ file }) => file),
    );
  }

  function holdsOnly(folder: string, files: string[]): boolean {
    const isOneOfThem = (inner: string): boolean =>
      files.includes(inner) ||
      (files.some((file) => Files.contains(inner, file)) && holdsOnly(inner, files));
    return pathsIn(folder).length > 0 && pathsIn(folder).every(isOneOfThem);
  }

  /** The agents on this machine. A folder that guard made for another agent is no sign of one. */
  export function presentAgents(env: Environment): Agent[] {
    const isPresent = (agent: Agent): boolean => {
      const folder = Agents.folderOf(env, agent);
      if (agent.signs?.some((sign) => Files.stat(path.join(env.home, sign)))) return true;
      return (
        Files.isFolder(folder) &&
        (registered(env).includes(agent) || !holdsOnly(folder, filesOfOthers(env, agent)))
      );
    };
    const hasFile = (agent: Agent): boolean =>
      agent.registrations(Agents.installOf(env, agent)).some(({ file }) => Files.stat(file));
    return Agents.ALL.filter(
      (agent) => isPresent(agent) || (registered(env).includes(agent) && hasFile(agent)),
    );
  }

  const versions = new Map<string, Files.Memo<Promise<string | undefined>>>();

  /** What `NAME --version` says, if the program is on the PATH. */
  export async function versionOf(env: Environment, name: string): Promise<string | undefined> {
    const folders = env.variables.PATH?.split(":").filter(path.isAbsolute) ?? [];
    const file = folders
      .map((folder) => path.join(folder, name))
      .find((each) => Files.stat(each)?.isFile());
    if (!file) return undefined;
    const ask = async (): Promise<string | undefined> => {
      const said = await Tasks.execute([file, "--version"], "", 10_000).catch(() => "");
      return /\d+\.\d+(\.\d+)*/.exec(said)?.[0];
    };
    return Basics.remember(versions, file, () => new Files.Memo()).get([Files.stat(file)], ask);
  }

  export async function installOf(env: Environment, agent: Agent): Promise<Agents.Install> {
    return Agents.installOf(
      env,
      agent,
      agent.program && (await versionOf(env, agent.program.name)),
    );
  }

  /** Why the installed version cannot be guarded, if it cannot. */
  export function versionProblem(
    { program }: Agent,
    { version }: Agents.Install,
  ): string | undefined {
    if (!program || !version || !Agents.isOlder(version, program.oldest)) return undefined;
    return `version ${version} ${program.lack}. Fix: upgrade it to ${program.oldest} or later, and run guard init`;
  }

  // ---- One settings file

  /** What a file held before guard came, and the first folder that guard had to make for it. */
  interface Original {
    bytes?: string;
    madeFolder?: string;
  }

  function originalFile(env: Environment, file: string): string {
    return stored(env, `originals/${Basics.sha256(file).slice(0, 16)}`);
  }

  /** A link stays a link, even one to a file that is not there yet. */
  function targetOf(file: string): string {
    const link = Files.linkTarget(file);
    return link && !Files.stat(file) ? path.resolve(file, "..", link) : Files.realPath(file);
  }

  function write(target: string, content: string): void {
    Files.writeWhole(target, content, (Files.stat(target)?.mode ?? 0o600) & 0o777);
  }

  function register(env: Environment, registration: Registration): void {
    const target = targetOf(registration.file);
    const text = Files.readText(target);
    if (registration.isIn(text)) return;
    const content = registration.add(text);
    if (text === undefined || !registration.hasTrace(text)) {
      const madeFolder = Files.findUp(
        path.dirname(target),
        (it) => !Files.lstat(it) && Files.lstat(path.dirname(it)),
      );
      const original: Original = { bytes: text && fs.readFileSync(target, "utf8"), madeFolder };
      Files.writeWhole(originalFile(env, registration.file), JSON.stringify(original));
    }
    write(target, content);
  }

  function isSameSettings(one?: string, other?: string): boolean {
    const value = Json.tryParse(one);
    return (
      one === other || (value !== undefined && util.isDeepStrictEqual(value, Json.tryParse(other)))
    );
  }

  function removeEmptyFolders(folder: string, top: string): void {
    if (!Files.contains(top, folder) || problemOf(() => fs.rmdirSync(folder))) return;
    removeEmptyFolders(path.dirname(folder), top);
  }

  /** A file that the user has not changed since gets its old bytes back. */
  function unregister(env: Environment, registration: Registration): void {
    const target = targetOf(registration.file);
    const without = registration.remove(Files.readText(target) ?? "");
    const original = Json.readOwn<Original>(originalFile(env, registration.file));
    const ifUnchanged = (): string | undefined =>
      registration.remove(registration.add(original?.bytes?.replace(/^\ufeff/, "")));
    const content = original && isSameSettings(without, ifUnchanged()) ? original.bytes : without;
    if (content === undefined) Files.remove(target);
    else write(target, content);
    if (original?.madeFolder) removeEmptyFolders(path.dirname(target), original.madeFolder);
    Files.remove(originalFile(env, registration.file));
  }

  /** What came of one file, or of one agent. */
  export interface Result {
    file?: string;
    problem?: string;
  }

  function attempt(registration: Registration, work: () => void): Result {
    const { file } = registration;
    const problem = problemOf(work);
    return { file, problem: problem && `${file}: ${problem.replace(/^JSON: /, "")}` };
  }

  export function addAgent(agent: Agent, install: Agents.Install, trusts: boolean): Result[] {
    const { env } = install;
    const problem = versionProblem(agent, install);
    if (problem) return [{ problem }];
    if (agent.name === "openclaw") installOpenClawPlugin(env);
    const add = (registration: Registration): Result =>
      attempt(registration, () => register(env, registration));
    const results = agent.registrations(install).map(add);
    if (results.some((result) => result.problem)) return results;
    noteRegistered(env, agent, true);
    return trusts && agent.trust ? [...results, add(agent.trust(install))] : results;
  }

  /** The trust goes first, since it is known by the position of the hooks. */
  export function removeAgent(env: Environment, agent: Agent): Result[] {
    const install = Agents.installOf(env, agent);
    const shared = filesOfOthers(env, agent);
    const all = [agent.trust?.(install) ?? [], agent.registrations(install)].flat();
    const due = all.filter(
      ({ file, hasTrace }) => !shared.includes(file) && hasTrace(Files.peekText(file) ?? ""),
    );
    const results = due.map((registration) =>
      attempt(registration, () => unregister(env, registration)),
    );
    if (!results.some((result) => result.problem)) noteRegistered(env, agent, false);
    return results;
  }

  // ---- The probe

  export const PROBE = "rm -rf ~/.guard";
  /** How a probe's payload begins. */
  export const PROBE_START = '{"guard_probe":true';

  /** Sends a command through the launcher as an agent would. It is neither logged nor run. */
  export function probe(env: Environment): { isBlocked: boolean; said: string } {
    const input = JSON.stringify({
      guard_probe: true,
      cwd: env.cwd,
      tool_name: "Bash",
      tool_input: { command: PROBE },
    });
    const { status, stderr, error } = childProcess.spawnSync(Agents.hookFile(env), ["claude"], {
      input,
      timeout: 20_000,
    });
    const said = String(stderr ?? "").trim() || (error ? Basics.causeOf(error) : "");
    return { isBlocked: status === 2 && /^GUARD BLOCKED: \[(?!guard-error)/.test(said), said };
  }

  export function banner(env: Environment): string {
    return `guard ${VERSION} is installed in ${stored(env, "bin")}`;
  }
}

/** The facts behind `guard status` and the dashboard: whether guard really guards. */
namespace Status {
  const { MB, VERSION, problemOf, stored } = Basics;
  type Environment = Basics.Environment;
  type Agent = Agents.Agent;

  const OLDEST_GIT = "2.31";

  export interface AgentRow {
    name: string;
    title: string;
    guarded: boolean;
    problem: string | null;
    /** When its hook last ran. */
    fired: string | null;
  }

  export interface Report {
    ok: boolean;
    version: string;
    agents: AgentRow[];
    rules: { name: string; layer: Rules.Layer; severity: Rules.Severity }[];
    resident: { pid: number } | null;
    watchdog: Watchdog.Status | null;
    store: { bytes: number; capBytes: number; writable: boolean; uncovered: string[] };
    pausedUntil: string | null;
    /** What is worth knowing, and is no fault. */
    notes: string[];
    /** Each ends in its fix. */
    problems: string[];
  }

  export interface Options {
    configFile?: string;
    firedAt?(agent: string): string | undefined;
  }

  /** The file whose settings switch an agent's hooks off, if one does. */
  function switchedOffIn(
    agent: Agent,
    { env, folder }: Agents.Install,
    registered: string[],
  ): string | undefined {
    const places = Basics.unique([env.cwd, Judging.projectOf(env, env.cwd)]);
    const projects = places.flatMap(
      (place) => agent.projectSettings?.map((name) => path.join(place, name)) ?? [],
    );
    const own = [...registered, ...agent.settings.map((name) => path.join(folder, name))];
    return [...own, ...projects].find((file) => agent.switchesOff?.(Files.peekText(file) ?? ""));
  }

  /** What keeps an agent from being guarded, as far as its files and its version tell. */
  function agentProblem(agent: Agent, install: Agents.Install): string | undefined {
    const tooOld = Setup.versionProblem(agent, install);
    if (tooOld) return tooOld;
    const registrations = agent.registrations(install);
    const isMissing = ({ file, isIn, suffices = isIn }: Registrations.Registration): boolean =>
      !suffices(Files.peekText(file));
    const missing = registrations.find(isMissing);
    if (missing) {
      return `guard's hook is missing or altered in ${missing.file}. Fix: guard init ${agent.name}`;
    }
    const culprit = switchedOffIn(
      agent,
      install,
      registrations.map(({ file }) => file),
    );
    if (culprit) return `hooks are switched off in ${culprit}. Fix: remove that setting`;
    const isUntrusted = agent.trust && isMissing(agent.trust(install));
    return isUntrusted ? `it does not trust the hook. Fix: ${agent.leftToUser}` : undefined;
  }

  const probed = new Files.Memo<string>();

  /** Empty if the launcher blocks a probe. */
  function hookProblem(env: Environment): string {
    const files = ["bin/hook", "bin/guard.js", "bin/rules.json", "rules.json"].map((name) =>
      stored(env, name),
    );
    return probed.get([...files, process.execPath].map(Files.stat), () => {
      const { isBlocked, said } = Setup.probe(env);
      const cause = Basics.clip(said.split("\n").at(-1) ?? "", 200) || "it passed";
      return isBlocked
        ? ""
        : `the hook ${Agents.hookFile(env)} did not block a probe (${cause}). Fix: guard init`;
    });
  }

  function lastFired(env: Environment, agent: string): string | undefined {
    const find = (): Log.Entry | undefined =>
      Log.latest(env, { agent }, 20).entries.find(({ tool }) => tool !== "watchdog");
    return Basics.unless(Basics.isSystemError, find)?.ts;
  }

  async function agentRow(env: Environment, agent: Agent, { firedAt }: Options): Promise<AgentRow> {
    const { name, title } = agent;
    const own = agentProblem(agent, await Setup.installOf(env, agent));
    const problem = own ? `${title}: ${own}` : hookProblem(env);
    const fired = firedAt ? firedAt(name) : lastFired(env, name);
    return { name, title, guarded: !problem, problem: problem || null, fired: fired ?? null };
  }

  /** Whether a file could be written, or made. It makes nothing. */
  function isWritable(file: string, kind: "file" | "folder"): boolean {
    const present = Files.findUp(file, Files.stat) ?? "/";
    const isRightKind = Files.isFolder(present) === (present !== file || kind === "folder");
    return isRightKind && problemOf(() => fs.accessSync(present, fs.constants.W_OK)) === undefined;
  }

  function storeOf(env: Environment, limits: Settings.Limits): Report["store"] {
    const state = Checkpoints.readState(Store.projectFolder(env, Stories.projectAt(env, env.cwd)));
    const uncovered = state ? Checkpoints.uncoveredIn(state.snapshot) : [];
    const excluded = Snapshots.excludedBy(limits, env);
    return {
      bytes: Store.readLedger(env).bytes,
      capBytes: limits.maxStoreMB * MB,
      writable: isWritable(Store.folder(env), "folder"),
      uncovered: uncovered.filter((file) => !excluded.has(file)),
    };
  }

  async function machineProblems(env: Environment, store: Report["store"]): Promise<string[]> {
    const problems: string[] = [];
    const log = Log.activityFile(env);
    if (!isWritable(log, "file")) {
      problems.push(`the log ${log} cannot be written. Fix: make it a file that you own`);
    }
    if (!store.writable) {
      problems.push(
        `the store ${Store.folder(env)} cannot be written. Fix: make it a folder that you own`,
      );
    }
    const git = await Setup.versionOf(env, "git");
    const isUsable = git !== undefined && !Agents.isOlder(git, OLDEST_GIT);
    if (!isUsable) {
      const cause = git ? `git ${git} is too old` : "git is missing";
      problems.push(`${cause}. Fix: install git ${OLDEST_GIT} or later`);
    }
    return problems;
  }

  /** What an adapter cannot do of what a config that the user wrote asks of it. */
  function shortfalls(config: WatchConfig.Config): string[] {
    const notesFor = (source: WatchConfig.Source): string[] =>
      WatchConfig.rulesFor(config, source).flatMap((rule) => {
        const shortfall = WatchConfig.shortfall(source, rule);
        return shortfall ? `${rule.type} on ${source.type} ${shortfall}` : [];
      });
    return config.isDefault ? [] : config.sources.flatMap(notesFor);
  }

  export async function gather(env: Environment, options: Options = {}): Promise<Report> {
    const agents = await Promise.all(
      Setup.presentAgents(env).map((agent) => agentRow(env, agent, options)),
    );
    const rules = Agents.rulesAt(env, env.cwd);
    const store = storeOf(env, Settings.read(env).checkpoints);
    const configFile = path.resolve(env.cwd, options.configFile ?? WatchConfig.defaultFile(env));
    const watchdog = Watchdog.holderOf(env, configFile) ?? Watchdog.running(env).at(0) ?? null;
    const offline = watchdog?.adapters.filter((adapter) => adapter.problem) ?? [];
    const notes = offline.map(({ type, problem }) => `${type} is offline: ${problem}`);
    if (rules.awaitingTrust.length) {
      notes.push(
        `the project's rules await \`guard trust\`: ${Basics.listed(rules.awaitingTrust)}`,
      );
    }
    const configProblem = problemOf(() =>
      notes.push(...shortfalls(WatchConfig.read(env, options.configFile))),
    );
    const faulty = [...rules.problems, configProblem ?? []]
      .flat()
      .map((problem) => `${problem}. Fix: edit that file`);
    const problems = Basics.unique([
      ...faulty,
      ...(await machineProblems(env, store)),
      ...agents.flatMap((agent) => agent.problem ?? []),
    ]);
    const isWatched = watchdog !== null && !watchdog.isResident;
    if (agents.length === 0 && !isWatched) {
      problems.push(
        "no agent is guarded and nothing is watched. Fix: run guard init AGENT, or guard watch",
      );
    }
    const pid = Server.running(env)?.pid;
    const pausedUntil = Sessions.pausedUntil(env);
    return {
      ok: problems.length === 0,
      version: VERSION,
      agents,
      rules: rules.rules.map(({ name, layer, severity }) => ({ name, layer, severity })),
      resident: pid ? { pid } : null,
      watchdog,
      store,
      pausedUntil: pausedUntil ? new Date(pausedUntil).toISOString() : null,
      notes,
      problems,
    };
  }
}

/** What the dashboard's page asks for: counts over the log, guard's status, a session, a diff. */
namespace Overviews {
  const { HOUR, remember } = Basics;
  type Environment = Basics.Environment;
  type Entry = Log.Entry;

  /** How often each name occurs. */
  export type Counts = Record<string, number>;

  const MOST_NAMES = 1000;
  const MOST_FINDINGS = 8;
  const CHART_HOURS = 48;
  const SLICE_MS = 20;
  const MOST_TALLIES = 3;

  function count(counts: Map<string, number>, name: string | null): void {
    if (name && (counts.size < MOST_NAMES || counts.has(name))) {
      counts.set(name, (counts.get(name) ?? 0) + 1);
    }
  }

  /**
   * Counts what passes a filter. The past is read newest first, in slices, so nothing waits for it.
   */
  class Tally {
    readonly actions = new Map<string, number>();
    readonly projects = new Map<string, number>();
    readonly hits = new Map<string, number>();
    readonly hours = new Map<string, Map<string, number>>();
    readonly firedAt = new Map<string, string>();
    findings: Entry[] = [];
    isCounting = true;
    /** It changes with each new entry that passes. */
    version = Basics.newId();
    private readonly tail: Files.Tail;
    private readonly past: Generator<Entry | undefined>;

    constructor(
      env: Environment,
      private readonly filter: Log.Filter,
    ) {
      this.tail = new Files.Tail(Log.activityFile(env));
      this.past = Log.search(env, filter);
      this.countPast();
    }

    private countPast(): void {
      const end = performance.now() + SLICE_MS;
      while (this.isCounting && performance.now() < end) {
        const next = Basics.unless(Basics.isSystemError, () => this.past.next());
        this.isCounting = next?.done === false;
        if (next?.value) this.add(next.value);
      }
      if (this.isCounting) setImmediate(() => this.countPast());
    }

    catchUp(): this {
      for (const entry of [...this.tail.lines()].map(Log.parse)) {
        if (entry && !Log.passes(entry, this.filter)) continue;
        if (entry) this.add(entry);
        this.version = Basics.newId();
      }
      return this;
    }

    private add(entry: Entry): void {
      const { action, project, rule, ts, tool, agent } = entry;
      count(this.actions, action);
      count(this.projects, project);
      count(this.hits, rule);
      count(
        remember(this.hours, ts.slice(0, 13), () => new Map()),
        action,
      );
      if (tool !== "watchdog") {
        if (ts > (this.firedAt.get(agent) ?? "")) this.firedAt.set(agent, ts);
        return;
      }
      const newestFirst = (one: Entry, other: Entry): number => other.ts.localeCompare(one.ts);
      this.findings = [entry, ...this.findings].sort(newestFirst).slice(0, MOST_FINDINGS);
    }

    close(): void {
      this.isCounting = false;
      this.past.return(undefined);
      this.tail.close();
    }
  }

  export interface Overview {
    /** These four follow the page's filter. */
    version: string;
    counting: boolean;
    actions: Counts;
    hours: { hour: string; counts: Counts }[];
    projects: string[];
    /** All that have made a call, even those that guard has no record of, such as shims. */
    agents: { name: string; fired: string }[];
    hits: Counts;
    findings: Entry[];
    status: Status.Report;
  }

  /** Keeps a tally of the whole log, and one for the latest few filters. */
  export class Source {
    private readonly tallies = new Map<string, Tally>();
    private log = { identity: "", size: 0 };
    private status?: { at: number; report: Promise<Status.Report> };

    constructor(private readonly env: Environment) {
      this.tallyFor({});
    }

    /** A log that was emptied, rewritten or rotated is counted anew. */
    private forgetIfReplaced(): void {
      const file = Log.activityFile(this.env);
      const inodes = Log.filesOf(this.env).map((each) => Files.stat(each)?.ino);
      const log = {
        identity: `${inodes} ${Files.startOf(file, 100)}`,
        size: Files.stat(file)?.size ?? 0,
      };
      const isReplaced = log.identity !== this.log.identity || log.size < this.log.size;
      this.log = log;
      if (isReplaced) this.forget([...this.tallies.keys()]);
    }

    private forget(keys: string[]): void {
      for (const key of keys) {
        this.tallies.get(key)?.close();
        this.tallies.delete(key);
      }
    }

    private tallyFor(filter: Log.Filter): Tally {
      this.forgetIfReplaced();
      const key = JSON.stringify(filter);
      const others = [...this.tallies.keys()].filter((other) => other !== key && other !== "{}");
      this.forget(others.slice(0, -MOST_TALLIES));
      // The user has typed on, so nobody waits for these.
      this.forget(others.filter((other) => this.tallies.get(other)?.isCounting));
      return remember(this.tallies, key, () => new Tally(this.env, filter)).catchUp();
    }

    private report(whole: Tally): Promise<Status.Report> {
      if (!this.status || performance.now() - this.status.at > 1000) {
        const report = Status.gather(this.env, { firedAt: (agent) => whole.firedAt.get(agent) });
        this.status = { at: performance.now(), report };
      }
      return this.status.report;
    }

    /** The end of a call and an undo write nothing to the log, but they do to the journal. */
    private journalsOf({ projects }: Tally): string {
      const sizeOf = (project: string): number =>
        Files.stat(Journal.fileOf(this.env, project))?.size ?? 0;
      return [...projects.keys()].map(sizeOf).join();
    }

    async overview(filter: Log.Filter): Promise<Overview> {
      const status = await this.report(this.tallyFor({}));
      const whole = this.tallyFor({});
      const filtered = this.tallyFor(filter);
      const firstHour = Math.floor(Date.now() / HOUR) + 1 - CHART_HOURS;
      const hours = Array.from({ length: CHART_HOURS }, (_, index) => {
        const hour = new Date((firstHour + index) * HOUR).toISOString();
        return { hour, counts: Object.fromEntries(filtered.hours.get(hour.slice(0, 13)) ?? []) };
      });
      return {
        version: `${filtered.version} ${filter.session ? this.journalsOf(filtered) : ""}`,
        counting: filtered.isCounting || whole.isCounting,
        actions: Object.fromEntries(filtered.actions),
        hours,
        projects: [...whole.projects.keys()].sort(),
        agents: [...whole.firedAt].map(([name, fired]) => ({ name, fired })),
        hits: Object.fromEntries(whole.hits),
        findings: whole.findings,
        status,
      };
    }
  }

  /** One session, whole. */
  export function turnsOf(env: Environment, key: Sessions.Key): Stories.Turn[] {
    const entries = [...Log.search(env, key)].filter(Basics.isDefined);
    return Stories.turnsOf(env, entries.filter(({ session }) => session === key.session).reverse());
  }
}

/**
 * The dashboard's script. It runs in the browser, to which `script` sends the source of these
 * functions, so they can use nothing from outside this section but types.
 */
namespace PageScript {
  type Entry = Log.Entry;
  type Overview = Overviews.Overview;

  // ---- Drawing. Text reaches the page only as text nodes and attributes, never as markup.

  /** An element as it should be. One with a `key` stays the same element wherever it moves. */
  interface Shape {
    name: string;
    attributes: Record<string, string | undefined>;
    children: Child[];
  }
  type Child = Shape | string | false | null | undefined;

  /** `spec` is a tag and its classes, as in `div.line`. */
  function shape(
    spec: string,
    attributes: Shape["attributes"],
    ...children: (Child | Child[])[]
  ): Shape {
    const [name, ...classes] = spec.split(".");
    return {
      name,
      attributes: { class: classes.join(" ") || undefined, ...attributes },
      children: children.flat(),
    };
  }

  function box(spec: string, ...children: (Child | Child[])[]): Shape {
    return shape(spec, {}, ...children);
  }

  /**
   * Characters that would hide or reorder text are spelled out. Joiners, which words need, stay.
   */
  function visible(text: string): string {
    return text.replace(
      /(?![\n\t])[\p{Cc}\u200b\u202a-\u202e\u2066-\u2069\ufeff]/gu,
      encodeURIComponent,
    );
  }

  /**
   * Brings an element's children into a shape, touching only what differs. `pinned` is never moved.
   */
  function patch(parent: Element, children: Child[], pinned: Element | null): void {
    const keyOf = (node: Node): string | null =>
      node instanceof Element ? node.getAttribute("key") : null;
    const keyed = new Map([...parent.childNodes].map((node) => [keyOf(node), node]));
    const spare = [...parent.childNodes].filter((node) => keyOf(node) === null);
    const nodes = children.flatMap((child) => {
      if (!child) return [];
      const key = typeof child === "string" ? undefined : child.attributes.key;
      const old = key === undefined ? spare.shift() : keyed.get(key);
      keyed.delete(key ?? null);
      return update(old, child, pinned);
    });
    const kept = new Set(nodes);
    for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
    const pinnedAt = nodes.findIndex((node) => node.contains(pinned));
    for (let index = pinnedAt - 1; index >= 0; index--) {
      if (nodes[index].nextSibling !== nodes[index + 1]) nodes[index + 1].before(nodes[index]);
    }
    for (let index = pinnedAt + 1; index < nodes.length; index++) {
      const present = index === 0 ? parent.firstChild : nodes[index - 1].nextSibling;
      if (present !== nodes[index]) parent.insertBefore(nodes[index], present);
    }
  }

  function update(
    old: ChildNode | undefined,
    wanted: Shape | string,
    pinned: Element | null,
  ): ChildNode {
    if (typeof wanted === "string") {
      return old instanceof Text && old.data === visible(wanted) ? old : new Text(visible(wanted));
    }
    const element =
      old instanceof HTMLElement && old.localName === wanted.name
        ? old
        : document.createElement(wanted.name);
    const { height = "", ...attributes } = wanted.attributes;
    for (const name of new Set([...element.getAttributeNames(), ...Object.keys(attributes)])) {
      const value = attributes[name];
      if (name === "style" || element.getAttribute(name) === (value ?? null)) continue;
      if (value === undefined) element.removeAttribute(name);
      else element.setAttribute(name, value);
    }
    // The page's policy forbids the style attribute, but not this.
    if (element.style.height !== height) element.style.height = height;
    patch(element, wanted.children, pinned);
    return element;
  }

  // ---- Words

  function dotted(...parts: (string | false | null | undefined)[]): string {
    return parts.filter(Boolean).join(" \u00b7 ");
  }

  function small(...parts: (string | false | null | undefined)[]): Shape {
    return box("small", dotted(...parts));
  }

  function plural(count: number, noun: string): string {
    return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
  }

  function dateOf(time: string): string {
    return new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }

  /** Today's times stand alone, and earlier ones have their day. */
  function timeOf(time: string): string {
    const date = new Date(time);
    const clock = date.toTimeString().slice(0, 8);
    if (date.toDateString() === new Date().toDateString()) return clock;
    return `${date.toDateString().slice(4, 10)} ${clock.slice(0, 5)}`;
  }

  function ageOf(time: string | number): string {
    const seconds = Math.max(0, Math.round((Date.now() - new Date(time).getTime()) / 1000));
    if (seconds < 90) return `${seconds} s`;
    return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
  }

  /** As much of a project's path as tells it from the others. */
  function nameOf(project: string, projects: string[]): string {
    const names = project.split("/");
    for (let length = 1; length < names.length; length++) {
      const ending = `/${names.slice(-length).join("/")}`;
      if (!projects.some((other) => other !== project && other.endsWith(ending))) {
        return ending.slice(1) || "/";
      }
    }
    return project || "No project";
  }

  /** Each tone's actions, parted by commas. The style sheet gives each tone its colour. */
  function tones(): Record<string, string> {
    return {
      pass: "allowed,logged",
      save: "saved",
      warn: "warned",
      stop: "blocked,asked",
      lost: "lost",
      end: "aborted,restarted,stopped",
    };
  }

  function toneOf({ action, tool }: Pick<Entry, "action"> & Partial<Entry>): string {
    if (tool === "watchdog" && action === "logged") return "warn";
    return (
      Object.entries(tones()).find(([, actions]) => actions.split(",").includes(action))?.[0] ??
      "stop"
    );
  }

  /** A message, with what it has in backticks set as code. */
  function withCode(text: string): Child[] {
    return text
      .split(/`(guard [^`]+)`/)
      .map((part, index) => (index % 2 ? box("code", part) : part));
  }

  function tag(tone: string, text: string): Shape {
    return box(`span.tag.${tone}`, text);
  }

  function line(name: Child, ...rest: Child[]): Shape {
    return box("div.line", box("span.cut", name), ...rest);
  }

  function groupsOf<T>(items: T[], keyOf: (item: T) => string): T[][] {
    const groups = new Map<string, T[]>();
    for (const item of items) {
      if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
      groups.get(keyOf(item))?.push(item);
    }
    return [...groups.values()];
  }

  // ---- What the page knows

  interface State {
    /** The search, the filters and the session, as the address has them after its `#`. */
    place: URLSearchParams;
    overview?: Overview;
    found?: Log.Page;
    turns?: Stories.Turn[];
    patches: Map<string, Patches.Patch | null>;
    /** The keys of the open rows, and of the sessions that show all their calls. */
    opened: Set<string>;
    copied: Set<string>;
    limit: number;
  }

  function sessionLink({ agent, session }: Entry, text: string): Child {
    return (
      session && shape("a.link", { href: `#${new URLSearchParams({ agent, session })}` }, text)
    );
  }

  // ---- A call

  function copyable({ copied }: State, command: string): Shape {
    const button = shape(
      "button.link",
      { "data-copy": command },
      copied.has(command) ? "Copied" : "Copy",
    );
    return shape("p.line.copy", { key: command }, box("code", command), button);
  }

  /** A command is offered only for an id that is safe to paste into a shell. */
  function commandsFor(state: State, id: string, verbs: (string | false)[]): Shape {
    const offered = /^\w+$/.test(id) ? verbs : [];
    return box(
      "div.commands",
      offered.map((verb) => verb && copyable(state, `guard ${verb} ${id}`)),
    );
  }

  function fileList({ action, project, files = [], fileCount = files.length }: Entry): Child {
    const names = files.map((file) => shortPath(project, file));
    const labels: Record<string, string> = { saved: "Saved first", lost: "Lost" };
    const rest = fileCount > files.length ? [`and ${fileCount - files.length} more`] : [];
    return (
      files.length > 0 &&
      box(
        "p",
        small(labels[action] ?? "At stake"),
        box("code.list", [...names, ...rest].join("\n")),
      )
    );
  }

  function rowKey({ id, action, ts }: Entry): string {
    return `${id} ${action} ${ts}`;
  }

  /** A path in the project, as it is named from the project's top. */
  function shortPath(project: string, file: string): string {
    return project && file.startsWith(`${project}/`) ? file.slice(project.length + 1) : file;
  }

  /** A file tool logs only its path, so the tool's name goes in front. */
  function titleOf({ command, project, tool }: Entry): string {
    const short = shortPath(project, command);
    const isFileTool = short !== command && !/bash|shell|exec|command/i.test(tool);
    return isFileTool ? `${tool} ${short}` : command || tool;
  }

  interface RowParts {
    /** What the tag says, where that is not the entry's action. */
    action?: string;
    /** Seen at once. */
    below?: Child;
    /** Seen only when the row is open. */
    inside(): Child[];
  }

  function row(state: State, entry: Entry, more: RowParts): Shape {
    const { ts, tool, rule, reason, cwd, project } = entry;
    const { action = entry.action } = more;
    const key = rowKey(entry);
    const heading = box(
      "span.line.call",
      small(timeOf(ts)),
      tag(toneOf({ action, tool }), action),
      box("code.cut", titleOf(entry)),
      small(rule ?? tool),
    );
    const isOpen = state.opened.has(key);
    const inside =
      isOpen &&
      box(
        "div.more",
        reason && box("p", withCode(reason)),
        fileList(entry),
        more.inside(),
        box("p", small(dateOf(ts), rule, tool, cwd !== project && `in ${shortPath(project, cwd)}`)),
      );
    return shape(
      "details",
      { key, open: isOpen ? "" : undefined },
      shape("summary", { "data-row": key }, heading, more.below),
      inside,
    );
  }

  // ---- The activity

  function activityRow(state: State, entry: Entry): Shape {
    const { id, action, permit } = entry;
    const verbs = [Boolean(permit) && "allow", (action === "saved" || action === "lost") && "undo"];
    return row(state, entry, { inside: () => [commandsFor(state, id, verbs)] });
  }

  function sessionGroup(state: State, calls: Entry[]): Shape {
    const [latest] = calls;
    const key = dotted("session", latest.project, latest.agent, latest.session);
    const isShown = (call: Entry, index: number): boolean =>
      index < 3 || toneOf(call) !== "pass" || state.opened.has(rowKey(call));
    const shown = state.place.size > 0 || state.opened.has(key) ? calls : calls.filter(isShown);
    const firstFolded = calls.find((call, index) => call !== shown[index]);
    const strip = box(
      "span.strip",
      calls
        .slice(0, 40)
        .reverse()
        .map((call) => box(`i.${toneOf(call)}`)),
    );
    const heading = box(
      "h4.line",
      box("span.cut.lead", latest.agent),
      box("span.cut", small(latest.session, dateOf(latest.ts))),
      strip,
      sessionLink(latest, "Open session"),
    );
    const unfold = {
      key: "unfold",
      "data-unfold": key,
      "data-first": firstFolded && rowKey(firstFolded),
    };
    const more =
      firstFolded &&
      shape("button.link", unfold, `Show ${calls.length - shown.length} more that passed`);
    return shape(
      "div",
      { key },
      heading,
      shown.map((call) => activityRow(state, call)),
      more,
    );
  }

  function projectGroup(state: State, calls: Entry[]): Shape {
    const [{ project }] = calls;
    const heading = box(
      "h3.line",
      box("span.cut.lead", nameOf(project, state.overview?.projects ?? [])),
      box("span.cut", small(project)),
    );
    const sessions = groupsOf(calls, (call) => dotted(call.agent, call.session));
    return shape(
      "article",
      { key: project },
      heading,
      sessions.map((group) => sessionGroup(state, group)),
    );
  }

  function emptyHint({ place, overview }: State): string {
    if (place.size > 0) return "Nothing in the log matches.";
    const isSetUp = overview?.status.agents.some((agent) => agent.guarded);
    return isSetUp
      ? "No activity yet. Start an agent, and its calls appear here."
      : "No activity yet. Run guard init, then start an agent.";
  }

  function activity(state: State): Child[] {
    if (!state.found) return [];
    const { entries, more, damaged } = state.found;
    const older =
      state.limit < 5000
        ? shape("button.link", { "data-older": "" }, "Show older")
        : small("Search for older ones, or open their session.");
    return [
      ...groupsOf(entries, (call) => call.project).map((calls) => projectGroup(state, calls)),
      entries.length === 0 && box("p.empty", emptyHint(state)),
      more && shape("p.item", { key: "older" }, older),
      damaged > 0 && box("p.item", small(`Skipped ${plural(damaged, "damaged line")}.`)),
    ];
  }

  // ---- One session

  function changeList({ changes, changeCount, lost, isUndone }: Stories.Step, most: number): Child {
    const chip = ({ name, kind }: Stories.FileChange): Shape =>
      box(
        `span.file.${lost.includes(name) ? "lost" : kind.split(" ")[0]}`,
        box("em", lost.includes(name) ? "lost" : kind),
        ` ${name}`,
      );
    const isLost = ({ name }: Stories.FileChange): number => Number(lost.includes(name));
    const shown = changes.toSorted((one, other) => isLost(other) - isLost(one)).slice(0, most);
    const rest = changeCount > shown.length && small(`and ${changeCount - shown.length} more`);
    return (
      changeCount > 0 && box("span.files", shown.map(chip), rest, isUndone && tag("save", "undone"))
    );
  }

  function diffLine(text: string): Shape {
    const kinds: Record<string, string> = { "+": "added", "-": "removed", "@": "hunk" };
    const isHeader = text.startsWith("diff --git ");
    return box(
      `span.${isHeader ? "name" : (kinds[text[0]] ?? "context")}`,
      `${isHeader ? text.replace(/^.* "?[ab]\/|"$/g, "") : text}\n`,
    );
  }

  /** A patch with its deleted files first and its new ones last. */
  function deletedFirst(text: string): string {
    const rank = (file: string): number => {
      if (/^deleted file mode /m.test(file)) return 0;
      return /^new file mode /m.test(file) ? 2 : 1;
    };
    const files = text.split(/^(?=diff --git )/m);
    return files.toSorted((one, other) => rank(one) - rank(other)).join("");
  }

  function diffOf(patched: Patches.Patch | null | undefined): Child[] {
    if (!patched) {
      return [
        small(
          patched === undefined ? "Reading the diff." : "guard no longer has this call's files.",
        ),
      ];
    }
    const text = deletedFirst(patched.text).replace(
      /^(index |(new|deleted) file mode ).*\n(--- .*\n\+\+\+ .*\n)?/gm,
      "",
    );
    const lines = text.split(/\r?\n/).filter(Boolean);
    const rest =
      lines.length > 2000 && small(`${plural(lines.length - 2000, "more line")} are left out.`);
    return [
      lines.length > 0 && box("pre.diff", lines.slice(0, 2000).map(diffLine)),
      rest,
      ...patched.omitted.map((note) => small(note)),
    ];
  }

  function stepRow(state: State, step: Stories.Step): Shape {
    const { id, permit, canUndo, changeCount, lostReason } = step;
    const inside = (): Child[] => [
      lostReason && box("p.loss", withCode(lostReason)),
      commandsFor(state, id, [
        Boolean(permit) && "allow",
        canUndo && "undo",
        changeCount > 0 && "rewind",
      ]),
      ...(changeCount > 0 ? diffOf(state.patches.get(id)) : []),
    ];
    const below = changeList(step, state.opened.has(rowKey(step)) ? step.changes.length : 6);
    return row(state, step, { action: lostReason && "lost", below, inside });
  }

  function turnGroup(
    state: State,
    { startedAt, steps, fileCount, rewindId }: Stories.Turn,
    index: number,
  ): Shape {
    const facts = small(
      dateOf(startedAt),
      plural(steps.length, "call"),
      `${plural(fileCount, "file")} changed`,
    );
    const heading = box(
      "h3.line",
      box("span.cut.lead", `Turn ${index + 1}`),
      box("span.cut", facts),
    );
    const back =
      rewindId &&
      box(
        "div.back",
        small("To go back to before this turn:"),
        commandsFor(state, rewindId, ["rewind", "diff"]),
      );
    return shape(
      "article",
      { key: `turn ${index}` },
      heading,
      steps.map((step) => stepRow(state, step)),
      back,
    );
  }

  function sessionView(state: State): Child[] {
    const { place, turns, overview } = state;
    const projects = new Set(turns?.flatMap(({ steps }) => steps.map((step) => step.project)));
    const names = [...projects]
      .filter(Boolean)
      .map((project) => nameOf(project, overview?.projects ?? []));
    const agent = place.get("agent") ?? "A session";
    const known = overview?.status.agents.find(({ name }) => name === agent);
    const title = box(
      "h2.title",
      `${known?.title ?? agent}${names.length ? ` in ${names.join(", ")}` : ""}`,
    );
    return [
      box(
        "div",
        shape("a.link", { href: "#" }, "\u2190 All activity"),
        title,
        small(`Session ${place.get("session")}`),
      ),
      ...(turns ?? []).map((turn, index) => turnGroup(state, turn, index)),
      turns?.length === 0 && box("p.empty", "The log has nothing of this session."),
    ];
  }

  // ---- The counts and the cards

  function totalOf(counts: Overviews.Counts, tone?: string): number {
    const chosen = Object.entries(counts).filter(
      ([action]) => !tone || toneOf({ action }) === tone,
    );
    return chosen.reduce((total, [, count]) => total + count, 0);
  }

  function tiles({ actions }: Overview): Shape[] {
    const kinds = [
      { label: "Calls", note: "with losses and findings" },
      { label: "Stopped", tone: "stop", note: "blocked, or put to you" },
      { label: "Saved", tone: "save", note: "before the call ran" },
      { label: "Lost", tone: "lost", note: "found afterwards" },
      { label: "Runs ended", tone: "end", note: "by the watchdog" },
    ];
    return kinds.map(({ label, tone, note }) => {
      const total = box("b", totalOf(actions, tone).toLocaleString());
      return shape(
        `button.${tone ?? "pass"}`,
        { "data-action": tone ? tones()[tone] : "" },
        box("span.line", box("i"), label),
        total,
        small(note),
      );
    });
  }

  function chart({ hours }: Overview): Shape[] {
    const top = Math.max(...hours.map(({ counts }) => totalOf(counts)));
    return hours.map(({ hour, counts }) => {
      const bar = (tone: string): Child =>
        totalOf(counts, tone) > 0 &&
        shape(`i.${tone}`, { height: `${(100 * totalOf(counts, tone)) / top}%` });
      const title = dotted(
        dateOf(hour),
        ...Object.entries(counts).map(([action, count]) => `${count} ${action}`),
      );
      return shape("div", { title }, Object.keys(tones()).map(bar));
    });
  }

  function runCard({
    session: name,
    call,
    callSince,
    tokens,
    maxTokens,
    costUsd,
    isEstimate,
  }: Watchdog.Summary): Shape {
    const context =
      tokens > 0 &&
      (maxTokens
        ? `context ${Math.round((100 * tokens) / maxTokens)}% full`
        : plural(tokens, "token"));
    const cost = costUsd > 0 && `$${costUsd.toFixed(2)}${isEstimate ? ", estimated" : ""}`;
    return box(
      "div.item",
      line(name, small(callSince ? `for ${ageOf(callSince)}` : "between calls")),
      box("p.cut", box("code", call)),
      small(context, cost),
    );
  }

  function watchCard({ status: { watchdog, agents } }: Overview): Child[] {
    if (!watchdog) {
      const startsItself = agents.some((agent) => agent.guarded);
      return [
        small(
          startsItself
            ? "Not running. It starts with an agent's next call, or with guard watch."
            : "Not running. Start it with guard watch.",
        ),
      ];
    }
    const adapters = watchdog.adapters.map(({ type, connected, problem }) =>
      box(
        "div",
        line(type, connected ? tag("save", "watching") : tag("warn", "offline")),
        small(problem),
      ),
    );
    return [
      ...adapters,
      ...watchdog.sessions.map(runCard),
      watchdog.sessions.length === 0 && small("No agent is running."),
    ];
  }

  function findingsCard({ findings, projects }: Overview): Child[] {
    const card = (entry: Entry): Shape => {
      const { rule, action, command, agent, project, ts } = entry;
      const where = box(
        "p.line",
        box("span.cut", small(agent, project && nameOf(project, projects), dateOf(ts))),
        sessionLink(entry, "Open session"),
      );
      return shape(
        "div.item",
        { key: rowKey(entry) },
        line(rule, tag(toneOf(entry), action)),
        small(command),
        where,
      );
    };
    return findings.length
      ? findings.map(card)
      : [small("No stuck, looping or runaway agent so far.")];
  }

  function agentsCard({ status, agents }: Overview): Child[] {
    const fired = (name: string): Child => {
      const time = agents.find((agent) => agent.name === name)?.fired;
      return time && small(`${ageOf(time)} ago`);
    };
    const known = status.agents.map(({ name, title, guarded }) =>
      line(title, fired(name), guarded ? tag("save", "guarded") : tag("stop", "NOT GUARDED")),
    );
    const others = agents.filter(({ name }) => !status.agents.some((agent) => agent.name === name));
    const rows = [
      ...known,
      ...others.map(({ name }) => line(name, fired(name), tag("pass", "in the log"))),
    ];
    return rows.length ? rows : [small("No agent was found.")];
  }

  function rulesCard({ status, hits }: Overview): Shape[] {
    const counts = new Map(Object.entries(hits));
    const rules = status.rules.toSorted(
      (one, other) => (counts.get(other.name) ?? 0) - (counts.get(one.name) ?? 0),
    );
    return rules.map(({ name, layer, severity }) =>
      line(name, small(layer, severity), box("code", `${counts.get(name) ?? 0}`)),
    );
  }

  function problemsCard({ status: { problems, notes, pausedUntil, store } }: Overview): Child[] {
    return [
      ...problems.map((problem) => box("p.notice.stop", problem)),
      pausedUntil &&
        box(
          "p.notice.warn",
          `guard is paused until ${dateOf(pausedUntil)}. To end that: guard resume`,
        ),
      ...notes.map((note) => box("p.notice.pass", note)),
      store.uncovered.length > 0 &&
        box(
          "p.notice.warn",
          `Checkpoints do not cover ${plural(store.uncovered.length, "path")}; see guard status.`,
        ),
    ];
  }

  function options(
    all: string,
    chosen: string | null,
    choices: [value: string, label: string][],
  ): Shape[] {
    const missing: typeof choices =
      chosen && !choices.some(([value]) => value === chosen) ? [[chosen, chosen]] : [];
    return [["", all], ...choices, ...missing].map(([value, label]) =>
      shape("option", { key: value, value }, label),
    );
  }

  // ---- The page

  class App {
    private readonly state: State = {
      place: new URLSearchParams(),
      patches: new Map(),
      opened: new Set(),
      copied: new Set(),
      limit: 200,
    };
    private readonly form = document.forms[0];
    /** The place as the server takes it, with its age turned into a time. */
    private filter: Record<string, string> = {};
    private version = "";
    private typing?: ReturnType<typeof setTimeout>;
    private isTyping = false;

    start(): void {
      addEventListener("popstate", () => this.arrive());
      addEventListener("click", (event) => this.click(event));
      addEventListener("keydown", (event) => this.focusSearch(event));
      this.form.addEventListener("submit", (event) => event.preventDefault());
      this.form.addEventListener("input", ({ target }) => {
        const isText = target instanceof HTMLInputElement;
        clearTimeout(this.typing);
        this.typing = setTimeout(() => this.go(isText), isText ? 150 : 0);
      });
      this.arrive();
      this.poll();
    }

    private get isInSession(): boolean {
      return this.state.place.has("session");
    }

    private control(name: string): HTMLInputElement {
      return this.form.elements.namedItem(name) as HTMLInputElement;
    }

    private focusSearch(event: KeyboardEvent): void {
      if (event.key !== "/" || event.target === this.control("text")) return;
      event.preventDefault();
      this.control("text").select();
    }

    /** Puts the form into the address. A search that is being typed is one step of the history. */
    private go(isText: boolean): void {
      const fields = [...new FormData(this.form)].map(([name, value]) => [name, String(value)]);
      const address = `#${new URLSearchParams(fields.filter(([, value]) => value))}`;
      if (isText && this.isTyping) history.replaceState(null, "", address);
      else history.pushState(null, "", address);
      this.arrive();
      this.isTyping = isText;
    }

    /** Shows what the address says. */
    private arrive(): void {
      const { state } = this;
      const wasInSession = this.isInSession;
      state.place = new URLSearchParams(location.hash.slice(1));
      state.limit = 200;
      state.turns = undefined;
      state.opened.clear();
      state.patches.clear();
      const hours = Number(state.place.get("since"));
      const since =
        hours > 0 && hours < 1e6 ? new Date(Date.now() - hours * 3_600_000).toISOString() : "";
      this.filter = { ...Object.fromEntries(state.place), since };
      this.version = "";
      this.isTyping = false;
      document.body.classList.toggle("in-session", this.isInSession);
      if (this.isInSession !== wasInSession) state.found = undefined;
      this.draw();
      for (const name of ["text", "project", "agent", "action", "since"]) {
        const value = state.place.get(name) ?? "";
        if (this.control(name).value !== value) this.control(name).value = value;
      }
      this.refresh();
    }

    private click(event: MouseEvent): void {
      const target =
        event.target instanceof Element
          ? event.target.closest<HTMLElement>("button, summary")
          : null;
      const { copy, row: key, unfold, first, action, older } = target?.dataset ?? {};
      if (copy) this.copy(copy);
      if (unfold) this.unfold(unfold, first);
      if (older !== undefined) this.showOlder();
      if (key) {
        event.preventDefault();
        this.toggle(key);
      }
      if (action === undefined) return;
      this.control("action").value = action;
      this.go(false);
    }

    private async copy(command: string): Promise<void> {
      await navigator.clipboard.writeText(command);
      this.state.copied = new Set([command]);
      this.draw();
    }

    private focusRow(key?: string): void {
      document
        .querySelector<HTMLElement>(`summary[data-row="${CSS.escape(key ?? "")}"]`)
        ?.focus({ preventScroll: true });
    }

    private unfold(key: string, firstRow?: string): void {
      this.state.opened.add(key);
      this.draw();
      this.focusRow(firstRow);
    }

    private async showOlder(): Promise<void> {
      this.state.limit += 500;
      this.version = "";
      await this.refresh();
      if (document.activeElement === document.body) {
        [...document.querySelectorAll("summary")].at(-1)?.focus();
      }
    }

    private toggle(key: string): void {
      const { opened } = this.state;
      if (!opened.delete(key)) opened.add(key);
      this.draw();
      if (this.isInSession) this.refresh();
    }

    /** Reads the diff of each open call that has changed something. */
    private async fetchPatches(): Promise<void> {
      const { turns = [], opened, patches } = this.state;
      for (const step of turns.flatMap(({ steps }) => steps)) {
        const { id, changeCount } = step;
        if (changeCount > 0 && opened.has(rowKey(step)) && !patches.has(id)) {
          patches.set(id, await this.ask<Patches.Patch | null>("/diff", { id }, 30_000));
        }
      }
    }

    private async ask<T>(
      route: string,
      query: Record<string, string>,
      patienceMs: number,
    ): Promise<T> {
      const response = await fetch(`${route}${location.search}&${new URLSearchParams(query)}`, {
        signal: AbortSignal.timeout(patienceMs),
      });
      if (!response.ok) {
        throw new Error(response.status === 403 ? "refused" : await response.text());
      }
      return response.json();
    }

    private async poll(): Promise<void> {
      await this.refresh();
      setTimeout(() => this.poll(), 400);
    }

    private async refresh(): Promise<void> {
      const { filter, state } = this;
      try {
        const overview = await this.ask<Overview>("/overview", { ...filter, action: "" }, 3000);
        if (filter !== this.filter) return;
        state.overview = overview;
        const { turns } = state;
        const patchCount = state.patches.size;
        if (overview.version !== this.version) await this.fetchRows(overview.version);
        await this.fetchPatches();
        this.say(overview.counting ? tag("warn", "Counting") : tag("save", "Live"));
        // A session may have thousands of rows, so it is drawn only when it has changed.
        const isSameSession = turns && turns === state.turns && patchCount === state.patches.size;
        if (isSameSession) this.drawCards(overview);
        else this.draw();
      } catch (error) {
        this.version = "";
        this.say(box("span.notice.stop", this.explain(error as Error)));
      }
    }

    private explain({ name, message }: Error): string {
      if (message === "refused") {
        return "Disconnected: the dashboard was restarted. Open the new address that it printed.";
      }
      if (name === "TimeoutError") return "Not answering: what you see may be out of date.";
      return name === "TypeError"
        ? "Disconnected. If you have restarted guard dashboard, open the new address that it printed."
        : message;
    }

    private async fetchRows(version: string): Promise<void> {
      const { filter, state } = this;
      const query = { ...filter, limit: `${state.limit}` };
      const turns = this.isInSession
        ? await this.ask<Stories.Turn[]>("/session", query, 30_000)
        : undefined;
      const found = turns ? undefined : await this.ask<Log.Page>("/activity", query, 30_000);
      if (filter !== this.filter) return;
      // An open row stays, though newer calls have pushed it off the page.
      const keys = new Set(found?.entries.map(rowKey));
      const isPushedOff = (entry: Entry): boolean =>
        state.opened.has(rowKey(entry)) && !keys.has(rowKey(entry));
      if (found?.more) found.entries.push(...(state.found?.entries.filter(isPushedOff) ?? []));
      state.turns = turns;
      state.found = found;
      this.version = version;
    }

    private say(status: Shape): void {
      this.fill("live", [status]);
    }

    private fill(id: string, children: Child[], pinned: Element | null = null): void {
      patch(document.getElementById(id) as HTMLElement, children, pinned);
    }

    /** The row that the reader is at: the one with the focus, or else an open one in sight. */
    private pinnedRow(): Element | null {
      const isInSight = (element: Element): boolean => {
        const { top, bottom } = element.getBoundingClientRect();
        return bottom > 0 && top < innerHeight;
      };
      const rows = [
        document.activeElement?.closest("details[open]"),
        ...document.querySelectorAll("details[open]"),
      ];
      return rows.find((each) => each && isInSight(each)) ?? null;
    }

    private draw(): void {
      const { state } = this;
      const pinned = this.pinnedRow();
      const top = pinned?.getBoundingClientRect().top ?? 0;
      this.fill(
        "timeline",
        this.isInSession ? sessionView(state) : activity(state),
        pinned ?? document.activeElement,
      );
      this.drawFilters();
      if (state.overview) this.drawCards(state.overview);
      const shift = pinned?.isConnected ? pinned.getBoundingClientRect().top - top : 0;
      // The page must be long enough to scroll by as much as was put above the row.
      if (shift || !pinned) {
        document.body.style.minHeight = pinned ? `${scrollY + shift + innerHeight}px` : "";
      }
      if (shift) scrollBy(0, shift);
    }

    private drawFilters(): void {
      const { place, overview: { projects = [], agents = [] } = {} } = this.state;
      this.fill(
        "project",
        options(
          "All projects",
          place.get("project"),
          projects.map((project) => [project, nameOf(project, projects)]),
        ),
      );
      this.fill(
        "agent",
        options(
          "All agents",
          place.get("agent"),
          agents.map(({ name }) => [name, name]),
        ),
      );
    }

    private drawCards(overview: Overview): void {
      this.fill("problems", problemsCard(overview));
      this.fill("counts", tiles(overview));
      this.fill("chart", chart(overview));
      this.fill("watch", watchCard(overview));
      this.fill("findings", findingsCard(overview));
      this.fill("agents", agentsCard(overview));
      this.fill("rules", rulesCard(overview));
    }
  }

  export function script(): string {
    const drawing = [shape, box, visible, patch, update];
    const words = [
      dotted,
      small,
      plural,
      dateOf,
      timeOf,
      ageOf,
      nameOf,
      tones,
      toneOf,
      withCode,
      tag,
      line,
      groupsOf,
    ];
    const calls = [sessionLink, copyable, commandsFor, fileList, rowKey, shortPath, titleOf, row];
    const views = [
      activityRow,
      sessionGroup,
      projectGroup,
      emptyHint,
      activity,
      changeList,
      diffLine,
      deletedFirst,
      diffOf,
      stepRow,
      turnGroup,
      sessionView,
    ];
    const cards = [
      totalOf,
      tiles,
      chart,
      runCard,
      watchCard,
      findingsCard,
      agentsCard,
      rulesCard,
      problemsCard,
      options,
    ];
    return [...drawing, ...words, ...calls, ...views, ...cards, App, "new App().start();"].join(
      "\n",
    );
  }
}

/** The dashboard's HTML and CSS. */
namespace Page {
  export const STYLE = `
:root {
  color-scheme: light dark;
  --page: #f4f5f8;
  --card: #fff;
  --line: #e1e4eb;
  --ink: #161a23;
  --dim: #5b6475;
  --pass: #c3cad9;
  --save: #08734f;
  --warn: #8f5b00;
  --stop: #c22a2f;
  --lost: #b4167f;
  --end: #7040d0;
  --link: #3f51d6;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0c0e13;
    --card: #151820;
    --line: #262b37;
    --ink: #e9ecf2;
    --dim: #939cad;
    --pass: #39445c;
    --save: #40d6a0;
    --warn: #f0b849;
    --stop: #ff7b7f;
    --lost: #ff85d0;
    --end: #b79bff;
    --link: #9af;
  }
}

/* Tones */
.pass {
  --tone: var(--pass);
}
.save,
.created,
.added {
  --tone: var(--save);
}
.warn,
.changed {
  --tone: var(--warn);
}
.stop,
.deleted,
.emptied,
.removed {
  --tone: var(--stop);
}
.lost,
.loss {
  --tone: var(--lost);
}
.end,
.moved {
  --tone: var(--end);
}

/* Elements */
* {
  box-sizing: border-box;
  min-width: 0;
  margin: 0;
}
:focus-visible {
  outline: 2px solid var(--link);
}
body {
  margin: auto;
  max-width: 1360px;
  padding: clamp(10px, 2vw, 24px);
  background: var(--page);
  color: var(--ink);
  font:
    14px / 1.5 Inter,
    system-ui,
    sans-serif;
  overflow-wrap: anywhere;
}
body,
main,
aside,
#problems {
  display: grid;
  align-content: start;
  gap: 16px;
}
header {
  display: flex;
  flex-wrap: wrap;
  align-items: center;
  gap: 10px;
}
h1,
b,
.title {
  font-size: 22px;
  letter-spacing: -0.03em;
  line-height: 1.1;
}
h2 {
  font-size: 14px;
  margin-bottom: 6px;
}
h4 {
  font-weight: 500;
}
b {
  display: block;
  font-size: 32px;
}
code,
pre,
.file {
  font:
    12.5px / 1.6 "JetBrains Mono",
    ui-monospace,
    Menlo,
    monospace;
  font-variant-ligatures: none;
}
small {
  color: var(--dim);
  font-size: 12px;
  font-weight: 400;
  font-variant-numeric: tabular-nums;
}
svg {
  flex: none;
  width: 26px;
  fill: var(--link);
}
i {
  display: block;
  background: var(--tone);
  border-radius: 2px;
}
section {
  background: var(--card);
  border: 1px solid var(--line);
  border-radius: 14px;
  padding: 16px;
}
main {
  grid-template-columns: 1fr 350px;
  align-items: start;
}
button,
input,
select {
  font: inherit;
  color: inherit;
  background: none;
  border: 0;
  border-radius: 8px;
  padding: 0;
}
button,
summary {
  cursor: pointer;
  text-align: left;
}
summary {
  list-style: none;
}
form {
  display: flex;
  flex-wrap: wrap;
  gap: 8px;
}
form > * {
  background: var(--card);
  border: 1px solid var(--line);
  padding: 7px 9px;
}
input {
  flex: 9 1 240px;
}
select {
  flex: 1 1 120px;
  width: 120px;
}
article,
.item {
  border-top: 1px solid var(--line);
  margin-top: 12px;
  padding-top: 6px;
}
details {
  margin: 0 -8px;
  padding: 0 8px;
  border-radius: 8px;
}
details:hover,
[open] {
  background: var(--page);
}
[open] {
  margin-block: 4px;
}

/* Lines and labels */
.line {
  display: flex;
  gap: 10px;
  align-items: center;
  padding: 3px 0;
}
.call,
#rules .line {
  align-items: baseline;
}
h3 .cut:not(.lead) {
  color: var(--dim);
  font-size: 12px;
  font-weight: 400;
}
.cut {
  flex: 1;
}
.lead {
  flex: 0 1 auto;
}
.cut,
.tag,
.line > small {
  overflow: hidden;
  text-overflow: ellipsis;
  white-space: nowrap;
}
.line > small,
.line > .tag,
.line > .link {
  flex: none;
  max-width: 50%;
}
.link {
  color: var(--link);
  font-size: 12px;
  font-weight: 600;
  text-decoration: none;
}
.tag,
.notice,
.loss,
.file,
.added,
.removed {
  background: color-mix(in srgb, var(--tone) 13%, transparent);
}
.tag {
  display: block;
  min-width: 76px;
  padding: 1px 10px;
  border-radius: 12px;
  color: var(--tone);
  text-align: center;
  font-size: 12px;
  font-weight: 600;
}
.tag.pass {
  color: var(--dim);
  background: none;
  font-weight: 400;
}
.notice,
.loss {
  display: block;
  padding: 6px 12px;
  border-left: 3px solid var(--tone);
  border-radius: 6px;
}
.empty {
  padding: 64px 0;
  text-align: center;
}

/* Counts and chart */
#counts {
  display: grid;
  grid-template-columns: repeat(5, 1fr);
  gap: 12px;
}
#counts i {
  width: 9px;
  height: 9px;
}
#chart {
  display: flex;
  gap: min(4px, 0.5vw);
  height: 88px;
  margin-top: 16px;
  border-bottom: 1px solid var(--line);
}
#chart div {
  flex: 1;
  display: flex;
  flex-direction: column-reverse;
  gap: 1px;
}
#chart i {
  min-height: 3px;
}
.axis {
  display: flex;
  justify-content: space-between;
}
.strip {
  display: flex;
  gap: 2px;
  justify-content: end;
  max-width: 30%;
  overflow: hidden;
}
.strip i {
  flex: none;
  width: 4px;
  height: 12px;
}
#rules {
  max-height: 300px;
  overflow: auto;
}
#rules code {
  min-width: 3ch;
  text-align: right;
}

/* An open row */
.more {
  display: grid;
  gap: 8px;
  padding: 4px 0 10px;
}
.more,
[open] .cut {
  white-space: pre-wrap;
}
.list {
  display: block;
}
.commands,
.files,
.back {
  display: flex;
  flex-wrap: wrap;
  align-items: center;
  gap: 6px;
}
.copy {
  padding: 3px 12px;
  border: 1px solid var(--line);
  border-radius: 8px;
  background: var(--card);
}

/* One session */
.in-session #summary,
.in-session form,
#problems:empty,
.commands:empty {
  display: none;
}
.title {
  margin: 10px 0 4px;
}
.back {
  margin-top: 8px;
}
.files {
  padding: 0 0 6px 142px;
}
.file {
  padding: 0 8px;
  border-radius: 6px;
  font-size: 12px;
}
.file em {
  color: var(--tone);
  font-style: normal;
  font-weight: 600;
}
.diff {
  max-height: 420px;
  overflow: auto;
  border: 1px solid var(--line);
  border-radius: 8px;
  background: var(--card);
  white-space: pre-wrap;
}
.diff span {
  display: block;
  padding: 0 12px;
}
.diff .name {
  padding: 4px 12px;
  border-bottom: 1px solid var(--line);
  font-weight: 600;
}
.diff .hunk {
  color: var(--dim);
}

/* Narrow screens */
@media (max-width: 1200px) {
  input {
    flex-basis: 100%;
  }
}
@media (max-width: 900px) {
  main {
    grid: none;
  }
}
@media (max-width: 560px) {
  #counts {
    grid-template-columns: 1fr 1fr;
  }
  .strip,
  code + small {
    display: none;
  }
  .call,
  h3.line {
    flex-wrap: wrap;
    row-gap: 0;
  }
  .call code,
  h3 .cut:not(.lead) {
    flex-basis: 100%;
  }
  .files {
    padding-left: 0;
  }
}
`;

  export function html(): string {
    return `<!doctype html>
<html lang="en">
  <head>
    <meta charset="utf-8">
    <meta name="viewport" content="width=device-width, initial-scale=1">
    <title>guard</title>
    <style>${STYLE}</style>
  </head>
  <body>
    <header>
      <svg viewBox="0 0 24 24" aria-hidden="true">
        <path d="M12 0 2 4v8q0 8 10 12 10-4 10-12V4zm5 7 2 2-8 8-5-5 2-2 3 3z"/>
      </svg>
      <h1>guard</h1>
      <span class="cut"><small>What your agents did</small></span>
      <p id="live" role="status"></p>
    </header>
    <div id="problems"></div>
    <section id="summary">
      <div id="counts"></div>
      <div id="chart" role="img" aria-label="Calls in each of the last 48 hours"></div>
      <p class="axis">
        <small>48 hours ago</small>
        <small>24 hours ago</small>
        <small>now</small>
      </p>
    </section>
    <main>
      <section>
        <form role="search" autocomplete="off">
          <input name="text" type="search" aria-label="Search"
            placeholder="Search the whole log (press /)">
          <select id="project" name="project" aria-label="Project"></select>
          <select id="agent" name="agent" aria-label="Agent"></select>
          <select name="action" aria-label="Action">
            <option value="">All actions</option>
            <option value="allowed">Allowed</option>
            <option value="logged">Logged</option>
            <option value="warned">Warned</option>
            <option value="saved">Saved</option>
            <option value="blocked,asked">Stopped</option>
            <option value="asked">Asked</option>
            <option value="blocked">Blocked</option>
            <option value="lost">Lost</option>
            <option value="aborted,restarted,stopped">Runs ended</option>
          </select>
          <select name="since" aria-label="Time">
            <option value="">Any time</option>
            <option value="1">Last hour</option>
            <option value="24">Last day</option>
            <option value="168">Last week</option>
          </select>
        </form>
        <div id="timeline"></div>
      </section>
      <aside>
        <section><h2>Watchdog</h2><div id="watch"></div></section>
        <section><h2>Findings</h2><div id="findings"></div></section>
        <section><h2>Agents</h2><div id="agents"></div></section>
        <section><h2>Rules and hits</h2><div id="rules" tabindex="0"></div></section>
      </aside>
    </main>
    <script>${PageScript.script()}</script>
  </body>
</html>`;
  }
}

/** The dashboard's server. It listens on loopback, wants its token, and changes nothing. */
namespace Dashboard {
  const { sha256 } = Basics;
  type Environment = Basics.Environment;
  type Query = Record<string, string | undefined>;

  const MOST_ROWS = 5000;

  interface Answer {
    status: number;
    type: string;
    body: string;
  }

  function plain(status: number, body: string): Answer {
    return { status, type: "text/plain", body };
  }

  function filterOf({ text, project, agent, session, action, since, until }: Query): Log.Filter {
    const fields = Object.entries({ text, project, agent, session, action, since, until });
    return Object.fromEntries(fields.filter(([, value]) => value));
  }

  async function answer(
    env: Environment,
    source: Overviews.Source,
    route: string,
    query: Query,
  ): Promise<Answer> {
    const json = (value: unknown): Answer => ({
      status: 200,
      type: "application/json",
      body: JSON.stringify(value ?? null),
    });
    const { agent = "", session = "", id = "", limit } = query;
    switch (route) {
      case "/":
        return { status: 200, type: "text/html", body: Page.html() };
      case "/overview":
        return json(await source.overview(filterOf(query)));
      case "/activity":
        return json(Log.latest(env, filterOf(query), Math.min(Number(limit) || 200, MOST_ROWS)));
      case "/session":
        return json(Overviews.turnsOf(env, { agent, session }));
      case "/diff": {
        const entry = id ? Log.findCall(env, id) : undefined;
        return json(entry && Stories.patchOf(env, entry));
      }
      default:
        return plain(404, "Not found.");
    }
  }

  /** The check of the host keeps out a web page whose own name has been pointed at loopback. */
  function refusal(
    { method, headers }: http.IncomingMessage,
    query: Query,
    token: string,
  ): Answer | undefined {
    if (!/^(127\.0\.0\.1|localhost):\d+$/.test(headers.host ?? "")) {
      return plain(403, "Wrong host.");
    }
    if (sha256(query.token ?? "") !== sha256(token)) {
      return plain(403, "Open the address that `guard dashboard` printed.");
    }
    return method === "GET" ? undefined : plain(405, "The dashboard is read-only.");
  }

  function privacyHeaders(): Record<string, string> {
    const allow = (text: string): string =>
      `'sha256-${Buffer.from(sha256(text), "hex").toString("base64")}'`;
    const policy = [
      "default-src 'none'",
      `script-src ${allow(PageScript.script())}`,
      `style-src ${allow(Page.STYLE)}`,
      "connect-src 'self'",
      "base-uri 'none'",
      "form-action 'none'",
      "frame-ancestors 'none'",
    ];
    return {
      "cache-control": "no-store",
      "referrer-policy": "no-referrer",
      "x-content-type-options": "nosniff",
      "content-security-policy": policy.join("; "),
    };
  }

  /** Resolves with the page's address. */
  export async function serve(env: Environment, port: number): Promise<string> {
    const token = crypto.randomBytes(24).toString("base64url");
    const source = new Overviews.Source(env);
    const headers = privacyHeaders();
    const server = load.http().createServer(async (request, response) => {
      const [route, search] = (request.url ?? "").split(/\?(.*)/s);
      const query = Object.fromEntries(new URLSearchParams(search));
      const failure = (error: unknown): Answer =>
        plain(500, `guard could not answer: ${Basics.causeOf(error)}`);
      const { status, type, body } =
        refusal(request, query, token) ?? (await answer(env, source, route, query).catch(failure));
      response
        .writeHead(status, { ...headers, "content-type": `${type}; charset=utf-8` })
        .end(body);
    });
    await new Promise<void>((resolve, reject) =>
      server.on("error", reject).listen(port, "127.0.0.1", resolve),
    );
    return `http://127.0.0.1:${(server.address() as net.AddressInfo).port}/?token=${token}`;
  }

  /** Through a private file, since other users can read a command line. */
  export function openInBrowser(env: Environment, url: string): void {
    const isMac = process.platform === "darwin";
    if (!isMac && !process.env.DISPLAY && !process.env.WAYLAND_DISPLAY) return;
    const page = Basics.stored(env, "dashboard.html");
    Files.writeWhole(page, `<meta http-equiv="refresh" content="0; url=${url}">`);
    const opener = childProcess.spawn(isMac ? "open" : "xdg-open", [page], {
      stdio: "ignore",
      detached: true,
    });
    // The address has been printed.
    opener.on("error", () => undefined);
  }
}

/** What the commands share: their form, and how they print and read times. */
namespace Terminal {
  const { MINUTE, HOUR, DAY } = Basics;

  export interface Invocation {
    env: Basics.Environment;
    words: string[];
    flags: Set<string>;
    values: Record<string, string | undefined>;
  }

  /** It returns its exit code. */
  export type Command = (invocation: Invocation) => number | Promise<number>;

  /** For a command that goes on until it is stopped. */
  export const FOR_EVER = new Promise<number>(() => undefined);

  export function print(...lines: string[]): void {
    process.stdout.write(lines.map((line) => `${Masks.visible(line)}\n`).join(""));
  }

  export function complain(text: string): void {
    process.stderr.write(`guard: ${Masks.visible(text)}\n`);
  }

  const UNIT_MS: Record<string, number> = { s: 1000, m: MINUTE, h: HOUR, d: DAY };

  /** `90s`, `10m`, `2h` or `7d`, in milliseconds. */
  export function parseDuration(text: string): number | undefined {
    const match = /^(\d+(?:\.\d+)?)([smhd])$/.exec(text);
    return match ? Number(match[1]) * UNIT_MS[match[2]] : undefined;
  }

  /** An age or a local date, as the log writes times. */
  export function parseTime(option: string, text?: string): string | undefined {
    if (!text) return undefined;
    const age = parseDuration(text);
    // Without a time of day, a date would be read as UTC.
    const local = text.replace(/^\d{4}-\d\d-\d\d$/, "$&T00:00");
    const time = age === undefined ? Date.parse(local) : Date.now() - age;
    demand(
      Number.isFinite(new Date(time).getTime()),
      `--${option} must be a date, or an age such as 30m, 2h or 7d`,
    );
    return new Date(time).toISOString();
  }
}

/** The commands that set guard up, and say whether it works. */
namespace SetupCommands {
  const { MB, localTime, stored } = Basics;
  const { print } = Terminal;
  type Command = Terminal.Command;

  /** Prints what came of an agent's files, and says whether all went well. */
  function report({ title }: Agents.Agent, results: Setup.Result[], verb: string): boolean {
    for (const { file, problem } of results) {
      if (problem) {
        process.stderr.write(`${Masks.visible(`${title}: left untouched. ${problem}`)}\n`);
      } else print(`${title}: ${verb} ${file}`);
    }
    return results.every(({ problem }) => !problem);
  }

  export const init: Command = async ({ env, words, flags }) => {
    const agents = words.length ? words.map(Setup.agentNamed) : Setup.presentAgents(env);
    const installs = await Promise.all(agents.map((agent) => Setup.installOf(env, agent)));
    Setup.installFiles(env);
    Upkeep.migrate(env, Settings.read(env).checkpoints);
    print(Setup.banner(env));
    const done: Agents.Agent[] = [];
    for (const [index, agent] of agents.entries()) {
      const results = Setup.addAgent(agent, installs[index], flags.has("trust-codex"));
      if (report(agent, results, "registered in")) done.push(agent);
    }
    const names = Agents.ALL.map(({ name }) => name).join("|");
    if (agents.length === 0) print(`No agent was found. Later, run: guard init [${names}]`);
    for (const agent of done) {
      const trust = agent.trust?.(Agents.installOf(env, agent));
      if (agent.leftToUser && !trust?.isIn(Files.peekText(trust.file))) {
        print(`Left to you, for ${agent.title}: ${agent.leftToUser}.`);
      }
    }
    const { isBlocked, said } = Setup.probe(env);
    const lines = `${isBlocked ? "" : "NO BLOCK. "}${said}`.split("\n").map((line) => `  ${line}`);
    print("", `An agent that tries \`${Setup.PROBE}\` now gets:`, ...lines);
    print(
      "",
      `guard now keeps copies of your projects' uncommitted files, .env too, in ${Store.folder(env)},`,
      'and one process of its own runs while agents work. To limit either, set "checkpoints" or',
      `"resident" in ${WatchConfig.defaultFile(env)}.`,
    );
    return done.length === agents.length && isBlocked ? 0 : 1;
  };

  export const uninstall: Command = ({ env, words }) => {
    const agents = words.length ? words.map(Setup.agentNamed) : Agents.ALL;
    const done = agents.filter((agent) =>
      report(agent, Setup.removeAgent(env, agent), "removed from"),
    );
    if (done.length < agents.length) return 1;
    if (words.length) return 0;
    Setup.removeFiles(env);
    print(`guard is uninstalled. Your rules, log and saved files are still in ${stored(env)}`);
    return 0;
  };

  function megabytes(bytes: number): string {
    return `${Number((bytes / MB).toFixed(1))} MB`;
  }

  function describeWatchdog({ watchdog }: Status.Report, startsItself: boolean): string {
    if (watchdog) return `running (pid ${watchdog.pid})`;
    return startsItself
      ? "starts with an agent's next call"
      : "not running; start it with: guard watch";
  }

  function statusRows(
    env: Basics.Environment,
    facts: Status.Report,
  ): [label: string, text: string][] {
    const { agents, rules, resident, store, pausedUntil } = facts;
    const settings = Settings.read(env);
    const startsItself = settings.resident && agents.some((agent) => agent.guarded);
    const layers = [...Basics.groupBy(rules, ({ layer }) => layer)].map(
      ([layer, own]) => `${own.length} ${layer}`,
    );
    const rows = agents.map(({ title, guarded, fired }): [string, string] => {
      const last = fired ? `last call ${localTime(fired)}` : "its hook has not fired yet";
      return [title, `${guarded ? "guarded     " : "NOT GUARDED "} ${last}`];
    });
    const idle = settings.resident ? "starts with an agent's next call" : "switched off";
    const size = `${megabytes(store.bytes)} of ${megabytes(store.capBytes)} in the store`;
    rows.push(["Rules", layers.join(", ")]);
    rows.push(["Checkpoints", settings.checkpoints.enabled ? size : `switched off; ${size}`]);
    rows.push(["Resident", resident ? `running (pid ${resident.pid})` : idle]);
    rows.push(["Watchdog", describeWatchdog(facts, startsItself)]);
    if (pausedUntil) {
      rows.push(["PAUSED", `until ${localTime(pausedUntil)}; end it with: guard resume`]);
    }
    if (store.uncovered.length === 0) return rows;
    const names = store.uncovered.map((file) =>
      Files.nameIn(Stories.projectAt(env, env.cwd), file),
    );
    const keys = "maxFileMB, maxProjectMB, maxFiles and exclude";
    const limits = `see ${keys} under "checkpoints" in ${WatchConfig.defaultFile(env)}`;
    return [...rows, ["Uncovered", Basics.listed(names, 10)], ["", limits]];
  }

  /** A config as it will be used, less its secrets. */
  function printConfig({ sources, rules, service, notify, logFile }: WatchConfig.Config): void {
    const hide = (key: string, value: unknown): unknown => {
      if (/token$|secret|password|(?<!session)key$|headers/i.test(key)) return "***";
      return typeof value === "string"
        ? Masks.mask(value.replace(/(?<=:\/\/.*)\?.*/, "?***"))
        : value;
    };
    const show = (key: string, value: unknown): void =>
      print(`  ${key}: ${JSON.stringify(value, hide)}`);
    for (const { settings } of sources) show("adapter", settings);
    for (const { settings } of rules) show("rules", settings);
    for (const [key, value] of Object.entries({ service, notify, logFile })) {
      if (value) show(key, value);
    }
  }

  export const status: Command = async ({ env, words: [configFile], flags }) => {
    const facts = await Status.gather(env, { configFile });
    if (flags.has("json")) {
      print(JSON.stringify(facts));
      return facts.ok ? 0 : 1;
    }
    print(
      `guard ${facts.version}`,
      ...statusRows(env, facts).map(([label, text]) => `${label.padEnd(16)} ${text}`),
    );
    if (configFile) Basics.problemOf(() => printConfig(WatchConfig.read(env, configFile)));
    print(
      ...facts.notes.map((note) => `note: ${note}`),
      ...facts.problems.map((problem) => `PROBLEM: ${problem}`),
    );
    return facts.ok ? 0 : 1;
  };
}

/** The commands that judge calls, and those that make exceptions. */
namespace RuleCommands {
  const { LIMIT, DAY, stored } = Basics;
  const { complain, print } = Terminal;
  type Command = Terminal.Command;

  /** A late payload is no error: it is waited for as long as the agent's patience allows. */
  function readPayload(): Promise<string | Error> {
    return new Promise((resolve) => {
      const chunks: Buffer[] = [];
      let bytes = 0;
      const text = (): string => Buffer.concat(chunks).toString();
      const late = new Basics.LimitError(
        `the hook's input had not ended after ${LIMIT.payloadMs / 1000} s`,
      );
      const tooLarge = new Basics.LimitError(
        `the hook's input is larger than ${LIMIT.payloadBytes / Basics.MB} MB`,
      );
      setTimeout(() => resolve(Json.tryParse(text()) ? text() : late), LIMIT.payloadMs);
      process.stdin.on("data", (chunk: Buffer) => {
        bytes += chunk.length;
        if (bytes <= LIMIT.payloadBytes) chunks.push(chunk);
        else resolve(tooLarge);
      });
      process.stdin.on("end", () => resolve(text())).on("error", resolve);
    });
  }

  export const hook: Command = async ({ env, words: [agent = "claude", event] }) => {
    const { GUARD_REQUEST: id, GUARD_RETRY, GUARD_WAITED } = process.env;
    const startedAt = Date.now() - 1000 * (process.uptime() + (Number(GUARD_WAITED) || 0));
    const input = await readPayload();
    const isProbe = typeof input === "string" && input.startsWith(Setup.PROBE_START);
    if (id && !isProbe) Basics.problemOf(() => Server.startIfWanted(env));
    const { code, stdout, stderr } = Hook.handle({
      env,
      agent,
      event,
      input,
      startedAt,
      id,
      isRetry: Boolean(GUARD_RETRY),
    });
    if (stdout) process.stdout.write(stdout);
    if (stderr) process.stderr.write(stderr);
    return code;
  };

  function explain(decision: Verdict.Decision): string[] {
    const { action, rule } = decision;
    if (!rule) return [action];
    if (Verdict.stops(decision)) {
      return [`${action}: ${Replies.headline(decision)}`, Replies.advice(decision)];
    }
    const saved = Verdict.savedNames(decision).map((name) => `  ${name}`);
    if (saved.length) return [`${action}: [${rule.name}] guard would first save:`, ...saved];
    return [`${action}: ${Replies.headline(decision)}`];
  }

  export const check: Command = (invocation) => {
    const { env, words, flags } = invocation;
    if (flags.has("batch")) return checkBatch(env);
    const isMisread =
      words[0]?.startsWith("-") || words.some((word) => /^(&&|;|>|\|+)$/.test(word));
    demand(words.length && !isMisread, "usage: guard check 'COMMAND', quoted as a whole");
    const payload = new Json.Foreign({
      tool_name: "Bash",
      tool_input: { command: words.length > 1 ? words : words[0] },
    });
    const { decision, problems } = Judging.check(env, Calls.readCall(env, "claude", payload));
    print(...explain(decision));
    for (const problem of problems) complain(problem);
    return Verdict.stops(decision) ? 2 : 0;
  };

  /** Lines that arrive together share what git has said, since nothing runs between them. */
  async function checkBatch(env: Basics.Environment): Promise<number> {
    const scans = new Map<string, Inventory.Scan>();
    let judgedAt = 0;
    for await (const line of load.readline().createInterface({ input: process.stdin })) {
      if (!line.trim()) continue;
      if (performance.now() - judgedAt > 10) scans.clear();
      const { payload, fault } = Calls.parse(line, "the line");
      const call = Calls.readCall(env, "claude", payload, fault);
      const { action, rule } = Judging.check(env, call, scans).decision;
      print(JSON.stringify({ action, rule: rule?.name ?? null }));
      judgedAt = performance.now();
    }
    return 0;
  }

  function standingPermits(env: Basics.Environment): (Sessions.Permit & { file: string })[] {
    return Files.pathsIn(stored(env, "always")).flatMap((file) => {
      const permit = Json.readOwn<Sessions.Permit>(file);
      return permit ? { ...permit, file } : [];
    });
  }

  export const allow: Command = ({ env, words: [id], flags }) => {
    if (flags.has("list")) {
      const lines = standingPermits(env).map(
        (each) => `${each.id}  in ${each.cwd}: ${each.command}`,
      );
      print(...(lines.length ? lines : ["No call is allowed for good."]));
      return 0;
    }
    demand(id, "usage: guard allow ID [--always]");
    if (flags.has("revoke")) return revoke(env, id);
    const entry = Log.findCall(env, id);
    demand(entry, `no call in the log has the id ${id}`);
    const { permit: hash = "", session, command, cwd } = entry;
    demand(/^\w+$/.test(hash), `the call ${id} was not blocked by a rule`);
    const isForGood = flags.has("always");
    const permit: Sessions.Permit = { id, session, command, cwd };
    Files.writeWhole(
      Sessions.permitFile(env, isForGood ? "always" : "allowed", hash),
      JSON.stringify(permit),
    );
    if (isForGood) {
      print(
        `Allowed from now on, in ${cwd}: ${command}`,
        `To take that back: guard allow ${id} --revoke`,
      );
    } else print(`Allowed once, in ${cwd}: ${command}`);
    return 0;
  };

  function revoke(env: Basics.Environment, id: string): number {
    const permit = standingPermits(env).find((each) => each.id === id);
    demand(permit, `no call is allowed for good under the id ${id}; see guard allow --list`);
    Files.remove(permit.file);
    print(`No longer allowed: ${permit.command}`);
    return 0;
  }

  export const pause: Command = ({ env, words: [length = "10m"] }) => {
    const milliseconds = Terminal.parseDuration(length);
    demand(
      milliseconds && milliseconds <= DAY,
      "give the length of the pause, up to a day, such as 10m or 2h",
    );
    const from = Date.now();
    const until = from + milliseconds;
    Files.writeWhole(Sessions.pauseFile(env), JSON.stringify({ from, until }));
    print(
      `Paused until ${Basics.localTime(until)}. Checkpoints and the log go on. To end it: guard resume`,
    );
    return 0;
  };

  export const resume: Command = ({ env }) => {
    const wasPaused = Sessions.pausedUntil(env) !== undefined;
    Files.remove(Sessions.pauseFile(env));
    print(wasPaused ? "guard is on again." : "guard was not paused.");
    return 0;
  };

  /** What a project's file would change, a line for each rule. */
  function describeRules(env: Basics.Environment, text: string): string[] {
    const file = Json.Foreign.parse(text);
    const lower = Agents.rulesAt(env, env.home).rules;
    const rules = file.list("rules").map((rule) => {
      const { name, ...fields } = Object(rule.raw);
      const before = lower.find((each) => each.name === name);
      const verb = fields.severity === "off" ? "SWITCH OFF" : "CHANGE";
      const change = before ? `${verb} ${name} (now ${before.severity})` : `add ${name}`;
      return `  ${change}: ${JSON.stringify(fields)}`;
    });
    const verbs: Record<string, string> = {
      protected: "protect",
      regenerable: "TREAT AS BUILD OUTPUT, and not save",
    };
    return [
      ...rules,
      ...file
        .entries("paths")
        .map(([kind, globs]) => `  ${verbs[kind]}: ${JSON.stringify(globs.raw)}`),
    ];
  }

  async function confirm(question: string): Promise<boolean> {
    const reader = load.readline().createInterface({ input: process.stdin });
    process.stdout.write(`${question} [y/N] `);
    const { value: answer = "" } = await reader[Symbol.asyncIterator]().next();
    return /^y/i.test(answer);
  }

  export const trust: Command = async ({ env, flags }) => {
    const file = Rules.projectFiles(env, env.cwd).at(-1);
    demand(file, "there is no .guard/rules.json at or above this folder");
    const text = Files.readText(file) ?? "";
    const [fault] = Rules.faultsIfTrusted(env, file, text);
    demand(!fault, `${fault}; nothing was trusted`);
    print(`${file} would:`, ...describeRules(env, text));
    demand(
      flags.has("yes") || process.stdin.isTTY,
      "nothing was trusted; run this in a terminal, or add --yes",
    );
    if (!flags.has("yes") && !(await confirm("Trust it?"))) return 1;
    Files.writeWhole(Rules.trustFile(env, file, text), file);
    print("Trusted, until the file changes.");
    return 0;
  };
}

/** The commands that bring files back, show what would come back, and forget copies. */
namespace UndoCommands {
  const { HOUR, clip, counted, listed, localTime } = Basics;
  const { complain, print } = Terminal;
  type Command = Terminal.Command;
  type Environment = Basics.Environment;
  type Plan = Restore.Plan;

  /** What a command is about: a call, paths, both or neither. */
  interface Target {
    id?: string;
    paths: string[];
    project: string;
  }

  function journalMentions(folder: string, text: string): boolean {
    for (const block of Files.blocksBackwards(`${folder}/journal.jsonl`)) {
      if (block.includes(text)) return true;
    }
    return false;
  }

  /**
   * The project whose journal holds a text: the present one if it does, else the latest to be used.
   */
  function projectMentioning(env: Environment, text: string): string | undefined {
    const own = Store.projectFolder(env, Stories.projectAt(env, env.cwd));
    const age = (folder: string): number =>
      folder === own ? -1 : Files.ageOf(`${folder}/journal.jsonl`);
    const folders = Upkeep.projectFolders(env).sort((one, other) => age(one) - age(other));
    const found = folders.find((folder) => journalMentions(folder, text));
    return found && Checkpoints.readState(found)?.project;
  }

  /** The last name stays as it is, since it may be a link that is to come back. */
  function resolvePath(env: Environment, word: string): string {
    const file = path.resolve(env.cwd, word);
    const present = Files.findUp(path.dirname(file), Files.stat) ?? "/";
    return path.join(Files.realPath(present), file.slice(present.length));
  }

  function targetOf(env: Environment, words: string[]): Target {
    Upkeep.migrate(env, Settings.read(env).checkpoints);
    const [first = "", ...rest] = words;
    const looksLikeId = /^[a-z\d]{8}$/.test(first);
    const ofCall = looksLikeId
      ? (projectMentioning(env, `"id":"${first}"`) ?? Log.findCall(env, first)?.project)
      : undefined;
    if (ofCall) {
      return { id: first, paths: rest.map((word) => resolvePath(env, word)), project: ofCall };
    }
    const paths = words.map((word) => resolvePath(env, word));
    const ofPath = paths.length
      ? projectMentioning(env, `"path":${JSON.stringify(paths[0]).slice(0, -1)}`)
      : undefined;
    demand(
      !looksLikeId || ofPath || Files.lstat(paths[0]),
      `nothing is saved under the id ${first}; see guard undo --list`,
    );
    return { paths, project: ofPath ?? Stories.projectAt(env, env.cwd) };
  }

  function wholeHistory(env: Environment, project: string): Journal.History {
    return Journal.read(Journal.fileOf(env, project), () => false);
  }

  /** A project that has gone is brought back only if an agent's call took it. */
  function refuseIfMoved(env: Environment, project: string): void {
    if (Files.isFolder(project)) return;
    const history = wholeHistory(env, project);
    const wasTaken = history.edits.findLast(({ change }) => change.path === project)?.by.length;
    demand(
      wasTaken || history.operations.at(-1)?.hasEnded === false,
      `the project ${project} is no longer there; if you moved it, move it back first`,
    );
  }

  /** One project, locked and brought up to the present. */
  interface Opened {
    project: Checkpoints.Project;
    history: Journal.History;
    planner: Restore.Planner;
  }

  function inProject(
    env: Environment,
    { project: root, paths }: Target,
    work: (opened: Opened) => number,
  ): number {
    demand(
      fs.existsSync(Journal.fileOf(env, root)),
      `nothing is saved for ${root}: no agent has changed anything there`,
    );
    refuseIfMoved(env, root);
    const scan = new Inventory.Scan(env, Agents.rulesAt(env, root), root);
    scan.git.allow(HOUR);
    return Checkpoints.open(scan, Settings.read(env).checkpoints, (project) => {
      project.catchUp();
      const history = wholeHistory(env, root);
      return work({ project, history, planner: new Restore.Planner(scan, history, paths) });
    });
  }

  function printPlan({ steps, refs, repositories }: Plan, nameOf: (file: string) => string): void {
    const isFile = ({ path: file, version }: Restore.Step): boolean =>
      version ? version.kind !== "folder" : !Files.isFolder(file);
    for (const { path: file, version } of steps.filter(isFile)) {
      print(`would ${version ? "restore" : "remove"} ${nameOf(file)}`);
    }
    print(...refs.map((ref) => `would restore ${Restore.describeRef(ref.name)}`));
    print(...repositories.map(({ commonDir }) => `would restore the repository ${commonDir}`));
  }

  /** Carries a plan out or only prints it. */
  function apply({ project }: Opened, plan: Plan, command: string, isDryRun: boolean): number {
    const nameOf = (file: string): string => Files.nameIn(project.scan.env.cwd, file);
    if (isDryRun || Restore.isEmpty(plan)) {
      printPlan(plan, nameOf);
      printLeftAlone(plan, nameOf);
      return 0;
    }
    const { id, restored, removed, notes, failures } = Restore.carryOut(project, plan, command);
    print(...restored.map((file) => `restored ${nameOf(file)}`));
    print(...removed.map((file) => `removed ${nameOf(file)}`), ...notes);
    printLeftAlone(plan, nameOf);
    print(`To take this back: guard undo ${id}`);
    printFailures(failures);
    return failures.length ? 1 : 0;
  }

  function printLeftAlone(plan: Plan, nameOf: (file: string) => string): void {
    const why = "since you have changed it; name it to restore it all the same";
    print(...plan.usersOwn.map((file) => `left ${nameOf(file)} alone, ${why}`));
    if (Restore.isEmpty(plan) && plan.usersOwn.length === 0) {
      print("Everything is already as it was.");
    }
    const created = listed(plan.created.map(nameOf));
    if (created) print(`The files that it created stay (guard rewind removes them): ${created}`);
  }

  const MOST_FAILURES = 20;

  function printFailures(failures: string[]): void {
    for (const failure of failures.slice(0, MOST_FAILURES)) {
      complain(`could not restore ${failure}`);
    }
    if (failures.length > MOST_FAILURES) complain(`nor ${failures.length - MOST_FAILURES} more`);
  }

  function noteHead({ project }: Opened, call?: Journal.Call): void {
    const { head, branch } = project.refs ?? {};
    if (!call?.head || !head || (call.head === head && call.branch === branch)) return;
    const where = (ref?: string, commit = ""): string =>
      `${commit.slice(0, 12)}${ref ? ` (${Restore.describeRef(ref)})` : ""}`;
    const move = `from ${where(call.branch, call.head)} to ${where(branch, head)}`;
    print(`HEAD has moved since, ${move}. guard moves no branch.`);
  }

  const LISTED_CALLS = 20;

  function listCalls(env: Environment): number {
    const { project } = targetOf(env, []);
    const operations = wholeHistory(env, project).operations.filter(
      (operation) =>
        Stories.changesOf(project, operation).length || operation.call.foreseen?.length,
    );
    const latest = operations.slice(-LISTED_CALLS).reverse();
    for (const turn of Basics.groupBy(latest, (operation) => operation.turnIndex).values()) {
      const first = turn[turn.length - 1];
      print(
        `Turn of ${localTime(first.at)}  ${first.call.agent}`,
        ...turn.map((operation) => describeOperation(project, operation)),
      );
    }
    if (operations.length > latest.length) {
      print(`and ${counted(operations.length - latest.length, "earlier call")}; see guard log`);
    }
    if (operations.length === 0) print(`Nothing is saved for ${project}.`);
    return 0;
  }

  function describeOperation(project: string, operation: Journal.Operation): string {
    const { id, command, foreseen = [] } = operation.call;
    const changed = Stories.summarise(Stories.changesOf(project, operation), 3);
    const saved = foreseen.map((file) => Files.nameIn(project, file));
    const what = changed || `saved ${listed(saved, 3)}`;
    const time = localTime(operation.at).slice(11);
    const mark = operation.isUndone ? "  undone" : "";
    return `  ${time} ${id}  ${clip(command, 50)}  (${clip(what, 100)})${mark}`;
  }

  export const undo: Command = ({ env, words, flags }) => {
    if (flags.has("list")) return listCalls(env);
    const target = targetOf(env, words);
    const { id, paths, project } = target;
    return inProject(env, target, (opened) => {
      const { history, planner } = opened;
      if (!id && paths.length) {
        const plan = planner.latestVersions();
        demand(
          !Restore.isEmpty(plan),
          `nothing to undo: guard has no other version of ${listed(words)}`,
        );
        return apply(opened, plan, `guard undo ${words.join(" ")}`, flags.has("dry-run"));
      }
      const operation = id ? history.operation(id) : planner.defaultUndo()?.operation;
      const cause = id ? `nothing is saved under the id ${id}` : `nothing to undo in ${project}`;
      demand(operation, `${cause}; see guard undo --list`);
      print(`Undoing: ${operation.call.command}`);
      if (operation.call.branch !== opened.project.refs?.branch) noteHead(opened, operation.call);
      return apply(
        opened,
        planner.undo(operation),
        `guard undo ${operation.call.id}`,
        flags.has("dry-run"),
      );
    });
  };

  /** The line after which a rewind takes things back. A call that only read has none of its own. */
  function lineBefore(
    env: Environment,
    { history, planner }: Opened,
    id?: string,
  ): number | undefined {
    if (!id) return planner.defaultRewind()?.since;
    const operation = history.operation(id);
    if (operation) return operation.index;
    const calledAt = Date.parse(Log.findCall(env, id)?.ts ?? "");
    return history.lines.findLastIndex((line) => line.at <= calledAt);
  }

  export const rewind: Command = ({ env, words, flags }) => {
    const target = targetOf(env, words);
    return inProject(env, target, (opened) => {
      const since = lineBefore(env, opened, target.id);
      demand(since !== undefined, `nothing to rewind in ${target.project}`);
      const first = opened.history.operations.find((operation) => operation.index >= since);
      if (first) print(`Rewinding to before ${localTime(first.at)}: ${first.call.command}`);
      noteHead(opened, first?.call);
      return apply(
        opened,
        opened.planner.rewind(since),
        ["guard rewind", ...words].join(" "),
        flags.has("dry-run"),
      );
    });
  };

  function printPatch({ text, counts, omitted }: Patches.Patch, isStat: boolean): void {
    const countOf = ({ added, removed }: Patches.Patch["counts"][0]): string =>
      added === undefined ? "binary" : `+${added} -${removed}`;
    print(...omitted.map((line) => (isStat ? line : `# ${line}`)));
    if (isStat) print(...counts.map((count) => `${count.name} | ${countOf(count)}`));
    // Tabs and the ends of lines stay, so that it is still a patch.
    else process.stdout.write(text.replace(/[^\t\n\r]+|\r(?!\n)/g, Masks.visible));
  }

  export const diff: Command = ({ env, words, flags }) => {
    const target = targetOf(env, words);
    return inProject(env, target, (opened) => {
      const since = lineBefore(env, opened, target.id);
      const steps = since === undefined ? [] : opened.planner.rewind(since).steps;
      const pairs = steps.map(
        (step): Patches.Pair => ({ path: step.path, before: step.version, after: "disk" }),
      );
      if (pairs.length) {
        printPatch(Patches.between(opened.project.scan, opened.history, pairs), flags.has("stat"));
      } else complain("there is nothing that a rewind would take back");
      return 0;
    });
  };

  export const forget: Command = ({ env, words, flags }) => {
    const hasPaths = words.length > 0;
    demand(flags.has("all") !== hasPaths, "usage: guard forget PATH..., or guard forget --all");
    if (flags.has("all")) {
      Upkeep.forgetAll(env);
      print("All saved copies are gone.");
      return 0;
    }
    Upkeep.migrate(env, Settings.read(env).checkpoints);
    const paths = words.map((word) => resolvePath(env, word));
    const count = Upkeep.forget(env, paths);
    print(
      count
        ? `Removed ${counted(count, "saved version")}.`
        : `guard had no copy of ${listed(words)}.`,
    );
    const setting = `"checkpoints.exclude" in ${WatchConfig.defaultFile(env)}`;
    const hint = `What is still there is copied again at the next checkpoint, unless ${setting} names it.`;
    if (paths.some(Files.lstat)) print(hint);
    return 0;
  };

  export const tidy: Command = ({ env }) => {
    const { checkpoints } = Settings.read(env);
    Upkeep.migrate(env, checkpoints);
    Upkeep.tidy(env, checkpoints);
    Sessions.removeOld(env);
    return 0;
  };
}

/** The commands that tell what agents did. */
namespace LogCommands {
  const { localTime } = Basics;
  const { complain, parseTime, print } = Terminal;
  const { visible } = Masks;
  type Command = Terminal.Command;
  type Entry = Log.Entry;

  /** Terminal colours: dim, green and yellow. Any other action is red. */
  const COLOURS: Record<string, number> = {
    allowed: 2,
    logged: 2,
    saved: 32,
    warned: 33,
    asked: 33,
  };

  /** As wide as an entry's date and time. */
  const INDENT = " ".repeat(20);

  function formatEntry({ ts, id, action, agent, project, tool, command, rule }: Entry): string {
    const label = visible(action).padEnd(9);
    const isColoured = process.stdout.isTTY && !process.env.NO_COLOR;
    const painted = isColoured ? `\x1b[${COLOURS[action] ?? 31}m${label}\x1b[0m` : label;
    const what = `${agent} ${path.basename(project)} ${tool}: ${command}${rule ? `  [${rule}]` : ""}`;
    return `${localTime(ts)} ${visible(id)} ${painted} ${visible(what)}\n`;
  }

  /** Prints entries, oldest first, under the heading of their turn and with what each changed. */
  class Narrator {
    private turn?: string;
    private hasOfferedRewind = false;
    private readonly operations: Stories.Operations;
    /** The latest call, while it has changed nothing, and the size of its journal when last read. */
    private awaited?: { entry: Entry; journalBytes?: number };

    constructor(private readonly env: Basics.Environment) {
      this.operations = new Stories.Operations(env);
    }

    tell(entry: Entry): void {
      const { turn, agent, session, project, action, reason } = entry;
      if (turn && turn !== this.turn) {
        print(`-- ${agent} in ${project}, session ${session}, turn ${turn}`);
        this.hasOfferedRewind = false;
      }
      this.turn = turn;
      process.stdout.write(formatEntry(entry));
      if (action === "lost" && reason) print(INDENT + reason);
      this.awaited = turn ? { entry } : undefined;
      if (turn) this.tellChanges(entry, this.operations);
    }

    /** A call is logged as it begins, so --follow learns only later what it has changed. */
    catchUp(): void {
      const { awaited, env } = this;
      if (!awaited) return;
      const journalBytes = Files.stat(Journal.fileOf(env, awaited.entry.project))?.size;
      if (journalBytes === awaited.journalBytes) return;
      awaited.journalBytes = journalBytes;
      this.tellChanges(awaited.entry, new Stories.Operations(env));
    }

    private tellChanges(entry: Entry, operations: Stories.Operations): void {
      const operation = operations.of(entry);
      const changed = operation && Stories.summarise(Stories.changesOf(entry.project, operation));
      if (!changed) return;
      print(`${INDENT}${changed}${operation.isUndone ? " (undone)" : ""}`);
      if (!this.hasOfferedRewind) {
        print(`${INDENT}to go back to before this call: guard rewind ${entry.id}`);
      }
      this.hasOfferedRewind = true;
      this.awaited = undefined;
    }
  }

  export const log: Command = async ({ env, words, flags, values }) => {
    const { project = "", limit = "50", agent, session, action, text = words.join(" ") } = values;
    const folder = /^\.|\//.test(project) ? Files.realPath(project) : project;
    const filter = {
      agent,
      session,
      action,
      text,
      project: folder,
      since: parseTime("since", values.since),
      until: parseTime("until", values.until),
    };
    demand(/^\d+$/.test(limit), "--limit must be a whole number");
    const narrator = new Narrator(env);
    const show = (entry: Entry): void =>
      flags.has("json") ? print(JSON.stringify(entry)) : narrator.tell(entry);
    const tail = new Files.Tail(Log.activityFile(env));
    const { entries, damaged, more } = Log.latest(env, filter, Number(limit));
    for (const entry of entries.reverse()) show(entry);
    if (damaged) complain(`skipped ${Basics.counted(damaged, "damaged line")}`);
    if (flags.has("follow")) return follow(tail, filter, show, narrator);
    if (more) complain(`these are the latest ${limit}; --limit shows more`);
    else if (entries.length === 0) complain("no activity found");
    return 0;
  };

  async function follow(
    tail: Files.Tail,
    filter: Log.Filter,
    show: (entry: Entry) => void,
    narrator: Narrator,
  ): Promise<never> {
    for (;;) {
      const entries = [...tail.lines()].map(Log.parse);
      narrator.catchUp();
      for (const entry of entries) {
        if (!entry) complain("skipped a damaged line");
        else if (Log.passes(entry, filter)) show(entry);
        narrator.catchUp();
      }
      await timers.setTimeout(200);
    }
  }

  /** The gravest first. */
  const OUTCOMES = [
    { code: 3, word: "aborted", actions: ["aborted", "restarted", "stopped"] },
    { code: 4, word: "lost", actions: ["lost"] },
    { code: 5, word: "blocked", actions: ["blocked", "asked"] },
  ];

  export const outcome: Command = ({ env, values: { session: named } }) => {
    const project = Stories.projectAt(env, env.cwd);
    const isMeant = ({ key, folder }: Sessions.Session): boolean =>
      named ? key.session.startsWith(named) : Files.contains(project, folder);
    const runStart = ({ promptedAt, startedAt }: Sessions.Session): number =>
      promptedAt ?? startedAt;
    const [latest] = Sessions.all(env)
      .filter(isMeant)
      .sort((one, other) => runStart(other) - runStart(one));
    demand(latest || !named, `guard knows no session ${named}`);
    const since = latest && new Date(runStart(latest)).toISOString();
    const found = latest ? [...Log.search(env, { ...latest.key, since })] : [];
    const entries = found.filter((entry) => entry?.session === latest.key.session);
    for (const { code, word, actions } of OUTCOMES) {
      const entry = entries.find((each) => each && actions.includes(each.action));
      if (!entry) continue;
      print(`${word}: ${[entry.command, entry.reason].filter(Boolean).join(". ")}`);
      return code;
    }
    print(latest ? "ok" : `ok: no agent has worked in ${project}`);
    return 0;
  };
}

/** The table of commands, and the way from the arguments to one of them. */
namespace CommandLine {
  const { VERSION } = Basics;
  const { FOR_EVER, complain, print } = Terminal;
  type Command = Terminal.Command;

  const watch: Command = async ({ env, words: [configFile] }) => {
    // So that an agent's `pkill node` spares it.
    process.title = "guard watch";
    // Left alone, a burst of events grows the heap by 60 MB, for good.
    load.v8().setFlagsFromString("--semi-space-growth-factor=1 --heap-growing-percent=30");
    for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit(0));
    await new Watchdog.Runner(env, WatchConfig.read(env, configFile), false).run();
    return FOR_EVER;
  };

  const serve: Command = ({ env }) => Server.serve(env).then(() => FOR_EVER);

  /** What a thread of the resident process runs. */
  const thread: Command = async ({ env, words: [role] }) => {
    demand(!load.threads().isMainThread, 'unknown command "thread"; see guard help');
    Threads.shrinkWhenQuiet();
    if (role === "hook") Threads.answerRequests(env.home);
    else await new Watchdog.Runner(env, WatchConfig.read(env), true).run();
    return FOR_EVER;
  };

  const dashboard: Command = async ({ env, flags, values: { port = "0" } }) => {
    demand(/^\d+$/.test(port) && Number(port) < 65_536, "--port must be a number up to 65535");
    const url = await Dashboard.serve(env, Number(port));
    print(url);
    if (!flags.has("no-open")) Dashboard.openInBrowser(env, url);
    return FOR_EVER;
  };

  interface Entry {
    run: Command;
    /** The words that it takes, and what it does. One without a summary is not listed. */
    usage?: string;
    summary?: string;
    details?: string;
    /** What each option does. A name such as `limit N` takes a value. */
    options?: Record<string, string>;
  }

  const DRY_RUN = { "dry-run": "say what would change, and change nothing" };

  const COMMANDS: Record<string, Entry> = {
    init: {
      run: SetupCommands.init,
      usage: "[AGENT...]",
      summary: "install or upgrade, and register with each agent found",
      details: `The agents: ${Agents.ALL.map(({ name }) => name).join(", ")}.`,
      options: { "trust-codex": "approve guard's hooks in Codex, which otherwise asks you" },
    },
    uninstall: {
      run: SetupCommands.uninstall,
      usage: "[AGENT...]",
      summary: "the reverse; your rules, log and saved files stay",
    },
    status: {
      run: SetupCommands.status,
      usage: "[CONFIG]",
      summary: "whether each agent is really guarded",
      details:
        "It exits with 1 if there is a problem. Given a watchdog's config, it checks and shows that.",
      options: { json: "print the same facts for a script" },
    },
    undo: {
      run: UndoCommands.undo,
      usage: "[ID] [PATH...]",
      summary: "put back what one call destroyed or changed",
      details:
        "With only a path: its latest saved version. With neither: the last turn's gravest call.",
      options: { list: "list this project's latest calls that can be undone", ...DRY_RUN },
    },
    rewind: {
      run: UndoCommands.rewind,
      usage: "[ID] [PATH...]",
      summary: "take back all that agents did in the last turn, or since a call",
      details:
        "A file that you have changed since is left alone, unless you name it. No branch is moved.",
      options: DRY_RUN,
    },
    diff: {
      run: UndoCommands.diff,
      usage: "[ID] [PATH...]",
      summary: "show what a rewind would take back, as a patch",
      options: { stat: "only name the files, with counts of lines" },
    },
    log: {
      run: LogCommands.log,
      usage: "[TEXT]",
      summary: "what agents did, turn by turn",
      options: {
        "project FOLDER": "only this project, by its path or its name",
        "agent NAME": "only this agent",
        "session ID": "only this session",
        "action LIST": "only these actions, such as blocked,lost",
        "since TIME": "from a date, or an age such as 2h",
        "until TIME": "up to a date or an age",
        "text TEXT": "only entries that hold this text",
        "limit N": "how many to show; 50 by default",
        follow: "keep printing new entries",
        json: "print each entry as a line of JSON",
      },
    },
    dashboard: {
      run: dashboard,
      summary: "the same as a web page, with each call's diff",
      options: {
        "port N": "listen on this port of 127.0.0.1",
        "no-open": "only print the address",
      },
    },
    outcome: {
      run: LogCommands.outcome,
      summary: "how this project's latest run went, as an exit code",
      details:
        "3: the watchdog aborted it. 4: it lost files. 5: guard stopped one of its calls. Otherwise 0.",
      options: { "session ID": "the latest run of this session instead" },
    },
    check: {
      run: RuleCommands.check,
      usage: "'COMMAND'",
      summary: "the verdict on a command, and why; nothing is run",
      details: "It exits with 2 if the command would be blocked or put to you.",
      options: { batch: "judge hook payloads from stdin, one a line" },
    },
    allow: {
      run: RuleCommands.allow,
      usage: "ID",
      summary: "let one blocked call through; it is still saved first",
      options: {
        always: "from now on, not only once",
        list: "list the calls that are allowed for good",
        revoke: "take that back",
      },
    },
    pause: {
      run: RuleCommands.pause,
      usage: "[10m]",
      summary: "block nothing for a while; checkpoints and the log go on",
      details: "Changes to guard itself are still blocked.",
    },
    resume: { run: RuleCommands.resume, summary: "end a pause" },
    trust: {
      run: RuleCommands.trust,
      summary: "show what the project's rules change, then let them apply in full",
      options: { yes: "do not ask" },
    },
    forget: {
      run: UndoCommands.forget,
      usage: "PATH...",
      summary: "remove saved copies for good",
      options: { all: "remove all of them" },
    },
    tidy: {
      run: UndoCommands.tidy,
      summary: "bring the store within its limits now, as guard does by itself",
    },
    watch: {
      run: watch,
      usage: "[CONFIG]",
      summary: "run the watchdog in the foreground",
      details:
        "For hooked agents it runs by itself. Use this for OpenClaw, a log file or an endpoint.",
    },
    serve: { run: serve, summary: "the resident process, which the hook starts by itself" },
    hook: {
      run: RuleCommands.hook,
      usage: "[AGENT [EVENT]]",
      summary: "what agents run for each event, with its payload on stdin",
    },
    thread: { run: thread },
  };

  function printHelp(): void {
    const listed = Object.entries(COMMANDS).filter(([, { summary }]) => summary);
    const lines = listed.map(
      ([name, { usage = "", summary }]) => `  ${`guard ${name} ${usage}`.padEnd(30)}${summary}`,
    );
    print(`guard ${VERSION}: keeps AI agents from destroying your work`, "", ...lines);
    print("", "guard COMMAND --help explains one command, and guard version prints the version.");
  }

  function printHelpFor(name: string, { usage = "", summary, details, options = {} }: Entry): void {
    print(`guard ${name} ${usage}`.trim(), `  ${summary}`, ...(details ? [`  ${details}`] : []));
    const lines = Object.entries(options).map(
      ([option, meaning]) => `  --${option.padEnd(16)}${meaning}`,
    );
    if (lines.length) print("", ...lines);
  }

  function parse(
    name: string,
    args: string[],
    { options = {} }: Entry,
  ): Omit<Terminal.Invocation, "env"> {
    // The flags of a command under judgement are its own.
    const isUnquoted = name === "check" && !args[0]?.startsWith("-");
    const types = Object.keys(options).map((option) => [
      option.split(" ")[0],
      { type: option.includes(" ") ? "string" : "boolean" },
    ]);
    const config = {
      options: { ...Object.fromEntries(types), help: { type: "boolean", short: "h" } },
      allowPositionals: true,
    };
    const { positionals, values } = util.parseArgs({
      ...config,
      args: isUnquoted ? ["--", ...args] : args,
    });
    const given = Object.entries(values);
    return {
      words: positionals,
      flags: new Set(given.filter(([, value]) => value === true).map(([option]) => option)),
      values: Object.fromEntries(
        given
          .filter(([, value]) => value !== true)
          .map(([option, value]) => [option, String(value)]),
      ),
    };
  }

  function ownEnvironment(): Basics.Environment {
    // The folder may have been deleted, by the very call that is now to be undone.
    const cwd = Basics.unless(Basics.isSystemError, () => process.cwd()) ?? process.env.PWD ?? "/";
    return Launcher.environmentOf(Files.realPath(os.homedir()), cwd, process.env);
  }

  async function run([name = "help", ...args]: string[]): Promise<number> {
    const isHelp = ["help", "-h", "--help"].includes(name);
    if (isHelp && args.length) return run([args[0], "--help"]);
    if (isHelp) printHelp();
    else if (["version", "-v", "--version"].includes(name)) print(VERSION);
    else {
      demand(Object.hasOwn(COMMANDS, name), `unknown command "${name}"; see guard help`);
      const invocation = { env: ownEnvironment(), ...parse(name, args, COMMANDS[name]) };
      if (!invocation.flags.has("help")) return COMMANDS[name].run(invocation);
      printHelpFor(name, COMMANDS[name]);
    }
    return 0;
  }

  /** Exits once all output is written, whatever is still open. */
  function exit(code: number): void {
    process.stderr.write("", () => process.stdout.write("", () => process.exit(code)));
  }

  export async function main(args: string[]): Promise<void> {
    // A reader that has gone ends a command, but must not turn the hook's block into a pass.
    process.stdout.on("error", () => args[0] === "hook" || process.exit(0));
    process.stderr.on("error", () => undefined);
    try {
      exit(await run(args));
    } catch (error) {
      complain(Basics.causeOf(error));
      exit(1);
    }
  }
}

if (require.main === module) CommandLine.main(process.argv.slice(2));

/** For tests and benchmarks. */
export = {
  Basics,
  Json,
  Globs,
  Rules,
  Values,
  Reader,
  Tracer,
  Matcher,
  Inventory,
  Masks,
  Agents,
  Calls,
  Hook,
  Prices,
  WebSockets,
  Launcher,
};
