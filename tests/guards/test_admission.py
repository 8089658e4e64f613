"""What a neighbour gains by a key that is withdrawn, by others' questions, or by reporting."""

import msgspec
import pytest
from msgspec import structs

from bus import keys, wire
from bus.link.address import Address
from bus.signed_streams import Topic
from scenarios.nodes import Node, free_port
from tests import forging
from tests.guards.mock import SITE, author, key_of
from tests.support import write
from xfer import follow
from xfer.base.errors import XferError
from xfer.config.home import Home
from xfer.config.model import Peer
from xfer.formats.events import Doubted, Planned, Reported
from xfer.formats.packet import manifest
from xfer.formats.packet.jar import Manifest
from xfer.ledger.fold import MOST_REPORTS, Ledger
from xfer.observe import metrics
from xfer.observe.status.snapshot import Finding, PeerStatus, Snapshot
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.runtime.ssh.protocol import HELLO, ReceiverReady, name_ending
from xfer.runtime.ssh.sender import SshSession
from xfer.transport.router import ADVERT
from xfer.transport.routes import Advert, LiveRoute


def _reload(node, config):
    write(node.home.path / "xfer.toml", config.encode())
    assert Node(node.home.path).run("reload").returncode == 0


def _listing(name, key=None):
    return f'[peers.{name}]\nkey = "{keys.to_text(key_of(key or name).public)}"\n'


def _report(name):
    finding = Finding("disk", "", f"{name} says\x1b[2J\u202e")
    twice = [PeerStatus("twin", "up")] * 2
    return Reported(msgspec.json.encode(Snapshot(name, 1 << 52, peers=twice, findings=[finding])))


def test_a_peer_that_is_removed_does_not_come_back_by_its_invitation(node):
    guest = node.mock("guest")
    _reload(node, node._config + _listing("guest"))
    _reload(node, node._config)
    assert not node.home.peer_file("guest").exists()
    assert "no longer known" in guest.cut_off()


def test_a_send_does_not_keep_a_withdrawn_key_in_force(node):
    node.home.remember("lost", Peer(key_of("lost").public, Address("127.0.0.1", free_port())))
    _reload(node, node._config)
    relay, file = node.mock("rogue"), write(node.home.path.parent / "summit/kept")
    with Node(node.home.path).start("send", file, "--to", "lost", "--move") as send:
        node.await_logged(" offered ")
        node.home.peer_file("lost").unlink()
        _reload(node, node._config)
        assert send.wait(20) == 1 and "no longer a peer" in send.stderr.read()
    # Nor does its name stand open to any key.
    relay.pass_on(author("lost").batch(Topic(SITE, ("lost", "rogue")), "hello"))
    relay.settle()
    assert " lost hello" not in node.logged()
    assert node.is_unharmed() and file.exists()


def test_a_relay_passes_on_nothing_that_it_queued_under_a_replaced_key(node):
    rogue, far = node.mock("rogue"), author("far")
    header = rogue.plan(("mirror",), by=far)
    jar = forging.jar(header, far.key, [forging.entry(header, b"a")])
    assert rogue.is_kept(jar, ("mirror",), ("far",))
    old, new = (keys.to_text(key_of(name).public) for name in ("far", "new"))
    _reload(node, node._config.replace(old, new))
    mirror = node.mock("mirror")
    mirror.until(lambda: mirror.packets or "no longer far's" in node.said())
    assert not mirror.packets


def test_only_an_answer_goes_back_and_only_the_way_that_its_question_came(guarded):
    """`mirror` is away. `rogue` is one of its sinks and its monitor, so it has its questions."""
    node = guarded.start(watch_to=["mirror"])
    rogue, mirror = node.mock("rogue"), author("mirror")
    rogue.session.send_control(wire.encode(Advert(live={"mirror": LiveRoute(0, [])})), ADVERT)
    node.await_logged(" packed ")
    header = rogue.plan(("rogue",), by=mirror, asks="fetch")
    header = structs.replace(header, purpose="survey", asks="fetch")
    rogue.is_kept(Manifest(manifest.write_header(header), mirror.key).hollow(), ("rogue",))
    rogue.plan(("rogue", SITE), by=mirror, asks="fetch")
    # Nothing is carried for a stranger that asked another sink, or that only a monitor speaks for.
    far = author("far")
    for asked in ((SITE,), ("far", "rogue")):
        question = rogue.plan(asked, by=author("stranger"), asks="fetch")
        answer = rogue.plan(("stranger",), by=far, answers=question.shipment)
        jar = forging.jar(answer, far.key, [forging.entry(answer, b"0")])
        assert not rogue.is_kept(jar, ("stranger",), ("far",))

    rogue.settle()
    assert not [packet for packet in rogue.packets if packet.header.origin == SITE]
    assert not [plan for plan in rogue.events(Planned) if plan.watch]
    assert node.mock("mirror").receive().header.origin == SITE


def test_status_takes_no_report_from_a_guest_and_shows_others_as_text(node):
    guest, rogue = node.mock("guest"), node.mock("rogue")
    topic = Topic("guest", (SITE,))
    guest.say(topic, _report("guest"), Doubted(SITE, "1", "x" * 900_000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forging, "TIME", "9999-99-99T00:00:00.000000Z")
        guest.say(topic, "odd")
    rogue.say(Topic("rogue", (SITE,)), _report("rogue"))
    rogue.pass_on(author("unlisted").batch(Topic("unlisted", (SITE,)), _report("unlisted")))
    guest.settle()
    rogue.settle()
    text = Node(node.home.path).run("status", "--json").stdout
    snapshot = msgspec.json.decode(text, type=Snapshot)
    assert [report.node for report in snapshot.network] == ["rogue", "unlisted"]
    assert len(text) < 20_000 and "\u202e" not in text and "\\u001b" not in text
    lines = [line.rpartition(b" ")[0] for line in metrics.text(snapshot).splitlines()]
    assert len(lines) == len(set(lines))
    assert [
        event.node for event in follow(home=node.home.path, wait=False) if event.verb == "odd"
    ] == ["guest"]


@pytest.mark.parametrize(
    "changes", [{"name": "far"}, {"key": b"short"}, {"address": "no address"}], ids=str
)
def test_a_host_that_ssh_reaches_cannot_choose_who_it_is(tmp_path, changes):
    """Under the name of a node that we relay for, it would be told all of that node's events."""
    key = changes.get("key", key_of("host").public)
    ready = structs.replace(ReceiverReady("", f"host{name_ending(key)}", key), **changes)
    said = write(tmp_path / "said", HELLO + msgspec.json.encode(ready) + b"\n")
    call = SshSession("ssh://127.0.0.1/in", f"sh -c 'cat {said}; read _' sh", "")
    with call, pytest.raises(XferError, match="false name, key or address"):
        call.meet(Home(tmp_path / "home"), SendJob(paths=()), print, lambda: False)


def test_made_up_nodes_cannot_fill_a_monitor_with_reports():
    ledger, key = Ledger(SITE), key_of("rogue")
    for name in map(str, range(MOST_REPORTS + 1)):
        ledger.fold(forging.Author(name, key).batch(Topic(name, (SITE,)), Reported(b"{}")))
    assert len(ledger.reports) == MOST_REPORTS and "0" not in ledger.reports
