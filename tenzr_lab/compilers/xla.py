"""XLA, through the PJRT client that JAX itself uses."""

import dataclasses
import functools
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from tenzr_lab.compat import pjrt, serialise
from tenzr_lab.compilers.protocol import Compiled, Costs, Options
from tenzr_lab.errors import CompileError
from tenzr_lab.program.program import Program

_DUMP = re.compile(r"\.[0-9]{4}\.(.*?)\.after_(.*?)(?:\.before_.*)?\.txt$")


class Xla:
    name = "xla"

    def revision(self) -> str:
        return f"jax {jax.__version__}, {pjrt.client_revision()}"

    def compile(self, module: jax.stages.Lowered, options: Options) -> Compiled:
        start = time.perf_counter()
        try:
            compiled = module.compile(dict(options) or None)
        except (jax.errors.JaxRuntimeError, ValueError, TypeError) as error:
            raise CompileError(f"XLA could not compile the program: {error}") from error
        seconds = time.perf_counter() - start
        memory = compiled.memory_analysis()
        costs = Costs(
            _traffic(module), _traffic(compiled), memory and memory.temp_size_in_bytes + memory.output_size_in_bytes
        )
        return _wrap(compiled, costs, seconds, pjrt.executable_bytes(compiled))

    def passes(self, module: jax.stages.Lowered) -> list[tuple[str, str]]:
        with tempfile.TemporaryDirectory(prefix="tenzr-passes-") as folder, pjrt.without_persistent_cache():
            self.compile(module, {"xla_dump_to": folder, "xla_dump_hlo_pass_re": ".*"})
            named = ((_DUMP.search(path.name), path) for path in sorted(Path(folder).iterdir()))
            return [(_pass_name(*match.groups()), path.read_text(encoding="utf-8")) for match, path in named if match]

    def load(self, header: dict[str, Any], blobs: Sequence[bytes], program: Program, stablehlo: str) -> Compiled:
        inputs, outputs = ([value.aval for value in values] for values in (program.inputs, program.outputs))
        compiled = serialise.load(header, blobs, inputs, outputs, uses_lapack="@lapack_" in stablehlo)
        return _wrap(compiled, Costs(**header["costs"]), header["seconds"], sum(map(len, blobs)))


def _pass_name(pipeline: str, name: str) -> str:
    # What happens between two pipelines, such as scheduling, has no name of its own.
    return f"before {pipeline}" if name == "pipeline-start" else name


def _wrap(compiled: Any, costs: Costs, seconds: float, nbytes: int) -> Compiled:
    def dump() -> tuple[dict[str, Any], list[bytes]]:
        header, blobs = serialise.dump(compiled)
        return {**header, "costs": dataclasses.asdict(costs), "seconds": seconds}, blobs

    text = functools.cache(lambda: compiled.as_text() or "")
    return Compiled(compiled, text, dump, costs, seconds, nbytes, pjrt.device_text(compiled))


def _traffic(stage: Any) -> float | None:
    try:
        traffic = (stage.cost_analysis() or {}).get("bytes accessed")
    except jax.errors.JaxRuntimeError:
        return None
    # XLA gives a negative figure for an op that it cannot count.
    return traffic if traffic is not None and traffic >= 0 else None
