"""The JSON file of a saved report or a baseline, which `docs/saving.md` describes. A new field needs a default.

`redacted.py` takes the user's data out of a file before it is written.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args

import msgspec

from tenzr_lab import units
from tenzr_lab.advice.notes import Advice
from tenzr_lab.analysis.summaries import summary
from tenzr_lab.analysis.summaries.summary import LineFigures, Summary
from tenzr_lab.analysis.summaries.totals import CountedPart, Figures
from tenzr_lab.api.tables import TABLES
from tenzr_lab.cache.store import Lookup
from tenzr_lab.errors import LimitError, ReportFileError, TenzrError
from tenzr_lab.findings import Findings, compile_counts, places_of
from tenzr_lab.notes import Note
from tenzr_lab.views import untrusted
from tenzr_lab.views.page import Content, Page, Section, Table, View

if TYPE_CHECKING:
    import pandas as pd

FORMAT, VERSION = "tenzr-report", 1
MAX_BYTES = 100 * 10**6
Scalar = str | int | float | bool | None
DType = Literal["float64", "int64", "Int64", "bool", "str", "object"]
# The bulky entries of a file, which are not indented.
_ONE_LINE = ("page", "tables", "listings", "result_names", "figures", "fields", "input_names")


@dataclasses.dataclass(frozen=True)
class SavedTable:
    """A DataFrame. In a column of floats, null is NaN, and infinity is the text `inf` or `-inf`."""

    columns: list[tuple[str, DType]]
    rows: list[list[Scalar | list[int]]]
    axes: Sequence[str] = ()

    @classmethod
    def of(cls, frame: pd.DataFrame) -> SavedTable:
        kinds = (str(kind) if str(kind) in get_args(DType) else "object" for kind in frame.dtypes)
        columns: Any = list(zip(map(str, frame.columns), kinds, strict=True))
        rows = [[*map(_cell, row)] for row in frame.astype(object).itertuples(index=False)]
        return cls(columns, rows, list(frame.attrs.get("axes", ())))

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(dict(self.columns), row, strict=False)) for row in self.rows]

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
    """A value of a table or of a note, as one of JSON's types."""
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


@dataclasses.dataclass(frozen=True)
class SavedNote:
    kind: str
    line: int | None
    message: str
    source: str | None = None
    traceback: str = ""
    fields: dict[str, Scalar] = dataclasses.field(default_factory=dict)
    place: tuple[str, int] | None = None
    """The file and the line that the note blames, unless that line is in a cell."""

    @classmethod
    def of(cls, note: Note, file: str | None, line: int | None) -> SavedNote:
        fields = {name: _cell(value) for name, value in note.fields.items() if isinstance(value, (str, int, float))}
        place = (file, line) if file and line else None
        return cls(note.kind, note.line, note.message, note.source, note.traceback, fields, place)

    @property
    def is_advice(self) -> bool:
        return self.kind == "advice" and isinstance(self.fields.get("gain"), (int, float))

    def to_note(self) -> Note:
        kind = Advice if self.is_advice else Note
        return kind(self.kind, self.line, self.message, self.traceback, self.source, dict(self.fields))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedReport:
    """A whole report, or one part of it."""

    program: Summary | None = None
    name: str = ""
    label: str = ""
    repeats: int = 1
    loops: Sequence[summary.CompiledLoop] = ()
    compiles: Mapping[str, int] | None = None
    incomplete: str = ""
    lookup: Lookup | None = None
    agrees: bool | None = None
    eager_peak_bytes: float | None = None
    notes: Sequence[SavedNote] = ()
    patch: str = ""
    tables: dict[str, SavedTable] = dataclasses.field(default_factory=dict)
    page: Page


@dataclasses.dataclass(frozen=True)
class File:
    format: str
    version: int
    versions: Mapping[str, str]
    machine: Mapping[str, str | int]
    report: SavedReport
    parts: Sequence[SavedReport] = ()

    def figures(self) -> Figures:
        report, entries = self.report, self.parts or [self.report]
        parts = [CountedPart(each.program, each.label, each.repeats, each.loops) for each in entries if each.program]
        key = report.program and report.program.key
        main_index = next((index for index, part in enumerate(parts) if part.program.key == key), 0)
        notes = [note.to_note() for note in report.notes]
        incomplete = report.incomplete or summary.why_incomplete(notes)
        environment = summary.Environment(self.versions, self.machine)
        return Figures(parts, main_index, report.compiles, incomplete, notes, environment)


def to_dict(file: File) -> dict[str, Any]:
    # Through text, so that it is just what `json.load` gives: lists, and no tuples.
    return json.loads(json.dumps(file, default=_as_object, allow_nan=False))


def _as_object(value: Any) -> dict[str, Any]:
    """A dataclass as a JSON object. The classes that have many optional fields leave out those at their default."""
    is_sparse = isinstance(value, (SavedReport, SavedNote, Page, View, Content, Section, Table))
    pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: item for field, item in pairs if not (is_sparse and _is_default(field, item))}


def _is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    is_collection = field.default == () or field.default_factory is dict
    return not value if is_collection else value == field.default


def encode(file: File) -> bytes:
    """The file's bytes. Raises `LimitError` if they are too many for `read`."""
    encoded = f"{_text(to_dict(file))}\n".encode(errors="replace")
    if len(encoded) > MAX_BYTES:
        raise LimitError(
            f"this report takes {units.size(len(encoded))} as JSON, over the limit of {units.size(MAX_BYTES)}; "
            "save it as HTML, or make it with fewer views in --show"
        )
    return encoded


def _text(value: Any, indent: str = "") -> str:
    """JSON that is indented, so that a baseline reads well in a review, except for the bulky entries."""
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
    """Read and check a file. Raises `ReportFileError`, `LimitError`, or an `OSError` if it cannot be opened."""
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
        file = dataclasses.replace(file, report=_checked(file.report), parts=[*map(_checked, file.parts)])
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise ReportFileError(f"{name} is a damaged report: {units.clip(str(error), 300)}") from None
    if file.version < 1:
        raise ReportFileError(f"{name} is a damaged report: there is no version {file.version} of the format")
    return file


def _checked(entry: SavedReport) -> SavedReport:
    if any(len(row) != len(table.columns) for table in entry.tables.values() for row in table.rows):
        raise ValueError("The rows of a table differ in length")
    return dataclasses.replace(entry, page=untrusted.checked(entry.page))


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


def of_findings(found: Findings, pages: Sequence[Page]) -> File:
    """`pages` has the report's page and then each part's. Without them, the file has only what a summary reads."""
    report, *parts = itertools.starmap(_entry, itertools.zip_longest([found, *found.of_parts], pages))
    here = summary.this_environment()
    return File(FORMAT, VERSION, here.versions, here.machine, report, parts)


def _entry(found: Findings, page: Page | None) -> SavedReport:
    patch = None if found.advice is None else found.advice.patch
    entry = SavedReport(
        label=found.stretch.label,
        repeats=found.stretch.repeats,
        compiles=compile_counts(found),
        incomplete=summary.why_incomplete(found.notes),
        notes=[SavedNote.of(note, *at) for note, at in zip(found.notes, places_of(found, found.notes), strict=True)],
        patch=str(patch or "").replace(f" {os.getcwd()}{os.sep}", " "),
        tables=_tables(found, TABLES if page else ("timings", "account")),
        page=dataclasses.replace(page, views=[view.finished() for view in page.views]) if page else Page("", ()),
    )
    if (part := found.main) is None:
        return entry
    memory = found.result("memory")
    return dataclasses.replace(
        entry,
        program=summary.of_part(part, summary.STAGES, by_line=True) if page else summary.of_part(part),
        name=part.name,
        loops=summary.compiled_loops(part),
        lookup=None if part.cache is None else part.cache.lookup,
        agrees=None if part.agrees is None else bool(part.agrees),
        eager_peak_bytes=None if memory is None else summary.known(memory.eager_peak_bytes),
    )


def _tables(found: Findings, names: Iterable[str]) -> dict[str, SavedTable]:
    tables = {}
    for name in names:
        with contextlib.suppress(TenzrError):  # Its analysis has not run.
            if (frame := TABLES[name].make(found)) is not None:
                if name.startswith("hotspots"):
                    frame = frame.assign(file=frame.file.map(os.path.basename))
                tables[name] = SavedTable.of(frame)
    return tables


def baseline(figures: Figures, lines: Sequence[Sequence[LineFigures]]) -> File:
    """A file with only what `tz.expect` reads, so nothing that depends on the clock, the host or what ran earlier.

    `lines` has the source lines of each part, with their shares of its figures.
    """
    parts = [*map(_baseline_entry, figures.parts, lines)]
    report = _baseline_entry(figures.main, ()) if len(parts) > 1 else parts.pop()
    # A function's first compile never counts as growth.
    compiles = figures.compiles and {name: count for name, count in sorted(figures.compiles.items()) if count > 1}
    versions = {name: version for name, version in figures.environment.versions.items() if name in ("jax", "jaxlib")}
    return File(FORMAT, VERSION, versions, {}, dataclasses.replace(report, compiles=compiles), parts)


def _baseline_entry(part: CountedPart, lines: Sequence[LineFigures]) -> SavedReport:
    whole = part.program
    program = summary.Summary(
        "",  # The key of a program with a callback is new in each process.
        whole.signature,
        whole.compiler,
        whole.device,
        whole.figures,
        whole.is_spread,
        lines=tuple(dataclasses.replace(line, figures=dict(sorted(line.figures.items()))) for line in lines),
        source=tuple(whole.loop_headers),
    )
    page = Page("", ["This is a baseline, which has only the figures that tz.expect compares."])
    return SavedReport(program=program, label=part.label, repeats=part.repeats, loops=part.loops, page=page)
