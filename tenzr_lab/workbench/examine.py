"""From a record to findings: compile, compare, time."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.analysis import agreement, memory, notes
from tenzr_lab.analysis.notes import Note
from tenzr_lab.analysis.opbyop import OpByOp
from tenzr_lab.cache.cache import Cache, entry_rows, get_cache, remembered
from tenzr_lab.cache.lookup import Request, look_up
from tenzr_lab.capture.interrupts import redelivering_interrupts
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays, settings
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.program.program import Program
from tenzr_lab.timing.measure import wait
from tenzr_lab.timing.rerun import Rerun
from tenzr_lab.timing.table import Point, Row, Tables
from tenzr_lab.views.report import CacheState, Findings
from tenzr_lab.workbench import benchmark, opbyop, profiling
from tenzr_lab.workbench.benchmark import Contender
from tenzr_lab.workbench.boundary import attempt
from tenzr_lab.workbench.options import Options
from tenzr_lab.workbench.report import passes_of
from tenzr_lab.workbench.targets import Target

# Results that the cell showed one at a time and dropped, all of which the executable returns at once.
_MAX_DROPPED_BYTES = 256 * 2**20
_RECENT_ENTRIES = 5


@dataclasses.dataclass(frozen=True)
class Subject:
    """The code that a record is of."""

    name: str
    """What lists of cache entries call it."""
    origin: str
    """Runs with one origin share a timing table."""
    file: str
    rerun: Rerun | None = None
    point: Point = ()


def timing_tables() -> Tables:
    return remembered("timings", Tables)


def examine(record: Record, subject: Subject, options: Options, found: list[Note]) -> Findings:
    """Compile, compare and time. `found` has the notes so far. Nothing that goes wrong here raises, but Ctrl-C."""
    with redelivering_interrupts():
        return _examine(record, subject, options, found)


def _examine(record: Record, subject: Subject, options: Options, found: list[Note]) -> Findings:
    found += map(notes.of_gap, record.gaps)
    targets = options.targets
    assessed = [assess(record, subject, options, target, found) for target in targets]
    (findings, contender), rows = assessed[0], _rows(record, subject, options, assessed, found)
    if contender is not None and "profile" in options.show:
        with attempt("profiling", found):
            findings = dataclasses.replace(findings, profile=profiling.measure(contender, options.budget))
    if findings.program is not None and findings.executable is not None and "passes" in options.show:
        with attempt("collecting the passes", found):
            findings = dataclasses.replace(findings, passes=passes_of(findings.program, *findings.compiled_by))
    table = timing_tables().rows(subject.origin) if any(other.executable for other, _ in assessed) else ()
    return dataclasses.replace(findings, rows=table, own_rows=rows, notes=tuple(dict.fromkeys(found)))


def _rows(
    record: Record,
    subject: Subject,
    options: Options,
    assessed: Sequence[tuple[Findings, Contender | None]],
    found: list[Note],
) -> list[Row | None]:
    """This run's row for each compiler: newly measured, or kept from an earlier run of the same executable."""
    if record.program is None:
        return []
    tables, signature = timing_tables(), record.program.signature
    rows: list[Row | None] = []
    due: dict[int, Contender] = {}
    for index, (target, (findings, contender)) in enumerate(zip(options.targets, assessed, strict=True)):
        # A row whose program has changed goes, even if no new one takes its place.
        row = findings.executable and tables.take(subject.origin, signature, target.label, subject.point)
        rows.append(row if row and findings.executable and row.key == findings.executable.key else None)
        if contender is not None and options.time is not False:
            is_due = rows[-1] is None or bool(options.time) or options.has_budget
            due |= {index: contender} if benchmark.on_any_rank(record, is_due) else {}
    with attempt("timing", found):
        for index, measured in zip(due, benchmark.measure_rows(list(due.values()), options), strict=True):
            rows[index] = measured
    for index, (row, (_, contender)) in enumerate(zip(rows, assessed, strict=True)):
        if row is not None:
            if contender is not None:
                row = dataclasses.replace(row, max_abs_diff=contender.max_abs_diff, agrees=contender.agrees)
            rows[index] = row = dataclasses.replace(row, point=subject.point, signature=signature)
            tables.put(subject.origin, row)
    return rows


def assess(
    record: Record, subject: Subject, options: Options, target: Target, found: list[Note]
) -> tuple[Findings, Contender | None]:
    """Compile and compare. If there is nothing that can be timed, the last note says why."""
    findings = Findings(record.program, show=options.show, compiled_by=(target.compiler, target.options))
    if record.program is not None:
        with attempt("compiling", found):
            findings = _compile(findings, record.program, subject, target, get_cache(), found)
    if findings.executable is not None:
        with attempt("running the executable", found):
            return _run(findings, record, subject, options, target, found)
    return findings, None


def _compile(
    findings: Findings, program: Program, subject: Subject, target: Target, cache: Cache, found: list[Note]
) -> Findings:
    request = Request(program, target.compiler, target.options, subject.name, subject.origin)
    try:
        executable, lookup = look_up(cache, request)
    except InvalidProgramError as error:
        line = notes.first_line_of(program.ops, subject.file)
        found.append(Note("unrecorded", line, f"{error}; --only can pick a part that is one program"))
        return findings
    found += notes.no_inputs(program, subject.file)
    state = CacheState(cache.stats(), cache.capacity, entry_rows(cache, "jit", _RECENT_ENTRIES)[::-1])
    return dataclasses.replace(findings, executable=executable, lookup=lookup, cache=state)


def _run(
    findings: Findings, record: Record, subject: Subject, options: Options, target: Target, found: list[Note]
) -> tuple[Findings, Contender | None]:
    program, executable = findings.program, findings.executable
    assert program is not None and executable is not None
    if (obstacle := _obstacle(record, program, executable, options, subject.file)) is not None:
        found.append(obstacle)
        return findings, None

    with settings.backstage(), settings.applied(program.settings):
        start = time.perf_counter()
        compiled = executable(*record.inputs)
        wait(compiled)
        first_seconds = time.perf_counter() - start
        eager = benchmark.eager_results(record)
        differences = agreement.compare(eager, compiled)
        del compiled
        if options.eager and target.compiler is options.compiler[0]:
            with attempt("running op by op", found):
                results, lookups = opbyop.run(program, record.inputs, target.compiler, get_cache())
                agrees = all(difference.agrees for difference in agreement.compare(eager, results))
                findings = dataclasses.replace(findings, op_by_op=OpByOp(lookups, agrees))
                del results
        del eager
    label = " ".join(target.label).strip()
    found += notes.numerics(program, differences, subject.file, "" if label == "xla" else f" with {label}")
    largest = max((difference.largest for difference in differences), default=0.0)
    agrees = all(difference.agrees for difference in differences)
    contender = Contender(program, record, executable, subject.rerun, first_seconds, largest, agrees, target)
    return dataclasses.replace(findings, agrees=agrees, max_abs_diff=largest), contender


def _obstacle(record: Record, program: Program, executable: Executable, options: Options, file: str) -> Note | None:
    """Why the executable must not run, if so."""
    skipped = "so the program was compiled but neither compared nor timed"
    given = [*zip(program.inputs, record.inputs, strict=True)]
    line = notes.first_line_of([op for op in program.ops if op.operator.effects] or program.ops, file)
    if any(arrays.is_abstract(data) for _, data in given):
        return Note("unrecorded", line, f"some inputs are shapes with no data, {skipped}; pass arrays")
    replayed = [] if record.replay is None else [*record.replay.inputs.values()]
    deleted = [value.name for value, data in given if _is_deleted(data)]
    if deleted or any(map(_is_deleted, replayed)):
        names = units.listing(deleted) or "an input"
        return Note("unrecorded", line, f"{names} was deleted or donated, {skipped}; pass a copy instead")
    if program.effects and options.time is not True:
        names = ", ".join(sorted(program.effects))
        return Note("effect", line, f"running it again would repeat {names}, {skipped}; --time allows that")
    dropped = sum(value.nbytes for value, data in zip(program.outputs, record.outputs, strict=False) if data is None)
    if dropped > _MAX_DROPPED_BYTES:
        message = f"results that were shown and dropped come to {units.size(dropped)}, over the limit of 256 MB"
        return Note("limit", line, f"{message}, {skipped}; name the results that matter with --only")
    needed = executable.compiled.costs.working_memory or 0
    if executable.compiled.device.endswith("cpu") and benchmark.on_any_rank(record, needed > memory.available() / 2):
        return Note("limit", line, f"it needs {units.size(needed)}, over half of the memory available, {skipped}")
    return None


def _is_deleted(data: Any) -> bool:
    return arrays.is_device_array(data) and data.is_deleted()
