// The form's GPU types, each with its price.
import { h } from "../lib/dom.js";
import { select } from "../lib/fields.js";
import { CURRENCIES, currency } from "../lib/format.js";
import { refuse, typed } from "../lib/jobs.js";

export const GPU = "cluster.gpu";
export const PRICE = "cluster.price_per_gpu_hour";

// A GPU of the user's own is an object, which its menu entry holds as JSON.
const gpuOf = (menu) => (menu.value.startsWith("{") ? JSON.parse(menu.value) : menu.value);
const nameOf = (gpu) => gpu.name ?? gpu;

export function gpuRows(job, catalogue) {
  const given = [job[GPU]].flat();
  const names = catalogue.map(({ name }) => name);
  const options = [...names, ...given.filter((gpu) => gpu.name).map((gpu) => [typed(gpu), gpu.name])];
  const rows = h("div", { class: "field" });
  const add = h("button", { type: "button" }, "Add a GPU type");
  const changed = () => add.dispatchEvent(new Event("input", { bubbles: true }));
  const addRow = (gpu, price) => {
    const menu = select({ "aria-label": "GPU type" }, options, typed(gpu));
    const remove = () => {
      row.remove();
      add.focus();
      changed();
    };
    const row = h(
      "div",
      { class: "gpu-row" },
      menu,
      h("input", { value: price, placeholder: "price", "aria-label": "Price per GPU-hour", "data-at-fault": true }),
      h("button", { type: "button", "aria-label": "Remove this GPU type", onclick: remove }, "×"),
      h("p", { class: "error", role: "alert" }),
    );
    const follow = () => (row.dataset.reports = `${PRICE}.${nameOf(gpuOf(menu))}`);
    menu.addEventListener("input", follow);
    follow();
    rows.append(row);
    return menu;
  };
  for (const gpu of given) addRow(gpu, job[PRICE] instanceof Object ? job[PRICE][nameOf(gpu)] : job[PRICE]);
  add.addEventListener("click", () => {
    const taken = [...rows.querySelectorAll("select")].map((menu) => menu.value);
    addRow(names.find((name) => !taken.includes(name))).focus();
    changed();
  });
  const sign = select({ class: "currency", "aria-label": "Currency sign" }, CURRENCIES, currency());
  sign.addEventListener("input", () => localStorage.setItem("currency", sign.value));
  return h(
    "fieldset",
    { class: "field", "data-reports": GPU },
    h("legend", null, "GPU types, and price per GPU-hour"),
    rows,
    h("p", { class: "error", role: "alert" }),
    h("div", { class: "gpu-row" }, add, sign),
  );
}

export function gpuKeys(form) {
  const menus = [...form.querySelectorAll(".gpu-row[data-reports] select")];
  const prices = new Map(menus.map((menu) => [nameOf(gpuOf(menu)), menu.nextSibling.value.trim() || null]));
  if (!menus.length) refuse(GPU, "Add at least one GPU type.");
  if (prices.size < menus.length) refuse(GPU, "A GPU type is listed twice.");
  return { [GPU]: menus.map(gpuOf), [PRICE]: Object.fromEntries(prices) };
}

/** The service blames a missing price on the prices as a whole. This blames the first row that has none. */
export function atItsRow(problem, form) {
  const unpriced = [...form.querySelectorAll("[data-at-fault]")].find((input) => !input.value.trim());
  return problem.field === PRICE && unpriced ? { ...problem, field: unpriced.parentElement.dataset.reports } : problem;
}
