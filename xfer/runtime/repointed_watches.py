"""Keep a running node's watches on the directories that their `dir` leads to now.

A `dir` may be a symlink that is repointed each night. The directory that it led to before stays
watched, as a former directory, until nothing in it has waited to be shipped or freed for
`assume_closed_after`.
"""

import math
import os
from collections.abc import Callable
from functools import partial

from xfer.base.actions import Work
from xfer.base.errors import EXPECTED, BadConfig, cause, show
from xfer.base.worker_lanes import Lane
from xfer.config.model import Config, Watch
from xfer.fs.paths import is_gone
from xfer.origin.inputs.watch.watcher import Watcher
from xfer.runtime.node import Node

_CHECK_EVERY_S = 1.0
_LANE: Lane = ("watch", "symlinks")  # No watch shares it, so a check that hangs stops no scan.


class SymlinkFollower:
    """Owns the periodic check of the watches' symlinks, and decides when a former one is done."""

    def __init__(self, node: Node, on_changed: Callable[[], None]) -> None:
        self._node, self._watches, self._clock = node, node.origin.watches, node.clock
        self._on_changed = on_changed
        self._check_at_s = 0.0
        self._finished_at_s: dict[Watcher, float] = {}
        self._moved: list[bytes] = []  # The `dir`s that the last check found to lead elsewhere.

    def tick(self) -> None:
        config, now_s = self._node.config, self._clock.now_s
        if config.watches and now_s >= self._check_at_s:
            self._check_at_s = math.inf
            former = [watcher for watcher in self._watches if watcher.watch.is_former]
            since = self._finished_at_s
            self._finished_at_s = {w: since.get(w, now_s) for w in former if w.is_finished()}
            finished = _where_all(former, self._has_stayed_finished)
            idle = _where_all(former, Watcher.is_unavailable_and_idle)
            check = partial(self._watches_now, config, finished, idle)
            self._node.emit(Work(_LANE, check, partial(self._on_checked, config), self._on_failed))

    def _has_stayed_finished(self, watcher: Watcher) -> bool:
        """A writer may only have paused in the former directory, so it is given time to go on."""
        finished_s = self._clock.now_s - self._finished_at_s.get(watcher, math.inf)
        return finished_s >= watcher.watch.assume_closed_s

    def _watches_now(
        self, config: Config, finished: set[bytes], unavailable: set[bytes]
    ) -> tuple[Watch, ...]:
        """Runs in a worker. A new directory must pass the checks of the configuration in force."""
        self._moved = [w.written_dir for w in config.watches if not w.is_former and _has_moved(w)]
        if self._moved:
            return self._node.home.read_config(config.text).watches
        done = finished | set(filter(_was_removed, unavailable))
        return tuple(watch for watch in config.watches if watch.dir not in done)

    def _on_checked(self, config: Config, watches: tuple[Watch, ...]) -> None:
        self._set_trouble("")
        if self._node.config is not config or watches == config.watches:
            return  # After a reload, the next check decides.
        try:
            self._node.home.remember_watched(watches)
        except EXPECTED as error:
            self._on_failed(error)
            return
        self._node.set_watches(watches)
        before, now = ({w.dir: w for w in each} for each in (config.watches, watches))
        for watch in now.values():
            if watch.dir not in before:
                text = f"the watched {show(watch.written_dir)} leads to {show(watch.dir)} now"
                self._node.tell_operator(text)
        for directory in before.keys() - now.keys():
            self._node.tell_operator(f"{show(directory)} is finished, and is no longer watched")
        self._on_changed()

    def _on_failed(self, error: Exception) -> None:
        reason = "; ".join(error.mistakes) if isinstance(error, BadConfig) else cause(error)
        self._set_trouble(f"a watch cannot follow its symlink: {reason}")

    def _set_trouble(self, text: str) -> None:
        self._check_at_s = self._clock.now_s + _CHECK_EVERY_S
        if text and text not in self._watches.symlink_troubles.values():
            self._node.tell_operator(text)
        self._watches.symlink_troubles = dict.fromkeys(self._moved, text)


def _where_all(watchers: list[Watcher], holds: Callable[[Watcher], bool]) -> set[bytes]:
    """The directories for all of whose watchers the test holds. Several may share one."""
    return {w.watch.dir for w in watchers} - {w.watch.dir for w in watchers if not holds(w)}


def _has_moved(watch: Watch) -> bool:
    """A symlink that is being replaced may be missing for a moment."""
    return os.path.lexists(watch.written_dir) and os.path.realpath(watch.written_dir) != watch.dir


def _was_removed(directory: bytes) -> bool:
    """Whether it is gone while its parent has other entries. An unmount leaves the parent empty."""
    try:
        with os.scandir(os.path.dirname(directory)) as beside:
            return is_gone(directory) and next(beside, None) is not None
    except OSError:
        return False
