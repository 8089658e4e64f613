"""A small HTTP server on its own thread, with one GET for each connection and strict limits.

`http.server` would spend a thread on each slow client, and would read megabytes of headers from it.
"""

import asyncio
import ipaddress
import re
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import parse_qsl

from msgspec import Struct

from bus.link.address import Address

HEAD_BYTES = 32 << 10  # Room for the longest path, percent-encoded, and for other sites' cookies.
CONNECTIONS = 64
_PATIENCE_S = 10.0  # How long a client has to send its request, and again to read the response.
# A pause after each connection, because this thread competes with the node's event loop for the
# GIL.
_PACE_S = 0.005

_REQUEST = re.compile(r"([A-Z]+) (/[!->@-~]*)(?:\?([!-~]*))? HTTP/1\.[01]\r?\n")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Allow": "GET",
    "Connection": "close",
}


class Response(Struct):
    """An HTTP response. `kind` is its content type."""

    body: bytes
    kind: str = "application/json"
    status: HTTPStatus = HTTPStatus.OK


_Answer = Callable[[str, dict[str, str]], Awaitable[Response]]
_Background = Callable[[], Coroutine[None, None, None]]


class HttpError(Exception):
    """Raised to answer a request with an error status and a line of text."""

    def __init__(self, status: HTTPStatus, text: str) -> None:
        self.response = Response(f"{text}\n".encode(), "text/plain; charset=utf-8", status)


class HttpServer:
    """Owns the listening socket and the thread that serves it. It starts as soon as it is made."""

    def __init__(self, address: Address, answer: _Answer, meanwhile: _Background) -> None:
        """`answer` takes a request's path and query. `meanwhile` is a background task.

        Both run on the server's thread.
        """
        host = min((each.host for each in address.resolve()), key=lambda host: ":" in host)
        # Only the full socket address keeps the interface of a link-local host.
        family, *_, full_address = socket.getaddrinfo(host, address.port)[0]
        self._socket = socket.create_server(full_address, family=family)
        self._socket.setblocking(False)
        self.address = Address(host, self._socket.getsockname()[1])
        self.is_local = _is_loopback(host)
        self._answer = answer
        self._loop = asyncio.new_event_loop()
        self._main = self._loop.create_task(self._accept(meanwhile))
        self._thread = threading.Thread(target=self._run, name="web", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop serving, and wait up to a second for the port to be free."""
        self._loop.call_soon_threadsafe(self._main.cancel)
        self._thread.join(1)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner, self._socket:
            runner.run(asyncio.wait([self._main]))

    async def _accept(self, meanwhile: _Background) -> None:
        background = asyncio.create_task(meanwhile())
        visits: list[asyncio.Task[None]] = []
        try:
            while True:
                with suppress(OSError):  # The process may be out of descriptors.
                    connection, _ = await self._loop.sock_accept(self._socket)
                    visits = [visit for visit in visits if not visit.done()]
                    if len(visits) >= CONNECTIONS:
                        # Drop the oldest, so that idle clients cannot lock others out.
                        visits.pop(0).cancel()
                    visits.append(asyncio.create_task(self._visit(connection)))
                await asyncio.sleep(_PACE_S)
        finally:
            background.cancel()

    async def _visit(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):  # This includes TimeoutError.
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    head = await self._read_head(connection)
                response = await self._answer(*self._parse(head))
            except HttpError as refusal:
                response = refusal.response
            async with asyncio.timeout(_PATIENCE_S):
                await self._loop.sock_sendall(connection, _head_of(response))
                await self._loop.sock_sendall(connection, response.body)
                connection.shutdown(socket.SHUT_WR)
                # Closing with unread input sends a reset, which can make the client lose the
                # response.
                await self._loop.sock_recv(connection, HEAD_BYTES)

    async def _read_head(self, connection: socket.socket) -> str:
        head = b""
        while (end := head.find(b"\r\n\r\n")) < 0:
            if len(head) >= HEAD_BYTES:
                status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
                raise HttpError(status, f"A request may be {HEAD_BYTES:,} bytes long.")
            if head:
                # A client could otherwise wake this thread for every byte.
                await asyncio.sleep(0.05)
            if not (more := await self._loop.sock_recv(connection, HEAD_BYTES - len(head))):
                raise ConnectionAbortedError
            head += more
        return head[: end + 2].decode("latin-1")

    def _parse(self, head: str) -> tuple[str, dict[str, str]]:
        if not (request := _REQUEST.match(head)):
            raise HttpError(HTTPStatus.BAD_REQUEST, "That is not an HTTP/1 request.")
        method, path, query = request.groups("")
        if method != "GET":
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, "The page is read-only. Use GET.")
        # Guard against DNS rebinding: a web site can point its own name at 127.0.0.1, and a browser
        # would then let the site read the page.
        hosts = [re.sub(r":\d+$", "", host).strip("[]") for host in _values(head, "host")]
        if self.is_local and not (len(hosts) == 1 and _is_loopback(hosts[0])):
            raise HttpError(HTTPStatus.FORBIDDEN, "Ask for this page as localhost or 127.0.0.1.")
        is_from_other_site = set(_values(head, "sec-fetch-site")) - {"same-origin", "none"}
        if is_from_other_site and not path.endswith("/"):
            raise HttpError(HTTPStatus.FORBIDDEN, "Other sites may link only to the page itself.")
        return path, dict(parse_qsl(query, errors="surrogateescape"))


def _values(head: str, name: str) -> list[str]:
    return [value.strip() for value in re.findall(f"\n{name}:(.*)", head.lower())]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _head_of(response: Response) -> bytes:
    headers = _HEADERS | {"Content-Type": response.kind, "Content-Length": len(response.body)}
    lines = [f"HTTP/1.1 {response.status.value} {response.status.phrase}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()
