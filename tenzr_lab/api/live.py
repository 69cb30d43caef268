"""The contents of a live report: the findings of a run, whose compile may still be going on."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, Any

from tenzr_lab.advice.patch import Patch
from tenzr_lab.analysis.costs.counts import Counts, counts
from tenzr_lab.analysis.summaries import summary
from tenzr_lab.analysis.summaries.totals import CountedPart, Figures
from tenzr_lab.api.contents import Facts
from tenzr_lab.api.tables import TABLES
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.findings import Findings, Outcome, compile_counts
from tenzr_lab.pipeline import analyses
from tenzr_lab.views.page import Page

if TYPE_CHECKING:
    from tenzr_lab.api.saved import File


class LiveContents:
    """Implements `Contents`. Captions call the report `name`, which is None for a cell that no variable holds."""

    def __init__(
        self, outcome: Outcome, name: str | None = "report", whole: tuple[LiveContents, int] | None = None
    ) -> None:
        self._outcome, self._name, self._lock = outcome, name, threading.RLock()
        self._whole = whole
        """For one part of a cell, the cell's contents and the part's index."""
        self._last_page: tuple[Findings, Page] | None = None

    def findings(self, *, waits: bool = True) -> Findings:
        if waits:
            with self._lock:
                if self._outcome.finish is not None:
                    self._outcome = Outcome(self._outcome.finish())
        return self._outcome.findings

    def result(self, analysis: str) -> Any:
        """An analysis's result, or None if it cannot run. From now on the report shows the result, and saves it."""
        with self._lock:
            if (part := self.findings().main) is None:
                return None
            if (analysed := analyses.analysed(analysis, part)) is not part:
                self._keep(self.findings().main_index, analysis, analysed.results[analysis])
            return analysed.results.get(analysis)

    def _keep(self, index: int, analysis: str, result: Any) -> None:
        def with_result(found: Findings) -> Findings:
            return found.with_part(index, found.parts[index].with_result(analysis, result))

        with self._lock:
            self._outcome = self._outcome.changed(with_result)
        if self._whole is not None:
            self._whole[0]._keep(self._whole[1], analysis, result)

    def facts(self, *, waits: bool) -> Facts:
        found = self.findings(waits=waits)
        if (part := found.main) is None:
            return Facts(found.notes, found.stretch.repeats)
        lookup = None if part.cache is None else part.cache.lookup
        return Facts(found.notes, found.stretch.repeats, part.program, lookup, part.agrees, part.name, part.executable)

    def parts(self) -> list[LiveContents]:
        def part(index: int, so_far: Findings) -> LiveContents:
            is_late = self._outcome.finish is not None and so_far.parts[0].executable is None
            finish = (lambda: self.findings().of_parts[index]) if is_late else None
            return LiveContents(Outcome(so_far, finish), whole=(self, index))

        return [part(index, so_far) for index, so_far in enumerate(self.findings(waits=False).of_parts)]

    def table(self, name: str) -> Any:
        return TABLES[name].make(self.findings(waits=TABLES[name].waits))

    def counts(self) -> Counts | None:
        return None if (part := self.findings().main) is None else counts(part)

    def memory(self) -> Any:
        return self.result("memory")

    def listing(self, stage: str) -> str | None:
        if (part := self.findings(waits=stage == "hlo").main) is None:
            return None
        if stage == "hlo":
            return part.hlo or None
        with contextlib.suppress(InvalidProgramError):
            return part.executable.stablehlo if part.executable else part.pending_stablehlo or part.program.stablehlo()
        return None

    def patch(self) -> Patch | None:
        return None if (advice := self.findings(waits=False).advice) is None else advice.patch

    def figures(self) -> Figures:
        found = self.findings()
        parts = [
            CountedPart.of(part, each.stretch.label, each.stretch.repeats)
            for part, each in zip(found.parts, found.of_parts or [found], strict=False)
        ]
        incomplete, here = summary.why_incomplete(found.notes), summary.this_environment()
        return Figures(parts, found.main_index, compile_counts(found), incomplete, found.notes, here)

    def page(self, *, waits: bool) -> Page:
        # A notebook asks for both text and HTML, which share one page until the report has learned more.
        findings = self.findings(waits=waits)
        if self._last_page is None or self._last_page[0] is not findings:
            self._last_page = findings, analyses.page(findings, name=self._name)
        return self._last_page[1]

    def file(self, *, is_brief: bool = False) -> File:
        from tenzr_lab.api import saved

        found = self.findings()
        pages = [] if is_brief else [each.page(waits=True) for each in (self, *self.parts())]
        return saved.of_findings(found, pages)
