"""A repairer whose work is done at once, with stand-ins for the shipper and the other sinks."""

import os
from collections import deque
from hashlib import sha256
from types import SimpleNamespace

import pytest

from bus.clock import Clock
from bus.signed_streams import Topic
from tests.support import write
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import UsageError, XferError
from xfer.formats.events import Displaced, Planned
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.fs.paths import status_from
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.shipped_files import LoggedShipment, ShippedFile
from xfer.repair.job_and_tally import AuditJob, RepairTally
from xfer.repair.query_client import Unanswered
from xfer.repair.repairer import Repairer

CONTENT = b"the logged bytes"
SIZE = len(CONTENT)
SERVED = [(memoryview(CONTENT), ())]


class Rig:
    def __init__(self, root):
        self.root, self.clock, self._work = root, Clock(), deque()
        self.orders, self.questions, self.gates, self.cancelled = deque(), deque(), [], []
        self.retired, self.runner = set(), Runner(self._work.append)
        shipper = SimpleNamespace(
            ship=self.orders.append,
            cancel=lambda order, _: self.cancelled.append(order),
            set_gate=lambda order, _, is_closed: is_closed or self.gates.append(order),
        )
        context = SimpleNamespace(
            origin=SimpleNamespace(shipper=shipper, troubles={}),
            asker=SimpleNamespace(of=lambda _: []),
            reach=self._reach,
            clock=self.clock,
        )
        operation = SimpleNamespace(
            job=AuditJob(sink="archive", timeout_s=60),
            topic=Topic("summit", ("archive",)),
            context=context,
            runner=self.runner,
            tally=RepairTally(),
            ask=self._ask,
        )
        self.repairer = Repairer(operation)

    def _reach(self, sink):
        if sink in self.retired:
            raise UsageError("retired")

    def _ask(self, sink, asks, wanted):
        self.questions.append((sink, Future()))
        return self.questions[-1][1]

    def file(self, *holders, size=SIZE, moved_to=b""):
        shipped = LoggedShipment(Planned("summit/old", holders, "sha256"), {}, set(), moved_to)
        return ShippedFile(
            shipped=shipped,
            version="old",
            path=b"a",
            source=bytes(self.root / "a"),
            kind="file",
            status=status_from(f"1:{size}:0:0:100644:0"),
            digest=sha256(CONTENT).digest(),
            holders=Holders.of(["archive", *holders]),
            name=b"a",
            patterns=set(),
        )

    def repair(self, file):
        self.outcomes = self.runner.spawn(self.repairer.repair([file]))
        self.run()

    def run(self):
        while self._work:
            self._work.popleft().perform()()

    def answer(self, sink, answer):
        asked, future = self.questions.popleft()
        assert asked == sink
        future.fail(answer) if isinstance(answer, Exception) else future.give(answer)
        self.run()

    def close(self, is_confirmed=True):
        order = self.orders.popleft()
        if is_confirmed:
            order.observer.delivered("archive", order.packer.originals(), [])
        order.client.closed(order, None)
        self.run()
        return order

    def outcome(self):
        assert not (self.orders or self.questions)
        return self.outcomes.result()[b"a"]


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def test_a_repair_from_the_original_ranks_as_the_old_version_and_frees_nothing(rig):
    write(rig.root / "a", CONTENT)
    rig.repair(rig.file("mirror"))
    order = rig.close()
    assert (order.plan.to, order.plan.restores, order.plan.source) == (("archive",), "old", b"")
    assert not order.release.delete
    assert rig.outcome() == (True, "repaired from the original")


def test_an_original_is_found_where_it_was_moved_to(rig):
    write(rig.root / "done/a", CONTENT)
    rig.repair(rig.file(moved_to=os.fsencode(rig.root / "done")))
    rig.close()
    assert rig.outcome() == (True, "repaired from the original")


def test_a_changed_original_is_not_sent_and_the_other_holders_are_asked_in_turn(rig):
    write(rig.root / "a", CONTENT.upper())
    rig.repair(rig.file("tape", "mirror"))
    assert not rig.orders
    rig.answer("mirror", ["damaged"])
    rig.answer("tape", SERVED)
    rig.close()
    assert rig.outcome() == (True, "repaired from tape")


def test_a_failure_gives_the_reason_for_each_source(rig):
    rig.retired.add("tape")
    rig.repair(rig.file("mirror", "tape"))
    rig.answer("mirror", ["missing"])
    assert rig.outcome() == (
        False,
        "not repaired: the original is gone or changed; mirror does not have it; "
        "tape is retired, or no longer a peer",
    )


def test_a_sink_that_did_not_answer_is_not_asked_again(rig):
    rig.repair(rig.file("mirror"))
    rig.answer("mirror", Unanswered("mirror: it does not answer"))
    rig.repair(rig.file("mirror"))
    assert rig.outcome()[1].endswith("; mirror: it does not answer")


def test_a_file_is_not_repaired_until_the_sink_confirms_it(rig):
    write(rig.root / "a", CONTENT)
    rig.repair(rig.file())
    assert not rig.outcomes.is_done()
    rig.close(is_confirmed=False)
    assert rig.outcome() == (False, "not repaired: it was cancelled")


def test_the_operator_is_told_where_the_damaged_copy_is_kept(rig):
    write(rig.root / "a", CONTENT)
    rig.repair(rig.file())
    rig.orders[0].observer.displaced("archive", Displaced("summit/new", 0, b"a", b"a.1", False))
    rig.close()
    assert rig.outcome() == (True, "repaired from the original; what was there is kept as a.1")


def test_a_repair_is_cancelled_once_it_has_made_no_progress_for_the_timeout(rig):
    write(rig.root / "a", CONTENT)
    rig.repair(rig.file())
    (order,) = rig.orders
    for passed_s, progresses in [(0, False), (59, True), (59, False), (1, False)]:
        assert not rig.outcomes.is_done()
        rig.clock.now_s += passed_s
        if progresses:
            order.observer.progressed("archive", 1)
        rig.repairer.tick()
        rig.run()
    assert rig.cancelled == [order]
    with pytest.raises(XferError, match="archive: no progress for 1m"):
        rig.outcomes.result()


def test_a_large_file_is_fetched_only_a_few_pieces_ahead_of_the_shipper(rig):
    rig.repair(rig.file("mirror", size=100 * PAYLOAD_BYTES))
    (order,) = rig.orders
    assert not order.is_at_hand(0)
    assert len(rig.questions) == 4 and not rig.gates
    rig.answer("mirror", SERVED)
    assert rig.gates == [order] and order.is_at_hand(0)
    assert not order.is_at_hand(1)
    rig.answer("mirror", ["damaged"])
    assert order.is_at_hand(1)
    rig.close(is_confirmed=False)
    assert rig.outcomes.result()[b"a"][1].endswith("mirror has only a damaged copy")
