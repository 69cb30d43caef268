import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tests.support.pages import HOSTILE, Parsed


def test_both_the_values_and_the_budget_count(nb):
    def verdict(cell):
        nb.tenzr(cell)
        return tz.check(nb.ns["y"], np.array([2.0, 4, 6, 8]), kernels=1, hint=HOSTILE)

    slow, wrong, right = verdict("y = jnp.sort(x) * 2"), verdict("y = x * x"), verdict("y = x + x")
    assert (slow.passed, bool(wrong), bool(right), right.problems) == (False, False, True, ())
    assert "values are right, but" in str(slow) and "line 1: y = jnp.sort(x) * 2" in str(slow)
    assert wrong.problems == ("the result differs in 3 of 4 elements: [0] is 1, and should be 2",)
    assert (
        HOSTILE in str(wrong)
        and HOSTILE in Parsed(wrong._repr_html_()).text
        and not Parsed(wrong._repr_html_()).all("script")
    )
    assert repr(right) == "Solved: the values are right, with kernels ≤ 1."


def test_the_report_of_another_cell_does_not_count(nb):
    nb.tenzr("y = jnp.sort(x) * 2")
    assert tz.check(nb.ns["y"], nb.ns["y"], kernels=9)
    for rerun in (lambda: nb.tenzr("other = x * 2"), lambda: (nb.tenzr("y = x * 2"), nb.run("y = jnp.sort(x) * 2"))):
        rerun()
        assert "Run the exercise's cell" in str(tz.check(nb.ns["y"], nb.ns["y"], kernels=9))


def test_a_folded_loop_counts_with_all_of_its_rounds(nb):
    nb.tenzr("y = x\nfor _ in range(300):\n    y = jnp.sin(y)")
    (problem,) = tz.check(nb.ns["y"], nb.ns["y"], ops=10).problems
    assert problem.startswith("ops: 300 in all, over the limit of 10\n    the loop at line 2 has 300 rounds\n")


def test_a_variable_that_costs_a_kernel_is_named(nb):
    nb.tenzr("h = x * 2\ny = jnp.sort(h)")
    assert "The cell keeps h, y" in str(tz.check(nb.ns["y"], nb.ns["y"], kernels=1))


@pytest.mark.parametrize(
    ("result", "expected", "says"),
    [
        (jnp.array([1.0, jnp.nan]), np.ones(2), "[1] is NaN, and should be 1"),
        (jnp.float32(jnp.inf), 1.0, "is inf, and should be 1"),
        (jnp.full(2, -1e-9), np.full(2, 1e-9), "differs in 2 of 2"),
        (jnp.array([0, 0, -3e38]), jnp.array([5, -7, -3e38]), "differs in 2 of 3 elements: [0] is 0, and should be 5"),
        (jnp.array([0.25, 1e6, 2e6]), jnp.array([0.01, 1e6, 2e6]), "[0] is 0.25, and should be 0.01"),
        (
            jnp.log(1 + jnp.array([1e-8, 0.5, 1, 2])),
            jnp.log1p(jnp.array([1e-8, 0.5, 1, 2])),
            "[0] is 0, and should be 1e-08",
        ),
        (jnp.float32(10001), 10000, "is 10001, and should be 10000"),
        (jnp.ones((2, 1)), jnp.ones(2), "is f32[2,1], and should be f32[2]"),
        (jnp.array([1.5]), np.array([1]), "is 1.5, and should be 1"),
        (jnp.full(2, 1.01, jnp.bfloat16), jnp.full(2, 1.01), "differs"),
        ({"w": jnp.zeros(1)}, {"w": jnp.ones(1)}, "the result['w'] differs"),
        ([jnp.ones(1)], jnp.ones(1), "is [f32[1]], and should be f32[1]"),
        (None, jnp.ones(1), "is None"),
        (..., jnp.ones(1), "is a ellipsis"),
    ],
)
def test_a_wrong_value_is_described(result, expected, says):
    assert says in tz.check(result, expected).problems[0]


@pytest.mark.slow
def test_rounding_is_no_fault():
    assert tz.check(jnp.float32(0.1) * 3, np.float64(0.3))
    a = jnp.asarray(np.random.default_rng(0).normal(size=(64, 64)), "f")
    assert tz.check(jnp.linalg.inv(a) @ a, jnp.eye(64)) and tz.check(jnp.sqrt(2.0) ** 2, 2)
    assert tz.check(jnp.sin(jnp.pi * jnp.arange(8) / 2), np.sin(np.pi * np.arange(8) / 2))
    q = jnp.linalg.qr(jnp.sin(jnp.arange(2500.0) ** 2).reshape(50, 50))[0]
    assert tz.check(q.T @ q, jnp.eye(50)) and tz.check(q @ (q @ q), q @ q @ q)
    assert tz.check(jnp.ones(2) * 1.05, jnp.ones(2), rtol=0.1) and not tz.check(
        jnp.ones(2) * 1.05, jnp.ones(2), atol=0.01
    )


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ("%%tenzr --no-time\ny = x.sum(keepdim=True)", "cell raised TypeError"),
        ("%%tenzr --no-time\ntz.explore(jnp.sin, x, no_time=True)\n1 / 0", "cell raised ZeroDivisionError"),
        ("%%tenzr --no-time\nimport asyncio\nawait asyncio.sleep(0)\n1 / 0", "cell raised ZeroDivisionError"),
        ("%%tenzr --no-time\ny = (x *", "cell raised SyntaxError"),
        ("%%tenzr --no-time\nraise KeyboardInterrupt", "cell was interrupted"),
        ("%%tenzr --no-such-flag\ny = x * 2", "cell raised UsageError"),
        ("%%tenzr --no-time", "cell raised UsageError"),
        ("# My answer\n%%tenzr\ny = x * 2", "cell raised UsageError"),
        ("get_ipython().run_cell_magic('tenzr', '', 'y = z')", "cell raised NameError"),
        ("with tz.record(no_time=True):\n    y = z", "block raised NameError"),
        ("with tz.record(time=True):\n    y = x * 2", "block raised ValueError"),
        ("y = x + z\ntz.explore(jnp.sin, y)", "cell raised NameError"),
        ("tz.explore(lambda v: z, x)", "tz.explore raised NameError"),
    ],
)
def test_after_an_error_the_run_before_is_not_judged(nb, cell, says):
    earlier = nb.tenzr("y = x * 2")
    assert nb.attempt(cell).error is not None
    y = nb.ns["y"]
    for limits in ({}, {"ops": 100}):
        verdict = tz.check(y, y, **limits)
        assert not verdict and says in str(verdict)
    with pytest.raises(AssertionError, match=says):
        tz.expect(kernels=100)
    tz.expect(earlier, kernels=100)
    assert tz.check(y, y, ops=100, report=earlier)
    nb.tenzr("y = x * 2")
    assert tz.check(nb.ns["y"], y, ops=100)


def test_a_failed_check_can_be_run_again_and_clearing_revives_no_report(nb):
    nb.tenzr("y = x * 2")
    assert isinstance(nb.attempt("tz.expect(kernels=0)").error, AssertionError)
    nb.run("tz.expect(kernels=1)")
    nb.attempt("%%tenzr\n1 / 0")
    nb.run("%tenzr clear")
    assert not tz.check(nb.ns["y"], nb.ns["y"], ops=100)


@pytest.mark.parametrize(
    ("cell", "passes"),
    [
        ("y = x + x; print(jnp.sort(y))", True),
        ("print(jnp.sort(x))\ny = x + x", True),
        ("def f(v):\n    print(jnp.sort(v))\n    return v + v\ny = f(x)", True),
        ("y = x + x\nold = jnp.sort(x) * 2\nok = jnp.allclose(y, old)", True),
        ("y = x + x\nfor i in range(300):\n    assert y[i % 4] > 0", True),
        ("y = x + x\nprint(jax.jit(jnp.sort).lower(x).compile()(y))", True),
        ("y = jnp.sort(x) * 2; print(y)", False),
        ("h = np.asarray(jnp.sort(x))\ny = x + h", False),
        ("print(h := np.asarray(jnp.sort(x)))\ny = x + h", False),
        ("y = x + x\ny = x + np.asarray(jnp.sort(x))", False),
        ("y = x + x\ndef f():\n    global y\n    y = x + np.asarray(jnp.sort(x))\nf()", False),
        ("h = jax.jit(jnp.sort).lower(x).compile()(x)\ny = h + h", False),
        ("y = x\nfor i in range(2):\n    y = x + np.asarray(h) if i else y\n    h = jnp.sort(x)", False),
    ],
)
def test_only_work_that_cannot_have_made_the_result_is_left_out(nb, cache, cell, passes):
    nb.tenzr(cell)
    counts = cache.stats()
    for verdict in (nb.run("tz.check('y', 2 * x, ops=1)").value, nb.run("tz.check(y, 2 * x, ops=1)").value):
        assert verdict.passed == passes and "the values are right" in str(verdict), verdict
    assert cache.stats() == counts


def test_a_compile_is_left_out_only_after_the_result(nb):
    define = "f = jax.jit(lambda v: v + v)\n"
    nb.tenzr(define + "y = f(x)\nprint(f(x[:2]))")
    assert tz.check(nb.ns["y"], nb.ns["y"], compiles=1)
    nb.tenzr(define + "print(f(x[:2]))\ny = f(x) + f(x[:2]).sum()")
    assert "compiles: 2" in str(tz.check(nb.ns["y"], nb.ns["y"], compiles=1))


def test_the_peak_is_that_of_the_code_as_it_ran(nb):
    nb.run("v = jnp.ones(1000)")
    nb.tenzr("y = (v[:, None] - v).sum()")
    (problem,) = tz.check(nb.ns["y"], 0.0, peak_bytes="1MB").problems
    assert problem.startswith("peak memory: 4.01 MB as the code ran") and "(f32[1000,1000], 4.00 MB)" in problem


def test_a_wrong_name_is_named(nb):
    nb.tenzr("y = x + x")
    assert "There is no variable called y" in str(tz.check("y", 1.0))  # This function has none.
    nb.tenzr("why = x\nfor _ in range(300):\n    why = jnp.sin(why)")
    for result in ("y", "'y'"):
        verdict = nb.run(f"tz.check({result}, 2 * x, ops=1000)").value
        assert not verdict and "cell makes why, but not y" in str(verdict)
    assert nb.run("tz.check('why', x)").value.problems[0].startswith("why differs in 4 of 4")
