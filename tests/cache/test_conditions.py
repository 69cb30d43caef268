"""No false hit after a setting, a flag or a lowering rule changes, in this process or between processes."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import compiler as jax_compiler
from jax._src import config
from jax._src.interpreters import mlir
from jax.extend.core import Primitive

import tenzr_lab as tz
from tenzr_lab.cache import conditions, disk
from tenzr_lab.cache.folder import Folder
from tenzr_lab.compat import serialise
from tenzr_lab.program.ir import digest
from tests.fixtures import write
from tests.support.executables import options_in_executable
from tests.support.shell import observable

X = np.array([1e-40, 1, 2, 3], "float32")
FIXTURES = Path(write.__file__).parent
SETTINGS = config.config._value_holders


@contextlib.contextmanager
def updated(name, value):
    before = SETTINGS[name].value
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


@contextlib.contextmanager
def lowered_as(primitive, function):
    before = mlir._lowerings[primitive]
    mlir.register_lowering(primitive, mlir.lower_fun(lambda v, **_: function(v), multiple_results=False))
    jax.clear_caches()
    try:
        yield
    finally:
        mlir._lowerings[primitive] = before
        jax.clear_caches()


def options_of(compiled):
    loaded = compiled.runtime_executable()
    found = options_in_executable(loaded.client.serialize_executable(loaded))
    assert found
    return found


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_setting_gives_what_jax_jit_gives():
    def function(v):
        return jnp.cumsum(v * 0.5)

    flips = {name: not setting.value for name, setting in SETTINGS.items() if type(setting.value) is bool}
    flips |= {"jax_optimization_level": "O1", "jax_default_matmul_precision": "highest"}
    program = tz.trace(function, X)
    usual, changed = options_of(tz.compile(program).compiled.run), set()
    for name, value in flips.items():
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(updated(name, value))
                theirs = jax.jit(lambda v: function(v)).lower(X).compile()
                expected = observable(theirs(X))
            except (RuntimeError, ValueError, AssertionError):
                continue  # JAX itself does not work so, or not once it has started.
            ours = tz.compile(tz.trace(lambda v: function(v), X))
            assert observable(ours(X)[0]) == expected, name
        if options_of(theirs) != usual:
            changed.add(name)
            assert options_of(ours.compiled.run) == options_of(theirs), name
    assert changed >= {"jax_disable_most_optimizations", "jax_compiler_enable_remat_pass"}


COMPILER_SETTINGS = ["jax_disable_most_optimizations", "jax_compiler_enable_remat_pass", "jax_cpu_flush_subnormals"]


@pytest.mark.parametrize("name", [name for name in COMPILER_SETTINGS if name in SETTINGS])
@pytest.mark.parametrize("way", ["magic", "compile", "jit"])
def test_a_compiler_setting_is_a_miss_that_names_it(cache, nb, way, name):
    jitted, usual = tz.jit(lambda v: v * 0.5), SETTINGS[name].value
    run = {
        "magic": lambda: nb.tenzr("y = x * 0.5"),
        "compile": lambda: tz.compile(tz.trace(lambda v: v * 0.5, X)),
        "jit": lambda: [jitted(X), jitted(X)],
    }[way]
    run()
    with updated(name, not usual):
        run()
    run()
    misses = cache.events().query("event == 'miss'")
    assert misses.reason.tolist() == ["first seen", f"{name} changed, {usual} → {not usual}"]


def test_a_setting_for_one_thread_reaches_the_compiler():
    usual = tz.compile(tz.trace(jnp.sin, X))
    with config.enable_remat_opt_pass(False):
        program = tz.trace(jnp.sin, X)
        expected = options_of(jax.jit(lambda v: jnp.sin(v)).lower(X).compile())
    assert options_of(tz.compile(program).compiled.run) == expected != options_of(usual.compiled.run)


def test_a_program_compiled_after_a_flag_changed_is_not_kept_under_the_old_key(cache):
    program = tz.trace(jnp.sin, X)
    with updated("jax_disable_most_optimizations", True):
        unoptimised = tz.compile(program)
    assert options_of(tz.compile(program).compiled.run) != options_of(unoptimised.compiled.run)


def test_nothing_counts_as_changed_in_a_fresh_process():
    assert conditions.changes(program := tz.trace(jnp.sin, X)) == {}
    assert program.settings[-1][0] == "mesh"


def test_a_harmless_setting_is_a_hit(cache):
    tz.compile(tz.trace(jnp.sin, X))
    with updated("jax_traceback_filtering", "off"), updated("jax_persistent_cache_min_compile_time_secs", 5):
        tz.compile(tz.trace(jnp.sin, X))
    assert cache.events().level.tolist()[-1] == "program"


def test_options_that_no_known_setting_explains_are_a_miss(cache, monkeypatch):
    def with_fast_math(*args, original=jax_compiler.get_compile_options, **kwargs):
        options = original(*args, **kwargs)
        options.executable_build_options.debug_options.xla_cpu_enable_fast_math = True
        return options

    program = tz.trace(jnp.sin, X)
    tz.compile(program)
    monkeypatch.setattr(jax_compiler, "get_compile_options", with_fast_math)
    tz.compile(program)
    assert cache.stats().compiles == 2
    assert cache.events().reason[1].startswith("compile options changed")


def test_a_setting_that_changes_during_a_compile_keeps_its_result_out(cache):
    def rule(_, operand):
        thread = threading.Thread(target=jax.config.update, args=("jax_disable_most_optimizations", True))
        thread.start()
        thread.join()
        return [operand]

    primitive = Primitive("meddles")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, rule)
    with updated("jax_disable_most_optimizations", False):
        tz.compile(tz.trace(lambda v: primitive.bind(v), X))
    assert len(cache) == 0
    assert "not kept" in cache.events().reason[0]


@pytest.mark.slow
def test_a_replaced_lowering_rule_is_a_miss(tmp_path):
    cache = tz.Cache(directory=tmp_path)
    jitted, kept = tz.jit(lambda v: lax.tan(v), cache=cache), tz.trace(lambda v: lax.tan(v), X)
    unrelated = tz.trace(lambda v: v + 1, X)

    def results():
        return [jitted(X).tolist(), jitted(X).tolist(), tz.compile(kept, cache=cache)(X)[0].tolist()]

    usual = results()
    tz.compile(unrelated, cache=cache)
    files = set(tmp_path.iterdir())
    for function in (lax.floor, lambda v: lax.floor(v) + 1):
        with lowered_as(lax.tan_p, function):
            assert results() == [function(X).tolist()] * 3
            tz.compile(unrelated, cache=cache)
    assert results() == usual
    assert cache.events().query("event == 'miss'").reason.tolist()[2:] == [
        "lowering rule of tan changed, original → replacement 1",
        "lowering rule of tan changed, replacement 1 → replacement 2",
    ]
    assert set(tmp_path.iterdir()) == files


def test_a_new_rule_for_a_users_primitive_affects_only_its_programs(cache):
    primitive = Primitive("mine")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(lax.neg, multiple_results=False))
    mine, other = tz.trace(lambda v: primitive.bind(v), X), tz.trace(jnp.sin, X)
    assert tz.compile(mine)(X)[0][2] == -2
    key = tz.compile(other).key
    mlir.register_lowering(primitive, mlir.lower_fun(lax.square, multiple_results=False))
    assert tz.compile(mine)(X)[0][2] == 4
    tz.compile(other)
    assert cache.events().iloc[-1][["level", "key"]].tolist() == ["program", key]


KERNEL = """
import os, jax, jax.numpy as jnp, numpy as np
{before}
import tenzr_lab as tz
f, x = lambda v: ((v + 1e8) - 1e8, jax.lax.tan(v)), np.float32(1)
assert tz.jit(f)(x) == jax.jit(f)(x)
print(tz.get_cache().stats().compiles)
"""
FLAG = "os.environ['XLA_FLAGS'] = '--xla_disable_hlo_passes=algsimp'"
RULE = "jax.interpreters.mlir.register_lowering(jax.lax.tan_p, jax.interpreters.mlir.lower_fun(jax.lax.cos, False))"


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="the environment is passed on as it is")
def test_kernels_share_a_file_only_under_the_same_conditions(tmp_path):
    def compiles(before="", **variables):
        environment = {**os.environ, "TENZR_CACHE_DIR": str(tmp_path), **variables}
        command = [sys.executable, "-c", KERNEL.format(before=before)]
        return int(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    assert compiles(f"jax.devices(); {FLAG}") == 1  # Too late to have any effect.
    assert compiles(FLAG) == 1
    assert compiles() == 0
    assert compiles(f"{FLAG}; jax.devices(); del os.environ['XLA_FLAGS']") == 0
    assert compiles(LIBTPU_INIT_ARGS="--xla_tpu_enable_async_collective_fusion=true") == 1
    assert compiles(JAX_DISABLE_MOST_OPTIMIZATIONS="1") == 1
    assert compiles(RULE) == 1


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("jax-*/*.tzx")), ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_the_first_files_decode(path):
    header, blobs = disk.decode(path.read_bytes())
    assert "conditions" not in header and len(blobs) > 1


RELEASED = FIXTURES / f"jax-{jax.__version__}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jit", "options"] if RELEASED.exists() else [])
def test_keys_are_unchanged_and_a_file_without_conditions_is_a_miss(tmp_path, name):
    keys = json.loads((RELEASED / "keys.json").read_text())
    program, options = tz.trace(write.function, write.X), write.OPTIONS if name == "options" else {}
    assert (program.key, tz.compile(program, options=options).key) == (keys["program"], keys[name])

    header, blobs = disk.decode((RELEASED / f"{name}.tzx").read_bytes())
    here = digest(keys[name], digest(*serialise.machine(), "", ""))
    Folder(tmp_path).write(here, disk.encode({**header, "name": here}, blobs), 2**20)
    for hits in (0, 1):
        cache = tz.Cache(directory=tmp_path)
        assert tz.compile(program, options=options, cache=cache)(write.X)[0].tolist() == [0, 0, 1.5, 6.5]
        assert cache.stats().hits == hits
    assert [path.name for path in tmp_path.glob("*.tzx")] == [f"{here}.tzx"]


def test_a_functions_own_compiler_options_are_used_and_keyed(nb):
    nb.run("""
        body = lambda a: jnp.tanh(jnp.sin(a) * 2 + 1) * 3 + a
        usual, unfused = jax.jit(body), jax.jit(body, compiler_options={'xla_disable_hlo_passes': 'fusion'})
        usual(x), unfused(x)
    """)
    for cell in ("y = F(x)", "y = F(x).sum()"):
        first, second = (nb.tenzr(cell.replace("F", name)) for name in ("usual", "unfused"))
        assert not second.lookup.hit and second.hlo.count("fused_computation") < first.hlo.count("fused_computation")
        assert nb.tenzr(cell.replace("F", "unfused")).lookup.hit


@pytest.mark.jax_at_least(0, 8)
def test_an_inputs_layout_is_part_of_the_key(nb):
    nb.run("""
        from jax.experimental.layout import Format, Layout
        m = jax.device_put(jnp.arange(6.0).reshape(2, 3), jax.devices()[0])
        turned = jax.device_put(m, Format(Layout((1, 0)), m.sharding))
        f = tz.jit(lambda a: a + jnp.arange(3))
    """)
    first, second = nb.tenzr("y = m + 1"), nb.tenzr("m = turned\ny = m + 1", "--budget 20ms --show all")
    assert first.agrees and second.agrees and not second.lookup.hit and "changed layout, " in second.lookup.reason
    nb.run("double = jax.jit(lambda a: a * 2, donate_argnums=0)\ngiven = jax.device_put(m + 0, turned.format)")
    assert nb.tenzr("y = double(given)", "--budget 20ms").agrees
    nb.run("usual = jax.device_put(jnp.arange(6.0).reshape(2, 3), jax.devices()[0])")
    assert nb.ns["f"](nb.ns["usual"]).tolist() == nb.ns["f"](nb.ns["turned"]).tolist() == [[0, 2, 4], [3, 5, 7]]
