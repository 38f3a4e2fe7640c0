// Time against cost, for each GPU type and count.
import { chart, tooltip } from "../lib/charts.js";
import { card } from "../lib/dom.js";
import { compact, currency, money, number, tick, whole } from "../lib/format.js";
import { cluster, degrees } from "../lib/layouts.js";
import { planAddress } from "./plan_table.js";

const WIDEST_LINEAR_RATIO = 20;
// Of each axis, the first that every plan has: its name, its value and its format.
const TIMES = [
  ["Days", (plan) => plan.train_days, number],
  ["Seconds a step", (plan) => plan.step_time_s, number],
];
const COSTS = [
  ["cost", (plan) => plan.cost, money],
  ["cost of 1B tokens", (plan) => plan.cost_per_billion_tokens, money],
  ["GPU-hours", (plan) => plan.gpu_hours, compact],
  ["GPU-seconds a step", (plan) => plan.step_time_s * plan.num_gpus, compact],
];

export function frontierCard(plans, colour) {
  const [[xName, x, xText], [yName, y, yText]] = [TIMES, COSTS].map((axes) =>
    axes.find(([, value]) => plans.every((plan) => value(plan) != null)),
  );
  const point = (plan) => ({ value: [x(plan), y(plan)], name: whole(plan.num_gpus), index: plans.indexOf(plan) });
  const series = [...Map.groupBy(plans, ({ gpu }) => gpu)].flatMap(([gpu, unsorted]) => {
    const own = unsorted.toSorted((a, b) => x(a) - x(b));
    const best = own.filter((plan) => plan === own.find(({ num_gpus: count }) => count === plan.num_gpus));
    const look = { name: own[0].datasheet_only ? `${gpu} (datasheet only)` : gpu, color: colour(gpu) };
    const label = { show: true, position: "bottom", formatter: "{b}", color: colour(gpu), fontSize: 11 };
    const line = { type: "line", symbol: "circle", symbolSize: 10, z: 3, label, labelLayout: { hideOverlap: true } };
    const dots = { type: "scatter", symbolSize: 6, itemStyle: { opacity: 0.35 } };
    return [
      { ...look, ...line, data: best.map(point) },
      { ...look, ...dots, data: own.filter((plan) => !best.includes(plan)).map(point) },
    ];
  });
  const describe = ({ data }) => {
    const plan = plans[data.index];
    return [cluster(plan), degrees(plan.layout), `${xName}: ${xText(x(plan))}, ${yName}: ${yText(y(plan))}`];
  };
  const title = `${xName} against ${yName}`;
  const formatter = (value) => (yText === money ? currency() : "") + tick(value);
  const isWide = Math.max(...plans.map(x)) > WIDEST_LINEAR_RATIO * Math.min(...plans.map(x));
  const option = {
    legend: {},
    tooltip: tooltip(describe),
    xAxis: { name: xName, ...(isWide ? { type: "log", axisLabel: { formatter: tick } } : { type: "value", min: 0 }) },
    yAxis: { type: "value", name: yName, scale: true, boundaryGap: ["15%", "5%"], axisLabel: { formatter } },
    series,
    onclick: ({ data }) => (location.hash = planAddress(plans[data.index])),
  };
  const subtitle = "On paper. Lines join the fastest plan for each number of GPUs. Down and to the left is better.";
  return card(title, subtitle, chart(title, 300, option));
}
