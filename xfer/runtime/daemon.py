"""Run a node until it is stopped: `xfer run`, or `xfer recv` with its one inbox."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bus.link.address import Address
from xfer.base.actions import OnReport, Report, Work
from xfer.base.errors import EXPECTED, BadConfig, Fatal, UsageError, as_expected, explain
from xfer.config.home import Home, write_json
from xfer.config.model import Config
from xfer.formats.events import Noted
from xfer.fs import linux
from xfer.observe.log import word_index
from xfer.observe.web.service import PageService
from xfer.runtime import catalog_launcher, inboxes_json, tasks
from xfer.runtime.apply_config import NodeRuntime
from xfer.runtime.control.server import ControlServer
from xfer.runtime.event_loop import EventLoop
from xfer.runtime.fs_events import FsEventListener
from xfer.runtime.systemd import SystemdNotifier

if TYPE_CHECKING:
    from xfer.runtime.repointed_watches import SymlinkFollower
    from xfer.sink.pipeline.scheduler import PipelineScheduler
    from xfer.sink.pipeline.step_interface import Builtin


class Daemon:
    """Owns what only a standing node has: reloads, stages, the page and the control socket."""

    def __init__(
        self,
        home: Home,
        on_report: OnReport,
        builtins: "Mapping[str, Builtin]",
        inbox: Path | None = None,
        listen: Address | None = None,
    ) -> None:
        linux.keep_lease_capability_from_children()  # No other thread exists yet.
        self._builtins = builtins
        catalog_launcher.take_home(home, lambda text: on_report(Report("note", text)))
        if inbox and os.path.realpath(inbox) == str(home.path):
            raise UsageError("the inbox cannot be the node's home. Choose another directory.")
        self._pipeline: PipelineScheduler | None = None  # Made if there are or have been stages.
        self.runtime = runtime = NodeRuntime(home, on_report, inbox, lambda: self._pipeline)
        self._on_report, self._listen = on_report, listen
        self._file_events = FsEventListener(bytes(home.path), self._on_file_events)
        self._symlinks: SymlinkFollower | None = None
        self._must_reload = False
        self._notifier = SystemdNotifier(runtime.loop.clock)
        self._page = PageService(
            home=home.path,
            collector=runtime.status_collector,
            on_cores_thread=runtime.loop.from_another_thread,
            on_report=on_report,
        )
        runtime.loop.stop_on_signals()
        if inbox is None or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self._on_hangup)
        self._prepare(home.config)()
        begin = partial(tasks.begin, runtime, reload=self._reload)
        self._server = ControlServer(runtime.loop, begin, on_report)
        self._server.listen()

    def address(self, given: Address | None) -> Address:
        """Return the address that senders should dial, and store it for `xfer invite`."""
        assert self.runtime.bound is not None
        address = given or _as_others_see(self.runtime.bound)
        this_run = inboxes_json.LastRun(str(address), inboxes_json.read(self.runtime.home).mounts)
        write_json(inboxes_json.file_in(self.runtime.home), this_run)
        return address

    def run(self) -> None:
        self._notifier.ready()
        word_index.start_indexer(self.runtime.home.path)
        catalog_launcher.start_when_due(self.runtime.home.path)
        self.runtime.loop.run(lambda: False, self._tick)
        self.runtime.status_collector.save()

    def _on_hangup(self, *_: object) -> None:
        self._must_reload = True

    def _tick(self) -> None:
        self._notifier.feed_watchdog()
        if self._pipeline:
            self._pipeline.tick()
        if self._symlinks:
            self._symlinks.tick()
        self.runtime.status_collector.tick()
        self._server.tick()
        if self._must_reload:
            self._must_reload = False
            with suppress(*EXPECTED):
                self._reload()

    def _reload(self) -> None:
        """A reload happens whole or not at all. If it is refused, this raises the reason."""
        self._notifier.reloading()
        try:
            # Reading the file resolves the directories that it names.
            read, what = self.runtime.home.read_config, "an inbox or a watched directory"
            put_in_force = self._prepare(self.runtime.loop.call_blocking(read, what))
        except Exception as raised:
            error = as_expected(raised)
            mistakes = error.mistakes if isinstance(error, BadConfig) else [explain(error)]
            self._say(*mistakes, "the running configuration stays in force")
            self._notifier.ready()
            raise error from None
        try:
            put_in_force()
        except Exception as error:
            raise Fatal("the new configuration is only partly in force") from error
        self._say("reloaded the configuration")
        self._notifier.ready()

    def _say(self, *texts: str) -> None:
        """Unlike `Node.tell_operator`, this prints at once, before `xfer reload` is answered."""
        for text in texts:
            self.runtime.node.note(Noted(text))
            self._on_report(Report("note", text))

    def _prepare(self, config: Config) -> Callable[[], None]:
        """Extend `NodeRuntime.prepare` to the stages, the page and the file events."""
        runtime, runs_watches = self.runtime, self.runtime.guest_inbox is None
        steps = None
        if _has_stages(config, runtime.home):
            from xfer.sink.pipeline.step_builder import prepare

            build = partial(prepare, config, runtime.home.path, self._builtins)
            steps = runtime.loop.call_blocking(build, "an inbox")
        listen = self._listen or config.listen
        configure_runtime = runtime.prepare(config, runs_watches, network=True, listen=listen)

        def put_in_force() -> None:
            configure_runtime()
            if steps is not None or self._pipeline:
                self._pipeline = self._pipeline or _pipeline_for(runtime.loop)
                self._pipeline.steps = steps or {}
            self._page.serve_at(config.web)
            if runs_watches:
                self._follow_watches()

        return put_in_force

    def _follow_watches(self) -> None:
        watches = self.runtime.node.config.watches
        self._file_events.follow([watch.dir for watch in watches])
        if watches and self._symlinks is None:
            from xfer.runtime.repointed_watches import SymlinkFollower

            self._symlinks = SymlinkFollower(self.runtime.node, self._follow_watches)

    def _on_file_events(self, paths: list[bytes] | None) -> None:
        """The file event listener calls this from its own threads."""
        watches = self.runtime.node.origin.watches
        self.runtime.loop.from_another_thread(partial(watches.hint, paths))


def _pipeline_for(loop: EventLoop) -> "PipelineScheduler":
    from xfer.ledger.indexes.stage_statuses import StageStatusIndex
    from xfer.sink.pipeline.scheduler import PipelineScheduler

    node, home = loop.node, loop.node.home

    def spawn(work: Work[Any]) -> None:
        def perform() -> None:
            loop.from_another_thread(work.perform(loop.on_unexpected))

        threading.Thread(target=perform, daemon=True).start()

    return PipelineScheduler(
        ledger=node.ledger_store.ledger,
        open_statuses=partial(StageStatusIndex, home.index, node.ledger_store.log, home.name),
        spawn=spawn,
        is_stopping=lambda: loop.stopped_by is not None,
        clock=loop.clock,
        emit=node.emit,
    )


def _has_stages(config: Config, home: Home) -> bool:
    """Whether the node has stages or has had any. Files may still wait for one that was removed."""
    is_listed = any(rule.stages for rule in config.inboxes.values())
    return is_listed or any(home.index.glob("stages.*.db"))


def _as_others_see(bound: Address) -> Address:
    if bound.host not in ("0.0.0.0", "::"):
        return bound
    full = socket.getfqdn()
    is_useful = full.startswith(socket.gethostname())
    return Address(full if is_useful else socket.gethostname(), bound.port)
