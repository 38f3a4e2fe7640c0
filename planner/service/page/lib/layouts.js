// A plan's layout and its GPUs, in words.
import { badge, h, hint } from "./dom.js";
import { whole } from "./format.js";
import { dotted } from "./jobs.js";

const DEGREES = ["dp", "tp", "pp", "vpp", "cp", "ep", "etp"];
const FLAGS = {
  tp_overlap: "tp overlap",
  dp_overlap: "dp overlap",
  ep_overlap: "ep overlap",
  fused_loss: "fused loss",
};
const KINDS = { loss_kernel: "loss kernel", dispatcher: "dispatcher", cuda_graphs: "CUDA graphs", cp_kind: "cp by" };
export const REPLICAS_OUTERMOST = "tp-cp-pp-dp";

const sum = (counts) => counts.reduce((total, count) => total + count, 0);

export const cluster = ({ num_gpus: count, gpu }) => `${whole(count)} × ${gpu}`;

/** With failures counted, where the job has `reliability`: the search ranks by those. */
export const wholeRun = (estimate) => estimate.with_failures ?? estimate;

export function degrees(layout) {
  const shown = DEGREES.filter((axis) => axis === "dp" || layout[axis] > 1);
  const schedule = ["1f1b", "interleaved"].includes(layout.schedule) ? [] : [layout.schedule]; // vpp tells those two apart
  return [...shown.map((axis) => `${axis}\u00a0${layout[axis]}`), ...schedule].join(" · ");
}

function recompute({ recompute: mode, recompute_modules: modules, recompute_layers: layers }) {
  if (mode === "full") return "full recompute";
  const selective = mode === "selective" ? (modules.length ? modules : ["selectively"]) : [];
  const parts = [...selective, ...(sum(layers) ? [`${sum(layers)} whole layer${sum(layers) > 1 ? "s" : ""}`] : [])];
  return parts.length ? `recomputes ${parts.join(" + ")}` : "no recompute";
}

const offloadedPart = ([part, share]) =>
  Array.isArray(share) ? `some ${part}` : share < 1 ? `${Math.round(100 * share)}% of ${part}` : part;

/** All that `degrees` leaves out. */
export function choices(layout) {
  const offloaded = Object.entries(dotted(layout.offload ?? {})).filter(([, share]) => share);
  const [fewest, most] = [Math.min(...layout.stage_layers), Math.max(...layout.stage_layers)];
  const isOn = (key) => layout[key] && layout[key] !== "none";
  return [
    `ZeRO ${layout.zero}${layout.shard_size < layout.dp * layout.cp ? ` over ${whole(layout.shard_size)}` : ""}`,
    `micro-batch ${layout.micro_batch_size}`,
    recompute(layout),
    fewest < most && `${fewest}–${most} layers a chunk`,
    offloaded.length > 0 && `offloads ${offloaded.map(offloadedPart).join(" + ")}`,
    layout.pipeline_micro_batches && `flush every ${layout.pipeline_micro_batches}`,
    layout.tp > 1 && !layout.sequence_parallel && "no sequence parallel",
    layout.rank_order === REPLICAS_OUTERMOST && "pp inside dp",
    layout.idle_gpus && `${whole(layout.idle_gpus)} GPUs idle`,
    ...Object.entries(FLAGS).map(([key, name]) => layout[key] != null && (layout[key] ? name : `no ${name}`)),
    ...Object.entries(KINDS).map(([key, name]) => isOn(key) && `${name} ${layout[key]}`),
  ]
    .filter(Boolean)
    .join(", ");
}

/** The degrees, as a link where there is an `href`, above the other choices. */
export function layoutCell(layout, href, ...marks) {
  const title = href ? h("a", { href }, degrees(layout)) : h("strong", null, degrees(layout));
  return h("div", { class: "layout" }, h("div", { class: "row" }, title, marks), h("small", null, choices(layout)));
}

export function explainedBadge(text, meaning, kind) {
  const mark = badge(text, kind);
  mark.title = meaning;
  return mark;
}

export function datasheetBadge({ datasheet_only: isUnmeasured }) {
  return isUnmeasured ? explainedBadge("datasheet only", "No kernel and no run was measured on this GPU.") : null;
}

export const doubts = ({ outside_validation: reasons }) =>
  reasons.length > 0 && hint(`Less certain: ${reasons.join("; ")}.`);

export const HOW_TO_READ =
  "On paper is the simulated time. Expected is the mean over the clusters that yours might be, " +
  "and 8 in 10 of them fall in the likely range.";

// Rules' names are for programs. A warning has `name: need`, and a reason why nothing fits `name (need); name (need)`.
export const withoutRuleName = (warning) => warning.replace(/^[a-z][a-z0-9_]*: /, "");
export const withoutRuleNames = (reason) => reason.replace(/(?<=[:;] )[a-z]\w* \((.*?)\)(?=; \w+ \(|\.$)/g, "$1");
