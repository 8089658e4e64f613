"""Old logs are pruned, and nothing but history goes with them."""

import os
import shutil
import signal
import time

from scenarios.network import configurations
from tests.support import one_line, wait_until, write

KEEP = 'keep_log = "30d"\n'


def age(home):
    """As if the node had now been stopped for forty days."""
    then = time.time() - 40 * 86400
    for file in home.glob("log/*/*/*.log"):
        os.utime(file, (then, then))
    (home / "index/pruned").unlink(missing_ok=True)


def mentions(home, text):
    found = 0
    for file in home.glob("log/*/*/*.log"):
        try:
            found += file.read_text().count(text)
        except FileNotFoundError:
            continue
    return found


def restart(site, *names, meanwhile):
    for name in names:
        site.stop(name)
        meanwhile(site.root / name)
    site.start(*names)


def prune(site, name, text):
    restart(site, name, meanwhile=age)
    wait_until(lambda: not mentions(site.root / name, text))


def drop_index(home):
    shutil.rmtree(home / "index")


def test_one_off_sends_prune_their_home_and_a_trace_says_so(net):
    config = net.summit.home / "xfer.toml"
    net.send(write(net.root / "old"))
    age(net.summit.home)
    net.send(write(net.root / "middle"))
    assert net.summit.run("trace", "old").returncode == 0  # The default keeps it far longer.
    config.write_text(KEEP + config.read_text())
    (net.summit.home / "index/pruned").unlink()
    net.send(write(net.root / "new"))
    assert "its history was pruned" in one_line(net.summit.run("trace", "old"), 1)
    for name in ("middle", "new"):
        told = net.summit.run("trace", name).stdout
        assert "Now: delivered to archive; the original is kept." in told
    assert "delivered to archive" in net.archive.node.run("trace", "old").stdout


def test_a_trace_says_when_only_the_receipts_were_pruned(net):
    config = net.summit.home / "xfer.toml"
    config.write_text(KEEP + config.read_text())
    net.send(write(net.root / "old"))
    net.archive.kill()  # So that its receipts are no longer in its newest stream.
    net.archive.start()
    net.send(write(net.root / "middle"))
    age(net.summit.home)
    for file in net.summit.home.glob("log/*/summit/*.log"):
        file.touch()
    net.send(write(net.root / "new"))
    told = net.summit.run("trace", "old").stdout
    assert "Now: delivered to archive; the original is kept; its history before" in told


def test_versions_and_owners_outlive_their_lines_and_the_index(site):
    texts = configurations("single-hop")
    summit = KEEP + texts["summit"].replace('"1s"', '"0s"').replace('"delete"', '"keep"')
    archive = texts["archive"].replace('["summit"]', '["summit", "other"]')
    site = site(
        "single-hop",
        summit=summit,
        other=summit.replace('"summit"', '"other"'),
        archive=KEEP + archive + '[peers.other]\nkey = "KEY OF other"\n',
    )
    sent = {name: site.put(f"summit/out/{name}", 50) for name in ("consumed", "stays")}
    site.start("summit", "archive")
    wait_until(lambda: site.events("released", "archive") and len(site.files("archive/in")) == 2)
    wait_until(lambda: len(site.events("released")) == len(site.events("planned")))
    (site.root / "archive/in/consumed").unlink()
    prune(site, "summit", " file ")
    wait_until(lambda: mentions(site.root / "archive", " summit pruned "))
    prune(site, "archive", " file ")
    restart(site, "summit", "archive", meanwhile=drop_index)
    later = site.put("summit/out/later")
    site.put("other/out/stays", b"from another origin")
    site.start("other")
    site.await_said("other", "another origin delivered a file of that name")
    wait_until(lambda: "later" in site.held("archive/in"))
    assert site.held("archive/in") == {"stays": sent["stays"], "later": later}
    assert [event["path"] for event in site.events("file")] == ["later"]


def test_a_relay_that_was_away_for_longer_frees_all_and_delivers_nothing_twice(site):
    texts = configurations("two-routes")
    site = site("two-routes", **{name: KEEP + text for name, text in texts.items()})
    site.put("summit/out/consumed")
    site.start("summit", "north")
    wait_until(lambda: list(site.root.glob("north/queue/*/*.jar")))
    site.stop("north")
    site.start("south", "archive")
    site.await_files("summit/out", 0)
    (site.root / "archive/in/consumed").unlink()
    wait_until(lambda: site.events("deleted", "archive"))
    prune(site, "summit", " released ")
    wait_until(lambda: mentions(site.root / "archive", " summit pruned "))
    prune(site, "archive", " receipt ")
    prune(site, "south", " released ")
    restart(site, "archive", meanwhile=drop_index)
    assert site.queued()
    site.start("north")
    site.await_freed()
    site.stop("south", signal.SIGKILL)
    sent = {"later": site.put("summit/out/later")}
    site.await_freed()
    assert site.held("archive/in") == sent
    assert not mentions(site.root / "archive", "consumed")  # Though north still has those lines.


def test_an_open_receipt_outlives_pruning_and_a_wiped_relay(site):
    texts = configurations("two-sinks")
    site = site("two-sinks", **{name: KEEP + text for name, text in texts.items()})
    sent = {"consumed": site.put("summit/out/consumed")}
    site.start("summit", "base", "archive")
    wait_until(lambda: site.events("receipt"))
    (site.root / "archive/in/consumed").unlink()
    site.stop("base", signal.SIGKILL)
    for part in ("log", "index", "queue"):
        shutil.rmtree(site.root / "base" / part)
    restart(site, "summit", "archive", meanwhile=age)
    wait_until(
        lambda: all((site.root / n / "index/pruned").exists() for n in ("summit", "archive"))
    )
    restart(site, "summit", "archive", meanwhile=drop_index)
    site.start("base", "mirror")
    site.await_freed()
    assert (site.held("archive/in"), site.held("mirror/in")) == ({}, sent)
