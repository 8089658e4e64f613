"""A host and a port."""

import re

from msgspec import Struct

from bus.errors import BusError

_FORM = r"(?:\[([\w:.]+(?:%[\w.-]+)?)\]|([\w.-]+)):(\d{1,5})"


class Address(Struct, frozen=True):
    """A host, by name or by number, and a TCP port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(_FORM, text.strip(), re.ASCII)
        if not match or int(match[3]) > 65535:
            raise BusError(f"{text!r} is not an address. Write HOST:PORT, as in 0.0.0.0:7337.")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolve(self) -> list["Address"]:
        """Look the host up. libzmq would do it in its I/O thread, which stalls every link."""
        if re.fullmatch(r"\d+\.\d+\.\d+\.\d+", self.host):
            return [self]
        import socket

        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise OSError(0, "not a valid host name") from None
        return [Address(_host_in(info[4]), self.port) for info in found]


def _host_in(socket_address: tuple[object, ...]) -> str:
    """A link-local IPv6 address means nothing without the number of its interface."""
    host, _, *ipv6_fields = socket_address
    return f"{host}%{ipv6_fields[1]}" if ipv6_fields and ipv6_fields[1] else str(host)
