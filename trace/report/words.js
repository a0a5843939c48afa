/* Numbers as words, and elements. Names reach the page only as text nodes or on a canvas, never as markup. */
const known = Number.isFinite;
const UNKNOWN = "–";
const NUMBERS = new Intl.NumberFormat("en-US", {maximumFractionDigits: 0});
const SHORT_NUMBERS = new Intl.NumberFormat("en-US", {notation: "compact", maximumSignificantDigits: 3});

const whole = n => known(n) ? NUMBERS.format(n) : UNKNOWN;
const brief = n => known(n) ? SHORT_NUMBERS.format(n) : UNKNOWN;
const percent = share => known(share) ? `${Math.round(share * 100)}%` : UNKNOWN;
const times = ratio => known(ratio) ? `${ratio.toFixed(2)}×` : UNKNOWN;
const counted = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
const moment = time =>
  known(time) ? `${new Date(time * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC` : UNKNOWN;

function duration(seconds) {
  if (!known(seconds)) return UNKNOWN;
  if (seconds < 0.001) return "0 s";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${+seconds.toFixed(1)} s`;
  const [count, large, small] =
    seconds < 3599.5 ? [Math.round(seconds), "min", "s"] : [Math.round(seconds / 60), "h", "min"];
  return `${Math.floor(count / 60)} ${large}${count % 60 ? ` ${count % 60} ${small}` : ""}`;
}

const byId = id => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/* The greatest known value, and at least `least`. */
const greatest = (items, value, least = 0) =>
  items.reduce((most, item) => value(item) > most ? value(item) : most, least);
const total = (items, value) => items.reduce((sum, item) => sum + (value(item) || 0), 0);

/* The item with the least score; undefined if none has a finite one. */
function best(items, score) {
  let found, least = Infinity;
  for (const item of items) {
    const own = score(item);
    if (own < least) [found, least] = [item, own];
  }
  return found;
}
