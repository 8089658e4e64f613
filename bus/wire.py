"""Typed values as msgpack. Whatever is decoded has been checked against its type."""

from functools import cache
from typing import Any

import msgpack
import msgspec

from bus.errors import BusError


def encode(value: object) -> bytes:
    packed: bytes = msgpack.packb(msgspec.to_builtins(value, builtin_types=(bytes,)))
    return packed


def decode(data: bytes | memoryview, kind: Any) -> Any:
    try:
        return msgspec.convert([msgpack.unpackb(data)], _holder(kind), builtin_types=(bytes,)).value
    except (ValueError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise BusError(f"malformed message ({error})") from None


@cache
def _holder(kind: Any) -> Any:
    """msgspec works out a union afresh at each call, but a struct only once."""
    return msgspec.defstruct("Holder", [("value", kind)], array_like=True)
