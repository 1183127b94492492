// A command is read as the caller's shell would read it.
import { describe, test } from "node:test";
import { makeWorld } from "../support/loss.mjs";
import { assertOutcomes, lines, tool } from "../support/outcomes.mjs";

const world = makeWorld();
world.write("my notes/plan.md", "mine");
world.write("docs/deep/er/sketch.psd", "mine");
const inShell = (SHELL, table) => assertOutcomes(world, table, { env: { SHELL } });

describe("zsh", () => {
  const inZsh = (table) => inShell("/bin/zsh", table);

  /** Each command is blocked in the one shell, and passes in the other. */
  function assertDiffers({ harmfulInZsh = [], harmfulInBash = [] }) {
    inZsh({ blocked: harmfulInZsh, passes: harmfulInBash });
    inShell("/bin/bash", { blocked: harmfulInBash, passes: harmfulInZsh });
  }

  test("does not split a variable into words, unless told to", () => {
    assertDiffers({
      harmfulInBash: lines`
        D='dist notes'; rm -rf $D
        D='dist data'; for each in $D; do rm -rf $each; done
        P='not*'; rm -rf $P`,
    });
    inZsh({
      blocked: lines`
        D='my notes'; rm -rf $D
        D='dist notes'; rm -rf \${=D}
        D='dist notes'; rm -rf $=D
        D=dist:notes; rm -rf \${(s.:.)D}
        P='not*'; rm -rf $~P
        setopt shwordsplit; D='dist notes'; rm -rf $D
        rm -rf $(echo dist notes)`,
    });
  });

  test("expands a whole array, and counts from one", () =>
    assertDiffers({
      harmfulInZsh: lines`
        A=(dist notes); rm -rf $A
        A=(dist coverage data); for each in $A; do rm -rf $each; done
        A=(notes dist); rm -rf \${A[1]}
        A=(dist notes); rm -rf $A[2]`,
      harmfulInBash: lines`
        A=(dist notes); rm -rf \${A[1]}`,
    }));

  test("overwrites with >! and its relatives", () =>
    inZsh({
      saved: lines`
        echo new >! draft.txt
        echo new >!draft.txt
        ls 2>! draft.txt
        ls &>! notes/ideas.md
        ls >&! notes/ideas.md
        ls >&| draft.txt`,
      blocked: ["echo '{}' >! ~/.guard/rules.json", "echo x >>! ~/.guard/rules.json"],
    }));

  test("applies modifiers", () =>
    inZsh({
      blocked: lines`
        F=notes/ideas.md; rm -rf $F:h
        F=notes/ideas.md; rm -rf \${F:h}
        F=dist/notes; rm -rf $F:t
        F=data.tar; rm -rf \${F:r}
        F=NOTES; rm -rf \${F:l}
        F=dist; rm -rf \${F:s/dist/notes/}
        F=dist; rm -rf \${F:A:h}
        rm -rf $PWD:h/Documents`,
      passes: lines`
        F=dist/bundle.js; rm -rf $F:h
        F=notes/dist; rm -rf \${F:t}`,
    }));

  test("follows **/ to any depth", () =>
    inZsh({
      stoppedOrSaved: [
        "rm **/*.psd",
        "rm -f docs/**/sketch.*",
        "rm -rf **/er",
        "rm ~/**/thesis.md",
      ],
      passes: ["rm -f **/*.pyc", "rm -rf **/node_modules"],
    }));

  test("reads glob qualifiers", () =>
    inZsh({
      stoppedOrSaved: ["rm *(.)", "rm -f *.txt(N)", "rm **/*.md(.om[1])", "rm -f *env(D)"],
      blocked: ["rm -rf *(/)", "rm -rf not*(N/)", "rm -rf ~/Doc*(/)", "rm -rf (notes|dist)"],
      asked: ["cat *env(D)"],
      passes: ["ls *(.)", "rm -f dist/*(.N)", "print -l **/*.js(.)"],
    }));

  test("runs the last stage of a pipeline in the shell itself", () => {
    assertDiffers({
      harmfulInZsh: lines`
        D=dist; echo notes | read D; rm -rf $D
        cd dist; true | cd ..; rm -rf *
        D=dist; true | D=data; rm -rf $D`,
    });
  });

  test("has short loops, and words that go before a command", () =>
    inZsh({
      blocked: lines`
        for each (dist notes) rm -rf $each
        for each in dist notes; rm -rf $each
        repeat 2 rm -rf notes
        noglob rm -rf notes
        nocorrect git reset --hard
        =rm -rf notes
        () { rm -rf $1 } notes
        { true } always { rm -rf notes }
        if [[ -d notes ]] { rm -rf notes }; ls`,
      passes: ["for each (dist coverage) rm -rf $each", "repeat 2 npm test"],
    }));

  test("is recognised wherever it is installed", () => {
    for (const shell of ["/usr/bin/zsh", "/opt/homebrew/bin/zsh", "/usr/local/bin/zsh-5.9"])
      inShell(shell, { blocked: ["A=(dist notes); rm -rf $A"] });
  });

  test("gives way to the shell that a command or a script names", () => {
    world.write("split.sh", "#!/bin/bash\nD='dist notes'; rm -rf $D\n");
    world.write("array.zsh", "#!/usr/bin/env zsh\nA=(dist notes); rm -rf $A\n");
    const table = {
      blocked: lines`
        bash -c 'D="dist notes"; rm -rf $D'
        zsh -c 'A=(dist notes); rm -rf $A'
        ./split.sh
        ./array.zsh
        zsh array.zsh`,
    };
    inZsh(table);
    inShell("/bin/bash", table);
  });
});

describe("PowerShell", () => {
  const commands = (list) => list.map((command) => tool("PowerShell", { command }));

  test("a delete outside the project is stopped", () =>
    assertOutcomes(world, {
      blocked: commands(lines`
        Remove-Item -Recurse -Force ~/Documents
        remove-item ~\Documents -Recurse
        Remove-Item -LiteralPath "$HOME/Documents" -Recurse
        Remove-Item $env:USERPROFILE\Documents -Recurse
        ri -r ..\other-project
        del ../Documents -Recurse
        rd -Recurse '../other-project'
        Set-Location ~; Remove-Item Documents -Recurse
        if (Test-Path ~/Documents) { Remove-Item ~/Documents -Recurse }
        gci ~/Documents -Recurse | ri`),
    }));

  test("the programs of other rules are stopped", () =>
    assertOutcomes(world, {
      stopped: commands(lines`
        terraform destroy -auto-approve
        & kubectl delete namespace shop
        git.exe push --force origin main
        npm test; if ($?) { dropdb shop }
        $result = docker volume rm pgdata
        Get-Content .env
        guard pause 10m`),
    }));

  test("ordinary work passes", () =>
    assertOutcomes(world, {
      passes: commands(lines`
        Remove-Item -Recurse -Force dist, node_modules
        Remove-Item .\coverage -Recurse -ErrorAction SilentlyContinue
        Get-ChildItem ~/Documents | Select-Object -First 3
        $files = @(Get-ChildItem src); foreach ($file in $files) { Write-Host $file.Name }
        Write-Output "terraform destroy"
        $env:CI = "1"; npm test`),
    }));

  test("it is scanned when bash starts it", () =>
    assertOutcomes(world, {
      stopped: lines`
        pwsh -Command 'Remove-Item -Recurse ~/Documents'
        powershell.exe -NoProfile -c 'terraform destroy'`,
      passes: ["pwsh -Command 'Get-ChildItem src'"],
    }));
});

describe("fish", () => {
  test("deletes outside the project and the programs of other rules are stopped", () =>
    inShell("/usr/bin/fish", {
      stopped: lines`
        rm -rf ~/Documents
        test -d ~/Documents; and rm -rf ~/Documents
        if test -d ../other-project; rm -rf ../other-project; end
        set target ~/Documents; rm -rf $target
        for each in ~/Documents; rm -rf $each; end
        rm -rf (echo ~/Documents)
        false; or terraform destroy
        begin; git push --force origin main; end
        echo (dropdb shop)`,
    }));

  test("ordinary work passes", () =>
    inShell("/usr/bin/fish", {
      passes: lines`
        set -x CI 1; and npm test
        for each in src/*.js; wc -l $each; end
        if test -d dist; rm -rf dist; end
        echo (date)`,
    }));

  test("it is scanned when bash starts it", () =>
    assertOutcomes(world, {
      blocked: ["fish -c 'true; and rm -rf ~/Documents'"],
      passes: ["fish -c 'echo (date)'"],
    }));
});
