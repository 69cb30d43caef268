"""`report.memory`: the peak of the compiled program, beside that of the code as it ran."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from tenzr_lab import memos, units
from tenzr_lab.analysis.costs import compiled_peak, counts, eager_peak
from tenzr_lab.analysis.costs.live import KINDS, TEMPORARY, LiveArray, Moment, Peak
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo, recompiling
from tenzr_lab.analysis.stages.origins import Origins
from tenzr_lab.capture import lifetimes
from tenzr_lab.capture.lifetimes import Lifetimes
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Locator
from tenzr_lab.program.source import Source

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, repr=False)
class Memory:
    """A program's peak memory, compiled and as it ran. Figures of the compiled program are for one device."""

    compiled: Peak
    moments: Sequence[Moment]
    eager: Peak
    is_observed: bool
    """Whether the eager peak comes from watching the code run, or else from the order of its ops."""
    is_whole: bool
    """Whether the eager peak covers all of the code, and the temporaries of every call that could raise it."""
    devices: int = 1
    in_library: LiveArray | None = None
    """A large array inside a library's kernel, which the compiled peak leaves out."""
    is_asked_for: bool = True
    """False for the preview, which has only the figures that needed no compile."""
    is_of_a_part: bool = False
    """Whether the compiled program is only one part of the code that ran, such as one round of a loop."""

    @property
    def peak_bytes(self) -> float:
        """The bytes that the compiled program reserves for one call; NaN if its compiler does not say."""
        return self.compiled.bytes

    @property
    def eager_peak_bytes(self) -> float:
        """The most bytes that the code's arrays held at once, running one call at a time."""
        return self.eager.bytes

    @property
    def at_peak(self) -> pd.DataFrame:
        """The arrays in memory at the compiled program's fullest moment, largest first."""
        return _to_frame(self.compiled.arrays)

    @property
    def eager_at_peak(self) -> pd.DataFrame:
        """The arrays in memory at the fullest moment of the code as it ran, largest first."""
        return _to_frame(self.eager.arrays)

    @property
    def timeline(self) -> pd.DataFrame:
        """A row per kernel, in order, with the bytes in memory while it runs: in all, and of each kind."""
        import pandas as pd

        rows = [(m.kernel, sum(m.by_kind), *m.by_kind, *_line_and_text(m.source)) for m in self.moments]
        return pd.DataFrame(rows, columns=["kernel", "bytes", *KINDS, "line", "source"]).astype({"line": "Int64"})

    def __repr__(self) -> str:
        return f"<Memory: peak {units.size(self.peak_bytes)} compiled, {units.size(self.eager_peak_bytes)} eager>"


def _line_and_text(source: Source | None) -> tuple[int | None, str]:
    return (None, "") if source is None else (source.line, source.text)


def _to_frame(found: Iterable[LiveArray]) -> pd.DataFrame:
    import pandas as pd

    rows = [(a.bytes, a.shape, a.dtype, a.kind, *_line_and_text(a.source), a.name, a.function) for a in found]
    columns = ["bytes", "shape", "dtype", "kind", "line", "source", "name", "function"]
    return pd.DataFrame(rows, columns=columns).astype({"line": "Int64"})


def preview(part: Part) -> tuple[Callable[[], Memory], str] | None:
    """A function that analyses a part without compiling, and a text that changes whenever its result does.

    None if the code donates inputs, and the executable that donates them is not compiled yet.
    """
    donates = part.donating_program is not None
    if donates and not part.is_compiled_donating and not (part.row is not None and part.row.donates):
        return None
    return functools.partial(analyse, part, may_compile=False), f"{donates} {_serial(*part.lifetimes)}"


_serials = itertools.count()


@memos.by_identity
def _serial(*histories: Lifetimes) -> int:
    """A number that only these very objects have. Their `id`s could be used again."""
    return next(_serials)


def analyse(part: Part, *, may_compile: bool = True) -> Memory:
    donating = recompiling.as_donated(part)
    assert part.executable is not None and donating.executable is not None
    usage = compiled_peak.of_part(donating, may_compile=may_compile)
    peak = Peak() if usage is None else usage.peak
    if not math.isnan(reserved := counts.peak(donating.executable)):
        peak = dataclasses.replace(peak, bytes=reserved)

    devices = hlo.of_executable(part.executable).devices
    calls = eager_peak.Calls(part.program.settings, part=part, may_compile=may_compile)
    if usage is not None and _is_one_whole_call(part):
        calls.known[part.program.ops[0].operator.digest] = usage.temporaries(devices)
    histories = part.lifetimes or [lifetimes.of_program(donating.program)]
    eager, is_settled = eager_peak.of_lifetimes(histories, calls)
    return Memory(
        compiled=peak,
        moments=() if usage is None else usage.moments,
        eager=eager,
        is_observed=bool(part.lifetimes),
        is_whole=is_settled and all(history.is_whole for history in histories),
        devices=devices,
        in_library=_in_library(part.program, part.executable),
        is_asked_for=may_compile,
        is_of_a_part=len(histories) > 1 or not histories[0].is_whole,
    )


def _in_library(program: Program, executable: Executable) -> LiveArray | None:
    if (step := counts.in_library_kernel(executable)) is None:
        return None
    origins = Origins(hlo.of_executable(executable), Locator(executable.sites, program.ops), program.ops)
    return LiveArray(step.nbytes, step.arrays[0].shape, step.arrays[0].dtype, TEMPORARY, origins.of(step)[0].source)


def _is_one_whole_call(part: Part) -> bool:
    """Whether the program is one op with all of its results, compiled as JAX itself would compile it."""
    ops = part.program.ops
    return len(ops) == 1 and part.choice.label == ("xla", "") and set(ops[0].outputs) <= set(part.program.results)
