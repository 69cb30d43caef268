"""Compiling with a PJRT client, whether JAX's own or a plugin's."""

import contextlib
import dataclasses
import difflib
import functools
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tenzr_lab.compat import arrays, clients, pjrt, rewrites, settings
from tenzr_lab.compilers import bridge, dumps
from tenzr_lab.compilers.job import BaseJob, crash, run_child
from tenzr_lab.compilers.protocol import Compiled, Compiler, Costs, Options
from tenzr_lab.errors import CompileError, TenzrError
from tenzr_lab.program.program import Program
from tenzr_lab.units import clip

_DUMP = re.compile(r"\.[0-9]{4}\.(.*?)\.after_(.*?)(?:\.before_.*)?\.txt$")
_NO_HANDLER = re.compile(r"(?:No FFI handler registered for|custom call (?:target|to)) '?(\w+)", re.IGNORECASE)
REFUSALS = (RuntimeError, ValueError, TypeError)
REFUSED = "The compiler refused it: "
_option_names = functools.cache(clients.xla_option_names)


class PjrtJob(BaseJob):
    """`spec` is what `compilers.find` takes for this compiler."""

    def __init__(self, compiler: Compiler, client: clients.Client, spec: str) -> None:
        super().__init__(compiler)
        self.client, self._spec = client, spec

    def _compile(self) -> Compiled:
        if self.flags:
            self._try_in_a_child()
        return self.compile_here(self.flags)

    def compile_here(self, flags: Options) -> Compiled:
        """With no guard against an abort."""
        module = self.module
        self.refuse_what_needs_jax()
        start = time.perf_counter()
        with self.explaining():
            loaded = self.compile_text(flags)
        seconds = time.perf_counter() - start
        costs = Costs(module.lowered and traffic(module.lowered), traffic(loaded), working_memory(loaded))
        constants = bridge.host_constants(module.constants)
        return wrap(loaded, module.inputs, module.outputs, constants, costs, seconds)

    def compile_text(self, flags: Options) -> clients.Loaded:
        text = self.module.located_text()
        try:
            return clients.compile_text(self.client, text, self.module.devices, flags)
        except RuntimeError as error:
            if "vhlo.fma" not in str(error):
                raise
        return clients.compile_text(self.client, rewrites.without_fma(text), self.module.devices, flags)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the client's errors into the workbench's."""
        try:
            yield
        except REFUSALS as error:
            raise self._refusal(str(error).strip()) from error

    def _refusal(self, message: str) -> TenzrError:
        self.diagnostics.append(message)
        if unknown := re.search(r"No such compile option: '(.*)'", message):
            close = difflib.get_close_matches(unknown[1], _option_names(), n=1, cutoff=0.7)
            advice = f"did you mean {close[0]}?" if close else "XLA_FLAGS=--help lists them"
            return CompileError(f"{self.compiler.name} has no option {unknown[1]}; {advice}")
        if (handler := _NO_HANDLER.search(message)) and (found := self.find(re.escape(handler[1]))):
            return self.unsupported(f"the custom call {handler[1]}", found[1], message)
        if (new := re.search(r"vhlo\.(\w+)_v[0-9]", message)) and (found := self.find(rf"stablehlo\.{new[1]}\b")):
            return self.unsupported(found[0][0], found[1], "its version of StableHLO is too old for that")
        return CompileError(f"{self.compiler.name} could not compile the program: {clip(message, 2000)}")

    def _try_in_a_child(self) -> None:
        """Some valid options make XLA abort its process, or corrupt it on the way to an error."""
        with tempfile.TemporaryDirectory(prefix="tenzr-trial-") as name:
            dumps.write_inputs(Path(name), self.module.text, self.flags)
            # The child must find this very package, and leave an accelerator's memory to its parent.
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TENZR_TRIAL": "1"}
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            status, said = run_child(self._arguments(Path(name)), environment)
        if (how := crash(status)) is not None:
            self.diagnostics.append(said)
            fatal = re.search(r"(?m)^F[0-9]{4} [^\]]*\] (.*)", said)
            why = clip(fatal[1] if fatal else said[:300], 300)
            raise CompileError(f"{self.compiler.name} aborted ({how}) in a trial with these options: {why}")
        # A custom call's handler may have been registered in this process only.
        if (message := said.partition(REFUSED)[2]) and not _NO_HANDLER.search(message):
            raise self._refusal(message)

    def _arguments(self, folder: Path) -> list[str]:
        return [sys.executable, "-m", "tenzr_lab.compilers", self._spec, str(folder)]

    def passes(self) -> list[tuple[str, str]]:
        with tempfile.TemporaryDirectory(prefix="tenzr-passes-") as folder, pjrt.without_persistent_cache():
            self.compile_here({**self.flags, "xla_dump_to": folder, "xla_dump_hlo_pass_re": ".*"})
            named = ((_DUMP.search(path.name), path) for path in sorted(Path(folder).iterdir()))
            return [(_pass_name(*match.groups()), path.read_text(encoding="utf-8")) for match, path in named if match]


def _pass_name(pipeline: str, name: str) -> str:
    # What happens between two pipelines, such as scheduling, has no name of its own.
    return f"before {pipeline}" if name == "pipeline-start" else name


def load(client: clients.Client, header: dict[str, Any], blobs: Sequence[bytes], program: Program) -> Compiled:
    inputs, outputs = program.types
    constants, costs = bridge.load_constants(header, blobs), Costs(**header["costs"])
    return wrap(clients.deserialise(client, blobs[0]), inputs, outputs, constants, costs, header["seconds"])


def wrap(
    loaded: clients.Loaded,
    inputs: Sequence[arrays.Aval],
    outputs: Sequence[arrays.Aval],
    constants: Sequence[np.ndarray],
    costs: Costs,
    seconds: float,
) -> Compiled:
    """An executable for one device."""
    device = loaded.local_devices()[0]

    def put(array: Any) -> Any:
        return jax.device_put(array, device)

    def run_in_jax(*given: Any) -> list[Any]:
        with settings.backstage():
            pairs = zip(given, inputs, strict=True)
            return loaded.execute([put(jax.numpy.asarray(value, aval.dtype)) for value, aval in pairs])

    def dump() -> tuple[dict[str, Any], list[bytes]]:
        code = functools.partial(loaded.client.serialize_executable, loaded)
        return bridge.dump(code, constants, costs=dataclasses.asdict(costs), seconds=seconds)

    text = functools.cache(lambda: clients.optimised_text(loaded))
    nbytes = pjrt.code_bytes(loaded) + sum(constant.nbytes for constant in constants)
    if loaded.client is clients.jax_client():
        return Compiled(run_in_jax, text, dump, costs, seconds, nbytes, device.device_kind)
    way = bridge.Bridge(
        put, lambda placed: jax.block_until_ready(loaded.execute(placed)), np.array, inputs, outputs, constants
    )
    return Compiled(way.run, text, dump, costs, seconds, nbytes, device.device_kind, way.resident)


def traffic(stage: Any) -> float | None:
    try:
        found = (stage.cost_analysis() or {}).get("bytes accessed")
    except RuntimeError:
        return None
    # XLA gives a negative figure for an op that it cannot count.
    return found if found is not None and found >= 0 else None


def working_memory(loaded: clients.Loaded) -> int | None:
    try:
        memory = loaded.get_compiled_memory_stats()
    except RuntimeError:
        return None
    return memory.temp_size_in_bytes + memory.output_size_in_bytes
