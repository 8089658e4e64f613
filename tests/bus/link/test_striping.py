from collections import defaultdict, deque
from random import Random

import pytest

from bus import wire
from bus.errors import BusError
from bus.link.messages import CHUNK_BYTES, Slice, SliceAck
from bus.link.striping import Striper


class Path:
    def __init__(self, connections):
        self.out, self.back, self.arrived = defaultdict(deque), defaultdict(deque), []
        self.near = Striper(0, lambda n, frames: self.out[n].append(frames))
        self.far = Striper(0, lambda n, frames: self.back[n].append(frames))
        for connection in range(1, connections):
            self.near.add(connection)

    def carry(self, n):
        _, header, *rest = self.out[n].popleft()
        wholes = self.far.on_slice(n, wire.decode(header, Slice), rest)
        self.arrived += [list(map(bytes, whole)) for whole in wholes]
        while self.back[n]:
            self.near.on_ack(n, wire.decode(self.back[n].popleft()[1], SliceAck).size)

    def waiting(self, n):
        return sum(len(frames[-1]) for frames in self.out[n])


@pytest.mark.parametrize("seed", range(10))
def test_messages_arrive_whole_and_in_order_however_the_connections_race(seed):
    random, path, sent = Random(seed), Path(4), []
    while len(sent) < 30 or any(path.out.values()):
        if len(sent) < 30 and random.random() < 0.2:
            data = [random.randbytes(random.choice([0, 1, 50_000, 900_000]))]
            sent.append([b"%d" % len(sent), *data[: random.randrange(2)]])
            path.near.send(sent[-1])
        elif loaded := [n for n in path.out if path.out[n]]:
            path.carry(random.choice(loaded))
    assert path.arrived == sent


def test_a_new_connection_and_a_stuck_one_are_given_little():
    path = Path(2)
    path.near.send([b"", bytes(2 << 20)])
    assert 0 < path.waiting(1) < 100_000
    for _ in range(8):
        while path.out[1]:
            path.carry(1)
        path.near.send([b"", bytes(1 << 20)])
    assert path.waiting(0) < 6 << 20  # Of 10 MiB, and most of it before the other was warm.


@pytest.mark.parametrize(
    ("slices", "size", "cause"),
    [
        ([Slice(0, b"h")] * 2, 1, "out of turn"),
        ([Slice(1, b"h")] * 2, 1, "out of turn"),
        ([Slice(n, b"h") for n in range(1, 22)], 2 << 20, "limit of 40 MiB"),
        ([Slice(n, b"h") for n in range(1, 4098)], 0, "4096 of them"),
        ([Slice(0, None), Slice(1, None)], CHUNK_BYTES, "more than a chunk"),
    ],
)
def test_slices_that_no_honest_peer_sends_are_refused(slices, size, cause):
    striper, data = Striper(0, lambda *_: None), bytes(size)
    with pytest.raises(BusError, match=cause):
        for piece in slices:
            list(striper.on_slice(0, piece, [data]))
