"""Put a file's history into plain words."""

import os

from bus.lines import timestamp
from xfer import events as ev
from xfer.errors import show
from xfer.history.causality import Step
from xfer.history.story import Sentence, Story
from xfer.history.trace import Episode, History
from xfer.units import counted, format_size


def tell(history: History) -> Story:
    sentences: list[Sentence] = []
    for episode in history.episodes:
        for step in episode.steps:
            if text := _words(step, episode, history):
                verb = type(step.event).__name__.lower()
                shipment = step.event.shipment if isinstance(step.event, ev.OfShipment) else None
                sentence = Sentence(step.time, step.node, verb, text, shipment)
                said = [(s.node, s.text, s.shipment) for s in sentences[-2:]]
                if (step.node, text, shipment) not in said:  # A retry adds nothing.
                    sentences.append(sentence)
    source, path = os.fsdecode(history.source), os.fsdecode(history.path)
    return Story(history.origin, source, path, sentences, _state(history))


def _plan(episode: Episode) -> ev.Planned | None:
    return next((s.event for s in episode.steps if isinstance(s.event, ev.Planned)), None)


def _words(step: Step, episode: Episode, history: History) -> str | None:
    index, plan = episode.index, _plan(episode)
    match step.event:
        case ev.Offered(to=sinks, source=source):
            return f"was asked to send {show(source)} to {', '.join(sinks)}"
        case ev.Stalled(sink=sink, reason=reason):
            return f"gave up on {sink}: {reason}"
        case ev.Skipped(reason=reason):
            return f"skipped it: {reason}"
        case ev.Failed(reason=reason):
            return f"could not send it: {reason}"
        case ev.Changed():
            return "saw it change while reading it, and dropped that reading"
        case ev.Planned(shipment, (), held_by=held_by):
            return f"planned {shipment} only to free it, since {', '.join(held_by)} confirmed it"
        case ev.Planned(shipment, sinks, _, packets, resumes=resumes):
            cut = f", in {packets:,} packets" if packets > 1 else ""
            resuming = f", resuming {resumes}" if resumes else ""
            return f"planned shipment {shipment} to {', '.join(sinks)}{cut}{resuming}"
        case ev.File(kind="directory"):
            return "packed the directory"
        case ev.File(kind=kind, size=size, digest=digest):
            algorithm = plan.algorithm if plan else "digest"
            return f"read and packed the {kind}: {format_size(size)}, {algorithm} {digest}"
        case ev.Asked(sink=sink, withdrawn=withdrawn) if withdrawn:
            return f"could not make its packet again, and asked {sink} whether it had arrived"
        case ev.Asked(sink=sink):
            return f"asked {sink} what it holds"
        case (
            ev.Sent(sink=sink, loaded_us=loaded_us) | ev.Loaded(sink=sink, loaded_us=loaded_us)
        ) if loaded_us:
            return f"put it on a disk, for {sink}"
        case ev.Relayed(via=via, to=sinks):
            return f"received and verified it from {via}, and queued it for {', '.join(sinks)}"
        case ev.Dropped(sink=sink, reason=reason):
            return f"dropped its copy for {sink}: {reason}"
        case ev.Satisfied(grace_ends_us=ends_us):
            until = timestamp(min(max(ends_us, 0), 1 << 57))
            return f"found that the release rule holds; other sinks have until {until}"
        case ev.Holds(sink=sink, packets=packets):
            whose = "of the shipment" if sink == step.node else f"for {sink}"
            return f"holds {counted(len(packets), 'packet')} {whose}"
        case ev.Rechecked(bad=bad) if bad:
            return f"found {counted(len(bad), 'staged piece')} damaged, and needs them again"
        case ev.Waiting(reason=reason):
            return f"is waiting: {reason}"
        case ev.Received(via=via):
            lacked = any(
                isinstance(s.event, ev.Lacks) and s.node == step.node for s in episode.steps
            )
            only = plan is not None and step.node in plan.compare and not lacked
            return f"received {'its digest' if only else 'and verified it'} from {via}"
        case ev.Refused(reason=reason):
            return f"refused it: {reason}"
        case ev.Displaced(kept_as=kept_as, late=late):
            what = "it, being older than the version there," if late else "the file that was there"
            return f"kept {what} as {show(kept_as)}"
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
        case ev.Released(cancelled=reason) if reason:
            return f"cancelled the shipment: {reason}"
        case ev.Released(delete=delete, skipped=skipped):
            fate = "may be deleted" if index in delete else "stays"
            without = f", and skipped {', '.join(skipped)}" if skipped else ""
            return f"released the shipment{without}; the original {fate}"
        case ev.Kept(reason=reason):
            return f"kept the original: {reason}"
        case ev.Deleted(files=files) if index in files:
            return "deleted the original"
        case ev.Deleted(interrupted=True):
            return "was interrupted while deleting; an original not yet deleted was put back"
    return None


def _state(history: History) -> str:
    """Where the newest version stands, as far as these logs know."""
    shipped = [episode for episode in history.episodes if _plan(episode) or _digest(episode)]
    if not shipped:
        return "not sent"
    last, plan = shipped[-1], _plan(shipped[-1])
    version = _digest(last)
    holders: dict[str, bool] = {}
    for episode in shipped:
        if episode is last or (version and _digest(episode) == version):
            for step in episode.steps:
                if isinstance(step.event, ev.Receipt):
                    is_held = episode.index not in step.event.refused
                    holders[step.node] = is_held or holders.get(step.node, False)
                elif isinstance(step.event, ev.Released):  # Its receipts may have been pruned.
                    held = step.event.holders.items()
                    holders |= {sink: True for sink, files in held if episode.index in files}
    events = [step.event for step in last.steps]
    delivered = sorted(sink for sink, holds in holders.items() if holds)
    parts = [f"delivered to {', '.join(delivered)}"] if delivered else []
    if missing := [sink for sink in (plan.to if plan else ()) if sink not in delivered]:
        is_closed = any(isinstance(event, ev.Released) for event in events)
        verb = "not delivered to" if is_closed else "waiting for a receipt from"
        parts.append(f"{verb} {', '.join(missing)}")
    if any(isinstance(event, ev.Deleted) and last.index in event.files for event in events):
        parts.append("the original is deleted")
    elif any(isinstance(e, ev.Released) and last.index in e.delete for e in events) and not any(
        isinstance(event, ev.Kept) for event in events
    ):
        parts.append("the original is released")
    else:
        parts.append("the original is kept")
    if history.pruned_before:
        parts.append(f"its history before {history.pruned_before[:19]}Z was pruned")
    return "; ".join(parts)


def _digest(episode: Episode) -> str | None:
    return next((s.event.digest for s in episode.steps if isinstance(s.event, ev.File)), None)
