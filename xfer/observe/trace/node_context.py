"""Look up what a file's own events omit: operators' decisions, and this node's watches."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from xfer.base.errors import BadConfig
from xfer.config.model import Config, Watch
from xfer.config.watch_filter import watch_of
from xfer.formats import events as ev
from xfer.fs import paths
from xfer.ledger.operator_decisions import OperatorDecisions
from xfer.observe.log.file_query import FileQuery
from xfer.observe.log.search import LoggedEvent, SearchableLog
from xfer.observe.trace.file_history import Episode, FileHistory, of_kind
from xfer.origin.inputs.list_present_files import files_at, is_xfers_own, outermost


class NodeContext:
    """The decisions in the logs, with the configuration and the files of the node that is asked."""

    def __init__(self, log: SearchableLog, home: Path | None) -> None:
        """With no home, nothing is known of watches or of what lies on a disk."""
        self.log, self._home = log, home
        self.unreadable: dict[bytes, OSError] = {}  # Directories that `originals` could not list.
        self.decisions: dict[str, OperatorDecisions] = defaultdict(OperatorDecisions)
        self._marks: dict[tuple[str, ev.Mark], LoggedEvent] = {}
        for step in log.find_own(k for k in ev.VERBS.values() if issubclass(k, ev.Decision)):
            if isinstance(step.event, ev.Decision):
                self.decisions[step.node].fold(step.event)
            if isinstance(step.event, ev.Mark):  # Each stream restates a mark, so keep the first.
                self._marks.setdefault((step.node, step.event), step)

    @cached_property
    def config(self) -> Config:
        """Empty if xfer.toml has a mistake, which must not keep an operator from the history."""
        if self._home:
            from xfer.config import config_file

            with suppress(OSError, BadConfig):
                return config_file.load(Path(os.path.realpath(self._home)) / "xfer.toml")
        return Config("")

    @cached_property
    def pruned_before(self) -> str:
        """The time before which events may have been pruned, or "" if none have been."""
        said = of_kind(ev.Pruned, self.log.find_own([ev.Pruned]))
        return max((pruned.before for _, pruned in said), default="")

    def watched(self, history: FileHistory) -> tuple[Watch, os.stat_result] | None:
        """The watch of this node that has the original now, if any, and the original's status."""
        with suppress(OSError, ValueError):
            status = os.lstat(history.source)
            is_ours = history.origin == self.config.name
            if watch := is_ours and watch_of(self.config.watches, history.source):
                return watch, status
        return None

    def has_changed(self, history: FileHistory) -> bool:
        """Whether an original of this node now differs from the newest version that was read."""
        newest = history.of_newest() if history.origin == self.config.name else []
        then = newest[-1].status() if newest else None
        if then is None or not stat.S_ISREG(then.st_mode):
            return False
        with suppress(OSError, ValueError):
            return paths.size_and_mtime(os.lstat(history.source)) != paths.size_and_mtime(then)
        return False

    def add_marks(self, history: FileHistory) -> None:
        """Add the operator's marks that were made while the original was at its path."""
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

    def originals(
        self, query: FileQuery, known: list[FileHistory]
    ) -> Iterator[tuple[FileHistory, os.stat_result]]:
        """The files here that the query names: in watches, and beside those that sends took.

        All of a watch is walked only if the query may stand for more than is `known` of it.
        """
        watches, name = self.config.watches, self.config.name
        is_thorough = query.is_glob or not known or has_contents(query, known)
        is_elsewhere = os.path.isabs(query.tail) and not query.is_glob and query.in_inbox is None
        tops: set[bytes] = set()
        for watch in watches:
            inside = os.path.normpath(os.path.join(watch.dir, query.tail))
            named = {top for top in (query.absolute, inside) if paths.lies_in(top, watch.dir)}
            tops |= named
            is_settled = is_elsewhere or (not query.is_glob and any(map(_is_file, named)))
            if (is_thorough and not is_settled) or paths.lies_in(watch.dir, query.absolute):
                tops.add(watch.dir)
        sent_from = dict(self._sent_from(query, known))
        for top in outermost(tops | sent_from.keys()):
            for source, status in files_at(top, self.unreadable.__setitem__):
                if around := [w.dir for w in watches if paths.lies_in(source, w.dir)]:
                    path = source[max(map(len, around)) :].lstrip(b"/")
                elif top in sent_from:
                    path = sent_from[top] + source[len(top) :]
                else:
                    continue
                if query.names_any([source, path]) or query.names_in_inbox(path):
                    taker = watch_of(watches, source)
                    if (taker or not around) and not is_xfers_own(source, taker):
                        yield FileHistory(name, source, path), status

    def _sent_from(
        self, query: FileQuery, known: list[FileHistory]
    ) -> Iterator[tuple[bytes, bytes]]:
        """The named directories that this node's sends took files from, with their paths."""
        for history in known:
            source, path = history.source, history.path
            if history.origin != self.config.name or watch_of(self.config.watches, source):
                continue
            while b"/" in path:
                source, path = os.path.dirname(source), os.path.dirname(path)
                if os.path.basename(source) != os.path.basename(path):
                    break
                if query.is_glob or query.names_any([source, path]) or query.names_in_inbox(path):
                    yield source, path

    def is_left_out(self, query: FileQuery) -> bool:
        """Whether the query names a file that is in a watched directory, but in no watch."""
        watches = self.config.watches
        return any(
            paths.lies_in(source, watch.dir) and _is_file(source) and not watch_of(watches, source)
            for watch in watches
            for source in (query.absolute, os.path.join(watch.dir, query.tail))
        )


def has_contents(query: FileQuery, known: list[FileHistory]) -> bool:
    """Whether some of these files match only because the query names a directory above them."""
    return not all(
        query.names_itself(each.source)
        or query.names_itself(each.path)
        or query.absolute.endswith(b"/" + each.path)
        for each in known
    )


def _is_file(path: bytes) -> bool:
    return os.path.isfile(path) or os.path.islink(path)
