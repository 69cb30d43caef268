"""The JSON file of a saved report, which `docs/saving.md` describes. A new field needs a default."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import msgspec

from tenzr_lab import units
from tenzr_lab.advice.notes import Advice
from tenzr_lab.analysis.summaries import summary
from tenzr_lab.analysis.summaries.summary import Summary
from tenzr_lab.analysis.summaries.totals import CountedPart
from tenzr_lab.cache.store import Lookup
from tenzr_lab.errors import LimitError, ReportFileError
from tenzr_lab.findings import Findings, compile_counts, places_of
from tenzr_lab.notes import Note
from tenzr_lab.views import stored

if TYPE_CHECKING:
    import pandas as pd

    from tenzr_lab.api.report import Report

FORMAT, VERSION = "tenzr-report", 1
MAX_BYTES = 100 * 10**6
Scalar = str | int | float | bool | None
_DTYPES = ("float64", "int64", "Int64", "bool", "str", "object")
_FRAMES = {"profile": "profile", "op_by_op": "eager"}
_ONE_LINE = ("page", "tables", "listings", "result_names", "figures", "fields", "input_names")


class SavedTable(msgspec.Struct, frozen=True):
    """A DataFrame. In a column of floats, null is NaN, and infinity is the text `inf` or `-inf`."""

    columns: list[tuple[str, Literal["float64", "int64", "Int64", "bool", "str", "object"]]]
    rows: list[list[Scalar | list[int]]]
    axes: list[str] = []

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("The rows of a table differ in length")

    @classmethod
    def of(cls, frame: pd.DataFrame) -> SavedTable:
        columns: Any = [(str(n), str(kind) if str(kind) in _DTYPES else "object") for n, kind in frame.dtypes.items()]
        rows = [[*map(_cell, row)] for row in frame.astype(object).itertuples(index=False)]
        return cls(columns, rows, list(frame.attrs.get("axes", ())))

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        rows = [[tuple(cell) if isinstance(cell, list) else cell for cell in row] for row in self.rows]
        try:
            frame = pd.DataFrame(rows, columns=[name for name, _ in self.columns], dtype=object)
            frame = frame.astype(dict(self.columns))
        except (TypeError, ValueError, OverflowError) as error:
            raise ReportFileError(f"a table of this saved report is damaged: {error}") from None
        if self.axes:
            frame.attrs["axes"] = list(self.axes)
        return frame


def _cell(value: Any) -> Any:
    import pandas as pd

    if isinstance(value, tuple) and all(isinstance(item, int) for item in value):
        return list(value)
    if pd.isna(value) is True:
        return None
    if isinstance(value, (bool, str)):
        return value
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if hasattr(value, "shape") and getattr(value, "ndim", 0) != 0 and not isinstance(value, type):
        return f"an array of shape {value.shape}"  # A sweep's axis can hold anything.
    return str(getattr(value, "__name__", value))


class SavedNote(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: str
    line: int | None
    message: str
    source: str | None = None
    traceback: str = ""
    fields: dict[str, Scalar] = {}
    place: tuple[str, int] | None = None
    """If the line that it blames is in a file, that file and that line."""

    @classmethod
    def of(cls, note: Note, file: str | None, line: int | None) -> SavedNote:
        fields = {name: _cell(value) for name, value in note.fields.items() if isinstance(value, (str, int, float))}
        place = (file, line) if file and line else None
        return cls(note.kind, note.line, note.message, note.source, note.traceback, fields, place)

    def to_note(self) -> Note:
        is_advice = self.kind == "advice" and isinstance(self.fields.get("gain"), (int, float))
        kind = Advice if is_advice else Note
        return kind(self.kind, self.line, self.message, self.traceback, self.source, dict(self.fields))


class SavedReport(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A whole report, or one part of it."""

    program: Summary | None = None
    name: str = ""
    label: str = ""
    repeats: int = 1
    loops: list[summary.CompiledLoop] = []
    compiles: dict[str, int] | None = None
    incomplete: str = ""
    lookup: Lookup | None = None
    agrees: bool | None = None
    eager_peak_bytes: float | None = None
    notes: list[SavedNote] = []
    patch: str = ""
    tables: dict[str, SavedTable] = {}
    page: stored.StoredPage


class File(msgspec.Struct, frozen=True):
    format: str
    version: int
    versions: dict[str, str]
    machine: dict[str, str | int]
    report: SavedReport
    parts: list[SavedReport] = []

    @property
    def environment(self) -> summary.Environment:
        return summary.Environment(self.versions, self.machine)

    @property
    def counted_parts(self) -> list[CountedPart]:
        entries = self.parts or [self.report]
        return [CountedPart(each.program, each.label, each.repeats, each.loops) for each in entries if each.program]


def of_report(report: Report) -> File:
    """All that the report shows. `redacted.of_file` then takes out what no file may hold."""
    here, found = summary.this_environment(), report._findings
    parts = [_saved(part, part._findings) for part in report.parts] if found.of_parts else []
    return File(FORMAT, VERSION, dict(here.versions), dict(here.machine), _saved(report, found), parts)


def _saved(report: Report, found: Findings) -> SavedReport:
    part, tables = found.main, {"timings": report.timings, "account": report.account, "compiles": report.compiles}
    tables |= {"collectives": report.collectives, "targets": report.targets}
    results = {} if part is None else part.results
    if (memory := results.get("memory")) is not None:
        tables |= {"at_peak": memory.at_peak, "eager_at_peak": memory.eager_at_peak, "timeline": memory.timeline}
    tables |= {name: results[key].to_frame() for name, key in _FRAMES.items() if results.get(key) is not None}
    if (longest := found.led_by_longest_part().main) is not None and longest.results.get("profile") is not None:
        for by in ("line", "function", "scope"):
            spots = report.hotspots(by)
            tables[f"hotspots_by_{by}"] = spots.assign(file=spots.file.map(os.path.basename))
    if results.get("numerics") is not None and not results["numerics"].stopped:
        tables["numerics"] = report.numerics
    return SavedReport(
        program=None if part is None else summary.of_part(part, summary.STAGES, by_line=True),
        name="" if part is None else part.name,
        label=found.stretch.label,
        repeats=report.repeats,
        loops=[] if part is None else summary.compiled_loops(part),
        compiles=compile_counts(found),
        incomplete=summary.why_incomplete(found.notes),
        lookup=report.lookup,
        agrees=None if report.agrees is None else bool(report.agrees),
        eager_peak_bytes=None if memory is None else summary.known(memory.eager_peak_bytes),
        notes=[SavedNote.of(note, *at) for note, at in zip(found.notes, places_of(found, found.notes), strict=True)],
        patch=str(report.patch or "").replace(f" {os.getcwd()}{os.sep}", " "),
        tables={name: SavedTable.of(frame) for name, frame in tables.items()},
        page=stored.store(report._as_page(waits=True)),
    )


def as_baseline(file: File) -> File:
    """Only what `tz.expect` reads, so nothing that depends on the clock, the host or what ran earlier."""

    def entry(each: SavedReport, *, has_lines: bool) -> SavedReport:
        program = each.program and dataclasses.replace(
            each.program,
            key="",  # That of a program with a callback is new in each process.
            lines=tuple(
                dataclasses.replace(n, figures=dict(sorted(n.figures.items()))) for n in each.program.lines if has_lines
            ),
            source=tuple(line.strip() for line in each.program.source if line.lstrip().startswith(("for ", "while "))),
            jit_s=None,
            jit_iqr_s=None,
            line_times=None,
            input_names=(),
            result_names=(),
            listings={},
        )
        # A function's first compile never counts as growth.
        compiles = each.compiles and {name: count for name, count in sorted(each.compiles.items()) if count > 1}
        page = stored.StoredPage("", ["This is a baseline, which has only the figures that tz.expect compares."])
        return SavedReport(
            program=program, label=each.label, repeats=each.repeats, loops=each.loops, compiles=compiles, page=page
        )

    versions = {name: version for name, version in file.versions.items() if name in ("jax", "jaxlib")}
    parts = [entry(part, has_lines=True) for part in file.parts]
    return File(FORMAT, VERSION, versions, {}, entry(file.report, has_lines=not parts), parts)


def to_dict(file: File) -> dict[str, Any]:
    # Through text, so that it is just what `json.load` gives: lists, and no tuples.
    return json.loads(json.dumps(msgspec.to_builtins(file), allow_nan=False))


def encode(file: File) -> bytes:
    """Raises `LimitError` if `read` would refuse the result."""
    encoded = f"{_text(to_dict(file))}\n".encode(errors="replace")
    if len(encoded) > MAX_BYTES:
        raise LimitError(
            f"this report takes {units.size(len(encoded))} as JSON, over the limit of {units.size(MAX_BYTES)}; "
            "save it as HTML, or make it with fewer views in --show"
        )
    return encoded


def _text(value: Any, indent: str = "") -> str:
    """Indented, so that a baseline reads well in a review, but for the bulky entries."""
    inner = f"{indent} "
    if isinstance(value, dict) and value:
        entries = (
            f"{json.dumps(key)}: {json.dumps(item, ensure_ascii=False) if key in _ONE_LINE else _text(item, inner)}"
            for key, item in value.items()
        )
        return f"{{\n{inner}" + f",\n{inner}".join(entries) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        return f"[\n{inner}" + f",\n{inner}".join(_text(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)


def read(path: Path) -> File:
    """Raises `ReportFileError`, `LimitError`, or the `OSError` of a file that cannot be opened."""
    name = os.fspath(path)
    with path.open("rb") as opened:
        encoded = opened.read(MAX_BYTES + 1)
    if len(encoded) > MAX_BYTES:
        raise LimitError(f"{name} is larger than {units.size(MAX_BYTES)}, which is the limit for a saved report")
    try:
        data = json.loads(encoded, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise ReportFileError(f"{name} {_why_not_json(encoded, error)}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ReportFileError(f'{name} is JSON, but not a saved report: it lacks "format": "{FORMAT}"')
    if isinstance(version := data.get("version"), int) and version > VERSION:
        raise ReportFileError(
            f"{name} is from a newer tenzr-lab: its format has version {version}, and this one reads up to version "
            f"{VERSION}; upgrade tenzr-lab"
        )
    try:
        file = msgspec.convert(data, File)
    except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
        raise ReportFileError(f"{name} is a damaged report: {units.clip(str(error), 300)}") from None
    if file.version < 1:
        raise ReportFileError(f"{name} is a damaged report: there is no version {file.version} of the format")
    return file


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON value")


def _why_not_json(encoded: bytes, error: Exception) -> str:
    start = encoded[:200].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty; save the report again"
    if start.startswith((b"<!doctype html", b"<html", b"<div")):
        return 'is HTML, which cannot be loaded; save the report with the suffix .json, as in report.save("x.json")'
    if b"\n<<<<<<< " in encoded:
        return "has the marks of a merge conflict; keep one side, or save the report again"
    if FORMAT.encode() in encoded or start.startswith(b"{"):
        return f"is cut short or damaged ({units.clip(str(error), 200)}); save the report again"
    return "is not a saved report, since it is not JSON"
