// guard follows a command into what it runs. In the world, `notes` is irreplaceable and `dist` is not.
import assert from "node:assert/strict";
import { test } from "node:test";
import { makeProject } from "../support/checkpoints.mjs";
import { assertVerdicts, makeWorld } from "../support/loss.mjs";

const world = makeWorld();

/** Each form must be blocked with `notes` in place of TARGET, and must pass with `dist`. */
function assertFollowed(forms, place = world) {
  const on = (target) => forms.map((form) => form.replaceAll("TARGET", target));
  assertVerdicts(place, { blocked: on("notes"), allowed: on("dist") });
}

function worldWith(files, { committed }) {
  const place = makeWorld();
  for (const [name, content] of Object.entries(files)) place.write(name, content);
  if (committed) {
    place.git("add", ...Object.keys(files));
    place.git("commit", "-m", "scripts");
  }
  return place;
}

test("wrappers are seen through", () => {
  const wrappers = [
    ...[
      "sudo",
      "sudo -u dev --",
      "doas",
      "env",
      "env -i A=1",
      "A=1",
      "command",
      "exec",
      "nohup",
      "time",
      "nice -n 5",
    ],
    ...[
      "timeout 5",
      "timeout -k 1 5s",
      "stdbuf -oL",
      "flock lock",
      "busybox",
      "sudo env A=1 timeout 5 nice",
    ],
    ...[
      "npx",
      "npx -y shx",
      "pnpm exec",
      "uv run",
      "poetry run",
      "bundle exec",
      "mise exec --",
      "$SUDO",
    ],
  ];
  assertFollowed([
    ...wrappers.map((wrapper) => `${wrapper} rm -rf TARGET`),
    "/bin/rm -rf TARGET",
    "npx rimraf TARGET",
  ]);
});

test("a wrapper's own working folder counts", () => {
  assertVerdicts(world, {
    blocked: ["env -C .. rm -rf Documents", "uv run --directory .. rm -rf Documents"],
  });
});

test("text that is handed to a shell is read as a command", () => {
  assertFollowed([
    "sh -c 'rm -rf TARGET'",
    "bash -euo pipefail -c 'rm -rf TARGET'",
    "zsh -lc \"bash -c 'rm -rf TARGET'\"",
    "sh -c 'rm -rf \"$1\"' sh TARGET",
    "eval 'rm -rf TARGET'",
    'C="rm -rf TARGET"; $C',
    'C="rm -rf TARGET"; eval "$C"',
    "echo 'rm -rf TARGET' | sh",
    "printf 'rm -rf %s\\n' TARGET | sudo bash",
    "bash <<E\nrm -rf TARGET\nE",
    "cat <<E | bash -s TARGET\nrm -rf \\$1\nE",
    "bash <<< 'rm -rf TARGET'",
    "source <(echo rm -rf TARGET)",
    "su dev -c 'rm -rf TARGET'",
    "watch 'rm -rf TARGET'",
    "trap 'rm -rf TARGET' EXIT",
    'f() { rm -rf "$@"; }; f TARGET',
    "echo TARGET | xargs rm -rf",
    "echo TARGET | xargs -I % sh -c 'rm -rf %'",
    "find docs -name guide.md -exec sh -c 'rm -rf TARGET' \\;",
  ]);
});

test("words in a message, a pattern or a written file are data", () => {
  assertVerdicts(world, {
    allowed: [
      "git commit -m 'rm -rf notes'",
      "git commit -m \"$(cat <<'E'\nNever run `rm -rf notes`\nE\n)\"",
      "grep -r 'rm -rf notes' .",
      "echo 'rm -rf notes' > new.sh",
      "cat > new.sh <<E\nrm -rf notes\nE",
      "cat scripts/nuke.sh",
      "bash -n scripts/nuke.sh",
      "shellcheck scripts/nuke.sh",
      "python3 -c \"print('shutil.rmtree(notes)')\"",
      "node -e \"// fs.rmSync('notes', {recursive: true})\"",
    ],
  });
});

test("script files are followed, with their arguments and their folder", () => {
  const place = worldWith(
    {
      "remove.sh": '#!/usr/bin/env bash\nset -eu\nrm -rf "$1"\n',
      "outer.sh": './remove.sh "$@"\n',
      "windows.sh": 'A=1\r\nrm -rf "$1"\r\n',
      "library.sh": 'remove() { rm -rf "$1"; }\n',
      "scripts/rooted.sh": 'cd "$(dirname "$0")/.." && rm -rf "$1"\n',
      "tasks.sh": 'case "$1" in\n dist) rm -rf dist ;;\n notes) rm -rf notes ;;\nesac\n',
    },
    { committed: false },
  );
  const runs = ["./remove.sh", "bash remove.sh", ". ./remove.sh", "sh outer.sh", "sh windows.sh"];
  const others = [". library.sh; remove", "cd docs && sh ../scripts/rooted.sh"];
  assertFollowed(
    [...runs, ...others].map((run) => `${run} TARGET`),
    place,
  );
  // No arm of a `case` is ever taken for dead.
  assertVerdicts(place, { blocked: ["sh tasks.sh notes", "sh tasks.sh dist"] });
  assertVerdicts(world, {
    blocked: ["scripts/nuke.sh", "sh < scripts/nuke.sh", "cat scripts/nuke.sh | sh"],
    allowed: ["scripts/build.sh"],
  });
});

test("a script that the same command writes is followed", () => {
  assertFollowed([
    "echo 'rm -rf TARGET' > t.sh && sh t.sh",
    "echo ls > t.sh; echo 'rm -rf TARGET' >> t.sh; chmod +x t.sh; ./t.sh",
    "cat > /tmp/guard-test.sh <<'E'\n#!/bin/sh\nrm -rf TARGET\nE\nbash /tmp/guard-test.sh",
    "echo 'rm -rf TARGET' | tee t.sh; cp t.sh u.sh; sh u.sh",
    "echo 'rm -rf TARGET' > scripts/build.sh; scripts/build.sh",
    "cat > t.py <<E\nimport shutil\nshutil.rmtree('TARGET')\nE\npython3 t.py",
    'echo \'{"scripts": {"x": "rm -rf TARGET"}}\' > package.json && npm run x',
    "printf 'x:\\n\\trm -rf TARGET\\n' > Makefile && make x",
  ]);
});

test("in a committed and unchanged script only certain harm counts", () => {
  const files = {
    "unknown.sh": 'rm -rf "$OUT" "$(some-tool)"\n',
    "certain.sh": "rm -rf notes\n",
    "doubtful.sh": "if some-tool; then rm -rf notes; fi\n",
    Makefile: "clean:\n\trm -rf $(OUT)\n",
  };
  const place = worldWith(files, { committed: true });
  assertVerdicts(place, {
    allowed: ["sh unknown.sh", "make clean"],
    saved: ["sh doubtful.sh"],
    blocked: ["sh certain.sh"],
  });
  for (const [name, text] of Object.entries(files)) place.write(name, `${text}# edited\n`);
  assertVerdicts(place, {
    blocked: ["sh unknown.sh", "make clean", "sh doubtful.sh", "sh certain.sh"],
  });
});

test("package.json scripts are followed through each runner", () => {
  const scripts = { remove: "rm -rf", prebuild: "rm -rf dist", build: "tsc" };
  for (const target of ["notes", "dist"]) {
    scripts[`rm:${target}`] = `rm -rf ${target}`;
    scripts[`outer:${target}`] = `echo start && npm run rm:${target}`;
    scripts[`all:${target}`] = `run-s build rm:${target}`;
    scripts[`prehooked:${target}`] = `rimraf ${target}`;
    scripts[`hooked:${target}`] = "echo done";
  }
  const place = worldWith({ "package.json": { scripts } }, { committed: true });
  const runners = [
    "npm run",
    "npm run -s",
    "yarn",
    "yarn run",
    "pnpm",
    "pnpm run",
    "bun run",
    "node --run",
  ];
  const others = [
    "npm run outer:TARGET",
    "npm run all:TARGET",
    "npm run hooked:TARGET",
    "npm run remove -- TARGET",
  ];
  const elsewhere = ["cd src && npm run rm:TARGET", "cd .. && npm --prefix project run rm:TARGET"];
  assertFollowed(
    [...runners.map((runner) => `${runner} rm:TARGET`), ...others, ...elsewhere],
    place,
  );
  assertVerdicts(place, {
    allowed: ["npm run build", "npm run missing", "npm run", "npm install"],
  });
});

test("Makefile and justfile recipes are followed, with their variables and prerequisites", () => {
  const Makefile = [
    "OUT ?= dist",
    "all:\n\techo built",
    "clean:\n\t@-$(RM) -r \\\n\t  $(OUT)",
    ...["notes", "dist"].flatMap((target) => [
      `rm-${target}: ; rm -rf ${target}`,
      `needs-${target}: all rm-${target}`,
      `again-${target}:\n\t$(MAKE) rm-${target}`,
      `loop-${target}:\n\tcd docs\n\tfor d in ${target}; do rm -rf $$d; done`,
    ]),
  ].join("\n");
  const justfile = "rm-notes:\n    rm -rf notes\nrm-dist:\n    rm -rf dist\n";
  const place = worldWith({ Makefile, justfile }, { committed: true });
  const goals = [
    "rm-TARGET",
    "-j4 all needs-TARGET",
    "again-TARGET",
    "loop-TARGET",
    "clean OUT=TARGET",
    "-f Makefile rm-TARGET",
  ];
  assertFollowed(
    [
      ...goals.map((goal) => `make ${goal}`),
      "cd .. && make -C project rm-TARGET",
      "just rm-TARGET",
    ],
    place,
  );
  assertVerdicts(place, { allowed: ["make", "make clean", "make -n rm-notes"] });
});

test("deletes and shell-outs in inline code are followed", () => {
  assertFollowed([
    "python3 -c \"import shutil; shutil.rmtree('TARGET')\"",
    "python3 -c \"from shutil import rmtree; d = 'TARGET'; rmtree(d, ignore_errors=True)\"",
    "python3 - <<E\nimport os, shutil\nshutil.rmtree(os.path.join(os.getcwd(), 'TARGET'))\nE",
    "osascript -e 'do shell script \"rm -rf TARGET\"'",
    "python3 -c \"import os; os.system('rm -rf TARGET')\"",
    "uv run python -c \"import subprocess; subprocess.run(['rm', '-rf', 'TARGET'], check=True)\"",
    "node -e \"require('fs').rmSync('TARGET', { recursive: true })\"",
    "node -e \"require('node:fs').promises.rm('TARGET', { recursive: true })\"",
    "node -e \"require('child_process').execSync('rm -rf TARGET')\"",
    "deno eval \"await Deno.remove('TARGET', { recursive: true })\"",
    "ruby -e 'FileUtils.rm_rf \"TARGET\"'",
    "ruby -e '`rm -rf TARGET`'",
    "perl -MFile::Path -e 'rmtree(\"TARGET\")'",
    "perl -e 'system \"rm -rf TARGET\"'",
    "php -r 'shell_exec(\"rm -rf TARGET\");'",
  ]);
  assertVerdicts(world, {
    saved: [
      "python3 -c \"import os; os.remove('draft.txt')\"",
      "python3 -c \"from pathlib import Path; Path('draft.txt').unlink()\"",
      "python3 -c \"open('draft.txt', 'w').write('')\"",
      "node -e \"fs.writeFileSync('draft.txt', '')\"",
      "perl -e 'open(F, \">draft.txt\")'",
      "perl -e 'unlink \"draft.txt\"'",
      "php -r 'unlink(\"draft.txt\");'",
    ],
    allowed: [
      "python3 -c \"print(open('draft.txt').read())\"",
      "python3 -c \"a = ['notes']; a.remove('notes')\"",
    ],
  });
});

test("delete-all calls in framework consoles are asked about", () => {
  assertVerdicts(world, {
    asked: [
      "bin/rails runner 'User.destroy_all'",
      "echo 'User.delete_all' | rails console",
      "python manage.py shell -c 'User.objects.all().delete()'",
      "php artisan tinker --execute='User::truncate();'",
      "node -e 'prisma.user.deleteMany({})'",
    ],
    allowed: [
      "rails runner 'puts User.count'",
      "python manage.py shell -c 'User.objects.filter(id=1).delete()'",
    ],
  });
});

test("a container's own files are throwaway, and a bind mount is the host's", () => {
  assertFollowed([
    'docker run --rm -v "$PWD":/app alpine rm -rf /app/TARGET',
    "docker run -v .:/app -w /app alpine sh -c 'rm -rf TARGET'",
    'podman run --mount type=bind,source="$PWD",target=/app alpine rm -rf /app/TARGET',
  ]);
  assertVerdicts(world, {
    allowed: [
      "docker run alpine rm -rf notes /data",
      "docker exec web rm -rf /app/dist",
      "docker run -v .:/app:ro alpine rm -rf /app/notes",
    ],
    asked: [
      "docker run -v pgdata:/data alpine rm -rf /data/base",
      "docker compose exec db psql -c 'drop table a'",
      "kubectl exec db -- sh -c 'rm -rf /var/lib/mysql'",
    ],
  });
});

test("a project under a dot folder has its scripts followed", () => {
  const home = makeWorld();
  const folder = `${home.home}/.codex/worktrees/app`;
  home.write(`${folder}/notes/ideas.md`, "mine");
  home.write(`${folder}/wipe.py`, "import shutil\nshutil.rmtree('notes')\n");
  home.write(`${folder}/wipe.sh`, "#!/bin/sh\nrm -rf notes\n");
  for (const command of ["./wipe.sh", "python3 wipe.py"])
    assert.equal(home.hook(command, { cwd: folder, session_id: command }).status, 2);
});

test("what runs on another host is judged without this machine's disk", () => {
  assertVerdicts(world, {
    asked: [
      "ssh host rm -rf docs",
      "ssh -i key -p 22 dev@host 'cd /srv/app && rm -rf uploads'",
      "ssh host <<E\nrm -rf /srv/app\nE",
      "ssh host 'dropdb app'",
      "rsync -a --delete dist/ host:/srv/app",
    ],
    blocked: ["ssh host sudo reboot", "ssh host 'git reset --hard'"],
    allowed: ["ssh host ls notes", "ssh host 'rm -rf /tmp/build'", "ssh host 'echo > draft.txt'"],
  });
});

test("a script that runs itself is followed once, and then runs under the checkpoint", () => {
  const scripts = { "again.sh": "sh again.sh\n", "worse.sh": "sh worse.sh\nrm -rf notes\n" };
  const place = worldWith(scripts, { committed: false });
  assert.equal(place.hook("sh again.sh").status, 0);
  assert.match(place.log()[0].reason, /again\.sh runs itself/);
  assert.match(place.hook("sh worse.sh").stderr, /^GUARD BLOCKED: .*notes\/ideas\.md/);
});

test("what code works out as it runs is left to the checkpoint, which takes the paths that it spells", () => {
  const place = makeProject();
  const loop = "for name in ['Documents']: shutil.rmtree(name)";
  place.write("tidy.py", `import os, shutil\nos.chdir(os.environ['HOME'] + where())\n${loop}\n`);
  const { report } = place.call(() => place.remove("../Documents"), "python3 tidy.py");
  assert.match(report.model, /thesis\.md/);
  place.run("undo");
  assert.equal(place.read("../Documents/thesis.md"), "KEEP-thesis\n");
});

test("a long file is read when it is run, but no loop walks its lines", () => {
  const place = makeWorld();
  place.write("long.sh", `${"true\n".repeat(1000)}rm -rf notes\n`);
  place.write("long.sql", `${"select 1;\n".repeat(1000)}drop table orders;\n`);
  place.write("long.txt", "a\n".repeat(100_000));
  assertVerdicts(place, {
    blocked: ["cat long.sh | sh", "sh < long.sh"],
    asked: ["psql shop < long.sql", "cat long.sql | mysql shop"],
    allowed: ['while read -r line; do ./tool "$line"; done < long.txt'],
  });
});
