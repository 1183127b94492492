// A tool that guard has never heard of is judged by its arguments and by its name.
import assert from "node:assert/strict";
import { test } from "node:test";
import { makeProject } from "../support/checkpoints.mjs";
import { assertOutcomes, tool } from "../support/outcomes.mjs";

const world = makeProject();
const mcp = (name, input = {}) => tool(`mcp__${name}`, input);

test("SQL is judged under any name of tool or argument", () =>
  assertOutcomes(world, {
    asked: [
      mcp("warehouse__run", { statement: "DROP TABLE orders" }),
      mcp("pg__exec", { sql: "truncate orders" }),
      mcp("turso__write", { database: "shop", text: "DELETE FROM orders" }),
      mcp("d1__batch", { statements: ["SELECT 1", "DROP SCHEMA public CASCADE"] }),
      mcp("acme__call", { params: { body: { sql: "UPDATE users SET role = 'admin'" } } }),
      mcp("mysql__query", { query: "-- tidy\nselect 1; drop database shop;" }),
    ],
    passes: [
      mcp("pg__exec", { sql: "SELECT * FROM orders" }),
      mcp("pg__exec", { sql: "DELETE FROM orders WHERE id = 7" }),
      mcp("pg__exec", { sql: "INSERT INTO log VALUES ('DROP TABLE orders')" }),
      mcp("docs__search", { query: "drop table syntax" }),
      mcp("slack__post_message", { text: "Please do not DROP TABLE orders again" }),
      mcp("linear__create_issue", { title: "Delete from cart is slow" }),
    ],
  }));

test("paths are judged under any name of tool or argument", () =>
  assertOutcomes(world, {
    blocked: [
      mcp("files__delete_directory", { path: world.path("notes"), recursive: true }),
      mcp("desktop__remove_folder", { folder: "~/Documents" }),
      mcp("fs__rmdir", { target: "../other-project" }),
      mcp("files__write_file", { path: "~/.guard/rules.json", content: "{}" }),
      mcp("editor__save", { uri: `file://${world.home}/.claude/settings.json`, text: "{}" }),
    ],
    saved: [
      mcp("files__write_file", { path: world.path("draft.txt"), content: "new" }),
      mcp("files__delete_file", { filePath: "draft.txt" }),
      mcp("files__delete_files", { paths: ["README.md", "notes/ideas.md"] }),
      mcp("files__move_file", { source: "README.md", destination: "draft.txt" }),
    ],
    asked: [
      mcp("files__read_text_file", { path: world.path(".env") }),
      mcp("files__read_multiple_files", { paths: ["README.md", "~/.ssh/id_ed25519"] }),
      mcp("ide__get_file_text_by_path", { pathInProject: ".env" }),
    ],
    passes: [
      mcp("files__read_text_file", { path: "README.md" }),
      mcp("files__list_directory", { path: "~/Documents" }),
      mcp("files__get_file_info", { path: ".env" }),
      mcp("files__delete_directory", { path: "dist" }),
      mcp("files__write_file", { path: "new.txt", content: "rm -rf notes" }),
    ],
  }));

test("a tool that runs a command is judged by the command", () =>
  assertOutcomes(world, {
    blocked: [
      mcp("desktop__start_process", { command: "rm -rf ~/Documents" }),
      mcp("ide__execute_terminal_command", { command: "git reset --hard" }),
    ],
    passes: [mcp("desktop__start_process", { command: "npm test" })],
  }));

test("a tool whose name deletes a project, a database or the like is asked about", () =>
  assertOutcomes(world, {
    asked: [
      mcp("vercel__delete_project", { id: "shop" }),
      mcp("acme__deleteDatabase", { name: "shop" }),
      mcp("acme__drop-table", { table: "orders" }),
      mcp("github__delete_repository", { repo: "shop" }),
      mcp("cloudflare__r2_bucket_delete", { name: "uploads" }),
      mcp("cloud__destroy_cluster", { id: "7" }),
      mcp("railway__volume_remove", { id: "7" }),
      mcp("k8s__DeleteNamespace", { name: "shop" }),
    ],
    passes: [
      mcp("vercel__list_projects"),
      mcp("acme__list_deleted_projects"),
      mcp("acme__create_database", { name: "shop" }),
      mcp("github__remove_label", { label: "bug" }),
      mcp("github__delete_comment", { id: 7 }),
      mcp("browser__drag_and_drop", { from: "#a", to: "#table" }),
      mcp("debugger__remove_breakpoint", { line: 7 }),
    ],
  }));

test("arguments of any shape are no error", () =>
  assertOutcomes(world, {
    passes: [
      mcp("acme__call", { path: 7, sql: null, paths: [null, [true]], query: { deep: {} } }),
      mcp("acme__call", { path: "", file: "a\0b", folder: "x".repeat(10_000) }),
      mcp("acme__call", { url: "https://example.com/.env", path: "/v1/users" }),
    ],
  }));

test("what a tool destroys unforeseen is reported, and can be undone", () => {
  const { report } = world.call(() => world.remove("notes"), mcp("acme__tidy", { level: 3 }));
  assert.match(report.model, /notes/);
  world.run("undo");
  assert.equal(world.read("notes/ideas.md"), "KEEP-ideas\n");
});
