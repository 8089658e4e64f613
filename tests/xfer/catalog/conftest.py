"""`catalog_url` runs a test on SQLite, and again on a PostgreSQL server of this test run's own."""

import pytest


@pytest.fixture(scope="session")
def postgres():
    from scenarios.postgres import initdb, running

    if not initdb():
        pytest.skip("PostgreSQL is not installed")
    with running() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def catalog_url(request, monkeypatch, tmp_path):
    """An empty catalog. XFER_CATALOG and XFER_HOME lead to it, here and in child processes."""
    server = request.param == "postgresql" and request.getfixturevalue("postgres")
    url = server.new_database() if server else ""
    monkeypatch.setenv("XFER_CATALOG", url)
    monkeypatch.setenv("XFER_HOME", str(tmp_path / "home"))
    yield url
    if url:  # While it is still only in the page cache.
        server.drop(url)


@pytest.fixture
def catalog(catalog_url):
    import xfer.catalog

    with xfer.catalog.open() as opened:
        yield opened
