"""Carry out an operator's commands to a node, such as `pause`, `cancel` and `retire`.

A command is checked in full and then logged, and the cores act on the logged event. So a decision
takes effect only once it is on disk, and still holds after a restart.
"""

import os
from collections.abc import Iterator

from msgspec import Struct, structs

from bus.names import is_shipment, owner
from bus.signed_streams import Topic
from xfer.base.actions import OnReport, Post, Report, Work
from xfer.base.errors import UsageError, XferError, cause, show
from xfer.base.units import counted
from xfer.config.toml_tables import suggestion
from xfer.formats import events
from xfer.fs.paths import lies_in
from xfer.ledger.fold import OpenShipment
from xfer.origin.inputs.send.task import SendTask
from xfer.origin.inputs.watch import retire_preview
from xfer.origin.inputs.watch.retire_preview import RetirePreview
from xfer.origin.ship import originals_from_log
from xfer.runtime.control.requests import Reload, SteerRequest, Verb
from xfer.runtime.node import Node


class SteeringProgress(Struct):
    """What the command hears. Only the preview of a retirement fills `forecasts`."""

    forecasts: list[RetirePreview] = []
    is_done: bool = False


class SteeringTask:
    """Owns one command, from the check of its targets until its decisions are in the log."""

    def __init__(self, node: Node, request: SteerRequest, report: OnReport, reload: Reload) -> None:
        """Raises, having done nothing, if any target is wrong."""
        self._node, self._request = node, request
        self._ledger, self._report = node.ledger_store.ledger, report
        self._decided: list[events.Decision] = []
        self.progress = SteeringProgress()
        names = [os.fsdecode(target) for target in request.targets]
        match request.verb:
            case "pause" | "resume":
                decision = events.Paused if request.verb == "pause" else events.Resumed
                self._decided += [decision(*p) for name in names for p in self._pausable(name)]
            case "retire":
                self._decided += [events.Retired(self._peer(name)) for name in names]
            case "foresee":
                self._continue(self._foresee({self._peer(name) for name in names}))
                return
            case "shove":
                self._shove(request.targets[0])
                return
            case "reload":
                reload()
            case _:
                self._find_files(names)
                return
        self._conclude()

    def _conclude(self) -> None:
        now_us, by = self._node.clock.utc_us, self._request.by
        if self._request.verb == "retry":
            # A retry must count as later than every cancellation, whatever the clock has done.
            cancels = self._ledger.decisions.marks.cancelled.values()
            now_us = max([now_us, *(cancel.since_us + 1 for cancel in cancels)])
        decided = [structs.replace(each, since_us=now_us, by=by) for each in self._decided]
        self._node.emit(Post(Topic(self._ledger.node), decided, then=self._on_logged))

    def _on_logged(self) -> None:
        if self._request.verb in ("retry", "resume"):
            self._node.retry()
        self.progress.is_done = True

    def _fail(self, error: Exception) -> None:
        self._report(Report("problem", cause(error)))
        self.progress.is_done = True

    def _shove(self, source: bytes) -> None:
        """For `xfer shove`: have the deepest watch that holds this notice accept it."""
        from xfer.origin.inputs.notice.intake import NoticeIntake

        def shoved(judged: events.Judged | Exception) -> None:
            if isinstance(judged, Exception):
                self._fail(judged)
                return
            text = f"accepted {counted(judged.files, 'file')}; it is now {show(judged.source)}"
            self._report(Report("note", text))
            self.progress.is_done = True

        above = [w for w in self._node.origin.watches.in_order() if lies_in(source, w.watch.dir)]
        watcher = max(above, key=lambda w: len(w.watch.dir), default=None)
        if not (watcher and isinstance(watcher.intake, NoticeIntake)):
            raise XferError(f"{show(source)} is in no watch that has `notice`.")
        watcher.intake.shove(source, shoved)

    def _peer(self, name: str, hint: str = "") -> str:
        decisions = self._ledger.decisions
        known = [*self._node.routes.peers, *decisions.paused_peers, *decisions.retired]
        if name not in known:
            close = suggestion(name, known)
            raise UsageError(f"this node has no peer called {name!r}.{hint} {close}")
        return name

    def _pausable(self, name: str) -> list[tuple[str, bytes]]:
        """Pairs of peer and directory: the peer, or each directory that the watch has led to."""
        if not name.startswith("/"):
            return [(self._peer(name, " A watch's path needs a slash."), b"")]
        watches, directory = self._node.config.watches, os.fsencode(name)
        watched = [watch.dir for watch in watches]
        if directory not in [*watched, *self._ledger.decisions.paused_watches]:
            choices = ", ".join(map(show, dict.fromkeys(watched))) or "none"
            raise UsageError(f"{show(name)} is not a watch's directory. This node has: {choices}.")
        written = {watch.written_dir for watch in watches if watch.dir == directory}
        alike = [watch.dir for watch in watches if watch.written_dir in written]
        return [("", each) for each in dict.fromkeys([directory, *alike])]

    def _foresee(self, sinks: set[str]) -> Iterator[list[bytes]]:
        """Return the steps of a preview. All state of the cores is read here, not in a worker."""
        config = self._node.config
        after = config.without(sinks | self._ledger.decisions.retired.keys())
        synced = self._ledger.own_positions()
        own = self._ledger.own_shipments()
        receipts = {known.plan.shipment: self._ledger.holders_of(known) for known in own}
        steps = []
        for before, watch in zip(config.watches, after.watches, strict=True):
            if sinks.intersection(before.to) and watch.delete_after_s is not None:
                forecast = RetirePreview(watch.dir, watch.to, watch.move_to, watch.delete_after_s)
                scanner = self._node.origin.watches.scanner(watch, after, identities={})
                steps.append(retire_preview.foresee(forecast, scanner, synced, receipts))
                self.progress.forecasts.append(forecast)
        return (paths for each in steps for paths in each)

    def _continue(self, steps: Iterator[list[bytes]]) -> None:
        def found(paths: list[bytes] | None) -> None:
            self.progress.is_done = paths is None
            for path in paths or ():
                self._report(Report("result", show(path)))
            if paths is not None:
                self._continue(steps)

        # A lane of its own, since any of the watched directories may hang.
        self._node.emit(Work(("watch", self), lambda: next(steps, None), found, self._fail))

    def _find_files(self, names: list[str]) -> None:
        """Look up the files of the named shipments in the log, and then steer all the paths."""
        paths = [os.fsencode(name) for name in names if not is_shipment(name)]
        shipments = list(map(self._shipment, filter(is_shipment, names)))
        log = self._node.ledger_store.log

        def sources() -> list[bytes]:
            own = [known for known in shipments if known.topic.origin == self._ledger.node]
            files = [file.source for known in own for file in originals_from_log.files(log, known)]
            return files + [known.plan.source for known in own if known.plan.source]

        def found(more: list[bytes]) -> None:
            try:
                self._steer_files(list(dict.fromkeys(paths + more)))
            except XferError as error:
                self._fail(error)
                return
            if self._request.verb == "priority":
                for known in shipments:
                    reordered = events.Reordered(known.plan.shipment, self._request.priority)
                    self._node.emit(Post(known.topic, [reordered]))
            self._conclude()

        self._node.emit(Work("watch" if shipments else "now", sources, found, self._fail))

    def _shipment(self, name: str) -> OpenShipment:
        if name not in self._ledger.shipments:
            raise XferError(f"{name} is not open here. `xfer trace {name}` says what became of it.")
        if owner(name) != self._ledger.node and self._request.verb == "cancel":
            raise XferError(f"only its origin can cancel {name}. Run this on {owner(name)}.")
        return self._ledger.shipments[name]

    def _steer_files(self, paths: list[bytes]) -> None:
        """Decide for the watched paths, and steer the sends.

        Raises, before any send is steered, unless each path belongs to a watch, or covers a whole
        argument of a send.
        """
        origin, verb, priority = self._node.origin, self._request.verb, self._request.priority
        watches = self._node.config.watches
        roots = [(root.source, send) for send in origin.sends for root in send.roots]
        unfinished = origin.unfinished()
        sends: dict[SendTask, None] = {}
        for path in paths:
            is_watched = any(lies_in(path, w.dir) or lies_in(w.dir, path) for w in watches)
            whole = {send: None for root, send in roots if lies_in(root, path)}
            sends |= whole
            if is_watched:
                self._decided.append(_mark(verb, path, priority))
            elif not (whole or verb == "retry" or any(lies_in(s, path) for s in unfinished)):
                for root in (root for root, _ in roots if lies_in(path, root)):
                    raise XferError(f"{show(path)} is only part of a send. Name {show(root)}.")
                raise XferError(f"{show(path)} is in no watch, and is not being sent.")
        if verb == "cancel":
            origin.cancel_sends(list(sends), paths)
        elif verb == "priority":
            origin.reorder_sends(list(sends), priority)


def _mark(verb: Verb, path: bytes, priority: int) -> events.Mark:
    if verb == "priority":
        return events.Prioritised(path, priority)
    return events.Cancelled(path) if verb == "cancel" else events.Retried(path)
