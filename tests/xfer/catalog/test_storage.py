"""Storage units: their commit, archiving, expiry and recall."""

import fcntl
import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

import xfer.catalog
from scenarios.network import Network, configurations
from scenarios.nodes import XFER
from tests.cli.test_retention import age, mentions
from tests.support import MIB, wait_until, write
from xfer.base.errors import XferError
from xfer.catalog.database.schema import RECEIPTS
from xfer.catalog.storage import archive, removal, unit_table
from xfer.catalog.storage.maintenance import StorageMaintenance
from xfer.catalog.storage.open_units import OpenUnits
from xfer.catalog.storage.unit_listing import inventory
from xfer.fs import durable, linux, walk_by_path
from xfer.runtime import catalog_launcher

SERIES = """
Seriesname: a.b
Unitsize: 2
Tapegroup: 1
PrimeKeys: N
Keyword: N, int, variable, record, 0, %d, none, ""
Data: f, variable, char, 0, none, generic, ""
"""
on_sqlite = pytest.mark.parametrize("catalog_url", ["sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def in_scratch(catalog_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def define(*lines):
    with xfer.catalog.open() as catalog:
        catalog.define(SERIES + "\n".join(lines))


def add(number, content=b"data"):
    with xfer.catalog.open() as catalog:
        catalog.add("a.b", {"N": number}, segments={"f": write("source/file", content)})
    return Path("source/file").read_bytes()


def path(number):
    with xfer.catalog.open() as catalog:
        return next(catalog.query(f"a.b[{number}]")).path("f")


def numbers():
    with xfer.catalog.open() as catalog:
        return [record["N"] for record in catalog.query("a.b[]")]


def listed():
    with xfer.catalog.open() as catalog:
        return list(inventory(catalog.source, None))


def expire(timeout_s=60):
    """The units freed, and what was said."""
    said = []
    with xfer.catalog.open() as catalog:
        upkeep = StorageMaintenance(catalog.source, True, timeout_s, said.append)
        upkeep.run()
    return upkeep.freed, " ".join(said)


def days_later(monkeypatch, days):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + days * 86400)


def test_a_unit_is_freed_only_past_its_retention_and_while_nobody_has_it_open(monkeypatch):
    define("Retention: 2")
    add(1)
    file = path(1)
    days_later(monkeypatch, 1.9)
    assert expire() == ([], "")
    days_later(monkeypatch, 0.2)
    with xfer.catalog.open() as catalog:
        next(catalog.query("a.b[1]")).path("f")
        assert expire() == ([], "")
    with file.open():
        assert expire() == ([], "")
    stranger = write(file.with_name("notes"))
    assert "belongs to no record" in expire()[1] and file.exists()
    stranger.unlink()
    assert expire() == ([1], "") and not list(Path("home/units").rglob("file"))
    assert numbers() == [1]
    shown = subprocess.run([XFER, "catalog", "query", "a.b[]{f}"], capture_output=True, text=True)
    assert "offline" in shown.stderr and "--fetch" in shown.stderr
    with pytest.raises(XferError, match="have expired, and no archive has them"):
        path(1)


@on_sqlite
def test_without_a_retention_files_stay(monkeypatch):
    define()
    add(1)
    days_later(monkeypatch, 9999)
    assert expire() == ([], "") and path(1).exists()


def test_archive_minus_one_drops_just_the_records_whose_files_go():
    define("Archive: -1", "Retention: 0")
    add(1), add(2)
    with path(2).open():
        done = subprocess.run([XFER, "storage", "expire"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Units: 1 freed\n") and "D2 stays" in done.stderr
    assert numbers() == [2] and path(2).exists()


@on_sqlite
@pytest.mark.parametrize("late", ["write", "open", "crash"])
def test_a_unit_is_put_back_if_anything_happens_as_it_is_freed(monkeypatch, late):
    define("Archive: -1", "Retention: 0")
    add(1)
    file, replace, held = path(1), durable.replace, []

    def replace_late(old, new):
        if new.parent.name == ".freeing" and late == "write":
            write(file.with_name("new"))
        elif new.parent.name == ".freeing":
            held.append(file.open())
        elif late == "crash":
            raise SystemExit  # It is not even put back.
        replace(old, new)

    with monkeypatch.context() as patch, suppress(SystemExit):
        patch.setattr(durable, "replace", replace_late)
        assert expire()[0] == []
    assert file.exists() == (late != "crash")
    with xfer.catalog.open() as catalog:
        removal.clear_up(catalog.source.storage)
    assert file.read_bytes() == b"data" and numbers() == [1]
    for opened in held:
        opened.close()


@on_sqlite
def test_two_that_free_the_same_unit_at_once_report_no_fault(monkeypatch):
    define("Retention: 0")
    add(1)
    verify = removal.verify

    def overtaken(*arguments):
        monkeypatch.setattr(removal, "verify", verify)
        assert expire() == ([1], "")
        return verify(*arguments)

    monkeypatch.setattr(removal, "verify", overtaken)
    assert expire() == ([], "")


def test_a_master_that_dies_just_after_its_commit_loses_nothing(monkeypatch):
    define("Retention: 5")
    with monkeypatch.context() as patch:
        patch.setattr(OpenUnits, "finish", lambda self, _: setattr(self, "_alive", None))
        patch.setattr("xfer.catalog.storage.direct_access.LocalSource.clear_up", lambda _: None)
        add(1), add(2)
    assert len(list(Path("home/units").glob("*/.creating/*/D*"))) == 2
    assert path(1).read_bytes() == b"data"  # A reader moves one into place, and a writer the other.
    add(3)
    assert sorted(unit.name for unit in Path("home/units").glob("*/D*")) == ["D1", "D2", "D3"]
    assert not list(Path("home/units").glob("*/.creating/*"))


@on_sqlite
def test_files_are_synced_before_the_commit_and_a_failed_sync_rolls_back(monkeypatch):
    define("Retention: 5")
    add(1)
    synced, sync, reader = {}, durable.sync, xfer.catalog.open()

    def noting(fd):
        seen = [record["N"] for record in reader.query("a.b[]")]
        synced.setdefault(Path(os.readlink(f"/proc/self/fd/{fd}")).name, seen)
        sync(fd)

    def failing(fd):
        if os.readlink(f"/proc/self/fd/{fd}").endswith("/file"):
            raise OSError(5, "Input/output error")

    monkeypatch.setattr(linux, "syncfs_reports_errors", lambda: False)
    monkeypatch.setattr(durable, "sync", noting)
    add(2)
    reader.close()
    (session,) = (name for name in synced if len(name) == 32)
    assert all(synced[name] == [1] for name in ("file", "S00000", "D2", session, ".creating"))
    monkeypatch.setattr(durable, "sync", failing)
    with pytest.raises(XferError, match="Input/output error"):
        add(3)
    assert numbers() == [1, 2] and len(list(Path("home/units").rglob("file"))) == 2


def restore(backup):
    shutil.rmtree("home/catalog")
    shutil.copytree(backup, "home/catalog")


@on_sqlite
def test_a_restored_database_does_not_reuse_a_unit_that_it_has_forgotten():
    define("Retention: 0")
    shutil.copytree("home/catalog", "backup")
    add(1), add(2), add(3, b"forgotten")
    with path(1).open(), (forgotten := path(3)).open():
        assert expire()[0] == [2]
    with forgotten.open():
        assert expire()[0] == [1]  # A lower number is freed later.
    restore("backup")
    add(3, b"new")
    assert (forgotten.read_bytes(), path(3).read_bytes()) == (b"forgotten", b"new")
    assert [unit.sunum for unit in listed()] == [4]


@on_sqlite
def test_a_unit_that_a_restore_forgot_does_not_pass_for_another_nodes():
    write("home/xfer.toml", b'name = "one"')
    define("Retention: 5")
    shutil.copytree("home/catalog", "backup")
    add(1, b"old")
    restore("backup")
    write("other/xfer.toml", b'name = "two"')  # On the same database, with storage of its own.
    Path("other/catalog").symlink_to("../home/catalog")
    with xfer.catalog.open("other") as catalog:
        catalog.add("a.b", {"N": 1}, segments={"f": write("source/file", b"newer")})
    with pytest.raises(XferError, match="D1/S00000/file is not what was committed"):
        path(1)
    shown = subprocess.run([XFER, "catalog", "query", "a.b[]{f}"], capture_output=True, text=True)
    assert shown.returncode == 1 and "D1" not in shown.stdout
    shutil.rmtree("home/units")
    shutil.copytree("other/units", "home/units", copy_function=shutil.copy)  # With other mtimes.
    assert path(1).read_bytes() == b"newer"


@on_sqlite
def test_each_move_of_a_unit_is_synced_at_both_ends_before_the_next_step(monkeypatch):
    define("Archive: 1", "Retention: 0")
    steps, sync, rename, remove = [], durable.sync, os.rename, walk_by_path.remove
    with xfer.catalog.open(tell=lambda _: None) as catalog:
        site, root = catalog.source, catalog.source.storage.root

        def short(path):
            return re.sub("[0-9a-f]{16,}", "*", os.path.relpath(path, root))

        def syncing(fd):
            steps.append(f"sync {short(os.readlink(f'/proc/self/fd/{fd}'))}")
            sync(fd)

        def since(first):
            return steps[steps.index(first) + 1 :]

        monkeypatch.setattr(durable, "sync", syncing)
        monkeypatch.setattr(os, "rename", lambda a, b: steps.append(short(b)) or rename(a, b))
        monkeypatch.setattr(
            walk_by_path, "remove", lambda a: steps.append(f"delete {short(a)}") or remove(a)
        )
        catalog.add("a.b", {"N": 1}, segments={"f": write("file")})
        assert since("D1") == ["sync .", "sync .creating/*"]

        shutil.copytree(root / "D1", "archived")
        with site.connect(False) as connection:
            (unit,), files = (
                unit_table.numbered(connection, [1]),
                unit_table.files_of(connection, 1),
            )
        with removal.removing(site.storage, 1, files, by_bytes=True):
            assert since(".last-freed")[0] == "sync ."
            assert since(".freeing/D1") == ["sync .freeing", "sync ."]
        assert since(".trash/*") == ["sync .trash", "sync .freeing", "delete .trash/*"]

        steps.clear()
        write(root / ".trash/left/file")  # By a process that died before it had synced.
        removal.clear_up(site.storage)
        assert steps == ["sync .trash", "sync .freeing", "delete .trash/left"]

        unit.receipts["archive"] = 1.0
        monkeypatch.setattr(archive, "_fetch", lambda *call: shutil.copytree("archived", call[-1]))
        archive.recall(site, unit, files)
        assert since(".recalled/D1") == ["sync .recalled", "D1", "sync .", "sync .recalling"]

        with pytest.raises(ZeroDivisionError), removal.removing(site.storage, 1, files, True):
            steps.clear()
            raise ZeroDivisionError
        assert steps == ["D1", "sync .", "sync .freeing"]


@on_sqlite
def test_a_lost_mount_is_neither_written_under_nor_taken_for_expiry():
    write("home/xfer.toml", b'name = "summit"\nstorage = "../disk"\n')
    define("Archive: -1", "Retention: 0")
    add(1)
    Path("disk").rename("away")
    for attempt in (lambda: add(2), lambda: path(1), expire):
        with pytest.raises(XferError, match="mount that again"):
            attempt()
    Path("away").rename("disk")
    assert numbers() == [1] and path(1).exists()


@on_sqlite
def test_a_name_that_could_never_be_shipped_is_refused():
    define()
    name = write(f".xfer-deleting-{'0' * 14}-{'0' * 8}-1")
    with xfer.catalog.open() as catalog, pytest.raises(XferError, match="cannot name a file"):
        catalog.add("a.b", {"N": 1}, segments={"f": name})


@on_sqlite
def test_a_watch_cannot_take_the_units():
    write("home/xfer.toml", b'name = "a"\n[[watch]]\ndir = "units"\nto = ["a"]\nafter = "delete"')
    with pytest.raises(XferError, match="the catalog keeps its units there"):
        xfer.catalog.open()


@on_sqlite
def test_a_node_takes_the_home_from_a_background_shipper(tmp_path):
    with Network(tmp_path, configurations("../pipeline/network")) as network:
        home = tmp_path / "summit"
        with xfer.catalog.open(home, tell=lambda _: None) as catalog:
            catalog.source._ship_without_node = lambda: None
            catalog.define(SERIES + "Archive: 1")
            catalog.add("a.b", {"N": 1}, segments={"f": write("file")})
        with catalog_launcher.start(home, for_node=False) as shipper:
            wait_until((home / "log").exists)  # It has the home, and waits for a sink.
            network.start("summit")
        assert shipper.returncode == 1  # It gave way, and did not sit its time out.


@on_sqlite
def test_units_wait_for_their_tape_group_and_follow_its_changes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XFER_HOME", str(tmp_path / "summit"))
    monkeypatch.setattr(
        "xfer.catalog.storage.direct_access.LocalSource._ship_without_node", lambda _: None
    )
    texts = configurations("../pipeline/network")
    texts["mirror"] = texts["archive"].replace('name = "archive"', 'name = "mirror"')
    texts["base"] += '[peers.mirror]\nkey = "KEY OF mirror"\n'
    texts["summit"] += '[peers.mirror]\nkey = "KEY OF mirror"\nvia = ["base"]\n'
    with Network(tmp_path, texts) as network:
        link = network.proxy("summit", 7001)
        network.start("base", "archive", "mirror")
        network.configure("summit", 'name = "unnamed"')
        define("Archive: 1", "Retention: 2")
        add(1)
        assert "tape group 1 has no sinks" in capsys.readouterr().err
        with monkeypatch.context() as patch:
            days_later(patch, 3)
            freed, said = expire()
        assert not freed and "[tapegroups]" in said and listed()[0].unmapped_group == 1
        network.configure("summit", texts["summit"])
        assert expire() == ([], "")  # With another name than the one that made the unit.
        assert listed()[0].archived_at == ["archive"]
        monkeypatch.setattr("xfer.catalog.storage.maintenance._TOGETHER_PATIENCE_S", 60)
        both = texts["summit"].replace('1 = ["archive"]', '1 = ["archive", "mirror"]')
        network.configure("summit", both)
        large = add(2, 2 * MIB)
        assert expire() == ([], "")
        assert [unit.archived_at for unit in listed()] == [["archive", "mirror"]] * 2
        assert 2 * MIB < sum(link.passed) < 3 * MIB

        # Receipts from the day of the expiry are too old for a unit that is freed much later.
        days_later(monkeypatch, 2.1)
        with path(1).open(), path(2).open():
            assert expire() == ([], "")
        (lost := network.files("mirror/in")[1]).unlink()
        days_later(monkeypatch, 30)
        assert expire()[0] == [1, 2] and lost.read_bytes() == large

        with xfer.catalog.open() as catalog, catalog.source.connect(True) as connection:
            connection.execute(RECEIPTS.delete())  # As in a backup from before they came.
            connection.commit()
        assert path(2).read_bytes() == large


@on_sqlite
def test_archived_units_go_only_on_fresh_receipts_and_come_back_without_a_log(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XFER_HOME", str(tmp_path / "summit"))
    texts = {
        name: f'keep_log = "30d"\n{text}'
        for name, text in configurations("../pipeline/network").items()
    }
    with_mirror = texts["summit"].replace('1 = ["archive"]', '1 = ["mirror", "archive"]')
    with_mirror += '[peers.mirror]\nkey = "KEY OF mirror"\nvia = ["base"]\n'  # It never runs.
    with Network(tmp_path, texts | {"mirror": 'name = "mirror"'}) as network:
        network.start("base", "archive")
        define("Archive: 1", "Retention: 2", "StagingRetention: 3")
        large = add(1, 9 * MIB)
        wait_until(lambda: listed()[0].archived_at)  # With no node here.
        with (Path(listed()[0].path).parent / ".tending-summit").open() as lock:
            wait_until(lambda: durable.lock(lock.fileno(), fcntl.LOCK_EX))

        # The duty is in the commit. Bytes that differ from it are neither shipped nor freed.
        monkeypatch.setattr(
            "xfer.catalog.storage.direct_access.LocalSource.announce_work", lambda *_: None
        )
        add(2, b"two"), add(3, b"rot")
        rotten, status = path(3), path(3).stat()
        rotten.chmod(0o600)
        rotten.write_bytes(b"ROT")
        os.utime(rotten, ns=(status.st_atime_ns, status.st_mtime_ns))
        network.configure("summit", with_mirror)
        network.start("summit")
        wait_until(lambda: listed()[1].archived_at and "D3 is not arch" in network.said("summit"))
        first, second = network.files("archive/in")
        with monkeypatch.context() as patch:
            days_later(patch, 2.1)
            patch.setattr(archive, "ship", lambda _, lot, *__: {u.sunum: "away" for u in lot})
            assert expire()[0] == [] and listed()[1].waiting_for == ["mirror"]
            network.configure("summit", texts["summit"])
            assert expire()[0] == []  # The archive's receipts are two days old.

        # What the sink has lost since its receipt, it gets again before the copy here goes.
        first.unlink()
        with monkeypatch.context() as patch:
            days_later(patch, 2.1)
            assert expire()[0] == [1, 2]
        assert first.read_bytes() == large and rotten.read_bytes() == b"ROT"

        for name in ("summit", "archive"):
            network.stop(name)
            age(tmp_path / name)
        network.start("summit", "archive")
        wait_until(lambda: not mentions(tmp_path / "summit", "D1/S00000"))
        assert path(1).read_bytes() == large
        ship = archive._send
        with monkeypatch.context() as patch:  # Receipts count only if nothing changed meanwhile.
            days_later(patch, 3.1)
            patch.setattr(archive, "_send", lambda *given: os.utime(path(1)) or ship(*given))
            freed, said = expire()
            assert not freed and "it changed while it was sent" in said
        second.chmod(0o600)
        second.write_bytes(b"TWO")
        with pytest.raises(XferError, match="archive has only a damaged copy"):
            path(2)
        assert [unit.online for unit in listed()] == [True, False, True]
        days_later(monkeypatch, 2.9)
        assert expire()[0] == []
        days_later(monkeypatch, 0.2)
        assert expire()[0] == [1]


@on_sqlite
def test_a_file_that_grows_while_it_is_copied_is_refused(monkeypatch):
    define()
    source, read_at = write("growing"), durable.read_at

    def read_and_grow(*arguments):
        with open(source, "ab") as file:
            file.write(b"more")
        return read_at(*arguments)

    monkeypatch.setattr(durable, "read_at", read_and_grow)
    with xfer.catalog.open() as catalog, pytest.raises(XferError, match="once it is complete"):
        catalog.add("a.b", {"N": 1}, segments={"f": source})
