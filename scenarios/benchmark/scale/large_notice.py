"""Time a notice of 10,000 files with checksums, at a watch that has a million names on record.

The old names are written straight into the index, and a duplicate notice proves that the node knows
them. The time runs from the notice's arrival until it is marked `_done`.
"""

import hashlib
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from scenarios.benchmark.common import check, figure_row, start_clean
from scenarios.network import Network, wait_until
from scenarios.notices.story import ARCHIVE, SUMMIT
from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex


def _remember(file: Path, out: Path, count: int) -> None:
    """Record old names that sort among the new ones, so that look-ups touch pages all over."""
    names = sorted(b"%b/%b" % (bytes(out), _name(number)) for number in range(count))
    with closing(sqlite3.connect(file)) as record, record:
        record.executescript(NoticeDeliveriesIndex.SCHEMA)
        record.executemany("INSERT INTO received VALUES (?, '', 'archive')", zip(names))


def _name(number: int) -> bytes:
    return hashlib.md5(b"%d" % number).hexdigest()[:16].encode()


def notice(work: Path, size: float) -> bool:
    known, count = int(1_000_000 * size), int(10_000 * size)
    with Network(work, {"summit": SUMMIT, "archive": ARCHIVE}) as network:
        out, index = work.resolve() / "summit/out", work / "summit/index"
        index.mkdir(exist_ok=True)
        _remember(index / NoticeDeliveriesIndex.FILE, out, known)
        lines = []
        for number in range(known, known + count):
            (out / os.fsdecode(_name(number))).write_bytes(content := os.urandom(100))
            lines.append(b"%b  %b\n" % (hashlib.md5(content).hexdigest().encode(), _name(number)))
        (work / "notice").write_bytes(b"".join(lines))
        (out / os.fsdecode(_name(0))).touch()
        (out / "PNM_0.txt").write_bytes(_name(0) + b"\n")
        network.start()
        wait_until((out / "PNM_0.txt_duplicate").exists)
        start_clean(256)
        began = time.perf_counter()
        (work / "notice").rename(out / "PNM_1.txt")
        wait_until((out / "PNM_1.txt_done").exists)
        seconds = time.perf_counter() - began
        wait_until((work / "archive/in/PNM_1.txt").exists)
        check(len(network.files("archive/in")) == count + 1, "the delivery")
    title = f"Check and accept a notice of {count:,} files, with {known:,} names on record"
    return figure_row(title, f"{seconds:.2f} s", "under 2 s", seconds < 2)
