// Debian's Chromium, driven by the playwright-core that test/e2e/install fetches.
import { createRequire } from "node:module";
import { join } from "node:path";
import { ROOT } from "./home.mjs";

export function launchBrowser() {
  const { chromium } = createRequire(join(ROOT, "test/e2e/package.json"))("playwright-core");
  return chromium.launch({ executablePath: "/usr/bin/chromium" });
}
