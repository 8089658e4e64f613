"""The snapshot of a node's state that `xfer status`, the page, the metrics and monitors all show.

`StatusCollector.snapshot` builds it on the event loop's thread. It is plain data, which any thread
may then read. Ages are seconds before `taken_us`, so clocks need not agree. Paths are quoted as in
the log. Monitors keep snapshots in their logs, so never rename a field, and give each new one a
default.
"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from xfer.base.errors import sentence
from xfer.fs import durable

REPORT_EVERY_S = 3600.0  # The longest time between a running node's reports to its monitors.
_SAVED = "status.1.json"

# The bounds are checked on decoding, because a monitor reads snapshots that other nodes wrote.
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]

# Why an original is still on the disk, in the order shown.
REASONS = {
    "waiting": "waiting for",
    "refused": "refused by",
    "unreadable": "unreadable",
    "undeletable": "delivered, but cannot be deleted",
    "bad": "marked as a bad notice",
    "duplicate": "marked as a duplicate notice",
    "cancelled": "cancelled by the operator",
    "grace": "safe, waiting out the grace for",
    "writing": "open for writing",
    "settling": "settling",
    "unjudged": "a notice that is settling, being checked or waiting for its files",
    "unlisted": "listed by no accepted notice, or changed since",
    "delay": "delivered, waiting out the delay before deletion",
    "deferred": "delivered, waiting out assume_closed_after, since writers cannot be seen",
    "freeing": "delivered, about to be freed",
    "kept": "delivered, and kept",
    "answered": "an accepted notice, or a reply",
    "unfinished": "left alone as another program's unfinished file",
    "excluded": "excluded by the patterns",
    "skipped": "not a thing that xfer carries",
}


class Backlog(Struct):
    """The number, total size and age of some waiting files."""

    files: Count = 0
    bytes: Count = 0
    age_s: float = 0.0  # The age of the oldest file.

    def add(self, other: "Backlog") -> None:
        self.files += other.files
        self.bytes += other.bytes
        self.age_s = max(self.age_s, other.age_s)


class PeerStatus(Struct):
    """One peer. The page's map draws a link if `is_neighbour`, and a route through each `via`."""

    name: str
    # "up" or "down" for a neighbour; "reachable" or "unreachable" through others; "disk";
    # "away" if it dials us, or only its events come; "paused"; "retired".
    state: str
    is_neighbour: bool = False
    via: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()
    silent_s: float | None = None  # Since the last contact, if there has been one.
    send_rate: float = 0.0  # Bytes of packets a second, over the last few seconds.
    receive_rate: float = 0.0
    sent_bytes: Count = 0  # Since this node started.
    received_bytes: Count = 0
    rate_limit: Count | None = None  # The limit that the timetable sets at this moment.
    paused_at: str = ""  # The node at which the pause was made: this one, or the peer.
    trouble: str = ""
    link_version: Count | None = None  # Set only if the peer was last refused for that version.


class FileProblem(Struct):
    """How many files had one kind of problem, as far back as the log goes, and the latest case."""

    files: Count = 0
    ago_s: float = 0.0
    detail: str = ""


class QueueStatus(Struct):
    """What one origin has for one sink that the sink has yet to confirm."""

    origin: str
    sink: str
    waiting: Backlog = field(default_factory=Backlog)
    packets: Count = 0  # Queued at this node, in memory or on disk.
    packet_bytes: Count = 0
    packet_age_s: float = 0.0  # The age of the oldest shipment with a packet here.
    delivered_files: Count = 0  # As far back as the log goes.
    delivered_bytes: Count = 0
    refusals: FileProblem | None = None
    skips: FileProblem | None = None  # Files that a release rule freed without this sink.
    restored: str = ""  # Why the sink seems restored from a backup, until an audit clears it.
    trouble: str = ""


class HeldOriginals(Struct):
    """Originals that are on the disk for one reason."""

    reason: str  # One of `REASONS`.
    sinks: tuple[str, ...]  # The sinks that these originals wait for.
    amount: Backlog
    example: str = ""  # For a failure: one of the files, with the cause.

    def describe(self) -> str:
        return f"{REASONS.get(self.reason, self.reason)} {', '.join(self.sinks)}".rstrip()


class WatchStatus(Struct):
    """One watch, with its originals grouped by why they are still there."""

    dir: str
    to: tuple[str, ...]
    frees: bool  # Whether the watch deletes or moves what is delivered.
    held: list[HeldOriginals] = []
    counted_s: float | None = None  # The age of the scan that counted `held`, if one has ended.
    is_paused: bool = False
    trouble: str = ""
    unseen_writers: str = ""  # Why the watch cannot see writers, and what it does about that.


class DiskStatus(Struct):
    """One file system."""

    path: str  # The first of this node's directories on it.
    uses: list[str] = []  # "home", "watch DIR", "inbox DIR"
    total_bytes: Count = 0
    free_bytes: Count = 0
    used_percent: float = 0.0  # Calculated as `df` does.
    fill_rate: float = 0.0  # Net bytes a second, over `observed_s`.
    observed_s: float = 0.0
    full_in_s: float | None = None
    trouble: str = ""


class StageStatus(Struct):
    """How many of an inbox's files stand at one stage."""

    inbox: str
    stage: str
    waiting: Count = 0
    processing: Count = 0
    held: Count = 0
    error: Count = 0
    ready: Count | None = None  # At the inbox's last stage: those that have passed them all.


class Finding(Struct):
    """Something that an operator should know. A breach makes `--check` fail."""

    check: str
    subject: str
    text: str
    advice: str = ""
    is_breach: bool = True

    def describe(self) -> str:
        return " ".join(sentence(part) for part in (self.text, self.advice) if part)


class Snapshot(Struct):
    """The state of one node at one moment."""

    node: str
    taken_us: Annotated[int, Meta(ge=0, lt=1 << 57)]
    # A node may also be "stopped", "unresponsive", or "incompatible" if it runs another version
    # than the command. The other fields then hold the last figures that it saved.
    state: str = "running"
    uptime_s: float = 0.0
    peers: list[PeerStatus] = []
    queues: list[QueueStatus] = []
    watches: list[WatchStatus] = []
    sends: list[HeldOriginals] = []  # The files that the sends under way have scanned so far.
    disks: list[DiskStatus] = []
    log_trouble: str = ""
    log_damage: str = ""  # The first part of the log that is damaged, until it is mended.
    stages: list[StageStatus] = []
    stages_trouble: str = ""
    findings: list[Finding] = []
    network: list["Snapshot"] = []  # At a monitor: the latest report of each other node.

    def save(self, index: Path) -> None:
        """Store it in the index, for `xfer status` to show when the node has stopped."""
        index.mkdir(exist_ok=True)
        durable.write_file(index / _SAVED, msgspec.json.encode(self), synced=False)

    @staticmethod
    def saved_in(index: Path) -> "Snapshot | None":
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode((index / _SAVED).read_bytes(), type=Snapshot)
        return None
