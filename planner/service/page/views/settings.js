// A job's optional settings. Each is named as in a job file, and one that is left blank keeps its default.
import { h } from "../lib/dom.js";
import { field, select } from "../lib/fields.js";

const SWITCH = ["true", "false"];
// For each setting, its label and then its choices or a hint.
const GROUPS = {
  "Optimizer and fine-tuning": {
    "train.optimizer": ["Optimizer", ["adam", "muon"]],
    "train.optimizer_state_dtype": ["Optimizer state", ["fp32", "bf16", "int8"]],
    "train.gradient_dtype": ["Gradients", ["fp32", "bf16"]],
    "train.master_weights": ["fp32 master weights", SWITCH],
    "train.lora.rank": ["LoRA rank", "Empty: train all weights"],
    "train.lora.targets": ["LoRA targets", "all, attention, or q_proj, v_proj"],
    "train.lora.base_dtype": ["Frozen weights", ["bf16", "fp32", "nf4"]],
    "train.mean_document_len": ["Mean document length", "If sequences are packed"],
  },
  "Offload and recompute": {
    "layout.offload.optimizer": ["Offloaded optimizer", "A share, 0 to 1"],
    "layout.offload.weights": ["Offloaded weights", "A share, 0 to 1"],
    "layout.offload.activations": ["Offloaded activations", "A share, or module names"],
    "cluster.host_memory_gib": ["Host memory, GiB", "Of one host"],
    "layout.recompute_modules": ["Recomputed modules", "Such as mlp, layernorm"],
    "layout.pipeline_micro_batches": ["Micro-batches a flush", "Empty: the whole step"],
  },
  "Kernels and communication": {
    "software.fp8_recipe": ["fp8 recipe", ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"]],
    "software.fused_loss": ["Fused loss", SWITCH],
    "software.loss_kernel": ["Megatron's loss kernel", ["native", "te"]],
    "software.dispatcher": ["Expert dispatcher", ["alltoall", "allgather", "deepep", "hybridep"]],
    "software.cuda_graphs": ["CUDA graphs", ["none", "partial", "full"]],
    "software.cp_kind": ["Context parallelism", ["ring", "all_to_all", "all_gather"]],
  },
};
const SETTINGS = Object.assign({}, ...Object.values(GROUPS));

export function settingFields(query) {
  const setting = ([name, [label, choices]]) => {
    const value = query.get(name) ?? "";
    return Array.isArray(choices)
      ? field(label, select({ name }, [["", "default"], ...choices], value), { reports: name })
      : field(label, h("input", { name, value, autocomplete: "off" }), { reports: name, hint: choices });
  };
  return Object.entries(GROUPS).map(([title, settings]) =>
    h(
      "details",
      { open: Object.keys(settings).some((name) => query.get(name)) },
      h("summary", null, title),
      h("div", { class: "fields" }, Object.entries(settings).map(setting)),
    ),
  );
}

/** The settings that a form gives, as dotted keys of a job. */
export function settingsOf(data) {
  return Object.fromEntries([...data].filter(([name, value]) => name in SETTINGS && value.trim()));
}

/** Those that a job states, each as "label: value". */
export function statedSettings(job) {
  return Object.entries(SETTINGS).flatMap(([name, [label]]) => {
    const value = name.split(".").reduce((section, key) => section?.[key], job);
    return value == null || value === 0 || value.length === 0 ? [] : [`${label}: ${[value].flat().join(", ")}`];
  });
}
