"""A well-signed packet stays inside its inbox, and is read one way only."""

import os

import pytest

from tests import forging
from tests.forging import entry
from xfer.formats.events import Receipt, Refused, Waiting
from xfer.formats.packet.zip_layout import LOCAL

NOT_RELATIVE = "the path must be relative, and have no part '..', '.' or '.xfer'"
NOT_A_DIRECTORY = "is a file or symlink there, not a directory"


def refusals(mock, *contents):
    """Ship (path, content, kind) triples, and return the reason for each path refused."""
    header = mock.plan()
    assert mock.is_kept(forging.jar(header, mock.key, [entry(header, *c) for c in contents]))
    mock.hear(Receipt, header.shipment)
    return {event.path: event.reason for event in mock.events(Refused, header.shipment)}


def of_every_kind(path):
    return [(path + b"/f", b"x"), (path + b"/d", b"", "directory"), (path + b"/l", b"x", "symlink")]


@pytest.mark.parametrize(
    "directories",
    [
        [b"..", b"../outside", b"new/../../outside", b"."],
        [b"{root}/outside", b"/{root}/outside"],
        [b".xfer", b".XFER", b".xfer/site.staging", b"new/.xfer"],
    ],
    ids=["parent", "absolute", "staging"],
)
def test_a_path_out_of_the_inbox(node, directories):
    paths = [path.replace(b"{root}", bytes(node.root)) for path in directories]
    contents = [content for path in paths for content in of_every_kind(path)]
    contents += [(paths[0], b"", "directory"), (paths[0] + b"/precious", b"x")]
    refused = refusals(node.mock("guest"), *contents)
    assert refused == dict.fromkeys([content[0] for content in contents], NOT_RELATIVE)
    assert node.is_unharmed()
    assert set(os.listdir(node.inbox / ".xfer")) - {"site.count"} == {"id", "site.staging"}


@pytest.mark.parametrize("made_by", ["the operator", "an earlier shipment"])
def test_a_path_through_a_symlink(node, made_by):
    mock = node.mock("guest")
    if made_by == "the operator":
        (node.inbox / "link").symlink_to("../outside")
    else:
        assert not refusals(mock, (b"link", b"../outside", "symlink"))
    refused = refusals(mock, *of_every_kind(b"link"), (b"link/precious", b"x"))
    refused |= refusals(mock, (b"link", b"", "directory"))  # It would set the target's mode.
    assert len(refused) == 5 and all(NOT_A_DIRECTORY in reason for reason in refused.values())
    assert node.is_unharmed("link")


@pytest.mark.parametrize("link", [b"link", b"new/link"])
def test_a_shipment_cannot_lead_through_its_own_symlink(node, link):
    through = [*of_every_kind(link), (link + b"/precious", b"x")]
    symlink = (link, bytes(node.root / "outside"), "symlink")
    refused = refusals(node.mock("guest"), symlink, *through)
    assert set(refused) in ({link}, {content[0] for content in through})
    assert node.is_unharmed(link.decode().split("/")[0])


def test_a_file_takes_the_place_of_a_symlink_and_not_of_its_target(node):
    mock = node.mock("guest")
    assert not refusals(mock, (b"link", b"../outside/precious", "symlink"))
    assert not refusals(mock, (b"link", b"data and more"))
    assert node.is_unharmed("link", "link.~1~") and not (node.inbox / "link").is_symlink()


def test_a_path_past_its_limit(node):
    refused = refusals(node.mock("guest"), (b"d/" * 2048 + b"a", b"x"), (b"good", b"x"))
    assert list(refused.values()) == ["the path is past the limit of 4,096 bytes"]
    assert node.is_unharmed("good")


def patched(jar, marker, offset, new):
    at = jar.rindex(marker) + offset
    return jar[:at] + new + jar[at + len(new) :]


def test_a_jar_whose_headers_disagree(node):
    mock, disagrees = node.mock("guest"), "its zip headers do not match its manifest"
    local, central, end = b"PK\3\4", b"PK\1\2", b"PK\5\6"

    def jar(*names, listed=slice(None)):
        contents = [entry(header, name.rstrip(b"/"), name=name) for name in names]
        return forging.jar(
            header, mock.key, contents, forging.manifest_of(header, contents[listed])
        )

    def clash():
        contents = [entry(header, b"a", b"", "directory"), entry(header, b"a/")]
        return forging.jar(header, mock.key, contents)

    cases = {
        "local name": (lambda: patched(jar(b"a"), local, LOCAL.size, b"b"), disagrees),
        "central name": (lambda: patched(jar(b"a"), central, 46, b"b"), disagrees),
        "local size": (lambda: patched(jar(b"a"), local, 22, b"\3"), disagrees),
        "central CRC": (lambda: patched(jar(b"a"), central, 16, b"\0\0"), disagrees),
        "compression": (lambda: patched(jar(b"a"), local, 8, b"\x08"), disagrees),
        "overlap": (lambda: patched(jar(b"a", b"b"), central, 42, bytes(4)), disagrees),
        "count": (lambda: patched(jar(b"a"), end, 10, b"\2"), disagrees),
        "gap": (lambda: jar(b"a").replace(central, b"\0" + central, 1), disagrees),
        "second jar": (lambda: jar(b"a") + jar(b"b"), disagrees),
        "unlisted entry": (lambda: jar(b"a", b"b", listed=slice(1)), disagrees),
        "duplicate": (lambda: jar(b"a", b"a"), "names a path twice"),
        "two spellings": (lambda: jar(b"a", b"%61"), "is not written as xfer writes"),
        "file and directory": (clash, "names a path twice"),
        "second manifest": (lambda: jar(b"META-INF/MANIFEST.MF"), "is not written as xfer writes"),
        "name cut at NUL": (lambda: jar(b"a\0b"), "is not written as xfer writes"),
    }
    for case, (make, cause) in cases.items():
        header = mock.plan()
        assert not mock.is_kept(make()), case
        assert cause in mock.hear(Waiting, header.shipment).reason, case
    assert node.is_unharmed()
