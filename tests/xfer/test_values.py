import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec import structs

from bus import log_lines
from bus.errors import BusError
from bus.keys import SecretKey
from bus.link.address import Address
from xfer.base import units
from xfer.base.errors import UsageError, XferError
from xfer.base.ranges import Ranges
from xfer.config.invitations import Invitation
from xfer.formats import event_lines, events
from xfer.fs.paths import check_path

TIME = "2027-01-01T00:00:00.000000Z"
numbers = st.sets(st.integers(0, 40))
VALUES = {
    bytes: st.binary(),
    str: st.text().map(log_lines.harmless),
    int: st.integers(0, (1 << 63) - 1),
    bool: st.booleans(),
    events.Names: st.lists(st.sampled_from(["a", "b.c"])).map(tuple),
    Ranges: numbers.map(Ranges),
    events.RangesBySink: st.dictionaries(st.sampled_from("ab"), numbers.map(Ranges)),
}
any_event = st.one_of(
    st.builds(kind, **{field.name: VALUES[field.type] for field in structs.fields(kind)})
    for kind in events.VERBS.values()
)


@given(any_event)
def test_every_event_comes_back_from_its_line(event):
    line = event_lines.to_line(TIME, "summit", event)
    assert event_lines.from_line(log_lines.parse(line.removesuffix("\n"))) == event


@given(st.binary(), st.binary(), st.binary(min_size=1))
def test_the_quick_file_line_is_the_ordinary_one(path, source, digest):
    event = events.File("s/1", 3, path, source, "file", 9, digest.hex(), "1:2")
    quick = event_lines.file_line(TIME, "s", event)
    assert quick == event_lines.to_line(TIME, "s", event)


@given(st.integers(0, 110), st.integers(0, 2), st.binary(max_size=2))
@example(0, 0, b"")
def test_the_quick_reading_of_a_file_line_is_the_ordinary_one(at, cut, put):
    event = events.File("s/1", 3, b"a", b"/b", "file", 9, "64", "1:2")
    text = event_lines.file_line(TIME, "s", event).encode()
    text = text[:at] + put + text[at + cut : -1]
    try:
        line = log_lines.parse(text.decode())
        ordinary = (line.time, event_lines.from_line(line))
    except (BusError, UnicodeError) as error:
        with pytest.raises(type(error)):
            event_lines.parse(text)
    else:
        assert event_lines.parse(text) == ordinary


def test_unknown_verbs_and_keys_are_passed_over():
    assert event_lines.from_line(log_lines.parse(f"{TIME} s teleported to=mars")) is None
    line = log_lines.parse(f"{TIME} s asked shipment=s/1 sink=a serial=1 packets=0 politely=yes")
    assert event_lines.from_line(line) == events.Asked("s/1", "a", 1, Ranges([0]))


@given(numbers, numbers, st.integers(0, 40))
def test_ranges_behave_as_sets(a, b, number):
    first, second = Ranges(a), Ranges(b)
    assert Ranges.parse(str(first)) == first and list(first) == sorted(a)
    assert (first | second, first - second, first & second) == tuple(
        map(Ranges, (a | b, a - b, a & b))
    )
    assert (number in first, len(first)) == (number in a, len(a))
    first.add(number)
    second.discard(number)
    assert (first, second) == (Ranges(a | {number}), Ranges(b - {number}))


@pytest.mark.parametrize(
    ("text", "seconds"), [("10s", 10), ("5M", 300), (" 2 d ", 172800), ("1.5h", 5400), ("30", 30)]
)
def test_durations_are_read_as_typed(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize(
    "path", [b"", b"/a", b"a/../b", b"a//b", b"./a", b"a/.XFER/b", b"a\0", b"a" * 4097]
)
def test_paths_that_could_leave_an_inbox_are_refused(path):
    with pytest.raises(XferError):
        check_path(path)


@given(st.integers(1, 96), st.sampled_from(["example.org", "::1"]))
def test_an_invitation_comes_back_whole_and_any_typo_is_noticed(place, host):
    invitation = Invitation.new("archive", Address(host, 7337), SecretKey(bytes(32)).public, 99)
    text = str(invitation)
    assert Invitation.parse(f" {text}\r\n") == invitation
    at = len(text) - place
    with pytest.raises(UsageError):
        Invitation.parse(text[:at] + "ab"[text[at] == "a"] + text[at + 1 :])


def test_a_number_that_no_index_could_store_makes_an_event_malformed():
    with pytest.raises(BusError, match="out of range"):
        event_lines.from_line(
            log_lines.parse(f"{TIME} s planned shipment=s/1 to=a algorithm=md5 packets={10**30}")
        )
