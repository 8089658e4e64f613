"""An `InboxTree` with one commit's sync barrier and the index of path owners."""

from xfer.fs.durable import SyncBarrier
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.stores.directory.inbox import Inbox, InboxTree, OpenInbox


class CommitTree(InboxTree):
    """An inbox's tree, with the barrier that makes changes to it durable, and its paths' owners."""

    def __init__(self, inbox: Inbox, opened: OpenInbox, owners: PathOwnersIndex) -> None:
        self.barrier, self.owners, self.marker = SyncBarrier(opened.root), owners, opened.marker
        super().__init__(inbox, opened, self.barrier)
