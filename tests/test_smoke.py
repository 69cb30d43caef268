"""Each main job once. CI runs this file on the first and last release of every series of JAX."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab.compat import features
from tests.support.shell import kinds, names


def test_every_feature_works():
    jnp.ones(1)  # A part of the self-test waits for the backend.
    assert features.explain(*features.Feature) is None


def test_a_cell_is_recorded_timed_and_shown(nb):
    cell = "y = jnp.tanh(x * 2 + 1)[1:]\nif y[0] > 0: print(y)"
    report = nb.tenzr(cell, "--budget 50ms --show profile,passes")
    assert [op.name for op in report.program.ops][:3] == ["mul", "add", "tanh"]
    assert names(report.program.inputs) == ["x"] and report.agrees and not report.lookup.hit
    np.testing.assert_array_equal(nb.ns["y"], jnp.tanh(nb.ns["x"] * 2 + 1)[1:])
    assert kinds(report) == {"host-read"} and report.timings.jit_s.iloc[-1] > 0
    assert len(report.profile) > 0 and len(report.passes()) > 0
    assert "stablehlo.tanh" in report.stablehlo and "tanh" in report.hlo
    assert "MISS" in str(report) and "tanh" in report._repr_html_()
    assert nb.tenzr(cell).lookup.hit


def test_transformations_keys_and_loops_are_recorded(nb):
    nb.run("def step(c, v):\n    return c + jax.nn.relu(v), c")
    cell = """
        a, b = jax.random.split(jax.random.key(0))
        g = jax.grad(lambda v: lax.scan(step, 0.0, v * np.ones(4))[0])(x) + jax.random.normal(a, (4,))
    """
    report = nb.tenzr(cell)
    assert report.agrees and not kinds(report) - {"recompile"}


def test_tz_jit_compiles_once_and_then_takes_the_fast_path(cache):
    traces = []

    @tz.jit(static_argnums=1)
    def power(v, k):
        traces.append(k)
        return {"y": v**k}

    x = jnp.arange(3.0)
    assert [power(x, 2)["y"].tolist() for _ in range(3)] == [[0, 1, 4]] * 3
    assert traces == [2] and (cache.stats().hits, cache.stats().misses) == (2, 1)
    assert features.works(features.Feature.JIT)


def test_a_watch_explains_a_recompile():
    @jax.jit
    def double(v):
        return v * 2

    with tz.watch() as watch:
        double(np.ones(2, "f4")), double(np.ones(3, "f4"))
    (note,) = watch.notes
    assert "v: f32[2] → f32[3]" in note.message


def test_sweeps(nb):
    nb.run("n = 2")
    assert nb.tenzr("y = x[:n] * 2", "--sweep n=3 --budget 100ms").timings.n.iloc[-1] == 3
    assert tz.sweep(jnp.sin, lambda n: (jnp.ones(n),), {"n": [2, 3]}, budget=0.1).agrees.all()


def test_stablehlo_compiles_as_text():
    text = tz.trace(jnp.negative, jnp.ones(2)).stablehlo()
    assert tz.compile(text)(jnp.ones(2))[0].tolist() == [-1, -1]


@pytest.mark.slow
def test_a_new_process_hits_the_disk(tmp_path):
    code = (
        "import sys, jax, jax.numpy as jnp, numpy as np, tenzr_lab as tz\n"
        "cache = tz.Cache(directory=sys.argv[1])\n"
        "result = tz.jit(lambda m: jnp.linalg.inv(m), cache=cache)(np.eye(2, dtype='f4') * 4)\n"
        "print(result[0, 0], cache.stats().hits)"
    )
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", code, tmp_path]
    runs = [subprocess.run(command, capture_output=True, text=True) for _ in range(2)]
    assert [run.stdout for run in runs] == ["0.25 0\n", "0.25 1\n"], [run.stderr for run in runs]
