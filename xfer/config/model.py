"""The types of a node's configuration. `config_file.py` builds them from `xfer.toml`.

docs/configuration.md explains the keys.
"""

from collections.abc import Set
from pathlib import Path

from msgspec import Struct, structs

from bus.link.address import Address
from bus.link.rates import Timetable
from bus.names import is_node
from bus.release_rules import Rule
from xfer.base.errors import UsageError


class Peer(Struct, frozen=True):
    """Another node that this node trusts, and the ways to reach it."""

    key: bytes
    address: Address | None = None
    via: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()
    rate: Timetable = Timetable()
    split: int = 0
    min_priority: int = 0
    disk: bool = False
    # False for a peer that is only remembered from an invitation. Such a peer does not relay for
    # this node, and this node does not relay for it.
    is_configured: bool = True
    is_admitted: bool = False  # It joined by this node's invitation, so it may deliver to `recv`.
    second_key: bytes = b""  # Also accepted while the peer changes its key.

    @property
    def keys(self) -> tuple[bytes, ...]:
        return (self.key, self.second_key) if self.second_key else (self.key,)


# Where writers cannot be seen, a file counts as closed once it has been unchanged for this long.
ASSUME_CLOSED_S = 86400.0


class Watch(Struct, frozen=True):
    """A `[[watch]]` table: a directory whose files are shipped as they appear."""

    dir: bytes
    to: tuple[str, ...]  # Sorted.
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    growing: tuple[str, ...] = ()
    settle_s: float | None = None  # None chooses a default that suits the file system.
    delete_after_s: float | None = None  # None keeps the originals.
    move_to: bytes = b""
    rule: Rule | None = None  # None means that every sink must confirm a file.
    grace_s: float = 86400.0
    priority: int = 5
    newest_first: bool = False
    algorithm: str = "xxh3"
    # Patterns for notices. If there are any, only the files that notices list are shipped.
    notice: tuple[str, ...] = ()
    wait_s: float = 0.0
    assume_closed_s: float = ASSUME_CLOSED_S
    skip_unfinished: bool = True  # Skip the files that `fs/unfinished_names.py` recognises.
    # The directory as the configuration names it. `dir` has its symlinks resolved.
    written_dir: bytes = b""
    is_former: bool = False  # `written_dir` led to `dir` once, but leads elsewhere now.

    def without(self, retired: Set[str]) -> "Watch":
        to = tuple(sink for sink in self.to if sink not in retired)
        return structs.replace(self, to=to, rule=self.rule and self.rule.without(retired))


class Stage(Struct, frozen=True):
    """One step of an inbox's pipeline: a command or a built-in, run on delivered files."""

    name: str
    command: tuple[str, ...]
    builtin: str  # The name of the built-in stage, if there is no command.
    match: tuple[str, ...]
    timeout_s: float
    retries: int
    backoff_s: float
    parallel: int
    settings: dict[str, object] = {}  # A built-in stage's own keys, which that stage checks later.


class InboxRule(Struct, frozen=True):
    """Where one origin's files are delivered, and what is done with them there."""

    dir: Path
    conflict: str = "keep"
    readers: tuple[str, ...] = ()  # Who may fetch its files, besides each file's origin.
    stages: tuple[Stage, ...] = ()
    # With "optional", a file is accepted even if its extended attributes cannot be stored.
    attributes: str = "required"


class Limits(Struct, frozen=True):
    """The thresholds of `xfer status --check`. None turns a threshold off."""

    disk_used: float | None = 90.0  # In percent. The next three are in seconds.
    disk_full_in: float | None = 3600.0
    waiting: float | None = 6 * 3600.0
    silent: float | None = 900.0
    # Whether a stopped node is a problem. With None, it is for a standing node.
    running: bool | None = None


KEEP_LOG_S = 400 * 86400.0  # Over a year, so that all of last year's season can be traced.


class Config(Struct, frozen=True):
    """All of a node's settings."""

    name: str
    listen: Address | None = None
    peers: dict[str, Peer] = {}
    watches: tuple[Watch, ...] = ()
    inboxes: dict[str, InboxRule] = {}  # By the name of the origin.
    monitors: tuple[str, ...] = ()
    # With None, only `min_free` bounds the spool. With 0, packets are queued in memory.
    spool_bytes: int | None = None
    min_free_bytes: int | None = None
    keep_log_s: float | None = KEEP_LOG_S  # None keeps the log for ever.
    limits: Limits = Limits()
    web: Address | None = None  # Where the web page and the metrics are served.
    catalog: str = ""  # A PostgreSQL URL. It may hold a password, so it is never shown.
    storage: Path | None = None  # Where the catalog's units are kept, if not in the home.
    tape_groups: dict[int, tuple[str, ...]] = {}  # The sinks that archive each tape group.
    text: str = ""  # The text of `xfer.toml`, which may hold a password too.

    def without(self, retired: Set[str]) -> "Config":
        return structs.replace(self, watches=tuple(w.without(retired) for w in self.watches))

    def min_free_of(self, disk_bytes: int) -> int:
        """Return the bytes to keep free on a disk of this size."""
        if self.min_free_bytes is None:
            return min(disk_bytes // 20, 1_000_000_000)
        return self.min_free_bytes


def check_name(name: str) -> str:
    if not is_node(name):
        rule = "up to 63 letters, digits, '.', '_' and '-', starting with a letter or digit"
        raise UsageError(f"{name!r} cannot name a node. Use {rule}.")
    return name
