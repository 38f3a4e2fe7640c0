// Elements are built, never parsed from strings, so that whatever a user typed stays text.

export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

/** Replaces the children. Lists are flattened, and false or missing ones dropped. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export function card(title, subtitle, ...children) {
  const heading = h("div", null, h("h2", null, title), subtitle && h("p", { class: "hint" }, subtitle));
  return h("section", { class: "card", "aria-label": title }, heading, children);
}

export const notice = (text, kind = "") => h("p", { class: `notice ${kind}`, role: kind === "bad" && "alert" }, text);
export const badge = (text, kind = "") => h("span", { class: `badge ${kind}` }, text);
export const swatch = (colour) => h("span", { class: "swatch", style: `background: ${colour}` });

/** `items` is a list of [name, value, remark]. */
export function figures(items) {
  const figure = ([name, value, remark]) =>
    h("div", null, h("dt", null, name), h("dd", null, value, remark && h("small", null, remark)));
  return h("dl", { class: "figures" }, items.map(figure));
}

/** `columns` is a list of [heading, row => cell, "left"?]. */
export function table(label, columns, rows) {
  const head = h(
    "tr",
    null,
    columns.map(([heading, , side]) => h("th", { scope: "col", class: side }, heading)),
  );
  const line = (row, index) =>
    h(
      "tr",
      null,
      columns.map(([, cell, side]) => h("td", { class: side }, cell(row, index))),
    );
  const whole = h("table", { "aria-label": label }, h("thead", null, head), h("tbody", null, rows.map(line)));
  return h("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": label }, whole);
}

export function address(path, parameters = {}) {
  const query = String(new URLSearchParams(parameters));
  return `#${path}${query ? `?${query}` : ""}`;
}

/** Records a view's state in its address, without drawing it anew. */
export function remember(path, parameters) {
  history.replaceState(null, "", address(path, parameters));
}

export function download(fileName, text) {
  const href = URL.createObjectURL(new Blob([text]));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
