"""A running node outlives any well-signed events and packets, and starts again after them."""

from itertools import count

from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from tests import forging
from tests.fuzz.strategies import any_event
from tests.guards.conftest import guarded as guarded
from tests.guards.mock import SITE
from tests.support import MIB, shipment
from xfer.formats import events
from xfer.formats.packet.jar import Manifest

NODES = [SITE, "rogue", "mirror"]


def of_shipment(*bases):
    kinds = [kind for kind in events.VERBS.values() if issubclass(kind, bases)]
    return any_event(NODES, [shipment(1, "rogue")], kinds, sink=st.sampled_from(NODES))


def sometimes(**values):
    return st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in values.items()})


plans = sometimes(
    packets=[2, 1 << 40],
    compare=[(SITE,)],
    inherits=[(shipment(1, "rogue"),)],
    onward_to=[(SITE,), ("mirror",), ("..",)],
    came_by=[("rogue",), ("a/b",) * 20],
    resumes=[shipment(1, "rogue"), "rogue/../..", shipment(1, "summit")],
)
entries = sometimes(
    kind=["symlink", "directory"],
    size=[0, 2 * MIB, 1 << 62, 10**19 - 1],
    offset=[MIB, 1 << 62],
    mode=[0, 0o7777],
    mtime_ns=[-(10**26), 1 << 63, 1 << 91],
    holes=["some", "only"],
    attributes=[((b"user." + b"a" * 300, b""),), ((b"user.a", bytes(70_000)),)],
    content=[b"", b"\0", bytes(5000)],
    path=[b"d/a", b"d/a/b", b"d/" + b"a" * 256, b"d/\xff\n"],
)
packets = st.tuples(sometimes(packet=[1], purpose=["survey"]), entries, st.booleans())


def test_as_a_sink_and_a_relay(guarded):
    node = guarded.start()
    rogue = node.mock("rogue")
    (node.inbox / "d").mkdir()

    @given(plans, st.lists(packets | of_shipment(events.OfShipment), max_size=4))
    def ship(plan, steps):
        first = rogue.plan(("mirror", SITE), **plan)
        for step in steps:
            if isinstance(step, events.Event):
                rogue.say(first.bus_topic(), structs.replace(step, shipment=first.shipment))
                continue
            header = structs.replace(first, **step[0])
            contents = [forging.entry(header, **{"path": b"d/a"} | step[1])]
            hollow = Manifest(forging.manifest_of(header, contents), rogue.key).hollow()
            jar = hollow if step[2] else forging.jar(header, rogue.key, contents)
            rogue.is_kept(jar, header.sinks)
        rogue.settle()

    ship()
    node.restart()
    assert node.is_unharmed("d")


def test_as_an_origin(guarded):
    """A receipt would end the sink's part, and leave nothing for later examples to reach."""
    node = guarded.start(watch_to=["far", "rogue"])
    rogue, serials = node.mock("rogue"), count(1 << 62)
    header = rogue.receive().header
    answers = of_shipment(events.OfSink, events.OfHolder) | of_shipment(events.Holds)

    @given(st.lists(answers.filter(lambda e: not isinstance(e, events.Receipt)), max_size=4))
    def answer(steps):
        for step in steps:
            fresh = {"serial": next(serials)} if isinstance(step, events.Holds) else {}
            rogue.say(header.bus_topic(), structs.replace(step, shipment=header.shipment, **fresh))
        rogue.settle()

    answer()
    node.restart()
    assert node.is_unharmed() and node.original.exists()
