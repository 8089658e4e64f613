// Draws the snapshot's figures as tables, like those of `xfer status`.

import { html, quiet, remark, table } from "./dom.js";
import { age, byName, count, counted, rate, size, standing, sum, tone, urgency } from "./format.js";

/** Return the rows of this node and of every node that reports to it, each with its node's name. */
const everywhere = (status, rowsOf) =>
  [status, ...status.network].flatMap((report) =>
    rowsOf(report).map((row) => ({ ...row, node: report.node })));
const nodeColumn = (status) => (status.network.length ? { Node: (row) => row.node } : {});
const badge = (state) => html(`span.dot.${tone(state)}`, state);
const withCommands = (text) => text.split("`").map((part, i) => (i % 2 ? html("code", part) : part));

export function totals({ status: { peers, queues } }) {
  const figure = (title, value, detail) =>
    html("div", html("dt", title), html("dd", value), html("dd.quiet", detail));
  const well = peers.filter((peer) => tone(peer.state) === "good").length;
  const ill = peers.filter((peer) => tone(peer.state) === "bad").length;
  const files = sum(queues, (queue) => queue.waiting.files);
  const oldest = Math.max(0, ...queues.map((queue) => queue.waiting.age_s));
  const traffic = (title, now, ever) =>
    figure(title, rate(sum(peers, now)), `${size(sum(peers, ever))} since the start`);
  return html("dl",
    figure("Backlog, over all sinks", size(sum(queues, (queue) => queue.waiting.bytes)),
      files ? `${counted(files, "file")}, oldest ${age(oldest)}` : "nothing waits"),
    traffic("Sending", (peer) => peer.send_rate, (peer) => peer.sent_bytes),
    traffic("Receiving", (peer) => peer.receive_rate, (peer) => peer.received_bytes),
    figure("Peers in contact", `${count(well)} of ${count(peers.length)}`,
      `${ill ? count(ill) : "none"} down`));
}

export function findings({ status }) {
  const rows = status.findings.map(({ text, advice, is_breach }) =>
    html(is_breach ? "li.bad" : "li.warn", text, remark(advice && withCommands(advice))));
  return rows.length > 0 && html("ul.scroll", rows);
}

export function held({ status, reasons }) {
  const rows = everywhere(status, ({ watches, sends }) =>
    [...watches, { dir: "xfer send", held: sends }].flatMap((watch) =>
      watch.held.map((group) => ({ ...group, watch }))));
  const troubles = everywhere(status, (report) => report.watches.filter((watch) => watch.trouble));
  if (!rows.length && !troubles.length) return status.watches.length > 0 && quiet("None.");
  return [
    troubles.map((watch) => html("p.bad", `${watch.dir}: ${watch.trouble}`)),
    rows.length > 0 && table(rows.sort((a, b) => b.amount.bytes - a.amount.bytes), {
      ...nodeColumn(status),
      Why: ({ reason, sinks }) => [`${reasons[reason] ?? reason} `, html("b", sinks.join(", "))],
      "#Files": ({ amount }) => count(amount.files),
      "#Size": ({ amount }) => size(amount.bytes),
      "#Oldest": ({ amount }) => age(amount.age_s),
    }, ({ watch, example }) => [
      remark(watch.dir + (watch.counted_s >= 5 ? `, counted ${age(watch.counted_s)} ago` : "")),
      remark(example, "warn"),
    ]),
  ];
}

export function disks({ status }) {
  return table(everywhere(status, (report) => report.disks), {
    ...nodeColumn(status),
    Disk: (disk) => disk.path,
    "#Used": ({ used_percent: value }) =>
      [html("meter", { value, max: 100, low: 80, high: 90, optimum: 0 }), `${value.toFixed(0)}%`],
    "#Free": (disk) => size(disk.free_bytes),
    "#Full in": (disk) => (disk.full_in_s === null ? "–" : age(disk.full_in_s)),
  }, (disk) => [remark(disk.uses.join(", ")), remark(disk.trouble, "bad")]);
}

export function queues({ status }) {
  const mishap = (verb, it) => it?.files > 0 &&
    remark(`${counted(it.files, "file")} ${verb}, last ${age(it.ago_s)} ago: ${it.detail}`, "warn");
  const rows = [...status.queues].sort((a, b) =>
    b.waiting.bytes - a.waiting.bytes || byName(a.origin, b.origin) || byName(a.sink, b.sink));
  return rows.length > 0 && table(rows, {
    "Origin → sink": (queue) => `${queue.origin} → ${queue.sink}`,
    "#Files": ({ waiting }) => count(waiting.files),
    "#Size": ({ waiting }) => size(waiting.bytes),
    "#Oldest": ({ waiting }) => (waiting.files ? age(waiting.age_s) : "–"),
    "#Delivered": (queue) => [size(queue.delivered_bytes), remark(counted(queue.delivered_files, "file"))],
  }, (queue) => [
    remark(queue.trouble, "bad"), remark(queue.restored, "bad"),
    mishap("refused", queue.refusals), mishap("skipped", queue.skips),
  ]);
}

export function peers({ status }) {
  const rows = [...status.peers].sort((a, b) =>
    urgency(a.state) - urgency(b.state) || byName(a.name, b.name));
  const flow = (bytes, way) => bytes >= 1 && html("div", `${rate(bytes)} ${way}`);
  return rows.length > 0 && table(rows, {
    Peer: (peer) => [peer.name, remark(peer.via.length && `via ${peer.via.join(", ")}`)],
    State: (peer) => badge(peer.state),
    "#Heard": (peer) => (peer.silent_s === null ? "never" : `${age(peer.silent_s)} ago`),
    "#Rate": (peer) => [
      flow(peer.send_rate, "out"), flow(peer.receive_rate, "in"),
      remark(peer.rate_limit !== null && `limit ${rate(peer.rate_limit)}`),
    ],
  }, (peer) => [remark(peer.trouble, "bad")]);
}

export function reports({ status }) {
  return status.network.length > 0 && table(status.network, {
    Node: (report) => report.node,
    State: (report) => badge(standing(report, status)),
    "#Reported": (report) => `${age((status.taken_us - report.taken_us) / 1e6)} ago`,
  });
}
