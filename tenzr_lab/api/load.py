"""`tz.load`, and the report that it gives."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from tenzr_lab import units
from tenzr_lab.advice.notes import Advice
from tenzr_lab.analysis.costs import account, hotspots
from tenzr_lab.analysis.costs.counts import Counts
from tenzr_lab.analysis.summaries import summary
from tenzr_lab.analysis.summaries.totals import CountedPart
from tenzr_lab.api import saved
from tenzr_lab.api.report import Report, findings_of
from tenzr_lab.cache.store import Lookup
from tenzr_lab.errors import TenzrError
from tenzr_lab.findings import compile_counts
from tenzr_lab.notes import Note
from tenzr_lab.views import render, stored, timings
from tenzr_lab.views.page import Page

if TYPE_CHECKING:
    import pandas as pd


def load(path: str | os.PathLike[str]) -> Report:
    """The report that `report.save("x.json")` wrote. Nothing is compiled or run.

    Raises:
        ReportFileError: the file is cut short, is not a report, or is from a newer version.
        LimitError: it is over 100 MB.
    """
    return LoadedReport(saved.read(Path(path).expanduser()), os.path.basename(path))


@dataclasses.dataclass(frozen=True, repr=False)
class LoadedProgram:
    """What is left of a program. It prints, but cannot be compiled."""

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


class LoadedReport(Report):
    """A report that reads all from its file. What needs the program itself raises a `TenzrError`."""

    def __init__(self, file: saved.File, name: str) -> None:
        self._file, self._saved, self._variable = file, file.report, name

    @property
    def _so_far(self) -> NoReturn:
        raise TenzrError("a loaded report has its tabs and tables, but not the program itself; run the code again")

    _findings = _so_far

    def _frame(self, name: str, flag: str = "") -> pd.DataFrame:
        if name not in self._saved.tables:
            advice = f"; run the code with --show {flag}, and save it again" if flag else ""
            raise TenzrError(f"this report was saved without its {name.partition('_by_')[0]}{advice}")
        return self._saved.tables[name].to_frame()

    def _listing(self, stage: str) -> str | None:
        lines = None if self._saved.program is None else self._saved.program.listings.get(stage)
        return None if lines is None else "\n".join(lines)

    @property
    def program(self) -> LoadedProgram | None:  # type: ignore[override]
        if (program := self._saved.program) is None:
            return None
        return LoadedProgram(program.key, program.signature, program.listings.get("program", ()))

    @property
    def parts(self) -> list[Report]:
        if not self._file.parts:
            return [] if self._saved.program is None else [self]
        files = (msgspec.structs.replace(self._file, report=part, parts=[]) for part in self._file.parts)
        return [LoadedReport(file, f"{self._variable}, part {index}") for index, file in enumerate(files)]

    @property
    def repeats(self) -> int:
        return self._saved.repeats

    @property
    def executable(self) -> None:
        return None

    @property
    def lookup(self) -> Lookup | None:
        return self._saved.lookup

    @property
    def agrees(self) -> bool | None:
        return self._saved.agrees

    @property
    def notes(self) -> list[Note]:
        return [note.to_note() for note in self._saved.notes]

    @property
    def advice(self) -> list[Advice]:
        return sorted((note for note in self.notes if isinstance(note, Advice)), key=lambda note: -note.gain)

    @property
    def patch(self) -> None:
        if self.advice:
            raise TenzrError("a saved report has its advice and its diff, but not the whole cells; run the code again")

    @property
    def timings(self) -> pd.DataFrame:
        return timings.displayed_as_table(self._frame("timings"))

    @property
    def account(self) -> pd.DataFrame:
        return self._frame("account")

    @property
    def compiles(self) -> pd.DataFrame:
        return self._frame("compiles")

    @property
    def collectives(self) -> pd.DataFrame:
        return self._frame("collectives")

    @property
    def targets(self) -> pd.DataFrame:
        return self._frame("targets")

    @property
    def profile(self) -> pd.DataFrame | None:
        return self._frame("profile") if "profile" in self._saved.tables else None

    @property
    def op_by_op(self) -> pd.DataFrame | None:
        return self._frame("op_by_op") if "op_by_op" in self._saved.tables else None

    def hotspots(self, by: str = "line") -> pd.DataFrame:
        return self._frame(f"hotspots_by_{hotspots.group_named(by)}", "profile")

    @property
    def numerics(self) -> pd.DataFrame:
        return self._frame("numerics", "numerics")

    @property
    def counts(self) -> Counts | None:
        if self._saved.program is None:
            return None
        get: Any = self._saved.program.figures.get
        traffic = _or_nan(get("unfused_traffic_bytes")), _or_nan(get("traffic_bytes"))
        return Counts(
            get("ops"),
            get("kernels"),
            get("collectives") if self._saved.program.is_spread else None,
            None if math.isnan(traffic[1]) else traffic,
            _or_nan(get("flops")),
            _or_nan(get("peak_bytes")),
            get("library_bytes") or 0,
        )

    @property
    def memory(self) -> LoadedMemory | None:  # type: ignore[override]
        if self._saved.program is None or not self._saved.program.compiler:
            return None
        frames = [self._frame(name, "memory") for name in ("at_peak", "eager_at_peak", "timeline")]
        peak = self._saved.program.figures.get("peak_bytes")
        return LoadedMemory(_or_nan(peak), _or_nan(self._saved.eager_peak_bytes), *frames)

    @property
    def stablehlo(self) -> str | None:
        return self._listing("stablehlo")

    @property
    def hlo(self) -> str | None:
        return self._listing("hlo")

    def _as_file(self) -> saved.File:
        return self._file

    def _as_page(self, *, waits: bool) -> Page:
        return stored.restore(self._saved.page)

    def __repr__(self) -> str:
        return units.without_controls(render.as_text(self._as_page(waits=False)))


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


def environment_of(report: object) -> summary.Environment:
    return report._file.environment if isinstance(report, LoadedReport) else summary.this_environment()


def compiles_of(report: Report) -> dict[str, int] | None:
    """How often each of the user's functions was compiled; None if that was not counted."""
    return report._saved.compiles if isinstance(report, LoadedReport) else compile_counts(findings_of(report))


def seconds_of(report: Report) -> dict[str, float]:
    """The code's wall time by phase; empty for a baseline."""
    is_missing = isinstance(report, LoadedReport) and "account" not in report._saved.tables
    return {} if is_missing else account.by_phase(report.account.to_dict("records"))


def counted_parts(report: Report) -> list[CountedPart]:
    """The programs of a live or a loaded report, in order. Those of a live one have no listings."""
    if isinstance(report, LoadedReport):
        return report._file.counted_parts
    found = findings_of(report)
    return [
        CountedPart(summary.of_part(part), each.stretch.label, each.stretch.repeats, summary.compiled_loops(part), part)
        for part, each in zip(found.parts, found.of_parts or [found], strict=False)
    ]


def name_of(report: Report) -> str:
    """The label that `--name` gave a live or a loaded report; empty if it has none."""
    if isinstance(report, LoadedReport):
        return report._saved.name
    return "" if (part := findings_of(report).main) is None else part.name


def why_incomplete(report: Report) -> str:
    """The note that says which array work is in none of a report's programs; empty if there is none."""
    if isinstance(report, LoadedReport):
        return report._saved.incomplete or summary.why_incomplete(report.notes)
    return summary.why_incomplete(findings_of(report).notes)
