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
from bus.link.messages import CreditRequest

NODE_BYTES = 192 << 20
LINK_BYTES = 74 << 20
SMALL_BYTES = 256 << 10  # No packet counts for less, so that room also bounds their number.
_HALF_BYTES = NODE_BYTES // 2
_REPAY_AFTER_S = 1.0
_REVIEW_S = 5.0
_SLOW_BYTES_PER_S = 2 << 20
_FAST_BYTES_PER_S = 48 << 20  # At this intake the room turns over in seconds, so a line moves.
_SLOW_CREDIT_BYTES = 9 << 20  # So that the next packet need not wait for a round trip.


def cost(size: int) -> int:
    return max(size, SMALL_BYTES)


class SenderCredit:
    """The sender's side."""

    def __init__(self, clock: Clock, say: Callable[[CreditRequest], None]) -> None:
        self._clock, self._say = clock, say
        self._bytes = SMALL_BYTES
        self._is_asking = False
        self.used_at_s = self._begun_at_s = clock.now_s

    def covers(self, size: int) -> bool:
        """Asks for more if it does not."""
        if cost(size) > self._bytes and not self._is_asking:
            self._is_asking = True
            self._repay(cost(size))
        return cost(size) <= self._bytes

    def spend(self, size: int) -> None:
        self._bytes -= cost(size)
        self._begun_at_s = self._clock.now_s

    def on_grant(self, size: int) -> None:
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
        self._say(CreditRequest(wanted, repaid))


class CreditAccount:
    """The receiver's side: what one link has borrowed."""

    def __init__(self, peer: str, grant: Callable[[int], None]) -> None:
        self.peer, self.grant = peer, grant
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


class ReceiveBudget:
    def __init__(self) -> None:
        self.moved_at_s = 0.0
        self._granted = self._onward = 0
        self._granted_to: Counter[str] = Counter()
        self._waiting: dict[CreditAccount, int] = {}
        self._accounts: list[CreditAccount] = []
        self._slow: dict[CreditAccount, float] = {}  # With the best rate of each.
        self._unhindered: set[CreditAccount] = set()  # Free to send ever since the last review.
        self._reviewed_at_s = 0.0
        self._top_rate = 0.0  # All that this node can take in, while it is the bottleneck.

    def join(self, peer: str, grant: Callable[[int], None]) -> CreditAccount:
        self._accounts.append(account := CreditAccount(peer, grant))
        return account

    def review(self, now_s: float) -> None:
        elapsed_s = now_s - self._reviewed_at_s
        if elapsed_s < _REVIEW_S:
            return
        if elapsed_s < 2 * _REVIEW_S:  # Or else it was this node that stood still.
            self._find_slow({account: account.moved / elapsed_s for account in self._accounts})
            self._serve_waiting()
        self._reviewed_at_s = now_s
        self._unhindered = {account for account in self._accounts if account.unfilled()}
        for account in self._accounts:
            account.moved = 0

    def is_waiting(self, account: CreditAccount) -> bool:
        return account in self._waiting

    def is_wanted_from(self, account: CreditAccount) -> bool:
        return len(self._waiting) > (account in self._waiting)

    def on_request(self, account: CreditAccount, request: CreditRequest) -> None:
        if request.repaid > max(0, account.credit - SMALL_BYTES):
            raise BusError("room was repaid that was never lent")
        account.credit -= request.repaid
        self._count(account, -request.repaid)
        account.is_streaming = request.size > 0
        if not account.arriving:
            self._unhindered.discard(account)
        if request.size:
            self._waiting[account] = request.size
        else:
            self._waiting.pop(account, None)
        self._serve(account)

    def begin(self, account: CreditAccount, size: int) -> bool:
        if cost(size) > account.credit:
            return False
        account.credit -= cost(size)
        account.held += cost(size)
        account.arriving += cost(size)
        return True

    def finish(self, account: CreditAccount, size: int) -> None:
        account.arriving -= cost(size)

    def pass_on(self, account: CreditAccount, size: int) -> None:
        account.onward += cost(size)
        self._onward += cost(size)
        self._serve(account)

    def take(self, account: CreditAccount, size: int, was_onward: bool) -> None:
        account.held -= cost(size)
        account.onward -= was_onward * cost(size)
        self._onward -= was_onward * cost(size)
        self._count(account, -cost(size))
        self._serve(account, least=SMALL_BYTES)

    def leave(self, account: CreditAccount) -> None:
        self._accounts.remove(account)
        self._slow.pop(account, None)
        self._waiting.pop(account, None)
        self._onward -= account.onward
        self._count(account, -account.borrowed())
        account.is_streaming = False
        self._serve(account)

    def _find_slow(self, rates: dict[CreditAccount, float]) -> None:
        slow = self._slow = {
            account: max(best, rates[account])
            for account, best in self._slow.items()
            if rates[account] < _SLOW_BYTES_PER_S
        }
        slowed = sum(
            account.unfilled() for account in slow if rates[account] < slow[account] * 2 / 3
        )
        total_rate = sum(rates.values())
        if slowed > max(_HALF_BYTES, self._exempt_bytes() // 2):
            self._top_rate = total_rate
        elif not self._waiting or total_rate < self._top_rate * 3 / 4:
            self._top_rate = 0.0
        if self._top_rate >= _SLOW_BYTES_PER_S or (
            self._waiting and total_rate >= _FAST_BYTES_PER_S
        ):
            for account in self._waiting:
                slow.pop(account, None)
            return
        for account, rate in rates.items():
            if rate < _SLOW_BYTES_PER_S and account in self._unhindered and account.unfilled():
                slow.setdefault(account, rate)

    def _exempt_bytes(self) -> int:
        return sum(map(CreditAccount.unfilled, self._slow))

    def _serve(self, last: CreditAccount, least: int = 0) -> None:
        """First those in line, and then the link that has just acted."""
        self._serve_waiting()
        if last.is_streaming and not self._waiting:
            most = _SLOW_CREDIT_BYTES if last in self._slow else LINK_BYTES - last.held
            free = _HALF_BYTES - self._granted + self._exempt_bytes()
            least = max(least, min(most, last.credit + free))
        self._top_up(last, least)

    def _serve_waiting(self) -> None:
        served = []
        for account, size in self._waiting.items():
            if self._granted_to[account.peer] > _HALF_BYTES:  # However many links it opens.
                continue
            needed = self._granted - self._exempt_bytes() + size
            if needed - self._onward > NODE_BYTES:
                break
            # Packets that wait for another link never keep out a link's first. If they did, one
            # slow sink would stop the rest, and two full relays would wait for each other for ever.
            if not account.held or needed <= NODE_BYTES:
                self._top_up(account, size + SMALL_BYTES)
                served.append(account)
        for account in served:
            del self._waiting[account]

    def _top_up(self, account: CreditAccount, credit: int) -> None:
        if (more := credit - account.credit) > 0:
            account.credit = credit
            self._count(account, more)
            account.grant(more)

    def _count(self, account: CreditAccount, change: int) -> None:
        self._granted += change
        self._granted_to[account.peer] += change
