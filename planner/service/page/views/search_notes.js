// What a sweep's searches say beside their plans: mishaps, hints, why nothing fits, and what is proven.
import { badge, bullets, card, folded, h, notice, table } from "../lib/dom.js";
import { MISSING, counted, percent, seconds, whole } from "../lib/format.js";
import { keyLines } from "../lib/jobs.js";
import { withoutRuleNames } from "../lib/layouts.js";

const ENDINGS = { cancelled: "Cancelled.", interrupted: "Interrupted: the server stopped. Search again." };
const OUT_OF_TIME = "The time budget ran out, so a better layout may exist. Raise it under “Search”.";
const LEAST_SHOWN_GAIN = 5e-4;
const CHOSEN = {
  recompute_modules: "recomputed modules",
  tp_overlap: "overlaps",
  dp_overlap: "overlaps",
  ep_overlap: "overlaps",
  fused_loss: "the loss's form",
  loss_kernel: "the loss's form",
  dispatcher: "the experts' dispatcher",
  cuda_graphs: "CUDA graphs",
  cp_kind: "the kind of cp",
};

function where({ gpus, num_gpus: counts }, job) {
  const ceiling = job["search.use_all_gpus"] === false ? "up to " : "";
  return (counts.length ? `${ceiling}${counts.map(whole).join(" or ")} × ` : "any number of ") + gpus.join(" or ");
}

/** Each text once, however many searches say it. */
export function mishaps(searches) {
  const said = searches.flatMap(({ status, error, result }) => [
    ...(status === "failed" ? [`Failed: ${error}`] : status in ENDINGS ? [ENDINGS[status]] : []),
    ...(status === "budget" ? [OUT_OF_TIME] : []),
    ...(result?.warnings ?? []),
  ]);
  return [...Map.groupBy(said, String)].map(([text, { length }]) => {
    const share = searches.length > 1 ? ` (${length} of ${searches.length} searches)` : "";
    return notice(text + share, text.startsWith("Failed") ? "bad" : "");
  });
}

function hintLine({ change, step_time_s: step }, tryChange) {
  const text = keyLines(change).join(", ");
  const button = h("button", { class: "small", "data-key": text, onclick: () => tryChange(change) }, "Search with it");
  const caution = Object.keys(change).some((key) => key.startsWith("train.")) && [badge("changes numerics"), " "];
  return [h("code", null, text), ` gives ${seconds(step)} a step. `, caution, button];
}

/** Each change once, for the best-ranked search that it would help. */
export function hintsCard({ job, searches }, plans, tryChange) {
  const offers = [...Map.groupBy(plans, (plan) => plan.search_id)].flatMap(([id, [best]]) => {
    const search = searches.find(({ result }) => result?.search_id === id);
    const lead = `On ${where(search, job)}, in place of ${seconds(best.step_time_s)}: `;
    return search.result.hints.map((offer) => ({ lead, offer }));
  });
  const lines = [...Map.groupBy(offers, ({ offer }) => JSON.stringify(offer.change)).values()].map(
    ([{ lead, offer }]) => [lead, hintLine(offer, tryChange)],
  );
  const subtitle = "Changes to the job that would gain 3% or more on paper. A search does not make them unasked.";
  return lines.length > 0 && card("Outside this search", subtitle, bullets(lines));
}

export function nothingFitsCard({ job, searches }, tryChange) {
  const infeasible = searches.filter(({ status }) => status === "infeasible");
  const isAll = infeasible.length === searches.length;
  const nearest = infeasible.findLast(({ result }) => result.hints.length) ?? infeasible.at(-1);
  const explained = infeasible.map((search) => {
    const hints = search.result.hints.map((each) => ["It would fit: ", hintLine(each, tryChange)]);
    const reasons = search.result.reasons.map(withoutRuleNames);
    const details = folded(`Nothing fits ${where(search, job)}`, bullets([...hints, ...reasons]));
    details.open = isAll && search === nearest;
    return details;
  });
  return explained.length > 0 && card(isAll ? "Nothing fits" : "Where nothing fits", null, explained);
}

export function proofCard({ job, searches }) {
  const ranked = searches.filter(({ status }) => status === "proven" || status === "budget");
  const isRefined = ranked.some(({ result }) => result.gap_any_split != null);
  const chosen = new Set(ranked.flatMap(({ covered }) => covered.map((key) => CHOSEN[key] ?? key)));
  const axes = ["the degrees", "ZeRO", "schedules", "micro-batches", "recompute", ...chosen].join(", ");
  const scope = isRefined
    ? `${axes}, and each stage's layers. The last column bounds what any other split of the layers, ` +
      "with any recompute, could gain on that search's first plan."
    : `${axes}. Layers are split evenly, and the rest follows the job's software settings.`;
  const verdict = ({ status, result }) =>
    status === "proven" ? "proven" : `not proven: another may be ${percent(result.gap)} better`;
  const anySplit = ({ result: { gap_any_split: gap } }) =>
    gap == null ? MISSING : gap < LEAST_SHOWN_GAIN ? "nothing" : `at most ${percent(gap)}`;
  const columns = [
    ["Search", (search) => where(search, job), "left"],
    ["Ranking", verdict, "left"],
    ["Simulated", ({ result }) => `${whole(result.simulated)} of ${counted(result.feasible_layouts, "layout")}`],
    ...(isRefined ? [["Any other split gains", anySplit]] : []),
  ];
  return card(
    "What is proven",
    `Proven means on paper: each layout that fits was simulated, or ruled out by a bound. The search chose ${scope}`,
    table("What is proven", columns, ranked),
  );
}
