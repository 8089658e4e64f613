// Draws a file's history, as `xfer trace` reports it, as a timeline.

import { html, hue, quiet, svg } from "./dom.js";
import { stagesPart } from "./stages.js";
import { took } from "./format.js";

// The sections that are drawn for each file, from top to bottom.
const PARTS = [hops, stagesPart, steps, waits];

export function journeys({ stories, note }) {
  return [
    note && quiet(note),
    stories.map((story, index) => html("details", !index && { open: "" },
      html("summary", html("b", story.path || story.source), html("span.quiet", story.state)),
      quiet(`From ${story.origin}:${story.source}`),
      PARTS.map((part) => part(story)))),
  ];
}

const seconds = (time) => Date.parse(time) / 1000;

/** Draw a bar for each hop of the latest shipments, all on one time scale. */
function hops(story) {
  const spans = story.hops.slice(-12).map((hop) => ({ ...hop, start: seconds(hop.began) }));
  const first = Math.min(...spans.map(({ start }) => start));
  const whole = Math.max(0.001, ...spans.map((hop) => hop.start + (hop.seconds ?? 0) - first));
  const percent = (length) => `${(99 * length) / whole}%`;
  return spans.length > 0 && html("div.hops", spans.map((hop) => [
    html("span", `${hop.sender} → ${hop.receiver}`),
    svg(`svg.${hue(hop.receiver)}`, hop.seconds !== null && svg("rect", {
      x: percent(hop.start - first), width: percent(Math.max(hop.seconds, whole / 99)), height: "100%", rx: 3,
    })),
    html("span.number", hop.seconds === null ? "clocks differ" : took(hop.seconds)),
  ]));
}

function steps(story) {
  return html("ol.steps", story.steps.map((step, index) => {
    const before = story.steps[index - 1], day = step.time.slice(0, 10);
    return [
      day !== before?.time.slice(0, 10) && html("li.day", `${day} UTC`),
      html(`li.${hue(step.node)}`,
        html("time", { datetime: step.time }, step.time.slice(11, 23)),
        html("p", html("b", step.node), " ", step.text)),
    ];
  }));
}

function waits(story) {
  return story.waits.length > 0 && html("ol.steps.waits", story.waits.map((wait) =>
    html("li.warn", html("time", "now"), html("p", "Waits at ", html("b", wait.node), " ", wait.text))));
}
