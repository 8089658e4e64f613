"""File events, which only hurry a watch. If they are lost or unavailable, scans find everything."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

_BUSY = 2000  # With so many at once, the kernel's queue may have overflowed.
_RETRY_S = 5.0


class Hints:
    def __init__(self, directory: bytes, tell: Callable[[list[bytes] | None], None]) -> None:
        """`tell` is called from another thread, with None if anything may have changed."""
        self._directory, self._tell = directory, tell
        self._stop = threading.Event()
        threading.Thread(target=self._run, name="hints", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        from watchfiles import Change, watch

        while not self._stop.is_set():
            is_watching = False
            # It fails on a missing directory, a name that is not UTF-8, or too many watches.
            with suppress(OSError, RuntimeError, UnicodeError):
                for changes in watch(
                    os.fsdecode(self._directory),
                    watch_filter=None,
                    debounce=50,
                    step=8,
                    stop_event=self._stop,
                    rust_timeout=500,
                    yield_on_timeout=True,
                    force_polling=False,
                    ignore_permission_denied=True,
                ):
                    if not is_watching:  # Whatever happened before now was missed.
                        is_watching = True
                        self._tell(None)
                    paths = [os.fsencode(p) for kind, p in changes if kind != Change.deleted]
                    if paths := [path for path in paths if b"/.xfer" not in path]:
                        self._tell(None if len(changes) > _BUSY else paths)
            self._stop.wait(_RETRY_S)
