"""A peer of the test's own. It holds a key that the node admits, and says what it is told to."""

import time
from itertools import count

import zmq
from msgspec import structs

from bus import keys, signed_streams, wire
from bus.broadcast import Events, Have
from bus.clock import Clock
from bus.link import session
from bus.link.receive_credit import ReceiveBudget
from bus.link.session import Neighbour, Session
from bus.signed_streams import Topic
from tests import forging, support
from xfer.formats.events import Planned
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import header_of
from xfer.ledger.fold import events_in
from xfer.transport.links.link import Label
from xfer.transport.router import ADVERT
from xfer.transport.routes import Advert

SITE = "site"  # The node under test.
_PATIENCE_S = 30
_shipments = count(1)


def key_of(name):
    return keys.SecretKey(name.encode().ljust(32))


def author(name, signed_by=None):
    return forging.Author(name, key_of(signed_by or name))


class Mock:
    def __init__(self, context, name, port, site_key, greets_as=None, have=None):
        self.name, self.key, self.author = name, key_of(name), author(name)
        self.dealer = dealer = context.socket(zmq.DEALER)
        dealer.linger, dealer.reconnect_ivl, dealer.sndtimeo = 0, -1, _PATIENCE_S * 1000
        dealer.curve_serverkey = keys.curve_public(site_key)
        dealer.curve_publickey = keys.curve_public(self.key.public)
        dealer.curve_secretkey = self.key.curve_secret()
        self.monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        dealer.connect(f"tcp://127.0.0.1:{port}")
        self.goodbye = None  # Why the node ended the link.
        self.batches, self.packets, self.taken, self.held = [], [], {}, {}
        self._clock, self._is_up = Clock(), False
        site = Neighbour(SITE, self._clock, ReceiveBudget())
        self.session = Session(
            1, name=greets_as or name, peer=site, clock=self._clock, emit=self._on_action
        )
        self.until(lambda: self._is_up)
        self.tell(have or Have([]))
        self.session.send_control(wire.encode(Advert()), ADVERT)

    def until(self, condition):
        """Keep the link going until the condition gives something, and return that."""
        deadline = time.monotonic() + _PATIENCE_S
        while not (result := condition()):
            assert self.goodbye is None, f"{self.name} was cut off: {self.goodbye}"
            assert time.monotonic() < deadline, f"{self.name} waited in vain"
            self.session.flush()
            if self.dealer.poll(20):
                self.session.on_frames(self.dealer.recv_multipart())
        return result

    def cut_off(self):
        return self.until(lambda: self.goodbye)

    def tell(self, message):
        self.session.send_control(wire.encode(message))

    def pass_on(self, *batches):
        self.tell(Events(b"".join(batch.text for batch in batches)))

    def say(self, topic, *said):
        self.pass_on(batch := self.author.batch(topic, *said))
        return batch

    def settle(self):
        """Returns once the node has acted on all the events sent so far."""
        batch = self.say(Topic(self.name, (SITE,)), "ping")
        self.until(lambda: self.held.get(batch.chain) == batch.end)

    def events(self, kind, shipment=None):
        heard = (event for batch in self.batches for event in events_in(batch))
        return [e for e in heard if isinstance(e, kind) and shipment in (None, e.shipment)]

    def hear(self, kind, shipment=None):
        return self.until(lambda: self.events(kind, shipment))[-1]

    def plan(self, sinks=(SITE,), by=None, **changes):
        """Announce a shipment, and return the header of its first packet."""
        by = by or self.author
        topic = Topic(by.name, sinks)
        plan = Planned(support.shipment(next(_shipments), by.name), sinks, "xxh3")
        self.pass_on(by.batch(topic, structs.replace(plan, **changes)))
        sound = {key: changes[key] for key in ("packets", "inherits") if key in changes}
        return header_of(structs.replace(plan, **sound), topic, by.key.public)

    def offer(self, jar, sinks=(SITE,), came_by=()):
        label = wire.encode(Label("packet", sinks, (*came_by, self.name)))
        return self.session.send_packet(label, memoryview(jar), 5)

    def is_kept(self, jar, sinks=(SITE,), came_by=()):
        serial = self.offer(jar, sinks, came_by)
        self.until(lambda: serial in self.taken)
        return self.taken[serial]

    def jar(self, header, path=b"a"):
        return forging.jar(header, self.key, [forging.entry(header, path)])

    def receive(self):
        return self.until(lambda: self.packets and self.packets.pop(0))

    def _on_action(self, action):
        match action:
            case session.Transmit(_, frames):
                self.dealer.send_multipart(frames)
            case session.Up():
                self._is_up = True
            case session.Down(reason=reason):
                self.goodbye = reason or "goodbye"
            case session.PacketTaken(_, serial, kept):
                self.taken[serial] = kept
            case session.PacketArrived(serial=serial, data=data):
                self.packets.append(Packet(data))
                self.session.take(serial, True)
            case session.ControlArrived(_, b"", data):
                message = wire.decode(data, Have | Events)
                if isinstance(message, Have):
                    self.held.update(message.positions)
                else:
                    self.batches += signed_streams.batches(message.text)
                    self.tell(Have([(self.batches[-1].chain, self.batches[-1].end)]))
