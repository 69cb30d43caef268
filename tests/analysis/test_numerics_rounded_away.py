"""What `--show numerics` says of values that rounding takes away: small updates, and the digits of float64 inputs."""

import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz

SHOW = "--no-time --show numerics"
TRAINING = """
rng = np.random.default_rng(0)
X = jnp.asarray(rng.normal(size=(64, 8)), 'bfloat16')
p = {'a': jnp.asarray(rng.normal(size=(8, 32)) / 3, 'bfloat16'), 'gain': jnp.ones(32, 'bfloat16')}
def loss(p):
    return (((jnp.tanh(X @ p['a']) * p['gain']).mean(1) - jnp.sin(X[:, 0])) ** 2).mean()
step = jax.jit(lambda p, rate: jax.tree.map(lambda w, g: w - rate * g, p, jax.grad(loss)(p)))
"""


def found(report):
    return [note for note in report.notes if note.kind == "numerics"]


@pytest.mark.parametrize("cell", ["for i in range(500):\n    v = sgd(v)", "v = sgd(v)", "new = v - 2e-3 * jnp.cos(v)"])
def test_an_update_that_is_too_small_to_land_is_found(nb, cell):
    nb.run("v = jnp.ones(256, 'bfloat16')\ndef sgd(v):\n    return v - 2e-3 * (v - 2)\nsgd = jax.jit(sgd)")
    report = nb.tenzr(cell, SHOW)
    (note,) = found(report)
    assert (nb.ns.get("new", nb.ns["v"]) == 1).all() and "v - 2e-3" in note.source
    assert note.fields["percent"] == pytest.approx(0.108 if "cos" in cell else 0.2, rel=0.01)
    assert "its update is too small to land" in str(report) and "2.1 of 2.1" not in str(report)
    assert ("for one iteration of the loop" in str(report)) == ("for" in cell)


@pytest.mark.parametrize(
    "cell",
    [
        "eps = jnp.asarray(1e-5, v.dtype)\nsafe = v + eps",
        "safe = v + 1e-8\nsame = jnp.tanh(v / 1000)",
        "for i in range(500):\n    v = v - 0.1 * (v - 2.3)",
        "for i in range(500):\n    x = x - 0.1 * (x * x - 2)",
    ],
)
def test_a_value_that_has_converged_or_is_meant_to_stay_has_lost_no_update(nb, cell):
    nb.run("v = jnp.ones(8, 'bfloat16')")
    assert found(nb.tenzr(cell, SHOW)) == []


@pytest.mark.slow
def test_training_in_bfloat16_gets_a_note_only_if_most_of_the_model_stands_still(nb):
    nb.run(TRAINING)
    assert found(nb.tenzr("for i in range(100):\n    p = step(p, 0.5)", SHOW)) == []
    (note,) = found(nb.tenzr("p = step(p, 1e-4)", SHOW))
    assert set(note.fields["names"]) == {"p['a']", "p['gain']"}


def test_a_function_is_held_against_its_float64_arguments():
    def gaps(seconds):
        return jnp.diff(seconds)

    (note,) = found(tz.explore(gaps, 1.7e9 + np.arange(50.0), show="numerics", no_time=True))
    assert "0.0 of 6.9 digits right" in note.message and "JAX rounds seconds from float64" in note.message


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        ("y = (jnp.arctan(p + 1e-7) - jnp.arctan(p)) / 1e-7", "an array at line 1"),
        ("y = (jnp.arctan(p[0] + 1e-7) - jnp.arctan(p[0])) / 1e-7", "a number"),
        ("y = (jnp.arctan(12 + 1e-7) - jnp.arctan(12.0)) / 1e-7", "a number"),
        ("a = jnp.arctan(p)\np += 1e-7\ny = (jnp.arctan(p) - a) / 1e-7", "p'"),
        ("y = jnp.diff(jnp.asarray(seconds))", "seconds"),
    ],
)
def test_digits_that_are_lost_on_the_way_in_are_counted(nb, cell, names):
    nb.run("p, seconds = np.array([12.0, 15.0]), 1.7e9 + np.arange(50.0)")
    (note,) = found(nb.tenzr(cell, SHOW))
    assert not nb.ns["y"].any()
    assert "y has 0.0 of 6.9 digits right" in note.message and f"JAX rounds {names} from float64" in note.message


@pytest.mark.slow
def test_ordinary_float64_inputs_get_no_note(nb):
    nb.run("X = np.random.default_rng(0).normal(size=(64, 4))\nw, grid = X[0], np.linspace(0, 1, 11)")
    cell = """
        residual, softmax = jnp.dot(X, w) - X @ w, jax.nn.softmax(X)
        above, wave = jnp.where(jnp.asarray(grid) >= 0.3, grid, 0), jnp.sin(2 * np.pi * jnp.asarray(grid))
        zeros = jnp.mean(X - X.mean(0)), jnp.asarray(grid * 3 / 3) - grid
    """
    assert found(nb.tenzr(cell, SHOW)) == []


def test_a_counter_that_stops_after_the_recorded_iteration_is_found(nb):
    (note,) = found(nb.tenzr("t = jnp.zeros((), 'bfloat16')\nfor i in range(1000):\n    t = t + 1", SHOW))
    assert (nb.ns["t"], note.line, note.fields["percent"]) == (256, 3, pytest.approx(100 / 256))
