// Watching work that the server does in the background.
import { request, sleep } from "./api.js";
import { card, h } from "./dom.js";
import { whole } from "./format.js";

const POLL_MS = 400;
const RETRY_MS = 1500;
// For each phase, its words and the part of the bar that it fills.
const PHASES = {
  starting: ["starting", 0.02, 0.05],
  solve: ["finding what fits", 0.05, 0.35],
  rerank: ["ordering the work", 0.35, 0.4],
  bound: ["ruling out layouts", 0.4, 0.8],
  simulate: ["simulating", 0.6, 0.95],
  searches: ["searching", 0.05, 0.8],
  scheduling: ["scheduling", 0.8, 0.9],
  explaining: ["finding what clashes", 0.9, 0.95],
};

function share({ phase, done, total }) {
  const [, from, to] = PHASES[phase] ?? [phase, 0.5, 0.5];
  return from + (to - from) * (total ? Math.min(done / total, 1) : 0);
}

const words = ({ phase, done, total }) =>
  (PHASES[phase]?.[0] ?? phase) + (total > 1 ? `, ${whole(done)} of ${whole(total)}` : "");

/** A card with a bar, and a button that cancels the work at `path`. */
export function progressCard(title, path, signal) {
  const bar = h("progress", { "aria-label": title });
  const line = h("p", { class: "muted", role: "status" });
  const refusal = h("p", { class: "error", role: "alert" });
  const cancel = () =>
    request(path, { method: "DELETE" }).catch((error) => (refusal.textContent = `Not cancelled: ${error.message}`));
  const controls = h("div", { class: "row spread" }, line, h("button", { onclick: cancel }, "Cancel"));
  return {
    element: card(title, null, bar, controls, refusal),

    /** The work goes on while the server or the network is away, so this asks until it has an answer. */
    async ask(url) {
      for (; ; await sleep(RETRY_MS)) {
        try {
          return await request(url, { signal });
        } catch (error) {
          if (signal.aborted || !(error.status === 0 || error.status >= 500)) throw error;
          line.textContent = `${error.message} Trying again…`;
        }
      }
    },

    /** Shows that `ended` of `count` tasks have ended, and pauses until the next poll. */
    async show(ended, count, running) {
      const done = running.reduce((total, each) => total + share(each), ended) / count;
      if (done > 0) bar.value = Math.max(bar.value, done); // phases repeat; without a value the bar is animated
      const parts = [...(count > 1 ? [`${ended} of ${count} done`] : []), ...running.map(words)];
      line.textContent = [...parts, ...(running.length ? [] : ["waiting for a worker"])].join(" · ");
      await sleep(POLL_MS);
    },
  };
}

/** For a request that answers only once its work is done. */
export const waitingCard = (title) =>
  card(title, "It takes its turn after any searches that are waiting.", h("progress", { "aria-label": title }));
