"""Give a staged file what it would have inherited, had it been made in its own directory.

A rename gives a file neither the group nor the ACL of its new directory. So the staging directory
of a large file or a set is made to pass on those of the directory that it goes to, and other files
are given them where that is allowed. If neither works, `copy_for_permissions.py` makes a copy.
"""

import os
from contextlib import suppress
from hashlib import sha256

from xfer.base.errors import XferError
from xfer.formats.packet.manifest import Entry
from xfer.fs import durable, linux
from xfer.fs.durable import SyncBarrier
from xfer.fs.inherited_permissions import InheritedPermissions
from xfer.sink.stores.directory import file_writer
from xfer.sink.stores.directory.inbox import Inbox, InboxTree, OpenInbox

Place = tuple[int, bytes]  # A directory, and a name in it.


def private_name(inbox: Inbox, dir_name: str) -> bytes:
    """A name in the inbox's directories that only this node uses, for this staging directory."""
    return b".xfer-" + sha256(f"{inbox.staging.name}/{dir_name}".encode()).hexdigest()[:32].encode()


def make_staging_directory(inbox: Inbox, opened: OpenInbox, dir_name: str, path: bytes) -> None:
    """If the path's directory has its own group or ACL, make the staging directory inherit them.

    It is made in that directory and then moved. A directory keeps what it has inherited, even a
    group that this user could not give to it. If this makes none, the caller makes an ordinary one.
    """
    with suppress(OSError, XferError), InboxTree(inbox, opened) as tree:
        if parent := path.rpartition(b"/")[0]:
            tree.check(parent)
        if missing := tree.first_missing(parent):
            parent = missing.rpartition(b"/")[0]
        directory, name = tree.enter(parent, None), private_name(inbox, dir_name)
        wanted, had = InheritedPermissions.of(directory), InheritedPermissions.of(opened.staging)
        if wanted == had or not wanted.allows_rename_from(had):
            return
        with suppress(FileNotFoundError):  # A crash may have left it.
            os.rmdir(name, dir_fd=directory)
        os.mkdir(name, 0o700, dir_fd=directory)
        try:
            durable.rename_new(directory, name, opened.staging, dir_name.encode())
        except OSError:
            os.rmdir(name, dir_fd=directory)


def apply(
    wanted: InheritedPermissions,
    had: InheritedPermissions,
    staged: Place,
    entry: Entry,
    barrier: SyncBarrier,
) -> bool:
    """Give a staged file what it would have inherited. False if only a copy can have that."""
    if not wanted.allows_rename_from(had) or entry.kind != "file":
        return False
    try:
        with file_writer.opened_to_read(*staged) as fd:
            if wanted.group != had.group:
                os.fchown(fd, -1, os.getegid() if wanted.group is None else wanted.group)
            if wanted.acl != had.acl:
                mode = os.fstat(fd).st_mode
                linux.set_access_acl(fd, wanted.acl)
                os.fchmod(fd, mode)
            barrier.add(fd)
    except OSError:  # For example, this user is not a member of that group.
        return False
    return True
