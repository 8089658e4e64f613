import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bus import log_lines
from bus.errors import BusError
from bus.log_lines import Line

values = st.binary() | st.text().map(str.encode)
words = st.from_regex(r"[a-z][a-z_]{0,8}", fullmatch=True)


@given(st.integers(0, 1 << 55), words, st.dictionaries(words, values))
def test_any_line_comes_back_the_same(utc_us, verb, fields):
    line = Line(log_lines.timestamp(utc_us), "summit", verb, fields)
    assert log_lines.parse(str(line)) == line


@given(values)
def test_no_value_breaks_a_line_or_drives_a_terminal(value):
    quoted = log_lines.quote(value)
    assert len(quoted.splitlines()) == 1
    assert not re.search(rb"[\x00-\x1f\x7f]|\xc2[\x80-\x9f]|\xe2\x80\xae", quoted.encode())


def test_readable_text_stays_readable():
    assert log_lines.quote(b"night1/a.fits") == "night1/a.fits"
    assert log_lines.quote("café 1\n".encode() + b"\xe9") == r'"café 1\n\xe9"'


@given(st.text())
def test_other_text_is_refused_cleanly(text):
    with pytest.raises(BusError):
        log_lines.parse(f'2027-01-01T00:00:00.000000Z summit file a="{text}\\')
