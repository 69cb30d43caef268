"""The figures of a program that need no clock: ops, kernels, collectives, FLOPs, memory traffic and peak memory."""

import dataclasses
import math

from tenzr_lab import memos
from tenzr_lab.analysis.costs import kernel_work, op_work
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo, recompiling, sharding
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.program.program import Program
from tenzr_lab.timing.table import Row

# An array inside a library's kernel is worth a mention if it has more bytes than this, and than this share of the peak.
_LIBRARY_BYTES, _LIBRARY_SHARE = 10**6, 1 / 4


@dataclasses.dataclass(frozen=True)
class Counts:
    """The figures of `report.counts`. None and NaN mean unknown."""

    ops: int
    kernels: int | None = None
    collectives: int | None = None
    """None on one device."""
    traffic: tuple[float, float] | None = None
    flops: float = math.nan
    peak: float = math.nan
    library_bytes: int = 0
    """The largest array inside a library's kernel, if it is large. The peak and the traffic leave it out."""


def counts(part: Part, *, may_compile: bool = True) -> Counts:
    """A part's figures. The peak of code that donates can take another compile, and is unknown if it may not."""
    program, executable = part.program, part.executable
    if executable is None:
        return Counts(program.op_count, flops=op_work.of_program(program).flops)
    module = hlo.of_executable(executable)
    is_spread = executable.compiled.shardings is not None or module.devices > 1
    return Counts(
        ops=program.op_count,
        kernels=module.kernel_count if module.entry else None,
        collectives=_collective_count(program, executable) if is_spread else None,
        traffic=traffic(program, executable),
        flops=flops(program, executable)[0],
        peak=_peak_with_donation(part, may_compile=may_compile),
        library_bytes=0 if (inside := in_library_kernel(executable)) is None else inside.nbytes,
    )


@memos.by_identity
def _collective_count(program: Program, executable: Executable) -> int:
    return len(sharding.collectives(program, executable))


def _peak_with_donation(part: Part, *, may_compile: bool) -> float:
    if part.donating_program is not None:
        if part.row is not None and part.row.donates:
            return part.row.peak_bytes
        if not (may_compile or part.is_compiled_donating or part.results.get("memory")):
            return math.nan
    executable = recompiling.as_donated(part).executable
    return math.nan if executable is None else peak(executable)


def in_library_kernel(executable: Executable) -> hlo.Instruction | None:
    """The largest matrix product that stays inside a kernel of YNNPACK's, if it matters next to the peak.

    That library allocates for itself, which XLA does not count. It may work in tiles, or on the whole array.
    """
    largest = _largest_library_product(hlo.of_executable(executable))
    if largest is None or largest.nbytes <= max(_LIBRARY_BYTES, _LIBRARY_SHARE * peak(executable)):
        return None
    return largest


@memos.by_identity
def _largest_library_product(module: hlo.HloModule) -> hlo.Instruction | None:
    kernels = (step for step in module.kernels if step.opcode == "fusion" and "__ynn_fusion" in step.text)
    products = (step for kernel in kernels for step in module.inside(kernel) if step.opcode == "dot")
    return max((step for step in products if not step.is_root), key=lambda step: step.nbytes, default=None)


def untimed_rows(part: Part) -> list[Row]:
    """For a run that has no timings, a row with the figures that need none."""
    if (executable := part.executable) is None:
        return []
    moved, backend = traffic(part.program, executable), executable.compiled.seconds
    row = Row(
        part.program.signature,
        compiler=executable.compiler,
        trace_s=executable.trace_seconds,
        lower_s=executable.compile_seconds - executable.trace_seconds - backend,
        backend_s=backend,
        flops=flops(part.program, executable)[0],
        traffic_bytes=math.nan if moved is None else moved[1],
        peak_bytes=_peak_with_donation(part, may_compile=False),
    )
    return [row]


def traffic(program: Program, executable: Executable) -> tuple[float, float] | None:
    """The bytes read and written on all devices: with each op on its own, and as compiled."""
    after = kernel_work.of_module(hlo.of_executable(executable)).bytes
    return None if math.isnan(after) else (op_work.of_program(program).bytes, after)


def flops(program: Program, executable: Executable) -> tuple[float, bool]:
    """The FLOPs of one call, and whether it is known that the executable does them all.

    Work that the compiler removed does not count, and neither does work that it chose to do twice.
    """
    written, compiled = op_work.of_program(program).flops, kernel_work.of_module(hlo.of_executable(executable)).flops
    if math.isnan(compiled):
        return written, False
    return (compiled if math.isnan(written) else min(written, compiled)), True


def peak(executable: Executable) -> float:
    """The bytes that one call holds on a device: inputs, constants, outputs and temporaries. NaN if unknown."""
    working, module = executable.compiled.working_memory, hlo.of_executable(executable)
    if working is None:
        return math.nan
    if not module.entry:
        return float(working + sum(value.nbytes for value in executable.inputs))
    return float(working + _input_and_constant_bytes(module))


@memos.by_identity
def _input_and_constant_bytes(module: hlo.HloModule) -> int:
    # A donated input shares the buffer of an output, which is counted already.
    inputs = [step for step in module.parameters if step.parameter not in module.donated]
    constants = [step for step in module.scheduled() if step.opcode == "constant"]
    return sum(step.nbytes for step in (*inputs, *constants) if not step.is_on_host)
