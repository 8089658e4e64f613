"""Typed values as msgpack. Whatever is decoded has been checked against its type."""

from functools import cache
from typing import Any

import msgpack
import msgspec

from bus.errors import BusError

_QUOTED_CHARACTERS = 200


def encode(value: object) -> bytes:
    packed: bytes = msgpack.packb(msgspec.to_builtins(value, builtin_types=(bytes,)))
    return packed


def decode(data: bytes | memoryview, kind: Any) -> Any:
    """Decode a value of that type, or raise BusError.

    The type is checked during decoding, so a hostile message cannot build other objects in memory.
    """
    try:
        return _decoder(kind).decode(data)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BusError(f"malformed message ({str(error)[:_QUOTED_CHARACTERS]})") from None


@cache
def _decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind)
