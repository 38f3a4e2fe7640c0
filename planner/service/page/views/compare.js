// Two plans side by side.
import { request } from "../lib/api.js";
import { chart } from "../lib/charts.js";
import { address, badge, card, h, notice, row, table } from "../lib/dom.js";
import { MISSING, bytes, compact, money, number, percent, seconds, signedPercent } from "../lib/format.js";
import { dotted, filtered, shortened } from "../lib/jobs.js";
import { cluster, datasheetBadge, layoutCell, wholeRun } from "../lib/layouts.js";
import { editsIn, estimateAnew, isEdited } from "./edits.js";
import { memoryCard, timeParts } from "./estimate_charts.js";
import { verdicts } from "./estimate_summary.js";

// Name, value, format, and the direction that is better, if one is.
const FIGURES = [
  ["Step time", (estimate) => estimate.step_time_s, seconds, -1],
  ["Expected step", (estimate) => estimate.expected_step_time_s, seconds, -1],
  ["Slow end of the likely range", (estimate) => estimate.step_time_interval_s[1], seconds, -1],
  ["Tokens/s", (estimate) => estimate.tokens_per_s, compact, 1],
  ["MFU", (estimate) => estimate.mfu, percent, 1],
  ["Days", (estimate) => wholeRun(estimate).train_days, number, -1],
  ["GPU-hours", (estimate) => wholeRun(estimate).gpu_hours, compact, -1],
  ["Cost", (estimate) => wholeRun(estimate).cost, money, -1],
  ["Peak memory, GiB", (estimate) => estimate.peak_memory_gib, number, 0],
  ["Scale-up traffic", (estimate) => estimate.traffic_bytes.by_link.scaleup, bytes, 0],
  ["Scale-out traffic", (estimate) => estimate.traffic_bytes.by_link.scaleout, bytes, 0],
];

export async function compareView({ root, query, signal }) {
  const sides = await loadSides(query, signal);
  const [a, b] = sides.map(({ estimate }) => estimate);
  const ceiling = Math.max(a.peak_memory_gib, b.peak_memory_gib, a.capacity_gib, b.capacity_gib);
  const isSameWork = new Set(sides.map(workOf)).size === 1;
  const figure = ([, value, format], estimate) => (value(estimate) == null ? MISSING : format(value(estimate)));
  const columns = [
    ["Figure", ([name]) => name, "left"],
    ...sides.map(({ name, estimate }) => [name, (each) => figure(each, estimate)]),
    ["B against A", (each) => change(each, a, b, isSameWork)],
  ];
  const figures = FIGURES.filter(([, value]) => value(a) != null || value(b) != null);
  const caveat = isSameWork ? null : "The plans differ in model, batch or tokens, so neither is marked as better.";
  const figuresCard = card("Figures", caveat, table("Figures", columns, figures));
  const anew = h("a", { href: address("/compare", [...query, ["anew", "true"]]) }, "Estimate both anew");
  const hasStale = sides.some(({ plan, estimate }) => plan === estimate && plan.stale);
  root.append(
    h("h1", null, "Compare two plans"),
    ...(hasStale ? [notice(["A stale plan has the figures of an earlier cost table. ", anew])] : []),
    h("div", { class: "pair" }, sides.map(sideCard)),
    h("div", { class: "pair" }, figuresCard, differencesCard(sides)),
    timeCard(sides),
    h(
      "div",
      { class: "pair" },
      sides.map(({ name, estimate }) => memoryCard(estimate, `Memory per stage of ${name}`, ceiling)),
    ),
  );
}

const workOf = ({ plan, estimate }) =>
  [estimate.model, estimate.seq_len, estimate.global_batch_size, plan.job.train.total_tokens].join();

/** A changed plan has today's prices, so then the other is estimated anew as well. */
function loadSides(query, signal) {
  const edits = { a: editsIn(query, "a."), b: editsIn(query, "b.") };
  const isAnew = query.has("anew") || Object.values(edits).some(isEdited);
  const load = async ([side, own]) => {
    if (!/^\d+$/.test(query.get(side))) throw new Error("Tick two plans in a list of plans to compare them.");
    const plan = await request(`/v1/plans/${query.get(side)}`, { signal });
    const estimate = isAnew ? await estimateAnew(plan, own, signal) : plan;
    return { name: side.toUpperCase(), plan, edits: own, estimate };
  };
  return Promise.all(Object.entries(edits).map(load));
}

function sideCard({ name, plan, edits, estimate }) {
  const remark = isEdited(edits) ? ", changed" : estimate === plan ? "" : ", estimated anew";
  return card(
    `${name}: plan ${plan.plan_id}${remark}`,
    `${estimate.model} on ${cluster(estimate)}`,
    layoutCell(estimate.layout, address(`/plans/${plan.plan_id}`, edits)),
    row(estimate === plan && plan.stale && badge("stale"), datasheetBadge(plan)),
    verdicts(estimate),
  );
}

/** All that an estimate rests on. A model's or a GPU's own figures count only where the names are the same. */
function inputsOf({ plan: { job }, estimate }, other) {
  const { name, model, ...sections } = job;
  const gpu = estimate.gpu === other.gpu ? job.cluster.gpu : estimate.gpu;
  const inputs = dotted({
    model: estimate.model === other.model ? model : estimate.model,
    ...sections,
    cluster: { ...job.cluster, gpu, num_gpus: estimate.num_gpus },
    layout: estimate.layout,
    "cost table": estimate.cost_table_id ?? "built-in",
  });
  return filtered(inputs, (key, value) => !(key.startsWith("layout.offload.") && value === 0));
}

function differencesCard([a, b]) {
  const inputs = [inputsOf(a, b.estimate), inputsOf(b, a.estimate)];
  const text = (side, key) => shortened(inputs[side][key]) || MISSING;
  const differing = Object.keys({ ...inputs[0], ...inputs[1] })
    .filter((key) => text(0, key) !== text(1, key))
    .sort((one, other) => one.startsWith("layout.") - other.startsWith("layout."));
  const columns = [
    ["Setting", (key) => key, "left"],
    ["A", (key) => text(0, key), "wrap"],
    ["B", (key) => text(1, key), "wrap"],
  ];
  return card("What differs", null, differing.length ? table("What differs", columns, differing) : "Nothing.");
}

function change([, value, , direction], a, b, isSameWork) {
  if (!value(a) || value(b) == null) return "";
  const fraction = value(b) / value(a) - 1;
  const isJudged = isSameWork && direction !== 0 && Math.abs(fraction) >= 5e-4;
  const verdict = isJudged && (fraction * direction > 0 ? "better" : "worse");
  return h("span", { class: verdict }, signedPercent(fraction));
}

function timeCard(sides) {
  const series = timeParts(...sides.map(({ estimate }) => estimate)).map(([part, name]) => ({
    name,
    type: "bar",
    stack: "time",
    barMaxWidth: 32,
    data: sides.map(({ estimate }) => estimate.time_breakdown_s[part] ?? 0),
  }));
  const option = {
    legend: {},
    tooltip: { trigger: "axis", valueFormatter: seconds },
    xAxis: { type: "value", name: "Seconds" },
    yAxis: { type: "category", inverse: true, data: sides.map(({ name }) => name) },
    series,
  };
  return card("Where each step's time goes", null, chart("Where each step's time goes", 180, option));
}
