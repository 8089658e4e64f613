"""Work out what a file waits for, and where, from the last event of each node that had it."""

import os
import stat
import time
from collections.abc import Iterator

from xfer.base.errors import show
from xfer.base.times import micros, moment
from xfer.base.units import format_duration
from xfer.config.model import Watch
from xfer.formats import events as ev
from xfer.formats.shipment_kinds import kind_of, notice_of
from xfer.fs import paths
from xfer.ledger.holders import Holders
from xfer.observe.log.search import LoggedEvent
from xfer.observe.trace import notice_sentences
from xfer.observe.trace.file_history import Episode, FileHistory
from xfer.observe.trace.node_context import NodeContext
from xfer.observe.trace.result import Wait
from xfer.origin.release import policy

_SETTLE_S = 5.0  # A watch's default on a local file system.


def waits_of(history: FileHistory, context: NodeContext) -> list[Wait]:
    newest, holders = history.of_newest(), history.holders()
    watched = context.watched(history)
    waits = [w for e in newest if not e.is_closed() for w in _while_open(history, e, holders)]
    of_notice = notice_sentences.waits(history, *watched) if watched and watched[0].notice else None
    if of_notice is not None:
        waits += of_notice
    elif watched and not watched[0].notice and (not newest or _is_another(newest[-1], watched[1])):
        waits += _before_shipping(history, *watched)
    elif newest and newest[-1].is_closed() and not waits:
        waits += _once_closed(history, newest[-1], context)
    for step, doubt in history.doubts():
        text = f"for {doubt.sink} to confirm it anew; see `xfer audit {doubt.sink}`"
        waits.append(Wait(history.origin, "doubt", text, doubt.sink, step.time))
    for sink in sorted(history.faults().keys() - {wait.sink for wait in waits}):
        waits.append(Wait(history.origin, "repair", f"for `xfer audit {sink} --repair`", sink))
    return _as_decided(history, waits, context) if waits else []


def _while_open(history: FileHistory, episode: Episode, holders: list[str]) -> Iterator[Wait]:
    plan, origin = episode.first(ev.Planned), history.origin
    if plan is None:
        return
    answered = {step.node for step, _ in episode.said(ev.Receipt)}
    for sink in (sink for sink in plan.to if sink not in holders):
        if sink not in answered:
            yield from _on_its_way(origin, episode, plan, sink)
        elif plan.watch and episode is history.of_newest()[-1]:
            yield _retry(origin, episode, sink)
    if answered >= set(plan.to):
        text = "for the release, which follows once the receipts are there"
        yield Wait(origin, "release", text, since=episode.steps[-1].time)
    elif said := episode.said(ev.Satisfied):
        step, satisfied = said[-1]
        ends = moment(satisfied.grace_ends_us)[:19]
        why = "The release rule holds, and the sinks that still lack it are then skipped"
        yield Wait(origin, "grace", f"for the grace to end at {ends}Z. {why}", since=step.time)


def _on_its_way(origin: str, episode: Episode, plan: ev.Planned, sink: str) -> Iterator[Wait]:
    last = _last_events(episode, sink)
    if step := last.pop(sink, None):
        if isinstance(step.event, ev.Waiting):
            yield Wait(sink, "sink", f"to be delivered: {step.event.reason}", sink, step.time)
            return
        if isinstance(step.event, ev.Received):
            yield Wait(sink, "delivering", "to be synced and confirmed", sink, step.time)
            return
    for step, asked in episode.said(ev.Asked):
        if asked.sink == sink and asked.withdrawn:
            text = f"for {sink} to say whether it had arrived, since it was withdrawn"
            yield Wait(origin, "withdrawn", text, sink, step.time)
            return
    own = last.pop(origin, episode.steps[0])
    passed_on = {relayed.via for _, relayed in episode.said(ev.Relayed) if sink in relayed.to}
    further = [_at_relay(step, sink, step.node in passed_on) for step in last.values()]
    yield from filter(None, further)
    sent = own.event if isinstance(own.event, ev.Sent) else None
    is_partial = len(sent.packets) < plan.packets if sent else not episode.first(ev.File)
    lost = [step for step in last.values() if _has_lost(step.event)]
    if lost and not any(further):
        text = f"to be sent again to {sink}, since {lost[-1].node} no longer has its copy"
        yield Wait(origin, "resend", text, sink, lost[-1].time)
    elif is_partial:
        text = f"for the rest of its {plan.packets:,} packets to leave for {sink}"
        text = text if plan.packets > 1 else f"in its queue for {sink}"
        yield Wait(origin, "queue", text, sink, episode.steps[0].time)
    elif any(further):
        return
    elif sent and sent.loaded_us:
        yield _on_disk(own, sink)
    elif sent:
        text = f"for word from {' or '.join(sent.via) or sink}, which took it for {sink}"
        yield Wait(origin, "sent", text, sink, own.time)
    else:
        text = f"in its queue for {sink}; no other node has said that it has it"
        yield Wait(origin, "queue", text, sink, own.time)


def _last_events(episode: Episode, sink: str) -> dict[str, LoggedEvent]:
    """Each node's last event about the copy for this sink. A repeat does not count as later."""
    last: dict[str, LoggedEvent] = {}
    for step in episode.steps:
        event, before = step.event, last.get(step.node)
        if step.node == sink:  # A sink that cannot deliver still answers what it holds.
            has_more = isinstance(event, ev.Holds) and event.packets and not event.lacks
            counts = isinstance(event, ev.Waiting | ev.Received | ev.Lacks) or (
                has_more and not (before and isinstance(before.event, ev.Received))
            )
        elif isinstance(event, ev.Relayed):
            counts = sink in event.to
        else:
            counts = isinstance(event, ev.Sent | ev.Loaded | ev.Holds | ev.Dropped)
            counts &= getattr(event, "sink", None) == sink
        if counts and not (before and _gist(before.event) == _gist(event)):
            last[step.node] = step
    return last


def _gist(event: ev.Event) -> object:
    if isinstance(event, ev.Holds):
        return event.packets, event.passed, event.stuck, event.loaded_us
    return event


def _at_relay(step: LoggedEvent, sink: str, has_passed_on: bool) -> Wait | None:
    match step.event:
        case ev.Holds(packets=packets, stuck=stuck) if packets:
            why = ", to which it has no live route" if stuck else ""
            return Wait(step.node, "relay", f"in its queue for {sink}{why}", sink, step.time)
        case _ if has_passed_on:
            return None
        case ev.Loaded(loaded_us=loaded_us) | ev.Holds(loaded_us=loaded_us) if loaded_us:
            return _on_disk(step, sink)
        case ev.Relayed():
            text = f"in its queue for {sink}, or on the way from there"
            return Wait(step.node, "relay", text, sink, step.time)
        case ev.Holds(passed=passed) if passed:
            text = f"for word from the next hop, which took it for {sink}"
            return Wait(step.node, "sent", text, sink, step.time)
    return None


def _has_lost(event: ev.Event) -> bool:
    is_empty = isinstance(event, ev.Holds) and not (event.packets or event.passed)
    return is_empty or isinstance(event, ev.Dropped)


def _on_disk(step: LoggedEvent, sink: str) -> Wait:
    text = f"for the disk that was loaded there to be carried towards {sink}"
    return Wait(step.node, "disk", text, sink, step.time)


def _retry(origin: str, episode: Episode, sink: str) -> Wait:
    reasons = [refused.reason for step, refused in episode.said(ev.Refused) if step.node == sink]
    why = f", which refused it: {reasons[-1]}" if reasons else ""
    return Wait(origin, "retry", f"to be sent again to {sink}{why}", sink, episode.steps[-1].time)


def _once_closed(history: FileHistory, episode: Episode, context: NodeContext) -> Iterator[Wait]:
    origin, plan, kept = history.origin, episode.first(ev.Planned), episode.first(ev.Kept)
    if not (said := episode.said(ev.Released)) or episode.is_deleted():
        return
    (step, released), holders = said[0], history.holders()
    is_due = episode.index in released.delete
    if is_due and not (kept or episode.first(ev.Deleted)):
        yield Wait(origin, "deleting", "for the original to be deleted", since=step.time)
        return
    if (deferred := episode.first(ev.Deferred)) and deferred.digest:
        text = "to stay unchanged for `assume_closed_after`, since its writers cannot be seen"
        if not (plan and plan.watch):
            text += ", and then for another `xfer send --move`"
        yield Wait(origin, "writers", text, since=step.time)
        return
    # Only a watch comes back to a file, and only the origin knows whether a watch still has it.
    if not (plan and plan.watch):
        return
    watched = context.watched(history)
    if not watched and origin == context.config.name:
        return
    sinks = watched[0].to if watched else plan.to
    stays = plan.stays or episode.index in notice_of(kind_of(plan))
    delay_s = 0 if stays else watched[0].delete_after_s if watched else plan.delay_s
    spared = {*released.skipped, *context.decisions[origin].retired} if holders else set()
    if is_due:
        why = f": {kept.reason}" if kept else ""
        yield Wait(origin, "retry", f"for another try at deleting it{why}", since=step.time)
        return
    # Of the terms, only the delay is left to ask about: the log says which sinks were skipped, and
    # an unsound copy is reported as a wait for its repair.
    terms = policy.Terms(sinks, delay_us=int(delay_s * 1e6) if delay_s else None)
    settled = Holders.of({*holders, *spared, *history.faults()})
    held = _held_since(history) or step.time
    held_us = micros(held)
    match policy.decide(terms, settled, held_us=held_us, now_us=held_us, is_disk_low=False):
        case policy.Ship(to=lacking):
            yield from (_retry(origin, episode, sink) for sink in lacking)
        case policy.Wait(reason="delay", until_us=until_us):
            delay, ends = format_duration(delay_s or 0), moment(int(until_us))[:19]
            text = f"for its delay of {delay} before deletion, until {ends}Z"
            yield Wait(origin, "delay", text, since=held)


def _held_since(history: FileHistory) -> str:
    """A delay runs from when the rule came to hold, or else from the last sink's receipt."""
    times = [
        moment(released.satisfied_us) if released.satisfied_us else step.time
        for episode in history.of_newest()
        for step, released in episode.said(ev.Released)
        if set(released.holders) - set(released.held_before)
    ]
    return max(times, default="")


def _is_another(episode: Episode, now: os.stat_result) -> bool:
    """Whether the file is another version. The ctime is ignored, since our own renames move it."""
    then = episode.status()
    if then is None or stat.S_ISDIR(now.st_mode):
        return False
    return episode.is_deleted() or paths.size_and_mtime(then) != paths.size_and_mtime(now)


def _before_shipping(history: FileHistory, watch: Watch, status: os.stat_result) -> Iterator[Wait]:
    origin, since = history.origin, moment(status.st_ctime_ns // 1000)
    what = "a newer version lies" if history.of_newest() else "it lies"
    where = f"{what} in the watched {show(watch.dir)}"
    recent = (step for step in history.steps() if step.time >= since)
    troubles = [step for step in recent if isinstance(step.event, ev.Failed | ev.Skipped)]
    settle_s = _SETTLE_S if watch.settle_s is None else watch.settle_s
    if troubles:
        if isinstance(failed := troubles[-1].event, ev.Failed):
            text = f"for another try: {failed.reason}"
            yield Wait(origin, "retry", text, since=troubles[-1].time)
    elif time.time() - status.st_ctime < settle_s:
        text = f"to settle: {where}, and must stay unchanged for {format_duration(settle_s)}"
        yield Wait(origin, "settling", text, since=since)
    else:
        when = "when it has settled, no writer has it open, and the files before it have left"
        text = f"for a shipment to {', '.join(watch.to)}: {where}. It gets one {when}"
        yield Wait(origin, "watch", text, since=since)


def _as_decided(history: FileHistory, waits: list[Wait], context: NodeContext) -> list[Wait]:
    """Put operators' decisions before the other waits. Only the deciding node's log has them."""
    origin, first = history.origin, []
    own = context.decisions[origin]
    watched, newest = context.watched(history), history.of_newest()
    status = watched[1] if watched else newest[-1].status() if newest else None
    is_moving = any(not episode.is_closed() for episode in newest)
    if status and not is_moving and own.marks.is_cancelled(history.source, status.st_ctime_ns):
        return [Wait(origin, "cancelled", "for `xfer retry`, since an operator cancelled it")]
    for directory, pause in own.paused_watches.items():
        if watched[0].dir == directory if watched else paths.lies_in(history.source, directory):
            first.append(_paused(origin, f"the watch {show(directory)}", pause))
    for sink in sorted(own.retired.keys() & {wait.sink or "" for wait in waits}):
        waits = [wait for wait in waits if wait.sink != sink]
        if not history.holders():
            text = f"for another sink, since an operator retired {sink} and none holds it"
            first.append(Wait(origin, "retired", text, sink, moment(own.retired[sink].since_us)))
    for node, decisions in context.decisions.items():
        for peer, pause in decisions.paused_peers.items():
            if any(_is_on_route(history, wait, node, peer, context) for wait in waits):
                first.append(_paused(node, peer, pause))
    return first + waits


def _is_on_route(
    history: FileHistory, wait: Wait, node: str, peer: str, context: NodeContext
) -> bool:
    """Whether the link between the two is the one that the file would take next."""
    if wait.node == peer:
        return wait.sink is not None and (node == wait.sink or peer == history.origin)
    if wait.node != node or wait.kind == "delivering":
        return False
    watched = context.watched(history) if wait.kind in ("watch", "settling") else None
    sinks = watched[0].to if watched else (wait.sink or "",)
    known = context.config.peers if node == context.config.name else {}
    return peer in sinks or any(peer in known[sink].via for sink in sinks if sink in known)


def _paused(node: str, what: str, pause: ev.Paused) -> Wait:
    text = f"for `xfer resume`, since {pause.by or 'an operator'} paused {what}"
    return Wait(node, "paused", text, since=moment(pause.since_us))
