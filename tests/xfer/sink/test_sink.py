"""A `Sink` with a real ledger and inbox. The test runs its work, and can stop any lane."""

import errno
import os
from collections import deque
from types import SimpleNamespace

import pytest
from msgspec import structs

from bus import signed_streams
from bus.clock import Clock
from bus.log_lines import timestamp
from bus.signed_streams import Chain, Position, Topic
from tests.support import KEY, MIB, TOPIC, Crash, header, pack, packer, shipment, write
from xfer.base.actions import Arrived, Post, Work
from xfer.base.ranges import Ranges
from xfer.base.worker_lanes import lane_kind
from xfer.formats.event_lines import to_line
from xfer.formats.events import Asked, Holds, Planned, Receipt, Rechecked, Released, Waiting
from xfer.formats.packet.jar import Packet
from xfer.formats.shipment_kinds import Child, Delivery, Query, Reply
from xfer.fs import durable
from xfer.ledger.fold import Ledger, OpenShipment
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.context import SinkContext
from xfer.sink.shipment_receivers import kind_of_packet
from xfer.sink.sink import Sink
from xfer.sink.stores.directory import commit

NAME = shipment()


class Rig:
    def __init__(self, inbox):
        self.inbox, self.clock, self.ledger = inbox, Clock(), Ledger("archive")
        self.is_log_sound, self.stopped_kinds, self.lanes = True, set(), set()
        self.said, self.kept = [], []
        self.restart()

    def restart(self):
        self._actions, self._stuck = deque(), []
        store = SimpleNamespace(
            ledger=self.ledger, unfolded=[], knows_all_of=lambda *_: self.is_log_sound
        )
        context = SinkContext(
            name=self.ledger.node,
            inbox=self.inbox,
            ledger_store=store,
            owners=PathOwnersIndex(None),
            clock=self.clock,
            emit=self._actions.append,
        )
        self.sink = Sink(context)
        self.settle()

    def hear(self, *events):
        self._fold(TOPIC, "summit", events)
        self.settle()

    def offer(self, jar):
        self.sink.on_packet(Packet(jar), Arrived(jar, ("summit",), ("archive",), self.kept.append))
        self.settle()

    def wait(self, seconds):
        for _ in range(seconds):
            self.clock.now_s += 1
            self.sink.tick()
            self.settle()

    def resume(self):
        self._actions += self._stuck
        self.stopped_kinds, self._stuck = set(), []
        self.settle()

    def events(self, kind):
        return [event for event in self.said if isinstance(event, kind)]

    def settle(self):
        while self._actions:
            action = self._actions.popleft()
            if isinstance(action, Work):
                self.lanes.add(action.lane)
                if lane_kind(action.lane) in self.stopped_kinds:
                    self._stuck.append(action)
                else:
                    action.perform()()
            elif isinstance(action, Post):
                self.said += action.events
                self._fold(action.topic, "archive", action.events)
                (action.then or int)()
            if not self._actions:
                self.sink.pump(False)

    def _fold(self, topic, author, events):
        chain, time = Chain(topic, author), timestamp(self.clock.utc_us)
        text = "".join(to_line(time, author, event) for event in events).encode()
        start = self.ledger.positions.get(chain, Position(NAME.split("/")[1]))
        for fact in self.ledger.fold(signed_streams.seal(chain, start, text, time, KEY)):
            if fact.shipment:
                self.sink.on_fact(fact, fact.shipment)


def plan(**keys):
    return Planned(NAME, ("archive",), "xxh3", **keys)


def asked(packets=1, **keys):
    return Asked(NAME, "archive", 1, Ranges.below(packets), **keys)


@pytest.fixture
def rig(inbox):
    return Rig(inbox)


@pytest.fixture
def small(tmp_path):
    return pack(write(tmp_path / "a")).jar


@pytest.fixture
def large(tmp_path):
    """The two packets of one file."""
    make = packer(write(tmp_path / "large", 9 * MIB))
    return [make(number).jar for number in range(2)]


def test_a_shipment_is_delivered_once_and_its_receipt_is_repeated_on_request(rig, small):
    rig.hear(plan())
    rig.offer(small)
    (receipt,) = rig.events(Receipt)
    assert receipt.digest == Packet(small).manifest.digest.hex() and receipt.is_from_inbox()
    (rig.inbox.path / "a").unlink()
    rig.offer(small)
    rig.hear(asked())
    assert rig.kept == [True, True] and rig.events(Receipt) == [receipt, receipt]
    assert os.listdir(rig.inbox.path) == [".xfer"] and not os.listdir(rig.inbox.staging)


@pytest.mark.parametrize("plans", [[], [plan(packets=2)], [plan(inherits=(shipment(9),))]])
def test_a_packet_that_no_open_delivery_describes_delivers_nothing(rig, small, plans):
    rig.hear(*plans)
    rig.offer(small)
    assert len(rig.kept) == 1 and not rig.events(Receipt)
    assert os.listdir(rig.inbox.path) == [".xfer"]


def test_a_withdrawn_shipment_is_refused_for_good(rig, small):
    rig.hear(plan(), asked(withdrawn=Ranges([0])))
    rig.offer(small)
    (receipt,) = rig.events(Receipt)
    assert receipt.refused == Ranges([0]) and not receipt.is_from_inbox()
    assert os.listdir(rig.inbox.path) == [".xfer"]


def test_pieces_outlive_a_restart_and_are_read_back(rig, large, tmp_path):
    rig.hear(plan(packets=2))
    rig.offer(large[0])
    rig.restart()
    rig.hear(asked(2))
    assert [(holds.packets, holds.lacks) for holds in rig.events(Holds)] == [
        (Ranges([0]), Ranges([1]))
    ]
    assert rig.events(Rechecked) == [Rechecked(NAME, Ranges([0]))]
    rig.offer(large[1])
    assert rig.events(Receipt)
    assert (rig.inbox.path / "large").read_bytes() == (tmp_path / "large").read_bytes()


def test_the_pieces_of_a_cancelled_shipment_are_removed(rig, large):
    rig.hear(plan(packets=2))
    rig.offer(large[0])
    assert os.listdir(rig.inbox.staging)
    rig.hear(Released(NAME, cancelled="given up"))
    assert not os.listdir(rig.inbox.staging)


def crash_at(rig, jar, monkeypatch, module, function):
    def crash(*_):
        raise Crash

    rig.hear(plan())
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(module, function, crash)
        rig.offer(jar)


def test_a_restart_finishes_an_intent_before_it_takes_packets(rig, small, monkeypatch):
    crash_at(rig, small, monkeypatch, durable, "rename_new")
    (rig.inbox.staging / "leftover").mkdir()
    rig.stopped_kinds = {"commit"}
    rig.restart()
    rig.offer(small)
    assert rig.kept == [True] and not rig.sink.is_idle()
    rig.resume()
    assert rig.kept == [True, True] and len(rig.events(Receipt)) == 1
    assert (rig.inbox.path / "a").exists() and not os.listdir(rig.inbox.staging)


def test_a_restart_removes_an_intent_before_the_directories_that_it_lists(rig, small, monkeypatch):
    """A set's directory that was only half removed would look like a commit to be finished."""
    crash_at(rig, small, monkeypatch, commit, "tidy")
    assert rig.events(Receipt)
    removed, remove = [], commit.remove_from_staging
    monkeypatch.setattr(
        commit, "remove_from_staging", lambda at, name: (removed.append(name), remove(at, name))
    )
    rig.restart()
    assert [name.endswith(".intent") for name in removed] == [True, False]


def test_an_intent_is_left_alone_until_the_log_is_mended(rig, small, monkeypatch):
    crash_at(rig, small, monkeypatch, durable, "rename_new")
    rig.is_log_sound = False
    rig.restart()
    rig.offer(small)
    rig.wait(2)
    assert rig.kept == [True, False] and rig.events(Waiting) and not rig.events(Receipt)
    rig.is_log_sound = True
    rig.wait(2)
    assert len(rig.events(Receipt)) == 1 and not os.listdir(rig.inbox.staging)


def test_a_failed_recovery_turns_packets_away_and_is_tried_again(rig, small, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch:
        patch.setattr(commit, "recover", fail)
        rig.restart()
        rig.hear(plan())
        rig.offer(small)
    assert "Input/output error" in rig.events(Waiting)[0].reason
    rig.offer(small)
    assert rig.kept == [False, True] and rig.events(Receipt)


def test_all_work_on_an_inbox_runs_in_lanes_of_its_own(rig, large):
    rig.hear(plan(packets=2), asked(2, needs=1))
    for jar in large:
        rig.offer(jar)
    own = {(kind, bytes(rig.inbox.path)) for kind in ("staging", "write", "commit")}
    assert rig.lanes == {"now", *own}


def test_a_hung_mount_holds_no_packet_for_long_and_delivers_when_it_returns(rig, small):
    rig.hear(plan())
    rig.stopped_kinds = {"staging", "write", "commit", "status"}
    rig.offer(small)
    rig.wait(10)
    assert rig.kept == [False]
    rig.offer(small)
    rig.hear(asked())
    assert rig.kept == [False, False] and not rig.events(Holds)
    assert ["does not answer" in waiting.reason for waiting in rig.events(Waiting)] == [True] * 2
    rig.resume()
    rig.offer(small)
    assert rig.kept == [False, False, True] and len(rig.events(Receipt)) == 1


def test_a_slow_disk_is_not_taken_for_a_hung_one(rig, small):
    rig.hear(plan())
    rig.stopped_kinds = {"staging", "write", "commit"}
    rig.offer(small)
    rig.wait(60)
    rig.resume()
    assert rig.kept == [True] and not rig.events(Waiting)


def test_the_files_of_an_idle_collector_are_closed_by_a_worker(rig, large):
    def open_files():
        links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
        return [link for link in links if str(rig.inbox.staging) in os.path.realpath(link)]

    rig.hear(plan(packets=2))
    rig.offer(large[0])
    rig.stopped_kinds = {"staging"}
    rig.wait(602)
    assert open_files()
    rig.resume()
    assert not open_files()


@pytest.mark.parametrize(
    ("in_header", "in_plan", "kind"),
    [
        ({}, None, Delivery),
        ({"purpose": "survey"}, None, Delivery),
        ({}, {"set_files": 2}, Delivery),
        ({"parent": shipment(9)}, None, Child),
        ({}, {"inherits": (shipment(9),)}, Delivery),
        ({"asks": "audit"}, None, Query),
        ({}, {"asks": "audit"}, Query),
        ({}, {"answers": shipment(9)}, Reply),
        ({"asks": "fetch"}, {"asks": "fetch", "answers": shipment(9)}, Reply),
    ],
)
def test_a_packet_goes_to_the_receiver_that_its_header_and_plan_name(in_header, in_plan, kind):
    known = in_plan and OpenShipment(Topic("summit", ("archive",)), plan(**in_plan))
    assert kind_of_packet(structs.replace(header(), **in_header), known) is kind
