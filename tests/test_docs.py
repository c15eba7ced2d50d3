"""Every Python example in the docs runs, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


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
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_ratios_are_those_of_the_benchmarks():
    ratios = set(re.findall(r"[\d.]+×", (ROOT / "README.md").read_text()))
    assert ratios
    assert ratios <= set(re.findall(r"[\d.]+×", (ROOT / "docs" / "benchmarks.md").read_text()))
