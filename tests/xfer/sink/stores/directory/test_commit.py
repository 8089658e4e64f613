"""The sink's writes, on a real disk, with its syncs and renames watched or made to fail."""

import errno
import itertools
import os

import pytest
from msgspec import structs

from tests.support import KEY, Crash, header, pack, scan, write
from xfer.formats.events import Receipt, Refused
from xfer.formats.packet.jar import Packet
from xfer.fs import durable, filesystems, linux
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.origin.ship.packing import SmallFilePacker
from xfer.sink.stores.directory import commit, name_conflicts, staging
from xfer.sink.stores.directory.inbox import Inbox


def deliver(inbox, made, owners=None):
    staged = staging.write_small_files(inbox, Packet(made.jar))
    committed = commit.commit(inbox, owners or PathOwnersIndex(None), [staged])
    commit.tidy(inbox, committed.intent, [staged.dir_name])
    return committed.shipments[0][1]


def intercept(monkeypatch, before):
    """Calls `before(name, arguments)` ahead of each sync and rename."""
    for module, name in ((durable, "sync"), (linux, "syncfs"), (durable, "rename_new")):
        real = getattr(module, name)

        def wrapper(*arguments, real=real, name=name):
            before(name, arguments)
            real(*arguments)

        monkeypatch.setattr(module, name, wrapper)


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("count", [2, 40])
def test_data_then_intent_then_names_are_synced_before_the_receipt(
    inbox, tmp_path, monkeypatch, count, is_new
):
    if not is_new:
        (inbox.path / "night/deep").mkdir(parents=True)
    for number in range(count):
        write(tmp_path / f"night/deep/{number}")
    calls = []

    def record(name, arguments):
        if name == "rename_new":
            calls.append(("rename", bool(list(inbox.staging.glob("*.intent")))))
        else:
            calls.append(("sync", "all" if name == "syncfs" else os.fstat(arguments[0]).st_ino))

    intercept(monkeypatch, record)
    staged = staging.write_small_files(inbox, Packet(pack(tmp_path / "night").jar))
    commit.commit(inbox, PathOwnersIndex(None), [staged])
    renames = [index for index, (kind, _) in enumerate(calls) if kind == "rename"]
    before = {what for _, what in calls[: renames[0]]}
    after = {what for _, what in calls[renames[-1] + 1 :]}
    deep = inbox.path / "night/deep"
    assert [calls[index] for index in renames] == [("rename", True)] * (1 if is_new else count)
    assert "all" in before or {file.stat().st_ino for file in deep.iterdir()} <= before
    assert next(inbox.staging.glob("*.intent")).stat().st_ino in before
    assert "all" in after or inbox.path.stat().st_ino in after
    synced = before if is_new else after
    assert "all" in synced or {deep.stat().st_ino, deep.parent.stat().st_ino} <= synced


@pytest.mark.parametrize("names", ["a b c", "a night/b night/deep/c"])
def test_a_crash_at_any_step_delivers_each_file_once(tmp_path, monkeypatch, names):
    for name in names.split():
        write(tmp_path / "out" / name, name[-1].encode())
    made = pack(*sorted((tmp_path / "out").iterdir()))
    for crash_at in itertools.count():
        inbox, steps, consumed = (
            Inbox(tmp_path / f"inbox{crash_at}", "archive"),
            itertools.count(),
            [],
        )
        inbox.create()

        def crash(*_, steps=steps, crash_at=crash_at):
            if next(steps) == crash_at:
                raise Crash

        def consume(inbox=inbox, consumed=consumed):
            for file in [*inbox.path.glob("[abc]*"), *inbox.path.glob("night/**/[abc]*")]:
                consumed.append(file.read_bytes())
                file.unlink()

        with monkeypatch.context() as patch:
            intercept(patch, crash)
            try:
                commit.commit(
                    inbox,
                    PathOwnersIndex(None),
                    [staging.write_small_files(inbox, Packet(made.jar))],
                )
                break
            except Crash:
                consume()
        recovered = commit.recover(
            inbox, PathOwnersIndex(None), lambda _: True, is_due=lambda *_: True
        )
        (receipt,) = recovered[0].shipments[0][1] if recovered else deliver(inbox, made)
        consume()
        assert sorted(consumed) == [b"a", b"b", b"c"] and not receipt.refused
    assert crash_at > 8


def test_a_commit_that_cannot_restore_modes_is_left_unfinished(inbox, tmp_path, monkeypatch):
    """If it raised, its intent would be removed, and its visible files would come again."""
    for name in ("night/a", "night/deep/b"):
        write(tmp_path / name)
    (inbox.path / "night/deep").mkdir(parents=True)
    for name in ("night/deep", "night"):
        (inbox.path / name).chmod(0o555)
    files = [original for original in scan(tmp_path / "night") if original.kind == "file"]
    made = SmallFilePacker(files).make(header(files), KEY, 0, 0)
    staged = staging.write_small_files(inbox, Packet(made.jar))

    def fail_to_restore(fd, mode, fchmod=os.fchmod):
        if mode & 0o777 == 0o555:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fchmod(fd, mode)

    monkeypatch.setattr(os, "fchmod", fail_to_restore)
    committed = commit.commit(inbox, PathOwnersIndex(None), [staged])
    assert (inbox.path / "night/deep/b").exists()
    assert committed.unfinished and committed.shipments == [(staged, [])]


def test_no_failed_sync_leads_to_a_confirmation(tmp_path, monkeypatch):
    made = pack(write(tmp_path / "a"))
    for fail_at in itertools.count():
        inbox, syncs = Inbox(tmp_path / f"inbox{fail_at}", "archive"), itertools.count()
        inbox.create()

        def fail(name, _, syncs=syncs, fail_at=fail_at):
            if name != "rename_new" and next(syncs) == fail_at:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        with monkeypatch.context() as patch:
            intercept(patch, fail)
            try:
                staged = staging.write_small_files(inbox, Packet(made.jar))
                committed = commit.commit(inbox, PathOwnersIndex(None), [staged])
            except OSError:
                continue
        if next(syncs) <= fail_at:
            break
        assert committed.unfinished and committed.shipments == [(staged, [])]
    assert fail_at > 4 and not committed.shipments[0][1][-1].refused


@pytest.mark.parametrize(
    "path",
    [
        *(b"../out", b"/out", b"link/out", b"link/new/out", b".xfer/id", b".xfer/new/out"),
        *(b"d/../../out", b"d/../../../../../out", b"d/e/..", b"d/.xfer", b"home/key", b"home/d/e"),
    ],
)
def test_no_path_leaves_the_inbox_or_enters_what_is_ours(tmp_path, path):
    home = write(tmp_path / "inbox/home/key", b"secret").parent
    inbox = Inbox(tmp_path / "inbox", "archive", home)
    inbox.create()
    (inbox.path / "link").symlink_to(tmp_path)
    bad, good = scan(write(tmp_path / "a"), write(tmp_path / "b"))
    bundle = SmallFilePacker([structs.replace(bad, path=path), good])
    refused, receipt = deliver(inbox, bundle.make(header(), KEY, 0, 0))
    assert isinstance(refused, Refused) and list(receipt.refused) == [0]
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "inbox"] and (inbox.path / "b").exists()
    assert (home / "key").read_bytes() == b"secret"


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ((1, b"old"), (2, b"new"), {"a": b"new", "a.~1~": b"old"}),
        ((2, b"new"), (1, b"old"), {"a": b"new", "a.~1~": b"old"}),
        ((1, b"old"), (2, b"old and more"), {"a": b"old and more"}),
        ((1, b"old and more"), (2, b"old"), {"a": b"old", "a.~1~": b"old and more"}),
        ((1, b"same"), (2, b"same"), {"a": b"same"}),
    ],
)
def test_the_newer_version_gets_the_name_and_no_bytes_are_lost(
    inbox, tmp_path, first, second, kept
):
    owners = PathOwnersIndex(None)
    for number, content in (first, second):
        receipt = deliver(inbox, pack(write(tmp_path / "a", content), number=number), owners)[-1]
        assert isinstance(receipt, Receipt) and not receipt.refused
    assert {file.name: file.read_bytes() for file in inbox.path.glob("a*")} == kept


def test_the_longest_name_is_shortened_to_keep_the_older_version(inbox, tmp_path):
    name = "é" * 127 + "x"
    write(inbox.path / name, b"old")
    deliver(inbox, pack(write(tmp_path / name, b"new")))
    assert (inbox.path / ("é" * 125 + ".~1~")).read_bytes() == b"old"


def test_delivery_works_where_the_file_system_cannot_rename_without_replacing(
    inbox, tmp_path, monkeypatch
):
    monkeypatch.setattr(linux, "rename_no_replace", lambda *_: False)
    write(inbox.path / "a", b"old")
    deliver(inbox, pack(write(tmp_path / "a", b"new")))
    assert {f.name: f.read_bytes() for f in inbox.path.glob("a*")} == {"a": b"new", "a.~1~": b"old"}


@pytest.mark.parametrize("taken", ["old", "staged"])
def test_a_file_that_goes_while_a_taken_name_is_resolved(inbox, tmp_path, monkeypatch, taken):
    there, is_prefix = write(inbox.path / "a", b"old"), name_conflicts._is_prefix

    def take(*files):
        for file in [there] if taken == "old" else inbox.staging.glob("*/0*"):
            file.unlink()
        return is_prefix(*files)

    monkeypatch.setattr(name_conflicts, "_is_prefix", take)
    receipt = deliver(inbox, pack(write(tmp_path / "a", b"new")))[-1]
    outcome = (there.read_bytes(), list(receipt.refused))
    assert outcome == ((b"new", []) if taken == "old" else (b"old", [0]))


def test_a_link_that_stands_for_a_rename_is_synced_before_the_unlink(tmp_path, monkeypatch):
    old, new, synced = write(tmp_path / "a/f"), write(tmp_path / "b/g").with_name("f"), []
    monkeypatch.setattr(filesystems, "keeps_order", lambda _: False)
    monkeypatch.setattr(linux, "rename_no_replace", lambda *_: False)
    monkeypatch.setattr(durable, "sync", lambda fd: synced.append((os.listdir(fd), old.exists())))
    durable.rename_new(None, bytes(old), None, bytes(new))
    (inside, above, *_), had_old_name = zip(*synced, strict=True)
    assert "f" in inside and "b" in above and all(had_old_name) and not old.exists()
