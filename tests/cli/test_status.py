import json
import os
import shutil
import signal
import time

import pytest

from scenarios.nodes import Node
from tests.support import MIB, one_line, wait_until, write
from xfer.origin.inputs.watch.backlog import MOST_IN_MEMORY
from xfer.runtime import get_status

STRICT = '[check]\nwaiting = "0s"\nsilent = "0s"\n'
# Whatever the state of this machine's own disk.
ANY_DISK = 'disk_used = "off"\ndisk_full_in = "off"\n'


def eventually(site, name, view, expected=True):
    """Asks as the command does, but without a process each time."""
    seen = []

    def is_so():
        time.sleep(0.05)
        seen[:] = [snapshot := get_status.status(site.root / name), view(snapshot)]
        return seen[1] == expected

    try:
        wait_until(is_so, 60)
    except TimeoutError:
        assert seen[1] == expected, seen[0]
    return seen[0]


def held(snapshot):
    return {
        (os.path.basename(watch.dir), each.reason, *each.sinks): (
            each.amount.files,
            each.amount.bytes,
        )
        for watch in snapshot.watches
        for each in watch.held
    }


def waiting(snapshot):
    return {q.sink: (q.waiting.files, q.waiting.bytes) for q in snapshot.queues if q.waiting.files}


def states(snapshot):
    return {peer.name: peer.state for peer in snapshot.peers}


def breaches(snapshot):
    return {(each.check, each.subject) for each in snapshot.findings if each.is_breach}


def watch(directory, *lines, to='["archive"]', settle="0s"):
    return "\n".join(
        [f'[[watch]]\ndir = "{directory}"', f"to = {to}", f'settle = "{settle}"', *lines, ""]
    )


def test_each_node_and_the_monitor_tell_of_a_dead_sink(site):
    noc = 'name = "noc"\n[peers.base]\nkey = "KEY OF base"\naddress = "127.0.0.1:7001"\n'
    site = site("two-sinks", noc=noc + "[check]\n" + ANY_DISK)
    monitor = 'monitors = ["noc"]\n[peers.noc]\nkey = "KEY OF noc"\n'
    site.edit("summit", "[peers.base]", f'{monitor}via = "base"\n{STRICT}{ANY_DISK}[peers.base]')
    site.edit("base", "[peers.summit]", f"{monitor}[check]\n{ANY_DISK}[peers.summit]")
    site.put("summit/out/small", 1000)
    site.put("summit/out/large", 9 * MIB)
    size = 9 * MIB + 1000
    site.start("noc", "archive", "base", "summit")
    summit = site.nodes["summit"]

    snapshot = eventually(site, "summit", held, {("out", "waiting", "mirror"): (2, size)})
    assert waiting(snapshot) == {"mirror": (2, size)}
    assert states(snapshot).items() >= {"base": "up", "mirror": "unreachable"}.items()
    assert next(p for p in snapshot.peers if p.name == "base").sent_bytes > size
    expected = {("waiting", "summit > mirror"), ("silent", "mirror")}
    eventually(site, "summit", breaches, expected)
    check = summit.run("status", "--check")
    assert (check.returncode, check.stdout, len(check.stderr.splitlines())) == (1, "", 2)
    assert "mirror lacks 2 files (9.4 MB)" in check.stderr and "xfer retire mirror" in check.stderr
    shown = summit.run("status")
    assert shown.returncode == 0 and "waiting for mirror" in shown.stdout

    relay = eventually(site, "base", lambda s: [q.packets for q in s.queues], [0, 3])
    assert waiting(relay) == {"mirror": (2, size)} and states(relay)["mirror"] == "down"
    assert relay.queues[1].packet_bytes > size and not breaches(relay) and not relay.network
    eventually(site, "base", lambda s: [q.packet_age_s > 0 for q in s.queues], [False, True])
    sink = json.loads(site.nodes["archive"].run("status", "--json").stdout)
    assert (sink["queues"][0]["delivered_files"], sink["queues"][0]["delivered_bytes"]) == (2, size)
    assert sink["disks"][0]["uses"] == ["home", f"inbox {site.root}/archive/in"]

    eventually(site, "noc", breaches, {(check, f"summit: {what}") for check, what in expected})
    seen = eventually(site, "noc", lambda s: [r.node for r in s.network], ["base", "summit"])
    assert waiting(seen) == {"mirror": (2, size)}
    assert "== summit, as it reported" in site.nodes["noc"].run("status").stdout

    assert site.stop("summit") == 0
    summit.run("pause", "base").check_returncode()
    stopped = summit.run("status").stdout
    assert "summit: stopped" in stopped and "waiting for mirror" in stopped
    assert "xfer resume base" in stopped
    assert "summit is not running" in one_line(summit.run("status", "--check"), 1)

    site.start("mirror", "summit")
    eventually(site, "summit", lambda s: states(s)["base"], "paused")
    summit.run("resume", "base").check_returncode()
    site.await_freed()
    eventually(site, "summit", lambda s: (held(s), waiting(s), breaches(s)), ({}, {}, set()))
    assert summit.run("status", "--check").returncode == 0
    eventually(site, "noc", lambda s: (waiting(s), breaches(s)), ({}, set()))
    eventually(site, "base", lambda s: [q.packets for q in s.queues], [0, 0])

    with summit.start("status", "--watch", "--json") as live:
        times = [json.loads(live.stdout.readline())["taken_us"] for _ in range(2)]
        live.send_signal(signal.SIGINT)
    assert times[0] < times[1] and live.returncode == 0


def test_each_original_is_counted_under_why_it_is_still_there(site):
    site = site("single-hop")
    both, weak = '["archive", "ghost"]', 'release = "archive or ghost"'
    head = site.texts["summit"].partition("[[watch]]")[0]
    watches = [
        watch("out", 'after = "delete"', 'exclude = "*.tmp"', 'growing = "*.log"'),
        watch("keep"),
        watch("slow", settle="1h"),
        watch("delay", 'after = { delete = "1d" }'),
        watch("grace", 'after = "delete"', weak, to=both),
        watch("skip", 'after = "delete"', weak, 'grace = "0s"', to=both),
        watch("lost", to='["ghost"]'),
    ]
    ghost = f'[peers.ghost]\nkey = "{Node(site.root / "ghost").run("key").stdout.strip()}"\n'
    site.configure("summit", f'{head}{ghost}via = "archive"\n[check]\n{ANY_DISK}{"".join(watches)}')
    site.edit("archive", "[[inbox]]", '[[inbox]]\nconflict = "refuse"')
    nasty = "\x1b[2J\n"
    write(site.root / "archive/in" / nasty, b"other")
    names = ["out/a.tmp", "out/a.log", f"out/{nasty}", "out/secret", "out/open", "out/fixed/a"]
    names += ["keep/k", "slow/s", "delay/d", "grace/g", "skip/p", "lost/l", "lost/c"]
    for size, name in enumerate(names, 1):
        site.put(f"summit/{name}", size)
    out = site.root / "summit/out"
    (out / "secret").chmod(0)
    (out / "fixed").chmod(0o555)
    os.mkfifo(out / "pipe")
    with (out / "open").open("ab"):
        site.start()
        site.nodes["summit"].run("cancel", site.root / "summit/lost/c").check_returncode()
        expected = {
            ("out", "excluded"): (1, 1),
            ("out", "kept"): (1, 2),
            ("out", "refused", "archive"): (1, 3),
            ("out", "unreadable"): (1, 4),
            ("out", "writing"): (1, 5),
            ("out", "undeletable"): (1, 6),
            ("out", "skipped"): (1, 0),
            ("keep", "kept"): (1, 7),
            ("slow", "settling"): (1, 8),
            ("delay", "delay"): (1, 9),
            ("grace", "grace", "ghost"): (1, 10),
            ("lost", "waiting", "ghost"): (1, 12),
            ("lost", "cancelled"): (1, 13),
        }
        snapshot = eventually(site, "summit", held, expected)
    assert waiting(snapshot) == {"archive": (1, 3), "ghost": (2, 22)}
    assert snapshot.queues[0].refusals.files >= 1 and snapshot.queues[1].skips.files == 1
    checks = {check for check, _ in breaches(snapshot)}
    assert checks >= {"refused", "unreadable", "undeletable", "skipped"}
    result = site.nodes["summit"].run("status")
    assert r"\x1b[2J\n" in result.stdout and "\x1b" not in result.stdout
    (out / "fixed").chmod(0o755)

    (site.root / "summit/keep").rename(site.root / "summit/moved")
    eventually(site, "summit", lambda s: ("watch", f"{site.root}/summit/keep") in breaches(s))


def test_a_backlog_beyond_what_the_watch_has_in_hand_is_counted_whole(site):
    site, count = site("single-hop"), MOST_IN_MEMORY + 500
    first = write(site.root / "summit/out/0", b"12")
    for number in range(1, count):
        os.link(first, first.with_name(str(number)))
    site.start("summit")
    snapshot = eventually(site, "summit", waiting, {"archive": (count, 2 * count)})
    assert held(snapshot) == {("out", "waiting", "archive"): (count, 2 * count)}


def test_a_full_disk_is_explained_even_when_the_log_cannot_be_written(site, small_disk):
    small_disk("summit", "4m")
    site = site("single-hop")
    site.start("summit")
    write(site.root / "summit/out/a", 3 * MIB + MIB // 2 + MIB // 4)
    eventually(site, "summit", waiting, {"archive": (1, 15 * MIB // 4)})
    line = one_line(site.nodes["summit"].run("status", "--check"), 1)
    assert "% full" in line and "3.9 MB" in line and "waiting for archive" in line
    assert "xfer retire archive" in line

    with pytest.raises(OSError, match="No space"):
        write(site.root / "summit/filler", MIB)
    for number in range(100):
        write(site.root / f"summit/out/{number:0200}", b"")
    eventually(site, "summit", lambda s: ("log", "summit") in breaches(s))
    assert "cannot write its log" in site.nodes["summit"].run("status").stdout
    (site.root / "summit/filler").unlink()
    (site.root / "summit/out/a").unlink()
    eventually(site, "summit", lambda s: s.log_trouble, "")


def test_a_send_under_way_is_in_its_queue_and_its_link_has_a_rate(site):
    site = site("single-hop")
    site.edit("summit", "[peers.archive]", '[peers.archive]\nrate = "200k"')
    site.start()
    file = write(site.root / "file", 30 * MIB)
    site.nodes["summit"].run("send", file, "--to", "archive", "--no-wait").check_returncode()
    snapshot = eventually(site, "summit", lambda s: 100_000 < s.peers[0].send_rate < 300_000)
    assert waiting(snapshot) == {"archive": (1, 30 * MIB)}
    snapshot = eventually(site, "archive", lambda s: 100_000 < s.peers[0].receive_rate < 300_000)
    assert waiting(snapshot) == {"archive": (1, 30 * MIB)}

    site.processes["summit"].send_signal(signal.SIGSTOP)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(get_status, "_PATIENCE_S", 0.1)
        stuck = get_status.status(site.root / "summit")
    assert stuck.state == "unresponsive" and ("running", "summit") in breaches(stuck)
    site.stop("summit", signal.SIGKILL)
    assert get_status.status(site.root / "summit").state == "stopped"


def test_a_sink_that_was_restored_fails_the_check(site):
    site = site("single-hop")
    shutil.copytree(site.root / "archive", site.root / "backup")
    site.start()
    site.put("summit/out/a")
    site.await_freed()
    site.stop("archive")
    shutil.rmtree(site.root / "archive")
    (site.root / "backup").rename(site.root / "archive")
    site.start("archive")
    site.put("summit/out/b")
    eventually(site, "summit", lambda s: ("restored", "summit > archive") in breaches(s))
    assert "xfer audit archive --repair" in site.nodes["summit"].run("status", "--check").stderr


def test_it_makes_no_home_and_changes_none(tmp_path):
    for home in (tmp_path / "none", tmp_path):
        assert "there is no node in" in one_line(Node(home).run("status"), 1)
    assert not list(tmp_path.iterdir())

    node = Node(tmp_path / "home", "laptop")
    config = node.home / "xfer.toml"
    config.write_text(f'name = "laptop"\n[check]\n{ANY_DISK}')
    before = sorted(node.home.rglob("*"))
    assert node.run("status", "--check").returncode == 0  # It only ever sends.
    assert sorted(node.home.rglob("*")) == before
    config.write_text(f'name = "laptop"\n[check]\n{ANY_DISK}running = true\n')
    assert "laptop is not running" in one_line(node.run("status", "--check"), 1)
    config.write_text('name = "laptop"\n[check]\ndisk_used = 0.9\n')
    assert 'line 3, [check], disk_used: 0.9 is not a percentage. Write it like "90%"' in one_line(
        node.run("status", "--check"), 2
    )
