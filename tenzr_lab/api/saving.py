"""Making the file of a live report, and the file of a baseline. `redacted.py` then takes the user's data out."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence

from tenzr_lab.analysis.summaries import summary
from tenzr_lab.analysis.summaries.summary import LineFigures
from tenzr_lab.analysis.summaries.totals import CountedPart, Figures
from tenzr_lab.api.saved import FORMAT, VERSION, File, SavedNote, SavedReport, SavedTable
from tenzr_lab.api.tables import TABLES
from tenzr_lab.errors import TenzrError
from tenzr_lab.findings import Findings, compile_counts, places_of
from tenzr_lab.views.page import Page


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
