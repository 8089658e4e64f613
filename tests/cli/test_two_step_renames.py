"""Where the file system has no RENAME_NOREPLACE, so that a rename is a link and an unlink."""

import pytest

from tests.shims import customise
from tests.support import write

_WITHOUT_RENAME_FLAGS = """
    import os
    from xfer.fs import linux

    linux._renameat2 = linux._missing
"""
_RENAMING_AFTER_THE_LINK = """
    def link(old, new, link=os.link, **options):
        link(old, new, **options)
        if new.endswith(b".~1~") and os.path.exists("{root}/newcomer"):
            os.rename("{root}/newcomer", "{root}/archive/a")

    os.link = link
"""
_COUNTING_SYNCS = """
    def fsync(fd, fsync=os.fsync):
        if os.path.isdir(f"/proc/self/fd/{{fd}}"):
            with open("{root}/syncs", "a") as file:
                file.write(".")
        fsync(fd)

    os.fsync = fsync
"""


def test_f37_a_file_that_is_renamed_onto_the_old_name_between_the_steps_survives(net, monkeypatch):
    code = _WITHOUT_RENAME_FLAGS + _RENAMING_AFTER_THE_LINK.format(root=net.root)
    customise(net.root / "python", monkeypatch, code)
    write(net.archive.inbox / "a", b"older")
    write(net.root / "newcomer", b"newcomer")
    net.send(write(net.root / "a", b"ours"))
    held = {path.name: path.read_bytes() for path in net.archive.inbox.iterdir() if path.is_file()}
    assert held == {"a": b"ours", "a.~1~": b"older", "a.~2~": b"newcomer"}


@pytest.mark.parametrize(("is_fuse", "most_syncs"), [(False, 100), (True, 300)])
def test_f37_the_ancestors_are_not_synced_for_each_file(
    net, mounts, monkeypatch, is_fuse, most_syncs
):
    inbox = mounts.network(net.root / "mount", net.root / "server") if is_fuse else net.root / "in"
    code = _WITHOUT_RENAME_FLAGS + _COUNTING_SYNCS.format(root=net.root)
    customise(net.root / "python", monkeypatch, code)
    (inbox / "a/b/c/d").mkdir(parents=True)
    net.receiver("archive", inbox)
    for number in range(200):
        write(net.root / "d" / str(number))
    net.send("d", "--into", "a/b/c")
    assert len(list((inbox / "a/b/c/d").iterdir())) == 200
    assert (net.root / "syncs").stat().st_size < most_syncs
