"""The requests that a command can make of a node, and the `Task` that the node makes of each.

A command imports this module without the node, which is much slower to import.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from bus.link.address import Address
from xfer.base.errors import UsageError, XferError, show
from xfer.base.one_off_node_needs import RequestRequirements
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.repair.job_and_tally import AuditJob, FetchJob, FetchKnownJob
from xfer.runtime.control.client import StatusRequest, TaskProgress
from xfer.sink.pipeline.requests import StagesRequest


class TemporarySink(Struct, frozen=True):
    """A sink that was started for this send, and already knows the sender's key."""

    name: str
    key: bytes
    address: Address


class SendRequest(Struct, tag="send"):
    """Asks for `xfer send`. It is stored in `jobs/` by field name, so never rename a field.

    The job's paths must be absolute, because a running node has another working directory.
    """

    job: SendJob
    targets: tuple[str | TemporarySink, ...]
    wait: bool = True

    def needs(self) -> RequestRequirements:
        # People start several ssh sends at once, as with rsync, so each waits for the home's lock.
        waits_its_turn = any(isinstance(target, TemporarySink) for target in self.targets)
        return RequestRequirements(
            refusal_if_stopped=None if self.wait else _nobody_to_take_it,
            patience_s=None if waits_its_turn else self.job.timeout_s,
            network=True,
        )


class CarryRequest(Struct, tag="carry"):
    """Asks for `xfer carry`."""

    directory: bytes
    peer: str = ""

    def needs(self) -> RequestRequirements:
        # A node that is reached by disk may only ever run for this command. So the command runs the
        # watches, and saves the figures for `xfer status`.
        return RequestRequirements(watches=True, saves="figures")


Verb = Literal[
    "pause", "resume", "cancel", "priority", "retry", "foresee", "retire", "reload", "shove"
]


class SteerRequest(Struct, tag="steer"):
    """Asks for one of the operator's commands, such as `xfer pause`."""

    verb: Verb
    targets: tuple[bytes, ...] = ()  # Names of peers and shipments, and resolved paths.
    priority: int = 5
    by: str = ""

    def needs(self) -> RequestRequirements:
        if self.verb in ("pause", "resume", "foresee", "retire"):
            return RequestRequirements(saves="decisions")
        return RequestRequirements(refusal_if_stopped=_no_node)


# The requests that a command can perform in its own process if no node runs.
Performable = (
    SendRequest | CarryRequest | SteerRequest | StagesRequest | AuditJob | FetchJob | FetchKnownJob
)
Request = Performable | StatusRequest
Reload = Callable[[], None]  # Reloads the configuration, or raises why it was refused.


class Task(Struct):
    """A request that the node is working on."""

    progress: TaskProgress
    abandon: Callable[[], None] = lambda: None  # Called if the command goes away.
    finish: Callable[[], None] = lambda: None  # Called a few seconds after the task is done.
    is_logged: bool = True  # The task is over only once its events are on disk.


def _nobody_to_take_it(_: Path) -> XferError:
    return UsageError("--no-wait needs a running node. Start `xfer run`, or leave it out.")


def _no_node(home: Path) -> XferError:
    return XferError(f"no node is running in {show(home)}. Start `xfer run` first.")
