"""XLA is held back by an event, so that no test depends on how long a compile takes."""

import contextlib
import io
import re
import threading

import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab.compilers import pjrt
from tenzr_lab.pipeline.run import Run
from tests.support.jupyter import Kernel
from tests.support.shell import kinds

CELL, IMPATIENT = "y = jnp.tanh(x) * 5", "--compile-budget 1ms --budget 30ms"
# Each of these steps lasts until the progress line has named it.
SLOW_STEPS = """
%load_ext tenzr_lab
import threading, jax.numpy as jnp
from tenzr_lab.advice import search
from tenzr_lab.compilers.pjrt import XlaJob
from tenzr_lab.notebook.progress import ProgressLine
from tenzr_lab.views import render
x, said, changed, show = jnp.ones(3), [], threading.Condition(), ProgressLine._show
def noting(line, text):
    show(line, text)
    with changed:
        said.append(text)
        changed.notify_all()
ProgressLine._show = noting
def hold(owner, name, step):
    real = getattr(owner, name)
    def held(*args):
        with changed:
            changed.wait_for(lambda: any(step in text for text in said), 10)
        return real(*args)
    setattr(owner, name, held)
hold(XlaJob, "compile_here", "compiling")
hold(search, "advise", "advice")
hold(render, "as_html", "drawing")
"""


@pytest.fixture
def may_compile(monkeypatch):
    event, compile_here = threading.Event(), pjrt.XlaJob.compile_here

    def held_back(job, flags):
        assert event.wait(300)
        return compile_here(job, flags)

    monkeypatch.setattr(pjrt.XlaJob, "compile_here", held_back)
    yield event
    event.set()
    for thread in threading.enumerate():
        if thread.name == "tenzr-compile":
            thread.join()


def test_the_cell_returns_with_its_program_and_the_next_run_hits(nb, may_compile):
    report = nb.tenzr(CELL, IMPATIENT + " --show stablehlo")
    assert kinds(report) == {"limit"} and "goes on in the background" in report.notes[0].message
    assert len(report.program.ops) == 2 and "stablehlo.tanh" in report.stablehlo
    assert all("still compiling" in page and "tanh" in page for page in (str(report), report._repr_html_()))
    np.testing.assert_allclose(nb.ns["y"], np.tanh([1, 2, 3, 4]) * 5, rtol=1e-6)
    assert tz.get_cache().stats().compiles == 0
    may_compile.set()
    again = nb.tenzr(CELL)
    assert again.lookup.hit and not again.notes and tz.get_cache().stats().compiles == 1


@pytest.mark.parametrize(
    "holds",
    [
        lambda report: report.executable.outputs[0].name == "y",
        lambda report: report.lookup.reason == "first seen",
        lambda report: report.agrees,
        lambda report: "ENTRY" in report.hlo,
        lambda report: report.timings.jit_s[0] > 0 and report.timings.eager_method[0] == "replay",
        lambda report: "MISS" in report.to_html(),
        lambda report: "tanh" in report.graph("hlo").source,
        lambda report: not tz.diff(report, report, stage="hlo").changed,
    ],
)
def test_whatever_needs_the_compile_waits_for_it(nb, may_compile, holds):
    report = nb.tenzr(CELL, IMPATIENT)
    nb.run("del x, y")
    threading.Timer(0.05, may_compile.set).start()
    assert holds(report) and kinds(report) == {"limit"}


def test_an_input_that_was_deleted_meanwhile_is_not_run_on(nb, may_compile):
    report = nb.tenzr(CELL, IMPATIENT)
    nb.run("x.delete()")
    may_compile.set()
    assert report.agrees is None and "x was deleted" in str(report)


def test_large_arrays_are_not_kept_for_a_late_compile(nb, may_compile, monkeypatch):
    monkeypatch.setattr("tenzr_lab.pipeline.first_run.MAX_KEPT_BYTES", 16)
    nb.run("import weakref")
    report = nb.tenzr(CELL, IMPATIENT)
    assert nb.run("alive = weakref.ref(y)\ndel y\nalive() is None").value
    may_compile.set()
    assert report.executable is not None and report.agrees is None and "are not kept" in str(report)


def test_the_budget_is_at_least_what_the_cell_took(nb, may_compile):
    (note,) = nb.tenzr(f"time.sleep(0.2)\n{CELL}", IMPATIENT).notes
    assert note.fields["budget"] >= 0.2


@pytest.mark.parametrize("flags", ["--time", "--sweep n=1,2"])
def test_what_runs_the_cell_again_waits(nb, may_compile, flags):
    nb.run("n = 3")
    threading.Timer(1, may_compile.set).start()
    assert not nb.tenzr("y = x * n", f"{IMPATIENT} {flags}").notes


@pytest.mark.slow
def test_a_kernel_shows_the_cells_output_and_then_each_long_step_and_erases_that(tmp_path):
    kernel, messages = Kernel(tmp_path), []
    try:
        kernel.check(SLOW_STEPS)
        cell = "%%tenzr --no-time\ny = x + 1\nprint('mine')\n7"
        kernel.client.execute_interactive(cell, output_hook=messages.append, timeout=180)
    finally:
        kernel.close()
    kinds_sent = [message["msg_type"] for message in messages if message["msg_type"] not in ("status", "execute_input")]
    assert kinds_sent[:3] == ["stream", "execute_result", "display_data"]
    shown = [message["content"] for message in messages if message["msg_type"].endswith("display_data")]
    texts = [content["data"]["text/plain"] for content in shown]
    for step in ("compiling", "looking for advice", "drawing the report"):
        assert any(re.match(rf"tenzr: {step}\b", text) for text in texts), texts
    assert sum("Cache MISS" in text for text in texts) == 1
    assert texts[-1] == "" and shown[0]["transient"] == shown[-1]["transient"]


def test_a_console_gets_the_cells_output_before_any_work_on_the_report(nb, monkeypatch):
    written, seen, outcome = io.BytesIO(), [], Run.outcome
    monkeypatch.setattr(Run, "outcome", lambda *args: seen.append(written.getvalue()) or outcome(*args))
    with contextlib.redirect_stdout(io.TextIOWrapper(written, "utf-8")):
        nb.shell.run_cell("%%tenzr -q --no-time\ny = x + 1\nprint('mine')")
    assert seen == [b"mine\n"]
