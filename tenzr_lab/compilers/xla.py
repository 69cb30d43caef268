"""XLA, through the PJRT client that JAX itself uses."""

import functools
import time
from typing import Any

import jax

from tenzr_lab.compat import pjrt
from tenzr_lab.compilers.protocol import Compiled, Costs, Options
from tenzr_lab.errors import CompileError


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
        return Compiled(
            run=compiled,
            optimised_text=functools.cache(lambda: compiled.as_text() or ""),
            costs=Costs(
                traffic_before=_traffic(module),
                traffic_after=_traffic(compiled),
                working_memory=memory and memory.temp_size_in_bytes + memory.output_size_in_bytes,
            ),
            seconds=seconds,
            nbytes=pjrt.executable_bytes(compiled),
            device=pjrt.device_text(compiled),
        )


def _traffic(stage: Any) -> float | None:
    try:
        traffic = (stage.cost_analysis() or {}).get("bytes accessed")
    except jax.errors.JaxRuntimeError:
        return None
    # XLA gives a negative figure for an op that it cannot count.
    return traffic if traffic is not None and traffic >= 0 else None
