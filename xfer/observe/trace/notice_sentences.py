"""Put notices' events into words, and say what a file in a notice watch waits for."""

import os

from xfer.base.errors import show
from xfer.base.times import moment
from xfer.base.units import counted
from xfer.config.model import Watch
from xfer.config.notice_names import NoticeNames, is_reply
from xfer.formats import events as ev
from xfer.observe.trace.file_history import FileHistory
from xfer.observe.trace.result import Wait


def words(event: ev.OfNotice) -> str | None:
    match event:
        case ev.Announced(by=by):
            return f"checked it against the notice {show(by)}"
        case ev.Faulted(by=by, reason=reason):
            return f"found it at fault for the notice {show(by)}: {reason}"
        case ev.Withheld(by=by):
            return f"gave it up with the rest of the notice {show(by)}"
        case ev.Judged(verdict="done", files=files, shoved=shoved):
            how = "was told to shove" if shoved else "accepted"
            return f"{how} the notice, which lists {counted(files, 'file')}"
        case ev.Judged(verdict=verdict, reason=reason, reply=reply):
            what = "a duplicate" if verdict == "duplicate" else verdict
            return f"found the notice {what}{_answered(reply)}: {reason}"
        case ev.Renamed(to=to):
            return f"renamed it to {show(to)}"
        case ev.Completed(holders=holders, reply=reply):
            return f"found its set complete at {', '.join(holders)}{_answered(reply)}"
    return None


def waits(history: FileHistory, watch: Watch, status: os.stat_result) -> list[Wait] | None:
    """What a file in a notice watch waits for, or None if its shipments explain that."""
    origin, since = history.origin, moment(status.st_ctime_ns // 1000)
    said = [step.event for step in history.steps() if isinstance(step.event, ev.OfNotice)]
    parts = NoticeNames(watch).parts(history.source.removeprefix(watch.dir).lstrip(b"/"))
    # A file that a notice lists is data, even if it is named like a notice.
    if parts and not any(isinstance(event, ev.Announced) for event in said):
        if parts[1] in (b"", b"_proc"):
            text = "to be judged, once it has settled and its files are there or `wait` is over"
            return [Wait(origin, "notice", text, since=since)]
        if parts[1].startswith(b"_duplicate"):
            return [Wait(origin, "shove", "for `xfer shove`, if it is to go", since=since)]
        if parts[1].startswith(b"_bad"):
            return []
    elif is_reply(history.path) and not said:
        return []
    elif not _is_accepted(said, status):
        text = f"for a good notice that lists it: it lies in the watched {show(watch.dir)}"
        return [Wait(origin, "notice", text, since=since)]
    if history.of_newest() or not said:
        return None if said else []
    text = f"for the shipment of its set to {', '.join(watch.to)}, after the sets before it"
    return [Wait(origin, "watch", text, since=since)]


def _is_accepted(said: list[ev.OfNotice], status: os.stat_result) -> bool:
    """Whether an accepted notice lists the file as it is now, whatever later notices have found."""
    last = next((e for e in reversed(said) if isinstance(e, ev.Announced)), None)
    if last is None or f":{status.st_size}:{status.st_mtime_ns}:" not in last.status:
        return False
    return all(event.notice != last.notice for event in said if event is not last)


def _answered(reply: bytes) -> str:
    return f", and answered with {show(reply)}" if reply else ""
