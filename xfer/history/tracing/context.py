"""What bears on a file besides its own lines: operators' decisions, and this node's watches."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from xfer import events as ev
from xfer import paths
from xfer.config import Config, Watch
from xfer.errors import BadConfig
from xfer.history.query import Query
from xfer.history.search import Log, Step
from xfer.history.tracing.episodes import Episode, History
from xfer.ledger.decisions import Decisions
from xfer.watched import watch_of


class Context:
    def __init__(self, log: Log, home: Path | None) -> None:
        """With no home, nothing is known of watches or of what lies on a disk."""
        self._home = home
        self.decisions: dict[str, Decisions] = defaultdict(Decisions)
        self._marks: dict[tuple[str, ev.Mark], Step] = {}
        for step in log.notes(k for k in ev.VERBS.values() if issubclass(k, ev.Decision)):
            if isinstance(step.event, ev.Decision):
                self.decisions[step.node].fold(step.event)
            if isinstance(step.event, ev.Mark):  # Each stream restates it.
                self._marks.setdefault((step.node, step.event), step)

    @cached_property
    def config(self) -> Config:
        """A mistake in the file must not keep an operator from the history."""
        if self._home:
            from xfer import configfile

            with suppress(OSError, BadConfig):
                return configfile.load(Path(os.path.realpath(self._home)) / "xfer.toml")
        return Config("")

    def watched(self, history: History) -> tuple[Watch, os.stat_result] | None:
        """If a watch of this node has the original now."""
        with suppress(OSError, ValueError):
            status = os.lstat(history.source)
            is_ours = history.origin == self.config.name
            if watch := is_ours and watch_of(self.config.watches, history.source):
                return watch, status
        return None

    def add_marks(self, history: History) -> None:
        """Those made while it lay there."""
        watched = self.watched(history) if self._marks else None
        spans = [(watched[1].st_ctime_ns, "~")] if watched else []
        for episode in history.episodes if self._marks else ():
            if status := episode.status():
                gone = [step.time for step, _ in episode.said(ev.Deleted) if episode.is_deleted()]
                spans.append((status.st_ctime_ns, min(gone, default="~")))
        for (node, mark), step in self._marks.items():
            covers = node == history.origin and paths.lies_in(history.source, mark.path)
            was_there = any(ns <= mark.since_us * 1000 and step.time < end for ns, end in spans)
            if mark.path and covers and was_there:
                history.episodes.append(Episode([step]))

    def in_watches(self, query: Query, is_thorough: bool) -> Iterator[History]:
        """The files that it names there. Only a thorough look walks the directories."""
        for watch in self.config.watches:
            top = watch.dir.rstrip(b"/") + b"/"
            named = [query.absolute, os.path.normpath(os.path.join(top, query.tail))]
            named = [source for source in named if _is_file(source)]
            walks = is_thorough and (query.is_glob or not (named or os.path.isabs(query.tail)))
            for source in _walk(watch.dir, query) if walks else named:
                if watch_of(self.config.watches, source) is watch:
                    yield History(self.config.name, source, source.removeprefix(top))

    def is_left_out(self, query: Query) -> bool:
        """Whether it names a file under a watched directory that no watch takes."""
        watches = self.config.watches
        return any(
            paths.lies_in(source, watch.dir) and _is_file(source) and not watch_of(watches, source)
            for watch in watches
            for source in (query.absolute, os.path.join(watch.dir, query.tail))
        )


def _is_file(path: bytes) -> bool:
    return os.path.isfile(path) or os.path.islink(path)


def _walk(top: bytes, query: Query) -> Iterator[bytes]:
    directories = [top]
    while directories:
        with suppress(OSError), os.scandir(directories.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    directories += [entry.path] if entry.name != paths.STAGING else []
                elif query.names_any([entry.path]) and _is_file(entry.path):
                    yield entry.path
