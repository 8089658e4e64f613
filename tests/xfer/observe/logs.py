"""Signed logs written by hand, for states that a real network passes through in a moment."""

from bus import keys, log_lines, signed_streams
from bus.signed_streams import Chain, Position, Topic
from tests.support import shipment
from xfer.formats import events as ev
from xfer.formats.event_lines import to_line

KEY = keys.SecretKey(bytes(32))
TOPIC = Topic("summit", ("archive", "mirror"))
START_US = 1_800_000_000_000_000
ONE = shipment(START_US)


def file(path, index=0, name=ONE, digest="d" * 32, top=b"/out/", status="1:4:5:6:100644:0"):
    return ev.File(name, index, path, top + path, "file", 4, digest, status)


class Logs:
    def __init__(self, home):
        self.home, self.now_us, self._ends, self._streams = home, START_US, {}, 0

    def batch(self, node, *events, topic=TOPIC, skew_s=0):
        """Each is a second after the last. Returns its file and its bytes, not yet written."""
        self.now_us += 1_000_000
        chain, time = Chain(topic, node), log_lines.timestamp(self.now_us + int(skew_s * 1e6))
        if chain not in self._ends:
            self._streams += 1
            self._ends[chain] = Position(f"{START_US + self._streams:014x}-00000000")
        text = "".join(to_line(time, node, event) for event in events).encode()
        batch = signed_streams.seal(chain, self._ends[chain], text, time, KEY)
        self._ends[chain] = batch.end
        directory = self.home / "log" / "+".join((topic.origin, *topic.sinks)) / node
        directory.mkdir(parents=True, exist_ok=True)
        return directory / f"{batch.start.stream}.log", batch.text

    def say(self, node, *events, **options):
        path, text = self.batch(node, *events, **options)
        with path.open("ab") as opened:
            opened.write(text)
        return path

    def note(self, node, *events):
        return self.say(node, *events, topic=Topic(node))

    def restart(self):
        self._ends = {}
