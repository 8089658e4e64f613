"""A sender learns nothing of a neighbour's file by guessing at its size or digest."""

from msgspec import structs

from tests import forging, support
from tests.guards.mock import SITE
from tests.support import MIB, write
from xfer.formats.events import Lacks, Receipt, Surveyed
from xfer.formats.packet.jar import Manifest
from xfer.formats.packet.survey_packet import Look, write_survey


def deliver(mock, path, content):
    header = mock.plan()
    assert mock.is_kept(forging.jar(header, mock.key, [forging.entry(header, path, content)]))
    return mock.hear(Receipt, header.shipment)


def answer_to_digest(mock, path, guess):
    header = mock.plan(compare=(SITE,))
    entry = forging.entry(header, path, guess)
    mock.offer(Manifest(forging.manifest_of(header, [entry]), mock.key).hollow())
    return type(mock.hear(Lacks | Receipt, header.shipment))


def answer_to_size(mock, path, size):
    name = support.shipment(1_000_000 + size, mock.name)
    header = structs.replace(mock.plan(), shipment=name, names=(name,), purpose="survey")
    mock.offer(write_survey(header, mock.key, [Look(path, "file", size, 0o644, 0)]))
    answer = mock.hear(Surveyed, name)
    return list(answer.lacks), list(answer.unsure)


def test_f56_a_right_guess_gets_the_same_answer_as_a_wrong_one(node):
    rogue, guest = node.mock("rogue"), node.mock("guest")
    deliver(rogue, b"pin", b"1234")
    deliver(rogue, b"pin", b"5678")
    assert answer_to_digest(rogue, b"pin", b"5678") is Receipt
    for path, content in ((b"pin", b"5678"), (b"pin.~1~", b"1234")):
        assert (node.inbox / path.decode()).read_bytes() == content
        assert answer_to_digest(guest, path, b"0000") is Lacks
        assert answer_to_digest(guest, path, content) is Lacks
    assert answer_to_size(guest, b"pin", 4) == answer_to_size(guest, b"pin", 5)

    assert list(deliver(guest, b"pin", b"5678").had) == [0]  # It has sent all the bytes.
    assert answer_to_digest(guest, b"pin", b"5678") is Receipt
    deliver(rogue, b"pin", b"9999")
    assert answer_to_digest(guest, b"pin", b"9999") is Lacks


def test_f56_a_large_file_or_a_set_is_confirmed_only_once_its_bytes_have_come(net):
    night = write(net.root / "night/large", 9 * MIB).parent
    write(night / "small", MIB)
    net.send(night)
    for name, options in (("plain", []), ("atomic", ["--atomic"])):
        proxy = net.proxy()[0]
        invitation = net.archive.node.run("invite", "--address", f"127.0.0.1:{proxy.port}").stdout
        net.send(night, "--checksum", *options, to=invitation.strip(), node=net.node(name))
        assert proxy.passed[0] > 10 * MIB
