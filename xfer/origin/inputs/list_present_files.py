"""List the files that lie at an origin now, including those that the log does not know yet."""

import os
import stat
from collections.abc import Callable, Iterator

from xfer.config.model import Watch
from xfer.fs import paths


def files_at(
    top: bytes, on_error: Callable[[bytes, OSError], None]
) -> Iterator[tuple[bytes, os.stat_result]]:
    """Each file and symlink at or under a path, without following any symlink."""
    waiting = [top]
    while waiting:
        path = waiting.pop()
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                names = sorted(set(os.listdir(path)) - {paths.STAGING}, reverse=True)
                waiting += [os.path.join(path, name) for name in names]
            elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield path, status
        except (FileNotFoundError, NotADirectoryError):
            continue  # It was freed meanwhile, or the path names nothing here.
        except OSError as error:
            on_error(path, error)


def outermost(tops: set[bytes]) -> list[bytes]:
    """The paths that lie under none of the others."""
    found: list[bytes] = []
    for top in sorted(tops, key=lambda path: path.split(b"/")):
        if not (found and paths.lies_in(top, found[-1])):
            found.append(top)
    return found


def is_xfers_own(source: bytes, watch: Watch | None) -> bool:
    """Whether the path is an original that is being deleted, or a reply to a notice."""
    if paths.is_private(os.path.basename(source)):
        return True
    if not (watch and watch.notice):
        return False
    from xfer.config.notice_names import is_reply  # Only a watch with notices needs their parsers.

    return is_reply(source)
