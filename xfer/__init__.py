"""Moves files between nodes, and deletes nothing until its sinks hold it.

The names here are the Python API, which docs/python.md describes. Each is imported when first used.
"""

TYPE_CHECKING = False  # As in `typing`, which takes longer to import than all else here.
if TYPE_CHECKING:
    from xfer.api.errors import Cancelled as Cancelled
    from xfer.api.errors import FetchFailed as FetchFailed
    from xfer.api.errors import SendFailed as SendFailed
    from xfer.api.fetch import fetch as fetch
    from xfer.api.history import Event as Event
    from xfer.api.history import follow as follow
    from xfer.api.history import trace as trace
    from xfer.api.results import FetchResult as FetchResult
    from xfer.api.results import Progress as Progress
    from xfer.api.results import Result as Result
    from xfer.api.results import SinkProgress as SinkProgress
    from xfer.api.transfer import Transfer as Transfer
    from xfer.api.transfer import send as send
    from xfer.errors import UsageError as UsageError
    from xfer.errors import XferError as XferError
    from xfer.history.tracing.story import Story as Story
else:
    _MODULES = {
        "api.errors": ("Cancelled", "FetchFailed", "SendFailed"),
        "api.fetch": ("fetch",),
        "api.history": ("Event", "follow", "trace"),
        "api.results": ("FetchResult", "Progress", "Result", "SinkProgress"),
        "api.transfer": ("Transfer", "send"),
        "errors": ("UsageError", "XferError"),
        "history.tracing.story": ("Story",),
    }
    __all__ = [name for names in _MODULES.values() for name in names]

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"xfer.{module}"), name)
        raise AttributeError(f"module 'xfer' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
