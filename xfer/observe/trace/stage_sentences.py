"""Put a file's stage events into words, and work out its progress at each sink."""

from collections.abc import Iterator

from bus.log_lines import harmless
from xfer.base.errors import show
from xfer.base.times import moment
from xfer.formats.events import Entered, Processed
from xfer.observe.trace.file_history import FileHistory
from xfer.observe.trace.result import StageProgress, Wait

_ORDERS = {"retried": "retry", "held": "hold it at", "released": "release it at", "skipped": "skip"}


def words(event: Processed) -> str:
    stage, reason = f"the stage {event.stage}", _reason(event)
    if event.status in _ORDERS:
        return f"was told by {event.by or 'an operator'} to {_ORDERS[event.status]} {stage}"
    if event.status == "complete" and event.is_unwanted:
        return f"passed it through {stage}, which is for other files"
    if event.status == "complete":
        return f"completed {stage}" + (f", which made {show(event.made)}" if event.made else "")
    if event.status == "processing":
        return f"began {stage}"
    again = f", and will try again at {moment(event.due_us)[:19]}Z" if event.due_us else ""
    return f"failed at {stage}{again}: {reason}"


def progress_of(history: FileHistory) -> list[StageProgress]:
    """The newest version's progress at each sink that has stages."""
    found: dict[str, StageProgress] = {}
    for episode in history.of_newest():
        for step, entered in episode.said(Entered):
            is_again = episode.index in entered.had and not entered.shoved
            if episode.index not in entered.files or (is_again and step.node in found):
                continue
            said = [(s, event) for s, event in episode.said(Processed) if s.node == step.node]
            # A file that the sink had, with no events here, passed its stages in another shipment.
            if said or not is_again:
                stages = dict.fromkeys(entered.stages, "")
                found[step.node] = progress = StageProgress(step.node, stages, since=step.time)
                _move_on(progress, "waiting")
                for later, event in said:
                    _follow(progress, event, later.time)
    return list(found.values())


def waits_of(every: list[StageProgress]) -> Iterator[Wait]:
    for progress in (each for each in every if not each.ready):
        stage, status = _place(progress)
        text = {
            "processing": f"for the stage {stage} to end",
            "error": f"for `xfer stages --retry`, since {stage} failed: {progress.reason}",
            "held": f"for `xfer stages --release`, before the stage {stage}",
        }.get(status, f"for its turn at the stage {stage}")
        yield Wait(progress.sink, "stage", text, progress.sink, progress.since)


def summary(progress: StageProgress) -> str:
    if progress.ready:
        return f"ready at {progress.sink}"
    stage, status = _place(progress)
    return f"{'in error' if status == 'error' else status} at {progress.sink}'s stage {stage}"


def _place(progress: StageProgress) -> tuple[str, str]:
    return next((item for item in progress.stages.items() if item[1] != "complete"), ("", ""))


def _move_on(progress: StageProgress, status: str) -> None:
    if stage := _place(progress)[0]:
        progress.stages[stage] = status
    progress.ready = not stage


def _follow(progress: StageProgress, event: Processed, time: str) -> None:
    stage, status = _place(progress)
    if event.stage == stage:
        if event.has_passed():
            progress.stages[stage] = "complete"
        progress.since, progress.reason = time, _reason(event)
        _move_on(progress, event.status_after(status))


def _reason(event: Processed) -> str:
    return harmless(event.reason.decode(errors="replace"))
