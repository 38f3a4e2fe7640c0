// The charts of one estimate.
import { COLOURS, GREY, asTable, chart, themeColour, tooltip } from "../lib/charts.js";
import { card, h, table } from "../lib/dom.js";
import { bytes, number, percent, seconds } from "../lib/format.js";

const MEMORY_PARTS = {
  weights: COLOURS[0],
  gradients: COLOURS[6],
  optimizer: COLOURS[3],
  activations: COLOURS[1],
  other: GREY,
};
const TIME_PARTS = {
  compute: "Compute",
  bubble: "Pipeline bubble",
  optimizer: "Optimizer",
  tp: "Tensor parallel",
  cp: "Context parallel",
  ep: "Expert parallel",
  pp: "Pipeline sends",
  dp: "Data parallel",
  stragglers: "Stragglers",
  host: "Waiting for the host",
};
/** Every part that any of the estimates has, as [key, label]. */
export const timeParts = (...estimates) =>
  Object.keys(Object.assign({}, TIME_PARTS, ...estimates.map((each) => each.time_breakdown_s)))
    .filter((key) => estimates.some((each) => each.time_breakdown_s[key] > 0))
    .map((key) => [key, TIME_PARTS[key] ?? key]);
const LINKS = { scaleup: "Scale-up link", scaleout: "Scale-out link", host: "Link to the host" };
const EVENT_COLOURS = {
  forward: COLOURS[0],
  backward: COLOURS[2],
  weight_gradient: COLOURS[6],
  send: COLOURS[1],
  gradient_sync: COLOURS[4],
  optimizer: COLOURS[3],
  offload: COLOURS[5],
  reload: GREY,
};
const LEGIBLE_PASSES = 100; // on one stage, across the chart
const spaced = (name) => name.replaceAll("_", " ");

/** `ceiling` puts two estimates on one scale. */
export function memoryCard(
  { stages, layout, capacity_gib: capacity, peak_memory_gib: peak },
  title = "Memory per stage",
  ceiling = peak,
) {
  const parts = Object.keys(MEMORY_PARTS);
  const series = parts.map((name) => ({
    name,
    type: "bar",
    stack: "memory",
    barMaxWidth: 72,
    color: MEMORY_PARTS[name],
    data: stages.map((stage) => stage.memory_gib[name]),
  }));
  series[0].markLine = {
    silent: true,
    symbol: "none",
    lineStyle: { color: themeColour("bad"), width: 1.5 },
    label: { position: "insideEndTop", color: themeColour("bad"), formatter: `capacity ${number(capacity)} GiB` },
    data: [{ yAxis: capacity }],
  };
  const option = {
    legend: { type: "plain", itemGap: 6, textStyle: { fontSize: 11 } },
    grid: { top: 44 },
    tooltip: { trigger: "axis", valueFormatter: (value) => `${number(value)} GiB` },
    xAxis: { type: "category", name: "Pipeline stage", data: stages.map((stage, index) => index) },
    yAxis: {
      type: "value",
      name: "GiB",
      max: Math.ceil((Math.max(capacity, ceiling) * 1.1) / 10) * 10,
      axisLabel: { showMaxLabel: false },
    },
    series,
  };
  const columns = [
    ["Stage", (stage, index) => index, "left"],
    ["Layers", (stage) => stage.layers],
    ["Recomputed", (stage, index) => (layout.recompute === "full" ? stage.layers : layout.recompute_layers[index])],
    ...parts.map((name) => [name, (stage) => number(stage.memory_gib[name])]),
    ["Total GiB", (stage) => number(stage.peak_memory_gib)],
  ];
  return card(
    title,
    "One GPU of each stage, at its peak.",
    chart(title, 270, option),
    asTable(table(title, columns, stages)),
  );
}

export function timeCard(estimate) {
  const { time_breakdown_s: breakdown, step_time_s: total } = estimate;
  const colour = (name) =>
    ({ compute: COLOURS[0], optimizer: COLOURS[3], bubble: GREY, stragglers: GREY, host: GREY })[name] ?? COLOURS[1];
  const rows = timeParts(estimate).map(([name, label]) => ({
    label,
    value: breakdown[name],
    colour: colour(name),
  }));
  const text = (value) => `${seconds(value)} · ${percent(value / total)}`;
  return barCard("Where the step's time goes", "Communication counts only where compute does not hide it.", rows, text);
}

export function trafficCard({ traffic_bytes: traffic }) {
  const rows = [
    ...Object.entries(traffic.by_collective)
      .filter(([, value]) => value > 0)
      .map(([name, value]) => ({ label: name.replaceAll("_", "-"), value, colour: COLOURS[1] })),
    ...Object.entries(traffic.by_link).map(([name, value]) => ({ label: LINKS[name], value, colour: COLOURS[2] })),
  ];
  return barCard("Traffic", "What the busiest GPU sends in a step: by collective, then by link.", rows, bytes);
}

function barCard(title, subtitle, rows, text) {
  const option = {
    grid: { top: 4, right: 110 },
    xAxis: { type: "value", show: false, max: "dataMax" },
    yAxis: {
      type: "category",
      inverse: true,
      data: rows.map(({ label }) => label),
      axisLabel: { color: themeColour("text") },
    },
    series: {
      type: "bar",
      barMaxWidth: 24,
      label: { show: true, position: "right", color: themeColour("text"), formatter: ({ value }) => text(value) },
      data: rows.map(({ value, colour }) => ({ value, itemStyle: { color: colour, borderRadius: [0, 3, 3, 0] } })),
    },
  };
  const columns = [
    ["Part", ({ label }) => label, "left"],
    ["Amount", ({ value }) => text(value)],
  ];
  return card(title, subtitle, chart(title, 270, option), asTable(table(title, columns, rows)));
}

export function timelineCard({ events, omitted_s: omitted }, { pp, vpp }) {
  // Within a stage's row, compute takes the top and each link a thin line beneath: [offset, height] in rows.
  const bands = {
    compute: [-0.44, 0.54],
    scaleup: [0.12, 0.07],
    scaleout: [0.21, 0.07],
    to_host: [0.3, 0.07],
    from_host: [0.39, 0.07],
  };
  const series = Object.entries(EVENT_COLOURS).flatMap(([kind, color]) => {
    const own = events.filter((event) => event.kind === kind);
    const renderItem = ({ dataIndex }, api) => {
      const { stage, track, start_s: start, duration_s: duration, micro_batch: microBatch } = own[dataIndex];
      const [left, middle] = api.coord([start, stage]);
      const [width, row] = [api.coord([start + duration, stage])[0] - left, api.size([0, 1])[1]];
      const [offset, height] = bands[track];
      const shape = {
        x: left,
        y: middle + offset * row,
        width: Math.max(width - (width > 4 ? 1 : 0), 0.5),
        height: height * row,
      };
      return { type: "rect", shape, style: { fill: color, opacity: microBatch % 2 ? 0.72 : 1 } };
    };
    const describe = ({ dataIndex }) => {
      const event = own[dataIndex];
      const pass =
        event.micro_batch == null ? "" : `, micro-batch ${event.micro_batch}${vpp > 1 ? `, chunk ${event.chunk}` : ""}`;
      return [
        `${spaced(kind)}${pass}`,
        `stage ${event.stage}, ${event.track}`,
        `${seconds(event.duration_s)} from ${seconds(event.start_s)}`,
      ];
    };
    const data = own.map((event) => [event.stage, event.start_s, event.start_s + event.duration_s]);
    return own.length
      ? [
          {
            name: spaced(kind),
            type: "custom",
            color,
            clip: true,
            progressive: 0,
            encode: { y: 0, x: [1, 2] },
            data,
            renderItem,
            tooltip: tooltip(describe),
          },
        ]
      : [];
  });
  // A long step opens on its start, which is drawn large enough to tell the passes apart.
  const passes = events.filter(({ stage, track }) => stage === 0 && track === "compute");
  const legibleEnd = Math.min(passes[LEGIBLE_PASSES]?.start_s ?? Infinity, omitted?.[0] ?? Infinity);
  const legible = Math.min((100 * legibleEnd) / events.at(-1).start_s, 100);
  const option = {
    legend: {},
    tooltip: {},
    grid: { bottom: 34 },
    xAxis: {
      type: "value",
      max: "dataMax",
      axisLabel: {
        showMinLabel: false,
        showMaxLabel: false,
        formatter: (value) => `${Number(value.toPrecision(4))} s`,
      },
    },
    yAxis: { type: "category", inverse: true, data: Array.from({ length: pp }, (_, stage) => `stage ${stage}`) },
    dataZoom: [
      {
        type: "slider",
        end: legible,
        filterMode: "none",
        height: 16,
        bottom: 8,
        showDataShadow: false,
        showDetail: false,
        brushSelect: false,
      },
    ],
    series,
  };
  const drawing = chart("Pipeline timeline", 100 + Math.min(Math.max(pp * 34, 70), 520), option, "canvas");
  const zoom = (start, end) => () => echarts.getInstanceByDom(drawing).dispatchAction({ type: "dataZoom", start, end });
  const part = Math.min(legible, 33);
  const buttons = [
    ["Start", 0, part],
    ["End", 100 - part, 100],
    ["Whole step", 0, 100],
  ].map(([label, ...range]) => h("button", { onclick: zoom(...range) }, label));
  const gap = omitted
    ? ` From ${seconds(omitted[0])} to ${seconds(omitted[1])} is left out here; the trace has it all.`
    : "";
  return card(
    "Pipeline timeline",
    `Each stage's compute, with its links' transfers beneath.${gap}`,
    drawing,
    h("div", { class: "row" }, buttons),
  );
}
