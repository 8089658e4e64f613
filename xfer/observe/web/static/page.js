// The page: keeps its panels up to date, and runs the search.

import { chart } from "./chart.js";
import { html, quiet, update } from "./dom.js";
import { journeys } from "./journey.js";
import { map } from "./map.js";
import { stagesPanel } from "./stages.js";
import * as tables from "./tables.js";
import { age } from "./format.js";

// `draw` is given the view and the panel's width. A panel for which it returns false is hidden.
const PANELS = [
  { id: "findings", title: "Needs attention", draw: tables.findings, isWide: true },
  { id: "totals", draw: tables.totals, isWide: true },
  { id: "map", title: "Network", draw: map },
  { id: "backlog", title: "Backlog", draw: chart },
  { id: "held", title: "Originals held", draw: tables.held },
  { id: "queues", title: "Waiting for sinks", draw: tables.queues },
  { id: "stages", title: "Stages", draw: stagesPanel },
  { id: "peers", title: "Peers", draw: tables.peers },
  { id: "disks", title: "Disks", draw: tables.disks },
  { id: "reports", title: "Nodes that report here", draw: tables.reports },
];
const REFRESH_MS = 2000;

const byId = (id) => document.getElementById(id);
const view = { choices: {} };

async function get(path, patience_ms = 15000) {
  const response = await fetch(`api/${path}`, { signal: AbortSignal.timeout(patience_ms) })
    .catch(() => Promise.reject(new Error("The node does not answer.")));
  if (response.status === 403) {
    view.hasExpired = true;
    throw new Error("This address has expired. Run `xfer status` for the new one.");
  }
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function draw() {
  if (!view.status) return;
  document.title = `${view.status.node} · xfer`;
  update(byId("name"), view.status.node);
  for (const { id, title, draw } of PANELS) {
    const body = draw(view, byId(id).lastChild?.clientWidth || 600);
    byId(id).hidden = !body;
    update(byId(id), title && html("h2", title), html("div", body));
  }
}

async function refresh() {
  try {
    if (!document.hidden || !view.status) {
      const [status, backlog, reasons] = await Promise.all(
        [get("status"), get("backlog"), view.reasons ?? get("reasons")]);
      Object.assign(view, { status, backlog, reasons, heard_ms: Date.now() });
      update(byId("pulse"), html("span.dot.good", `running for ${age(status.uptime_s)}`));
      document.body.classList.remove("stale");
    }
  } catch (error) {
    const since = view.status ? ` These figures are ${age((Date.now() - view.heard_ms) / 1000)} old.` : "";
    update(byId("pulse"), html("span.dot.bad", error.message + since));
    document.body.classList.add("stale");
  }
  if (!view.hasExpired) setTimeout(refresh, REFRESH_MS);
  draw();
}

let latestSearch = 0;

async function search() {
  const query = new URLSearchParams(location.search).get("q") ?? "", mine = ++latestSearch;
  const show = (body) => byId("journey").replaceChildren(html("h2", "Journey"), html("div", body));
  byId("search").elements.q.value = query;
  byId("journey").hidden = !query;
  if (!query) return;
  show(quiet("Searching the log…"));
  const found = await get(`trace?${new URLSearchParams({ q: query })}`, 250000)
    .catch((error) => ({ stories: [], note: error.message }));
  if (mine === latestSearch) show(journeys(found));
}

const main = document.querySelector("main");
for (const { id, isWide } of PANELS) {
  main.append(html(isWide ? "section.wide" : "section", { id }, html("div")));
}
main.addEventListener("click", ({ target }) => {
  if (!target.matches(".choices button")) return;
  view.choices[target.name] = target.value;
  draw();
});
byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  const q = event.target.elements.q.value;
  history.pushState(null, "", q ? `?${new URLSearchParams({ q })}` : location.pathname);
  search();
});
addEventListener("popstate", search);
addEventListener("resize", draw);
refresh();
search();
