"""An operator who edits `xfer.toml` and reloads it, through the daemon's own code.

A reload that is meant to fail also asks for settings that would break a promise. The oracle is not
told of them, so it objects if any part of that reload takes effect.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scenarios.simulation.layout import Changes
from scenarios.simulation.machine import HOME, TAKEN_PORT, Machine
from scenarios.simulation.oracle import Broken
from scenarios.simulation.users import by_hand, sync_up_from
from xfer.base.actions import Report
from xfer.base.errors import EXPECTED, Fatal
from xfer.runtime.apply_config import NodeRuntime
from xfer.runtime.daemon import Daemon

if TYPE_CHECKING:
    from scenarios.simulation.world import World

_CONFIGURATION, _INBOXES = HOME / "xfer.toml", HOME / "inboxes.json"
_OBSTACLES = ("damaged inboxes.json", "damaged inboxes.json", "taken port", "new name", "mistake")


class _Absent:
    """A stub for what the simulation lacks: systemd, the page, file events and symlinks."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


class _Daemon(Daemon):
    """The real daemon, with only the parts that a reload needs."""

    def __init__(self, runtime: NodeRuntime, on_report: Callable[[Report], None]) -> None:
        absent: Any = _Absent()
        self.runtime, self._on_report, self._listen, self._pipeline = runtime, on_report, None, None
        self._notifier = self._page = self._file_events = self._symlinks = absent


class Reloads:
    """Makes reloads that change settings, and reloads that must be refused."""

    def __init__(self, world: "World") -> None:
        self._world, self._random = world, world.random

    def try_one(self, machine: Machine) -> None:
        if self._random.random() < 0.6:
            self._reload_in_vain(machine, self._random.choice(_OBSTACLES))
        else:
            self._reload_with_changes(machine)

    def write_configuration(self, machine: Machine, changes: Changes | None = None) -> None:
        text = self._world.layout.text_for(machine.name, self._world.keys, changes)
        self._write(machine, _CONFIGURATION, text.encode())

    def _reload_with_changes(self, machine: Machine) -> None:
        world, random = self._world, self._random
        world.faults.note("reload", machine)
        flow = world.layout.flows.get(machine.name)
        if flow and flow.is_watched:
            order, settle = random.choice(["oldest", "newest"]), random.choice(["0s", "1s"])
            world.layout.change_watch(flow.origin, {"order": order, "settle": settle})
            if not flow.frees and random.random() < 0.5:
                world.say(f"{flow.origin} deletes from now on")
                world.layout.change_watch(flow.origin, {"after": "delete"})
                flow.frees = True
        self.write_configuration(machine)
        if self._reload(machine) == "refused":
            # A disk fault may refuse the reload, and the operator then restarts the node.
            machine.kill()

    def _reload_in_vain(self, machine: Machine, obstacle: str) -> None:
        self._world.faults.note("failed reload", machine, obstacle)
        changes = Changes(
            watch={"after": "delete", "assume_closed_after": "0s"}, inbox={"conflict": "replace"}
        )
        if obstacle == "taken port":
            changes.own["listen"] = f"{machine.name}:{TAKEN_PORT}"
        elif obstacle == "new name":
            changes.own["name"] = "another"
        elif obstacle == "mistake":
            changes.inbox["no_such_key"] = 1
        self.write_configuration(machine, changes)
        is_damaged = obstacle == "damaged inboxes.json"
        with self._damaged(machine, _INBOXES) if is_damaged else nullcontext():
            if self._reload(machine) == "done":
                self._world.oracle.fail(f"{machine.name} has reloaded in spite of a {obstacle}")
        self.write_configuration(machine)  # Otherwise the next start would apply the changes.

    def _reload(self, machine: Machine) -> str:
        outcome = "killed"

        def reload(runtime: NodeRuntime) -> None:
            nonlocal outcome
            try:
                _Daemon(runtime, machine.report)._reload()
                outcome = "done"
            except EXPECTED:
                outcome = "refused"
            except Fatal as error:
                raise Broken(f"{machine.name} stops: {error}") from error

        machine.act(reload)
        return outcome

    @contextmanager
    def _damaged(self, machine: Machine, file: Path) -> Iterator[None]:
        with by_hand(self._world.kernel, machine):
            before = file.read_bytes() if file.exists() else b"{}"
        self._write(machine, file, b"{")
        yield
        self._write(machine, file, before)

    def _write(self, machine: Machine, file: Path, data: bytes) -> None:
        with by_hand(self._world.kernel, machine):
            file.write_bytes(data)
            sync_up_from(self._world.kernel, file)
