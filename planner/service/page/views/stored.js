// Stored plans, filtered and in pages.
import { latestOnly, problemsOf, request } from "../lib/api.js";
import { badge, fill, h, remember, row, stack } from "../lib/dom.js";
import { clearErrors, field, generalErrors, select, showErrors } from "../lib/fields.js";
import { compact, dateTime, money, whole } from "../lib/format.js";
import { FRAMEWORKS } from "../lib/jobs.js";
import { datasheetBadge } from "../lib/layouts.js";
import { newTableState, planTable, sortHeading } from "./plan_table.js";

const PAGE_SIZE = 20;
const ANY = ["", "Any"];
const ORDERS = {
  newest: "Newest",
  step_time_s: "Step time",
  train_days: "Days",
  gpu_hours: "GPU-hours",
  cost: "Cost",
  mfu: "MFU",
};

/** What tells one run of a model from another. */
function runCell(plan) {
  const words = [
    plan.framework,
    plan.precision,
    `${whole(plan.global_batch_size)} × ${whole(plan.seq_len)}`,
    plan.total_tokens && `${compact(plan.total_tokens)} tokens`,
    plan.optimizer !== "adam" && plan.optimizer,
    plan.optimizer_state_dtype !== "fp32" && `${plan.optimizer_state_dtype} state`,
    plan.lora_rank && `LoRA ${plan.lora_rank}`,
    plan.mean_document_len && `documents of ${whole(plan.mean_document_len)}`,
  ];
  return [plan.model, h("small", null, words.filter(Boolean).join(", "))];
}

function gpuCell(plan) {
  const price = plan.price_per_gpu_hour ? ` at ${money(plan.price_per_gpu_hour)}` : "";
  return [whole(plan.num_gpus) + price, h("small", null, plan.gpu), datasheetBadge(plan)];
}

const marks = (plan) => [plan.recommended && badge("recommended", "good"), plan.stale && badge("stale")];

function filterForm(query, models, gpus) {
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
  const filters = [
    text("Model", "model"),
    text("GPU", "gpu"),
    text("GPU count", "num_gpus"),
    choice("Framework", "framework", [ANY, ...FRAMEWORKS]),
    choice("Cost table", "stale", [ANY, ["false", "Current"], ["true", "Stale"]]),
    choice("Of each search", "recommended", [
      ["", "All plans"],
      ["true", "Recommended"],
    ]),
    choice("Order", "order", Object.entries(ORDERS)),
  ];
  const lists = [known("model", models), known("gpu", gpus)];
  return h("form", { "aria-label": "Filters" }, h("div", { class: "fields" }, filters), lists, generalErrors());
}

export async function storedView({ root, query, signal }) {
  const [models, gpus] = await Promise.all([request("/v1/models", { signal }), request("/v1/gpus", { signal })]);
  const [form, list, state] = [filterForm(query, models, gpus), stack(), newTableState()];
  const nextLoad = latestOnly(signal);
  const explanation = [
    "Days and cost are on paper, without failures. A stale plan was priced with a cost table that is no longer active: ",
    h("code", null, "meshplan replan"),
    " searches again.",
  ];
  root.append(
    h("div", null, h("h1", null, "Stored plans"), h("p", { class: "muted" }, explanation)),
    h("div", { class: "card" }, form, list),
  );

  async function load(offset) {
    const current = nextLoad();
    const parameters = [...new FormData(form), ["offset", offset]].filter(([, value]) => String(value || "").trim());
    remember("/plans", parameters);
    list.classList.add("outdated");
    try {
      const path = `/v1/plans?${new URLSearchParams([...parameters, ["limit", PAGE_SIZE]])}`;
      const page = await request(path, { signal: current });
      clearErrors(form);
      fill(list, pageOfPlans(page)).classList.remove("outdated");
    } catch (error) {
      if (!current.aborted) showErrors(form, problemsOf(error), form.querySelector(".general"));
    }
  }

  function onSort(order) {
    form.elements.order.value = order;
    load(0);
  }

  function pageOfPlans({ plans, total, offset }) {
    state.order = form.elements.order.value;
    const id = (plan) => h("span", { title: dateTime(plan.created_at) }, plan.plan_id);
    const leading = [
      [sortHeading("Plan", "newest", state, onSort), id],
      ["Run", runCell, "wrap"],
      ["GPUs", gpuCell, "left"],
    ];
    const sortable = Object.keys(ORDERS);
    const [rows, tray] = planTable("Stored plans", plans, state, { leading, marks, onSort, sortable });
    const turn = (label, to, disabled) => h("button", { disabled, onclick: () => load(to) }, label);
    const range = `${plans.length ? `${whole(offset + 1)} to ${whole(offset + plans.length)}` : 0} of ${whole(total)}`;
    const pages = row(
      h("span", { class: "muted", role: "status" }, range),
      turn("Previous", Math.max(offset - PAGE_SIZE, 0), !offset),
      turn("Next", offset + PAGE_SIZE, offset + PAGE_SIZE >= total),
    );
    const none = h("p", { class: "empty muted" }, "No stored plan matches. Every search stores its best plans here.");
    return [rows || none, h("div", { class: "row spread" }, tray, pages)];
  }

  form.addEventListener("change", () => load(0));
  form.addEventListener("submit", (event) => event.preventDefault());
  await load(query.get("offset"));
}
