"""Say what a send would do, from the sinks' answers and a check of each original."""

import os
import time
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from xfer.base.actions import Report
from xfer.base.errors import cause, show
from xfer.formats.events import Failed
from xfer.fs import durable
from xfer.origin.inputs.send.progress import SendProgress
from xfer.origin.originals import Original, advice
from xfer.origin.release import locks_and_permissions, writer_evidence


class DryRunAction(Struct, frozen=True, kw_only=True):
    """What the send would do with some originals."""

    send_to: Sequence[str] = ()
    held_by: Sequence[str] = ()
    refused_by: Sequence[str] = ()  # Their names are taken there.
    deletes: bool = False
    least_age_s: float = 0.0


# A failure if the original cannot be read, None if it would be deleted, or else why it would be
# kept. That reason is empty if there is nothing to tell.
_Verdict = Failed | str | None


class DryRun:
    """Judges and reports the originals of one dry run."""

    def __init__(self, progress: SendProgress) -> None:
        self._progress = progress
        self._freed_in: Counter[bytes] = Counter()  # By directory. Only the worker uses it.

    def judge(self, original: Original, intent: DryRunAction) -> _Verdict:
        """Runs in the send's read lane. Give it each directory after all that this holds."""
        try:
            if original.kind == "file":
                os.close(os.open(original.source, os.O_RDONLY | os.O_NONBLOCK))
        except OSError as error:
            return original.failed(advice(error))
        if not intent.deletes or intent.refused_by:
            return ""
        why = self._why_kept(original, intent.least_age_s)
        if why is None:
            self._freed_in[os.path.dirname(original.source)] += 1
        return why

    def _why_kept(self, original: Original, least_age_s: float) -> str | None:
        if original.kind == "directory":
            freed = self._freed_in.pop(original.source, 0)
            try:
                with os.scandir(original.source) as entries:
                    is_emptied = sum(1 for _ in entries) == freed
            except OSError as error:
                return cause(error)
            is_removable = os.access(os.path.dirname(original.source), os.W_OK | os.X_OK)
            if not freed and _is_unseen(original):
                is_removable &= writer_evidence.age_s(original.status, time.time()) >= least_age_s
            return None if is_emptied and is_removable and not original.must_stay() else ""
        if why := locks_and_permissions.why_not_freed(original, b""):
            return why
        if original.kind == "symlink" or writer_evidence.can_be_seen(original.source):
            return None
        # Our own clock must do: reading the file system's would mean touching a directory.
        age_s = writer_evidence.age_s(original.status, time.time())
        return None if age_s >= least_age_s else "a writer may still have it open"

    def report(self, original: Original, intent: DryRunAction, verdict: _Verdict) -> None:
        progress = self._progress
        if isinstance(verdict, Failed):
            progress.failed(verdict)
            return
        for sink in intent.send_to:
            progress.delivered(sink, [original], [])
        steps = [f"send to {', '.join(intent.send_to)}"] if intent.send_to else []
        if intent.refused_by:
            steps.append(f"{', '.join(intent.refused_by)} may refuse it, since its name is taken")
        if verdict is None:
            progress.tally.deleted.add([original])
        if verdict != "":
            steps += [f"already at {', '.join(intent.held_by)}"] if intent.held_by else []
            steps.append(f"keep, since {verdict}" if verdict else "delete")
        if steps:
            slash = b"/" if original.kind == "directory" else b""
            progress.report(Report("result", f"{show(original.path + slash)}: {'; '.join(steps)}"))


def _is_unseen(directory: Original) -> bool:
    """Whether a program that is about to write into the directory could go unseen."""
    with durable.opened(directory.source, durable.DIRECTORY) as fd:
        why = writer_evidence.why_unseen_in(fd, directory.source)
    return bool(why) or writer_evidence.is_foreign([directory.status])
