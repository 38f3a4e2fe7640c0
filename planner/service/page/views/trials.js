// The layouts of one stored search that are most worth a short run on the real cluster.
import { request } from "../lib/api.js";
import { bullets, card, downloadZip, h, hint, notice, table } from "../lib/dom.js";
import { MISSING, counted, percent, range, seconds, whole } from "../lib/format.js";
import { filtered } from "../lib/jobs.js";
import { cluster, degrees, doubts, layoutCell } from "../lib/layouts.js";
import { waitingCard } from "../lib/progress.js";
import { sweepAddress, sweepPath } from "../lib/sweeps.js";

export async function trialsView({ root, query, signal }) {
  const id = query.get("search");
  if (!id) throw new Error("Find plans first, and then ask for their trial runs.");
  const { job } = await request(`${sweepPath(id)}/ranking`, { signal });
  const waiting = waitingCard("Searching for the layouts most worth a run");
  const lead = [
    "A few minutes on your cluster tell apart what estimates cannot. ",
    h("a", { href: sweepAddress(id) }, "Back to the plans"),
  ];
  root.append(h("div", null, h("h1", null, "Trial runs"), h("p", { class: "muted" }, lead)), waiting);
  const found = await request("/v1/trials", { body: { job }, signal }).finally(() => waiting.remove());
  const parts = [
    found.status === "infeasible" && card("Nothing fits", null, bullets(found.reasons)),
    found.best && reportedCard(found),
    found.trials.length > 0 && trialsCard(found.trials, job),
    ...[...found.warnings, ...found.notes].map((text) => notice(text)),
  ];
  root.append(...parts.filter(Boolean));
}

function reportedCard({ status, best, tried, expected_gain: gain }) {
  const took = `The best of ${counted(tried, "reported run")} took ${seconds(best.measured_step_time_s)} a step`;
  return card(
    "Your runs so far",
    null,
    h("p", null, `${took}, on ${cluster(best)}.`),
    layoutCell(best.layout),
    status === "done" && notice(`No more trials are needed: another is expected to gain ${percent(gain)}.`, "good"),
  );
}

function trialsCard(trials, job) {
  const refusal = h("p", { class: "error", role: "alert" });
  const save = (trial, place) => {
    const body = {
      ...filtered(job, (key) => !key.startsWith("layout.")),
      "cluster.gpu": [job["cluster.gpu"]].flat().find((gpu) => (gpu.name ?? gpu) === trial.gpu),
      "cluster.num_gpus": trial.num_gpus,
      "train.global_batch_size": trial.global_batch_size,
      layout: trial.layout,
    };
    request("/v1/launch-folder?trial=true", { body }).then(
      (folder) => downloadZip(`trial-${place}.zip`, folder.zip_base64),
      (error) => (refusal.textContent = `${degrees(trial.layout)}: ${error.message}`),
    );
  };
  const gpus = (trial) => [cluster(trial), h("small", null, `batch ${whole(trial.global_batch_size)}`)];
  const columns = [
    ["#", (trial, index) => index + 1],
    ["GPUs", gpus, "left"],
    ["Layout", (trial) => layoutCell(trial.layout), "wrap"],
    ["Likely step", (trial) => range(trial.step_time_interval_s, seconds)],
    ["Chance to be best", (trial) => percent(trial.chance_best)],
    ["Expected gain", (trial) => (trial.expected_gain == null ? MISSING : percent(trial.expected_gain))],
    ["Launch folder", (trial, index) => h("button", { onclick: () => save(trial, index + 1) }, "Download")],
  ];
  return card(
    "To try, in this order",
    `${trials[0].model}, with ${trials[0].framework}. A run's expected gain is over the best of those before it.`,
    table("Trial runs", columns, trials),
    refusal,
    doubts(trials[0]),
    hint(
      "Submit launch.sbatch in each folder. Report the logs, even of runs that failed, with ",
      h("code", null, "meshplan calibrate --runs trial-*/slurm-*.out"),
      " on this server's database. Then reload this page: it names the next, or says that no more are needed.",
    ),
  );
}
