"""The release policy: whether an original is to be shipped, to wait, or to be freed.

`decide` is a pure function, and the only place that weighs the release rule, restored sinks, the
grace, the delay and a low disk. The releaser and the watch scanner act on its verdict. Notices,
status, trace and `retire` ask it too, so that what they report is what will happen.

`Free` is a permission. `delete.py` then checks, under the file's lock, that the file is unchanged
and has no writer.
"""

import math
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from bus.release_rules import Rule
from xfer.config.model import Watch
from xfer.ledger.holders import Holders

Sinks = tuple[str, ...]


class Terms(Struct, frozen=True, cache_hash=True):
    """What a watch or a send requires before an original is freed."""

    sinks: Sinks
    rule: Rule | None = None  # None requires every sink.
    grace_us: int = 0  # How long the other sinks are waited for, once the rule holds.
    delay_us: int | None = 0  # How long a delivered original stays. None keeps it for ever.

    @classmethod
    def of(cls, watch: Watch) -> "Terms":
        delay_us = None if watch.delete_after_s is None else math.ceil(watch.delete_after_s * 1e6)
        return cls(watch.to, watch.rule, math.ceil(watch.grace_s * 1e6), delay_us)

    @property
    def frees(self) -> bool:
        return self.delay_us is not None

    @property
    def frees_at_once(self) -> bool:
        """Whether the release of a file's first shipment may free it."""
        return self.delay_us == 0


class _Verdict(Struct, frozen=True, gc=False):
    held_by: Sinks  # The sinks whose receipts count.
    # The sinks with no receipt that counts. Once the rule holds and the grace is over, they are
    # skipped: they are still listed here, but are not in `Ship.to` and are not sent the file.
    lacking: Sinks


class Ship(_Verdict, frozen=True):
    """Some sinks must be sent the file."""

    to: Sinks
    # Holders whose copy an audit found unsound. They must confirm it again before it is freed.
    recheck: Sinks = ()
    is_due: bool = False  # No delay remains, so this shipment's release may free the original.
    grace_ends_us: float | None = None  # If the rule holds: when `to` will be skipped.


class Wait(_Verdict, frozen=True):
    """Nothing is to be done for the file before `until_us`, which may be infinite."""

    # kept: the terms never free it. delay: see `Terms.delay_us`. deferred: its writers cannot be
    # seen, so it must stay unchanged for longer. no_sinks: every sink has been retired.
    reason: Literal["kept", "delay", "deferred", "no_sinks"]
    until_us: float = math.inf


class Free(_Verdict, frozen=True):
    """The original may be deleted or moved."""


Verdict = Ship | Wait | Free


def decide(
    terms: Terms,
    holders: Holders,
    *,
    held_us: int,
    now_us: int,
    is_disk_low: bool,
    writers_left_s: float = 0.0,
) -> Verdict:
    """Judge one version of one file.

    The grace and the delay both run from `held_us`: when the rule came to hold, or else when the
    last holder confirmed the file. It is 0 until the log has that time. `writers_left_s` is how
    much longer the file must stay unchanged to show that nobody is writing it.
    """
    held_by, lacking, is_safe = _tally(terms, holders)
    if not terms.sinks:
        return Wait((), (), "no_sinks")
    if terms.delay_us is None:  # Nothing is freed, so the rule does not apply: no sink is skipped.
        return Ship(held_by, lacking, lacking) if lacking else Wait(held_by, (), "kept")

    delay_ends_us = _end_of(terms.delay_us, held_us if held_by else 0)
    grace_ends_us = _end_of(terms.grace_us, held_us)
    is_due = now_us >= delay_ends_us
    # A low disk cuts short a grace that has begun. It never shortens the delay.
    is_grace_over = now_us >= grace_ends_us or (is_disk_low and held_us > 0)
    recheck: Sinks = ()
    if is_due and holders.unsound:
        recheck = tuple(sink for sink in held_by if sink in holders.unsound)
    # The delay keeps the original until a sink has had a good copy for that long. If audits found
    # every holder's copy unsound, none has, so the shipment that rechecks them must not free it.
    may_free = is_due and (not terms.delay_us or recheck != held_by)

    if lacking and not (is_safe and is_grace_over):
        return Ship(
            held_by, lacking, lacking, recheck, may_free, grace_ends_us if is_safe else None
        )
    if not is_due:
        return Wait(held_by, lacking, "delay", delay_ends_us)
    if writers_left_s:
        return Wait(held_by, lacking, "deferred", now_us + writers_left_s * 1e6)
    return Ship(held_by, lacking, (), recheck, may_free) if recheck else Free(held_by, lacking)


def rule_holds(terms: Terms, holders: Holders) -> bool:
    """Whether enough sinks have confirmed the file. If so, only waiting remains."""
    _, _, is_safe = _tally(terms, holders)
    return is_safe


@lru_cache(256)  # A scan asks for every file, and nearly all have the same holders.
def _tally(terms: Terms, holders: Holders) -> tuple[Sinks, Sinks, bool]:
    """The sinks whose receipts count, the other sinks, and whether the rule holds."""
    # A restored sink may have lost the file. That matters only if the original is to be freed.
    counted = holders.confirmed
    if not terms.frees:
        counted |= holders.restored
    held_by = tuple(sink for sink in terms.sinks if sink in counted)
    lacking = tuple(sink for sink in terms.sinks if sink not in counted)
    is_enough = not lacking or bool(terms.rule and terms.rule.holds(set(held_by)))
    return held_by, lacking, bool(held_by) and is_enough


def _end_of(length_us: int, began_us: int) -> float:
    """When a wait ends. One of no length is always over, and one that has not begun never is."""
    if not length_us:
        return 0
    return began_us + length_us if began_us else math.inf
