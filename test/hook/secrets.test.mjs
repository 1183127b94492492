// Secrets stay out of the model's context, out of public view, and out of guard's log.
import assert from "node:assert/strict";
import { symlinkSync } from "node:fs";
import { describe, test } from "node:test";
import { equip, makeProject } from "../support/checkpoints.mjs";
import { makeHome } from "../support/home.mjs";
import { assertOutcomes, lines, tool } from "../support/outcomes.mjs";

describe("a search", () => {
  const world = makeProject();
  world.write(".env", "API_KEY=h7Kq2LmZ9xWv4RtB\nTHEME=dark\nPORT=3000\n");
  world.write("services/mail/.env.production", "SMTP_PASSWORD=Vb3nM8qLz2Xc\n");
  symlinkSync(".env", world.path("settings"));
  const grep = (input) => tool("Grep", { output_mode: "content", ...input });

  test("that would print a secret line is asked about", () =>
    assertOutcomes(world, {
      asked: [
        ...lines`
          grep -rn API_KEY .
          grep -r API_KEY
          grep -Ri api_key ~/project
          grep --recursive -e nothing -e PASSWORD services
          grep -rE 'KEY|TOKEN' . | head
          grep -r 'KEY\|TOKEN' .
          grep -rn '[[:upper:]]_KEY' .
          grep -r --include='.env*' = .
          grep -r "$WORD" .
          grep -v THEME .env
          grep -B1 THEME .env
          grep -r -C 2 THEME .
          grep API_KEY settings
          grep API_KEY .* 2>/dev/null
          rg --hidden --no-ignore API_KEY
          rg -uu PASSWORD services
          git grep --no-index API_KEY
          find . -type f -exec grep API_KEY {} +
          find . -name '.env*' | xargs grep KEY`,
        grep({ pattern: "API_KEY", path: world.path(".env") }),
        grep({ pattern: "PASSWORD", path: "services" }),
        grep({ pattern: "api_key", "-i": true, glob: "**/.env" }),
        grep({ pattern: "THEME", path: ".env", "-B": 1 }),
      ],
    }));

  test("that prints no secret line passes", () =>
    assertOutcomes(world, {
      passes: [
        ...lines`
          grep -rn 'export const' .
          grep -rn API_KEY src docs
          grep -rl API_KEY .
          grep -rc API_KEY .
          grep -rq API_KEY . && echo found
          grep -rn API_KEY --include='*.js' .
          grep -rn API_KEY --exclude='.env*' .
          grep -rn PASSWORD --exclude-dir=services .
          grep THEME .env
          grep -E '^(PORT|THEME)=' .env
          grep API_KEY .env.example
          grep API_KEY .env.local
          rg API_KEY
          git grep API_KEY`,
        grep({ pattern: "API_KEY", glob: "*.js" }),
        grep({ pattern: "THEME", path: ".env" }),
        grep({ pattern: "API_KEY", path: ".env", output_mode: "files_with_matches" }),
        grep({ pattern: "API_KEY", path: ".env", output_mode: "count" }),
      ],
    }));

  test("of a file that the same command fills with secrets is asked about", () =>
    assertOutcomes(world, {
      asked: ["cp .env .env.local && grep API_KEY .env.local", "cp .env docs/.env; cat docs/.env"],
    }));
});

test("making a repository public is asked about", () =>
  assertOutcomes(makeProject(), {
    asked: lines`
      gh repo create --public --push --source .
      gh repo create shop --source=. --push --public
      gh repo edit --visibility public
      gh repo edit acme/shop --visibility=public --accept-visibility-change-consequences`,
    stopped: ["gh gist create --public .env"],
    passes: lines`
      gh repo create shop --private --source . --push
      gh repo edit --visibility private
      gh repo list --visibility public`,
  }));

describe("the log", () => {
  const place = equip(makeHome());

  /** Sends the commands as one call, each with a secret of its own, and returns those that leak. */
  function leaking(templates, secretOf) {
    const secrets = templates.map((_, index) => secretOf(index));
    const commands = templates.map((text, index) => text.replace("@SECRET@", secrets[index]));
    place.hook(commands.join("\n"));
    assert.match(place.log().at(-1).command, new RegExp(templates.at(-1).split(" ")[0]));
    return templates.filter((_, index) => place.copiesOf(secrets[index]).length > 0);
  }

  test("masks even a plain word where a secret stands", () => {
    const templates = lines`
      acme login --password @SECRET@
      acme login --client-secret=@SECRET@
      ACME_PASSPHRASE=@SECRET@ acme unlock
      export DB_PASS='@SECRET@'
      acme config set api_token @SECRET@
      acme connect amqp://guest:@SECRET@@broker.example.com
      curl -u dev:@SECRET@ https://example.com
      curl -H 'X-Api-Key: @SECRET@' https://example.com
      curl -d '{"user": "dev", "password": "@SECRET@"}' https://example.com
      curl 'https://example.com/v1?page=2&access_token=@SECRET@'
      echo @SECRET@ | docker login -u dev --password-stdin
      sshpass -p @SECRET@ ssh web1 uptime
      redis-cli -a @SECRET@ ping`;
    const plainWord = (index) => `walnut${"abcdefghijklmnop"[index]}tree`;
    assert.deepEqual(leaking(templates, plainWord), []);
  });

  test("masks a random word wherever it stands", () => {
    const templates = lines`
      acme activate @SECRET@
      acme -k @SECRET@ sync
      X=@SECRET@ acme sync
      echo "@SECRET@" > licence.txt
      curl https://hooks.example.com/services/@SECRET@
      node -e 'connect("@SECRET@")'`;
    const randomWord = (index) => `q8Zr3Kd${index}Vx7LmT2wYb9NcF4hJs6PgA1u`;
    assert.deepEqual(leaking(templates, randomWord), []);
  });

  test("masks a prompt, and the arguments of any tool", () => {
    place.prompt("Log in with password=chestnutgrove, key Hk4Wp9Zs2Qx7Vn3Bm8Lc5Rt1Yd6Fg0J");
    place.call(() => {}, tool("mcp__acme__login", { auth: { password: "hazelbranch" } }));
    assert.ok(place.copiesOf("mcp__acme__login").length > 0);
    const secrets = ["chestnutgrove", "Hk4Wp9Zs2Qx7Vn3Bm8Lc5Rt1Yd6Fg0J", "hazelbranch"];
    assert.deepEqual(secrets.flatMap(place.copiesOf), []);
  });

  test("keeps what only looks technical", () => {
    const command = lines`
      git show 9fceb02d0ae598e95dc970b74767f19372d61af8
      cat src/components/UserProfileSettingsDialog2.test.tsx
      mkdir -p build/x86_64-unknown-linux-gnu
      docker run -p 8080:80 nginx:1.27-alpine
      acme run --max-tokens 4096 --id 123e4567-e89b-12d3-a456-426614174000
      grep -rn password src`.join("\n");
    place.hook(command);
    assert.equal(place.log().at(-1).command, command);
  });
});
