"""IREE, on the CPU. Its compiler runs in a child process, so a crash there is an error here.

IREE does not check indices, so each gather and scatter gets a check first, which its timings include.
"""

import functools
import importlib.util
import os
import re
import tempfile
import threading
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from tenzr_lab.compat import arrays, rewrites
from tenzr_lab.compilers import bridge, children, reproducer
from tenzr_lab.compilers.executable import Compiled
from tenzr_lab.compilers.job import Job
from tenzr_lab.errors import CompileError, TenzrError, UnsupportedDTypeError, UnsupportedOpError
from tenzr_lab.program.program import Program
from tenzr_lab.units import clip

_FLAGS = {
    "iree-input-type": "stablehlo",
    "iree-hal-target-device": "local",
    "iree-hal-local-target-device-backends": "llvm-cpu",
    "iree-llvmcpu-target-cpu": "host",
    "iree-opt-level": "O2",
    "iree-input-demote-f64-to-f32": False,  # By default it would, and say nothing.
}
# The ops behind the functions of C's maths library, which IREE has only for f32.
_LIBM = {"exp": "exponential", "expm1": "exponential_minus_one", "log1p": "log_plus_one", "sin": "sine"}
_LIBM |= {"cos": "cosine", "pow": "power", "fmod": "remainder", "round": "round_nearest_afz"}


class Iree:
    name = "iree"
    platform: str | None = None

    def __init__(self, revision: str) -> None:
        self._revision = revision

    def revision(self) -> str:
        return self._revision

    def devices(self) -> list[str]:
        return ["cpu"]

    def start(self) -> "IreeJob":
        return IreeJob(self)

    def load(self, header: dict[str, Any], blobs: Sequence[bytes], program: Program, stablehlo: str) -> Compiled:
        inputs, outputs = program.types
        return _wrap(blobs[0], inputs, outputs, bridge.load_constants(header, blobs), header["seconds"])


def find() -> Iree:
    if not (revision := _revision()) or not _can_be_imported():
        raise CompileError('IREE is not installed; run pip install ".[iree]" in a clone of tenzr-lab')
    return Iree(revision)


def _can_be_imported() -> bool:
    try:
        return all(importlib.util.find_spec(f"iree.{part}") for part in ("compiler", "runtime"))
    except ImportError:
        return False


def _revision() -> str:
    found = [d.version for part in ("compiler", "runtime") for d in metadata.distributions(name=f"iree-base-{part}")]
    return f"iree-base-compiler {found[0]}, iree-base-runtime {found[-1]}" if len(found) > 1 else ""


class IreeJob(Job):
    def _dumped_text(self) -> str:
        text = self.module.text
        return text if self.module.devices > 1 else rewrites.with_bounds_checks(rewrites.without_shardings(text))

    def _arguments(self, folder: Path) -> list[str]:
        from iree.compiler.tools.binaries import find_tool

        flags = (
            f"--{name}={str(v).lower() if type(v) is bool else v}" for name, v in (_FLAGS | {**self.flags}).items()
        )
        tool = os.path.normpath(find_tool("iree-compile"))
        return [tool, str(folder / reproducer.MODULE), *flags, "-o", str(folder / "module.vmfb")]

    def _compile(self) -> Compiled:
        module = self.module
        if foreign := next((name for name in self.flags if not name.startswith(("iree-", "mlir-"))), None):
            raise CompileError(f"iree has no option {foreign}; its options start with iree-, as iree-opt-level does")
        if any("demote" in name and value for name, value in self.flags.items()):
            raise CompileError(
                "iree may not demote types, since the inputs would no longer fit; cast them in the program"
            )
        if module.devices > 1:
            raise UnsupportedOpError(f"iree runs on one device, and the program on {module.devices}; use xla")
        self.refuse_what_needs_jax()
        start = time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="tenzr-iree-") as name:
            reproducer.write_inputs(folder := Path(name), self._dumped_text(), self.flags)
            status, said = children.run(self._arguments(folder), {**os.environ, "TMPDIR": name})
            if said := said.replace(f"{name}{os.sep}", ""):
                self.diagnostics.append(said)
            if status:
                raise self._refusal(status, said)
            code = (folder / "module.vmfb").read_bytes()
        if found := self.find(r"(?m)^.*@main\(.*[<x](u?i[24])>"):
            raise UnsupportedDTypeError(f"iree cannot take or return arrays of {found[0][1]}; widen them to 8 bits")
        constants = bridge.host_constants(module.constants)
        try:
            return _wrap(code, module.inputs, module.outputs, constants, time.perf_counter() - start)
        except (RuntimeError, ValueError) as error:
            raise CompileError(f"iree compiled the program, but cannot load it on the CPU: {error}") from error

    def _refusal(self, status: int, said: str) -> TenzrError:
        if unknown := re.search(r"Unknown command line argument '--([^'=]*)", said):
            close = re.search(r"Did you mean '--([^'=]*)", said)
            return CompileError(f"iree has no option {unknown[1]}" + (f"; did you mean {close[1]}?" if close else ""))
        if (symbol := re.search(r"undefined symbol: (\w+)", said)) and "f64" in self.module.text:
            on_f64, op_name = r"(?:stablehlo|chlo)\.({})\b.*f64", _LIBM.get(symbol[1], symbol[1])
            found = self.find(on_f64.format(op_name)) or self.find(on_f64.format(r"(?!const)\w+"))
            what = f"{found[0][1]} on f64{self.at(found[1])}" if found else f"{symbol[1]} on f64"
            return UnsupportedDTypeError(f"iree cannot compute {what}; cast to float32, or use xla")
        if error := re.search(rf"(?m)^(?:{re.escape(reproducer.MODULE)}|-):([0-9]+):[0-9]+: error: (.*)", said):
            line, why = int(error[1]), clip(error[2].partition(": %")[0], 200)
            text = [*self.module.text.splitlines(), ""][min(line, self.module.text.count("\n") + 1) - 1]
            op = re.search(r"\b(?:stablehlo|chlo|sdy)\.\w+(?: @\w+)?", text)
            if op is not None or "unsupported" in why.lower():
                return self.unsupported(op[0] if op else "the program", line, why)
        ending = f"crashed ({how})" if (how := children.crash(status)) else "could not compile the program"
        return CompileError(f"iree {ending}: {clip(said, 1000)}")


@functools.cache
def _config() -> Any:
    import iree.runtime

    return iree.runtime.Config("local-task")


def _wrap(
    code: bytes,
    inputs: Sequence[arrays.Aval],
    outputs: Sequence[arrays.Aval],
    constants: Sequence[np.ndarray],
    seconds: float,
) -> Compiled:
    import iree.runtime

    config, lock = _config(), threading.Lock()
    context = iree.runtime.SystemContext(config=config)
    module = iree.runtime.VmModule.copy_buffer(config.vm_instance, code)
    context.add_vm_module(module)
    main = context.modules[module.name]["main"]

    def execute(placed: list[Any]) -> Sequence[Any]:
        with lock:  # A context runs one call at a time.
            results = main(*placed)
        return [results] if len(outputs) == 1 else results or []

    put = functools.partial(iree.runtime.asdevicearray, config.device)
    runner = bridge.Bridge(put, execute, lambda result: np.array(result.to_host()), inputs, outputs, constants)
    dump = functools.partial(bridge.dump, lambda: code, constants, seconds=seconds)
    nbytes = len(code) + sum(constant.nbytes for constant in constants)
    return Compiled(runner.run, lambda: "", dump, None, seconds, nbytes, "cpu", runner.resident)
