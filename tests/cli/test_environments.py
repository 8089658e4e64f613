"""Commands on a terminal, with output that cannot be written, and in bare environments."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import termios
from contextlib import suppress

import pytest

from scenarios.nodes import XFER, free_port
from tests.shims import environment_with
from tests.support import MIB, as_ordinary_user, one_line, wait_until, write


def test_f41_a_message_shows_whole_above_the_progress_bar(net):
    name = "f1-[red]-" + "long" * 30
    write(net.root / "night" / name, b"older")
    net.send("night")
    for each in (name, "f2", "f3", "f4"):
        write(net.root / "night" / each, MIB // 4)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    arguments = ("send", "night", "--to", "archive", "--bwlimit", "500")
    env = os.environ | {"TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with net.summit.start(*arguments, env=env, **streams) as process, open(screen, "rb", 0) as file:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # That is how a pseudo-terminal ends.
            while part := file.read(4096):
                shown += part
    before, message, _ = shown.decode().partition(f'\x1b[2Kxfer: "night/{name}": archive held')
    assert process.returncode == 0 and message, shown
    assert "━" in before
    assert len(list(net.archive.inbox.glob("night/f[234]"))) == 3


def broken(how, *fds):
    """For `preexec_fn`: leave these descriptors closed, full or leading into a dead pipe."""

    def prepare():
        for fd in fds:
            if how == "full":
                os.dup2(os.open("/dev/full", os.O_WRONLY), fd)
            elif how == "dead":
                reader, writer = os.pipe()
                os.close(reader)
                os.dup2(writer, fd)
        for fd in (0, *fds) if how == "closed" else ():
            os.close(fd)

    return prepare


@pytest.mark.parametrize("how", ["closed", "full", "dead"])
def test_f42_a_send_moves_the_data_whatever_became_of_its_output(net, how):
    for fd in (1, 2):
        write(net.root / f"night{fd}/a")
        os.mkfifo(net.root / f"night{fd}/0")  # There is something to say before the first file.
        arguments = ("send", f"night{fd}", "--move", "--to", net.archive.invitation)
        result = net.summit.run(*arguments, preexec_fn=broken(how, fd))
        assert "Traceback" not in result.stderr
        assert (net.archive.inbox / f"night{fd}/a").exists()
        assert not (net.root / f"night{fd}/a").exists()
        assert result.returncode == (fd == 1 and how != "closed")
        assert ("cannot write to stdout: No space" in result.stderr) == ((fd, how) == (1, "full"))


@pytest.mark.parametrize("how", ["closed", "full", "dead"])
def test_f42_standing_nodes_run_without_their_output(site, how):
    hop = site("single-hop")
    hop.edit("summit", '"1s"', '"0s"')
    hop.put("summit/out/a")
    port = free_port()
    hop.edit("summit", "127.0.0.1:7001", f"localhost:{port}")
    commands = {"summit": ["run"], "archive": ["recv", "guests", "--listen", f"localhost:{port}"]}
    for name, arguments in commands.items():
        options = {"preexec_fn": broken(how, 1, 2), "cwd": hop.root, "stdout": None, "stderr": None}
        hop.processes[name] = hop.nodes[name].start(*arguments, **options)
    wait_until(lambda: not hop.files("summit/out") or any(p.poll() for p in hop.processes.values()))
    assert list(hop.held("archive/in")) == ["a"]
    assert hop.stop("summit") == 0


def test_f42_a_node_goes_on_while_nobody_reads_its_messages(site):
    hop = site("single-hop")
    hop.edit("summit", '"1s"', '"0s"')
    for number in range(40):  # The node names each of them, which overfills the pipe.
        os.mkfifo(hop.root / "summit/out" / f"{number:0200}")
    hop.put("summit/out/a")
    hop.start("archive")
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    with open(reader), open(writer, "w"):
        hop.processes["summit"] = hop.nodes["summit"].start("run", stdout=None, stderr=writer)
        wait_until(lambda: hop.held("archive/in"), seconds=30)
        assert hop.stop("summit") == 0


@pytest.mark.parametrize("most", [7, 1 << 20])
def test_a_line_is_printed_once_if_ctrl_c_comes_as_it_is_written(tmp_path, most):
    shim = f"""
        import os, signal

        def write(fd, data, real=os.write):
            count = real(fd, data[:{most}])
            if fd == 1 and count == len(data):
                os.write = real
                signal.raise_signal(signal.SIGINT)
            return count

        os.write = write
    """
    write(tmp_path / "home/xfer.toml", b'name = "summit"')
    watching = [XFER, "status", "--watch", "--json", "--home", tmp_path / "home"]
    shown = subprocess.check_output(watching, env=environment_with(tmp_path, shim), timeout=60)
    assert [json.loads(line)["node"] for line in shown.splitlines()] == ["summit"]


def test_f42_a_user_with_no_home_directory_is_told_to_name_a_home(tmp_path):
    env = environment_with(tmp_path, "import pwd; pwd.getpwuid = {}.__getitem__")
    options = {"env": {"PYTHONPATH": env["PYTHONPATH"]}, "cwd": tmp_path, "text": True}
    result = subprocess.run([XFER, "key"], capture_output=True, **options)
    assert "Give --home" in one_line(result, 2)
    assert os.listdir(tmp_path) == ["shim"]


def test_f42_a_deleted_working_directory_stops_only_what_needs_it(net):
    def lose_the_directory():
        as_ordinary_user()
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")

    options = {"preexec_fn": lose_the_directory, "env": {"LC_ALL": "C"}}
    file = write(net.root / "é")
    for arguments in (
        ("send", file, "--to", net.archive.invitation),
        ("audit", "archive"),
        ("fetch", file, "--from", "archive", "--into", net.root / "back"),
    ):
        result = net.summit.run(*arguments, **options)
        assert result.returncode == 0, result.stderr
    relative = net.summit.run("send", "a", "--to", "archive", **options)
    assert "the working directory was deleted" in one_line(relative, 1)
