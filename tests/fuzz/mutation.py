"""Small changes to valid input, biased toward what breaks parsers."""

import re

from hypothesis import settings
from hypothesis import strategies as st

many = settings(max_examples=3 * settings().max_examples)  # For tests that touch no disk.
EDGES = [0, 1, 2, 9, 10, 11, 255, 1 << 16, 1 << 31, 1 << 40, (1 << 63) - 1, 1 << 63, (1 << 64) - 1]
_PIECES = [
    *(bytes([byte]) for byte in b'\0\n\r\x1b\x7f\x80\xc3\xff "%+,-./:=\\'),
    *(b"%d" % number for number in [*EDGES, -1, 10**30]),
    *b"\r\n|\r\n |\r\n\r\n|..|%00|%2F|\\x|\\x0a|null|1e9|nan|META-INF/|PK\1\2|PK\6\7".split(b"|"),
    "\u202e".encode(),
    "\u0663".encode(),  # A digit, to `int` and to some patterns.
    b"9" * 5000,
]
# Where, how much is cut out, and what is put in. None puts in what was cut out, twice.
_edits = st.tuples(
    st.integers(0, 1 << 16),
    st.booleans(),
    st.integers(0, 3),
    st.sampled_from(_PIECES) | st.binary(max_size=4) | st.none(),
)
edits = st.lists(_edits, min_size=1, max_size=3)


def mutated(data, edits):
    for place, by_words, count, new in edits:
        parts = re.findall(rb"\w+|\W" if by_words else rb"(?s).", data)
        at = place * 7919 % (len(parts) + 1)  # Hypothesis favours small numbers.
        parts[at : at + count] = parts[at : at + count] * 2 if new is None else [new]
        data = b"".join(parts)
    return data
