"""The manual's pages and their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in sorted((ROOT / "docs").glob("*.md"))}
GUIDE = [name for name, text in PAGES.items() if text.partition("\n")[0].endswith("?")]
"""The pages that answer a question."""
ARRAYS = "x, w = jnp.ones((512, 64)), jnp.ones((64, 64))"


def examples(page, language):
    """The page's blocks of code in this language, which may be a pattern such as `i?python`."""
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def opening_cells(page):
    """The cells above the page's picture, which shows the answer of the last. There are none without a picture."""
    above, picture, _ = PAGES[page].partition(f"](pictures/{page.removesuffix('.md')}.png)")
    return [cell.rstrip() for cell in examples(page, "i?python") if picture and f"\n{cell}```" in above]
