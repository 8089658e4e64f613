"""Start and tick a node's audits and fetches, and answer those of other nodes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from bus.clock import Clock
from xfer.base.actions import Emit, Report
from xfer.config.home import Home
from xfer.config.model import Config
from xfer.ledger.indexes.shipped_files import ShippedFilesIndex
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log_mender import LogMender
from xfer.origin.origin import Origin
from xfer.repair.audit import Audit
from xfer.repair.fetch import Fetch
from xfer.repair.job_and_tally import AuditJob, FetchJob
from xfer.repair.operation import OperationContext, Reach
from xfer.repair.query_client import QueryClient
from xfer.repair.query_server import QueryServer
from xfer.repair.read_back import InboxAccess
from xfer.repair.restore_detector import RestoreDetector

if TYPE_CHECKING:
    from xfer.sink.sinks_by_inbox import SinkRegistry


class RepairService:
    """Owns the running operations and both ends of their questions. Made on first use."""

    def __init__(
        self,
        home: Home,
        ledger_store: LedgerStore,
        origin: Origin,
        restores: RestoreDetector,
        sinks: Callable[[], "SinkRegistry | None"],
        config: Callable[[], Config],
        received_toward: Callable[[str], int],
        log_mender: LogMender,
        clock: Clock,
        emit: Emit,
    ) -> None:
        self._home, self._ledger_store, self._origin = home, ledger_store, origin
        self._sinks, self._config, self._clock, self._emit = sinks, config, clock, emit
        self._log_mender, ledger = log_mender, ledger_store.ledger
        self.asker = QueryClient(home.key, ledger, origin, received_toward, clock, emit)
        self.answerer = QueryServer(ledger, self._access_for, restores, origin, clock, emit)
        self._shipped_files: dict[str, ShippedFilesIndex] = {}
        self._operations: list[Audit | Fetch] = []

    def begin(
        self, job: AuditJob | FetchJob, reach: Reach, report: Callable[[Report], None]
    ) -> Audit | Fetch:
        home, ledger_store = self._home, self._ledger_store
        whose = (job.origin if isinstance(job, FetchJob) else "") or home.name
        index = ShippedFilesIndex(home.index, ledger_store.log, whose)
        context = OperationContext(
            home=bytes(home.path),
            config=self._config(),
            ledger=ledger_store.ledger,
            origin=self._origin,
            asker=self.asker,
            shipped_files=self._shipped_files.setdefault(whose, index),
            reach=reach,
            report=report,
            log_mender=self._log_mender,
            clock=self._clock,
            emit=self._emit,
        )
        operation = Audit(job, context) if isinstance(job, AuditJob) else Fetch(job, context)
        self._origin.troubles.pop(job.sink, None)  # A trouble that lasts is reported again.
        reach(job.sink)
        self._operations.append(operation)
        operation.prepare()
        return operation

    def tick(self) -> None:
        self.asker.tick()
        self.answerer.tick()
        self._operations = [each for each in self._operations if not each.tally.is_done]
        for operation in self._operations:
            operation.tick()

    def _access_for(self, origin: str, asker: str) -> InboxAccess | None:
        sinks, rule = self._sinks(), self._config().inboxes.get(origin)
        may_read = asker == origin or (rule is not None and asker in rule.readers)
        sink = sinks.of(origin) if sinks and may_read else None
        return InboxAccess(sink.inbox, sinks.owners, rule is None) if sinks and sink else None
