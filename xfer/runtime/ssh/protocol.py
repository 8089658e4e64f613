"""What the two ends say over ssh's stdin and stdout. None of it is secret.

The receiver says `HELLO`, and all before that is the noise of start-up files. The sender's
`ReceiverRequest` and the receiver's `ReceiverReady` follow, each as one line of JSON.
The rest is the tunnel.
"""

from msgspec import Struct

HELLO = b"\0xfer over ssh 1\n"
LINE_BYTES = 1 << 16


class ReceiverRequest(Struct):
    name: str
    key: bytes
    directory: bytes
    dry_run: bool = False


class ReceiverReady(Struct):
    error: str = ""
    name: str = ""
    key: bytes = b""
    address: str = ""  # Where it listens, unless only the tunnel can reach that.


def name_ending(key: bytes) -> str:
    """A receiver's name ends in its key, so it cannot pass for any node known to the sender."""
    from bus import keys  # Not before ssh has started.

    return f"-{keys.to_text(key)[:12]}"
