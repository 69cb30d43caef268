"""The steps that one recorded program takes, once and in this order: compile, compare, time, analyse."""

import contextlib
import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Sequence

from tenzr_lab import notes
from tenzr_lab.analysis.numerics import checks
from tenzr_lab.analysis.part import CacheState, Part, Values
from tenzr_lab.cache.cache import entry_rows, outline_of
from tenzr_lab.cache.lookup import PendingLookup, Request, finish_lookup, start_lookup
from tenzr_lab.cache.outline import outline
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays
from tenzr_lab.compilers import waiting
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.findings import Findings, Outcome
from tenzr_lab.interrupts import redelivering_interrupts
from tenzr_lab.limits import Limits
from tenzr_lab.notes import Note, attempt
from tenzr_lab.pipeline import analyses, benchmark, first_run, variants
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.session import Session
from tenzr_lab.pipeline.subject import Subject
from tenzr_lab.pipeline.timing_tasks import CheckedExecutable
from tenzr_lab.program.ir import first_line_of
from tenzr_lab.recompiles.findings import CHURN_FROM, churn_notes

_RECENT_ENTRIES = 5
_SEE_OTHER_NOTE = "the program cannot be run again, as another note says"


@dataclasses.dataclass(frozen=True)
class Steps:
    """The steps for one record. What goes wrong in a step becomes a note; only Ctrl-C is raised."""

    session: Session
    record: Record
    subject: Subject
    options: Options
    lookups: Sequence[Callable[[], PendingLookup]]
    """For each compiler, a function that starts its lookup once. Compiling side by side would distort the times."""

    @classmethod
    def of(cls, session: Session, record: Record, subject: Subject, options: Options) -> "Steps":
        programs = ((variants.to_look_up(record, choice), choice) for choice in options.choices)
        requests = (Request(program, c.compiler, c.options, subject.name, subject.origin) for program, c in programs)
        lookups = [functools.cache(functools.partial(start_lookup, session.cache, request)) for request in requests]
        return cls(session, record, subject, options, lookups)

    def take(self, begun: Findings) -> Outcome:
        """Take all steps, or if the compile outlasts its budget, leave them until the report is read."""
        with self.options.compiling() as budget:
            late = self._wait_for_compiles(budget)
        return Outcome(self._after_compiling(begun)) if late is None else self._postponed(begun, late)

    def _wait_for_compiles(self, budget: float | None) -> PendingLookup | None:
        """Returns the lookup that is still running when the budget is spent, if one is."""
        start = time.perf_counter()
        for lookup in self.lookups:
            # `_compiled` meets the same error, and makes the note.
            with contextlib.suppress(Exception), notes.doing("compiling"):
                if not waiting.wait_for(lookup(), start, budget):
                    waiting.wait_for(lookup().stablehlo, start, None)
                    return None if lookup().done() else lookup()
        return None

    def _postponed(self, begun: Findings, late: PendingLookup) -> Outcome:
        record, program, file = self.record, self.record.program, self.subject.file
        assert program is not None
        begun = begun.with_notes(
            notes.STILL_COMPILING.at(None, budget=self.options.compile_budget, ops=program.op_count)
        )
        why = "the program is still compiling; run the cell again"
        unsearched = checks.unsearched(record.whole or record, file, why)
        if sum(value.nbytes for value in (*program.inputs, *program.outputs)) > first_run.MAX_KEPT_BYTES:
            record = Record(program, is_released=True, lifetimes=record.lifetimes)
        options = dataclasses.replace(self.options, limits=Limits())  # Reading the report asks for the rest.
        subject = dataclasses.replace(self.subject, rerun=None)  # The variables may change, so it is timed by replay.
        later = dataclasses.replace(self, record=record, options=options, subject=subject)
        part = Part(program, self.options.choices[0], file, pending_stablehlo=late.stablehlo.result())
        so_far = dataclasses.replace(begun, parts=(part,)).with_notes(*unsearched).with_sources(file)
        return Outcome(so_far, functools.partial(later._after_compiling, begun))

    def _after_compiling(self, begun: Findings) -> Findings:
        found, subject, options = list(begun.notes), self.subject, self.options
        checked = self.compile_and_compare(found)
        (part, runnable), parts = checked[0], [part for part, _ in checked]
        with attempt("timing", found):
            new_rows = benchmark.update_table(
                self.session.tables, subject.origin, subject.point, self.record, checked, options, subject.code
            )
            part, begun = dataclasses.replace(part, row=new_rows[0]), dataclasses.replace(begun, new_rows=new_rows)
        # The times of earlier runs are not a target's.
        if any(each.executable for each in parts) and not any(compiler.platform for compiler in options.compiler):
            begun = dataclasses.replace(begun, rows=self.session.tables.rows(subject.origin))
        part = self._analysed(part, runnable, found)
        with attempt("looking for recompiles", found):
            found += self._notes_on_churn(part)
        if options.target:
            with attempt("comparing the targets", found):
                from tenzr_lab.analysis.explorer import targets

                compared = targets.compare(options.target, [part, *parts[1:]])
                begun, found = dataclasses.replace(begun, targets=compared), [*found, *compared.notes]
        return dataclasses.replace(begun, parts=(part,), notes=found).with_sources(part.file)

    def compile_and_compare(self, found: list[Note]) -> list[tuple[Part, CheckedExecutable | None]]:
        """For each compiler, the part and its executable after one run. If that cannot be timed, a note says why."""
        record, subject, options = self.record, self.subject, self.options
        assert record.program is not None
        checked: list[tuple[Part, CheckedExecutable | None]] = []
        made = [weakref.ref(data) for data in record.outputs if arrays.is_device_array(data)]
        for choice, lookup in zip(options.choices, self.lookups, strict=True):
            part = Part(
                record.program, choice, subject.file, lifetimes=record.lifetimes, made=made, name=options.name or ""
            )
            runnable = None
            with attempt("compiling", found):
                part = self._compiled(part, lookup, found)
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

    def _compiled(self, part: Part, lookup: Callable[[], PendingLookup], found: list[Note]) -> Part:
        line = first_line_of(part.program.ops, part.file)
        try:
            executable, how = finish_lookup(self.session.cache, lookup())
        except InvalidProgramError as error:
            found.append(notes.NOT_ONE_PROGRAM.at(line, reason=str(error)))
            return part
        if part.program.ops and not part.program.inputs:
            found.append(notes.NO_INPUTS.at(line))
        cache = self.session.cache
        recent = entry_rows(cache, "jit", _RECENT_ENTRIES)[::-1]
        state = CacheState(how, executable.key, cache.stats(), cache.capacity, recent, executable.compiled.device)
        return dataclasses.replace(part, executable=executable, cache=state)

    def _analysed(self, part: Part, runnable: CheckedExecutable | None, found: list[Note]) -> Part:
        record, options, cache = self.record, self.options, self.session.cache
        safe, values = part, None
        if runnable is not None:
            # An analysis may run the program, so it gets the variant that repeats no effect.
            safe = dataclasses.replace(part, program=runnable.program, executable=runnable.executable)
            values = Values(runnable.record, runnable.first_seconds, options.budget, cache, options.has_budget)
        elif checks.verdict_of(part) is not None:
            seconds, profiled = first_run.expected_seconds(record), first_run.own_profile(part, record)
            values = Values(record, seconds, options.budget, cache, options.has_budget, False, profiled)
        return dataclasses.replace(part, results=analyses.run_asked(safe, values, options.show, found).results)

    def _notes_on_churn(self, part: Part) -> list[Note]:
        """The note on a cell that misses the cache each time that it runs."""
        session, subject = self.session, self.subject
        if subject.point or subject.text is None or part.cache is None:
            return []
        earlier = session.misses.pop(subject.text, [])
        if part.cache.lookup.hit:
            return []
        new = outline_of(session.cache, part.cache.key) or outline(part.program, "", {})
        runs = session.misses[subject.text] = [*earlier, new][-CHURN_FROM:]
        return churn_notes(runs, part.program, part.file)


def examine(session: Session, record: Record, subject: Subject, options: Options, begun: Findings) -> Outcome:
    """Take a record through the steps, adding to the findings that the run has `begun`."""
    begun = dataclasses.replace(begun, show=options.show).with_notes(*record.notes)
    if record.program is None:
        return Outcome(begun.with_sources(subject.file))
    with redelivering_interrupts():
        return Steps.of(session, record, subject, options).take(begun)
