from itertools import pairwise

import pytest
from msgspec import Struct

from bus import wire
from bus.clock import Clock
from bus.link.dialler import Dial
from bus.link.messages import VERSION, Bye, Hello
from bus.link.session import Down, Transmit, Up
from bus.link.version_mismatch import RETRY_S
from tests.bus.link.test_multi_connection import KEYS, network  # noqa: F401
from tests.bus.link.test_multi_connection import End as SocketEnd
from tests.bus.link.test_session import End, exchange


class GoodbyeOfVersion1(Struct, tag="bye"):
    reason: str = ""
    final: bool = False


def attempt(clock, version, neighbour=None):
    end = End("a", "b", clock, neighbour)
    end.session.on_frames([wire.encode({"version": version})])
    return end


@pytest.mark.parametrize(
    ("frames", "version", "older"),
    [
        ([wire.encode({"type": "hello", "version": 1, "name": "b", "room": 0})], 1, "b"),
        ([wire.encode(Hello(VERSION + 1, "b", 0))], VERSION + 1, "a"),
        ([wire.encode({"type": 7, "name": [], "version": 99}), b"more"], 99, "a"),
    ],
)
def test_a_greeting_of_another_version_and_any_shape_names_whom_to_upgrade(frames, version, older):
    end = End("a", "b", Clock())
    end.session.on_frames(frames)
    (down,) = end.of(Down)
    assert not down.final and f"Upgrade xfer on {older}," in down.reason
    assert down.mismatch.version == version and not end.of(Up)


def test_only_a_change_of_version_is_news_and_a_link_clears_it():
    clock = Clock()
    neighbour = End("a", "b", clock).neighbour
    news = [attempt(clock, v, neighbour).of(Down)[0].mismatch.is_news for v in (1, 1, 1, 9, 9)]
    assert news == [True, False, False, True, False]
    exchange(a := End("a", "b", clock, neighbour), End("b", "a", clock))
    assert a.of(Up) and neighbour.mismatch is None


def test_version_1_is_told_why_at_first_then_within_each_minute_and_after_a_break():
    clock, told_at_s = Clock(), []
    neighbour = End("a", "b", clock).neighbour
    for clock.now_s in [*(n * RETRY_S for n in range(30)), 200]:
        hello = attempt(clock, 1, neighbour).of(Transmit)[0].frames[0]
        goodbye = wire.decode(hello, GoodbyeOfVersion1)
        assert not goodbye.final
        if goodbye.reason:
            assert "Upgrade xfer on b" in goodbye.reason
            told_at_s.append(clock.now_s)
    assert told_at_s == [0, 4, 52, 100, 200]


@pytest.mark.parametrize("refuser", ["the listener", "the dialler"])
def test_either_end_alone_spaces_the_attempts(network, refuser):  # noqa: F811
    """The other end plays version 1, which reads a goodbye and would dial again at once."""
    hub, refused_at_s = network.hub, []
    network.ends.append(dialler := SocketEnd("a", network))
    new, old = (hub, dialler) if refuser == "the listener" else (dialler, hub)

    def refuse(link, frames):
        refused_at_s.append(network.clock.now_s)
        new.sessions[link].on_frames([wire.encode({"version": 1})])

    new.received = refuse
    old.received = lambda link, _: old.sessions[link].on_frames([wire.encode(Bye())])
    dialler.sockets.dial([Dial("hub", KEYS["hub"].public, network.address, {})])
    network.until(lambda: len(refused_at_s) >= 4, step_s=0.02)
    assert min(b - a for a, b in pairwise(refused_at_s)) >= RETRY_S
