// A stored plan with some of its choices changed. Edits are texts by dotted key; an empty one asks for the default.
import { request } from "../lib/api.js";
import { dotted, filtered, typed } from "../lib/jobs.js";
import { LABELS } from "./layout_form.js";

// A value that no longer suits once one of these has changed goes back to its default.
const DEPENDS_ON = {
  dp: ["num_gpus", "tp", "pp", "cp", "idle_gpus", "gpus_per_rack"],
  idle_gpus: ["num_gpus", "gpus_per_rack"],
  shard_size: ["num_gpus", "tp", "pp", "cp", "zero", "idle_gpus", "gpus_per_rack"],
  sequence_parallel: ["tp"],
  stage_layers: ["pp", "vpp", "schedule"],
  recompute_layers: ["pp", "vpp", "schedule", "recompute"],
  pipeline_micro_batches: ["pp"],
  schedule: ["vpp"],
  vpp: ["schedule"],
};
// Those of them that were chosen for their own sake, so that their loss is worth a word.
const TUNED = ["stage_layers", "recompute_layers", "shard_size", "pipeline_micro_batches"];

export const valuesOf = ({ num_gpus, layout }) => ({ num_gpus, ...filtered(dotted(layout), (_, it) => it != null) });
export const isEdited = (edits) => Object.keys(edits).length > 0;

function isReset(name, edits) {
  const isUnpipelined = edits.pp === "1" && (name === "vpp" || name === "schedule");
  return isUnpipelined || (DEPENDS_ON[name] ?? []).some((other) => other in edits);
}

export function editsIn(query, prefix = "") {
  const given = Object.keys(LABELS).filter((name) => name !== "dp" && query.has(prefix + name));
  return Object.fromEntries(given.map((name) => [name, query.get(prefix + name)]));
}

/** The latest edit outranks the earlier ones that depend on it. `shown` has the values that the form showed. */
export function withEdit(plan, edits, name, value, shown) {
  if (name === "dp") {
    const idle = Math.round((shown.idle_gpus ?? 0) * (shown.gpus_per_rack ? value / shown.dp : 1)); // racks keep their share
    const count = value * shown.tp * shown.pp * shown.cp + idle;
    const resized = withEdit(plan, edits, "num_gpus", Number.isInteger(count) ? String(count) : value, shown);
    return idle && "num_gpus" in resized ? { ...resized, idle_gpus: String(idle) } : resized;
  }
  const next = { ...filtered(edits, (other) => !isReset(other, { [name]: value })), [name]: value };
  if (value === typed(valuesOf(plan)[name]) && !isReset(name, next)) delete next[name];
  else if (name === "schedule" && value === "interleaved") next.vpp = String(Math.max(shown.vpp, 2));
  return next;
}

function jobWith(plan, { num_gpus, ...layout }) {
  const stated = filtered(layout, (_, value) => value !== "");
  return { ...plan.job, cluster: { ...plan.job.cluster, num_gpus }, layout: stated };
}

export function editedJob(plan, edits) {
  const kept = filtered(valuesOf(plan), (name) => !isReset(name, edits));
  return jobWith(plan, { ...kept, ...edits });
}

/** By the cost table and the constants of today, which need not be those that priced the stored plan. */
export const estimateAnew = (plan, edits, signal, notes) =>
  request("/v1/estimate", { body: editedJob(plan, edits), signal, notes });

/** The tuned values that the edits reset, and the stored layout's estimate without them. Null if there are none. */
export async function lostTuning(plan, edits, signal) {
  const stored = valuesOf(plan);
  const reset = TUNED.filter((name) => isReset(name, edits) && !(name in edits));
  if (!reset.length) return null;
  const body = jobWith(
    plan,
    filtered(stored, (name) => !reset.includes(name)),
  );
  const estimate = await request("/v1/estimate", { body, signal });
  const names = reset.filter((name) => typed(valuesOf(estimate)[name]) !== typed(stored[name]));
  return names.length ? { names, estimate } : null;
}
