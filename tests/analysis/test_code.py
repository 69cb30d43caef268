"""Each kernel's LLVM IR and assembly."""

import platform
import re

import jax
import jax.numpy as jnp
import pytest

import tenzr_lab as tz
from tenzr_lab.analysis.stages import assembly
from tenzr_lab.api.report import findings_of
from tenzr_lab.pipeline import analyses

SETUP = "a = jnp.ones((64, 64)); w = jnp.eye(64)"
CELL = "y = jnp.tanh(a) * 2 + 1\nc = jnp.linalg.cholesky(w)"


def kernels(report):
    return analyses.result("code", findings_of(report).main).kernels


def test_each_kernel_has_its_code_its_line_and_its_vector_width(nb):
    nb.run(SETUP)
    report = nb.tenzr(CELL, "--no-time --show code")
    before = tz.get_cache().stats()
    llvm, asm = report.code("llvm"), report.code(" Assembly")
    assert tz.get_cache().stats() == before
    assert list(llvm) == list(asm) and all(f"%{name} = " in report.hlo for name in llvm)

    (tanh,) = (kernel for kernel in kernels(report) if "tanh" in kernel.ops)
    assert [source.line for source in tanh.sources] == [1] and tanh.library is None
    assert "; line 1: y = jnp.tanh(a) * 2 + 1\n" in llvm[tanh.name] and llvm[tanh.name].count("\ndefine ") == 1
    assert tanh.vector.element == "f32" and tanh.vector.lanes >= 4 and " x float>" in llvm[tanh.name]
    if platform.machine() == "x86_64":
        register = {128: "xmm", 256: "ymm", 512: "zmm"}[tanh.vector.bits]
        assert re.search(rf"mulps +{register}", asm[tanh.name])
    labels = set(re.findall(r"(?m)^(\.L[0-9]+):", asm[tanh.name]))
    assert labels and labels == set(re.findall(r" (\.L[0-9]+)", asm[tanh.name]))

    (call,) = (kernel for kernel in kernels(report) if kernel.library == "LAPACK")
    assert [source.line for source in call.sources] == [2] and not call.texts and call.vector is None
    assert "a library call to LAPACK" in asm[call.name]
    for shown in (str(report), report.to_html()):
        assert "a library call to LAPACK" in shown and f"vector width: {tanh.vector}" in shown


@pytest.mark.slow
def test_every_kernel_has_code_or_is_a_library_call():
    def f(x, y):
        looped = jax.lax.fori_loop(0, 5, lambda i, c: jnp.abs(c) * i, x[0])
        return jnp.sort(x), looped, jnp.tanh(x) + 1, jnp.tanh(y) + 1, x @ y, x.sum(0), x.at[jnp.arange(2)].add(1)

    found = kernels(tz.explore(f, jnp.ones((16, 16)), jnp.ones((16, 16)), no_time=True))
    assert all(kernel.library or kernel.texts.keys() == {"llvm", "asm"} for kernel in found)
    assert sum("tanh" in kernel.ops and "float" in kernel.texts["llvm"] for kernel in found) == 2
    assert any(
        "while" in kernel.name or "abs" in kernel.ops or "scan" in kernel.ops for kernel in found if kernel.texts
    )


def test_scalar_code_is_called_so():
    (kernel,) = kernels(tz.explore(lambda x: x * 2 + 1, jnp.float32(1), no_time=True))
    assert str(kernel.vector) == "scalar"


def test_a_stage_that_is_not_there_says_how_to_get_it():
    report = tz.explore(lambda x: x + 1, jnp.ones(4), no_time=True)
    with pytest.raises(tz.InvalidProgramError, match="no ptx for cpu; add --target a100"):
        report.code("ptx")
    with pytest.raises(ValueError, match="choose from llvm, asm, ptx"):
        report.code("hlo")


def test_iree_shows_no_code(iree):
    report = tz.explore(lambda x: x + 1, jnp.ones(4), no_time=True, compiler="iree", show="code")
    assert "does not show its machine code" in str(report)
    with pytest.raises(tz.InvalidProgramError, match="no machine code"):
        report.code("llvm")


def test_a_ptx_function_ends_at_its_own_brace():
    text = ".version 8.8\n.func (.param .b32 r) helper(\n)\n{\n\tret;\n}\n.visible .entry k(\n)\n{\n{\n\tcall helper;\n}\n\tret;\n\n}\n"
    found = assembly.functions("ptx", text.encode())
    assert list(found) == ["helper", "k"] and found["k"].startswith(".version") and found["k"].endswith("ret;\n\n}")
    assert assembly.with_callees("k", found) == f"{found['k']}\n\n{found['helper']}"
