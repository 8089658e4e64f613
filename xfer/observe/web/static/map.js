// Draws the map of the network: left to right, or top to bottom on a narrow screen.

import { html, svg } from "./dom.js";
import { layered } from "./graph.js";
import { rate, tone } from "./format.js";

const HEIGHT = 44;

export function map({ status }, width) {
  let graph = layered(status, 7);
  const isTall = width < graph.layers.length * 205 - 90;
  if (isTall) graph = layered(status, Math.max(3, Math.floor(width / 130)));
  const depths = graph.layers.length, widest = Math.max(...graph.layers.map((l) => l.length));
  const box = isTall ? Math.min(124, width / widest - 8) : Math.min(Math.max(width / depths - 70, 116), 150);
  const bow = graph.edges.some(({ from, to }) => from.depth === depths - 1 && to.depth === from.depth);
  const height = isTall ? depths * 112 - 64 + (bow ? 36 : 0) : Math.max(widest * 56, 220);
  const stride = Math.min((width - box - (bow ? 72 : 4)) / Math.max(depths - 1, 1), 380);
  const centre = ({ depth, place, among }) => {
    const across = place - (among - 1) / 2;
    return isTall
      ? [width / 2 + (across * width) / widest, HEIGHT / 2 + 2 + depth * 112]
      : [width / 2 + (depth - (depths - 1) / 2) * stride, height / 2 + (across * height) / widest];
  };
  const half = isTall ? HEIGHT / 2 : box / 2;
  const curves = graph.edges.map((edge) => curve(edge, centre, isTall ? 1 : 0, half));
  return [
    svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The network" },
      graph.edges.map((edge, index) => line(edge, curves[index])),
      graph.layers.flat().map((node) => card(node, centre(node), box)),
      graph.edges.map((edge, index) => label(edge, curves[index], isTall))),
    html("p.legend", html("span.key.link", "link"), html("span.key.route", "through others, or not known"),
      status.network.length > 0 && "Other nodes' links are as they last reported."),
  ];
}

/** Return an edge's four Bézier points. An edge within one layer bows out to the side. */
function curve({ from, to }, centre, axis, half) {
  const moved = (point, by) => point.map((value, index) => value + (index === axis ? by : 0));
  const isLevel = from.depth === to.depth;
  const start = moved(centre(from), half), end = moved(centre(to), isLevel ? half : -half);
  const reach = isLevel ? 44 : (end[axis] - start[axis]) / 2;
  return [start, moved(start, reach), moved(end, isLevel ? reach : -reach), end];
}

function line({ kind, state, forth, back }, [start, ...rest]) {
  const d = `M${start} C${rest.join(" ")}`;
  return svg("g",
    svg(`path.edge.${kind}.${tone(state)}`, { d }),
    forth + back >= 1 && svg(forth >= back ? "path.flow" : "path.flow.back", { d }));
}

function label({ from, to, forth, back }, points, isTall) {
  const arrows = isTall ? "↓↑" : "→←";
  const texts = [forth, back].flatMap((each, i) => (each >= 1 ? `${arrows[i]} ${rate(each)}` : []));
  // If there is room, move the label towards the end with more nodes, where lines are apart.
  const hasRoom = isTall || points[3][0] - points[0][0] > 180;
  const t = 0.5 + (hasRoom ? 0.2 * Math.sign(to.among - from.among) : 0), u = 1 - t;
  const weights = [u ** 3, 3 * u * u * t, 3 * u * t * t, t ** 3];
  const [x, y] = [0, 1].map((axis) => weights.reduce((at, w, i) => at + w * points[i][axis], 0));
  return texts.map((text, row) => {
    // Put the labels of a lone edge above and below it, since they would hide it.
    const isAlone = !isTall && from.among + to.among === 2;
    const down = isAlone ? row * 32 - 16 : (row - (texts.length - 1) / 2) * 20;
    const width = text.length * 6 + 12;
    return svg("g.rate", { transform: `translate(${x} ${y + down})` },
      svg("rect", { x: -width / 2, y: -9, width, height: 18, rx: 9 }),
      svg("text", { y: 3.5 }, text));
  });
}

function card({ name, state, detail, isSelf, isGroup }, [x, y], width) {
  const room = Math.floor((width - 30) / 7.7);
  const short = name.length > room ? `${name.slice(0, room - 5)}…${name.slice(-4)}` : name;
  return svg(`g.node.${tone(state)}${isSelf ? ".self" : ""}${isGroup ? ".group" : ""}`,
    { transform: `translate(${x - width / 2} ${y - HEIGHT / 2})` },
    svg("title", name),
    svg("rect", { width, height: HEIGHT, rx: 9 }),
    svg("circle", { cx: 14, cy: HEIGHT / 2, r: 4.5 }),
    svg("text.name", { x: 26, y: 19 }, short),
    svg("text", { x: 26, y: 34 }, detail ?? (isSelf ? "this node" : state)));
}
