"""Compiling for GPUs that are not here, with the real plugin. `make targets` installs it."""

import os
import re
import subprocess

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tenzr_lab as tz
from benchmarks.harness import REFERENCE, SETUP
from tenzr_lab.analysis.costs import kernel_work
from tenzr_lab.analysis.stages import hlo
from tenzr_lab.compilers import toolchain
from tests.support.manual import ARRAYS, examples
from tests.support.shell import kinds

pytestmark = pytest.mark.slow

X = jax.ShapeDtypeStruct((256, 256), jnp.float32)


@pytest.fixture(autouse=True)
def installed():
    try:
        toolchain.find()
    except tz.PluginError as error:
        if os.environ.get("TENZR_NEEDS_TARGETS"):
            raise
        pytest.skip(str(error))


def failures(report):
    return [note.message + note.traceback for note in report.notes if note.kind == "failed"]


def test_the_reference_cell_on_two_cards(nb, capfd):
    nb.run(SETUP)
    report = nb.tenzr(REFERENCE, "--target T4, A100 --compile-budget off")
    assert capfd.readouterr() == ("", "")
    assert nb.ns["grads"][0]["q"].shape == (64, 64) and report.timings.empty and report.agrees is None

    table = report.targets.set_index("target")
    arrays = sum(value.nbytes for value in (*report.program.inputs, *report.program.outputs))
    assert table.index.tolist() == ["t4", "a100"] and table.fits.all() and (table.bound_s > 0).all()
    assert table.peak_bytes.between(arrays, arrays + 20e6).all()
    assert table.bound_s["t4"] > 10 * table.bound_s["a100"]
    assert table.library_calls["t4"] > 20 and "__cublas" in report.hlo

    for name, architecture in (("t4", "sm_75"), ("a100", "sm_80")):
        one = report.for_target(name)
        ptx, llvm = one.code("ptx"), one.code("llvm")
        assert len(ptx) == table.kernels[name] < len(report.program.ops) and "kind=kLoop" in one.hlo
        for kernel, text in ptx.items():
            is_generated = f".target {architecture}" in text and ".entry" in text and "\ndefine " in llvm[kernel]
            assert is_generated != ("a library call" in text), text[:500]
        assert any("jax.nn.softmax(" in text and "ex2.approx" in text for text in ptx.values())
    assert any("mma.sync" in text for text in report.for_target("a100").code("ptx").values())
    for shown in (str(report), report.to_html()):
        assert "not autotuned" in shown and "lower bound" in shown and "failed with" not in shown


def forward(params, tokens):
    def norm(h):
        return h * jax.lax.rsqrt(jnp.square(h.astype("f4")).mean(-1, keepdims=True) + 1e-5).astype(h.dtype)

    def layer(h, p):
        q, k, v = ((norm(h) @ p[name]).reshape(len(h), 32, 128) for name in "qkv")
        weights = jax.nn.softmax(jnp.einsum("thd,shd->hts", q, k) / 128**0.5)
        h += jnp.einsum("hts,shd->thd", weights, v).reshape(h.shape) @ p["o"]
        return h + (jax.nn.silu(norm(h) @ p["gate"]) * (norm(h) @ p["up"])) @ p["down"], None

    return norm(jax.lax.scan(layer, params["embed"][tokens], params["layers"])[0]) @ params["head"]


def test_seven_billion_parameters_fit_an_a100_and_not_a_t4():
    def weights(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    layers = {name: weights(32, 4096, 4096) for name in "qkvo"}
    layers |= {"gate": weights(32, 4096, 11776), "up": weights(32, 4096, 11776), "down": weights(32, 11776, 4096)}
    params = {"embed": weights(32000, 4096), "layers": layers, "head": weights(4096, 32000)}
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    assert 7.0e9 < count < 7.1e9

    report = tz.explore(forward, params, jax.ShapeDtypeStruct((2048,), jnp.int32), target="a100,t4")
    table = report.targets.set_index("target")
    assert not failures(report) and table.fits.tolist() == [True, False]
    assert table.peak_bytes.between(2 * count, 2 * count + 3e9).all()
    # A token costs two FLOPs for each weight, and the card does 312 TFLOPS.
    assert 1 < table.bound_s["a100"] / (2 * (count - 32000 * 4096) * 2048 / 312e12) < 2
    assert [note.fields["target"] for note in report.notes if "does not fit" in note.message] == ["t4"]


def test_a_peak_that_fits_only_the_larger_a100():
    report = tz.explore(lambda x: x * 2, jax.ShapeDtypeStruct((50_000, 100_000), jnp.float32), target="a100, b200")
    assert report.targets.fits.all() and report.targets.peak_bytes.tolist() == pytest.approx([40e9] * 2)
    assert report.targets.bound_s.tolist() == pytest.approx([40e9 / 2039e9, 40e9 / 7672e9], rel=0.01)
    (note,) = report.notes
    assert note.kind == "memory" and "reserves 31.7 GB of that card. Use --target a100-40gb " in note.message


def test_weights_in_the_hosts_memory_are_not_on_the_card():
    def streamed(weights, h):
        for w in weights:
            h = jnp.tanh(h @ jax.device_put(w, jax.memory.Space.Device))
        return h

    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    weights = [jax.ShapeDtypeStruct((16384, 16384), jnp.float32, sharding=host)] * 15  # 1.07 GB each.
    report = tz.explore(streamed, weights, jax.ShapeDtypeStruct((8, 16384), jnp.float32), target="t4")
    assert not report.notes and report.targets.fits[0] and 1.07e9 < report.targets.peak_bytes[0] < 2.2e9
    assert report.memory.at_peak.query("kind == 'input'").name.tolist() == ["h"]
    assert report.memory.at_peak.bytes.sum() == pytest.approx(report.targets.peak_bytes[0], rel=0.01)


def test_a_product_for_which_xla_finds_no_tiles():
    def heads(x, w):
        return x.transpose(0, 3, 1, 2).reshape(256, 192) @ w

    x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((4, 4, 48, 64), (192, 192)))
    report = tz.explore(heads, x, w, target="a100")
    assert not failures(report) and report.counts.flops == 2 * 256 * 192 * 192
    if jax.__version__ == "0.10.2":  # Other releases may find tiles.
        assert report.targets.library_calls[0] == 1 and "compiled as calls to cuBLAS" in report.notes[0].message


def test_eight_cards_from_an_abstract_mesh():
    mesh = AbstractMesh((8,), ("d",), axis_types=(AxisType.Auto,))

    def spread(*spec):
        return jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16, sharding=NamedSharding(mesh, P(*spec)))

    def f(x, w):
        return x @ w, x * 2

    arguments, whole = (spread(None, "d"), spread("d", None)), 4096 * 4096 * 2
    report = tz.explore(f, *arguments, target="8 × H100")
    assert not report.notes and report.collectives.kind.tolist() == ["all-reduce"]
    # Each card has an eighth of both inputs and of `x * 2`, and all of the product.
    assert 11 / 8 * whole <= report.targets.peak_bytes[0] < 3 * whole
    assert re.search(r"result\[1\] +out +bf16\[4096,4096\] +P\(None, 'd'\) +\[4096,512\]", str(report))
    assert report.memory.at_peak.bytes.sum() == pytest.approx(report.targets.peak_bytes[0], rel=0.01)
    assert any("NCCL" in text for text in report.code("ptx").values())
    with pytest.raises(tz.CompileError, match=r"sharded over 8 devices.* use the target h100x8"):
        tz.compile(tz.trace(f, *arguments), target="h100x4")


def test_a_cell_sharded_over_this_machines_devices(nb):
    nb.run("mesh = jax.sharding.Mesh(jax.devices()[:2], ('d',))")
    nb.run("a = jax.device_put(jnp.ones((8, 8)), jax.NamedSharding(mesh, jax.P('d')))")
    report = nb.tenzr("total = a.sum(0)", "--target cpu,a100x8")
    assert report.agrees and report.timings.empty and report.targets.collectives.tolist() == [1, 1]
    assert any("uses 2 of the 8 cards" in note.message for note in report.notes)
    assert any(".entry" in text for text in report.code("ptx").values()) and report.code("asm")


def test_the_target_is_in_the_key_and_its_executable_does_not_run(tmp_path):
    def on(gpu):
        return tz.trace(lambda x: jax.lax.platform_dependent(x, cuda=gpu, default=jnp.abs), X)

    cache = tz.Cache(directory=tmp_path)
    here, first = (tz.compile(on(jnp.sin), target=target, cache=cache) for target in (None, "t4"))
    other = tz.compile(on(jnp.cos), target="t4", cache=cache)  # For the CPU, the two lower alike.
    assert "sine" not in here.stablehlo and "stablehlo.sine" in first.stablehlo and "cosine" in other.stablehlo
    assert cache.stats().hits == 0

    later = tz.Cache(directory=tmp_path)
    loaded = tz.compile(on(jnp.sin), target="T4", cache=later)
    assert later.events().level.tolist() == ["disk"]
    assert loaded.compiled.files.ending(".ptx") == first.compiled.files.ending(".ptx") != {}
    for executable in (first, loaded):
        for inputs in ((jnp.ones((256, 256)),), (X,), ()):
            with pytest.raises(tz.ExecuteError, match="compiled for the target t4, which is not here"):
                executable(*inputs)


def test_calls_to_libraries_that_are_not_installed():
    def f(x, image):
        return jnp.linalg.cholesky(x), jax.lax.conv(image, image, (1, 1), "SAME")

    report = tz.explore(f, X, jax.ShapeDtypeStruct((8, 8, 9, 9), jnp.float32), target="a100", show="passes")
    assert not failures(report) and len(report.passes()) > 3
    assert {"cuSOLVER", "cuDNN"} <= set(re.findall(r"library call to (\w+)", "".join(report.code("ptx").values())))
    with pytest.raises(tz.InvalidProgramError, match="it has llvm and ptx"):
        report.code("asm")


def test_the_work_of_library_calls():
    def gradients(image, kernel, signal):
        return jax.vjp(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"), image, kernel)[1](signal)

    shapes = (2, 8, 6, 6), (16, 8, 3, 3), (2, 16, 6, 6)
    report = tz.explore(gradients, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes), target="t4")
    # Along each axis, the window of 3 covers 16 real elements in its 6 positions.
    assert (
        "__cudnn$conv" in report.hlo
        and kernel_work.of_module(hlo.parse(report.hlo)).flops == 2 * 2 * (2 * 16 * 8) * 16**2
    )

    narrow = jax.ShapeDtypeStruct((256, 256), jnp.int8)
    report = tz.explore(lambda a: jnp.matmul(a, a, preferred_element_type=jnp.int32), narrow, target="t4")
    assert "__cublas" in report.hlo and report.counts.flops == 2 * 256**3
    assert report.targets.bound_s[0] == pytest.approx(2 * 256**3 / 130.25e12)


def test_a_crash_of_the_plugin_is_a_note_with_a_reproducer(nb, monkeypatch, capfd, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'F0101 x.cc:1] Check failed'); os.abort()")
    monkeypatch.syspath_prepend(tmp_path)  # Only a new process reads it.
    with pytest.raises(tz.CompileError, match=r"crashed \(SIGABRT\): Check failed") as raised:
        tz.compile(tz.trace(jnp.sin, X), target="a100")
    nb.run("%%tenzr -q --target a100\ny = x + 1")
    assert nb.ns["y"].tolist() == [2, 3, 4, 5] and "failed" in kinds(tz.last())
    assert "not compiled" in str(tz.last()) and capfd.readouterr() == ("", "")
    assert "It compiles" in subprocess.run(raised.value.command, shell=True, capture_output=True, text=True).stdout


def test_the_manuals_magics_run(nb):
    nb.run(ARRAYS + "\n%config TenzrMagics.compile_budget = 'off'")
    try:
        for example in examples("targets.md", "ipython"):
            nb.run(example)
    finally:
        nb.run("%config TenzrMagics.compile_budget = '10s'")
    assert tz.last().targets.target.tolist() == ["t4", "a100", "cpu"] and not failures(tz.last())


def test_cudnn_attention_says_why_it_cannot_be_compiled(nb):
    nb.run("attend = lambda q: jax.nn.dot_product_attention(q, q, q, implementation='cudnn')")
    nb.run("q = jnp.ones((1, 8, 1, 8), 'bfloat16')")
    with pytest.raises(tz.UnsupportedOpError, match='implementation="xla"'):
        tz.explore(nb.ns["attend"], nb.ns["q"], target="a100")
    outcome = nb.attempt("%%tenzr --target a100\ny = attend(q)")
    assert type(outcome.error) is RuntimeError and 'implementation="xla"' in outcome.out
