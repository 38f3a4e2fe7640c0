// Jobs by dotted key, as in { "train.seq_len": 8192 }. The service takes them in this form too.
import { ApiError } from "./api.js";

export const FRAMEWORKS = ["megatron", "torchtitan", "deepspeed", "transformers", "generic"];
export const SWITCH = ["true", "false"];

const isSection = (value) => value?.constructor === Object;

export function dotted(content, within = "") {
  const entries = Object.entries(content).flatMap(([name, value]) =>
    isSection(value) ? Object.entries(dotted(value, `${within}${name}.`)) : [[within + name, value]],
  );
  return Object.fromEntries(entries);
}

export const filtered = (keys, keep) => Object.fromEntries(Object.entries(keys).filter((pair) => keep(...pair)));

/** A value as one would type it. */
export function typed(value) {
  if (Array.isArray(value)) return value.map(typed).join(", ");
  return isSection(value) ? JSON.stringify(value) : String(value ?? "");
}

/** The same, but 2T for 2000000000000, where that is exact. */
export function shortened(value) {
  const [scale, suffix] = value >= 1e12 ? [1e12, "T"] : [1e9, "B"];
  const isRound = Number.isInteger(value) && value > 0 && value % (scale / 10) === 0;
  return isRound ? value / scale + suffix : typed(value);
}

export const keyLines = (keys) => Object.entries(keys).map(([key, value]) => `${key}: ${typed(value)}`);

export function refuse(field, msg) {
  throw new ApiError(422, [{ field, msg }]);
}

/** Lines of `key: value`, or of `--set key=value` as messages quote them. `field` is blamed for any other line. */
export function parseKeyLines(text, field) {
  const lines = text.split("\n").filter((line) => line.trim());
  const pair = (line) => {
    const [, key, value] =
      line.match(/^\s*(?:--set\s+)?([\w.-]+)\s*[:=]\s*(\S.*?)\s*$/) ?? refuse(field, `Write key: value, not ${line}`);
    return [key, value];
  };
  const keys = Object.fromEntries(lines.map(pair));
  return Object.keys(keys).length === lines.length ? keys : refuse(field, "A key is given twice.");
}
