"""Ship the units that a sink has yet to confirm, and free those that have expired.

All the work follows from the database and xfer.toml, so the process may be killed at any moment.

Each sink has a thread of its own, so a sink that is away delays no other. Sinks behind the same
relay share a send, so that the link to the relay carries each unit once. If that send stalls, each
of them gets its own.
"""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby

import sqlalchemy as sql

from xfer.base.errors import EXPECTED, XferError, cause, sentence, show
from xfer.catalog.database.schema import UNITS
from xfer.catalog.storage import archive, removal, unit_table
from xfer.catalog.storage.archive import Sinks
from xfer.catalog.storage.directory import sunums_in
from xfer.catalog.storage.local_catalog import LocalCatalog
from xfer.catalog.storage.unit_table import DAY_S, Unit
from xfer.fs import durable

# A unit is freed only on recent receipts. A sink must confirm again if its receipt dates from more
# than _FRESH_S before the unit's expiry, or is older than _OLDEST_S when the unit is freed.
_FRESH_S = 3600.0
_OLDEST_S = DAY_S
# How long a send to several sinks may go without progress.
_TOGETHER_PATIENCE_S = 3.0
_BATCH_UNITS, _BATCH_BYTES = 256, 16 << 30
RETRY_S = 300.0

_Owed = defaultdict[Sinks, list[Unit]]  # The units to ship, by the sinks that share their send.


class StorageMaintenance:
    """One run of maintenance. It owns the sending threads, and counts what was done."""

    def __init__(
        self, local: LocalCatalog, frees: bool, timeout_s: float, on_problem: Callable[[str], None]
    ) -> None:
        self._local, self._frees, self._timeout_s = local, frees, timeout_s
        self._on_problem = on_problem
        self._senders: dict[Sinks, threading.Thread] = {}
        self._apart: set[str] = set()  # Sinks whose shared send failed, and which get their own.
        self._unmapped: set[int] = set()  # Tape groups that were found to have no sinks.
        # What has failed, and is not tried again, as (sunum, sink). Sunum 0 stands for every unit,
        # and sink "" for a failure that concerns no sink.
        self._failed: set[tuple[int, str]] = set()
        self.shipped: Counter[str] = Counter()  # How many units each sink confirmed.
        self.freed: list[int] = []
        self.in_use: set[int] = set()
        self.next_s = math.inf  # The Unix time at which more work is due.

    @property
    def has_failed(self) -> bool:
        return bool(self._failed or self._unmapped)

    def run(self, has_news: Callable[[], bool] = lambda: False, retries: bool = False) -> None:
        """Work until no send is under way.

        The database is scanned again whenever a send ends or `has_news` is true. With `retries`,
        what has failed is tried again every RETRY_S.
        """
        retry_s = time.monotonic() + RETRY_S
        while True:
            began_s = time.thread_time()
            self._senders = {
                to: sender for to, sender in self._senders.items() if sender.is_alive()
            }
            self._scan()
            mapped = {s for sinks in self._local.home.config.tape_groups.values() for s in sinks}
            if not (senders := [sender for to, sender in self._senders.items() if mapped & {*to}]):
                return
            # Scanning a long backlog is costly, so pause in proportion to the CPU time used.
            time.sleep(min(4 * (time.thread_time() - began_s), 60))
            while all(sender.is_alive() for sender in senders) and not has_news():
                if retries and time.monotonic() > retry_s:
                    self._failed, retry_s = set(), time.monotonic() + RETRY_S
                    break
                time.sleep(0.05)

    def _scan(self) -> None:
        """Go through the units that are due: free those that may go, and start sends."""
        local, now = self._local, time.time()
        local.home.config = local.home.read_config()
        local.make_root()
        local.clear_up()
        removal.clear_up(local.storage)
        self.in_use, self.next_s = set(), math.inf
        owed: _Owed = defaultdict(list)
        dues: dict[int, float | None] = {}
        with local.connect(False) as connection:
            recalled = unit_table.numbered(connection, sunums_in(local.storage.recalled))
            upcoming = sql.select(sql.func.min(UNITS.c.due)).where(UNITS.c.due > now)
            self.next_s = connection.scalar(upcoming) or math.inf
        wanted, groups = UNITS.c.due <= now, repr(sorted(local.home.config.tape_groups.items()))
        groups_file = local.storage.root / f".groups-{local.home.name}"
        if has_new_groups := not groups_file.exists() or groups_file.read_text() != groups:
            # The tape groups have changed, so look at every unit that has not been freed.
            wanted = UNITS.c.due.is_not(None) | UNITS.c.expires.is_(None)
        due = {unit.sunum: unit for unit in (*recalled, *local.find_units(wanted))}
        for unit in due.values():
            try:
                if (unit.sunum, "") not in self._failed:
                    self._maintain(unit, now, owed, dues)
            except (removal.UnitInUse, FileNotFoundError):  # Another process may be freeing it too.
                if local.is_online(unit, hold=False):
                    self.in_use.add(unit.sunum)
            except EXPECTED as error:
                self._fail(unit.sunum, "", f"{unit.name} of {unit.series}: {cause(error)}")
        # Shared sends start first. They give up quickly, so they hold no sink up for long.
        for sinks in sorted(owed, key=len, reverse=True):
            if not any({*sinks} & {*busy} for busy in self._senders):
                ship = self._ship_together if len(sinks) > 1 else self._ship
                sender = threading.Thread(target=ship, args=(sinks, owed[sinks]), daemon=True)
                self._senders[sinks] = sender
                sender.start()
        if dues:
            # This write comes last, because on SQLite it waits for any session that is under way.
            with local.connect(True) as connection:
                for sunum, time_due in dues.items():
                    unit_table.change(connection, sunum, due=time_due)
                connection.commit()
        if has_new_groups:
            durable.write_file(groups_file, groups.encode())

    def _maintain(self, unit: Unit, now: float, owed: _Owed, dues: dict[int, float | None]) -> None:
        """Free the unit, add it to `owed`, or leave it. A change of its due time goes in `dues`."""
        local, expires = self._local, self._local.expiry(unit)
        is_online = local.is_online(unit, hold=False)
        # If no other node can store units here, a unit under another node's name was made by this
        # node before it was renamed.
        is_unshared = local.is_sqlite or not local.home.config.storage
        is_own = unit.node == local.home.name or (is_unshared and is_online and not unit.receipts)
        is_copy = (local.storage.recalled / unit.name).exists()
        if not (is_own or is_copy or (is_online and unit.archive != 1)):
            return  # The node that made the unit maintains it.
        if is_own and unit.archive == 1:
            if not (is_online or unit.receipts):
                raise XferError(f"it is missing from {show(local.storage.root)}, and not archived")
            if is_online and not self._is_archived(unit, now, expires, owed):
                if unit.due is None or unit.due > now:
                    dues[unit.sunum] = 0
                return
        if expires > now:
            self.next_s = min(self.next_s, expires)
            if is_own and unit.due is not None and unit.due != unit.expires:
                dues[unit.sunum] = unit.expires
        elif self._frees:
            self._free(unit)
            self.freed += [unit.sunum] if is_online else []
            if unit.due is not None and (is_own or not is_copy):
                dues[unit.sunum] = None

    def _is_archived(self, unit: Unit, now: float, expires: float, owed: _Owed) -> bool:
        """Say whether every sink has confirmed the unit. If not, add the unit to `owed`."""
        if not (sinks := self._local.sinks_of(unit.tape_group)):
            if unit.tape_group not in self._unmapped:
                self._unmapped.add(unit.tape_group)
                self._on_problem(self._local.no_sinks(unit.tape_group))
            return False

        def lacking(since: float) -> list[str]:
            return [sink for sink in dict.fromkeys(sinks) if unit.receipts.get(sink, -1) < since]

        if self._frees and expires <= now:
            # A sink may have lost the unit since its receipt, so it must confirm again before the
            # local copy goes. Receipts that have merely aged are renewed last, so that one sink is
            # not asked day after day while another is away.
            wanted = lacking(expires - _FRESH_S) or lacking(now - _OLDEST_S)
        else:
            wanted = lacking(0)
        able = [s for s in wanted if self._failed.isdisjoint({(0, s), (unit.sunum, s)})]
        for _, to in groupby(sorted(able, key=self._send_group), self._send_group):
            owed[tuple(sorted(to))].append(unit)
        return not wanted

    def _send_group(self, sink: str) -> tuple[str, ...]:
        """Return a key that is equal for the sinks that should share a send."""
        if sink in self._apart or (sink,) in self._senders:
            return "", sink
        return self._local.home.config.peers[sink].via or (sink,)

    def _free(self, unit: Unit) -> None:
        local, drops = self._local, unit.archive == -1
        # Take the database's lock before the unit's, as a reading session does, to avoid deadlock.
        with local.connect(drops) as connection:
            files = unit_table.files_of(connection, unit.sunum)
            with removal.removing(local.storage, unit.sunum, files, by_bytes=unit.archive == 1):
                if drops:
                    unit_table.drop_records(connection, unit)
                    connection.commit()

    def _ship_together(self, sinks: Sinks, owed: list[Unit]) -> None:
        """Ship to several sinks at once. A failure is left for their separate sends to report."""
        left, patience_s = len(owed), min(self._timeout_s, _TOGETHER_PATIENCE_S)
        try:
            with suppress(*EXPECTED):
                for batch in _batches(owed):
                    problems = archive.ship(self._local, batch, sinks, patience_s)
                    confirmed = len(batch) - len(problems)
                    self.shipped.update(dict.fromkeys(sinks, confirmed))
                    left -= confirmed
        finally:
            self._apart.update(sinks if left else ())

    def _ship(self, sinks: Sinks, owed: list[Unit]) -> None:
        (sink,) = sinks
        try:
            for batch in _batches(owed):
                problems = archive.ship(self._local, batch, sinks, self._timeout_s)
                self.shipped[sink] += len(batch) - len(problems)
                for unit in batch:  # Another process may have shipped and freed one meanwhile.
                    if unit.sunum in problems and self._local.is_online(unit, hold=False):
                        text = f"{unit.name} is not archived at {sink}: {problems[unit.sunum]}"
                        self._fail(unit.sunum, sink, text)
        except EXPECTED as error:
            self._fail(0, sink, f"units wait for {sink}: {cause(error).removeprefix(f'{sink}: ')}")
        except BaseException:
            self._fail(0, sink, f"shipping to {sink} has stopped")
            raise

    def _fail(self, sunum: int, sink: str, text: str) -> None:
        self._failed.add((sunum, sink))
        self._on_problem(sentence(text))


def _batches(owed: list[Unit]) -> Iterator[list[Unit]]:
    batch: list[Unit] = []
    for unit in owed:
        batch.append(unit)
        if len(batch) >= _BATCH_UNITS or sum(each.size for each in batch) >= _BATCH_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch
