"""The docs are short, their examples run, their links lead somewhere, and the README's figures are measured ones."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README, BENCHMARKS = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL]
MOST_WORDS = 17_000
NUMBER = r"(?<![\w.,])\d+(?:[.,]\d+)*"
FIGURE = rf"{NUMBER}(?:×|%| (?:[KMG]iB|[µm]?s|times|SIGKILLs)\b)"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def figures(text):
    return set(re.findall(FIGURE, " ".join(text.split())))


def anchors(page):
    """Return the names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


# tests/runs runs the recipes of memory.md, and checks their results.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name != "memory.md"], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, example in enumerate(examples(page)):
        # AutoGraph reads a function's source from its file.
        (path := tmp_path / f"example_{number}.py").write_text(example)
        exec(compile(example, path, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"](docs/{page.name}) |" not in README.read_text()] == []


def test_the_manual_can_be_read_in_an_hour():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MOST_WORDS


def test_the_readmes_figures_are_those_of_the_benchmarks():
    quoted = figures(prose(README))
    assert quoted
    assert quoted - figures(prose(BENCHMARKS)) == set()


def test_each_number_that_describes_the_picture_has_a_unit_and_so_is_checked():
    (description,) = re.findall(r"!\[(.*?)\]", README.read_text(), re.DOTALL)
    assert figures(description)
    assert re.findall(NUMBER, re.sub(FIGURE, "", description)) == []


def test_a_models_ratio_in_the_readme_is_that_models_own():
    rows = re.findall(r"^\| (\w+) \|.*?\*\*([\d.]+×)", BENCHMARKS.read_text(), re.MULTILINE)
    models = {model for model, _ in rows}
    quoted = {pair for pair in re.findall(r"(\w+)\s+([\d.]+×)", prose(README)) if pair[0] in models}
    assert quoted
    assert quoted - set(rows) == set()
