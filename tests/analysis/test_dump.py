"""XLA's dumps for a part, which each take one compile outside the cache."""

import jax.numpy as jnp

import tenzr_lab as tz
from tenzr_lab.analysis.stages import recompiling
from tenzr_lab.api.report import findings_of
from tenzr_lab.compilers import files
from tenzr_lab.program.sites import Locator


def part_of(fn):
    return findings_of(tz.explore(fn, jnp.ones((8, 64)), no_time=True)).main


def test_a_dump_is_compiled_once_and_is_no_lookup():
    first = part_of(lambda x: jnp.tanh(x) * 2)
    before = tz.get_cache().stats()
    assert recompiling.dump_of(first, may_compile=False) is None
    found = recompiling.dump_of(first)
    assert tz.get_cache().stats() == before
    (kernel,) = (step for step in found.module.scheduled() if step.is_kernel)
    assert kernel.name in found.files.text("buffer-assignment.txt")
    assert f"@{kernel.name}(" in found.files.text("ir-with-opt.ll")
    assert all(data.startswith(b"\x7fELF") for data in found.files.ending(".o").values())

    again = part_of(lambda y: jnp.tanh(y) * 2)
    assert recompiling.dump_of(again, may_compile=False).files is found.files
    assert "lambda y" in Locator(found.sites, again.program.ops).source(found.module.location(kernel)).text


def test_a_file_that_has_only_the_modules_name_is_kept(tmp_path):
    (tmp_path / "module_0003.jit_main.ptx").write_text(".entry k")
    assert files.read(tmp_path, "").text(".ptx") == ".entry k"


def test_a_large_dump_keeps_what_tells_of_memory(tmp_path):
    for name in ("a.ir-with-opt.ll", "cpu-buffer-assignment.txt", "a.ir-no-opt.ll"):
        (tmp_path / f"module_0003.jit_main.{name}").write_text("x" * 60)
    found = files.read(tmp_path, "", max_bytes=100)
    assert (list(found.compressed), found.left_out) == (["cpu-buffer-assignment.txt"], ("a.ir-with-opt.ll",))
