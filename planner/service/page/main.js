// The router. All of a view's state is in its address, so any view can be shared.
import { disposeCharts } from "./lib/charts.js";
import { h, notice } from "./lib/dom.js";
import { allocationView } from "./views/allocation.js";
import { checkView } from "./views/check.js";
import { compareView } from "./views/compare.js";
import { costTablesView } from "./views/cost_tables.js";
import { detailView } from "./views/detail.js";
import { fleetView } from "./views/fleet.js";
import { planView } from "./views/plan.js";
import { storedView } from "./views/stored.js";
import { trialsView } from "./views/trials.js";

const ROUTES = [
  { path: /^(?:\/plan|\/?)$/, view: planView, tab: "#/plan", title: "Plan" },
  { path: /^\/trials$/, view: trialsView, tab: "#/plan", title: "Trial runs" },
  { path: /^\/check$/, view: checkView, tab: "#/check", title: "Check a run" },
  { path: /^\/fleet$/, view: fleetView, tab: "#/fleet", title: "Share a fleet" },
  { path: /^\/fleet\/((?:task-)?\d+)$/, view: allocationView, tab: "#/fleet", title: "An allocation" },
  { path: /^\/plans$/, view: storedView, tab: "#/plans", title: "Stored plans" },
  { path: /^\/plans\/(\d+)$/, view: detailView, tab: "#/plans", title: "A plan's detail" },
  { path: /^\/compare$/, view: compareView, tab: "#/plans", title: "Compare two plans" },
  { path: /^\/cost-tables$/, view: costTablesView, tab: "#/cost-tables", title: "Cost tables" },
];

const main = document.getElementById("view");
let leaving = new AbortController();

async function show(event) {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const [, path, search] = location.hash.match(/^#?([^?]*)(.*)$/);
  const route = ROUTES.find((each) => each.path.test(path));
  const root = h("div", { class: "stack" });
  main.replaceChildren(root);
  disposeCharts();
  document.title = `${route?.title ?? "Not found"} · meshplan`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === route?.tab ? "page" : null;
  }
  if (event) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  try {
    if (!route) throw new Error("There is no view at this address.");
    await route.view({ root, signal, query: new URLSearchParams(search), id: path.match(route.path)[1] });
  } catch (error) {
    if (!signal.aborted) root.append(notice(error.message, "bad"));
  }
}

addEventListener("hashchange", show);
show();
