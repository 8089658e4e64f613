"""Pythons that lack optional names, and old SQLites. Both are simulated in the real command."""

import json

from tests.shims import environment_with
from tests.support import MIB, wait_until, write

# What a Python lacks if it was built against an old C library.
WITHOUT_OPTIONAL_NAMES = """
    import fcntl, mmap, os
    for module, prefixes in (
        (os, ("RWF_", "MFD_", "copy_file_range", "getrandom", "memfd_", "pidfd_", "splice")),
        (fcntl, ("F_OFD_", "F_SEAL_")),
        (mmap, ("MADV_HUGEPAGE",)),
    ):
        for name in [name for name in dir(module) if name.startswith(prefixes)]:
            delattr(module, name)
"""
# SQLite 3.26 has no RETURNING, wants a target in each upsert, and takes 999 parameters.
OLD_SQLITE = """
    import functools, re, sqlite3

    def checked(statement):
        if found := re.search(r"RETURNING|ON CONFLICT\\s+DO UPDATE", statement):
            raise sqlite3.OperationalError(f'near "{found[0]}": syntax error')
        return statement

    class Cursor(sqlite3.Cursor):
        def execute(self, statement, *values):
            return super().execute(checked(statement), *values)

    class Connection(sqlite3.Connection):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        def cursor(self):
            return super().cursor(Cursor)
        def execute(self, *arguments):
            return self.cursor().execute(*arguments)
        def executescript(self, script):
            return super().executescript(checked(script))

    sqlite3.connect = functools.partial(sqlite3.connect, factory=Connection)
    sqlite3.sqlite_version_info = sqlite3.dbapi2.sqlite_version_info = (3, 26, 0)
"""
SERIES = b"""Seriesname: obs.raw
PrimeKeys: N
Keyword: N, int, variable, record, 0, %d, none, "number"
Data: image, vardim, short, 2, *, *, DN, fits, "", 0, 1, "image"
"""


def test_f43_a_python_without_the_optional_names_sends_and_receives(net):
    env = environment_with(net.root, WITHOUT_OPTIONAL_NAMES)
    for name, size in (("a", 10), ("b", 10), ("large", 9 * MIB)):
        write(net.root / "night" / name, size)
    archive = net.receiver("archive", env=env)
    net.send("night", "--move", node=net.node("summit", env=env))
    assert len(list(archive.inbox.glob("night/*"))) == 3


def test_f43_watches_and_stages_work_on_an_old_sqlite(site):
    hop = site("single-hop")
    for node in hop.nodes.values():
        node._options["env"] = environment_with(hop.root, OLD_SQLITE)
    hop.edit("summit", '"1s"', '"0s"')
    stage = '[[inbox.stages]]\nname = "look"\ncommand = ["true"]\n'
    hop.configure("archive", hop.texts["archive"] + stage)
    hop.put("summit/out/a")
    hop.start()
    hop.await_files("summit/out", 0)
    wait_until(lambda: "ready" in hop.do("stages", at="archive"))


def test_f43_the_catalog_works_on_an_old_sqlite(net):
    node = net.node("summit", env=environment_with(net.root, WITHOUT_OPTIONAL_NAMES + OLD_SQLITE))
    write(net.root / "raw.jsd", SERIES)
    write(net.root / "image")
    for arguments in (
        ("create", "raw.jsd"),
        ("add", "obs.raw", "N=7", "--segment=image=image", "--json"),
    ):
        result = node.run("catalog", *arguments)
        assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [{"series": "obs.raw", "recnum": 1}]


def test_f43_an_sqlite_that_is_too_old_is_refused_at_the_start(site):
    hop = site("single-hop")
    code = "import sqlite3; sqlite3.sqlite_version_info, sqlite3.sqlite_version = (3, 7), '3.7.17'"
    for name, node in hop.nodes.items():
        hop.processes[name] = process = node.start("run", env=environment_with(hop.root, code))
        with process.stdout, process.stderr:
            assert "SQLite 3.7.17 is too old" in process.stderr.readline()
        assert process.wait() == 1
