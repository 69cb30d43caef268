import dataclasses
import re
import sys
import types

import pytest

import tenzr_lab as tz
from tenzr_lab import units
from tenzr_lab.analysis.part import Part
from tenzr_lab.pipeline import analyses
from tenzr_lab.views.page import Content
from tests.support.manual import ARRAYS, PAGES, ROOT, examples


@pytest.mark.parametrize("page", sorted(name for name in PAGES if examples(name, "python")))
def test_the_examples_run(nb, page):
    for example in examples(page, "python"):
        assert nb.attempt(example).error is None


@pytest.mark.parametrize("page", sorted(name for name in PAGES if examples(name, "ipython") and name != "targets.md"))
def test_the_magics_run(nb, page):
    nb.run(ARRAYS)
    for example in examples(page, "ipython"):
        nb.run(example)
        assert len(tz.last().timings) > 1 and tz.last().timings.error.isna().all()


def test_an_analysis_is_one_module_one_view_and_one_row(nb, monkeypatch):
    *modules, row = examples("architecture.md", "py")
    for text in modules:
        module = types.ModuleType(name := "tenzr_lab." + text.split()[1].removesuffix(".py").replace("/", "."))
        monkeypatch.setitem(sys.modules, name, module)
        vars(module).update(dataclasses=dataclasses, units=units, Part=Part, Content=Content, Widest=None)
        exec(text, vars(module))
    added = eval(row, vars(analyses))
    monkeypatch.setattr(analyses, "TABLE", (*analyses.TABLE, added))
    monkeypatch.setitem(analyses.ANALYSES, added.name, added)
    monkeypatch.setitem(analyses.VIEWS, added.name, added.title)
    assert "▾ Widest\nThe largest output is y, with 64 B." in str(
        nb.tenzr("y = jnp.outer(x, x)", "--no-time --show widest")
    )


def test_no_example_is_left_unrun():
    """The script for two machines runs in the tests of sharding, and the magics for a GPU in those of targets."""
    kinds = {(name, kind) for name, text in PAGES.items() for kind in re.findall(r"(?ms)^```(\w*)\n.*?^```", text)}
    others = {(name, kind) for name, kind in kinds if kind not in ("python", "ipython", "text", "sh")}
    assert others == {("architecture.md", "py"), ("sharding.md", "py")}


def test_every_public_name_has_an_example():
    text = " ".join(example for page in PAGES for example in examples(page, "python"))
    assert [name for name in tz.__all__ if not re.search(rf"\btz\.{name}\b", text)] == []


@pytest.mark.parametrize("path", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", path.read_text(encoding="utf-8")):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
