"""Time batch inserts through a pipeline session, against the bare driver at its fastest.

The driver uses `executemany` for SQLite and `COPY` for PostgreSQL, in one synced transaction, into
a table with the same columns and index. Both are timed from rows in memory to the end of the
commit.
"""

import os
import shlex
import sqlite3
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import xfer.catalog
from scenarios.benchmark.common import check, figure_row
from scenarios.nodes import Node

RECORDS = 500_000
_COLUMNS = {
    "FSN": ("longlong", "BIGINT"),
    "CAMERA": ("int", "BIGINT"),
    "QUALITY": ("int", "BIGINT"),
    "EXPTIME": ("double", "DOUBLE PRECISION"),
    "DATAMEAN": ("double", "DOUBLE PRECISION"),
    "DATARMS": ("double", "DOUBLE PRECISION"),
    "FILTER": ("string", "TEXT"),
    "SOURCE": ("string", "TEXT"),
}
_FORMATS = {"double": "%f", "string": "%s"}
_NAMES = ", ".join(_COLUMNS)
_SERIES = "Seriesname: bench.frames\nPrimeKeys: FSN, CAMERA\n" + "".join(
    f'Keyword: {name}, {kind}, variable, record, 0, {_FORMATS.get(kind, "%d")}, none, ""\n'
    for name, (kind, _) in _COLUMNS.items()
)
_TABLE = "CREATE TABLE bare (recnum {} PRIMARY KEY, " + ", ".join(
    f"{name} {kind}" for name, (_, kind) in _COLUMNS.items()
) + ")"  # fmt: skip
_INDEX = "CREATE INDEX bare_prime ON bare (FSN, CAMERA, recnum)"


def rows() -> list[tuple[object, ...]]:
    return [
        (n // 2, n % 2, n % 7, 0.125 + n % 5, n / 3, n / 7, "6173", f"night1/{n}.fits")
        for n in range(RECORDS)
    ]


def inserts(work: Path, rounds: int) -> bool:
    from scenarios.postgres import running

    are_met = []
    with running(fsync=True) as server:
        for name in ("SQLite", "PostgreSQL"):
            bare, ours = [], []
            for turn in range(rounds):
                if name == "SQLite":
                    url, seconds = "", _bare_sqlite(work / f"bare-{turn}.sqlite")
                else:
                    url, seconds = server.new_database(), _bare_postgresql(server.new_database())
                bare.append(RECORDS / seconds)
                ours.append(RECORDS / _in_a_session(work / f"{name}-{turn}", url))
            rate, limit = statistics.median(ours), statistics.median(bare)
            figure = f"{rate:,.0f} records a second, {rate / limit:.2f} of {limit:,.0f}"
            title = f"Inserts through a pipeline session, {name}"
            are_met.append(figure_row(title, figure, "0.5 of the bare driver", 2 * rate >= limit))
    return all(are_met)


def _bare_sqlite(file: Path) -> float:
    with closing(sqlite3.connect(file)) as connection:
        settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"
        connection.executescript(f"{settings}; {_TABLE.format('INTEGER')}; {_INDEX}")
        given, marks = rows(), ",".join("?" * len(_COLUMNS))
        began = time.monotonic()
        with connection:
            connection.executemany(f"INSERT INTO bare ({_NAMES}) VALUES ({marks})", given)
        return time.monotonic() - began


def _bare_postgresql(url: str) -> float:
    import psycopg

    with psycopg.connect(url) as connection:
        connection.execute(f"{_TABLE.format('BIGSERIAL')}; {_INDEX}")
        connection.commit()
        given = rows()
        began = time.monotonic()
        with connection.cursor().copy(f"COPY bare ({_NAMES}) FROM STDIN") as copy:
            for row in given:
                copy.write_row(row)
        connection.commit()
        return time.monotonic() - began


def _in_a_session(home: Path, url: str) -> float:
    with xfer.catalog.open(home, url) as catalog:
        catalog.define(_SERIES)
    module = shlex.join([sys.executable, "-m", __name__])
    command, environment = Node(home).command("session", module), {"XFER_CATALOG": url}
    began = float(subprocess.check_output(command, env=os.environ | environment))
    seconds = time.monotonic() - began
    with xfer.catalog.open(home, url) as catalog:
        last = [(r.recnum, r["SOURCE"]) for r in catalog.query("bench.frames[]", n=-1)]
    check(last == [(RECORDS, f"night1/{RECORDS - 1}.fits")], "the last record")
    return seconds


def _module() -> None:
    records = [dict(zip(_COLUMNS, row, strict=True)) for row in rows()]
    with xfer.catalog.open() as catalog:
        print(time.monotonic(), flush=True)
        catalog.add_many("bench.frames", records)
    os._exit(0)  # Skip freeing the rows, which the driver's time does not include either.


if __name__ == "__main__":
    _module()
