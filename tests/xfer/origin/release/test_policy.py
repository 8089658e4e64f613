"""The release policy: a table of its cases, and the promises that hold for any input."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from bus import release_rules
from xfer.config.model import Watch
from xfer.ledger.holders import Holders
from xfer.origin.release import policy
from xfer.origin.release.policy import Free, Ship, Terms, Wait

A, B, AB = ("a",), ("b",), ("a", "b")
ALL = Terms(AB)
EITHER = Terms(AB, release_rules.parse("a or b"), grace_us=50)
KEEP = structs.replace(EITHER, delay_us=None)
DELAYED = Terms(AB, delay_us=20)
EITHER_DELAYED = structs.replace(EITHER, delay_us=80)
LOW_DISK, DEFERRED = {"is_disk_low": True}, {"writers_left_s": 2}

# The terms, the holders (`?` is restored and `!` unsound), the time, other inputs, and the verdict.
# Unless a case says otherwise, the file has been held since 100.
CASES = {
    "new file": (ALL, "", 100, {}, Ship((), AB, AB, is_due=True)),
    "one sink lacks it": (ALL, "a", 9999, {}, Ship(A, B, B, is_due=True)),
    "every sink has it": (ALL, "a,b", 100, {}, Free(AB, ())),
    "a stranger's receipt": (ALL, "a,c", 100, {}, Ship(A, B, B, is_due=True)),
    "low disk, no rule": (ALL, "a", 9999, LOW_DISK, Ship(A, B, B, is_due=True)),
    "all retired": (Terms(()), "a,b", 9999, {}, Wait((), (), "no_sinks")),
    "in grace": (EITHER, "a", 149, {}, Ship(A, B, B, is_due=True, grace_ends_us=150)),
    "grace over": (EITHER, "a", 150, {}, Free(A, B)),
    "no grace if all have it": (EITHER, "a,b", 100, {}, Free(AB, ())),
    "low disk ends the grace": (EITHER, "a", 100, LOW_DISK, Free(A, B)),
    "low disk, rule unmet": (EITHER, "", 9999, LOW_DISK, Ship((), AB, AB, is_due=True)),
    "grace not begun": (
        EITHER,
        "a",
        9999,
        LOW_DISK | {"held_us": 0},
        Ship(A, B, B, is_due=True, grace_ends_us=math.inf),
    ),
    "zero grace": (structs.replace(EITHER, grace_us=0), "a", 0, {"held_us": 0}, Free(A, B)),
    "kept": (KEEP, "a,b", 9999, {}, Wait(AB, (), "kept")),
    "kept skips nobody": (KEEP, "a", 9999, LOW_DISK, Ship(A, B, B)),
    "kept, restored": (KEEP, "a,b?", 9999, {}, Wait(AB, (), "kept")),
    "kept, unsound": (KEEP, "a,b,b!", 9999, {}, Wait(AB, (), "kept")),
    "restored": (ALL, "a,b?", 9999, {}, Ship(A, B, B, is_due=True)),
    "restored meets no rule": (EITHER, "a?", 9999, {}, Ship((), AB, AB, is_due=True)),
    "delayed new file": (DELAYED, "", 9999, {}, Ship((), AB, AB)),
    "in delay": (DELAYED, "a,b", 119, {}, Wait(AB, (), "delay", 120)),
    "delay over": (DELAYED, "a,b", 120, {}, Free(AB, ())),
    "low disk keeps the delay": (DELAYED, "a,b", 119, LOW_DISK, Wait(AB, (), "delay", 120)),
    "delay over, one lacks it": (DELAYED, "a", 120, {}, Ship(A, B, B, is_due=True)),
    "grace, then delay": (EITHER_DELAYED, "a", 149, {}, Ship(A, B, B, grace_ends_us=150)),
    "skipped, in delay": (EITHER_DELAYED, "a", 150, {}, Wait(A, B, "delay", 180)),
    "deferred": (ALL, "a,b", 100, DEFERRED, Wait(AB, (), "deferred", 2_000_100)),
    "deferred still ships": (ALL, "a", 100, DEFERRED, Ship(A, B, B, is_due=True)),
    "delay before deferral": (DELAYED, "a,b", 100, DEFERRED, Wait(AB, (), "delay", 120)),
    "unsound": (ALL, "a,b,b!", 100, {}, Ship(AB, (), (), recheck=B, is_due=True)),
    "unsound, other skipped": (EITHER, "a,a!", 150, {}, Ship(A, B, (), recheck=A, is_due=True)),
    "unsound, in delay": (DELAYED, "a,b,b!", 119, {}, Wait(AB, (), "delay", 120)),
    "all unsound, delay over": (DELAYED, "a,b,a!,b!", 120, {}, Ship(AB, (), (), recheck=AB)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict(case):
    terms, holders, now_us, others, expected = CASES[case]
    inputs = {"held_us": 100, "now_us": now_us, "is_disk_low": False} | others
    assert policy.decide(terms, Holders.decode(holders), **inputs) == expected


def test_a_watch_gives_its_terms():
    watch = Watch(b"/out", AB, rule=EITHER.rule, grace_s=2, delete_after_s=3)
    assert Terms.of(watch) == Terms(AB, EITHER.rule, grace_us=2_000_000, delay_us=3_000_000)
    assert not Terms.of(Watch(b"/out", AB)).frees
    assert not Terms.of(structs.replace(watch, delete_after_s=1e-9)).frees_at_once


RULES = [None, *map(release_rules.parse, ["a", "a or b", "a and (b or c)", "2 of (a, b, c)"])]
times = st.integers(0, 6)
some_sinks = st.frozensets(st.sampled_from("abcd"))


@st.composite
def situations(draw):
    terms = Terms(
        ("a", "b", "c"), draw(st.sampled_from(RULES)), draw(times), draw(st.none() | times)
    )
    rarely = st.just(frozenset()) | some_sinks
    holders = Holders.of(frozenset("abcd") - draw(some_sinks), restored=draw(rarely))
    for sink in draw(rarely):
        holders = holders.with_unsound(sink)
    return {
        "terms": terms,
        "holders": holders,
        "held_us": draw(times),
        "now_us": draw(st.integers(0, 14)),
        "is_disk_low": draw(st.booleans()),
        "writers_left_s": draw(st.sampled_from([0, 0, 1e-6])),
    }


def may_be_freed(terms, holders, held_us, now_us, is_disk_low, writers_left_s):
    """The manual's conditions, written out without the policy's help."""

    def has_passed(length_us):
        return length_us == 0 or (held_us > 0 and now_us - held_us >= length_us)

    confirmed = holders.confirmed & set(terms.sinks)
    is_grace_over = has_passed(terms.grace_us) or (is_disk_low and held_us > 0)
    is_rule_met = terms.rule is not None and terms.rule.holds(confirmed)
    return (
        (confirmed == set(terms.sinks) or (is_rule_met and is_grace_over))
        and terms.delay_us is not None
        and has_passed(terms.delay_us)
        and not writers_left_s
        and not confirmed & holders.unsound
    )


def is_free(situation, **changes):
    return isinstance(policy.decide(**situation | changes), Free)


@given(situations())
def test_a_file_is_freed_exactly_when_every_condition_holds(situation):
    assert is_free(situation) == may_be_freed(**situation)


@given(situations())
def test_a_restored_sink_frees_no_more_than_one_that_never_had_the_file(situation):
    without = structs.replace(situation["holders"], restored=frozenset())
    assert is_free(situation) == is_free(situation, holders=without)


@given(situations())
def test_time_and_a_low_disk_never_take_a_release_back(situation):
    if is_free(situation):
        assert is_free(situation, now_us=situation["now_us"] + 1)
        assert is_free(situation, is_disk_low=True)


@given(situations())
def test_a_wait_lasts_until_its_time_and_a_delay_no_longer(situation):
    verdict = policy.decide(**situation)
    if isinstance(verdict, Wait) and verdict.reason == "delay" and verdict.until_us < math.inf:
        assert not is_free(situation, now_us=verdict.until_us - 1)
        later = policy.decide(**situation | {"now_us": verdict.until_us})
        assert getattr(later, "reason", "") != "delay"


@given(situations())
def test_no_sink_is_skipped_unless_the_rule_holds_and_the_file_is_to_be_freed(situation):
    terms, verdict = situation["terms"], policy.decide(**situation)
    assert sorted(verdict.held_by + verdict.lacking) == list(terms.sinks)
    if verdict.lacking != getattr(verdict, "to", ()):
        assert terms.frees and terms.rule.holds(situation["holders"].confirmed)
        assert policy.rule_holds(terms, situation["holders"])


@given(situations())
def test_with_a_delay_only_a_shipment_of_a_file_that_is_soundly_held_may_free_it(situation):
    verdict, delay_us = policy.decide(**situation), situation["terms"].delay_us
    if isinstance(verdict, Ship) and verdict.is_due and delay_us != 0:
        assert set(verdict.held_by) - situation["holders"].unsound
        assert situation["now_us"] >= situation["held_us"] + delay_us
