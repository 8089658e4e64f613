"""A send, as a node is asked for it. This imports far less than the node that does it."""

from msgspec import Struct

from bus.link.address import Address
from xfer.source.sends.job import Job


class Met(Struct, frozen=True):
    """A sink that was started for this send, and already knows the sender's key."""

    name: str
    key: bytes
    address: Address


class SendRequest(Struct, tag="send"):
    job: Job
    targets: tuple[str | Met, ...]
    wait: bool = True


class NewerSendRequest(SendRequest, tag="send-2"):
    """For a job that is not plain. A node of the first release refuses it by its tag."""


def send_request(job: Job, targets: tuple[str | Met, ...], wait: bool = True) -> SendRequest:
    """The job's paths must be absolute: a running node has another working directory."""
    return (SendRequest if job.is_plain() else NewerSendRequest)(job, targets, wait)
