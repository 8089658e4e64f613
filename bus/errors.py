"""The error for bad input. Our own bugs raise other exceptions, and keep their tracebacks."""


class BusError(Exception):
    """Input that breaks a format or the protocol. The message names the cause."""
