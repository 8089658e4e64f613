"""A watch whose mount hangs stalls no other watch, and catches up when the mount answers again."""

import json
import signal
import subprocess

import pytest

from tests.programs import program
from tests.shims import environment_with
from tests.support import wait_until

STUCK_WATCH = """
[[watch]]
dir = "stuck"
to = ["archive"]
settle = "0s"
after = "delete"
assume_closed_after = "0s"
"""
# Blocks the first call that concerns the directory `stuck`, for as long as the file `hang` exists.
HANG = """
    import os, time
    from {module} import {owner} as owner
    real = owner.{function}
    def hanging(*arguments):
        if {path}.endswith((b"/stuck", b"/stuck/a")):
            open("{root}/hanging", "w").close()
            while os.path.exists("{root}/hang"):
                time.sleep(0.05)
        return real(*arguments)
    owner.{function} = hanging
"""
CALLS = {
    "scan": ("inputs.watch.directory", "WatchedDirectory", "check", "arguments[0].watch.dir"),
    "check": ("inputs.notice", "claim_and_check", "examine", "arguments[0].dir"),
    "free": ("release.delete", "_Sweep", "_delete_file", "arguments[3].original.source"),
}


def two_watches(site, notices=False):
    hop = site("single-hop")
    hop.edit("summit", '"1s"', '"0s"')
    text = hop.texts["summit"] + STUCK_WATCH
    if notices:
        text = text.replace('after = "delete"', 'after = "delete"\nnotice = ["*.md5"]')
    hop.configure("summit", text)
    for name in ("out", "stuck"):
        (hop.root / "summit" / name).mkdir(exist_ok=True)
    return hop


def deliver(hop, directory, name):
    """A file, and a notice that lists it. A plain watch ships both."""
    hop.put(f"summit/{directory}/{name}", b"")
    hop.put(
        f"summit/{directory}/{name}.md5", f"d41d8cd98f00b204e9800998ecf8427e  {name}\n".encode()
    )


def await_moved(hop, directory, name):
    wait_until(lambda: not (hop.root / "summit" / directory / name).exists())
    assert name in hop.held("archive/in")


def assert_status_answers(hop):
    status = json.loads(hop.do("status", "--json"))
    assert status["state"] == "running" and len(status["watches"]) == 2


@pytest.mark.parametrize("call", CALLS)
def test_a_watch_ships_and_frees_while_a_call_of_another_is_blocked(site, call):
    hop = two_watches(site, notices=call == "check")
    module, owner, function, path = CALLS[call]
    code = HANG.format(
        module=f"xfer.origin.{module}", owner=owner, function=function, path=path, root=hop.root
    )
    hop.nodes["summit"]._options["env"] = environment_with(hop.root, code)
    (hop.root / "hang").touch()
    deliver(hop, "stuck", "a")
    hop.start()
    wait_until((hop.root / "hanging").exists)

    deliver(hop, "out", "b")
    await_moved(hop, "out", "b")
    assert_status_answers(hop)
    assert (hop.root / "summit/stuck/a").exists()

    (hop.root / "hang").unlink()
    await_moved(hop, "stuck", "a")


def test_a_watch_ships_and_frees_while_the_file_server_of_another_is_stopped(site):
    hop = two_watches(site)
    backing, stuck = hop.root / "backing", hop.root / "summit/stuck"
    backing.mkdir()
    uncached = "attr_timeout=0,entry_timeout=0,negative_timeout=0"
    with subprocess.Popen([program("bindfs"), "-f", "-o", uncached, backing, stuck]) as server:
        try:
            wait_until(lambda: stuck.is_mount() or server.poll() is not None)
            if server.poll() is not None:
                pytest.skip("this user cannot mount a file system")
            hop.put("backing/first")
            hop.start()
            await_moved(hop, "stuck", "first")

            server.send_signal(signal.SIGSTOP)
            hop.put("backing/a")
            for name in ("b", "c"):
                assert_status_answers(hop)  # This also starts a scan of each watch.
                hop.put(f"summit/out/{name}")
                await_moved(hop, "out", name)
            assert (backing / "a").exists()

            server.send_signal(signal.SIGCONT)
            await_moved(hop, "stuck", "a")
        finally:
            server.send_signal(signal.SIGCONT)
            subprocess.run(["umount", "--lazy", stuck], capture_output=True)
            server.kill()
