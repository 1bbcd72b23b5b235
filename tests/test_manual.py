"""The manual's links, paths and make targets exist. tests/integration/test_docs.py runs its code."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# A path is written from the repository's root. It ends in a slash or in one of these suffixes.
PATH = re.compile(r"(?<![\w./~<>$-])(\.?[a-z_]+/(?:[\w.-]+/)*(?:[\w-]+\.(?:py|md|png|toml|json|c))?)(?![\w/-])")


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / file).resolve() if file else page.resolve(), anchor) for file, anchor in links]


def broken_links(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]


def code_of(page):
    """Inline code and shell blocks."""
    commands = re.findall(r"^```sh\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return "\n".join([*re.findall(r"`([^`]+)`", prose_of(page)), *commands])


def missing_paths(page):
    return [path for path in PATH.findall(code_of(page)) if not (ROOT / path).exists()]


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


@every_page
def test_paths_exist(page):
    assert missing_paths(page) == []


@every_page
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make ([a-z][\w-]*)", code_of(page), re.MULTILINE)) <= set(targets)


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links_of(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def test_the_checks_find_what_is_broken(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `page`\n[a](#a-page) [b](#gone) [c](gone.md) `lowtide/api.py` `lowtide/gone.py` `gone/` `b/c`\n"
        "```sh\n.venv/bin/python tools/gone.py\n```\n"
    )
    assert broken_links(page) == ["page.md#gone", "gone.md#"]
    assert missing_paths(page) == ["lowtide/gone.py", "gone/", "tools/gone.py"]
