from types import SimpleNamespace

from bus.signed_streams import Position
from tests.xfer.origin.harness import TOPIC
from xfer.formats import events
from xfer.ledger.log.damaged_ranges import LogDamaged
from xfer.origin.ship import originals_from_log


def test_an_interrupted_deletion_stays_open_until_the_damaged_list_of_its_files_is_mended(
    summit, monkeypatch
):
    def damaged(*_):
        raise LogDamaged([])

    known = SimpleNamespace(
        topic=TOPIC,
        plan=events.Planned("summit/1", ("archive",), "xxh3"),
        since={"summit": Position().stream},
        packed=None,
        deleting=events.Released("summit/1"),
    )
    monkeypatch.setattr(type(summit.ledger), "own_shipments", lambda _: [known])
    monkeypatch.setattr(originals_from_log, "files", damaged)
    started = []
    summit.origin.when_recovered(lambda: started.append(True))
    summit.run()
    assert not (started or summit.logged)

    monkeypatch.setattr(originals_from_log, "files", lambda *_: [])
    summit.ledger_store.wake()
    summit.run()
    assert started and summit.logged == [events.Deleted("summit/1", interrupted=True)]
