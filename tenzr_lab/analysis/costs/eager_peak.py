"""What fills the memory while the code runs one call at a time: its arrays, and the temporaries of the running call."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tenzr_lab import compilers, memos
from tenzr_lab.analysis.costs import compiled_peak
from tenzr_lab.analysis.costs.live import INPUT, OUTPUT, TEMPORARY, LiveArray, Peak, largest_first
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import buffers, recompiling
from tenzr_lab.cache import borrowing
from tenzr_lab.capture.lifetimes import Lifetimes
from tenzr_lab.compat import arrays, jaxprs, settings
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.errors import TenzrError
from tenzr_lab.program.ir import Body, Op, Value
from tenzr_lab.program.program import Program, assemble
from tenzr_lab.program.sites import Sites

_MAX_CALLS = 6
"""The most calls whose temporaries are looked up for one peak, since each can take a compile."""
_TOLERANCE = 1.05
"""A call's temporaries are not looked up if they could raise the peak by no more than this factor."""


class Calls:
    """Finds the temporaries that a jitted call or a loop has while it runs, from an executable of that op alone.

    Args:
        seconds: The time for all compiles together, or None for no limit.
        part: The compiles are kept for as long as this part's executable lives.
    """

    def __init__(
        self,
        under: settings.Settings,
        seconds: float | None = None,
        part: Part | None = None,
        *,
        may_compile: bool = True,
    ) -> None:
        self._settings, self._start, self._seconds = under, time.perf_counter(), seconds
        self._owner = None if part is None or part.executable is None else part.executable.compiled
        self._most = _MAX_CALLS if may_compile else 0
        self.known: dict[str, Peak | None] = {}
        """The answers so far, by the digest of the op's operator."""

    def temporaries(self, op: Op) -> Peak | None:
        """An op's temporaries. None if there is no time left to find out, or the op cannot be compiled on its own."""
        if op.operator.digest not in self.known and len(self.known) < self._most:
            with settings.without_recording():
                self.known[op.operator.digest] = self._find(_alone(op, self._settings))
        return self.known.get(op.operator.digest)

    def _find(self, program: Program) -> Peak | None:
        owner = self._owner if program.is_portable else None  # Otherwise its key may be new each time.
        future = recompiling.once(owner, program.key, program, CompilerChoice(compilers.find("xla"), {}), _assignment)
        if not waiting.wait_for(future, self._start, self._seconds) or isinstance(future.exception(), TenzrError):
            return None
        found = future.result()
        return None if found is None else compiled_peak.of_assignment(program, *found).temporaries()


def _alone(op: Op, under: settings.Settings) -> Program:
    """A program of one op. A call of the user's jitted function gets the form that JAX compiled, with its donation."""
    names = [f"out{i}" for i in range(len(op.outputs))]
    if not jaxprs.is_jitted_by_user(op.call):
        inputs = {atom: Value(f"arg{i}", atom.aval) for i, atom in enumerate(op.inputs) if isinstance(atom, Value)}
        return assemble(inputs, [op], list(zip(names, op.outputs, strict=True)), under)
    given = [Value(f"arg{i}", atom.aval, getattr(atom, "placement", None)) for i, atom in enumerate(op.inputs)]
    program = borrowing.program_of_call(op, given, names, under)
    return program.donating(jaxprs.donated_positions(program.ops[0].call))


def _assignment(program: Program, choice: CompilerChoice) -> tuple[buffers.Assignment, Sites] | None:
    """A program's buffer assignment, from the executable that JAX ran for it, or else from a compile with a dump."""
    if borrowed := borrowing.borrow(program):
        module, compiled = borrowed
        if assignment := buffers.of_compiled(compiled):
            return assignment, module.sites()
    dumped = recompiling.dump_now(program, choice)
    if dumped is None or (assignment := buffers.of_dump(dumped.files)) is None:
        return None
    return assignment, dumped.sites


def most_temporaries(op: Op) -> int:
    """An upper bound on the bytes of an op's temporaries: their size if nothing inside it were fused or freed."""
    sizes = _result_sizes(op)
    return sum(sizes) - max(sizes, default=0) + sum(map(_bytes_made, op.operator.bodies))


@memos.by_identity
def _bytes_made(body: Body) -> int:
    """The size of all results of all ops in a body, at any depth."""
    return sum(sum(_result_sizes(op)) + sum(map(_bytes_made, op.operator.bodies)) for op in body.ops)


def _result_sizes(op: Op) -> list[int]:
    return [value.nbytes for value in op.outputs if arrays.is_array_type(value.aval)]


def ran_as_compiled(part: Part) -> bool:
    """Whether the code made one call and kept all of its results, so that it needed as much as the executable."""
    if len(part.lifetimes) != 1 or len(part.program.ops) != 1 or part.choice.label != ("xla", ""):
        return False
    made = [array.start for array in part.lifetimes[0].arrays if array.start]
    return part.lifetimes[0].is_whole and len(set(made)) == 1 and len(made) == len(part.program.outputs)


def peak_as_it_ran(part: Part) -> tuple[float, bool] | None:
    """The peak's bytes, and whether they are exact and not only a lower bound. None if the code was only traced.

    This is for the first screen, so it compiles nothing and names no array.
    """
    if not part.lifetimes:
        return None
    if (analysed := part.results.get("memory")) is not None:
        return analysed.eager_peak_bytes, analysed.is_whole
    return _without_temporaries(*part.lifetimes)


@memos.by_identity
def _without_temporaries(*histories: Lifetimes) -> tuple[float, bool]:
    fullest, is_settled = _fullest(histories, None)
    return fullest.bytes, is_settled and all(history.is_whole for history in histories)


def of_lifetimes(histories: Sequence[Lifetimes], calls: Calls) -> tuple[Peak, bool]:
    """The highest peak of a cell's parts, and whether it has the temporaries of every call that could raise it."""
    fullest, is_settled = _fullest(histories, calls)
    return peak_at(histories[fullest.part], fullest.moment, fullest.temporaries), is_settled


class _Fullest(NamedTuple):
    bytes: float
    part: int
    moment: int
    temporaries: Peak | None = None


def _fullest(histories: Sequence[Lifetimes], calls: Calls | None) -> tuple[_Fullest, bool]:
    """The fullest moment, and whether `calls` knew the temporaries of every call that could make another fuller."""
    held: dict[tuple[int, int], int] = {}
    bounds = {}  # For each call, the most that could be in memory while it runs.
    for part, history in enumerate(histories):
        held |= {(part, moment): nbytes for moment, nbytes in _bytes_held(history).items()}
        for moment, op in history.calls.items():
            bounds[part, moment] = held.get((part, moment), 0) + most_temporaries(op)
    when = max(held, key=held.__getitem__, default=(0, 0))
    fullest, is_settled = _Fullest(held.get(when, 0), *when), True
    for part, moment in sorted(bounds, key=lambda when: -bounds[when]):
        if bounds[part, moment] <= _TOLERANCE * fullest.bytes:
            break
        if calls is None or (found := calls.temporaries(histories[part].calls[moment])) is None:
            is_settled = False
        elif (total := held.get((part, moment), 0) + found.bytes) > fullest.bytes:
            fullest = _Fullest(total, part, moment, found)
    return fullest, is_settled


def _bytes_held(history: Lifetimes) -> dict[int, int]:
    """The bytes alive at each moment at which an array is made."""
    changes: dict[float, int] = defaultdict(int)
    for array in history.arrays:
        changes[array.start] += (size := arrays.nbytes(array.aval))
        changes[array.end + 1] -= size
    totals = dict(zip(sorted(changes), itertools.accumulate(changes[at] for at in sorted(changes)), strict=True))
    return {array.start: totals[array.start] for array in history.arrays}


def peak_at(history: Lifetimes, now: int, inside: Peak | None) -> Peak:
    """The arrays alive at a moment, with those `inside` the call that was running."""
    alive, running = [], None
    for each in history.arrays:
        if each.start <= now <= each.end:
            source = None if each.origin is None else each.origin.source
            running = source if each.start == now else running
            kind = INPUT if not each.start else OUTPUT if math.isinf(each.end) else TEMPORARY
            size = arrays.nbytes(each.aval), each.aval.shape, arrays.short_dtype(each.aval.dtype)
            function = "" if source is None or source.function.startswith("<") else source.function
            alive.append(LiveArray(*size, kind, source, each.name, function))
    inside = inside or Peak(0.0)
    total = float(sum(array.bytes for array in alive) + inside.bytes)
    return Peak(total, largest_first((*alive, *inside.arrays)), running)
