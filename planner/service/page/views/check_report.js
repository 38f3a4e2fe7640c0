// What a check found: the verdict, the memory, the speed, and what to change.
import { badge, bullets, card, facts, h, hint, notice, row, table } from "../lib/dom.js";
import { gib, number, range, seconds, sentence, signedPercent, whole } from "../lib/format.js";
import { cluster, layoutCell } from "../lib/layouts.js";

const LEAST_HOLDER_SHARE = 0.03;
const HEADLINES = {
  fits: ["It launches and fits.", "good"],
  tight: ["Tight: it launches, but may run out of memory.", ""],
  does_not_fit: ["It does not fit.", "bad"],
  will_not_launch: ["It will not launch.", "bad"],
};
const FACTORS = {
  matmul: "matrix multiplies",
  attention: "attention kernels",
  memory_bound: "memory-bound kernels",
  launch: "the host's kernel launches",
  scaleup: "the links within a node",
  scaleout: "the network between nodes",
};
const expected = (estimate) => estimate.expected_step_time_s ?? estimate.step_time_s;

export function checkReport(check) {
  const [headline, kind] = HEADLINES[check.verdict];
  const run = check.estimate ?? check.best;
  const batch = run && `${whole(run.global_batch_size)} × ${whole(run.seq_len)} tokens a step`;
  const items = [
    ["Run", run ? [`${run.model} on ${cluster(run)}, ${check.tool}, ${run.precision}, ${batch}`] : []],
    ["Refused", check.refusals],
    ["Memory", check.fullest ? memoryLines(check) : []],
    ["Speed", check.estimate ? speedLines(check) : []],
    ["Doubts", [...check.doubts, ...(run?.outside_validation ?? []).filter((text) => !check.doubts.includes(text))]],
    ["Not modelled", check.unmodelled],
  ].filter(([, lines]) => lines.length);
  const notes = check.notes.filter((note) => !note.startsWith("not modelled: "));
  return [
    h(
      "section",
      { class: "card", "aria-label": "Verdict" },
      notice(h("strong", null, headline), kind),
      facts(items.map(([name, lines]) => [name, lines.map((line) => h("p", null, line))])),
    ),
    card(
      "What to change",
      `The best first, in the words of ${check.tool}.`,
      layoutsTable(check),
      closing(check).map((text) => hint(text)),
    ),
    notes.length > 0 && card("How the files were read", null, bullets(notes)),
  ];
}

function memoryLines({ estimate, fullest, measured }) {
  const { peak_memory_gib: peak, capacity_gib: capacity } = estimate;
  const where = estimate.layout.pp > 1 ? `stage ${fullest.stage} of 0–${estimate.layout.pp - 1}` : "each GPU";
  const margin =
    peak > capacity
      ? `, which is ${gib(peak - capacity)} too much`
      : peak > fullest.limit_gib
        ? `; safe is ${gib(fullest.limit_gib)} or less`
        : "";
  const large = fullest.holders.filter((holder) => holder.gib >= LEAST_HOLDER_SHARE * peak);
  const allocated = measured?.peak_allocated_gib;
  const lines = [
    `${where} needs ${gib(peak)} of ${gib(capacity)}${margin}`,
    large.map((holder) => `${holder.name} ${gib(holder.gib)}`).join(", "),
    !estimate.fits && peak <= capacity && estimate.warnings.at(-1),
    measured?.oom && "the log ran out of memory",
    allocated && `the log has ${gib(allocated)} allocated, where the estimate has ${gib(estimate.peak_allocated_gib)}`,
    !allocated && measured?.peak_reserved_gib && `the log has ${gib(measured.peak_reserved_gib)} reserved`,
  ];
  return lines.filter(Boolean).map(sentence);
}

function speedLines({ verdict, estimate, speed, measured }) {
  const likely = range(estimate.step_time_interval_s, seconds);
  if (!speed) return verdict === "fits" || verdict === "tight" ? [`A step is likely to take ${likely}.`] : [];
  const cause = ({ factor, times, advice }) =>
    `it could be ${FACTORS[factor] ?? factor} taking ${times.toFixed(1)} times as long: ${advice}`;
  const lines = [
    `${speed.verdict}: ${seconds(measured.step_time_s)} a step, where ${likely} is likely for this layout`,
    ...speed.causes.map(cause),
    speed.verdict === "fast" && "see that the GPU, model, batch and length above are the run's",
    speed.verdict === "slow" &&
      !speed.causes.length &&
      "no one slow part explains it: look for stalls in loading data, saving or evaluating",
  ];
  return lines.filter(Boolean).map(sentence);
}

function layoutsTable({ estimate: theirs, fixes, best, best_edits: bestEdits }) {
  const summary = (fix) => row(h("strong", null, fix.summary), fix.changes_numerics && badge("changes numerics"));
  const rows = [
    theirs && { label: "Yours", title: layoutCell(theirs.layout), estimate: theirs, edits: [] },
    ...fixes.map((fix, index) => ({ ...fix, label: `Fix ${index + 1}`, title: summary(fix) })),
    best && bestEdits.length > 0 && { label: "Best", title: layoutCell(best.layout), estimate: best, edits: bestEdits },
  ].filter(Boolean);
  const change = ({ estimate }) =>
    theirs && estimate !== theirs ? signedPercent(expected(estimate) / expected(theirs) - 1) : "";
  const columns = [
    ["Run", ({ label }) => label, "left"],
    ["Change", ({ title, edits }) => [title, edits.length > 0 && h("pre", null, edits.join("\n"))], "wrap"],
    ["Memory, GiB", ({ estimate }) => number(estimate.peak_memory_gib)],
    ["Expected step,\u00a0s", ({ estimate }) => number(expected(estimate))],
    ["Against yours", change],
  ];
  return rows.length > 0 && table("What to change", columns, rows);
}

function closing({ verdict, fixes, best, best_edits: bestEdits, best_is_proven: isProven }) {
  if (!best) return [`No layout ${isProven ? "fits" : "was found in the time for"} these GPUs and this batch.`];
  const noFix = verdict === "fits" ? "No small change gains 3% or more." : "No small change is enough.";
  return [
    bestEdits.length ? !fixes.length && noFix : "No better layout was found for these GPUs and this batch.",
    !isProven && "The search for the best plan was cut short.",
  ].filter(Boolean);
}
