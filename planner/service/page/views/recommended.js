// The plan to run, and why; and those that a user might take in its place.
import { address, figures, h, hint, notice, row } from "../lib/dom.js";
import { gib, money, number, range, seconds, sentence, whole } from "../lib/format.js";
import { HOW_TO_READ, cluster, datasheetBadge, doubts, layoutCell } from "../lib/layouts.js";
import { planAddress, planLink } from "./plan_table.js";

export function recommendedCard(ranking, plans) {
  const plan = plans[ranking.recommended_rank - 1];
  const isPartial = ranking.searches.some(({ result }) => !result);
  const title = isPartial ? "Recommended, of the searches that finished" : "Recommended";
  const trials = address("/trials", { search: plan.search_id });
  const remarks = [why(ranking, plan), movedBatch(ranking, plan), cheapest(ranking, plans, plan), roomy(plans, plan)];
  return h(
    "section",
    { class: "card", "aria-label": "Recommended" },
    h(
      "div",
      { class: "row spread" },
      row(h("h2", null, `${title}: #${plan.rank}, on ${cluster(plan)}`), datasheetBadge(plan)),
      row(
        h("a", { class: "button", href: planAddress(plan) }, "Open and export"),
        h("a", { class: "button", href: trials }, "Suggest trial runs"),
      ),
    ),
    layoutCell(plan.layout, planAddress(plan)),
    figures(keyFigures(plan)),
    h(
      "div",
      null,
      remarks.filter(Boolean).map((remark) => h("p", null, remark)),
    ),
    plan.warnings.map((warning) => notice(warning)),
    doubts(plan),
    hint(HOW_TO_READ),
  );
}

const hasExpected = (plan) => plan.expected_step_time_s != null; // plans of an earlier release have not

function keyFigures(plan) {
  const named = (figure) => (hasExpected(plan) ? `Expected ${figure}` : `On paper, ${figure}`);
  const step = seconds(plan.expected_step_time_s ?? plan.step_time_s);
  const perBillion = plan.cost_per_billion_tokens;
  return [
    [named("step"), step, `likely ${range(plan.step_time_interval_s, seconds)}`],
    plan.likely_days && [named("days"), number(plan.expected_days), `likely ${range(plan.likely_days)}`],
    plan.expected_cost
      ? [named("cost"), money(plan.expected_cost), `${money(plan.cost)} on paper`]
      : perBillion && ["Cost of 1B tokens", money(perBillion), "on paper"],
    ["Peak memory", gib(plan.peak_memory_gib), `of ${gib(plan.capacity_gib)}`],
  ].filter(Boolean);
}

function why({ recommended_because: because }, plan) {
  if (because) return sentence(`it is ${because}`);
  return hasExpected(plan) ? "It is the best both on paper and as expected." : "It is the best on paper.";
}

function movedBatch({ job }, { global_batch_size: batch }) {
  const stated = job["train.global_batch_size"];
  return batch !== stated && `Its global batch is ${whole(batch)}, not ${whole(stated)}.`;
}

function cheapest({ cheapest_rank: rank }, plans, recommended) {
  const plan = plans[rank - 1];
  if (!plan || plan === recommended) return plan && "It is also the cheapest of these plans.";
  const price = plan.cost
    ? `${money(plan.cost)} and ${number(plan.train_days)} days`
    : `${money(plan.cost_per_billion_tokens)} for 1B tokens`;
  return ["The cheapest of these plans is ", planLink(plan), ` on ${cluster(plan)}: ${price} on paper.`];
}

function roomy(plans, recommended) {
  const plan = plans.find((each) => each.roomy && each.search_id === recommended.search_id && each !== recommended);
  if (!plan) return null;
  const spare = gib(plan.capacity_gib - plan.peak_memory_gib);
  return ["For more room, ", planLink(plan), ` has ${spare} to spare, and is within 1% of these GPUs' best on paper.`];
}
