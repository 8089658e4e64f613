"""The visit of a carried disk, in a node whose work the test performs step by step."""

from random import Random

import pytest

from bus.clock import Clock
from bus.signed_streams import Topic
from tests.support import KEY, shipment
from xfer.base.actions import Work
from xfer.base.errors import XferError
from xfer.base.ranges import Ranges
from xfer.base.worker_lanes import lane_kind
from xfer.config.home import Home
from xfer.config.model import Config, Peer
from xfer.formats.events import Asked
from xfer.ledger.fold import Fact
from xfer.ledger.ledger_store import LedgerStore
from xfer.runtime.node import Node
from xfer.runtime.tasks.carry import DiskVisit


@pytest.fixture
def node(tmp_path):
    home = Home(tmp_path / "home", "archive")
    node = Node(
        home=home,
        ledger_store=LedgerStore(home),
        clock=Clock(),
        random=Random(0),
        on_link_up=print,
        on_unexpected=None,
    )
    node.configure(Config("archive"), {"summit": Peer(KEY.public, disk=True)}, with_watches=False)
    return node


def run(node, stalls=lambda work: False):
    """Perform work until there is none. Returns the work that was stalled."""
    stalled = []
    while effects := node.drain():
        for work in (effect for effect in effects if isinstance(effect, Work)):
            stalled.append(work) if stalls(work) else work.perform()()
    return stalled


def test_a_disk_that_hangs_holds_up_the_next_only_until_its_visit_is_abandoned(node, tmp_path):
    hung = DiskVisit(node, tmp_path / "hung", "summit", print)
    [stuck] = run(node, lambda work: lane_kind(work.lane) == "carry")
    with pytest.raises(XferError, match="another disk"):
        DiskVisit(node, tmp_path / "good", "summit", print)
    hung.abandon()
    good = DiskVisit(node, tmp_path / "good", "summit", print)
    assert not run(node, lambda work: work.lane == stuck.lane)
    assert good.tally.is_synced and (tmp_path / "good/xfer-archive+summit/load").exists()
    stuck.perform()()
    run(node)
    assert hung.tally.is_done and not hung.tally.is_synced and not (tmp_path / "hung").exists()


def test_a_disk_that_cannot_be_written_is_reported_and_is_not_called_safe(node, tmp_path):
    (tmp_path / "file").touch()
    reports = []
    visit = DiskVisit(node, tmp_path / "file", "summit", reports.append)
    run(node)
    assert visit.tally.is_done and not visit.tally.is_synced
    assert [report.text[:10] for report in reports] == ["cannot use"]


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_a_question_is_answered_only_once_the_unloading_is_over(node, tmp_path, is_abandoned):
    def is_answered():
        return any(b" unknown " in file.read_bytes() for file in node.home.log.rglob("*.log"))

    visit = DiskVisit(node, tmp_path, "summit", print)
    [listing] = run(node, lambda work: getattr(work.call, "__name__", "") == "jars")
    asked = Asked(shipment(), "archive", 1, Ranges([0]))
    node.on_fact(Fact(Topic("summit", ("archive",)), "summit", asked, None))
    run(node)
    assert not is_answered()
    visit.abandon() if is_abandoned else listing.perform()()
    run(node)
    assert is_answered()
