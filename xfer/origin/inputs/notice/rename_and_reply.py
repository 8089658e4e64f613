"""Rename a judged notice and write its reply, in a worker, overwriting nothing of a provider's.

A reply is first a synced draft. Then the log says that it is due, and then the draft gets its name.
So after a crash a draft that has gone was published, and no reply is given twice.
"""

import os
from contextlib import suppress
from hashlib import sha256

from xfer.config.notice_names import REPLY_DRAFT
from xfer.formats.events import Judged
from xfer.formats.notices.model import NoticeReply
from xfer.fs import durable, filesystems
from xfer.fs.paths import fingerprint_ignoring_ctime, status_from


def has_writer(source: bytes) -> bool:
    with suppress(OSError), durable.opened(source, durable.READ) as fd:
        return bool(filesystems.has_writer(fd))
    return False  # The notice's check reports why it cannot be opened.


def is_unmarked(judged: Judged) -> bool:
    """Whether the notice still has the name under which it was judged."""
    try:
        now, then = os.lstat(judged.was), status_from(judged.status)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return fingerprint_ignoring_ctime(now) == fingerprint_ignoring_ctime(then)


def finish_rename(path: bytes) -> None:
    """Clear up after a crash in a rename away from this path, where that takes several steps."""
    parent, name = os.path.split(path)
    with suppress(FileNotFoundError), durable.opened(parent, durable.DIRECTORY) as directory:
        durable.finish_rename(directory, name)


def mark(judged: Judged) -> None:
    """Rename the notice for its verdict.

    A rejection's reply is published first. Its draft is named after the notice's present name,
    which another notice may take once it is free.
    """
    if is_unmarked(judged):
        publish(judged.was, judged.reply)
        durable.rename_new(None, judged.was, None, judged.source)
    else:
        finish_rename(judged.was)
    _sync_beside(judged.source)


def draft(notice: bytes, reply: NoticeReply | None) -> bytes:
    """Write and sync the reply's draft. Returns the name that the reply is to have, if any."""
    with suppress(FileNotFoundError):  # A crash may have left a draft that was never logged.
        os.unlink(_draft_of(notice))
    if reply is None:
        return b""
    with durable.opened(_draft_of(notice), os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
        durable.write_at(fd, reply.text, 0)
        durable.sync(fd)
    _sync_beside(notice)
    return os.path.basename(reply.name)


def publish(notice: bytes, name: bytes) -> None:
    """Give the draft its name. The provider looks for that name, so an earlier reply is moved."""
    if not name:
        return
    if os.path.lexists(ours := _draft_of(notice)):
        with durable.opened(os.path.dirname(notice), durable.DIRECTORY) as fd:
            durable.finish_rename(fd, name)
            try:
                durable.rename_new(None, ours, fd, name)
            except FileExistsError:
                durable.rename_to_free_name((fd, name), fd, name, first=1)
                durable.rename_new(None, ours, fd, name)
    _sync_beside(notice)


def _draft_of(notice: bytes) -> bytes:
    directory, name = os.path.split(notice)
    return os.path.join(directory, REPLY_DRAFT + sha256(name).hexdigest()[:24].encode())


def _sync_beside(path: bytes) -> None:
    with suppress(FileNotFoundError):
        durable.sync_path(os.path.dirname(path))
