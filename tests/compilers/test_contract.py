"""What every compiler must do."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab import compilers
from tenzr_lab.compilers.reproducer import command_line
from tests.support.shell import kinds

pytestmark = pytest.mark.slow

ADD = """\
func.func @main(%a: tensor<2xf32>, %b: tensor<2xf32>) -> tensor<2xf32> {
  %0 = stablehlo.add %a, %b : tensor<2xf32>
  return %0 : tensor<2xf32>
}
"""
UNKNOWN_CALL = ADD.replace(
    "stablehlo.add %a, %b : tensor<2xf32>",
    "stablehlo.custom_call @nowhere(%a) {api_version = 4 : i32, backend_config = {}} : (tensor<2xf32>) -> tensor<2xf32>",
)
PAIR = jnp.array([1.0, 2.0]), np.array([10, 20], "f4")
OPTIONS = {"xla": {"xla_backend_optimization_level": 1}, "iree": {"iree-opt-level": "O1"}}
OPTIONS["plugin"] = OPTIONS["xla"]


def everything(x, key, flag):
    table = np.arange(600, dtype="f4")  # Large enough to be a hidden argument on some versions.
    total, _ = jax.lax.scan(lambda carry, v: (carry + v, None), 0.0, x)
    first, second = jax.random.split(key)
    noise = jax.random.normal(first, (3,))
    return (
        total,
        (table * x[0]).sum(),
        noise,
        second,
        flag & (x > 1),
        x.astype("uint8"),
        x.astype("bfloat16"),
        x * 1j,
        2.5,
    )


def test_a_program_gives_what_jit_gives_and_loads_from_disk(compiler, tmp_path):
    args = jnp.arange(1.0, 4.0), jax.random.key(3), True
    program, wanted = tz.trace(everything, *args), jax.jit(everything)(*args)
    for level in (None, "disk"):
        cache = tz.Cache(directory=tmp_path)
        executable = tz.compile(program, compiler=compiler, cache=cache)
        assert (executable.compiler, cache.events().level.replace({np.nan: None}).tolist()) == (compiler, [level])
        for got, want in zip(executable(*args), wanted, strict=True):
            assert jax.typeof(got) == jax.typeof(want) and got.devices() == want.devices()
            if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
                got, want = jax.random.key_data(got), jax.random.key_data(want)
            np.testing.assert_allclose(np.asarray(got, complex), np.asarray(want, complex), rtol=1e-5)


def test_indices_out_of_bounds_are_clamped_or_dropped(compiler):
    def f(table, rows):
        window = jax.lax.dynamic_slice(table, (rows[2], 0), (2, 3))
        written = table.at[rows].set(7.0), table.at[:, rows].add(1.0), table.at[rows, rows].add(1.0)
        return table[rows], table[rows, rows], table[rows[2]], table[rows.astype("int8")], window, *written

    args = jnp.arange(12.0).reshape(4, 3), jnp.array([1, 4, 2_000_000_000, -2_000_000_000])
    for got, want in zip(tz.jit(f, compiler=compiler)(*args), jax.jit(f)(*args), strict=True):
        assert got.tolist() == want.tolist()


def test_a_job_takes_text_or_bytecode_and_flags(compiler):
    bytecode = jax.export.export(jax.jit(jnp.add))(*PAIR).mlir_module_serialized
    found = compilers.find(compiler)
    assert found.name == compiler and found.revision() and found.devices()
    for source, flags in ((ADD, {}), (bytecode, OPTIONS[compiler])):
        job = found.start()
        job.set_flags(flags)
        assert [aval.shape for aval in job.parse(source).inputs] == [(2,), (2,)]
        assert job.compile().run(*PAIR)[0].tolist() == [11, 22]
    assert json.loads((job.dump() / "flags.json").read_text()) == flags
    assert subprocess.run(job.command_line(), shell=True, capture_output=True).returncode == 0


def test_text_goes_through_the_cache_and_checks_its_inputs(compiler, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TENZR_CACHE_DIR", str(tmp_path))
    executable = tz.compile(ADD, compiler=compiler)
    assert tz.compile("// renamed\n" + ADD.replace("%a", "%first"), compiler=compiler).key == executable.key
    assert tz.compile(ADD.replace("add", "subtract"), compiler=compiler)(*PAIR)[0].tolist() == [-9, -18]
    assert (cache.stats().hits, cache.stats().misses) == (1, 2)
    for wrong in ([PAIR[0]], [PAIR[0], jnp.ones(2, int)], [PAIR[0], jnp.ones(3)]):
        with pytest.raises(tz.InputMismatchError):
            executable(*wrong)
    cache.clear()
    assert tz.compile(ADD, compiler=compiler)(*PAIR)[0].tolist() == [11, 22] and cache.stats().compiles == 0


def test_f64_stays_f64(compiler):
    (result,) = tz.compile(ADD.replace("f32", "f64"), compiler=compiler)(np.ones(2), np.full(2, 1e-12))
    assert result.dtype == np.float64 and np.asarray(result)[0] == 1 + 1e-12


def test_a_failure_names_the_op_and_its_reproducer_reproduces_it(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("TENZR_DUMP_DIR", str(tmp_path / "it's $HOME"))
    with pytest.raises(tz.UnsupportedOpError, match=r"nowhere \(line 2 of the StableHLO\)") as caught:
        tz.compile(UNKNOWN_CALL, compiler=compiler)
    error = caught.value
    assert "nowhere" in error.diagnostics and str(error).endswith(error.command)
    assert json.loads((error.dump / "versions.json").read_text())["revision"] == compilers.find(compiler).revision()
    again = subprocess.run(error.command, shell=True, capture_output=True, text=True, cwd=tmp_path)
    assert again.returncode == 1 and "nowhere" in again.stderr
    script = Path(shutil.move(error.dump, tmp_path / "moved")) / "reproduce.py"
    again = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert again.returncode == 1 and "nowhere" in again.stderr


def test_the_releases_reproducer_still_reproduces():
    folder = Path(__file__).parents[1] / "fixtures" / "reproducer"
    again = subprocess.run([sys.executable, "-m", "tenzr_lab.compilers", "xla", folder], capture_output=True, text=True)
    assert again.returncode == 1 and "not a valid bool" in again.stderr


def test_a_command_is_quoted_for_windows():
    arguments = [r"C:\Program Files\python.exe", "-m", r"C:\R&D\it's"]
    assert command_line(arguments, for_windows=True) == r'''"C:\Program Files\python.exe" -m "C:\R&D\it's"'''


def test_an_unknown_option_gets_the_nearest_name(compiler):
    (name,) = OPTIONS[compiler]
    with pytest.raises(tz.CompileError, match=f"has no option {name[:-1]}; did you mean {name}\\?"):
        tz.compile(ADD, compiler=compiler, options={name[:-1]: 1})


def test_a_cell_and_tz_jit(compiler, nb):
    report = nb.tenzr("y = jnp.tanh(x) @ x", f"--compiler {compiler} --budget 100ms")
    assert (report.agrees, kinds(report), report.timings.compiler.tolist()) == (True, set(), [compiler])
    assert report.timings.jit_s[0] > 0 and (report.hlo is None) == (compiler == "iree")
    assert "failed with" not in report.to_html()
    assert tz.jit(lambda tree: {"y": tree["x"] * 2}, compiler=compiler)({"x": PAIR[0]})["y"].tolist() == [2, 4]


def test_a_callback_in_text_is_refused_since_it_would_crash(compiler):
    text = tz.trace(lambda v: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((2,), "f4"), v), PAIR[0]).stablehlo()
    with pytest.raises(tz.UnsupportedOpError, match="callback"):
        tz.compile(text, compiler=compiler)
