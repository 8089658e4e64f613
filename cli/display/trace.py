"""Format one file's history for `xfer trace`, as plain text."""

from collections.abc import Iterator

from xfer.base.errors import show
from xfer.base.times import format_span
from xfer.observe.trace.result import Story


def as_lines(story: Story, label: str) -> Iterator[str]:
    yield f"{show(story.path or story.source)}, from {story.origin}:{show(story.source)}"
    width = max((len(step.node) for step in story.steps), default=0)
    hops = {(hop.shipment, hop.receiver, hop.ended): hop for hop in story.hops}
    for step in story.steps:
        text = step.text
        hop = hops.get((step.shipment or "", step.node, step.time))
        if hop and step.event in ("relayed", "received"):
            took = "clocks disagree" if hop.seconds is None else format_span(hop.seconds)
            text += f" [{hop.sender} > {hop.receiver}: {took}]"
        yield f"  {step.time[:23]}Z  {step.node:{width}}  {text}"
    yield f"  {label}: {story.state}."
    for wait in story.waits:
        since = f" (since {wait.since[:19]}Z)" if wait.since else ""
        yield f"  Waits at {wait.node} {wait.text.rstrip('.')}{since}."
