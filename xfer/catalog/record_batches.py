"""Check new records, and turn them into a `RecordBatch`. The checks go by column, for speed."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from operator import itemgetter
from pathlib import Path
from typing import Any

from xfer.api.arguments import AnyPath
from xfer.api.errors import as_xfer_errors
from xfer.base.errors import UsageError, show
from xfer.catalog.interfaces import RecordBatch, SegmentFile, add_file
from xfer.catalog.language import recordset, values
from xfer.catalog.language.model import SLOTTED, Keyword, Series
from xfer.catalog.language.slots import slots_of

_INDEXED_BYTES = 2048  # PostgreSQL cannot index a much longer value.


@dataclass(frozen=True)
class New:
    """A record to add. A link is a `Record`, a record number, or a record set of one record."""

    keywords: Mapping[str, object] = field(default_factory=dict)
    segments: Mapping[str, AnyPath] = field(default_factory=dict)
    links: Mapping[str, object] = field(default_factory=dict)


@as_xfer_errors()
def batch_of(series: Series, records: list[Any]) -> RecordBatch:
    """Check the records, each of which is a `New` or a mapping of keywords, and batch them."""
    batch = RecordBatch(series.name, len(records))
    if New in set(map(type, records)):
        records = [each if isinstance(each, New) else New(each) for each in records]
        if any(each.segments for each in records):
            batch.files = [_files(series, each.segments) for each in records]
        for at, each in enumerate(records):
            for name, target in each.links.items():
                link = series.link(name)
                if link.kind == "query":
                    raise UsageError(f"{link.name} is a query link, which finds its own record")
                if link.name not in batch.links:
                    batch.links[link.name] = [None] * batch.count
                if isinstance(target, Integral):
                    target = recordset.by_number(link.target, int(target))
                batch.links[link.name][at] = str(target or "")
        records = [each.keywords for each in records]
    for key, column in _columns(series, records):
        if key.link or key.scope == "index":
            source = key.link or "its key"
            raise UsageError(f"{key.name} follows from {source}, and cannot be given")
        column = values.convert_all(key, column)
        if key.scope != "constant":
            batch.keywords[key.name] = column
        elif set(column) != {key.default}:
            raise UsageError(f"{key.name} is {values.text(key, key.default)} in the whole series")
    _check_keys(series, batch)
    return batch


def _columns(
    series: Series, records: list[Mapping[str, object]]
) -> list[tuple[Keyword, list[Any]]]:
    keys = {key.name.lower(): key for key in series.keywords}

    def named(record: Mapping[str, object]) -> list[Keyword]:
        found = [keys.get(name.lower()) or series.keyword(name) for name in record]
        if len({key.name for key in found}) < len(found):
            twice = next(key for key in found if found.count(key) > 1)
            raise UsageError(f"{twice.name} is given twice")
        return found

    if len(set(map(len, records))) == 1:
        with suppress(KeyError):  # The fast path: usually all records name the same keywords.
            given = [list(map(itemgetter(name), records)) for name in records[0]]
            return list(zip(named(records[0]), given, strict=True))
    columns: dict[str, list[Any]] = {}
    for at, record in enumerate(records):
        for key, value in zip(named(record), record.values(), strict=True):
            if key.name not in columns:
                columns[key.name] = [key.default] * len(records)
            columns[key.name][at] = value
    return [(keys[name.lower()], column) for name, column in columns.items()]


def _check_keys(series: Series, batch: RecordBatch) -> None:
    """Check the prime and indexed keys, and add the slot numbers of slotted keys to the batch."""
    primes = list(map(series.keyword, series.prime_keys))
    for key in primes:
        column = batch.column(key)
        if ("" if key.type == "string" else None) in column:
            # All records that lack the value would be versions of one record, and hide each other.
            raise UsageError(f"the prime key {key.name} needs a value")
        if key.scope in SLOTTED:
            batch.keywords[f"{key.name}_index"] = slots_of(series, key).indexes(column)
    for indexed in (primes, *([series.keyword(name)] for name in series.indexed)):
        strings = [key for key in indexed if key.type == "string"]
        for key in strings:
            limit = _INDEXED_BYTES // len(strings)
            if max(map(len, map(str.encode, batch.keywords.get(key.name, [""])))) > limit:
                raise UsageError(f"{key.name} is indexed, so it may be {limit} bytes long")


def _files(series: Series, given: Mapping[str, AnyPath]) -> list[SegmentFile]:
    files: list[SegmentFile] = []
    for segment, path in zip(map(series.segment, given), given.values(), strict=True):
        if segment.link:
            reason = f"{segment.name} comes by the link {segment.link}"
            raise UsageError(f"{reason}, and cannot be given")
        if any(file.segment == segment.name for file in files):
            raise UsageError(f"{segment.name} is given twice")
        source = Path(os.fsdecode(path))
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(f"{show(source)} is not a regular file")
        add_file(files, segment.name, bytes(source.absolute()))
    return files
