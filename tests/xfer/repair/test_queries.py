"""A query's client and server, joined directly. The test carries their packets and events."""

from types import SimpleNamespace

import pytest
from msgspec import structs

from bus.clock import Clock
from bus.signed_streams import Topic
from tests.support import KEY, TOPIC, shipment, write
from xfer.base.actions import Arrived, Post, Work
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Checked, Holds, Planned, Receipt
from xfer.formats.packet.digests import XXH3
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import header_of
from xfer.ledger.fold import Fact, Ledger, OpenShipment
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.repair.query_client import QueryClient, Unanswered
from xfer.repair.query_server import QueryServer
from xfer.repair.read_back import InboxAccess
from xfer.sink.stores.directory.inbox import Inbox

QUERY, REPLY, BACK = shipment(2), shipment(3, "archive"), Topic("archive", ("summit",))
VERSION = shipment().split("/")[1]


class Rig:
    def __init__(self, root):
        self.clock, self.said, self.orders, self.cancelled, self.kept = Clock(), [], [], [], []
        self.asker, self.sink = Ledger("summit"), Ledger("archive")
        self.inbox, owners = Inbox(root / "in", "archive"), PathOwnersIndex(None)
        self.inbox.create()
        with self.inbox.opened() as opened:
            owners.record(opened.marker, shipment(), [b"a", b"b"], takes_over=True)
        self.place = InboxAccess(self.inbox, owners, is_guest=False)
        origin = SimpleNamespace(
            surveyor=SimpleNamespace(pose=self._pose, withdraw=lambda *_: None),
            troubles={},
            topic_of=lambda _: TOPIC,
            when_recovered=lambda _: None,
            child_shipper=SimpleNamespace(
                ship=self.orders.append, cancel=lambda order, _: self.cancelled.append(order)
            ),
        )
        restores = SimpleNamespace(check=lambda _, then: then())
        self.client = QueryClient(KEY, self.asker, origin, lambda _: 0, self.clock, self._perform)
        self.server = QueryServer(
            self.sink, lambda *_: self.place, restores, origin, self.clock, self._perform
        )

    def ask(self, asks, *paths):
        """Each path is to hold b"data". Returns the future of the answer."""
        logged = SimpleNamespace(plan=Planned(shipment(), TOPIC.sinks, "xxh3"))
        common = {"kind": "file", "size": 4, "digest": XXH3.of(b"data"), "version": VERSION}
        wanted = [(SimpleNamespace(shipped=logged, path=path, **common), 0, 4) for path in paths]
        return self.client.ask(self, "archive", asks, "", wanted, 30)

    def carry_query(self):
        self.server.on_packet(Packet(self.jar), self._arrival(self.jar))
        for event in self.events(Checked):
            self.client.on_word(Fact(TOPIC, "archive", event, None))

    def open_reply(self):
        plan = structs.replace(self.orders[0].plan, shipment=REPLY)
        known = self.asker.shipments[REPLY] = OpenShipment(BACK, plan)
        self.client.on_fact(Fact(BACK, "archive", plan, known), known)
        return known

    def carry_reply(self):
        header = header_of(self.open_reply().plan, BACK, KEY.public)
        jar = self.orders[0].packer.make(header, KEY, 0, 0).jar
        self.client.on_packet(Packet(jar), self._arrival(jar))

    def events(self, kind):
        return [event for event in self.said if isinstance(event, kind)]

    def _pose(self, plan, topic, make, _):
        plan = structs.replace(plan, shipment=QUERY)
        self.sink.shipments[QUERY] = OpenShipment(topic, plan)
        header = structs.replace(header_of(plan, topic, KEY.public), purpose="survey")
        self.jar = make(header)
        return SimpleNamespace(header=header)

    def _arrival(self, jar):
        return Arrived(jar, ("peer",), (), self.kept.append)

    def _perform(self, action):
        if isinstance(action, Work):
            action.perform()()
        elif isinstance(action, Post):
            self.said += action.events


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    write(rig.inbox.path / "a", b"data")
    write(rig.inbox.path / "b", b"evil")
    return rig


def test_an_audit_names_each_fault_and_brings_no_bytes(rig):
    answer = rig.ask("audit", b"a", b"b", b"c")
    rig.carry_query()
    assert answer.result() == [None, "damaged", "missing"] and not rig.orders


def test_a_fetch_ends_only_with_its_reply_whose_receipt_is_no_delivery(rig):
    answer = rig.ask("fetch", b"a")
    rig.carry_query()
    assert not answer.is_done()
    rig.carry_reply()
    ((data, _),), (receipt,) = answer.result(), rig.events(Receipt)
    assert bytes(data) == b"data" and not (receipt.refused or receipt.is_from_inbox())


def test_an_awaited_reply_is_asked_for_and_an_unwanted_one_is_refused(rig):
    rig.ask("fetch", b"a")
    rig.carry_query()
    known = rig.open_reply()
    asked = Fact(BACK, "archive", Asked(REPLY, "summit", 1, Ranges([0])), known)
    rig.client.on_fact(asked, known)
    assert [holds.lacks for holds in rig.events(Holds)] == [Ranges([0])]
    assert not rig.events(Receipt)
    rig.client.forget(rig)
    rig.client.on_fact(asked, known)
    assert [receipt.refused for receipt in rig.events(Receipt)] == [Ranges([0])]


def test_a_query_is_answered_once_and_only_while_its_plan_is_open(rig):
    rig.ask("audit", b"a")
    rig.carry_query()
    rig.carry_query()
    rig.sink.shipments.clear()
    rig.carry_query()
    assert rig.kept == [True, True, False] and len(rig.events(Checked)) == 1


def test_an_asker_without_an_inbox_there_is_refused(rig):
    rig.place, answer = None, rig.ask("fetch", b"a")
    rig.carry_query()
    with pytest.raises(Unanswered, match="no inbox for summit"):
        answer.result()


def test_both_ends_give_up_on_a_reply_that_never_arrives(rig):
    answer = rig.ask("fetch", b"a")
    rig.carry_query()
    for seconds, has_client_ended, cancelled in ((29, False, 0), (2, True, 0), (3600, True, 1)):
        rig.clock.now_s += seconds
        rig.client.tick()
        rig.server.tick()
        assert (answer.is_done(), len(rig.cancelled)) == (has_client_ended, cancelled)
