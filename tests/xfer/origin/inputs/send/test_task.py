import pytest

from tests.support import MIB, write
from xfer.formats import events
from xfer.origin.inputs import scan
from xfer.origin.inputs.send import task as module
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.origin.ship import pack_scheduler


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "out/a")


def said(summit):
    return " ".join(report.text for report in summit.reports)


def test_a_send_surveys_then_ships_and_is_done_only_with_the_receipt(summit, file):
    tally = summit.send(file).progress.tally
    summit.answer_surveys()
    (header,) = summit.take()
    assert not tally.is_done
    summit.confirm(header.shipment)
    assert tally.is_done and tally.sinks["archive"].delivered.files == 1 and not tally.problems


def test_a_copy_ships_nothing_that_the_sink_has(summit, file):
    tally = summit.send(file).progress.tally
    summit.answer_surveys(lacks=False)
    assert tally.is_done and tally.sinks["archive"].already_there.files == 1 and not summit.queued


def test_an_unanswered_survey_is_repeated_ever_more_rarely(summit, file):
    summit.send(file)
    repeated_at = []
    for second in range(20):
        repeated_at += [second] * len(summit.take())
        summit.wait(1)
    assert repeated_at == [0, 2, 6, 14]


def test_a_late_sink_is_sent_digests_and_delays_no_other(summit, file):
    summit.send(file, sinks=("archive", "mirror"))
    summit.answer_surveys("archive")
    summit.wait(0)
    assert not summit.events(events.Planned)
    summit.wait(2)
    assert [each[1:] for each in summit.queued] == [("archive", False), ("mirror", True)]


def test_a_directory_is_shipped_only_once_its_files_are_confirmed(summit, file):
    summit.send(file.parent)
    summit.answer_surveys()
    (of_files,) = summit.take()
    assert not summit.queued
    summit.confirm(of_files.shipment)
    assert len(summit.take()) == 1


def test_scanning_pauses_while_the_sink_has_enough_to_answer_for(summit, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "BATCH_FILES", 8)
    monkeypatch.setattr(module, "_MOST_LOAD", 3)
    found = summit.send(*(write(tmp_path / str(n)) for n in range(9))).progress.tally.found
    assert found.files == 3
    summit.answer_surveys(lacks=False)
    assert found.files == 7


def test_a_file_that_keeps_changing_is_tried_five_times(summit, file):
    tally = summit.send(file).progress.tally
    for attempt in range(5):
        assert summit.queued and not tally.is_done
        write(file, 100 + attempt)
        summit.answer_surveys()
        summit.wait(2)
    assert tally.is_done and "it keeps changing" in said(summit)


def test_a_silent_sink_is_given_up_though_the_reads_of_another_send_hang(summit, file):
    hung = summit.send(file, timeout_s=10)
    summit.hung[hung.settings.lane] = []
    summit.answer_surveys()
    healthy = summit.send(file, timeout_s=10)
    summit.wait(9)
    assert not healthy.progress.tally.is_done
    summit.wait(1)
    assert healthy.progress.tally.is_done and "no progress for 10" in said(summit)
    assert hung.progress.live_sinks() == ("archive",)  # Its own reading is not the sink's fault.


def test_a_second_move_waits_for_the_first_and_takes_only_what_is_left(summit, file):
    first = summit.send(file, move=True)
    second = summit.send(file, move=True)
    assert len(summit.queued) == 1 and "waiting for an earlier move" in said(summit)
    file.unlink()
    first.abandon()
    summit.run()
    tally = second.progress.tally
    assert tally.is_done and not (tally.problems or tally.found.files)


def test_an_atomic_send_ships_files_and_directories_as_one_set(summit, file):
    summit.send(file.parent, atomic=True)
    summit.answer_surveys()
    assert [plan.set_files for plan in summit.events(events.Planned)] == [2]


def test_an_error_in_a_step_ends_the_send_with_a_problem(summit, file, monkeypatch):
    def fail(self):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(scan.Scanner, "next", fail)
    assert summit.send(file).progress.tally.is_done and "the send cannot go on" in said(summit)


def test_of_two_moves_the_one_that_finds_its_roots_last_waits(summit, file):
    slow = summit.origin.send(SendJob(paths=(bytes(file),), sinks=("archive",), move=True), print)
    summit.hung[slow.settings.lane] = []
    quick = summit.send(file, move=True)
    summit.unhang(slow.settings.lane)
    assert len(summit.queued) == 1 and quick.is_shipping() and not slow.is_shipping()


def test_no_sink_is_given_up_while_its_packets_wait_for_a_slow_read_for_another(
    summit, tmp_path, monkeypatch
):
    monkeypatch.setattr(pack_scheduler, "_AHEAD_BYTES", 2 * MIB)
    files = [write(tmp_path / name, 5 * MIB) for name in "ab"]
    task = summit.send(*files, sinks=("archive", "mirror"), timeout_s=10)
    summit.answer_surveys("archive")
    summit.answer_surveys("mirror")
    summit.hung[task.settings.lane] = []
    summit.take("archive")
    summit.wait(pack_scheduler.STALLED_AFTER_S)
    summit.take("mirror")
    summit.wait(10)
    assert task.progress.live_sinks() == ("archive", "mirror")
