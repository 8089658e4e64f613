import os
import resource
import shutil
from contextlib import ExitStack, closing

import pytest
import zmq

from bus import keys
from scenarios.nodes import Node, describe, free_port
from scenarios.proxy import Proxy
from tests.guards.mock import SITE, Mock, key_of
from tests.support import MIB, as_ordinary_user, wait_until, write
from xfer.config.home import Home
from xfer.config.model import Peer

_MEMORY_BYTES = 400 * MIB  # With the stacks of its threads, which count in full.
_DESCRIPTORS = 1024  # What most systems give a process.

_SITE = """name = "site"
listen = "127.0.0.1:{port}"
[peers]
summit = {{ key = "{summit}" }}
rogue = {{ key = "{rogue}" }}
mirror = {{ key = "{mirror}" }}
far = {{ key = "{far}", via = ["rogue"] }}
[[inbox]]
dir = "../inbox"
from = ["summit", "rogue", "far"]
"""
_SUMMIT = """name = "summit"
[peers]
site = {{ key = "{site}", address = "127.0.0.1:{port}" }}
"""


def _confined():
    as_ordinary_user()
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))


class Guarded:
    """A real node, `site`, under a cap on memory. `summit` is a real and honest sender.

    Mocks play the rest: `rogue` and `mirror` are listed, `far` lies behind `rogue`, and `guest`
    was only invited.
    """

    def __init__(self, root, stack):
        self.root, self._stack, self.inbox = root, stack, root / "inbox"
        self._context = zmq.Context()
        stack.callback(self._context.destroy, 0)
        self.home, self._port = Home(root / SITE, SITE), free_port()
        self.home.remember("guest", Peer(key_of("guest").public, is_admitted=True))
        public = {name: key_of(name).public for name in ("rogue", "mirror", "far")}
        public |= {SITE: self.home.key.public, "summit": Home(root / "summit").key.public}
        values = {name: keys.to_text(key) for name, key in public.items()} | {"port": self._port}
        write(root / "summit/xfer.toml", _SUMMIT.format(**values).encode())
        self._config = _SITE.format(**values)
        write(root / "outside/precious")
        write(self.inbox / "there")
        write(root / "summit/honest")
        self._errors = write(root / "site.stderr", b"")
        self._before = self._surroundings()

    def start(self, watch_to=None):
        """As `xfer recv`, or as `xfer run` with a watch that deletes what those sinks hold."""
        self._command = ("recv", self.inbox, "--listen", f"127.0.0.1:{self._port}")
        if watch_to:
            self._command, self.original = ("run",), write(self.home.path / "out/original")
            self._config += f'[[watch]]\ndir = "out"\nto = {watch_to!r}\n'
            self._config += 'settle = "0s"\nafter = "delete"\n'
        write(self.home.path / "xfer.toml", self._config.encode())
        return self._launch()

    def restart(self):
        assert self.process.poll() is None, self.said()
        self.process.kill()
        self.process.wait()
        self._launch()

    def mock(self, name, bytes_per_s=None, **options):
        port = self._port
        if bytes_per_s:
            port = self._stack.enter_context(closing(Proxy(port, bytes_per_s))).port
        return Mock(self._context, name, port, self.home.key.public, **options)

    def said(self):
        return self._errors.read_text()

    def logged(self):
        return "".join(file.read_text() for file in self.home.log.rglob("*.log"))

    def await_logged(self, text):
        wait_until(lambda: text in self.logged(), 30)

    def is_unharmed(self, *delivered):
        """The same process still serves an honest sender, and nothing else has changed."""
        honest = self.root / "summit/honest"
        sent = Node(honest.parent).run("send", honest, "--to", SITE, "--move", "--timeout", "30s")
        assert sent.returncode == 0, sent.stderr + self.said()
        assert self.process.poll() is None and not honest.exists()
        assert set(os.listdir(self.inbox)) == {".xfer", "there", "honest", *delivered}
        assert {(self.inbox / name).read_bytes() for name in ("there", "honest")} == {b"data"}
        assert self._surroundings() == self._before
        return True

    def _launch(self):
        size = len(self.said())
        with self._errors.open("a") as errors:
            node = Node(self.home.path, preexec_fn=_confined, stdout=errors, stderr=errors)
            self.process = self._stack.enter_context(node.start(*self._command))
        self._stack.callback(self.process.kill)
        wait_until(lambda: len(self.said()) > size)
        return self

    def _surroundings(self):
        key = (self.home.path / "secret.key").read_bytes()
        return sorted(os.listdir(self.root)), describe(self.root / "outside"), key


@pytest.fixture
def guarded(tmp_path):
    with ExitStack() as stack:
        yield (made := Guarded(tmp_path, stack))
    assert "Traceback" not in made.said(), made.said()[-3000:]
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def node(guarded):
    return guarded.start()
