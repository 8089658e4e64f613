"""Read the header of a FITS file, having checked that the file is whole."""

import lzma
import warnings
import zipfile
import zlib
from typing import Any

import numpy
from astropy.io import fits

from xfer.base.errors import UsageError

_BLOCK = 2880
_ALL_ONES = 0xFFFFFFFF
_NO_VALUE = ("", "COMMENT", "HISTORY")

# We check the length ourselves, and its remarks on a card's style are of no use here.
warnings.filterwarnings("ignore", module=r"astropy\.io\.fits")


def cards(path: bytes, hdu: int | str | None) -> dict[str, Any]:
    """By their upper-case names: the primary header's, and over them the chosen HDU's.

    By default that is the first with an image, compressed or not, or else with a table.
    """
    with open(path, "rb") as file:  # Given a name, astropy would fetch one that looks like a URL.
        try:
            with fits.open(file, memmap=False, lazy_load_hdus=False) as hdus:
                _check(hdus)
                headers = hdus[0].header, _chosen(hdus, hdu).header
                found = (card for header in headers for card in header.cards)
                return {c.keyword.upper(): c for c in found if c.keyword not in _NO_VALUE}
        except (
            *(OSError, EOFError, ValueError, KeyError, TypeError, AttributeError, fits.VerifyError),
            *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
        ) as error:
            if getattr(error, "errno", None):
                raise
            reason = str(error).partition(". ")[0].partition(", this")[0]
            raise UsageError(f"it cannot be read as FITS ({reason})") from None


def value_of(card: Any) -> bool | int | float | str | None:
    try:
        value = card.value
    except fits.VerifyError:
        raise UsageError(f"the card {card.keyword} cannot be read") from None
    if isinstance(value, complex):
        return str(value)
    return value if isinstance(value, int | float | str) else None


def _chosen(hdus: Any, wanted: int | str | None) -> Any:
    if wanted is None:
        filled = [hdu for hdu in hdus if hdu.header.get("NAXIS")]
        images = [hdu for hdu in filled if hdu.is_image]
        return (images or filled or hdus)[0]
    try:
        return hdus[int(wanted) if str(wanted).isdecimal() else wanted]
    except (KeyError, IndexError):
        names = ", ".join(f"{at} {hdu.name}".strip() for at, hdu in enumerate(hdus[:20]))
        raise UsageError(f"it has no HDU {wanted!r}, only: {names}") from None


def _check(hdus: Any) -> None:
    """On the file's bytes. astropy sums what it would write, and only warns of a short file."""
    for at, hdu in enumerate(hdus):
        place = hdu.fileinfo()
        file, start, size = place["file"], place["datLoc"], place["datSpan"]
        file.seek(place["hdrLoc"])
        head = file.read(start - place["hdrLoc"])
        header = fits.Header.fromstring(head)  # Of a compressed image, this is the table's.
        checksum, datasum = (
            str(header.get(name) or "").strip() for name in ("CHECKSUM", "DATASUM")
        )
        if not (checksum or datasum):
            file.seek(start + max(0, size - _BLOCK))  # Some writers leave out the padding.
            if len(file.read(min(size, _BLOCK))) < (header.data_size - 1) % _BLOCK + 1 and size:
                raise UsageError(f"it is cut short in HDU {at}")
            continue
        total = 0
        for offset in range(0, size, _BLOCK << 10):
            wanted = min(_BLOCK << 10, size - offset)
            if len(part := file.read(wanted)) < wanted:
                raise UsageError(f"it is cut short in HDU {at}")
            total = _sum(part, total)
        if datasum and datasum.lstrip("0") != str(total).lstrip("0"):
            raise UsageError(f"the data of HDU {at} do not match its DATASUM")
        if checksum and _sum(head, total) != _ALL_ONES:
            raise UsageError(f"HDU {at} does not match its CHECKSUM")
    file.seek(start + size)
    if file.read(8) == b"XTENSION":  # astropy stops quietly at a header that it cannot read.
        raise UsageError(f"it is cut short or damaged in the header of HDU {at + 1}")


def _sum(data: bytes, total: int) -> int:
    """In ones' complement."""
    total += int(numpy.frombuffer(data, ">u4").sum(dtype=numpy.uint64))
    while total > _ALL_ONES:
        total = (total & _ALL_ONES) + (total >> 32)
    return total
