"""A well-signed set that does not add up shows nothing, and is never confirmed."""

import os

from msgspec import structs

from tests import forging
from tests.support import MIB
from xfer.formats.events import Receipt, Refused, Waiting
from xfer.formats.packet import pieces_digest


def ship(mock, files, *parts, sealed=None):
    """Each part is a packet: changes to its header, and then (path, content, kind, changes)."""
    first = mock.plan(packets=len(parts) + 1, set_files=files)
    first, digest = structs.replace(first, set_files=files), pieces_digest.PiecesDigest()
    for number, (changes, *contents) in enumerate(parts):
        header = structs.replace(first, packet=number, **changes)
        entries = [
            forging.entry(header, *content[:3], **dict(*content[3:])) for content in contents
        ]
        digest.add(
            number, pieces_digest.record_in_set(number, forging.manifest_of(header, entries))
        )
        mock.is_kept(forging.jar(header, mock.key, entries))
    seal = structs.replace(
        first, packet=len(parts), first=files, pieces_digest=sealed or digest.hexdigest()
    )
    mock.is_kept(forging.jar(seal, mock.key, []))
    return first.shipment


def piece(number, path=b"s/large", offset=None, size=2 * MIB):
    where = {"offset": number * MIB if offset is None else offset, "size": size}
    return {"piece": number, "pieces": 2}, (path, b"x" * MIB, "file", where)


def test_a_set_that_does_not_add_up(node):
    mock, a, b = node.mock("guest"), (b"s/a", b"a"), (b"s/b", b"b")
    unfit, once = "do not fit together", "do not hold each of its files once"
    cases = {
        "a file short": (3, [({}, a), ({"first": 1}, b)], once),
        "a path twice": (2, [({}, a), ({"first": 1}, a)], once),
        "an index twice": (2, [({}, a), ({}, b)], unfit),
        "past its count": (1, [({}, a, b)], "contradicts itself"),
        "half a file": (1, [piece(0), ({}, a)], unfit),
        "pieces of two files": (1, [piece(0), piece(1, b"s/other")], unfit),
        "a gap": (1, [piece(0, size=3 * MIB), piece(1, offset=2 * MIB, size=3 * MIB)], unfit),
        "no end": (1, [piece(0, size=3 * MIB), piece(1, size=3 * MIB)], unfit),
    }
    for case, (files, parts, cause) in cases.items():
        assert cause in mock.hear(Waiting, ship(mock, files, *parts)).reason, case
    name = ship(mock, 1, ({}, a), sealed="00")
    assert "not those that the origin read" in mock.hear(Waiting, name).reason
    header = mock.plan(set_files=1)  # A plain packet, which would show by itself.
    assert not mock.is_kept(mock.jar(header))
    assert not mock.events(Receipt)

    link = (b"s/link", os.fsencode(node.root / "outside"), "symlink")
    bad = [(b"s/link/precious", b"x"), (b"../outside/precious", b"x"), (b"s/a/under", b"x")]
    bad += [(b"s/link", b"", "directory"), (b"s/.xfer/inside", b"x")]
    name = ship(mock, 7, ({}, a, link), ({"first": 2}, *bad))
    assert "once" in mock.hear(Waiting, name).reason
    del bad[3]
    name = ship(mock, 6, ({}, a, link), ({"first": 2}, *bad))
    assert str(mock.hear(Receipt, name).refused) == "0-5"
    assert {event.path for event in mock.events(Refused, name)} == {path for path, _ in bad}

    name = ship(mock, 1, piece(0, b"good"), piece(1, b"good"))
    assert not mock.hear(Receipt, name).refused
    assert node.is_unharmed("good")
