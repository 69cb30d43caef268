import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab import compilers
from tests.compilers.test_contract import ADD, UNKNOWN_CALL
from tests.support.shell import kinds


@pytest.mark.parametrize(
    ("text", "error", "says"),
    [
        (ADD.replace("stablehlo.add", "stablehlo.addd"), tz.InvalidProgramError, "line 2, column 8: .*addd"),
        (ADD.replace("%a, %b :", "%a, %c :"), tz.InvalidProgramError, "line 2, column 26"),
        (ADD.replace("-> tensor<2xf32>", "-> tensor<3xf32>"), tz.InvalidProgramError, "line 3, column 3"),
        (ADD.replace("@main", "@sum"), tz.InvalidProgramError, "has @sum; call the one to run @main"),
        ("func.func private @main(tensor<f32>)", tz.InvalidProgramError, "@main has no body"),
        (ADD.replace("@main", "private @main"), tz.InvalidProgramError, "make it public"),
        ("", tz.InvalidProgramError, "no function"),
        (b"ML\xefR", tz.InvalidProgramError, "not valid"),
        (b"\xff\xfe", tz.InvalidProgramError, "not valid"),
        ("\ud800", tz.InvalidProgramError, "not valid"),
        (ADD.replace("<2x", "<?x"), tz.NonStaticShapeError, "input 0 of @main is a tensor<\\?xf32>"),
        ("func.func @main(%a: f32) -> f32 { return %a : f32 }", tz.InvalidProgramError, "only tensors"),
        ("func.func @main(%a: tensor<f80>) { return }", tz.UnsupportedDTypeError, "f80"),
        (3, tz.InvalidProgramError, "got int"),
    ],
)
def test_bad_text(text, error, says):
    with pytest.raises(error, match=says):
        tz.compile(text)


@pytest.mark.slow
def test_a_reports_stablehlo_runs_as_text_even_with_lapack_in_a_fresh_process(tmp_path):
    (tmp_path / "m").write_text(tz.trace(jnp.linalg.inv, jnp.eye(2)).stablehlo())
    code = (
        "import numpy as np, tenzr_lab as tz; print(tz.compile(open('m').read())(np.eye(2, dtype='f4') * 4)[0][0, 0])"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stdout == "0.25\n"


def test_each_way_that_a_plugin_can_be_missing(monkeypatch, tmp_path, nb):
    monkeypatch.delenv("TENZR_PJRT_PLUGIN", raising=False)
    with pytest.raises(tz.PluginError, match="TENZR_PJRT_PLUGIN is not set"):
        tz.compile(ADD, compiler="plugin")
    assert "plugin  missing: TENZR_PJRT_PLUGIN is not set" in nb.run("%tenzr info").out
    assert "is not set" in str(nb.attempt("%%tenzr --compiler plugin\nran = 1").error) and "ran" not in nb.ns
    monkeypatch.setenv("TENZR_PJRT_PLUGIN", str(tmp_path / "none.so"))
    with pytest.raises(tz.PluginError, match=r"none\.so, which TENZR_PJRT_PLUGIN names, does not exist"):
        tz.compile(ADD, compiler="plugin")
    for other in (np._core._multiarray_umath.__file__, __file__):
        with pytest.raises(tz.PluginError, match="is not a PJRT plugin"):
            tz.compile(ADD, compiler=f"plugin:{other}")


def test_a_plugin_by_argument_has_keys_of_its_own(plugin, monkeypatch):
    by_variable = tz.compile(ADD, compiler="plugin").key
    monkeypatch.delenv("TENZR_PJRT_PLUGIN")
    assert tz.compile(ADD, compiler=f"plugin:{plugin}").key == by_variable != tz.compile(ADD).key


def test_info(plugin, iree):
    table = tz.info().set_index("compiler")
    assert table.available.all() and jax.__version__ in table.revision["xla"] and plugin in table.revision["plugin"]


@pytest.mark.parametrize(
    ("name", "line", "error", "op"),
    [
        ("plugin", "jnp.linalg.inv(y)", "UnsupportedOpError", "lapack_dgetrf"),
        ("iree", "jnp.linalg.inv(y)", "UnsupportedOpError", "custom_call @lapack_dgetrf"),
        ("iree", "jnp.tanh(y)", "UnsupportedDTypeError", "tanh on f64"),
        ("iree", "jnp.sin(y)", "UnsupportedDTypeError", "sine on f64"),
        ("iree", "jnp.fft.fft(y)", "UnsupportedOpError", "stablehlo.fft"),
    ],
)
def test_what_a_compiler_cannot_do_is_named_with_its_line(nb, request, name, line, error, op):
    request.getfixturevalue(name)
    jax.config.update("jax_enable_x64", True)
    try:
        nb.run("m = jnp.eye(3)")
        nb.run(f"%%tenzr -q --compiler xla,{name} --budget 50ms\ny = m * 2\nz = {line}")
    finally:
        jax.config.update("jax_enable_x64", False)
    (note,) = tz.last().notes
    assert all(part in note.message for part in (error, op, f"(line 2: z = {line})", "To reproduce: "))
    assert tz.last().agrees and tz.last().timings.compiler.tolist() == ["xla"]


@pytest.mark.parametrize(
    "options", [{"iree-input-demote-f64-to-f32": True}, {"o": "x"}, {"iree-hal-target-device": "vulkan"}]
)
def test_options_that_iree_must_not_run_with(iree, options):
    with pytest.raises(tz.CompileError):
        tz.compile(ADD, compiler="iree", options=options)


@pytest.mark.slow
def test_two_compilers_share_a_table_also_in_sweeps(nb, iree):
    nb.run("n = 2")
    report = nb.tenzr("y = x[:n] * 2", "--compiler xla,iree --option iree-opt-level=O1 --sweep n=3 --budget 400ms")
    assert report.timings[["compiler", "options"]].values.tolist() == [["xla", ""], ["iree", "iree-opt-level=O1"]] * 2
    assert (
        report.timings.agrees.all() and report.executable.compiler == "xla" and "iree iree-opt-level=O1" in str(report)
    )
    table = tz.sweep(jnp.sin, lambda n: (jnp.ones(n),), {"n": [2]}, compiler=["xla", "iree"], budget=0.1)
    assert table.compiler.tolist() == ["xla", "iree"] and table.variants_agree.all() and table.eager_s.nunique() == 1


@pytest.mark.slow
def test_options_are_in_the_key_and_stand_side_by_side(nb):
    cell = "y = jnp.exp(x).sum()"
    plain = nb.tenzr(cell, "--budget 50ms")
    tuned = nb.tenzr(
        cell, "--budget 50ms --option xla_cpu_enable_fast_math=true --option xla_backend_optimization_level=1"
    )
    assert not tuned.lookup.hit and "option xla_cpu_enable_fast_math changed, unset → True" in tuned.lookup.reason
    assert tuned.timings.options.tolist() == ["", "xla_backend_optimization_level=1 xla_cpu_enable_fast_math=True"]
    assert tuned.timings.agrees.all() and not kinds(tuned)
    assert nb.tenzr(cell).executable.key == plain.executable.key != tuned.executable.key


@pytest.mark.parametrize("options", [{"a b": 1}, {"x": None}, {1: 1}, [1]])
def test_options_that_are_no_options(options):
    with pytest.raises(tz.CompileError):
        tz.compile(ADD, options=options)


@pytest.mark.slow
def test_an_option_that_aborts_xla_is_an_error_and_its_reproducer_fails_alike():
    program = tz.trace(lambda v: v.at[jnp.arange(3)].add(1.0), jnp.ones((64, 64)))
    with pytest.raises(tz.CompileError, match=r"(?i)scatter") as caught:
        tz.compile(program, options={"xla_disable_all_hlo_passes": True})
    aborts = "aborted (SIGABRT" in str(caught.value)  # Some releases of XLA abort, and others return an error.
    again = subprocess.run(f"ulimit -c 0; {caught.value.command}", shell=True, capture_output=True, text=True)
    assert "scatter" in again.stderr and again.returncode != 0 and (again.returncode != 1) == aborts


def test_only_the_latest_dumps_are_kept_and_a_bad_folder_hides_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TENZR_DUMP_DIR", str(tmp_path))
    (tmp_path / "mine").mkdir()
    for index in range(22):
        with pytest.raises(tz.UnsupportedOpError):
            tz.compile(UNKNOWN_CALL.replace("nowhere", f"nowhere{index}"))
    assert len(os.listdir(tmp_path)) == 21 and (tmp_path / "mine").exists()
    monkeypatch.setenv("TENZR_DUMP_DIR", __file__)
    with pytest.raises(tz.UnsupportedOpError, match="nowhere") as caught:
        tz.compile(UNKNOWN_CALL)
    assert caught.value.command is None


@pytest.mark.slow
def test_a_trial_that_cannot_open_the_device_is_no_pass(monkeypatch):
    program, options = tz.trace(jnp.sin, jnp.ones(3)), {"xla_cpu_enable_fast_math": True}
    monkeypatch.setenv("JAX_PLATFORMS", "absent")  # This process has its device already.
    with pytest.raises(
        tz.CompileError, match=r"could not be tried in a second process.*absent.*TENZR_OPTION_TRIAL=off"
    ):
        tz.compile(program, options=options)
    monkeypatch.setenv("TENZR_OPTION_TRIAL", "off")
    assert tz.compile(program, options=options)(jnp.zeros(3))[0].tolist() == [0, 0, 0]


def test_a_plugins_client_takes_options(plugin):
    usual, three = (compilers.find(f"plugin:{plugin}{query}") for query in ("", "?cpu_device_count=3"))
    assert len(three.devices()) == 3 != len(usual.devices()) and three.revision() != usual.revision()
    report = tz.explore(jnp.sin, jnp.ones(3), compiler=f"plugin:{plugin}?cpu_device_count=3", no_time=True)
    assert report.agrees
    with pytest.raises(tz.PluginError, match="options are NAME=VALUE"):
        compilers.find(f"plugin:{plugin}?three")
