"""Every receipt is made here, and so is a receiver's answer to `asked`.

A receipt is an event. Its receiver posts it on the shipment's topic, and
`bus.signed_streams.seal` signs the batch of log lines that holds it with this node's key. The batch
is sent only once it is synced.
"""

from hashlib import sha256

from xfer.base.actions import Post
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Receipt
from xfer.ledger.fold import Ledger, OpenShipment


def for_delivery(
    shipment: str, manifest: bytes, *, inbox: bytes, marker: str, had: Ranges, refused: Ranges
) -> Receipt:
    """Vouch that every file but those refused is verified and synced in the inbox.

    Only this receipt lets an origin free files. It quotes the digest of the last manifest.
    """
    return Receipt(shipment, sha256(manifest).hexdigest(), inbox, marker, had, refused)


def for_child_or_reply(shipment: str, digest: str, is_kept: bool = True) -> Receipt:
    """Tell the sender that a shipment which goes into no inbox has arrived, so that it can stop.

    A `Child` carries one packet in smaller pieces over one hop, and a `Reply` carries the bytes
    that a fetch asked for. Each counts as one file, which is refused unless `is_kept`.
    """
    return Receipt(shipment, digest, b"", "", refused=Ranges([] if is_kept else [0]))


def for_refusal(shipment: str, files: Ranges, inbox: bytes = b"") -> Receipt:
    """Refuse a whole shipment for good. With no digest, this confirms nothing."""
    return Receipt(shipment, "", inbox, "", refused=files)


def answer(ledger: Ledger, shipment: OpenShipment, asked: Asked, held: Ranges) -> Post:
    """Repeat our receipt if we gave one, since the origin missed it. Else list the packets held."""
    receipt = shipment.receipts.get(ledger.node)
    return Post(shipment.topic, [receipt or asked.answer(held, ledger.unloaded(shipment.topic))])
