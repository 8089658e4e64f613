"""Find out whether a receiver can be dialled directly. Only a handshake with its key proves it."""

import time

from bus.clock import Clock
from bus.link.address import Address
from bus.link.dialler import Dial
from bus.link.messages import Frames
from bus.link.socket_options import UNKNOWN_KEY
from bus.link.sockets import Sockets
from xfer.config.home import Home
from xfer.fs import linux


class _Outcomes:
    """Notes which dials succeed and fail. Each candidate's address serves as its peer name."""

    def __init__(self) -> None:
        self.reached = ""
        self.failed: set[str] = set()

    def connected(self, link: int, peer: str) -> None:
        self.reached = self.reached or peer

    def unreachable(self, peer: str, reason: str, final: bool) -> None:
        self.failed.add(peer)

    def received(self, link: int, frames: Frames) -> None:
        """The probe needs only the handshake, so it ignores messages."""

    def disconnected(self, link: int, reason: str) -> None:
        """A candidate that has answered once still counts."""


def first_to_answer(
    home: Home, key: bytes, candidates: set[Address], patience_s: float
) -> Address | None:
    """The first candidate at which a handshake with that key succeeds in time, if any."""
    clock, outcomes, deadline_s = Clock(), _Outcomes(), time.monotonic() + patience_s
    sockets = Sockets(name=home.name, key=home.key, clock=clock, handler=outcomes, tcp_info=linux)
    try:
        sockets.dial([Dial(str(at), key, at, {UNKNOWN_KEY: ""}) for at in candidates])
        while not outcomes.reached and len(outcomes.failed) < len(candidates):
            clock.now_s = time.monotonic()
            if clock.now_s > deadline_s:
                break
            sockets.tick()
            sockets.read(sockets.wait((), 0.02))
    finally:
        sockets.dial([])
        sockets.shut_down()
    return Address.parse(outcomes.reached) if outcomes.reached else None
