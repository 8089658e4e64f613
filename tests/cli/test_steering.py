"""Pause, cancel, priority, retry and retire, on real nodes through a relay."""

import json
import re
import signal
import subprocess
from pathlib import Path

from tests.support import MIB, one_line, wait_until, write


def names(net, directory):
    return sorted(net.held(directory))


def answer(net, typed, *arguments):
    with net.nodes["summit"].start(*arguments, stdin=subprocess.PIPE) as process:
        said = process.communicate(typed)
    return process.returncode, "".join(said)


def test_a_pause_holds_packets_through_a_restart_until_it_is_resumed(site):
    net = site("two-sinks")
    net.do("pause", "mirror")  # With no node running.
    net.start()
    net.put("summit/out/a")
    net.await_files("archive/in", 1)
    net.stop("summit", signal.SIGKILL)
    net.start("summit")
    net.put("summit/out/b")
    net.await_files("archive/in", 2)
    result = net.nodes["summit"].run("send", write(net.root / "x"), "--to=mirror", "--timeout=1s")
    assert "summit has paused mirror" in result.stderr
    assert names(net, "mirror/in") == [] and names(net, "summit/out") == ["a", "b"]

    net.do("pause", "summit", at="mirror")  # A sink can hold off an origin that is no neighbour.
    net.do("resume", "mirror")
    net.await_logged("its operator has paused summit")
    assert names(net, "mirror/in") == []
    net.do("resume", "summit", at="mirror")
    net.do("retry", at="base")
    net.await_freed()
    assert net.held("mirror/in") == net.held("archive/in")

    net.do("pause", "summit", at="base")
    result = net.nodes["summit"].run("send", net.root / "x", "--to=mirror", "--timeout=1s")
    assert "base has paused summit" in result.stderr and "x" not in names(net, "mirror/in")


def test_a_paused_watch_neither_ships_nor_deletes(site):
    net = site("two-sinks")
    net.start("summit", "base", "archive")
    net.put("summit/out/early")
    wait_until(net.queued)
    net.do("pause", "./out")
    net.put("summit/out/late")
    net.start("mirror")
    net.await_logged(" released ")
    net.do("send", write(net.root / "later"), "--to", "archive")
    assert names(net, "summit/out") == ["early", "late"]
    assert names(net, "archive/in") == ["early", "later"]
    net.do("resume", net.root / "summit/out")
    net.await_freed()
    assert names(net, "mirror/in") == ["early", "late"]


def test_a_cancel_frees_the_relay_spares_the_packets_other_files_and_lasts(site):
    net = site("two-sinks")
    net.edit("summit", '["archive", "mirror"]', '["archive"]')
    for name, content in {"wrong": b"1", "right": b"2", "dir/big": 20 * MIB}.items():
        net.put(f"summit/out/{name}", content)
    net.start("summit", "base")
    wait_until(lambda: len(list(net.root.glob("base/queue/*/*.jar"))) >= 4)
    net.do("cancel", "out/wr*", "out/dir")
    wait_until(lambda: not net.queued())
    net.stop("summit", signal.SIGKILL)
    net.start("summit", "archive")
    net.await_files("summit/out", 2)
    net.put("summit/out/dir/newer")
    wait_until(lambda: names(net, "archive/in") == ["dir/newer", "right"])
    wait_until(lambda: names(net, "summit/out") == ["dir/big", "wrong"])
    net.put("summit/out/wrong", b"mended")
    net.do("retry", "out/dir/big")
    net.await_freed()
    assert names(net, "archive/in") == ["dir/big", "dir/newer", "right", "wrong"]


def test_a_send_is_cancelled_whole_and_wrong_targets_change_nothing(site):
    net = site("two-sinks")
    summit, file = net.nodes["summit"], write(net.root / "night/a")
    assert "no node is running" in one_line(summit.run("cancel", file), 1)
    net.start("summit", "base")
    net.do("send", file.parent, "--to", "archive", "--move", "--no-wait")
    net.await_logged(" offered ")
    assert f"only part of a send. Name {file.parent}" in one_line(summit.run("cancel", file), 1)
    assert "is in no watch" in one_line(summit.run("cancel", write(net.root / "other")), 1)
    assert "no such file" in one_line(summit.run("cancel", "nothing*"), 1)
    assert "Did you mean `mirror`" in one_line(summit.run("pause", "archive", "miror"), 2)
    assert "not a watch's directory" in one_line(summit.run("pause", file.parent), 2)
    assert not net.events("paused") and list(net.root.glob("summit/jobs/*"))
    net.do("cancel", file.parent)
    wait_until(lambda: not list(net.root.glob("summit/jobs/*")))
    net.start("archive")
    net.do("send", net.root / "other", "--to", "archive")
    assert names(net, "archive/in") == ["other"] and file.exists()


def test_a_new_priority_overtakes_at_the_origin_and_at_the_relay(site):
    net = site("two-sinks")
    net.edit("summit", '["archive", "mirror"]', '["archive"]')
    # Only what is urgent may cross, so that arriving at all shows the priority.
    net.edit("base", ':7002"', ':7002"\nmin_priority = 8')
    net.start()
    for count, name in enumerate(("plain", "at-relay", "by-relay"), 1):
        net.put(f"summit/out/{name}")
        wait_until(lambda count=count: len(list(net.root.glob("base/queue/*/*.jar"))) == count)
    net.do("pause", "./out")
    net.put("summit/out/unread")
    net.do("priority", "9", "out/at-relay", "out/unread")
    net.do("resume", "./out")
    wait_until(lambda: names(net, "archive/in") == ["at-relay", "unread"])

    net.stop("archive")
    (name,) = (event["shipment"] for event in net.events("file") if event["path"] == "by-relay")
    assert "only its origin" in one_line(net.nodes["base"].run("cancel", name), 1)
    net.do("priority", "8", name, at="base")
    net.stop("base", signal.SIGKILL)
    net.start("base", "archive")
    wait_until(lambda: names(net, "archive/in") == ["at-relay", "by-relay", "unread"])


def test_retire_shows_asks_and_frees_only_what_another_sink_holds(site):
    net = site("two-sinks")
    net.start("summit", "base", "archive")
    net.put("summit/out/safe", 1000)
    net.put("summit/out/large", 9 * MIB)
    wait_until(lambda: len({event["shipment"] for event in net.events("receipt")}) == 2)
    net.stop("archive")
    only_copy = net.put("summit/out/nowhere")
    net.await_logged("path=nowhere")

    forecast = json.loads(net.do("retire", "mirror", "--dry-run", "--json"))
    assert [watch["staying_files"] for watch in forecast["watches"]] == [1]
    assert sorted(forecast["files"]) == [f"{net.root}/summit/out/{n}" for n in ("large", "safe")]
    for typed in ("n\n", ""):
        status, said = answer(net, typed, "retire", "mirror")
        assert status == 1 and "mirror is not retired" in said
    assert not net.events("retired")
    assert answer(net, "y\n", "retire", "mirror")[0] == 0
    net.await_files("summit/out", 1)
    assert net.events("retired")[0]["sink"] == "mirror"
    assert "is retired" in one_line(net.nodes["summit"].run("send", "x", "--to", "mirror"), 2)

    assert "no sink would be left" in net.do("retire", "archive", "--yes")
    wait_until(lambda: not net.queued())
    net.stop("summit", signal.SIGKILL)
    net.start("summit")
    net.do("retry")
    assert net.held("summit/out") == {"nowhere": only_copy}
    net.do("resume", "archive")
    net.start("archive")
    net.await_freed()
    assert net.held("archive/in")["nowhere"] == only_copy

    net.do("resume", "mirror")
    net.start("mirror")
    assert re.search(r"has released \d+ files? that mirror never confirmed", net.do("status"))
    net.do("audit", "mirror", "--repair")
    assert net.held("mirror/in") == net.held("archive/in")
    assert "never confirmed" not in net.do("status")


def test_the_receipt_of_a_retired_sink_frees_nothing(site):
    net = site("two-sinks")
    net.edit("summit", "after =", 'release = "archive or mirror"\ngrace = "1h"\nafter =')
    net.start("summit", "base", "mirror")
    net.put("summit/out/a")
    net.await_logged(" satisfied ")
    net.stop("summit")
    assert "0 files (0 B) would be deleted" in net.do("retire", "mirror", "--yes")
    net.edit("summit", '"1h"', '"0s"')
    net.start("summit")
    net.put("summit/out/b")
    net.await_logged("path=b ")
    assert names(net, "summit/out") == ["a", "b"]
    net.start("archive")
    net.await_freed()
    assert names(net, "archive/in") == ["a", "b"] and names(net, "mirror/in") == ["a"]


def test_a_sink_that_is_taken_back_gets_a_shipment_of_its_own_which_a_cancel_stops_too(site):
    net = site("two-sinks")
    net.do("retire", "archive", "--yes")
    net.start("summit", "base")
    net.put("summit/out/a")
    net.await_logged(" packed ")
    net.do("resume", "archive")
    net.do("retry")
    wait_until(lambda: list(net.root.glob("base/queue/archive/*.jar")))  # The mirror is dead.
    net.do("cancel", "out/a")
    wait_until(lambda: not net.queued())


def test_a_watch_that_is_not_deleting_forgets_the_receipts_of_a_restored_sink_too(site):
    net = site("two-sinks")
    net.edit("summit", '"delete"', '"keep"')
    net.start("summit", "base", "archive")
    sent = {"a": net.put("summit/out/a")}
    net.await_logged(" receipt ")
    wait_until(lambda: any(map(Path.read_bytes, net.root.glob("archive/counts/*"))))
    net.do("pause", "./out")
    net.stop("archive")
    for name in ("a", ".xfer/archive.count"):
        (net.root / "archive/in" / name).unlink()
    net.start("archive")
    net.await_logged(" doubted ")
    net.start("mirror")
    net.await_logged(" released ")
    net.edit("summit", '"keep"', '"delete"')
    net.do("reload")
    net.do("resume", "./out")
    net.await_freed()
    assert net.held("archive/in") == sent


def test_a_cancel_or_a_retirement_leaves_no_part_of_a_send_open(site):
    def send(*names):
        files = [write(net.root / name, 9 * MIB) for name in names]
        net.do("send", *files, "--to=archive", "--to=mirror", "--no-wait")
        wait_until(lambda: len(still_open("receipt")) == len(files))

    def still_open(verb):
        said, released = ({e["shipment"] for e in net.events(v)} for v in (verb, "released"))
        return said - released

    net = site("two-sinks")
    net.start("summit", "base", "archive")
    send("first", "second")
    net.do("cancel", net.root / "first")
    wait_until(lambda: not (still_open("planned") or net.queued()))
    send("third")
    net.stop("summit")
    net.do("retire", "mirror", "--yes")
    net.start("summit")
    wait_until(lambda: not (still_open("planned") or net.queued()))


def test_only_a_reload_accepts_another_directory_in_the_place_of_a_watched_one(site):
    net = site("two-sinks")
    net.start("summit")
    net.put("summit/out/a")
    net.await_logged(" packed ")
    (net.root / "summit/out").rename(net.root / "unmounted")
    net.put("summit/out/stray")
    net.do("pause", "mirror")
    wait_until(lambda: "taken its place" in net.said("summit") or len(net.events("file")) > 1)
    net.do("resume", "mirror")
    assert "taken its place" in net.do("status") and len(net.events("file")) == 1
    net.do("reload")
    net.await_logged(" path=stray ")
