// Draws the pipeline: how many files are at each stage, and which stage one file has reached.

import { html, table } from "./dom.js";
import { count } from "./format.js";

const TONES = { complete: "good", processing: "warn", held: "warn", error: "bad" };

export function stagesPanel({ status }) {
  const rows = [status, ...status.network].flatMap((report) =>
    report.stages.map((row) => ({ ...row, node: report.node })));
  const figure = (key) => (row) =>
    row[key] ? html(`span.dot.${TONES[key] ?? "idle"}`, count(row[key])) : "–";
  return rows.length > 0 && table(rows, {
    ...(status.network.length ? { Node: (row) => row.node } : {}),
    Inbox: (row) => row.inbox,
    Stage: (row) => html("b", row.stage),
    "#Waiting": figure("waiting"),
    "#Processing": figure("processing"),
    "#Held": figure("held"),
    "#Error": figure("error"),
    "#Ready": (row) => (row.ready === null ? "" : count(row.ready)),
  });
}

export function stagesPart(story) {
  return story.stages.map(({ sink, stages }) =>
    html("p.stages", html("span", "Stages at ", html("b", sink)),
      Object.entries(stages).map(([name, status]) =>
        html(`span.dot.${TONES[status] ?? "idle"}`, `${name}: ${status || "not reached"}`))));
}
