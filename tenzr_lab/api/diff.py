"""`tz.diff`: two reports or programs side by side."""

import dataclasses
import os

from tenzr_lab import units
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.summaries import compare, redaction, summary
from tenzr_lab.analysis.summaries.summary import Summary
from tenzr_lab.analysis.summaries.totals import CountedPart
from tenzr_lab.api.functions import compile
from tenzr_lab.api.report import Report, variable_of
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.pipeline import options, session
from tenzr_lab.program.program import Program
from tenzr_lab.views.diff import Diff, Side

Comparable = Report | Program | str | os.PathLike[str]


def diff(a: Comparable | None = None, b: Comparable | None = None, *, stage: str = "program") -> Diff:
    """Two reports, programs or saved files side by side, at `"program"`, `"stablehlo"` or `"hlo"`.

    By default they are the last two runs. A file by itself is compared with the last run.
    A program is compiled, through the cache, if the stage needs that.

    Raises:
        InvalidProgramError: there are not two programs to compare at that stage.
        ReportFileError: a file is not a saved report.
    """
    from tenzr_lab.api import load

    stage, latest = options.stage(stage), list(session.current().comparable_reports)
    given = [load.load(side) if isinstance(side, (str, os.PathLike)) else side for side in (a, b)]
    if b is None and (a is None or isinstance(given[0], load.LoadedReport)):
        given = latest if a is None else [given[0], *latest[-1:]]
    if len(given) < 2:
        raise InvalidProgramError("there have not been two runs with a program yet; run another, or name two reports")
    is_saved = any(isinstance(side, load.LoadedReport) for side in given)
    old, new = (_side(side, when, stage, is_saved) for side, when in zip(given, ("before", "after"), strict=True))
    pairs = zip(old.parts, new.parts, strict=True) if len(old.parts) == len(new.parts) else [(old.main, new.main)]
    changes: list[compare.DiffLine] = []
    for before, after in pairs:
        is_listed = before.program.listings and after.program.listings
        found = compare.of_programs(stage, before.program, after.program) if is_listed else []
        changes += [compare.DiffLine("skipped", None, None), *found] if changes and found else found
    return Diff(stage, old, new, changes)


def _side(given: object, when: str, stage: str, is_saved: bool) -> Side:
    from tenzr_lab.api import load

    if isinstance(given, Program):
        part = Part(given, options.Options().choices[0])
        parts = [CountedPart(summary.of_part(part), loops=summary.compiled_loops(part), live=part)]
        name, main, incomplete = when, given.key, ""
    elif isinstance(given, Report):
        if given.program is None:
            raise InvalidProgramError("one of the reports has no program to compare")
        labels = ", ".join(dict.fromkeys(filter(None, (units.clip(load.name_of(given), 40), variable_of(given)))))
        name = f"{when} ({labels})" if labels else when
        parts, main, incomplete = load.counted_parts(given), given.program.key, load.why_incomplete(given)
    else:
        raise TypeError(f"diff compares two reports, programs or saved files, got {type(given).__name__}")
    parts = [dataclasses.replace(part, program=_listed(part, stage, is_saved)) for part in parts]
    described = next((part for part in parts if part.program.key == main), parts[0])
    seconds, compiles = {}, None
    if isinstance(given, Report) and described.label:  # The code ran, and was not only traced.
        seconds, compiles = load.seconds_of(given), load.compiles_of(given)
    return Side(name, parts, described, incomplete, load.environment_of(given), seconds, compiles)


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
