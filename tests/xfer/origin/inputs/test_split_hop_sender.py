from unittest.mock import Mock

from bus import wire
from bus.clock import Clock
from tests.support import KEY, header
from xfer.formats.packet.jar import Manifest
from xfer.formats.packet.manifest import write_header
from xfer.origin.inputs.split_hop_sender import Splitter
from xfer.transport.links.link import Label


def test_a_split_hop_takes_more_ahead_only_while_it_is_fast():
    clock, label = Clock(), wire.encode(Label("parent", ("far",), ("near",)))
    hollow = Manifest(write_header(header()), KEY).hollow()
    parent = memoryview(bytes(hollow).ljust(8 << 20))
    splitter = Splitter(-1, "near", "far", Mock(), clock, print)
    splitter.piece_bytes = 1 << 20
    for _ in range(2):
        splitter.send_packet(label, parent, 5)
    assert not splitter.wants_packet(len(parent), 5)
    splitter.progressed("far", 16 << 20)
    splitter.send_packet(label, parent, 5)
    splitter.progressed("far", 4 << 20)
    splitter.send_packet(label, parent, 5)
    assert splitter.wants_packet(len(parent), 5)
    clock.now_s += 2
    assert not splitter.wants_packet(len(parent), 5)
