"""Turn the filters of a record set into an SQL query."""

import math
import re
from typing import Any

import sqlalchemy as sql

from xfer.base.errors import UsageError
from xfer.catalog.database import conditions, schema
from xfer.catalog.database.conditions import Expression, bound
from xfer.catalog.database.schema import SeriesTable
from xfer.catalog.language import recordset, values
from xfer.catalog.language.model import INTEGER_BITS, RECNUM, SLOTTED, Keyword, Value
from xfer.catalog.language.recordset import QUOTED, RecordSet
from xfer.catalog.language.slots import Slots, duration, slots_of
from xfer.catalog.language.times import TIME

_MAX_RANGES = 200
_ITEM = re.compile(rf"((?>{QUOTED}|[^',])*+),")
_SECONDS = re.compile(r"\$\(([^)]*)\)")
_INDEXES = re.compile(r"#(-?\d{1,19})?(?:(-) *#(-?\d{1,19})?|/(\d{1,18}))?(?:@(\d{1,18}))?")
_TAIL = re.compile(r"(?:-([^@]+)|/([^@]+))(?:@(.+))?")


class RecordSelection:
    """The records that a record set's filters select from one series."""

    def __init__(self, connection: sql.Connection, target: SeriesTable, chosen: RecordSet) -> None:
        series, table = target
        self._connection, self._series, self._table = connection, series, table
        self._identity = [self._column(key) for key in series.identity()]
        self._where: list[Expression] = []
        self._ranges = 0
        kinds = {each.kind for each in chosen.filters}
        if self._identity and ("?" in kinds or not kinds & {"!", ":"}):
            self._where.append(self._is_current())
        unnamed = list(series.prime_keys)
        for each in chosen.filters:
            if each.kind in ("?", "!"):
                is_sqlite = connection.dialect.name == "sqlite"
                self._where.append(conditions.parse(each.text, series, table, is_sqlite))
            elif each.kind == ":":
                self._keep(RECNUM, each.text)
            elif each.key:
                key = series.keyword(each.key)
                unnamed = [name for name in unnamed if name != key.name]
                self._keep(key, each.text or "''")
            elif unnamed:
                self._keep(series.keyword(unnamed.pop(0)), each.text)
            elif each.text:
                primes = ", ".join(series.prime_keys) or "none"
                raise UsageError(
                    f"no prime key is left for [{each.text[:40]}]. {series.name} has: {primes}"
                )

    def query(self, columns: list[str], n: int | None) -> sql.Select[Any]:
        """Build the SELECT, in prime key order. A negative `n` keeps the last records."""
        order = [*self._identity, self._table.c.recnum]
        query = sql.select(*(self._table.c[name] for name in columns))
        if n is None or n >= 0:
            return query.where(*self._where).order_by(*order).limit(n)
        last = sql.select(self._table.c.recnum).where(*self._where).correlate(None)
        last = last.order_by(*(column.desc() for column in order)).limit(-n)
        return query.where(self._table.c.recnum.in_(last)).order_by(*order)

    def _column(self, key: Keyword) -> Expression:
        if key is RECNUM:
            return self._table.c.recnum
        return conditions.column_of(self._series, self._table, key)

    def _is_current(self) -> Expression:
        """Return a test that the record is the newest version with its prime keys."""
        names = schema.identity_columns(self._series)
        # Name only the columns needed. Making an alias of the whole table would take longer than
        # running the query.
        newer = sql.table(self._table.name, *map(sql.column, (*names, "recnum"))).alias("newer")
        same = (newer.c[name] == self._table.c[name] for name in names)
        return ~sql.exists().where(*same, newer.c.recnum > self._table.c.recnum)

    def _keep(self, key: Keyword, text: str) -> None:
        """Narrow the selection by one filter: a comma-separated list of values and ranges."""
        if not text:
            return
        slots = slots_of(self._series, key) if key.scope in SLOTTED else None
        column = self._column(self._series.keyword(f"{key.name}_index") if slots else key)
        singles: list[Value] = []
        tests: list[Expression] = []
        for item in dict.fromkeys(map(str.strip, _ITEM.findall(f"{text},"))):
            try:
                found = self._item(key, slots, column, item)
            except UsageError as error:
                raise UsageError(f"in the filter [{item[:60]}]: {error}") from None
            if isinstance(found, sql.ColumnElement):
                tests.append(found)
            else:
                singles.append(found)
        self._ranges += len(tests)
        if self._ranges > _MAX_RANGES:
            raise UsageError(f"a record set may have {_MAX_RANGES} ranges")
        if singles:
            tests.append(column == bound(singles[0]) if len(singles) == 1 else column.in_(singles))
        self._where.append(sql.or_(*tests))

    def _item(self, key: Keyword, slots: Slots | None, column: Expression, item: str) -> Any:
        """Parse one item of a filter, into either a single value or an SQL test."""
        if not item:
            raise UsageError("a value is missing beside a comma")
        if item in ("^", "$", "#^", "#$"):
            return self._extreme(column, item.endswith("$"))
        if key.type == "string":
            if ends := re.fullmatch(rf"({QUOTED})\s*-\s*({QUOTED})", item):
                low, high = (bound(recordset.unquoted(end)) for end in ends.groups())
                return sql.and_(column >= low, column <= high)
            return recordset.unquoted(item) if re.fullmatch(QUOTED, item) else item
        if item.startswith("#"):
            if not (slots or key.type in INTEGER_BITS):
                raise UsageError(f"# counts slots, and {key.name} is not slotted")
            return self._indexes(column, item)
        if key is RECNUM:
            raise UsageError("write record numbers like [:#2] or [:#2-#4]")
        return _values(key, slots, column, item)

    def _indexes(self, column: Expression, item: str) -> Any:
        match = _INDEXES.fullmatch(item)
        if not match or not (match[1] or match[2]):
            raise UsageError("write it like #3, #3-#9, #3-#, #-#9 or #3/7, with @2 for every other")
        low, high, count, step = (match[at] and int(match[at]) for at in (1, 3, 4, 5))
        if not match[2] and count is None:
            bound(low)
            return low
        if low is None:
            low = self._extreme(column, False) or 0
        return _span(column, low, high if count is None else int(low) + int(count) - 1, step)

    def _extreme(self, column: Expression, is_last: bool) -> Any:
        """Return the least or greatest value among the records selected so far.

        The query runs at once. As a subquery, each would repeat all the earlier ones.
        """
        left = sql.select(column).select_from(self._table).where(*self._where, column.is_not(None))
        return self._connection.scalar(left.order_by(column.desc() if is_last else column).limit(1))


def _values(key: Keyword, slots: Slots | None, column: Expression, item: str) -> Any:
    """Parse a value `v`, or a range `a-b` or `a/length` with an optional `@step`."""

    def value(text: str) -> Any:
        text = seconds[1] if (seconds := _SECONDS.fullmatch(text.strip())) else text
        if (found := values.convert(key, text.strip("' "))) is None:
            raise UsageError(f"that is the missing value. Write [? {key.name} IS NULL ?]")
        return slots.indexes([found])[0] if slots else found

    def length(text: str) -> float:
        """Parse a range's length or step, in slots if the key is slotted."""
        if slots and text.strip().endswith("u"):
            found = values.parse_number(text.strip()[:-1])
        else:
            is_time = key.type == "time"
            bare_s = values.interval_s(key) or 1.0
            found = duration(text, bare_s) if is_time else values.parse_number(text.strip())
            found = round(found / slots.step, 9) if slots else found
        if not 0 < found < 1 << 62:
            raise UsageError(f"{text[:40]!r} must be above 0, and below 2**62")
        return found

    shape = TIME if values.is_moment(key) else values.NUMBER
    first = re.match(QUOTED, item) or _SECONDS.match(item) or shape.match(item)
    if not first or not (tail := _TAIL.fullmatch(item[first.end() :].strip())):
        return value(item)
    low, step = value(first[0]), length(tail[3]) if tail[3] else None
    if slots:
        high = value(tail[1]) if tail[1] else low + max(1, math.floor(length(tail[2]))) - 1
        return _span(column, low, high, step and max(1, math.floor(step + 0.5)))
    if key.type in INTEGER_BITS:
        if step and step != int(step):
            raise UsageError(f"{key.name} is an integer, so its step must be one")
        high = value(tail[1]) if tail[1] else low + math.ceil(length(tail[2])) - 1
        return _span(column, low, high, step and int(step))
    # A double holds decimals inexactly, so the range's end and its steps allow for rounding errors.
    if tail[1]:
        high = value(tail[1])
        test = column.between(bound(low), bound(high))
    else:
        high = low + length(tail[2])
        inside = max(low, high - 2 * math.ulp(max(abs(low), abs(high))))
        test = column.between(bound(low), bound(inside))
    if not step:
        return test
    offset, every = column - bound(low), bound(float(step))
    nearest = sql.func.round(offset.op("/", precedence=8)(every)) * every
    slack = 4 * math.ulp(max(abs(low), abs(high)))
    return sql.and_(test, sql.func.abs(offset - nearest) <= bound(slack))


def _span(column: Expression, low: Any, high: Any, step: Any) -> Expression:
    """Return a test for a range of integers that includes both ends."""
    tests = [column >= bound(low)]
    if high is not None:
        tests.append(column <= bound(min(high, (1 << 63) - 1)))
    if step == 0:
        raise UsageError("a step must be above 0")
    if step:
        tests.append((column - bound(low)) % bound(step) == bound(0))
    return sql.and_(*tests)
