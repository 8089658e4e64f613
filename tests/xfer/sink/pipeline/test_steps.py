import gzip
import os
import sys

import pytest

from tests.cli.test_stages import is_alive
from tests.support import wait_until, write
from xfer.base.errors import XferError
from xfer.config.model import Stage
from xfer.config.toml_tables import Table
from xfer.fs import durable
from xfer.sink.pipeline.command_step import Command
from xfer.sink.pipeline.gunzip_step import Gunzip
from xfer.sink.pipeline.step_interface import DeliveredFile, PermanentFailure

PACKED = gzip.compress(b"content", mtime=0)


def delivered(inbox, name):
    (inbox / ".xfer").mkdir(exist_ok=True)
    return [DeliveredFile("summit", "summit/1", inbox, name.encode(), "xxh3:0", name.encode())]


def gunzip(inbox, name, **settings):
    try:
        return Gunzip(Table(settings, "", []), inbox).run(delivered(inbox, name))
    finally:
        assert not os.listdir(inbox / ".xfer")


@pytest.mark.parametrize(("name", "made"), [("d/A.GZ", "d/A"), ("a.tgz", "a.tar"), ("a-gz", "a")])
def test_gunzip_syncs_before_and_after_its_rename_and_may_run_again(
    tmp_path, monkeypatch, name, made
):
    source, shown = write(tmp_path / name, PACKED * 2, 0o640), []
    monkeypatch.setattr(durable, "sync", lambda _: shown.append((tmp_path / made).exists()))
    assert gunzip(tmp_path, name) == {name.encode(): made.encode()}
    assert shown == [False, True]
    gunzip(tmp_path, name)
    assert (tmp_path / made).read_bytes() == b"content" * 2
    assert (tmp_path / made).stat().st_mode == source.stat().st_mode
    assert not list(tmp_path.rglob("*~"))


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.gz", b"", "cut short"),
        ("a.gz", PACKED[:-1], "cut short"),
        ("a.gz", PACKED[:-8] + bytes(8), "damaged"),
        ("a.gz", b"plain text", "not gzip"),
        ("a.gz", gzip.compress(bytes(1001), mtime=0), "limit of 1.0 kB"),
        ("...gz", PACKED, "no file may be called"),
    ],
)
def test_gunzip_leaves_nothing_of_bad_input(tmp_path, name, content, said):
    write(tmp_path / name, content)
    with pytest.raises(PermanentFailure, match=said):
        gunzip(tmp_path, name, limit="1k")
    assert set(os.listdir(tmp_path)) == {".xfer", name}


def test_gunzip_destroys_no_other_content_and_follows_no_symlink(tmp_path):
    inbox, outside = tmp_path / "in", write(tmp_path / "out/x.gz", PACKED)
    write(inbox / "a.gz", PACKED), write(inbox / "b.gz", PACKED), write(inbox / "a", b"CONTENT")
    for name, target in {"b": outside, "c.gz": outside, "d": outside.parent}.items():
        (inbox / name).symlink_to(target)
    for name in ("a.gz", "b.gz", "c.gz", "d/x.gz"):
        with pytest.raises((PermanentFailure, OSError)):
            gunzip(inbox, name)
    assert (inbox / "a").read_bytes() == b"CONTENT" and (inbox / "b").is_symlink()
    assert os.listdir(outside.parent) == ["x.gz"] and outside.read_bytes() == PACKED
    assert not (inbox / "c").exists()


def run(home, timeout_s, *command):
    write(home / "a")
    Command(Stage("s", command, "", (), timeout_s, 0, 1, 1), home).run(delivered(home, "a"))


def test_a_time_limit_ends_a_command_and_its_end_ends_its_children(tmp_path):
    with pytest.raises(XferError, match="ran past its time limit"):
        run(tmp_path, 0.1, "sh", "-c", "yes >&2")
    run(tmp_path, 60, "sh", "-c", "sleep 600 & echo $! > child")
    wait_until(lambda: not is_alive(int((tmp_path / "child").read_text())))


def test_only_the_end_of_a_failures_stderr_is_kept(tmp_path):
    script = "import os; os.write(2, b'x' * 10**6 + b'\\xffend'); os._exit(4)"
    with pytest.raises(XferError, match=r"^exit status 4: x{996}.end$"):
        run(tmp_path, 60, sys.executable, "-c", script)
    with pytest.raises(XferError, match=r"cannot run \./missing: No such file"):
        run(tmp_path, 60, "./missing")
