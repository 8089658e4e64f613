"""What a node can be asked to do. This imports far less than the node that does it.

The tags and fields cross between versions, and `jobs/` stores a send's.
"""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from bus.link.address import Address
from xfer.base.errors import UsageError, XferError, show
from xfer.base.request_requirements import RequestRequirements
from xfer.origin.inputs.send.job import SendJob
from xfer.repair.job import AuditJob, FetchJob, FetchKnownJob
from xfer.sink.pipeline.requests import StagesRequest


class TemporarySink(Struct, frozen=True):
    """A sink that was started for this send, and already knows the sender's key."""

    name: str
    key: bytes
    address: Address


class SendRequest(Struct, tag="send"):
    job: SendJob
    targets: tuple[str | TemporarySink, ...]
    wait: bool = True

    def needs(self) -> RequestRequirements:
        # People start several sends through ssh at once, as they would rsync.
        waits_its_turn = any(isinstance(target, TemporarySink) for target in self.targets)
        return RequestRequirements(
            refusal_if_stopped=None if self.wait else _nobody_to_take_it,
            patience_s=None if waits_its_turn else self.job.timeout_s,
            network=True,
        )


class NewerSendRequest(SendRequest, tag="send-2"):
    """For a job that is not plain. A node of the first release refuses it by its tag."""


def send_request(
    job: SendJob, targets: tuple[str | TemporarySink, ...], wait: bool = True
) -> SendRequest:
    """The job's paths must be absolute: a running node has another working directory."""
    return (SendRequest if job.is_plain() else NewerSendRequest)(job, targets, wait)


class CarryRequest(Struct, tag="carry"):
    directory: bytes
    peer: str = ""

    def needs(self) -> RequestRequirements:
        return RequestRequirements(
            watches=True, saves="figures"
        )  # Such a node may never run in any other way.


Verb = Literal[
    "pause", "resume", "cancel", "priority", "retry", "foresee", "retire", "reload", "shove"
]


class SteerRequest(Struct, tag="steer"):
    verb: Verb
    targets: tuple[bytes, ...] = ()  # Names of peers and shipments, and resolved paths.
    priority: int = 5
    by: str = ""

    def needs(self) -> RequestRequirements:
        if self.verb in ("pause", "resume", "foresee", "retire"):
            return RequestRequirements(saves="decisions")
        return RequestRequirements(refusal_if_stopped=_no_node)


# What a command may have done in its own process, if no node runs.
Performable = (
    SendRequest
    | NewerSendRequest
    | CarryRequest
    | SteerRequest
    | StagesRequest
    | AuditJob
    | FetchJob
    | FetchKnownJob
)


def _nobody_to_take_it(_: Path) -> XferError:
    return UsageError("--no-wait needs a running node. Start `xfer run`, or leave it out.")


def _no_node(home: Path) -> XferError:
    return XferError(f"no node is running in {show(home)}. Start `xfer run` first.")
