"""Audit, repair and fetch, and sinks that were restored from a backup."""

import json
import os
import re
import shutil
import signal
from contextlib import suppress

from scenarios.network import configurations
from scenarios.nodes import describe
from scenarios.proxy import DOWN
from tests.support import MIB, one_line, wait_until, write

_LATE = '[peers.late]\nkey = "KEY OF late"\n{}\n\n[peers.mirror]'


def _logged(node):
    return "".join(file.read_text() for file in node.home.glob("log/*/*/*.log"))


def _rot(file, offset=0):
    """As a disk does it: the size and the times stay."""
    status = file.stat()
    with file.open("r+b") as opened:
        byte = os.pread(opened.fileno(), 1, offset)
        os.pwrite(opened.fileno(), bytes([byte[0] ^ 1]), offset)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    return file.read_bytes()


def _audit(node, *arguments, status=0):
    result = node.run("audit", *arguments, "--json")
    assert result.returncode == status, result.stderr + result.stdout
    return json.loads(result.stdout)


def _found(report):
    return {finding["path"]: finding["found"] for finding in report["findings"]}


def test_an_audit_finds_what_a_sink_lost_and_another_sink_repairs_it(site):
    mirror = configurations("two-sinks")["mirror"]
    net = site("two-sinks", late=mirror.replace("mirror", "late").replace("7003", "7004"))
    summit, inbox = net.nodes["summit"], net.root / "archive/in"
    sent = {f"n/{n}": net.put(f"summit/out/n/{n}", 1000) for n in range(300)}
    sent |= {
        name: net.put(f"summit/out/{name}", size)
        for name, size in {"big": 41 * MIB, "lost": 9, "empty": 0, "a b": 5}.items()
    }
    (net.root / "summit/out/link").symlink_to("big")
    net.start("archive", "mirror", "base", "summit")
    net.await_freed()
    before, lines = describe(inbox), _logged(summit).count("\n")
    assert _audit(summit, "archive")["counts"] == {"sound": 305}
    assert _logged(summit).count("\n") < lines + 30

    rotten = {"big.~1~": _rot(inbox / "big", 33 * MIB), "n/7.~1~": _rot(inbox / "n/7")}
    rotten["n/8.~1~"] = write(inbox / "n/8", sent["n/8"][:10]).read_bytes()
    for name in ("lost", "empty", "link", "a b"):
        (inbox / name).unlink()
    _rot(net.root / "mirror/in/lost")
    damaged = dict.fromkeys(["big", "n/7", "n/8"], "damaged")
    missing = dict.fromkeys(["lost", "empty", "link", '"a b"'], "missing")
    assert _found(_audit(summit, "archive", status=1)) == damaged | missing
    assert len(net.events("unsound")) == 7
    some = _audit(summit, "archive", "n/[78]", inbox / "empty", summit.home / "out/n/9", status=1)
    assert some["counts"] == {"damaged": 2, "missing": 1, "sound": 1}

    # Neither sink lists the other, and the originals are gone.
    report = _audit(summit, "archive", "--repair", status=1)
    assert report["counts"] == {"sound": 298, "repaired": 6, "missing": 1}
    (failed,) = [each["outcome"] for each in report["findings"] if each["path"] == "lost"]
    assert failed.endswith("the original is gone or changed; mirror has only a damaged copy")
    del sent["lost"]
    assert net.held("archive/in") == sent | rotten | {"link": sent["big"]}
    after = describe(inbox)
    assert all(after[name] == before[name] for name in (b"big", b"n/7", b"link", b"empty"))
    assert "the original is deleted" in summit.run("trace", "n/7").stdout.splitlines()[-1]

    # A newer version arrives while the repair waits for its bytes, and is not outranked.
    net.stop("mirror")
    (inbox / "n/9").unlink()
    found = _logged(summit).count(" unsound ")
    with summit.start("audit", "archive", "n/9", "--repair") as repair:
        wait_until(lambda: _logged(summit).count(" unsound ") > found)
        file = write(net.root / "9", b"newer")
        assert summit.run("send", file, "--to", "archive", "--into", "n").returncode == 0
        net.start("mirror")
        assert "a newer version has come" in repair.communicate()[0]
    assert [(inbox / name).read_bytes() for name in ("n/9", "n/9.~1~")] == [b"newer", sent["n/9"]]

    # Later versions are taken as ever, also by an index that is rebuilt from the log.
    net.stop("archive")
    shutil.rmtree(net.root / "archive/index")
    net.start("archive")
    newer = net.put("summit/out/n/7", 50)
    net.await_freed()
    assert (inbox / "n/7").read_bytes() == newer

    # A sink that is new to the watch is filled in the same way.
    net.stop("summit")
    net.edit("base", "[peers.mirror]", _LATE.format('address = "127.0.0.1:7004"'))
    net.edit("summit", "[peers.mirror]", _LATE.format('via = ["base"]'))
    net.edit("summit", '"mirror"]', '"mirror", "late"]')
    net.processes["base"].send_signal(signal.SIGHUP)
    net.start("late")
    filled = _audit(summit, "late", "n", "--repair")
    assert filled["counts"] == {"repaired": 300}
    expected = {name: data for name, data in sent.items() if name.startswith("n/")}
    assert net.held("late/in") == expected | {"n/7": newer}
    wait_until(lambda: not net.queued())


def test_fetch_crosses_relays_that_know_no_way_back_and_outlasts_kills(site):
    net = site("relay-chain")
    summit, tree, back = net.nodes["summit"], net.root / "night", net.root / "back"
    write(tree / "big", 65 * MIB, 0o640)
    for n in range(20):
        write(tree / f"deep/{n}.fits", 100 * n, 0o400)
    write(os.fsencode(tree) + b"/odd\xff\n[name]")
    (tree / "link").symlink_to("/etc/passwd")
    (tree / "hollow").mkdir(0o750)
    before = describe(tree)
    # So the relays and the sink never see the way by which a question's own packet came.
    net.edit("summit", 'via = ["base"]', 'via = ["base"]\nsplit = "8MiB"')
    link = net.proxy("summit", 7001)
    net.start("base", "city", "archive")
    assert summit.run("send", tree, "--to", "archive", "--move").returncode == 0

    def has_a_piece():
        with suppress(FileNotFoundError):
            return any(d.stat().st_size >= 8 * MIB for d in back.glob("night/.xfer-fetching-*"))

    fetch = ("fetch", tree, "--from", "archive", "--into", back)
    link.hold(DOWN, 36 * MIB, DOWN)
    with summit.start(*fetch) as process:
        wait_until(has_a_piece)
        process.kill()
    assert not (back / "night/big").exists()
    link.cut()
    link.hold(DOWN, limit := link.passed[DOWN] + MIB, DOWN)
    with summit.start(*fetch) as process:
        wait_until(lambda: link.passed[DOWN] >= limit)
        for name in ("city", "archive"):
            net.stop(name, signal.SIGKILL)
        net.start("city", "archive")
        link.release()
        assert process.wait() == 0, process.stderr.read()
    assert describe(back / "night") == before
    (fetched,) = net.events("fetched")
    assert int(fetched["size"]) <= 58 * MIB
    wait_until(lambda: not net.queued())

    # Beside a running node, by a glob at the sink's end. Nothing is overwritten.
    net.start("summit")
    write(back / "1.fits", b"mine")
    result = summit.run("fetch", "night/deep/1*.fits", "nothing", "--from", "archive", cwd=back)
    assert (result.returncode, result.stdout.split(": ")[-1]) == (1, "1 failed, 10 fetched\n")
    assert "1.fits: something else" in result.stderr and "nothing: the log has no" in result.stderr
    assert (back / "1.fits").read_bytes() == b"mine"
    watched = summit.run("fetch", "night", "--from", "archive", "--into", summit.home / "out/x")
    assert "would land in the watched" in one_line(watched, 2)


def test_an_invited_sender_fetches_and_repairs_and_learns_of_a_restored_inbox(net):
    inbox, summit = net.archive.inbox, net.summit
    count = inbox / ".xfer/archive.count"
    net.send(write(net.root / "first", b"1"), "--move")
    wait_until(lambda: count.exists() and count.read_bytes())
    shutil.copytree(inbox, net.root / "backup")
    backed_up = (net.root / "backup/.xfer/archive.count").read_bytes()
    sizes = {"second": 9 * MIB, "third": 4, "rotten": 9 * MIB}
    net.send(*(write(net.root / name, size) for name, size in sizes.items()))
    (ours,) = net.archive.node.home.glob("counts/*")
    wait_until(lambda: ours.read_bytes() > backed_up)
    assert summit.run("fetch", "first", "--from", "archive").returncode == 0
    assert (net.root / "first").read_bytes() == b"1"

    net.archive.kill()
    assert "archive: no progress" in one_line(summit.run("audit", "archive", "--timeout", "1s"), 1)
    shutil.rmtree(inbox)
    (net.root / "backup").rename(inbox)
    net.archive.start()
    write(net.root / "third", b"else")
    _rot(net.root / "rotten")
    report = _audit(summit, "archive", "--repair", status=1)
    assert report["counts"] == {"sound": 1, "repaired": 1, "missing": 2}
    assert sorted(os.listdir(inbox)) == [".xfer", "first", "second"]
    assert (inbox / "second").read_bytes() == (net.root / "second").read_bytes()
    assert "seems restored" in report["notes"][0] and "stays in doubt" in report["notes"][-1]
    assert "older than the last receipt" in net.archive.errors.read_text()
    assert not net.events("cleared")
    _audit(summit, "archive", "--accept", status=1)
    assert net.events("cleared")

    # What the log no longer has is not passed over in silence.
    for stream in sorted(summit.home.glob("log/summit+archive/summit/*.log"))[:-1]:
        stream.unlink()
    shutil.rmtree(summit.home / "index")
    shutil.rmtree(summit.home / "log/.lengths")  # Pruning forgets them, so they are not mended.
    assert _audit(summit, "archive")["covers_since"]


def test_nothing_is_deleted_on_the_receipts_of_a_restored_sink(site):
    net = site("two-sinks")
    summit, archive = net.nodes["summit"], net.root / "archive"
    net.edit("summit", 'after = "delete"', 'after = { delete = "1h" }')
    shutil.copytree(archive, net.root / "backup")
    net.start()
    sent = {"closed": net.put("summit/out/closed", 10)}
    wait_until(lambda: " released " in _logged(summit))
    net.stop("mirror")
    sent["open"] = net.put("summit/out/open", 10)
    wait_until(lambda: len(set(re.findall(r" archive receipt (\S+)", _logged(summit)))) == 2)

    # It comes back from the backup with no inbox to deliver to, so it can confirm nothing anew.
    net.stop("archive", signal.SIGKILL)
    shutil.rmtree(archive)
    (net.root / "backup").rename(archive)
    whole = net.texts["archive"]
    net.configure("archive", whole[: whole.index("[[inbox]]")])
    net.start("archive")
    for name in ("summit", "archive"):
        net.await_said(name, "archive seems restored from a backup")
    net.edit("summit", '{ delete = "1h" }', '"delete"')
    assert summit.run("reload").returncode == 0
    net.start("mirror")
    wait_until(lambda: all(_logged(summit).count(f" path={name} ") >= 2 for name in sent))
    net.stop("summit")
    assert net.held("summit/out") == sent

    shutil.rmtree(summit.home / "index")
    net.stop("archive")
    net.configure("archive", whole)
    net.start("archive", "summit")
    net.await_freed()
    assert net.held("archive/in") == sent
    assert "archive is no longer in doubt" in _audit(summit, "archive")["notes"]
