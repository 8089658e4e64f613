"""Whatever a peer sends may end its link, and raises nothing but BusError."""

import typing
from random import Random

import pytest
from hypothesis import event, example, given
from hypothesis import strategies as st
from msgspec import structs

from bus import broadcast, wire
from bus.broadcast import Broadcast, Events, Have
from bus.clock import Clock
from bus.errors import BusError
from bus.keys import SecretKey
from bus.link import messages, session
from bus.link.messages import CONTROL, Chunk, CreditGrant, Hello, Join, Joined
from bus.link.receive_credit import ReceiveBudget
from bus.link.session import Neighbour, Session
from bus.names import Ids
from bus.signed_streams import Chain, Position, Topic
from tests import forging
from tests.fuzz.mutation import EDGES, edits, many, mutated
from tests.support import KEY, TOPIC
from xfer.base.actions import ignore
from xfer.config.model import Peer
from xfer.ledger.fold import Ledger
from xfer.transport.links.link import Label
from xfer.transport.routes import Advert, LiveRoute, Routes
from xfer.transport.spool.queued_packet import RouteClass
from xfer.transport.topic_access import TopicAccess

ARCHIVE = SecretKey(b"a" * 32)
HAVE = Have([(Chain(TOPIC, "archive"), Position("00000000000001-00000000", 7))], "full")
ADVERT = Advert(["summit", "far"], {"far": LiveRoute(3, ["base"])}, ["far"])
SAMPLES = [
    (messages.Message, Hello(1, "summit", 1 << 20, [(b"label", 5)])),
    (messages.Message, Chunk(5, 10, 0, True, 1, b"label")),
    (Join, Join("summit", KEY.public, bytes(64))),
    (Joined, Joined("no")),
    (Have | Events, HAVE),
    (Label, Label("packet", ("archive",), ("summit", "base"))),
    (Advert, ADVERT),
]


def new_routes():
    routes = Routes("archive", Clock())
    routes.configure({"summit": Peer(KEY.public), "far": Peer(b"", via=("summit",))})
    return routes


@many
@given(st.sampled_from(SAMPLES), edits)
def test_a_changed_message(sample, edits):
    kind, message = sample
    try:
        read = wire.decode(mutated(wire.encode(message), edits), kind)
    except BusError as error:
        event("refused")
        assert len(str(error)) < 300
        return
    event("accepted")
    assert wire.decode(wire.encode(read), kind) == read


def test_a_message_nested_without_end():
    with pytest.raises(BusError, match="malformed"):
        wire.decode(b"\x81\xa1x" + b"\x91" * (1 << 20) + b"\0", Advert)


@many
@given(edits, st.integers(0, 9))
def test_a_changed_advert_leaves_routes_usable(edits, priority):
    routes = new_routes()
    routes.link_changed("summit", 1)
    try:
        routes.on_advert("summit", wire.decode(mutated(wire.encode(ADVERT), edits), Advert))
    except BusError:
        return
    assert {way.peer for way in routes.chosen(RouteClass("far", False, priority))} <= {"summit"}
    for neighbour in routes.peers:
        advert = routes.advert_for(neighbour, ["far"])
        assert wire.decode(wire.encode(advert), Advert) == advert


numbers = st.integers(0, 4) | st.sampled_from([*EDGES, 20 << 10, 64 << 20])
labels = st.sampled_from([b"", b"a", b"routes"])
_VALUES = {"lane": st.sampled_from([0, 5, CONTROL, 11]), "label": labels, "name": st.just("b")}
_VALUES |= {"reason": st.just("x"), "partial": st.lists(st.tuples(labels, numbers), max_size=1)}


def any_of(kind):
    fields = structs.fields(kind)
    values = (_VALUES.get(f.name, st.booleans() if f.type is bool else numbers) for f in fields)
    return st.builds(kind, *values)


payloads = st.sampled_from([b"", b"a", b"ab", bytes(10 << 10)])
whole = st.builds(
    lambda lane, serial, label, data, more: (
        Chunk(lane, len(data) * more, 0, True, serial, label),
        data,
    ),
    *(st.sampled_from([0, 5, CONTROL]), numbers, labels, payloads, st.sampled_from([1, 2])),
)
steps = st.one_of(
    whole,
    st.tuples(any_of(Chunk), payloads),
    st.tuples(st.one_of([any_of(kind) for kind in typing.get_args(messages.Message)])),
    st.sampled_from(["take", "send", "tick"]),
)


@many
@given(st.lists(steps, max_size=12), any_of(Hello))
@example([(CreditGrant(1),), (CreditGrant((1 << 64) - 1),), "tick"], Hello(0, "b", 0))
def test_any_run_of_frames(steps, hello):
    """A session that ends is followed by another, which may resume what that one left."""
    clock, actions = Clock(), []
    neighbour = Neighbour("b", clock, ReceiveBudget())
    greeting = structs.replace(hello, version=messages.VERSION)
    link = None
    for step in steps:
        if link is None or isinstance(actions[-1], session.Down):
            link = Session(1, name="a", peer=neighbour, clock=clock, emit=actions.append)
            arrived = []
            link.on_frames([wire.encode(greeting)])
        before = len(actions)
        if step == "take" and arrived:
            link.take(arrived.pop().serial, True)
        elif step == "send" and link.wants_packet(100 << 10, 5):
            link.send_packet(b"a", memoryview(bytes(100 << 10)), 5)
        elif step == "tick":
            clock.now_s += 2
        elif isinstance(step, tuple):
            link.on_frames([wire.encode(step[0]), *step[1:]])
        link.flush()
        for action in actions[before:]:
            if isinstance(action, session.PacketArrived):
                event("a packet arrived")
                arrived.append(action)
                assert len(action.data) == step[0].size
            elif isinstance(action, session.Transmit):
                wire.decode(action.frames[0], messages.Message)
            elif isinstance(action, session.Down):
                assert action is actions[-1]


chains = st.builds(
    Chain,
    st.sampled_from([TOPIC, Topic("archive", ("summit",)), Topic("unlisted", ("far",))]),
    st.sampled_from(["summit", "archive", "far", "unlisted"]),
)
stream_ids = st.sampled_from(["", "00000000000001-00000000", "ffffffffffffff-ffffffff"])
haves = st.builds(Have, st.lists(st.tuples(chains, st.builds(Position, stream_ids, numbers))))


@many
@given(st.lists(st.tuples(haves | chains, st.booleans(), st.none() | edits), max_size=6))
def test_any_run_of_bus_messages(steps):
    """Whatever comes, what is logged follows on in each chain and bears its author's key."""
    clock, actions, ends = Clock(), [], {}
    topic_access = TopicAccess(Ledger("archive"), ARCHIVE.public, new_routes(), ignore)
    bus = Broadcast(
        name="archive",
        key=ARCHIVE,
        policy=topic_access,
        held={},
        clock=clock,
        ids=Ids(clock, Random(0)),
        emit=actions.append,
        preface=lambda _: b"",
    )
    authors = {name: forging.Author(name, KEY) for name in ("summit", "archive", "far", "unlisted")}
    bus.link_up(1, "summit")
    for said, is_lost, changes in steps:
        if isinstance(said, Chain):
            for _ in range(1 + is_lost):
                text = authors[said.author].batch(said.topic, "hello").text
            said = Events(text)
        try:
            bus.on_message(1, mutated(wire.encode(said), changes or []))
        except BusError:
            bus.link_down(1)
            bus.link_up(1, "summit")
        bus.post(TOPIC, f"{forging.TIME} archive hello\n".encode())
        bus.flush()
        while actions:
            match actions.pop(0):
                case broadcast.Append(batches):
                    for batch in batches:
                        assert batch.follows(ends.get(batch.chain, Position()))
                        assert batch.chain.author != "far"
                        assert (batch.key == ARCHIVE.public) == (batch.chain.author == "archive")
                        ends[batch.chain] = batch.end
                    bus.appended()
                case broadcast.ReadBatches(link, chain):
                    bus.batches_read(link, chain, [])
                case broadcast.Tell(_, message):
                    wire.decode(message, Have | Events)
