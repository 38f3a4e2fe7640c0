// Two plans side by side.
import { request } from "../lib/api.js";
import { chart } from "../lib/charts.js";
import { address, badge, card, h, notice, table } from "../lib/dom.js";
import { bytes, compact, degrees, number, percent, seconds, signedPercent, whole } from "../lib/format.js";
import { editedEstimate, editsIn } from "./edits.js";
import { TIME_PARTS, memoryCard } from "./estimate_charts.js";

// Name, value, format, and the direction that is better, if one is.
const FIGURES = [
  ["Step time", (estimate) => estimate.step_time_s, seconds, -1],
  ["Tokens/s", (estimate) => estimate.tokens_per_s, compact, 1],
  ["MFU", (estimate) => estimate.mfu, percent, 1],
  ["Days", (estimate) => estimate.train_days, number, -1],
  ["GPU-hours", (estimate) => estimate.gpu_hours, compact, -1],
  ["Cost", (estimate) => estimate.cost, compact, -1],
  ["Peak memory, GiB", (estimate) => estimate.peak_memory_gib, number, 0],
  ["Scale-up traffic", (estimate) => estimate.traffic_bytes.by_link.scaleup, bytes, 0],
  ["Scale-out traffic", (estimate) => estimate.traffic_bytes.by_link.scaleout, bytes, 0],
];
const SETTINGS = ["model", "gpu", "num_gpus", "framework", "precision", "seq_len", "global_batch_size"];

export async function compareView({ root, query, signal }) {
  const sides = await Promise.all(["a", "b"].map((side) => loadSide(side, query, signal)));
  const [a, b] = sides.map(({ estimate }) => estimate);
  const ceiling = Math.max(a.peak_memory_gib, b.peak_memory_gib, a.capacity_gib, b.capacity_gib);
  const sideBySide = (cell) => sides.map(({ name, estimate }) => [name, (row) => cell(row, estimate)]);
  const figureColumns = [
    ["Figure", ([name]) => name, "left"],
    ...sideBySide(([, value, format], estimate) => format(value(estimate))),
    ["B against A", (row) => change(row, a, b)],
  ];
  const setting = (name, estimate) => String(estimate.layout[name] ?? estimate[name]).replaceAll(",", ", ");
  const differing = [...SETTINGS, ...Object.keys(a.layout)].filter((name) => setting(name, a) !== setting(name, b));
  const settingColumns = [["Setting", (name) => name], ...sideBySide(setting)].map((column) => [...column, "left"]);
  root.append(
    h("h1", null, "Compare two plans"),
    h("div", { class: "pair" }, sides.map(sideCard)),
    h(
      "div",
      { class: "pair" },
      card(
        "Figures",
        null,
        table(
          "Figures",
          figureColumns,
          FIGURES.filter(([, value]) => value(a) != null || value(b) != null),
        ),
      ),
      card("What differs", null, differing.length ? table("What differs", settingColumns, differing) : "Nothing."),
    ),
    timeCard(sides),
    h(
      "div",
      { class: "pair" },
      sides.map(({ name, estimate }) => memoryCard(estimate, `Memory per stage of ${name}`, ceiling)),
    ),
  );
}

async function loadSide(side, query, signal) {
  if (!/^\d+$/.test(query.get(side))) throw new Error("Tick two plans in a list of plans to compare them.");
  const plan = await request(`/v1/plans/${query.get(side)}`, { signal });
  const edits = editsIn(query, `${side}.`);
  return { name: side.toUpperCase(), plan, edits, estimate: await editedEstimate(plan, edits, signal) };
}

function sideCard({ name, plan, edits, estimate }) {
  const link = h("a", { href: address(`/plans/${plan.plan_id}`, edits) }, degrees(estimate.layout));
  return card(
    `${name}: plan ${plan.plan_id}${estimate === plan ? "" : ", changed"}`,
    `${estimate.model} on ${whole(estimate.num_gpus)} × ${estimate.gpu}`,
    h("div", { class: "row" }, link, estimate === plan && plan.stale && badge("stale")),
    !estimate.fits && notice("It does not fit in memory.", "bad"),
    !estimate.launchable && notice(estimate.warnings.join(" "), "bad"),
  );
}

function change([, value, , direction], a, b) {
  if (!value(a) || value(b) == null) return "";
  const fraction = value(b) / value(a) - 1;
  const verdict = Math.abs(fraction) < 5e-4 || !direction ? null : fraction * direction > 0 ? "better" : "worse";
  return h("span", { class: verdict }, signedPercent(fraction));
}

function timeCard(sides) {
  const series = Object.entries(TIME_PARTS)
    .map(([part, name]) => ({
      name,
      type: "bar",
      stack: "time",
      barMaxWidth: 32,
      data: sides.map(({ estimate }) => estimate.time_breakdown_s[part]),
    }))
    .filter(({ data }) => data.some((value) => value > 0));
  const option = {
    legend: {},
    tooltip: { trigger: "axis", valueFormatter: seconds },
    xAxis: { type: "value", name: "Seconds" },
    yAxis: { type: "category", inverse: true, data: sides.map(({ name }) => name) },
    series,
  };
  return card("Where each step's time goes", null, chart("Where each step's time goes", 180, option));
}
