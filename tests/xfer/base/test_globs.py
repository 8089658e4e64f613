import fnmatch

from hypothesis import given
from hypothesis import strategies as st

from xfer.base import globs

PARTS = ["a", "b", "é", "/", ".", "*", "?", "[ab]", "[!a]", "[]]", "[a-]", "\\", "\n"]
patterns = st.lists(st.sampled_from(PARTS), max_size=6).map("".join)
paths = st.text("abé/.]-\\\n", max_size=6)


@given(patterns, paths)
def test_plain_wildcards_mean_what_they_mean_to_fnmatch(pattern, path):
    expected = fnmatch.fnmatchcase(path, pattern)
    found = globs.matches(path.encode(), pattern.encode())
    assert found == expected or (found and "**/" in pattern)


def test_a_pattern_with_many_stars_is_decided():
    for star in ("*", "**", "/**/"):
        assert not globs.matcher([(star + "a") * 40 + "b"])(b"a/" * 500 + b"a" * 250)
