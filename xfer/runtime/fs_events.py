"""Listen for file events, so that watches notice files sooner. Without them, scans find all.

Each directory of a tree costs one inotify watch. A symlink inside the tree costs none, and is
never followed.
"""

import os
import select
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from threading import Event, Thread

from xfer.fs import linux
from xfer.fs.paths import STAGING, is_private

Tell = Callable[[list[bytes] | None], None]

_MOST_PATHS = 2000  # With more changed paths than this, a scan is cheaper than a check of each.
_GATHER_S = 0.008  # The events within this time are reported together.
_CHECK_S = 1.0  # How often to check that the watched path still names the same directory.


class FsEventListener:
    """Owns a thread for each watched directory, so a mount that hangs stops only its own."""

    def __init__(self, home: bytes, tell: Tell) -> None:
        """`tell` is called from those threads, with None if anything may have changed."""
        self._home, self._tell = home, tell
        self._stops: dict[bytes, Event] = {}

    def follow(self, directories: Iterable[bytes]) -> None:
        """Follow these and no others, without blocking. Those that stay keep their threads."""
        wanted = set(directories)
        for directory in self._stops.keys() - wanted:
            self._stops.pop(directory).set()
        for directory in wanted - self._stops.keys():
            stop = self._stops[directory] = Event()
            Thread(target=self._run, args=(directory, stop), name="fs events", daemon=True).start()

    def _run(self, directory: bytes, stop: Event) -> None:
        while not stop.is_set():
            try:
                with closing(linux.Inotify()) as inotify:
                    self._pass_on(_Tree(inotify, directory, self._home), stop)
            except OSError:  # The directory is missing, or the kernel gives no more watches.
                stop.wait(_CHECK_S)

    def _pass_on(self, tree: "_Tree", stop: Event) -> None:
        """Return when the tree's watches must be set up anew."""
        self._tell(None)  # Whatever happened before now was missed.
        check_at_s = time.monotonic() + _CHECK_S
        while not stop.is_set():
            paths = tree.changes(_CHECK_S)
            if paths is None:
                return
            if paths:
                self._tell(paths if len(paths) <= _MOST_PATHS else None)
            if time.monotonic() >= check_at_s:
                check_at_s = time.monotonic() + _CHECK_S
                if tree.is_replaced():
                    return


class _Directory:
    __slots__ = ("children", "path", "watch")

    def __init__(self, path: bytes, watch: int) -> None:
        self.path, self.watch = path, watch
        self.children: dict[bytes, _Directory] = {}


class _Tree:
    """The inotify watches of one directory and of all the directories below it."""

    def __init__(self, inotify: linux.Inotify, path: bytes, home: bytes) -> None:
        self._inotify, self._home = inotify, home
        self._poller = select.poll()
        self._poller.register(inotify.fd, select.POLLIN)
        self._status = os.stat(path)
        self._top = _Directory(path, inotify.add(path, follow_symlink=True))
        self._watched = {self._top.watch: self._top}
        self._add_below(self._top)

    def is_replaced(self) -> bool:
        """Whether the path leads elsewhere now, as after a rename, a mount or a new symlink."""
        return not os.path.samestat(self._status, os.stat(self._top.path))

    def changes(self, timeout_s: float) -> list[bytes] | None:
        """Wait for paths that are new or have changed. None means that events were lost."""
        if not self._poller.poll(timeout_s * 1000):
            return []
        time.sleep(_GATHER_S)
        changed: dict[bytes, None] = {}
        for watch, mask, name in self._inotify.read():
            if mask & linux.IN_Q_OVERFLOW:
                return None
            parent = self._watched.get(watch)
            if parent is self._top and mask & linux.IN_IGNORED:  # It was deleted or unmounted.
                return None
            if parent is None or not name or name == STAGING or is_private(name):
                continue
            if mask & linux.IN_LEFT:
                self._remove(parent, name)
                continue
            if mask & linux.IN_ISDIR and mask & linux.IN_CAME:
                self._remove(parent, name)  # A rename may have replaced an empty directory.
                if child := self._add(parent, name):
                    self._add_below(child)
            changed[os.path.join(parent.path, name)] = None
        return list(changed)

    def _add(self, parent: _Directory, name: bytes) -> _Directory | None:
        path = os.path.join(parent.path, name)
        if name == STAGING or path == self._home:
            return None
        try:
            child = _Directory(path, self._inotify.add(path, follow_symlink=False))
        except OSError:  # It is gone, unreadable or too deep, or the watches are used up.
            return None
        parent.children[name] = self._watched[child.watch] = child
        return child

    def _add_below(self, top: _Directory) -> None:
        """Each directory is watched before it is listed, so that no new one is missed."""
        pending = [top]
        while pending:
            parent = pending.pop()
            with suppress(OSError), os.scandir(parent.path) as entries:
                for entry in entries:
                    is_directory = entry.is_dir(follow_symlinks=False)
                    if is_directory and (child := self._add(parent, entry.name)):
                        pending.append(child)

    def _remove(self, parent: _Directory, name: bytes) -> None:
        pending = [parent.children.pop(name)] if name in parent.children else []
        while pending:
            directory = pending.pop()
            pending += directory.children.values()
            # A directory that was moved may already be watched under its new path.
            if self._watched.get(directory.watch) is directory:
                del self._watched[directory.watch]
                self._inotify.remove(directory.watch)
