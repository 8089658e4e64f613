"""A catalog's database together with this node's storage units."""

import fcntl
import math
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import sqlalchemy as sql

from xfer.base.errors import EXPECTED, XferError, cause, show
from xfer.catalog.database.engine import Database
from xfer.catalog.database.schema import IDENTITY, UNITS
from xfer.catalog.database_url import location
from xfer.catalog.storage import unit_table
from xfer.catalog.storage.directory import UnitDirectory, names_in, session_byte, verify_file
from xfer.catalog.storage.unit_table import DAY_S, Unit
from xfer.config.home import Home
from xfer.fs import durable, linux
from xfer.fs.paths import fingerprint
from xfer.runtime import catalog_launcher
from xfer.runtime.control import client

_SESSION_ID = re.compile("[0-9a-f]{32}")


class LocalCatalog(Database):
    """Answers the questions that need both the database and the unit directory.

    It also cleans up after sessions that died, and has shipping started after a commit.
    """

    def __init__(self, home: Home, url: str | None, tell: Callable[[str], None]) -> None:
        self.home, self.where = home, location(home, url)
        super().__init__(self.where, tell)
        with self.connect(False) as connection:
            identity = connection.execute(sql.select(IDENTITY)).scalar_one()
        self.storage = UnitDirectory((home.config.storage or home.path / "units") / identity)
        # The maintenance process holds a lock on this file. A commit that no node will follow up
        # moves the file's mtime.
        self.maintenance_lock = self.storage.root / f".tending-{home.name}"
        self._warned_of: set[int] = set()  # Tape groups that were reported to have no sinks.
        self._verified: set[int] = set()  # Units that `require_right_files` has checked.

    @cached_property
    def _holds(self) -> durable.Descriptor:
        """The descriptor whose shared locks keep units online until `close`."""
        self.make_root()
        return self.storage.locks()

    def close(self) -> None:
        vars(self).pop("_holds", None)
        super().close()

    def make_root(self) -> None:
        """Make the storage root, unless this node has stored units before.

        A missing root may then mean a lost mount, and new units would be hidden when the mount
        returns.
        """
        if self.storage.root.is_dir():
            return
        own = sql.select(UNITS.c.sunum).where(UNITS.c.node == self.home.name).limit(1)
        with self.connect(False) as connection:
            if connection.scalar(own) and not self.storage.root.is_dir():
                raise XferError(
                    f"{show(self.storage.root)} is missing. If it is on a mount, mount that again. "
                    "If its units are lost, create the directory again."
                )
        durable.make_directories(self.storage.root)

    def sinks_of(self, tape_group: int) -> tuple[str, ...]:
        return self.home.config.tape_groups.get(tape_group, ())

    def no_sinks(self, tape_group: int) -> str:
        return (
            f"tape group {tape_group} has no sinks, so its units stay here and are not archived. "
            f'Add a line like {tape_group} = ["archive"] under [tapegroups] in '
            f"{show(self.home.path / 'xfer.toml')}."
        )

    def is_online(self, unit: Unit, hold: bool) -> bool:
        """Say whether the unit is here. With `hold`, it cannot be freed until `close`."""
        if hold:
            linux.lock_byte(self._holds.fd, fcntl.F_RDLCK, unit.sunum, True)
            return self.storage.is_online(unit.sunum, unit.session)
        if not self.storage.root.is_dir():
            return False
        with self.storage.locked(unit.sunum, fcntl.F_RDLCK, wait=True):
            return self.storage.is_online(unit.sunum, unit.session)

    def require_right_files(self, connection: sql.Connection, sunums: set[int]) -> None:
        """Raise if the files here under another node's unit number are not that unit's.

        A restored database forgets recent units, and another node may then reuse the number of one
        that is still on this disk.
        """
        for unit in unit_table.numbered(connection, list(sunums - self._verified)):
            if unit.node != self.home.name:
                path = self.storage.path_of(unit.sunum)
                for file in unit_table.files_of(connection, unit.sunum):
                    # Skip a missing file, since only a wrong one could mislead a reader.
                    with suppress(FileNotFoundError):
                        verify_file(path, file, fingerprint((path / file.path).lstat()), False)
            self._verified.add(unit.sunum)

    def find_units(self, *conditions: sql.ColumnElement[bool]) -> Iterator[Unit]:
        """Yield the matching units a page at a time, with no transaction open during a yield."""
        last = 0
        while True:
            with self.connect(False) as connection:
                page = unit_table.find(connection, UNITS.c.sunum > last, *conditions)
            if not page:
                return
            yield from page
            last = page[-1].sunum

    def expiry(self, unit: Unit) -> float:
        """Return the time after which the unit's local files may be freed."""
        own = math.inf if unit.expires is None else unit.expires
        try:
            recalled = (self.storage.recalled / unit.name).stat().st_mtime
        except FileNotFoundError:
            return own
        staged = recalled + (1 if unit.staging_days is None else unit.staging_days) * DAY_S
        return max(own, staged) if unit.node == self.home.name else staged

    def clear_up(self) -> None:
        """Publish or discard the new units of sessions whose process has died.

        Only the database knows whether such a session committed.
        """
        for session in filter(_SESSION_ID.fullmatch, names_in(self.storage.creating)):
            with suppress(*EXPECTED), self.storage.locked(session_byte(session)) as is_dead:
                if not is_dead:
                    continue
                with self.connect(True) as connection:
                    if not self.is_sqlite:
                        # The session may be alive on a machine whose file locks are not visible
                        # here. Its row is then locked, so give up soon.
                        connection.exec_driver_sql("SET LOCAL lock_timeout = '200ms'")
                    has_committed = unit_table.settle_session(connection, session)
                    connection.commit()
                (self.storage.publish if has_committed else self.storage.discard)(session)

    def expect_work(self) -> None:
        """Schedule maintenance before a commit, in case this process dies just after committing."""
        if not (file := catalog_launcher.due_file(self.home.path)).exists():
            durable.write_file(file, b"")
        catalog_launcher.bring_forward(self.home.path, catalog_launcher.SOON_S)

    def announce_work(self, tape_groups: set[int]) -> None:
        """Start shipping after a commit, without waiting. No failure here undoes the commit."""
        if not all(map(self.sinks_of, tape_groups)):
            # xfer.toml may have changed, since a stage keeps its catalog open across reloads.
            with suppress(*EXPECTED):
                self.home.config = self.home.read_config()
        for group in sorted(tape_groups - self._warned_of - self.home.config.tape_groups.keys()):
            self._warned_of.add(group)
            self.tell(self.no_sinks(group))
        try:
            catalog_launcher.bring_forward(self.home.path, 0)
            if any(map(self.sinks_of, tape_groups)) and not self._has_node():
                self._ship_without_node()
        except OSError as error:
            self.tell(f"shipping has not begun ({cause(error)}). Run `xfer storage archive`.")

    def _has_node(self) -> bool:
        """Say whether a node is running in this home that is sure to maintain this catalog."""
        is_configured = isinstance(self.where, Path) or self.where == self.home.config.catalog
        return is_configured and client.is_running(self.home.path)

    def _ship_without_node(self) -> None:
        """Start the maintenance process without a node, or tell the running one of new work."""
        self.maintenance_lock.touch()
        with durable.opened(self.maintenance_lock, os.O_RDWR) as fd:
            if not durable.lock(fd, fcntl.LOCK_EX):
                return
        url = "" if isinstance(self.where, Path) else self.where
        process = catalog_launcher.start(
            self.home.path, False, stderr=subprocess.DEVNULL, env=os.environ | {"XFER_CATALOG": url}
        )
        threading.Thread(target=process.wait, name="storage-maintenance", daemon=True).start()
        self.tell(
            "no node runs this catalog here, so its units get one try at shipping, in the "
            "background. `xfer storage list` shows the result."
        )
