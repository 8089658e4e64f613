"""Define the result of a trace. The field names are also the keys of `xfer trace --json`."""

from msgspec import Struct


class Sentence(Struct):
    """One event, in words."""

    time: str  # UTC, by that node's clock.
    node: str
    event: str  # The verb in the log.
    text: str
    shipment: str | None


class Hop(Struct):
    """The time from one node's having the file, or starting to read it, to the next's having it."""

    shipment: str
    sender: str
    receiver: str
    began: str  # By the sender's clock.
    ended: str  # By the receiver's clock.
    seconds: float | None  # None if the log shows that the two clocks disagree.


class Wait(Struct):
    """One thing that a file is waiting for."""

    node: str  # Where the file waits.
    kind: str  # One word, for programs. docs/commands.md lists them.
    text: str  # Follows "Waits at NODE".
    sink: str | None = None  # The sink whose copy waits, or None for the original.
    since: str | None = None


class StageProgress(Struct):
    """How far a file has come through the stages of one sink."""

    sink: str
    stages: dict[str, str]  # The status at each stage, in order. Empty if not yet reached.
    ready: bool = False
    since: str = ""
    reason: str = ""  # Why the stage failed, if it did.


class Story(Struct):
    """One file's history, its present state, and what it waits for."""

    origin: str
    source: str
    path: str
    steps: list[Sentence]  # In causal order, whatever the clocks say.
    state: str
    hops: list[Hop] = []
    waits: list[Wait] = []  # Empty once nothing more will happen to the file.
    stages: list[StageProgress] = []
