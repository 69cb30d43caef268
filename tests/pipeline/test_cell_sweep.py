import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.core.error import UsageError

import tenzr_lab as tz
from tenzr_lab.pipeline import grid
from tests.support.shell import kinds, run_both_ways


def swept(nb, cell, flags):
    table = nb.tenzr(cell, f"{flags} --budget 1s").timings
    return table[table.variant != ""]


@pytest.mark.slow
def test_a_grid_of_sizes_and_dtypes(nb):
    nb.run("n, dt = 3, jnp.float32\ndef part():\n    return jnp.zeros(n, dt)")
    table = swept(nb, "y = jnp.concatenate([part(), x.astype(dt)])", "--sweep n=2..5 --sweep dt=f16, i32")
    assert table[["n", "dt"]].values.tolist() == [[n, dt] for n in (2, 4, 5) for dt in ("f16", "i32")]
    assert table.key.nunique() == 6
    assert ((table.eager_s > 0) & (table.jit_s > 0) & table.agrees).all()
    assert (nb.ns["n"], nb.ns["y"].shape) == (3, (7,))
    assert 'alt="Plot"' in tz.last().to_html()


@pytest.mark.slow
def test_an_input_is_resized(nb):
    nb.run("w, k = jnp.ones((4, 3)), 2")
    table = swept(nb, "y = x @ w", "--input x=[n, 2*k] --sweep n=2,16")
    assert table.signature.tolist() == ["x: f32[2,4], w: f32[4,3]", "x: f32[16,4], w: f32[4,3]"]
    assert table.flops.tolist() == [48, 384]
    assert "n" not in nb.ns
    assert len(swept(nb, "y = x @ w", "--input x=[n,4] --sweep n=2,16")) == 2, "a point has one row"
    assert swept(nb, "z = x + 1", "--input x=f16[9]").signature.tolist() == ["x: f16[9]"]


def test_the_real_run_owns_the_notebook():
    cell = "print(n)\ncount += 1\nx = x * n\nif n > 4:\n    extra = 1\n    del count\nx"
    plain, recorded, reports = run_both_ways("n, count = 2, 0", cell, "", "--sweep n=3,8 --budget 300ms")
    assert recorded == plain
    assert reports[0].timings.n.dropna().tolist() == [3, 8]


@pytest.mark.slow
def test_a_function_that_jax_caches_sees_each_value_and_keeps_none(nb):
    nb.run("n = 2\ndef body(c, v):\n    return c + v * n, None\ndef scale(v):\n    return v * n")
    cell = "y = lax.scan(body, 0.0, x)[0] + jax.jit(scale)(x[0])"
    assert swept(nb, cell, "--sweep n=5,7").key.nunique() == 2
    nb.run(cell)
    assert nb.ns["y"] == 22


@pytest.mark.slow
def test_a_helper_that_the_cell_defines_is_not_refused(nb):
    nb.run("n = 2")
    for _ in range(2):
        assert swept(nb, "f = jax.jit(lambda v: v * n)\ny = f(x)", "--sweep n=5,7").key.nunique() == 2


def test_a_failing_point_is_a_row_and_the_others_go_on(nb):
    nb.run("n = 2")
    table = swept(nb, "y = x.reshape(n, -1)", "--sweep n=1,3,4")
    assert table.jit_s.isna().tolist() == table.error.notna().tolist() == [False, True, False]
    assert "n=3: TypeError" in str(tz.last())


def test_a_sweep_that_changes_nothing_is_pointed_out(nb):
    nb.run("n = 4")
    assert kinds(nb.tenzr("y = x + 1", "--sweep n=1,2 --budget 200ms")) == {"unrecorded"}


def test_ctrl_c_keeps_the_finished_rows_and_puts_bindings_back(nb):
    nb.run("n = 1")
    outcome = nb.attempt("%%tenzr --sweep n=2,3,4 --budget 1s\ny = x * n\nif n == 3:\n    raise KeyboardInterrupt")
    assert isinstance(outcome.error, KeyboardInterrupt)
    assert tz.last().timings.n.dropna().tolist() == [2]
    assert "interrupted after 1 of 3" in outcome.out
    assert "KeyboardInterrupt" in outcome.out and ".py" not in outcome.out + outcome.err
    assert (nb.ns["n"], nb.ns["y"][0]) == (1, 1)


def test_points_past_the_budget_are_not_run(nb):
    nb.run("n, seen = 0, []")
    table = nb.tenzr("seen.append(n)\ny = x * n", "--sweep n=1,2,3,4,5 --budget 100ms").timings
    assert nb.ns["seen"] == [0, 1, 2]
    assert table.error.str.contains("budget").sum() == 3


@pytest.mark.parametrize(
    ("setup", "cell", "flags", "says"),
    [
        ("size = 1", "", "--sweep sise=1", "did you mean size?"),
        ("rows, unread = 1, 2", "x * rows", "--sweep batch=1", "no --input uses it; the cell reads rows\n"),
        ("", "x + 1", "--sweep batch=1", "as in --input x=[batch]"),
        ("n = 1", "n = 4", "--sweep n=1", "the cell sets n itself"),
        ("n = 1", "", "--sweep n=1 --sweep n=2", "given twice"),
        ("flops = 1", "", "--sweep flops=1", "a column called flops"),
        ("n = 1", "", "--sweep n=", "not a number"),
        ("n = 1", "", "--sweep n=0..8", "positive"),
        ("n = 1", "", "--sweep n=1 --no-time", "cannot go with"),
        ("a = b = c = 1", "", "--sweep a=1..1024 --sweep b=1..1024 --sweep c=1..1024", "limit of 1,000 points"),
        ("", "", "--input x=f32[n", "such as x=f32[n,64]"),
        ("", "", "--input x=f33[2]", "uses f33"),
        ("", "", "--input x=f64[2]", "jax_enable_x64"),
        ("", "", "--input x=[n] --sweep n=1.5", "whole number"),
        ("", "", "--input x=[n,n] --sweep n=2,100000000", "memory available"),
        ("p = {}", "", "--input p=[2]", "p is a dict"),
        ("n = 1\nf = jax.jit(lambda v: v / n)", "f(x)", "--sweep n=2", "f is jitted and reads n"),
        (
            "n = 1\ng = lambda: n\nf = tz.jit(lambda v: v / g())\nh = jax.grad(lambda v: f(v))",
            "h(1.0)",
            "--sweep n=2",
            "f is jitted",
        ),
        ("ops = {'k': jax.jit(lambda: x)}", "ops['k']()", "--input x=[2]", "ops['k'] is jitted and reads x"),
        (
            "n = 1\nclass M:\n    @staticmethod\n    @jax.jit\n    def f():\n        return n\nm = M()",
            "m.f()",
            "--sweep n=2",
            "M.f",
        ),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_the_cell_runs(nb, setup, cell, flags, says):
    nb.run(setup)
    outcome = nb.attempt(f"%%tenzr {flags}\nran = True\n{cell}")
    assert isinstance(outcome.error, UsageError)
    assert says in outcome.err
    assert "ran" not in nb.ns


@pytest.mark.parametrize("shape", [(2, 3), (50, 3), (7, 9), (11,), (), (0, 2, 2)])
def test_resampling_draws_only_the_real_values(shape):
    labels = jnp.array([[5, 7, 9], [9, 5, 7], [7, 9, 5]])
    for source in (labels, np.asarray(labels), jax.device_put(labels, jax.devices("cpu")[1])):
        result = grid.resample(source, shape, np.dtype("int32"))
        assert (result.shape, type(result)) == (shape, type(source))
        assert getattr(result, "sharding", None) == getattr(source, "sharding", None)
        assert set(np.ravel(result).tolist()) <= {5, 7, 9}
        assert shape[-1:] != (3,) or (result.sum(1) == 21).all()
    keys = jax.random.split(jax.random.key(0), (2, 2))
    assert grid.resample(keys, shape, keys.dtype).shape == shape


def test_the_parsers_accept_or_refuse_any_text():
    rng, accepted = random.Random(0), 0
    pieces = ["n", "f32", "=", "[", "]", ",", "..", "*", "1", "16", "-", ".", " ", "²", "9" * 30, "nan"]
    for _ in range(5000):
        text = rng.choice(["n=", "n=[", ""]) + "".join(rng.choices(pieces, k=rng.randrange(5))) + rng.choice(["]", ""])
        for parse in (grid.parse_axis, grid.parse_input):
            try:
                accepted += parse(text).name.isidentifier()
            except ValueError as error:
                assert "\n" not in str(error)
    assert accepted > 100


@pytest.mark.parametrize(
    ("setup", "use"),
    [
        ("class M:\n    def __call__(self, v):\n        return v * n\nm = M()", "jax.jit(m)(V)"),
        ("class M:\n    def f(self, v):\n        return v * n\nf = M().f", "jax.jit(f)(V)"),
        ("fs = {'b': lambda c, _: (c * n, None)}", "lax.scan(fs['b'], V, length=1)[0]"),
    ],
)
def test_no_kind_of_callable_carries_a_swept_value_out(nb, setup, use):
    nb.run(f"n = 4\n{setup}")
    assert swept(nb, "y = " + use.replace("V", "x"), "--sweep n=8,16 --input x=[n]").key.nunique() == 2
    assert nb.run(use.replace("V", "jnp.ones(8)")).value[0] == 4


def test_a_cell_that_donates_is_not_swept(nb):
    nb.run("n = 4\nstep = jax.jit(lambda v: v + 1, donate_argnums=0)")
    report = nb.tenzr("x = step(x) * n", "--sweep n=8,16")
    assert "n" not in report.timings and len(report.timings) == 1
    assert "no sweep, since the cell deleted or donated x" in report.notes[-1].message


def test_each_idle_axis_is_named_and_text_stays_text(nb):
    nb.run("d, mode = 3, 'a'")
    report = nb.tenzr("y = x * len(mode)", "--sweep d=8,16 --sweep mode=bool,f32 --budget 500ms")
    assert [note.message.partition(";")[0] for note in report.notes] == ["d did not change the program"]
    assert report.timings.error.isna().all()


def test_a_dtype_that_jax_would_narrow_is_refused(nb):
    nb.run("dt = jnp.float32")
    assert "jax_enable_x64" in nb.attempt("%%tenzr --sweep dt=f32,f64\ny = x.astype(dt)").err
