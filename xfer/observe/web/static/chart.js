// Draws the backlog over time, stacked by sink.

import { html, hue, quiet, svg } from "./dom.js";
import { byName, size, sum } from "./format.js";

const [HEIGHT, LEFT, TOP, BOTTOM] = [220, 62, 8, 22];

export function chart({ backlog, choices }, width) {
  const chosen = Number(choices.span ?? 0), { samples } = backlog[chosen];
  const buttons = html("div.choices", backlog.map(({ title }, value) =>
    html("button", { name: "span", value, "aria-pressed": value === chosen }, title)));
  if (samples.length < 2) return [buttons, quiet("The first samples are being taken.")];

  const waiting = (sample, sinks) => sum(sinks, (sink) => sample.get(sink) ?? 0);
  const { sinks, points } = series(samples);
  const peak = Math.max(1000, ...points.map(([, sample]) => waiting(sample, sinks)));
  const decade = 10 ** Math.floor(Math.log10(peak));
  const top = decade * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * decade >= peak);
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const x = (time) => LEFT + ((time - first) / (last - first)) * (width - LEFT - 1);
  const y = (bytes) => TOP + (1 - bytes / top) * (HEIGHT - TOP - BOTTOM);
  const upper = (count) =>
    points.map(([time, sample]) => [x(time), y(waiting(sample, sinks.slice(0, count)))]);
  const clock = (time) => new Date(time * 1000).toISOString().slice(11, last - first < 600 ? 19 : 16);
  return [
    buttons,
    svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": "The backlog" },
      [0, top / 2, top].map((bytes) => [
        svg("path.grid", { d: `M${LEFT},${y(bytes)} H${width}` }),
        svg("text", { x: LEFT - 8, y: y(bytes) + 4, "text-anchor": "end" }, size(bytes)),
      ]),
      sinks.map((sink, below) => svg(`g.${hue(sink)}`,
        svg("polygon.area", { points: [...upper(below + 1), ...upper(below).reverse()].join(" ") }),
        svg("polyline.crest", { points: upper(below + 1).join(" ") }))).reverse(),
      Object.entries({ start: first, middle: (first + last) / 2, end: last }).map(([anchor, time]) =>
        svg("text", { x: x(time), y: HEIGHT - 4, "text-anchor": anchor },
          clock(time), anchor === "end" && " UTC"))),
    html("p.legend", sinks.map((sink) => html(`span.dot.${hue(sink)}`, sink || "other sinks")),
      !sinks.length && "Nothing has waited in this time."),
  ];
}

/** The five sinks with the largest backlogs keep their names. The others are summed under "". */
function series(samples) {
  const totals = new Map();
  for (const [sink, bytes] of samples.flatMap(([, each]) => Object.entries(each))) {
    totals.set(sink, (totals.get(sink) ?? 0) + bytes);
  }
  const largest = [...totals.keys()].filter(Boolean).sort((a, b) => totals.get(b) - totals.get(a));
  const named = largest.slice(0, 5).sort(byName);
  const points = samples.map(([time, each]) => {
    const sample = new Map();
    for (const [sink, bytes] of Object.entries(each)) {
      const key = named.includes(sink) ? sink : "";
      sample.set(key, (sample.get(key) ?? 0) + bytes);
    }
    return [time, sample];
  });
  return { sinks: totals.size > named.length ? [...named, ""] : named, points };
}
