// A sweep's plans, in the server's order: the recommended one, each GPU type's best, and all of them.
import { COLOURS } from "../lib/charts.js";
import { badge, card, figures, fill, h, notice, stack, swatch } from "../lib/dom.js";
import { compact, money, number, percent, seconds, whole } from "../lib/format.js";
import { cluster, datasheetBadge, degrees, doubts, explainedBadge, wholeRun } from "../lib/layouts.js";
import { frontierCard } from "./frontier.js";
import { OBJECTIVES } from "./job_form.js";
import { LARGEST_FIRST, planLink, planTable, sortHeading } from "./plan_table.js";
import { recommendedCard } from "./recommended.js";
import { hintsCard, mishaps, nothingFitsCard, proofCard } from "./search_notes.js";

const FIRST_ROWS = 10;

/** `tryChange` searches again with some of the job's keys changed. */
export function results(ranking, tableState, tryChange) {
  const { searches } = ranking;
  const [plans, unlisted] = [ranking.plans, ranking.best_by_gpu].map((list) =>
    list.map((plan) => ({ ...plan, ...wholeRun(plan) })),
  );
  if (!plans.length) return [mishaps(searches), nothingFitsCard(ranking, tryChange)];
  const bestOfEach = [...Map.groupBy([...plans, ...unlisted], ({ gpu }) => gpu).values()].map(([best]) => best);
  const gpus = [...new Set(searches.flatMap((search) => search.gpus))];
  const colour = (gpu) => COLOURS[gpus.indexOf(gpu) % COLOURS.length];
  const tiles = bestOfEach.map((plan) => gpuTile(plan, colour(plan.gpu)));
  return [
    mishaps(searches),
    plans.some(({ stale }) => stale) && notice("These plans were priced with an earlier cost table. Find plans again."),
    recommendedCard(ranking, plans),
    gpus.length > 1 && h("div", { class: "tiles" }, tiles),
    rankedCard(ranking, plans, tableState, colour),
    new Set(plans.map(cluster)).size > 1 && frontierCard(plans, colour),
    hintsCard(ranking, plans, tryChange),
    nothingFitsCard(ranking, tryChange),
    proofCard(ranking),
  ];
}

function gpuTile(plan, colour) {
  const time = plan.train_days == null ? ["Step", seconds(plan.step_time_s)] : ["Days", number(plan.train_days)];
  const [name, amount] = [
    ["Cost", plan.cost && money(plan.cost)],
    ["Cost of 1B tokens", plan.cost_per_billion_tokens && money(plan.cost_per_billion_tokens)],
    ["GPU-hours", plan.gpu_hours && compact(plan.gpu_hours)],
    ["Tokens/s", compact(plan.tokens_per_s)],
  ].find(([, text]) => text);
  return h(
    "section",
    { class: "card", "aria-label": `Best plan on ${plan.gpu}` },
    h("div", { class: "row spread" }, h("h2", null, swatch(colour), plan.gpu), datasheetBadge(plan)),
    figures([
      [...time, "on paper"],
      [name, amount, `MFU ${percent(plan.mfu)}`],
    ]),
    h("p", null, plan.rank ? planLink(plan) : degrees(plan.layout), ` on ${whole(plan.num_gpus)} GPUs`),
    doubts(plan),
  );
}

function rankedCard(ranking, plans, state, colour) {
  const list = stack();
  const draw = (change) => {
    Object.assign(state, change);
    const sign = LARGEST_FIRST.includes(state.order) ? -1 : 1;
    const value = (plan) => (plan[state.order] == null ? Infinity : sign * plan[state.order]);
    const sorted = plans.toSorted((a, b) => value(a) - value(b) || a.rank - b.rank);
    const shown = state.showsAll ? sorted : sorted.slice(0, FIRST_ROWS);
    const [rows, tray] = planTable("Ranked plans", shown, state, { leading: leading(), marks, onSort });
    const more = h("button", { onclick: () => draw({ showsAll: true }) }, `Show all ${plans.length}`);
    return fill(list, rows, h("div", { class: "row spread" }, tray, shown.length < plans.length && more));
  };
  const onSort = (order) => draw({ order });
  const batch = Number(ranking.job["train.global_batch_size"]);
  const gpus = (plan) => [
    swatch(colour(plan.gpu)),
    whole(plan.num_gpus),
    h("small", null, plan.gpu),
    plan.global_batch_size !== batch && h("small", null, `batch ${whole(plan.global_batch_size)}`),
    datasheetBadge(plan),
  ];
  const leading = () => [
    [sortHeading("#", "rank", state, onSort), ({ rank }) => rank],
    [sortHeading("GPUs", "num_gpus", state, onSort), gpus, "left"],
  ];
  const marks = ({ rank, roomy }) => [
    rank === ranking.recommended_rank && badge("recommended", "good"),
    rank === ranking.cheapest_rank && badge("cheapest", "plain"),
    roomy && explainedBadge("roomy", "Within 1% of these GPUs' best, with much more memory to spare.", "plain"),
  ];
  const [{ model, framework, with_failures: failures }] = plans;
  const subtitle =
    `${model}, with ${framework}. Ranked by: ${OBJECTIVES[ranking.objective]}, on paper` +
    `${failures ? ", with failures counted" : ""}. Days and cost are on paper too. ` +
    "Open a layout to see why, to change it, or to export it.";
  return card("Ranked plans", subtitle, draw());
}
