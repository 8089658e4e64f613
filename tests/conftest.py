import json
import os
import shutil
import subprocess
from contextlib import ExitStack, suppress

import pytest
from hypothesis import HealthCheck, settings

from bus import keys
from scenarios import disks, network
from scenarios.nodes import Node, Receiver
from scenarios.proxy import Proxy
from tests.programs import program
from tests.samples import NO_SAMPLES
from tests.support import AS_ORDINARY_USER, wait_until, write
from xfer.config.home import Home

_ALWAYS = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("xfer", derandomize=True, **_ALWAYS)
# On demand, with new examples each time: `pytest tests/fuzz --hypothesis-profile=long`.
settings.register_profile("long", derandomize=False, max_examples=2500, **_ALWAYS)


def pytest_configure(config):
    settings.load_profile(config.getoption("hypothesis_profile") or "xfer")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Under CI a skipped test fails, unless all that it lacks is the optional sample files."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        *_, reason = report.longrepr
        if NO_SAMPLES not in reason:
            report.outcome, report.longrepr = "failed", f"CI must run this test. {reason}"
    return report


def has_bug(said):
    """A node outlives a bug in one piece of work, and then prints no traceback."""
    return "Traceback" in said or "a bug in xfer" in said


class Network:
    """Real nodes for one test: `summit` sends to `archive`, and more can be made."""

    def __init__(self, root, stack):
        self.root, self._stack = root, stack
        self._nodes = {}
        self._receivers = []

    def node(self, name, **options):
        if name not in self._nodes:
            options = {"wrapper": AS_ORDINARY_USER, "cwd": self.root} | options
            Home(home := self.root / f"{name}.home", name)
            self._nodes[name] = Node(home, **options)
        return self._nodes[name]

    def receiver(self, name, inbox=None, *arguments, **options):
        receiver = Receiver(self.node(name, **options), inbox or self.root / name, *arguments)
        self._receivers.append(self._stack.enter_context(receiver))
        return receiver

    @property
    def archive(self):
        return self._receivers[0] if self._receivers else self.receiver("archive")

    @property
    def summit(self):
        return self.node("summit")

    def proxy(self, receiver=None, **options):
        """A proxy in front of the receiver, and the invitation that leads through it."""
        receiver = receiver or self.archive
        proxy = Proxy(receiver.port, **options)
        self._stack.callback(proxy.close)
        return proxy, receiver.invitation.replace(f":{receiver.port}/", f":{proxy.port}/")

    def start(self, *arguments, to=None, node=None):
        process = (node or self.summit).start(
            "send", "--to", to or self.archive.invitation, *arguments
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def finish(self, process):
        stdout, stderr = process.communicate()
        assert not has_bug(stderr), stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def try_send(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def send(self, *arguments, **options):
        """A send that must succeed. Returns its JSON report."""
        result = self.try_send("--json", *arguments, **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def events(self, verb, node=None):
        return events(node or self.summit, verb)


@pytest.fixture
def net(tmp_path):
    with ExitStack() as stack:
        yield Network(tmp_path, stack)
    for errors in tmp_path.glob("*.stderr"):
        assert not has_bug(errors.read_text()), errors.read_text()
    shutil.rmtree(tmp_path, ignore_errors=True)  # Some tests leave gigabytes.


class Site(network.Network):
    def create_homes(self):
        """This saves a process for each node. The journeys run `xfer init` itself."""
        homes = {name: Home(node.home, name) for name, node in self.nodes.items()}
        return {name: keys.to_text(home.key.public) for name, home in homes.items()}

    def put(self, path, content=b"data"):
        """Make a file elsewhere and rename it into place, as a careful producer does."""
        draft, file = write(self.root / "draft", content), self.root / path
        content = draft.read_bytes()
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(file)
        return content

    def held(self, directory):
        top, found = self.root / directory, {}
        for file in self.files(directory):
            with suppress(FileNotFoundError):  # A running node may have just moved it.
                found[str(file.relative_to(top))] = file.read_bytes()
        return found

    def edit(self, name, old, new):
        assert old in self.texts[name]
        self.configure(name, self.texts[name].replace(old, new))

    def events(self, verb, name="summit"):
        return events(self.nodes[name], verb)

    def do(self, *arguments, at="summit", **options):
        """A command that must succeed, run in the node's home. Returns its output."""
        result = self.nodes[at].run(*arguments, cwd=self.root / at, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def await_logged(self, text, name="summit"):
        logs = self.root / name / "log"
        wait_until(lambda: any(text in file.read_text() for file in logs.rglob("*.log")))

    def await_said(self, name, text):
        wait_until(lambda: text in self.said(name))

    def await_files(self, directory, count):
        wait_until(lambda: len(self.files(directory)) == count, pause_s=0.05)

    def await_freed(self):
        self.await_files("summit/out", 0)
        wait_until(lambda: not self.queued() and not list(self.root.glob("*/*/.xfer/*/*")))


def events(node, verb):
    lines = node.run("log", "--json").stdout.splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == verb]


@pytest.fixture
def site(tmp_path):
    """Makes standing nodes from a scenario's files, and more given by name. None is started."""
    with ExitStack() as stack:

        def make(scenario, **more):
            texts = network.configurations(scenario) | more
            return stack.enter_context(Site(tmp_path, texts, wrapper=AS_ORDINARY_USER))

        yield make
    for errors in tmp_path.glob("*.stderr"):
        print(errors.name, errors.read_text()[-3000:], sep="\n")
        assert not has_bug(errors.read_text())
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def small_disk(tmp_path):
    """Makes a real file system of the given size, where the machine allows it."""
    mounted = []

    def make(name, size):
        path = tmp_path / name
        path.mkdir(exist_ok=True)
        mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path]
        if subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("this user cannot mount a file system")
        mounted.append(path)
        return path

    yield make
    for path in mounted:
        subprocess.run(["umount", "--lazy", path], capture_output=True)


class Mounts:
    """Mounts file systems for one test. The test is skipped if this user cannot."""

    def __init__(self, stack):
        self._stack = stack

    def disk(self, directory, size, kind, *options):
        program(f"mkfs.{kind}")
        return self._keep(directory, disks.mount_new(directory, size, kind, *options))

    def network(self, directory, backing):
        program("bindfs")
        return self._keep(directory, disks.mount_as_network(backing, directory))

    def _keep(self, directory, is_mounted):
        if not is_mounted:
            pytest.skip("this user cannot mount a file system")
        self._stack.callback(disks.succeeds, "umount", "--lazy", directory)
        return directory


@pytest.fixture
def mounts():
    with ExitStack() as stack:
        yield Mounts(stack)
