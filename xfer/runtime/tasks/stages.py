"""Carry out an operator's order about files in the stages, such as to hold or to retry them."""

from collections.abc import Iterator
from contextlib import closing

from msgspec import Struct

from xfer.base.actions import OnReport, Report, Work
from xfer.base.errors import cause
from xfer.ledger.indexes.stage_statuses import StageRow, StageStatusIndex
from xfer.runtime.node import Node
from xfer.sink.pipeline import scheduler
from xfer.sink.pipeline.operator_view import applies, selected
from xfer.sink.pipeline.requests import StagesRequest


class StagesProgress(Struct):
    """How many files the order has applied to so far."""

    files: int = 0
    is_done: bool = False


class StagesTask:
    """Logs the order for a page of files at a time, and only then reads the next page."""

    def __init__(self, node: Node, request: StagesRequest, report: OnReport) -> None:
        self._node, self._request, self._report = node, request, report
        self._synced = dict(node.ledger_store.ledger.positions)
        self._pages = self._read()
        self.progress = StagesProgress()
        self._continue()

    def _read(self) -> Iterator[list[StageRow]]:
        home, log = self._node.home, self._node.ledger_store.log
        with closing(StageStatusIndex(home.index, log, home.name)) as statuses:
            statuses.catch_up(self._synced)
            for page in selected(self._request.selection, statuses, unfinished=True):
                yield [row for row in page if applies(self._request.order, row)]

    def _continue(self) -> None:
        work = Work("pipeline", lambda: next(self._pages, None), self._on_page, self._fail)
        self._node.emit(work)

    def _on_page(self, rows: list[StageRow] | None) -> None:
        if rows is None:
            self.progress.is_done = True
            return
        self.progress.files += len(rows)
        order, by = self._request.order, self._request.by
        said = [(row, row.said(order, by=by)) for row in rows]
        scheduler.post(self._node.emit, said, self._continue)

    def _fail(self, error: Exception) -> None:
        self._report(Report("problem", cause(error)))
        self.progress.is_done = True
