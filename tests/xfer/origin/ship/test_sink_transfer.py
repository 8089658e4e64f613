from bus.clock import Clock
from tests.support import shipment
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Holds, Planned
from xfer.origin.ship.sink_transfer import SinkTransfer


def test_answers_count_after_a_restart_with_the_clock_set_back():
    transfer = SinkTransfer(Planned(shipment(), ("archive",), "xxh3"), "archive")

    def lose(question):
        transfer.start(0, 1)
        transfer.passed(0, "archive", 0)
        transfer.on_holds("archive", question().answer(Ranges(), ()), 0)
        transfer.decide("summit", False, Clock())
        return list(transfer.todo)

    assert lose(lambda: Asked(shipment(), "archive", 2000, Ranges([0]))) == [0]
    assert lose(lambda: transfer.ask(shipment(), 1000)) == [0]


def test_what_a_disk_lost_is_made_again_though_its_reader_always_answers_late():
    transfer, clock = SinkTransfer(Planned(shipment(), ("archive",), "xxh3"), "archive"), Clock()
    transfer.start(0, 1)
    transfer.passed(0, "base", 0)
    transfer.loaded_us = clock.utc_us = 1000

    def ask_the_sink():
        question = transfer.ask(shipment(), clock.utc_us)
        transfer.on_holds("archive", question.answer(Ranges(), ()), 0)
        transfer.decide("summit", True, clock)
        return question

    first = ask_the_sink()
    assert not transfer.todo
    transfer.on_holds(
        "base", Holds(shipment(), "archive", first.serial, unloaded=("summit:1000",)), 0
    )
    ask_the_sink()
    assert list(transfer.todo) == [0]
