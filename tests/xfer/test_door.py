import pytest

from bus import keys
from bus.errors import BusError
from bus.link.address import Address
from xfer.home import Home
from xfer.runtime.door import Door, invite


def test_a_sender_that_missed_the_answer_may_join_again_and_no_other_may(tmp_path):
    home, peers = Home(tmp_path, "archive"), {}
    door = Door(home, peers.__setitem__)
    door.admit(peers, takes_guests=True)
    invitation = invite(home, Address("127.0.0.1", 1), 60)
    joining = keys.curve_public(invitation.joining_key().public)
    key, other = (keys.SecretKey(bytes([n]) * 32).public for n in (1, 2))
    door.join(joining, "summit", key)
    door.join(joining, "summit", key)
    for name in ("summit", "ship"):
        with pytest.raises(BusError, match="spent"):
            door.join(joining, name, other)
    assert {name: peer.key for name, peer in peers.items()} == {"summit": key}
