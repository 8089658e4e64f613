"""Measure the disks for the status, and how fast disks fill and links run."""

import os
from collections import deque
from collections.abc import Sequence

from msgspec import structs

from xfer.base.errors import cause, show
from xfer.config.model import Config
from xfer.observe.status.snapshot import DiskStatus

_FILL_WINDOW_S, _LEAST_FILL_S = 900.0, 5.0

Place = tuple[str, bytes]  # What a directory is used for, and its path.


class Trend:
    """How fast a quantity has changed over a sliding window of time."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._samples: deque[tuple[float, int]] = deque()

    def add(self, now_s: float, value: int) -> None:
        self._samples.append((now_s, value))
        while len(self._samples) > 2 and self._samples[1][0] <= now_s - self._window_s:
            self._samples.popleft()

    def span_s(self) -> float:
        return self._samples[-1][0] - self._samples[0][0] if self._samples else 0.0

    def rate(self) -> float:
        span_s = self.span_s()
        return span_s and (self._samples[-1][1] - self._samples[0][1]) / span_s


class DiskFillRates:
    """Adds to each reading of a disk how fast that disk is filling."""

    def __init__(self) -> None:
        self._trends: dict[tuple[str, int], Trend] = {}

    def follow(self, disks: list[DiskStatus], now_s: float) -> list[DiskStatus]:
        # A change of size means that a disk was mounted or unmounted there, so start a new trend.
        keys = [(disk.path, disk.total_bytes) for disk in disks]
        self._trends = {key: self._trends.get(key) or Trend(_FILL_WINDOW_S) for key in keys}
        return [_follow(d, self._trends[k], now_s) for d, k in zip(disks, keys, strict=True)]


def _follow(disk: DiskStatus, trend: Trend, now_s: float) -> DiskStatus:
    trend.add(now_s, -disk.free_bytes)
    rate = trend.rate() if trend.span_s() >= _LEAST_FILL_S else 0.0
    return structs.replace(
        disk,
        fill_rate=round(rate, 1),
        observed_s=round(trend.span_s(), 1),
        full_in_s=round(disk.free_bytes / rate, 1) if rate > 0 else None,
    )


def places(home: bytes, config: Config, *more_inboxes: bytes) -> list[Place]:
    inboxes = [*(bytes(rule.dir) for rule in config.inboxes.values()), *more_inboxes]
    found = [("home", home), *(("watch", watch.dir) for watch in config.watches)]
    return list(dict.fromkeys(found + [("inbox", path) for path in inboxes]))


def read_disks(directories: Sequence[Place]) -> list[DiskStatus]:
    """Measure each file system that those directories are on. A network mount may block this."""
    disks: dict[object, DiskStatus] = {}
    for kind, path in directories:
        try:
            key: object = os.stat(path).st_dev
            disk = disks.get(key) or _measured(path)
        except OSError as error:
            key, disk = path, disks.get(path) or DiskStatus(show(path), trouble=cause(error))
        disks.setdefault(key, disk).uses.append(kind if kind == "home" else f"{kind} {show(path)}")
    return list(disks.values())


def _measured(path: bytes) -> DiskStatus:
    disk = os.statvfs(path)
    used = max(disk.f_blocks - disk.f_bfree, 0)
    return DiskStatus(
        show(path),
        total_bytes=disk.f_blocks * disk.f_frsize,
        free_bytes=disk.f_bavail * disk.f_frsize,
        used_percent=round(100 * used / (used + disk.f_bavail or 1), 1),
        trouble="it has no inodes left" if disk.f_files and not disk.f_favail else "",
    )
