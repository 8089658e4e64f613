"""Changing a node's key, in good order and after a theft."""

import re
import shutil

import pytest

from scenarios.nodes import Node
from tests.support import MIB, one_line, wait_until, write


def list_keys(net, peer, *keys):
    for name in {"summit", "base", "archive", "mirror"} - {peer}:
        file = net.root / name / "xfer.toml"
        listed = f"[peers.{peer}]\nkey = {list(keys)}"
        file.write_text(re.sub(rf"\[peers\.{peer}\]\nkey = .*", listed, file.read_text()))
        net.do("reload", at=name)


@pytest.mark.parametrize("node", ["summit", "base", "archive"])
def test_a_node_changes_its_key_while_files_are_on_their_way(site, node):
    net = site("two-sinks")
    net.start()
    net.do("pause", "mirror", at="base")
    sent = {"before": net.put("summit/out/before", 9 * MIB)}
    net.await_logged(" archive receipt ")
    old, new = net.keys[node], net.do("key", "--next", at=node).strip()
    list_keys(net, node, old, new)
    assert "Stop it first" in one_line(net.nodes[node].run("key", "--rotate"), 1)
    net.stop(node)
    assert net.do("key", "--rotate", at=node).strip() == net.do("key", at=node).strip() == new
    net.start(node)
    sent["between"] = net.put("summit/out/between")
    net.await_files("archive/in", 2)
    list_keys(net, node, new)
    net.do("resume", "mirror", at="base")
    sent["after"] = net.put("summit/out/after")
    net.await_freed()
    assert net.held("archive/in") == net.held("mirror/in") == sent


def test_the_runbook_makes_good_what_a_thief_confirmed_as_a_sink(site):
    net = site("two-sinks")
    net.nodes["thief"] = Node(shutil.copytree(net.root / "archive", net.root / "thief"))
    net.start("summit", "base", "thief")
    sent = {"taken": net.put("summit/out/taken")}
    net.await_logged(" archive receipt ")
    net.do("pause", "./out")
    net.stop("thief")
    net.start("mirror")
    net.await_logged(" mirror receipt ")
    list_keys(net, "archive", net.do("key", "--next", "--rotate", at="archive").strip())
    net.start("archive")
    assert "missing taken" in net.do("audit", "archive", "--repair")
    assert net.held("archive/in") == net.held("summit/out") == sent
    net.do("resume", "./out")
    net.await_freed()
    assert net.held("archive/in") == net.held("mirror/in") == sent


def test_a_replaced_key_is_cut_off_at_reload_and_its_owner_carries_on(site):
    net = site("two-sinks")
    net.start()
    net.put("summit/out/first")
    net.await_freed()
    net.stop("summit")
    net.do("key", "--next")  # Of a change that was never finished.
    thief = Node(
        shutil.copytree(net.root / "summit", net.root / "thief", ignore=lambda *_: ["control"])
    )
    net.nodes["thief"] = thief
    net.start("thief")
    net.await_said("thief", "base: linked")
    new = net.do("key", "--next", "--rotate").strip()
    assert new != net.do("key", "--next", at="thief").strip()
    list_keys(net, "summit", new)
    net.await_said("thief", "it does not know this node's key")
    result = thief.run("send", write(net.root / "forged"), "--to", "archive", "--timeout", "1s")
    assert result.returncode == 1
    net.start("summit")
    net.put("summit/out/second")
    wait_until(lambda: not net.files("summit/out"))
    assert sorted(net.held("archive/in")) == ["first", "second"]
