"""Give a link extra connections while one is too slow, whichever way its data flows.

The kernel's buffers limit a connection to about 4 MiB a round trip, and one thread encrypts it. So
the end that dialled asks for extra connections, the other grants what it can spare, and a `Striper`
at each end spreads the messages over them.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from bus import wire
from bus.clock import Clock
from bus.errors import BusError
from bus.link import messages
from bus.link.dialler import Dialler
from bus.link.messages import MARK, Attach, Bye, ExtrasGrant, ExtrasRequest, Frames
from bus.link.socket_options import LinkHandler
from bus.link.striping import Striper

LINK_EXTRAS = 11
NODE_EXTRAS = 44
# Ask for extras at this many bytes a round trip, so that they are open by the time that one
# connection is full.
_MANY_IN_FLIGHT_BYTES = 512 << 10
_FAST_BYTES_PER_S = 500 << 20  # This is half of what one thread can encrypt.
_REVIEW_S = 0.05
# Extras have no heartbeat, so idle ones are closed before a firewall forgets them.
_EXTRAS_IDLE_S = 10.0


class _Link:
    """One link's connections. The link has the number of its first connection."""

    def __init__(self, striper: Striper, dialler: Dialler | None, now_s: float) -> None:
        self.number, self.striper, self.dialler = striper.first, striper, dialler
        self.is_sliced = self.is_asking = False
        self.granted, self.ticket = 0, b""
        self.extras: list[int] = []
        self.moved, self.counted_from_s = 0, now_s
        self.settled_until_s = 0.0


class MultiConnection:
    """Owns the mapping from connections to links.

    It stands between the sockets and `node`, which sees only each link's first connection.
    """

    def __init__(
        self,
        *,
        node: LinkHandler,
        threads: int,
        clock: Clock,
        send: Callable[[int, Frames], bool],
        close: Callable[[int], None],
        dialler_of: Callable[[int], Dialler | None],
    ) -> None:
        self._node, self._threads, self._clock = node, threads, clock
        self._send, self._close, self._dialler_of = send, close, dialler_of
        self._links: dict[int, _Link] = {}  # A link is listed under each of its connections.
        # The diallers of extra connections. Their names start with "+", which no peer's can.
        self.diallers: dict[str, tuple[Dialler, _Link]] = {}
        self._review_at_s = 0.0

    def send(self, number: int, frames: Frames) -> None:
        if (link := self._links.get(number)) is None:
            return
        link.moved += len(frames[-1])
        # A goodbye is not striped: it would wait for slices on connections that are about to close.
        if link.is_sliced and not isinstance(wire.decode(frames[0], messages.Message), Bye):
            link.striper.send(frames)
        else:
            self._transmit(number, frames)

    def close(self, number: int) -> None:
        if link := self._links.pop(number, None):
            self._drop_extras(link)
            self._close(number)

    def tick(self) -> None:
        if self._clock.now_s >= self._review_at_s:
            self._review_at_s = self._clock.now_s + _REVIEW_S
            for number, link in list(self._links.items()):
                if number == link.number and link.dialler:
                    self._review(link, link.dialler)

    def attach(self, connection: int, frames: Frames, siblings: list[int]) -> bool:
        """Add a new connection to one of its key's links, if its message has a valid ticket."""
        with suppress(BusError, ValueError):
            _, message = frames
            ticket = wire.decode(message, Attach).ticket
            for link in (self._links[number] for number in siblings):
                if ticket == link.ticket and len(link.extras) < link.granted:
                    self._add(link, connection)
                    return True
        return False

    def connected(self, link: int, peer: str) -> None:
        if peer in self.diallers:
            whole = self.diallers[peer][1]
            self._add(whole, link)
            self._transmit(link, [MARK, wire.encode(Attach(whole.ticket))])
        else:
            striper, dialler = Striper(link, self._transmit), self._dialler_of(link)
            self._links[link] = _Link(striper, dialler, now_s=self._clock.now_s)
            self._node.connected(link, peer)

    def received(self, link: int, frames: Frames) -> None:
        if (whole := self._links.get(link)) is None:
            return
        whole.moved += len(frames[-1])
        if frames[0] == MARK and len(frames) > 1:
            try:
                self._on_marked(whole, link, frames)
            # End the link by its own number, since this connection may just have been dropped.
            except BusError as error:
                self.disconnected(whole.number, str(error))
        elif link == whole.number:
            self._node.received(link, frames)

    def disconnected(self, link: int, reason: str) -> None:
        if whole := self._links.get(link):
            self._send(whole.number, [wire.encode(Bye(reason))])
            self.close(whole.number)
            self._node.disconnected(whole.number, reason)

    def unreachable(self, peer: str, reason: str, final: bool) -> None:
        if not peer.startswith("+"):
            self._node.unreachable(peer, reason, final)
        else:  # An extra connection has failed to open, and its link goes on without it.
            self.diallers.pop(peer, None)

    def _transmit(self, connection: int, frames: Frames) -> None:
        if not self._send(connection, frames):
            self.disconnected(connection, "the connection was lost")

    def _on_marked(self, link: _Link, connection: int, frames: Frames) -> None:
        message = wire.decode(frames[1], messages.Slice | messages.SliceAck)
        if isinstance(message, messages.SliceAck):
            link.striper.on_ack(connection, message.size)
            return
        for whole in link.striper.on_slice(connection, message, frames[2:]):
            if link.number not in self._links:
                return
            if whole[0] != MARK:
                self._node.received(link.number, whole)
            elif link.dialler:
                self._on_grant(link, link.dialler, wire.decode(whole[-1], ExtrasGrant))
            else:
                self._on_request(link, wire.decode(whole[-1], ExtrasRequest).extras)

    def _review(self, link: _Link, dialler: Dialler) -> None:
        now_s = self._clock.now_s
        elapsed_s = now_s - link.counted_from_s
        round_trip_s = dialler.round_trip_s() if link.moved else 0.0
        if elapsed_s < max(round_trip_s, _REVIEW_S):
            return
        rate, link.moved, link.counted_from_s = link.moved / elapsed_s, 0, now_s
        wanted = self._threads - 1 if rate >= _FAST_BYTES_PER_S else 0
        if rate * round_trip_s >= _MANY_IN_FLIGHT_BYTES:
            wanted = LINK_EXTRAS
        if wanted and link.granted:
            link.settled_until_s = now_s + _EXTRAS_IDLE_S
        if link.is_asking or now_s < link.settled_until_s:
            return
        if link.granted:
            link.striper.use_first_only()
            self._ask(link, 0)
        elif wanted := min(wanted, self._spare()):
            self._ask(link, wanted)

    def _ask(self, link: _Link, extras: int) -> None:
        link.is_asking, link.granted = True, extras
        self._say(link, ExtrasRequest(extras))

    def _on_request(self, link: _Link, extras: int) -> None:
        """Requests arrive in order, so the earlier extras have no slices left and can be closed."""
        self._drop_extras(link)
        link.granted, link.ticket = min(extras, self._spare()), os.urandom(16)
        self._say(link, ExtrasGrant(link.granted, link.ticket))

    def _on_grant(self, link: _Link, dialler: Dialler, granted: ExtrasGrant) -> None:
        if not link.is_asking or granted.extras > link.granted:
            raise BusError("connections were granted that were never asked for")
        self._drop_extras(link)
        link.is_asking, link.granted, link.ticket = False, granted.extras, granted.ticket
        link.settled_until_s = self._clock.now_s + _EXTRAS_IDLE_S
        for nth in range(link.granted):
            name = f"+{link.number}.{nth}"
            self.diallers[name] = dialler.another(name), link

    def _spare(self) -> int:
        """How many extras a link may have: at most half of those left, so later links get some."""
        left = NODE_EXTRAS - sum(link.granted for link in set(self._links.values()))
        return min(LINK_EXTRAS, (left + 1) // 2)

    def _say(self, link: _Link, message: ExtrasRequest | ExtrasGrant) -> None:
        link.is_sliced = True
        link.striper.send([MARK, wire.encode(message)])

    def _add(self, link: _Link, connection: int) -> None:
        self._links[connection] = link
        link.extras.append(connection)
        if not link.is_asking:
            link.striper.add(connection)

    def _drop_extras(self, link: _Link) -> None:
        link.striper.use_first_only()
        for connection in link.extras:
            del self._links[connection]
            self._close(connection)
        link.granted, link.extras = 0, []
        for name in [name for name, (_, owner) in self.diallers.items() if owner is link]:
            self.diallers.pop(name)[0].stop()
