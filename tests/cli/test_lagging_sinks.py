"""A watch with several sinks, some of which are dead or refuse."""

import shutil

import pytest

from tests.support import wait_until


@pytest.fixture
def fan(site):
    """Summit watches for the sinks a, b and c, on the given terms. None is started."""

    def make(terms="", top=""):
        summit, sinks = f'name = "summit"\n{top}\n', {}
        for port, name in enumerate("abc", 7001):
            summit += f'[peers.{name}]\nkey = "KEY OF {name}"\naddress = "127.0.0.1:{port}"\n'
            sinks[name] = (
                f'name = "{name}"\nlisten = "127.0.0.1:{port}"\n'
                '[peers.summit]\nkey = "KEY OF summit"\n[[inbox]]\ndir = "in"\nfrom = ["summit"]\n'
            )
        summit += f'[[watch]]\ndir = "out"\nto = ["a", "b", "c"]\nsettle = "0s"\n{terms}\n'
        made = site("single-hop", summit=summit, **sinks)
        made.put("summit/out/f")
        return made

    return make


def obstruct(site, sinks):
    for sink in sinks:
        (site.root / sink / "in/f").mkdir(parents=True)


def test_a_refused_file_is_tried_again_whatever_the_other_sinks_do(fan):
    site = fan('after = "delete"')
    obstruct(site, "ab")
    site.start("summit", "a", "b")
    wait_until(lambda: len(site.events("refused")) >= 2)
    (site.root / "b/in/f").rmdir()
    site.await_files("b/in", 1)
    (site.root / "b/in/f").unlink()  # A consumer takes it.
    assert site.held("summit/out") == {"f": b"data"}
    (site.root / "a/in/f").rmdir()
    site.start("c")
    site.await_freed()
    assert [len(site.files(f"{sink}/in")) for sink in "abc"] == [1, 0, 1]


def test_retries_do_not_begin_the_grace_anew(fan):
    site = fan('after = "delete"\nrelease = "a"\ngrace = "8s"')
    obstruct(site, "bc")
    site.start("summit", "a", "b", "c")
    site.await_files("summit/out", 0)
    released = site.events("released")
    assert released[-1]["skipped"] == "b,c"
    assert len({event["satisfied_us"] for event in released[1:]}) == 1


def test_a_disk_that_is_short_of_space_gives_no_grace(fan):
    site = fan('after = { delete = "1s" }\nrelease = "a or b"', 'min_free = "900T"')
    obstruct(site, "bc")
    site.start("summit", "a", "b", "c")
    site.await_files("summit/out", 0)
    assert site.held("a/in") == {"f": b"data"}


def test_f15_a_sink_that_has_closed_a_restored_shipment_is_not_told_it_for_ever(fan):
    site = fan('after = "delete"\nrelease = "a"\ngrace = "0s"')
    home, backup = site.root / "summit", site.root / "backup"
    site.start("summit")
    wait_until(lambda: site.events("packed"))
    site.stop("summit")
    shutil.copytree(home / "log", backup)
    site.start("summit", "a")
    wait_until(lambda: site.events("released", "a"))
    site.stop("summit")
    for directory in ("log", "index"):
        shutil.rmtree(home / directory)
    backup.rename(home / "log")
    site.edit("summit", 'grace = "0s"', 'grace = "1d"')
    site.start("summit")
    wait_until(lambda: site.events("unknown"))
    site.put("summit/out/g")
    site.await_files("a/in", 2)
    assert len(site.events("planned")) < 5


def test_the_last_sink_to_refuse_does_not_wait_for_an_earlier_one_that_has_died(fan):
    site = fan()
    obstruct(site, "ab")
    site.start("summit", "a", "c")
    wait_until(lambda: site.events("refused"))
    site.stop("a")
    wait_until(lambda: len(site.events("planned")) > len(site.events("refused")))
    site.start("b")
    wait_until(lambda: any(event["node"] == "b" for event in site.events("refused")))
    (site.root / "b/in/f").rmdir()
    site.await_files("b/in", 1)
