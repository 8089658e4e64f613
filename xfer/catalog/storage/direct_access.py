"""Open the catalog directly, for a process that is in no pipeline session.

A transaction that writes stores its units exactly as a pipeline session does, whether or not a
master serves it to modules. So the storage code calls every such transaction a session.
"""

from contextlib import AbstractContextManager
from functools import partial

from xfer.catalog.database.transaction import SqlTransaction
from xfer.catalog.storage.local_catalog import LocalCatalog
from xfer.catalog.storage.open_units import OpenUnits


class LocalSource(LocalCatalog):
    """The `Source` whose transactions keep their files in this node's storage units."""

    def begin(self, write: bool) -> AbstractContextManager[SqlTransaction]:
        if write:
            self.clear_up()
        return self.transaction(write, partial(OpenUnits, self))
