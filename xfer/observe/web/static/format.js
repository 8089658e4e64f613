// Formats figures and states for display.

export function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  while (bytes >= 999.95 && units.length > 1) {
    bytes /= 1000;
    units.shift();
  }
  return `${bytes.toFixed(units[0] === "B" ? 0 : 1)} ${units[0]}`;
}

export const rate = (bytes) => `${size(bytes)}/s`;
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

/** Format a duration in its two largest units. */
export function age(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const parts = [[86400, Infinity, "d"], [3600, 24, "h"], [60, 60, "m"], [1, 60, "s"]]
    .filter(([length]) => whole >= length || length === 1)
    .map(([length, most, unit]) => `${Math.floor(whole / length) % most}${unit}`);
  return parts[0] + (parts[1]?.padStart(3, "0") ?? "");
}

/** Format the time that a step took, more finely than `age` does. */
export function took(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)}ms`;
  return seconds < 60 ? `${seconds.toFixed(1)}s` : age(seconds);
}

const TONES = {
  up: "good", reachable: "good", running: "good", reporting: "good", paused: "warn",
  down: "bad", unreachable: "bad", silent: "bad",
};
export const tone = (state) => TONES[state] ?? "idle";

/** A sort key that puts the states which need attention first. */
export const urgency = (state) => ["bad", "warn", "good", "idle"].indexOf(tone(state));
export const byName = new Intl.Collator("en", { numeric: true }).compare;

/** Return a reporting node's state. Only the monitor's findings tell if its report is overdue. */
export function standing(report, status) {
  if (report === status) return "running";
  const isLate = status.findings.some((it) => it.check === "report" && it.subject === report.node);
  return isLate ? "silent" : "reporting";
}
