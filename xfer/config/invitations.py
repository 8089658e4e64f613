"""Make and parse invitations, which look like `xfer://NAME@HOST:PORT/TOKEN`.

The token holds the sink's public key, and the seed of a key with which one sender can join. The
sink stores only that key's public half, so neither its home nor its log holds an invitation's
secret.
"""

import os
import re
import struct
from contextlib import suppress
from hashlib import sha256

from msgspec import Struct

from bus import keys
from bus.errors import BusError
from bus.link.address import Address
from bus.names import NODE
from xfer.base.errors import UsageError

# The key, the secret and the expiry. Four bytes of checksum follow, which makes 60 bytes, so the
# token's base32 has no spare bits.
_TOKEN = struct.Struct(">32s16sQ")
# Matches a token that is long enough to reveal some of its secret, even if cut short or mistyped.
_SECRET = r"(?i)(xfer:/+[^/\s]{1,400}/)\w{52,}"


class Invitation(Struct, frozen=True):
    """A sink's name, address and public key, with a secret that admits one sender."""

    name: str
    address: Address
    key: bytes
    secret: bytes
    expires_s: int

    @classmethod
    def new(cls, name: str, address: Address, key: bytes, expires_s: int) -> "Invitation":
        return cls(name, address, key, os.urandom(16), expires_s)

    @classmethod
    def parse(cls, text: str) -> "Invitation":
        """Raise UsageError if the text is malformed. The error never quotes this secret text."""
        match = re.fullmatch(rf"(?i:xfer)://({NODE})@([^/]+)/([A-Za-z2-7]{{96}})/?", text.strip())
        if match:
            with suppress(BusError):
                token = keys.from_text(match[3])
                invitation = cls(match[1], Address.parse(match[2]), *_TOKEN.unpack(token[:-4]))
                if invitation._token() == token:
                    return invitation
        advice = "Copy the whole line that `xfer recv` or `xfer invite` printed."
        raise UsageError(f"the invitation is mistyped or cut short. {advice}")

    def __str__(self) -> str:
        return f"xfer://{self.name}@{self.address}/{keys.to_text(self._token())}"

    def joining_key(self) -> keys.SecretKey:
        return keys.SecretKey(sha256(b"xfer invitation\0" + self.secret).digest())

    def _token(self) -> bytes:
        # The address is left out of the checksum: behind NAT or a tunnel, people must edit it.
        body = _TOKEN.pack(self.key, self.secret, self.expires_s)
        return body + sha256(body + self.name.encode()).digest()[:4]


def without_secrets(text: str) -> str:
    """Hide any invitation's token, in case a message quotes one that was typed as a path."""
    return re.sub(_SECRET, r"\1...", text)
