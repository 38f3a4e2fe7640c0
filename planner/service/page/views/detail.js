// One plan: its figures, its charts and its export, estimated anew whenever a choice changes.
import { latestOnly, problemsOf, request, sleep } from "../lib/api.js";
import { disposeCharts } from "../lib/charts.js";
import { address, badge, card, fill, h, notice, remember, row, setOutdated, stack } from "../lib/dom.js";
import { clearErrors, showErrors } from "../lib/fields.js";
import { compact, dateTime, gib, seconds, whole } from "../lib/format.js";
import { filtered } from "../lib/jobs.js";
import { datasheetBadge } from "../lib/layouts.js";
import { startSweep, sweepAddress } from "../lib/sweeps.js";
import { editedJob, editsIn, estimateAnew, isEdited, lostTuning, valuesOf, withEdit } from "./edits.js";
import { memoryCard, timeCard, timelineCard, trafficCard } from "./estimate_charts.js";
import { keyFigures, placementCard, verdicts } from "./estimate_summary.js";
import { exportCard, withTraceButton } from "./export.js";
import { LABELS, layoutForm, mayBeEmpty, showValues } from "./layout_form.js";
import { statedSettings } from "./settings.js";

const TYPING_PAUSE_MS = 120;
const MESH = ["tp", "pp", "cp", "ep"];
const NOTICEABLE = 0.001;
const HOW_TO_EDIT =
  "Change a value to estimate it anew. dp follows the others; changing dp changes the number of GPUs.";

export async function detailView({ root, id, query, signal }) {
  const plan = await request(`/v1/plans/${id}`, { signal });
  const today = await estimateAnew(plan, {}, signal).catch(() => null); // a newer release may refuse an old layout
  const stored = valuesOf(plan);
  let [edits, shown] = [editsIn(query), stored];
  const nextRefresh = latestOnly(signal);
  const form = layoutForm(plan, { ...stored, ...edits });
  const general = form.querySelector(".general");
  const [summary, charts, timeline, exported] = Array.from({ length: 4 }, () => stack());
  const parts = [summary, charts, timeline, exported];
  const compare = h("a", { class: "button" }, "Compare with it");
  const actions = row(
    h("button", { type: "button", onclick: reset }, "Back to the stored layout"),
    compare,
    h("button", { type: "button", onclick: searchTheRest }, "Search the rest for these degrees"),
  );
  form.append(actions);
  root.append(heading(plan), card("Layout", HOW_TO_EDIT, form), ...parts);

  function show(part, ...content) {
    setOutdated(fill(part, content), false);
    disposeCharts();
  }

  async function refresh(typedIn) {
    const current = nextRefresh();
    for (const part of parts) setOutdated(part, true); // each until its own answer has come
    remember(`/plans/${id}`, edits);
    actions.hidden = !isEdited(edits);
    const asSideB = Object.entries(edits).map(([name, value]) => [`b.${name}`, value]);
    compare.href = address("/compare", [["a", id], ["b", id], ...asSideB]);
    try {
      if (typedIn) await sleep(TYPING_PAUSE_MS);
      const notes = new Set();
      const [estimate, lost] = isEdited(edits)
        ? await Promise.all([estimateAnew(plan, edits, current, notes), lostTuning(plan, edits, current)])
        : [plan];
      current.throwIfAborted();
      shown = valuesOf(estimate);
      clearErrors(form);
      showValues(form, shown, stored, typedIn === document.activeElement && typedIn?.matches("input") && typedIn);
      show(
        summary,
        verdicts(estimate),
        [...notes].map((note) => notice(note)),
        today && [driftNotice(plan, today, estimate !== plan), lost && lossNotice(lost, today)],
        keyFigures(estimate, plan.job, estimate !== plan && today),
      );
      const cards = [memoryCard, timeCard, trafficCard].map((draw) => draw(estimate));
      show(charts, h("div", { class: "pair" }, cards), placementCard(estimate));
      await loadDetails(estimate, editedJob(plan, edits), current);
    } catch (error) {
      if (!current.aborted) showErrors(form, problemsOf(error), typedIn?.closest(".field") ?? general);
    }
  }

  function loadDetails(estimate, job, current) {
    // A stored plan exports even where a newer launch rule refuses its layout.
    const ask = (path) =>
      estimate === plan
        ? request(`/v1/plans/${id}/${path}`, { signal: current })
        : request(`/v1/${path}`, { body: job, signal: current });
    const load = (part, answer, draw) =>
      answer.then(draw, (error) => notice(error.message)).then((drawn) => current.aborted || show(part, drawn));
    const target = plan.exports.find((each) => each !== "trace");
    const noExport = !target
      ? `A plan for ${plan.framework} has no launch settings to export.`
      : !estimate.launchable && "There is no export of a layout that will not launch.";
    return Promise.all([
      load(timeline, request("/v1/timeline", { body: job, signal: current }), (events) =>
        withTraceButton(timelineCard(events, estimate.layout), job),
      ),
      noExport
        ? show(exported, notice(noExport))
        : load(exported, ask(`export?to=${target}`), (written) => exportCard(written, () => ask("launch-folder"))),
    ]);
  }

  function reset() {
    edits = {};
    form.querySelector("input").focus();
    refresh();
  }

  async function searchTheRest() {
    const job = editedJob(plan, edits);
    const layout = filtered(job.layout, (name) => MESH.includes(name));
    try {
      location.hash = sweepAddress(await startSweep({ ...job, layout }));
    } catch (error) {
      showErrors(form, problemsOf(error), general);
    }
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    const value = target.value.trim();
    if (!value && !mayBeEmpty(target.name)) return;
    edits = withEdit(plan, edits, target.name, value, shown);
    refresh(target);
  });
  // What was typed gives way to what was estimated, such as the default for a field that was emptied.
  form.addEventListener("focusout", () => summary.inert || showValues(form, shown, stored));
  await refresh();
}

function heading(plan) {
  const facts = [
    plan.framework,
    plan.precision,
    `batches of ${whole(plan.global_batch_size)} × ${whole(plan.seq_len)} tokens`,
    ...(plan.job.train.total_tokens ? [`${compact(plan.job.train.total_tokens)} in all`] : []),
    ...statedSettings(plan.job),
    `plan ${plan.plan_id}`,
    dateTime(plan.created_at),
  ];
  return h(
    "div",
    null,
    row(h("h1", null, `${plan.model} on ${plan.gpu}`), plan.stale && badge("stale"), datasheetBadge(plan)),
    h("p", { class: "muted" }, facts.join(" · "), " · ", h("a", { href: sweepAddress(plan.search_id) }, "its search")),
  );
}

function driftNotice(plan, today, isChanged) {
  if (!plan.stale && Math.abs(today.step_time_s / plan.step_time_s - 1) < NOTICEABLE) return null;
  const cause = plan.stale ? "an earlier cost table" : "an earlier release";
  const [then, now] = [plan, today].map((estimate) => seconds(estimate.step_time_s));
  const effect = isChanged ? "Your change is measured against that." : "The timeline and any change use today's.";
  return notice(`This plan was stored at ${then} a step, by ${cause}. Today it is estimated at ${now}. ${effect}`);
}

function lossNotice({ names, estimate }, today) {
  const [before, after] = [today, estimate].map((it) => `${seconds(it.step_time_s)} and ${gib(it.peak_memory_gib)}`);
  const lost = names.map((name) => `“${LABELS[name]}”`).join(" and ");
  return notice(
    `${lost} went back to the default, as the stored values were chosen for the stored layout. ` +
      `That alone takes the stored layout from ${before} to ${after}. Type values of your own, or search the rest.`,
  );
}
