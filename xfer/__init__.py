"""Moves files between nodes, and deletes nothing until its sinks hold it.

The names here are the Python API, which docs/python.md describes. Each is imported when first used.
"""

TYPE_CHECKING = False  # As in `typing`, which takes longer to import than all else here.
if TYPE_CHECKING:
    from xfer.api.errors import Cancelled as Cancelled
    from xfer.api.errors import FetchFailed as FetchFailed
    from xfer.api.errors import SendFailed as SendFailed
    from xfer.api.fetch import fetch as fetch
    from xfer.api.results import FetchResult as FetchResult
    from xfer.api.results import Progress as Progress
    from xfer.api.results import Result as Result
    from xfer.api.results import SinkProgress as SinkProgress
    from xfer.api.send import Transfer as Transfer
    from xfer.api.send import send as send
    from xfer.api.trace_and_follow import Event as Event
    from xfer.api.trace_and_follow import follow as follow
    from xfer.api.trace_and_follow import trace as trace
    from xfer.base.errors import UsageError as UsageError
    from xfer.base.errors import XferError as XferError
    from xfer.observe.trace.result import Story as Story
else:
    _MODULES = {
        "api.errors": ("Cancelled", "FetchFailed", "SendFailed"),
        "api.fetch": ("fetch",),
        "api.trace_and_follow": ("Event", "follow", "trace"),
        "api.results": ("FetchResult", "Progress", "Result", "SinkProgress"),
        "api.send": ("Transfer", "send"),
        "base.errors": ("UsageError", "XferError"),
        "observe.trace.result": ("Story",),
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
