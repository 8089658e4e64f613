"""Ship the units that are owed to a sink, and free those that are past their time.

All that is owed follows from the database and xfer.toml, so this may be killed at any moment. Each
sink has a thread of its own, and one that is away delays no other.
"""

import fcntl
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

import sqlalchemy as sql
from msgspec import Struct

from bus.lines import harmless
from xfer import durable
from xfer.catalog import archive, freeing, units
from xfer.catalog.site import Site
from xfer.catalog.storage import names_in, sunums_in
from xfer.catalog.units import DAY_S, UNITS, Unit
from xfer.errors import EXPECTED, XferError, cause, sentence, show
from xfer.home import Home
from xfer.runtime import tender

_FRESH_S = 3600.0  # A receipt from longer before a unit's expiry is asked for again.
_LOT_UNITS, _LOT_BYTES = 256, 16 << 30
_RETRY_S = 300.0
_ALONE_PATIENCE_S = 10.0  # It has the home meanwhile, and no node can start there.
_NEVER = float("inf")


def in_pages(site: Site, *conditions: sql.ColumnElement[bool]) -> Iterator[Unit]:
    """No transaction stays open between two."""
    last = 0
    while True:
        with site.connect(False) as connection:
            page = units.find(connection, UNITS.c.sunum > last, *conditions)
        if not page:
            return
        yield from page
        last = page[-1].sunum


def expiry(site: Site, unit: Unit) -> float:
    """When its files here may go."""
    own = _NEVER if unit.expires is None else unit.expires
    try:
        recalled = (site.storage.recalled / unit.name).stat().st_mtime
    except FileNotFoundError:
        return own
    staged = recalled + (1 if unit.staging_days is None else unit.staging_days) * DAY_S
    return max(own, staged) if unit.node == site.home.name else staged


class Listed(Struct):
    sunum: int
    series: str
    bytes: int
    online: bool
    path: str  # Where it is whenever it is online.
    expires: str | None
    archived_at: list[str]
    waiting_for: list[str]


def listing(site: Site, series: str | None) -> Iterator[Listed]:
    with site.begin(False) as records:
        chosen = [UNITS.c.series == records.describe(series).id] if series else []
    for unit in in_pages(site, *chosen):
        is_online, expires = site.is_online(unit, hold=False), expiry(site, unit)
        sinks = site.home.config.tape_groups.get(unit.tape_group, ())
        yield Listed(
            unit.sunum,
            unit.series,
            unit.size,
            is_online,
            str(site.storage.place_of(unit.sunum)),
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires)) if expires < 2e11 else None,
            sorted(unit.receipts),
            [s for s in sinks if s not in unit.receipts and unit.archive == 1 and is_online],
        )


class Tending:
    def __init__(
        self, site: Site, frees: bool, timeout_s: float, on_problem: Callable[[str], None]
    ) -> None:
        self._site, self._frees, self._timeout_s = site, frees, timeout_s
        self._on_problem = on_problem
        self._lanes: dict[str, threading.Thread] = {}
        self._failed: set[tuple[int, str]] = set()  # By unit or 0, and sink or "". Not tried again.
        self.shipped: Counter[str] = Counter()  # Units, by sink.
        self.freed: list[int] = []
        self.in_use: set[int] = set()
        self.next_s = _NEVER  # When there will be more to do.

    @property
    def has_failed(self) -> bool:
        return bool(self._failed)

    def run(self, has_news: Callable[[], bool] = lambda: False, retries: bool = False) -> None:
        retry_s = time.monotonic() + _RETRY_S
        while True:
            began_s = time.thread_time()
            self._lanes = {sink: lane for sink, lane in self._lanes.items() if lane.is_alive()}
            self._look()
            mapped = {s for sinks in self._site.home.config.tape_groups.values() for s in sinks}
            if not (lanes := [lane for sink, lane in self._lanes.items() if sink in mapped]):
                return
            time.sleep(min(4 * (time.thread_time() - began_s), 60))  # A backlog is long to list.
            while all(lane.is_alive() for lane in lanes) and not has_news():
                if retries and time.monotonic() > retry_s:
                    self._failed, retry_s = set(), time.monotonic() + _RETRY_S
                    break
                time.sleep(0.05)

    def _look(self) -> None:
        site, now = self._site, time.time()
        site.home.config = site.home.read_config()
        site.make_root()
        site.clear_up()
        freeing.clear_up(site.storage)
        self.in_use, self.next_s = set(), _NEVER
        owed: defaultdict[str, list[Unit]] = defaultdict(list)
        dues: dict[int, float | None] = {}
        with site.connect(False) as connection:
            recalled = units.numbered(connection, sunums_in(site.storage.recalled))
            upcoming = sql.select(sql.func.min(UNITS.c.due)).where(UNITS.c.due > now)
            self.next_s = connection.scalar(upcoming) or _NEVER
        due = {unit.sunum: unit for unit in (*recalled, *in_pages(site, UNITS.c.due <= now))}
        for unit in due.values():
            try:
                if (unit.sunum, "") not in self._failed:
                    self._tend(unit, now, owed, dues)
            except (freeing.InUse, FileNotFoundError):  # Another process may be freeing it too.
                if site.is_online(unit, hold=False):
                    self.in_use.add(unit.sunum)
            except EXPECTED as error:
                self._fail(unit.sunum, "", f"{unit.name} of {unit.series}: {cause(error)}")
        for sink in owed.keys() - self._lanes.keys():
            lane = threading.Thread(target=self._ship, args=(sink, owed[sink]), daemon=True)
            self._lanes[sink] = lane
            lane.start()
        if dues:  # Last, since on SQLite it waits for a session that is under way.
            with site.connect(True) as connection:
                for sunum, time_due in dues.items():
                    units.change(connection, sunum, due=time_due)
                connection.commit()

    def _tend(
        self, unit: Unit, now: float, owed: dict[str, list[Unit]], dues: dict[int, float | None]
    ) -> None:
        site, expires = self._site, expiry(self._site, unit)
        is_own, is_online = unit.node == site.home.name, site.is_online(unit, hold=False)
        is_copy = (site.storage.recalled / unit.name).exists()
        if not (is_own or is_copy or (is_online and unit.archive != 1)):
            return  # Its own node sees to it.
        if is_own and unit.archive == 1:
            if not (is_online or unit.receipts):
                raise XferError(f"it is missing from {show(site.storage.root)}, and not archived")
            # A sink may have lost it since. So it confirms anew before the copy here goes.
            since = expires - _FRESH_S if self._frees and expires <= now else 0
            sinks = site.sinks_of(unit.tape_group, unit.series)
            if is_online and (lacking := [s for s in sinks if unit.receipts.get(s, -1) < since]):
                for sink in lacking:
                    if self._failed.isdisjoint({(0, sink), (unit.sunum, sink)}):
                        owed[sink].append(unit)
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

    def _free(self, unit: Unit) -> None:
        site, drops = self._site, unit.archive == -1
        # The database's lock comes before the unit's, as it does in a session that reads.
        with site.connect(drops) as connection:
            files = units.files_of(connection, unit.sunum)
            with freeing.freeing(site.storage, unit.sunum, files, by_bytes=unit.archive == 1):
                if drops:
                    units.drop_records(connection, unit)
                    connection.commit()

    def _ship(self, sink: str, owed: list[Unit]) -> None:
        try:
            for lot in _lots(owed):
                problems = archive.ship(self._site, lot, sink, self._timeout_s)
                self.shipped[sink] += len(lot) - len(problems)
                for unit in lot:  # Another process may have shipped and freed one meanwhile.
                    if unit.sunum in problems and self._site.is_online(unit, hold=False):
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


def _lots(owed: list[Unit]) -> Iterator[list[Unit]]:
    lot: list[Unit] = []
    for unit in owed:
        lot.append(unit)
        if len(lot) >= _LOT_UNITS or sum(each.size for each in lot) >= _LOT_BYTES:
            yield lot
            lot = []
    if lot:
        yield lot


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"xfer: {harmless(text)}", file=sys.stderr, flush=True)


def _for_node(site: Site, lock: int) -> None:
    home, root = site.home.path, site.storage.root

    def has_news() -> bool:
        return tender.is_due(home) and tender.put_off(home)

    fcntl.flock(lock, fcntl.LOCK_EX)
    tender.put_off(home)
    for other in set(names_in(root.parent)) - {root.name}:
        if (root.parent / other / ".locks").exists():
            _say(f"this node tends only the catalog {site.name}, and not the units in {other}.")
    tending = Tending(site, True, _NEVER, _say)
    tending.run(has_news, retries=True)
    tender.bring_forward(home, tending.next_s - time.time())
    if tending.has_failed or tending.in_use or names_in(site.storage.creating):
        tender.bring_forward(home, _RETRY_S)


def _alone(site: Site, lock: int) -> None:
    """A commit that finds the lock taken has moved its mtime, and leaves the rest to us."""
    seen = None

    def has_news() -> bool:
        nonlocal seen
        before, seen = seen, os.fstat(lock).st_mtime_ns
        return before != seen

    while has_news() and durable.lock(lock, fcntl.LOCK_EX):
        Tending(site, False, _ALONE_PATIENCE_S, _say).run(has_news)
        fcntl.flock(lock, fcntl.LOCK_UN)


def main() -> NoReturn:
    """The process that `tender.start` starts."""

    def end_with_the_node() -> None:
        os.read(0, 1)
        os._exit(1)

    if is_for_node := sys.argv[2] == "node":
        threading.Thread(target=end_with_the_node, daemon=True).start()
    try:
        with closing(Site(Home(Path(sys.argv[1])), None, lambda _: None)) as site:
            site.make_root()
            with durable.opened(site.tending_file, os.O_RDWR | os.O_CREAT) as lock:
                (_for_node if is_for_node else _alone)(site, lock)
    except EXPECTED as error:
        _say(f"the catalog's storage is not tended: {sentence(cause(error))}")
        os._exit(1)
    os._exit(0)
