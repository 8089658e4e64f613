"""The installed commands, the manual's examples, and what surrounds the database."""

import csv
import io
import json
import lzma
import os
import re
import shlex
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

import xfer.catalog
from scenarios.nodes import Node
from tests.shims import customise
from tests.support import one_line, wait_until, write
from tests.xfer.catalog.examples import IMG, fits, jsd, recnums
from xfer import XferError

ROOT = Path(__file__).parents[3]


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("XFER_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XFER_CATALOG", raising=False)
    monkeypatch.chdir(tmp_path)
    return Node(tmp_path / "home")


def test_the_manuals_examples_run(node, tmp_path):
    fits(tmp_path / "a.fits", {"T_REC": "2020.01.01_00:01:10_TAI"})
    fits(tmp_path / "b.fits", {"T_REC": "2020.01.01_00:02_TAI", "QUALITY": 4})
    blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs/catalog.md").read_text())
    assert {"jsd", "console", "python"} <= {kind for kind, _ in blocks}
    for kind, text in blocks:
        if kind == "jsd":
            Path(text.split()[1]).write_text(text, "utf-8-sig", newline="\r\n")
        elif kind == "python":
            exec(text, {})
        for command, output in re.findall(r"(?m)^\$ xfer (.*)\n((?:[^$].*\n)*)", text):
            result = node.run(*shlex.split(command))
            assert (result.returncode, result.stderr, result.stdout) == (0, "", output)

    described = node.run("catalog", "describe", "OBS.lev1").stdout
    assert re.search(r"(?m)^Created +\d{4}-.*Z by \S+@\S+$", described)
    assert re.search(r"(?m)^Archive +not archived\nRetention +for ever$", described)
    assert "FLAT->T_REC" in described


def test_output_streams_and_text_stays_text(node):
    texts = ["=1+1", " @a", "-2", 'a,"b"\r\nc', "\x1b[31mé", ""]
    with xfer.catalog.open() as catalog:
        catalog.define(jsd("a.b", "N", "N int", "S string", "X double"))
        catalog.add_many("a.b", [{"N": -n, "S": s, "X": 1e-9} for n, s in enumerate(texts)])
        catalog.add_many("a.b", [{"N": n} for n in range(1, 2100)])

    def query(*arguments):
        with subprocess.Popen(node.command("catalog", "query", *arguments), stdout=-1) as process:
            return process.stdout.read().decode()

    listed = json.loads(query("a.b", "--key", "s, X", "--key", "N", "--json"))
    assert [each["s"] for each in listed[5::-1]] == texts
    assert (len(listed), listed[-1]) == (2105, {"s": "", "X": None, "N": 2099})
    rows = list(csv.reader(io.StringIO(query("a.b[-5-1]", "--key", "**ALL**", "--csv"))))
    assert [row[1] for row in rows[6:0:-1]] == ["'=1+1", "' @a", "'-2", *texts[3:]]
    assert (rows[0], rows[1], rows[-1]) == (["N", "S", "X"], ["-5", "", "1e-09"], ["1", "", ""])
    table = query("a.b", "-n", "6", "--key", "N,S")
    assert len(table.splitlines()) == 7 and "\x1b" not in table
    assert json.loads(query("a.b[9999]", "--json")) == []
    failed = node.run("catalog", "query", "a.b[x]", "--json")
    assert "'x' is not a number" in one_line(failed, 2) and not failed.stdout


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["sqlalchemy", "psycopg", "astropy", "erfa", "numpy"]))
"""


def test_transfers_need_no_library_of_the_catalog_and_its_commands_say_so(net, monkeypatch):
    customise(net.root, monkeypatch, WITHOUT_THE_EXTRA)
    net.send(write(net.root / "file"))
    assert (net.root / "archive/file").read_bytes() == b"data"
    for command in (["list"], ["query", "a.b"], ["serve"]):
        refusal = one_line(net.summit.run("catalog", *command), 1)
        assert "pip install 'xfer-toolkit[catalog]'" in refusal


def test_times_need_neither_astropy_nor_numpy():
    code = "from xfer.catalog.language.times import *; print(text(parse('2099.01.01'), 0, 'ISO'))"
    result = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA + code], capture_output=True)
    assert (result.stdout, result.stderr) == (b"2099-01-01T00:00:00Z\n", b"")


def test_a_password_reaches_no_message(node, tmp_path, monkeypatch):
    def refusal(url):
        with pytest.raises(XferError) as failure:
            xfer.catalog.open(url=url)
        assert "SECRET" not in str(failure.value) and not failure.value.__cause__
        return str(failure.value)

    here = f"host={tmp_path}"  # A directory with no server's socket in it.
    assert "postgresql://me@/db failed" in refusal(f"postgresql://me:SECRET@/db?{here}")
    assert "failed" in refusal(f"postgresql://me@/db?{here}&password=SECRET")
    monkeypatch.setattr(
        "sqlalchemy.create_engine", lambda *_, **__: pytest.fail("it would connect")
    )
    for rest in ("me:x@SECRET@/db", "me:x@SECRET?x@/db", "me:SECRET/db", ":1/db?password=x@SECRET"):
        assert "cannot be read" in refusal(f"postgresql://{rest}")
    assert "cannot be read" in refusal(f"postgresql:///db&password=SECRET?{here}")
    assert "does not start with" in refusal("postgresq://me:SECRET@/db")
    config = node.home / "xfer.toml"
    config.write_text(f'name = "a"\ncatalog = "postgresql://me:SECRET@/db?{here}"\n')
    assert "SECRET" not in one_line(node.run("catalog", "list"), 1)
    checked = node.run("check", "--json")
    assert checked.returncode == 0 and "SECRET" not in checked.stdout + checked.stderr


def test_readers_never_wait_and_a_second_writer_takes_its_turn(catalog_url):
    told, added = [], []
    with xfer.catalog.open() as first, xfer.catalog.open(tell=told.append) as second:
        first.define(jsd("a.b", "", "N int"))
        writer = threading.Thread(target=lambda: added.append(second.add("a.b")))
        with first.transaction():
            first.add("a.b")
            assert recnums(second, "a.b") == []
            writer.start()
            wait_until(lambda: added if catalog_url else told)
            assert added == ([2] if catalog_url else [])
        writer.join()
        assert recnums(second, "a.b") == [1, 2]
    assert len(told) == (0 if catalog_url else 1)


def test_the_apis_failures_are_xfer_errors_and_a_programs_own_stay_its_own(node):
    blocker = write("home/catalog")
    with pytest.raises(XferError, match="catalog: File exists"):
        xfer.catalog.open()
    blocker.unlink()
    with xfer.catalog.open() as catalog:
        catalog.define(jsd("a.b", "N", "N int", more='Data: f, variable, int, 0, s, generic, ""'))
        for call in (
            lambda: catalog.create("gone"),
            lambda: catalog.add("a.b", {"N": 1}, {"f": "gone"}),
            lambda: catalog.ingest("a.b", "gone"),
        ):
            with pytest.raises(XferError, match=r"^gone: No such file"):
                call()
        for own in (sqlite3.OperationalError("no such table: mine"), FileNotFoundError()):
            with pytest.raises(type(own)), catalog.transaction():
                catalog.add("a.b", {"N": 1})
                raise own
        assert recnums(catalog, "a.b") == []


def test_a_newer_schema_or_another_file_is_left_alone(node):
    with xfer.catalog.open() as catalog:
        catalog.define(IMG)
    file = node.home / "catalog/catalog.sqlite"
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.execute("UPDATE master_version SET version = 2")
    with pytest.raises(XferError, match=r"schema version 2.*Upgrade"):
        xfer.catalog.open()
    file.write_text("precious" * 1000)
    with pytest.raises(XferError, match="not a database"):
        xfer.catalog.open()
    assert file.read_text() == "precious" * 1000


def test_a_catalog_of_the_first_schema_opens(catalog_url, tmp_path):
    from tests.fixtures.make_catalog import NEW, SHOWN, shown

    name = "postgresql.sql.xz" if catalog_url else "sqlite.sql.xz"
    script = lzma.decompress((ROOT / "tests/fixtures/catalog-1" / name).read_bytes()).decode()
    if catalog_url:
        import psycopg

        with psycopg.connect(catalog_url) as database:
            database.execute(script)
    else:
        os.makedirs(tmp_path / "home/catalog")
        with closing(sqlite3.connect(tmp_path / "home/catalog/catalog.sqlite")) as database:
            database.executescript(f"PRAGMA journal_mode = WAL; {script}")
    with xfer.catalog.open() as catalog:
        assert shown(catalog) == SHOWN
        assert catalog.add("old.raw", NEW) == 3
        with catalog.begin(True) as transaction:
            assert not transaction.mark("done")
