"""A node's memory for arriving packets, lent to its links so that their number does not count.

A sender spends credit on each packet that it begins. It always has enough for one small packet,
and asks for more. Links are served in the order that they asked. While half of the memory is free,
a link is lent more than it asked for, so that a lone sender never waits.
"""

from collections import Counter
from collections.abc import Callable

from bus.clock import Clock
from bus.errors import BusError
from bus.link.messages import Want

NODE_BYTES = 192 << 20
LINK_BYTES = 74 << 20
SMALL_BYTES = 256 << 10  # No packet counts for less, so that room also bounds their number.
_PLENTY_BYTES = NODE_BYTES // 2
_FIXED_ROOMS = 2
_REPAY_AFTER_S = 1.0


def weight(size: int) -> int:
    return max(size, SMALL_BYTES)


class Credit:
    """The sender's side."""

    def __init__(self, clock: Clock, say: Callable[[Want], None]) -> None:
        self._clock, self._say = clock, say
        self._bytes = SMALL_BYTES
        self._is_asking = False
        self.used_at_s = clock.now_s

    def covers(self, size: int) -> bool:
        """Asks for more if it does not."""
        if weight(size) > self._bytes and not self._is_asking:
            self._is_asking = True
            self._repay(weight(size))
        return weight(size) <= self._bytes

    def spend(self, size: int) -> None:
        self._bytes -= weight(size)

    def lent(self, size: int) -> None:
        self._bytes += size
        self._is_asking, self.used_at_s = False, self._clock.now_s

    def repay_if_idle(self) -> None:
        if self._bytes > SMALL_BYTES and self._clock.now_s - self.used_at_s >= _REPAY_AFTER_S:
            self._repay(0)

    def _repay(self, wanted: int) -> None:
        repaid = max(0, self._bytes - SMALL_BYTES)
        self._bytes -= repaid
        self._say(Want(wanted, repaid))


class Share:
    """The receiver's side: what one link has borrowed."""

    def __init__(self, peer: str, lend: Callable[[int], None]) -> None:
        self.peer, self.lend = peer, lend
        self.credit = SMALL_BYTES
        self.held = 0  # By packets that have begun, and are not yet taken.
        self.onward = 0  # Of that, by those that wait for another link.
        self.is_streaming = False

    def borrowed(self) -> int:
        return self.credit + self.held - SMALL_BYTES


class Room:
    def __init__(self) -> None:
        self.moved_at_s = 0.0
        self.fixed: set[int] = set()  # Links that do not borrow, and have a whole room for good.
        self._lent = self._onward = 0
        self._lent_to: Counter[str] = Counter()
        self._line: dict[Share, int] = {}

    def fixed_room(self) -> int:
        """For a peer that knows no credit. With none, it sends one packet at a time."""
        return LINK_BYTES if len(self.fixed) < _FIXED_ROOMS else 0

    def is_waiting(self, share: Share) -> bool:
        return share in self._line

    def is_wanted_from(self, share: Share) -> bool:
        return len(self._line) > (share in self._line)

    def on_want(self, share: Share, want: Want) -> None:
        if want.repaid > max(0, share.credit - SMALL_BYTES):
            raise BusError("room was repaid that was never lent")
        share.credit -= want.repaid
        self._count(share, -want.repaid)
        share.is_streaming = want.size > 0
        if want.size:
            self._line[share] = want.size
        else:
            self._line.pop(share, None)
        self._serve(share)

    def begin(self, share: Share, size: int) -> bool:
        if weight(size) > share.credit:
            return False
        share.credit -= weight(size)
        share.held += weight(size)
        return True

    def pass_on(self, share: Share, size: int) -> None:
        share.onward += weight(size)
        self._onward += weight(size)
        self._serve(share)

    def take(self, share: Share, size: int, was_onward: bool) -> None:
        share.held -= weight(size)
        share.onward -= was_onward * weight(size)
        self._onward -= was_onward * weight(size)
        self._count(share, -weight(size))
        self._serve(share, least=SMALL_BYTES)

    def leave(self, share: Share) -> None:
        self._line.pop(share, None)
        self._onward -= share.onward
        self._count(share, -share.borrowed())
        share.is_streaming = False
        self._serve(share)

    def _serve(self, last: Share, least: int = 0) -> None:
        """First those in line, and then the link that has just acted."""
        served = []
        for share, size in self._line.items():
            if self._lent_to[share.peer] > _PLENTY_BYTES:  # However many links it opens.
                continue
            if self._lent - self._onward + size > NODE_BYTES:
                break
            # Packets that wait for another link never keep out a link's first. If they did, one
            # slow sink would stop the rest, and two full relays would wait for each other for ever.
            if not share.held or self._lent + size <= NODE_BYTES:
                self._raise(share, size + SMALL_BYTES)
                served.append(share)
        for share in served:
            del self._line[share]
        if last.is_streaming and not self._line:
            spare = min(LINK_BYTES - last.held, last.credit + _PLENTY_BYTES - self._lent)
            least = max(least, spare)
        self._raise(last, least)

    def _raise(self, share: Share, credit: int) -> None:
        if (more := credit - share.credit) > 0:
            share.credit = credit
            self._count(share, more)
            share.lend(more)

    def _count(self, share: Share, change: int) -> None:
        self._lent += change
        self._lent_to[share.peer] += change
