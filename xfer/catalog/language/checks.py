"""Check that the parts of a series fit together, and add the keywords that follow from them."""

from msgspec.structs import replace

from xfer.base.errors import UsageError
from xfer.catalog.language import model, recordset
from xfer.catalog.language.model import Keyword, RecordLink, Segment, Series
from xfer.catalog.language.slots import slots_of

# A row must fit in one PostgreSQL page. A long string is stored outside the row, and so takes at
# most _STRING_BYTES in it.
_ROW_BYTES, _NUMBER_BYTES, _STRING_BYTES = 7800, 8, 24
_PARTS = 1500


def completed(series: Series, declared: list[tuple[Keyword, bool]]) -> Series:
    """Check a parsed series, and return it with all its keywords.

    `declared` pairs each keyword with whether it is repeated for each segment.
    """
    for name in (series.name, *(link.target for link in series.links)):
        if not model.SERIES_NAME.fullmatch(name) or len(name) > 63:
            advice = "Write NAMESPACE.NAME, in up to 63 letters, digits and _"
            raise UsageError(f"{name[:80]!r} cannot name a series. {advice}")
    _check_policy(series)
    count = sum(len(series.segments) if per_segment else 1 for _, per_segment in declared)
    if count + len(series.segments) + len(series.links) > _PARTS:
        raise UsageError(f"a series may have {_PARTS} keywords, links and segments")
    series = replace(series, keywords=_keywords(series, declared))
    series = replace(series, prime_keys=_spelled(series, series.prime_keys, "PrimeKeys"))
    series = replace(series, indexed=_spelled(series, series.indexed, "DBIndex"))
    if len(series.prime_keys) > 15:
        raise UsageError("a series may have 15 prime keys")
    for key in map(series.keyword, series.prime_keys):
        if not key.is_stored:
            raise UsageError(f"the prime key {key.name} cannot be constant or inherited")
    for key in series.keywords:
        if key.scope in model.SLOTTED:
            series = replace(series, keywords=(*series.keywords, _index_of(series, key)))
    _check_links(series)
    _check_width(series)
    return series


def _check_policy(series: Series) -> None:
    if series.segments and series.unit_size < 1:
        raise UsageError("Unitsize must be at least 1, since the series has a segment")
    if series.archive not in (-1, 0, 1):
        raise UsageError("Archive must be 1, 0 or -1")
    if min(series.retention_days or 0, series.staging_retention_days or 0) < 0:
        raise UsageError("a retention cannot be negative")


def _keywords(series: Series, declared: list[tuple[Keyword, bool]]) -> tuple[Keyword, ...]:
    keywords: dict[str, Keyword] = {}
    for key, per_segment in declared:
        if key.name.lower() in ("recnum", "sunum"):
            raise UsageError(f"every record has a {key.name.lower()}. Choose another name")
        if per_segment and not series.segments:
            raise UsageError(f"{key.name} is one for each segment, but there is no Data line")
        names = [f"{key.name}_{at:03}" for at in range(len(series.segments))]
        for name in names if per_segment else [key.name]:
            keywords[name.lower()] = replace(key, name=name)
    for at, segment in enumerate(series.segments):
        for key in _implied(at, segment):
            keywords.setdefault(key.name.lower(), key)
    return tuple(keywords.values())


def _implied(at: int, segment: Segment) -> list[Keyword]:
    """Return the keywords that a segment implies: its scaling, and its compression."""
    scaling = {"bzero": segment.bzero, "bscale": segment.bscale}
    keys = [
        Keyword(f"{segment.name}_{name}", "double", "variable", value, "%g", "none")
        for name, value in scaling.items()
        if value is not None
    ]
    if segment.protocol in ("fits", "fitz", "tas"):
        name = f"cparms_sg{at:03}"
        keys.append(Keyword(name, "string", "variable", segment.compression, "%s", "none"))
    return keys


def _spelled(series: Series, names: tuple[str, ...], tag: str) -> tuple[str, ...]:
    """Return the keywords' names as their Keyword lines spell them, without repeats."""
    for name in names:
        if not model.find(series.keywords, name):
            raise UsageError(f"{tag} names {name[:64]!r}, which no Keyword line declares")
    return tuple(dict.fromkeys(series.keyword(name).name for name in names))


def _index_of(series: Series, key: Keyword) -> Keyword:
    name = f"{key.name}_index"
    if model.find(series.keywords, name):
        raise UsageError(f"{name} is generated from its slotted key. Remove its line")
    if key.name not in series.prime_keys:
        raise UsageError(f"the slotted key {key.name} must be among the PrimeKeys")
    slots_of(series, key)
    return Keyword(name, "longlong", "index", None, "%lld", "none", f"The slot of {key.name}")


def _check_links(series: Series) -> None:
    parts: list[Keyword | Segment] = [*series.keywords, *series.segments]
    for part in parts:
        if part.link:
            series.link(part.link)
    for link in series.links:
        if link.kind == "query":
            recordset.parse(sample_query(series, link))


def sample_query(series: Series, link: RecordLink) -> str:
    """Fill a query link's placeholders with made-up values, so that its query can be checked."""
    keys = recordset.placeholders(series, link)
    given = {key.name: "x" if key.type == "string" else 1 for key in keys}
    return recordset.filled(series, link, given) or ""


def _check_width(series: Series) -> None:
    stored = [key.type == "string" for key in series.keywords if key.is_stored]
    stored += [link.kind == "dynamic" for link in series.links] + [True] * len(series.segments)
    if sum(_STRING_BYTES if is_text else _NUMBER_BYTES for is_text in stored) > _ROW_BYTES:
        raise UsageError(
            f"a record may store {_ROW_BYTES // _NUMBER_BYTES} numbers, and a string or a segment "
            "counts as three. Make some keywords constant, or move them to a linked series"
        )
