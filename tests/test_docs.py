import re
from pathlib import Path

import pytest

import tenzr_lab as tz

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_the_examples_run(nb, page):
    for example in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        assert nb.attempt(example).error is None


def test_every_public_name_has_an_example():
    examples = " ".join(re.findall(r"```python\n(.*?)```", " ".join(PAGES.values()), re.DOTALL))
    assert [name for name in tz.__all__ if not re.search(rf"\btz\.{name}\b", examples)] == []


@pytest.mark.parametrize("path", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", path.read_text(encoding="utf-8")):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
