"""The built-in stage `ingest`. Nothing heavy is imported until a file comes.

Each delivery is marked in the transaction that makes its record. So a stage that runs again, after
a crash between the commit and its status, finds the mark and adds nothing.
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
        """Stored, so it must never change. A shove is a new shipment, and so makes new versions."""
        delivery = self._series.lower(), file.origin, file.shipment, file.path, file.digest
        return f"ingest:{sha256(msgpack.encode(delivery)).hexdigest()}"


def _fingerprint(file: DeliveredFile) -> Fingerprint:
    """Through no symlink, which could lead out of the inbox."""
    with file.opened() as (_, fd):
        return fingerprint(os.fstat(fd))


def _series(value: object) -> str:
    if not SERIES_NAME.fullmatch(text(value)):
        raise UsageError(f'{value!r} cannot name a series. Write it like "obs.img"')
    return text(value)
