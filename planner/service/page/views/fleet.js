// Share a fleet among jobs: the file that `meshplan allocate` reads, and the allocations that are stored.
import { problemsOf, request } from "../lib/api.js";
import { address, badge, card, h, row, table } from "../lib/dom.js";
import { clearErrors, field, showErrors } from "../lib/fields.js";
import { onDrop, readFile } from "../lib/files.js";
import { dateTime, money, number } from "../lib/format.js";

const DRAFT = "fleet";
const EXAMPLE = `fleet:
  - {gpu: h100, num_gpus: 64, price_per_gpu_hour: 2.0}
  - {gpu: b200, num_gpus: 16, price_per_gpu_hour: 4.0}
jobs:
  - name: base
    job:
      model: llama-3.1-8b
      train: {seq_len: 4096, global_batch_size: 512, total_tokens: 500B}
    num_gpus: [32, 64]
    deadline_days: 12
  - name: anneal
    job:
      model: llama-3.1-8b
      train: {seq_len: 8192, global_batch_size: 256, total_tokens: 50B}
    num_gpus: [16, 64]
    after: [base]
  - name: small
    job:
      model: llama-3.2-1b
      train: {seq_len: 2048, global_batch_size: 512, total_tokens: 1T}
    num_gpus: [8, 16]
objective: makespan
`;
const STATUSES = { proven: "proven", budget: "not proven", infeasible: "demands clash", unknown: "none found" };

export async function fleetView({ root, signal }) {
  const stored = await request("/v1/allocations", { signal });
  const area = h("textarea", { rows: 23, spellcheck: "false", wrap: "off" }, sessionStorage.getItem(DRAFT) ?? EXAMPLE);
  const file = field("Fleet and jobs", area, {
    hint: "YAML or JSON, with each job inline. Paste it, or drop its file.",
  });
  const button = h("button", { class: "primary" }, "Allocate");
  const form = h("form", { class: "card", "aria-label": "Fleet" }, h("h1", null, "Share a fleet"), file, button);
  const keepDraft = () => sessionStorage.setItem(DRAFT, area.value);
  const showError = (error) => showErrors(form, problemsOf(error), file)?.focus();
  area.addEventListener("input", keepDraft);
  onDrop(signal, ([dropped]) =>
    readFile(dropped)
      .then(({ text, isCut }) => {
        if (isCut) throw new Error("That file is too long to be a fleet's.");
        area.value = text;
        keepDraft();
      })
      .catch(showError),
  );
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    clearErrors(form);
    button.disabled = true;
    try {
      const notes = new Set();
      const { id } = await request("/v1/allocations", { body: { text: area.value }, signal, notes });
      sessionStorage.setItem(`notes of ${id}`, JSON.stringify([...notes]));
      location.hash = address(`/fleet/${id}`);
    } catch (error) {
      showError(error);
      button.disabled = false;
    }
  });
  root.append(h("div", { class: "pair wide top-aligned" }, form, storedCard(stored)));
}

function storedCard(allocations) {
  const link = ({ allocation_id: id, name, stale }) =>
    row(h("a", { href: address(`/fleet/${id}`) }, `${id}: ${name}`), stale && badge("stale"));
  const columns = [
    ["Allocation", link, "wrap"],
    ["Made", (each) => dateTime(each.created_at), "left"],
    ["Outcome", (each) => STATUSES[each.status], "left"],
    ["Days", (each) => number(each.makespan_days)],
    ["Cost", (each) => money(each.cost)],
  ];
  const none = h("p", { class: "muted" }, "None yet. Each job gets a GPU type, a size and a start day.");
  return card(
    "Stored allocations",
    null,
    allocations.length ? table("Stored allocations", columns, allocations) : none,
  );
}
