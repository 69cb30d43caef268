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


def test_every_public_name_is_in_the_manual():
    assert [name for name in tz.__all__ if not re.search(rf"\b{name}\b", " ".join(PAGES.values()))] == []
