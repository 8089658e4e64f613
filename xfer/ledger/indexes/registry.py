"""List the indexes that must take what they need from a stream before it is pruned.

`ShippedFilesIndex` is not among them. An audit reports which shipments were pruned before its index
could read them.
"""

from pathlib import Path
from typing import Protocol

from xfer.ledger.indexes.deferred_deletions import DeferralsIndex
from xfer.ledger.indexes.log_index import Pruning
from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.indexes.stage_statuses import StageStatusIndex
from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
from xfer.ledger.log.log_files import LogFiles


class OutlivesPruning(Protocol):
    """An index, as the pruner sees it."""

    def keep(self, pruning: Pruning) -> None: ...


def all_to_keep(
    directory: Path, log: LogFiles, node: str, deferrals: DeferralsIndex
) -> list[OutlivesPruning]:
    """`deferrals` must be the node's own, since it has no twin and only one may open its file."""
    return [
        WatchedVersionsIndex(directory, log),
        NoticeDeliveriesIndex(directory, log),
        deferrals,
        PathOwnersIndex,
        StageStatusIndex(directory, log, node),
    ]
