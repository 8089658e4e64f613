"""Commit staged shipments: make them durable under their final names, several with one sync.

The order of writes that makes a crash safe:

1. Sync the staged files and their directories.
2. Write and sync the intent, which lists them.
3. Rename them into place, and sync every directory on the way to them.
4. The caller syncs the receipts in the log, and only then sends them.
5. `tidy` removes the intent, and after it the staging directories.

An atomic set is committed alone. It is vetted before step 2, and marked as shown after step 3. In
between it is finished even if its origin has cancelled it.
"""

import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec import Struct, field

from bus import wire
from bus.errors import BusError
from xfer.base.errors import EXPECTED, DamagedPacket, XferError, as_expected, bare
from xfer.formats.events import OfSink
from xfer.formats.packet import manifest
from xfer.fs import durable, linux
from xfer.fs.durable import DIRECTORY, SyncBarrier
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.stores.directory import copy_for_permissions, file_writer, rename_journal
from xfer.sink.stores.directory.commit_tree import CommitTree
from xfer.sink.stores.directory.inbox import Inbox, InboxTree, OpenInbox, remove_from_staging
from xfer.sink.stores.directory.publisher import Publisher
from xfer.sink.stores.directory.set_publisher import SetPublisher
from xfer.sink.stores.directory.set_staging import SHOWN, entries_in
from xfer.sink.stores.directory.staging import MISPLACED, Staged, StagingSpoilt
from xfer.sink.stores.directory.subtree_staging import Subtree

_INTENT = ".intent"
# In its intents, release 0.2.0 added this to the name of a staging directory that has subtrees.
_OLD_SUFFIX = ".nested"
# What reading a staging directory raises if that directory is damaged or gone.
_DAMAGE = (*MISPLACED, DamagedPacket, StagingSpoilt, ValueError)

# Given an intent's name and its shipments: whether a recovery may finish that intent now.
IsDue = Callable[[str, list[Staged]], bool]


class StagingGone(XferError):
    """A staging directory is not the one that was written to, so its files must come again."""


class _Intended(Struct):
    """One shipment's record in an intent. The field names are stored on disk."""

    dir_name: str = field(name="stage")  # Stored intents have this key.
    manifest: bytes
    refusals: list[tuple[int, str]]
    had: list[int] = []  # The files of a set that the inbox was found to hold.
    subtrees: list[Subtree] = []
    boot: str = ""  # The rename journal is never synced, so it is trusted only in this boot.


class Committed(Struct):
    """The outcome of a commit: the events to post for each shipment, and what is left to do."""

    intent: str
    shipments: list[tuple[Staged, list[OfSink]]]
    unfinished: list[tuple[Staged, Exception]]  # The intent must stay until these are `resume`d.


def commit(inbox: Inbox, owners: PathOwnersIndex, batch: list[Staged]) -> Committed:
    """If this raises, nothing was published, and the staging directories are to be removed."""
    intent = intent_of(batch)
    with inbox.opened() as opened, ExitStack() as closing:
        tree = closing.enter_context(CommitTree(inbox, opened, owners))
        if written := [(staged, staged.barrier) for staged in batch if staged.barrier]:
            _check_still_staged(opened, batch)
            first = batch[0]
            if first.header.set_files and (said := _vet(CommitTree(inbox, opened, owners), first)):
                return Committed(intent, [(first, said)], [])
            for staged, on_staging in written:
                rename_journal.prepare(inbox, on_staging.fd, len(staged.entries))
                staged.has_journal = True
            SyncBarrier.wait(*(on_staging for _, on_staging in written))
            durable.sync(opened.staging)
            intended = [_intended(staged) for staged, _ in written]
            durable.write_file(inbox.staging / intent, wire.encode(intended), 0o600)
        closing.pop_all()  # Only `_publish` may close the tree now, since it catches the errors.
        return _publish(tree, intent, batch, is_recovery=False)


def recover(
    inbox: Inbox, owners: PathOwnersIndex, is_awaited: Callable[[str], bool], is_due: IsDue
) -> list[Committed]:
    """Finish what the intents say, for the shipments that still lack our receipt."""
    done = []
    with inbox.opened() as opened:
        for intent in sorted(name for name in os.listdir(opened.staging) if name.endswith(_INTENT)):
            listed = _read_intent(inbox, opened, intent)
            if not is_due(intent, listed):
                continue
            batch = [s for s in listed if is_awaited(s.header.shipment) or _is_begun(s)]
            with InboxTree(inbox, opened) as tree:
                copy_for_permissions.sweep(tree, (s for s in listed if s not in batch))
            done.append(_publish(CommitTree(inbox, opened, owners), intent, batch, True))
    return done


def resume(inbox: Inbox, owners: PathOwnersIndex, intent: str, batch: list[Staged]) -> Committed:
    """Try again to publish the shipments that a commit left unfinished."""
    with inbox.opened() as opened:
        _check_still_staged(opened, batch)
        return _publish(CommitTree(inbox, opened, owners), intent, batch, is_recovery=True)


def tidy(inbox: Inbox, intent: str, dir_names: list[str]) -> None:
    """Also call this after a failed commit: an intent must never outlive the files it lists."""
    with inbox.opened() as opened:
        remove_from_staging(opened, intent)
        durable.sync(opened.staging)
        for dir_name in dir_names:
            remove_from_staging(opened, dir_name)


def _is_begun(staged: Staged) -> bool:
    """Whether a shipment that an intent lists is a set that may be only partly visible."""
    on_staging = staged.barrier if staged.header.set_files else None
    return on_staging is not None and not os.access(SHOWN, os.F_OK, dir_fd=on_staging.fd)


def intent_of(batch: list[Staged]) -> str:
    return batch[0].dir_name + _INTENT


def sweep(inbox: Inbox, wanted: set[str]) -> None:
    """Remove what earlier processes left in the staging directory, but for their intents."""
    with inbox.opened() as opened:
        for name in os.listdir(opened.staging):
            if not (name.endswith(_INTENT) or name in wanted):
                with suppress(OSError, XferError):  # A leftover that stays does no harm.
                    remove_from_staging(opened, name)


def _check_still_staged(opened: OpenInbox, batch: list[Staged]) -> None:
    fds = {staged.dir_name: staged.barrier.fd for staged in batch if staged.barrier}
    for dir_name, fd in fds.items():
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(dir_name, dir_fd=opened.staging), os.fstat(fd)):
                continue
        raise StagingGone("the inbox was replaced while files were staged in it")


def _vet(tree: CommitTree, staged: Staged) -> list[OfSink]:
    """The events to post instead of delivering the set, or none if it can be delivered."""
    with tree:
        publisher = SetPublisher(staged, tree)
        if not publisher.vet():
            return publisher.events()
    if staged.had:
        SyncBarrier.wait(tree.barrier)
    return []


def _publisher_of(staged: Staged, tree: CommitTree) -> Publisher:
    return SetPublisher(staged, tree) if staged.header.set_files else Publisher(staged, tree)


def _publish(tree: CommitTree, intent: str, batch: list[Staged], is_recovery: bool) -> Committed:
    """This closes the tree, which adds the directories that it holds open to its barrier."""
    pairs = [(staged, _publisher_of(staged, tree)) for staged in batch]
    try:
        with tree:
            for _, publisher in pairs:
                try:
                    publisher.publish(is_recovery)
                except EXPECTED:
                    raise
                except Exception as error:
                    publisher.trouble = bare(as_expected(error))
        SyncBarrier.wait(tree.barrier)
        tree.owners.sync()
        for staged, publisher in pairs:
            if staged.header.set_files and staged.barrier and not publisher.trouble:
                file_writer.write_mark(staged.barrier.fd, SHOWN)
    except Exception as error:
        # Some files may be visible, and a consumer may take them. If they were refused, the origin
        # would send them again, and they would be delivered twice.
        trouble = bare(as_expected(error))
        for _, publisher in pairs:
            publisher.trouble = trouble
    said = [(staged, publisher.events()) for staged, publisher in pairs]
    return Committed(intent, said, [(staged, p.trouble) for staged, p in pairs if p.trouble])


def _intended(staged: Staged) -> _Intended:
    refusals, had, boot = list(staged.refusals.items()), sorted(staged.had), linux.boot_id()
    return _Intended(staged.dir_name, staged.manifest, refusals, had, staged.subtrees, boot)


def _read_intent(inbox: Inbox, opened: OpenInbox, intent: str) -> list[Staged]:
    """A damaged or missing shipment is left out. With no receipt, its origin sends it again."""
    batch: list[Staged] = []
    if not stat.S_ISREG(os.lstat(intent, dir_fd=opened.staging).st_mode):
        return batch
    with suppress(BusError):
        for item in wire.decode((inbox.staging / intent).read_bytes(), list[_Intended]):
            dir_name = item.dir_name.removesuffix(_OLD_SUFFIX)
            name = dir_name.encode()
            with suppress(*_DAMAGE), durable.opened(name, DIRECTORY, dir_fd=opened.staging) as fd:
                header = manifest.read_header(item.manifest)
                entries = manifest.read_entries(item.manifest, header)
                entries = entries_in(fd, header) if header.set_files else entries
                staged = Staged(dir_name, header, item.manifest, entries, SyncBarrier(fd))
                staged.refusals, staged.had = dict(item.refusals), set(item.had)
                staged.subtrees = item.subtrees
                staged.has_journal = item.boot == linux.boot_id()
                batch.append(staged)
    return batch
