// Arranges the network that a snapshot describes in layers, from the origins to the sinks.

import { byName, count, standing, urgency } from "./format.js";

const STRENGTH = { unknown: 0, route: 1, link: 2 };

/** Return the layers and edges. In a layer of over `room` nodes, the excess is drawn as one. */
export function layered(status, room) {
  const { nodes, edges } = survey(status);
  const layers = arrange(status, nodes, edges);
  const standIn = new Map();
  for (const layer of layers.filter((each) => each.length > room)) {
    layer.sort((a, b) => b.isSelf - a.isSelf || urgency(a.state) - urgency(b.state)
      || (b.rate > 0) - (a.rate > 0) || byName(a.name, b.name));
    const rest = layer.splice(room - 1);
    const alike = rest.filter((node) => node.state === rest[0].state).length;
    const group = { name: `${count(rest.length)} more`, state: rest[0].state, isGroup: true };
    group.detail = `${alike === rest.length ? "all" : count(alike)} ${group.state}`;
    layer.push(group);
    for (const node of rest) standIn.set(node.name, group);
  }
  const shown = (name) => standIn.get(name) ?? nodes.get(name);
  layers.forEach((layer, depth) =>
    layer.forEach((node, place) => Object.assign(node, { depth, place, among: layer.length })));
  const merged = new Map();
  for (const edge of edges) {
    let [from, to, forth, back] = [shown(edge.from), shown(edge.to), edge.forth, edge.back];
    if (from === to) continue;
    if ((from.depth - to.depth || from.place - to.place) > 0) {
      [from, to, forth, back] = [to, from, back, forth];
    }
    const key = [from.depth, from.place, to.depth, to.place].join();
    const line = merged.get(key) ?? { ...edge, from, to, forth: 0, back: 0 };
    line.forth += forth;
    line.back += back;
    if (edge.state === "up") Object.assign(line, { kind: edge.kind, state: edge.state });
    merged.set(key, line);
  }
  return { layers, edges: [...merged.values()] };
}

/** Collect the nodes and edges. This node's own view wins over the reports that it monitors. */
function survey(status) {
  const nodes = new Map(), edges = new Map();
  const meet = (name, state, knownTo) => {
    const isSelf = name === status.node;
    if (!nodes.has(name)) nodes.set(name, { name, state, knownTo, isSelf, rate: 0 });
    return nodes.get(name);
  };
  const join = (from, to, kind, state, forth = 0, back = 0) => {
    const key = [from, to].sort().join(" "), known = edges.get(key);
    if (!known || STRENGTH[kind] > STRENGTH[known.kind]) {
      edges.set(key, { from, to, kind, state, forth, back });
    }
  };
  const newestFirst = [...status.network].sort((a, b) => b.taken_us - a.taken_us);
  for (const report of [status, ...newestFirst]) {
    const state = standing(report, status), known = meet(report.node, state, status.node);
    if (known.state === "away") known.state = state;
    for (const peer of state === "silent" ? [] : report.peers) {
      const rates = peer.state === "up" ? [peer.send_rate, peer.receive_rate] : [0, 0];
      const node = meet(peer.name, peer.state, report.node);
      if (node.state === "away") node.state = peer.state;
      node.rate += rates[0] + rates[1];
      if (peer.is_neighbour) join(report.node, peer.name, "link", peer.state, ...rates);
      for (const hop of [...peer.via, ...peer.fallback]) join(hop, peer.name, "route", peer.state);
    }
  }
  const known = [...edges.values()].filter(({ from, to }) => nodes.has(from) && nodes.has(to));
  const joined = new Set(known.flatMap(({ from, to }) => [from, to]));
  for (const { name, state, knownTo, isSelf } of nodes.values()) {
    if (!joined.has(name) && !isSelf) {
      known.push({ from: name, to: knownTo, kind: "unknown", state, forth: 0, back: 0 });
    }
  }
  return { nodes, edges: known };
}

function arrange(status, nodes, edges) {
  const queues = [status, ...status.network].flatMap((report) => report.queues);
  const origins = new Set(queues.map((queue) => queue.origin));
  const sinks = new Set(queues.map((queue) => queue.sink));
  const feeders = status.peers.filter((peer) => peer.is_neighbour && !origins.has(peer.name)
    && !sinks.has(peer.name)).map((peer) => peer.name);
  const next = new Map([...nodes.keys()].map((name) => [name, []]));
  for (const { from, to, kind } of edges) {
    // If an origin's route to this node is unknown, draw it behind the neighbours that only relay.
    for (const end of kind === "unknown" && origins.has(from) && feeders.length ? feeders : [to]) {
      next.get(from).push(end);
      next.get(end).push(from);
    }
  }
  const left = new Set(nodes.keys()), layers = [];
  let front = [...origins].filter((name) => !sinks.has(name) && left.has(name));
  if (!front.length) {
    front = status.peers.filter((peer) => peer.received_bytes > peer.sent_bytes).map((p) => p.name);
  }
  // On a sink's page, put all its senders on one side, even those that have sent nothing yet.
  if (sinks.size === 1 && sinks.has(status.node) && !status.network.length) {
    front.push(...[...left].filter((name) => name !== status.node && next.get(name).length === 1));
  }
  for (let depth = 0; left.size; depth++) {
    front = front.filter((name) => left.delete(name));
    if (!front.length) {
      left.delete((front = [[...left][0]])[0]);
      depth = 0;
    }
    if (!depth) front.sort(byName);
    (layers[depth] ??= []).push(...front.map((name) => nodes.get(name)));
    front = front.flatMap((name) => next.get(name).sort(byName));
  }
  return layers;
}
