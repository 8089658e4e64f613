"""Read a record set as named columns, for the commands and the drms server."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from xfer.base.errors import UsageError
from xfer.catalog.api import Catalog
from xfer.catalog.interfaces import Query, Row
from xfer.catalog.language import recordset
from xfer.catalog.language.model import RECNUM, SUNUM, Keyword, Series, find

ALL = "**ALL**"
_KINDS = ("keyword", "segment", "link")
_TEXT = Keyword("", "string", "variable")


class Column(Struct, frozen=True):
    """One keyword, segment or link that is to be shown."""

    title: str  # The name as the user typed it.
    kind: str  # One of _KINDS.
    name: str
    format: Keyword = _TEXT


class Columns:
    """Resolves column names against a record set's series, and reads the rows."""

    def __init__(self, catalog: Catalog, records: str) -> None:
        self.offline = 0  # How many segments in the pages read so far are offline.
        self._catalog, self._records = catalog, records
        chosen = recordset.parse(records)
        self.series: Series = catalog.describe(chosen.series)
        self.braces = chosen.segments and [self.series.segment(s).name for s in chosen.segments]

    def expanded(self, kind: str, names: Sequence[str]) -> list[str]:
        """Replace `**ALL**` among the names by every keyword, segment or link, as `kind` says."""
        if kind == "segment" and self.braces is not None:
            every = list(self.braces)
        else:
            every = [part.name for part in getattr(self.series, f"{kind}s")]
        return [each for name in names for each in (every if name.upper() == ALL else [name])]

    def column(self, kind: str, name: str) -> Column:
        series = self.series
        if kind == "link":
            return Column(name, kind, series.link(name).name)
        if kind == "segment":
            if (found := series.segment(name).name) not in self.expanded(kind, [ALL]):
                raise UsageError(f"the record set's braces leave out the segment {found}")
            return Column(name, kind, found)
        if own := find((RECNUM, SUNUM), f"*{name.strip('*')}*"):
            return Column(name, kind, own.name, own)
        key = series.keyword(name)
        return Column(name, kind, key.name, self._catalog.source_keyword(series, key))

    def kind_of(self, name: str) -> str:
        """Return a name's kind of column. A keyword wins over a segment, and that over a link."""
        return next((k for k in _KINDS if find(getattr(self.series, f"{k}s"), name)), "keyword")

    def pages(self, columns: Sequence[Column], n: int | None, fetch: bool) -> Iterator[list[Row]]:
        """Read the rows. A segment's cell is its file's path, or None if no file is online."""
        asked = [[at for at, each in enumerate(columns) if each.kind == kind] for kind in _KINDS]
        keywords, segments, links = (tuple(columns[at].name for at in each) for each in asked)
        positions = [at for each in asked for at in each]
        order = [positions.index(at) for at in range(len(columns))]

        def arranged(page: list[Row]) -> list[Row]:
            rows = [[row[at] for at in order] for row in page]
            for at in asked[1]:
                paths = self._catalog.locate([row[at] for row in rows], fetch)
                for row, path in zip(rows, paths, strict=True):
                    self.offline += bool(row[at] and not path)
                    row[at] = path and str(path)
            return rows

        query = Query(self._records, keywords, segments, links, n)
        return map(arranged, self._catalog.pages(query))
