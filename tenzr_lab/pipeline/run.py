"""One run of a cell, from top to bottom: record, compile, compare, time, analyse.

A function takes the same path from `examine` on, with a trace in place of the recording.
A cell with a long loop has several parts, and `parts.py` takes each of them along that path.
"""

import contextlib
import dataclasses
import functools
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax.errors import JaxRuntimeError

from tenzr_lab import notes
from tenzr_lab.analysis.costs import counts, waits
from tenzr_lab.analysis.findings import CacheState, Findings, Part, Script, Values
from tenzr_lab.analysis.numerics import checks, endings
from tenzr_lab.cache.cache import entry_rows, misses_since, outline_of
from tenzr_lab.cache.lookup import PendingLookup, Request, finish_lookup, start_lookup
from tenzr_lab.cache.outline import outline
from tenzr_lab.capture import outputs
from tenzr_lab.capture.nonfinite import NonFiniteWatch
from tenzr_lab.capture.record import Record
from tenzr_lab.capture.recorder import Recorder
from tenzr_lab.capture.values import MAX_COPIED_BYTES
from tenzr_lab.compat import arrays, features, observing
from tenzr_lab.compilers import target, waiting
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.interrupts import redelivering_interrupts
from tenzr_lab.introspect import names, objects
from tenzr_lab.limits import Limits
from tenzr_lab.notes import Note, attempt
from tenzr_lab.pipeline import accounting, advising, analyses, benchmark, calls, edits, first_run, parts, variants
from tenzr_lab.pipeline.benchmark import CheckedExecutable
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.session import Session
from tenzr_lab.program.ir import digest, first_line_of
from tenzr_lab.recompiles import findings as recompiles
from tenzr_lab.timing.own_calls import CallProfiler
from tenzr_lab.timing.rerun import Cell, CellRerun, Rerun
from tenzr_lab.timing.table import Code, Point
from tenzr_lab.units import clip

_RECENT_ENTRIES = 5
_SEE_OTHER_NOTE = "the program cannot be run again, as another note says"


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
    text: str | None = None
    """The source of a cell or a block."""
    unrounded: Sequence[Any] = ()
    """In a sweep over dtypes, arrays that inputs may have been rounded from."""
    code: Code = ()


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The findings so far."""

    findings: Findings
    finish: Callable[[], Findings] | None = None
    """If the compile is still running, this waits for it and takes the remaining steps."""


class Run:
    """One run of some code. Make it just before, run the code inside `recording`, then ask for the `outcome`.

    Args:
        text: The code's source.
        variables: Returns the variables that the code sees, as they are at that moment.
        cell: The code in a form that can run again, if there is one.
        script: Given if the code is a whole script, whose set-up is left out of the report.
    """

    def __init__(
        self,
        session: Session,
        text: str,
        file: str,
        variables: Callable[[], Mapping[str, Any]],
        options: Options,
        cell: Cell | None = None,
        point: Point = (),
        unrounded: Sequence[Any] = (),
        script: Script | None = None,
    ) -> None:
        self._session, self._text, self._variables, self._options = session, text, variables, options
        self._meter = accounting.Meter(file)
        self._notes: list[Note] = []
        self.after_error: Outcome | None = None
        """If the code raised and the cause is known, such as what filled the memory, the findings that say so."""
        self._compiles, self._seconds = recompiles.Tally(), 0.0
        self._misses_before = session.cache.stats().misses
        known, rerun, code = names.Names(), None, Code()
        self._can_record = features.works(features.Feature.RECORDING)
        with attempt("reading the variables", self._notes):
            if self._can_record:
                known.learn(names.mentioned(text, variables()))
                code = edits.of_cell(text, variables())
            if self._can_record and cell is not None and options.time is not False:
                most_kept = math.inf if options.has_budget or options.tune else MAX_COPIED_BYTES
                rerun = CellRerun(cell, force=options.time is True, most_kept=most_kept)
        self._results, self._adviser = {"script": script}, None
        if script is not None:
            self._adviser = advising.Adviser(session, options, file, None, self._notes, "tune=True in tz.explore")
        elif cell is not None and not point:
            self._adviser = advising.Adviser(session, options, file, cell, self._notes)
        self._subject = Subject(options.name or _title(text), origin_of(text, options), file, rerun, point, text)
        self._subject, self._known = dataclasses.replace(self._subject, unrounded=unrounded, code=code), known
        self._recorder = accounting.MeteredRecorder(
            known, file, options.max_ops, session.compiles.stale_note, session.last_runs
        )
        self._recorder.meter, self._recorder.donations = self._meter, session.compiles.donations
        self._recorder.for_numerics, self._recorder.keeps_dropped = "numerics" in options.show, bool(cell or script)
        self._recorder.is_script = script is not None
        self._watch = NonFiniteWatch(waits.would_mend_a_stopwatch, is_asked="numerics" in options.show)
        self._profiler = CallProfiler()
        self._recorder.other_holders = (self._watch.held, self._profiler.held)

    @property
    def recorder(self) -> Recorder:
        return self._recorder

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Step 1: the code runs as ordinary JAX, while its ops and JAX's own compiles are noted."""
        start = time.perf_counter()
        recording = self._recorder.recording() if self._can_record else contextlib.nullcontext()
        try:
            with (
                self._session.compiles.counting_into(self._compiles),
                self._meter.measuring(),
                self._watching(),
                recording,
            ):
                self._watch.root = self._recorder.root
                yield
        except BaseException as error:
            try:
                found = self._explained(error)
                if isinstance(error, Exception) and not found:  # As when the loop asserts that its loss is finite.
                    options = dataclasses.replace(self._options, limits=Limits.after(time.perf_counter() - start))
                    found += filter(None, [self._first_bad_step(Record(None), options, ended_badly=True)])
                if found:
                    self.after_error = Outcome(
                        _with_sources(Findings(notes=found, results=self._results), self._subject.file)
                    )
            finally:
                self._release()
            raise
        self._seconds = time.perf_counter() - start

    def outcome(self, value: Any = None) -> Outcome:
        """The other steps. `value` is that of the code's last expression."""
        record, totals = Record(None), self._compiles.totals()
        options = dataclasses.replace(self._options, limits=Limits.after(self._seconds))
        try:
            if (off := features.explain(*features.OF_A_CELL)) is not None:
                self._notes.append(notes.FEATURES_OFF.at(None, why=off))
            # Asked again, since a part of the self-test waits for the code to start JAX's backend.
            if features.works(features.Feature.RECORDING):
                with attempt("building the program", self._notes), objects.collector_paused():
                    try:
                        record = outputs.finish(self._recorder, self._text, self._variables(), options.only, value)
                    except JaxRuntimeError as error:  # An op failed in the background, and the code did not wait.
                        if not (found := self._explained(error)):
                            raise
                        self._notes += found
            with attempt("keeping the account", self._notes), objects.collector_paused():
                record = self._meter.settle(record)
            with attempt("looking for recompiles", self._notes):
                recompiled = self._session.compiles.notes_on(totals, self._text, self._subject.file)
                record = dataclasses.replace(record, notes=(*record.notes, *recompiled))
            ending: Sequence[str] = ()
            with attempt("checking the variables for NaN", self._notes):
                if all(note.kind != "memory" for note in self._notes):  # Or some of them have no data.
                    ending = endings.not_finite(record, self._text, self._variables(), self._known)
            with attempt("timing the code's own calls", self._notes):
                record = calls.with_own_calls(record, self._meter.finished_calls(), self._profiler.found.values())
            if options.compile_budget is not None:
                least = self._seconds if options.has_compile_budget else options.limits.seconds
                options = dataclasses.replace(options, compile_budget=max(options.compile_budget, least))
            missed = misses_since(self._session.cache, self._misses_before)  # Those of `tz.jit` and `tz.compile`.
            step = self._first_bad_step(record, options, ended_badly=bool(ending))
            if step is not None and record.program is not None and any(map(calls.is_large, record.program.ops)):
                record = dataclasses.replace(record, is_explained=True)
            begun = Findings(
                notes=self._notes, results={**self._results, "compiles": totals or None, "cache_misses": missed}
            )
            examine_one = functools.partial(examine, self._session)
            outcome = parts.examine_each(examine_one, record, self._subject, options, begun)
            outcome = self._with_ending(outcome, step, ending)
            if self._adviser is not None and self._can_record:
                outcome = self._adviser.advised(outcome, record, self._subject, self._variables(), options.limits)
            return self._meter.close(outcome)
        finally:
            self._release()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Check a loop's steps for NaN, and if that was asked for, profile the code's own calls."""
        with contextlib.ExitStack() as stack:
            if self._can_record and not observing.under_transformation() and not self._subject.point:
                stack.enter_context(observing.observing(self._watch))
                if "profile" in self._options.show:
                    stack.callback(self._profiler.stop)
                    stack.enter_context(observing.observing(self._profiler))
            yield

    def _first_bad_step(self, record: Record, options: Options, *, ended_badly: bool) -> Note | None:
        """The note on where a loop first made a NaN. Eager code that was all recorded is searched whole."""
        is_whole = record.program is not None and all(note.kind not in ("loop", "limit") for note in record.notes)
        bad = [call for call in self._watch.bad_calls() if call.is_jitted or (ended_badly and not is_whole)]
        if not bad or (is_whole and not any(call.step for call in bad)):
            return None
        budget = options.budget if options.has_budget else None
        asked = options.limits.paused() if "numerics" in options.show else contextlib.nullcontext()
        with attempt("looking for the first step that is not finite", self._notes), asked:
            return checks.first_bad_step(bad, record, self._subject.file, budget, options.limits_on_running)
        return None

    def _with_ending(self, outcome: Outcome, step: Note | None, ending: Sequence[str]) -> Outcome:
        """Add the note on a loop's NaN. `ending` names what a cell that was not all recorded left with one."""
        file, was_watched = self._subject.file, self._watch.has_seen_all

        def noted(findings: Findings) -> Findings:
            found = findings.notes
            if step is not None:
                found = endings.with_step(found, ending, step)
            elif ending and findings.main is not None:
                found = endings.with_note(found, ending, checks.verdict_of(findings.main), was_watched=was_watched)
            return _with_sources(dataclasses.replace(findings, notes=found), file)

        finish = outcome.finish
        return Outcome(noted(outcome.findings), None if finish is None else lambda: noted(finish()))

    def _explained(self, error: BaseException) -> list[Note]:
        found: list[Note] = []
        if self._options.target and target.lacks_cudnn(error):
            found.append(Note("target", None, target.NO_CUDNN))
        if isinstance(error, JaxRuntimeError | ValueError):  # A jitted function's fast path raises the second.
            with attempt("finding what filled the memory", found):
                explain = analyses.resolve("analysis.costs.exhaustion:explain")
                found += explain(error, self._recorder, self._variables(), self._subject.file)
        if isinstance(error, RuntimeError | ValueError):
            with attempt("finding the line that donated an array", found):
                found += self._session.compiles.donations.explain(error, self._text, self._subject.file)
        return found

    def _release(self) -> None:
        self._meter.stop()
        self._recorder.release()
        self._watch.release()
        self._profiler.found.clear()
        self._adviser = None
        self._subject = dataclasses.replace(self._subject, rerun=None, unrounded=())


def examine(
    session: Session,
    record: Record,
    subject: Subject,
    options: Options,
    begun: Findings,
) -> Outcome:
    """Take a record through the steps. What goes wrong becomes a note; only Ctrl-C is raised."""
    begun = dataclasses.replace(begun, notes=(*begun.notes, *record.notes), show=options.show)
    if record.program is None:
        return Outcome(_with_sources(begun, subject.file))
    with redelivering_interrupts():
        lookups = compile_lazily(session, record, subject, options)
        with options.compiling() as budget:
            late = _wait_for_compiles(lookups, budget)
        if late is None:
            return Outcome(_after_compiling(session, record, subject, options, begun, lookups))
        return _postponed(session, record, subject, options, begun, lookups, late)


def _after_compiling(
    session: Session,
    record: Record,
    subject: Subject,
    options: Options,
    begun: Findings,
    lookups: Sequence[Callable[[], PendingLookup]],
) -> Findings:
    assert record.program is not None
    found = list(begun.notes)
    checked = compile_and_compare(session, record, subject, options, lookups, found)
    part, runnable = checked[0]

    with attempt("timing", found):
        new_rows = benchmark.update_table(
            session.tables, subject.origin, subject.point, record, checked, options, subject.code
        )
        part = dataclasses.replace(part, row=new_rows[0])
        begun = dataclasses.replace(begun, new_rows=new_rows)
    rows = session.tables.rows(subject.origin) if any(other.executable for other, _ in checked) else ()
    if any(compiler.platform for compiler in options.compiler):
        rows = ()  # The times of earlier runs are not a target's.

    values = None
    if runnable is not None:
        seconds, ready = runnable.first_seconds, runnable.record
        values = Values(ready, seconds, options.budget, session.cache, options.has_budget)
        # They may run the program, so they get the variant that repeats no effect. Its results are the part's.
        safe = dataclasses.replace(part, program=runnable.program, executable=runnable.executable)
    else:
        safe = part
        if checks.verdict_of(part) is not None:
            seconds = first_run.expected_seconds(record)
            own = first_run.own_profile(part, record)
            values = Values(record, seconds, options.budget, session.cache, options.has_budget, False, own)
    analyses.run_due(safe, values, options.show, found)
    with attempt("looking for recompiles", found):
        found += _churn(session, part, subject)
    results = {**begun.results, "cache": part.cache, "timings": rows or None}
    with attempt("counting", found):
        results["timings"] = rows or counts.untimed_rows(part) or None
    if options.target:
        with attempt("comparing the targets", found):
            compare = analyses.resolve("analysis.explorer.targets:compare")
            results["targets"] = compared = compare(options.target, [other for other, _ in checked])
            found += compared.notes
    return _with_sources(dataclasses.replace(begun, parts=(part,), notes=found, results=results, rows=rows), part.file)


# Step 2: compile.


def compile_lazily(
    session: Session, record: Record, subject: Subject, options: Options
) -> list[Callable[[], PendingLookup]]:
    """For each compiler, a function that starts its lookup once. Compiling side by side would distort the times."""
    programs = ((variants.to_look_up(record, choice), choice) for choice in options.choices)
    requests = (Request(program, c.compiler, c.options, subject.name, subject.origin) for program, c in programs)
    return [functools.cache(functools.partial(start_lookup, session.cache, request)) for request in requests]


def _wait_for_compiles(lookups: Sequence[Callable[[], PendingLookup]], budget: float | None) -> PendingLookup | None:
    """Returns the lookup that is still running when the budget is spent, if one is."""
    start = time.perf_counter()
    for lookup in lookups:
        # `_compiled` meets the same error, and makes the note.
        with contextlib.suppress(Exception), notes.doing("compiling"):
            if not waiting.wait_for(lookup(), start, budget):
                waiting.wait_for(lookup().stablehlo, start, None)
                return None if lookup().done() else lookup()
    return None


def _postponed(
    session: Session,
    record: Record,
    subject: Subject,
    options: Options,
    begun: Findings,
    lookups: Sequence[Callable[[], PendingLookup]],
    late: PendingLookup,
) -> Outcome:
    """The compile is over its budget. Report the program now, and take the other steps if the report is read."""
    program = record.program
    assert program is not None
    note = notes.STILL_COMPILING.at(None, budget=options.compile_budget, ops=program.op_count)
    begun = dataclasses.replace(begun, notes=(*begun.notes, note))
    why = "the program is still compiling; run the cell again"
    unsearched = checks.unsearched(record.whole or record, subject.file, why)
    if sum(value.nbytes for value in (*program.inputs, *program.outputs)) > first_run.MAX_KEPT_BYTES:
        record = Record(program, is_released=True, lifetimes=record.lifetimes)
    options = dataclasses.replace(options, limits=Limits())  # Reading the report asks for the rest.
    subject = dataclasses.replace(subject, rerun=None)  # The notebook will have moved on, so it is timed by replay.
    part = Part(program, options.choices[0], subject.file, pending_stablehlo=late.stablehlo.result())
    finish = functools.partial(_after_compiling, session, record, subject, options, begun, lookups)
    so_far = dataclasses.replace(begun, parts=(part,), notes=(*begun.notes, *unsearched))
    return Outcome(_with_sources(so_far, subject.file), finish)


def _compiled(session: Session, part: Part, lookup: Callable[[], PendingLookup], found: list[Note]) -> Part:
    line = first_line_of(part.program.ops, part.file)
    try:
        executable, how = finish_lookup(session.cache, lookup())
    except InvalidProgramError as error:
        found.append(notes.NOT_ONE_PROGRAM.at(line, reason=str(error)))
        return part
    if part.program.ops and not part.program.inputs:
        found.append(notes.NO_INPUTS.at(line))
    cache = session.cache
    recent = entry_rows(cache, "jit", _RECENT_ENTRIES)[::-1]
    state = CacheState(how, executable.key, cache.stats(), cache.capacity, recent, executable.compiled.device)
    return dataclasses.replace(part, executable=executable, cache=state)


# Step 3: run each executable once, and compare its results with the cell's.


def compile_and_compare(
    session: Session,
    record: Record,
    subject: Subject,
    options: Options,
    lookups: Sequence[Callable[[], PendingLookup]],
    found: list[Note],
) -> list[tuple[Part, CheckedExecutable | None]]:
    """For each compiler, the part and what can be timed of it. Where nothing can, a note says why."""
    assert record.program is not None
    checked: list[tuple[Part, CheckedExecutable | None]] = []
    made = [weakref.ref(data) for data in record.outputs if arrays.is_device_array(data)]
    for choice, lookup in zip(options.choices, lookups, strict=True):
        part = Part(
            record.program, choice, subject.file, lifetimes=record.lifetimes, made=made, name=options.name or ""
        )
        runnable = None
        with attempt("compiling", found):
            part = _compiled(session, part, lookup, found)
            part = variants.with_donation(part, record)
        if part.executable is not None and part.executable.compiled.target is None:
            if part.executable.compiled.shardings is not None:
                given = (*record.inputs, *record.outputs)
                part = dataclasses.replace(part, shardings=[getattr(data, "sharding", None) for data in given])
            with attempt("running the executable", found):
                part, runnable = first_run.checked(part, record, subject, options, found)
        if checks.verdict_of(part) is None and not checked:
            with attempt("checking the outputs for NaN", found):
                why = "nothing runs on a target" if choice.compiler.platform else _SEE_OTHER_NOTE
                found += checks.unsearched(record.whole or record, subject.file, why)
        checked.append((part, runnable))
    return checked


# Step 4, timing, is in `benchmark.py`. Step 5 is the table in `analyses.py`, and these last notes.


def _churn(session: Session, part: Part, subject: Subject) -> list[Note]:
    if subject.point or subject.text is None or part.cache is None:
        return []
    earlier = session.misses.pop(subject.text, [])
    if part.cache.lookup.hit:
        return []
    new = outline_of(session.cache, part.cache.key) or outline(part.program, "", {})
    runs = session.misses[subject.text] = [*earlier, new][-recompiles.CHURN_FROM :]
    return recompiles.churn_notes(runs, part.program, part.file)


def _with_sources(findings: Findings, file: str) -> Findings:
    return dataclasses.replace(findings, notes=tuple(note.with_source(file) for note in dict.fromkeys(findings.notes)))


def origin_of(text: str, options: Options) -> str:
    """What runs that share a timing table have in common."""
    return options.origin or digest(text.strip())


def _title(text: str) -> str:
    """The last statement that is not indented further than the first: it tends to say what a cell is for."""
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    indent = len(lines[0]) - len(lines[0].lstrip()) if lines else 0
    starts = [line.strip() for line in lines if line[indent : indent + 1].isidentifier()]
    assignments = [line for line in starts if not line.startswith("print(")]
    return clip((assignments or starts or ["cell"])[-1], 60)
