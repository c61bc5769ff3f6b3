import re
import runpy
from pathlib import Path

import pytest

from commbench import api
from commbench.reports.rows import summary_keys
from driving import commbench

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "results/example"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_example_runs_open():
    files = list(EXAMPLES.rglob("*.parquet"))
    assert len(files) > 20
    assert all(api.load(file)[0].results for file in files)


def test_the_readme_shows_the_run_that_its_figure_draws():
    shown = commbench("show", *EXAMPLES.glob("ddp-step-*.parquet")).stdout
    first_example = re.search(r"(?s)```text\n(.+?)\n```", (ROOT / "README.md").read_text())[1]
    for paragraph in first_example.split("\n\n"):
        assert paragraph in shown


def test_the_reference_of_keys_is_current_and_complete():
    page = runpy.run_path(ROOT / "docs/keys.py")["page"]()
    assert page == (ROOT / "docs/keys.md").read_text(), "run make docs"
    assert [key for key in summary_keys() if f"`{key}`" not in page] == []
