"""Completion, typed at real shells on a terminal."""

import os
import pty
import select
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from scenarios.nodes import XFER
from tests.programs import program
from tests.support import write

SHELLS = {
    "bash": (["--norc", "-i"], 'eval "$(xfer completion bash)"'),
    "zsh": (["-f", "-i"], 'autoload compinit; compinit -uD; eval "$(xfer completion zsh)"'),
}


@pytest.fixture
def env(tmp_path):
    write(tmp_path / "node/xfer.toml", b"\xef\xbb\xbf[peers.archive]\r\n[peers.'a *']\r\n")
    write(tmp_path / "node/peers/mirror.json", b"{}")
    write(tmp_path / "night1.fits")
    path = f"{Path(XFER).parent}:{os.environ['PATH']}"
    return {"PATH": path, "HOME": str(tmp_path), "TERM": "dumb", "LANG": "C.UTF-8"}


@contextmanager
def terminal(command, env):
    ours, theirs = pty.openpty()
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "-c", *command], env=env, cwd=env["HOME"], **ends) as shell:

        def enter(keys):
            """Returns the line as the shell completed it."""
            os.write(ours, f"{keys}\x01printf '%s ' \x05 \\<END\\>\n".encode())
            seen = b""
            while b"<END>" not in seen:
                assert select.select([ours], [], [], 90)[0], seen
                seen += os.read(ours, 1 << 16)
            return seen.partition(b" <END>")[0].splitlines()[-1].decode()

        try:
            yield enter
        finally:
            shell.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize("shell", SHELLS)
def test_a_shell_completes_commands_options_paths_and_peers(shell, env, tmp_path):
    flags, setup = SHELLS[shell]
    with terminal([program(shell), *flags], env) as enter:
        enter(f"ready; {setup}; echo")
        for keys, line in {
            "xfer --home node sen\t ni\t --to a\t": "send night1.fits --to archive",
            "xfer carry --home ~/node --peer m\t": "--peer mirror",
            "xfer send --to a\t --dig\t sh\t": "xfer send --to a --digest sha256",
        }.items():
            assert enter(keys).endswith(line)
    assert not (tmp_path / ".local").exists()
    assert sorted(os.listdir(tmp_path / "node")) == ["peers", "xfer.toml"]


def test_fish_is_offered_the_peers(env):
    script = "xfer completion fish | source; complete -C 'xfer --home node send --to m'"
    command = [program("fish"), "--no-config", "-c", script]
    done = subprocess.run(command, env=env, cwd=env["HOME"], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["mirror"], "")


@pytest.mark.parametrize("text", [b"[peers", b"peers = 5", b"\xff", b'name = "a"'])
def test_a_bad_configuration_prints_nothing_into_the_line(text, env, tmp_path):
    write(tmp_path / "node/xfer.toml", text)
    asked = {"_XFER_COMPLETE": "bash_complete", "COMP_WORDS": "xfer send --to ", "COMP_CWORD": "3"}
    env |= asked | {"XFER_HOME": str(tmp_path / "node")}
    done = subprocess.run([XFER], env=env, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["plain,mirror"], "")
