"""Tests of the queues. Most run with the packets in memory, and again on disk."""

import pytest
from msgspec import structs

from bus.clock import Clock
from tests.support import KEY, header, shipment
from tests.xfer.transport.support import queues_in
from xfer.base.actions import Lost, Passed, Work
from xfer.formats.events import Planned
from xfer.formats.packet.jar import Manifest, Packet
from xfer.formats.packet.manifest import write_header
from xfer.transport.spool.packet_store import PacketStore


class Spool:
    def __init__(self, root, limit_bytes=None):
        self.root, self.clock, self.said = root, Clock(), []
        self.is_stalled, self.is_signed = False, True
        self.queues = queues_in(
            root,
            self.clock,
            self._perform,
            is_stalled=lambda _: self.is_stalled,
            is_signed=lambda _: self.is_signed,
        )
        self.queues.limit_bytes = limit_bytes

    def _perform(self, action):
        action.perform()() if isinstance(action, Work) else self.said.append(action)

    def add(self, number, sinks=("a",), origin="summit", done=None, **changes):
        first = structs.replace(header(sinks=sinks, number=number, origin=origin), **changes)
        came_by = (origin,) if done else ()
        self.queues.add(
            first, sinks, Manifest(write_header(first), KEY).hollow(), False, came_by, done
        )
        self.clock.now_s += 1
        self.queues.tick()

    def take(self, *sinks):
        """All that a link to these sinks would get: the handles, and the shipment's number."""
        taken = []

        def got(packets, data):
            taken.append((packets, data and int(Packet(data).header.shipment[-23:-9], 16)))

        def is_served(route):
            return route.sink in (sinks or "a")

        while best := self.queues.send_order.best(is_served, 0):
            self.queues.take(best, is_served, got)
        return taken

    def numbers(self, *sinks):
        return [number for _, number in self.take(*sinks)]

    def jars(self):
        return sorted(self.root.glob("*/*.jar"))


@pytest.fixture(params=["memory", "directory"])
def spool(request, tmp_path):
    spool = Spool(tmp_path / "queue", 0 if request.param == "memory" else None)
    yield spool
    for origin in ("summit", "ship"):
        spool.queues.release(origin)
    assert not len(spool.queues) and not spool.jars()


def test_a_packet_that_leaves_one_queue_keeps_its_bytes_for_the_other(spool):
    spool.add(1, sinks=("a", "b"))
    (([packet], _),) = spool.take("a")
    spool.queues.passed(packet, "a")
    assert list(spool.queues.sizes) == [("summit", "b")]
    assert spool.numbers("a") == [] and spool.numbers("b") == [1]


def test_the_store_gives_back_what_was_put_until_it_is_removed(tmp_path):
    store = PacketStore(tmp_path, lambda _: 0)
    store.put("p", ["a", "b"], memoryview(b"jar"))
    store.remove("p", "a")
    assert store.get("p", "b") == b"jar" and store.held() == {"b": ["p"]}
    with pytest.raises(FileNotFoundError):
        store.get("p", "a")


def test_packets_go_by_priority_and_then_by_rank(spool):
    spool.add(1)
    spool.add(2, priority=9)
    spool.add(3)
    spool.add(4, rank=-1)
    assert spool.numbers() == [2, 4, 1, 3]


def test_origins_take_turns(spool):
    for number in (1, 2, 3, 4):
        spool.add(number)
    for number in (5, 6):
        spool.add(number, origin="ship")
    assert set(spool.numbers()[:4]) == {1, 2, 5, 6}


def test_a_packet_stays_until_the_next_hop_has_it(spool):
    spool.add(1)
    (([packet], _),) = spool.take()
    spool.queues.put_back(packet)
    assert spool.take() == [([packet], 1)]
    spool.queues.passed(packet, "relay")
    assert spool.said == [Passed(shipment(1), 0, "a", "relay")] and not len(spool.queues)


def test_a_packet_for_two_sinks_crosses_a_shared_link_once(spool):
    spool.add(1, ("a", "b", "c"))
    assert [[packet.sink for packet in packets] for packets, _ in spool.take("a", "b")] == [
        ["a", "b"]
    ]
    assert spool.numbers("c") == [1]


def test_releasing_one_sinks_name_leaves_the_others_copy(spool):
    spool.add(1, ("a", "b"))
    spool.queues.release(f"{shipment(1)}/a")
    assert (spool.numbers("a"), spool.numbers("b")) == ([], [1])


def test_a_child_is_freed_alone_or_with_its_parent(spool):
    spool.add(1)
    for child in (2, 3):
        spool.add(
            child, origin="ship", names=(shipment(child, "ship"), shipment(1)), parent=shipment(1)
        )
    spool.queues.release(shipment(2, "ship"))
    assert len(spool.queues) == 2
    spool.queues.release(shipment(1))
    assert len(spool.queues) == 0


def test_a_packet_released_in_flight_does_not_come_back(spool):
    spool.add(1)
    (([packet], _),) = spool.take()
    spool.queues.release(shipment(1))
    spool.queues.put_back(packet)
    assert spool.take() == []


def test_on_disk_two_sinks_share_one_file_and_damage_is_set_aside(tmp_path):
    spool = Spool(tmp_path / "queue")
    spool.add(1, ("a", "b"))
    one, other = spool.jars()
    assert one.samefile(other)
    one.write_bytes(one.read_bytes()[:-5])
    assert spool.numbers() == [None] and (tmp_path / "damaged.jar").exists()
    assert "cut short" in spool.said[0].reason and spool.said[1] == Passed(
        shipment(1), 0, "a", None
    )


def test_a_full_spool_pushes_back_on_a_live_sink_and_evicts_for_it_from_a_stalled_one(tmp_path):
    spool, acknowledged = Spool(tmp_path / "queue", 1000), []
    spool.add(1, ("dead",), done=acknowledged.append)
    spool.add(2, done=acknowledged.append)
    assert acknowledged == [True] and [jar.parent.name for jar in spool.jars()] == ["dead"]
    spool.clock.now_s += 100
    spool.queues.passed(spool.take()[0][0][0], "a")
    spool.add(3, done=acknowledged.append)
    spool.clock.now_s += 1
    spool.queues.tick()
    assert acknowledged == [True] * 3 and [jar.parent.name for jar in spool.jars()] == ["a"]
    assert any(isinstance(said, Lost) and "evicted" in said.reason for said in spool.said)


class Restarted(Spool):
    """Over what a relay had queued. Its work waits to be stepped."""

    def __init__(self, root, count, sinks=("a",), limit_bytes=None):
        before = Spool(root)
        for number in range(1, count + 1):
            before.add(number, sinks, done=lambda _: None)
        self.work, self.released = [], set()
        super().__init__(root, limit_bytes)
        self.queues.reload(
            lambda name, _: None if name in self.released else Planned(name, sinks, "xxh3")
        )

    def _perform(self, action):
        (self.work if isinstance(action, Work) else self.said).append(action)

    def step(self):
        self.work.pop(0).perform()()

    def finish(self):
        while self.work:
            self.step()


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr("xfer.transport.spool.queues._RELOAD_SLICE", 2)


def test_a_long_queue_is_taken_up_in_slices_and_is_never_said_to_be_lost(tmp_path, short_slices):
    spool, lengths = Restarted(tmp_path, 5, ("a", "b")), []
    while spool.work:
        assert not spool.queues.is_settled()
        assert [list(spool.queues.numbers(shipment(n), "b")) for n in range(1, 7)] == [
            *5 * [[0]],
            [],
        ]
        spool.step()
        lengths.append(len(spool.queues))
    assert lengths == [4, 8, 10] and spool.queues.is_settled()
    first = spool.queues.send_order.best(lambda _: True, 0)
    taken = []
    spool.queues.take(first, lambda _: True, lambda packets, _: taken.extend(packets))
    spool.finish()
    assert [(p.shipment, p.sink) for p in taken] == [(shipment(1), "a"), (shipment(1), "b")]


def test_what_is_released_or_comes_again_before_it_is_taken_up_leaves_no_file(
    tmp_path, short_slices
):
    spool = Restarted(tmp_path, 4)
    spool.released.add(shipment(3))
    again = header(sinks=("a",), number=4, origin="summit")
    data = Manifest(write_header(again), KEY).hollow()
    spool.queues.add(again, ["a"], data, False, ("summit",), lambda _: None)
    spool.finish()
    assert len(spool.queues) == 3
    spool.queues.release("summit")
    spool.finish()
    assert not spool.jars()


def test_a_spool_keeps_to_its_size_while_it_is_being_taken_up(tmp_path, short_slices):
    spool = Restarted(tmp_path, 4, limit_bytes=1000)
    spool.add(5, done=lambda _: None)
    spool.finish()
    assert len(spool.jars()) == 4


def test_a_stored_packet_is_dropped_if_its_origin_has_another_key_by_then(tmp_path):
    spool = Spool(tmp_path)
    spool.add(1)
    spool.is_signed = False
    assert spool.numbers() == [None] and not spool.jars()
    assert "no longer summit's" in spool.said[0].reason


def test_a_retry_frees_refused_packets_but_not_those_that_a_sink_has_no_room_for(spool):
    for number in (1, 2):
        spool.add(number)
    for [packet], _ in spool.take():
        spool.queues.refused(packet)
    spool.queues.hold_back(shipment(2), "a")
    spool.queues.retry_now()
    spool.queues.tick()
    assert spool.numbers() == [1]
    spool.queues.end_hold("a")
    assert spool.numbers() == [2]


def test_a_refused_packet_is_deferred_for_longer_each_time(spool):
    spool.add(1)
    delays_s = []
    (([packet], _),) = spool.take()
    for _ in range(3):
        spool.queues.refused(packet)
        delays_s.append(0)
        while not spool.take():
            spool.clock.now_s += 1
            spool.queues.tick()
            delays_s[-1] += 1
    assert delays_s == [1, 2, 4]


@pytest.mark.parametrize(("done", "stays"), [(None, True), (print, False)])
def test_our_own_packet_stays_in_memory_a_while_if_its_line_is_moving(tmp_path, done, stays):
    spool = Spool(tmp_path)

    def keep_moving(seconds):
        for _ in range(seconds * 4):
            spool.clock.now_s += 0.25
            spool.queues.add(header(sinks=("a",), number=2), ["a"], memoryview(b"other"))
            spool.queues.passed(spool.queues._by_name[max(spool.queues._by_name)], "a")
            spool.queues.tick()

    spool.queues.add(header(sinks=("a",), number=1), ["a"], memoryview(b"jar"), done=done)
    keep_moving(2)
    assert len(spool.jars()) == (not stays)
    keep_moving(4)
    assert len(spool.jars()) == 1


def test_a_packet_on_a_stalled_split_hop_is_acknowledged_and_is_still_dropped_if_refused(tmp_path):
    spool, acknowledged = Spool(tmp_path, 0), []
    spool.add(1, done=acknowledged.append)
    [([packet], _)] = spool.take()
    spool.is_stalled = True
    spool.clock.now_s += 1
    spool.queues.tick()
    assert acknowledged == [True] and packet in spool.queues

    spool.is_stalled = False
    spool.queues.hold_back(packet.shipment, packet.sink)
    spool.queues.refused(packet)
    spool.clock.now_s += 0.6
    spool.queues.tick()
    assert not spool.queues
