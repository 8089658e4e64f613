"""A reload happens whole or not at all."""

import pytest

from tests.support import wait_until, write


@pytest.fixture
def hop(site):
    """The summit keeps its originals, and has an inbox too."""
    hop = site("single-hop")
    hop.edit("summit", '"1s"', '"0s"')
    hop.edit("summit", '"delete"', '"keep"\n\n[[inbox]]\ndir = "in"\nfrom = ["archive"]')
    hop.start()
    return hop


def test_f35_a_refused_reload_changes_nothing(hop):
    write(hop.root / "summit/inboxes.json", b"{damaged")
    hop.edit("summit", '"keep"', '"delete"')
    hop.edit("summit", 'name = "summit"', 'name = "summit"\nlisten = "127.0.0.1:7002"')
    refused = hop.nodes["summit"].run("reload")
    assert refused.returncode and "inboxes.json is damaged" in refused.stderr
    assert "the running configuration stays in force" in hop.said("summit")
    for count, name in enumerate("ab", 1):
        hop.put(f"summit/out/{name}")
        wait_until(lambda count=count: len(hop.events("released")) == count)
    assert hop.stop("summit") == 0
    assert list(hop.held("summit/out")) == ["a", "b"]


def test_f35_a_reload_that_is_in_force_says_so_even_if_it_could_not_tidy_up(hop):
    peers = hop.root / "summit/peers"
    write(peers / "archive.json", b'{"key": "%b"}' % hop.keys["archive"].encode())
    peers.chmod(0o500)
    hop.edit("summit", '"keep"', '"delete"')
    assert hop.do("reload") == "reloaded\n"
    assert "archive.json: Permission denied" in hop.said("summit")
    hop.put("summit/out/a")
    hop.await_files("summit/out", 0)
    assert list(hop.held("archive/in")) == ["a"]
