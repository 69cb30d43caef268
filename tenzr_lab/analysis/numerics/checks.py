"""The checks that a run asks this package for, each with its budget of time and memory."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tenzr_lab.analysis.numerics import dataflow, faults, float64, ops, rounding, steps, verdict
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.verdict import Verdict
from tenzr_lab.analysis.part import Part, Values
from tenzr_lab.capture.nonfinite import BadCall
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays, settings
from tenzr_lab.errors import StoppedShort
from tenzr_lab.limits import Limits, available_memory
from tenzr_lab.notes import Note
from tenzr_lab.program.program import Program
from tenzr_lab.timing.replay import Replayer

# The time for an evaluation that has no deadline and no `--budget`: a search for a fault, or one that a flag asks for.
_SEARCH_SECONDS, _ASKED_SECONDS = 10.0, 30.0
_LEAST_SECONDS = 1.0  # A `--budget` of milliseconds is meant for timing, and would stop every search.
_COMPILE_SECONDS = 60.0  # On top of that time, since each distinct op compiles the first time that it runs alone.


def spare_memory(device: str | None, limits: Limits) -> float:
    """The bytes that the workbench may take on a kind of device, by default JAX's own. `limits` bound only the host."""
    is_host = device.endswith("cpu") if device else jax.default_backend() == "cpu"
    return min(available_memory(device) / 2, limits.bytes_left() if is_host else math.inf)


def _budget(asked: float | None, default: float, device: str | None = None, limits: Limits | None = None) -> Budget:
    """The report's deadline if `limits` has one. Otherwise the seconds that were asked for, or else the default."""
    limits = limits or Limits()
    seconds = default if asked is None else max(asked, _LEAST_SECONDS)
    if math.isfinite(limits.seconds):
        seconds = limits.seconds
    spare_bytes = functools.cache(lambda: min(spare_memory(each, limits) for each in (None, device)))
    return Budget(seconds, max(seconds, _COMPILE_SECONDS), spare_bytes, limits)


def budget_when_asked(part: Part, values: Values) -> Budget:
    """The budget of an evaluation that a flag asked for."""
    device = None if part.executable is None else part.executable.compiled.device
    return _budget(values.budget if values.has_budget else None, _ASKED_SECONDS, device)


def _kept_outputs(record: Record) -> list[Any]:
    """The code's own outputs, with None for each that is gone."""
    return [None if arrays.is_deleted(data) else data for data in record.outputs]


def replayer(record: Record, *, caps_loops: bool = False) -> Replayer:
    """A `Replayer` of a record's calls. It caps `while` loops unless the user's code has made these very calls."""
    replay = record.replay
    assert replay is not None
    caps_loops = caps_loops or replay.is_traced or not record.has_run
    return Replayer(replay.inputs, replay.steps, replay.results, caps_loops=caps_loops)


def eager_results(record: Record) -> list[Any]:
    """The eager result for each output. Those that are gone come from a replay, which makes the same calls."""
    kept = _kept_outputs(record)
    if kept and all(data is not None for data in kept):
        return kept
    replayed = replayer(record).run()
    return [new if old is None else old for old, new in zip(kept or replayed, replayed, strict=True)]


def compare(
    part: Part,
    record: Record,
    compiled: Sequence[Any] | None,
    seconds: float,
    budget: float | None,
    limits: Limits,
    *,
    op_by_op: bool,
    search: bool,
) -> Verdict:
    """Judge the executable's results, which took `seconds`.

    Without results, or if the code ran this very executable, only the code's own results are checked.
    """
    assert part.executable is not None
    is_own = part.executable.compiled.borrowed_at is not None and record.has_run
    if record.whole is not None:
        record, compiled, op_by_op = record.whole, None, False
    kept = _kept_outputs(record)
    if compiled is None:
        eager = results = kept
        op_by_op &= is_own and all(data is not None for data in kept)
    elif is_own:
        eager = results = [new if old is None else old for old, new in zip(kept, compiled, strict=True)]
    else:
        eager, results = eager_results(record), list(compiled)
    found = Verdict(True, 0.0)
    if (program := record.program) is not None:
        op_by_op, search = op_by_op and not record.is_explained, search and not record.is_explained
        both = verdict.Comparison(program, part.file, record.inputs, eager, part, results, seconds, record.is_stale)
        default, device = _ASKED_SECONDS if op_by_op else _SEARCH_SECONDS, part.executable.compiled.device
        found = verdict.judge(both, _budget(budget, default, device, limits), op_by_op=op_by_op, search=search)
    if eager is results and not found.is_op_by_op:
        agrees, largest = (True, 0.0) if is_own else (None, math.nan)
        found = dataclasses.replace(found, agrees=agrees, max_abs_diff=largest, is_compared=False)
    return found


def first_bad_step(
    calls: Sequence[BadCall], record: Record, file: str, budget: float | None, limits: Limits
) -> Note | None:
    """The note on where a loop first made a NaN or an infinity, out of the calls that a watch kept."""
    under = settings.current() if record.program is None else record.program.settings
    return steps.note_on(calls, under, file, _budget(budget, _ASKED_SECONDS, None, limits))


def verdict_of(part: Part) -> Verdict | None:
    return part.results.get("agreement")


def unsearched(record: Record, file: str, why: str) -> list[Note]:
    """The note on outputs that are not finite, for a program that is not run again."""
    if record.program is None or record.spans_processes:
        return []
    with settings.without_recording():
        return faults.not_searched(faults.Evaluated(record.program, file, record.inputs, _kept_outputs(record)), why)


def worse(program: Program, inputs: Sequence[Any], pairs: Mapping[int, tuple[Any, Any]]) -> list[int]:
    """`rounding.worse`, for results that were computed some other way than by the executable. Raises `StoppedShort`."""
    with (budget := _budget(None, _ASKED_SECONDS)).running():
        if pairs:
            program = verdict.repeatable(program, inputs, budget)
        return rounding.worse(program, inputs, pairs, budget)


def float64_error(record: Record, results: Sequence[Any], unrounded: Sequence[Any]) -> float:
    """The largest relative error of any output against float64. NaN if that cannot be computed.

    An input that is the rounded form of an array in `unrounded` is replaced by that array, so its rounding counts.
    """
    program = record.program
    assert program is not None
    inputs = [next((wide for wide in unrounded if _rounds_to(wide, data)), data) for data in record.inputs]
    try:
        with (budget := _budget(None, _SEARCH_SECONDS)).running():
            program = verdict.repeatable(program, record.inputs, budget)
            budget.check_memory(4 * dataflow.working_bytes(program) + 4 * sum(value.nbytes for value in program.inputs))
            exact = float64.Widener(budget).results(program, inputs)
    except StoppedShort:
        return math.nan
    compared = zip(program.outputs, results, exact, strict=True)
    errors = [float64.error_of(got, want, value.dtype) for value, got, want in compared if ops.is_float(value)]
    return max((error.relative for error in errors if not error.is_only_rounding), default=math.nan)


def _rounds_to(wide: Any, data: Any) -> bool:
    """Whether `data` is `wide` rounded to a narrower dtype."""
    if any(ops.kind_of(getattr(side, "dtype", None)) != "float" for side in (wide, data)):
        return False
    with np.errstate(all="ignore"):
        is_wider = wide.shape == data.shape and wide.dtype.itemsize > data.dtype.itemsize
        return is_wider and np.array_equal(read(wide).astype(data.dtype), read(data))
