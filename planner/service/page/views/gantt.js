// A schedule as a Gantt chart. It is plain elements, so that its bars are links.
import { COLOURS } from "../lib/charts.js";
import { address, h, row, swatch } from "../lib/dom.js";
import { number, percent, range, whole } from "../lib/format.js";
import { cluster, datasheetBadge } from "../lib/layouts.js";

const MOST_TICKS = 8;
const FARTHEST_DEADLINE = 1.5; // times the makespan; one beyond that would squeeze the bars

export function gantt(pools, jobs, makespanDays) {
  const deadlines = jobs.map((job) => job.deadline_days).filter((day) => day && day < FARTHEST_DEADLINE * makespanDays);
  const lastDay = 1.02 * Math.max(...deadlines, ...jobs.map((job) => job.start_day + job.likely_days[1]), makespanDays);
  const at = (from, to = from) => `left: ${(100 * from) / lastDay}%; width: ${(100 * (to - from)) / lastDay}%;`;
  const days = ticks(lastDay);
  const track = (...marks) =>
    h(
      "div",
      { class: "track" },
      days.map((day) => h("span", { class: "gridline", style: at(day) })),
      marks,
    );
  const jobRow = (job, colour) => {
    const when = `day ${range([job.start_day, job.end_day])}; likely to take ${range(job.likely_days)} days`;
    const title = `${job.name}: ${cluster(job)}, ${when}`;
    const style = `${at(job.start_day, job.end_day)} background: ${colour}`;
    const due = job.deadline_days;
    return [
      h("div", { class: "label", title: job.name }, `${job.name} (${whole(job.num_gpus)})`),
      track(
        h("a", { class: "bar", href: address(`/plans/${job.plan_id}`), title, "aria-label": title, style }),
        h("span", { class: "likely", style: at(...job.likely_days.map((length) => job.start_day + length)) }),
        due && due < lastDay && h("span", { class: "due", title: `Due on day ${number(due)}`, style: at(due) }),
      ),
    ];
  };
  const lane = (pool, index) => {
    const colour = COLOURS[index % COLOURS.length];
    const use = `${pool.pool}: ${whole(pool.num_gpus)} GPUs, ${percent(pool.busy_share)} busy`;
    const heading = h("div", { class: "pool" }, row(h("strong", null, swatch(colour), use), datasheetBadge(pool)));
    return [heading, jobs.filter((job) => job.pool === pool.pool).map((job) => jobRow(job, colour))];
  };
  const labels = days.map((day) => h("span", { class: "day", style: at(day) }, whole(day)));
  const axis = [h("div", { class: "label muted" }, "Day"), h("div", { class: "track" }, labels)];
  return h("div", { class: "gantt", role: "group", "aria-label": "Gantt chart" }, pools.map(lane), axis);
}

function ticks(lastDay) {
  const decade = 10 ** Math.floor(Math.log10(lastDay / MOST_TICKS));
  const step = decade * [1, 2, 5, 10, 20].find((lead) => lastDay / (lead * decade) <= MOST_TICKS);
  return Array.from({ length: Math.floor(lastDay / step) + 1 }, (_, count) => count * step);
}
