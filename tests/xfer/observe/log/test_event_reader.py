import time

import pytest

from bus.signed_streams import Topic
from tests.support import shipment
from tests.xfer.observe.logs import ONE, START_US, Logs, file
from xfer.base.errors import UsageError
from xfer.base.times import parse_time
from xfer.formats import events as ev
from xfer.observe.log import time_order
from xfer.observe.log.event_reader import EventFilter, events

TWO = shipment(START_US + 1)


@pytest.fixture
def logs(tmp_path):
    return Logs(tmp_path)


def verbs(logs, last=None, **only):
    return " ".join(line.verb for line in events(logs.home, EventFilter(**only), last=last))


def following(logs, only=EventFilter()):  # noqa: B008
    deadline = time.monotonic() + 60
    return events(logs.home, only, last=0, follow=True, stop=lambda: time.monotonic() > deadline)


def test_filters_combine_and_the_last_are_counted_after_them(logs):
    logs.say("summit", ev.Planned(ONE, ("archive",), "xxh3"), file(b"a.fits"), file(b"b", 1))
    logs.say("archive", ev.Refused(ONE, 1, b"b", "no"), ev.Receipt(ONE, "", b"/in", ""))
    logs.say("summit", ev.Failed(b"c.fits", b"/out/c.fits", f"x shipment={ONE} index=0"))
    logs.say("base", ev.Relayed(TWO, "summit", 1, ("archive",)))
    assert verbs(logs) == "planned file file refused receipt failed relayed"
    assert verbs(logs, 3) == "receipt failed relayed"
    assert verbs(logs, 1, verbs=("file", "refused")) == "refused"
    assert verbs(logs, nodes=("archive", "base"), shipments=(ONE,)) == "refused receipt"
    assert verbs(logs, paths=(b"*.fits",)) == "planned file receipt failed"
    assert verbs(logs, paths=(b"b",)) == "planned file refused receipt"
    between = {"since_us": START_US + 2_000_000, "until_us": START_US + 3_000_000}
    assert verbs(logs, **between) == "refused receipt failed"


def test_the_last_events_are_the_end_of_them_all(logs):
    for n in range(30):
        logs.say("ab"[n % 2], *(ev.Noted(f"{n}.{i}" * (1 + 9000 * (i == 7))) for i in range(20)))
    every = list(events(logs.home))
    assert len(every) == 600
    for last in (0, 1, 333, 9999):
        assert list(events(logs.home, last=last)) == every[max(0, 600 - last) :]


@pytest.mark.parametrize("has_hints", [True, False])
def test_following_shows_each_event_once_whatever_befalls_the_files(logs, monkeypatch, has_hints):
    if not has_hints:
        monkeypatch.setattr(
            time_order, "_changed_paths", lambda _: iter(lambda: time.sleep(0.01), 0)
        )
    first = logs.say("summit", ev.Noted("old"))
    whole, (_, torn) = first.read_bytes(), logs.batch("summit", ev.Noted("torn"))
    first.write_bytes(whole + torn[:-30])
    lines = following(logs)

    def shows(text):
        assert next(lines).fields["text"] == text.encode()

    logs.say("base", ev.Noted("another chain"))
    shows("another chain")
    first.write_bytes(whole + torn)
    shows("torn")
    whole, (_, holed) = whole + torn, logs.batch("summit", ev.Noted("holed"))
    first.write_bytes(whole + bytes(40) + holed[40:])
    logs.say("base", ev.Noted("meanwhile"))
    shows("meanwhile")
    with first.open("r+b") as opened:
        opened.write(whole + holed)
    shows("holed")
    logs.restart()
    logs.say("summit", ev.Noted("a new stream"))
    first.unlink()
    shows("a new stream")
    logs.say("far", ev.Noted("a new topic"), topic=Topic("far", ("archive",)), skew_s=-9999)
    shows("a new topic")


def test_following_a_file_begins_with_its_plan_in_a_home_that_had_no_log(logs):
    lines = following(logs, EventFilter(paths=(b"a",)))
    logs.say("summit", ev.Planned(ONE, ("archive",), "xxh3"), ev.Failed(b"a", b"/out/a", "busy"))
    assert next(lines).verb == "failed"
    logs.say("summit", ev.Planned(TWO, ("archive",), "xxh3"), file(b"b", 0, TWO), file(b"a"))
    logs.say("archive", ev.Received(TWO, "summit", 1), ev.Received(ONE, "summit", 1))
    shown = [next(lines) for _ in range(3)]
    assert [line.verb for line in shown] == ["planned", "file", "received"]
    assert {line.fields["shipment"] for line in shown} == {ONE.encode()}


def test_times_are_read_as_people_type_them():
    ago_s = {
        "2027-01-15 07:00": 3600,
        "2027-01-15t07:00:00.000000z": 3600,
        "2027-01-15 07:00 UTC": 3600,
        "2027-01-15T09:00+02:00": 3600,
        "07:30": 1800,
        "2027-01-15": 8 * 3600,
        " Yesterday": 32 * 3600,
        "10m": 600,
        "-2h": 7200,
        "10 minutes ago": 600,
    }
    assert {text: (START_US - parse_time(text, START_US)) / 1e6 for text in ago_s} == ago_s
    for text in ("2027", "", "soon", "2027-13-01"):
        with pytest.raises(UsageError, match="is not a time"):
            parse_time(text, START_US)


def test_a_filter_that_names_nothing_is_refused(logs):
    with pytest.raises(UsageError, match="'x' does not name a shipment"):
        verbs(logs, shipments=("x",))
    with pytest.raises(UsageError, match="Give a path, a glob, a digest or a shipment"):
        verbs(logs, paths=(b"",))
