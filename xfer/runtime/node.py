"""Build a node's cores, and pass actions and logged events between them.

The cores are the parts that decide: the bus, the origin, the sinks, the queues and so on. They do
no I/O, and all run on one thread. The node itself decides only what spans several of them: which
receiver gets a shipment, and what waits while the log is damaged.

The event loop or a simulation drives a node. That sets its clock, feeds `links`, hands over what
workers report, calls `tick` a few times a second, and performs the effects that `drain` returns.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import structs

from bus import broadcast
from bus.broadcast import Broadcast
from bus.clock import Clock
from bus.link import session
from bus.link.session import Down, Transmit
from bus.log_lines import timestamp
from bus.names import Ids, owner
from bus.signed_streams import Topic
from xfer.base import actions
from xfer.base.actions import Arrived, OnUnexpected, Post, Report, Work
from xfer.base.errors import XferError
from xfer.config.home import Home
from xfer.config.model import Config, Peer, Watch
from xfer.formats import event_lines, events, shipment_kinds
from xfer.formats.packet.jar import Packet
from xfer.ledger import restatements
from xfer.ledger.fold import Fact
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log.damaged_ranges import AwaitsMending, LogDamaged
from xfer.ledger.log_mender import LogMender
from xfer.ledger.log_pruner import LogPruner
from xfer.origin.origin import Origin
from xfer.repair.restore_detector import RestoreDetector
from xfer.runtime.link_wiring import LinkManager
from xfer.sink.shipment_receivers import NoInbox, Receiver, kind_of_packet
from xfer.transport.links.loopback import Loopback
from xfer.transport.links.split_hop_receiver import Rebuilder
from xfer.transport.relay import Relay, priority_of
from xfer.transport.router import Router
from xfer.transport.routes import Routes
from xfer.transport.spool.packet_store import PacketStore
from xfer.transport.spool.queues import QueuePolicy, Queues
from xfer.transport.topic_access import TopicAccess

if TYPE_CHECKING:
    from xfer.ledger.indexes.path_owners import PathOwnersIndex
    from xfer.repair.service import RepairService
    from xfer.sink.sinks_by_inbox import SinkRegistry
    from xfer.sink.stores.directory.inbox import Inbox
    from xfer.transport.links.carried_disk import DiskLink

Action = actions.Action | session.Action | broadcast.Action
Effect = Transmit | Down | Work[Any] | Report

# If peers are ahead of our own log this often, another copy of this node is probably running.
# A restore from a backup explains only one or two.
_CLASH_OVERTAKINGS = 3


class Visit(Protocol):
    """The visit of a carried disk, of which a node has one at a time."""

    disk: "DiskLink"

    def pump(self) -> None:
        """Called whenever the cores have no actions left to handle."""

    def holds_back(self, fact: Fact) -> bool:
        """Whether the visit has kept this fact, which it will give to `Node.on_fact` later."""


class Node:
    """Owns the cores of one home, and the queue of actions by which they talk to each other."""

    def __init__(
        self,
        *,
        home: Home,
        ledger_store: LedgerStore,
        clock: Clock,
        random: Random,
        on_link_up: Callable[[str], None],
        on_unexpected: OnUnexpected | None,
    ) -> None:
        """`on_link_up` is given the peer's name. `Work.perform` explains `on_unexpected`."""
        self._on_unexpected = on_unexpected
        name, ledger = home.name, ledger_store.ledger
        self.home, self.ledger_store, self.clock = home, ledger_store, clock
        self._ledger = ledger
        self._actions: deque[Action] = deque()
        self.emit: Callable[[Any], None] = self._actions.append
        emit, ids = self.emit, Ids(clock, random)
        for topic, highest in ledger.highest.items():
            if topic.origin == name:
                ids.move_past(highest, is_from_own_log=True)
        self.routes = routes = Routes(name, clock)
        routes.pause(ledger.decisions.paused_peers)
        self.topic_access = TopicAccess(ledger, home.key.public, routes, emit)
        self.bus = Broadcast(
            name=name,
            key=home.key,
            policy=self.topic_access,
            held=ledger.positions,
            clock=clock,
            ids=ids,
            emit=emit,
            preface=self._preface,
        )
        self._pruner = LogPruner(ledger_store, self.bus, clock, emit)
        self.log_mender = LogMender(
            ledger_store, self.bus, self.topic_access.keys_of, self._on_refolded, clock, emit
        )
        policy = QueuePolicy(
            is_signed=self.topic_access.is_signed_by_origin,
            priority_of=partial(priority_of, ledger),
            pace_of=lambda names: self.origin.pace_of(names),
            asked_on=ledger.asked_on,
            avoided=routes.avoided,
            is_open=routes.is_open,
            is_stalled=routes.is_stalled,
        )
        spool = PacketStore(home.path / "queue", lambda size: self.config.min_free_of(size))
        self.queues = queues = Queues(spool, policy, clock, emit)
        self.router = Router(routes, queues, self.bus.is_current, emit)
        self._relay = Relay(ledger, routes, self.topic_access, queues, self._deliver, clock, emit)
        self._rebuilder = Rebuilder(ledger, emit)
        self.origin = Origin(home, ledger_store, queues, routes.has_another, clock, ids, emit)
        self.sinks: SinkRegistry | None = None  # Made by the first call of `set_inboxes`.
        self.restores = RestoreDetector(
            home.path, ledger, self.inbox_of, self.origin.on_sink_restored, clock, emit
        )
        self.links = LinkManager(
            bus=self.bus,
            routes=routes,
            router=self.router,
            origin=self.origin,
            on_up=on_link_up,
            clock=clock,
            emit=emit,
        )
        self.router.link_up(Loopback(next(self.links.own_numbers), name, emit))
        self.config = Config(name)
        self._repair_service: RepairService | None = None
        # For each kind of shipment, what finds its receiver, given the shipment's origin.
        self._receivers: dict[type[shipment_kinds.ShipmentKind], Callable[[str], Receiver]] = {
            shipment_kinds.Delivery: self._sink_for,
            shipment_kinds.AtomicSet: self._sink_for,
            shipment_kinds.Child: lambda _: self._rebuilder,
            shipment_kinds.Query: lambda _: self.repair_service.answerer,
            shipment_kinds.Reply: lambda _: self.repair_service.asker,
        }
        self._visit: Visit | None = None
        self._is_winding_down = False
        # Topics whose stream began with a preface that damage to the log had left incomplete.
        self._partial_prefaces: dict[Topic, None] = {}
        self.topic_access.announce()

    def configure(self, config: Config, peers: dict[str, Peer], with_watches: bool) -> None:
        """Put a checked configuration in force. `peers` also has those that the home remembers."""
        before = self.routes.peers
        self.set_peers(peers)
        if any(name not in before or before[name].keys != p.keys for name, p in peers.items()):
            # A neighbour sends the events that we rejected again only on a new link.
            rejected = self.topic_access.take_rejected_neighbours()
            self.links.cut(rejected, "the keys known here changed")
        self.config, self.topic_access.monitors = config, config.monitors
        self.queues.limit_bytes = config.spool_bytes
        self.origin.configure(config, with_watches)

    def set_inboxes(
        self,
        inboxes: "list[Inbox]",
        path_for: Callable[[str], Path | None],
        owners: "PathOwnersIndex",
    ) -> None:
        """`path_for` gives the inbox to which an origin delivers, if it has one."""
        from xfer.sink.sinks_by_inbox import SinkRegistry  # A one-off send does without.

        self.sinks = self.sinks or SinkRegistry(self.ledger_store, owners, self.clock, self.emit)
        self.sinks.configure(inboxes, path_for)

    def set_watches(self, watches: tuple[Watch, ...]) -> None:
        self.config = structs.replace(self.config, watches=watches)
        self.origin.set_watches(watches)

    def set_peers(self, peers: dict[str, Peer]) -> None:
        self.links.set_peers(peers)
        self.topic_access.has_new_audience = True

    def begin_visit(self, visit: Visit) -> None:
        if self._visit:
            raise XferError("another disk is being served. Run this again when that is done.")
        self._visit = visit

    def end_visit(self) -> None:
        self._visit = None

    @property
    def repair_service(self) -> "RepairService":
        """Made when it is first needed, because a one-off send would pay for the import."""
        if self._repair_service is None:
            from xfer.repair.service import RepairService

            self._repair_service = RepairService(
                self.home, self.ledger_store, self.origin, self.restores, lambda: self.sinks,
                lambda: self.config, self.links.received_toward, self.log_mender, self.clock,
                self.emit,
            )  # fmt: skip
        return self._repair_service

    def inbox_of(self, origin: str) -> "Inbox | None":
        sink = self.sinks.of(origin) if self.sinks else None
        return sink.inbox if sink else None

    def log_progress(self) -> None:
        """Log which packets have left, so that the next process does not send them again."""
        self.origin.log_progress()
        self._relay.log_progress()

    def is_flushed(self) -> bool:
        """Whether every event is on our disk, and on the disk of each neighbour that is up."""
        is_written = self.bus.is_synced() and not self._pruner.is_busy
        return is_written and all(map(self.bus.is_acknowledged, self.links.sessions))

    def wind_down(self) -> None:
        """Start nothing new. The results of work that is under way are still handled."""
        self._is_winding_down = True
        self.log_progress()

    def note(self, event: events.Event) -> None:
        """Log something that concerns no other node."""
        self.emit(Post(Topic(self.home.name), [event]))

    def tell_operator(self, text: str) -> None:
        """Log the text, and print it."""
        self.note(events.Noted(text))
        self.emit(Report("note", text))

    def retry(self) -> None:
        """End every back-off, so that whatever waits for its next attempt makes it now."""
        self.origin.retry()
        self.queues.retry_now()
        self.topic_access.announce()

    def tick(self) -> None:
        self.links.tick()
        self.origin.tick()
        self.queues.tick()
        self.router.tick()
        if not self._is_winding_down:
            self._pruner.tick(self.config.keep_log_s)
            self.log_mender.tick()
            # No send can start until the log is mended, so none is left waiting if that is stuck.
            if self.ledger_store.is_held() and self.log_mender.is_stuck():
                self.origin.refuse_sends(str(LogDamaged(self.log_mender.gaps())))
        if self.sinks:
            self.sinks.tick()
            self.restores.tick()
        if self._repair_service:
            self._repair_service.tick()

    def drain(self) -> list[Effect]:
        """Let the cores act until all are idle. Return what the driver must do for them."""
        effects: list[Effect] = []
        while True:
            while self._actions:
                self._route(self._actions.popleft(), effects)
            is_busy = self.links.is_busy()
            if not self._is_winding_down:
                self._pump(is_busy)
            if not self._actions:
                self.bus.flush(is_busy and not self._is_winding_down)
                for link in self.links.sessions.values():
                    link.flush()
            if not self._actions:
                return effects

    def _pump(self, is_busy: bool) -> None:
        if self.topic_access.has_new_audience:
            self.topic_access.has_new_audience = False
            self.bus.reconsider()
        self.origin.pump()
        self.router.pump()
        if self.sinks:
            self.sinks.pump(is_busy)
        if self._visit and not self._actions:
            self._visit.pump()

    def _route(self, action: Action, effects: list[Effect]) -> None:
        match action:
            case Transmit() | Report():
                effects.append(action)
            case Work():
                if action.lane == "now":
                    action.perform(self._on_unexpected)()
                else:
                    effects.append(action)
            case Post():
                self._post(action)
            case actions.Passed():
                known = self._ledger.shipments.get(action.shipment)
                if action.via and known:
                    self.topic_access.add_carrier(known.topic, action.via)
                is_own = owner(action.shipment) == self.home.name
                (self.origin if is_own else self._relay).on_passed(action)
            case Arrived():
                self._relay.on_arrived(action)
            case actions.Lost():
                self._relay.on_lost(action)
            case actions.Rerouted(sink):
                self.origin.rerouted(sink)
            case broadcast.Tell(link, message):
                if link in self.links.sessions:
                    self.links.sessions[link].send_control(message)
                elif self._visit and self._visit.disk.link == link:
                    self._visit.disk.send_control(message)
            case broadcast.Append() | broadcast.ReadBatches() | broadcast.ReadSpan():
                effects.append(self.ledger_store.work_for(action, self.bus))
            case broadcast.Copied():
                self.log_mender.on_copied(action)
            case broadcast.Heard(batch):
                for fact in self.ledger_store.fold(batch):
                    self.on_fact(fact)
            case broadcast.Overtaken(topic, times):
                self._on_overtaken(topic, times)
            case broadcast.Troubled(node, reason):
                self.links.on_log_trouble(node, reason)
            case _:
                self.links.route(action)
                if isinstance(action, Down):
                    effects.append(action)

    def _post(self, post: Post) -> None:
        if text := self._lines(post.events) + post.lines:
            self.bus.post(post.topic, text.encode())
        if post.then:
            # The call queues behind that sync's events, so the ledger has folded them by then.
            self.bus.when_synced(partial(self.emit, Work("now", post.then)))

    def _lines(self, said: Iterable[events.Event]) -> str:
        time, name = timestamp(self.clock.utc_us), self.home.name
        return "".join([event_lines.to_line(time, name, event) for event in said])

    def _preface(self, topic: Topic) -> bytes:
        is_complete = self.ledger_store.knows_all_of(topic)
        if not is_complete:
            self._partial_prefaces[topic] = None
        return self._lines(restatements.preface(self._ledger, topic, is_complete)).encode()

    def _on_refolded(self, releases: list[Fact]) -> None:
        """The log is mended. Catch up on missed releases, and replace incomplete prefaces."""
        for fact in releases:
            self.on_fact(fact)
        self.routes.pause(self._ledger.decisions.paused_peers)
        self.topic_access.announce()
        for topic in list(filter(self.ledger_store.knows_all_of, self._partial_prefaces)):
            del self._partial_prefaces[topic]
            self.bus.end_stream(topic)
            self.emit(Post(topic, [events.Started()]))

    def _on_overtaken(self, topic: Topic, times: int) -> None:
        """Readers may have ignored our questions and answers on the topic, so all are repeated."""
        self.emit(Post(topic, [events.Started()]))
        if topic.origin == self.home.name:
            for sink in topic.sinks:
                self.origin.rerouted(sink)
        if times == _CLASH_OVERTAKINGS:
            clash = f"a copy of {self.home.name} seems to be running elsewhere"
            fix = "Stop one, and give it a home of its own with `xfer init`."
            self.tell_operator(f"{clash}, so the two must take turns. {fix}")

    def on_fact(self, fact: Fact) -> None:
        """Give each core an event that is on our disk and has been folded into the ledger."""
        event = fact.event
        if self._visit and self._visit.holds_back(fact):
            return
        if isinstance(event, events.Released):
            self.queues.release(event.shipment)
            self._rebuilder.on_released(event.shipment)
        elif isinstance(event, events.Receipt | events.Lacks | events.Surveyed):
            self.queues.release(f"{event.shipment}/{fact.author}")
        elif isinstance(event, events.Paused | events.Resumed):
            self.routes.pause(self._ledger.decisions.paused_peers)
        # A damaged log may have lost a plan, so the node must not yet say that it is unknown.
        if replies := restatements.replies(self._ledger, fact):
            if self.ledger_store.knows_all_of(fact.topic):
                self.emit(Post(fact.topic, replies))
            elif isinstance(event, events.Asked) and event.sink == self.home.name:
                self.emit(Post(fact.topic, [events.Waiting(event.shipment, str(AwaitsMending()))]))
        self._relay.on_fact(fact)
        self.restores.on_fact(fact)
        if fact.topic.origin == self.home.name:
            self.origin.on_fact(fact)
            if self._repair_service:
                self._repair_service.asker.on_word(fact)
        if (known := fact.shipment) and self.home.name in known.plan.to:
            self._receivers[type(known.kind)](fact.topic.origin).on_fact(fact, known)

    def _deliver(self, packet: Packet, arrived: Arrived) -> None:
        header = packet.header
        kind = kind_of_packet(header, self._ledger.shipments.get(header.shipment))
        self._receivers[kind](header.origin).on_packet(packet, arrived)

    def _sink_for(self, origin: str) -> Receiver:
        sink = self.sinks.of(origin) if self.sinks else None
        return sink or NoInbox(self.home.name, self.emit)
