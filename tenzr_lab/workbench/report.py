"""The report on a cell, a block or a function."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tenzr_lab.analysis import flow, folding
from tenzr_lab.analysis.listing import STAGES
from tenzr_lab.analysis.notes import Note
from tenzr_lab.analysis.partition import collectives
from tenzr_lab.analysis.passes import Pass, that_changed
from tenzr_lab.cache.ledger import Lookup
from tenzr_lab.compat import settings
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.compilers.module import module_of
from tenzr_lab.compilers.protocol import Compiler, Options
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.program.program import Program
from tenzr_lab.units import listing
from tenzr_lab.views import compiles, frames, html, partition, text
from tenzr_lab.views.explorer import FOLD_PAST
from tenzr_lab.views.links import Links
from tenzr_lab.views.report import Findings, page
from tenzr_lab.workbench.choices import suggestion

if TYPE_CHECKING:
    import pandas as pd

    from tenzr_lab.views.graph import Graph


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What the workbench found. It holds none of the inputs or results."""

    _findings: Findings

    @property
    def program(self) -> Program | None:
        """The semantic program; None if no array operation ran."""
        return self._findings.program

    @property
    def executable(self) -> Executable | None:
        """What the program compiled to, ready to call."""
        return self._findings.executable

    @property
    def lookup(self) -> Lookup | None:
        """What the cache did; None if nothing was compiled."""
        return self._findings.lookup

    @property
    def agrees(self) -> bool | None:
        """Whether the compiled results match the eager ones; None if they were not compared."""
        return self._findings.agrees

    @property
    def notes(self) -> list[Note]:
        """Findings, each with `kind`, `line` and `message`."""
        return list(self._findings.notes)

    @property
    def timings(self) -> pd.DataFrame:
        """A row per shape signature that this cell or label has been timed with."""
        return frames.displayable(self._findings.rows)

    @property
    def compiles(self) -> pd.DataFrame:
        """What JAX itself compiled while the code ran, and why: a row per function."""
        return compiles.to_frame(self._findings.compiles)

    @property
    def profile(self) -> pd.DataFrame | None:
        """With `--show profile`, the measured time of each kernel, and its source lines."""
        return None if self._findings.profile is None else self._findings.profile.to_frame()

    @property
    def op_by_op(self) -> pd.DataFrame | None:
        """With `--eager`, the hits and misses of each distinct op."""
        return None if self._findings.op_by_op is None else self._findings.op_by_op.to_frame()

    @property
    def stablehlo(self) -> str | None:
        """The program before optimisation; None if it cannot be lowered."""
        if self.executable is not None:
            return self.executable.stablehlo
        with contextlib.suppress(InvalidProgramError):
            return None if self.program is None else self.program.stablehlo()
        return None

    @property
    def hlo(self) -> str | None:
        """The program after optimisation; None if nothing was compiled, or the compiler has no HLO."""
        return None if self.executable is None else self.executable.compiled.optimised_text() or None

    @property
    def collectives(self) -> pd.DataFrame:
        """A row for each exchange between devices in the compiled program."""
        program, executable = self.program, self.executable
        return partition.to_frame(collectives(program, executable) if program and executable else [])

    def graph(self, stage: str = "program", *, fold: bool | None = None, part: int | str | None = None) -> Graph:
        """The graph of a stage: `"program"`, `"stablehlo"` or `"hlo"`.

        Args:
            fold: One node per source line. By default, large graphs are folded.
            part: Draw only the ops of this line number, or of the function with this name.

        Raises:
            InvalidProgramError: this report did not get as far as that stage.
        """
        from tenzr_lab.views.graph import draw

        check_stage(stage)
        if (
            self.program is None
            or (stage != "program" and self.executable is None)
            or (stage == "hlo" and not self.hlo)
        ):
            raise InvalidProgramError(f"this report has no {stage} to draw; its headline and notes say why")
        nodes = flow.of_stage(stage, self.program, self.executable)
        if part is not None:
            lines = folding.by_line(nodes)
            chosen = [
                index for source, found in lines.items() if part in (source.line, source.function) for index in found
            ]
            if not chosen:
                raise ValueError(f"no op comes from {part!r}; there are {listing([*map(str, lines)], 12, '; ')}")
            nodes = folding.part(nodes, chosen, len(chosen))
        elif fold is None:
            fold = len(nodes) > FOLD_PAST
        return draw(folding.fold(nodes) if fold else nodes, Links(self.program.ops))

    def passes(self) -> list[Pass]:
        """The compiler passes that changed the module, in order. The first call compiles the program again.

        Raises:
            InvalidProgramError: nothing was compiled.
        """
        return list(self._passes)

    @functools.cached_property
    def _passes(self) -> Sequence[Pass]:
        if self.program is None or self.executable is None:
            raise InvalidProgramError("nothing was compiled, so there are no passes; the headline and notes say why")
        return self._findings.passes or passes_of(self.program, *self._findings.compiled_by)

    def to_html(self) -> str:
        """The report as a fragment of HTML."""
        return html.render(page(self._findings))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML file that works offline."""
        Path(path).write_text(html.document(page(self._findings)), encoding="utf-8", errors="replace")

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        return text.render(page(self._findings))


def check_stage(stage: str) -> None:
    if stage not in STAGES:
        raise ValueError(f"there is no stage {stage!r}; {suggestion(str(stage), STAGES)}")


def passes_of(program: Program, compiler: Compiler, options: Options) -> list[Pass]:
    """This compile is no lookup, and leaves nothing in the cache."""

    def dump() -> list[tuple[str, str]]:
        with settings.backstage(), settings.applied(program.settings):
            job = compiler.start()
            job.set_flags(options)
            job.parse(module_of(program))
            return job.passes()

    return that_changed(waiting.result_of(waiting.in_background(dump)), program)


def findings_of(report: Report) -> Findings:
    return report._findings


_last: Report | None = None
_with_programs: collections.deque[Report] = collections.deque(maxlen=2)


def publish(findings: Findings) -> Report:
    """Make a report, and make it the latest."""
    global _last
    report = _last = Report(findings)
    if findings.program is not None:
        _with_programs.append(report)
    return report


def last_two() -> Sequence[Report]:
    """The latest reports that have a program, oldest first."""
    return list(_with_programs)


def last() -> Report | None:
    """The latest report, or None if there has been none."""
    return _last
