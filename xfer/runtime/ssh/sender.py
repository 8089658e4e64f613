"""The sender's end of an ssh send: runs ssh, greets the receiver, and keeps it alive."""

import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TYPE_CHECKING

import msgspec

from bus.errors import BusError
from bus.link.address import Address
from bus.log_lines import harmless
from xfer.base.errors import XferError, cause, sentence, show
from xfer.runtime.ssh import protocol
from xfer.runtime.ssh.command import SshUrl, command
from xfer.runtime.ssh.protocol import HELLO, LINE_BYTES, ReceiverReady, name_ending
from xfer.runtime.ssh.tunnel import HEARTBEAT_S, Tunnel

if TYPE_CHECKING:
    from xfer.base.actions import OnReport
    from xfer.config.home import Home
    from xfer.origin.inputs.send.job_and_tally import SendJob
    from xfer.runtime.control.requests import TemporarySink

_LONGEST_PROBE_S = 2.0
_FAREWELL_S = 5.0
# The wait before the end of ssh is reported. Ctrl-C ends ssh too, and that is not its failure.
_GRACE_S = 1.0
_LAST_ERROR_LINES = 20
_ADVICE_BY_EXIT_STATUS = {
    126: "the xfer there cannot be run. Name another with --xfer-path",
    127: "xfer is not found there. Install it, or say where it is with --xfer-path",
    255: "ssh failed",
}


class SshSession(AbstractContextManager["SshSession"]):
    """Owns one ssh process and its tunnel, for the length of one send."""

    def __init__(self, target: str, rsh: str, xfer_path: str) -> None:
        self._url = SshUrl(target)
        self._command = command(self._url, rsh, xfer_path)
        self._process: subprocess.Popen[bytes] | None = None
        self._stack = ExitStack()
        self._stdout = self._stderr = b""  # What ssh has written, and we have yet to deal with.
        self._lost_at_s: float | None = None
        self.is_lost = False

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self) -> "subprocess.Popen[bytes]":
        """Start ssh, unless it runs already. It keeps the terminal, to ask for a password."""
        if self._process:
            return self._process
        # Use sockets rather than pipes, because shutting one down wakes the threads that use it.
        (self._stream, its_stream), (self._errors, its_errors) = _pair(), _pair()
        self._stack.enter_context(self._stream)
        self._stack.enter_context(self._errors).setblocking(False)
        self._began_s = time.monotonic()
        with its_stream, its_errors:
            fd, err_fd = its_stream.fileno(), its_errors.fileno()
            try:
                self._process = subprocess.Popen(self._command, stdin=fd, stdout=fd, stderr=err_fd)
            except OSError as error:
                problem = f"cannot run {show(self._command[0])}: {cause(error)}"
                raise XferError(f"{problem}. Install it, or name another with --rsh.") from None
        self._stack.callback(self._end, self._process)
        return self._process

    def meet(
        self, home: "Home", job: "SendJob", report: "OnReport", is_cancelled: Callable[[], bool]
    ) -> "TemporarySink":
        """Wait for the receiver, and return it with a direct address or else the tunnel's."""
        from bus.link.messages import VERSION
        from xfer.base.actions import Report
        from xfer.runtime.control.requests import TemporarySink
        from xfer.runtime.ssh.direct_probe import first_to_answer

        def read_until(end: bytes) -> bytes:
            while end not in self._stdout:
                waited_s = time.monotonic() - asked_s
                if waited_s > job.timeout_s or is_cancelled():
                    reason = f"ssh has not started xfer there within {job.timeout_s:g} s"
                    raise self._failure(reason)
                if waited_s > _GRACE_S:  # ssh may be telling the user how to log in.
                    self._pass_on_errors(report)
                self._read_stdout()
            line, _, self._stdout = self._stdout.partition(end)
            return line

        self.start()
        asked_s = time.monotonic()  # Reading `--files-from -` may have taken long since `start`.
        read_until(HELLO)
        wanted = protocol.ReceiverRequest(
            name=home.name,
            key=home.key.public,
            directory=self._url.directory,
            dry_run=job.dry_run,
            link_version=VERSION,
        )
        with suppress(OSError):  # If ssh has ended, the next read reports why.
            self._stream.sendall(msgspec.json.encode(wanted) + b"\n")
        try:
            ready = msgspec.json.decode(read_until(b"\n"), type=ReceiverReady)
        except msgspec.DecodeError:
            raise self._failure("something else there writes to the output of xfer") from None
        if ready.error:
            raise self._failure(ready.error)
        own = self._checked_address(ready)
        if ready.link_version != VERSION:  # Only version 1 leaves this check to the sender.
            refusal = protocol.refusal_of_versions("0.2.0", ready.link_version, here=VERSION)
            raise self._failure(refusal)
        self._pass_on_errors(report)
        address = None
        if own:
            # A login takes more round trips than a handshake, so that is long enough to wait.
            patience_s = min(time.monotonic() - self._began_s, _LONGEST_PROBE_S)
            # If the receiver is behind NAT, only the host name that the user gave leads to it.
            candidates = {own, Address(self._url.host, own.port)}
            address = first_to_answer(home, ready.key, candidates, patience_s)
        entrance = self._start_tunnel(with_entrance=address is None)
        if address is None:
            report(Report("note", f"{self._url.host}: no direct connection, so through ssh"))
        return TemporarySink(ready.name, ready.key, address or Address(*entrance))

    def pass_on(self, report: "OnReport") -> None:
        """Report what ssh and the receiver have printed, or that they ended. Call it regularly."""
        from xfer.base.actions import Report

        if self._lost_at_s is None:
            self._pass_on_errors(report)
        elif not self.is_lost and time.monotonic() > self._lost_at_s + _GRACE_S:
            self.is_lost = True
            failure = self._failure("ssh or the receiver has ended. Run again to resume")
            report(Report("problem", str(failure)))

    def _checked_address(self, ready: ReceiverReady) -> Address | None:
        """Check the receiver's name and key, and return the address that it says it listens on."""
        from bus import keys

        with suppress(BusError):
            if len(ready.key) == keys.KEY_BYTES and ready.name.endswith(name_ending(ready.key)):
                keys.curve_public(ready.key)
                return Address.parse(ready.address) if ready.address else None
        raise self._failure("what answers there gives a false name, key or address")

    def _read_stdout(self) -> None:
        if not _readable([self._stream], 0.1):
            return
        data = b""
        with suppress(OSError):
            data = self._stream.recv(LINE_BYTES)
        if not data:
            status = self._reap(self.start(), _FAREWELL_S)
            other = f"ssh ended with status {status} before xfer answered"
            raise self._failure(_ADVICE_BY_EXIT_STATUS.get(status, other))
        self._stdout = self._stdout[-LINE_BYTES:] + data

    def _start_tunnel(self, with_entrance: bool) -> tuple[str, int]:
        """Start the tunnel, and return the local address that leads through it, if one is wanted.

        A direct send needs the tunnel too, because its heartbeat keeps the receiver alive.
        """
        incoming = self._stack.enter_context(self._stream.makefile("rb"))
        tunnel = Tunnel(incoming, self._stream.sendall)
        stop, stopped = map(self._stack.enter_context, _pair())
        entrances = [socket.create_server(("127.0.0.1", 0))] if with_entrance else []

        def receive() -> None:
            tunnel.run()
            self._lost_at_s = time.monotonic()

        def serve() -> None:
            while stopped.fileno() not in (ready := _readable([stopped, *entrances], HEARTBEAT_S)):
                with suppress(OSError):
                    if ready:
                        tunnel.add(entrances[0].accept()[0])
                    else:
                        tunnel.beat()

        def close() -> None:
            stop.shutdown(socket.SHUT_RDWR)
            self._hang_up(socket.SHUT_WR)
            server.join()
            for entrance in entrances:
                entrance.close()
            tunnel.close()
            receiver.join(_FAREWELL_S)  # This thread ends when the remote receiver has ended.
            self._hang_up(socket.SHUT_RDWR)
            receiver.join()

        receiver, server = (threading.Thread(target=f, daemon=True) for f in (receive, serve))
        receiver.start()
        server.start()
        self._stack.callback(close)
        return entrances[0].getsockname() if entrances else ("", 0)

    def _end(self, process: "subprocess.Popen[bytes]") -> None:
        self._hang_up(socket.SHUT_RDWR)
        self._reap(process, 0 if self._lost_at_s is None else _GRACE_S)

    def _hang_up(self, how: int) -> None:
        with suppress(OSError):
            self._stream.shutdown(how)

    def _reap(self, process: "subprocess.Popen[bytes]", patience_s: float) -> int:
        """Wait for ssh to end, with SIGTERM and then SIGKILL if need be, and return its status."""
        for end in (process.terminate, process.kill):
            with suppress(subprocess.TimeoutExpired):
                return process.wait(patience_s)
            end()
            patience_s = _FAREWELL_S
        return process.wait()

    def _new_errors(self) -> list[str]:
        with suppress(OSError):
            self._stderr += self._errors.recv(1 << 20)
        *lines, rest = self._stderr.split(b"\n")
        self._stderr = rest[-LINE_BYTES:]
        texts = (line.decode(errors="replace").strip() for line in lines)
        return [harmless(text) for text in texts if text]

    def _pass_on_errors(self, report: "OnReport") -> None:
        from xfer.base.actions import Report

        for line in self._new_errors():
            report(Report("note", f"{self._url.host}: {line.removeprefix('xfer: ')}"))

    def _failure(self, reason: str) -> XferError:
        said = "; ".join(self._new_errors()[-_LAST_ERROR_LINES:])
        text = f"{self._url.host}: {sentence(harmless(reason))}"
        return XferError(f"{text} It said: {said}" if said else text)


def _pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.settimeout(None)  # The calling program may have set a default timeout.
    return pair


def _readable(streams: list[socket.socket], within_s: float) -> list[int]:
    """Wait until any of the streams can be read, and return the descriptors of those that can."""
    watched = select.poll()
    for stream in streams:
        watched.register(stream, select.POLLIN)
    return [fd for fd, _ in watched.poll(1000 * within_s)]
