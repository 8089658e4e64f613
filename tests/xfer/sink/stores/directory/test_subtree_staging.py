"""A new directory shows by one rename, and comes out as it would file by file."""

import os
import stat
import struct

import pytest
from msgspec import structs

from bus import wire
from scenarios.nodes import describe
from tests.support import KEY, Crash, header, scan, write
from xfer.formats.packet.jar import Packet
from xfer.fs import durable
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.origin.ship.packing import SmallFilePacker
from xfer.sink.stores.directory import commit, staging


@pytest.fixture
def night(tmp_path):
    for name in ("a", "b", "deep/c"):
        write(tmp_path / "night" / name, name.encode())
    (tmp_path / "night/link").symlink_to(tmp_path)
    return [original for original in scan(tmp_path / "night") if original.kind != "directory"]


def stage(inbox, originals, number=1, **fields):
    first = structs.replace(header(number=number), **fields)
    return staging.write_small_files(
        inbox, Packet(SmallFilePacker(originals).make(first, KEY, 0, 0).jar)
    )


def refused_in(inbox, *batch, owners=None):
    committed = commit.commit(inbox, owners or PathOwnersIndex(None), list(batch))
    commit.tidy(inbox, committed.intent, [staged.dir_name for staged in batch])
    assert not os.listdir(inbox.staging)
    return [list(said[-1].refused) for _, said in committed.shipments]


def files_in(root):
    return {name: facts for name, facts in describe(root).items() if not stat.S_ISDIR(facts[0])}


def test_each_directory_gets_its_mode_and_its_owner(inbox, night, tmp_path):
    owners, staged = PathOwnersIndex(None), stage(inbox, night, directory_mode="700", into_depth=1)
    assert [subtree.top for subtree in staged.subtrees] == [b"night"]
    assert refused_in(inbox, staged, owners=owners) == [[]]
    assert files_in(inbox.path / "night") == files_in(tmp_path / "night")
    assert (inbox.path / "night").stat().st_mode == (tmp_path / "night").stat().st_mode
    assert (inbox.path / "night/deep").stat().st_mode & 0o777 == 0o700
    with inbox.opened() as opened:
        paths = (b"night", b"night/a", b"night/deep", b"night/deep/c")
        assert all(owners.shipment_of(opened.marker, path) for path in paths)


def test_a_directory_made_meanwhile_loses_nothing(inbox, night):
    staged = stage(inbox, night)
    write(inbox.path / "night/a", b"theirs")
    assert refused_in(inbox, staged) == [[]]
    found = [(inbox.path / "night" / name).read_bytes() for name in ("a", "a.~1~", "deep/c")]
    assert found == [b"a", b"theirs", b"deep/c"]


def test_only_the_first_of_two_shipments_stages_a_directory_that_they_share(inbox, night, tmp_path):
    first, second = stage(inbox, night[:2]), stage(inbox, night[2:], number=2)
    assert [subtree.top for subtree in second.subtrees] == [b"night/deep"]
    assert refused_in(inbox, first, second) == [[], []]
    assert files_in(inbox.path / "night") == files_in(tmp_path / "night")


@pytest.mark.parametrize("path", [b"night/link/out", b"night/a/out", b"night/" + b"n" * 256])
def test_one_bad_name_is_refused_alone_and_follows_no_symlink(inbox, night, tmp_path, path):
    staged = stage(inbox, [*night, structs.replace(night[0], path=path)])
    assert refused_in(inbox, staged) == [[len(night)]]
    assert files_in(inbox.path / "night") == files_in(tmp_path / "night")
    assert not (tmp_path / "out").exists()


def test_new_directories_inherit_setgid_and_the_default_acl(inbox, night):
    entries = [(0x01, 7, -1), (0x02, 5, 4242), (0x04, 5, -1), (0x10, 5, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (inbox.path / "group").mkdir(), (inbox.path / "acl").mkdir()
    (inbox.path / "group").chmod(0o2775)
    os.setxattr(inbox.path / "acl", "system.posix_acl_default", acl)
    both = [structs.replace(o, path=top + o.path) for top in (b"group/", b"acl/") for o in night]
    assert refused_in(inbox, stage(inbox, both)) == [[]]
    assert (inbox.path / "group/night/deep").stat().st_mode & stat.S_ISGID
    assert os.getxattr(inbox.path / "acl/night/deep", "system.posix_acl_default") == acl


@pytest.mark.parametrize("suffix", ["", ".nested"], ids=["current", "as-0.2.0-wrote-it"])
def test_an_intent_with_subtrees_is_finished_after_a_crash(inbox, night, monkeypatch, suffix):
    def crash(*_):
        raise Crash

    flat = stage(inbox, [structs.replace(night[0], path=b"flat")], number=2)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(durable, "rename_new", crash)
        commit.commit(inbox, PathOwnersIndex(None), [stage(inbox, night), flat])
    (intent,) = inbox.staging.glob("*.intent")
    items = wire.decode(intent.read_bytes(), list[dict])
    assert [(inbox.staging / item["stage"]).exists() for item in items] == [True, True]
    items[0]["stage"] += suffix
    intent.write_bytes(wire.encode(items))
    (recovered,) = commit.recover(
        inbox, PathOwnersIndex(None), lambda _: True, is_due=lambda *_: True
    )
    commit.tidy(inbox, recovered.intent, [staged.dir_name for staged, _ in recovered.shipments])
    assert files_in(inbox.path / "night") == files_in(inbox.path.parent / "night")
    assert not os.listdir(inbox.staging)
