"""Gather the evidence that nobody is writing an original, without which it is never freed.

A lease is evidence on a local file system, to the file's owner. Where none is to be had, the
evidence is time in which the file has not changed. A file whose times are old enough has that
already. The deletion of any other is deferred, and the wait is measured on the monotonic clock.
"""

import math
import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from xfer.base.errors import show
from xfer.base.units import format_duration
from xfer.config.model import ASSUME_CLOSED_S, Watch
from xfer.fs import durable, filesystems, linux
from xfer.fs.paths import lies_in

if TYPE_CHECKING:  # Most sends never open that index.
    from xfer.ledger.indexes.deferred_deletions import Deferral

NOT_THE_OWNER = "it belongs to another user"
OF_ANOTHER_USER = "files in it belong to another user"
# Only the first write to a mapped page moves a file's times, until that page is written back.
TIMES_LAG_S = 60.0
_JITTER_S = 2.0  # The coarsest step of any file system's times.


def why_unseen_in(directory: int, path: bytes) -> str:
    """Why no lease proves anything about the files in this directory, or "" if one does."""
    system = filesystems.of(directory)
    if not system.sees_all_writers:
        return f"it lies on {system.name}"
    if any(lies_in(path, export) for export in linux.nfs3_exports()):
        return "it is exported by NFSv3"
    return ""


def is_foreign(statuses: Iterable[os.stat_result]) -> bool:
    """Whether any of these files belongs to a user whose files this process may not lease."""
    user = os.geteuid()
    return any(status.st_uid != user for status in statuses) and not linux.may_lease_any_file()


def can_be_seen(source: bytes) -> bool:
    """Whether a lease would tell now if this file has a writer."""
    parent = os.path.dirname(source)
    try:
        with durable.opened(parent, durable.DIRECTORY) as directory:
            if why_unseen_in(directory, parent):
                return False
        with durable.opened(source, durable.READ) as fd:
            return filesystems.watch_for_writers(fd) is not None
    except OSError:
        return False


def advice_on_unseen(watch: Watch, why: str) -> str:
    text = (
        f"the watch of {show(watch.dir)} cannot see writers, since {why}. It ships files as usual, "
        f"and frees each once it has been unchanged for {format_duration(watch.assume_closed_s)}."
    )
    if watch.assume_closed_s == ASSUME_CLOSED_S:
        text += " If no writer pauses for long, set a shorter `assume_closed_after`."
    if why in (NOT_THE_OWNER, OF_ANOTHER_USER):
        text += " A node that has CAP_LEASE, as under the unit from `xfer systemd`, sees them."
    return text


def age_s(status: os.stat_result, now_s: float) -> float:
    """How old the newer of a file's times is."""
    return max(0.0, now_s - max(status.st_mtime_ns, status.st_ctime_ns) / 1e9)


def unchanged_for_s(age_s: float) -> float:
    """How long a file is known to have had its content, if its times are this old."""
    return age_s if age_s >= ASSUME_CLOSED_S else max(0.0, age_s - TIMES_LAG_S)


def wait_left_s(deferral: "Deferral", assume_closed_s: float) -> float | None:
    """How much longer a deferred file must stay unchanged.

    None if the wait began before this machine last started, or on another, or if the file has
    changed since. The wait must then begin again.
    """
    if deferral.boot != linux.boot_id() or not deferral.digest:
        return None
    waited_s = time.monotonic() - deferral.uptime_s
    return max(0.0, assume_closed_s - waited_s - unchanged_for_s(deferral.age_s))


def least_age_s(deferral: "Deferral | None", assume_closed_s: float) -> float:
    """How old a file's times must be for it to be freed now without a lease.

    Once a deferral's wait has begun only the wait counts, so that a clock jump cannot shorten it.
    """
    if deferral is None or not assume_closed_s:
        return assume_closed_s
    left_s = wait_left_s(deferral, assume_closed_s)
    if left_s is None:
        return math.inf if deferral.times_lie else assume_closed_s
    return math.inf if left_s else 0.0


class FileClocks:
    """Reads the clocks from which file systems take their times.

    A clock that jumps forward is believed only after a day, or it would age every file at once.
    """

    def __init__(self) -> None:
        # By device, or 0 for all local disks: how far its clock is ahead of the monotonic one,
        # and since when it has shown a later time than that, if it does.
        self._leads: dict[int, tuple[float, float]] = {}
        self._believed(0, linux.kernel_time_s())

    def now_s(self, directory: int) -> float:
        """A file server tells its time only by stamping a file, so this touches the directory."""
        if filesystems.of(directory).sees_all_writers:
            return self._believed(0, linux.kernel_time_s())
        os.utime(directory)
        status = os.fstat(directory)
        return self._believed(status.st_dev, status.st_ctime_ns / 1e9)

    def _believed(self, device: int, reading_s: float) -> float:
        now_s = time.monotonic()
        lead_s = reading_s - now_s
        known_s, jumped_at_s = self._leads.get(device, (lead_s, math.inf))
        if lead_s <= known_s or now_s - jumped_at_s >= ASSUME_CLOSED_S:
            known_s, jumped_at_s = lead_s, math.inf
        elif lead_s - known_s <= _JITTER_S:
            jumped_at_s = math.inf
        else:
            jumped_at_s = min(jumped_at_s, now_s)
        self._leads[device] = known_s, jumped_at_s
        return now_s + known_s
