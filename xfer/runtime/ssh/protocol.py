"""The messages that sender and receiver exchange over ssh's stdin and stdout. None is secret.

The receiver writes `HELLO`. The sender ignores whatever comes before it, since the shell's start-up
files may print anything. The sender's `ReceiverRequest` and the receiver's `ReceiverReady` follow,
each as one line of JSON. The rest of both streams is the tunnel.
"""

from msgspec import Struct

HELLO = b"\0xfer over ssh 1\n"  # Never change it, or another version would wait for it in vain.
LINE_BYTES = 1 << 16


class ReceiverRequest(Struct):
    """Says who the sender is, and where it wants to deliver."""

    name: str
    key: bytes
    directory: bytes
    dry_run: bool = False
    link_version: int = 1  # Version 1 does not send this field.


class ReceiverReady(Struct):
    """Says who the receiver is, or else why it cannot receive."""

    error: str = ""
    name: str = ""
    key: bytes = b""
    address: str = ""  # Where the receiver listens. It is empty if only the tunnel leads there.
    link_version: int = 1  # Version 1 does not send this field.


def refusal_of_versions(release: str, there: int, here: int) -> str:
    """The message for the sender's user, who is "here", if the link versions differ."""
    return (
        f"the xfer there is {release} and speaks link version {there}, but the one here speaks "
        f"version {here}. Upgrade xfer {'there' if there < here else 'here'}"
    )


def name_ending(key: bytes) -> str:
    """A receiver's name ends in its key, so it cannot pass for any node known to the sender."""
    from bus import keys  # This slow import can wait until ssh has been started.

    return f"-{keys.to_text(key)[:12]}"
