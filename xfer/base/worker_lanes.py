"""Lanes: the queues in which workers run blocking calls for the cores.

Work in one lane runs in order, one call at a time, so a lane also serves as a lock. Only "write"
runs several calls at once. Each lane has its own thread.

A lane that touches a user's file system is keyed by that resource, as in `("commit", inbox)`. A
mount that hangs then stalls only the lanes of the inboxes or watches that lie on it.
"""

from collections.abc import Hashable
from typing import Literal

LaneKind = Literal[
    "now",  # Cannot block, so it runs on the cores' thread.
    "log",  # Append to the log, sync it and read it back.
    "log_check",  # Search the log for damage.
    "prune",  # Delete the log's old streams.
    "spool",  # Write and read queued packets.
    "carry",  # Load and unload a carried disk.
    "watch",  # Scan a watched directory.
    "check",  # Check the files that a notice lists.
    "read",  # Scan a send, and read originals into packets.
    "measure",  # Read inboxes' markers and counts.
    "free",  # Delete or move released originals.
    "staging",  # Stage packets that must be taken in order.
    "write",  # Verify packets, and stage those that may be taken in any order.
    "commit",  # Sync staged files, and rename them into place.
    "pipeline",  # Choose the stage jobs from their index. Each job then has its own thread.
    "audit",  # Read delivered files back for an audit or a fetch.
    "fetch",  # Drive an audit or a fetch, and write what it brings.
    "status",  # Measure disks, probe an inbox that may hang, and save the status.
]
Lane = LaneKind | tuple[LaneKind, Hashable]


def lane_kind(lane: Lane) -> LaneKind:
    return lane if isinstance(lane, str) else lane[0]
