from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bus import broadcast, signed_streams, wire
from bus.broadcast import Broadcast, Events
from bus.clock import Clock
from bus.errors import BusError
from bus.keys import SecretKey
from bus.link.messages import CONTROL_LIMIT
from bus.names import Ids
from bus.signed_streams import Chain, Position, Topic

TIME = "2027-01-01T00:00:00.000000Z"
KEYS = {name: SecretKey(name.encode() * 32) for name in "abcx"}
TOPIC = Topic("a", ("b", "c"))
START = Position("00000000000001-00000000")


class Policy:
    def admits(self, batch, neighbour):
        return batch.key == KEYS[batch.chain.author].public

    def reaches(self, chain, node):
        return node in (chain.topic.origin, *chain.topic.sinks)


class Member:
    """A broadcast with its log in a list."""

    def __init__(self, name, log=(), seed=0):
        self.name, self.log, self.actions, self.heard = name, list(log), [], []
        held = {batch.chain: batch.end for batch in self.log}
        self.clock = Clock()
        ids, emit = Ids(self.clock, Random(seed)), self.actions.append
        self.bus = Broadcast(
            name=name,
            key=KEYS[name],
            policy=Policy(),
            held=held,
            clock=self.clock,
            ids=ids,
            emit=emit,
            preface=lambda _: b"",
        )
        self.links = {}

    def post(self, number):
        self.bus.post(TOPIC, f"{TIME} {self.name} count n={number}\n".encode())

    def step(self):
        self.bus.flush()
        if not self.actions:
            return False
        match self.actions.pop(0):
            case broadcast.Append(batches):
                self.log += batches
                self.bus.appended()
            case broadcast.ReadBatches(link, chain, after):
                self.bus.batches_read(
                    link, chain, [b for b in self.log if b.chain == chain and b.end > after]
                )
            case broadcast.Tell(link, message) if link in self.links:
                self.links[link].bus.on_message(link, message)
            case broadcast.Heard(batch):
                self.heard.append(batch)
            case broadcast.Overtaken():
                self.post(-1)
        return True

    def counted(self):
        return [int(line.rpartition(b"=")[2]) for batch in self.log for line in batch.lines()]


def connect(link, one, other):
    one.links[link], other.links[link] = other, one
    one.bus.link_up(link, other.name)
    other.bus.link_up(link, one.name)


def cut(member):
    for link, other in member.links.items():
        del other.links[link]
        other.bus.link_down(link)
        member.bus.link_down(link)
    member.links = {}


def settle(*members):
    while sum(member.step() for member in members):
        pass


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["post", "step", "step", "cut", "restart", "link"]),
            st.sampled_from("abc"),
        ),
        max_size=120,
    )
)
def test_every_event_arrives_once_and_in_order_through_a_neighbour(script):
    members = {name: Member(name) for name in "abc"}
    for serial, (move, name) in enumerate(script):
        if move == "post":
            members["a"].post(serial)
        elif move == "step":
            members[name].step()
        elif move == "link" and name != "b" and not members[name].links:
            connect(serial, members[name], members["b"])
        elif move in ("cut", "restart"):
            cut(members[name])
            if move == "restart":
                members[name] = Member(name, members[name].log, serial)
    cut(members["b"])
    connect(-1, members["a"], members["b"])
    connect(-2, members["b"], members["c"])
    settle(*members.values())
    assert members["a"].counted() == sorted(set(members["a"].counted()))
    assert members["c"].counted() == members["b"].counted() == members["a"].counted()
    assert members["a"].bus.is_acknowledged(-1)


def test_nothing_is_sent_or_acted_on_before_it_is_synced():
    a, b = Member("a"), Member("b")
    connect(1, a, b)
    settle(a, b)
    called = []
    a.post(1)
    a.bus.when_synced(lambda: called.append(True))
    a.bus.flush()
    assert [type(action) for action in a.actions] == [broadcast.Append] and not called
    settle(a, b)
    assert b.counted() == [1] and called


def test_a_node_outside_the_topic_hears_nothing():
    a, x = Member("a"), Member("x")
    a.post(1)
    settle(a)
    connect(1, a, x)
    a.post(2)
    settle(a, x)
    assert a.counted() == [1, 2] and x.counted() == []


def test_an_author_restored_from_a_backup_is_still_heard():
    a, b = Member("a"), Member("b")
    for number in range(3):
        cut(a)
        a = Member("a", a.log)
        connect(number, a, b)
        a.post(number)
        settle(a, b)
    cut(a)
    restored = Member("a")
    connect(9, restored, b)
    settle(restored, b)
    restored.post(9)
    settle(restored, b)
    assert b.counted() == [0, 1, 2, -1, 9]


def test_two_copies_of_an_author_take_turns_ever_more_slowly():
    one, other, b = Member("a", seed=1), Member("a", seed=2), Member("b")
    for link, copy in enumerate((one, other)):
        connect(link, copy, b)
        copy.post(link)
    for _ in range(3600):
        for copy in (one, other):
            copy.clock.now_s += 1
        settle(one, other, b)
    assert 10 < len(b.counted()) < 20


def sealed(line=f"{TIME} a count n=1\n", key="a", start=START, topic=TOPIC):
    return signed_streams.seal(Chain(topic, "a"), start, line.encode(), TIME, KEYS[key]).text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (sealed().replace(b"n=1", b"n=2"), "bad signature"),
        (sealed(f"{TIME} b receipt n=1\n"), "does not bear its name"),
        (sealed(f"{TIME} a count n=\x1b[2J\n"), "control characters"),
        (sealed(start=Position(START.stream, 7)), "gap"),
        (sealed()[:-5], "not sealed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_events_that_break_the_rules_are_refused(text, cause):
    b = Member("b")
    connect(1, Member("c"), b)
    with pytest.raises(BusError, match=cause):
        b.bus.on_message(1, wire.encode(Events(text)))
    settle(b)
    assert b.heard == b.log == []
    b.bus.on_message(1, wire.encode(Events(sealed())))
    settle(b)
    assert len(b.heard) == 1


def test_a_position_in_no_stream_is_harmless():
    a = Member("a")
    connect(1, a, b := Member("b"))
    a.bus.on_message(1, wire.encode(broadcast.Have([(Chain(TOPIC, "a"), Position("", 1))])))
    a.post(1)
    settle(a, b)
    assert b.counted() == [1]


def test_no_message_is_past_the_limit_however_long_the_lines_or_many_the_chains():
    wide = Topic("c", ("a", "b", *(f"{n:063}" for n in range(900))))
    others = [signed_streams.Batch(Chain(wide, f"n{n}"), START, b"", b"x") for n in range(100)]
    a = Member("a", others)
    a.bus.link_up(2, "c")
    assert len(a.actions.pop().message) <= CONTROL_LIMIT
    a, b = Member("a"), Member("b")
    for size in (900_000, 3_900_000, 5_000_000):
        a.bus.post(TOPIC, f"{TIME} a count text={'x' * size} n={size}\n".encode())
    a.post(1)
    connect(1, a, b)
    while a.step() | b.step():
        pass
    assert b.counted() == [900_000, 3_900_000, 1]
    assert all(len(wire.encode(Events(batch.text))) <= CONTROL_LIMIT for batch in a.log)


def test_a_greeting_cannot_make_a_node_open_endless_topics():
    a = Member("a")
    a.bus.link_up(1, "b")
    claims = [(Chain(Topic("b", (f"s{n}",)), "a"), START) for n in range(5000)]
    a.bus.on_message(1, wire.encode(broadcast.Have(claims)))
    a.bus.flush()
    assert sum(isinstance(action, broadcast.Overtaken) for action in a.actions) == 256
