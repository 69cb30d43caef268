"""`tz.diff`: two reports or programs side by side."""

import dataclasses
import os

from tenzr_lab import units
from tenzr_lab.analysis.costs.account import by_phase
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.summaries import changes, redaction, summary
from tenzr_lab.analysis.summaries.summary import Summary
from tenzr_lab.analysis.summaries.totals import CountedPart, Figures
from tenzr_lab.api.functions import compile
from tenzr_lab.api.report import Report, contents_of, is_loaded, variable_of
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.pipeline import options, session
from tenzr_lab.program.program import Program
from tenzr_lab.views.diff import Diff

Comparable = Report | Program | str | os.PathLike[str]


def diff(a: Comparable | None = None, b: Comparable | None = None, *, stage: str = "program") -> Diff:
    """Two reports, programs or saved files side by side, at `"program"`, `"stablehlo"` or `"hlo"`.

    By default they are the last two runs. A file by itself is compared with the last run.
    A program is compiled, through the cache, if the stage needs that.

    Raises:
        InvalidProgramError: there are not two programs to compare at that stage.
        ReportFileError: a file is not a saved report.
    """
    from tenzr_lab.api.load import load

    stage, latest = options.stage(stage), list(session.current().comparable_reports)
    given = [load(side) if isinstance(side, (str, os.PathLike)) else side for side in (a, b)]
    if b is None and (a is None or is_loaded(given[0])):
        given = latest if a is None else [given[0], *latest[-1:]]
    if len(given) < 2:
        raise InvalidProgramError("there have not been two runs with a program yet; run another, or name two reports")
    is_saved = any(map(is_loaded, given))
    old, new = (_side(side, when, stage, is_saved) for side, when in zip(given, ("before", "after"), strict=True))
    return Diff(stage, old, new, changes.of_listings(stage, old, new))


def _side(given: object, name: str, stage: str, is_saved: bool) -> changes.Side:
    seconds = {}
    if isinstance(given, Program):
        counted = CountedPart.of(Part(given, options.Options().choices[0]))
        figures = Figures([counted], 0, None, "", (), summary.this_environment())
    elif isinstance(given, Report):
        figures, label = contents_of(given).figures(), contents_of(given).facts(waits=True).name
        if not figures.parts:
            raise InvalidProgramError("one of the reports has no program to compare")
        if labels := ", ".join(dict.fromkeys(filter(None, (units.clip(label, 40), variable_of(given))))):
            name = f"{name} ({labels})"
        if figures.main.label:  # The code ran, and was not only traced.
            if not is_loaded(given) or "account" in contents_of(given).file().report.tables:  # A baseline has no times.
                seconds = by_phase(given.account.to_dict("records"))
        else:
            figures = dataclasses.replace(figures, compiles=None)
    else:
        raise TypeError(f"diff compares two reports, programs or saved files, got {type(given).__name__}")
    parts = [dataclasses.replace(part, program=_listed(part, stage, is_saved)) for part in figures.parts]
    return changes.Side(name, dataclasses.replace(figures, parts=parts), seconds)


def _listed(counted: CountedPart, stage: str, is_saved: bool) -> Summary:
    """The program with its listing. A file lacks the values of constants, so the other side must lack them too."""
    program, part = counted.program, counted.live
    if part is not None:
        if stage != "program" and part.executable is None:
            part = dataclasses.replace(part, executable=compile(part.program), results={})
        program = summary.of_part(part, [stage])
    if (program.listings or part is not None) and stage not in program.listings:  # A baseline has no listings.
        why = f"{program.compiler} has no HLO" if program.compiler else "the saved program was not compiled"
        raise InvalidProgramError(f"{why}; compare another stage")
    return redaction.without_values(program) if is_saved else program
