"""Timing executables against eager code, which is the user's own Python or else a replay of the recorded ops."""

import contextlib
import dataclasses
import math
import re
import statistics
from collections.abc import Sequence

from tenzr_lab import units
from tenzr_lab.analysis.costs import counts
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import recompiling
from tenzr_lab.cache.store import uncounted
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import jaxprs, settings
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.errors import first_line
from tenzr_lab.pipeline import calls, edits, timing_remarks, timing_tasks, variants
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.timing_tasks import CheckedExecutable
from tenzr_lab.timing.measure import (
    Measurement,
    Sample,
    contradicts,
    dispatch_seconds,
    largest_of_all_ranks,
    measure,
    measure_on_all_ranks,
    summarise,
)
from tenzr_lab.timing.table import Code, Point, Row, Tables

_UNMEASURED = Measurement(math.nan, math.nan, 0, 0.0)
_SHORTEST_OWN_CALL = 0.02  # The end of the user's own call is only noticed within about 4 ms.
# A checking run contradicts a row if it is outside the likely range by this factor. The factor is smaller if values
# can decide the work, since a change is then to be expected.
_MARGIN, _MARGIN_IF_VALUES_DECIDE = 4, 1.5
_COLD_CALL = 50e-6  # The seconds that a single call may take beyond a call in a tight loop.


def on_any_rank(record: Record, condition: bool) -> bool:
    """Whether a condition holds in any process that runs the program, so that they all decide alike."""
    return bool(largest_of_all_ranks(condition)) if record.spans_processes else condition


def update_table(
    tables: Tables,
    origin: str,
    point: Point,
    record: Record,
    compiled: Sequence[tuple[Part, CheckedExecutable | None]],
    options: Options,
    code: Code = (),
) -> list[Row | None]:
    """This run's row for each compiler: newly measured, or kept from an earlier run of the same executable.

    Rows of other code than `code` are marked as outdated.
    """
    assert record.program is not None
    signature = record.program.signature
    rows: list[Row | None] = []
    due: dict[int, CheckedExecutable] = {}
    for index, (choice, (part, checked)) in enumerate(zip(options.choices, compiled, strict=True)):
        executable, is_asked = part.executable, options.is_timing_asked
        # A row whose program has changed goes, even if no new one takes its place.
        row = executable and tables.take(origin, signature, choice.label, point)
        if part.row is not None:  # The code's own calls were timed.
            row = part.row
        elif not (row and executable and row.key == executable.key) or (
            checked is not None and not is_asked and _is_contradicted(row, checked, options)
        ):
            row = None
        else:  # The executable may have been evicted and compiled again since the row was timed.
            row = _with_compile_time(dataclasses.replace(row, reused=True), executable)
        rows.append(row)
        if checked is not None and options.time is not False and on_any_rank(record, row is None or is_asked):
            due[index] = checked
    options = dataclasses.replace(options, budget=min(options.budget, options.limits_on_running.seconds_left()))
    if any(rows) or due or tables.rows(origin):
        code = edits.with_program(code, record.program, next(filter(None, rows), None))
    for index, measured in zip(due, measure_rows(list(due.values()), options), strict=True):
        rows[index] = measured
    for index, (row, (_, checked)) in enumerate(zip(rows, compiled, strict=True)):
        if row is not None:
            if checked is not None:
                row = _with_comparison(row, checked)
            row = dataclasses.replace(row, point=point, signature=signature, code=code)
            rows[index] = row = edits.marked(row, code, point)
            tables.put(origin, row)
    tables.change(origin, lambda row: edits.marked(row, code, point))
    return rows


def row_of_own_calls(part: Part, record: Record, why: str) -> Row:
    """The row of a call that is not repeated, with the time of the user's own run. `why` is the reason."""
    op, executable = part.program.ops[0], part.executable
    assert executable is not None
    (row,), times = counts.untimed_rows(part), calls.seen_of(record, op).seconds
    if times and statistics.median(times) > _SHORTEST_OWN_CALL:
        jit, remark = summarise([Sample(each) for each in times]), f"The time is that of your own run of {op.name}"
    else:
        jit, remark = _UNMEASURED, f"Your own run of {op.name} {'was too short to time' if times else 'was not timed'}"
    row = dataclasses.replace(
        row,
        jit_s=jit.median,
        jit_iqr_s=jit.iqr,
        jit_runs=jit.runs,
        gflops=row.flops / jit.median / 1e9 if counts.flops(part.program, executable)[1] else math.nan,
        key=executable.key,
        jitted="wholly",
        donates=part.is_compiled_donating,
        remark=f"{remark}. The call was not repeated: {why}.",
    )
    return _with_compile_time(row, executable)


def _is_contradicted(row: Row, checked: CheckedExecutable, options: Options) -> bool:
    """Whether the run that checked the results shows that an earlier time no longer holds."""
    if not row.eager_method:
        return True  # The row has the time of the code's own calls, and this time the call can be measured.
    if row.donates != bool(checked.executable.compiler == "xla" and variants.reusable_inputs(checked.record)):
        return True  # Donation is no part of the key.
    varies = timing_tasks.depends_on_values(checked.program)
    margin = _MARGIN_IF_VALUES_DECIDE if varies else _MARGIN
    low, high = row.jit.low / margin, row.jit.high * margin + _COLD_CALL
    # That run did not donate, so it says nothing about a row that does.
    is_consistent = not varies if row.donates else low <= checked.first_seconds <= high
    if is_consistent or checked.record.spans_processes:
        return False
    with settings.without_recording():
        return contradicts(timing_tasks.jit_task(checked, _donating(checked, options)), low, high, options.budget / 10)


def labelled(row: Row, choice: CompilerChoice, variant: str) -> Row:
    """A sweep's row, with the names of its variant and its compiler."""
    return dataclasses.replace(row, variant=variant, compiler=choice.label[0], options=choice.label[1])


@dataclasses.dataclass(frozen=True)
class _Times:
    jit: Measurement
    eager: Measurement
    op_by_op: Measurement


def measure_rows(executables: Sequence[CheckedExecutable], options: Options) -> list[Row]:
    """A row for each executable, measured in turns within one budget. All must have run under the same settings."""
    if not executables:
        return []
    objections = [_objection(checked, options) for checked in executables]
    donating = [_donating(checked, options) for checked in executables]
    try:
        times = _measure(executables, donating, objections, options)
    except Exception as error:  # The user's code, which may work only once.
        if all(objections):
            raise
        raised = f"the code raised {type(error).__name__} when run again ({first_line(error, 80)})"
        objections = [objection or raised for objection in objections]
        times = _measure(executables, donating, objections, options)
    dispatch = dispatch_seconds()
    described = zip(executables, donating, objections, times, strict=True)
    return [_row(*each, dispatch, options) for each in described]


def _donating(checked: CheckedExecutable, options: Options) -> Executable | None:
    """The donating variant that is timed in the executable's place, if the code updates an input in place."""
    if checked.executable.compiler != "xla" or not (donated := variants.reusable_inputs(checked.record)):
        return None
    with options.compiling() as budget:
        return recompiling.donating(checked.program, checked.executable, donated, checked.choice, budget)


def _measure(
    executables: Sequence[CheckedExecutable],
    donating: Sequence[Executable | None],
    objections: Sequence[str | None],
    options: Options,
) -> list[_Times]:
    budget = options.budget
    with contextlib.ExitStack() as stack:
        stack.enter_context(settings.unobserved())
        stack.enter_context(uncounted())
        if all(objections):
            stack.enter_context(settings.without_recording())
            stack.enter_context(settings.applied(executables[0].program.settings))
        tasks = {
            ("jit", i): timing_tasks.jit_task(*pair) for i, pair in enumerate(zip(executables, donating, strict=True))
        }
        # Several compilers of one record share its eager time, so that their speed-ups can be compared.
        for checked, objection in zip(executables, objections, strict=True):
            if ("eager", record := id(checked.record)) in tasks or checked.record.whole is not None:
                continue
            if objection is None and checked.rerun is not None:
                variables = dict.fromkeys(re.split(r"\W", value.name)[0] for value in checked.program.outputs)
                tasks["eager", record] = stack.enter_context(checked.rerun.prepared(list(variables)))
            else:
                tasks["eager", record] = timing_tasks.replay_task(checked, budget)
            if (op_by_op := timing_tasks.op_by_op_task(checked, budget, options.limits_on_running)) is not None:
                tasks["op by op", record] = op_by_op
        method = measure_on_all_ranks if executables[0].record.spans_processes else measure
        found = dict(zip(tasks, method(list(tasks.values()), budget), strict=True))

    def result(side: str, key: int) -> Measurement:
        return found.get((side, key)) or _UNMEASURED

    return [
        _Times(result("jit", index), result("eager", id(checked.record)), result("op by op", id(checked.record)))
        for index, checked in enumerate(executables)
    ]


def _jitted(record: Record) -> str:
    """`wholly` if the code is one compiled call already, and `partly` if it calls a jitted function among others."""
    steps = timing_tasks.recorded_steps(record)
    is_users = any(jaxprs.is_jitted_by_user(step.call) for step in steps)
    if len(steps) == 1 and steps[0].call.primitive.name == "jit" and (is_users or not jaxprs.inlined(steps[0].call)):
        assert record.replay is not None
        # Compiled whole, it would leave out the work for a result that is not used.
        if set(steps[0].outputs) <= set(record.replay.results):
            return "wholly"
    return "partly" if is_users else ""


def _objection(checked: CheckedExecutable, options: Options) -> str | None:
    """The reason why the user's Python cannot be run again for timing, or None if it can."""
    record, rerun = checked.record, checked.rerun
    if rerun is None or record.whole is not None:
        return "a block, or a cell that has returned, cannot run again"
    if donated := variants.donated_inputs(record):
        return f"the code donates {units.listing([checked.program.inputs[index].name for index in donated])}"
    if (reason := rerun.objection()) is not None:
        return f"the code {reason}" + ("" if options.time or rerun.is_impossible else "; --time runs it anyway")
    if options.time:
        return None
    if record.partial is not None:
        return record.partial
    if record.acted or checked.program.effects:
        return "the code has an effect or donates an array; --time runs it anyway"
    if rerun.copies_helpers and any(note.kind == "stale" for note in record.notes):
        return "the code uses an outdated trace of a function, so running it on a copy could do other work"
    if on_any_rank(record, record.warm_seconds > options.budget):
        return f"the code takes about {units.seconds(record.warm_seconds, 1)}, which is over the budget"
    return None


def _row(
    checked: CheckedExecutable,
    donating: Executable | None,
    objection: str | None,
    times: _Times,
    dispatch: float,
    options: Options,
) -> Row:
    record, executable, jit, eager = checked.record, donating or checked.executable, times.jit, times.eager
    is_comparable = timing_remarks.different_work(record, objection) is None
    (flops, did_run), traffic = counts.flops(checked.program, executable), counts.traffic(checked.program, executable)
    row = Row(
        signature=checked.program.signature,
        eager_s=eager.median,
        jit_s=jit.median,
        speedup=eager.median / jit.median if is_comparable and not eager.compiles else math.nan,
        eager_method="python" if objection is None else "replay",
        compiler=executable.compiler,
        options=checked.choice.label[1],
        eager_iqr_s=eager.iqr,
        jit_iqr_s=jit.iqr,
        eager_runs=eager.runs,
        jit_runs=jit.runs,
        flops=flops,
        gflops=flops / jit.median / 1e9 if did_run else math.nan,
        traffic_bytes=math.nan if traffic is None else traffic[1],
        peak_bytes=counts.peak(executable),
        eager_compiles=eager.compiles,
        dispatch_bound=jit.median < 2 * dispatch,
        key=executable.key,
        jitted=_jitted(record) if is_comparable else "",
        op_by_op_s=times.op_by_op.median,
        op_by_op_iqr_s=times.op_by_op.iqr,
        op_by_op_runs=times.op_by_op.runs,
        donates=donating is not None,
    )
    row = timing_remarks.explained(_with_comparison(row, checked), checked, options, objection)
    return _with_compile_time(row, executable)


def _with_comparison(row: Row, checked: CheckedExecutable) -> Row:
    return dataclasses.replace(
        row, max_abs_diff=checked.max_abs_diff, agrees=checked.agrees, float64_error=checked.float64_error
    )


def _with_compile_time(row: Row, executable: Executable) -> Row:
    """The row with its executable's compile time, which is the one that the cache shows."""
    total, trace, backend = executable.compile_seconds, executable.trace_seconds, executable.compiled.seconds
    row = dataclasses.replace(row, compile_s=total, trace_s=trace, lower_s=total - trace - backend, backend_s=backend)
    return dataclasses.replace(row, break_even=break_even(row))


def break_even(row: Row) -> float:
    """How many calls it takes until the time saved equals the time spent compiling. NaN if no saving is clear."""
    # A replay is slower than eager code for some programs and faster for others, so it predicts nothing.
    if row.eager_method != "python" or row.is_one_compiled_call or not row.ratio.is_clear:
        return math.nan
    return float(math.ceil(row.compile_s / (row.eager_s - row.jit_s))) if row.speedup > 1 else math.inf
