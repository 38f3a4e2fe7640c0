// A stored plan with some of its choices changed.
import { request } from "../lib/api.js";

export const AXES = ["tp", "pp", "cp", "ep", "etp", "vpp", "micro_batch_size", "zero", "recompute", "schedule"];
// A stored value that no longer suits once one of these has changed goes back to its default.
const DEPENDS_ON = {
  dp: ["num_gpus", "tp", "pp", "cp"],
  shard_size: ["num_gpus", "tp", "pp", "cp", "zero"],
  sequence_parallel: ["tp"],
  stage_layers: ["pp", "vpp", "schedule"],
  recompute_layers: ["pp", "vpp", "schedule", "recompute"],
  pipeline_micro_batches: ["pp"],
  schedule: ["vpp"],
  vpp: ["schedule"],
};

export function editsIn(query, prefix = "") {
  const given = ["num_gpus", ...AXES].filter((name) => query.has(prefix + name));
  return Object.fromEntries(given.map((name) => [name, query.get(prefix + name)]));
}

export function editedJob({ job }, edits) {
  const { num_gpus = job.cluster.num_gpus, ...axes } = edits;
  const kept = Object.entries(job.layout).filter(([name]) => !DEPENDS_ON[name]?.some((other) => other in edits));
  const unpipelined = axes.pp === "1" ? { vpp: null, schedule: null } : {};
  return {
    ...job,
    cluster: { ...job.cluster, num_gpus },
    layout: { ...Object.fromEntries(kept), ...unpipelined, ...axes },
  };
}

/** Without edits, the estimate as it was stored. */
export async function editedEstimate(plan, edits, signal) {
  return Object.keys(edits).length ? request("/v1/estimate", { body: editedJob(plan, edits), signal }) : plan;
}
