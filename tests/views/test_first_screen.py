"""What the first screen says, and what it leaves to the tabs."""

import re

import pytest

from tenzr_lab.timing.table import Row
from tenzr_lab.views import glossary, timings
from tests.support.pages import text_of
from tests.support.shell import kinds

TIMED = {"eager_s": 1e-4, "eager_iqr_s": 1e-6, "jit_s": 1e-5, "jit_iqr_s": 1e-7, "eager_runs": 20, "jit_runs": 20}


def cells(*rows, most=4):
    table = timings.brief(rows, most, "")
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def test_a_column_with_nothing_in_it_is_left_out():
    assert cells(Row("x: f32[4]", compile_s=0.05)) == [{"inputs": "x: f32[4]", "compile": "50 ms"}]


def test_a_time_that_varied_widely_is_only_about_so_much():
    steady, wild = cells(Row("a", **TIMED), Row("b", **TIMED | {"jit_iqr_s": 1.6e-4}))
    assert (steady["jit"], wild["jit"]) == ("10 µs", "about 10 µs")


def test_a_replay_is_never_called_eager():
    real, replay = Row("a", eager_method="python", **TIMED), Row("b", eager_method="replay", **TIMED)
    assert [row["eager"] for row in cells(real, replay)] == ["100 µs", "100 µs replayed"]
    assert cells(replay)[0]["replayed"] == "100 µs"


def test_the_table_says_when_it_leaves_out_earlier_rows_and_keeps_a_sweep_whole():
    assert cells(*(Row(str(n), **TIMED) for n in range(6)))[0]["inputs (last 4 of 6 rows)"] == "2"
    assert len(cells(*(Row("x", point=(("n", n),), **TIMED) for n in range(6)))) == 6


def test_a_row_that_disagrees_says_so():
    assert cells(Row("a", max_abs_diff=2.0, agrees=False, **TIMED))[0]["max diff"] == "2.0e+00 (DISAGREES)"


def test_notes_that_nobody_acts_on_stay_in_the_data_only(nb):
    loop = nb.tenzr("y = x\nfor _ in range(100):\n    y = jnp.cos(y)")
    assert "loop" in kinds(loop) and "went round" not in str(loop) and "in one round" in str(loop)
    untimed, timed = (nb.tenzr("y = jnp.ones(3) * 7", flags) for flags in ("--no-time", "--budget 20ms"))
    assert "no-inputs" in kinds(untimed) and "no inputs" not in str(untimed) and "has no inputs" in str(timed)


def test_an_array_without_a_name_is_called_by_its_line(nb):
    text = str(nb.tenzr("y = x + np.ones(4) + np.ones(4)", "--budget 20ms"))
    assert "from line 1: f32[4]" in text and "<line" not in text


@pytest.mark.parametrize("cell", ["y = jnp.tanh(x) * 2", "y = f(x)", "y = f(x) + 1", "log.append(x * 2)"])
def test_every_term_has_a_tooltip(nb, cell):
    nb.run("f, log = jax.jit(lambda v: v * 3), []")
    report = nb.tenzr(cell, "--budget 50ms")
    page = report._as_page(waits=True)
    phrases = [*page.timings.header, *page.summary, *(share.label for share in page.bar.named), f"Cache {page.status}"]
    assert all('title="' in glossary.explained(phrase) in report.to_html() for phrase in phrases), phrases


def test_an_arrays_name_is_no_term():
    assert glossary.explained("inputs: f32[4], kernel['ops']: f32[2], <b>").count("<") == 0


@pytest.mark.parametrize(
    ("cell", "flags", "said"),
    [
        ("y = x\nfor _ in range(100):\n    y = y * 0.5", "--time", "Eager is the whole cell, and JIT only one round"),
        ("m = np.arange(4.0).cumsum()\ny = x * m", "", "includes work in Python or NumPy"),
    ],
)
def test_two_times_of_different_work_have_a_footnote(nb, cell, flags, said):
    assert said in str(nb.tenzr(cell, f"--budget 1s {flags}"))


def test_the_peak_of_a_whole_cell_is_not_set_against_that_of_one_round(nb):
    report = nb.tenzr("y = jnp.ones(10**6)[:4]\nfor _ in range(300):\n    y = jnp.cos(y)\n    time.sleep(0.002)")
    assert "in one round · peak at least 4.00 MB as it ran\n" in str(report)
    assert "One round or part, compiled: " in text_of(report, "memory")


@pytest.mark.slow
def test_a_result_that_rounding_changes_is_named(nb):
    nb.run("r = jnp.linspace(0.1, 0.9, 2000)")
    assert "y sensitive to rounding" in str(nb.tenzr("y = r\nfor _ in range(40):\n    y = 3.9 * y - 3.9 * y * y"))


def test_work_that_is_left_out_comes_before_other_notes(nb):
    nb.run("ahead = jax.jit(jnp.sin).lower(x).compile()\nbig = jnp.ones(300_000)\nf = jax.jit(lambda v: v + big[:4])")
    text = str(nb.tenzr("y = f(x)\nz = ahead(y) + 1"))
    assert text.index("is not recorded") < text.index("closes over")


@pytest.mark.parametrize(("before", "after"), [("y = m @ x", "y = x @ m"), ("y = (m @ m).sum()", "y = jnp.exp(m)")])
def test_an_input_that_is_the_same_is_not_said_to_have_changed(nb, before, after):
    nb.run("m = jnp.ones((4, 4))")
    nb.tenzr(before)
    reason = nb.tenzr(after).lookup.reason
    assert "changed shape" not in reason and (reason == "first seen") == ("exp" in after)


def test_advice_on_one_line_shows_both_texts_and_names_a_helper(nb):
    nb.run("A, v = jnp.ones((900, 900)), jnp.ones(900)\ndef layer(a):\n    return a @ a @ v")
    text = str(nb.tenzr("y = layer(A)", "--budget 20s --tune"))
    assert re.search(r"line 1   in layer \(.+, line 3\), `return a @ a @ v` → `return a @ \(a @ v\)`: ", text)
