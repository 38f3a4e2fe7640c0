// What a sweep's searches say beside their plans: mishaps, hints, why nothing fits, and what is proven.
import { bullets, card, folded, h, notice, table } from "../lib/dom.js";
import { MISSING, counted, percent, seconds, whole } from "../lib/format.js";
import { keyLines } from "../lib/jobs.js";

const ENDINGS = { cancelled: "Cancelled.", interrupted: "Interrupted: the server stopped. Search again." };

function where({ gpus, num_gpus: counts }) {
  return `${counts.length ? `${counts.map(whole).join(" or ")} × ` : "any number of "}${gpus.join(" or ")}`;
}

/** Each text once, however many searches say it. */
export function mishaps(searches) {
  const said = searches.flatMap(({ status, error, result }) => [
    ...(status === "failed" ? [`Failed: ${error}`] : status in ENDINGS ? [ENDINGS[status]] : []),
    ...(status === "budget" ? ["The time budget ran out, so a better layout may exist."] : []),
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
  return [h("code", null, text), ` gives ${seconds(step)} a step `, button];
}

export function hintsCard(searches, plans, tryChange) {
  const lines = searches.flatMap((search) => {
    const best = plans.find((plan) => plan.search_id === search.result?.search_id);
    const lead = best && `On ${where(search)}, where the best takes ${seconds(best.step_time_s)}: `;
    return best ? search.result.hints.map((each) => [lead, hintLine(each, tryChange)]) : [];
  });
  return lines.length > 0 && card("Outside this search", "Changes to the job that would do better.", bullets(lines));
}

export function nothingFitsCard(searches, tryChange) {
  const infeasible = searches.filter(({ status }) => status === "infeasible");
  const isAll = infeasible.length === searches.length;
  const explained = infeasible.map((search, index) => {
    const hints = search.result.hints.map((each) => ["It would fit: ", hintLine(each, tryChange)]);
    const details = folded(`Nothing fits ${where(search)}`, bullets([...search.result.reasons, ...hints]));
    details.open = isAll && index === 0;
    return details;
  });
  return explained.length > 0 && card(isAll ? "Nothing fits" : "Where nothing fits", null, explained);
}

export function proofCard(searches) {
  const ranked = searches.filter(({ status }) => status === "proven" || status === "budget");
  const isRefined = ranked.some(({ result }) => result.gap_any_split != null);
  const chosen = [...new Set(ranked.flatMap(({ covered }) => covered))].map((key) => key.replaceAll("_", " "));
  const scope = isRefined
    ? `The layers and the recompute of each stage were chosen too${chosen.length ? `, as were ${chosen.join(", ")}` : ""}.`
    : "Layers are balanced over the stages, and the rest follows the job's own software settings.";
  const verdict = ({ status, result }) =>
    status === "proven" ? "proven" : `not proven: another may be ${percent(result.gap)} better`;
  const anySplit = ({ result }) =>
    result.gap_any_split == null ? MISSING : `at most ${percent(result.gap_any_split)}`;
  const columns = [
    ["Search", where, "left"],
    ["Ranking", verdict, "left"],
    ["Simulated", ({ result }) => `${whole(result.simulated)} of ${counted(result.feasible_layouts, "layout")}`],
    ...(isRefined ? [["Any other split gains", anySplit]] : []),
  ];
  return card(
    "What is proven",
    `By meshplan's estimates, over the degrees, ZeRO, schedules, micro-batches and recompute. ${scope}`,
    table("What is proven", columns, ranked),
  );
}
