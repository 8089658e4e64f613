"""Parse and format durations, sizes and counts for people."""

import re

from xfer.base.errors import UsageError

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}


def parse_duration(text: str) -> float:
    """Parse a duration such as `5m` into seconds. A bare number is seconds."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(ms|[smhd])?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a duration. Write it like 10s, 5m or 2d.")
    return float(match[1]) * _SECONDS[match[2] or "s"]


def parse_size(text: str) -> int:
    """Parse a size in bytes: `15M` is decimal, and `256KiB` binary.

    A size such as `15Mbit` is refused, so that bits are not mistaken for bytes.
    """
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgtp])(i?))?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a number of bytes. Write it like 15M or 256KiB.")
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_duration(seconds: float) -> str:
    for unit, length in _SECONDS.items():
        if seconds >= length and seconds % length == 0:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:g}s"


def format_age(seconds: float) -> str:
    """Format a duration with its two largest units, as in `3h05m`."""
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d" if days > 99 else f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
