"""Naming targets, and installing their compiler: with the real pip, from a folder of small wheels."""

import os
import sys
import zipfile

import pytest
from IPython.core.error import UsageError

import tenzr_lab as tz
from tenzr_lab.compat.versions import JAXLIB
from tenzr_lab.compilers import cards, toolchain
from tenzr_lab.pipeline.options import read_targets
from tests.support import need

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU compiler is only for Linux")
PLUGIN = "jax_plugins/xla_cuda12/xla_cuda_plugin.so"


def wheel(folder, name, version, file):
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(file, "not a program")
        archive.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return folder / f"{stem}-py3-none-any.whl"


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The only place where pip looks. No toolchain is installed."""
    if toolchain._among(sys.path):
        pytest.skip("JAX has a GPU plugin of its own here")
    (folder := tmp_path / "index").mkdir()
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder, "TENZR_TARGETS_DIR": tmp_path / "ours"}.items():
        monkeypatch.setenv(name, str(value))
    wheel(folder, "nvidia-cuda-nvcc-cu12", "12.9", "nvidia/cuda_nvcc/bin/ptxas")
    return folder


@pytest.mark.slow
def test_installing_is_one_line_and_nothing_else_does_it(nb, index):
    wheel(index, "jax-cuda12-pjrt", JAXLIB, PLUGIN)
    wheel(index, "jax-cuda12-pjrt", "99.0", PLUGIN)
    info = nb.run("%tenzr info").out
    assert "run %tenzr targets install" in info and all(f"  {name} " in info for name in ("t4", "a100", "h100"))
    assert "%tenzr targets install" in str(nb.attempt("%%tenzr --target a100\ny = x").error)
    assert not toolchain.folder().exists()

    said = nb.run("%tenzr targets install").out
    assert toolchain.SIZE in said and str(toolchain.folder()) in said
    assert toolchain.find().plugin == toolchain.folder() / PLUGIN and str(toolchain.folder()) not in sys.path
    assert f"jax-cuda12-pjrt {JAXLIB}" in nb.run("%tenzr targets").out
    assert "here already" in nb.run("tz.install_targets()").out
    with pytest.raises(tz.PluginError, match=r"could not start.*If it is damaged, delete"):
        tz.compile(tz.trace(lambda x: x + 1, 1.0), target="t4")


def test_a_jaxlib_with_no_plugin_yet_is_told_which_has_one(index):
    wheel(index, "jax-cuda12-pjrt", "0.1.1", PLUGIN)
    wheel(index, "jax-cuda12-pjrt", "0.1.2", PLUGIN)
    with pytest.raises(tz.PluginError, match=r"no release for jaxlib .* pip install jax==0\.1\.2 jaxlib==0\.1\.2"):
        tz.install_targets()
    assert not list(toolchain.folder().parent.iterdir())


def test_uv_says_as_much_as_pip(index, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(need("uv").find_uv_bin()), prepend=os.pathsep)
    monkeypatch.setitem(sys.modules, "pip", None)
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{index}']\nno-cache = true")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    with pytest.raises(tz.PluginError, match=r"uv could not install .* jax-cuda12-pjrt was not found"):
        tz.install_targets()
    wheel(index, "jax-cuda12-pjrt", "0.1.2", PLUGIN)
    with pytest.raises(tz.PluginError, match=r"no release for jaxlib .* uv pip install jax==0\.1\.2 jaxlib==0\.1\.2"):
        tz.install_targets()
    wheel(index, "jax-cuda12-pjrt", JAXLIB, PLUGIN)
    tz.install_targets()
    assert toolchain.find().plugin == toolchain.folder() / PLUGIN


def test_the_users_own_plugin_is_used_as_it_is(index, tmp_path, monkeypatch, capsys):
    for each in (wheel(index, "jax-cuda12-pjrt", JAXLIB, PLUGIN), *index.glob("nvidia*")):
        zipfile.ZipFile(each).extractall(tmp_path / "site")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    tz.install_targets()
    assert "here already" in capsys.readouterr().out and not toolchain.folder().exists()
    assert toolchain.find().cuda == tmp_path / "site/nvidia/cuda_nvcc"


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("a100", "a100"),
        ("A100x8", "a100x8"),
        ("8xA100", "a100x8"),
        ("a100 × 8", "a100x8"),
        ("a100x1, A100", "a100"),
        ("Tesla T4; NVIDIA H100 CPU", "t4 h100 cpu"),
        ("['t4', '8 x h100']", "t4 h100x8"),
        (["t4", "a100*2"], "t4 a100x2"),
        ("t4 8xa100", "t4 a100x8"),
        ("a100x8 t4", "a100x8 t4"),
        ("a100-40gb, NVIDIA A100-SXM4-40GB, a100_80, 8 x A100-40GB", "a100-40gb a100 a100-40gbx8"),
        ("a100-40gbx8 H200 b200x2", "a100-40gbx8 h200 b200x2"),
    ],
)
def test_targets_as_people_type_them(typed, names):
    assert read_targets(typed) == tuple(names.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--target a10", "no target 'a10'; did you mean a100"),
        ("--target tpu", "the targets are t4, a100, a100-40gb, h100, h200, b200, cpu"),
        ("--target a100x0", "from 1 to 1,024 cards"),
        ("--target cpu --compiler iree,xla", "iree|only xla compiles for a target"),
        ("--target a100 --sweep n=1,2", "either --sweep or --target"),
        ("--target a100 --time", "either time or target"),
        ("--compiler a100", "use --target a100"),
        ("h100", "did you mean --target h100"),
    ],
)
def test_a_wrong_line_says_why(nb, line, message):
    with pytest.raises(UsageError, match=message):
        nb.run(f"%%tenzr {line}\ny = x + 1")


def test_the_cpu_is_a_target_that_needs_nothing_installed(nb, index):
    report = nb.tenzr("y = x + 1", "--target cpu --no-time")
    assert report.agrees and report.targets[["target", "kernels", "peak_bytes"]].values.tolist() == [["cpu", 1, 32]]


def test_the_cards_figures_have_sources_and_agree_with_each_other():
    for card in cards.cards().values():
        assert {"device", "tflops"} <= card.sources.keys()
        plain = 2 * card.device["core_count"] * card.device["fpus_per_core"] * card.device["clock_rate_ghz"] / 1000
        assert 0.99 < card.tflops["f32"] / plain < 16  # Tensor cores do TF32 up to sixteen times as fast.
