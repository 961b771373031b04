"""Every link in the README and the manual, and every page that the code names, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    """The page without its code blocks, where `#` begins a comment and not a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """GitHub names a heading by its words in lower case, with hyphens in place of spaces."""
    headings = re.findall(r"^#+ (.+)$", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    destination = page.parent / path if path else page
    return destination.exists() and (not anchor or anchor in anchors(destination))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    assert [link for link in links if "://" not in link and not resolves(link, page)] == []


def test_every_page_that_the_code_names_exists():
    sources = [ROOT / "Makefile", *ROOT.glob("draftsmith/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    named = {name for source in sources for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", source.read_text())}
    assert named
    assert sorted(name for name in named if not (ROOT / name).exists()) == []
