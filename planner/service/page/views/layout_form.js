// The whole of a layout, as a form.
import { h } from "../lib/dom.js";
import { field, generalErrors, optionalField, select } from "../lib/fields.js";
import { SWITCH, typed } from "../lib/jobs.js";
import { REPLICAS_OUTERMOST } from "../lib/layouts.js";
import { SETTINGS } from "./settings.js";

const COUNTS = {
  num_gpus: "GPUs",
  dp: "Data (dp)",
  tp: "Tensor (tp)",
  pp: "Pipeline (pp)",
  vpp: "Chunks (vpp)",
  cp: "Context (cp)",
  ep: "Expert (ep)",
  etp: "Expert tp (etp)",
  micro_batch_size: "Micro-batch",
};
const MENUS = {
  zero: ["ZeRO", [0, 1, 2, 3]],
  recompute: ["Recompute", ["none", "selective", "full"]],
  schedule: ["Schedule", ["1f1b", "interleaved", "gpipe", "zb1p", "zb2p", "zbv", "dualpipe", "dualpipev"]],
};
const asInJobForm = (section, ...names) =>
  Object.fromEntries(names.map((name) => [name, SETTINGS[`${section}.${name}`]]));
// These may be left empty. Each has its label, and then its choices if it has any.
const BY_STAGE = {
  stage_layers: ["Layers in each chunk"],
  recompute_layers: ["Layers recomputed whole, by stage"],
  ...asInJobForm("layout", "recompute_modules", "offload.activations"),
};
const FURTHER = {
  shard_size: ["ZeRO shards"],
  sequence_parallel: ["Sequence parallel", SWITCH],
  ...asInJobForm("layout", "pipeline_micro_batches", "offload.optimizer", "offload.weights"),
  ...asInJobForm("software", "tp_overlap", "dp_overlap", "ep_overlap", "fused_loss"),
  ...asInJobForm("software", "loss_kernel", "dispatcher", "cuda_graphs", "cp_kind"),
  gpus_per_rack: ["GPUs at work in a rack"],
  idle_gpus: ["Idle GPUs"],
  rank_order: ["Rank order", ["tp-cp-dp-pp", REPLICAS_OUTERMOST]],
};
const SHORT_VALUE_LENGTH = 36;
const ALWAYS_STATED = ["shard_size", "sequence_parallel"];
const FOR_EXPERTS = ["ep", "etp", "ep_overlap", "dispatcher"];

export const LABELS = {
  ...COUNTS,
  ...Object.fromEntries(Object.entries({ ...MENUS, ...BY_STAGE, ...FURTHER }).map(([name, [label]]) => [name, label])),
};
export const mayBeEmpty = (name) => !(name in COUNTS);

export function layoutForm(plan, values) {
  const hasExperts = plan.stages.some((stage) => stage.expert_params > 0);
  const fields = (group, make) =>
    Object.entries(group)
      .filter(([name]) => hasExperts || !FOR_EXPERTS.includes(name))
      .map(([name, about]) => make(name, about, name === "num_gpus" ? "cluster.num_gpus" : `layout.${name}`));
  const count = (name, label, reports) => field(label, stepper(name, label, values[name]), { reports });
  const menu = (name, [label, options], reports) => field(label, select({ name }, options, values[name]), { reports });
  const optional = (name, [label, choices], reports) => {
    const blank = name in plan.job.software ? `${plan.job.software[name]}, as the job` : "default";
    const made = optionalField(name, label, typed(values[name]), choices, { blank, reports });
    made.classList.toggle("long", typed(values[name]).length > SHORT_VALUE_LENGTH);
    return made;
  };
  return h(
    "form",
    { class: "stack", "aria-label": "Layout" },
    h("div", { class: "fields tight" }, fields(COUNTS, count), fields(MENUS, menu)),
    h("div", { class: "fields wide" }, fields(BY_STAGE, optional)),
    h(
      "details",
      { open: Object.keys(FURTHER).some((name) => !ALWAYS_STATED.includes(name) && typed(values[name])) },
      h("summary", null, "Sharding, offload, switches and placement"),
      h("div", { class: "fields" }, fields(FURTHER, optional)),
    ),
    generalErrors(),
  );
}

/** Shows what was estimated, except in the field that is being typed in, and marks what departs from `stored`. */
export function showValues(form, values, stored, typedIn) {
  for (const input of form.querySelectorAll("[name]")) {
    const value = typed(values[input.name]);
    if (input !== typedIn) input.value = value;
    input.closest(".field").classList.toggle("changed", value !== typed(stored[input.name]));
  }
  // The menu sets what every layer does, so with some layers recomputed whole its "none" would mislead.
  const none = form.querySelector("[name=recompute] [value=none]");
  none.textContent = values.recompute_layers.some(Boolean) ? "by stage" : "none";
}

/** Degrees mostly double and halve, so the buttons and the arrow keys do that. Any number can be typed. */
function stepper(name, label, value) {
  const input = h("input", { name, value, inputmode: "numeric", autocomplete: "off" });
  const scale = (factor) => {
    input.value = Math.max(Math.floor(input.value * factor) || 1, 1);
    input.dispatchEvent(new Event("input", { bubbles: true }));
  };
  input.addEventListener("keydown", (event) => {
    const factor = { ArrowUp: 2, ArrowDown: 0.5 }[event.key];
    if (!factor) return;
    event.preventDefault();
    scale(factor);
  });
  const button = (sign, verb, factor) =>
    h("button", { type: "button", tabindex: -1, title: `${verb} ${label}`, onclick: () => scale(factor) }, sign);
  return h("div", { class: "stepper" }, button("−", "Halve", 0.5), input, button("+", "Double", 2));
}
