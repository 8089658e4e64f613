"""The built-in stage `ingest`, which makes a record of each delivered FITS file.

Each delivery is marked as done in the transaction that makes its record. If a crash comes after
that commit but before the stage's status is saved, the stage runs again, finds the mark and adds
nothing.

The catalog's libraries are imported only when the first file comes.
"""

import os
import threading
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import msgpack

from xfer.base.errors import UsageError, XferError
from xfer.catalog.database_url import require_extra
from xfer.catalog.language.model import SERIES_NAME
from xfer.config.toml_tables import Table, quantity, text
from xfer.fs.paths import Fingerprint, fingerprint
from xfer.sink.pipeline.step_interface import DeliveredFile, PermanentFailure, Step

if TYPE_CHECKING:
    from xfer.catalog.api import Catalog


class Ingest(Step):
    """The stage. It opens the catalog for its first file, and keeps it open."""

    takes_sets = True

    def __init__(self, settings: Table, home: Path) -> None:
        settings.require("series", '"obs.img"')
        self._series = settings.take("series", _series, "")
        self._segment = settings.take("segment", text, None)
        self._hdu = settings.take("hdu", quantity, None)
        self._home, self._lock = home, threading.Lock()
        self._catalog: Catalog | None = None
        try:
            require_extra()
        except XferError as error:
            settings.complain("", str(error))

    def run(self, files: Sequence[DeliveredFile]) -> None:
        from xfer.catalog import api
        from xfer.catalog.fits.records import UnfitFile

        if not (wanted := [file for file in files if not file.is_notice]):
            return
        with self._lock:
            catalog = self._catalog = self._catalog or api.open(self._home)
        with catalog.transaction(), catalog.begin(True) as transaction:
            new = [file for file in wanted if transaction.mark(self._token(file))]
            paths, before = [file.file for file in new], list(map(_fingerprint, new))
            try:
                catalog.ingest(self._series, paths, segment=self._segment, hdu=self._hdu)
            except UnfitFile as error:
                raise PermanentFailure(str(error)) from None
            if list(map(_fingerprint, new)) != before:
                raise XferError("a file was replaced while it was cataloged")

    def _token(self, file: DeliveredFile) -> str:
        """Return the mark for a delivery. Marks are stored, so this formula must never change.

        `xfer shove` makes a new shipment, and so a new mark and a new version of the record.
        """
        delivery = self._series.lower(), file.origin, file.shipment, file.path, file.digest
        return f"ingest:{sha256(msgpack.encode(delivery)).hexdigest()}"


def _fingerprint(file: DeliveredFile) -> Fingerprint:
    """Fingerprint the file without following a symlink, which could lead out of the inbox."""
    with file.opened() as (_, fd):
        return fingerprint(os.fstat(fd))


def _series(value: object) -> str:
    if not SERIES_NAME.fullmatch(text(value)):
        raise UsageError(f'{value!r} cannot name a series. Write it like "obs.img"')
    return text(value)
