"""Check that a FITS file is complete, and read its header."""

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
_PARSE_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError, fits.VerifyError)
_DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

# Silence astropy. `_check` checks the file's length, and remarks on a card's style do not matter.
warnings.filterwarnings("ignore", module=r"astropy\.io\.fits")


def cards(path: bytes, hdu: int | str | None) -> dict[str, Any]:
    """Return the cards of the primary header and the chosen HDU, by upper-case name.

    The chosen HDU's cards win. By default it is the first with an image, compressed or not, or else
    the first with a table.
    """
    # Given a name, astropy would download one that looks like a URL.
    with open(path, "rb") as file:
        try:
            with fits.open(file, memmap=False, lazy_load_hdus=False) as hdus:
                _check(hdus)
                headers = hdus[0].header, _chosen(hdus, hdu).header
                found = (card for header in headers for card in header.cards)
                return {c.keyword.upper(): c for c in found if c.keyword not in _NO_VALUE}
        except (*_PARSE_ERRORS, *_DECOMPRESSION_ERRORS) as error:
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
    """Check each HDU's length and checksums against the file's own bytes.

    astropy's checks do not serve: it sums what it would write, and only warns of a short file.
    """
    for at, hdu in enumerate(hdus):
        place = hdu.fileinfo()
        file, start, size = place["file"], place["datLoc"], place["datSpan"]
        file.seek(place["hdrLoc"])
        head = file.read(start - place["hdrLoc"])
        # For a compressed image, this is the header of the table that holds it.
        header = fits.Header.fromstring(head)
        checksum = str(header.get("CHECKSUM") or "").strip()
        datasum = str(header.get("DATASUM") or "").strip()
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
    """Add the data's 32-bit words to `total`, in ones' complement."""
    total += int(numpy.frombuffer(data, ">u4").sum(dtype=numpy.uint64))
    while total > _ALL_ONES:
        total = (total & _ALL_ONES) + (total >> 32)
    return total
