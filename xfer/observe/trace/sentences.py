"""Tell a file's story from its history: its events and state in words, and its hops' times."""

import os
from collections.abc import Iterator
from itertools import compress, count

from xfer.base.errors import show
from xfer.base.times import micros, moment
from xfer.base.units import counted, format_size
from xfer.formats import events as ev
from xfer.formats.shipment_kinds import AtomicSet, kind_of
from xfer.observe.log.search import LoggedEvent
from xfer.observe.trace import notice_sentences, stage_sentences
from xfer.observe.trace.file_history import Episode, FileHistory
from xfer.observe.trace.result import Hop, Sentence, Story, Wait

_SKEW_TOLERANCE = 0.1  # A hop gets no time if the clocks differ by more than this share of it.


def tell(history: FileHistory, waits: list[Wait]) -> Story:
    sentences: list[Sentence] = []
    for episode in history.episodes:
        for step, text in _told(episode, history):
            verb = type(step.event).__name__.lower()
            shipment = step.event.shipment if isinstance(step.event, ev.OfShipment) else None
            at = len(sentences)
            if isinstance(step.event, ev.Mark):  # A mark goes before the events that it caused.
                later = (s.node == step.node and s.time > step.time for s in sentences)
                at = next(compress(count(), later), at)
            said = [(s.node, s.text, s.shipment) for s in sentences[-2:]]
            if (step.node, text, shipment) not in said:  # A retry adds nothing.
                sentences.insert(at, Sentence(step.time, step.node, verb, text, shipment))
    source, path = os.fsdecode(history.source), os.fsdecode(history.path)
    hops = [hop for episode in history.episodes for hop in _hops_of(episode)]
    progress = stage_sentences.progress_of(history)
    state = "; ".join([_state(history), *map(stage_sentences.summary, progress)])
    waits = [*waits, *stage_sentences.waits_of(progress)]
    return Story(history.origin, source, path, sentences, state, hops, waits, progress)


def _told(episode: Episode, history: FileHistory) -> Iterator[tuple[LoggedEvent, str]]:
    """The episode's events in words. A long wait repeats questions and answers, so drop repeats."""
    last: dict[object, str] = {}
    for step in episode.steps:
        event, text = step.event, _words(step, episode, history)
        subject = (step.node, type(event), getattr(event, "sink", ""))
        is_routine = isinstance(event, ev.Asked | ev.Holds | ev.Waiting)
        if text and not (is_routine and last.get(subject) == text):
            last[subject] = text
            yield step, text


def _words(step: LoggedEvent, episode: Episode, history: FileHistory) -> str | None:
    index, plan = episode.index, episode.first(ev.Planned)
    match step.event:
        case ev.Offered(to=sinks, source=source):
            return f"was asked to send {show(source)} to {', '.join(sinks)}"
        case ev.Stalled(sink=sink, reason=reason):
            return f"gave up on {sink}: {reason}"
        case ev.Skipped(reason=reason):
            return f"skipped it: {reason}"
        case ev.Failed(reason=reason):
            return f"could not send it: {reason}"
        case ev.OfNotice() as event:
            return notice_sentences.words(event)
        case ev.Changed():
            return "saw it change while reading it, and dropped that reading"
        case ev.Unsound(sink=sink, found=found):
            return f"audited {sink}, and found it {found} there"
        case ev.Planned(shipment, sinks, restores=restores) if restores:
            return f"planned shipment {shipment}, to repair the copy at {', '.join(sinks)}"
        case ev.Planned(shipment, (), held_by=held_by):
            return f"planned {shipment} only to free it, since {', '.join(held_by)} confirmed it"
        case ev.Planned(shipment, sinks, _, packets, resumes=resumes, set_files=members):
            cut = f", an atomic set of {counted(members, 'file')}" if members else ""
            cut += f", in {packets:,} packets" if packets > 1 else ""
            resuming = f", resuming {resumes}" if resumes else ""
            return f"planned shipment {shipment} to {', '.join(sinks)}{cut}{resuming}"
        case ev.File(kind="directory"):
            return "packed the directory"
        case ev.File(kind=kind, size=size, digest=digest):
            algorithm = plan.algorithm if plan else "digest"
            return f"read and packed the {kind}: {format_size(size)}, {algorithm} {digest}"
        case ev.Asked(sink=sink, withdrawn=withdrawn) if withdrawn:
            return f"withdrew it, and asked {sink} whether it had arrived"
        case ev.Asked(sink=sink):
            return f"asked {sink} what it holds"
        case ev.Sent() | ev.Loaded() as sent if sent.loaded_us:
            return f"put it on a disk, for {sent.sink}"
        case ev.Relayed(via=via, to=sinks):
            return f"received and verified it from {via}, and queued it for {', '.join(sinks)}"
        case ev.Dropped(sink=sink, reason=reason):
            return f"dropped its copy for {sink}: {reason}"
        case ev.Satisfied(grace_ends_us=ends_us):
            return f"found that the release rule holds; other sinks have until {moment(ends_us)}"
        case ev.Holds(sink=sink, packets=packets):
            whose = "of the shipment" if sink == step.node else f"for {sink}"
            return f"holds {counted(len(packets), 'packet')} {whose}"
        case ev.Rechecked(bad=bad) if bad:
            return f"found {counted(len(bad), 'staged piece')} damaged, and needs them again"
        case ev.Waiting(reason=reason):
            return f"is waiting: {reason}"
        case ev.Fits():
            return "now has room for it"
        case ev.Received(via=via):
            lacked = any(each.node == step.node for each, _ in episode.said(ev.Lacks))
            only = plan is not None and step.node in plan.compare and not lacked
            return f"received {'its digest' if only else 'and verified it'} from {via}"
        case ev.Refused(reason=reason):
            return f"refused it: {reason}"
        case ev.Displaced(kept_as=kept_as, late=late):
            what = "it, being older than the version there," if late else "the file that was there"
            return f"kept {what} as {show(kept_as)}"
        case ev.Processed() as processed:
            return stage_sentences.words(processed)
        case ev.Unknown():
            return "did not have the shipment open"
        case ev.Lacks():
            return "compared it with its inbox, and needs the payload"
        case ev.Receipt(inbox=inbox, had=had, refused=refused) if index not in refused:
            where = show(os.path.join(inbox, history.path))
            did = "already held these bytes" if index in had else "delivered it"
            return f"{did} as {where}, synced it, and signed a receipt"
        case ev.Receipt(inbox=b""):
            return "had not received it, and will take it only from another shipment"
        case ev.Receipt() if plan and isinstance(kind_of(plan), AtomicSet):
            return "refused the whole set"
        case ev.Released(cancelled=reason) if reason:
            return f"cancelled the shipment: {reason}"
        case ev.Released() if plan and plan.restores:
            return "released the shipment"
        case ev.Released(delete=delete, skipped=skipped):
            fate = "may be deleted" if index in delete else "stays"
            without = f", and skipped {', '.join(skipped)}" if skipped else ""
            return f"released the shipment{without}; the original {fate}"
        case ev.Kept(reason=reason):
            return f"kept the original: {reason}"
        case ev.Deferred(reason=reason, digest=digest) if digest:
            return f"kept the original for now: its writers cannot be seen, since {reason}"
        case ev.Deleted(files=files) if index in files:
            return "deleted the original"
        case ev.Deleted(interrupted=True):
            return "was interrupted while deleting; an original not yet deleted was put back"
        case ev.Restated():
            return "no longer listed the shipment as open"
        case ev.Doubted(sink=sink, reason=reason):
            return f"found that {sink} was restored, and doubts its receipts: {reason}"
        case ev.Cleared(sink=sink):
            return f"no longer doubts the receipts of {sink}"
        case ev.Reordered(priority=priority):
            return f"gave the shipment priority {priority}"
        case ev.Cancelled(by=by, path=path):
            return f"was told by {by or 'an operator'} to cancel {show(path)}"
        case ev.Retried(by=by, path=path):
            return f"was told by {by or 'an operator'} to retry {show(path)}"
        case ev.Prioritised(by=by, path=path, priority=priority):
            return f"was told by {by or 'an operator'} to give {show(path)} priority {priority}"
    return None


def _state(history: FileHistory) -> str:
    """Where the newest version stands, as far as these logs know."""
    faults = history.faults()
    audits = [f"an audit found it {fault} at {sink}" for sink, fault in faults.items()]
    if not (newest := history.of_newest()):
        return "; ".join(audits) or "not sent"
    last, delivered = newest[-1], history.holders()
    parts = [f"delivered to {', '.join(delivered)}"] if delivered else []
    parts += audits
    verbs: dict[str, str] = {}
    for episode in (each for each in newest if each is last or not each.is_closed()):
        verb = "not delivered to" if episode.is_closed() else "waiting for a receipt from"
        verb = "no receipt here from" if episode.first(ev.Restated) else verb
        sinks = [sink for _, plan in episode.said(ev.Planned) for sink in plan.to]
        verbs |= {sink: verb for sink in sinks if not (sink in faults and episode.is_closed())}
    for verb in dict.fromkeys(verbs.values()):
        if missing := [sink for sink in verbs if verbs[sink] == verb and sink not in delivered]:
            parts.append(f"{verb} {', '.join(missing)}")
    is_freed = any(last.index in released.delete for _, released in last.said(ev.Released))
    if last.first(ev.Restated):
        parts.append(f"the shipment is closed, and the log at {history.origin} tells how")
    elif last.is_deleted():
        parts.append("the original is deleted")
    elif is_freed and not (last.first(ev.Kept) or last.first(ev.Deferred)):
        parts.append("the original is released")
    else:
        parts.append("the original is kept")
    parts += [f"the receipt from {doubt.sink} is in doubt" for _, doubt in history.doubts()]
    if history.pruned_before:
        parts.append(f"its history before {history.pruned_before[:19]}Z was pruned")
    if history.is_cut:
        parts.append("its oldest shipments are left out")
    if history.has_changed:
        parts.append("the file there has changed since it was read")
    if delivered and any(file.kind == "directory" for _, file in last.said(ev.File)):
        parts[0] = f"the directory itself, apart from any contents, is {parts[0]}"
    return "; ".join(parts)


def _hops_of(episode: Episode) -> list[Hop]:
    """How long the file spent on each hop, where the sites' clocks agree well enough."""
    plan = episode.first(ev.Planned)
    if plan is None:
        return []
    had: dict[str, LoggedEvent] = {}  # When each node first had the file.
    spans: dict[tuple[str, str], tuple[LoggedEvent, LoggedEvent]] = {}
    for step in episode.steps:
        if isinstance(step.event, ev.Relayed | ev.Received) and step.event.via in had:
            spans.setdefault((step.event.via, step.node), (had[step.event.via], step))
        if isinstance(step.event, ev.Planned | ev.Relayed):
            had.setdefault(step.node, step)
    # An effect that is dated before its cause shows how far apart the clocks are at the least.
    answers = [
        (arrival, release)
        for release, released in episode.said(ev.Released)
        for arrival, _ in episode.said(ev.Received)
        if arrival.node in released.holders and (arrival.node not in released.held_before)
    ]
    skew_s = max((-_seconds(*pair) for pair in [*spans.values(), *answers]), default=0.0)
    hops = []
    for began, ended in spans.values():
        seconds = _seconds(began, ended)
        known = seconds if seconds >= 0 and skew_s <= _SKEW_TOLERANCE * seconds else None
        hops.append(Hop(plan.shipment, began.node, ended.node, began.time, ended.time, known))
    return hops


def _seconds(began: LoggedEvent, ended: LoggedEvent) -> float:
    return (micros(ended.time) - micros(began.time)) / 1e6
