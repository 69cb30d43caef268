"""What a run found. The steps of a run make `Findings`, and a report reads them."""

from __future__ import annotations

import dataclasses
import linecache
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages.listing import source_lines
from tenzr_lab.analysis.summaries.summary import is_cells_file
from tenzr_lab.capture.record import Stretch
from tenzr_lab.compat import features
from tenzr_lab.compat.sources import is_user_file
from tenzr_lab.notes import Note
from tenzr_lab.timing.table import Row

if TYPE_CHECKING:
    from tenzr_lab.advice.notes import Advised
    from tenzr_lab.analysis.costs.account import Account
    from tenzr_lab.analysis.explorer.targets import TargetRow, Targets
    from tenzr_lab.recompiles.findings import Total


@dataclasses.dataclass(frozen=True)
class Script:
    """The file that `tenzr run` runs."""

    file: str
    folder: str
    """The working folder at the start."""


@dataclasses.dataclass(frozen=True)
class Findings:
    """All that a report knows."""

    parts: Sequence[Part] = ()
    notes: Sequence[Note] = ()
    show: Sequence[str] = ()
    rows: Sequence[Row] = ()
    """The cell's timing table, with the rows of its earlier runs."""
    new_rows: Sequence[Row | None] = ()
    """This run's row for each compiler, or None where it was not timed."""
    targets: Targets | None = None
    stretch: Stretch = dataclasses.field(default_factory=Stretch)
    main_index: int = 0
    """Which of the parts `rows`, `new_rows`, `targets` and `stretch` describe."""
    of_parts: Sequence[Findings] = ()
    """If there are several parts, the findings of each one by itself."""
    account: Account | None = None
    advice: Advised | None = None
    compiles: Sequence[Total] | None = None
    """JAX's compiles while the code ran. None for a function that was only traced, and for one part of a cell."""
    cache_misses: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """How often each function missed the cache while the code ran, through `tz.jit` or `tz.compile`."""
    plotted: Sequence[Row] = ()
    """The rows of this run's sweep, if there are enough for a plot."""
    script: Script | None = None

    @property
    def main(self) -> Part | None:
        """The part that the report describes."""
        return self.parts[self.main_index] if self.parts else None

    @property
    def target_rows(self) -> Sequence[TargetRow]:
        return () if self.targets is None else self.targets.rows

    def result(self, analysis: str) -> Any:
        """The result of an analysis of the main part; None if the analysis has not run."""
        return None if self.main is None else self.main.results.get(analysis)

    def with_part(self, index: int, part: Part) -> Findings:
        """The same findings, with a newer form of one part."""
        parts, of_parts = list(self.parts), list(self.of_parts)
        parts[index] = part
        if of_parts:
            of_parts[index] = of_parts[index].with_part(0, part)
        return dataclasses.replace(self, parts=tuple(parts), of_parts=tuple(of_parts))

    def with_notes(self, *notes: Note) -> Findings:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def with_sources(self, file: str) -> Findings:
        """The same findings, with each note once, and with the text of the line that the note blames."""
        return dataclasses.replace(self, notes=tuple(note.with_source(file) for note in dict.fromkeys(self.notes)))

    def led_by_longest_part(self) -> Findings:
        """The same findings, describing the part that took the most time. A sweep stays with the part that it swept."""
        if not self.of_parts or any(row.variant for row in self.rows):
            return self
        index = max(range(len(self.parts)), key=lambda index: self.of_parts[index].stretch.seconds)
        if index == self.main_index:
            return self
        longest = self.of_parts[index]
        return dataclasses.replace(
            self,
            main_index=index,
            notes=tuple(dict.fromkeys((*self.notes, *longest.notes))),
            rows=longest.rows,
            new_rows=longest.new_rows,
            targets=longest.targets or self.targets,
            stretch=longest.stretch,
        )


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The findings so far, and a way to finish them."""

    findings: Findings
    finish: Callable[[], Findings] | None = None
    """If the compile is still running, this waits for it and takes the remaining steps."""

    def changed(self, change: Callable[[Findings], Findings]) -> Outcome:
        """Apply a change to the findings so far, and later to the finished findings."""
        finish = self.finish
        return Outcome(change(self.findings), None if finish is None else lambda: change(finish()))

    def with_account(self, account: Account | None, notes: Sequence[Note] = ()) -> Outcome:
        return self.changed(lambda found: dataclasses.replace(found, account=account).with_notes(*notes))


def compile_counts(found: Findings) -> dict[str, int] | None:
    """How often each of the user's own functions was compiled while the code ran. A load from disk counts too."""
    if found.compiles is None:
        if found.main is None or found.main.cache is None or found.stretch.label:
            return None
        # JAX compiles nothing for a function that is only traced, so the workbench's own compile counts.
        return {} if found.main.cache.lookup.level in ("program", "stablehlo") else {"the function": 1}
    if not features.works(features.Feature.RECOMPILES):
        return None
    counted = {
        total.function: total.compiles + sum(each.is_loaded for each in total.latest)
        for total in found.compiles
        if total.function is not None
    }
    return dict(Counter(counted) + Counter(found.cache_misses))


FileLine = tuple[str | None, int | None]
"""A file, which is None for a cell, and a line. The path of a file inside the working folder starts from there."""


def places_of(found: Findings, notes: Sequence[Note]) -> list[FileLine]:
    """The file and the line that each note blames.

    A note's own line is one of the cell or the script. If it blames a line in a helper, it has only that line's text.
    """
    script = found.script
    own = script.file if script else found.parts[0].file if found.parts else ""
    folder = script.folder if script else os.getcwd()

    def blamed(note: Note) -> tuple[str, int | None]:
        if (place := note.fields.get("place")) is not None and is_user_file(place[0]) and not is_cells_file(place[0]):
            return place
        if note.source is None or linecache.getline(own, note.line or 0).strip() == note.source:
            return own, note.line
        sources = [source for part in found.parts for source in source_lines(part)]
        lines = {(source.file, source.line) for source in sources if source.text == note.source}
        # A line that makes no op, such as a data loader's, is looked for in the files of the lines that do.
        for file in () if lines else {own, *(source.file for source in sources)}:
            lines |= {(file, n) for n, text in enumerate(linecache.getlines(file), 1) if text.strip() == note.source}
        return min(lines) if len(lines) == 1 and not is_cells_file(min(lines)[0]) else (own, note.line)

    def shown(file: str, line: int | None) -> FileLine:
        if line is None or not file or is_cells_file(file):
            return None, line
        return os.path.normpath(file).removeprefix(os.path.join(folder, "")), line

    return [shown(*blamed(note)) for note in notes]
