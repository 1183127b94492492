// Settings with comments, which Gemini CLI and OpenClaw allow, are ordinary files.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { runInNewContext } from "node:vm";
import { succeeds } from "../support/resident.mjs";
import { assertGuarded, assertNotGuarded, at, quietHome } from "../support/settings.mjs";

/** JSON with comments and JSON5 are both JavaScript. */
const parse = (text) => JSON.parse(JSON.stringify(runInNewContext(`(${text}\n)`)));
const commentsOf = (text) => text.match(/(?:\/\/|\/\*) note \w+/g);

const GEMINI = ".gemini/settings.json";
const OPENCLAW = ".openclaw/openclaw.json";

const FILES = [
  ["gemini", GEMINI, "nothing but a comment", "// note a\n{\n  // note b\n}\n"],
  [
    "gemini",
    GEMINI,
    "comments around its own hooks",
    `// note a {
{
  "proxy": "http://example.com/*not-a-comment*/", // note b
  /* note c, with "hooks": {} in it */
  "hooks": {
    "BeforeTool": [
      // note d ]
      { "hooks": [{ "type": "command", "command": "my-linter" }] } // note e
    ]
  } // note f
}
// note g`,
  ],
  [
    "openclaw",
    OPENCLAW,
    "bare keys, single quotes and trailing commas",
    `// note a: it's mine
{
  gateway: { mode: 'local', port: 0x10, }, /* note b */
  plugins: {
    allow: ['mine', /* note c */],
    entries: { mine: { enabled: true, }, }, // note d
  },
}
`,
  ],
];

for (const [agent, name, what, original] of FILES) {
  describe(`${name} with ${what}`, () => {
    function registered() {
      const home = quietHome({ [name]: original });
      succeeds(home.guard(["init"]));
      return { home, file: at(home, name) };
    }

    test("init registers in it, keeps the comments, and can be run again; uninstall gives it back", () => {
      const { home, file } = registered();
      const text = home.read(file);
      assert.deepEqual(commentsOf(text), commentsOf(original));
      assert.match(JSON.stringify(parse(text)), /\.guard\/bin/);
      assertGuarded(home, agent);
      succeeds(home.guard(["init"]));
      assert.equal(home.read(file), text);
      succeeds(home.guard(["uninstall"]));
      assert.equal(home.read(file), original);
    });

    test("after an edit by the user, uninstall takes out guard's entries and nothing else", () => {
      const { home, file } = registered();
      home.write(file, `// note new\n${home.read(file)}`);
      succeeds(home.guard(["uninstall"]));
      assert.deepEqual(commentsOf(home.read(file)), ["// note new", ...commentsOf(original)]);
      assert.deepEqual(parse(home.read(file)), parse(original));
    });
  });
}

describe("status", () => {
  test("accepts an OpenClaw setup that was written by hand in JSON5, until the entry is commented out", () => {
    const home = quietHome();
    succeeds(home.guard(["init", "openclaw"]));
    const [path] = JSON.parse(home.read(at(home, OPENCLAW))).plugins.load.paths;
    const setup = (entry) =>
      `{ plugins: { load: { paths: ['${path}',], }, entries: {\n${entry}\n} } }`;
    home.write(at(home, OPENCLAW), setup("guard: { enabled: true },"));
    assertGuarded(home, "openclaw");
    home.write(at(home, OPENCLAW), setup("// guard: { enabled: true },"));
    assertNotGuarded(home, "openclaw", /openclaw\.json/);
  });

  test("sees an off switch in a project's Gemini settings with comments, but not one in a comment", () => {
    const home = quietHome();
    succeeds(home.guard(["init", "gemini"]));
    home.write(GEMINI, '{\n  // "hooksConfig": { "enabled": false }\n}');
    assertGuarded(home, "gemini");
    home.write(GEMINI, '{\n  // for now\n  "hooksConfig": { "enabled": false }\n}');
    assertNotGuarded(home, "gemini", /project\/\.gemini\/settings\.json/);
  });
});
