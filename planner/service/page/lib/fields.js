// Form fields, each with a place beside it for its error.
import { h } from "./dom.js";

let nextId = 0;

/** `reports` names the job's field whose errors this one shows, those of its sub-fields included. */
export function field(label, control, { reports, hint } = {}) {
  const input = control.matches("input, select, textarea") ? control : control.querySelector("input, select");
  input.id = `field-${nextId++}`;
  input.setAttribute("aria-describedby", `${input.id}-hint ${input.id}-error`);
  return h(
    "div",
    { class: "field", "data-reports": reports },
    h("label", { for: input.id }, label),
    control,
    h("p", { class: "hint", id: `${input.id}-hint` }, hint),
    h("p", { class: "error", id: `${input.id}-error`, role: "alert" }),
  );
}

/** `options` holds values, or pairs of value and label. A value from a shared address is kept even if unknown. */
export function select(attributes, options, value) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (value != null && !pairs.some(([each]) => String(each) === String(value))) pairs.push([value, value]);
  const option = ([each, label]) => h("option", { value: each, selected: String(each) === String(value) }, label);
  return h("select", attributes, pairs.map(option));
}

/** The place for the errors of no one field. */
export const generalErrors = () => h("div", { class: "general" }, h("p", { class: "error", role: "alert" }));

/** Text to type in, or with `choices` a menu whose first entry is blank. */
export function optionalField(name, label, value, choices, { blank = "default", hint, reports = name } = {}) {
  const control = choices
    ? select({ name }, [["", blank], ...choices], value)
    : h("input", { name, value, autocomplete: "off" });
  return field(label, control, { reports, hint });
}

/** A group of fields that starts folded, unless it is `open`. */
export function fieldGroup(title, open, fields) {
  return h("details", { open }, h("summary", null, title), h("div", { class: "fields" }, fields));
}

export function clearErrors(form) {
  for (const error of form.querySelectorAll(".error")) error.textContent = "";
  for (const input of form.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
}

/** Puts each problem beside its field, or else beside `fallback`. Returns the first input at fault. */
export function showErrors(form, problems, fallback) {
  clearErrors(form);
  const fields = [...form.querySelectorAll("[data-reports]:not([hidden])")];
  for (const { field: name, msg } of problems) {
    const place = fields.find(({ dataset }) => `${name}.`.startsWith(`${dataset.reports}.`)) ?? fallback;
    const text = name && !`${place.dataset.reports}.`.startsWith(`${name}.`) ? `${name}: ${msg}` : msg;
    place.querySelector(":scope > .error").append(`${text} `);
    const control = place.querySelector("[data-at-fault]") ?? place.querySelector("input, select, textarea");
    control?.setAttribute("aria-invalid", "true");
    place.closest("details")?.setAttribute("open", "");
  }
  return form.querySelector("[aria-invalid]");
}
