"""Convert the arguments of the API and of the commands to the types used inside xfer."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
# An argument of these types takes either one value or several.
AnyPaths = AnyPath | Iterable[AnyPath]
AnyTexts = str | Iterable[str]

_RATE = r"(\d{1,18}\.?\d*|\.\d+)(?:b()|([kmgtp])(i?b)?)?([+-]1)?"


def home_path(given: AnyPath | None) -> Path:
    """Return the given home, or else XFER_HOME, or else the user's default home."""
    if chosen := given or os.environ.get("XFER_HOME"):
        return Path(os.path.realpath(os.fsdecode(chosen)))
    import platformdirs

    # If the user has no home directory, some versions of platformdirs raise, and others leave the
    # tilde in the path.
    with suppress(RuntimeError):
        if (default := platformdirs.user_state_path("xfer")).is_absolute():
            return Path(os.path.realpath(default))
    from xfer.base.errors import UsageError

    raise UsageError("this user has no home directory. Give --home, or set XFER_HOME or HOME.")


def several(given: AnyPaths) -> list[bytes]:
    """Return one path, or an iterable of paths, as a list of bytes."""
    paths = [given] if isinstance(given, str | bytes | os.PathLike) else given
    return list(map(os.fsencode, paths))


def texts(given: AnyTexts) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def rate_of(bwlimit: str | float) -> int:
    """Parse rsync's --bwlimit as bytes a second. A bare number is KiB, `M` binary, `MB` decimal."""
    from xfer.base.errors import UsageError

    match = re.fullmatch(_RATE, str(bwlimit).strip().lower())
    if not match:
        raise UsageError(f"--bwlimit {bwlimit!r} is not a rate. Write it like 500 (KiB/s) or 1.5M.")
    number, in_bytes, prefix, suffix, offset = match.groups()
    power = 0 if in_bytes is not None else "kmgtp".index(prefix or "k") + 1
    rate = int(float(number) * (1000 if suffix == "b" else 1024) ** power) + int(offset or 0)
    if float(number) and rate < 512:
        raise UsageError(f"--bwlimit {bwlimit!r} is below the least rate, of 512 bytes a second.")
    return min(max(rate, 0), 1 << 60)
