"""`tz.load`, and the contents of the report that it gives."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenzr_lab import units
from tenzr_lab.analysis.costs.counts import Counts
from tenzr_lab.analysis.summaries.totals import Figures
from tenzr_lab.api import saved
from tenzr_lab.api.contents import Facts
from tenzr_lab.api.report import Report
from tenzr_lab.api.tables import OF_MEMORY, TABLES
from tenzr_lab.errors import TenzrError
from tenzr_lab.views.page import Page

if TYPE_CHECKING:
    import pandas as pd


def load(path: str | os.PathLike[str]) -> Report:
    """The report that `report.save("x.json")` wrote. Nothing is compiled or run.

    Raises:
        ReportFileError: the file is cut short, is not a report, or is from a newer version.
        LimitError: it is over 100 MB.
    """
    return Report(LoadedContents(saved.read(Path(path).expanduser())), os.path.basename(path))


@dataclasses.dataclass(frozen=True, repr=False)
class LoadedProgram:
    """A program as a file has it. It prints, but cannot be compiled."""

    key: str
    signature: str
    _lines: Sequence[str]

    def __repr__(self) -> str:
        return units.without_controls("\n".join(self._lines))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LoadedMemory:
    peak_bytes: float
    eager_peak_bytes: float
    at_peak: pd.DataFrame
    eager_at_peak: pd.DataFrame
    timeline: pd.DataFrame

    def __repr__(self) -> str:
        return f"<Memory: peak {units.size(self.peak_bytes)} compiled, {units.size(self.eager_peak_bytes)} eager>"


class LoadedContents:
    """Implements `Contents`. Nothing is ever waited for."""

    def __init__(self, file: saved.File) -> None:
        self._file, self._entry = file, file.report

    def facts(self, *, waits: bool) -> Facts:
        entry, program = self._entry, self._entry.program
        loaded = program and LoadedProgram(program.key, program.signature, program.listings.get("program", ()))
        return Facts(
            [note.to_note() for note in entry.notes], entry.repeats, loaded, entry.lookup, entry.agrees, entry.name
        )

    def parts(self) -> list[LoadedContents]:
        return [LoadedContents(dataclasses.replace(self._file, report=part, parts=())) for part in self._file.parts]

    def table(self, name: str) -> Any:
        if name in self._entry.tables:
            return self._entry.tables[name].to_frame()
        if (recipe := TABLES[name]).is_optional:
            return None
        advice = f"; run the code with --show {recipe.flag}, and save it again" if recipe.flag else ""
        raise TenzrError(f"this report was saved without its {name.partition('_by_')[0]}{advice}")

    def counts(self) -> Counts | None:
        if self._entry.program is None:
            return None
        get: Any = self._entry.program.figures.get
        traffic = _or_nan(get("unfused_traffic_bytes")), _or_nan(get("traffic_bytes"))
        return Counts(
            get("ops"),
            get("kernels"),
            get("collectives") if self._entry.program.is_spread else None,
            None if math.isnan(traffic[1]) else traffic,
            _or_nan(get("flops")),
            _or_nan(get("peak_bytes")),
            get("library_bytes") or 0,
        )

    def memory(self) -> LoadedMemory | None:
        if self._entry.program is None or not self._entry.program.compiler:
            return None
        peak = self._entry.program.figures.get("peak_bytes")
        return LoadedMemory(_or_nan(peak), _or_nan(self._entry.eager_peak_bytes), *map(self.table, OF_MEMORY))

    def listing(self, stage: str) -> str | None:
        lines = None if self._entry.program is None else self._entry.program.listings.get(stage)
        return None if lines is None else "\n".join(lines)

    def patch(self) -> None:
        if any(note.is_advice for note in self._entry.notes):
            raise TenzrError("a saved report has its advice and its diff, but not the whole cells; run the code again")

    def figures(self) -> Figures:
        return self._file.figures()

    def page(self, *, waits: bool) -> Page:
        return self._entry.page

    def file(self, *, is_brief: bool = False) -> saved.File:
        return self._file


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
