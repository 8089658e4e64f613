"""Check and convert keywords' values for storing, and format them for output.

Only values that SQLite and PostgreSQL hold alike are stored: no NaN, infinity, negative zero or
NUL.
"""

import math
import re
from datetime import UTC, date, datetime
from numbers import Integral, Real
from typing import Any

from xfer.base.errors import UsageError
from xfer.catalog.language import times
from xfer.catalog.language.model import INTEGER_BITS, Keyword, Value
from xfer.catalog.language.times import EARLIEST_S, LATEST_S

NUMBER = re.compile(r"(?ai)[+-]?(?:0x[0-9a-f]{1,16}|(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)")
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # A NUL, or a byte that was not UTF-8.
STRING_BYTES = 1 << 20
_MISSING = ("DRMS_MISSING_VALUE", "MISSING", "NAN", "-NAN", "")
_CONVERSION = re.compile(r"%%|(%[-+ #0]*\d{0,2}(?:\.\d{0,2})?)(?:hh|h|ll|l|j|L)?(.?)")


def interval_s(key: Keyword) -> float | None:
    """Return the seconds in the keyword's unit if it is an interval, and else None.

    An interval is a keyword of type `time` whose unit is a duration. Its text is in that unit.
    """
    return times.unit_s(key.unit) if key.type == "time" else None


def is_moment(key: Keyword) -> bool:
    """Say whether the keyword is a point in time, as opposed to an interval or another type."""
    return key.type == "time" and not interval_s(key)


def convert(key: Keyword, given: object) -> Value:
    try:
        if key.type == "string":
            return _string(given)
        if isinstance(given, str):
            given = _from_text(key, given.strip())
        elif isinstance(given, date) and is_moment(key):
            if isinstance(given, datetime) and given.tzinfo:
                given = given.astimezone(UTC)
            given = times.parse(given.isoformat())
        return _number(key, given)
    except UsageError as error:
        raise UsageError(f"{key.name}: {error}") from None


def convert_all(key: Keyword, column: list[Any]) -> list[Any]:
    """Convert a column. One that needs no change is checked without a loop in Python."""
    kinds = set(map(type, column))
    if key.type in INTEGER_BITS:
        limit = 1 << INTEGER_BITS[key.type] - 1
        if kinds == {int} and -limit < min(column) and max(column) < limit:
            return column
    elif key.type == "string":
        if kinds == {str} and (whole := "".join(column)).isascii() and "\0" not in whole:
            is_short = len(whole) <= STRING_BYTES or max(map(len, column)) <= STRING_BYTES
            if is_short and "DRMS_MISSING_VALUE" not in whole:
                return column
    elif kinds == {float} and math.isfinite(sum(column)):
        is_valid = not is_moment(key) or EARLIEST_S <= min(column) <= max(column) <= LATEST_S
        if is_valid:  # Adding 0.0 turns a negative zero into zero.
            return [each + 0.0 for each in column] if 0.0 in column else column
    return [convert(key, each) for each in column]


def parse_number(text: str) -> int | float:
    if len(text) > 400 or not NUMBER.fullmatch(text):
        raise UsageError(f"{text[:64]!r} is not a number")
    if "x" in text.lower():
        return int(text, 16)
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _string(given: object) -> str:
    if given is None or given == "DRMS_MISSING_VALUE":
        return ""
    if not isinstance(given, str):
        raise UsageError(f"{given!r:.64} is not text")
    if NOT_TEXT.search(given):
        raise UsageError(f"{given[:64]!r} holds a NUL, or bytes that are not UTF-8")
    if len(given.encode()) > STRING_BYTES:
        raise UsageError(f"a string may be {STRING_BYTES:,} bytes long")
    return str(given)


def _from_text(key: Keyword, text: str) -> float | None:
    if text.upper() in _MISSING:
        return None
    if is_moment(key):
        return times.parse(text)
    number = parse_number(text)
    if (bits := INTEGER_BITS.get(key.type)) and "x" in text.lower() and number < 1 << bits:
        # Hexadecimal is a bit pattern, so its top bit is the sign.
        return number - (1 << bits) if number >= 1 << bits - 1 else number
    return number * (interval_s(key) or 1)


def _number(key: Keyword, given: object) -> Value:
    if given is None:
        return None
    if not isinstance(given, Real):
        raise UsageError(f"{given!r:.64} is not a {'time' if is_moment(key) else 'number'}")
    number = int(given) if isinstance(given, Integral) else float(given)
    if number != number:
        return None
    if bits := INTEGER_BITS.get(key.type):
        if not -(1 << bits - 1) <= number < 1 << bits - 1:
            raise UsageError(f"{number} does not fit in the {bits} bits of the type {key.type}")
        if number != int(number):
            raise UsageError(f"{number} is not a whole number")
        return None if number == -(1 << bits - 1) else int(number)
    if not abs(number) <= 1.7976931348623157e308:
        raise UsageError("the number is not finite")
    if is_moment(key) and not EARLIEST_S <= number <= LATEST_S:
        if abs(number - times.MISSING_S) < 86400:
            return None
        raise UsageError("the time is not within the years 1 to 9999")
    return number + 0.0


def exact(key: Keyword, value: Value) -> Value:
    """Return a value for programs: a number unrounded in the keyword's unit, or a time as text."""
    if key.type != "time" or not isinstance(value, float):
        return value
    if unit_s := interval_s(key):
        return value / unit_s
    precision = int(key.format) if re.fullmatch("-[123]|[0-9]", key.format) else 0
    return times.text(value, precision, key.unit)


def text(key: Keyword, value: Value) -> str:
    """Return a value for people: in the keyword's format, if that format fits its type."""
    if (value := exact(key, value)) is None:
        return "MISSING"
    if is_moment(key) or not (format := python_format(key)):
        return str(value)
    if isinstance(value, int) and value < 0 and _letter(key) in "xXou":
        value += 1 << INTEGER_BITS[key.type]
    return format % value


def python_format(key: Keyword) -> str | None:
    """Translate the keyword's C format for Python's `%`, or return None if it does not fit."""
    fitting = "diuxXo" if key.type in INTEGER_BITS else "s" if key.type == "string" else "eEfFgG"
    if _letter(key) not in fitting:
        return None
    return _CONVERSION.sub(lambda found: found[1] + found[2] if found[1] else "%%", key.format)


def _letter(key: Keyword) -> str:
    """Return the conversion letter of the keyword's format, or "?" unless there is exactly one."""
    letters = [found[2] for found in _CONVERSION.finditer(key.format) if found[1]]
    return (len(letters) == 1 and letters[0]) or "?"
