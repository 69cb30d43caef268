"""`tz.expect`: budgets for the figures that need no clock, in tests."""

import os
import warnings
from pathlib import Path

from tenzr_lab import files, units
from tenzr_lab.analysis.summaries.totals import Figures
from tenzr_lab.api import redacted, saved
from tenzr_lab.api.load import load
from tenzr_lab.api.report import Report, contents_of, last
from tenzr_lab.pipeline import session
from tenzr_lab.testing import limits as reading
from tenzr_lab.testing import review

UPDATE = "TENZR_UPDATE_BASELINES"
_TO_ACCEPT = f"run once with {UPDATE}=1 in the environment, and commit the file"


def expect(
    report: Report | str | os.PathLike[str] | None = None,
    *,
    baseline: Report | str | os.PathLike[str] | None = None,
    tolerance: float | str = 0.0,
    **limits: float | str | None,
) -> None:
    """Assert that a report, by default the last, is within its limits and no worse than a saved baseline.

    The limits are `kernels`, `peak_bytes`, `flops`, `traffic_bytes`, `collectives`, `compiles` and `ops`.
    Each is for all of the code, with every round of a Python loop.
    With `TENZR_UPDATE_BASELINES=1` in the environment, the baseline is written and not compared.

    Args:
        tolerance: How far a figure may be over the baseline's, as `0.05` or `"5%"`.

    Raises:
        AssertionError: a figure is over its limit or its baseline, or is unknown; or the last run ended in an error.
    """
    __tracebackhide__ = True  # pytest then shows the test's own line.
    most, allowed = reading.read(limits), reading.tolerance(tolerance)
    if baseline is None and all(limit is None for limit in most.values()):
        raise TypeError(f"expect needs a baseline or a limit; the limits are {', '.join(reading.FIGURES)}")
    if baseline is None and allowed:
        raise TypeError("tolerance is for a baseline; a limit is exact")
    if report is None and (unfinished := session.current().unfinished):
        raise AssertionError(f"there is no report to check, since {unfinished}; run it again, or pass a report")
    if (found := last() if report is None else _report(report)) is None:
        raise AssertionError("there is no report to check; make one first, with tz.explore, tz.record or %%tenzr")
    figures = contents_of(found).figures()
    problems, remarks = list(review.over_limits(figures, most)), list[str]()
    if isinstance(baseline, (str, os.PathLike)) and _is_updating():
        if not problems:
            _write(figures, Path(baseline).expanduser())
    elif baseline is not None:
        name = "The baseline" if isinstance(baseline, Report) else f"The baseline {os.fspath(baseline)}"
        try:
            before = contents_of(_report(baseline)).figures()
        except FileNotFoundError:
            raise AssertionError(f"{name} does not exist. To write it, {_TO_ACCEPT}.") from None
        grown = review.over_baseline(figures, before, allowed, [name for name, limit in most.items() if limit is None])
        problems += grown
        if other := review.other_circumstances(figures, before):
            remarks.append(f"{name} was made {' and '.join(other)}, which can itself change these figures.")
        if grown:
            remarks += review.likely_causes(figures, before)
            remarks += [f"The tolerance is {100 * allowed:g}%."] if allowed else []
            remarks += [] if isinstance(baseline, Report) else [f"If this is intended, {_TO_ACCEPT}."]
    if problems:
        paragraphs = ["The program is over its budget.", *(f"  {problem}" for problem in problems), *remarks]
        raise AssertionError(units.without_controls("\n".join(paragraphs)))
    for remark in remarks:
        warnings.warn(units.without_controls(remark), stacklevel=2)


def _report(given: object) -> Report:
    if isinstance(given, (str, os.PathLike)):
        return load(given)
    if not isinstance(given, Report):
        hint = "; pass its .report" if hasattr(given, "report") else ""
        raise TypeError(f"expect takes a report or the path of a saved one, got {type(given).__name__}{hint}")
    return given


def _is_updating() -> bool:
    value = os.environ.get(UPDATE, "")
    if (word := value.strip().lower()) not in ("1", "true", "yes", "on", "", "0", "false", "no", "off"):
        raise ValueError(f"{UPDATE} takes 1 or 0, got {value!r}")
    return word in ("1", "true", "yes", "on")


def _write(figures: Figures, path: Path) -> None:
    __tracebackhide__ = True
    if not path.name.lower().endswith(".json"):
        raise ValueError(f"a baseline is a .json file, got {os.fspath(path)!r}")
    if why := review.why_unknown(figures, "ops"):
        raise AssertionError(f"{path} was not written: {why}")
    # With their shares of the peak, so that a later failure can say which line's share grew.
    lines = [review.lines_of(part, with_peak=True) for part in figures.parts]
    files.save(path, saved.encode(redacted.of_file(saved.baseline(figures, lines))))
