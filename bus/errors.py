"""Failures that are somebody else's doing. Our own bugs keep their tracebacks."""


class BusError(Exception):
    """Input that breaks a format or the protocol. The message names the cause."""
