"""Find which database holds a home's catalog, without importing the catalog's libraries."""

import os
from importlib.util import find_spec
from pathlib import Path

from xfer.base.errors import UsageError, XferError
from xfer.config.home import Home

_LIBRARIES = ("sqlalchemy", "psycopg", "astropy", "erfa")


def require_extra() -> None:
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        command = "pip install 'xfer-toolkit[catalog]'"
        raise XferError(f"the catalog needs {missing[0]}, which is not installed. Run: {command}")


def location(home: Home, given: str | None = None) -> str | Path:
    """Return a PostgreSQL URL or an SQLite file. Never show the URL: it may hold a password."""
    text = (given or os.environ.get("XFER_CATALOG") or home.config.catalog).strip()
    if not text:
        return home.path / "catalog" / "catalog.sqlite"
    if text.lower().startswith(("postgresql://", "postgres://", "postgresql+psycopg://")):
        return text
    raise UsageError(
        "the catalog's URL does not start with postgresql://. Correct XFER_CATALOG, or `catalog` "
        "in xfer.toml. With neither, the catalog is an SQLite file in the home."
    )
