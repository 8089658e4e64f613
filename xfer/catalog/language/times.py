"""Convert times to and from text. A time is SI seconds since 1977.01.01_00:00:00_TAI.

Leap seconds come from the table that is installed with astropy. The table is read as a plain file,
which takes a thousandth of the time that importing astropy does, and never uses the network.
"""

import re
from bisect import bisect_right
from datetime import UTC, date, datetime
from functools import cache
from pathlib import Path

from xfer.base.errors import UsageError

_DAY_S = 86400
_EPOCH_DAY = date(1977, 1, 1).toordinal()
_EPOCH_MJD = 43144
_TAI_MINUS = {"TAI": 0.0, "TT": -32.184, "TDT": -32.184, "GPS": 19.0}
ZONES = (*_TAI_MINUS, "UTC", "UT", "Z")
# The limits lie a day inside the years 1 to 9999, so that a time can be written in every zone.
EARLIEST_S = float((date.min.toordinal() + 1 - _EPOCH_DAY) * _DAY_S)
LATEST_S = float((date.max.toordinal() - _EPOCH_DAY) * _DAY_S)
MISSING_S = -211087684832.184

_EPOCHS = {
    "DRMS_EPOCH": "1977.01.01_TAI",
    "TAI_EPOCH": "1958.01.01_TAI",
    "SDO_EPOCH": "1958.01.01_TAI",
    "MDI_EPOCH": "1993.01.01_TAI",
    "TSEQ_EPOCH": "1993.01.01_TAI",
}
TIME = re.compile(
    r"(?P<year>-4712|\d{4})[.-](?P<month>\d\d?)[.-](?P<day>\d\d?)"
    r"(?:[_T ](?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?P<part>\.\d*)?)?)?)?"
    rf"(?:[_ ]?(?P<zone>{'|'.join(ZONES)})|(?P<east>[+-])(?P<by>[01]\d:[0-5]\d))?"
    rf"|{'|'.join(_EPOCHS)}",
    re.IGNORECASE | re.ASCII,
)
_UNITS_S = {
    **dict.fromkeys(("tenthsec", "tenthsecs"), 0.1),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}


def unit_s(name: str) -> float | None:
    """Return the seconds in a unit of duration, or None if the name is not one."""
    return _UNITS_S.get(name.strip().lower())


def parse(text: str, zone: str = "UTC") -> float | None:
    """Parse a time, or return None for DRMS's missing time. `zone` applies if none is named."""
    if not (match := TIME.fullmatch(_EPOCHS.get(text.upper(), text))):
        examples = "2010.05.01_12:00:00_TAI or 2010-05-01T12:00:00Z"
        raise UsageError(f"{text[:64]!r} is not a time. Write it like {examples}")
    year, month, day, hour, minute, second = (int(field or 0) for field in match.groups()[:6])
    if year == -4712:
        return None
    try:
        days = date(year, month, day).toordinal() - _EPOCH_DAY
    except ValueError:
        raise UsageError(f"{text!r} is not a time: there is no such day") from None
    start_s = days * _DAY_S + hour * 3600 + minute * 60
    if match["east"]:
        hours, minutes = (int(match["east"] + field) for field in match["by"].split(":"))
        start_s, zone = start_s - hours * 3600 - minutes * 60, "UTC"
    zone = (match["zone"] or zone).upper()
    part = float(f"0{match['part'] or ''}")
    if zone in _TAI_MINUS:
        offset_s, length_s = _TAI_MINUS[zone], 60
    else:
        offset_s = _tai_minus_utc(start_s + min(second, 59))
        length_s = 60 + (second == 60 and _tai_minus_utc(start_s + 60) == offset_s + 1)
    is_midnight = (hour, minute, second, part) == (24, 0, 0, 0)
    if (hour > 23 and not is_midnight) or minute > 59 or second >= length_s:
        raise UsageError(f"{text!r} is not a time: that day has no such moment")
    return start_s + second + offset_s + part


def text(seconds: float, precision: int = 0, zone: str = "TAI") -> str:
    """Format a time. A precision of -1, -2 or -3 stops at the minute, the hour or the day."""
    zone = zone.upper() if zone.upper() in (*ZONES, "ISO") else "UTC"
    is_leap = False
    if zone in _TAI_MINUS:
        whole, part = _rounded(seconds - _TAI_MINUS[zone], precision)
    elif seconds < _leaps()[1][0]:
        guess_s = seconds - _tai_minus_utc(seconds - 10)
        whole, part = _rounded(seconds - _tai_minus_utc(guess_s + 1e-3), precision)
    else:
        whole, part = _rounded(seconds, precision)
        utc_starts, tai_starts = _leaps()
        at = bisect_right(tai_starts, whole + 1) - 1
        is_leap = whole < tai_starts[at]  # The leap second, just before the next offset starts.
        whole -= tai_starts[at] - utc_starts[at]
    days, rest = divmod(whole, _DAY_S)
    day = date.fromordinal(days + _EPOCH_DAY).isoformat()
    clock = [f"{rest // 3600:02}", f"{rest // 60 % 60:02}", f"{rest % 60 + is_leap:02}{part}"]
    time = ":".join(clock[: max(0, 3 + precision)])
    if zone == "ISO":
        return f"{day}T{time}Z" if time else day
    return "_".join(filter(None, (day.replace("-", "."), time, zone)))


def from_unix(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _rounded(seconds: float, precision: int) -> tuple[int, str]:
    """Round to the precision. Return the whole seconds, and the decimals with their point."""
    whole, part = divmod(seconds, 1)
    digits = f"{part:.{precision if precision >= 0 else 6}f}"
    return int(whole) + int(digits[0]), digits[1:] if precision > 0 else ""


def _tai_minus_utc(utc_s: float) -> float:
    """Return the offset at a UTC time that is counted with 86,400 seconds in every day."""
    utc_starts, tai_starts = _leaps()
    if at := bisect_right(utc_starts, utc_s):
        return tai_starts[at - 1] - utc_starts[at - 1]
    days, rest = divmod(utc_s, _DAY_S)
    if days < date(1960, 1, 1).toordinal() - _EPOCH_DAY:  # UTC began in 1960.
        return 0
    import erfa  # Until 1972 the offset drifted, and only ERFA has those rates.

    day = date.fromordinal(int(days) + _EPOCH_DAY)
    return float(erfa.dat(day.year, day.month, day.day, rest / _DAY_S))


@cache
def _leaps() -> tuple[list[int], list[int]]:
    """Return the times at which each whole-second offset starts: a list in UTC, and one in TAI."""
    from astropy_iers_data import IERS_LEAP_SECOND_FILE

    lines = Path(IERS_LEAP_SECOND_FILE).read_text("utf-8").splitlines()
    rows = [line.split() for line in lines if line.strip() and not line.lstrip().startswith("#")]
    starts = [(int(float(row[0])) - _EPOCH_MJD) * _DAY_S for row in rows]
    return starts, [start + int(row[4]) for start, row in zip(starts, rows, strict=True)]
