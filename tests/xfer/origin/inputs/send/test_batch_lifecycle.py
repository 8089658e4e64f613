"""Which batches of a send are surveyed, and what is shipped of those that are not."""

from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec import structs

from bus.signed_streams import Topic
from tests.support import KEY, header, scan, write
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.survey_packet import write_survey
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.origin.inputs.send.batch_lifecycle import SendBatch
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.origin.inputs.send.progress import SendProgress
from xfer.origin.ship import packing
from xfer.sink.stores.directory import compare
from xfer.sink.stores.directory.inbox import Inbox


class Send:
    """Real inboxes answer its surveys. Its shipments are only noted."""

    def __init__(self, root, *sinks):
        self.root, self.settings = root, packing.ShipmentSettings(Topic("summit", sinks), "xxh3")
        self.progress = SendProgress(
            SendJob(paths=(), sinks=sinks), self.settings.topic, print, print
        )
        self.load, self.sent_to, self.first_answers = Counter(), set(), {}
        self.surveyor, self.orders = self, []
        self.earlier_receipts = SimpleNamespace(may_exist=lambda: False)
        self.shipper = SimpleNamespace(ship=self.orders.append)

    def ask(self, settings, sinks, entries, on_answer):
        first = structs.replace(header(), purpose="survey")
        self.packet = Packet(write_survey(first, KEY, list(entries)))
        self.on_answer = on_answer

    def check_inbox(self, sink, answer, then):
        then()

    def clear_of_inboxes(self, originals):
        return [True] * len(originals)

    def review(self):
        pass

    def batch(self, *paths, attempt=0):
        """Returns the sinks that were asked, and what each is sent in full."""
        found = [o for o in scan(*(self.root / "out").iterdir()) if o.path.decode() in paths]
        batch = SendBatch(self, found, attempt)
        asked = list(batch.unanswered)
        for sink in asked:
            inbox = Inbox(self.root / sink, sink)
            inbox.create()
            self.on_answer(sink, compare.survey(inbox, PathOwnersIndex(None), self.packet))
        self.orders.clear()
        batch.order()
        sent = {}
        for order in self.orders:
            for sink in set(order.plan.to) - set(order.plan.compare):
                sent.setdefault(sink, []).extend(o.path.decode() for o in order.packer.originals())
        return asked, sent


@pytest.fixture
def root(tmp_path):
    for name in ("new/d/a", "new/b", "new/c", "newer/e"):
        write(tmp_path / "out" / name)
    return tmp_path


def test_nothing_is_asked_about_what_lies_in_a_directory_that_the_sink_lacked(root):
    send = Send(root, "archive")
    assert send.batch("new/d/a") == (["archive"], {"archive": ["new/d/a"]})
    asked, sent = send.batch("new/b", "new/c")
    assert not asked and sorted(sent["archive"]) == ["new/b", "new/c"]


def test_a_batch_that_reaches_beyond_it_is_surveyed(root):
    send = Send(root, "archive")
    write(root / "archive/newer/e")
    send.batch("new/d/a")
    assert send.batch("new/b", "newer/e") == (["archive"], {"archive": ["new/b"]})


def test_a_resumed_send_is_surveyed_beside_the_directory_that_is_still_missing(root):
    send = Send(root, "archive")
    write(root / "archive/new/b")
    send.batch("new/d/a")
    assert send.batch("new/b", "new/c") == (["archive"], {"archive": ["new/c"]})


def test_a_retry_is_surveyed_since_this_send_may_have_delivered_its_file(root):
    send = Send(root, "archive")
    send.batch("new/b")
    write(root / "archive/new/b")
    assert send.batch("new/b", attempt=1) == (["archive"], {})


@pytest.mark.parametrize("is_given_up", [False, True])
def test_no_sink_is_made_late_by_an_answer_that_another_never_gave(root, is_given_up):
    send = Send(root, "archive", "mirror")
    write(root / "mirror/new/b")
    send.batch("new/c")
    send.progress.tally.sinks["archive"].given_up = is_given_up
    batch = SendBatch(send, [o for o in scan(root / "out/new") if o.path == b"new/b"], 0)
    assert not batch.answers and "mirror" in batch.unanswered
