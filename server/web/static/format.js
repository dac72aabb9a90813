// Values as people read them. JSON gives 64-bit integers and NaN as strings.

// "JOB_STATE_RUNNING" is "running".
export const word = (name) => name.replace(/^[A-Z]+_(STATE|KIND)_/, "").toLowerCase();

export const count = (value) => Number(value).toLocaleString("en");

export const percent = (share) => `${Math.round(100 * share)}%`;

export const number = (value) => (value === undefined ? "–" : String(Number(Number(value).toPrecision(4))));

export function bytes(value) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log2(value) / 10)));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${(1000 * Math.max(0, seconds)).toFixed(1)} ms`;
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} days`;
}

export function age(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  return seconds < 90 ? "just now" : `${duration(seconds)} ago`;
}

export const clock = (time) => new Date(time).toLocaleString("sv");

// A failure's traceback follows its first line.
export const firstLine = (text) => text.split("\n", 1)[0];
export const afterFirstLine = (text) => text.slice(firstLine(text).length + 1);

// Spells out control characters, as the CLI does.
export const printable = (text) =>
  text.replace(/[^\P{Cc}\t\n]/gu, (letter) => `\\x${letter.charCodeAt(0).toString(16).padStart(2, "0")}`);
