"""What a command's request needs of the node that does it. Each request has a method `needs`."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from xfer.base.errors import XferError


class RequestRequirements(Struct, frozen=True, kw_only=True):
    # The refusal in a home where no node runs, unless a one-off node will do.
    refusal_if_stopped: Callable[[Path], XferError] | None = None
    patience_s: float | None = 60.0  # For another command to leave the home. None has no limit.
    # The rest is for a one-off node.
    network: bool = False
    watches: bool = False
    saves: Literal["nothing", "figures", "decisions"] = "nothing"  # For `xfer status`.
