"""How a staged set comes to show, on a real disk, with its renames watched or cut short."""

import os
import shutil
import time
import unicodedata
from types import SimpleNamespace

import pytest
from msgspec import structs

from bus.clock import Clock
from scenarios.nodes import describe
from tests.support import KEY, TOPIC, Crash, scan, shipment, write
from xfer.base.actions import Post, Work
from xfer.base.errors import XferError
from xfer.base.ranges import Ranges
from xfer.formats.events import Packed, Receipt, Rechecked, Released
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import header_of
from xfer.formats.packet.pieces_digest import PiecesDigest
from xfer.fs import durable
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.origin.ship import set_packing
from xfer.origin.ship.packing import ShipmentSettings
from xfer.origin.ship.releaser import Releaser
from xfer.origin.ship.shipment import Order, Release, Shipment
from xfer.sink.committer import Committer
from xfer.sink.stores.directory import commit, file_writer, subtree_staging
from xfer.sink.stores.directory.inbox import InboxTree
from xfer.sink.stores.directory.set_staging import SetStaging

NAMES = [b"a", b"b", b"NOTICE"]


@pytest.fixture
def made(tmp_path):
    """Its notice has another name at the origin, and is renamed after it was found."""
    write(tmp_path / "night/a"), write(tmp_path / "night/d/b")
    (notice,) = scan(write(tmp_path / "NOTICE_proc"))
    time.sleep(0.02)
    source = bytes((tmp_path / "NOTICE_proc").rename(tmp_path / "NOTICE_done"))
    notice = structs.replace(notice, path=b"night/NOTICE", source=source)
    group = set_packing.PacketGroup([*scan(tmp_path / "night"), notice])
    plan, packer = set_packing.make(
        ShipmentSettings(TOPIC, "xxh3"), [group], TOPIC.sinks, notice=True
    )
    return structs.replace(plan, shipment=shipment()), packer


@pytest.fixture
def staged(inbox, made):
    return gathered(inbox, *made)


def gathered(inbox, plan, packer):
    digest = PiecesDigest()
    gathering = SetStaging(inbox, "stage", plan.set_bytes)
    for number in range(plan.packets):
        packet = Packet(packer.make(header_of(plan, TOPIC, KEY.public), KEY, number, 0).jar)
        digest.add(number, gathering.take(packet))
    return gathering.finish(packet.header, packet.manifest.text, digest)


def on_rename(monkeypatch, call):
    def rename(*arguments, real=durable.rename_new):
        call(arguments[3])
        real(*arguments)

    monkeypatch.setattr(durable, "rename_new", rename)


def shown(inbox):
    return {os.fsencode(file.name) for file in inbox.path.glob("night/**/*") if file.is_file()}


@pytest.mark.parametrize("is_new", [True, False])
def test_by_one_rename_or_with_its_notice_last(inbox, staged, tmp_path, monkeypatch, is_new):
    if not is_new:
        (inbox.path / "night").mkdir()
    on_rename(monkeypatch, (renamed := []).append)
    commit.commit(inbox, PathOwnersIndex(None), [staged])
    assert renamed == ([b"night"] if is_new else [b"d", b"a", b"NOTICE"])
    assert shown(inbox) == set(NAMES)
    for directory in ("night", "night/d"):
        copy, original = (inbox.path / directory).stat(), (tmp_path / directory).stat()
        assert (copy.st_mtime_ns, copy.st_mode) == (original.st_mtime_ns, original.st_mode)


def test_once_begun_it_is_finished_though_cancelled_and_only_once(inbox, staged, monkeypatch):
    def crash(name):
        if name == b"b":
            raise Crash

    write(inbox.path / "night/a")  # Equal, so its copy stays in the stage.
    (inbox.path / "night/d").mkdir()
    on_rename(monkeypatch, crash)
    with pytest.raises(Crash):
        commit.commit(inbox, PathOwnersIndex(None), [staged])
    monkeypatch.undo()
    commit.recover(inbox, PathOwnersIndex(None), lambda _: False, is_due=lambda *_: True)
    assert shown(inbox) == set(NAMES)
    shutil.rmtree(inbox.path / "night")
    commit.recover(inbox, PathOwnersIndex(None), lambda _: False, is_due=lambda *_: True)
    assert os.listdir(inbox.path) == [".xfer"]


def test_an_obstacle_that_comes_too_late_to_refuse_holds_back_notice_and_receipt(
    inbox, staged, monkeypatch
):
    (inbox.path / "night/d").mkdir(parents=True)
    on_rename(monkeypatch, lambda _: (inbox.path / "night/d/b").mkdir(exist_ok=True))
    held_up = commit.commit(inbox, PathOwnersIndex(None), [staged])
    monkeypatch.undo()
    assert "night/d/b holds up its set" in str(held_up.unfinished[0][1])
    assert held_up.shipments[0][1] == [] and shown(inbox) == {b"a"}
    (inbox.path / "night/d/b").rmdir()
    (receipt,) = commit.resume(inbox, PathOwnersIndex(None), held_up.intent, [staged]).shipments[0][
        1
    ]
    assert not receipt.refused and shown(inbox) == set(NAMES)


def test_a_long_commit_tells_its_origin_for_as_long_as_it_gets_on(inbox, staged):
    clock, actions = Clock(), []
    context = SimpleNamespace(
        name="archive",
        inbox=inbox,
        owners=PathOwnersIndex(None),
        awaited=bool,
        clock=clock,
        emit=actions.append,
    )
    committer = Committer(context, say_waiting=print)
    committer.add(staged)
    committer.pump(False)
    actions.pop().perform()()  # This starts the commit, whose own work is never done.
    assert isinstance(actions.pop(), Work)
    for steps in (5, 9, 9):
        staged.steps, clock.now_s = steps, clock.now_s + 10
        committer.tick()
    assert actions == [Post(TOPIC, [Rechecked(shipment())])] * 2


@pytest.mark.parametrize(("refused", "deleted"), [("", "0-3"), ("1", "")])
def test_the_origin_frees_all_but_the_notice_or_nothing(made, refused, deleted):
    (plan, packer), actions = made, []
    order = Order(None, None, TOPIC, plan, packer, Release(TOPIC.sinks, delete=True), 5)
    opened = Shipment(order, 5, 0)
    opened.transfers, opened.packed = {}, Packed(plan.shipment, "digest", 5, 12)
    receipt = Receipt(plan.shipment, "digest", b"/in", "", refused=Ranges.parse(refused))
    opened.on_receipt("archive", receipt)
    unused = dict.fromkeys(["table", "recovered", "freer", "busy_paths"])
    Releaser(**unused, clock=Clock(), emit=actions.append).close(opened)
    (released,) = actions[0].events
    assert isinstance(released, Released) and str(released.delete) == deleted


def test_a_set_past_its_limit_is_refused(made, monkeypatch):
    monkeypatch.setattr(set_packing, "SET_LIMIT", 4)
    with pytest.raises(XferError, match="at most 4 files"):
        set_packing.make(
            ShipmentSettings(TOPIC, "xxh3"),
            [set_packing.PacketGroup(made[1].originals())],
            TOPIC.sinks,
        )


def test_two_names_that_the_disk_takes_for_one_refuse_the_set(inbox, tmp_path, monkeypatch):
    """As the two spellings of an accented letter may be, whatever the disk makes of case."""

    def parent_of(self, path, making=None, real=InboxTree.parent_of):
        return real(self, unicodedata.normalize("NFC", path.decode()).encode(), making)

    for form in ("NFC", "NFD"):
        write(tmp_path / "night" / unicodedata.normalize(form, "が"), form.encode())
    group = set_packing.PacketGroup(scan(tmp_path / "night"))
    plan, packer = set_packing.make(ShipmentSettings(TOPIC, "xxh3"), [group], TOPIC.sinks)
    monkeypatch.setattr(InboxTree, "parent_of", parent_of)
    whole = gathered(inbox, structs.replace(plan, shipment=shipment()), packer)
    *refusals, receipt = commit.commit(inbox, PathOwnersIndex(None), [whole]).shipments[0][1]
    assert receipt.refused == Ranges.below(3) and os.listdir(inbox.path) == [".xfer"]
    assert refusals and all("takes it for" in refused.reason for refused in refusals)


def set_of(inbox, originals, **options):
    plan, packer = set_packing.make(
        ShipmentSettings(TOPIC, "xxh3"),
        [set_packing.PacketGroup(originals)],
        TOPIC.sinks,
        **options,
    )
    return gathered(inbox, structs.replace(plan, shipment=shipment()), packer)


@pytest.mark.parametrize("far", ["d/" * 40, ("n" * 250 + "/") * 4], ids=["deep", "long"])
@pytest.mark.parametrize("is_notice", [False, True])
def test_a_new_directory_takes_along_any_file_in_it_but_never_the_notice(
    inbox, tmp_path, monkeypatch, far, is_notice
):
    for name in ("new/a", "z", f"new/{far}last"):
        write(tmp_path / "night" / name)
    found = sorted(scan(tmp_path / "night"), key=lambda o: o.path.endswith(b"last"))
    (inbox.path / "night").mkdir()
    staged = set_of(inbox, found, notice=is_notice)
    on_rename(monkeypatch, (renamed := []).append)
    assert not commit.commit(inbox, PathOwnersIndex(None), [staged]).unfinished
    assert renamed == ([b"a", b"z", b"last"] if is_notice else [b"new", b"z"])
    assert describe(inbox.path / "night", False) == describe(tmp_path / "night", False)


def test_an_empty_directory_in_a_new_one_is_ours_whoever_had_its_name(inbox, tmp_path):
    write(tmp_path / "night/new/a"), (tmp_path / "night/new/empty").mkdir()
    (inbox.path / "night").mkdir()
    with inbox.opened() as opened:
        owners = PathOwnersIndex(None)
        owners.record(opened.marker, shipment(origin="other"), [b"night/new/empty"], True)
    commit.commit(inbox, owners, [set_of(inbox, scan(tmp_path / "night"))])
    assert describe(inbox.path / "night") == describe(tmp_path / "night")


def test_a_crash_after_a_consumer_took_the_sets_directory_leaves_no_mode_unset(
    inbox, tmp_path, monkeypatch
):
    def find(*arguments, real=subtree_staging.find):
        (inbox.path / "night").rmdir()
        return real(*arguments)

    def crash(*_):
        raise Crash

    write(tmp_path / "night/d/a"), (inbox.path / "night").mkdir()
    staged = set_of(inbox, scan(tmp_path / "night"))
    monkeypatch.setattr(subtree_staging, "find", find)
    monkeypatch.setattr(file_writer, "set_metadata", crash)
    with pytest.raises(Crash):
        commit.commit(inbox, PathOwnersIndex(None), [staged])
    monkeypatch.undo()
    commit.recover(inbox, PathOwnersIndex(None), lambda _: True, is_due=lambda *_: True)
    assert describe(inbox.path / "night") == describe(tmp_path / "night")


def test_each_new_directory_counts_as_progress(inbox, tmp_path, monkeypatch):
    for name in "abc":
        write(tmp_path / name / "file")
    staged, steps = set_of(inbox, scan(*(tmp_path / name for name in "abc"))), []
    on_rename(monkeypatch, lambda _: steps.append(staged.steps))
    commit.commit(inbox, PathOwnersIndex(None), [staged])
    assert [step - steps[0] for step in steps] == [0, 1, 2]
