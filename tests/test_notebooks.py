"""The tour and the course, run in a real kernel. notebooks/README.md describes the tags and claims that are checked."""

import json
import os
import re
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell

import tenzr_lab as tz
from tenzr_lab.compilers import toolchain
from tests.support import need
from tests.support.jupyter import Kernel

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
LESSONS = sorted(FOLDER.glob("[0-9][0-9]_*.ipynb"))
CPU_AND_GPU = FOLDER / "13_cpu_and_gpu.ipynb"
TWO_COMPILERS = FOLDER / "14_two_compilers.ipynb"
SOLUTION = re.compile(r"<details>.*?```python\n(.*?)```.*?</details>", re.DOTALL)
IMPORTS = "import jax.numpy as jnp, tenzr_lab as tz\n"

# A cell may make several reports and display none. A busy machine must not cut a compile, a sweep or a search short.
SPY = """
%load_ext tenzr_lab
%config TenzrMagics.compile_budget = "off"

def _spy():
    import json

    from tenzr_lab.advice import search
    from tenzr_lab.analysis.numerics import checks
    from tenzr_lab.api.report import Report
    from tenzr_lab.pipeline import options, sweep

    search.BUDGET = sweep._GRACE = checks._SEARCH_SECONDS = checks._ASKED_SECONDS = 600.0
    options.DEFAULT_TUNING_BUDGET = 600.0
    reports, init = [], Report.__init__

    def noting(self, *args, **named):
        init(self, *args, **named)
        reports.append(self)

    def describe():
        print(json.dumps([
            {"hit": r.lookup and r.lookup.hit, "notes": {n.kind: f"{n}\\n{n.traceback}" for n in r.notes}}
            for r in reports
        ]))
        reports.clear()

    Report.__init__ = noting
    return reports, describe

_reports, _describe_reports = _spy()
"""

HIDE_IREE = """
import importlib.metadata, sys

sys.modules["iree"] = None
_distributions = importlib.metadata.distributions
importlib.metadata.distributions = lambda **kw: () if "iree" in (kw.get("name") or "") else _distributions(**kw)
"""


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def read(path):
    return nbformat.read(path, as_version=4)


def prose(path):
    return "\n".join(cell.source for cell in read(path).cells if cell.cell_type == "markdown")


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.close()


def tagged(cell, prefix):
    return {tag.removeprefix(prefix) for tag in cell.metadata.get("tags", ()) if tag.startswith(prefix)}


def is_exercise(cell):
    return "exercise" in cell.metadata.get("tags", ())


def check_claims(kernel, cell):
    for claim in cell.metadata.get("claims", ()):
        kernel.check(f"assert {claim}, {claim!r}")
    kernel.check("_reports.clear()")


def run_cell(kernel, cell):
    """Returns what the cell printed."""
    outputs = kernel.check(cell.source)
    assert not [output for output in outputs if output.output_type == "error"], cell.source
    reports = json.loads("".join(output.text for output in kernel.check("_describe_reports()")))
    notes = {kind: text for report in reports for kind, text in report["notes"].items()}
    assert tagged(cell, "note:") <= set(notes), cell.source
    allowed = {"advice", "idea", *tagged(cell, "note:"), *tagged(cell, "maybe:")}
    assert not [text for kind, text in notes.items() if kind not in allowed], cell.source
    for tag in {"hit", "miss"}.intersection(cell.metadata.get("tags", ())):
        assert [report["hit"] for report in reports] == [tag == "hit"], cell.source
    check_claims(kernel, cell)
    return "".join(output.get("text", "") for output in outputs)


def run_exercise(kernel, start, check, solution):
    """The starting point must fail its check, with the hint, and the solution must pass it."""
    judge = "verdict = Out[max(Out)]\n"
    run_cell(kernel, start)
    kernel.check(check.source)
    kernel.check(judge + "assert not verdict.passed and 'Hint: ' in str(verdict), verdict")
    check_claims(kernel, check)
    (code,) = SOLUTION.findall(solution.source)
    run_cell(kernel, new_code_cell(code))
    kernel.check(check.source)
    kernel.check(judge + "assert verdict.passed, verdict")


def run_notebook(kernel, path):
    """Returns what its cells printed."""
    kernel.check(SPY)
    cells, printed = iter(read(path).cells), ""
    for cell in cells:
        if is_exercise(cell):
            run_exercise(kernel, cell, next(cells), next(cells))
        elif cell.cell_type == "code":
            printed += run_cell(kernel, cell)
    return printed


@each([path for path in NOTEBOOKS if path not in (CPU_AND_GPU, TWO_COMPILERS)])
def test_it_runs_and_its_claims_hold(kernel, path):
    run_notebook(kernel, path)


def test_cpu_and_gpu_with_the_gpu_compiler(request):
    try:
        toolchain.find()
    except tz.PluginError as error:
        if os.environ.get("TENZR_NEEDS_TARGETS"):
            raise
        pytest.skip(str(error))
    assert "%tid.x" in run_notebook(request.getfixturevalue("kernel"), CPU_AND_GPU)


def test_cpu_and_gpu_without_the_gpu_compiler(kernel, tmp_path):
    kernel.check(f"import os; os.environ['TENZR_TARGETS_DIR'] = {str(tmp_path)!r}")
    printed = run_notebook(kernel, CPU_AND_GPU)
    assert "CPU alone" in printed and "%tenzr targets install" in printed


def test_two_compilers_with_iree(kernel):
    need("iree.runtime")
    assert "iree refuses" in run_notebook(kernel, TWO_COMPILERS)


def test_two_compilers_without_iree(kernel):
    kernel.check(HIDE_IREE)
    printed = run_notebook(kernel, TWO_COMPILERS)
    assert "XLA alone" in printed and "pip install" in printed


def test_the_exercise_in_the_readme(kernel):
    text = (FOLDER / "README.md").read_text(encoding="utf-8")
    data, start, check, _ = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    kernel.check(SPY + IMPORTS + data)
    run_exercise(kernel, new_code_cell(start), new_code_cell(check), new_markdown_cell(text))


def test_what_is_false_is_caught(kernel):
    kernel.check(SPY + IMPORTS + "x = jnp.ones(2)")
    source = "tz.get_cache().clear()\ntz.explore(jnp.sin, x, no_time=True)"
    run_cell(kernel, new_code_cell(source, metadata={"tags": ["miss"]}))
    for metadata in ({"tags": ["hit"]}, {"tags": ["note:loop"]}, {"claims": ["tz.last().lookup.hit"]}):
        with pytest.raises(AssertionError):
            run_cell(kernel, new_code_cell(source, metadata=metadata))
    with pytest.raises(AssertionError, match="log"):
        run_cell(kernel, new_code_cell("%%tenzr --no-time\ny = jnp.sqrt(jnp.log(x - 2))"))

    check = new_code_cell("tz.check(y, x, hint='Copy it.')")
    for start, solution, complaint in [("y = x", "y = x", "Solved"), ("y = -x", "y = -x", "Not yet")]:
        details = new_markdown_cell(f"<details>\n```python\n{solution}\n```\n</details>")
        with pytest.raises(AssertionError, match=complaint):
            run_exercise(kernel, new_code_cell(start), check, details)


@each(NOTEBOOKS)
def test_it_is_stored_clean(path):
    notebook = read(path)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    for cell in notebook.cells:
        assert not cell.get("outputs") and cell.get("execution_count") is None
        assert all(
            re.fullmatch(r"hit|miss|exercise|(note|maybe):[a-z-]+", tag) for tag in cell.metadata.get("tags", ())
        )
    assert not re.search(r"/(home|Users|root|tmp|work)/", path.read_text(encoding="utf-8"))


@each(LESSONS)
def test_a_lesson_has_a_prediction_an_exercise_and_a_solution(path):
    before, _, exercise = prose(path).partition("## Exercise")
    assert "**Predict.**" in before
    starts = [cell for cell in read(path).cells if is_exercise(cell)]
    assert len(starts) == len(SOLUTION.findall(exercise)) > 0
    assert all(cell.source.startswith("%%tenzr") for cell in starts)


def test_the_links_lead_through_the_course():
    index = (FOLDER / "README.md").read_text(encoding="utf-8")
    assert [int(path.name[:2]) for path in LESSONS] == list(range(1, 15))
    assert all(f"]({path.name})" in index for path in NOTEBOOKS)
    for path, following in zip([FOLDER / "tour.ipynb", *LESSONS], [*LESSONS, FOLDER / "README.md"], strict=True):
        assert f"]({following.name})" in read(path).cells[-1].source
    for text in (index, *map(prose, NOTEBOOKS)):
        assert all((FOLDER / target).exists() for target in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb))", text))
