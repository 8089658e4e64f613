import pytest

from tests.support import MIB, shipment, write
from xfer.base.errors import UsageError
from xfer.formats import events
from xfer.origin.ship import pack_scheduler


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a")


def test_a_retired_sink_is_given_up_and_refused_to_new_sends(summit, file):
    task = summit.send(file)
    summit.ledger.decisions.retired["archive"] = 1
    summit.hear("summit", events.Retired("archive"))
    assert task.progress.tally.is_done and "retired" in summit.reports[0].text
    with pytest.raises(UsageError, match="xfer resume archive"):
        summit.send(file)


def test_only_a_final_trouble_ends_a_send(summit, file):
    tally = summit.send(file).progress.tally
    summit.origin.troubled(["archive"], "no route")
    summit.run()
    assert tally.sinks["archive"].trouble == "no route" and not tally.is_done
    summit.origin.troubled(["archive"], "wrong key", is_final=True)
    summit.run()
    assert tally.sinks["archive"].given_up and tally.is_done


def test_a_limited_send_has_its_own_pace_and_read_ahead(summit, file, monkeypatch):
    monkeypatch.setattr(pack_scheduler, "_AHEAD_BYTES", MIB)
    summit.send(file, rate=1000)
    summit.answer_surveys()
    summit.ship(file)
    limited, other = summit.take()
    assert summit.origin.pace_of(limited.names) and not summit.origin.pace_of(other.names)


def test_a_new_shipment_ranks_above_all_that_a_sink_has_had(summit, file):
    highest = shipment(number=0xF0000000000000 >> 4)
    summit.hear("archive", events.Receipt(highest, "", b"", ""))
    assert summit.ship(file).plan.shipment > highest


def test_cancelling_a_send_empties_its_queue_and_deletes_nothing(summit, file):
    task = summit.send(file, move=True)
    summit.answer_surveys()
    assert summit.queued
    summit.origin.cancel_sends([task], [])
    summit.run()
    assert task.progress.tally.is_done and file.exists() and not summit.queued
