import pytest

from bus import keys
from bus.errors import BusError
from bus.link.address import Address
from bus.signed_streams import Chain, Topic
from xfer.config.home import Home
from xfer.ledger.fold import Ledger
from xfer.runtime.admission import AdmissionControl, invite


def test_a_sender_that_missed_the_answer_may_join_again_and_no_other_may(tmp_path):
    home, peers = Home(tmp_path, "archive"), {}
    admission = AdmissionControl(home, Ledger("archive"), peers.__setitem__)
    admission.admit(peers, takes_guests=True)
    invitation = invite(home, Address("127.0.0.1", 1), 60)
    joining = keys.curve_public(invitation.joining_key().public)
    key, other = (keys.SecretKey(bytes([n]) * 32).public for n in (1, 2))
    admission.join(joining, "summit", key)
    admission.join(joining, "summit", key)
    for name in ("summit", "ship"):
        with pytest.raises(BusError, match="spent"):
            admission.join(joining, name, other)
    assert {name: peer.key for name, peer in peers.items()} == {"summit": key}


@pytest.mark.parametrize(
    ("topic", "carriers", "is_taken"),
    [
        (Topic("far", ("mirror",)), {"ship": True}, True),  # An origin that we relay for.
        (Topic("ship", ("archive", "far")), {}, True),  # A fellow sink.
        (Topic("far", ("archive",)), {}, False),  # A guest that the operator has removed.
    ],
)
def test_a_guest_cannot_take_the_name_of_a_node_known_through_others(
    tmp_path, topic, carriers, is_taken
):
    home, peers = Home(tmp_path, "archive"), {}
    key, other = (keys.SecretKey(bytes([n]) * 32).public for n in (1, 2))
    ledger = Ledger("archive", keys={Chain(topic, "far"): key}, carriers={topic: carriers})
    admission = AdmissionControl(home, ledger, peers.__setitem__)
    admission.admit(peers, takes_guests=True)
    joining = keys.curve_public(invite(home, Address("127.0.0.1", 1), 60).joining_key().public)
    if is_taken:
        with pytest.raises(BusError, match="another node is called far"):
            admission.join(joining, "far", other)
    admission.join(joining, "far", key if is_taken else other)
    assert list(peers) == ["far"]
