import dataclasses

import pytest

import tenzr_lab as tz
from tenzr_lab.api.report import findings_of
from tenzr_lab.pipeline import analyses
from tests.support.shell import kinds


@pytest.mark.parametrize("analysis", analyses.ANALYSES.values(), ids=lambda analysis: analysis.name)
def test_each_row_names_real_functions_and_is_offered_by_show(nb, analysis):
    assert all(callable(analyses.resolve(function)) for function in (analysis.compute, analysis.view))
    assert analysis.needs != "values" or analysis.runs != "when read", "a report keeps no values to read later"
    assert analysis.name in nb.run("%%tenzr --help\nx").out


@pytest.mark.parametrize("row", analyses.TABLE, ids=lambda row: row.name)
def test_each_row_has_a_view_that_show_can_open(row):
    assert callable(analyses.resolve(row.view)) and (getattr(row, "flag", "") or row.name) in analyses.VIEWS


def test_an_analysis_runs_only_when_it_is_shown_or_read(nb, monkeypatch):
    ran, analysed = [], analyses.analysed
    monkeypatch.setattr(analyses, "analysed", lambda name, *given: ran.append(name) or analysed(name, *given))
    nb.run("%%tenzr -q --no-time --show fusion\ny = jnp.tanh(x) * 7301")
    report, before = tz.last(), findings_of(tz.last())
    assert not ran
    assert "▾ Fusion" in str(report) and set(ran) == {"sharding", "fusion"}
    assert report.passes() and "passes" in findings_of(report).main.results and "passes" not in before.main.results


def test_an_analysis_that_raises_is_a_note_and_the_rest_of_the_report_stands(nb, monkeypatch):
    broken = dataclasses.replace(analyses.ANALYSES["passes"], compute="units:seconds")
    monkeypatch.setitem(analyses.ANALYSES, "passes", broken)
    nb.run("%%tenzr -q --no-time --show passes\ny = x + 1")
    assert kinds(tz.last()) == {"failed"} and tz.last().agrees
    assert "the analysis Passes failed with TypeError" in str(tz.last())


def test_a_note_has_the_text_of_the_line_that_it_blames_and_its_facts(nb):
    nb.run("def positive(v):\n    return bool(v.sum() > 0)")
    helper, own = nb.tenzr("y = x + 1\na = positive(y)\nb = float(y[0])").notes
    assert (helper.line, helper.source) == (2, "return bool(v.sum() > 0)")
    assert (own.line, own.source) == (3, "b = float(y[0])")
    nb.run("big = jnp.ones(300_000)\nshift = jax.jit(lambda v: v + big[:4])")
    (note,) = nb.tenzr("y = shift(x)").notes
    assert (note.source, note.fields["arrays"]) == ("y = shift(x)", ["big (f32[300000], 1.20 MB)"])


def test_clearing_the_cache_forgets_the_timing_tables(nb):
    for size in (2, 3):
        nb.run(f"v = jnp.ones({size})")
        rows = len(nb.tenzr("y = v + 1", "--budget 20ms").timings)
    tz.get_cache().clear()
    assert (rows, len(nb.tenzr("y = v + 1", "--budget 20ms").timings)) == (2, 1)


def test_show_all_opens_every_view_that_applies(nb):
    text = str(nb.tenzr("y = jnp.tanh(x) * 2", "--budget 100ms --show ALL"))
    assert all(f"▾ {title}" in text for title in ("Source", "Passes", "Profile", "Memory", "Digits", "Advice"))
    assert "Op by op" not in text and "failed" not in text
