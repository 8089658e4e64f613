"""Flow control by credit, which bounds a node's memory for arriving packets over all its links.

A sender spends credit on each packet that it begins. It always has enough for one small packet, and
asks for more. Requests are served in order. While half of the budget is free, a link is granted
more than it asked for, so that a lone sender never waits.

A slow link would hold its credit for minutes, so the part that it has yet to fill is exempt from
the budget. But if this node is itself the bottleneck, every link looks slow. That shows when
admitting more links has slowed the earlier ones, and then no more links are made exempt.
"""

from collections import Counter
from collections.abc import Callable

from bus.clock import Clock
from bus.errors import BusError
from bus.link.messages import CreditRequest

NODE_BYTES = 192 << 20
LINK_BYTES = 74 << 20
SMALL_BYTES = 256 << 10  # No packet costs less, so credit also bounds the number of packets.
_HALF_BYTES = NODE_BYTES // 2
_REPAY_AFTER_S = 1.0
_REVIEW_S = 5.0
_SLOW_BYTES_PER_S = 2 << 20
# At this total rate the budget is reused within seconds, so waiting links are soon served.
_FAST_BYTES_PER_S = 48 << 20
# A slow link keeps enough credit for its next packet, which saves it a round trip.
_SLOW_CREDIT_BYTES = 9 << 20


def cost(size: int) -> int:
    return max(size, SMALL_BYTES)


class SenderCredit:
    """The credit that the sending end of one link holds. It asks for more, and repays the rest."""

    def __init__(self, clock: Clock, say: Callable[[CreditRequest], None]) -> None:
        self._clock, self._say = clock, say
        self._bytes = SMALL_BYTES
        self._is_asking = False
        self.used_at_s = self._begun_at_s = clock.now_s

    def covers(self, size: int) -> bool:
        """Whether the credit is enough for a packet of that size. If not, this asks for more."""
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
    """The receiving end's record of one link's credit, and of the memory that its packets hold."""

    def __init__(self, peer: str, grant: Callable[[int], None]) -> None:
        self.peer, self.grant = peer, grant
        self.credit = SMALL_BYTES
        self.held = 0  # Bytes of packets that have begun to arrive, and are not yet taken.
        self.onward = 0  # The part of `held` that waits to leave by another link.
        self.arriving = 0  # The part of `held` that has not yet arrived in full.
        self.is_streaming = False
        self.moved = 0  # Bytes of packets since the last review.

    def borrowed(self) -> int:
        return self.credit + self.held - SMALL_BYTES

    def unfilled(self) -> int:
        return max(0, self.credit + self.arriving - SMALL_BYTES)


class ReceiveBudget:
    """Owns a node's memory for arriving packets, and grants it to the links as credit."""

    def __init__(self) -> None:
        self.moved_at_s = 0.0
        self._granted = self._onward = 0
        self._granted_to: Counter[str] = Counter()
        self._waiting: dict[CreditAccount, int] = {}
        self._accounts: list[CreditAccount] = []
        self._slow: dict[CreditAccount, float] = {}  # The exempt accounts, each with its best rate.
        # The accounts that have had credit to use ever since the last review.
        self._unhindered: set[CreditAccount] = set()
        self._reviewed_at_s = 0.0
        self._top_rate = 0.0  # This node's total rate while it is the bottleneck, and otherwise 0.

    def join(self, peer: str, grant: Callable[[int], None]) -> CreditAccount:
        self._accounts.append(account := CreditAccount(peer, grant))
        return account

    def review(self, now_s: float) -> None:
        elapsed_s = now_s - self._reviewed_at_s
        if elapsed_s < _REVIEW_S:
            return
        # After a longer gap this node itself has stalled, so the rates say nothing about the links.
        if elapsed_s < 2 * _REVIEW_S:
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
            raise BusError("credit was repaid that was never granted")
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
        slowed = sum(each.unfilled() for each, best in slow.items() if rates[each] < best * 2 / 3)
        total_rate = sum(rates.values())
        if slowed > max(_HALF_BYTES, self._exempt_bytes() // 2):
            self._top_rate = total_rate
        elif not self._waiting or total_rate < self._top_rate * 3 / 4:
            self._top_rate = 0.0
        is_served_soon = self._waiting and total_rate >= _FAST_BYTES_PER_S
        if self._top_rate >= _SLOW_BYTES_PER_S or is_served_soon:
            for account in self._waiting:
                slow.pop(account, None)
            return
        for account, rate in rates.items():
            if rate < _SLOW_BYTES_PER_S and account in self._unhindered and account.unfilled():
                slow.setdefault(account, rate)

    def _exempt_bytes(self) -> int:
        return sum(map(CreditAccount.unfilled, self._slow))

    def _serve(self, last: CreditAccount, least: int = 0) -> None:
        """Grant credit to the waiting links first, and then to the link that has just acted."""
        self._serve_waiting()
        if last.is_streaming and not self._waiting:
            most = _SLOW_CREDIT_BYTES if last in self._slow else LINK_BYTES - last.held
            free = _HALF_BYTES - self._granted + self._exempt_bytes()
            least = max(least, min(most, last.credit + free))
        self._top_up(last, least)

    def _serve_waiting(self) -> None:
        served = []
        for account, size in self._waiting.items():
            # One peer must not get the whole budget by opening many links.
            if self._granted_to[account.peer] > _HALF_BYTES:
                continue
            needed = self._granted - self._exempt_bytes() + size
            if needed - self._onward > NODE_BYTES:
                break
            # A link that holds nothing is served even if onward packets fill the budget. Otherwise
            # one slow sink would stop the rest, and two full relays would wait for each other for
            # ever.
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
