import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bus import wire
from bus.clock import Clock
from bus.link import messages, session
from bus.link.messages import Ack, Chunk, Hello, Taken
from bus.link.receive_credit import LINK_BYTES, ReceiveBudget
from bus.link.session import ControlArrived, Down, Neighbour, PacketArrived, Session, Transmit


class End:
    def __init__(self, name, peer, clock, neighbour=None):
        self.actions, self.neighbour = [], neighbour or Neighbour(peer, clock, ReceiveBudget())
        self.session = Session(
            1, name=name, peer=self.neighbour, clock=clock, emit=self.actions.append
        )

    def of(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def pass_to(self, other):
        self.session.flush()
        sent = self.of(Transmit)
        self.actions[:] = [action for action in self.actions if not isinstance(action, Transmit)]
        for transmit in sent:
            other.session.on_frames(transmit.frames)
        return bool(sent)


def linked(clock=None):
    clock = clock or Clock()
    a, b = End("a", "b", clock), End("b", "a", clock)
    exchange(a, b)
    return a, b


def exchange(a, b):
    while a.pass_to(b) | b.pass_to(a):
        pass


@given(st.lists(st.integers(0, 5 << 20), max_size=4))
def test_packets_of_any_size_arrive_whole_and_in_order(sizes):
    a, b = linked()
    packets = [random.randbytes(size) for size in sizes]
    for number, packet in enumerate(packets):
        a.session.send_packet(b"%d" % number, memoryview(packet), 5)
    exchange(a, b)
    assert [(int(p.label), bytes(p.data)) for p in b.of(PacketArrived)] == list(enumerate(packets))


def test_a_control_message_overtakes_a_packet_under_way():
    a, b = linked()
    a.session.send_packet(b"", memoryview(bytes(8 << 20)), 5)
    a.session.send_control(b"urgent")
    exchange(a, b)
    kinds = [type(action) for action in b.actions]
    assert kinds.index(ControlArrived) < kinds.index(PacketArrived)


def test_a_peer_that_takes_nothing_is_sent_no_more_than_its_budget():
    a, b = linked()
    packet = memoryview(bytes(8 << 20))
    while a.session.wants_packet(len(packet), 5):
        a.session.send_packet(b"", packet, 5)
        exchange(a, b)
    assert len(b.of(PacketArrived)) == LINK_BYTES // len(packet)
    b.session.take(1, True)
    exchange(a, b)
    assert a.session.wants_packet(len(packet), 5)


def test_heartbeats_keep_a_link_up_and_silence_ends_it():
    clock = Clock()
    a, b = linked(clock)
    for clock.now_s in range(60):
        exchange(a, b)
    assert not a.of(Down)
    clock.now_s += session.SILENCE_S + 1
    a.session.flush()
    assert "silent" in a.of(Down)[0].reason


@pytest.mark.parametrize(
    ("message", "rest", "cause"),
    [
        (Chunk(1, messages.PACKET_LIMIT + 1, 0, True), [b"x"], "limit of 64 MiB"),
        (Chunk(10, messages.CONTROL_LIMIT + 1, 0, True), [b"x"], "limit of 4 MiB"),
        (Chunk(0, 10, 5, True), [b"x"], "does not continue"),
        (Chunk(0, 1, 0, True), [b"xx"], "does not continue"),
        (Chunk(0, 1, 0, True), [], "number of frames"),
        (Ack(5), [], "never sent"),
        (Taken(1, True), [], "out of turn"),
        (Hello(messages.VERSION, "a", 0), [], "the connection was lost"),
        ({"type": "what"}, [], "malformed"),
    ],
)
def test_a_peer_that_breaks_the_protocol_loses_its_link(message, rest, cause):
    _, b = linked()
    b.session.on_frames([wire.encode(message), *rest])
    assert cause in b.of(Down)[0].reason


@given(st.binary())
def test_garbage_ends_the_link_and_nothing_else(data):
    _, b = linked()
    b.session.on_frames([data])
    assert len(b.of(Down)) == 1


def test_what_is_left_over_from_an_ended_session_is_turned_away_and_not_logged():
    a, _ = linked()
    again = End("b", "a", Clock())
    a.session.send_control(b"late")
    a.pass_to(again)
    assert [down.reason for down in again.of(Down)] == [""] and not again.of(ControlArrived)


def test_answers_do_not_pile_up_for_a_peer_that_reads_none():
    a, b = linked()
    for is_read in [True] * 40 + [False] * 70:
        a.session.send_control(bytes(1 << 20))
        exchange(a, b) if is_read else a.session.flush()
        assert not (is_read and a.of(Down))
    assert "faster than it reads" in a.of(Down)[0].reason
