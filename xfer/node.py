"""Builds the cores and routes messages between them. It decides nothing.

Whoever drives a node, the runtime or a simulation, sets its clock, feeds it what links and
workers report, calls `tick` a few times a second, and performs what `drain` returns.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any

from bus import broadcast
from bus.broadcast import Broadcast
from bus.clock import Clock
from bus.errors import BusError
from bus.lines import harmless, timestamp
from bus.link import session
from bus.link.session import Down, Frames, Session, Transmit
from bus.names import Ids, owner
from bus.streams import Topic
from xfer import actions, events
from xfer.actions import Arrived, Passed, Post, Report, Work
from xfer.config import Peers
from xfer.errors import DamagedPacket, cause
from xfer.home import Home
from xfer.ledger.fold import Fact
from xfer.ledger.keeper import Keeper
from xfer.packet.jar import Packet
from xfer.route.router import Router
from xfer.source.job import Job, Tally
from xfer.source.leftovers import Leftovers
from xfer.source.sending import Sending
from xfer.source.shipper import Shipper
from xfer.source.surveyor import Surveyor
from xfer.spool.queues import Queues
from xfer.spool.stores import Store

if TYPE_CHECKING:
    from xfer.sink.sink import Sink

Effect = Transmit | Down | Work[Any] | Report


class Node:
    def __init__(
        self, home: Home, peers: Peers, keeper: Keeper, store: Store, clock: Clock, random: Random
    ) -> None:
        name, key = home.name, home.key
        self._home, self._peers, self._keeper, self._clock = home, peers, keeper, clock
        self._actions: deque[actions.Action | session.Action | broadcast.Action] = deque()
        self.emit = emit = self._actions.append
        self._ids = ids = Ids(clock, random)
        if keeper.ledger.last_id:
            ids.move_past(keeper.ledger.last_id)
        self._sessions: dict[int, Session] = {}
        self._bus = Broadcast(name, key, peers, keeper.ledger.positions, clock, ids, emit)
        self.queues = Queues(store, emit)
        self._router = Router(name, self.queues, self._bus.is_current, emit)
        self._leftovers = Leftovers(keeper.ledger, keeper.log, emit)
        self._surveyor = Surveyor(name, key, self.queues, clock, ids, emit)
        self._shipper = Shipper(name, key, self.queues, self._leftovers, clock, ids, emit)
        self._sendings: list[Sending] = []
        self._sink: Sink | None = None
        self._is_winding_down = False
        self.on_link_up: Callable[[str], None] = actions.ignore

    def send(self, job: Job) -> Tally:
        home = self._home
        sending = Sending(
            job, home.name, bytes(home.path), self._surveyor, self._shipper, self._leftovers,
            self._clock, self._ids, self.emit,
        )  # fmt: skip
        self._sendings.append(sending)
        if job.dry_run:
            sending.start()
        else:
            self._leftovers.settle(sending.start)
        return sending.tally

    def receive(self, sink: "Sink") -> None:
        self._sink = sink
        self._leftovers.settle(sink.recover)

    def is_flushed(self) -> bool:
        """Whether every event is on our disk, and on the disk of each neighbour that is up."""
        return self._bus.is_synced() and all(map(self._bus.is_acknowledged, self._sessions))

    def is_synced(self) -> bool:
        return self._bus.is_synced()

    def wind_down(self) -> None:
        """Start nothing new. What is under way still reports."""
        self._is_winding_down = True

    def say_goodbye(self) -> None:
        for link in list(self._sessions.values()):
            link.close()

    def note(self, event: events.Event) -> None:
        """Log something that concerns no other node."""
        self.emit(Post(Topic(self._home.name), [event]))

    def connected(self, link: int, peer: str) -> None:
        self._sessions[link] = Session(link, self._home.name, peer, self._clock, self.emit)

    def received(self, link: int, frames: Frames) -> None:
        if link in self._sessions:
            self._sessions[link].on_frames(frames)

    def disconnected(self, link: int, reason: str) -> None:
        if link in self._sessions:
            self._sessions[link].end(reason)

    def unreachable(self, peer: str, reason: str, final: bool) -> None:
        for sending in self._sendings:
            if final:
                sending.give_up(peer, harmless(reason))
            else:
                sending.troubled(peer, harmless(reason))

    def tick(self) -> None:
        self._surveyor.tick()
        self._shipper.tick()
        for sending in self._sendings:
            sending.tick()

    def drain(self) -> list[Effect]:
        effects: list[Effect] = []
        while True:
            while self._actions:
                self._route(self._actions.popleft(), effects)
            is_busy = not self._is_winding_down and any(
                map(Session.is_busy, self._sessions.values())
            )
            if not self._is_winding_down:
                for sending in self._sendings:
                    sending.pump()
                self._shipper.pump()
                self._router.pump()
                if self._sink:
                    self._sink.pump(is_busy)
            if not self._actions:
                self._bus.flush(is_busy)
                for link in self._sessions.values():
                    link.flush()
            if not self._actions:
                return effects

    def _route(
        self, action: actions.Action | session.Action | broadcast.Action, effects: list[Effect]
    ) -> None:
        match action:
            case Transmit() | Report():
                effects.append(action)
            case Work():
                if action.lane == "now":
                    action.perform()()
                else:
                    effects.append(action)
            case Post():
                self._post(action)
            case Passed():
                self._surveyor.on_passed(action)
                self._shipper.on_passed(action)
            case Arrived():
                self._on_arrived(action)
            case broadcast.Tell(link, message):
                if link in self._sessions:
                    self._sessions[link].send_control(message)
            case broadcast.Append() | broadcast.Fetch():
                effects.append(self._keeper.work_for(action, self._bus))
            case broadcast.Heard(batch):
                for fact in self._keeper.ledger.fold(batch):
                    self._on_fact(fact)
            case broadcast.Troubled(node, reason):
                self._on_troubled(node, f"{node} cannot write its log: {harmless(reason)}")
            case _:
                self._route_link(action, effects)

    def _route_link(self, action: session.Action, effects: list[Effect]) -> None:
        match action:
            case session.Up(link, peer):
                self.on_link_up(peer)
                self._bus.link_up(link, peer)
                self._router.link_up(self._sessions[link])
                self._surveyor.link_up(peer)
                self._shipper.link_up(peer)
                for sending in self._sendings:
                    sending.troubled(peer, "")
            case Down(link, peer, reason, final):
                del self._sessions[link]
                self._bus.link_down(link)
                self._router.link_down(link)
                effects.append(action)
                if reason:
                    self.note(events.Disconnected(peer, reason[:1000]))
                    self.unreachable(peer, reason[:1000], final)
            case session.ControlArrived(link, data):
                try:
                    self._bus.on_message(link, data)
                except BusError as error:
                    self._sessions[link].close(str(error))
            case session.PacketArrived():
                self._router.on_packet(action)
            case session.PacketTaken():
                self._router.on_taken(action)
            case session.Moved(peer, packet_bytes):
                for sending in self._sendings:
                    sending.moved(peer, packet_bytes)

    def _post(self, post: Post) -> None:
        time, name = timestamp(self._clock.utc_us), self._home.name
        if text := post.lines + "".join([events.to_line(time, name, e) for e in post.events]):
            self._bus.post(post.topic, text.encode())
        if post.then:
            # Behind the facts of that sync, so that the ledger knows them by then.
            self._bus.when_synced(partial(self.emit, Work("now", post.then)))

    def _on_fact(self, fact: Fact) -> None:
        if isinstance(fact.event, events.Released):
            self.queues.release(fact.event.shipment)
        elif isinstance(fact.event, events.Receipt):
            self.queues.release(f"{fact.event.shipment}/{fact.author}")
        if owner(fact.event.shipment) == self._home.name:
            self._surveyor.on_fact(fact)
            self._shipper.on_fact(fact)
        elif self._sink:
            self._sink.on_fact(fact)

    def _on_arrived(self, arrived: Arrived) -> None:
        try:
            packet = Packet(arrived.data)
            if self._sink is None:
                raise DamagedPacket("this node has no inbox")
            self._sink.check_sender(packet.header, self._peers)
        except DamagedPacket as error:
            self.note(events.Dropped(arrived.via, cause(error)))
            arrived.done(False)
        else:
            self._sink.on_packet(packet, arrived)

    def _on_troubled(self, node: str, reason: str) -> None:
        for sending in self._sendings:
            for sink in sending.job.sinks if node == self._home.name else [node]:
                sending.troubled(sink, reason)
