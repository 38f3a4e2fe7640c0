// Plan: a form that starts searches, one for each GPU type and count, so that each has its own best plans.
import { ApiError, request, sleep } from "../lib/api.js";
import { address, fill, h, notice } from "../lib/dom.js";
import { clearErrors, field, select, showErrors } from "../lib/fields.js";
import { compact } from "../lib/format.js";
import { watchSearches } from "./results.js";
import { settingFields, settingsOf } from "./settings.js";

const PASTED = "(pasted)";
const MAX_SEARCHES = 32;
const PLANS_PER_SEARCH = 5;
const FULL_QUEUE_WAIT_MS = 1000;
const DEFAULTS = {
  model: "llama-3.1-70b",
  config: "",
  num_gpus: "256, 512, 1024",
  seq_len: "8192",
  global_batch_size: "1024",
  total_tokens: "2T",
  precision: "bf16",
  framework: "megatron",
  objective: "time",
  gpus_per_node: "",
  scaleout_gbps: "",
};
const OBJECTIVES = [
  ["time", "Time"],
  ["cost", "Cost"],
  ["gpu_hours", "GPU-hours"],
  ["balanced", "Time × GPU-hours"],
];

export async function planView({ root, query, signal }) {
  const [models, gpus] = await Promise.all([request("/v1/models", { signal }), request("/v1/gpus", { signal })]);
  const form = buildForm(query, models, gpus);
  const results = h("div", { class: "stack" });
  const remarks = query.getAll("note").map((note) => notice(note));
  root.append(h("div", { class: "split" }, form, h("div", { class: "stack" }, remarks, results)));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submit(form, signal);
  });
  if (query.has("search")) {
    const watching = watchSearches(results, query.getAll("search"), query.get("objective"), signal);
    results.scrollIntoView({ block: "nearest" }); // in a narrow window, it is below the form
    return watching;
  }
  const invitation =
    "Choose a model, GPUs and a batch. meshplan finds the layouts that fit, and ranks them by simulated step time.";
  fill(
    results,
    h(
      "div",
      { class: "card empty" },
      h("h2", null, "Which layout, how long, and at what cost?"),
      h("p", { class: "muted" }, invitation),
    ),
  );
}

function buildForm(query, models, gpus) {
  const value = (name) => query.get(name) ?? DEFAULTS[name];
  const text = (label, section, name, hint) =>
    field(label, h("input", { name, value: value(name), autocomplete: "off" }), {
      reports: `${section}.${name}`,
      hint,
    });
  const choice = (label, section, name, options) =>
    field(label, select({ name }, options, value(name)), { reports: `${section}.${name}` });
  return h(
    "form",
    { class: "card", "aria-label": "Job" },
    h("h1", null, "Plan a run"),
    modelFields(models, value),
    gpuFields(gpus, query),
    text("GPU counts", "cluster", "num_gpus", "One or a list. Leave empty to try 8, 16, 32 and so on."),
    h(
      "div",
      { class: "fields" },
      text("Sequence length", "train", "seq_len"),
      text("Global batch size", "train", "global_batch_size"),
      text("Total tokens", "train", "total_tokens"),
      choice("Precision", "train", "precision", ["bf16", "fp8", "fp4", "fp16", "fp32"]),
      choice("Framework", "software", "framework", ["megatron", "torchtitan", "deepspeed", "transformers", "generic"]),
      choice("Rank by", "search", "objective", OBJECTIVES),
    ),
    settingFields(query),
    h(
      "details",
      { open: Boolean(value("gpus_per_node") || value("scaleout_gbps")) },
      h("summary", null, "Network, if not the catalogue's"),
      h(
        "div",
        { class: "fields" },
        text("GPUs per node", "cluster", "gpus_per_node"),
        text("Scale-out Gbit/s", "cluster", "scaleout_gbps"),
      ),
    ),
    h(
      "div",
      { class: "field submit" },
      h("button", { class: "primary" }, "Find plans"),
      h("p", { class: "error", role: "alert" }),
    ),
  );
}

function modelFields(models, value) {
  const menu = select(
    { name: "model" },
    [[PASTED, "Paste a config…"], ...models.map(({ name }) => name)],
    value("model"),
  );
  const area = h("textarea", { name: "config", rows: 8, spellcheck: "false" }, value("config"));
  const config = field("Hugging Face config.json", area, { reports: "model" });
  const model = field("Model", menu, { reports: "model" });
  const update = () => {
    const chosen = models.find(({ name }) => name === menu.value);
    config.hidden = menu.value !== PASTED;
    model.querySelector(".hint").textContent = chosen ? describe(chosen) : "";
    model.dataset.reports = config.hidden ? "model" : "";
  };
  menu.addEventListener("change", update);
  update();
  return [model, config];
}

function describe({ total_params: total, active_params: active, num_layers: layers }) {
  return `${compact(total)} parameters${active < total ? `, ${compact(active)} active` : ""}, ${layers} layers`;
}

function gpuFields(gpus, query) {
  const names = gpus.map(({ name }) => name);
  const rows = h("div", { class: "field" });
  const add = h("button", { type: "button" }, "Add a GPU type");
  const addRow = (name, price) => {
    const menu = select({ name: "gpu", "aria-label": "GPU type" }, names, name);
    const remove = () => {
      row.remove();
      add.focus();
    };
    const row = h(
      "div",
      { class: "gpu-row" },
      menu,
      h("input", {
        name: "price",
        value: price,
        placeholder: "price",
        inputmode: "decimal",
        "aria-label": "Price per GPU-hour",
      }),
      h("button", { type: "button", "aria-label": "Remove this GPU type", onclick: remove }, "×"),
    );
    rows.append(row);
    return menu;
  };
  (query.has("gpu") ? query.getAll("gpu") : ["H100_80G_SXM"]).forEach((name, index) =>
    addRow(name, query.getAll("price")[index]),
  );
  add.addEventListener("click", () => {
    const taken = [...rows.querySelectorAll("select")].map((menu) => menu.value);
    addRow(names.find((name) => !taken.includes(name))).focus();
  });
  const legend = h("legend", null, "GPU types, and your price per GPU-hour");
  return h("fieldset", { class: "field gpus" }, legend, rows, h("p", { class: "error", role: "alert" }), add);
}

async function submit(form, signal) {
  const data = new FormData(form);
  const button = form.querySelector(".primary");
  const started = [];
  const notes = new Set();
  clearErrors(form);
  button.disabled = true;
  try {
    const jobs = jobsOf(data);
    while (started.length < jobs.length) {
      try {
        started.push((await request("/v1/searches", { body: jobs[started.length], notes, signal })).id);
      } catch (error) {
        if (error.status !== 429) throw error;
        button.textContent = `The queue is full: ${started.length} of ${jobs.length} searches started…`;
        await sleep(FULL_QUEUE_WAIT_MS);
      }
    }
    if (data.get("model") !== PASTED) data.delete("config");
    location.hash = address("/plan", [
      ...[...data].filter(([name, value]) => value || !name.includes(".")),
      ...started.map((id) => ["search", id]),
      ...[...notes].map((note) => ["note", note]),
    ]);
  } catch (error) {
    await Promise.allSettled(started.map((id) => request(`/v1/searches/${id}`, { method: "DELETE" })));
    if (signal.aborted) return;
    const problems = error.problems ?? [{ field: "", msg: error.message }];
    const aboutGpus = /^cluster\.(gpu|price_per_gpu_hour)\b/.test(problems[0].field);
    showErrors(form, problems, form.querySelector(aboutGpus ? ".gpus" : ".submit"))?.focus();
  } finally {
    Object.assign(button, { disabled: false, textContent: "Find plans" });
  }
}

/** Values go as they were typed: the service reads 8k and 15T, and says what is wrong. */
function jobsOf(data) {
  const refuse = (name, msg) => {
    throw new ApiError(422, [{ field: name, msg }]);
  };
  const take = (...names) => Object.fromEntries(names.map((name) => [name, data.get(name)]));
  let model = data.get("model");
  if (model === PASTED) {
    try {
      model = JSON.parse(data.get("config"));
    } catch (error) {
      refuse("model", `This is not JSON: ${error.message}`);
    }
  }
  // A comma separates counts, unless what follows it could only be thousands, as in 1,024. Results name their counts.
  const typed = data
    .get("num_gpus")
    .replace(/(\d),(0\d\d)\b/g, "$1$2")
    .split(/[\s,;]+/)
    .filter(Boolean);
  const counts = typed.length ? [...new Set(typed)] : [null];
  const gpus = new Map(data.getAll("gpu").map((gpu, index) => [gpu, data.getAll("price")[index].trim() || null]));
  if (!gpus.size) refuse("cluster.gpu", "Add at least one GPU type.");
  if (gpus.size < data.getAll("gpu").length) refuse("cluster.gpu", "A GPU type is listed twice.");
  if (gpus.size * counts.length > MAX_SEARCHES)
    refuse("cluster.num_gpus", `GPU types times counts may be ${MAX_SEARCHES} at most.`);
  return counts.flatMap((count) =>
    [...gpus].map(([gpu, price]) => ({
      model,
      cluster: { gpu, num_gpus: count, price_per_gpu_hour: price, ...take("gpus_per_node", "scaleout_gbps") },
      train: take("seq_len", "global_batch_size", "total_tokens", "precision"),
      software: take("framework"),
      search: { ...take("objective"), top: PLANS_PER_SEARCH },
      ...settingsOf(data),
    })),
  );
}
