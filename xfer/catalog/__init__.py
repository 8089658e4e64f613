"""The catalog: series of records that describe an archive's files.

The names here are the Python API, which docs/catalog.md describes. Each is imported on first use.
To read the code, start at `interfaces.py`.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from xfer.catalog.api import Catalog as Catalog
    from xfer.catalog.api import Record as Record
    from xfer.catalog.api import open as open
    from xfer.catalog.language.model import Series as Series
    from xfer.catalog.record_batches import New as New
    from xfer.catalog.sessions.client import abort as abort
else:
    _MODULES = {
        "Catalog": "api",
        "New": "record_batches",
        "Record": "api",
        "Series": "language.model",
        "abort": "sessions.client",
        "open": "api",
    }
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module 'xfer.catalog' has no attribute {name!r}")
        return getattr(import_module(f"xfer.catalog.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
