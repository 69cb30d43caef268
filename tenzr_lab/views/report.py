"""From what the workbench found to the page that shows it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tenzr_lab import compilers, units
from tenzr_lab.analysis import hlo, memory, partition
from tenzr_lab.analysis.notes import Note, failure
from tenzr_lab.analysis.opbyop import OpByOp
from tenzr_lab.analysis.passes import Pass
from tenzr_lab.analysis.profile import Profile
from tenzr_lab.cache.ledger import Lookup
from tenzr_lab.cache.store import Stats
from tenzr_lab.capture.tally import Total
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.compilers.protocol import Compiler, Options
from tenzr_lab.program.ir import count_ops
from tenzr_lab.program.program import Program
from tenzr_lab.timing.table import Row
from tenzr_lab.views import cache, compiles, memo, profile, timings
from tenzr_lab.views import partition as sharding
from tenzr_lab.views.explorer import Explorer, passes
from tenzr_lab.views.page import Content, Page, View

_OF_THE_PROGRAM = ("source", "program", "graph", "stablehlo", "hlo", "fusion", "sharding")
_HITS = {"program": "", "stablehlo": "same StableHLO as another program", "disk": "loaded from disk"}


@dataclasses.dataclass(frozen=True)
class CacheState:
    """The cache as it was just after a lookup."""

    stats: Stats
    capacity: int
    recent: Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Findings:
    program: Program | None = None
    executable: Executable | None = None
    lookup: Lookup | None = None
    cache: CacheState | None = None
    agrees: bool | None = None
    max_abs_diff: float = math.nan
    rows: Sequence[Row] = ()
    own_rows: Sequence[Row | None] = ()
    """This run's, for each of its compilers."""
    swept: Sequence[Row] = ()
    """Those of this run's sweep."""
    profile: Profile | None = None
    passes: Sequence[Pass] | None = None
    notes: Sequence[Note] = ()
    show: Sequence[str] = ()
    op_by_op: OpByOp | None = None
    compiled_by: tuple[Compiler, Options] = (compilers.find("xla"), {})
    compiles: Sequence[Total] = ()
    """JAX's own, while the code ran."""

    @property
    def row(self) -> Row | None:
        """This run's own, for the compiler that the report describes."""
        return self.own_rows[0] if self.own_rows else None


def page(found: Findings) -> Page:
    untimed = ["This run was not timed."] if found.rows and not any(found.own_rows) else []
    if found.rows and found.executable is None:
        untimed.append(f"These rows are of {units.listing(sorted({row.compiler for row in found.rows}))}.")
    summary, notes = list[str](), list(found.notes)
    try:
        summary = _summary(found)
    except Exception as error:  # noqa: BLE001 (it reads the compiler's output, and must not cost the report)
        notes.append(failure("summing up the executable", error))
    explorer = None if found.program is None else Explorer(found.program, found.executable)
    return Page(
        status="" if found.lookup is None else "HIT" if found.lookup.hit else "MISS",
        headline=_headline(found),
        summary=[*summary, *filter(None, [compiles.summary(found.compiles)])],
        timings=timings.table(found.rows),
        footnotes=[*timings.footnotes(found.rows), *untimed],
        notes=notes,
        views=[] if explorer is None else _views(found, explorer),
        link_count=0 if explorer is None else len(explorer.links.sources),
    )


def _headline(found: Findings) -> list[str]:
    if found.program is None:
        return ["no program" if found.notes else "no array operation ran"]
    if found.lookup is None or found.executable is None or found.cache is None:
        return ["not compiled"]
    took = units.seconds(found.executable.compile_seconds)
    if found.lookup.level is None:
        parts = [units.clip(found.lookup.reason, 400), f"compiled in {took}"]
    else:
        parts = [_HITS[found.lookup.level], f"reused an executable that took {took} to compile"]
    where = f"{found.executable.compiled.device}, jax {jax.__version__}"
    where = where if found.executable.compiler == "xla" else f"{found.executable.compiler} on {where}"
    return [*filter(None, parts), cache.lookups(found.cache.stats), where]


def _summary(found: Findings) -> list[str]:
    if found.program is None:
        return []
    ops = units.count(count_ops(found.program.ops), "op")
    if found.executable is None:
        return [ops]
    module = hlo.of_executable(found.executable)
    is_spread = found.executable.compiled.shardings is not None
    traffic = "memory traffic unknown"
    if (estimates := memory.traffic(found.executable)) is not None:
        traffic = f"memory traffic {' → '.join(map(units.size, estimates))} (XLA's estimate)"
    verdict = {True: "agrees with eager", False: "DISAGREES with eager", None: "not compared with eager"}[found.agrees]
    verdict += "" if found.agrees is None else f" (max diff {timings.difference(found.max_abs_diff)})"
    return [
        f"{ops} → {units.count(module.kernel_count, 'kernel')}" if module.entry else ops,
        *(
            [units.count(len(partition.collectives(found.program, found.executable)), "collective")]
            if is_spread
            else []
        ),
        traffic,
        verdict,
    ]


def _views(found: Findings, explorer: Explorer) -> list[View]:
    executable = found.executable
    appearance = functools.cache(lambda: memo.appearance(explorer.program, executable))

    def view(name: str, title: str, content: Callable[[], Content], as_text: Any = None) -> View:
        guarded = functools.partial(_guarded, title, content)
        return View(name, title, name in found.show, guarded, as_text, appearance if name in _OF_THE_PROGRAM else None)

    views = [
        view("source", "Source", explorer.source),
        view("program", "Program", lambda: explorer.code("program")),
        view("graph", "Graph", explorer.graphs, lambda: Content("report.graph() draws it.")),
    ]
    if executable is not None:
        has_hlo = bool(executable.compiled.optimised_text())
        views += [
            view("stablehlo", "StableHLO", lambda: explorer.code("stablehlo")),
            *([view("hlo", "Optimised HLO", lambda: explorer.code("hlo"))] if has_hlo else []),
            *([view("fusion", "Fusion", explorer.fusion)] if has_hlo else []),
            *([] if found.passes is None else [view("passes", "Passes", lambda: passes(found.passes or ()))]),
            view("cache", "Cache", lambda: _cache(found)),
        ]
    if executable is not None and (executable.compiled.shardings is not None or "sharding" in found.show):
        spread = functools.partial(sharding.content, explorer)
        shown = view("sharding", "Sharding", spread, lambda: _guarded("Sharding", lambda: spread(as_text=True)))
        views.insert(0, dataclasses.replace(shown, is_open=True))
    if found.compiles or "compiles" in found.show:
        views.append(view("compiles", "JAX's compiles", lambda: compiles.content(found.compiles)))
    if found.rows:
        views.append(view("timings", "Costs", lambda: timings.costs(found.rows)))
    if (measured := found.profile) is not None:
        views.insert(0, view("profile", "Profile", lambda: profile.content(measured)))
    if sum(bool(row.point) and not math.isnan(row.jit_s) for row in found.swept) > 1:
        drawn = functools.partial(_guarded, "Plot", lambda: _plot(found.swept))
        views.insert(0, View("plot", "Plot", True, drawn, lambda: Content("tz.plot(report.timings) draws it.")))
    if (ran := found.op_by_op) is not None and executable is not None and (lookup := found.lookup) is not None:
        shown = view("eager", "Op by op", lambda: cache.op_by_op(ran, executable, lookup))
        views.insert(0, dataclasses.replace(shown, is_open=True))
    return views


def _guarded(title: str, content: Callable[[], Content]) -> Content:
    try:
        return content()
    except Exception as error:  # noqa: BLE001 (one view's failure must cost neither the report nor the cell)
        note = failure(f"showing the {title} view", error)
        return Content(str(note), note.traceback, is_failure=True)


def _plot(rows: Sequence[Row]) -> Content:
    from tenzr_lab.views import plots

    return Content(svg=plots.svg(rows))


def _cache(found: Findings) -> Content:
    assert found.lookup is not None and found.cache is not None and found.executable is not None
    outcome = f"hit at the {found.lookup.level} level" if found.lookup.hit else "miss"
    lines = [
        f"lookup  {outcome}: {units.clip(found.lookup.reason, 1000)}",
        f"key     {found.executable.key}",
        f"cache   {cache.counters(found.cache.stats, found.cache.capacity)}",
    ]
    caption = "The most recently used entries. tz.get_cache().entries() lists all."
    return Content(caption, "\n".join(lines), [cache.entries(found.cache.recent)])
