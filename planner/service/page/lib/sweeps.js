// Starting a job's searches.
import { request } from "./api.js";
import { address } from "./dom.js";

const OWN_SWEEP = "sweep"; // the last that this tab started; one whose address it was sent may be someone else's

export const sweepPath = (id) => `/v1/sweeps/${encodeURIComponent(id)}`;
export const sweepAddress = (id) => address("/plan", { search: id });

/** Returns its id. What this tab started before is cancelled, or the new searches would wait behind it. */
export async function startSweep(job, notes) {
  const { id } = await request("/v1/sweeps", { body: job, notes });
  const earlier = sessionStorage.getItem(OWN_SWEEP);
  sessionStorage.setItem(OWN_SWEEP, id);
  if (earlier) request(sweepPath(earlier), { method: "DELETE" }).catch(() => {}); // at worst it runs to its end
  return id;
}
