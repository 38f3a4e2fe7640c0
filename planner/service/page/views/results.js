// Running searches, then their plans: by GPU type, as days against cost, and ranked.
import { request, sleep } from "../lib/api.js";
import { COLOURS, chart, disposeCharts, tooltip } from "../lib/charts.js";
import { address, badge, card, figures, fill, h, notice, swatch } from "../lib/dom.js";
import { compact, degrees, number, percent, seconds, tick, whole } from "../lib/format.js";
import { planTable } from "./plan_table.js";

const POLL_MS = 300;
const FIRST_ROWS = 10;
const gpuSeconds = (plan) => plan.step_time_s * plan.num_gpus;
const SCORES = {
  time: (plan) => plan.step_time_s,
  cost: (plan) => plan.cost ?? gpuSeconds(plan),
  gpu_hours: gpuSeconds,
  balanced: (plan) => plan.step_time_s * gpuSeconds(plan),
};
const isUnderWay = ({ status }) => status === "queued" || status === "running";

export async function watchSearches(root, ids, objective, signal) {
  const path = (id) => `/v1/searches/${encodeURIComponent(id)}`;
  const bar = h("progress", { max: ids.length, value: 0, "aria-label": "Searches finished" });
  const line = h("p", { class: "muted", role: "status" });
  // Last first, so that a freed worker does not take up a search that is about to be cancelled.
  const cancel = async () => {
    for (const id of ids.toReversed()) await request(path(id), { method: "DELETE" });
  };
  const progress = card(
    "Searching",
    null,
    bar,
    h("div", { class: "row spread" }, line, h("button", { onclick: cancel }, "Cancel")),
  );
  const found = h("div", { class: "stack" });
  fill(root, progress, found);
  const picked = new Set();
  let searches = ids.map((id) => ({ id, status: "queued" }));
  for (let shown = 0; ; await sleep(POLL_MS)) {
    searches = await Promise.all(
      searches.map((search) => (isUnderWay(search) ? request(path(search.id), { signal }) : search)),
    );
    const ended = searches.filter((search) => !isUnderWay(search));
    if (ended.length > shown) {
      shown = ended.length;
      fill(
        found,
        remarks(ended),
        plansFound(
          ended.flatMap(({ plans }) => plans ?? []),
          SCORES[objective] ?? SCORES.time,
          picked,
        ),
      );
      disposeCharts();
    }
    if (shown === ids.length) return progress.remove();
    const running = searches.flatMap((search) => search.progress ?? []);
    const phases = running.map(({ phase, done, total }) =>
      total ? `${phase} ${whole(done)} of ${whole(total)}` : phase,
    );
    bar.value = shown;
    line.textContent = `${shown} of ${ids.length} searches done · ${phases.join(" · ") || "waiting for a worker"}`;
  }
}

function remarks(searches) {
  const lines = new Map();
  const tally = (text, kind) => lines.set(text, { kind, count: (lines.get(text)?.count ?? 0) + 1 });
  for (const { status, error, reasons, gap, warnings, hints } of searches) {
    if (status === "failed") tally(`Failed: ${error}`, "bad");
    if (status === "cancelled") tally("Cancelled.");
    if (status === "interrupted") tally("Interrupted: the server stopped. Search again.");
    if (status === "infeasible") tally(`Nothing fits: ${reasons.join(" ")}`, "bad");
    if (status === "budget") tally(`Out of time: a layout up to ${percent(gap)} better may exist.`);
    for (const warning of warnings ?? []) tally(warning);
    for (const { change } of hints ?? []) {
      const settings = Object.entries(change).map(([key, value]) => `${key}: ${value}`);
      tally(`${status === "infeasible" ? "It would fit" : "It would do better"} with ${settings.join(" and ")}.`);
    }
  }
  const share = (count) => (searches.length > 1 ? ` (${count} of ${searches.length} searches)` : "");
  return [...lines].map(([text, { kind, count }]) => notice(text + share(count), kind));
}

function plansFound(plans, score, picked) {
  if (!plans.length) return null;
  const gpus = [...new Set(plans.map(({ gpu }) => gpu))];
  const colour = (gpu) => COLOURS[gpus.indexOf(gpu) % COLOURS.length];
  const ranked = plans.toSorted((a, b) => score(a) - score(b));
  const leading = [
    ["#", (plan, index) => index + 1],
    ["GPU", ({ gpu }) => [swatch(colour(gpu)), gpu], "left"],
  ];
  const list = h("div", { class: "stack" });
  const showRows = (count) => {
    const more = h(
      "button",
      { onclick: () => showRows(Infinity).querySelector(".scroll").focus() },
      `Show all ${ranked.length}`,
    );
    const [rows, buttons] = planTable("Ranked plans", leading, ranked.slice(0, count), picked);
    if (count < ranked.length) buttons.append(more);
    return fill(list, rows, buttons);
  };
  return [
    h(
      "div",
      { class: "tiles" },
      gpus.map((gpu) =>
        gpuTile(
          ranked.find((plan) => plan.gpu === gpu),
          colour(gpu),
          ranked[0],
        ),
      ),
    ),
    frontier(ranked, gpus, colour),
    card(
      "Ranked plans",
      `${ranked[0].model}, with ${ranked[0].framework}. Open a layout to see why, to change it, or to export it.`,
      showRows(FIRST_ROWS),
    ),
  ];
}

function gpuTile(plan, colour, best) {
  const time = plan.train_days == null ? ["Step", seconds(plan.step_time_s)] : ["Days", number(plan.train_days)];
  const price =
    plan.cost != null
      ? ["Cost", compact(plan.cost)]
      : plan.gpu_hours != null
        ? ["GPU-hours", compact(plan.gpu_hours)]
        : ["Tokens/s", compact(plan.tokens_per_s)];
  return h(
    "section",
    { class: "card", "aria-label": `Best plan on ${plan.gpu}` },
    h("div", { class: "row spread" }, h("h2", null, swatch(colour), plan.gpu), plan === best && badge("best", "good")),
    figures([
      [...time, `${whole(plan.num_gpus)} GPUs`],
      [...price, `MFU ${percent(plan.mfu)}`],
    ]),
    h("a", { href: address(`/plans/${plan.plan_id}`) }, degrees(plan.layout)),
  );
}

/** Without a price or a number of tokens, the nearest figures that there are stand in. */
function frontier(plans, gpus, colour) {
  const all = (key) => plans.every((plan) => plan[key] != null);
  const [xName, x] = all("train_days")
    ? ["Days", (plan) => plan.train_days]
    : ["Seconds a step", (plan) => plan.step_time_s];
  const [yName, y] = all("cost")
    ? ["cost", (plan) => plan.cost]
    : all("gpu_hours")
      ? ["GPU-hours", (plan) => plan.gpu_hours]
      : ["GPU-seconds a step", gpuSeconds];
  const point = (plan) => ({ value: [x(plan), y(plan)], name: whole(plan.num_gpus), id: plan.plan_id });
  const series = gpus.flatMap((gpu) => {
    const own = plans.filter((plan) => plan.gpu === gpu).sort((a, b) => x(a) - x(b));
    const best = own.filter((plan) => plan === own.find(({ num_gpus: count }) => count === plan.num_gpus));
    const look = { name: gpu, color: colour(gpu) };
    const label = { show: true, position: "bottom", formatter: "{b}", color: colour(gpu), fontSize: 11 };
    return [
      {
        ...look,
        type: "line",
        symbol: "circle",
        symbolSize: 10,
        z: 3,
        label,
        labelLayout: { hideOverlap: true },
        data: best.map(point),
      },
      {
        ...look,
        type: "scatter",
        symbolSize: 6,
        itemStyle: { opacity: 0.35 },
        data: own.filter((plan) => !best.includes(plan)).map(point),
      },
    ];
  });
  const describe = ({ data }) => {
    const plan = plans.find(({ plan_id: id }) => id === data.id);
    return [
      `${whole(plan.num_gpus)} × ${plan.gpu}`,
      degrees(plan.layout),
      `${xName}: ${number(x(plan))}, ${yName}: ${compact(y(plan))}`,
    ];
  };
  const title = `${xName} against ${yName}`;
  const option = {
    legend: {},
    tooltip: tooltip(describe),
    xAxis: { type: "value", name: xName, min: 0 },
    yAxis: { type: "value", name: yName, scale: true, boundaryGap: ["15%", "5%"], axisLabel: { formatter: tick } },
    series,
    onclick: ({ data }) => (location.hash = address(`/plans/${data.id}`)),
  };
  return card(
    title,
    "Lines join the fastest plan for each number of GPUs. Down and to the left is better.",
    chart(title, 320, option),
  );
}
