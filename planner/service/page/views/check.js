// Check a run: its scripts, configs and logs go in, and what `meshplan check` says comes out.
import { latestOnly, problemsOf, request } from "../lib/api.js";
import { fill, h, notice, row, stack } from "../lib/dom.js";
import { clearErrors, field, fieldGroup, generalErrors, optionalField, showErrors } from "../lib/fields.js";
import { onDrop, readFile, withinOneRequest } from "../lib/files.js";
import { filtered, parseKeyLines, refuse } from "../lib/jobs.js";
import { waitingCard } from "../lib/progress.js";
import { checkReport } from "./check_report.js";

const GAPS = {
  "cluster.num_gpus": "GPU count",
  "train.seq_len": "Sequence length",
  "train.global_batch_size": "Global batch size",
};
const WAS_CUT = "is long, so only its start and its end were read. The command meshplan check reads it all.";
const UNTOLD = "the files do not tell it, so give it here.";
const INVITATION =
  "Paste or drop a run's launch script, configs or log. meshplan reads them, runs nothing, and stores nothing.";

export async function checkView({ root, signal }) {
  const [models, gpus] = await Promise.all([request("/v1/models", { signal }), request("/v1/gpus", { signal })]);
  const files = new Map();
  const chooser = h("input", { type: "file", multiple: true, onchange: () => addFiles([...chooser.files]) });
  const fileList = h("div", { class: "field" });
  const form = checkForm(models, gpus, chooser, fileList);
  const general = form.querySelector(".general");
  const changed = notice("The form has changed, and this is the earlier check.");
  const title = h("h2", null, "Will it launch and fit? Is its speed normal?");
  const welcome = h("div", { class: "card empty" }, title, h("p", { class: "muted" }, INVITATION));
  const report = stack(welcome);
  const nextCheck = latestOnly(signal);
  let isAsked = false;
  changed.hidden = true;
  root.append(h("div", { class: "split" }, form, stack(changed, report)));

  function markChange(isChanged) {
    changed.hidden = !(isChanged && isAsked);
    report.classList.toggle("outdated", !changed.hidden);
  }

  function showFiles() {
    const entry = ({ name }) => {
      const remove = () => files.delete(name) && showFiles();
      const button = h(
        "button",
        { type: "button", class: "small", "aria-label": `Remove ${name}`, onclick: remove },
        "×",
      );
      return row(button, name);
    };
    fill(fileList, [...files.values()].map(entry));
    markChange(true);
  }

  async function addFiles(added) {
    clearErrors(form);
    for (const file of added) {
      await readFile(file).then(
        (read) => files.set(read.name, read),
        () => showErrors(form, [{ field: "", msg: `${file.name} cannot be read as a file.` }], general),
      );
    }
    chooser.value = "";
    showFiles();
  }

  async function check() {
    const current = nextCheck();
    clearErrors(form);
    try {
      const [texts, job] = inputsOf(form, files);
      const body = { files: texts.map(({ name, text }) => ({ name, text })), job };
      const cuts = texts.filter(({ isCut }) => isCut).map(({ name }) => notice(`${name} ${WAS_CUT}`));
      isAsked = true;
      markChange(false);
      fill(report, waitingCard("Checking"));
      fill(report, cuts, checkReport(await request("/v1/check", { body, signal: current })));
      report.scrollIntoView({ block: "nearest" }); // in a narrow window, it is below the form
    } catch (error) {
      if (current.aborted) return;
      isAsked = false;
      markChange(false);
      fill(report, welcome);
      showErrors(form, asked(problemsOf(error)), general)?.focus();
    }
  }

  onDrop(signal, addFiles);
  form.addEventListener("input", () => markChange(true));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    check();
  });
}

function checkForm(models, gpus, chooser, fileList) {
  const menu = (name, label, entries) =>
    optionalField(
      name,
      label,
      "",
      entries.map((entry) => entry.name),
      { blank: "as the files say" },
    );
  const area = (name, rows) => h("textarea", { name, rows, spellcheck: "false" });
  const otherHint = "One a line, as in layout.tp: 4. For a script's variable, env.NNODES: 8";
  return h(
    "form",
    { class: "card", "aria-label": "Run" },
    h("h1", null, "Check a run"),
    field("Script, config or log", area("text", 12), { reports: "files" }),
    field("Or files of one run", chooser, { hint: "They can also be dropped on this page." }),
    fileList,
    menu("cluster.gpu", "GPU", gpus),
    fieldGroup("What else the files do not tell", false, [
      menu("model", "Model", models),
      Object.entries(GAPS).map(([name, label]) => optionalField(name, label, "")),
    ]),
    fieldGroup("Other keys", false, field("Job keys", area("keys", 3), { reports: "keys", hint: otherHint })),
    h("button", { class: "primary" }, "Check"),
    generalErrors(),
  );
}

function inputsOf(form, files) {
  const { text, keys, ...gaps } = Object.fromEntries(new FormData(form));
  const texts = [...(text.trim() ? [{ name: "pasted text", text }] : []), ...files.values()];
  if (!texts.length) refuse("files", "Paste a text, or add a file.");
  return [withinOneRequest(texts), { ...filtered(gaps, (_, value) => value.trim()), ...parseKeyLines(keys, "keys") }];
}

/** Each key that the files do not tell comes with the same account of them all, which is shown once. */
function asked(problems) {
  const missing = problems.filter(({ field }) => field.startsWith("job."));
  if (!missing.length) return problems;
  const each = missing.map(({ field }) => ({ field: field.slice("job.".length), msg: UNTOLD }));
  return [...each, { field: "", msg: missing[0].msg.replace(/^missing .*? do not tell\.? ?/, "") }];
}
