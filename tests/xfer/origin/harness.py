"""An origin with no threads, links or real clock. Tests speak for its sinks."""

from collections import deque
from random import Random

from msgspec import structs

from bus.clock import Clock
from bus.names import Ids
from bus.signed_streams import Topic
from tests.support import scan
from xfer.base.actions import Passed, Post, Work
from xfer.base.ranges import Ranges
from xfer.config.home import Home
from xfer.formats import events
from xfer.formats.packet.jar import Packet
from xfer.ledger.fold import Fact
from xfer.ledger.ledger_store import LedgerStore
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.origin.origin import Origin
from xfer.origin.ship import packing
from xfer.origin.ship.shipment import Client, Observer, Order, Release

TOPIC = Topic("summit", ("archive", "mirror"))


class Recorder(Client, Observer):
    def __init__(self):
        self.is_closed, self.troubles = False, []

    def closed(self, order, outcome):
        self.is_closed = True

    def troubled(self, sink, reason):
        self.troubles.append((sink, reason))


class Harness:
    """Also stands in for the origin's queues. Events are handed back, but never folded."""

    def __init__(self, root):
        self.clock, self._actions = Clock(), deque()
        self.clock.now_s, self.clock.utc_us = 100.0, 1_800_000_000_000_000
        home = Home(root / "home", "summit")
        self.ledger_store = store = LedgerStore(home)
        self.ledger, ids = store.ledger, Ids(self.clock, Random(0))
        self.origin = Origin(
            home,
            ledger_store=store,
            queues=self,
            has_another_route=lambda *_: False,
            clock=self.clock,
            ids=ids,
            emit=self._actions.append,
        )
        self.shipper = self.origin.shipper
        self.logged, self.reports = [], []
        self.queued = []  # Of (header, sink, is_hollow).
        self.hung = {}  # By lane: the work that waits in it.

    def add(self, header, sinks, data, is_hollow=False):
        assert is_hollow or Packet(data).verify()
        self.queued += [(header, sink, is_hollow) for sink in sinks]

    def release(self, name):
        self.queued = [q for q in self.queued if f"{q[0].shipment}/{q[1]}" != name]

    def run(self):
        while True:
            while self._actions:
                self._perform(self._actions.popleft())
            self.origin.pump()
            if not self._actions:
                return

    def wait(self, seconds):
        self.clock.now_s += seconds
        self.clock.utc_us += int(seconds * 1e6)
        self.origin.tick()
        self.run()

    def unhang(self, lane):
        self._actions.extend(self.hung.pop(lane))
        self.run()

    def ship(self, path, sinks=("archive",), lane="read", priority=5, **plan_fields):
        originals, recorder = scan(path), Recorder()
        settings = packing.ShipmentSettings(TOPIC, "xxh3", priority=priority)
        plan = settings.plan(originals, sinks)
        plan = structs.replace(plan, **plan_fields)
        packer = packing.packer(originals)
        order = Order(recorder, recorder, TOPIC, plan, packer, Release(sinks), 1, lane=lane)
        self.shipper.ship(order)
        self.run()
        return order

    def send(self, *paths, sinks=("archive",), **options):
        job = SendJob(paths=tuple(map(bytes, paths)), sinks=sinks, **options)
        task = self.origin.send(job, self.reports.append)
        self.run()
        return task

    def take(self, sink="archive", via=None):
        """The next hop keeps all that is queued for the sink. Returns the packets' headers."""
        taken = [header for header, to, _ in self.queued if to == sink]
        self.queued = [each for each in self.queued if each[1] != sink]
        for header in taken:
            self.origin.on_passed(Passed(header.shipment, header.packet, sink, via or sink))
        self.run()
        return taken

    def hear(self, author, event):
        self.origin.on_fact(Fact(TOPIC, author, event, None))
        self.run()

    def confirm(self, name, sink="archive"):
        (packed,) = (each for each in self.events(events.Packed) if each.shipment == name)
        self.hear(sink, events.Receipt(name, packed.digest, b"/no/such/inbox", "marker"))

    def answer_surveys(self, sink="archive", lacks=True):
        for header in self.take(sink):
            assert header.purpose == "survey"
            lacked = Ranges.below(1000 * lacks)
            self.hear(sink, events.Surveyed(header.shipment, b"/no/such/inbox", "marker", lacked))

    def events(self, kind):
        return [event for event in self.logged if isinstance(event, kind)]

    def _perform(self, action):
        if isinstance(action, Work) and action.lane in self.hung:
            self.hung[action.lane].append(action)
        elif isinstance(action, Work):
            action.perform()()
        elif isinstance(action, Post):
            self.logged += action.events
            for event in action.events:
                self.origin.on_fact(Fact(action.topic, "summit", event, shipment=object()))
            if action.then:
                action.then()
