"""Convert between times as the log writes them, and as people type and read them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from bus.log_lines import timestamp
from xfer.base.errors import UsageError
from xfer.base.units import parse_duration

_EPOCH = datetime.fromtimestamp(0, UTC)
_DAY_US = 86400 * 10**6
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_UNIT = re.compile(r"(?<=[\d ])(?:(s)ec(?:ond)?|(m)in(?:ute)?|(h)(?:ou)?r|(d)ay)s?$")


def moment(utc_us: int) -> str:
    """Format a time as the log does. It is clamped, because a peer may send any number."""
    return timestamp(min(max(utc_us, 0), 1 << 57))


def micros(time: str) -> int:
    """Parse a log line's time into microseconds since 1970. Return 0 if it is not valid."""
    with suppress(ValueError):
        return _micros(time)
    return 0


def parse_time(text: str, now_us: int) -> int:
    """Parse a date, a time of day, or how long ago, into microseconds since 1970.

    A date or a time of day is in UTC, unless it has an offset.
    """
    word = text.strip().lower()
    if word == "now":
        return now_us
    if word in _DAYS:
        return (now_us // _DAY_US + _DAYS[word]) * _DAY_US
    typed = word.removesuffix("utc").strip().upper()
    with suppress(ValueError):
        return _micros(f"{moment(now_us)[:10]}T{typed}" if typed[2:3] == ":" else typed)
    ago = _UNIT.sub(r"\1\2\3\4", word.removeprefix("-").removesuffix("ago").strip())
    if not ago.isdecimal():  # A bare number could be a year as well as seconds, so it is refused.
        with suppress(UsageError):
            return now_us - int(parse_duration(ago) * 1e6)
    examples = "'2027-01-02 18:30', 18:30, today, or 10m"
    raise UsageError(f"{text!r} is not a time. Write it like {examples}.")


def format_span(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days:,} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def _micros(text: str) -> int:
    parsed = datetime.fromisoformat(text)
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
