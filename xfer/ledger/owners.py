"""Which origin delivered each path of an inbox, and in which shipment.

A sink asks when a name is taken, to tell a newer version from a late one or a stranger's file.
It is only an index: if it is missing or damaged, it is rebuilt from the log.
"""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bus.names import id_of, owner
from bus.streams import Chain, Position
from xfer.events import Event, File, Receipt
from xfer.ledger import database
from xfer.ledger.fold import events_in
from xfer.ledger.logfiles import LogFiles

_SCHEMA = """CREATE TABLE IF NOT EXISTS owners (
    inbox TEXT, path TEXT, origin TEXT, id TEXT, PRIMARY KEY (inbox, path)) WITHOUT ROWID"""
# One statement for a whole shipment: every step of SQLite's gives up the interpreter lock.
_RECORD = """INSERT INTO owners SELECT :inbox, value, :origin, :id FROM json_each(:paths) WHERE true
    ON CONFLICT (inbox, path) DO UPDATE SET origin = :origin, id = :id
    WHERE CASE origin WHEN :origin THEN :id > id ELSE :takes_over END"""
_OTHERS = """SELECT json_group_array(key) FROM json_each(?) AS asked CROSS JOIN owners
    ON inbox = ? AND owners.path = value WHERE origin != ?"""


class Owners:
    def __init__(self, file: Path | None) -> None:
        self._file, self._lock = file, threading.Lock()
        self._db = database.connect(file, _SCHEMA, "FULL")

    @classmethod
    def open(cls, index: Path, node: str, log: LogFiles) -> "Owners":
        owners = cls(index / "owners.1.db")
        with database.explained(owners._file):
            if not owners._db.execute("PRAGMA user_version").fetchone()[0]:
                owners._rebuild(node, log)
        return owners

    def shipment_of(self, inbox: str, path: bytes) -> str | None:
        with self._using():
            row = self._db.execute(
                "SELECT origin || '/' || id FROM owners WHERE inbox = ? AND path = ?",
                (inbox, _text(path)),
            ).fetchone()
        return row[0] if row else None

    def of_others(self, inbox: str, paths: Sequence[bytes], origin: str) -> list[int]:
        """The indexes of the paths that another origin delivered."""
        with self._using():
            found = self._db.execute(_OTHERS, (_json(paths), inbox, origin)).fetchone()[0]
        return list(json.loads(found))

    def record(self, inbox: str, shipment: str, paths: Sequence[bytes], takes_over: bool) -> None:
        values = {"inbox": inbox, "origin": owner(shipment), "id": id_of(shipment)}
        if paths:
            with self._using():
                self._db.execute(
                    _RECORD, values | {"paths": _json(paths), "takes_over": takes_over}
                )

    def sync(self) -> None:
        with self._using():
            self._db.commit()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        with database.explained(self._file), self._lock:
            yield

    def _rebuild(self, node: str, log: LogFiles) -> None:
        def events(chain: Chain) -> Iterator[Event]:
            for batch in log.after(chain, Position()):
                yield from events_in(batch, b" shipment=")

        # A temporary table, because the log may name more files than memory holds.
        self._db.execute("CREATE TEMP TABLE files (shipment TEXT, n INTEGER, path BLOB)")
        self._db.execute("CREATE INDEX temp.by_shipment ON files (shipment)")
        receipts: dict[str, Receipt] = {}
        for chain in log.chains():
            if chain.author == node and node in chain.topic.sinks:
                receipts |= {e.shipment: e for e in events(chain) if isinstance(e, Receipt)}
                origin = chain.topic.origin
                files = (e for e in events(Chain(chain.topic, origin)) if isinstance(e, File))
                self._db.executemany(
                    "INSERT INTO files VALUES (?, ?, ?)",
                    ((f.shipment, f.index, f.path) for f in files if owner(f.shipment) == origin),
                )
        for name in sorted(receipts, key=id_of):
            receipt = receipts[name]
            rows = self._db.execute("SELECT n, path FROM files WHERE shipment = ?", (name,))
            held = [(n in receipt.had, path) for n, path in rows if n not in receipt.refused]
            for had in (True, False):
                self.record(receipt.marker, name, [p for h, p in held if h == had], not had)
        self._db.execute("DROP TABLE files")
        self._db.execute("PRAGMA user_version = 1")
        self.sync()


def _text(path: bytes) -> str:
    return path.decode("latin-1")  # Any bytes, reversibly.


def _json(paths: Sequence[bytes]) -> str:
    return json.dumps(list(map(_text, paths)))
