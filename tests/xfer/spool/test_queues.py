"""One set of tests for both stores."""

import pytest
from msgspec import structs

from tests.support import KEY, TOPIC, shipment
from xfer.actions import Passed, Work
from xfer.source.packing import Terms
from xfer.spool.queues import Queues
from xfer.spool.stores import DirectoryStore, MemoryStore


@pytest.fixture(params=["memory", "directory"])
def store(request, tmp_path):
    return MemoryStore() if request.param == "memory" else DirectoryStore(tmp_path)


@pytest.fixture
def passed():
    return []


@pytest.fixture
def queues(store, passed):
    return Queues(
        store, lambda act: act.perform()() if isinstance(act, Work) else passed.append(act)
    )


def add(queues, number, sinks=("a",), **changes):
    header = Terms(TOPIC, "xxh3").header(KEY, shipment(number), sinks, ())
    queues.add(structs.replace(header, **changes), sinks, memoryview(b"jar %d" % number))


def take(queues, sink="a"):
    taken = []
    while queues.peek(sink):
        queues.take(sink, lambda packet, data: taken.append((packet, data and bytes(data))))
    return taken


def test_packets_go_by_priority_and_then_in_order(queues):
    add(queues, 1)
    add(queues, 2, priority=9)
    add(queues, 3)
    assert [data for _, data in take(queues)] == [b"jar 2", b"jar 1", b"jar 3"]


def test_a_packet_stays_until_the_next_hop_has_it(queues, store, passed):
    add(queues, 1)
    ((packet, _),) = take(queues)
    queues.put_back(packet)
    assert take(queues) == [(packet, b"jar 1")] and store.held()
    queues.passed(packet, kept=True)
    assert passed == [Passed(shipment(1), 0, "a", True)] and not store.held()


def test_releasing_one_sinks_name_leaves_the_others_copy(queues, store):
    add(queues, 1, ("a", "b"))
    queues.release(f"{shipment(1)}/a")
    assert take(queues, "a") == [] and take(queues, "b")[0][1] == b"jar 1"
    queues.release(shipment(1))
    assert not store.held() and not len(queues)


def test_a_child_is_freed_alone_or_with_its_parent(queues):
    add(queues, 1)
    for child in (2, 3):
        add(queues, child, names=(shipment(child), shipment(1)), parent=shipment(1))
    queues.release(shipment(2))
    assert len(queues) == 2
    queues.release(shipment(1))
    assert len(queues) == 0


def test_a_packet_released_in_flight_does_not_come_back(queues):
    add(queues, 1)
    ((packet, _),) = take(queues)
    queues.release(shipment(1))
    queues.put_back(packet)
    assert queues.peek("a") is None


def test_a_packet_that_vanished_is_reported_lost(queues, store, passed):
    add(queues, 1)
    store.remove(*store.held()[0])
    assert take(queues)[0][1] is None
    assert passed == [Passed(shipment(1), 0, "a", False)]


def test_a_directory_holds_one_copy_for_two_sinks(tmp_path):
    DirectoryStore(tmp_path).put("p", ["a", "b"], memoryview(b"jar"))
    assert (tmp_path / "a/p.jar").samefile(tmp_path / "b/p.jar")
