"""The table of analyses. `--show`, its help and completion, and a report's views all come from it.

Functions are named as `module:function`, so that an analysis is not even imported until it runs.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from tenzr_lab import notes
from tenzr_lab.notes import Note

if TYPE_CHECKING:
    from tenzr_lab.analysis.findings import Findings, Part, Values
    from tenzr_lab.views.page import Page, View
    from tenzr_lab.views.report import Views


@dataclasses.dataclass(frozen=True)
class Analysis:
    """One row of the table."""

    name: str
    """What `--show` calls it."""
    title: str
    """The heading of its view. `views.page.TABS` says which tab that is in."""
    needs: Literal["cell", "program", "stablehlo", "executable", "hlo", "values", "a run"]
    """Without this it does not run. `values` are the cell's own arrays, which a report does not keep.
    `a run` is those, with an executable that may run on them."""
    compute: str | None
    """Takes the `Part`, and also `Values` if it needs them. Returns a frozen result, or None if there is nothing
    to say. The result's `notes`, if it has any, join the report's. None if a step of the run makes the result."""
    view: str
    """Takes the result, and returns the view's `Content`."""
    runs: Literal["when read", "when asked"] = "when read"
    """`when read` is for one that is cheap enough to fill its view unasked."""
    opens: bool = False
    """Whether its view is open whenever it has a result."""
    otherwise: str = ""
    """What its view says if it was asked for and has no result."""
    unasked: str = ""
    """What its view says if it was not asked for. Without this, there is then no view."""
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


_NOT_REPEATED = "the call was not repeated, and its own run did not give this; --budget and --show numerics allow more"
_OF_STAGES = functools.partial(Analysis, is_linked=True, is_static=True)
TABLE = (
    Analysis("source", "Source", "program", "analysis.stages.source:blocks", "views.explorer:source", is_linked=True),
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
    Analysis(
        "targets",
        "Targets",
        "cell",
        None,
        "views.targets:content",
        opens=True,
        otherwise="Add --target, as in --target t4,a100.",
    ),
    Analysis("plot", "Plot", "cell", None, "views.plots:tab", opens=True, otherwise="Only a sweep has a plot."),
    Analysis(
        "advice",
        "Advice",
        "cell",
        None,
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
        "analysis.summaries.compare:compiler_passes",
        "views.explorer:passes",
        "when asked",
        unasked="Add --show passes to see what each pass of the compiler changed.",
    ),
    Analysis("agreement", "Agreement", "executable", None, "views.numerics:verdict"),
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
    Analysis("cache", "Cache", "executable", None, "views.cache:content"),
    Analysis("account", "Where the time went", "cell", None, "views.account:content"),
    Analysis(
        "compiles",
        "JAX's compiles",
        "cell",
        None,
        "views.compiles:content",
        otherwise="JAX compiled nothing while the cell ran.",
    ),
    Analysis("timings", "Timings", "cell", None, "views.timings:content"),
)
BY_NAME = {analysis.name: analysis for analysis in TABLE}
VIEWS = {analysis.name: analysis.title for analysis in TABLE}


def resolve(function: str) -> Callable[..., Any]:
    """The function that a row names."""
    module, _, name = function.partition(":")
    return getattr(importlib.import_module(f"tenzr_lab.{module}"), name)


def run_due(part: Part, values: Values | None, show: tuple[str, ...], found: list[Note]) -> None:
    """Run the analyses that cannot wait until they are read, and add their notes to `found`."""
    for analysis in TABLE:
        if analysis.runs == "when asked" and analysis.name in show and analysis.compute is not None:
            with notes.attempt(f"running the analysis {analysis.title}", found):
                found += getattr(result(analysis.name, part, values), "notes", ())


def result(name: str, part: Part, values: Values | None = None) -> Any | None:
    """An analysis's result for a part, computed at most once. None if the part lacks what it needs."""
    analysis = BY_NAME[name]
    if name not in part.results and analysis.compute is not None and _has(analysis.needs, part, values):
        part.results[name] = resolve(analysis.compute)(*((part, values) if analysis.takes_values else (part,)))
    return part.results.get(name)


def asked_so_far(findings: Findings) -> list[str]:
    """The results that the parts have only because they were asked for. Reading `report.memory` adds one."""
    return [
        row.name for part in findings.parts for row in TABLE if row.runs == "when asked" and row.name in part.results
    ]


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
            counted = counts(part, may_compile="targets" in led.results)  # Their table has compiled it.
        with notes.attempt("choosing the views", problems):
            maker = report.Views(led, part, name, is_of_a_part=led is not findings)
            views += filter(None, (_view(analysis, led, part, maker) for analysis in TABLE))
            if led.of_parts:
                parts = maker.of("parts", "Parts of the cell", lambda: led, report.parts)
                views.append(dataclasses.replace(parts, is_open="account" in led.show))
    return report.page(dataclasses.replace(led, notes=(*led.notes, *problems)), counted, views)


def _view(analysis: Analysis, findings: Findings, part: Part, views: Views) -> View | None:
    from tenzr_lab.views.report import saying

    name, is_asked = analysis.name, analysis.name in findings.show

    def filled(get: Callable[[], Any], version: str | None) -> View:
        made = views.of(
            name, analysis.title, get, resolve(analysis.view), is_linked=analysis.is_linked, version=version
        )
        return dataclasses.replace(made, is_open=is_asked or analysis.opens)

    version = "" if analysis.is_static else None
    is_lazy = analysis.compute is not None and analysis.runs == "when read" and _has(analysis.needs, part)
    if is_lazy and not analysis.opens:
        return filled(functools.partial(result, name, part), version)
    # Whether there is a view at all depends on the result.
    ready = result(name, part) if is_lazy else {"agreement": part, **part.results, **findings.results}.get(name)
    if ready is not None:
        return filled(lambda: ready, version) if is_asked or not getattr(ready, "is_empty", False) else None
    if is_asked and analysis.otherwise and (name in part.results or _has(analysis.needs, part)):
        return saying(name, analysis.title, analysis.otherwise, is_open=True)
    if is_asked and analysis.compute is not None:
        why = notes.why_not_timed(findings.notes).message if findings.notes else _NOT_REPEATED
        return saying(name, analysis.title, f"There is nothing to show: {why}.", is_open=True)
    if is_asked or part.executable is None:
        return None
    if analysis.preview and (preview := resolve(analysis.preview)(part)) is not None:
        return filled(*preview)
    return saying(name, analysis.title, analysis.unasked, is_open=False) if analysis.unasked else None
