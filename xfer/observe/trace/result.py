"""What a trace answers. The field names are also the keys of `xfer trace --json`."""

from msgspec import Struct


class Sentence(Struct):
    time: str  # UTC, by that node's clock.
    node: str
    event: str  # The verb in the log.
    text: str
    shipment: str | None


class Hop(Struct):
    """From when one node had the file, or began to read it, until the next had all of it."""

    shipment: str
    sender: str
    receiver: str
    began: str  # By the sender's clock.
    ended: str  # By the receiver's.
    seconds: float | None  # None if the log shows that the two clocks disagree.


class Wait(Struct):
    node: str  # Where it waits.
    kind: str  # One word, for programs. docs/commands.md lists them.
    text: str  # Follows "Waits at NODE".
    sink: str | None = None  # Whose copy it is, or None for the original.
    since: str | None = None


class StageProgress(Struct):
    """Through the stages of one sink."""

    sink: str
    stages: dict[str, str]  # The status at each, in order. Empty at those that it has not come to.
    ready: bool = False
    since: str = ""
    reason: str = ""  # Of a failure.


class Story(Struct):
    origin: str
    source: str
    path: str
    steps: list[Sentence]  # In causal order, whatever the clocks say.
    state: str
    hops: list[Hop] = []
    waits: list[Wait] = []  # Empty once nothing more will happen to it.
    stages: list[StageProgress] = []
