"""For a dry run: have the sinks compare bytes, as the real run would, and change nothing.

The digests go in surveys, a bounded number of bytes at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from msgspec import structs

from xfer.base.coroutine_runner import Future
from xfer.base.ranges import Ranges
from xfer.formats.events import Surveyed, Waiting
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.formats.packet.survey_packet import Look, PieceLook
from xfer.origin.inputs.send.progress import SendProgress
from xfer.origin.inputs.send.sink_survey import Survey, Surveyor
from xfer.origin.originals import Original
from xfer.origin.ship.packing import ShipmentSettings

_SURVEY_BYTES = 8 * PAYLOAD_BYTES

_Piece = tuple[int, Look]  # With the number of its original.
_Read = Callable[[Callable[[], list[_Piece]]], Future[list[_Piece]]]  # In the send's read lane.


class DryRunComparison:
    """Finds which of a batch's originals differ from the sinks' copies."""

    def __init__(
        self,
        wanted: Mapping[str, Ranges],
        *,
        settings: ShipmentSettings,
        surveyor: Surveyor,
        progress: SendProgress,
    ) -> None:
        """`wanted` has the numbers of the originals that each sink is to compare."""
        self.differ = {sink: Ranges() for sink in wanted}
        self.refused = {sink: Ranges() for sink in wanted}
        self.unanswered: list[str] = []
        self.is_over = False
        self._wanted = {sink: numbers for sink, numbers in wanted.items() if numbers}
        self._settings, self._surveyor, self._progress = settings, surveyor, progress

    async def run(self, originals: list[Original], read: _Read) -> None:
        numbers = sorted({number for each in self._wanted.values() for number in each})
        unread = (piece for n in numbers for piece in self._pieces_of(n, originals[n]))
        while (pieces := await read(partial(_next_survey, unread))) and self._wanted:
            await self._ask(pieces)
        self.is_over = True

    def stop_waiting_for(self, sink: str) -> None:
        self._wanted.pop(sink, None)
        if sink in self.unanswered:
            self._surveyor.withdraw(self._survey, sink)
            self._heard_from(sink)

    def _pieces_of(self, number: int, original: Original) -> Iterator[_Piece]:
        algorithm = ALGORITHMS[self._settings.algorithm]
        for offset in range(0, max(1, original.size), PAYLOAD_BYTES):
            if all(number in self.differ[sink] for sink in list(self._wanted)):
                return
            length = min(PAYLOAD_BYTES, original.size - offset)
            digest = original.read_digest(algorithm, offset, length)
            entry = PieceLook(*structs.astuple(original.survey_entry()))
            entry.piece = offset // PAYLOAD_BYTES
            entry.digest = digest or b"?"  # What cannot be read matches nothing.
            yield number, entry

    def _ask(self, pieces: list[_Piece]) -> Future[None]:
        self.unanswered = list(self._wanted)
        self._answered: Future[None] = Future()
        entries, on_answer = [entry for _, entry in pieces], partial(self._on_answer, pieces)
        self._survey: Survey = self._surveyor.ask(
            self._settings, tuple(self.unanswered), entries=entries, on_answer=on_answer
        )
        return self._answered

    def _on_answer(self, pieces: list[_Piece], sink: str, answer: Surveyed | Waiting) -> None:
        if isinstance(answer, Waiting):
            self._progress.troubled(sink, answer.reason)
            return
        self._progress.progressed(sink, 0)
        asked = Ranges.below(len(pieces))
        self.differ[sink] |= Ranges(pieces[n][0] for n in answer.lacks & asked) & self._wanted[sink]
        self.refused[sink] |= Ranges(pieces[n][0] for n in answer.refuses & asked)
        self._heard_from(sink)

    def _heard_from(self, sink: str) -> None:
        self.unanswered.remove(sink)
        if not self.unanswered:
            self._answered.give(None)


def _next_survey(unread: Iterator[_Piece]) -> list[_Piece]:
    pieces, size = [], 0
    for piece in unread:
        pieces.append(piece)
        if (size := size + min(piece[1].size, PAYLOAD_BYTES)) >= _SURVEY_BYTES:
            break
    return pieces
