"""What a command's request needs from the node that performs it."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from xfer.base.errors import XferError


class RequestRequirements(Struct, frozen=True, kw_only=True):
    """What each request's `needs` method returns."""

    # Makes the error to raise if no node is running. With None, a one-off node is started instead.
    refusal_if_stopped: Callable[[Path], XferError] | None = None
    # How long to wait for another command to leave the home. None waits for ever.
    patience_s: float | None = 60.0
    # The rest say what a one-off node must start, and what it saves for `xfer status` at its end.
    network: bool = False
    watches: bool = False
    # "figures" is the whole status. "decisions" is only the operator's pauses and retirements.
    saves: Literal["nothing", "figures", "decisions"] = "nothing"
