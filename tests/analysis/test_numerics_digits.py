"""What "agrees" means, the digits lost against float64, and the error of a sweep over dtypes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tests.support.pages import text_of
from tests.support.shell import kinds

SHOW = "--no-time --show numerics"
ATTENTION = """
q, k = jnp.sin(jnp.arange(256.0) ** 2).reshape(2, 16, 8).astype(DTYPE)
def attend(bias, q, k):
    return (jax.nn.softmax(q @ (k + bias).T) @ k).var() * SCALE
"""


def found(report):
    return [note for note in report.notes if note.kind == "numerics"]


@pytest.fixture
def sides(nb):
    """Where the compiler contracts a product and a difference, `a * a - b * b` is not 0 for equal operands."""
    nb.run("a = jnp.linspace(0.1, 3.0, 64)\nb = a + 0")
    if not jax.jit(lambda a, b: a * a - b * b)(nb.ns["a"], nb.ns["b"]).any():
        pytest.skip("this processor has no fused multiply-add")


@pytest.mark.parametrize("decorator", ["@jax.jit", ""])
def test_a_nan_that_only_fusion_makes_is_a_disagreement(nb, sides, decorator):
    nb.run(f"{decorator}\ndef gap(a, b):\n    d = a * a - b * b\n    r = jnp.sqrt(d)\n    return r + 1")
    report = nb.tenzr("y = gap(a, b)")
    (note,) = found(report)
    assert (report.agrees, note.source, note.line) == (False, "r = jnp.sqrt(d)", 1)
    assert "sqrt(0) = 0 op by op" in note.message and "the sub of gap" in note.message
    assert "in the kernel" in note.message and "DISAGREES" in text_of(report, "agreement")


def test_the_verdict_says_what_was_compared(nb, sides):
    nb.run("@jax.jit\ndef gap(a, b):\n    return (a * a - b * b) != 0")
    report = nb.tenzr("y = gap(a, b)")
    assert report.agrees and "Your code ran this executable itself. --eager" in text_of(report, "agreement")
    assert "own run (max diff 0; gap ran jitted in both" in text_of(nb.tenzr("y = gap(a, b) | False"), "agreement")
    report = nb.tenzr("y = gap(a, b)", "--no-time --eager")
    assert report.agrees is False and "DISAGREES with eager, op by op" in text_of(report, "agreement")
    assert report.op_by_op.op.tolist() == ["mul", "sub", "ne"] and found(report)[0].fields["op"] == "sub"
    assert "agrees with eager, op by op" in text_of(
        nb.tenzr("y = jax.jit(lambda v: v * 2)(a)", "--no-time --eager"), "agreement"
    )


def test_a_small_output_is_held_to_its_own_size(nb):
    nb.run("""
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        flip = Primitive('flip')
        flip.def_impl(lambda v: -v)
        flip.def_abstract_eval(lambda v: v)
        mlir.register_lowering(flip, lambda ctx, v: [v])
    """)
    report = nb.tenzr("s = flip.bind(x * 1e-4)\ny = s / 2")
    assert (report.agrees, found(report)[0].line) == (False, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "scale", "in_cell"),
    [("float32", 1, False), ("float32", 1e8, False), ("float32", 1, True), ("bfloat16", 1, False)],
)
def test_a_gradient_that_is_only_rounding_agrees(nb, dtype, scale, in_cell):
    setup = ATTENTION.replace("DTYPE", repr(dtype)).replace("SCALE", str(scale))
    nb.run(setup)
    is_shown = (dtype, scale, in_cell) == ("float32", 1, False)
    report = nb.tenzr(
        f"{setup * in_cell}\ng = jax.grad(attend)(jnp.ones(8, q.dtype), q, k)", SHOW if is_shown else "--no-time"
    )
    assert (report.agrees, found(report)) == (True, [])
    assert not is_shown or "only rounding" in str(report)


def test_large_terms_do_not_excuse_a_result_that_has_cancelled(nb, sides):
    nb.run("c, d = a * 1000, b * 1000")
    assert nb.tenzr("large = c * 1e4\ny = c * c - d * d + 1").agrees is False


def test_a_bfloat16_variance_that_only_eager_loses_is_said_to_be_sensitive(nb):
    nb.run("v = jnp.array([0.33, 0.34], 'bfloat16')")
    report = nb.tenzr(
        "m = v.mean()\ny = (v * v).mean().astype('float32') - (m * m).astype('float32')", "--no-time --only y"
    )
    assert nb.ns["y"] != report.executable(nb.ns["v"])[0]
    assert report.agrees and "up to rounding (y sensitive to it" in text_of(report, "agreement")


@pytest.mark.parametrize("cell", ["y = c * c - d * d + 1", "y = jnp.sqrt(same(c) * c - d * d)"])
def test_a_disagreement_shows_no_false_equation_and_no_false_origin_of_the_variables(nb, sides, cell):
    nb.run("c, d, same = a * 1000, b * 1000, jax.jit(lambda v: v + 0)")
    (note,) = found(nb.tenzr(cell))
    for left, right, result in re.findall(r"sub\((\S+), (\S+)\) = (\S+)", note.message):
        assert float(left) - float(right) == pytest.approx(float(result), rel=1e-3)
    assert " = 0 op by op" in note.message and ("eager" in note.message) == ("same" not in cell)


def test_cancellation_is_blamed_and_not_the_lines_that_inherit_it(nb):
    nb.run("samples = jnp.asarray(np.random.default_rng(0).normal(3000, 1, 1000))")
    report = nb.tenzr(
        "m = samples.mean()\ns = (samples * samples).mean()\nv = s - m * m\nz = v * 2\nsound = samples.var()", SHOW
    )
    table, note = report.numerics, found(report)[-1]
    assert (table.source[0], table.op[0], note.line) == ("v = s - m * m", "sub", 3)
    assert table.digits_lost[0] > 4 > 1 > table.digits_lost[1]
    exact = np.asarray(nb.ns["samples"], np.float64).var()
    assert table.set_index("line").error[4] == pytest.approx(abs(float(nb.ns["v"]) - exact) / exact, rel=1e-3)
    assert "of 6.9 digits right" in note.message and "cancel" in note.message
    assert "digits lost" in str(report) and "digits lost" in report.to_html()
    assert not jax.config.jax_enable_x64 and nb.ns["v"].dtype == "float32"


def test_cancellation_in_the_small_elements_is_not_put_on_the_division(nb):
    nb.run("t = jnp.logspace(-5, 0, 50)\ndef f(t):\n    d = 1 - jnp.cos(t)\n    return d / t ** 2")
    assert [note.source for note in found(nb.tenzr("y = f(t)", SHOW))] == ["d = 1 - jnp.cos(t)"]


def test_a_bfloat16_accumulator_is_blamed(nb):
    nb.run("v = jnp.linspace(0.5, 1, 10_000).astype('bfloat16')\ndef add(c, u):\n    t = u * u\n    return c + t, None")
    report = nb.tenzr("total, _ = lax.scan(add, jnp.zeros((), v.dtype), v)\nmean = total / 10_000", SHOW)
    (note,) = found(report)
    assert note.source == report.numerics.source[0] == "return c + t, None" and "10,000 steps" in note.message


def test_an_accumulator_in_a_python_loop_is_not_called_a_cancellation(nb):
    nb.run("t = jnp.asarray(256, 'bfloat16')")
    (note,) = [n for n in found(nb.tenzr("for _ in range(40):\n    t = t + 1", SHOW)) if "digits" in n.message]
    assert note.line == 2 and "piles up" in note.message


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "y = (3000 + x).var() / 7",
        "y = jax.random.gamma(jax.random.key(1), x / 7) / 7",
        "y = jnp.tanh(jax.random.uniform(jax.random.key(1, impl='rbg'), (4,)) * x)",
        "y = jnp.abs(jnp.fft.fft(jnp.cos(x * np.pi / 2) / 3))",
        "y = jnp.linalg.solve(jnp.diag(x) + 0.1, x).at[jnp.array([0, 0])].add(1.0)",
        "y = lax.fori_loop(0, 3, lambda i, c: lax.cond(i > 1, lambda: c / 3, lambda: lax.while_loop(lambda z: z[0] < 99, lambda z: z * 1.7, c)), x)",
    ],
)  # fmt: skip
def test_a_sound_cell_loses_nothing(nb, cell):
    report = nb.tenzr(cell, SHOW)
    assert "numerics" not in kinds(report) and 0 < report.numerics.error.max() < 1e-4


def test_reading_the_digits_without_the_flag_names_it(nb):
    with pytest.raises(tz.TenzrError, match="--show numerics"):
        _ = nb.tenzr("y = x + 1").numerics


def test_a_sweep_over_dtypes_has_an_error_column_that_includes_the_inputs_rounding(nb):
    nb.run("v = 300 + jnp.linspace(0, 1, 64)")
    report = nb.tenzr("y = v - 300", "--budget 200ms --sweep dtype=f32,bf16 --input v=dtype[64]")
    errors = report.timings.dropna(subset="dtype").set_index("dtype").float64_error
    assert errors["f32"] < 1e-6 and errors["bf16"] > 0.5 and "error vs float64" in str(report)


def test_a_sweep_of_functions_has_it_only_over_dtypes():
    def make(dtype=jnp.float32, n=64):
        return ((300 + jnp.linspace(0, 1, n)).astype(dtype),)

    table = tz.sweep(lambda v: v - 300, make, {"dtype": [jnp.bfloat16, jnp.float32]}, budget="200ms")
    assert table.float64_error[0] > 0.5 > 1e-6 > table.float64_error[1]
    assert "float64_error" not in tz.sweep(lambda v: v - 300, make, {"n": [4]}, budget="100ms")


def test_a_line_with_a_lambda_is_listed_once(nb):
    report = nb.tenzr(
        "total, _ = lax.scan(lambda t, s: (t + s, None), jnp.bfloat16(0), jnp.ones(1000, jnp.bfloat16))",
        "--no-time --show numerics",
    )
    assert len(report.numerics) == 1 and report.numerics.digits_lost[0] > 1
