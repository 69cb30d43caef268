"""The report on a cell, a block or a function, and `tz.last`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import time
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenzr_lab import files
from tenzr_lab.advice.notes import Advice
from tenzr_lab.advice.patch import Patch
from tenzr_lab.analysis.costs.counts import Counts, counts
from tenzr_lab.analysis.stages.listing import source_lines
from tenzr_lab.cache.store import Lookup
from tenzr_lab.compilers.protocol import Executable
from tenzr_lab.errors import InvalidProgramError, TenzrError
from tenzr_lab.findings import Findings, Outcome
from tenzr_lab.notes import Note
from tenzr_lab.pipeline import analyses, options, session
from tenzr_lab.program.program import Program
from tenzr_lab.views import account, compiles, render, timings
from tenzr_lab.views.sharding import to_frame

if TYPE_CHECKING:
    import pandas as pd

    from tenzr_lab.analysis.costs.memory import Memory
    from tenzr_lab.analysis.summaries.compare import Pass
    from tenzr_lab.api.saved import File
    from tenzr_lab.views.graph import Graph
    from tenzr_lab.views.page import Page


class Report:
    """What the workbench found. Whatever needs a compile that is still running waits for it."""

    def __init__(self, outcome: Outcome, variable: str | None = None, *, is_of_a_cell: bool = False) -> None:
        self._variable = variable
        self._page = functools.partial(analyses.page, name=variable if variable or is_of_a_cell else "report")
        self._outcome, self._lock = outcome, threading.RLock()
        self._last_page: tuple[Findings, Page] | None = None

    @property
    def _so_far(self) -> Findings:
        return self._outcome.findings

    @property
    def _findings(self) -> Findings:
        with self._lock:
            if self._outcome.finish is not None:
                self._outcome = Outcome(self._outcome.finish())
            return self._outcome.findings

    def _result(self, analysis: str) -> Any | None:
        """An analysis's result. From now on the report shows it, and saves it."""
        if self._findings.main is None:
            return None
        with self._lock:
            part = self._findings.main
            if (analysed := analyses.analysed(analysis, part)) is not part:
                self._outcome = Outcome(self._findings.with_main(analysed))
            return analysed.results.get(analysis)

    @property
    def program(self) -> Program | None:
        """The semantic program, which for a folded loop is one iteration; None if no array operation ran."""
        return None if self._so_far.main is None else self._so_far.main.program

    @property
    def parts(self) -> list[Report]:
        """The cell's programs in order: what ran before a loop, one iteration of it, and what ran after."""
        if not self._so_far.of_parts:
            return [self] if self._so_far.parts else []

        def part(index: int, so_far: Findings) -> Report:
            is_late = self._outcome.finish is not None and so_far.parts[0].executable is None
            return Report(Outcome(so_far, (lambda: self._findings.of_parts[index]) if is_late else None))

        return [part(index, so_far) for index, so_far in enumerate(self._so_far.of_parts)]

    @property
    def repeats(self) -> int:
        """How many times the cell ran `program`."""
        return self._so_far.stretch.repeats

    @property
    def executable(self) -> Executable | None:
        """What the program compiled to, ready to call."""
        return None if self._findings.main is None else self._findings.main.executable

    @property
    def lookup(self) -> Lookup | None:
        """What the cache did; None if nothing was compiled."""
        part = self._findings.main
        return None if part is None or part.cache is None else part.cache.lookup

    @property
    def agrees(self) -> bool | None:
        """Whether the compiled results match the eager ones; None if they were not compared."""
        return None if self._findings.main is None else self._findings.main.agrees

    @property
    def notes(self) -> list[Note]:
        """Findings, each with `kind`, `line`, `source` and `message`."""
        return list(self._so_far.notes)

    @property
    def advice(self) -> list[Advice]:
        """The notes of kind `advice`, best first. Each also has `rule`, `change`, `measure` and `gain`."""
        return sorted((note for note in self._findings.notes if isinstance(note, Advice)), key=lambda note: -note.gain)

    @property
    def patch(self) -> Patch | None:
        """All the advice applied together: its `gain` and `measure`, and the `changes` to each cell or file."""
        return None if self._so_far.advice is None else self._so_far.advice.patch

    @property
    def timings(self) -> pd.DataFrame:
        """A row per shape signature that this cell or label has been timed with."""
        return timings.displayable(self._findings.rows)

    @property
    def account(self) -> pd.DataFrame:
        """Where the wall time went, costliest first: `phase`, `function`, `line`, `seconds` and `count`."""
        return account.to_frame(self._so_far.account)

    @property
    def compiles(self) -> pd.DataFrame:
        """What JAX itself compiled while the code ran, and why: a row per function."""
        return compiles.to_frame(self._so_far.compiles or ())

    @property
    def profile(self) -> pd.DataFrame | None:
        """With `--show profile`, the measured time of each kernel, and its source lines."""
        return None if (profile := self._result("profile")) is None else profile.to_frame()

    def hotspots(self, by: str = "line") -> pd.DataFrame:
        """Where the compiled time goes, costliest first: by `"line"`, `"function"` (or module) or `"scope"`.

        Raises:
            TenzrError: the report has no profile.
        """
        found = self._findings.led_by_longest_part()
        if found.main is not None and (profile := analyses.result("profile", found.main)) is not None:
            return profile.hotspots(by)
        if "profile" in found.show:
            raise TenzrError("the executable was not profiled; the report's notes say why")
        raise TenzrError('hotspots are measured while the cell runs; add --show profile, or show="profile"')

    @property
    def numerics(self) -> pd.DataFrame:
        """The digits that each line loses against float64, worst first.

        Raises:
            TenzrError: the report was made without `--show numerics`, or the evaluation stopped short.
        """
        from tenzr_lab.analysis.numerics import losses

        return losses.to_frame(self._result("numerics"), was_asked="numerics" in self._findings.show)

    @property
    def counts(self) -> Counts | None:
        """`ops`, `kernels`, `collectives`, `flops`, `traffic` and `peak`, which need no timing."""
        return None if self._findings.main is None else counts(self._findings.main)

    @property
    def memory(self) -> Memory | None:
        """The peak, and the arrays alive at it; None if nothing was compiled."""
        return self._result("memory")

    @property
    def op_by_op(self) -> pd.DataFrame | None:
        """With `--eager`, the hits and misses of each distinct op."""
        return None if (ran := self._result("eager")) is None else ran.to_frame()

    @property
    def stablehlo(self) -> str | None:
        """The program before optimisation; None if it cannot be lowered."""
        if (part := self._so_far.main) is None:
            return None
        with contextlib.suppress(InvalidProgramError):
            return part.executable.stablehlo if part.executable else part.pending_stablehlo or part.program.stablehlo()
        return None

    @property
    def hlo(self) -> str | None:
        """The program after optimisation; None if nothing was compiled, or the compiler has no HLO."""
        return None if self._findings.main is None else self._findings.main.hlo or None

    @property
    def collectives(self) -> pd.DataFrame:
        """A row for each exchange between devices in the compiled program."""
        sharding = self._result("sharding")
        return to_frame(() if sharding is None else sharding.collectives)

    def graph(self, stage: str = "program", *, fold: bool | None = None, part: int | str | None = None) -> Graph:
        """The graph of a stage: `"program"`, `"stablehlo"` or `"hlo"`.

        Args:
            fold: Draw the overview, with boxes for modules, functions and lines. By default, large graphs are folded.
            part: Draw only the ops of this line number, or of the function with this name.

        Raises:
            InvalidProgramError: this report did not get as far as that stage.
        """
        from tenzr_lab.analysis.explorer import graph
        from tenzr_lab.views.graph import draw
        from tenzr_lab.views.page import Links

        stage = options.stage(stage)
        main = (self._so_far if stage == "program" else self._findings).main
        if main is None or stage not in graph.stages_of(main):
            raise InvalidProgramError(f"this report has no {stage} to draw; its first screen says why")
        return draw(graph.selected(main, stage, fold, part), Links(source_lines(main)))

    def passes(self) -> list[Pass]:
        """The compiler passes that changed the module, in order. The first call compiles the program again.

        Raises:
            InvalidProgramError: nothing was compiled.
        """
        if (passes := self._result("passes")) is None:
            raise InvalidProgramError("nothing was compiled, so there are no passes; the first screen says why")
        return list(passes)

    def code(self, stage: str = "llvm") -> dict[str, str]:
        """Each kernel's `"llvm"`, `"asm"` or `"ptx"`, by its name, under a comment with its source lines.

        A library call has only the comment. Except for a target, the first call compiles the program again.

        Raises:
            InvalidProgramError: nothing was compiled, or the compiler or the device has no such code.
        """
        from tenzr_lab.analysis.explorer import code

        stage, others = code.stage_named(stage), getattr(self._findings.targets, "rows", ())
        return code.texts_of(
            stage, chain([self._result("code")], (analyses.result("code", row.part) for row in others))
        )

    @property
    def targets(self) -> pd.DataFrame:
        """With `--target`, a row for each: its kernels, `peak_bytes` per device, whether it `fits`, and `bound_s`."""
        from tenzr_lab.views import targets

        return targets.to_frame(getattr(self._findings.targets, "rows", ()))

    def for_target(self, name: str) -> Report:
        """This report, describing another of its targets than the first.

        Raises:
            ValueError: the report has no such target.
        """
        found = self._findings
        parts = {row.target: row.part for row in getattr(found.targets, "rows", ())}
        if (part := parts.get(",".join(options.read_targets(name)))) is None:
            raise ValueError(f"this report has no target {name!r}; its targets are {', '.join(parts) or 'none'}")
        return Report(
            Outcome(dataclasses.replace(found, parts=(part,), main_index=0, of_parts=(), rows=(), new_rows=()))
        )

    def to_html(self) -> str:
        """The report as a fragment of HTML."""
        return render.as_html(self._as_page(waits=True))

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes, as JSON's own types: every analysis that ran, and no values of the cell's data."""
        from tenzr_lab.api import redacted, saved

        return saved.to_dict(redacted.of_file(self._as_file()))

    def summary(self) -> dict[str, Any]:
        """A few kB for other programs: the times, the figures, and each finding with its file, line and patch."""
        from tenzr_lab.api import overview, redacted

        return overview.of_file(redacted.of_file(self._as_file()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON for `tz.load` if the suffix is `.json`, or else as HTML that works offline.

        Neither holds values of the cell's data. If writing fails, an earlier file stays as it was.

        Raises:
            LimitError: the JSON would be over 100 MB.
        """
        from tenzr_lab.api import redacted, saved
        from tenzr_lab.views import stored

        file = redacted.of_file(self._as_file())
        if Path(path).name.lower().endswith(".json"):
            files.save(path, saved.encode(file))
        else:
            files.save(path, render.as_document(stored.restore(file.report.page)).encode(errors="replace"))

    def _as_file(self) -> File:
        from tenzr_lab.api import saved

        return saved.of_report(self)

    def _as_page(self, *, waits: bool) -> Page:
        """A notebook asks for both text and HTML, which share one page until the report has learned more."""
        findings = self._findings if waits else self._so_far
        if self._last_page is None or self._last_page[0] is not findings:
            self._last_page = findings, self._page(findings)
        return self._last_page[1]

    def _repr_html_(self) -> str:
        return render.as_html(self._as_page(waits=False))

    def __str__(self) -> str:
        return render.printable(repr(self))

    def __repr__(self) -> str:
        return render.as_text(self._as_page(waits=False))


def findings_of(report: Report) -> Findings:
    return report._findings


def variable_of(report: Report) -> str | None:
    """The name that `-o` gave it."""
    return report._variable


def publish(outcome: Outcome, name: str | None = None, *, is_of_a_cell: bool = False) -> Report:
    """Make a report, and make it the latest. `name` is the variable that it will be bound to, if any."""
    current = session.current()
    if (spent := outcome.findings.account) is not None:  # Time has passed since the account was closed, as in a sweep.
        outcome = outcome.with_account(spent.extended(time.perf_counter()))
    report = current.last_report = Report(outcome, name, is_of_a_cell=is_of_a_cell)
    current.unfinished = ""
    if outcome.findings.parts:
        current.comparable_reports.append(report)
    return report


def last() -> Report | None:
    """The latest report, or None if there has been none."""
    return session.current().last_report
