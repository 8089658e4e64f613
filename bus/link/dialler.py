"""The DEALER socket to one peer: dials, joins by invitation, and dials again after any failure.

Each attempt has a socket of its own. libzmq's reconnection would carry stale messages over, and
stops for good after a protocol error.
"""

import threading
from contextlib import suppress

import zmq
from msgspec import Struct

from bus import keys, wire
from bus.backoff import Backoff
from bus.errors import BusError
from bus.link import message_size_guard, socket_options
from bus.link.address import Address
from bus.link.messages import JOIN_PURPOSE, Frames, Join, Joined
from bus.link.session import SILENCE_S
from bus.link.socket_options import LocalNode, Socket

_REDIAL = Backoff(first_s=0.1, longest_s=2.0)
_MESSAGES_PER_TURN = 16
_HANDSHAKE_FAILED = (zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)


class Dial(Struct, frozen=True):
    """Whom to dial, where, and with which keys."""

    peer: str
    key: bytes
    address: Address
    refusals: dict[int, str]  # The message to show for each ZAP status.
    invitation: keys.SecretKey | None = None
    is_known: bool = True  # The peer should know our key, so try that before the invitation.
    retries_refusal: bool = False  # Dial again after a refusal, as the peer may be reconfigured.
    second_key: bytes = b""  # Another key that the peer may have changed to.
    is_temporary: bool = False  # The peer exists only for this dial, so do not remember it.


class Dialler:
    """Owns the outgoing connection for one `Dial`, and the schedule of its attempts."""

    def __init__(self, local: LocalNode, dial: Dial) -> None:
        self._local, self.dial = local, dial
        self._key, self._clock, self._handler = local.key, local.clock, local.handler
        # Our keys that are left to try. If there are none, the peer has refused us for good.
        self._keys = [local.key] if dial.invitation is None else [dial.invitation, local.key]
        if dial.is_known:
            self._keys.reverse()
        self._peer_keys = [key for key in (dial.key, dial.second_key) if key]
        self._refusal = socket_options.UNKNOWN_KEY
        self._dealer: Socket | None = None
        self._monitor: Socket | None = None
        self._link: int | None = None
        self._address, self._fd = dial.address, -1  # These describe the attempt under way.
        self._size_guard = message_size_guard.MessageSizeGuard(self._local.tcp_info)
        self._due_s = 0.0  # When to dial, or to give up on the attempt under way.
        self._failures = 0
        self._postponed_until_s = 0.0
        self._addresses: list[Address] | OSError = []
        self._resolver: threading.Thread | None = None

    def sockets(self) -> list[Socket]:
        # The dealer comes first, so that a goodbye is read before the disconnection after it.
        return [socket for socket in (self._dealer, self._monitor) if socket is not None]

    def owns(self, link: int) -> bool:
        return link == self._link

    def another(self, name: str) -> "Dialler":
        """Make a dialler for an extra connection, to the address and key that this one reached."""
        dial = Dial(name, self._peer_keys[0], self._address, refusals=self.dial.refusals)
        return Dialler(self._local, dial)

    def round_trip_s(self) -> float:
        with suppress(OSError), socket_options.borrowed(self._fd) as connection:
            return self._local.tcp_info.least_round_trip_s(connection)
        return 0.0

    def send(self, link: int, frames: Frames) -> bool:
        assert self._dealer is not None
        return socket_options.send(self._dealer, frames)

    def close(self, link: int) -> None:
        self._hang_up(linger_ms=100)  # The linger lets the goodbye leave.

    def postpone(self, link: int, until_s: float) -> None:
        """Do not dial again before that time."""
        self._postponed_until_s = until_s

    def stop(self) -> None:
        link = self._link
        self._hang_up(linger_ms=100)
        if link is not None:
            self._handler.disconnected(link, "")

    def tick(self) -> None:
        if self._size_guard.cut_overfull(self._clock.now_s):
            self._fail(message_size_guard.REASON)
        due_s = max(self._due_s, self._postponed_until_s)
        if self._link is not None or not self._keys or self._clock.now_s < due_s:
            return
        if self._dealer is not None:
            self._fail("no answer")
        elif self._is_resolved():
            if isinstance(self._addresses, OSError):
                lookup_error, self._addresses = self._addresses, []
                self._fail(f"its address cannot be looked up ({lookup_error.strerror})")
            else:
                try:
                    self._connect(self._addresses.pop(0))
                except zmq.ZMQError as error:  # The process may have run out of descriptors.
                    self._fail(f"no socket can be opened ({error.strerror})")

    def read(self, socket: Socket) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if socket.closed or (frames := socket_options.receive(socket)) is None:
                return
            if socket is self._monitor:
                self._on_event(*socket_options.event_in(frames))
            elif self._link is not None:
                self._size_guard.heard(socket_options.descriptor_of(frames[0]))
                self._handler.received(self._link, [frame.buffer for frame in frames])
            else:
                self._on_joined(frames[0].bytes)

    def _is_resolved(self) -> bool:
        """Look the address up in a thread, since other links must not wait for a name server."""
        if not self._addresses and self._resolver is None:
            self._resolver = threading.Thread(target=self._resolve, daemon=True)
            self._resolver.start()
            self._resolver.join(0.02)
        if self._addresses:
            self._resolver = None
        return self._resolver is None

    def _resolve(self) -> None:
        try:
            self._addresses = self.dial.address.resolve()
        except OSError as error:
            self._addresses = error

    def _connect(self, address: Address) -> None:
        self._dealer = dealer = socket_options.open_socket(self._local.context, zmq.DEALER)
        self._address = address
        dealer.ipv6 = ":" in address.host
        dealer.curve_serverkey = keys.curve_public(self._peer_keys[0])
        dealer.curve_publickey = keys.curve_public(self._keys[0].public)
        dealer.curve_secretkey = self._keys[0].curve_secret()
        dealer.reconnect_ivl = 60_000  # libzmq never reconnects, because we close the socket first.
        # Create the monitor's reader first, because libzmq blocks for ever on an event that has no
        # reader.
        self._monitor = self._local.context.socket(zmq.PAIR)
        events = f"inproc://monitor-{next(self._local.numbers)}"
        dealer.monitor(events)
        self._monitor.connect(events)
        dealer.connect(f"tcp://{address}")
        self._due_s = self._clock.now_s + SILENCE_S

    def _on_event(self, event: int, value: int) -> None:
        if event == zmq.EVENT_CONNECTED:
            self._fd = value
            self._size_guard.opened(value)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._on_handshake()
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            if self._keys[0] is not self._key and value in self.dial.refusals:
                self._refusal = value
            self._next_key(self._keys[1:])
            if not self._keys:
                self._handler.unreachable(self.dial.peer, self.dial.refusals[self._refusal], True)
            if not self._keys and self.dial.retries_refusal:
                self._keys, self._due_s = [self._key], self._clock.now_s + _REDIAL.longest_s
        elif event in _HANDSHAKE_FAILED:
            self._peer_keys.reverse()
            hint = "another node, or one with a new key, may be at that address"
            self._fail(f"the handshake fails; {hint}")
        elif event == zmq.EVENT_DISCONNECTED:
            # The peer also hangs up if we have its key wrong, so try its other key.
            if self._link is None:
                self._peer_keys.reverse()
            self._fail("the connection was lost")
        elif event in (zmq.EVENT_CLOSED, zmq.EVENT_CONNECT_RETRIED):
            self._fail("nothing accepts connections there; is xfer running?")

    def _on_handshake(self) -> None:
        assert self._dealer is not None
        if self._keys[0] is self._key:
            self._failures = 0
            self._link = next(self._local.numbers)
            self._handler.connected(self._link, self.dial.peer)
        else:
            proof = self._key.sign(JOIN_PURPOSE, keys.curve_public(self._keys[0].public))
            join = Join(self._local.name, self._key.public, proof)
            socket_options.send(self._dealer, [wire.encode(join)])

    def _on_joined(self, message: bytes) -> None:
        try:
            refusal = wire.decode(message, Joined).refusal
        except BusError as error:
            refusal = str(error)
        self._next_key([] if refusal else [self._key])
        if refusal:
            self._handler.unreachable(self.dial.peer, f"it refused this node: {refusal}", True)

    def _next_key(self, left: list[keys.SecretKey]) -> None:
        self._hang_up()
        self._keys, self._due_s, self._failures = left, 0.0, 0

    def _fail(self, reason: str) -> None:
        link = self._link
        self._hang_up()
        if link is not None:
            self._handler.disconnected(link, reason)
        trouble = f"no link to {self.dial.address}: {reason}"
        self._handler.unreachable(self.dial.peer, trouble, False)

    def _hang_up(self, linger_ms: int = 0) -> None:
        if self._dealer is not None:
            self._dealer.disable_monitor()
            if self._monitor is not None:
                self._monitor.close(0)
            self._dealer.close(linger_ms)
        self._dealer = self._monitor = self._link = None
        self._size_guard = message_size_guard.MessageSizeGuard(self._local.tcp_info)
        self._due_s = 0.0
        if not self._addresses:  # Back off only when all of the host's addresses have been tried.
            self._failures += 1
            self._due_s = self._clock.now_s + _REDIAL.delay_s(self._failures)
