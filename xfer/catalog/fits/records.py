"""Make records of FITS files: the header gives the keywords, and the file is the segment."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from xfer.base.errors import UsageError, XferError, show
from xfer.catalog.fits import headers
from xfer.catalog.language import times, values
from xfer.catalog.language.model import INTEGER_BITS, Keyword, Segment, Series, Value
from xfer.catalog.record_batches import New, batch_of
from xfer.fs.paths import Fingerprint, fingerprint


class UnfitFile(XferError):
    """The file cannot be a record of the series."""


@contextmanager
def records_of(
    series: Series,
    files: Iterable[bytes],
    given: Mapping[str, object],
    segment_name: str | None,
    hdu: int | str | None,
) -> Iterator[Iterator[New]]:
    """Yield the records, for the block to add. Raise afterwards if a file has changed meanwhile."""
    segment = _segment(series, segment_name)
    overrides = {series.keyword(name).name: value for name, value in given.items()}
    read: dict[bytes, Fingerprint] = {}

    def records() -> Iterator[New]:
        for path in files:
            if path in read:
                continue
            try:
                if not stat.S_ISREG((status := os.stat(path)).st_mode):
                    raise UsageError("it is not a regular file")
                read[path] = fingerprint(status)
                found = _keywords(series, segment, headers.cards(path, hdu), overrides)
                record = New(found, {segment.name: path} if segment else {})
                # Check each record alone, so that an error names its file.
                batch_of(series, [record])
            except UsageError as error:
                raise UnfitFile(f"{show(path)}: {error}") from None
            yield record

    yield records()
    for path, before in read.items():
        if fingerprint(os.stat(path)) != before:
            # The stored copy may not match the header that was read.
            raise XferError(f"{show(path)} changed while it was read. Ingest it again.")


def _segment(series: Series, name: str | None) -> Segment | None:
    if name:
        return series.segment(name)
    own = [segment for segment in series.segments if segment.scope in ("variable", "vardim")]
    return min(own, key=lambda each: each.protocol not in ("fits", "fitz"), default=None)


def _keywords(
    series: Series, segment: Segment | None, cards: dict[str, Any], overrides: dict[str, object]
) -> dict[str, object]:
    cards = {re.sub(r"\W", "_", name): card for name, card in cards.items()} | cards
    own_suffix = f"_{series.segments.index(segment):03}" if segment else ""
    found = dict(overrides)
    for key in series.keywords:
        if not key.is_stored or key.scope == "index" or key.name in found:
            continue
        name = key.name.upper()
        # In DRMS, a note that starts with `[NAME]` names the keyword's FITS card.
        short = re.match(r"\s*\[([\w-]{1,8})\]", key.note)
        names = [name, name.replace("__", "_"), short[1].upper() if short else name]
        names.append(name.removesuffix(own_suffix))
        if segment and name in (f"{segment.name.upper()}_{each}" for each in ("BZERO", "BSCALE")):
            names.append(name.rpartition("_")[2])
        if card_name := next((each for each in names if each in cards), None):
            found[key.name] = _value(key, cards, card_name.replace("-", "_"), cards[card_name])
    lacking = [series.keyword(name) for name in series.prime_keys if name not in found]
    # A prime key may take its default, unless it is a time or no prime key has a value. Different
    # files would then become versions of one record.
    for key in lacking:
        if values.is_moment(key) or len(lacking) == len(series.prime_keys):
            raise UsageError(f"its header has no {key.name}, which is a prime key")
    return found


def _value(key: Keyword, cards: dict[str, Any], name: str, card: Any) -> Value:
    def text_of(name: str) -> str:
        return str(headers.value_of(cards[name]) or "").strip() if name in cards else ""

    value = headers.value_of(card)
    if isinstance(value, bool):
        value = "FT"[value] if key.type == "string" else int(value)
    if value is None or (key.type in INTEGER_BITS and not isinstance(value, str)):
        return values.convert(key, value)
    text = str(value).strip()
    if not (values.is_moment(key) and (match := times.TIME.fullmatch(text))):
        return values.convert(key, str(value))
    if name.startswith("DATE_") and not match["hour"]:
        # Older files give the date and the time in two cards.
        text = "T".join(filter(None, (text, text_of(name.replace("DATE", "TIME", 1)))))
    has_zone = match["zone"] or match["east"] or not match["year"]
    zone = "UTC" if has_zone or name == "DATE" else text_of("TIMESYS").upper() or "UTC"
    if zone not in (*times.ZONES, "GMT"):
        raise UsageError(f"{key.name}: the time scale {zone!r} of TIMESYS is not known")
    return times.parse(text, zone)
