// Plan: a job's form beside its plans. An address names only the searches; the form is filled from the job they ran.
import { latestOnly, problemsOf, request } from "../lib/api.js";
import { disposeCharts } from "../lib/charts.js";
import { fill, h, notice, stack } from "../lib/dom.js";
import { clearErrors } from "../lib/fields.js";
import { filtered } from "../lib/jobs.js";
import { progressCard } from "../lib/progress.js";
import { startSweep, sweepAddress, sweepPath } from "../lib/sweeps.js";
import { jobFields, jobInAddress, jobOf, showJobErrors } from "./job_form.js";
import { newTableState } from "./plan_table.js";
import { results } from "./results.js";

const INVITATION =
  "Choose a model, GPUs and a batch. meshplan finds the layouts that fit, and ranks them by simulated step time.";

export async function planView({ root, query, signal }) {
  const [models, gpus] = await Promise.all([request("/v1/models", { signal }), request("/v1/gpus", { signal })]);
  const form = h("form", { class: "card", "aria-label": "Job" });
  const changed = notice("The form has changed, and these are the plans of the earlier job. Find plans to renew them.");
  const [status, found] = [stack(), stack()];
  const output = stack(changed, status, found);
  const nextWatch = latestOnly(signal);
  let answered = null; // the job that the plans on show belong to
  let isSubmitting = false;
  let redraw = () => {};

  const showJob = (job) => fill(form, jobFields(job, models, gpus));
  const formState = () => {
    try {
      return JSON.stringify(jobOf(form));
    } catch {
      return "faulty";
    }
  };
  const markChange = () => {
    changed.hidden = answered === null || answered === formState();
    found.classList.toggle("outdated", !changed.hidden);
  };

  async function watch(id, notes = []) {
    const current = nextWatch();
    const progress = progressCard("Searching", sweepPath(id), current);
    const tableState = newTableState();
    redraw = () => fill(found);
    redraw();
    fill(
      status,
      notes.map((note) => notice(note)),
      progress.element,
    );
    markChange();
    output.scrollIntoView({ block: "nearest" }); // in a narrow window, it is below the form
    try {
      for (let drawn = -1; ;) {
        const sweep = await progress.ask(sweepPath(id));
        if (sweep.ended > drawn) {
          drawn = sweep.ended;
          const ranking = await progress.ask(`${sweepPath(id)}/ranking`);
          const tryChange = (change) => searchWith({ ...ranking.job, ...change });
          redraw = () => fill(found, results(ranking, tableState, tryChange));
          redraw();
          disposeCharts();
        }
        if (sweep.ended === sweep.searches) break;
        await progress.show(sweep.ended, sweep.searches, sweep.running);
      }
    } catch (error) {
      if (!current.aborted) status.append(notice(error.message, "bad"));
    }
    progress.element.remove();
  }

  async function submit() {
    if (isSubmitting) return;
    isSubmitting = true;
    form.ariaBusy = "true";
    clearErrors(form);
    try {
      const [job, notes] = [jobOf(form), new Set()];
      const id = await startSweep(job, notes);
      if (signal.aborted) return;
      answered = JSON.stringify(job);
      history.pushState(null, "", sweepAddress(id));
      watch(id, [...notes]);
    } catch (error) {
      showJobErrors(form, problemsOf(error));
    } finally {
      isSubmitting = false;
      form.ariaBusy = null;
    }
  }

  function searchWith(job) {
    showJob(filtered(job, (_, value) => value != null));
    submit();
  }

  form.addEventListener("input", ({ target }) => (target.matches(".currency") ? redraw() : markChange()));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submit();
  });
  const id = query.getAll("search").join();
  const opened = id ? await request(`${sweepPath(id)}/ranking`, { signal }).catch((error) => ({ error })) : {};
  showJob(opened.job ?? jobInAddress(query));
  root.append(h("div", { class: "split" }, form, output));
  if (opened.job) {
    answered = formState();
    return watch(id);
  }
  markChange();
  const title = h("h2", null, "Which layout, how long, and at what cost?");
  const welcome = h("div", { class: "card empty" }, title, h("p", { class: "muted" }, INVITATION));
  fill(status, opened.error && notice(opened.error.message, "bad"), welcome);
}
