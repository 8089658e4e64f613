"""The stager over a real log and table. The test says when each job runs."""

from bus import signed_streams
from bus.clock import Clock
from bus.log_lines import timestamp
from bus.signed_streams import Chain, Position, Topic
from tests.support import KEY, TOPIC, shipment
from xfer.base.actions import Post, Work
from xfer.base.ranges import Ranges
from xfer.config.model import Stage
from xfer.formats.event_lines import to_line
from xfer.formats.events import Entered, Planned, Queued
from xfer.ledger.fold import Ledger, OpenShipment
from xfer.ledger.indexes.stage_statuses import StageStatusIndex
from xfer.ledger.log.log_files import LogFiles
from xfer.sink.pipeline.operator_view import entries
from xfer.sink.pipeline.requests import EntrySelection
from xfer.sink.pipeline.scheduler import PipelineScheduler
from xfer.sink.pipeline.step_builder import PreparedStage
from xfer.sink.pipeline.step_interface import Step

CHAIN = Chain(TOPIC, "archive")


class Noting(Step):
    def __init__(self, name, takes_sets, ran):
        self.name, self.takes_sets, self.ran = name, takes_sets, ran

    def run(self, files):
        self.ran.append((self.name, "".join(f.path.decode() + "!" * f.shoved for f in files)))
        if files[0].path == b"?":
            raise KeyError("a library's own")


class Rig:
    def __init__(self, home, parallel=2):
        self.log, self.ledger, self.clock = LogFiles(home / "log"), Ledger("archive"), Clock()
        self.statuses = StageStatusIndex(home / "index", self.log, "archive")
        self.actions, self.jobs, self.ran = [], [], []
        self.pipeline = PipelineScheduler(
            ledger=self.ledger,
            open_statuses=lambda: self.statuses,
            spawn=self.jobs.append,
            is_stopping=lambda: False,
            clock=self.clock,
            emit=self.actions.append,
        )
        for name in ("each", "all"):
            stage = Stage(name, (), name, (), 0, 1, 10, parallel)
            step = Noting(name, name == "all", self.ran)
            self.pipeline.steps[b"/in", name] = PreparedStage(stage, step, bool)

    def write(self, events):
        time = timestamp(self.clock.utc_us)
        text = "".join(to_line(time, "archive", event) for event in events).encode()
        start = self.ledger.positions.get(CHAIN, Position(shipment().split("/")[1]))
        self.log.append([batch := signed_streams.seal(CHAIN, start, text, time, KEY)])
        self.ledger.fold(batch)

    def enter(self, number, paths, **more):
        name, every = shipment(number), Ranges.below(len(paths))
        queued = [Queued(name, n, path.encode(), "00") for n, path in enumerate(paths)]
        self.write([*queued, Entered(name, b"/in", ("each", "all"), "xxh3", every, **more)])
        self.settle()

    def settle(self, seconds=1):
        self.clock.now_s += seconds
        self.clock.utc_us += seconds * 10**6
        self.pipeline.tick()
        while self.actions:
            action = self.actions.pop(0)
            if isinstance(action, Work):
                action.perform()()
            elif isinstance(action, Post):
                self.write(action.events)
                (action.then or int)()

    def finish(self, count=99):
        while self.jobs and (count := count - 1) >= 0:
            self.jobs.pop(0).perform()()
            self.settle()

    def letters(self):
        self.statuses.catch_up_with_files()
        return " ".join(entry.letters for entry in entries(self.statuses, EntrySelection()))


def test_a_set_is_taken_at_once_with_its_notice_last_and_again_only_if_shoved(tmp_path):
    rig, as_set = Rig(tmp_path), {"is_set": True, "notice": 3}
    rig.enter(1, "abcN", **as_set)
    assert rig.letters() == "p_ p_ w_ w_"
    rig.finish(2)
    assert rig.letters() == "cw cw p_ w_"
    rig.finish()
    once = [*(("each", path) for path in "abcN"), ("all", "abcN")]
    assert rig.ran == once and rig.letters() == "cc cc cc cc"
    rig.enter(1, "abcN", **as_set)  # As after a crash just before the receipt.
    rig.enter(2, "abcN", had=Ranges.below(4), **as_set)
    assert not rig.jobs
    rig.enter(3, "abcN", had=Ranges.below(4), shoved=True, **as_set)
    assert "c" not in rig.letters()
    rig.finish()
    assert rig.ran[-1] == ("all", "a!b!c!N!") and len(rig.ran) == 10


def test_the_end_of_an_older_versions_run_completes_nothing_of_the_newer(tmp_path):
    rig = Rig(tmp_path)
    rig.enter(1, "a")
    rig.enter(2, "a")
    assert len(rig.jobs) == 1
    rig.finish(1)
    assert rig.letters() == "p_"
    rig.finish()
    assert rig.ran == [("each", "a"), ("each", "a"), ("all", "a")]


def test_a_failure_backs_off_and_holds_up_only_its_own_set(tmp_path):
    rig = Rig(tmp_path, parallel=1)
    rig.enter(1, "?a", is_set=True)
    rig.enter(2, "b")
    rig.finish()
    assert rig.letters() == "w_ cw cc" and not rig.jobs
    rig.settle(10)
    rig.finish()
    assert rig.letters() == "e_ cw cc" and rig.ran.count(("each", "?")) == 2


def test_no_stage_touches_a_file_that_has_yet_to_lose_its_name_in_a_watch(tmp_path):
    rig, plan = Rig(tmp_path), Planned(shipment(), ("archive",), "xxh3", lent=b"/out/N_done")
    rig.ledger.shipments[shipment()] = OpenShipment(Topic("archive", ("archive",)), plan)
    rig.enter(1, "aN", is_set=True, notice=1)
    assert rig.letters() == "w_ w_"
    rig.ledger.shipments.clear()
    rig.settle()
    assert rig.letters() == "p_ w_"
