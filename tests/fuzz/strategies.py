"""Events of every verb, with values that are well typed and often absurd."""

from hypothesis import strategies as st
from msgspec import structs

from tests.fuzz.mutation import EDGES
from xfer.base.ranges import Ranges
from xfer.formats import events

_RANGES = ["", "0", "1", "0-1", "0,2-5", "0-999999999999999", "999999999999999"]
_WORDS = ["", "xxh3", "md5", "..", "a/b", "é", "777", "9" * 5000, "site:" + "9" * 5000]


def any_event(names, words=(), kinds=None, **fixed):
    """`names` are of nodes, and `fixed` gives strategies for keys such as `shipment`."""
    ranges = st.sampled_from(_RANGES).map(Ranges.parse)
    texts = st.sampled_from([*names, *words, *_WORDS])
    values = {
        bytes: st.sampled_from([b"", b"a", b"/", b"../a", b"\0", b'\xff\n"\\', b"a" * 5000]),
        str: texts,
        int: st.sampled_from([-(1 << 63), -1, *(n for n in EDGES if n < 1 << 63)]),
        bool: st.booleans(),
        events.Names: st.lists(st.sampled_from(names) | texts.filter(bool), max_size=2).map(tuple),
        Ranges: ranges,
        events.RangesBySink: st.dictionaries(st.sampled_from(names), ranges, max_size=2),
    }

    def of(kind):
        keys = {True: {}, False: {}}
        for field in structs.fields(kind):
            keys[field.required][field.name] = fixed.get(field.name, values[field.type])
        return st.fixed_dictionaries(keys[True], optional=keys[False]).map(lambda v: kind(**v))

    return st.one_of([of(kind) for kind in kinds or events.VERBS.values()])
