// A table of plans, which sorts by its figures, and of which two can be ticked and compared.
import { address, fill, h, table } from "../lib/dom.js";
import { MISSING, money, number, percent } from "../lib/format.js";
import { degrees, layoutCell } from "../lib/layouts.js";

// By key, each column's heading and format.
const FIGURES = {
  peak_memory_gib: ["Memory, GiB", number],
  step_time_s: ["Step on paper,\u00a0s", (value) => number(value, 4)],
  expected_step_time_s: ["Expected step,\u00a0s", (value) => number(value, 4)],
  mfu: ["MFU", percent],
  train_days: ["Days", number],
  cost: ["Cost", money],
  cost_per_billion_tokens: ["Cost of 1B tokens", money],
};
export const LARGEST_FIRST = ["mfu", "newest"];

/** What outlives a table that is drawn anew. `order` is the key that it is sorted by. */
export const newTableState = (order = "rank") => ({ order, picked: new Set(), showsAll: false });
export const planAddress = (plan) => address(`/plans/${plan.plan_id}`);
export const planLink = (plan) => h("a", { href: planAddress(plan) }, `#${plan.rank}, ${degrees(plan.layout)}`);

export function sortHeading(title, key, state, onSort) {
  const direction = key === state.order && (LARGEST_FIRST.includes(key) ? "descending" : "ascending");
  return h("button", { class: "sort", "data-sort": direction, onclick: () => onSort(key) }, title);
}

/** `leading` holds the first columns, `marks` gives a plan's badges, and `onSort` takes any key of `sortable`. */
export function planTable(label, plans, state, { leading, marks, onSort, sortable = Object.keys(FIGURES) }) {
  const { picked } = state;
  const tray = h("div", { class: "row" });
  const setPicked = (id, isPicked) => {
    picked[isPicked ? "add" : "delete"](id);
    for (const box of rows.querySelectorAll("input")) box.checked = picked.has(Number(box.value));
    fill(tray, trayItems(picked, setPicked));
  };
  const tick = ({ plan_id: id }) =>
    h("input", {
      type: "checkbox",
      value: id,
      checked: picked.has(id),
      "aria-label": `Compare plan ${id}`,
      onchange: ({ target }) => setPicked(id, target.checked),
    });
  const has = (key) => plans.some((plan) => plan[key] != null);
  const figures = Object.entries(FIGURES)
    .filter(([key]) => has(key) && !(key === "cost_per_billion_tokens" && has("cost")))
    .map(([key, [title, format]]) => [
      sortable.includes(key) ? sortHeading(title, key, state, onSort) : title,
      (plan) => (plan[key] == null ? MISSING : format(plan[key])),
    ]);
  const columns = [
    [h("span", { class: "unseen" }, "Compare"), tick, "left"],
    ...leading,
    ["Layout", (plan) => layoutCell(plan.layout, planAddress(plan), marks(plan)), "wrap"],
    ...figures,
  ];
  const rows = table(label, columns, plans);
  return [plans.length > 0 && rows, fill(tray, trayItems(picked, setPicked))];
}

/** A ticked plan may be on another page, or filtered out, so each can be unticked here. */
function trayItems(picked, setPicked) {
  const [a, b] = picked;
  const compare = () => (location.hash = address("/compare", { a, b }));
  const untick = (id) =>
    h("button", { "aria-label": `Untick plan ${id}`, onclick: () => setPicked(id, false) }, `Plan ${id} ×`);
  const text = picked.size === 2 ? "Compare these two" : "Tick two plans to compare";
  return [h("button", { disabled: picked.size !== 2, onclick: compare }, text), [...picked].map(untick)];
}
