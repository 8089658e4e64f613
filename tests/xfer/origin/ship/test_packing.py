import os

import pytest

from xfer.fs import linux
from xfer.origin.inputs.scan import Scanner
from xfer.origin.originals import Root
from xfer.origin.ship import packing


@pytest.mark.parametrize(("is_cold", "asked_for"), [(True, 64), (False, 2)])
def test_files_are_read_ahead_only_if_they_are_not_in_memory(
    tmp_path, monkeypatch, is_cold, asked_for
):
    for number in range(64):
        (tmp_path / str(number)).write_bytes(b"abc")
    (tmp_path / "link").symlink_to("0")
    asked = []
    monkeypatch.setattr(linux, "read_ahead", lambda _, size: asked.append(size) or is_cold)
    packing._read_ahead(Scanner([Root(bytes(tmp_path), b"in")], b"").next().originals)
    assert asked == [3] * asked_for


def test_a_file_in_memory_is_not_read_ahead(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    with (tmp_path / "a").open("rb") as file:
        assert os.pread(file.fileno(), 3, 0) == b"abc"
        assert not linux.read_ahead(file.fileno(), 3)
