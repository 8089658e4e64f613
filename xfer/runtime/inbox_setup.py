"""Create the inboxes of a configuration, and hand them to the node."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from xfer.base.actions import OnReport, Report
from xfer.base.errors import EXPECTED, XferError, cause, show
from xfer.config.home import write_json
from xfer.config.model import Config, InboxRule
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.runtime import inboxes_json
from xfer.runtime.event_loop import EventLoop
from xfer.runtime.inboxes_json import LastRun
from xfer.sink.stores.directory.inbox import Inbox, InboxMissing


class InboxSetup:
    """Owns the record of each inbox's mount, so that nothing is delivered to a bare mount point."""

    def __init__(self, loop: EventLoop, guest_inbox: Path | None, on_report: OnReport) -> None:
        self._node, self._home, self._call_blocking = loop.node, loop.node.home, loop.call_blocking
        self._guest_inbox, self._on_report = guest_inbox, on_report
        self._owners: PathOwnersIndex | None = None

    def prepare(self, config: Config) -> Callable[[], None]:
        """Read all that the inboxes need, and return the call that opens them."""
        home, last_run = self._home, inboxes_json.read(self._home)
        guest_rules = [InboxRule(self._guest_inbox)] if self._guest_inbox else []
        inboxes = {}
        for rule in [*config.inboxes.values(), *guest_rules]:
            make = partial(Inbox, rule.dir, home.name, home.path, rule.conflict)
            inboxes[rule.dir] = self._call_blocking(make, show(rule.dir))
        for rule in config.inboxes.values():
            inboxes[rule.dir].stages = tuple(stage.name for stage in rule.stages)
            inboxes[rule.dir].attributes = rule.attributes
        if not self._owners:
            self._owners = PathOwnersIndex.open(home.index, home.name, self._node.ledger_store.log)
        return partial(self._open, inboxes, last_run, self._owners)

    def _open(self, inboxes: dict[Path, Inbox], last_run: LastRun, owners: PathOwnersIndex) -> None:
        """An inbox that cannot be created is only reported, because each delivery tries again."""
        node, mounts = self._node, dict(last_run.mounts)
        for given, inbox in inboxes.items():
            name, is_for_guests = show(inbox.path), given == self._guest_inbox
            try:
                create = partial(_create, inbox, mounts.get(name), is_for_guests)
                mounts[name] = self._call_blocking(create, name)
            except EXPECTED as error:
                text = str(error)
                if isinstance(error, OSError):
                    advice = "Choose one you can write."
                    text = f"cannot use {name} as an inbox: {cause(error)}. {advice}"
                if is_for_guests and node.sinks is None:  # `recv` is starting, and needs this one.
                    raise XferError(text) from None
                self._on_report(Report("note", text))
        if mounts != last_run.mounts:
            self._remember(LastRun(last_run.address, mounts))

        def path_for(origin: str) -> Path | None:
            rule, peer = node.config.inboxes.get(origin), node.routes.peers.get(origin)
            given = rule.dir if rule else self._guest_inbox if peer and peer.is_admitted else None
            return inboxes[given].path if given in inboxes else None

        node.set_inboxes(list(inboxes.values()), path_for, owners)

    def _remember(self, this_run: LastRun) -> None:
        file = inboxes_json.file_in(self._home)
        try:
            write_json(file, this_run)
        except OSError as error:
            risk = "a restart will not notice that a new inbox has lost its mount"
            text = f"cannot write {show(file)}: {cause(error)}. Until a reload can, {risk}."
            self._on_report(Report("note", text))


def _create(inbox: Inbox, last_mount: str | None, is_for_guests: bool) -> str:
    """Create the inbox unless it has existed before and is gone. Return its mount point."""
    mount = show(next(p for p in (inbox.path, *inbox.path.parents) if os.path.ismount(p)))
    # The inbox of `xfer recv` is made again if it was only removed, and its mount is the same.
    must_exist = last_mount is not None and not (is_for_guests and last_mount == mount)
    if must_exist and not inbox.staging.parent.exists():
        raise InboxMissing(inbox.path)
    inbox.create()
    return mount
