"""The docs name only files that exist, so a move in the source cannot leave them behind."""

import re
from pathlib import Path

import pytest

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", TOP / "tests/fixtures/README.md", *sorted(TOP.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(TOP)))
def test_every_link_and_source_path_leads_to_a_file(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    sources = re.findall(r"`((?:bus|cli|scenarios|tests|xfer)/[\w./-]*)`", text)
    paths = [*(page.parent / link for link in links), *(TOP / source for source in sources)]
    assert paths and not [path for path in paths if not path.exists()]
