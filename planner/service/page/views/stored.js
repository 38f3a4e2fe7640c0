// Stored plans, filtered and in pages.
import { request } from "../lib/api.js";
import { badge, fill, h, remember } from "../lib/dom.js";
import { clearErrors, field, select, showErrors } from "../lib/fields.js";
import { dateTime, whole } from "../lib/format.js";
import { planTable } from "./plan_table.js";

const PAGE_SIZE = 20;
const ANY = ["", "Any"];
const ORDERS = [
  ["newest", "Newest"],
  ["step_time_s", "Step time"],
  ["train_days", "Days"],
  ["gpu_hours", "GPU-hours"],
  ["cost", "Cost"],
  ["mfu", "MFU"],
];
const COLUMNS = [
  [
    "Plan",
    (plan) => h("span", { title: dateTime(plan.created_at) }, plan.plan_id, plan.stale && [" ", badge("stale")]),
    "left",
  ],
  ["Model", (plan) => plan.model, "left"],
  ["Framework", (plan) => plan.framework, "left"],
  ["GPU", (plan) => plan.gpu, "left"],
];

export async function storedView({ root, query, signal }) {
  const [models, gpus] = await Promise.all([request("/v1/models", { signal }), request("/v1/gpus", { signal })]);
  const text = (label, name) =>
    field(label, h("input", { name, value: query.get(name), list: `known-${name}`, placeholder: "Any" }), {
      reports: name,
    });
  const choice = (label, name, options) => field(label, select({ name }, options, query.get(name)), { reports: name });
  const known = (name, entries) =>
    h(
      "datalist",
      { id: `known-${name}` },
      entries.map((entry) => h("option", { value: entry.name })),
    );
  const general = h("div", { class: "general" }, h("p", { class: "error", role: "alert" }));
  const filters = [
    text("Model", "model"),
    text("GPU", "gpu"),
    text("GPU count", "num_gpus"),
    choice("Framework", "framework", [ANY, "megatron", "torchtitan", "deepspeed", "transformers", "generic"]),
    choice("Cost table", "stale", [ANY, ["false", "Current"], ["true", "Stale"]]),
    choice("Order", "order", ORDERS),
  ];
  const form = h(
    "form",
    { "aria-label": "Filters" },
    h("div", { class: "fields" }, filters),
    known("model", models),
    known("gpu", gpus),
    general,
  );
  const list = h("div", { class: "stack" });
  const picked = new Set();
  const explanation = [
    "A stale plan was priced with a cost table that is no longer active. ",
    h("code", null, "meshplan replan"),
    " searches again.",
  ];
  root.append(
    h("div", null, h("h1", null, "Stored plans"), h("p", { class: "muted" }, explanation)),
    h("div", { class: "card" }, form, list),
  );

  async function load(offset) {
    const parameters = [...new FormData(form), ["offset", offset]].filter(([, value]) => value);
    remember("/plans", parameters);
    try {
      const page = await request(`/v1/plans?${new URLSearchParams([...parameters, ["limit", PAGE_SIZE]])}`, { signal });
      clearErrors(form);
      fill(
        list,
        page.total
          ? pageOfPlans(page)
          : h("p", { class: "empty muted" }, "No stored plan matches. Every search stores its best plans here."),
      );
    } catch (error) {
      if (!signal.aborted) showErrors(form, error.problems, general);
    }
  }

  function pageOfPlans({ plans, total, offset }) {
    const [rows, buttons] = planTable("Stored plans", COLUMNS, plans, picked);
    const turn = (label, to, disabled) =>
      h("button", { disabled, onclick: () => load(to).then(() => list.querySelector(".scroll")?.focus()) }, label);
    const range = h(
      "span",
      { class: "muted", role: "status" },
      `${whole(offset + 1)} to ${whole(offset + plans.length)} of ${whole(total)}`,
    );
    buttons.classList.add("spread");
    buttons.append(
      h(
        "div",
        { class: "row" },
        range,
        turn("Previous", Math.max(offset - PAGE_SIZE, 0), !offset),
        turn("Next", offset + PAGE_SIZE, offset + PAGE_SIZE >= total),
      ),
    );
    return [rows, buttons];
  }

  form.addEventListener("change", () => load(0));
  form.addEventListener("submit", (event) => event.preventDefault());
  await load(query.get("offset"));
}
