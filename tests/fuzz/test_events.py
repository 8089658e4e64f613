"""An event line or a sealed batch is refused with BusError, or else comes back the same."""

import re
from hashlib import sha256

import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from bus import log_lines, signed_streams
from bus.errors import BusError
from tests import forging, support
from tests.forging import TIME
from tests.fuzz.mutation import edits, many, mutated
from tests.fuzz.strategies import any_event
from tests.support import KEY, TOPIC
from xfer.base.ranges import Ranges
from xfer.formats import event_lines, events
from xfer.ledger import checkpoint
from xfer.ledger.fold import Ledger

SHIPMENT = support.shipment()
some_event = any_event(["summit", "archive"], shipment=st.just(SHIPMENT))


def written(event):
    return event_lines.to_line(TIME, "summit", event).removesuffix("\n")


@many
@given(some_event, edits)
def test_a_changed_line(original, edits):
    text = mutated(written(original).encode(), edits).decode(errors="surrogateescape")
    try:
        line = log_lines.parse(text)
        read = event_lines.from_line(line)
    except BusError:
        event("refused")
        return
    event("accepted")
    assert log_lines.parse(str(line)) == line
    if read is not None:
        assert event_lines.from_line(log_lines.parse(written(read))) == read


def signed_again(text):
    signed = text.rpartition(b" signature=")[0]
    signature = KEY.sign(b"xfer events", sha256(signed).digest())
    return b"%b signature=%b\n" % (signed, signature.hex().encode())


@many
@given(st.lists(some_event, min_size=1, max_size=2), edits)
def test_a_changed_batch_signed_again(said, edits):
    author = forging.Author("summit", KEY)
    plan = author.batch(TOPIC, events.Planned(SHIPMENT, ("archive",), "xxh3"))
    text = signed_again(mutated(author.batch(TOPIC, *said).text, edits))
    try:
        (batch,) = signed_streams.batches(text)
    except BusError:
        event("refused")
        return
    event("accepted")
    assert list(signed_streams.batches(plan.text + text + plan.text)) == [plan, batch, plan]
    assert signed_streams.sealed_length(text + plan.text[:-1]) == len(text) == len(batch.text)
    for line in text.decode().split("\n")[:-1]:
        assert line.split(" ")[1] == batch.chain.author and not re.search(
            f"[{log_lines.UNSAFE}]", line
        )
    ledger = Ledger("archive")
    ledger.fold(plan)
    ledger.fold(batch)
    assert checkpoint.encode(ledger)


@many
@given(edits)
def test_no_changed_batch_is_accepted(edits):
    batch = forging.Author("summit", KEY).batch(TOPIC, events.Noted("a b"), events.Started())
    if (text := mutated(batch.text, edits)) != batch.text:
        with pytest.raises(BusError):
            list(signed_streams.batches(text))


spans = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5)), max_size=8)


def with_model(spans):
    ranges = Ranges.parse(",".join(f"{start}-{start + more}" for start, more in spans))
    return ranges, {n for start, more in spans for n in range(start, start + more + 1)}


@many
@given(spans.map(with_model), spans.map(with_model))
def test_ranges_in_any_order_are_sets(one, other):
    (a, of_a), (b, of_b) = one, other
    for ranges, model in (
        (a, of_a),
        (a | b, of_a | of_b),
        (a - b, of_a - of_b),
        (a & b, of_a & of_b),
    ):
        assert ranges == Ranges(model) and list(ranges) == sorted(model)


@many
@given(edits)
def test_changed_ranges(edits):
    try:
        ranges = Ranges.parse(mutated(b"0-59,64,70-71", edits).decode(errors="replace"))
    except ValueError:
        return
    assert Ranges.parse(str(ranges)) == ranges and len(ranges) <= 10**15
