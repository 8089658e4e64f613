"""For a dry run: have the sinks compare bytes, as the real run would, and change nothing.

The digests go in surveys, a bounded number of bytes at a time.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from msgspec import structs

from xfer.base.actions import Emit, Work
from xfer.base.ranges import Ranges
from xfer.formats.events import Surveyed, Waiting
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.formats.packet.survey import Look, PieceLook
from xfer.fs import durable
from xfer.origin.inputs.send.progress import SendProgress
from xfer.origin.inputs.send.surveyor import Survey, Surveyor
from xfer.origin.originals import Original
from xfer.origin.ship.packing import ShipmentSettings

_SURVEY_BYTES = 8 * PAYLOAD_BYTES

_Piece = tuple[int, Look]  # With the number of its original.


class DryRunComparison:
    """Finds which of a batch's originals differ from the sinks' copies."""

    def __init__(
        self,
        originals: list[Original],
        wanted: Mapping[str, Ranges],
        *,
        terms: ShipmentSettings,
        surveyor: Surveyor,
        account: SendProgress,
        emit: Emit,
        then: Callable[[], None],
    ) -> None:
        """`wanted` has the numbers of the originals that each sink is to compare."""
        self.differ = {sink: Ranges() for sink in wanted}
        self.refused = {sink: Ranges() for sink in wanted}
        self.unanswered: list[str] = []
        self.is_over = False
        self._wanted = {sink: numbers for sink, numbers in wanted.items() if numbers}
        self._terms, self._surveyor, self._account = terms, surveyor, account
        self._emit, self._then = emit, then
        numbers = sorted({number for each in wanted.values() for number in each})
        self._pieces = (piece for n in numbers for piece in self._pieces_of(n, originals[n]))
        self._read_next()

    def do_without(self, sink: str) -> None:
        self._wanted.pop(sink, None)
        if sink in self.unanswered:
            self._surveyor.withdraw(self._survey, sink)
            self._heard_from(sink)

    def _read_next(self) -> None:
        self._emit(Work(self._terms.lane, self._next_pieces, self._ask))

    def _next_pieces(self) -> list[_Piece]:
        """In a worker."""
        pieces, size = [], 0
        for piece in self._pieces:
            pieces.append(piece)
            if (size := size + min(piece[1].size, PAYLOAD_BYTES)) >= _SURVEY_BYTES:
                break
        return pieces

    def _pieces_of(self, number: int, original: Original) -> Iterator[_Piece]:
        algorithm = ALGORITHMS[self._terms.algorithm]
        for offset in range(0, max(1, original.size), PAYLOAD_BYTES):
            if all(number in self.differ[sink] for sink in list(self._wanted)):
                return
            digest = None
            with suppress(OSError):
                if original.kind == "symlink":
                    digest = algorithm.of(os.readlink(original.source))
                else:
                    with durable.opened(original.source, durable.READ) as fd:
                        length = min(PAYLOAD_BYTES, original.size - offset)
                        digest = algorithm.of_file(fd, offset, length)
            # What cannot be read matches nothing.
            look = structs.astuple(original.look())
            yield (
                number,
                structs.replace(
                    PieceLook(*look), digest=digest or b"?", piece=offset // PAYLOAD_BYTES
                ),
            )

    def _ask(self, pieces: list[_Piece]) -> None:
        self.unanswered = list(self._wanted) if pieces else []
        if self.unanswered:
            looks, on_answer = [look for _, look in pieces], partial(self._on_answer, pieces)
            self._survey: Survey = self._surveyor.ask(
                self._terms, tuple(self.unanswered), lambda: looks, on_answer
            )
        else:
            self.is_over = True
            self._then()

    def _on_answer(self, pieces: list[_Piece], sink: str, answer: Surveyed | Waiting) -> None:
        if isinstance(answer, Waiting):
            self._account.troubled(sink, answer.reason)
            return
        self._account.progressed(sink, 0)
        asked = Ranges.below(len(pieces))
        self.differ[sink] |= Ranges(pieces[n][0] for n in answer.lacks & asked) & self._wanted[sink]
        self.refused[sink] |= Ranges(pieces[n][0] for n in answer.refuses & asked)
        self._heard_from(sink)

    def _heard_from(self, sink: str) -> None:
        self.unanswered.remove(sink)
        if not self.unanswered:
            self._read_next()
