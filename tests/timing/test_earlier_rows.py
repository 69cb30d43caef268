"""Rows from earlier runs: reused on a hit, contradicted by other values, or outdated by an edit."""

import re

import pytest

import tenzr_lab as tz
from tests.support.clock import clock as clock
from tests.support.pages import text_of

pytestmark = pytest.mark.usefixtures("clock")


def test_a_reused_time_is_marked_and_a_contradicted_one_is_measured_again(nb, clock):
    nb.run("n = jnp.array(1)\nspin = jax.jit(lambda n, v: lax.fori_loop(0, n, lambda i, u: u + 1, v))")
    cell = "y = spin(n, x)"
    first = nb.tenzr(cell, "--budget 50ms")
    assert "timed earlier" not in str(first)
    second = nb.tenzr(cell, "")
    assert second.timings.equals(first.timings) and "(timed earlier)" in str(second)
    nb.run("n = jnp.array(5000)")
    clock.per_sample = 0.04
    third = nb.tenzr(cell, "")
    assert third.lookup.hit and "timed earlier" not in str(third)
    assert third.timings.jit_s[0] == pytest.approx(0.04)
    clock.per_sample = 0.004
    assert nb.tenzr(cell, "--no-time").timings.empty


@pytest.mark.slow
def test_a_redefined_helper_outdates_the_rows_of_other_shapes(nb):
    def outdated(setup):
        nb.run(setup)
        return nb.tenzr("y = f(x)", "--budget 20ms").timings.outdated.tolist()

    sine, cosine = (f"def f(v):\n    return jnp.{name}(v).mean()\n" for name in ("sin", "cos"))
    assert outdated(sine) == [False]
    assert outdated(sine + "x = jnp.ones(5)") == [False, False]
    assert outdated(cosine + "x = jnp.ones(6)") == [True, True, False]
    assert tz.last().lookup.reason == "x changed shape, f32[5] → f32[6]; an op changed, sin → cos (f, line 2)"
    assert "(outdated)" in str(tz.last()) and "Outdated: f changed" in text_of(tz.last(), "timings")
    assert outdated(sine + "x = jnp.ones(4)") == [False, True, False]


def test_a_size_or_a_counter_outdates_nothing(nb):
    for n in (3, 5):
        nb.run(f"n, run, x = {n}, {n}, jnp.ones({n})")
        report = nb.tenzr("y = x.sum() / n\nprint(run)", "--budget 20ms")
    assert report.timings.outdated.tolist() == [False, False]


def test_the_points_of_a_sweep_before_an_edit_are_not_plotted(nb):
    nb.run("class Config:\n    rate = 10\nconfig, n = Config(), 2")
    cell = "y = x[:n] * config.rate"
    nb.tenzr(cell, "--sweep n=1 --budget 100ms")
    nb.run("config.rate = 20")
    table = nb.tenzr(cell, "--sweep n=3,4 --budget 150ms").timings
    assert table.dropna(subset="n")[["n", "outdated"]].values.tolist() == [[1, True], [3, False], [4, False]]
    assert tz.plot(table).axes[0].lines[0].get_xdata().tolist() == [3, 4]
    assert "own run" in str(tz.last()) and "config.rate changed" in text_of(tz.last(), "timings")


@pytest.mark.slow
def test_the_rows_of_an_earlier_sweep_are_marked(nb):
    def marks(flags):
        report = nb.tenzr("y = jnp.sin(x)", flags)
        return dict(re.findall(r"(?m)^(\d+) +x: \S+ ?(\([a-z ]+\))?", str(report)))

    earlier, outdated = "(timed earlier)", "(outdated)"
    assert marks("--input x=[n,2] --sweep n=1,2 --budget 150ms") == {"1": "", "2": ""}
    assert marks("--input x=[n,2] --sweep n=2,3 --budget 150ms") == {"1": earlier, "2": "", "3": ""}
    assert tz.last().timings.dropna(subset="n").reused.tolist() == [True, False, False]
    assert marks("--budget 50ms") == {"1": earlier, "2": earlier, "3": earlier}
    assert marks("--input x=[n,8] --sweep n=3,4 --budget 150ms") == {"1": outdated, "2": outdated, "3": "", "4": ""}
    assert tz.plot(tz.last().timings).axes[0].lines[0].get_xdata().tolist() == [3, 4]
    assert marks("--budget 50ms") == {"1": outdated, "2": outdated, "3": earlier, "4": earlier}
    assert marks("--input x=[n,2] --sweep n=1 --budget 100ms") == {"1": "", "2": outdated, "3": outdated, "4": outdated}
