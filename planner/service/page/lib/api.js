// Requests to the service.

export class ApiError extends Error {
  /** `problems` is a list of { field, msg }; a problem of no one field has an empty `field`. */
  constructor(status, problems) {
    super(problems.map(({ field, msg }) => (field ? `${field}: ${msg}` : msg)).join(" "));
    Object.assign(this, { status, problems });
  }
}

let pendingToken = null;

/** `body` is JSON text or a value. `notes`, a Set, collects what the service took loose values as. */
export async function request(path, { body, method = body ? "POST" : "GET", signal, notes } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  let response;
  try {
    response = await fetch(path, {
      method,
      headers,
      signal,
      body: typeof body === "object" ? JSON.stringify(body) : body,
    });
  } catch (error) {
    throw signal?.aborted ? error : new ApiError(0, [{ field: "", msg: "The server does not answer." }]);
  }
  if (response.status === 401) {
    pendingToken ??= askForToken(Boolean(token)).finally(() => (pendingToken = null));
    if (await pendingToken) return request(path, { body, method, signal, notes });
  }
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
    throw new ApiError(response.status, Array.isArray(detail) ? detail : [{ field: "", msg: detail }]);
  }
  for (const note of JSON.parse(response.headers.get("Meshplan-Notes") ?? "[]")) notes?.add(note);
  const answer = await response.json().catch(() => {
    throw new ApiError(0, [{ field: "", msg: "The server's answer was cut off." }]);
  });
  signal?.throwIfAborted();
  return answer;
}

function askForToken(wasRefused) {
  const dialog = document.getElementById("token-dialog");
  document.getElementById("token-error").textContent = wasRefused ? "That token was refused." : "";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem("token", document.getElementById("token").value);
      resolve(Boolean(dialog.returnValue));
    };
  });
}

/** Each call aborts the signal that the last one gave, so that a late answer cannot overwrite a newer one. */
export function latestOnly(signal) {
  let latest = new AbortController();
  return () => {
    latest.abort();
    latest = new AbortController();
    return AbortSignal.any([signal, latest.signal]);
  };
}

/** Any error, as problems for a form. */
export const problemsOf = (error) => error.problems ?? [{ field: "", msg: error.message }];

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
