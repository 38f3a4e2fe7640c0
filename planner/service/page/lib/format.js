// Numbers as text.

export const MISSING = "–";

/** At least three significant digits: 0.0123, 12.3, 1,234,567. */
export function number(value, digits = 3) {
  if (value == null) return MISSING;
  if (value === 0) return "0";
  const decimals = Math.min(Math.max(digits - 1 - Math.floor(Math.log10(Math.abs(value))), 0), 12);
  return value.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

export const whole = (value) => value.toLocaleString("en-US");
export const percent = (fraction) => `${(fraction * 100).toFixed(1)}%`;
export const signedPercent = (fraction) => `${fraction < 0 ? "−" : "+"}${percent(Math.abs(fraction))}`;
export const seconds = (value) => (value >= 1 || value === 0 ? `${number(value)} s` : `${number(value * 1000)} ms`);
export const dateTime = (text) => new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

const scaled = (value, digits) =>
  value?.toLocaleString("en-US", {
    notation: "compact",
    maximumSignificantDigits: 3,
    minimumSignificantDigits: digits,
  });
export const compact = (value) => scaled(value, 3) ?? MISSING;
export const tick = (value) => scaled(value, 1);

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  return `${Number((value / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const gib = (value) => `${number(value)} GiB`;
export const range = ([low, high], format = number) => `${format(low)} to ${format(high)}`;
export const counted = (count, noun, plural = `${noun}s`) => `${whole(count)} ${count === 1 ? noun : plural}`;
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;

// A job's prices have no currency, so the sign is this browser's choice.
export const CURRENCIES = ["$", "€", "£", "¥", "₹"];
export const currency = () => localStorage.getItem("currency") ?? CURRENCIES[0];

/** $0.450, $25.20, $2,837, $147,400. */
export function money(value) {
  if (value == null) return MISSING;
  return currency() + (value >= 1 && value < 1000 ? value.toFixed(2) : number(Number(value.toPrecision(4))));
}
