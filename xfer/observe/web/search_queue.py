"""Run the page's searches one at a time, each in a process of its own.

In a thread, a search of a long log would compete with the node's event loop for the GIL, and would
add to the node's memory.
"""

import asyncio
import os
import sys
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from subprocess import PIPE

from xfer.observe.web.http_server import HttpError

_QUERY_BYTES = 4096
_WAITING = 4


class SearchQueue:
    """Runs one search at a time, and refuses more while a few are waiting."""

    def __init__(self, home: Path) -> None:
        self._command = (sys.executable, "-P", "-m", "xfer.observe.web.search_process", home)
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def run(self, text: str) -> bytes:
        query = text.encode(errors="surrogateescape")
        if not 0 < len(query) <= _QUERY_BYTES or b"\0" in query:
            limit = f"of up to {_QUERY_BYTES:,} bytes"
            raise HttpError(HTTPStatus.BAD_REQUEST, f"Give a path, glob or digest {limit}.")
        if self._waiting >= _WAITING:
            advice = "Other searches are running. Try again."
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, advice)
        self._waiting += 1
        try:
            async with self._turn:
                return await self._search(query)
        finally:
            self._waiting -= 1

    async def _search(self, query: bytes) -> bytes:
        process = await asyncio.create_subprocess_exec(
            *self._command, stdin=PIPE, stdout=PIPE, process_group=0
        )
        try:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + 10)
            found, _ = await process.communicate(query)
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            text = "The search did not finish. Narrow it, or run `xfer trace`."
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, text)
        return found
