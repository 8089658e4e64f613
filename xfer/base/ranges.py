"""A set of packet or file numbers, stored as ranges such as `0-59,64`.

Its memory grows with the number of gaps, and not with the number of members.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

_SPAN = re.compile(r"([0-9]{1,15})(?:-([0-9]{1,15}))?")


class Ranges:
    """A mutable set of non-negative integers. `str` and `parse` convert it to and from text."""

    __slots__ = ("_edges",)

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self._edges: list[int] = []  # Start, end, start, end, ... with ends excluded.
        for number in sorted(numbers):
            if self._edges and number <= self._edges[-1]:
                self._edges[-1] = number + 1
            else:
                self._edges += (number, number + 1)

    @classmethod
    def below(cls, count: int) -> "Ranges":
        ranges = cls()
        ranges._edges = [0, count] if count else []
        return ranges

    @classmethod
    def parse(cls, text: str) -> "Ranges":
        ranges = cls()
        # Sort first, so that each span is appended. Inserting one would shift all the later edges.
        for start, end in sorted(map(_span, text.split(",")) if text else ()):
            ranges._set(start, end, True)
        return ranges

    def __str__(self) -> str:
        return ",".join(f"{a}" if b == a + 1 else f"{a}-{b - 1}" for a, b in self._spans())

    def __repr__(self) -> str:
        return f"Ranges.parse({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self._edges == other._edges

    def __contains__(self, number: int) -> bool:
        return bisect_right(self._edges, number) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        for start, end in self._spans():
            yield from range(start, end)

    def __len__(self) -> int:
        return sum(end - start for start, end in self._spans())

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __or__(self, other: "Ranges") -> "Ranges":
        return self._with(other, True)

    def __sub__(self, other: "Ranges") -> "Ranges":
        return self._with(other, False)

    def __and__(self, other: "Ranges") -> "Ranges":
        return self - (self - other)

    def copy(self) -> "Ranges":
        return self | Ranges()

    def first(self) -> int:
        return self._edges[0]

    def add(self, number: int) -> None:
        self._set(number, number + 1, True)

    def discard(self, number: int) -> None:
        self._set(number, number + 1, False)

    def _spans(self) -> Iterator[tuple[int, int]]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def _with(self, other: "Ranges", present: bool) -> "Ranges":
        """Return the union with `other` or, if not `present`, the difference.

        The edges are copied only as far as each span reaches, so that `_set` changes only the end
        of the list, and the whole takes linear time.
        """
        result, copied = Ranges(), 0
        for start, end in other._spans():
            reached = bisect_right(self._edges, end, copied)
            result._edges += self._edges[copied:reached]
            result._set(start, end, present)
            copied = reached
        result._edges += self._edges[copied:]
        return result

    def _set(self, start: int, end: int, present: bool) -> None:
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
        self._edges[low:high] = [e for e, at in ((start, low), (end, high)) if at % 2 != present]


def _span(text: str) -> tuple[int, int]:
    match = _SPAN.fullmatch(text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ValueError(f"{text[:40]!r} is not a range")
    return int(match[1]), int(match[2] or match[1]) + 1
