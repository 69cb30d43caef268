"""A program that is one call of a jitted function takes JAX's executable, but never one that computes anything else."""

import contextlib
import gc

import jax
import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab.cache import borrowing
from tenzr_lab.compat import monitoring
from tests.capture.test_neighbours import executables_named

STEP = """
def step(w, v):
    h = jnp.tanh(w @ v)
    return h * 2, jnp.sort(h).sum()
f, w = jax.jit(step), jnp.ones((4, 4)) / 8
"""
CALL = "a, b = f(w, x)"


@contextlib.contextmanager
def compiles():
    """The name and the seconds of each compile, on any thread."""
    found = []
    with monitoring.listening(lambda stage, *said: found.append(said) if stage == "compile" else None):
        yield found


def names(found):
    return [name for name, _ in found if name != "tenzr_self_test"]


@pytest.mark.parametrize("cell", [CALL, "for _ in range(100):\n    x, b = f(w, x)", "a, b = f(w, np.ones(4, 'f4'))"])
def test_one_call_is_compiled_once_and_is_a_miss_with_jaxs_time(nb, cache, cell):
    nb.run(STEP)
    with compiles() as found:
        report = nb.tenzr(cell)
    assert names(found) == ["step"] and not report.lookup.hit and report.agrees
    assert report.executable.compile_seconds > report.executable.compiled.seconds == found[-1][1]
    assert (cache.stats().misses, cache.stats().compiles) == (1, 1)
    assert nb.tenzr(cell).lookup.level == "program"


def test_a_compile_of_an_earlier_plain_cell_is_borrowed_and_is_no_part_of_the_account(nb):
    nb.run(STEP + CALL)
    with compiles() as found:
        report = tz.explore(nb.ns["f"], nb.ns["w"], nb.ns["x"], no_time=True)
    assert not found and not report.lookup.hit and "compile" not in set(report.account.phase)


def test_explore_compiles_a_jitted_function_once(nb):
    nb.run(STEP)
    with compiles() as found:
        report = tz.explore(nb.ns["f"], nb.ns["w"], nb.ns["x"], no_time=True)
    assert names(found) == ["step"] and "compile" in set(report.account.phase)


def test_the_report_is_the_same_whoever_compiled(nb, cache, monkeypatch):
    def seen():
        cache.clear()
        report = nb.tenzr(CALL, "--no-time --show profile")
        rows = set(report.hotspots().source)
        lines = {frozenset({s.line for s in kernel.sources} - {1}) for kernel in report._result("fusion").kernels}
        listed = {line.source.line for line in report._result("stablehlo").lines if line.source}
        return report.executable.compiled.borrowed_at is not None, (report.counts, rows, lines, listed - {1})

    nb.run(STEP)
    was_borrowed, borrowed = seen()
    monkeypatch.setattr(borrowing, "_noted", {})
    assert was_borrowed and seen() == (False, borrowed)
    assert "h = jnp.tanh(w @ v)" in borrowed[1]


def test_the_profile_the_memory_and_the_code_share_one_dump(nb):
    nb.run(STEP)
    nb.tenzr("a = jnp.sin(x)", "--no-time --show profile")  # The first profile also measures the machine.
    with compiles() as found:
        report = nb.tenzr(CALL, "--no-time --show profile,memory,code")
        assert report.memory.peak_bytes and report.code("llvm") and len(report.hotspots())
        nb.tenzr(CALL, "--no-time --show profile,memory,code")
    assert [name for name in names(found) if name in ("step", "main")] == ["step", "main"]


@pytest.mark.parametrize(
    ("setup", "cell", "flags"),
    [
        ("g = jax.jit(lambda v: (jax.debug.print('{}', v), v * 2)[1])", "y = g(x)", ""),
        ("def main(v): return v * 2\ng = jax.jit(main)", "y = g(x)", ""),
        ("", CALL, "--only a"),
        ("", CALL + "\nc = a + 1", ""),
    ],
)
def test_another_computation_is_compiled_by_the_workbench(nb, setup, cell, flags):
    nb.run(STEP + setup)
    report = nb.tenzr(cell, f"--no-time {flags}")
    assert report.executable.compiled.borrowed_at is None and report.agrees


@pytest.mark.parametrize(
    ("function", "cell", "inputs"),
    [
        ("lambda v, k: v * k", "y = g(x, 3.0)", ([1, 1, 1, 1], 7)),
        ("lambda v, unused: v * 7", "y = g(x, w)", ([1, 1, 1, 1],)),
        ("lambda unused, v: v * 7", "y = g(w, x)", ([1, 1, 1, 1],)),
        ("lambda u, v: u * v", "y = g(x, x)", ([1, 1, 1, 1], [7, 7, 7, 7])),
        ("lambda v: v * 7, donate_argnums=0", "y = g(x)", ([1, 1, 1, 1],)),
    ],
)
def test_the_program_of_one_call_takes_the_calls_own_form(nb, function, cell, inputs):
    nb.run(f"{STEP}g = jax.jit({function})")
    executable = nb.tenzr(cell).executable
    assert executable.compiled.borrowed_at is not None
    assert executable(*(np.array(each, "f4") for each in inputs))[0].tolist() == [7] * 4


def test_options_are_never_served_by_jaxs_executable(nb, monkeypatch):
    monkeypatch.setenv("TENZR_OPTION_TRIAL", "off")
    nb.run(STEP)
    executable = tz.compile(nb.tenzr(CALL).program, options={"xla_backend_optimization_level": 0})
    assert executable.compiled.borrowed_at is None


def test_a_donating_step_is_timed_with_jaxs_executable(nb):
    nb.run("def update(v): return jnp.sin(v)\ng = jax.jit(update, donate_argnums=0)")
    with compiles() as found:
        report = nb.tenzr("x = g(x)", "--budget 50ms")
    assert [name for name in names(found) if name in ("update", "main")] == ["update"]
    assert "with donation" in report.timings.remark.iloc[-1]
    report.executable(kept := jax.numpy.ones(4))
    assert not kept.is_deleted()


@pytest.mark.parametrize("size", [4, 4096])
def test_a_numpy_constant_that_changed_after_jaxs_compile_gives_no_stale_executable(nb, size):
    nb.run(f"c, v = np.ones({size}, 'f4'), jnp.ones({size})\ng = jax.jit(lambda v: v * c)\ng(v)")
    before = tz.trace(nb.ns["g"], nb.ns["v"])
    nb.run("c[:] = 5")
    after = tz.trace(jax.jit(lambda v: v * nb.ns["c"]), nb.ns["v"])
    assert [float(tz.compile(program)(nb.ns["v"])[0][0]) for program in (after, before)] == [5, 1]


def test_a_large_jax_constant_is_borrowed_and_still_freed(nb):
    nb.run(
        "import weakref\nc, v = jnp.arange(4096.0), jnp.ones(4096)\ng = jax.jit(lambda v: v * c)\nr = weakref.ref(c)"
    )
    executable = nb.tenzr("y = g(v)").executable
    nb.run("del g, c")
    gc.collect()
    assert executable.compiled.borrowed_at is not None and nb.ns["r"]() is None
    np.testing.assert_array_equal(executable(nb.ns["v"])[0], np.arange(4096.0))


def test_a_lowering_rule_that_changed_after_jaxs_compile_gives_no_stale_executable(nb):
    from jax.interpreters import mlir

    from tenzr_lab.compat import private

    nb.run("g = jax.jit(lambda v: lax.cbrt(v))\ng(x)")
    original = private.lowering_rules[jax.lax.cbrt_p]
    mlir.register_lowering(jax.lax.cbrt_p, lambda _, operand, **__: [operand])
    try:
        np.testing.assert_array_equal(tz.compile(tz.trace(nb.ns["g"], nb.ns["x"]))(nb.ns["x"])[0], [1, 2, 3, 4])
    finally:
        private.lowering_rules[jax.lax.cbrt_p] = original


@pytest.mark.parametrize("cell", [CALL, "y = g(x)"])
def test_the_disk_level_gets_a_file_that_works(nb, cache, monkeypatch, tmp_path, cell):
    monkeypatch.setenv("TENZR_CACHE_DIR", str(tmp_path / "cache"))
    nb.run(STEP + "def wave(v):\n    return jnp.sin(v)\ng = jax.jit(wave)")
    first = nb.tenzr(cell)
    cache.clear()
    second = nb.tenzr(cell)
    assert second.lookup.level == "disk" and second.agrees
    assert second._result("fusion").kernels[0].sources == first._result("fusion").kernels[0].sources != ()


def test_the_note_goes_with_the_function(nb):
    gc.collect()
    before = set(borrowing._noted)
    nb.run("g = jax.jit(lambda v: v * 1.2345)\ny = g(x)")
    (key,) = set(borrowing._noted) - before
    nb.run("del g")
    gc.collect()
    assert key not in borrowing._noted


@pytest.mark.slow
def test_a_borrowed_executable_is_freed_with_its_entry_and_its_function(nb, cache):
    nb.run("def lent(v):\n    return lax.sin(v)\ng = jax.jit(lent)\ng(x);")
    tz.compile(tz.trace(nb.ns["g"], nb.ns["x"]))
    nb.ns["g"].clear_cache()
    assert executables_named("lent") == 1
    cache.clear()
    assert executables_named("lent") == 0


def test_a_function_with_its_own_shardings_is_compiled_once(nb):
    nb.run(
        "rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), 'd'), jax.P('d'))\n"
        "def spread(v):\n    return v * v.sum()\ng = jax.jit(spread, in_shardings=rows, out_shardings=rows)"
    )
    with compiles() as found:
        report = nb.tenzr("y = g(x)")
    assert [name for name in names(found) if name in ("spread", "main")] == ["spread"]
    (result,) = report.executable(np.ones(4, "f4"))
    assert result.tolist() == [4] * 4 and result.sharding == nb.ns["y"].sharding and report.counts.collectives == 1
