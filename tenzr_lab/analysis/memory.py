"""An executable's use of memory, and how much this machine has."""

import contextlib
import math
import os

from tenzr_lab.analysis import hlo
from tenzr_lab.compilers.executable import Executable


def traffic(executable: Executable) -> tuple[float, float] | None:
    """The compiler's estimate of the bytes read and written, before and after optimisation, where it is sound."""
    compiled = executable.compiled
    before, after = compiled.costs.traffic_before, compiled.costs.traffic_after
    # The compiler may unroll a short loop, which the estimate from before still counts once.
    if before is None or after is None or "stablehlo.while" in executable.stablehlo:
        return None
    return (before, after) if hlo.of_executable(executable).is_countable else None


def peak(executable: Executable) -> float:
    """The bytes of its inputs, outputs and temporary buffers; NaN if the compiler does not say."""
    working = executable.compiled.costs.working_memory
    return math.nan if working is None else float(working + sum(value.nbytes for value in executable.inputs))


def available() -> float:
    """The bytes of host memory that can still be had, as far as the system says."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/meminfo") as info:
        return 1024.0 * int(next(line for line in info if line.startswith("MemAvailable")).split()[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
