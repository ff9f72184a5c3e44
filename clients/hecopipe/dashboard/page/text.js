// Names come from users and nodes, so they only ever enter the page as text nodes.

export const byId = (id) => document.getElementById(id);
export const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
export const bytes = (size) => (size < 1e6 ? `${number(size / 1e3)} kB` : `${number(size / 1e6, 1)} MB`);
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600, 1)} h`;
}

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// What has not changed is left alone, and so keeps its selection and scroll position.
export function fill(id, ...children) {
  const old = byId(id);
  const fresh = old.cloneNode();
  fresh.append(...children);
  if (!fresh.isEqualNode(old)) old.replaceChildren(...fresh.childNodes);
}

// A name keeps its own direction, and changes nothing around it.
export const isolated = (name) => element("bdi", "", name);

// Messages mark commands with backticks.
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? element("code", "", piece) : piece));
