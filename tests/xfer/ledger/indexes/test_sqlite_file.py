"""Bulk inserts."""

import sqlite3
from contextlib import closing

from xfer.ledger.indexes import sqlite_file


def test_many_rows_go_in_under_the_limit_on_variables_of_an_older_sqlite():
    rows = [(n, b"\xff'", "{}", "", -n) for n in range(1234)]
    with closing(sqlite3.connect(":memory:")) as db:
        db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        db.execute("CREATE TABLE t (a, b, c, d, e, f, g)")
        sqlite_file.insert_many(db, "INSERT INTO t SELECT ?, ?, * FROM ({})", iter(rows), "x", "y")
        assert db.execute("SELECT * FROM t").fetchall() == [("x", "y", *row) for row in rows]
