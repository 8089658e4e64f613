import os
import random
import subprocess

import pytest

from tests.xfer.formats.notices.texts import GNU, PATHS, PDR, faults
from xfer.formats import notices
from xfer.formats.notices import checksum_kinds


@pytest.mark.parametrize(
    ("content", "fault"),
    [(b"ab", ("size", True)), (b"abcd", ("size", False)), (b"abd", ("checksum", False))],
)
def test_only_what_is_missing_or_short_may_yet_come(drop, read, content, fault):
    (drop / "a.fits").write_bytes(content)
    (drop / "sub").rename(drop / "gone")
    assert faults(drop, read(PDR)) == {PATHS[0]: fault, PATHS[1]: ("missing", True)}


def test_no_link_is_followed_and_only_regular_files_pass(drop, read):
    (drop.parent / "outside").write_bytes(b"abc")
    (drop / "up").symlink_to("..")
    (drop / "link").symlink_to("../outside")
    os.mkfifo(drop / "fifo")
    names = [b"up/outside", b"link", b"fifo", b"sub", b"a.fits/x", b"x" * 300]
    assert faults(drop, read(b"\n".join(names))) == dict.fromkeys(names, ("unreadable", False))


@pytest.mark.parametrize("size", [0, 1, 255, 256, 600_000])
def test_cksum_is_that_of_posix(drop, size):
    (drop / "f").write_bytes(random.Random(size).randbytes(size))
    expected = subprocess.check_output(["cksum", drop / "f"], text=True).split()[0]
    with open(drop / "f", "rb") as file:
        assert checksum_kinds.of_file(file.fileno(), size, ["cksum"]) == [expected]


def test_a_file_that_changes_as_it_is_read_fails_and_only_it_is_read_again(drop, read, monkeypatch):
    sizes, of_file = [], checksum_kinds.of_file

    def with_a_writer(fd, size, algorithms):
        sizes.append(size)
        values = of_file(fd, size, algorithms)
        if size == 3:
            (drop / "a.fits").write_bytes(b"abcd")
        return values

    monkeypatch.setattr(checksum_kinds, "of_file", with_a_writer)
    notice = read(GNU)
    first = notices.check(bytes(drop), notice)
    assert "changed" in first[0].fault.cause and first[1].fault is None
    second = notices.check(bytes(drop), notice, first)
    assert second[0].fault.kind == "checksum" and second[1].fault is None and sizes == [3, 9, 4]
