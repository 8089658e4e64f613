"""Time prime-key queries on a million records: `python -m scenarios.benchmark.catalog_query`."""

import random
import statistics
import sys
import tempfile
import time

import xfer.catalog
from scenarios import postgres
from xfer.catalog.language import times

SERIES = """
Seriesname: bench.img
PrimeKeys: T_REC, CAMERA
Keyword: T_REC, time, ts_eq, record, DRMS_MISSING_VALUE, 0, TAI, ""
Keyword: T_REC_epoch, time, constant, record, DRMS_EPOCH, 0, TAI, ""
Keyword: T_REC_step, double, constant, record, 60, %f, secs, ""
Keyword: CAMERA, int, variable, record, 1, %d, none, ""
""" + "".join(f'Keyword: K{n}, double, variable, record, {n}, %f, none, ""\n' for n in range(20))
LIMIT_MS = 5.0


def measure(name: str, url: str | None, count: int) -> bool:
    with tempfile.TemporaryDirectory() as home, xfer.catalog.open(home, url) as catalog:
        catalog.define(SERIES)
        records = ({"T_REC": n // 2 * 60.0, "CAMERA": n % 2} for n in range(count))
        catalog.add_many("bench.img", records)
        moments = [times.text(random.randrange(count // 2) * 60) for _ in range(300)]
        is_met = True
        for title, filters, expected in [
            ("both prime keys", "[{}][1]", 1),
            ("the first prime key", "[{}]", 2),
            ("the newest", "[$]", 2),
        ]:
            taken_ms = []
            for moment in moments:
                start = time.perf_counter()
                found = list(catalog.query("bench.img" + filters.format(moment)))
                taken_ms.append((time.perf_counter() - start) * 1000)
                assert len(found) == expected
            median, slow = statistics.median(taken_ms), statistics.quantiles(taken_ms, n=20)[-1]
            print(f"{name:10}  {title:19}  median {median:5.2f} ms  95% {slow:5.2f} ms", flush=True)
            is_met &= median < LIMIT_MS
    return is_met


def main(count: int = 1_000_000) -> int:
    print(f"{count:,} records of 22 stored keywords, all read through the API")
    is_met = measure("SQLite", None, count)
    with postgres.running() as server:
        is_met &= measure("PostgreSQL", server.new_database(), count)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
