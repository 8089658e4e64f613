"""What a node remembers and says of a peer that speaks another link version.

Each end reads the other's version from its `Hello`, and ends the session if it differs. The dialler
keeps trying, so that the link comes up once the older node is upgraded.
"""

from msgspec import Struct

from bus.link import messages

# The delay between attempts. A listener holds a handshake for this long, so it must be well under
# the handshake's time limit.
RETRY_S = 4.0
# Every nth attempt repeats the reason, which is within a send's default timeout of a minute.
_EXPLAIN_EVERY = 12


class Mismatch(Struct, frozen=True):
    """The latest refusal of a peer for its link version."""

    version: int
    at_s: float
    is_news: bool = True  # False if the refusal before it was for the same version.
    retries: int = 0  # How many attempts have followed each other with no break.

    @classmethod
    def after(cls, last: "Mismatch | None", version: int, now_s: float) -> "Mismatch":
        if last is None or last.version != version:
            return cls(version, now_s)
        retries = last.retries + 1 if last._is_recent(now_s) else 0
        return cls(version, now_s, is_news=False, retries=retries)

    def needs_explaining(self, now_s: float) -> bool:
        """Whether our next `Hello` should carry a refusal that a peer of link version 1 can read.

        That version logs every reason that it is given, so most attempts get none. But it forgets
        the reason when it restarts, so some must.
        """
        return not self._is_recent(now_s) or self.retries % _EXPLAIN_EVERY == 0

    def _is_recent(self, now_s: float) -> bool:
        return now_s - self.at_s < 2 * RETRY_S


def explain(name: str, peer: str, peer_version: int) -> tuple[str, str]:
    """Returns the cause and the next step, in words that are the same at both ends."""
    (old, older), (new, newer) = sorted([(messages.VERSION, name), (peer_version, peer)])
    cause = f"{older} speaks link version {old}, but {newer} speaks version {new}"
    return cause, f"Upgrade xfer on {older}, and restart it"
