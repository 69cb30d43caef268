import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab.analysis.numerics import rounding
from tenzr_lab.analysis.numerics.agreement import compare, difference
from tenzr_lab.program.evaluate import evaluate
from tests.support.pages import text_of
from tests.support.shell import kinds

NAN, INF = math.nan, math.inf
LOWEST = float(np.finfo("float32").min)


@pytest.mark.parametrize(
    ("eager", "compiled", "dtype", "agrees"),
    [
        ([1.0], [1.0003], "float32", True),
        ([1e-4], [-1e-4], "float32", False),
        ([1e-20], [1.0003e-20], "float32", True),
        ([0.0], [4.9e-4], "bfloat16", False),
        ([1.0], [1.0004], "float32", False),
        ([1000.0, 0.0], [1000.0, 0.3], "float32", False),
        ([5.0, -7.0, LOWEST], [0.0, 0.0, LOWEST], "float32", False),
        ([0.0, 0.0, LOWEST], [5.0, -7.0, LOWEST], "float32", False),
        ([5.0, *[-1e9] * 999], [5.5, *[-1e9] * 999], "float32", False),
        ([1e-6, 2e-6, -1e4, -1e4, -1e4], [0.0, 0.0, -1e4, -1e4, -1e4], "float32", False),
        ([1.0, 0.0, 0.0, 1.0], [1.0, 3e-8, -1e-7, 1.0], "float32", True),
        ([1.0, *[-1e9] * 99], [-50.0, *[-1.0000001e9] * 99], "float32", False),
        ([1.0, *np.linspace(-1e4, -9990, 9999)], [2.0, *np.linspace(-1e4, -9990, 9999) + 0.001], "float32", False),
        ([3e38], [-3e38], "float32", False),
        ([INF, 0.0], [INF, 0.3], "float32", False),
        ([1.0], [1.02], "float16", True),
        ([1.0], [1 + 1e-7], "float64", False),
        ([NAN, -INF], [NAN, -INF], "float32", True),
        ([NAN, 1.0], [1.0, NAN], "float32", False),
        ([INF], [-INF], "float32", False),
        ([1j], [1.1j], "complex64", False),
        ([1j, NAN], [1.0001j, NAN], "complex64", True),
        ([2**62], [2**62 + 1], "int64", False),
        ([True], [False], "bool", False),
        ([], [], "float32", True),
    ],
)
def test_the_rule(eager, compiled, dtype, agrees):
    (difference,) = compare([np.array(eager, dtype)], [np.array(compiled, dtype)])
    assert difference.agrees is agrees


def test_a_difference_late_in_a_large_array_is_found():
    eager = np.zeros(3 * 2**20, "float32")
    compiled = eager.copy()
    compiled[-1] = 0.5
    assert compare([eager], [compiled])[0].largest == 0.5


def test_a_disagreement_is_reported_and_the_notebook_keeps_eager_values(nb):
    nb.run("""
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        two_faced = Primitive('two_faced')
        two_faced.def_impl(lambda v: v * 0)
        two_faced.def_abstract_eval(lambda v: v)
        mlir.register_lowering(two_faced, lambda ctx, v: [v])
    """)
    report = nb.tenzr("pass\ny = two_faced.bind(x)")
    assert report.agrees is False
    assert [(note.kind, note.line) for note in report.notes] == [("numerics", 2)]
    assert "y[0] is 1 compiled, and 0 otherwise (and 3 more elements)" in report.notes[0].message
    assert "DISAGREES with eager (in y;" in text_of(report, "agreement")
    assert nb.ns["y"].tolist() == [0, 0, 0, 0]


def test_a_program_with_no_inputs_is_pointed_out(nb):
    assert kinds(nb.tenzr("y = jnp.ones(5).sum()")) == {"no-inputs"}


@pytest.mark.parametrize("seed", range(5))
def test_the_quick_test_lets_rounding_through_and_finds_any_one_wrong_element(seed):
    random = np.random.default_rng(seed)
    a, b = (random.normal(size=(2, 200, 200)) * 10.0 ** random.integers(-9, 9)).astype("float32")
    first, second = a @ b, (a.astype(float) @ b).astype("float32")
    (found,) = compare([first], [second])
    assert found.agrees and found.near_zero
    masked = random.random(first.shape) < 0.9
    at = tuple(np.argwhere(~masked & (np.abs(first) > first.std() / 10))[0])
    first[masked] = second[masked] = LOWEST
    second[at] *= 1.01
    (found,) = compare([first], [second])
    assert (found.apart, found.example[0]) == (1, at)


RANDOM = "rng = np.random.default_rng(0)\nr = lambda *shape: jnp.asarray(rng.normal(size=shape), 'f')\n"
SENSITIVE = {
    "a residual": ("A, b = r(200, 200), r(200)", "z = jnp.linalg.solve(A, b)\ny = (A * z).sum(1) - b"),
    "a sum that is 0": ("v = r(1000)", "y = (v / 7 - (v / 7).mean()).sum()"),
    "exactly 0 eagerly": ("t = jnp.float32(21)", "y = t / 7 - 3"),
    "chaos": ("v = r(99)", "y = lax.scan(lambda c, _: (3.9 * c * (1 - c), c > 0.5), (v * v + 0.1) / 20, length=200)"),
    "complex": ("t = jnp.full(3, 21 + 21j)", "y = t.real / 7 * (1 + 1j) - (3 + 3j)"),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_code_that_is_sensitive_to_rounding_is_no_alarm(nb, name):
    setup, cell = SENSITIVE[name]
    nb.run(RANDOM + setup)
    report = nb.tenzr(cell)
    assert (report.agrees, kinds(report)) == (True, set())
    assert "agrees with eager up to rounding (y" in text_of(report, "agreement")


def test_a_wrong_result_beside_a_mask_or_a_sensitive_output_is_named(nb):
    nb.run("""
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        flip, total = Primitive('flip'), jnp.float32(21)
        flip.def_impl(lambda v: -v)
        flip.def_abstract_eval(lambda v: v)
        mlir.register_lowering(flip, lambda ctx, v: [v])
    """)
    report = nb.tenzr("noise = total / 7 - 3\ny = jnp.where(x > 1, jnp.finfo('f').min, flip.bind(x))")
    (note,) = report.notes
    assert report.agrees is False and "disagree: y[0] is 1 compiled, and -1 otherwise. " in note.message


def test_a_difference_that_cannot_be_judged_is_neither_a_pass_nor_an_alarm(nb):
    nb.run("from jax.experimental import io_callback\ntotal = jnp.float32(21)")
    nb.run("log = jax.jit(lambda v: (io_callback(lambda _: None, None, v), v)[1])")
    report = nb.tenzr("y = log(total) / 7 - 3")
    assert (report.agrees, kinds(report)) == (None, {"limit"}) and "differs from the cell's own run (in y" in text_of(
        report, "agreement"
    )


@pytest.mark.slow
def test_variants_are_compared_where_it_matters():
    def direct(points):
        return ((points[:, None] - points) ** 2).sum(-1)

    def by_products(points):
        squares = (points**2).sum(1)
        return squares[:, None] + squares - 2 * points @ points.T

    def in_another_order(points):
        return direct(points[:, ::-1])

    def mostly_far_apart(n):
        points = np.random.default_rng(0).normal(size=(n, 8)).astype("f") * 1000
        points[1] = points[0] + 0.01
        return (points,)

    for variants in ([direct, by_products], [by_products, direct]):
        with pytest.warns(RuntimeWarning, match="do not agree"):
            tz.sweep(dict(zip("ab", variants, strict=True)), mostly_far_apart, {"n": [100]}, budget=0.05)
    table = tz.sweep({"a": direct, "b": in_another_order}, mostly_far_apart, {"n": [100]}, budget=0.05)
    assert table.variants_agree.all()


def test_variants_whose_result_is_only_rounding_agree():
    variants = {"a": lambda v: (v - v.mean()).sum(), "b": lambda v: v.sum() - v.size * (v / v.size).sum()}
    table = tz.sweep(variants, lambda n: (np.sin(np.arange(n, dtype="f")) + 1,), {"n": [999]}, budget=0.05)
    assert table.variants_agree.all()


def test_noisy_elements_do_not_excuse_wrong_ones():
    def arguments(n):
        random = np.random.default_rng(0)
        return random.normal(size=n // 10).astype("f"), random.normal(size=n).astype("f") * 1e4

    variants = {
        "a": lambda v, b: jnp.r_[v, (b + 0.1) ** 2 - b * b - 0.2 * b],
        "reordered": lambda v, b: jnp.r_[v, (b + 0.1) ** 2 - (b * b + 0.2 * b)],
        "flipped": lambda v, b: jnp.r_[-v, (b + 0.1) ** 2 - (b * b + 0.2 * b)],
    }
    with pytest.warns(RuntimeWarning, match="see flipped"):
        assert tz.sweep(variants, arguments, {"n": [100]}, budget=0.05).variants_agree.tolist() == [True, True, False]


@pytest.mark.slow
def test_other_last_bits_leave_the_gradient_of_a_maximum_whole():
    def largest(v):
        return jnp.maximum(jnp.sin(v), 0).max() * 3

    program, v = tz.trace(jax.grad(largest), np.arange(4, dtype="f")), jnp.arange(4.0)
    for seed in np.arange(1, 6, dtype=np.uint32):
        (nudged,) = evaluate(program, [v], rounding._nudging(seed, 0.0))
        np.testing.assert_allclose(nudged, jax.grad(largest)(v), rtol=1e-5)


def test_many_small_arrays_compare_as_each_does_alone():
    rng = np.random.default_rng(0)
    for noise, odd in itertools.product([0, 1e-7, 1e-4, 1e-2], [1.0, 0.0, np.nan, np.inf, 3e38]):
        first = [rng.normal(size=rng.integers(0, 4, rng.integers(3))).astype("f") for _ in range(12)]
        second = [(a * (1 + noise * rng.normal(size=a.shape))).astype("f") for a in first]
        first, second = [*first, np.float32(odd), np.arange(3)], [*second, np.float32(-odd), np.arange(3)]
        first, second = ([*map(jax.device_put, side)] for side in (first, second))
        alone = [difference(*pair) for pair in zip(first, second, strict=True)]
        assert repr(compare(first, second)) == repr(alone)
