from itertools import pairwise

from xfer.origin.inputs import scan
from xfer.origin.originals import Root


def test_a_large_directory_is_found_whole_in_sorted_runs_that_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_FIRST_SORTED_BYTES", 1000)
    names = [b"%04d" % number for number in range(1000)]
    for name in names:
        (tmp_path / name.decode()).touch()
    scanner = scan.Scanner([Root(bytes(tmp_path), b"", contents_only=True)], b"")
    found = [original.path for lot in scanner for original in lot.originals]
    assert sorted(found) == names
    assert sum(one > other for one, other in pairwise(found)) <= 3
