// Cost tables: their measurements against the datasheet's roofline.
import { request } from "../lib/api.js";
import { GREY, chart, themeColour, tooltip } from "../lib/charts.js";
import { address, badge, card, h, notice, table } from "../lib/dom.js";
import { MISSING, bytes, dateTime, number, percent, tick, whole } from "../lib/format.js";

const share = (measurement) => measurement.roofline_us / measurement.time_us;
const kind = ({ op, dtype, flops }) => `${op.replaceAll("_", " ")}${flops ? ` ${dtype}` : ""}`;
const isCollective = ({ shape }) => "ranks" in shape;

export async function costTablesView({ root, query, signal }) {
  const tables = await request("/v1/cost-tables", { signal });
  const explanation = [
    "Measured kernel and collective times. ",
    h("code", null, "meshplan calibrate"),
    " makes a table from your own machines.",
  ];
  root.append(h("div", null, h("h1", null, "Cost tables"), h("p", { class: "muted" }, explanation)));
  if (!tables.length) return root.append(notice("There is no cost table yet."));
  const id = query.get("id") ?? tables[0].id;
  const link = (each) =>
    h(
      "a",
      { href: address("/cost-tables", { id: each.id }), "aria-current": each.id === id && "true" },
      each.id === id ? h("strong", null, each.id) : each.id,
    );
  const columns = [
    ["Table", link],
    ["GPU", (each) => each.gpu],
    ["Source", (each) => each.source],
    ["Made", (each) => (each.created_at ? dateTime(each.created_at) : MISSING)],
    ["State", (each) => state(each, tables)],
  ];
  root.append(
    h(
      "div",
      { class: "card" },
      table(
        "Cost tables",
        columns.map((column) => [...column, "left"]),
        tables,
      ),
    ),
  );
  const {
    card: gpu,
    measurements,
    site_factors: factors,
  } = await request(`/v1/cost-tables/${encodeURIComponent(id)}`, { signal });
  const cards = [
    rooflineCard(
      gpu,
      measurements.filter(({ flops }) => flops),
    ),
    bandwidthCard(
      gpu,
      measurements.filter((each) => !each.flops && !isCollective(each)),
    ),
    collectivesCard(measurements.filter(isCollective)),
    summaryCard(measurements),
    factorsCard(factors),
  ];
  root.append(h("div", { class: "pair wide" }, cards));
}

function state({ gpu, active, waiting, cost_table_id: storedId }, tables) {
  if (active) return badge("active", "good");
  if (waiting) return badge("waits for calibrate --accept");
  if (storedId != null) return "not in use";
  return `prices what table ${tables.find((other) => other.gpu === gpu && other.active).id} has not measured`;
}

function scatter(title, subtitle, measurements, position, axes, limits) {
  if (!measurements.length) return null;
  const groups = [...Map.groupBy(measurements, kind)];
  const points = groups.map(([name, own]) => {
    const describe = ({ dataIndex }) => {
      const { shape, time_us: time } = own[dataIndex];
      return [
        name,
        Object.entries(shape)
          .map((pair) => pair.join(" "))
          .join(", "),
        `${number(time)} µs, ${percent(share(own[dataIndex]))} of the roofline`,
      ];
    };
    return {
      name,
      type: "scatter",
      symbolSize: 6,
      itemStyle: { opacity: 0.65 },
      data: own.map(position),
      tooltip: tooltip(describe),
    };
  });
  const xs = measurements.map((each) => position(each)[0]);
  const [min, max] = [Math.min(...xs) / 1.5, Math.max(...xs) * 1.5];
  const lines = limits(min, max).map(([label, data]) => ({
    type: "line",
    color: GREY,
    silent: true,
    data: data.map((value, index) => ({ value, label: { show: index === data.length - 1 } })),
    symbolSize: 0,
    label: { formatter: label, align: "right", color: themeColour("muted") },
  }));
  const xAxis = {
    type: "log",
    min,
    max,
    ...axes.x,
    axisLabel: { showMinLabel: false, showMaxLabel: false, formatter: axes.format },
  };
  const option = {
    legend: { data: groups.map(([name]) => name) },
    grid: { top: 48 },
    tooltip: {},
    xAxis,
    yAxis: axes.y,
    series: [...points, ...lines],
  };
  return card(title, subtitle, chart(title, 340, option));
}

function rooflineCard(gpu, measurements) {
  const limits = (min, max) =>
    [...new Set(measurements.map(({ dtype }) => (dtype === "fp16" ? "bf16" : dtype)))].map((dtype) => {
      const peak = (dtype === "fp32" && gpu.tf32_tflops) || gpu[`${dtype}_tflops`];
      const ridge = Math.min(Math.max((peak * 1000) / gpu.hbm_gb_per_s, min), max);
      return [`${dtype} peak`, [min, ridge, max].map((x) => [x, Math.min((x * gpu.hbm_gb_per_s) / 1000, peak)])];
    });
  const position = (each) => [each.flops / each.bytes, each.flops / each.time_us / 1e6];
  const axes = { x: { name: "FLOPs per byte" }, y: { type: "log", name: "TFLOP/s" }, format: tick };
  return scatter(
    "Matmuls and attention",
    "Against the roofline of the datasheet.",
    measurements,
    position,
    axes,
    limits,
  );
}

const SIZE_AXIS = { x: { name: "Size", logBase: 2 }, format: bytes };
const level = (label, y) => (min, max) => [
  [
    label,
    [
      [min, y],
      [max, y],
    ],
  ],
];

function bandwidthCard(gpu, measurements) {
  const position = (each) => [each.bytes, each.bytes / each.time_us / 1e3];
  const axes = { ...SIZE_AXIS, y: { type: "value", name: "GB/s" } };
  return scatter(
    "Memory-bound kernels",
    "Against the datasheet's bandwidth.",
    measurements,
    position,
    axes,
    level("HBM peak", gpu?.hbm_gb_per_s),
  );
}

function collectivesCard(measurements) {
  const axes = { ...SIZE_AXIS, y: { type: "value", name: "% of the limit" } };
  return scatter(
    "Collectives",
    "Against what the links could carry.",
    measurements,
    (each) => [each.bytes, 100 * share(each)],
    axes,
    level("limit", 100),
  );
}

function summaryCard(measurements) {
  const rows = [...Map.groupBy(measurements, kind)].map(([name, own]) => ({
    name,
    shares: own.map(share).sort((a, b) => a - b),
  }));
  const columns = [
    ["Kernel", ({ name }) => name, "left"],
    ["Shapes", ({ shares }) => whole(shares.length)],
    ["Median", ({ shares }) => percent(shares[shares.length >> 1])],
    ["Best", ({ shares }) => percent(shares.at(-1))],
  ];
  return rows.length > 0 && card("Share of the roofline", null, table("Share of the roofline", columns, rows));
}

function factorsCard(factors) {
  const rows = Object.entries(factors).flatMap(([framework, own]) =>
    Object.entries(own).map((pair) => [framework, ...pair]),
  );
  const columns = [
    ["Framework", (row) => row[0], "left"],
    ["Factor", (row) => row[1], "left"],
    ["Multiplies time by", (row) => number(row[2])],
  ];
  return (
    rows.length > 0 && card("Site factors", "Fitted to this site's own runs.", table("Site factors", columns, rows))
  );
}
