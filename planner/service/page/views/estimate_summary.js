// One estimate in words and figures.
import { card, facts, figures, h, notice } from "../lib/dom.js";
import { compact, gib, money, number, percent, range, seconds, signedPercent, whole } from "../lib/format.js";
import { REPLICAS_OUTERMOST, choices, doubts, wholeRun, withoutRuleName } from "../lib/layouts.js";

export function verdicts(estimate) {
  const worst = estimate.stages.findIndex((stage) => stage.peak_memory_gib === estimate.peak_memory_gib);
  const [part, size] = Object.entries(estimate.stages[worst].memory_gib).sort((a, b) => b[1] - a[1])[0];
  const needs = `stage ${worst} needs ${gib(estimate.peak_memory_gib)} of ${gib(estimate.capacity_gib)}`;
  const overflow = `Does not fit: ${needs}. The largest part is ${part}, at ${gib(size)}.`;
  const warning = (text) => {
    const rule = !estimate.launchable && text !== withoutRuleName(text);
    return notice(rule ? `Will not launch: ${withoutRuleName(text)}.` : text, rule || !estimate.fits ? "bad" : "");
  };
  return [estimate.peak_memory_gib > estimate.capacity_gib && notice(overflow, "bad"), estimate.warnings.map(warning)];
}

/** With a `baseline`, each figure also says how far it has moved from that estimate. */
export function keyFigures(estimate, job, baseline) {
  const [now, before] = [estimate, baseline].map((each) => each && { ...each, ...wholeRun(each) });
  const figure = (name, key, format, remark) => {
    if (now[key] == null) return [];
    const relative = before?.[key] && format !== percent ? `${signedPercent(now[key] / before[key] - 1)}, ` : "";
    const change = before && h("span", { class: "change" }, `${relative}was ${format(before[key])}`);
    return [[name, format(now[key]), [remark, change]]];
  };
  const likely = `likely ${range(estimate.step_time_interval_s, seconds)}`;
  const failures = estimate.with_failures ? ", with failures" : "";
  const items = [
    ...figure("Step time", "step_time_s", seconds, estimate.expected_step_time_s ? "on paper" : likely),
    ...figure("Expected step", "expected_step_time_s", seconds, likely),
    ...figure("Peak memory", "peak_memory_gib", gib, `of ${gib(estimate.capacity_gib)}`),
    ...(estimate.layout.offload ? figure("Host memory", "host_memory_gib", gib, "on the fullest host") : []),
    ...figure("MFU", "mfu", percent, `${compact(estimate.tokens_per_s)} tokens/s`),
    ...figure("Days", "train_days", number, `on paper${failures}`),
    ...figure("GPU-hours", "gpu_hours", compact, `on ${whole(estimate.num_gpus)} GPUs`),
    ...figure("Cost", "cost", money, `at ${money(job.cluster.price_per_gpu_hour)} a GPU-hour`),
  ];
  return h(
    "section",
    { class: "card", "aria-label": "Estimate", "aria-live": "polite" },
    figures(items),
    h("p", null, `${choices(estimate.layout)}.`),
    doubts(estimate),
  );
}

const span = ([first, last]) => (last > first ? `${first}–${last}` : String(first));

/** Nothing for servers in one pod that are all at work. */
export function placementCard({ placement: seats, num_gpus: total }) {
  if (!seats) return null;
  const islands = (count, each, across) =>
    count === 1
      ? `1, with ${whole(each)} GPUs at work`
      : `${whole(count)}, with up to ${whole(each)} GPUs at work in each; crossed by ${across.join(", ")}`;
  const byStage = (name, spans) =>
    new Set(spans.map(span)).size > 1 && [name, spans.map((each, stage) => `${stage} in ${span(each)}`).join(", ")];
  const items = [
    seats.racks && ["Racks", islands(seats.racks, seats.gpus_per_rack, seats.across_racks)],
    byStage("Stages by rack", seats.stage_racks),
    seats.pods > 1 && ["Pods", islands(seats.pods, seats.gpus_per_pod, seats.across_pods)],
    byStage("Stages by pod", seats.stage_pods),
    seats.rank_order === REPLICAS_OUTERMOST && ["Rank order", `${seats.rank_order}: a replica's stages lie together`],
    seats.idle_gpus && ["Idle", `${whole(seats.idle_gpus)} of ${whole(total)} GPUs, paid for`],
  ].filter(Boolean);
  return items.length > 0 && card("Placement", "Racks and pods are numbered in the order of the ranks.", facts(items));
}
