"""Whatever the workbench runs by itself ends, though a `while` loop may not once it is compiled or changed."""

import faulthandler
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tenzr_lab as tz
from tenzr_lab.advice import guard, search, verdicts
from tenzr_lab.api.report import findings_of
from tenzr_lab.compat import capping
from tenzr_lab.pipeline import first_run
from tenzr_lab.program import endless
from tests.support.pages import text_of
from tests.support.shell import kinds

# Eagerly 21 / 7 is 3. Compiled, it is 21 times the reciprocal of 7, which is a little more.
SETUP = "total = jnp.float32(21)\ndef count_down(t):\n    return lax.while_loop(lambda s: s != 0, lambda s: s - 1, t)"


@pytest.fixture(autouse=True)
def watchdog(monkeypatch):
    """No signal ends a hang inside XLA, so this ends the process."""
    monkeypatch.setattr(first_run, "_LEAST_SECONDS_FOR_LOOPS", 0.2)
    monkeypatch.setattr(capping._limit, "seconds", 2.0)
    faulthandler.dump_traceback_later(300, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


ENDLESS = {
    "alone": "y = count_down(total / 7)",
    "in a scan": "y = lax.scan(lambda t, _: (t, count_down(t)), total / 7, length=3)",
    "under vmap": "y = jax.vmap(count_down)(x * 0 + total / 7)",
    "in a branch and a checkpoint": "y = lax.cond(total > 0, jax.checkpoint(count_down), abs, total / 7)",
    "in a jitted function": "y = jax.jit(count_down)(total / 7)",
    "with a callback": "y = jax.jit(lambda t: (io_callback(calls.append, None, t), count_down(t))[1])(total / 7)",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_loop_that_ends_only_eagerly_is_a_finding(nb, name):
    nb.run(f"{SETUP}\nfrom jax.experimental import io_callback\ncalls = []")
    report = nb.tenzr(ENDLESS[name], "--eager --show numerics,profile")
    (note,) = [note for note in report.notes if note.kind == "numerics"]
    assert "may never end when compiled" in note.message and "while_loop" in note.source and note.line
    assert (report.agrees, len(report.timings), len(nb.ns["calls"])) == (False, 0, int("callback" in name))
    assert "A loop does not end when compiled" in text_of(report, "agreement")


def test_a_function_is_not_left_to_run_forever_either(nb):
    nb.run(f"{SETUP}\nreport = tz.explore(lambda t: count_down(t / 7), total)")
    assert "your own run made 3." in nb.ns["report"].notes[0].message
    nb.run("table = tz.sweep(lambda t: count_down(t / 7), lambda n: (total,), {'n': [1]})")
    assert "may never end" in nb.ns["table"].error[0]


@pytest.mark.slow
def test_a_loop_that_does_not_end_op_by_op_or_in_float64_is_stopped(nb, monkeypatch):
    for limit in ("_ASKED_SECONDS", "_LEAST_SECONDS"):
        monkeypatch.setattr(f"tenzr_lab.analysis.numerics.checks.{limit}", 0.5)
    nb.run(f"{SETUP}\ntenth = jnp.float32(0.1)")
    report = nb.tenzr("y = count_down(tenth * 10)", "--no-time --show numerics")
    assert report.agrees and "float64 stopped short" in report.notes[0].message
    nb.run("f = jax.jit(lambda t: count_down(jnp.where(t / 7 == 3, 0.5, 2.0)))")
    report = nb.tenzr("y = f(total)", "--eager --budget 0.5s")
    assert report.agrees and "could not be compared" in str(report)


def test_a_healthy_loop_is_compared_timed_and_profiled_with_the_programs_own_figures(nb):
    nb.run(SETUP)
    report = nb.tenzr("y = count_down(total * 50_000)", "--budget 20s --no-time --show profile")
    assert report.agrees and not kinds(report) and "count_down" in report.hotspots().function.tolist()
    report = nb.tenzr("y = count_down(total * 2)", "--budget 50ms")
    assert report.timings.peak_bytes[0] == report.counts.peak and report.executable(nb.ns["total"]) == [0]
    assert tz.get_cache().stats().compiles == 2


def test_a_check_after_a_stopped_loop_does_not_raise(nb):
    pytest.importorskip("equinox")
    nb.run(f"{SETUP}\nimport equinox\nf = jax.jit(lambda t: equinox.error_if(s := count_down(t), s != 0, 'not done'))")
    assert nb.tenzr("y = f(total * 50_000)", "--no-time --budget 20s").agrees


def test_a_loop_that_cannot_be_capped_is_not_run(nb):
    nb.run(f"{SETUP}\nf = jax.jit(lambda t: lax.while_loop(lambda s: count_down(s) != 0, lambda s: s, t))")
    report = nb.tenzr("y = f(total / 7)")
    assert report.agrees is None and "its rounds cannot be capped" in report.notes[0].message


def test_a_loop_in_an_exported_function_is_not_run(nb):
    nb.run(f"{SETUP}\nexported = jax.export.export(jax.jit(count_down))(total)")
    report = nb.tenzr("y = exported.call(total / 7)")
    assert report.agrees is None and "inside an exported function" in report.notes[0].message


def test_an_integer_loop_over_a_numpy_array_that_has_changed_is_capped(nb):
    nb.run("""
        step, n, i = np.ones(2 * 10**5, 'i')[::2], jnp.array([3, 3]), jnp.array(12345)
        f = jax.jit(lambda n, i: lax.while_loop(lambda s: (s != 0).any(), lambda s: s - jnp.asarray(step)[i], n))
        f(n, i).block_until_ready()
        step[12345] = 2
    """)
    report = nb.tenzr("y = f(n, i) + 1")
    assert nb.ns["y"].tolist() == [1, 1] and report.agrees is None and kinds(report) == {"stale", "limit"}
    assert endless.depends_on_rounding(report.program)


def test_op_by_op_a_loop_may_write_to_a_ref(nb):
    nb.run("""
        @jax.jit
        def f(t):
            count = jax.new_ref(0.0)
            def body(s):
                count[...] += 1
                return s / 2
            return lax.while_loop(lambda s: s > 1, body, t) + count[...]
    """)
    assert nb.tenzr("y = f(x[3])", "--no-time --eager").agrees


CLOSING_IN = """
rng = np.random.default_rng(0)
goals = jnp.asarray(rng.normal(size=(200, 32)) * 300, 'f')
def gap(points):
    d = ((points[:, None] - goals[None]) ** 2).sum(-1)
    return d.min(1).max()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "y = lax.while_loop(lambda p: gap(p) > 1e-4, lambda p: (p + goals) / 2, goals + 1)",
        "y = goals + 1\nwhile gap(y) > 1e-4:\n    y = (y + goals) / 2",
    ],
)
def test_a_change_that_keeps_a_loop_from_ending_is_no_advice(nb, cell, monkeypatch):
    monkeypatch.setitem(verdicts.LEAST_SAVING, "time", 0.0)
    monkeypatch.setattr(search, "BUDGET", 5.0)
    nb.run(CLOSING_IN)
    report = nb.tenzr(cell, "--budget 50ms")
    tried = [each.outcome for each in findings_of(report).advice.others if each.rule == "pairwise-distances"]
    assert not report.advice and tried in (["not measured"], ["does not pay"], ["differs"])


def test_the_first_run_of_edited_code_is_stopped_in_python_and_in_xla():
    from tenzr_lab.compat import observing

    def watching(deadline):
        return guard.Guard(deadline, guard.Guard(deadline, None))

    with pytest.raises(capping.StillRunning), capping.allowing(0.1), observing.observing(watching(np.inf)):
        lax.while_loop(lambda s: s != 0, lambda s: s - 1, 0.5)
    with pytest.raises(guard.OutOfBudget), observing.observing(watching(0.0)):
        while jnp.ones(()) > 0:
            pass


def test_a_stop_that_lands_in_a_callback_of_the_collector_is_sent_again(monkeypatch):
    def spin(*_):
        gc.callbacks.remove(spin)
        while True:
            pass

    monkeypatch.setattr(guard, "_GRACE", 0.2)
    with pytest.raises(guard.OutOfBudget), guard.stopping_at(0.0):
        gc.callbacks.append(spin)
        gc.collect(0)
        while True:
            pass


def collatz(n):
    return lax.while_loop(lambda n: n != 1, lambda n: jnp.where(n % 2, 3 * n + 1, n // 2), n)


@pytest.mark.parametrize(
    ("function", "depends"),
    [
        (lambda n, v: collatz(n), False),
        (lambda n, v: lax.fori_loop(0, n, lambda _, c: jnp.sin(c), v), False),
        (lambda n, v: lax.scan(lambda c, _: (c + 1, collatz(c)), n, length=3), False),
        (lambda n, v: collatz((v / 7).astype(int)), True),
        (lambda n, v: lax.cond(v / 7 > 3, collatz, lambda n: n, n), True),
        (lambda n, v: lax.while_loop(lambda c: c[0] < n, lambda c: (c[1].astype(int), c[1] * 2), (n, v)), True),
        (lambda n, v: lax.scan(lambda c, _: ((v / c).astype(int), collatz(c)), n, length=3), True),
        (lambda n, v: collatz(jax.jit(lambda n: (n / 7).astype(int))(n)), True),
    ],
)
def test_only_a_loop_that_floats_decide_needs_a_cap(function, depends):
    assert endless.depends_on_rounding(tz.trace(function, jnp.int32(27), jnp.float32(21))) is depends


@pytest.mark.parametrize(
    "function",
    [
        jax.vmap(lambda s: lax.while_loop(lambda s: s < 100, lambda s: s * 1.5, s)),
        lambda v: lax.scan(lambda c, s: (c + collatz(s.astype(int) + 1), c * s), 0, v, reverse=True),
        lambda v: jax.scipy.sparse.linalg.cg(jnp.diag(v) + 0.1, v)[0],
        jax.grad(lambda v: jax.scipy.sparse.linalg.cg(jnp.diag(v) + 0.1, v)[0].sum()),
        lambda v: jax.jit(lambda v: (v * 2, lax.while_loop(lambda s: s > 0, lambda s: s, v[0])))(v)[0],
        lambda v: jax.random.poisson(jax.random.key(0), v * 10),
    ],
)
def test_caps_change_no_result(function):
    v = jnp.arange(1.0, 5.0)
    jax.tree.map(np.testing.assert_array_equal, capping.Jitted(function)(v), jax.jit(function)(v))
