"""`tz.check`: an exercise's verdict on a student's values and budget."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tenzr_lab import units
from tenzr_lab.analysis.numerics import agreement
from tenzr_lab.analysis.summaries.summary import why_incomplete
from tenzr_lab.analysis.summaries.totals import Figures
from tenzr_lab.api.report import Report, contents_of, findings_of, is_loaded, last
from tenzr_lab.compat import arrays, settings, sources
from tenzr_lab.findings import Findings
from tenzr_lab.introspect import names, objects
from tenzr_lab.pipeline import session
from tenzr_lab.testing import answers, review
from tenzr_lab.testing import limits as reading
from tenzr_lab.views import render

_MAX_PROBLEMS = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """The result of `tz.check`. It displays itself, and is true if the exercise is solved."""

    problems: tuple[str, ...]
    _headline: str
    _hint: str = ""

    @property
    def passed(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.passed

    def _repr_html_(self) -> str:
        shown = self.problems[:_MAX_PROBLEMS]
        return render.template("verdict.html").render(headline=self._headline, problems=shown, hint=self._hint)

    def __repr__(self) -> str:
        problems = (f"  {problem}" for problem in self.problems[:_MAX_PROBLEMS])
        return "\n".join([self._headline, *problems, *([f"Hint: {self._hint}"] if self._hint else [])])

    def __str__(self) -> str:
        return render.printable(repr(self))


_ANOTHER_CELL = Verdict(
    ("The last report is not of the cell that made this result.",),
    "Run the exercise's cell with %%tenzr, and then this one.",
)


def check(
    result: Any,
    expected: Any,
    *,
    hint: str = "",
    report: Report | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **limits: float | str | None,
) -> Verdict:
    """The verdict on an exercise: whether `result` equals `expected`, and its report is within `tz.expect`'s limits.

    In `result`, a string stands for the variable of that name, so that a missing one gets a verdict too.
    The limits leave out each `print` and `assert`, and all that the cell does once it has assigned the result.
    A wrong answer raises nothing. By default, half of the digits of each element must be right.
    With `rtol` or `atol`, each element is compared as in `numpy.isclose`.
    """
    most = reading.read(limits)
    if report is None and (unfinished := session.current().unfinished):
        problem = f"The result may be left from an earlier run, since {unfinished}."
        return Verdict((problem,), "Not yet: the exercise's code must first run to its end.", hint)
    caller, report = sys._getframe(1), report or last()
    variables = names.in_frame(caller)
    has_limits = any(limit is not None for limit in most.values())
    found = None if report is None or is_loaded(report) else findings_of(report)
    # A function's variables are not the cell's, and work that was not seen may have made any array.
    is_from_cell = has_limits and sources.is_top_level(caller.f_code) and not (found and why_incomplete(found.notes))
    for leaf in jax.tree.leaves(result):
        if (isinstance(leaf, str) or is_from_cell) and (misnamed := _misnamed(leaf, variables, found)) is not None:
            return misnamed
    with settings.without_recording():
        wrong = list(_wrong_values(result, expected, variables, rtol, atol))
    over: list[str] | None = []
    if has_limits:
        leaves = jax.tree.leaves(_with_values(result, variables))
        over = None if report is None else _over_budget(report, most, leaves, variables, is_wrong=bool(wrong))
    if over is None:
        return _ANOTHER_CELL
    if wrong:
        return Verdict((*wrong, *over), "Not yet: the values are not right.", hint)
    if over:
        return Verdict(tuple(over), "Not yet: the values are right, but the budget is not met.", hint)
    met = [f"{reading.FIGURES[n].label} ≤ {reading.FIGURES[n].show(v)}" for n, v in most.items() if v is not None]
    return Verdict((), "Solved: the values are right" + (f", with {', '.join(met)}." if met else "."))


def _over_budget(
    report: Report, most: reading.Limits, leaves: Sequence[Any], variables: Mapping[str, Any], *, is_wrong: bool
) -> list[str] | None:
    """A paragraph for each limit that the answer does not meet. None if other code made a result that is right."""

    def is_of_other_code(figures: Figures) -> bool:
        # Work that was not recorded may have made the result, and it fails the limits anyway.
        return not (is_wrong or figures.incomplete or _made_by(findings_of(report), leaves))

    figures, has_own_check, over = contents_of(report).figures(), False, []
    if is_of_other_code(figures):
        return None
    if not is_loaded(report) and (file := answers.source_of(found := findings_of(report))) is not None:
        holders = [_variables_holding(leaf, variables, found) for leaf in leaves]
        checks = answers.checks_in(file, {name for each in holders for name in each} if all(holders) else ())
        figures, has_own_check = answers.without_checks(figures, found, checks), bool(checks.showing)
        if is_of_other_code(figures):
            return None
        if most.get("compiles") and figures.compiles == {}:
            over.append("compiles: none; define the jitted function in this cell, and call it there")
    ran = None if most.get("peak_bytes") is None else answers.peak_as_it_ran(figures)
    over += review.over_limits(figures, most, ran)
    over += _why_so_many_kernels(figures, most.get("kernels"))
    if over and has_own_check:
        over.append("A value that you compute to check the answer counts too, unless it comes after the answer.")
    return over


def _misnamed(leaf: Any, variables: Mapping[str, Any], found: Findings | None) -> Verdict | None:
    """The verdict if a result's variable is missing, or is one that the report's cell does not assign."""
    wanted = [leaf] if isinstance(leaf, str) else _variables_holding(leaf, variables)
    if not wanted:
        return None
    if found is not None and (file := answers.source_of(found)) is not None:
        assigned = [name for name in answers.assigned_in(file.tree) if name in variables]
        inside = (held for _, held in objects.walk([(n, variables[n]) for n in assigned], _children, max_depth=8))
        outputs = (made() for part in found.parts for made in part.made)
        if isinstance(leaf, str) and leaf in assigned:
            return None
        if not isinstance(leaf, str) and any(held is leaf for held in itertools.chain(outputs, inside)):
            return None
        made = [value.name for part in found.parts for value in part.program.outputs if value.name.isidentifier()]
        problem = f"The last %%tenzr cell makes {units.listing(list(dict.fromkeys(made))) or 'no variable'}, "
        problem = f"There is no variable called {wanted[0]}." if wanted[0] in made else f"{problem}but not {wanted[0]}."
    elif found is not None and any(note.fields.get("variable") in wanted for note in found.notes):
        problem = f"The last %%tenzr cell puts no result of its ops in {wanted[0]}."
    elif wanted[0] not in variables:
        problem = f"There is no variable called {wanted[0]}."
    else:
        return None
    advice = f"Run the exercise's cell with its answer assigned to {wanted[0]}, and then this one."
    return Verdict((f"{problem} {advice}",), f"Not yet: the answer must be in a variable called {wanted[0]}.")


def _children(path: str, value: Any) -> Iterator[objects.Named]:
    return objects.children(value, path, scalars=True)


def _variables_holding(leaf: Any, variables: Mapping[str, Any], found: Findings | None = None) -> list[str]:
    """The names that an array has in the caller's variables, and among a report's outputs."""
    if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, float)):
        return []
    held = [name for name, value in names.every_variable(variables) if value is leaf]
    for part in () if found is None else found.parts:
        outputs = zip(part.program.outputs, part.made, strict=False)
        if len(part.made) == len(part.program.outputs):
            held += [value.name for value, made in outputs if made() is leaf and value.name.isidentifier()]
    return held


def _with_values(result: Any, variables: Mapping[str, Any]) -> Any:
    return jax.tree.map(lambda leaf: variables[leaf] if isinstance(leaf, str) else leaf, result)


def _made_by(found: Findings, leaves: Sequence[Any]) -> bool:
    """Whether one of the result's arrays is an output of the report's code."""
    leaves = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    is_all_recorded = bool(found.stretch.label) and all(each.stretch.repeats == 1 for each in found.of_parts or [found])
    if is_all_recorded and leaves:
        return any(made() is leaf for part in found.parts for made in part.made for leaf in leaves)
    # A folded loop's last results were not recorded, and an explored function's are private. So only shapes can tell.
    shapes = {getattr(v.aval, "shape", None) for part in found.parts for op in part.program.ops for v in op.outputs}
    return bool(found.parts) and (not leaves or bool(found.stretch.label) or any(a.shape in shapes for a in leaves))


def _why_so_many_kernels(figures: Figures, limit: float | None) -> list[str]:
    part = figures.parts[0].live if len(figures.parts) == 1 else None
    if limit is None or part is None or figures.total("kernels") <= limit or len(part.program.outputs) < 2:
        return []
    kept = units.listing([value.name for value in part.program.outputs])
    return [f"The cell keeps {kept}, so each must be written to memory. %%tenzr --only NAME keeps just one."]


def _wrong_values(
    given: Any, expected: Any, variables: Mapping[str, Any], rtol: float | None, atol: float | None
) -> Iterator[str]:
    named = {path: leaf for path, leaf in jax.tree.flatten_with_path(given)[0] if isinstance(leaf, str)}
    result = _with_values(given, variables)
    (got, structure), (wanted, wanted_structure) = jax.tree.flatten_with_path(result), jax.tree.flatten(expected)
    if not wanted:
        raise ValueError("expected holds no array, so there is nothing to check")
    if structure != wanted_structure:
        got_text, wanted_text = (units.clip(str(jax.tree.map(_Typed, tree)), 200) for tree in (result, expected))
        yield f"the result is {got_text}, and should be {wanted_text}"
        return
    for (path, value), want in zip(got, wanted, strict=True):
        name = named.get(path, f"the result{jax.tree_util.keystr(path)}")
        if _Typed(value).shape != _Typed(want).shape or _Typed(value).shape is None:
            yield f"{name} is {_Typed(value)}, and should be {_Typed(want)}"
        elif problem := _difference(agreement.read(value), agreement.read(want), rtol, atol):
            yield f"{name} {problem}"


class _Typed:
    """Stands for a leaf of a result, and prints as its type, such as `f32[2]`."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self.shape = (
            np.shape(value) if isinstance(value, (jax.Array, np.ndarray, np.generic, int, float, complex)) else None
        )

    def __repr__(self) -> str:
        if not hasattr(self._value, "dtype") or self.shape is None:
            return f"a {type(self._value).__name__}"
        return f"{arrays.short_dtype(self._value.dtype)}[{','.join(map(str, self.shape))}]"


def _difference(got: np.ndarray, want: np.ndarray, rtol: float | None, atol: float | None) -> str:
    """A phrase on how an answer differs from the right one; empty if they agree."""
    wrong, index = agreement.wrong_elements(got, want, rtol, atol)
    if not wrong:
        return ""
    values = f"is {got[index].item():.6g}, and should be {want[index].item():.6g}".replace("nan", "NaN")
    return f"differs in {wrong:,} of {units.count(got.size, 'element')}: {list(index)} {values}" if index else values
