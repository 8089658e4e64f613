"""Measure the disks that hold the home, the watches and the inboxes, and how fast they fill."""

import os
from collections.abc import Callable
from functools import partial

from msgspec import structs

from bus.clock import Clock
from xfer.base.actions import Emit, Work
from xfer.base.errors import cause, show
from xfer.config.model import Config
from xfer.observe.status.rates import Trend
from xfer.observe.status.snapshot import DiskStatus

_FILL_WINDOW_S, _LEAST_FILL_S = 900.0, 5.0
_EVERY_S, _PATIENCE_S = 5.0, 10.0
_HUNG = "it does not answer. Check network mounts"

Place = tuple[str, bytes]  # What a directory is used for, and its path.
_Reading = tuple[int | bytes, DiskStatus]  # With its device, or its path if that is unknown.


class DiskMonitor:
    """Owns a running node's latest readings. A mount that hangs delays those of no other."""

    def __init__(self, places: Callable[[], list[Place]], clock: Clock, emit: Emit) -> None:
        self._places, self._clock, self._emit = places, clock, emit
        self._readings: dict[bytes, _Reading] = {}
        self._pending_since_s: dict[bytes, float] = {}
        self._fill_rates = DiskFillRates()
        self._disks: list[DiskStatus] = []
        self._measure_at_s = self._read_at_s = 0.0
        self._has_news = False

    def tick(self) -> None:
        if self._clock.now_s >= self._measure_at_s:
            self.measure()

    def measure(self) -> None:
        self.disks()  # The fill rates need the last readings, even if nobody asked for them.
        self._measure_at_s = self._clock.now_s + _EVERY_S
        for _, path in self._places():
            if path not in self._pending_since_s:
                self._pending_since_s[path] = self._clock.now_s
                on_read = partial(self._on_read, path)
                self._emit(Work(("status", path), partial(_read, path), on_read))

    def is_measuring(self) -> bool:
        return bool(self._pending_since_s)

    def disks(self) -> list[DiskStatus]:
        """One for each file system, and one for each directory that does not answer."""
        for path, since_s in self._pending_since_s.items():
            if self._clock.now_s - since_s >= _PATIENCE_S:
                self._readings[path] = path, DiskStatus(show(path), trouble=_HUNG)
                self._has_news = True
        if self._has_news:
            disks = _by_file_system(self._places(), self._readings)
            self._disks, self._has_news = self._fill_rates.follow(disks, self._read_at_s), False
        return self._disks

    def _on_read(self, path: bytes, reading: _Reading) -> None:
        del self._pending_since_s[path]
        self._readings[path], self._read_at_s, self._has_news = reading, self._clock.now_s, True


class DiskFillRates:
    """Writes into each reading of a disk how fast that disk is filling."""

    def __init__(self) -> None:
        self._trends: dict[tuple[str, int], Trend] = {}

    def follow(self, disks: list[DiskStatus], now_s: float) -> list[DiskStatus]:
        # A change of size means that a disk was mounted or unmounted there, so start a new trend.
        keys = [(disk.path, disk.total_bytes) for disk in disks]
        self._trends = {key: self._trends.get(key) or Trend(_FILL_WINDOW_S) for key in keys}
        for disk, key in zip(disks, keys, strict=True):
            trend = self._trends[key]
            trend.add(now_s, -disk.free_bytes)
            rate = trend.rate() if trend.span_s() >= _LEAST_FILL_S else 0.0
            disk.fill_rate, disk.observed_s = round(rate, 1), round(trend.span_s(), 1)
            disk.full_in_s = round(disk.free_bytes / rate, 1) if rate > 0 else None
        return disks


def places(home: bytes, config: Config, *more_inboxes: bytes) -> list[Place]:
    inboxes = [*(bytes(rule.dir) for rule in config.inboxes.values()), *more_inboxes]
    found = [("home", home), *(("watch", watch.dir) for watch in config.watches)]
    return list(dict.fromkeys(found + [("inbox", path) for path in inboxes]))


def read_disks(directories: list[Place]) -> list[DiskStatus]:
    """Measure each file system that those directories are on. A network mount may block this."""
    return _by_file_system(directories, {path: _read(path) for _, path in directories})


def _by_file_system(directories: list[Place], readings: dict[bytes, _Reading]) -> list[DiskStatus]:
    disks: dict[int | bytes, DiskStatus] = {}
    for kind, path in directories:
        if path in readings:
            key, disk = readings[path]
            use = kind if kind == "home" else f"{kind} {show(path)}"
            disks.setdefault(key, structs.replace(disk, uses=[])).uses.append(use)
    return list(disks.values())


def _read(path: bytes) -> _Reading:
    try:
        device, disk = os.stat(path).st_dev, os.statvfs(path)
    except OSError as error:
        return path, DiskStatus(show(path), trouble=cause(error))
    used = max(disk.f_blocks - disk.f_bfree, 0)
    return device, DiskStatus(
        show(path),
        total_bytes=disk.f_blocks * disk.f_frsize,
        free_bytes=disk.f_bavail * disk.f_frsize,
        used_percent=round(100 * used / (used + disk.f_bavail or 1), 1),
        trouble="it has no inodes left" if disk.f_files and not disk.f_favail else "",
    )
