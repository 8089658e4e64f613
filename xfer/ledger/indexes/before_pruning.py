"""Have each index take what it needs from the streams that are about to be pruned.

`ShippedFilesIndex` is not among them. An audit reports which shipments were pruned before its index
could read them.
"""

from pathlib import Path

from xfer.ledger.indexes.deferred_deletions import DeferralsIndex
from xfer.ledger.indexes.index_base import Pruning
from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.indexes.stage_statuses import StageStatusIndex
from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex


def keep_all(pruning: Pruning, directory: Path, deferrals: DeferralsIndex) -> None:
    """`deferrals` must be the node's own, since it has no twin and only one may open its file."""
    WatchedVersionsIndex(directory, pruning.log).keep(pruning)
    NoticeDeliveriesIndex(directory, pruning.log).keep(pruning)
    deferrals.keep(pruning)
    PathOwnersIndex.keep(pruning)
    StageStatusIndex(directory, pruning.log, pruning.ledger.node).keep(pruning)
