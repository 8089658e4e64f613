"""A node serves a file only to its origin or a named reader, and takes only what it asked for."""

from msgspec import structs

from bus.names import id_of
from scenarios.nodes import Node
from tests import forging
from tests.guards.mock import SITE
from tests.support import MIB, write
from xfer.base.ranges import Ranges
from xfer.formats.events import Checked, Lacks, Planned, Receipt, Released
from xfer.formats.packet import manifest
from xfer.formats.packet.digests import XXH3
from xfer.formats.packet.jar import Manifest
from xfer.formats.packet.manifest import Entry
from xfer.repair.read_back import VERSION


def _question(mock, paths, asks="fetch", size=4, **changes):
    """Each path is said to hold `data`, as all in the guarded inbox do."""
    header = structs.replace(mock.plan(asks=asks, **changes), purpose="survey", asks=asks)
    sections = [manifest.write_header(header)]
    for path in paths:
        name = manifest.entry_name(header, path, "file")
        entry = Entry(name, path, "file", size, 0, 0, 0, size, XXH3.of(b"data"))
        entry.attributes = ((VERSION, id_of(header.shipment).encode()),)
        sections.append(manifest.write_entry(entry, b"XXH3-128"))
    return header, Manifest(b"".join(sections), mock.key).hollow()


def _ask(mock, paths, **options):
    header, jar = _question(mock, paths, **options)
    assert mock.is_kept(jar)
    return mock.hear(Checked, header.shipment)


def _deliver(mock, path):
    header = mock.plan()
    assert mock.is_kept(mock.jar(header, path))
    assert not mock.hear(Receipt, header.shipment).refused


def _answers(mock):
    return [plan.answers for plan in mock.events(Planned) if plan.answers]


def test_only_an_origins_own_files_are_served_and_others_look_missing(guarded):
    guarded._config += 'readers = ["mirror"]\n'
    node = guarded.start()
    rogue, guest, mirror = node.mock("rogue"), node.mock("guest"), node.mock("mirror")
    for path in (b"mine", b"door/precious", b"link", b"swapped"):
        _deliver(rogue, path)
    _deliver(guest, b"guests")
    (node.inbox / "door/precious").unlink()
    (node.inbox / "door").rmdir()
    (node.inbox / "door").symlink_to(node.root / "outside")
    (node.inbox / "link").unlink()
    (node.inbox / "link").symlink_to(node.root / "outside/precious")
    write(node.inbox / "swapped", b"else")

    outside = [b"../outside/precious", bytes(node.root / "outside/precious"), b".xfer/id"]
    hidden = [b"absent", b"guests", b"there", b"door/precious", *outside]
    for asks in ("audit", "fetch"):
        answer = _ask(rogue, [*hidden, b"link", b"swapped"], asks=asks)
        assert answer == Checked(answer.shipment, "", Ranges.below(7), Ranges([7, 8]))
    assert "more than a packet" in _ask(rogue, [b"mine"], size=9 * MIB).refusal
    assert not rogue.is_kept(_question(rogue, [b"mine"], algorithm="unknown")[1])
    for other in ("rogue", "nobody"):
        assert "does not list guest" in _ask(guest, [b"mine"], about=other).refusal
    assert "does not list mirror" in _ask(mirror, [b"guests"], about="guest").refusal
    # The same bytes earn a receipt and an audit, but not the file.
    _deliver(rogue, b"guests")
    assert not _ask(rogue, [b"guests"], asks="audit").missing
    assert _ask(rogue, [b"guests"]).missing
    # Nor does a guest get a file that no origin delivered.
    _deliver(guest, b"there")
    assert _ask(guest, [b"there"]).unreadable
    assert not any(_answers(mock) or mock.packets for mock in (rogue, guest, mirror))

    assert not any(_ask(guest, [b"guests"]).faults()) and guest.receive()
    assert _ask(mirror, [b"mine", b"there"], about="rogue").missing == Ranges([1])
    assert [bytes(payload) for payload in mirror.receive().verify()[1]] == [b"data"]

    header, jar = _question(rogue, [b"mine"])
    assert rogue.is_kept(jar)
    assert [bytes(payload) for payload in rogue.receive().verify()[1]] == [b"data"]
    rogue.is_kept(jar)
    rogue.say(header.bus_topic(), Released(header.shipment))
    rogue.settle()
    assert not rogue.is_kept(jar)
    _ask(rogue, [b"absent"])  # It takes them in turn.
    assert _answers(rogue) == [header.shipment] and not rogue.packets
    assert len(rogue.events(Checked, header.shipment)) == 1
    assert node.is_unharmed("mine", "door", "link", "swapped", "guests")


def test_a_fetch_takes_only_the_logged_bytes_from_the_sink_that_it_asked(guarded):
    node = guarded.start(watch_to=["rogue"])
    rogue, mirror, back = node.mock("rogue"), node.mock("mirror"), node.root / "site/back"
    packet = rogue.receive()
    receipt = Receipt(packet.header.shipment, packet.manifest.digest.hex(), b"/in", "marker")
    rogue.say(packet.header.bus_topic(), receipt)
    rogue.hear(Released, receipt.shipment)

    def answer(mock, question, content):
        header = mock.plan(answers=question)
        entry = forging.entry(header, b"0", content)
        mock.is_kept(forging.jar(header, mock.key, [entry]))
        return mock.hear(Receipt, header.shipment)

    assert answer(rogue, f"{SITE}/00000000000001-00000000", b"data").refused
    for content, status in ((b"evil", 1), (b"data", 0)):
        with Node(node.home.path).start(
            "fetch", "original", "--from", "rogue", "--into", back
        ) as p:
            while not (question := rogue.receive().header).asks:
                pass
            assert answer(mirror, question.shipment, b"data").refused
            rogue.say(question.bus_topic(), Checked(question.shipment))
            answer(rogue, question.shipment, content)
            assert p.wait() == status
        assert [file.read_bytes() for file in back.iterdir()] == [b"data"] * (1 - status)
    assert node.is_unharmed()


def test_comparing_does_not_let_a_sender_guess_a_file_byte_by_byte(node):
    guest = node.mock("guest")
    header = guest.plan(compare=(SITE,), packets=2)
    first_byte = forging.entry(header, b"there", b"d", size=4)
    guest.offer(Manifest(forging.manifest_of(header, [first_byte]), guest.key).hollow())
    guest.hear(Lacks, header.shipment)  # As it would after a wrong guess.


def test_the_plan_of_a_set_that_a_sink_holds_in_part_does_not_end_a_fetch(node):
    rogue = node.mock("rogue")
    rogue.plan(needs={SITE: Ranges([0])})
    rogue.settle()
    where = ("--from", "rogue", "--origin", "rogue", "--into", node.home.path / "back")
    assert "the log has no such file" in Node(node.home.path).run("fetch", "a", *where).stderr
