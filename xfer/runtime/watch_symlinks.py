"""Keep a running node's watches on the directories that their `dir` leads to now.

A `dir` may be a symlink that is repointed each night. The directory that it led to before stays
watched, as a former directory, until nothing in it has waited to be shipped or freed for
`assume_closed_after`.
"""

import math
import os
from collections.abc import Callable
from functools import partial

from xfer.base.actions import Report, Work
from xfer.base.errors import EXPECTED, BadConfig, cause, show
from xfer.config.model import Config, Watch
from xfer.formats.events import Noted
from xfer.fs.paths import is_gone
from xfer.origin.inputs.watch.watcher import Watcher
from xfer.runtime.node_runtime import NodeRuntime

_LOOK_EVERY_S = 1.0


class SymlinkFollower:
    def __init__(self, runtime: NodeRuntime, on_changed: Callable[[], None]) -> None:
        self._runtime, self._watches = runtime, runtime.node.origin.watches
        self._on_changed = on_changed
        self._look_at_s = 0.0
        self._finished_at_s: dict[Watcher, float] = {}
        self._moved: list[bytes] = []  # The `dir`s that the last look found to lead elsewhere.

    def tick(self) -> None:
        runtime = self._runtime
        if runtime.config.watches and runtime.loop.clock.now_s >= self._look_at_s:
            self._look_at_s = float("inf")
            former = [watcher for watcher in self._watches if watcher.watch.is_former]
            now_s, since = runtime.loop.clock.now_s, self._finished_at_s
            self._finished_at_s = {w: since.get(w, now_s) for w in former if w.is_finished()}
            finished = _where_all(former, self._has_rested)
            idle = _where_all(former, Watcher.is_unavailable_and_idle)
            look = partial(self._watches_now, runtime.config, finished, idle)
            runtime.node.emit(
                Work("watch", look, partial(self._on_seen, runtime.config), self._on_failed)
            )

    def _has_rested(self, watcher: Watcher) -> bool:
        """A writer may still be at work in the former directory, and only pause."""
        now_s = self._runtime.loop.clock.now_s
        rested_s = now_s - self._finished_at_s.get(watcher, math.inf)
        return rested_s >= watcher.watch.assume_closed_s

    def _watches_now(
        self, config: Config, finished: set[bytes], unavailable: set[bytes]
    ) -> tuple[Watch, ...]:
        """In a worker. A new directory must pass the checks of the configuration in force."""
        self._moved = [w.written_dir for w in config.watches if not w.is_former and _has_moved(w)]
        if self._moved:
            return self._runtime.home.read_config(config.text).watches
        done = finished | set(filter(_was_removed, unavailable))
        return tuple(watch for watch in config.watches if watch.dir not in done)

    def _on_seen(self, config: Config, watches: tuple[Watch, ...]) -> None:
        runtime = self._runtime
        self._set_trouble("")
        if runtime.config is not config or watches == config.watches:
            return  # After a reload, the next look decides.
        try:
            runtime.set_watches(watches)
        except EXPECTED as error:
            self._on_failed(error)
            return
        before, now = ({w.dir: w for w in each} for each in (config.watches, watches))
        for watch in (watch for watch in now.values() if watch.dir not in before):
            self._say(f"the watched {show(watch.written_dir)} leads to {show(watch.dir)} now")
        for directory in before.keys() - now.keys():
            self._say(f"{show(directory)} is finished, and is no longer watched")
        self._on_changed()

    def _on_failed(self, error: Exception) -> None:
        reason = "; ".join(error.mistakes) if isinstance(error, BadConfig) else cause(error)
        self._set_trouble(f"a watch cannot follow its symlink: {reason}")

    def _set_trouble(self, text: str) -> None:
        self._look_at_s = self._runtime.loop.clock.now_s + _LOOK_EVERY_S
        if text and text not in self._watches.symlink_troubles.values():
            self._say(text)
        self._watches.symlink_troubles = dict.fromkeys(self._moved, text)

    def _say(self, text: str) -> None:
        self._runtime.node.note(Noted(text))
        self._runtime.on_report(Report("note", text))


def _where_all(watchers: list[Watcher], holds: Callable[[Watcher], bool]) -> set[bytes]:
    """Several watches may share a directory."""
    return {w.watch.dir for w in watchers} - {w.watch.dir for w in watchers if not holds(w)}


def _has_moved(watch: Watch) -> bool:
    """A symlink that is being replaced may be missing for a moment."""
    return os.path.lexists(watch.written_dir) and os.path.realpath(watch.written_dir) != watch.dir


def _was_removed(directory: bytes) -> bool:
    """Not if it may only have been unmounted, which leaves nothing beside it either."""
    try:
        with os.scandir(os.path.dirname(directory)) as beside:
            return is_gone(directory) and next(beside, None) is not None
    except OSError:
        return False
