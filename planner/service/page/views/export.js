// What a plan hands over: its launch settings, its launch folder and its trace.
import { request } from "../lib/api.js";
import { bullets, card, download, downloadZip, h, notice, row } from "../lib/dom.js";

export function withTraceButton(timeline, job) {
  const save = () =>
    request("/v1/export?to=trace", { body: job }).then(
      (trace) => download(trace.file_name, trace.text),
      (error) => timeline.append(notice(error.message, "bad")),
    );
  timeline.querySelector(".row").append(h("button", { onclick: save }, "Download the trace for Perfetto"));
  return timeline;
}

export function exportCard({ to, file_name: fileName, text, notes }, askFolder) {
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
      (folder) => downloadZip("launch.zip", folder.zip_base64),
      (error) => (outcome.textContent = error.message),
    );
  const buttons = [
    h("button", { onclick: copy }, "Copy"),
    h("button", { onclick: () => download(fileName, text) }, `Download ${fileName}`),
    h("button", { onclick: saveFolder }, "Download the launch folder"),
  ];
  return card(`Export to ${to}`, null, listing, row(buttons, outcome), h("div", { class: "muted" }, bullets(notes)));
}
