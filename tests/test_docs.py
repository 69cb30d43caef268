import dataclasses
import inspect
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import tenzr_lab as tz
from tenzr_lab import units
from tenzr_lab.analysis.part import Part
from tenzr_lab.notebook import flags
from tenzr_lab.pipeline import analyses
from tenzr_lab.views.page import Content
from tests.support.manual import GUIDE, PAGES, ROOT, examples, opening_cells

ERRORS = [name for name in tz.__all__ if name.endswith("Error")]


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name in PAGES if examples(name, "i?python")])
def test_the_examples_run(nb, page, tmp_path, monkeypatch, request):
    if page == "compilers.md":
        request.getfixturevalue("iree")
    monkeypatch.chdir(tmp_path)
    # The magics for a GPU would install its compiler, so they run in the tests of targets.
    for example in examples(page, "python" if page == "targets.md" else "i?python"):
        nb.run(example)
        if example.startswith("%%tenzr"):
            assert [note.traceback for note in tz.last().notes if note.kind == "failed"] == []


@pytest.mark.slow
def test_the_script_runs(tmp_path):
    (tmp_path / "train.py").write_text(examples("scripts.md", "py")[0])
    command = [sys.executable, "-m", "tenzr_lab", *examples("scripts.md", "sh")[0].split()[1:]]
    answer = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert all("inputs (one round of the loop at line 6)" in text for text in (answer, PAGES["scripts.md"]))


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
    """The script for two machines runs in the tests of sharding."""
    kinds = {(name, kind) for name, text in PAGES.items() for kind in re.findall(r"(?ms)^```(\w*)\n.*?^```", text)}
    others = {(name, kind) for name, kind in kinds if kind not in ("python", "ipython", "text", "sh")}
    assert others == {("architecture.md", "py"), ("scripts.md", "py"), ("sharding.md", "py")}


def test_each_page_of_the_guide_opens_with_a_cell_and_its_picture():
    pictured = [page for page in GUIDE if opening_cells(page)]
    assert set(GUIDE) - set(pictured) == {"scripts.md"}  # Its answer is text.
    assert {path.stem for path in ROOT.glob("docs/pictures/*")} == {page.removesuffix(".md") for page in pictured}


def test_every_public_name_has_an_example():
    text = " ".join(example for page in PAGES for example in examples(page, "i?python"))
    assert [name for name in tz.__all__ if name not in ERRORS and not re.search(rf"\btz\.{name}\b", text)] == []


def members(kind):
    return [name for name in dir(kind) if not name.startswith("_")]


def in_the_source(pattern):
    return {
        name
        for path in ROOT.glob("tenzr_lab/**/*.py")
        for name in re.findall(pattern, path.read_text(encoding="utf-8"))
    }


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("Flags", lambda nb: [*flags.FLAGS, *nb.shell.magics_manager.registry["TenzrMagics"].trait_names(config=True)]),
        ("Tabs", lambda nb: analyses.VIEWS),
        ("Commands", lambda nb: [f"%tenzr {command}" for command in flags.ARGUMENTS]),
        ("Environment variables", lambda nb: in_the_source(r"TENZR_[A-Z_]+")),
        ("Functions", lambda nb: [f"tz.{name}" for name in tz.__all__ if inspect.isfunction(getattr(tz, name))]),
        ("Report", lambda nb: members(tz.Report)),
        ("Program, Executable and Cache", lambda nb: members(tz.Cache)),
        ("Columns", lambda nb: nb.tenzr("y = x + 1", "--budget 50ms").timings.columns),
        ("Note kinds", lambda nb: in_the_source(r'Wording\(\s*"([\w-]+)"')),
        ("Errors", lambda nb: ERRORS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reference_lists_every_name(nb, heading, names):
    section = PAGES["reference.md"].partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    code, wanted = " ".join(re.findall(r"`([^`]*)`", section)), list(names(nb))
    assert wanted and [name for name in wanted if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", code)] == []


def test_the_errors_are_raised_when_the_reference_says():
    def identity(of):
        return f"func.func @main(%x: {of}) -> {of} {{ return %x : {of} }}"

    def refuse(value):
        raise ValueError("no")

    x = jnp.ones((8, 64))
    program, calls_back = tz.trace(jnp.tanh, x), tz.trace(lambda v: jax.pure_callback(refuse, v, v), x)
    for kind, action in {
        tz.InputMismatchError: lambda: tz.compile(program)(x.T),
        tz.InvalidProgramError: lambda: tz.trace(len, "text"),
        tz.NonStaticShapeError: lambda: tz.compile(identity("tensor<?xf32>")),
        tz.UnsupportedDTypeError: lambda: tz.compile(identity("tensor<f80>")),
        tz.UnsupportedOpError: lambda: tz.compile(calls_back.stablehlo()),
        tz.ExecuteError: lambda: tz.compile(calls_back)(x),
        tz.CompileError: lambda: tz.compile(program, compiler="gcc"),
        tz.PluginError: lambda: tz.compile(program, compiler="plugin:missing.so"),
        tz.LimitError: lambda: tz.sweep(jnp.sin, lambda n: (x,), {"n": range(2000)}),
        tz.ReportFileError: lambda: tz.load(ROOT / "README.md"),
    }.items():
        assert issubclass(kind, tz.TenzrError)
        with pytest.raises(kind):
            action()


@pytest.mark.parametrize("path", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", path.read_text(encoding="utf-8")):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
