"""`tz.diff`."""

import dataclasses

from tenzr_lab.analysis import compare, listing
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.program.program import Program
from tenzr_lab.views.diff import Diff
from tenzr_lab.views.report import Findings
from tenzr_lab.workbench.functions import compile
from tenzr_lab.workbench.report import Report, check_stage, findings_of, last_two


def diff(a: Report | Program | None = None, b: Report | Program | None = None, *, stage: str = "program") -> Diff:
    """Two reports or programs side by side, at `"program"`, `"stablehlo"` or `"hlo"`. By default, the last two runs.

    A program is compiled, through the cache, if the stage needs that.

    Raises:
        InvalidProgramError: there are not two programs to compare at that stage.
    """
    check_stage(stage)
    sides = last_two() if a is None and b is None else [a, b]
    if len(sides) < 2:
        raise InvalidProgramError("there have not been two runs with a program yet; run another, or name two reports")
    old, new = (_findings(side, stage) for side in sides)
    texts = [[line.text for line in listing.of_stage(stage, s.program, s.executable)] for s in (old, new) if s.program]
    return Diff(stage, old, new, compare.changes(*texts))


def _findings(side: object, stage: str) -> Findings:
    if not isinstance(side, (Report, Program)):
        raise TypeError(f"diff compares two reports or programs, got {type(side).__name__}")
    found = findings_of(side) if isinstance(side, Report) else Findings(side)
    if found.program is None:
        raise InvalidProgramError("one of the reports has no program to compare")
    if stage == "hlo" and found.executable is not None and not found.executable.compiled.optimised_text():
        raise InvalidProgramError(f"{found.executable.compiler} has no HLO; compare another stage")
    needs_compiling = stage != "program" and found.executable is None
    return dataclasses.replace(found, executable=compile(found.program)) if needs_compiling else found
