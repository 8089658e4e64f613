"""Pipeline sessions, through the installed command. The scenario has the plainer rollbacks."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import xfer.catalog
from scenarios.nodes import XFER
from tests.support import wait_until, write
from xfer.base.errors import XferError
from xfer.catalog.storage.maintenance import StorageMaintenance

SERIES = """
Seriesname: a.b
Unitsize: 4
Retention: 5
PrimeKeys: N
Keyword: N, int, variable, record, 0, %d, none, ""
Data: f, variable, char, 0, none, generic, ""
"""
PRELUDE = """
import os, sys, time, xfer, xfer.catalog
c = xfer.catalog.open()
def add(n, c=c): return c.add("a.b", {"N": n}, segments={"f": "file"})
def hold():
    print("holding", flush=True)
    sys.stdin.readline()
"""
on_sqlite = pytest.mark.parametrize("catalog_url", ["sqlite"], indirect=True)
on_postgresql = pytest.mark.parametrize("catalog_url", ["postgresql"], indirect=True)


@pytest.fixture
def catalog(catalog_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("file")
    with xfer.catalog.open() as opened:
        opened.define(SERIES)
        yield opened


@pytest.fixture
def start(catalog):
    with ExitStack() as stack:

        def start(*commands):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            master = subprocess.Popen([XFER, "session", *commands], text=True, **pipes)
            stack.enter_context(master)
            stack.callback(master.kill)
            return master

        yield start


def module(code):
    return shlex.join([sys.executable, "-c", PRELUDE + code])


def end(master, status=0):
    stdout, stderr = master.communicate("\n")
    assert master.returncode == status and "Traceback" not in stderr, stderr
    return stdout + stderr


def numbers(catalog):
    return [record["N"] for record in catalog.query("a.b[]")]


def stored():
    return sorted(Path("home/units").glob("**/S*/*"))


def test_modules_share_units_and_see_each_other_and_nobody_else_does(catalog, start):
    catalog.add("a.b", {"N": 0}, segments={"f": "file"})
    forks = """
import multiprocessing
with multiprocessing.get_context("fork").Pool(3) as pool:
    pool.map(add, range(1, 7), 1)
from xfer.catalog.interfaces import RecordBatch, SegmentFile
files = [
    [SegmentFile("f", "f", os.path.abspath(name))] for name in (b"file", b"file", b"file", b"gone")
]
try:
    with c.begin(True) as transaction:
        transaction.insert(RecordBatch("a.b", 4, {"N": [8] * 4}, files=files))
except xfer.XferError as error:
    print(error, file=sys.stderr)
c.add_many("a.b", ({"N": n} for n in range(100, 2600)))
"""
    reader = """
found = list(c.query("a.b[]"))
print(len(found), b"".join(record.path("f").read_bytes() for record in found[:7]))
assert "sqlalchemy" not in sys.modules
hold()
"""
    master = start(module(forks), module(reader))
    assert master.stdout.readline() == f"2507 {b'data' * 7}\n"
    assert numbers(catalog) == [0]
    assert Path("home/control").stat().st_mode & 0o077 == 0
    (state,) = json.loads(subprocess.check_output([XFER, "session", "--units", "--json"]))
    table = [(unit["sunum"], unit["open_for"], unit["used"]) for unit in state["units"]]
    assert table == [
        (1, "reading", None),
        (2, "creation", 4),
        (3, "creation", 2),
        (4, "creation", 0),
    ]
    assert "cannot read" in end(master)
    assert numbers(catalog) == [*range(7), *range(100, 2600)]
    assert sorted(record.path("f") for record in catalog.query("a.b[0-6]")) == [
        file.resolve() for file in stored()
    ]


@on_postgresql
def test_a_unit_stays_for_a_module_that_was_only_shown_its_path(catalog, start):
    catalog.define(SERIES.replace("a.b", "a.c").replace("Retention: 5", "Retention: 0"))
    catalog.add("a.c", {"N": 1}, segments={"f": "file"})
    master = start(f"{XFER} catalog query 'a.c[]' --segment f --json", "read line")
    (record,) = json.loads(master.stdout.readline())
    maintenance = StorageMaintenance(catalog.source, True, 60, print)
    maintenance.run()
    assert maintenance.in_use == {1} and Path(record["f"]).exists()
    end(master)


@on_sqlite
def test_a_second_writer_waits_its_turn_and_says_so(catalog, start):
    first = start(module("add(1); hold()"))
    first.stdout.readline()
    second = start(module("print(len(list(c.query('a.b[]')))); add(2)"))
    assert "Waiting for it" in second.stderr.readline()
    end(first)
    assert end(second) == "1\n"
    assert numbers(catalog) == [1, 2] and len(stored()) == 2


@on_sqlite
@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("try:\n with c.transaction() as t: add(1, t); 1/0\nexcept Exception: pass", "gave up"),
        ("with c.transaction() as t: add(1, t); os._exit(0)", "gave up"),
        ("add(1); xfer.catalog.abort('clouds'); time.sleep(600)", "asked to abort: clouds"),
        ("add(1); os.system('(sleep 0.2; exit 4) &')", "exited with status 4"),
        (
            "add(1); p = next(c.query('a.b[]')).path('f'); p.chmod(0o600); p.write_text('else')",
            "is not what was committed",
        ),
    ],
    ids=["raises", "dies", "aborts", "straggler", "tampers"],
)
def test_work_that_is_not_whole_is_rolled_back(catalog, start, code, said):
    assert said in end(start(module(code)), 1)
    assert not numbers(catalog) and not stored()


@on_sqlite
def test_a_killed_master_ends_detached_processes_and_its_modules_cannot_write(
    catalog, start, monkeypatch
):
    detached = """
import signal
add(1)
if not os.fork():
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(os.getpid(), os.environ["XFER_SESSION"], flush=True)
    time.sleep(600)
"""
    master = start(module(detached))
    pid, session = master.stdout.readline().split()
    with monkeypatch.context() as patch:
        patch.setenv("XFER_SESSION", session)
        with pytest.raises(XferError, match="can use no other"):
            xfer.catalog.open("elsewhere")
        with xfer.catalog.open() as joined:
            assert numbers(joined) == [1]
            master.kill()
            master.communicate()
            with pytest.raises(XferError, match="session is over"):
                joined.add("a.b", {"N": 2})
        with pytest.raises(XferError, match="session is over"):
            xfer.catalog.open()
    assert not Path("/proc", pid).exists()
    assert not numbers(catalog) and not stored() and not os.listdir("home/control")


@on_postgresql
def test_the_next_writer_clears_up_when_every_process_was_killed(catalog):
    command = [XFER, "session", module("add(1); hold()")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as master:
        master.stdout.readline()
        os.killpg(master.pid, signal.SIGKILL)
    assert len(stored()) == 1
    catalog.add("a.b", {"N": 2}, segments={"f": "file"})
    wait_until(lambda: catalog.source.clear_up() or len(stored()) == 1)
    assert numbers(catalog) == [2] and ".creating" not in str(stored())


@on_postgresql
def test_a_live_session_whose_locks_do_not_show_here_keeps_its_units(catalog, start):
    master = start(module("add(1); hold()"))
    master.stdout.readline()
    next(Path("home/units").glob("*/.locks")).unlink()  # As from another machine.
    catalog.add("a.b", {"N": 2}, segments={"f": "file"})
    end(master)
    assert [record.path("f").read_bytes() for record in catalog.query("a.b[]")] == [b"data"] * 2


@on_postgresql
def test_eight_sessions_at_once_share_no_record_number_and_no_slot(catalog, start):
    code = """
hold()
for n in range({0}, {0} + 10):
    open(f"file{{n}}", "w").write(str(n))
    c.add("a.b", {{"N": n}}, segments={{"f": f"file{{n}}"}})
hold()
"""
    masters = [start(module(code.format(10 * number))) for number in range(8)]
    assert [master.stdout.readline() for master in masters] == ["holding\n"] * 8
    for master in masters:
        print(file=master.stdin, flush=True)
    assert [master.stdout.readline() for master in masters] == ["holding\n"] * 8
    for master in masters:
        end(master)
    records = list(catalog.query("a.b[]"))
    assert [record.path("f").read_text() for record in records] == list(map(str, range(80)))
    assert len({record.recnum for record in records}) == 80
    assert len({record.path("f").parent for record in records}) == 80
    assert len({record.path("f").parent.parent for record in records}) == 8 * 3


def test_a_transaction_that_the_database_has_given_up_never_seems_to_commit(catalog, catalog_url):
    with pytest.raises(XferError, match=r"rolled back|aborted"), catalog.transaction():
        catalog.add("a.b", {"N": 1})
        with catalog.begin(True) as records, suppress(Exception):
            records.connection.exec_driver_sql("SELECT 1 / 0" if catalog_url else "ROLLBACK")
        with suppress(XferError):
            catalog.add("a.b", {"N": 2})
    assert not numbers(catalog)


@on_postgresql
def test_a_master_that_has_lost_its_database_fails(catalog, start, postgres):
    code = """
add(1); hold()
for n in (2, 3):
    try: add(n)
    except xfer.XferError: pass
"""
    master = start(module(code))
    master.stdout.readline()
    postgres.execute(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity"
        " WHERE state = 'idle in transaction'"
    )
    assert "was lost" in end(master, 1)
    assert not numbers(catalog) and not stored()
