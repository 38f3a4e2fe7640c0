// Elements are built, never parsed from strings, so that whatever a user typed stays text.

export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

const FOCUSABLE = "a, button, input, select, textarea, summary, [tabindex]";
const identity = (control) =>
  [control.tagName, control.dataset.key ?? control.ariaLabel ?? control.href ?? control.textContent].join();
const placeOf = (summary) => `${summary.closest("section")?.ariaLabel} ${identity(summary)}`;

/**
 * Replaces the children. Lists are flattened, and false or missing ones dropped. The focus goes to the new control
 * that is like the one that had it, and what was unfolded stays so.
 */
export function fill(element, ...children) {
  const focused = element !== document.activeElement && element.contains(document.activeElement);
  const wanted = focused && identity(document.activeElement);
  const unfolded = new Set([...element.querySelectorAll("details[open] > summary")].map(placeOf));
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  for (const summary of unfolded.size ? element.querySelectorAll("summary") : []) {
    if (unfolded.has(placeOf(summary))) summary.parentElement.open = true;
  }
  if (focused) {
    const controls = [...element.querySelectorAll(FOCUSABLE)].filter((control) => !control.disabled);
    const like = controls.find((control) => identity(control) === wanted);
    (like ?? controls[0] ?? element.closest("main")).focus({ preventScroll: true });
  }
  return element;
}

/** Dims what no longer answers the form, and keeps it from being used or copied. */
export function setOutdated(element, outdated) {
  element.classList.toggle("outdated", outdated);
  element.inert = outdated;
}

export const stack = (...children) => h("div", { class: "stack" }, children);
export const row = (...children) => h("div", { class: "row" }, children);
export const hint = (...children) => h("p", { class: "hint" }, children);
export const folded = (title, ...children) => h("details", null, h("summary", null, title), children);
export const bullets = (items) =>
  items.length > 0 &&
  h(
    "ul",
    null,
    items.map((item) => h("li", null, item)),
  );

/** `items` is a list of [name, text]. */
export function facts(items) {
  return h(
    "dl",
    { class: "facts" },
    items.map(([name, text]) => [h("dt", null, name), h("dd", null, text)]),
  );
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

/** `columns` is a list of [heading, row => cell, "left" or "wrap"?]. A heading that sorts has `data-sort`. */
export function table(label, columns, rows) {
  const head = h(
    "tr",
    null,
    columns.map(([heading, , side]) =>
      h("th", { scope: "col", class: side, "aria-sort": heading.dataset?.sort }, heading),
    ),
  );
  const line = (each, index) =>
    h(
      "tr",
      null,
      columns.map(([, cell, side]) => h("td", { class: side }, cell(each, index))),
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

export function downloadZip(fileName, base64) {
  download(
    fileName,
    Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)),
  );
}

export function download(fileName, text) {
  const href = URL.createObjectURL(new Blob([text]));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
