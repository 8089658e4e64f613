"""A node's one Ed25519 key. It signs, and the CURVE key of its links is derived from it."""

import base64
from functools import lru_cache

from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from bus.errors import BusError

KEY_BYTES = 32


class SecretKey:
    """Owns the secret half of a key pair, which it derives from a seed of 32 bytes."""

    def __init__(self, seed: bytes) -> None:
        self.public, self._secret = sodium.crypto_sign_seed_keypair(seed)

    def sign(self, purpose: bytes, digest: bytes) -> bytes:
        """Sign for one purpose, so that the signature is worthless for any other."""
        signed = sodium.crypto_sign(purpose + b"\0" + digest, self._secret)
        return signed[: sodium.crypto_sign_BYTES]

    def curve_secret(self) -> bytes:
        return sodium.crypto_sign_ed25519_sk_to_curve25519(self._secret)


def verify(public: bytes, purpose: bytes, digest: bytes, signature: bytes) -> bool:
    if len(public) != KEY_BYTES or len(signature) != sodium.crypto_sign_BYTES:
        return False
    try:
        sodium.crypto_sign_open(signature + purpose + b"\0" + digest, public)
    except CryptoError:
        return False
    return True


def curve_public(public: bytes) -> bytes:
    try:
        return sodium.crypto_sign_ed25519_pk_to_curve25519(public)
    except CryptoError:
        raise BusError(f"{to_text(public)} is not a valid public key") from None


@lru_cache(maxsize=256)
def to_text(raw: bytes) -> str:
    """Encode a key in base32, which needs no quoting in a shell, a URL or TOML."""
    return base64.b32encode(raw).decode().rstrip("=").lower()


@lru_cache(maxsize=256)
def from_text(text: str) -> bytes:
    try:
        return base64.b32decode(text + "=" * (-len(text) % 8), casefold=True)
    except ValueError:
        raise BusError("a key is not valid base32") from None
