"""Notes: what the report points out."""

import dataclasses
import math
import traceback
from collections.abc import Sequence

from tenzr_lab.analysis.agreement import Difference
from tenzr_lab.capture.record import Gap
from tenzr_lab.compat import arrays
from tenzr_lab.errors import TenzrError, first_line
from tenzr_lab.program.ir import Constant, Op, all_ops
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import line_in
from tenzr_lab.units import listing


@dataclasses.dataclass(frozen=True)
class Note:
    """A finding about a cell or function."""

    kind: str
    line: int | None
    """A line of the cell, counted from the one after the magic; None if no one line is the cause."""
    message: str
    traceback: str = dataclasses.field(default="", repr=False)
    """For a `failed` note, the workbench's own traceback."""

    def __str__(self) -> str:
        return f"{self.kind}{'' if self.line is None else f', line {self.line}'}: {self.message}"


def failure(doing: str, error: BaseException) -> Note:
    message = f"{doing} failed with {type(error).__name__}: {first_line(error, 500)}"
    if isinstance(error, TenzrError) and error.command is not None:
        message += f". To reproduce: {error.command}"
    return Note("failed", None, message, "".join(traceback.format_exception(error)))


def of_gap(gap: Gap) -> Note:
    if gap.error is not None:
        return dataclasses.replace(failure(gap.message, gap.error), line=gap.line)
    return Note(gap.kind, gap.line, gap.message)


def first_line_of(ops: Sequence[Op], file: str) -> int | None:
    return next((line for op in ops if (line := line_in(op.traceback, file)) is not None), None)


def no_inputs(program: Program, file: str) -> list[Note]:
    if program.inputs or not program.ops:
        return []
    message = (
        "the program has no inputs, so the compiler may compute its results ahead of time and the JIT time "
        "may measure only a copy; create the arrays in an earlier cell"
    )
    return [Note("no-inputs", first_line_of(program.ops, file), message)]


def numerics(program: Program, differences: Sequence[Difference], file: str, compiler: str) -> list[Note]:
    wrong = [index for index, difference in enumerate(differences) if not difference.agrees]
    if not wrong:
        return []

    def says(index: int) -> str:
        name, difference = program.outputs[index].name, differences[index]
        if math.isinf(difference.largest):
            return f"{name} has NaN or infinity in other places"
        return f"{name} differs by {difference.largest:.2g} (tolerance {difference.tolerance:.2g})"

    line = first_line_of([op for op in program.ops if program.results[wrong[0]] in op.outputs], file)
    cause = "The compiler fuses and reorders arithmetic; avoid cancellation and overflow, or use a wider dtype."
    if len(program.ops) > 200 or any(op.name in ("while", "scan") for op in all_ops(program.ops)):
        cause += " An iteration can amplify such rounding, or stop at another step."
    ops = all_ops(program.ops)
    if any(isinstance(a, Constant) and a.aval.shape and arrays.is_host_array(a.data) for op in ops for a in op.inputs):
        cause += " Or a NumPy array that a jitted function closes over has changed since JAX compiled that."
    found = listing([says(index) for index in wrong])
    message = f"compiled and eager results disagree{compiler}: {found}. {cause} Your variables hold the eager results"
    return [Note("numerics", line, message)]


def blocking(found: Sequence[Note]) -> Note:
    """The note that best says why a run was not timed."""
    return next(
        (note for note in reversed(found) if note.kind in ("failed", "limit", "unrecorded", "effect")), found[-1]
    )
