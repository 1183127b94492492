// The simulation of restores, on a disk that names files as a Mac's does.
import { resolve } from "node:path";
import { playRestores } from "./simulation/restores.mjs";
import { forEachSeed } from "./simulation/stage.mjs";

forEachSeed("a restore on a Mac's disk loses nothing, and tells the truth", 8, (random, story) =>
  playRestores(random, story, { within: resolve("Mac") }),
);
