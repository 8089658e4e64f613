"""A link with a long round trip, between two network namespaces that hold nothing else.

    with DelayedLink(0.1) as link:
        with link.at(FAR):
            ...  # Start servers that listen on FAR.
        with link.at(NEAR):
            ...  # Start clients.

Not every kernel has netem, so a process holds each IP packet back between two TUN devices. TCP runs
from end to end with an MTU of 1500, and no cap on its rate. It needs root, and `ip`.
"""

import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

NEAR, FAR = "192.0.2.1", "192.0.2.2"

_CLONE_NEWNET, _TUNSETIFF, _TUNSETOFFLOAD = 0x40000000, 0x400454CA, 0x400454D0
# With a virtio header and segmentation offload, one read moves up to 64 KiB of packets.
_TUN_NO_PI_VNET_HDR, _CSUM_TSO4 = 0x5001, 0x3
_libc = ctypes.CDLL(None, use_errno=True)


class DelayedLink:
    def __init__(self, round_trip_s: float) -> None:
        """Raises OSError if this user or machine cannot make one."""
        self._namespaces: dict[str, int] = {}
        with ExitStack() as stack:
            devices = []
            for address in (NEAR, FAR):
                with _returning():
                    _succeed(_libc.unshare(_CLONE_NEWNET))
                    self._namespaces[address] = stack.enter_context(_namespace())
                    devices.append(device := os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
                    stack.callback(os.close, device)
                    fcntl.ioctl(
                        device, _TUNSETIFF, struct.pack("16sH22x", b"far", _TUN_NO_PI_VNET_HDR)
                    )
                    fcntl.ioctl(device, _TUNSETOFFLOAD, _CSUM_TSO4)
                    script = (
                        f"link set lo up\naddress add {address}/30 dev far\n"
                        "link set far txqueuelen 30000 up\n"
                    )
                    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
            line = [sys.executable, "-I", __file__, str(round_trip_s / 2), *map(str, devices)]
            self.process = subprocess.Popen(line, pass_fds=devices, stdin=subprocess.PIPE)
            stack.enter_context(self.process)  # It ends when its stdin closes.
            self._stack = stack.pop_all()

    @contextmanager
    def at(self, end: str) -> Iterator[None]:
        """Enter one end's namespace, for the sockets, threads and processes made in the block."""
        with _returning():
            _succeed(_libc.setns(self._namespaces[end], _CLONE_NEWNET))
            yield

    def carry(self, size: int, connections: int = 8) -> None:
        """Move `size` bytes in all over bare TCP connections, as a baseline."""
        share = size // connections

        def send() -> None:
            block = memoryview(bytes(1 << 20))
            with self.at(NEAR), socket.create_connection(server.getsockname(), 60) as end:
                for start in range(0, share, len(block)):
                    end.sendall(block[: share - start])
                end.shutdown(socket.SHUT_WR)
                end.recv(1)

        def receive() -> int:
            block, received = bytearray(1 << 20), 0
            with server.accept()[0] as end:
                while count := end.recv_into(block):
                    received += count
            return received

        with self.at(FAR):
            server = socket.create_server((FAR, 0))
        server.settimeout(60)
        with server, ThreadPoolExecutor(2 * connections) as pool:
            ends = [(pool.submit(send), pool.submit(receive)) for _ in range(connections)]
            for sent, received in ends:
                sent.result()
                assert received.result() == share

    def __enter__(self) -> "DelayedLink":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def _succeed(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"network namespace: {os.strerror(ctypes.get_errno())}")


@contextmanager
def _namespace() -> Iterator[int]:
    with open("/proc/thread-self/ns/net", "rb") as file:
        yield file.fileno()


@contextmanager
def _returning() -> Iterator[None]:
    with _namespace() as home:
        try:
            yield
        finally:
            _succeed(_libc.setns(home, _CLONE_NEWNET))


def _forward(delay_s: float, near: int, far: int) -> None:
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait_s = max(0, held[0][0] - time.monotonic()) if held else None
        ready = select.select([0, near, far], [], [], wait_s)[0]
        if 0 in ready:
            return
        for device in ready:
            with suppress(BlockingIOError):
                for _ in range(64):
                    packet = os.read(device, 66_000)
                    held.append((time.monotonic() + delay_s, near + far - device, packet))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


if __name__ == "__main__":
    _forward(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
