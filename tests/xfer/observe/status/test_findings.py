import msgspec
import pytest

from bus import signed_streams
from bus.clock import Clock
from bus.signed_streams import Chain, Position, Topic
from tests.support import KEY, TOPIC, shipment
from xfer.config import model
from xfer.config.model import Limits
from xfer.formats import event_lines, events
from xfer.ledger import checkpoint
from xfer.ledger.fold import REPORT_BYTES, Ledger
from xfer.observe.status import findings
from xfer.observe.status.disks import DiskFillRates
from xfer.observe.status.monitor_reports import MonitorReports
from xfer.observe.status.snapshot import Backlog, DiskStatus, PeerStatus, QueueStatus, Snapshot

TIME = "2027-01-01T00:00:00.000000Z"
TO_NOC = Topic("summit", ("noc",))
HOUR_US = 3600 * 1_000_000


def fold(ledger, author, topic, *said):
    lines = "".join(event_lines.to_line(TIME, author, event) for event in said).encode()
    start = Position("00000000000001-00000000")
    ledger.fold(signed_streams.seal(Chain(topic, author), start, lines, TIME, KEY))


def clock_at(now_s=0.0):
    clock = Clock()
    clock.now_s, clock.utc_us = now_s, 0
    return clock


def breaches(snapshot):
    return [each.check for each in findings.of(snapshot, Limits()) if each.is_breach]


def reported(snapshot_at, seconds):
    clock, posts = clock_at(), []
    reports = MonitorReports(Ledger("summit"), clock, posts.append)
    for clock.now_s in range(0, seconds, 10):
        reports.tick(("noc",), lambda: snapshot_at(clock.now_s))
    return [post.events[0] for post in posts]


def heard(author, topic, text):
    fold(ledger := Ledger("noc"), author, topic, events.Reported(text))
    return MonitorReports(ledger, clock_at(), print).heard({author: model.Peer(KEY.public)})


@pytest.mark.parametrize(
    ("peer_at", "count"),
    [
        (lambda s: PeerStatus("base", "up", silent_s=s % 7), 24),
        (lambda s: PeerStatus("base", "up", sent_bytes=s), 288),
        (lambda s: PeerStatus("base", "up" if s % 20 else "down"), 297),
    ],
    ids=["idle", "busy", "flapping"],
)
def test_a_day_of_reports_is_bounded(peer_at, count):
    assert len(reported(lambda s: Snapshot("summit", s, peers=[peer_at(s)]), 86400)) == count


def test_a_hubs_report_is_cut_to_fit():
    hub = Snapshot("summit", 0, peers=[PeerStatus(f"ship{n}", "up") for n in range(2000)])
    (event,) = reported(lambda _: hub, 20)
    assert len(event.status) <= REPORT_BYTES
    assert heard("summit", TO_NOC, event.status)[0].peers[:100] == hub.peers[:100]


def test_no_node_reports_for_another_and_nonsense_is_passed_over():
    forged = msgspec.json.encode(Snapshot("archive", 1, network=[Snapshot("mirror", 1)]))
    assert heard("summit", TO_NOC, forged) == [Snapshot("summit", 1)]
    assert heard("relay", TO_NOC, forged) == heard("summit", TOPIC, forged) == []
    deep = b'{"network":[' * 5000
    for text in (b"\xff", b"[]", deep, b'{"node":"summit","taken_us":1%b}' % (b"0" * 400)):
        assert heard("summit", TO_NOC, text) == []


@pytest.mark.parametrize(("hours", "expected"), [(1.2, []), (1.3, ["report"]), (-1, ["report"])])
def test_a_monitor_misses_a_report(hours, expected):
    report = Snapshot("summit", int((10 - hours) * HOUR_US))
    assert breaches(Snapshot("noc", 10 * HOUR_US, network=[report])) == expected


def test_a_disk_that_fills_is_a_breach_once_that_is_a_trend():
    filling = DiskFillRates()

    def after(seconds, free_bytes):
        disk = DiskStatus("/data", total_bytes=10**6, free_bytes=free_bytes, used_percent=50)
        (disk,) = filling.follow([disk], seconds)
        return disk.full_in_s, breaches(Snapshot("summit", 0, disks=[disk]))

    assert after(0, 100_000) == (None, [])
    assert after(10, 99_000) == (990, [])
    assert after(100, 90_000) == (900, ["disk_full_in"])
    assert after(1000, 90_000) == (None, [])


def test_a_restored_sink_is_a_breach_and_what_has_left_a_relay_is_not():
    old = Backlog(1, 1, age_s=1e6)
    for age_s, expected in ((1, []), (1e6, ["waiting"])):
        queue = QueueStatus("summit", "archive", old, packets=1, packet_age_s=age_s)
        assert breaches(Snapshot("base", 0, queues=[queue])) == expected
    restored = QueueStatus("summit", "archive", restored="its log has lost receipts")
    assert breaches(Snapshot("summit", 0, queues=[restored])) == ["restored"]


def test_absurd_sizes_from_an_origin_still_fit_a_checkpoint():
    ledger, most = Ledger("archive"), (1 << 63) - 1
    for name in map(shipment, range(1, 5)):
        plan = events.Planned(name, ("archive", "stranger"), "xxh3", status="nonsense")
        fold(ledger, "summit", TOPIC, plan, events.Packed(name, "digest", most, most))
        fold(ledger, "archive", TOPIC, events.Receipt(name, "digest", b"/in", "marker"))
    assert list(ledger.flows.by_origin["summit"]) == ["archive"]
    assert checkpoint.encode(ledger) and not ledger.flows.by_origin["summit"]["archive"].open


@pytest.mark.parametrize(("silent_s", "expected"), [(3, "link_version"), (3600, "silent")])
def test_another_link_version_is_a_breach_only_while_the_peer_is_heard(silent_s, expected):
    peer = PeerStatus("archive", "down", silent_s=silent_s, link_version=1)
    (finding,) = findings.of(Snapshot("summit", 0, peers=[peer]), Limits())
    assert (finding.check, finding.is_breach) == (expected, True)


def test_files_behind_a_relay_of_another_version_do_not_suggest_retiring_their_sink():
    peers = [
        PeerStatus("archive", "unreachable", via=("base",)),
        PeerStatus("base", "down", silent_s=3, link_version=1),
    ]
    queue = QueueStatus("summit", "archive", Backlog(1, 1, age_s=1e6))
    found = findings.of(Snapshot("summit", 0, peers=peers, queues=[queue]), Limits())
    by_check = {finding.check: finding.describe() for finding in found}
    assert by_check["waiting"].endswith("base speaks another link version.")
    assert "Upgrade xfer on base" in by_check["link_version"]
    assert "retire" not in "".join(by_check.values())
