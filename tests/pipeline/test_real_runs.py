"""A model's step is reported from the run that the cell made, within one deadline and one bound on memory."""

import math

import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab.limits import Limits
from tests.cache.test_borrowing import compiles, names
from tests.support.pages import text_of
from tests.support.shell import kinds

STEP = """
def step(state, batch, rate):
    loss, slope = jax.value_and_grad(lambda w: (jnp.tanh(batch @ w) ** 2).mean())(state['w'])
    return {'w': state['w'] - rate * slope, 'seen': state['seen'] + 1}, loss
def score(state, batch):
    return (batch @ state['w']).sum()
step, score = jax.jit(step, donate_argnums=0), jax.jit(score)
state, data = {'w': jnp.ones((8, 8)) / 8, 'seen': jnp.zeros(())}, jnp.ones((5, 4, 8))
batch = data[0]
"""
CALL = "state, loss = step(state, batch, 0.1)"


@pytest.fixture
def large(monkeypatch):
    """A step of a few ops counts as a model's."""
    monkeypatch.setattr("tenzr_lab.pipeline.calls.LARGE_OPS", 8)


@pytest.fixture
def too_large_to_copy(monkeypatch):
    monkeypatch.setattr("tenzr_lab.capture.inputs.MAX_COPIED_BYTES", 16)
    monkeypatch.setattr("tenzr_lab.pipeline.benchmark._SHORTEST_OWN_CALL", 0.0)


def own(found):
    return [name for name in names(found) if name in ("step", "score", "main", "stage")]


@pytest.mark.parametrize("cell", [CALL, "total = score(state, batch)", f"for _ in range(100):\n    {CALL}"])
def test_a_call_that_an_earlier_cell_compiled_is_not_compiled_again(nb, cell):
    nb.run(STEP + cell)
    with compiles() as found:
        report = nb.tenzr(cell, "--budget 20ms")
    assert (
        not own(found)
        and report.timings.jit_s[0] > 0
        and "Your code ran this executable" in text_of(report, "agreement")
    )
    given = [nb.ns["jnp"].ones(value.shape, value.dtype) for value in report.program.inputs]
    assert len(report.executable(*given)) == len(report.program.outputs)
    assert not any(array.is_deleted() for array in given)


def test_an_executable_without_the_unused_argument_computes_the_right_thing(nb):
    nb.run(STEP)
    report = nb.tenzr("total = score(state, batch)")
    assert [value.name for value in report.program.inputs] == ["state['w']", "batch"]
    assert float(report.executable(np.full((8, 8), 2, "f4"), np.ones((4, 8), "f4"))[0]) == 2 * 8 * 32


def test_a_call_that_donates_never_hits_on_one_that_does_not(nb):
    nb.run("g, v = jax.jit(lambda a: jnp.sin(a), donate_argnums=0), jnp.ones(1000)")
    nb.run("f = jax.jit(lambda a: jnp.sin(a))")
    keeps, donates = nb.tenzr("y = f(v)"), nb.tenzr("v = g(v)")
    assert not donates.lookup.hit and (keeps.memory.peak_bytes, donates.memory.peak_bytes) == (8000, 4000)


@pytest.mark.parametrize(
    "cell",
    [
        "state, loss = step(state, data[2], 0.1)\nprint(loss * 2)",
        "def go(s):\n    return step(s, batch, 0.1)[0]\nstate = go(state)",
    ],
)
def test_a_large_call_among_other_ops_is_a_part_of_its_own(nb, large, cell):
    nb.run(STEP)
    with compiles() as found:
        report = nb.tenzr(cell, "--budget 20ms")
    assert own(found) == ["step"] and [op.name for op in report.program.ops] == ["step"]
    assert report.timings.jit_s[0] > 0 and math.isnan(report.timings.speedup[0])


def test_what_a_large_call_leaves_out_is_said_and_can_be_had(nb, large):
    nb.run(STEP)
    cell = "state, loss = step(state, data[2], 0.1)"
    (note,) = nb.tenzr(cell).notes
    assert "--compile-budget" in note.message and note.line == 1
    whole = nb.tenzr(cell, "--no-time --compile-budget 60s")
    assert len(whole.program.ops) > 1 and whole.agrees and not whole.notes


def test_a_nan_is_followed_out_of_a_large_call_into_the_ops_before_it(nb, large):
    nb.run(STEP)
    report = nb.tenzr("bad = jnp.log(-batch)\nstate, loss = step(state, bad, 0.1)")
    assert [note.source for note in report.notes if note.kind == "numerics"] == ["bad = jnp.log(-batch)"]


def test_a_state_too_large_to_copy_has_the_time_of_the_cells_own_calls(nb, too_large_to_copy):
    nb.run(STEP + CALL)
    report = nb.tenzr(CALL, "")
    row = report.timings.iloc[-1]
    assert not report.notes and row.jit_s > 0 and row.donates and "your own run of step" in row.remark
    assert float(nb.ns["state"]["seen"]) == 2


def test_its_nan_names_the_flag_that_finds_the_op(nb, too_large_to_copy):
    nb.run(STEP + "batch = batch.at[1, 2].set(jnp.nan)\nfresh = jax.tree.map(jnp.copy, state)")
    (note,) = nb.tenzr(CALL).notes
    assert "loss" in note.message and "--show numerics" in note.message
    nb.run("state = fresh")
    assert "came in with the input batch" in nb.tenzr(CALL, "--no-time --show numerics").notes[0].message


def test_a_slow_call_is_made_once_and_timed_as_it_ran(nb):
    nb.run(
        """
        made = []
        def slow(v):
            made.append(time.sleep(0.6))
            return v
        f = jax.jit(lambda v: jax.pure_callback(slow, jax.ShapeDtypeStruct(v.shape, v.dtype), v) * 2)
        """
    )
    report = nb.tenzr("y = f(x)", "")
    assert len(nb.ns["made"]) == 1 and report.timings.jit_s[0] >= 0.6 and not report.notes


def test_the_record_lets_go_of_a_large_state_that_the_loop_has_replaced(nb, too_large_to_copy):
    nb.run("import weakref\nf, alive = jax.jit(lambda v: v + 1), []\nv = jnp.ones(100)\nfirst = weakref.ref(v)")
    nb.tenzr("for _ in range(3):\n    v = f(v)\n    alive.append(first() is not None)")
    assert nb.ns["alive"] == [True, False, False]


def test_a_run_that_would_miss_the_deadline_is_not_started(nb, monkeypatch):
    nb.tenzr("y = jnp.log(-x)")
    monkeypatch.setattr(Limits, "seconds_left", lambda limits: 0.0 if math.isfinite(limits.seconds) else math.inf)
    report = nb.tenzr("y = jnp.log(-x)", "")
    limit, nan = sorted(report.notes, key=lambda note: note.kind)
    assert report.agrees is None and report.timings.empty and "--budget" in limit.message
    assert "y has NaN" in nan.message and "--budget" in nan.message and "op" not in nan.fields
    report = nb.tenzr("y = jnp.log(-x)", "--budget 20ms")
    assert report.agrees and len(report.timings) == 1 and report.notes[0].fields["op"] == "log"


def test_the_deadline_is_ten_seconds_or_as_long_as_the_cell_took(monkeypatch):
    monkeypatch.undo()
    assert (Limits.after(0.1).seconds, Limits.after(60).seconds) == (10, 60)
    assert Limits.after(0.1).bytes_left() > 200e6 and Limits().bytes_left() == Limits().seconds_left() == math.inf


@pytest.mark.parametrize(
    ("value", "cell", "said"),
    [
        ("-1.0", "y = jnp.log(big)", "log(-1) = NaN at index [7000, 7]"),
        ("-1.0", "y = jnp.where(big > -5, jnp.sqrt(big), 0).sum()", "sqrt(-1) = NaN at index [7000, 7]"),
        ("jnp.nan", "y = big * 2", "1 NaN among 9,000,000 elements, the first at [7000, 7]"),
        ("70000", "y = big * big", "at index [7000, 7], which does not fit int32"),
    ],
)
def test_one_bad_element_of_a_huge_array_is_found_with_less_memory_than_the_array(nb, monkeypatch, value, cell, said):
    monkeypatch.setattr(Limits, "bytes_left", lambda limits: 30e6 if math.isfinite(limits.seconds) else math.inf)
    nb.run(f"big = jnp.full((9000, 1000), type({value})(1)).at[7000, 7].set({value})")
    assert any(said in note.message for note in nb.tenzr(cell).notes)


def test_a_run_over_the_bound_on_memory_says_how_to_get_it(nb, monkeypatch):
    monkeypatch.setattr(Limits, "bytes_left", lambda limits: 10 if math.isfinite(limits.seconds) else math.inf)
    report = nb.tenzr("y = x * 2", "")
    assert kinds(report) == {"limit"} and "--budget" in report.notes[0].message and report.agrees is None
    assert nb.tenzr("y = x * 2", "--budget 20ms").agrees


def test_a_view_that_was_asked_for_says_why_it_is_empty(nb):
    report = tz.explore(lambda v: v * 2, nb.ns["jax"].ShapeDtypeStruct((4,), "float32"), show="profile")
    assert "There is nothing to show: some inputs are shapes" in str(report)


@pytest.mark.parametrize("rounds", [None, 200_000])
def test_a_call_that_cannot_be_repeated_is_profiled_as_the_cell_makes_it(nb, too_large_to_copy, rounds):
    loop = f"lax.fori_loop(0, {rounds}, lambda _, h: jnp.tanh(h @ h), v[:24, :24])" if rounds else "jnp.tanh(v @ v)"
    nb.run(f"""
        @functools.partial(jax.jit, donate_argnums=0)
        def step(v):
            heavy = {loop}
            return v + heavy[0, 0]
        v = step(jnp.ones((600, 600)))
        """)
    with compiles() as found:
        report = nb.tenzr("v = step(v)", "--show profile,memory")
    assert report.hotspots().source[0].startswith("heavy =") and "while your own code ran" in str(report)
    assert not own(found) and report.memory.peak_bytes >= 600 * 600 * 4


def test_a_call_that_raises_under_the_profile_leaves_the_profiler_free(nb, tmp_path):
    nb.run("import equinox as eqx\nf = jax.jit(lambda v: eqx.error_if(v, v.sum() > 0, 'no'))")
    cell = f"""
        try:
            f(x).block_until_ready()
        except Exception:
            pass
        with jax.profiler.trace({str(tmp_path)!r}):
            y = (x + 1).block_until_ready()
        """
    nb.tenzr(cell, "--no-time --show profile")
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_a_large_state_is_not_kept_to_time_the_cell_again(nb, monkeypatch):
    monkeypatch.setattr("tenzr_lab.pipeline.run.MAX_COPIED_BYTES", 8)
    assert "replaces more arrays than are kept" in nb.tenzr("x = x + 1", "").timings.remark.iloc[-1]
    assert nb.timed("x = x + 1").eager_method == "python"
