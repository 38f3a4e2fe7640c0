// A job's optional settings. Each is named as in a job file, and one that is left blank keeps its default.
import { fieldGroup, optionalField } from "../lib/fields.js";
import { SWITCH, dotted, typed } from "../lib/jobs.js";

const NO = [["false", "No"]];
// For each setting: its label, its choices, a hint, and what the default is called among the choices.
const GROUPS = {
  Search: {
    "search.refine": ["Tune each layout", NO, "Its split, recompute and switches. No is quicker.", "Yes"],
    "search.distinct": ["One plan a mesh", NO, "A mesh is dp, tp, pp, cp and ep", "Yes"],
    "search.use_all_gpus": ["Use all GPUs", NO, "No: up to that many", "Yes"],
    "search.batch_tolerance": ["Batch tolerance", null, "How far the batch may move, such as 2%"],
    "search.top": ["Plans to list", null, "For each GPU type and count"],
    "search.time_budget_s": ["Time budget, s", null, "For each search"],
  },
  "Network, racks and pods": {
    "cluster.gpus_per_node": ["GPUs per node", null, "Or per NVLink rack. Empty: the catalogue's"],
    "cluster.scaleout_gbps": ["Scale-out Gbit/s", null, "Of one GPU"],
    "cluster.pod_gpus": ["GPUs per pod", null, "A non-blocking block. Empty: all"],
    "cluster.oversubscription": ["Oversubscription", null, "Between pods; 3 leaves a third"],
  },
  "Optimizer and fine-tuning": {
    "train.optimizer": ["Optimizer", ["adam", "muon"]],
    "train.optimizer_state_dtype": ["Optimizer state", ["fp32", "bf16", "int8"]],
    "train.gradient_dtype": ["Gradients", ["fp32", "bf16"]],
    "train.master_weights": ["fp32 master weights", SWITCH],
    "train.lora.rank": ["LoRA rank", null, "Empty: train all weights"],
    "train.lora.targets": ["LoRA targets", null, "all, attention, or q_proj, v_proj"],
    "train.lora.base_dtype": ["Frozen weights", ["bf16", "fp32", "nf4"]],
    "train.mean_document_len": ["Mean document length", null, "If sequences are packed"],
  },
  "Offload and recompute": {
    "layout.offload.optimizer": ["Offloaded optimizer", null, "A share, 0 to 1"],
    "layout.offload.weights": ["Offloaded weights", null, "A share, 0 to 1"],
    "layout.offload.activations": ["Offloaded activations", null, "A share, or module names"],
    "cluster.host_memory_gib": ["Host memory, GiB", null, "Of one host"],
    "layout.recompute_modules": ["Recomputed modules", null, "Such as mlp, layernorm"],
    "layout.pipeline_micro_batches": ["Micro-batches a flush", null, "Empty: the whole step"],
  },
  "Kernels and communication": {
    "software.fp8_recipe": ["fp8 recipe", ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"]],
    "software.tp_overlap": ["tp overlap", SWITCH],
    "software.dp_overlap": ["dp overlap", SWITCH],
    "software.ep_overlap": ["ep overlap", SWITCH],
    "software.fused_loss": ["Fused loss", SWITCH],
    "software.loss_kernel": ["Megatron's loss kernel", ["native", "te"]],
    "software.dispatcher": ["Expert dispatcher", ["alltoall", "allgather", "deepep", "hybridep"]],
    "software.cuda_graphs": ["CUDA graphs", ["none", "partial", "full"]],
    "software.cp_kind": ["Context parallelism", ["ring", "all_to_all", "all_gather"]],
  },
};
export const SETTINGS = Object.assign({}, ...Object.values(GROUPS));

/** A group is unfolded where `job` departs from `usual`. */
export function settingFields(job, usual) {
  const setting = ([name, [label, choices, hint, blank]]) =>
    optionalField(name, label, typed(job[name]), choices, { hint, blank });
  return Object.entries(GROUPS).map(([title, settings]) =>
    fieldGroup(
      title,
      Object.keys(settings).some((name) => name in job && typed(job[name]) !== typed(usual[name])),
      Object.entries(settings).map(setting),
    ),
  );
}

/** What a stored job states beside its layout, each as "label: value". */
export function statedSettings({ cluster, train, software }) {
  const keys = dotted({ cluster, train, software });
  return Object.entries(SETTINGS).flatMap(([name, [label]]) => (name in keys ? `${label}: ${typed(keys[name])}` : []));
}
