// Numbers, times and untrusted text, as people read them.

import {h} from "./dom.js";

// What would not show, or would reorder the text, is spelled out.
export const visible = text =>
  text.replace(/(?![\n ])[\p{C}\p{Z}]/gu, mark => `\\u{${mark.codePointAt(0).toString(16)}}`);

export const count = number => Math.round(number).toLocaleString();
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const [length, unit] = seconds >= 172800 ? [86400, "d"] : seconds >= 3600 ? [3600, "h"]
    : seconds >= 120 ? [60, "min"] : [1, "s"];
  return `${(+(seconds / length).toFixed(1)).toLocaleString()} ${unit}`;
}

export const date = at => new Date(at * 1000).toLocaleString(
  undefined, {month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23"});

export const moment = at => at && h("time", {datetime: new Date(at * 1000).toISOString()}, date(at));

// All amounts of a view get the same decimals, enough for a small total.
export function moneyFormat(currency, total) {
  const digits = Math.min(8, Math.max(2, 4 - Math.floor(Math.log10(total || 1))));
  const style = currency ? {style: "currency", currency} : {};
  const options = {...style, minimumFractionDigits: digits, maximumFractionDigits: digits};
  return new Intl.NumberFormat(undefined, options).format;
}
