"""Gives a standing node's stages their threads, and carries out an operator's orders to them."""

import threading
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from msgspec import Struct, structs

from xfer.actions import Report, Work
from xfer.errors import cause, show
from xfer.history.status import Stage
from xfer.ledger.stages import FILE, Row, Statuses
from xfer.runtime.asking import OnReport
from xfer.runtime.station import Station
from xfer.stages import stager
from xfer.stages.entries import applies, selected
from xfer.stages.orders import StagesRequest


def stager_for(station: Station) -> stager.Stager:
    loop = station.loop

    def spawn(work: Work[Any]) -> None:
        threading.Thread(
            target=lambda: loop.from_another_thread(work.perform()), daemon=True
        ).start()

    made = stager.Stager(
        loop.keeper.ledger, partial(_statuses, station), spawn, loop.clock, station.node.emit
    )
    made.is_stopping = lambda: loop.stopped_by is not None
    return made


def figures(of: stager.Stager) -> list[Stage]:
    """For the snapshot."""
    places = [*of.steps, *((count.inbox, count.stage) for count in of.counts if count.stage)]
    found = {(inbox, name): Stage(show(inbox), name) for inbox, name in places}
    last = {inbox: found[inbox, name] for inbox, name in of.steps}
    for stage in last.values():
        stage.ready = 0
    for count in of.counts:
        if count.stage:
            setattr(found[count.inbox, count.stage], count.status, count.files)
        elif count.inbox in last:
            last[count.inbox].ready = count.files
    return list(found.values())


def _statuses(station: Station) -> Statuses:
    return Statuses(station.home.index / FILE, station.home.name, station.loop.keeper.log)


class Ordered(Struct):
    files: int = 0
    is_done: bool = False


class Ordering:
    """A page of entries at a time, each logged before the next is read."""

    def __init__(self, station: Station, request: StagesRequest, report: OnReport) -> None:
        self._station, self._request, self._report = station, request, report
        self._synced = dict(station.loop.keeper.ledger.positions)
        self._pages = self._read()
        self.progress = Ordered()
        self._continue()

    def _read(self) -> Iterator[list[Row]]:
        with closing(_statuses(self._station)) as statuses:
            statuses.catch_up(self._synced)
            for page in selected(self._request.selection, statuses, unfinished=True):
                yield [row for row in page if applies(self._request.order, row)]

    def _continue(self) -> None:
        work = Work("stages", lambda: next(self._pages, None), self._on_page, self._fail)
        self._station.node.emit(work)

    def _on_page(self, rows: list[Row] | None) -> None:
        if rows is None:
            self.progress.is_done = True
            return
        self.progress.files += len(rows)
        order, by = self._request.order, self._request.by
        said = [(row, structs.replace(row.said(order), by=by)) for row in rows]
        stager.post(self._station.node.emit, said, self._continue)

    def _fail(self, error: Exception) -> None:
        self._report(Report("problem", cause(error)))
        self.progress.is_done = True
