"""Read TOML tables so that every mistake is reported with its line and a likely fix."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from xfer.base.errors import EXPECTED, UsageError

T = TypeVar("T")
D = TypeVar("D")
_Values = dict[str, Any]


class Table:
    """One TOML table. Reading it adds to a shared list of mistakes, instead of raising.

    `source` is the text of the whole file. `title` is the table's heading, and `nth` counts earlier
    tables with the same heading.
    """

    def __init__(
        self, values: _Values, source: str, mistakes: list[str], title: str = "", nth: int = 0
    ) -> None:
        self.values, self.source, self.mistakes = values, source, mistakes
        self._title, self._nth = title, nth
        self._known: list[str] = []

    def take(self, key: str, parse: Callable[[Any], T], default: D) -> T | D:
        """Return the key's parsed value, or the default if the key is absent or has a mistake."""
        self._known.append(key)
        try:
            return parse(self.values[key]) if key in self.values else default
        except EXPECTED as error:
            self.complain(key, str(error))
            return default

    def require(self, key: str, example: str) -> None:
        from difflib import get_close_matches

        # If a key with a similar spelling is present, `finish` reports that one instead.
        if not get_close_matches(key, map(str.lower, self.values), 1, 0.75):
            self.complain("", f"`{key}` is missing. Add a line like: {key} = {example}")

    def child(self, values: _Values, title: str, nth: int = 0) -> "Table":
        return Table(values, self.source, self.mistakes, title, nth)

    def table(self, key: str) -> "Table":
        def parse(value: object) -> _Values:
            if not isinstance(value, dict):
                raise UsageError(f"write it as a table [{key}]")
            return value

        return self.child(self.take(key, parse, {}), f"[{key}]")

    def named_tables(self, key: str) -> dict[str, "Table"]:
        def parse(value: object) -> dict[str, Table]:
            if not isinstance(value, dict) or not all(isinstance(v, dict) for v in value.values()):
                raise UsageError(f"write a table [{key}.NAME] for each")
            return {name: self.child(each, f"[{key}.{name}]") for name, each in value.items()}

        return self.take(key, parse, {})

    def listed_tables(self, key: str) -> list["Table"]:
        def parse(value: object) -> list[Table]:
            if not isinstance(value, list) or not all(isinstance(v, dict) for v in value):
                raise UsageError(f"write it as [[{key}]], with double brackets")
            return [self.child(each, f"[[{key}]]", nth) for nth, each in enumerate(value)]

        return self.take(key, parse, [])

    def finish(self, top_keys: Iterable[str] = ()) -> None:
        """Report each key that was never taken. Those in `top_keys` are reported as misplaced."""
        for key in (key for key in self.values if key not in self._known):
            if key in top_keys:
                self.complain(key, "this key belongs at the top of the file, before any table")
            else:
                self.complain(key, f"unknown key. {suggestion(key, self._known)}")

    def complain(self, key: str, text: str) -> None:
        line = self._line_of(key)
        place = [f"line {line}" if line else "", self._title, key]
        where = ", ".join(filter(None, place))
        self.mistakes.append(f"{where}{': ' if where else ''}{text.rstrip('.')}".replace("?.", "?"))

    def _line_of(self, key: str) -> int | None:
        """Search the text for the table's heading and then the key. tomllib gives no lines."""
        lines = [re.sub(r"""[\s"']""", "", line) for line in self.source.split("\n")]
        headings = [n for n, line in enumerate(lines) if line.startswith(self._title)]
        if len(headings) <= self._nth:
            return None
        start = headings[self._nth]
        forms = (f"{key}=", f"{key}.", f"[{key}]", f"[{key}.", f"[[{key}]]")
        found = (n for n in range(start, len(lines)) if key and lines[n].startswith(forms))
        return next(found, start) + 1 if key or self._title else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    lowered = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word.lower(), lowered, 1):
        return f"Did you mean `{lowered[close[0]]}`?"
    return f"Choose from: {', '.join(lowered.values())}" if lowered else "There is none yet"


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError(f"{value!r} is not a usable string. Write some text in double quotes")
    return value.strip()


def file_name(value: object) -> str:
    """Read a path or a pattern. If the locale cannot encode it, its UTF-8 bytes are used."""
    try:
        return os.fsdecode(os.fsencode(text(value)))
    except UnicodeEncodeError:
        return os.fsdecode(text(value).encode())


def quantity(value: object) -> str:
    """Return a size or a duration as text, even if the TOML gives a bare number."""
    return str(value) if type(value) in (int, float) else text(value)


def texts(value: object) -> tuple[str, ...]:
    """Read one text or a list of them, and drop repeats."""
    return tuple(dict.fromkeys(map(text, value if isinstance(value, list) else [value])))


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{value!r} is not true or false. Write one of those, without quotes")
    return value


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if text(value).lower() not in choices:
            raise UsageError(f"{value!r} is not known. {suggestion(text(value), choices)}")
        return text(value).lower()

    return parse
