"""What a node logs, prints and tells its sends when a link fails, with no sockets."""

from collections import deque
from unittest.mock import Mock

import pytest

from bus import wire
from bus.clock import Clock
from bus.link.messages import VERSION, Bye, Hello
from bus.link.session import Down, Up
from tests.support import KEY
from xfer.base.actions import Post, Report, ignore
from xfer.config.model import Peer
from xfer.runtime.link_wiring import LinkManager
from xfer.transport.routes import Routes


class Rig:
    def __init__(self, is_configured=True):
        clock, self.origin, self._actions = Clock(), Mock(), deque()
        self.logged, self.printed = [], []
        self.links = LinkManager(
            bus=Mock(),
            routes=Routes("summit", clock),
            router=Mock(),
            origin=self.origin,
            on_up=ignore,
            clock=clock,
            emit=self._actions.append,
        )
        self.links.set_peers({"archive": Peer(KEY.public, is_configured=is_configured)})

    def connect(self, *messages):
        link = next(self.links.own_numbers)
        self.links.connected(link, "archive")
        for message in messages:
            self.links.received(link, [wire.encode(message)])
            while self._actions:
                match action := self._actions.popleft():
                    case Up() | Down():
                        self.links.route(action)
                    case Post():
                        self.logged += [event.reason for event in action.events]
                    case Report():
                        self.printed.append(action.text)


def greeting(version=VERSION):
    return Hello(version, "archive", 1 << 20)


@pytest.mark.parametrize("is_configured", [True, False], ids=["a peer", "a guest"])
def test_another_version_is_told_once_never_ends_a_send_and_is_cleared_by_a_link(is_configured):
    rig = Rig(is_configured)
    for _ in range(3):
        rig.connect(greeting(1))
    (reason,) = rig.logged
    assert "Upgrade xfer on archive" in reason and rig.printed == [f"archive: {reason}"]
    assert (rig.links.trouble_of("archive"), rig.links.refused_version("archive")) == (reason, 1)
    rig.origin.troubled.assert_called_with(["archive"], reason, False)
    rig.connect(greeting())
    assert (rig.links.trouble_of("archive"), rig.links.refused_version("archive")) == ("", None)


def test_each_loss_of_a_link_is_logged_and_printed_but_an_orderly_end_is_not():
    rig = Rig()
    for reason in ("it broke", "", "it broke"):
        rig.connect(greeting(), Bye(reason))
    assert rig.logged == ["it broke"] * 2
    assert rig.printed == ["archive: linked", "archive: it broke"] * 2


def test_a_send_is_given_up_on_a_final_goodbye_only_if_no_other_link_is_left():
    rig = Rig()
    rig.connect(greeting(), Bye("go away", final=True))
    rig.origin.troubled.assert_called_with(["archive"], "go away", True)
    rig.connect(greeting())
    rig.connect(greeting(), Bye("go away", final=True))
    assert rig.origin.troubled.call_args.args[1] == ""
