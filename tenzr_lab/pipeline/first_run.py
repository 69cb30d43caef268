"""An executable's first run: whether it may run at all, and whether it gives what the cell gave."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

from tenzr_lab import notes, units
from tenzr_lab.analysis.numerics import checks, faults
from tenzr_lab.analysis.part import Part
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays, capping, settings
from tenzr_lab.compat.profiling import ProfiledCalls
from tenzr_lab.errors import StoppedShort
from tenzr_lab.limits import Limits
from tenzr_lab.notes import Note, Wording, attempt
from tenzr_lab.pipeline import benchmark, calls, grid, variants
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.subject import Subject
from tenzr_lab.pipeline.timing_tasks import CheckedExecutable
from tenzr_lab.program import endless
from tenzr_lab.program.ir import first_line_of, walk
from tenzr_lab.timing.measure import wait

# The executable returns all at once the results that the cell showed one at a time and dropped.
_MAX_DROPPED_BYTES = 256 * 10**6
# A report whose compile is still running keeps the cell's arrays, to compare and time when it is read.
MAX_KEPT_BYTES = 256 * 10**6
# Finding the rounds that the loops need takes a few runs, and compiled code is rarely slower than the cell.
_LEAST_SECONDS_FOR_LOOPS, _TIMES_THE_CELL = 2.0, 4
_ALWAYS_REPEATED = 0.1  # A call of fewer seconds is always timed again, which is cheap and more exact.

NEVER_ENDS = Wording(
    "numerics",
    "the while loop at {where} may never end when compiled: it was stopped after {compiled:count round}, and the "
    "loops of your own run made {eager:,}. Compiling changes the rounding, so its condition may never be met; compare "
    "with a wider tolerance, or limit the rounds",
)
_TOO_SLOW = Wording("limit", f"{{why}}, {variants.NOT_RUN}; --budget waits longer")
_TOO_LARGE = Wording(
    "limit",
    "a run needs {bytes:size}, which is more than a report adds to the memory unasked, "
    f"{variants.NOT_RUN}; --budget 1s allows it",
)
_NO_TIME_LEFT = Wording(
    "limit", f"a run would not fit in the report's {{seconds:seconds}}, {variants.NOT_RUN}; --budget 1s allows it"
)
_CANNOT_CAP = Wording("limit", f"{{why}}, {variants.NOT_RUN}")


def checked(
    part: Part, record: Record, subject: Subject, options: Options, found: list[Note]
) -> tuple[Part, CheckedExecutable | None]:
    """Run the executable once and compare. Returns the part with its verdict, and the executable ready for timing.

    The second is None if the executable must not run or does not end. The part then has the timing row of the code's
    own calls, or else a note in `found` says why.
    """
    if (why := _why_not_repeated(part, record, subject, options)) is not None:
        row = None if options.time is False else benchmark.row_of_own_calls(part, record, why)
        return _judged(dataclasses.replace(part, row=row), record, None, subject, options, found), None
    if (obstacle := _obstacle(part, record, options)) is not None:
        # Passing shapes without data is the usual way to ask about memory or a target, and needs no note.
        is_meant = not subject.point and (options.time is False or "memory" in options.show or options.target)
        found += [] if is_meant and any(map(arrays.is_abstract, record.inputs)) else [obstacle]
        can_search = record.outputs and not record.is_released
        return _judged(part, record, None, subject, options, found) if can_search else part, None
    limit = _seconds_for_loops(record, options)
    safe = part, record
    try:
        with capping.allowing(limit):
            if isinstance(made := variants.safe_to_run(part, record, options), Note):
                found.append(made)
                return part, None
            safe = made
            judged, ready = _compared(*safe, subject, options, found)
    except StoppedShort as stopped:
        found.append(note := _on_a_loop(*safe, stopped, limit))
        return dataclasses.replace(part, agrees=False) if note.fields.get("never_ends") else part, None
    return dataclasses.replace(part, agrees=judged.agrees, results=judged.results), ready


def _compared(
    part: Part, record: Record, subject: Subject, options: Options, found: list[Note]
) -> tuple[Part, CheckedExecutable]:
    executable = part.executable
    assert executable is not None
    with settings.without_recording(), settings.applied(part.program.settings):
        start = time.perf_counter()
        compiled = executable(*record.inputs)
        wait(compiled)
        form = executable.compiled.capped
        seconds = time.perf_counter() - start if form is None else form.program.loops.seconds
        judged, error = _judged(part, record, (compiled, seconds), subject, options, found), math.nan
        if any(grid.is_dtype(value) for _, value in subject.point):
            with attempt("evaluating in float64", found):
                error = checks.float64_error(record, compiled, subject.unrounded)
    verdict = judged.results["agreement"].max_abs_diff, judged.agrees
    ready = CheckedExecutable(part.program, record, executable, subject.rerun, seconds, *verdict, part.choice, error)
    return judged, ready


def _judged(
    part: Part,
    record: Record,
    run: tuple[Sequence[Any], float] | None,
    subject: Subject,
    options: Options,
    found: list[Note],
) -> Part:
    """The part with its verdict. `run` has the executable's results and its seconds, if it has run."""
    compiled, seconds = run or (None, expected_seconds(record))
    with settings.without_recording(), settings.applied(part.program.settings):
        verdict = checks.compare(
            part,
            record,
            compiled,
            seconds,
            options.budget if options.has_budget else None,
            options.limits_on_running,
            op_by_op="eager" in options.show or "numerics" in options.show,
            # A sweep shows no notes of its points, and the first compiler's part has those on NaN.
            search=not subject.point and part.choice.compiler is options.compiler[0],
        )
    found += verdict.notes
    return dataclasses.replace(part, agrees=verdict.agrees).with_result("agreement", verdict)


def expected_seconds(record: Record) -> float:
    """How long one run of the program should take, going by the code's own run."""
    own = (calls.seen_of(record, op).seconds for op in (record.program.ops if record.program else ()) if op.is_call)
    return sum(min(seconds, default=0.0) for seconds in own)


def own_profile(part: Part, record: Record) -> ProfiledCalls | None:
    """The profile of the code's own calls, if the part's executable has the kernels that they ran."""
    if (op := calls.only_call(record)) is None or part.executable is None or not part.executable.compiled.borrowed_at:
        return None
    profiled = calls.seen_of(record, op).profiled
    return profiled if profiled and (profiled.whole or profiled.windows) else None


def _why_not_repeated(part: Part, record: Record, subject: Subject, options: Options) -> str | None:
    """If the program is one jitted call of the code's, the reason not to make that call again; or None."""
    is_usual = part.choice.label == ("xla", "") and not subject.point and not record.spans_processes
    if not is_usual or (op := calls.only_call(record)) is None or not record.outputs:
        return None
    if any(map(arrays.is_deleted, record.inputs)):
        return "its inputs were donated or dropped, and no copy was kept"
    if options.time or not calls.seen_of(record, op).seconds:
        return None
    if "profile" in options.show and own_profile(part, record) is None:
        return None
    if calls.is_large(op) and (variants.repeats_an_effect(part.program) or variants.needs_caps(part, record)):
        return "a copy that is safe to repeat would have to be compiled; --time does that"
    if expected_seconds(record) > max(options.budget / 2, _ALWAYS_REPEATED) and "eager" not in options.show:
        return "it is too slow to repeat within the budget, which --budget raises"
    if (needed := _bytes_needed(part, record)) > _bytes_free(part, options.limits_on_running):
        return f"repeating it would take {units.size(needed)} more memory"
    return None


def _bytes_needed(part: Part, record: Record) -> float:
    """The bytes that one run needs for its outputs and temporaries, and for copies of the donated inputs."""
    assert part.executable is not None
    copied = sum(part.program.inputs[index].nbytes for index in variants.reusable_inputs(record))
    return (part.executable.compiled.working_memory or 0) + (0 if part.is_compiled_donating else copied)


def _bytes_free(part: Part, limits: Limits) -> float:
    assert part.executable is not None
    return checks.spare_memory(part.executable.compiled.device, limits)


def _seconds_for_loops(record: Record, options: Options) -> float:
    """How long the executable may take to show that its `while` loops end."""
    cell = record.warm_seconds + record.stretch.seconds / max(record.stretch.repeats, 1)
    usual = max(_LEAST_SECONDS_FOR_LOOPS, _TIMES_THE_CELL * cell) if record.has_run else capping.allowed()
    return max(min(usual, options.limits_on_running.seconds_left()), options.budget if options.has_budget else 0.0)


def _on_a_loop(part: Part, record: Record, stopped: StoppedShort, limit: float) -> Note:
    """The note on a stopped loop: it may never end if it made far more rounds than in the cell, or is only slow."""
    program = part.program
    line = first_line_of([op for op in program.ops if op.operator.has_while], part.file)
    if not isinstance(stopped, capping.StillRunning):
        return _CANNOT_CAP.at(line, why=str(stopped))
    if record.has_run and not variants.repeats_an_effect(program):
        with contextlib.suppress(StoppedShort), settings.without_recording(), settings.applied(program.settings):
            with capping.allowing(max(limit, capping.allowed())):
                (replayer := checks.replayer(record, caps_loops=True)).run()
            if stopped.rounds > _TIMES_THE_CELL * replayer.rounds:
                traceback = endless.capped(program).loops.loops[stopped.loop].traceback
                loops = [(op_id, op) for op_id, op in walk(program.ops) if op.name == "while"]
                op_id, op = next((pair for pair in loops if pair[1].traceback is traceback), loops[0])
                fields = {"where": faults.where(op.source, op), "eager": replayer.rounds, "compiled": stopped.rounds}
                return faults.at(NEVER_ENDS, op.source, program.ops[op_id[0]], part.file, never_ends=True, **fields)
    return _TOO_SLOW.at(line, why=str(stopped))


def _obstacle(part: Part, record: Record, options: Options) -> Note | None:
    """The note that says why the executable must not run; None if it may."""
    program = part.program
    with_effects = [op for op in program.ops if op.operator.effects] if program.effects else program.ops
    line = first_line_of(with_effects, part.file)
    if record.is_released:
        return notes.VALUES_NOT_KEPT.at(line, limit=MAX_KEPT_BYTES)
    if any(map(arrays.is_abstract, record.inputs)):
        return notes.ABSTRACT_INPUTS.at(line)
    replayed = [] if record.replay is None else [*record.replay.inputs.values()]
    deleted = [value.name for value, data in zip(program.inputs, record.inputs, strict=True) if arrays.is_deleted(data)]
    if deleted or any(map(arrays.is_deleted, replayed)):
        return notes.DELETED_INPUTS.at(line, names=deleted or ["an input"])
    dropped = sum(value.nbytes for value, data in zip(program.outputs, record.outputs, strict=False) if data is None)
    if dropped > _MAX_DROPPED_BYTES:
        return notes.TOO_MUCH_DROPPED.at(line, bytes=dropped, limit=_MAX_DROPPED_BYTES)
    needed, limits = _bytes_needed(part, record), options.limits_on_running
    if benchmark.on_any_rank(record, needed > _bytes_free(part, limits)):
        if benchmark.on_any_rank(record, needed > _bytes_free(part, Limits())):
            return notes.NEEDS_TOO_MUCH_MEMORY.at(line, bytes=needed)
        return _TOO_LARGE.at(line, bytes=needed)
    seconds = expected_seconds(record)
    if benchmark.on_any_rank(record, seconds >= limits.seconds_left()):
        return _NO_TIME_LEFT.at(line, seconds=limits.seconds)
    return None
