// Writes numbers, sizes and times for people. A value that is not known is a dash.

export const UNKNOWN = "–";

const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const rough = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const short = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });

const ifKnown = (write) => (value) => (Number.isFinite(value) ? write(value) : UNKNOWN);
const twoDigits = (number) => String(number).padStart(2, "0");

export const count = ifKnown(whole.format);
export const compact = ifKnown((value) => short.format(value < 100 ? Math.round(value * 10) / 10 : value));
export const percent = ifKnown((share) => `${rough.format(share * 100)}%`);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const bytes = ifKnown((size) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  const amount = size / 1024 ** power;
  return `${(power === 0 || amount >= 100 ? whole : rough).format(amount)} ${units[power]}`;
});

export const latency = ifKnown((seconds) =>
  seconds < 1 ? `${rough.format(seconds * 1000)} ms` : `${rough.format(seconds)} s`,
);

/** The two largest units, as in `3m 20s`. */
export const age = ifKnown((seconds) => {
  const total = Math.floor(seconds);
  const [days, hours, minutes] = [total / 86400, (total / 3600) % 24, (total / 60) % 60].map(Math.floor);
  if (days > 0) return `${days}d ${hours}h`;
  if (hours > 0) return `${hours}h ${minutes}m`;
  return minutes > 0 ? `${minutes}m ${total % 60}s` : `${total}s`;
});

/** One of the API's durations, such as `90s` or `7d`, as a number. */
export function secondsIn(duration) {
  const [, amount, unit] = /^(\d+)(ns|ms|s|m|h|d)$/.exec(duration) ?? [];
  return unit ? amount * { ns: 1e-9, ms: 1e-3, s: 1, m: 60, h: 3600, d: 86400 }[unit] : null;
}

/** The time of day where the browser is. */
export function clock(time) {
  const date = new Date(time);
  return [date.getHours(), date.getMinutes(), date.getSeconds()].map(twoDigits).join(":");
}

export function dateTime(time) {
  const date = new Date(time);
  if (Number.isNaN(date.getTime())) return time ?? UNKNOWN;
  return `${date.getFullYear()}-${twoDigits(date.getMonth() + 1)}-${twoDigits(date.getDate())} ${clock(date)}`;
}

/** One of the API's names, such as `in_flight`, as words. */
export const words = (name) => name.replaceAll("_", " ");

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** The sum of what `pick` gives for each item, or null if one of those is not known. */
export function total(items, pick) {
  const sum = items.reduce((sum, item) => sum + (pick(item) ?? NaN), 0);
  return Number.isNaN(sum) ? null : sum;
}

/** A text as one word of a shell's command. */
export const shellWord = (text) => (/^[\w.-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
