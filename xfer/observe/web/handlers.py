"""Answer the page's requests, on the server's thread. The cores are asked only for snapshots."""

import asyncio
import hmac
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path

from msgspec import json

from xfer.observe import metrics
from xfer.observe.status.collector import StatusCollector
from xfer.observe.status.snapshot import REASONS, Snapshot
from xfer.observe.web.backlog_chart import STEP_S, BacklogChart
from xfer.observe.web.http_server import HttpError, Response
from xfer.observe.web.search_queue import SearchQueue
from xfer.observe.web.secret_url import new_secret

_KINDS = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FRESH_S = 1.0  # However many requests come, the cores take only one snapshot in this time.
_PATIENCE_S, _POLL_S = 5.0, 0.02

_Schedule = Callable[[Callable[[], None]], None]  # Has another thread make a call.


class PageHandlers:
    """Owns the page's secret, and the snapshot that all its readers share."""

    def __init__(self, home: Path, collector: StatusCollector, on_cores_thread: _Schedule) -> None:
        self.secret = new_secret()
        self._collector, self._on_cores_thread = collector, on_cores_thread
        self._searches, self._backlog = SearchQueue(home), BacklogChart()
        self._snapshot: asyncio.Task[Snapshot] | None = None
        self._stale_at_s = 0.0
        self._answers: dict[str, Response] = {}  # By path, for that snapshot.
        self._views: dict[str, Callable[[Snapshot], Response]] = {
            "/metrics": lambda snapshot: Response(metrics.text(snapshot), metrics.KIND),
            "/api/status": lambda snapshot: Response(json.encode(snapshot)),
            "/api/backlog": lambda _: Response(json.encode(self._backlog.spans)),
        }
        # The files are read now, so that an upgrade cannot pair a new page with an old node.
        self._fixed = {
            f"/{file.name}": Response(file.read_bytes(), f"{_KINDS[file.suffix]}; charset=utf-8")
            for file in Path(__file__).with_name("static").iterdir()
            if file.suffix in _KINDS
        }
        self._fixed["/"] = self._fixed["/index.html"]
        self._fixed["/api/reasons"] = Response(json.encode(REASONS))

    async def answer(self, path: str, query: dict[str, str]) -> Response:
        if path != "/metrics":  # The metrics name no file, so they need no secret.
            path = self._after_secret(path)
        if path in self._fixed:
            return self._fixed[path]
        if path == "/api/trace":
            return Response(await self._searches.run(query.get("q", "")))
        if path not in self._views:
            raise HttpError(HTTPStatus.NOT_FOUND, "There is no such page.")
        snapshot = await self._fresh_snapshot()
        if path not in self._answers:
            self._answers[path] = self._views[path](snapshot)
        return self._answers[path]

    def _after_secret(self, path: str) -> str:
        prefix = f"/{self.secret}/"
        if not hmac.compare_digest(path[: len(prefix)], prefix):
            text = (
                "This address has expired, or lacks its secret. The address changes whenever the "
                "node starts, and `xfer status` prints the new one."
            )
            raise HttpError(HTTPStatus.FORBIDDEN, text)
        return "/" + path.removeprefix(prefix)

    async def keep_history(self) -> None:
        while True:
            self._backlog.add(await self._from_cores(lambda then: then(self._collector.snapshot())))
            await asyncio.sleep(STEP_S)

    async def _fresh_snapshot(self) -> Snapshot:
        if not self._snapshot or (self._snapshot.done() and time.monotonic() > self._stale_at_s):
            self._snapshot = asyncio.create_task(self._ask())
        try:
            return await asyncio.wait_for(asyncio.shield(self._snapshot), _PATIENCE_S)
        except TimeoutError:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "The node does not answer.") from None

    async def _ask(self) -> Snapshot:
        """Ask just as `xfer status` does, so that the same things are first measured anew."""
        snapshot = await self._from_cores(self._collector.ask)
        self._stale_at_s, self._answers = time.monotonic() + _FRESH_S, {}
        self._backlog.add(snapshot)
        return snapshot

    async def _from_cores(self, ask: Callable[[Callable[[Snapshot], None]], None]) -> Snapshot:
        """Poll for the answer. A future would raise on the cores' thread if our loop had closed."""
        answers: list[Snapshot] = []
        self._on_cores_thread(partial(ask, answers.append))
        while not answers:
            await asyncio.sleep(_POLL_S)
        return answers[0]
