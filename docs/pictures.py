"""Makes the manual's pictures again, from the cells that open its pages: `python docs/pictures.py [PAGE.md ...]`.

It needs the `test` extra and Chromium. The first run for `targets.md` installs the GPU compiler, as that page's cell
does. Use a quiet machine, since the pictures show real times.
"""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.jupyter import jupyterlab
from tests.support.manual import GUIDE, PAGES, ROOT, examples, opening_cells

# About as wide as a page on GitHub, so that the text is not scaled down.
WINDOW = {"width": 1100, "height": 1800}
COLOURS = 128
# Without this, a page's cell would find the compiles and the cache entries of the page before it.
START_AFRESH = "%tenzr clear\njax.clear_caches()"


def screenshot(lab, page, index):
    """The answer of the cell at `index`. The first page's picture also has the cell, since the README shows it."""
    cell = lab.page.locator(".jp-Notebook .jp-Cell").nth(index)
    answer = lab.output(index).locator(".jp-OutputArea-output").last
    if page == "explorer.md":
        answer.locator(".tz-view-source .tz-code > span", has_text="gelu").click()
    lab.page.mouse.move(0, 0)
    cell.evaluate("cell => cell.scrollIntoView()")
    lab.page.wait_for_timeout(500)  # A view is unpacked after it is displayed.
    box = answer.bounding_box()
    top = cell.locator(".jp-InputArea-editor").bounding_box()["y"] if page == "report.md" else box["y"]
    clip = {**box, "y": top, "height": box["y"] + box["height"] + 2 - top}
    return Image.open(io.BytesIO(lab.page.screenshot(clip=clip))).convert("RGB")


def draw(pages, folder):
    cells, places = [opening_cells("report.md")[0]], {}
    for page in pages:
        first = len(cells)
        cells += [START_AFRESH, *opening_cells(page)]
        places[page] = range(first, len(cells))
    with jupyterlab(folder) as lab:
        lab.page.set_viewport_size(WINDOW)
        lab.open("pictures", cells)
        lab.page.add_style_tag(content=".jp-cell-toolbar { display: none !important }")
        lab.run(0)
        for page, indices in places.items():
            lab.run(*indices)
            if errors := lab.page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts():
                sys.exit(f"{page}: {errors[0]}")
            path = ROOT / "docs/pictures" / page.replace(".md", ".png")
            picture = screenshot(lab, page, indices[-1])
            picture.quantize(COLOURS, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)
            print(f"{path.name}: {path.stat().st_size // 1000} kB", flush=True)


def print_script(folder):
    """A script's answer is text, so it goes into the page itself."""
    (folder / "train.py").write_text(examples("scripts.md", "py")[0])
    command = [sys.executable, "-m", "tenzr_lab", *examples("scripts.md", "sh")[0].split()[1:]]
    answer = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", check=True).stderr.strip()
    text = re.sub(r"(?s)```text\n.*?```", lambda _: f"```text\n{answer}\n```", PAGES["scripts.md"], count=1)
    (ROOT / "docs/scripts.md").write_text(text, encoding="utf-8")


def main():
    pages = sys.argv[1:] or GUIDE
    os.environ.pop("TENZR_CACHE_DIR", None)
    os.environ["PYTHONPATH"] = str(ROOT)
    with tempfile.TemporaryDirectory() as folder:
        if "scripts.md" in pages:
            print_script(Path(folder))
        os.environ["JAX_NUM_CPU_DEVICES"] = "4"  # For sharding.md. The other pages use only the first device.
        if pictured := [page for page in pages if opening_cells(page)]:
            draw(pictured, Path(folder))


if __name__ == "__main__":
    main()
