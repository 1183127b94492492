// A process's memory and CPU time, from Linux's /proc.
import { readdirSync, readFileSync } from "node:fs";

/** `field` is VmRSS for the present, or VmHWM for the peak. */
export function megabytes(pid, field = "VmRSS") {
  const status = readFileSync(`/proc/${pid}/status`, "utf8");
  return Number(new RegExp(`${field}:\\s+(\\d+)`).exec(status)[1]) / 1024;
}

/** Nanoseconds on a core, over all threads. /proc/PID/stat counts in steps of 10 ms, too coarse for an idle process. */
export const cpuTime = (pid) =>
  readdirSync(`/proc/${pid}/task`)
    .map((task) => Number.parseInt(readFileSync(`/proc/${pid}/task/${task}/schedstat`, "utf8"), 10))
    .reduce((sum, time) => sum + time);

/** A process and all its descendants. */
export function family(pid) {
  const children = readdirSync(`/proc/${pid}/task`).flatMap(
    (task) => readFileSync(`/proc/${pid}/task/${task}/children`, "utf8").match(/\d+/g) ?? [],
  );
  return [pid, ...children.map(Number).flatMap(family)];
}
