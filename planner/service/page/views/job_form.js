// A job as a form, and back. Values go as they were typed: the service reads 8k and 15T, and says what is wrong.
import { h } from "../lib/dom.js";
import { field, fieldGroup, generalErrors, optionalField, select, showErrors } from "../lib/fields.js";
import { compact } from "../lib/format.js";
import { FRAMEWORKS, filtered, keyLines, parseKeyLines, refuse, shortened, typed } from "../lib/jobs.js";
import { GPU, PRICE, atItsRow, gpuKeys, gpuRows } from "./gpu_rows.js";
import { SETTINGS, settingFields } from "./settings.js";

const PASTED = "(pasted)";
const OTHER_KEYS = "other_keys";
export const OBJECTIVES = { time: "Time", cost: "Cost", gpu_hours: "GPU-hours", balanced: "Time × GPU-hours" };
const COUNTS = "cluster.num_gpus";
const TEXTS = {
  "train.seq_len": "Sequence length",
  "train.global_batch_size": "Global batch size",
  "train.total_tokens": "Total tokens",
};
// The first choice of each is a job's default.
const MENUS = {
  "train.precision": ["Precision", ["bf16", "fp8", "fp4", "fp16", "fp32"]],
  "software.framework": ["Framework", FRAMEWORKS],
  "search.objective": ["Rank by", Object.entries(OBJECTIVES)],
};
const FIELD_KEYS = [COUNTS, ...Object.keys({ ...TEXTS, ...MENUS, ...SETTINGS })];
const EXAMPLE = {
  model: "llama-3.1-70b",
  [GPU]: "H100_80G_SXM",
  [COUNTS]: "256, 512, 1024",
  "train.seq_len": 8192,
  "train.global_batch_size": 1024,
  "train.total_tokens": "2T",
  "search.top": 5,
};

/** The example, with what an address gives: `train.seq_len=4096`, or for short `seq_len=4096`. */
export function jobInAddress(query) {
  const job = { ...EXAMPLE };
  for (const [name, value] of query) {
    const key = ["model", ...FIELD_KEYS].find((each) => each === name || each.endsWith(`.${name}`));
    if (key) job[key] = value;
  }
  if (query.has("gpu")) job[GPU] = query.getAll("gpu");
  job[PRICE] = Object.fromEntries([job[GPU]].flat().map((gpu, index) => [gpu, query.getAll("price")[index]]));
  return job;
}

/** `job` has dotted keys. Those without a field of their own stand under "Other keys", so none is lost. */
export function jobFields(job, models, gpus) {
  const text = ([name, label], hint) => optionalField(name, label, shortened(job[name]), null, { hint });
  const menu = ([name, [label, options]]) => field(label, select({ name }, options, job[name]), { reports: name });
  const others = keyLines(filtered(job, (key) => !["model", GPU, PRICE, ...FIELD_KEYS].includes(key)));
  const area = h("textarea", { name: OTHER_KEYS, rows: 4, spellcheck: "false" }, others.join("\n"));
  const otherHint = "Any of a job file's. One a line, such as layout.tp: 4";
  return [
    h("h1", null, "Plan a run"),
    modelFields(job.model, models),
    gpuRows(job, gpus),
    text([COUNTS, "GPU counts"], "One, or a list with a space after each comma. Empty: 8, 16, 32 and so on."),
    h(
      "div",
      { class: "fields" },
      Object.entries(TEXTS).map((each) => text(each)),
      Object.entries(MENUS).map(menu),
    ),
    settingFields(job, EXAMPLE),
    fieldGroup("Other keys", others.length > 0, field("Job keys", area, { reports: OTHER_KEYS, hint: otherHint })),
    h("button", { class: "primary" }, "Find plans"),
    generalErrors(),
  ];
}

function modelFields(given, models) {
  const isPasted = typeof given !== "string";
  const names = [[PASTED, "Paste a config…"], ...models.map(({ name }) => name)];
  const menu = select({ name: "model" }, names, isPasted ? PASTED : given);
  const area = h("textarea", { name: "config", rows: 8, spellcheck: "false" }, isPasted && typed(given));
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

export function jobOf(form) {
  const data = Object.fromEntries(new FormData(form));
  const job = {
    model: data.model === PASTED ? parseConfig(data.config) : data.model,
    ...gpuKeys(form),
    ...filtered(data, (key, value) => FIELD_KEYS.includes(key) && value.trim()),
  };
  const others = parseKeyLines(data[OTHER_KEYS], OTHER_KEYS);
  const twice = Object.keys(others).find((key) => key in job);
  return twice ? refuse(OTHER_KEYS, `${twice} has a field of its own, above.`) : { ...job, ...others };
}

function parseConfig(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    return refuse("model", `This is not JSON: ${error.message}`);
  }
}

export function showJobErrors(form, problems) {
  const placed = problems.map((problem) => atItsRow(problem, form));
  showErrors(form, placed, form.querySelector(".general"))?.focus();
}
