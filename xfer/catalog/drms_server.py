"""Answer the read-only HTTP calls of the Python `drms` client.

An error is sent as HTTP 200 with `"status": 1` in the JSON, because the client hides the text of an
HTTP error.
"""

import asyncio
import json
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from bus.link.address import Address
from xfer.base.errors import EXPECTED, UsageError, cause
from xfer.catalog.api import Catalog
from xfer.catalog.language import recordset, values
from xfer.catalog.language.model import RECNUM, Keyword, RecordLink, Segment, Series, Value, find
from xfer.catalog.output_columns import Column, Columns
from xfer.observe.web.http_server import HttpError, HttpServer, Response

MAX_VALUES = 1_000_000  # A reply is arranged by column, so all of it must be held in memory.
_SIZE = "*size*"
_UNKNOWN = {"keyword": "Invalid KeyLink", "segment": "InvalidSegName", "link": "Invalid_Link"}

Reply = dict[str, Any]


def start(catalog: Catalog, address: Address) -> HttpServer:
    threads = ThreadPoolExecutor(4)

    async def answer(path: str, query: dict[str, str]) -> Response:
        if not (call := _CALLS.get(path.removeprefix("/cgi-bin/"))):
            advice = "Ask for /cgi-bin/show_series or /cgi-bin/jsoc_info."
            raise HttpError(HTTPStatus.NOT_FOUND, advice)
        return await asyncio.wrap_future(threads.submit(_reply, call, catalog, query))

    return HttpServer(address, answer, lambda: asyncio.sleep(0))


def _reply(call: Callable[..., Reply], catalog: Catalog, query: dict[str, str]) -> Response:
    try:
        reply = {"status": 0} | call(catalog, query)
    except EXPECTED as error:
        reply = {"status": 1, "error": cause(error)}
    # ASCII, because the client decodes the reply as Latin-1.
    return Response(json.dumps(reply).encode("ascii"))


def _show_series(catalog: Catalog, query: dict[str, str]) -> Reply:
    pattern = _pattern(query.get("filter", ""))
    names = []
    for series in map(catalog.describe, filter(pattern.search, catalog.series())):
        primes = ",".join(series.prime_keys)
        names.append({"name": series.name, "primekeys": primes, "note": series.description})
    return {"names": names}


def _pattern(text: str) -> re.Pattern[str]:
    """Compile a filter. Refuse one that could backtrack for hours, as `re` cannot be stopped."""
    repeats, choices = len(re.findall("[*+{]", text)), len(re.findall("[(?]", text))
    is_nested = re.search(r"\)[*+{]|\(\?[^:]", text)
    ways = (text.count("|") // max(1, choices) + 2) ** choices
    if len(text) > 200 or is_nested or ways * 20**repeats > 10_000:
        raise UsageError("the filter is too complex. Use fewer groups and repeats")
    try:
        return re.compile(text, re.IGNORECASE)
    except (re.error, OverflowError) as error:
        raise UsageError(f"the filter is not a regular expression: {error}") from None


def _jsoc_info(catalog: Catalog, query: dict[str, str]) -> Reply:
    chosen = Columns(catalog, query.get("ds", ""))
    match query.get("op"):
        case "series_struct":
            return _structure(catalog, chosen.series)
        case "rs_list":
            return _records(chosen, query)
        case "rs_summary":
            return {"count": sum(map(len, chosen.pages([], None, fetch=False)))}
    raise UsageError("`op` must be series_struct, rs_list or rs_summary")


def _structure(catalog: Catalog, series: Series) -> Reply:
    def keyword(key: Keyword) -> Reply:
        behind = catalog.source_keyword(series, key)
        return {
            "name": key.name,
            "type": behind.type,
            "recscope": "variable" if key.link else key.scope,
            "defval": _text(behind, behind.default),
            "units": behind.unit,
            "note": key.note,
        } | ({"linkinfo": f"{key.link}->{key.target}"} if key.link else {})

    return {
        "note": series.description,
        "retention": series.retention_days,
        "unitsize": series.unit_size,
        "archive": series.archive,
        "tapegroup": series.tape_group,
        "primekeys": series.prime_keys,
        "dbindex": series.indexed,
        "keywords": list(map(keyword, series.keywords)),
        "segments": list(map(_segment, series.segments)),
        "links": list(map(_link, series.links)),
    }


def _segment(segment: Segment) -> Reply:
    return {
        "name": segment.name,
        "type": segment.type or "link",
        "units": segment.unit,
        "protocol": segment.protocol or f"link via {segment.link}",
        "dims": "x".join(str(size or "VAR") for size in segment.dims),
        "note": segment.note,
    }


def _link(link: RecordLink) -> Reply:
    kind = "STATIC" if link.kind == "static" or link.binds == "made" else "DYNAMIC"
    return {"name": link.name, "target": link.target, "kind": kind, "note": link.note}


def _records(chosen: Columns, query: dict[str, str]) -> Reply:
    if not re.fullmatch("(-?[0-9]{1,18})?", query.get("n", "")):
        raise UsageError("`n` must be a whole number")
    series = chosen.series
    asked = [
        (kind, name)
        for kind, field in (("keyword", "key"), ("segment", "seg"), ("link", "link"))
        for name in chosen.expanded(kind, recordset.names_in(query.get(field, "")))
    ]
    needed = [*asked, *(("keyword", name) for name in (RECNUM.name, *series.prime_keys))]
    needed += [("link", segment.link) for segment in series.segments if segment.link]
    own = [("segment", segment.name) for segment in series.segments if not segment.link]
    if ("keyword", _SIZE) in asked:
        needed += own
    columns: dict[tuple[str, str], Column] = {}
    for each in dict.fromkeys(needed):
        with suppress(UsageError):  # DRMS answers an unknown name with a placeholder.
            columns[each] = chosen.column(*each)
    cells: dict[tuple[str, str], list[Any]] = {each: [] for each in columns}
    count, most = 0, MAX_VALUES // max(len(asked), len(columns))
    for page in chosen.pages(list(columns.values()), int(query.get("n") or 0) or None, False):
        if (count := count + len(page)) > most:
            raise UsageError(f"that is over {most:,} records. Ask for fewer records or keywords")
        for kept, new in zip(cells.values(), zip(*page, strict=True), strict=True):
            kept += new

    def texts(kind: str, name: str) -> list[str]:
        if (kind, name) == ("keyword", _SIZE):
            files = [cells[each] for each in own if each in cells]
            return [str(sum(_size(paths[at]) for paths in files)) for at in range(count)]
        if not (column := columns.get((kind, name))):
            return [_UNKNOWN[kind]] * count
        found = cells[kind, name]
        if kind == "keyword":
            return [_text(column.format, value) for value in found]
        if kind == "link":
            return [target or _UNKNOWN[kind] for target in found]
        link = (segment := find(series.segments, name)) and segment.link
        pairs = zip(found, cells["link", link] if link else [True] * count, strict=True)
        return [path or ("NoDataDirectory" if target else "BadSegLink") for path, target in pairs]

    reply: Reply = {"count": count, "keywords": [], "segments": [], "links": []}
    for kind, name in asked:
        column = columns.get((kind, name))
        # The client converts a column only if its name is spelled as in the series.
        spelled = column.name if column and "*" not in column.name else name
        reply[f"{kind}s"].append({"name": spelled, "values": texts(kind, name)})
    if query.get("R") == "1":
        primes = zip(*(cells["keyword", name] for name in series.prime_keys), strict=True)
        names = [recordset.by_prime_keys(series, each) for each in primes] or [
            recordset.by_number(series.name, recnum) for recnum in cells["keyword", RECNUM.name]
        ]
        reply["recinfo"] = [{"name": name} for name in names]
    return reply


def _text(key: Keyword, value: Value) -> str:
    return "MISSING" if value is None else str(values.exact(key, value))


def _size(path: str | None) -> int:
    try:
        return os.stat(path).st_size if path else 0
    except FileNotFoundError:  # The file's unit has just been freed.
        return 0


_CALLS = {"show_series": _show_series, "jsoc_info": _jsoc_info}
