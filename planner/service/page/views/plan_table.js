// A table of plans, of which two can be picked and compared.
import { address, h, table } from "../lib/dom.js";
import { compact, degrees, number, percent, whole } from "../lib/format.js";

/** `leading` holds the first columns. A plan has its layout in `layout`; a row of the stored plans, in itself. */
export function planTable(label, leading, plans, picked = new Set()) {
  const layout = (plan) => plan.layout ?? plan;
  const button = h("button", { type: "button" });
  const update = () => {
    button.disabled = picked.size !== 2;
    button.textContent = picked.size === 2 ? "Compare these two" : `Tick two plans to compare (${picked.size} ticked)`;
  };
  const tick = ({ plan_id: id }) => {
    const onchange = ({ target }) => {
      picked[target.checked ? "add" : "delete"](id);
      update();
    };
    return h("input", { type: "checkbox", checked: picked.has(id), "aria-label": `Compare plan ${id}`, onchange });
  };
  const optional = (heading, key, format) =>
    plans.some((plan) => plan[key] != null) ? [[heading, (plan) => format(plan[key])]] : [];
  const columns = [
    [h("span", { class: "unseen" }, "Compare"), tick, "left"],
    ...leading,
    ["GPUs", (plan) => whole(plan.num_gpus)],
    ["Layout", (plan) => h("a", { href: address(`/plans/${plan.plan_id}`) }, degrees(layout(plan))), "left"],
    ["ZeRO", (plan) => layout(plan).zero],
    ["Micro-batch", (plan) => layout(plan).micro_batch_size],
    ["Recompute", (plan) => layout(plan).recompute, "left"],
    ["GiB", (plan) => number(plan.peak_memory_gib)],
    ["Step, s", (plan) => number(plan.step_time_s)],
    ["MFU", (plan) => percent(plan.mfu)],
    ...optional("Days", "train_days", number),
    ...optional("Cost", "cost", compact),
  ];
  button.addEventListener("click", () => {
    const [a, b] = picked;
    location.hash = address("/compare", { a, b });
  });
  update();
  return [table(label, columns, plans), h("div", { class: "row" }, button)];
}
