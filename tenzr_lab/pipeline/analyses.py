"""The table of analyses. `--show`, its help and completion, and a report's views all come from it.

Functions are named as `module:function`, so that an analysis is not even imported until it runs.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tenzr_lab import notes
from tenzr_lab.notes import Note

if TYPE_CHECKING:
    from tenzr_lab.analysis.part import Part, Values
    from tenzr_lab.findings import Findings
    from tenzr_lab.timing.table import Row
    from tenzr_lab.views.page import Page, View
    from tenzr_lab.views.report import Views


@dataclasses.dataclass(frozen=True)
class Analysis:
    """A row of the table whose result is computed from a `Part`."""

    name: str
    """The analysis's name in `--show`."""
    title: str
    """The heading of its view. `views.page.TABS` says which tab that is in."""
    needs: Literal["program", "stablehlo", "executable", "hlo", "values", "a run"]
    """The analysis runs only if the part has this. `values` are the cell's own arrays, which a report does not keep.
    `a run` is those, with an executable that may run on them."""
    compute: str
    """Takes the `Part`, and also `Values` if it needs them. Returns a frozen result, or None if there is nothing
    to say. The result's `notes`, if it has any, join the report's."""
    view: str
    """Takes the result, and returns the view's `Content`."""
    runs: Literal["when read", "when asked"] = "when read"
    """`when read` is for an analysis that is cheap enough to fill its view unasked."""
    opens: bool = False
    """Whether its view is open whenever it has a result."""
    otherwise: str = ""
    """The view's text if the analysis was asked for and has no result."""
    unasked: str = ""
    """The view's text if the analysis was not asked for. Without a text, there is then no view."""
    preview: str = ""
    """Takes the `Part`, and returns None, or how to fill its view unasked and without a compile: a function that
    gives the result, and a text that is the same whenever the result is, for one program and executable."""
    is_linked: bool = False
    """Whether its view also takes the `Links`, which give each source line its tint."""
    is_static: bool = False
    """Whether its view depends only on the program and the executable, so that a hit can reuse it."""

    @property
    def takes_values(self) -> bool:
        return self.needs in ("values", "a run")


@dataclasses.dataclass(frozen=True)
class Reading:
    """A row of the table whose result a step of the run has left in the `Findings`. Its fields are as in `Analysis`."""

    name: str
    title: str
    read: Callable[[Findings], Any]
    """Returns the result, or None if there is nothing to show."""
    view: str
    opens: bool = False
    otherwise: str = ""
    flag: str = ""
    """The name of another row, if `--show` opens this view with that one and has no name for it."""


def _timings(found: Findings) -> Sequence[Row] | None:
    from tenzr_lab.analysis.costs.counts import untimed_rows

    return found.rows or (found.main and untimed_rows(found.main)) or None


_NOT_REPEATED = "the call was not repeated, and its own run did not give this; --budget and --show numerics allow more"
_OF_STAGES = functools.partial(Analysis, is_linked=True, is_static=True)
TABLE: tuple[Analysis | Reading, ...] = (
    Analysis(
        "source", "Source", "program", "analysis.stages.listing:source_blocks", "views.explorer:source", is_linked=True
    ),
    _OF_STAGES("program", "Program", "program", "analysis.stages.listing:program_listing", "views.explorer:listing"),
    _OF_STAGES("graph", "Graph", "program", "analysis.explorer.graph:graphs", "views.graph:content"),
    _OF_STAGES(
        "stablehlo", "StableHLO", "stablehlo", "analysis.stages.listing:stablehlo_listing", "views.explorer:listing"
    ),
    _OF_STAGES("hlo", "Optimised HLO", "hlo", "analysis.stages.listing:hlo_listing", "views.explorer:listing"),
    Analysis(
        "eager",
        "Op by op",
        "a run",
        "analysis.numerics.opbyop:run_op_by_op",
        "views.cache:op_by_op",
        "when asked",
        opens=True,
    ),
    Reading(
        "targets",
        "Targets",
        lambda found: found.targets,
        "views.targets:content",
        opens=True,
        otherwise="Add --target, as in --target t4,a100.",
    ),
    Reading(
        "plot",
        "Plot",
        lambda found: found.plotted or None,
        "views.plots:tab",
        opens=True,
        otherwise="Only a sweep has a plot.",
    ),
    Reading(
        "advice",
        "Advice",
        lambda found: found.advice,
        "views.advice:content",
        otherwise="No rule found anything that is worth a trial. --tune tries more.",
    ),
    Analysis(
        "profile",
        "Profile",
        "values",
        "analysis.costs.profile:measure",
        "views.profile:content",
        "when asked",
        unasked="Add --show profile to measure which lines take the time, and how near each is to the machine's limit.",
        is_linked=True,
    ),
    Analysis(
        "memory",
        "Memory",
        "executable",
        "analysis.costs.memory:analyse",
        "views.memory:content",
        "when asked",
        unasked="Add --show memory to see which arrays fill the memory at the peak. That takes one more compile.",
        preview="analysis.costs.memory:preview",
        is_linked=True,
    ),
    _OF_STAGES(
        "sharding",
        "Sharding",
        "executable",
        "analysis.stages.sharding:analyse",
        "views.sharding:content",
        opens=True,
        otherwise="The program runs on one device. Shard an input with jax.device_put to see the partitioner.",
    ),
    _OF_STAGES("fusion", "Fusion", "hlo", "analysis.explorer.fusion:analyse", "views.explorer:fusion"),
    _OF_STAGES(
        "code",
        "Machine code",
        "executable",
        "analysis.explorer.code:analyse",
        "views.code:content",
        "when asked",
        otherwise="This compiler does not show its machine code; use the compiler xla.",
        unasked="Add --show code to see each kernel's LLVM IR and assembly beside your source.",
    ),
    Analysis(
        "passes",
        "Passes",
        "executable",
        "analysis.explorer.passes:compiler_passes",
        "views.explorer:passes",
        "when asked",
        unasked="Add --show passes to see what each pass of the compiler changed.",
    ),
    Reading("agreement", "Agreement", lambda found: found.main, "views.numerics:verdict"),
    Analysis(
        "numerics",
        "Digits",
        "values",
        "analysis.numerics.losses:lost_digits",
        "views.numerics:content",
        "when asked",
        unasked="Add --show numerics to see how many digits each line loses against float64.",
        is_linked=True,
    ),
    Reading("cache", "Cache", lambda found: found.main and found.main.cache, "views.cache:content"),
    Reading("account", "Where the time went", lambda found: found.account, "views.account:content"),
    Reading(
        "parts",
        "Parts of the cell",
        lambda found: found if found.of_parts else None,
        "views.report:parts",
        flag="account",
    ),
    Reading(
        "compiles",
        "JAX's compiles",
        lambda found: found.compiles or None,
        "views.compiles:content",
        otherwise="JAX compiled nothing while the cell ran.",
    ),
    Reading("timings", "Timings", _timings, "views.timings:content"),
)
ANALYSES = {row.name: row for row in TABLE if isinstance(row, Analysis)}
VIEWS = {row.name: row.title for row in TABLE if isinstance(row, Analysis) or not row.flag}


def resolve(function: str) -> Callable[..., Any]:
    """The function that a row names."""
    module, _, name = function.partition(":")
    return getattr(importlib.import_module(f"tenzr_lab.{module}"), name)


def run_asked(part: Part, values: Values | None, show: tuple[str, ...], found: list[Note]) -> Part:
    """Run the analyses that cannot wait until they are read, and add their notes to `found`."""
    for analysis in ANALYSES.values():
        if analysis.runs == "when asked" and analysis.name in show:
            with notes.attempt(f"running the analysis {analysis.title}", found):
                part = analysed(analysis.name, part, values)
                found += getattr(part.results.get(analysis.name), "notes", ())
    return part


def analysed(name: str, part: Part, values: Values | None = None) -> Part:
    """The part with an analysis's result; the same part if it has the result, or lacks what the analysis needs."""
    analysis = ANALYSES[name]
    if name in part.results or not _has(analysis.needs, part, values):
        return part
    return part.with_result(name, resolve(analysis.compute)(*((part, values) if analysis.takes_values else (part,))))


def result(name: str, part: Part) -> Any | None:
    """An analysis's result, computed unless the part has it. None if the part lacks what the analysis needs."""
    return analysed(name, part).results.get(name)


def _has(need: str, part: Part, values: Values | None = None) -> bool:
    match need:
        case "stablehlo":
            return part.executable is not None or part.pending_stablehlo is not None
        case "executable":
            return part.executable is not None
        case "hlo":
            return bool(part.hlo)
        case "values":
            return values is not None
        case "a run":
            return values is not None and values.may_run
    return True


def page(findings: Findings, name: str | None = "report") -> Page:
    """The page of a report, with a view for each analysis that has something to show.

    Its captions call the report `name`, which is None for a cell's report that no variable holds.
    """
    from tenzr_lab.analysis.costs.counts import counts
    from tenzr_lab.views import report

    led = findings.led_by_longest_part()
    part, problems, counted, views = led.main, list[Note](), None, list["View"]()
    if part is not None:
        with notes.attempt("summing up the executable", problems):
            counted = counts(part, may_compile=led.targets is not None)  # Their table has compiled it.
        maker = report.Views(led, part, name, is_of_a_part=led is not findings)
        for row in TABLE:
            with notes.attempt(f"preparing the {row.title} view", problems):
                view = (
                    _read_view(row, led, maker) if isinstance(row, Reading) else _computed_view(row, led, part, maker)
                )
                views += filter(None, [view])
    return report.page(led.with_notes(*problems), counted, views)


def _read_view(row: Reading, findings: Findings, views: Views) -> View | None:
    is_asked = (row.flag or row.name) in findings.show
    if (found := row.read(findings)) is None:
        return views.saying(row.name, row.title, row.otherwise, is_open=True) if is_asked and row.otherwise else None
    if not is_asked and getattr(found, "is_empty", False):
        return None
    return views.of(row.name, row.title, lambda: found, resolve(row.view), is_open=is_asked or row.opens)


def _computed_view(analysis: Analysis, findings: Findings, part: Part, views: Views) -> View | None:
    name, is_asked = analysis.name, analysis.name in findings.show
    saying = functools.partial(views.saying, name, analysis.title, is_open=is_asked)

    def filled(get: Callable[[], Any], version: str | None = "" if analysis.is_static else None) -> View:
        view, is_open = resolve(analysis.view), is_asked or analysis.opens
        return views.of(name, analysis.title, get, view, is_open=is_open, is_linked=analysis.is_linked, version=version)

    is_lazy = analysis.runs == "when read" and _has(analysis.needs, part)
    if is_lazy and not analysis.opens:
        return filled(functools.cache(functools.partial(result, name, part)))
    # Whether there is a view at all depends on the result.
    ready = result(name, part) if is_lazy else part.results.get(name)
    if ready is not None:
        return filled(lambda: ready)
    if is_asked and analysis.otherwise and (name in part.results or _has(analysis.needs, part)):
        return saying(analysis.otherwise)
    if is_asked:
        why = notes.why_not_timed(findings.notes).message if findings.notes else _NOT_REPEATED
        return saying(f"There is nothing to show: {why}.")
    if part.executable is None:
        return None
    if analysis.preview and (preview := resolve(analysis.preview)(part)) is not None:
        return filled(*preview)
    return saying(analysis.unasked) if analysis.unasked else None
