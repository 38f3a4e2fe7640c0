// One allocation of a fleet: its progress, and then its schedule, or the demands that clash.
import { address, badge, bullets, card, figures, h, hint, notice, row, table } from "../lib/dom.js";
import { compact, money, number, percent, range, whole } from "../lib/format.js";
import { progressCard } from "../lib/progress.js";
import { gantt } from "./gantt.js";

const ENDINGS = {
  cancelled: "Cancelled. Its finished searches are stored, so allocating again resumes.",
  interrupted: "Interrupted: the server stopped. Allocate again to resume.",
};

export async function allocationView({ root, id, signal }) {
  const path = `/v1/allocations/${id}`;
  const progress = progressCard("Allocating", path, signal);
  const notes = JSON.parse(sessionStorage.getItem(`notes of ${id}`) ?? "[]").map((note) => notice(note));
  root.append(...notes, progress.element);
  let found;
  try {
    while (["queued", "running"].includes((found = await progress.ask(path)).status)) {
      await progress.show(0, 1, found.progress ? [found.progress] : []);
    }
  } finally {
    progress.element.remove();
  }
  if (found.status === "failed") throw new Error(`Failed: ${found.error}`);
  if (found.status in ENDINGS) return root.append(notice(ENDINGS[found.status]));
  const noSchedule = found.status === "infeasible" ? "No schedule meets the demands" : "No schedule was found";
  root.prepend(row(h("h1", null, `Allocation ${found.allocation_id}: ${found.name}`), found.stale && badge("stale")));
  root.append(
    ...(found.jobs.length ? schedule(found) : [card(noSchedule, null, bullets(found.reasons))]),
    ...found.warnings.map((warning) => notice(warning)),
  );
}

function schedule(allocation) {
  const { jobs, cost, objective, status, gap } = allocation;
  const better = objective === "makespan" ? "ends sooner" : "costs less";
  const proof =
    status === "proven"
      ? `Proven: no schedule of the sizes searched ${better}.`
      : `The time budget ran out: no schedule of the sizes searched ${better} by more than ${percent(gap)}.`;
  const atRisk = jobs.filter((job) => job.deadline_days && job.start_day + job.likely_days[1] > job.deadline_days);
  const totals = [
    ["Jobs", whole(jobs.length)],
    ["Days", number(allocation.makespan_days), "until the last ends"],
    ["GPU-hours", compact(allocation.gpu_hours)],
    ...(cost ? [["Cost", money(cost)]] : []),
  ];
  const columns = [
    ["Job", (job) => h("a", { href: address(`/plans/${job.plan_id}`) }, job.name), "wrap"],
    ["Pool", (job) => job.pool, "left"],
    ["GPUs", (job) => whole(job.num_gpus)],
    ["After", (job) => job.after.join(", "), "left"],
    ["Start day", (job) => number(job.start_day)],
    ["End day", (job) => number(job.end_day)],
    ["Due", (job) => number(job.deadline_days)],
    ["Likely days", (job) => range(job.likely_days)],
    cost ? ["Cost", (job) => money(job.cost)] : ["GPU-hours", (job) => compact(job.gpu_hours)],
  ];
  const byStart = jobs.toSorted((a, b) => a.start_day - b.start_day);
  return [
    h(
      "section",
      { class: "card", "aria-label": "Totals" },
      figures(totals),
      hint(`${proof} Times are expected ones, with failures counted where a job has reliability.`),
      atRisk.length > 0 &&
        notice(`Late at the slow end of the likely range: ${atRisk.map(({ name }) => name).join(", ")}.`),
    ),
    card(
      "Schedule",
      "A bar opens its plan. The line through its end is the likely range, and a red tick its deadline.",
      gantt(allocation.fleet, byStart, allocation.makespan_days),
    ),
    card("Jobs", null, table("Jobs", columns, byStart)),
  ];
}
