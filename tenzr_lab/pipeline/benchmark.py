"""Timing executables against eager code, which is the user's own Python or else a replay of the recorded ops."""

import contextlib
import dataclasses
import math
import re
import statistics
from collections.abc import Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.analysis.costs import counts
from tenzr_lab.analysis.numerics import agreement, checks
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import recompiling
from tenzr_lab.cache.store import uncounted
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays, jaxprs, settings
from tenzr_lab.compilers.protocol import CompilerChoice, Executable
from tenzr_lab.errors import first_line
from tenzr_lab.limits import Limits
from tenzr_lab.pipeline import calls, edits, variants
from tenzr_lab.pipeline.options import Options
from tenzr_lab.program.ir import Constant, Step
from tenzr_lab.program.program import Program
from tenzr_lab.timing import donation, unjitted
from tenzr_lab.timing.measure import (
    Measurement,
    Task,
    contradicts,
    dispatch_seconds,
    largest_of_all_ranks,
    measure,
    measure_on_all_ranks,
    summarise,
    wait,
)
from tenzr_lab.timing.rerun import Rerun
from tenzr_lab.timing.table import Code, Point, Row, Tables

_UNMEASURED = Measurement(math.nan, math.nan, 0, 0.0)
# Values decide how much work these do.
_DATA_DEPENDENT = frozenset({"while", "cond", "sort", "top_k", "eig", "eigh", "svd"})
# What the two sides are called if the code calls jitted functions.
_LONG_LIST = 32
_LIST_BUILT_IN = "the compiled program has a long list's numbers built in, which a real call would have to pass"
_AS_JITTED = {"Eager": "“As written”", "eager": "“as written”", "JIT": "“Compiled whole”"}
_SHORTEST_OWN_CALL = 0.02  # The end of a call is noticed within about 4 ms.
_COLD_CALL = 50e-6  # What a single call may take beyond a call in a tight loop.


@dataclasses.dataclass(frozen=True)
class CheckedExecutable:
    """An executable that has run once and been compared, and the code that it came from."""

    program: Program
    record: Record
    executable: Executable
    rerun: Rerun | None
    first_seconds: float
    max_abs_diff: float
    agrees: bool | None
    choice: CompilerChoice
    float64_error: float = math.nan

    def run(self) -> list[Any]:
        return self.executable(*self.record.inputs)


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
                row = dataclasses.replace(row, max_abs_diff=checked.max_abs_diff, agrees=checked.agrees)
                row = dataclasses.replace(row, float64_error=checked.float64_error)
            row = dataclasses.replace(row, point=point, signature=signature, code=code)
            rows[index] = row = edits.marked(row, code, point)
            tables.put(origin, row)
    tables.change(origin, lambda row: edits.marked(row, code, point))
    return rows


def row_of_own_calls(part: Part, record: Record, why: str) -> Row:
    """The row of a call that is not repeated, for the reason given."""
    op, executable = part.program.ops[0], part.executable
    assert executable is not None
    (row,), times = counts.untimed_rows(part), calls.seen_of(record, op).seconds
    if times and statistics.median(times) > _SHORTEST_OWN_CALL:
        jit, remark = summarise([(each, 1, 0) for each in times]), f"The time is that of your own run of {op.name}"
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


def _depends_on_values(program: Program) -> bool:
    return not _DATA_DEPENDENT.isdisjoint(program.primitives)


def _is_contradicted(row: Row, checked: CheckedExecutable, options: Options) -> bool:
    """Whether the run that checked the results shows that an earlier time no longer holds."""
    if not row.eager_method:
        return True  # It is of the code's own calls, and this time the call can be measured.
    if row.donates != bool(checked.executable.compiler == "xla" and variants.reusable_inputs(checked.record)):
        return True  # Donation is no part of the key.
    margin = 1.5 if (varies := _depends_on_values(checked.program)) else 4
    low, high = row.jit.low / margin, row.jit.high * margin + _COLD_CALL
    # That run did not donate, so it says nothing about a row that does.
    is_consistent = not varies if row.donates else low <= checked.first_seconds <= high
    if is_consistent or checked.record.spans_processes:
        return False
    with settings.without_recording():
        return contradicts(_jit_task(checked, _donating(checked, options)), low, high, options.budget / 10)


def labelled(row: Row, choice: CompilerChoice, variant: str) -> Row:
    """A sweep's row, with the variant and the compiler that it is of."""
    return dataclasses.replace(row, variant=variant, compiler=choice.label[0], options=choice.label[1])


@dataclasses.dataclass(frozen=True)
class _Times:
    jit: Measurement
    eager: Measurement
    op_by_op: Measurement


def measure_rows(executables: Sequence[CheckedExecutable], options: Options) -> list[Row]:
    """A row for each, measured in turns within one budget. They must all have run under the same settings."""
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
    """The variant that is timed in the executable's place, if the code updates an input in place."""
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
        tasks = {("jit", i): _jit_task(*pair) for i, pair in enumerate(zip(executables, donating, strict=True))}
        # Several compilers of one record share its eager time, so that their speed-ups can be compared.
        for checked, objection in zip(executables, objections, strict=True):
            if ("eager", record := id(checked.record)) in tasks or checked.record.whole is not None:
                continue
            if objection is None and checked.rerun is not None:
                variables = dict.fromkeys(re.split(r"\W", value.name)[0] for value in checked.program.outputs)
                tasks["eager", record] = stack.enter_context(checked.rerun.prepared(list(variables)))
            else:
                tasks["eager", record] = _replay_task(checked, budget)
            if (op_by_op := _op_by_op_task(checked, budget, options.limits_on_running)) is not None:
                tasks["op by op", record] = op_by_op
        method = measure_on_all_ranks if executables[0].record.spans_processes else measure
        found = dict(zip(tasks, method(list(tasks.values()), budget), strict=True))
    keys = ((("jit", i), ("eager", id(c.record)), ("op by op", id(c.record))) for i, c in enumerate(executables))
    return [_Times(*(found.get(key) or _UNMEASURED for key in three)) for three in keys]


def _jit_task(checked: CheckedExecutable, donating: Executable | None) -> Task:
    executable, inputs = donating or checked.executable, checked.record.inputs
    if (resident := executable.compiled.resident) is not None:
        return Task(resident(inputs), first_seconds=checked.first_seconds)

    def with_settings(*given: Any) -> list[Any]:
        with settings.applied(executable.settings):
            return executable.compiled.run(*given)

    # The user's Python runs under the notebook's settings, and the executable may need others.
    is_same = settings.when_calling(settings.current()) == executable.settings
    run = executable.compiled.run if is_same else with_settings
    if donating is None:
        return Task(lambda: wait(run(*inputs)), first_seconds=checked.first_seconds)
    reusable = range(len(executable.outputs) if _may_feed_back(checked.program) else 0)
    return donation.task(run, inputs, variants.reusable_inputs(checked.record), reusable)


def _may_feed_back(program: Program) -> bool:
    """Whether it does the same work, and no harm, if its outputs become its inputs."""
    return not program.effects and not _depends_on_values(program)


def _replay_task(checked: CheckedExecutable, budget: float) -> Task:
    record, replay = checked.record, checked.record.replay
    assert replay is not None
    # A replay is no faster than the executable, and one with stubs compiles as long. Then it gives up at once.
    compiling = checked.executable.compile_seconds if variants.has_stubs(checked.program) else 0.0
    is_hopeless = checked.first_seconds + compiling > budget
    if is_hopeless or record.spans_processes or not (donated := donation.donated_operands(replay.steps)):
        return agreement.replayer(record).task(is_hopeless=is_hopeless)
    copied = {
        value: index
        for index, (value, data) in enumerate(replay.inputs.items())
        if value in donated and arrays.is_device_array(data)
    }
    own = donation.own_results(replay.steps) if _may_feed_back(checked.program) else set()
    as_written = dataclasses.replace(replay, steps=donation.as_written(replay.steps, copied))
    replayer = agreement.replayer(dataclasses.replace(record, replay=as_written))
    reusable = [index for index, result in enumerate(replay.results) if result in own]
    return donation.task(replayer.start, list(replay.inputs.values()), copied.values(), reusable)


def _op_by_op_task(checked: CheckedExecutable, budget: float, limits: Limits) -> Task | None:
    if not _has_op_by_op(checked) or checked.first_seconds > budget / 4:
        return None
    seconds, memory = checked.executable.compile_seconds, 2 * checks.spare_memory(None, limits)
    return unjitted.task(checked.program, checked.record.inputs, seconds, budget, memory)


def _has_op_by_op(checked: CheckedExecutable) -> bool:
    """Whether running it op by op is possible, and differs from running it as written."""
    program, record = checked.program, checked.record
    is_possible = program.op_count > 1 and not program.effects and not record.spans_processes
    return is_possible and record.whole is None and any(jaxprs.is_jitted_by_user(step.call) for step in _steps(record))


def _steps(record: Record) -> list[Step]:
    return [step for step in (record.replay.steps if record.replay else ()) if step.call.primitive.name != "stage"]


def _has_list_built_in(record: Record) -> bool:
    """Whether a jitted function was given so many Python numbers that passing them is much of its cost."""
    jitted = (step for step in _steps(record) if len(step.inputs) >= _LONG_LIST and jaxprs.is_jitted_by_user(step.call))
    return any(sum(isinstance(atom, Constant) for atom in step.inputs) >= _LONG_LIST for step in jitted)


def _jitted(record: Record) -> str:
    """`wholly` if the code is one compiled call already, and `partly` if it calls a jitted function among others."""
    steps = _steps(record)
    is_users = any(jaxprs.is_jitted_by_user(step.call) for step in steps)
    if len(steps) == 1 and steps[0].call.primitive.name == "jit" and (is_users or not jaxprs.inlined(steps[0].call)):
        assert record.replay is not None
        # Compiled whole, it would leave out the work for a result that is not used.
        if set(steps[0].outputs) <= set(record.replay.results):
            return "wholly"
    return "partly" if is_users else ""


def _objection(checked: CheckedExecutable, options: Options) -> str | None:
    """Why the user's Python cannot be run again for timing, or None if it can."""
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
    is_comparable = (objection is not None or record.partial is None) and not _has_list_built_in(record)
    (flops, did_run), traffic = counts.flops(checked.program, executable), counts.traffic(checked.program, executable)
    row = Row(
        signature=checked.program.signature,
        eager_s=eager.median,
        jit_s=jit.median,
        speedup=eager.median / jit.median if is_comparable and not eager.compiles else math.nan,
        max_abs_diff=checked.max_abs_diff,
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
        agrees=checked.agrees,
        float64_error=checked.float64_error,
        eager_compiles=eager.compiles,
        dispatch_bound=jit.median < 2 * dispatch,
        key=executable.key,
        jitted=_jitted(record) if is_comparable else "",
        op_by_op_s=times.op_by_op.median,
        op_by_op_iqr_s=times.op_by_op.iqr,
        op_by_op_runs=times.op_by_op.runs,
        donates=donating is not None,
    )
    remarks = [*_remarks(record, options, objection, jit, eager, is_comparable), *_remarks_on_jit(row, checked)]
    remark, caveat = " ".join(remarks), _caveat(row, record, options, jit, eager)
    if row.jitted:
        remark, caveat = (
            re.sub(r"\b(Eager|eager|JIT)\b", lambda word: _AS_JITTED[word[0]], t) for t in (remark, caveat)
        )
    return _with_compile_time(dataclasses.replace(row, remark=remark, caveat=caveat), executable)


def _caveat(row: Row, record: Record, options: Options, jit: Measurement, eager: Measurement) -> str:
    """Why the two times cannot simply be compared, if they cannot."""
    if row.is_one_compiled_call or record.whole is not None:
        return ""
    if not eager.runs:
        return f"Eager did not fit in {units.seconds(options.budget)}; raise --budget."
    if row.eager_method == "python" and (record.is_iteration or record.partial is not None):
        return f"Eager is the whole cell, and JIT only {'one round' if record.is_iteration else 'a part'} of it."
    if row.eager_method == "python" and (record.makes_host_inputs or _is_mostly_python(record, jit, eager)):
        return "Eager includes work in Python or NumPy that JIT leaves out, and that jax.jit may not save."
    return ""


def _with_compile_time(row: Row, executable: Executable) -> Row:
    """A row shows its executable's compile time, as the cache does."""
    total, trace, backend = executable.compile_seconds, executable.trace_seconds, executable.compiled.seconds
    row = dataclasses.replace(row, compile_s=total, trace_s=trace, lower_s=total - trace - backend, backend_s=backend)
    return dataclasses.replace(row, break_even=break_even(row))


def break_even(row: Row) -> float:
    """How many calls it takes until the time saved equals the time spent compiling. NaN if no saving is clear."""
    # A replay is slower than eager code for some programs and faster for others, so it predicts nothing.
    if row.eager_method != "python" or row.is_one_compiled_call or not row.ratio.is_clear:
        return math.nan
    return float(math.ceil(row.compile_s / (row.eager_s - row.jit_s))) if row.speedup > 1 else math.inf


def _remarks_on_jit(row: Row, checked: CheckedExecutable) -> list[str]:
    remarks = []
    if row.is_one_compiled_call:
        is_slower = row.eager_method == "python" and row.ratio.low > 2
        remarks.append("The code is one compiled call already" + "; the rest is Python around it" * is_slower + ".")
    if _has_op_by_op(checked) and not row.op_by_op_runs:
        remarks.append("Running it op by op did not fit in the budget or the memory.")
    if row.donates:
        remarks.append("Time and peak memory are with donation, as in the code; report.executable does not donate.")
    elif variants.reusable_inputs(checked.record):
        why = "the donating variant is still compiling" if row.compiler == "xla" else "only xla is asked to donate"
        remarks.append(f"JIT may include a copy that the code avoids by donating: {why}.")
    if variants.has_stubs(checked.program):
        remarks.append("Callbacks did not run again, and their own time is left out.")
    if checked.executable.compiled.resident:
        remarks.append("JIT leaves out copying to and from this compiler's runtime.")
    return remarks


def _is_mostly_python(record: Record, jit: Measurement, eager: Measurement) -> bool:
    """Whether eager took longer than fusion and JAX's dispatch, even under `grad`, could explain."""
    steps = len(record.replay.steps) if record.replay is not None else 0
    return not eager.compiles and eager.median > 20 * jit.median + 2e-3 * (steps + 1)


def _remarks(
    record: Record, options: Options, objection: str | None, jit: Measurement, eager: Measurement, is_comparable: bool
) -> list[str]:
    remarks = ["Both times are for one iteration of the loop."] * record.is_iteration
    if record.whole is not None:
        return []
    if not eager.runs:
        remarks.append(f"Eager did not fit in {units.seconds(options.budget)}; raise --budget.")
        return remarks if objection is None else [*remarks, f"It would be a replay of the recorded ops: {objection}."]
    if record.is_iteration and objection is None:
        return ["JIT is one iteration of the loop, and eager is the whole cell, so there is no speed-up."]
    if objection is not None:
        remarks.append(
            f"Eager is a replay of the recorded ops, which can be slower or faster than your code: {objection}."
        )
    elif record.makes_host_inputs:
        remarks.append("Eager includes making the NumPy inputs, and JIT does not.")
    elif options.time or _is_mostly_python(record, jit, eager):
        remarks.append("Eager is all of your Python, with any work that is not array operations.")
    if not is_comparable:
        remarks.append(
            f"There is no speed-up, since {_LIST_BUILT_IN if _has_list_built_in(record) else record.partial}."
        )
    if eager.compiles:
        remarks.append(
            f"Eager includes JAX compiles, {eager.compiles:.2g} per call; define jitted functions "
            "and loop bodies once, in an earlier cell."
        )
    return remarks
