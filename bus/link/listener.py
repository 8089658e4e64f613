"""The ROUTER socket that others dial, and the check of their keys.

CURVE alone admits any client. Here a key gets a connection only if `Admission` knows it, and the
key of an invitation can do nothing but join.
"""

import time
from collections.abc import Callable
from typing import Protocol

import zmq
from msgspec import Struct

from bus import keys, wire
from bus.errors import BusError
from bus.link import message_size_guard, socket_options
from bus.link.address import Address
from bus.link.messages import JOIN_PURPOSE, MARK, Bye, Frames, Join, Joined
from bus.link.socket_options import LocalNode, Socket
from bus.timers import Timers

_MESSAGES_PER_TURN = 16
# A peer needs one link, but its dead ones take time to notice. Each link holds memory.
_CONNECTIONS_PER_KEY = 3
_LOST = wire.encode(Bye("the connection was lost"))

AttachExtra = Callable[[int, Frames, list[int]], bool]  # See `MultiConnection.attach`.


class Admission(Protocol):
    """Decides which keys may connect, and which may join by invitation."""

    def peer_with(self, curve_key: bytes) -> str | None: ...

    def refusal_of(self, curve_key: bytes) -> int | None:
        """The ZAP status with which to refuse a key that is no peer's, or None if it may join."""

    def join(self, curve_key: bytes, name: str, key: bytes) -> None:
        """Spend the invitation on this node, or raise BusError."""


class _Connection(Struct):
    link: int
    user: str
    fd: int
    is_extra: bool = False


class Listener:
    """Owns the listening socket, its authentication, and the connections that come in."""

    def __init__(self, local: LocalNode, admission: Admission, attach: AttachExtra) -> None:
        self._local, self._handler = local, local.handler
        self._admission, self._attach = admission, attach
        self._connections: dict[bytes, _Connection] = {}
        self._routes: dict[int, bytes] = {}
        self._bound: Address | None = None
        self._endpoint = ""  # libzmq's name for the address, which omits a link-local interface.
        self._postponed: Timers[bytes] = Timers()  # When each CURVE key's handshakes may finish.
        self._held_requests: dict[bytes, list[list[bytes]]] = {}  # Their waiting ZAP requests.
        self._zap = local.context.socket(zmq.ROUTER)  # A REP socket could not answer out of order.
        self._zap.linger = 0
        self._zap.bind("inproc://zeromq.zap.01")
        self._router = socket_options.open_socket(local.context, zmq.ROUTER)
        self._router.router_mandatory = True
        self._router.curve_server = True
        self._router.curve_secretkey = local.key.curve_secret()
        # With both of these options, libzmq refuses every client if the ZAP handler is missing.
        self._router.zap_domain = b"xfer"
        self._router.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        self._size_guard = message_size_guard.MessageSizeGuard(self._local.tcp_info)
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
        self._monitor = self._router.get_monitor_socket(events, "inproc://monitor-listener")

    def bind(self, address: Address | None) -> Address | None:
        """Listen on that address in place of the last. If this raises, nothing has changed."""
        numeric = address.resolve()[0] if address else None
        before, self._bound = self._bound, None
        if before:
            self._router.unbind(self._endpoint)
        if address is None or numeric is None:
            return None
        try:
            self._bound = self._bind(numeric, patient=bool(before))
        except OSError:
            if before:
                self._bound = self._bind(before, patient=True)
            raise
        return Address(address.host, self._bound.port)

    def _bind(self, numeric: Address, patient: bool) -> Address:
        """Bind, and return the address with the port that the system chose."""
        self._router.ipv6 = ":" in numeric.host
        if patient:
            time.sleep(0.05)  # libzmq lets go of a port a moment after `unbind` returns.
        try:
            self._router.bind(f"tcp://{numeric}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
        self._endpoint = self._router.getsockopt_string(zmq.LAST_ENDPOINT)
        return Address(numeric.host, int(self._endpoint.rpartition(":")[2]))

    def sockets(self) -> list[Socket]:
        return [self._monitor, self._zap, self._router]

    def owns(self, link: int) -> bool:
        return link in self._routes

    def send(self, link: int, frames: Frames) -> bool:
        return socket_options.send(self._router, [self._routes[link], *frames])

    def close(self, link: int) -> None:
        if link in self._routes:
            del self._connections[self._routes.pop(link)]

    def postpone(self, link: int, until_s: float) -> None:
        """Let no handshake with this link's key finish before that time.

        This slows a peer that dials again at once. The delay is in the handshake, because a peer
        whose handshake has finished would show the link as up.
        """
        key = bytes.fromhex(self._connections[self._routes[link]].user)
        self._postponed.set(key, min(until_s, self._postponed.due_s(key)))

    def tick(self) -> None:
        now_s = self._local.clock.now_s
        for key in self._postponed.take_due(now_s):
            for request in self._held_requests.pop(key, []):
                self._authenticate(request)
        for fd in self._size_guard.cut_overfull(now_s):
            for link in [c.link for c in self._connections.values() if c.fd == fd]:
                self.close(link)
                self._handler.disconnected(link, message_size_guard.REASON)

    def read(self, socket: Socket) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if (frames := socket_options.receive(socket)) is None:
                return
            if socket is self._zap:
                self._authenticate([frame.bytes for frame in frames])
            elif socket is self._monitor:
                event, fd = socket_options.event_in(frames)
                if event == zmq.EVENT_ACCEPTED:
                    self._size_guard.opened(fd)
                else:
                    self._size_guard.closed(fd)
            else:
                self._dispatch(frames)

    def _authenticate(self, request: list[bytes]) -> None:
        route, empty, version, serial, _domain, _address, _identity, _mechanism, key = request
        if key in self._postponed:
            self._held_requests.setdefault(key, []).append(request)
            return
        refusal = None if self._admission.peer_with(key) else self._admission.refusal_of(key)
        status = b"%d" % (refusal or 200)
        user = key.hex().encode()
        self._zap.send_multipart([route, empty, version, serial, status, b"", user, b""])

    def _dispatch(self, frames: list[zmq.Frame]) -> None:
        # The client chooses its routing id, so only the User-Id that ZAP set identifies it.
        route, user = frames[0].bytes, str(frames[1].get("User-Id"))
        self._size_guard.heard(fd := socket_options.descriptor_of(frames[1]))
        message: Frames = [frame.buffer for frame in frames[1:]]
        connection = self._connections.get(route)
        if connection and connection.user != user:
            self.close(connection.link)
            self._handler.disconnected(connection.link, "the connection was lost")
            connection = None
        if connection is None:
            peer = self._admission.peer_with(bytes.fromhex(user))
            if peer is None:
                reply = self._join(bytes.fromhex(user), frames[1].bytes)
                socket_options.send(self._router, [route, wire.encode(reply)])
                return
            link = next(self._local.numbers)
            connection = _Connection(link, user, fd, is_extra=message[0] == MARK)
            if connection.is_extra:
                if self._attach(link, message, self._links_of(user)):
                    self._add(route, connection)
                else:  # The connection is most likely left over from a link that we ended.
                    socket_options.send(self._router, [route, _LOST])
                return
            self._drop_oldest_if_full(user)
            self._add(route, connection)
            self._handler.connected(link, peer)
        self._handler.received(connection.link, message)

    def _add(self, route: bytes, connection: _Connection) -> None:
        self._connections[route], self._routes[connection.link] = connection, route

    def _links_of(self, user: str) -> list[int]:
        return [c.link for c in self._connections.values() if c.user == user and not c.is_extra]

    def _drop_oldest_if_full(self, user: str) -> None:
        links = self._links_of(user)
        if len(links) >= _CONNECTIONS_PER_KEY:
            self.close(links[0])
            reason = f"it has more than {_CONNECTIONS_PER_KEY} connections"
            self._handler.disconnected(links[0], reason)

    def _join(self, curve_key: bytes, message: bytes) -> Joined:
        try:
            join: Join = wire.decode(message, Join)
            if not keys.verify(join.key, JOIN_PURPOSE, curve_key, join.signature):
                raise BusError("the request to join has a bad signature")
            self._admission.join(curve_key, join.name, join.key)
        except BusError as error:
            return Joined(str(error))
        return Joined()
