// One plan: its figures, its charts and its export, estimated anew whenever a choice changes.
import { request, sleep } from "../lib/api.js";
import { disposeCharts } from "../lib/charts.js";
import { address, badge, card, download, figures, fill, h, notice, remember } from "../lib/dom.js";
import { clearErrors, field, select, showErrors } from "../lib/fields.js";
import { compact, dateTime, number, percent, seconds, signedPercent, whole } from "../lib/format.js";
import { editedEstimate, editedJob, editsIn } from "./edits.js";
import { memoryCard, timeCard, timelineCard, trafficCard } from "./estimate_charts.js";
import { statedSettings } from "./settings.js";

const TYPING_PAUSE_MS = 120;
const COUNTS = {
  num_gpus: "GPUs",
  dp: "Data (dp)",
  tp: "Tensor (tp)",
  pp: "Pipeline (pp)",
  vpp: "Chunks (vpp)",
  cp: "Context (cp)",
  ep: "Expert (ep)",
  etp: "Expert tp (etp)",
  micro_batch_size: "Micro-batch",
};
const CHOICES = {
  zero: ["ZeRO", [0, 1, 2, 3]],
  recompute: ["Recompute", ["none", "selective", "full"]],
  schedule: ["Schedule", ["1f1b", "interleaved", "gpipe", "zb1p", "zb2p", "zbv", "dualpipe", "dualpipev"]],
};
const valuesOf = (estimate) => ({ num_gpus: estimate.num_gpus, ...estimate.layout });

export async function detailView({ root, id, query, signal }) {
  const plan = await request(`/v1/plans/${id}`, { signal });
  const stored = valuesOf(plan);
  let edits = editsIn(query);
  let latest = new AbortController();
  const form = layoutForm(plan, { ...stored, ...edits });
  const [summary, charts, timeline, exported] = Array.from({ length: 4 }, () => h("div", { class: "stack" }));
  const body = h("div", { class: "stack" }, summary, charts, timeline, exported);
  const reset = h("button", { type: "button" }, "Back to the stored layout");
  const compare = h("a", { class: "button" }, "Compare with it");
  const actions = h("div", { class: "row" }, reset, compare);
  const general = h("div", { class: "general" }, h("p", { class: "error", role: "alert" }));
  form.append(general, actions);
  root.append(
    heading(plan),
    card(
      "Layout",
      "Change a value to estimate it anew. dp follows the others; changing dp changes the number of GPUs.",
      form,
    ),
    body,
  );

  async function refresh(typedIn) {
    latest.abort();
    latest = new AbortController();
    const current = AbortSignal.any([signal, latest.signal]);
    remember(`/plans/${id}`, edits);
    actions.hidden = !Object.keys(edits).length;
    compare.href = address("/compare", [
      ["a", id],
      ["b", id],
      ...Object.entries(edits).map(([name, value]) => [`b.${name}`, value]),
    ]);
    try {
      if (typedIn) await sleep(TYPING_PAUSE_MS);
      const estimate = await editedEstimate(plan, edits, current);
      current.throwIfAborted();
      clearErrors(form);
      for (const input of form.querySelectorAll("[name]")) {
        const value = String(valuesOf(estimate)[input.name]);
        if (input !== typedIn) input.value = value;
        input.closest(".field").classList.toggle("changed", value !== String(stored[input.name]));
      }
      body.classList.remove("outdated");
      body.inert = false;
      fill(summary, verdicts(estimate), keyFigures(estimate, plan));
      fill(charts, h("div", { class: "pair" }, memoryCard(estimate), timeCard(estimate), trafficCard(estimate)));
      const job = editedJob(plan, edits);
      // A stored plan exports even where a newer launch rule refuses its layout.
      const ask = (path) =>
        estimate === plan
          ? request(`/v1/plans/${id}/${path}`, { signal: current })
          : request(`/v1/${path}`, { body: job, signal: current });
      const load = (place, answer, draw) =>
        answer
          .then(draw, (error) => notice(error.message))
          .then((drawn) => current.aborted || fill(place, drawn));
      const target = plan.exports.find((each) => each !== "trace");
      await Promise.all([
        load(timeline, request("/v1/timeline", { body: job, signal: current }), (events) =>
          withTraceButton(timelineCard(events, estimate.layout), job),
        ),
        target
          ? load(exported, ask(`export?to=${target}`), (written) => exportCard(written, () => ask("launch-folder")))
          : fill(exported, notice(`A plan for ${plan.framework} has no launch settings to export.`)),
      ]);
      disposeCharts();
    } catch (error) {
      if (current.aborted) return;
      body.classList.add("outdated");
      body.inert = true;
      showErrors(form, error.problems ?? [{ field: "", msg: error.message }], typedIn?.closest(".field") ?? general);
    }
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    let [name, value] = [target.name, target.value.trim()];
    if (!value) return;
    if (name === "dp")
      [name, value] = [
        "num_gpus",
        String(["tp", "pp", "cp"].reduce((count, axis) => count * form.elements[axis].value, value)),
      ];
    if (value === String(stored[name])) delete edits[name];
    else edits[name] = value;
    refresh(target);
  });
  reset.addEventListener("click", () => {
    edits = {};
    form.querySelector("input").focus();
    refresh();
  });
  await refresh();
}

function heading(plan) {
  const facts = [
    plan.framework,
    plan.precision,
    ...statedSettings(plan.job),
    `batches of ${whole(plan.global_batch_size)} × ${whole(plan.seq_len)} tokens`,
    `plan ${plan.plan_id}`,
    dateTime(plan.created_at),
  ];
  return h(
    "div",
    null,
    h("div", { class: "row" }, h("h1", null, `${plan.model} on ${plan.gpu}`), plan.stale && badge("stale")),
    h(
      "p",
      { class: "muted" },
      facts.join(" · "),
      plan.stale && " · priced with an earlier cost table: changes, the timeline and the export use the active one",
    ),
  );
}

function layoutForm(plan, values) {
  const counts = Object.entries(COUNTS)
    .filter(([name]) => plan.job.model.experts || !["ep", "etp"].includes(name))
    .map(([name, label]) =>
      field(label, stepper(name, label, values[name]), {
        reports: name === "num_gpus" ? "cluster.num_gpus" : `layout.${name}`,
      }),
    );
  const choices = Object.entries(CHOICES).map(([name, [label, options]]) =>
    field(label, select({ name }, options, values[name]), { reports: `layout.${name}` }),
  );
  return h("form", { class: "stack" }, h("div", { class: "fields tight" }, counts, choices));
}

/** Degrees mostly double and halve, so the buttons and the arrow keys do that. Any number can be typed. */
function stepper(name, label, value) {
  const input = h("input", { name, value, inputmode: "numeric", autocomplete: "off" });
  const scale = (factor) => {
    input.value = Math.max(Math.floor(input.value * factor) || 1, 1);
    input.dispatchEvent(new Event("input", { bubbles: true }));
  };
  input.addEventListener("keydown", (event) => {
    const factor = { ArrowUp: 2, ArrowDown: 0.5 }[event.key];
    if (!factor) return;
    event.preventDefault();
    scale(factor);
  });
  const button = (sign, verb, factor) =>
    h("button", { type: "button", tabindex: -1, title: `${verb} ${label}`, onclick: () => scale(factor) }, sign);
  return h("div", { class: "stepper" }, button("−", "Halve", 0.5), input, button("+", "Double", 2));
}

function verdicts(estimate) {
  const worst = estimate.stages.findIndex((stage) => stage.peak_memory_gib === estimate.peak_memory_gib);
  const [part, size] = Object.entries(estimate.stages[worst].memory_gib).sort((a, b) => b[1] - a[1])[0];
  const overflow = `Does not fit: stage ${worst} needs ${number(estimate.peak_memory_gib)} GiB of ${number(estimate.capacity_gib)} GiB. The largest part is ${part}, at ${number(size)} GiB.`;
  return [
    estimate.peak_memory_gib > estimate.capacity_gib && notice(overflow, "bad"),
    estimate.warnings.map((warning) => notice(warning, estimate.launchable && estimate.fits ? "" : "bad")),
  ];
}

function keyFigures(estimate, plan) {
  const [low, high] = estimate.step_time_interval_s;
  const figure = (name, key, format, remark) => {
    const change = estimate[key] / plan[key] - 1;
    const relative = format === percent ? "" : `${signedPercent(change)}, `;
    const note = estimate === plan ? remark : `${relative}was ${format(plan[key])}`;
    return estimate[key] == null ? [] : [[name, format(estimate[key]), note]];
  };
  const items = [
    ...figure("Step time", "step_time_s", seconds, `likely ${number(low)} to ${seconds(high)}`),
    ...figure(
      "Peak memory",
      "peak_memory_gib",
      (value) => `${number(value)} GiB`,
      `of ${number(estimate.capacity_gib)} GiB`,
    ),
    ...(estimate.layout.offload
      ? figure("Host memory", "host_memory_gib", (value) => `${number(value)} GiB`, "on the fullest host")
      : []),
    ...figure("MFU", "mfu", percent, `${compact(estimate.tokens_per_s)} tokens/s`),
    ...figure("Days", "train_days", number, `for ${compact(plan.job.train.total_tokens)} tokens`),
    ...figure("GPU-hours", "gpu_hours", compact, `on ${whole(estimate.num_gpus)} GPUs`),
    ...figure("Cost", "cost", compact, `at ${plan.job.cluster.price_per_gpu_hour} a GPU-hour`),
  ];
  const doubts =
    estimate.outside_validation.length > 0 &&
    h("p", { class: "hint" }, `Less certain than usual: ${estimate.outside_validation.join("; ")}`);
  return h("section", { class: "card", "aria-label": "Estimate", "aria-live": "polite" }, figures(items), doubts);
}

function withTraceButton(timeline, job) {
  const save = () =>
    request("/v1/export?to=trace", { body: job }).then(
      (trace) => download(trace.file_name, trace.text),
      (error) => timeline.append(notice(error.message, "bad")),
    );
  timeline.querySelector(".row").append(h("button", { onclick: save }, "Download the trace for Perfetto"));
  return timeline;
}

function exportCard({ to, file_name: fileName, text, notes }, askFolder) {
  // A line of flags wraps between flags, not at their hyphens.
  const pieces = text.startsWith("--")
    ? text
        .trimEnd()
        .split(/(?<= )(?=--)/)
        .map((flag) => h("span", null, flag))
    : text;
  const listing = h("pre", { tabindex: 0, "aria-label": fileName }, pieces);
  const outcome = h("span", { class: "muted", role: "status" });
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(text);
      outcome.textContent = "Copied.";
    } catch {
      getSelection().selectAllChildren(listing); // a page without HTTPS has no clipboard, except on localhost
      outcome.textContent = document.execCommand("copy") ? "Copied." : "Selected: copy it with the keyboard.";
    }
  };
  const saveFolder = () =>
    askFolder().then(
      ({ zip_base64: zip }) => download("launch.zip", Uint8Array.from(atob(zip), (byte) => byte.charCodeAt(0))),
      (error) => (outcome.textContent = error.message),
    );
  const buttons = [
    h("button", { onclick: copy }, "Copy"),
    h("button", { onclick: () => download(fileName, text) }, `Download ${fileName}`),
    h("button", { onclick: saveFolder }, "Download the launch folder"),
  ];
  return card(
    `Export to ${to}`,
    null,
    listing,
    h("div", { class: "row" }, buttons, outcome),
    h(
      "ul",
      { class: "muted" },
      notes.map((note) => h("li", null, note)),
    ),
  );
}
