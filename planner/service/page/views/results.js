// A sweep's plans, in the server's order: the recommended one, each GPU type's best, and all of them.
import { COLOURS } from "../lib/charts.js";
import { address, badge, card, figures, fill, h, hint, notice, row, stack, swatch } from "../lib/dom.js";
import { compact, gib, money, number, percent, range, seconds, sentence, whole } from "../lib/format.js";
import { cluster, datasheetBadge, degrees, layoutCell, wholeRun } from "../lib/layouts.js";
import { frontierCard } from "./frontier.js";
import { OBJECTIVES } from "./job_form.js";
import { LARGEST_FIRST, planAddress, planTable, sortHeading } from "./plan_table.js";
import { hintsCard, mishaps, nothingFitsCard, proofCard } from "./search_notes.js";

const FIRST_ROWS = 10;

/** `tryChange` searches again with some of the job's keys changed. */
export function results(ranking, tableState, tryChange) {
  const { searches } = ranking;
  const plans = ranking.plans.map((plan) => ({ ...plan, ...wholeRun(plan) }));
  if (!plans.length) return [mishaps(searches), nothingFitsCard(searches, tryChange)];
  const bestOfEach = [...Map.groupBy(plans, ({ gpu }) => gpu).values()].map(([best]) => best);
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
    hintsCard(searches, plans, tryChange),
    nothingFitsCard(searches, tryChange),
    proofCard(searches),
  ];
}

const doubts = (plan) =>
  plan.outside_validation.length > 0 && hint(`Less certain: ${plan.outside_validation.join("; ")}.`);
const planLink = (plan) => h("a", { href: planAddress(plan) }, `#${plan.rank}, ${degrees(plan.layout)}`);

function recommendedCard(ranking, plans) {
  const plan = plans[ranking.recommended_rank - 1];
  const cheapest = plans[ranking.cheapest_rank - 1];
  const roomy = plans.find((each) => each.roomy && each.search_id === plan.search_id && each !== plan);
  const step = seconds(plan.expected_step_time_s ?? plan.step_time_s);
  const hasExpected = plan.expected_step_time_s != null; // plans of an earlier release have not
  const named = (figure) => (hasExpected ? `Expected ${figure}` : `On paper, ${figure}`);
  const because = ranking.recommended_because;
  const items = [
    [named("step"), step, `likely ${range(plan.step_time_interval_s, seconds)}`],
    plan.likely_days && [named("days"), number(plan.expected_days), `likely ${range(plan.likely_days)}`],
    plan.expected_cost && [named("cost"), money(plan.expected_cost), `${money(plan.cost)} on paper`],
    ["Peak memory", gib(plan.peak_memory_gib), `of ${gib(plan.capacity_gib)}`],
  ];
  const isPartial = ranking.searches.some(({ result }) => !result);
  const title = isPartial ? "Recommended, of the searches that finished" : "Recommended";
  const first = `It is first on paper${hasExpected ? ", and on average over likely clusters" : ""}.`;
  return h(
    "section",
    { class: "card", "aria-label": "Recommended" },
    h(
      "div",
      { class: "row spread" },
      row(h("h2", null, `${title}: #${plan.rank}, on ${cluster(plan)}`), datasheetBadge(plan)),
      h("a", { class: "button", href: address("/trials", { search: plan.search_id }) }, "Name trial runs"),
    ),
    layoutCell(plan.layout, planAddress(plan)),
    figures(items.filter(Boolean)),
    h("p", null, because ? sentence(`it is ${because}`) : first),
    cheapest && h("p", null, cheapest === plan ? "It is also the cheapest." : otherCheapest(cheapest)),
    roomy &&
      h("p", null, planLink(roomy), ` is within 1%, with ${gib(roomy.capacity_gib - roomy.peak_memory_gib)} to spare.`),
    plan.warnings.map((warning) => notice(warning)),
    doubts(plan),
  );
}

function otherCheapest(plan) {
  const price = plan.cost
    ? `${money(plan.cost)} and ${number(plan.train_days)} days`
    : `${money(plan.cost_per_billion_tokens)} for 1B tokens`;
  return ["The cheapest is ", planLink(plan), ` on ${cluster(plan)}: ${price} on paper.`];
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
    h("p", null, planLink(plan), ` on ${whole(plan.num_gpus)} GPUs`),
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
    roomy && badge("roomy", "plain"),
  ];
  const [{ model, framework, with_failures: failures }] = plans;
  const subtitle =
    `${model}, with ${framework}. Ranked by: ${OBJECTIVES[ranking.objective]}. All but the expected step is on paper` +
    `${failures ? "; days and cost count failures" : ""}. Open a layout to see why, to change it, or to export it.`;
  return card("Ranked plans", subtitle, draw());
}
