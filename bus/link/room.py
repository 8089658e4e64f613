"""A node's memory for arriving packets, lent to its links so that their number does not count.

A sender spends credit on each packet that it begins. It always has enough for one small packet,
and asks for more. Links are served in the order that they asked. While half of the memory is free,
a link is lent more than it asked for, so that a lone sender never waits.

A slow link would hold its room for minutes, so what it has yet to fill does not count. On a node
that is itself the bottleneck every link looks slow. That shows when letting more in has slowed the
earlier ones, and then no more are excused.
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
_REPAY_AFTER_S = 1.0
_REVIEW_S = 5.0
_SLOW_BYTES_PER_S = 2 << 20
_BRISK_BYTES_PER_S = 48 << 20  # At this intake the room turns over in seconds, so a line moves.
_SLOW_CREDIT_BYTES = 9 << 20  # So that the next packet need not wait for a round trip.


def weight(size: int) -> int:
    return max(size, SMALL_BYTES)


class Credit:
    """The sender's side."""

    def __init__(self, clock: Clock, say: Callable[[Want], None]) -> None:
        self._clock, self._say = clock, say
        self._bytes = SMALL_BYTES
        self._is_asking = False
        self.used_at_s = self._begun_at_s = clock.now_s

    def covers(self, size: int) -> bool:
        """Asks for more if it does not."""
        if weight(size) > self._bytes and not self._is_asking:
            self._is_asking = True
            self._repay(weight(size))
        return weight(size) <= self._bytes

    def spend(self, size: int) -> None:
        self._bytes -= weight(size)
        self._begun_at_s = self._clock.now_s

    def lent(self, size: int) -> None:
        self._bytes += size
        self._is_asking = False
        self.used_at_s = self._begun_at_s = self._clock.now_s

    def repay_if_idle(self) -> None:
        now_s = self._clock.now_s
        if self._bytes > SMALL_BYTES and now_s - self.used_at_s >= _REPAY_AFTER_S:
            self._repay(0)
        elif self._bytes > _SLOW_CREDIT_BYTES and now_s - self._begun_at_s >= _REVIEW_S:
            self._repay(0, kept=_SLOW_CREDIT_BYTES)

    def _repay(self, wanted: int, kept: int = SMALL_BYTES) -> None:
        repaid = max(0, self._bytes - kept)
        self._bytes -= repaid
        self._say(Want(wanted, repaid))


class Share:
    """The receiver's side: what one link has borrowed."""

    def __init__(self, peer: str, lend: Callable[[int], None]) -> None:
        self.peer, self.lend = peer, lend
        self.credit = SMALL_BYTES
        self.held = 0  # By packets that have begun, and are not yet taken.
        self.onward = 0  # Of that, by those that wait for another link.
        self.arriving = 0  # And by those that are not yet whole.
        self.is_streaming = False
        self.moved = 0  # Bytes of packets since the last review.

    def borrowed(self) -> int:
        return self.credit + self.held - SMALL_BYTES

    def unfilled(self) -> int:
        return max(0, self.credit + self.arriving - SMALL_BYTES)


class Room:
    def __init__(self) -> None:
        self.moved_at_s = 0.0
        self._lent = self._onward = 0
        self._lent_to: Counter[str] = Counter()
        self._line: dict[Share, int] = {}
        self._shares: list[Share] = []
        self._slow: dict[Share, float] = {}  # With the best rate of each.
        self._unhindered: set[Share] = set()  # Free to send ever since the last review.
        self._reviewed_at_s = 0.0
        self._top_rate = 0.0  # All that this node can take in, while it is the bottleneck.

    def join(self, peer: str, lend: Callable[[int], None]) -> Share:
        self._shares.append(share := Share(peer, lend))
        return share

    def review(self, now_s: float) -> None:
        elapsed_s = now_s - self._reviewed_at_s
        if elapsed_s < _REVIEW_S:
            return
        if elapsed_s < 2 * _REVIEW_S:  # Or else it was this node that stood still.
            self._find_slow({share: share.moved / elapsed_s for share in self._shares})
            self._serve_line()
        self._reviewed_at_s = now_s
        self._unhindered = {share for share in self._shares if share.unfilled()}
        for share in self._shares:
            share.moved = 0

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
        if not share.arriving:
            self._unhindered.discard(share)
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
        share.arriving += weight(size)
        return True

    def finish(self, share: Share, size: int) -> None:
        share.arriving -= weight(size)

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
        self._shares.remove(share)
        self._slow.pop(share, None)
        self._line.pop(share, None)
        self._onward -= share.onward
        self._count(share, -share.borrowed())
        share.is_streaming = False
        self._serve(share)

    def _find_slow(self, rates: dict[Share, float]) -> None:
        slow = self._slow = {
            share: max(best, rates[share])
            for share, best in self._slow.items()
            if rates[share] < _SLOW_BYTES_PER_S
        }
        slowed = sum(share.unfilled() for share in slow if rates[share] < slow[share] * 2 / 3)
        intake = sum(rates.values())
        if slowed > max(_PLENTY_BYTES, self._excused() // 2):
            self._top_rate = intake
        elif not self._line or intake < self._top_rate * 3 / 4:
            self._top_rate = 0.0
        if self._top_rate >= _SLOW_BYTES_PER_S or (self._line and intake >= _BRISK_BYTES_PER_S):
            for share in self._line:
                slow.pop(share, None)
            return
        for share, rate in rates.items():
            if rate < _SLOW_BYTES_PER_S and share in self._unhindered and share.unfilled():
                slow.setdefault(share, rate)

    def _excused(self) -> int:
        return sum(map(Share.unfilled, self._slow))

    def _serve(self, last: Share, least: int = 0) -> None:
        """First those in line, and then the link that has just acted."""
        self._serve_line()
        if last.is_streaming and not self._line:
            most = _SLOW_CREDIT_BYTES if last in self._slow else LINK_BYTES - last.held
            free = _PLENTY_BYTES - self._lent + self._excused()
            least = max(least, min(most, last.credit + free))
        self._raise(last, least)

    def _serve_line(self) -> None:
        served = []
        for share, size in self._line.items():
            if self._lent_to[share.peer] > _PLENTY_BYTES:  # However many links it opens.
                continue
            needed = self._lent - self._excused() + size
            if needed - self._onward > NODE_BYTES:
                break
            # Packets that wait for another link never keep out a link's first. If they did, one
            # slow sink would stop the rest, and two full relays would wait for each other for ever.
            if not share.held or needed <= NODE_BYTES:
                self._raise(share, size + SMALL_BYTES)
                served.append(share)
        for share in served:
            del self._line[share]

    def _raise(self, share: Share, credit: int) -> None:
        if (more := credit - share.credit) > 0:
            share.credit = credit
            self._count(share, more)
            share.lend(more)

    def _count(self, share: Share, change: int) -> None:
        self._lent += change
        self._lent_to[share.peer] += change
