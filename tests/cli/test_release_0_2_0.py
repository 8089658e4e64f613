"""What release 0.2.0 stored opens whole. `tests/fixtures/README.md` says what is there.

These tests use only the command, so that they outlast any change to the modules.
"""

import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from scenarios import disks
from tests.cli.test_fixtures import AtItsOldPath
from tests.conftest import Site, has_bug
from tests.fixtures.make import ROOT
from tests.fixtures.make_0_2_0 import HALF_DONE, NOTICE, SET, content
from tests.support import wait_until

FIXTURES = Path(__file__).parents[1] / "fixtures/release-0.2.0"
RELAYED = ("large.txt", "plain.txt", "half.txt", *SET, NOTICE)
STAGED = ("ready.txt.gz", "ready.txt", "faulty.txt")


class OldSite(Site):
    def consume(self, sink):
        """Empty the inbox, so that a second delivery would show."""
        taken = self.held(f"{sink}/in")
        for name in taken:
            (self.root / sink / "in" / name).unlink()
        return taken

    def await_names(self, directory, *names):
        wait_until(lambda: all((self.root / directory / name).exists() for name in names))

    def await_nothing_left(self):
        patterns = ("*/queue/*/*", "*/in/.xfer/*/*", "*/jobs/*")
        wait_until(lambda: not any(list(self.root.glob(pattern)) for pattern in patterns))

    def story(self, name):
        (story,) = json.loads(self.do("trace", name, "--json"))
        return {step["event"] for step in story["steps"]}, story["state"]

    def checked(self):
        """Each run of archive's last stage."""
        return (self.root / "archive/checked").read_text().split()


@pytest.fixture
def old(tmp_path):
    """Mounts a copy of a fixture's disk. Its nodes get ports that are free, and none is started."""
    with ExitStack() as stack:

        def mount(name, has_index=True):
            subprocess.run(["tar", "-xof", FIXTURES / f"{name}.tar.xz", "-C", tmp_path], check=True)
            image, disk = tmp_path / "disk.img", tmp_path / "disk"
            disk.mkdir()
            if not disks.succeeds("mount", "-o", "loop", image, disk):
                pytest.skip("this user cannot mount a file system")
            image.unlink()
            stack.callback(disks.unmount, disk)
            site = OldSite(disk / ROOT.name, {})
            stack.callback(check_for_bugs, site)
            for file in site.root.glob("*/xfer.toml"):
                home = file.parent
                site.nodes[home.name] = AtItsOldPath(home)
                site.configure(home.name, file.read_text())
                if not has_index:
                    shutil.rmtree(home / "index", ignore_errors=True)
            return stack.enter_context(site)

        yield mount


@pytest.fixture(params=[True, False], ids=["index", "no index"])
def pruned(old, request):
    return old("pruned", has_index=request.param)


def check_for_bugs(site):
    for name in site.nodes:
        print(name, site.said(name), sep="\n")
    assert not any(has_bug(site.said(name)) for name in site.nodes)


def files(*names):
    return {name: content(name) for name in names}


def test_stopped_homes_tell_their_history(old):
    site = old("transfer")
    steps, state = site.story("ready.txt.gz")
    assert {"planned", "file", "relayed", "received", "receipt", "released", "deleted"} <= steps
    assert state.startswith("delivered to archive")
    steps, state = site.story("half.txt")
    assert "receipt" in steps and "released" not in steps
    assert "waiting for a receipt from archive" in state
    queues = json.loads(site.do("status", "--json"))["queues"]
    assert {q["sink"]: q["delivered_files"] for q in queues} == {"archive": 2, "mirror": 1}


def test_a_relay_delivers_its_queue_without_the_origin(old):
    site = old("transfer")
    (staged_piece,) = (jar for jar in site.queued() if b"large.txt.piece-0" in jar.read_bytes())
    staged_piece.unlink()  # So that only the sink's stage has it.
    surveys = [jar for jar in site.queued() if b"Xfer-Looks" in jar.read_bytes()]
    assert len(surveys) == 2
    site.do("inspect", *surveys, at="archive")
    site.start("base", "archive", "mirror")
    site.await_names("archive/in", *RELAYED)
    site.await_names("mirror/in", "split.txt")
    assert site.held("archive/in") == files(*RELAYED, *STAGED)
    assert site.held("mirror/in") == files("split.txt")
    # A survey has no plan, so a relay drops it at its start, as 0.2.0 did. The job asks again.
    wait_until(lambda: not list(site.root.glob("base/queue/*/*")))


@pytest.mark.parametrize("has_index", [True, False])
def test_an_origin_finishes_its_shipments_and_jobs_and_frees_only_what_all_hold(old, has_index):
    site = old("transfer", has_index)
    waiting = {name: site.held(f"summit/{name}") for name in ("out", "both", "drop", "sends")}
    site.start("summit", "base", "mirror")
    site.await_files("summit/split", 0)
    assert site.consume("mirror") == files("split.txt")
    assert {name: site.held(f"summit/{name}") for name in waiting} == waiting

    site.start("archive")
    for directory, count in (("out", 0), ("both", 0), ("drop", 1), ("sends", 2)):
        site.await_files(f"summit/{directory}", count)
    site.await_nothing_left()
    delivered = (*RELAYED, "copied.txt", "moved.txt")
    assert site.held("archive/in") == files(*delivered, *STAGED)
    assert site.held("mirror/in") == {}  # A consumer took `half.txt` under 0.2.0.
    assert site.held("summit/sends") == files("copied.txt", "unlisted.txt")
    assert site.held("summit/drop") == {f"{NOTICE}_done": content(NOTICE)}
    shipped = [event["path"] for event in site.events("file")]
    assert [shipped.count(name) for name in RELAYED] == [1] * len(RELAYED)

    runs = sorted(Path(name).name for name in (*delivered, "ready.txt", "faulty.txt"))
    wait_until(lambda: len(site.checked()) >= len(runs))
    assert sorted(site.checked()) == runs
    steps, state = site.story("half.txt")
    assert {"planned", "receipt", "released", "deleted"} <= steps
    assert state.startswith("delivered to archive, mirror; the original is deleted")


def test_a_pruned_origin_remembers_its_versions_and_what_notices_brought(pruned):
    assert "pruned" in pruned.nodes["summit"].run("trace", "a.txt").stderr
    pruned.consume("archive")
    pruned.put("summit/out/new.txt", content("new.txt"))
    for name in SET:
        pruned.put(f"summit/drop/{name}", content(name))
    pruned.put("summit/drop/NOTICE-2.txt", content(NOTICE))
    pruned.start("summit", "archive")
    pruned.await_logged(" judged ")
    assert [event["verdict"] for event in pruned.events("judged")] == ["duplicate"]
    pruned.await_names("archive/in", "new.txt")
    assert [event["path"] for event in pruned.events("file")] == ["recent.txt", "new.txt"]
    assert pruned.held("archive/in") == files("new.txt")


def test_a_pruned_sink_remembers_its_owners_and_stages(pruned):
    def ready():
        rows = json.loads(pruned.do("stages", "--ready", "--json", at="archive"))
        return sorted(str(Path(row["file"]).relative_to(ROOT / "archive/in")) for row in rows)

    assert ready() == sorted([*SET, NOTICE, "consumed.txt", "ready.txt", "recent.txt"])
    before = pruned.checked()
    (pruned.root / "archive/mended").touch()
    pruned.do("stages", "--retry", "faulty.txt", at="archive")
    pruned.start("archive")
    wait_until(lambda: "faulty.txt" in ready())
    assert pruned.checked() == [*before, "faulty.txt"]

    pruned.put("guest/a.txt", b"another's")
    result = pruned.nodes["guest"].run("send", ROOT / "guest/a.txt", "--to", "archive")
    assert result.returncode == 1 and "another origin" in result.stderr
    assert (pruned.root / "archive/in/a.txt").read_bytes() == content("a.txt")


def test_nothing_is_deleted_on_a_pruned_receipt_of_a_restored_sink(pruned):
    watch = "to = ['mirror']\nafter = "
    pruned.edit("summit", f'{watch}"keep"', f'{watch}"delete"')
    pruned.start("summit", "mirror")
    pruned.await_files("summit/doubted", 0)
    assert pruned.held("mirror/in") == files("lost.txt")
    assert "restored" in pruned.nodes["summit"].run("status", "--check").stderr


def test_an_audit_goes_on_from_its_old_index(old):
    site = old("pruned")
    (site.root / "archive/in/recent.txt").write_bytes(b"damaged")
    site.start("archive")
    result = site.nodes["summit"].run("audit", "archive", "--repair")
    assert "damaged recent.txt: repaired from the original" in result.stdout, result.stderr
    # The log has lost this file's digest. Only `index/sent.*` has it, which has no kept twin.
    assert "missing consumed.txt: repaired from the original" in result.stdout
    assert files("recent.txt", "consumed.txt").items() <= site.held("archive/in").items()


def test_half_done_commits_are_finished_from_their_intents(old):
    site = old("commits")
    whole = HALF_DONE | {"set": (*SET, NOTICE)}
    taken = {sink: site.consume(sink) for sink in whole}
    assert all(0 < len(taken[sink]) < len(whole[sink]) for sink in whole)
    site.start(*whole)
    for sink, names in whole.items():
        site.await_logged(" receipt ", sink)
        assert site.consume(sink) == files(*(set(names) - set(taken[sink])))
    site.start("summit")
    for sink in whole:
        site.await_files(f"summit/{sink}", 1 if sink == "set" else 0)
    site.await_nothing_left()
    assert not any(site.held(f"{sink}/in") for sink in whole)


def test_a_carried_disk_is_unloaded_and_takes_the_receipts_back(old):
    site, loaded = old("carried"), files("large.txt", "plain.txt")
    site.start("summit")
    site.do("carry", ROOT / "disk", at="archive")
    assert site.consume("archive") == loaded == site.held("summit/out")
    site.do("carry", ROOT / "disk")
    site.await_freed()
    site.do("carry", ROOT / "disk", at="archive")
    assert site.held("archive/in") == {} and not list(site.root.glob("disk/*/*.jar"))


def test_storage_units_are_read_fetched_back_and_archived(old):
    site = old("catalog")
    (units,) = site.root.glob("summit/units/*")
    assert not (units / "D2").exists()
    site.start("archive")
    site.do("storage", "archive")
    for number, name in enumerate(("online", "freed", "owed"), 1):
        file = f"D{number}/S00000/{name}.txt"
        assert file in site.do("catalog", "query", f"old.{name}[1]", "--segment", "file", "--fetch")
        archived = site.root / "archive/in" / units.name / file
        assert (units / file).read_bytes() == archived.read_bytes() == content(f"{name}.txt")


def test_a_restored_catalog_does_not_reuse_the_number_of_a_freed_unit(old):
    site = old("catalog")
    (site.root / "backup.sqlite").replace(site.root / "summit/catalog/catalog.sqlite")
    site.put("summit/new.txt")
    site.start("summit")  # Or the commit would leave a process behind to ship the unit.
    site.do("catalog", "add", "old.online", "N=2", "--segment", f"file={ROOT}/summit/new.txt")
    assert [file.parts[-3] for file in site.root.glob("summit/units/*/D*/*/new.txt")] == ["D4"]
