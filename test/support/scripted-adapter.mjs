// A watch adapter that shows whatever a test has put in its folder, and notes there what guard did.
import { appendFileSync, existsSync, readFileSync } from "node:fs";

export default class ScriptedAdapter {
  async connect({ folder }) {
    this.folder = folder;
  }

  /** guard polls again only after it has examined the last answer. */
  async poll() {
    if (this.shown !== this.noted) appendFileSync(`${this.folder}/looked`, `${this.shown}\n`);
    const { version, states } = JSON.parse(readFileSync(`${this.folder}/states.json`, "utf8"));
    [this.noted, this.shown] = [this.shown, version];
    return states;
  }

  async abort({ sessionKey }) {
    appendFileSync(`${this.folder}/effects`, `abort ${sessionKey}\n`);
    if (existsSync(`${this.folder}/abort-fails`)) throw new Error("the agent refused");
  }

  disconnect() {}
}
