"""Before Python 3.11.5, `(?:ab?c)*+` keeps what a failed repeat consumed (CPython's gh-106052).

Debian 12 has such a Python. An atomic group, as in `(?>ab?c)*+`, means the same and works.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?>|\)(?:[*+?]|\{[\d,]+\})\+|.")


def has_plain_possessive_group(line):
    opened = []
    for token in _TOKEN.findall(line):
        if token.startswith("("):
            opened.append(token)
        elif token.startswith(")"):
            is_atomic = bool(opened) and opened.pop() == "(?>"
            if token != ")" and not is_atomic:
                return True
    return False


def test_each_group_that_repeats_possessively_is_atomic():
    assert has_plain_possessive_group("(?:a(?>b)?c)*+")
    assert not has_plain_possessive_group("(?>a(?:[)]b)?c)*+")
    files = (file for top in ("bus", "cli", "xfer") for file in (ROOT / top).rglob("*.py"))
    lines = (line for file in files for line in file.read_text().splitlines() if "+" in line)
    assert list(filter(has_plain_possessive_group, lines)) == []
