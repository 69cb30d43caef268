"""XLA, through the PJRT client that JAX itself uses."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax

from tenzr_lab.compat import clients, serialise
from tenzr_lab.compat.pjrt import client_revision, devices_of, executable_bytes
from tenzr_lab.compilers import pjrt
from tenzr_lab.compilers.protocol import Compiled, Costs, Options
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.program.program import Program


class Xla:
    name = "xla"

    def revision(self) -> str:
        return f"jax {jax.__version__}, {client_revision()}"

    def devices(self) -> list[str]:
        return [device.device_kind for device in jax.devices()]

    def start(self) -> "XlaJob":
        return XlaJob(self, clients.jax_client(), self.name)

    def load(self, header: dict[str, Any], blobs: Sequence[bytes], program: Program, stablehlo: str) -> Compiled:
        clients.prepare_for(stablehlo)
        if "host_constants" in header:
            return pjrt.load(clients.jax_client(), header, blobs, program)
        inputs, outputs = program.types
        compiled = serialise.load(header, blobs, inputs, outputs)
        return _wrap(compiled, Costs(**header["costs"]), header["seconds"], sum(map(len, blobs)))


class XlaJob(pjrt.PjrtJob):
    """A program is compiled by JAX, which sees to its shardings and callbacks. Text goes straight to the client."""

    def compile_here(self, flags: Options) -> Compiled:
        if (lowered := self.module.lowered) is None:
            if self.module.devices > 1:
                raise InvalidProgramError("StableHLO text runs on one device; for several, compile the Program")
            return super().compile_here(flags)
        start = time.perf_counter()
        with self.explaining():
            compiled = lowered.compile(dict(flags) or None)
        seconds = time.perf_counter() - start
        working = pjrt.working_memory(compiled.runtime_executable())
        costs = Costs(pjrt.traffic(lowered), pjrt.traffic(compiled), working)
        return _wrap(compiled, costs, seconds, executable_bytes(compiled))


def _wrap(compiled: Any, costs: Costs, seconds: float, nbytes: int) -> Compiled:
    def dump() -> tuple[dict[str, Any], list[bytes]]:
        header, blobs = serialise.dump(compiled)
        return {**header, "costs": dataclasses.asdict(costs), "seconds": seconds}, blobs

    def shardings() -> tuple[Sequence[Any], Sequence[Any]]:
        return compiled.input_shardings[0], compiled.output_shardings

    text, devices = functools.cache(lambda: compiled.as_text() or ""), devices_of(compiled)
    if len(devices) == 1:
        return Compiled(compiled, text, dump, costs, seconds, nbytes, devices[0].device_kind)
    device = f"{len(devices)} × {devices[0].device_kind}"
    return Compiled(compiled, text, dump, costs, seconds, nbytes, device, shardings=shardings)
