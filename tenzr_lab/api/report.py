"""The report on a cell, a block or a function, and `tz.last`."""

from __future__ import annotations

import dataclasses
import os
import time
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenzr_lab import files, units
from tenzr_lab.advice.notes import Advice
from tenzr_lab.advice.patch import Patch
from tenzr_lab.analysis.costs.counts import Counts
from tenzr_lab.analysis.stages.listing import source_lines
from tenzr_lab.api.contents import Contents
from tenzr_lab.api.live import LiveContents
from tenzr_lab.cache.store import Lookup
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.errors import InvalidProgramError, TenzrError
from tenzr_lab.findings import Findings, Outcome
from tenzr_lab.notes import Note
from tenzr_lab.pipeline import analyses, options, session
from tenzr_lab.program.program import Program
from tenzr_lab.views import render, timings
from tenzr_lab.views.page import Links, Page

if TYPE_CHECKING:
    import pandas as pd

    from tenzr_lab.analysis.costs.memory import Memory
    from tenzr_lab.analysis.explorer.passes import Pass
    from tenzr_lab.views.graph import Graph


class Report:
    """What the workbench found. Whatever needs a compile that is still running waits for it."""

    def __init__(self, contents: Contents, variable: str | None = None) -> None:
        self._contents, self._variable = contents, variable

    @property
    def _live(self) -> LiveContents:
        if not isinstance(self._contents, LiveContents):
            raise TenzrError("a loaded report has its tabs and tables, but not the program itself; run the code again")
        return self._contents

    def _result(self, analysis: str) -> Any:
        return self._live.result(analysis)

    @property
    def program(self) -> Program | None:
        """The semantic program, which for a folded loop is one iteration; None if no array operation ran."""
        return self._contents.facts(waits=False).program

    @property
    def parts(self) -> list[Report]:
        """The cell's programs in order: what ran before a loop, one iteration of it, and what ran after."""
        if not (parts := self._contents.parts()):
            return [] if self.program is None else [self]
        if is_loaded(self):
            return [Report(part, f"{self._variable}, part {index}") for index, part in enumerate(parts)]
        return [*map(Report, parts)]

    @property
    def repeats(self) -> int:
        """How many times the cell ran `program`."""
        return self._contents.facts(waits=False).repeats

    @property
    def executable(self) -> Executable | None:
        """The program's executable, ready to call."""
        return self._contents.facts(waits=True).executable

    @property
    def lookup(self) -> Lookup | None:
        """The lookup in the cache, with `hit`, `level` and `reason`; None if nothing was compiled."""
        return self._contents.facts(waits=True).lookup

    @property
    def agrees(self) -> bool | None:
        """Whether the compiled results match the eager ones; None if they were not compared."""
        return self._contents.facts(waits=True).agrees

    @property
    def notes(self) -> list[Note]:
        """Findings, each with `kind`, `line`, `source` and `message`."""
        return list(self._contents.facts(waits=False).notes)

    @property
    def advice(self) -> list[Advice]:
        """The notes of kind `advice`, best first. Each also has `rule`, `change`, `measure` and `gain`."""
        notes = self._contents.facts(waits=True).notes
        return sorted((note for note in notes if isinstance(note, Advice)), key=lambda note: -note.gain)

    @property
    def patch(self) -> Patch | None:
        """All the advice applied together: its `gain` and `measure`, and the `changes` to each cell or file."""
        return self._contents.patch()

    @property
    def timings(self) -> pd.DataFrame:
        """A row per shape signature that this cell or label has been timed with."""
        return timings.displayed_as_table(self._contents.table("timings"))

    @property
    def account(self) -> pd.DataFrame:
        """Where the wall time went, costliest first: `phase`, `function`, `line`, `seconds` and `count`."""
        return self._contents.table("account")

    @property
    def compiles(self) -> pd.DataFrame:
        """What JAX itself compiled while the code ran, and why: a row per function."""
        return self._contents.table("compiles")

    @property
    def profile(self) -> pd.DataFrame | None:
        """With `--show profile`, the measured time of each kernel, and its source lines."""
        return self._contents.table("profile")

    def hotspots(self, by: str = "line") -> pd.DataFrame:
        """Where the compiled time goes, costliest first: by `"line"`, `"function"` (or module) or `"scope"`.

        Raises:
            TenzrError: the report has no profile.
        """
        from tenzr_lab.analysis.costs.hotspots import group_named

        return self._contents.table(f"hotspots_by_{group_named(by)}")

    @property
    def numerics(self) -> pd.DataFrame:
        """The digits that each line loses against float64, worst first.

        Raises:
            TenzrError: the report was made without `--show numerics`, or the evaluation stopped short.
        """
        return self._contents.table("numerics")

    @property
    def counts(self) -> Counts | None:
        """`ops`, `kernels`, `collectives`, `flops`, `traffic` and `peak`, which need no timing."""
        return self._contents.counts()

    @property
    def memory(self) -> Memory | None:
        """The peak, and the arrays alive at it; None if nothing was compiled."""
        return self._contents.memory()

    @property
    def op_by_op(self) -> pd.DataFrame | None:
        """With `--eager`, the hits and misses of each distinct op."""
        return self._contents.table("op_by_op")

    @property
    def stablehlo(self) -> str | None:
        """The program before optimisation; None if it cannot be lowered."""
        return self._contents.listing("stablehlo")

    @property
    def hlo(self) -> str | None:
        """The program after optimisation; None if nothing was compiled, or the compiler has no HLO."""
        return self._contents.listing("hlo")

    @property
    def collectives(self) -> pd.DataFrame:
        """A row for each exchange between devices in the compiled program."""
        return self._contents.table("collectives")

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

        stage = options.stage(stage)
        main = self._live.findings(waits=stage != "program").main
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

        stage, others = code.stage_named(stage), self._live.findings().target_rows
        return code.texts_of(
            stage, chain([self._result("code")], (analyses.result("code", row.part) for row in others))
        )

    @property
    def targets(self) -> pd.DataFrame:
        """With `--target`, a row for each: its kernels, `peak_bytes` per device, whether it `fits`, and `bound_s`."""
        return self._contents.table("targets")

    def for_target(self, name: str) -> Report:
        """This report, describing another of its targets than the first.

        Raises:
            ValueError: the report has no such target.
        """
        found = self._live.findings()
        parts = {row.target: row.part for row in found.target_rows}
        if (part := parts.get(",".join(options.read_targets(name)))) is None:
            raise ValueError(f"this report has no target {name!r}; its targets are {', '.join(parts) or 'none'}")
        alone = dataclasses.replace(found, parts=(part,), main_index=0, of_parts=(), rows=(), new_rows=())
        return Report(LiveContents(Outcome(alone)))

    def to_html(self) -> str:
        """The report as a fragment of HTML."""
        return render.as_html(self._as_page(waits=True))

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes, as JSON's own types: every analysis that ran, and no values of the cell's data."""
        from tenzr_lab.api import redacted, saved

        return saved.to_dict(redacted.of_file(self._contents.file()))

    def summary(self) -> dict[str, Any]:
        """A few kB for other programs: the times, the figures, and each finding with its file, line and patch."""
        from tenzr_lab.api import overview, redacted

        return overview.of_file(redacted.of_file(self._contents.file(is_brief=True)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON for `tz.load` if the suffix is `.json`, or else as HTML that works offline.

        Neither holds values of the cell's data. If writing fails, an earlier file stays as it was.

        Raises:
            LimitError: the JSON would be over 100 MB.
        """
        from tenzr_lab.api import redacted, saved

        file = redacted.of_file(self._contents.file())
        if Path(path).name.lower().endswith(".json"):
            files.save(path, saved.encode(file))
        else:
            files.save(path, render.as_document(file.report.page).encode(errors="replace"))

    def _as_page(self, *, waits: bool) -> Page:
        return self._contents.page(waits=waits)

    def _repr_html_(self) -> str:
        return render.as_html(self._as_page(waits=False))

    def __str__(self) -> str:
        return render.printable(repr(self))

    def __repr__(self) -> str:
        text = render.as_text(self._as_page(waits=False))
        return units.without_controls(text) if is_loaded(self) else text


def contents_of(report: Report) -> Contents:
    return report._contents


def is_loaded(report: object) -> bool:
    """Whether this is a report that was read from a file."""
    return isinstance(report, Report) and not isinstance(report._contents, LiveContents)


def findings_of(report: Report) -> Findings:
    """The finished findings. Raises `TenzrError` for a loaded report."""
    return report._live.findings()


def variable_of(report: Report) -> str | None:
    """The variable that `-o` bound the report to, or the name of its file."""
    return report._variable


def publish(outcome: Outcome, name: str | None = None, *, is_of_a_cell: bool = False) -> Report:
    """Make a report, and make it the latest. `name` is the variable that it will be bound to, if any."""
    current = session.current()
    if (spent := outcome.findings.account) is not None:  # Time has passed since the account was closed, as in a sweep.
        outcome = outcome.with_account(spent.extended(time.perf_counter()))
    contents = LiveContents(outcome, name if name or is_of_a_cell else "report")
    report = current.last_report = Report(contents, name)
    current.unfinished = ""
    if outcome.findings.parts:
        current.comparable_reports.append(report)
    return report


def last() -> Report | None:
    """The latest report, or None if there has been none."""
    return session.current().last_report
