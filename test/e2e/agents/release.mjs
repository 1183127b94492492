// A release of the current build, hosted on loopback.
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { basename, join } from "node:path";
import { makeHome, ROOT } from "../../support/home.mjs";
import { run } from "./run.mjs";

/** `faults` maps a file's name to a function that answers for it: `(response, bytes) => ...`. */
export async function hostRelease(t, faults = {}) {
  const folder = makeHome().project;
  const server = createServer((request, response) => {
    const name = basename(request.url);
    if (request.url !== `/guard/${name}` || !existsSync(join(folder, name)))
      return response.writeHead(404).end();
    const bytes = readFileSync(join(folder, name));
    return faults[name] ? faults[name](response, bytes) : response.end(bytes);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  const url = `http://127.0.0.1:${server.address().port}/guard`;
  execFileSync(process.execPath, [join(ROOT, ".ci/release.mjs"), folder, `${url}/`]);
  const install = (home, env, agents = "") =>
    run(
      home,
      "/bin/sh",
      ["-c", `curl -fsSL ${url}/install.sh | sh ${agents && `-s -- ${agents}`}`],
      { env },
    );
  return { folder, url, install };
}
