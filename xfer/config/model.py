"""A node's configuration, as the cores see it. `configfile.py` reads it from `xfer.toml`."""

from collections.abc import Set
from pathlib import Path

from msgspec import Struct, structs

from bus.link.address import Address
from bus.link.rates import Timetable
from bus.names import is_node
from bus.rules import Rule
from xfer.base.errors import UsageError


class Peer(Struct, frozen=True):
    key: bytes
    address: Address | None = None
    via: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()
    rate: Timetable = Timetable()
    split: int = 0
    min_priority: int = 0
    disk: bool = False
    # False for one that is only remembered, from an invitation. It neither relays nor is relayed.
    is_configured: bool = True
    is_admitted: bool = False  # By our invitation, so it may deliver to `recv`.
    second_key: bytes = b""  # While it rotates.

    @property
    def keys(self) -> tuple[bytes, ...]:
        return (self.key, self.second_key) if self.second_key else (self.key,)


# Where writers cannot be seen, a file counts as closed once it has been unchanged for this long.
ASSUME_CLOSED_S = 86400.0


class Watch(Struct, frozen=True):
    dir: bytes
    to: tuple[str, ...]  # Sorted.
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    growing: tuple[str, ...] = ()
    settle_s: float | None = None  # By default it depends on the file system.
    delete_after_s: float | None = None  # None keeps the originals.
    move_to: bytes = b""
    rule: Rule | None = None  # None is `all`.
    grace_s: float = 86400.0
    priority: int = 5
    newest_first: bool = False
    algorithm: str = "xxh3"
    notice: tuple[str, ...] = ()  # With any, it ships only what such files list.
    wait_s: float = 0.0
    assume_closed_s: float = ASSUME_CLOSED_S
    skip_unfinished: bool = True  # Leave alone the files that `unfinished.py` recognises.
    written_dir: bytes = b""  # As in the configuration, with its symlinks.
    is_former: bool = False  # That path has since been pointed elsewhere.

    def without(self, retired: Set[str]) -> "Watch":
        to = tuple(sink for sink in self.to if sink not in retired)
        return structs.replace(self, to=to, rule=self.rule and self.rule.without(retired))


class Stage(Struct, frozen=True):
    name: str
    command: tuple[str, ...]
    builtin: str  # If there is no command.
    match: tuple[str, ...]
    timeout_s: float
    retries: int
    backoff_s: float
    parallel: int
    settings: dict[str, object] = {}  # A built-in stage's own, not yet checked.


class InboxRule(Struct, frozen=True):
    dir: Path
    conflict: str = "keep"
    readers: tuple[str, ...] = ()  # Who may fetch its files, besides each file's origin.
    stages: tuple[Stage, ...] = ()
    attributes: str = "required"  # With "optional", a file is taken even if they cannot be stored.


class Limits(Struct, frozen=True):
    """The thresholds of `xfer status --check`. None is no limit."""

    disk_used: float | None = 90.0  # Percent. The others are seconds.
    disk_full_in: float | None = 3600.0
    waiting: float | None = 6 * 3600.0
    silent: float | None = 900.0
    running: bool | None = None  # By default, if it is a standing node.


KEEP_LOG_S = 400 * 86400.0  # So that last year's whole season can still be traced.


class Config(Struct, frozen=True):
    name: str
    listen: Address | None = None
    peers: dict[str, Peer] = {}
    watches: tuple[Watch, ...] = ()
    inboxes: dict[str, InboxRule] = {}  # By origin.
    monitors: tuple[str, ...] = ()
    spool_bytes: int | None = None  # None is bounded by `min_free` alone, and 0 is memory.
    min_free_bytes: int | None = None
    keep_log_s: float | None = KEEP_LOG_S  # None is for ever.
    limits: Limits = Limits()
    web: Address | None = None  # Of the page and the metrics.
    catalog: str = ""  # A PostgreSQL URL. It may hold a password, so it is never shown.
    storage: Path | None = None  # Of the catalog's units, if not in the home.
    tape_groups: dict[int, tuple[str, ...]] = {}  # The sinks that each is archived at.
    text: str = ""  # Of `xfer.toml`. It may hold a password too.

    def without(self, retired: Set[str]) -> "Config":
        return structs.replace(self, watches=tuple(w.without(retired) for w in self.watches))

    def min_free_of(self, disk_bytes: int) -> int:
        if self.min_free_bytes is None:
            return min(disk_bytes // 20, 1_000_000_000)
        return self.min_free_bytes


def check_name(name: str) -> str:
    if not is_node(name):
        raise UsageError(
            f"{name!r} cannot name a node. Use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return name
