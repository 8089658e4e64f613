"""Slotted keys: a continuous prime key K falls into numbered slots, and K_index is the number."""

import math
import re
from contextlib import suppress
from typing import Any

from msgspec import Struct

from xfer.base.errors import UsageError
from xfer.catalog.language import times, values
from xfer.catalog.language.model import Keyword, Series, find

# A time on a slot's edge may be stored as slightly less, since a double holds decimals inexactly.
_SLACK_S = 5e-7


class Slots(Struct, frozen=True):
    """Maps a value to its slot's number: floor((value - base + shift) / step)."""

    base: float
    step: float
    shift: float

    def indexes(self, column: list[Any]) -> list[int]:
        base, step, shift, floor = self.base, self.step, self.shift, math.floor
        with suppress(OverflowError):
            found = [floor((value - base + shift) / step) for value in column]
            if max(found) < 1 << 62 and min(found) > -1 << 62:
                return found
        raise UsageError("a value is too far from its first slot")


def slots_of(series: Series, key: Keyword) -> Slots:
    def constant(suffix: str) -> Keyword | None:
        found = find(series.keywords, f"{key.name}_{suffix}")
        if found and (found.scope != "constant" or found.default in (None, "")):
            raise UsageError(f"{found.name} must be constant, and have a value")
        return found

    def required(suffix: str) -> Keyword:
        if not (found := constant(suffix)):
            raise UsageError(f"the slotted key {key.name} needs the constant {key.name}_{suffix}")
        return found

    def seconds(length: Keyword) -> float:
        if isinstance(length.default, float) and values.interval_s(length):
            return length.default
        unit = constant("unit")
        if not (unit_s := times.unit_s(str(unit.default) if unit else "secs")):
            raise UsageError(f"{key.name}_unit must be tenthsecs, secs, mins, hours or days")
        return duration(str(length.default), unit_s)

    if key.scope == "slot":
        if key.type == "string":
            raise UsageError(f"the slotted key {key.name} must be a number")
        base, step = (values.parse_number(str(required(each).default)) for each in ("base", "step"))
        shift = step / 2
    else:
        if not values.is_moment(key):
            raise UsageError(f"{key.name} is {key.scope}, so it must be a time")
        epoch, step = values.convert(key, required("epoch").default), seconds(required("step"))
        if not isinstance(epoch, float):
            raise UsageError(f"{key.name}_epoch is the missing time")
        base, shift = epoch, step / 2 + _SLACK_S
        if key.scope == "ts_slot":
            shift = (seconds(given) if (given := constant("round")) else 0) / 2 + _SLACK_S
    if not 0 < step < math.inf:
        raise UsageError(f"{key.name}_step must be above 0")
    return Slots(base, step, shift)


def duration(text: str, bare_s: float = 1.0) -> float:
    """Parse a duration such as `96m` into seconds. `bare_s` is the unit of a bare number."""
    match = re.fullmatch(r"([-+.\deE]+) *([a-zA-Z]*)", text.strip())
    if not match or not (unit_s := times.unit_s(match[2]) if match[2] else bare_s):
        raise UsageError(f"{text[:64]!r} is not a duration. End it in s, m, h or d")
    return values.parse_number(match[1]) * unit_s
