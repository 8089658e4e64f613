"""What each path answers. It runs on the server's thread, and asks the cores only for snapshots."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from msgspec import json

from xfer.history.status import REASONS, Snapshot
from xfer.runtime.web import metrics
from xfer.runtime.web.backlog import STEP_S, Backlog
from xfer.runtime.web.searches import Searches
from xfer.runtime.web.server import Refusal, Response

_KINDS = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FRESH_S = 1.0  # However many ask, the cores take one snapshot in this time.
_PATIENCE_S = 5.0


class Site:
    def __init__(
        self,
        home: Path,
        take_snapshot: Callable[[], Snapshot],
        on_cores_thread: Callable[[Callable[[], None]], None],
    ) -> None:
        self._take_snapshot, self._on_cores_thread = take_snapshot, on_cores_thread
        self._searches, self._backlog = Searches(home), Backlog()
        self._snapshot: asyncio.Future[Snapshot] | None = None
        self._stale_at_s = 0.0
        self._answers: dict[str, Response] = {}  # From that snapshot.
        self._views: dict[str, Callable[[Snapshot], Response]] = {
            "/metrics": lambda snapshot: Response(metrics.text(snapshot), metrics.KIND),
            "/api/status": lambda snapshot: Response(json.encode(snapshot)),
            "/api/backlog": lambda _: Response(json.encode(self._backlog.spans)),
        }
        # Read now, so that an upgrade on the disk cannot pair a new page with an old node.
        self._fixed = {
            f"/{file.name}": Response(file.read_bytes(), f"{_KINDS[file.suffix]}; charset=utf-8")
            for file in Path(__file__).with_name("static").iterdir()
            if file.suffix in _KINDS
        }
        self._fixed |= {
            "/": self._fixed["/index.html"],
            "/api/reasons": Response(json.encode(REASONS)),
        }

    async def answer(self, path: str, query: dict[str, str]) -> Response:
        if path in self._fixed:
            return self._fixed[path]
        if path == "/api/trace":
            return Response(await self._searches.run(query.get("q", "")))
        if path not in self._views:
            raise Refusal(HTTPStatus.NOT_FOUND, "There is no such page.")
        snapshot = await self._fresh_snapshot()
        if path not in self._answers:
            self._answers[path] = self._views[path](snapshot)
        return self._answers[path]

    async def keep_history(self) -> None:
        while True:
            with suppress(Refusal):
                self._backlog.add(await self._fresh_snapshot())
            await asyncio.sleep(STEP_S)

    async def _fresh_snapshot(self) -> Snapshot:
        if not self._snapshot or (self._snapshot.done() and time.monotonic() > self._stale_at_s):
            taken: Future[Snapshot] = Future()
            self._snapshot, self._answers = asyncio.wrap_future(taken), {}
            self._on_cores_thread(lambda: self._take(taken))
        try:
            return await asyncio.wait_for(asyncio.shield(self._snapshot), _PATIENCE_S)
        except TimeoutError:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The node does not answer.") from None

    def _take(self, taken: "Future[Snapshot]") -> None:
        snapshot = self._take_snapshot()
        self._stale_at_s = time.monotonic() + _FRESH_S
        taken.set_result(snapshot)
