"""Turn the condition of `[? ... ?]` into an SQL expression, with every value a bound parameter.

Types are checked here, because SQLite would accept comparisons that PostgreSQL refuses.
"""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sql
from msgspec import Struct

from xfer.base.errors import UsageError
from xfer.catalog.database import schema
from xfer.catalog.language import recordset, times, values
from xfer.catalog.language.model import INTEGER_BITS, NAME, SLOTTED, Keyword, Series, Value
from xfer.catalog.language.slots import slots_of

Expression = sql.ColumnElement[Any]

_TOKEN = re.compile(
    rf"""\s*({recordset.QUOTED}|"\w+"|\$\([^)]*\)|{NAME.pattern}|(?![+-])"""
    rf"""(?ai:{values.NUMBER.pattern.removeprefix("(?ai)")})|[<>!=]=|<>|[-+*/%&|<>=(),])"""
)
_MAX_OPERATORS, _MAX_DEPTH = 200, 16
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC = (("&", "|"), ("+", "-"), ("*", "/", "%"))  # By precedence, lowest first.
_NUMBERS = ("integer", "real")


class _Term(Struct):
    """A parsed part of a condition."""

    sql: Expression
    type: str  # "integer", "real", "string" or "truth".
    key: Keyword | None = None  # Set if the term is a bare keyword.
    literal: str | None = None  # The text of a term that is a bare number or string.
    number: float | None = None  # The value of a term that is a bare number or time.


def bound(value: Value) -> Expression:
    """Return the value as a bound SQL parameter."""
    if isinstance(value, int) and not -1 << 63 <= value < 1 << 63:
        raise UsageError(f"{value} does not fit in 64 bits")
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError("a number is too large")
    type = "string" if isinstance(value, str) else "int" if isinstance(value, int) else "double"
    return sql.literal(value, schema.sql_type(type))


def column_of(series: Series, table: sql.Table, key: Keyword) -> Expression:
    if key.link:
        target = series.link(key.link).target
        raise UsageError(f"{key.name} is inherited, so it cannot select records. Query {target}")
    if key.scope == "constant":
        return sql.literal(key.default, schema.sql_type(key.type))
    return table.c[schema.column_name("keyword", key.name)]


def parse(text: str, series: Series, table: sql.Table, is_sqlite: bool) -> Expression:
    try:
        return _Parser(text, series, table, is_sqlite).whole()
    except UsageError as error:
        raise UsageError(f"in the condition {text[:60]!r}: {error}") from None


class _Parser:
    """A recursive-descent parser. `_left` holds the unread tokens, with the next one last."""

    def __init__(self, text: str, series: Series, table: sql.Table, is_sqlite: bool) -> None:
        self._series, self._table, self._is_sqlite = series, table, is_sqlite
        tokens, at = [], 0
        while match := _TOKEN.match(text, at):
            tokens.append(match[1])
            at = match.end()
        if text[at:].strip():
            raise UsageError(f"{text[at:].strip()[:20]!r} cannot be read")
        operators = ("and", "or", "not", *"&|+-*/%")
        if sum(token.lower() in operators for token in tokens) > _MAX_OPERATORS:
            raise UsageError(f"it may have {_MAX_OPERATORS} operators. For many values use IN")
        self._left, self._depth = ["", *reversed(tokens)], 0

    def whole(self) -> Expression:
        term = self._or()
        if self._left[-1]:
            raise UsageError(f"{self._left[-1][:20]!r} is not expected there")
        return _of_type(term, "truth").sql

    def _accept(self, *words: str) -> str:
        return self._left.pop().lower() if self._left[-1].lower() in words else ""

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            raise UsageError(f"{word.upper()!r} is missing")

    def _deeper(self, parse: Callable[[], _Term]) -> _Term:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise UsageError(f"it may be nested {_MAX_DEPTH} deep")
        term = parse()
        self._depth -= 1
        return term

    def _or(self) -> _Term:
        return self._joined("or", sql.or_, lambda: self._joined("and", sql.and_, self._not))

    def _joined(self, word: str, join: Callable[..., Any], parse: Callable[[], _Term]) -> _Term:
        terms = [parse()]
        while self._accept(word):
            terms.append(parse())
        if len(terms) == 1:
            return terms[0]
        return _Term(join(*(_of_type(term, "truth").sql for term in terms)), "truth")

    def _not(self) -> _Term:
        if self._accept("not"):
            return _Term(sql.not_(_of_type(self._deeper(self._not), "truth").sql), "truth")
        return self._comparison()

    def _comparison(self) -> _Term:
        left = self._arithmetic()
        if word := self._accept(*_COMPARISONS):
            right = self._arithmetic()
            return _Term(self._compared(word, left, right), "truth")
        is_null_test, is_negated = self._accept("is"), self._accept("not")
        test: Expression
        if is_null_test:
            self._expect("null")
            test = left.sql == "" if left.type == "string" else left.sql.is_(None)
        elif self._accept("between"):
            low = self._arithmetic()
            self._expect("and")
            high = self._arithmetic()
            test = sql.and_(self._compared(">=", left, low), self._compared("<=", left, high))
        elif self._accept("in"):
            test = self._among(left)
        elif self._accept("like"):
            test = self._like(_of_type(left, "string"), _of_type(self._atom(), "string"))
        elif is_negated:
            raise UsageError("BETWEEN, IN or LIKE must follow NOT")
        else:
            return left
        return _Term(sql.not_(test) if is_negated else test, "truth")

    def _compared(self, word: str, left: _Term, right: _Term) -> Expression:
        left, right = _converted_for(left, right), _converted_for(right, left)
        if right.key and not left.key:
            word, left, right = word.translate(str.maketrans("<>", "><")), right, left
        compare = _COMPARISONS[word.replace("><", "<>")]
        _alike(left, right)
        key, number = left.key, right.number
        bits = INTEGER_BITS.get(key.type) if key else None
        is_missing = bits and number == -1 << bits - 1 and compare in (operator.eq, operator.ne)
        test: Expression = compare(left.sql, None if is_missing else right.sql)
        if key and key.scope in SLOTTED and number is not None and compare is not operator.ne:
            # Add a test of the slot number. It is implied by the first test, but lets the database
            # use its index of the slots.
            with suppress(UsageError):
                (slot,) = slots_of(self._series, key).indexes([number])
                index = self._table.c[schema.column_name("keyword", f"{key.name}_index")]
                return sql.and_(test, _COMPARISONS[f"{word[0]}="](index, bound(slot)))
        return test

    def _among(self, left: _Term) -> Expression:
        self._expect("(")
        choices = [_converted_for(self._arithmetic(), left)]
        while self._accept(","):
            choices.append(_converted_for(self._arithmetic(), left))
        self._expect(")")
        return left.sql.in_([_alike(left, choice).sql for choice in choices])

    def _like(self, left: _Term, pattern: _Term) -> Expression:
        if pattern.literal is None:
            raise UsageError("LIKE takes a pattern in quotes")
        if not self._is_sqlite:
            return left.sql.like(bound(pattern.literal.replace("\\", "\\\\")))
        # SQLite's LIKE ignores case, so use GLOB.
        glob = {"%": "*", "_": "?", "*": "[*]", "?": "[?]", "[": "[[]"}
        return left.sql.bool_op("GLOB")(bound(pattern.literal.translate(str.maketrans(glob))))

    def _arithmetic(self, level: int = 0) -> _Term:
        if level == len(_ARITHMETIC):
            return self._atom()
        left = self._arithmetic(level + 1)
        for _ in range(_MAX_DEPTH * 2):
            if not (word := self._accept(*_ARITHMETIC[level])):
                return left
            allowed = ("integer",) if word in "&|%" else _NUMBERS
            right = _of_type(self._arithmetic(level + 1), *allowed)
            type = "real" if "real" in (_of_type(left, *allowed).type, right.type) else "integer"
            # Make a division by zero NULL, as it is in SQLite. PostgreSQL would fail.
            operand = sql.func.nullif(right.sql, 0) if word in "/%" else right.sql
            left = _Term(sql.Grouping(left.sql.op(word)(operand)), type)
        raise UsageError("a sum or a product has too many terms")

    def _atom(self) -> _Term:
        if not (token := self._left[-1]):
            raise UsageError("it ends too soon")
        self._left.pop()
        if token in "+-":
            if values.NUMBER.fullmatch(self._left[-1]):
                return _number(token + self._left.pop())
            term = _of_type(self._deeper(self._atom), *_NUMBERS)
            return _Term(sql.Grouping(-term.sql if token == "-" else term.sql), term.type)
        if token == "(" or (token.lower() == "abs" and self._accept("(")):
            term = self._deeper(self._or)
            self._expect(")")
            if token == "(":
                return term
            return _Term(sql.func.abs(_of_type(term, *_NUMBERS).sql), term.type)
        if token.startswith("'"):
            text = recordset.unquoted(token)
            return _Term(bound(text), "string", literal=text)
        if token.startswith("$"):
            seconds = times.parse(token[2:-1].strip())
            return _Term(bound(seconds), "real", number=seconds)
        if values.NUMBER.fullmatch(token):
            return _number(token)
        if not NAME.fullmatch(name := token.strip('"')):
            raise UsageError(f"{token!r} is not expected there")
        if name.lower() in ("recnum", "sunum"):
            return _Term(self._table.c[name.lower()], "integer")
        key = self._series.keyword(name)
        type = "integer" if key.type in INTEGER_BITS else "real"
        column = column_of(self._series, self._table, key)
        return _Term(column, "string" if key.type == "string" else type, key)


def _number(text: str) -> _Term:
    number = values.parse_number(text)
    if "x" in text.lower() and number >= 1 << 63:
        number -= 1 << 64
    type = "integer" if isinstance(number, int) else "real"
    return _Term(bound(number), type, literal=text, number=number)


def _of_type(term: _Term, *types: str) -> _Term:
    if term.type not in types:
        names = {"integer": "an integer", "real": "a number", "string": "text", "truth": "a test"}
        found = f"{term.key.name}, which is " if term.key else ""
        raise UsageError(f"{names[types[-1]]} is needed in place of {found}{names[term.type]}")
    return term


def _alike(left: _Term, right: _Term) -> _Term:
    """Return `right`, having checked that it can be compared with `left`."""
    kinds = _NUMBERS if _of_type(left, "string", *_NUMBERS).type in _NUMBERS else ("string",)
    return _of_type(right, *kinds)


def _converted_for(term: _Term, other: _Term) -> _Term:
    """Convert a literal to the type of the keyword that it is compared with.

    This matters for a time in quotes, and for a bit pattern in hexadecimal.
    """
    if term.literal is None or not other.key:
        return term
    is_time = term.type == "string" and values.is_moment(other.key)
    is_bits = term.type == other.type == "integer" and "x" in term.literal.lower()
    if is_time or is_bits:
        value = values.convert(other.key, term.literal)
        if value is None and is_bits:
            return _number(str(-1 << INTEGER_BITS[other.key.type] - 1))
        assert not isinstance(value, str)
        return _Term(bound(value), other.type, number=value)
    return term
