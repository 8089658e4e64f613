"""Examining a notice and its files."""

import time

from tests.support import write
from xfer.config.model import Watch
from xfer.origin.inputs.notice import claim_and_check


def test_a_set_is_not_read_again_and_again_while_a_small_file_has_a_writer(tmp_path, monkeypatch):
    def examine():
        return claim_and_check.examine(watch, claim, "id", lambda _: "", 0.0)

    sizes, digest = [], claim_and_check._digest
    monkeypatch.setattr(
        claim_and_check, "_digest", lambda *a: sizes.append(a[1].st_size) or digest(*a)
    )
    write(tmp_path / "large", bytes(100_000))
    write(tmp_path / "PNM_set", b"large\nsmall\n")
    watch, claim = Watch(bytes(tmp_path), ("archive",)), claim_and_check.Claim(b"PNM_set", b"", 0.0)
    with write(tmp_path / "small", b"1").open("ab"):
        time.sleep(0.05)
        assert [examine() for _ in range(5)] == [None] * 5
        assert sizes == [100_000]
    assert [member.path for member in examine().members] == [b"large", b"small"]
