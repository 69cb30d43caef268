"""One run of a cell, a block or a script: it records the code, and hands each part of the record to `steps.py`."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax.errors import JaxRuntimeError

from tenzr_lab import notes
from tenzr_lab.analysis.costs import stopwatches
from tenzr_lab.analysis.numerics import checks, endings
from tenzr_lab.cache.cache import misses_since
from tenzr_lab.capture import outputs
from tenzr_lab.capture.inputs import MAX_COPIED_BYTES
from tenzr_lab.capture.nonfinite import NonFiniteWatch
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import features, observing
from tenzr_lab.compilers import target
from tenzr_lab.findings import Findings, Outcome, Script
from tenzr_lab.introspect import collector, names
from tenzr_lab.limits import Limits
from tenzr_lab.notes import Note, attempt
from tenzr_lab.pipeline import accounting, advising, analyses, calls, edits, parts
from tenzr_lab.pipeline.accounting import MeteredRecorder
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.session import Session
from tenzr_lab.pipeline.subject import Subject, origin_of, title_of
from tenzr_lab.recompiles import findings as recompiles
from tenzr_lab.timing.own_calls import CallProfiler
from tenzr_lab.timing.rerun import Cell, Rerun
from tenzr_lab.timing.table import Code, Point


class Run:
    """One run of some code. Make it just before, run the code inside `recording`, then ask for the `outcome`.

    Args:
        text: The code's source.
        variables: Returns the variables that the code sees, as they are at that moment.
        cell: The code in a form that can run again, if there is one.
        point: In a sweep, the values of its axes for this run.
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
                rerun = Rerun(cell, force=options.time is True, most_kept=most_kept)
        self._script, self._adviser = script, None
        if script is not None:
            self._adviser = advising.Adviser(options, file, None, self._notes, "tune=True in tz.explore")
        elif cell is not None and not point:
            self._adviser = advising.Adviser(options, file, cell, self._notes)
        name, origin = options.name or title_of(text), origin_of(text, options)
        self._subject = Subject(name, origin, file, rerun, point, text, unrounded, code)
        self._watch = NonFiniteWatch(stopwatches.would_mend_a_stopwatch, is_asked="numerics" in options.show)
        self._profiler = CallProfiler()
        self.recorder = MeteredRecorder(
            known,
            file,
            options,
            self._meter,
            session.compiles,
            (self._watch.held, self._profiler.held),
            keeps_dropped=bool(cell or script),
            is_script=script is not None,
        )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Run the code inside this context. It runs as ordinary JAX, while its ops and JAX's compiles are noted."""
        start = time.perf_counter()
        recording = self.recorder.recording() if self._can_record else contextlib.nullcontext()
        try:
            with (
                self._session.compiles.counting_into(self._compiles),
                self._meter.measuring(self.recorder.held_if_partial),
                self._watching(),
                recording,
            ):
                self._watch.root = self.recorder.root
                yield
        except BaseException as error:
            try:
                found = self._explained(error)
                if isinstance(error, Exception) and not found:  # As when the loop asserts that its loss is finite.
                    options = dataclasses.replace(self._options, limits=Limits.after(time.perf_counter() - start))
                    found += filter(None, [self._first_bad_step(Record(None), options, ended_badly=True)])
                if found:
                    findings = Findings(notes=found, script=self._script)
                    self.after_error = Outcome(findings.with_sources(self._subject.file))
            finally:
                self._release()
            raise
        self._seconds = time.perf_counter() - start

    def outcome(self, value: Any = None) -> Outcome:
        """Build, compile, compare, time and analyse the record. `value` is the value of the code's last expression."""
        record, totals = Record(None), self._compiles.totals()
        options = dataclasses.replace(self._options, limits=Limits.after(self._seconds))
        try:
            if (off := features.explain(*features.OF_A_CELL)) is not None:
                self._notes.append(notes.FEATURES_OFF.at(None, why=off))
            # Asked again, since a part of the self-test waits for the code to start JAX's backend.
            if features.works(features.Feature.RECORDING):
                with attempt("building the program", self._notes), collector.collector_paused():
                    try:
                        record = outputs.finish(self.recorder, self._text, self._variables(), options.only, value)
                    except JaxRuntimeError as error:  # An op failed in the background, and the code did not wait.
                        if not (found := self._explained(error)):
                            raise
                        self._notes += found
            with attempt("keeping the account", self._notes), collector.collector_paused():
                record = self._meter.settle(record)
            with attempt("looking for recompiles", self._notes):
                recompiled = self._session.compiles.notes_on(totals, self._text, self._subject.file)
                record = dataclasses.replace(record, notes=(*record.notes, *recompiled))
            ending: Sequence[str] = ()
            with attempt("checking the variables for NaN", self._notes):
                if all(note.kind != "memory" for note in self._notes):  # After such an error, some have no data.
                    ending = endings.not_finite(record, self._text, self._variables(), self.recorder.known)
            with attempt("timing the code's own calls", self._notes):
                finished = self._meter.device.finished_calls()
                record = calls.with_own_calls(record, finished, self._profiler.found.values())
            if options.compile_budget is not None:
                least = self._seconds if options.has_compile_budget else options.limits.seconds
                options = dataclasses.replace(options, compile_budget=max(options.compile_budget, least))
            missed = misses_since(self._session.cache, self._misses_before)  # By `tz.jit` and `tz.compile`.
            step = self._first_bad_step(record, options, ended_badly=bool(ending))
            if step is not None and record.program is not None and any(map(calls.is_large, record.program.ops)):
                record = dataclasses.replace(record, is_explained=True)
            begun = Findings(notes=self._notes, compiles=totals, cache_misses=missed, script=self._script)
            outcome = parts.examine_each(self._session, record, self._subject, options, begun)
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
        """The note on where a loop first made a NaN. None if the record has it all, and so is searched instead."""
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
        """Add the note on a loop's NaN. `ending` names the variables that hold a NaN after a partial recording."""
        file, was_watched = self._subject.file, self._watch.has_seen_all

        def noted(findings: Findings) -> Findings:
            found = findings.notes
            if step is not None:
                found = endings.with_step(found, ending, step)
            elif ending and findings.main is not None:
                found = endings.with_note(found, ending, checks.verdict_of(findings.main), was_watched=was_watched)
            return dataclasses.replace(findings, notes=found).with_sources(file)

        return outcome.changed(noted)

    def _explained(self, error: BaseException) -> list[Note]:
        """The notes on the cause of an error of the user's code, if the cause is known."""
        found: list[Note] = []
        if self._options.target and target.lacks_cudnn(error):
            found.append(Note("target", None, target.NO_CUDNN))
        if isinstance(error, JaxRuntimeError | ValueError):  # A jitted function's fast path raises the second.
            with attempt("finding what filled the memory", found):
                explain = analyses.resolve("analysis.costs.exhaustion:explain")
                found += explain(error, self.recorder, self._variables(), self._subject.file)
        if isinstance(error, RuntimeError | ValueError):
            with attempt("finding the line that donated an array", found):
                found += self._session.compiles.donations.explain(error, self._text, self._subject.file)
        return found

    def _release(self) -> None:
        self._meter.stop()
        self.recorder.release()
        self._watch.release()
        self._profiler.found.clear()
        self._adviser = None
        self._subject = dataclasses.replace(self._subject, rerun=None, unrounded=())
